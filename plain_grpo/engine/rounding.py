"""Letting small updates through bf16 and fp16.

A checkpoint in bf16 puts every fp32 master weight at the very centre of its rounding interval. The forward pass rounds,
and so sees no change until a weight has moved by 0.2 to 0.4% of its size, which in RL can be most of a run. So each
master starts at a random place inside its interval. The bf16 model is the same, bit for bit, and a move then flips a
share of the weights that is in proportion to it. In fp16 the intervals are an eighth as wide, and the same holds.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from model import GPT, Sample
from plain_grpo import interrupt, parallel
from plain_grpo.engine.sharding import whole
from plain_grpo.errors import UserError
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


# ---------------------------------------------------------------------------------------------------------------------
# The loss scale of fp16. A token's weight in the loss is about 1e-5, and fp16's smallest normal number is 6e-5. So the
# backward pass runs on a multiple of the loss. That is a power of 2, and dividing by it again adds no rounding.

LOWEST, HIGHEST = 2.0**-8, 2.0**24
GROW_AFTER = 50  # updates. If the doubled scale overflows, that costs one more backward pass
OVERFLOW = "do not fit in float16, whose largest number is 65,504. Pass --dtype bfloat16 or float32."


def check_fits(samples: list[Sample], dtype: torch.dtype) -> None:
    """No scale helps a forward pass that overflows, as Gemma's does."""
    if dtype == torch.float16 and not all(math.isfinite(s.logp.sum()) for s in samples):
        interrupt.fail(UserError(f"the model's activations {OVERFLOW}"))


@dataclass
class LossScaler:
    scale: float = 2.0**16
    fitted: int = 0  # updates since the scale last changed

    def unscaled(self, backward: Callable[[float], dict[str, float]], policy: GPT) -> dict[str, float]:
        """Leaves the true gradient in the policy. One that overflows is computed again, so that no rollout is lost."""
        while True:
            stats = backward(self.scale)
            if not math.isfinite(stats.get("loss", 0)):
                raise UserError(f"the model's activations {OVERFLOW}")
            gradients = [p.grad for p in policy.parameters() if p.grad is not None]
            norm = whole(nn.utils.get_total_norm(gradients))
            if all(parallel.gather(bool(norm.isfinite()))):
                break
            if self.scale <= LOWEST:
                raise UserError(f"even at a loss scale of {LOWEST}, the gradients {OVERFLOW}")
            policy.zero_grad()
            self.scale, self.fitted = self.scale / 2, 0

        for gradient in gradients:
            gradient /= self.scale
        self.fitted += 1
        if self.fitted == GROW_AFTER:
            self.scale, self.fitted = min(2 * self.scale, HIGHEST), 0
        return stats
