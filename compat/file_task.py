"""The former name of plain_grpo/tasks/file_task.py. Both names are one module."""

import sys

from plain_grpo.tasks import file_task

sys.modules[__name__] = file_task
