"""model.generate on this device: with the right weights, in the fastest way there is, and ready to be stopped."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from plain_grpo.base import interrupt
from plain_grpo.base.errors import out_of_memory, warn_of_fallback
from plain_grpo.config import Config
from plain_grpo.engine import routing, weights
from plain_grpo.engine.cuda_graphs import Graphs
from plain_grpo.engine.prepack import prepacked
from plain_grpo.engine.stop_texts import StopTexts
from plain_grpo.engine.turns import EndTurn, Turns

from model import GPT, Sample, Sampling, Slots, allocate_slots, decode_eagerly, done_rows, generate

REMEDY = "Lower --slots or --max_completion_length."
_LONG_BUDGET = 2048  # tokens. Decoding that many takes far longer than capturing the graphs


@dataclass
class Sampler:
    model: GPT  # whole on every rank, so decoding needs no collective. It is the policy itself where that will do
    slots: int
    graphs: Graphs | None = None
    version: int = 0  # the step that its weights are from
    keeps_routes: bool = field(default=False, kw_only=True)  # whether a mixture's samples come with their routes
    lag: Any = field(default=None, kw_only=True, repr=False)  # with --sampler_lag, what run/lag.py defines
    captures_anew: bool = field(default=False, kw_only=True)  # whether each call has a cache and graphs of its own
    merges_lora: bool = field(default=False, kw_only=True)


def stream_seed(*key: object) -> int:
    """A 64-bit seed that depends on `key` alone, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "big")


def needs_copy(cfg: Config, ranks: int) -> bool:
    lower_precision = cfg.dtype != "float32" and not cfg.lora_rank  # a frozen base is already in the low precision
    return lower_precision or weights.is_sharded(cfg, ranks) or cfg.sampler_refresh_every > 1 or cfg.sampler_lag > 0


def wants_routes(cfg: Config) -> bool:
    """Whether training needs the sampler's routes. Under `none` it does too, to log how they change."""
    return cfg.routing_replay != "old"


def keeps_cache(cfg: Config) -> bool:
    """Graphs hold the cache's address, so it stays through the update. A long one goes, and its graphs with it."""
    return cfg.cuda_graphs and cfg.max_completion_length < _LONG_BUDGET


def make_sampler(model: GPT, cfg: Config, longest_prompt: int) -> Sampler:
    assert cfg.slots, "memory.fit chooses it"
    sampler = Sampler(model, cfg.slots, merges_lora=bool(cfg.lora_rank and cfg.merge_lora))
    if model.device.type != "cuda" or not cfg.cuda_graphs:
        return sampler
    if not keeps_cache(cfg):
        return replace(sampler, captures_anew=True)
    with out_of_memory("allocating the KV cache", REMEDY):
        slots = allocate_slots(model, cfg.slots, longest_prompt, cfg.max_completion_length, cfg.top_k)
    return replace(sampler, graphs=Graphs(slots))


def refresh(sampler: Sampler, policy: GPT, step: int) -> None:
    if sampler.lag:
        sampler.lag.hand_over(step)
    elif sampler.model is not policy:
        weights.load(sampler.model, weights.read(policy, trained_only=True))
    sampler.version = step


@contextmanager
def up_to_date(sampler: Sampler, policy: GPT, step: int) -> Iterator[None]:
    """Lend a stale sampler the policy's weights, so that evaluating neither judges old weights nor disturbs the run."""
    version, keeps_routes, sampler.keeps_routes = sampler.version, sampler.keeps_routes, False
    stale = [(name, w.to("cpu", copy=True)) for name, w in weights.read(sampler.model)] if version != step else []
    try:
        if stale:
            refresh(sampler, policy, step)
        yield
    finally:
        weights.load(sampler.model, stale)
        sampler.version, sampler.keeps_routes = version, keeps_routes


def sample(
    sampler: Sampler,
    prompts: list[list[int]],
    seeds: list[list[int]],
    sampling: Sampling,
    stop: StopTexts | None = None,
    end_turn: EndTurn | None = None,
) -> list[list[Sample]]:
    """With `end_turn`, a stop token or a stop text ends only a turn, and that function says what follows it."""
    if not prompts:
        return []
    try:
        with out_of_memory("sampling", REMEDY):
            return _sample(sampler, prompts, seeds, sampling, stop, end_turn)
    finally:
        if sampler.captures_anew:
            sampler.graphs = None
        if sampler.model.device.type == "cuda" and not sampler.graphs and sampling.max_new_tokens >= _LONG_BUDGET:
            torch.cuda.empty_cache()  # or the update would split the cache's one large block, and pin it


def _sample(
    sampler: Sampler,
    prompts: list[list[int]],
    seeds: list[list[int]],
    sampling: Sampling,
    stop: StopTexts | None,
    end_turn: EndTurn | None,
) -> list[list[Sample]]:
    model, rows = sampler.model, min(sampler.slots, sum(map(len, seeds)))
    longest = max(map(len, prompts))
    turns = Turns(end_turn, sampling, stop) if end_turn else None
    ended_rows = turns.ended_rows if turns else done_rows

    def decode(model: GPT, slots: Slots, live: int, sampling: Sampling) -> None:
        interrupt.poll()
        _decode(sampler, slots, live, sampling)
        if stop and not turns:
            stop.end_rows(slots, live)

    if sampler.graphs:
        slots = _graph_slots(sampler, longest, sampling)
    else:  # the cache lives only this long, and the update gets its memory
        slots = routing.with_routes(
            allocate_slots(model, rows, longest, sampling.max_new_tokens, sampling.top_k), model
        )
        sampler.graphs = Graphs(slots) if sampler.captures_anew else None

    merged = sampler.graphs.merged if sampler.graphs else {}
    recorder = routing.Recorder(model, decode, ended_rows) if model.config.mixture else None
    with prepacked(model, rows, merged if sampler.merges_lora else None):
        if recorder:
            with recorder.listening():
                groups = generate(model, prompts, seeds, sampling, slots, recorder.decode, recorder.ended_rows)
        else:
            groups = generate(model, prompts, seeds, sampling, slots, decode, ended_rows)
    if turns:
        groups = [[turns.masked((p, g), s) for g, s in enumerate(group)] for p, group in enumerate(groups)]
    elif stop:
        groups = [[stop.cut(s) for s in group] for group in groups]
    return recorder.attach(groups) if recorder and sampler.keeps_routes else groups


def _decode(sampler: Sampler, slots: Slots, live: int, sampling: Sampling) -> None:
    if not sampler.graphs:
        return decode_eagerly(sampler.model, slots, live, sampling)
    try:
        sampler.graphs.decode(sampler.model, slots, live, sampling)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # a capture only records, so the rows are as the last whole step left them
        warn_of_fallback(f"A CUDA GRAPH FAILED: {error!r}", "eager decoding")
        sampler.graphs, sampler.captures_anew = None, False


def _graph_slots(sampler: Sampler, longest_prompt: int, sampling: Sampling) -> Slots:
    """An environment's reset can make a prompt longer than any in the data. The graphs are then captured anew."""
    assert sampler.graphs
    if longest_prompt + sampling.max_new_tokens > sampler.graphs.slots.cache.shape[4]:
        sampler.graphs = None  # frees the old cache first
        roomy = longest_prompt + longest_prompt // 4
        sampler.graphs = Graphs(
            allocate_slots(sampler.model, sampler.slots, roomy, sampling.max_new_tokens, sampling.top_k)
        )
    sampler.graphs.slots = routing.with_routes(sampler.graphs.slots, sampler.model)
    return sampler.graphs.slots
