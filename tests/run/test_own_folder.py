"""A run keeps what it needs, replaces only what it wrote, and can be moved, steered and taken back."""

import errno
import fcntl
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import tiny
import train
from plain_grpo import cli, interrupt
from plain_grpo.commands import sft
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.errors import UserError
from plain_grpo.run import memory, resumption

RUN, WHOLE = Path("run"), Path("whole")


def resume(line="", folder=RUN):
    return train.train(cli.resolve(cli.parse(f"--resume --output_dir {folder} {line}".split(), None)))


def stopped(monkeypatch, updates, folder, **flags):
    with monkeypatch.context() as patch, pytest.raises(interrupt.Interrupted):
        tiny.signal_at_update(patch, updates, signal.SIGTERM)
        tiny.train(folder, **flags)


def config(folder=RUN):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("setting, lora_rank", [("model", 0), ("model", 2), ("reference_model", 0)])
def test_a_run_outlives_the_weights_that_it_started_from(setting, lora_rank, finished, text_flags, monkeypatch):
    tiny.train("a", **text_flags, max_steps=1, eval_every=0)
    if not finished:
        shutil.rmtree("a/model")
    flags = text_flags | {setting: "a"} | dict(lora_rank=lora_rank, beta=0.1, eval_every=0)
    tiny.train(WHOLE, **flags)
    stopped(monkeypatch, 1, RUN, **flags)
    resume("--max_steps 2", "a")
    assert tiny.saved_steps("a") == ["step-00000002"]
    shutil.copytree(RUN, "again")
    tiny.train("again", **flags, resume=True)  # the first command again
    assert tiny.results(Path("again")) == tiny.results(WHOLE)
    shutil.rmtree("a")
    RUN.rename("moved")
    evaluate(dict(model="moved", eval_data=text_flags["data"], temperature=0.0))
    resume("--max_steps 3", "moved")
    assert tiny.results(Path("moved")) == tiny.results(WHOLE) and config("moved")[setting] == "a"


def test_a_start_that_fails_after_the_copy_can_be_tried_again(text_flags, monkeypatch):
    tiny.train("a", **text_flags, max_steps=1, eval_every=0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(train, "make_optimizer", lambda *args: 1 / 0)
        tiny.train(RUN, **text_flags | dict(model="a"))
    tiny.train(RUN, **text_flags, max_steps=1, eval_every=0)
    assert not (RUN / "started_from" / "model").exists()


def test_going_back_sets_all_that_came_later_aside(text_flags, capsys):
    def rising(completions, trainer_state):
        return [trainer_state.global_step + len(c) / 100 for c in completions]

    flags = text_flags | dict(reward_funcs=[rising], lora_rank=2, keep_best=True, eval_every=1, save_every=1)
    tiny.train(RUN, **flags, max_steps=4, save_total_limit=None)
    before = {name: (RUN / name).read_bytes() for name in ("metrics.jsonl", "model/model.safetensors")}
    for name in tiny.saved_steps(RUN)[1:]:
        (RUN / "checkpoint" / name).rename(name)
    tiny.train(RUN, **flags, max_steps=2, resume=True)
    assert "goes back to step 1" in capsys.readouterr().err and "goes back" in (RUN / "warnings.jsonl").read_text()
    for folder, step in ((RUN, 2), (RUN / "earlier-1", 4)):
        notes = [json.loads((folder / name / "plain_grpo.json").read_text()) for name in ("best", "model")]
        assert [note["step"] for note in notes] == [step, step] and (folder / "adapter").exists()
    assert (RUN / "earlier-1/model/model.safetensors").read_bytes() == before["model/model.safetensors"]
    kept = (RUN / "metrics.jsonl").read_bytes() + (RUN / "earlier-1/metrics.jsonl").read_bytes()
    assert set(before["metrics.jsonl"].splitlines()) <= set(kept.splitlines())
    tiny.train(RUN, **flags, max_steps=3, resume=True)
    assert not (RUN / "earlier-2").exists()


def test_a_new_rate_or_dtype_is_accepted_and_on_record(text_flags):
    tiny.train(RUN, **text_flags, max_steps=1, dtype="bfloat16", beta=0.1, warmup_steps=0, eval_every=0)
    for line in ("--learning_rate 1e-4", "--dtype float32"):
        with pytest.raises(UserError, match=f"{line.split()[0]}, which was .*--accept_edits"):
            resume(line)
    with pytest.raises(UserError, match="--lora_rank was 0"):
        resume("--lora_rank 2 --accept_edits")
    resume("--learning_rate 1e-4 --accept_edits")  # it ends before another checkpoint
    resume("--max_steps 2")
    assert resume("--max_steps 3 --dtype float32 --accept_edits").policy.dtype == torch.float32
    resume("--max_steps 4")
    assert [row["learning_rate"] for row in tiny.read_lines(RUN / "metrics.jsonl")] == [1e-3, 1e-4, 1e-4, 1e-4]
    edits = [(edit["step"], edit["of"], edit["was"], edit["now"]) for edit in config()["edits"]]
    assert edits == [(1, "--learning_rate", 1e-3, 1e-4), (2, "--dtype", "bfloat16", "float32")]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_files_are_known_by_their_contents(lora_rank, text_flags):
    def at(place):
        return dict(
            model=f"{place}/model", reward_funcs=[f"{place}/length.py:f"], prompt_template=f"{place}/template.txt",
            chat_template=f"{place}/chat.jinja",
        )  # fmt: skip

    shutil.copytree(text_flags["model"], "old/model")
    tiny.user_file("old/length.py", "def f(completions): return [len(c) for c in completions]")
    tiny.user_file("old/template.txt", "Q: {question}")
    tiny.user_file("old/chat.jinja", tiny.CHAT + "!")
    flags = text_flags | dict(lora_rank=lora_rank, eval_every=0)
    for folder, steps in ((WHOLE, 3), (RUN, 1)):
        tiny.train(folder, **flags | at("old"), reward_weights=[3.0], max_steps=steps)
    os.rename("old", "new")
    tiny.train("other", **flags, max_steps=1)
    other = tiny.user_file("elsewhere/other.py", "def f(completions): return [0] * len(completions)") + ":f"
    for change, message in [(dict(model="other/model"), "--model was"), (dict(reward_funcs=[other]), "edits to")]:
        with pytest.raises(UserError, match=message):
            tiny.train(RUN, **flags | at("new") | change, resume=True)
    tiny.train(RUN, **flags | at("new"), resume=True)
    assert tiny.results(RUN) == tiny.results(WHOLE) and "edits" not in config()


def test_a_moved_model_of_which_there_is_no_record_needs_the_users_word(text_flags):
    tiny.train(RUN, **text_flags, max_steps=1, eval_every=0)
    state = RUN / "checkpoint/step-00000001/state.json"
    tiny.edit_json(state, fingerprint={"data": config()["fingerprint"]["data"]})
    shutil.copytree(text_flags["model"], "moved")
    with pytest.raises(UserError, match=r"edits to --model.*--accept_edits"):
        resume("--model moved")
    assert resume("--model moved --accept_edits --max_steps 2").step == 2


def test_a_folder_that_cannot_rename_folders_is_refused_before_any_step(monkeypatch):
    def replace(path, target, replace=Path.replace):
        if path.is_dir():
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(UserError, match=r"cannot make and rename a folder in run.*bucket"):
        tiny.train(RUN)
    assert set(os.listdir(RUN)) <= {".lock"}


def test_a_lock_from_another_host_is_named(monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("filelock.FileLock", pytest.importorskip("filelock").SoftFileLock)
    tiny.user_file("run/.lock", "4242\nanother-host\n")
    with pytest.raises(UserError, match=r"delete run/\.lock"):
        tiny.train(RUN)


def test_resuming_beside_a_run_names_it():
    tiny.train("runs/mine", max_steps=1, eval_every=0)
    before = sorted(Path().rglob("*"))
    inside = ("checkpoint", "checkpoint/step-00000001", "checkpoint/step-00000009", "model")
    for folder in ("runs", ".", *(f"runs/mine/{part}" for part in inside)):
        with pytest.raises(UserError, match=r"Did you mean --output_dir \S*runs/mine\?"):
            resume(folder=folder)
    with pytest.raises(UserError, match="Did you mean"):
        sft.fine_tune(dict(output_dir="runs", resume=True))
    assert sorted(Path().rglob("*")) == before
    assert tiny.train("runs/new", max_steps=1, eval_every=0, resume=True).step == 1


@pytest.mark.parametrize("resuming", [False, True])
@pytest.mark.parametrize("name", ["base/mine", "report.html", "curves.png", "split.json", "started_from/mine"])
def test_a_users_file_is_not_replaced(name, resuming):
    RUN.mkdir()
    mine = Path(tiny.user_file(f"run/{name}", "mine"))
    with pytest.raises(UserError, match=f"run/{name.split('/')[0]} is not ours"):
        tiny.train(RUN, resume=resuming)
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    "flags",
    [dict(share_prompts=True), dict(lora_rank=2, merge_lora=False), dict(slots=5, microbatch_tokens=45)],
    ids=str,
)
def test_on_the_same_machine_a_resumed_run_keeps_its_choices(flags, text_flags, monkeypatch):
    given = text_flags | flags | dict(dtype="bfloat16", eval_every=0)
    tiny.train(WHOLE, **given)
    stopped(monkeypatch, 0, RUN, **given)
    assert flags.items() <= vars(resume().cfg).items()
    assert tiny.results(RUN) == tiny.results(WHOLE)
    monkeypatch.setattr(memory, "capacity", lambda device: 3000 * memory.GB)
    assert not flags.items() <= vars(resume().cfg).items()


def test_the_cpu_and_the_sampling_ranks_stay_where_they_were_a_choice(text_flags, monkeypatch):
    tiny.train(RUN, **text_flags, max_steps=0, eval_every=0, sampler_lag=1)
    flags = dict(output_dir="run", resume=True)
    assert cli.resolve(flags).device == "auto"
    tiny.edit_json(RUN / "config.json", had_a_gpu=True, ranks=4, sampler_ranks=2)
    for ranks, sampling in (("4", 2), ("3", 0)):
        monkeypatch.setenv("WORLD_SIZE", ranks)
        assert (cli.resolve(flags).device, cli.resolve(flags).sampler_ranks) == ("cpu", sampling)


def test_an_earlier_releases_student_resumes_without_its_teachers_stops(text_flags, rules):
    flags = text_flags | dict(reference_model=str(tiny.save_checkpoint(Path("teacher"), eos_token_id=tiny.THINK)))
    assert tiny.train("new", **flags, beta=0.1, max_steps=0, eval_every=0).cfg.stop
    rules(2)
    assert not tiny.train(RUN, **flags, beta=0.1, max_steps=0, eval_every=0).cfg.stop


def test_a_stored_default_of_routing_replay_gets_no_notice(capsys):
    tiny.train(RUN, max_steps=1, eval_every=0, routing_replay="sampler")  # as earlier releases stored it
    capsys.readouterr()
    assert resume("--max_steps 2").cfg.routing_replay == "sampler"
    assert "routing_replay" not in "".join(capsys.readouterr())


def save_judge(seed, checkpoints):
    torch.manual_seed(seed)
    AutoModelForSequenceClassification.from_pretrained(checkpoints["llama"], num_labels=1).save_pretrained("judge")
    tiny.save_tokenizer(Path("judge"))


def test_a_reward_model_that_has_changed_where_it_lies_is_an_edit(text_flags, checkpoints):
    save_judge(0, checkpoints)
    tiny.train(RUN, **text_flags | dict(reward_funcs=["./judge"], max_steps=1, eval_every=0))
    resume("--max_steps 2")
    save_judge(1, checkpoints)
    with pytest.raises(UserError, match="edits to the files of --reward_funcs"):
        resume("--max_steps 3")
    assert resume("--max_steps 3 --accept_edits").step == 3


def test_a_copied_project_goes_on_with_its_own_files(text_flags, tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    tiny.user_file("pay.py", "def pay(completions): return [0.5] * len(completions)")
    tiny.train(RUN, **text_flags | dict(reward_funcs=["pay.py:pay"], max_steps=1, eval_every=0))
    monkeypatch.chdir(shutil.copytree(tmp_path / "first", tmp_path / "second"))
    tiny.user_file("pay.py", "def pay(completions): return [7.25] * len(completions)")
    assert [row["reward"] for row in resume("--max_steps 2 --accept_edits").history] == [0.5, 7.25]

    tiny.train("../shared", **text_flags | dict(reward_funcs=["pay.py:pay"], max_steps=1, eval_every=0))
    monkeypatch.chdir(tmp_path / "first")  # a neighbour, from which the same path leads to the run
    assert [row["reward"] for row in resume("--max_steps 2", "../shared").history] == [7.25, 7.25]


@pytest.mark.parametrize("parent", ["trains on", "is renamed", "is emptied"])
def test_a_run_is_repeated_from_its_own_start_and_knows_what_that_trained_on(parent, text_flags):
    flags = text_flags | dict(max_steps=1, eval_every=0)
    tiny.train("parent", **flags)
    os.symlink("parent/model", "current")
    tiny.train(RUN, **flags | dict(model="current", data=tiny.write_lines("other.jsonl", [{"prompt": "Other"}])))
    if parent == "trains on":
        resume("--max_steps 2", "parent")
    elif parent == "is renamed":
        os.rename("parent", "moved")
    else:
        os.remove("parent/model/model.safetensors")
    train.train(cli.resolve(dict(config="run", output_dir="again", device="cpu")))
    assert tiny.results(Path("again")) == tiny.results(RUN)
    rows = tiny.make_run(**flags).env.split["train"]
    assert len(resumption.warn_of_earlier_training("run", rows)) == 1


def test_a_checkpoint_has_its_runs_chat_template_before_the_run_has_exported(text_flags):
    template = tiny.user_file("mine.jinja", "\ufeffMINE" + tiny.CHAT)
    tiny.train(RUN, **text_flags, chat_template=template, max_steps=1)
    shutil.rmtree(RUN / "model")
    assert tiny.train("next", **text_flags | dict(model="run", max_steps=1)).env.train[0].text.startswith("MINE[u]")
    assert Path("next/model/chat_template.jinja").read_text() == "MINE" + tiny.CHAT


def test_a_resume_that_does_not_evaluate_keeps_the_last_evaluation():
    tiny.train(RUN)
    logs = [(RUN / name).read_text() for name in ("metrics.jsonl", "eval_samples.jsonl")]
    resume("--eval_every 0 --export_dtype bfloat16")
    assert [(RUN / name).read_text() for name in ("metrics.jsonl", "eval_samples.jsonl")] == logs


def test_no_warm_up_steps_also_ends_a_warm_up_by_ratio():
    tiny.train(RUN, warmup_ratio=0.9, max_steps=2, learning_rate=0.01, eval_every=0)
    assert resume("--max_steps 10 --warmup_steps 0 --accept_edits").history[2]["learning_rate"] == 0.01


def test_a_run_of_a_programs_rows_survives_a_failed_start_and_a_move(text_flags, monkeypatch):
    flags = text_flags | dict(data=tiny.read_lines(text_flags["data"]), max_steps=1, eval_size=4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(memory, "fit", lambda *args: 1 / 0)
        tiny.train("first", **flags)
    tiny.train("first", **flags)
    os.rename("first", RUN)
    evaluate(dict(model=["run"], temperature=0.0, output_dir="scores"))
    assert len(tiny.read_lines("scores/samples.jsonl")) == 4 and resume("--max_steps 2").step == 2
