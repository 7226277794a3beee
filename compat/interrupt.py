"""The former name of plain_grpo/base/interrupt.py. Both names are one module."""

import sys

from plain_grpo.base import interrupt

sys.modules[__name__] = interrupt
