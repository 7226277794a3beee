"""Stopping: within a token or a micro-batch, on all ranks at the same point, where a checkpoint can be saved.

A signal only sets a flag. Long local work calls `poll`, and ends with `agree`, before its next collective. A rank
whose flag is set calls `agree` early, so it meets the others in that same call, and all raise `Interrupted` together.
A rank whose reward has failed does the same through `fail`. With --sampler_ranks, each side stops on its own terms, and
hears of the other's stop through torchrun's store.
"""

import json
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch.distributed as dist

from plain_grpo import console, parallel
from plain_grpo.console import warn_on_this_rank
from plain_grpo.errors import UserError

_SLOW = 30.0  # seconds until a line names the user's code that we are waiting for
_GRACE = 5.0  # seconds that such code may go on after a signal
_OTHER_SIGNALS = [getattr(signal, f"SIG{n}") for n in "HUP QUIT USR1 USR2 XCPU".split() if hasattr(signal, f"SIG{n}")]  # noqa: SIM905

# A signal belongs to the process, so these are global by nature.
_signal = 0
_previous: dict[int, Any] = {}  # the handlers that ours have replaced
_waiting_for = ""  # the user's code that the main thread is in
_abandoned = False
_failure: UserError | None = None  # from another thread
_next_look = 0.0
_key = "interrupted"  # under which a rank tells the others, in torchrun's store
_fork = threading.local()


class Interrupted(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number
        self.abandoned = _abandoned  # whether a user's code was left in the middle of a call


class Failed(UserError):
    """An error that all ranks raise together."""


class _Abandon(BaseException):
    """Raised inside a user's code that does not return after a signal."""


def _handle(number: int, frame: object) -> None:
    global _signal, _abandoned
    if _signal and _waiting_for:
        _abandoned = True
        raise _Abandon
    if _signal == number == signal.SIGINT and parallel.world() == 1:
        raise KeyboardInterrupt
    _signal = number


def take_key() -> None:
    """A fresh one for each run, since the store outlives a restart of the workers."""
    global _key
    _key = parallel.gather(f"interrupted/{uuid.uuid4()}")[0]


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, a signal takes effect at the next `poll` or `agree`. A second Ctrl-C ends a lone process at once."""
    global _signal, _abandoned, _failure
    if not parallel.side():  # two sides share the key that they took before they parted
        take_key()
    if threading.current_thread() is threading.main_thread():
        others = [number for number in _OTHER_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]  # not under nohup
        _previous.update(
            {number: signal.signal(number, _handle) for number in (signal.SIGTERM, signal.SIGINT, *others)}
        )
    try:
        yield
    finally:
        _signal, _abandoned, _failure, console.reader_left = 0, False, None, False
        _restore_handlers()


def _restore_handlers() -> None:
    while _previous:
        signal.signal(*_previous.popitem())


# A forked child, such as a worker of a reward's pool, must die of SIGTERM as it would outside a run. Signals are held
# back across the fork, or one that came before the child had its old handlers would be lost.
def _before_fork() -> None:
    _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_previous))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


def _in_child() -> None:
    _restore_handlers()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def poll() -> None:
    global _next_look
    if dist.is_initialized() and time.monotonic() > _next_look:  # the signal may have reached another node only
        _next_look = time.monotonic() + 0.5
        if dist.distributed_c10d._get_default_store().check([_key]):
            agree()
    if _signal or _failure or console.reader_left:
        agree()


def pending() -> bool:
    return bool(_signal)


def agree() -> None:
    global _failure
    if not _failure:
        return _meet(None)
    error, _failure = _failure, None
    _meet(error)


def fail_soon(error: UserError) -> None:
    """From any thread: `error` is raised on every rank at the next `poll` or `agree`."""
    global _failure
    _failure = error


def fail(error: UserError) -> NoReturn:
    """Raise `error` on every rank. If a signal has come too, it is the likely cause, and is raised in its place."""
    _meet(error)
    raise AssertionError("_meet raises")


def announce(number: int, message: str) -> None:
    """Have every other rank stop at its next `poll`. The first reason stays."""
    if dist.is_initialized():
        dist.distributed_c10d._get_default_store().compare_set(_key, "", json.dumps([number, message]))


def _heard() -> list | None:
    """The other side's reason to stop."""
    store = dist.distributed_c10d._get_default_store() if parallel.side() else None
    return json.loads(store.get(_key)) if store and store.check([_key]) else None


def _meet(error: UserError | None) -> None:
    mine = _signal or (signal.SIGPIPE if console.reader_left else 0)
    blame = f"stopped by rank {dist.get_rank() if dist.is_initialized() else 0}: {error}" if error else ""
    if mine or error:
        announce(int(mine), blame)
    reasons = parallel.gather((mine, blame) if mine or error else _heard() or (0, ""))
    if number := max(number for number, _ in reasons):
        raise Interrupted(number)
    if error:
        raise Failed(str(error)) from error.__cause__
    for _, message in reasons:
        if message:
            raise Failed(message)


@contextmanager
def watched(what: str) -> Iterator[None]:
    """Around a user's code, which cannot poll. If it is slow it is named, and after a signal it is not waited for."""
    global _waiting_for
    returned = threading.Event()
    threading.Thread(target=_watch, args=(what, returned), daemon=True).start()
    try:
        _waiting_for = what
        yield
    finally:
        _waiting_for = ""
        returned.set()


def _watch(what: str, returned: threading.Event) -> None:
    start, patience, since_signal, overdue = time.monotonic(), _SLOW, 0.0, 0.0
    while not returned.wait(tick := 0.1):
        if time.monotonic() - start > patience:
            warn_on_this_rank(f"{what} has been running for {patience:.0f} s. Ctrl-C saves the run and ends it.")
            patience *= 4
        since_signal += tick * bool(_signal)
        overdue += tick * bool(overdue or _abandoned)
        if since_signal > _GRACE and not overdue and _waiting_for:
            warn_on_this_rank(f"{what} has not returned since the signal, so it is not waited for.")
            overdue = tick
            signal.pthread_kill(threading.main_thread().ident or 0, _signal)
        if overdue > _GRACE:  # it has caught the exception, or hangs while it cleans up
            warn_on_this_rank(f"{what} cannot be interrupted. The run ends here; its last checkpoint is whole.")
            os._exit(128 + _signal)
