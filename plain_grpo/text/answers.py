"""Finding the answer in a completion, and comparing it with the right one.

The policy writes the text and is trained on any mistake made here, so nothing is evaluated as code or as algebra, and
every pattern takes time linear in the text.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

# ---- One spelling for each answer ----

MAX_NUMBER_LENGTH = 100  # longer answers compare as text, because arithmetic on huge integers is not linear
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
    (?:\ ?%|\ ?°[CF]?|[ck]m|mm|[km]g|ml|lbs?|oz|ft|mph)?        # units that may touch the number
    (?:[ /] (?!{SCALE}|(?:or|and|plus|minus)\b)                 # other units, but no word that changes the value
       (?:[^\W\d_]{{2,}}|[aghlms]) (?:\ ?\^\{{?[23]\}}?)?)*     # most single letters are variables""",
    re.VERBOSE | re.IGNORECASE,
)
LEAD_IN = re.compile(r"^(?:the )?(?:final )?answer(?: is\b:?|:)", re.IGNORECASE)
PLACEHOLDER = re.compile(r"[\W_]*(?:nan|inf|(?:your )?(?:final )?answer(?: here)?)?", re.IGNORECASE)


def strip_markup(text: str) -> str:
    text = re.sub(r"(?<=\d)(?:\{,\}|\\,(?=\d{3}))", ",", text.replace("\\!", ""))  # LaTeX's thousands separators
    text = re.sub("[−–]", "-", text)
    for pattern, replacement in MARKUP:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split())


def plain_number(value: Fraction) -> str:
    """The shortest exact decimal, or a fraction in lowest terms where there is none."""
    places = value.denominator.bit_length()  # enough to cancel every factor 2 and 5
    scaled = value * 10**places
    if scaled.denominator != 1:
        return str(value)
    return f"{Decimal(f'{scaled}e-{places}'):f}".rstrip("0").rstrip(".")


def normalize(answer: str) -> str | None:
    """A number in its plain form, other text without its markup, or None for what holds no answer."""
    answer = LEAD_IN.sub("", strip_markup(answer)).rstrip(" .,").strip()
    if PLACEHOLDER.fullmatch(answer.rstrip(">]")):
        return None
    number = NUMBER.fullmatch(answer) if len(answer) <= MAX_NUMBER_LENGTH else None
    if not number:
        return answer
    top, bottom = (Fraction((number[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if bottom == 0:
        return answer
    value = int(number["whole"] or 0) + top / bottom
    return plain_number(-value if number["sign"] == "-" else value)


# ---- Finding the answer ----

MARKER = re.compile(r"\\boxed\s*\{|<answer>|(?<!#)####(?!#)")
QUESTION = r"[ \t#*]*(?:Question|Problem|Q)(?: ?\d+)?\**:"
NEW_QUESTION = re.compile(f"^{QUESTION}", re.MULTILINE)
NOTHING_MORE = re.compile(rf"\s*\Z|\r?\n\r?\n{QUESTION}")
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
    """(offset, answer) for each marker that holds one.

    A marker is read only as far as the next, so the innermost of nested markers counts and no text is read twice.
    """
    for marker, following in pairwise([*MARKER.finditer(text), None]):
        assert marker
        start, end = marker.end(), following.start() if following else len(text)
        if marker[0] == "####":
            inside = after_hashes(text, start, end)
        elif marker[0] == "<answer>":
            inside = text[start : max(start, text.find("</answer>", start, end))]
        else:
            inside = inside_box(text[start:end])
        if inside and (answer := normalize(inside)):
            yield start, answer


def next_question(text: str, start: int) -> int:
    question = NEW_QUESTION.search(text, start)
    return question.start() if question else len(text)


def extract_answer(text: str, strict: bool = True) -> str | None:
    r"""The last answer marked by \boxed{}, <answer> or ####. With strict=False, the last number if nothing is marked.

    Equal numbers give equal strings. A question that the model asks itself after answering ends the text.
    """
    if stated := STATED_ANSWER.search(text):
        text = text[: next_question(text, stated.end())]
    if answers := list(marked_answers(text)):
        end = next_question(text, answers[0][0])
        return [answer for start, answer in answers if start <= end][-1]
    if strict:
        return None
    if not stated and (quantity := FIRST_QUANTITY.search(text)):
        text = text[: next_question(text, quantity.end())]
    numbers = NUMBER_IN_PROSE.findall(strip_markup(re.sub(r"(?<=[-−–])\\?[$€£¥₹]", "", text)))  # -$7 keeps its sign
    return normalize(numbers[-1]) if numbers else None


def is_correct(text: str, answer: str | float, strict: bool = True) -> bool:
    """Whether text gives answer, a bare value or a whole GSM8K solution. Letter case does not matter."""
    given = extract_answer(text, strict)
    expected = extract_answer(str(answer)) or normalize(str(answer))
    return given is not None and expected is not None and given.casefold() == expected.casefold()
