"""The tokens that SFT trains on: those of the whole conversation, from the reply's start through its stop token."""

import copy
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from plain_grpo.errors import UserError
from plain_grpo.tasks import arithmetic
from plain_grpo.tasks.prompts import for_template, template_options, with_bos, without_nulls
from plain_grpo.tasks.rows import before_reply, cell_at, checked_message, refuse_printed, rows_of
from plain_grpo.tasks.tokenizer import as_a_message, encode_apart, splice_messages, splice_text, without_breaks
from rollout import Completion, Problem, Row, Task, Tokenizer

_MARK = "PLAINGRPOREPLY"  # stands in for a reply, to see what a template puts after one


def with_replies(task: Task, column: str, prompt_column: str | None, every_turn: bool = False) -> Task:
    """Where a row has a whole conversation in place of a completion, its end becomes the completion.

    That is the last turn, with the tool calls that led to it, or with `every_turn` all from the assistant's first on.
    """

    def split(row: Row) -> Row:
        conversation = cell_at(row, prompt_column or "messages")
        if (
            cell_at(row, column) is None
            and isinstance(conversation, list)
            and before_reply(conversation) != conversation
        ):
            roles, start = [message.get("role") for message in conversation], len(conversation) - 1
            while start > 1 and roles[start - 1] == "tool":
                start = max((i for i in range(start) if roles[i] == "assistant"), default=start - 1)
            start = roles.index("assistant", 1) if every_turn and len(roles) > 1 else start
            row = copy.copy(row)
            row["prompt"], row[column] = conversation[:start], conversation[start:]
        return row

    train = [split(row) for row in rows_of(task.train)]
    return replace(task, train=train, test=train if task.test is task.train else task.test)


def reply_of(problem: Problem, column: str, source: str) -> dict[str, Any]:
    value, place = cell_at(problem.row, column), f"{source}: the row with the prompt {problem.text!r:.200}"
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


def shown_reply(reply: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """As the template gets it. A stop token that was written at its very end means the end, and is added anyway."""
    if not tokenizer.chat:
        return reply
    for i in tokenizer.stop_ids:
        reply = reply | {"content": reply["content"].removesuffix(tokenizer.decode([i]))}
    return for_template(reply, tokenizer)


def conversation_text(problem: Problem, reply: dict[str, Any], tokenizer: Tokenizer) -> str:
    """As the chat template renders it, unless that would lose a part of it or open <think> twice. It has breaks."""
    content, opened = reply["content"], problem.text.rstrip().endswith("<think>")
    after_prompt = content.lstrip().removeprefix("<think>").lstrip() if opened and "<think>" in content else content
    if not tokenizer.chat:
        return problem.text + after_prompt

    def rendered(messages: list[dict], **ending: bool) -> str:
        assert tokenizer.chat
        text = tokenizer.chat(messages, **template_options(problem.row, tokenizer) | ending)
        bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])
        return text if text.startswith(bos) else bos + text

    def render(reply: dict) -> str:
        *earlier, last = problem.messages
        prefilled = last["role"] == "assistant"
        turns = [last | reply | {"content": last["content"] + reply["content"]}] if prefilled else [last, reply]
        return rendered(earlier + turns, add_generation_prompt=False, continue_final_message=False)

    prompt, whole, asked = rendered(problem.messages), render(reply), problem.messages[-1]["content"].strip()
    end_of_question = prompt.rfind(asked) + len(asked)
    turn = whole[end_of_question:]
    faithful = whole.startswith(prompt[:end_of_question])  # Mistral's drops the system prompt of a past turn
    if "<think>" in content or "</think>" in content:  # DeepSeek's drop the reasoning of a past turn
        thought = content.partition("</think>")[0].replace("<think>", "").strip()
        faithful = faithful and thought in turn and (not opened or turn.count("<think>") == 1)
    if faithful or reply.get("tool_calls"):
        return whole
    return prompt + after_prompt + render(reply | {"content": _MARK}).rpartition(_MARK)[2]


def left_out(reply: dict[str, Any], text: str) -> list[str]:
    """The parts of a reply for which the template has no place."""
    parts = {"reasoning_content": [str(reply.get("reasoning_content", "")).strip()]}
    parts["tool_calls"] = [str(call.get("function", call).get("name", "")) for call in reply.get("tool_calls", [])]
    return [name for name, words in parts.items() if not all(word in text for word in words)]


def split_tokens(problem: Problem, content: str, text: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The context and the target. They are encoded as one text, so a token may span the prompt's end."""
    whole, own = (encode_apart(part, tokenizer, at_the_start=True) for part in (text, content))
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


# ---------------------------------------------------------------------------------------------------------------------
# Episodes for SFT, with the ids and the mask that playing them would have given.

_Parts = list[tuple[list[int], bool]]  # runs of ids, each with whether the model writes it
_Turn = Callable[[Problem, dict], tuple[list[int], list[int]]]  # a prompt and one reply -> the context and the target


def episode_columns(c: Completion) -> dict[str, Any]:
    """What rejection sampling adds to the row of an episode, so that its ids are not tokenised again."""
    if c.mask is None:
        return {}
    return {"episode": {"prompt_ids": c.prompt_ids, "ids": c.ids, "mask": c.mask.astype(int).tolist()}}


def episode_example(
    problem: Problem, column: str, tokenizer: Tokenizer, calculator: bool, turn: _Turn
) -> Completion | None:
    """None if the row's completion is a single turn."""
    value, recorded = cell_at(problem.row, column), problem.row.get("episode")
    if isinstance(recorded, dict) and {"prompt_ids", "ids", "mask"} <= recorded.keys():
        if not tokenizer.decode(recorded["ids"]).startswith(str(value)):
            raise UserError(
                f"the `episode` of {value!r:.200} does not spell it. It is another tokenizer's, or was edited."
            )
        return Completion(recorded["prompt_ids"], recorded["ids"], mask=np.array(recorded["mask"], bool))
    if isinstance(value, list) and len(value) > 1:
        return _joined(*_of_messages(problem, value, tokenizer, turn))
    if calculator:
        reply = value[0] if isinstance(value, list) and value else {"content": value}
        if isinstance(text := reply.get("content"), str) and arithmetic.WHOLE_SUM.search(text):
            return _joined(*_with_calculator(problem, text, tokenizer, turn))
    return None


def _joined(context: list[int], parts: _Parts) -> Completion:
    mask = np.array([own for ids, own in parts for _ in ids])
    return Completion(context, [i for ids, _ in parts for i in ids], mask=mask)


def _of_messages(problem: Problem, messages: list, tokenizer: Tokenizer, turn: _Turn) -> tuple[list[int], _Parts]:
    """Each of the assistant's turns is rendered as the last of its conversation, as it is when it is sampled."""
    place = f"the completion of the prompt {problem.text!r:.200}"
    messages = without_nulls([checked_message(message, f"{place} has a message that") for message in messages])
    if not tokenizer.chat or messages[0]["role"] != "assistant":
        raise UserError(
            f"{place} has several messages. They need a chat template, and the assistant's must come first."
        )
    options, so_far = template_options(problem.row, tokenizer), problem
    contexts: list[list[int]] = []
    parts: _Parts = []
    for own, run in groupby(messages, key=lambda message: message["role"] == "assistant"):
        said = list(run)
        if own and len(said) > 1:
            raise UserError(f"{place} has two of the assistant's messages in a row. Join them.")
        if own:
            context, target = turn(so_far, said[0])
            if parts and (spanned := len(so_far.ids) - len(context)) > 0:  # the target's first token reaches back
                parts[-1] = parts[-1][0][:-spanned], False
            contexts.append(context)
            parts.append((target, True))
            so_far = replace(so_far, messages=[*so_far.messages, shown_reply(said[0], tokenizer)])
        else:
            parts.append((splice_messages(said, tokenizer, options, closed=True), False))
            shown = so_far.messages + [for_template(message, tokenizer) for message in said]
            text = tokenizer.chat(shown, **options)
            text, ids = with_bos(without_breaks(text), encode_apart(text, tokenizer, at_the_start=True), tokenizer)
            so_far = replace(so_far, messages=shown, text=text, ids=ids)
    return contexts[0], parts if parts[-1][1] else parts[:-1]


def _with_calculator(problem: Problem, text: str, tokenizer: Tokenizer, turn: _Turn) -> tuple[list[int], _Parts]:
    """Each piece is encoded by itself, as it is when the sampler pauses at the = sign and the result is spliced in."""
    context, target = turn(problem, {"role": "assistant", "content": text})
    rendered = tokenizer.decode(context + target[:-1])[len(tokenizer.decode(context)) :]
    rendered = as_a_message(rendered, tokenizer, reply=True) + tokenizer.decode(target[-1:])
    parts: _Parts = []
    start = 0
    for found in arithmetic.WHOLE_SUM.finditer(rendered):
        parts.append((encode_apart(rendered[start : found.start(2)], tokenizer), True))
        parts.append((splice_text(found[2], tokenizer), False))
        start = found.end()
    return context, [*parts, (encode_apart(rendered[start:], tokenizer), True)]
