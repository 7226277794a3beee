"""Any optimizer's state in a checkpoint, as whole tensors under the parameters' names, and with no pickle.

    adam_KEY.safetensors       state[parameter][KEY], for Adam's step, exp_avg and exp_avg_sq
    optimizer_KEY.safetensors  the same for any other tensor, such as a momentum_buffer
    optimizer.json             the rest of `state`, such as counts and lists, and the entries of `param_groups`
    optimizer.safetensors      the tensors inside that rest

Optimizers that are joined into one, such as Muon for the matrices and AdamW for the rest, must share one `state`.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from plain_grpo.engine import sharding
from plain_grpo.engine.weights import Weights
from plain_grpo.errors import UserError
from plain_grpo.files import read_json

ADAM = ("step", "exp_avg", "exp_avg_sq")
ADAM_FILES = [f"adam_{key}" for key in ADAM]


def _file(key: str) -> str:
    return f"adam_{key}" if key in ADAM else f"optimizer_{key}"


def _take_apart(optimizer: Optimizer, policy: nn.Module) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """The tensors by file and name, and the content of optimizer.json."""
    by_key: dict[str, dict[str, Tensor]] = {}
    inner: dict[str, Tensor] = {}
    state: dict[str, Any] = {}
    for name, p in policy.named_parameters():
        rest = {}
        for key, value in optimizer.state.get(p, {}).items():
            if isinstance(value, Tensor) and str(key).isidentifier():
                by_key.setdefault(key, {})[name] = value
            else:
                rest[key] = value
        if rest:
            state[name] = _encode(rest, inner)
    groups = [_encode({k: v for k, v in group.items() if k != "params"}, inner) for group in optimizer.param_groups]
    files = {_file(key): by_key[key] for key in sorted(by_key)} | ({"optimizer": inner} if inner else {})
    return files, dict(kind=type(optimizer).__name__, keys=sorted(by_key), state=state, groups=groups, inner=len(inner))


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON, in which a tensor is its name in `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), tensors)}
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"the optimizer holds a {type(value).__name__}, which cannot be saved. Keep tensors, numbers, texts, lists and "
        "dicts in its `state` and `param_groups`."
    )


def _decode(value: Any, tensor: Callable[[str], Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensor(value["tensor"])
    return dict(_decode(value["dict"], tensor)) if "dict" in value else tuple(_decode(value["tuple"], tensor))


def tensor_files(optimizer: Optimizer, policy: nn.Module) -> Iterator[tuple[str, Weights]]:
    for file, tensors in _take_apart(optimizer, policy)[0].items():
        yield file, ((name, sharding.whole(tensor).contiguous()) for name, tensor in tensors.items())


def text(optimizer: Optimizer, policy: nn.Module) -> str:
    return json.dumps(_take_apart(optimizer, policy)[1])


def size(optimizer: Optimizer, policy: nn.Module) -> int:
    files = _take_apart(optimizer, policy)[0]
    return sum(tensor.numel() * tensor.element_size() for tensors in files.values() for tensor in tensors.values())


def load(optimizer: Optimizer, policy: nn.Module, checkpoint: Path, read: Callable[[Path], Weights]) -> None:
    parameters, kind = dict(policy.named_parameters()), type(optimizer).__name__
    saved: dict[str, Any] = dict(kind=kind, keys=ADAM, state={}, groups=[], inner=0)  # what the first releases wrote
    if (checkpoint / "optimizer.json").exists():
        saved = read_json(checkpoint / "optimizer.json")
    if saved["kind"] != kind:
        raise UserError(f"cannot resume from {checkpoint}: its optimizer was {saved['kind']}, and is now {kind}.")
    inner = dict(read(checkpoint / "optimizer.safetensors")) if saved["inner"] else {}

    def put(p: Tensor, entries: dict) -> None:
        optimizer.state[p].update(entries)
        if not optimizer.state[p].keys() >= entries.keys():
            raise UserError(f"cannot resume: the `state` of {kind} is a copy. Its parts must share that one dict.")

    for key in saved["keys"]:
        for name, tensor in read(checkpoint / f"{_file(key)}.safetensors"):
            put(parameters[name], {key: _beside(parameters[name], tensor)})
    for name, rest in saved["state"].items():
        put(p := parameters[name], _decode(rest, lambda n: _beside(p, inner[n])))
    for group, entries in zip(optimizer.param_groups, saved["groups"]):
        group.update(_decode(entries, lambda n: inner[n].to(next(policy.parameters()).device)))


def _beside(p: Tensor, tensor: Tensor) -> Tensor:
    """On the parameter's device. With --fsdp, it is split as the parameter is if it has that shape."""
    if not tensor.ndim:
        return tensor.to(p.device, copy=True)
    if tensor.shape == p.shape:
        value = torch.empty_like(p, dtype=tensor.dtype)
    else:
        value = p.detach().new_empty(tensor.shape, dtype=tensor.dtype)
    return value.copy_(sharding.like(value, tensor))
