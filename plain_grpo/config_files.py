"""Settings from a file: --config, and the config.json that a run leaves in its folder."""

import json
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
from plain_grpo.errors import UserError
from plain_grpo.files import RUN_MARK, read_json
from plain_grpo.selection import SELECTIONS
from plain_grpo.tasks.reward_calls import NAMED_REWARDS
from plain_grpo.tasks.user_code import TASKS

PATHS = (  # these may name files
    "model", "data", "eval_data", "prompt_template", "chat_template", "reward_funcs", "interaction", "tools",
    "environment_factory", "reference_model", "task", "selection", "response_template",
)  # fmt: skip
_NO_PATHS: dict[str, Collection[str]] = {  # whatever files of these names there are
    "prompt_template": ("none", "boxed", "r1"),
    "chat_template": ("none",),
    "reward_funcs": NAMED_REWARDS,
    "task": TASKS,
    "selection": SELECTIONS,
    "interaction": ("calculator",),
}
_NOT_COPIED = ("output_dir", "resume", "code_sandbox")  # a run from somebody else must not switch the sandbox off
_REPLACES = {  # a flag, and the settings of a file or of an earlier run that make no sense beside it
    "reward_funcs": ("reward_weights", "accuracy_reward"),
    "chat_template": ("chat_template_kwargs",),
    "num_train_epochs": ("max_steps",),
    "warmup_steps": ("warmup_ratio",),
    "warmup_ratio": ("warmup_steps",),
    "loss_type": ("surrogate", "aggregation"),
}


def with_config(flags: dict[str, Any], cls: type, only: Collection[str] = ()) -> dict[str, Any]:
    """`flags` over the settings in the file that their "config" names, of the fields of `cls` (or `only` those)."""
    flags = dict(flags)
    if not (name := flags.pop("config", None)):
        return flags
    path = Path(name) / "config.json" if os.path.isdir(name) else Path(name)
    types = typing.get_type_hints(cls)
    types = {f.name: types[f.name] for f in fields(cls) if f.name != "config" and (not only or f.name in only)}
    if RUN_MARK in _read(path):
        run = run_settings(path)
        settings = {key: run[key] for key in types if key in run and key not in _NOT_COPIED}
        if "data" in flags:
            settings.pop("task", None)
        if flags.get("algo"):  # the file holds every setting, and would leave the preset nothing to set
            objective = {f.name for f in fields(grpo.Objective)} | {"loss_type"}
            settings = {key: value for key, value in settings.items() if key not in objective}
        if settings.get("warmup_ratio"):
            settings.pop("warmup_steps", None)
    else:
        settings = _read_yaml(path, types)
    if {"surrogate", "aggregation"} & flags.keys() and settings.get("loss_type") in grpo.LOSS_TYPES:
        settings["surrogate"], settings["aggregation"] = grpo.LOSS_TYPES[settings.pop("loss_type")]
    return overridden(settings, flags)


def overridden(settings: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    replaced = {key for flag in flags for key in _REPLACES.get(flag, ())}
    return {key: value for key, value in settings.items() if key not in replaced} | flags


def run_settings(path: Path) -> dict[str, Any]:
    """A config.json, or a checkpoint's state.json, with its paths made to work from any folder."""
    saved = read_json(path)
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


def unknown_setting(name: str, known: Collection[str], dashes: str = "--") -> str:
    """What to say after "it is not a flag"."""
    if advice := _trl_advice(name):
        return f" It is a name from TRL: {advice}."
    return suggest(f"--{name}", [f"--{option}" for option in known]).replace("--", dashes)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read --config {path}: {error.strerror}.") from None


def _read_yaml(path: Path, types: dict[str, Any]) -> dict[str, Any]:
    """Each value is read by its setting's type. YAML alone would make text of 1e-6, and false of the text No."""
    settings: dict[str, Any] = {}
    faults = []
    try:
        root = yaml.compose(_read(path), yaml.SafeLoader)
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
                    settings[name] = _value(node, types[name])
                except ValueError as error:
                    faults.append(f"{place}: {name} must be {error}.")
    except yaml.YAMLError as error:
        raise UserError(f"--config {path} is not valid YAML: {error}") from None
    if faults:
        raise UserError("\n".join(faults))
    return settings


def _value(node: yaml.Node, kind: Any) -> Any:
    options = typing.get_args(kind)
    if type(None) in options:
        return None if node.tag.endswith(":null") else _value(node, options[-2])
    if typing.get_origin(kind) is list:
        items = node.value if isinstance(node, yaml.SequenceNode) else [] if node.tag.endswith(":null") else [node]
        return [_value(item, options[0]) for item in items]
    wanted = {bool: "true or false", int: "a whole number", float: "a number", dict: "a mapping", str: "text"}[kind]
    try:
        if kind in (bool, dict):
            value = yaml.SafeLoader("").construct_object(node, deep=True)
            value = json.loads(json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value))
        else:
            value = kind(node.value) if isinstance(node, yaml.ScalarNode) else None
    except ValueError:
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
    "vllm_importance_sampling_*": "--importance_correction is the mode, and --tis_cap the cap, which turns it on",
    "log_completions num_completions_to_print log_unique_prompts": "use --log_samples",
    "generation_kwargs": "use --temperature, --top_k, --top_p and --stop",
    "optim optim_args": "the optimizer is always AdamW",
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
