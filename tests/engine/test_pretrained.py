"""Our model equals transformers', on load and after export, and what we do not implement is refused by name."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
import train
from model import Sampling
from plain_grpo.engine import pretrained, weights
from plain_grpo.errors import UserError
from plain_grpo.tasks.tokenizer import load_tokenizer

IDS = [(37 * i * i + 5) % 250 for i in range(200)]
LLAMA3 = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)


@torch.no_grad()
def assert_same_logits(model, folder, ids=IDS):
    expected = tiny.theirs(folder)(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(tiny.logits(model, ids), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def assert_same_logits_in_float64(folder, ids):
    """The real GPT-2's logits reach 170. In float32, transformers' own are then more than 1e-4 from the exact ones."""
    model = tiny.ours(folder, torch.float64).double()
    model.logits = lambda hidden: hidden @ model.head_weight.T  # the head's product is otherwise always float32
    expected = tiny.theirs(folder).double()(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(tiny.logits(model, ids), expected, atol=1e-9, rtol=0)


def test_logits_on_load_and_after_export(checkpoint, tmp_path):
    model = tiny.ours(checkpoint)
    assert_same_logits(model, checkpoint)
    for p in model.parameters():
        p.data += 0.01 * torch.randn(p.shape, generator=torch.Generator().manual_seed(1))
    pretrained.export(dict(weights.read(model)), model.config, checkpoint, tmp_path)
    assert_same_logits(model, tmp_path)
    assert_same_logits(tiny.ours(tmp_path), tmp_path)
    assert load_tokenizer(tmp_path).chat([{"role": "user", "content": "x"}]) == "[u]x[a]"


@pytest.mark.parametrize(
    "changes",
    [
        dict(rope_parameters=dict(rope_type="default", rope_theta=1e6)),
        dict(rope_parameters=..., rope_theta=1e6, rope_scaling=None),
        dict(rope_parameters=LLAMA3 | dict(rope_theta=500.0)),
        dict(rope_parameters=..., rope_theta=500.0, rope_scaling=LLAMA3),
        dict(rope_parameters=..., rope_scaling=dict(type="linear", factor=4.0)),
    ],
)
def test_rope_in_either_spelling(changes, tmp_path, checkpoints):
    tiny.edit_json(tiny.save_checkpoint(tmp_path) / "config.json", **changes)
    model = tiny.ours(tmp_path)
    assert_same_logits(model, tmp_path)
    assert not torch.allclose(tiny.logits(model, IDS), tiny.logits(tiny.ours(checkpoints["llama"]), IDS), atol=1e-2)


@pytest.mark.parametrize(
    "family, changes",
    [("llama", dict(attention_bias=True, mlp_bias=True, head_dim=16)), ("qwen3", dict(attention_bias=True)),
     ("qwen2", dict(shard="20KB")), ("llama", dict(dtype=torch.bfloat16)), ("gpt2", dict(n_inner=40))],
)  # fmt: skip
def test_other_shapes_and_files(family, changes, tmp_path):
    tiny.save_checkpoint(tmp_path, family, **changes)
    assert ("shard" in changes) == (tmp_path / "model.safetensors.index.json").exists()
    assert_same_logits(tiny.ours(tmp_path), tmp_path)


@pytest.mark.parametrize(
    "changes, named",
    [(dict(model_type="mixtral"), "mixtral"), (dict(rope_parameters=dict(rope_type="yarn", factor=2)), "yarn"),
     (dict(use_sliding_window=True), "use_sliding_window"), (dict(hidden_act="gelu"), "hidden_act"),
     (dict(quantization_config={"bits": 4}), "quantization_config"), (dict(tie_word_embeddings=False), "lm_head"),
     (dict(num_hidden_layers=1), "model.layers.1"), (dict(intermediate_size=7), "gate_proj")],
)  # fmt: skip
def test_refusals_name_the_cause(changes, named, tmp_path):
    tiny.edit_json(tiny.save_checkpoint(tmp_path) / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        pretrained.open_files(str(tmp_path))


def test_a_cut_file_is_refused(tmp_path):
    path = tiny.save_checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="cannot read the weights"):
        pretrained.open_files(str(tmp_path))


@pytest.mark.parametrize("factor, tied", [(1, True), (2, False)])
def test_a_stored_head_stays_tied_only_if_it_is_a_copy(factor, tied, tmp_path):
    path = tiny.save_checkpoint(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"lm_head.weight": factor * tensors["model.embed_tokens.weight"]}, path, {"format": "pt"})
    model = tiny.ours(tmp_path)
    assert (model.head_weight is model.embed.weight) == tied
    assert_same_logits(model, tmp_path)


def test_a_trained_and_resumed_model_is_still_tied_and_loads(text_flags, tmp_path):
    tiny.train(tmp_path / "run", **text_flags, max_steps=1)
    policy = tiny.train(tmp_path / "run", **text_flags, max_steps=2, resume=True).policy
    exported = tiny.theirs(tmp_path / "run" / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert_same_logits(policy, tmp_path / "run" / "model")


def test_the_toy_model_exports_too(tmp_path):
    assert_same_logits(tiny.train(tmp_path).policy, tmp_path / "model", [4, 1, 1, 0, 2])


@pytest.mark.slow
def test_real_models(real_model):
    name = real_model
    model, folder = tiny.ours(name), pretrained.locate(name)
    ids = load_tokenizer(folder).encode(["Natalia sold 48 clips in April, and half as many in May. In all she sold"])[0]
    if model.config.gpt2:
        assert_same_logits_in_float64(folder, ids)
    else:
        assert_same_logits(model, folder, ids)
    expected = tiny.theirs(folder).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=20)[0, len(ids) :]
    (got,) = tiny.sample(model, [ids], Sampling(20, load_tokenizer(folder).stop_ids, temperature=0), n=1)
    assert got.ids == expected.tolist()


GRANITE_4 = "ibm-granite/granite-4.0-350m"
TOOL = '''
def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b
'''


@pytest.mark.slow
def test_the_real_granite_4_has_the_greedy_text_of_transformers_and_calls_tools():
    tiny.user_file("tools.py", TOOL)
    rows = tiny.write_lines("rows.jsonl", [{"prompt": "Use the tool to multiply 1234 by 5678.", "answer": 7006652}])
    run = tiny.make_run(
        model=GRANITE_4, data=rows, tools=["tools.py:multiply"], reward_funcs=["last_number"], eval_every=0,
        prompts_per_step=1, num_generations=2, max_completion_length=100, top_k=1,
    )  # fmt: skip
    c = train.draw_rollout(run, 1, 0, run.env.notes).generated[0]
    assert c.calls and not c.failures and "<tool_response>\n7006652" in c.text and c.right
    first_turn = c.ids[: c.mask.tolist().index(False)]
    del run
    expected = tiny.theirs(GRANITE_4).generate(torch.tensor([c.prompt_ids]), do_sample=False, max_new_tokens=100)
    assert expected[0, len(c.prompt_ids) :].tolist() == first_turn


def test_a_shard_is_not_opened_again_for_each_expert(tmp_path, monkeypatch):
    opened, safe_open = [], pretrained.safe_open
    monkeypatch.setattr(pretrained, "safe_open", lambda *args: opened.append(1) or safe_open(*args))
    counts = []
    for experts in (4, 40):
        folder = tiny.save_checkpoint(tmp_path / str(experts), "qwen3_moe", num_experts=experts)
        opened.clear()
        tiny.ours(folder), pretrained.digest(str(folder))
        counts.append(len(opened))
    assert counts[0] == counts[1]
