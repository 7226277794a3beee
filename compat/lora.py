"""The former name of plain_grpo/engine/lora.py. Both names are one module."""

import sys

from plain_grpo.engine import lora

sys.modules[__name__] = lora
