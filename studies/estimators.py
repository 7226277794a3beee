"""How biased and how noisy is each baseline's gradient, against the exact one, as the group grows?

The policy chooses among 5 strategies for each of 8 types of prompt, so its exact gradient is known. A bias of 0.02 of
that gradient's norm, or an angle of 1 degree, is the noise of 20,000 trials.
"""

import numpy as np
import torch

import grpo
from plain_grpo.logs.curves import new_figure
from studies.harness import Study, band, launch, summary
from studies.table_policy import gradient

SIZES = (2, 4, 8, 16, 32)
ESTIMATORS = {
    "REINFORCE": dict(baseline="none", scale_rewards="none"),
    "group mean": dict(scale_rewards="none"),
    "RLOO": dict(baseline="leave_one_out", scale_rewards="none"),
    "GRPO": {},
    "ReMax": dict(baseline="greedy", scale_rewards="none"),
}


def measure(settings: dict, G: int, seed: int, trials: int) -> tuple[float, float, float]:
    """On 8 random prompt types of 5 strategies. Adam ignores a gradient's scale, so the last two ignore it too."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(8, 5, generator=generator)
    success = (torch.linspace(-3, 3, 8)[:, None] + 1.5 * torch.randn(8, 5, generator=generator)).sigmoid()
    probs = logits.softmax(1)
    exact = (probs * (success - (probs * success).sum(1, keepdim=True))).flatten()
    draws = gradient(logits.repeat(trials, 1), success.repeat(trials, 1), G, grpo.Objective(**settings), generator)
    mean, variance = draws.view(trials, -1).mean(0), draws.view(trials, -1).var(0).sum()
    bias, angle = (mean - exact).norm() / exact.norm(), torch.cosine_similarity(mean, exact, 0).clamp(max=1).arccos()
    return float(bias), float(angle.rad2deg()), float(variance / mean.square().sum())


def study(s: Study) -> None:
    figure, axes = new_figure(1, 3)
    titles = ("bias / the exact gradient's length", "angle to the exact gradient, degrees", "variance / squared mean")
    trials = 100 if s.quick else 20_000
    for name, settings in ESTIMATORS.items():
        results = np.array([[measure(settings, G, seed, trials) for G in SIZES] for seed in s.seeds])
        for i, (ax, title) in enumerate(zip(axes, titles)):
            band(ax, SIZES, results[..., i], None if i else name, marker="o", markersize=3)
            ax.set_xscale("log", base=2)
            ax.set(xlabel="G", title=title, xticks=SIZES, xticklabels=SIZES)
        for G in (2, 8):
            bias, angle, variance = (summary(x, ".2f") for x in results[:, SIZES.index(G)].T)
            print(f"{name:11} G = {G}: bias {bias}  angle {angle}  variance {variance}")
    axes[2].set_yscale("log")
    s.save(figure, "estimators")


if __name__ == "__main__":
    launch(study, __doc__)
