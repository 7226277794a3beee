"""Your own data: --data, with --eval_data, its own test split or a held-out slice."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from plain_grpo.config import Config, as_list
from plain_grpo.errors import UserError
from plain_grpo.parallel import say
from plain_grpo.tasks import data_sources
from plain_grpo.tasks.data_files import answered, cell_at, make_rows
from plain_grpo.tasks.judges import OF_TEXT, judges_of
from plain_grpo.tasks.templates import as_text, cells_shown, template_of
from rollout import Row, Task

_PUBLISHED_ANSWERS = ("reward_model.ground_truth", "final_answer", "messages.-1.content")  # verl, OlympiadBench, chats
HOLD_OUT_SEED = 0  # not --seed: all runs on one file, and all stages of a pipeline, must hold out the same rows


def defaults(cfg: Config) -> dict[str, Any]:
    # An environment usually brings its own reward, and its data has no answers.
    return dict(model="Qwen/Qwen2.5-0.5B-Instruct", reward_funcs=[] if cfg.environment_factory else ["correct"])


class TaskWithTestSplit(Task):
    """Its `test` is the one that the data comes with. Results are reported on it, so it must not choose best/."""


def read(source: str, cfg: Config, held_out: bool = False) -> list[Row]:
    _, records = data_sources.read_split(source, cfg, held_out)
    return _usable(_as_rows(records or [], source, cfg), cfg)


def _usable(rows: list[Row], cfg: Config) -> list[Row]:
    def judged_otherwise(row: Row) -> bool:
        return bool(judges_of(row, cfg.reward_funcs) & {"code", "json_schema"})

    needed = OF_TEXT & set(cfg.reward_funcs)
    for row in filter(judged_otherwise, rows if needed else []):
        row.setdefault("answer", None)
    return answered(rows, not needed, judged_otherwise) if cfg.reward_funcs else rows


def _as_rows(records: list[tuple[str, Row]], source: str, cfg: Config) -> list[Row]:
    needed, column = bool(OF_TEXT & set(cfg.reward_funcs)), cfg.answer_column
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
        row["prompt"] = _shown(row, cells)
    return rows


def _shown(row: Row, cells: list[str]) -> str:
    return json.dumps([_evenly_spaced(as_text(cell_at(row, cell))) for cell in cells], ensure_ascii=False)


def read_eval_data(cfg: Config) -> list[Row]:
    """With several sources, each gives --eval_size rows, and the column `eval_file` tells them apart."""
    sources = [str(source) for source in as_list(cfg.eval_data)]
    for source in sources:
        data_sources.check_exists("eval_data", source)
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


def problem_key(row: Row, cfg: Config) -> str:
    """Rows with equal keys are one problem. That is the prompt with the cells that the template shows.

    With an environment it is the whole row, since `reset` reads any column.
    """
    if cfg.split_rules == 1:
        return str(row["prompt"])
    prompt = row["prompt"]
    asked = prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)
    if not cfg.environment_factory:
        shown, alone = ([], False) if row.get("templated") is True else cells_shown(template_of(row, cfg))
        asked = "" if alone and isinstance(prompt, str) else _evenly_spaced(asked)
        return asked + _shown(row, shown) if shown else asked
    cells = {name: cell for name, cell in (row | {"prompt": asked}).items() if cell is not None and name != "eval_file"}
    cells = {name: _evenly_spaced(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}
    return json.dumps(cells, sort_keys=True, default=str)


def _evenly_spaced(text: str) -> str:
    """The same for 1+2 and 1 + 2, but not for 1 23 and 12 3."""
    return " ".join(re.findall(r"\w+|[^\w\s]+", text))


def load(cfg: Config) -> Task:
    if not cfg.data or cfg.eval_data:
        return Task(read(str(cfg.data), cfg) if cfg.data else [], read_eval_data(cfg))
    source = str(cfg.data)
    all_rows = _as_rows(data_sources.read_split(source, cfg, held_out=False)[1] or [], source, cfg)
    rows = _usable(all_rows, cfg)
    split, records = data_sources.read_split(source, cfg, held_out=True, own=True)
    if records is not None:
        return (TaskWithTestSplit if split == "test" else Task)(rows, _usable(_as_rows(records, source, cfg), cfg))
    if not (cfg.eval_every if cfg.hold_out is None else cfg.hold_out):
        return Task(rows, [])
    # Which rows are usable depends on the rewards. The slice must not, or one stage would train on another's.
    usable = set(map(id, rows))
    train, test = ([row for row in part if id(row) in usable] for part in hold_out(all_rows, cfg))
    say(f"no --eval_data: held out a seeded slice of {len(test)} prompts from {cfg.data}, leaving {len(train)} rows")
    return Task(train, test)


def hold_out(rows: list[Row], cfg: Config) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and one row for each problem of a seeded slice. A repeated problem stays on one side."""
    keys = [problem_key(row, cfg) for row in rows]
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
