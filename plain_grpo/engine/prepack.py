"""Faster decoding, by doing once what each product would do again.

On a CPU, a product with few rows spends most of its time rearranging the weight. On any device, LoRA's adapters more
than double the number of operations, unless they are added into the weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plain_grpo.engine import lora
from plain_grpo.kernels.experts import Experts

from model import GPT, Linear

MIN_WEIGHTS = 2**17  # below this, oneDNN's cost for each call outweighs the gain
_MIN_EXPERT_ROWS = 8  # with fewer, reading the weight is all of the cost


def _by_onednn(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


# torch.compile takes oneDNN's operator only with a constant weight. It leaves one of our own alone.
_OPERATOR = "plain_grpo::packed_linear"
torch.library.define(_OPERATOR, "(Tensor packed, Tensor? bias, Tensor x) -> Tensor")
torch.library.impl(_OPERATOR, "CompositeExplicitAutograd", _by_onednn)
torch.library.impl(_OPERATOR, "Meta", lambda packed, bias, x: x.new_empty(x.shape[0], packed.shape[0]))


def _packed_linear(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.ops.plain_grpo.packed_linear(packed, bias, x)
    return _by_onednn(packed, bias, x)


def product(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    return partial(_packed_linear, torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows), bias)


def _expert_product(x: Tensor, weight: Tensor) -> Tensor:
    """In fp32, a packed copy of the experts would take too much memory. oneDNN is the faster even without one."""
    if len(x) < _MIN_EXPERT_ROWS or weight.numel() < MIN_WEIGHTS:
        return F.linear(x, weight)
    return _by_onednn(weight, None, x)


def _packed_experts(experts: Experts, rows: int) -> Callable[[Tensor, Tensor], Tensor]:
    """In bf16, the experts and their packed copy together take no more than the experts in fp32."""
    each = max(rows * experts.mixture.active // experts.mixture.experts, 2)
    by_address = {weight.data_ptr(): product(weight, None, each) for weight in (*experts.up, *experts.down)}
    return lambda x, weight: by_address[weight.data_ptr()](x)


def _usable(model: GPT) -> bool:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available() or model.head_weight.dtype != model.dtype:
        return False
    bf16 = model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bf16 or model.dtype == torch.float32


@contextmanager
def prepacked(model: GPT, rows: int, merged: dict[Any, Tensor] | None = None) -> Iterator[None]:
    """Inside, the model's products use packed copies of the weights, wherever oneDNN can be used.

    With `merged`, they have the adapters added in. That dict keeps such copies at one address from call to call.
    """
    linears = [m for m in model.blocks.modules() if isinstance(m, Linear)]
    mixtures = [m for m in model.blocks.modules() if isinstance(m, Experts)]
    packs = _usable(model)
    try:
        for linear in linears:
            weight = linear.weight if merged is None else lora.merged_weight(linear, model.dtype)
            if packs and weight.numel() >= MIN_WEIGHTS:
                linear.prepacked = product(weight, linear.bias, rows)
            elif merged is not None:
                linear.prepacked = partial(
                    F.linear, weight=merged.setdefault(linear, weight).copy_(weight), bias=linear.bias
                )
        if packs:
            if model.head_weight.numel() >= MIN_WEIGHTS:
                head = product(model.head_weight.float(), None, rows)
                model.prepacked_head = lambda hidden: head(hidden.float())
            for experts in mixtures:
                worth_a_copy = model.dtype == torch.bfloat16 and experts.down[0].numel() >= MIN_WEIGHTS
                experts.linear = _packed_experts(experts, rows) if worth_a_copy else _expert_product
        with nullcontext() if merged is None else lora.disabled(model):
            yield
    finally:
        model.prepacked_head = None
        for linear in linears:
            linear.prepacked = None
        for experts in mixtures:
            experts.linear = F.linear
