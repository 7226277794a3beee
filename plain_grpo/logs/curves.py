"""Drawing the curves of runs from their metrics.jsonl."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from plain_grpo.errors import UserError
from plain_grpo.files import read_log, write_then_rename
from plain_grpo.logs import comparison

AXES = {"step": ("step", "step"), "tokens": ("total_tokens", "generated tokens"), "time": ("time/total", "seconds")}
PANELS = {  # title: its metrics
    "reward": ["reward", "eval/reward"],
    "supervised loss": ["sft_loss"],
    "held-out accuracy": ["eval/accuracy", "eval/strict", "eval/lenient", "test/accuracy"],
    "share tied and share truncated": ["frac_reward_zero_std", "truncated"],
    "length in tokens": ["length/right", "length/wrong", "length/mean"],
    "in each episode": ["turns", "tool_calls", "tool_failures"],
    "entropy": ["entropy"],
    "KL, and the sampler's gap": ["kl", "eval/kl", "logp_gap", "old_kl"],
    "share of tokens clipped": ["clip_ratio/low", "clip_ratio/high"],
    "largest ratio": ["ratio_max"],
    "gradient norm": ["grad_norm", "grad_norm_max"],
    "seconds a step": ["time/sample", "time/update", "time/reward"],
}
SMOOTHED_ABOVE = 200  # points. A longer curve gets a moving average, which is drawn over what was logged
_DASHES = ["-", "--", ":", "-."]

Points = list[tuple[float, float]]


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


def read_series(folder: Path, by: str) -> dict[str, Points]:
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl.")
    if by not in AXES:
        raise UserError(f"the x axis is one of {', '.join(AXES)}, and not {by}.")
    series: dict[str, Points] = defaultdict(list)
    x = 0.0
    for row in read_log(folder / "metrics.jsonl"):
        x = row.get(AXES[by][0], x)  # an evaluation stands where the step before it did
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                series[name].append((x, value))
    return dict(series)


def panels_of(runs: list[dict], metrics: Sequence[str], compared: bool) -> dict[str, list[str]]:
    """A panel for each of `metrics` or, without any, the usual ones, as far as the runs have logged them.

    Where runs are `compared`, a colour is a run, so each metric has a panel to itself.
    """
    logged = dict.fromkeys(name for series in runs for name in series)
    if missing := [name for name in metrics if name not in logged]:
        raise UserError(f"no run has logged {missing[0]}. The names are the keys in metrics.jsonl.")
    each_reward = [name for name in logged if name.startswith("rewards/") and name.endswith("/mean")]
    panels = {"reward": ["reward"], "each reward": each_reward if len(each_reward) > 1 else []} | PANELS
    panels = {title: [name for name in names if name in logged] for title, names in panels.items()}
    if metrics or compared:
        return {name: [name] for name in metrics or chain(*panels.values())}
    return {title: names for title, names in panels.items() if names}


def window_of(runs: list[dict], name: str) -> int:
    """How many values a metric's moving average takes, in all the runs alike. With 1, nothing is smoothed."""
    longest = max(len(series.get(name, [])) for series in runs)
    return longest // 50 if longest > SMOOTHED_ABOVE else 1


def smoothed(values: Any, window: int) -> np.ndarray:
    """The mean of the `window` values around each one. Near the ends there are fewer."""
    centred = slice((window - 1) // 2, (window - 1) // 2 + len(values))
    sums, counts = (np.convolve(each, np.ones(window))[centred] for each in (values, np.ones(len(values))))
    return sums / counts


def draw_runs(folders: Iterable[str | Path], path: str | Path, by: str = "step", metrics: Sequence[str] = ()) -> None:
    """A picture of the runs. Those that differ only in their seed are one line, in a band that spans them all."""
    experiments = comparison.experiments([Path(folder) for folder in folders])
    if not experiments:
        raise UserError("there are no runs to draw.")
    lines = [[read_series(folder, by) for folder in seeds] for seeds in experiments]
    runs, compared = list(chain(*lines)), len(lines) > 1
    panels = panels_of(runs, metrics, compared)
    columns = min(max(len(panels), 1), 3)
    figure, axes = new_figure(max(math.ceil(len(panels) / columns), 1), columns)
    for ax in axes[len(panels) :]:
        ax.set_visible(False)
    for ax, (title, names) in zip(axes, panels.items()):
        ax.set_xlabel(AXES[by][1], fontsize=9)
        ax.locator_params(axis="x", nbins=6, integer=True)  # six figures of tokens need the room
        for place, name in enumerate(names):
            window = window_of(runs, name)
            label = as_text(name) + f", moving average of {window} values" * (window > 1)
            for number, seeds in enumerate(lines):
                style = _style(number if compared else place)
                _draw(ax, seeds, name, window, style | {"label": label})
                if len(runs) == len(lines):  # beside the bands of seeds, it would be taken for one
                    _draw_interval(ax, seeds[0], name, style["color"])
        ax.set_title(label if names == [title] else as_text(title), fontsize=10)
        if names != [title] and ax.lines:
            ax.legend(fontsize=8, edgecolor="none")
    _add_key(figure, experiments, columns)
    save_figure(figure, Path(path))


def _style(number: int) -> dict[str, Any]:
    """Dashes too, so that a curve shows through one that covers it, and in print."""
    return dict(color=f"C{number}", linestyle=_DASHES[number % len(_DASHES)])


def _draw(ax: Any, runs: list[dict], name: str, window: int, style: dict[str, str]) -> None:
    if any(name not in series for series in runs):  # a mean of fewer seeds than the key names would mislead
        return
    seeds = [np.array(series[name], dtype=float).T for series in runs]  # each (2, points)
    # Tokens and seconds differ by seed. Each is read at all the seeds' points, over the stretch that they all cover.
    x = np.unique(np.concatenate([xs for xs, _ in seeds]))
    x = x[(max(xs[0] for xs, _ in seeds) <= x) & (x <= min(xs[-1] for xs, _ in seeds))]
    logged = np.array([np.interp(x, xs, ys) for xs, ys in seeds])  # (seeds, points)
    mean = np.mean([np.interp(x, xs, smoothed(ys, window)) for xs, ys in seeds], axis=0)
    if len(seeds) > 1:
        ax.fill_between(x, logged.min(0), logged.max(0), color=style["color"], alpha=0.15, linewidth=0)
    elif window > 1:
        ax.plot(x, logged[0], color=style["color"], alpha=0.3, linewidth=0.7, zorder=1)
    ax.plot(x, mean, marker="o" if len(x) < 15 else None, markersize=3, **style)


def _draw_interval(ax: Any, series: dict, name: str, color: str) -> None:
    if f"{name}_low" in series and f"{name}_high" in series:
        (x, low), (_, high) = (zip(*series[f"{name}_{end}"]) for end in ("low", "high"))
        ax.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)


def _add_key(figure: Any, experiments: list[list[Path]], columns: int) -> None:
    """Above the panels, what each line is. Below them, what a band is."""
    from matplotlib.lines import Line2D

    most_seeds = max(map(len, experiments))
    names, handles = comparison.differences([seeds[0] for seeds in experiments]), []
    for number, (name, seeds) in enumerate(zip(names, experiments)):
        label = name if name and names.count(name) == 1 else f"{name} {seeds[0]}".strip()  # as for a run done twice
        label += f" ({len(seeds)} seed{'s' * (len(seeds) > 1)})" * (most_seeds > 1)
        handles.append(Line2D([], [], label=as_text(textwrap.fill(label, 50)), **_style(number)))
    if len(experiments) > 1:
        figure.legend(handles=handles, loc="outside upper center", ncols=columns, fontsize=9, frameon=False)
        figure.set_figheight(figure.get_figheight() + 0.4 + 0.2 * math.ceil(len(handles) / columns))  # inches
    if most_seeds > 1:
        of = "the seeds" if len(experiments) > 1 else f"{most_seeds} seeds"
        note = f"Line: the mean of {of}, as far as all of them came.\nBand: their lowest to their highest logged value."
        figure.supxlabel(note, fontsize=8)
    elif any(ax.collections for ax in figure.axes):
        figure.supxlabel("Band: the 95% interval over the problems.", fontsize=8)
