"""The former name of plain_grpo/tasks/tokenized.py. Both names are one module."""

import sys

from plain_grpo.tasks import tokenized

sys.modules[__name__] = tokenized
