"""A learned reward: any transformers sequence classifier, by hub id or folder."""

from collections.abc import Callable
from pathlib import Path

import torch

from plain_grpo import interrupt, progress
from plain_grpo.engine.pretrained import hub_fault, locate
from plain_grpo.errors import UserError
from plain_grpo.parallel import warn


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
        pairs = progress.over(zip(prompts, completions), len(completions), f"scoring with {name}")
        return [score(prompt, completion) for prompt, completion in pairs]

    return reward
