"""From hidden states to log-probs, in one way for the sampler, the policy and the reference.

Shapes: N positions, C model width, V vocabulary, k the top-k.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plain_grpo.kernels.fusing import Fused, as_written

CHUNK = 2**26  # logits in a chunk. With only a few hundred rows, a product with the head is up to twice as slow
_ONEDNN_WEIGHTS = 2**22  # with a head this large, oneDNN is up to half as fast again as torch's default, MKL
_NEVER = -1e30  # a logit whose probability is 0. With -inf, the entropy would be NaN


def chunk_size(device: str, logits: int) -> int:
    """Each chunk reads the head and adds to its gradient. On a GPU that shows, so a large batch has larger chunks."""
    return CHUNK if device in ("cpu", "mps") else min(max(CHUNK, logits // 6), 4 * CHUNK)


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b with an fp32 result: in bf16, logits around 20 would be rounded to eighths."""
    if a.is_cuda and a.dtype != torch.float32 and not torch.is_grad_enabled():  # out_dtype has no derivative
        return torch.mm(a, b, out_dtype=torch.float32)
    if (
        a.is_cpu
        and b.numel() >= _ONEDNN_WEIGHTS
        and torch.backends.mkldnn.is_available()
        and not torch.is_grad_enabled()
    ):
        return torch.ops.mkldnn._linear_pointwise(a.float(), b.T.float(), None, "none", [], "")
    return a.float() @ b.float()


def log_softmax(logits: Tensor, temperature: float, n_ids: int) -> Tensor:
    """Over the first `n_ids` alone. It may overwrite `logits`. Only for programs that import it."""
    logits = logits[:, :n_ids].float().contiguous()
    logits = logits if temperature == 1 else logits.div_(temperature)
    return normalised(logits)


def tempered(logits: Tensor, temperature: float, n_ids: int) -> Tensor:
    """Divide by the temperature, and rule out a head's spare rows, which are no token. In place: a slice is a copy."""
    if temperature != 1:
        logits.div_(temperature)
    if n_ids < logits.shape[1]:
        logits[:, n_ids:].fill_(_NEVER)
    return logits


def normalised(logits: Tensor, softmax: Callable = torch.log_softmax) -> Tensor:
    """The log-probs. On a CPU, where fresh memory is slow, they overwrite `logits`."""
    if logits.is_cpu and not torch.compiler.is_compiling():
        return softmax(logits, -1, out=logits)
    return softmax(logits, -1)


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
    fused: Fused = field(default=as_written, kw_only=True)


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


def _scores(logits: Tensor, ids: Tensor, kept: Tensor, with_entropy: bool) -> Tensor:
    """(N, 2). It may overwrite `logits` with the log-probs, which backward can use as logits all the same."""
    logp = normalised(logits)
    picked = pick(logp, ids, kept)
    return torch.stack([picked, entropy(logp) if with_entropy else torch.zeros_like(picked)], dim=1)


def _gradient(logits: Tensor, ids: Tensor, kept: Tensor, d_out: Tensor, with_entropy: bool, dtype: Any) -> Tensor:
    """Of `_scores`, by the logits, as `dtype`. Overwrites them."""
    d_logp, d_entropy = d_out.split(1, dim=1)
    if with_entropy or kept.shape[1]:
        t = Targets(ids, kept, 1.0, logits.shape[1], with_entropy)
        return logits_gradient(normalised(logits), t, slice(None), d_logp, d_entropy).to(dtype)

    # The usual case, in fewer passes: the product and the cast are one, and the targets' own entries come afterwards.
    probs = normalised(logits, torch.softmax)
    at_targets = (1 - probs.gather(1, ids[:, None])) * d_logp
    grad = probs if dtype == probs.dtype else torch.empty_like(probs, dtype=dtype)
    return torch.mul(probs, -d_logp, out=grad).scatter_(1, ids[:, None], at_targets.to(dtype))


class ChunkedHead(torch.autograd.Function):
    """Each target's log-prob and the entropy there, (N, 2), from hidden states, (N, C), and the head, (V, C).

    The (N, V) logits would be the largest tensor of the update, and autograd would make three more like it. Here one
    chunk exists at a time and is worked on in place. Backward starts from the last, and computes the others again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, t: Targets) -> Tensor:
        size = math.ceil(chunk_size(hidden.device.type, len(hidden) * len(weight)) / len(weight))
        out = hidden.new_zeros(len(hidden), 2, dtype=torch.float32)  # (N, 2)
        ctx.save_for_backward(hidden, weight)
        # Cut from the end, so that the chunk which is kept for backward is a full one.
        ctx.targets, ctx.chunks = t, [slice(max(end - size, 0), end) for end in range(len(hidden), 0, -size)]
        for rows in reversed(ctx.chunks):
            ctx.logits = None  # free the last chunk before making the next
            ctx.logits = tempered(product(hidden[rows], weight.T), t.temperature, t.n_ids)
            out[rows] = t.fused(_scores)(ctx.logits, t.ids[rows].clone(), t.kept[rows].clone(), t.with_entropy)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, None]:  # type: ignore[override]
        (hidden, weight), t = ctx.saved_tensors, ctx.targets
        d_hidden, d_weight = torch.empty_like(hidden), None
        for rows in ctx.chunks:
            grad, ctx.logits = ctx.logits, None
            if grad is None:
                grad = tempered(product(hidden[rows], weight.T), t.temperature, t.n_ids)
            ids, kept = t.ids[rows].clone(), t.kept[rows].clone()  # a view would be compiled for anew, by its offset
            grad = t.fused(_gradient)(grad, ids, kept, d_out[rows] / t.temperature, t.with_entropy, weight.dtype)
            d_hidden[rows] = grad @ weight
            if ctx.needs_input_grad[1]:  # several chunks' shares are added in fp32
                share = grad.T @ hidden[rows]
                d_weight = share if d_weight is None else d_weight.float().add_(share)
        return d_hidden, d_weight, None
