"""From a file's records to rows: which cell is the prompt and which the answer, and what each may hold."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

from plain_grpo.console import warn
from plain_grpo.errors import UserError
from rollout import Row

Records = Iterator[tuple[str, Row]]
MAX_ROW_CHARS = 1_000_000
MAX_DEPTH = 32
MAX_COLUMNS = 256  # every row gets every key, so rows with ever new keys would take quadratic memory
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it."
TOO_LARGE = f"the row has more than {MAX_ROW_CHARS:,} characters. Shorten or remove it."
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
PROMPT_COLUMNS = {"prompt", "question", "problem"}
REWARD_ARGUMENTS = {"prompts", "completions", "completion_ids", "finished", "trainer_state"}
REWARD_ARGUMENTS |= {"log_metric", "log_extra", "rendered_prompts", "random_seeds"}
_PRINTED = re.compile(r"""\s*\[\s*\{\s*(['"])(?:role|content)\1\s*:.*\}\s*\]\s*""", re.DOTALL)


class FileRow(dict):
    """A row that knows where it stands in its file, and how its answer was stored there."""

    place: str
    stored_answer: Any = None
    source: str | None = None  # in a mixture, its source's name and --prompt_template
    template: str | None = None


class MissingColumn(UserError):
    def __init__(self, message: str, setting: str = "prompt_column") -> None:
        super().__init__(message)
        self.setting = setting  # the one that names the column


def place_of(row: Row, number: int) -> str:
    return getattr(row, "place", f"row {number}")


def rows_in(arguments: dict[str, Any], count: int) -> list[Row]:
    """The row of each completion, put together again from a reward's arguments."""
    return [{name: values[i] for name, values in arguments.items() if isinstance(values, list)} for i in range(count)]


def make_rows(
    records: list[tuple[str, Row]], source: str, answer_column: str | None, prompt_column: str | None = None
) -> list[Row]:
    """An answer that is empty or missing becomes None."""
    if not records:
        raise UserError(f"{source}: no rows. Add at least one problem.")
    first_seen: dict[str, str] = {}
    for place, record in records:
        for key in record:
            first_seen.setdefault(key, place)
        if len(first_seen) > MAX_COLUMNS:
            raise UserError(f"{place}: more than {MAX_COLUMNS} columns. Remove some, or nest them under one key.")
    wanted = (answer_column or "answer").strip().lower()
    twins = [key for key in first_seen if key.strip().lower() in ("question", "problem")]
    if not prompt_column and len(twins) == 2 and all(r.get(twins[0]) == r.get(twins[1]) for _, r in records):
        prompt_column = next((key for key in first_seen if key.strip().lower() == "prompt"), twins[0])
    names, prompt_key, answer_key = name_columns(first_seen, wanted, prompt_column)
    if answer_column and answer_key is None and all(cell_at(r, answer_column) is None for _, r in records):
        message = f"{source}: no column {answer_column!r}. Set --answer_column to one of {[*names.values()]}."
        raise MissingColumn(message, "answer_column")
    rows: list[Row] = []
    for place, record in records:
        if checked_size(record, place) > MAX_ROW_CHARS:
            raise UserError(f"{place}: {TOO_LARGE}")
        row = FileRow({name: record.get(key) for key, name in names.items()})
        prompt = cell_at(record, prompt_key)
        whole_conversation = prompt_key.strip().lower() not in PROMPT_COLUMNS
        row.place, row["prompt"] = place, checked_prompt(before_reply(prompt) if whole_conversation else prompt, place)
        if key := answer_key or answer_column or "":
            row.stored_answer = answer = cell_at(record, key)
            empty = answer is None or answer != answer or (isinstance(answer, str) and not answer.strip())
            row["answer"] = None if empty else checked_answer(answer, place)
        rows.append(row)
    return rows


def answered(rows: list[Any], keep_nulls: bool = False, spared: Callable[[Row], bool] = lambda row: False) -> list[Row]:
    """Leaves out the rows of `make_rows` that have no answer, unless `spared`. With `keep_nulls`, a null is one."""
    lacks = [row.get("answer", "") is None and not (keep_nulls and row.stored_answer is None) for row in rows]
    lacks = [lacking and not spared(row) for row, lacking in zip(rows, lacks)]
    places = [row.place for row, lacking in zip(rows, lacks) if lacking]
    if places and 2 * len(places) >= len(rows):
        raise UserError(
            f"{places[0]}: the answer is empty or missing, in {len(places)} of the {len(rows)} rows. "
            "Fill it in, remove those rows, or name another --answer_column."
        )
    if places:
        warn(f"left out {len(places)} of {len(rows)} rows, which have no answer:{listed(places)}")
    return [row for row, lacking in zip(rows, lacks) if not lacking]


def listed(items: list[str], most: int = 20) -> str:
    return "".join(f"\n  {item}" for item in items[:most]) + f"\n  and {len(items) - most} more" * (len(items) > most)


def checked_size(value: Any, place: str, depth: int = 1) -> int:
    if isinstance(value, str):
        if bad := NOT_TEXT.search(value):
            raise UserError(f"{place}: {bad[0]!r} is a NUL or a lone surrogate, not text. Remove it.")
        return len(value) or 1
    if not isinstance(value, dict | list | tuple):
        return 1
    if depth > MAX_DEPTH:
        raise UserError(f"{place}: {TOO_DEEP}")
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return sum(checked_size(part, place, depth + 1) for part in parts) or 1


def checked_answer(answer: Any, place: str) -> Any:
    if isinstance(answer, str | bool | list | dict):
        return answer
    if not isinstance(answer, int | float | Decimal) or not (number := Decimal(str(answer))).is_finite():
        raise UserError(f"{place}: the answer {answer!r:.60} is not text or a finite number. Write it as a string.")
    text = f"{number:f}" if number else "0"
    text = text.rstrip("0").rstrip(".") if "." in text else text
    if isinstance(answer, float) and abs(answer) >= 2**53 and len(text.strip("-0")) > sys.float_info.dig:
        raise UserError(f"{place}: the answer {answer} is a float that may have lost digits. Write it as a string.")
    return text


def cell_at(value: Any, name: str) -> Any:
    """A column in any letter case, or a cell inside one, as in messages.-1.content. None if it is not there."""
    if isinstance(value, dict):
        spellings = [name, *(key for key in value if str(key).strip().lower() == name.lower())]
        if found := [value[key] for key in spellings if value.get(key) is not None]:
            return found[0]
    first, _, rest = name.partition(".")
    if isinstance(value, list) and re.fullmatch(r"-?\d+", first) and -len(value) <= int(first) < len(value):
        return cell_at(value[int(first)], rest) if rest else value[int(first)]
    return cell_at(cell_at(value, first), rest) if isinstance(value, dict) and rest else None


def name_columns(
    first_seen: dict[str, str], wanted: str, prompt_column: str | None = None
) -> tuple[dict[str, str], str, str | None]:
    """The name in a row of each key in the file, and the keys that hold the prompt and the answer."""
    names: dict[str, str] = {}
    keys: dict[str, str] = {}
    given = (prompt_column or "prompt").strip().lower()
    for key, place in first_seen.items():
        name, lower = key.strip(), key.strip().lower()
        identity = lower if lower in {*PROMPT_COLUMNS, "messages", "answer", wanted, given} else name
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
        raise MissingColumn(
            f"{place}: no {missing} column among {list(names)!s:.200}. Name one with --prompt_column, or make the "
            "prompt of columns, with {row.NAME} and no {question} in --prompt_template."
        )
    if {"question", "problem"} <= keys.keys() and "prompt" not in keys:
        raise UserError(f"{first_seen[found[1]]}: both {found} could be the prompt. Name one with --prompt_column.")
    return names, found[0], keys.get(wanted)


def checked_prompt(prompt: Any, place: str) -> str | list[dict]:
    if not isinstance(prompt, str | list | None):
        raise UserError(f"{place}: the prompt is {prompt!r:.60}. Write it as a string or a list of messages.")
    refuse_printed(prompt, place)
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt or ""}]
    messages = [checked_message(message, f"{place}: message {i}") for i, message in enumerate(messages, 1)]
    if not prompt or not any(message["content"].strip() for message in messages):
        raise UserError(f"{place}: the prompt is empty or missing. Fill it in or remove the row.")
    return messages if isinstance(prompt, list) else prompt


def refuse_printed(cell: Any, place: str) -> None:
    if isinstance(cell, str) and _PRINTED.fullmatch(cell):
        raise UserError(
            f"{place}: {cell!r:.60} is a list of chat messages that was turned into text, as pandas does when it "
            "writes CSV. Save the lists themselves, as JSONL or Parquet."
        )


def checked_message(message: Any, which: str) -> dict:
    """With its content as text. It may have come as a list of text parts, or be absent beside tool calls."""
    if isinstance(message, dict) and isinstance(message.get("role"), str) and message["role"]:
        content = message.get("content")
        if content is None and (message.get("tool_calls") or message.get("reasoning_content")):
            content = ""
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise UserError(f"{which} has a part that is not text, such as an image. Only text is read.")
            content = "".join(part["text"] for part in content)
        if isinstance(content, str):
            return message | {"content": content}
    raise UserError(f'{which} is malformed. Write {{"role": "user", "content": "text"}}.')


class Padded(dict):
    """An object from Parquet or a data set. It has the keys of all in its column, with null for those that it lacks."""


def padded(value: Any) -> Any:
    """Its objects are only marked: a user's reward gets a row as it is stored."""
    if isinstance(value, list):
        return [padded(item) for item in value]
    return Padded({key: padded(item) for key, item in value.items()}) if isinstance(value, dict) else value


def rows_of(rows: Iterable[Row]) -> Iterable[Row]:
    """A program's rows may be a datasets.Dataset."""
    return map(padded, rows) if hasattr(rows, "column_names") else rows


def before_reply(conversation: Any) -> Any:
    """A conversation up to its last assistant turn, if it ends with one. That turn is the gold reply."""
    last = conversation[-1] if isinstance(conversation, list) and conversation else None
    return conversation[:-1] if isinstance(last, dict) and last.get("role") == "assistant" else conversation


def source_of(row: Row) -> str | None:
    """None if the data is no mixture."""
    return getattr(row, "source", None)


def by_source(items: Iterable[Any], source: Callable[[Any], str | None] = source_of) -> dict[str | None, list]:
    parts: dict[str | None, list] = {}
    for item in items:
        parts.setdefault(source(item), []).append(item)
    return parts
