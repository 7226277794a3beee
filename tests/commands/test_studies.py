"""The studies run, and the formulas that only they hold equal hand values."""

import importlib
import json
import math
import re
from pathlib import Path

import pytest
import torch
from pytest import approx

import tiny
from plain_grpo.config import Config
from plain_grpo.logs.curves import new_figure
from plain_grpo.tasks import gsm8k
from studies import gsm8k_figure, gsm8k_scores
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


def test_gsm8k_completions_are_scored_by_their_text():
    before = [("\\boxed{7}", True), ("so 7", True), ("so 7", False), ("\\boxed{8} 7", True)]
    after = [("7", True)] * 4
    lines = [dict(group=i % 4, completion=text, finished=done) for i, (text, done) in enumerate(before + after)]
    means = {name: [cell[0] for cell in row] for name, row in gsm8k_scores.scores(lines, ["#### 7"] * 4).items()}
    assert means == {
        "lenient": [0.5, 1, 0.5], "strict": [0.25, 0, -0.25], "truncated": [0.25, 0, -0.25],
        "in the last sentence": [0.75, 1, 0.25], "lenient, on the 3 that both finish": approx([2 / 3, 1, 1 / 3]),
    }  # fmt: skip


def test_the_kept_completions_give_the_kept_evaluation():
    answers = [row["answer"] for row in gsm8k.load(Config(data=str(tiny.gsm8k_folder()))).test]
    again = gsm8k_scores.scores(gsm8k_scores.read_kept(), answers)
    columns = json.loads(Path(gsm8k_figure.LOGS, "evaluation.json").read_text())["results"].values()
    for name in ("lenient", "strict", "truncated"):
        assert list(again[name]) == [approx(column[f"sampled {name}"]) for column in columns]


def test_the_gsm8k_curve_is_a_moving_mean_with_wilsons_interval():
    _, (ax,) = new_figure(1, 1, 5, 4)
    rows = [
        {"step": step, "accuracy": accuracy, "groups/attempted": 25}
        for step, accuracy in enumerate([0.2, 0.4, 0.6, 0.8, 0.2], 1)
    ]
    gsm8k_figure.draw_training(ax, rows)
    assert ax.lines[0].get_xydata().flatten().tolist() == approx([2.5, 0.5, 3.5, 0.5])
    band = ax.collections[-1].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == approx((0.4038, 0.5962), abs=1e-4)  # 50 of 100


def test_the_gsm8k_figure_shows_the_kept_results(monkeypatch):
    figures = []
    monkeypatch.setattr(gsm8k_figure, "save_figure", lambda figure, path: figures.append(figure))
    gsm8k_figure.draw(gsm8k_figure.Flags())
    _, trained, *_ = json.loads(Path(gsm8k_figure.LOGS, "evaluation.json").read_text())["results"].values()
    heights = [bar.get_height() for bar in figures[0].axes[1].patches]
    assert heights[-3:] == [trained[f"sampled {name}"][0] for name in ("lenient", "strict", "truncated")]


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


@pytest.mark.parametrize(
    "text, right",
    [("She saves $1,075 over 30 days.", True), ("So it is \\boxed{1{,}075.00}. I hope that helps!", True),
     ("She has 1075 at first. Then she has 30.", False), ("1075\n\\boxed{30}", False), ("2000-1075 is left", True),
     ("It is -1075.", False), ("It is 1075.5", False), ("No idea.", False)],
)  # fmt: skip
def test_the_answer_may_be_anywhere_in_the_last_sentence_with_a_number(text, right):
    assert gsm8k_scores.in_last_sentence(dict(completion=text, finished=True), "5 * 215\n#### 1,075") is right
    assert not gsm8k_scores.in_last_sentence(dict(completion=text, finished=False), "#### 1,075")
