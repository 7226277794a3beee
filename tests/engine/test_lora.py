"""--lora_rank against PEFT, and --gradient_checkpointing against none."""

import pytest
import torch

import tiny
import train
from model import token_logprobs
from plain_grpo.engine import lora
from plain_grpo.errors import UserError

IDS = list(range(10, 40))


@torch.no_grad()
def check_exports(policy, checkpoint, folder):
    peft = pytest.importorskip("peft")
    expected, base = tiny.logits(policy, IDS), tiny.theirs(checkpoint)(torch.tensor([IDS])).logits[0]
    assert (expected - base).abs().max() > 0.1
    for model in (
        tiny.theirs(folder / "model"),
        peft.PeftModel.from_pretrained(tiny.theirs(checkpoint), folder / "adapter"),
    ):
        torch.testing.assert_close(model(torch.tensor([IDS])).logits[0], expected, atol=1e-4, rtol=0)
    with lora.disabled(policy):
        torch.testing.assert_close(tiny.logits(policy, IDS), base, atol=1e-4, rtol=0)


def test_the_base_is_frozen_and_both_exports_load(checkpoint, text_flags, tmp_path):
    flags = dict(model=str(checkpoint), lora_rank=3, lora_alpha=6.0, learning_rate=0.01, weight_decay=0.1)
    check_exports(tiny.train(tmp_path / "run", **text_flags | flags).policy, checkpoint, tmp_path / "run")


def test_bf16_does_not_round_the_exported_base_and_a_changed_base_is_refused(text_flags, tmp_path):
    base = tiny.save_checkpoint(tmp_path / "base")
    flags = text_flags | dict(model=str(base), lora_rank=2, dtype="bfloat16", resume=True)
    tiny.train(tmp_path / "run", **flags)
    assert torch.equal(tiny.ours(tmp_path / "run").embed.weight, tiny.ours(base).embed.weight)
    tiny.save_checkpoint(base, dtype=torch.bfloat16)
    with pytest.raises(UserError, match="content of --model"):
        tiny.train(tmp_path / "run", **flags)


def test_the_reference_is_the_base(text_flags):
    run = tiny.make_run(**text_flags | dict(lora_rank=2, beta=0.1, learning_rate=0.01))
    train.step(run)
    c = train.step(run).completions[0]
    base = tiny.make_run(**text_flags).policy
    assert run.reference.policy is run.policy and c.ref == pytest.approx(
        token_logprobs(base, [c])[0][0].tolist(), abs=1e-5
    )
    assert abs(c.ref - c.logp).max() > 0.01


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}])
def test_checkpointing_keeps_less_and_gives_the_same_gradient(text_flags, flags):
    gradients, kept = [], []
    for checkpointing in (False, True):
        run = tiny.make_run(**text_flags | flags, gradient_checkpointing=checkpointing)
        batch, sizes = train.step(run).completions, []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            train.backward(run.policy, batch, run.cfg)
        gradients.append(tiny.gradient(run.policy))
        kept.append(sum(sizes))
    tiny.assert_near(*gradients)
    assert kept[1] < kept[0] / 2
