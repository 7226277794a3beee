"""The former name of plain_grpo/run/report.py. Both names are one module."""

import sys

from plain_grpo.run import report

sys.modules[__name__] = report
