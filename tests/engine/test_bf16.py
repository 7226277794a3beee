"""From a checkpoint in bf16, the model in bf16 starts as that checkpoint, and follows small updates."""

from pathlib import Path

import pytest
import torch
from pytest import approx

import tiny
import train
from plain_grpo.engine import cpu_kernels, lora, rounding
from plain_grpo.run.state import move_seen


@pytest.fixture(scope="module")
def in_bf16(tmp_path_factory):
    """Weights as small as a real model's, and enough of them that a share of 2% can be counted."""
    folder = tiny.save_checkpoint(tmp_path_factory.mktemp("bf16"), hidden_size=128, intermediate_size=512)
    model = tiny.theirs(folder)
    for p in model.parameters():
        p.data *= 0.2 if p.ndim > 1 else 1
    model.bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def flags(text_flags, in_bf16):
    return text_flags | dict(model=in_bf16, dtype="bfloat16", learning_rate=1e-5)


def vector(model):
    return torch.cat([p.detach().flatten().float() for p in model.parameters()])


def share(move, seen):
    return float(seen.double() @ move.double() / move.double().square().sum())


@pytest.mark.parametrize("value", [1.0, -0.25, 0.0201416015625])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_dither_changes_no_rounding_and_lets_any_move_through(value, direction):
    weight, move = torch.full((2_000_000,), value), direction * 1e-4 * value
    master = rounding.dither(weight, 0, "w")
    assert torch.equal(master.bfloat16().float(), weight)
    assert ((master + move).bfloat16().double() - weight).mean() == approx(move, rel=0.03)
    assert not torch.equal(master, rounding.dither(weight, 1, "w")) and not rounding.dither(0 * weight, 0, "w").any()


def test_full_training(flags):
    checkpoint, run = vector(tiny.ours(flags["model"])), tiny.make_run(**flags, beta=0.01)
    first = vector(run.policy)
    for model in (run.policy, run.sampler.model, run.reference):
        assert torch.equal(vector(model).bfloat16().float(), checkpoint)
    for _ in range(3):
        train.step(run)
    seen = share(vector(run.policy) - first, vector(run.sampler.model) - checkpoint)
    print(seen)
    assert 0.8 < seen < 1.2 and move_seen(run)["eval/move_seen"] == approx(seen, abs=0.15)


def test_without_the_dither_the_log_shows_the_loss(flags, monkeypatch):
    monkeypatch.setattr(rounding, "masters", lambda initial, seed: initial)
    tiny.train("run", **flags)
    first, last = (row["eval/move_seen"] for row in tiny.read_lines("run/metrics.jsonl") if "eval/move_seen" in row)
    assert first is None and last < 0.3


def test_merged_adapters(flags):
    run = tiny.make_run(**flags, lora_rank=8, lora_alpha=64.0)
    linears = [m for m in run.policy.modules() if isinstance(m, lora.AdaptedLinear)]
    assert all(torch.equal(lora.merged_weight(m, torch.bfloat16), m.weight) for m in linears)
    for _ in range(3):
        train.step(run)
    move = torch.cat([m.lora.matrix(m.lora.a, m.lora.b).detach().flatten() for m in linears])
    seen = torch.cat([(lora.merged_weight(m, torch.bfloat16).float() - m.weight).flatten() for m in linears])
    print(share(move, seen))
    assert 0.8 < share(move, seen) < 1.2 and move_seen(run)["eval/move_seen"] == approx(1, abs=0.2)


@pytest.mark.parametrize("packed", [False, True])
@torch.no_grad()
def test_adapters_that_stay_apart(packed, flags, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0 if packed else 2**40)
    policy, generator = tiny.make_run(**flags, lora_rank=8).policy, torch.Generator().manual_seed(0)
    linear, x = policy.blocks[0].up, torch.randn(400, 128, generator=generator).bfloat16()
    with cpu_kernels.prepacked(policy, len(x)):
        before = linear(x).float()
        linear.lora.b.normal_(std=3e-5, generator=generator)
        seen = linear(x).float() - before
    move = x.float() @ linear.lora.matrix(linear.lora.a, linear.lora.b).T
    assert 0.8 < share(move.flatten(), seen.flatten()) < 1.2


@pytest.mark.parametrize(
    "more",
    [
        {},
        dict(export_dtype="bfloat16"),
        dict(dtype="float32", export_dtype="bfloat16"),
        dict(lora_rank=8, lora_alpha=64.0),
    ],
    ids=str,
)
def test_an_export_keeps_the_move_in_bf16_and_a_resume_is_exact(more, flags):
    flags |= more
    start = tiny.make_run(**flags).policy
    policy = tiny.train("whole", **flags).policy
    base, exported = vector(tiny.ours(flags["model"])), vector(tiny.ours("whole")).bfloat16().float()
    if "lora_rank" in flags:
        weights = {name: p.detach().float() for name, p in policy.named_parameters()}
        policy.dtype = torch.float32
        lora.merge(policy, weights)
        move = torch.cat([w.flatten() for w in weights.values()]) - base
    else:
        move = vector(policy) - vector(start)
        assert flags["dtype"] == "float32" or torch.equal(exported, vector(policy).bfloat16().float())
    assert 0.8 < share(move, exported - base) < 1.2
    for steps in (1, 3):
        tiny.train("split", **flags, max_steps=steps, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))
