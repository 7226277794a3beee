"""Makes any Python file importable under a name that holds its path, in this process and in one that it spawns."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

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
