"""The former name of plain_grpo/tasks/reward_model.py. Both names are one module."""

import sys

from plain_grpo.tasks import reward_model

sys.modules[__name__] = reward_model
