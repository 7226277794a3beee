"""The maths of grpo.py as an executable specification: hand values, exact expectations and properties."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

import grpo
import rollout
import toy_copy_task
from grpo import PRESETS, Objective, Tokens
from model import GPT, pad

NAN = math.nan


def tensor(x):
    return torch.as_tensor(x, dtype=torch.float64)


def advantages(rewards, greedy=None, **settings):
    return grpo.advantages(tensor(rewards), Objective(**settings), None if greedy is None else tensor(greedy))


def batch(lengths, advantage, logp=-1.0, width=None, **others):
    """On-policy and at the reference, unless `old`, `sampled` or `ref` say otherwise."""
    mask = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    full = lambda x: tensor(x).expand(mask.shape).clone()  # noqa: E731
    advantage = tensor(advantage)
    columns = {name: full(others.get(name, logp)) for name in ("old", "sampled", "ref")}
    return Tokens(
        logp=full(logp).requires_grad_(),
        entropy=full(others.get("entropy", 0.0)).requires_grad_(),
        advantage=full(advantage[:, None] if advantage.ndim == 1 else advantage),
        mask=mask,
        **columns,
    )


def loss_and_gradient(t, max_length=4, split=None, **settings):
    """The loss of one optimizer step, in the micro-batches `split`, and its gradient in the log-probs."""
    cfg, lengths = Objective(**settings), t.mask.sum(1).tolist()
    split = split or [list(range(len(lengths)))]
    weights = grpo.token_weights([[lengths[i] for i in rows] for rows in split], max_length, cfg)
    parts = [t.map(lambda x, rows=rows: x[rows]) for rows in split]
    total = sum(grpo.loss(part, w, cfg)[0] for part, w in zip(parts, weights))
    return total.item(), torch.autograd.grad(total, t.logp)[0]


def random_batch(seed, width=7):
    g = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 8, (6,), generator=g).tolist()
    noise = lambda: torch.nn.functional.pad(torch.randn(6, 7, generator=g), (0, width - 7))  # noqa: E731
    logp = -1 - noise().abs()
    others = {name: logp + 0.3 * noise() for name in ("old", "sampled", "ref")}
    return batch(lengths, torch.randn(6, generator=g), logp, width, **others)


# --- advantages


@pytest.mark.parametrize(
    "G, right, winner, loser",
    [(6, 2, 1.29, -0.65), (8, 1, 2.47, -0.35), (8, 2, 1.62, -0.54), (8, 4, 0.94, -0.94), (2, 1, 0.71, -0.71)],
)
def test_group_advantages_of_binary_rewards(G, right, winner, loser):
    got = advantages([[1] * right + [0] * (G - right)])[0]
    assert got.tolist() == approx([winner] * right + [loser] * (G - right), abs=0.005)


def test_population_std_and_leave_one_out():
    rewards = [[0.25, 0.75, 0.75, 0.25]]
    assert advantages(rewards, bessel=False, std_epsilon=0)[0].tolist() == approx([-1, 1, 1, -1])
    got = advantages(rewards, baseline="leave_one_out", scale_rewards="none")
    assert got[0].tolist() == approx([-1 / 3, 1 / 3, 1 / 3, -1 / 3])


@pytest.mark.parametrize(
    "baseline, expected",
    [("none", [1, 0, 4, 3]), ("group", [0.5, -0.5, 0.5, -0.5]), ("leave_one_out", [1, -1, 1, -1]),
     ("batch", [-1, -2, 2, 1]), ("greedy", [0, -1, 2, 1])],
)  # fmt: skip
def test_baselines(baseline, expected):
    got = advantages([[1, 0], [4, 3]], greedy=[1, 2], baseline=baseline, scale_rewards="none")
    assert got.flatten().tolist() == approx(expected)


@pytest.mark.parametrize(
    "scale, variances", [("group", [0.5, 2]), ("batch", [35 / 12] * 2), ("batch_centered", [2.5 / 3] * 2)]
)
def test_scales(scale, variances):
    got = advantages([[1, 0], [4, 2]], scale_rewards=scale)[:, 0]
    assert got.tolist() == approx([centered / (v**0.5 + 1e-4) for centered, v in zip([0.5, 1], variances)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("baseline", ["group", "leave_one_out", "batch"])
def test_tied_rewards_have_an_advantage_of_exactly_zero(baseline, dtype):
    for value, G, epsilon in itertools.product([0.1, 0.35, 0.95, 1e6 / 3], range(2, 17), [1e-4, 0]):
        cfg = Objective(baseline=baseline, std_epsilon=epsilon)
        assert not grpo.advantages(torch.full((3, G), value, dtype=dtype), cfg).any()
    assert not advantages([[0.1 + 0.2, 0.3]], baseline=baseline).any()


def test_a_missing_reward_is_not_zero():
    assert advantages([[1, NAN, 0, 1]], scale_rewards="none")[0].tolist() == approx([1 / 3, 0, -2 / 3, 1 / 3])
    got = advantages([[1, NAN, 0, 1]], scale_rewards="none", baseline="leave_one_out")
    assert got[0].tolist() == approx([0.5, 0, -1, 0.5])
    assert advantages([[NAN, NAN], [1, NAN]]).tolist() == [[0, 0], [0, 0]]
    total = grpo.weighted_sum(tensor([[1, 2], [NAN, 2], [NAN, NAN]]), tensor([1, 0.5]))
    assert total.tolist() == approx([2, 1, NAN], nan_ok=True)


def test_maxrl_divides_by_the_pass_rate():
    got = advantages([[1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, NAN]], **PRESETS["maxrl"], std_epsilon=0)
    assert got.flatten().tolist() == approx([3, -1, -1, -1, 0, 0, 0, 0, 0.5, 0.5, -1, 0])
    with pytest.raises(ValueError, match="below 0"):
        advantages([[1, -1]], **PRESETS["maxrl"])


def test_gdpo_gives_each_reward_the_same_voice():
    parts = tensor([[[100, 0], [0, 0], [100, 1], [0, 1]]])  # each z-score is +-1
    cfg = Objective(bessel=False, std_epsilon=0)
    assert grpo.gdpo_advantages(parts, tensor([1, 1]), cfg)[0].tolist() == approx([0, -(2**0.5), 2**0.5, 0])
    assert grpo.gdpo_advantages(parts, tensor([1, 3]), cfg)[0].tolist() == approx([x / 10**0.5 for x in (-2, -4, 4, 2)])


def test_process_supervision_sums_the_steps_that_end_at_or_after_a_token():
    rewards, ends = tensor([[1, 1, 0], [0, NAN, NAN]]), torch.tensor([[0, 2, 3], [1, 0, 0]])  # z is 1, 1, -1 and -1
    got = grpo.process_advantages(rewards, ends, 5, Objective(bessel=False, std_epsilon=0))
    assert got.tolist() == [[1, 0, 0, -1, 0], [-1, -1, 0, 0, 0]]


def test_reinforce_pp_whitens_the_return_from_each_token_on():
    kl, mask = tensor([[[1, 2]], [[4, 99]]]), torch.tensor([[[True, True]], [[True, False]]])
    got = grpo.token_advantages(tensor([[1], [0]]), kl, mask, Objective(**PRESETS["reinforce_pp"]), None)
    returns = tensor([1 - 0.03, 1 - 0.02, -0.04])
    assert got[mask].tolist() == approx(((returns - returns.mean()) / (returns.std() + 1e-4)).tolist())


def test_soft_overlong_penalty():
    assert [grpo.overlong_penalty(n, 100, 20) for n in (10, 80, 90, 100, 120)] == [0, 0, -0.5, -1, -1]
    assert grpo.overlong_penalty(100, 100, 0) == 0


@pytest.mark.parametrize("seed", range(10))
def test_advantages_sum_to_zero_and_ignore_shifts_and_order(seed):
    g = torch.Generator().manual_seed(seed)
    rewards, order = torch.randn(5, 2 + seed, generator=g).double(), torch.randperm(2 + seed, generator=g)
    for baseline, scale in itertools.product(["group", "leave_one_out"], ["group", "batch", "batch_centered", "none"]):
        settings = dict(baseline=baseline, scale_rewards=scale)
        got = advantages(rewards, **settings)
        assert got.sum(1).abs().max() < 1e-8
        torch.testing.assert_close(advantages(rewards + 17.5, **settings), got)
        torch.testing.assert_close(advantages(rewards[:, order], **settings), got[:, order])
    assert advantages(rewards, baseline="batch", scale_rewards="batch").sum().abs() < 1e-8


# --- expected gradients, by enumerating every group


def expected_gradient(probs, rewards, G, **settings):
    """Of the objective in the logits of a one-token policy."""
    logits, cfg = tensor(probs).log().requires_grad_(), Objective(**settings)
    groups = torch.tensor(list(itertools.product(range(len(probs)), repeat=G)))
    greedy = tensor(rewards)[logits.argmax()].expand(len(groups))
    logp = logits.log_softmax(0)[groups].view(-1, 1)
    old, advantage = logp.detach(), grpo.advantages(tensor(rewards)[groups], cfg, greedy).view(-1, 1)
    t = Tokens(logp, old, old, old, 0 * old, advantage, torch.ones_like(old, dtype=torch.bool))
    chance = tensor(probs)[groups].prod(1).repeat_interleave(G)
    return -torch.autograd.grad(grpo.loss(t, chance / G, cfg)[0], logits)[0]


@pytest.mark.parametrize("G", [2, 3, 5])
@pytest.mark.parametrize("surrogate", grpo.SURROGATES)
@pytest.mark.parametrize("baseline", ["none", "leave_one_out", "greedy", "group"])
def test_only_the_group_mean_is_biased_and_by_a_known_factor(baseline, surrogate, G):
    probs, rewards = tensor([0.5, 0.3, 0.2]), tensor([0.2, 1.0, -0.5])
    true = probs * (rewards - probs @ rewards)
    got = expected_gradient(probs, rewards, G, baseline=baseline, scale_rewards="none", surrogate=surrogate)
    torch.testing.assert_close(got, true * ((G - 1) / G if baseline == "group" else 1))


@pytest.mark.parametrize("scale, share", [("group", 0.25), ("none", 0.19)])
def test_the_std_gives_hard_prompts_more_weight(scale, share):
    hard, peak = (expected_gradient([p, 1 - p], [1, 0], 8, scale_rewards=scale)[0] for p in (0.05, 0.5))
    assert hard / peak == approx(share, abs=0.005)


@pytest.mark.parametrize("p", [0.05, 0.3, 0.5, 0.9])
def test_with_the_std_a_large_group_ascends_two_arcsin_sqrt_p(p):
    rewards = (torch.arange(10_000) < round(10_000 * p)).double()
    update = (advantages(rewards[None], std_epsilon=0)[0] * (rewards - p)).mean()  # d log pi / d logit is R - p
    logit = tensor(p).logit().requires_grad_()
    assert update.item() == approx(torch.autograd.grad(2 * logit.sigmoid().sqrt().arcsin(), logit)[0].item(), rel=1e-3)


@pytest.mark.parametrize("p, G, share", [(0.9, 8, 0.43), (0.9, 64, 0.001), (0.96, 8, 0.72), (0.02, 8, 0.85)])
def test_the_share_of_groups_that_teach_nothing(p, G, share):
    silent = ~advantages((torch.arange(G) < torch.arange(G + 1)[:, None]).double()).any(1)  # by number right
    got = sum(math.comb(G, k) * p**k * (1 - p) ** (G - k) for k in range(G + 1) if silent[k])
    assert got == approx(share, abs=0.005 if G == 8 else 0.0005)


# --- KL


def test_k3_needs_equal_support():
    logp, ref = tensor(0.0), tensor(0.5).log()  # the policy is (1, 0), so it only ever samples the first token
    assert grpo.k3(logp, ref, logp).item() == approx(0.193, abs=5e-4)
    assert grpo.k1(logp, ref, logp).item() == approx(0.693, abs=5e-4)


@pytest.mark.parametrize("name, expected", [("k1", 0), ("k2", -0.5493), ("k3", -0.4), ("k3_unbiased", -0.5493)])
def test_expected_gradients_of_the_kl_estimators(name, expected):
    logits, ref = tensor([0, 0]).requires_grad_(), tensor([0.9, 0.1]).log()
    logp = logits.log_softmax(0)
    exact = torch.autograd.grad(logp.exp() @ (logp - ref), logits, retain_graph=True)[0]
    got = torch.autograd.grad(grpo.KL_ESTIMATORS[name](logp, ref, logp.detach()).mean(), logits)[0]
    assert (exact[0].item(), got[0].item()) == approx((-0.5493, expected), abs=5e-5)


def test_unbiased_k3_has_the_exact_gradient_off_policy_too():
    logits, old, ref = tensor([0.3, -1, 0.5]).requires_grad_(), tensor([0.2, 0.5, 0.3]), tensor([0.6, 0.1, 0.3]).log()
    logp = logits.log_softmax(0)
    got = torch.autograd.grad(old @ grpo.k3_unbiased(logp, ref, old.log()), logits, retain_graph=True)
    torch.testing.assert_close(got, torch.autograd.grad(logp.exp() @ (logp - ref), logits))


def test_kl_in_the_reward_stays_out_of_the_loss():
    t = batch([1], [0], ref=-2.0)
    assert loss_and_gradient(t, beta=0.5, kl_estimator="k2")[1].item() == 0.5
    assert loss_and_gradient(t, beta=0.5, kl_in="reward")[1].item() == 0


# --- ratios and surrogates


def at_ratio(r, A, **settings):
    """The objective, and its gradient in the log-prob, for one token."""
    loss, gradient = loss_and_gradient(batch([1], [A], old=-1 - math.log(r)), **settings)
    return -loss, -gradient.item()


@pytest.mark.parametrize(
    "r, A, objective, gradient",
    [(1.35, 1, 1.28, 0), (0.75, -1, -0.9, 0), (1.25, 1, 1.25, 1.25), (0.75, 1, 0.75, 0.75), (5, -1, -5, -5)],
)
def test_clip_higher(r, A, objective, gradient):
    assert at_ratio(r, A, epsilon=0.1, epsilon_high=0.28) == approx((objective, gradient))


def test_dual_clip():
    assert at_ratio(5, -1, delta=3) == approx((-3, 0))
    assert at_ratio(2, -1, delta=3) == approx((-2, -2))


def test_gradients_of_the_other_surrogates():
    gate = lambda tau, r: 4 * r / (2 + 2 * math.cosh(tau * (r - 1)))  # noqa: E731
    cases = [
        ("reinforce", 3, 2, 2), ("cispo", 3, 1, 3), ("cispo", 8, -1, -5), ("sapo", 2, 1, gate(1, 2)),
        ("sapo", 2, -1, -gate(1.05, 2)), ("vespo", 2, 1, 4 * math.exp(-3)), ("vespo", 2, -1, -8 * math.exp(-2)),
    ]  # fmt: skip
    for surrogate, r, A, expected in cases:
        assert at_ratio(r, A, surrogate=surrogate)[1] == approx(expected), surrogate


@pytest.mark.parametrize(
    "q, p, A, dppo, ppo",
    [
        (0.01, 0.05, 1, -5, 0),  # a rare token may grow many times over
        (0.82, 0.98, 1, 0, -1.195),  # and a likely one may not swing
        (0.98, 0.82, -1, 0, 0.837),
        (0.82, 0.98, -1, 1.195, 1.195),  # a move against the advantage is always pulled back
        (0.001, 0.1, 1, -20, 0),  # the cap
    ],
)
def test_dppo_bounds_the_change_in_probability(q, p, A, dppo, ppo):
    t = batch([1], [A], math.log(p), old=math.log(q))
    assert loss_and_gradient(t, max_length=1, **PRESETS["dppo"])[1].item() == approx(dppo, abs=1e-3)
    assert loss_and_gradient(t)[1].item() == approx(ppo, abs=1e-3)
    stats = grpo.loss(t, torch.ones(1), Objective(**PRESETS["dppo"]))[1]
    assert stats["clipped_low"] + stats["clipped_high"] == (dppo == 0)


def test_a_replayed_completion_alone_gets_the_weight_of_a_stale_sample():
    t = batch([1, 1, 1], [1, 1, 1], math.log(0.3), sampled=tensor([[0.2], [0.2], [0.01]]).log())
    t.replayed = torch.tensor([[False], [True], [True]])
    assert loss_and_gradient(t, aggregation="sequence_sum")[1].flatten().tolist() == approx([-1 / 3, -0.5, -2 / 3])
    assert loss_and_gradient(t, aggregation="sequence_sum", tis_cap=6)[1].flatten().tolist() == approx([-0.5, -0.5, -2])


def test_the_statistics_show_how_far_the_policy_has_moved():
    t = batch([2, 1], [1, -1], tensor([[0.2, 0.1], [0.4, 0.9]]).log(), old=math.log(0.2))
    stats = grpo.loss(t, torch.ones(2), Objective())[1]
    assert stats["ratio_max"] == approx(2)  # 4.5 is on the padding
    assert stats["old_kl"] == approx(sum(r - 1 - math.log(r) for r in (1, 0.5, 2)))


def test_one_wild_token_barely_moves_the_sequence_ratio():
    t = batch([1000], [1])
    t.old[0, 7] -= math.log(4)
    assert grpo.sequence_ratio(t)[0, 0].item() == approx(1.0014, abs=5e-5)


def test_gspo_token_is_gspo_until_advantages_differ_by_token():
    t, levels = random_batch(0), ("sequence", "sequence_token")
    torch.testing.assert_close(*(loss_and_gradient(t, importance_sampling_level=level)[1] for level in levels))
    t = batch([2], [[1, 3]])
    got = [loss_and_gradient(t, importance_sampling_level=level)[1].tolist() for level in levels]
    assert got == [[[-1, -1]], [[-0.5, -1.5]]]


def test_truncated_importance_sampling_weighs_the_policy_term_alone():
    t = batch([2], [1], sampled=[-1 - math.log(1.5), -1 - math.log(10)], ref=-2.0)
    gradient = loss_and_gradient(t, tis_cap=2, beta=0.1, kl_estimator="k2", aggregation="sequence_sum")[1]
    assert gradient[0].tolist() == approx([-1.5 + 0.1, -2 + 0.1])


def test_the_off_policy_mask_drops_far_losers_and_keeps_the_denominator():
    t = batch([1, 1, 1, 1], [-1, 1, -1, -1], sampled=[[-0.4], [-0.4], [-0.6], [-3]])
    assert loss_and_gradient(t, off_policy_mask_threshold=0.5)[1][:, 0].tolist() == [0, -0.25, 0.25, 0.25]


def test_the_entropy_bonus():
    assert loss_and_gradient(batch([1, 3], [0, 0], entropy=2.0), entropy_coef=0.1)[0] == approx(-0.2)


def test_clip_counts_only_tokens_whose_gradient_was_cut():
    t = batch([1] * 5, [1, 1, -1, -1, -1], old=[[-2], [0], [-2], [0], [0]])
    stats = grpo.loss(t, torch.ones(5), Objective())[1]
    assert (stats["clipped_high"], stats["clipped_low"], stats["tokens"]) == (1, 2, 5)


# --- aggregation


@pytest.mark.parametrize(
    "aggregation, expected",
    [
        ("sequence_mean", [600, 1400]),
        ("token_mean", [1000, 1000]),
        ("constant", [2048, 2048]),
        ("sequence_sum", [2, 2]),
    ],
)
def test_the_weight_of_a_token(aggregation, expected):
    (weights,) = grpo.token_weights([[300, 700]], 1024, Objective(aggregation=aggregation))
    assert (1 / weights).tolist() == approx(expected)


def test_the_token_mean_is_over_all_microbatches_and_bnpo_is_not():
    split = [[8], [], [32, 40, 20]]
    assert torch.cat(grpo.token_weights(split, 64, Objective())).tolist() == approx([1 / 100] * 4)
    got = torch.cat(grpo.token_weights(split, 64, Objective(**PRESETS["bnpo"])))
    assert got.tolist() == approx([1 / 16] + [1 / 184] * 3)


@pytest.mark.parametrize("split", [[[0, 1]], [[0], [1]], [[1], [], [0]]])
@pytest.mark.parametrize("aggregation, expected", [("token_mean", 0.5), ("sequence_mean", 0), ("constant", 0.25)])
def test_no_split_changes_the_loss(aggregation, expected, split):
    assert loss_and_gradient(batch([1, 3], [1, -1]), 4, split, aggregation=aggregation)[0] == approx(expected, abs=1e-7)


def test_the_denominator_is_the_optimizer_steps():
    assert loss_and_gradient(batch([2] * 4, [1] * 4))[1].unique().tolist() == [-1 / 8]
    assert loss_and_gradient(batch([2] * 2, [1] * 2))[1].unique().tolist() == [-1 / 4]


# --- every preset


@pytest.mark.parametrize("name", PRESETS)
def test_the_winner_rises_and_gains_on_the_loser(name):
    advantage = advantages([[1, 0]], greedy=[0], **PRESETS[name])[0]
    winner, loser = loss_and_gradient(batch([2, 2], advantage), **PRESETS[name])[1].sum(1)
    assert winner < 0 <= loser


@pytest.mark.parametrize("junk", [-200, 200, -math.inf, NAN])
@pytest.mark.parametrize("name", PRESETS)
def test_padding_changes_nothing_whatever_it_holds(name, junk):
    settings = PRESETS[name] | dict(tis_cap=2, entropy_coef=0.1, beta=0.1)
    for seed in range(3):
        clean, dirty = random_batch(seed), random_batch(seed, width=11)
        for x in (dirty.logp, dirty.old, dirty.ref, dirty.sampled, dirty.advantage, dirty.entropy):
            x.data[~dirty.mask] = junk
        (a, gradient_a), (b, gradient_b) = (loss_and_gradient(t, **settings) for t in (clean, dirty))
        assert a == approx(b)
        torch.testing.assert_close(torch.nn.functional.pad(gradient_a, (0, 4)), gradient_b)


@pytest.mark.parametrize("estimator", ["k2", "k3", "k3_unbiased"])
@pytest.mark.parametrize("name", PRESETS)
def test_a_wild_live_token_stays_finite(name, estimator):
    for logp, old, ref in [(-100, -100, 0), (-1, -101, -1), (-100, 0, 0), (0, 0, -100)]:
        t = batch([2, 1], [1, -1], logp, old=old, ref=ref)
        t = t.map(lambda x: x.float() if x.is_floating_point() else x)
        loss, gradient = loss_and_gradient(t, **PRESETS[name] | dict(beta=0.1, kl_in="loss", kl_estimator=estimator))
        assert math.isfinite(loss) and gradient.isfinite().all()


def test_the_core_learns_the_toy_task():
    """GRPO at beta 0 and with one update a rollout, from grpo.py, model.py, rollout.py and toy_copy_task.py alone."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make so small a model crawl
    cfg = rollout.RolloutSettings(prompts_per_step=3, num_generations=64, max_completion_length=6)
    task = toy_copy_task.load(SimpleNamespace(max_ones=3, max_completion_length=cfg.max_completion_length))
    problems = [rollout.Problem(row, row["prompt"], *task.tokenizer.encode([row["prompt"]])) for row in task.train]
    rewards = [rollout.Reward("copy", toy_copy_task.copy)]
    policy = GPT(task.architecture)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-3)
    sample = partial(rollout.sample_and_score, policy, task.tokenizer, rewards, cfg)

    accuracies = []
    for step in range(1, 101):
        drawn = rollout.roll_out(sample, problems, cfg, step, 3 * (step - 1), task.tokenizer, {})
        rollout.assign_advantages(drawn, rewards, cfg)
        completions = drawn.completions
        logp, entropy, mask = policy.logprobs(completions)
        old = logp.detach()  # with one update a rollout, the old policy is the policy
        advantage = pad([c.advantage for c in completions])
        tokens = Tokens(logp=logp, old=old, sampled=old, ref=old, entropy=entropy, advantage=advantage, mask=mask)
        (weights,) = grpo.token_weights([[c.length for c in completions]], cfg.max_completion_length, cfg)
        loss, _ = grpo.loss(tokens, weights, cfg)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        accuracies.append(sum(c.right for c in completions) / len(completions))
    assert accuracies[0] < 0.2 and accuracies[-1] > 0.9
