"""From files to prompts and rewards. tokenized.py joins the parts, and splits.py and gsm8k.py hold two tasks."""
