"""From a checkpoint in bf16, the model in bf16 or fp16 starts as that checkpoint, and follows small updates."""

import json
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


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def low(request):
    return request.param


@pytest.fixture
def flags(text_flags, in_bf16, low):
    """The rate is an equal share of a rounding step in both."""
    return text_flags | dict(model=in_bf16, dtype=name_of(low), learning_rate=1e-5 * finer(low))


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def finer(dtype):
    return torch.finfo(dtype).eps / torch.finfo(torch.bfloat16).eps


def vector(model):
    return torch.cat([p.detach().flatten().float() for p in model.parameters()])


def share(move, seen):
    return float(seen.double() @ move.double() / move.double().square().sum())


@pytest.mark.parametrize("value", [1.0, -0.25, 0.0201416015625])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_dither_changes_no_rounding_and_lets_any_move_through(value, direction, low):
    weight, move = torch.full((2_000_000,), value), direction * 1e-4 * value * finer(low)
    master = rounding.dither(weight, 0, "w", low)
    assert torch.equal(master.to(low).float(), weight)
    assert ((master + move).to(low).double() - weight).mean() == approx(move, rel=0.03)
    assert not torch.equal(master, rounding.dither(weight, 1, "w", low))
    assert not torch.equal(master, rounding.dither(weight, 0, "v", low))
    assert not rounding.dither(0 * weight, 0, "w", low).any()


def test_a_dither_changes_the_rounding_of_no_number_of_bf16(low):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    every = every[every.to(low).isfinite()].repeat(3, 1).T  # not contiguous, as GPT-2's matrices come
    assert rounding.needs_dither(every, low) and not rounding.needs_dither(every * 1.0001, low)
    assert torch.equal(rounding.dither(every, 0, "w", low).to(low), every.to(low))


def test_full_training(flags, low):
    checkpoint, run = vector(tiny.ours(flags["model"])).to(low).float(), tiny.make_run(**flags, beta=0.01)
    first = vector(run.policy)
    for model in (run.policy, run.sampler.model, run.reference):
        assert torch.equal(vector(model).to(low).float(), checkpoint)
    for _ in range(3):
        train.step(run)
    seen = share(vector(run.policy) - first, vector(run.sampler.model) - checkpoint)
    print(seen)
    assert 0.8 < seen < 1.2 and move_seen(run)["eval/move_seen"] == approx(seen, abs=0.15)


@pytest.mark.parametrize("from_an_earlier_release", [False, True])
def test_a_resume_draws_no_dither_and_still_measures_the_move(from_an_earlier_release, flags, monkeypatch):
    tiny.train("run", **flags, max_steps=1)
    if from_an_earlier_release:
        (first,) = Path("run").glob("checkpoint/*/first.safetensors")
        files = json.loads(first.with_name("state.json").read_text())["files"]
        tiny.edit_json(first.with_name("state.json"), files={k: v for k, v in files.items() if k != first.name})
        first.unlink()
    monkeypatch.delattr(rounding, "dither")
    tiny.train("run", **flags, max_steps=4, resume=True)
    assert tiny.read_lines("run/metrics.jsonl")[-1]["eval/move_seen"] == approx(1, abs=0.2)


def test_without_the_dither_the_log_shows_the_loss(flags, monkeypatch):
    monkeypatch.setattr(rounding, "masters", lambda initial, *_: initial)
    tiny.train("run", **flags)
    first, last = (row["eval/move_seen"] for row in tiny.read_lines("run/metrics.jsonl") if "eval/move_seen" in row)
    assert first is None and last < 0.3


def test_merged_adapters(flags, low):
    run = tiny.make_run(**flags, lora_rank=8, lora_alpha=64.0)
    linears = [m for m in run.policy.modules() if isinstance(m, lora.AdaptedLinear)]
    assert all(torch.equal(lora.merged_weight(m, low), m.weight) for m in linears)
    for _ in range(3):
        train.step(run)
    move = torch.cat([m.lora.matrix(m.lora.a, m.lora.b).detach().flatten() for m in linears])
    seen = torch.cat([(lora.merged_weight(m, low).float() - m.weight).flatten() for m in linears])
    print(share(move, seen))
    assert 0.8 < share(move, seen) < 1.2 and move_seen(run)["eval/move_seen"] == approx(1, abs=0.2)


@pytest.mark.parametrize("packed", [False, True])
@torch.no_grad()
def test_adapters_that_stay_apart(packed, flags, low, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0 if packed else 2**40)
    policy, generator = tiny.make_run(**flags, lora_rank=8).policy, torch.Generator().manual_seed(0)
    linear, x = policy.blocks[0].up, torch.randn(400, 128, generator=generator).to(low)
    with cpu_kernels.prepacked(policy, len(x)):
        before = linear(x).float()
        linear.lora.b.normal_(std=3e-5 * finer(low), generator=generator)
        seen = linear(x).float() - before
    move = x.float() @ linear.lora.matrix(linear.lora.a, linear.lora.b).T
    assert 0.8 < share(move.flatten(), seen.flatten()) < 1.2


@pytest.mark.parametrize(
    "more",
    [
        {},
        dict(export_dtype=True),
        dict(dtype="float32", export_dtype=True),
        dict(lora_rank=8, lora_alpha=64.0),
    ],
    ids=str,
)
def test_an_export_keeps_the_move_in_16_bits_and_a_resume_is_exact(more, flags, low):
    flags |= {name: name_of(low) if value is True else value for name, value in more.items()}
    start = tiny.make_run(**flags).policy
    policy = tiny.train("whole", **flags).policy
    base, exported = vector(tiny.ours(flags["model"])), vector(tiny.ours("whole")).to(low).float()
    if "lora_rank" in flags:
        weights = {name: p.detach().float() for name, p in policy.named_parameters()}
        policy.dtype = torch.float32
        lora.merge(policy, weights)
        move = torch.cat([w.flatten() for w in weights.values()]) - base
    else:
        move = vector(policy) - vector(start)
        assert flags["dtype"] == "float32" or torch.equal(exported, vector(policy).to(low).float())
    assert 0.8 < share(move, exported - base.to(low)) < 1.2
    for steps in (1, 3):
        tiny.train("split", **flags, max_steps=steps, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))
