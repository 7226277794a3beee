"""Completions to micro-batches, and a micro-batch to log-probs, with each prompt computed once and nothing padded.

Shapes: B completions, T tokens in the longest of them, N tokens in all of them. Spliced tokens go through the model
as context, and count in neither.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import compress, groupby, zip_longest
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from plain_grpo.kernels.attention import Layout, packed_attention
from plain_grpo.kernels.logprobs import ChunkedHead, Targets

from model import GPT, Sample

AnySample = TypeVar("AnySample", bound=Sample)


def by_prompt(samples: Sequence[AnySample]) -> list[list[AnySample]]:
    return [list(group) for _, group in groupby(samples, key=lambda s: s.prompt_ids)]


def packed_size(group: Sequence[Sample]) -> int:
    return len(group[0].prompt_ids) - 1 + sum(len(s.ids) for s in group)


def split_evenly(samples: Sequence[AnySample], parts: int) -> list[list[AnySample]]:
    """Consecutive runs with about equal numbers of packed tokens. Some may be empty."""
    costs = []  # a completion costs its own tokens, and an equal share of its prompt's
    for group in by_prompt(samples):
        prompt_share = (len(group[0].prompt_ids) - 1) / len(group)
        costs += [len(s.ids) + prompt_share for s in group]

    # Lay the completions end to end, and cut that line into equal parts. Each goes to the part that holds its middle.
    runs: list[list[AnySample]] = [[] for _ in range(parts)]
    total, end = sum(costs), 0.0
    for sample, cost in zip(samples, costs):
        end += cost
        middle = end - cost / 2
        runs[int(middle / total * parts)].append(sample)
    return runs


def split_to_fit(group: list[AnySample], budget: int) -> list[list[AnySample]]:
    """The fewest even pieces that fit the budget: each pays for the prompt again. One completion is never cut."""
    if packed_size(group) <= budget:
        return [group]
    for parts in range(math.ceil(packed_size(group) / budget), len(group)):
        pieces = [piece for piece in split_evenly(group, parts) if piece]
        if all(packed_size(piece) <= budget or len(piece) == 1 for piece in pieces):
            return pieces
    return [[sample] for sample in group]


def fill(samples: Sequence[AnySample], budget: int) -> list[list[AnySample]]:
    """Micro-batches of at most `budget` tokens, in order."""
    batches: list[list[AnySample]] = []
    room = 0
    for group in by_prompt(samples):
        for piece in split_to_fit(group, budget):
            if packed_size(piece) > room:
                batches.append([])
                room = budget
            batches[-1] += piece
            room -= packed_size(piece)
    return batches


def deal(samples: Sequence[AnySample], ranks: int, budget: int) -> list[list[AnySample]]:
    """The micro-batches of all ranks. Rank r takes [r::ranks]; empty ones give every rank the same number."""
    hands = [fill(share, budget) for share in split_evenly(samples, ranks)]
    return [batch or [] for turn in zip_longest(*hands) for batch in turn]


def pad(
    rows: Sequence[np.ndarray], device: torch.device | str = "cpu", dtype: type = np.float32, fill: float = 0
) -> Tensor:
    """Ragged rows as one (B, T) tensor."""
    out: np.ndarray = np.full((len(rows), max(map(len, rows), default=1)), fill, dtype)
    for target, row in zip(out, rows):
        target[: len(row)] = row
    return torch.from_numpy(out).to(device)


def _own(s: Sample, values: Iterable[int]) -> Iterable[int]:
    """Of one value for each of s.ids, those that go with the tokens that the model wrote."""
    return values if s.mask is None else compress(values, s.mask)


def pack(samples: Sequence[Sample], device: torch.device) -> tuple[Tensor, Layout, Tensor]:
    """One flat row of ids, its layout, and the (N,) places in it that predict the model's own tokens.

    As in the sampler, a branch starts with the prompt's last token, so each of its places predicts one token.
    """
    ids: list[int] = []
    scored: list[int] = []
    groups = []
    for group in by_prompt(samples):
        *prefix, last = group[0].prompt_ids
        ids += prefix
        for s in group:
            scored += _own(s, range(len(ids), len(ids) + len(s.ids)))
            ids += [last, *s.ids[:-1]]
        groups.append((len(prefix), [len(s.ids) for s in group]))
    return torch.tensor(ids).to(device), Layout(groups, device), torch.tensor(scored).to(device)


def token_logprobs(
    model: GPT, samples: Sequence[Sample], temperature: float = 1.0, with_entropy: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-prob of each completion token, the entropy there (0 unless asked for) and the mask, all (B, T)."""
    if not samples:  # a sharded model must still run, forward and backward, for the other ranks' sake
        logp, entropy, mask = token_logprobs(model, [Sample([0], [0])])
        return logp[:0], entropy[:0], mask[:0]
    device = model.device
    ids, layout, scored = pack(samples, device)
    targets = torch.tensor([i for s in samples for i in _own(s, s.ids)]).to(device)  # (N,)
    sets = [np.zeros((s.length, 0), np.int32) if s.kept is None else s.kept for s in samples]
    kept = torch.from_numpy(np.concatenate(sets)).to(device)  # (N, top_k)
    wanted = Targets(targets, kept, temperature, model.config.n_ids, with_entropy, fused=model.fused)

    def readout(hidden: Tensor) -> Tensor:
        return ChunkedHead.apply(hidden.index_select(0, scored), model.head_weight.to(hidden.dtype), wanted)

    flat = model(ids, layout.positions(), packed_attention(layout, model.backend), readout)  # (N, 2)
    mask = pad([np.ones(s.length) for s in samples], device, bool)
    logp, entropy = flat.new_zeros(*mask.shape, 2).masked_scatter(mask[..., None], flat).unbind(-1)
    return logp, entropy, mask
