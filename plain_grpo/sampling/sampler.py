"""model.generate on this device: with the right weights, in the fastest way there is, and ready to be stopped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from model import GPT, Name, Sample, Sampling, Slots, allocate_slots, decode_eagerly, done_rows
from plain_grpo import console, interrupt
from plain_grpo.config import Config
from plain_grpo.engine import library_model, sharding, weights
from plain_grpo.engine.cpu_kernels import prepacked
from plain_grpo.engine.experts import with_routes
from plain_grpo.errors import out_of_memory
from plain_grpo.sampling import shared_prompts
from plain_grpo.sampling.cuda_graphs import Graphs
from plain_grpo.sampling.stop_texts import StopTexts

REMEDY = "Lower --slots or --max_completion_length."
_LONG_BUDGET = 2048  # tokens. Decoding that many takes far longer than capturing the graphs


@dataclass
class Sampler:
    """It stands in for the model wherever the core calls `generate`."""

    model: GPT  # whole on every rank, so decoding needs no collective. It is the policy itself where that will do
    slots: int
    graphs: Graphs | None = None
    stop: StopTexts | None = None
    version: int = 0  # the step that its weights are from
    keeps_routes: bool = False  # whether a mixture's samples come with their routes
    captures_anew: bool = False  # whether each call has a cache and graphs of its own
    merges_lora: bool = False
    group: int = 0  # with --share_prompts, the completions that the plan expects of each prompt

    def generate(
        self, prompts: list[list[int]], seeds: list[list[int]], sampling: Sampling, ended_rows: Callable | None = None
    ) -> list[list[Sample]]:
        """Whoever passes `ended_rows`, as an episode does, also sees to the stop texts."""
        if not prompts:
            return []
        wanted, done = sum(map(len, seeds)), 0
        rows, stop = min(self.slots, wanted), None if ended_rows else self.stop

        def decode(model: GPT, slots: Slots, live: int, sampling: Sampling) -> None:
            interrupt.poll()
            (self.graphs.decode if self.graphs else decode_eagerly)(model, slots, live, sampling)
            if stop:
                stop.end_rows(slots, live)

        def end_and_count(slots: Slots, running: list[Name]) -> list[int]:
            """A completion that is running counts by its share of the budget, since it may need all of that."""
            nonlocal done
            if bar.is_due():
                bar.show((done + int(slots.count[: len(running)].sum()) / sampling.max_new_tokens) / wanted)
            ended = (ended_rows or done_rows)(slots, running)
            done += len(ended)
            return ended

        try:
            with out_of_memory("sampling", REMEDY), console.bar(f"sampling {wanted} completions") as bar:
                slots = self._slots_for(rows, max(map(len, prompts)), max(map(len, seeds)), sampling)
                merged = self.graphs.merged if self.graphs else {}
                with prepacked(self.model, rows, merged if self.merges_lora else None):
                    groups = self.model.generate(prompts, seeds, sampling, slots, decode, end_and_count)
                del slots, merged
        finally:
            if self.captures_anew:
                self.graphs = None
            if self.model.device.type == "cuda" and not self.graphs and sampling.max_new_tokens >= _LONG_BUDGET:
                torch.cuda.empty_cache()  # or the update would split the cache's one large block, and pin it
        if stop:
            groups = [[stop.cut(s) for s in group] for group in groups]
        if self.model.config.mixture and not self.keeps_routes:
            groups = [[replace(s, routes=None) for s in group] for group in groups]
        return groups

    def _slots_for(self, rows: int, longest_prompt: int, group: int, sampling: Sampling) -> Slots:
        N, top_k = sampling.max_new_tokens, sampling.top_k
        if not self.graphs:  # the cache lives only for this call, and the update gets its memory
            slots = self.allocate(rows, longest_prompt, group, N, top_k)
            if not self.captures_anew:
                return slots
            self.graphs = Graphs(slots)
        elif longest_prompt + N > self.graphs.slots.room:  # an environment's reset has made a longer prompt
            self.graphs = None  # frees the old cache first
            self.graphs = Graphs(self.allocate(self.slots, longest_prompt * 5 // 4, self.group, N, top_k))
        self.graphs.slots = with_routes(self.graphs.slots, self.model)  # the graphs hold that address too
        return self.graphs.slots

    def allocate(self, rows: int, longest_prompt: int, group: int, N: int, top_k: int) -> Slots:
        if not self.group:
            return allocate_slots(self.model, rows, longest_prompt, N, top_k)
        places = shared_prompts.places_for(self.slots, self.group)
        if group == 1:  # as in a greedy evaluation. There is nothing to share, and the same memory holds fewer rows
            fit = (places * longest_prompt + self.slots * N) // (longest_prompt + N)
            return allocate_slots(self.model, min(rows, fit), longest_prompt, N, top_k)
        places = min(places, shared_prompts.places_for(rows, group))
        return shared_prompts.allocate(self.model, min(rows, places * group), places, group, longest_prompt, N, top_k)

    def follow(self, policy: GPT, step: int) -> None:
        """Take the policy's weights, which are those of `step`."""
        if self.model is not policy:
            weights.load(self.model, weights.read(policy, trained_only=True))
        self.version = step

    def to_save(self, policy: GPT, step: int, in_an_update: bool) -> weights.Weights | None:
        """Its weights, if a checkpoint needs them beside the policy's."""
        if self.version != step or (in_an_update and self.model is not policy):
            return weights.read(self.model)
        return None

    def restore(self, policy: GPT, saved: weights.Weights) -> None:
        if self.model is not policy:
            weights.load(self.model, saved)


def needs_copy(cfg: Config, ranks: int) -> bool:
    lower_precision = cfg.dtype != "float32" and not cfg.lora_rank  # a frozen base is already in the low precision
    return lower_precision or sharding.is_sharded(cfg, ranks) or cfg.sampler_refresh_every > 1 or cfg.sampler_lag > 0


def keeps_cache(cfg: Config) -> bool:
    """Graphs hold the cache's address, so it stays through the update. A long one goes, and its graphs with it."""
    return cfg.cuda_graphs and cfg.max_completion_length < _LONG_BUDGET


def make_sampler(model: GPT, cfg: Config, longest_prompt: int, stop: StopTexts | None, trains: bool = False) -> Sampler:
    assert cfg.slots, "memory.fit chooses it"
    if isinstance(model, library_model.LibraryModel):
        library_model.check_sampler(model)
    sampler = Sampler(model, cfg.slots, stop=stop, merges_lora=bool(cfg.lora_rank and cfg.merge_lora))
    sampler.group = cfg.num_generations if cfg.share_prompts else 0
    sampler.keeps_routes = trains and cfg.routing_replay != "old"  # under `none` too, to log how they change
    if model.device.type != "cuda" or not cfg.cuda_graphs:
        return sampler
    if not keeps_cache(cfg):
        return replace(sampler, captures_anew=True)
    with out_of_memory("allocating the KV cache", REMEDY):
        slots = sampler.allocate(cfg.slots, longest_prompt, sampler.group, cfg.max_completion_length, cfg.top_k)
    return replace(sampler, graphs=Graphs(slots))


@contextmanager
def up_to_date(sampler: Sampler, policy: GPT, step: int) -> Iterator[None]:
    """Lend a stale sampler the policy's weights, so that evaluating neither judges old weights nor disturbs the run."""
    version, keeps_routes, sampler.keeps_routes = sampler.version, sampler.keeps_routes, False
    stale = [(name, w.to("cpu", copy=True)) for name, w in weights.read(sampler.model)] if version != step else []
    try:
        if stale:
            sampler.follow(policy, step)
        yield
    finally:
        weights.load(sampler.model, stale)
        sampler.version, sampler.keeps_routes = version, keeps_routes
