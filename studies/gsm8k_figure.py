"""Draw the GSM8K result: the training curve, and the test questions before and after.

python -m studies.gsm8k_figure                                      # from the logs in docs/logs/gsm8k
python -m studies.gsm8k_figure --run runs/granite --evaluation runs/test
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from plain_grpo import cli
from plain_grpo.files import read_json, read_log
from plain_grpo.logs.curves import new_figure, save_figure
from plain_grpo.logs.statistics import rate_interval

LOGS = str(Path(__file__).parent.parent / "docs" / "logs" / "gsm8k")
WINDOW = 4  # steps. One step has too few questions to show a trend


@dataclass
class Flags:
    run: str = LOGS  # a folder with metrics.jsonl
    evaluation: str = LOGS  # a folder with evaluation.json of two models
    output: str = "runs/studies/gsm8k.png"


def draw_training(ax: Any, rows: list[dict]) -> None:
    windows = [rows[end - WINDOW : end] for end in range(WINDOW, len(rows) + 1)]
    middles = [np.mean([row["step"] for row in window]) for window in windows]
    # A step's mean stands for each of its questions. The interval then counts a question as one trial.
    means = [np.mean([row["accuracy"] for row in window]) for window in windows]
    questions = [sum(row["groups/attempted"] for row in window) for window in windows]
    _, low, high = zip(*(rate_interval([mean] * n) for mean, n in zip(means, questions)))
    ax.plot(middles, means, color="C0")
    ax.fill_between(middles, low, high, color="C0", alpha=0.15, linewidth=0)
    ax.plot([row["step"] for row in rows], [row["accuracy"] for row in rows], ".", color="C0", alpha=0.5)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Training step", ylabel="Share answered correctly", ylim=(0, 0.8))
    ax.set_title(f"Training questions (line: mean of {WINDOW} steps)", fontsize=10)


def draw_test(ax: Any, evaluation: dict) -> None:
    before, after, *_ = evaluation["results"].values()
    measures = {"lenient": "Right, with or\nwithout a mark", "strict": "Right and\nmarked", "truncated": "Cut off"}
    for i, (label, results, color) in enumerate([("untrained", before, "0.7"), ("trained", after, "C0")]):
        value, low, high = np.array([results[f"sampled {name}"] for name in measures]).T
        x = np.arange(3) + 0.38 * (i - 0.5)
        ax.bar(x, value, 0.36, yerr=(value - low, high - value), color=color, capsize=3, label=label)
        for place, share, top in zip(x, value, high):
            ax.text(place, top + 0.008, f"{share:.1%}", ha="center", fontsize=9)
    ax.set_xticks(range(3), measures.values())
    ax.set(ylabel="Share of answers", ylim=(0, 1.25 * after["sampled lenient"][2]))
    ax.set_title(f"{evaluation['problems']} test questions, sampled at temperature 1", fontsize=10)
    ax.grid(axis="x", visible=False)
    ax.legend(frameon=False, loc="upper right", fontsize=9)


def draw(flags: Flags) -> None:
    figure, axes = new_figure(1, 2, 5, 3.6)
    draw_training(axes[0], [row for row in read_log(Path(flags.run) / "metrics.jsonl") if "accuracy" in row])
    draw_test(axes[1], read_json(Path(flags.evaluation) / "evaluation.json"))
    for ax in axes:
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.supxlabel("Bands and whiskers are 95% intervals over questions.", fontsize=9)
    Path(flags.output).parent.mkdir(parents=True, exist_ok=True)
    save_figure(figure, Path(flags.output))
    print(f"wrote {flags.output}")


if __name__ == "__main__":
    cli.run_command(lambda: draw(Flags(**cli.parse(None, __doc__, Flags))))
