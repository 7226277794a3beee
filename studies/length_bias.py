"""Do wrong answers grow under sequence_mean, and not under token_mean and constant (Dr. GRPO's claim)?

The policy is two numbers. Luck puts each answer on a right or a wrong branch, and each branch has its own chance of
stopping at every token. So length never changes the reward. A small GPT, whose reward depends on its first token and
on luck, is reported beside it.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

import grpo
import toy_copy_task
from plain_grpo import cli
from plain_grpo.logs.curves import new_figure
from studies.harness import Rows, Study, column, curves, launch, new_run, steps_of, summary

PROMPTS, G, START, LIMIT = 8, 8, 8, 64  # answers have about START tokens at first, and at most LIMIT


def two_branches(flags: dict[str, Any], seed: int) -> Rows:
    cfg, generator = grpo.Objective(aggregation=flags["aggregation"]), torch.Generator().manual_seed(seed)
    stop_logits = torch.full((2,), -math.log(START - 1), requires_grad=True)  # of the wrong branch, and of the right
    optimizer, rows = torch.optim.Adam([stop_logits], lr=0.02), []
    for step in range(1, flags["max_steps"] + 1):
        right = torch.rand(PROMPTS * G, generator=generator) < 0.5
        logit = stop_logits[right.long(), None].expand(-1, LIMIT)  # (completions, tokens)
        stops = torch.rand(logit.shape, generator=generator) < logit.sigmoid()
        mask = stops.cumsum(1) - stops.long() == 0  # through the first stop
        logp, lengths = F.logsigmoid(torch.where(stops, logit, -logit)), mask.sum(1)

        advantage = grpo.advantages(right.float().view(PROMPTS, G), cfg).view(-1, 1).expand_as(logp)
        old = logp.detach()
        tokens = grpo.Tokens(logp, old, old, old, torch.zeros_like(old), advantage, mask)
        (weights,) = grpo.token_weights([lengths.tolist()], LIMIT, cfg)
        optimizer.zero_grad()
        grpo.loss(tokens, weights, cfg)[0].backward()
        optimizer.step()
        means = [float(lengths[branch].float().mean()) for branch in (~right, right)]
        rows.append({"step": step, "length/wrong": means[0], "length/right": means[1]})
    return rows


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
    variants = {name: dict(aggregation=name, max_steps=s.steps(300)) for name in aggregations}
    figure, axes = new_figure(1, 2)
    panels = {"length/wrong": "length of wrong answers", "length/right": "length of right answers"}
    curves(axes, s.over_seeds(two_branches, variants), panels)

    print("the small GPT")
    variants = {name: common | dict(aggregation=name, max_steps=s.steps(80)) for name in aggregations}
    for name, runs in s.over_seeds(experiment, variants).items():
        print(f"{name:34}", *(f"{key} {summary(column(runs, key)[:, -10:].mean(1))}" for key in panels), sep="  ")
    s.save(figure, "length_bias")


if __name__ == "__main__":
    launch(study, __doc__)
