"""--lora_rank: freeze the model, and train W + (alpha / rank) B A on every matrix of its blocks (Hu et al. 2021)."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from model import GPT, Head, Linear, Sample
from plain_grpo.engine import extend
from plain_grpo.engine.pretrained import hf_modules, is_added
from plain_grpo.engine.rounding import dither, fits_bf16, sample_of
from plain_grpo.engine.sharding import whole
from plain_grpo.errors import UserError


class Adapter(nn.Module):
    """Where we fuse several of the checkpoint's matrices, such as q, k and v, each has its own A and B, as in PEFT."""

    def __init__(self, inputs: int, parts: dict[str, int], rank: int, alpha: float, name: str, seed: int) -> None:
        super().__init__()
        self.parts, self.rank, self.alpha, self.on = parts, rank, alpha, True
        self.name, self.seed = name, seed  # for the dither of the matrix that it adapts
        self.a = nn.Parameter(torch.empty(len(parts) * rank, inputs, device="meta"))
        self.b = nn.Parameter(torch.empty(sum(parts.values()), rank, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        low = (F.linear(x, self.a.to(x.dtype)) * (self.alpha / self.rank)).split(self.rank, dim=1)
        return torch.cat([F.linear(h, b) for h, b in zip(low, self.b.to(x.dtype).split([*self.parts.values()]))], dim=1)

    def matrix(self, a: Tensor, b: Tensor) -> Tensor:
        """What it adds to the weight, given whole copies of its two parameters."""
        pairs = zip(a.split(self.rank), b.split([*self.parts.values()]))
        return self.alpha / self.rank * torch.cat([b_part @ a_part for a_part, b_part in pairs])

    def merged(self, weight: Tensor, a: Tensor, b: Tensor, for_bf16: bool) -> Tensor:
        """The adapted weight, in fp32. A base that bf16 holds exactly needs a dither, or rounding undoes the sum."""
        total = self.matrix(a, b).add_(weight)
        return dither(total, self.seed, self.name) if for_bf16 and fits_bf16(weight) else total


class AdaptedLinear(Linear):
    lora: Adapter

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The adapter's output goes in as a bias, so that the sum is rounded once. Added later, bf16 would lose it."""
        if self.lora.on:
            bias = self.lora(x) if bias is None else self.lora(x) + bias
        return super().product(x, weight, bias)


def add_lora(model: GPT, rank: int, alpha: float, seed: int = 0) -> None:
    model.requires_grad_(False)
    in_blocks = set(model.blocks.modules())
    for name, linear in list(model.named_modules()):
        if isinstance(linear, Linear) and linear in in_blocks and not is_added(f"{name}.weight"):
            parts = {part: rows or linear.out_features for part, rows in hf_modules(name, model.config).items()}
            extend(linear, AdaptedLinear)
            linear.lora = Adapter(linear.in_features, parts, rank, alpha, name, seed)
    if not adapters(model):
        raise UserError("--lora_rank finds no nn.Linear to adapt in this model's blocks.")


def adapters(model: GPT) -> dict[str, Adapter]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Adapter)}


def initial_weights(model: GPT, seed: int) -> Iterator[tuple[str, Tensor]]:
    """B is 0, so the policy starts as the base."""
    generator = torch.Generator().manual_seed(seed)
    for name, adapter in adapters(model).items():
        yield f"{name}.a", (2 * torch.rand(adapter.a.shape, generator=generator) - 1) / adapter.a.shape[1] ** 0.5
        yield f"{name}.b", torch.zeros(adapter.b.shape)


@contextmanager
def disabled(model: GPT) -> Iterator[GPT]:
    try:
        for adapter in adapters(model).values():
            adapter.on = False
        yield model
    finally:
        for adapter in adapters(model).values():
            adapter.on = True


@dataclass
class Base:
    """The reference, at no cost in memory: the policy with its adapters off."""

    policy: GPT

    def logprobs(
        self, samples: Sequence[Sample], temperature: float = 1.0, head: Head | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        with disabled(self.policy):  # a reference picks its own experts, so it gets no routes
            return self.policy.logprobs([replace(s, routes=None) for s in samples], temperature, head=head)


@torch.no_grad()
def merged_weight(linear: Any, dtype: torch.dtype) -> Tensor:
    """The adapter is rounded to `dtype` first, as it is in a forward pass and on its way to a sampling rank."""
    if not isinstance(linear, AdaptedLinear):  # one that a fork has added
        return linear.weight
    a, b = (p.to(dtype).float() for p in (linear.lora.a, linear.lora.b))
    return linear.lora.merged(linear.weight, a, b, dtype == torch.bfloat16).to(dtype)


@torch.no_grad()
def moves(model: GPT, merged: bool) -> tuple[Tensor, Tensor]:
    """A sample of what the adapters add to the weights, and the same as a sampler in bf16 has it."""
    exact, seen = [], []
    for name, adapter in adapters(model).items():
        base = whole(model.get_parameter(name.removesuffix("lora") + "weight")).bfloat16()
        a, b = whole(adapter.a), whole(adapter.b)
        low = a.bfloat16().float(), b.bfloat16().float()
        in_bf16 = adapter.merged(base, *low, True).bfloat16().float() - base if merged else adapter.matrix(*low)
        exact.append(sample_of([(name, adapter.matrix(a, b))]))
        seen.append(sample_of([(name, in_bf16)]))
    return torch.cat(exact), torch.cat(seen)


def merge(model: GPT, weights: dict[str, Tensor]) -> None:
    """Fold the adapters into the matrices of `weights`, which are the model's, whole."""
    for name, adapter in adapters(model).items():
        matrix = name.removesuffix("lora") + "weight"
        a, b = weights.pop(f"{name}.a"), weights.pop(f"{name}.b")
        weights[matrix] = adapter.merged(weights[matrix], a, b, model.dtype == torch.bfloat16)


def export_and_merge(model: GPT, weights: dict[str, Tensor], base: str | None, folder: Path) -> None:
    """Write an adapter that PEFT loads, and fold it into `weights`, which are the model's, whole."""
    tensors, targets = {}, set()
    for name, adapter in adapters(model).items():
        a, b = weights[f"{name}.a"].split(adapter.rank), weights[f"{name}.b"].split([*adapter.parts.values()])
        for part, a_part, b_part in zip(adapter.parts, a, b):
            tensors[f"base_model.model.{part}.lora_A.weight"] = a_part.clone()
            tensors[f"base_model.model.{part}.lora_B.weight"] = b_part.clone()
            targets.add(part.rsplit(".", 1)[1])
    merge(model, weights)
    settings = dict(
        peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=base, r=adapter.rank, lora_alpha=adapter.alpha,
        target_modules=sorted(targets), fan_in_fan_out=model.config.gpt2,
    )  # fmt: skip
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
