"""Does skipping the prompts that keep tying save tokens? Plain GRPO, dynamic sampling and --selection frontier.

The task is to reverse 2 to 6 digits. All three start from one model that has seen some worked examples, so that some
prompts are always solved, some never, and the rest lie between.
"""

from dataclasses import replace
from functools import cache

import numpy as np

import train
from model import GPTConfig
from plain_grpo.commands import sft
from plain_grpo.engine import weights
from plain_grpo.logs.curves import new_figure
from plain_grpo.run.rollouts import sample_test
from plain_grpo.run.state import Run
from rollout import Completion, Task, Tokenizer
from studies.harness import Study, band, launch, new_run, summary
from toy_copy_task import copy

END, PROMPTS = 10, 512
FLAGS = dict(prompts_per_step=16, num_generations=8, num_iterations=1, beta=0.0, max_completion_length=8)
METHODS: dict[str, dict] = {
    "GRPO": {},
    "dynamic sampling": {"dynamic_sampling": True},
    "frontier": {"selection": "frontier"},
}


def reversing() -> Task:
    rng, texts = np.random.default_rng(0), dict[str, None]()
    while len(texts) < 2 * PROMPTS:
        texts["".join(map(str, rng.integers(10, size=rng.integers(2, 7))))] = None
    rows = [{"prompt": text, "answer": text[::-1]} for text in map(str, rng.permutation(list(texts)))]
    tokenizer = Tokenizer(
        encode=lambda prompts: [[*map(int, prompt), END] for prompt in prompts],
        decode=lambda ids: "".join(map(str, ids)),
        size=END + 1,
        stop_ids=(END,),
    )
    sizes = dict(layers=2, width=64, heads=4, kv_heads=4, head_dim=16, mlp_width=128)
    architecture = GPTConfig(END + 1, END + 1, context=16, tied=False, **sizes)  # type: ignore[arg-type]
    return Task(rows[:PROMPTS], rows[PROMPTS:], {"copy": copy}, tokenizer, architecture)


def accuracy(run: Run) -> float:
    return float(
        np.mean([bool(c.right) for group in sample_test(run.sampler, run.env, run.cfg, 2, 1.0) for c in group])
    )


@cache
def warm_start(seed: int, most_steps: int) -> Run:
    """Supervised steps on fresh examples, which it cannot learn by heart, until it solves half of the prompts."""
    run, rng = new_run(FLAGS, seed, reversing()), np.random.default_rng([seed, 1])
    held_out = {tuple(problem.ids[:-1]) for problem in run.env.test}
    run = replace(run, cfg=replace(run.cfg, **sft.OBJECTIVE), env=replace(run.env, test=run.env.train))  # type: ignore[arg-type]
    while run.step < most_steps and (run.step % 10 or accuracy(run) < 0.5):
        drawn = [rng.integers(10, size=rng.integers(2, 7)).tolist() for _ in range(32)]
        sft.step(run, [Completion([*x, END], [*x[::-1], END]) for x in drawn if tuple(x) not in held_out])
    return run


def experiment(variant: tuple[dict, int], seed: int) -> np.ndarray:
    """(points, 3): the tokens sampled, held-out accuracy, and passes over the prompts."""
    flags, budget = variant
    run = new_run(FLAGS | flags | {"learning_rate": 1e-4}, seed, reversing())
    weights.copy_weights(warm_start(seed, budget // 100).policy, run.policy)
    points = []
    for tokens in np.linspace(0, budget, 11):
        while run.tokens < tokens:
            train.step(run)
        points.append((run.tokens, accuracy(run), run.cursor / PROMPTS))
    return np.array(points)


def study(s: Study) -> None:
    budget = 5000 if s.quick else 200_000
    results = s.over_seeds(experiment, {name: (flags, budget) for name, flags in METHODS.items()})
    figure, (ax,) = new_figure(1, 1, 6, 3.4)
    ends = [points[-1, 1] for points in results["dynamic sampling"]]
    for name, runs in results.items():
        tokens, right, epochs = np.array(runs).transpose(2, 0, 1)  # each (seeds, points)
        band(ax, tokens.mean(0), right, name)
        early = [np.interp(budget * 2 / 3, x, y) for x, y in zip(tokens, right)]
        needed = [
            f"{x[y >= end][0] / budget:.1f}" if y.max() >= end else "more" for x, y, end in zip(tokens, right, ends)
        ]
        print(f"{name:17} start {summary(right[:, 0])}  at two thirds {summary(early)}  end {summary(right[:, -1])}")
        print(
            f"{'':17} {epochs[:, -1].mean():.0f} epochs; share of the tokens to end as dynamic sampling does:", *needed
        )
    ax.set(xlabel="sampled tokens", ylabel="held-out accuracy")
    s.save(figure, "curriculum")


if __name__ == "__main__":
    launch(study, __doc__, full_seeds=3)
