"""Rows to prompts, and completions to rewards."""

from plain_grpo.base.own_modules import refuse_hidden

refuse_hidden("grpo", "model", "rewards", "task")
