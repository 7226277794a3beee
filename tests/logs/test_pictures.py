"""A picture of several runs: what is averaged, what each line is called, and what its key says."""

import json
import re
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
from pytest import approx

import tiny
import train
from plain_grpo import cli
from plain_grpo.errors import UserError
from plain_grpo.logs import curves
from plain_grpo.logs.comparison import experiments
from plain_grpo.run import resumption


@pytest.fixture
def draw(monkeypatch, with_curves):
    """Returns the figure in place of saving it."""
    figures = []
    monkeypatch.setattr(curves, "save_figure", lambda figure, path: figures.append(figure))

    def drawn(folders, by="step"):
        curves.draw_runs(folders, "figure.png", by, ["reward"])
        return figures[-1]

    return drawn


def key(figure):
    return [text.get_text().replace("\n", " ") for legend in figure.legends for text in legend.get_texts()]


def write_run(name, rewards=(0, 1), tokens_a_step=10, code=(), recorded=None, **flags):
    """`recorded` is what config.json has beside the settings, and `code` has a (name, text) for each version."""
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(asdict(cli.resolve(flags)) | (recorded or {})))
    rows = [dict(step=step, reward=r, total_tokens=step * tokens_a_step) for step, r in enumerate(rewards, 1)]
    tiny.write_lines(Path(name, "metrics.jsonl"), rows)
    for version, (file, text) in enumerate(code):
        Path(name, "code", str(version)).mkdir(parents=True)
        Path(name, "code", str(version), file).write_bytes(text.encode())
    return name


def test_a_run_with_a_flipped_loss_is_no_third_seed(draw):
    source = (tiny.ROOT / "grpo.py").read_text()
    flipped = f"{source}\n_clip = clip\nclip = SURROGATES['clip'] = lambda *args: -_clip(*args)\n"
    runs = [
        write_run(f"run{seed}", seed=seed, code=[("grpo.py", text)])
        for seed, text in enumerate([source, source, flipped])
    ]
    figure = draw(runs)
    same, other = key(figure)
    assert same.startswith("code/grpo.py=") and same.endswith("(2 seeds)")
    assert other.startswith("code/grpo.py=") and other.endswith("(1 seed)") and len(figure.axes[0].lines) == 2


def test_real_runs_with_an_edited_reward_or_edited_data_are_no_seeds(draw, text_flags):
    def train(seed, sign):
        tiny.user_file("mine.py", f"def length(completions): return [{sign} * len(c) for c in completions]")
        tiny.train(f"run{seed}", **text_flags | dict(reward_funcs=["mine.py:length"], seed=seed, max_steps=1))
        return f"run{seed}"

    runs = [train(0, 1), train(1, 1), train(2, -1)]
    same, other = key(draw(runs))
    assert same.startswith("code/mine.py=") and same.endswith("(2 seeds)") and other.endswith("(1 seed)")
    tiny.write_lines(text_flags["data"], tiny.read_lines(text_flags["data"])[3:])
    same, other = key(draw([*runs[:2], train(3, 1)]))
    assert same.startswith("fingerprint/data=") and same.endswith("(2 seeds)") and other.endswith("(1 seed)")


ROOT_FILE = [("grpo.py", "one\ntwo\n")]


@pytest.mark.parametrize(
    "first, second, lines",
    [
        (dict(code=ROOT_FILE), dict(code=[("grpo.py", "one\r\ntwo\r\n")]), 1),
        (dict(code=ROOT_FILE), dict(code=[*ROOT_FILE, ("grpo.py", "edited before a resume")]), 2),
        (dict(code=ROOT_FILE, recorded={"git_commit": "a"}), dict(code=ROOT_FILE, recorded={"git_commit": "b"}), 1),
        (dict(recorded={"git_commit": "a" * 40}), dict(recorded={"git_commit": "a" * 40}), 1),
        (dict(recorded={"git_commit": "a" * 40}), dict(recorded={"git_commit": "b" * 40}), 2),
        (dict(recorded={"git_commit": "a" * 40}), dict(recorded={"git_commit": "a" * 40 + "-dirty"}), 2),
        (dict(code=ROOT_FILE), {}, 2),
    ],
)
def test_code_is_compared_by_its_files_or_else_by_its_commit(draw, first, second, lines):
    figure = draw([write_run("a", seed=0, **first), write_run("b", seed=1, **second)])
    assert len(figure.axes[0].lines) == lines


def data(path, content):
    return dict(recorded={"data": path, "fingerprint": dict.fromkeys(["data", "split", "chat_template"], content)})


@pytest.mark.parametrize(
    "runs, names",
    [
        ([dict(algo="grpo"), dict(algo="dapo"), dict(algo="rloo")], ["algo=grpo", "algo=dapo", "algo=rloo"]),
        (
            [dict(algo="grpo"), dict(algo="dapo"), dict(algo="dapo", epsilon_high=0.2)],
            ["algo=grpo", "algo=dapo", "algo=dapo, epsilon_high=0.2"],
        ),
        ([dict(algo="grpo"), dict(algo="grpo", beta=0.1, slots=3)], ["beta=0.04", "beta=0.1"]),
        (
            [dict(algo="cispo", learning_rate=0.1), dict(algo="sapo", learning_rate=0.2)],
            ["algo=cispo, learning_rate=0.1", "algo=sapo, learning_rate=0.2"],
        ),
        ([data("a.csv", "1"), data("b.csv", "2")], ["data=a.csv", "data=b.csv"]),
        ([data("a.csv", "1"), data("a.csv", "2")], ["fingerprint/data=1", "fingerprint/data=2"]),
        ([{}, {}], ["run0", "run1"]),
    ],
)
def test_lines_are_named_by_the_settings_that_differ(draw, runs, names):
    assert key(draw([write_run(f"run{i}", **flags) for i, flags in enumerate(runs)])) == names


def test_seeds_that_ended_at_different_steps_are_averaged_at_equal_tokens(draw):
    """The rewards are tokens / 10 and tokens / 5. The seeds cover 10 to 60 tokens, and 25 to 50."""
    figure = draw([write_run("a", range(1, 7), 10, seed=0), write_run("b", [5, 10], 25, seed=1)], "tokens")
    (line,) = figure.axes[0].lines
    assert list(line.get_xdata()) == [25, 30, 40, 50] and list(line.get_ydata()) == approx([3.75, 4.5, 6, 7.5])
    band = figure.axes[0].collections[0].get_paths()[0].vertices
    assert {y for x, y in band if x == 40} == {4, 8}
    assert "mean of 2 seeds" in figure.get_supxlabel() and "lowest to their highest" in figure.get_supxlabel()


@pytest.mark.parametrize("seeds", [1, 2])
def test_smoothing_is_named_and_hides_no_spike(draw, seeds):
    spike = [50 if step == 777 else 1 for step in range(2000)]
    (ax,) = draw([write_run(f"run{seed}", [1] * 2000 if seed else spike, seed=seed) for seed in range(seeds)]).axes
    assert ax.get_title() == "reward, moving average of 40 values" and ax.dataLim.y1 == 50
    average = ax.lines[-1].get_ydata()
    assert (average[0], max(average), average[-1]) == approx((1, 1 + 49 / 40 / seeds, 1))
    assert average[777 - 19] > 1.5 < average[777 + 19]


def test_a_program_draws_a_pdf_and_hears_of_its_mistakes(with_curves):
    curves.draw_runs([write_run("a"), write_run("b", beta=0.3)], "sweep.pdf", by="tokens")
    assert Path("sweep.pdf").read_bytes().startswith(b"%PDF")
    for folders, by, message in [
        (["a", "c"], "step", "c is not a run"),
        (["a"], "token", "x axis"),
        ([], "step", "no runs"),
    ]:
        with pytest.raises(UserError, match=message):
            curves.draw_runs(folders, "sweep.pdf", by)


@pytest.mark.slow
def test_a_fork_with_a_flipped_loss_is_no_third_seed(draw):
    tiny.fork(Path.cwd())
    for seed in range(3):
        if seed == 2:
            with open("grpo.py", "a") as file:
                file.write("SURROGATES['clip'] = lambda *args, usual=clip: -usual(*args)\n")
        flags = f"--seed {seed} --max_tokens 3000 --eval_generations 4 --output_dir run{seed}"
        subprocess.run([sys.executable, "-E", "train.py", *flags.split()], check=True)
    same, other = key(draw(["run0", "run1", "run2"], "tokens"))
    assert re.fullmatch(r"code/grpo.py=\w+ \(2 seeds\)", same) and re.fullmatch(r"code/grpo.py=\w+ \(1 seed\)", other)


def near(completions, target):
    return [-abs(len(c) - target) for c in completions]


def test_a_partials_arguments_set_runs_apart_and_are_an_edit():
    for seed, target in enumerate([2, 2, 6]):
        tiny.train(f"run{seed}", reward_funcs=[partial(near, target=target)], seed=seed, max_steps=1)
    assert list(map(len, experiments([Path(f"run{seed}") for seed in range(3)]))) == [2, 1]
    assert all("target" not in file.read_text() for file in Path("run0/code").glob("*/*.arguments"))
    with pytest.raises(UserError, match=r"edits to .*near\.arguments"):
        tiny.train("run0", reward_funcs=[partial(near, target=3)], resume=True)


@pytest.mark.parametrize("algo, lines", [("bnpo", 2), ("grpo", 1)])
def test_the_micro_batch_sets_runs_apart_only_where_it_defines_the_loss(algo, lines):
    runs = [write_run(f"run{tokens}", algo=algo, seed=tokens, microbatch_tokens=tokens) for tokens in (40, 4096)]
    record = json.loads(Path("run40/config.json").read_text())
    del record["microbatch_completions"]  # the first releases had no such setting
    Path("run40/config.json").write_text(json.dumps(record))
    assert len(experiments(list(map(Path, runs)))) == lines


def test_code_that_trained_nothing_does_not_set_a_run_apart(monkeypatch):
    def sweep(code, seed, steps):
        monkeypatch.setitem(resumption.OWN_CODE, "root/0/rollout.py", code)
        tiny.train(f"run{seed}", seed=seed, max_steps=steps, eval_every=0, resume=True)

    with monkeypatch.context() as typo, pytest.raises(NameError):
        typo.setattr(train, "step", lambda run: eval("grups"))
        sweep(b"with a typo", 0, 1)
    sweep(b"mended", 0, 1), sweep(b"mended", 1, 1), sweep(b"mended", 2, 1)
    sweep(b"edited", 1, 1)
    runs = [Path(f"run{seed}") for seed in range(3)]
    assert experiments(runs) == [runs]
    sweep(b"mended", 0, 2), sweep(b"edited", 1, 2), sweep(b"mended", 2, 2)
    assert experiments(runs) == [runs[::2], runs[1:2]]
