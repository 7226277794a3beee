"""The model families. Each function says how one differs from Llama, from its Hugging Face config.json."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from model import GPTConfig
from plain_grpo.engine.experts import MoE
from plain_grpo.errors import UserError


def require(hf: dict, key: str, *allowed: Any) -> None:
    if hf.get(key, allowed[0]) not in allowed:
        options = ", ".join(map(json.dumps, allowed))
        raise UserError(f"the model's config.json has {key} = {json.dumps(hf[key])}, and we implement only {options}.")


def gpt2(hf: dict) -> GPTConfig:
    require(hf, "activation_function", "gelu_new", "gelu_pytorch_tanh")
    require(hf, "scale_attn_weights", True)
    require(hf, "scale_attn_by_inverse_layer_idx", False)
    require(hf, "add_cross_attention", False)
    width, heads = hf["n_embd"], hf["n_head"]
    return GPTConfig(
        vocab_size=hf["vocab_size"], n_ids=hf["vocab_size"], context=hf["n_positions"], layers=hf["n_layer"],
        width=width, heads=heads, kv_heads=heads, head_dim=width // heads, mlp_width=hf.get("n_inner") or 4 * width,
        gpt2=True, tied=hf.get("tie_word_embeddings", True), qkv_bias=True, proj_bias=True, mlp_bias=True,
        norm_eps=hf.get("layer_norm_epsilon", 1e-5),
    )  # fmt: skip


def llama(hf: dict, **defaults: Any) -> GPTConfig:
    """`defaults` are what transformers assumes for a key that the file lacks, where that is not what Llama's does."""
    hf = defaults | hf
    width, heads = hf["hidden_size"], hf["num_attention_heads"]
    rope = hf | (hf.get("rope_scaling") or hf.get("rope_parameters") or {})  # transformers 4 and 5 spell it differently
    rope.setdefault("rope_type", rope.get("type", "default"))
    require(rope, "rope_type", "default", "linear", "llama3")
    require(rope, "partial_rotary_factor", 1.0, None)
    require(hf, "hidden_act", "silu")
    require(hf, "use_sliding_window", False, None)
    for kind in hf.get("layer_types") or []:
        require({"layer_types": kind}, "layer_types", "full_attention")
    context, bias, ramp = hf["max_position_embeddings"], hf.get("attention_bias", False), None
    if rope["rope_type"] == "llama3":
        ramp = rope["low_freq_factor"], rope["high_freq_factor"], rope.get("original_max_position_embeddings", context)
    return GPTConfig(
        vocab_size=hf["vocab_size"], n_ids=hf["vocab_size"], context=context, layers=hf["num_hidden_layers"],
        width=width, heads=heads, kv_heads=hf.get("num_key_value_heads") or heads,
        head_dim=hf.get("head_dim") or width // heads, mlp_width=hf["intermediate_size"],
        tied=hf.get("tie_word_embeddings", False), qkv_bias=bias, proj_bias=bias, mlp_bias=hf.get("mlp_bias", False),
        norm_eps=hf.get("rms_norm_eps", 1e-6), rope_theta=rope.get("rope_theta", 10000.0),
        rope_factor=1.0 if rope["rope_type"] == "default" else rope["factor"], rope_ramp=ramp,
    )  # fmt: skip


def _qwen2(hf: dict) -> GPTConfig:
    return replace(llama(hf, num_key_value_heads=32), qkv_bias=True, proj_bias=False, mlp_bias=False)


def _qwen3(hf: dict) -> GPTConfig:
    c = llama(hf, num_key_value_heads=32)
    return replace(c, head_dim=hf.get("head_dim") or 128, qk_norm=True, mlp_bias=False)


def _mistral(hf: dict) -> GPTConfig:
    c, window = llama(hf, num_key_value_heads=8), hf.get("sliding_window", 4096)
    if window is not None and window < c.context:
        require({"sliding_window": window}, "sliding_window", None)
    return replace(c, qkv_bias=False, proj_bias=False, mlp_bias=False)


def _smollm3(hf: dict) -> GPTConfig:
    c = llama(hf, num_key_value_heads=4, tie_word_embeddings=True, rope_theta=2e6)
    has_rope = hf.get("no_rope_layers") or [(i + 1) % hf.get("no_rope_layer_interval", 4) for i in range(c.layers)]
    return replace(c, no_rope_layers=tuple(i for i in range(c.layers) if not has_rope[i]))


def _olmo2(hf: dict) -> GPTConfig:
    return replace(llama(hf, rms_norm_eps=1e-5), post_norm=True, qk_norm=True, qk_norm_all_heads=True, mlp_bias=False)


def _granite(hf: dict) -> GPTConfig:
    c = llama(hf)
    return replace(
        c,
        embed_scale=hf.get("embedding_multiplier", 1.0),
        query_scale=hf.get("attention_multiplier", 1.0) * c.head_dim**0.5,  # which the attention divides by
        residual_scale=hf.get("residual_multiplier", 1.0),
        logit_scale=1 / hf.get("logits_scaling", 1.0),
    )


def _granite_moe(hf: dict) -> GPTConfig:
    experts, active = hf.get("num_local_experts", 8), hf.get("num_experts_per_tok", 2)
    return replace(_granite(hf), moe=MoE(experts, active, hf["intermediate_size"], family="granitemoe"))


def _granite_4(hf: dict) -> GPTConfig:
    """Of this family, only the dense models whose every layer is attention."""
    require({"num_local_experts": 8} | hf, "num_local_experts", 0)
    require({"position_embedding_type": None} | hf, "position_embedding_type", "rope")
    for kind in hf.get("layer_types") or ["mamba"]:
        require({"layer_types": kind}, "layer_types", "attention", "full_attention")
    c = _granite(hf | {"layer_types": None, "intermediate_size": hf.get("shared_intermediate_size", 1024)})
    return replace(c, mlp_bias=False, names="granitemoehybrid")


def _qwen3_moe(hf: dict) -> GPTConfig:
    c = replace(llama(hf, num_key_value_heads=4), qk_norm=True, mlp_bias=False)
    listed, step = hf.get("mlp_only_layers") or [], hf.get("decoder_sparse_step", 1)
    moe = MoE(
        experts=hf.get("num_experts", hf.get("num_local_experts", 128)),
        active=hf.get("num_experts_per_tok", 8),
        width=hf.get("moe_intermediate_size", 768),
        renormalize=hf.get("norm_topk_prob", False),
        dense_layers=tuple(i for i in range(c.layers) if i in listed or (i + 1) % step),
    )
    return replace(c, moe=moe if moe.experts and len(moe.dense_layers) < c.layers else None)


def _plain_grpo(hf: dict) -> GPTConfig:
    """A model from scratch that fits no other family. `scratch_config` has written down its settings as they are."""

    def with_tuples(settings: dict) -> dict:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}

    c = GPTConfig(**with_tuples(hf["gpt"]))
    return replace(c, moe=MoE(**with_tuples(c.moe))) if c.moe else c


FAMILIES: dict[str, Callable[[dict], GPTConfig]] = {  # by model_type
    "gpt2": gpt2,
    "llama": llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "mistral": _mistral,
    "smollm3": _smollm3,
    "olmo2": _olmo2,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitemoehybrid": _granite_4,
    "qwen3_moe": _qwen3_moe,
    "plain_grpo": _plain_grpo,
}


def scratch_config(c: GPTConfig) -> dict:
    """The config.json of a model that was trained from scratch. It names a family only if that is the same model."""
    hf = _nearest_family(c)
    read_back = replace(FAMILIES[hf["model_type"]](hf), n_ids=c.n_ids)
    pairs = zip(vars(c).values(), vars(read_back).values())
    if all(math.isclose(a, b) if isinstance(a, float) else a == b for a, b in pairs):
        return hf
    return dict(model_type="plain_grpo", gpt=asdict(c))


def _nearest_family(c: GPTConfig) -> dict:
    hf: dict[str, Any] = dict(vocab_size=c.vocab_size, tie_word_embeddings=c.tied, bos_token_id=None, eos_token_id=None)
    if c.gpt2:
        return hf | dict(
            model_type="gpt2", n_positions=c.context, n_layer=c.layers, n_embd=c.width, n_head=c.heads,
            n_inner=c.mlp_width, layer_norm_epsilon=c.norm_eps,
        )  # fmt: skip
    hf |= dict(
        model_type="qwen3" if c.qk_norm else "llama", max_position_embeddings=c.context, num_hidden_layers=c.layers,
        hidden_size=c.width, num_attention_heads=c.heads, num_key_value_heads=c.kv_heads, head_dim=c.head_dim,
        intermediate_size=c.mlp_width, attention_bias=c.qkv_bias, mlp_bias=c.mlp_bias, rms_norm_eps=c.norm_eps,
        rope_theta=c.rope_theta,
    )  # fmt: skip
    if c.no_rope_layers:
        has_rope = [int(i not in c.no_rope_layers) for i in range(c.layers)]
        hf |= dict(model_type="smollm3", no_rope_layers=has_rope, pad_token_id=None)
    if c.post_norm:
        hf |= dict(model_type="olmo2")
    m = c.moe
    if {c.embed_scale, c.query_scale, c.residual_scale, c.logit_scale} != {1} or (m and m.family == "granitemoe"):
        hf |= dict(
            model_type="granite", embedding_multiplier=c.embed_scale, residual_multiplier=c.residual_scale,
            attention_multiplier=c.query_scale / c.head_dim**0.5, logits_scaling=1 / c.logit_scale,
        )  # fmt: skip
    if m:
        hf |= dict(model_type=m.family, num_local_experts=m.experts, num_experts_per_tok=m.active)
        qwen = dict(moe_intermediate_size=m.width, norm_topk_prob=m.renormalize, mlp_only_layers=list(m.dense_layers))
        hf |= qwen if m.family == "qwen3_moe" else dict(intermediate_size=m.width)
    return hf
