"""Decoding as CUDA graphs. A small model's decode step is hundreds of tiny kernels, and launching them is the cost."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from model import GPT, Sampling, Slots, decode_step
from plain_grpo.errors import UserError

STEPS_PER_CHECK = 8  # the host waits for the device, to collect finished rows, only this often
SHORTEST_SPAN = 256
MOST_GRAPHS = 64  # they share their tensors, but each takes some MB of its own. Any more are for powers of two


def bucket(needed: int, most: int) -> int:
    """8, 16, 32, ..., or `most`."""
    return min(max(8, 1 << (needed - 1).bit_length()), most)


def batch_size(live: int, most: int) -> int:
    """8, or a multiple of 16. The rows that pad a batch are done, and stay so."""
    return min(8 if live <= 8 else live + -live % 16, most)


@cache
def side_stream(pool: Any = None) -> Any:
    """One stream for each set of graphs. Graphs can share memory only on one stream. Two sets cannot share a stream,
    because a graph that is destroyed frees that stream's cuBLAS workspace."""
    return torch.cuda.Stream()


def capture(step: Callable[[], None], pool: Any) -> Callable[[], None]:
    """Run `step` once, as CUDA wants before a capture, and return a function that replays it."""
    stream = side_stream(pool)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # around the capture too, which leaves its stream current if it fails
        step()
        graph = torch.cuda.CUDAGraph()
        collects = gc.isenabled()
        gc.disable()  # garbage may hold an old graph or a compiled kernel, and freeing one spoils a capture
        try:
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):  # NCCL may poll
                step()
        finally:
            if collects:
                gc.enable()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


@dataclass
class Graphs:
    """A graph holds addresses, so these serve one model and one `slots`, which must only ever change in place."""

    slots: Slots
    replays: dict[tuple[int, int, Sampling], Callable[[], None]] = field(default_factory=dict)
    merged: dict[Any, Tensor] = field(default_factory=dict)  # LoRA's merged weights, which they read too

    @cached_property
    def pool(self) -> Any:
        """Memory that the graphs share, since no two run at once."""
        return torch.cuda.graph_pool_handle() if self.slots.cache.is_cuda else None

    def decode(self, model: GPT, slots: Slots, live: int, sampling: Sampling) -> None:
        rows, span = batch_size(live, len(slots.done)), slots.cache.shape[4]
        if model.backend == "plain":  # SDPA reads all of the cache that it is given, so the length has buckets too
            span = bucket(max(int(slots.filled()[:rows].max()) + STEPS_PER_CHECK + 2, SHORTEST_SPAN), span)
        if (rows, span, sampling) not in self.replays and len(self.replays) >= MOST_GRAPHS:
            rows = bucket(live, len(slots.done))
        key = rows, span, sampling
        if key not in self.replays:
            view = slots.first(rows, span)
            try:
                self.replays[key] = capture(lambda: decode_step(model, view, sampling), self.pool)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # there is no going on: torch may have left its allocator in capture mode
                raise UserError(f"capturing a CUDA graph failed. Pass --no-cuda_graphs.\n({error!s:.2000})") from error
        for _ in range(STEPS_PER_CHECK):
            self.replays[key]()
