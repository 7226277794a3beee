"""From prompts to advantages: the first half of a step.

    roll_out            takes the next P prompts, and has G completions of each sampled and scored
    assign_advantages   compares their rewards, and gives every token its advantage
    minibatches         splits the completions into optimizer steps

The formulas are in grpo.py. Here they meet completions of different lengths.
Shapes: P prompts, G completions of each, N = P * G completions, K reward functions, T tokens in the longest completion.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from plain_grpo.base.shares import join_shares, my_share
from plain_grpo.completion import Completion, Group, Rollout
from plain_grpo.config import Config
from plain_grpo.engine.generation import Sampler, sample, stream_seed
from plain_grpo.engine.packing import pad
from plain_grpo.tasks import reward_calls
from plain_grpo.tasks.choosing import next_problems, select
from plain_grpo.tasks.playing import play
from plain_grpo.tasks.prompts import Problem
from plain_grpo.tasks.reward_calls import Reward, TrainerState
from plain_grpo.tasks.tokenized import Environment, token_at

import grpo
from model import Sampling

# A Rollout is all that one step samples. Under torchrun, every process holds the whole of it.
#   rollout.groups     what will be trained on: for each of P prompts, a Group, which is a list of G Completions
#   rollout.dropped    the groups that dynamic sampling threw away, as tied or as more than P
#   rollout.greedy     for ReMax's baseline only, one greedy completion for each group
# rollout.completions lists those of the groups, one group after another, and rollout.generated those of all three.
#
# A Completion `c` gathers its fields as the step goes on:
#   from the sampler   c.prompt_ids, c.ids, c.text, c.logp, c.entropy, c.group (the number of its prompt),
#                      and c.finished, which is False if it was cut off
#   from the rewards   c.rewards (by the function's name), c.score (their weighted sum), c.penalty (for its length),
#                      and only under process supervision c.steps, the rewards of its reasoning steps
#   for the loss       c.advantage, c.old and c.ref, each with one number for each token that the model wrote
# Those are c.length tokens. Usually that is all of c.ids. But in an "episode" the model takes turns with tools or with
# a user, whose replies are spliced into c.ids as context only.

# ---------------------------------------------------------------------------------------------------------------------
# Sampling and scoring.


def roll_out(sampler: Sampler, env: Environment, cfg: Config, step: int, cursor: int) -> Rollout:
    """The scored groups of one step. `cursor` is the number of prompts that earlier steps have used."""
    if sampler.lag:  # --sampler_lag: this step's rollout was drawn during the last step, by the code below
        return sampler.lag.take(step)
    P, G = cfg.prompts_per_step, cfg.num_generations
    sampling = sampling_at(cfg.temperature, env, cfg)
    state = TrainerState(global_step=step - 1, max_steps=cfg.max_steps)  # a reward function may ask for this
    rollout = Rollout(groups=[], dropped=[], greedy=[], policy_version=sampler.version)
    kept: list[Problem] = []  # the problem of each group in rollout.groups

    with rollout.timing("sample"):
        # Plain GRPO takes one round of P prompts. A group whose rewards all tie teaches nothing, so DAPO's dynamic
        # sampling drops it, and takes more rounds until it has P groups or has run out of rounds.
        rounds = cfg.max_sampling_rounds if cfg.dynamic_sampling else 1
        for round_number in range(rounds):
            problems = next_problems(env, cfg, cursor, rollout)  # the next P that no step and no round has used
            groups = sample_groups(sampler, env, problems, G, sampling, (cfg.seed, step), state, first=round_number * P)
            if cfg.selection:  # your own function picks what to train on, and clears c.selected of the rest
                select(problems, groups, env, cfg, rollout)
            for problem, group in zip(problems, groups):
                if len(kept) == P or (cfg.dynamic_sampling and is_tied(group)):
                    rollout.dropped.append(group)
                else:
                    rollout.groups.append(group)
                    kept.append(problem)
            if len(kept) == P:
                break

        # ReMax's baseline is the reward of one more completion of each prompt, decoded at temperature 0.
        if cfg.baseline == "greedy":
            key = (cfg.seed, -step)  # any key that the samples above did not use
            groups = sample_groups(sampler, env, kept, 1, sampling_at(0, env, cfg), key, state)
            rollout.greedy = [group[0] for group in groups]

    # DAPO's soft penalty for coming close to the length limit. It is 0 unless --overlong_buffer is set.
    buffer = cfg.overlong_buffer * cfg.max_completion_length
    for c in rollout.generated:
        c.penalty = grpo.overlong_penalty(len(c.ids), cfg.max_completion_length, buffer)
    return rollout


def sampling_at(temperature: float, env: Environment, cfg: Config) -> Sampling:
    return Sampling(cfg.max_completion_length, env.tokenizer.stop_ids, temperature, cfg.top_k, cfg.top_p)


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
    """A group of n scored completions for each problem. Evaluation calls this too.

    The problems are numbered from `first`. A completion's random seed is a hash of `key`, such as (seed, step), its
    problem's number and its place in the group. So it comes out the same wherever and whenever it is sampled.
    """
    numbered = my_share(list(enumerate(problems, first)))  # all of them or, under torchrun, this process's share
    seeds = [[stream_seed(key, number, g) for g in range(n)] for number, _ in numbered]

    groups: list[Group] = []
    if env.partner is None:  # the usual case: no tools and no user
        # Sample. `sample` runs model.generate, which sees only token ids.
        sampled = sample(sampler, [problem.ids for _, problem in numbered], seeds, sampling, env.stop_texts)
        # Decode the text, for the rewards to read. The loss will use the ids as they were sampled, and never the text.
        for (number, problem), samples in zip(numbered, sampled):
            groups.append([env.completion(s, number, problem) for s in samples])  # this gives each its c.text
    else:  # the same for episodes, in which the model takes turns with tools or with a user's function
        groups = play(sampler, env, numbered, seeds, sampling)

    # Score. Reward functions take flat lists, with one entry for each completion.
    completions = [c for group in groups for c in group]
    rows = [problem.row for _, problem in numbered for _ in range(n)]  # a row of the data: the prompt, the answer, ...
    score(completions, rows, [seed for group_seeds in seeds for seed in group_seeds], env, state)
    return join_shares(groups)


def score(
    completions: list[Completion], rows: list[dict], seeds: list[int], env: Environment, state: TrainerState
) -> None:
    """Call each reward function once, on all the completions, and store what it says of each."""
    if not completions:
        return
    arguments = reward_calls.arguments(completions, rows, [stream_seed(seed, "reward") for seed in seeds], state)
    for reward in env.rewards:
        for c, value in zip(completions, reward_calls.call(reward, arguments)):
            # A value is a number, or None for "no opinion", or for process supervision a list of reasoning steps.
            if isinstance(value, list):
                # Each step is (the character at which it ends, its reward). The advantages need the token instead.
                c.steps[reward.name] = [(token_at(offset, c, env), r) for offset, r in value]
                value = min((r for _, r in value), default=None)  # the log shows the worst step
            c.rewards[reward.name] = value
            if value is not None:
                c.score = (c.score or 0.0) + reward.weight * value


def is_tied(group: Group) -> bool:
    """Whether the rewards, before any length penalty, prefer nothing in the group."""
    scores = {round(c.score, 12) for c in group if c.score is not None}  # rounded, so that 0.1 + 0.2 ties with 0.3
    if len(scores) > 1:
        return False
    # With process supervision, equal scores can still hide one reasoning step that is better than another.
    for name in {name for c in group for name in c.steps}:
        step_rewards = {r for c in group for _, r in c.steps.get(name, [])}
        if len(step_rewards) > 1:
            return False
    return True


# ---------------------------------------------------------------------------------------------------------------------
# Advantages. In plain GRPO all of this comes down to one call of grpo.advantages, on rewards of shape (P, G).


def assign_advantages(rollout: Rollout, rewards: list[Reward], cfg: grpo.Objective) -> None:
    """Set c.advantage on every completion: one number for each token, and in plain GRPO the same for all of them."""
    if not rollout.groups:  # dynamic sampling may have dropped them all
        return
    lengths = torch.tensor([[c.length for c in group] for group in rollout.groups])  # (P, G)
    T = int(lengths.max())
    mask = torch.arange(T) < lengths[..., None]  # (P, G, T), False on padding

    advantages = outcome_advantages(rollout, rewards, mask, cfg).expand_as(mask)  # (P, G, T)
    for group, by_outcome in zip(rollout.groups, advantages):
        # Process supervision adds a part from the rewards of reasoning steps. Without it, that part is 0.
        by_process = sum(reward.weight * step_advantages(group, reward.name, T, cfg) for reward in rewards)
        for c, advantage in zip(group, (by_outcome + by_process).float().numpy()):
            c.advantage = advantage[: c.length].copy()


def outcome_advantages(rollout: Rollout, rewards: list[Reward], mask: Tensor, cfg: grpo.Objective) -> Tensor:
    """From the rewards that judge whole completions: (P, G, 1), or (P, G, T) where each token has its own return."""
    P, G, T = mask.shape
    # The parts of a reward are the K functions' values and then the overlong penalty, which has a weight of 1.
    weights = torch.tensor([reward.weight for reward in rewards] + [1.0], dtype=torch.float64)  # (K + 1,)
    parts = outcomes(rollout.completions).view(P, G, -1)  # (P, G, K + 1)
    greedy_parts = outcomes(rollout.greedy) if rollout.greedy else None  # (P, K + 1), for ReMax only

    # GDPO normalises each part on its own, and then adds them up. Everything else adds them up first.
    # It has no place for a KL penalty in the reward, and the two together are refused at the start.
    if cfg.multi_objective_aggregation == "normalize_then_sum":
        return grpo.gdpo_advantages(parts, weights, cfg, greedy_parts)[..., None]
    total = grpo.weighted_sum(parts, weights)  # (P, G)
    greedy = None if greedy_parts is None else grpo.weighted_sum(greedy_parts, weights)  # (P,)

    # GRPO has its KL penalty in the loss. RLOO and REINFORCE++ take it off the reward.
    if cfg.kl_in_reward:
        kl = token_kl(rollout.completions, cfg).view(P, G, T)
        if cfg.kl_to_go:
            return grpo.token_advantages(total, kl, mask, cfg, greedy)
        total = grpo.penalized_rewards(total, kl, cfg)

    return grpo.advantages(total, cfg, greedy)[..., None]  # (reward - baseline) / scale


def outcomes(completions: list[Completion]) -> Tensor:
    """The parts of each completion's reward, (N, K + 1). A part that is missing is NaN, which grpo.py leaves out."""
    rows = []
    for c in completions:
        row = []
        for name, value in c.rewards.items():
            missing = value is None or name in c.steps  # step_advantages takes care of reasoning steps
            row.append(math.nan if missing else value)
        judged = c.score is not None or bool(c.steps)  # if no function had an opinion, a penalty is no reward either
        rows.append(row + [c.penalty if judged else math.nan])
    return torch.tensor(rows, dtype=torch.float64)


def token_kl(completions: list[Completion], cfg: grpo.Objective) -> Tensor:
    """The KL estimate of each token, between the policy before the update and the reference: (N, T), 0 on padding."""
    rows = [(c.old, c.ref) for c in completions if c.old is not None and c.ref is not None]
    assert len(rows) == len(completions), "train.record_old_and_ref comes first"
    old, ref = pad([old for old, _ in rows]).double(), pad([ref for _, ref in rows]).double()
    return grpo.KL_ESTIMATORS[cfg.kl_name](logp=old, ref=ref, old=old)  # no update yet, so the policy is the old one


def step_advantages(group: Group, name: str, T: int, cfg: grpo.Objective) -> Tensor | float:
    """Process supervision: (G, T) from the reasoning steps that the reward `name` gave, or 0 if it gave none."""
    steps = [c.steps.get(name, []) for c in group]  # for each completion, its (last token, reward) pairs
    if not any(steps):
        return 0.0
    ends = pad([np.array([end for end, _ in pairs]) for pairs in steps], dtype=np.int64)  # (G, most steps)
    values = pad([np.array([r for _, r in pairs]) for pairs in steps], dtype=np.float64, fill=math.nan)
    return grpo.process_advantages(values, ends, T, cfg)


# ---------------------------------------------------------------------------------------------------------------------
# What each optimizer step trains on.


def minibatches(rollout: Rollout, cfg: Config) -> list[list[Completion]]:
    """The completions of each optimizer step: cfg.minibatches even parts, gone through cfg.num_iterations times."""
    completions = rollout.completions
    if cfg.top_entropy_quantile < 1 and completions:
        completions = at_high_entropy_only(completions, cfg.top_entropy_quantile)
    one_pass = []
    for part in np.array_split(np.arange(len(completions)), cfg.minibatches):
        one_pass.append([completions[i] for i in part if is_trained_on(completions[i], cfg)])
    return one_pass * cfg.num_iterations


def is_trained_on(c: Completion, cfg: Config) -> bool:
    """DAPO's overlong filtering takes a truncated completion out of the loss, and out of its denominator too."""
    return c.selected and (c.finished or not cfg.mask_truncated_completions)


def at_high_entropy_only(completions: list[Completion], share: float) -> list[Completion]:
    """Copies, in which only that share of all tokens keeps its advantage: those where the sampler was least sure."""
    floor = grpo.entropy_floor(torch.from_numpy(np.concatenate([c.entropy for c in completions])), share)
    return [replace(c, advantage=c.advantage * (c.entropy >= floor)) for c in completions]
