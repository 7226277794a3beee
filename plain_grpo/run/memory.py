"""What a device will hold, worked out beforehand, and the largest --slots and --microbatch_tokens that fit."""

import math
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import torch

from model import PREFILL_TOKENS, QUERY_BLOCK, GPTConfig, chunk_size
from plain_grpo import console, parallel
from plain_grpo.config import Config
from plain_grpo.engine import lora
from plain_grpo.engine.library_model import LibraryConfig
from plain_grpo.engine.pretrained import skeleton
from plain_grpo.sampling import shared_prompts
from plain_grpo.sampling.sampler import LONG_BUDGET

GB = 1e9
USABLE = 0.85  # of a device's memory; the rest is for fragmentation
RUNTIME = {"cpu": 0.55 * GB, "mps": 0.55 * GB, "cuda": 1.0 * GB}  # Python with its libraries, or CUDA's context
MOST_SLOTS = {"cpu": 256, "mps": 64, "cuda": 512}  # beyond these, there is little speed to gain
FEWEST_SLOTS = 8  # fewer would save little, and cost most of the speed
MOST_TOKENS = {"cpu": 1280, "mps": 2048, "cuda": 16384}
_MODEST_SLOTS = 64
_WORTH_SHARING = {"cpu": 6e6, "cuda": 200e6}  # bytes. A GPU's is an estimate, with a wide margin
_LONG_PROMPT = 2048
PHASES = {"sample": ("KV cache", "packed weights", "sampling"), "update": ("gradients", "activations")}


def layer_bytes(cfg: Config, c: GPTConfig, length: int, flash: bool = True) -> float:
    """What one block keeps for backward, for each token. `flash` is off once the flash kernels have been ruled out."""
    low = getattr(torch, cfg.dtype).itemsize
    q, kv, hidden = c.heads * c.head_dim, 2 * c.kv_heads * c.head_dim, (1 if c.gpt2 else 2) * c.mlp_width
    if isinstance(c, LibraryConfig):  # about what the library's Llama keeps, whose norms work in fp32
        return 16 * c.width + low * (2 * c.width + 4 * q + 4 * c.mlp_width)
    if flash and cfg.device == "cuda" and low == 2:  # keys are gathered once a completion
        keys = kv * length / cfg.max_completion_length
    else:  # once a block of queries, and off the CPU for every query head
        keys = (kv if cfg.device == "cpu" else 2 * q) * (1 + length / (2 * QUERY_BLOCK))
    numbers = 2 * c.width * (1 + c.post_norm) + 3 * q + keys + (2 * q + kv) * c.qk_norm
    if cfg.device == "cpu" and low == 2:  # there the attention runs in fp32
        numbers += 2 * q + keys
    if m := c.moe:  # for each of a token's experts: SwiGLU's parts and, if the weights learn, their inputs
        experts = m.active * (4 * m.width if cfg.lora_rank else 5 * m.width + c.width)
        if cfg.device == "cpu" and low == 2 and not cfg.lora_rank:  # a busy expert keeps a padded copy of its inputs
            experts += m.active * (m.width + c.width)
        return low * (numbers + 3 * c.width + experts)
    numbers += hidden
    return low * (numbers + (4 * c.width + hidden) * bool(cfg.lora_rank))  # adapters keep what Linear.after does not


def shares_prompts(cfg: Config, c: GPTConfig, mean_prompt: float, ranks: int) -> bool:
    """Whether the reading that it saves a layer in a step of training outweighs its dozen more operations there."""
    rows = min(cfg.slots or MOST_SLOTS[cfg.device], _rows_of_a_step(cfg, ranks))  # an evaluation may have more slots
    token = 2 * c.kv_heads * c.head_dim * getattr(torch, cfg.dtype).itemsize
    return rows * (1 - 1 / cfg.num_generations) * mean_prompt * token > _WORTH_SHARING.get(cfg.device, math.inf)


def _rows_of_a_step(cfg: Config, ranks: int) -> int:
    return math.ceil(cfg.prompts_per_step / ranks) * cfg.num_generations


def needs_copy(cfg: Config, ranks: int) -> bool:
    """Whether the sampler has weights of its own."""
    lower_precision = cfg.dtype != "float32" and not cfg.lora_rank  # a frozen base is already in the low precision
    return lower_precision or cfg.is_sharded(ranks) or cfg.samples_stale


def keeps_cache(cfg: Config) -> bool:
    """Graphs hold the cache's address, so it stays through the update. A long one goes, and its graphs with it."""
    return cfg.cuda_graphs and cfg.max_completion_length < LONG_BUDGET


def plan(
    cfg: Config, c: GPTConfig, prompt: int, ranks: int, phases: tuple[str, ...] = tuple(PHASES), flash: bool = True
) -> dict[str, float]:
    """Bytes on one device, for prompts of up to `prompt` tokens."""
    assert cfg.slots and cfg.microbatch_tokens
    model, low = skeleton(c), getattr(torch, cfg.dtype).itemsize
    base, *blocks = (sum(p.numel() for p in m.parameters()) for m in (model, *model.blocks))
    experts = sum(p.numel() for p in model.parameters() if p.ndim == 3)
    if cfg.lora_rank:
        lora.add_lora(model, cfg.lora_rank, 1.0)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    shards, head, length = ranks if cfg.fsdp else 1, c.vocab_size * c.width, prompt + cfg.max_completion_length
    frozen = base * (4 if shards > 1 else low) if cfg.lora_rank else 0
    layer, cache = layer_bytes(cfg, c, length, flash), 2 * c.layers * c.kv_heads * c.head_dim * low  # for each token
    prefilled = PREFILL_TOKENS + (max(prompt, cfg.max_completion_length) if cfg.plays_episodes else prompt)
    prompts = shared_prompts.places_for(cfg.slots, cfg.num_generations) if cfg.share_prompts else cfg.slots
    if isinstance(c, LibraryConfig):  # it takes all of a wave's prompts at once
        cache, prefilled = c.layers * c.cached * low, math.ceil(cfg.slots / cfg.num_generations) * prompt

    tokens = max(cfg.microbatch_tokens, length)
    activations = tokens * (low * c.width * c.layers + 2 * layer if cfg.gradient_checkpointing else layer * c.layers)
    logits = tokens * c.vocab_size
    activations += (4 if cfg.device == "cpu" else 10) * min(logits, chunk_size(cfg.device, logits))
    if cfg.kl_is_exact:  # the reference's logits, p and their product, and a copy of a sharded reference's head
        activations += 12 * min(logits, chunk_size(cfg.device, logits)) + low * head * (shards > 1)
    if not cfg.lora_rank:  # the head's gradient and the embedding's before they are added, and the head in 16 bits
        activations += (8 + 2 * (low == 2)) * head
    if shards > 1:  # the root and two blocks, gathered, and their gradients on the way out
        activations += (low + 4 * (not cfg.lora_rank)) * (base - sum(blocks) + 2 * max(blocks))
    packed = low * (base - head) + 4 * head - (low * experts if low == 4 else 0)  # fp32 experts are not packed
    if cfg.dtype == "float16":  # a CPU packs those in fp32
        packed = 4 * (base - experts)
    if cfg.device != "cpu":  # there, the only such copy is the one with the adapters merged in
        packed = low * (sum(blocks) - experts) * bool(cfg.lora_rank and cfg.merge_lora)
    if c.moe:  # one byte for each of a token's experts, beside its keys and values
        cache += c.layers * c.moe.active
    copies_reference = cfg.beta and not cfg.reference_model and not lora.only_adapters_move(model)
    moments = {"adamw": 2, "sgd": bool(cfg.momentum), "muon": 2 - sum(blocks) / base}[cfg.optimizer]
    parts = {
        "weights": (frozen + 4 * trained) / shards,
        "gradients": 4 * trained / shards,
        "optimizer": moments * 4 * trained / shards,
        "reference": low * base / shards if copies_reference else 0,
        "sampler copy": low * base if needs_copy(cfg, ranks) else 0,
        "KV cache": (prompts * prompt + cfg.slots * cfg.max_completion_length) * cache,
        "packed weights": packed,
        "sampling": cfg.slots * (4 if cfg.device == "cpu" else 16) * c.vocab_size + prefilled * (2 * layer + cache),
        "activations": activations,
        "runtime": RUNTIME[cfg.device],
    }
    if "update" not in phases:
        parts |= dict.fromkeys(("optimizer", "reference", "sampler copy", *PHASES["update"]), 0)
        parts["weights"] = low * base
    if "sample" not in phases:
        parts |= dict.fromkeys(("sampler copy", *PHASES["sample"]), 0)
    return parts


def peak(parts: dict[str, float], cfg: Config) -> float:
    """Sampling and the update take turns, except that the graphs of short completions keep what they use."""
    if cfg.device == "cuda" and keeps_cache(cfg):
        return sum(parts.values())
    return sum(parts.values()) - min(sum(parts[name] for name in names) for names in PHASES.values())


def choose(
    cfg: Config, c: GPTConfig, prompt: int, wanted: int, ranks: int, size: float, phases: tuple[str, ...],
    flash: bool = True,
) -> Config:  # fmt: skip
    """The settings with slots, microbatch_tokens and merge_lora filled in, so that the plan fits in `size` bytes."""
    given = c, prompt, wanted, ranks, size, phases, flash
    if cfg.merge_lora is not None or not cfg.lora_rank:
        return _sizes(cfg, *given)
    apart, merged = (_sizes(replace(cfg, merge_lora=m), *given) for m in (False, True))
    fits = peak(plan(merged, c, prompt, ranks, phases, flash), merged) <= USABLE * size
    return merged if fits and merged.slots == apart.slots else apart


def _sizes(
    cfg: Config, c: GPTConfig, prompt: int, wanted: int, ranks: int, size: float, phases: tuple[str, ...], flash: bool
) -> Config:
    """Start from the most that is of use, and halve whichever frees more, until the plan fits in `size` bytes."""
    small = c.layers * c.width <= 256  # a toy's cost is all overhead, so it takes everything at once
    shortest = prompt + cfg.max_completion_length
    most = MOST_TOKENS[cfg.device] * (2 if cfg.device == "cpu" and cfg.dtype == "bfloat16" else 1)  # as many bytes
    tokens = max(8192 if small else most, min(2 * prompt, 4096), shortest)
    if prompt > _LONG_PROMPT:  # every micro-batch computes the prompt again, so a whole group should fit in one
        tokens = max(tokens, prompt + cfg.num_generations * cfg.max_completion_length)
    fitted = replace(
        cfg,
        slots=cfg.slots or min(wanted, 2048 if small else MOST_SLOTS[cfg.device]),
        microbatch_tokens=cfg.microbatch_tokens or tokens,
    )

    def need(cfg: Config) -> tuple[float, float]:
        parts = plan(cfg, c, prompt, ranks, phases, flash)
        return peak(parts, cfg), sum(parts.values())

    if cfg.device == "cpu" and not cfg.slots and plan(fitted, c, prompt, ranks, phases)["KV cache"] > size / 4:
        fitted = replace(fitted, slots=min(wanted, _MODEST_SLOTS))  # other programs need that memory too
    while need(fitted)[0] > USABLE * size:
        options = []
        if not cfg.slots and fitted.slots and fitted.slots > FEWEST_SLOTS:
            options.append(replace(fitted, slots=max(fitted.slots // 2, FEWEST_SLOTS)))
        if not cfg.microbatch_tokens and fitted.microbatch_tokens and fitted.microbatch_tokens > shortest:
            kept = prompt if prompt > _LONG_PROMPT else 0  # then only the completions' part is halved
            options.append(replace(fitted, microbatch_tokens=max((fitted.microbatch_tokens + kept) // 2, shortest)))
        if not options:
            break
        fitted = min(options, key=need)
    return fitted


def fit(
    cfg: Config, c: GPTConfig, prompt: int, held_out: int, device: torch.device, backend: str, phases: tuple[str, ...],
    reference: GPTConfig | None = None, mean_prompt: float = 0,
) -> Config:  # fmt: skip
    """The settings with slots and microbatch_tokens filled in, alike on all ranks. Prints the plan."""
    ranks, size = parallel.world(), min(parallel.gather(capacity(device)))
    flash = "plain" not in parallel.gather(backend)
    wanted = max(_rows_of_a_step(cfg, ranks), math.ceil(held_out / ranks) * cfg.eval_generations)
    other = 0.0  # bytes of --reference_model
    if reference:
        other = getattr(torch, cfg.dtype).itemsize * sum(p.numel() for p in skeleton(reference).parameters())
        other /= ranks if cfg.fsdp else 1
    if cfg.share_prompts is None:  # a GPU can share only with a flash kernel
        cfg = replace(cfg, share_prompts=(flash or cfg.device == "cpu") and shares_prompts(cfg, c, mean_prompt, ranks))
    cfg = choose(cfg, c, prompt, wanted, ranks, size - other / USABLE, phases, flash)
    if cfg.microbatch_tokens and any(isinstance(model, LibraryConfig) for model in (c, reference)):
        rows = max(cfg.microbatch_tokens // (prompt + cfg.max_completion_length), 1)  # each is padded to the longest
        cfg = replace(cfg, microbatch_completions=cfg.microbatch_completions or rows)
    parts = plan(cfg, c, prompt, ranks, phases, flash)
    parts["reference"] += other
    shown = ", ".join(f"{name} {n / GB:.2f}" for name, n in parts.items() if n)
    role, chosen = "", [f"--slots {cfg.slots}", f"--microbatch_tokens {cfg.microbatch_tokens}"]
    if cfg.lora_rank and "sample" in phases:
        chosen[0] += " --merge_lora" if cfg.merge_lora else " --no-merge_lora"
    if cfg.share_prompts and "sample" in phases:
        chosen[0] += " --share_prompts"
    if cfg.sampler_ranks:
        role, chosen = ("training ", chosen[1:]) if "update" in phases else ("sampling ", chosen[:1])
    if cfg.task != "copy":  # the toy's would be all zeros
        console.say(
            f"memory plan per {role}device (GB): {shown}\n"
            f"  peak {peak(parts, cfg) / GB:.2f} of {size / GB:.1f} GB, with {' '.join(chosen)}"
        )
    if peak(parts, cfg) > USABLE * size:
        console.warn(
            "this may not fit. --lora_rank, --fsdp, --gradient_checkpointing and a shorter completion all help"
        )
    return cfg


def capacity(device: torch.device) -> float:
    """Total, not free: the choice must be the same each time, or a resumed run would round differently."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    size, container = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), Path("/sys/fs/cgroup/memory.max")
    if container.exists() and container.read_text().strip().isdigit():
        size = min(size, int(container.read_text()))
    return size / parallel.local_world()


def measured_peak(device: torch.device) -> float:
    """The most bytes that this process has held: in tensors on a GPU, and in all on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would start from the peak of the process that launched this one
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
