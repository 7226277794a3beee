"""The tokens that SFT trains on: those of the whole conversation, from the reply's start through its stop token."""

import copy
from dataclasses import replace
from typing import Any

from plain_grpo.base.errors import UserError
from plain_grpo.tasks.prompts import Problem, template_options, with_bos, without_nulls
from plain_grpo.text.data_files import Row
from plain_grpo.text.messages import before_reply, checked_message, refuse_printed
from plain_grpo.text.tokenizer import Tokenizer

from task import Task

_MARK = "PLAINGRPOREPLY"  # stands in for a reply, to see what a template puts after one


def with_replies(task: Task, column: str, prompt_column: str | None, every_turn: bool = False) -> Task:
    """Where a row has a whole conversation in place of a completion, its end becomes the completion.

    That is the last turn, with the tool calls that led to it, or with `every_turn` all from the assistant's first on.
    """

    def split(row: Row) -> Row:
        conversation = row.get(prompt_column or "messages")
        if row.get(column) is None and isinstance(conversation, list) and before_reply(conversation) != conversation:
            roles, start = [message.get("role") for message in conversation], len(conversation) - 1
            while start > 1 and roles[start - 1] == "tool":
                start = max((i for i in range(start) if roles[i] == "assistant"), default=start - 1)
            start = roles.index("assistant", 1) if every_turn and len(roles) > 1 else start
            row = copy.copy(row)
            row["prompt"], row[column] = conversation[:start], conversation[start:]
        return row

    return replace(task, train=[split(row) for row in task.train])


def reply_of(problem: Problem, column: str, source: str) -> dict[str, Any]:
    value, place = problem.row.get(column), f"{source}: the row with the prompt {problem.text!r:.200}"
    refuse_printed(value, place)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        reply = without_nulls(checked_message({"role": "assistant"} | value[0], f"{place} has a completion that"))
    else:
        reply = {"role": "assistant", "content": str(value) if type(value) in (str, int) else ""}
    if not (reply["content"] or reply.get("tool_calls") or reply.get("reasoning_content")):
        raise UserError(
            f"{place} has no text in the column `{column}`, nor one assistant message. Its columns are "
            f"{', '.join(problem.row)}; --completion_column names the one."
        )
    return reply


def conversation_text(problem: Problem, reply: dict[str, Any], tokenizer: Tokenizer) -> str:
    """As the chat template renders it, unless that would lose a part of it or open <think> twice."""
    content, opened = reply["content"], problem.text.rstrip().endswith("<think>")
    after_prompt = content.lstrip().removeprefix("<think>").lstrip() if opened and "<think>" in content else content
    if not tokenizer.chat:
        return problem.text + after_prompt

    def render(reply: dict) -> str:
        assert tokenizer.chat
        *earlier, last = without_nulls(problem.messages)
        prefilled = last["role"] == "assistant"
        turns = [last | reply | {"content": last["content"] + reply["content"]}] if prefilled else [last, reply]
        ending = dict(add_generation_prompt=False, continue_final_message=False)
        text = tokenizer.chat(earlier + turns, **template_options(problem.row) | ending)
        bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])
        return text if text.startswith(bos) else bos + text

    whole, asked = render(reply), problem.messages[-1]["content"].strip()
    end_of_question = problem.text.rfind(asked) + len(asked)
    turn = whole[end_of_question:]
    faithful = whole.startswith(problem.text[:end_of_question])  # Mistral's drops the system prompt of a past turn
    if "<think>" in content or "</think>" in content:  # DeepSeek's drop the reasoning of a past turn
        thought = content.partition("</think>")[0].replace("<think>", "").strip()
        faithful = faithful and thought in turn and (not opened or turn.count("<think>") == 1)
    if faithful or reply.get("tool_calls"):
        return whole
    return problem.text + after_prompt + render(reply | {"content": _MARK}).rpartition(_MARK)[2]


def left_out(reply: dict[str, Any], text: str) -> list[str]:
    """The parts of a reply for which the template has no place."""
    parts = {"reasoning_content": [str(reply.get("reasoning_content", "")).strip()]}
    parts["tool_calls"] = [str(call.get("function", call).get("name", "")) for call in reply.get("tool_calls", [])]
    return [name for name, words in parts.items() if not all(word in text for word in words)]


def split_tokens(problem: Problem, content: str, text: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The context and the target. They are encoded as one text, so a token may span the prompt's end."""
    whole, own = tokenizer.encode([text, content])
    _, whole = with_bos(text, whole, tokenizer)
    start = 1  # the first token has nothing before it to be predicted from
    while start < min(len(problem.ids), len(whole)) and whole[start] == problem.ids[start]:
        start += 1
    target = whole[start:]
    stops = [i for i, token in enumerate(target) if token in tokenizer.stop_ids]
    inside = sum(token in tokenizer.stop_ids for token in own[:-1])  # stop tokens that the reply itself spells
    if len(stops) > inside:
        return whole[:start], target[: stops[inside] + 1]
    return whole[:start], [*target, tokenizer.stop_ids[0]]
