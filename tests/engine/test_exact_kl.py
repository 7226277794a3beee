"""--kl_estimator exact, against plain autograd on transformers' models, and against numbers worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

import model as gpt
import tiny
import train
from plain_grpo.engine import exact_kl
from plain_grpo.errors import UserError

EXACT = dict(kl_estimator="exact", beta=0.7, temperature=0.8)


def of_two_tokens(policy, reference):
    """The KL and its gradient on the policy's logits."""
    logits, theirs = (torch.tensor([p]).log().clamp(min=gpt.NEVER) for p in (policy, reference))
    ids = torch.zeros(1, dtype=torch.long)
    targets = exact_kl.WithKL(ids, ids.new_empty(1, 0), 1.0, gpt.Vocabulary(2), False, lambda rows: theirs.clone())
    kl = gpt.ChunkedHead.apply(logits.requires_grad_(), torch.eye(2), targets)[0, 2]
    return kl.item(), torch.autograd.grad(kl, logits)[0][0].tolist()


def test_the_worked_numbers():
    assert of_two_tokens([1.0, 0.0], [0.5, 0.5]) == (approx(0.693, abs=5e-4), [0, 0])
    assert of_two_tokens([0.5, 0.5], [0.9, 0.1])[1] == approx([-0.5493, 0.5493], abs=5e-5)


def plain_loss(policy, reference, batch, cfg):
    """The whole loss and the sum of the KL, by a row for each completion and all of its logits at once."""
    total, kl_sum = 0, 0
    for c in batch:
        ids = torch.tensor([c.prompt_ids + c.ids[:-1]])
        logp, logq = (
            (model(ids).logits[0, -len(c.ids) :, : tiny.N_IDS] / cfg.temperature).log_softmax(-1)
            for model in (policy, reference)
        )
        kl, entropy = (logp.exp() * (logp - logq.detach())).sum(-1), -(logp.exp() * logp).sum(-1)
        picked = logp[range(len(c.ids)), c.ids]
        if c.kept is not None:
            picked = picked - logp.gather(1, torch.from_numpy(c.kept).long()).logsumexp(-1)
        gain = torch.from_numpy(c.advantage) * (picked - picked.detach()).exp()
        total, kl_sum = total + (cfg.beta * kl - gain - cfg.entropy_coef * entropy).sum(), kl_sum + kl.sum().item()
    return total / sum(len(c.ids) for c in batch), kl_sum


CAPPED = dict(family="gemma2", sliding_window=4, head_dim=8, final_logit_softcapping=2.0)
TEACHERS = {
    "wider, with more spare rows": dict(family="qwen2", hidden_size=64, num_hidden_layers=3, vocab_size=288),
    "experts": dict(family="granitemoe"),
    "capped logits": CAPPED,
    "a head with a bias": dict(family="phi", tie_word_embeddings=False),
}


@pytest.mark.parametrize(
    "student, teacher, flags",
    [({}, teacher, {}) for teacher in TEACHERS.values()]
    + [(student, dict(family="qwen2"), {}) for student in (CAPPED, dict(family="granitemoe"))]
    + [({}, dict(family="qwen2"), dict(entropy_coef=0.1, top_k=20, gradient_checkpointing=True))],
    ids=[*TEACHERS, "a capped student", "a student with experts", "with entropy and top-k"],
)
def test_value_and_gradient_are_autograds_on_any_split(student, teacher, flags, text_flags, tmp_path, monkeypatch):
    folders = [str(tiny.save_checkpoint(tmp_path / name, **kind)) for name, kind in dict(a=student, b=teacher).items()]
    run = tiny.make_run(**text_flags | EXACT | flags | dict(model=folders[0], reference_model=folders[1]))
    batch = train.draw_rollout(run, 1, 0, run.env.notes).completions
    for i, c in enumerate(batch):
        c.advantage = np.full(c.length, i % 3 - 1, np.float32)
    hf = tiny.theirs(folders[0])
    loss, kl_sum = plain_loss(hf, tiny.theirs(folders[1]), batch, run.cfg)
    loss.backward()

    for tokens, chunk in ((10_000, gpt.CHUNK), (40, 12 * tiny.VOCAB), (1, tiny.VOCAB)):
        monkeypatch.setattr(gpt, "CHUNK", chunk)
        run.policy.zero_grad()
        stats = train.backward(run.policy, batch, replace(run.cfg, microbatch_tokens=tokens), run.reference)
        assert (stats["loss"], stats["kl"]) == approx((loss.item(), kl_sum), rel=1e-5)
        if student is CAPPED:
            tiny.assert_near(tiny.gradient(run.policy), tiny.gradient(hf))
        else:
            tiny.assert_near(*tiny.gradients_beside(run.policy, hf))


def test_loras_reference_is_the_base(text_flags):
    flags = text_flags | EXACT | dict(lora_rank=2, learning_rate=0.05)
    runs = [tiny.make_run(**flags), tiny.make_run(**flags, reference_model=flags["model"])]
    kls = [[train.step(run).updates[0]["kl"] for _ in range(3)] for run in runs]
    assert kls[0] == approx(kls[1], rel=1e-5, abs=1e-6) and kls[0][2] > 0.1
    tiny.assert_near(*(torch.cat([p.flatten() for p in run.policy.parameters() if p.requires_grad]) for run in runs))


def test_no_more_than_a_chunk_of_logits_is_ever_made(text_flags, monkeypatch):
    run, rows, product = tiny.make_run(**text_flags | EXACT), [], gpt.Vocabulary.fp32_product
    batch = train.step(run).completions
    monkeypatch.setattr(gpt, "CHUNK", 5 * tiny.VOCAB)
    monkeypatch.setattr(gpt.Vocabulary, "fp32_product", lambda self, a, b: rows.append(len(a)) or product(self, a, b))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        train.backward(run.policy, batch, run.cfg, run.reference)
    assert max(rows) == 5 and not [shape for shape in saved if shape[-1:] in ((tiny.VOCAB,), (tiny.N_IDS,))]


def test_in_an_episode_only_the_models_own_tokens_count(text_flags, checkpoints):
    flags = dict(interaction=lambda turn: "+" * turn, stop=list("abcdefghijklmnopqrstuv"), max_completion_length=40)
    run = tiny.make_run(**text_flags | EXACT | flags | dict(reference_model=str(checkpoints["qwen2"])))
    c = next(c for c in train.draw_rollout(run, 1, 0, run.env.notes).completions if not c.mask.all())
    own, whole = (
        exact_kl.logprobs_and_kl(run.policy, run.reference, [s], 0.8)[3][0]
        for s in (c, gpt.Sample(c.prompt_ids, c.ids))
    )
    torch.testing.assert_close(own, whole[torch.from_numpy(c.mask)])


def test_a_run_without_a_reward_evaluates_the_kl(text_flags, checkpoints, tmp_path, capsys):
    teacher = str(checkpoints["qwen2"])
    run = tiny.train("run", **text_flags | EXACT | dict(reference_model=teacher, reward_funcs=["none"], eval_size=3))
    first, *_, last = tiny.read_lines("run/metrics.jsonl")
    lines = [line for line in tiny.read_lines("run/eval_samples.jsonl") if line["step"] == 0]
    batch = [train.Completion(line["prompt_ids"], line["completion_ids"]) for line in lines]
    kl_sum = plain_loss(tiny.theirs(text_flags["model"]), tiny.theirs(teacher), batch, run.cfg)[1]
    assert first["eval/kl"] == approx(kl_sum / sum(len(c.ids) for c in batch), rel=1e-5)
    assert first["eval/accuracy"] is None and math.isfinite(last["eval/kl"])
    assert f"KL {last['eval/kl']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [(EXACT | dict(kl_in="reward"), "Use --kl_in loss"), (dict(reward_funcs=["none"]), "there is no reward"),
     (EXACT | dict(reward_funcs=["none"], reference_model="m", dynamic_sampling=True), "this run has none")],
)  # fmt: skip
def test_refusals(flags, message, text_flags):
    with pytest.raises(UserError, match=message):
        tiny.train("run", **text_flags | flags)
