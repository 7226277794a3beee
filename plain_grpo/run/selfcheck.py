"""Hold each fast path against the plain one before trusting it.

Kernels vary by card, driver and version. And a fork may have edited model.py in a way that a fast path cannot follow.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch

import model as gpt
from model import GPT, GPTConfig, Sample, Sampling, Slots, allocate_slots, decode_eagerly, pad, token_logprobs
from plain_grpo import console, parallel
from plain_grpo.config import Config
from plain_grpo.engine import library_model, lora, weights
from plain_grpo.engine.cpu_kernels import prepacked
from plain_grpo.engine.experts import Mixture, can_fuse, check_fused, with_routes
from plain_grpo.engine.pretrained import skeleton
from plain_grpo.errors import UserError
from plain_grpo.sampling import shared_prompts
from plain_grpo.sampling.cuda_graphs import SHORTEST_SPAN, Graphs
from plain_grpo.sampling.sampler import needs_copy

BACKENDS = ["flash", "torch", "plain"]  # the fastest first. A card that suits one suits those after it
TOLERANCE = 0.05  # relative: above bf16's rounding on this probe, and far below what a wrong mask does
PROMPTS = [[1 + (7 * i + n) % 250 for i in range(n)] for n in (1, 19, 150)]


def probe_model(config: GPTConfig, dtype: torch.dtype, device: torch.device, width: int = 128) -> GPT:
    """Two layers with the real model's heads."""
    small = replace(config, layers=2, width=width, mlp_width=width, vocab_size=256, n_ids=256, context=256)
    if config.mixture:  # every token takes every expert, or rounding would send the two paths different ways
        small = replace(small, mixture=Mixture(experts=4, active=4, width=width))
    model = weights.allocate(skeleton(small), device)
    model.dtype = dtype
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


def _two_layers(config: GPTConfig) -> GPTConfig:
    """With one of each kind of block that the model has."""
    small = replace(config, layers=2, context=256, tied=True, no_rope_layers=(1,) * bool(config.no_rope_layers))
    if config.mixture:
        return replace(small, mixture=Mixture(4, 4, 128, dense_layers=(1,) * bool(config.mixture.dense_layers)))
    return small


def check_compiled(config: GPTConfig, cfg: Config, device: torch.device, backend: str, trains: bool = True) -> None:
    """As `check`, on two layers of the real model's sizes and in each role of the run, which then uses these kernels.

    They are thus always tuned for this probe, and not for whichever batch a fresh or a resumed run meets first.
    """
    small, has_copy = _two_layers(config), needs_copy(cfg, parallel.world()) or not trains
    cfg = replace(cfg, fsdp=False, compile=True)
    policy, copy = (weights.empty_model(small, cfg, device, backend, role) for role in ("policy", "sampler"))
    weights.load(policy, weights.random_weights(small, seed=0))
    weights.load(policy, lora.initial_weights(policy, seed=0))
    weights.copy_weights(policy, copy)

    sampler = copy if has_copy else policy
    sampling = Sampling(8, (), cfg.temperature, cfg.top_k, cfg.top_p if cfg.top_k else 1.0)
    slots = with_routes(allocate_slots(sampler, 10, max(map(len, PROMPTS)), 8, cfg.top_k), sampler)
    prompts = [[i % config.n_ids for i in prompt] for prompt in PROMPTS]
    seeds = [list(range(4 * p, 4 * p + 4)) for p in range(len(prompts))]
    decode = Graphs(slots).decode if device.type == "cuda" and cfg.cuda_graphs else decode_eagerly
    with prepacked(sampler, 10, {} if cfg.lora_rank and cfg.merge_lora is not False else None):
        samples = [s for group in sampler.generate(prompts, seeds, sampling, slots, decode) for s in group]

    def scores(model: GPT, with_entropy: bool = False) -> torch.Tensor:
        logp, entropy, mask = token_logprobs(model, samples, cfg.temperature or 1.0, with_entropy)
        return (logp + entropy)[mask]

    def gradient(model: GPT) -> torch.Tensor:
        trained = [p for p in model.parameters() if p.requires_grad]
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(scores(model, cfg.entropy_coef != 0).sum(), trained)]
        )

    fast = {"the sampler's log-probs": torch.cat([torch.from_numpy(s.logp) for s in samples]).to(device)}
    fast_gradient = gradient(policy) if trains else None
    with torch.no_grad():
        if trains and (cfg.minibatches * cfg.num_iterations > 1 or cfg.kl_in_reward):
            fast["the old log-probs"] = scores(policy)
        if trains and cfg.beta:
            with lora.disabled(policy):
                fast["the reference's log-probs"] = scores(policy if cfg.lora_rank else copy)
        eager = weights.empty_model(small, replace(cfg, compile=False), device, backend, "policy")
        weights.copy_weights(policy, eager)
        plain = scores(eager)
    for what, logp in fast.items():  # under a small top-k the log-probs hardly differ, hence the least scale
        compare(what, logp, plain, (plain - plain.mean()).abs().clamp(min=0.5))
    if fast_gradient is not None:
        compare("gradients", fast_gradient, plain_gradient := gradient(eager), plain_gradient)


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
    with torch.no_grad():
        if trains and cfg.tis_cap is None and differ(by_sampler, token_logprobs(model, samples)[0]):
            raise UserError(
                "the sampler and the trainer do not compute the same model. An edit to model.py has reached only one "
                "of packed_attention and cached_attention, or of GPT.logits and ChunkedHead. Edit both or, if they are "
                "meant to differ, correct for that with --tis_cap."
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
        console.warn("Linear.forward in model.py changes the weight, so the sampler cannot merge the adapters into it")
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
            if config.mixture and can_fuse(config.mixture, config.width, device, dtype):
                what, slower = "the experts' fused product", "plain"  # only that backend loops over the experts
                check_fused(device, dtype)
            break
        except Exception as error:  # whatever went wrong, a slower path may still be right
            # On every rank, and hard to miss: the run goes on, but more slowly.
            message = f"{what} FAILED ITS SELF-CHECK: {error!r}\nWARNING: falling back to the {slower} kernels"
            print(f"\nWARNING: {message}\n", file=sys.stderr)
            backend = slower
    if graphs and config.mixture and not (backend != "plain" and can_fuse(config.mixture, config.width, device, dtype)):
        console.say(
            "notice: a CUDA graph can hold experts only in bfloat16, at compute capability 9 or 10 and with torch 2.10 "
            "or later, so decoding is eager"
        )
        return backend, False
    if graphs:
        with _or_pass("--no-cuda_graphs", "decoding by CUDA graph"):
            check(model, backend, True)
    return backend, graphs


@contextmanager
def _or_pass(flag: str, what: str) -> Iterator[None]:
    try:
        yield
    except ArithmeticError as error:
        raise UserError(f"{what} failed its self-check: {error}. Pass {flag}.") from error


def checked(config: GPTConfig, cfg: Config, device: torch.device, backend: str, trains: bool) -> tuple[Config, str]:
    """All the checks of a start. Returns the settings and the attention backend to go on with."""
    if trains:
        check_cuts(cfg)
    if isinstance(config, library_model.LibraryConfig):  # make_sampler checks it, once it has its weights
        return library_model.settle(config, cfg), "plain"
    cfg = check_edits(config, cfg, trains)
    if device.type == "cuda":
        backend, graphs = check_gpu(config, getattr(torch, cfg.dtype), device, backend, cfg.cuda_graphs)
        cfg = replace(cfg, cuda_graphs=all(parallel.gather(graphs)))  # it shapes the batches, which ranks must agree on
    if cfg.compile:
        console.say("compiling, which takes a minute or so unless torch has the kernels in its cache")
        with _or_pass("--no-compile", "--compile"):
            check_compiled(config, cfg, device, backend, trains)
    return cfg, backend
