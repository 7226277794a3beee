"""An adapter is a model like any other, and PEFT is the judge of what it computes."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
import train
from model import Sample
from plain_grpo.engine import lora, rounding, run_models
from plain_grpo.errors import UserError
from plain_grpo.run import migrations

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = list(range(10, 30))
MAMBAS = {
    "mamba": dict(state_size=4, time_step_rank=4),
    "falcon_h1": dict(mamba_d_ssm=32, mamba_n_heads=4, mamba_d_head=8, mamba_d_state=8, mamba_chunk_size=8, head_dim=8),
}


@pytest.fixture
def flags(text_flags):
    return text_flags | dict(learning_rate=0.02, eval_every=0, max_steps=2, max_completion_length=4)


@torch.no_grad()
def logp(model):
    if hasattr(model, "logprobs"):
        return model.logprobs([Sample(IDS[:1], IDS[1:])])[0][0]
    logits = model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0, :-1, : tiny.N_IDS]
    return logits.log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]


def same(a, b):
    return torch.allclose(logp(a), logp(b), atol=1e-4, rtol=0)


def by_peft(base, folder="theirs", dtype=torch.float32, std=0.1, **settings):
    """An adapter that PEFT has made, and the model that PEFT loads from it."""
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny.as_named(base), peft.LoraConfig(task_type="CAUSAL_LM", r=2, **settings))
    for name, p in model.named_parameters():
        if "lora_B" in name and "vis" not in name:  # training on text leaves a vision tower's at 0
            p.data.normal_(std=std)
    model.save_pretrained(folder)
    file = Path(folder, "adapter_model.safetensors")
    save_file({name: tensor.to(dtype) for name, tensor in load_file(file).items()}, file)
    return peft.PeftModel.from_pretrained(tiny.as_named(base), folder)


@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", dict(dtype=torch.bfloat16, lora_alpha=3)),
        ("gpt2", dict(target_modules="all-linear")),
        ("qwen2", dict(use_rslora=True, target_modules=["k_proj", "up_proj"], layers_to_transform=[1])),
        ("qwen3_5", dict(target_modules="all-linear", dtype=torch.bfloat16)),
        ("gemma3", dict(target_modules=["q_proj"])),
    ],
)
def test_pefts_adapter_loads_and_trains_on(family, settings, checkpoints, flags):
    base = checkpoints.get(family) or tiny.save_wrapper(Path("base").resolve(), family)
    expected = by_peft(base, **settings)
    assert not same(expected, tiny.as_named(base))
    flags["model"] = "theirs"
    for rank in (0, 2, 3):
        start = tiny.make_run(**flags, lora_rank=rank, beta=0.1)
        assert same(start.policy, expected) and same(start.reference, expected)
        run = tiny.train(f"run{rank}", **flags, lora_rank=rank)
        assert not same(run.policy, expected) and same(run.policy, tiny.as_named(f"run{rank}/model"))
        assert same(run.policy, tiny.make_run(**flags | dict(model=f"run{rank}/checkpoint/step-00000002")).policy)
        if rank:
            named = json.loads(Path(f"run{rank}/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
            assert (named == str(base)) == (rank == 2), "with the same rank, it is still one adapter on that base"
            assert same(run.policy, peft.PeftModel.from_pretrained(tiny.as_named(named), f"run{rank}/adapter"))


def test_training_goes_on_in_the_adapter_of_a_run_and_resumes(flags):
    first = tiny.train("first", **flags, lora_rank=2, lora_alpha=5.0).policy
    flags |= dict(model="first/adapter", lora_rank=2)
    second = tiny.make_run(**flags).policy
    assert all(torch.equal(p, second.get_parameter(name)) for name, p in first.named_parameters())
    assert same(second, first) and same(tiny.make_run(**flags, lora_alpha=1.0).policy, first)
    tiny.train("whole", **flags, beta=0.1)
    for steps in (1, 2):
        tiny.train("split", **flags | dict(max_steps=steps), beta=0.1, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))


def test_in_bf16_an_adapter_keeps_its_update(flags):
    base = tiny.save_checkpoint(Path("base").resolve(), dtype=torch.bfloat16, hidden_size=128, intermediate_size=512)
    merged = by_peft(base, std=1e-4, target_modules=["down_proj"]).merge_and_unload()
    start = tiny.theirs(base).model.layers[0].mlp.down_proj.weight.detach()
    move = (merged.model.layers[0].mlp.down_proj.weight.detach() - start).flatten()
    sampler = tiny.make_run(**flags | dict(model="theirs", dtype="bfloat16")).sampler.model
    assert 0.8 < rounding.share_seen(move, (sampler.blocks[0].down.weight - start).flatten()) < 1.2
    assert rounding.share_seen(move, (start.flatten() + move).bfloat16() - start.flatten()) < 0.5, "as rounding would"

    tiny.train("run", **flags | dict(model=str(base), dtype="bfloat16", lora_rank=2, seed=3))
    a, b = (tiny.make_run(**flags | dict(model=m, dtype="bfloat16")).sampler.model for m in ("run/adapter", "run"))
    assert all(torch.equal(p, q) for p, q in zip(a.parameters(), b.parameters()))


def test_an_export_merges_the_weight_that_the_sampler_had():
    """The sampler has the base in bf16 and may get the adapter rounded. An export has both in fp32."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(600, 500, generator=generator).bfloat16()
    a, b = torch.randn(2, 500, generator=generator), 3e-4 * torch.randn(600, 2, generator=generator)
    adapter = lora.Adapter(500, {"w": 600}, 2, 2, "w", 0)
    exported = adapter.merged(weight.float(), a, b, torch.bfloat16).bfloat16()
    assert torch.equal(exported, adapter.merged(weight, a.bfloat16(), b.bfloat16(), torch.bfloat16).bfloat16())
    assert 0.9 < rounding.share_seen((b @ a).flatten(), (exported.float() - weight).flatten()) < 1.1


@pytest.mark.parametrize("family", MAMBAS)
def test_a_matrix_that_cannot_be_adapted_gets_no_adapter(family, flags):
    flags["model"] = str(tiny.save_checkpoint(Path("base"), family, **MAMBAS[family]))
    policy = tiny.train("run", **flags, lora_rank=2).policy
    assert all(adapter.b.any() for adapter in lora.adapters(policy).values())
    assert same(policy, peft.PeftModel.from_pretrained(tiny.theirs("base"), "run/adapter"))
    assert not same(policy, tiny.theirs("base"))
    migrations.follow({"split_rules": 2})  # as an earlier release, until this run ends
    tiny.train("old", **flags | dict(max_steps=1), lora_rank=2)
    old = tiny.train("old", **flags, lora_rank=2, resume=True).policy
    assert len(lora.adapters(old)) > len(lora.adapters(policy))
    for model in ("old/checkpoint/step-00000002", "old/adapter"):
        assert same(old, tiny.make_run(**flags | dict(model=model)).policy)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "mistral3"])
def test_a_wrappers_adapter_loads_on_the_class_that_its_source_names(family, flags):
    from transformers import AutoModelForImageTextToText

    flags["model"] = str(tiny.save_wrapper(Path("base"), family))
    policy = tiny.train("run", **flags, lora_rank=2).policy
    assert not same(policy, tiny.as_named("base"))
    assert same(policy, peft.PeftModel.from_pretrained(tiny.as_named("base"), "run/adapter"))
    assert same(policy, AutoModelForImageTextToText.from_pretrained("run/adapter"))
    assert same(policy, tiny.make_run(**flags | dict(model="run/adapter")).policy)
    if family != "mistral3":  # which is not among the causal language models
        assert same(policy, peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter"))
        assert same(policy, tiny.theirs("run/adapter"))


def test_an_adapter_brings_its_tokenizer_and_follows_its_run(flags):
    flags["model"] = str(tiny.train("first", **flags) and run_models.checkpoints(Path("first"))[-1])
    template = tiny.user_file("chat.jinja", "<{{ messages[0].content }}>")
    policy = tiny.train("run", **flags, lora_rank=2, chat_template=template, stop=["<think>"]).policy
    shutil.move("run", "moved")
    run = tiny.make_run(**flags | dict(model="moved/adapter"))
    assert same(run.policy, policy) and run.env.tokenizer.stop_ids == (tiny.EOS, tiny.THINK)
    assert run.env.tokenizer.chat([{"role": "user", "content": "x"}]) == "<x>"
    assert run_models.step_of("moved/adapter") == 2 and run_models.run_of("moved/adapter") == Path("moved")


def test_a_moved_run_finds_the_base_that_it_kept(flags):
    tiny.train("first", **flags)
    policy = tiny.train("run", **flags | dict(model="first"), lora_rank=2).policy
    shutil.move("run", "moved"), shutil.rmtree("first")
    for model in ("moved/adapter", "moved/checkpoint/step-00000002"):
        assert same(policy, tiny.make_run(**flags | dict(model=model)).policy)


def test_an_adapter_beside_its_base_and_one_of_the_toy(flags):
    expected = by_peft(flags["model"])
    shutil.copytree(flags["model"], "theirs", dirs_exist_ok=True)
    tiny.edit_json(Path("theirs/adapter_config.json"), base_model_name_or_path=None)
    assert same(tiny.make_run(**flags | dict(model="theirs")).policy, expected)
    toy = tiny.train("toy", lora_rank=2, learning_rate=0.02).policy
    tiny.assert_near(tiny.logits(tiny.make_run(model="toy/adapter").policy, [1, 2]), tiny.logits(toy, [1, 2]))


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(use_dora=True), "sets use_dora. Merge it in fp32"),
        (dict(alpha_pattern={"q_proj": 3}), "sets alpha_pattern"),
        (dict(init_lora_weights="pissa"), "changes the base"),
        (dict(modules_to_save=["norm"]), r"norm\.weight is no adapter"),
        (dict(target_modules=["embed_tokens"]), "embed_tokens.* is no adapter"),
    ],
)
def test_what_is_not_plain_lora_is_refused(settings, message, flags):
    by_peft(flags["model"], **settings)
    with pytest.raises(UserError, match=message):
        tiny.make_run(**flags | dict(model="theirs"))


def test_a_base_that_has_changed_or_is_gone_is_refused(flags):
    tiny.train("run", **flags | dict(model=str(tiny.save_checkpoint(Path("base")))), lora_rank=2)
    tiny.save_checkpoint(Path("base"), dtype=torch.bfloat16)
    with pytest.raises(UserError, match="whose weights have changed"):
        train.step(tiny.make_run(**flags | dict(model="run/adapter")))
    shutil.rmtree("base")
    with pytest.raises(UserError, match="needs the base"):
        tiny.make_run(**flags | dict(model="run/adapter"))
