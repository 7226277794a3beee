"""A mixture of experts, in the place of a block's MLP: a router sends each token to k of E small SwiGLU MLPs.

    y = sum over the token's k experts of  gate_e * down_e(swiglu(up_e(x))),   gate = softmax(router(x))

Tokens are sorted by expert, so each expert makes one product with its own tokens, and the cost follows k and not E.

With --routing_replay, tokens take in training the experts that they took before (Zheng et al. 2025). A small change of
the weights, or of the rounding, can send a token to other experts, and its ratio then compares two different networks.
`sampler` replays what the sampler took (Ma et al. 2025), and `old` what the old policy's pass took. The reference is
another model, and always routes for itself.

Shapes: T tokens, C width, E experts, k experts a token, I an expert's width.
"""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import GPT, Attend, Block, Sample, Sampling, Slots, allocate_slots, by_prompt, decode_eagerly, done_rows
from plain_grpo.encoding import saveable
from plain_grpo.engine import extend
from rollout import packed_size

Route = Callable[[int, Tensor], Tensor]  # the layer, and the (T, k) experts that its router chose -> those to take
_ROW_MULTIPLE = 32


@dataclass(frozen=True)
class MoE:
    experts: int  # E
    active: int  # k
    width: int  # I
    renormalize: bool = True  # a token's k gates add up to 1
    dense_layers: tuple[int, ...] = ()  # these keep a plain MLP
    family: str = "qwen3_moe"  # whose names its weights have in a Hugging Face folder


def add_experts(model: GPT) -> None:
    moe = model.config.moe
    extend(model, MoEGPT)
    for layer, block in enumerate(model.blocks):
        if layer not in moe.dense_layers:
            del block.up, block.down
            block.experts = Experts(model.config.width, moe)
            extend(block, ExpertBlock)


class ExpertBlock(Block):
    experts: "Experts"

    def mlp(self, x: Tensor, route: Any) -> Tensor:
        return self.experts(self.norm2(x), partial(route, self.layer))


class Experts(nn.Module):
    def __init__(self, width: int, moe: MoE) -> None:
        super().__init__()
        self.moe = moe
        self.router = nn.Parameter(torch.empty(moe.experts, width))
        self.up = nn.Parameter(torch.empty(moe.experts, 2 * moe.width, width))  # SwiGLU's gate and up
        self.down = nn.Parameter(torch.empty(moe.experts, width, moe.width))
        self.fused = False  # one kernel for all experts, in place of a loop
        self.linear: Callable = F.linear  # while sampling on a CPU, a product that is faster with few rows

    def forward(self, x: Tensor, route: Callable[[Tensor], Tensor]) -> Tensor:
        E, k = self.moe.experts, self.moe.active

        # Only the choice is ever replayed. The gates come from the live logits, so the router still learns.
        logits = F.linear(x, self.router.to(x.dtype)).float()  # (T, E)
        taken = route(logits.topk(k).indices)  # (T, k)
        gates = logits.gather(1, taken).softmax(-1) if self.moe.renormalize else logits.softmax(-1).gather(1, taken)

        experts, order = taken.flatten().sort(stable=True)  # (T k,)
        ends = torch.searchsorted(experts, torch.arange(E, device=x.device), right=True, out_int32=True)  # (E,)
        gate, up = self._product("up", x.index_select(0, order // k), ends).chunk(2, dim=-1)  # (T k, I)
        hidden = F.silu(gate) * up * gates.flatten()[order, None].to(x.dtype)
        y = self._product("down", hidden, ends)  # (T k, C)
        return y.index_select(0, order.argsort()).view(len(x), k, -1).sum(1)

    def _product(self, name: str, x: Tensor, ends: Tensor) -> Tensor:
        """Each expert's rows of x, which stop at its entry in `ends`, times its matrix."""
        weights = getattr(self, name).to(x.dtype)
        if self.fused:
            return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)
        rows = x.split(np.diff(ends.tolist(), prepend=0).tolist())  # no CUDA graph can hold this read from the device
        return torch.cat([self._one(part, weight) for weight, part in zip(weights.unbind(), rows) if part.shape[0]])

    def _one(self, x: Tensor, weight: Tensor) -> Tensor:
        """On a CPU, oneDNN builds a kernel for each new number of rows. That is slow, and it keeps about 1 MB for each.

        An expert's number is nearly always new, so we pad it to one of a few. The small numbers of decoding recur.
        """
        rows = x.shape[0]
        by_onednn = x.is_cpu and (x.dtype != torch.float32 or self.linear is not F.linear)
        if by_onednn and rows > _ROW_MULTIPLE:
            return self.linear(F.pad(x, (0, 0, 0, -rows % _ROW_MULTIPLE)), weight)[:rows]
        return self.linear(x, weight)


def can_fuse(moe: MoE, width: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Anywhere else, torch's grouped product is a loop too."""
    has_kernel = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return has_kernel and hasattr(F, "grouped_mm") and dtype == torch.bfloat16 and width % 8 == moe.width % 8 == 0


def check_fused(device: torch.device, dtype: torch.dtype) -> None:
    """Hold the fused product against the loop where some experts get no token, for which it has been reported wrong."""
    counts, generator = torch.tensor([0, 40, 0, 0, 1, 150, 0]), torch.Generator().manual_seed(0)
    experts, ends = Experts(128, MoE(len(counts), 1, 64)), counts.cumsum(0).to(device, torch.int32)
    nn.init.normal_(experts.up, generator=generator)
    experts.to(device, dtype)
    x, d_y = torch.randn(2, int(counts.sum()), 128, generator=generator).to(device, dtype)

    def results(fused: bool) -> list[Tensor]:
        experts.fused = fused
        y = experts._product("up", x.requires_grad_(), ends)
        torch.full_like(experts.up, torch.nan)  # freed at once, so a gradient that is left unwritten is likely to show
        return [t.detach().float().cpu() for t in (y, *torch.autograd.grad(y, (x, experts.up), d_y))]

    fast, plain = results(fused=True), results(fused=False)
    close = all((a - b).norm() < 0.02 * b.norm() for a, b in zip(fast, plain))
    if not close or fast[-1][counts == 0].any():
        raise ArithmeticError("the experts' fused product differs from their loop when an expert gets no token")


# ---------------------------------------------------------------------------------------------------------------------
# Routing replay.


@saveable
@dataclass
class Routes:
    """The experts that a completion's tokens took as the model read them. Each array is (tokens, layers, k)."""

    prompt: np.ndarray  # of all but the prompt's last token
    own: np.ndarray  # of that token, and of all but the completion's last
    changed: float = 0.0  # of `own`, how many tokens' worth the router would have changed in the latest update

    def first(self, tokens: int) -> "Routes":
        return Routes(self.prompt, self.own[:tokens])


def with_routes(slots: Slots, model: GPT) -> Slots:
    """Slots in which this model can decode."""
    if model.config.moe and not hasattr(slots, "routes"):
        vars(slots)["routes"] = _table(model, *slots.ids.shape)  # (S, N + 1, layers, k). It moves with its row
    return slots


def recording(slots: Any, places: tuple[Tensor, Tensor]) -> Route:
    """It notes the tokens' experts at these rows and columns of the slots."""

    def route(layer: int, chosen: Tensor) -> Tensor:
        slots.routes[:, :, layer][places] = chosen.to(slots.routes.dtype)
        return chosen

    return route


def _table(model: GPT, *rows: int) -> Tensor:
    c = model.config
    assert c.moe
    dtype = torch.uint8 if c.moe.experts <= 256 else torch.int16
    return torch.zeros(*rows, c.layers, c.moe.active, dtype=dtype, device=model.device)


class MoEGPT(GPT):
    replay: str | None = None  # the policy's is --routing_replay. Any other model leaves the samples' routes alone
    _route: Route | None = None

    @contextmanager
    def _routed(self, route: Route) -> Iterator[None]:
        before, self._route = self._route, route
        try:
            yield
        finally:
            self._route = before

    def forward(self, ids: Tensor, positions: Tensor, attend: Attend, readout: Any = None, route: Any = None) -> Tensor:
        """The blocks get `route` as an argument, so one that is computed again in the backward pass still has it."""
        return super().forward(ids, positions, attend, readout, route or self._route or (lambda layer, chosen: chosen))

    def generate(  # type: ignore[override]
        self,
        prompts: list[list[int]],
        seeds: list[list[int]],
        sampling: Sampling,
        slots: Slots | None = None,
        decode: Callable = decode_eagerly,
        ended_rows: Callable = done_rows,
    ) -> list[list[Sample]]:
        """The samples come with the routes that they took."""
        if slots is None:
            rows, longest = sum(map(len, seeds)), max(map(len, prompts))
            slots = allocate_slots(self, rows, longest, sampling.max_new_tokens, sampling.top_k)
        routed: Any = with_routes(slots, self)
        prefilled: dict[int, list[Tensor]] = {}  # by layer, of one prompt token after another
        decoded: dict[tuple[int, int], np.ndarray] = {}  # by (p, g)

        def in_prefill(layer: int, chosen: Tensor) -> Tensor:
            prefilled.setdefault(layer, []).append(chosen.short())
            return chosen

        def in_decoding(layer: int, chosen: Tensor) -> Tensor:
            here = torch.arange(len(chosen), device=chosen.device), routed.count[: len(chosen)]
            return recording(routed, here)(layer, chosen)

        def decode_and_record(*args: Any) -> None:
            with self._routed(in_decoding):
                decode(*args)

        def end_and_collect(slots: Slots, running: list[tuple[int, int]]) -> list[int]:
            ended = ended_rows(slots, running)
            for row in ended:
                decoded[running[row]] = routed.routes[row, : int(slots.count[row])].cpu().numpy().copy()
            return ended

        with self._routed(in_prefill):
            groups = super().generate(prompts, seeds, sampling, routed, decode_and_record, end_and_collect)
        lengths = [len(prompt) - 1 if group else 0 for prompt, group in zip(prompts, groups)]
        table = _table(self, sum(lengths))
        for layer, passes in prefilled.items():
            table[:, layer] = torch.cat(passes)
        for p, (group, of_prompt) in enumerate(zip(groups, table.cpu().split(lengths))):
            shared = of_prompt.numpy()
            for g, s in enumerate(group):
                s.routes = Routes(shared, decoded[p, g])
        return groups

    def logprobs(
        self, samples: Sequence[Sample], temperature: float = 1.0, with_entropy: bool = False, head: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The policy takes the routes that the samples have. Under `old` they have none, until a pass records them."""
        if not self.replay or not samples:
            return super().logprobs(samples, temperature, with_entropy, head)
        groups = by_prompt(samples)
        live, forced = _table(self, sum(map(packed_size, groups))), None  # (T, layers, k)
        if self.replay != "none" and all(s.routes for s in samples):
            parts = [part for group in groups for part in (group[0].routes.prompt, *(s.routes.own for s in group))]
            forced = torch.from_numpy(np.concatenate(parts)).to(self.device)

        def route(layer: int, chosen: Tensor) -> Tensor:
            live[:, layer] = chosen
            return chosen if forced is None else forced[:, layer].long()

        with self._routed(route):
            result = super().logprobs(samples, temperature, with_entropy, head)

        # `live` now holds what the routers would have chosen by themselves.
        for group, rows in zip(groups, live.cpu().split([packed_size(group) for group in groups])):
            lengths = [len(group[0].prompt_ids) - 1] + [len(s.ids) for s in group]
            prompt, *of_each = (part.numpy().copy() for part in rows.split(lengths))
            for s, own in zip(group, of_each):
                if s.routes and torch.is_grad_enabled():
                    s.routes.changed = self._changes(s, own)
                elif not s.routes and not torch.is_grad_enabled():
                    s.routes = Routes(prompt, own)
        return result

    def _changes(self, s: Sample, live: np.ndarray) -> float:
        """A route is one token's set of experts in one layer. Prompts are not counted: a split may repeat them."""
        differs = (np.sort(s.routes.own) != np.sort(live)).any(-1)  # (tokens, layers)
        layers = self.config.layers - len(self.config.moe.dense_layers)
        return float((differs if s.mask is None else differs[s.mask]).sum()) / layers


def statistics(batch: Sequence[Sample]) -> dict[str, Tensor]:
    """For the log, of the update's pass over `batch`. A dense model has none."""
    changed = [s.routes.changed for s in batch if s.routes]
    return {"routes_changed": torch.tensor(sum(changed))} if changed else {}


def as_text(routes: np.ndarray) -> str:
    """For a checkpoint. As lists of numbers, a large model's routes would take minutes to write."""
    np.save(file := io.BytesIO(), routes)
    return base64.b64encode(file.getvalue()).decode()


def from_json(data: dict) -> Routes:
    prompt, own = (np.load(io.BytesIO(base64.b64decode(data[name]))) for name in ("prompt", "own"))
    return Routes(prompt, own)
