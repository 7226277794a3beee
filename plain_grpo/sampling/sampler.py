"""model.generate on this device: with the right weights, in the fastest way there is, and ready to be stopped."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from model import GPT, Name, Sample, Sampling, Slots, allocate_slots, decode_eagerly, done_rows
from plain_grpo import console, interrupt
from plain_grpo.engine import weights
from plain_grpo.engine.cpu_kernels import prepacked
from plain_grpo.engine.experts import with_routes
from plain_grpo.engine.rounding import check_fits
from plain_grpo.errors import out_of_memory
from plain_grpo.sampling.cuda_graphs import Graphs
from plain_grpo.sampling.shared_prompts import SharedSlots, places_for
from plain_grpo.sampling.stop_texts import StopTexts

REMEDY = "Lower --slots or --max_completion_length."
LONG_BUDGET = 2048  # tokens. Decoding that many takes far longer than capturing the graphs


def plain_slots(model: GPT, rows: int, longest_prompt: int, N: int, top_k: int, group: int) -> Slots:
    return allocate_slots(model, rows, longest_prompt, N, top_k)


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
    group: int = 1  # the completions that the memory plan expects of each prompt
    make_slots: Callable[..., Slots] = plain_slots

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
            if not bar.disable and time.time() > bar.last_print_t + bar.mininterval:  # a GPU must not wait for it
                bar.n = done + int(slots.count[: len(running)].sum()) / sampling.max_new_tokens
                bar.update(0)
            ended = (ended_rows or done_rows)(slots, running)
            done += len(ended)
            return ended

        try:
            with out_of_memory("sampling", REMEDY), console.bar(f"sampling {wanted} completions", total=wanted) as bar:
                slots = self._slots_for(rows, max(map(len, prompts)), max(map(len, seeds)), sampling)
                merged = self.graphs.merged if self.graphs else {}
                with prepacked(self.model, rows, merged if self.merges_lora else None):
                    groups = self.model.generate(prompts, seeds, sampling, slots, decode, end_and_count)
                del slots, merged
        finally:
            if self.captures_anew:
                self.graphs = None
            if self.model.device.type == "cuda" and not self.graphs and sampling.max_new_tokens >= LONG_BUDGET:
                torch.cuda.empty_cache()  # or the update would split the cache's one large block, and pin it
        check_fits([s for group in groups for s in group], self.model.dtype)
        if stop:
            groups = [[stop.cut(s) for s in group] for group in groups]
        if self.model.config.moe and not self.keeps_routes:
            groups = [[replace(s, routes=None) for s in group] for group in groups]
        return groups

    def _slots_for(self, rows: int, longest_prompt: int, group: int, sampling: Sampling) -> Slots:
        N, top_k = sampling.max_new_tokens, sampling.top_k
        if not self.graphs:  # the cache lives only for this call, and the update gets its memory
            slots = self.make_slots(self.model, rows, longest_prompt, N, top_k, group)
            if not self.captures_anew:
                return slots
            self.graphs = Graphs(slots)
        else:
            # Each row of a greedy evaluation would need a shared prompt's place, so it gets that memory as plain slots.
            shares = self.make_slots is not plain_slots and self.group > 1
            shares &= group > 1 or rows <= places_for(self.slots, self.group)
            prompt = self.graphs.slots.room - N
            if longest_prompt > prompt or shares != isinstance(self.graphs.slots, SharedSlots):
                if longest_prompt > prompt:  # an environment's reset has made a longer prompt
                    prompt = longest_prompt * 5 // 4
                self.graphs = None  # frees the old cache first
                slots = self.make_slots(self.model, self.slots, prompt, N, top_k, self.group if shares else 1)
                self.graphs = Graphs(slots)
        self.graphs.slots = with_routes(self.graphs.slots, self.model)  # the graphs hold that address too
        return self.graphs.slots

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
