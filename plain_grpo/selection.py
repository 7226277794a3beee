"""--selection: choosing what to train on. `frontier` is an example, and docs/extending.md has another.

A selection is called on each group once it is scored, and returns the completions to train on. The others still count
in the group's baseline. `notes` is a dict for that group's prompt, to hold anything that JSON can. It lasts for the
whole run, across resumes. When the prompt's turn comes again, it is passed over with the probability notes["skip"], and
always if notes["retired"] is true.
"""

import hashlib
import json
from collections.abc import Callable
from itertools import count

from plain_grpo import interrupt
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.user_code import explain, find_function, own_copy
from rollout import Group, Problem, Rollout, SampleAndScore, is_one_sided, stream_seed

Selection = Callable[[Group, dict], Group]
MOST_SKIP = 0.999  # closer to 1, a step could look for its prompts almost for ever


def frontier(group: Group, notes: dict) -> Group:
    """After z one-sided groups in a row, a prompt is skipped with probability 1 - 0.5^z (GRESO, Zheng et al. 2025)."""
    notes["ties"] = notes.get("ties", 0) + 1 if is_one_sided(group) else 0
    notes["skip"] = 1 - 0.5 ** min(notes["ties"], 6)  # never for good, since the model changes
    return group


SELECTIONS: dict[str, Selection] = {"frontier": frontier}  # those that --selection takes by name


def find_selection(spec: str) -> Selection:
    return SELECTIONS[spec] if spec in SELECTIONS else find_function(spec, "selection")[1]


def roll_out_selecting(
    roll_out: Callable[..., Rollout], sample: SampleAndScore, data: list[Problem], cfg: Config, cursor: int, notes: dict
) -> Rollout:
    """`roll_out` under the selection. New notes stay in the rollout until its step is done, since it may be redone."""
    selection, new_notes, passed_over = find_selection(cfg.selection or ""), dict[str, dict](), []
    places = count(cursor)  # in the order of the prompts

    def skip(problem: Problem) -> bool:
        chance = notes.get(_key(problem), {}).get("skip", 0)
        draw = stream_seed(cfg.seed, "skip", next(places)) / 2**64
        if skipped := _retired(problem, notes) or draw < chance:
            passed_over.append(problem)
        return skipped

    def sample_and_select(problems: list[Problem], seeds: list, temperature: float, steps_done: int) -> list[Group]:
        groups = sample(problems, seeds, temperature, steps_done)
        if temperature > 0:  # ReMax's greedy completions are only a baseline
            for problem, group in zip(problems, groups):
                key = _key(problem)
                new_notes[key] = _apply(selection, group, own_copy(new_notes.get(key, notes.get(key, {}))), cfg)
        return groups

    if all_retired(data, notes):
        interrupt.fail(UserError(f"--selection {cfg.selection} has retired every prompt, so training ends here."))
    rollout = roll_out(sample_and_select, data, skip=skip)
    rollout.retired, rollout.notes = len(passed_over), new_notes
    rollout.prompts_used += rollout.retired
    return rollout


def all_retired(data: list[Problem], notes: dict[str, dict]) -> bool:
    return all(_retired(problem, notes) for problem in data)


def _retired(problem: Problem, notes: dict[str, dict]) -> bool:
    return bool(notes and notes.get(_key(problem), {}).get("retired"))


def _key(problem: Problem) -> str:
    return hashlib.sha256(json.dumps(problem.text).encode()).hexdigest()[:16]


def _apply(selection: Selection, group: Group, notes: dict, cfg: Config) -> dict:
    """Sets c.selected, and returns the notes as a resumed run would see them."""
    try:
        chosen = {id(c) for c in selection(list(group), notes)}
    except Exception as error:
        interrupt.fail(UserError(f"--selection {cfg.selection} raised {explain(error)}"))
    for c in group:
        c.selected = id(c) in chosen
    if not isinstance(chance := notes.get("skip", 0), int | float) or not 0 <= chance <= MOST_SKIP:
        interrupt.fail(UserError(
            f'--selection {cfg.selection} has set notes["skip"] to {chance!r:.100}, which is not a probability from 0 '
            f'to {MOST_SKIP}. To skip a prompt for good, set notes["retired"].'
        ))  # fmt: skip
    try:
        return json.loads(json.dumps(notes))
    except TypeError as error:
        interrupt.fail(UserError(f"--selection {cfg.selection} has put in its notes what JSON cannot hold: {error}"))
