"""What the benchmark runs. Every side gets the same prompts, the same budget and the same fixed reward."""

import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from plain_grpo.config import Config
from plain_grpo.tasks import gsm8k_task
from plain_grpo.tasks.templates import TEMPLATES
from plain_grpo.tasks.tokenizer import load_tokenizer


@dataclass
class Workload:
    prompts: int = 4
    group: int = 8
    new_tokens: int = 256
    text: str = "gsm8k"  # gsm8k: its first questions; long: 1,024 tokens of them; sums: short or long answers, by luck
    mixed: tuple[int, ...] = (1,)  # for each step: the rewards differ in one group of this many, and tie in the others
    slots: int | None = None
    stop: bool = True  # off, every completion runs to its budget
    peers: bool = True
    lora_rank: int = 0


WORKLOADS = {
    "gsm8k": Workload(mixed=(4, 1)),
    "all_mixed": Workload(),
    "long_prompt": Workload(prompts=1, group=16, new_tokens=64, text="long"),
    "long_tail": Workload(text="sums", slots=8),
    "base": Workload(prompts=1, new_tokens=32, stop=False, peers=False),
    "10x_completions": Workload(prompts=10, new_tokens=32, stop=False, peers=False),
    "10x_length": Workload(prompts=1, new_tokens=320, stop=False, peers=False),
    "experts": Workload(new_tokens=64, stop=False, lora_rank=16),  # with LoRA, so that a 1B mixture fits on a CPU
    "gpu": Workload(prompts=16, text="sums", mixed=(1, 4, 1), stop=False),  # the first step captures the graphs
}


@dataclass
class Job:
    """One side on one workload, in a process of its own."""

    side: str
    workload: Workload
    model: str
    prompts: list[str]
    device: str
    dtype: str
    settings: dict[str, Any] = field(default_factory=dict)  # of our side, beside the defaults

    def rows(self) -> list[dict[str, Any]]:
        return [{"prompt": [{"role": "user", "content": text}], "place": i} for i, text in enumerate(self.prompts)]

    def reward(self, place: list[int], trainer_state: Any, **_: Any) -> list[float]:
        """0, 1, 0, 1, ... in a mixed group, and 0 in a tied one."""
        every = self.workload.mixed[trainer_state.global_step]
        return [float(i % 2 and group % every == 0) for i, group in enumerate(place)]


def make_prompts(w: Workload, model: str, data: str | None) -> list[str]:
    if w.text == "sums":
        return [f"What is {12 + 7 * i} * {3 + i}?" for i in range(w.prompts)]
    questions = [row["prompt"] for row in gsm8k_task.load(Config(data=data)).train]
    if w.text == "gsm8k":
        return [TEMPLATES["boxed"].replace("{question}", question) for question in questions[: w.prompts]]
    tokenizer = load_tokenizer(Path(model))
    assert tokenizer.chat
    ids, frame = tokenizer.encode([" ".join(questions[:50]), tokenizer.chat([{"role": "user", "content": ""}])])
    return [tokenizer.decode(ids[: 1024 - len(frame)])] * w.prompts


def save_random_model(folder: Path, tiny: bool = False) -> Path:
    """Random weights in Qwen2.5-0.5B's shape, or a `tiny` one, with a tokenizer of as many ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    ids, rows, heads, mlp, layers = (250, 256, 2, 128, 2) if tiny else (151_665, 151_936, 14, 4864, 24)
    vocab = {word: i for i, word in enumerate([*string.printable, *(f"<{i}>" for i in range(100, ids))])}
    backend = Tokenizer(models.WordLevel(vocab, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    chat = "You are a helpful assistant. Reason step by step. User: {{ messages[0].content }} Assistant:"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<100>", pad_token="<100>", chat_template=chat
    )
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        "qwen2", vocab_size=rows, hidden_size=64 * heads, intermediate_size=mlp, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=100,
    )  # fmt: skip
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder
