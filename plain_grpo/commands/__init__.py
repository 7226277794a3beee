"""The commands beside train.py. Each is `grpo-NAME` once installed, or `python -m plain_grpo.commands.NAME`."""
