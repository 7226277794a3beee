"""Under --compile, give the update's fp32 products to oneDNN where it is faster than torch's default, MKL.

This is a pass over Inductor's graph, and not a line in the model, so that it reaches the backward pass's products too.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files


@torch.library.custom_op("plain_grpo::onednn_mm", mutates_args=())
def _mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


_mm.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))


class _Pass(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default):
            if node.meta["val"].is_cpu and node.meta["val"].dtype == torch.float32:
                node.target = torch.ops.plain_grpo.onednn_mm.default

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))  # so that torch's cache of kernels notices a change here


def _is_faster() -> bool:
    """MKL is slow on AMD's processors with AVX-512. The choice is by name, since a timed one would not repeat."""
    cpu = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False) and torch.backends.mkldnn.is_available()


def _options() -> dict[str, Any] | None:
    """For torch.compile."""
    return {"post_grad_custom_post_pass": _Pass()} if not torch.cuda.is_available() and _is_faster() else None
