"""The records of a step: a completion, which gathers its text, its rewards and its advantages, and a whole rollout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plain_grpo.base.own_modules import refuse_hidden
from plain_grpo.base.parallel import now

refuse_hidden("model")

from model import Sample

Steps = list[tuple[int, float]]  # process supervision: where each step ends, and its reward


@dataclass
class Completion(Sample):
    group: int = 0  # its prompt's place in the step
    prompt: str = ""  # as the model saw it
    text: str = ""  # without the stop token
    rewards: dict[str, float | None] = field(default_factory=dict)  # by function; of a step reward, the worst step
    steps: dict[str, Steps] = field(default_factory=dict)  # by function: (last token, reward) of each step
    score: float | None = None  # the weighted sum of `rewards`
    penalty: float = 0.0  # for being overlong
    metrics: dict[str, float] = field(default_factory=dict)  # what the rewards passed to log_metric
    extra: dict[str, Any] = field(default_factory=dict)  # and to log_extra
    advantage: np.ndarray = field(default_factory=lambda: np.zeros(1))  # for each token, as are the next two
    old: np.ndarray | None = None  # log-probs before the update; None if the one update computes them anyway
    ref: np.ndarray | None = None
    answer: Any = field(default=None, kw_only=True)  # the data's, for the log
    verdict: str | None = field(default=None, kw_only=True)  # the reward that decides `right`; None is the first
    selected: bool = field(default=True, kw_only=True)  # False if --selection has left it out of the update
    # The rest is for episodes.
    turns: list[str] = field(default_factory=list, kw_only=True)  # what the model wrote in each
    calls: int = field(default=0, kw_only=True)  # of tools
    failures: int = field(default=0, kw_only=True)  # among those calls
    for_rewards: dict[str, Any] = field(default_factory=dict, kw_only=True)  # more arguments, until it is scored

    @classmethod
    def from_sample(cls, sample: Sample, **more: Any) -> "Completion":
        return cls(**vars(sample), **more)

    @property
    def own_text(self) -> str:
        """Without what was spliced in, so that a tool's output is never taken for the model's answer."""
        return "\n".join(self.turns) if self.turns else self.text

    @property
    def reward(self) -> float | None:
        return None if self.score is None else self.score + self.penalty

    @property
    def right(self) -> bool:
        return (self.rewards[self.verdict or next(iter(self.rewards))] or 0.0) > 0.5


Group = list[Completion]


@dataclass
class Rollout:
    """All that one step samples. Under torchrun, every process holds the same whole rollout."""

    groups: list[Group]  # the groups to train on
    dropped: list[Group]  # the groups that dynamic sampling threw away
    greedy: list[Completion]  # for ReMax's baseline only: the greedy completion of each group's prompt
    policy_version: int  # the step that the sampler's weights were from
    updates: list[dict[str, float]] = field(default_factory=list)  # the statistics of each optimizer step so far
    seconds: dict[str, float] = field(default_factory=dict)  # how long each phase took
    retired: int = field(default=0, kw_only=True)  # with --selection, the prompts that were passed over
    notes: dict[str, dict] = field(default_factory=dict, kw_only=True)  # and its notes on the others

    @property
    def completions(self) -> list[Completion]:
        """The completions to train on, group after group."""
        return [c for group in self.groups for c in group]

    @property
    def generated(self) -> list[Completion]:
        """Every completion that was sampled, trained on or not."""
        return [c for group in self.groups + self.dropped for c in group] + self.greedy

    @property
    def prompts_used(self) -> int:
        return len(self.groups) + len(self.dropped) + self.retired

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = now()
        yield
        self.seconds[phase] = now() - start
