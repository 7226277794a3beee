"""The former name of plain_grpo/bench/peers.py. Both names are one module."""

import sys

from plain_grpo.bench import peers

sys.modules[__name__] = peers
