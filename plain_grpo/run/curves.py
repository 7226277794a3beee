"""Drawing the curves of runs from their metrics.jsonl."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plain_grpo.base.errors import UserError
from plain_grpo.base.files import write_then_rename
from plain_grpo.run.folder import read_log

AXES = {"step": ("step", "step"), "tokens": ("total_tokens", "generated tokens"), "time": ("time/total", "seconds")}
PANELS = {  # title: its metrics
    "reward": ["reward"],
    "supervised loss": ["sft_loss"],
    "held-out accuracy": ["eval/accuracy", "eval/strict", "eval/lenient"],
    "share of groups tied, of completions truncated": ["frac_reward_zero_std", "truncated"],
    "length in tokens": ["length/right", "length/wrong"],
    "entropy": ["entropy"],
    "KL, and the sampler's gap": ["kl", "logp_gap"],
    "share of tokens clipped": ["clip_ratio/low", "clip_ratio/high"],
    "gradient norm": ["grad_norm"],
    "seconds a step": ["time/sample", "time/update"],
}


def new_figure(rows: int, columns: int, width: float = 4.4, height: float = 2.9) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # not pyplot, which keeps global state and wants a screen

    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for ax in axes:
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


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
    """With one run a colour is a metric. With several it is a run, and the line's style is the metric."""
    runs = [read_series(folder, by) for folder in folders]
    wanted = {name: [name] for name in metrics} or PANELS
    panels = {title: names for title, names in wanted.items() if any(run[name] for run in runs for name in names)}
    if missing := [name for name in metrics if name not in panels]:
        raise UserError(f"no run has logged {missing[0]}. The names are the keys in metrics.jsonl.")
    figure, axes = new_figure(max(1, -(-len(panels) // 3)), min(len(metrics) or 3, 3))
    for ax in axes[len(panels) :]:
        ax.set_visible(False)
    for number, (folder, series) in enumerate(zip(folders, runs)):
        for ax, (title, names) in zip(axes, panels.items()):
            ax.set_title(title, fontsize=10)
            for i, name in enumerate(names):
                if not series[name]:
                    continue
                x, y = np.array(series[name]).T
                style = dict(color=f"C{i}") if len(folders) == 1 else dict(color=f"C{number}", ls=["-", "--", ":"][i])
                if (width := len(y) // 40) > 1:
                    ax.plot(x, y, alpha=0.2, linewidth=0.7, **style)
                    x, y = (np.convolve(z, np.ones(width) / width, "valid") for z in (x, y))
                label = str(folder) if ax is axes[0] and not i and len(folders) > 1 else name if number == 0 else None
                ax.plot(x, y, marker="o" if len(y) < 15 else None, markersize=3, label=label, **style)
    for ax in axes:
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize=8, frameon=False)
    figure.supxlabel(AXES[by][1], fontsize=10)
    save_figure(figure, path)
