"""The former name of plain_grpo/engine/learner.py, with the three functions that have left that file."""

import sys

from plain_grpo.engine import learner
from plain_grpo.engine.microbatches import microbatches, my_turns

from train import optimizer_step

vars(learner).update(microbatches=microbatches, my_turns=my_turns, optimizer_step=optimizer_step)
sys.modules[__name__] = learner
