"""The terminal: text that a model, a tool or a data file wrote, and one status line that is written over."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tqdm import tqdm

from plain_grpo.parallel import (
    T,
)

reader_left = False  # as after `| head`. interrupt.py takes that as a signal to stop
_speaker = 0  # the rank that prints
warnings: list[str] = []  # those that no run has written to its folder yet
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline
_ERASE_LINE = "\r\x1b[K"
_has_status = False


def printable(text: str) -> str:
    """With its control characters spelled out, since a terminal would obey them."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def write(text: str) -> None:
    """To standard error, on any rank, and past sys.stderr, which a user's code may have replaced."""
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def width() -> int:
    return min(os.get_terminal_size(2).columns or 80, 120) - 1


def show_status(line: str) -> None:
    global _has_status
    _has_status = True
    write(_ERASE_LINE + line)


def clear_status() -> None:
    global _has_status
    if _has_status:
        _has_status = False
        write(_ERASE_LINE)


def say(text: str, escaped: bool = True) -> None:
    """Print once for the whole job. A name or a text in it may come from anywhere, so it is made printable."""
    _print(printable(text) if escaped else text, sys.stdout)


def warn(text: str) -> None:
    warnings.append(text)
    _print(f"warning: {printable(text)}", sys.stderr)


def speaks() -> bool:
    return int(os.environ.get("RANK", 0)) == _speaker


def _print(text: str, stream: Any) -> None:
    """It never raises, whatever the locale, and wherever the reader has gone."""
    global reader_left
    if not speaks():
        return
    clear_status()
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        reader_left = reader_left or isinstance(error, BrokenPipeError)
        with suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


# ---------------------------------------------------------------------------------------------------------------------
# How far long work has come: a bar on a terminal, and a plain line now and then in a log. Only one rank shows it.

T = TypeVar("T")
PAUSE = {"terminal": 0.5, "log": 60.0}  # seconds between two showings, and before the first

_open: list["Bar"] = []  # only the innermost shows
_headings: list[str] = []
_seconds_each: dict[str, float] = {}  # what `estimated` work took for an item, the last time


@dataclass(eq=False)
class Bar:
    what: str
    place: str  # terminal or log
    started: float = field(default_factory=time.monotonic)
    shown: float = 0.0  # when it last was

    def is_due(self) -> bool:
        return time.monotonic() >= (self.shown or self.started) + PAUSE[self.place] and self._has_the_floor()

    def _has_the_floor(self) -> bool:
        return _open[-1:] == [self] and speaks()

    def show(self, share: float) -> None:
        """`share` of the work is done. Below 2%, that says too little about the time left."""
        self.shown, live = time.monotonic(), self.place == "terminal"
        layout = "{desc}: {percentage:3.0f}% " + ("{bar} " if live else "") + "{elapsed} so far, {remaining} left"
        line = tqdm.format_meter(
            share, 1, self.shown - self.started, ncols=width() if live else None, ascii=" #",
            prefix=printable(self.what), bar_format=layout if share >= 0.02 else "{desc}: {elapsed} so far",
        )  # fmt: skip
        if live:
            show_status(line)
        else:
            write(line + "\n")


@contextmanager
def bar(what: str) -> Iterator[Bar]:
    _open.append(new := Bar(", ".join([*_headings, what]), "terminal" if os.isatty(2) else "log"))
    try:
        yield new
    finally:
        _open.remove(new)
        if new.shown:
            clear_status()


@contextmanager
def heading(text: str) -> Iterator[None]:
    """It stands before the name of each bar inside."""
    _headings.append(text)
    try:
        yield
    finally:
        _headings.pop()


def over(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    with bar(what) as progress:
        for done, item in enumerate(items):
            if progress.is_due():
                progress.show(done / total)
            yield item


@contextmanager
def estimated(what: str, items: int) -> Iterator[None]:
    """Around one call that tells nothing until it returns, such as a user's reward. It goes by the last such call."""
    returned, expected = threading.Event(), _seconds_each.get(what, 0) * items

    def tick() -> None:
        while not returned.wait(PAUSE["terminal"]):
            elapsed = time.monotonic() - progress.started
            if progress.is_due():
                progress.show(elapsed / expected if elapsed < expected else 0)

    with bar(what) as progress:
        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            returned.set()
    _seconds_each[what] = (time.monotonic() - progress.started) / items
