"""Weights as a stream of (name, whole tensor): making a model from one, and reading one out of a model.

A model is laid out on the meta device and then filled tensor by tensor, so a sharded one is never whole anywhere.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from model import GPT, Block, GPTConfig
from plain_grpo import parallel
from plain_grpo.engine import sharding
from plain_grpo.engine.experts import Experts, can_fuse
from plain_grpo.engine.library_model import cast_when_read
from plain_grpo.engine.pretrained import added_weights, build, is_added, skeleton
from plain_grpo.errors import UserError

Weights = Iterable[tuple[str, Tensor]]


def random_weights(config: GPTConfig, seed: int) -> Weights:
    """Norms at 1, biases at 0, and a small head, so that the policy starts near uniform.

    GPT-2's 0.02 for all matrices is too small for a narrow model: one step of Adam could undo what it had learnt.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, p in skeleton(config).named_parameters():
        if is_added(name, config):
            continue
        if p.ndim > 1:
            std = 0.03 if name == "head.weight" else config.width**-0.5
            yield name, std * torch.randn(p.shape, generator=generator)
        else:
            yield name, torch.full(p.shape, float(name.endswith("weight")))


def use_backend(model: GPT, backend: str, device: torch.device) -> None:
    """The plain backend is plain in the experts too."""
    model.backend = backend
    for module in model.modules():
        if isinstance(module, Experts):
            module.fused = backend != "plain" and can_fuse(module.moe, model.config.width, device, model.dtype)


def allocate(model: GPT, device: torch.device, seed: int = 0) -> GPT:
    """Memory for a skeleton. Buffers, and weights that a fork has added, get what their own code gives them."""
    added = list(added_weights(model))
    model.to_empty(device=device)
    if untied := added_weights(model).keys() - added:
        raise UserError(f"{min(untied)} in model.py is one parameter in several modules. Share a module that holds it.")
    if not added and not list(model.buffers()):
        return model

    def drop_the_rest(parent: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(child, Block):  # so that only one block at a time takes memory
            for own_name, p in child.named_parameters():
                p.data = p.data if is_added(f"blocks.0.{own_name}", model.config) else torch.empty(0)

    with torch.random.fork_rng([]), nn.modules.module.register_module_module_registration_hook(drop_the_rest):
        torch.default_generator.manual_seed(seed)
        as_written = build(model.config)
    for name, buffer in as_written.named_buffers(remove_duplicate=False):  # in its own dtype, in every role
        owner, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(owner), own_name, buffer.to(device))
    for owner in {name.rpartition(".")[0] for name in added}:  # so that `x * self.gain` stays in 16 bits
        cast_when_read(model.get_submodule(owner), model.dtype)
    return load(model, ((name, as_written.get_parameter(name)) for name in added))


@torch.no_grad()
def load(model: GPT, weights: Weights) -> GPT:
    """In place, since a CUDA graph holds the addresses."""
    parameters = dict(model.named_parameters())
    for name, tensor in weights:
        if name not in parameters:
            raise UserError(f"the saved weight {name} has no place in model.py as it now is. Put back the run's own.")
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
