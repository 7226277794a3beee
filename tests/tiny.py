"""Tiny checkpoints, runs and commands for the tests."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from model import Layout, allocate_slots, packed_attention
from plain_grpo import cli, interrupt
from plain_grpo.engine import pretrained, weights
from plain_grpo.run import state
from plain_grpo.tasks.tokenized import load_environment

ROOT = Path(__file__).parent.parent
FAMILIES = ("gpt2", "llama", "qwen2", "qwen3")
GRANITE = dict(embedding_multiplier=3.0, residual_multiplier=0.6, attention_multiplier=0.2, logits_scaling=1.5)
MORE_FAMILIES = {  # each with the settings that set it apart
    "mistral": dict(sliding_window=None, head_dim=16),
    "smollm3": dict(no_rope_layers=[1, 0], pad_token_id=None),
    "olmo2": {},
    "granite": GRANITE,
    "granitemoe": GRANITE | dict(num_local_experts=6, num_experts_per_tok=2, intermediate_size=16),
    "granitemoehybrid": GRANITE
    | dict(
        num_local_experts=0,
        shared_intermediate_size=40,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        mamba_n_heads=4,
    ),
    "qwen3_moe": dict(
        num_experts=6, num_experts_per_tok=2, moe_intermediate_size=16, num_hidden_layers=3, mlp_only_layers=[1]
    ),
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
CHAT = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
EOS, BOS, THINK, AB = 257, 258, 259, 256  # then </think>; ids below 256 are bytes
N_IDS, VOCAB = 261, 272


def gsm8k_folder():
    folder = Path(os.environ.get("GSM8K_DIR", ROOT.parent / "shared" / "gsm8k"))
    if not (folder / "test.jsonl").exists():
        pytest.skip("set GSM8K_DIR to a folder with GSM8K's files")
    return folder


def save_tokenizer(folder, bos=False, chat=CHAT):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    vocab = {c: i for i, c in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    backend = Tokenizer(models.BPE(vocab, [("a", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<bos>", "<think>", "</think>"])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    tokens = dict(eos_token="<eos>", pad_token="<eos>", bos_token="<bos>")
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat, **tokens).save_pretrained(folder)


def save_checkpoint(folder, family="llama", dtype=torch.float32, shard="1GB", **changes):
    """Random norms and biases too, so that a forgotten one shows."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = dict(n_embd=32, n_layer=2, n_head=4, n_positions=320)
    if family != "gpt2":
        sizes = dict(
            hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
            max_position_embeddings=320, tie_word_embeddings=family != "qwen2",
        ) | ({"head_dim": 16} if family == "qwen3" else {})  # fmt: skip
    sizes |= MORE_FAMILIES.get(family, {})
    config = AutoConfig.for_model(
        family, **sizes | dict(vocab_size=VOCAB, eos_token_id=EOS, bos_token_id=BOS) | changes
    )
    return _save_at_random(AutoModelForCausalLM.from_config(config), folder, dtype, shard)


def save_wrapper(folder, family):
    """A model that also takes images, with a vision tower that is larger than its text model."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = dict(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
        head_dim=16, max_position_embeddings=320, vocab_size=VOCAB, eos_token_id=EOS, bos_token_id=BOS,
        pad_token_id=EOS,
    )  # fmt: skip
    vision = dict(hidden_size=32, intermediate_size=256, patch_size=4)
    if family.startswith("qwen3"):
        vision |= dict(depth=2, num_heads=2, out_hidden_size=32, num_position_embeddings=4)
    else:
        vision |= dict(num_hidden_layers=2, num_attention_heads=2, image_size=8)
    if family == "qwen3_5":
        text |= dict(
            layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2, linear_num_value_heads=2,
            linear_key_head_dim=8, linear_value_head_dim=8,
        )  # fmt: skip
    text |= {"mistral3": dict(model_type="ministral3"), "llava": dict(model_type="llama")}.get(family, {})
    more = dict(mm_tokens_per_image=4) if family == "gemma3" else {}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, **more)
    return _save_at_random(AutoModelForImageTextToText.from_config(config), folder)


def _save_at_random(model, folder, dtype=torch.float32, shard="1GB"):
    generator = torch.Generator().manual_seed(0)
    for name, p in model.named_parameters():
        p.data = 0.2 * torch.randn(p.shape, generator=generator) + (p.ndim == 1 and name.endswith("weight"))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps({k: v for k, v in (json.loads(path.read_text()) | changes).items() if v is not ...}))


def ours(folder, dtype=torch.float32, backend="plain"):
    config, stored = pretrained.open_files(str(folder))
    model = pretrained.skeleton(config).to_empty(device="cpu")
    model.dtype, model.backend = dtype, backend
    return weights.load(model, stored)


def theirs(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def as_named(folder):
    """In the class that its config.json names."""
    import transformers

    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32).eval()


def logits(model, ids):
    layout = Layout([(len(ids), [])], model.device)
    return model(torch.tensor(ids).to(model.device), layout.positions(), packed_attention(layout, model.backend))


def sample(model, prompts, sampling, n=3, slots=4):
    seeds = [[100 * p + g for g in range(n)] for p in range(len(prompts))]
    cache = allocate_slots(model, slots, max(map(len, prompts)), sampling.max_new_tokens, sampling.top_k)
    return [s for group in model.generate(prompts, seeds, sampling, cache) for s in group]


def make_run(task=None, /, **flags):
    cfg, device, backend = state.start(cli.resolve({"device": "cpu", "warmup_steps": 0} | flags))
    return state.make_run(cfg, load_environment(cfg, device, task), device, backend)


def train(folder, task=None, /, **flags):
    """A short run, of the toy task unless the flags say otherwise."""
    import train

    small = dict(max_steps=3, prompts_per_step=4, num_generations=8, eval_generations=4, device="cpu")
    return train.train(cli.resolve(small | {"output_dir": str(folder)} | flags), task)


def signal_at_update(monkeypatch, updates, number):
    """This process gets the signal just before the optimizer step that follows so many."""
    import train

    step = train.optimizer_step

    def sabotaged(run):
        if run.updates == updates:
            os.kill(os.getpid(), number)
        return step(run)

    monkeypatch.setattr(train, "optimizer_step", sabotaged)


def stopped_at_polls(monkeypatch, folder, stops, **flags):
    """Train into folder/whole. Then yield the folders of about `stops` runs that a signal stopped at other points."""
    poll, calls, when = interrupt.poll, [], 0

    def sabotaged():
        calls.append(1)
        if len(calls) == when:
            os.kill(os.getpid(), signal.SIGTERM)
        poll()

    monkeypatch.setattr(interrupt, "poll", sabotaged)
    train(folder / "whole", **flags)
    for when in range(1, len(calls), len(calls) // stops):
        calls.clear()
        with pytest.raises(interrupt.Interrupted):
            train(folder / str(when), **flags)
        assert len(calls) == when, "no more work after the signal"
        yield folder / str(when)


def gradient(model):
    return torch.cat([p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in model.parameters()])


def gradients_beside(model, hf):
    """Ours and transformers', each as one vector."""
    named = [pretrained.to_hf(name, p.grad, model.config, True) for name, p in model.named_parameters()]
    got, expected = {k: g for part in named for k, g in part.items()}, dict(hf.named_parameters())
    assert got.keys() == expected.keys()
    return torch.cat([got[k].flatten() for k in got]), torch.cat([expected[k].grad.flatten() for k in got])


def assert_near(a, b, tolerance=1e-5):
    """Relative to the whole vector's length, which must not be 0."""
    assert b.norm() > 0 and (a - b).norm() / b.norm() < tolerance, f"{(a - b).norm():.3g} of {b.norm():.3g}"


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def results(folder):
    """All that a run leaves behind, less what depends on the clock."""
    clock = ("time/", "tokens_per_second", "peak_memory")
    metrics = [
        {k: v for k, v in row.items() if not k.startswith(clock)} for row in read_lines(folder / "metrics.jsonl")
    ]
    files = [*sorted((folder / "checkpoint").glob("step-*"))[-1].glob("*.safetensors"), folder / "samples.jsonl"]
    return {"metrics": metrics} | {p.name: p.read_bytes() for p in [*files, folder / "model" / "model.safetensors"]}


def command_line(script, *words, ranks=0, **flags):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks else []
    line = [sys.executable, *launcher, *([str(ROOT / script)] if script.endswith(".py") else ["-m", script]), *words]
    for name, value in flags.items():
        if isinstance(value, bool):
            line.append(f"--{name}" if value else f"--no-{name}")
        else:
            line += [f"--{name}", *(value if isinstance(value, list) else [value])]
    return [str(word) for word in line]


def command(script, *words, fails=False, timeout=240, **flags):
    done = subprocess.run(command_line(script, *words, **flags), capture_output=True, text=True, timeout=timeout)
    assert bool(done.returncode) == fails, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def fork(folder):
    """A copy of the source, to edit."""
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    for name in ("plain_grpo", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    return folder


def user_file(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))
    return str(name)


def saved_steps(folder):
    return sorted(path.name for path in Path(folder, "checkpoint").iterdir())
