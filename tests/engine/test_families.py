"""Mistral, SmolLM3, OLMo 2, Granite and the two mixtures equal transformers', in and out."""

from dataclasses import replace

import pytest
import torch

import tiny
import toy_copy_task
from model import Sampling, token_logprobs
from plain_grpo import cli
from plain_grpo.engine import pretrained, weights
from plain_grpo.engine.experts import MoE
from plain_grpo.errors import UserError

IDS = [(37 * i * i + 5) % 250 for i in range(60)]
PROMPTS = [[5], IDS[:7], IDS[7:40]]


@pytest.fixture(params=tiny.MORE_FAMILIES)
def folder(request, checkpoints):
    return checkpoints[request.param]


@torch.no_grad()
def assert_same_logits(model, folder):
    expected = tiny.theirs(folder)(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(tiny.logits(model, IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("from_scratch", [False, True])
def test_logits_on_load_and_after_export(folder, from_scratch, tmp_path):
    model = tiny.ours(folder)
    assert_same_logits(model, folder)
    for p in model.parameters():
        p.data += 0.01 * torch.randn(p.shape, generator=torch.Generator().manual_seed(1))
    pretrained.export(dict(weights.read(model)), model.config, None if from_scratch else folder, tmp_path)
    assert_same_logits(model, tmp_path)
    assert_same_logits(tiny.ours(tmp_path), tmp_path)


@pytest.mark.parametrize(
    "changes",
    [dict(gpt2=False, rope_factor=4.0), dict(gpt2=False, rope_factor=4.0, rope_ramp=(1.0, 4.0, 4)),
     dict(qkv_bias=False), dict(gpt2=False, proj_bias=False), dict(logit_scale=0.5),
     dict(gpt2=False, moe=MoE(4, 2, 8, dense_layers=(0,)))],
)  # fmt: skip
def test_a_model_from_scratch_that_fits_no_family_loads_as_itself(changes):
    task = toy_copy_task.load(cli.resolve({}))
    task.architecture = replace(task.architecture, **changes)
    policy, ids = tiny.train("run", task, max_steps=2).policy, [4, 1, 1, 0]
    assert torch.equal(tiny.logits(tiny.make_run(model="run/model").policy, ids), tiny.logits(policy, ids))
    with pytest.raises(ValueError, match="plain_grpo"):
        tiny.theirs("run/model")


def test_the_cached_sampler_and_the_gradient(folder):
    model, hf = tiny.ours(folder), tiny.theirs(folder)
    samples = tiny.sample(model, PROMPTS, Sampling(10, tuple(range(0, 272, 12))))
    token_logprobs(model, samples)[0].sum().backward()
    for s in samples:
        logits = hf(torch.tensor([s.prompt_ids + s.ids])).logits[0, len(s.prompt_ids) - 1 : -1]
        logp = logits.log_softmax(-1)[range(len(s.ids)), s.ids]
        assert s.logp == pytest.approx(logp.tolist(), abs=1e-4)
        logp.sum().backward()
    tiny.assert_near(*tiny.gradients_beside(model, hf))
    (greedy,) = tiny.sample(model, PROMPTS[1:2], Sampling(10, (tiny.EOS,), temperature=0), n=1)
    assert greedy.ids == hf.generate(torch.tensor(PROMPTS[1:2]), do_sample=False, max_new_tokens=10)[0, 7:].tolist()


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_lora_run_loads_in_transformers_and_in_peft(folder, text_flags, tmp_path):
    with torch.enable_grad():
        run = tiny.train(tmp_path / "run", **text_flags | dict(model=str(folder), lora_rank=3, learning_rate=0.01))
    assert_same_logits(run.policy, tmp_path / "run" / "model")
    adapted = pytest.importorskip("peft").PeftModel.from_pretrained(tiny.theirs(folder), tmp_path / "run" / "adapter")
    expected = tiny.logits(run.policy, IDS)
    torch.testing.assert_close(adapted(torch.tensor([IDS])).logits[0], expected, atol=1e-4, rtol=0)
    assert (expected - tiny.logits(tiny.ours(folder), IDS)).abs().max() > 0.01


@pytest.mark.parametrize(
    "family, changes",
    [("qwen3_moe", dict(norm_topk_prob=True)), ("qwen3_moe", dict(decoder_sparse_step=2, mlp_only_layers=[])),
     ("qwen3_moe", dict(num_local_experts=..., num_experts=6, norm_topk_prob=...)),
     ("smollm3", dict(no_rope_layers=..., no_rope_layer_interval=2, rope_parameters=..., tie_word_embeddings=...)),
     ("olmo2", dict(rms_norm_eps=...)), ("mistral", dict(sliding_window=320))],
)  # fmt: skip
def test_other_settings_and_keys_that_a_file_lacks(family, changes, tmp_path):
    tiny.save_checkpoint(tmp_path, family, **{name: value for name, value in changes.items() if value is not ...})
    tiny.edit_json(tmp_path / "config.json", **changes)
    assert_same_logits(tiny.ours(tmp_path), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_experts_as_transformers_holds_them(family, checkpoints, tmp_path):
    tiny.theirs(checkpoints[family]).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in pretrained.list_tensors(str(tmp_path))[1])
    assert_same_logits(tiny.ours(tmp_path), checkpoints[family])


@pytest.mark.parametrize(
    "family, changes, named",
    [("mistral", dict(sliding_window=64), "sliding_window = 64"), ("olmo2", dict(model_type="olmo3"), "olmo3"),
     ("smollm3", dict(use_sliding_window=True), "use_sliding_window"),
     ("granitemoe", dict(model_type="granitemoeshared"), "granitemoeshared"),
     ("qwen3_moe", dict(num_local_experts=7), "mlp.gate.weight")],
)  # fmt: skip
def test_refusals_name_the_cause(family, changes, named, tmp_path):
    tiny.edit_json(tiny.save_checkpoint(tmp_path, family) / "config.json", **changes)
    with pytest.raises(UserError, match=named):
        pretrained.open_files(str(tmp_path))
