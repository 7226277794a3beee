"""The studies run, and the formulas that only they hold equal hand values."""

import importlib
import math

import pytest
import torch
from pytest import approx

import tiny
from studies.alternatives import dpo_loss, gae
from studies.difficulty import SCALES, expected_update

NAMES = ("difficulty", "estimators", "length_bias", "off_policy", "dapo_ablation", "alternatives", "iterative")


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


def test_the_exact_update():
    assert expected_update(0.3, SCALES["without"]) == approx(7 / 8 * 0.3 * 0.7)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_study_runs(name, tmp_path):
    assert importlib.import_module(f"studies.{name}").__doc__
    assert "[" in tiny.command(f"studies.{name}", quick=True, output_dir="out").stdout
    assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
