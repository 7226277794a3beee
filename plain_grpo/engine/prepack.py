"""Faster decoding on a CPU. A product with few rows spends most of its time rearranging the weight; do that once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from model import GPT, Linear

MIN_WEIGHTS = 2**17  # below this, oneDNN's cost for each call outweighs the gain


def product(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


@contextmanager
def prepacked(model: GPT, rows: int) -> Iterator[None]:
    """Inside, the model's products use packed copies of the weights. Does nothing where oneDNN cannot be used."""
    usable = model.device.type == "cpu" and model.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    linears = [m for m in model.blocks.modules() if isinstance(m, Linear)]
    try:
        if usable and model.head_weight.numel() >= MIN_WEIGHTS:
            model.prepacked_head = product(model.head_weight, None, rows)
        for linear in linears:
            if usable and linear.weight.numel() >= MIN_WEIGHTS:
                linear.prepacked = product(linear.weight, linear.bias, rows)
        yield
    finally:
        model.prepacked_head = None
        for linear in linears:
            linear.prepacked = None
