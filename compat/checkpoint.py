"""The former name of plain_grpo/run/checkpoint.py. Both names are one module."""

import sys

from plain_grpo.run import checkpoint

sys.modules[__name__] = checkpoint
