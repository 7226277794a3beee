"""Drawing a token from given random numbers, so that it does not depend on the other rows of the batch.

Shapes: S rows, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

DRAW_BLOCK = 256


def inverse_cdf(weights: Tensor, u: Tensor) -> Tensor:
    """Draw a column in each row, in proportion to `weights`: the first whose running sum passes u times the total."""
    cdf = weights.cumsum(-1).masked_fill(weights == 0, 0)  # whatever the rounding, a weight of 0 is never drawn
    passed = cdf > u[:, None] * cdf.amax(-1, keepdim=True)
    return passed.byte().argmax(-1)  # the first True


def draw(probs: Tensor, noise: Tensor) -> Tensor:
    """torch.multinomial with given random numbers: (S, V) and (S, 2) -> (S,).

    It draws a block of ids, and then an id inside that block. One running sum over the whole vocabulary would collect
    so much rounding that the batch size would often change a token.
    """
    spare = -probs.shape[1] % DRAW_BLOCK  # the zeros that fill the last block
    if spare:
        probs = F.pad(probs, (0, spare))
    blocks = probs.view(len(probs), -1, DRAW_BLOCK)  # (S, blocks, DRAW_BLOCK)
    block = inverse_cdf(blocks.sum(-1), noise[:, 0])
    rows = torch.arange(len(probs), device=probs.device)
    return block * DRAW_BLOCK + inverse_cdf(blocks[rows, block], noise[:, 1])
