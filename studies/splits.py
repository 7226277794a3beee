"""Compute, and not measure, the best --sampler_ranks for a 7B model, from the floors of both phases.

python -m studies.splits

A decode step takes as long as reading the weights and the live cache, or as its products if they take longer. An update
takes as long as its products. Lengths are log-normal and cut at the budget. Communication and rewards count as free.
"""

import heapq
from dataclasses import replace

import numpy as np

from model import GPTConfig
from plain_grpo.config import Config
from plain_grpo.engine.pretrained import skeleton
from plain_grpo.run import memory

_MODEL = GPTConfig(152064, 151665, 32768, 28, 3584, 28, 4, 128, 18944, tied=False, qkv_bias=True)  # Qwen2.5-7B
_CARD, _BYTES_A_SECOND, _FLOPS = 80e9, 2.6e12, 600e12  # an H100, as far as it can be had
_PROMPT, _BUDGET, _MEDIAN, _SIGMA = 256, 8192, 1000, 0.8
_RUN = Config(device="cuda", dtype="bfloat16", fsdp=True, gradient_checkpointing=True, max_completion_length=_BUDGET)
# Without the embedding, which is only indexed.
_WEIGHTS = sum(p.numel() for p in skeleton(_MODEL).parameters()) - _MODEL.vocab_size * _MODEL.width


def _decoding(lengths: np.ndarray, slots: int) -> float:
    """Seconds on one card, where each completion takes the first slot that is free."""
    free, rows, cached = [0] * slots, np.zeros(lengths.sum()), np.zeros(lengths.sum())
    for length in lengths:
        start = heapq.heappop(free)
        heapq.heappush(free, start + length)
        rows[start : start + length] += 1
        cached[start : start + length] += _PROMPT + np.arange(length)
    read = 2 * _WEIGHTS + cached * 4 * _MODEL.layers * _MODEL.kv_heads * _MODEL.head_dim
    return float(np.maximum(read / _BYTES_A_SECOND, 2 * _WEIGHTS * rows / _FLOPS)[rows > 0].sum())


def _side(lengths: np.ndarray, cards: int, phases: tuple[str, ...]) -> dict[str, float]:
    """`lengths` is (prompts, G)."""
    cfg = replace(_RUN, num_generations=lengths.shape[1])
    cfg = memory.choose(cfg, _MODEL, _PROMPT, lengths[::cards].size, cards, _CARD, phases)
    found = {"slots": cfg.slots or 0, "GB": memory.peak(memory.plan(cfg, _MODEL, _PROMPT, cards, phases), cfg) / 1e9}
    if "sample" in phases:
        found["sample"] = max(_decoding(lengths[card::cards].flatten(), cfg.slots or 1) for card in range(cards))
    if "update" in phases:  # two passes forward, because of the checkpointing, and one backward
        found["update"] = 8 * _WEIGHTS * float(lengths.sum() + _PROMPT * len(lengths)) / (_FLOPS * cards)
    return found


def _report(cards: int, prompts: int) -> None:
    drawn = np.random.default_rng(0).lognormal(np.log(_MEDIAN), _SIGMA, (prompts, 16))
    lengths = np.minimum(drawn, _BUDGET).astype(int)
    both = _side(lengths, cards, ("sample", "update"))
    print(f"{cards} cards, {prompts} x 16 completions of {lengths.mean():.0f} tokens on average")
    print(f"  in turns: {_shown(both)}; a step takes {both['sample'] + both['update']:.1f} s")
    splits = []
    for n in range(1, cards):
        sampling, training = _side(lengths, n, ("sample",)), _side(lengths, cards - n, ("update",))
        if training["GB"] * 1e9 <= memory.USABLE * _CARD:
            splits.append((max(sampling["sample"], training["update"]), n, sampling, training))
    step, n, sampling, training = min(splits, key=lambda split: split[:2])
    del training["slots"]
    print(f"  --sampler_ranks {n}: {_shown(sampling)}; {_shown(training)}; a step takes {step:.1f} s")


def _shown(side: dict[str, float]) -> str:
    return ", ".join(f"{name} {round(x, 1)}" for name, x in side.items())


if __name__ == "__main__":
    _report(cards=8, prompts=128)
    _report(cards=64, prompts=512)
