"""The gradient's sum over the ranks, begun while a rank's last backward pass is still running.

Ranks have different numbers of micro-batches, and some have none. So each sends its gradients in one fixed order, from
the model's end to its start, as far as they are final, and sends the rest when the optimizer is about to step.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from plain_grpo.base import parallel


@dataclass
class EarlySum:
    parameters: list[nn.Parameter]  # the trained ones, in the order of sending
    _hooks: list[Any] = field(default_factory=list)
    _final: set[int] = field(default_factory=set)
    _sent: list[Any] = field(default_factory=list)

    def begin(self) -> None:
        """The next backward pass is this rank's last before the optimizer's step."""
        self._hooks += [p.register_post_accumulate_grad_hook(self._on_gradient) for p in self.parameters]

    def _on_gradient(self, p: torch.Tensor) -> None:
        if id(p) in self._final:
            raise RuntimeError("a backward pass followed the last one. Call train.backward without `early_sum`.")
        self._final.add(id(p))
        while len(self._sent) < len(self.parameters) and id(self.parameters[len(self._sent)]) in self._final:
            self._send_next()

    def _send_next(self) -> None:
        p = self.parameters[len(self._sent)]
        if p.grad is None:
            p.grad = torch.zeros_like(p)
        self._sent.append(parallel.start_sum(p.grad))

    def finish(self) -> None:
        self._complete(len(self.parameters))

    def abandon(self) -> None:
        """On all ranks, when they stop together. A sum that only some have joined would block the devices for good."""
        self._complete(max(parallel.gather(len(self._sent))))

    def _complete(self, count: int) -> None:
        while len(self._sent) < count:
            self._send_next()
        for work in self._sent:
            work.wait()
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._final, self._sent = [], set(), []
