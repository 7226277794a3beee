"""Flags and run folders from earlier releases keep working. tests/released/freeze.py made the records."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import tiny
import train
from plain_grpo.logs.curves import read_series
from released.freeze import COMMANDS, flags_of, small_run

RELEASES = [path.parent for path in sorted((tiny.ROOT / "tests" / "released").glob("*/flags.json"))]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.mark.slow
def test_every_flag_is_there(release):
    for command, flags in json.loads((release / "flags.json").read_text()).items():
        assert set(flags.split()) <= set(flags_of(COMMANDS[command]))


def test_a_run_that_was_stopped_in_an_update_resumes_to_the_releases_result(
    release, tmp_path, with_curves, monkeypatch
):
    rollouts, step = [], train.step
    monkeypatch.setattr(train, "step", lambda run: rollouts.append(step(run)) or rollouts[-1])
    shutil.copytree(release / "stopped", tmp_path / "run")
    assert list((tmp_path / "run" / "checkpoint").glob("step-*+*/rollout.json"))
    small_run(tmp_path / "run")
    folders = (tmp_path / "run", release / "finished")
    ours, theirs = (load_file(folder / "model" / "model.safetensors") for folder in folders)
    for name, tensor in theirs.items():
        assert (ours[name] - tensor).abs().max() < 1e-4, name
    ours, theirs = ([s["completion_ids"] for s in tiny.read_lines(folder / "samples.jsonl")] for folder in folders)
    assert ours == theirs
    for ours, theirs in zip(*(tiny.read_lines(folder / "metrics.jsonl") for folder in folders), strict=True):
        assert ours.keys() >= theirs.keys()
    first_norms = [norm for _, norm in read_series(release / "finished", "step")["grad_norm"]]  # as it logged them
    assert [rollout.updates[0]["grad_norm"] for rollout in rollouts] == pytest.approx(first_norms[2:], 1e-3)


def test_its_exported_model_and_its_logs_open(release):
    assert tiny.ours(release / "finished").config.width == 8
    assert [step for step, _ in read_series(release / "finished", "step")["reward"]] == [1, 2, 3, 4, 5]
