"""What a person sees while work goes on, and in the first minute."""

import os
import re

import tqdm

import tiny
from plain_grpo import console


def work(items, seconds_each):
    with console.bar("reading", total=items) as bar:
        clock = [bar.start_t]
        bar._time = lambda: clock[0]
        tqdm.std.time, real = bar._time, tqdm.std.time
        try:
            for _ in range(items):
                clock[0] += seconds_each
                bar.update()
        finally:
            tqdm.std.time = real


def test_a_log_gets_a_plain_line_a_minute(capfd):
    work(8, 20.25)
    assert capfd.readouterr().err.split("\n") == [
        "reading:  38% 01:00 so far, 01:41 left", "reading:  75% 02:01 so far, 00:40 left", "",
    ]  # fmt: skip


def test_short_work_and_other_ranks_are_silent(capfd, monkeypatch):
    work(10, 5)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setitem(console.PAUSE, "log", 0.0)
    assert list(console.bar("reading", range(3))) == [0, 1, 2]
    assert capfd.readouterr().err == ""


def test_a_terminal_gets_a_bar_that_is_erased(capfd, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda fd: True)
    work(4, 1)
    err = capfd.readouterr().err
    assert re.search(r"\rreading:  75% #+ +00:03 so far, 00:01 left", err) and re.search(r"\r +\r$", err)
    assert "\n" not in err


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


def test_a_run_says_what_the_task_is_how_it_ended_and_what_to_open(capsys, with_curves):
    tiny.train("run")
    out = " ".join(capsys.readouterr().out.split())
    first, *_, last = (row["eval/accuracy"] for row in tiny.read_lines("run/metrics.jsonl") if "eval/accuracy" in row)
    assert "given a number t, write t ones" in out and "writes 8 completions for each of 4 prompts" in out
    assert f"accuracy in evaluation went from {first:.3f} to {last:.3f}" in out
    assert os.path.isfile(re.search(r"open (\S+) in a browser", out)[1])
