"""The former name of plain_grpo/run/state.py. Both names are one module."""

import sys

from plain_grpo.run import state

sys.modules[__name__] = state
