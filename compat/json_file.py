"""The former name of plain_grpo/base/files.py. Both names are one module."""

import sys

from plain_grpo.base import files

sys.modules[__name__] = files
