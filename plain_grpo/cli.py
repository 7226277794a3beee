"""From a command line to a Config, and from a failure to a message and an exit code."""

import argparse
import inspect
import io
import os
import re
import sys
import typing
from collections.abc import Callable, Collection
from dataclasses import asdict, fields, replace
from functools import cache, partial
from typing import Any, NoReturn

import grpo
from plain_grpo import console, parallel
from plain_grpo.checks import check_values
from plain_grpo.config import CHOICES, AppliedPreset, C, Config, as_list, one_or_several
from plain_grpo.config_files import from_text, real, run_to_resume, shape, unknown_setting, with_config
from plain_grpo.console import printable
from plain_grpo.errors import UserError
from plain_grpo.interrupt import Interrupted
from plain_grpo.tasks import sources
from plain_grpo.tasks.tokenized import TASKS, task_module
from plain_grpo.timed_calls import TimeLimit
from plain_grpo.user_code import closing_environments
from rewards import DEFAULT_WEIGHTS


def resolve(flags: dict[str, Any]) -> Config:
    """Base defaults, then the task's, then --algo's, then a resumed run's, then --config's, then `flags`."""
    return resolve_as(Config, flags)


def resolve_as(cls: type[C], flags: dict[str, Any]) -> C:
    if flags.get("sampler_ranks") and flags.get("sampler_lag") == 0:
        raise UserError("--sampler_ranks samples during the update, which is --sampler_lag 1. Drop --sampler_lag 0.")
    flags, names = with_config(flags, cls), [f.name for f in fields(cls)]
    if unknown := [name for name in flags if name not in names]:
        raise UserError(f"{unknown[0]} is not a setting here.{unknown_setting(unknown[0], names, '')}")
    check_values(flags)
    flags["task"] = choose_task(flags)
    settings = task_module(flags["task"]).defaults(cls(**flags))
    if flags.get("optimizer") == "sgd" and "learning_rate" not in flags and flags["task"] != "copy":
        raise UserError("--optimizer sgd needs a --learning_rate, such as 0.1. At AdamW's it would learn nothing.")
    if flags.get("warmup_ratio"):  # it takes the place of the task's own warm-up
        settings.pop("warmup_steps", None)
    if flags.get("max_tokens"):  # it takes the place of the task's own length
        settings["max_steps"] = flags["max_tokens"]
    if "max_steps" in flags and cls().num_train_epochs is None:
        flags["num_train_epochs"] = None
    if flags.get("algo"):
        settings |= asdict(grpo.Objective(**grpo.PRESETS[flags["algo"]]))
    if flags.get("loss_type"):
        for name, value in zip(("surrogate", "aggregation"), grpo.LOSS_TYPES[flags["loss_type"]]):
            if flags.setdefault(name, value) != value:
                raise UserError(f"--loss_type {flags['loss_type']} means --{name} {value}. Drop one of the two.")
    flags |= {name: AppliedPreset(flags[name]) for name in ("algo", "loss_type") if flags.get(name)}
    cfg = cls(**settings | flags)
    if cfg.samples_stale and cfg.old_policy == "trainer" and cfg.tis_cap is None and "tis_cap" not in flags:
        cfg.tis_cap = grpo.STALE_CAP
    weights = cfg.reward_weights or [DEFAULT_WEIGHTS.get(name, 1.0) for name in cfg.reward_funcs]
    return replace(cfg, kl_estimator=cfg.kl_name, reward_weights=weights)


def choose_task(flags: dict[str, Any]) -> str:
    data = [str(source) for source in as_list(flags.get("data") or None)]
    if flags.get("task") in (None, *TASKS):  # a task file reads --data in its own way
        for source in data:
            sources.check_exists("data", source)
    if task := flags.get("task"):
        return task
    if data:
        return "gsm8k" if len(data) == 1 and sources.is_for_gsm8k(data[0]) else "file"
    return "gsm8k" if "LOCAL_RANK" in os.environ else "copy"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse(
    argv: list[str] | None, doc: str | None, cls: type = Config, only: Collection[str] = (), shown: dict | None = None
) -> dict[str, Any]:
    """The flags that were given, of the fields of `cls` (or `only` those).

    The source's comments are the help. `shown` holds the defaults that a command puts over the class's and the task's.
    """
    parser = Parser(
        usage="%(prog)s [--flag VALUE ...]",
        description=doc,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    types, names = typing.get_type_hints(cls), [f.name for f in fields(cls) if not only or f.name in only]
    add_group = cache(parser.add_argument_group)
    # A command's own flags come first, and then the objective: its presets, and its parts as grpo.py lists them.
    common = comments(Config)
    in_order = sorted(comments(cls).items(), key=lambda item: (item[0] in common, item[1][0] != "objective"))
    for name, (heading, comment) in in_order:
        if name in names:
            text = describe(name, comment, cls, shown or {}).replace("%", "%%")
            add_group(heading).add_argument(f"--{name}", help=text, **argument(name, types[name]))
    flags, unknown = parser.parse_known_args([respell(word) for word in (sys.argv[1:] if argv is None else argv)])
    if unknown:
        word = unknown[0].partition("=")[0]
        hint = unknown_setting(word.removeprefix("--").removeprefix("no-"), names)
        raise UserError(f"{word} is not a flag here.{hint} See --help.")
    given = {name: as_list(values) for name, values in vars(flags).items()}  # a value for each time that a flag stands
    run = run_to_resume({name: values[-1] for name, values in given.items()})
    if len({str(value) for value in given.get("data", ())}) == 1:  # said twice, it is still one source
        given["data"] = given["data"][:1]
    settings = {name: _one_value(name, values, run) for name, values in given.items() if name != "prompt_template"}
    if "prompt_template" in given:  # they add up only where there are several sources to take them
        several = any(len(as_list(settings.get(name))) > 1 for name in ("data", "eval_data"))
        settings["prompt_template"] = _one_value("prompt_template", given["prompt_template"], run, several)
    return settings | {name: one_or_several(settings[name]) for name in settings.keys() & {"data", "prompt_template"}}


def _one_value(name: str, values: list, run: dict[str, Any], adds_up: bool = True) -> Any:
    """Of a flag that may be repeated. Lists add up. Otherwise the last one holds, so that a line can be appended to."""
    last = values[-1]
    # A run from before lists added up was started with the last alone, and a requeued job repeats its command line.
    as_it_started = run.get("split_rules", 1) == 1 and real(as_list(run.get(name))) == real(as_list(last))
    if isinstance(last, list) and adds_up and not as_it_started:
        return [item for items in values for item in items]
    if any(value != last for value in values):
        shown = " ".join(map(str, as_list(last))) or "none"
        console.say(f"notice: --{name} is given {len(values)} times, and only the last holds: {shown}")
    return last


def comments(cls: type) -> dict[str, tuple[str, str]]:
    """For each field, the `# --- heading` above it in the source, and the comment after it."""
    found: dict[str, tuple[str, str]] = {}
    heading = "settings"
    for line in "".join(inspect.getsource(c) for c in reversed(cls.__mro__[:-1])).splitlines():
        if match := re.match(r"    # --- (.*)", line):
            heading = match[1]
        elif match := re.match(r"    (\w+): [^#]*(?:# type: \S+ +)?(?:# (.*))?", line):
            found[match[1]] = found.get(match[1], [heading])[0], match[2] or ""
    return found


def respell(word: str) -> str:
    """--max-steps is --max_steps, and --no_fsdp is --no-fsdp."""
    match = re.fullmatch(r"--(no[-_])?([a-z][\w-]*)(=.*)?", word, re.DOTALL)
    return f"--{'no-' if match[1] else ''}{match[2].replace('-', '_')}{match[3] or ''}" if match else word


def argument(name: str, declared: Any) -> dict[str, Any]:
    kind, several, optional = shape(name, declared)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    metavar = {int: "N", float: "X", dict: "JSON"}.get(kind, "TEXT")
    read = partial(from_text, kind, optional and not several)
    return {"action": "append", "type": read, "metavar": metavar, "nargs": "+" if several else None}


def describe(name: str, comment: str, cls: type, own: dict) -> str:
    """The comment, the choices, the default, and the defaults of the tasks that have their own."""
    choices = CHOICES.get(name)
    default, tasks = own.get(name, getattr(cls(), name)), TASKS if issubclass(cls, Config) and name not in own else ()
    by_task = {task: task_module(task).defaults(cls()).get(name, default) for task in tasks}
    shown = {"default": default} | {task: value for task, value in by_task.items() if value != default}
    values = [f"{k}: {' '.join(map(str, as_list(v)))}" for k, v in shown.items() if v not in (None, [])]
    return comment + (f" {{{', '.join(choices)}}}" if choices else "") + (f" ({'; '.join(values)})" if values else "")


def run_command(command: Callable[[], object]) -> None:
    """A mistake of the user's ends as one message. Anything else is a bug, and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for what a reward prints, too
    try:
        with closing_environments():
            command()
        parallel.finish()
        if TimeLimit.ever_raised:
            sys.stdout.flush()
            os._exit(0)
    except Interrupted as stop:
        console.say(str(stop))
        parallel.finish()
        # A reward's threads or children may still hang, and Python would wait for them.
        if stop.abandoned or TimeLimit.ever_raised:
            os._exit(stop.exit_code)
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:
        # Any rank may be the only one that knows, so each speaks.
        where = f" on rank {parallel.rank()}" if parallel.world() > 1 else ""
        sys.exit(printable(f"error{where}: {error}"))
