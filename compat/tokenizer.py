"""The former name of plain_grpo/text/tokenizer.py. Both names are one module."""

import sys

from plain_grpo.text import tokenizer

sys.modules[__name__] = tokenizer
