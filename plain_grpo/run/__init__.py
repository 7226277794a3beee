"""What a run keeps and shows: its state, its folder, checkpoints, logs and curves."""

from plain_grpo.base.own_modules import refuse_hidden

refuse_hidden("grpo", "model", "rewards", "task", "rollout")
