"""The models that a run hands out: model/ and best/ for transformers, and with LoRA adapter/ for PEFT."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model import GPT
from plain_grpo import console, parallel
from plain_grpo.config import Config, as_list, one_or_several
from plain_grpo.engine import lora, pretrained, rounding, run_models, weights
from plain_grpo.errors import UserError
from plain_grpo.files import read_json
from plain_grpo.run.folder import EXPORTED, atomic_folder, with_kept_templates
from plain_grpo.tasks.prompts import read_template
from plain_grpo.tasks.tokenized import Environment, initial_weights
from plain_grpo.tasks.tokenizer import read_chat_template


def warn_of_added_weights(policy: GPT) -> None:
    if names := list(pretrained.added_weights(policy)):
        console.warn(
            f"model.py has {len(names)} weights of its own, such as {names[0]}. The exports hold them, but only this "
            "code uses them: transformers and PEFT load an export without them, and so as another model"
        )


def export(policy: GPT, env: Environment, cfg: Config, folder: Path, step: int) -> None:
    whole = weights.on_host(weights.read(policy))

    def write() -> None:
        if cfg.lora_rank:
            base = _exact_base(whole, env, cfg)
            whole.update(base)
            name = _name_for_peft(base, policy, env, cfg, folder)
            note = dict(step=step, seed=cfg.seed, base=pretrained.digest(name))
            if Path(name).is_relative_to(folder.resolve()):  # so that the run can be moved
                note["base_in_run"] = str(Path(name).relative_to(folder.resolve()))
            with atomic_folder(folder / "adapter") as partial:
                lora.export(policy, whole, name, partial)
                if env.folder:
                    pretrained.copy_companions(env.folder, partial)
                _write_how_to_ask(env, cfg, partial, note)
            lora.merge(policy, whole)
        _write(whole, policy, env, cfg, folder / "model", {"step": step})

    parallel.on_main(write)
    warn_of_added_weights(policy)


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
    base = whole.items() if cfg.dtype == "float32" else initial_weights(cfg, env)[1]
    return {name: w for name, w in base if ".lora." not in name and not pretrained.is_added(name, env.architecture)}


def _name_for_peft(base: dict[str, Tensor], policy: GPT, env: Environment, cfg: Config, folder: Path) -> str:
    """A name from which transformers can load the base, in any working folder."""
    continued = run_models.adapter_of(cfg.model, cfg.lora_rank)
    name = continued.base if continued else cfg.model
    if name and not run_models.checkpoint_of(name) and not run_models.adapter_of(name):
        return str(pretrained.locate(name).resolve()) if Path(name).expanduser().is_dir() else name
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
        _write_how_to_ask(env, cfg, partial, note)


def _write_how_to_ask(env: Environment, cfg: Config, folder: Path, note: dict[str, Any]) -> None:
    """`generate` must decode as the run's evaluation did, so the source's penalties and cuts are left behind."""
    (folder / run_models.NOTE).write_text(json.dumps(note) + "\n")
    file = folder / "generation_config.json"
    source = read_json(file) if file.exists() else {}
    generation = {key: source[key] for key in ("bos_token_id", "pad_token_id") if key in source}
    generation |= dict(eos_token_id=list(env.tokenizer.stop_ids), max_new_tokens=cfg.max_completion_length)
    generation |= dict(do_sample=cfg.eval_temperature > 0, repetition_penalty=1.0)
    if cfg.eval_temperature:
        generation |= dict(temperature=cfg.eval_temperature, top_k=cfg.top_k, top_p=cfg.eval_top_p or cfg.top_p)
    if spare_rows := list(range(env.tokenizer.size, env.architecture.vocab_size)):  # our sampler never draws these
        generation["suppress_tokens"] = spare_rows
    file.write_text(json.dumps(generation, indent=2))
    if not env.folder:
        return
    asking = with_kept_templates({name: getattr(cfg, name) for name in EXPORTED}, folder.parent)
    templates = [read_template(name) if os.path.isfile(name) else name for name in as_list(asking["prompt_template"])]
    asking["prompt_template"] = one_or_several(templates)
    if asking["chat_template"] != "none":
        _write_chat_template(asking.pop("chat_template"), env, folder)
    (folder / run_models.ASKING).write_text(json.dumps(asking, indent=2))


def _write_chat_template(file: str | None, env: Environment, folder: Path) -> None:
    """Only if it is not the source's. We start a prompt with BOS, which transformers leaves to the template."""
    from transformers import PreTrainedTokenizerFast

    template = read_chat_template(file) if file else None
    tokenizer, first = env.tokenizer, env.train[0]
    # SentencePiece may mark the start of a text, and then gives other ids to one that has BOS written in it.
    if tokenizer.chat and tokenizer.bos_id is not None and tokenizer.encode([first.text]) == [first.ids]:
        bos = tokenizer.decode([tokenizer.bos_id])
        used = template or PreTrainedTokenizerFast.from_pretrained(folder).chat_template
        if isinstance(used, str) and "bos_token" not in used and bos not in used:
            template = bos + used
    if template:
        (folder / "chat_template.json").unlink(missing_ok=True)  # a processor would read that one
        (folder / "chat_template.jinja").write_text(template, "utf-8")
