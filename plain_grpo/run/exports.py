"""The models that a run hands out: model/ and best/ for transformers, and with LoRA adapter/ for PEFT."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model import GPT
from plain_grpo import console, parallel
from plain_grpo.config import Config
from plain_grpo.engine import lora, pretrained, rounding, run_models, weights
from plain_grpo.errors import UserError
from plain_grpo.files import read_json
from plain_grpo.run.folder import atomic_folder
from plain_grpo.tasks.tokenized import Environment, initial_weights
from plain_grpo.tasks.tokenizer import read_chat_template


def export(policy: GPT, env: Environment, cfg: Config, folder: Path, step: int) -> None:
    whole = weights.on_host(weights.read(policy))

    def write() -> None:
        if cfg.lora_rank:
            base = _exact_base(whole, env, cfg)
            whole.update(base)
            name = _name_for_peft(base, policy, env, cfg, folder)
            with atomic_folder(folder / "adapter") as partial:
                lora.export_and_merge(policy, whole, name, partial)
        _write(whole, policy, env, cfg, folder / "model", {"step": step})

    parallel.on_main(write)


def keep_as_best(policy: GPT, env: Environment, cfg: Config, folder: Path, note: dict[str, Any]) -> None:
    whole = weights.on_host(weights.read(policy))

    def write() -> None:
        if cfg.lora_rank:
            whole.update(_exact_base(whole, env, cfg))
            lora.merge(policy, whole)
        _write(whole, policy, env, cfg, folder / "best", note)

    parallel.on_main(write)
    console.say(f"the best so far: {folder / 'best'} now holds step {note['step']}")


def _exact_base(whole: dict[str, Tensor], env: Environment, cfg: Config) -> dict[str, Tensor]:
    """The frozen base is read again if it has been rounded to bf16."""
    if cfg.model and "model" in env.fingerprint and run_models.digest(cfg.model) != env.fingerprint["model"]:
        raise UserError(f"--model {cfg.model} has changed during the run. Put it back, and --resume to export.")
    if cfg.dtype == "float32":
        return {name: weight for name, weight in whole.items() if ".lora." not in name}
    return dict(initial_weights(cfg, env)[1])


def _name_for_peft(base: dict[str, Tensor], policy: GPT, env: Environment, cfg: Config, folder: Path) -> str | None:
    """A name from which transformers can load the base, in any working folder."""
    if not cfg.model or not Path(cfg.model).expanduser().is_dir():
        return cfg.model
    if not run_models.checkpoint_of(cfg.model):
        return str(pretrained.locate(cfg.model).resolve())
    with atomic_folder(folder / "base") as partial:
        pretrained.export(base, policy.config, env.folder, partial)
    return str((folder / "base").resolve())


def _write(
    whole: dict[str, Tensor], policy: GPT, env: Environment, cfg: Config, path: Path, note: dict[str, Any]
) -> None:
    if cfg.export_dtype not in ("float32", cfg.dtype):  # plain rounding would undo most of what small updates did
        for name, weight in whole.items():
            whole[name] = rounding.dither(weight.float(), cfg.seed, name, getattr(torch, cfg.export_dtype))
    with atomic_folder(path) as partial:
        pretrained.export(whole, policy.config, env.folder, partial, cfg.export_dtype)
        (partial / run_models.NOTE).write_text(json.dumps(note) + "\n")
        if env.folder:
            # transformers' generate stops only on these, and the model has learnt to stop on any of ours.
            file = partial / "generation_config.json"
            generation = read_json(file) if file.exists() else {}
            generation.pop("_from_model_config", None)  # or transformers may build it again from config.json
            file.write_text(json.dumps(generation | {"eos_token_id": list(env.tokenizer.stop_ids)}, indent=2))
            if cfg.chat_template not in (None, "none"):
                (partial / "chat_template.jinja").write_text(read_chat_template(str(cfg.chat_template)), "utf-8")
