"""The former name of plain_grpo/run/held_out.py. Both names are one module."""

import sys

from plain_grpo.run import held_out

sys.modules[__name__] = held_out
