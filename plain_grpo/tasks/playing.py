"""Playing episodes: the model and its partner take turns, and the result is one completion with a mask."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from plain_grpo.base import interrupt
from plain_grpo.base.errors import UserError
from plain_grpo.completion import Completion, Group
from plain_grpo.engine.generation import Sampler, sample
from plain_grpo.engine.turns import Name, Splice
from plain_grpo.tasks import side_by_side
from plain_grpo.tasks.episode import Episode, Partner, Reply
from plain_grpo.tasks.prompts import Problem, template_options, with_bos, without_nulls
from plain_grpo.tasks.tokenized import Environment
from plain_grpo.tasks.user_code import boundary, explain, restoring
from plain_grpo.text import splices
from plain_grpo.text.tool_calls import read_turn

from model import Sample, Sampling

T = TypeVar("T")


def play(
    sampler: Sampler, env: Environment, numbered: list[tuple[int, Problem]], seeds: list[list[int]], sampling: Sampling
) -> list[Group]:
    """For each of the (number, problem) pairs, a group with one episode for each of its seeds."""
    groups = [[_begin(problem, env, sampling) for _ in group] for (_, problem), group in zip(numbered, seeds)]

    # An environment may give each episode another prompt. Neighbours with the same one still share its computation.
    pairs = [pair for group, group_seeds in zip(groups, seeds) for pair in zip(group, group_seeds)]
    alike = [list(same) for _, same in groupby(pairs, key=lambda pair: pair[0].problem.ids)]
    stdout = sys.stdout

    def end_turn(name: Name, ids: list[int], finished: bool) -> Splice | Callable[[], Splice]:
        episode, _ = alike[name[0]][name[1]]
        _record_turn(episode, ids, env)
        room = sampling.max_new_tokens - len(episode.ids)
        return _respond(episode, env, room, stdout) if finished else None

    prompts, alike_seeds = [same[0][0].problem.ids for same in alike], [[seed for _, seed in same] for same in alike]
    with restoring():
        sampled = sample(sampler, prompts, alike_seeds, sampling, env.stop_texts, end_turn)
    samples = iter([s for same in sampled for s in same])
    return [[_completion(e, next(samples), number, env) for e in group] for (number, _), group in zip(numbered, groups)]


def _begin(problem: Problem, env: Environment, sampling: Sampling) -> Episode:
    assert env.partner
    episode, partner = Episode(problem), env.partner
    if partner.begin:
        interrupt.poll()
        observation = _blaming(partner, episode, partial(_in_this_thread, partner, partial(partner.begin, episode)))
        if observation:
            room = env.architecture.context - sampling.max_new_tokens
            episode.problem = _blaming(partner, episode, partial(_observed, problem, observation, env, room))
    return episode


def _observed(problem: Problem, observation: str, env: Environment, room: int) -> Problem:
    """The problem with an environment's first observation at the end of its last message."""

    def extended(prompt: Any, more: str) -> Any:
        if isinstance(prompt, str):
            return prompt + more
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + more}]

    tokenizer, more = env.tokenizer, splices.as_text(observation, env.tokenizer)
    text = problem.text + more
    if tokenizer.chat:
        text = tokenizer.chat(without_nulls(extended(problem.messages, more)), **template_options(problem.row))
    text, ids = with_bos(splices.without_breaks(text), splices.encode(text, tokenizer, at_the_start=True), tokenizer)
    if len(ids) > room:
        raise UserError(
            f"with what `reset` returned, a prompt has {len(ids)} tokens, and --max_completion_length leaves room for "
            f"{room} in the model's context. Shorten either."
        )
    return replace(
        problem, row=problem.row | {"prompt": extended(problem.row["prompt"], observation)}, text=text, ids=ids
    )


def _without_stop(ids: list[int], env: Environment) -> str:
    return env.tokenizer.decode(ids[:-1] if ids and ids[-1] in env.tokenizer.stop_ids else ids)


def _record_turn(episode: Episode, ids: list[int], env: Environment) -> None:
    assert env.partner
    if ids:
        before = env.tokenizer.decode(episode.ids[-16:]) if episode.ids else episode.problem.text
        text = _without_stop(ids, env)
        episode.turns.append(text)
        if env.partner.schemas:
            episode.messages.append(read_turn(text, thinking=before.rstrip().endswith("<think>")))
        else:
            _say(episode, text)
    episode.ids += ids
    episode.text = _without_stop(episode.ids, env)


def _say(episode: Episode, text: str) -> None:
    """Text that is spliced in as it is stays inside the assistant's message, and so does the turn after it."""
    if not episode.messages or episode.messages[-1]["role"] != "assistant":
        episode.messages.append({"role": "assistant", "content": ""})
    episode.messages[-1]["content"] += text


def _respond(episode: Episode, env: Environment, room: int, stdout: Any) -> Splice | Callable[[], Splice]:
    assert env.partner
    partner = env.partner
    reply = partner.respond(episode)
    if not callable(reply):
        return _splice(episode, reply, env, room)
    if not partner.threads:
        return _blaming(partner, episode, lambda: _splice(episode, _in_this_thread(partner, reply), env, room))

    def work() -> Reply:
        if sys.stdout is not stdout:  # another episode's call has it, and would get what this one prints
            raise UserError(
                f"{partner.name}: sys.stdout is redirected, and all threads share it. Add --no-tool_threads."
            )
        return reply()

    wait = side_by_side.start(work)
    return lambda: _blaming(partner, episode, lambda: _splice(episode, wait(), env, room))


def _in_this_thread(partner: Partner, work: Callable[[], T]) -> T:
    with boundary(partner.name):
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


def _splice(episode: Episode, reply: Reply, env: Environment, room: int) -> Splice:
    """As in TRL, a reply that does not fit in what is left of the budget is dropped, and the episode ends."""
    assert env.partner
    if reply is None:
        return None
    if isinstance(reply, str):
        ids = splices.of_text(reply, env.tokenizer)
    else:
        closed = episode.ids[-1] in env.tokenizer.stop_ids
        ids = splices.of_messages(reply, env.tokenizer, template_options(episode.problem.row), closed)
    if len(ids) > room or not room:
        episode.cut_off = env.partner.pauses_at is not None
        return None
    if isinstance(reply, str):
        _say(episode, reply)
    else:
        episode.messages += reply
    episode.ids += ids
    return ids


def _completion(episode: Episode, s: Sample, number: int, env: Environment) -> Completion:
    assert s.mask is not None and s.ids == episode.ids
    c = env.completion(s, number, episode.problem)
    c.text, c.turns, c.finished = episode.text, episode.turns, s.finished and not episode.cut_off
    c.calls, c.failures = episode.calls, episode.failures
    prompt = episode.problem.row["prompt"]
    c.for_rewards = dict(prompts=prompt, own_texts=c.own_text, completion_mask=s.mask.astype(int).tolist())
    c.for_rewards["whole_texts"] = c.text
    c.for_rewards["completions"] = c.text if isinstance(prompt, str) else episode.messages
    if episode.environment is not None:
        c.for_rewards["environments"] = episode.environment
    return c
