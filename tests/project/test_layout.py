"""The core stands alone, and an edit to it holds everywhere."""

import ast
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import model
import tiny
import train
from plain_grpo.engine import cpu_kernels
from plain_grpo.errors import UserError


def test_the_core_learns_the_toy_task_without_the_package(tmp_path):
    for path in tiny.ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    script = (
        "import sys; sys.modules['plain_grpo'] = None; import test_grpo; test_grpo.test_the_core_learns_the_toy_task()"
    )
    subprocess.run([sys.executable, "-E", "-c", script], check=True)


def test_imports_point_one_way():
    def imported(path):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}

    assert {name for name in imported(tiny.ROOT / "rewards.py") if "plain_grpo" in name} == {"plain_grpo.tasks.answers"}
    for path in (tiny.ROOT / "plain_grpo").rglob("*.py"):
        if "commands" not in path.parts:
            assert not [name for name in imported(path) if name == "train"], path


def test_no_folder_has_more_than_14_files():
    sources = [path for top in ("plain_grpo", "tests") for path in (tiny.ROOT / top).rglob("*.py")]
    assert max(Counter(path.parent for path in sources).values()) <= 14


def scaled_output(self, x, forward=model.Linear.forward):
    return 1.3 * forward(self, x)


def clamped_weight(self, x):
    return self.product(x, self.weight.clamp(-0.2, 0.2), self.bias)


def rewritten(self, x):
    return F.linear(x, self.weight.clamp(-0.2, 0.2), self.bias)


def sharper(q, k, v, mask, enable_gqa=False, sdpa=model.sdpa):
    return sdpa(2 * q, k, v, mask, enable_gqa)


EDITS = {
    "output": (model.Linear, "forward", scaled_output),
    "weight": (model.Linear, "forward", clamped_weight),
    "rewritten": (model.Linear, "forward", rewritten),
    "attention": (model, "sdpa", sharper),
}


@pytest.mark.parametrize(
    "edit, flags",
    [(edit, flags) for edit in EDITS
     for flags in ({}, dict(lora_rank=2, gradient_checkpointing=True), dict(lora_rank=2, merge_lora=False))
     if not (edit == "rewritten" and flags)],
    ids=str,
)  # fmt: skip
def test_an_edit_holds_in_sampling_and_in_training(edit, flags, text_flags, monkeypatch, capsys):
    monkeypatch.setattr(cpu_kernels, "MIN_WEIGHTS", 0)
    flags = text_flags | flags | dict(learning_rate=0.02)
    unedited = train.step(tiny.make_run(**flags)).completions
    monkeypatch.setattr(*EDITS[edit])
    run = tiny.make_run(**flags)
    rollouts = [train.step(run) for _ in range(3)]  # so that the adapters have left 0
    assert [c.ids for c in rollouts[0].completions] != [c.ids for c in unedited]
    assert all(stats["logp_gap"] / stats["tokens"] < 1e-5 for rollout in rollouts for stats in rollout.updates)
    assert ("cannot merge" in capsys.readouterr().err) == (edit == "weight" and "lora_rank" in flags)


def test_an_edit_that_leaves_the_adapters_out_is_refused(text_flags, monkeypatch):
    monkeypatch.setattr(*EDITS["rewritten"])
    with pytest.raises(UserError, match=r"Linear\.product"):
        tiny.make_run(**text_flags, lora_rank=2)


def only_in_decoding(*args, cached_attention=model.cached_attention):
    attend = cached_attention(*args)
    return lambda layer, q, k, v: attend(layer, 1.1 * q, k, v)


def capped(self, hidden, logits=model.GPT.logits):
    return 5 * torch.tanh(logits(self, hidden) / 5)


@pytest.mark.parametrize("edit", [(model, "cached_attention", only_in_decoding), (model.GPT, "logits", capped)])
def test_an_edit_to_one_side_is_noticed_at_the_start(edit, text_flags, monkeypatch):
    monkeypatch.setattr(*edit)
    with pytest.raises(UserError, match="do not compute the same model"):
        tiny.make_run(**text_flags)
    tiny.make_run(**text_flags, tis_cap=2.0)
