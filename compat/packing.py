"""The former name of plain_grpo/engine/packing.py. Both names are one module."""

import sys

from plain_grpo.engine import packing

sys.modules[__name__] = packing
