"""Weights as a stream of (name, whole tensor): making a model from one, and reading one out of a model.

A model is laid out on the meta device and then filled tensor by tensor, so a sharded one is never whole anywhere.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from model import GPT, RECOMPUTE, Attend, Block, GPTConfig
from plain_grpo import parallel
from plain_grpo.config import Config
from plain_grpo.engine import extend, lora, sharding
from plain_grpo.engine.compiling import compile_model
from plain_grpo.engine.experts import Experts, MixtureGPT, can_fuse
from plain_grpo.engine.pretrained import skeleton

Weights = Iterable[tuple[str, Tensor]]


def random_weights(config: GPTConfig, seed: int) -> Weights:
    """Norms at 1, biases at 0, and a small head, so that the policy starts near uniform.

    GPT-2's 0.02 for all matrices is too small for a narrow model: one step of Adam could undo what it had learnt.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, p in skeleton(config).named_parameters():
        if p.ndim > 1:
            yield (
                name,
                (0.03 if name == "head.weight" else config.width**-0.5) * torch.randn(p.shape, generator=generator),
            )
        else:
            yield name, torch.full(p.shape, float(name.endswith("weight")))


def use_backend(model: GPT, backend: str, device: torch.device) -> None:
    """The plain backend is plain in the experts too."""
    model.backend = backend
    for module in model.modules():
        if isinstance(module, Experts):
            module.fused = backend != "plain" and can_fuse(module.mixture, model.config.width, device, model.dtype)


class RecomputedBlock(Block):
    """--gradient_checkpointing: store only the block's input, and run the block again in the backward pass."""

    def forward(self, x: Tensor, rope: Any, attend: Attend, route: Callable | None = None) -> Tensor:
        return checkpoint(super().forward, x, rope, attend, route, **RECOMPUTE)


def empty_model(config: GPTConfig, cfg: Config, device: torch.device, backend: str, role: str) -> GPT:
    """The "policy", its "reference" or the "sampler". Only what is trained, or sharded with it, is kept in fp32."""
    model = skeleton(config)
    model.dtype = getattr(torch, cfg.dtype)
    use_backend(model, backend, device)
    if cfg.compile:
        compile_model(model)
    sharded = sharding.is_sharded(cfg) and role != "sampler"
    if role != "policy" or (cfg.lora_rank and not sharded):
        model.to(model.dtype)
    if cfg.lora_rank:
        lora.add_lora(model, cfg.lora_rank, cfg.lora_alpha or cfg.lora_rank)
    if isinstance(model, MixtureGPT) and role == "policy":
        model.replay = cfg.routing_replay
    if role != "policy":
        model.requires_grad_(False)
    elif cfg.gradient_checkpointing:
        for block in model.blocks:
            extend(block, RecomputedBlock)
    if sharded:
        sharding.shard(model, device)
    return model.to_empty(device=device)


@torch.no_grad()
def load(model: GPT, weights: Weights) -> GPT:
    """In place, since a CUDA graph holds the addresses."""
    parameters = dict(model.named_parameters())
    for name, tensor in weights:
        parameters[name].copy_(sharding.like(parameters[name], tensor))
    return model


def read(model: GPT, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
    """If the model is sharded, every rank must run this to its end."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or not trained_only:
            yield name, sharding.whole(parameter.detach())


def copy_weights(source: GPT, target: GPT) -> None:
    load(target, read(source))


def on_host(weights: Weights, copy: bool = False) -> dict[str, Tensor]:
    """All of them in rank 0's host memory. The other ranks take part in gathering, and keep nothing."""
    return {name: tensor.to("cpu", copy=copy) for name, tensor in weights if parallel.rank() == 0}
