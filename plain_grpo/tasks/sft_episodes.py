"""Episodes for SFT, with the ids and the mask that playing them would have given."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from plain_grpo.base.errors import UserError
from plain_grpo.completion import Completion
from plain_grpo.tasks.prompts import Problem, template_options, with_bos, without_nulls
from plain_grpo.tasks.tokenized import Environment
from plain_grpo.text import calculator, splices
from plain_grpo.text.messages import checked_message
from plain_grpo.text.tokenizer import Tokenizer

_Parts = list[tuple[list[int], bool]]  # runs of ids, each with whether the model writes it
_Turn = Callable[[Problem, dict], tuple[list[int], list[int]]]  # a prompt and one reply -> the context and the target


def columns(c: Completion) -> dict[str, Any]:
    """What rejection sampling adds to the row of an episode, so that its ids are not tokenised again."""
    if c.mask is None:
        return {}
    return {"episode": {"prompt_ids": c.prompt_ids, "ids": c.ids, "mask": c.mask.astype(int).tolist()}}


def example(problem: Problem, column: str, env: Environment, turn: _Turn) -> Completion | None:
    """None if the row's completion is a single turn."""
    value, recorded = problem.row.get(column), problem.row.get("episode")
    if isinstance(recorded, dict) and {"prompt_ids", "ids", "mask"} <= recorded.keys():
        if not env.tokenizer.decode(recorded["ids"]).startswith(str(value)):
            raise UserError(
                f"the `episode` of {value!r:.200} does not spell it. It is another tokenizer's, or was edited."
            )
        return Completion(recorded["prompt_ids"], recorded["ids"], mask=np.array(recorded["mask"], bool))
    if isinstance(value, list) and len(value) > 1:
        return _joined(*_of_messages(problem, value, env.tokenizer, turn))
    if env.partner and env.partner.pauses_at:
        reply = value[0] if isinstance(value, list) and value else {"content": value}
        if isinstance(text := reply.get("content"), str) and calculator.WHOLE_SUM.search(text):
            return _joined(*_with_calculator(problem, text, env.tokenizer, turn))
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
    options, so_far = template_options(problem.row), problem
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
            so_far = replace(so_far, messages=so_far.messages + said)
        else:
            parts.append((splices.of_messages(said, tokenizer, options, closed=True), False))
            text = tokenizer.chat(without_nulls(so_far.messages + said), **options)
            text, ids = with_bos(text, tokenizer.encode([text])[0], tokenizer)
            so_far = replace(so_far, messages=so_far.messages + said, text=text, ids=ids)
    return contexts[0], parts if parts[-1][1] else parts[:-1]


def _with_calculator(problem: Problem, text: str, tokenizer: Tokenizer, turn: _Turn) -> tuple[list[int], _Parts]:
    """Each piece is encoded by itself, as it is when the sampler pauses at the = sign and the result is spliced in."""
    context, target = turn(problem, {"role": "assistant", "content": text})
    rendered = tokenizer.decode(context + target)[len(tokenizer.decode(context)) :]
    parts: _Parts = []
    start = 0
    for found in calculator.WHOLE_SUM.finditer(rendered):
        parts.append((splices.encode(rendered[start : found.start(2)], tokenizer), True))
        parts.append((splices.of_text(found[2], tokenizer), False))
        start = found.end()
    return context, [*parts, (splices.encode(rendered[start:], tokenizer), True)]
