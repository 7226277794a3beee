"""Faster products: weights that are packed for decoding, and on a CPU the library that suits its maker.

On a CPU, a product with few rows spends most of its time rearranging the weight. On any device, LoRA's adapters more
than double the number of operations, unless they are added into the weights. `prepacked` does both once.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import GPT, Linear
from plain_grpo.engine import extend, lora
from plain_grpo.engine.experts import Experts

# The library is chosen by the maker and not by a timing, since the two round differently and a run must repeat exactly.
ON_INTEL = Path("/proc/cpuinfo").exists() and "GenuineIntel" in Path("/proc/cpuinfo").read_text()
MIN_WEIGHTS = 2**17  # below this, oneDNN's cost for each call outweighs the gain
MIN_HEAD_WORK = 2**24  # and below so many multiplications, in a product with the head
_MIN_EXPERT_ROWS = 8  # with fewer, reading the weight is all of the cost


class PackedLinear(Linear):
    packed: Callable  # F.linear with the weight left out

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight is not self.weight:  # an edited Linear.forward has made another, of which there is no copy
            return super().product(x, weight, bias)
        return self.packed(x, bias=bias)


class PackedHead(GPT):
    packed: Callable

    def head_product(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if weight is not self.head_weight:
            return super().head_product(hidden, weight)
        return self.packed(hidden.float())


@contextmanager
def prepacked(model: GPT, rows: int, merged: dict[Any, Tensor] | None = None) -> Iterator[None]:
    """Inside, the model's products use packed copies of the weights, wherever a CPU can pack them.

    With `merged`, they have the adapters added in. That dict keeps such copies at one address from call to call.
    """
    packs = _usable(model)
    with ExitStack() as undo:
        for module in model.blocks.modules():
            if isinstance(module, Linear):
                weight = module.weight.to(model.dtype) if merged is None else lora.merged_weight(module, model.dtype)
                if packs and weight.numel() >= MIN_WEIGHTS:
                    undo.enter_context(_using(module, PackedLinear, _packed(weight, rows)))
                elif merged is not None:
                    weight = merged.setdefault(module, weight).copy_(weight)
                    undo.enter_context(_using(module, PackedLinear, partial(F.linear, weight=weight)))
            elif isinstance(module, Experts) and packs:
                worth_a_copy = model.dtype == torch.bfloat16 and module.down[0].numel() >= MIN_WEIGHTS
                module.linear = _packed_experts(module, rows) if worth_a_copy else _expert_product
                undo.callback(setattr, module, "linear", F.linear)
        if packs and model.head_weight.numel() >= MIN_WEIGHTS:
            undo.enter_context(_using(model, PackedHead, _packed(model.head_weight.float(), rows)))
        if merged is not None:
            undo.enter_context(lora.disabled(model))
        yield


@contextmanager
def _using(module: Any, feature: type, packed: Callable) -> Iterator[None]:
    before, module.packed = type(module), packed
    extend(module, feature)
    try:
        yield
    finally:
        module.__class__ = before
        del module.packed


def _usable(model: GPT) -> bool:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available() or model.head_weight.dtype != model.dtype:
        return False
    return model.dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _packed(weight: Tensor, rows: int) -> Callable:
    if weight.dtype == torch.float32 and ON_INTEL and torch.backends.mkl.is_available():
        return _mkl_packed(weight.detach(), rows)
    weight = weight.float() if weight.dtype == torch.float16 else weight
    return partial(linear, torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows))


def _expert_product(x: Tensor, weight: Tensor) -> Tensor:
    """In fp32, a packed copy of the experts would take too much memory. oneDNN is the faster even without one."""
    if len(x) < _MIN_EXPERT_ROWS or weight.numel() < MIN_WEIGHTS:
        return F.linear(x, weight)
    return linear(weight, x)


def _packed_experts(experts: Experts, rows: int) -> Callable[[Tensor, Tensor], Tensor]:
    """In bf16, the experts and their packed copy together take no more than the experts in fp32."""
    each = max(rows * experts.moe.active // experts.moe.experts, 2)
    by_address = {weight.data_ptr(): _packed(weight, each) for weight in (*experts.up, *experts.down)}
    return lambda x, weight: by_address[weight.data_ptr()](x)


# ---------------------------------------------------------------------------------------------------------------------
# Products in fp32 by oneDNN, on a CPU that is not Intel's. torch's MKL leaves AMD's AVX-512 unused.
# Few CPUs have products in fp16, and torch's stand-in is very slow. So on all, those are done in fp32 and then rounded.


def use_onednn(model: GPT, device: torch.device) -> None:
    if device.type != "cpu" or (ON_INTEL and model.dtype != torch.float16) or not torch.backends.mkldnn.is_available():
        return
    model.vocabulary = replace(model.vocabulary, matmul=_head_matmul)
    for module in model.blocks.modules():
        if isinstance(module, Linear) and model.dtype != torch.bfloat16 and module.weight.numel() >= MIN_WEIGHTS:
            extend(module, OneDNNLinear)


def _head_matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.bfloat16 or len(a) * b.numel() < MIN_HEAD_WORK or torch.is_grad_enabled():
        return a @ b
    if a.numel() > b.numel() and not a.is_contiguous():  # it would copy a, and only b may be a transpose
        return _head_matmul(b.T, a.T).T
    return _by_onednn(b.T, a)


class OneDNNLinear(Linear):
    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if hasattr(self, "packed"):  # while sampling, `prepacked` has a faster way still
            return super().product(x, weight, bias)
        return _Product.apply(x, weight, bias)


class _Product(torch.autograd.Function):
    """x W^T + bias. oneDNN's operator has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(weight, x, bias)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        d_x = linear(weight.T, d_y) if ctx.needs_input_grad[0] else None
        d_weight = linear(x.T, d_y.T) if ctx.needs_input_grad[1] else None
        return d_x, d_weight, d_y if ctx.needs_input_grad[2] else None  # autograd sums it to the bias's shape


def linear(weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """As F.linear. The weight may be a packed one."""
    if torch.compiler.is_compiling():
        return torch.ops.plain_grpo.onednn_linear(weight, x, bias)
    return _by_onednn(weight, x, bias)


def _by_onednn(weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype == torch.float16:
        return _by_onednn(weight.float(), x.float(), None if bias is None else bias.float()).half()
    if bias is not None and bias.ndim == 2:  # an adapter's output, with a row for each of x's
        return torch.ops.mkldnn._linear_pointwise.binary(x, bias, weight, None, "add")
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


# ---------------------------------------------------------------------------------------------------------------------
# Products in fp32 with a weight that MKL has packed. On Intel's processors it is faster than oneDNN.

_FEWEST_ROWS = 32  # a weight that is packed for one row is slow for any other number


def _mkl_packed(weight: Tensor, rows: int) -> Callable:
    """F.linear with the weight left out. It takes any number of rows, and is fastest near `rows`."""
    shape = weight.new_empty(()).expand_as(weight)  # all that the operator reads of the original
    return partial(_mkl_linear, torch.ops.mkl._mkl_reorder_linear_weight(weight, max(rows, _FEWEST_ROWS)), shape)


def _mkl_linear(weight: Tensor, shape: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.ops.plain_grpo.mkl_linear if torch.compiler.is_compiling() else _by_mkl
    y = product(weight, shape, x)
    return y if bias is None else y + bias


def _by_mkl(weight: Tensor, shape: Tensor, x: Tensor) -> Tensor:
    return torch.ops.mkl._mkl_linear.default(x, weight, shape, None, x.shape[0])


# torch.compile takes either library's operator only with fixed sizes. It leaves one of our own alone.
torch.library.define("plain_grpo::onednn_linear", "(Tensor weight, Tensor x, Tensor? bias) -> Tensor")
torch.library.impl("plain_grpo::onednn_linear", "CompositeExplicitAutograd", _by_onednn)
torch.library.impl("plain_grpo::onednn_linear", "Meta", lambda w, x, bias: x.new_empty(x.shape[0], w.shape[0]))

torch.library.define("plain_grpo::mkl_linear", "(Tensor weight, Tensor shape, Tensor x) -> Tensor")
torch.library.impl("plain_grpo::mkl_linear", "CompositeExplicitAutograd", _by_mkl)
torch.library.impl("plain_grpo::mkl_linear", "Meta", lambda w, shape, x: x.new_empty(x.shape[0], shape.shape[0]))
