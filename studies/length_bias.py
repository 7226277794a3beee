"""Do wrong answers grow under sequence_mean, and not under token_mean and constant (Dr. GRPO's claim)?

The reward depends on the first token and on luck, and not on length.
"""

from typing import Any

from plain_grpo import cli

import plots
import toy_copy_task
from studies.harness import Rows, Study, curves, launch, new_run, steps_of


def first_token(completions: list[str], random_seeds: list[int]) -> list[float]:
    """Right 7 times in 10 after a first 1, and 3 times in 10 otherwise, so that wrong answers never die out."""
    return [float(seed % 10 < (7 if text.startswith("1") else 3)) for text, seed in zip(completions, random_seeds)]


def experiment(flags: dict[str, Any], seed: int) -> Rows:
    task = toy_copy_task.load(cli.resolve(flags))
    task.rewards["first_token"] = first_token
    return list(steps_of(new_run(flags, seed, task)))


def study(s: Study) -> None:
    common = dict(
        reward_funcs=["first_token"], max_completion_length=24, beta=0.0, num_iterations=1, num_generations=32
    )
    aggregations = ("sequence_mean", "token_mean", "constant")
    variants = {name: common | dict(aggregation=name, max_steps=s.steps(80)) for name in aggregations}
    figure, axes = plots.new_figure(1, 3)
    panels = {"length/wrong": "length of wrong answers", "length/right": "length of right answers", "reward": "reward"}
    curves(axes, s.over_seeds(experiment, variants), panels)
    s.save(figure, "length_bias")


if __name__ == "__main__":
    launch(study, __doc__)
