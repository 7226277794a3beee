"""Running a user's tools in threads or on an event loop while the sampler goes on, each call within a time limit."""

import asyncio
import ctypes
import inspect
import math
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from plain_grpo import interrupt

T = TypeVar("T")
_ONE_LOOP = threading.Lock()


class TimeLimit(Exception):
    ever_raised = False  # such a call may still be running, in a thread for which Python would wait at its exit

    def __init__(self, seconds: float) -> None:
        super().__init__(f"no result within {seconds:g} s")
        TimeLimit.ever_raised = True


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
    if not futures.wait([future], min(seconds, threading.TIMEOUT_MAX)).done:
        _unwind(thread)
        raise TimeLimit(seconds)
    return awaited(future.result(), seconds)


def _unwind(thread: threading.Thread) -> None:
    """A thread cannot be killed. This ends a loop in Python, which would otherwise slow the rest of the run."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """All of a user's async code runs on one, since an async client stays bound to the loop that it first met."""

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task that raises these stops the loop
                loop.run_forever()

    loop = asyncio.new_event_loop()
    _in_a_thread(run)
    return loop


def awaited(result: Any, seconds: float = math.inf) -> Any:
    if not inspect.isawaitable(result):
        return result

    async def finish(awaitable: Awaitable) -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except BaseException as error:  # CancelledError and SystemExit too are for the caller
            return None, error

    with _ONE_LOOP:
        future = asyncio.run_coroutine_threadsafe(finish(result), _event_loop())
    try:
        value, error = future.result(min(seconds, threading.TIMEOUT_MAX))
    except TimeoutError:
        raise TimeLimit(seconds) from None
    finally:
        future.cancel()
    if error:
        raise error
    return value
