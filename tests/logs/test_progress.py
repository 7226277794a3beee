"""What a person sees while work goes on, and in the first minute."""

import os
import pty
import re
import threading
from types import SimpleNamespace

import pytest

import tiny
from plain_grpo import console


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(console.time, "monotonic", lambda: now.seconds)
    return now


def work(clock, items, seconds_each):
    with console.bar("reading") as bar:
        bar.started = clock.seconds
        for done in range(items):
            if bar.is_due():
                bar.show(done / items)
            clock.seconds += seconds_each


def test_a_log_gets_a_plain_line_a_minute(clock, capfd):
    work(clock, 8, 20)
    assert capfd.readouterr().err.split("\n") == [
        "reading:  38% 01:00 so far, 01:40 left", "reading:  75% 02:00 so far, 00:40 left", "",
    ]  # fmt: skip


def test_short_work_and_other_ranks_are_silent(clock, capfd, monkeypatch):
    work(clock, 10, 5)
    monkeypatch.setenv("RANK", "1")
    work(clock, 10, 20)
    assert capfd.readouterr().err == ""


def test_a_terminal_gets_a_bar_that_is_erased_before_other_text(clock, capfd):
    ours, theirs = pty.openpty()
    before = os.dup(2)
    os.dup2(theirs, 2)
    try:
        with console.bar("reading") as bar:
            bar.started = 0.0
            clock.seconds = 3.0
            bar.show(0.75)
            console.say("a line")
            shown = os.read(ours, 1000).decode()
            while shown.count("\x1b[K") < 2:
                shown += os.read(ours, 1000).decode()
    finally:
        os.dup2(before, 2)
        for fd in (ours, theirs, before):
            os.close(fd)
    assert re.fullmatch(r"\r\x1b\[Kreading:  75% #{30,40} +00:03 so far, 00:01 left\r\x1b\[K", shown)


def test_each_long_phase_of_a_run_shows_progress_and_changes_nothing(text_flags, monkeypatch, capfd, tmp_path):
    flags = text_flags | dict(beta=0.1, microbatch_tokens=64, max_steps=1)
    tiny.train("silent", **flags)
    assert "so far" not in capfd.readouterr().err
    monkeypatch.setitem(console.PAUSE, "log", 0.0)
    tiny.train("shown", **flags)
    err = capfd.readouterr().err
    for phase in ("sampling 12 completions", "evaluation, sampling", "computing log-probs", "updating"):
        assert re.search(rf"^{phase}.*\d% .* left$", err, re.MULTILINE), phase
    assert "tokenising" in err and "\r" not in err
    assert tiny.results(tmp_path / "shown") == tiny.results(tmp_path / "silent")


def test_a_slow_reward_is_estimated_by_its_last_call(monkeypatch):
    shares, ticked = [], threading.Event()
    monkeypatch.setattr(console, "PAUSE", {"terminal": 0.001, "log": 0.0})
    monkeypatch.setattr(console.Bar, "show", lambda self, share: (shares.append(share), ticked.set()))
    monkeypatch.setitem(console._seconds_each, "judging", 1000.0)
    for what, known in (("judging", True), ("unknown", False)):
        shares.clear()
        ticked.clear()
        with console.estimated(what, 4):
            assert ticked.wait(60)
        assert 0 < shares[0] < 0.1 if known else shares[-1] == 0


def test_a_run_says_what_the_task_is_how_it_ended_and_what_to_open(capsys, with_curves):
    tiny.train("run")
    out = " ".join(capsys.readouterr().out.split())
    first, *_, last = (row["eval/accuracy"] for row in tiny.read_lines("run/metrics.jsonl") if "eval/accuracy" in row)
    assert "given a number t, write t ones" in out and "writes 8 completions for each of 4 prompts" in out
    assert f"accuracy in evaluation went from {first:.3f} to {last:.3f}" in out
    assert os.path.isfile(re.search(r"open (\S+) in a browser", out)[1])
