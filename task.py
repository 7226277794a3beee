"""What a task is. A task file has two functions: `defaults(cfg)`, its own settings, and `load(cfg)`, its Task."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType

from plain_grpo.base.own_modules import ROOT, refuse_hidden
from plain_grpo.text.data_files import Row
from plain_grpo.text.tokenizer import Tokenizer

refuse_hidden("model")

from model import GPTConfig

TASKS = {  # --task: the module that defines it
    "copy": "toy_copy_task",
    "gsm8k": "plain_grpo.tasks.gsm8k_task",
    "file": "plain_grpo.tasks.file_task",
}


@dataclass
class Task:
    """A row has a "prompt", as text or as chat messages. Its other columns reach the rewards."""

    train: list[Row]
    test: list[Row]  # a "subset" column, if there is one, gets an accuracy for each of its values
    rewards: dict[str, Callable] = field(default_factory=dict)  # more names for --reward_funcs
    tokenizer: Tokenizer | None = None  # these two are for a task that trains a model from scratch
    architecture: GPTConfig | None = None


def task_module(name: str) -> ModuleType:
    if (ROOT / f"{TASKS[name]}.py").exists():
        refuse_hidden(TASKS[name])
    return importlib.import_module(TASKS[name])
