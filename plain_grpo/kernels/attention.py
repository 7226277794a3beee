"""Attention behind two functions: over a packed row of tokens (training, prefill) and over a KV cache (decoding).

    backend   packed row                               KV cache
    flash     flash_attn_varlen_func                   flash_attn_with_kvcache
    torch     torch's own variable-length CUDA kernel  the same kernel
    plain     masked SDPA, a block of queries a call   one masked SDPA call

Shapes: T packed tokens, S cache slots, L cache length, H query heads, Hk key/value heads, D head size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, q (T, H, D), k and v (T, Hk, D) -> (T, H, D)
QUERY_BLOCK = 128  # smaller blocks skip more of the masked keys, and cost more calls
_ALIGNMENT = 64  # at other lengths, SDPA's CUDA kernel pads the mask in every layer
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def choose_backend(device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """The fastest backend that can run here, and the reason."""
    if device.type != "cuda":
        return "plain", f"torch's SDPA, since flash-attn needs a CUDA GPU and the device is {device.type}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "plain", "torch's SDPA, since flash kernels need compute capability 8.0"
    if dtype == torch.float32:
        return "plain", "torch's SDPA, since flash kernels do not take float32"
    try:  # by name: other packages, and builds for another torch, also install a `flash_attn`
        from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache  # noqa: F401
    except ImportError as error:
        return "torch", f"torch's fused kernels, since flash-attn cannot be imported ({error})"
    return "flash", "flash-attn is installed and this GPU supports it"


@dataclass
class Layout:
    """Who sees whom in a packed row [prefix, branch, branch, ..., prefix, branch, ...].

    A token sees the earlier tokens of its own segment and, in a branch, the whole prefix. So a prompt is computed once
    for all of its completions, and autograd sums their gradients into it.
    """

    groups: list[tuple[int, list[int]]]  # the length of a prefix, and of each of its branches
    device: torch.device

    @cached_property
    def segments(self) -> list[tuple[range, range]]:
        """The tokens of every non-empty segment, after those of the prefix that it sees."""
        segments, start = [], 0
        for shared, branches in self.groups:
            prefix = range(start, start + shared)
            ends = list(accumulate(branches, initial=prefix.stop))
            segments += [(prefix[:0], prefix)] + [(prefix, range(a, b)) for a, b in pairwise(ends)]
            start = ends[-1]
        return [(prefix, own) for prefix, own in segments if own]

    def positions(self) -> Tensor:
        return torch.tensor([len(prefix) + i for prefix, own in self.segments for i in range(len(own))]).to(self.device)

    @cached_property
    def varlen(self) -> tuple[Tensor, tuple[Tensor, Tensor, int, int]]:
        """For a flash kernel: the index that gathers each segment's keys, and its cu_seqlens and max_seqlen."""
        index = np.concatenate([np.arange(r.start, r.stop) for segment in self.segments for r in segment])
        queries = [len(own) for _, own in self.segments]
        keys = [len(prefix) + len(own) for prefix, own in self.segments]
        cu_q, cu_k = (torch.tensor([0, *accumulate(n)], dtype=torch.int32).to(self.device) for n in (queries, keys))
        return torch.from_numpy(index).to(self.device), (cu_q, cu_k, max(queries), max(keys))

    @cached_property
    def blocks(self) -> tuple[Tensor, list[Tensor]]:
        """For SDPA: the index that gathers the keys seen by each block of queries, and each block's mask."""
        bounds = np.array([(prefix.start, prefix.stop, own.start) for prefix, own in self.segments])
        bounds = bounds.repeat([len(own) for _, own in self.segments], axis=0)  # (T, 3)
        cuts = [0]  # short segments share a block, and a long one is cut into several
        for _, own in self.segments:
            if own.stop - cuts[-1] > QUERY_BLOCK:
                cuts += [start for start in own[::QUERY_BLOCK] if start > cuts[-1]]
        index, masks = [], []
        for a, b in pairwise([*cuts, len(bounds)]):
            query, key = np.arange(a, b)[:, None], np.arange(bounds[a, 0], b)
            prefix_start, prefix_stop, own_start = np.hsplit(bounds[a:b], 3)
            sees = ((prefix_start <= key) & (key < prefix_stop)) | ((own_start <= key) & (key <= query))
            index.append(key[sees.any(0)])
            masks.append(torch.from_numpy(sees[:, sees.any(0)].copy()).to(self.device))
        return torch.from_numpy(np.concatenate(index)).to(self.device), masks


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, enable_gqa: bool = False) -> Tensor:
    """Never by cuDNN, which plans anew for every shape, and whose masked backward pass has given NaN."""
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=enable_gqa)
    with sdpa_kernel(_NOT_CUDNN):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=enable_gqa)


def packed_attention(layout: Layout, backend: str) -> Attend:
    """Attention over a packed row. The flash kernels align `causal` bottom-right, which is what a branch needs."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        index = layout.blocks[0] if backend == "plain" else layout.varlen[0]
        k, v = k.index_select(0, index), v.index_select(0, index)
        if backend == "flash":
            from flash_attn import flash_attn_varlen_func

            return flash_attn_varlen_func(q, k, v, *layout.varlen[1], causal=True)
        if backend == "torch":
            return torch_varlen(q, k, v, *layout.varlen[1])
        dtype = q.dtype
        if q.is_cpu:  # its kernel is faster in fp32 than in bf16, above all in the backward pass
            q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v))
        else:  # on a GPU, enable_gqa with a mask takes the slow kernel that stores all scores
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        masks = layout.blocks[1]
        queries, keys = zip(*(mask.shape for mask in masks))
        out = []
        for *qkv, mask in zip(q.split(queries), k.split(keys), v.split(keys), masks):
            q, k, v = (x.transpose(0, 1)[None] for x in qkv)  # (1, heads, tokens, D)
            out.append(_sdpa(q, k, v, mask, enable_gqa=q.is_cpu)[0].transpose(0, 1))
        return torch.cat(out).to(dtype)

    return attend


def recording(attend: Attend, cache: Tensor) -> Attend:
    """The same attention, which also copies each layer's keys and values into `cache`."""

    def attend_and_record(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache[layer, 0], cache[layer, 1] = k.transpose(0, 1), v.transpose(0, 1)
        return attend(layer, q, k, v)

    return attend_and_record


def torch_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int, used: Tensor | None = None
) -> Tensor:
    """The operator under torch.nn.attention.varlen, which older releases lack and whose arguments keep changing.

    It is causal, unless `used` says how many of each sequence's keys there are to see.
    """
    dropout, causal, debug_mask = 0.0, used is None, False
    flash = torch.ops.aten._flash_attention_forward
    return flash(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, seqused_k=used)[0]


def allocate_cache(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, backend: str) -> Tensor:
    """Zeros of the shape (S, layers, 2, Hk, L, D), which lie in memory as the backend reads them."""
    S, layers, _, Hk, L, D = shape
    if backend == "plain":
        return torch.zeros(S, layers, 2, Hk, _aligned(L, device), D, dtype=dtype, device=device)
    return torch.zeros(layers, 2, S, L, Hk, D, dtype=dtype, device=device).permute(2, 0, 1, 4, 3, 5)


def _aligned(length: int, device: torch.device) -> int:
    return length + -length % _ALIGNMENT if device.type == "cuda" else length


def cache_span(lengths: Tensor, backend: str) -> int | None:
    """How much of the cache a step needs to be given. None is all of it: a flash kernel reads only what is used."""
    return _aligned(int(lengths.max()) + 1, lengths.device) if backend == "plain" else None


def cached_attention(cache: Tensor, lengths: Tensor, backend: str) -> Attend:
    """One new token a slot: write its key and value at `lengths`, (S,), and attend to everything up to there.

    `cache` is (S, layers, 2, Hk, L, D). Nothing here reads a value back to the host, so a CUDA graph can replay it.
    """
    return {"flash": _cached_by_flash_attn, "torch": _cached_by_torch, "plain": _cached_by_sdpa}[backend](
        cache, lengths
    )


def _cached_by_flash_attn(cache: Tensor, lengths: Tensor) -> Attend:
    from flash_attn import flash_attn_with_kvcache

    lengths = lengths.int()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = cache[:, layer].transpose(2, 3).unbind(1)  # (S, L, Hk, D)
        return flash_attn_with_kvcache(q[:, None], keys, values, k[:, None], v[:, None], cache_seqlens=lengths)[:, 0]

    return attend


def _cached_by_torch(cache: Tensor, lengths: Tensor) -> Attend:
    """The slots pose as a packed row of S sequences, each with one query and L keys."""
    S, L = cache.shape[0], cache.shape[4]
    rows, cu_q = torch.arange(S, device=cache.device), torch.arange(S + 1, device=cache.device, dtype=torch.int32)
    cu_k, used = L * cu_q, (lengths + 1).int()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = cache[:, layer].transpose(2, 3).unbind(1)  # (S, L, Hk, D), and contiguous
        keys[rows, lengths], values[rows, lengths] = k, v
        return torch_varlen(q, keys.flatten(0, 1), values.flatten(0, 1), cu_q, cu_k, 1, L, used)

    return attend


def _cached_by_sdpa(cache: Tensor, lengths: Tensor) -> Attend:
    S, _, _, Hk, L, D = cache.shape
    rows = torch.arange(S, device=cache.device)
    future = torch.arange(L, device=cache.device) > lengths[:, None]
    mask = cache.new_zeros(S, 1, 1, L).masked_fill(future[:, None, None], -math.inf)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = cache[:, layer].unbind(1)  # (S, Hk, L, D)
        keys[rows, :, lengths], values[rows, :, lengths] = k, v
        # The query heads of one KV head pose as a query length, so that keys are read once and never repeated.
        return _sdpa(q.reshape(S, Hk, -1, D), keys, values, mask).reshape(q.shape)

    return attend
