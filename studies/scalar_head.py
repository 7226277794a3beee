"""A GPT that gives one number for each completion token: PPO's value model, or a reward model."""

import copy
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from model import GPT, Sample, pack, packed_attention, pad


class ScalarHead(nn.Module):
    def __init__(self, start: GPT) -> None:
        super().__init__()
        self.gpt, self.head = copy.deepcopy(start), nn.Linear(start.config.width, 1)
        for p in self.head.parameters():
            nn.init.zeros_(p)

    def forward(self, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """The number for the state before each token, and the mask, both (B, T)."""
        ids, layout, scored = pack(samples, self.gpt.device)
        flat = self.gpt(ids, layout.positions(), packed_attention(layout, self.gpt.backend), self.head)[scored, 0]
        mask = pad([np.ones(len(s.ids)) for s in samples], dtype=bool)
        return flat.new_zeros(mask.shape).masked_scatter(mask, flat), mask
