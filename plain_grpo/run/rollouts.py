"""When and where a run's rollouts are drawn: over the ranks, and at their own step or a step early."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from model import GPT
from plain_grpo import console, interrupt, parallel
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.sampling.sampler import Sampler, up_to_date
from plain_grpo.selection import all_retired
from plain_grpo.tasks import mixture
from plain_grpo.tasks.episodes.play import play_and_score
from plain_grpo.tasks.tokenized import Environment
from rollout import Completion, Group, Problem, Reward, Rollout, SampleAndScore, sample_and_score, sample_groups

Draw = Callable[[int, int, dict], Rollout]  # (step, cursor, a selection's notes). It is train.draw_rollout


def sample_function(sampler: Sampler, env: Environment, cfg: Config) -> SampleAndScore:
    """rollout.sample_and_score. Each rank samples and scores its share of the problems, and all get every group."""
    sample = partial(sample_and_score, sampler, env.tokenizer, env.rewards, cfg)
    if env.partner:
        sample = partial(play_and_score, sampler, env.partner, env.rewards, cfg)

    def shared(problems: list[Problem], seeds: list[list[int]], temperature: float, steps_done: int) -> list[Group]:
        rank, world = parallel.rank(), parallel.world()
        mine = sample(problems[rank::world], seeds[rank::world], temperature, steps_done)
        interrupt.agree()
        shares = parallel.gather(mine)
        groups = [shares[i % world][i // world] for i in range(len(problems))]
        if cfg.scale_rewards == "mean":
            _refuse_negative_rewards(groups)
        return groups

    return mixture.naming_sources(shared) if isinstance(cfg.data, list) else shared


def _refuse_negative_rewards(groups: list[Group]) -> None:
    negative = [c for group in groups for c in group if (c.score or 0) < 0]
    if negative:
        c = negative[0]
        interrupt.fail(UserError(
            f"--scale_rewards mean (MaxRL) is not defined for a reward below 0, and {c.text!r:.200} got {c.score:g}, "
            f"from {c.rewards}. Shift the rewards so that the worst is 0."
        ))  # fmt: skip


def sample_test(
    sampler: Sampler, env: Environment, cfg: Config, n: int, temperature: float, step: int = 0
) -> list[Group]:
    """A group for each problem of env.test and, at a run's last step, of env.final_test after them.

    The random streams are evaluation's own, and the same at every step and for every model.
    """
    problems = env.test + env.final_test if step == cfg.max_steps else env.test
    sample = sample_function(sampler, env, replace(cfg, top_p=cfg.eval_top_p or cfg.top_p))
    with console.heading("evaluation"):
        return sample_groups(sample, problems, n, temperature, (cfg.seed, "eval"), step)


def _fault_of_an_edit(c: Completion, rewards: list[Reward], first: Completion) -> str | None:
    """What would make the log say one thing, and the loss another."""
    if list(c.rewards) != (names := [reward.name for reward in rewards]):
        return f"its `rewards` are not {names}"
    total = sum(reward.weight * (c.rewards[reward.name] or 0) for reward in rewards)
    if not math.isclose(total, c.score or 0, abs_tol=1e-9):
        return f"its `score` is not {total:g}, the weighted sum of its `rewards`. Add a bonus to its `penalty`"
    if c.extras.keys() != first.extras.keys():
        return "its `extras` have other names than another completion's"
    if any(len(values) != c.length for values in (c.logp, *c.extras.values())):
        return f"its `logp` or one of its `extras` does not have a value for each of its {c.length} tokens"
    return None


@dataclass
class RolloutSource:
    """The usual way: a step draws its own rollout. The rest of a run does not tell this from `Lag` or overlap.py's."""

    sampler: Sampler
    env: Environment
    ahead: dict[int, Rollout] = field(default_factory=dict)  # by step, those that were drawn early, for a checkpoint

    def take(self, draw: Draw, step: int, cursor: int, begun: Rollout | None) -> Rollout:
        """The rollout of `step`. That is `begun`, if the run was stopped in the middle of its update."""
        return begun or self.draw(draw, step, cursor, self.env.notes)

    def draw(self, draw: Draw, step: int, cursor: int, notes: dict) -> Rollout:
        rollout = draw(step, cursor, notes)
        for c in rollout.completions:
            if fault := _fault_of_an_edit(c, self.env.rewards, rollout.groups[0][0]):
                interrupt.fail(UserError(f"groups_to_train_on has returned {c.text!r:.100}, but {fault}."))
        rollout.policy_version = self.sampler.version
        return rollout

    def sample_test(self, policy: GPT, cfg: Config, step: int) -> list[Group]:
        with up_to_date(self.sampler, policy, step):
            return sample_test(self.sampler, self.env, cfg, cfg.eval_generations, cfg.eval_temperature, step)

    def measured(self, row: dict[str, Any]) -> dict[str, Any]:
        """What to change in a step's line of the log. With a lag, its time went into the next step's rollout."""
        drawn = self.ahead.get(row["step"] + 1)
        return {"time/reward": drawn.reward_seconds} if drawn else {}


class Lag(RolloutSource):
    """--sampler_lag 1: the next step's rollout is drawn before this step's update, so by older weights.

        step k:   draw rollout k + 1 with weights k - 1,   learn rollout k,   hand weights k to the sampler

    The first two need nothing from each other. Here they take turns, and in overlap.py they run at once on separate
    ranks. The last step draws a rollout too, so that a run which is extended goes on as if it had never ended.
    """

    def take(self, draw: Draw, step: int, cursor: int, begun: Rollout | None) -> Rollout:
        self.ahead.pop(step - 1, None)
        if step not in self.ahead:  # as in the first step. It stays there, in case the run is stopped
            self.ahead[step] = super().take(draw, step, cursor, begun)
        current = self.ahead[step]
        notes = self.env.notes | current.notes  # the run has not counted `current` yet
        if step + 1 not in self.ahead and not all_retired(self.env.train, notes):
            self.start(draw, step + 1, cursor + current.prompts_used, notes)
        return begun or deepcopy(current)  # the step changes it, and after an early stop must start from it again

    def start(self, draw: Draw, step: int, cursor: int, notes: dict) -> None:
        self.ahead[step] = self.draw(draw, step, cursor, notes)
