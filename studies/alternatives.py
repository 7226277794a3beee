"""What GRPO replaces: SFT, offline and online rejection sampling, DPO, PPO and VAPO, at equal generated tokens.

All start from one weak model, fine-tuned for a few steps on demonstrations of which half are wrong.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import grpo
import train
from model import pad, token_logprobs
from plain_grpo.commands import sft
from plain_grpo.commands.rejection_sample import accepted
from plain_grpo.engine import weights
from plain_grpo.logs.curves import new_figure
from plain_grpo.logs.statistics import best_of_k, pass_at_k
from plain_grpo.run.rollouts import sample_test
from plain_grpo.run.state import Run
from rollout import Completion, Rollout, minibatches
from studies.harness import Study, launch, new_run, summary
from studies.scalar_head import ScalarHead
from toy_copy_task import END

G = 8
FLAGS = dict(prompts_per_step=16, num_generations=G, beta=0.0, epsilon_high=0.2)


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """-log sigmoid(beta (chosen - rejected)), each a completion's log(pi / ref) (Rafailov et al. 2023)."""
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float = 1.0, lam: float = 0.95) -> Tensor:
    """A_t = sum_k (gamma lam)^k delta_{t+k}, with delta_t = r_t + gamma V_{t+1} - V_t (Schulman et al. 2016)."""
    values = values * mask
    delta = (rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values) * mask
    ahead = torch.arange(mask.shape[1]) - torch.arange(mask.shape[1])[:, None]  # (T, T)
    return delta @ ((gamma * lam) ** ahead.clamp(min=0) * (ahead >= 0)).T


def draw(run: Run) -> Rollout:
    rollout = train.draw_rollout(run, run.cursor + 1, run.cursor, run.env.notes)
    run.cursor, run.tokens = run.cursor + len(rollout.groups), run.tokens + sum(len(c.ids) for c in rollout.generated)
    return rollout


def imitate(run: Run, examples: list[Completion]) -> None:
    """Two supervised updates, since GRPO and PPO make two on a rollout."""
    supervised = replace(run, cfg=replace(run.cfg, **sft.OBJECTIVE))  # type: ignore[arg-type]
    for _ in range(2 * bool(examples)):
        sft.step(supervised, examples)


def demonstration(t: int, ones: int) -> Completion:
    return Completion([END + t], [1] * ones + [END])


def supervised(run: Run, budget: int) -> int:
    """It is given right answers, as many tokens of them as the others generate."""
    batch = [demonstration(t, t) for t in range(1, 5) for _ in range(4 * G)]
    for _ in range(round(budget / sum(len(c.ids) for c in batch))):
        imitate(run, batch)
    return 1


def offline_rejection(run: Run, budget: int) -> int:
    rollouts = []
    while run.tokens < budget:
        rollouts.append(draw(run))
    for rollout in rollouts:
        imitate(run, [c for group in rollout.groups for c in accepted(group)])
    return 1


def online_rejection(run: Run, budget: int) -> int:
    while run.tokens < budget:
        imitate(run, [c for group in draw(run).groups for c in accepted(group)])
    return 1


def dpo(run: Run, budget: int) -> int:
    """Offline: the starting model's samples, each wrong one paired with a right one of its group."""
    batches = []
    while run.tokens < budget:
        best = [(max(group, key=lambda c: bool(c.right)), group) for group in draw(run).groups]
        if pairs := [x for good, group in best for bad in group if good.right and not bad.right for x in (good, bad)]:
            batches.append((pairs, token_logprobs(run.policy, pairs)[0].sum(1).detach()))
    for pairs, ref in (batch for batch in batches for _ in range(2)):
        margin = token_logprobs(run.policy, pairs)[0].sum(1) - ref
        dpo_loss(margin[::2], margin[1::2], beta=0.5).backward()
        train.optimizer_step(run)
    return 2  # the policy and the reference


def adaptive_lambda(length: int) -> float:
    """1 - 1 / (0.05 L): a long completion looks further ahead, so its reward still reaches its first tokens."""
    return max(0.0, 1 - 1 / (0.05 * length))


def ppo(run: Run, budget: int, vapo: bool = False) -> int:
    """VAPO (Yue et al. 2025) is PPO with the five changes that are numbered below. Both take the token mean."""
    critic = ScalarHead(run.policy)
    optimizer = torch.optim.AdamW(critic.parameters(), run.cfg.learning_rate, weight_decay=0)
    cfg = replace(run.cfg, epsilon_high=0.28) if vapo else run.cfg  # 1. clip-higher
    while run.tokens < budget:
        critic_only = vapo and run.tokens < budget / 10  # 2. the critic first learns the value of a fixed policy
        rollout = draw(run)
        batch = rollout.completions
        rewards = pad([np.eye(len(c.ids))[-1] * c.reward for c in batch])  # (B, T), paid at the last token
        with torch.no_grad():
            values, mask = critic(batch)
        advantages = gae(rewards, values, mask)
        returns = advantages + values
        if vapo:
            returns = gae(rewards, values, mask, lam=1.0) + values  # 3. the critic's targets are unbiased
            by_row = zip(rewards[:, None], values[:, None], mask[:, None], batch)  # 4. the policy's lambda is by length
            advantages = torch.cat([gae(r, v, m, lam=adaptive_lambda(len(c.ids))) for r, v, m, c in by_row])
        whitening = grpo.Objective(baseline="batch", scale_rewards="batch")
        for c, row in zip(batch, grpo.advantages(advantages.where(mask, torch.nan), whitening).numpy()):
            c.advantage, c.old = row[: len(c.ids)], c.logp

        for minibatch in [] if critic_only else minibatches(rollout, cfg):
            train.backward(run.policy, minibatch, cfg)
            if vapo and (right := [c for c in minibatch if c.right]):  # 5. right completions are imitated too
                logp, _, of_right = token_logprobs(run.policy, right)
                (-0.1 * logp[of_right].mean()).backward()
            train.optimizer_step(run)
        for _ in range(cfg.num_iterations):
            F.mse_loss(critic(batch)[0][mask], returns[mask]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return 2  # the policy and the value model


def group_relative(run: Run, budget: int) -> int:
    while run.tokens < budget:
        train.step(run)
    return 1


METHODS: dict[str, Callable[[Run, int], int]] = {  # each trains, and returns how many models it held
    "start": lambda run, budget: 1,
    "SFT": supervised,
    "offline rejection": offline_rejection,
    "online rejection": online_rejection,
    "DPO": dpo,
    "PPO": ppo,
    "VAPO": partial(ppo, vapo=True),
    "GRPO": group_relative,
}


def experiment(variant: tuple[str, int], seed: int) -> dict[str, float]:
    method, budget = variant
    start, run, rng = new_run(FLAGS, seed), new_run(FLAGS, seed), np.random.default_rng(seed)
    for _ in range(min(10, budget // 300)):
        imitate(start, [demonstration(t, t if i % 2 else int(rng.integers(7))) for t in range(1, 5) for i in range(8)])
    weights.load(run.policy, weights.read(start.policy))  # a fresh optimizer for every method
    models = METHODS[method](run, budget)
    groups = sample_test(run.sampler, run.env, run.cfg, n=min(200, budget // 50), temperature=1.0)
    right = [[bool(c.right) for c in group] for group in groups]
    confidence = [[float(c.logp.mean()) for c in group] for group in groups]
    return {
        **{f"pass@{k}": float(np.mean([pass_at_k(len(r), sum(r), k) for r in right])) for k in (1, G)},
        f"best-of-{G} by log-prob": float(np.mean([best_of_k(x, r, G) for x, r in zip(confidence, right)])),
        "parameters held": models * sum(p.numel() for p in run.policy.parameters()),
    }


def study(s: Study) -> None:
    results = s.over_seeds(experiment, {name: (name, 600 if s.quick else 15_000) for name in METHODS})
    figure, axes = new_figure(1, 4, 3.2, 3.0)
    for ax, name in zip(axes, results["GRPO"][0]):
        values = np.array([[run[name] for run in runs] for runs in results.values()])  # (methods, seeds)
        mean = values.mean(1)
        ax.barh(list(results), mean, xerr=np.abs([values.min(1) - mean, values.max(1) - mean]), height=0.6)
        ax.set_title(name, fontsize=10)
        ax.invert_yaxis()
        ax.tick_params(labelleft=ax is axes[0])
    for method, runs in results.items():
        print(f"{method:18}", *(f"{name} {summary([run[name] for run in runs], '.2f')}" for name in runs[0]), sep="  ")
    s.save(figure, "alternatives")


if __name__ == "__main__":
    launch(study, __doc__)
