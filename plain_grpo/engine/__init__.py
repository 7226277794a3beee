"""What is done to a model: loading it, LoRA, experts, sharding, compiling, the exact KL, Muon and faster products."""

from functools import cache
from typing import Any


def extend(module: Any, feature: type) -> None:
    """Give a finished module the methods of `feature`, a subclass of its class in model.py.

    Features combine: one that was applied earlier reaches this one through super(), and this one reaches model.py.
    """
    module.__class__ = _combined(module.__class__, feature)


@cache
def _combined(present: type, feature: type) -> type:
    return feature if issubclass(feature, present) else type(present.__name__, (present, feature), {})
