"""A calculator in GSM8K's notation: the model writes <<12*4= and gets 48>>. It parses, and never evaluates code."""

import re
from decimal import Decimal, localcontext
from fractions import Fraction

from plain_grpo.text.arithmetic_steps import evaluate

OPEN_SUM = re.compile(r"<<([^<>=\n]{1,100})=")
WHOLE_SUM = re.compile(rf"{OPEN_SUM.pattern}([^<>\n]*>>)")  # the second group is what the calculator wrote
_DIGITS = 6  # of a result that is not whole: decimals, or for a small one significant digits


def calculate(expression: str) -> str | None:
    """None for anything but numbers with + - * / % and parentheses, and for a division by 0."""
    plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|\$", "", expression).replace("x", "*").replace("×", "*")
    try:
        value = evaluate(plain.strip().removeprefix("+"))
    except (ValueError, ZeroDivisionError):
        return None
    return str(value) if value.denominator == 1 else _as_decimal(value)


def _as_decimal(value: Fraction) -> str:
    whole_digits = len(str(abs(int(value)))) if abs(value) >= 1 else 0
    with localcontext(prec=whole_digits + _DIGITS):
        return f"{(Decimal(value.numerator) / value.denominator).normalize():f}"
