"""A mixture of experts, in the place of a block's MLP: a router sends each token to k of E small SwiGLU MLPs.

    y = sum over the token's k experts of  gate_e * down_e(swiglu(up_e(x))),   gate = softmax(router(x))

Tokens are sorted by expert, so each expert makes one product with its own tokens, and the cost follows k and not E.
Shapes: T tokens, C width, E experts, k experts a token, I an expert's width.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Route = Callable[[int, Tensor], Tensor]  # the layer, and the (T, k) experts that its router chose -> those to take
_ROW_MULTIPLE = 32


def as_chosen(layer: int, chosen: Tensor) -> Tensor:
    return chosen


@dataclass(frozen=True)
class Mixture:
    experts: int  # E
    active: int  # k
    width: int  # I
    renormalize: bool = True  # a token's k gates add up to 1
    dense_layers: tuple[int, ...] = ()  # these keep a plain MLP
    family: str = "qwen3_moe"  # whose names its weights have in a Hugging Face folder


@dataclass
class Routes:
    """The experts that a completion's tokens took as the model read them. Each array is (tokens, layers, k)."""

    prompt: np.ndarray  # of all but the prompt's last token
    own: np.ndarray  # of that token, and of all but the completion's last
    changed: float = 0.0  # of `own`, how many tokens' worth the router would have changed in the latest pass


class Experts(nn.Module):
    def __init__(self, width: int, mixture: Mixture) -> None:
        super().__init__()
        self.mixture = mixture
        self.router = nn.Parameter(torch.empty(mixture.experts, width))
        self.up = nn.Parameter(torch.empty(mixture.experts, 2 * mixture.width, width))  # SwiGLU's gate and up
        self.down = nn.Parameter(torch.empty(mixture.experts, width, mixture.width))
        self.fused = False  # one kernel for all experts, in place of a loop
        self.linear: Callable = F.linear  # while sampling on a CPU, a product that is faster with few rows

    def forward(self, x: Tensor, route: Callable[[Tensor], Tensor]) -> Tensor:
        E, k = self.mixture.experts, self.mixture.active

        # Only the choice is ever replayed. The gates come from the live logits, so the router still learns.
        logits = F.linear(x, self.router.to(x.dtype)).float()  # (T, E)
        taken = route(logits.topk(k).indices)  # (T, k)
        gates = logits.gather(1, taken).softmax(-1) if self.mixture.renormalize else logits.softmax(-1).gather(1, taken)

        experts, order = taken.flatten().sort(stable=True)  # (T k,)
        ends = torch.searchsorted(experts, torch.arange(E, device=x.device), right=True, out_int32=True)  # (E,)
        gate, up = self._product("up", x.index_select(0, order // k), ends).chunk(2, dim=-1)  # (T k, I)
        hidden = F.silu(gate) * up * gates.flatten()[order, None].to(x.dtype)
        y = self._product("down", hidden, ends)  # (T k, C)
        return y.index_select(0, order.argsort()).view(len(x), k, -1).sum(1)

    def _product(self, name: str, x: Tensor, ends: Tensor) -> Tensor:
        """Each expert's rows of x, which stop at its entry in `ends`, times its matrix."""
        weights = getattr(self, name).to(x.dtype)
        if self.fused:
            return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)
        rows = x.split(np.diff(ends.tolist(), prepend=0).tolist())  # no CUDA graph can hold this read from the device
        return torch.cat([self._one(part, weight) for weight, part in zip(weights.unbind(), rows) if part.shape[0]])

    def _one(self, x: Tensor, weight: Tensor) -> Tensor:
        """In bf16, a CPU builds a kernel for each new number of rows, which takes several times as long as the product.

        An expert's number is nearly always new, so we pad it to one of a few.
        """
        rows = x.shape[0]
        if x.is_cpu and x.dtype == torch.bfloat16 and rows > 2 * _ROW_MULTIPLE:
            return self.linear(F.pad(x, (0, 0, 0, -rows % _ROW_MULTIPLE)), weight)[:rows]
        return self.linear(x, weight)


def can_fuse(mixture: Mixture, width: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Anywhere else, torch's grouped product is a loop too."""
    has_kernel = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return has_kernel and hasattr(F, "grouped_mm") and dtype == torch.bfloat16 and width % 8 == mixture.width % 8 == 0
