"""The cached, batched, refilled sampler against one that has no cache and takes one completion at a time."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

import model as gpt
import tiny
from model import Sampling, allocate_slots, generate, pad, token_logprobs
from plain_grpo.engine import cpu_kernels

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3], [1, 2, 3], list(range(20, 170))]
STOPS = tuple(range(0, 272, 9))  # many, so that lengths are ragged


@torch.no_grad()
def naive(hf, prompt, seed, s):
    noise, ids, logps, entropies = np.random.default_rng(seed).random((s.max_new_tokens, 2), np.float32), [], [], []
    for u, v in noise:
        p = (hf(torch.tensor([prompt + ids])).logits[0, -1].double() / (s.temperature or 1)).softmax(0).numpy()
        entropies.append(-(p * np.log(p)).sum())
        order = np.argsort(-p)[: s.top_k or None]
        order = order[: np.searchsorted(np.cumsum(p[order]) / p[order].sum(), s.top_p) + 1]
        p = np.where(np.isin(np.arange(len(p)), order), p, 0) / p[order].sum()
        block = np.searchsorted(np.cumsum([p[:256].sum(), p[256:].sum()]), u, "right")
        inside = np.cumsum(p[256 * block : 256 * block + 256])
        ids.append(int(256 * block + np.searchsorted(inside, v * inside[-1], "right") if s.temperature else p.argmax()))
        logps.append(np.log(p[ids[-1]]))
        if ids[-1] in s.stop_ids:
            break
    return ids, logps, entropies


@pytest.mark.parametrize(
    "settings", [{}, dict(temperature=0), dict(temperature=0.7, top_k=20, top_p=0.8), dict(top_p=0.5)], ids=str
)
def test_equals_a_naive_sampler(checkpoint, settings):
    sampling, hf = Sampling(10, STOPS, **settings), tiny.theirs(checkpoint)
    for i, got in enumerate(tiny.sample(tiny.ours(checkpoint), PROMPTS, sampling)):
        ids, logp, entropy = naive(hf, PROMPTS[i // 3], 100 * (i // 3) + i % 3, sampling)
        assert (got.prompt_ids, got.ids, got.finished) == (PROMPTS[i // 3], ids, ids[-1] in STOPS)
        assert got.logp == approx(logp, abs=1e-4) and got.entropy == approx(entropy, abs=1e-4)


def test_slots_and_prefill_batches_change_nothing(checkpoint, monkeypatch):
    model, sampling = tiny.ours(checkpoint), Sampling(16, STOPS)
    expected = [s.ids for s in tiny.sample(model, PROMPTS, sampling, n=5, slots=20)]
    assert len({len(ids) for ids in expected}) > 4
    monkeypatch.setattr(gpt, "PREFILL_TOKENS", 5)
    for slots in (1, 3, 7, 64):
        assert [s.ids for s in tiny.sample(model, PROMPTS, sampling, n=5, slots=slots)] == expected


def test_junk_in_the_cache_has_no_effect(checkpoints):
    model, sampling = tiny.ours(checkpoints["llama"]), Sampling(8, STOPS)
    clean, dirty = (allocate_slots(model, 3, 150, 8) for _ in range(2))
    dirty.cache.normal_(std=1e3)
    a, b = (generate(model, PROMPTS, [[1, 2]] * 4, sampling, slots) for slots in (clean, dirty))
    assert [s.ids for group in a for s in group] == [s.ids for group in b for s in group]


def test_a_prompt_is_prefilled_once_and_finished_rows_leave(checkpoints):
    model, rows = tiny.ours(checkpoints["llama"]), []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    samples = tiny.sample(model, PROMPTS, Sampling(16, STOPS), n=5, slots=6)
    assert sum(rows) == sum(len(p) - 1 for p in PROMPTS) + sum(len(s.ids) for s in samples)


def test_prepacked_weights_change_nothing(checkpoint, monkeypatch):
    model, sampling = tiny.ours(checkpoint), Sampling(8, STOPS)
    expected = tiny.sample(model, PROMPTS, sampling)
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0)
    with cpu_kernels.prepacked(model, 4):
        got = tiny.sample(model, PROMPTS, sampling)
    assert [s.ids for s in got] == [s.ids for s in expected]
    assert tiny.logits(model, [1, 2]).requires_grad, "the trainer must get the real products back"


def fixed_logits(checkpoints, values, n_ids=None):
    """A model whose logits are `values` wherever it is asked."""
    config = replace(tiny.ours(checkpoints["gpt2"]).config, vocab_size=len(values), n_ids=n_ids or len(values))
    model = gpt.GPT(replace(config, tied=False)).requires_grad_(False)
    model.norm.weight.zero_(), model.norm.bias.fill_(1 / config.width)
    model.head.weight.copy_(torch.tensor(values)[:, None])
    return model


def test_temperature_is_on_both_sides(checkpoints):
    model = fixed_logits(checkpoints, [0, math.log(2)])
    ones = [s for s in tiny.sample(model, [[0]], Sampling(1, (), 0.5), n=9) if s.ids == [1]]
    assert (ones[0].logp[0], token_logprobs(model, ones[:1], 0.5)[0].item()) == approx((-0.2231, -0.2231), abs=1e-4)


def test_top_p_is_on_both_sides(checkpoints):
    model = fixed_logits(checkpoints, np.log([0.5, 0.3, 0.15, 0.05]).tolist())
    samples = tiny.sample(model, [[0]], Sampling(20, (), top_k=4, top_p=0.75), n=400, slots=400)
    counts = Counter(i for s in samples for i in s.ids)
    assert counts.keys() == {0, 1} and counts[0] / 8000 == approx(0.625, abs=0.02)  # 3.7 standard errors
    expected = pad([np.log(np.array([0.625, 0.375])[s.ids]) for s in samples[:5]])
    torch.testing.assert_close(pad([s.logp for s in samples[:5]]), expected)
    torch.testing.assert_close(token_logprobs(model, samples[:5])[0], expected)


def test_draws_follow_the_distribution_across_blocks():
    probs = torch.zeros(1000)
    probs[[3, 255, 256, 700, 999]] = torch.tensor([0.1, 0.2, 0.3, 0.15, 0.25])
    grid = torch.cartesian_prod(*[(torch.arange(60) + 0.5) / 60] * 2)
    torch.testing.assert_close(gpt.draw(probs.expand(3600, -1), grid).bincount() / 3600, probs)
    assert gpt.draw(probs.expand(2, -1), torch.tensor([[0, 0], [1 - 2**-24] * 2])).tolist() == [3, 999]


def test_spare_rows_are_never_sampled_and_never_counted(checkpoints):
    model = fixed_logits(checkpoints, [0.0] * 15 + [100.0], n_ids=10)
    samples = tiny.sample(model, [[0]], Sampling(10, ()), n=20)
    assert {i for s in samples for i in s.ids} == set(range(10))
    assert samples[0].logp == approx(-math.log(10))
    assert token_logprobs(model, samples)[0].numpy() == approx(-math.log(10))


def test_a_stop_in_the_last_place_counts_and_any_stop_id_ends(checkpoints):
    samples = tiny.sample(fixed_logits(checkpoints, [0.0] * 8), [[2]], Sampling(2, (2, 7)), n=200, slots=64)
    assert all(s.finished == (s.ids[-1] in (2, 7)) and not {2, 7} & set(s.ids[:-1]) for s in samples)
    assert {(len(s.ids), s.ids[-1]) for s in samples if s.finished} == {(1, 2), (1, 7), (2, 2), (2, 7)}


def test_log_softmax_is_not_taken_in_bf16(checkpoints):
    model = fixed_logits(checkpoints, [0.0] * 151_936).bfloat16()
    model.dtype = torch.bfloat16
    (s,) = tiny.sample(model, [[0]], Sampling(1, ()), n=1)
    assert (s.logp[0], token_logprobs(model, [s])[0].item()) == approx((-11.9312, -11.9312), abs=1e-4)


def test_a_prompt_that_does_not_fit_is_never_cut(checkpoints):
    with pytest.raises(ValueError, match="context"):
        tiny.sample(tiny.ours(checkpoints["gpt2"]), [[1] * 313], Sampling(8, ()))
