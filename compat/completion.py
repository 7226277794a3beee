"""The former name of plain_grpo/completion.py. Both names are one module."""

import sys

from plain_grpo import completion

sys.modules[__name__] = completion
