"""The --output_dir: choosing it, locking it against a second run, and writing its settings and logs."""

import json
import mmap
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError

from plain_grpo import console, parallel
from plain_grpo.config import tagged
from plain_grpo.config_files import overridden, run_settings
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.files import RUN_MARK, WARNINGS, finish_swaps, write_then_rename
from plain_grpo.run import migrations

ROOT = Path(__file__).resolve().parents[2]  # the checkout, or site-packages
FORMAT = 1  # of config.json and the logs
LOGS = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")
RESULTS = ("checkpoint", "model", "adapter", "best", "evaluation.json", "accepted.jsonl")
SPLIT = "split.json"  # which rows the run trains on, and which it holds out


def fresh_folder(name: str) -> Path:
    for attempt in count(1):
        folder = Path("runs") / (f"{name}-{time.strftime('%Y%m%d-%H%M%S')}" + f"-{attempt}" * (attempt > 1))
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def holds_a_run(folder: Path) -> bool:
    """Whether the folder has anything to lose. A run that failed before it logged anything does not count."""
    if any((folder / name).exists() for name in RESULTS) or any(log_sizes(folder).values()):
        return True
    config = folder / "config.json"
    return config.exists() and RUN_MARK not in config.read_bytes()


@contextmanager
def claim(output_dir: str | None, name: str, resume: bool = False) -> Iterator[Path]:
    """Yields the run's folder, locked. The operating system holds the lock, and drops it however the process ends."""
    locks = []

    def take() -> Path:
        try:
            folder = Path(output_dir) if output_dir else fresh_folder(name)
            folder.mkdir(parents=True, exist_ok=True)
            locks.append(filelock.FileLock(folder / ".lock"))
            locks[0].acquire(timeout=0)
            finish_swaps(folder)
        except filelock.Timeout as error:
            raise UserError(f"another run is writing to {folder}. Stop it, or choose another --output_dir.") from error
        except OSError as error:
            raise UserError(f"cannot write to --output_dir {output_dir or 'runs'}: {error}") from error
        if holds_a_run(folder) and not resume:
            if name in ("evaluation", "rejection") or not (folder / "metrics.jsonl").exists():  # nothing to resume
                raise UserError(f"{folder} already holds a run or its results. Choose another --output_dir.")
            raise UserError(f"{folder} already holds a run. Choose another --output_dir, or train on with --resume.")
        return folder

    try:
        yield parallel.on_main(take)
    finally:
        for lock in locks:
            lock.release()


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill. It takes the name `folder` once all of it is on the disk, or else it is removed."""
    try:
        with write_then_rename(folder, ".partial") as partial:
            partial.mkdir(parents=True)
            yield partial
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"could not write {folder}: {error}. If the disk is full, make room. What was saved before is whole, and "
            "--resume continues from it."
        ) from error


def write_config(folder: Path, settings: dict[str, Any], fingerprint: dict[str, str], split: dict[str, list]) -> None:
    versions = {"python": platform.python_version()}
    for package in ("torch", "transformers", "numpy", "flash-attn"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit = None
    if (ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None
    about = dict(plain_grpo_format=FORMAT, versions=versions, git_commit=commit, ranks=parallel.world())
    about["working_dir"] = os.getcwd()  # where the settings' relative paths start
    try:
        with write_then_rename(folder / "config.json") as partial:
            partial.write_text(json.dumps(settings | about | {"fingerprint": fingerprint}, indent=2) + "\n")
        with write_then_rename(folder / SPLIT) as partial:
            partial.write_text(json.dumps(split) + "\n")
    except OSError as error:
        raise UserError(f"could not write {folder / 'config.json'}: {error}. Make room, and add --resume.") from error


def settings_of(models: list[str]) -> tuple[str, dict[str, Any]] | None:
    """The last of the models that a run made, with that run's settings."""
    for model in reversed(models):
        if (Path(model) / "state.json").exists() and (checkpoint := run_models.checkpoint_of(model)):
            return model, run_settings(checkpoint / "state.json")
        if run := run_models.run_of(model):
            return model, run_settings(run / "config.json")
    return None


def inherit(flags: dict[str, Any], models: list[str]) -> dict[str, Any]:
    """Unless `flags` name a task or data, the rest of the task comes from the last run among the models."""
    if {"task", "data"} & flags.keys() or not (found := settings_of(models)):
        return flags
    model, run = found
    names = (*tagged("task"), "eval_every", "keep_best")  # these two decide which rows were held out
    inherited = {name: run[name] for name in names if run.get(name, []) != [] and name not in tagged("command")}
    migrations.follow(run)
    if "eval_data" in flags:
        inherited.pop("eval_size", None)
    if flags.get("eval_every") == 0:
        inherited.pop("keep_best", None)
    console.say(f"the data, the templates, the rewards and the length come from {model}, unless given")
    return overridden(inherited, flags)


def log_sizes(folder: Path) -> dict[str, int]:
    return {name: (folder / name).stat().st_size if (folder / name).exists() else 0 for name in LOGS}


def cut_log(path: Path, size: int) -> None:
    """Keep the whole lines among the first `size` bytes."""
    with path.open("a+b") as file:
        end = min(size, file.seek(0, os.SEEK_END))
        if end:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                end = content.rfind(b"\n", 0, end) + 1
        file.truncate(end)


def set_logs_aside(folder: Path) -> None:
    """Before a run starts again in a folder whose logs no checkpoint goes with."""
    if any(log_sizes(folder).values()):
        aside = next(path for n in count(1) if not (path := folder / f"earlier-{n}").exists())
        aside.mkdir()
        shutil.copyfile(folder / "config.json", aside / "config.json")
        for name in (*LOGS, WARNINGS, "best"):
            if (folder / name).exists():
                (folder / name).rename(aside / name)
        console.warn(f"{folder} has no checkpoint, so the run starts again from step 0. Its old logs are in {aside}")
