"""All that a first reading can skip. The algorithm is in the files beside this folder, starting with train.py.

This package builds on those files, and imports point only leftward:

    grpo.py, model.py  <  rewards.py, rollout.py  <  toy_copy_task.py  <  plain_grpo/  <  train.py  <  commands/

The one exception is tasks/answers.py, from which rewards.py takes the comparison of two answers.
"""
