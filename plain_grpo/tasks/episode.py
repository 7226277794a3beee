"""One episode while it is played, and the partner that answers the model between its turns."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from plain_grpo.tasks.prompts import Problem

Reply = str | list[dict] | None  # text to splice in, messages to render through the chat template, or the end
REWARD_ARGUMENTS = {"own_texts", "whole_texts", "completion_mask"}  # with an environment, also "environments"


@dataclass
class Episode:
    problem: Problem
    ids: list[int] = field(default_factory=list)  # so far, with the spliced ones
    text: str = ""  # of those
    turns: list[str] = field(default_factory=list)  # what the model wrote in each
    messages: list[dict] = field(default_factory=list)  # its turns and the replies
    calls: int = 0
    failures: int = 0
    environment: Any = None  # its own object from --environment_factory
    cut_off: bool = False  # in the middle of a sentence, by a reply that did not fit


@dataclass
class Partner:
    name: str  # for errors
    # After a turn: the reply, or for a slow one a function that makes it, which may run in a thread of its own.
    respond: Callable[[Episode], Reply | Callable[[], Reply]]
    begin: Callable[[Episode], str | None] | None = None  # before the first turn: text to add to the prompt
    schemas: list[dict] = field(default_factory=list)  # the tools that the prompt shows
    rewards: dict[str, Callable] = field(default_factory=dict)  # its own, each of weight 1
    pauses_at: re.Pattern | None = None  # where a turn ends in the middle of a sentence
    threads: bool = True  # whether slow replies are made side by side
