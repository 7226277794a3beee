"""The former name of plain_grpo/base/parallel.py. Both names are one module."""

import sys

from plain_grpo.base import parallel

sys.modules[__name__] = parallel
