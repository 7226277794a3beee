"""Saying which reward decides what is right, and noticing when that looks like a mistake."""

from plain_grpo.completion import Completion
from plain_grpo.config import Config
from plain_grpo.tasks.file_task import NEED_AN_ANSWER
from plain_grpo.tasks.tokenized import Environment
from plain_grpo.text.answers import single

from rewards import is_correct


def describe(env: Environment) -> str:
    weights = ", ".join(f"{reward.weight:g} x {reward.name}" for reward in env.rewards)
    others = " (--accuracy_reward names another)" * (len(env.rewards) > 1)
    return f"rewards: {weights}\nthe verdict is `{env.verdict}`: above 0.5 counts as right{others}"


def disagreement(completions: list[Completion], cfg: Config) -> str | None:
    """A warning if the verdict's reward and the built-in verifier seldom call the same completions right."""
    judged = [c for c in completions if isinstance(single(c.answer), str | int | float) and c.finished]
    name = judged[0].verdict if judged else None
    if name is None or name in NEED_AN_ANSWER or cfg.task == "copy":
        return None
    strict, right = [c for c in judged if is_correct(c.own_text, c.answer)], [c for c in judged if c.right]
    missed = sum(not c.right for c in strict)
    too_kind = sum(not is_correct(c.own_text, c.answer, strict=False) for c in right)  # a reward may not want a marker
    if 2 * missed <= len(strict) and 2 * too_kind <= len(right):
        return None
    return (
        f"the verdict and `strict` disagree: the reward `{name}` calls {len(right)} of {len(judged)} finished "
        f"completions right, by being above 0.5, and {len(strict)} have the right marked answer. Accuracy follows that "
        "reward; --accuracy_reward names another."
    )
