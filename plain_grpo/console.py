"""All that a command prints: its lines, its warnings, and how far long work has come. One rank speaks for the job."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

PAUSE = {"terminal": 0.5, "log": 60.0}  # seconds between two showings of a bar, and before the first
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline

speaker = 0  # the rank that prints
reader_left = False  # as after `| head`. interrupt.py takes that as a signal to stop
warnings: list[str] = []  # those that no run has written to its folder yet
_headings: list[str] = []


def printable(text: str) -> str:
    """With its control characters spelled out, since a terminal would obey them."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(text: str, escaped: bool = True) -> None:
    """A name or a text in it may come from anywhere, so it is made printable."""
    _print(printable(text) if escaped else text, sys.stdout)


def warn(text: str) -> None:
    warnings.append(text)
    _print(f"warning: {printable(text)}", sys.stderr)


def warn_on_this_rank(text: str) -> None:
    """Of what only this rank knows. It goes past sys.stderr, which a user's code may have replaced."""
    with suppress(OSError):
        os.write(2, f"warning: {printable(text)}\n".encode(errors="backslashreplace"))


def speaks() -> bool:
    return int(os.environ.get("RANK", 0)) == speaker


def _print(text: str, stream: Any) -> None:
    """It never raises, whatever the locale, and wherever the reader has gone."""
    global reader_left
    if not speaks():
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream, nolock=True)
        stream.flush()
    except OSError as error:
        reader_left = reader_left or isinstance(error, BrokenPipeError)
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class _Bar(tqdm):
    """On a terminal it is written over. In a log, each showing is a line."""

    monitor_interval = 0  # no thread of its own

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        with suppress(OSError):
            if os.isatty(2):
                return super().display(msg, pos)
            if msg is None:
                print(self, file=self.fp, flush=True)
        return False


def bar(what: str, items: Iterable | None = None, total: int | None = None) -> tqdm:
    live = os.isatty(2)
    pause = PAUSE["terminal" if live else "log"]
    return _Bar(
        items, printable(", ".join([*_headings, what])), total, leave=False, disable=not speaks(), delay=pause,
        mininterval=pause, miniters=0, smoothing=0, ascii=" #",
        bar_format="{desc}: {percentage:3.0f}% " + "{bar} " * live + "{elapsed} so far, {remaining} left",
    )  # fmt: skip


@contextmanager
def heading(text: str) -> Iterator[None]:
    """It stands before the name of each bar inside."""
    _headings.append(text)
    try:
        yield
    finally:
        _headings.pop()
