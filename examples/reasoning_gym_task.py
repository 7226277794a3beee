"""Problems from Reasoning Gym (Stojanovski et al. 2025), each judged by its own scorer.

pip install reasoning-gym
python train.py --task examples/reasoning_gym_task.py --data leg_counting
python train.py --task examples/reasoning_gym_task.py --data leg_counting spell_backward    # a mixture
"""

import inspect
import re
from functools import cache

import reasoning_gym
from reasoning_gym.utils import extract_answer

from plain_grpo.checks import check_choice
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from rollout import Task

PROBLEMS, HELD_OUT = 2000, 200


def defaults(cfg: Config) -> dict:
    rewards = dict(reward_funcs=["solved", "gym"], reward_weights=[0.0, 1.0])  # the first only gives the accuracy
    return dict(model="Qwen/Qwen2.5-0.5B-Instruct", data="leg_counting", prompt_template="r1") | rewards


@cache
def generated(name: str) -> tuple:
    data_set = reasoning_gym.create_dataset(name, size=PROBLEMS, seed=0)
    return data_set, list(data_set)


def score(text: str, name: str, number: int) -> float:
    """Of what stands between <answer> and </answer>. Many scorers pay a part for an answer that is nearly right."""
    (data_set, entries), answer = generated(name), extract_answer(text)
    try:
        return data_set.score_answer(answer, entries[number]) if answer else 0.0
    except ValueError:  # some scorers raise this for an answer that is no number
        return 0.0


def gym(completions: list[str], name: list[str], number: list[int]) -> list[float]:
    return [score(*row) for row in zip(completions, name, number)]


def solved(completions: list[str], name: list[str], number: list[int]) -> list[float]:
    return [float(value == 1) for value in gym(completions, name, number)]


def load(cfg: Config) -> Task:
    name, known = str(cfg.data), reasoning_gym.factory.DATASETS
    check_choice("data", name, sorted(known.keys() - {"composite"}))
    runs_the_answer = re.search(r"(eval|parse_expr)\(answer", inspect.getsource(known[name][0]))
    if runs_the_answer and cfg.code_sandbox != "none":
        raise UserError(f"the scorer of {name} runs an answer as Python. Inside a container, add --code_sandbox none.")
    rows = [{"prompt": entry["question"], "name": name, "number": i} for i, entry in enumerate(generated(name)[1])]
    return Task(train=rows[HELD_OUT:], test=rows[:HELD_OUT], rewards={"solved": solved, "gym": gym})
