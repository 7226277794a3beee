"""The former name of the update's half of train.py. Both names are one module.

`train.step` now spells out what these three functions did, so they live on here, for programs that call them.
"""

import sys

from plain_grpo.completion import Completion
from plain_grpo.config import Config
from plain_grpo.engine.learner import Learner
from plain_grpo.engine.microbatches import all_logprobs
from plain_grpo.tasks.reward_calls import Reward

import train
from model import GPT
from rollout import Rollout, assign_advantages, minibatches


def record_logprobs(name: str, model: GPT, completions: list[Completion], cfg: Config) -> None:
    for c, row in zip(completions, all_logprobs(model, completions, cfg)):
        setattr(c, name, row)


def prepare(rollout: Rollout, policy: GPT, reference: GPT | None, rewards: list[Reward], cfg: Config) -> None:
    if cfg.kl_in_reward:
        train.record_old_and_ref(rollout, policy, reference, cfg)
    assign_advantages(rollout, rewards, cfg)
    if not cfg.kl_in_reward:
        train.record_old_and_ref(rollout, policy, reference, cfg)


def update(learner: Learner, rollout: Rollout, cfg: Config) -> None:
    for batch in minibatches(rollout, cfg)[len(rollout.updates) :]:
        rollout.updates.append(train.backward(learner.policy, batch, cfg) | train.optimizer_step(learner, cfg))


vars(train).update(record_logprobs=record_logprobs, prepare=prepare, update=update)
sys.modules[__name__] = train
