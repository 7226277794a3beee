"""What --model names: a Hugging Face model, a LoRA adapter, a run's latest weights, or one of a run's checkpoints."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model import GPT, GPTConfig
from plain_grpo.engine import lora, pretrained
from plain_grpo.engine.library_model import LibraryConfig
from plain_grpo.engine.weights import Weights, random_weights
from plain_grpo.errors import UserError
from plain_grpo.files import file_hash, is_run, read_json, stored_settings

NOTE = "plain_grpo.json"  # in an export: the step that it is from
ASKING = "prompting.json"  # in an export: the settings under which its run asked it
KEPT_TEMPLATES = "started_from/templates"  # in a run: its copies of the files of its prompt and chat templates
_OVERLAYS: list[TemporaryDirectory] = []  # they last as long as the process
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


def run_of(model: str) -> Path | None:
    """The run folder that `model` is, or whose export or checkpoint it is."""
    path = Path(model).expanduser()
    if is_run(path):
        return path
    exported = path.is_dir() and (path.resolve().name in ("model", "adapter") or (path / NOTE).exists())
    if exported or (path / "state.json").exists():
        above = [Path(os.path.normpath(path / up)) for up in ("..", "../..")]
        above += path.resolve().parents[:2]  # it may be a link
        return next((folder for folder in above if is_run(folder)), None)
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


def _note(export: Path) -> dict:
    return read_json(export / NOTE) if (export / NOTE).exists() else {}


def adapter_of(model: str | None, rank: int | None = None) -> lora.Stored | None:
    """The adapter that `model` is. With `rank`, only one in which a run of that --lora_rank goes on."""
    if not model or checkpoint_of(model) or not ((folder := pretrained.locate(model)) / "adapter_config.json").exists():
        return None
    adapter = lora.Stored.at(folder)
    inside = _note(folder).get("base_in_run")
    if inside and (moved_with_it := folder.resolve().parent / inside).is_dir():
        adapter.base = str(moved_with_it)
    return adapter if rank in (None, adapter.rank) else None


def _over_its_base(adapter: lora.Stored) -> Path:
    """A folder of links to the base's files, and to the adapter's own where it has a tokenizer or stop ids."""
    try:
        links = {path.name: path for path in pretrained.list_tensors(adapter.base)[0].iterdir()}
    except UserError as error:
        raise UserError(f"{adapter.folder} needs the base that its adapter_config.json names: {error}") from error
    if (adapter.folder / "tokenizer_config.json").exists():
        links = {name: path for name, path in links.items() if "chat_template" not in name}
    links |= {path.name: path for path in adapter.folder.iterdir()}
    return _folder_of({name: path for name, path in links.items() if not name.startswith("adapter_")})


def _folder_of(links: dict[str, Path]) -> Path:
    _OVERLAYS.append(overlay := TemporaryDirectory())
    for name, path in links.items():
        Path(overlay.name, name).symlink_to(path.resolve())
    return Path(overlay.name)


def small_files(model: str) -> Path | None:
    """The folder with its config.json and its tokenizer. None for a checkpoint of a model made from scratch."""
    if not (checkpoint := checkpoint_of(model)):
        return _over_its_base(adapter) if (adapter := adapter_of(model)) else pretrained.locate(model)
    if (run := run_of(str(checkpoint))) and (run / "model" / "config.json").exists():
        return run / "model"
    base = stored_settings(checkpoint / "state.json")["model"]
    try:
        files = small_files(base) if base else None
    except UserError as error:
        raise UserError(f"{checkpoint} needs the tokenizer of the model that its run started from: {error}") from error
    if run and files and (template := run / KEPT_TEMPLATES / "chat_template-0").exists():  # as its export will have
        links = {path.name: path for path in files.iterdir() if "chat_template" not in path.name}
        return _folder_of(links | {"chat_template.jinja": template})
    return files


def architecture_of(model: str, files: Path, model_impl: str) -> GPTConfig:
    """A checkpoint's weights have the names of the implementation that its run used."""
    while model and (checkpoint := checkpoint_of(model)):
        settings = stored_settings(checkpoint / "state.json")
        model, model_impl = settings["model"], settings.get("model_impl", "own")
    return pretrained.choose_config(files, model_impl)


def open_weights(
    model: str, architecture: GPTConfig, dtype: str = "float32", lora_rank: int = 0
) -> tuple[GPTConfig, Weights]:
    """`architecture` is what small_files gave, or the task's own. An adapter of `lora_rank` gives only its base."""
    base: Weights
    if adapter := adapter_of(model):
        note = _note(adapter.folder)  # one of our own is dithered as it was in its run
        if "base" in note and note["base"] != pretrained.digest(adapter.base):
            raise UserError(f"{model} is an adapter for {adapter.base}, whose weights have changed since.")
        config, base = pretrained.open_weights(adapter.base, architecture)
        if adapter.rank == lora_rank:
            return config, base
        lora.add_lora(skeleton := pretrained.skeleton(config), adapter.rank, adapter.alpha, note.get("seed", 0), True)
        return config, _merged(base, skeleton, adapter.weights_for(skeleton, 0), dtype)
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
        config, base = open_weights(state["model"], architecture, state["dtype"], state["lora_rank"])
    skeleton = pretrained.skeleton(config)
    lora.add_lora(skeleton, state["lora_rank"], state["lora_alpha"] or state["lora_rank"], state["seed"], True)
    return config, _merged(base, skeleton, {name: saved(name) for name in shapes}, state["dtype"])


def _merged(base: Weights, skeleton: GPT, saved: dict[str, Tensor], dtype: str) -> Weights:
    adapters = lora.adapters(skeleton)
    for name, weight in base:
        if f"{(adapter := name.removesuffix('weight') + 'lora')}.a" in saved:
            a, b = saved[f"{adapter}.a"], saved[f"{adapter}.b"]
            weight = adapters[adapter].merged(weight, a, b, getattr(torch, dtype))
        yield name, weight
    yield from ((name, weight) for name, weight in saved.items() if pretrained.is_added(name, skeleton.config))


def digest(model: str) -> str:
    """Enough to tell whether the weights are still the same."""
    if adapter := adapter_of(model):
        own = file_hash(adapter.folder / "adapter_model.safetensors")
        return f"{own} at alpha {adapter.alpha:g} on {pretrained.digest(adapter.base)}"
    checkpoint = checkpoint_of(model)
    return file_hash(checkpoint / "policy.safetensors") if checkpoint else pretrained.digest(model)
