"""Everything that a run holds, and how it is put together."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from threading import Thread
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from model import GPT, RECOMPUTE, GPTConfig, Sampling, choose_backend
from plain_grpo import console, parallel
from plain_grpo.checks import check_presets
from plain_grpo.config import C, Config
from plain_grpo.engine import lora, rounding, run_models, sharding, weights
from plain_grpo.engine.compiling import compile_model
from plain_grpo.engine.cpu_kernels import use_onednn
from plain_grpo.engine.experts import MoE, MoEGPT
from plain_grpo.engine.pretrained import skeleton
from plain_grpo.errors import UserError, out_of_memory
from plain_grpo.run import memory, resumption, selfcheck
from plain_grpo.run.rollouts import Lag, RolloutSource
from plain_grpo.sampling import shared_prompts
from plain_grpo.sampling.cuda_graphs import Graphs
from plain_grpo.sampling.sampler import Sampler
from plain_grpo.tasks.tokenized import NO_REWARD, Environment, initial_weights
from rollout import Rollout

REMEDY = "Add --fsdp or --lora_rank, or choose a smaller --model."


@dataclass
class Run:
    cfg: Config
    env: Environment
    policy: GPT
    reference: Any  # a model, or None at beta 0. With LoRA it is the policy with its adapters off
    sampler: Sampler
    rollout_source: RolloutSource  # when and where each step's rollout is drawn
    optimizer: Any = None  # train.py makes it
    step: int = 0  # rollouts trained on
    cursor: int = 0  # prompts drawn
    tokens: int = 0  # tokens generated
    seconds: float = 0.0  # spent in steps
    updates: int = 0  # optimizer steps taken
    skipped: int = 0  # and not taken, because the gradient was not finite
    skipped_in_a_row: int = 0
    scaler: rounding.LossScaler = field(default_factory=rounding.LossScaler)  # only fp16 uses it
    rollout: Rollout | None = None  # one that is sampled, but not yet done with
    history: list[dict] = field(default_factory=list)  # the lines of metrics.jsonl
    state: dict = field(default_factory=dict)  # a fork's own JSON values and tensors, which every checkpoint keeps
    first_weights: Any = None  # in 16 bits, a sample of those that the run started from
    saving: Thread | None = None  # on rank 0, it writes the last checkpoint


def start(cfg: C) -> tuple[C, torch.device, str]:
    """Join the other ranks, settle the device, the dtype and the attention backend, and say what they are."""
    check_presets(cfg)
    console.say(f"task: {cfg.task}, with {run_models.describe(cfg.model) if cfg.model else 'a new random model'}")
    console.warnings.clear()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks Linux for huge pages: page faults are slow
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")  # each keeps a kernel for 1,024 shapes, and every batch has new ones
    products = torch.backends.cuda.matmul  # cuBLAS would round partial sums, and differently for each batch size
    products.allow_bf16_reduced_precision_reduction = products.allow_fp16_reduced_precision_reduction = False
    device = parallel.start(cfg.device)
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if cfg.dtype == "bfloat16" and device.type == "cuda" and not has_bf16:
        raise UserError("--dtype bfloat16 needs a GPU of compute capability 8.0 or more. Pass --dtype float16.")
    if cfg.dtype == "auto":
        cfg = replace(cfg, dtype="bfloat16" if all(parallel.gather(has_bf16)) else "float32")
    backend, why = choose_backend(device, getattr(torch, cfg.dtype))
    console.say(f"device: {parallel.world()} x {device.type}, computing in {cfg.dtype}\nattention: {backend} ({why})")
    return resumption.settle(replace(cfg, device=device.type)), device, backend


def empty_model(config: GPTConfig, cfg: Config, device: torch.device, backend: str, role: str) -> GPT:
    """The "policy", its "reference" or the "sampler". Only what is trained, or sharded with it, is kept in fp32."""
    model = skeleton(config)
    model.dtype = getattr(torch, cfg.dtype)
    weights.use_backend(model, backend, device)
    if cfg.compile:
        compile_model(model)
    sharded = cfg.is_sharded(parallel.world()) and role != "sampler"
    if role != "policy" or (cfg.lora_rank and not sharded):
        model.to(model.dtype)
    if cfg.lora_rank:
        lora.add_lora(model, cfg.lora_rank, cfg.lora_alpha or cfg.lora_rank, cfg.seed)
    use_onednn(model, device)
    if isinstance(model, MoEGPT) and role == "policy":
        model.replay = cfg.routing_replay or "sampler"
    if role != "policy":
        model.requires_grad_(False)
    elif cfg.gradient_checkpointing:
        for block in model.blocks:  # store only its input, and run it again in the backward pass
            block.forward = partial(checkpoint, block.forward, **RECOMPUTE)
    if sharded:
        sharding.shard(model, device)
    return weights.allocate(model, device, cfg.seed)


def make_sampler(model: GPT, cfg: Config, env: Environment, trains: bool = False) -> Sampler:
    assert cfg.slots, "memory.fit chooses it"
    selfcheck.check_sampler(model)
    sampler = Sampler(model, cfg.slots, stop=env.stop_texts, group=cfg.num_generations)
    sampler.merges_lora = bool(cfg.lora_rank and cfg.merge_lora)
    sampler.keeps_routes = trains and cfg.routing_replay != "old"  # under `none` too, to log how they change
    if cfg.share_prompts:
        sampler.make_slots = partial(shared_prompts.within_plan, cfg.slots, cfg.num_generations)
    if model.device.type == "cuda" and memory.keeps_cache(cfg):
        with out_of_memory("allocating the KV cache", "Lower --slots or --max_completion_length."):
            sizes = cfg.slots, env.longest_prompt, cfg.max_completion_length, cfg.top_k, sampler.group
            sampler.graphs = Graphs(sampler.make_slots(model, *sizes))
    elif model.device.type == "cuda":
        sampler.captures_anew = cfg.cuda_graphs
    return sampler


def load_model(
    cfg: Config, env: Environment, device: torch.device, backend: str, role: str, phases: tuple[str, ...],
    resumes: bool = False,
) -> tuple[Config, GPT]:  # fmt: skip
    """The model in its `role`, and the settings with memory fitted for the `phases` that will run."""
    architecture, initial = initial_weights(cfg, env)
    cfg, backend = selfcheck.checked(architecture, cfg, device, backend, "update" in phases)
    reference = env.reference if "update" in phases else None
    mean_prompt = fmean(len(problem.ids) for problem in env.train or env.test)
    sizes = architecture, env.longest_prompt, len(env.test), device, backend, phases, reference, mean_prompt
    fitted = memory.fit(cfg, *sizes)
    if fitted.share_prompts and "sample" in phases and device.type != "cpu":
        cfg = selfcheck.check_sharing(architecture, cfg, device, backend)
        fitted = memory.fit(cfg, *sizes) if cfg.share_prompts is False else fitted
    cfg = fitted
    if cfg.compile:
        _compile_on_a_probe(architecture, cfg, device, backend, "update" in phases)
    with out_of_memory("loading the model", REMEDY):
        model = empty_model(architecture, cfg, device, backend, role)
        weights.load(model, initial if resumes else rounding.masters(initial, model, cfg.seed))
    if adapter := run_models.adapter_of(cfg.model, cfg.lora_rank):
        console.say(f"training goes on in the adapter, whose base is {adapter.base}")
        return cfg, weights.load(model, adapter.weights_for(model, cfg.seed).items())
    return cfg, weights.load(model, lora.initial_weights(model, cfg.seed))


def _compile_on_a_probe(config: GPTConfig, cfg: Config, device: torch.device, backend: str, trains: bool) -> None:
    """torch tunes a kernel for the first batch that it meets. That must be the same in a fresh and in a resumed run."""
    console.say("compiling, which takes a minute or so unless torch has the kernels in its cache")
    small = replace(config, layers=2, context=256, tied=True, no_rope_layers=(1,) * bool(config.no_rope_layers))
    if config.moe:  # with one of each kind of block that the model has
        small = replace(small, moe=MoE(4, 4, 128, dense_layers=(1,) * bool(config.moe.dense_layers)))
    policy, copy = (empty_model(small, replace(cfg, fsdp=False), device, backend, r) for r in ("policy", "sampler"))
    weights.load(policy, [*weights.random_weights(small, seed=0), *lora.initial_weights(policy, seed=0)])
    weights.copy_weights(policy, copy)
    sampler = Sampler(copy if memory.needs_copy(cfg, parallel.world()) or not trains else policy, slots=10)
    sampler.merges_lora = bool(cfg.lora_rank and cfg.merge_lora)
    sampling = Sampling(8, (), cfg.temperature, cfg.top_k, cfg.top_p if cfg.top_k else 1.0)
    prompts = [[i % config.n_ids for i in prompt] for prompt in selfcheck.PROMPTS]
    samples = [s for group in sampler.generate(prompts, [[0, 1, 2, 3]] * 3, sampling) for s in group]
    if trains:
        logp, entropy, _ = policy.logprobs(samples, cfg.temperature, cfg.entropy_coef != 0)
        (logp + entropy).sum().backward()
        with torch.no_grad():
            if cfg.minibatches * cfg.num_iterations > 1 or cfg.kl_in_reward:
                policy.logprobs(samples, cfg.temperature)
            if cfg.beta:
                (lora.Base(policy) if cfg.lora_rank else copy).logprobs(samples, cfg.temperature)


def require_a_reward(cfg: Config, env: Environment) -> None:
    if not env.rewards and not cfg.only_distils:
        raise UserError(NO_REWARD)


def make_run(
    cfg: Config, env: Environment, device: torch.device, backend: str, samples: bool = True, resumes: bool = False
) -> Run:
    """`samples` is off for a supervised run without evaluations, which needs no memory for a sampler.

    If it `resumes`, a checkpoint's weights will follow, so those of the start need no dither.
    """
    if cfg.sampler_ranks and not parallel.side():
        raise UserError("--sampler_ranks needs train.train. In a loop of your own, --sampler_lag 1 gives the same run.")
    if samples:
        require_a_reward(cfg, env)
    phases = ("sample", "update") if samples else ("update",)
    cfg, policy = load_model(cfg, env, device, backend, "policy", phases, resumes)

    def copy(role: str) -> GPT:
        with out_of_memory(f"making the {role}'s copy of the model", REMEDY):
            empty = empty_model(policy.config, cfg, device, policy.backend, role)
            return weights.load(empty, weights.read(policy))

    reference: Any = None
    if env.reference:
        name = str(cfg.reference_model or cfg.model)
        architecture, fixed = run_models.open_weights(name, env.reference, cfg.dtype)
        with out_of_memory("loading --reference_model", "Add --fsdp, or choose a smaller one."):
            empty = empty_model(architecture, replace(cfg, lora_rank=0), device, policy.backend, "reference")
            reference = weights.load(empty, fixed)
    elif cfg.beta:
        reference = lora.Base(policy) if lora.only_adapters_move(policy) else copy("reference")
    sampler = Sampler(policy, slots=1)
    if samples:
        model = copy("sampler") if memory.needs_copy(cfg, parallel.world()) else policy
        sampler = make_sampler(model, cfg, env, trains=True)
    run = Run(cfg, env, policy, reference, sampler, (Lag if cfg.sampler_lag else RolloutSource)(sampler, env))
    if cfg.dtype != "float32" and not cfg.lora_rank:
        run.first_weights = rounding.sample_of(weights.read(policy))
    return run


def move_seen(run: Run) -> dict[str, float | None]:
    """For the log of a run in 16 bits: the share of the weights' move since the start that the forward pass sees."""
    if run.cfg.dtype == "float32":
        return {}
    if run.cfg.lora_rank:
        move, seen = lora.moves(run.policy, merged=run.cfg.merge_lora is not False)
    else:
        now, first = rounding.sample_of(weights.read(run.policy)), run.first_weights
        move, seen = now - first, now.to(run.policy.dtype).float() - first.to(run.policy.dtype).float()
    return {"eval/move_seen": rounding.share_seen(move, seen)}
