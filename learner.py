"""The policy with its optimizer: whose turn each micro-batch is, and one step of AdamW on the summed gradient."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn.utils import clip_grad_norm_

import interrupt
import parallel
import sharding
from config import Config
from errors import UserError, out_of_memory
from model import GPT
from packing import AnySample, deal
from weights import is_sharded

MAX_SKIPS_IN_A_ROW = 5
REMEDY = "Lower --microbatch_tokens, or add --gradient_checkpointing, --lora_rank or --fsdp."


@dataclass
class Learner:
    policy: GPT
    optimizer: torch.optim.Optimizer
    updates: int = 0  # optimizer steps taken
    skipped: int = 0  # and not taken, because the gradient was not finite
    skipped_in_a_row: int = 0


def make_learner(policy: GPT, cfg: Config) -> Learner:
    trained = [p for p in policy.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    return Learner(policy, torch.optim.AdamW(groups, cfg.learning_rate, fused=True))


def microbatches(samples: Sequence[AnySample], cfg: Config) -> list[list[AnySample]]:
    assert cfg.microbatch_tokens, "memory.fit chooses it"
    return deal(samples, parallel.world(), cfg.microbatch_tokens)


def my_turns(batches: Sequence[Sequence], cfg: Config) -> Iterator[int]:
    """Which of the micro-batches this rank runs. Sharded ranks run in step, so the empty ones too."""
    for i in range(parallel.rank(), len(batches), parallel.world()):
        if is_sharded(cfg):
            interrupt.agree()
            yield i
        elif batches[i]:
            interrupt.poll()
            yield i
    interrupt.agree()


def sum_gradients(policy: GPT, cfg: Config) -> None:
    trained = [p for p in policy.parameters() if p.requires_grad]
    for p in trained:
        if p.grad is None:  # skipped work is a gradient of 0, and Adam must step on it as if the work had been done
            p.grad = torch.zeros_like(p)
    if not is_sharded(cfg):  # FSDP has summed during backward
        parallel.sum_gradients(trained)


def optimizer_step(learner: Learner, cfg: Config) -> dict[str, float]:
    """The norm is the same number on every rank, so they all skip a bad gradient, or none does."""
    rate = cfg.learning_rate * min(1, (learner.updates + 1) / max(cfg.warmup_steps, 1))
    with out_of_memory("updating the weights", "Add --fsdp or --lora_rank."):
        sum_gradients(learner.policy, cfg)
        norm = float(sharding.whole(clip_grad_norm_(learner.policy.parameters(), cfg.max_grad_norm or math.inf)))
        if math.isfinite(norm):
            for group in learner.optimizer.param_groups:
                group["lr"] = rate
            learner.optimizer.step()
            learner.updates, learner.skipped_in_a_row = learner.updates + 1, 0
        else:
            learner.skipped, learner.skipped_in_a_row = learner.skipped + 1, learner.skipped_in_a_row + 1
            parallel.warn(f"the gradient is not finite, so this update is skipped ({learner.skipped} so far)")
    learner.optimizer.zero_grad()
    if learner.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
        raise UserError(
            f"the gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row. Lower --learning_rate, or check the "
            "scale of the rewards. The last checkpoint is untouched."
        )
    return {"grad_norm": norm, "learning_rate": rate}
