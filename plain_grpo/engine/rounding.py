"""Letting small updates through bf16 and fp16.

A checkpoint in bf16 puts every fp32 master weight at the very centre of its rounding interval. The forward pass rounds,
and so sees no change until a weight has moved by 0.2 to 0.4% of its size, which in RL can be most of a run. So each
master starts at a random place inside its interval. The bf16 model is the same, bit for bit, and a move then flips a
share of the weights that is in proportion to it. In fp16 the intervals are an eighth as wide, and the same holds.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

from model import GPT
from rollout import stream_seed

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32 number's last
_SAMPLE = 4096  # numbers of each tensor, on which the move is measured


def dither(weight: Tensor, seed: int, name: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """An fp32 weight plus noise of just under half a step of `dtype` either way, the same in any process.

    The noise goes into the number's bits, so that it fills the interval at a power of two too, which is lopsided.
    A draw for every weight would be slow. They take all places in turn, from a start that the seed and the name choose.
    """
    flat, places = weight.flatten(), _places(dtype, weight.device)
    places = places.roll(stream_seed(seed, "dither", name) % len(places))
    # 1 where a weight gets noise, and 0 at and around 0, which has no interval to speak of. In place, for speed.
    noise = flat.abs().ge_(torch.finfo(dtype).tiny).view(torch.int32).clamp_(max=1)
    rest = len(flat) % len(places)
    noise[:rest].mul_(places[:rest])
    noise[rest:].view(-1, len(places)).mul_(places)
    return noise.add_(flat.view(torch.int32)).view(torch.float32).view(weight.shape)


@cache
def _places(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every place inside an interval once, shuffled by the CPU, since each device's generator gives other numbers."""
    half = 2 ** (_DROPPED_BITS[dtype] - 1)
    shuffled = torch.randperm(2 * half - 1, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return (shuffled + 1 - half).to(device)


def needs_dither(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether rounding to `dtype` drops only zeros, so that every number is at the centre of its interval."""
    if dtype == torch.float32:
        return False
    dropped = 2 ** _DROPPED_BITS[dtype] - 1
    return weight.dtype == dtype or not (weight.float().view(torch.int32) & dropped).count_nonzero()


def masters(initial: Iterable[tuple[str, Tensor]], policy: GPT, seed: int) -> Iterator[tuple[str, Tensor]]:
    """The weights to start training from. Those with more precision than it computes in are spread out already."""
    trained = {name for name, p in policy.named_parameters() if p.requires_grad}
    for name, weight in initial:
        spreads = name in trained and needs_dither(weight, policy.dtype)
        yield name, dither(weight, seed, name, policy.dtype) if spreads else weight


def sample_of(weights: Iterable[tuple[str, Tensor]]) -> Tensor:
    """Evenly spaced numbers from each, as one vector on the host."""
    return torch.cat([w.flatten()[:: max(w.numel() // _SAMPLE, 1)].float().cpu() for _, w in weights])


def share_seen(move: Tensor, seen: Tensor) -> float | None:
    """(s . m) / (m . m), where m is the masters' move and s that of their roundings. It should be near 1."""
    move, seen = move.double(), seen.double()
    return float(seen @ move / (move @ move)) if move.any() else None
