"""The former name of plain_grpo/text/data_files.py. Both names are one module."""

import sys

from plain_grpo.text import data_files

sys.modules[__name__] = data_files
