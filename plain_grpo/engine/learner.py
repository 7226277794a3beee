"""The policy with its optimizer, and the parts of train.optimizer_step."""

import math
from dataclasses import dataclass, field

import torch
from torch.nn.utils import clip_grad_norm_

from plain_grpo.base import parallel
from plain_grpo.base.errors import UserError
from plain_grpo.config import Config
from plain_grpo.engine import sharding
from plain_grpo.engine.early_sum import EarlySum
from plain_grpo.engine.weights import is_sharded

from model import GPT

MAX_SKIPS_IN_A_ROW = 5
REMEDY = "Lower --microbatch_tokens, or add --gradient_checkpointing, --lora_rank or --fsdp."


@dataclass
class Learner:
    policy: GPT
    optimizer: torch.optim.Optimizer
    updates: int = 0  # optimizer steps taken
    skipped: int = 0  # and not taken, because the gradient was not finite
    skipped_in_a_row: int = 0
    early_sum: EarlySum | None = field(default=None, kw_only=True)  # with several ranks, unless FSDP does the summing


def make_learner(policy: GPT, cfg: Config) -> Learner:
    trained = [p for p in policy.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    betas = (cfg.adam_beta1, cfg.adam_beta2)
    optimizer = torch.optim.AdamW(groups, cfg.learning_rate, betas, cfg.adam_epsilon, fused=True)
    sums = parallel.world() > 1 and not is_sharded(cfg)
    return Learner(policy, optimizer, early_sum=EarlySum(trained[::-1]) if sums else None)


def sum_gradients(policy: GPT, cfg: Config, early_sum: EarlySum | None = None) -> None:
    trained = [p for p in policy.parameters() if p.requires_grad]
    for p in trained:
        if p.grad is None:  # skipped work is a gradient of 0, and Adam must step on it as if the work had been done
            p.grad = torch.zeros_like(p)
    if early_sum:
        early_sum.finish()
    elif not is_sharded(cfg):  # FSDP has summed during backward
        parallel.sum_gradients(trained)


def clip_gradient(policy: GPT, max_norm: float) -> float:
    """Returns the norm before clipping. It is the same on every rank, so all skip a bad gradient, or none does."""
    return float(sharding.whole(clip_grad_norm_(policy.parameters(), max_norm or math.inf)))


def learning_rate(updates: int, cfg: Config) -> float:
    """For the optimizer step that follows `updates` earlier ones. It has no state, so a resumed run is exact."""
    total = cfg.max_steps * cfg.minibatches * cfg.num_iterations
    warmup = cfg.warmup_steps or math.ceil(cfg.warmup_ratio * total)
    if updates < warmup:  # transformers starts at 0, which would waste the first update
        return cfg.learning_rate * ((updates + 1) / warmup)
    progress = min((updates - warmup) / max(total - warmup, 1), 1)
    if cfg.lr_scheduler_type == "linear":
        return cfg.learning_rate * (1 - progress)
    if cfg.lr_scheduler_type == "cosine":
        return cfg.learning_rate * (1 + math.cos(math.pi * progress)) / 2
    return cfg.learning_rate


def count_update(learner: Learner, taken: bool) -> None:
    if taken:
        learner.updates, learner.skipped_in_a_row = learner.updates + 1, 0
        return
    learner.skipped, learner.skipped_in_a_row = learner.skipped + 1, learner.skipped_in_a_row + 1
    parallel.warn(f"the gradient is not finite, so this update is skipped ({learner.skipped} so far)")
    if learner.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
        raise UserError(
            f"the gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row. Lower --learning_rate, or check the "
            "scale of the rewards. The last checkpoint is untouched."
        )
