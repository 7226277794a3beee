"""What a run writes and prints."""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import numpy as np
import pytest
from pytest import approx

import grpo
import tiny
from plain_grpo import cli, console
from plain_grpo.commands import plot
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.logs import curves
from plain_grpo.logs.curves import draw_runs, read_series
from plain_grpo.run import report
from rollout import Task


def test_the_metrics_agree_with_the_samples(tmp_path, capsys):
    tiny.train(tmp_path, reward_funcs=["copy", "random"], reward_weights=[1, 0.1], log_samples=-1, prompts_per_step=8)
    rows, samples = (tiny.read_lines(tmp_path / name) for name in ("metrics.jsonl", "samples.jsonl"))
    assert [(row["step"], "reward" in row) for row in rows] == [(0, False), (1, True), (2, True), (3, True), (3, False)]
    for row in rows[1:4]:
        mine = [s for s in samples if s["step"] == row["step"]]
        reward, copy = np.array([(s["reward"], s["rewards"]["copy"]) for s in mine]).T.reshape(2, 8, 8)
        length = np.array([len(s["completion_ids"]) for s in mine]).reshape(8, 8)
        expected = {
            "reward": reward.mean(), "rewards/copy/std": copy.std(), "completion_tokens": length.sum(),
            "frac_reward_zero_std": (np.ptp(reward, axis=1) == 0).mean(), "length/wrong": length[copy == 0].mean(),
            "truncated": np.mean([not s["finished"] for s in mine]), "policy_version": row["step"] - 1,
        }  # fmt: skip
        assert {name: row[name] for name in expected} == approx(expected)
        z = (reward - reward.mean(1, keepdims=True)) / (reward.std(1, ddof=1, keepdims=True) + 1e-4)
        assert [s["advantage"] for s in mine] == approx(z.flatten(), abs=1e-5)
        assert all(s["finished"] == (s["completion_ids"][-1] == 2) for s in mine)
    assert rows[1]["entropy"] == approx(np.log(3), abs=0.05)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["reward_weights"] == [1, 0.1] and "torch" in config["versions"]
    out = capsys.readouterr().out
    assert "the first prompt" in out and "advantage" in out and "\nreward 0." in out


def test_the_config_names_the_commit_of_the_checkout(tmp_path):
    if not (tiny.ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    tiny.train(tmp_path, max_steps=1)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=tiny.ROOT, text=True).strip()
    assert json.loads((tmp_path / "config.json").read_text())["git_commit"] in (head, f"{head}-dirty")


def test_a_step_reward_is_known_by_its_results_and_not_by_its_name(tmp_path, capsys):
    (tmp_path / "r.py").write_text(
        "def count_steps(completions): return [len(c) for c in completions]\n"
        "def lines(completions): return [[(len(c), len(c))] for c in completions]\n"
    )
    for name, notices in (("count_steps", 0), ("lines", 1)):
        tiny.train(tmp_path / name, reward_funcs=[f"r.py:{name}"], algo="gspo")
        assert capsys.readouterr().out.count("sequence_token keeps the token's own") == notices


HEALTHY = {
    "groups/kept": 16,
    "frac_reward_zero_std": 0.3,
    "truncated": 0.1,
    "entropy": 1.0,
    "logp_gap": 0.001,
    "accuracy": 0.3,
}


@pytest.mark.parametrize(
    "change, remedy",
    [({}, None), ({"frac_reward_zero_std": 1.0}, "--dynamic_sampling"), ({"truncated": 0.8}, "--max_completion_length"),
     ({"entropy": 0.01}, "--entropy_coef"), ({"logp_gap": 0.03}, "--tis_cap"),
     ({"entropy": 0.01, "accuracy": 1}, None)],
)  # fmt: skip
def test_symptoms_name_their_remedy(change, remedy, tmp_path):
    seen = report.Report(tmp_path, Config())
    for row in [HEALTHY] * 10 + [HEALTHY | change] * 10:
        report.remember(seen, row)
    assert [remedy in message for message in report.symptoms(seen).values()] == [True] * bool(remedy)


def test_a_warning_comes_once(text_flags, tmp_path, capsys):
    tiny.train(tmp_path / "run", **text_flags, max_steps=8)
    assert capsys.readouterr().err.count("most completions are truncated") == 1


@pytest.mark.slow
def test_curves_are_redrawn_by_another_process_during_the_run(tmp_path, monkeypatch):
    """In this process, drawing is switched off."""
    started, popen = [], subprocess.Popen

    def watch(completions, trainer_state):
        while trainer_state.global_step and not (tmp_path / "run" / "curves.png").exists():
            time.sleep(0.1)
        return [0] * len(completions)

    monkeypatch.setitem(report.EVERY, "curves", 0)
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    tiny.train(tmp_path / "run", reward_funcs=[watch], eval_every=0)
    assert (tmp_path / "run" / "curves.png").read_bytes().endswith(b"IEND\xaeB`\x82")
    assert [p.returncode is not None for p in started if "plain_grpo.logs.drawing" in p.args] == [True]


def test_overlaying_runs(tmp_path, monkeypatch, with_curves):
    rows = [
        {"step": 0, "eval/accuracy": 0.1},
        {"step": 1, "reward": 0.5, "total_tokens": 70},
        {"step": 1, "eval/accuracy": 0.4},
    ]
    for name in "ab":
        (tmp_path / name).mkdir()
        tiny.write_lines(tmp_path / name / "metrics.jsonl", rows)
    assert read_series(tmp_path / "a", "tokens")["eval/accuracy"] == [(0, 0.1), (70, 0.4)]
    monkeypatch.setattr(sys, "argv", ["grpo-plot", "a", "b", "--by", "tokens"])
    plot.main()
    with pytest.raises(UserError, match="no run has logged rewart"):
        draw_runs([tmp_path / "a"], tmp_path / "x.png", metrics=["reward", "rewart"])
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps in (2, 3):
        tiny.train(tmp_path, report_to=["tensorboard"], max_steps=steps, resume=True)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("entropy")
    expected = [row["entropy"] for row in tiny.read_lines(tmp_path / "metrics.jsonl") if "reward" in row]
    assert [e.step for e in logged] == [1, 2, 3] and [e.value for e in logged] == approx(expected)
    texts = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("samples/text_summary")
    last = tiny.read_lines(tmp_path / "samples.jsonl")[-1]
    assert (
        texts[-1].step == 3
        and f"{last['advantage']:+.2f}\n    {last['completion']}" in texts[-1].tensor_proto.string_val[0].decode()
    )


@pytest.mark.slow
def test_wandb_offline(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in dict(MODE="offline", ERROR_REPORTING="false", CONFIG_DIR=".", CACHE_DIR=".").items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tiny.command("train.py", report_to="wandb", max_steps=2, output_dir="run")
    (log,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    entropy = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")[2]["entropy"]
    assert repr(entropy).encode() in log.read_bytes()
    assert any("advantage" in page.read_text() for page in log.parent.rglob("*.html"))


def test_a_missing_logger_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        tiny.train(tmp_path, report_to=["wandb"])


@pytest.fixture
def panels(monkeypatch, with_curves):
    """The axes of the last figure, by title."""
    drawn = {}
    monkeypatch.setattr(
        curves, "save_figure", lambda figure, path: drawn.update({a.get_title(): a for a in figure.axes})
    )
    return drawn


def band(ax):
    (polygon,) = ax.collections
    heights = polygon.get_paths()[0].vertices[:, 1]
    return heights.min(), heights.max()


def test_the_curves_show_each_reward_and_the_interval(panels):
    tiny.train("run", reward_funcs=["copy", "random"])
    rows = tiny.read_lines("run/metrics.jsonl")
    assert [list(line.get_ydata()) for line in panels["each reward"].lines] == [
        [row[f"rewards/{name}/mean"] for row in rows[1:4]] for name in ("copy", "random")
    ]
    ends = [row[f"eval/accuracy_{end}"] for row in (rows[0], rows[4]) for end in ("low", "high")]
    assert band(panels["held-out accuracy"]) == (min(ends), max(ends))


def test_runs_that_differ_only_in_seed_are_one_line_with_a_band(panels, tmp_path):
    for name, flags in dict(a={"seed": 0}, b={"seed": 1, "slots": 3}, c={"seed": 2, "epsilon": 0.1}).items():
        tiny.train(name, **flags)
    draw_runs([tmp_path / name for name in "acb"], tmp_path / "x.png", metrics=["reward"])
    a, b, c = ([value for _, value in read_series(tmp_path / n, "step")["reward"]] for n in "abc")
    together, alone = panels["reward"].lines
    assert list(together.get_ydata()) == approx(np.mean([a, b], 0)) and list(alone.get_ydata()) == c
    assert band(panels["reward"]) == (min(a + b), max(a + b))


def test_names_stay_text_in_a_figure(tmp_path, with_curves, monkeypatch):
    folders = [Path(r"_$\a$"), Path("$1 or $2")]
    for folder in folders:
        folder.mkdir()
        tiny.write_lines(folder / "metrics.jsonl", [{"step": 1, r"rewards/$\b$/mean": 1}])
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    draw_runs(folders, tmp_path / "x.svg", metrics=[r"rewards/$\b$/mean"])
    assert all(f"{name}</text>" in (tmp_path / "x.svg").read_text() for name in [*folders, r"rewards/$\b$/mean"])


def test_escapes_do_not_reach_the_terminal(text_flags, capsys):
    def echo(prompts):
        raise ValueError(prompts[0])

    rows = [{"prompt": "\x1b]0;title\x07", "subset": "\x1b[2J"}]
    tiny.train("run", Task(rows, rows), **text_flags, max_steps=1)
    with pytest.raises(UserError) as error:
        tiny.train("fails", Task(rows, rows), **text_flags | dict(reward_funcs=[echo]))
    shown = "".join(capsys.readouterr()) + str(error.value)
    assert r"[u]\x1b]0;title\x07[a]" in shown and r"\x1b[2J" in shown and shown.replace("\n", "").isprintable()


def test_escapes_in_a_warning_or_an_error_stay_text(capsys):
    def command():
        console.warn("\x1b[2J")
        raise UserError("\x1b[2J")

    with pytest.raises(SystemExit) as stop:
        cli.run_command(command)
    assert (capsys.readouterr().err, stop.value.code) == ("warning: \\x1b[2J\n", "error: \\x1b[2J")


def test_a_statistic_that_a_fork_adds_is_logged_as_a_mean_over_tokens(monkeypatch):
    def statistics(r, t, cfg, usual=grpo.statistics):
        return usual(r, t, cfg) | {"firsts": t.mask[:, 0].sum(), "entropy": 3 * t.mask.sum()}

    monkeypatch.setattr(grpo, "statistics", statistics)
    tiny.train("run", max_steps=1, eval_every=0, microbatch_tokens=20)
    (row,) = tiny.read_lines("run/metrics.jsonl")
    assert (row["firsts"], row["loss/entropy"]) == approx((1 / row["length/mean"], 3))
    assert row["entropy"] == approx(np.log(3), abs=0.05)


@pytest.mark.parametrize("flags, calls", [({}, 1), (dict(algo="remax"), 2), (dict(sampler_lag=1), 1)])
def test_the_rewards_seconds_are_logged_and_not_counted_twice(flags, calls, monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)

    def slow(completions):
        clock.now += 1000
        return [0] * len(completions)

    monkeypatch.setattr("rollout.time", clock)
    tiny.train("run", reward_funcs=[slow], max_steps=2, **flags)
    for row in tiny.read_lines("run/metrics.jsonl")[1:3]:
        assert row["time/reward"] == 1000 * calls
        assert row["time/step"] == approx(row["time/sample"] + row["time/prepare"] + row["time/update"])


def test_answers_completions_and_the_progress_line(text_flags, capsys):
    tiny.train("run", **text_flags, beta=0.1, eval_generations=1)
    gold = {f"[u]{row['question']}[a]": str(row["answer"]) for row in tiny.read_lines(text_flags["data"])}
    trained, evaluated = (tiny.read_lines(f"run/{name}.jsonl") for name in ("samples", "eval_samples"))
    assert all(row["answer"] == gold[row["prompt"]] for row in trained + evaluated)
    assert [row["step"] for row in evaluated] == [0] * 3 + [3] * 3
    last = tiny.read_lines("run/metrics.jsonl")[-2]
    line = next(line for line in capsys.readouterr().out.split("\n") if "step 3/3" in line)
    assert f"accuracy {last['accuracy']:.3f}" in line and f"KL {last['kl']:.2g}" in line


@pytest.mark.slow
def test_cached_files_print_no_download_bar():
    line = [sys.executable, "-c", f"from plain_grpo.engine import pretrained; pretrained.locate('{tiny.GPT2}')"]
    subprocess.run(line, check=True)
    assert b"%|" not in subprocess.run(line, check=True, capture_output=True).stderr


def test_grpo_plot_escapes_a_name_in_its_error(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["grpo-plot", "no\x1b[2Jrun", "--output", "page.html"])
    with pytest.raises(SystemExit, match="2Jrun") as stopped:
        plot.main()
    assert "\x1b" not in str(stopped.value)
