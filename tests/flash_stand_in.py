"""flash-attn 2.8.3's two functions on a CPU, as strict as its C++ checks, and stricter where it would fail silently.

This tests our side of the contract. It says nothing about the real kernels.
"""

import math
from itertools import pairwise

import torch

from graph_stand_in import kernel


def check(q, k, v, *indices):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16), "one 16-bit dtype"
    assert all(x.stride(-1) == 1 and len(x) for x in (q, k, v)), "a contiguous last axis, and no empty batch"
    assert k.shape == v.shape and q.shape[-1] == k.shape[-1] <= 256 and q.shape[-1] % 8 == 0
    assert q.shape[-2] % k.shape[-2] == 0, "query heads are a multiple of key heads"
    assert all(i.dtype == torch.int32 and i.is_contiguous() and i.device == q.device for i in indices), "int32 indices"


def attend(q, k, v, causal):
    """(Lq, H, D) over (Lk, Hk, D). The causal mask is aligned bottom-right."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) / math.sqrt(q.shape[-1])
    if causal:
        scores = scores.masked_fill(torch.arange(len(k)) > torch.arange(len(q))[:, None] + len(k) - len(q), -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype)


def with_lse(q, k, v):
    """The log-sum-exp is (H, Lq). Without a key it is +inf, and the output 0."""
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(q.shape[1] // k.shape[1], 1))
    lse = (scores / math.sqrt(q.shape[-1])).logsumexp(-1)
    return attend(q, k, v, False), lse if len(k) else torch.full_like(lse, math.inf)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal=False):
    check(q, k, v, cu_seqlens_q, cu_seqlens_k)
    assert q.ndim == k.ndim == 3 and cu_seqlens_q.shape == cu_seqlens_k.shape
    for cu, most, x in ((cu_seqlens_q, max_seqlen_q, q), (cu_seqlens_k, max_seqlen_k, k)):
        assert type(most) is int and cu[0] == 0 and cu[-1] == len(x), "rows past the end would be left uninitialised"
        assert 0 < cu.diff().min() <= cu.diff().max() <= most
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()))
    return torch.cat([attend(q[a:b], k[c:d], v[c:d], causal) for (a, b), (c, d) in spans])


@kernel
def flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, *, cache_seqlens, return_softmax_lse=False):
    check(q, k_cache, v_cache, cache_seqlens)
    if return_softmax_lse:
        assert k is None and len(q) == len(k_cache) == len(cache_seqlens) and cache_seqlens.max() <= k_cache.shape[1]
        parts = [with_lse(q[b], k_cache[b, :n], v_cache[b, :n]) for b, n in enumerate(cache_seqlens.tolist())]
        return tuple(map(torch.stack, zip(*parts)))
    check(q, k, v)
    assert q.ndim == k_cache.ndim == 4 and not q.requires_grad, "there is no backward"
    assert cache_seqlens.shape == (len(q),) and len(k) == len(q) <= len(k_cache) and k.shape[2:] == k_cache.shape[2:]
    assert k_cache.shape[1] >= q.shape[2] // k.shape[2], "appending under GQA needs Lmax >= H / Hk"
    out = []
    for b, start in enumerate(cache_seqlens.tolist()):
        end = start + k.shape[1]
        assert start >= 0 and end <= k_cache.shape[1], "an overflow would write into the next row"
        k_cache[b, start:end], v_cache[b, start:end] = k[b], v[b]
        out.append(attend(q[b], k_cache[b, :end], v_cache[b, :end], False))
    return torch.stack(out)


@kernel
def torch_varlen(q, k, v, cu_q, cu_k, max_q, max_k, used=None):
    """aten._flash_attention_forward as we call it. With `used`, it must never look at a sequence's other keys."""
    if used is None:
        return flash_attn_varlen_func(q, k, v, cu_q, cu_k, max_q, max_k, causal=True), None
    check(q, k, v, cu_q, cu_k, used)
    assert cu_q[0] == 0 and (cu_q.diff() == max_q).all() and cu_q[-1] == len(q) and cu_k[-1] == len(k)
    assert used.shape == cu_k.diff().shape and (used <= cu_k.diff()).all() and used.max() <= max_k
    spans = zip(q.split(max_q), cu_k.tolist(), used.tolist())
    ys, lses = zip(*(with_lse(queries, k[a : a + n], v[a : a + n]) for queries, a, n in spans))
    return torch.cat(ys), torch.cat(lses, dim=1)
