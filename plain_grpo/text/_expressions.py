"""One form for all spellings of a formula: `5*sqrt(7)`, `5 \\sqrt7` and `5\\sqrt{7}` give the same nested tuple.

It does no algebra, so x + 1 is not 1 + x. The caller bounds the length of the text, and with it the time and the depth.
"""

import re
from collections import deque
from fractions import Fraction
from string import ascii_lowercase
from typing import Any

NAMES = "sqrt pi sin cos tan cot sec csc log ln exp".split()  # noqa: SIM905  # these may come without their backslash
SAME = {
    "π": r"\pi", "√": r"\sqrt", "∞": r"\infty", "±": r"\pm", "∪": r"\cup", "∩": r"\cap", "∈": r"\in", "θ": r"\theta",
    "**": "^", r"\cdot": "*", r"\times": "*", "·": "*", "×": "*", r"\div": "/", "÷": "/",
    "<=": r"\le", "≤": r"\le", r"\leq": r"\le", r"\leqslant": r"\le", r"\lt": "<", r"\gt": ">",
    ">=": r"\ge", "≥": r"\ge", r"\geq": r"\ge", r"\geqslant": r"\ge", "≠": r"\ne", r"\neq": r"\ne",
    r"\dfrac": r"\frac", r"\tfrac": r"\frac", r"\cfrac": r"\frac", r"\dbinom": r"\binom", r"\tbinom": r"\binom",
    r"\lvert": "|", r"\rvert": "|", r"\vert": "|", r"\varnothing": r"\emptyset", "∅": r"\emptyset",
} | {name: f"\\{name}" for name in NAMES}  # fmt: skip
# A date such as 1/2/2020 and a version such as 1.2.10 are one token each, and are not read as numbers.
TOKEN = re.compile(r"\\[a-z]+|\\.|\d+/\d+/\d+|\d+(?:\.\d+)*|\.\d+|[a-z]+|[<>]=|\*\*|\S")
DECIMAL = re.compile(r"(?:0|[1-9][0-9]*)(?:\.[0-9]+)?|\.[0-9]+")  # 007 stays text
OPENING, CLOSING = ("(", "[", "{", r"\{"), (")", "]", "}", r"\}")
BETWEEN_TERMS = {*"+-=<>,;&:|", *r"\pm \mp \le \ge \ne \cup \cap \in or and".split()}  # noqa: SIM905


def is_word(letters: str) -> bool:
    """ "apples" is a word. "xy", "abc" and "mgh" are products of variables."""
    if not letters.isascii():
        return len(letters) > 1 and "π" not in letters
    return len(letters) > 2 and letters not in ascii_lowercase and re.search("[aeiou]|[^xz]y", letters) is not None


def parse(text: str) -> Any:
    """`text` is in lower case."""
    text = text.replace("²", "^2").replace("³", "^3")
    text = re.sub(r"frac\s*(\d)", r"frac{\1}", text)  # LaTeX reads \frac12 as \frac{1}{2}
    tokens: deque[str] = deque()
    for token in TOKEN.findall(text):
        token = SAME.get(token, token)
        variables = token.isalpha() and not is_word(token) and token not in BETWEEN_TERMS
        tokens.extend(token if variables else [token])
    items = _sequence(tokens)
    while tokens:  # a bracket that was never opened, as in ]0, 1[
        items += [tokens.popleft(), *_sequence(tokens)]
    return _grouped(items)


def _sequence(tokens: deque[str]) -> list:
    """The factors and the signs between them, up to a closing bracket."""
    items: list = []
    term: list = []  # the factors since the last sign
    while tokens and tokens[0] not in CLOSING:
        if tokens[0] in BETWEEN_TERMS:
            items += [*term, tokens.popleft()]
            term = []
        elif tokens[0] == "*" and term and len(tokens) > 1:  # 2*x is 2x
            tokens.popleft()
            term.append(_factor(tokens))
        elif tokens[0] == "/" and term:
            tokens.popleft()
            term = [_quotient(_grouped(term), _factor(tokens))]
        elif tokens[0] == r"\frac" and term and isinstance(term[-1], Fraction):
            fraction = _factor(tokens)
            if isinstance(fraction, Fraction):  # a mixed number
                term[-1] += fraction
            else:
                term.append(fraction)
        else:
            term.append(_factor(tokens))
        first_term = not items or items[-1] in (",", "=", ";", "&")
        if first_term and len(term) == 1 and isinstance(term[0], tuple) and term[0][0] == "minus":
            items, term = [*items, "-"], [term[0][1]]
    items += term
    return items[1:] if items[:1] == ["+"] else items


def _factor(tokens: deque[str]) -> Any:
    factor = _atom(tokens)
    while tokens and tokens[0] in ("^", "_", "!"):
        sign = tokens.popleft()
        factor = (sign, factor) if sign == "!" else (sign, factor, _atom(tokens))
    return factor


def _atom(tokens: deque[str]) -> Any:
    if not tokens or tokens[0] in CLOSING:
        return ""
    token = tokens.popleft()
    if token in OPENING:
        inside = _sequence(tokens)
        closing = tokens.popleft() if tokens else ""
        if token + closing == r"\{\}" or (token + closing == "{}" and "," in inside):
            return _set(inside)
        if token + closing in ("{}", "()") and "," not in inside:
            return _grouped(inside)
        return (token + closing, *inside)  # a point or an interval
    if token == r"\frac":
        return _quotient(_atom(tokens), _atom(tokens))
    if token == r"\sqrt":
        degree = _atom(tokens) if tokens and tokens[0] == "[" else 2
        return (token, degree, _atom(tokens))
    if token == "-":  # as in x^-1
        return _grouped(["-", _atom(tokens)])
    return Fraction(token) if DECIMAL.fullmatch(token) else token


def _grouped(items: list) -> Any:
    return items[0] if len(items) == 1 else ("group", *items)


def _quotient(top: Any, bottom: Any) -> Any:
    negative = isinstance(top, tuple) and top[:2] == ("group", "-") and not BETWEEN_TERMS.intersection(top[2:])
    if negative:  # so that \frac{-a}{b} is -\frac{a}{b}
        return ("minus", _quotient(_grouped(list(top[2:])), bottom))
    if isinstance(top, Fraction) and isinstance(bottom, Fraction) and bottom != 0:
        return top / bottom
    return ("/", top, bottom)


def _set(items: list) -> tuple:
    members: list[list] = [[]]
    for item in items:
        if item == ",":
            members.append([])
        else:
            members[-1].append(item)
    return ("set", *sorted(map(tuple, members), key=repr))
