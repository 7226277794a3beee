"""The former name of rollout.py. Both names are one module."""

import sys

import rollout

sys.modules[__name__] = rollout
