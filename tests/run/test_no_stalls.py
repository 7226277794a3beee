"""Checkpoints are written while the run goes on, and no rank waits for good."""

import errno
import os
import threading

import pytest

import tiny
import train
from plain_grpo.errors import UserError
from plain_grpo.run import checkpoint

FLAGS = dict(beta=0.05, sampler_refresh_every=3, save_every=2, save_total_limit=9, eval_every=0, resume=True)


@pytest.fixture
def slow_disk(monkeypatch):
    """Nothing is written until step 3 is over. Returns the thread that wrote each file."""
    go, writers, step, save_file = threading.Event(), [], train.step, checkpoint.save_file

    def counted(run):
        if run.step == 3:
            go.set()
        return step(run)

    def held(tensors, path):
        assert go.wait(30), "the run stood still"
        writers.append(threading.current_thread())
        save_file(tensors, path)

    monkeypatch.setattr(train, "step", counted)
    monkeypatch.setattr(checkpoint, "save_file", held)
    return writers


@pytest.mark.parametrize("flags", [{}, dict(sampler_refresh_every=1, sampler_lag=1)], ids=str)
def test_a_checkpoint_that_is_written_late_holds_its_own_step(flags, slow_disk, tmp_path):
    tiny.train(tmp_path / "run", **FLAGS | flags, max_steps=4)
    assert slow_disk[0] is not threading.main_thread() and slow_disk[-1] is threading.main_thread()
    whole = tiny.results(tmp_path / "run")
    checkpoint.saved(tmp_path / "run")[-1].rename(tmp_path / "aside")
    assert tiny.saved_steps(tmp_path / "run") == ["step-00000002"]
    tiny.train(tmp_path / "run", **FLAGS | flags, max_steps=4)
    assert tiny.results(tmp_path / "run") == whole


def test_a_state_too_large_for_the_host_is_written_at_once(slow_disk, tmp_path, monkeypatch):
    monkeypatch.setitem(checkpoint._SNAPSHOT_SHARE, "cpu", 0)
    tiny.train(tmp_path / "run", **FLAGS | dict(save_every=4), max_steps=5)
    assert set(slow_disk) == {threading.main_thread()} and len(checkpoint.saved(tmp_path / "run")) == 2


def test_a_write_that_fails_in_the_background_stops_the_run(tmp_path, monkeypatch):
    def full(tensors, path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tiny.train(tmp_path / "run", **FLAGS, max_steps=1)
    monkeypatch.setattr(checkpoint, "save_file", full)
    with pytest.raises(UserError, match=r"could not write.*step-00000002.*No space"):
        tiny.train(tmp_path / "run", **FLAGS | dict(save_every=2), max_steps=50)
    assert tiny.saved_steps(tmp_path / "run") == ["step-00000001"]
    assert len(tiny.read_lines(tmp_path / "run" / "metrics.jsonl")) <= 4


ON_RANKS = """
import os, signal, time
from plain_grpo import interrupt, parallel
from plain_grpo.logs import curves
import tiny, train

curves.draw_runs = lambda *args: None
flags = dict(task="copy", max_steps=2, microbatch_tokens=40, num_iterations=1, eval_every=0, beta=0.1, resume=True)
forward, from_all_ranks = train.forward, train.from_all_ranks
tiny.train("whole", **flags)

def late(*args):  # rank 1 is stopped before its first backward pass, when rank 0 has made its last
    while not os.path.exists("waiting"):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGTERM)
    return forward(*args)

def waiting(mine):
    if isinstance(mine, list):  # the statistics of the backward passes
        open("waiting", "w").close()
    return from_all_ranks(mine)

train.forward, train.from_all_ranks = late if parallel.rank() else forward, waiting
try:
    tiny.train("stopped", **flags)
except interrupt.Interrupted:
    train.forward = forward
    tiny.train("stopped", **flags)
    print("resumed")
parallel.finish()
"""


@pytest.mark.slow
def test_a_stop_on_one_rank_while_the_other_has_finished_its_backward_pass(tmp_path):
    done = tiny.command(str(tmp_path / tiny.user_file("job.py", ON_RANKS)), ranks=2, timeout=120)
    assert done.stdout.count("resumed\n") == 2
    assert tiny.results(tmp_path / "stopped") == tiny.results(tmp_path / "whole")


@pytest.mark.slow
def test_devices_that_cannot_reach_each_other_end_the_job_at_the_start(tmp_path):
    source = """
    import time
    from plain_grpo import parallel
    parallel._FIRST_CONTACT, parallel.dist.all_reduce = 0.5, lambda tensor: time.sleep(600)
    parallel.start("cpu")
    """
    done = tiny.command(str(tmp_path / tiny.user_file("job.py", source)), ranks=2, fails=True, timeout=120)
    assert "NCCL_P2P_DISABLE" in done.stderr
