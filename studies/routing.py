"""A toy mixture of experts, far off-policy: GRPO without routing replay, GRPO with it, and GSPO.

The model has 8 experts, of which a token takes 2, and a rollout has 8 updates.
"""

from dataclasses import replace

import numpy as np
import torch

import toy_copy_task
import train
from plain_grpo import cli
from plain_grpo.engine.experts import MoE
from plain_grpo.logs.curves import new_figure
from plain_grpo.run.report import step_metrics
from plain_grpo.run.state import Run
from rollout import Rollout
from studies.harness import Rows, Study, column, curves, launch, new_run, summary

VARIANTS: dict[str, dict] = {
    "GRPO": dict(routing_replay="none", epsilon_high=0.2),
    "GRPO with replay": dict(routing_replay="sampler", epsilon_high=0.2),
    "GSPO": dict(routing_replay="none", algo="gspo"),
}
PANELS = {
    "routes_changed": "share of routes changed",
    "spread": "std of the tokens' log-ratios",
    "accuracy": "accuracy",
}


@torch.no_grad()
def spread(run: Run, rollout: Rollout) -> float | None:
    """After the rollout's last update, and routed as in its updates."""
    trained = [c for c in rollout.completions if c.old is not None]
    if not trained:
        return None
    logp, _, mask = run.policy.logprobs(trained, run.cfg.temperature)
    return float(np.std(logp[mask].numpy() - np.concatenate([c.old for c in trained if c.old is not None])))


def train_mixture(flags: dict, seed: int) -> Rows:
    task = toy_copy_task.load(cli.resolve({"task": "copy"}))
    assert task.architecture
    dense = replace(task.architecture, gpt2=False, qk_norm=True, qkv_bias=False, proj_bias=False, mlp_bias=False)
    task.architecture = replace(dense, moe=MoE(experts=8, active=2, width=32))
    run, rows = new_run(flags, seed, task), []
    while run.step < run.cfg.max_steps:
        rollout = train.step(run)
        rows.append(step_metrics(run, rollout) | {"spread": spread(run, rollout)})
    return rows


def study(s: Study) -> None:
    common = dict(beta=0.0, num_generations=32, minibatches=2, num_iterations=4, max_steps=s.steps(30))
    results = s.over_seeds(train_mixture, {name: flags | common for name, flags in VARIANTS.items()})
    figure, axes = new_figure(1, 3)
    print("the last ten steps")
    curves(axes, results, PANELS)
    print("the first ten steps")
    for variant, runs in results.items():
        early = {name: np.ma.masked_invalid(column(runs, name)[:, :10]).mean(1) for name in PANELS}
        print(f"{variant:34}", *(f"{name} {summary(values)}" for name, values in early.items()), sep="  ")
    s.save(figure, "routing")


if __name__ == "__main__":
    launch(study, __doc__)
