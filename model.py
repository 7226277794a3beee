"""One GPT that is GPT-2, Llama, Qwen2 or Qwen3 by configuration, and its KV-cache sampler. Token ids in and out.

There is no batch axis and no padding: the model maps a flat row of tokens, and `attend` decides who sees whom.
Weights are cast to the activations' dtype where they are used, so fp32 weights and their bf16 copy compute the same.
Shapes: T tokens, C width, H query heads, Hk key/value heads, D head size, V vocabulary, S slots, N new tokens.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attention import Attend, Layout, cached_attention, packed_attention
from logprobs import log_softmax, pick, product

# Nothing in the model is random, and reading the generator's state would break the capture of a CUDA graph.
RECOMPUTE: dict = dict(use_reentrant=False, preserve_rng_state=False)
TOY_SIZE = 2**13  # a matrix this small has no memory worth saving


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int  # rows of the embedding
    n_ids: int  # only ids below this can be sampled
    context: int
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
    rope_factor: float = 1.0  # slows the frequencies by this much:
    rope_ramp: tuple[float, float, int] | None = None  # all, or with llama3's (low, high, original context) the slow


def cast(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(x.dtype)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), cast(self.bias, x))

    def after(self, cheap: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """self(cheap(x)), with only x kept for backward. That halves a block's activations, and repeats no product."""
        if not (torch.is_grad_enabled() and self.weight.requires_grad and self.weight.numel() > TOY_SIZE):
            return self(cheap(x))
        return checkpoint(lambda x: self(cheap(x)), x, **RECOMPUTE)


class Norm(nn.LayerNorm):
    """GPT-2's LayerNorm, or RMSNorm."""

    def __init__(self, size: int, config: GPTConfig) -> None:
        super().__init__(size, config.norm_eps, bias=config.gpt2)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, self.normalized_shape, cast(self.weight, x), self.eps)
        return F.layer_norm(x, self.normalized_shape, cast(self.weight, x), cast(self.bias, x), self.eps)


def rope_tables(config: GPTConfig, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """cos and signed sin, (T, 1, D). Channel i turns together with channel i + D/2."""
    freq = 1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim)
    unscaled: Tensor | float = 0.0
    if config.rope_ramp:
        low, high, context = config.rope_ramp
        unscaled = ((context * freq / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    angles = positions[:, None, None] * (unscaled * freq + (1 - unscaled) * freq / config.rope_factor)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def gelu(h: Tensor) -> Tensor:
    return F.gelu(h, approximate="tanh")


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


class Block(nn.Module):
    def __init__(self, c: GPTConfig) -> None:
        super().__init__()
        self.config = c
        self.norm1, self.norm2 = Norm(c.width, c), Norm(c.width, c)
        self.qkv = Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_dim, c.qkv_bias)
        if c.qk_norm:
            self.q_norm, self.k_norm = Norm(c.head_dim, c), Norm(c.head_dim, c)
        self.proj = Linear(c.heads * c.head_dim, c.width, c.proj_bias)
        self.up = Linear(c.width, c.mlp_width if c.gpt2 else 2 * c.mlp_width, c.mlp_bias)  # SwiGLU's gate and up
        self.down = Linear(c.mlp_width, c.width, c.mlp_bias)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor] | None, attend: Callable[..., Tensor]) -> Tensor:
        c = self.config
        qkv = self.qkv.after(self.norm1, x).view(len(x), -1, c.head_dim)
        qk, v = qkv.split([c.heads + c.kv_heads, c.kv_heads], dim=1)
        if c.qk_norm:
            qk = torch.cat([self.q_norm(qk[:, : c.heads]), self.k_norm(qk[:, c.heads :])], dim=1)
        q, k = (rotate(qk, *rope) if rope else qk).split([c.heads, c.kv_heads], dim=1)  # (T, H, D) and (T, Hk, D)
        x = x + self.proj(attend(q, k, v).flatten(1))  # (T, C)
        return x + self.down.after(gelu if c.gpt2 else swiglu, self.up.after(self.norm2, x))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, dtype: torch.dtype = torch.float32, backend: str = "plain") -> None:
        super().__init__()
        self.config, self.dtype, self.backend = config, dtype, backend  # the dtype to compute in, and of attention.py
        self.embed = nn.Embedding(config.vocab_size, config.width)
        self.position_embed = nn.Embedding(config.context, config.width) if config.gpt2 else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = Norm(config.width, config)
        self.head = None if config.tied else Linear(config.width, config.vocab_size, bias=False)

    @property
    def device(self) -> torch.device:
        return self.embed.weight.device

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embed).weight  # (V, C). A tied head is no second parameter, so it cannot come untied

    def logits(self, hidden: Tensor) -> Tensor:
        return product(hidden, self.head_weight.to(hidden.dtype).T)  # (T, V)

    def forward(
        self, ids: Tensor, positions: Tensor, attend: Attend, readout: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """The logits of `ids`, (T,), or else what `readout` makes of the last hidden states."""
        x, rope = self.embed(ids).to(self.dtype), None  # (T, C)
        if self.position_embed:
            x = x + self.position_embed(positions).to(self.dtype)
        else:
            rope = rope_tables(self.config, positions, self.dtype)
        for layer, block in enumerate(self.blocks):
            x = block(x, rope, partial(attend, layer))
        return (readout or self.logits)(self.norm(x))


# ---------------------------------------------------------------------------------------------------------------------
# The sampler.

PREFILL_TOKENS = 1024  # prompts are prefilled together, about this many tokens at a time
DRAW_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0


@dataclass
class Sample:
    prompt_ids: list[int]
    ids: list[int]  # with the stop token, if it came
    finished: bool = True
    logp: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (N,) under the distribution that was drawn from
    entropy: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (N,) before top-k and top-p
    kept: np.ndarray | None = None  # (N, top_k): the ids that top-k and top-p left to draw from, padded with -1


@dataclass
class Slots:
    """All that a decode step reads and writes, a row for each completion in progress."""

    cache: Tensor  # (S, layers, 2, Hk, prompt + N, D)
    length: Tensor  # (S,) tokens in the cache
    token: Tensor  # (S,) the next one to go in
    count: Tensor  # (S,) tokens drawn
    done: Tensor  # (S,)
    noise: Tensor  # (S, N + 1, 2) the completion's random stream. Column N takes what a done row still draws
    ids: Tensor  # (S, N + 1)
    logp: Tensor  # (S, N + 1)
    entropy: Tensor  # (S, N + 1)
    kept: Tensor  # (S, N + 1, top_k)

    def first(self, rows: int, span: int | None = None) -> "Slots":
        """A view of the first rows, and of the first `span` places in their cache."""
        views = {name: x[:rows] for name, x in vars(self).items()}
        return Slots(**views | {"cache": self.cache[:rows, ..., :span, :]})


def allocate_slots(model: GPT, S: int, max_prompt: int, N: int, top_k: int = 0) -> Slots:
    c, zeros = model.config, partial(torch.zeros, device=model.device)
    return Slots(
        cache=zeros(S, c.layers, 2, c.kv_heads, max_prompt + N, c.head_dim, dtype=model.dtype),
        length=zeros(S).long(), token=zeros(S).long(), count=zeros(S).long(), done=zeros(S).bool(),
        noise=zeros(S, N + 1, 2), ids=zeros(S, N + 1).long(), logp=zeros(S, N + 1), entropy=zeros(S, N + 1),
        kept=zeros(S, N + 1, min(top_k, c.n_ids), dtype=torch.int32),
    )  # fmt: skip


def inverse_cdf(weights: Tensor, u: Tensor) -> Tensor:
    cdf = weights.cumsum(-1).masked_fill(weights == 0, 0)  # whatever the rounding, a weight of 0 is never drawn
    return (cdf > u[:, None] * cdf.amax(-1, keepdim=True)).byte().argmax(-1)


def draw(probs: Tensor, noise: Tensor) -> Tensor:
    """A block of ids, then an id inside it. Rounding moves far fewer draws than under one CDF over the vocabulary."""
    spare = -probs.shape[1] % DRAW_BLOCK
    blocks = (F.pad(probs, (0, spare)) if spare else probs).view(len(probs), -1, DRAW_BLOCK)
    block = inverse_cdf(blocks.sum(-1), noise[:, 0])
    return block * DRAW_BLOCK + inverse_cdf(blocks[torch.arange(len(probs), device=probs.device), block], noise[:, 1])


def truncate(probs: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Top-k, then top-p of what is left. Returns the probabilities with the rest at 0, and the ids kept."""
    top, ids = probs.topk(min(sampling.top_k or probs.shape[1], probs.shape[1]))
    dropped = (top.cumsum(-1) - top >= sampling.top_p * top.sum(-1, keepdim=True)) & (sampling.top_p < 1)
    return torch.zeros_like(probs).scatter(1, ids, top.masked_fill(dropped, 0)), ids.masked_fill(dropped, -1)


def decode_step(model: GPT, s: Slots, sampling: Sampling) -> None:
    """Draw one token for every row, in place, with fixed shapes and no wait for the device. Done rows stay put."""
    logits = model(s.token, s.length, cached_attention(s.cache, s.length, model.backend))  # (S, V)
    logp = log_softmax(logits, sampling.temperature or 1.0, model.config.n_ids)
    at = torch.arange(len(logp), device=logp.device), s.count
    probs, kept = logp.exp(), s.kept[:, 0, :0]  # (S, V), and (S, 0) for "all are kept"
    s.entropy[at] = -torch.linalg.vecdot(probs, logp)
    if sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        probs, kept = truncate(probs, sampling)
        s.kept[at] = kept[:, : s.kept.shape[2]].int()
    token = draw(probs, s.noise[at]) if sampling.temperature else logp.argmax(-1)
    s.ids[at], s.logp[at] = token, pick(logp, token, kept)
    s.token.copy_(token)
    s.length += ~s.done
    s.count += ~s.done
    s.done |= s.count >= sampling.max_new_tokens
    for stop in sampling.stop_ids:
        s.done |= token == stop


def decode_eagerly(model: GPT, slots: Slots, live: int, sampling: Sampling) -> None:
    decode_step(model, slots.first(live, span=int(slots.length[:live].max()) + 1), sampling)


def prefill(model: GPT, prompts: list[list[int]]) -> Iterator[Tensor]:
    """For each prompt the keys and values of all but its last token, (layers, 2, Hk, length - 1, D), when asked for."""
    c, batch = model.config, []
    for number, prompt in enumerate(prompts, 1):
        batch.append(prompt[:-1])
        lengths = [len(ids) for ids in batch]
        if sum(lengths) < PREFILL_TOKENS and number < len(prompts):
            continue
        cache = torch.empty(c.layers, 2, c.kv_heads, sum(lengths), c.head_dim, dtype=model.dtype, device=model.device)
        layout = Layout([(n, []) for n in lengths], model.device)
        if sum(lengths):
            ids = torch.tensor([i for ids in batch for i in ids]).to(model.device)
            model(ids, layout.positions(), recording(packed_attention(layout, model.backend), cache), lambda x: x)
        yield from cache.split(lengths, dim=3)
        batch = []


def recording(attend: Attend, cache: Tensor) -> Attend:
    def attend_and_record(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache[layer, 0], cache[layer, 1] = k.transpose(0, 1), v.transpose(0, 1)
        return attend(layer, q, k, v)

    return attend_and_record


def admit(s: Slots, rows: list[int], prompts: list[list[int]], seeds: list[int], sampling: Sampling) -> None:
    """Start completions. Their tokens depend on their seeds, and not on their slots, their neighbours or their rank."""
    noise = np.stack([np.random.default_rng(seed).random((sampling.max_new_tokens, 2), np.float32) for seed in seeds])
    at, length, token = torch.tensor([rows, [len(p) - 1 for p in prompts], [p[-1] for p in prompts]]).to(s.done.device)
    s.noise[at, : sampling.max_new_tokens] = torch.from_numpy(noise).to(at.device)
    s.length[at], s.token[at], s.count[at], s.done[at] = length, token, 0, False


def collect(s: Slots, rows: list[int], prompts: list[list[int]], sampling: Sampling) -> Iterator[Sample]:
    at, has_kept = torch.tensor(rows).to(s.done.device), sampling.temperature and sampling.top_k
    columns = (x[at].cpu().numpy() for x in (s.count, s.ids, s.logp, s.entropy, s.kept))
    for prompt, n, ids, logp, entropy, kept in zip(prompts, *columns):
        ids, logp, entropy = ids[:n].tolist(), logp[:n].copy(), entropy[:n].copy()
        yield Sample(prompt, ids, ids[-1] in sampling.stop_ids, logp, entropy, kept[:n].copy() if has_kept else None)


def close_gaps(s: Slots, owners: list[tuple[int, int]], free: list[int]) -> None:
    """Move the last live rows down into the free ones, so that the batch shrinks."""
    live = len(owners) - len(free)
    gaps, movers = [row for row in free if row < live], sorted(set(range(live, len(owners))) - set(free))
    if gaps:
        target, source = torch.tensor([gaps, movers]).to(s.done.device)
        columns = vars(s.first(len(owners), span=int(s.length[source].max())))
        cache = columns.pop("cache")
        for x in columns.values():
            x[target] = x[source]
        s.done[source] = True
        for gap, mover in zip(gaps, movers):  # a row at a time, since indexing would copy them all first
            cache[gap], owners[gap] = cache[mover], owners[mover]
    del owners[live:]


@torch.inference_mode()
def generate(
    model: GPT,
    prompts: list[list[int]],
    seeds: list[list[int]],
    sampling: Sampling,
    slots: Slots,
    decode: Callable[[GPT, Slots, int, Sampling], None] = decode_eagerly,
) -> list[list[Sample]]:
    """For each prompt, one completion for each of its seeds. The live ones are always in the first rows of `slots`."""
    if max(map(len, prompts), default=0) + sampling.max_new_tokens > min(slots.cache.shape[4], model.config.context):
        raise ValueError("the longest prompt and max_new_tokens do not fit in the slots, or in the model's context")
    waiting = ((p, g, cache) for p, cache in enumerate(prefill(model, prompts)) for g in range(len(seeds[p])))
    samples: dict[tuple[int, int], Sample] = {}
    free = list(range(len(slots.done)))
    owners = [(0, 0)] * len(free)  # the (prompt, sample) in each row
    slots.done.fill_(True)
    while True:
        taken = []
        for row, (p, g, cache) in zip(free, waiting):
            slots.cache[row, ..., : cache.shape[3], :], owners[row] = cache, (p, g)
            taken.append(row)
        if new := [owners[row] for row in taken]:
            admit(slots, taken, [prompts[p] for p, _ in new], [seeds[p][g] for p, g in new], sampling)
        close_gaps(slots, owners, free[len(taken) :])  # rows stay free only when nothing waits
        if not owners:
            return [[samples[p, g] for g in range(len(seeds[p]))] for p in range(len(prompts))]
        decode(model, slots, len(owners), sampling)
        free = slots.done[: len(owners)].nonzero()[:, 0].tolist()
        if ended := [owners[row] for row in free]:
            samples.update(zip(ended, collect(slots, free, [prompts[p] for p, _ in ended], sampling)))
