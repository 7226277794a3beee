"""From text to ids and back: templates, BOS, stop ids and the context."""

import json
from itertools import islice

import pytest
import tokenizers

import rewards
import tiny
from plain_grpo.config import Config
from plain_grpo.engine import pretrained
from plain_grpo.errors import UserError
from plain_grpo.tasks.prompts import make_problems
from plain_grpo.tasks.tokenizer import load_tokenizer
from rollout import shuffled_epochs


@pytest.fixture
def folder(tmp_path):
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def problems(folder, prompts, context=1000, **flags):
    return make_problems([{"prompt": p} for p in prompts], "training", Config(**flags), load_tokenizer(folder), context)


@pytest.mark.parametrize("listed, expected", [([tiny.EOS, 7], (tiny.EOS, 7)), (7, (tiny.EOS, 7)), (..., (tiny.EOS,))])
def test_stop_ids_are_the_union_of_all_sources(folder, listed, expected):
    if listed is not ...:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
    assert load_tokenizer(folder).stop_ids == expected


@pytest.mark.parametrize("chat", [None, tiny.CHAT, "{{ bos_token }}" + tiny.CHAT])
def test_exactly_one_bos(tmp_path, chat):
    tiny.save_tokenizer(tmp_path, bos=True, chat=chat)
    (tmp_path / "config.json").write_text("{}")
    (problem,) = problems(tmp_path, ["hi"])
    assert problem.ids[0] == tiny.BOS and problem.ids.count(tiny.BOS) == 1 and problem.text.startswith("<bos>")


def test_special_tokens_and_half_characters_survive_decoding(folder):
    tokenizer = load_tokenizer(folder)
    text = "so</think> <answer>1</answer>"
    assert rewards.think_format([tokenizer.decode(tokenizer.encode([text])[0])], ["[a]<think>\n"]) == [1]
    assert tokenizer.decode(tokenizer.encode(["é"])[0][:1]) == "\ufffd"


def test_prompts_past_the_context_are_dropped_with_a_count(folder, capsys):
    kept = problems(folder, ["xx", "xxx"], context=16, max_completion_length=8)  # the template adds 6 tokens
    assert [len(p.ids) for p in kept] == [8]
    assert "dropped 1 of 2" in capsys.readouterr().err
    with pytest.raises(UserError, match="max_completion_length"):
        problems(folder, ["xxx"], context=16, max_completion_length=8)


def test_braces_are_text(folder):
    question = "{question} {0} {x!r} {{ 1 + 1 }} \\1"
    (problem,) = problems(folder, [question], prompt_template="{a} {question} \\boxed{}", system_prompt="{s}")
    assert problem.text == "[s]{s}[u]{a} " + question + " \\boxed{}[a]"


def test_templates(folder):
    (folder / "mine.txt").write_text("Q: {question}")
    text = lambda name: problems(folder, ["x"], prompt_template=name)[0].text  # noqa: E731
    assert (text("none"), text(str(folder / "mine.txt"))) == ("[u]x[a]", "[u]Q: x[a]")
    assert "\\boxed{}" in text("boxed") and "<think>" in text("r1")
    with pytest.raises(UserError, match="boxd"):
        text("boxd")


def test_messages_stay_messages(folder):
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    (problem,) = problems(folder, [chat], prompt_template="{question}!")
    assert problem.text == "[s]s[u]u[a]a[u]u![a]" and problem.row["prompt"][-1]["content"] == "u!"
    with pytest.raises(UserError, match="system"):
        problems(folder, [chat], system_prompt="x")


def test_the_data_order_is_whole_shuffled_epochs():
    def data_order(size, seed, cursor, count):
        return list(islice(shuffled_epochs(range(size), seed, cursor), count))

    order = data_order(7, 0, 0, 14)
    assert sorted(order[:7]) == sorted(order[7:]) == list(range(7)) and order[:7] != order[7:]
    assert data_order(7, 0, 5, 4) == order[5:9] != data_order(7, 1, 5, 4)


@pytest.mark.slow
def test_real_tokenizers_follow_their_file(real_model):
    name = real_model
    folder = pretrained.locate(name)
    texts = ["hello world", "Steps:\n\n1.", "naïve 東京 🙂\u2028 it's  1,250<|endoftext|>x", "\t\x00\xad "]
    tokenizer, truth = load_tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokenizer.encode(texts) == [truth.encode(text).ids for text in texts]
    assert tokenizer.decode(tokenizer.encode(texts)[2]) == texts[2]
    assert ("tiktoken" in tokenizer.decode.__module__) == (name == tiny.GPT2)
