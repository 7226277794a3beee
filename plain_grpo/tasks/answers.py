"""Whether two answers are the same: as numbers, with their units, or as formulas. rewards.py finds them in a text.

The policy writes the text and is trained on any mistake made here, so nothing is evaluated as code, and every pattern
takes time linear in the text. Only `same_by_algebra`, at the end, does any algebra.
"""

import re
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

# ---------------------------------------------------------------------------------------------------------------------
# One spelling for each answer.

MAX_NUMBER_LENGTH = 100  # longer answers compare as text, because arithmetic on huge integers is not linear
_MAX_FORMULA_LENGTH = 300  # and longer formulas, because their parser recurses
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"  # 1,250.5 or 1250.5 or .5
SCALE = r"(?:hundred|thousand|[mb]illion|trillion|dozen|half|halves|third|fourth|fifth|tenth|pi|squared|cubed)s?\b"
MARKUP = [
    (r"\\(?:text(?:bf|it|rm)?|math(?:bf|it|rm)|mbox)\s*\{([^{}]*)\}", r" \1 "),
    (r"(?<![\w*])(\*{1,3}|`)([^*`]+)\1", r"\2"),  # markdown emphasis, but not the stars of 2**3**4
    (r"\\[dt]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))", r" \1\2/\3\4"),
    (r"\\?[$€£¥₹]|\\[][(),;: ]|\\(?:left|right|quad|displaystyle)\b|~", " "),  # currency, delimiters, spacing
    (r"\^\{?\\circ\}?", "°"),
    (r"\\%", "%"),
]
NUMBER = re.compile(
    rf"""(?:[^\W\d][\w ]*=\ ?)?                                 # "x = "
    (?P<sign>[-+]?)\ *
    (?:(?P<whole>\d+)\ (?=\d+/\d))?                             # the 1 of "1 1/2"
    (?P<top>(?:{DIGITS})(?:e[-+]?\d\d?)?) (?:\ ?/\ ?(?P<bottom>{DIGITS}))?
    (?P<unit>
    (?:\ ?%|\ ?°[CF]?|[ck]m|mm|[km]g|ml|lbs?|oz|ft|mph|[ap]m)?  # units that may touch the number
    (?:[ /] (?!{SCALE}|(?:or|and|plus|minus)\b)                 # other units, but no word that changes the value
       (?:[^\W\d_]{{2,}}|[aghlms]) (?:\ ?\^\{{?[23]\}}?)?)*)    # most single letters are variables""",
    re.VERBOSE | re.IGNORECASE,
)
LEAD_IN = re.compile(r"^(?:the )?(?:final )?answer(?: is\b:?|:)", re.IGNORECASE)
PLACEHOLDER = re.compile(r"(?i)[ .,?_]*|[\W_]*(?:\.\.\.|…|nan|inf|(?:your )?(?:final )?answer(?: here)?)[>\]]*")
_WRAPPED = re.compile(r"\$([^$]+)\$|\\\((.+)\\\)|\\text\{(.+)\}")


def strip_markup(text: str, markup: list[tuple[str, str]] = MARKUP) -> str:
    text = re.sub(r"(?<=\d)(?:\{,\}|\\,(?=\d{3}))", ",", text.replace("\\!", ""))  # LaTeX's thousands separators
    text = re.sub("[−–]", "-", text)
    for pattern, replacement in markup:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split())


def plain_number(value: Fraction) -> str:
    """The shortest exact decimal, or a fraction in lowest terms where there is none."""
    places = value.denominator.bit_length()  # enough to cancel every factor 2 and 5
    scaled = value * 10**places
    if scaled.denominator != 1:
        return str(value)
    return f"{Decimal(f'{scaled}e-{places}'):f}".rstrip("0").rstrip(".")


def _tidy(text: str) -> str:
    return LEAD_IN.sub("", text).rstrip(" .,").strip()


def _written_as_text(answer: str) -> str:
    return " ".join(re.findall(MARKUP[0][0], answer)).casefold()


def _number(text: str, written_as_text: str) -> tuple[Fraction, str] | None:
    """The value and the unit, if `text` is a number."""
    number = NUMBER.fullmatch(text) if len(text) <= MAX_NUMBER_LENGTH else None
    if not number or _read_unit(number["unit"].casefold(), written_as_text) is None:
        return None
    top, bottom = (Fraction((number[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0:
        return None
    value = int(number["whole"] or 0) + top / bottom
    return -value if number["sign"] == "-" else value, number["unit"].casefold()


def normalize(answer: str) -> str | None:
    """A number in its plain form, other text without its markup, or None for what holds no answer."""
    text = _tidy(strip_markup(answer))
    if PLACEHOLDER.fullmatch(text):
        return None
    number = _number(text, _written_as_text(answer))
    return plain_number(number[0]) if number else text


def symbols(answer: str) -> str:
    """An answer that has no letter and no digit, such as <= or ?!, in one spelling. Any other gives an empty string."""
    text = " ".join(answer.split()).replace(", ", ",")
    if wrapped := _WRAPPED.fullmatch(text):
        text = "".join(wrapped.groups("")).strip()
    text = re.sub(r"\\(?=[{}%$&#_])", "", text.replace("−", "-"))
    if any(map(str.isalnum, text)):
        return ""
    return text if text == "**" else SAME.get(text, text)  # only between two operands is ** a ^


# ---------------------------------------------------------------------------------------------------------------------
# Whether two answers are the same.

_NAMED = re.compile(r"(\\?[^\W\d][\w {}]*?(?:\(\w\))?) ?(?:=|\\in\b|∈) ?([^=]+)")  # x = 5, f(x) = 2x, or x \in [0, 3]
_UNIT_AS_TEXT = re.compile(r"(?<=\S)\s*(?:\\[,;: ]|~)?\\(?:text|mbox)\s*\{([^{}]*)\}(\^\{?[23]\}?)?[\s$.]*$")
_FORMULA_MARKUP = [  # the parser reads fractions itself, and most stars in a formula multiply
    MARKUP[0],
    (r"(?<![\w*)\]}])(\*{1,3})([^\W\d]{2}[\w ]*|\d+)\1(?![\w(])", r"\2"),
    (r"`", ""),
    (r"\\begin\{[pb]matrix\}", "[;"),
    (r"\\end\{[pb]matrix\}", "]"),
    *MARKUP[3:],
]
_CURRENCY = re.compile(r"\\\$|[€£¥₹]|^[^$]*\$[^$]*$")  # two plain dollar signs enclose maths


@dataclass
class _Reading:
    name: str  # the x of x = 5
    value: Any  # a Fraction, a formula or text
    unit: tuple[str, ...] = ()
    needs_unit: bool = False  # as the right answer, it is not matched by its value alone


def _read(answer: str, as_formula: bool = False) -> _Reading:
    text = _tidy(strip_markup(answer))
    if len(answer) > _MAX_FORMULA_LENGTH and len(text) > MAX_NUMBER_LENGTH:
        return _Reading("", text.casefold())
    as_text = _written_as_text(answer)
    if not as_formula and (number := _number(text, as_text)):
        value, unit_text = number
        name = text.rpartition("=")[0]
    else:
        name, value, unit_text = _formula(answer if len(answer) <= _MAX_FORMULA_LENGTH else text, as_text)
    unit = _read_unit(unit_text, as_text) or ()
    needs_unit = not _can_be_left_out(unit, unit_text, as_text)
    if currency := _CURRENCY.search(answer):
        sign = "$" if "$" in currency[0] else currency[0]
        unit = unit if unit[:1] == (sign,) else (sign, *unit)
    return _Reading(re.sub(r"[ {}\\]", "", name.casefold()), value, unit, needs_unit)


def _formula(answer: str, as_text: str) -> tuple[str, Any, str]:
    """Its name, its value and its unit. After a formula, only words inside \\text{} can be a unit."""
    unit = ""
    found = _UNIT_AS_TEXT.search(answer)
    if found and re.search(r"\d|\\pi", answer[: found.start()]):
        words = (found[1] + (found[2] or "")).casefold()
        if NUMBER.fullmatch(f"1 {words.strip()}") and _read_unit(words, as_text):
            answer, unit = answer[: found.start()], words
    answer = answer.replace("\\\\", ";")  # two backslashes end a matrix's row
    text = _tidy(strip_markup(answer, _FORMULA_MARKUP)).casefold()
    named = _NAMED.fullmatch(text)
    name, text = (named[1], named[2]) if named else ("", text)
    value = _parse(text.strip("* "))
    if isinstance(value, tuple) and value[:2] == ("group", "-") and len(value) == 3 and isinstance(value[2], Fraction):
        value = -value[2]
    return name, value, unit


def _same(given: _Reading, expected: _Reading) -> bool:
    """A name or a unit that only one side has is dropped. Those that both have must agree."""
    if given.value != expected.value or (given.name and expected.name and given.name != expected.name):
        return False
    if given.unit and expected.unit:
        return _units_agree(given.unit, expected.unit)
    return not expected.needs_unit


def same_answer(given: str, expected: str) -> bool:
    """Each is an answer as it was written. Letter case does not matter."""
    if symbols(given) and symbols(expected):  # as formulas, () would be {}, and * would be **
        return symbols(given) == symbols(expected)
    if not (normalize(given) and normalize(expected)):
        return False
    a, b = _read(given), _read(expected)
    if isinstance(a.value, Fraction) != isinstance(b.value, Fraction) and (a.needs_unit or b.needs_unit):
        a, b = _read(given, as_formula=True), _read(expected, as_formula=True)  # `2 m` beside `2m`
    return _same(a, b)


def vote_key(given: str) -> str | None:
    """The same string for all spellings of an answer, for counting votes."""
    return repr(symbols(given) or _read(given).value) if normalize(given) else None


# ---------------------------------------------------------------------------------------------------------------------
# The words after a number: whether they are a unit, and which. A variable or a word such as "thousand" is not one.

NAMES = "sqrt pi sin cos tan cot sec csc log ln exp".split()  # noqa: SIM905  # these may come without their backslash
SPELLINGS = """
    % percent pct; ° degree deg; $ dollar usd; € euro eur; £ gbp; ¥ yen; ₹ rupee rs; am; pm; ad ce; bc bce;
    mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; dm; nm;
    in inch inche; ft foot feet; yd yard; mi mile; sq square; cu cubic; mg milligram; g gram; kg kilogram;
    oz ounce; lb pound; ml milliliter millilitre; l liter litre; cc; qt quart; pt pint; tsp teaspoon; tbsp tablespoon;
    ms; s sec second; min minute; h hr hour; wk week; mo month; yr year; pc piece; / per; mph; kph kmh; mpg; rpm;
    kb; mb; gb; tb; hz; kw; kwh; kj; pa; ev; bpm; psi; ppm; dvd; cd; tv
"""
KNOWN = {word: line.split()[0] for line in SPELLINGS.split(";") for word in line.split()}
JOINING = ("a", "an", "of", "on", "to", "at", "by")  # these can only lead to a unit, as in "$18 a day"
CHANGING = re.compile(  # words that change the value
    rf"(?:hundred|thousand|[mb]illion)ths?|(?:six|seven|eigh|nin)ths?|lakhs?|crores?|factorial|root|point|over|{'|'.join(NAMES)}"
)
NEVER_IMPLIED = ("am", "pm", "bc")
CURRENCIES = ("$", "€", "£", "¥", "₹")


def _read_unit(text: str, written_as_text: str) -> tuple[str, ...] | None:
    """The unit in one spelling, or None if `text` is no unit. `written_as_text` is what stood in \\text{}."""
    parts = re.findall(r"[^\W\d_]+|[%°/]|\d", text.replace("²", "2").replace("³", "3"))
    unit = []
    for i, part in enumerate(parts):
        singular = part.removesuffix("s")
        if known := KNOWN.get(part) or KNOWN.get(singular):
            unit.append(known)
        elif CHANGING.fullmatch(part):
            return None
        elif part in JOINING and i + 1 < len(parts) and parts[i + 1].isalpha():
            continue
        elif part.isdigit() or is_word(part) or unit == ["°"] or (len(part) > 1 and part in written_as_text.split()):
            unit.append(singular)
        else:
            return None
    if unit[:1] in (["sq"], ["cu"]):  # square feet are ft^2
        return (*unit[1:], "2" if unit[0] == "sq" else "3")
    return tuple(unit)


def _can_be_left_out(unit: tuple[str, ...], text: str, written_as_text: str) -> bool:
    """Whether a bare number matches a right answer that has this unit. In `2 m`, the m may be a variable."""
    letter = re.match(r" ?([a-z])\b(?! ?/)", text)
    return not (unit and unit[0] in NEVER_IMPLIED) and (not letter or letter[1] in written_as_text.split())


def _units_agree(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    """Two units that are both given. After a currency, words such as "per day" are taken as a remark."""
    return a == b or (a[0] == b[0] and a[0] in CURRENCIES and min(len(a), len(b)) == 1)


# ---------------------------------------------------------------------------------------------------------------------
# One form for all spellings of a formula: `5*sqrt(7)`, `5 \sqrt7` and `5\sqrt{7}` give the same nested tuple.
#
# It does no algebra, so x + 1 is not 1 + x. The caller bounds the text's length, and with it the time and the depth.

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


def _parse(text: str) -> Any:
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


# ---------------------------------------------------------------------------------------------------------------------
# For the reward `math`: the verdict of the math-verify library, which knows that x + 1 is 1 + x.

_SECONDS = 5  # for one parse or one comparison. The policy can write a formula that would take for ever


def same_by_algebra(given: str, expected: str) -> bool:
    if not given or symbols(expected):
        return same_answer(given, expected)
    return same_answer(given, expected) or _verify(expected, given)


@lru_cache(maxsize=4096)  # a group often repeats one answer
def _verify(expected: str, given: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    def read(answer: str) -> list:
        boxed = "\\boxed{" + answer.replace("\\$", "").replace("$", "").strip() + "}"
        return parse(boxed, [LatexExtractionConfig()], parsing_timeout=_SECONDS)

    first, second = _read(expected), _read(given)
    if first.value == second.value:  # then it is their names or their units that differ, which the library would drop
        return False
    return verify(read(expected), read(given), timeout_seconds=_SECONDS)
