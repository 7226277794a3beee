"""From prompts to advantages: the first half of a step.

    roll_out            takes the next P prompts, and has G completions of each sampled and scored
    groups_to_train_on  is the place for your own ideas about that, such as hints or a replay buffer
    assign_advantages   compares their rewards, and gives every token its advantage
    minibatches         splits the completions into optimizer steps
    microbatches        splits one of those into pieces that fit in memory

The formulas are in grpo.py. Here they meet completions of different lengths.
Shapes: P prompts, G completions of each, N = P * G completions, K reward functions, T tokens in the longest completion.
"""

import bisect
import hashlib
import inspect
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count, islice, repeat, zip_longest
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import grpo
from grpo import Positive, Share
from model import AnySample, GPTConfig, Sample, Sampling, by_prompt, pad


@dataclass
class RolloutSettings(grpo.Objective):
    """The settings that this file reads, beside the objective's. Each is a flag, and its comment is the flag's help."""

    # --- batch
    prompts_per_step: Positive[int] = 16  # over all ranks
    num_generations: Positive[int] = 8  # completions of each prompt, G
    minibatches: Positive[int] = 1  # optimizer steps in one pass over a rollout
    num_iterations: Positive[int] = 1  # passes over a rollout
    max_steps: Annotated[int, "free"] = 200  # steps; in GRPO, a step is a rollout with its updates
    # --- sampling
    max_completion_length: Annotated[Positive[int], "task"] = 256  # in tokens, the stop token included
    temperature: float = 1.0  # of the sampler, the policy and the reference alike
    top_k: int = 0  # draw among the k likeliest tokens; 0: all
    top_p: Share[Positive[float]] = 1.0  # and the fewest that hold this probability; training needs --top_k too
    seed: int = 0  # of the data order, the samples and any new weights


# ---------------------------------------------------------------------------------------------------------------------
# What a step starts from. toy_copy_task.py is an example.

Row = dict[str, Any]  # one problem: its "prompt", as text or chat messages, and other columns, which reach the rewards


@dataclass
class Tokenizer:
    encode: Callable[[list[str]], list[list[int]]]  # adds no special token
    decode: Callable[[list[int]], str]  # keeps special tokens, such as <think>; half a character becomes U+FFFD
    size: int
    stop_ids: tuple[int, ...]  # the first is the one to end a turn with
    bos_id: int | None = None  # set if a prompt must start with it
    # The chat template, up to where the assistant starts. Its keywords go to transformers' apply_chat_template.
    chat: Callable[..., str] | None = None
    added: tuple[str, ...] = ()  # texts that `encode` always makes one token of
    special: tuple[str, ...] = ()  # those of them that are control tokens, such as <|im_end|>


@dataclass
class Task:
    train: list[Row]
    test: list[Row]  # a "subset" column, if there is one, gets an accuracy for each of its values
    rewards: dict[str, Callable] = field(default_factory=dict)  # more names for --reward_funcs
    tokenizer: Tokenizer | None = None  # these two are for a task that trains a model from scratch
    architecture: GPTConfig | None = None


@dataclass
class Problem:
    """A row, made ready for the model."""

    row: Row  # its "prompt" has the template and the system prompt applied
    text: str  # exactly as the model sees it
    ids: list[int]
    messages: list[dict] = field(default_factory=list)  # what the chat template got, if there is one
    id: str = ""  # a hash of what it asks, and so the same in any run and for any model


@dataclass
class Reward:
    name: str
    function: Callable  # as rewards.py describes them
    weight: float = 1.0
    authority: int = 0  # of those with an opinion on a completion, the highest says whether it is right


NAMED = 3  # the authority of the reward that --accuracy_reward names
MAX_REWARD = 1e15  # the squares of larger ones would overflow, in the advantages or in the gradient's norm


@dataclass
class TrainerState:
    global_step: int  # steps completed
    max_steps: int


# ---------------------------------------------------------------------------------------------------------------------
# What a step makes.

Steps = list[tuple[int, float]]  # process supervision: where each reasoning step ends, and its reward


@dataclass
class Completion(Sample):
    """It starts as a Sample, with its ids and their log-probs, and gathers the other fields as the step goes on."""

    # From its problem.
    group: int = 0  # its group's place in the step
    seed: int = 0  # of its random numbers. No two that training samples have the same
    problem: str = ""  # its id
    prompt: str = ""  # as the model saw it
    answer: Any = None  # the data's, for the log
    # From decoding its ids.
    text: str = ""  # without the stop token
    # From the rewards.
    rewards: dict[str, float | None] = field(default_factory=dict)  # by function; of a step reward, the worst step
    steps: dict[str, Steps] = field(default_factory=dict)  # by function: (last token, reward) of each step
    score: float | None = None  # the weighted sum of `rewards`
    penalty: float = 0.0  # for being overlong. It is added to the reward, so a bonus of your own can go here too
    verdict: str | None = None  # the name of the reward that says whether it is right
    right: bool | None = None  # None if no reward says either
    reward_seconds: float = field(default=0.0, compare=False)  # how long scoring took, for its whole batch
    metrics: dict[str, float] = field(default_factory=dict)  # what the rewards passed to log_metric
    extra: dict[str, Any] = field(default_factory=dict)  # and to log_extra
    # For the loss. The three arrays have a number for each token that the model wrote.
    replayed: bool = False  # True if it was not sampled in this step, so that it needs an importance weight
    selected: bool = True  # False if --selection has left it out of the update
    advantage: np.ndarray = field(default_factory=lambda: np.zeros(1))
    old: np.ndarray | None = None  # log-probs before the update; None if the one update computes them anyway
    ref: np.ndarray | None = None  # log-probs under the reference

    @property
    def own_text(self) -> str:
        """What the model wrote. In an episode that is less than `text`, which holds the replies too."""
        return self.text

    @property
    def reward(self) -> float | None:
        return None if self.score is None else self.score + self.penalty


Group = list[Completion]  # the completions of one prompt


@dataclass
class Rollout:
    """All that one step samples. Under torchrun, every process holds the same whole rollout."""

    groups: list[Group]  # the groups to train on
    dropped: list[Group]  # the groups that dynamic sampling threw away, as one-sided or as more than P
    greedy: list[Completion]  # for ReMax's baseline only: the greedy completion of each group's prompt
    # All groups as they were sampled, for the log. Unless you edit groups_to_train_on, they are `groups` and `dropped`.
    sampled: list[Group] = field(default_factory=list)
    prompts_used: int = 0  # how far the step has moved on in the data
    policy_version: int = 0  # the step that the sampler's weights were from
    updates: list[dict[str, float]] = field(default_factory=list)  # the statistics of each optimizer step so far
    seconds: dict[str, float] = field(default_factory=dict)  # how long each phase took
    reward_seconds: float = 0.0  # the part of the phase "sample" that the rewards took
    retired: int = 0  # with --selection, the prompts that were passed over, for good or for now
    notes: dict[str, dict] = field(default_factory=dict)  # what later steps' sampling will be told
    metrics: dict[str, float] = field(default_factory=dict)  # a fork's own numbers, for the step's line of the log

    @property
    def completions(self) -> list[Completion]:
        """The completions to train on, group after group."""
        return [c for group in self.groups for c in group]

    @property
    def generated(self) -> list[Completion]:
        """Every completion that was sampled, trained on or not."""
        return [c for group in self.sampled for c in group] + self.greedy


# ---------------------------------------------------------------------------------------------------------------------
# Sampling.

# (problems, the seeds of each, temperature, steps done) -> a scored group for each problem. This is `sample_and_score`
# below, with its first four arguments filled in. Under torchrun it is wrapped, so that each process does a share of the
# problems. An episode is played by another function of this form.
SampleAndScore = Callable[[list[Problem], list[list[int]], float, int], list[Group]]


def roll_out(
    sample: SampleAndScore,
    data: list[Problem],
    cfg: RolloutSettings,
    step: int,
    cursor: int,
    tokenizer: Tokenizer,
    memory: dict,
    skip: Callable[[Problem], bool] = lambda problem: False,
    order: Callable[[list[Problem], int, int], Iterator[Problem]] | None = None,
) -> Rollout:
    """The scored groups of one step. `cursor` is the number of prompts that earlier steps have used."""
    P, G = cfg.prompts_per_step, cfg.num_generations
    upcoming = (problem for problem in (order or shuffled_epochs)(data, cfg.seed, cursor) if not skip(problem))
    rollout = Rollout(groups=[], dropped=[], greedy=[])
    asked: dict[int, Problem] = {}  # by a completion's seed, the problem that it answers
    taken: set[int] = set()  # the seeds of those that are in a group already

    def sample_now(problems: list[Problem], n: int = G) -> list[Group]:
        groups = sample_groups(sample, problems, n, cfg.temperature, (cfg.seed, step), step - 1, len(rollout.sampled))
        rollout.sampled += [list(group) for group in groups]  # copies, since the caller may change its lists
        rollout.reward_seconds += max((group[0].reward_seconds for group in groups), default=0.0)  # the slowest rank's
        asked.update({c.seed: problem for problem, group in zip(problems, groups) for c in group})
        return penalize_overlong(groups, cfg)

    def problem_of(c: Completion) -> Problem:
        if c.seed in asked:
            return asked[c.seed]
        return next(problem for problem in data if problem.id == c.problem)  # it is from an earlier step

    # Plain GRPO takes one round of P prompts. DAPO's dynamic sampling drops a group that is all right or all wrong,
    # and takes more rounds until it has P groups or has run out of rounds.
    rounds = cfg.max_sampling_rounds if cfg.dynamic_sampling else 1
    for _ in range(rounds):
        problems = list(islice(upcoming, P))
        rollout.prompts_used += len(problems)
        for group in groups_to_train_on(problems, sample_now, tokenizer, memory, cfg, step):
            if not group:
                continue
            # A completion is new if it was sampled in this step, and is in no other group. Any other is a replay.
            group = [c if c.seed in asked and c.seed not in taken else as_replayed(c) for c in group]
            for c in group:
                c.group = len(rollout.groups) + len(rollout.dropped)
                taken.add(c.seed)
            if cfg.dynamic_sampling and (len(rollout.groups) == P or is_one_sided(group)):
                rollout.dropped.append(group)
            else:
                rollout.groups.append(group)
        if len(rollout.groups) == P:
            break

    # ReMax's baseline is the reward of one more completion of each prompt, decoded at temperature 0.
    if cfg.baseline == "greedy":
        kept = [problem_of(group[0]) for group in rollout.groups]
        key = (cfg.seed, -step)  # any key that the samples above did not use
        rollout.greedy = [c for (c,) in penalize_overlong(sample_groups(sample, kept, 1, 0, key, step - 1), cfg)]
        rollout.reward_seconds += max((c.reward_seconds for c in rollout.greedy), default=0.0)
    return rollout


def groups_to_train_on(
    problems: list[Problem], sample: Callable, tokenizer: Tokenizer, memory: dict, cfg: RolloutSettings, step: int
) -> list[Group]:
    """Edit this to change how training samples. Evaluation never comes here. docs/extending.md has two examples.

    sample(problems, n=G) gives a scored group for each problem, and new ones at every call. You may return any number
    of groups, of any sizes. `memory` is yours: it lasts from step to step, and through a resume.
    """
    return sample(problems)


def as_replayed(c: Completion) -> Completion:
    """A completion that is used again keeps its rewards, and the log-probs that it was sampled with."""
    return replace(c, replayed=True, old=None, ref=None)


def penalize_overlong(groups: list[Group], cfg: RolloutSettings) -> list[Group]:
    """DAPO's soft penalty for coming close to the length limit. It is 0 unless --overlong_buffer is set."""
    buffer = cfg.overlong_buffer * cfg.max_completion_length
    for group in groups:
        for c in group:
            c.penalty = grpo.overlong_penalty(len(c.ids), cfg.max_completion_length, buffer)
    return groups


def shuffled_epochs(data: Sequence[Any], seed: int, cursor: int) -> Iterator[Any]:
    """Epoch after epoch, each in a new order, from the place `cursor` on. There is no generator state to save."""
    for place in count(cursor):
        epoch, i = divmod(place, len(data))
        yield data[permutation(len(data), seed, epoch)[i]]


@lru_cache(maxsize=2)
def permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def sample_groups(
    sample: SampleAndScore,
    problems: list[Problem],
    n: int,
    temperature: float,
    key: tuple,
    steps_done: int,
    first: int = 0,
) -> list[Group]:
    """A group of n scored completions for each problem. Evaluation calls this too.

    The problems are numbered from `first`. A completion's random seed is a hash of `key`, such as (seed, step), its
    problem's number and its place in the group. So it comes out the same wherever and whenever it is sampled.
    """
    numbers = range(first, first + len(problems))
    seeds = [[stream_seed(key, number, g) for g in range(n)] for number in numbers]
    groups = sample(problems, seeds, temperature, steps_done)
    for number, group, of_group in zip(numbers, groups, seeds):
        for c, seed in zip(group, of_group):
            c.group, c.seed = number, seed
    return groups


def stream_seed(*key: object) -> int:
    """A 64-bit seed that depends on `key` alone, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "big")


def sample_and_score(
    model: Any,
    tokenizer: Tokenizer,
    rewards: list[Reward],
    cfg: RolloutSettings,
    problems: list[Problem],
    seeds: list[list[int]],
    temperature: float,
    steps_done: int,
) -> list[Group]:
    """Training and evaluation both call this. `model` is a GPT, or a wrapper that has the same `generate`."""
    sampling = sampling_at(temperature, tokenizer, cfg)
    sampled = model.generate([problem.ids for problem in problems], seeds, sampling)
    groups = [[completion(s, problem, tokenizer) for s in samples] for problem, samples in zip(problems, sampled)]
    arguments = reward_arguments(groups, problems, seeds, TrainerState(steps_done, cfg.max_steps))
    score([c for group in groups for c in group], rewards, arguments, tokenizer)
    return groups


def sampling_at(temperature: float, tokenizer: Tokenizer, cfg: RolloutSettings) -> Sampling:
    return Sampling(cfg.max_completion_length, tokenizer.stop_ids, temperature, cfg.top_k, cfg.top_p)


def completion(s: Sample, problem: Problem, tokenizer: Tokenizer) -> Completion:
    """The text is for the rewards to read. The loss will use the ids as they were sampled, and never the text."""
    text = tokenizer.decode([i for i in s.ids if i not in tokenizer.stop_ids])
    return Completion(**vars(s), problem=problem.id, prompt=problem.text, answer=problem.row.get("answer"), text=text)


# ---------------------------------------------------------------------------------------------------------------------
# Scoring. Reward functions are called as TRL calls them: with flat lists that have one entry for each completion.


def reward_arguments(
    groups: list[Group], problems: list[Problem], seeds: list[list[int]], state: TrainerState
) -> dict[str, Any]:
    """All that a reward function may ask for."""
    completions = [c for group in groups for c in group]
    rows = [problem.row for problem, group in zip(problems, groups) for _ in group]

    def reply(c: Completion, row: Row) -> str | list[dict]:
        return c.text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": c.text}]

    def log_metric(name: str, value: float | list[float | None]) -> None:
        for c, own in zip(completions, value if isinstance(value, list) else repeat(value)):
            if own is not None:
                c.metrics[name] = float(own)

    def log_extra(column: str, values: list) -> None:
        for c, value in zip(completions, values):
            c.extra[column] = value

    columns = dict.fromkeys(column for row in rows for column in row)
    return {column: [row.get(column) for row in rows] for column in columns} | dict(
        prompts=[row["prompt"] for row in rows],
        completions=[reply(c, row) for c, row in zip(completions, rows)],
        completion_ids=[list(c.ids) for c in completions],
        finished=[c.finished for c in completions],
        rendered_prompts=[c.prompt for c in completions],
        random_seeds=[stream_seed(seed, "reward") for of_group in seeds for seed in of_group],
        trainer_state=state,
        log_metric=log_metric,
        log_extra=log_extra,
    )


def score(
    completions: list[Completion], rewards: list[Reward], arguments: dict[str, Any], tokenizer: Tokenizer
) -> None:
    """Call each reward function once, on all the completions, and store what it says of each."""
    if not completions:  # under torchrun, a process may have no share
        return
    started = time.perf_counter()
    for reward in rewards:
        values = reward.function(**accepted(reward.function, arguments))
        for c, value in zip(completions, values, strict=True):
            # A value is a number, or None for "no opinion", or for process supervision a list of reasoning steps.
            if value is None:
                numbers = []
            elif isinstance(value, list):
                numbers = [r for _, r in value]
            else:
                numbers = [value]
            if not all(abs(reward.weight * number) <= MAX_REWARD for number in numbers):  # NaN fails this too
                raise ValueError(
                    f"the reward {reward.name} gave {value} to {c.text!r}. With its weight, a reward must be within "
                    f"{MAX_REWARD:g} of 0. No opinion is None."
                )
            if isinstance(value, list):
                # Each step is (the character at which it ends, its reward). The advantages need the token instead.
                c.steps[reward.name] = [(token_at(offset, c, tokenizer), r) for offset, r in value]
            c.rewards[reward.name] = min(numbers, default=None)  # of several steps, the log shows the worst
            if numbers:
                c.score = (c.score or 0.0) + reward.weight * min(numbers)
    seconds = time.perf_counter() - started
    for c in completions:
        c.verdict, c.right = verdict(c, rewards)
        c.reward_seconds = seconds


def verdict(c: Completion, rewards: list[Reward]) -> tuple[str | None, bool | None]:
    """Which reward says whether the completion is right, and what it says."""
    for reward in by_authority(rewards):
        value = c.rewards[reward.name]
        if reward.authority == NAMED:
            return (None, None) if value is None else (reward.name, bool(value > 0.5))
        if value is not None:  # of a reward that nobody named, only 1 is known to mean right, and only 0 wrong
            return reward.name, bool(value) if value in (0, 1) else None
    return None, None


def by_authority(rewards: list[Reward]) -> list[Reward]:
    return sorted(rewards, key=lambda reward: -reward.authority)


def accepted(function: Callable, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that its signature takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def token_at(offset: int, c: Completion, tokenizer: Tokenizer) -> int:
    """The token that completes c.text[:offset]. A step that runs to the end of the text includes the stop token."""

    def covers(token: int) -> bool:
        return tokenizer.decode(c.ids[: token + 1]).startswith(c.text[:offset])

    if offset == len(c.text):
        return c.length - 1
    token = bisect.bisect_left(range(len(c.ids) - 1), True, key=covers)
    return token if c.mask is None else int(c.mask[: token + 1].sum()) - 1  # counted among the model's own


def is_one_sided(group: Group) -> bool:
    """Whether it is all right or all wrong, whatever any other reward adds, or else tied."""
    rights = {None if c.verdict in c.steps else c.right for c in group}  # wrong answers still differ by their steps
    return rights in ({True}, {False}) or is_tied(group)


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
    # G is the size of the largest group. A smaller one is filled up with completions of no length and no reward.
    lengths = pad([np.array([c.length for c in group]) for group in rollout.groups], dtype=np.int64)  # (P, G)
    T = int(lengths.max())
    mask = torch.arange(T) < lengths[..., None]  # (P, G, T), False on padding

    advantages = outcome_advantages(rollout, rewards, mask, cfg).expand_as(mask)  # (P, G, T)
    for group, by_outcome in zip(rollout.groups, advantages):
        # Process supervision adds a part from the rewards of reasoning steps. Without it, that part is 0.
        by_process = sum(reward.weight * step_advantages(group, reward.name, T, cfg) for reward in rewards)
        for c, advantage in zip(group, (by_outcome[: len(group)] + by_process).float().numpy()):
            c.advantage = advantage[: c.length].copy()


def outcome_advantages(rollout: Rollout, rewards: list[Reward], mask: Tensor, cfg: grpo.Objective) -> Tensor:
    """From the rewards that judge whole completions: (P, G, 1), or (P, G, T) where each token has its own return."""

    def in_groups(rows: Tensor, fill: float) -> Tensor:  # (N, X) -> (P, G, X)
        of_each_group = rows.split([len(group) for group in rollout.groups])
        return pad_sequence(list(of_each_group), batch_first=True, padding_value=fill)

    # The parts of a reward are the K functions' values and then the overlong penalty, which has a weight of 1.
    weights = torch.tensor([reward.weight for reward in rewards] + [1.0], dtype=torch.float64)  # (K + 1,)
    parts = in_groups(outcomes(rollout.completions), math.nan)  # (P, G, K + 1)
    greedy_parts = outcomes(rollout.greedy) if rollout.greedy else None  # (P, K + 1), for ReMax only

    # GDPO normalises each part on its own, and then adds them up. Everything else adds them up first.
    # It has no place for a KL penalty in the reward, and the two together are refused at the start.
    if cfg.multi_objective_aggregation == "normalize_then_sum":
        return grpo.gdpo_advantages(parts, weights, cfg, greedy_parts)[..., None]
    total = grpo.weighted_sum(parts, weights)  # (P, G)
    greedy = None if greedy_parts is None else grpo.weighted_sum(greedy_parts, weights)  # (P,)

    # GRPO has its KL penalty in the loss. RLOO and REINFORCE++ take it off the reward.
    if cfg.kl_in_reward:
        kl = in_groups(token_kl(rollout.completions, cfg), 0.0)  # (P, G, T)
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
        # If no function had an opinion, a penalty is no reward either. In distillation there is no function to ask.
        judged = c.score is not None or bool(c.steps) or not c.rewards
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


def minibatches(rollout: Rollout, cfg: RolloutSettings) -> list[list[Completion]]:
    """The completions of each optimizer step: cfg.minibatches even parts, gone through cfg.num_iterations times."""
    completions = rollout.completions
    if cfg.top_entropy_quantile < 1 and completions:
        completions = at_high_entropy_only(completions, cfg.top_entropy_quantile)
    one_pass = []
    for part in np.array_split(np.arange(len(completions)), cfg.minibatches):
        one_pass.append([completions[i] for i in part if is_trained_on(completions[i], cfg)])
    return one_pass * cfg.num_iterations


def is_trained_on(c: Completion, cfg: RolloutSettings) -> bool:
    """DAPO's overlong filtering takes a truncated completion out of the loss, and out of its denominator too."""
    return c.selected and (c.finished or not cfg.mask_truncated_completions)


def at_high_entropy_only(completions: list[Completion], share: float) -> list[Completion]:
    """Copies, in which only that share of all tokens keeps its advantage: those where the sampler was least sure."""
    floor = grpo.entropy_floor(torch.from_numpy(np.concatenate([c.entropy for c in completions])), share)
    return [replace(c, advantage=c.advantage * (c.entropy >= floor)) for c in completions]


# ---------------------------------------------------------------------------------------------------------------------
# Micro-batches. This is only about memory and about sharing work evenly. No split changes the gradient, except under
# BNPO's microbatch_mean, which is defined by the split.


def microbatches(
    samples: Sequence[AnySample], ranks: int, budget: int, most: int | None = None
) -> list[list[AnySample]]:
    """The micro-batches of all `ranks` processes. Rank r takes [r::ranks]; empty ones give each the same number."""
    hands = [fill(share, budget) for share in split_evenly(samples, ranks)]
    if most:  # a limit on the completions in each, beside that on its tokens
        hands = [[batch[i : i + most] for batch in hand for i in range(0, len(batch), most)] for hand in hands]
    return [batch or [] for turn in zip_longest(*hands) for batch in turn]


def fill(samples: Sequence[AnySample], budget: int) -> list[list[AnySample]]:
    """Micro-batches of at most `budget` tokens, in order."""
    batches: list[list[AnySample]] = []
    room = 0
    for group in by_prompt(samples):
        for piece in split_to_fit(group, budget):
            if packed_size(piece) > room:
                batches.append([])
                room = budget
            batches[-1] += piece
            room -= packed_size(piece)
    return batches


def split_to_fit(group: list[AnySample], budget: int) -> list[list[AnySample]]:
    """The fewest even pieces that fit the budget: each pays for the prompt again. One completion is never cut."""
    if packed_size(group) <= budget:
        return [group]
    for parts in range(math.ceil(packed_size(group) / budget), len(group)):
        pieces = [piece for piece in split_evenly(group, parts) if piece]
        if all(packed_size(piece) <= budget or len(piece) == 1 for piece in pieces):
            return pieces
    return [[sample] for sample in group]


def split_evenly(samples: Sequence[AnySample], parts: int) -> list[list[AnySample]]:
    """Consecutive runs with about equal numbers of packed tokens. Some may be empty."""
    costs = []  # a completion costs its own tokens, and an equal share of its prompt's
    for group in by_prompt(samples):
        prompt_share = (len(group[0].prompt_ids) - 1) / len(group)
        costs += [len(s.ids) + prompt_share for s in group]

    # Lay the completions end to end, and cut that line into equal parts. Each goes to the part that holds its middle.
    runs: list[list[AnySample]] = [[] for _ in range(parts)]
    total, end = sum(costs), 0.0
    for sample, cost in zip(samples, costs):
        end += cost
        middle = end - cost / 2
        runs[int(middle / total * parts)].append(sample)
    return runs


def packed_size(group: Sequence[Sample]) -> int:
    """The tokens that go through the model for these completions of one prompt. The prompt counts once."""
    return len(group[0].prompt_ids) - 1 + sum(len(s.ids) for s in group)
