"""The --output_dir: choosing it, locking it against a second run, and writing its settings and logs."""

import codecs
import json
import mmap
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError

from plain_grpo import console, parallel
from plain_grpo.config import as_list, one_or_several, tagged
from plain_grpo.config_files import STARTED_FROM, overridden, run_settings
from plain_grpo.engine import run_models
from plain_grpo.engine.run_models import KEPT_TEMPLATES
from plain_grpo.errors import UserError
from plain_grpo.files import WARNINGS, finish_swaps, is_run, keep_file, read_json, read_log, write_then_rename
from plain_grpo.run import memory, migrations
from plain_grpo.tasks.prompts import TEMPLATES

ROOT = Path(__file__).resolve().parents[2]  # the checkout, or site-packages
FORMAT = 1  # of config.json, the logs and the checkpoints
LOGS = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")
SPLIT = "split.json"  # which rows the run trains on, and which it holds out
PLAN = ".unfinished/plan.json"  # of an evaluation that can go on
RESULTS = ("checkpoint", "model", "adapter", "best", "evaluation.json", "accepted.jsonl", PLAN)
TEMPLATE_SETTINGS = ("prompt_template", "chat_template")
ASKED = (*tagged("prompt"), "temperature", "top_k", "top_p")  # how a run's model is asked, whatever the data
EXPORTED = (*ASKED, "max_completion_length")  # in an export's prompting.json
# Tools go with a run's model too, but not into an export, since they are code. An environment belongs to its data.
PLAYED = tuple(name for name in tagged("episodes") if name != "environment_factory")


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
    return (folder / "config.json").exists() and not is_run(folder)


@contextmanager
def claim(output_dir: str | None, name: str, resume: bool = False, writes: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yields the run's folder, locked. `writes` names what the command would replace there, beside RESULTS and LOGS."""
    locks = []

    def take() -> Path:
        try:
            folder = Path(output_dir) if output_dir else fresh_folder(name)
            folder.mkdir(parents=True, exist_ok=True)
            locks.append(filelock.FileLock(folder / ".lock"))
            locks[0].acquire(timeout=0)
            finish_swaps(folder)
        except filelock.Timeout as error:
            raise UserError(
                f"another run is writing to {folder}. Stop it, or choose another --output_dir. If none is, on any "
                f"host, delete {folder / '.lock'}: on a file system without flock, a killed run leaves it behind."
            ) from error
        except OSError as error:
            raise UserError(f"cannot write to --output_dir {output_dir or 'runs'}: {error}") from error
        if holds_a_run(folder) and not resume:
            if name in ("evaluation", "rejection") or not (folder / "metrics.jsonl").exists():  # nothing to resume
                raise UserError(f"{folder} already holds a run or its results. Choose another --output_dir.")
            raise UserError(f"{folder} already holds a run. Choose another --output_dir, or train on with --resume.")
        goes_on = (folder / PLAN).exists() if name == "evaluation" else is_run(folder)
        if not goes_on and (theirs := [folder / own for own in writes if os.path.lexists(folder / own)]):
            raise UserError(f"{theirs[0]} is not ours, and would be replaced. Move it, or choose another --output_dir.")
        return folder

    try:
        yield parallel.on_main(take)
    finally:
        for lock in locks:
            lock.release()


def check_renames(folder: Path) -> None:
    """Now, and not at the first save."""
    try:
        with write_then_rename(folder / ".probe", ".partial") as partial:
            (partial / "inside").mkdir(parents=True)
        shutil.rmtree(folder / ".probe")
    except OSError as error:
        raise UserError(
            f"cannot make and rename a folder in {folder}, which is how a checkpoint is saved: {error}. A mounted "
            "bucket often cannot. Choose an --output_dir on a disk, and copy the run from there."
        ) from error


def pin(model: str, copy: Path, tries: int = 3) -> tuple[int | None, Path]:
    """Make `copy` a run that has only the weights that `model` names now, since their own run may replace them.

    Returns their step, and where they were.
    """
    shutil.rmtree(copy, ignore_errors=True)
    try:
        run, saved = run_models.run_of(model), run_models.checkpoint_of(model)
        assert run
        export = run / "model" if saved or is_run(Path(model)) else Path(model)
        step = run_models.step_of(str(saved or model))
        _link(run, copy, ["config.json"] + [SPLIT] * (run / SPLIT).exists())
        inputs = [*run.glob(f"{KEPT_TEMPLATES}/*"), *run.glob(f"{STARTED_FROM}/*.jsonl")]
        _link(run, copy, [str(path.relative_to(run)) for path in inputs])
        if saved:
            _link(saved, copy / "checkpoint" / saved.name, ["state.json", "policy.safetensors"])
            _link(base := run / STARTED_FROM / "model", copy / STARTED_FROM / "model", _files(base))
        if not saved and not export.is_dir():
            raise UserError(f"{model} holds no model: it is a run that has saved nothing.")
        _link(export, copy / "model", [name for name in _files(export) if not (saved and ".safetensors" in name)])
        if (adapter := run_models.adapter_of(model)) and (base := Path(adapter.base)).is_relative_to(run.resolve()):
            _link(base, copy / base.relative_to(run.resolve()), _files(base))
        if not saved and run_models.step_of(model) != step:
            raise UserError(f"{export} is being replaced all the time. Name a checkpoint.")
        return step, saved or export
    except (OSError, UserError) as error:
        if tries == 1:
            raise UserError(f"cannot take the weights of {model}: {error}") from error
        return pin(model, copy, tries - 1)  # its run may have saved at this very moment


def _files(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _link(source: Path, target: Path, names: list[str]) -> None:
    """A run never writes into a file that it has finished, so a hard link is as good as a copy."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link((source / name).resolve(), target / name)
        except OSError:  # another file system, or one without links
            shutil.copyfile(source / name, target / name)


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


@cache
def git_commit() -> str | None:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def write_config(folder: Path, settings: dict[str, Any], fingerprint: dict[str, str], split: dict[str, list]) -> None:
    versions = {"python": platform.python_version()}
    for package in ("torch", "transformers", "numpy", "flash-attn"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    about = dict(plain_grpo_format=FORMAT, versions=versions, git_commit=git_commit(), ranks=parallel.world())
    about |= dict(memory_gb=memory_gb(settings["device"]), had_a_gpu=torch.cuda.is_available())
    about["working_dir"] = os.getcwd()  # where the settings' relative paths start
    about["fingerprint"] = fingerprint
    keep_file(folder / "config.json", json.dumps(settings | about, indent=2).encode() + b"\n")
    keep_file(folder / SPLIT, json.dumps(split).encode() + b"\n")


def memory_gb(device: str) -> int:
    return round(memory.capacity(torch.device(device)) / memory.GB)


def settings_of(models: list[str]) -> tuple[str, dict[str, Any]] | None:
    """The last of the models that a run made, with that run's settings."""
    for model in reversed(models):
        if (Path(model) / "state.json").exists() and (checkpoint := run_models.checkpoint_of(model)):
            return model, with_kept_templates(run_settings(checkpoint / "state.json"), checkpoint.resolve().parents[1])
        if run := run_models.run_of(model):
            return model, with_kept_templates(run_settings(run / "config.json"), run)
    return None


def keep_templates(settings: dict[str, Any], folder: Path) -> None:
    files = {f"{name}-{i}": file for name in TEMPLATE_SETTINGS for i, file in enumerate(as_list(settings[name]))}
    files = {name: file for name, file in files.items() if file not in TEMPLATES and os.path.isfile(file)}
    texts = {name: _without_bom(file) for name, file in files.items()}
    shutil.rmtree(folder / KEPT_TEMPLATES, ignore_errors=True)  # of a start with other settings, which saved nothing
    for name, text in texts.items():
        keep_file(folder / KEPT_TEMPLATES / name, text)


def _without_bom(file: str) -> bytes:
    return Path(file).read_bytes().removeprefix(codecs.BOM_UTF8)


def with_kept_templates(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Where a template's file has been edited or moved since the run in `folder` read it, its copy takes its place."""
    for name in TEMPLATE_SETTINGS:
        files = list(as_list(settings.get(name)))
        for i, file in enumerate(files):
            copy = folder / KEPT_TEMPLATES / f"{name}-{i}"
            if copy.exists() and not (os.path.isfile(file) and _without_bom(file) == copy.read_bytes()):
                files[i] = str(copy)
                settings = settings | {name: one_or_several(files)}
    return settings


def prompting_of(model: str) -> tuple[str, dict[str, Any]] | None:
    """An export that has left its run still says how it was asked."""
    if not (path := Path(model, run_models.ASKING).expanduser()).is_file():
        return None
    return model, {name: value for name, value in read_json(path).items() if name in EXPORTED}


def how_it_was_asked(model: str) -> tuple[str, dict[str, Any]] | None:
    return settings_of([model]) or prompting_of(model)


def inherit(flags: dict[str, Any], found: tuple[str, dict[str, Any]] | None) -> dict[str, Any]:
    """`flags` over what settings_of or prompting_of has found. On other data, a model is still asked as it was."""
    if not found:
        return flags
    model, run = found
    other_data = "task" in flags or "data" in flags or "task" not in run
    rest = (*tagged("task"), "eval_every", "keep_best")  # these two decide which rows were held out
    names = (*EXPORTED, *(PLAYED if other_data else rest))
    inherited = {name: run[name] for name in names if run.get(name, []) != [] and name not in tagged("command")}
    if not other_data:
        migrations.follow(run)
    if "eval_data" in flags:
        inherited.pop("eval_size", None)
    if flags.get("eval_every") == 0:
        inherited.pop("keep_best", None)
    taken = "the data, the rewards, " * (not other_data) + "the templates, the sampling and the length"
    console.say(f"{taken} come from {model}, unless given")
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


def set_aside(folder: Path, step: int, sizes: dict[str, int]) -> None:
    """Before a run goes on from `step`, when its logs had these `sizes`. Without a checkpoint, that is step -1."""
    later_lines = any(row["step"] > step for row in read_log(folder / "metrics.jsonl"))
    later = [WARNINGS] * (step < 0 and later_lines)
    for export, names in (("best", ["best"]), ("model", ["adapter", "model"])):
        exported = run_models.step_of(str(folder / export))
        later += names * (later_lines if exported is None else exported > step)
    later = [name for name in later if (folder / name).exists()]
    if not later and not later_lines:
        return
    aside = next(path for n in count(1) if not (path := folder / f"earlier-{n}").exists())
    aside.mkdir()
    shutil.copyfile(folder / "config.json", aside / "config.json")
    for name in filter(lambda name: (folder / name).exists(), LOGS):
        with (folder / name).open("rb") as log, (aside / name).open("wb") as rest:
            log.seek(sizes.get(name, 0))
            shutil.copyfileobj(log, rest)
    for name in later:
        (folder / name).rename(aside / name)
    goes = "has no checkpoint, so the run starts again from step 0" if step < 0 else f"goes back to step {step}"
    console.warn(f"{folder} {goes}. What came later is now in {aside}: {', '.join(['the lines of its logs', *later])}")
