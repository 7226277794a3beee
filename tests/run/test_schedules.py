"""The learning rate of each update, against transformers'."""

import os
import signal
from pathlib import Path

import pytest
import torch

import tiny
import train
from plain_grpo.config import Config
from plain_grpo.interrupt import Interrupted
from train import learning_rate


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup, updates", [({}, 0), ({"warmup_steps": 5}, 5), ({"warmup_ratio": 0.1}, 5)])
def test_after_the_warm_up_the_rate_is_transformers(kind, warmup, updates):
    from transformers import get_scheduler

    cfg = Config(learning_rate=0.3, lr_scheduler_type=kind, max_steps=7, minibatches=3, num_iterations=2, **warmup)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    schedule = get_scheduler("constant_with_warmup" if kind == "constant" else kind, optimizer, updates, 42)
    for u in range(42):
        expected = 0.3 * (u + 1) / updates if u < updates else schedule.get_last_lr()[0]
        assert learning_rate(u, cfg) == pytest.approx(expected)
        optimizer.step()
        schedule.step()


def test_a_schedule_resumes_exactly_and_follows_a_new_length(monkeypatch, capsys):
    flags = dict(
        lr_scheduler_type="cosine", warmup_ratio=0.2, minibatches=2, num_iterations=1, learning_rate=0.01, max_steps=4
    )
    tiny.train("whole", **flags)
    step = train.optimizer_step
    stop = lambda run: run.updates == 4 and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(train, "optimizer_step", lambda run: stop(run) or step(run))
        tiny.train("split", **flags)
    tiny.train("split", **flags, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole")) and "new length" not in capsys.readouterr().out

    tiny.train("split", **flags | dict(max_steps=6), resume=True)
    rates = [row["learning_rate"] for row in tiny.read_lines("split/metrics.jsonl") if "reward" in row]
    assert rates[4] == pytest.approx(0.01 * 0.41317591)  # update 8 of 12, after 3 of warm-up: (1 + cos(5/9 pi)) / 2
    assert "a schedule over the new length" in capsys.readouterr().out
