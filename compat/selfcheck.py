"""The former name of plain_grpo/engine/selfcheck.py. Both names are one module."""

import sys

from plain_grpo.engine import selfcheck

sys.modules[__name__] = selfcheck
