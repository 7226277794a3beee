"""Draw the GSM8K result from the logs in docs/logs/gsm8k: the training curve, the test, and pass@k beside maj@k.

python -m studies.gsm8k_figure
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter

from plain_grpo import cli
from plain_grpo.files import read_log
from plain_grpo.logs.curves import new_figure, save_figure
from plain_grpo.logs.statistics import rate_interval
from studies.gsm8k_scores import EIGHT, KS, LOGS, TEST, Row, accuracies, at_k, read_kept

WINDOW = 10  # steps. One step has too few questions to show a trend
MODELS = [("untrained", "0.6"), ("trained", "C0")]  # with their colours


@dataclass
class Flags:
    data: str | None = None  # GSM8K's files, if they are not to be downloaded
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
    ax.set(xlabel="Training step", ylabel="Share answered correctly")
    ax.set_title(f"Easy training questions (line: mean of {WINDOW} steps)", fontsize=10)


def draw_test(ax: Any, rows: dict[str, Row]) -> None:
    for i, (label, color) in enumerate(MODELS):
        value, low, high = np.array([row[i] for row in rows.values()]).T
        x = np.arange(len(rows)) + 0.38 * (i - 0.5)
        ax.bar(x, value, 0.36, yerr=(value - low, high - value), color=color, capsize=3, label=label)
        for place, share, top in zip(x, value, high):
            ax.text(place, top + 0.012, f"{share:.1%}", ha="center", fontsize=9)
    ax.set_xticks(range(len(rows)), rows)
    ax.set_xlabel("Right if the answer is in the last sentence")
    ax.set_title("All 1,319 test questions", fontsize=10)
    ax.grid(axis="x", visible=False)
    ax.legend(frameon=False, loc="upper left", fontsize=9)


def draw_by_k(ax: Any, table: dict[str, Row]) -> None:
    for kind, dashes in (("pass", "-"), ("maj", "--")):
        for i, (label, color) in reversed(list(enumerate(MODELS))):
            values = [table[f"{kind}@{k}"][i][0] for k in KS]
            ax.plot(KS, values, dashes, marker="o", markersize=3, color=color, label=f"{kind}@k, {label}")
    ax.set_xscale("log", base=2)
    ax.set(xticks=KS, xticklabels=KS, xlabel="k, the answers to a question")
    ax.set_title("100 test questions, by the last number", fontsize=10)
    ax.legend(frameon=False, loc="lower center", ncols=2, fontsize=8)


def draw(flags: Flags) -> None:
    figure, axes = new_figure(1, 3, 4, 3.6)
    draw_training(axes[0], [row for row in read_log(LOGS / "metrics.jsonl") if "accuracy" in row])
    greedy, sampled = (accuracies(*read_kept(TEST, t, flags.data))["in the last sentence"] for t in (0, 1))
    draw_test(axes[1], {"Greedy": greedy, "At temperature 1": sampled})
    draw_by_k(axes[2], at_k(*read_kept(EIGHT, 1, flags.data)))
    for ax in axes:
        ax.set_ylim(0, 0.9)
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.supxlabel(
        "The band and the whiskers are 95% intervals over questions. Only the middle panel discounts format.",
        fontsize=9,
    )
    Path(flags.output).parent.mkdir(parents=True, exist_ok=True)
    save_figure(figure, Path(flags.output))
    print(f"wrote {flags.output}")


if __name__ == "__main__":
    cli.run_command(lambda: draw(Flags(**cli.parse(None, __doc__, Flags))))
