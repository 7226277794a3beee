"""--lora_rank: freeze the model, and train W + (alpha / rank) B A on every matrix of its blocks (Hu et al. 2021)."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from model import GPT, Head, Linear, Sample
from plain_grpo.engine import extend, library_model
from plain_grpo.engine.library_model import LibraryConfig
from plain_grpo.engine.pretrained import ADDED, added_weights, hf_modules
from plain_grpo.engine.rounding import dither, needs_dither, sample_of
from plain_grpo.engine.sharding import whole
from plain_grpo.errors import UserError
from plain_grpo.files import read_json

_VARIANTS = (  # of LoRA, by their keys in PEFT's adapter_config.json. Others show in the tensors' names
    "use_dora", "use_qalora", "use_bdlora", "rank_pattern", "alpha_pattern", "target_parameters", "layer_replication",
    "alora_invocation_tokens", "revision",
)  # fmt: skip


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

    def merged(self, weight: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """The adapted weight, in fp32, for a model that computes in `dtype`. Without a dither, rounding would undo it.

        The adapter is rounded to `dtype` first, as it is in a forward pass and on its way to a sampling rank.
        """
        total = self.matrix(a.to(dtype).float(), b.to(dtype).float()).add_(weight)
        return dither(total, self.seed, self.name, dtype) if needs_dither(weight, dtype) else total


class AdaptedLinear(Linear):
    lora: Adapter

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The adapter's output goes in as a bias, so that the sum is rounded once. Added later, bf16 would lose it."""
        if self.lora.on:
            bias = self.lora(x) if bias is None else self.lora(x) + bias
        return super().product(x, weight, bias)


def add_lora(model: GPT, rank: int, alpha: float, seed: int = 0, everywhere: bool = False) -> None:
    """`everywhere` is for merging stored adapters, which works even for a matrix that could not train one."""
    added = added_weights(model)
    for name, p in model.named_parameters():
        if name not in added:
            p.requires_grad = False
        elif p.requires_grad:  # a fork's own weight has no pretrained value to adapt, so it trains in full
            p.data = p.data.float()
    in_blocks = set(model.blocks.modules())
    for name, linear in list(model.named_modules()):
        is_published = isinstance(linear, Linear) and linear in in_blocks and f"{name}.weight" not in added
        if is_published and (everywhere or library_model.can_adapt(model, name)):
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
    if not isinstance(linear, AdaptedLinear):  # one that a fork has added
        return linear.weight.detach().to(dtype)
    return linear.lora.merged(linear.weight, linear.lora.a, linear.lora.b, dtype).to(dtype)


@torch.no_grad()
def moves(model: GPT, merged: bool) -> tuple[Tensor, Tensor]:
    """A sample of what the adapters add to the weights, and the same as a sampler in 16 bits has it."""
    exact, seen = [], []
    for name, adapter in adapters(model).items():
        base = whole(model.get_parameter(name.removesuffix("lora") + "weight")).to(model.dtype)
        a, b = whole(adapter.a), whole(adapter.b)
        if merged:
            rounded = adapter.merged(base, a, b, model.dtype).to(model.dtype).float() - base
        else:
            rounded = adapter.matrix(a.to(model.dtype).float(), b.to(model.dtype).float())
        exact.append(sample_of([(name, adapter.matrix(a, b))]))
        seen.append(sample_of([(name, rounded)]))
    return torch.cat(exact), torch.cat(seen)


def merge(model: GPT, weights: dict[str, Tensor]) -> None:
    """Fold the adapters into the matrices of `weights`, which are the model's, whole."""
    for name, adapter in adapters(model).items():
        matrix = name.removesuffix("lora") + "weight"
        a, b = weights.pop(f"{name}.a"), weights.pop(f"{name}.b")
        weights[matrix] = adapter.merged(weights[matrix], a, b, model.dtype)


# ---------------------------------------------------------------------------------------------------------------------
# PEFT's format.


def _as_in_peft(model: GPT, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT's tensors, as views of the adapters in `weights`."""
    views: dict[str, Tensor] = {}
    for name, adapter in adapters(model).items():
        a, b = weights[f"{name}.a"].split(adapter.rank), weights[f"{name}.b"].split([*adapter.parts.values()])
        for part, a_part, b_part in zip(adapter.parts, a, b):
            views |= {f"{part}.lora_A.weight": a_part, f"{part}.lora_B.weight": b_part}
    return views


def only_adapters_move(model: GPT) -> bool:
    """Then the model with its adapters off is the one that it started as, and the reference needs no copy."""
    return bool(adapters(model)) and not added_weights(model)


def export(model: GPT, weights: dict[str, Tensor], base: str, folder: Path) -> None:
    """Write an adapter that PEFT loads. `weights` are the model's, whole."""
    views, c, adapter = _as_in_peft(model, weights), model.config, next(iter(adapters(model).values()))
    if isinstance(c, LibraryConfig) and c.unwrapped:  # either class may load the base, and PEFT skips the other's names
        decoder = library_model.decoder_in_wrapper(c)
        views |= {decoder + name.removeprefix("model"): view for name, view in views.items()}
    targets = {name.rsplit(".", 2)[0] for name in views}
    if not (isinstance(c, LibraryConfig) and c.theirs.sub_configs):  # short names would match in a vision tower too
        targets = {name.rsplit(".", 1)[1] for name in targets}
    settings = dict(
        peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=base, r=adapter.rank, lora_alpha=adapter.alpha,
        target_modules=sorted(targets), fan_in_fan_out=c.gpt2,
    )  # fmt: skip
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
    tensors = {f"base_model.model.{name}": view.clone() for name, view in views.items()}
    tensors |= {ADDED + name: weights[name] for name in added_weights(model)}  # PEFT passes over these
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


@dataclass
class Stored:
    """An adapter in PEFT's format."""

    folder: Path
    base: str
    rank: int
    alpha: float

    @classmethod
    def at(cls, folder: Path) -> "Stored":
        peft = read_json(folder / "adapter_config.json")
        if peft.get("peft_type") != "LORA" or "r" not in peft:
            raise UserError(f"{folder} is no LoRA adapter: its peft_type is {peft.get('peft_type')}.")
        for key in filter(peft.get, _VARIANTS):
            raise _not_plain(folder, f"its adapter_config.json sets {key}")
        if re.match("pissa|olora|corda|loftq|lora_ga|astra", str(peft.get("init_lora_weights"))):
            raise _not_plain(folder, "its init_lora_weights changes the base")
        base = str(folder) if (folder / "config.json").exists() else peft.get("base_model_name_or_path")
        if not base:
            raise UserError(f"{folder} names no base. Set base_model_name_or_path in its adapter_config.json.")
        return cls(
            folder, base, peft["r"], peft.get("lora_alpha", 8) * (peft["r"] ** 0.5 if peft.get("use_rslora") else 1)
        )

    def weights_for(self, model: GPT, seed: int) -> dict[str, Tensor]:
        """The model's adapters, which add what this one adds. Where it has none, they start as in any run."""
        try:
            stored = load_file(self.folder / "adapter_model.safetensors")
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read the adapter {self.folder} (only safetensors are read): {error}") from error
        weights, scale = dict(initial_weights(model, seed)), self.alpha / next(iter(adapters(model).values())).alpha
        views = {_bare(name): view for name, view in _as_in_peft(model, weights).items()}
        weights |= {name: stored.pop(ADDED + name) for name in added_weights(model) if ADDED + name in stored}
        for name, tensor in stored.items():
            view, is_b = views.get(_bare(name)), name.endswith(".lora_B.weight")
            if view is not None and view.shape == tensor.shape:
                view.copy_(tensor.float() * (scale if is_b else 1))
            elif view is not None:
                raise UserError(f"{self.folder} does not fit its base: {name} has shape {list(tensor.shape)}.")
            elif not name.endswith(".lora_A.weight") and (not is_b or tensor.any()):  # a B of 0 adds nothing
                raise _not_plain(self.folder, f"{name} is no adapter of a matrix that we adapt")
        return weights


def _bare(name: str) -> str:
    """Classes of one family, and versions of transformers, differ in how they wrap its layers."""
    return re.sub(r"^((base_model|model|language_model|text_model|transformer)\.)+", "", name)


def _not_plain(folder: Path, why: str) -> UserError:
    return UserError(
        f"the adapter {folder} cannot be loaded here, since {why}. Merge it in fp32, as bf16 would lose most of it: "
        f'peft.AutoPeftModelForCausalLM.from_pretrained("{folder}", dtype="float32").merge_and_unload()'
        '.save_pretrained("merged"), and save the tokenizer there too.'
    )
