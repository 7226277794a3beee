"""The packed, prompt-sharing, skipping update against a plain padded batch through transformers."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

import grpo
import model as gpt
import tiny
import train
from model import token_logprobs
from plain_grpo.config import Config
from plain_grpo.engine import cpu_kernels, pretrained
from plain_grpo.errors import UserError
from rollout import Completion, Rollout, microbatches, minibatches, packed_size


def completions(seed=0):
    """Ragged, off-policy, with a tied group, and with a prompt of one token."""
    rng, made = np.random.default_rng(seed), []
    for group, length in enumerate([1, 9, 30, 4]):
        prompt = rng.integers(0, 250, length).tolist()
        for n in [1, *rng.integers(2, 25, 3)]:
            logp, old, ref = -5.6 + 0.5 * rng.standard_normal((3, n))
            advantage = np.full(n, 0 if group == 3 else rng.standard_normal())
            ids = rng.integers(0, 250, n).tolist()
            made.append(Completion(prompt, ids, logp=logp, old=old, ref=ref, advantage=advantage, group=group))
    return made


def near(model, temperature=1.0):
    """The same, with old and reference log-probs that lie around the model's own, as in a run."""
    batch = completions()
    for c, row in zip(batch, token_logprobs(model, batch, temperature)[0].detach().numpy()):
        c.logp, c.old, c.ref = (row[: len(c.ids)] + 0.5 * (x + 5.6) for x in (c.logp, c.old, c.ref))
    return batch


def our_gradient(model, batch, **settings):
    model.zero_grad()
    train.backward(model, batch, Config(**{"microbatch_tokens": 10_000, "max_completion_length": 32} | settings))
    return tiny.gradient(model)


@pytest.mark.parametrize("settings", [{}, dict(beta=0.3, entropy_coef=0.2, temperature=0.7)], ids=str)
def test_equals_a_padded_batch_through_transformers(checkpoint, settings, monkeypatch):
    monkeypatch.setattr(gpt, "CHUNK", 7 * tiny.VOCAB)
    monkeypatch.setattr(gpt, "QUERY_BLOCK", 16)
    model, hf, cfg = tiny.ours(checkpoint), tiny.theirs(checkpoint), Config(**settings)
    batch = near(model, cfg.temperature)
    rows = [torch.tensor(c.prompt_ids + c.ids) for c in batch]
    logits = hf(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)).logits / cfg.temperature
    total = 0
    for c, row in zip(batch, logits.log_softmax(-1)):
        row = row[len(c.prompt_ids) - 1 :][: len(c.ids)]
        logp, entropy = row[range(len(c.ids)), c.ids], -(row.exp() * row).sum(-1)
        r, A, d = (logp - torch.tensor(c.old)).exp(), torch.tensor(c.advantage), torch.tensor(c.ref) - logp
        per_token = -torch.min(r * A, r.clamp(0.8, 1.2) * A) + cfg.beta * (d.exp() - d - 1) - cfg.entropy_coef * entropy
        total += per_token.sum() / sum(len(c.ids) for c in batch)
    total.backward()
    our_gradient(model, batch, **settings, microbatch_tokens=70)
    got = {
        k: g for name, p in model.named_parameters() for k, g in pretrained.to_hf(name, p.grad, model.config).items()
    }
    assert got.keys() == dict(hf.named_parameters()).keys()
    for name, p in hf.named_parameters():
        torch.testing.assert_close(got[name], p.grad, atol=1e-6, rtol=1e-4, msg=lambda text, name=name: name + text)


@pytest.mark.parametrize("by_onednn", [False, True])
@pytest.mark.parametrize("k", [0, 4])
def test_the_chunked_head_equals_autograd(k, by_onednn, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "MIN_HEAD_WORK", 0)
    vocabulary = gpt.Vocabulary(10, cpu_kernels._head_matmul if by_onednn else torch.matmul)
    monkeypatch.setattr(gpt, "CHUNK", 4 * 16)
    torch.manual_seed(0)
    hidden, weight, upstream = (
        torch.randn(9, 5).requires_grad_(),
        torch.randn(16, 5).requires_grad_(),
        torch.randn(9, 2),
    )
    order = torch.rand(9, 10).argsort(1)
    ids, kept = order[:, 0], order[:, :k].masked_fill(torch.arange(k) > torch.arange(9)[:, None], -1)
    got = gpt.ChunkedHead.apply(hidden, weight, gpt.Targets(ids, kept.int(), 0.7, vocabulary, True))
    logits = (hidden @ weight.T)[:, :10] / 0.7
    allowed = (kept[..., None] == torch.arange(10)).any(1) | (k == 0)
    picked = logits.where(allowed, -math.inf).log_softmax(1)[range(9), ids]
    expected = torch.stack([picked, torch.distributions.Categorical(logits=logits).entropy()], 1)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, (hidden, weight), upstream) for x in (got, expected)))


@pytest.mark.parametrize("name", [name for name in grpo.PRESETS if name != "bnpo"])
def test_microbatches_and_skipping_change_no_gradient(name, checkpoints, monkeypatch):
    model = tiny.ours(checkpoints["qwen3"])
    batch = near(model)
    expected = our_gradient(model, batch, **grpo.PRESETS[name])
    for tokens in (1, 45, 100):
        tiny.assert_near(our_gradient(model, batch, **grpo.PRESETS[name], microbatch_tokens=tokens), expected)
    monkeypatch.setattr(train, "needs_gradient", lambda c, cfg: True)
    tiny.assert_near(our_gradient(model, batch, **grpo.PRESETS[name]), expected)


def test_a_prompt_is_computed_once_and_a_tied_group_not_at_all(checkpoints):
    model, batch, rows = tiny.ours(checkpoints["llama"]), completions(), []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    our_gradient(model, batch)
    assert rows == [0 + 8 + 29 + sum(len(c.ids) for c in batch[:12])]


@pytest.mark.parametrize("flags, passes", [({}, 1), (dict(beta=0.1), 2), (dict(num_iterations=2), 3)], ids=str)
def test_no_pass_is_made_that_is_not_needed(text_flags, flags, passes, monkeypatch):
    run, calls = tiny.make_run(**text_flags, **flags), []
    monkeypatch.setattr(gpt, "token_logprobs", lambda *args: calls.append(1) or token_logprobs(*args))
    train.step(run)
    assert len(calls) == passes and (run.reference is None) == ("beta" not in flags)


@pytest.mark.parametrize("seed", range(5))
def test_dealing_keeps_every_completion_and_the_budget(seed):
    batch = completions(seed)
    for ranks, budget in [(1, 1), (1, 60), (2, 60), (3, 1000), (20, 40)]:
        dealt = microbatches(batch, ranks, budget)
        assert len(dealt) % ranks == 0 and sorted(id(c) for b in dealt for c in b) == sorted(map(id, batch))
        for b in dealt:
            size = sum(packed_size([c for c in b if c.group == g]) for g in {c.group for c in b})
            assert size <= budget or len(b) == 1


def test_the_sampler_and_the_trainer_agree_after_updates(checkpoint, text_flags):
    flags = dict(model=str(checkpoint), temperature=0.7, top_k=30, top_p=0.8, learning_rate=0.01, beta=0.1)
    run = tiny.make_run(**text_flags | flags)
    for step in range(4):
        (stats,) = train.step(run).updates
        assert stats["logp_gap"] / stats["tokens"] < 1e-5
        assert (stats["kl"] > 1e-6) == (step > 0), "GPT-2's dropout must be off, and the reference must not move"


@pytest.mark.parametrize("flags", [{}, dict(dtype="bfloat16"), dict(lora_rank=4), dict(lora_rank=4, dtype="bfloat16")])
def test_the_sampler_follows_one_huge_update(text_flags, flags):
    run = tiny.make_run(**text_flags | flags | dict(learning_rate=0.1))
    before = train.draw_rollout(run, 9, 0, run.env.notes).completions
    train.step(run)
    after = train.draw_rollout(run, 9, 0, run.env.notes).completions
    gap = lambda batch: (  # noqa: E731
        token_logprobs(run.policy, batch)[0][:, 0] - torch.tensor([c.logp[0] for c in batch])
    )
    assert gap(after).abs().max() < 0.1 < 0.5 < gap(before).abs().max()


def test_bf16_does_not_swallow_small_updates(text_flags, tmp_path):
    folder = tiny.save_checkpoint(tmp_path / "bf16", dtype=torch.bfloat16)
    run = tiny.make_run(**text_flags | dict(model=str(folder), dtype="bfloat16", learning_rate=1e-6))
    weight = run.policy.blocks[0].up.weight
    weight.data.fill_(0.02)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        train.optimizer_step(run)
    assert 0.02 - weight[0, 0].item() == approx(1e-4, rel=0.01)


def test_minibatches_have_their_own_denominators(checkpoints):
    batch = [replace(c, ids=[1, 2], advantage=np.ones(2), logp=None, old=None, ref=None) for c in completions()[:4]]
    model, rollout = tiny.ours(checkpoints["llama"]), Rollout([batch], [], [], 0)
    token_logprobs(model, batch[:1])[0].sum().backward()
    one = tiny.gradient(model)  # the four are alike
    for count, weight in [(1, -1 / 8), (2, -1 / 4)]:
        parts = minibatches(rollout, Config(minibatches=count, num_iterations=3))
        assert [len(part) for part in parts] == [4 // count] * (3 * count)
        tiny.assert_near(our_gradient(model, parts[0]), weight * len(parts[0]) * one)


def test_overlong_filtering_leaves_the_denominator(checkpoints):
    made = [Completion([1], [3] * n, finished=n == 2, logp=np.zeros(n), advantage=np.ones(n)) for n in (2, 6)]
    model, cfg = tiny.ours(checkpoints["llama"]), Config(mask_truncated_completions=True, microbatch_tokens=99)
    assert train.backward(model, minibatches(Rollout([made], [], [], 0), cfg)[0], cfg)["active_tokens"] == 2
    for aggregation in grpo.AGGREGATIONS:
        nothing = minibatches(Rollout([made[1:]], [], [], 0), cfg)[0]
        assert not our_gradient(model, nothing, aggregation=aggregation).any()


def test_the_optimizer_steps_when_everything_is_skipped():
    run = tiny.make_run(beta=0.0, num_iterations=1)
    train.step(run)
    run.env.rewards[0].function = lambda completions: [1.0] * len(completions)
    before = run.policy.head_weight.clone()
    (stats,) = train.step(run).updates
    assert stats["grad_norm"] == 0 and "tokens" not in stats
    assert not torch.equal(before, run.policy.head_weight), "Adam's momentum goes on"


def test_a_gradient_that_is_not_finite_is_skipped_and_then_stops_the_run():
    run = tiny.make_run(num_iterations=1)
    before = run.policy.head_weight.clone()
    run.policy.norm.weight.register_hook(lambda g: g * math.nan)
    for _ in range(4):
        train.step(run)
    assert (run.skipped, run.updates) == (4, 0) and torch.equal(before, run.policy.head_weight)
    with pytest.raises(UserError, match="not finite 5 times"):
        train.step(run)


@pytest.mark.parametrize("where, flag", [("token_logprobs", "microbatch_tokens"), ("generate", "slots")])
def test_out_of_memory_names_the_flag(where, flag, monkeypatch):
    run = tiny.make_run()
    monkeypatch.setattr(gpt, where, lambda *args: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=f"out of memory.*--{flag}"):
        train.step(run)
