"""Hold each fast path against the plain one before trusting it.

Kernels vary by card, driver and version. And a fork may have edited model.py in a way that a fast path cannot follow.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

import torch

import model as gpt
from grpo import STALE_CAP
from model import GPT, GPTConfig, Sample, Sampling, Slots, allocate_slots, decode_eagerly, pad, token_logprobs
from plain_grpo import console, parallel
from plain_grpo.config import Config
from plain_grpo.engine import library_model, lora, weights
from plain_grpo.engine.cpu_kernels import prepacked
from plain_grpo.engine.experts import MoE, can_fuse, check_fused, with_routes
from plain_grpo.engine.pretrained import added_weights, skeleton
from plain_grpo.errors import UserError
from plain_grpo.sampling import shared_prompts
from plain_grpo.sampling.cuda_graphs import SHORTEST_SPAN, Graphs

BACKENDS = ["flash", "torch", "plain"]  # the fastest first. A card that suits one suits those after it
TOLERANCE = 0.05  # relative: above bf16's rounding on this probe, and far below what a wrong mask does
PROMPTS = [[1 + (7 * i + n) % 250 for i in range(n)] for n in (1, 19, 150)]


def probe_model(config: GPTConfig, dtype: torch.dtype, device: torch.device, width: int = 128) -> GPT:
    """Two layers with the real model's heads."""
    small = replace(config, layers=2, width=width, mlp_width=width, vocab_size=256, n_ids=256, context=256)
    if config.moe:  # every token takes every expert, or rounding would send the two paths different ways
        small = replace(small, moe=MoE(experts=4, active=4, width=width))
    model = skeleton(small)
    model.dtype = dtype
    weights.allocate(model, device)
    generator = torch.Generator().manual_seed(0)
    for p in added_weights(model).values():  # a fork's new weight often starts at 0, where it would hide its effect
        p.data += 0.2 * torch.randn(p.shape, generator=generator).to(device)
    return weights.load(model, weights.random_weights(small, seed=0))


def compare(what: str, fast: torch.Tensor, plain: torch.Tensor, scale: torch.Tensor) -> None:
    error = float((fast - plain).norm() / scale.norm().clamp(min=1e-30))  # under --top_k 1, both gradients are 0
    if not error < TOLERANCE:
        raise ArithmeticError(f"{what} differ from the plain path's by {error:.0%}")


def probe_samples(model: GPT, sampling: Sampling, slots: Slots, step: Callable[..., None]) -> list[Sample]:
    calls = count()

    def decode(*args: Any) -> None:
        if next(calls) > 12 * 24:  # a replay that does nothing would otherwise hang
            raise ArithmeticError("decoding does not advance")
        step(*args)

    seeds = [list(range(4 * p, 4 * p + 4)) for p in range(len(PROMPTS))]
    return [s for group in model.generate(PROMPTS, seeds, sampling, slots, decode) for s in group]


def check(model: GPT, backend: str, graphs: bool, shared: bool = False) -> None:
    """Sample by the fast path, then score those samples by both, forward and backward."""
    weights.use_backend(model, backend, model.device)
    if shared:
        slots: Slots = shared_prompts.allocate(model, 7, 2, 4, SHORTEST_SPAN, 24, top_k=20)
    else:
        slots = allocate_slots(model, 10, SHORTEST_SPAN, 24, top_k=20)  # so long that graphs see a slice, as in a run
    slots = with_routes(slots, model)
    step = Graphs(slots).decode if graphs else decode_eagerly
    sampling = Sampling(24, stop_ids=tuple(range(12)))
    if graphs:  # these two use other kernels, which must be fit to capture too
        for other in (replace(sampling, temperature=0), replace(sampling, top_k=20, top_p=0.9)):
            probe_samples(model, other, slots, step)
    samples = probe_samples(model, sampling, slots, step)
    results = []
    for name in (backend, "plain"):
        weights.use_backend(model, name, model.device)
        logp, _, mask = token_logprobs(model, samples)
        gradient = torch.autograd.grad(logp.sum(), [p for n, p in model.named_parameters() if "qkv.weight" in n])
        results.append((logp.detach()[mask], torch.cat(gradient)))
    (fast, fast_gradient), (plain, plain_gradient) = results
    compare("log-probs", fast, plain, plain - plain.mean())
    compare("gradients", fast_gradient, plain_gradient, plain_gradient)
    compare("the sampler's log-probs", pad([s.logp for s in samples], model.device)[mask], plain, plain - plain.mean())


def check_edits(config: GPTConfig, cfg: Config, trains: bool = True) -> Config:
    """Whether all paths follow model.py as it now stands. It runs on the CPU in fp32, so that small changes show."""
    cpu, prompts, greedy = torch.device("cpu"), [[1, 2, 3, 4, 5], [6]], Sampling(3, (), temperature=0)
    model = probe_model(config, torch.float32, cpu, width=16)

    def sampled(slots: Slots | None = None) -> tuple[list[Sample], torch.Tensor]:
        samples = [group[0] for group in model.generate(prompts, [[0], [0]], greedy, slots)]
        return samples, pad([s.logp for s in samples])

    def differ(a: torch.Tensor, b: torch.Tensor) -> bool:
        return not torch.allclose(a, b, atol=1e-4)

    samples, by_sampler = sampled()
    has_default_cap = cfg.samples_stale and cfg.tis_cap == STALE_CAP  # nobody asked for it, so it excuses nothing
    meant_to_differ = cfg.tis_cap is not None and not has_default_cap
    with torch.no_grad():
        if trains and not meant_to_differ and differ(by_sampler, token_logprobs(model, samples)[0]):
            raise UserError(
                "the sampler and the trainer do not compute the same model. An edit to model.py may mix the rows of a "
                "block's input, which in decoding belong to different sequences. Or it has reached only one of "
                "packed_attention and cached_attention, or of GPT.logits and ChunkedHead. Edit both or, if they are "
                "meant to differ, correct for that with --tis_cap (if the sampler is stale, with another than 2)."
            )
    if cfg.share_prompts is not False and differ(sampled(shared_prompts.allocate(model, 2, 2, 1, 5, 3))[1], by_sampler):
        cfg = _without_sharing(cfg, "it does not follow the edit to cached_attention in model.py")
    if not cfg.lora_rank:
        return cfg

    lora.add_lora(model, rank=2, alpha=2)
    generator = torch.Generator().manual_seed(0)
    for adapter in lora.adapters(model).values():
        for p in adapter.to_empty(device=cpu).parameters():
            p.data.normal_(std=0.2, generator=generator)
    _, apart = sampled()
    if not differ(apart, by_sampler):
        raise UserError("--lora_rank adds its adapters in Linear.product, which Linear.forward in model.py must call.")
    with prepacked(model, len(prompts), merged={}):
        _, merged = sampled()
    if differ(merged, apart):
        console.warn(
            "Linear.forward in model.py changes the weight, so the sampler cannot merge the adapters into it. The "
            "exports and grpo-evaluate do, and so get another model than the run trains and evaluates"
        )
        return replace(cfg, merge_lora=False)
    return cfg


def _without_sharing(cfg: Config, why: str) -> Config:
    if cfg.share_prompts:
        raise UserError(f"--share_prompts cannot be used, since {why}.")
    console.say(f"notice: --share_prompts is off, since {why}")
    return replace(cfg, share_prompts=False)


def check_sharing(config: GPTConfig, cfg: Config, device: torch.device, backend: str) -> Config:
    """Off the CPU, only the flash kernels give the log-sum-exps that it needs."""
    failure = "it needs a flash kernel" if backend == "plain" else ""
    try:
        if not failure:
            check(probe_model(config, getattr(torch, cfg.dtype), device), backend, cfg.cuda_graphs, shared=True)
    except (ArithmeticError, RuntimeError) as error:
        failure = f"it failed its self-check: {error!r}"
    failure = max(parallel.gather(failure))
    return _without_sharing(cfg, failure) if failure else cfg


def check_cuts(cfg: Config) -> None:
    """The trainer renormalises over the kept ids that the sampler stored, so these must be all that could be drawn."""
    falling = torch.logspace(0, -12, 4096)[None]
    probs = falling / falling.sum()
    left, kept = gpt.truncate(probs.clone(), Sampling(1, (), cfg.temperature, cfg.top_k, cfg.top_p))
    stored = [i for i in kept[0, : cfg.top_k].tolist() if i >= 0] or list(range(probs.shape[1]))
    by_trainer = torch.zeros_like(probs).index_copy(1, torch.tensor(stored), probs[:, stored])
    if not torch.allclose(left / left.sum(), by_trainer / by_trainer.sum(), rtol=1e-3, atol=0):
        raise UserError(
            "`truncate` in model.py changes what can be drawn in a way that training cannot repeat, so its log-probs "
            "would be wrong. Return the ids that it keeps, and pass --top_k, which is how many of them are stored."
        )


def check_gpu(
    config: GPTConfig, dtype: torch.dtype, device: torch.device, backend: str, graphs: bool
) -> tuple[str, bool]:
    """The attention backend to use, and whether to use CUDA graphs."""
    model = probe_model(config, dtype, device)
    while backend != "plain":
        what, slower = f"{backend} attention", BACKENDS[BACKENDS.index(backend) + 1]
        try:
            check(model, backend, False)
            if config.moe and can_fuse(config.moe, config.width, device, dtype):
                what, slower = "the experts' fused product", "plain"  # only that backend loops over the experts
                check_fused(device, dtype)
            break
        except Exception as error:  # whatever went wrong, a slower path may still be right
            # On every rank, and hard to miss: the run goes on, but more slowly.
            message = f"{what} FAILED ITS SELF-CHECK: {error!r}\nWARNING: falling back to the {slower} kernels"
            print(f"\nWARNING: {message}\n", file=sys.stderr)
            backend = slower
    if graphs and config.moe and not (backend != "plain" and can_fuse(config.moe, config.width, device, dtype)):
        console.say(
            "notice: a CUDA graph can hold experts only in bfloat16, at compute capability 9 or 10 and with torch 2.10 "
            "or later, so decoding is eager"
        )
        return backend, False
    if graphs:
        try:
            check(model, backend, True)
        except ArithmeticError as error:
            raise UserError(f"decoding by CUDA graph failed its self-check: {error}. Pass --no-cuda_graphs.") from error
    return backend, graphs


def _for_the_library(c: library_model.LibraryConfig, cfg: Config) -> Config:
    """Refuse what only our GPT can do, and say what the library's model costs."""
    for flag in ("compile", "routing_replay", "share_prompts"):
        if getattr(cfg, flag) not in (None, False, "none"):
            raise UserError(f"--{flag} needs our own GPT, and this model runs through transformers, since {c.why}")
    if cfg.optimizer == "muon":
        raise UserError(
            "--optimizer muon must know which weights hold several matrices, and cannot through transformers."
        )
    console.say(
        f"notice: this model runs through transformers, since {c.why} That is slower: completions are sampled in waves "
        "of --slots, the update computes a prompt again for each completion, and there is no flash-attn, no CUDA graph "
        "and no routing replay"
    )
    return replace(cfg, cuda_graphs=False, share_prompts=False)


def check_sampler(model: GPT) -> None:
    """Ours has been checked on a small copy. The library's can be only once it has its weights."""
    if isinstance(model, library_model.LibraryModel):
        library_model.check_sampler(model)


def checked(config: GPTConfig, cfg: Config, device: torch.device, backend: str, trains: bool) -> tuple[Config, str]:
    """All the checks of a start. Returns the settings and the attention backend to go on with."""
    if trains:
        check_cuts(cfg)
    if isinstance(config, library_model.LibraryConfig):
        return _for_the_library(config, cfg), "plain"
    cfg = check_edits(config, cfg, trains)
    if device.type == "cuda":
        backend, graphs = check_gpu(config, getattr(torch, cfg.dtype), device, backend, cfg.cuda_graphs)
        cfg = replace(cfg, cuda_graphs=all(parallel.gather(graphs)))  # it shapes the batches, which ranks must agree on
    return cfg, backend
