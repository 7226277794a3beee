"""Whether the user's code that shapes a run is still what it was at the checkpoint."""

import hashlib
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from plain_grpo import parallel
from plain_grpo.config import Config, FunctionName, as_list
from plain_grpo.errors import UserError
from plain_grpo.tasks.user_code import imported_neighbours, names_a_function, origin

_SETTINGS = ("task", "reward_funcs", "tools", "selection", "interaction", "environment_factory")


def fingerprint(cfg: Config) -> dict[str, str]:
    return {key: digest for key, _, digest in _code(cfg)}


def check(folder: Path, saved: dict[str, str], cfg: Config, now: dict[str, str]) -> None:
    """`saved` and `now` are fingerprints. The second was taken when this process had just imported the code."""
    edited = dict.fromkeys(what for key, what, _ in _code(cfg) if key in saved and saved[key] != now.get(key))
    if edited and not cfg.accept_edits:
        raise UserError(
            f"cannot resume {folder}: since its last checkpoint, there are edits to {' and '.join(edited)}. "
            "Add --accept_edits to go on with them, or put the old code back."
        )
    if edited:
        parallel.say(f"notice: the run goes on with the edits to {' and '.join(edited)}")


def _code(cfg: Config) -> Iterator[tuple[str, str, str]]:
    """For each piece of code: a key that holds from any working folder, its name for the user, and its hash."""
    for setting in _SETTINGS:
        for i, spec in enumerate(as_list(getattr(cfg, setting))):
            for key, what, source in _sources(spec):
                digest = hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()
                yield f"{setting}/{i}/{key}", f"{what} (--{setting})", digest


def _sources(spec: str) -> Iterator[tuple[str, str, bytes]]:
    if isinstance(spec, FunctionName):  # not its whole file, which is the program, with the flags that may change
        with suppress(OSError, TypeError):  # a function that was typed into the interpreter has no source
            function = getattr(spec.function, "func", spec.function)
            source = inspect.getsource(function if hasattr(function, "__name__") else type(function))
            yield spec, spec, source.encode()
    elif path := _file(spec):
        for file in _with_neighbours(path):
            yield file.relative_to(path.parent).as_posix(), str(file), file.read_bytes()


def _file(spec: str) -> Path | None:
    """Of FILE.py, FILE.py:name or package.module:name. A built-in name or a reward model has none."""
    name = spec if spec.endswith(".py") else spec.rpartition(":")[0]
    if (path := Path(name.removesuffix(".py") + ".py").expanduser()).is_file():
        return path.resolve()
    return origin(name) if name and not name.endswith(".py") and names_a_function(spec) else None


def _with_neighbours(path: Path) -> list[Path]:
    """The file and what it imports from beside it. With a relative import, that may be any file of its package."""
    package = path.parent.rglob("*.py") if re.search(rb"(?m)^\s*from \.", path.read_bytes()) else ()
    return sorted({path, *imported_neighbours(path), *package})
