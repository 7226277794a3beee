"""The former name of plain_grpo/engine/sharding.py. Both names are one module."""

import sys

from plain_grpo.engine import sharding

sys.modules[__name__] = sharding
