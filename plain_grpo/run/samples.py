"""A completion as a line of samples.jsonl or eval_samples.jsonl."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from plain_grpo.config import Config
from rollout import Completion, Tokenizer


def completion_row(c: Completion, tokenizer: Tokenizer, cfg: Config) -> dict[str, Any]:
    row = dict(
        group=c.group, problem=c.problem, prompt=c.prompt, completion=c.text, prompt_ids=c.prompt_ids,
        completion_ids=c.ids, finished=c.finished, ended=_why_it_ended(c, tokenizer, cfg), reward=c.reward,
        rewards=c.rewards, right=c.right, answer=c.answer,
        logp=c.logp.astype(float).round(2).tolist(), entropy=c.entropy.astype(float).round(2).tolist(),
    )  # fmt: skip
    if "".join(tokens := token_texts(c.ids, tokenizer)) == c.text:  # a decoder may also change text across tokens
        row["tokens"] = tokens
    if c.mask is not None:
        row |= dict(completion_mask=c.mask.astype(int).tolist(), turns=len(c.turns))
        row |= dict(tool_calls=c.calls, tool_failures=c.failures)
    return row | ({"extra": c.extra} if c.extra else {})


def training_row(c: Completion, dropped: bool, tokenizer: Tokenizer, cfg: Config) -> dict[str, Any]:
    row = completion_row(c, tokenizer, cfg) | {"overlong_penalty": c.penalty, "advantage": float(c.advantage[0])}
    varies = {"token_advantages": c.advantage.tolist()} if (c.advantage != c.advantage[0]).any() else {}
    optional = {"steps": c.steps, "dropped": dropped, "left_out": not c.selected}
    return row | varies | {name: value for name, value in optional.items() if value}


def _why_it_ended(c: Completion, tokenizer: Tokenizer, cfg: Config) -> str:
    if c.finished:
        return "stop token" if c.ids[-1] in tokenizer.stop_ids else "stop text"
    return "length limit" if len(c.ids) >= cfg.max_completion_length else "a reply that did not fit"


def token_texts(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """What each token adds to the text. One that ends inside a character adds nothing, nor does the last stop token."""
    stops = ids[-1] in tokenizer.stop_ids
    texts: list[str] = []
    before: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    for number, token in enumerate(ids[: len(ids) - stops], 1):
        waiting += (token,)
        text = _decoded(tokenizer.decode, before, waiting)
        if text.endswith("\ufffd") and number < len(ids) - stops:
            texts.append("")
        else:
            texts.append(text)
            before, waiting = tokenizer.stop_ids[:1], ()  # some decoders drop the space that a text starts with
    return texts + [""] * stops


@lru_cache(maxsize=2**17)
def _decoded(decode: Callable, before: tuple[int, ...], ids: tuple[int, ...]) -> str:
    return decode([*before, *ids])[len(decode([*before])) :]
