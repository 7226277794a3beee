"""The former name of plain_grpo/run/eval_statistics.py. Both names are one module."""

import sys

from plain_grpo.run import eval_statistics

sys.modules[__name__] = eval_statistics
