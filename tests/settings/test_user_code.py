"""A user's reward behaves as it does outside a run, and any way of failing names it."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tiny
from plain_grpo import interrupt, user_code
from plain_grpo.errors import UserError
from rollout import Task

TOY = dict(max_steps=2, prompts_per_step=2, eval_every=0, output_dir="run")


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def rewards_logged(folder="run"):
    return {row["reward"] for row in tiny.read_lines(f"{folder}/samples.jsonl")}


CHILDREN = """
import multiprocessing, time

def seven(_):
    return 7.0

def pool(completions):
    with multiprocessing.get_context("fork").Pool(2) as workers:
        workers.apply_async(time.sleep, (600,))  # so that leaving the pool has to end a busy worker
        return workers.map(seven, completions)

def timed_out(completions):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join()
    return [-child.exitcode - 8] * len(completions)

def spawned(completions):
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        return workers.map(seven, completions)
"""


@pytest.mark.parametrize(
    "file, name",
    [("mine.py", "pool"), ("mine.py", "timed_out"), ("mine.py", "spawned"), ("sub/rewards.py", "spawned")],
)
@pytest.mark.slow
def test_child_processes_work(file, name):
    reward = f"{tiny.user_file(file, CHILDREN)}:{name}"
    tiny.command("train.py", **TOY | dict(max_steps=1), reward_funcs=reward, timeout=60)
    assert rewards_logged() == {7}


def test_every_completion_gets_its_own_values(text_flags, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"Q{i}"}], "nums": [1, 2, 3]} for i in range(3)]
    source = """
        def greedy(prompts, nums):
            return [n.pop() + len(n) + len(p) + (p.append(p[0]) or 0) for p, n in zip(prompts, nums)]
    """
    reward = tiny.user_file("edits.py", source) + ":greedy"
    flags = text_flags | dict(data=tiny.write_lines("rows.jsonl", rows), reward_funcs=[reward, reward], eval_every=0)
    tiny.train(tmp_path / "run", **flags, log_samples=-1)
    assert rewards_logged() == {12}


@pytest.mark.parametrize("leave", ["sys.exit()", "sys.exit(3)", "raise GeneratorExit"])
def test_leaving_names_the_function_and_shows_its_traceback(leave, tmp_path):
    source = f"import sys\ndef leaves(prompts):\n    if '3' in prompts: {leave}\n    return [0] * len(prompts)"
    with pytest.raises(BaseException) as caught:
        tiny.train(tmp_path / "run", reward_funcs=[tiny.user_file("leaves.py", source) + ":leaves"])
    assert caught.errisinstance(UserError) and caught.match(
        r"(?s)reward leaves raised.*leaves.py:3.*prompt: .*Traceback"
    )


@pytest.mark.parametrize("name", ["rewards", "config", "data", "task", "model", "helpers"])
@pytest.mark.slow
def test_a_neighbour_is_imported_or_both_files_are_named(name):
    tiny.user_file(f"sub/{name}.py", "VALUE = 7")
    source = f"import {name}\ndef f(completions): return [getattr({name}, 'VALUE', 0)] * len(completions)"
    taken = name in ("rewards", "model")
    done = tiny.command("train.py", **TOY, reward_funcs=tiny.user_file("sub/mine.py", source) + ":f", fails=taken)
    if taken:
        assert str(tiny.ROOT / f"{name}.py") in done.stderr and f"sub/{name}.py" in done.stderr
    else:
        assert rewards_logged() == {7}


def test_a_reward_in_a_package(tmp_path):
    tiny.user_file("my_package/__init__.py", "VALUE = 7")
    tiny.user_file("my_package/checks.py", "from . import VALUE\ndef f(completions): return [VALUE] * len(completions)")
    tiny.train(tmp_path / "run", reward_funcs=["my_package.checks:f"])
    assert rewards_logged() == {7}


def test_a_slow_reward_is_named(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(interrupt, "_SLOW", 0.1, raising=False)
    slow = {"dawdle": lambda completions: time.sleep(0.6) or [0] * len(completions)}
    run = tiny.make_run()
    task = Task([p.row for p in run.env.train], [], slow, run.env.tokenizer, run.env.architecture)
    tiny.train(tmp_path / "run", task, reward_funcs=["dawdle"], max_steps=1)
    assert "the reward dawdle has been running for" in capfd.readouterr().err


@pytest.mark.parametrize("stubborn", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_second_signal_ends_a_run_whose_reward_hangs(stubborn, tmp_path):
    source = f"""
        import os, pathlib, time
        def hangs(random_seeds, trainer_state):
            while trainer_state.global_step == 2 and not os.path.exists("mended"):
                pathlib.Path("hanging").touch()
                try:
                    time.sleep(600)
                except {"BaseException" if stubborn else "Exception"}:
                    pass
            return [seed % 2 for seed in random_seeds]
    """
    flags = dict(max_steps=3, save_every=2, eval_every=0, prompts_per_step=4, num_generations=8, eval_generations=4)
    flags["reward_funcs"] = [tiny.user_file("hangs.py", source) + ":hangs"]
    process = subprocess.Popen(tiny.command_line("train.py", **flags, output_dir="run"))
    try:
        while not Path("hanging").exists() and process.poll() is None:
            time.sleep(0.05)
        for _ in range(2):
            time.sleep(0.2)
            process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    finally:
        process.kill()
    Path("mended").touch()
    tiny.train(tmp_path / "run", **flags, resume=True)
    tiny.train(tmp_path / "whole", **flags)
    assert tiny.results(tmp_path / "run") == tiny.results(tmp_path / "whole")


def test_a_reward_that_changes_the_folder_does_not_move_the_run(tmp_path):
    source = "import os\ndef f(completions): return os.chdir('sub') or [7] * len(completions)"
    tiny.train("run", reward_funcs=[tiny.user_file("sub/moves.py", source) + ":f"])
    assert rewards_logged() == {7} and os.getcwd() == str(tmp_path)


def test_answers_in_their_stored_type(text_flags, tmp_path, capsys):
    source = "def f(answer): return [float(type(a) is int) for a in answer]"
    flags = text_flags | dict(reward_funcs=[tiny.user_file("types_seen.py", source) + ":f"])
    tiny.train(tmp_path / "plain", **flags)
    assert "--reward_inputs trl passes 15" in capsys.readouterr().out
    tiny.train(tmp_path / "trl", **flags, reward_inputs="trl")
    assert (rewards_logged("plain"), rewards_logged("trl")) == ({0}, {1})


def test_a_reward_that_expects_messages(text_flags, tmp_path):
    source = """
        def f(prompts, completions):
            return [len(c[0]["role"]) + len(p[-1]["role"]) for p, c in zip(prompts, completions)]
    """
    flags = text_flags | dict(reward_funcs=[tiny.user_file("chatty.py", source) + ":f"])
    with pytest.raises(UserError, match="--reward_inputs trl"):
        tiny.train(tmp_path / "plain", **flags)
    tiny.train(tmp_path / "run", **flags, reward_inputs="trl")
    assert rewards_logged() == {len("assistant") + len("user")}


@pytest.mark.parametrize("case", ["callable", "data set", "no test rows"])
def test_from_python(case, text_flags, tmp_path):
    import datasets

    def seven(completions):
        return [7] * len(completions)

    rows = [{"prompt": f"Q{i}"} for i in range(4)]
    train = datasets.Dataset.from_list(rows) if case == "data set" else rows
    task = Task(train, [] if case == "no test rows" else train, {"seven": seven})
    flags = text_flags | dict(reward_funcs=[seven if case == "callable" else "seven"])
    for steps in (1, 2):
        assert tiny.train(tmp_path / "run", task, **flags, max_steps=steps, resume=True).step == steps
    assert rewards_logged() == {7}


@pytest.mark.parametrize(
    "file, spec, edited",
    [("note.py", "note.py:f", "note.py"), ("sub/rewards.py", "sub/rewards.py:f", "sub/rewards.py"),
     ("note.py", "note.py:f", "beside.py"), ("box/note.py", "box.note:f", "box/note.py")],
)  # fmt: skip
def test_a_notebook_gets_the_file_as_it_is_now(file, spec, edited, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    source = "VALUE = 1\nruns = []\ndef f(completions): return [runs.append(1) or VALUE + {}] * len(completions)"
    flat = file == "note.py"
    tiny.user_file(file, "import beside\n" + source.format("beside.VALUE") if flat else source.format(1))
    tiny.user_file("beside.py", "VALUE = 1")
    tiny.user_file("box/__init__.py", "")

    def train(name):
        tiny.train(tmp_path / name, reward_funcs=[spec], max_steps=1, eval_every=0)
        return rewards_logged(name), len(user_code.find_function(spec, "reward")[1].__globals__["runs"])

    assert train("first") == ({2}, 1)
    assert train("same") == ({2}, 2)  # an unchanged file is not run again
    path, before = Path(edited), os.stat(edited)
    path.write_text(path.read_text().replace("VALUE = 1", "VALUE = 5"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as when the edit comes within the same second
    assert train("edited") == ({6}, 1)
