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
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from plain_grpo.base import by_path, interrupt
from plain_grpo.base.errors import UserError
from plain_grpo.base.own_modules import ROOT, origin
from plain_grpo.checks import suggest
from plain_grpo.config import FunctionName

_ALIASES = ("cli", "run", "environment", "config", "data")  # in our root, but never imported by us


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
        module = _import_module(path, f"the {kind} module {path}")
    if not callable(getattr(module, name, None)):
        raise UserError(f"{path} has no function {name}.{suggest(name, vars(module))}")
    return name, getattr(module, name)


def accepted(function: Callable, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that its signature takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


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
    return _import_module(path.stem if own_name else by_path.module_name(path), f"the {kind} file {path}")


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
    files = {file.stem: file for file in folder.glob("*.py")}
    files |= {file.parent.name: file for file in folder.glob("*/__init__.py")}
    files = {name: file for name, file in files.items() if name.isidentifier() and not name.startswith("__")}
    hidden = {name: other for name, file in files.items() if (other := origin(name)) not in (None, file.resolve())}
    # A file that imports its own name, as a user's rewards.py may, can only mean the other one.
    wanted = sorted(hidden.keys() & _imported_from(path, files) - {path.stem})
    if not wanted:
        return
    if not all(_is_unused_alias(name, other) for name, other in hidden.items()):
        name = min(wanted, key=lambda name: _is_unused_alias(name, hidden[name]))
        raise UserError(
            f"{path} imports `{name}`, and would get {hidden[name]} in place of its neighbour {files[name]}. "
            "Rename the neighbour."
        )
    sys.path.insert(0, str(folder))


def _is_unused_alias(name: str, file: Path | None) -> bool:
    ours = (name in _ALIASES and file == ROOT / f"{name}.py") or file == ROOT / "compat" / f"{name}.py"
    return ours and name not in sys.modules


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
                    unread += file.parent.rglob("*.py") if file.name == "__init__.py" else [file]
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
