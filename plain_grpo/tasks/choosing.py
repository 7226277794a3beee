"""Which prompts come next, and applying --selection to their groups."""

import json
from itertools import count

from plain_grpo.base import interrupt
from plain_grpo.base.errors import UserError
from plain_grpo.completion import Group, Rollout
from plain_grpo.config import Config
from plain_grpo.selection import SELECTIONS
from plain_grpo.tasks.prompts import Problem, data_order
from plain_grpo.tasks.tokenized import Environment, digest
from plain_grpo.tasks.user_code import own_copy


def _key(problem: Problem) -> str:
    return digest([problem.text])[:16]


def next_problems(env: Environment, cfg: Config, cursor: int, rollout: Rollout) -> list[Problem]:
    """The next P problems of the shuffled data, after those that earlier steps and this rollout have used."""

    def retired(problem: Problem) -> bool:
        return bool(env.notes and env.notes.get(_key(problem), {}).get("retired"))

    if all(map(retired, env.train)):
        interrupt.fail(UserError(f"--selection {cfg.selection} has retired every prompt, so training ends here."))
    problems = []
    for place in count(cursor + rollout.prompts_used):
        (index,) = data_order(len(env.train), cfg.seed, place, 1)
        if retired(env.train[index]):
            rollout.retired += 1
        else:
            problems.append(env.train[index])
        if len(problems) == cfg.prompts_per_step:
            break
    return problems


def select(problems: list[Problem], groups: list[Group], env: Environment, cfg: Config, rollout: Rollout) -> None:
    """Sets c.selected. New notes stay in the rollout until its step is done, so a redone step counts once."""
    for problem, group in zip(problems, groups):
        key = _key(problem)
        own = own_copy(rollout.notes.get(key, env.notes.get(key, {})))
        chosen = {id(c) for c in SELECTIONS[str(cfg.selection)](list(group), own)}
        for c in group:
            c.selected = id(c) in chosen
        try:
            rollout.notes[key] = json.loads(json.dumps(own))  # as a resumed run would see them
        except TypeError as error:
            raise UserError(
                f"--selection {cfg.selection} has put in its notes what JSON cannot hold: {error}"
            ) from error
