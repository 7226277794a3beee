"""Reading a small JSON file, such as a model's or a run's settings."""

import json
from pathlib import Path
from typing import Any

from errors import UserError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
