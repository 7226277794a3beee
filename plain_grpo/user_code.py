"""The boundary around a user's code: importing it and calling it, so that it behaves as it does outside a run."""

import ast
import copy
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from plain_grpo import interrupt
from plain_grpo.checks import suggest
from plain_grpo.config import FunctionName
from plain_grpo.errors import UserError

_OURS = {"plain_grpo", "grpo", "model", "rollout", "rewards", "toy_copy_task", "train"}  # never imported twice
_sources: dict[Path, bytes] = {}  # the user's files that have been imported, as they were then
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
        top = path.partition(".")[0]
        if top not in _OURS and (file := origin(top)) and Path.cwd().resolve() in file.parents[:2]:
            _remember(_files_of(file))
        module = _import_module(path, f"the {kind} module {path}")
    if not callable(getattr(module, name, None)):
        raise UserError(f"{path} has no function {name}.{suggest(name, vars(module))}")
    return name, getattr(module, name)


def missing_arguments(function: Callable, available: set[str]) -> list[str]:
    """The parameters that it requires, and that are not among the `available` keywords."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return [p.name for p in named if p.default is p.empty and p.name not in available]


@cache
def import_file(path: Path, kind: str = "reward") -> ModuleType:
    if not path.is_file():
        raise UserError(f"the {kind} file {path} does not exist.")
    importlib.invalidate_caches()
    _reach_neighbours(path)
    # Its own name, unless that is taken, as by our rewards.py. Either name works in a spawned process.
    own_name = "." not in path.stem and origin(path.stem) == path
    if not (own_name and path.stem in _OURS):
        _remember([path])
    return _import_module(path.stem if own_name else module_name(path), f"the {kind} file {path}")


def _remember(files: list[Path]) -> None:
    for file in files:
        _sources.setdefault(file.resolve(), file.read_bytes())


def forget_edited_files() -> None:
    """Before a run, so that a notebook's next one gets the files as they are now. During a run, code stays as it was.

    If one has changed, all are imported again, since the others may hold on to its old functions.
    """
    if all(file.is_file() and file.read_bytes() == source for file, source in _sources.items()):
        return
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and isinstance(file, str) and Path(file).resolve() in _sources:
            del sys.modules[name]
            with suppress(OSError):  # Python trusts this copy if the edit kept the file's size and its second
                os.remove(importlib.util.cache_from_source(file))
    _sources.clear()
    import_file.cache_clear()


def _import_module(name: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"importing {what} failed: {explain(error)}") from error


def _reach_neighbours(path: Path) -> None:
    """Outside a run, the files beside a script come first. Here they may not hide a module that the run needs."""
    folder = path.parent
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    files = _modules_in(folder)
    hidden = {name: other for name, file in files.items() if (other := origin(name)) not in (None, file.resolve())}
    # A file that imports its own name, as a user's rewards.py may, can only mean the other one.
    imported = _imported_from(path, files) - {path.stem}
    wanted = sorted(hidden.keys() & imported)
    if wanted:
        raise UserError(
            f"{path} imports `{wanted[0]}`, and would get {hidden[wanted[0]]} in place of its neighbour "
            f"{files[wanted[0]]}. Rename the neighbour."
        )
    _remember(imported_neighbours(path))


def _modules_in(folder: Path) -> dict[str, Path]:
    files = {file.stem: file for file in folder.glob("*.py")}
    files |= {file.parent.name: file for file in folder.glob("*/__init__.py")}
    return {name: file for name, file in files.items() if name.isidentifier() and not name.startswith("__")}


def imported_neighbours(path: Path) -> list[Path]:
    """The files of the modules and packages beside `path` that it imports, other than ours."""
    files = {name: file for name, file in _modules_in(path.parent).items() if name not in _OURS}
    return [file for name in sorted(_imported_from(path, files) & files.keys()) for file in _files_of(files[name])]


def _files_of(module: Path) -> list[Path]:
    return list(module.parent.rglob("*.py")) if module.name == "__init__.py" else [module]


def origin(name: str) -> Path | None:
    """The file that `import name` would give. It is not imported, so a user's file is not run."""
    if name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None)
    else:
        found = getattr(importlib.util.find_spec(name), "origin", None)
    return Path(found).resolve() if found and Path(found).is_file() else None


def _imported_from(path: Path, neighbours: dict[str, Path]) -> set[str]:
    """The top-level names that `path` imports anywhere, or that a neighbour does which it imports."""
    names: set[str] = set()
    unread = [path]
    while unread:
        try:
            tree = ast.parse(unread.pop().read_bytes())
        except (SyntaxError, ValueError):  # importing it will say where
            continue
        for node in ast.walk(tree):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module or ""] if isinstance(node, ast.ImportFrom) and not node.level else []
            for name in {module.partition(".")[0] for module in modules} - names:
                names.add(name)
                if file := neighbours.get(name):
                    unread += _files_of(file)
    return names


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
def boundary(what: str) -> Iterator[None]:
    with restoring(), interrupt.watched(what):
        yield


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
