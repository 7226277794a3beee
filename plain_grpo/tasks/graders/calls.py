"""Finding the functions that --reward_funcs names, and guarding the calls of those that are a user's code."""

import importlib.util
import os
import re
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from plain_grpo import console, interrupt
from plain_grpo.checks import check_choice, suggest
from plain_grpo.config import Config
from plain_grpo.console import warn
from plain_grpo.engine.pretrained import hub_fault, locate
from plain_grpo.errors import UserError
from plain_grpo.tasks.arithmetic import arithmetic_steps
from plain_grpo.tasks.graders import code_reward, json_rewards, judges
from plain_grpo.tasks.rows import REWARD_ARGUMENTS
from plain_grpo.timed_calls import awaited
from plain_grpo.user_code import explain, find_function, missing_arguments, names_a_function, own_copy, restoring
from rewards import BUILT_IN
from rollout import MAX_REWARD, NAMED, Reward, Row, Steps, accepted

NAMED_REWARDS = BUILT_IN | {"arithmetic_steps": arithmetic_steps}
NAMED_REWARDS |= {"json_schema": json_rewards.json_schema, "json_match": json_rewards.json_match}
# These check the rows and the machine, and then return the reward.
_LOADERS = {"code": code_reward.load, "json_schema": json_rewards.load_schema, "json_match": json_rewards.load_match}


def load_rewards(
    cfg: Config, own: dict[str, Callable], rows: list[Row], columns: set[str], device: torch.device
) -> list[Reward]:
    """`own` are the task's named functions, and `columns` those that all of its `rows` have."""
    weights = cfg.reward_weights or [1.0] * len(cfg.reward_funcs)
    if len(weights) != len(cfg.reward_funcs):
        raise UserError(f"--reward_weights has {len(weights)} values for the rewards {' '.join(cfg.reward_funcs)}.")
    rewards: list[Reward] = []
    loaded = {name: load(cfg, rows) for name, load in _LOADERS.items() if name in cfg.reward_funcs and name not in own}
    named = _LOADERS | NAMED_REWARDS | loaded | own
    found = [find(spec, named, device) for spec in cfg.reward_funcs]
    ours = (NAMED_REWARDS | loaded).items()  # by name, or as a function from a program
    chosen = [name for name, function in found if name in judges.NEEDS and (name, function) in ours]
    timed = {"math", "json_schema"}.intersection(chosen)
    if timed and threading.current_thread() is not threading.main_thread():
        raise UserError(f"the reward `{min(timed)}` limits its time by a signal, so train in the main thread.")
    for spec, (name, function), weight in zip(cfg.reward_funcs, found, weights):
        if missing := missing_arguments(function, REWARD_ARGUMENTS | columns):
            raise UserError(
                f"the reward {spec} needs `{missing[0]}`, which is not a column of the data "
                f"({', '.join(sorted(columns))}) nor one of {', '.join(sorted(REWARD_ARGUMENTS))}. "
                "--answer_column names the answer's column."
            )
        is_ours = (name, function) in ours or getattr(function, "__module__", None) == "toy_copy_task"
        if is_ours and name in chosen:
            function = judges.on_its_rows(name, function, chosen)
        authority = judges.AUTHORITY.get(name, 0) if is_ours else 0
        taken = any(reward.name == name for reward in rewards)
        reward = Reward(f"{name}_{len(rewards) + 1}" if taken else name, function, weight, authority)
        rewards.append(reward if is_ours and name != "code" and not cfg.plays_episodes else guarded(reward))
    judges.check_judged(rows, chosen, cfg)
    return rewards


def find(spec: str, named: dict[str, Callable], device: torch.device) -> tuple[str, Callable]:
    if spec in named:
        if named[spec] is BUILT_IN["math"] and not importlib.util.find_spec("math_verify"):
            raise UserError("the reward `math` needs a package that is not installed: pip install math-verify")
        return spec, named[spec]
    if names_a_function(spec):
        return find_function(spec, "reward")
    if ("/" in spec or os.path.isdir(spec)) and not spec.endswith(".py"):
        return Path(spec).name, load_reward_model(spec, device)
    raise UserError(
        f"--reward_funcs {spec} is not one of {', '.join(named)}, nor file.py:function, nor package.module:function, "
        f"nor a reward model's hub id or folder.{suggest(spec, named)}"
    )


def name_the_verdict(name: str, specs: list[str], rewards: list[Reward]) -> None:
    """--accuracy_reward has the reward's name in the log, or its name in --reward_funcs."""
    by_name = {reward.name: reward for reward in rewards}
    by_spec = dict(reversed(list(zip(specs, rewards))))
    if name not in by_spec:
        check_choice("accuracy_reward", name, by_name)
    (by_name | by_spec)[name].authority = NAMED


def guarded(reward: Reward) -> Reward:
    """The same, with its values checked. A fault stops all ranks, and names the function and the sample."""

    def function(**arguments: Any) -> list[float | Steps | None]:
        interrupt.poll()
        try:
            return _call(reward, arguments)
        except interrupt.Failed:  # another rank's, which a reward model has met while it polled
            raise
        except UserError as error:
            interrupt.fail(error)

    return replace(reward, function=function)


def invoke(function: Callable, arguments: dict[str, Any]) -> Any:
    """With only what its signature accepts, and with copies, since a function may change what it is given."""
    if "own_texts" in arguments and function in NAMED_REWARDS.values():
        # In an episode, a tool's output must not pass for the model's answer. But a step's offset is in the whole text.
        texts = "whole_texts" if function is arithmetic_steps else "own_texts"
        arguments = arguments | {"completions": arguments[texts]}
    given = accepted(function, arguments)
    result = function(**{k: list(v) if k == "environments" else own_copy(v) for k, v in given.items()})
    return awaited(result)


def _call(reward: Reward, arguments: dict[str, Any]) -> list[float | Steps | None]:
    completions = arguments.get("whole_texts", arguments["completions"])
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]

    def sample(i: int) -> str:
        return f"\n  prompt: {arguments['prompts'][i]!r:.1000}\n  completion: {texts[i]!r:.1000}"

    try:
        with restoring(), interrupt.watched(f"the reward {reward.name}"):
            values = invoke(reward.function, arguments)
    except (interrupt.Interrupted, interrupt.Failed, KeyboardInterrupt):
        raise
    except BaseException as error:  # sys.exit() too, which code that the model wrote may call
        trace = "".join(traceback.format_exception(error, limit=-3))
        where = f"on a batch that starts with:{sample(0)}\n{trace.rstrip()}"
        as_messages = isinstance(error, TypeError | AttributeError) and re.search(r"string indices|'str'", str(error))
        if as_messages and isinstance(arguments["completions"][0], str):
            where += "\nPrompts and completions are text here. If it expects chat messages, add --reward_inputs trl."
        raise UserError(console.printable(f"the reward {reward.name} raised {explain(error)} {where}")) from error
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(texts):
        got = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.100}"
        raise UserError(f"the reward {reward.name} returned {got} for {len(texts)} completions. The first:{sample(0)}")
    checked = []
    for i, (value, text) in enumerate(zip(values, texts)):
        try:
            checked.append(check(value, text, reward.weight))
        except (TypeError, ValueError, OverflowError) as error:
            raise UserError(
                f"the reward {reward.name} returned {value!r:.200}, which is not a finite number (with its weight, up "
                f"to {MAX_REWARD:g}), None, or a list of (character offset, number), for:{sample(i)}"
            ) from error
    return checked


def check(value: Any, text: str, weight: float) -> float | Steps | None:
    def number(x: Any) -> float:
        if isinstance(x, str) or not abs(weight * float(x)) <= MAX_REWARD:
            raise ValueError(x)
        return float(x)

    if not isinstance(value, list | tuple):
        return None if value is None else number(value)
    if not all(int(offset) == offset and 0 <= offset <= len(text) for offset, _ in value):
        raise ValueError(value)
    return [(int(offset), number(reward)) for offset, reward in value]


# ---------------------------------------------------------------------------------------------------------------------
# A learned reward: any transformers sequence classifier, by hub id or folder.


def load_reward_model(name: str, device: torch.device) -> Callable:
    """The reward is the model's one logit or, if it has several labels, the probability of the last ("positive")."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    # Given the id, transformers would wait for a silent hub, so it then gets the folder in the cache.
    source = locate(name) if not Path(name).is_dir() and hub_fault(name) else name
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, truncation_side="left")  # the completion must stay whole
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            source, dtype="auto" if device.type == "cuda" else torch.float32, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load the reward model {name}: {error!s:.600}") from error
    if loading["missing_keys"]:
        raise UserError(f"{name} is not a trained sequence classifier: it has no {min(loading['missing_keys'])}.")
    model.to(device).eval()
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 2**30))
    warned = False

    @torch.no_grad()
    def score(prompt: str | list[dict], completion: str | list[dict]) -> float:
        nonlocal warned
        interrupt.poll()
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        messages = messages + reply
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            text = "\n".join(message["content"] for message in messages)
        special = not tokenizer.chat_template
        inputs = tokenizer(text, add_special_tokens=special, truncation=True, max_length=limit, return_tensors="pt")
        if inputs["input_ids"].shape[1] == limit and not warned:
            warned = True
            warn(f"the reward model {name} reads only the last {limit} tokens of a prompt with its completion")
        logits = model(**inputs.to(device)).logits[0].float()
        return float(logits[0] if len(logits) == 1 else logits.softmax(0)[-1])

    def reward(prompts: list, completions: list) -> list[float]:
        # One at a time: no pad token is needed, and a score cannot depend on what else a rank happened to sample.
        pairs = console.bar(f"scoring with {name}", zip(prompts, completions), len(completions))
        return [score(prompt, completion) for prompt, completion in pairs]

    return reward
