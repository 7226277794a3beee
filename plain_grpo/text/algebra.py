"""The `math` reward's verdict, from the math-verify library, which knows that x + 1 is 1 + x."""

import importlib.util
import threading
from functools import lru_cache
from typing import Any

from plain_grpo.base.errors import UserError
from plain_grpo.text import answers

_SECONDS = 5  # for one parse or one comparison. The policy can write a formula that would take for ever


def check_installed() -> None:
    if not importlib.util.find_spec("math_verify"):
        raise UserError("the reward `math` needs a package that is not installed: pip install math-verify")


def is_equivalent(text: str, answer: Any) -> bool:
    """The marked answer is found as for `correct`. What that calls right needs no algebra."""
    given = answers._as_written(text)
    if not given:
        return False
    return answers.is_correct(text, answer) or _verify(answers.gold_answer(answer), given)


@lru_cache(maxsize=4096)  # a group often repeats one answer
def _verify(expected: str, given: str) -> bool:
    check_installed()
    from math_verify import LatexExtractionConfig, parse, verify

    if threading.current_thread() is not threading.main_thread():
        raise UserError("the reward `math` must run in the main thread, since math-verify's time limit is a signal.")

    def read(answer: str) -> list:
        boxed = "\\boxed{" + answer.replace("\\$", "").replace("$", "").strip() + "}"
        return parse(boxed, [LatexExtractionConfig()], parsing_timeout=_SECONDS)

    first, second = answers._read(expected), answers._read(given)
    if first.value == second.value:  # then it is their names or their units that differ, which the library would drop
        return False
    return verify(read(expected), read(given), timeout_seconds=_SECONDS)
