"""The former name of plain_grpo/engine/weights.py. Both names are one module."""

import sys

from plain_grpo.engine import weights

sys.modules[__name__] = weights
