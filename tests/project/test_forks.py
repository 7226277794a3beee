"""What forks commonly do to model.py: add a weight, or another cut of the distribution."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import model
import tiny
import train
from plain_grpo.errors import UserError


@pytest.fixture
def with_additions(monkeypatch):
    block_init, gpt_init, mlp = model.Block.__init__, model.GPT.__init__, model.Block.mlp

    def block_with_more(self, c, layer=0):
        block_init(self, c, layer)
        self.gain = nn.Parameter(torch.full((c.width,), 0.5))
        self.side = model.Linear(c.width, c.width)
        self.register_buffer("shift", torch.tensor(0.25))

    def gpt_with_more(self, config, *args):
        gpt_init(self, config, *args)
        self.per_layer = nn.Parameter(torch.arange(config.layers) + 1.0)

    monkeypatch.setattr(model.Block, "__init__", block_with_more)
    monkeypatch.setattr(model.GPT, "__init__", gpt_with_more)
    monkeypatch.setattr(
        model.Block, "mlp", lambda self, x, route: self.gain * mlp(self, x, route) + self.shift * self.side(x)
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


def test_an_added_weight_is_a_part_of_loras_frozen_base(text_flags, with_additions):
    tiny.train("run", **text_flags, lora_rank=2)
    assert load_file("run/model/model.safetensors")["plain_grpo.blocks.1.gain"].tolist() == [0.5] * 32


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
