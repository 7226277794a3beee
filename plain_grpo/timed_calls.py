"""Running a user's tools in threads or on an event loop while the sampler goes on, each call within a time limit."""

import asyncio
import ctypes
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent import futures
from concurrent.futures.thread import _threads_queues
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from plain_grpo import interrupt
from plain_grpo.errors import UserError

T = TypeVar("T")


class TimeLimit(Exception):
    pass


def _in_a_thread(work: Callable[[], Any]) -> tuple[futures.Future, threading.Thread]:
    """Not a pool's thread, for which Python would wait at its exit even if it hangs."""
    future: futures.Future = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return future, thread


def start_in_a_thread(work: Callable[[], T]) -> Callable[[], T]:
    """Returns a function that waits for the result. A signal can stop the run during that wait."""
    future, _ = _in_a_thread(work)

    def wait() -> T:
        while not futures.wait([future], 0.05).done:
            interrupt.poll()
        return future.result()

    return wait


def call_within(function: Callable[[], Any], seconds: float, in_a_thread: bool) -> Any:
    """Its result, awaited if it is async. Without a thread, only an async function can be timed out."""
    if not in_a_thread:
        return awaited(function(), seconds)
    future, thread = _in_a_thread(function)
    if not futures.wait([future], seconds if seconds < threading.TIMEOUT_MAX else None).done:
        _unwind(thread)
        raise _giving_up(seconds)
    return awaited(future.result(), seconds)


def _unwind(thread: threading.Thread) -> None:
    """A thread cannot be killed. This ends a loop in Python, which would otherwise slow the rest of the run."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


def _giving_up(seconds: float) -> TimeLimit:
    """The call may have left work in a ThreadPoolExecutor. Python would wait for that at its exit, and has no
    public way to be told not to.
    """
    for worker in threading.enumerate():
        if worker in _threads_queues and (worker.daemon or hasattr(threading, "_shutdown_locks")):  # up to Python 3.12
            _threads_queues.pop(worker, None)  # type: ignore[attr-defined]
            getattr(threading, "_shutdown_locks", set()).discard(getattr(worker, "_tstate_lock", None))
    return TimeLimit(f"no result within {seconds:g} s")


# ---------------------------------------------------------------------------------------------------------------------
# All of a user's async code runs on one event loop, since an async client stays bound to the loop that it first met.
#
# A function that blocks holds up all the others there. That time is not counted against them.

_PATIENCE = 60.0  # seconds that a call may go on blocking the loop after its time is up


class LoopBlocked(UserError):
    pass


@dataclass(eq=False)
class _Call:
    busy: float = 0.0  # seconds for which it has held the loop
    given_up: float = math.inf  # when


_current_call: ContextVar[_Call] = ContextVar("call")  # the tasks that a call starts inherit it


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        # The seconds that calls have held it, the call that does now, and since when. One value, as threads read it.
        self.held: tuple[float, _Call | None, float] = (0.0, None, 0.0)
        self.thread = _in_a_thread(self._run)[1]

    def _run(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task that raises these stops the loop
                self.run_forever()

    def call_soon(self, callback: Callable, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        """Every step of every task is scheduled here."""
        return super().call_soon(self._timed, callback, *args, context=context)

    def _timed(self, callback: Callable, *args: Any) -> None:
        busy, call, start = self.held[0], _current_call.get(_Call()), time.monotonic()
        try:
            self.held = busy, call, start
            callback(*args)
        finally:
            seconds = time.monotonic() - start
            self.held = busy + seconds, None, 0.0
            call.busy += seconds

    def clock_of(self, call: _Call) -> float:
        """It stands still while another call holds the loop."""
        own, (busy, holder, since) = call.busy, self.held
        return (time.monotonic() if holder in (None, call) else since) - (busy - own)


_event_loop = cache(_Loop)
_ONE_LOOP = threading.Lock()


def awaited(result: Any, seconds: float = math.inf) -> Any:
    if not inspect.isawaitable(result):
        return result
    call = _Call()

    async def finish(awaitable: Awaitable) -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except BaseException as error:  # CancelledError and SystemExit too are for the caller
            return None, error

    with _ONE_LOOP:
        loop = _event_loop()
    deadline, token = loop.clock_of(call) + seconds, _current_call.set(call)
    future = asyncio.run_coroutine_threadsafe(finish(result), loop)
    try:
        while not futures.wait([future], min(max(deadline - loop.clock_of(call), 0.01), 1.0)).done:
            _, holder, since = loop.held
            if loop.clock_of(call) > deadline:
                if holder is call:
                    _unwind(loop.thread)
                raise _giving_up(seconds)
            if holder and time.monotonic() > max(since, holder.given_up) + _PATIENCE:
                _event_loop.cache_clear()  # for the program's next run
                raise LoopBlocked(
                    f"an async function still blocks the event loop {_PATIENCE:g} s after its time was up, so no other "
                    "can run. Make it a plain function, or have it await what it waits for."
                )
    finally:
        call.given_up = time.monotonic() if future.cancel() else math.inf
        _current_call.reset(token)
    value, error = future.result()
    if error:
        raise error
    return value
