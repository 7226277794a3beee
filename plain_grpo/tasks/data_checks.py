"""What is worth saying about a task's rows before a run starts: odd answers, and held-out rows that were trained on."""

import io
import re
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import fields, replace

from plain_grpo.config import Config
from plain_grpo.config_files import run_settings
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.parallel import say, warn
from plain_grpo.tasks import answers
from plain_grpo.tasks.file_task import NEED_AN_ANSWER
from plain_grpo.tasks.user_code import load_task
from rewards import BUILT_IN, gold_answer, single
from rollout import Row

_PLAIN_NUMBER = re.compile(r"-?\d+(?:[./]\d+)?")
_ROUNDED = re.compile(r"\d\.\d+E\+\d")  # as a spreadsheet shows a long number, whose last digits are then lost


def check_answers(rows: list[Row], cfg: Config) -> None:
    own_rewards = [name for name in cfg.reward_funcs if name not in BUILT_IN and ":" in name]
    built_in = NEED_AN_ANSWER & set(cfg.reward_funcs)
    if not built_in and not own_rewards:
        return
    odd, numbers, nulls = [], 0, 0
    for number, row in enumerate(rows, 1):
        answer, place = row.get("answer"), getattr(row, "place", f"row {number}")
        value = single(answer)
        if value is None or isinstance(value, list | dict):
            if built_in:
                raise UserError(
                    f"{place}: the answer {answer!r:.100} is not text or a number. Give one value, or your own reward."
                )
            nulls += answer is None and "answer" in row
        elif _is_number(str(value)):
            numbers += 1
        else:
            odd.append((place, gold_answer(value)))

    if nulls:
        say(f"notice: {nulls} of {len(rows)} rows have no answer, and the rewards get None for them")
    if odd and (built_in or numbers > len(odd)):
        first_of_each = {text: place for place, text in reversed(odd)}
        examples = [f"\n  {place}: {text!r:.60}" for place, text in odd if first_of_each[text] == place][:8]
        warn(
            f"{numbers} answers are numbers, and {len(odd)} are text or have been rounded. Such as:{''.join(examples)}"
        )
    if built_in and "math" not in built_in and len(odd) >= 0.1 * len(rows):
        say("notice: where answers are formulas, --reward_funcs math also accepts those that differ by algebra")
    stored = (getattr(row, "stored_answer", None) for row in rows)
    if own_rewards and cfg.reward_inputs != "trl" and any(type(answer) in (int, float) for answer in stored):
        say('notice: an answer that is stored as the number 15 reaches rewards as "15". --reward_inputs trl passes 15')


def _is_number(answer: str) -> bool:
    if _PLAIN_NUMBER.fullmatch(answer):
        return True
    gold = gold_answer(answer)
    return bool(_PLAIN_NUMBER.fullmatch(answers.normalize(gold) or "")) and not _ROUNDED.search(gold)


def _asked(row: Row) -> str:
    """The same for a question as text, and as one user's message."""
    prompt = row["prompt"]
    return (
        prompt.strip()
        if isinstance(prompt, str)
        else "\n".join(m["content"].strip() for m in prompt if m["role"] != "system")
    )


def overlap(train: list[Row], test: list[Row]) -> int:
    seen = {_asked(row) for row in train}
    return sum(_asked(row) in seen for row in test)


def warn_of_earlier_training(model: str | None, test: list[Row], split: str) -> None:
    """Follow --model back through the runs that made it. `split` is the fingerprint of this run's training prompts."""
    visited = set()
    while test and model and (folder := run_models.run_of(model)) and folder.resolve() not in visited:
        visited.add(folder.resolve())
        run = run_settings(folder / "config.json")
        model = run["model"]
        if not run["data"] or run["fingerprint"]["split"] == split:
            continue
        cfg = replace(Config(**{f.name: run[f.name] for f in fields(Config) if f.name in run}), reward_funcs=[])
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # that run has said it all
                trained_on = load_task(cfg).train
        except UserError:
            say(
                f"notice: {run['data']} cannot be read, so it is not known whether {folder} trained on held-out prompts"
            )
            continue
        if count := overlap(trained_on, test):
            warn(
                f"{count} of {len(test)} evaluation prompts are not held out: they are in the training data of {folder}"
            )
