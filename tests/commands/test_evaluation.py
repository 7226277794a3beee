"""The estimators against brute force, and the command."""

import itertools
import json

import numpy as np
import pytest
from pytest import approx

import tiny
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.errors import UserError
from plain_grpo.logs import statistics
from plain_grpo.run import evaluation
from rollout import Completion


@pytest.mark.parametrize("seed", range(5))
def test_pass_at_k_and_best_of_k_are_means_over_all_subsets(seed):
    rng = np.random.default_rng(seed)
    right, ranks = rng.random(6) < 0.4, rng.integers(0, 4, 6)
    for k in range(1, 7):
        subsets = [list(s) for s in itertools.combinations(range(6), k)]
        assert statistics.pass_at_k(6, right.sum(), k) == approx(np.mean([right[s].any() for s in subsets]))
        best = [right[s][ranks[s] == ranks[s].max()].mean() for s in subsets]
        assert statistics.best_of_k(ranks.tolist(), right.tolist(), k) == approx(np.mean(best))
    with pytest.raises(ValueError, match="at least 7"):
        statistics.pass_at_k(6, 0, 7)


def test_pass_at_k():
    assert statistics.pass_at_k(4, 1, 2) == 0.5


def test_majority():
    assert statistics.majority_at_k(["1", "2", "1", None], [True, False, True, False], 4) == 1
    assert statistics.majority_at_k([None, None, None, "1"], [False, False, False, True], 4) == 1
    assert statistics.majority_at_k(["1", "2", None, None], [True, False, False, False], 2) == 0.25


def test_intervals():
    assert statistics.rate_interval([1] * 8 + [0] * 2) == approx((0.8, 0.4902, 0.9433), abs=1e-4)  # Wilson
    assert statistics.rate_interval([0] * 10) == approx((0, 0, 0.2775), abs=1e-4)
    assert statistics.mean_interval([1, 2, 3]) == approx((2, 2 - 1.96 / 3**0.5, 2 + 1.96 / 3**0.5), abs=1e-4)


def test_intervals_cover_the_truth_95_times_in_100():
    rng, covered = np.random.default_rng(0), []
    for _ in range(1500):
        p = rng.beta(1, 3, 100)  # problems differ in difficulty; the mean is 0.25
        a, b = rng.binomial(4, p) / 4, rng.binomial(4, 0.8 * p) / 4
        (_, low, high), (_, below, above) = statistics.rate_interval(a), statistics.rate_difference(a, b)
        covered.append([low < 0.25 < high, below < -0.05 < above])
    assert np.mean(covered, 0) == approx([0.955, 0.955], abs=0.025)


def test_strict_beside_lenient(text_flags):
    env = tiny.make_run(**text_flags).env
    texts = [("\\boxed{%s}", True), ("It is %s.", True), ("So far %s", False)]
    groups = [
        [Completion([1], [1], done, text=t % p.row["answer"], rewards={"r": 1})]
        for p, (t, done) in zip(env.test, texts)
    ]
    scores = evaluation.measure(groups, env)
    assert (scores["strict"], scores["lenient"], scores["truncated"]) == ([1, 0, 0], [1, 1, 0], [0, 0, 1])


@pytest.mark.parametrize("flags", [{}, {"sampler_refresh_every": 3}])
def test_evaluating_never_disturbs_training(flags, tmp_path):
    runs = [
        tiny.train(tmp_path / str(n), eval_every=n, max_steps=4, **flags) and tiny.results(tmp_path / str(n))
        for n in (0, 1)
    ]
    assert [row["step"] for row in runs[1]["metrics"] if "eval/accuracy" in row] == [0, 1, 2, 3, 4]
    runs[1]["metrics"] = [row for row in runs[1]["metrics"] if "reward" in row]
    assert runs[0] == runs[1]


def test_comparing_a_run_with_its_start(text_flags, tmp_path, capsys):
    tiny.train(tmp_path / "run", **text_flags, eval_size=12, eval_generations=1)
    logged = [row for row in tiny.read_lines(tmp_path / "run" / "metrics.jsonl") if "eval/accuracy" in row]
    models = [text_flags["model"], "run"]
    table = evaluate(dict(model=models, num_generations=4, output_dir="out", device="cpu"))
    for model, row in zip(models, logged):
        assert (table[model]["greedy accuracy"][0], table[model]["greedy length"][0]) == approx(
            (row["eval/accuracy"], row["eval/length"])
        )
    samples = [s for s in tiny.read_lines(tmp_path / "out" / "samples.jsonl") if s["model"] == "run"]
    solved = {s["group"] for s in samples if s["kind"] == "sampled" and s["rewards"]["random"]}
    assert table["run"]["pass@4"][0] == approx(len(solved) / 12)
    assert table["paired difference"]["sampled length"][0] == approx(
        table["run"]["sampled length"][0] - table[models[0]]["sampled length"][0]
    )
    assert json.loads((tmp_path / "out" / "evaluation.json").read_text())["problems"] == 12
    out = capsys.readouterr().out
    assert all(word in out for word in ("strict", "lenient", "maj@4", "best-of-4", "tokens spent", "paired difference"))
    assert (tmp_path / "out" / "pass_at_k.png").exists()
    with pytest.raises(UserError, match="did not hold out"):
        evaluate(dict(model=["run"], eval_size=20))
    tiny.write_lines(text_flags["data"], [*tiny.read_lines(text_flags["data"]), {"question": "New?", "answer": 1}])
    with pytest.raises(UserError, match="did not hold out"):
        evaluate(dict(model=["run"]))
    evaluate(dict(model=["run"], eval_data=text_flags["data"], temperature=0.0, device="cpu"))
    assert "\n31 problems" in capsys.readouterr().out


@pytest.mark.slow
def test_under_torchrun(text_flags, tmp_path):
    flags = {k: text_flags[k] for k in ("data", "reward_funcs", "max_completion_length")} | dict(
        eval_size=5, device="cpu"
    )
    evaluate(flags | dict(model=[text_flags["model"]], output_dir="one"))
    tiny.command("plain_grpo.commands.evaluate", ranks=2, model=text_flags["model"], output_dir="two", **flags)
    one, two = (json.loads((tmp_path / name / "evaluation.json").read_text()) for name in ("one", "two"))
    assert (one["results"], one["problems"]) == (two["results"], 5)


def test_no_greedy_gives_the_same_samples_and_nothing_else(text_flags):
    flags = dict(model=text_flags["model"], eval_data=text_flags["data"], reward_funcs=["random"], device="cpu")
    flags |= dict(max_completion_length=8, num_generations=2)
    (both,) = evaluate(flags | dict(output_dir="both")).values()
    (sampled,) = evaluate(flags | dict(output_dir="sampled", greedy=False)).values()
    assert sampled == {name: value for name, value in both.items() if not name.startswith("greedy")} != both
    with pytest.raises(UserError, match="leaves nothing"):
        evaluate(flags | dict(greedy=False, temperature=0.0, num_generations=1))
