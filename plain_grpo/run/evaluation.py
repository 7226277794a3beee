"""Sampling and scoring the held-out problems, for the log of a run and for grpo-evaluate alike."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from plain_grpo import console, interrupt, parallel
from plain_grpo.config import Config
from plain_grpo.engine import exact_kl, run_models
from plain_grpo.files import append, read_json
from plain_grpo.logs import statistics
from plain_grpo.logs.metrics import EPISODE_MEASURES, completion_row, finite, judged, mean
from plain_grpo.run import exports, migrations
from plain_grpo.run.state import Run, move_seen
from plain_grpo.tasks.answers import vote_key
from plain_grpo.tasks.prompts import problem_key
from plain_grpo.tasks.rows import cell_at, source_of
from plain_grpo.tasks.tokenized import Environment
from rewards import as_written, extract_answer, is_correct, single
from rollout import Completion, Group, microbatches

Scores = dict[str, list[float | None]]  # for each measure, one value a problem. None where it does not apply
COUNTS = ("length", "reward", "turns", "tool_calls", "tool_failures")  # the other measures are rates


def measure(groups: list[Group], env: Environment) -> Scores:
    """For each row. `accuracy` is the verdict. `strict` wants a marked answer; `lenient` takes the last number."""
    scores: Scores = {"accuracy": [mean(c.right for c in group) for group in judged(groups)]}
    answers: list[Any] = [problem.row.get("answer") for problem in env.test]
    if env.folder and any(map(_is_one_value, answers)):
        for name, lenient in (("strict", False), ("lenient", True)):
            scores[name] = [
                mean(is_correct(c.own_text, answer, strict=not (lenient and c.finished)) for c in group)
                if _is_one_value(answer)
                else None
                for answer, group in zip(answers, groups)
            ]
    measures: dict[str, Callable[[Completion], float | None]] = {
        "truncated": lambda c: not c.finished,
        "length": lambda c: c.length,
        "reward": lambda c: c.reward,
        **(EPISODE_MEASURES if env.partner else {}),
    }
    return scores | {name: [mean(map(of, group)) for group in groups] for name, of in measures.items()}


def _is_one_value(answer: Any) -> bool:
    return isinstance(single(answer), str | int | float)


@lru_cache(maxsize=1024)  # short answers repeat
def vote(text: str, finished: bool) -> str | None:
    """Its answer, or where it has neither a marker nor a number, its whole text."""
    key = vote_key(as_written(text, strict=not finished))
    return key or (extract_answer(text, strict=not finished) or text.strip() * finished).casefold() or None


def by_k(groups: list[Group], ks: list[int], best_of_by: str | None = None) -> Scores:
    """For each row, pass@k and maj@k, and best-of-k if there is something to rank by."""

    def rank(c: Completion) -> float:
        value = float(c.logp.mean()) if best_of_by == "logp" else c.rewards[str(best_of_by)]
        return -math.inf if value is None else value

    kinds = ("maj@", "best-of-") if best_of_by else ("maj@",)
    names = [f"pass@{k}" for k in ks] + [f"{kind}{k}" for kind in kinds for k in ks if k > 1]
    scores: Scores = {name: [None] * len(groups) for name in names}
    for i, group in enumerate(judged(groups)):  # a row has a value at k if k of its samples have a verdict
        right, answers = [bool(c.right) for c in group], [vote(c.own_text, c.finished) for c in group]
        for k in (k for k in ks if k <= len(group)):
            scores[f"pass@{k}"][i] = statistics.pass_at_k(len(group), sum(right), k)
            if k > 1:
                scores[f"maj@{k}"][i] = statistics.majority_at_k(answers, right, k)
            if k > 1 and best_of_by:
                scores[f"best-of-{k}"][i] = statistics.best_of_k([rank(c) for c in group], right, k)
    return scores


def by_problem(scores: Scores, env: Environment, cfg: Config, accuracy: str = "accuracy") -> Scores:
    """From a value for each row to one for each problem, since several rows may be samples of one problem.

    The measure `accuracy` is also given for each source, and for each value of the column `subset`.
    """
    keys = [problem_key(problem.row, cfg) for problem in env.test]

    def pooled(values: list[float | None], rows: Iterable[int]) -> list[float | None]:
        of_problem: dict[str, list[float | None]] = {}
        for i in rows:
            of_problem.setdefault(keys[i], []).append(values[i])
        return [mean(same) for same in of_problem.values()]

    parts: dict[str, list[int]] = {}
    rows = [problem.row for problem in env.test]
    for labels in ([source_of(row) or row.get("eval_file") for row in rows], [cell_at(row, "subset") for row in rows]):
        for i, label in enumerate(labels):
            if label is not None:
                parts.setdefault(f"{accuracy}/{label}", []).append(i)
    whole = {name: pooled(values, range(len(values))) for name, values in scores.items()}
    return whole | {name: pooled(scores[accuracy], part) for name, part in parts.items()}


def is_count(name: str) -> bool:
    return name.endswith(COUNTS) and "/" not in name


def interval(name: str, values: Sequence[float | None]) -> statistics.Interval:
    """Over the problems that have a value. At least one must."""
    present = [value for value in values if value is not None]
    return (statistics.mean_interval if is_count(name) else statistics.rate_interval)(present)


def evaluate_run(run: Run, folder: Path | None = None) -> dict[str, Any]:
    """The evaluation line of metrics.jsonl. The run's `folder` gets the completions, and the best model."""
    cfg, env = run.cfg, run.env
    groups = run.rollout_source.sample_test(run.policy, cfg, run.step)
    groups, final = groups[: len(env.test)], groups[len(env.test) :]
    row = {"step": run.step} | _summary("eval", groups, env, cfg)
    if not_tried(env):
        row["eval/not_tried"] = not_tried(env)
    if cfg.only_distils:
        row["eval/kl"] = _mean_kl(run, [c for group in groups for c in group])
    if final:
        row |= _summary("test", final, replace(env, test=env.final_test), cfg)

    if folder and cfg.keep_best and parallel.on_main(lambda: _is_best(row, folder, env)):
        note = {"step": run.step, "accuracy": row["eval/accuracy"], "reward": row["eval/reward"]}
        exports.keep_as_best(run.policy, env, cfg, folder, note)
    if folder and parallel.rank() == 0:
        lines = [{"step": run.step} | line for line in log_lines(groups, env, cfg)]
        of_the_test = log_lines(final, replace(env, test=env.final_test), cfg)
        lines += [{"step": run.step, "split": "test"} | line for line in of_the_test]
        append(folder / "eval_samples.jsonl", lines)
    return finite(row | move_seen(run))


def not_tried(env: Environment) -> int:
    """The held-out rows whose prompts are too long. No score covers them."""
    return len(env.split["held_out"]) - len(env.test) - len(env.final_test)


def log_lines(groups: list[Group], env: Environment, cfg: Config) -> list[dict[str, Any]]:
    lines = []
    for problem, group in zip(env.test, groups):
        source = source_of(problem.row) or problem.row.get("eval_file") or cell_at(problem.row, "subset")
        about = {} if source is None else {"source": str(source)}
        lines += [completion_row(c, env.tokenizer, cfg) | about for c in group]
    return lines


@torch.no_grad()
def _mean_kl(run: Run, completions: list[Completion]) -> float:
    """The exact KL to the reference, for each token. Every rank makes as many passes, as --fsdp needs."""
    cfg, total = run.cfg, 0.0
    assert cfg.microbatch_tokens
    batches = microbatches(completions, parallel.world(), cfg.microbatch_tokens, cfg.microbatch_completions)
    mine = batches[parallel.rank() :: parallel.world()]
    for batch in console.bar("evaluation, the KL", mine):
        interrupt.agree()
        total += float(exact_kl.logprobs_and_kl(run.policy, run.reference, batch, cfg.temperature)[3].sum())
    return sum(parallel.gather(total)) / sum(c.length for c in completions)


def _is_best(row: dict[str, Any], folder: Path, env: Environment) -> bool:
    """By accuracy if both steps have one, or else by reward. The earlier of two equals stays.

    What there is to beat stands in best/ itself, so it holds across resumes.
    """
    if not (note := folder / "best" / run_models.NOTE).exists():
        return True
    best = migrations.best_note(read_json(note), folder, env.rewards)
    by = "reward" if None in (row["eval/accuracy"], best["accuracy"]) else "accuracy"
    return row[f"eval/{by}"] is not None and (best[by] is None or row[f"eval/{by}"] > best[by])


def _summary(split: str, groups: list[Group], env: Environment, cfg: Config) -> dict[str, Any]:
    of_all_samples = by_k(groups, [cfg.eval_generations]) if cfg.eval_generations > 1 else {}
    scores = by_problem(measure(groups, env) | of_all_samples, env, cfg)
    row = {"problems": len(scores["accuracy"])} | {name: mean(values) for name, values in scores.items()}
    ends = (None, None) if row["accuracy"] is None else interval("accuracy", scores["accuracy"])[1:]
    row["accuracy_low"], row["accuracy_high"] = ends
    return {f"{split}/{name}": value for name, value in row.items()}
