"""A CUDA graph on a CPU. It records a step's operations, and a replay runs those again without the step's Python.

As in a real graph, each operation keeps the memory and the Python numbers that it was recorded with. So a tensor that
has been replaced since, or a value that the host has read, gives a wrong result here too.
"""

from functools import wraps

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def addresses(tree):
    """Aliases, which stay with the memory even if a tensor's .data is replaced."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten, self.in_a_kernel = [], [], False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, arguments = kwargs or {}, operation._schema.arguments
        given = dict(zip((a.name for a in arguments), args)) | kwargs
        written = tensors([given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write])
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = operation(*args, **kwargs)
        inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors(given)}
        only_a_view = not written and all(t.untyped_storage().data_ptr() in inputs for t in tensors(result))
        if not self.in_a_kernel and not only_a_view:
            self.operations.append((operation, *addresses((args, kwargs, tensors(result)))))
        return result


def kernel(function):
    """For the stand-in of a kernel, which may read values as the device would. It is recorded as one operation."""

    @wraps(function)
    def launch(*args, **kwargs):
        recorder = _get_current_dispatch_mode()
        if not isinstance(recorder, Recorder) or recorder.in_a_kernel:
            return function(*args, **kwargs)
        recorder.in_a_kernel = True
        result = function(*args, **kwargs)
        recorder.operations.append((function, *addresses((args, kwargs, tensors(result)))))
        recorder.in_a_kernel = False
        return result

    return launch


@torch.inference_mode()
def capture(step, pool):
    """In place of cuda_graphs.capture."""
    step()
    with Recorder() as recorder:
        step()
    for tensor, before in reversed(recorder.overwritten):  # a real capture computes nothing
        tensor.copy_(before)
    operations = recorder.operations

    @torch.inference_mode()
    def replay():
        for operation, args, kwargs, outputs in operations:
            result = operation(*args, **kwargs)
            for output, value in zip(outputs, [result] if isinstance(result, torch.Tensor) else tensors(result)):
                output.copy_(value)

    return replay
