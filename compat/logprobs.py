"""The former name of plain_grpo/kernels/logprobs.py. Both names are one module."""

import sys

from plain_grpo.kernels import logprobs

sys.modules[__name__] = logprobs
