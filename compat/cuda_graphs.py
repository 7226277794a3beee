"""The former name of plain_grpo/engine/cuda_graphs.py. Both names are one module."""

import sys

from plain_grpo.engine import cuda_graphs

sys.modules[__name__] = cuda_graphs
