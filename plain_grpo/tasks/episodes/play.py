"""Episodes: the model takes turns with a partner, such as tools or a user. The result is one masked completion.

`play_and_score` takes the place of rollout.sample_and_score.
"""

import copy
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from model import GPT, Name, Sample, Sampling, Slots, done_rows
from plain_grpo import console, interrupt, parallel
from plain_grpo.config import Config
from plain_grpo.encoding import saveable
from plain_grpo.errors import UserError
from plain_grpo.sampling import replies
from plain_grpo.sampling.sampler import Sampler
from plain_grpo.sampling.stop_texts import StopTexts
from plain_grpo.tasks.episodes.formats import Turn
from plain_grpo.tasks.prompts import template_options, with_bos, without_nulls
from plain_grpo.tasks.tokenizer import as_plain_text, encode_apart, splice_messages, splice_text, without_breaks
from plain_grpo.timed_calls import start_in_a_thread
from plain_grpo.user_code import explain, restoring
from rollout import (
    Completion,
    Group,
    Problem,
    Reward,
    Tokenizer,
    TrainerState,
    completion,
    reward_arguments,
    sampling_at,
    score,
)

T = TypeVar("T")
Splice = list[int] | None  # None ends the episode
# (its name, the turn's ids, whether the turn came to an end of its own) -> a splice, or a function that waits for one
EndTurn = Callable[[Name, list[int], bool], Splice | Callable[[], Splice]]
Reply = str | list[dict] | None  # text to splice in, messages to render through the chat template, or the end
EPISODE_ARGUMENTS = {"own_texts", "whole_texts", "completion_mask"}  # with an environment, also "environments"


@dataclass
class Episode:
    problem: Problem
    place: int  # among those that are played together
    ids: list[int] = field(default_factory=list)  # so far, with the spliced ones
    text: str = ""  # of those
    turns: list[str] = field(default_factory=list)  # what the model wrote in each, without its tool calls
    messages: list[dict] = field(default_factory=list)  # its turns and the replies
    calls: int = 0
    failures: int = 0
    fault: str = ""  # what the first tool that failed raised
    malformed: str = ""  # its last turn, if that has a call that cannot be read
    environment: Any = None  # its own object from --environment_factory
    cut_off: bool = False  # by a reply that did not fit


@dataclass
class Partner:
    name: str  # for errors
    # After a turn: the reply, or for a slow one a function that makes it, which may run in a thread of its own.
    respond: Callable[[Episode], Reply | Callable[[], Reply]]
    begin: Callable[[Episode], str | None] | None = None  # before the first turn: text to add to the prompt
    schemas: list[dict] = field(default_factory=list)  # the tools that the prompt shows
    read_turn: Callable[[str, str, str], Turn] | None = None  # with tools: (a turn's text, what is before it, its stop)
    rewards: dict[str, Callable] = field(default_factory=dict)  # its own, each of weight 1
    pauses_at: re.Pattern | None = None  # where a turn ends in the middle of a sentence
    threads: bool = True  # whether slow replies are made side by side
    patience: float = 0  # how many more tool calls may fail in a row before a warning
    tokenizer: Tokenizer = field(init=False)  # the model's, with the tools in its chat template
    context: int = field(init=False)  # the model's


@saveable
@dataclass
class PlayedCompletion(Completion):
    turns: list[str] = field(default_factory=list)  # what the model wrote in each, without its tool calls
    calls: int = 0  # of tools
    failures: int = 0  # among those calls

    @property
    def own_text(self) -> str:
        """Without what was spliced in, so that a tool's output is never taken for the model's answer."""
        return "\n".join(self.turns)


# ---------------------------------------------------------------------------------------------------------------------
# Playing.


def play_and_score(
    sampler: Sampler,
    partner: Partner,
    rewards: list[Reward],
    cfg: Config,
    problems: list[Problem],
    seeds: list[list[int]],
    temperature: float,
    steps_done: int,
) -> list[Group]:
    groups, episodes = play(sampler, partner, problems, seeds, sampling_at(temperature, partner.tokenizer, cfg))
    score_episodes(groups, episodes, partner, rewards, cfg, problems, seeds, steps_done)
    return groups


def score_episodes(
    groups: list[Group], episodes: list[Episode], partner: Partner, rewards: list[Reward], cfg: Config,
    problems: list[Problem], seeds: list[list[int]], steps_done: int,
) -> None:  # fmt: skip
    completions = [c for group in groups for c in group]
    prompts = [episode.problem.row["prompt"] for episode in episodes]  # with what an environment's reset has added
    arguments = reward_arguments(groups, problems, seeds, TrainerState(steps_done, cfg.max_steps)) | dict(
        prompts=prompts,
        completions=[e.text if isinstance(prompt, str) else e.messages for e, prompt in zip(episodes, prompts)],
        own_texts=[c.own_text for c in completions],
        whole_texts=[c.text for c in completions],
        completion_mask=[np.asarray(c.mask, int).tolist() for c in completions],
    )
    if cfg.environment_factory:
        arguments["environments"] = [episode.environment for episode in episodes]
    score(completions, rewards, arguments, partner.tokenizer)


def replay_one_turn(
    samples: list[list[Sample]], partner: Partner, cfg: Config, problems: list[Problem]
) -> tuple[list[Group], list[Episode]]:
    """As `play`, if the model wrote these and got no reply. It is for --check_rewards."""
    groups: list[Group] = [[] for _ in problems]
    episodes: list[Episode] = []
    for group, problem, of_problem in zip(groups, problems, samples):
        for s in of_problem:
            episodes.append(_begin(Episode(problem, len(episodes)), partner, sampling_at(1.0, partner.tokenizer, cfg)))
            _record_turn(episodes[-1], s.ids, partner)
            group.append(_completion(episodes[-1], s, partner))
    return groups, episodes


def play(
    sampler: Sampler, partner: Partner, problems: list[Problem], seeds: list[list[int]], sampling: Sampling
) -> tuple[list[Group], list[Episode]]:
    """For each problem, a group with one completion for each of its seeds. And their episodes, in one list."""
    repeated = [problem for problem, of_group in zip(problems, seeds) for _ in of_group]
    episodes = [_begin(Episode(problem, place), partner, sampling) for place, problem in enumerate(repeated)]

    # An environment may give each episode another prompt. Neighbours with the same one still share its computation.
    pairs = zip(episodes, (seed for of_group in seeds for seed in of_group))
    alike = [list(same) for _, same in groupby(pairs, key=lambda pair: pair[0].problem.ids)]
    stdout = sys.stdout

    def end_turn(name: Name, ids: list[int], finished: bool) -> Splice | Callable[[], Splice]:
        episode, _ = alike[name[0]][name[1]]
        _record_turn(episode, ids, partner)
        room = sampling.max_new_tokens - len(episode.ids)
        return _respond(episode, partner, room, stdout) if finished else None

    prompts, alike_seeds = [same[0][0].problem.ids for same in alike], [[seed for _, seed in same] for same in alike]
    with restoring():
        sampled = sample_turns(sampler, prompts, alike_seeds, sampling, end_turn)
    _warn_if_all_calls_fail(partner, episodes)
    samples = [s for same in sampled for s in same]
    completions = iter([_completion(episode, s, partner) for episode, s in zip(episodes, samples)])
    return [[next(completions) for _ in of_group] for of_group in seeds], episodes


def _warn_if_all_calls_fail(partner: Partner, episodes: list[Episode]) -> None:
    """A tool's fault goes to the model, so a broken tool would pass unseen. Each rank knows only of its own calls."""
    calls = sum(episode.calls for episode in episodes) if partner.read_turn else 0
    all_failed = sum(episode.failures for episode in episodes) >= calls
    partner.patience = partner.patience - calls if all_failed else 100
    if partner.patience >= 0:
        return
    partner.patience = math.inf
    faults = [e.fault for e in episodes if e.fault] or [
        f"malformed call {e.malformed}" for e in episodes if e.malformed
    ]
    where = f" on rank {parallel.rank()}" if parallel.world() > 1 else ""
    console.warn_on_this_rank(f"every tool call{where} fails. The first of {calls}: {faults[0]!r:.1000}")


def _begin(episode: Episode, partner: Partner, sampling: Sampling) -> Episode:
    problem = episode.problem
    if partner.begin:
        interrupt.poll()
        observation = _blaming(partner, episode, partial(_in_this_thread, partner, partial(partner.begin, episode)))
        if observation:
            room = partner.context - sampling.max_new_tokens
            episode.problem = _blaming(partner, episode, partial(_observed, problem, observation, partner, room))
    return episode


def _observed(problem: Problem, observation: str, partner: Partner, room: int) -> Problem:
    """The problem with an environment's first observation at the end of its last message."""

    def extended(prompt: Any, more: str) -> Any:
        if isinstance(prompt, str):
            return prompt + more
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + more}]

    tokenizer, more = partner.tokenizer, as_plain_text(observation, partner.tokenizer)
    text = problem.text + more
    if tokenizer.chat:
        text = tokenizer.chat(
            without_nulls(extended(problem.messages, more)), **template_options(problem.row, tokenizer)
        )
    text, ids = with_bos(without_breaks(text), encode_apart(text, tokenizer, at_the_start=True), tokenizer)
    if len(ids) > room:
        raise UserError(
            f"with what `reset` returned, a prompt has {len(ids)} tokens, and --max_completion_length leaves room for "
            f"{room} in the model's context. Shorten either."
        )
    return replace(
        problem, row=problem.row | {"prompt": extended(problem.row["prompt"], observation)}, text=text, ids=ids
    )


def _without_stop(ids: list[int], partner: Partner) -> str:
    return partner.tokenizer.decode(ids[:-1] if ids and ids[-1] in partner.tokenizer.stop_ids else ids)


def _record_turn(episode: Episode, ids: list[int], partner: Partner) -> None:
    if ids:
        text = _without_stop(ids, partner)
        if partner.read_turn:
            stop = partner.tokenizer.decode(ids[-1:]) if ids[-1] in partner.tokenizer.stop_ids else ""
            turn = partner.read_turn(text, episode.problem.text + partner.tokenizer.decode(episode.ids), stop)
            episode.messages.append(turn.message)
            episode.turns.append(turn.text)
            episode.malformed = text if turn.malformed else ""
        else:
            _say(episode, text)
            episode.turns.append(text)
    episode.ids += ids
    episode.text = _without_stop(episode.ids, partner)


def _say(episode: Episode, text: str) -> None:
    """Text that is spliced in as it is stays inside the assistant's message, and so does the turn after it."""
    if not episode.messages or episode.messages[-1]["role"] != "assistant":
        episode.messages.append({"role": "assistant", "content": ""})
    episode.messages[-1]["content"] += text


def _respond(episode: Episode, partner: Partner, room: int, stdout: Any) -> Splice | Callable[[], Splice]:
    reply = partner.respond(episode)
    if not callable(reply):
        return _splice(episode, reply, partner, room)
    if not partner.threads:
        return _blaming(partner, episode, lambda: _splice(episode, _in_this_thread(partner, reply), partner, room))

    def work() -> Reply:
        if sys.stdout is not stdout:  # another episode's call has it, and would get what this one prints
            raise UserError(
                f"{partner.name}: sys.stdout is redirected, and all threads share it. Add --no-tool_threads."
            )
        return reply()

    wait = start_in_a_thread(work)
    return lambda: _blaming(partner, episode, lambda: _splice(episode, wait(), partner, room))


def _in_this_thread(partner: Partner, work: Callable[[], T]) -> T:
    with restoring(), interrupt.watched(partner.name):
        return work()


def _blaming(partner: Partner, episode: Episode, work: Callable[[], T]) -> T:
    """A fault stops all ranks, and names the user's code and the episode."""
    where = f"\n  prompt: {episode.problem.row['prompt']!r:.1000}\n  completion: {episode.text!r:.1000}"
    try:
        return work()
    except (interrupt.Interrupted, interrupt.Failed, KeyboardInterrupt):
        raise
    except BaseException as error:
        message = str(error) if isinstance(error, UserError) else f"{partner.name} raised {explain(error)} on:"
        interrupt.fail(UserError(message + where))


def _splice(episode: Episode, reply: Reply, partner: Partner, room: int) -> Splice:
    """As in TRL, a reply that does not fit in what is left of the budget is dropped. The episode is truncated."""
    if reply is None:
        return None
    if isinstance(reply, str):
        ids = splice_text(reply, partner.tokenizer)
    else:
        closed = episode.ids[-1] in partner.tokenizer.stop_ids
        ids = splice_messages(
            reply, partner.tokenizer, template_options(episode.problem.row, partner.tokenizer), closed
        )
    if len(ids) > room or not room:
        episode.cut_off = True
        return None
    if isinstance(reply, str):
        _say(episode, reply)
    else:
        episode.messages += reply
    episode.ids += ids
    return ids


def _completion(episode: Episode, s: Sample, partner: Partner) -> Completion:
    assert s.mask is not None and s.ids == episode.ids
    c = replace(completion(s, episode.problem, partner.tokenizer), text=episode.text)
    c.finished = s.finished and not episode.cut_off
    return PlayedCompletion(**vars(c), turns=episode.turns, calls=episode.calls, failures=episode.failures)


# ---------------------------------------------------------------------------------------------------------------------
# Several turns in one row of the sampler: it pauses at a turn's end, takes ids from outside, and goes on.
#
# A row whose reply is slow stays paused while the others decode. Replies are taken up when no row is left to decode.
# Taking each up as it came would make the batches, and with them the rounding, depend on the clock.


@dataclass
class _Row:
    mask: list[bool] = field(default_factory=list)  # of the tokens before the turn that is being written
    finished: bool = False
    wait: Callable[[], Splice] | None = None  # set while it is paused


def sample_turns(
    sampler: Sampler, prompts: list[list[int]], seeds: list[list[int]], sampling: Sampling, end_turn: EndTurn
) -> list[list[Sample]]:
    """Here a stop token or a stop text ends only a turn, and `end_turn` says what follows it."""
    by_name: dict[Name, _Row] = defaultdict(_Row)

    def ended_rows(slots: Slots, running: list[Name]) -> list[int]:
        episodes = [by_name[name] for name in running]
        if sampler.stop:
            sampler.stop.end_rows(slots, len(running), [len(episode.mask) for episode in episodes])
        answers: dict[int, Splice] = {}
        for row in done_rows(slots, running):
            episode = episodes[row]
            if episode.wait:
                continue
            reply = end_turn(running[row], _close_turn(slots, row, episode, sampling, sampler.stop), episode.finished)
            if callable(reply):
                episode.wait = reply
            elif not slots.cache.numel():  # a model with its own cache reads all rows again after a reply, so all wait
                episode.wait = partial(copy.copy, reply)
            else:
                answers[row] = reply

        if all(episode.wait for episode in episodes):
            for row, episode in enumerate(episodes):
                assert episode.wait
                answers[row], episode.wait = episode.wait(), None
        return _take_up(sampler.model, slots, episodes, answers, sampling.max_new_tokens)

    def masked(s: Sample, episode: _Row) -> Sample:
        mask = np.array(episode.mask)
        return replace(s.only(mask), finished=episode.finished, mask=mask)

    groups = sampler.generate(prompts, seeds, sampling, ended_rows)
    return [[masked(s, by_name[p, g]) for g, s in enumerate(group)] for p, group in enumerate(groups)]


def _close_turn(slots: Slots, row: int, episode: _Row, sampling: Sampling, stop: StopTexts | None) -> list[int]:
    """The turn's ids. A graph may have drawn a few more past a stop text, and the row is wound back over those."""
    ids = slots.ids[row, len(episode.mask) : int(slots.count[row])].tolist()
    episode.finished = bool(ids) and ids[-1] in sampling.stop_ids
    if stop and stop.found_in(ids):
        end = stop.end(ids)
        slots.count[row] -= len(ids) - end
        slots.length[row] -= len(ids) - end
        ids, episode.finished = ids[:end], True
    episode.mask += [True] * len(ids)
    return ids


def _take_up(model: GPT, slots: Slots, episodes: list[_Row], answers: dict[int, Splice], N: int) -> list[int]:
    """Let the rows go on that have a reply, and return the others. `N` is the budget of a whole episode."""
    going_on = {row: ids for row, ids in answers.items() if ids is not None and len(episodes[row].mask) < N}
    for row, ids in going_on.items():
        episodes[row].mask += [False] * len(ids)
        assert len(episodes[row].mask) <= N, "end_turn drops what does not fit"
        slots.done[row] = len(episodes[row].mask) == N  # then its next turn is empty, and is cut off
    replies.append(model, slots, going_on)
    return [row for row in answers if row not in going_on]
