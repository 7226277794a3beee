"""The boundary around a user's code: importing it and calling it, so that it behaves as it does outside a run."""

import copy
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from plain_grpo.checks import suggest
from plain_grpo.config import FunctionName
from plain_grpo.errors import UserError

OURS = {"plain_grpo", "grpo", "model", "rollout", "rewards", "toy_copy_task", "train"}  # never imported twice
sources: dict[Path, bytes] = {}  # the user's files that have been imported, as they were then
_folders: set[Path] = set()  # and the folders that they were imported from
to_close = ExitStack()  # what has been made for the user, and must be closed when the command ends


def names_a_function(spec: str) -> bool:
    path = spec.rpartition(":")[0]
    return isinstance(spec, FunctionName) or path.endswith(".py") or all(p.isidentifier() for p in path.split("."))


def find_function(spec: str, kind: str) -> tuple[str, Callable]:
    """The name and the function of file.py:function or package.module:function. `kind` is such as "reward"."""
    path, _, name = spec.rpartition(":")
    if isinstance(spec, FunctionName):
        return name, spec.function
    if not names_a_function(spec):
        raise UserError(f"the {kind} {spec} is neither file.py:name nor package.module:name.")
    if path == "__main__" or name == "<lambda>":
        raise UserError(f"the {kind} {spec} was a function inside a program. Name it as file.py:function.")
    if path.endswith(".py") or os.path.isfile(f"{path}.py"):  # as under `python -m`, the working folder comes first
        module = import_file(Path(path.removesuffix(".py") + ".py").resolve(), kind)
    else:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        module = _import_module(path, f"the {kind} module {path}", Path.cwd().resolve())
    if not callable(getattr(module, name, None)):
        raise UserError(f"{path} has no function {name}.{suggest(name, vars(module))}")
    return name, getattr(module, name)


def missing_arguments(function: Callable, available: set[str]) -> list[str]:
    """The parameters that it requires, and that are not among the `available` keywords."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return [p.name for p in named if p.default is p.empty and p.name not in available]


@cache
def import_file(path: Path, kind: str) -> ModuleType:
    if not path.is_file():
        raise UserError(f"the {kind} file {path} does not exist.")
    importlib.invalidate_caches()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that the files beside it hide no module that the run needs
    # Its own name, unless that is taken, as by our rewards.py. Either name works in a spawned process.
    own_name = "." not in path.stem and origin(path.stem) == path
    return _import_module(path.stem if own_name else module_name(path), f"the {kind} file {path}", path.parent)


def loaded_from(folder: Path) -> dict[str, Path]:
    """By their names, the user's modules that have been imported from this folder or from the packages in it."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and name != "__main__":
            top = name.partition(".")[0]
            is_ours = top in OURS and not name.startswith(f"{__name__}.")
            inside = file.removeprefix(f"{folder}{os.sep}").split(os.sep)
            if not is_ours and (len(inside) == 1 or inside[0] == top):
                found[name] = Path(file)
    return found


def forget_edited_files() -> None:
    """Before a run, so that a notebook's next one gets the files as they are now. During a run, code stays as it was.

    If one has changed, all are imported again, since the others may hold on to its old functions.
    """
    if all(file.is_file() and file.read_bytes() == source for file, source in sources.items()):
        return
    for folder in _folders:
        for name, file in loaded_from(folder).items():
            del sys.modules[name]
            with suppress(OSError):  # Python trusts this copy if the edit kept the file's size and its second
                os.remove(importlib.util.cache_from_source(str(file)))
    sources.clear()
    import_file.cache_clear()


def _import_module(name: str, what: str, folder: Path) -> ModuleType:
    _folders.add(folder)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        _refuse_hidden(folder, [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)])
        raise UserError(f"importing {what} failed: {explain(error)}") from error
    finally:
        for file in loaded_from(folder).values():
            sources.setdefault(file, file.read_bytes())
        _refuse_hidden(folder, loaded_from(folder).values())


def _refuse_hidden(folder: Path, importers: Iterable[Path]) -> None:
    """Outside a run, the files beside a script come first. Here a user's model.py would be taken for ours."""
    for importer in (file for file in importers if folder in file.parents):
        for name in imports_of(importer):
            for beside in (folder / f"{name}.py", folder / name / "__init__.py"):
                if beside.is_file() and beside != importer and origin(name) not in (None, beside.resolve()):
                    raise UserError(
                        f"{importer} imports `{name}`, and would get {origin(name)} in place of its neighbour "
                        f"{beside}. Rename the neighbour."
                    )


def imports_of(file: Path) -> list[str]:
    return re.findall(r"(?m)^\s*(?:from|import) +(\w+)", file.read_text(errors="replace"))


def origin(name: str) -> Path | None:
    """The file that `import name` would give. It is not imported, so a user's file is not run."""
    if name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None)
    else:
        found = getattr(importlib.util.find_spec(name), "origin", None)
    return Path(found).resolve() if found and Path(found).is_file() else None


def explain(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (at {frame.filename}:{frame.lineno})"


def own_copy(value: Any) -> Any:
    """A copy that shares nothing with `value`, nor one entry of a list with another."""
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value) is list:
        return [own_copy(item) for item in value]
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    try:
        return copy.deepcopy(value)
    except TypeError:  # a lock or a connection in a program's rows is there to be shared
        return value


@contextmanager
def restoring() -> Iterator[None]:
    """The run gets its working folder, its streams and its gradient mode back, whatever the code inside does."""
    folder, streams = os.getcwd(), (sys.stdout, sys.stderr)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        os.chdir(folder)
        sys.stdout, sys.stderr = streams


@contextmanager
def closing_environments() -> Iterator[None]:
    """Around a command, however it ends."""
    with to_close:
        yield


# ---------------------------------------------------------------------------------------------------------------------
# Makes any Python file importable under a name that holds its path, in this process and in one that it spawns.

__path__: list[str] = []  # so that Python looks for modules below this one


def module_name(path: Path) -> str:
    return f"{__name__}.{os.fsencode(path).hex()}"


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, encoded = name.rpartition(".")
        if package != __name__:
            return None
        return importlib.util.spec_from_file_location(name, os.fsdecode(bytes.fromhex(encoded)))


sys.meta_path.append(_Finder())
