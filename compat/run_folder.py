"""The former name of plain_grpo/run/folder.py. Both names are one module."""

import sys

from plain_grpo.run import folder

sys.modules[__name__] = folder
