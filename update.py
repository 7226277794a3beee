"""A rollout to gradients: the old and the reference log-probs, then the loss, a micro-batch at a time."""

from collections import Counter

import torch
from torch import Tensor

import grpo
import lora
import parallel
from completion import Completion
from config import Config
from credit import assign_advantages
from errors import out_of_memory
from learner import REMEDY, Learner, microbatches, my_turns, optimizer_step
from model import GPT
from packing import pad, token_logprobs
from rollout import Rollout, minibatches
from scoring import Reward


def needs_gradient(c: Completion, cfg: Config) -> bool:
    """With no advantage, and no KL or entropy in the loss, its gradient is exactly 0. In most runs, that is most."""
    regularised = cfg.kl_in_loss or cfg.entropy_coef
    local_mean = cfg.aggregation == "microbatch_mean"  # its weights depend on who shares a micro-batch
    return bool(regularised or local_mean or c.advantage.any())


@torch.no_grad()
def record_logprobs(name: str, model: GPT, completions: list[Completion], cfg: Config) -> None:
    """Set `name` on every completion, on every rank."""
    batches, mine = microbatches(completions, cfg), {}
    with out_of_memory(f"computing the {name} log-probs", REMEDY):
        for i in my_turns(batches, cfg):
            logp = token_logprobs(model, batches[i], cfg.temperature)[0].cpu().numpy()
            mine[i] = [row[: len(c.ids)].copy() for c, row in zip(batches[i], logp)]
    for share in parallel.gather(mine):
        for i, rows in share.items():
            for c, row in zip(batches[i], rows):
                setattr(c, name, row)


def prepare(rollout: Rollout, policy: GPT, reference: GPT | None, rewards: list[Reward], cfg: Config) -> None:
    """All that must be known before the weights move: advantages, and only those extra passes that are needed."""

    def record(completions: list[Completion], old: bool) -> None:
        if old:
            record_logprobs("old", policy, completions, cfg)
        if cfg.beta:
            with lora.disabled(policy) as base:
                record_logprobs("ref", reference or base, completions, cfg)

    if cfg.kl_in_reward:  # the advantages need every completion's KL
        record(rollout.completions, old=True)
        assign_advantages(rollout, rewards, cfg)
    else:  # the advantages tell which completions can be skipped
        assign_advantages(rollout, rewards, cfg)
        batches = minibatches(rollout, cfg)
        first_pass = [c for batch in batches[: cfg.minibatches] for c in batch]
        record([c for c in first_pass if needs_gradient(c, cfg)], old=len(batches) > 1)


def forward(policy: GPT, batch: list[Completion], cfg: Config) -> grpo.Tokens:
    logp, entropy, mask = token_logprobs(policy, batch, cfg.temperature, bool(cfg.entropy_coef))  # (B, T)

    def column(rows: list) -> Tensor:
        """`old` is not recorded for a single update, nor `ref` at beta 0. They are then the policy's own."""
        return logp.detach() if any(row is None for row in rows) else pad(rows, logp.device)

    return grpo.Tokens(
        logp=logp,
        old=column([c.old for c in batch]),
        sampled=column([c.logp for c in batch]),
        ref=column([c.ref for c in batch]),
        entropy=entropy,
        advantage=column([c.advantage for c in batch]),
        mask=mask,
    )


def backward(policy: GPT, completions: list[Completion], cfg: Config) -> dict[str, float]:
    """Add this rank's share of one optimizer step's gradient to the policy's. Returns the sums of grpo.loss."""
    batches = microbatches([c for c in completions if needs_gradient(c, cfg)], cfg)
    skipped = [c for c in completions if not needs_gradient(c, cfg)]  # they stay in the denominator
    lengths = [[len(c.ids) for c in batch] for batch in [*batches, skipped]]
    weights = grpo.token_weights(lengths, cfg.max_completion_length, cfg)
    sums = []
    with out_of_memory("computing the gradient", REMEDY):
        for i in my_turns(batches, cfg):
            loss, stats = grpo.loss(forward(policy, batches[i], cfg), weights[i].to(policy.device), cfg)
            loss.backward()
            sums.append(stats)
    total: Counter = Counter(active_tokens=sum(map(sum, lengths)))
    for share in parallel.gather([{name: float(x) for name, x in stats.items()} for stats in sums]):
        for numbers in share:
            total.update(numbers)
    return dict(total)


def update(learner: Learner, rollout: Rollout, cfg: Config) -> None:
    for batch in minibatches(rollout, cfg)[len(rollout.updates) :]:  # a resumed rollout has had some of them
        stats = backward(learner.policy, batch, cfg)
        rollout.updates.append(stats | optimizer_step(learner, cfg))
