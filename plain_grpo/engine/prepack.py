"""Faster decoding on a CPU. A product with few rows spends most of its time rearranging the weight; do that once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from plain_grpo.kernels.experts import Experts

from model import GPT, Linear

MIN_WEIGHTS = 2**17  # below this, oneDNN's cost for each call outweighs the gain
EXPERT_BYTES = 3e9  # experts are nearly all of their model, so only this much of them gets a packed copy


def product(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def _usable(model: GPT) -> bool:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available() or model.head_weight.dtype != model.dtype:
        return False
    bf16 = model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bf16 or model.dtype == torch.float32


@contextmanager
def prepacked(model: GPT, rows: int) -> Iterator[None]:
    """Inside, the model's products use packed copies of the weights. Does nothing where oneDNN cannot be used."""
    linears = [m for m in model.blocks.modules() if isinstance(m, Linear)]
    mixtures = [m for m in model.blocks.modules() if isinstance(m, Experts)]
    try:
        if _usable(model):
            if model.head_weight.numel() >= MIN_WEIGHTS:
                head = product(model.head_weight.float(), None, rows)
                model.prepacked_head = lambda hidden: head(hidden.float())
            for linear in linears:
                if linear.weight.numel() >= MIN_WEIGHTS:
                    linear.prepacked = product(linear.weight, linear.bias, rows)
            _pack_experts(mixtures, rows)
        yield
    finally:
        model.prepacked_head = None
        for linear in linears:
            linear.prepacked = None
        for experts in mixtures:
            experts.prepacked = {}


def _pack_experts(mixtures: list[Experts], rows: int) -> None:
    room = EXPERT_BYTES
    for experts in mixtures:
        each = max(rows * experts.mixture.active // experts.mixture.experts, 2)
        for name, weights in (("up", experts.up), ("down", experts.down)):
            room -= weights.nbytes
            if room >= 0 and weights[0].numel() >= MIN_WEIGHTS:
                experts.prepacked[name] = [product(weight, None, each) for weight in weights]
