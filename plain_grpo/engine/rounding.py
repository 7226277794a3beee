"""Letting small updates through bf16.

A checkpoint in bf16 puts every fp32 master weight at the very centre of its rounding interval. The forward pass rounds,
and so sees no change until a weight has moved by 0.2 to 0.4% of its size, which in RL can be most of a run. So each
master starts at a random place inside its interval. The bf16 model is the same, bit for bit, and a move then flips a
share of the weights that is in proportion to it.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from rollout import stream_seed

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32 number's last
_SAMPLE = 4096  # numbers of each tensor, on which the move is measured


def dither(weight: Tensor, seed: int, name: str, dtype: torch.dtype = torch.bfloat16, period: int = 0) -> Tensor:
    """An fp32 weight plus noise of just under half a step of `dtype` either way, the same in any process.

    The noise goes into the number's bits, so that it fills the interval at a power of two too, which is lopsided.
    The CPU draws it, since each device's generator gives other numbers. With a `period`, it draws only so many.
    """
    generator = torch.Generator().manual_seed(stream_seed(seed, "dither", name))
    half, size = 2 ** (_DROPPED_BITS[dtype] - 1), weight.numel()
    noise = torch.randint(1 - half, half, [period or size], generator=generator, dtype=torch.int32).to(weight.device)
    noise = (noise.repeat(size // period + 1)[:size] if period else noise).view(weight.shape)
    noisy = noise.add_(weight.view(torch.int32)).view(torch.float32)
    return noisy.where(weight.abs() >= torch.finfo(torch.bfloat16).tiny, weight)  # 0 has no interval to speak of


def fits_bf16(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 or torch.equal(weight, weight.bfloat16().to(weight.dtype))


def masters(initial: Iterable[tuple[str, Tensor]], seed: int) -> Iterator[tuple[str, Tensor]]:
    """The weights to start training from. Those with more than bf16's precision are spread out already."""
    for name, weight in initial:
        yield name, dither(weight, seed, name) if fits_bf16(weight) else weight


def sample_of(weights: Iterable[tuple[str, Tensor]]) -> Tensor:
    """Evenly spaced numbers from each, as one vector on the host."""
    return torch.cat([w.flatten()[:: max(w.numel() // _SAMPLE, 1)].float().cpu() for _, w in weights])


def share_seen(move: Tensor, seen: Tensor) -> float | None:
    """(s . m) / (m . m), where m is the masters' move and s that of their roundings. It should be near 1."""
    move, seen = move.double(), seen.double()
    return float(seen @ move / (move @ move)) if move.any() else None
