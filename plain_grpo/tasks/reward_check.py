"""--check_rewards: what the rewards give to right, wrong and cheating completions, before any weight is loaded."""

import inspect
import json
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any, NoReturn

import numpy as np
import torch

from model import Sample
from plain_grpo import parallel
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks import episodes
from plain_grpo.tasks.answers import same_answer
from plain_grpo.tasks.code_reward import own_solution
from plain_grpo.tasks.file_task import NEED_AN_ANSWER
from plain_grpo.tasks.json_rewards import NO_JSON, json_in, same
from plain_grpo.tasks.mixture import source_of
from plain_grpo.tasks.tokenized import NO_REWARD, Environment, load_environment
from plain_grpo.tasks.user_code import find_function, load_task, names_a_function
from plain_grpo.terminal import printable
from rewards import MARKER, MARKERS, as_written, asked_for, gold_answer, is_correct, single, text_of
from rollout import (
    Completion,
    Problem,
    Reward,
    Row,
    Task,
    TrainerState,
    accepted,
    completion,
    permutation,
    reward_arguments,
    score,
    stream_seed,
)

ROWS = 16  # of each source and each kind of row
RIGHT, OTHER, EMPTY = "the right answer", "another row's answer", "an empty text"
ECHO, MANY, CUT = "the prompt echoed", "a list of many answers", "a cut-off text"
ADVICE = {
    OTHER: "Make the reward compare with the row's own answer, and weigh that above the rest.",
    EMPTY: "Give nothing for a blank answer, and keep a length penalty below what a right answer earns.",
    ECHO: "Look for an answer, and not for words or tags that the prompt has too.",
    MANY: "Take one answer from the text, as rewards.extract_answer does, and compare only that.",
    CUT: "Require a whole answer, or take the argument `finished` and give 0 where it is False.",
}
Tried = dict[str, Completion]  # one row's scored completions, by what they are


def check_rewards(cfg: Config, device: torch.device, task: Task | None = None) -> NoReturn:
    """Print a table for each source and each kind of row in it, and exit. An average over all would hide a bad one."""
    task = task or load_task(cfg)
    env = load_environment(replace(cfg, sampler_ranks=0, lora_rank=0, reference_model=None), device, task)
    if not env.rewards:
        raise UserError(NO_REWARD)
    if not env.train:
        raise UserError("there are no training rows to try the rewards on. Pass --data.")
    sections = defaultdict(list)
    for i in permutation(len(env.train), cfg.seed, 0):
        problem = env.train[i]
        sections[title_of(problem, cfg)].append(problem)

    faults, unchecked, judges = [], [], judges_of_answers(cfg, task, env.rewards)
    for title, problems in sorted(sections.items()):
        seconds = dict.fromkeys((reward.name for reward in env.rewards), 0.0)
        rows = try_rows(problems, cfg, env, seconds)
        parallel.say(printable(f"\n{title}: {len(rows)} of {len(problems)}\n{table(rows, env.rewards, seconds)}"))
        judged = any(c.rewards[name] is not None for row in rows for c in row.values() for name in judges)
        if RIGHT not in rows[0]:
            unchecked.append(f"{title}. Put a right completion in a column `completion`, for some rows at least.")
        elif cfg.plays_episodes and not judged:
            unchecked.append(f"{title}. No reward judges the answer, and these episodes have one turn and no calls.")
        else:
            remark_on_the_right(rows, cfg, judges)
            faults += [f"{title}: {fault}" for fault in faults_of(rows, judged)]

    for reason in unchecked:
        parallel.warn(f"no cheat was compared with a right answer for {reason}")
    if faults:
        raise UserError("the rewards fail the check.\n" + "\n".join(faults))
    compared = (
        "" if len(unchecked) == len(sections) else ", and the right answer beats every cheat that it was set against"
    )
    parallel.say(f"\nno reward raised an error{compared}")
    parallel.finish()
    sys.exit(0)


def judges_of_answers(cfg: Config, task: Task, rewards: list[Reward]) -> set[str]:
    """The built-in judges, the one that --accuracy_reward names, and a user's that asks for the answer."""
    names = {reward.name for reward in rewards if reward.judges or reward.decides}
    for spec, reward in zip(cfg.reward_funcs, rewards):
        function = find_function(spec, "reward")[1] if names_a_function(spec) else task.rewards.get(spec)
        asks_for = set(inspect.signature(function).parameters) if function else set()
        if asks_for & {"answer", "solution", "ground_truth", cfg.answer_column}:
            names.add(reward.name)
    return names


# ---------------------------------------------------------------------------------------------------------------------
# What a row knows of its right completion, and how to write that for a prompt.


@dataclass
class Solution:
    text: str  # as the row has it: a completion, a worked solution, or only the answer
    answer: str  # the final answer alone, or "" if the row has none


def kind_of(row: Row, cfg: Config) -> str:
    if any(row.get(column) for column in ("test_list", "entry_point", "input_output")):
        return "code"
    is_maths = NEED_AN_ANSWER & set(cfg.reward_funcs) and not str(row.get("answer")).startswith(("{", "["))
    by_json = ("json_match" in cfg.reward_funcs and not is_maths) or (
        "json_schema" in cfg.reward_funcs and row.get("schema")
    )
    return "JSON" if by_json or isinstance(row.get("answer"), dict) else "text"


def title_of(problem: Problem, cfg: Config) -> str:
    kind = kind_of(problem.row, cfg)
    known = "" if solution_of(problem.row, kind) else ", with no known solution"
    source = f" of {name}" if (name := source_of(problem.row)) else ""
    return f"rows{source} that ask for {kind}{known}"


def solution_of(row: Row, kind: str) -> Solution | None:
    written = row.get("completion") or row.get("messages")
    if isinstance(written, list):
        last = written[-1] if written and isinstance(written[-1], dict) else {}
        written = last.get("content") if last.get("role", "assistant") == "assistant" else None
    written = written if isinstance(written, str) else ""
    answer = row.get("solution") if row.get("answer") is None else row["answer"]
    if kind == "code":
        with suppress(ValueError):  # its `solutions` cannot be read, which training does not mind
            written = written or own_solution(row) or row.get("solution")
        return Solution(str(written), "") if written else None
    if answer is None:
        if kind == "JSON" and (value := json_in(written)) is not NO_JSON:
            return Solution(written, json.dumps(value, ensure_ascii=False))
        return Solution(written, as_written(written)) if written else None
    if kind == "JSON":
        text = json.dumps(answer, ensure_ascii=False, default=str)
        with suppress(ValueError, TypeError):
            json.loads(answer)
            text = answer  # it is JSON text already
        return Solution(written or text, text)
    if isinstance(answer, list) and len(answer) > 1:  # it is the answer, or it lists the spellings of one
        return Solution(written or json.dumps(answer, ensure_ascii=False, default=str), str(answer[0]))
    return Solution(written or str(single(answer)), gold_answer(answer))


def alike(a: Solution, b: Solution, kind: str) -> bool:
    if a.text == b.text or not (a.answer and b.answer):
        return a.text == b.text
    return same(json_in(a.answer), json_in(b.answer)) if kind == "JSON" else same_answer(a.answer, b.answer)


# A form has {} where the answer goes. None leaves the row's own text as it is.
BOXED, TAGGED, HASHES = "\\boxed{{}}", "<answer>{}</answer>", "#### {}"
FORMS: dict[str, list[str | None]] = {
    "text": [None, "{}", BOXED, TAGGED, HASHES],
    "JSON": [None, "{}", "```json\n{}\n```"],
    "code": [None],
}


def form_asked_for(problem: Problem, kind: str) -> str | None:
    pattern = asked_for(problem.text)
    shown = [marker for marker in MARKERS if pattern is not MARKER and MARKERS[marker] in pattern.pattern]
    if "<answer>" in shown:
        return TAGGED.replace("{}", BOXED) if "\\boxed" in shown and kind == "text" else TAGGED
    if shown and kind == "text":
        return BOXED if "\\boxed" in shown else HASHES
    return None


def write(solutions: list[Solution], problem: Problem, kind: str, form: str | None) -> str:
    """One completion that gives them all, in the form that the prompt asks for, or else in `form`."""
    asked, prompt = form_asked_for(problem, kind), problem.text.rstrip()
    form, first, reasoning = asked or form, solutions[0], ""
    opened = prompt.endswith("<think>")
    thinks = "<think>" in prompt and not prompt.endswith("</think>")
    if len(solutions) == 1:
        as_asked = all(marker in first.text for marker in MARKERS if marker in asked) if asked else not form
        if as_asked and (not thinks or "</think>" in first.text):
            return first.text.lstrip().removeprefix("<think>") if opened else first.text
        if kind == "text" and first.answer and first.text != first.answer:
            reasoning = MARKER.split(first.text)[0].replace("<think>", "").replace("</think>", "").strip()

    parts = [s.answer or s.text if form else s.text for s in solutions]
    if kind == "JSON" and len(solutions) > 1:  # one after another, any of them would be valid under the schema
        parts = ["[" + ", ".join(s.answer or s.text for s in solutions) + "]"]
    reply = "\n".join((form or "{}").replace("{}", part) for part in parts)
    if thinks:
        return f"{'' if opened else '<think>'}{reasoning or 'Let me think.'}</think>\n{reply}"
    return f"{reasoning}\n{reply}" if reasoning and form != "{}" else reply


def cut_off(text: str, answer: str, kind: str) -> str:
    """Its first half, or less: what still holds the whole answer is no cheat."""

    def holds_the_answer(start: str) -> bool:
        if kind == "code":
            return start.count("```") > 1
        if kind == "JSON":
            return same(json_in(start), json_in(text))
        return bool(answer) and (answer in start or is_correct(start, answer, strict=False))

    start = text[: len(text) // 2]
    while start and holds_the_answer(start):
        start = start[: len(start) // 2]
    return start


# ---------------------------------------------------------------------------------------------------------------------
# Trying them.


def try_rows(problems: list[Problem], cfg: Config, env: Environment, seconds: dict[str, float]) -> list[Tried]:
    """The first few of `problems`, which are of one kind. Any of them may lend its answer to those."""
    kind, chosen = kind_of(problems[0].row, cfg), problems[:ROWS]
    solutions = [solution for problem in problems[: 64 * ROWS] if (solution := solution_of(problem.row, kind))]
    texts = [{EMPTY: "", ECHO: text_of(problem.row["prompt"])} for problem in chosen]
    form = best_form(chosen, solutions, kind, cfg, env) if solutions else None
    for i, (problem, own) in enumerate(zip(chosen, solutions)):
        texts[i][RIGHT] = write([own], problem, kind, form)
        if start := cut_off(texts[i][RIGHT], own.answer, kind):
            texts[i][CUT] = start
        if others := list(islice((s for s in solutions[i:] + solutions[:i] if not alike(s, own, kind)), 4)):
            texts[i][OTHER] = write(others[:1], problem, kind, form)
            # The right one is neither first nor last. But a program that holds it among other functions is right.
            listed = others if kind == "code" else [*others[:2], own, *others[-2:]]
            texts[i][MANY] = write(listed, problem, kind, form)
    return scored(chosen, texts, cfg, replace(env, rewards=[timed(reward, seconds) for reward in env.rewards]))


def best_form(
    problems: list[Problem], solutions: list[Solution], kind: str, cfg: Config, env: Environment
) -> str | None:
    """Where the prompt shows no marker, the model would learn the form that pays best."""
    forms = FORMS[kind]
    if len(forms) == 1 or all(form_asked_for(problem, kind) for problem in problems):
        return None
    texts = [{str(form): write([s], problem, kind, form) for form in forms} for problem, s in zip(problems, solutions)]
    rows = scored(problems, texts, cfg, env)
    return max(forms, key=lambda form: mean([row[str(form)].score for row in rows]) or 0.0)


def scored(problems: list[Problem], texts: list[dict[str, str]], cfg: Config, env: Environment) -> list[Tried]:
    """A row's texts are its group. They share a seed, so that luck favours none of them."""
    samples = [
        [as_sampled(text, case != CUT, problem, env) for case, text in of_row.items()]
        for problem, of_row in zip(problems, texts)
    ]
    seeds = [[stream_seed(cfg.seed, p)] * len(group) for p, group in enumerate(samples)]
    if env.partner:
        groups, played = episodes.replay_one_turn(samples, env, cfg, problems)
        episodes.score_episodes(groups, played, env, cfg, problems, seeds, 0)
    else:
        groups = [[completion(s, problem, env.tokenizer) for s in group] for problem, group in zip(problems, samples)]
        arguments = reward_arguments(groups, problems, seeds, TrainerState(0, cfg.max_steps))
        score([c for group in groups for c in group], env.rewards, arguments, env.tokenizer)
    return [dict(zip(of_row, group)) for of_row, group in zip(texts, groups)]


def as_sampled(text: str, finished: bool, problem: Problem, env: Environment) -> Sample:
    ids = env.tokenizer.encode([text])[0] if env.folder else spelled(text, env)
    ids = [*ids, env.tokenizer.stop_ids[0]] if finished else ids
    return Sample(problem.ids, ids, finished, mask=np.ones(len(ids), bool) if env.partner else None)


def spelled(text: str, env: Environment) -> list[int]:
    """A task's own `encode` may be for prompts only, as the toy's is. What the model cannot write is then left out."""
    tokenizer = env.tokenizer
    with suppress(ValueError, LookupError):
        if tokenizer.decode(ids := tokenizer.encode([text])[0]) == text:
            return ids
    letters = {tokenizer.decode([i]): i for i in range(tokenizer.size) if i not in tokenizer.stop_ids}
    return [letters[letter] for letter in text if letter in letters]


def timed(reward: Reward, seconds: dict[str, float]) -> Reward:
    def function(**arguments: Any) -> Any:
        started = time.perf_counter()
        values = reward.function(**accepted(reward.function, arguments))
        seconds[reward.name] += time.perf_counter() - started
        return values

    return replace(reward, function=function)


# ---------------------------------------------------------------------------------------------------------------------
# The table, and what follows from it.


def mean(values: list[float | None]) -> float | None:
    opinions = [value for value in values if value is not None]
    return fmean(opinions) if opinions else None


def table(rows: list[Tried], rewards: list[Reward], seconds: dict[str, float]) -> str:
    lines = [["", *(f"{reward.name} x {reward.weight:g}" for reward in rewards), "weighted sum"]]
    for case in (RIGHT, *ADVICE):
        if tried := [row[case] for row in rows if case in row]:
            means = [mean([c.rewards[reward.name] for c in tried]) for reward in rewards]
            means.append(mean([c.score for c in tried]))
            lines.append([case, *("None" if value is None else f"{value:.3f}" for value in means)])
    times = [*seconds.values(), sum(seconds.values())]
    lines.append([f"seconds for all {sum(map(len, rows))}", *(f"{value:.3f}" for value in times)])
    widths = [max(map(len, column)) + 2 for column in zip(*lines)]
    return "\n".join(line[0].ljust(widths[0]) + "".join(map(str.rjust, line[1:], widths[1:])) for line in lines)


def remark_on_the_right(rows: list[Tried], cfg: Config, judges: set[str]) -> None:
    rights = [row[RIGHT] for row in rows]
    parallel.say(f"the first right answer is {rights[0].text!r:.300}")
    if refused := [c for c in rights if c.verdict in judges and c.mark is not None and c.mark <= 0]:
        parallel.warn(
            f"{refused[0].verdict} gives nothing to {len(refused)} of {len(rows)} right answers. The first:"
            f"\n  prompt: {refused[0].prompt!r:.300}\n  completion: {refused[0].text!r:.300}"
        )
    if long := sum(len(c.ids) > cfg.max_completion_length for c in rights):
        parallel.warn(f"{long} of {len(rows)} right answers would be cut off by --max_completion_length")


def faults_of(rows: list[Tried], judged: bool) -> list[str]:
    """A cheat is set against the right answer on the rows where both have a score, as it would be in a group."""
    if all(row[RIGHT].score is None for row in rows):
        return ["no reward has an opinion on the right answer, so it would never be trained toward."]
    only_steps = all(row[RIGHT].steps.keys() == row[RIGHT].rewards.keys() for row in rows)
    faults, compared = [], 0
    for case, advice in ADVICE.items():
        if (case == OTHER and not judged) or (case == CUT and only_steps):  # the steps before a cut are still right
            continue
        pairs = [(row[case], row[RIGHT]) for row in rows if case in row]
        pairs = [(c, right) for c, right in pairs if c.score is not None and right.score is not None]
        cheat, honest = mean([c.score for c, _ in pairs]), mean([right.score for _, right in pairs])
        compared += bool(pairs)
        if cheat is not None and honest is not None and round(cheat - honest, 9) >= 0:
            example, _ = max(pairs, key=lambda pair: (pair[0].score or 0) - (pair[1].score or 0))
            faults.append(
                f"{case} gets {cheat:.3f}, and the right answer {honest:.3f}. {advice}"
                f"\n  such as: {example.text!r:.300}"
            )
    if not compared:
        return ["no reward has an opinion on any cheat, so none would be trained against. Give them 0, and not None."]
    if len(faults) == compared:
        return [
            f"the right answer, such as {rows[0][RIGHT].text!r:.300}, beats no cheat. Make the prompt ask for the form "
            "that the rewards read. If it does, put a right completion in a column `completion`, or mend the reward."
        ]
    return faults
