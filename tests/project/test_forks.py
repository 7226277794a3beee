"""What forks commonly do to the root files: add a weight, another cut of the distribution, or flip a sign."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import model
import tiny
import train
from plain_grpo.errors import UserError
from plain_grpo.run import checkpoint, folder, memory, resumption


@pytest.fixture
def with_additions(monkeypatch):
    block_init, gpt_init, mlp = model.Block.__init__, model.GPT.__init__, model.Block.mlp

    def block_with_more(self, c, layer=0):
        block_init(self, c, layer)
        self.gain = nn.Parameter(torch.full((c.width,), 0.5))
        self.side = model.Linear(c.width, c.width)
        self.head = nn.Linear(c.width, c.width)  # the GPT has one of this name
        self.fixed = nn.Parameter(torch.ones(1), requires_grad=False)
        self.register_buffer("shift", torch.tensor(0.25))

    def gpt_with_more(self, config, *args):
        gpt_init(self, config, *args)
        self.per_layer = nn.Parameter(torch.arange(config.layers) + 1.0)

    monkeypatch.setattr(model.Block, "__init__", block_with_more)
    monkeypatch.setattr(model.GPT, "__init__", gpt_with_more)
    monkeypatch.setattr(
        model.Block,
        "mlp",
        lambda self, x, route: self.gain * mlp(self, x, route) + self.shift * self.side(self.head(x)),
    )


@pytest.mark.parametrize("kind", ["toy", "pretrained"])
def test_an_added_weight_starts_as_written_trains_resumes_and_is_exported(kind, text_flags, with_additions):
    flags = text_flags if kind == "pretrained" else {}
    start = tiny.make_run(**flags).policy
    block = start.blocks[1]
    assert block.gain.tolist() == [0.5] * 32 and block.shift == 0.25 and start.per_layer.tolist() == [1, 2]
    assert 0.9 < block.side.weight.abs().max() * 32**0.5 <= 1  # nn.Linear's own uniform

    trained = tiny.train("whole", **flags).policy.blocks[1].gain
    assert not torch.equal(trained, block.gain)
    for steps in (1, 3):
        tiny.train("split", **flags, max_steps=steps, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))
    assert torch.equal(load_file("whole/model/model.safetensors")["plain_grpo.blocks.1.gain"], trained)
    assert torch.equal(tiny.make_run(**flags | dict(model="whole")).policy.blocks[1].gain, trained)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_under_lora_an_added_weight_trains_in_full(dtype, text_flags, with_additions):
    flags = text_flags | dict(lora_rank=2, beta=0.1, dtype=dtype)
    start, run = tiny.make_run(**flags).policy, tiny.train("whole", **flags)
    for name in ("blocks.1.head.weight", "blocks.1.gain", "blocks.1.side.weight"):
        trained = run.policy.state_dict()[name]
        assert trained.dtype == torch.float32 and not torch.equal(trained, start.state_dict()[name])
    assert not run.policy.blocks[1].fixed.requires_grad
    copied = sum(p.numel() for name, p in run.reference.named_parameters() if ".lora." not in name)
    assert memory.plan(run.cfg, run.policy.config, 10, 1)["reference"] == copied * getattr(torch, dtype).itemsize
    assert torch.equal(run.policy.blocks[1].qkv.weight, start.blocks[1].qkv.weight)

    samples = [model.Sample([1, 2, 3], [4, 5, 6])]
    with torch.no_grad():
        assert torch.equal(run.reference.logprobs(samples)[0], start.logprobs(samples)[0]), "the reference stays"

    for steps in (1, 3):
        tiny.train("split", **flags, max_steps=steps, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))
    for source in ("model", "adapter", "checkpoint/step-00000003"):
        assert torch.equal(
            tiny.make_run(**text_flags | dict(model=f"whole/{source}")).policy.get_parameter(name), trained
        )
    assert torch.equal(tiny.make_run(**flags | dict(model="whole/adapter")).policy.state_dict()[name], trained)


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2, "dtype": "bfloat16"}], ids=str)
def test_a_weight_is_added_though_another_family_has_one_of_its_name(flags, text_flags, monkeypatch):
    init, mlp = model.Block.__init__, model.Block.mlp

    def with_more(self, c, layer=0):
        assert not (c.qk_norm or c.post_norm or c.mlp_bias)
        init(self, c, layer)
        self.q_norm, self.post_norm1 = model.Norm(c.width, c), model.Norm(c.width, c)
        self.down = model.Linear(c.mlp_width, c.width, bias=True)

    published = tiny.make_run(**text_flags | flags).policy.blocks[1].down.weight
    monkeypatch.setattr(model.Block, "__init__", with_more)
    monkeypatch.setattr(model.Block, "mlp", lambda self, x, route: self.q_norm(mlp(self, x, route)))
    start, run = tiny.make_run(**text_flags | flags).policy, tiny.train("run", **text_flags | flags)
    assert torch.equal(start.blocks[1].down.weight, published) and start.blocks[1].post_norm1.weight.eq(1).all()
    exported = load_file("run/model/model.safetensors")
    for name in ("blocks.1.q_norm.weight", "blocks.1.post_norm1.weight", "blocks.1.down.bias"):
        trained = run.policy.state_dict()[name]
        assert torch.equal(exported[f"plain_grpo.{name}"], trained)
        assert not torch.equal(trained, start.state_dict()[name])


def test_the_run_says_at_its_start_and_at_its_export_that_transformers_lacks_an_added_weight(with_additions, capsys):
    tiny.train("run")
    assert capsys.readouterr().err.count("transformers and PEFT load an export without them") == 2


@pytest.mark.parametrize("flags", [{}, {"sampler_lag": 1}], ids=str)
def test_an_edit_that_mixes_sequences_is_refused_though_its_weight_starts_at_zero(flags, monkeypatch):
    init, forward = model.Block.__init__, model.Block.forward

    def with_smear(self, *args):
        init(self, *args)
        self.smear = nn.Parameter(torch.zeros(1))

    monkeypatch.setattr(model.Block, "__init__", with_smear)
    monkeypatch.setattr(
        model.Block, "forward", lambda self, x, *rest: forward(self, x + self.smear * x.roll(1, 0), *rest)
    )
    with pytest.raises(UserError, match="belong to different sequences"):
        tiny.make_run(**flags)


def test_an_edit_to_a_root_file_is_announced_on_a_resume_and_both_versions_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tiny.fork(tmp_path)))
    flags, source = dict(output_dir="run", eval_every=0, resume=True), Path("grpo.py").read_text()
    tiny.command(str(tmp_path / "train.py"), **flags, max_steps=1)
    Path("grpo.py").write_text(flipped := source.replace("return -torch.minimum(", "return torch.minimum("))
    assert "the edits to grpo.py" in tiny.command(str(tmp_path / "train.py"), **flags, max_steps=2).stdout
    (edit,) = json.loads(Path("run/config.json").read_text())["edits"]
    kept = [Path("run/code", edit[version], "grpo.py").read_text() for version in ("was", "now")]
    assert edit["step"] == 1 and kept == [source, flipped] and source != flipped


def test_a_file_that_a_root_file_imports_is_on_record_too(tmp_path, monkeypatch):
    (tmp_path / "ideas").mkdir(), (tmp_path / "grpo").mkdir(), (tmp_path / "grpo" / "of_a_venv.py").touch()
    files = {
        "rollout": "import replay\nimport grpo",
        "replay": "from ideas.deeper import x",
        "ideas/deeper": "x = 1",
        "other": "",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.setattr(resumption, "origin", lambda name: tmp_path / "rollout.py" if name == "rollout" else None)
    assert [Path(key).stem for key in resumption._read_own_code()] == ["rollout", "replay", "deeper", "plain_grpo"]
    (tmp_path / "plain_grpo-1.0.dist-info").mkdir()  # in an install, the neighbours are other packages
    assert [Path(key).stem for key in resumption._read_own_code()] == ["rollout", "plain_grpo"]


def test_a_resume_without_an_added_weight_names_it(with_additions, monkeypatch):
    tiny.train(run := Path("run").resolve(), max_steps=1)
    monkeypatch.undo()
    with pytest.raises(UserError, match=r"the saved weight \S+ has no place in model\.py"):
        tiny.train(run, resume=True)


def test_the_commit_that_a_run_began_with_stays_on_record(monkeypatch):
    for steps, commit in enumerate(["first", "second", "second"], 1):
        for module in (checkpoint, folder, resumption):
            monkeypatch.setattr(module, "git_commit", lambda commit=commit: commit)
        monkeypatch.setitem(resumption.OWN_CODE, "root/0/model.py", commit.encode())
        tiny.train("run", max_steps=steps, resume=True)
    record = json.loads(Path("run/config.json").read_text())
    assert [edit["of"] for edit in record["edits"]] == ["model.py", "the git commit"]
    assert (record["edits"][1]["was"], record["git_commit"]) == ("first", "second")


def min_p(probs, sampling):
    top, ids = probs.topk(sampling.top_k or probs.shape[1])
    dropped = top < 0.9 * top[:, :1]
    return torch.zeros_like(probs).scatter(1, ids, top.masked_fill(dropped, 0)), ids.masked_fill(dropped, -1)


def forgetful_min_p(probs, sampling, truncate=model.truncate):
    probs, kept = truncate(probs, sampling)
    return probs * (probs >= 0.9 * probs.amax(1, keepdim=True)), kept


def test_another_cut_gives_the_right_log_probs(text_flags, monkeypatch):
    monkeypatch.setattr(model, "truncate", min_p)
    rollout = train.step(tiny.make_run(**text_flags, top_k=50))
    assert all((c.kept < 0).any() for c in rollout.completions)
    assert rollout.updates[0]["logp_gap"] / rollout.updates[0]["tokens"] < 1e-5


@pytest.mark.parametrize("cut, top_k", [(min_p, 0), (forgetful_min_p, 0), (forgetful_min_p, 50)])
def test_or_it_is_refused(cut, top_k, text_flags, monkeypatch):
    monkeypatch.setattr(model, "truncate", cut)
    with pytest.raises(UserError, match=r"`truncate`.*--top_k"):
        tiny.make_run(**text_flags, top_k=top_k)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_has_a_forks_frozen_weights(lora_rank, text_flags, monkeypatch):
    init, mlp = model.Block.__init__, model.Block.mlp

    def with_a_frozen_weight(self, c, layer=0):
        init(self, c, layer)
        self.fixed = nn.Parameter(torch.randn(c.width), requires_grad=False)
        self.norm1.requires_grad_(False)

    monkeypatch.setattr(model.Block, "__init__", with_a_frozen_weight)
    monkeypatch.setattr(model.Block, "mlp", lambda self, x, route: self.fixed * mlp(self, x, route))
    trained = tiny.train("run", **text_flags, lora_rank=lora_rank, seed=1, max_steps=1).policy
    loaded = tiny.make_run(**text_flags | dict(model="run/checkpoint/step-00000001")).policy
    tiny.assert_near(tiny.logits(loaded, [1, 2, 3]), tiny.logits(trained, [1, 2, 3]))


def test_a_parameter_in_several_blocks_is_refused(monkeypatch):
    init = model.GPT.__init__

    def with_one_gain(self, *args):
        init(self, *args)
        self.blocks[0].gain = self.blocks[1].gain = nn.Parameter(torch.ones(1))

    monkeypatch.setattr(model.GPT, "__init__", with_one_gain)
    with pytest.raises(UserError, match=r"blocks\.1\.gain .* Share a module"):
        tiny.make_run()


def test_an_entropy_that_was_not_computed_cannot_be_read_as_zeros():
    for coefficient in (0.0, 0.1):
        run = tiny.make_run(entropy_coef=coefficient)
        tokens = train.forward(run.policy, train.step(run).completions[:2], run.cfg)
        assert (tokens.entropy[tokens.mask] > 0).all() if coefficient else tokens.entropy is None
