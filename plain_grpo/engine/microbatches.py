"""Micro-batches over the ranks: cutting them, whose turn each one is, running them, and adding up the results.

Every rank must make the same calls of `all_logprobs` and `add_up`, and under --fsdp of `batch_logprobs`: they are
collectives. They are also the points at which a signal can stop an update.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from plain_grpo.base import interrupt, parallel
from plain_grpo.base.errors import out_of_memory
from plain_grpo.config import Config
from plain_grpo.engine import routing
from plain_grpo.engine.early_sum import EarlySum
from plain_grpo.engine.learner import REMEDY
from plain_grpo.engine.packing import AnySample, deal, token_logprobs
from plain_grpo.engine.weights import is_sharded

from model import GPT, Sample


def microbatches(samples: Sequence[AnySample], cfg: Config) -> list[list[AnySample]]:
    assert cfg.microbatch_tokens, "memory.fit chooses it"
    return deal(samples, parallel.world(), cfg.microbatch_tokens)


def my_turns(batches: Sequence[Sequence], cfg: Config, early_sum: EarlySum | None = None) -> Iterator[int]:
    """Which of the micro-batches this rank runs. Sharded ranks run in step, so the empty ones too."""
    mine = [i for i in range(parallel.rank(), len(batches), parallel.world()) if batches[i] or is_sharded(cfg)]
    for i in mine:
        if early_sum and i == mine[-1]:
            early_sum.begin()
        yield i


def batch_logprobs(
    model: GPT, batch: Sequence[Sample], cfg: Config, with_entropy: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """One micro-batch's log-probs, entropies and mask, all (B, T)."""
    _may_stop(cfg)
    with routing.watching(model, batch, replay=cfg.routing_replay != "none") as live:
        result = token_logprobs(model, batch, cfg.temperature, with_entropy)
    routing.note_changes(model, batch, live)
    return result


def _may_stop(cfg: Config) -> None:
    if is_sharded(cfg):
        interrupt.agree()
    else:
        interrupt.poll()


@torch.no_grad()
@out_of_memory("computing the old or the reference log-probs", REMEDY)
def all_logprobs(model: GPT, samples: Sequence[Sample], cfg: Config, is_old: bool = False) -> list[np.ndarray]:
    """The log-probs of every sample's tokens, on every rank, without a gradient.

    If it `is_old`, the pass of a mixture replays the sampler's routes or records its own, as --routing_replay says.
    """
    batches, mine = microbatches(samples, cfg), {}
    for i in my_turns(batches, cfg):
        _may_stop(cfg)
        with routing.watching(model, batches[i], replay=is_old and cfg.routing_replay == "sampler") as live:
            logp = token_logprobs(model, batches[i], cfg.temperature)[0].cpu().numpy()
        routes = live if is_old and cfg.routing_replay == "old" else []
        mine[i] = [row[: s.length].copy() for s, row in zip(batches[i], logp)], routes
    interrupt.agree()
    by_sample: dict[int, np.ndarray] = {}
    for share in parallel.gather(mine):
        for i, (rows, routes) in share.items():
            by_sample.update(zip(map(id, batches[i]), rows))
            for s, taken in zip(batches[i], routes):
                s.routes = taken
    return [by_sample[id(s)] for s in samples]


def add_up(stats: list[dict[str, Tensor]]) -> dict[str, float]:
    """The sums, by name, over the micro-batches of all ranks."""
    interrupt.agree()
    total: Counter = Counter()
    for share in parallel.gather([{name: float(x) for name, x in batch.items()} for batch in stats]):
        for numbers in share:
            total.update(numbers)
    return dict(total)
