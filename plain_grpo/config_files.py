"""Settings from a file: --config, and the config.json that a run leaves in its folder."""

import json
import math
import os
import re
import typing
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

import grpo
from plain_grpo.checks import suggest
from plain_grpo.config import CHOICES
from plain_grpo.errors import UserError
from plain_grpo.files import MAX_DEPTH, RUN_MARK, TOO_DEEP, read_json, too_deep
from plain_grpo.selection import SELECTIONS
from plain_grpo.tasks.graders.calls import NAMED_REWARDS
from plain_grpo.tasks.tokenized import TASKS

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


# ---------------------------------------------------------------------------------------------------------------------
# Reading a recipe: a YAML file whose keys are flags. Each value is read by its setting's type.

_FREE_TEXTS = ("stop", "system_prompt", "prompt_template")
NULL_IS_ZERO = ("top_k", "warmup_ratio", "max_grad_norm")  # as in TRL
MAX_YAML_SIZE = 100_000  # of the file in bytes, and of its values in characters once aliases are written out


def unknown_setting(name: str, known: Collection[str], dashes: str = "--") -> str:
    """What to say after "it is not a flag"."""
    if advice := _trl_advice(name):
        return f" It is a name from TRL: {advice}."
    return suggest(f"--{name}", [f"--{option}" for option in known]).replace("--", dashes)


def read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(100 * MAX_YAML_SIZE)  # enough to tell a run's config.json, and that YAML is too long
    except OSError as error:
        raise UserError(f"cannot read the settings in {path}: {error.strerror}.") from None


def read_yaml(content: bytes, path: Path, types: dict[str, Any]) -> dict[str, Any]:
    """Each value is read by its setting's type. YAML alone would make text of 1e-6, and false of the text No."""
    settings: dict[str, Any] = {}
    faults = []
    try:
        root = _compose(content, path)
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"--config {path} must hold lines of `name: value`.")
        for key, node in root.value:
            name, place = str(key.value).lstrip("-").replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
            if name not in types:
                faults.append(f"{place}: {name} is not a setting here.{unknown_setting(name, types, '')}")
            elif name in settings:
                faults.append(f"{place}: {name} is set twice.")
            else:
                try:
                    settings[name] = _value(node, types[name] | None if name in NULL_IS_ZERO else types[name], name)
                except ValueError as error:
                    faults.append(f"{place}: {name} must be {error}.")
            if len(faults) == 50:  # it is some other file, and each suggestion takes time
                break
    except yaml.YAMLError as error:
        raise UserError(f"--config {path} is not valid YAML: {error}\nText with signs in it needs 'quotes'.") from None
    if faults:
        raise UserError("\n".join(faults))
    return settings


def _compose(content: bytes, path: Path) -> yaml.Node | None:
    """An alias stands for a whole node, so a few lines can stand for billions of values, or for a loop."""
    too_long = UserError(f"--config {path} has more than {MAX_YAML_SIZE:,} characters, counting what aliases repeat.")
    if len(content) > MAX_YAML_SIZE:
        raise too_long
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except RecursionError:
        raise UserError(f"--config {path} {TOO_DEEP}.") from None
    size, unread = 0, [(root, 0)] if root else []
    while unread:
        node, depth = unread.pop()
        size += len(node.value)
        if size > MAX_YAML_SIZE:
            raise too_long
        if isinstance(node, yaml.CollectionNode):
            if depth > MAX_DEPTH:
                raise UserError(f"--config {path} {TOO_DEEP}.")
            pairs = node.value if isinstance(node, yaml.MappingNode) else [node.value]
            unread += [(inner, depth + 1) for pair in pairs for inner in pair]
    return root


def _check_text(node: yaml.ScalarNode, name: str, may_be_null: bool) -> None:
    """Refuses text that YAML reads otherwise than its writer is likely to have meant."""
    text, end = node.value, node.end_mark
    if node.style == '"' and re.search(r"[\0\a\b\v\f\x1b]", text):
        raise ValueError(
            r"in single quotes, as in '\boxed{}': in double quotes, a backslash starts a control character"
        )
    if node.style:
        return
    lost = re.compile(r"[ \t]+#\S" if text else r"[ \t]+#")  # after some text, "# " starts a comment on purpose
    if name in _FREE_TEXTS and lost.match(end.buffer or "", end.pointer):
        raise ValueError(f"in quotes if it has a #, which starts a comment, as in {name}: '####'. For no text, omit it")
    if name in _FREE_TEXTS and re.search(r"\\n(?![a-z])", text):
        raise ValueError(r"""in quotes: "\n" is a line break, and '\n' is those two characters""")
    if node.tag.startswith("!"):
        raise ValueError(f"in quotes if it starts with !, as in {name}: '{node.tag} ...'")
    takes_none = name in ("prompt_template", "chat_template", "reward_funcs") or "none" in CHOICES.get(name, ())
    null = node.tag.endswith(":null") and not may_be_null
    if null or (text.lower() == "none" and not (takes_none and text == "none")):
        nothing = "none" if takes_none else "null" if may_be_null else "left out"
        raise ValueError(f"{nothing} to have none, or in quotes to be that text, as in {name}: '{text}'")


def _value(node: yaml.Node, kind: Any, name: str) -> Any:
    options = typing.get_args(kind)
    optional = type(None) in options
    kind = options[-2] if optional else kind
    if list[str] in options and str in options:  # one value, or several
        kind = list[str] if isinstance(node, yaml.SequenceNode) else str
    item_kind = typing.get_args(kind)[0] if typing.get_origin(kind) is list else None
    if isinstance(node, yaml.ScalarNode):
        is_text = str in (kind, item_kind)
        if is_text:
            _check_text(node, name, may_be_null=optional or bool(item_kind))
        null = node.tag.endswith(":null") or (not is_text and node.value.lower() == "none")
        if null and (optional or item_kind):
            return None if optional else []
    if item_kind:
        return [
            _value(item, item_kind, name) for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])
        ]
    wanted = {bool: "true or false", int: "a whole number", float: "a number", dict: "a mapping", str: "text"}[kind]
    try:
        if kind in (bool, dict):
            value = yaml.SafeLoader("").construct_object(node, deep=True)
            value = json.loads(json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value))
        else:
            value = kind(node.value) if isinstance(node, yaml.ScalarNode) else None
    except (ValueError, TypeError):
        value = None
    if not isinstance(value, kind):
        raise ValueError(wanted + (" (put quotes around text that starts with a brace)" if kind is str else ""))
    return value


# ---------------------------------------------------------------------------------------------------------------------
# What to use here in place of a setting of TRL's. docs/trl_and_verl.md has the same, by topic.

_BATCH = (
    "--prompts_per_step counts the prompts of a step over all ranks: in TRL's terms, per_device_train_batch_size x "
    "processes x gradient_accumulation_steps / num_generations. Micro-batches are chosen to fit, or by "
    "--microbatch_tokens"
)
_NOT_NEEDED = "it is not needed here, so leave it out"
_MISSING = "there is no such feature here"
_ADVICE = {  # names, where a * stands for any ending: the advice
    "per_device_train_batch_size gradient_accumulation_steps train_batch_size batch_size": _BATCH,
    "generation_batch_size": "divide it by num_generations, and use --prompts_per_step",
    "steps_per_generation": "divide it by gradient_accumulation_steps, and use --minibatches",
    "per_device_eval_batch_size": "--slots is the number of completions that are decoded at once",
    "num_generations_eval": "use --eval_generations, with --eval_temperature",
    "save_steps save_strategy": "use --save_every, which counts rollouts",
    "eval_steps eval_strategy evaluation_strategy do_eval eval_on_start": "use --eval_every, which counts rollouts",
    "load_best_model_at_end metric_for_best_model greater_is_better": "use --keep_best, with --accuracy_reward",
    "resume_from_checkpoint": "use --resume with --output_dir",
    "model_name_or_path": "use --model",
    "dataset_name dataset_config dataset_train_split dataset_test_split": "use --data NAME:CONFIG@SPLIT",
    "dataset_prompt_column": "use --prompt_column",
    "lr": "use --learning_rate",
    "epochs num_epochs": "use --num_train_epochs",
    "run_name": "the run is named by --output_dir",
    "data_seed": "--seed sets the data order too",
    "bf16 bf16_full_eval torch_dtype model_init_kwargs": "use --dtype and --export_dtype",
    "torch_compile*": "use --compile",
    "use_cpu": "use --device cpu",
    "use_peft peft_config lora_r": "use --lora_rank, which adapts every matrix of the blocks",
    "deepspeed fsdp_config": "--fsdp shards the weights, the gradients and the optimizer",
    "activation_checkpointing": "use --gradient_checkpointing",
    "sync_ref_model ref_model_sync_steps ref_model_mixup_alpha": "--reference_reset_every copies the whole policy",
    "use_bias_correction_kl": "use --kl_estimator k3_unbiased for true, and k3 for false",
    "vllm_structured_outputs_regex vllm_importance_sampling_clip_min": _MISSING,
    "vllm_importance_sampling_*": "--importance_correction is the mode, and --tis_cap the cap, or none",
    "log_completions num_completions_to_print log_unique_prompts": "use --log_samples",
    "generation_kwargs": "use --temperature, --top_k, --top_p and --stop",
    "optim optim_args": "--optimizer takes adamw, sgd or muon",
    "use_vllm vllm_* use_transformers_* transformers_continuous_batching_config cache_implementation "
    "ds3_gather_for_generation pad_to_multiple_of disable_dropout remove_unused_columns attn_implementation "
    "logging_* log_level* log_multimodal disable_tqdm dataloader_* ddp_* use_liger_kernel tf32 do_train "
    "gradient_checkpointing_kwargs overwrite_output_dir full_determinism auto_find_batch_size": _NOT_NEEDED,
    "min_p repetition_penalty shuffle_dataset trust_remote_code router_aux_loss_coef cast_lm_head_to_fp32 fp16 "
    "use_adaptive_entropy entropy_coef_* entropy_target "
    "log_completions_hub_repo push_to_hub hub_* model_revision lr_scheduler_kwargs save_only_model "
    "lora_dropout lora_target_modules": _MISSING,
}


def _trl_advice(name: str) -> str | None:
    for names, text in _ADVICE.items():
        if any(name == known or (known.endswith("*") and name.startswith(known[:-1])) for known in names.split()):
            return text
    return None
