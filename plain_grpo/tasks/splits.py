"""The task `file`: your own --data, divided into the rows to train on and those that are held out."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from plain_grpo.config import Config, as_list
from plain_grpo.console import say, warn
from plain_grpo.errors import UserError
from plain_grpo.tasks.prompts import cells_shown, problem_key, shown_cells
from plain_grpo.tasks.rows import answered, by_source, cell_at, make_rows
from plain_grpo.tasks.sources import read_split
from rewards import NEED_AN_ANSWER
from rollout import Row, Task

_JUDGE_BY = {"code": ("test_list", "entry_point", "input_output"), "json_schema": ("schema",)}  # in place of an answer
_PUBLISHED_ANSWERS = ("reward_model.ground_truth", "final_answer", "messages.-1.content")  # verl, OlympiadBench, chats
_slice_key = problem_key  # rows with the same one stay on one side of the held-out slice
HOLD_OUT_SEED = 0  # not --seed: all runs on one file, and all stages of a pipeline, must hold out the same rows


def defaults(cfg: Config) -> dict[str, Any]:
    # An environment usually brings its own reward, and its data has no answers.
    return dict(model="Qwen/Qwen2.5-0.5B-Instruct", reward_funcs=[] if cfg.environment_factory else ["correct"])


class TaskWithTestSplit(Task):
    """Its `test` is the one that the data comes with. Results are reported on it, so it must not choose best/."""


def read(source: str, cfg: Config, held_out: bool = False) -> list[Row]:
    _, records = read_split(source, cfg, held_out)
    return _usable(as_rows(records or [], source, cfg), cfg)


def _usable(rows: list[Row], cfg: Config) -> list[Row]:
    def judged_otherwise(row: Row) -> bool:
        return any(cell_at(row, column) for name in cfg.reward_funcs for column in _JUDGE_BY.get(name, ()))

    needed = NEED_AN_ANSWER & set(cfg.reward_funcs)
    for row in filter(judged_otherwise, rows if needed else []):
        row.setdefault("answer", None)
    return answered(rows, not needed, judged_otherwise) if cfg.reward_funcs else rows


def as_rows(records: list[tuple[str, Row]], source: str, cfg: Config) -> list[Row]:
    needed, column = bool(NEED_AN_ANSWER & set(cfg.reward_funcs)), cfg.answer_column
    if needed and records and not column and "answer" not in (key.strip().lower() for key in records[0][1]):
        first = records[0][1]
        replied = cell_at(first, "messages.-1.role") == "assistant"
        found = [c for c in _PUBLISHED_ANSWERS if cell_at(first, c) is not None and (replied or "messages" not in c)]
        if found:
            column = found[0]
            say(f"{source} has no `answer` column, so the answers are taken from {column}")
    cells, alone = cells_shown(str(cfg.prompt_template))
    names = {key.strip().lower() for _, record in records for key in record}
    if not alone or cfg.prompt_column or names & {"prompt", "messages"}:
        return make_rows(records, source, column, cfg.prompt_column)
    # The file needs no prompt column. Until the template is applied, the cells that it shows stand for the prompt.
    rows = make_rows([(place, record | {"prompt": "-"}) for place, record in records], source, column)
    for row in rows:
        row["prompt"] = shown_cells(row, cells)
    return rows


def read_eval_data(cfg: Config) -> list[Row]:
    """With several sources, each gives --eval_size rows, and the column `eval_file` tells them apart."""
    sources = [str(source) for source in as_list(cfg.eval_data)]
    if len(sources) == 1:
        return read(sources[0], cfg, held_out=True)
    names = [
        Path(Path(source).name.removesuffix(".gz")).stem if Path(source).is_file() else source for source in sources
    ]
    rows = []
    for source, name in zip(sources, names if len(set(names)) == len(names) else sources):
        for row in read(source, cfg, held_out=True)[: cfg.eval_size]:
            row["eval_file"] = name
            rows.append(row)
    return rows


def load(cfg: Config) -> Task:
    if not cfg.data or cfg.eval_data:
        return Task(read(str(cfg.data), cfg) if cfg.data else [], read_eval_data(cfg))
    source = str(cfg.data)
    all_rows = as_rows(read_split(source, cfg, held_out=False)[1] or [], source, cfg)
    rows = _usable(all_rows, cfg)
    split, records = read_split(source, cfg, held_out=True, own=True)
    if records is not None:
        return (TaskWithTestSplit if split == "test" else Task)(rows, _usable(as_rows(records, source, cfg), cfg))
    if not (cfg.eval_every if cfg.hold_out is None else cfg.hold_out):
        return Task(rows, [])
    # Which rows are usable depends on the rewards. The slice must not, or one stage would train on another's.
    usable = set(map(id, rows))
    train, test = ([row for row in part if id(row) in usable] for part in hold_out(all_rows, cfg))
    say(f"no --eval_data: held out a seeded slice of {len(test)} prompts from {cfg.data}, leaving {len(train)} rows")
    return Task(train, test)


def hold_out(rows: list[Row], cfg: Config) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and one row for each problem of a seeded slice. A repeated problem stays on one side."""
    keys = [_slice_key(row, cfg) for row in rows]
    problems = list(dict.fromkeys(keys))
    size = cfg.eval_size or min(max(len(problems) // 10, 1), 256)
    if size >= len(problems):
        source = getattr(next(iter(rows), None), "source", None) or cfg.data or cfg.task
        raise UserError(
            f"holding out {size} of the {len(problems)} distinct prompts of {source} leaves none to "
            "train on. Lower --eval_size, pass --eval_data, or pass --eval_every 0."
        )
    first = dict(zip(reversed(keys), reversed(rows)))
    held = [problems[i] for i in np.random.default_rng(HOLD_OUT_SEED).permutation(len(problems))[:size]]
    test = {key: first[key] for key in held}
    return [row for row, key in zip(rows, keys) if key not in test], list(test.values())


# ---------------------------------------------------------------------------------------------------------------------
# Keeping held-out rows out of training, whatever task they come from.


def divide(task: Task, train: list[Row], test: list[Row], cfg: Config) -> tuple[list[Row], list[Row]]:
    """Of the task's rows, those to train on, and a slice to choose best/ by if `test` must not be used for that."""
    if not test or task.test is task.train:  # the toy task's few problems are all that there are
        return train, []
    # A system message that all training rows share, or that the held-out rows lack, is not part of the problem.
    system_matters = len(set(map(_system, train))) > 1 and any(map(_system, test))
    keys, held_keys = ([_key(row, cfg, system_matters) for row in rows] for rows in (train, test))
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
    parts = [hold_out(rows, cfg) for rows in by_source(kept).values()]
    kept, held = [row for rows, _ in parts for row in rows], [row for _, rows in parts for row in rows]
    say(f"--keep_best chooses by a seeded slice of {len(held)} training prompts. The test split is scored at the end")
    return kept, held


def identities(rows: list[Row], cfg: Config) -> list[str]:
    """What a run writes down of its rows, so that any later one can tell whether it has trained on them."""
    system_matters = len(set(map(_system, rows))) > 1
    hashes = [hashlib.sha256(json.dumps(_key(row, cfg, system_matters)).encode()).hexdigest()[:16] for row in rows]
    # A template has changed the prompt of a row from grpo-rejection-sample, so it goes by its problem's id.
    return [(row.get("templated") is True and row.get("sampled_for")) or own for row, own in zip(rows, hashes)]


def _system(row: Row) -> str:
    return (
        "" if isinstance(row["prompt"], str) else "".join(m["content"] for m in row["prompt"] if m["role"] == "system")
    )


def _key(row: Row, cfg: Config, system_matters: bool) -> str:
    if not system_matters and not isinstance(row["prompt"], str):
        row = copy.copy(row)  # with its source's template
        row["prompt"] = [m for m in row["prompt"] if m["role"] != "system"]
    return problem_key(row, cfg)
