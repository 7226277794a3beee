"""In an episode, a reply goes through the model in one pass, on top of its row's cache, as a prompt does."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

import model as gpt
from model import GPT, PREFILL_TOKENS, Layout, Slots
from plain_grpo import interrupt
from plain_grpo.engine import experts
from plain_grpo.sampling.shared_prompts import SharedSlots


def append(model: GPT, slots: Slots, replies: dict[int, list[int]]) -> None:
    """Give each of these rows its reply, as if it had drawn those tokens. The last is the next decode step's input."""
    batch: dict[int, list[int]] = {}
    for number, (row, reply) in enumerate(replies.items(), 1):
        start = int(slots.count[row])
        slots.ids[row, start : start + len(reply)] = torch.tensor(reply, dtype=torch.long).to(slots.ids.device)
        slots.token[row] = slots.ids[row, start + len(reply) - 1]
        if reply:  # the turn's last token has yet to go into the cache too
            batch[row] = slots.ids[row, start - 1 : start + len(reply) - 1].tolist()
        if batch and (sum(map(len, batch.values())) >= PREFILL_TOKENS or number == len(replies)):
            interrupt.poll()
            if slots.cache.numel():  # a model with its own cache sees that it is behind, and reads all again
                _read(model, slots, batch)
            for grown, ids in batch.items():
                slots.length[grown] += len(ids)
                slots.count[grown] += len(ids)
            batch = {}


@dataclass
class OnTop(Layout):
    """The branches alone are tokens of the row. The keys and values of their prefixes are put behind the row's own."""

    @cached_property
    def segments(self) -> list[tuple[range, range]]:
        own = list(accumulate((new for _, (new,) in self.groups), initial=0))
        cached = list(accumulate((old for old, _ in self.groups), initial=own[-1]))
        return [(range(cached[i], cached[i + 1]), range(own[i], own[i + 1])) for i in range(len(self.groups))]


def _read(model: GPT, slots: Slots, batch: dict[int, list[int]]) -> None:
    layout = OnTop([(int(slots.length[row]), [len(ids)]) for row, ids in batch.items()], model.device)
    cached = []  # each (layers, 2, Hk, tokens, D)
    for row in batch:
        if isinstance(slots, SharedSlots):
            cached.append(slots.prompt_of(row))
        cached.append(slots.cache[row, ..., : int(slots.filled()[row]), :])
    tokens = [(row, i, token) for row, ids in batch.items() for i, token in enumerate(ids)]
    rows, offsets, ids = torch.tensor(tokens).to(model.device).T
    at, packed = slots.filled()[rows] + offsets, gpt.packed_attention(layout, model.backend)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = slots.cache[:, layer].unbind(1)  # (S, Hk, L, D)
        keys[rows, :, at], values[rows, :, at] = k, v
        k = torch.cat([k, *(part[layer, 0].transpose(0, 1) for part in cached)])
        v = torch.cat([v, *(part[layer, 1].transpose(0, 1) for part in cached)])
        return packed(layer, q, k, v)

    route = experts.recording(slots, (rows, slots.count[rows] + offsets)) if model.config.moe else None
    model(ids, layout.positions(), attend, readout=lambda hidden: hidden, route=route)
