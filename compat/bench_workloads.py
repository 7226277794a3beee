"""The former name of plain_grpo/bench/workloads.py. Both names are one module."""

import sys

from plain_grpo.bench import workloads

sys.modules[__name__] = workloads
