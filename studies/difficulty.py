"""How does a prompt's difficulty set its speed of learning, and what does dividing by the std change?

First the policy is one logit, which sets the chance of a right answer. Then each of three types of prompt chooses among
four strategies with given success rates.
"""

import math

import numpy as np
import torch

import grpo
from plain_grpo.logs.curves import new_figure
from studies.harness import Study, band, launch, summary
from studies.table_policy import ascent, gradient

G, STARTS = 8, (0.6, 0.2, 0.02)
SCALES = {"with the std": grpo.Objective(), "without": grpo.Objective(scale_rewards="none")}
SUCCESS = torch.tensor([[0.95, 0.7, 0.6, 0.5], [0.6, 0.3, 0.2, 0.1], [0.15, 0.03, 0.01, 0.01]])  # easy, medium, hard


def one_logit(cfg: grpo.Objective, seed: int, steps: int) -> np.ndarray:
    """(steps + 1, policies): the chance of the right answer. Plain gradient ascent on the group's summed objective."""
    generator, logit, history = torch.Generator().manual_seed(seed), torch.tensor(STARTS).logit(), []
    for _ in range(steps + 1):
        history.append(logit.sigmoid())
        logits = torch.stack([logit, 0 * logit], 1)
        logit = logit + 0.03 * G * gradient(logits, torch.eye(2)[[0, 0, 0]], G, cfg, generator)[:, 0]
    return torch.stack(history).numpy()


def table(cfg: grpo.Objective, seed: int, steps: int) -> np.ndarray:
    """(steps + 1, prompt types): the chance of choosing the best strategy."""
    generator, logits, history = torch.Generator().manual_seed(seed), torch.zeros_like(SUCCESS), []
    for _ in range(steps + 1):
        history.append(logits.softmax(1)[:, 0])
        logits = logits + 0.03 * G * gradient(logits, SUCCESS, G, cfg, generator)
    return torch.stack(history).numpy()


def expected_update(p: float, cfg: grpo.Objective) -> float:
    """Exact: a sum over the number of right answers in the group."""
    wrong = (torch.arange(G) >= torch.arange(G + 1)[:, None]).long()  # row k has k right answers
    logits = torch.tensor([p, 1 - p]).log().repeat(G + 1, 1).requires_grad_()
    updates = ascent(logits, wrong, grpo.advantages(1.0 - wrong, cfg), cfg)[:, 0]
    return sum(math.comb(G, k) * p**k * (1 - p) ** (G - k) * float(updates[k]) for k in range(G + 1))


def study(s: Study) -> None:
    figure, (left, middle, right) = new_figure(1, 3)
    steps, rates = s.steps(600), np.linspace(0.01, 0.99, 99)
    for (scale, cfg), line in zip(SCALES.items(), ("-", "--")):
        runs, tables = (np.array([f(cfg, seed, steps) for seed in s.seeds]) for f in (one_logit, table))
        for i, (start, goal, kind) in enumerate(zip(STARTS, (0.9, 0.5, 0.5), ("easy", "medium", "hard"))):
            label = f"from {start:.0%}" if line == "-" else None  # six entries would cover the curves
            band(left, range(steps + 1), runs[..., i], label, color=f"C{i}", ls=line)
            band(right, range(steps + 1), tables[..., i], f"{kind}, {scale}", color=f"C{i}", ls=line)
            reached = [float(np.argmax(run >= goal)) or math.nan for run in runs[..., i]]
            print(
                f"{scale}: {start:.0%} to {goal:.0%} in {summary(reached, '.0f')} steps ({np.isfinite(reached).sum()} "
                f"seeds); {kind} prompts end on the best strategy at {summary(tables[:, -1, i], '.2f')}"
            )
        middle.plot(
            rates, [expected_update(p, cfg) / expected_update(0.5, cfg) for p in rates], "k", ls=line, label=scale
        )
    left.set(xlabel="step", title="one logit: pass rate", xscale="symlog", xlim=(0, None))
    middle.set(xlabel="pass rate", title="exact expected update / its peak")
    right.set(xlabel="step", title="table: chance of the best strategy")
    s.save(figure, "difficulty")


if __name__ == "__main__":
    launch(study, __doc__)
