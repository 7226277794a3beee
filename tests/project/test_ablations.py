"""Runs that a program sweeps over, and the settings that papers' ablations need."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import tiny
import train
from plain_grpo import cli
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.run import state


@pytest.mark.parametrize(
    "make",
    [
        lambda: replace(cli.resolve({}), algo="dr_grpo"),
        lambda: replace(cli.resolve({"algo": "grpo"}), algo="dr_grpo"),
        lambda: replace(cli.resolve({}), loss_type="dr_grpo"),
        lambda: Config(algo="dapo"),
    ],
)
def test_a_preset_that_was_only_named_is_refused(make):
    with pytest.raises(UserError, match=r"Only cli\.resolve applies a preset"):
        train.train(make())
    assert not Path("runs").exists()


def test_a_preset_that_was_applied_may_be_changed():
    cfg, _, _ = state.start(replace(cli.resolve({"algo": "dapo", "epsilon_high": 0.3}), seed=1, beta=0.1))
    assert (cfg.algo, cfg.dynamic_sampling, cfg.epsilon_high, cfg.beta) == ("dapo", True, 0.3, 0.1)


def test_numpys_numbers_and_paths_are_settings_too(tmp_path):
    tiny.train("plain", seed=1, learning_rate=0.5)
    tiny.train("numpy", seed=np.arange(2)[1], learning_rate=np.float32(0.5), reward_weights=np.ones(1))
    cfg = cli.resolve(dict(max_steps=3, prompts_per_step=4, num_generations=8, eval_generations=4, learning_rate=0.5))
    train.train(replace(cfg, seed=np.int64(1), output_dir=tmp_path / "replaced"))
    assert tiny.results(Path("numpy")) == tiny.results(Path("plain")) == tiny.results(Path("replaced"))
    with pytest.raises(UserError, match="--num_generations must be above 0"):
        cli.resolve({"num_generations": np.int64(0)})


def test_rows_from_a_program_are_as_their_file_and_the_run_keeps_them(text_flags):
    rows = [row | {"answer": np.int64(row["answer"])} for row in tiny.read_lines(text_flags["data"])]
    tiny.train("file", **text_flags)
    tiny.train("rows", **text_flags | dict(data=rows), max_steps=1, eval_every=0, hold_out=True)
    with pytest.raises(UserError, match="content of --data"):
        tiny.train("rows", **text_flags | dict(data=rows[1:]), resume=True)
    tiny.command("train.py", output_dir="rows", resume=True, max_steps=2)  # the program and its rows are gone
    tiny.train("rows", **text_flags | dict(data=rows), resume=True)
    assert tiny.results(Path("rows")) | {"metrics": 0} == tiny.results(Path("file")) | {"metrics": 0}
    assert evaluate(dict(model="rows", temperature=0))["rows"]["greedy length"][0] > 0
    with pytest.raises(UserError, match="which JSON cannot"):
        cli.resolve({"data": [{"prompt": "a", "answer": {1}}]})


def test_the_log_covers_all_updates_of_a_step(text_flags, monkeypatch):
    rollouts, step = [], train.step
    monkeypatch.setattr(train, "step", lambda run: rollouts.append(step(run)) or rollouts[-1])
    run = tiny.train("run", **text_flags, algo="vespo", minibatches=4, max_steps=1, eval_every=0, microbatch_tokens=60)
    (row,), updates = run.history, rollouts[0].updates
    norms = [update["grad_norm"] for update in updates]
    assert (row["grad_norm"], row["grad_norm_max"]) == approx((np.mean(norms), max(norms))) and len(set(norms)) == 4
    assert row["ratio_max"] == max(update.get("ratio_max", 0) for update in updates)
    assert 1 < row["ratio_max"] < 2 and 0 < row["old_kl"] < 0.1
    (on_policy,) = tiny.train("one", **text_flags, max_steps=1, eval_every=0, microbatch_tokens=60).history
    assert (on_policy["ratio_max"], on_policy["old_kl"]) == (1, 0)


def test_staleness_reaches_the_surrogate_when_the_sampler_is_the_old_policy(capsys):
    def weights(folder, **flags):
        run = tiny.train(folder, sampler_refresh_every=8, num_iterations=1, num_generations=64, warmup_steps=0, **flags)
        return torch.cat([p.flatten() for p in run.policy.parameters()]), run

    (vespo, _), (cispo, _) = (weights(algo, algo=algo) for algo in ("vespo", "cispo"))
    assert torch.allclose(vespo, cispo, atol=1e-6) and "or pass --old_policy sampler" in capsys.readouterr().out
    (vespo, run), (cispo, _) = (weights(f"{algo}2", algo=algo, old_policy="sampler") for algo in ("vespo", "cispo"))
    assert not torch.allclose(vespo, cispo, atol=1e-4) and "notice" not in capsys.readouterr().out
    assert run.cfg.tis_cap is None and run.history[-2]["ratio_max"] > 1.05


def test_the_samplers_log_probs_give_the_gradient_of_an_untruncated_importance_weight():
    gradients = []
    for flags in (dict(old_policy="sampler", cispo_cap=1e9), dict(tis_cap=1e9)):
        run = tiny.make_run(algo="cispo", sampler_refresh_every=8, num_iterations=1, learning_rate=0.01, **flags)
        train.step(run)
        drawn = train.draw_rollout(run, 2, run.cursor, {})
        train.assign_advantages(drawn, run.env.rewards, run.cfg)
        train.record_old_and_ref(drawn, run.policy, None, run.cfg)
        stats = train.backward(run.policy, drawn.completions, run.cfg)
        gradients.append(tiny.gradient(run.policy))
    assert stats["logp_gap"] / stats["tokens"] > 0.05
    tiny.assert_near(*gradients, 1e-3)


def test_evaluation_has_its_own_top_p_and_logs_pass_and_majority():
    run = tiny.train("run", max_steps=30, eval_every=30, num_generations=64)
    lines = [line for line in tiny.read_lines("run/eval_samples.jsonl") if line["step"] == 30]
    passed = [any(line["right"] for line in lines if line["group"] == group) for group in range(4)]
    last = run.history[-1]
    assert last["eval/pass@4"] == np.mean(passed) and 0 < last["eval/maj@4"] <= last["eval/pass@4"]

    narrow = tiny.train("narrow", max_steps=30, eval_every=30, num_generations=64, eval_top_p=0.01)
    assert [row.get("reward") for row in narrow.history] == [row.get("reward") for row in run.history]
    assert (
        len(
            {(line["step"], line["group"], line["completion"]) for line in tiny.read_lines("narrow/eval_samples.jsonl")}
        )
        == 8
    )
    assert json.loads(Path("narrow/model/generation_config.json").read_text())["top_p"] == 0.01


def test_a_run_ends_at_max_tokens_and_can_be_extended():
    def run(folder, tokens, **more):
        flags = dict(max_tokens=tokens, output_dir=folder, num_generations=2, eval_generations=4, eval_every=1000)
        return train.train(cli.resolve(flags | more))

    whole = run("whole", 3000)
    totals = [row["total_tokens"] for row in whole.history if "total_tokens" in row]
    assert totals[-2] < 3000 <= totals[-1] and whole.step > 100, "past the task's own length"
    assert whole.history[-1]["step"] == whole.step and "eval/accuracy" in whole.history[-1]
    for tokens in (500, 3000, 3000):
        assert run("split", tokens, resume=True).tokens >= tokens
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))
    assert run("both", 3000, max_steps=2).step == 2
    assert run("both", 4000, resume=True).step == 2, "its limit on steps stays"


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(max_tokens=100, lr_scheduler_type="cosine"), "needs --max_steps too"),
        (dict(algo="rloo", old_policy="sampler"), "reinforce has none"),
        (dict(eval_top_p=0.7, eval_temperature=0), "--eval_top_p needs"),
        (dict(algo="maxrl", baseline="batch"), "would divide it by 0"),
        (dict(algo="maxrl", overlong_buffer=0.2), "not defined for a reward below 0"),
        (dict(algo="maxrl", reward_weights=[-1.0]), "not defined for a reward below 0, and .* got -1"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(UserError, match=message):
        train.train(cli.resolve(flags))


def test_reasoning_gym_is_judged_by_its_own_scorers(checkpoints):
    pytest.importorskip("reasoning_gym")
    from examples import reasoning_gym_task as gym

    flags = dict(task=gym.__file__, model=str(checkpoints["llama"]), max_completion_length=4, eval_size=2)
    run = tiny.train("run", **flags, data=["spell_backward", "gcd"], max_steps=1)
    assert run.history[1]["accuracy/spell_backward"] == 0 and len(run.env.train) > 2000
    for name in ("leg_counting", "prime_factorization"):
        right = gym.generated(name)[1][7]["answer"]
        texts = [f"<answer>{right}</answer>", right, "<answer>no</answer>"]
        assert gym.solved(texts, [name] * 3, [7] * 3) == [1, 0, 0]
    nearly = ["<answer>It is " + gym.generated("gcd")[1][0]["answer"] + "</answer>"], ["gcd"], [0]
    assert 0 < gym.gym(*nearly)[0] < 1 and gym.solved(*nearly) == [0] and math.isfinite(run.history[1]["reward"])
    for name, message in (("countdown", "runs an answer as Python"), ("leg_countng", "Did you mean leg_counting")):
        with pytest.raises(UserError, match=message):
            tiny.make_run(**flags, data=name)


@pytest.mark.parametrize("chosen, in_the_reward", [(None, "k1"), ("k2", "k2")])
def test_a_repeat_with_the_kl_in_the_reward_keeps_only_an_estimator_that_was_chosen(chosen, in_the_reward):
    tiny.train("run", beta=0.1, kl_estimator=chosen, max_steps=1, eval_every=0)
    assert cli.resolve(dict(config="run", kl_in="reward")).kl_estimator == in_the_reward
