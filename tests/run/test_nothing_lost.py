"""Users' copies, damaged files and unusual stops: a run never loses work, and never resumes to other weights."""

import datetime
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import tiny
import train
from plain_grpo.commands import sft
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.errors import UserError

RUN, WHOLE = Path("run"), Path("whole")


@pytest.mark.parametrize("name", ["step-2-best", "step-00000002.bak", "step-2.tar", "step-99999999", "step-00000002+"])
def test_a_users_copy_of_a_checkpoint_is_left_alone(name):
    tiny.train(RUN, max_steps=2)
    if name.endswith(".tar"):
        (RUN / "checkpoint" / name).write_text("an archive")
    else:
        shutil.copytree(RUN / "checkpoint" / "step-00000002", RUN / "checkpoint" / name)
    tiny.train(RUN, max_steps=4, resume=True, save_every=1)
    assert tiny.saved_steps(RUN) == sorted([name, "step-00000004"])


def test_a_users_files_inside_our_folders_stay():
    tiny.train(RUN, max_steps=2)
    notes = [RUN / "checkpoint" / "step-00000002" / "notes.txt", RUN / "model" / "README.md"]
    for note in notes:
        note.write_text("mine")
    for steps in (3, 4):
        tiny.train(RUN, max_steps=steps, resume=True)
    assert [note.read_text() for note in notes] == ["mine", "mine"]


def zero_the_tail(path):
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))


@pytest.mark.parametrize(
    "name, damage",
    [("sampler.safetensors", os.remove), ("rollout.json", os.remove), ("policy.safetensors", zero_the_tail),
     ("adam_exp_avg_sq.safetensors", zero_the_tail), ("state.json", zero_the_tail)],
)  # fmt: skip
def test_a_damaged_checkpoint_is_refused_by_name(name, damage, monkeypatch):
    flags, step = dict(sampler_refresh_every=3, minibatches=2, save_every=1, save_total_limit=2), train.optimizer_step

    def stopping(run):
        if run.updates == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(run)

    tiny.train(WHOLE, **flags)
    with monkeypatch.context() as patch, pytest.raises(BaseException, match="SIGTERM"):
        patch.setattr(train, "optimizer_step", stopping)
        tiny.train(RUN, **flags)
    (damaged,) = RUN.glob("checkpoint/step-00000001+*")
    damage(damaged / name)
    with pytest.raises(UserError, match=rf"{name}.*newer than run/checkpoint/step-00000001 "):
        tiny.train(RUN, **flags, resume=True)
    damaged.rename("elsewhere")
    tiny.train(RUN, **flags, resume=True)
    assert tiny.results(RUN) == tiny.results(WHOLE)


def test_a_released_checkpoint_that_lacks_a_file_is_refused():
    shutil.copytree(tiny.ROOT / "tests" / "released" / "5017691" / "stopped", RUN)
    next(RUN.glob("checkpoint/*/rollout.json")).unlink()
    with pytest.raises(UserError, match=r"rollout\.json is missing"):
        tiny.train(RUN, resume=True)


@pytest.mark.parametrize("log", ["metrics.jsonl", "samples.jsonl"])
def test_half_a_line_in_a_log_is_dropped(log, with_curves):
    tiny.train(RUN, max_steps=2, eval_every=0)
    os.truncate(RUN / log, (RUN / log).stat().st_size - 20)
    tiny.train(RUN, max_steps=3, eval_every=0, resume=True)
    assert tiny.read_lines(RUN / log)[-1]["step"] == 3


def test_logs_without_a_checkpoint_are_kept(capsys):
    tiny.train("first")
    shutil.copytree("first", RUN, ignore=shutil.ignore_patterns("checkpoint", "model"))
    tiny.train(RUN, resume=True)
    assert "starts again from step 0" in capsys.readouterr().err
    assert (RUN / "earlier-1" / "metrics.jsonl").read_bytes() == Path("first/metrics.jsonl").read_bytes()


STOPS = """
import os, signal, subprocess

def reward(random_seeds, trainer_state):
    how = os.environ.get("HOW") if trainer_state.global_step == 2 and os.environ.get("RANK", "1") == "1" else None
    if how == "hangup":
        os.kill(os.getpid(), signal.SIGHUP)
    if how == "group":
        subprocess.run(["sh", "-c", "kill -TERM 0; sleep 9"], check=True)
    if how == "raise":
        raise ValueError("the judge is down")
    return [seed % 2 for seed in random_seeds]
"""


def run_until_stopped(line, how, on_hangup):
    """The exit status. A child would otherwise inherit the tests' own handling of SIGHUP, which nohup changes."""
    return subprocess.run(
        line, env=os.environ | {"HOW": how}, start_new_session=True, timeout=100,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, on_hangup),
    ).returncode  # fmt: skip


@pytest.mark.slow
def test_under_nohup_a_hangup_does_not_stop_the_run():
    reward = tiny.user_file("stops.py", STOPS) + ":reward"
    line = tiny.command_line("train.py", max_steps=4, eval_every=0, task="copy", reward_funcs=reward, output_dir=RUN)
    assert run_until_stopped(line, "hangup", on_hangup=signal.SIG_IGN) == 0
    assert tiny.saved_steps(RUN) == ["step-00000004"]


@pytest.mark.parametrize(
    "how, ranks", [("hangup", 0), ("group", 0), ("raise", 0), pytest.param("raise", 2, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_any_stop_saves_first(how, ranks):
    flags = dict(max_steps=4, eval_every=0, prompts_per_step=4, num_generations=8, ranks=ranks, task="copy")
    flags["reward_funcs"] = tiny.user_file("stops.py", STOPS) + ":reward"
    line = tiny.command_line("train.py", **flags, output_dir=RUN)
    assert run_until_stopped(line, how, on_hangup=signal.SIG_DFL)
    assert tiny.saved_steps(RUN) == ["step-00000002"]
    for folder in (RUN, WHOLE):
        if ranks:
            tiny.command("train.py", **flags, output_dir=folder, resume=True)
        else:
            own = {name: value for name, value in flags.items() if name != "ranks"}
            tiny.train(folder, **own | dict(reward_funcs=[flags["reward_funcs"]], eval_generations=1), resume=True)
    assert tiny.results(RUN) == tiny.results(WHOLE)


def test_a_reader_that_leaves_saves_first():
    line = tiny.command_line("train.py", max_steps=100_000, save_every=0, output_dir=RUN)
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        assert any(text.startswith("reward ") for text in process.stdout)
        process.stdout.close()
        assert process.wait(60) == 128 + signal.SIGPIPE
    assert len(tiny.saved_steps(RUN)) == 1


@pytest.mark.slow
def test_printing_never_ends_a_run(text_flags, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    data = tiny.write_lines("greek.jsonl", [{"prompt": "What is π?"}])
    line = tiny.command_line("train.py", **text_flags | dict(data=data, max_steps=1, eval_every=0))
    assert rb"What is \u03c0?" in subprocess.run(line, capture_output=True, check=True).stdout


def test_a_template_that_prints_the_date_keeps_the_first_day(text_flags, checkpoints, monkeypatch):
    shutil.copytree(checkpoints["llama"], "dated")
    tiny.save_tokenizer("dated", chat="{{ strftime_now('%d') }}" + tiny.CHAT)
    flags = text_flags | dict(model="dated", eval_every=0)
    days = {}
    for zone in ("Etc/GMT+12", "Etc/GMT-14"):  # 26 hours apart, so never on the same day
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            days[zone] = datetime.date.today().strftime("%d")
            tiny.train(RUN, **flags, max_steps=len(days), resume=True)
        time.tzset()
    assert {row["prompt"][:2] for row in tiny.read_lines(RUN / "samples.jsonl")} == {days["Etc/GMT+12"]}


@pytest.mark.parametrize("change", [dict(eval_every=1), dict(eval_every=0), dict(log_samples=-1), "slash"], ids=str)
def test_a_resume_may_change_what_does_not_touch_training(change, text_flags):
    tiny.train(WHOLE, **text_flags)
    tiny.train(RUN, **text_flags, max_steps=1)
    tiny.train(
        RUN, **text_flags | (dict(model=text_flags["model"] + "/") if change == "slash" else change), resume=True
    )
    assert tiny.results(RUN)["model.safetensors"] == tiny.results(WHOLE)["model.safetensors"]


def test_sft_cannot_resume_without_a_folder(text_flags):
    data = tiny.write_lines("sft.jsonl", [{"prompt": "Q", "completion": "A"}])
    with pytest.raises(UserError, match="--resume needs --output_dir"):
        sft.fine_tune(dict(model=text_flags["model"], data=data, resume=True, max_completion_length=4))


def test_a_stopped_evaluation_gets_true_advice():
    tiny.train(RUN, max_steps=1)
    flags = dict(model=["run"], output_dir="scores", device="cpu")
    evaluate(flags)
    os.remove("scores/evaluation.json")
    with pytest.raises(UserError, match=r"Choose another --output_dir\.$"):
        evaluate(flags)
