"""Hugging Face models in and out: their config.json, and their names for our weights."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from model import GPT, GPTConfig
from plain_grpo import console
from plain_grpo.engine import families, library_model
from plain_grpo.engine.experts import add_experts
from plain_grpo.engine.families import require, scratch_config
from plain_grpo.engine.library_model import LibraryConfig, LibraryModel
from plain_grpo.errors import UserError
from plain_grpo.files import read_json

COMPANIONS = (  # the files that go with a model into its export
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "tekken.json", "chat_template.jinja", "chat_template.json",
    "generation_config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
LLAMA_NAMES = {
    "embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head", "blocks": "model.layers",
    "norm1": "input_layernorm", "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj", "proj": "self_attn.o_proj",
    "q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm",
    "norm2": "post_attention_layernorm", "up": "mlp.gate_proj mlp.up_proj", "down": "mlp.down_proj",
    "post_norm1": "post_attention_layernorm", "post_norm2": "post_feedforward_layernorm",
}  # fmt: skip
GPT2_NAMES = {
    "embed": "transformer.wte", "position_embed": "transformer.wpe", "norm": "transformer.ln_f", "head": "lm_head",
    "blocks": "transformer.h", "norm1": "ln_1", "qkv": "attn.c_attn", "proj": "attn.c_proj",
    "norm2": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj",
}  # fmt: skip
_OTHER_NAMES = {"granitemoehybrid": {"up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"}}
_EXPERT_NAMES = {  # by family: as the models were published, and as transformers 5 holds them and may save them
    "qwen3_moe": (
        {"router": "mlp.gate.weight", "up": "gate_proj up_proj", "down": "down_proj"},
        {"router": "mlp.gate.weight", "up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj"},
    ),
    "granitemoe": (
        {"router": "block_sparse_moe.router.layer.weight", "up": "block_sparse_moe.input_linear.weight",
         "down": "block_sparse_moe.output_linear.weight"},
        {"router": "block_sparse_moe.router.weight", "up": "block_sparse_moe.experts.gate_up_proj",
         "down": "block_sparse_moe.experts.down_proj"},
    ),
}  # fmt: skip
NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")  # buffers that old checkpoints hold
ADDED = "plain_grpo."  # in an export, before the name of a weight that a fork has added to model.py
Files = dict[str, tuple[Path, str]]  # for each tensor, its shard and its name there


def _read(files: Files, names: Iterable[str]) -> Iterator[Tensor]:
    """Opening a shard reads its whole list of tensors, so it stays open for as long as the names are its own."""
    for path, of_shard in groupby(names, key=lambda name: files[name][0]):
        with safe_open(path, "pt") as shard:
            yield from (shard.get_tensor(files[name][1]) for name in of_shard)


def locate(model: str) -> Path:
    """The folder of a hub id, a checkpoint or a run. From the hub, the weights are not fetched yet."""
    path = Path(model).expanduser()
    if (path / "model" / "config.json").is_file():
        return path / "model"
    small = "config.json", "adapter_config.json", "adapter_model.safetensors", *COMPANIONS
    folder = path if path.is_dir() else _download(model, *small)
    if (folder / "adapter_config.json").exists():
        return folder
    if not (folder / "config.json").is_file() or (path / "metrics.jsonl").exists():
        raise UserError(f"--model {model} holds no model: it has no config.json, or is a run that has saved nothing.")
    return folder


@cache
def hub_fault(model: str) -> str:
    """Why the hub does not serve `model`, or "". It is asked once, since a silent hub costs a timeout each time."""
    import huggingface_hub as hub

    cached = False
    try:
        cached = any(isinstance(hub.try_to_load_from_cache(model, f"{n}config.json"), str) for n in ("", "adapter_"))
        url, timeout = hub.hf_hub_url(model, "config.json"), hub.constants.HF_HUB_ETAG_TIMEOUT
        with suppress(hub.errors.RemoteEntryNotFoundError):  # an adapter has no config.json
            hub.get_hf_file_metadata(url, timeout=timeout, retry_on_errors=not cached)
    except Exception as error:  # the hub's client raises many kinds, from several packages
        fault = " ".join(str(error).split())
        if isinstance(error, hub.errors.RepositoryNotFoundError):  # gated and private models are among these
            fault += " To log in, run `hf auth login` or set HF_TOKEN."
        if not cached:
            raise UserError(f"{model} is not a folder, and could not be fetched from the hub: {fault}") from error
        if not hub.is_offline_mode():
            console.say(f"notice: using the cached {model}. HF_HUB_OFFLINE=1 skips the hub, which failed: {fault}")
        return fault or repr(error)
    return ""


@cache
def _download(model: str, *names: str) -> Path:
    """The folder with those of `names` that exist. Each is asked for by name, since a mirror may list no files."""
    from huggingface_hub import errors, hf_hub_download

    fault, folder = hub_fault(model), None
    for name in names:
        try:
            folder = Path(hf_hub_download(model, name, local_files_only=bool(fault))).parent
        except Exception as error:
            # A mirror may mark an absent file with a bare status. Any other failure must not lose a chat template.
            status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
            if not (isinstance(error, errors.EntryNotFoundError) and (fault or status in (403, 404))):
                raise UserError(f"{name} of {model} could not be fetched from the hub: {error}") from error
    if folder is None:
        cause = f"is not cached, and the hub failed: {fault}" if fault else "is not on the hub."
        raise UserError(f"{names[0]} of {model} {cause}")
    return folder


def choose_config(folder: Path, model_impl: str) -> GPTConfig:
    if model_impl == "transformers":
        return library_model.read_config(folder, why="--model_impl says so.")
    try:
        return read_config(folder)
    except UserError as not_ours:
        if model_impl == "own":
            raise
        return library_model.read_config(folder, why=str(not_ours))


def read_config(folder: Path) -> GPTConfig:
    hf = {"model_type": None} | read_json(folder / "config.json")
    require(hf, "model_type", *families.FAMILIES)
    require(hf, "quantization_config", None)
    try:
        return families.FAMILIES[hf["model_type"]](hf)
    except KeyError as error:
        raise UserError(f"{folder / 'config.json'} has no {error}.") from error


def hf_modules(module: str, c: GPTConfig) -> dict[str, int | None]:
    """Their modules for one of ours, each with its share of our rows where several are fused."""
    if isinstance(c, LibraryConfig):
        return {module.removeprefix(library_model.PREFIX): None}
    names = GPT2_NAMES if c.gpt2 else LLAMA_NAMES | _OTHER_NAMES.get(c.names, {})
    block = re.fullmatch(r"blocks\.(\d+)\.(\w+)", module)
    if not block:
        return {names[module]: None}
    parts = [f"{names['blocks']}.{block[1]}.{part}" for part in names[block[2]].split()]
    if len(parts) == 1:
        return {parts[0]: None}
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    return dict(zip(parts, [q, kv, kv] if block[2] == "qkv" else [c.mlp_width] * 2))


def is_added(name: str, c: GPTConfig) -> bool:
    """Whether a weight is one that a fork has added to model.py, which no published checkpoint of this kind has."""
    if name.startswith(library_model.PREFIX) or ".lora." in name:
        return False
    module, _, kind = re.sub(r"^blocks\.\d+\.", "block.", name).rpartition(".")
    if module == "block.experts":
        return kind not in ("router", "up", "down")
    # Each module that such a checkpoint has, and whether it has a bias beside its weight.
    has_bias = {"block.qkv": c.qkv_bias, "block.proj": c.proj_bias, "block.up": c.mlp_bias, "block.down": c.mlp_bias}
    has_bias |= dict.fromkeys(["embed", "head", "position_embed"] if c.gpt2 else ["embed", "head"], False)
    norms = ["block.post_norm1", "block.post_norm2"] if c.post_norm else ["block.norm1", "block.norm2"]
    norms += ["norm", "block.q_norm", "block.k_norm"] if c.qk_norm else ["norm"]
    has_bias |= dict.fromkeys(norms, c.gpt2)
    is_published = module in has_bias and (kind == "weight" or (kind == "bias" and has_bias[module]))
    return not is_published


def added_weights(model: GPT) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if is_added(name, model.config)}


def to_hf(name: str, tensor: Tensor, c: GPTConfig, fused_experts: bool = False) -> dict[str, Tensor]:
    """Their tensors, as views of one of ours. GPT-2 stores the matrices of its blocks as (in, out)."""
    if is_added(name, c):
        return {ADDED + name: tensor}
    module, kind = name.rsplit(".", 1)
    if c.moe and module.endswith(".experts"):
        layer, theirs = f"model.layers.{module.split('.')[1]}", _EXPERT_NAMES[c.moe.family][fused_experts][kind]
        if "." in theirs:
            return {f"{layer}.{theirs}": tensor}
        return {  # each expert's matrices are tensors of their own
            f"{layer}.mlp.experts.{e}.{part}.weight": matrix
            for e, expert in enumerate(tensor)
            for part, matrix in zip(theirs.split(), expert.chunk(len(theirs.split())))
        }
    modules = hf_modules(module, c)
    parts = tensor.split([rows or len(tensor) for rows in modules.values()])
    transposed = c.gpt2 and module.startswith("blocks") and tensor.ndim == 2
    return {f"{m}.{kind}": part.T if transposed else part for m, part in zip(modules, parts)}


def list_tensors(model: str) -> tuple[Path, Files, dict[str, list[int]]]:
    """Fetch the weights. Returns their folder, and where each tensor is and its shape."""
    folder, on_hub = locate(model), not Path(model).expanduser().is_dir()
    if on_hub:
        _download(model, "model.safetensors", "model.safetensors.index.json")
    index, gpt2 = folder / "model.safetensors.index.json", read_json(folder / "config.json").get("model_type") == "gpt2"
    sharded = index.exists() and not (folder / "model.safetensors").exists()
    files, shapes = {}, {}
    for shard in set(read_json(index)["weight_map"].values()) if sharded else ["model.safetensors"]:
        if on_hub and not (folder / shard).exists():
            _download(model, shard)
        try:
            with safe_open(folder / shard, "pt") as file:
                for stored in file.keys():  # noqa: SIM118
                    bare = gpt2 and not stored.startswith(("transformer.", "lm_head.", ADDED))
                    name = f"transformer.{stored}" if bare else stored
                    files[name], shapes[name] = (folder / shard, stored), file.get_slice(stored).get_shape()
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read the weights {folder / shard} (only safetensors are read): {error}") from error
    return folder, files, shapes


def open_files(model: str) -> tuple[GPTConfig, Iterator[tuple[str, Tensor]]]:
    """The config and the weights. It checks that their names and shapes are the ones that config.json promises."""
    config = read_config(locate(model))
    _, files, shapes = list_tensors(model)
    embed = f"{next(iter(hf_modules('embed', config)))}.weight"
    if config.tied and "lm_head.weight" in files and embed in files:
        if torch.equal(*_read(files, ["lm_head.weight", embed])):
            del shapes["lm_head.weight"]
        else:  # transformers also trusts the stored head over the config
            config = replace(config, tied=False)
    fused_experts = any(name.endswith("experts.gate_up_proj") for name in files)
    for name, parameter in skeleton(config).named_parameters():
        for theirs, part in to_hf(name, parameter, config, fused_experts).items():
            if theirs.startswith(ADDED) and theirs not in shapes:  # it starts as model.py initialises it
                continue
            if (shape := shapes.pop(theirs, None)) != list(part.shape):
                found = "is missing" if shape is None else f"has shape {shape}"
                raise UserError(f"{model}: config.json needs {theirs} of shape {list(part.shape)}, but it {found}.")
    if extra := [name for name in shapes if not name.endswith(NOT_WEIGHTS)]:
        raise UserError(
            f"{model} holds weights that a causal language model of its config has no place for: {extra[0]}."
        )
    return config, _read_weights(files, config, fused_experts)


def open_weights(model: str, architecture: GPTConfig) -> tuple[GPTConfig, Iterator[tuple[str, Tensor]]]:
    if isinstance(architecture, LibraryConfig):
        folder, files, _ = list_tensors(model)
        in_bf16 = all(tensor.dtype == torch.bfloat16 for tensor in _read(files, files))
        return library_model.open_weights(folder, architecture, torch.bfloat16 if in_bf16 else torch.float32)
    config, weights = open_files(model)
    return replace(config, n_ids=architecture.n_ids), weights


def digest(model: str) -> str:
    """Of the start of every tensor: enough to tell two trainings apart, without reading gigabytes."""
    (_, files, _), sha = list_tensors(model), hashlib.sha256()
    for tensor in _read(files, sorted(files)):
        sha.update(tensor.flatten()[:4096].float().numpy().tobytes())
    return sha.hexdigest()


def build(config: GPTConfig) -> GPT:
    if isinstance(config, LibraryConfig):
        return LibraryModel(config)
    model = GPT(config)
    if config.moe:
        add_experts(model)
    return model


def skeleton(config: GPTConfig) -> GPT:
    """The model with no memory behind its weights."""
    with torch.device("meta"):
        return build(config)


def _read_weights(files: Files, c: GPTConfig, fused_experts: bool) -> Iterator[tuple[str, Tensor]]:
    """Our weights in fp32, one at a time, so that the model is never whole in host memory."""
    for name, parameter in skeleton(c).named_parameters():
        tensor = torch.empty(parameter.shape)
        parts = to_hf(name, tensor, c, fused_experts)
        if is_added(name, c) and ADDED + name not in files:
            continue
        for stored, part in zip(_read(files, parts), parts.values()):
            part.copy_(stored)
        yield name, tensor


def export(weights: dict[str, Tensor], c: GPTConfig, source: Path | None, folder: Path, dtype: str = "float32") -> None:
    """A folder that transformers loads."""
    if isinstance(c, LibraryConfig):
        library_model.export(weights, c, folder, getattr(torch, dtype))
    else:
        _export_ours(weights, c, source, folder, dtype)
    if source:
        copy_companions(source, folder)


def copy_companions(source: Path, folder: Path) -> None:
    """Remote code never ran here, so no file may ask for it: the library's own classes are what was trained."""
    for path in [*(source / name for name in COMPANIONS), *source.glob("additional_chat_templates/*.jinja")]:
        if path.is_file():
            (copy := folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    for path in folder.glob("*config.json"):
        if (settings := read_json(path)).pop("auto_map", None):
            path.write_text(json.dumps(settings, indent=2))


def _export_ours(weights: dict[str, Tensor], c: GPTConfig, source: Path | None, folder: Path, dtype: str) -> None:
    if source:
        hf = read_json(source / "config.json")
    else:
        c = replace(c, names="")
        hf = scratch_config(c)
    hf.pop("torch_dtype", None)
    hf |= {"dtype": dtype, "tie_word_embeddings": c.tied}
    (folder / "config.json").write_text(json.dumps(hf, indent=2))
    kind = getattr(torch, dtype)
    tensors = {k: v.to(kind).contiguous() for name, w in weights.items() for k, v in to_hf(name, w, c).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
