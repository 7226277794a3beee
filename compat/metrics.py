"""The former name of plain_grpo/run/metrics.py. Both names are one module."""

import sys

from plain_grpo.run import metrics

sys.modules[__name__] = metrics
