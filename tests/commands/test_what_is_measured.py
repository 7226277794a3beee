"""A number says which weights, which data and how many problems it is of, and its interval is calibrated."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import tiny
import train
from plain_grpo.commands import evaluate as command
from plain_grpo.commands import sft
from plain_grpo.errors import UserError
from plain_grpo.logs import statistics
from plain_grpo.tasks import tokenized


def evaluate(*models, **flags):
    return command.evaluate(dict(model=list(models), device="cpu", output_dir=None) | flags)


def test_a_run_that_was_extended_and_stopped_is_scored_at_its_latest_step(monkeypatch, capsys):
    flags, step = dict(learning_rate=0.02, warmup_steps=0), train.step
    tiny.train("five", **flags, max_steps=5)
    tiny.train("run", **flags, max_steps=2)
    stop = lambda run: run.step == 5 and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    monkeypatch.setattr(train, "step", lambda run: stop(run) or step(run))
    with pytest.raises(BaseException, match="SIGTERM"):
        tiny.train("run", **flags, max_steps=9, resume=True)
    table = evaluate("five", "run")
    assert table["run"] == table["five"] != evaluate("run/model")["run/model"]
    assert "scoring run (the weights of step 5, in run/checkpoint/step-00000005)" in capsys.readouterr().out


def test_a_runs_data_is_not_a_file_of_the_same_name(text_flags, tmp_path, monkeypatch):
    tiny.write_lines("test.jsonl", [{"prompt": "The run's own"}])
    tiny.train("run", **text_flags, eval_data="test.jsonl", max_steps=1)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    tiny.write_lines("test.jsonl", [{"prompt": "Another"}])
    evaluate("../run", output_dir="scores")
    assert {row["prompt"] for row in tiny.read_lines("scores/samples.jsonl")} == {"[u]The run's own[a]"}
    os.replace("test.jsonl", "../test.jsonl")
    with pytest.raises(UserError, match=r"is not the data of \.\./run"):
        evaluate("../run")


def test_held_out_rows_that_an_earlier_stage_trained_on_are_counted(text_flags, capsys):
    data = tiny.write_lines("p.jsonl", [{"prompt": f"Q{i}", "completion": "A"} for i in range(30)])
    sft.fine_tune(dict(model=text_flags["model"], data=data, max_completion_length=4, output_dir="sft", device="cpu"))
    tiny.train("run", **text_flags | dict(model="sft", data=data), max_steps=1)
    assert "3 of 3 evaluation prompts are not held out" in capsys.readouterr().err


def test_equal_prompts_are_one_problem(text_flags):
    data = tiny.write_lines("aime.jsonl", [{"prompt": f"Q{i}", "solved": i < 10} for i in range(30)] * 32)
    reward = tiny.user_file("known.py", "def f(solved): return solved") + ":f"
    flags = dict(eval_data=data, reward_funcs=[reward], max_completion_length=1)
    table = evaluate(text_flags["model"], **flags, temperature=0.0, output_dir="scores")
    assert table[text_flags["model"]]["greedy accuracy"] == approx((1 / 3, 0.192, 0.512), abs=1e-3)
    assert json.loads(Path("scores/evaluation.json").read_text())["problems"] == 30
    other = tiny.write_lines("other.jsonl", [{"prompt": "Another", "solved": False}])
    tiny.train("run", **text_flags | flags | dict(data=other), max_steps=0, eval_generations=1)
    logged = tiny.read_lines("run/metrics.jsonl")[0]
    assert (logged["eval/accuracy_low"], logged["eval/accuracy_high"]) == approx((0.192, 0.512), abs=1e-3)


def test_only_the_prompts_that_are_used_are_tokenised(text_flags, monkeypatch):
    seen, make_problems = [], tokenized.make_problems
    monkeypatch.setattr(tokenized, "make_problems", lambda rows, *rest: seen.extend(rows) or make_problems(rows, *rest))
    flags = {name: text_flags[name] for name in ("data", "reward_funcs", "max_completion_length")}
    evaluate(text_flags["model"], **flags, eval_size=4)
    assert len(seen) == 4


def simulate(problems, samples, gain, trials=1500):
    """How often the two intervals cover the truth, and how often ours and a plain normal one see the gain."""
    rng, outcomes = np.random.default_rng([problems, samples]), []
    for _ in range(trials):
        p = rng.beta(0.5, 1.5, problems)  # many problems are hard and a few are easy; the mean is 0.25
        a, b = (rng.binomial(samples, chance) / samples for chance in (p, p + gain * p * (1 - p) / 0.125))
        (_, low, high), (_, below, above) = statistics.rate_interval(a), statistics.rate_difference(a, b)
        normal = (b - a).mean() > 1.96 * (b - a).std(ddof=1) / problems**0.5
        outcomes.append([low <= 0.25 <= high, below <= gain <= above, below > 0, normal])
    return np.mean(outcomes, 0)


@pytest.mark.parametrize("problems, samples", [(30, 1), (30, 4), (30, 32), (300, 1), (300, 8)])
@pytest.mark.parametrize("gain", [0, 0.042])
def test_coverage(problems, samples, gain):
    assert simulate(problems, samples, gain)[:2] == approx([0.955, 0.955], abs=0.025)


def test_a_gain_in_averages_is_seen_nearly_as_often_as_by_a_normal_interval():
    *_, ours, normal = simulate(30, 32, 0.042)
    assert normal > 0.6 and ours > 0.85 * normal


def test_a_difference_that_one_problem_makes_is_not_significant():
    assert statistics.rate_difference([0.5] * 30, [0.5] * 29 + [0.75])[1] < 0
    _, low, high = statistics.rate_difference([0.5] * 30, [0.5] * 30)
    assert low < 0 < high
