"""DAPO's ablation: from plain GRPO, add its changes one at a time, and compare each with the last, seed by seed.

The copy task has up to 6 ones here, within 7 tokens, and a rollout has four updates. So completions are truncated, and
ratios reach the clip. A seed gives every variant the same initial weights, prompts and random numbers.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from plain_grpo.logs.curves import new_figure
from plain_grpo.logs.statistics import mean_interval
from studies.harness import Rows, Study, band, column, launch, summary, train_copy

CHANGES: dict[str, dict[str, Any]] = {  # in the paper's order
    "GRPO": dict(aggregation="sequence_mean", epsilon_high=0.2, beta=0.0),
    "+ overlong filtering": dict(mask_truncated_completions=True),
    "+ clip-higher": dict(epsilon_high=0.28),
    "+ soft overlong penalty": dict(overlong_buffer=0.25),
    "+ token mean": dict(aggregation="token_mean"),
    "+ dynamic sampling": dict(dynamic_sampling=True),
}
BINDS = {"truncated": "truncated", "clip_ratio/high": "clipped above", "frac_reward_zero_std": "tied"}


def final_accuracy(runs: list[Rows]) -> np.ndarray:
    return column(runs, "accuracy")[:, -10:].mean(1)


def study(s: Study) -> None:
    flags: dict[str, Any] = dict(
        max_ones=6, max_completion_length=7, prompts_per_step=6, num_generations=16, minibatches=2, num_iterations=2,
        max_steps=s.steps(40),
    )  # fmt: skip
    variants = {}
    for name, change in CHANGES.items():
        variants[name] = flags = flags | change
    results = s.over_seeds(train_copy, variants)

    figure, (by_step, paired) = new_figure(1, 2, 5.5, 3.6)
    for name, runs in results.items():
        band(by_step, column(runs, "step")[0], column(runs, "accuracy"), name)
        binds = (f"{title} {summary(column(runs, metric).mean(1))}" for metric, title in BINDS.items())
        tokens = column(runs, "total_tokens")[:, -1].mean()
        print(f"{name:26} accuracy {summary(final_accuracy(runs))}", *binds, f"tokens {tokens:.0f}", sep="  ")
    by_step.set(xlabel="step", title="accuracy of all samples")

    print("the change in accuracy over the last ten steps, paired by seed, with its 95% interval")
    for row, (before, after) in enumerate(pairwise(results)):
        mean, low, high = mean_interval((final_accuracy(results[after]) - final_accuracy(results[before])).tolist())
        paired.errorbar(mean, -row, xerr=[[mean - low], [high - mean]], fmt="o", color="C0")
        print(f"{after:26} {mean:.3f} [{low:.3f}, {high:.3f}]")
    paired.axvline(0, color="grey", linewidth=0.8)
    paired.set_yticks(range(0, 1 - len(CHANGES), -1), list(CHANGES)[1:])
    paired.set(title="what each change adds, with its 95% interval", xlabel="accuracy")
    s.save(figure, "dapo_ablation")


if __name__ == "__main__":
    launch(study, __doc__, full_seeds=24)
