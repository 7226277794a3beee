"""The failures that a command reports as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the flags, the data, the model or the machine. The message names the cause and the fix."""


@contextmanager
def out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    """Name the flag to lower. Each of torch's allocators has its own words for running out."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(w in str(error) for w in words):
            raise UserError(f"out of memory while {doing}. {remedy}\n({str(error)[:300]})") from error
        raise
