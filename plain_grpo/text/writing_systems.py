"""Counting a text's words by their script (Latin, Cyrillic, CJK and so on), for the `language` reward."""

import re
import unicodedata
from collections import Counter
from itertools import groupby

NOT_PROSE = re.compile(
    r"""\$\$[^$]*\$\$ | \$(?=\S)[^$\n]*(?<=\S)\$(?!\d)          # maths, but not the words between two prices
    | \\[(\[] (?:(?!\\[][()]).)* \\[)\]]
    | \\(?:begin|end)\{\w+\*?\} | \\[a-zA-Z]+ | </?\w+>         # commands and tags
    | (?<![a-zA-Z])[a-zA-Z](?=\ ?[=+*/^]|\d|\ -)               # a variable before an operator
    | (?:(?<=[\d=+*/^])|(?<=[-\d=+*/]\ ))[a-zA-Z](?![a-zA-Z])   # or after one""",
    re.VERBOSE | re.DOTALL,
)
UNSPACED_SCRIPTS = {"CJK", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"}


def script_of(character: str) -> str:
    name = unicodedata.name(character, "") if unicodedata.category(character)[0] in "LM" else ""
    # Japanese mixes kana with Chinese characters.
    return "CJK" if name.startswith(("HIRAGANA", "KATAKANA", "IDEOGRAPHIC")) else name.partition(" ")[0]


def words_by_script(text: str) -> Counter[str]:
    scripts = map(script_of, unicodedata.normalize("NFKC", NOT_PROSE.sub(" ", text)))
    counts: Counter[str] = Counter()
    for script, run in groupby(script for script in scripts if script not in ("COMBINING", "VARIATION")):
        if script:
            counts[script] += len(list(run)) if script in UNSPACED_SCRIPTS else 1
    return counts
