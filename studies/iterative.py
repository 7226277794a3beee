"""Iterative GRPO (DeepSeekMath): does retraining a learned reward model on fresh samples beat a frozen one?

The policy sees only the learned reward. The true one labels the reward model's data, and is logged with weight 0.
"""

import random
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from model import Sample
from plain_grpo.logs.curves import new_figure
from plain_grpo.run.rollouts import sample_test
from rollout import Completion, Reward
from studies.harness import Rows, Study, curves, launch, new_run, steps_of
from studies.scalar_head import ScalarHead

ROUND = 20  # steps between two trainings of the reward model


def judge(model: ScalarHead, samples: list[Sample]) -> Tensor:
    """The logit of being right. One more token makes the model read a completion's last one too."""
    scores, _ = model([Sample(s.prompt_ids, [*s.ids, 0]) for s in samples])
    return scores[range(len(samples)), [len(s.ids) for s in samples]]


def fit(model: ScalarHead, labelled: list[Completion], steps: int, rng: random.Random) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0)
    for _ in range(steps):
        batch = rng.sample(labelled, 64)
        F.binary_cross_entropy_with_logits(
            judge(model, [*batch]), torch.tensor([float(bool(c.right)) for c in batch])
        ).backward()
        optimizer.step()
        optimizer.zero_grad()


def experiment(variant: tuple[bool, int], seed: int) -> Rows:
    iterate, steps = variant
    flags = dict(num_generations=32, max_steps=steps, reward_weights=[0.0], reference_reset_every=ROUND * iterate)
    run, rng, rows = new_run(flags, seed), random.Random(seed), []
    model, encoded = ScalarHead(run.policy), {p.text: p.ids for p in run.env.train}
    history: list[Completion] = []

    @torch.no_grad()
    def learned(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
        return judge(model, [Sample(encoded[p], ids) for p, ids in zip(prompts, completion_ids)]).sigmoid().tolist()

    def retrain() -> None:
        groups = sample_test(
            run.sampler, run.env, replace(run.cfg, seed=seed + 1000 * run.step), n=100, temperature=1.0
        )
        fresh = [c for group in groups for c in group]
        fit(model, fresh + rng.sample(history, min(len(history), len(fresh) // 9)), steps, rng)  # a tenth is replay
        history.extend(fresh)

    run.env.rewards.append(Reward("learned", learned, 1.0))
    retrain()
    for row in steps_of(run):
        rows.append(row)
        if iterate and run.step % min(ROUND, steps - 1) == 0 and run.step < steps:
            retrain()
    return rows


def study(s: Study) -> None:
    variants = {"frozen reward model": (False, s.steps(100)), "retrained, reference reset": (True, s.steps(100))}
    figure, axes = new_figure(1, 2, 5.5, 3.4)
    curves(axes, s.over_seeds(experiment, variants), {"reward": "learned reward", "accuracy": "true accuracy"})
    s.save(figure, "iterative")


if __name__ == "__main__":
    launch(study, __doc__)
