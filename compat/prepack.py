"""The former name of plain_grpo/engine/prepack.py. Both names are one module."""

import sys

from plain_grpo.engine import prepack

sys.modules[__name__] = prepack
