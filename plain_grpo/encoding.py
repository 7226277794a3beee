"""What an optimizer or a fork keeps from step to step, as JSON and tensors. No pickle, so loading runs no code."""

import base64
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from plain_grpo.errors import UserError
from rollout import Completion, Problem

RECORDS: dict[str, type] = {"Completion": Completion, "Problem": Problem}  # the dataclasses that can be saved


def saveable(kind: Any) -> Any:
    RECORDS[kind.__name__] = kind
    return kind


def encode(value: Any, tensors: dict[str, Tensor], owner: str) -> Any:
    """JSON, in which a tensor or an array is its name in `tensors`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode(item, tensors, owner) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), tensors, owner)}
    if isinstance(value, dict) and not hasattr(value, "__missing__"):  # a Counter would come back without its default
        return {"dict": encode([list(pair) for pair in value.items()], tensors, owner)}
    if isinstance(value, np.ndarray | np.generic):
        return {"array": encode(torch.from_numpy(np.array(value)), tensors, owner)}
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach()
        return {"tensor": name, "on_cpu": value.is_cpu}
    if type(value) in RECORDS.values():
        return {"record": type(value).__name__, "fields": encode(vars(value), tensors, owner)}
    raise UserError(
        f"{owner} holds a {type(value).__name__}, which cannot be saved. Keep tensors, arrays, numbers, texts, lists, "
        "plain dicts, completions and problems in it."
    )


def decode(value: Any, tensor: Callable[[str], Tensor], device: torch.device | None = None) -> Any:
    """A tensor that was not on the CPU goes to `device`, if that is given."""
    if isinstance(value, list):
        return [decode(item, tensor, device) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensor(value["tensor"]).to(None if value.get("on_cpu") else device)
    if "array" in value:
        return decode(value["array"], tensor).cpu().numpy()[()]  # without dimensions, it becomes a number again
    if "record" in value:
        return RECORDS[value["record"]](**decode(value["fields"], tensor, device))
    if "dict" in value:
        return dict(decode(value["dict"], tensor, device))
    return tuple(decode(value["tuple"], tensor, device))


def freeze(memory: dict) -> dict[str, str]:
    """The `memory` of rollout.groups_to_train_on. Every step starts from this form, whether resumed or not."""
    tensors: dict[str, Tensor] = {}
    values = json.dumps(encode(memory, tensors, "the `memory` of groups_to_train_on"))
    copies = {name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    return {"values": values, "tensors": base64.b64encode(safetensors.torch.save(copies)).decode()}


def thaw(frozen: dict[str, str]) -> dict:
    tensors = safetensors.torch.load(base64.b64decode(frozen["tensors"]))
    return decode(json.loads(frozen["values"]), tensors.__getitem__)
