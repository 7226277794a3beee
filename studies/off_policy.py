"""Far off-policy, which surrogate holds up: clip, clip-higher, GSPO or CISPO?

One set of runs makes 8 updates a rollout. The other makes two, from a sampler up to 7 steps stale, with --tis_cap 2.
"""

from plain_grpo.logs.curves import new_figure
from studies.harness import Study, curves, launch, train_copy

SURROGATES: dict[str, dict] = {
    "clip": dict(epsilon_high=0.2),
    "clip-higher": dict(epsilon_high=0.28),
    "GSPO": dict(algo="gspo"),
    "CISPO": dict(algo="cispo"),
}
REGIMES: dict[str, dict] = {
    "8 updates a rollout": dict(minibatches=2, num_iterations=4, max_steps=30),
    "stale sampler, with TIS": dict(sampler_refresh_every=8, tis_cap=2.0, max_steps=64),
}


def study(s: Study) -> None:
    figure, axes = new_figure(2, 3)
    for row, (regime, schedule) in enumerate(REGIMES.items()):
        print(regime)
        common = schedule | dict(beta=0.0, num_generations=32, max_steps=s.steps(schedule["max_steps"]))
        results = s.over_seeds(train_copy, {name: flags | common for name, flags in SURROGATES.items()})
        panels = {"accuracy": f"accuracy, {regime}", "entropy": "entropy", "clip_ratio": "share of tokens clipped"}
        curves(axes[3 * row : 3 * row + 3], results, panels)
    s.save(figure, "off_policy")


if __name__ == "__main__":
    launch(study, __doc__)
