"""The built-in reward functions, and how they find the answer in a completion.

--reward_funcs takes their names, as BUILT_IN lists them, or a function of your own.

A reward function returns a number for each completion, or None where it has no opinion. It asks for what it needs by
the names of its parameters, and each arrives as a list with one entry for each completion:

    completions        what the model wrote, without the stop token
    finished           False where it was cut off at the length limit
    prompts            what it was asked, and `rendered_prompts` the same inside the chat template
    random_seeds       an integer that is the same in every repeat of the run
    answer, ...        any column of the data

A completion's reward is the weighted sum of the functions that are chosen. One of them is also the verdict, which
decides what the log counts as right: the one that --accuracy_reward names, or else one that judges answers, such as
`correct`, or else your own, and last one that looks only at the form.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from random import Random
from typing import Any

# Whether two answers are the same, as 1/2 and 0.5 are, takes a parser of numbers, units and formulas.
from plain_grpo.tasks.answers import (
    DIGITS,
    LEAD_IN,
    SCALE,
    normalize,
    same_answer,
    same_by_algebra,
    strip_markup,
    symbols,
)

Text = str | list[dict[str, str]]  # plain text, or chat messages if the data's prompts are messages


def correct(completions: list[Text], answer: list[Any]) -> list[float | None]:
    r"""1 for the right answer inside a marker: \boxed{18}, <answer>18</answer> or #### 18."""
    return where_answered(answer, [is_correct(text_of(c), gold) for c, gold in zip(completions, answer)])


def last_number(completions: list[Text], answer: list[Any], finished: list[bool]) -> list[float | None]:
    """1 for the right answer, marked or not. A truncated completion gets 0, since its last number is an accident."""
    right = []
    for completion, gold, done in zip(completions, answer, finished):
        right.append(done and is_correct(text_of(completion), gold, strict=False))
    return where_answered(answer, right)


def correct_by_algebra(completions: list[Text], answer: list[Any]) -> list[float | None]:
    """`correct`, for answers that are formulas: (x + 1)^2 is x^2 + 2x + 1. It needs the math-verify library."""
    right = []
    for completion, gold in zip(completions, answer):
        expected = gold_answer(gold)
        right.append(same_by_algebra(as_written(text_of(completion), expected=expected), expected))
    return where_answered(answer, right)


def where_answered(answer: list[Any], right: list[bool]) -> list[float | None]:
    """A row that has no answer gets no opinion."""
    return [None if single(gold) is None else float(is_right) for gold, is_right in zip(answer, right)]


def marked_format(completions: list[Text], finished: list[bool], rendered_prompts: list[str]) -> list[float]:
    """1 for a finished completion whose answer, right or wrong, is in the marker that the prompt asks for."""
    rewards = []
    for completion, done, prompt in zip(completions, finished, rendered_prompts):
        text = text_of(completion)
        # Another marker may stand inside that one, as in <answer>\boxed{18}</answer>.
        as_asked = [
            extract_answer(inside) or normalize(inside) for _, inside in marked_answers(text, asked_for(prompt))
        ]
        answer = extract_answer(text)
        rewards.append(float(done and answer is not None and answer in as_asked))
    return rewards


_SOME_TEXT = r"(?!\s*</(?:think|answer)>)(?:(?!</?(?:think|answer)>).)*"  # not blank, and with none of the four tags
THINK_THEN_ANSWER = re.compile(rf"\s*<think>{_SOME_TEXT}</think>\s*<answer>{_SOME_TEXT}</answer>\s*", re.DOTALL)


def think_format(completions: list[Text], rendered_prompts: list[str]) -> list[float]:
    """R1's format: 1 for <think>...</think> <answer>...</answer>, neither of them blank, and nothing else."""
    rewards = []
    for completion, prompt in zip(completions, rendered_prompts):
        text = text_of(completion)
        if prompt.rstrip().endswith("<think>") and "<think>" not in text:  # the prompt has opened the tag already
            text = "<think>" + text
        rewards.append(float(THINK_THEN_ANSWER.fullmatch(text) is not None))
    return rewards


def language(completions: list[Text], prompts: list[Text]) -> list[float]:
    """R1's language consistency: the share of the completion's words that are in the prompt's main script.

    It tells scripts apart, not languages: French passes for English. In a script without spaces each character is a
    word. Digits, maths and LaTeX commands do not count, and a completion or prompt with no words gives 0.
    """
    rewards = []
    for completion, prompt in zip(completions, prompts):
        asked = words_by_script(text_of(prompt))  # such as {"LATIN": 12, "CYRILLIC": 1}
        written = words_by_script(text_of(completion))
        if asked and written:
            main_script, _ = asked.most_common(1)[0]
            rewards.append(written[main_script] / written.total())
        else:
            rewards.append(0.0)
    return rewards


def random_coin(random_seeds: list[int]) -> list[float]:
    """A fair coin, from each completion's own seed: the control for gains that any reward would have brought."""
    # The prefix keeps the coin independent of any other stream drawn from the same seed.
    return [float(Random(f"coin {seed}").random() < 0.5) for seed in random_seeds]


BUILT_IN: dict[str, Callable] = {
    "correct": correct,
    "last_number": last_number,
    "math": correct_by_algebra,
    "format": marked_format,
    "think_format": think_format,
    "language": language,
    "random": random_coin,
}
NEED_AN_ANSWER = {"correct", "last_number", "math"}
# Other rewards weigh 1. These sum to less, so the best-formatted wrong answer scores below the plainest right one.
DEFAULT_WEIGHTS = {"format": 0.2, "think_format": 0.2, "language": 0.2}


def text_of(text: Text) -> str:
    """A completion's text, or a prompt's last user message: a system prompt may be in another language."""
    if isinstance(text, str):
        return text
    from_user = [message for message in text if message["role"] == "user"]
    return (from_user or text)[-1]["content"]


# ---------------------------------------------------------------------------------------------------------------------
# Finding the answer. Read `is_correct` and `as_written` first.
#
# The policy writes the text and is trained on any mistake made here. So nothing is evaluated as code or as algebra, and
# every pattern takes time linear in the text.

MARKERS = {"\\boxed": r"\\boxed\s*\{", "<answer>": "<answer>", "####": "(?<!#)####(?!#)"}  # each with its pattern
MARKER = re.compile("|".join(MARKERS.values()))
THINKING = re.compile(r"(?:<think>|\A)(?:(?!</?think>).)*</think>", re.DOTALL)  # the prompt may have opened the tag
QUESTION = r"[ \t#*]*(?:Question|Problem|Q|Instruction|(?i:user|human))(?: ?\d+)?\**:"
_NEW_TURN = r"\b(?:User|Human|USER|HUMAN):|<\|(?:im_start\|>|start_header_id\|>)?user|\[INST\]"  # anywhere in a line
NEW_QUESTION = re.compile(f"^{QUESTION}|{_NEW_TURN}", re.MULTILINE)
NOTHING_MORE = re.compile(rf"\s*\Z|\r?\n\r?\n{QUESTION}|\r?\n(?:{_NEW_TURN})")
HEADING = re.compile(  # a title, wherever it stands
    r"(?:step|part|solution|explanation|conclusion|summary|problem|question|given)\b|\d+[.):] [^\W\d]|.+:$",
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


def asked_for(prompt: str) -> re.Pattern:
    """The markers that the prompt shows, or all if it shows none."""
    prompt = re.sub(r"(?m)#{5,}|^#### [\d.):* ]*[^\W\d]", "", prompt)  # a rule or a markdown heading asks for nothing
    shown = [pattern for marker, pattern in MARKERS.items() if marker in prompt]
    return re.compile("|".join(shown)) if shown else MARKER


def inside_box(rest: str) -> str:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest):  # \{ is a character, and opens nothing
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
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


def marked_answers(text: str, markers: re.Pattern = MARKER, expected: str = "") -> Iterator[tuple[int, str]]:
    """(offset, answer) for each marker that holds one.

    A marker is read only as far as the next, so the innermost of nested markers counts and no text is read twice.
    A placeholder such as ... or ? is no answer, unless the `expected` one is made of symbols too.
    """
    expects_symbols = symbols(expected)
    for marker, following in pairwise([*markers.finditer(text), None]):
        assert marker
        start, end = marker.end(), following.start() if following else len(text)
        if marker[0] == "####":
            inside = after_hashes(text, start, end)
        elif marker[0] == "<answer>":
            inside = text[start : max(start, text.find("</answer>", start, end))]
        else:
            inside = inside_box(text[start:end])
        if inside and (normalize(inside) or (expects_symbols and symbols(inside))):
            yield start, inside


def next_question(text: str, start: int) -> int:
    question = NEW_QUESTION.search(text, start)
    return question.start() if question else len(text)


def extract_answer(text: str, strict: bool = True) -> str | None:
    r"""The last answer marked by \boxed{}, <answer> or ####. With strict=False, the last number if nothing is marked.

    Equal numbers give equal strings. A question or a user's turn that the model invents after answering ends the text.
    """
    return normalize(as_written(text, strict))


def as_written(text: str, strict: bool = True, expected: str = "") -> str:
    """The same answer as the model spelled it, or "" if there is none."""
    # An answer inside the thinking does not end the text. So the end is looked for in a copy with the thinking blank.
    aloud = THINKING.sub(lambda thinking: " " * len(thinking[0]), text)
    if stated := STATED_ANSWER.search(aloud):
        text = text[: next_question(aloud, stated.end())]
    if answers := list(marked_answers(text, expected=expected)):
        first_aloud = next((start for start, _ in answers if aloud[start - 1] != " "), len(text))
        end = next_question(aloud, first_aloud)
        return [answer for start, answer in answers if start <= end][-1]
    if strict:
        return ""
    if not stated and (quantity := FIRST_QUANTITY.search(aloud)):
        text = text[: next_question(aloud, quantity.end())]
    numbers = NUMBER_IN_PROSE.findall(strip_markup(re.sub(r"(?<=[-−–])\\?[$€£¥₹]", "", text)))  # -$7 keeps its sign
    return numbers[-1] if numbers else ""


def single(answer: Any) -> Any:
    """A list of one answer counts as that answer."""
    return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer


def gold_answer(answer: Any) -> str:
    """The right answer as it is written, from a bare value, a whole solution, or a list that holds one of these."""
    text = str(single(answer))
    return as_written(text) or text


def is_correct(text: str, answer: str | float, strict: bool = True) -> bool:
    """Whether text gives answer, a bare value or a whole GSM8K solution. Letter case does not matter."""
    expected = gold_answer(answer)
    return same_answer(as_written(text, strict, expected), expected)


# ---------------------------------------------------------------------------------------------------------------------
# Counting words by their script, for the reward `language`.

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
