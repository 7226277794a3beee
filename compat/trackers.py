"""The former name of plain_grpo/run/trackers.py. Both names are one module."""

import sys

from plain_grpo.run import trackers

sys.modules[__name__] = trackers
