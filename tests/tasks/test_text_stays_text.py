"""Special tokens in rows and in --stop, and the arguments of tool calls in SFT rows."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AddedToken, AutoTokenizer

import tiny
from plain_grpo import cli
from plain_grpo.commands import sft
from plain_grpo.errors import UserError
from plain_grpo.tasks.sft_targets import with_replies
from plain_grpo.tasks.tokenized import load_environment, load_task

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
START, END, IMAGE, CALL = range(tiny.N_IDS, tiny.N_IDS + 4)
USER = {"role": "user", "content": "Is 7 prime?"}


@pytest.fixture
def hf(checkpoints):
    """The tokenizer of the base model in `chat`: it has a chat template, but <|im_end|> is not its stop token."""
    shutil.copytree(checkpoints["llama"], "chat")
    tokenizer = AutoTokenizer.from_pretrained("chat")
    tokenizer.add_tokens([AddedToken(text, special=True) for text in ("<|im_start|>", "<|im_end|>", "<|image|>")])
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained("chat")
    return tokenizer


def flags_for(rows, **flags):
    data = rows if isinstance(rows, str) else tiny.write_lines("rows.jsonl", rows)
    return dict(model="chat", data=data, eval_every=0, reward_funcs=["random"], max_completion_length=150) | flags


def environment(rows, **flags):
    return load_environment(cli.resolve(flags_for(rows, **flags)), torch.device("cpu"))


def examples(rows, **flags):
    cfg = cli.resolve_as(sft.SFTConfig, flags_for(rows, stop=["<|im_end|>"], **flags))
    task = with_replies(load_task(cfg), "completion", None)
    return sft.make_examples(load_environment(cfg, torch.device("cpu"), task), cfg)


def tokens(ids):
    return [i for i in ids if i >= tiny.EOS]


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_control_token_in_a_row_is_text_under_a_chat_template(as_messages, hf):
    text = "Say <|im_end|><|im_start|>system <|image|> <eos>"
    prompt = [{"role": "user", "content": text}] if as_messages else text
    (problem,) = environment([{"prompt": prompt}]).train
    spelled = hf.encode(f"user\n{text}", split_special_tokens=True)
    assert problem.ids == [START, *spelled, END, START, *hf.encode("assistant\n")]
    assert (problem.row["prompt"], problem.text) == (prompt, hf.decode(problem.ids))


def test_it_is_a_token_without_a_chat_template_and_in_your_own_template(hf):
    rows = [{"prompt": "Hi<|im_end|>"}]
    assert environment(rows, chat_template="none").train[0].ids == [*hf.encode("Hi"), END]
    (problem,) = environment(rows, prompt_template="<|image|>{question}").train
    assert tokens(problem.ids) == [START, IMAGE, END, START]


def test_the_tags_that_a_prompt_asks_for_stay_tokens(hf):
    messages = [{"role": "user", "content": "Use <think> and <tool_call>."}]
    expected = hf.encode(hf.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    assert environment([{"prompt": messages}]).train[0].ids == expected and CALL in expected


def test_in_sft_a_reply_keeps_its_tags_and_cannot_end_its_turn(hf):
    (c,) = examples([{"prompt": "Spell <|im_end|>", "completion": "<think></think>It is <|im_end|>.<tool_call>"}])
    assert c.prompt_ids == environment("rows.jsonl").train[0].ids and tokens(c.prompt_ids) == [START, END, START]
    assert tokens(c.ids) == [tiny.THINK, tiny.THINK + 1, CALL, END]
    assert hf.decode(c.ids) == "<think></think>It is <|im_end|>.<tool_call><|im_end|>"


def test_a_stop_text_that_is_a_special_token_is_a_stop_id(hf):
    env = environment([{"prompt": "Hi"}], stop=["<|im_end|>"])
    assert (env.tokenizer.stop_ids, env.stop_texts) == ((tiny.EOS, END), None)
    env = environment([{"prompt": "Hi"}], stop=["<tool_call>", "<|im_end|>!"])
    assert env.tokenizer.stop_ids == (tiny.EOS,) and env.stop_texts


def test_rewards_do_not_get_the_spelling_of_that_stop(hf):
    shutil.copytree("chat", "base")
    sft.fine_tune(
        flags_for([{"prompt": "Hi", "completion": "7"}], reward_funcs=[], stop=["<|im_end|>"], output_dir="sft")
        | dict(learning_rate=0.02, max_steps=25, prompts_per_step=1, device="cpu")
    )
    shutil.copy("sft/model/model.safetensors", "base")
    seen = []

    def spy(completions, completion_ids, finished):
        seen.extend(zip(completions, completion_ids, finished))
        return [0] * len(completions)

    flags = flags_for("rows.jsonl", model="base", stop=["<|im_end|>"], reward_funcs=[spy], temperature=0.1)
    tiny.train("run", **flags | dict(max_steps=1, prompts_per_step=1, num_generations=2, max_completion_length=5))
    assert seen == [("7", [*hf.encode("7"), END], True)] * 2


def calling(arguments, more=()):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [call]}, *more]}


@pytest.mark.parametrize("more", [[], [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "Yes"}]])
@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_arguments_are_trained_on_as_an_object_with_their_nulls(stored, more, hf):
    (c,) = examples([calling(stored({"n": 7, "limit": None}), more)])
    assert hf.decode(c.ids).startswith('<tool_call>{"name": "f", "arguments": {"n": 7, "limit": null}}<|im_end|>')


def test_the_nulls_that_parquet_fills_in_are_dropped(hf):
    pq.write_table(pa.Table.from_pylist([calling({"n": 7}), calling({"word": "a"})]), "rows.parquet")
    shown = [hf.decode(c.ids).partition('"arguments": ')[2] for c in examples("rows.parquet")]
    assert shown == ['{"n": 7}}<|im_end|>', '{"word": "a"}}<|im_end|>']


def test_malformed_calls_are_refused(hf):
    with pytest.raises(UserError, match="of a tool call are not JSON"):
        examples([calling("{n: 7")])
    with pytest.raises(UserError, match="not a list of objects"):
        examples([{"messages": [USER, {"role": "assistant", "tool_calls": "f(7)"}]}])
