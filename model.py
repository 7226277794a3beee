"""One GPT that is GPT-2, Llama, Qwen or their kin by configuration, and its KV-cache sampler. Token ids in and out.

Two things differ from nanoGPT:
  - There is no batch axis and no padding. The model maps one flat row of T tokens, which may hold many sequences, and
    the caller passes the attention function, `attend`, which knows who may see whom. In training that row is
    [prompt, completion, completion, ...], so a prompt is computed once. In decoding it is one token of each completion.
  - Weights are cast to the activations' dtype where they are used, so fp32 weights and their bf16 copy compute alike.

Shapes: T tokens, C width, H query heads, Hk key/value heads, D head size, V vocabulary, S slots, N new tokens.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plain_grpo.kernels import attention
from plain_grpo.kernels.attention import Attend, Layout, cached_attention, packed_attention, recording
from plain_grpo.kernels.experts import Experts, Mixture, Route, as_chosen
from plain_grpo.kernels.fusing import Fused, as_written
from plain_grpo.kernels.logprobs import entropy, normalised, pick, product, tempered
from plain_grpo.kernels.multinomial import DRAW_BLOCK, draw, inverse_cdf  # noqa: F401
from plain_grpo.kernels.slots import Sample, Sampling, Slots, admit, close_gaps, collect, done_rows

# The settings of torch's `checkpoint`, which saves memory by computing something again in the backward pass. Nothing in
# the model is random, so there is no random state to restore.
RECOMPUTE: dict = dict(use_reentrant=False, preserve_rng_state=False)
TOY_SIZE = 2**13  # a matrix with this few weights has no memory worth saving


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
    _: KW_ONLY
    no_rope_layers: tuple[int, ...] = ()  # SmolLM3: these layers see no positions
    post_norm: bool = False  # OLMo 2: norm the output of the attention and of the MLP, and not their input
    qk_norm_all_heads: bool = False  # OLMo 2: qk_norm is over a token's heads together, and not over each
    embed_scale: float = 1.0  # Granite multiplies the embeddings,
    query_scale: float = 1.0  # the queries,
    residual_scale: float = 1.0  # what a block adds to the stream,
    logit_scale: float = 1.0  # and the logits
    mixture: Mixture | None = None  # a mixture of experts in place of the MLPs


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def cast(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(x.dtype)


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None):
        super().__init__(in_features, out_features, bias, device, dtype)
        self.lora: Any = None  # with --lora_rank, an adapter that computes (alpha / rank) B A x
        self.prepacked: Callable | None = None  # while sampling, the same product in a faster form

    def forward(self, x: Tensor) -> Tensor:
        if self.prepacked is None:
            y = F.linear(x, self.weight.to(x.dtype), cast(self.bias, x))
        else:
            y = self.prepacked(x)
        if self.lora is not None and self.lora.on:
            y = y + self.lora(x)
        return y

    def after(self, cheap: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Simply self(cheap(x)), where `cheap` is a norm or an activation.

        In training, the backward pass computes cheap(x) again in place of storing it. That halves a block's memory.
        """
        training = torch.is_grad_enabled() and self.weight.requires_grad
        if training and self.weight.numel() > TOY_SIZE:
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


def rope_tables(config: GPTConfig, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rotary positions: the cos and sin of each channel's angle, (T, 1, D). Channel i turns with channel i + D/2."""
    freq = 1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim)
    unscaled: Tensor | float = 0.0  # how far each frequency is spared from rope_factor, from 0 to 1
    if config.rope_ramp:
        low, high, context = config.rope_ramp
        turns = context * freq / (2 * math.pi)  # over the context that the model was first trained with
        unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    angles = positions[:, None, None] * (unscaled * freq + (1 - unscaled) * freq / config.rope_factor)  # (T, 1, D/2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """With x = (a, b) in two halves: (a cos - b sin, b cos + a sin). The minus is in the table of sin already."""
    swapped = x.roll(x.shape[-1] // 2, -1)  # (b, a)
    return torch.addcmul(x * cos, swapped, sin)  # x * cos + swapped * sin


def gelu(h: Tensor) -> Tensor:
    return F.gelu(h, approximate="tanh")


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.chunk(2, dim=-1)
    return F.silu(gate) * up


class Block(nn.Module):
    def __init__(self, c: GPTConfig, layer: int = 0) -> None:
        super().__init__()
        self.config = c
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

        self.experts = Experts(c.width, c.mixture) if c.mixture and layer not in c.mixture.dense_layers else None
        if self.experts is None:
            self.up = Linear(c.width, c.mlp_width if c.gpt2 else 2 * c.mlp_width, c.mlp_bias)  # SwiGLU's gate and up
            self.down = Linear(c.mlp_width, c.width, c.mlp_bias)
        self.recompute = False  # --gradient_checkpointing: store only the input, and run the block again in backward
        self.fused: Fused = as_written  # self.fused(f) is f itself or, with --compile, f after torch.compile

    def forward(self, x: Tensor, rope: Any, attend: Callable, route: Callable = lambda chosen: chosen) -> Tensor:
        if self.recompute:
            return checkpoint(self._compute, x, rope, attend, route, **RECOMPUTE)
        return self._compute(x, rope, attend, route)

    def _compute(self, x: Tensor, rope: Any, attend: Callable, route: Callable) -> Tensor:
        q, k, v = self.fused(self._before_attention)(x, rope)
        y = attend(q, k, v)  # (T, H, D)
        return self.fused(self._after_attention)(x, y, route)

    def _before_attention(self, x: Tensor, rope: Any) -> tuple[Tensor, Tensor, Tensor]:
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

    def _after_attention(self, x: Tensor, y: Tensor, route: Callable) -> Tensor:
        c = self.config
        y = self.proj(y.flatten(1))  # (T, C)
        x = x + scaled(self.post_norm1(y), c.residual_scale)

        # The MLP.
        if self.experts is None:
            hidden = self.up.after(self.norm2, x)
            y = self.down.after(gelu if c.gpt2 else swiglu, hidden)
        else:
            y = self.experts(self.norm2(x), route)
        return x + scaled(self.post_norm2(y), c.residual_scale)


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
        self.prepacked_head: Callable | None = None  # as Linear.prepacked
        self.fused: Fused = as_written  # as Block.fused
        self.route: Route = as_chosen  # only in a mixture: --routing_replay puts a recorder or a player here

    @property
    def device(self) -> torch.device:
        return self.embed.weight.device

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embed).weight  # (V, C). A tied head is no second parameter, so it cannot come untied

    def logits(self, hidden: Tensor) -> Tensor:
        if self.prepacked_head is not None:
            return self.prepacked_head(hidden)
        return product(hidden, self.head_weight.to(hidden.dtype).T)  # (T, V), always in fp32

    def forward(
        self, ids: Tensor, positions: Tensor, attend: Attend, readout: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """The logits that follow each of `ids`, (T,) -> (T, V). `positions` are their places in their own sequences.

        Training passes a `readout` to use in place of `logits`. It goes from the last hidden states and `head_weight`
        straight to log-probs, a few rows at a time, because the whole (T, V) would be the largest tensor of the step.
        """
        x = scaled(self.embed(ids).to(self.dtype), self.config.embed_scale)  # (T, C)
        if self.position_embed is not None:
            x, rope = x + self.position_embed(positions).to(self.dtype), None
        else:
            rope = rope_tables(self.config, positions, self.dtype)
        for layer, block in enumerate(self.blocks):  # attend is told the layer, to find that layer's KV cache
            x = block(x, rope, partial(attend, layer), partial(self.route, layer))
        x = scaled(self.norm(x), self.config.logit_scale)
        return self.logits(x) if readout is None else readout(x)


# ---------------------------------------------------------------------------------------------------------------------
# The sampler. Read `generate` first, at the end of the file, and then `decode_step`.
#
# It decodes up to S completions at once, each in one row (a "slot") of some preallocated tensors. When a completion
# ends, a waiting one takes its place. Each completion's random numbers are drawn beforehand from its own seed, so its
# tokens do not depend on its slot, on its neighbours or on the number of GPUs.
#
# `Sampling` holds the settings: max_new_tokens, stop_ids, temperature (0 is greedy), top_k and top_p. A `Sample` is one
# finished completion: its ids, and the log-prob and the entropy at each of them.

PREFILL_TOKENS = 1024  # prompts go through the model together, about this many tokens at a time
SPLICED = -1.0  # as a token's random numbers, this says that the token is given, as a tool's result is, and not drawn


def allocate_slots(model: GPT, S: int, max_prompt: int, N: int, top_k: int = 0) -> Slots:
    """All that a decode step reads and writes, with a row for each completion in progress."""
    c, zeros = model.config, partial(torch.zeros, device=model.device)
    cache_shape = S, c.layers, 2, c.kv_heads, max_prompt + N, c.head_dim
    return Slots(
        cache=attention.allocate_cache(cache_shape, model.dtype, model.device, model.backend),  # the keys and values
        length=zeros(S).long(),  # tokens in the cache
        token=zeros(S).long(),  # the next token to go into the model
        count=zeros(S).long(),  # tokens drawn so far
        done=zeros(S).bool(),
        # A column for each new token, and a spare one: a finished row may be stepped again, and writes past its end.
        noise=zeros(S, N + 1, 2),  # the two uniform numbers that will draw the token
        ids=zeros(S, N + 1).long(),
        logp=zeros(S, N + 1),
        entropy=zeros(S, N + 1),
        kept=zeros(S, N + 1, min(top_k, c.n_ids), dtype=torch.int32),  # with top-k, the ids that were left to draw from
    )


def truncate(probs: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Top-k, then top-p of what is left. Returns the probabilities with the rest at 0, and the ids that are kept."""
    V = probs.shape[1]
    top, ids = probs.topk(min(sampling.top_k or V, V))  # (S, top_k), the likeliest first
    if sampling.top_p < 1:
        likelier = top.cumsum(-1) - top  # the probability of all tokens before this one
        dropped = likelier >= sampling.top_p * top.sum(-1, keepdim=True)
        return torch.zeros_like(probs).scatter(1, ids, top.masked_fill(dropped, 0)), ids.masked_fill(dropped, -1)
    return torch.zeros_like(probs).scatter(1, ids, top), ids


def choose_tokens(logits: Tensor, noise: Tensor, sampling: Sampling, n_ids: int) -> tuple[Tensor, ...]:
    """For each row: a token, its log-prob, the entropy, and the ids that top-k and top-p kept."""
    logp = normalised(logits)  # log_softmax, (S, V)
    probs = logp.exp()
    whole_entropy = entropy(logp, probs)
    kept = logp.new_empty(len(logp), 0)  # no ids at all stand for "nothing was cut"
    if sampling.temperature == 0:
        token = logp.argmax(-1)
    else:
        if sampling.top_k or sampling.top_p < 1:
            probs, kept = truncate(probs[:, :n_ids], sampling)
        token = draw(probs, noise)  # torch.multinomial, with given random numbers
    return token, pick(logp, token, kept), whole_entropy, kept  # pick is logp[token], renormalised over the kept ids


def decode_step(model: GPT, s: Slots, sampling: Sampling) -> None:
    """Draw one token for every row.

    It works in place, with fixed shapes, and never branches on a tensor's value. So a GPU can record it once, as a
    CUDA graph, and replay it without Python.
    """
    # Run the model on each row's last token. The attention adds that token's key and value to the cache.
    logits = model(s.token, s.length, cached_attention(s.cache, s.length, model.backend))  # (S, V)
    logits = tempered(logits, sampling.temperature or 1.0, model.config.n_ids)

    # Draw the next token, and record it. `here` is each row's next free column.
    here = torch.arange(len(logits), device=logits.device), s.count
    noise = s.noise[here]  # (S, 2)
    token, logp, whole_entropy, kept = model.fused(choose_tokens)(logits, noise, sampling, model.config.n_ids)
    own = noise[:, 0] != SPLICED  # False only in an episode, where a token from outside stands in s.ids already
    token = torch.where(own, token, s.ids[here])
    s.ids[here], s.logp[here], s.entropy[here] = token, logp, whole_entropy
    if kept.shape[1]:
        s.kept[here] = kept[:, : s.kept.shape[2]].int()

    # Move on by one token. A row that was done before this step stays where it is.
    s.token.copy_(token)
    s.length += ~s.done
    s.count += ~s.done
    s.done |= s.count >= sampling.max_new_tokens
    for stop in sampling.stop_ids:
        s.done |= own & (token == stop)


def decode_eagerly(model: GPT, slots: Slots, live: int, sampling: Sampling) -> None:
    """One step of the first `live` rows, on only as much of the cache as the longest of them needs."""
    span = attention.cache_span(slots.length[:live], model.backend)
    decode_step(model, slots.first(live, span), sampling)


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


@torch.inference_mode()
def generate(
    model: GPT,
    prompts: list[list[int]],
    seeds: list[list[int]],
    sampling: Sampling,
    slots: Slots,
    decode: Callable[[GPT, Slots, int, Sampling], None] = decode_eagerly,
    ended_rows: Callable[[Slots, list[tuple[int, int]]], list[int]] = done_rows,
) -> list[list[Sample]]:
    """For each prompt p, one completion for each of seeds[p].

    On a GPU, `decode` replays a graph of `decode_step`. In an episode, `ended_rows` holds back a row that has only
    ended a turn, splices the reply in, and lets it go on from its cache.
    """
    longest = max((len(prompt) for prompt in prompts), default=0)
    if longest + sampling.max_new_tokens > min(slots.cache.shape[4], model.config.context):
        raise ValueError("the longest prompt and max_new_tokens do not fit in the slots, or in the model's context")

    # A completion is named (p, g): the g-th of prompt p. It is first waiting, then running, and then among the samples.
    waiting = deque((p, g) for p in range(len(prompts)) for g in range(len(seeds[p])))
    running: list[tuple[int, int]] = []  # running[row] is the completion in that row of the slots
    samples: dict[tuple[int, int], Sample] = {}
    prompt_caches = prefill(model, [prompt for prompt, wanted in zip(prompts, seeds) if wanted])
    slots.done.fill_(True)

    while waiting or running:
        # 1. Start waiting completions in the free rows. A prompt is computed once, and its cache copied to its group.
        started = []
        while waiting and len(running) < len(slots.done):
            p, g = waiting.popleft()
            if g == 0:
                prompt_cache = next(prompt_caches)
            row = len(running)
            slots.cache[row, ..., : len(prompts[p]) - 1, :] = prompt_cache
            running.append((p, g))
            started.append(row)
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
