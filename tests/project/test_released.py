"""Programs and run folders from earlier releases keep working. tests/released/freeze.py made the records."""

import importlib
import json
import pkgutil
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import plots
import tiny
from released.freeze import flags_of, parameters, small_run

RELEASES = [path.parent for path in sorted((tiny.ROOT / "tests" / "released").glob("*/names.json"))]
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
BY_KEYWORD = ("Objective", "Config", "Flags")  # classes of settings, whose fields have no order to keep


def test_every_name_is_there_and_takes_its_old_calls(release, with_curves):
    names = json.loads((release / "names.json").read_text())
    assert len(names) > 500
    for name, signature in names.items():
        value = pkgutil.resolve_name(name.replace(".", ":", 1))
        if signature is None:
            continue
        old, new = signature.split(), parameters(value)
        assert {p.strip("*=") for p in old} <= {p.strip("*=") for p in new}, f"{name} has lost a parameter"
        assert {p for p in new if not p.endswith("=")} <= set(old), f"{name} requires more than it did"
        if not name.endswith(BY_KEYWORD) or name.endswith("GPTConfig"):
            positional = [p.rstrip("=") for p in old if not p.startswith("*")]
            assert [p.rstrip("=") for p in new[: len(positional)]] == positional, f"{name} has another order"


def test_an_alias_is_the_moved_module_itself(release):
    assert importlib.import_module("packing") is importlib.import_module("plain_grpo.engine.packing")
    for first in ("cli", "run", "environment", "config", "data"):
        assert f"{first}." in (release / "names.json").read_text() and (tiny.ROOT / f"{first}.py").exists()
    subprocess.run([sys.executable, "-c", "import data, sampler, update; update.prepare, data.read_rows"], check=True)


@pytest.mark.slow
def test_every_flag_is_there(release):
    for command, flags in json.loads((release / "flags.json").read_text()).items():
        assert set(flags.split()) <= set(flags_of(tiny.ROOT / f"{command}.py"))


def test_a_run_that_was_stopped_in_an_update_resumes_to_the_releases_result(release, tmp_path, with_curves):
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
        assert ours.keys() >= theirs.keys() and ours.get("grad_norm", 0) == pytest.approx(
            theirs.get("grad_norm", 0), 1e-3
        )


def test_its_exported_model_and_its_logs_open(release):
    assert tiny.ours(release / "finished").config.width == 8
    assert [step for step, _ in plots.read_series(release / "finished", "step")["reward"]] == [1, 2, 3, 4, 5]
