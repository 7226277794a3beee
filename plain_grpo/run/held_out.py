"""Sampling and scoring the held-out problems, for the log of a run and for evaluation.py alike."""

from typing import Any

from plain_grpo.completion import Group
from plain_grpo.config import Config
from plain_grpo.engine.generation import Sampler, up_to_date
from plain_grpo.run import eval_statistics
from plain_grpo.run.metrics import finite, mean
from plain_grpo.run.state import Run
from plain_grpo.tasks.reward_calls import TrainerState
from plain_grpo.tasks.tokenized import Environment

from rewards import is_correct
from rollout import sample_groups, sampling_at

Scores = dict[str, list[float]]  # for each measure, one value a problem
COUNTS = ("length", "reward")  # the other measures are rates


def sample_test(
    sampler: Sampler, env: Environment, cfg: Config, n: int, temperature: float, step: int = 0
) -> list[Group]:
    """The random streams are evaluation's own, and the same at every step and for every model."""
    sampling = sampling_at(temperature, env, cfg)
    return sample_groups(sampler, env, env.test, n, sampling, (cfg.seed, "eval"), TrainerState(step, cfg.max_steps))


def measure(groups: list[Group], env: Environment) -> Scores:
    """`accuracy` is the first reward's verdict. `strict` wants a marked answer; `lenient` takes the last number."""
    measures: dict[str, Any] = {"accuracy": lambda c, row: c.right}
    if env.folder and all(isinstance(problem.row.get("answer"), str) for problem in env.test):
        measures["strict"] = lambda c, row: is_correct(c.text, row["answer"])
        measures["lenient"] = lambda c, row: is_correct(c.text, row["answer"], strict=not c.finished)
    measures["truncated"] = lambda c, row: not c.finished
    measures["length"] = lambda c, row: len(c.ids)
    measures["reward"] = lambda c, row: c.reward
    return {
        name: [mean(function(c, problem.row) for c in group) or 0.0 for problem, group in zip(env.test, groups)]
        for name, function in measures.items()
    }


def interval(name: str, values: list[float]) -> eval_statistics.Interval:
    return (eval_statistics.mean_interval if name.endswith(COUNTS) else eval_statistics.rate_interval)(values)


def evaluate_run(run: Run) -> dict[str, Any]:
    """The evaluation line of metrics.jsonl."""
    cfg, env = run.cfg, run.env
    with up_to_date(run.sampler, run.learner.policy, run.step):
        groups = sample_test(run.sampler, env, cfg, cfg.eval_generations, cfg.eval_temperature, run.step)
    scores = measure(groups, env)
    row = {"step": run.step, "eval/problems": len(groups)} | {
        f"eval/{name}": mean(values) for name, values in scores.items()
    }
    _, row["eval/accuracy_low"], row["eval/accuracy_high"] = interval("accuracy", scores["accuracy"])
    subsets = [problem.row.get("subset") for problem in env.test]
    for subset in dict.fromkeys(str(s) for s in subsets if s is not None):
        row[f"eval/accuracy/{subset}"] = mean(x for x, s in zip(scores["accuracy"], subsets) if str(s) == subset)
    return finite(row)
