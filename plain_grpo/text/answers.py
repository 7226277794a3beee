"""Finding the answer in a completion, and comparing it with the right one.

The policy writes the text and is trained on any mistake made here, so nothing is evaluated as code or as algebra, and
every pattern takes time linear in the text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Any

from plain_grpo.text import _expressions, _units

# ---- One spelling for each answer ----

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
PLACEHOLDER = re.compile(r"[\W_]*(?:nan|inf|(?:your )?(?:final )?answer(?: here)?)?", re.IGNORECASE)


def strip_markup(text: str) -> str:
    return _strip(text, MARKUP)


def _strip(text: str, markup: list[tuple[str, str]]) -> str:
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
    if not number or _units.read(number["unit"].casefold(), written_as_text) is None:
        return None
    top, bottom = (Fraction((number[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0:
        return None
    value = int(number["whole"] or 0) + top / bottom
    return -value if number["sign"] == "-" else value, number["unit"].casefold()


def normalize(answer: str) -> str | None:
    """A number in its plain form, other text without its markup, or None for what holds no answer."""
    text = _tidy(strip_markup(answer))
    if PLACEHOLDER.fullmatch(text.rstrip(">]")) and text != "∞":
        return None
    number = _number(text, _written_as_text(answer))
    return plain_number(number[0]) if number else text


# ---- Whether two answers are the same ----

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
    unit = _units.read(unit_text, as_text) or ()
    needs_unit = not _units.can_be_left_out(unit, unit_text, as_text)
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
        if NUMBER.fullmatch(f"1 {words.strip()}") and _units.read(words, as_text):
            answer, unit = answer[: found.start()], words
    text = _tidy(_strip(answer.replace("\\\\", ";"), _FORMULA_MARKUP)).casefold()  # two backslashes end a matrix's row
    named = _NAMED.fullmatch(text)
    name, text = (named[1], named[2]) if named else ("", text)
    value = _expressions.parse(text.strip("* "))
    if isinstance(value, tuple) and value[:2] == ("group", "-") and len(value) == 3 and isinstance(value[2], Fraction):
        value = -value[2]
    return name, value, unit


def _same(given: _Reading, expected: _Reading) -> bool:
    """A name or a unit that only one side has is dropped. Those that both have must agree."""
    if given.value != expected.value or (given.name and expected.name and given.name != expected.name):
        return False
    if given.unit and expected.unit:
        return _units.agree(given.unit, expected.unit)
    return not expected.needs_unit


# ---- Finding the answer ----

MARKER = re.compile(r"\\boxed\s*\{|<answer>|(?<!#)####(?!#)")
QUESTION = r"[ \t#*]*(?:Question|Problem|Q|Instruction|(?i:user|human))(?: ?\d+)?\**:"
_NEW_TURN = r"\b(?:User|Human|USER|HUMAN):|<\|(?:im_start\|>|start_header_id\|>)?user|\[INST\]"  # anywhere in a line
NEW_QUESTION = re.compile(f"^{QUESTION}|{_NEW_TURN}", re.MULTILINE)
NOTHING_MORE = re.compile(rf"\s*\Z|\r?\n\r?\n{QUESTION}|\r?\n(?:{_NEW_TURN})")
HEADING = re.compile(  # a title, wherever it stands
    r"(?:step|part|solution|explanation|conclusion|summary|problem|question|given)\b|\d+[.):] [^\W\d]|.*:$",
    re.IGNORECASE,
)
STATED_ANSWER = re.compile(r"(?:\b[Aa]nswer is:?|\bAnswer:|^A:)[ *$\\(-]*\d", re.MULTILINE)
FIRST_QUANTITY = re.compile(rf"^(?!{QUESTION}|\W{{0,9}}(?:Step )?\d+[.):]\D).*?\d", re.MULTILINE)  # not a step's label
NUMBER_IN_PROSE = re.compile(
    rf"""(?:(?<![0-9a-z)%-])(?<![\d)]\ )-(?:\ (?=\d+/))?)?      # a sign, unless it subtracts or hyphenates
    (?:\\sqrt\{{|√)? (?<![a-z]\^)(?<![a-z]\^\{{)                # the 2 of cm^2 is part of the unit
    (?:\d+\ (?=\d+/\d))? (?!(?<=[a-z.])\.)(?:{DIGITS}) (?:e[-+]?\d+)? (?:/(?:{DIGITS}))?
    (?:\ ?(?:\\?{SCALE}|π)|(?:\^\{{?-?\d+\}}?)+)?               # kept, so that "18 thousand" is not read as 18""",
    re.VERBOSE | re.IGNORECASE,
)


def inside_box(rest: str) -> str:
    depth = 1
    for brace in re.finditer(r"[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()]
    return ""


def after_hashes(text: str, start: int, end: int) -> str:
    """The line after ####, unless it is a markdown heading. Words are an answer only when nothing follows them."""
    rest = text[start:end].lstrip()
    line = re.split(r"\r?\n|</", rest, maxsplit=1)[0]
    tidy = LEAD_IN.sub("", strip_markup(line)).strip()
    numeric = re.match(r"(?:\w ?= ?)?[-+. ]*\d", tidy) and not re.match(r"[\d.]+ [A-Z][a-z]", tidy)  # "1.2 Costs"
    last = NOTHING_MORE.match(text, end - len(rest) + len(line)) or rest.startswith("</", len(line))
    return line if (numeric or last) and not HEADING.match(tidy) else ""


def marked_answers(text: str) -> Iterator[tuple[int, str]]:
    """(offset, answer) for each marker that holds one. Only for programs that import it."""
    for start, inside in _marked(text):
        yield start, normalize(inside) or ""


def _marked(text: str) -> Iterator[tuple[int, str]]:
    """A marker is read only as far as the next, so the innermost of nested markers counts and no text is read twice."""
    for marker, following in pairwise([*MARKER.finditer(text), None]):
        assert marker
        start, end = marker.end(), following.start() if following else len(text)
        if marker[0] == "####":
            inside = after_hashes(text, start, end)
        elif marker[0] == "<answer>":
            inside = text[start : max(start, text.find("</answer>", start, end))]
        else:
            inside = inside_box(text[start:end])
        if inside and normalize(inside):
            yield start, inside


def next_question(text: str, start: int) -> int:
    question = NEW_QUESTION.search(text, start)
    return question.start() if question else len(text)


def extract_answer(text: str, strict: bool = True) -> str | None:
    r"""The last answer marked by \boxed{}, <answer> or ####. With strict=False, the last number if nothing is marked.

    Equal numbers give equal strings. A question or a user's turn that the model invents after answering ends the text.
    """
    return normalize(_as_written(text, strict))


def _as_written(text: str, strict: bool = True) -> str:
    if stated := STATED_ANSWER.search(text):
        text = text[: next_question(text, stated.end())]
    if answers := list(_marked(text)):
        end = next_question(text, answers[0][0])
        return [answer for start, answer in answers if start <= end][-1]
    if strict:
        return ""
    if not stated and (quantity := FIRST_QUANTITY.search(text)):
        text = text[: next_question(text, quantity.end())]
    numbers = NUMBER_IN_PROSE.findall(strip_markup(re.sub(r"(?<=[-−–])\\?[$€£¥₹]", "", text)))  # -$7 keeps its sign
    return numbers[-1] if numbers else ""


def single(answer: Any) -> Any:
    """A list of one answer counts as that answer."""
    return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer


def gold_answer(answer: Any) -> str:
    """The right answer as it is written, from a bare value, a whole solution, or a list that holds one of these."""
    text = str(single(answer))
    return _as_written(text) or text


def is_correct(text: str, answer: str | float, strict: bool = True) -> bool:
    """Whether text gives answer, a bare value or a whole GSM8K solution. Letter case does not matter."""
    given, expected = _as_written(text, strict), gold_answer(answer)
    if not (normalize(given) and normalize(expected)):
        return False
    a, b = _read(given), _read(expected)
    if isinstance(a.value, Fraction) != isinstance(b.value, Fraction) and (a.needs_unit or b.needs_unit):
        a, b = _read(given, as_formula=True), _read(expected, as_formula=True)  # `2 m` beside `2m`
    return _same(a, b)


def vote_key(text: str, strict: bool = True) -> str | None:
    """The same string for all spellings of the answer in `text`, for counting votes."""
    given = _as_written(text, strict)
    return repr(_read(given).value) if normalize(given) else None
