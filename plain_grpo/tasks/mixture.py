"""Several sources at once: --data A B, with --data_weights and a --prompt_template for each.

Each source is loaded as if it were the only one, so it has the same held-out part in any mixture. Its name and its
template are attributes of its rows, and not columns, which are the user's.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from plain_grpo.config import Config, as_list
from plain_grpo.console import say
from plain_grpo.errors import UserError
from plain_grpo.tasks import splits
from plain_grpo.tasks.rows import FileRow, MissingColumn, by_source, rows_of, source_of
from plain_grpo.tasks.sources import is_for_gsm8k
from rollout import Group, Problem, Row, SampleAndScore, Task, shuffled_epochs, stream_seed

SOURCE = "data_source_name"  # the key, in a completion's `extra`, of its source


def load(cfg: Config, load_one: Callable[[Config], Task]) -> Task:
    sources, held_out = as_list(cfg.data), as_list(cfg.eval_data)
    if cfg.data_weights and (len(cfg.data_weights) != len(sources) or len(sources) < 2):
        raise UserError(
            f"--data_weights has {len(cfg.data_weights)} values, and --data has {len(sources)}. A mixture takes two "
            "or more sources, and one weight for each."
        )
    if not sources and not held_out:
        raise UserError("--prompt_template has several values, one for each source. Pass --data, or one template.")

    def training(one: Config) -> Task:
        task = "gsm8k" if cfg.task == "file" and is_for_gsm8k(str(one.data)) else cfg.task
        loaded = load_one(replace(one, task=task, hold_out=False if held_out else cfg.hold_out))
        return replace(loaded, test=[]) if held_out else loaded

    def evaluation(one: Config) -> Task:
        return Task([], splits.read(str(one.data), one, held_out=True))

    tasks = _load_each("data", cfg, training) + _load_each("eval_data", cfg, evaluation)
    train = [row for task in tasks for row in task.train]
    test = [row for task in tasks for row in task.test[: cfg.eval_size]]
    # As in one file, each row has every column. So a reward gets the same arguments whichever rows a rank has.
    columns = dict.fromkeys(column for row in train + test for column in row)
    for row in train + test:
        row.update({column: None for column in columns if column not in row})
    has_test_split = any(isinstance(task, splits.TaskWithTestSplit) and task.test for task in tasks)
    kind = splits.TaskWithTestSplit if has_test_split else Task
    return kind(train, test, tasks[0].rewards, tasks[0].tokenizer, tasks[0].architecture)


def _load_each(flag: str, cfg: Config, load_one: Callable[[Config], Task]) -> list[Task]:
    sources, templates = [str(source) for source in as_list(getattr(cfg, flag))], as_list(cfg.prompt_template)
    trained = len(as_list(cfg.data))
    if trained > 1 and len(templates) == trained + len(as_list(cfg.eval_data)) > trained:
        templates = templates[:trained] if flag == "data" else templates[trained:]
    if sources and len(templates) not in (1, len(sources)):
        raise UserError(
            f"--prompt_template has {len(templates)} values, and --{flag} has {len(sources)}. Give one template for "
            "all, or one for each source, in the same order."
        )
    if len({Path(source).resolve() for source in sources}) < len(sources):
        raise UserError(f"--{flag} names a source twice. Name it once, and set its share with --data_weights.")
    tasks, lacking = [], dict(prompt_column=0, answer_column=0)
    for source, name, template in zip(sources, names(sources), templates * len(sources)):
        one, task = replace(cfg, data=source, eval_data=None, data_weights=None, prompt_template=template), None
        while task is None:
            try:
                task = load_one(one)
            except MissingColumn as error:  # --prompt_column and --answer_column are for the sources that have them
                lacking[error.setting] += 1
                column = getattr(one, error.setting)
                if not column or (lacking[error.setting] == len(sources) and (flag == "data" or not cfg.data)):
                    raise
                say(f"notice: {source} has no column {column}, so it is read without --{error.setting}")
                one = replace(one, **{error.setting: None})  # type: ignore[arg-type]
        tasks.append(replace(task, train=_marked(task.train, name, template), test=_marked(task.test, name, template)))
    return tasks


def names(sources: list[str]) -> list[str]:
    """For the log: each one's stem or, where stems are equal, its path."""
    stems = [Path(Path(s).name.removesuffix(".gz")).stem if Path(s).is_file() else Path(s).name for s in sources]
    return [stem if stem and stems.count(stem) == 1 else source for stem, source in zip(stems, sources)]


def _marked(rows: Iterable[Row], name: str, template: str) -> list[Row]:
    marked: list[Row] = []
    for row in rows_of(rows):
        marked.append(copy := FileRow(row))
        vars(copy).update(getattr(row, "__dict__", {}), source=name, template=template)
    return marked


def sources_left(cfg: Config, of_each: list[str | None]) -> list[str]:
    """The sources' names, given the source of each thing that is to be trained on. None of them may be missing."""
    if not any(of_each):
        if of_each and cfg.data_weights:
            raise UserError("--data_weights weighs the sources of --data, and this task was not loaded from them.")
        return []
    named = names([str(source) for source in as_list(cfg.data)])
    if empty := [name for name in named if name not in of_each]:
        raise UserError(f"no row of {empty[0]} is left to train on: all are too long or held out. Drop it from --data.")
    return named


def naming_sources(sample: SampleAndScore) -> SampleAndScore:
    def named(problems: list[Problem], seeds: list[list[int]], temperature: float, steps_done: int) -> list[Group]:
        groups = sample(problems, seeds, temperature, steps_done)
        for problem, group in zip(problems, groups):
            for c in group:
                c.extra[SOURCE] = source_of(problem.row)
        return groups

    return named


# ---------------------------------------------------------------------------------------------------------------------
# The order of training. Without weights it is that of one file with all the rows, so each source counts by its size.


def order(
    cfg: Config, source: Callable[[Any], str | None] = lambda problem: source_of(problem.row)
) -> Callable[[Sequence[Any], int, int], Iterator[Any]]:
    """A function that takes the place of rollout.shuffled_epochs."""
    if not (weights := cfg.data_weights):
        return shuffled_epochs
    return lambda data, seed, cursor: interleaved(list(by_source(data, source).values()), weights, seed, cursor)


def interleaved(parts: list[list], weights: list[float], seed: int, cursor: int) -> Iterator[Any]:
    """Each part goes through epochs of its own, and they take turns by weight, from the place `cursor` on.

    A part with the share s gives its k-th item at a seeded time between k / s and (k + 1) / s, and the items come in
    the order of their times. So every stretch of the run has nearly the right shares, and there is no state to save.
    """

    def timed(i: int, share: Fraction, first: int) -> Iterator[tuple[Fraction, Any]]:
        for k in count(first):
            epoch, place = divmod(k, len(parts[i]))
            if k == first or place == 0:
                shuffled = np.random.default_rng([seed, epoch, i]).permutation(len(parts[i]))
            yield (k + Fraction(stream_seed(seed, "mixture", i, k), 2**64)) / share, parts[i][shuffled[place]]

    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    start = max(cursor - len(parts), 0)  # a time before which at most `cursor` items have come
    firsts = [int(start * share) for share in shares]
    streams = [timed(i, share, first) for i, (share, first) in enumerate(zip(shares, firsts))]
    merged = heapq.merge(*streams, key=lambda pair: pair[0])
    return (item for _, item in islice(merged, cursor - sum(firsts), None))
