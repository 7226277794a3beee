"""A run that is stopped, killed or short of disk loses nothing."""

import errno
import json
import os
import random
import signal
import subprocess
import time

import pytest

import tiny
from plain_grpo import interrupt
from plain_grpo.errors import UserError
from plain_grpo.run import checkpoint
from plain_grpo.run.folder import claim

HARD = dict(beta=0.05, warmup_steps=6, dynamic_sampling=True, minibatches=2, learning_rate=0.003, eval_every=3)
STALE = dict(sampler_refresh_every=3, reference_reset_every=3, top_k=2)


@pytest.mark.parametrize("flags", [{}, STALE, dict(lora_rank=2), dict(dtype="bfloat16")], ids=str)
def test_four_steps_equal_two_a_restart_and_two_more(flags, tmp_path):
    tiny.train(tmp_path / "whole", **HARD | flags, max_steps=4)
    for steps in (2, 4, 4):
        tiny.train(tmp_path / "split", **HARD | flags, max_steps=steps, resume=True)
    assert tiny.results(tmp_path / "split") == tiny.results(tmp_path / "whole")


@pytest.mark.parametrize("flags", [{}, STALE | dict(algo="remax", reward_funcs=["copy", "copy_steps"])], ids=str)
def test_a_signal_at_any_point_saves_and_resumes(flags, tmp_path, monkeypatch):
    names = set()
    for stopped in tiny.stopped_at_polls(monkeypatch, tmp_path, 9, **HARD | flags):
        names.add(checkpoint.saved(stopped)[0].name)
        tiny.train(stopped, **HARD | flags, resume=True)
        assert tiny.results(stopped) == tiny.results(tmp_path / "whole")
    assert len(names) > 2


def test_a_signal_between_two_updates_of_one_rollout(tmp_path, monkeypatch):
    tiny.train(tmp_path / "whole", **HARD | STALE)
    tiny.signal_at_update(monkeypatch, 5, signal.SIGINT)
    with pytest.raises(interrupt.Interrupted):
        tiny.train(tmp_path / "split", **HARD | STALE)
    assert [path.name for path in checkpoint.saved(tmp_path / "split")] == ["step-00000001+0002"]
    tiny.train(tmp_path / "split", **HARD | STALE, resume=True)
    assert tiny.results(tmp_path / "split") == tiny.results(tmp_path / "whole")


def kill_repeatedly(folder, kills, **flags):
    """SIGKILL a run at random moments, every other time while it saves. Returns how many kills cut a save short."""
    rng, during_save = random.Random(0), 0
    line = tiny.command_line("train.py", output_dir=folder, resume=True, **flags)
    for kill in range(kills):
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
            assert any(text.startswith("reward") for text in process.stdout)
            time.sleep(0.2 * rng.random())
            while kill % 2 and process.poll() is None and not list(folder.glob("checkpoint/.partial/*")):
                pass
            process.kill()
        assert process.returncode == -signal.SIGKILL, "the run ended before it could be killed"
        during_save += (folder / "checkpoint" / ".partial").exists()
    tiny.command("train.py", output_dir=folder, resume=True, **flags)
    return during_save


@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path):
    kills = int(os.environ.get("KILLS", 6))
    flags = HARD | STALE | dict(max_steps=10 * kills, save_every=1, prompts_per_step=8, num_generations=16)
    tiny.train(tmp_path / "whole", **flags)
    during_save = kill_repeatedly(tmp_path / "killed", kills, **flags, eval_generations=4)
    print(f"{kills} kills, {during_save} of them during a save")
    assert during_save and tiny.results(tmp_path / "killed") == tiny.results(tmp_path / "whole")


@pytest.mark.parametrize(
    "limit, message",
    [(60_000, "could not write.*checkpoint"), (None, "could not write.*jsonl"), (100, "could not write.*config.json")],
)
def test_a_full_disk_leaves_the_last_checkpoint_whole(limit, message, tmp_path, capsys):
    """A limit on file sizes makes real writes fail half-way."""
    resource = pytest.importorskip("resource")
    tiny.train(tmp_path / "whole", max_steps=4, log_samples=2)
    tiny.train(tmp_path / "run", max_steps=2, log_samples=2)  # so that this log is longer than config.json
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit = limit or (tmp_path / "run" / "samples.jsonl").stat().st_size
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        with pytest.raises(UserError, match=f"{message}.*{os.strerror(errno.EFBIG)}.*--resume"):
            tiny.train(tmp_path / "run", max_steps=4, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.listdir(tmp_path / "run" / "checkpoint") == ["step-00000002"]
    assert (tmp_path / "run" / "metrics.jsonl").read_text().endswith("}\n")
    tiny.train(tmp_path / "run", max_steps=4, resume=True)
    assert tiny.results(tmp_path / "run") == tiny.results(tmp_path / "whole")


def test_changes_are_refused_by_name(text_flags, tmp_path):
    folder = tmp_path / "run"
    tiny.train(folder, **text_flags, max_steps=2)
    before = tiny.results(folder)
    for change, message in [
        (dict(resume=False), "already holds a run"), (dict(beta=0.5), "--beta was 0.0 and is now 0.5"),
        (dict(max_steps=1), "past --max_steps"),
    ]:  # fmt: skip
        with pytest.raises(UserError, match=message):
            tiny.train(folder, **text_flags | dict(resume=True) | change)
    moved = tiny.write_lines(tmp_path / "moved.jsonl", tiny.read_lines(text_flags["data"]))
    tiny.write_lines(text_flags["data"], tiny.read_lines(moved)[1:])
    with pytest.raises(UserError, match="content of --data"):
        tiny.train(folder, **text_flags, resume=True)
    assert tiny.results(folder) == before
    speed = dict(data=moved, slots=2, microbatch_tokens=30, gradient_checkpointing=True)
    assert tiny.train(folder, **text_flags | speed, resume=True).step == 3


def test_the_format_is_versioned_holds_no_pickle_and_is_pruned(tmp_path):
    tiny.train(tmp_path, max_steps=5, save_every=1, save_total_limit=2)
    assert [path.name for path in checkpoint.saved(tmp_path)] == ["step-00000004", "step-00000005"]
    last = checkpoint.saved(tmp_path)[-1]
    assert {path.suffix for path in last.iterdir()} == {".json", ".safetensors"}
    assert json.loads((last / "state.json").read_text())["format"] == 1
    tiny.edit_json(last / "state.json", format=99)
    with pytest.raises(UserError, match="format is 99"):
        tiny.train(tmp_path, max_steps=6, resume=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with claim(str(tmp_path), "copy"), pytest.raises(UserError, match="another run is writing"):
        tiny.train(tmp_path, resume=True)


def test_a_model_folder_is_not_written_into(checkpoints):
    for resume in (False, True):
        with pytest.raises(UserError, match="--output_dir"):
            tiny.train(checkpoints["llama"], resume=resume)
