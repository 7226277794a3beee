"""--compile: torch.compile on the few functions in which a model spends its small operations.

They are a block's two halves, on either side of the attention, and the work over the vocabulary. Each takes tensors
whose first axis counts tokens, and no other size varies. So it is compiled once, for every layer and any batch.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from model import GPT, Block, Vocabulary
from plain_grpo.engine import extend
from plain_grpo.errors import UserError


def compile_model(model: GPT) -> None:
    model.vocabulary = CompiledVocabulary(**vars(model.vocabulary))
    for block in model.blocks:
        extend(block, CompiledBlock)


class CompiledBlock(Block):
    def before_attention(self, *args: Any) -> Any:
        return _run(Block.before_attention, self, *args)

    def after_attention(self, *args: Any) -> Any:
        if hasattr(self, "experts"):  # the sizes of their products depend on the routes
            return Block.after_attention(self, *args)
        return _run(Block.after_attention, self, *args)


class CompiledVocabulary(Vocabulary):
    """`ids` and `kept` come as slices. They are cloned, or each offset would be compiled for anew."""

    def choose(self, *args: Any) -> Any:
        return _run(Vocabulary.choose, self, *args)

    def scores(self, logits: Tensor, ids: Tensor, kept: Tensor, *more: Any) -> Tensor:
        return _run(Vocabulary.scores, self, logits, ids.clone(), kept.clone(), *more)

    def gradient(self, logits: Tensor, ids: Tensor, kept: Tensor, *more: Any) -> Tensor:
        return _run(Vocabulary.gradient, self, logits, ids.clone(), kept.clone(), *more)


@cache
def _compiled(function: Callable) -> Callable:
    # A function has a version for decoding, for the update and for the reference, and for each kind of block.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    return torch.compile(function, fullgraph=True, dynamic=False)


def _run(function: Callable, *args: Any) -> Any:
    tensors = [x for arg in args for x in (arg if isinstance(arg, tuple) else [arg]) if isinstance(x, Tensor)]
    if len(tensors[0]) < 2:  # torch would compile again for a size of 1
        return function(*args)
    compiled = _compiled(function)
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    try:
        return compiled(*args)
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
        raise UserError(f"torch.compile failed. Pass --no-compile.\n({error!s:.2000})") from error
