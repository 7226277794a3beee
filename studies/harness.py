"""What the studies share: their flags, seeds on all cores, runs of the real loop, and figures with their spread."""

import contextlib
import io
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import train
from plain_grpo import cli
from plain_grpo.logs.curves import save_figure
from plain_grpo.run.report import step_metrics
from plain_grpo.run.state import Run, make_run, start
from plain_grpo.tasks.tokenized import load_environment
from rollout import Task

Rows = list[dict[str, Any]]


@dataclass
class Study:
    quick: bool = False  # two seeds and a few steps: enough to see that it works, and no more
    output_dir: str = "runs/studies"  # the figure goes here
    full_seeds: int = 5  # without --quick

    @property
    def seeds(self) -> range:
        return range(2 if self.quick else self.full_seeds)

    def steps(self, full: int) -> int:
        return 3 if self.quick else full

    def over_seeds(self, function: Callable, variants: dict[str, Any]) -> dict[str, list]:
        """function(variant, seed) for every variant and seed."""
        jobs = [(variant, seed) for variant in variants.values() for seed in self.seeds]
        if self.quick:
            results = iter([function(*job) for job in jobs])
        else:
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(torch.get_num_threads(), context, torch.set_num_threads, (1,)) as pool:
                results = iter(list(pool.map(function, *zip(*jobs))))
        return {name: [next(results) for _ in self.seeds] for name in variants}

    def save(self, figure: Any, name: str) -> None:
        figure.supxlabel(f"mean of {len(self.seeds)} seeds; the spread is from the lowest to the highest", fontsize=8)
        for ax in figure.axes:
            if ax.get_legend_handles_labels()[0]:
                ax.legend(fontsize=7, frameon=False)
        Path(self.output_dir).mkdir(parents=True, exist_ok=True)
        save_figure(figure, path := Path(self.output_dir) / f"{name}.png")
        print(f"wrote {path}")


def launch(study: Callable[[Study], None], doc: str | None, **defaults: Any) -> None:
    cli.run_command(lambda: study(Study(**defaults | cli.parse(None, doc, Study, (), defaults))))


def new_run(flags: dict[str, Any], seed: int, task: Task | None = None) -> Run:
    """Of the copy task, unless `task` is another, with no folder and no printing."""
    with contextlib.redirect_stdout(io.StringIO()):
        cfg, device, backend = start(cli.resolve({"task": "copy", "seed": seed, "warmup_steps": 0} | flags))
        run = make_run(cfg, load_environment(cfg, device, task), device, backend)
    run.optimizer = train.make_optimizer(run.policy, run.cfg)  # now, so that a copy of the run shares it
    return run


def steps_of(state: Run) -> Iterator[dict[str, Any]]:
    """The lines of metrics.jsonl, as the real step produces them."""
    while state.step < state.cfg.max_steps:
        yield step_metrics(state, train.step(state))


def train_copy(flags: dict[str, Any], seed: int) -> Rows:
    return list(steps_of(new_run(flags, seed)))


def column(runs: list[Rows], name: str) -> np.ndarray:
    """(seeds, steps), with NaN where a step has no such number."""
    return np.array([[row[name] for row in rows] for rows in runs], dtype=float)


def band(ax: Any, x: Any, ys: Any, label: str | None = None, **style: Any) -> None:
    """`ys` is (seeds, points)."""
    ys = np.ma.masked_invalid(ys)
    (line,) = ax.plot(x, ys.mean(0), label=label, **style)
    ax.fill_between(x, ys.min(0), ys.max(0), color=line.get_color(), alpha=0.12, linewidth=0)


def curves(axes: list[Any], results: dict[str, list[Rows]], names: dict[str, str]) -> None:
    """A panel for each metric, against the step, and a line of text for each variant's last ten steps."""
    for variant, runs in results.items():
        for ax, (name, title) in zip(axes, names.items()):
            band(ax, column(runs, "step")[0], column(runs, name), variant if ax is axes[0] else None)
            ax.set(xlabel="step", title=title)
        last = {name: np.ma.masked_invalid(column(runs, name)[:, -10:]).mean(1) for name in names}
        print(f"{variant:34}", *(f"{name} {summary(values)}" for name, values in last.items()), sep="  ")


def summary(values: Any, spec: str = ".3f") -> str:
    values = np.ma.masked_invalid(values).compressed()
    return f"{values.mean():{spec}} [{values.min():{spec}}, {values.max():{spec}}]" if len(values) else "-"
