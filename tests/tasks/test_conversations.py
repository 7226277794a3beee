"""Prompts and SFT targets under real chat templates, against transformers' own rendering."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import torch

import tiny
import train
from plain_grpo.commands import sft

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
USER = {"role": "user", "content": "Is 7 prime?"}
CALL = {"type": "function", "function": {"name": "factor", "arguments": {"n": 7}}}


@pytest.fixture
def with_template(checkpoints):
    """Makes a tiny model that has one of TRL's templates, and stops on that template's end of a turn."""

    def make(name, stop="<|im_end|>"):
        from transformers import AutoTokenizer

        shutil.copytree(checkpoints["llama"], "chat")
        tiny.edit_json(Path("chat/config.json"), max_position_embeddings=4000)
        tokenizer = AutoTokenizer.from_pretrained("chat")
        tokenizer.add_special_tokens({"eos_token": stop})
        tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text() if name else None
        tokenizer.save_pretrained("chat")
        return tokenizer

    return make


@pytest.fixture
def trained_on(monkeypatch):
    """Runs one step of SFT on a row, and gives the ids of its context and of its target."""

    def run(row, **flags):
        batches, backward = [], train.backward
        monkeypatch.setattr(train, "backward", lambda *args: batches.append(args[1]) or backward(*args))
        small = dict(model="chat", max_steps=1, prompts_per_step=1, max_completion_length=300, device="cpu")
        sft.fine_tune(small | dict(data=tiny.write_lines("rows.jsonl", [row])) | flags)
        return batches[0][0].prompt_ids, batches[0][0].ids

    return run


def through_the_stop(tokenizer, messages):
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    end = text.index(tokenizer.eos_token, text.rindex(messages[-1]["content"])) + len(tokenizer.eos_token)
    return tokenizer.encode(text[:end], add_special_tokens=False)


@pytest.mark.parametrize(
    "name, stop",
    [("qwen2_5", "<|im_end|>"), ("qwen3", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("llama3_1", "<|eot_id|>"),
     ("gemma", "<end_of_turn>"), ("phi3", "<|end|>"), ("gptoss", "<|return|>")],
)  # fmt: skip
def test_sft_on_messages_trains_the_last_turn_as_transformers_renders_it(name, stop, with_template, trained_on):
    tokenizer = with_template(name, stop)
    messages = [USER, {"role": "assistant", "content": "Hm."}, USER, {"role": "assistant", "content": "Yes"}]
    context, target = trained_on({"messages": messages})
    assert context + target == through_the_stop(tokenizer, messages)
    assert tokenizer.decode(target).endswith(f"Yes{stop}") and "prime" not in tokenizer.decode(target)


@pytest.mark.parametrize(
    "extra, shown", [({"reasoning_content": "No divisor."}, "No divisor."), ({"tool_calls": [CALL]}, "<tool_call>")]
)
def test_reasoning_and_tool_calls_are_trained_on(extra, shown, with_template, trained_on):
    tokenizer, reply = with_template("qwen3"), {"role": "assistant", "content": "Yes"} | extra
    context, target = trained_on({"prompt": [USER], "completion": [reply]})
    assert context + target == through_the_stop(tokenizer, [USER, reply]) and shown in tokenizer.decode(target)


@pytest.mark.parametrize("name, stop", [("deepseek_r1_distill", "<｜end▁of▁sentence｜>"), ("qwen3_6", "<|im_end|>")])
def test_think_is_opened_once(name, stop, with_template, trained_on):
    tokenizer = with_template(name, stop)
    context, target = trained_on({"prompt": "Is 7 prime?", "completion": "<think>\nNo divisor.\n</think>\n\nYes"})
    assert tokenizer.decode(context).rstrip().endswith("<think>")
    assert tokenizer.decode(target) == f"No divisor.\n</think>\n\nYes{stop}"


def test_a_sentencepiece_target_gains_no_space(checkpoints, trained_on):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    shutil.copytree(checkpoints["llama"], "chat")
    pieces = ["▁", *"[]uaQYes", "▁Y"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "Y")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=tiny.CHAT)
    tokenizer.save_pretrained("chat")
    _, target = trained_on({"prompt": "Q", "completion": "Yes"})
    assert tokenizer.convert_ids_to_tokens(target) == ["Y", "e", "s", "</s>"]  # the template has no stop token


def first_prompt(rows, **flags):
    small = dict(model="chat", reward_funcs=["random"], max_completion_length=4, eval_every=0)
    return tiny.make_run(**small | dict(data=tiny.write_lines("rows.jsonl", rows)) | flags).env.train[0].text


def test_no_chat_template_and_another(with_template):
    tokenizer, rows = with_template("qwen2_5"), [{"question": "Is 7 prime?"}]
    raw = dict(prompt_template="User: {question}\nAssistant: <think>", chat_template="none")
    assert first_prompt(rows, **raw) == "User: Is 7 prime?\nAssistant: <think>"
    other = TEMPLATES / "gemma.jinja"
    expected = tokenizer.apply_chat_template([USER], chat_template=other.read_text(), **ASKING)
    assert first_prompt(rows, chat_template=str(other)) == expected


ASKING = dict(tokenize=False, add_generation_prompt=True)
SCHEMA = {"type": "function", "function": {"name": "factor", "parameters": {}}}


@pytest.mark.parametrize(
    "columns, flags, options",
    [({"chat_template_kwargs": {"enable_thinking": False}}, {}, {"enable_thinking": False}),
     ({}, {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
     ({"tools": [SCHEMA]}, {}, {"tools": [SCHEMA]}), ({"tools": json.dumps([SCHEMA])}, {}, {"tools": [SCHEMA]})],
)  # fmt: skip
def test_options_reach_the_template(columns, flags, options, with_template):
    tokenizer = with_template("qwen3")
    expected = tokenizer.apply_chat_template([USER], **ASKING, **options)
    assert first_prompt([{"prompt": [USER]} | columns], **flags) == expected
    assert expected != tokenizer.apply_chat_template([USER], **ASKING)


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_the_date_in_a_real_template(name, with_template):
    tokenizer, rows = with_template(name), [{"prompt": [USER]}]
    assert first_prompt(rows) == tokenizer.apply_chat_template([USER], **ASKING)
    assert "1999" in first_prompt(rows, chat_template_date="1999-12-31")


def test_for_rl_a_conversation_stops_before_its_gold_reply(with_template):
    tokenizer = with_template("qwen2_5")
    rows = [{"messages": [USER, {"role": "assistant", "content": "#### 1"}]}]
    assert first_prompt(rows, reward_funcs=["last_number"]) == tokenizer.apply_chat_template([USER], **ASKING)


def test_after_sft_transformers_stops_where_the_model_has_learnt_to(with_template, trained_on):
    tokenizer = with_template(None)  # it stops on <|im_end|>, and generation_config.json on <eos>
    context, _ = trained_on({"prompt": "Q", "completion": "A"}, max_steps=30, learning_rate=0.01, output_dir="run")
    ids = tiny.theirs("run/model").generate(torch.tensor([context]), max_new_tokens=9, do_sample=False)
    assert tokenizer.decode(ids[0]) == "[u]Q[a]A<|im_end|>"


@pytest.mark.parametrize("start", ["first", "first/checkpoint/step-00000003"])
def test_peft_loads_an_adapter_whose_base_is_a_run(start, text_flags, tmp_path, monkeypatch):
    from peft import AutoPeftModelForCausalLM

    tiny.train("first", **text_flags)
    tiny.train("second", **text_flags | dict(model=start, lora_rank=2, learning_rate=0.02))
    monkeypatch.chdir("first")
    ids = torch.tensor([[5, 6, 7]])
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second" / "adapter")
    tiny.assert_near(adapted(ids).logits, tiny.theirs(tmp_path / "second" / "model")(ids).logits)
