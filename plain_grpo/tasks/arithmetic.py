"""Arithmetic as GSM8K writes it: a process reward that checks each line of a solution, and a calculator for episodes.

It knows numbers, percentages, + - * / and parentheses, in exact fractions. What it cannot read in full (algebra,
powers, a sum with words inside it) it leaves unscored, because a guess would punish correct steps.
"""

import re
from collections.abc import Iterator
from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import pairwise

from rewards import Text, text_of

MAX_SIDE_LENGTH = 150  # bounds the size of the integers and the depth of the recursion
CALCULATOR_NOTE = re.compile(r"<<([^<>]*)>>")  # GSM8K's <<5*3=15>>
SPELLINGS = [
    (r"^\s*[-*+] ", ""),  # a bullet
    (r"(?<![\w*)])\*\*([^*]+)\*\*", r"\1"),  # bold, but not the stars of 2**3**4
    (r"\\?[$€£¥₹]|\\[][()!,; ]|\\left|\\right|\\(?=%)|&", ""),  # currency and LaTeX's layout
    (r"(?<=\d)(?:,|\{,\})(?=\d{3}(?!\d))", ""),  # thousands separators
    (r"\\(?:boxed|text|textbf|mathbf)\{([^{}]*)\}", r" \1"),
    (r"(?<![\d./])(\d+)(?: (?:and )?(\d+)/(\d+)| ?\\[dt]?frac\{(\d+)\}\{(\d+)\})", r"(\1+\2\4/\3\5)"),  # 1 1/2
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))"),
    (r"\\times|\\cdot(?!s)|[×·]|(?<=[\d)%]) ?[xX] ?(?=[\d(]|\.\d)", "*"),
    (r"\\div|÷", " / "),
    (r"/ +(\d+/\d+)", r"/(\1)"),  # 6 / 1/2 divides by a half
    (r"[−–]", "-"),
    (r"\\approx|≈", "="),
    (r"(?<=\d)/(?=[a-z]{2})", " per "),  # $7/hour
]
NUMBER = r"\d+(?:\.\d+)?|\.\d+"
ARITHMETIC = re.compile(rf"(?:{NUMBER}|[-+*/()=% \t])+")
# Signs that the expression began before the stretch of arithmetic, or goes on after it.
BEGAN_EARLIER = re.compile(
    r"""(?: [a-zA-Z^_√π}] | [{^_] | \d[:,] | \\[a-z]+\s+        # x2, 2^3, 3:30, \sqrt 4
        | [-+*/]\ [A-Za-z]+\s+                                  # week 1 + week 2
        | (?:\b(?:[b-zX]|times|plus|minus|twice|by|mod) | (?:[%)]|/\d+|half|third|quarter)\ of | \.\.\.)\s+ )\Z""",
    re.VERBOSE,
)
GOES_ON = re.compile(
    r"""[a-zA-Z^!√π²³\\] | [:,]\d                               # 7x, 2^3, 4:30
    | \s+(?:\^|\\(?:pi|sqrt)|(?:[b-z]|R\d*|remainder|with\ a\ remainder|thousand|[mb]illion|cents)\b)
    | (?:\ +[a-z]+){1,3}\ *(?:[-+*/]|x\ )\ *[\d(]               # 2 apples + 4 pears""",
    re.VERBOSE,
)


def evaluate(side: str) -> Fraction:
    """The value of an expression, by recursive descent. Raises ValueError for anything else."""
    tokens = ["end", *reversed(re.findall(rf"{NUMBER}|\S", side))]

    def factor() -> Fraction:
        token = tokens.pop()
        if token == "-":
            return -factor()
        value = total(until=")") if token == "(" else Fraction(token)
        if tokens[-1] == "%":
            tokens.pop()
            value /= 100
        return value

    def product() -> Fraction:
        value = factor()
        while tokens[-1] in ("*", "/", "("):
            operator = "*" if tokens[-1] == "(" else tokens.pop()
            value = value * factor() if operator == "*" else value / factor()
        return value

    def total(until: str) -> Fraction:
        value = product()
        while tokens[-1] in ("+", "-"):
            value += product() if tokens.pop() == "+" else -product()
        if tokens.pop() != until:
            raise ValueError(f"not an expression: {side}")
        return value

    return total(until="end")


def holds(left: str, right: str) -> bool | None:
    """Whether left = right, allowing for a result rounded to the digits shown. None if there is nothing to check."""
    shown_left, shown = (re.fullmatch(rf"-?({NUMBER}) ?(%?)", side) for side in (left, right))
    if (shown_left and shown) or max(len(left), len(right)) > MAX_SIDE_LENGTH:  # "1 = 60" converts units
        return None
    if shown_left:
        left, right, shown = right, left, shown_left
    try:
        value, result = evaluate(left), evaluate(right)
    except ValueError:
        return None
    except ZeroDivisionError:
        return False
    if not shown:
        return value == result
    slack = Fraction(1, 2 * 10 ** len(shown[1].partition(".")[2]))
    if shown[2]:  # both 1/4 = 25% and 1/4 * 100 = 25% are usual
        return min(abs(value - 100 * result), abs(100 * value - 100 * result)) <= slack
    return abs(value - result) <= slack


def verdicts(line: str) -> Iterator[bool | None]:
    """One verdict for each equals sign between two whole expressions."""
    for pattern, replacement in SPELLINGS:
        line = re.sub(pattern, replacement, line)
    for stretch in ARITHMETIC.finditer(line):
        if "=" not in stretch[0]:
            continue
        sides = [side.strip() for side in stretch[0].split("=")]
        start, end = stretch.end() - len(stretch[0].lstrip()), stretch.start() + len(stretch[0].rstrip())
        if BEGAN_EARLIER.search(line, max(0, start - 20), start) or sides[0].startswith("- "):
            sides[0] = ""
        elif sides[0].count("(") > sides[0].count(")"):  # the equation is an aside: "(3 + 4 = 7)"
            sides[0] = sides[0].removeprefix("(")
        if sides[-1].count("(") != sides[-1].count(")"):  # "7)", or "7 (3 of them red)"
            sides[-1] = sides[-1].removesuffix(")").partition(" (")[0].removesuffix("(").strip()
        elif GOES_ON.match(line, end):
            sides[-1] = ""
        yield from (holds(left, right) for left, right in pairwise(sides) if left and right)


def score_steps(text: str) -> list[tuple[int, float]]:
    """(offset just past the line, 1.0 if all its equations hold, else 0.0) for each line that has one to check."""
    steps = []
    for line in re.finditer(r"[^\r\n]+", text):
        if re.search(r"=|≈|\\approx", line[0]):
            parts = [CALCULATOR_NOTE.sub("", line[0]), *CALCULATOR_NOTE.findall(line[0])]
            if checked := [verdict for part in parts for verdict in verdicts(part) if verdict is not None]:
                steps.append((line.end(), float(all(checked))))
    return steps


def arithmetic_steps(completions: list[Text]) -> list[list[tuple[int, float]]]:
    """Process supervision: a reward for each reasoning step, in place of one number for the whole completion.

    A step is a line with a sum that can be checked. It comes as (the character at which the line ends, 1 or 0).
    """
    return [score_steps(text_of(c)) for c in completions]


# ---------------------------------------------------------------------------------------------------------------------
# A calculator in GSM8K's notation: the model writes <<12*4= and gets 48>>. It parses, and never evaluates code.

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
