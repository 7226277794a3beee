"""The records of the sampler in model.py, and how completions move into and out of its slots.

Shapes: S slots, N new tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from plain_grpo.kernels.experts import Routes


@dataclass(frozen=True)
class Sampling:
    """How to sample."""

    max_new_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0


@dataclass
class Sample:
    """One completion, as the sampler returns it."""

    prompt_ids: list[int]
    ids: list[int]  # with the stop token, if it came
    finished: bool = True  # False if it was cut off at max_new_tokens
    logp: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (N,) under the distribution that was drawn from
    entropy: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (N,) before top-k and top-p
    # With top-k, the ids that were left to draw from: (N, top_k), padded with -1. Training renormalises over this same
    # set, or its log-probs would differ from the sampler's.
    kept: np.ndarray | None = None
    # In an episode, `ids` also holds tokens that were spliced in, such as a tool's result, and the mask is False there.
    # They are context only: every other per-token field, here and later on, has entries for the model's own alone.
    mask: np.ndarray | None = field(default=None, kw_only=True)
    routes: Routes | None = field(default=None, kw_only=True)  # only in a mixture: the experts that the tokens took

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return len(self.ids) if self.mask is None else int(self.mask.sum())


@dataclass
class Slots:
    """A row for each completion in progress. model.allocate_slots gives each field's shape and meaning."""

    cache: Tensor
    length: Tensor
    token: Tensor
    count: Tensor
    done: Tensor
    noise: Tensor
    ids: Tensor
    logp: Tensor
    entropy: Tensor
    kept: Tensor

    def first(self, rows: int, span: int | None = None) -> "Slots":
        """A view, not a copy, of the first `rows` rows, with only the first `span` tokens of their cache."""
        views = {name: tensor[:rows] for name, tensor in vars(self).items()}
        views["cache"] = self.cache[:rows, ..., :span, :]
        return replace(self, **views)


def admit(s: Slots, rows: list[int], prompts: list[list[int]], seeds: list[int], sampling: Sampling) -> None:
    """Start a completion in each of `rows`, whose cache holds its prompt already."""
    N, device = sampling.max_new_tokens, s.done.device
    at = torch.tensor(rows).to(device)
    noise = np.stack([np.random.default_rng(seed).random((N, 2), np.float32) for seed in seeds])
    s.noise[at, :N] = torch.from_numpy(noise).to(device)
    s.length[at] = torch.tensor([len(prompt) - 1 for prompt in prompts]).to(device)
    s.token[at] = torch.tensor([prompt[-1] for prompt in prompts]).to(device)
    s.count[at] = 0
    s.done[at] = False


def collect(s: Slots, rows: list[int], prompts: list[list[int]], sampling: Sampling) -> Iterator[Sample]:
    """Copy the completions in `rows` out of the slots."""
    at = torch.tensor(rows).to(s.done.device)
    count, ids, logp, entropy, kept = (x[at].cpu().numpy() for x in (s.count, s.ids, s.logp, s.entropy, s.kept))
    has_kept = sampling.temperature > 0 and sampling.top_k > 0
    for i, (prompt, n) in enumerate(zip(prompts, count)):
        yield Sample(
            prompt_ids=prompt,
            ids=ids[i, :n].tolist(),
            finished=int(ids[i, n - 1]) in sampling.stop_ids,
            logp=logp[i, :n].copy(),
            entropy=entropy[i, :n].copy(),
            kept=kept[i, :n].copy() if has_kept else None,
        )


def close_gaps(s: Slots, owners: list[tuple[int, int]], free: list[int]) -> None:
    """Take the `free` rows out of the batch, by moving the last live rows down into them. `owners` moves along."""
    live = len(owners) - len(free)
    gaps = [row for row in free if row < live]
    movers = sorted(set(range(live, len(owners))) - set(free))
    if gaps:
        target, source = torch.tensor([gaps, movers]).to(s.done.device)
        for name, tensor in vars(s).items():
            if name != "cache":
                tensor[target] = tensor[source]
        s.done[source] = True
        used = int(s.length[source].max())
        for gap, mover in zip(gaps, movers):  # the cache is large, so it goes a row at a time, and only its used part
            s.cache[gap, ..., :used, :] = s.cache[mover, ..., :used, :]
            owners[gap] = owners[mover]
    del owners[live:]


def done_rows(s: Slots, running: list[tuple[int, int]]) -> list[int]:
    return s.done[: len(running)].nonzero()[:, 0].tolist()
