"""Prompts to scored groups: sample, score, filter and refill, and split for the update.

Ranks share the sampling and scoring by prompt. After that every rank holds the same whole rollout.
"""

import bisect
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

import grpo
import interrupt
import parallel
import scoring
from completion import Completion, Group
from config import Config
from environment import Environment
from model import Sampling
from prompts import Problem, data_order
from sampler import Sampler, sample
from scoring import TrainerState


@dataclass
class Rollout:
    groups: list[Group]  # to train on
    dropped: list[Group]  # by dynamic sampling
    greedy: list[Completion]  # one for each of `groups`, if the baseline needs it
    policy_version: int  # the step that the sampler's weights were from
    updates: list[dict[str, float]] = field(default_factory=list)  # the statistics of each optimizer step so far
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    @property
    def completions(self) -> list[Completion]:
        return [c for group in self.groups for c in group]

    @property
    def generated(self) -> list[Completion]:
        return [c for group in [*self.groups, *self.dropped, self.greedy] for c in group]

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = parallel.now()
        yield
        self.seconds[phase] = parallel.now() - start


def roll_out(sampler: Sampler, env: Environment, cfg: Config, step: int, cursor: int) -> Rollout:
    """The groups of step `step`, from the prompts at `cursor` on. Dynamic sampling (DAPO) replaces tied groups."""
    state, P, G = TrainerState(step - 1, cfg.max_steps), cfg.prompts_per_step, cfg.num_generations
    sampling, rounds = sampling_at(cfg.temperature, env, cfg), cfg.max_sampling_rounds if cfg.dynamic_sampling else 1
    rollout = Rollout(groups=[], dropped=[], greedy=[], policy_version=sampler.version)
    kept: list[Problem] = []
    with rollout.timing("sample"):
        for first in range(0, rounds * P, P):
            problems = [env.train[i] for i in data_order(len(env.train), cfg.seed, cursor + first, P)]
            groups = sample_groups(sampler, env, problems, G, sampling, (cfg.seed, step), state, first)
            for problem, group in zip(problems, groups):
                if len(kept) == P or (cfg.dynamic_sampling and is_tied(group)):
                    rollout.dropped.append(group)
                else:
                    rollout.groups.append(group)
                    kept.append(problem)
            if len(kept) == P:
                break
        if cfg.baseline == "greedy":
            groups = sample_groups(sampler, env, kept, 1, sampling_at(0, env, cfg), (cfg.seed, -step), state)
            rollout.greedy = [group[0] for group in groups]
    buffer = cfg.overlong_buffer * cfg.max_completion_length
    for c in rollout.generated:
        c.penalty = grpo.overlong_penalty(len(c.ids), cfg.max_completion_length, buffer)
    return rollout


def sampling_at(temperature: float, env: Environment, cfg: Config) -> Sampling:
    return Sampling(cfg.max_completion_length, env.tokenizer.stop_ids, temperature, cfg.top_k, cfg.top_p)


def stream_seed(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "big")


def sample_groups(
    sampler: Sampler,
    env: Environment,
    problems: list[Problem],
    n: int,
    sampling: Sampling,
    key: tuple,
    state: TrainerState,
    first: int = 0,
) -> list[Group]:
    """n scored completions of each problem. Each has its own random stream, named by `key` and by its place."""
    mine = list(enumerate(problems, first))[parallel.rank() :: parallel.world()]
    seeds = [[stream_seed(key, place, g) for g in range(n)] for place, _ in mine]
    groups = []
    for (place, problem), samples in zip(mine, sample(sampler, [problem.ids for _, problem in mine], seeds, sampling)):
        texts = [env.tokenizer.decode(s.ids[:-1] if s.finished else s.ids) for s in samples]
        groups.append([Completion(**vars(s), group=place, prompt=problem.text, text=t) for s, t in zip(samples, texts)])
    if mine:
        rows = [problem.row for _, problem in mine for _ in range(n)]
        score([c for group in groups for c in group], rows, [seed for row in seeds for seed in row], env, state)
    interrupt.agree()
    return parallel.interleave(parallel.gather(groups))


def score(completions: Group, rows: list[dict], seeds: list[int], env: Environment, state: TrainerState) -> None:
    arguments = scoring.arguments(completions, rows, [stream_seed(seed, "reward") for seed in seeds], state)
    for reward in env.rewards:
        interrupt.poll()
        for c, value in zip(completions, scoring.call(reward, arguments)):
            if isinstance(value, list):
                c.steps[reward.name] = [(token_at(offset, c, env), r) for offset, r in value]
                value = min((r for _, r in value), default=None)
            c.rewards[reward.name] = value
            if value is not None:
                c.score = (c.score or 0.0) + reward.weight * value


def token_at(offset: int, c: Completion, env: Environment) -> int:
    """The token that completes c.text[:offset]. A step that runs to the end of the text includes the stop token."""
    if offset == len(c.text):
        return len(c.ids) - 1
    covers = lambda t: env.tokenizer.decode(c.ids[: t + 1]).startswith(c.text[:offset])  # noqa: E731
    return bisect.bisect_left(range(len(c.ids) - 1), True, key=covers)


def is_tied(group: Group) -> bool:
    """Whether the task's rewards, before any length penalty, prefer nothing in the group."""
    scores = {round(c.score, 12) for c in group if c.score is not None}
    steps = {(name, r) for c in group for name, pairs in c.steps.items() for _, r in pairs}
    return len(scores) <= 1 and len(steps) == len({name for name, _ in steps})


def minibatches(rollout: Rollout, cfg: Config) -> list[Group]:
    """The completions of each optimizer step, in order. Overlong filtering takes truncated ones out altogether."""
    completions = rollout.completions
    parts = [[completions[i] for i in part] for part in np.array_split(np.arange(len(completions)), cfg.minibatches)]
    one_pass = [[c for c in part if c.finished or not cfg.mask_truncated_completions] for part in parts]
    return one_pass * cfg.num_iterations
