"""Tool calls as Qwen writes them: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>."""

import json
from typing import Any


def read_turn(text: str, thinking: bool = False) -> dict[str, Any]:
    """An assistant's turn as a message. `thinking` says that the prompt has opened a <think>.

    A call inside the reasoning is no call, and a turn with a malformed call is plain text.
    """
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if thinking or text.lstrip().startswith("<think>"):
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
        message["content"] = text.strip()
        if reasoning.strip():
            message["reasoning_content"] = reasoning.strip()

    content, *blocks = text.split("<tool_call>")
    calls = []
    for block in blocks:
        body, closed, _ = block.partition("</tool_call>")
        try:
            call = json.loads(body)
        except (ValueError, RecursionError):
            return message
        if not closed or not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return message
        function = {"name": call["name"], "arguments": call.get("arguments", {})}
        calls.append({"type": "function", "function": function})
    return message | {"content": content.strip(), "tool_calls": calls} if calls else message
