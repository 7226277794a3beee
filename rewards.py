"""The built-in reward functions. --reward_funcs takes their names, as BUILT_IN lists them, or a function of your own.

A reward function returns a number for each completion, or None where it has no opinion. It asks for what it needs by
the names of its parameters, and each arrives as a list with one entry for each completion:

    completions        what the model wrote, without the stop token
    finished           False where it was cut off at the length limit
    prompts            what it was asked, and `rendered_prompts` the same inside the chat template
    random_seeds       an integer that is the same in every repeat of the run
    answer, ...        any column of the data

A completion's reward is the weighted sum of the functions that are chosen. One of them is also the verdict, which
decides what the log counts as right: the first, unless --accuracy_reward names another.
"""

import re
from collections.abc import Callable
from random import Random

from plain_grpo.text import algebra, answers, writing_systems
from plain_grpo.text.answers import extract_answer, is_correct
from plain_grpo.text.arithmetic_steps import score_steps
from plain_grpo.text.writing_systems import words_by_script

Text = str | list[dict[str, str]]  # plain text, or chat messages if the data's prompts are messages


def correct(completions: list[Text], answer: list[str | float]) -> list[float]:
    r"""1 for the right answer inside a marker: \boxed{18}, <answer>18</answer> or #### 18."""
    return [float(is_correct(text_of(c), gold)) for c, gold in zip(completions, answer)]


def last_number(completions: list[Text], answer: list[str | float], finished: list[bool]) -> list[float]:
    """1 for the right answer, marked or not. A truncated completion gets 0, since its last number is an accident."""
    rewards = []
    for completion, gold, done in zip(completions, answer, finished):
        rewards.append(float(done and is_correct(text_of(completion), gold, strict=False)))
    return rewards


def correct_by_algebra(completions: list[Text], answer: list[str | float]) -> list[float]:
    """`correct`, for answers that are formulas: (x + 1)^2 is x^2 + 2x + 1. It needs the math-verify library."""
    return [float(algebra.is_equivalent(text_of(c), gold)) for c, gold in zip(completions, answer)]


def marked_format(completions: list[Text], finished: list[bool]) -> list[float]:
    """1 for a finished completion that holds a marked answer, right or wrong."""
    return [float(done and extract_answer(text_of(c)) is not None) for c, done in zip(completions, finished)]


_NO_TAGS = r"(?:(?!</?(?:think|answer)>).)*"  # any text that has none of the four tags in it
THINK_THEN_ANSWER = re.compile(rf"\s*<think>{_NO_TAGS}</think>\s*<answer>{_NO_TAGS}</answer>\s*", re.DOTALL)


def think_format(completions: list[Text], rendered_prompts: list[str]) -> list[float]:
    """R1's format: 1 for <think>...</think> <answer>...</answer> and nothing else."""
    rewards = []
    for completion, prompt in zip(completions, rendered_prompts):
        text = text_of(completion)
        if prompt.rstrip().endswith("<think>") and "<think>" not in text:  # the prompt has opened the tag already
            text = "<think>" + text
        rewards.append(float(THINK_THEN_ANSWER.fullmatch(text) is not None))
    return rewards


def language(completions: list[Text], prompts: list[Text]) -> list[float]:
    """R1's language consistency: the share of the completion's words that are in the prompt's main script.

    It tells scripts apart, not languages: French passes for English. In a script without spaces each character is a
    word. Digits, maths and LaTeX commands do not count, and a completion or prompt with no words gives 0.
    """
    rewards = []
    for completion, prompt in zip(completions, prompts):
        asked = words_by_script(text_of(prompt))  # such as {"LATIN": 12, "CYRILLIC": 1}
        written = words_by_script(text_of(completion))
        if asked and written:
            main_script, _ = asked.most_common(1)[0]
            rewards.append(written[main_script] / written.total())
        else:
            rewards.append(0.0)
    return rewards


def random_coin(random_seeds: list[int]) -> list[float]:
    """A fair coin, from each completion's own seed: the control for gains that any reward would have brought."""
    # The prefix keeps the coin independent of any other stream drawn from the same seed.
    return [float(Random(f"coin {seed}").random() < 0.5) for seed in random_seeds]


def arithmetic_steps(completions: list[Text]) -> list[list[tuple[int, float]]]:
    """Process supervision: a reward for each reasoning step, in place of one number for the whole completion.

    A step is a line with a sum that can be checked. It comes as (the character at which the line ends, 1 or 0).
    """
    return [score_steps(text_of(c)) for c in completions]


BUILT_IN: dict[str, Callable] = {
    "correct": correct,
    "last_number": last_number,
    "math": correct_by_algebra,
    "format": marked_format,
    "think_format": think_format,
    "language": language,
    "random": random_coin,
    "arithmetic_steps": arithmetic_steps,
}
# Other rewards weigh 1. These sum to less, so the best-formatted wrong answer scores below the plainest right one.
DEFAULT_WEIGHTS = {"format": 0.2, "think_format": 0.2, "language": 0.2}


def text_of(text: Text) -> str:
    """A completion's text, or a prompt's last user message: a system prompt may be in another language."""
    if isinstance(text, str):
        return text
    from_user = [message for message in text if message["role"] == "user"]
    return (from_user or text)[-1]["content"]


def __getattr__(name: str) -> object:
    """For programs that import the rest of the answer parser, such as `normalize`, from here."""
    for module in (answers, writing_systems):
        if not name.startswith("_") and hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module 'rewards' has no attribute {name!r}")
