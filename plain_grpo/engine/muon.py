"""--optimizer muon: torch's Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for the other weights.

Muon makes each matrix's update orthogonal. model.py stacks q, k and v in one weight, as it does SwiGLU's gate and up
and all of a layer's experts, so Muon gets each of those by itself. Its updates are scaled to the size of AdamW's (Liu
et al. 2025), so that one --learning_rate serves both.

torch does that in bf16, by an iteration that scales a gradient's weak directions up several hundred times. So it
magnifies rounding, most of all for an expert that saw few tokens, whose gradient has few directions of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from model import GPT, Linear
from plain_grpo.engine import sharding
from plain_grpo.engine.experts import Experts


def stacked_matrices(policy: GPT) -> dict[Tensor, int | list[int]]:
    """Each weight that is Muon's, with the rows of each matrix in it."""
    c, rows = policy.config, dict[Tensor, int | list[int]]()
    stacked: dict = {"qkv": [heads * c.head_dim for heads in (c.heads, c.kv_heads, c.kv_heads)], "up": c.mlp_width}
    for block in policy.blocks:
        for name, module in block.named_modules():
            if isinstance(module, Linear):
                rows[module.weight] = stacked.get(name, module.out_features)
            elif isinstance(module, Experts):  # their router is left to AdamW
                rows[module.up], rows[module.down] = module.moe.width, c.width
    return {p: of_each for p, of_each in rows.items() if p.requires_grad}


class MuonAndAdamW(torch.optim.Optimizer):
    """The two share one `state`, which is kept under the model's own weights, as a checkpoint needs it."""

    def __init__(self, policy: GPT, groups: list[dict], make_adamw: Callable, momentum: float | None) -> None:
        self.rows = stacked_matrices(policy)
        self.adamw = make_adamw([g | {"params": [p for p in g["params"] if p not in self.rows]} for g in groups])
        matrices = dict(params=list(self.rows), lr=self.adamw.defaults["lr"], weight_decay=groups[0]["weight_decay"])
        matrices["momentum"] = 0.95 if momentum is None else momentum
        super().__init__([matrices, *self.adamw.param_groups], {})
        self.adamw.state = self.state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.adamw.step()
        settings = {name: self.param_groups[0][name] for name in ("lr", "weight_decay", "momentum")}
        for p, rows in self.rows.items():
            if not self.state[p]:
                self.state[p]["momentum_buffer"] = torch.zeros_like(p)
            buffer = self.state[p]["momentum_buffer"]
            assert p.grad is not None
            # With --fsdp, a rank holds only some rows. It gathers the rest, steps them all, and keeps its own.
            wholes = [sharding.whole(x.detach()) for x in (p, p.grad, buffer)]
            for weight, grad, momentum in zip(*(x.flatten(0, -2).split(rows) for x in wholes)):  # these are views
                muon = torch.optim.Muon([weight], **settings, adjust_lr_fn="match_rms_adamw")
                weight.grad, muon.state[weight]["momentum_buffer"] = grad, momentum
                muon.step()
            p.copy_(sharding.like(p, wholes[0]))
            buffer.copy_(sharding.like(p, wholes[2]))
