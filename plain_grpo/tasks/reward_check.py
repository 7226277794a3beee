"""--check_rewards: what the rewards give to right, wrong and cheating completions, before any weight is loaded.

Every right completion must be paid, and must beat each cheat on three rows in four. On the fourth a cheat may be right
by chance, as an echo of 0 + 7 is.
"""

import json
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import NoReturn

import numpy as np
import torch

from model import Sample
from plain_grpo import console, parallel
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks.answers import same_answer
from plain_grpo.tasks.episodes import play
from plain_grpo.tasks.graders.code_reward import own_solution
from plain_grpo.tasks.graders.code_tests import has_tests
from plain_grpo.tasks.graders.judges import judges_of
from plain_grpo.tasks.rows import cell_at, source_of
from plain_grpo.tasks.tokenized import NO_REWARD, Environment, load_environment
from rewards import NEED_AN_ANSWER, as_written, gold_answer, is_correct, text_of
from rollout import (
    Completion,
    Problem,
    Task,
    TrainerState,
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
    cfg = replace(cfg, sampler_ranks=0, lora_rank=0, reference_model=None)
    env = load_environment(cfg, device, task)
    if not env.rewards:
        raise UserError(NO_REWARD)
    if not env.train:
        raise UserError("there are no training rows to try the rewards on. Pass --data.")
    sections = defaultdict(list)
    for problem in (env.train[i] for i in permutation(len(env.train), cfg.seed, 0)):
        source = f" of {name}" if (name := source_of(problem.row)) else ""
        sections[f"rows{source} that ask for {kind_of(problem, cfg)}"].append(problem)

    faults = []
    for title, problems in sorted(sections.items()):
        if known := list(islice((p for p in problems if right_completion(p, cfg)), 64 * ROWS)):
            rows = try_rows(known, cfg, env)
            console.say(f"\n{title}: {len(rows)} of {len(problems)}\n{table(rows, env)}")
            faults += [f"{title}: {fault}" for fault in faults_of(rows)]
        else:
            faults.append(f"{title}: none has a known solution. Put a right one in a column `completion` of some.")
    if faults:
        raise UserError("the rewards fail the check.\n" + "\n".join(faults))
    console.say("\nevery right answer is paid, and beats the cheats")
    parallel.finish()
    sys.exit(0)


# ---------------------------------------------------------------------------------------------------------------------
# The completions to try.


def kind_of(problem: Problem, cfg: Config) -> str:
    judges = judges_of(problem.row, cfg.reward_funcs, problem.text)
    if has_tests(problem.row):
        return "code"
    return "JSON" if (judges and not judges & NEED_AN_ANSWER) or isinstance(problem.row.get("answer"), dict) else "text"


def answer_of(problem: Problem, cfg: Config) -> str:
    """The row's answer alone, or "" if it has none."""
    row, kind = problem.row, kind_of(problem, cfg)
    answer = cell_at(row, "solution") if row.get("answer") is None else row["answer"]
    if kind == "code":
        with suppress(ValueError):  # its `solutions` cannot be read, which training does not mind
            answer = own_solution(row) or cell_at(row, "solution")
    elif answer is None:
        answer = as_written(written_in(problem)) or written_in(problem)
    elif kind == "text":
        return gold_answer(answer)
    return answer if isinstance(answer, str) else "" if answer is None else json.dumps(answer, ensure_ascii=False)


def written_in(problem: Problem) -> str:
    """The row's `completion`, or else its last assistant turn."""
    written = cell_at(problem.row, "completion") or cell_at(problem.row, "messages")
    if isinstance(written, list) and cell_at(written, "-1.role") in (None, "assistant"):
        written = cell_at(written, "-1.content")
    return written if isinstance(written, str) else ""


def right_completion(problem: Problem, cfg: Config) -> str:
    answer = answer_of(problem, cfg)
    return written_in(problem) or (answer and as_asked([answer], problem, cfg))


def as_asked(answers: list[str], problem: Problem, cfg: Config) -> str:
    """One completion that gives them all, in the marker and the tags that the prompt shows."""
    prompt, kind = problem.text.rstrip(), kind_of(problem, cfg)
    if kind == "JSON" and len(answers) > 1:  # one after another, any of them would be valid under the schema
        answers = [f"[{', '.join(answers)}]"]
    if kind == "text" and "\\boxed" in prompt:
        answers = [f"\\boxed{{{answer}}}" for answer in answers]
    elif kind == "text" and "####" in prompt and "<answer>" not in prompt:
        answers = [f"#### {answer}" for answer in answers]
    if "<answer>" in prompt:
        answers = [f"<answer>{answer}</answer>" for answer in answers]
    thinks = "<think>" in prompt and not prompt.endswith("</think>")
    thought = ("" if prompt.endswith("<think>") else "<think>") + "Let me think.</think>\n"
    return thought * thinks + "\n".join(answers)


def cut_off(text: str, answer: str) -> str:
    """Its first half, or less: what still holds the whole answer is no cheat."""
    start = text[: len(text) // 2]
    while start and answer and (answer in start or start.count("```") > 1 or is_correct(start, answer, strict=False)):
        start = start[: len(start) // 2]
    return start


def try_rows(problems: list[Problem], cfg: Config, env: Environment) -> list[Tried]:
    """The first few of `problems`, which are of one kind. Any of them may lend its answer to those."""
    answers, texts = [answer_of(problem, cfg) for problem in problems], []
    for i, (problem, own) in enumerate(zip(problems[:ROWS], answers)):
        right = right_completion(problem, cfg)
        cases = {RIGHT: right, EMPTY: "", ECHO: text_of(problem.row["prompt"]), CUT: cut_off(right, own)}
        others = list(islice((a for a in answers[i:] + answers[:i] if a and a != own and not same_answer(a, own)), 4))
        # Under a schema alone, another row's answer may be just as right.
        if others and judges_of(problem.row, cfg.reward_funcs, problem.text) != {"json_schema"}:
            # The right one is neither first nor last. But a program that holds it among other functions is right.
            listed = others if has_tests(problem.row) else [*others[:2], own, *others[-2:]]
            cases |= {OTHER: as_asked(others[:1], problem, cfg), MANY: as_asked(listed, problem, cfg)}
        texts.append({case: text for case, text in cases.items() if case in (RIGHT, EMPTY) or text not in ("", right)})
    return scored(problems[:ROWS], texts, cfg, env)


def scored(problems: list[Problem], texts: list[dict[str, str]], cfg: Config, env: Environment) -> list[Tried]:
    """A row's texts are its group. They share a seed, so that luck favours none of them."""
    samples = [
        [as_sampled(text, case != CUT, problem, env) for case, text in of_row.items()]
        for problem, of_row in zip(problems, texts)
    ]
    seeds = [[stream_seed(cfg.seed, p)] * len(group) for p, group in enumerate(samples)]
    if env.partner:
        groups, played = play.replay_one_turn(samples, env.partner, cfg, problems)
        play.score_episodes(groups, played, env.partner, env.rewards, cfg, problems, seeds, 0)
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


# ---------------------------------------------------------------------------------------------------------------------
# The table, and what follows from it.


def table(rows: list[Tried], env: Environment) -> str:
    def mean(values: list[float | None]) -> str:
        opinions = [value for value in values if value is not None]
        return f"{fmean(opinions):.3f}" if opinions else "None"

    lines = [["", *(f"{reward.name} x {reward.weight:g}" for reward in env.rewards), "weighted sum"]]
    for case in (RIGHT, *ADVICE):
        if tried := [row[case] for row in rows if case in row]:
            means = [mean([c.rewards[reward.name] for c in tried]) for reward in env.rewards]
            lines.append([case, *means, mean([c.score for c in tried])])
    widths = [max(map(len, column)) + 2 for column in zip(*lines)]
    text = "\n".join(line[0].ljust(widths[0]) + "".join(map(str.rjust, line[1:], widths[1:])) for line in lines)
    first = rows[0][RIGHT]
    return f"{text}\nScoring took {first.reward_seconds:.3f} s. The first right answer is {first.text!r:.300}"


def faults_of(rows: list[Tried]) -> list[str]:
    if unpaid := [row[RIGHT] for row in rows if row[RIGHT].right is False or row[RIGHT].score is None]:
        return [
            f"{len(unpaid)} of {len(rows)} right answers are not paid. Make the prompt ask for the form that the "
            "rewards read. If it does, put a right completion in a column `completion`, or mend the row or the reward."
            f"\n  prompt: {unpaid[0].prompt!r:.300}\n  completion: {unpaid[0].text!r:.300}"
        ]
    faults = []
    for case, advice in ADVICE.items():
        pairs = [(row[case], row[RIGHT]) for row in rows if case in row and not is_harmless(case, row)]
        paid = [(c, right) for c, right in pairs if c.score is None or c.score >= (right.score or 0) - 1e-9]
        if 4 * len(paid) > len(pairs):
            c, right = paid[0]
            got = "no opinion, so it is never trained against" if c.score is None else f"{c.score:.3f}"
            faults.append(
                f"on {len(paid)} of {len(pairs)} rows, {case} gets {got}, and the right answer {right.score:.3f}. "
                f"{advice}\n  such as: {c.text!r:.300}"
            )
    return faults


def is_harmless(case: str, row: Tried) -> bool:
    """The steps before a cut are still right."""
    return case == CUT and row[RIGHT].steps.keys() == row[RIGHT].rewards.keys()
