"""The former name of plain_grpo/checks.py. Both names are one module."""

import sys

from plain_grpo import checks

sys.modules[__name__] = checks
