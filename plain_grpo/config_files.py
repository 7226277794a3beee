"""Settings from a file: --config, and the config.json that a run leaves in its folder."""

import json
import math
import os
import re
import typing
from argparse import ArgumentTypeError
from collections.abc import Collection
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

import yaml

import grpo
from plain_grpo.checks import suggest
from plain_grpo.config import CHOICES, as_list, plain, tagged
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.files import RUN_MARK, TOO_DEEP, is_run, located, read_start, stored_settings
from plain_grpo.selection import SELECTIONS
from plain_grpo.tasks.graders.calls import NAMED_REWARDS
from plain_grpo.tasks.prompts import TEMPLATES
from plain_grpo.tasks.tokenized import TASKS

_NO_PATHS: dict[str, Collection[str]] = {  # whatever files of these names there are
    "prompt_template": TEMPLATES,
    "chat_template": ("none",),
    "reward_funcs": NAMED_REWARDS,
    "task": TASKS,
    "selection": SELECTIONS,
    "interaction": ("calculator",),
}
STARTED_FROM = "started_from"  # in a run's folder: its own copy of each of MODELS that is another run's
MODELS = ("model", "reference_model")
_PARTS_OF_A_RUN = ("checkpoint", "model", "best", "adapter", "base", "code", STARTED_FROM)
_REPLACES = {  # a flag, and the settings of a file or of an earlier run that make no sense beside it
    "reward_funcs": ("reward_weights", "accuracy_reward"),
    "chat_template": ("chat_template_kwargs",),
    "num_train_epochs": ("max_steps",),
    "max_tokens": ("max_steps", "num_train_epochs"),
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
            for key in (settings.keys() - flags.keys()) & set(MODELS):
                if (copy := path.parent / STARTED_FROM / key).is_dir():
                    settings[key] = _same_weights(settings[key], pinned_model(copy))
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
    settings = {name: plain(value, name) for name, value in settings.items()}
    for name in settings.keys() & {*tagged("file"), "output_dir", "config"}:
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
    settings = {key: run[key] for key in names if key in run and key not in tagged("command")}
    if flags.get("algo"):
        objective = {f.name for f in fields(grpo.Objective)} | {"loss_type"}
        settings = {key: value for key, value in settings.items() if key not in objective}
    kl_in = run.get("kl_in", "loss")
    if flags.get("kl_in", kl_in) != kl_in and run.get("kl_estimator") == grpo.Objective(kl_in=kl_in).kl_name:
        settings.pop("kl_estimator", None)  # the loss and the reward have different defaults
    if run.get("tis_cap") is None and not run.get("sampler_lag") and run.get("sampler_refresh_every") == 1:
        settings.pop("tis_cap", None)
    return settings


def _same_weights(named: str, kept: str) -> str:
    """A run started from another run, `named`. If that has since changed or gone, the run's own copy stands in."""
    with suppress(UserError):
        if run_models.run_of(named) and run_models.digest(named) == run_models.digest(kept):
            return named
    return kept


def run_to_resume(flags: dict[str, Any]) -> dict[str, Any]:
    """The stored settings of the run that `flags` resume. Empty if there is none."""
    if not (flags.get("resume") and flags.get("output_dir")):
        return {}
    if is_run(folder := Path(_from_home(flags["output_dir"]))):
        return run_settings(folder / "config.json")
    whole = folder.resolve()
    above = [part.parent for part in (whole, *whole.parents) if part.name in _PARTS_OF_A_RUN]
    below = [path.parent for path in (*folder.glob("*/config.json"), *folder.glob("*/*/config.json"))]
    if meant := sorted(filter(is_run, above + below), key=os.path.getmtime, reverse=True):
        raise UserError(f"cannot resume {folder}: it is not a run's folder. Did you mean --output_dir {meant[0]}?")
    return {}


def pinned_model(copy: Path) -> str:
    """The model in a folder that run.folder.pin has made."""
    return str(next(copy.glob("checkpoint/*"), copy / "model"))


def _resuming(run: dict[str, Any], flags: dict[str, Any], cls: type, names: Collection[str]) -> dict[str, Any]:
    if ("completion_column" in run) != ("completion_column" in names):
        command = "grpo-sft" if "completion_column" in run else "train.py"
        raise UserError(f"cannot resume {flags['output_dir']}: it is a run of {command}. Resume it with that command.")
    given = cls(**{name: value for name, value in flags.items() if name in names})
    changed = {
        name: flags[name] for name in names if name in flags and real(getattr(given, name)) != real(run.get(name))
    }
    changed |= {name: flags[name] for name in ("warmup_steps", "warmup_ratio") if name in flags}  # 0 ends the other
    for name in set(MODELS) - changed.keys():
        if (copy := Path(flags["output_dir"], STARTED_FROM, name)).is_dir():
            flags = flags | {name: pinned_model(copy)}
    for name in tagged("file"):  # files that have only moved keep what goes with them, as rewards do their weights
        if name in changed and len(as_list(changed[name])) == len(as_list(run.get(name))):
            del changed[name]
    kept = {  # resumption.settle sees to the other settings of the machine, once the device is known
        "device": run.get("device") == "cpu" and run.get("had_a_gpu"),
        "sampler_ranks": 1 < run.get("ranks", 1) == int(os.environ.get("WORLD_SIZE", 1)),
    } | dict.fromkeys(("microbatch_tokens", "microbatch_completions"), run.get("aggregation") == "microbatch_mean")
    settings = _taken_over(run, changed, [name for name in names if name not in tagged("machine") or kept.get(name)])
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
    if "max_tokens" in flags and settings.get("max_steps", math.inf) < (settings.get("max_tokens") or 0):
        replaced.remove("max_steps")  # it was given as a second limit
    return {key: value for key, value in settings.items() if key not in replaced} | flags


def run_settings(path: Path) -> dict[str, Any]:
    """A config.json, or a checkpoint's state.json, with its paths made to work from any folder."""
    run = stored_settings(path)
    return run | {name: located(run[name], run, _NO_PATHS.get(name, ())) for name in tagged("file") if name in run}


# ---------------------------------------------------------------------------------------------------------------------
# Reading a recipe: a YAML file whose keys are flags. Each value is read by its setting's type.

_FREE_TEXTS = ("stop", "system_prompt", "prompt_template")
NULL_IS_ZERO = ("top_k", "warmup_ratio", "max_grad_norm")  # as in TRL
_TRUTH = dict(true=True, yes=True, on=True, false=False, no=False, off=False)
_WANTED = {
    bool: "true or false", int: "a whole number", float: "a number", str: "text, in quotes if it starts with a brace",
    dict: """a mapping of up to 32 levels, without aliases, such as '{"enable_thinking": false}'""",
}  # fmt: skip
MAX_YAML_SIZE = 100_000  # bytes


def unknown_setting(name: str, known: Collection[str], dashes: str = "--") -> str:
    """What to say after "it is not a flag"."""
    nearest = suggest(f"--{name}", [f"--{option}" for option in known]).replace("--", dashes)
    return f"{nearest} If it is a name from TRL or verl, docs/trl_and_verl.md says what takes its place."


def read_yaml(content: bytes, path: Path, types: dict[str, Any]) -> dict[str, Any]:
    """Each value is read as its flag's is. YAML alone would make text of 1e-6, and false of the text No."""
    if len(content) > MAX_YAML_SIZE:
        raise UserError(f"--config {path} has more than {MAX_YAML_SIZE:,} characters.")
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except RecursionError:
        raise UserError(f"--config {path} {TOO_DEEP}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"--config {path} is not valid YAML: {error}\nText with signs in it needs 'quotes'.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config {path} must hold lines of `name: value`.")
    settings, faults = {}, []
    for key, node in root.value[:500]:  # a longer one is some other file, and each suggestion takes time
        name = key.value.lstrip("-").replace("-", "_") if isinstance(key, yaml.ScalarNode) else "this key"
        try:
            if name not in types:
                raise ArgumentTypeError(f"is not a setting here.{unknown_setting(name, types, '')}")
            if name in settings:
                raise ArgumentTypeError("is set twice.")
            settings[name] = _value(node, types[name], name)
        except ArgumentTypeError as error:
            faults.append(f"{path}, line {key.start_mark.line + 1}: {name} {error}")
    if faults:
        raise UserError("\n".join(faults[:50]))
    return settings


def shape(name: str, kind: Any) -> tuple[type, bool, bool]:
    """Of a setting: the type of one value, whether it takes several, and whether it may be None."""
    options = typing.get_args(kind) if typing.get_origin(kind) in (UnionType, typing.Union) else (kind,)
    lists = [option for option in options if typing.get_origin(option) is list]
    return (
        typing.get_args(lists[0])[0] if lists else options[0],
        bool(lists),
        NoneType in options or name in NULL_IS_ZERO,
    )


def from_text(kind: type, optional: bool, text: str) -> Any:
    """One value of a flag, or of a recipe."""
    if optional and kind is not str and text.lower() in ("none", "null"):
        return None
    with suppress(ValueError, KeyError, RecursionError):
        value = _TRUTH[text.lower()] if kind is bool else json.loads(text) if kind is dict else kind(text)
        if isinstance(value, kind):
            return value
    raise ArgumentTypeError(f"must be {_WANTED[kind]}, not {text:.100}")


def _value(node: yaml.Node, declared: Any, name: str) -> Any:
    kind, several, optional = shape(name, declared)
    if several and isinstance(node, yaml.SequenceNode):
        return [_value(item, kind, name) for item in node.value]
    if kind is dict and isinstance(node, yaml.MappingNode):
        with suppress(yaml.YAMLError, TypeError, RecursionError):
            text = yaml.serialize(node)
            # A few aliases can stand for billions of values.
            if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
                return json.loads(json.dumps(yaml.safe_load(text), default=str))
    if not isinstance(node, yaml.ScalarNode):
        raise ArgumentTypeError(f"must be {_WANTED[kind]}")
    is_a_list = several and list[kind] in (declared, *typing.get_args(declared)[:1])  # type: ignore[valid-type]
    if kind is str:
        _check_text(node, name, may_be_null=optional or is_a_list)
    if node.tag.endswith(":null") and (optional or is_a_list):
        return None if optional else []
    value = from_text(kind, optional, node.value)
    return [value] if is_a_list and value is not None else value


def _check_text(node: yaml.ScalarNode, name: str, may_be_null: bool) -> None:
    """Refuses text that YAML reads otherwise than its writer is likely to have meant."""
    text, end = node.value, node.end_mark
    if node.style == '"' and re.search(r"[\0\a\b\v\f\x1b]", text):
        raise ArgumentTypeError(
            r"must be in single quotes, as in '\boxed{}': in double quotes, a backslash starts a control character"
        )
    if node.style:
        return
    lost = re.compile(r"[ \t]+#\S" if text else r"[ \t]+#")  # after some text, "# " starts a comment on purpose
    if name in _FREE_TEXTS and lost.match(end.buffer or "", end.pointer):
        raise ArgumentTypeError(
            f"must be in quotes if it has a #, which starts a comment, as in {name}: '####'. For no text, omit it"
        )
    if name in _FREE_TEXTS and re.search(r"\\n(?![a-z])", text):
        raise ArgumentTypeError(r"""must be in quotes: "\n" is a line break, and '\n' is those two characters""")
    if node.tag.startswith("!"):
        raise ArgumentTypeError(f"must be in quotes if it starts with !, as in {name}: '{node.tag} ...'")
    takes_none = name in ("prompt_template", "chat_template", "reward_funcs") or "none" in CHOICES.get(name, ())
    null = node.tag.endswith(":null") and not may_be_null
    if null or (text.lower() == "none" and not (takes_none and text == "none")):
        nothing = "none" if takes_none else "null" if may_be_null else "left out"
        raise ArgumentTypeError(f"must be {nothing} to have none, or in quotes to be that text, as in {name}: '{text}'")
