"""Your own data: --data FILE, with --eval_data FILE or a held-out slice."""

import os
from typing import Any

import numpy as np

from plain_grpo.base.errors import UserError
from plain_grpo.base.parallel import say
from plain_grpo.config import Config
from plain_grpo.text.data_files import read_rows

from task import Task

HOLD_OUT_SEED = 0  # not --seed: all runs on one file, and all stages of a pipeline, must hold out the same rows


def defaults(cfg: Config) -> dict[str, Any]:
    return dict(model="Qwen/Qwen2.5-0.5B-Instruct", reward_funcs=["correct"])


def load(cfg: Config) -> Task:
    if cfg.data and os.path.isdir(cfg.data):
        raise UserError(f"--data {cfg.data} is a folder, and --task file needs a file.")
    rows = read_rows(cfg.data, cfg.answer_column) if cfg.data else []
    if cfg.eval_data:
        return Task(rows, read_rows(cfg.eval_data, cfg.answer_column))
    if not rows or not cfg.eval_every:
        return Task(rows, [])
    prompts = list(dict.fromkeys(str(row["prompt"]) for row in rows))  # a repeated prompt stays on one side
    size = cfg.eval_size or min(max(len(prompts) // 10, 1), 256)
    if size >= len(prompts):
        raise UserError(
            f"holding out {size} of the {len(prompts)} distinct prompts of {cfg.data} leaves none to train on. "
            "Lower --eval_size, pass --eval_data, or pass --eval_every 0."
        )
    held = [prompts[i] for i in np.random.default_rng(HOLD_OUT_SEED).permutation(len(prompts))[:size]]
    by_prompt = {str(row["prompt"]): row for row in reversed(rows)}
    test = {prompt: by_prompt[prompt] for prompt in held}
    train = [row for row in rows if str(row["prompt"]) not in test]
    say(f"no --eval_data: held out a seeded slice of {size} prompts from {cfg.data}, leaving {len(train)} rows")
    return Task(train, list(test.values()))
