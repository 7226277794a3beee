"""The memory plan, and the benchmark that measures beside it."""

from dataclasses import replace

import pytest
import torch
import yaml

import tiny
from model import GPTConfig, Sample, allocate_slots
from plain_grpo import cli
from plain_grpo.commands.bench import peers
from plain_grpo.commands.bench.workloads import WORKLOADS, Job
from plain_grpo.config import Config
from plain_grpo.engine import lora
from plain_grpo.engine.pretrained import skeleton
from plain_grpo.run import memory
from rollout import fill

SEVEN_B = GPTConfig(152064, 151665, 32768, 28, 3584, 28, 4, 128, 18944, tied=False, qkv_bias=True)
GPU = Config(device="cuda", dtype="bfloat16", max_completion_length=512)


def test_the_t4_recipe_is_planned_to_leave_a_quarter_of_the_card_free():
    qwen = GPTConfig(151936, 151665, 32768, 24, 896, 14, 2, 64, 4864, qkv_bias=True)
    cfg = cli.resolve(dict(config=tiny.ROOT / "recipes" / "gsm8k_t4.yaml", device="cuda", merge_lora=True))
    assert memory.peak(memory.plan(cfg, qwen, 300, 1, flash=False), cfg) < 0.75 * 15.8e9  # 300 tokens of prompt


def test_the_cache_of_the_worked_example():
    config = GPTConfig(100, 100, 8192, 32, 4096, 32, 8, 128, 64)
    model = skeleton(config)
    model.dtype = torch.bfloat16
    cfg = replace(GPU, slots=1, microbatch_tokens=1, max_completion_length=8000)
    assert memory.plan(cfg, config, 192, 1)["KV cache"] == allocate_slots(model, 1, 192, 8000).cache.nbytes == 2**30


def test_fixed_costs_are_sixteen_bytes_a_parameter_over_the_shards():
    cfg = replace(GPU, slots=1, microbatch_tokens=1)
    for ranks, fsdp in [(8, False), (8, True)]:
        parts = memory.plan(replace(cfg, fsdp=fsdp), SEVEN_B, 100, ranks)
        assert parts["weights"] + parts["gradients"] + parts["optimizer"] == 16 * 7_615_616_512 / (8 if fsdp else 1)
        assert parts["sampler copy"] == 2 * 7_615_616_512


def test_what_is_not_given_is_chosen_to_fit_and_what_is_given_stays():
    cfg = replace(GPU, lora_rank=16)
    small, large, given = (
        memory.choose(c, SEVEN_B, 256, 256, 1, size, ("sample", "update"))
        for c, size in ((cfg, 26e9), (cfg, 200e9), (replace(cfg, slots=99), 26e9))
    )
    assert memory.peak(memory.plan(small, SEVEN_B, 256, 1), small) < 26e9
    assert small.slots < large.slots == 256 and small.microbatch_tokens < large.microbatch_tokens and given.slots == 99


def test_a_cpu_decodes_a_whole_step_at_once_only_if_a_quarter_of_its_memory_holds_the_cache():
    granite = GPTConfig(100352, 100352, 32768, 28, 1024, 16, 4, 64, 2048)  # 160 rows of 512 tokens take 2.3 GB
    cfg = Config(device="cpu", dtype="bfloat16", lora_rank=4, max_completion_length=384, share_prompts=False)
    slots = [memory.choose(cfg, granite, 128, 160, 1, size, ("sample", "update")).slots for size in (10e9, 9e9)]
    assert slots == [160, 64]


def test_the_plan_is_for_the_attention_kernel_in_use(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 66e9)
    cfg, given = replace(GPU, lora_rank=16, max_completion_length=2048), (SEVEN_B, 256, 0, torch.device("cuda"))
    flash, torchs, plain = (memory.fit(cfg, *given, backend, ("update",)) for backend in ("flash", "torch", "plain"))
    assert plain.microbatch_tokens < flash.microbatch_tokens == torchs.microbatch_tokens


def test_a_long_prompt_is_computed_once_where_memory_allows():
    small = GPTConfig(49152, 49152, 32768, 30, 576, 9, 3, 64, 1536)
    cfg = Config(device="cpu", dtype="float32", max_completion_length=16)
    group = [Sample([1] * 10_000, [2] * 16) for _ in range(cfg.num_generations)]
    budgets = [memory.choose(cfg, small, 10_000, 8, 1, size, ("update",)).microbatch_tokens for size in (64e9, 1e9)]
    assert [len(fill(group, budget)) for budget in budgets] == [1, 8]


def test_the_benchmark_has_the_sizes_of_the_gsm8k_recipe():
    recipe = yaml.safe_load((tiny.ROOT / "recipes" / "gsm8k_granite_cpu.yaml").read_text())
    settings = Job("ours", WORKLOADS["gsm8k_recipe"], "", [], "cpu", "bfloat16").arguments()[0]
    for name in ("prompts_per_step", "num_generations", "max_completion_length", "lora_rank"):
        assert settings[name] == recipe[name]


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid", "granitemoe"])
def test_in_the_benchmark_trl_trains_as_many_weights_as_we_do(family, checkpoints):
    peft, ours = pytest.importorskip("peft"), tiny.ours(checkpoints[family])
    theirs = peft.get_peft_model(tiny.theirs(checkpoints[family]), peft.LoraConfig(r=4, target_modules=peers._ADAPTED))
    lora.add_lora(ours, 4, 4)
    assert sum(p.numel() for p in ours.parameters() if p.requires_grad) == theirs.get_nb_trainable_parameters()[0]


@pytest.mark.slow
def test_the_benchmark_runs_on_every_side(tmp_path):
    pytest.importorskip("trl")
    model = tiny.save_checkpoint(tmp_path / "model")
    out = tiny.command(
        "plain_grpo.commands.bench", model=model, workloads=["long_tail"], peers=["trl", "generate"], against=tiny.ROOT
    ).stdout
    assert "ours / against" in out and "the other checkout drew the same tokens" in out
    assert "ours / trl" in out and "ours / generate" in out and "peak memory" in out


@pytest.mark.slow
def test_the_benchmark_times_a_waiting_reward_with_and_without_overlap(checkpoints):
    out = tiny.command("plain_grpo.commands.bench", model=checkpoints["llama"], workloads=["waiting_reward"]).stdout
    assert "two ranks, in turns" in out and "two ranks, overlapped" in out
