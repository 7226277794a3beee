"""The former name of plain_grpo/engine/memory.py. Both names are one module."""

import sys

from plain_grpo.engine import memory

sys.modules[__name__] = memory
