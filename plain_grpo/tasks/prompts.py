"""From rows to token ids: templates and the context limit."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from plain_grpo import console
from plain_grpo.config import Config, as_list
from plain_grpo.console import say, warn
from plain_grpo.errors import UserError
from plain_grpo.tasks.rows import PROMPT_COLUMNS, Padded, cell_at
from plain_grpo.tasks.tokenizer import as_a_message, encode_apart, without_breaks
from rollout import Problem, Row, Tokenizer


def _conversation(
    given: list[dict], row: Row, template: str, system: str | None, escape: Callable[[str], str] = str
) -> list[dict]:
    messages = [dict(message) for message in given]
    for message in [m for m in messages if m["role"] == "user"][-1:]:
        message["content"] = fill(template, message["content"], row, escape)
    if system:
        if messages[0]["role"] == "system":
            raise UserError("--system_prompt is given, but the data has system messages of its own. Drop one of them.")
        messages.insert(0, {"role": "system", "content": system})
    return messages


def without_nulls(value: Any, in_arguments_too: bool = False) -> Any:
    """Parquet gives every object the keys of all, with null for those that it lacked. A template would show them.

    In a call's arguments a null is a value, unless it was filled in like that.
    """
    if isinstance(value, list):
        return [without_nulls(item, in_arguments_too) for item in value]
    if not isinstance(value, dict):
        return value
    in_arguments_too = in_arguments_too or isinstance(value, Padded)
    kept = {key: without_nulls(item, in_arguments_too) for key, item in value.items() if item is not None}
    if type(value.get("arguments")) is dict and not in_arguments_too:
        kept["arguments"] = value["arguments"]
    return kept


def for_template(message: dict, tokenizer: Tokenizer) -> dict:
    """A message of the data, with its calls' arguments as objects, and with the breaks that keep its text text."""
    message = without_nulls(message)
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(
        isinstance(c, dict) and type(c.get("function", c)) is dict for c in calls
    ):
        raise UserError(f"the tool_calls {calls!r:.200} of a message are not a list of objects. Correct that row.")
    for function in (call.get("function", call) for call in calls):
        if isinstance(text := function.get("arguments"), str):  # as in OpenAI's logs
            try:
                function["arguments"] = json.loads(text.strip() or "{}")
            except (ValueError, RecursionError):
                raise UserError(f"the arguments {text!r:.200} of a tool call are not JSON. Correct that row.") from None
    return _each_text(message, lambda text: as_a_message(text, tokenizer, reply=message["role"] == "assistant"))


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def template_options(row: Row, tokenizer: Tokenizer) -> dict[str, Any]:
    """A row's `chat_template_kwargs` and `tools`, each as it is or as JSON text. Their text stays text."""
    cells = {name: cell_at(row, name) for name in ("chat_template_kwargs", "tools")}
    for name, cell in cells.items():
        if isinstance(cell, str):
            with suppress(ValueError):
                cells[name] = json.loads(cell)
        elif cell is not None:
            cells[name] = without_nulls(cell)
    options, tools = cells["chat_template_kwargs"] or {}, cells["tools"]
    if not isinstance(options, dict):
        raise UserError(f"the chat_template_kwargs {options!r:.100} of a row are not a JSON object.")
    schemas = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    options = options | {"tools": tools} if schemas else options  # a `tools` column of other things is the user's own
    return _each_text(options, partial(as_a_message, tokenizer=tokenizer, reply=False))


def with_bos(text: str, ids: list[int], tokenizer: Tokenizer) -> tuple[str, list[int]]:
    if tokenizer.bos_id is None or ids[:1] == [tokenizer.bos_id]:  # a chat template may have put it there already
        return text, ids
    return tokenizer.decode([tokenizer.bos_id]) + text, [tokenizer.bos_id, *ids]


def make_problems(rows: list[Row], split: str, cfg: Config, tokenizer: Tokenizer, context: int) -> list[Problem]:
    read, problems = cache(read_template), []
    for name in as_list(cfg.prompt_template):
        read(name)
    room = context - cfg.max_completion_length
    reason = (
        f"with --max_completion_length {cfg.max_completion_length} they pass the model's context of {context} tokens"
    )
    if cfg.max_prompt_length and cfg.max_prompt_length < room:
        room, reason = cfg.max_prompt_length, f"they are longer than --max_prompt_length {cfg.max_prompt_length}"

    starts = range(0, len(rows), 1024)  # the tokenizer is fast on a batch, and greedy for memory on a huge one
    for start in console.bar(f"tokenising {len(rows)} {split} prompts", starts):
        batch = [_problem(row, read(template_of(row, cfg)), cfg, tokenizer) for row in rows[start : start + 1024]]
        for problem, ids in zip(batch, tokenizer.encode([problem.text for problem in batch])):
            text = without_breaks(problem.text)
            ids = ids if text == problem.text else encode_apart(problem.text, tokenizer, at_the_start=True)
            problem.text, problem.ids = with_bos(text, ids, tokenizer)
            if 0 < len(problem.ids) <= room:
                problems.append(problem)
    if rows and not problems:
        raise UserError(f"none of the {len(rows)} {split} prompts can be used: {reason}. Change that setting.")
    if len(problems) < len(rows):
        warn(f"dropped {len(rows) - len(problems)} of {len(rows)} {split} prompts: {reason}")
    return problems


def _for_the_template(given: list[dict], row: Row, around: tuple, tokenizer: Tokenizer) -> list[dict]:
    """`around` is the prompt template and the system prompt. Only the row's own text is kept from being tokens."""
    escape = partial(as_a_message, tokenizer=tokenizer, reply=False)
    return _conversation([for_template(message, tokenizer) for message in given], row, around[0], around[1], escape)


def _problem(row: Row, template: str, cfg: Config, tokenizer: Tokenizer) -> Problem:
    """Without its ids, and with the breaks still in its text. Its `messages` keep them, for rendering it again."""
    prompt = row["prompt"]
    around = (TEMPLATES["none"], None) if row.get("templated") is True else (template, cfg.system_prompt)
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages, options, shown = _conversation(given, row, *around), template_options(row, tokenizer), []
    if tokenizer.chat:
        shown = _for_the_template(given, row, around, tokenizer)
        text = tokenizer.chat(shown, **options)
    elif isinstance(prompt, str):
        text = "\n\n".join(message["content"] for message in messages)
    else:
        raise UserError(
            "the prompts are chat messages, but there is no chat template. Use text, a chat model, or "
            "--chat_template FILE."
        )
    as_messages = not isinstance(prompt, str) or (cfg.reward_inputs == "trl" and tokenizer.chat)
    changes = {"prompt": messages if as_messages else messages[-1]["content"]}
    if cfg.reward_inputs == "trl" and getattr(row, "stored_answer", None) is not None:
        changes["answer"] = row.stored_answer  # type: ignore[attr-defined]
    name = hashlib.sha256(json.dumps(problem_key(row, cfg)).encode()).hexdigest()[:12]
    row = copy.copy(row)  # with its place and its source
    row.update(changes)
    return Problem(row, text, [], messages=shown, id=name)


def shown_cells(row: Row, cells: list[str]) -> str:
    return json.dumps([_evenly_spaced(as_text(cell_at(row, cell))) for cell in cells], ensure_ascii=False)


def problem_key(row: Row, cfg: Config) -> str:
    """Rows with equal keys are one problem. That is the prompt with the cells that the template shows.

    With an environment it is the whole row, since `reset` reads any column.
    """
    prompt = row["prompt"]
    asked = prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)
    if not cfg.environment_factory:
        shown, alone = ([], False) if row.get("templated") is True else cells_shown(template_of(row, cfg))
        asked = "" if alone and isinstance(prompt, str) else _evenly_spaced(asked)
        return asked + shown_cells(row, shown) if shown else asked
    cells = {name: cell for name, cell in (row | {"prompt": asked}).items() if cell is not None and name != "eval_file"}
    cells = {name: _evenly_spaced(cell) if isinstance(cell, str) else cell for name, cell in cells.items()}
    return json.dumps(cells, sort_keys=True, default=str)


def _evenly_spaced(text: str) -> str:
    """The same for 1+2 and 1 + 2, but not for 1 23 and 12 3."""
    return " ".join(re.findall(r"\w+|[^\w\s]+", text))


# ---------------------------------------------------------------------------------------------------------------------
# --prompt_template: text around {question}, and with {row.NAME} for a cell of the row. All other braces are text.

TEMPLATES = {
    "auto": "{question}",  # until judges.template_for has chosen one of the others
    "none": "{question}",
    "boxed": "{question}\nReason step by step, and put your final answer within \\boxed{}.",
    "r1": "{question}\nThink it through inside <think> </think> tags, then give only the final answer inside "
    "<answer> </answer> tags.",
}
SLOT = re.compile(r"\{(?:question|prompt|problem|row\.([^{}\n]+))\}")  # its group is a cell's name


def template_of(row: Row, cfg: Config) -> str:
    """Its name. In a mixture, each source has its own."""
    return getattr(row, "template", None) or as_list(cfg.prompt_template)[0]


def _text_of(name: str) -> str:
    try:
        return TEMPLATES.get(name) or (Path(name).read_text("utf-8-sig") if os.path.isfile(name) else name)
    except UnicodeDecodeError as error:
        raise UserError(f"--prompt_template {name} is not UTF-8 text. Save it as UTF-8.") from error


def read_template(name: str) -> str:
    if not SLOT.search(template := _text_of(name)):
        raise UserError(
            f"--prompt_template {name!r} is not one of {', '.join(TEMPLATES)}, "
            "nor a text or file with {question} in it, or with a column as {row.NAME}."
        )
    return template


def cells_shown(name: str) -> tuple[list[str], bool]:
    """The cells that the template of this name shows, and whether it makes the prompt of them alone."""
    slots = set(SLOT.findall(_text_of(name)))
    return sorted(slots - {""}), bool(slots) and "" not in slots


def fill(template: str, question: str, row: Row, escape: Callable[[str], str] = str) -> str:
    """In one pass, so that braces in a question or a cell stay text."""

    def text(slot: re.Match) -> str:
        if not slot[1]:
            return question
        cell = cell_at(row, slot[1])
        if cell is None or (isinstance(cell, float) and cell != cell):
            place = getattr(row, "place", f"the row {row!r:.200}")
            raise UserError(
                f"{place}: --prompt_template shows {slot[0]}, and this row has no such cell. Its columns are "
                f"{', '.join(name for name in row if row[name] is not None)}. Fill it in, or remove the row."
            )
        return escape(as_text(cell))

    return SLOT.sub(text, template)


def as_text(cell: Any) -> str:
    """A list is written one item a line, and what is nested deeper as JSON."""
    items = cell if isinstance(cell, list | tuple) else [cell]
    return "\n".join(
        json.dumps(item, ensure_ascii=False, default=str) if isinstance(item, dict | list | bool) else str(item)
        for item in items
    )


def notice_bare_columns(name: str, columns: Collection[str]) -> None:
    for column in dict.fromkeys(re.findall(r"\{([^{}]+)\}", _text_of(name))):
        if column in columns and column not in PROMPT_COLUMNS:
            say(f"notice: {{{column}}} in --prompt_template stays text. To show that column, write {{row.{column}}}")
