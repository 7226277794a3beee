"""The GPU path as far as a CPU can test it, and then, marked `gpu`, on a real card."""

import gc
import re
import subprocess
import sys
import weakref
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from unittest.mock import MagicMock, Mock

import pytest
import torch

import flash_stand_in
import graph_stand_in
import model as gpt
import tiny
import train
from model import Sampling, pad, token_logprobs
from plain_grpo import parallel
from plain_grpo.commands import gpu_check
from plain_grpo.config import Config
from plain_grpo.engine import pretrained, sharding
from plain_grpo.errors import UserError
from plain_grpo.run import selfcheck
from plain_grpo.sampling import cuda_graphs, replies, sampler, shared_prompts

CPU = torch.device("cpu")
PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3], list(range(20, 60))]
STOPS = tuple(range(0, 272, 12))


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in)
    monkeypatch.setattr(gpt, "torch_varlen", flash_stand_in.torch_varlen)
    monkeypatch.setattr(shared_prompts, "torch_varlen", flash_stand_in.torch_varlen)
    monkeypatch.setattr(cuda_graphs, "capture", graph_stand_in.capture)


def in_bf16(backend):
    return gpu_check._Path(CPU, torch.bfloat16, backend, graphs=True)


def assert_like_fp32(fast, checkpoint):
    """The tolerances are bf16's."""
    plain = tiny.ours(checkpoint)
    samples = tiny.sample(fast, PROMPTS, Sampling(12, STOPS), n=4, slots=5)
    (a, _, _), (b, _, _) = token_logprobs(fast, samples), token_logprobs(plain, samples)
    a.sum().backward(), b.sum().backward()
    tiny.assert_near(pad([s.logp for s in samples]), b, 0.01)
    tiny.assert_near(a.cpu(), b, 0.01)
    tiny.assert_near(tiny.gradient(fast).cpu(), tiny.gradient(plain), 0.06)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["flash", "torch"])
def test_flash_kernels_are_called_as_their_contract_asks(checkpoint, backend, dtype, stand_ins):
    assert_like_fp32(tiny.ours(checkpoint, dtype, backend), checkpoint)


def test_the_stand_in_is_strict(checkpoints, stand_ins):
    with pytest.raises(AssertionError, match="16-bit"):
        tiny.logits(tiny.ours(checkpoints["llama"], torch.float32, "flash"), [1, 2])


def test_torchs_own_kernel_takes_our_arguments():
    q, k = (torch.empty(n, h, 16, device="meta", dtype=torch.bfloat16) for n, h in ((9, 4), (13, 2)))
    cu = torch.empty(3, device="meta", dtype=torch.int32)
    assert gpt.torch_varlen(q, k, k, cu, cu, 5, 7)[0].shape == q.shape
    names = [a.name for a in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    assert gpt.torch_varlen(q, k, k, cu, cu, 5, 7, cu[:2])[1].shape == (4, 9)
    assert gpt.torch_varlen(q[:2], k, k, cu, cu, 1, 7, cu[:2])[0].shape == q[:2].shape
    assert names[3:10] == ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal", "return_debug_mask"]


@pytest.mark.parametrize(
    "device, capability, dtype, module, expected",
    [("cuda", (9, 0), torch.bfloat16, flash_stand_in, "flash"), ("cuda", (8, 0), torch.bfloat16, None, "torch"),
     ("cuda", (8, 0), torch.bfloat16, sys, "torch"), ("cuda", (7, 5), torch.float32, flash_stand_in, "plain"),
     ("cuda", (9, 0), torch.float32, flash_stand_in, "plain"), ("mps", None, torch.float32, None, "plain")],
)  # fmt: skip
def test_the_choice_of_backend(device, capability, dtype, module, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert gpt.choose_backend(torch.device(device), dtype)[0] == expected


@pytest.mark.parametrize("flag", ["allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"])
def test_a_run_keeps_cublas_from_rounding_partial_sums(flag):
    setattr(torch.backends.cuda.matmul, flag, True)
    tiny.make_run()
    assert not getattr(torch.backends.cuda.matmul, flag)


class OnlyMeta(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not isinstance(result, torch.Tensor) or result.is_meta, f"{function} made a tensor on the host"
        return result


@pytest.mark.parametrize("settings", [{}, dict(temperature=0), dict(temperature=0.7, top_k=9, top_p=0.9)], ids=str)
def test_a_decode_step_never_waits_for_the_device_nor_leaves_it(checkpoint, settings):
    """A meta tensor has no values: reading one, or a shape that depends on one, raises."""
    model = pretrained.skeleton(pretrained.read_config(checkpoint))
    model.dtype = torch.bfloat16
    slots = gpt.allocate_slots(model, 4, 10, 6, settings.get("top_k", 0))
    held = list(vars(slots).values())
    with torch.no_grad(), OnlyMeta():
        gpt.decode_step(model, slots, Sampling(6, (1, 2), **settings))
    assert all(a is b for a, b in zip(held, vars(slots).values())), "a graph needs its tensors to stay in place"
    with pytest.raises(RuntimeError, match="meta"):
        gpt.decode_eagerly(model, slots, 4, Sampling(6, (1, 2)))


def test_the_stand_in_for_a_graph_keeps_addresses_and_host_values():
    total, weight, held = torch.zeros(3), torch.nn.Parameter(torch.ones(())), dict(x=torch.ones(()), number=1)

    def step():
        total.add_(torch.stack([held["x"] * weight, torch.ones(()) * held["number"], torch.ones(()) * int(held["x"])]))

    replay = graph_stand_in.capture(step, None)
    assert total.tolist() == [1, 1, 1], "the warm-up computes, and the capture does not"
    held["x"].fill_(10)
    held["number"] = 10
    replay()
    assert total.tolist() == [11, 2, 2], "only the change in place is seen"
    held["x"], weight.data = torch.tensor(100.0), torch.tensor(100.0)
    replay()
    assert total.tolist() == [21, 3, 3]


def with_a_stale_address(model, slots, sampling):
    gpt.decode_step(model, slots, sampling)
    slots.token = slots.token.clone()


def with_a_frozen_value(model, slots, sampling):
    slots.length.copy_(torch.tensor(slots.length.tolist()))
    gpt.decode_step(model, slots, sampling)


@pytest.mark.parametrize("step", [with_a_stale_address, with_a_frozen_value])
def test_a_step_that_no_graph_can_hold_fails_the_self_check(step, checkpoints, stand_ins, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "decode_step", step)
    with pytest.raises(UserError, match=r"failed its self-check.*--no-cuda_graphs"):
        trusted(checkpoints["qwen2"])


def test_buckets():
    assert [cuda_graphs.bucket(live, 40) for live in (1, 8, 9, 16, 17, 33, 40)] == [8, 8, 16, 16, 32, 40, 40]
    assert cuda_graphs.bucket(2, 3) == 3
    assert [cuda_graphs.batch_size(live, 70) for live in (1, 8, 9, 17, 33, 48, 49, 65)] == [
        8,
        8,
        16,
        32,
        48,
        48,
        64,
        70,
    ]


def test_past_the_most_graphs_only_powers_of_two_are_added(checkpoints, stand_ins, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 1)
    model = tiny.ours(checkpoints["llama"])
    graphs = cuda_graphs.Graphs(gpt.allocate_slots(model, 130, 1, 2))
    for rows in (40, 70, 100, 35):
        gpt.generate(model, [[5]], [list(range(rows))], Sampling(2, ()), graphs.slots, graphs.decode)
    assert [rows for rows, _, _ in graphs.replays] == [48, 128]


@pytest.mark.parametrize("backend", ["flash", "torch"])
def test_shared_prompts_pass_the_self_check_in_a_graph_unless_a_kernel_is_wrong(
    backend, checkpoints, stand_ins, monkeypatch, capsys
):
    config, cfg = pretrained.read_config(checkpoints["qwen2"]), Config(dtype="bfloat16")
    assert selfcheck.check_sharing(config, cfg, CPU, backend).share_prompts is None
    with_lse = flash_stand_in.with_lse
    monkeypatch.setattr(
        flash_stand_in, "with_lse", lambda *qkv: (with_lse(*qkv)[0], 0 * with_lse(*qkv)[1].clamp(max=9))
    )
    assert selfcheck.check_sharing(config, cfg, CPU, backend).share_prompts is False
    assert "failed its self-check" in capsys.readouterr().out
    with pytest.raises(UserError, match="--share_prompts cannot be used"):
        selfcheck.check_sharing(config, replace(cfg, share_prompts=True), CPU, backend)


@pytest.mark.parametrize("backend", ["flash", "torch"])
def test_the_kernel_reads_a_shared_prompt_once_for_each_kv_head_and_no_freed_place(
    backend, checkpoints, stand_ins, monkeypatch
):
    model, read, with_lse = tiny.ours(checkpoints["qwen2"], torch.bfloat16, backend), [], flash_stand_in.with_lse
    slots = shared_prompts.allocate(model, 8, 2, 4, 40, 3)
    model.generate(
        [PROMPTS[2], PROMPTS[1]], [[0, 1, 2, 3]] * 2, Sampling(3, ()), slots
    )  # both places have had a prompt
    monkeypatch.setattr(flash_stand_in, "with_lse", lambda q, k, v: read.append((q.shape, len(k))) or with_lse(q, k, v))
    model.generate([PROMPTS[2]], [[0, 1, 2, 3]], Sampling(1, ()), slots)
    folded = 4 * 2, 2, 8  # seats x query heads of a KV head, KV heads, D
    assert [keys for shape, keys in read if shape == folded] == [39, 0] * 2


def test_with_shared_prompts_a_greedy_evaluation_gets_their_memory_as_plain_slots(checkpoints, stand_ins):
    model, prompts = tiny.ours(checkpoints["qwen2"], torch.bfloat16, "flash"), [[p + 1] * 6 for p in range(16)]
    make = partial(shared_prompts.within_plan, 16, 8)
    kept = sampler.Sampler(model, 16, cuda_graphs.Graphs(make(model, 16, 6, 12, 0, 8)), group=8, make_slots=make)
    first = kept.graphs.slots
    for count, group, rows in [
        (2, 8, 16),
        (3, 1, 16),
        (16, 1, 11),
        (2, 8, 16),
    ]:  # 3 places, and (3 6 + 16 12) // 18 rows
        seeds, sampling = [list(range(group))] * count, Sampling(12, (), temperature=float(group > 1))
        samples = [s for g in kept.generate(prompts[:count], seeds, sampling) for s in g]
        tiny.assert_near(pad([s.logp for s in samples]), tiny.ours(checkpoints["qwen2"]).logprobs(samples)[0], 0.01)
        assert len(kept.graphs.slots.done) == rows and kept.graphs.slots.room == 18
        assert isinstance(kept.graphs.slots, shared_prompts.SharedSlots) == (rows == 16)
        assert count != 3 or kept.graphs.slots is first, "ReMax's few greedy rows cost no new graphs"


@pytest.mark.parametrize("backend", ["flash", "torch"])
def test_gpu_check_plays_an_episode_on_a_long_prompt(backend, checkpoints, stand_ins, monkeypatch):
    config = pretrained.read_config(checkpoints["qwen2"])
    for shared in (False, True):
        gpu_check._episode(config, in_bf16(backend), shared, 100)
    monkeypatch.setattr(replies, "_read", lambda *args: None)
    with pytest.raises(ArithmeticError):
        gpu_check._episode(config, in_bf16(backend), False, 100)


@pytest.mark.parametrize("rows", [3, 20, 64])
def test_replaying_padded_buckets_gives_the_eager_samples(checkpoint, rows, stand_ins, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "SHORTEST_SPAN", 8)
    model, prompts = tiny.ours(checkpoint), [*PROMPTS, [7] * 290]  # the last reaches the end of the context
    graphs = cuda_graphs.Graphs(gpt.allocate_slots(model, rows, 290, 30, top_k=50))
    seeds = [[100 * p + g for g in range(7)] for p in range(4)]
    for sampling in (Sampling(30, STOPS, top_k=50), Sampling(30, STOPS, 0.0), Sampling(30, STOPS, top_k=50)):
        got = [s for g in gpt.generate(model, prompts, seeds, sampling, graphs.slots, graphs.decode) for s in g]
        expected = tiny.sample(model, prompts, sampling, n=7, slots=28)
        assert [s.ids for s in got] == [s.ids for s in expected]
        torch.testing.assert_close(pad([s.logp for s in got]), pad([s.logp for s in expected]), atol=1e-4, rtol=0)
    assert {size for size, _, _ in graphs.replays} <= {8, 16, 32, rows}


@pytest.mark.parametrize("where", ["the self-check", "a kept cache", "a cache for each call"])
def test_a_capture_that_fails_stops_the_run_and_names_the_way_out(where, checkpoints, stand_ins, monkeypatch):
    def refuse(step, pool):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graphs, "capture", refuse)
    model = tiny.ours(checkpoints["llama"])
    graphs = cuda_graphs.Graphs(gpt.allocate_slots(model, 2, 40, 4)) if where == "a kept cache" else None
    with pytest.raises(UserError, match=r"--no-cuda_graphs\.\n\(operation not permitted"):
        if where == "the self-check":
            trusted(checkpoints["llama"])
        else:
            sampler.Sampler(model, 2, graphs, captures_anew=not graphs).generate([[5]], [[0]], Sampling(4, STOPS))


def test_torchs_kernel_needs_no_graph_for_each_length(checkpoints, stand_ins, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "SHORTEST_SPAN", 8)
    model, sampling = tiny.ours(checkpoints["qwen2"], torch.bfloat16, "torch"), Sampling(40, ())
    graphs = cuda_graphs.Graphs(gpt.allocate_slots(model, 8, 40, 40))
    gpt.generate(model, [[5]], [[0, 1]], sampling, graphs.slots, graphs.decode)
    assert list(graphs.replays) == [(8, 80, sampling)]


@pytest.mark.parametrize("anew", [False, True])
def test_graphs_follow_merged_adapters_and_a_long_cache_is_let_go(anew, text_flags, stand_ins, monkeypatch):
    flags, caches = text_flags | dict(lora_rank=2, learning_rate=0.02), []
    eager, run = tiny.make_run(**flags, merge_lora=False), tiny.make_run(**flags)
    if anew:
        run.sampler.captures_anew = True
    else:
        run.sampler.graphs = cuda_graphs.Graphs(gpt.allocate_slots(run.sampler.model, run.sampler.slots, 60, 8))

    def watched(model, slots, sampling):
        caches.append(weakref.ref(slots.cache._base))
        gpt.decode_step(model, slots, sampling)

    monkeypatch.setattr(cuda_graphs, "decode_step", watched)
    for _ in range(3):
        got, expected = train.step(run).completions, train.step(eager).completions
        assert [c.ids for c in got] == [c.ids for c in expected]
        tiny.assert_near(pad([c.logp for c in got]), pad([c.logp for c in expected]))
        assert (caches[-1]() is None) == anew


def test_each_set_of_graphs_has_its_own_stream(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", object)
    stream = cuda_graphs.side_stream
    assert stream((0, 1)) is stream((0, 1)) and stream((0, 1)) is not stream((0, 2))
    stream.cache_clear()


@pytest.mark.slow
def test_gpu_check_rehearses_with_no_more_than_torch_and_transformers(tmp_path, monkeypatch):
    absent = ["tiktoken", "matplotlib", "chardet", "trl", "datasets", "peft", "flash_attn"]
    tiny.user_file("site/sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    flags = f"FLAGS=--rehearse --output {tmp_path}/report.txt"
    subprocess.run(["make", "-C", tiny.ROOT, "gpu-check", "BIN=nowhere", f"PYTHON={sys.executable}", flags], check=True)
    report = (tmp_path / "report.txt").read_text()
    assert re.findall(r"(?m)^ok +([^:(]*[^:( ])", report) == 2 * [
        "plain attention, eager", "experts, eager", "experts that get no token", "fp32 logits",
        "log-probs at 256 rows", "an episode on a long prompt", "the same with --share_prompts", "FSDP on one rank",
        "a small GPT learns the copy task", "--compile", "8 rows, generate", "8 rows, eager", "8 rows, compiled",
    ] + ["FSDP on two ranks"]  # fmt: skip
    assert re.findall(r"(?m)^in (\w+);", report) == ["bfloat16", "float16"]
    assert report.count("times as fast as generate") == 4 and "\n0 failed" in report


@pytest.mark.parametrize(
    "capability, paths",
    [((7, 5), [(torch.float32, "plain"), (torch.float16, "plain")]),
     ((9, 0), [(torch.bfloat16, "flash"), (torch.float16, "flash")])],
)  # fmt: skip
def test_gpu_check_takes_the_paths_of_its_card(capability, paths, stand_ins, monkeypatch):
    card = dict(is_available=True, device_count=1, get_device_capability=capability, get_device_name="Some Card")
    for name, value in (card | dict(get_device_properties=Mock(total_memory=16e9))).items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))
    monkeypatch.setattr(parallel, "start", torch.device)
    monkeypatch.setattr(gpu_check, "save_random_model", lambda folder, _: tiny.save_checkpoint(folder))
    parts = "_kernels _many_rows _episode _on_one_rank _learns _timings _gpu_tests".split()  # noqa: SIM905
    for name in parts:
        monkeypatch.setattr(gpu_check, name, Mock(return_value=None))
    gpu_check._check(gpu_check._Flags("report.txt"))
    assert [call.args[2][1:3] for call in gpu_check._kernels.call_args_list] == paths
    assert [getattr(torch, call.args[3]) for call in gpu_check._timings.call_args_list] == [d for d, _ in paths]
    assert any(call.args[2] for call in gpu_check._episode.call_args_list) == (capability >= (8, 0)), "shared prompts"


def test_gpu_check_tries_every_kernel_and_reports_a_wrong_one(checkpoints, stand_ins, monkeypatch, tmp_path):
    monkeypatch.setattr(gpt, "torch_varlen", lambda q, *args: [2 * flash_stand_in.torch_varlen(q, *args)[0]])
    report = gpu_check._Report(tmp_path / "report.txt")
    gpu_check._kernels(report, pretrained.read_config(checkpoints["qwen2"]), in_bf16("flash"))
    verdicts = re.findall(r"(?m)^(ok|FAILED) +(\w+) attention", report.path.read_text())
    assert (
        verdicts == [("ok", "flash")] * 2 + [("FAILED", "torch")] * 2 + [("ok", "plain")] * 2 and report.failures == 2
    )


def test_gpu_check_finds_one_wrong_row_of_256(checkpoints, stand_ins, monkeypatch):
    def last_row_lost(*args, cached_attention=gpt.cached_attention):
        attend = cached_attention(*args)
        return lambda layer, q, k, v: attend(layer, q, k, v) * (torch.arange(len(q)) < 255)[:, None, None]

    config = pretrained.read_config(checkpoints["qwen2"])
    gpu_check._many_rows(config, in_bf16("plain"))
    monkeypatch.setattr(gpt, "cached_attention", last_row_lost)
    with pytest.raises(ArithmeticError, match="row 255"):
        gpu_check._many_rows(config, in_bf16("plain"))


def test_gpu_check_shards_a_model_on_one_rank_and_finds_a_wrong_gradient(checkpoints, monkeypatch):
    def halving(model, device, shard=sharding.shard):
        shard(model, device)
        for block in model.blocks:
            block.qkv.register_full_backward_hook(lambda _, d_input, d_output: (d_input[0] / 2,))

    config = pretrained.read_config(checkpoints["qwen2"])
    gpu_check._on_one_rank(config, in_bf16("plain"))
    monkeypatch.setattr(sharding, "shard", halving)
    with pytest.raises(ArithmeticError, match="gradients"):
        gpu_check._on_one_rank(config, in_bf16("plain"))
    assert not torch.distributed.is_initialized()


def trusted(checkpoint):
    config = replace(pretrained.read_config(checkpoint), head_dim=64)
    return selfcheck.check_gpu(config, torch.bfloat16, CPU, "flash", True)


def test_the_self_check_accepts_a_right_kernel(checkpoint, stand_ins, capsys):
    assert trusted(checkpoint) == ("flash", True) and "WARNING" not in capsys.readouterr().err


def top_left(q, k, v, causal, attend=flash_stand_in.attend):
    return attend(q, k[: len(q)], v[: len(q)], True) if causal else attend(q, k, v, False)


def no_key_gradient(q, k, v, causal, attend=flash_stand_in.attend):
    return attend(q, k.detach(), v, causal)


@pytest.mark.parametrize(
    "target, fault",
    [("attend", top_left), ("attend", no_key_gradient), ("flash_attn_with_kvcache", lambda q, *a, **k: q)],
)
def test_wrong_attention_falls_back_loudly(target, fault, checkpoints, stand_ins, monkeypatch, capsys):
    monkeypatch.setattr(flash_stand_in, target, fault)
    backend = "plain" if target == "attend" else "torch"  # the stand-ins of both kernels use `attend`
    assert trusted(checkpoints["qwen2"]) == (backend, True)
    assert f"falling back to the {backend} kernels" in capsys.readouterr().err


def test_torchs_kernel_takes_over_from_a_flash_attn_that_cannot_launch(checkpoints, stand_ins, monkeypatch, capsys):
    kernel = Mock(side_effect=RuntimeError("no kernel image"))
    monkeypatch.setitem(sys.modules, "flash_attn", Mock(flash_attn_varlen_func=kernel, flash_attn_with_kvcache=kernel))
    assert trusted(checkpoints["qwen2"]) == ("torch", True)
    assert "no kernel image" in capsys.readouterr().err


@pytest.mark.parametrize("capability, build", [((7, 0), "cu126"), ((6, 1), "cu126"), ((12, 0), "cu130")])
def test_a_card_without_kernels_is_told_which_build_has_them(capability, build, monkeypatch):
    card = dict(device_count=1, set_device=None, get_device_capability=capability, get_device_name="Some Card")
    for name, value in card.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))
    failure = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", Mock(side_effect=failure))
    with pytest.raises(UserError, match=f"no kernels for the Some Card.*pip install.*{build}"):
        parallel.start("cuda")


@pytest.mark.parametrize("fails", [False, True])
def test_no_garbage_is_collected_during_a_capture(fails, monkeypatch):
    collecting = []

    @contextmanager
    def graph(*args, **kwargs):
        yield
        collecting.append(gc.isenabled())
        if fails:
            raise RuntimeError

    monkeypatch.setattr(cuda_graphs, "side_stream", Mock())
    with monkeypatch.context() as patch, suppress(RuntimeError):
        patch.setattr(torch, "cuda", MagicMock(graph=graph))
        cuda_graphs.capture(lambda: collecting.append(gc.isenabled()), None)
    assert collecting == [True, False, False] and gc.isenabled()


def test_a_graph_that_does_nothing_stops_the_run(checkpoints, stand_ins, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "capture", lambda step, pool: lambda: None)
    with pytest.raises(UserError, match=r"does not advance.*--no-cuda_graphs"):
        trusted(checkpoints["qwen2"])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
def test_the_real_kernels_pass_the_self_check(checkpoint, dtype):
    device, config = torch.device("cuda"), replace(pretrained.read_config(checkpoint), head_dim=64)
    dtype = dtype or (torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float32)
    best = gpt.choose_backend(device, dtype)[0]
    for backend in {best, "torch" if best == "flash" else "plain"}:
        assert selfcheck.check_gpu(config, dtype, device, backend, True) == (backend, True)
        assert_like_fp32(tiny.ours(checkpoint, dtype, backend).to(device), checkpoint)


@pytest.mark.gpu
def test_plain_logits_have_a_gradient_in_16_bits(checkpoints):
    model, layout = tiny.ours(checkpoints["llama"], torch.float16).cuda(), gpt.Layout([(3, [])], "cuda")
    logits = model(torch.tensor([5, 6, 7]).cuda(), layout.positions(), gpt.packed_attention(layout, "plain"))
    logits.logsumexp(-1).sum().backward()
    assert logits.dtype == torch.float32 and model.head_weight.grad.any()


@pytest.mark.gpu
def test_real_graphs_give_the_cpus_samples(checkpoint):
    model, sampling = tiny.ours(checkpoint).cuda(), Sampling(12, STOPS)
    graphs = cuda_graphs.Graphs(gpt.allocate_slots(model, 20, 40, 12))
    seeds = [[100 * p + g for g in range(9)] for p in range(3)]
    got = [s.ids for g in gpt.generate(model, PROMPTS, seeds, sampling, graphs.slots, graphs.decode) for s in g]
    assert got == [s.ids for s in tiny.sample(tiny.ours(checkpoint), PROMPTS, sampling, n=9)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", [{}, dict(lora_rank=4, gradient_checkpointing=True), dict(beta=0.1, top_k=20), dict(dtype="float16")]
)
def test_a_run_on_the_card(text_flags, flags, tmp_path):
    for steps in (2, 4):
        tiny.train(tmp_path / "run", **text_flags | flags, device="cuda", max_steps=steps, resume=True)
    gaps = [row["logp_gap"] for row in tiny.read_lines(tmp_path / "run" / "metrics.jsonl") if "reward" in row]
    assert len(gaps) == 4 and max(gaps) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{}, dict(fsdp=True)])
def test_two_cards(text_flags, flags, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    tiny.train(tmp_path / "one", **text_flags, max_steps=1)
    tiny.command("train.py", ranks=2, **text_flags | flags, dtype="float32", max_steps=1, output_dir="two")
    one, two = (tiny.read_lines(tmp_path / name / "metrics.jsonl")[1]["grad_norm"] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)
    tiny.command("train.py", ranks=2, **text_flags | flags | dict(prompts_per_step=1, num_generations=3, minibatches=3),
                 max_steps=1, output_dir="uneven")  # fmt: skip
    assert tiny.read_lines(tmp_path / "uneven" / "metrics.jsonl")[1]["logp_gap"] < 0.05
