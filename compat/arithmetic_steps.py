"""The former name of plain_grpo/text/arithmetic_steps.py. Both names are one module."""

import sys

from plain_grpo.text import arithmetic_steps

sys.modules[__name__] = arithmetic_steps
