"""The former name of plain_grpo/config.py. Both names are one module."""

import sys

from plain_grpo import config

sys.modules[__name__] = config
