"""--routing_replay: a mixture's tokens take, in training, the experts that they took before (Zheng et al. 2025).

A small change of the weights, or of the rounding, can send a token to other experts, and its ratio then compares two
different networks. `sampler` replays what the sampler took (Ma et al. 2025), and `old` what the old policy's pass took.
The reference is another model, and always routes for itself.
"""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from plain_grpo.engine.packing import by_prompt, packed_size
from plain_grpo.kernels.experts import Route, Routes

from model import GPT, Sample, Slots

_Name = tuple[int, int]  # (p, g): the g-th completion of prompt p


@contextmanager
def _routed(model: GPT, route: Route) -> Iterator[None]:
    """A block gets `route` as an argument, so one that is computed again in the backward pass still has it."""
    before, model.route = model.route, route
    try:
        yield
    finally:
        model.route = before


def _table(model: GPT, *rows: int) -> Tensor:
    c = model.config
    assert c.mixture
    dtype = torch.uint8 if c.mixture.experts <= 256 else torch.int16
    return torch.zeros(*rows, c.layers, c.mixture.active, dtype=dtype, device=model.device)


# ---------------------------------------------------------------------------------------------------------------------
# In the sampler.


@dataclass
class _RoutedSlots(Slots):
    routes: Tensor  # (S, N + 1, layers, k). As a field, it moves with its row


def with_routes(slots: Slots, model: GPT) -> Slots:
    if not model.config.mixture or isinstance(slots, _RoutedSlots):
        return slots
    return _RoutedSlots(**vars(slots), routes=_table(model, *slots.ids.shape))


@dataclass
class Recorder:
    """For one call of model.generate, whose `decode` and `ended_rows` it wraps."""

    model: GPT
    inner_decode: Callable
    inner_ended_rows: Callable[[Slots, list[_Name]], list[int]]
    _prefilled: dict[int, list[Tensor]] = field(default_factory=dict)  # by layer, of one prompt token after another
    _decoded: dict[_Name, np.ndarray] = field(default_factory=dict)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Any pass of the model outside `decode` is a prefill."""

        def record(layer: int, chosen: Tensor) -> Tensor:
            self._prefilled.setdefault(layer, []).append(chosen.short())
            return chosen

        with _routed(self.model, record):
            yield

    def decode(self, model: GPT, slots: Slots, *more: object) -> None:
        assert isinstance(slots, _RoutedSlots)
        routes = slots.routes

        def record(layer: int, chosen: Tensor) -> Tensor:
            here = torch.arange(len(chosen), device=chosen.device), slots.count[: len(chosen)]
            routes[:, :, layer][here] = chosen.to(routes.dtype)
            return chosen

        with _routed(model, record):
            self.inner_decode(model, slots, *more)

    def ended_rows(self, slots: Slots, running: list[_Name]) -> list[int]:
        assert isinstance(slots, _RoutedSlots)
        ended = self.inner_ended_rows(slots, running)
        for row in ended:
            self._decoded[running[row]] = slots.routes[row, : int(slots.count[row])].cpu().numpy().copy()
        return ended

    def attach(self, groups: list[list[Sample]]) -> list[list[Sample]]:
        lengths = [len(group[0].prompt_ids) - 1 if group else 0 for group in groups]
        table = _table(self.model, sum(lengths))
        for layer, passes in self._prefilled.items():
            table[:, layer] = torch.cat(passes)
        prompts = [part.numpy() for part in table.cpu().split(lengths)]
        return [
            [replace(s, routes=Routes(prompts[p], self._decoded[p, g][: len(s.ids)])) for g, s in enumerate(group)]
            for p, group in enumerate(groups)
        ]


# ---------------------------------------------------------------------------------------------------------------------
# In a pass over a packed micro-batch.


@contextmanager
def watching(model: GPT, batch: Sequence[Sample], replay: bool) -> Iterator[list[Routes]]:
    """Around one pass, which with `replay` takes the batch's recorded routes, if it has any.

    Afterwards the list holds, for each sample, what the routers would have chosen by themselves.
    """
    found: list[Routes] = []
    if not model.config.mixture or not batch:
        yield found
        return
    groups = by_prompt(batch)
    live, forced = _table(model, sum(map(packed_size, groups))), None  # (T, layers, k)
    if replay and all(s.routes for s in batch):
        recorded = [[s.routes for s in group if s.routes] for group in groups]
        parts = [part for group in recorded for part in (group[0].prompt, *(routes.own for routes in group))]
        forced = torch.from_numpy(np.concatenate(parts)).to(model.device)

    def route(layer: int, chosen: Tensor) -> Tensor:
        live[:, layer] = chosen
        return chosen if forced is None else forced[:, layer].long()

    with _routed(model, route):
        yield found
    for group, rows in zip(groups, live.cpu().split([packed_size(group) for group in groups])):
        prompt, *own = rows.split([len(group[0].prompt_ids) - 1] + [len(s.ids) for s in group])
        shared = prompt.numpy().copy()
        found += [Routes(shared, part.numpy().copy()) for part in own]


def note_changes(model: GPT, batch: Sequence[Sample], live: list[Routes]) -> None:
    """A route is one token's set of experts in one layer. Prompts are not counted, since a split may repeat them."""
    for s, now in zip(batch, live):
        if s.routes and model.config.mixture:
            differs = (np.sort(s.routes.own) != np.sort(now.own)).any(-1)  # (tokens, layers)
            layers = model.config.layers - len(model.config.mixture.dense_layers)
            s.routes.changed = float((differs if s.mask is None else differs[s.mask]).sum()) / layers


def changes(batch: Sequence[Sample]) -> dict[str, Tensor]:
    """For the log. A dense model has none."""
    changed = [s.routes.changed for s in batch if s.routes]
    return {"routes_changed": torch.tensor(sum(changed))} if changed else {}


# ---------------------------------------------------------------------------------------------------------------------
# In a checkpoint. As lists of numbers, a large model's routes would take minutes to write.


def as_text(routes: np.ndarray) -> str:
    np.save(file := io.BytesIO(), routes)
    return base64.b64encode(file.getvalue()).decode()


def from_json(data: dict) -> Routes:
    prompt, own = (np.load(io.BytesIO(base64.b64decode(data[name]))) for name in ("prompt", "own"))
    return Routes(prompt, own)
