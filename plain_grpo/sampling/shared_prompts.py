"""--share_prompts: a group's prompt is stored once, and read once at each token, in place of once for each completion.

A row attends to the prompt and to its own tokens apart, and the two results are merged by their log-sum-exps:

    y = w y_prompt + (1 - w) y_own,    w = e^lse_prompt / (e^lse_prompt + e^lse_own) = sigmoid(lse_prompt - lse_own)

The prompts stand in P places, each with G seats. A running completion has a seat at its prompt's place. There, its
query heads that read one KV head pose as R queries. A flash kernel would otherwise read the prompt again for each head.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from model import GPT, NEVER, Attend, Name, Slots, allocate_slots, torch_varlen

Part = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def places_for(rows: int, group: int) -> int:
    """Half as many again as whole groups would take, since a group keeps its place until its last completion ends."""
    return max(math.ceil(rows / group), 3 * rows // (2 * group))


@dataclass
class Places:
    cache: Tensor  # (P, layers, 2, Hk, longest prompt, D)
    length: Tensor  # (P,)
    seats: int  # G
    fold: int  # R, the query heads that read one KV head
    holds: dict[Name, int] = field(default_factory=dict)  # the place of each `group` that has had one


@dataclass
class SharedSlots(Slots):
    """Its `cache` holds only a row's own tokens, of which the prompt's last is the first."""

    seat: Tensor  # (S,) place * G + the seat there
    places: Places

    def _group(self, name: Name) -> Name:
        """More than G completions of one prompt make several groups."""
        return name[0], name[1] // self.places.seats

    def has_room(self, running: list[Name], name: Name) -> bool:
        others = {self._group(other) for other in running} - {self._group(name)}
        return super().has_room(running, name) and len(others) < len(self.places.length)

    def take_prompt(self, running: list[Name], keys_and_values: Tensor) -> None:
        places, group = self.places, self._group(running[-1])
        taken = {other: places.holds[other] for other in map(self._group, running[:-1])}
        if group not in taken:
            place, length = min(set(range(len(places.length))) - set(taken.values())), keys_and_values.shape[3]
            places.cache[place, ..., :length, :], places.length[place] = keys_and_values, length
            places.holds = taken | {group: place}
        self.seat[len(running) - 1] = places.holds[group] * places.seats + running[-1][1] % places.seats

    def filled(self) -> Tensor:
        return self.count

    def prompt_of(self, row: int) -> Tensor:
        place = int(self.seat[row]) // self.places.seats
        return self.places.cache[place, ..., : int(self.places.length[place]), :]

    def attention(self, backend: str) -> Attend:
        prompts, lengths, G, R = self.places.cache, self.places.length, self.places.seats, self.places.fold
        seat, rows = self.seat, torch.arange(len(self.seat), device=self.seat.device)
        if backend == "plain":  # no graph holds this, so it can leave out the places and the tokens that are not in use
            first, last = int(seat.min()) // G, int(seat.max()) // G + 1
            lengths, seat = lengths[first:last], seat - first * G
            prompts = prompts[first:last, ..., : max(int(lengths.max()), 1), :]
        P = len(lengths)
        # The row in each seat. A row that is done may only pad a graph's batch, so it must take no live row's seat.
        sitter = rows.new_full([P * G + 1], -1).scatter_(0, seat.masked_fill(self.done, P * G), rows)[:-1]
        in_use = sitter.view(P, G).amax(1) >= 0  # a place that nobody sits at has no keys to read
        sitter, to_prompt = sitter.clamp(min=0), _part(lengths * in_use, G * R, prompts, backend)
        to_own = _part(self.count + 1, 1, self.cache, backend)

        def by_row(x: Tensor) -> Tensor:
            """(P G R, Hk, ...) -> (S, H, ...)"""
            return x.unflatten(0, (-1, R)).transpose(1, 2).index_select(0, seat).flatten(1, 2)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.cache[:, layer].unbind(1)  # (S, Hk, L, D)
            keys[rows, :, self.count], values[rows, :, self.count] = k, v
            y_own, lse_own = to_own(q, keys, values)
            seated = q.unflatten(1, (-1, R)).transpose(1, 2).index_select(0, sitter).flatten(0, 1)  # (P G R, Hk, D)
            y_prompt, lse_prompt = map(by_row, to_prompt(seated, *prompts[:, layer].unbind(1)))
            w = torch.sigmoid(lse_prompt - lse_own)  # (S, H)
            return torch.lerp(y_own, y_prompt, w[..., None].to(q.dtype))

        return attend


def allocate(model: GPT, S: int, P: int, G: int, max_prompt: int, N: int, top_k: int = 0) -> SharedSlots:
    own, for_prompts = allocate_slots(model, S, 1, N, top_k), allocate_slots(model, P, max_prompt, 0)
    places = Places(for_prompts.cache, for_prompts.length, G, model.config.heads // model.config.kv_heads)
    return SharedSlots(**vars(replace(own, room=max_prompt + N)), seat=torch.zeros_like(own.count), places=places)


def within_plan(most: int, G: int, model: GPT, rows: int, prompt: int, N: int, top_k: int, group: int) -> Slots:
    """As `allocate_slots`, in the memory that was planned for `most` rows in groups of G."""
    places = places_for(most, G)
    if group == 1:  # as in a greedy evaluation. There is nothing to share, and the same memory holds fewer rows
        return allocate_slots(model, min(rows, (places * prompt + most * N) // (prompt + N)), prompt, N, top_k)
    places = min(places, places_for(rows, group))
    return allocate(model, min(rows, places * group), places, group, prompt, N, top_k)


def _part(lengths: Tensor, Q: int, cache: Tensor, backend: str) -> Part:
    """Attention of Q queries for each of B sequences, over its first `lengths` keys, which are (B, Hk, L, D).

    From q, (B Q, H, D), it gives y of that shape and the log-sum-exp, (B Q, H). That is very low where there is no key.
    """
    B, _, _, Hk, L, D = cache.shape
    if backend == "plain":
        unused = torch.arange(L, device=cache.device) >= lengths[:, None]
        mask = cache.new_zeros(B, 1, 1, L).masked_fill(unused[:, None, None], max(NEVER, torch.finfo(cache.dtype).min))

        def on_a_cpu(q: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            q = q.reshape(B, Q, Hk, -1, D).transpose(1, 2).reshape(B, Hk, -1, D)  # all that read one KV head, together
            y, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, keys, values, attn_mask=mask)
            y, lse = (x.unflatten(2, (Q, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1) for x in (y, lse))
            return y, lse

        return on_a_cpu

    used, starts = lengths.int(), torch.arange(B + 1, device=cache.device, dtype=torch.int32)
    cu_q, cu_k = Q * starts, L * starts

    def by_a_flash_kernel(q: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        k, v = keys.transpose(1, 2), values.transpose(1, 2)  # (B, L, Hk, D), as they lie in memory
        if backend == "flash":
            from flash_attn import flash_attn_with_kvcache

            y, lse = flash_attn_with_kvcache(q.unflatten(0, (B, Q)), k, v, cache_seqlens=used, return_softmax_lse=True)
            y, lse = y.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)
        else:
            y, lse = torch_varlen(q, k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k, Q, L, used)
            lse = lse.T
        return y, lse.nan_to_num(math.nan, posinf=NEVER)  # without a key, these kernels give +inf

    return by_a_flash_kernel
