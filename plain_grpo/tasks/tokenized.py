"""A task made ready for one model: prompts as ids, rewards as functions. It is all checked before any weight loads."""

import bisect
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from plain_grpo.base.errors import UserError
from plain_grpo.base.parallel import warn
from plain_grpo.completion import Completion
from plain_grpo.config import Config
from plain_grpo.engine import pretrained
from plain_grpo.engine.weights import Weights, random_weights
from plain_grpo.tasks.prompts import Problem, make_problems
from plain_grpo.tasks.reward_calls import Reward, load_rewards
from plain_grpo.text.tokenizer import Tokenizer, load_tokenizer

from model import GPTConfig
from task import Task, task_module


@dataclass
class Environment:
    train: list[Problem]
    test: list[Problem]
    rewards: list[Reward]
    tokenizer: Tokenizer
    architecture: GPTConfig
    folder: Path | None  # where the tokenizer came from; None if it is the task's own
    fingerprint: dict[str, str]  # of the data, so that --resume can tell if it changed

    @property
    def longest_prompt(self) -> int:
        return max(len(problem.ids) for problem in self.train + self.test)


def load_environment(cfg: Config, device: torch.device, task: Task | None = None) -> Environment:
    task = task or task_module(cfg.task).load(cfg)
    test = task.test[: cfg.eval_size] if cfg.eval_every else []
    if not task.train and not test:
        raise UserError("there are no problems. Pass --data.")
    if task.test is not task.train:
        seen = {str(row["prompt"]).strip() for row in task.train}
        if overlap := sum(str(row["prompt"]).strip() in seen for row in test):
            warn(f"train and evaluation overlap: {overlap} of {len(test)} evaluation prompts are also trained on")
    columns = set.intersection(*(set(rows[0]) for rows in (task.train, test) if rows))
    rewards = load_rewards(cfg, task.rewards, columns, device)

    if task.tokenizer and task.architecture:
        folder, tokenizer, architecture = None, task.tokenizer, task.architecture
        given = pretrained.read_config(pretrained.locate(cfg.model)) if cfg.model else architecture
        if given.vocab_size != architecture.vocab_size:
            raise UserError(
                f"--model {cfg.model} is not a model of the {cfg.task} task, which has its own "
                f"{architecture.vocab_size} tokens. Add --task gsm8k, or --data with your own file."
            )
        architecture = given
    elif cfg.task == "copy":
        raise UserError('these settings have the toy task\'s defaults. For a pretrained model, resolve "task": "file".')
    elif cfg.model:
        folder = pretrained.locate(cfg.model)
        architecture, tokenizer = pretrained.read_config(folder), load_tokenizer(folder)
    else:
        raise UserError(f"the {cfg.task} task needs --model.")
    if tokenizer.size > architecture.vocab_size:
        raise UserError(f"the tokenizer has {tokenizer.size} ids, but the model only {architecture.vocab_size} rows.")

    splits = {"training": task.train, "evaluation": test}
    train, held_out = (make_problems(rows, name, cfg, tokenizer, architecture.context) for name, rows in splits.items())
    if {"correct", "last_number"} & set(cfg.reward_funcs):
        check_answers(train + held_out)
    fingerprint = {"data": digest(p.row for p in train), "eval_data": digest(p.row for p in held_out)}
    fingerprint["split"] = digest(row["prompt"] for row in task.train)  # whatever the template and the model
    if cfg.lora_rank and cfg.model:  # a checkpoint then holds only the adapters, and relies on this base
        fingerprint["model"] = pretrained.digest(cfg.model)
    architecture = replace(architecture, n_ids=tokenizer.size)
    return Environment(train, held_out, rewards, tokenizer, architecture, folder, fingerprint)


def check_answers(problems: list[Problem]) -> None:
    for problem in problems:
        if isinstance(answer := problem.row.get("answer"), list | dict):
            raise UserError(f"the answer {answer!r:.100} is not text or a number. Give one value, or your own reward.")


def digest(values: Iterable) -> str:
    sha = hashlib.sha256()
    for value in values:
        sha.update(json.dumps(value, sort_keys=True, default=str).encode())
    return sha.hexdigest()


def initial_weights(cfg: Config, env: Environment) -> tuple[GPTConfig, Weights]:
    if not cfg.model:
        return env.architecture, random_weights(env.architecture, cfg.seed)
    checkpoint = pretrained.open_checkpoint(cfg.model)
    return replace(checkpoint.config, n_ids=env.tokenizer.size), pretrained.read_weights(checkpoint)


def token_at(offset: int, c: Completion, env: Environment) -> int:
    """The token that completes c.text[:offset]. A step that runs to the end of the text includes the stop token."""

    def covers(token: int) -> bool:
        return env.tokenizer.decode(c.ids[: token + 1]).startswith(c.text[:offset])

    if offset == len(c.text):
        return len(c.ids) - 1
    return bisect.bisect_left(range(len(c.ids) - 1), True, key=covers)
