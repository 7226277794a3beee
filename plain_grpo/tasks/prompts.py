"""From rows to token ids: templates and the context limit."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.parallel import warn
from rollout import Problem, Row, Tokenizer

TEMPLATES = {
    "none": "{question}",
    "boxed": "{question}\nReason step by step, and put your final answer within \\boxed{}.",
    "r1": "{question}\nThink it through inside <think> </think> tags, then give only the final answer inside "
    "<answer> </answer> tags.",
}
SLOT = re.compile(r"\{(?:question|prompt|problem)\}")  # every other brace, in a template or a question, is text


def read_template(name: str) -> str:
    try:
        template = TEMPLATES.get(name) or (Path(name).read_text("utf-8-sig") if os.path.isfile(name) else name)
    except UnicodeDecodeError as error:
        raise UserError(f"--prompt_template {name} is not UTF-8 text. Save it as UTF-8.") from error
    if not SLOT.search(template):
        raise UserError(
            f"--prompt_template {name!r} is not one of {', '.join(TEMPLATES)}, "
            "nor a text or file with {question} in it."
        )
    return template


def _conversation(prompt: str | list[dict], template: str, system: str | None) -> list[dict]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
    for message in [m for m in messages if m["role"] == "user"][-1:]:
        message["content"] = message["content"].join(SLOT.split(template))
    if system:
        if messages[0]["role"] == "system":
            raise UserError("--system_prompt is given, but the data has system messages of its own. Drop one of them.")
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _render(prompt: str | list, messages: list[dict], tokenizer: Tokenizer, options: dict) -> tuple[str | list, str]:
    if tokenizer.chat:
        text = tokenizer.chat(without_nulls(messages), **options)
        return messages[-1]["content"] if isinstance(prompt, str) else messages, text
    if not isinstance(prompt, str):
        raise UserError(
            "the prompts are chat messages, but there is no chat template. Use text, a chat model, or "
            "--chat_template FILE."
        )
    return messages[-1]["content"], "\n\n".join(m["content"] for m in messages)


def without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all, with null for those that it lacked. A template would show them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def template_options(row: Row) -> dict[str, Any]:
    """A row's `chat_template_kwargs` and `tools`, each as it is or as JSON text."""
    cells = {name: row.get(name) for name in ("chat_template_kwargs", "tools")}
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
    return options | {"tools": tools} if schemas else options  # a `tools` column of other things is the user's own


def with_bos(text: str, ids: list[int], tokenizer: Tokenizer) -> tuple[str, list[int]]:
    if tokenizer.bos_id is None or ids[:1] == [tokenizer.bos_id]:  # a chat template may have put it there already
        return text, ids
    return tokenizer.decode([tokenizer.bos_id]) + text, [tokenizer.bos_id, *ids]


def make_problems(rows: list[Row], split: str, cfg: Config, tokenizer: Tokenizer, context: int) -> list[Problem]:
    template, problems = read_template(cfg.prompt_template), []
    room = context - cfg.max_completion_length
    reason = (
        f"with --max_completion_length {cfg.max_completion_length} they pass the model's context of {context} tokens"
    )
    if cfg.max_prompt_length and cfg.max_prompt_length < room:
        room, reason = cfg.max_prompt_length, f"they are longer than --max_prompt_length {cfg.max_prompt_length}"

    for start in range(0, len(rows), 1024):  # the tokenizer is fast on a batch, and greedy for memory on a huge one
        batch = [_problem(row, template, cfg, tokenizer) for row in rows[start : start + 1024]]
        for problem, ids in zip(batch, tokenizer.encode([problem.text for problem in batch])):
            problem.text, problem.ids = with_bos(problem.text, ids, tokenizer)
            if 0 < len(problem.ids) <= room:
                problems.append(problem)
    if rows and not problems:
        raise UserError(f"none of the {len(rows)} {split} prompts can be used: {reason}. Change that setting.")
    if len(problems) < len(rows):
        warn(f"dropped {len(rows) - len(problems)} of {len(rows)} {split} prompts: {reason}")
    return problems


def _problem(row: Row, template: str, cfg: Config, tokenizer: Tokenizer) -> Problem:
    """Without its ids."""
    if row.get("templated") is True:
        messages = _conversation(row["prompt"], TEMPLATES["none"], None)
    else:
        messages = _conversation(row["prompt"], template, cfg.system_prompt)
    prompt, text = _render(row["prompt"], messages, tokenizer, template_options(row))
    changes = {"prompt": prompt}
    if cfg.reward_inputs == "trl":
        changes["prompt"] = messages if tokenizer.chat else prompt
        if getattr(row, "stored_answer", None) is not None:
            changes["answer"] = row.stored_answer  # type: ignore[attr-defined]
    return Problem(row | changes, text, [], messages=messages if tokenizer.chat else [])
