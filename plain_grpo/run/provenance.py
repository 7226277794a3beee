"""Whether data that a command takes over from a run is still that run's data."""

from dataclasses import replace
from typing import Any

from plain_grpo.base.errors import UserError
from plain_grpo.config import Config
from plain_grpo.run.folder import TASK_SETTINGS, settings_of
from plain_grpo.tasks.prompts import make_problems
from plain_grpo.tasks.sft_targets import with_replies
from plain_grpo.tasks.tokenized import Environment, digest, model_environment, split_digest

from task import Task, task_module

_OTHER_ROWS = {"task", "data", "eval_data", "answer_column", "prompt_column"}  # flags that ask for other data


def check_runs_data(flags: dict[str, Any], models: list[str], cfg: Config, env: Environment, task: Task) -> None:
    """`flags` are those that were given. A file of the same name is not enough: the fingerprints must match."""
    if _OTHER_ROWS & flags.keys() or not (found := settings_of(models)) or task.tokenizer:
        return
    model, run = found
    defaults = Config()  # for the settings that are newer than the run
    own = replace(cfg, **{name: run.get(name, getattr(defaults, name)) for name in (*TASK_SETTINGS, "eval_every")})
    own = replace(own, hold_out=own.eval_every > 0 if own.hold_out is None else own.hold_out)
    if (own.eval_size, own.hold_out, own.reward_funcs) != (cfg.eval_size, cfg.hold_out, cfg.reward_funcs):
        task = task_module(own.task).load(own)  # these shape the rows, so they are read again as the run read them

    changed = None
    if not same_split(task, run):
        changed = cfg.data
    elif env.test and run["fingerprint"]["eval_data"] != digest([]):
        rows = task.test if isinstance(own.eval_data, list) else task.test[: own.eval_size]
        theirs = model_environment(replace(own, model=model), task)
        problems = make_problems(rows, "evaluation", own, theirs.tokenizer, theirs.architecture.context)
        if run["fingerprint"]["eval_data"] != digest(problem.row for problem in problems):
            changed = str(cfg.eval_data or cfg.data)
    if changed:
        raise UserError(
            f"{changed} is not the data of {model}: it has changed, or is another file of that name. "
            "Start from the folder that the run started in, or name the data with --data or --eval_data."
        )


def same_split(task: Task, run: dict[str, Any]) -> bool:
    """Whether the task's training prompts are those of the run with these settings."""
    if "completion_column" in run:  # a run of sft.py
        task = with_replies(task, run["completion_column"], run.get("prompt_column"), bool(run.get("interaction")))
    return split_digest(task.train) == run["fingerprint"]["split"]
