"""Running users' tools in threads while the sampler goes on, each call within a time limit."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from functools import cache
from typing import Any, TypeVar

from plain_grpo.base import interrupt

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


def start(work: Callable[[], T]) -> Callable[[], T]:
    """Returns a function that waits for the result. A signal can stop the run during that wait."""
    future, _ = _in_a_thread(work)

    def wait() -> T:
        while not futures.wait([future], 0.05).done:
            interrupt.poll()
        return future.result()

    return wait


def call(function: Callable[[], Any], seconds: float, in_a_thread: bool) -> Any:
    """Its result, awaited if it is async. Without a thread, only an async function can be timed out."""
    if not in_a_thread:
        return awaited(function(), seconds)
    future, thread = _in_a_thread(lambda: awaited(function(), seconds))
    if not futures.wait([future], seconds).done:
        # A thread cannot be killed. This ends a loop in Python, which would otherwise slow the rest of the run.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        raise _too_slow(seconds)
    return future.result()


def _too_slow(seconds: float | None) -> TimeLimit:
    return TimeLimit(f"no result within {seconds:g} s")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


_ONE_LOOP = threading.Lock()  # an async client stays bound to the loop that it first met


def awaited(result: Any, seconds: float | None = None) -> Any:
    if not inspect.isawaitable(result):
        return result

    async def finish(awaitable: Awaitable) -> tuple[Any, BaseException | None]:
        try:
            async with asyncio.timeout(seconds) as limit:
                return await awaitable, None
        except BaseException as error:  # a SystemExit would end the loop
            return None, _too_slow(seconds) if limit.expired() else error

    with _ONE_LOOP:
        loop = _event_loop()
    value, error = asyncio.run_coroutine_threadsafe(finish(result), loop).result()
    if error:
        raise error
    return value
