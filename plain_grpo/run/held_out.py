"""Sampling and scoring the held-out problems, for the log of a run and for evaluation.py alike."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plain_grpo.base import parallel
from plain_grpo.completion import Group
from plain_grpo.config import Config
from plain_grpo.engine.generation import Sampler, up_to_date
from plain_grpo.run import eval_statistics, exports, verdict
from plain_grpo.run.folder import append
from plain_grpo.run.metrics import EPISODE_MEASURES, completion_row, finite, mean
from plain_grpo.run.state import Run
from plain_grpo.tasks.reward_calls import TrainerState
from plain_grpo.tasks.tokenized import Environment
from plain_grpo.text.answers import single

from rewards import is_correct
from rollout import sample_groups, sampling_at

Scores = dict[str, list[float]]  # for each measure, one value a problem
COUNTS = ("length", "reward", "turns", "tool_calls", "tool_failures")  # the other measures are rates


def sample_test(
    sampler: Sampler, env: Environment, cfg: Config, n: int, temperature: float, step: int = 0
) -> list[Group]:
    """The random streams are evaluation's own, and the same at every step and for every model."""
    sampling = sampling_at(temperature, env, cfg)
    return sample_groups(sampler, env, env.test, n, sampling, (cfg.seed, "eval"), TrainerState(step, cfg.max_steps))


def measure(groups: list[Group], env: Environment) -> Scores:
    """For each row. `accuracy` is the verdict. `strict` wants a marked answer; `lenient` takes the last number."""
    measures: dict[str, Any] = {"accuracy": lambda c, row: c.right}
    if env.folder and all(isinstance(single(problem.row.get("answer")), str | int | float) for problem in env.test):
        measures["strict"] = lambda c, row: is_correct(c.own_text, row["answer"])
        measures["lenient"] = lambda c, row: is_correct(c.own_text, row["answer"], strict=not c.finished)
    measures["truncated"] = lambda c, row: not c.finished
    measures["length"] = lambda c, row: c.length
    measures["reward"] = lambda c, row: c.reward
    if env.partner:
        measures |= {name: lambda c, row, of=of: of(c) for name, of in EPISODE_MEASURES.items()}
    return {
        name: [mean(function(c, problem.row) for c in group) or 0.0 for problem, group in zip(env.test, groups)]
        for name, function in measures.items()
    }


def by_problem(scores: Scores, env: Environment, accuracy: str = "accuracy") -> Scores:
    """From a value for each row to one for each problem. Rows with equal prompts are samples of one problem.

    The measure `accuracy` is also given for each value of the columns `eval_file` and `subset`.
    """

    def pooled(values: list[float], rows: Iterable[int]) -> list[float]:
        of_prompt: dict[str, list[float]] = {}
        for i in rows:
            of_prompt.setdefault(env.test[i].text, []).append(values[i])
        return [sum(same) / len(same) for same in of_prompt.values()]

    parts: dict[str, list[int]] = {}
    for column in ("eval_file", "subset"):
        for i, problem in enumerate(env.test):
            if problem.row.get(column) is not None:
                parts.setdefault(f"{accuracy}/{problem.row[column]}", []).append(i)
    whole = {name: pooled(values, range(len(values))) for name, values in scores.items()}
    return whole | {name: pooled(scores[accuracy], rows) for name, rows in parts.items()}


def is_count(name: str) -> bool:
    return name.endswith(COUNTS) and "/" not in name


def interval(name: str, values: list[float]) -> eval_statistics.Interval:
    return (eval_statistics.mean_interval if is_count(name) else eval_statistics.rate_interval)(values)


def evaluate_run(run: Run, folder: Path | None = None) -> dict[str, Any]:
    """The evaluation line of metrics.jsonl. The run's `folder` gets the completions, and the best model."""
    cfg, env = run.cfg, run.env

    def here() -> list[Group]:
        with up_to_date(run.sampler, run.learner.policy, run.step):
            return sample_test(run.sampler, env, cfg, cfg.eval_generations, cfg.eval_temperature, run.step)

    groups = run.sampler.lag.sample_test(here) if run.sampler.lag else here()
    scores = by_problem(measure(groups, env), env)
    row: dict[str, Any] = {"step": run.step, "eval/problems": len(scores["accuracy"])}
    row |= {f"eval/{name}": mean(values) for name, values in scores.items()}
    _, row["eval/accuracy_low"], row["eval/accuracy_high"] = interval("accuracy", scores["accuracy"])

    completions = [c for group in groups for c in group]
    if folder and not run.verdict_doubted and (message := verdict.disagreement(completions, cfg)):
        run.verdict_doubted = True
        parallel.warn(message)
    if folder and cfg.keep_best:
        exports.keep_if_best(run.learner.policy, env, cfg, folder, run.step, row["eval/accuracy"])
    if folder and parallel.rank() == 0:
        append(folder / "eval_samples.jsonl", [{"step": run.step} | completion_row(c) for c in completions])
    return finite(row)
