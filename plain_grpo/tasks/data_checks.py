"""What is checked of a task's rows before a run starts: odd answers, and that held-out rows are not trained on."""

import copy
import io
import re
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import fields, replace

from plain_grpo.config import Config
from plain_grpo.config_files import run_settings
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.parallel import say, warn
from plain_grpo.tasks import answers, mixture
from plain_grpo.tasks.data_files import listed, place_of
from plain_grpo.tasks.file_task import TaskWithTestSplit, hold_out, problem_key
from plain_grpo.tasks.judges import OF_TEXT, judges_of
from plain_grpo.tasks.user_code import load_task
from rewards import gold_answer
from rollout import Row, Task

_PLAIN_NUMBER = re.compile(r"-?\d+(?:[./]\d+)?")
_WORDS = re.compile(r"[^\W\d]{3,}(?: [^\W\d]+)*\.?")
_ROUNDED = re.compile(r"\d\.\d+E\+\d")  # as a spreadsheet shows a long number, whose last digits are then lost


def show_odd_answers(rows: list[Row], cfg: Config) -> None:
    """A few odd answers are often placeholders, such as N/A, or a spreadsheet's rounding."""
    judged = [(n, row) for n, row in enumerate(rows, 1) if judges_of(row, [*cfg.reward_funcs, "correct"]) & OF_TEXT]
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


def divide(task: Task, train: list[Row], test: list[Row], cfg: Config) -> tuple[list[Row], list[Row]]:
    """Of the task's rows, those to train on, and a slice to choose best/ by if `test` must not be used for that."""
    if not test or task.test is task.train:  # the toy task's few problems are all that there are
        return train, []
    if cfg.split_rules == 1:  # a stored run keeps its split
        if count := overlap(train, test, cfg):
            warn(f"train and evaluation overlap: {count} of {len(test)} evaluation prompts are also trained on")
        return train, []
    keys, held_keys = _keys(train, test, cfg)
    shared = set(keys) & set(held_keys)
    kept = [row for row, key in zip(train, keys) if key not in shared]
    if train and not kept:
        raise UserError(
            f"all {len(train)} training rows are also held out, so none is left to train on. "
            "Give --eval_data other problems, or drop it to have a slice of --data held out."
        )
    if len(kept) < len(train):
        warn(f"left out {len(train) - len(kept)} of {len(train)} training rows, which are also held out")
    if not (cfg.keep_best and isinstance(task, TaskWithTestSplit)):
        return kept, []
    parts = [hold_out(rows, cfg) for rows in mixture.by_source(kept).values()]
    kept, held = [row for rows, _ in parts for row in rows], [row for _, rows in parts for row in rows]
    say(f"--keep_best chooses by a seeded slice of {len(held)} training prompts. The test split is scored at the end")
    return kept, held


def overlap(train: list[Row], test: list[Row], cfg: Config) -> int:
    """How many rows of `test` are among those of `train`."""
    keys, held_keys = _keys(train, test, cfg)
    seen = set(keys)
    return sum(key in seen for key in held_keys)


def _keys(train: list[Row], test: list[Row], cfg: Config) -> tuple[list[str], list[str]]:
    """The `problem_key` of each row, for comparing two sets that may have been given different instructions."""

    def system(row: Row) -> str:
        return "".join(m["content"] for m in _messages(row) if m["role"] == "system")

    def key(row: Row) -> str:
        if _messages(row) and not system_matters:
            row = copy.copy(row)  # with its source's template
            row["prompt"] = [m for m in row["prompt"] if m["role"] != "system"]
        return problem_key(row, today)

    today = replace(cfg, split_rules=3)
    # A system message that all training rows share, or that the held-out rows lack, is not part of the problem.
    system_matters = len(set(map(system, train))) > 1 and any(map(system, test))
    return [key(row) for row in train], [key(row) for row in test]


def _messages(row: Row) -> list[dict]:
    return [] if isinstance(row["prompt"], str) else row["prompt"]


def warn_of_earlier_training(model: str | None, test: list[Row], train: list[Row], split: str) -> None:
    """Follow --model back through the runs that made it. `split` is the fingerprint of `train`."""
    visited = set()
    while test and model and (folder := run_models.run_of(model)) and folder.resolve() not in visited:
        visited.add(folder.resolve())
        run = run_settings(folder / "config.json")
        model = run["model"]
        cfg = replace(Config(**{f.name: run[f.name] for f in fields(Config) if f.name in run}), reward_funcs=[])
        if not run["data"] or (run["fingerprint"]["split"] == split and not overlap(train, test, cfg)):
            continue
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # that run has said it all
                task = load_task(cfg)
                trained_on, _ = divide(task, list(task.train), list(task.test), cfg)
        except UserError:
            say(
                f"notice: {run['data']} cannot be read, so it is not known whether {folder} trained on held-out prompts"
            )
            continue
        if count := overlap(trained_on, test, cfg):
            warn(
                f"{count} of {len(test)} evaluation prompts are not held out: they are in the training data of {folder}"
            )
