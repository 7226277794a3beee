"""A model that says what a test tells it to, through the real sampler, under a real chat template."""

from pathlib import Path

import pytest
import torch

import model as gpt
import tiny
from plain_grpo.sampling import replies, sampler

QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
LLAMA_TOKENS = ["<|start_header_id|>", "<|eot_id|>", "<|end_header_id|>", "<|python_tag|>"]
GPT_OSS_TOKENS = ["<|start|>", "<|call|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]


def save_qwen(folder, template):
    """A tiny model with bytes for tokens, and with one of the templates that TRL ships, such as Qwen's."""
    from transformers import AutoTokenizer

    text = (Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    end = tiny.N_IDS + 1
    tiny.save_checkpoint(folder, "llama", max_position_embeddings=4000, eos_token_id=end)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = {"llama3": LLAMA_TOKENS, "gptoss": GPT_OSS_TOKENS}.get(template[:6], QWEN_TOKENS)
    tokenizer.add_tokens(tokens[:2], special_tokens=True)
    tokenizer.add_tokens(tokens[2:])
    tokenizer.eos_token, tokenizer.chat_template = tokens[1], text
    tokenizer.save_pretrained(folder)
    assert tokenizer.eos_token_id == end
    return tokenizer


def say(monkeypatch, turns):
    """Every episode writes these turns, which are lists of ids. Only the drawing of a token is replaced."""
    script, steps, wanted = [i for turn in turns for i in turn], [], []

    def decode(model, slots, live, sampling):
        wanted.clear()
        for noise, count in zip(slots.noise[:live, :, 0], slots.count[:live].tolist()):
            written = int((noise[:count] >= 0).sum())
            wanted.append(script[min(written, len(script) - 1)])
        steps.append(live)
        gpt.decode_eagerly(model, slots, live, sampling)

    def marking(model, slots, given, append=replies.append):
        for row, ids in given.items():
            slots.noise[row, slots.count[row] : slots.count[row] + len(ids)] = -1
        append(model, slots, given)

    monkeypatch.setattr(replies, "append", marking)
    monkeypatch.setattr(sampler, "decode_eagerly", decode)
    monkeypatch.setattr(gpt, "draw", lambda probs, noise: torch.tensor(wanted))
    return steps


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
