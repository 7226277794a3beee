"""The former name of plain_grpo/kernels/attention.py. Both names are one module."""

import sys

from plain_grpo.kernels import attention

sys.modules[__name__] = attention
