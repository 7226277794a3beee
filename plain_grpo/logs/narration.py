"""What a run tells a newcomer before its first step and after its last."""

import inspect
import textwrap
from datetime import timedelta
from pathlib import Path

from plain_grpo.config import Config, as_list
from plain_grpo.tasks.tokenized import TASKS, Environment, task_module
from rollout import NAMED, by_authority


def opening(cfg: Config, env: Environment, folder: Path) -> str:
    sizes = f"There are {len(env.train)} problems to train on, {len(env.test)} to evaluate on."
    lines = ["", _wrapped(f"{_task(cfg)} {sizes}")]
    if env.rewards:
        lines.append(_wrapped(describe_rewards(env) + "."))
    lines += ["--- the first prompt, as the model sees it", env.train[0].text, "---"]
    length = f"The run has {cfg.max_steps} steps"
    if cfg.ends_by_tokens:
        length = f"The run takes steps until it has sampled {cfg.max_tokens} tokens"
    lines += [_wrapped(f"{length}. {_method(cfg)}"), f"It is writing to {folder}", ""]
    return "\n".join(lines + _legend(cfg, env) + [""])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _task(cfg: Config) -> str:
    if cfg.task == "file":
        return f"The data is {' and '.join(map(str, as_list(cfg.data))) or 'given by a program'}."
    about = inspect.getdoc(task_module(cfg.task)) if cfg.task in TASKS or Path(cfg.task).is_file() else None
    return (about or f"The task is {cfg.task}.").split("\n\n")[0]


def _is_supervised(cfg: Config) -> bool:
    return hasattr(cfg, "completion_column")


def _method(cfg: Config) -> str:
    P, G = cfg.prompts_per_step, cfg.num_generations
    if _is_supervised(cfg):
        return f"In each, the model learns to write the given completions of {P} prompts."
    writes = f"In each, the model writes {G} completion{'s' * (G > 1)} for each of {P} prompts"
    if cfg.only_distils:
        return f"{writes}, and learns to choose its tokens as {cfg.reference_model} would."
    return f"{writes}, and learns to make those with the higher rewards more likely."


def _legend(cfg: Config, env: Environment) -> list[str]:
    """Of the words in the lines to come."""
    trains, evaluates = not _is_supervised(cfg), bool(env.test)
    rewarded, reference = trains and bool(env.rewards), cfg.reference_model or "the model that it started as"
    words = [
        (not trains, "loss", "minus the log-probability of a given token, on average"),
        (rewarded, "accuracy", "the share of completions that are right"),
        (rewarded, "tied", "the share of prompts whose completions all got the same reward, which teaches nothing"),
        (rewarded, "advantage", "how much better a completion did than expected; the model moves toward it if above 0"),
        (trains, "length", "the tokens in a completion, on average"),
        (trains, "entropy", "how unsure the model is of each token; 0 is certain"),
        (trains and cfg.beta, "KL", f"how far the model is from {reference}"),
        (evaluates, "eval", "measured on the problems to evaluate on; brackets hold a 95% interval"),
        (evaluates and env.folder and rewarded, "strict", "only a marked answer counts, such as \\boxed{7}"),
        (evaluates and env.folder and rewarded, "lenient", "the last number counts too"),
    ]
    return [f"  {word:11}{meaning}" for shown, word, meaning in words if shown]


def ending(steps: int, seconds: float, rows: list[dict], env: Environment, folder: Path) -> str:
    change = ""
    measures = {
        "eval/kl": "the KL in evaluation", "eval/accuracy": "accuracy in evaluation", "reward": "the reward",
        "sft_loss": "the loss",
    }  # fmt: skip
    for name, words in measures.items():
        values = [row[name] for row in rows if row.get(name) is not None]
        if len(values) > 1 and not change:
            change = f", {words} went from {values[0]:.3f} to {values[-1]:.3f}"
    lines = [
        f"\ndone: in {steps} steps and {timedelta(seconds=round(seconds))} of training{change}",
        f"  To see the curves and read what the model wrote, open {folder / 'report.html'} in a browser",
        f"  The trained model is in {folder / 'model'}",
    ]
    return "\n".join(lines + [f"  To ask it something: grpo-sample --model {folder} --prompt TEXT"] * bool(env.folder))


def describe_rewards(env: Environment) -> str:
    if not env.rewards:
        return "rewards: none"
    weights = ", ".join(f"{reward.weight:g} x {reward.name}" for reward in env.rewards)
    first, *others = by_authority(env.rewards)
    if first.authority == NAMED:
        rule = f"`{first.name}` gives it more than 0.5"
    else:
        rule = f"`{first.name}` gives it 1" + ", or the next reward does where that has no opinion" * bool(others)
        if first.authority <= 0:
            rule += ". Values other than 0 and 1 give no accuracy, unless --accuracy_reward names the reward"
    return f"rewards: {weights}. A completion counts as right if {rule}"
