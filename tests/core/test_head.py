"""ChunkedHead, trained and frozen and in each precision, against autograd in fp64."""

import math

import pytest
import torch

import model as gpt
import tiny

TOKENS, WIDTH, IDS, ROWS = 23, 16, 45, 48
ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def in_pieces(monkeypatch):
    monkeypatch.setattr(gpt, "CHUNK", 5 * ROWS)
    monkeypatch.setattr(gpt, "HEAD_SLICE", 20)
    torch.manual_seed(0)


def head_and_targets(dtype, frozen, k=0, temperature=1.0, with_entropy=False):
    hidden, weight = torch.randn(TOKENS, WIDTH).to(dtype), (torch.randn(ROWS, WIDTH) / 2).to(dtype)
    order = torch.rand(TOKENS, IDS).argsort(1)
    kept = order[:, :k].masked_fill(torch.arange(k) > torch.arange(TOKENS)[:, None], -1)
    targets = gpt.Targets(order[:, 0], kept.int(), temperature, gpt.Vocabulary(IDS), with_entropy)
    return hidden.requires_grad_(), weight.requires_grad_(not frozen), targets


def by_autograd(hidden, weight, t):
    logits = (hidden.double() @ weight.double().T)[:, : t.vocabulary.n_ids] / t.temperature
    allowed = (t.kept[..., None] == torch.arange(logits.shape[1])).any(1) | (t.kept.shape[1] == 0)
    picked = logits.where(allowed, -math.inf).log_softmax(1)[range(len(hidden)), t.ids]
    return torch.stack([picked, t.with_entropy * torch.distributions.Categorical(logits=logits).entropy()], 1).float()


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "how", [{}, dict(temperature=0.7), dict(k=4, temperature=1.3), dict(with_entropy=True)], ids=str
)
def test_scores_and_gradients(dtype, frozen, how):
    hidden, weight, targets = head_and_targets(dtype, frozen, **how)
    got, expected = gpt.ChunkedHead.apply(hidden, weight, targets), by_autograd(hidden, weight, targets)
    tiny.assert_near(got, expected, 1e-6)
    upstream, inputs = torch.randn(TOKENS, 2), [hidden] if frozen else [hidden, weight]
    for ours, theirs in zip(*(torch.autograd.grad(x, inputs, upstream) for x in (got, expected))):
        tiny.assert_near(ours.float(), theirs.float(), ROUNDING[dtype])


@pytest.mark.parametrize("frozen, passes", [(True, 1), (False, 2 - 5 / TOKENS)])
def test_a_frozen_head_makes_its_logits_once_and_no_head_is_copied_to_fp32(frozen, passes):
    hidden, weight, targets = head_and_targets(torch.bfloat16, frozen)
    in_fp32 = []

    def matmul(a, b):
        in_fp32.extend([(len(a), b.shape[1])] * (b.dtype == torch.float32))
        return a @ b

    targets.vocabulary = gpt.Vocabulary(IDS, matmul)
    gpt.ChunkedHead.apply(hidden, weight, targets).sum().backward()
    assert sum(rows * ids for rows, ids in in_fp32) == pytest.approx(passes * TOKENS * ROWS)
    assert max(ids for _, ids in in_fp32) == gpt.HEAD_SLICE


@pytest.mark.parametrize("settings", [{}, dict(temperature=0), dict(top_k=5, top_p=0.9)], ids=str)
def test_drawing_a_few_rows_at_a_time_changes_nothing(settings, monkeypatch):
    logits, noise, sampling = torch.randn(TOKENS, IDS), torch.rand(TOKENS, 2), gpt.Sampling(1, (), **settings)
    at_once = gpt.Vocabulary(IDS).choose(logits.clone(), noise, sampling)
    monkeypatch.setattr(gpt, "CPU_LOGITS", 5 * IDS)
    torch.testing.assert_close(gpt.Vocabulary(IDS).choose(logits, noise, sampling), at_once)


def test_in_fp16_a_frozen_head_keeps_the_tail_of_a_sure_token():
    """Each other token has a probability of 2e-8, which fp16 rounds to 0. Together they are all of the gradient."""
    hidden, weight = torch.tensor([[17.7, 0.0]]).half().requires_grad_(), torch.tensor([[0.0, 1.0]]).repeat(50_000, 1)
    weight[-1] = torch.tensor([1.0, 0.0])  # last, or even fp32 would lose a part of the tail as it sums
    targets = gpt.Targets(torch.tensor([49_999]), torch.zeros(1, 0).int(), 1.0, gpt.Vocabulary(len(weight)), False)
    got, expected = (head(hidden, weight.half(), targets)[0, 0] for head in (gpt.ChunkedHead.apply, by_autograd))
    tiny.assert_near(*(torch.autograd.grad(x, hidden)[0].float() for x in (got, expected)), 0.02)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("upstream", [1e7, math.nan])
def test_in_fp16_an_overflow_reaches_the_gradient(frozen, upstream):
    hidden, weight, targets = head_and_targets(torch.float16, frozen)
    (upstream * gpt.ChunkedHead.apply(hidden, weight, targets)[7, 0]).backward()
    assert not hidden.grad[7].isfinite().all()
