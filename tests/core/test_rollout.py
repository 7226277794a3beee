"""From prompts to advantages, through the real sampler."""

import numpy as np
import pytest
import torch
from pytest import approx

import tiny
import train
from model import token_logprobs
from plain_grpo.run.report import step_metrics
from rollout import Completion, Reward, is_tied, token_at


def stepped(reward=None, **flags):
    run = tiny.make_run(**dict(prompts_per_step=4, num_generations=8, beta=0.0) | flags)
    if reward:
        run.env.rewards[:] = [Reward("mine", reward, 1.0)]
    return run, train.step(run)


def test_groups_never_mix_prompts():
    _, rollout = stepped(lambda prompts: [float(p in "13") for p in prompts], slots=3)
    assert {c.reward for c in rollout.completions} == {0, 1}
    assert not any(c.advantage.any() for c in rollout.completions)


def test_completions_differ_across_a_group_prompts_steps_and_seeds(text_flags):
    drawn = []
    for seed, step in [(0, 1), (0, 2), (1, 1)]:
        run = tiny.make_run(**text_flags, seed=seed, temperature=100.0)
        drawn += [tuple(c.ids) for c in train.draw_rollout(run, step, 0, run.env.notes).completions]
    assert len(set(drawn)) == 36 and len({ids[0] for ids in drawn}) > 28


def test_a_checkpoints_generation_defaults_change_nothing(text_flags, tmp_path):
    folder = tiny.save_checkpoint(tmp_path / "m")
    tiny.edit_json(folder / "generation_config.json", do_sample=True, top_k=1, repetition_penalty=9.0, temperature=0.1)
    a, b = (stepped(**text_flags | {"model": str(m)})[1] for m in (folder, text_flags["model"]))
    assert [c.ids for c in a.completions] == [c.ids for c in b.completions]


def test_the_loss_sees_the_sampled_ids_and_the_stop_token(text_flags):
    run = tiny.make_run(**text_flags)
    a, b = run.env.tokenizer.encode(["a", "b"])
    assert run.env.tokenizer.encode(["ab"]) == [[tiny.AB]]
    script = iter([a[0], b[0], tiny.EOS])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("model.draw", lambda probs, noise: torch.full((len(probs),), next(script)))
        rollout = train.step(run)
    assert {(tuple(c.ids), c.text, c.finished) for c in rollout.completions} == {((*a, *b, tiny.EOS), "ab", True)}
    assert rollout.updates[0]["active_tokens"] == 12 * 3 and step_metrics(run, rollout)["logp_gap"] < 1e-5


def test_none_is_left_out():
    _, rollout = stepped(lambda prompts: [1, None, 0, 1] * 4, num_generations=4, scale_rewards="none")
    assert [c.advantage[0] for c in rollout.groups[2]] == approx([1 / 3, 0, -2 / 3, 1 / 3])


def test_dynamic_sampling_fills_the_step_with_mixed_groups():
    run, rollout = stepped(dynamic_sampling=True, max_sampling_rounds=50, overlong_buffer=0.9)
    row = step_metrics(run, rollout)
    assert all(len({c.score for c in group}) == 2 for group in rollout.groups)
    assert row["groups/kept"] == 4 < row["groups/attempted"] == run.cursor


def test_dynamic_sampling_is_bounded_and_says_so(tmp_path, capsys):
    (tmp_path / "r.py").write_text("def zero(completions): return [0] * len(completions)")
    tiny.train(tmp_path / "run", algo="dapo", reward_funcs=["r.py:zero"], max_sampling_rounds=3, eval_every=0)
    row = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")[0]
    assert (row["groups/attempted"], row["groups/kept"], row["grad_norm"], row["logp_gap"]) == (12, 0, 0, None)
    assert tiny.read_lines(tmp_path / "run" / "samples.jsonl")[0]["dropped"]
    assert "kept only 0 of 4 groups" in capsys.readouterr().err


def test_filtered_completions_stay_in_the_logged_length():
    run, rollout = stepped(mask_truncated_completions=True, max_completion_length=5, num_iterations=1)
    finished, everything = ([len(c.ids) for c in rollout.completions if c.finished or all_] for all_ in (False, True))
    assert rollout.updates[0]["active_tokens"] == sum(finished) < sum(everything)
    assert step_metrics(run, rollout)["length/mean"] == approx(np.mean(everything))


def test_remax_subtracts_the_greedy_reward_and_does_not_train_on_it():
    run, rollout = stepped(lambda completion_ids: [len(i) for i in completion_ids], algo="remax", num_generations=1)
    fresh = tiny.make_run().policy
    for (c,), greedy in zip(rollout.groups, rollout.greedy, strict=True):
        assert c.advantage[0] == len(c.ids) - len(greedy.ids)
        best = tiny.logits(fresh, c.prompt_ids + greedy.ids[:-1])[:, :3].argmax(-1)
        assert greedy.ids == best.tolist()
    assert rollout.updates[0]["active_tokens"] == sum(len(c.ids) for c in rollout.completions) < run.tokens


def test_kl_in_the_reward_is_the_k1_sum_before_the_baseline():
    run, _ = stepped(algo="rloo", beta=0.5, learning_rate=0.01)
    before = tiny.make_run().policy
    before.load_state_dict(run.policy.state_dict())
    for group in train.step(run).groups:
        kl = (token_logprobs(before, group)[0] - token_logprobs(run.reference, group)[0]).sum(1).detach().numpy()
        shaped = np.array([c.reward for c in group]) - 0.5 * kl
        assert abs(kl).max() > 0.01
        assert [c.advantage[0] for c in group] == approx(shaped - (shaped.sum() - shaped) / 7, abs=1e-5)


def test_step_rewards_reach_the_tokens_up_to_their_end():
    _, rollout = stepped(reward_funcs=["copy_steps"], bessel=False, std_epsilon=0.0)
    for group in rollout.groups:
        pool = np.array([r for c in group for _, r in c.steps["copy_steps"]])
        for c in group:
            z = [(end, (r - pool.mean()) / (pool.std() or 1)) for end, r in c.steps["copy_steps"]]
            assert c.advantage == approx([sum(x for end, x in z if end >= t) for t in range(len(c.ids))], abs=1e-5)
    assert any(len(set(c.advantage)) > 1 for c in rollout.completions)


def test_a_character_offset_finds_its_token(text_flags):
    env, text = tiny.make_run(**text_flags).env, "abé\nab"
    c = Completion([1], env.tokenizer.encode([text])[0] + [tiny.EOS], text=text)  # ab, two bytes, \n, ab, the stop
    assert [token_at(offset, c, env.tokenizer) for offset in range(1, 7)] == [0, 0, 2, 3, 4, 5]


def test_ties_are_judged_before_length_shaping():
    assert is_tied([Completion([1], [1], score=1.0, penalty=penalty) for penalty in (0, -0.5)])
    assert not is_tied([Completion([1], [1], score=score) for score in (0.0, 1.0)])


def test_a_stale_sampler_lags_and_a_reset_reference_catches_up():
    run = tiny.make_run(prompts_per_step=4, sampler_refresh_every=3, reference_reset_every=2, learning_rate=0.01)
    rows = [step_metrics(run, train.step(run)) for _ in range(5)]
    assert [row["policy_version"] for row in rows] == [0, 0, 0, 3, 3]
    assert [row["logp_gap"] > 1e-4 for row in rows] == [False, True, True, False, True]
    assert [row["kl"] > 1e-7 for row in rows] == [False, True, False, True, False]
