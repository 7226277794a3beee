"""A model on devices: loading it, sampling from it, and the machinery of its update."""

from plain_grpo.base.own_modules import refuse_hidden

refuse_hidden("grpo", "model")
