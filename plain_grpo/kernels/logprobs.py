"""From hidden states to log-probs, in one way for the sampler, the policy and the reference.

Shapes: N positions, C model width, V vocabulary, k the top-k.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 2**26  # logits in a chunk. With only a few hundred rows, a product with the head is up to twice as slow


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b with an fp32 result: in bf16, logits around 20 would be rounded to eighths."""
    if a.is_cuda and a.dtype != torch.float32 and not torch.is_grad_enabled():  # out_dtype has no derivative
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.float() @ b.float()


def log_softmax(logits: Tensor, temperature: float, n_ids: int) -> Tensor:
    """Over the first `n_ids` alone, since a head may have spare rows that are no token. May overwrite `logits`."""
    logits = logits[:, :n_ids].float().contiguous()
    logits = logits if temperature == 1 else logits.div_(temperature)
    return torch.log_softmax(logits, -1, out=logits) if logits.is_cpu else logits.log_softmax(-1)


def of_kept(logp: Tensor, kept: Tensor) -> Tensor:
    """`kept`, (N, k), holds the ids that top-k and top-p left, padded with -1. Without either, it is (N, 0)."""
    return logp.gather(1, kept.clamp(min=0).long()).masked_fill(kept < 0, -math.inf)


def pick(logp: Tensor, ids: Tensor, kept: Tensor) -> Tensor:
    """The log-prob of `ids`, (N,), among the kept ones."""
    picked = logp.gather(1, ids[:, None])[:, 0]
    return picked - of_kept(logp, kept).logsumexp(-1) if kept.shape[1] else picked


def entropy(logp: Tensor, probs: Tensor | None = None) -> Tensor:
    """-sum p log p, (N, V) -> (N,). Pass `probs` if exp(logp) is at hand already."""
    return -torch.linalg.vecdot(logp.exp() if probs is None else probs, logp)


@dataclass
class Targets:
    ids: Tensor  # (N,)
    kept: Tensor  # (N, k)
    temperature: float
    n_ids: int
    with_entropy: bool


def logits_gradient(logp: Tensor, t: Targets, rows: slice, d_logp: Tensor, d_entropy: Tensor) -> Tensor:
    """d log p(id) / d logits = onehot(id) - p, and d entropy / d logits = -p (log p + entropy). Overwrites `logp`."""
    by_entropy = logp.exp() * (logp + entropy(logp)[:, None]) * -d_entropy if t.with_entropy else None
    if t.kept.shape[1]:
        inside = of_kept(logp, t.kept[rows]).softmax(-1)
        probs = logp.zero_().scatter_add_(1, t.kept[rows].clamp(min=0).long(), inside)
    else:
        probs = logp.exp_()
    grad = probs.mul_(-d_logp).scatter_add_(1, t.ids[rows, None], d_logp)
    return grad if by_entropy is None else grad.add_(by_entropy)


class ChunkedHead(torch.autograd.Function):
    """Each target's log-prob and the entropy there, (N, 2), from hidden states, (N, C), and the head, (V, C).

    The (N, V) logits would be the largest tensor of the update, and autograd would make three more like it. Here one
    chunk exists at a time and is worked on in place. Backward starts from the last, and computes the others again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, t: Targets) -> Tensor:
        size, out = max(1, CHUNK // len(weight)), hidden.new_zeros(len(hidden), 2, dtype=torch.float32)  # (N, 2)
        ctx.save_for_backward(hidden, weight)
        # Cut from the end, so that the chunk which is kept for backward is a full one.
        ctx.targets, ctx.chunks = t, [slice(max(end - size, 0), end) for end in range(len(hidden), 0, -size)]
        for rows in reversed(ctx.chunks):
            ctx.logp = None  # free the last chunk before making the next
            ctx.logp = log_softmax(product(hidden[rows], weight.T), t.temperature, t.n_ids)
            out[rows, 0] = pick(ctx.logp, t.ids[rows], t.kept[rows])
            out[rows, 1] = entropy(ctx.logp) if t.with_entropy else 0
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, None]:  # type: ignore[override]
        (hidden, weight), t = ctx.saved_tensors, ctx.targets
        d_hidden, d_weight = torch.empty_like(hidden), None
        for rows in ctx.chunks:
            grad, ctx.logp = ctx.logp, None
            if grad is None:
                grad = log_softmax(product(hidden[rows], weight.T), t.temperature, t.n_ids)
            grad = logits_gradient(grad, t, rows, *(d_out[rows] / t.temperature).split(1, dim=1)).to(weight.dtype)
            grad = F.pad(grad, (0, len(weight) - t.n_ids)) if t.n_ids < len(weight) else grad  # (rows, V)
            d_hidden[rows] = grad @ weight
            if ctx.needs_input_grad[1]:
                share = product(grad.T, hidden[rows])
                d_weight = share if d_weight is None else d_weight.add_(share)
        return d_hidden, d_weight, None
