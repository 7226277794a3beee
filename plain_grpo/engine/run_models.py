"""What --model names: a Hugging Face model, a run's latest weights, or one of a run's checkpoints."""

import hashlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from model import GPTConfig
from plain_grpo.engine import lora, pretrained
from plain_grpo.engine.library_model import LibraryConfig
from plain_grpo.engine.weights import Weights, random_weights
from plain_grpo.errors import UserError
from plain_grpo.files import RUN_MARK, read_json, stored_settings

NOTE = "plain_grpo.json"  # in an exported model: the step that it is from
_NAME = re.compile(r"step-(\d{8,})(?:\+\d{4,})?")


def checkpoints(run: Path) -> list[Path]:
    """Oldest first. Whatever else a user keeps in checkpoint/, under whatever name, is not ours."""
    found = []
    for path in sorted((run / "checkpoint").glob("step-*")):
        if (name := _NAME.fullmatch(path.name)) and path.is_dir() and _step_inside(path) in (None, int(name[1])):
            found.append(path)
    return found


def _step_inside(checkpoint: Path) -> int | None:
    try:
        return json.loads((checkpoint / "state.json").read_bytes())["counters"]["step"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_run(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and RUN_MARK in config.read_bytes()


def run_of(model: str) -> Path | None:
    """The run folder that `model` is, or whose export or checkpoint it is."""
    path = Path(model).expanduser()
    if _is_run(path):
        return path
    exported = path.is_dir() and (path.resolve().name == "model" or (path / NOTE).exists())
    if exported or (path / "state.json").exists():
        above = [Path(os.path.normpath(path / up)) for up in ("..", "../..")]
        return next((folder for folder in above if _is_run(folder)), None)
    return None


def checkpoint_of(model: str) -> Path | None:
    """The checkpoint that holds the weights, or None if a Hugging Face folder does."""
    path = Path(model).expanduser()
    if (path / "state.json").is_file() and not (path / "config.json").exists():
        return path
    if not (saved := checkpoints(path)):
        return None
    state = read_json(saved[-1] / "state.json")
    if not (path / "model" / "config.json").exists():
        return saved[-1]
    # An export without a note is the latest if the last checkpoint is the one that ended its run.
    note = path / "model" / NOTE
    exported = read_json(note)["step"] if note.exists() else state["settings"]["max_steps"]
    if saved[-1].name == f"step-{exported:08d}" or (note.exists() and exported > state["counters"]["step"]):
        return None
    return saved[-1]


def step_of(model: str) -> int | None:
    """How many steps a run's weights have taken. None for a model that is no run's."""
    path = Path(model).expanduser()
    if checkpoint := checkpoint_of(model):
        return _step_inside(checkpoint)
    for note in (path / NOTE, path / "model" / NOTE):
        if note.is_file():
            return read_json(note)["step"]
    return _step_inside(checkpoints(path)[-1]) if checkpoints(path) else None


def describe(model: str) -> str:
    step = step_of(model)
    where = checkpoint_of(model) or (pretrained.locate(model) if step is not None else None)
    return model if step is None else f"{model} (the weights of step {step}, in {where})"


def small_files(model: str) -> Path | None:
    """The folder with its config.json and its tokenizer. None for a checkpoint of a model made from scratch."""
    if not (checkpoint := checkpoint_of(model)):
        return pretrained.locate(model)
    if (run := run_of(str(checkpoint))) and (run / "model" / "config.json").exists():
        return run / "model"
    base = stored_settings(checkpoint / "state.json")["model"]
    try:
        return small_files(base) if base else None
    except UserError as error:
        raise UserError(f"{checkpoint} needs the tokenizer of the model that its run started from: {error}") from error


def architecture_of(model: str, files: Path, model_impl: str) -> GPTConfig:
    """A checkpoint's weights have the names of the implementation that its run used."""
    while model and (checkpoint := checkpoint_of(model)):
        settings = stored_settings(checkpoint / "state.json")
        model, model_impl = settings["model"], settings.get("model_impl", "own")
    return pretrained.choose_config(files, model_impl)


def open_weights(model: str, architecture: GPTConfig) -> tuple[GPTConfig, Weights]:
    """`architecture` is what small_files gave, or the task's own."""
    if not (checkpoint := checkpoint_of(model)):
        return pretrained.open_weights(model, architecture)
    state, path = stored_settings(checkpoint / "state.json"), checkpoint / "policy.safetensors"
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}") from error
    if "files" in state and file_hash(path) != state["files"][path.name]:
        raise UserError(f"{path} is damaged: it does not have the hash that state.json lists.")

    def saved(name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    if not state["lora_rank"]:
        config = replace(architecture, tied="head.weight" not in shapes)
        if isinstance(architecture, LibraryConfig):  # what is not trained, such as a router's bias, is in the base
            config, _ = open_weights(state["model"], architecture)
        if shapes != {name: list(p.shape) for name, p in pretrained.skeleton(config).named_parameters()}:
            raise UserError(f"{checkpoint} is of another architecture than this task's. Pass the task of its run.")
        return config, ((name, saved(name)) for name in shapes)

    # With LoRA, a checkpoint holds only the adapters.
    config, base = architecture, random_weights(architecture, state["seed"])
    if state["model"]:
        if digest(state["model"]) != state["fingerprint"]["model"]:
            raise UserError(f"{checkpoint} holds adapters for {state['model']}, whose weights have changed since.")
        config, base = open_weights(state["model"], architecture)
    skeleton = pretrained.skeleton(config)
    lora.add_lora(skeleton, state["lora_rank"], state["lora_alpha"] or state["lora_rank"], state["seed"])
    adapters = lora.adapters(skeleton)

    def merged(name: str, weight: Tensor) -> Tensor:
        adapter = name.removesuffix("weight") + "lora"
        if adapter not in adapters:
            return weight
        return adapters[adapter].merged(
            weight, saved(f"{adapter}.a"), saved(f"{adapter}.b"), state["dtype"] == "bfloat16"
        )

    return config, ((name, merged(name, weight)) for name, weight in base)


def digest(model: str) -> str:
    """Enough to tell whether the weights are still the same."""
    checkpoint = checkpoint_of(model)
    return file_hash(checkpoint / "policy.safetensors") if checkpoint else pretrained.digest(model)
