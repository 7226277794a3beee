"""--sampler_lag 1: the next step's rollout is drawn before this step's update, so with the weights of the step before.

    step k:   draw rollout k + 1 with weights k - 1,   learn rollout k,   hand weights k to the sampler

The first two need nothing from each other. Here they take turns, and in overlap.py they run at once on separate ranks.
The last step draws a rollout too, so that a run which is extended goes on as if it had never ended.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from plain_grpo.completion import Group
from plain_grpo.engine import weights
from plain_grpo.tasks.tokenized import Environment

from rollout import Rollout, roll_out

if TYPE_CHECKING:
    from plain_grpo.run.state import Run


@dataclass
class Lag:
    """It sits in run.sampler.lag, where `roll_out` calls `take`, and `refresh` calls `hand_over`."""

    run: "Run" = field(repr=False)
    ahead: dict[int, Rollout] = field(default_factory=dict)  # by step: the rollouts that are drawn and not yet learnt

    def take(self, step: int) -> Rollout:
        clock = Rollout([], [], [], 0)
        with clock.timing("sample"):
            if step not in self.ahead:  # the first step has had no step to draw for it
                self._start(step, self.run.cursor, self.run.env)
                self._finish()
            self._start_the_next(step, self.ahead[step])
        self.ahead[step].seconds = clock.seconds
        return self.ahead[step]

    def hand_over(self, step: int) -> None:
        assert self.run.rollout
        self._start_the_next(step, self.run.rollout)  # this does nothing, unless the run was resumed in this step
        self._finish()
        self.ahead.pop(step, None)
        self._load(weights.read(self.run.learner.policy, trained_only=True))

    def _start_the_next(self, step: int, current: Rollout) -> None:
        """It follows on from `current`, which the run has not counted yet."""
        if step + 1 not in self.ahead:
            env = replace(self.run.env, notes=self.run.env.notes | current.notes)
            self._start(step + 1, self.run.cursor + current.prompts_used, env)

    def to_save(self) -> dict[int, Rollout]:
        return {step: rollout for step, rollout in self.ahead.items() if rollout is not self.run.rollout}

    # overlap.py replaces the rest.

    def _start(self, step: int, cursor: int, env: Environment) -> None:
        sampler = self.run.sampler
        try:
            sampler.lag = None
            self.ahead[step] = roll_out(sampler, env, self.run.cfg, step, cursor)
        finally:
            sampler.lag = self

    def _finish(self) -> None:
        pass

    def _load(self, new: weights.Weights) -> None:
        weights.load(self.run.sampler.model, new)

    def restore(self, saved: weights.Weights) -> None:
        self._load(saved)

    def stale_weights(self) -> weights.Weights | None:
        """The sampler's, if a checkpoint needs them: the policy has moved on, and the next rollout is not drawn."""
        if self.run.rollout and self.run.rollout.updates and self.run.step + 2 not in self.ahead:
            return weights.read(self.run.sampler.model)
        return None

    def sample_test(self, here: Callable[[], list[Group]]) -> list[Group]:
        return here()

    def measured(self, row: dict[str, Any]) -> dict[str, Any]:
        """What to change in a step's line of the log."""
        return {}
