"""Settings from a file: --config, and the config.json that a run leaves in its folder."""

import math
import os
import re
import typing
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import grpo
from plain_grpo.errors import UserError
from plain_grpo.files import RUN_MARK, TOO_DEEP, read_json, too_deep
from plain_grpo.recipes import NULL_IS_ZERO, read_start, read_yaml
from plain_grpo.selection import SELECTIONS
from plain_grpo.tasks.reward_calls import NAMED_REWARDS
from plain_grpo.tasks.user_code import TASKS

PATHS = (  # these may name files
    "model", "data", "eval_data", "prompt_template", "chat_template", "reward_funcs", "interaction", "tools",
    "environment_factory", "reference_model", "task", "selection", "response_template",
)  # fmt: skip
_NO_PATHS: dict[str, Collection[str]] = {  # whatever files of these names there are
    "prompt_template": ("auto", "none", "boxed", "r1"),
    "chat_template": ("none",),
    "reward_funcs": NAMED_REWARDS,
    "task": TASKS,
    "selection": SELECTIONS,
    "interaction": ("calculator",),
}
# A run from somebody else must not switch the sandbox off.
_NOT_COPIED = ("output_dir", "resume", "accept_edits", "code_sandbox")
_FOR_THE_MACHINE = (  # --resume chooses these anew
    "slots", "microbatch_tokens", "microbatch_completions", "merge_lora", "share_prompts", "device", "sampler_ranks",
)  # fmt: skip
_REPLACES = {  # a flag, and the settings of a file or of an earlier run that make no sense beside it
    "reward_funcs": ("reward_weights", "accuracy_reward"),
    "chat_template": ("chat_template_kwargs",),
    "num_train_epochs": ("max_steps",),
    "warmup_steps": ("warmup_ratio",),
    "warmup_ratio": ("warmup_steps",),
    "loss_type": ("surrogate", "aggregation"),
}


def with_config(flags: dict[str, Any], cls: type, only: Collection[str] = ()) -> dict[str, Any]:
    """`flags` over the file that their "config" names, and both over the settings of the run that they resume.

    Only the fields of `cls` are taken from a file, or `only` those.
    """
    types = typing.get_type_hints(cls)
    types = {f.name: types[f.name] for f in fields(cls) if f.name != "config" and (not only or f.name in only)}
    flags = _respelled(flags)
    if name := flags.pop("config", None):
        path = Path(name) / "config.json" if os.path.isdir(name) else Path(name)
        if RUN_MARK in (content := read_start(path)):
            settings = _taken_over(run_settings(path), flags, types)
            if "data" in flags:
                settings.pop("task", None)
        else:
            settings = _respelled(read_yaml(content, path, types))
        flags = overridden(settings, flags)
    if run := run_to_resume(flags):
        flags = _resuming(run, flags, cls, types)
    return flags


def _respelled(settings: dict[str, Any]) -> dict[str, Any]:
    """With ~ written out in paths, and with our values in the place of TRL's."""
    settings = dict(settings)
    for name in settings.keys() & {*PATHS, "output_dir", "config"}:
        settings[name] = _from_home(settings[name])
    for name in settings.keys() & NULL_IS_ZERO:
        settings[name] = settings[name] or 0
    if settings.get("max_steps") == -1:  # the epochs decide
        del settings["max_steps"]
    if settings.get("lr_scheduler_type") == "constant_with_warmup":
        settings["lr_scheduler_type"] = "constant"
    if (scale := str(settings.get("scale_rewards")).lower()) in ("true", "false"):
        settings["scale_rewards"] = "group" if scale == "true" else "none"
    if isinstance(warmup := settings.get("warmup_steps"), float):
        if 0 < warmup < 1 and not settings.get("warmup_ratio"):
            settings["warmup_ratio"] = settings.pop("warmup_steps")
        elif warmup.is_integer() or 1 < warmup < math.inf:
            settings["warmup_steps"] = int(warmup)
    return settings


def _from_home(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_home(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~") else value


def _taken_over(run: dict[str, Any], flags: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A run stores every setting, also those that were only defaults, and that `flags` should get to change."""
    settings = {key: run[key] for key in names if key in run and key not in _NOT_COPIED}
    if flags.get("algo"):
        objective = {f.name for f in fields(grpo.Objective)} | {"loss_type"}
        settings = {key: value for key, value in settings.items() if key not in objective}
    if run.get("tis_cap") is None and not run.get("sampler_lag") and run.get("sampler_refresh_every") == 1:
        settings.pop("tis_cap", None)
    if settings.get("warmup_ratio"):
        settings.pop("warmup_steps", None)
    return settings


def run_to_resume(flags: dict[str, Any]) -> dict[str, Any]:
    """The stored settings of the run that `flags` resume. Empty if there is none."""
    if not (flags.get("resume") and flags.get("output_dir")):
        return {}
    path = Path(_from_home(flags["output_dir"])) / "config.json"
    return run_settings(path) if path.is_file() and RUN_MARK in read_start(path) else {}


def _resuming(run: dict[str, Any], flags: dict[str, Any], cls: type, names: Collection[str]) -> dict[str, Any]:
    if ("completion_column" in run) != ("completion_column" in names):
        command = "grpo-sft" if "completion_column" in run else "train.py"
        raise UserError(f"cannot resume {flags['output_dir']}: it is a run of {command}. Resume it with that command.")
    given = cls(**{name: value for name, value in flags.items() if name in names})
    changed = {
        name: flags[name] for name in names if name in flags and real(getattr(given, name)) != real(run.get(name))
    }
    settings = _taken_over(run, changed, names)
    for name in _FOR_THE_MACHINE:
        if "microbatch" not in name or run.get("aggregation") != "microbatch_mean":  # there it shapes the loss
            settings.pop(name, None)
    if flags.get("num_train_epochs") or (run.get("num_train_epochs") and cls().num_train_epochs is None):
        settings.pop("max_steps", None)  # it follows from the epochs
    return overridden(settings, changed) | flags


def real(value: Any) -> Any:
    """One spelling for a path, and for the path in file.py:function."""
    if isinstance(value, list):
        return [real(item) for item in value]
    if isinstance(value, str) and (".py:" in value or os.path.exists(os.path.expanduser(value))):
        return os.path.realpath(os.path.expanduser(value))
    return value


def overridden(settings: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    settings = dict(settings)
    if {"surrogate", "aggregation"} & flags.keys() and settings.get("loss_type") in grpo.LOSS_TYPES:
        settings["surrogate"], settings["aggregation"] = grpo.LOSS_TYPES[settings.pop("loss_type")]
    replaced = {key for flag in flags for key in _REPLACES.get(flag, ())}
    return {key: value for key, value in settings.items() if key not in replaced} | flags


def run_settings(path: Path) -> dict[str, Any]:
    """A config.json, or a checkpoint's state.json, with its paths made to work from any folder."""
    saved = read_json(path)
    if not isinstance(saved, dict):
        raise UserError(f"{path} does not hold a run's settings.")
    if any(map(too_deep, saved.get("settings", saved).values())):
        raise UserError(f"cannot read {path}: it {TOO_DEEP}.")
    settings = saved | saved.get("settings", {})
    settings.setdefault("split_rules", 1)  # a run that does not say was started under the first
    started_in = settings.get("working_dir")
    if started_in and started_in != os.getcwd():
        for name in settings.keys() & PATHS:
            settings[name] = _from_folder(started_in, settings[name], _NO_PATHS.get(name, ()))
    return settings


def _from_folder(folder: str, value: Any, no_paths: Collection[str]) -> Any:
    if isinstance(value, list):
        return [_from_folder(folder, item, no_paths) for item in value]
    if not isinstance(value, str) or value in no_paths:
        return value
    for name in (value, re.split("[:@]", value)[0]):  # as in mine.py:check, or folder@test
        if name and os.path.exists(os.path.join(folder, name)):
            return os.path.join(folder, value)
    return value
