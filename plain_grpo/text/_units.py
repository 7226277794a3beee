"""The words after a number: whether they are a unit, and which. A variable or a word such as "thousand" is not one."""

import re

from plain_grpo.text._expressions import NAMES, is_word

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


def read(text: str, written_as_text: str) -> tuple[str, ...] | None:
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


def can_be_left_out(unit: tuple[str, ...], text: str, written_as_text: str) -> bool:
    """Whether a bare number matches a right answer that has this unit. In `2 m`, the m may be a variable."""
    letter = re.match(r" ?([a-z])\b(?! ?/)", text)
    return not (unit and unit[0] in NEVER_IMPLIED) and (not letter or letter[1] in written_as_text.split())


def agree(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    """Two units that are both given. After a currency, words such as "per day" are taken as a remark."""
    return a == b or (a[0] == b[0] and a[0] in CURRENCIES and min(len(a), len(b)) == 1)
