"""Routing replay against transformers' model with its routers forced, and experts on every path of a run."""

import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode

import flash_stand_in
import graph_stand_in
import model as gpt
import rollout
import tiny
import train
from model import token_logprobs
from plain_grpo import interrupt
from plain_grpo.engine import cpu_kernels, pretrained, weights
from plain_grpo.engine.experts import Experts, MoE
from plain_grpo.run import memory, selfcheck
from plain_grpo.run.report import step_metrics
from plain_grpo.run.state import empty_model
from plain_grpo.sampling import cuda_graphs, sampler


@pytest.fixture(params=["qwen3_moe", "granitemoe"])
def flags(request, text_flags, checkpoints):
    return text_flags | dict(model=str(checkpoints[request.param]))


def routers(hf):
    return {int(n.split(".")[2]): m for n, m in hf.named_modules() if n.endswith((".gate", ".router"))}


def their_pass(hf, c, forced=None):
    """One completion's log-probs, and the (tokens, layers, k) experts that the routers chose by themselves."""
    ids = torch.tensor([c.prompt_ids + c.ids[:-1]])
    chosen = torch.zeros(ids.shape[1], hf.config.num_hidden_layers, 2, dtype=torch.long)

    def force(layer, output):
        logits, _, chosen[:, layer] = output
        if forced is not None:
            gates = logits.softmax(-1).gather(1, forced[:, layer])
            renormalize = getattr(hf.config, "norm_topk_prob", True)
            return logits, gates / gates.sum(-1, keepdim=True) if renormalize else gates, forced[:, layer]

    hooks = [m.register_forward_hook(lambda _, x, out, i=i: force(i, out)) for i, m in routers(hf).items()]
    logp = hf(ids).logits[0, -len(c.ids) :, : tiny.N_IDS].log_softmax(-1)[range(len(c.ids)), c.ids]
    for hook in hooks:
        hook.remove()
    return logp, chosen


GROUPED_MM = getattr(torch.nn.functional, "grouped_mm", None)


def needs_grouped_mm():
    if not GROUPED_MM:
        pytest.skip("before torch 2.10, a run loops over the experts")


def fuse(model):
    needs_grouped_mm()
    for module in model.modules():
        if isinstance(module, Experts):
            module.fused = True


def prepared(run):
    batch = train.draw_rollout(run, 1, 0, run.env.notes)
    rollout.assign_advantages(batch, run.env.rewards, run.cfg)
    train.record_old_and_ref(batch, run.policy, run.reference, run.cfg)
    return [c for c in batch.completions if c.advantage.any()]


@torch.no_grad()
def move_routers(policy, hf):
    for layer, theirs in routers(hf).items():
        step = 0.1 * torch.randn(theirs.weight.shape, generator=torch.Generator().manual_seed(layer))
        theirs.weight += step
        policy.blocks[layer].experts.router += step


@pytest.mark.parametrize(
    "mode, more",
    [("sampler", {}), ("old", {}), ("none", {}), ("sampler", dict(slots=1, microbatch_tokens=1)),
     ("sampler", dict(gradient_checkpointing=True)), ("old", dict(gradient_checkpointing=True, microbatch_tokens=35)),
     ("sampler", dict(stop=list("abcdefghijklmnopqrstuvwxyz")))],
    ids=str,
)  # fmt: skip
def test_the_gradient_after_the_routers_have_moved_twice(flags, mode, more):
    """Once between sampling and the old pass, and once before the update, so that the three modes all differ."""
    run, hf = tiny.make_run(**flags, **more, routing_replay=mode, num_iterations=2), tiny.theirs(flags["model"])
    policy, batch = run.policy, train.draw_rollout(run, 1, 0, run.env.notes)
    rollout.assign_advantages(batch, run.env.rewards, run.cfg)
    completions = [c for c in batch.completions if c.advantage.any()]
    sampled = [their_pass(hf, c)[1] for c in completions]
    move_routers(policy, hf)
    train.record_old_and_ref(batch, policy, None, run.cfg)
    olds = [their_pass(hf, c, routes if mode == "sampler" else None) for c, routes in zip(completions, sampled)]
    olds = [(logp.detach(), chosen) for logp, chosen in olds]
    move_routers(policy, hf)
    stats = train.backward(policy, completions, run.cfg)

    changed, tokens = 0, sum(len(c.ids) for c in completions)
    for c, by_sampler, (old, by_old) in zip(completions, sampled, olds):
        recorded = by_old if mode == "old" else by_sampler
        logp, live = their_pass(hf, c, None if mode == "none" else recorded)
        r, A = (logp - old).exp(), torch.tensor(c.advantage)
        (-torch.min(r * A, r.clamp(0.8, 1.2) * A).sum() / tokens).backward()
        changed += (live.sort().values != recorded.sort().values)[-len(c.ids) :].any(-1).sum().item()
    tiny.assert_near(*tiny.gradients_beside(policy, hf))
    for layer, theirs in routers(hf).items():
        tiny.assert_near(policy.blocks[layer].experts.router.grad, theirs.weight.grad, 1e-4)
    assert stats["routes_changed"] == approx(changed / len(routers(hf))) and changed > tokens / 5


@pytest.mark.parametrize("fused", [False, True])
def test_an_expert_that_gets_no_token(flags, fused):
    model, hf = tiny.ours(flags["model"]), tiny.theirs(flags["model"])
    if fused:
        fuse(model)
    s = gpt.Sample([7], [8, 9])  # two tokens take at most four of the six experts
    token_logprobs(model, [s])[0].sum().backward()
    hf(torch.tensor([[7, 8]])).logits[0].log_softmax(-1)[[0, 1], [8, 9]].sum().backward()
    tiny.assert_near(*tiny.gradients_beside(model, hf))
    assert (model.blocks[0].experts.up.grad.flatten(1) == 0).all(1).sum() >= 2


def shifts_after_an_empty_group(x, weights, offs):
    empty = offs.diff(prepend=offs.new_zeros(1)) == 0
    return GROUPED_MM(x, weights[torch.arange(len(offs)) - empty.cumsum(0)], offs=offs)


def leaves_in_an_empty_groups_gradient(rubbish):
    def grouped_mm(x, weights, offs):
        empty = offs.diff(prepend=offs.new_zeros(1)) == 0
        if weights.requires_grad:
            weights.register_hook(lambda gradient: gradient.masked_fill(empty[:, None, None], rubbish))
        return GROUPED_MM(x, weights, offs=offs)

    return grouped_mm


@pytest.mark.parametrize(
    "fault", [shifts_after_an_empty_group, *map(leaves_in_an_empty_groups_gradient, (1e-6, torch.nan))]
)
def test_the_self_check_finds_a_product_that_is_wrong_only_for_an_empty_expert(fault, flags, monkeypatch, capsys):
    def trusted():
        config = replace(pretrained.read_config(pretrained.locate(flags["model"])), head_dim=64)
        return selfcheck.check_gpu(config, torch.bfloat16, torch.device("cpu"), "flash", graphs=False)[0]

    needs_grouped_mm()
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in)
    for module in (selfcheck, weights):
        monkeypatch.setattr(module, "can_fuse", lambda *args: True)
    assert trusted() == "flash"
    x, matrices = torch.ones(8, 8), torch.arange(128.0).view(2, 8, 8).requires_grad_()
    ends = torch.tensor([3, 8], dtype=torch.int32)
    assert torch.equal(fault(x, matrices, ends), torch.cat([x[:3] @ matrices[0], x[3:] @ matrices[1]]))
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", fault)
    assert trusted() == "plain" and "fused product FAILED ITS SELF-CHECK" in capsys.readouterr().err


def test_the_cost_follows_the_active_experts():
    def flops(count):
        experts = Experts(32, MoE(count, 2, 16))
        torch.nn.init.normal_(experts.router)
        with FlopCounterMode(display=False) as counter:
            experts(torch.randn(50, 32), lambda chosen: chosen)
        return counter.get_total_flops() - 2 * 50 * 32 * count  # less the router's

    assert flops(4) == flops(64) == 2 * 50 * 2 * 3 * 32 * 16


@pytest.mark.parametrize("path", ["few slots", "replay", "prepacked"])
def test_every_path_of_the_sampler_records_the_same_routes_in_episodes(flags, path, monkeypatch):
    flags |= dict(interaction=lambda turn: "+" * turn, stop=list("aeiou0123456789"), max_completion_length=24)
    hf, run = tiny.theirs(flags["model"]), tiny.make_run(**flags, slots=5)
    monkeypatch.setattr(cuda_graphs, "capture", graph_stand_in.capture)
    if path == "replay":
        fuse(run.sampler.model)  # the loop reads each expert's number of rows, which a graph would freeze
        run.sampler.graphs = cuda_graphs.Graphs(gpt.allocate_slots(run.sampler.model, 5, 60, 24))
    if path == "prepacked":
        monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0)
    for _ in range(2):  # the second time, the graphs are those of the first
        completions = prepared(run)
        assert any(not c.mask.all() for c in completions)
        for c in completions:
            logp, chosen = their_pass(hf, c)
            assert np.concatenate([c.routes.prompt, c.routes.own]).tolist() == chosen.tolist()
            assert c.logp == approx(logp[c.mask].tolist(), abs=1e-4)


@torch.no_grad()
def test_packed_experts_in_bf16_equal_the_plain_ones(flags, monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this processor")
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0)
    model = tiny.ours(flags["model"], torch.bfloat16).bfloat16()
    mixtures = [block.experts for block in model.blocks if hasattr(block, "experts")]
    x = torch.randn(40, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    plain = [experts(x, lambda chosen: chosen) for experts in mixtures]
    with cpu_kernels.prepacked(model, 4):
        for experts, expected in zip(mixtures, plain):
            experts.up.zero_(), experts.down.zero_()  # so that only the packed copy can give the answer
            tiny.assert_near(experts(x, lambda chosen: chosen).float(), expected.float(), 2**-8)


def test_padding_in_bf16_leaves_few_shapes_and_the_same_values_and_gradients():
    torch.manual_seed(0)
    experts, shapes = Experts(16, MoE(experts=4, active=2, width=8)).bfloat16(), set()
    experts.linear = lambda x, weight: shapes.add(len(x)) or torch.nn.functional.linear(x, weight)
    torch.nn.init.normal_(experts.up)
    for sizes in ([65, 0, 96, 127], [70, 97, 128, 90]):
        x = torch.randn(sum(sizes), 16).bfloat16().requires_grad_()
        d_out = torch.randn(len(x), 16).bfloat16()
        ours = experts._product("up", x, torch.tensor(sizes).cumsum(0))
        owner = torch.arange(4).repeat_interleave(torch.tensor(sizes))
        naive = torch.einsum("ti,toi->to", x.double(), experts.up.double()[owner])
        results = [(y, *torch.autograd.grad(y, (x, experts.up), d_out.to(y.dtype))) for y in (ours, naive)]
        for got, expected in zip(*results):
            tiny.assert_near(got.float(), expected.float(), 2**-8)
    assert shapes == {96, 128}


@torch.no_grad()
def test_the_sampler_in_fp32_gives_onednn_few_numbers_of_rows(flags, monkeypatch):
    model, shapes, by_onednn = tiny.ours(flags["model"]), set(), cpu_kernels.linear
    experts = next(module for module in model.modules() if isinstance(module, Experts))
    x = torch.randn(200, 32, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(cpu_kernels, "linear", lambda weight, x: shapes.add(len(x)) or by_onednn(weight, x))
    with cpu_kernels.prepacked(model, 4):
        for rows in range(1, 201):
            got = experts._product("up", x[:rows], torch.full((experts.moe.experts,), rows))
            tiny.assert_near(got, x[:rows] @ experts.up[0].T)
    assert shapes == {*range(8, 32), *range(32, 225, 32)}


def test_a_fused_decode_step_and_its_recording_never_wait_for_the_device(flags):
    model = pretrained.skeleton(pretrained.read_config(pretrained.locate(flags["model"])))
    model.dtype = torch.bfloat16

    def one_step(model, slots, live, sampling):
        gpt.decode_step(model, slots, sampling)
        raise SystemExit  # the sampler would now ask the device which rows have ended

    def generate():
        model.generate([[5]], [[0, 1]], gpt.Sampling(6, (1,)), gpt.allocate_slots(model, 4, 10, 6), one_step)

    with pytest.raises(NotImplementedError, match="meta"):
        generate()
    fuse(model)
    with pytest.raises(SystemExit):
        generate()


def test_without_the_fused_kernel_decoding_is_eager_and_says_so(flags, capsys):
    config = tiny.ours(flags["model"]).config
    assert selfcheck.check_gpu(config, torch.float32, torch.device("cpu"), "plain", True) == ("plain", False)
    assert "decoding is eager" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["sampler", "old", "none"])
def test_a_stop_in_the_middle_of_an_update_resumes_bit_for_bit(flags, mode, tmp_path, monkeypatch):
    flags |= dict(routing_replay=mode, minibatches=2, num_iterations=2, learning_rate=0.02, beta=0.1, max_steps=2)
    tiny.train(tmp_path / "whole", **flags)
    assert tiny.read_lines(tmp_path / "whole" / "metrics.jsonl")[1]["routes_changed"] > 0.05
    tiny.signal_at_update(monkeypatch, 5, signal.SIGTERM)
    with pytest.raises(interrupt.Interrupted):
        tiny.train(tmp_path / "split", **flags)
    assert tiny.saved_steps(tmp_path / "split") == ["step-00000001+0002"]
    tiny.train(tmp_path / "split", **flags, resume=True)
    assert tiny.results(tmp_path / "split") == tiny.results(tmp_path / "whole")


def test_on_policy_no_route_changes_and_evaluation_keeps_none(flags):
    run = tiny.make_run(**flags)
    row = step_metrics(run, train.step(run))
    assert row["routes_changed"] == 0 and row["logp_gap"] < 1e-5
    with sampler.up_to_date(run.sampler, run.policy, run.step):
        assert run.sampler.generate([[5]], [[0]], gpt.Sampling(2, ()))[0][0].routes is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_plan_counts_what_a_mixture_keeps_for_backward(lora_rank, dtype):
    config = gpt.GPTConfig(64, 64, 512, 2, 128, 4, 2, 32, 64, moe=MoE(16, 4, 96))
    cfg = replace(train.Config(), device="cpu", dtype=dtype, lora_rank=lora_rank, max_completion_length=120)
    model = empty_model(config, cfg, torch.device("cpu"), "plain", "policy")
    weights.load(model, weights.random_weights(config, 0)).to(model.dtype)  # so that no cast of a weight is counted
    own, kept = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        logp = token_logprobs(model, [gpt.Sample([1], [2] * 120)])
    measured = sum(size for address, size in kept.items() if address not in own)
    assert logp and 2 * 120 * memory.layer_bytes(cfg, config, 120) == approx(measured, rel=0.2)


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("BIG_MODELS"), reason="set BIG_MODELS=1: it takes 2.7 GB of disk and 12 of memory"
)
@torch.no_grad()
def test_the_real_granite():
    from plain_grpo.tasks.tokenizer import load_tokenizer

    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model, tokenizer = tiny.ours(name), load_tokenizer(pretrained.locate(name))
    (ids,) = tokenizer.encode([tokenizer.chat([{"role": "user", "content": "What is 48 and half of 48 together?"}])])
    logits, (got,) = tiny.logits(model, ids), tiny.sample(model, [ids], gpt.Sampling(24, tokenizer.stop_ids, 0), n=1)
    del model
    hf = tiny.theirs(name)
    expected = hf(torch.tensor([ids])).logits[0]
    print(f"largest difference {(logits - expected).abs().max():.2g}: {tokenizer.decode(got.ids)!r}")
    tiny.assert_near(logits, expected)
    assert got.ids == hf.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=24)[0, len(ids) :].tolist()
    hf.set_experts_implementation("eager")  # its grouped product has no fp64
    exact = hf.double()(torch.tensor([ids])).logits[0]  # what is left is rounding, of which transformers has as much
    assert (logits - exact).abs().max() < 2 * (expected - exact).abs().max()
