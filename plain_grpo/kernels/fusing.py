"""--compile: torch.compile on the few functions in which a model spends its small operations.

They are a block's two halves, on either side of the attention, and the work over the vocabulary. Each takes tensors
whose first axis counts tokens, and no other size varies. So it is compiled once, for every layer and any batch.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from plain_grpo.base.errors import warn_of_fallback

Fused = Callable[[Callable], Callable]  # a function -> the same, compiled or not


def as_written(function: Callable) -> Callable:
    return function


@cache
def _compiled(function: Callable) -> Callable:
    from plain_grpo.kernels._onednn_pass import _options  # it loads Inductor, which takes seconds

    # A function has a version for decoding, for the update and for the reference, and for each kind of block.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    return torch.compile(function, fullgraph=True, dynamic=False, options=_options())


class Compiler:
    """What stands in a model's `fused` under --compile."""

    def __init__(self) -> None:
        self.failed = False

    def __call__(self, function: Any) -> Callable:
        if hasattr(function, "__self__"):  # a method: all blocks share its compiled form
            return partial(self._run, function.__func__, function.__self__)
        return partial(self._run, function)

    def _run(self, function: Callable, *args: Any) -> Any:
        flat = [x for arg in args for x in (arg if isinstance(arg, tuple) else [arg]) if isinstance(x, Tensor)]
        if flat[0].shape[0] < 2:  # torch would compile again for a size of 1
            return function(*args)
        if self.failed:  # what is compiled stays in use: a block that is computed again must take the same path
            return torch._dynamo.run(function)(*args)
        compiled = _compiled(function)
        for tensor in flat:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            return compiled(*args)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            self.failed = True
            warn_of_fallback(f"--compile FAILED: {error!s:.2000}", "eager code for all that is not compiled yet")
            return function(*args)
