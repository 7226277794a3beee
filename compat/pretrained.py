"""The former name of plain_grpo/engine/pretrained.py. Both names are one module."""

import sys

from plain_grpo.engine import pretrained

sys.modules[__name__] = pretrained
