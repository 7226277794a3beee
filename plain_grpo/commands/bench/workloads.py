"""What the benchmark runs. Every side gets the same prompts, the same budget and the same fixed reward."""

import os
import string
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks import gsm8k
from plain_grpo.tasks.prompts import TEMPLATES
from plain_grpo.tasks.tokenizer import load_tokenizer

REPLY_TOKENS = 500


@dataclass
class Workload:
    prompts: int = 4
    group: int = 8
    new_tokens: int = 256
    text: str = "gsm8k"  # gsm8k: its first questions; easy: its short ones; long: 1,024 tokens of them; or else sums
    mixed: tuple[int, ...] = (1,)  # for each step: the rewards differ in one group of this many, and tie in the rest
    stop: bool = True  # off, every completion runs to its budget
    peers: bool = True
    lora_rank: int = 0
    replies: int = 0  # in an episode, each of REPLY_TOKENS
    settings: dict[str, Any] = field(default_factory=dict)  # of our side, beside the defaults
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)  # more sides, by their further settings


WORKLOADS = {
    "gsm8k": Workload(mixed=(4, 1)),
    "all_mixed": Workload(),
    "gsm8k_recipe": Workload(prompts=20, new_tokens=384, text="easy", lora_rank=4),  # recipes/gsm8k_granite_cpu.yaml
    "long_prompt": Workload(prompts=1, group=16, new_tokens=64, text="long"),
    "episode": Workload(prompts=1, group=4, new_tokens=1600, text="sums", mixed=(0,), replies=3),
    "kl": Workload(
        prompts=2, new_tokens=128, stop=False, peers=False, settings=dict(beta=0.04),
        variants={"exact KL": dict(kl_estimator="exact")},
    ),
    "long_tail": Workload(text="sums", settings=dict(slots=8)),
    "base": Workload(prompts=1, new_tokens=32, stop=False, peers=False),
    "10x_completions": Workload(prompts=10, new_tokens=32, stop=False, peers=False),
    "10x_length": Workload(prompts=1, new_tokens=320, stop=False, peers=False),
    "experts": Workload(new_tokens=64, stop=False, lora_rank=16),  # with LoRA, so that a 1B mixture fits on a CPU
    "gpu": Workload(prompts=16, text="sums", mixed=(1, 4, 1), stop=False),  # the first step captures the graphs
}  # fmt: skip


@dataclass
class Job:
    """One side on one workload, in a process of its own."""

    side: str
    workload: Workload
    model: str
    prompts: list[str]
    device: str
    dtype: str
    settings: dict[str, Any] = field(default_factory=dict)  # beside the workload's
    reply: str = ""

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "prompt": [{"role": "user", "content": text}],
                "mixed": [n > 0 and i % n == 0 for n in self.workload.mixed],
            }
            | ({"reply": self.reply} if self.workload.replies else {})
            for i, text in enumerate(self.prompts)
        ]

    def arguments(self) -> tuple[dict[str, Any], list[dict], bool]:
        """Of ours.timed_steps."""
        w = self.workload
        settings = dict(
            model=self.model, prompts_per_step=w.prompts, num_generations=w.group, max_completion_length=w.new_tokens,
            device=self.device, dtype=self.dtype, lora_rank=w.lora_rank, max_turns=w.replies + 1,
        )  # fmt: skip
        return settings | w.settings | self.settings, self.rows(), w.stop

    def small(self) -> "Job":
        small = replace(self.workload, prompts=1, group=2, new_tokens=4, mixed=(1,), replies=0)
        return replace(self, workload=small, prompts=[text[:200] for text in self.prompts[:1]])

    def as_prompts(self) -> "Job":
        """An episode's tokens without the episode: each row has its replies in a prompt of its own."""
        w = self.workload
        texts = [f"{g} {text}{self.reply * w.replies}" for text in self.prompts for g in range(w.group)]
        w = replace(w, prompts=len(texts), group=1, new_tokens=w.replies + 1, replies=0)
        return replace(self, side="as prompts", workload=w, prompts=texts, settings=dict(algo="reinforce"))


def run_python(words: list[str], what: str, **variables: str) -> str:
    """In a process of its own. Returns its output."""
    done = subprocess.run([sys.executable, *words], env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{what} failed:\n{(done.stdout + done.stderr)[-6000:]}")
    return done.stdout


def make_job(w: Workload, model: str, data: str | None, device: str, dtype: str) -> Job:
    tokenizer = load_tokenizer(Path(model))
    assert tokenizer.chat

    def first_tokens(text: str, n: int) -> str:
        return tokenizer.decode(tokenizer.encode([text])[0][:n])

    prompts = [f"What is {12 + 7 * i} * {3 + i}?" for i in range(w.prompts)]
    if w.text != "sums":
        rows = gsm8k.load(Config(data=data)).train
        questions = [row["prompt"] for row in rows if w.text != "easy" or row["answer"].count("\n") <= 3]
        prompts = [TEMPLATES["boxed"].replace("{question}", question) for question in questions[: w.prompts]]
    if w.text == "long":
        frame = len(tokenizer.encode([tokenizer.chat([{"role": "user", "content": ""}])])[0])
        prompts = [first_tokens(" ".join(questions[:50]), 1024 - frame)]
    reply = first_tokens("".join(f" Result {i} is a page about sums." for i in range(REPLY_TOKENS)), REPLY_TOKENS)
    return Job("ours", w, model, prompts, device, dtype, reply=reply)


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
