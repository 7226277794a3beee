"""Showing text that a model, a tool or a data file wrote."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


def printable(text: str) -> str:
    """With its control characters spelled out, since a terminal would obey them."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
