"""The studies run, and the formulas that only they hold equal hand values."""

import importlib
import math
import re

import pytest
import torch
from pytest import approx

import tiny
from studies.alternatives import adaptive_lambda, dpo_loss, gae
from studies.difficulty import SCALES, expected_update

NUMBER = r"(-?\d+(?:\.\d+)?)"
REPORTED = {  # for each study, variants that it must report, and the least number of figures
    "difficulty": (["with the std", "without"], 6),
    "estimators": (["REINFORCE", "group mean", "RLOO", "GRPO", "ReMax"], 30),
    "length_bias": (["sequence_mean", "token_mean", "constant"], 9),
    "off_policy": (["clip", "clip-higher", "GSPO", "CISPO"], 24),
    "dapo_ablation": (["GRPO", "+ overlong filtering", "+ clip-higher", "+ token mean", "+ dynamic sampling"], 11),
    "alternatives": (["start", "SFT", "offline rejection", "online rejection", "DPO", "PPO", "VAPO", "GRPO"], 32),
    "curriculum": (["GRPO", "dynamic sampling", "frontier"], 9),
    "routing": (["GRPO", "GRPO with replay", "GSPO"], 18),
    "iterative": (["frozen reward model", "retrained, reference reset"], 4),
}


def test_dpo():
    chosen, rejected = torch.tensor([math.log(3)], requires_grad=True), torch.tensor([-math.log(3)])
    loss = dpo_loss(chosen, rejected, beta=0.5)  # the sigmoid is 3 / 4
    assert (loss.item(), torch.autograd.grad(loss, chosen)[0].item()) == approx((math.log(4 / 3), -0.5 / 4))


def test_gae():
    rewards, values = torch.tensor([[0, 0, 1.0], [0, 1, 0]]), torch.tensor([[0.5, 0.6, 0.8], [0.2, 0.4, 9]])
    mask = torch.tensor([[True, True, True], [True, True, False]])
    assert gae(rewards, values, mask, lam=1).flatten().tolist() == approx([0.5, 0.4, 0.2, 0.8, 0.6, 0])
    assert gae(rewards, values, mask, lam=0).flatten().tolist() == approx([0.1, 0.2, 0.2, 0.2, 0.6, 0])
    assert gae(rewards, values, mask, 0.9, 0.5)[0].tolist() == approx([0.04 + 0.45 * 0.21, 0.12 + 0.45 * 0.2, 0.2])


def test_vapos_lambda():
    assert [adaptive_lambda(length) for length in (5, 20, 40, 400)] == approx([0, 0, 0.5, 0.95])


def test_the_exact_update():
    assert expected_update(0.3, SCALES["without"]) == approx(7 / 8 * 0.3 * 0.7)


@pytest.mark.slow
@pytest.mark.parametrize("name", REPORTED)
def test_a_study_reports_every_variant_and_draws_it(name, tmp_path):
    assert importlib.import_module(f"studies.{name}").__doc__
    out, (variants, least) = tiny.command(f"studies.{name}", quick=True, output_dir="out").stdout, REPORTED[name]
    figures = [[*map(float, found)] for found in re.findall(rf"{NUMBER} \[{NUMBER}, {NUMBER}\]", out)]
    assert len(figures) >= least and all(low <= mean <= high for mean, low, high in figures)
    assert any(low < high for _, low, high in figures), "the seeds must differ"
    assert [v for v in variants if not re.search(rf"^{re.escape(v)}\W.*\d\]", out, re.MULTILINE)] == []
    assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_calculator_example_reports_both_arms_before_and_after(tmp_path):
    model = tiny.save_checkpoint(tmp_path / "model", max_position_embeddings=1024)
    tiny.command("examples.calculator", model=model, quick=True, seeds=[3], output_dir="out")
    rows = tiny.read_lines(tmp_path / "out" / "results.jsonl")
    assert [(r["arm"], r["step"]) for r in rows] == [
        ("calculator", 0),
        ("calculator", 1),
        ("no tool", 0),
        ("no tool", 1),
    ]
    cold = tiny.read_lines(tmp_path / "out" / "cold.jsonl")
    assert sum("<<" in row["completion"] for row in cold) == len(cold) / 5
