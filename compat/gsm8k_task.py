"""The former name of plain_grpo/tasks/gsm8k_task.py. Both names are one module."""

import sys

from plain_grpo.tasks import gsm8k_task

sys.modules[__name__] = gsm8k_task
