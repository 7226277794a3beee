"""--optimizer: each is torch's own, learns, and resumes exactly."""

from pathlib import Path

import pytest
import torch

import tiny
import train
from plain_grpo import cli
from plain_grpo.engine import pretrained
from plain_grpo.errors import UserError

HAS_MUON = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon needs torch 2.9")
OPTIMIZERS = [dict(optimizer="adamw"), dict(optimizer="sgd"), pytest.param(dict(optimizer="muon"), marks=HAS_MUON)]


@pytest.mark.slow
@pytest.mark.parametrize("flags", OPTIMIZERS, ids=str)
def test_it_learns_the_toy_task(flags):
    train.train(cli.resolve(flags | dict(output_dir="run")))
    assert tiny.read_lines("run/metrics.jsonl")[-1]["eval/accuracy"] > 0.9


@pytest.mark.parametrize("flags", [*OPTIMIZERS[1:], dict(optimizer="sgd", momentum=0.9)], ids=str)
def test_it_resumes_bit_for_bit(flags, text_flags):
    flags = text_flags | flags | dict(weight_decay=0.1, warmup_steps=2, eval_every=0)
    tiny.train("whole", **flags, max_steps=4)
    for steps in (2, 4):
        tiny.train("split", **flags, max_steps=steps, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))
    has_momentum = any(Path("whole").glob("checkpoint/*/optimizer_momentum_buffer.safetensors"))
    assert has_momentum == (flags["optimizer"] == "muon" or "momentum" in flags)


def test_sgd_steps_down_the_gradient(text_flags):
    run = tiny.make_run(**text_flags | dict(optimizer="sgd", learning_rate=0.5, max_grad_norm=0))
    before = [p.detach().clone() for p in run.policy.parameters()]
    for p in run.policy.parameters():
        p.grad = torch.ones_like(p)
    train.optimizer_step(run)
    torch.testing.assert_close(list(run.policy.parameters()), [p - 0.5 for p in before])


@HAS_MUON
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe"])
def test_muon_is_torchs_on_the_checkpoints_separate_matrices(family, text_flags, checkpoints):
    flags = dict(model=str(checkpoints[family]), optimizer="muon", weight_decay=0.1, max_grad_norm=0)
    run, generator = tiny.make_run(**text_flags | flags), torch.Generator().manual_seed(0)

    def apart(of):
        parts = [pretrained.to_hf(name, of(p), run.policy.config, True) for name, p in run.policy.named_parameters()]
        named = {name: x for part in parts for name, x in part.items()}
        for name in [name for name, x in named.items() if x.ndim == 3]:  # all of a layer's experts in one tensor
            x = named.pop(name)
            halves = x.chunk(2, 1) if "gate_up" in name else [x]
            named |= {f"{name}.{h}.{e}": matrix for h, half in enumerate(halves) for e, matrix in enumerate(half)}
        return {name: x.clone() for name, x in named.items()}

    start, theirs = apart(torch.Tensor.detach), apart(torch.Tensor.detach)
    matrices = [name for name, x in theirs.items() if "_proj" in name and x.ndim == 2]
    optimizers = [torch.optim.Muon([theirs[n] for n in matrices], 1e-3, 0.1, adjust_lr_fn="match_rms_adamw")]
    optimizers += [
        torch.optim.AdamW([x], weight_decay=0.1 * (x.ndim > 1)) for n, x in theirs.items() if n not in matrices
    ]
    for _ in range(3):
        for p in run.policy.parameters():
            p.grad = torch.randn(p.shape, generator=generator)
        for name, grad in apart(lambda p: p.grad).items():
            theirs[name].grad = grad
        train.optimizer_step(run)
        for optimizer in optimizers:
            optimizer.step()
    for name, x in apart(torch.Tensor.detach).items():
        tiny.assert_near(x - start[name], theirs[name] - start[name], 1e-4)


@HAS_MUON
def test_it_is_muons_bf16_that_makes_an_experts_update_depend_on_the_batches(text_flags, checkpoints, monkeypatch):
    def updates(**sizes):
        run = tiny.make_run(**text_flags | dict(model=str(checkpoints["qwen3_moe"]), optimizer="muon"), **sizes)
        before = {p: p.detach().clone() for p in run.policy.parameters() if p.ndim == 3}
        train.step(run), train.step(run)
        return [expert for p, start in before.items() for expert in p.detach() - start]

    def gap():
        return max((a - b).norm() / b.norm() for a, b in zip(updates(), updates(slots=5, microbatch_tokens=45)))

    in_bf16 = gap()
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert gap() < 5e-4 < in_bf16


def test_muon_is_refused_on_a_torch_without_it(monkeypatch):
    monkeypatch.delattr(torch.optim, "Muon", raising=False)
    with pytest.raises(UserError, match=r"needs torch 2\.9"):
        tiny.train("run", optimizer="muon")


@pytest.mark.parametrize(
    "flags, message",
    [(dict(optimizer="muon", lora_rank=2), "muon .* --lora_rank"),
     pytest.param(dict(optimizer="muon", model_impl="transformers"), "muon .* through transformers", marks=HAS_MUON),
     (dict(optimizer="sgd"), "sgd needs a --learning_rate"), (dict(momentum=1.0), "--momentum must be below 1")],
)  # fmt: skip
def test_refusals(flags, message, text_flags):
    del text_flags["learning_rate"]
    with pytest.raises(UserError, match=message):
        tiny.train("run", **text_flags | flags)
