"""The products by oneDNN, and those with weights that MKL has packed, against torch's own."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
import train
from plain_grpo.engine import cpu_kernels


def everywhere(monkeypatch, intel=False):
    monkeypatch.setattr(cpu_kernels, "ON_INTEL", intel)
    for name in ("MIN_WEIGHTS", "MIN_HEAD_WORK"):
        monkeypatch.setattr(cpu_kernels, name, 0)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        dict(microbatch_tokens=1),
        dict(lora_rank=2),
        dict(gradient_checkpointing=True),
        dict(model_impl="transformers"),
    ],
    ids=str,
)
def test_the_gradient_is_the_same(flags, text_flags, checkpoints, monkeypatch):
    flags = text_flags | flags | dict(model=str(checkpoints["qwen2"]), learning_rate=0.02)  # this one has biases
    run = tiny.make_run(**flags)
    batch = train.step(run).completions
    everywhere(monkeypatch)
    other = tiny.make_run(**flags)
    other.policy.load_state_dict(run.policy.state_dict())
    assert any(isinstance(module, cpu_kernels.OneDNNLinear) for module in other.policy.modules())
    train.backward(other.policy, batch, other.cfg)
    monkeypatch.setattr(cpu_kernels, "MIN_HEAD_WORK", 2**30)
    train.backward(run.policy, batch, run.cfg)
    tiny.assert_near(tiny.gradient(other.policy), tiny.gradient(run.policy))


@pytest.mark.parametrize("intel", [False, True])
@pytest.mark.parametrize(
    "family, flags",
    [("qwen2", {}), ("qwen2", dict(lora_rank=2)), ("qwen2", dict(lora_rank=2, merge_lora=False)), ("qwen3_moe", {}),
     ("qwen2", dict(beta=0.1, kl_estimator="exact", entropy_coef=0.1)), ("qwen2", dict(model_impl="transformers"))],
    ids=str,
)  # fmt: skip
def test_fp16_samples_and_learns_as_fp32_does(family, flags, intel, text_flags, checkpoints, monkeypatch):
    everywhere(monkeypatch, intel)
    flags = text_flags | flags | dict(model=str(checkpoints[family]), learning_rate=0.02)
    half, full = tiny.make_run(**flags, dtype="float16"), tiny.make_run(**flags)
    assert any(isinstance(module, cpu_kernels.OneDNNLinear) for module in half.policy.modules())
    train.step(half)  # so that the adapters have left 0, and the policy its reference
    batch = train.draw_rollout(half, 2, 0, {}).completions
    for i, c in enumerate(batch):
        c.advantage = np.full(c.length, 100.0 * (-1) ** i, np.float32)  # large, in place of a loss scale
    full.policy.load_state_dict(half.policy.state_dict())
    for run in (half, full):
        stats = train.backward(run.policy, batch, run.cfg, run.reference)
        assert stats["logp_gap"] / stats["tokens"] < 0.003
    tiny.assert_near(tiny.gradient(half.policy), tiny.gradient(full.policy), 0.02)


@pytest.mark.parametrize("intel", [False, True])
@pytest.mark.parametrize("packed_for", [1, 40, 300])
def test_a_packed_weight_takes_any_number_of_rows_and_any_bias(intel, packed_for, monkeypatch):
    everywhere(monkeypatch, intel)
    torch.manual_seed(0)
    weight = torch.randn(200, 136)
    packed = cpu_kernels._packed(weight, packed_for)
    for rows in (1, 2, 7, 32, 33, 1100):
        x = torch.randn(136, rows).T
        for bias in (None, torch.randn(200), torch.randn(rows, 200)):
            expected = x.double() @ weight.double().T + (0 if bias is None else bias)
            tiny.assert_near(packed(x, bias=bias), expected.float())


@pytest.mark.parametrize("intel", [False, True])
@pytest.mark.parametrize(
    "flags",
    [dict(slots=3), dict(lora_rank=2, merge_lora=False), pytest.param(dict(compile=True), marks=pytest.mark.slow)],
    ids=str,
)
def test_packed_weights_draw_the_same_tokens(flags, intel, text_flags, monkeypatch):
    expected = train.step(tiny.make_run(**text_flags)).completions
    everywhere(monkeypatch, intel)
    got = train.step(tiny.make_run(**text_flags | flags)).completions
    assert [c.ids for c in got] == [c.ids for c in expected]


@pytest.mark.parametrize("intel", [False, True])
def test_a_resumed_run_is_the_same(intel, text_flags, monkeypatch):
    everywhere(monkeypatch, intel)
    tiny.train("whole", **text_flags)
    for steps in (1, 3):
        tiny.train("split", **text_flags, max_steps=steps, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))


@pytest.mark.slow
def test_it_holds_under_compile(text_flags, monkeypatch):
    run = tiny.make_run(**text_flags)
    batch = train.step(tiny.make_run(**text_flags)).completions
    train.backward(run.policy, batch, run.cfg)
    everywhere(monkeypatch)
    other = tiny.make_run(**text_flags, compile=True)
    train.backward(other.policy, batch, other.cfg)
    tiny.assert_near(tiny.gradient(other.policy), tiny.gradient(run.policy))
