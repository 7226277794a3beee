"""One GPT that is GPT-2, Llama, Qwen or their kin by configuration, with its attention and its KV-cache sampler.

It sees only token ids, and training asks two things of it:

    model.generate(prompts, seeds, sampling)    writes completions
    model.logprobs(samples)                     gives the log-prob of each of their tokens, with its gradient

The file has five parts: the GPT, attention, from logits to tokens, log-probs for training, and the sampler.

Two things differ from nanoGPT:
  - There is no batch axis and no padding. The model maps one flat row of T tokens, which may hold many sequences, and
    the caller passes the attention function, `attend`, which knows who may see whom. In training that row is
    [prompt, completion, completion, ...], so a prompt is computed once. In decoding it is one token of each completion.
  - Weights are cast to the activations' dtype where they are used, so fp32 weights and their 16-bit copy work alike.

LoRA, experts, prepacked weights, compiling, gradient checkpointing, sharding and CUDA graphs are not here. Each is done
to a finished model by a file of plain_grpo/engine/ or sampling/, as a wrapper or a subclass that calls the code below.

Shapes: T tokens, C width, H query heads, Hk key/value heads, D head size, V vocabulary, B completions in a
micro-batch, S slots, L tokens in a slot's cache, N new tokens. (In the other files, T is one completion's length.)
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, compress, groupby, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int  # rows of the embedding
    n_ids: int  # the tokenizer's size. The embedding may have spare rows past it, which are never sampled
    context: int  # the longest sequence
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    gpt2: bool = False  # learned positions, LayerNorm and GELU, in place of RoPE, RMSNorm and SwiGLU
    tied: bool = True  # the embedding is also the head
    qkv_bias: bool = False
    proj_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_factor: float = 1.0  # RoPE's frequencies are divided by this, to stretch the context
    rope_ramp: tuple[float, float, int] | None = None  # Llama 3 divides only the slow ones: (low, high, first context)
    no_rope_layers: tuple[int, ...] = ()  # SmolLM3: these layers see no positions
    post_norm: bool = False  # OLMo 2: norm the output of the attention and of the MLP, and not their input
    qk_norm_all_heads: bool = False  # OLMo 2: qk_norm is over a token's heads together, and not over each
    embed_scale: float = 1.0  # Granite multiplies the embeddings,
    query_scale: float = 1.0  # the queries,
    residual_scale: float = 1.0  # what a block adds to the stream,
    logit_scale: float = 1.0  # and the logits
    names: str = ""  # whose names its MLPs have in a Hugging Face folder, if they are not Llama's
    moe: Any = None  # the sizes of the experts that plain_grpo/engine/experts.py puts in place of the MLPs


@dataclass(frozen=True)
class Sampling:
    """How to sample."""

    max_new_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0


@dataclass
class Sample:
    """One completion, as the sampler returns it."""

    prompt_ids: list[int]
    ids: list[int]  # with the stop token, if it came
    finished: bool = True  # False if it was cut off at max_new_tokens
    logp: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (N,) under the distribution that was drawn from
    entropy: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (N,) before top-k and top-p
    # With top-k, the ids that were left to draw from: (N, top_k), padded with -1. Training renormalises over this same
    # set, or its log-probs would differ from the sampler's.
    kept: np.ndarray | None = None
    # In an episode, `ids` also holds tokens that were spliced in, such as a tool's result, and the mask is False there.
    # They are context only: every other per-token field, here and later on, has entries for the model's own alone.
    mask: np.ndarray | None = None
    routes: Any = None  # only in a mixture of experts: those that the tokens took
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # a fork's own values, each (N,). The loss gets them

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return len(self.ids) if self.mask is None else int(self.mask.sum())

    def only(self, tokens: slice | np.ndarray) -> "Sample":
        """A copy in which every array, also one that you have added, is cut to these tokens."""
        arrays: dict = {name: x[tokens] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays, extras={name: x[tokens] for name, x in self.extras.items()})


# ---------------------------------------------------------------------------------------------------------------------
# 1. The GPT. Read `GPT.forward` first, and then `Block`.

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, q (T, H, D), k and v (T, Hk, D) -> (T, H, D)
Head = Callable[[Tensor, "Targets"], Tensor]  # as GPT.scores

# The settings of torch's `checkpoint`, which saves memory by computing something again in the backward pass. Nothing in
# the model is random, so there is no random state to restore.
RECOMPUTE: dict = dict(use_reentrant=False, preserve_rng_state=False)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def add_scaled(x: Tensor, y: Tensor, scale: float) -> Tensor:
    return x + scaled(y, scale) if x.is_cpu else x.add(y, alpha=scale)  # one kernel, but a CPU rounds alpha to bf16


def cast(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(x.dtype)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight.to(x.dtype), cast(self.bias, x))

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """LoRA and prepacking each override this, and leave `forward` as it is."""
        return F.linear(x, weight, bias)

    def after(self, cheap: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Simply self(cheap(x)), where `cheap` is a norm or an activation.

        In training, the backward pass computes cheap(x) again in place of storing it. That halves a block's memory.
        """
        if torch.is_grad_enabled() and self.weight.requires_grad:
            return checkpoint(lambda x: self(cheap(x)), x, **RECOMPUTE)
        return self(cheap(x))


class Norm(nn.LayerNorm):
    """GPT-2's LayerNorm, which has a bias, or else RMSNorm."""

    def __init__(self, size: int, config: GPTConfig) -> None:
        super().__init__(size, config.norm_eps, bias=config.gpt2)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.normalized_shape, cast(self.weight, x), self.eps)
        return F.layer_norm(x, self.normalized_shape, cast(self.weight, x), cast(self.bias, x), self.eps)

    def of_heads(self, x: Tensor) -> Tensor:
        """(T, heads, D): of each head, or of all of a token's together if the norm is that wide."""
        return self(x.reshape(-1, *self.normalized_shape)).view_as(x)


@lru_cache
def rope_table(config: GPTConfig, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Rotary positions: channel i turns with channel i + D/2. At each position, where that takes (1, 0) and (0, 1)."""
    freq = 1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2, device=device) / config.head_dim)
    unscaled: Tensor | float = 0.0  # how far each frequency is spared from rope_factor, from 0 to 1
    if config.rope_ramp:
        low, high, context = config.rope_ramp
        turns = context * freq / (2 * math.pi)  # over the context that the model was first trained with
        unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    positions = torch.arange(config.context, device=device)
    angles = positions[:, None] * (unscaled * freq + (1 - unscaled) * freq / config.rope_factor)  # (context, D/2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.stack([cos, sin, -sin, cos], 1).view(len(positions), 2, 1, 2, -1)


def rotate(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """With x = (a, b) in two halves: a (cos, sin) + b (-sin, cos)."""
    a, b = x[:, :, None].chunk(2, dim=-1)  # (T, heads, 1, D/2)
    return torch.addcmul(a * first, b, second).flatten(2)  # a * first + b * second


def gelu(h: Tensor) -> Tensor:
    return F.gelu(h, approximate="tanh")


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


class Block(nn.Module):
    def __init__(self, c: GPTConfig, layer: int = 0) -> None:
        super().__init__()
        self.config = c
        self.layer = layer
        self.uses_rope = layer not in c.no_rope_layers
        self.norm1 = nn.Identity() if c.post_norm else Norm(c.width, c)
        self.norm2 = nn.Identity() if c.post_norm else Norm(c.width, c)
        self.post_norm1 = Norm(c.width, c) if c.post_norm else nn.Identity()
        self.post_norm2 = Norm(c.width, c) if c.post_norm else nn.Identity()

        self.qkv = Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_dim, c.qkv_bias)
        if c.qk_norm:
            q_heads, k_heads = (c.heads, c.kv_heads) if c.qk_norm_all_heads else (1, 1)
            self.q_norm, self.k_norm = Norm(q_heads * c.head_dim, c), Norm(k_heads * c.head_dim, c)
        self.proj = Linear(c.heads * c.head_dim, c.width, c.proj_bias)

        self.up = Linear(c.width, c.mlp_width if c.gpt2 else 2 * c.mlp_width, c.mlp_bias)  # SwiGLU's gate and up
        self.down = Linear(c.mlp_width, c.width, c.mlp_bias)

    def forward(self, x: Tensor, rope: Any, attend: Attend, route: Callable | None = None) -> Tensor:
        q, k, v = self.before_attention(x, rope)
        y = attend(self.layer, q, k, v)  # (T, H, D). It is told the layer, to find that layer's KV cache
        return self.after_attention(x, y, route)

    def before_attention(self, x: Tensor, rope: Any) -> tuple[Tensor, Tensor, Tensor]:
        c = self.config

        # One matrix makes the queries, the keys and the values. Read a.after(f, x) as a(f(x)).
        qkv = self.qkv.after(self.norm1, x).view(len(x), -1, c.head_dim)  # (T, H + 2 Hk, D)
        qk, v = qkv.split([c.heads + c.kv_heads, c.kv_heads], dim=1)
        if c.qk_norm:
            qk = torch.cat([self.q_norm.of_heads(qk[:, : c.heads]), self.k_norm.of_heads(qk[:, c.heads :])], dim=1)
        if rope is not None and self.uses_rope:
            qk = rotate(qk, *rope)
        q, k = qk.split([c.heads, c.kv_heads], dim=1)  # (T, H, D) and (T, Hk, D)
        return scaled(q, c.query_scale), k, v

    def after_attention(self, x: Tensor, y: Tensor, route: Callable | None) -> Tensor:
        c = self.config
        y = self.proj(y.flatten(1))  # (T, C)
        x = add_scaled(x, self.post_norm1(y), c.residual_scale)
        y = self.mlp(x, route)
        return add_scaled(x, self.post_norm2(y), c.residual_scale)

    def mlp(self, x: Tensor, route: Callable | None) -> Tensor:
        """A mixture of experts overrides this. Only it has a use for `route`, which says what experts to take."""
        hidden = self.up.after(self.norm2, x)
        return self.down.after(gelu if self.config.gpt2 else swiglu, hidden)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, dtype: torch.dtype = torch.float32, backend: str = "plain") -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype  # to compute in, whatever the weights are stored in
        self.backend = backend  # which attention kernel to use: "flash", "torch" or "plain"
        self.embed = nn.Embedding(config.vocab_size, config.width)
        self.position_embed = nn.Embedding(config.context, config.width) if config.gpt2 else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = Norm(config.width, config)
        self.head = None if config.tied else Linear(config.width, config.vocab_size, bias=False)
        self.vocabulary = Vocabulary(config.n_ids)  # it has no weights: see part 3

    @property
    def device(self) -> torch.device:
        return self.embed.weight.device

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embed).weight  # (V, C). A tied head is no second parameter, so it cannot come untied

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        attend: Attend,
        readout: Callable[[Tensor], Tensor] | None = None,
        route: Callable | None = None,
    ) -> Tensor:
        """The logits that follow each of `ids`, (T,) -> (T, V). `positions` are their places in their own sequences.

        Training passes a `readout` to use in place of `logits`. It goes from the last hidden states and `head_weight`
        straight to log-probs, a few rows at a time, because the whole (T, V) would be the largest tensor of the step.
        """
        x = scaled(self.embed(ids).to(self.dtype), self.config.embed_scale)  # (T, C)
        if self.position_embed is not None:
            x, rope = x + self.position_embed(positions).to(self.dtype), None
        else:
            rope = rope_table(self.config, self.device, self.dtype)[positions].unbind(1)  # two of (T, 1, 2, D/2)
        for block in self.blocks:
            x = block(x, rope, attend, route)
        x = scaled(self.norm(x), self.config.logit_scale)
        return self.logits(x) if readout is None else readout(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head_product(hidden, self.head_weight.to(hidden.dtype))  # (T, V)

    def head_product(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Prepacking overrides this, as it does Linear.product."""
        return self.vocabulary.fp32_product(hidden, weight.T)

    def scores(self, hidden: Tensor, targets: "Targets") -> Tensor:
        """Training's head: each target's log-prob and entropy, (tokens, 2)."""
        return ChunkedHead.apply(hidden, self.head_weight.to(hidden.dtype), targets)

    # The two things that training asks of a model. Parts 4 and 5 do the work.

    def logprobs(
        self, samples: Sequence[Sample], temperature: float = 1.0, with_entropy: bool = False, head: Head | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return token_logprobs(self, samples, temperature, with_entropy, head)

    def generate(
        self, prompts: list[list[int]], seeds: list[list[int]], sampling: Sampling, *more: Any
    ) -> list[list[Sample]]:
        return generate(self, prompts, seeds, sampling, *more)


# ---------------------------------------------------------------------------------------------------------------------
# 2. Attention. There are two ways to make an `attend`, and each has three kernels that compute the same:
#
#     backend   packed_attention (training, prompts)       cached_attention (decoding)
#     flash     flash_attn_varlen_func                     flash_attn_with_kvcache
#     torch     torch's own variable-length CUDA kernel    the same kernel
#     plain     masked SDPA, a block of queries a call     one masked SDPA call

QUERY_BLOCK = 128  # smaller blocks skip more of the masked keys, and cost more calls
arange = lru_cache(None)(torch.arange)  # every decode step needs the same few, and each would be a kernel on a GPU


def choose_backend(device: torch.device, dtype: torch.dtype) -> tuple[str, str]:
    """The fastest backend that can run here, and the reason."""
    if device.type != "cuda":
        return "plain", "torch's own kernel, since flash-attn needs a CUDA GPU"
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
            first, last = bounds[a:b].min(), max(bounds[a:b].max(), b)  # all keys that this block may see lie between
            query, key = np.arange(a, b)[:, None], np.arange(first, last)
            prefix_start, prefix_stop, own_start = np.hsplit(bounds[a:b], 3)
            sees = ((prefix_start <= key) & (key < prefix_stop)) | ((own_start <= key) & (key <= query))
            index.append(key[sees.any(0)])
            masks.append(torch.from_numpy(sees[:, sees.any(0)].copy()).to(self.device))
        return torch.from_numpy(np.concatenate(index)).to(self.device), masks


def packed_attention(layout: Layout, backend: str) -> Attend:
    """Attention over a packed row. The flash kernels align `causal` bottom-right, which is what a branch needs."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Each branch gets its own copy of its prefix's keys and values, in front of its own.
        index = layout.blocks[0] if backend == "plain" else layout.varlen[0]
        k, v = k.index_select(0, index), v.index_select(0, index)
        if backend == "flash":
            from flash_attn import flash_attn_varlen_func

            return flash_attn_varlen_func(q, k, v, *layout.varlen[1], causal=True)
        if backend == "torch":
            return torch_varlen(q, k, v, *layout.varlen[1])[0]
        return sdpa_by_blocks(q, k, v, layout.blocks[1])

    return attend


def cached_attention(cache: Tensor, lengths: Tensor, backend: str) -> Attend:
    """One new token a slot: write its key and value at `lengths`, (S,), and attend to everything up to there.

    `cache` is (S, layers, 2, Hk, L, D). Nothing here reads a value back to the host, so a CUDA graph can replay it.
    """
    S, _, _, Hk, L, D = cache.shape
    rows = arange(S, device=cache.device)

    if backend == "flash":
        from flash_attn import flash_attn_with_kvcache

        seqlens = lengths.int()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = cache[:, layer].transpose(2, 3).unbind(1)  # (S, L, Hk, D). The kernel writes k and v there
            y = flash_attn_with_kvcache(q[:, None], keys, values, k[:, None], v[:, None], cache_seqlens=seqlens)
            return y[:, 0]

    elif backend == "torch":  # the slots pose as a packed row of S sequences, each with one query and L keys
        cu_q = arange(S + 1, device=cache.device, dtype=torch.int32)
        cu_k = arange(0, (S + 1) * L, L, device=cache.device, dtype=torch.int32)
        used = (lengths + 1).int()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = cache[:, layer].transpose(2, 3).unbind(1)  # (S, L, Hk, D), and contiguous
            keys[rows, lengths], values[rows, lengths] = k, v
            return torch_varlen(q, keys.flatten(0, 1), values.flatten(0, 1), cu_q, cu_k, 1, L, used)[0]

    else:
        future = torch.arange(L, device=cache.device) > lengths[:, None]  # (S, L)
        mask = cache.new_zeros(S, 1, 1, L).masked_fill(future[:, None, None], -math.inf)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = cache[:, layer].unbind(1)  # (S, Hk, L, D)
            keys[rows, :, lengths], values[rows, :, lengths] = k, v
            # The query heads of one KV head pose as a query length, so that keys are read once and never repeated.
            return sdpa(q.reshape(S, Hk, -1, D), keys, values, mask).reshape(q.shape)

    return attend


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, enable_gqa: bool = False) -> Tensor:
    """softmax(q k^T / sqrt(D) + mask) v, by torch's scaled dot-product attention."""
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=enable_gqa)
    # Never by cuDNN, which plans anew for every shape, and whose masked backward pass has given NaN.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=enable_gqa)


def sdpa_by_blocks(q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor]) -> Tensor:
    """One call for each block of queries. Its mask is (its queries, the keys that were gathered for it)."""
    dtype = q.dtype
    if q.is_cpu:  # its kernel is faster in fp32 than in bf16, above all in the backward pass
        q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v))
    gqa = q.is_cpu and torch.__version__ >= "2.9"
    if not gqa:  # anywhere else, enable_gqa with a mask takes the slow kernel that stores all scores
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    queries, keys = zip(*(mask.shape for mask in masks))
    out = []
    for *qkv, mask in zip(q.split(queries), k.split(keys), v.split(keys), masks):
        q, k, v = (x.transpose(0, 1)[None] for x in qkv)  # (1, heads, tokens, D)
        out.append(sdpa(q, k, v, mask, enable_gqa=gqa)[0].transpose(0, 1))
    return torch.cat(out).to(dtype)


def torch_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int, used: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The operator under torch.nn.attention.varlen, which older releases lack and whose arguments keep changing.

    It is causal, unless `used` says how many of each sequence's keys there are to see. It gives the log-sum-exp too.
    """
    dropout, causal, debug_mask = 0.0, used is None, False
    flash = torch.ops.aten._flash_attention_forward
    return flash(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug_mask, seqused_k=used)[:2]


# ---------------------------------------------------------------------------------------------------------------------
# 3. From logits to tokens and log-probs. The sampler and the trainer share this, so that they cannot disagree.
#
# With top-k, a token is drawn from only the k likeliest, and its log-prob is renormalised over those. Their ids are
# called `kept`, (rows, k), padded with -1. Where nothing was cut, `kept` has no columns.

DRAW_BLOCK = 256
HEAD_SLICE = 1024  # ids of a 16-bit head, which a CPU casts to fp32 at a time
CPU_LOGITS = 2**21  # a CPU draws from so many at a time. Larger tensors would be fresh memory, which is slow
NEVER = -1e30  # a logit whose probability is 0. With -inf, the entropy would be NaN


@dataclass(frozen=True)
class Vocabulary:
    """The work on logits, which are (rows, V). They are large, so each method may overwrite them."""

    n_ids: int
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul  # for the head's products. A CPU may have a faster one

    def fp32_product(self, a: Tensor, b: Tensor) -> Tensor:
        """a @ b with an fp32 result: in bf16, logits around 20 would be rounded to eighths."""
        if b.dtype == torch.float32 or b.is_mps or torch.is_grad_enabled():
            return self.matmul(a.float(), b.float())
        if not b.is_cpu:  # this way has no derivative
            return torch.mm(a, b, out_dtype=torch.float32)
        # A CPU has no such product. A slice of the head in fp32 stays in its cache, and a whole copy would not.
        a, out = a.float(), a.new_empty(len(a), b.shape[1], dtype=torch.float32)
        for columns, of_head in zip(out.split(HEAD_SLICE, dim=1), b.split(HEAD_SLICE, dim=1)):
            columns.copy_(self.matmul(a, of_head.float()))
        return out

    def tempered(self, logits: Tensor, temperature: float) -> Tensor:
        """Divide by the temperature, and rule out a head's spare rows, which are no token."""
        if temperature != 1:
            logits.div_(temperature)
        if self.n_ids < logits.shape[1]:
            logits[:, self.n_ids :].fill_(NEVER)
        return logits

    def choose(self, logits: Tensor, noise: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the sampler: each row's token, its log-prob, the entropy, and the kept ids."""
        rows = math.ceil(CPU_LOGITS / logits.shape[1])
        if logits.is_cpu and not torch.compiler.is_compiling() and len(logits) > rows:
            parts = [self.choose(*part, sampling) for part in zip(logits.split(rows), noise.split(rows))]
            return tuple(map(torch.cat, zip(*parts)))  # type: ignore[return-value]
        logp = normalised(logits)  # log_softmax
        probs = logp.exp()
        whole_entropy = entropy(logp, probs)
        if sampling.temperature == 0:
            token, kept = logp.argmax(-1), nothing_cut(probs)
        else:
            probs, kept = truncate(probs, sampling)
            token = draw(probs, noise)
        return token, pick(logp, token, kept), whole_entropy, kept

    def scores(self, logits: Tensor, ids: Tensor, kept: Tensor, with_entropy: bool) -> Tensor:
        """For the trainer: the log-prob of each of `ids`, and the entropy or else 0, as (rows, 2)."""
        logp = normalised(logits)
        picked = pick(logp, ids, kept)
        return torch.stack([picked, entropy(logp) if with_entropy else torch.zeros_like(picked)], dim=1)

    def gradient(
        self, logits: Tensor, ids: Tensor, kept: Tensor, d_scores: Tensor, with_entropy: bool, dtype: torch.dtype
    ) -> Tensor:
        """The backward pass of `scores`, by hand: autograd would make three more tensors as large as the logits.

        d log p(id) / d logits = onehot(id) - p,   and   d entropy / d logits = -p (log p + entropy).
        """
        d_logp, d_entropy = d_scores.split(1, dim=1)
        if not with_entropy and not kept.shape[1]:  # the usual case, in the fewest passes over the logits
            probs = normalised(logits, torch.softmax)
            at_ids = (1 - probs.gather(1, ids[:, None])) * d_logp
            # A GPU rounds as it writes the product. A CPU would first write it to fresh memory in fp32.
            grad = probs if dtype == probs.dtype or probs.is_cpu else torch.empty_like(probs, dtype=dtype)
            return torch.mul(probs, -d_logp, out=grad).scatter_(1, ids[:, None], at_ids.to(grad.dtype)).to(dtype)

        logp = normalised(logits)
        by_entropy = logp.exp() * (logp + entropy(logp)[:, None]) * -d_entropy if with_entropy else None
        if kept.shape[1]:  # then p is 0 outside the kept ids
            inside = of_kept(logp, kept).softmax(-1)
            probs = logp.zero_().scatter_add_(1, kept.clamp(min=0).long(), inside)
        else:
            probs = logp.exp_()
        grad = probs.mul_(-d_logp).scatter_add_(1, ids[:, None], d_logp)
        return (grad if by_entropy is None else grad.add_(by_entropy)).to(dtype)


def normalised(logits: Tensor, softmax: Callable = torch.log_softmax) -> Tensor:
    """The log-probs. On a CPU, where fresh memory is slow, they overwrite `logits`."""
    if logits.is_cpu and not logits.requires_grad and not torch.compiler.is_compiling():
        return softmax(logits, -1, out=logits)
    return softmax(logits, -1)


def entropy(logp: Tensor, probs: Tensor | None = None) -> Tensor:
    """-sum p log p, (rows, V) -> (rows,). Pass `probs` if exp(logp) is at hand already."""
    return -torch.linalg.vecdot(logp.exp() if probs is None else probs, logp)


def pick(logp: Tensor, ids: Tensor, kept: Tensor) -> Tensor:
    """The log-prob of `ids`, (rows,), among the kept ones."""
    picked = logp.gather(1, ids[:, None])[:, 0]
    return picked - of_kept(logp, kept).logsumexp(-1) if kept.shape[1] else picked


def of_kept(logp: Tensor, kept: Tensor) -> Tensor:
    """The log-probs of the kept ids, (rows, k), with -inf on padding."""
    return logp.gather(1, kept.clamp(min=0).long()).masked_fill(kept < 0, -math.inf)


def nothing_cut(probs: Tensor) -> Tensor:
    return probs.new_empty(len(probs), 0, dtype=torch.long)


def truncate(probs: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Top-k, then top-p of what is left. Returns the probabilities with the rest at 0, and the ids that are kept."""
    if not sampling.top_k and sampling.top_p == 1:
        return probs, nothing_cut(probs)
    V = probs.shape[1]
    top, ids = probs.topk(min(sampling.top_k or V, V))  # (S, top_k), the likeliest first
    if sampling.top_p < 1:
        likelier = top.cumsum(-1) - top  # the probability of all tokens before this one
        dropped = likelier >= sampling.top_p * top.sum(-1, keepdim=True)
        return torch.zeros_like(probs).scatter(1, ids, top.masked_fill(dropped, 0)), ids.masked_fill(dropped, -1)
    return torch.zeros_like(probs).scatter(1, ids, top), ids


def draw(probs: Tensor, noise: Tensor) -> Tensor:
    """torch.multinomial with given random numbers: (S, V) and (S, 2) -> (S,).

    It draws a block of ids, and then an id inside that block. One running sum over the whole vocabulary would collect
    so much rounding that the batch size would often change a token.
    """
    spare = -probs.shape[1] % DRAW_BLOCK  # the zeros that fill the last block
    if spare:
        probs = F.pad(probs, (0, spare))
    blocks = probs.view(len(probs), -1, DRAW_BLOCK)  # (S, blocks, DRAW_BLOCK)
    block = inverse_cdf(blocks.sum(-1), noise[:, 0])
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, DRAW_BLOCK))[:, 0]  # (S, DRAW_BLOCK)
    return inverse_cdf(inside, noise[:, 1]).add(block, alpha=DRAW_BLOCK)


def inverse_cdf(weights: Tensor, u: Tensor) -> Tensor:
    """Draw a column in each row, in proportion to `weights`: the first whose running sum passes u times the total."""
    # A GPU sums each column in another order. In fp32, its running sum might rise at a weight of 0, and draw that.
    if weights.is_mps:  # which has no fp64
        return inverse_cdf(weights.cpu(), u.cpu()).to(weights.device)
    cdf = weights.cumsum(-1, dtype=torch.float64 if weights.is_cuda else None)
    return (cdf[:, :-1] <= u[:, None] * cdf[:, -1:]).sum(-1)


# ---------------------------------------------------------------------------------------------------------------------
# 4. Log-probs for training, with each prompt computed once and nothing padded.

CHUNK = 2**26  # logits in a chunk. With only a few hundred rows, a product with the head is up to twice as slow
SLOPE_SCALE = 256.0  # ChunkedHead keeps its slopes times this, or fp16 would round the small probabilities to 0
AnySample = TypeVar("AnySample", bound=Sample)


def token_logprobs(
    model: GPT,
    samples: Sequence[Sample],
    temperature: float = 1.0,
    with_entropy: bool = False,
    head: Head | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """logp[b, t] = log_softmax(logits / temperature)[ids[t]], with the logits that follow the prompt and ids[:t].

    Returns that, the entropy there (0 unless asked for), and a mask that is False on padding. Each is (B, most tokens).
    A `head` takes the place of GPT.scores, as the exact KL's does.
    """
    if not samples:  # a sharded model must still run, forward and backward, for the other ranks' sake
        logp, entropies, mask = token_logprobs(model, [Sample([0], [0])], head=head)
        return logp[:0], entropies[:0], mask[:0]

    # Lay the samples out as one row. `scored` are the places in it that predict a completion's token.
    ids, layout, scored = pack(samples, model.device)
    targets = targets_of(samples, model, temperature, with_entropy)

    def readout(hidden: Tensor) -> Tensor:
        return (head or model.scores)(hidden.index_select(0, scored), targets)

    scores = model(ids, layout.positions(), packed_attention(layout, model.backend), readout)  # (scored places, 2)
    return by_sample(scores, samples)


def pack(samples: Sequence[Sample], device: torch.device) -> tuple[Tensor, Layout, Tensor]:
    """One flat row of ids, its layout, and the places in it that predict the model's own tokens.

    As in the sampler, a branch starts with the prompt's last token, so each of its places predicts one token. The
    prompt `a b c` with the completions `x y` and `z` gives the row `a b | c x | c`, whose branches predict `x y | z`.
    """
    ids: list[int] = []
    scored: list[int] = []
    groups = []
    for group in by_prompt(samples):
        *prefix, last = group[0].prompt_ids
        ids += prefix
        for s in group:
            scored += own(s, range(len(ids), len(ids) + len(s.ids)))
            ids += [last, *s.ids[:-1]]
        groups.append((len(prefix), [len(s.ids) for s in group]))
    return torch.tensor(ids).to(device), Layout(groups, device), torch.tensor(scored).to(device)


def by_prompt(samples: Sequence[AnySample]) -> list[list[AnySample]]:
    return [list(group) for _, group in groupby(samples, key=lambda s: s.prompt_ids)]


def own(s: Sample, values: Iterable[int]) -> Iterable[int]:
    """Of one value for each of s.ids, those that go with the tokens that the model wrote. Usually that is all."""
    return values if s.mask is None else compress(values, s.mask)


@dataclass
class Targets:
    """The tokens whose log-probs are wanted, one sample's after another's, and how they were drawn."""

    ids: Tensor  # (tokens,)
    kept: Tensor  # (tokens, k)
    temperature: float
    vocabulary: Vocabulary
    with_entropy: bool

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return self.vocabulary.tempered(self.vocabulary.fp32_product(hidden, weight.T), self.temperature)

    # For one chunk of them, the `rows`. plain_grpo/engine/exact_kl.py overrides these two, to add a third score.

    def scores(self, logits: Tensor, rows: slice) -> Tensor:
        return self.vocabulary.scores(logits, self.ids[rows], self.kept[rows], self.with_entropy)

    def gradient(self, logits: Tensor, rows: slice, d_scores: Tensor, dtype: torch.dtype) -> Tensor:
        return self.vocabulary.gradient(logits, self.ids[rows], self.kept[rows], d_scores, self.with_entropy, dtype)


def targets_of(samples: Sequence[Sample], model: GPT, temperature: float, with_entropy: bool) -> Targets:
    ids = torch.tensor([i for s in samples for i in own(s, s.ids)])
    sets = [np.zeros((s.length, 0), np.int32) if s.kept is None else s.kept for s in samples]
    kept = torch.from_numpy(np.concatenate(sets))
    return Targets(ids.to(model.device), kept.to(model.device), temperature, model.vocabulary, with_entropy)


def by_sample(scores: Tensor, samples: Sequence[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    """From (tokens, 2) to the log-probs, the entropies and the mask, with a row for each sample."""
    mask = pad([np.ones(s.length) for s in samples], scores.device, bool)
    logp, entropies = scores.new_zeros(*mask.shape, 2).masked_scatter(mask[..., None], scores).unbind(-1)
    return logp, entropies, mask


def pad(
    rows: Sequence[np.ndarray], device: torch.device | str = "cpu", dtype: type = np.float32, fill: float = 0
) -> Tensor:
    """Ragged rows as one (B, longest) tensor."""
    out: np.ndarray = np.full((len(rows), max(map(len, rows), default=1)), fill, dtype)
    for target, row in zip(out, rows):
        target[: len(row)] = row
    return torch.from_numpy(out).to(device)


class ChunkedHead(torch.autograd.Function):
    """From hidden states, (tokens, C), and the head, (V, C), to each target's log-prob and entropy, (tokens, 2).

    The (tokens, V) logits would be the largest tensor of the update. Here one chunk of them exists at a time. The
    backward pass starts from the last chunk, which is still there, and computes the others again.

    A frozen head, as with LoRA, needs no second pass. All that a log-prob's gradient takes from the logits is its slope
    d log p(id) / d hidden = W[id] - p W. That is only (tokens, C), so the forward pass computes it and keeps it.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, t: Targets) -> Tensor:
        size = math.ceil(chunk_size(hidden.device.type, len(hidden) * len(weight)) / len(weight))  # in rows
        # Cut from the end, so that the chunk which is kept for backward is a full one.
        ctx.targets, ctx.chunks = t, [slice(max(end - size, 0), end) for end in range(len(hidden), 0, -size)]
        only_logp = type(t) is Targets and not t.with_entropy  # any other score would need a slope of its own
        ctx.by_slopes = only_logp and ctx.needs_input_grad[0] and not ctx.needs_input_grad[1]
        scores, slopes = [], []
        for rows in reversed(ctx.chunks):
            chunk = t.logits(hidden[rows], weight)
            scores.append(t.scores(chunk, rows))  # this may turn them into log-probs, which serve just as well
            if ctx.by_slopes:
                chunk = t.gradient(chunk, rows, torch.full_like(scores[-1], SLOPE_SCALE), weight.dtype)
                slopes.append(t.vocabulary.matmul(chunk, weight))
            elif rows == ctx.chunks[0]:
                ctx.logits = chunk
            del chunk  # before the next is made
        ctx.save_for_backward(*([torch.cat(slopes)] if ctx.by_slopes else [hidden, weight]))
        return torch.cat(scores)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, None]:  # type: ignore[override]
        t, d_out = ctx.targets, d_out / ctx.targets.temperature
        if ctx.by_slopes:
            return d_out[:, :1] / SLOPE_SCALE * ctx.saved_tensors[0], None, None

        hidden, weight = ctx.saved_tensors
        d_hidden, d_weight = torch.empty_like(hidden), None
        for rows in ctx.chunks:
            chunk, ctx.logits = ctx.logits, None  # the logits, and below their gradient
            if chunk is None:
                chunk = t.logits(hidden[rows], weight)
            chunk = t.gradient(chunk, rows, d_out[rows], weight.dtype)
            d_hidden[rows] = t.vocabulary.matmul(chunk, weight)
            if ctx.needs_input_grad[1]:  # several chunks' shares are added in fp32
                share = t.vocabulary.matmul(chunk.T, hidden[rows])
                d_weight = share if d_weight is None else d_weight.float().add_(share)
        return d_hidden, d_weight, None


def chunk_size(device: str, logits: int) -> int:
    """Each chunk reads the head and adds to its gradient. On a GPU that shows, so a large batch has larger chunks."""
    return CHUNK if device in ("cpu", "mps") else min(max(CHUNK, logits // 6), 4 * CHUNK)


# ---------------------------------------------------------------------------------------------------------------------
# 5. The sampler. Read `generate` first, at the end of the file, and then `decode_step`.
#
# It decodes up to S completions at once, each in one row (a "slot") of some preallocated tensors. When a completion
# ends, a waiting one takes its place. Each completion's random numbers are drawn beforehand from its own seed, so its
# slot, its neighbours and the number of GPUs can change its tokens only through rounding: a kernel may sum in another
# order for another batch. In fp32 that almost never changes a token, and in bf16 it does. A GPU does not repeat a
# gradient exactly either, since the backward passes of index_select and of the flash kernels add in no fixed order.

PREFILL_TOKENS = 1024  # prompts go through the model together, about this many tokens at a time
Name = tuple[int, int]  # (p, g) is the g-th completion of prompt p


@dataclass
class Slots:
    """All that a decode step reads and writes, with a row for each completion in progress."""

    cache: Tensor  # (S, layers, 2, Hk, L, D): the keys and the values
    length: Tensor  # (S,) tokens that the model has read
    token: Tensor  # (S,) the next token to go into the model
    count: Tensor  # (S,) tokens drawn so far
    done: Tensor  # (S,)
    # A column for each new token, and a spare one: a finished row may be stepped again, and writes past its end.
    noise: Tensor  # (S, N + 1, 2): the two uniform numbers that will draw the token
    ids: Tensor  # (S, N + 1)
    logp: Tensor  # (S, N + 1)
    entropy: Tensor  # (S, N + 1)
    kept: Tensor  # (S, N + 1, top_k): the ids that were left to draw from
    room: int  # the most tokens that a prompt and its completion may have

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def first(self, rows: int, span: int | None = None) -> "Slots":
        """A view, not a copy, of the first `rows` rows, with only the first `span` tokens of their cache."""
        view = copy(self)
        vars(view).update({name: tensor[:rows] for name, tensor in self.tensors().items()})
        view.cache = view.cache[..., :span, :]
        return view

    # Here each row's cache starts with a copy of its prompt's. plain_grpo/sampling/shared_prompts.py overrides these
    # four, to store a prompt once for its whole group.

    def has_room(self, running: list[Name], name: Name) -> bool:
        return len(running) < len(self.done)

    def take_prompt(self, running: list[Name], keys_and_values: Tensor) -> None:
        """For the last of the `running` completions, which has just started."""
        self.cache[len(running) - 1, ..., : keys_and_values.shape[3], :] = keys_and_values

    def filled(self) -> Tensor:
        """How many tokens each row of the cache holds, (S,)."""
        return self.length

    def attention(self, backend: str) -> Attend:
        return cached_attention(self.cache, self.length, backend)


def allocate_slots(model: GPT, S: int, max_prompt: int, N: int, top_k: int = 0) -> Slots:
    c, zeros = model.config, partial(torch.zeros, device=model.device)
    L = max_prompt + N
    if model.backend == "plain":
        cache = zeros(S, c.layers, 2, c.kv_heads, aligned(L, model.device), c.head_dim, dtype=model.dtype)
    else:  # the same shape, but in memory as the flash kernels read it
        cache = zeros(c.layers, 2, S, L, c.kv_heads, c.head_dim, dtype=model.dtype).permute(2, 0, 1, 4, 3, 5)
    return Slots(
        cache=cache,
        length=zeros(S).long(),
        token=zeros(S).long(),
        count=zeros(S).long(),
        done=zeros(S).bool(),
        noise=zeros(S, N + 1, 2),
        ids=zeros(S, N + 1).long(),
        logp=zeros(S, N + 1),
        entropy=zeros(S, N + 1),
        kept=zeros(S, N + 1, min(top_k, c.n_ids), dtype=torch.int32),
        room=L,
    )


def aligned(length: int, device: torch.device) -> int:
    """On a GPU, up to a multiple of 64. At other lengths, SDPA's CUDA kernel pads the mask in every layer."""
    return length + -length % 64 if device.type == "cuda" else length


def prefill(model: GPT, prompts: list[list[int]]) -> Iterator[Tensor]:
    """Run the prompts through the model, and yield each one's keys and values, (layers, 2, Hk, length - 1, D).

    A prompt's last token is left out: it is the first decode step's input, and gives the first new token's logits.
    This is a generator, so that a prompt takes no memory until a slot is free for it.
    """
    c = model.config
    batch: list[list[int]] = []
    for number, prompt in enumerate(prompts, 1):
        # Collect prompts until there are enough tokens for one pass, or no more prompts.
        batch.append(prompt[:-1])
        lengths = [len(ids) for ids in batch]
        if sum(lengths) < PREFILL_TOKENS and number < len(prompts):
            continue

        # Run them as one flat row, in which each prompt sees only itself. The logits are not needed.
        cache = torch.empty(c.layers, 2, c.kv_heads, sum(lengths), c.head_dim, dtype=model.dtype, device=model.device)
        if sum(lengths) > 0:
            ids = torch.tensor([i for ids in batch for i in ids]).to(model.device)
            layout = Layout([(n, []) for n in lengths], model.device)  # prompts, each with no completions behind it
            attend = recording(packed_attention(layout, model.backend), cache)
            model(ids, layout.positions(), attend, readout=lambda hidden: hidden)
        yield from cache.split(lengths, dim=3)
        batch = []


def recording(attend: Attend, cache: Tensor) -> Attend:
    """The same attention, which also copies each layer's keys and values into `cache`."""

    def attend_and_record(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache[layer, 0], cache[layer, 1] = k.transpose(0, 1), v.transpose(0, 1)
        return attend(layer, q, k, v)

    return attend_and_record


def admit(s: Slots, rows: list[int], prompts: list[list[int]], seeds: list[int], sampling: Sampling) -> None:
    """Start a completion in each of `rows`, whose cache holds its prompt already."""
    N, device = sampling.max_new_tokens, s.done.device
    at = torch.tensor(rows).to(device)
    noise = np.stack([np.random.default_rng(seed).random((N, 2), np.float32) for seed in seeds])
    s.noise[at, :N] = torch.from_numpy(noise).to(device)
    s.length[at] = torch.tensor([len(prompt) - 1 for prompt in prompts]).to(device)
    s.token[at] = torch.tensor([prompt[-1] for prompt in prompts]).to(device)
    s.count[at] = 0
    s.done[at] = False


def decode_step(model: GPT, s: Slots, sampling: Sampling) -> None:
    """Draw one token for every row.

    It works in place, with fixed shapes, and never branches on a tensor's value. So a GPU can record it once, as a
    CUDA graph, and replay it without Python.
    """
    # Run the model on each row's last token. The attention adds that token's key and value to the cache.
    logits = model(s.token, s.length, s.attention(model.backend))  # (S, V)
    logits = model.vocabulary.tempered(logits, sampling.temperature or 1.0)

    # Draw the next token, and record it. `here` is each row's next free column.
    here = arange(len(logits), device=logits.device), s.count
    token, logp, whole_entropy, kept = model.vocabulary.choose(logits, s.noise[here], sampling)
    s.ids[here], s.logp[here], s.entropy[here] = token, logp, whole_entropy
    if kept.shape[1]:
        s.kept[here] = kept[:, : s.kept.shape[2]].int()

    # Move on by one token. A row that was done before this step stays where it is.
    moves = ~s.done
    s.token.copy_(token)
    s.length += moves
    s.count += moves
    s.done |= s.count >= sampling.max_new_tokens
    for stop in sampling.stop_ids:
        s.done |= token == stop


def decode_eagerly(model: GPT, slots: Slots, live: int, sampling: Sampling) -> None:
    """One step of the first `live` rows."""
    span = None  # a flash kernel reads only the part of the cache that is in use
    if model.backend == "plain":  # SDPA reads all that it is given, so give it only what the longest row needs
        span = aligned(int(slots.filled()[:live].max()) + 1, model.device)
    decode_step(model, slots.first(live, span), sampling)


def done_rows(s: Slots, running: list[Name]) -> list[int]:
    return s.done[: len(running)].nonzero()[:, 0].tolist()


def collect(s: Slots, rows: list[int], prompts: list[list[int]], sampling: Sampling) -> Iterator[Sample]:
    """Copy the completions in `rows` out of the slots."""
    at = torch.tensor(rows).to(s.done.device)
    count, ids, logp, entropy, kept = (x[at].cpu().numpy() for x in (s.count, s.ids, s.logp, s.entropy, s.kept))
    has_kept = sampling.temperature > 0 and sampling.top_k > 0
    for i, (prompt, n) in enumerate(zip(prompts, count)):
        yield Sample(
            prompt_ids=prompt,
            ids=ids[i, :n].tolist(),
            finished=int(ids[i, n - 1]) in sampling.stop_ids,
            logp=logp[i, :n].copy(),
            entropy=entropy[i, :n].copy(),
            kept=kept[i, :n].copy() if has_kept else None,
        )


def close_gaps(s: Slots, owners: list[Name], free: list[int]) -> None:
    """Take the `free` rows out of the batch, by moving the last live rows down into them. `owners` moves along."""
    live = len(owners) - len(free)
    gaps = [row for row in free if row < live]
    movers = sorted(set(range(live, len(owners))) - set(free))
    if gaps:
        target, source = torch.tensor([gaps, movers]).to(s.done.device)
        for name, tensor in s.tensors().items():
            if name != "cache":
                tensor[target] = tensor[source]
        s.done[source] = True
        used = int(s.filled()[source].max())
        for gap, mover in zip(gaps, movers):  # the cache is large, so it goes a row at a time, and only its used part
            s.cache[gap, ..., :used, :] = s.cache[mover, ..., :used, :]
            owners[gap] = owners[mover]
    del owners[live:]


@torch.inference_mode()
def generate(
    model: GPT,
    prompts: list[list[int]],
    seeds: list[list[int]],
    sampling: Sampling,
    slots: Slots | None = None,
    decode: Callable[[GPT, Slots, int, Sampling], None] = decode_eagerly,
    ended_rows: Callable[[Slots, list[Name]], list[int]] = done_rows,
) -> list[list[Sample]]:
    """For each prompt p, one completion for each of seeds[p].

    On a GPU, `decode` replays a graph of `decode_step`. In an episode, `ended_rows` holds back a row that has only
    ended a turn, adds the reply to its cache, and lets it go on.
    """
    longest = max((len(prompt) for prompt in prompts), default=0)
    if slots is None:  # a row for every completion
        slots = allocate_slots(model, sum(map(len, seeds)), longest, sampling.max_new_tokens, sampling.top_k)
    if longest + sampling.max_new_tokens > min(slots.room, model.config.context):
        room = f"the slots' {slots.room} or the model's context of {model.config.context}"
        raise ValueError(f"a prompt of {longest} tokens and {sampling.max_new_tokens} new ones do not fit in {room}")

    # A completion is first waiting, then running, and then among the samples.
    waiting = deque((p, g) for p in range(len(prompts)) for g in range(len(seeds[p])))
    running: list[Name] = []  # running[row] is the completion in that row of the slots
    samples: dict[Name, Sample] = {}
    prompt_caches = prefill(model, [prompt for prompt, wanted in zip(prompts, seeds) if wanted])
    slots.done.fill_(True)

    while waiting or running:
        # 1. Start waiting completions in the free rows. A prompt is computed once, and its cache copied to its group.
        started = []
        while waiting and slots.has_room(running, waiting[0]):
            p, g = waiting.popleft()
            if g == 0:
                prompt_cache = next(prompt_caches)
            started.append(len(running))
            running.append((p, g))
            slots.take_prompt(running, prompt_cache)
        if started:
            new = [running[row] for row in started]
            # Reset those rows, and draw all their random numbers from their seeds.
            admit(slots, started, [prompts[p] for p, _ in new], [seeds[p][g] for p, g in new], sampling)

        # 2. Draw the next token of every running completion.
        decode(model, slots, len(running), sampling)

        # 3. Take out those that have ended. The others move together, so the batch is always the first rows.
        ended = ended_rows(slots, running)
        if ended:
            names = [running[row] for row in ended]
            samples.update(zip(names, collect(slots, ended, [prompts[p] for p, _ in names], sampling)))
            close_gaps(slots, running, ended)

    return [[samples[p, g] for g in range(len(seeds[p]))] for p in range(len(prompts))]
