"""What a GPU would be asked to do, counted on the meta device at Qwen2.5-0.5B's shape."""

import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import model as gpt
import tiny
from plain_grpo.config import Config
from plain_grpo.engine import cpu_kernels
from plain_grpo.run import memory, state
from plain_grpo.sampling import shared_prompts

QWEN = gpt.GPTConfig(151936, 151665, 32768, 24, 896, 14, 2, 64, 4864, qkv_bias=True)
META = torch.device("meta")
aten = torch.ops.aten


class Counted(TorchDispatchMode):
    """Operations that touch memory, and the bytes that they read and write."""

    def __init__(self):
        super().__init__()
        self.names, self.bytes, self.largest_cast = Counter(), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        # torch 2.8 has this product for a card, and not for the meta device.
        result = aten.mm(*args[:2]).to(args[2]) if op is aten.mm.dtype else op(*args, **kwargs)
        if op.is_view or "empty" in name or name == "_unsafe_view":
            return result
        self.names[name] += 1
        read = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        written = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if name in ("gather", "scatter_", "scatter_add_"):  # these touch only the entries that the index names
            read, written = read[1:], read[1:]
        self.bytes += sum(x.numel() * x.itemsize for x in read + written)
        if name == "_to_copy":
            self.largest_cast = max(self.largest_cast, result.numel())
        return result


@pytest.fixture(autouse=True)
def as_on_a_card(monkeypatch):
    """A card has this as one kernel."""
    monkeypatch.setattr(gpt.F, "rms_norm", lambda x, shape, weight, eps: x * weight)
    monkeypatch.setitem(sys.modules, "flash_attn", sys.modules[__name__])


def flash_attn_with_kvcache(q, *_, return_softmax_lse=False, **__):
    """One operation."""
    y = torch.neg(q, out=q.new_empty(q.shape))
    return (y, q.new_empty(len(q), q.shape[2], q.shape[1], dtype=torch.float32)) if return_softmax_lse else y


def decode(lora_rank=0, merged=None, config=QWEN, backend="torch", shared=False):
    model = state.empty_model(config, Config(dtype="bfloat16", lora_rank=lora_rank), META, backend, "sampler")
    slots = shared_prompts.allocate(model, 32, 6, 8, 255, 512) if shared else gpt.allocate_slots(model, 32, 255, 512)
    with torch.no_grad(), cpu_kernels.prepacked(model, 32, merged):
        for _ in range(2):  # as before a graph's capture, a first step makes the tables that all later ones share
            with Counted() as counted:
                gpt.decode_eagerly(model, slots, 20, gpt.Sampling(512, (1, 2)))  # on meta, so it reads nothing back
    return counted


def test_a_decode_step_has_one_flash_call_a_layer_and_copies_no_cache():
    counted = decode()
    print(counted.names.total(), "operations", counted.names)
    assert counted.names["_flash_attention_forward"] == QWEN.layers
    assert counted.names["clone"] == 0 and counted.largest_cast <= 32 * 1024


@pytest.mark.parametrize(
    "changes, backend, shared, in_a_block, outside",
    [({}, "flash", False, 13, 38), ({}, "torch", False, 15, 39), ({}, "flash", True, 26, 54),
     (dict(qk_norm=True), "flash", False, 18, 38), (dict(query_scale=0.1, residual_scale=0.2), "flash", False, 14, 38)],
    ids=str,
)  # fmt: skip
def test_a_token_takes_no_more_operations_than_the_manual_says(changes, backend, shared, in_a_block, outside):
    configs = (replace(QWEN, layers=layers, **changes) for layers in (1, 2))
    one, two = (decode(config=c, backend=backend, shared=shared).names.total() for c in configs)
    assert (two - one, 2 * one - two) == (in_a_block, outside)


def test_lora_decodes_with_the_operations_of_a_plain_model():
    print(decode(16).names.total(), "operations with the adapters apart")
    assert decode(16, merged={}).names == decode().names
    assert decode(16).names.total() > 2 * decode().names.total()


def test_the_head_of_an_update_moves_under_80_gb():
    hidden = torch.empty(9376, QWEN.width, dtype=torch.bfloat16, device=META, requires_grad=True)
    head = torch.empty(QWEN.vocab_size, QWEN.width, device=META, requires_grad=True)
    ids = torch.empty(9376, dtype=torch.long, device=META)
    targets = gpt.Targets(ids, ids.new_empty(9376, 0), 1.0, gpt.Vocabulary(QWEN.n_ids), False)
    with Counted() as counted:
        gpt.ChunkedHead.apply(hidden, head.bfloat16(), targets)[:, 0].sum().backward()
    print(counted.bytes / 1e9, "GB")
    assert 12 * 9376 * QWEN.vocab_size < counted.bytes < 80e9


def test_bf16_on_a_cpu_casts_no_weight_in_decoding_and_only_the_logits_product_is_fp32(checkpoints, monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this processor")
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0)
    model = tiny.ours(checkpoints["llama"], torch.bfloat16).bfloat16()
    slots = gpt.allocate_slots(model, 2, 4, 4)
    with torch.no_grad(), cpu_kernels.prepacked(model, 2):
        gpt.decode_eagerly(model, slots, 2, gpt.Sampling(4, ()))  # the first step makes the rotary table
        with Counted() as counted:
            gpt.decode_eagerly(model, slots, 2, gpt.Sampling(4, ()))
    assert counted.names["mm"] == 0, "every product takes a packed weight"
    assert counted.largest_cast < model.blocks[0].proj.weight.numel()

    hidden = torch.randn(9, 32).bfloat16().requires_grad_()
    targets = gpt.Targets(torch.arange(9), torch.zeros(9, 0), 1.0, gpt.Vocabulary(tiny.N_IDS), False)
    out = gpt.ChunkedHead.apply(hidden, model.head_weight, targets)[:, 0]
    exact = (hidden.double() @ model.head_weight.double().T)[:, : tiny.N_IDS].log_softmax(-1).diagonal()
    tiny.assert_near(out, exact, 1e-6)
    with Counted() as counted:
        out.sum().backward()
    assert counted.names["mm"] == 2 and counted.largest_cast < model.head_weight.numel()


def test_the_attention_of_a_bf16_update_on_a_cpu_rounds_only_its_results():
    torch.manual_seed(0)
    q, k, v, upstream = (torch.randn(20, 2, 8).bfloat16().requires_grad_() for _ in range(4))
    got = gpt.packed_attention(gpt.Layout([(20, [])], torch.device("cpu")), "plain")(0, q, k, v)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / 8**0.5
    probs = scores.masked_fill(torch.ones(20, 20).triu(1).bool(), -torch.inf).softmax(-1)
    exact = torch.einsum("hqk,khd->qhd", probs, v.double()).bfloat16()
    ours, theirs = (torch.cat([y, *torch.autograd.grad(y, (q, k, v), upstream)]) for y in (got, exact))
    assert got.dtype == torch.bfloat16 and (ours == theirs).float().mean() > 0.98


def test_cudnn_is_off_during_our_attention_and_only_then(monkeypatch):
    seen = []

    def sdpa(q, *args, **kwargs):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return q

    monkeypatch.setattr(gpt.F, "scaled_dot_product_attention", sdpa)
    q = torch.empty(3, 2, 8, device=META)
    gpt.packed_attention(gpt.Layout([(3, [])], META), "plain")(0, q, q, q)
    lengths = torch.empty(3, dtype=torch.long, device=META)
    gpt.cached_attention(torch.empty(3, 1, 2, 2, 5, 8, device=META), lengths, "plain")(0, q, q, q)
    assert seen == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_long_budget_gets_64_slots_on_80_gb():
    config = replace(QWEN, layers=28, width=1536, heads=12, head_dim=128, mlp_width=8960)  # Qwen2.5-1.5B
    cfg = Config(device="cuda", dtype="bfloat16", max_completion_length=16000)
    for beta in (0.0, 0.04):
        chosen = memory.choose(replace(cfg, beta=beta), config, 256, 128, 1, 80e9, ("sample", "update"))
        assert chosen.slots >= 64 and memory.peak(memory.plan(chosen, config, 256, 1), chosen) < memory.USABLE * 80e9


def test_adapters_are_merged_only_where_there_is_room():
    config = gpt.GPTConfig(152064, 151665, 32768, 28, 3584, 28, 4, 128, 18944, tied=False)  # Qwen2.5-7B
    cfg = Config(device="cuda", dtype="bfloat16", lora_rank=16, gradient_checkpointing=True)
    merges = [memory.choose(cfg, config, 256, 128, 1, size, ("sample", "update")).merge_lora for size in (24e9, 80e9)]
    assert merges == [False, True]
