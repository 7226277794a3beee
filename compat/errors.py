"""The former name of plain_grpo/base/errors.py. Both names are one module."""

import sys

from plain_grpo.base import errors

sys.modules[__name__] = errors
