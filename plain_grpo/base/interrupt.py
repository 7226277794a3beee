"""SIGTERM and Ctrl-C: stop within a token or a micro-batch, on all ranks at the same point.

A signal only sets a flag. Long local work calls `poll`, and ends with `agree`, before its next collective. A rank
whose flag is set calls `agree` early, so it meets the others in that same call, and all raise `Interrupted` together.
"""

import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from plain_grpo.base import parallel

_signal = 0  # a signal belongs to the process, so this is global by nature
_next_look = 0.0
_key = "interrupted"  # under which a rank tells the others, in torchrun's store


class Interrupted(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


@contextmanager
def deferred() -> Iterator[None]:
    """Inside, a signal takes effect at the next `poll` or `agree`. A second Ctrl-C ends a lone process at once."""
    global _signal, _key
    _key = parallel.gather(f"interrupted/{uuid.uuid4()}")[0]  # the store outlives a restart of the workers

    def handle(number: int, frame: object) -> None:
        global _signal
        if _signal == number == signal.SIGINT and parallel.world() == 1:
            raise KeyboardInterrupt
        _signal = number

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        _signal = 0
        for number, handler in previous.items():
            signal.signal(number, handler)


def poll() -> None:
    global _next_look
    if parallel.world() > 1 and time.monotonic() > _next_look:  # the signal may have reached another node only
        _next_look = time.monotonic() + 0.5
        if dist.distributed_c10d._get_default_store().check([_key]):
            agree()
    if _signal:
        agree()


def agree() -> None:
    mine = _signal
    if mine and parallel.world() > 1:
        dist.distributed_c10d._get_default_store().set(_key, "1")
    if number := max(parallel.gather(mine)):
        raise Interrupted(number)
