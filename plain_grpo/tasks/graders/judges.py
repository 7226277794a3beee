"""Which of the built-in rewards judges a row, where several are chosen, and what that asks of the row's prompt."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from plain_grpo.config import Config
from plain_grpo.console import say, warn
from plain_grpo.errors import UserError
from plain_grpo.tasks import answers
from plain_grpo.tasks.graders.code_tests import LAYOUTS, has_tests
from plain_grpo.tasks.graders.json_rewards import is_json, schema_of
from plain_grpo.tasks.rows import listed, place_of, rows_in
from rewards import DEFAULT_WEIGHTS, MARKER, NEED_AN_ANSWER, asked_for, gold_answer, single
from rollout import Row, accepted

_PLAIN_NUMBER = re.compile(r"-?\d+(?:[./]\d+)?")
_WORDS = re.compile(r"[^\W\d]{3,}(?: [^\W\d]+)*\.?")
_ROUNDED = re.compile(r"\d\.\d+E\+\d")  # as a spreadsheet shows a long number, whose last digits are then lost
NEEDS = dict.fromkeys(NEED_AN_ANSWER, "an `answer` that is text or a number")
NEEDS |= {"json_match": "an `answer`", "json_schema": "a `schema`", "code": f"tests, in {LAYOUTS}"}
# Any other reward has 0. So one that looks only at the form comes behind a user's, whatever the order of the flag.
AUTHORITY = dict.fromkeys((*NEEDS, "copy"), 2) | {"json_schema": 1} | dict.fromkeys((*DEFAULT_WEIGHTS, "random"), -1)


def judges_of(row: Row, chosen: Collection[str], prompt: str = "") -> set[str]:
    """Those of the `chosen` rewards that suit the row. A code problem's `answer` is not for `correct` to pay."""
    if "code" in chosen and has_tests(row):
        return {"code"}
    answer, by_schema = row.get("answer"), {"json_schema"} if schema_of(row) else set()
    by_text = NEED_AN_ANSWER.intersection(chosen) if not isinstance(single(answer), list | dict | None) else set()
    is_an_interval = isinstance(answer, str) and answer.startswith("[") and shows_a_marker(prompt)  # as [1, 2] may be
    wants_json = not by_text or by_schema or (is_json(answer) and not is_an_interval)
    by_answer = {"json_match"} if "json_match" in chosen and answer is not None and wants_json else by_text
    return (by_answer | by_schema).intersection(chosen)


def shows_a_marker(prompt: str) -> bool:
    return asked_for(prompt) is not MARKER or "<answer>" in prompt  # one that shows all three gets MARKER too


def on_its_rows(name: str, function: Callable, chosen: Collection[str]) -> Callable:
    """The built-in reward `name`, with no opinion on the rows that another suits."""

    def judge(**arguments: Any) -> list[float | None]:
        prompts = arguments["rendered_prompts"]
        if "own_texts" in arguments:  # in an episode, a tool's output must not pass for the model's answer
            arguments["completions"] = arguments["own_texts"]
        values, rows = function(**accepted(function, arguments)), rows_in(arguments, len(prompts))
        return [v if name in judges_of(row, chosen, prompt) else None for v, row, prompt in zip(values, rows, prompts)]

    return judge


def check_judged(rows: list[Row], chosen: Collection[str], cfg: Config) -> None:
    """Some reward must have an opinion on each row. Any of a user's may have one."""
    if chosen and not cfg.environment_factory and set(cfg.reward_funcs) <= {*chosen, *DEFAULT_WEIGHTS}:
        lost = [place_of(row, number) for number, row in enumerate(rows, 1) if not judges_of(row, chosen)]
        if lost:
            wants = ", and ".join(f"`{name}` needs {NEEDS[name]}" for name in chosen)
            raise UserError(
                f"{lost[0]}: no reward can judge this row, since {wants}. Add a reward for it, or remove it."
                + f" There are {len(lost)} such rows:{listed(lost, 5)}" * (len(lost) > 1)
            )
    for name in chosen:
        if rows and not any(name in judges_of(row, [name]) for row in rows):
            hint = " --answer_column names it." if "`answer`" in NEEDS[name] else ""
            raise UserError(f"the reward {name} needs {NEEDS[name]}, and no row has one.{hint}")


def template_for(rows: list[Row], cfg: Config) -> str:
    """What --prompt_template auto is for one source: where most rows need a marker and show none, one that asks."""

    def lacks_a_marker(row: Row) -> bool:
        parts = [row["prompt"]] if isinstance(row["prompt"], str) else [m["content"] for m in row["prompt"]]
        judges = judges_of(row, cfg.reward_funcs)
        needs_one = judges & {"correct", "math"} or (judges <= NEED_AN_ANSWER and by_form)
        return bool(needs_one) and not shows_a_marker("\n".join([*parts, cfg.system_prompt or ""]))

    by_form = {"format", "think_format"}.intersection(cfg.reward_funcs)
    if cfg.environment_factory or 2 * sum(map(lacks_a_marker, rows)) <= len(rows):
        return "none"
    return "r1" if "think_format" in by_form else "boxed"


def show_odd_answers(rows: list[Row], cfg: Config) -> None:
    """A few odd answers are often placeholders, such as N/A, or a spreadsheet's rounding."""
    judged = [
        (n, row) for n, row in enumerate(rows, 1) if judges_of(row, [*cfg.reward_funcs, "correct"]) & NEED_AN_ANSWER
    ]
    odd = [(place_of(row, n), gold_answer(row["answer"])) for n, row in judged if not _is_number(row["answer"])]
    if 2 * len(odd) >= len(judged):  # among formulas, only words stand out
        odd = [(place, text) for place, text in odd if _WORDS.fullmatch(text)]
    if 0 < 2 * len(odd) < len(judged):
        first = {text: place for place, text in reversed(odd)}
        counts = Counter(text for _, text in odd).most_common()
        examples = [f"{count} x {text!r:.60}, first at {first[text]}" for text, count in counts]
        warn(f"{len(odd)} of {len(judged)} answers are unlike the rest. Remove wrong ones:{listed(examples, 8)}")


def notice_stored_numbers(rows: list[Row], cfg: Config) -> None:
    stored = (getattr(row, "stored_answer", None) for row in rows)
    has_own_reward = any(":" in name for name in cfg.reward_funcs)
    if has_own_reward and cfg.reward_inputs != "trl" and any(type(answer) in (int, float) for answer in stored):
        say('notice: an answer that is stored as the number 15 reaches rewards as "15". --reward_inputs trl passes 15')


def _is_number(answer: object) -> bool:
    if _PLAIN_NUMBER.fullmatch(str(answer)):
        return True
    gold = gold_answer(answer)
    return bool(_PLAIN_NUMBER.fullmatch(answers.normalize(gold) or "")) and not _ROUNDED.search(gold)
