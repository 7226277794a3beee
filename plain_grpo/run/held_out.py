"""Sampling and scoring the held-out problems, for the log of a run and for grpo-evaluate alike."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plain_grpo import parallel
from plain_grpo.config import Config
from plain_grpo.engine.generation import Sampler, up_to_date
from plain_grpo.run import eval_statistics, exports
from plain_grpo.run.folder import append
from plain_grpo.run.metrics import EPISODE_MEASURES, completion_row, finite, mean
from plain_grpo.run.rollouts import sample_function
from plain_grpo.run.state import Run
from plain_grpo.tasks.file_task import NEED_AN_ANSWER
from plain_grpo.tasks.tokenized import Environment
from rewards import is_correct, single
from rollout import Completion, Group, sample_groups

Scores = dict[str, list[float]]  # for each measure, one value a problem
COUNTS = ("length", "reward", "turns", "tool_calls", "tool_failures")  # the other measures are rates


def sample_test(
    sampler: Sampler, env: Environment, cfg: Config, n: int, temperature: float, step: int = 0
) -> list[Group]:
    """The random streams are evaluation's own, and the same at every step and for every model."""
    return sample_groups(sample_function(sampler, env, cfg), env.test, n, temperature, (cfg.seed, "eval"), step)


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
    if run.overlap:
        groups = run.overlap.sample_test(run.step)
    else:
        with up_to_date(run.sampler, run.policy, run.step):
            groups = sample_test(run.sampler, env, cfg, cfg.eval_generations, cfg.eval_temperature, run.step)
    scores = by_problem(measure(groups, env), env)
    row: dict[str, Any] = {"step": run.step, "eval/problems": len(scores["accuracy"])}
    row |= {f"eval/{name}": mean(values) for name, values in scores.items()}
    _, row["eval/accuracy_low"], row["eval/accuracy_high"] = interval("accuracy", scores["accuracy"])

    completions = [c for group in groups for c in group]
    if folder and not run.verdict_doubted and (message := disagreement(completions, cfg)):
        run.verdict_doubted = True
        parallel.warn(message)
    if folder and cfg.keep_best:
        exports.keep_if_best(run.policy, env, cfg, folder, run.step, row["eval/accuracy"])
    if folder and parallel.rank() == 0:
        append(folder / "eval_samples.jsonl", [{"step": run.step} | completion_row(c) for c in completions])
    return finite(row)


# ---------------------------------------------------------------------------------------------------------------------
# Saying which reward decides what is right, and noticing when that looks like a mistake.


def describe_rewards(env: Environment) -> str:
    weights = ", ".join(f"{reward.weight:g} x {reward.name}" for reward in env.rewards)
    others = " (--accuracy_reward names another)" * (len(env.rewards) > 1)
    return f"rewards: {weights}\nthe verdict is `{env.verdict}`: above 0.5 counts as right{others}"


def disagreement(completions: list[Completion], cfg: Config) -> str | None:
    """A warning if the verdict's reward and the built-in verifier seldom call the same completions right."""
    judged = [c for c in completions if isinstance(single(c.answer), str | int | float) and c.finished]
    name = judged[0].verdict if judged else None
    if name is None or name in NEED_AN_ANSWER or cfg.task == "copy":
        return None
    strict, right = [c for c in judged if is_correct(c.own_text, c.answer)], [c for c in judged if c.right]
    missed = sum(not c.right for c in strict)
    too_kind = sum(not is_correct(c.own_text, c.answer, strict=False) for c in right)  # a reward may not want a marker
    if 2 * missed <= len(strict) and 2 * too_kind <= len(right):
        return None
    return (
        f"the verdict and `strict` disagree: the reward `{name}` calls {len(right)} of {len(judged)} finished "
        f"completions right, by being above 0.5, and {len(strict)} have the right marked answer. Accuracy follows that "
        "reward; --accuracy_reward names another."
    )
