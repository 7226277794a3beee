"""How a run's `roll_out` is put together: rollout.py's plain functions, wrapped for episodes, ranks and the lag."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from plain_grpo import interrupt, parallel
from plain_grpo.config import Config
from plain_grpo.sampling.sampler import Sampler
from plain_grpo.selection import all_retired, roll_out_selecting
from plain_grpo.tasks import mixture
from plain_grpo.tasks.episodes.play import play_and_score
from plain_grpo.tasks.tokenized import Environment
from rollout import Group, Problem, Rollout, SampleAndScore, roll_out, sample_and_score


def sample_function(sampler: Sampler, env: Environment, cfg: Config) -> SampleAndScore:
    if env.partner:
        return over_ranks(partial(play_and_score, sampler, env, cfg))
    return over_ranks(partial(sample_and_score, sampler, env.tokenizer, env.rewards, cfg))


def over_ranks(sample: SampleAndScore) -> SampleAndScore:
    """Each rank samples and scores its share of the problems, and all get every group. A signal may stop it."""

    def shared(problems: list[Problem], seeds: list[list[int]], temperature: float, steps_done: int) -> list[Group]:
        rank, world = parallel.rank(), parallel.world()
        mine = sample(problems[rank::world], seeds[rank::world], temperature, steps_done)
        interrupt.agree()
        shares = parallel.gather(mine)
        return [shares[i % world][i // world] for i in range(len(problems))]

    return shared


def draw_rollout(
    sampler: Sampler, env: Environment, cfg: Config, step: int, cursor: int, notes: dict | None = None
) -> Rollout:
    """The rollout of `step`, by the sampler as it is now. `notes` are a selection's, if they are not the run's."""
    sample = sample_function(sampler, env, cfg)
    if isinstance(cfg.data, list):
        sample = mixture.naming_sources(sample)
    if cfg.selection:
        rollout = roll_out_selecting(sample, env.train, cfg, step, cursor, env.notes if notes is None else notes)
    else:
        rollout = roll_out(sample, env.train, cfg, step, cursor, order=mixture.order(cfg))
    rollout.policy_version = sampler.version
    return rollout


@dataclass
class Lag:
    """--sampler_lag 1: the next step's rollout is drawn before this step's update, so by older weights.

        step k:   draw rollout k + 1 with weights k - 1,   learn rollout k,   hand weights k to the sampler

    The first two need nothing from each other. Here they take turns, and in overlap.py they run at once on separate
    ranks. The last step draws a rollout too, so that a run which is extended goes on as if it had never ended.
    """

    draw: Callable[[int, int, dict], Rollout]  # (step, cursor, notes)
    env: Environment
    ahead: dict[int, Rollout] = field(default_factory=dict)  # by step. This step's stays, in case the run is stopped

    def __call__(self, step: int, cursor: int) -> Rollout:
        self.ahead.pop(step - 1, None)
        if step not in self.ahead:  # the first step has had no step to draw for it
            self.ahead[step] = self.draw(step, cursor, self.env.notes)
        self.draw_the_next(step, cursor, self.ahead[step])
        return self.ahead[step]

    def draw_the_next(self, step: int, cursor: int, current: Rollout) -> None:
        """It follows on from `current`, which the run has not counted yet."""
        notes = self.env.notes | current.notes
        if step + 1 not in self.ahead and not all_retired(self.env.train, notes):
            self.start(step + 1, cursor + current.prompts_used, notes)

    def start(self, step: int, cursor: int, notes: dict) -> None:
        self.ahead[step] = self.draw(step, cursor, notes)
