"""Drawing the curves of runs from their metrics.jsonl."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plain_grpo.config import tagged
from plain_grpo.errors import UserError
from plain_grpo.files import read_json, read_log, write_then_rename

AXES = {"step": ("step", "step"), "tokens": ("total_tokens", "generated tokens"), "time": ("time/total", "seconds")}
PANELS = {  # title: its metrics
    "reward": ["reward", "eval/reward"],
    "supervised loss": ["sft_loss"],
    "held-out accuracy": ["eval/accuracy", "eval/strict", "eval/lenient", "test/accuracy"],
    "share tied and share truncated": ["frac_reward_zero_std", "truncated"],
    "length in tokens": ["length/right", "length/wrong", "length/mean"],
    "in each episode": ["turns", "tool_calls", "tool_failures"],
    "entropy": ["entropy"],
    "KL, and the sampler's gap": ["kl", "eval/kl", "logp_gap"],
    "share of tokens clipped": ["clip_ratio/low", "clip_ratio/high"],
    "gradient norm": ["grad_norm"],
    "seconds a step": ["time/sample", "time/update", "time/reward"],
}
# In config.json. `fingerprint` is compared, so the data still has to be the same.
_OF_THE_MACHINE = ("versions", "git_commit", "ranks", "working_dir", "memory_gb", "had_a_gpu")
_NOT_COMPARED = {*tagged("free"), "seed", *_OF_THE_MACHINE} - {"max_steps"}


def new_figure(rows: int, columns: int, width: float = 4.4, height: float = 2.9) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # not pyplot, which keeps global state and wants a screen

    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def as_text(label: str) -> str:
    """matplotlib reads what stands between two $ as maths, and leaves out of a legend what starts with _."""
    return " " * label.startswith("_") + label.replace("$", r"\$")


def save_figure(figure: Any, path: Path) -> None:
    """A viewer that reloads the file never sees half of it."""
    with write_then_rename(path) as partial:
        figure.savefig(partial, dpi=90)


def read_series(folder: Path, by: str) -> dict[str, list[tuple[float, float]]]:
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    x = 0.0
    for row in read_log(folder / "metrics.jsonl"):
        x = row.get(AXES[by][0], x)  # an evaluation stands where the step before it did
        for name, value in row.items():
            if value is not None:
                series[name].append((x, value))
    return series


def draw_runs(folders: list[Path], path: Path, by: str = "step", metrics: Sequence[str] = ()) -> None:
    """With one run a colour is a metric. With several it is a run, and the line's style is the metric.

    Runs that differ only in their seed count as one: the line is their mean, and a band spans them all.
    """
    lines = [{folder: read_series(folder, by) for folder in same} for same in _by_settings(folders)]
    panels = panels_of([series for line in lines for series in line.values()], metrics)
    figure, axes = new_figure(max(1, -(-len(panels) // 3)), min(len(metrics) or 3, 3))
    for ax in axes[len(panels) :]:
        ax.set_visible(False)
    for number, line in enumerate(lines):
        run_label = str(next(iter(line))) + f" ({len(line)} seeds)" * (len(line) > 1)
        for ax, (title, names) in zip(axes, panels.items()):
            ax.set_title(as_text(title), fontsize=10)
            for i, name in enumerate(names):
                style = dict(color=f"C{i}")
                if len(lines) > 1:
                    style = dict(color=f"C{number}", ls=["-", "--", ":", "-."][i % 4])
                names_the_run = ax is axes[0] and i == 0 and len(folders) > 1
                label = run_label if names_the_run else name if number == 0 else None
                _draw(ax, [series for series in line.values() if series[name]], name, label and as_text(label), style)
    for ax in axes:
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize=8, frameon=False)
    figure.supxlabel(AXES[by][1], fontsize=10)
    save_figure(figure, path)


def panels_of(runs: list[dict], metrics: Sequence[str]) -> dict[str, list[str]]:
    """A panel for each of `metrics` or, without any, the usual ones, as far as the runs have logged them."""
    logged = dict.fromkeys(name for series in runs for name in series)
    if missing := [name for name in metrics if name not in logged]:
        raise UserError(f"no run has logged {missing[0]}. The names are the keys in metrics.jsonl.")
    if metrics:
        return {name: [name] for name in metrics}
    each_reward = [name for name in logged if name.startswith("rewards/") and name.endswith("/mean")]
    panels = {"reward": ["reward"], "each reward": each_reward if len(each_reward) > 1 else []} | PANELS
    panels = {title: [name for name in names if name in logged] for title, names in panels.items()}
    return {title: names for title, names in panels.items() if names}


def _by_settings(folders: list[Path]) -> list[list[Path]]:
    """The folders, with those together whose settings differ in the seed and in nothing else that shapes a result."""
    groups: list[tuple[dict, dict[Any, Path]]] = []
    for folder in folders:
        path = folder / "config.json"
        config = read_json(path) if path.exists() else {"folder": str(folder)}
        settings = {name: value for name, value in config.items() if name not in _NOT_COMPARED}
        seed = config.get("seed", 0)
        same = next((seeds for other, seeds in groups if other == settings and seed not in seeds), None)
        if same is None:
            groups.append((settings, {seed: folder}))
        else:
            same[seed] = folder
    return [list(seeds.values()) for _, seeds in groups]


def _draw(ax: Any, seeds: list[dict], name: str, label: str | None, style: dict[str, str]) -> None:
    if not seeds:
        return
    curves = [np.array(series[name], dtype=float).T for series in seeds]  # each (2, points)
    x = curves[0][0]
    y = curves[0][1:]  # (seeds, points)
    if len(seeds) > 1:  # only as far as all have come, and at the first one's points: tokens and seconds differ by seed
        x = x[x <= min(xs[-1] for xs, _ in curves)]
        y = np.array([np.interp(x, xs, ys) for xs, ys in curves])
    elif seeds[0][f"{name}_low"]:
        low, high = ([value for _, value in seeds[0][f"{name}_{end}"]] for end in ("low", "high"))
        ax.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    if (width := len(x) // 40) > 1:
        if len(seeds) == 1:
            ax.plot(x, y[0], alpha=0.2, linewidth=0.7, **style)
        smooth = [np.convolve(z, np.ones(width) / width, "valid") for z in (x, *y)]
        x, y = smooth[0], np.array(smooth[1:])
    if len(seeds) > 1:
        ax.fill_between(x, y.min(0), y.max(0), color=style["color"], alpha=0.15, linewidth=0)
    ax.plot(x, y.mean(0), marker="o" if len(x) < 15 else None, markersize=3, label=label, **style)
