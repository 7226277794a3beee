"""Which reward says what is right, and what the log, evaluation and rejection sampling make of it."""

import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx

import tiny
import train
from plain_grpo import interrupt
from plain_grpo.commands.evaluate import evaluate, paired
from plain_grpo.commands.rejection_sample import rejection_sample
from plain_grpo.errors import UserError
from plain_grpo.logs import statistics
from plain_grpo.run.evaluation import by_problem
from rollout import NAMED, Completion, Problem, Reward, score

SOURCE = """
    def length(prompts): return [0.6] * len(prompts)
    def copy(prompts): return [0.6] * len(prompts)
    def partly(prompts): return [{"1": 1, "2": 0.6}.get(p, 0) for p in prompts]
    def peak(prompts, trainer_state): return [[5, 3, 3, 7][trainer_state.global_step]] * len(prompts)
    def some(prompts): return [{"1": 1, "2": 1, "3": 0}.get(p) for p in prompts]
"""


def logged(folder, rewards, **flags):
    """The first evaluation, and the first step."""
    tiny.user_file("verdicts.py", SOURCE)
    tiny.train(folder, reward_funcs=rewards, **dict(max_steps=1, log_samples=-1) | flags)
    return tiny.read_lines(f"{folder}/metrics.jsonl")[:2]


@pytest.mark.parametrize("first", ["length", "copy"])
def test_a_built_in_judge_comes_before_the_first_reward(first, capsys):
    ours, alone = logged("both", [f"verdicts.py:{first}", "copy"]), logged("alone", ["copy"])
    assert ours[0]["eval/accuracy"] == alone[0]["eval/accuracy"] < 0.5
    assert ours[1]["accuracy"] == alone[1]["rewards/copy/mean"] < 0.5
    assert "counts as right if `copy" in capsys.readouterr().out


def test_each_completion_has_its_own_verdict():
    def verdicts(named=None):
        values = dict(silent=[None] * 4, mine=[0, 1, 0, None], correct=[1, None, None, None])
        rewards = [
            Reward(n, lambda v=v: v, authority=NAMED if n == named else n == "correct") for n, v in values.items()
        ]
        completions = [Completion([1], [1], True) for _ in range(4)]
        score(completions, rewards, {}, None)
        return [c.right for c in completions]

    assert verdicts() == [True, True, False, None]
    assert verdicts("correct") == [True, None, None, None]


@pytest.mark.parametrize("name, named_accuracy", [("length", 1), ("partly", 0.5)])
def test_a_graded_reward_gives_an_accuracy_only_if_it_is_named(name, named_accuracy, capsys):
    evaluation, step = logged("unnamed", [f"verdicts.py:{name}"], max_steps=3)
    assert [evaluation["eval/accuracy"], evaluation["eval/accuracy_low"], step["accuracy"]] == [None] * 3
    out, err = capsys.readouterr()
    assert f"eval reward {step['reward']:.3f} | step 0" in out and "groups tie" in err and "solved" not in err
    evaluation, step = logged("named", [f"verdicts.py:{name}"], accuracy_reward=name)
    assert evaluation["eval/accuracy"] == step["accuracy"] == named_accuracy
    with pytest.raises(UserError, match=f"{name} gave 0.6.*--accuracy_reward"):
        rejection_sample(dict(model="unnamed"))
    assert tiny.read_lines(rejection_sample(dict(model="named")))
    table = evaluate(dict(model=["unnamed", "named"], reward_funcs=[f"verdicts.py:{name}"], num_generations=2))
    assert all(not [key for key in column if "accuracy" in key or "@" in key] for column in table.values())
    with pytest.raises(UserError, match=f"--accuracy_reward corect is not one of {name}"):
        logged("wrong", [f"verdicts.py:{name}"], accuracy_reward="corect")


@pytest.mark.parametrize("flags", [{}, {"accuracy_reward": "some"}])
def test_rows_without_a_verdict_count_in_neither_direction(flags):
    evaluation, step = logged("run", ["verdicts.py:some"], **flags)
    expected = statistics.rate_interval([1, 1, 0])
    assert [evaluation[f"eval/accuracy{end}"] for end in ("", "_low", "_high")] == approx(expected)
    assert (step["accuracy"], evaluation["eval/accuracy/t=4"]) == (approx(2 / 3), None)
    wrong = [len(s["completion_ids"]) for s in tiny.read_lines("run/samples.jsonl") if s["prompt"] == "3"]
    assert step["length/wrong"] == approx(sum(wrong) / len(wrong))
    column = evaluate(dict(model="run", num_generations=2))["run"]
    assert [column[name] for name in ("greedy accuracy", "pass@2", "best-of-2")] == [approx(expected)] * 3


def test_a_paired_difference_is_over_the_problems_that_both_models_have():
    first, other = {"accuracy": [0, 1, None, 0], "pass@2": [None] * 4}, {"accuracy": [1, 1, 1, None], "pass@2": [1] * 4}
    assert paired(first, other) == {"accuracy": statistics.rate_difference([0, 1], [1, 1])}


def test_what_counts_as_one_problem():
    run = tiny.make_run()
    rows = [{"prompt": "a b", "level": 1}, {"prompt": " a\n b", "level": 2}, {"prompt": "c", "level": 1}]
    env, scores = replace(run.env, test=[Problem(row, row["prompt"], [1]) for row in rows]), {"accuracy": [1, 0, 1]}
    assert by_problem(scores, env, run.cfg) == {"accuracy": [0.5, 1]}
    assert by_problem(scores, env, replace(run.cfg, environment_factory="e.py:E")) == scores


def best_step():
    return json.loads(Path("run/best/plain_grpo.json").read_text())["step"]


def test_best_never_weighs_a_reward_against_an_accuracy():
    def by_step(prompts, trainer_state):  # only step 0 has an accuracy. It is 1, and its reward is 0.25
        return [[1, 2, 1.5][trainer_state.global_step]] * len(prompts)

    tiny.train("run", reward_funcs=[by_step], reward_weights=[0.25], max_steps=2, eval_every=1, keep_best=True)
    assert json.loads(Path("run/best/plain_grpo.json").read_text()) == dict(step=1, accuracy=None, reward=0.5)


@pytest.mark.parametrize("rewards", [["verdicts.py:peak"], ["verdicts.py:peak", "copy"]])
def test_a_stored_best_that_the_first_reward_chose_is_compared_by_reward(rewards):
    tiny.user_file("verdicts.py", SOURCE)
    flags = dict(reward_funcs=rewards, eval_every=1, keep_best=True, resume=True)
    tiny.train("run", **flags, max_steps=1)
    Path("run/best/plain_grpo.json").write_text('{"step": 0, "accuracy": 1.0}')
    tiny.train("run", **flags, max_steps=2)
    assert best_step() == 0
    tiny.train("run", **flags, max_steps=3)
    assert best_step() == 3


@pytest.fixture
def with_final_test(monkeypatch):
    def split(*args, load=train.load_environment):
        env = load(*args)
        return replace(env, test=env.test[:1], final_test=env.test[1:])

    monkeypatch.setattr(train, "load_environment", split)


@pytest.mark.parametrize("flags", [{}, dict(sampler_lag=1)])
def test_the_test_split_is_scored_once_however_the_run_was_resumed(flags, with_final_test):
    def logs(folder):
        return tiny.results(Path(folder)), Path(folder, "eval_samples.jsonl").read_text()

    flags = flags | dict(eval_every=1, keep_best=True, resume=True)
    tiny.train("whole", **flags, max_steps=2)
    for steps in (1, 2, 2):
        tiny.train("run", **flags, max_steps=steps, slots=5)
    assert [row["step"] for row in logs("run")[0]["metrics"] if "test/accuracy" in row] == [2]
    assert logs("run")[0]["metrics"][-1] == logs("whole")[0]["metrics"][-1]
    assert logs("run")[1].count('"split"') == logs("whole")[1].count('"split"') == 3 * 4


def test_a_run_that_is_ended_where_it_was_stopped_scores_the_test_split(with_final_test, monkeypatch):
    step = train.step
    monkeypatch.setattr(train, "step", lambda run: (run.step == 1 and signal.raise_signal(signal.SIGTERM)) or step(run))
    with pytest.raises(interrupt.Interrupted):
        tiny.train("run", eval_every=1, keep_best=True)
    tiny.train("run", eval_every=1, keep_best=True, resume=True, max_steps=1)
    assert [row["step"] for row in tiny.read_lines("run/metrics.jsonl") if "test/accuracy" in row] == [1]


def test_the_test_split_is_scored_at_the_end_and_never_chooses_best(with_final_test, capsys):
    def by_step(prompts, trainer_state):
        return [trainer_state.global_step == 1 if p == "1" else p != "4" for p in prompts]

    tiny.train("run", reward_funcs=[by_step], max_steps=2, eval_every=1, keep_best=True)
    rows = [row for row in tiny.read_lines("run/metrics.jsonl") if "eval/accuracy" in row]
    assert [(row["eval/accuracy"], row.get("test/accuracy")) for row in rows] == [(0, None), (1, None), (0, 2 / 3)]
    assert (rows[2]["eval/problems"], rows[2]["test/problems"], rows[2]["test/accuracy/t=4"]) == (1, 3, 0)
    assert best_step() == 1
    assert capsys.readouterr().out.count("\ntest accuracy 0.667 [") == 1
    lines = tiny.read_lines("run/eval_samples.jsonl")
    assert {(s["step"], s["prompt"]) for s in lines if s.get("split") == "test"} == {(2, p) for p in "234"}
