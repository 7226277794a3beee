"""The former name of plain_grpo/cli.py. Both names are one module."""

import sys

from plain_grpo import cli

sys.modules[__name__] = cli
