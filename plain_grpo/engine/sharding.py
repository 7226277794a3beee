"""--fsdp: FSDP2 splits every weight by rows over the ranks, and with it its gradient and its Adam state.

A sharded model's forward and backward are collectives, so all ranks must make the same calls (see train.my_turns).
"""

from typing import Any

import torch
from torch import Tensor

from model import GPT
from plain_grpo import parallel


def shard(model: GPT, device: torch.device) -> None:
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    side = parallel.side()
    mesh = DeviceMesh.from_group(side, device.type) if side else init_device_mesh(device.type, (parallel.world(),))
    precision = MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*model.blocks, model]:
        # The root too: left gathered after a pass without backward, it would miss the next change of its weights.
        sharded: Any = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        # The loss already has its global denominator, so gradients are summed, where FSDP would average them.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def like(parameter: Any, tensor: Tensor) -> Tensor:
    """`tensor`, which every rank has whole, split as `parameter` is."""
    if not hasattr(parameter, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)
