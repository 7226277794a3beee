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
from plain_grpo.files import read_json
from plain_grpo.run.curves import new_figure, save_figure
from plain_grpo.run.eval_statistics import rate_interval
from plain_grpo.run.folder import read_log

LOGS = str(Path(__file__).parent.parent / "docs" / "logs" / "gsm8k")
WINDOW = 4  # steps. One step has too few questions to show a trend


@dataclass
class Flags:
    run: str = LOGS  # a folder with metrics.jsonl
    evaluation: str = LOGS  # a folder with evaluation.json of two models, and long_budget.json
    output: str = "runs/studies/gsm8k.png"


def draw_training(ax: Any, rows: list[dict]) -> None:
    windows = [rows[end - WINDOW : end] for end in range(WINDOW, len(rows) + 1)]
    middles = [np.mean([row["step"] for row in window]) for window in windows]
    for key, label in {"rewards/format/mean": "marks its answer", "accuracy": "marks the right answer"}.items():
        # A step's mean stands for each of its questions. The interval then counts a question as one trial.
        means = [np.mean([row[key] for row in window]) for window in windows]
        questions = [sum(row["groups/attempted"] for row in window) for window in windows]
        _, low, high = zip(*(rate_interval([mean] * n) for mean, n in zip(means, questions)))
        color = "C0" if key == "accuracy" else "C7"
        ax.plot(middles, means, color=color, label=label)
        ax.fill_between(middles, low, high, color=color, alpha=0.15, linewidth=0)
        ax.plot([row["step"] for row in rows], [row[key] for row in rows], ".", color=color, alpha=0.5)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Training step", ylabel="Share of sampled answers", ylim=(0, 1.02))
    ax.set_title(f"Training questions (line: mean of {WINDOW} steps)", fontsize=10)
    ax.legend(frameon=False, loc="lower right")


def draw_test(ax: Any, evaluation: dict, long: dict) -> None:
    before, after, *_ = evaluation["results"].values()
    short = evaluation["settings"]["max_completion_length"]
    models = {
        f"untrained, {short} tokens": (before, "0.75"),
        f"untrained, {long['max_completion_length']} tokens": (next(iter(long["results"].values())), "0.55"),
        f"trained, {short} tokens": (after, "C0"),
    }
    for i, (label, (results, color)) in enumerate(models.items()):
        value, low, high = np.array([results["greedy strict"], results["greedy lenient"]]).T
        x = np.arange(2) + 0.27 * (i - 1)
        ax.bar(x, value, 0.25, yerr=(value - low, high - value), color=color, capsize=3, label=label)
        for place, share in zip(x, value):
            ax.text(place, 0.015, f"{share:.1%}", ha="center", fontsize=9, color="white" if i else "black")
    ax.set_xticks([0, 1], ["Strict: the marked answer", "Lenient: or the last number"])
    ax.set(ylabel="Share answered correctly", ylim=(0, 1.5 * high.max()))
    ax.set_title(f"{evaluation['problems']} test questions, greedy", fontsize=10)
    ax.grid(axis="x", visible=False)
    ax.legend(frameon=False, loc="upper left", fontsize=9)


def draw(flags: Flags) -> None:
    figure, axes = new_figure(1, 2, 5, 3.6)
    draw_training(axes[0], [row for row in read_log(Path(flags.run) / "metrics.jsonl") if "accuracy" in row])
    draw_test(axes[1], *(read_json(Path(flags.evaluation) / name) for name in ("evaluation.json", "long_budget.json")))
    for ax in axes:
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.supxlabel("Bands and whiskers are 95% intervals over questions.", fontsize=9)
    Path(flags.output).parent.mkdir(parents=True, exist_ok=True)
    save_figure(figure, Path(flags.output))
    print(f"wrote {flags.output}")


if __name__ == "__main__":
    cli.run_command(lambda: draw(Flags(**cli.parse(None, __doc__, Flags))))
