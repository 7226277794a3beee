"""The former name of plain_grpo/engine/generation.py. Both names are one module."""

import sys

from plain_grpo.engine import generation

sys.modules[__name__] = generation
