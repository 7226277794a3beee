"""What is checked of a task's rows before a run starts: odd answers, and that held-out rows are not trained on."""

import copy
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import fields, replace

from plain_grpo.config import Config
from plain_grpo.config_files import run_settings
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.parallel import say, warn
from plain_grpo.tasks import answers, code_reward, mixture
from plain_grpo.tasks.data_files import listed
from plain_grpo.tasks.file_task import NEED_AN_ANSWER, TaskWithTestSplit, hold_out, problem_key
from plain_grpo.tasks.user_code import load_task
from rewards import BUILT_IN, DEFAULT_WEIGHTS, gold_answer, single
from rollout import Row, Task

_PLAIN_NUMBER = re.compile(r"-?\d+(?:[./]\d+)?")
_WORDS = re.compile(r"[^\W\d]{3,}(?: [^\W\d]+)*\.?")
_ROUNDED = re.compile(r"\d\.\d+E\+\d")  # as a spreadsheet shows a long number, whose last digits are then lost


def check_judged(rows: list[Row], cfg: Config, task: Task) -> None:
    """A built-in reward has no opinion on a row that lacks its columns. But some reward must have one on each row."""
    needs: dict[str, tuple[str, Callable[[Row], bool]]] = {
        "code": ("tests", lambda row: code_reward.tests_of(row) is not None),
        "json_schema": ("a `schema`", lambda row: row.get("schema") not in (None, "")),
    }
    needs |= dict.fromkeys((*NEED_AN_ANSWER, "json_match"), ("an `answer`", lambda row: row.get("answer") is not None))
    chosen = {name: needs[name] for name in cfg.reward_funcs if name in needs and name not in task.rewards}
    # Any other reward may judge every row, unless it is one of ours that look only at the form.
    if chosen and not cfg.environment_factory and set(cfg.reward_funcs) <= {*chosen, *DEFAULT_WEIGHTS}:
        with warnings.catch_warnings(action="ignore"):  # of compiling the tests
            lost = [(i, row) for i, row in enumerate(rows, 1) if not any(has(row) for _, has in chosen.values())]
        if lost:
            places = [getattr(row, "place", f"row {i}") for i, row in lost]
            wants = ", and ".join(f"`{name}` needs {what}" for name, (what, _) in chosen.items())
            raise UserError(
                f"{places[0]}: no reward can judge this row, since {wants}. Add a reward for it, or remove it."
                + f" There are {len(lost)} such rows:{listed(places, 5)}" * (len(lost) > 1)
            )
    idle = sorted(NEED_AN_ANSWER & chosen.keys())
    if idle and rows and all(row.get("answer") is None for row in rows):
        raise UserError(f"the reward {idle[0]} needs `answer`, and no row has it. --answer_column names its column.")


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
            if built_in and answer is not None:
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
    words = Counter(text for _, text in odd if _WORDS.fullmatch(text))
    repeated = [(word, count) for word, count in words.most_common() if count > max(1, len(rows) // 200)]
    if repeated and 2 * words.total() < len(rows):
        first = {text: place for place, text in reversed(odd)}
        counts = [f"{count} of {len(rows)} are {word!r:.60}, first at {first[word]}" for word, count in repeated]
        warn(f"among numbers and formulas, some answers are words. Remove any that are placeholders:{listed(counts)}")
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

    today = replace(cfg, split_rules=2)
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
