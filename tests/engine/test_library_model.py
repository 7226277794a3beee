"""Families that model.py does not implement, through transformers, against a plain transformers loop."""

import json
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import tiny
import train
from model import Sampling
from plain_grpo import interrupt
from plain_grpo.commands import evaluate, sft
from plain_grpo.engine import library_model, pretrained, run_models, weights
from plain_grpo.errors import UserError

WINDOW = dict(sliding_window=4, head_dim=8)
MAMBA = dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=8)
FAMILIES = {
    "mistral": WINDOW,
    "gemma2": WINDOW | dict(final_logit_softcapping=2.0),
    "gemma3_text": WINDOW | dict(layer_types=["sliding_attention", "full_attention"]),
    "gemma4_text": WINDOW | dict(global_head_dim=16, vocab_size_per_layer_input=272, hidden_size_per_layer_input=8),
    "phi": dict(tie_word_embeddings=False),  # its head has a bias
    "cohere": dict(logit_scale=0.5),
    "llama": dict(rope_parameters=dict(rope_type="yarn", factor=2.0, original_max_position_embeddings=160)),
    "lfm2": dict(layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
    "granitemoehybrid": MAMBA | dict(layer_types=["mamba", "attention"]),
    "qwen3_5_text": dict(
        layer_types=["linear_attention", "full_attention"], head_dim=16, linear_num_key_heads=2,
        linear_num_value_heads=2, linear_key_head_dim=8, linear_value_head_dim=8,
    ),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "glm4_moe": dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, head_dim=8),
}  # fmt: skip
PROMPTS = [[1], list(range(3, 12)), list(range(20, 25))]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    made = {}

    def folder(family):
        if family not in made:
            made[family] = tiny.save_checkpoint(tmp_path_factory.mktemp(family), family, **FAMILIES[family])
        return made[family]

    return folder


def load(folder, dtype=torch.float32):
    config, initial = pretrained.open_weights(str(folder), pretrained.choose_config(folder, "auto"))
    model = pretrained.skeleton(config)
    model.dtype = dtype
    assert isinstance(model, library_model.LibraryModel)
    return weights.load(weights.allocate(model, torch.device("cpu")), initial)


def plain_logprobs(hf, s, temperature=1.0, n_ids=tiny.N_IDS):
    logits = hf(torch.tensor([s.prompt_ids + s.ids]), use_cache=False).logits[0, len(s.prompt_ids) - 1 : -1]
    logp = (logits[:, :n_ids] / temperature).log_softmax(-1)
    return logp[range(len(s.ids)), s.ids], -(logp.exp() * logp).sum(-1)


def assert_like_a_plain_loop(model, hf):
    sampling = Sampling(9, tuple(range(40)), temperature=0.8)
    samples = tiny.sample(model, PROMPTS, sampling, slots=9)
    assert len({len(s.ids) for s in samples}) > 2
    for slots in (1, 4):
        assert [s.ids for s in tiny.sample(model, PROMPTS, sampling, slots=slots)] == [s.ids for s in samples]
    logp, entropy, _ = model.logprobs(samples, 0.8, with_entropy=True)
    ((logp + 0.3 * entropy) * torch.arange(-3, 6)[:, None]).sum().backward()
    for i, s in enumerate(samples):
        expected, expected_entropy = plain_logprobs(hf, s, 0.8, tiny.VOCAB)
        torch.testing.assert_close(torch.from_numpy(s.logp), expected, atol=1e-4, rtol=0)
        ((expected + 0.3 * expected_entropy).sum() * (i - 3)).backward()
    tiny.assert_near(tiny.gradient(model), tiny.gradient(hf), 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_and_gradients(family, folders):
    model = load(folders(family))
    assert_like_a_plain_loop(model, tiny.theirs(folders(family)))
    assert model.tail, "the logits are made a chunk at a time"


def test_logits_that_are_changed_in_an_unknown_way_come_from_the_model_itself(folders):
    def bend(module, inputs, output):
        output.logits = output.logits.asinh()

    model, hf = load(folders("mistral")), tiny.theirs(folders("mistral"))
    model.library.register_forward_hook(bend), hf.register_forward_hook(bend)
    assert_like_a_plain_loop(model, hf)
    assert model.tail is None


@pytest.mark.parametrize("family", ["gemma2", "mistral"])
def test_top_k_and_top_p_over_several_chunks(family, folders, monkeypatch):
    monkeypatch.setattr("model.CHUNK", 16 * tiny.VOCAB)
    model = load(folders(family))
    samples = tiny.sample(model, PROMPTS, Sampling(6, (), top_k=7, top_p=0.9))
    logp = model.logprobs(samples)[0]
    torch.testing.assert_close(logp, torch.tensor([s.logp.tolist() for s in samples]), atol=1e-4, rtol=0)
    assert logp.mean() > -2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_resume_is_exact_and_the_export_is_the_trained_model(family, folders, text_flags, tmp_path, monkeypatch):
    flags = text_flags | dict(model=str(folders(family)), max_steps=2, eval_every=0)
    run = tiny.train(tmp_path / "whole", **flags)
    with monkeypatch.context() as patch, pytest.raises(interrupt.Interrupted):
        tiny.signal_at_update(patch, 0, signal.SIGTERM)
        tiny.train(tmp_path / "stopped", **flags)
    tiny.train(tmp_path / "stopped", **flags, resume=True)
    assert tiny.results(tmp_path / "stopped") == tiny.results(tmp_path / "whole")

    (s,) = tiny.sample(run.policy, PROMPTS[1:2], Sampling(6, ()), n=1)
    trained = run.policy.logprobs([s])[0][0]
    torch.testing.assert_close(
        plain_logprobs(tiny.theirs(tmp_path / "whole" / "model"), s)[0], trained, atol=1e-4, rtol=0
    )
    assert not torch.allclose(plain_logprobs(tiny.theirs(folders(family)), s)[0], trained, atol=1e-3)
    names = [
        load_file(folder / "model.safetensors").keys() for folder in (tmp_path / "whole" / "model", folders(family))
    ]
    assert names[0] == names[1]


def test_weights_that_are_not_trained_reach_every_copy_and_the_export(folders, text_flags, tmp_path):
    hf = tiny.theirs(folders("glm4_moe"))
    ((name, bias),) = [(name, b) for name, b in hf.named_buffers() if name.endswith("e_score_correction_bias")]
    bias.copy_(torch.tensor([0.1, 7.001, -3, 0]))
    hf.save_pretrained("base"), tiny.save_tokenizer("base")
    run = tiny.train(tmp_path / "run", **text_flags | dict(model="base", beta=0.1, dtype="bfloat16", max_steps=1))
    step = str(run_models.checkpoints(tmp_path / "run")[-1])
    again = tiny.make_run(**text_flags | dict(model=step))
    for model in (run.policy.library, run.reference.library, run.sampler.model.library, again.policy.library):
        assert torch.equal(model.get_buffer(name), bias)
    assert torch.equal(tiny.theirs(tmp_path / "run" / "model").get_buffer(name), bias)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_in_16_bits_the_masters_and_their_copy_compute_alike(family, dtype, folders, text_flags):
    run = tiny.make_run(**text_flags | dict(model=str(folders(family)), dtype=dtype, beta=0.1))
    samples = tiny.sample(run.sampler.model, PROMPTS, Sampling(4, ()), n=1)
    logp = run.policy.logprobs(samples)[0]
    torch.testing.assert_close(logp, run.reference.logprobs(samples)[0], atol=1e-5, rtol=0)
    logp.sum().backward()
    assert all(p.grad.dtype == torch.float32 for p in run.policy.parameters() if p.grad is not None)


REPLY = "def reply(completion, turn): return '+' * turn if len(completion) % 5 else None"
FEATURES = {
    "plain": {},
    "reference": dict(beta=0.1, minibatches=2, entropy_coef=0.01),
    "checkpointing": dict(gradient_checkpointing=True),
    "cuts": dict(top_k=20, top_p=0.9, stop=list("abcdefghijklmnopqrstuvwxyz")),
    "episodes": dict(interaction="r.py:reply", stop=list("abcdefghijklmnopqrstuv"), max_completion_length=24),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_step_is_that_of_our_own_gpt(feature, text_flags):
    tiny.user_file("r.py", REPLY)
    own, theirs = (tiny.make_run(**text_flags | FEATURES[feature], model_impl=i) for i in ("own", "transformers"))
    assert isinstance(theirs.policy, library_model.LibraryModel) and theirs.cfg.microbatch_completions
    theirs.cfg = replace(theirs.cfg, microbatch_completions=5)
    for _ in range(2):
        a, b = train.step(own), train.step(theirs)
        assert [c.ids for c in a.generated] == [c.ids for c in b.generated]
        assert [u["grad_norm"] for u in b.updates] == pytest.approx([u["grad_norm"] for u in a.updates], rel=1e-3)


@pytest.mark.parametrize("family", ["lfm2", "granitemoehybrid", "gemma2"])
def test_an_episode_that_waits_for_its_reply_keeps_its_state(family, folders, text_flags):
    tiny.user_file("r.py", REPLY)
    run = tiny.make_run(**text_flags | FEATURES["episodes"] | dict(model=str(folders(family))))
    completions, hf = train.draw_rollout(run, 1, 0, run.env.notes).generated, tiny.theirs(folders(family))
    assert len({len(c.turns) for c in completions}) > 1
    for c in completions:
        logits = hf(torch.tensor([c.prompt_ids + c.ids])).logits[0, len(c.prompt_ids) - 1 : -1, : tiny.N_IDS]
        expected = logits.log_softmax(-1)[range(len(c.ids)), c.ids][c.mask]
        torch.testing.assert_close(torch.from_numpy(c.logp), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(run.policy.logprobs([c])[0][0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("merge", [False, True])
def test_lora_gives_an_adapter_that_peft_loads(merge, folders, text_flags, tmp_path):
    peft = pytest.importorskip("peft")
    flags = dict(model=str(folders("lfm2")), lora_rank=2, merge_lora=merge, beta=0.1, learning_rate=1e-2)
    run = tiny.train(tmp_path / "run", **text_flags | flags)
    s = run.sampler.generate(PROMPTS, [[0], [1], [2]], Sampling(6, ()))[1][0]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "adapter")
    for hf, same in (
        (adapted, True),
        (tiny.theirs(tmp_path / "run" / "model"), True),
        (tiny.theirs(folders("lfm2")), False),
    ):
        logp = plain_logprobs(hf, s)[0]
        assert torch.allclose(logp, torch.from_numpy(s.logp), atol=1e-4) == same


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_sft_and_then_evaluating_its_export_and_its_checkpoint(lora_rank, checkpoints, text_flags, tmp_path):
    data = tiny.write_lines("sft.jsonl", [{"prompt": f"p{i}", "completion": "#### 7", "answer": 7} for i in range(8)])
    flags = dict(data=data, max_completion_length=8, device="cpu")
    sft.fine_tune(flags | dict(
        model=str(checkpoints["llama"]), model_impl="transformers", lora_rank=lora_rank, max_steps=2,
        output_dir="run", prompts_per_step=4, learning_rate=1e-2,
    ))  # fmt: skip
    assert "library." in next(iter(load_file(run_models.checkpoints(tmp_path / "run")[-1] / "policy.safetensors")))
    texts = []
    for i, model in enumerate(["run/model", str(run_models.checkpoints(tmp_path / "run")[-1])]):
        evaluate.evaluate(flags | dict(model=[model], eval_data=data, output_dir=f"eval{i}"))
        (samples,) = (tmp_path / f"eval{i}").glob("*.jsonl")
        texts.append([row["completion"] for row in tiny.read_lines(samples)])
    assert texts[0] == texts[1]


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_two_ranks_give_what_one_gives(fsdp, folders, text_flags, tmp_path):
    flags = text_flags | dict(beta=0.1, microbatch_tokens=100, learning_rate=1e-4, eval_size=3)
    cases = {family: flags | dict(model=str(folders(family))) for family in FAMILIES}
    cases["lora"] = cases["gemma2"] | dict(lora_rank=2, gradient_checkpointing=True, prompts_per_step=1)
    (tmp_path / "cases.json").write_text(json.dumps({name: case | dict(fsdp=fsdp) for name, case in cases.items()}))
    tiny.command("tests/on_ranks.py", tmp_path / "cases.json", ranks=2)
    import on_ranks

    for name, got in torch.load(tmp_path / "rank0.pt", weights_only=False).items():
        expected = on_ranks.two_steps(cases[name])
        assert got["samples"] == expected["samples"], name
        tiny.assert_near(got["gradients"][0], expected["gradients"][0], 1e-4)
        assert (got["held"] < 0.6 * expected["held"]) == fsdp


def test_the_notice_says_why(folders, text_flags, capsys):
    tiny.make_run(**text_flags)
    assert "through transformers" not in capsys.readouterr().out
    tiny.make_run(**text_flags | dict(model=str(folders("mistral"))))
    assert "through transformers, since the model's config.json has sliding_window = 4" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, changes, message",
    [
        (dict(compile=True), {}, "--compile needs our own GPT"),
        (dict(routing_replay="sampler"), {}, "--routing_replay needs our own GPT"),
        (dict(model_impl="own"), {}, 'model_type = "mixtral", and we implement only'),
        ({}, dict(quantization_config={"quant_method": "awq"}), "is quantised"),
        ({}, dict(model_type="mine", auto_map={"AutoConfig": "mine.Config"}), "needs remote code"),
        ({}, dict(model_type="mine"), "does not know"),
        ({}, dict(model_type="t5", architectures=["T5ForConditionalGeneration"]), "is no causal language model"),
        ({}, dict(model_type="bert", architectures=["BertForMaskedLM"]), "no causal language model: it holds a Bert"),
        ({}, dict(architectures=["MixtralForSequenceClassification"]), "is no causal language model"),
        ({}, dict(num_hidden_layers=3), r"needs model\.layers\.2\..*, but it is missing"),
    ],
)
def test_refusals(flags, changes, message, text_flags, tmp_path):
    folder = tiny.save_checkpoint(tmp_path / "model", "mixtral", **FAMILIES["mixtral"])
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        tiny.make_run(**text_flags | flags | dict(model=str(folder)))


def test_a_model_that_keeps_its_state_outside_the_cache_is_sampled_without_one(tmp_path, capsys):
    folder = tiny.save_checkpoint(
        tmp_path, "recurrent_gemma", num_hidden_layers=3, lru_width=32, attention_window_size=4
    )
    library_model.check_sampler(model := load(folder))
    assert "has no cache that works here" in capsys.readouterr().err
    assert_like_a_plain_loop(model, tiny.theirs(folder))


def test_the_start_up_check_notices_a_model_that_looks_ahead(text_flags, tmp_path):
    folder = tiny.save_checkpoint(tmp_path / "model", "gemma3_text", head_dim=8, use_bidirectional_attention=True)
    with pytest.raises(UserError, match="other log-probs in sampling than in training"):
        tiny.make_run(**text_flags | dict(model=str(folder)))


@pytest.mark.slow
def test_the_real_smollm2_draws_the_same_samples_either_way(smol, text_flags):
    flags = text_flags | dict(model=smol, max_completion_length=32)
    runs = (tiny.make_run(**flags, model_impl=impl) for impl in ("own", "transformers"))
    own, theirs = (train.draw_rollout(run, 1, 0, {}).generated for run in runs)
    assert [c.ids for c in own] == [c.ids for c in theirs]
