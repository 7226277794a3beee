"""Chat messages as data sets store them: checking them, and bringing them into the form that templates expect."""

import re
from typing import Any

from plain_grpo.base.errors import UserError

_PRINTED = re.compile(r"""\s*\[\s*\{\s*(['"])(?:role|content)\1\s*:.*\}\s*\]\s*""", re.DOTALL)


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


def before_reply(conversation: Any) -> Any:
    """A conversation up to its last assistant turn, if it ends with one. That turn is the gold reply."""
    last = conversation[-1] if isinstance(conversation, list) and conversation else None
    return conversation[:-1] if isinstance(last, dict) and last.get("role") == "assistant" else conversation
