"""The former name of plain_grpo/tasks/reward_calls.py. Both names are one module."""

import sys

from plain_grpo.tasks import reward_calls

sys.modules[__name__] = reward_calls
