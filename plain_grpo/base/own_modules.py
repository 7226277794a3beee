"""The algorithm's files have plain names, such as model.py, and a user's file of the same name can hide one."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # the checkout, or site-packages


def origin(name: str) -> Path | None:
    """The file that `import name` would give. It is not imported, so a user's file is not run."""
    if name in sys.modules:
        found = getattr(sys.modules[name], "__file__", None)
    else:
        found = getattr(importlib.util.find_spec(name), "origin", None)
    return Path(found).resolve() if found and Path(found).is_file() else None


def refuse_hidden(*names: str) -> None:
    """Raise if `import name` would not give our file."""
    for name in names:
        found, ours = origin(name), ROOT / f"{name}.py"
        if found and found != ours.resolve():
            raise ImportError(
                f"{found} hides plain-grpo's own {ours}. Rename that file, or start from another folder. The installed "
                "commands, such as grpo-train and `torchrun --no-python grpo-train`, work in any folder."
            )
