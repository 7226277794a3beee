"""Which cell of a record is the prompt, and which the answer: --prompt_column and --answer_column."""

import re
from typing import Any

from plain_grpo.base.errors import UserError

PROMPT_COLUMNS = {"prompt", "question", "problem"}
REWARD_ARGUMENTS = {"prompts", "completions", "completion_ids", "finished", "trainer_state"}
REWARD_ARGUMENTS |= {"log_metric", "log_extra", "rendered_prompts", "random_seeds"}


def cell_at(value: Any, name: str) -> Any:
    """A column, or a cell inside one: reward_model.ground_truth, or messages.-1.content. None if it is not there."""
    if isinstance(value, dict) and name in value:
        return value[name]
    first, _, rest = name.partition(".")
    if isinstance(value, list) and re.fullmatch(r"-?\d+", first) and -len(value) <= int(first) < len(value):
        return cell_at(value[int(first)], rest) if rest else value[int(first)]
    return cell_at(value.get(first), rest) if isinstance(value, dict) and rest else None


def name_columns(
    first_seen: dict[str, str], wanted: str, prompt_column: str | None = None
) -> tuple[dict[str, str], str, str | None]:
    """The name in a row of each key in the file, and the keys that hold the prompt and the answer."""
    names: dict[str, str] = {}
    keys: dict[str, str] = {}
    given = (prompt_column or "prompt").strip().lower()
    for key, place in first_seen.items():
        name, lower = key.strip(), key.strip().lower()
        identity = lower if lower in {*PROMPT_COLUMNS, "answer", wanted, given} else name
        if identity in keys:
            raise UserError(f"{place}: duplicate columns {keys[identity]!r} and {key!r}. Keep one spelling.")
        if name in REWARD_ARGUMENTS:
            raise UserError(f"{place}: column {name!r} collides with an argument of reward functions. Rename it.")
        names[key], keys[identity] = lower if lower in ("prompt", "answer") else name, key
    if prompt_column and (given in keys or prompt_column.partition(".")[0] in names):
        return names, keys.get(given, prompt_column), keys.get(wanted)
    found = [keys[name] for name in ("prompt", "question", "problem", "messages") if name in keys]
    if prompt_column or not found:
        place, missing = next(iter(first_seen.values())), prompt_column or "prompt, question or problem"
        raise UserError(f"{place}: no {missing} column among {list(names)!s:.200}. Name one with --prompt_column.")
    if {"question", "problem"} <= keys.keys() and "prompt" not in keys:
        raise UserError(f"{first_seen[found[1]]}: both {found} could be the prompt. Name one with --prompt_column.")
    return names, found[0], keys.get(wanted)
