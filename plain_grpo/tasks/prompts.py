"""From rows to token ids: templates, the context limit, and the order in which prompts come up."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from plain_grpo.base.errors import UserError
from plain_grpo.base.parallel import warn
from plain_grpo.config import Config
from plain_grpo.text.data_files import Row
from plain_grpo.text.tokenizer import Tokenizer

TEMPLATES = {
    "none": "{question}",
    "boxed": "{question}\nReason step by step, and put your final answer within \\boxed{}.",
    "r1": "{question}\nThink it through inside <think> </think> tags, then give only the final answer inside "
    "<answer> </answer> tags.",
}
SLOT = re.compile(r"\{(?:question|prompt|problem)\}")  # every other brace, in a template or a question, is text


@dataclass
class Problem:
    row: Row  # its "prompt" has the template and the system prompt applied
    text: str  # exactly as the model sees it
    ids: list[int]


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


def render(prompt: str | list[dict], template: str, system: str | None, tokenizer: Tokenizer) -> tuple[str | list, str]:
    """The prompt as rewards get it (text stays text, messages stay messages), and as the model does."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt]
    for message in [m for m in messages if m["role"] == "user"][-1:]:
        message["content"] = message["content"].join(SLOT.split(template))
    if system:
        if messages[0]["role"] == "system":
            raise UserError("--system_prompt is given, but the data has system messages of its own. Drop one of them.")
        messages.insert(0, {"role": "system", "content": system})
    if tokenizer.chat:
        return messages[-1]["content"] if isinstance(prompt, str) else messages, tokenizer.chat(messages)
    if not isinstance(prompt, str):
        raise UserError("the prompts are chat messages, but the model has no chat template. Use text, or a chat model.")
    return messages[-1]["content"], "\n\n".join(m["content"] for m in messages)


def make_problems(rows: list[Row], split: str, cfg: Config, tokenizer: Tokenizer, context: int) -> list[Problem]:
    template, problems = read_template(cfg.prompt_template), []
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    for start in range(0, len(rows), 1024):  # the tokenizer is fast on a batch, and greedy for memory on a huge one
        batch = rows[start : start + 1024]
        wrap = [
            (TEMPLATES["none"], None) if row.get("templated") is True else (template, cfg.system_prompt)
            for row in batch
        ]
        prompts, texts = zip(*(render(row["prompt"], *how, tokenizer) for row, how in zip(batch, wrap)))
        for row, prompt, text, ids in zip(batch, prompts, texts, tokenizer.encode(list(texts))):
            if bos and ids[:1] != bos:  # a chat template may have put it there already
                text, ids = tokenizer.decode(bos) + text, bos + ids
            if 0 < len(ids) <= context - cfg.max_completion_length:
                problems.append(Problem(row | {"prompt": prompt}, text, ids))
    reason = (
        f"with --max_completion_length {cfg.max_completion_length} they pass the model's context of {context} tokens"
    )
    if rows and not problems:
        raise UserError(f"none of the {len(rows)} {split} prompts can be used: {reason}. Lower it.")
    if len(problems) < len(rows):
        warn(f"dropped {len(rows) - len(problems)} of {len(rows)} {split} prompts: {reason}")
    return problems


@lru_cache(maxsize=2)
def shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def data_order(size: int, seed: int, cursor: int, count: int) -> list[int]:
    """Places cursor to cursor + count of an endless run of shuffled epochs. There is no generator state to save."""
    return [int(shuffled(size, seed, i // size)[i % size]) for i in range(cursor, cursor + count)]
