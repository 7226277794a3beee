"""The former name of plain_grpo/tasks/prompts.py. Both names are one module."""

import sys

from plain_grpo.tasks import prompts

sys.modules[__name__] = prompts
