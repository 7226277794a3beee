"""Reading a run's settings and logs, and writing a file or a folder so that nobody ever sees half of it."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from plain_grpo import console
from plain_grpo.errors import UserError

WARNINGS = "warnings.jsonl"  # a resume does not cut it back, as it does the logs
RUN_MARK = b'"plain_grpo_format"'  # a run's config.json has this key, and a model's does not
MAX_DEPTH = 32  # of the lists and mappings in a setting
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    except RecursionError:
        raise UserError(f"cannot read {path}: it {TOO_DEEP}.") from None


def read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(10**7)  # enough to tell a run's config.json, and that a recipe is too long
    except OSError as error:
        raise UserError(f"cannot read the settings in {path}: {error.strerror}.") from None


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / "config.json") and RUN_MARK in read_start(folder / "config.json")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def too_deep(value: Any, levels_left: int = MAX_DEPTH) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels_left or any(too_deep(item, levels_left - 1) for item in items)


def flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_then_rename(path: Path, partial_name: str | None = None) -> Iterator[Path]:
    """Yields a path at which to make a file or a folder. It becomes `path` once all of it is on the disk."""
    partial, replaced = path.with_name(partial_name or f".{path.name}"), path.with_name(f".{path.name}.replaced")
    try:
        _remove(partial)  # a process that was killed may have left one
        _finish_swap(replaced)
        yield partial
        for weights in partial.glob("*.safetensors"):  # their library makes them private, whatever the umask
            with suppress(OSError):  # some file systems have no modes
                weights.chmod(partial.stat().st_mode & 0o666)
        for written in [*partial.rglob("*"), partial]:
            flush(written)
        if partial.is_dir() and path.exists():  # one folder cannot be renamed over another
            path.rename(replaced)
        partial.replace(path)
        flush(path.parent)
        _finish_swap(replaced)
    finally:
        _remove(partial)


def keep_file(path: Path, content: bytes) -> None:
    """Write one of a run's small files, whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_then_rename(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise UserError(f"could not write {path}: {error}. Make room, and go on: a run needs --resume.") from error


def finish_swaps(folder: Path) -> None:
    """Tidy up after a process that was killed while it put one folder in the place of another."""
    for replaced in list(folder.glob(".*.replaced")):
        _finish_swap(replaced)


def _finish_swap(replaced: Path) -> None:
    path = replaced.with_name(replaced.stem.removeprefix("."))
    if replaced.is_dir() and not path.exists():  # the new folder never arrived
        replaced.rename(path)
    elif replaced.is_dir():
        for old in replaced.iterdir():  # what we have not written again is the user's, such as a model card
            if not os.path.lexists(path / old.name):
                old.rename(path / old.name)
    _remove(replaced)


def append(path: Path, rows: list[dict]) -> None:
    """Add rows to a JSONL file. If the disk is full, none of them is added, so the file never ends in half a line."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
    except OSError as error:
        with suppress(OSError):
            os.truncate(path, size)
        then = "; --resume continues from the last checkpoint" * (path.parent / "config.json").exists()
        raise UserError(f"could not write {path}: {error}. Make room{then}.") from error


def read_log(path: Path) -> Iterator[dict]:
    """The rows of a JSONL log. A last line without its newline is left out, since a run may be writing it."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield from [json.loads(line)] if line.endswith(b"\n") else []
                except ValueError:
                    console.warn(f"{path}, line {number} is damaged, and is left out")


def stored_settings(path: Path) -> dict[str, Any]:
    """Those of a run's config.json, or of a checkpoint's state.json."""
    saved = read_json(path)
    if not isinstance(saved, dict):
        raise UserError(f"{path} does not hold a run's settings.")
    if any(map(too_deep, saved.get("settings", saved).values())):
        raise UserError(f"cannot read {path}: it {TOO_DEEP}.")
    settings = saved | saved.get("settings", {})
    is_a_checkpoint = "settings" in saved
    folder = (path.parent / "../.." if is_a_checkpoint else path.parent).resolve()
    settings["is_copied_here"] = _is_copied_here(folder, settings)
    for name in ("data", "eval_data"):  # the rows that a program passed are inside the run, which may have moved
        rows, inside = settings.get(name), f"started_from/{name}.jsonl"
        if str(rows).endswith(inside) and not os.path.exists(located(rows, settings)):
            settings[name] = str(folder / inside)
    _, is_a_copy, inside = str(settings.get("model")).rpartition("/started_from/")
    if is_a_copy and (own := path.resolve().parent / "../../started_from" / inside).is_dir():  # its run may have moved
        return settings | {"model": str(own.resolve())}
    return settings | {"model": located(settings.get("model"), settings)}


def _is_copied_here(folder: Path, settings: dict[str, Any]) -> bool:
    """Whether the run's whole project has been copied to the working folder, whose files are then the run's own."""
    output_dir = Path(settings.get("output_dir") or "/")
    where_it_started = Path(settings.get("working_dir", "."), output_dir)
    return output_dir.resolve() == folder and where_it_started.resolve() != folder


def located(value: Any, run: dict[str, Any], no_paths: Collection[str] = ()) -> Any:
    """A setting of a run that may name a file, made to work from any folder."""
    folder = run.get("working_dir") or os.getcwd()
    if isinstance(value, list):
        return [located(item, run, no_paths) for item in value]
    if isinstance(value, str) and value not in no_paths and folder != os.getcwd():
        for name in (value, re.split("[:@]", value)[0]):  # as in mine.py:check, or folder@test
            if run.get("is_copied_here") and os.path.exists(name):
                break
            if name and os.path.exists(os.path.join(folder, name)):
                return os.path.join(folder, value)
    return value
