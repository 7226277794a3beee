"""The GSM8K result: its scoring equals hand values, and the kept answers bear out the manual and the kept adapter."""

import re

import peft
import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from plain_grpo.logs.curves import new_figure
from studies import gsm8k_figure, gsm8k_scores
from studies.gsm8k_scores import EIGHT, FIRST_UNSEEN, LOGS, TEST, accuracies, at_k, gain_by_format, in_points


def answers(*texts):
    """To a question whose answer is 7. A text that ends in ... was cut off."""
    return [dict(completion=text, finished=not text.endswith("..."), answer="#### 7") for text in texts]


def means(table):
    return {name: [cell[0] for cell in row] for name, row in table.items()}


def kept(path, temperature):
    return gsm8k_scores.read_kept(path, temperature, str(tiny.gsm8k_folder()))


@pytest.mark.parametrize(
    "text, right",
    [("She saves $1,075 over 30 days.", True), ("So it is \\boxed{1{,}075.00}. I hope that helps!", True),
     ("She has 1075 at first. Then she has 30.", False), ("1075\n\\boxed{30}", False), ("2000-1075 is left", True),
     ("It is -1075.", False), ("It is 1075.5", False), ("No idea.", False)],
)  # fmt: skip
def test_the_answer_may_be_anywhere_in_the_last_sentence_with_a_number(text, right):
    line = dict(completion=text, finished=True, answer="5 * 215\n#### 1,075")
    assert gsm8k_scores.in_last_sentence(line) is right
    assert not gsm8k_scores.in_last_sentence(line | {"finished": False})


def test_a_gain_is_split_into_format_and_the_rest():
    before = [[line] for line in answers("\\boxed{7}", "It is 7 in 3 days.", "so 7...", "so 8")]
    after = [[line] for line in answers("\\boxed{7}", "\\boxed{7}", "so 7", "so 8")]
    assert means(accuracies(before, after)) == {
        "in the last sentence": [0.5, 0.75, 0.25],
        "by the last number": [0.25, 0.75, 0.5],
        "cut off": [0.25, 0, -0.25],
    }
    assert gain_by_format(before, after)[0] == 0.25


def test_pass_and_majority_at_k():
    before = answers("7", "8", "8", "8", "7 in 3 days", "9", "7", "7...")
    table = means(at_k([before], [answers(*["7"] * 5, *["8"] * 3)]))
    assert table["pass@1"] == approx([2 / 8, 5 / 8, 3 / 8])
    assert table["pass@2"][:2] == approx([1 - 15 / 28, 1 - 3 / 28])
    assert table["pass@1, in the last sentence"][0] == approx(3 / 8)
    assert (table["pass@8"], table["maj@8"]) == ([1, 1, 0], [0, 1, 1])


def test_an_evaluation_is_kept_without_its_questions(tmp_path):
    rows = [{"question": f"Secret {i}?", "answer": f"#### {i}"} for i in range(3)]
    (tmp_path / "data").mkdir()
    tiny.write_lines("data/train.jsonl", [{"question": "Other?", "answer": "#### 9"}])
    tiny.write_lines("data/test.jsonl", rows)
    models = [tiny.save_checkpoint(tmp_path / family, family) for family in ("qwen2", "llama")]
    tiny.command(
        "plain_grpo.commands.evaluate", model=models, task="gsm8k", data="data", num_generations=2, temperature=0.5,
        max_completion_length=4, output_dir="test",
    )  # fmt: skip
    gsm8k_scores.keep(["test"], tmp_path / "kept.gz")
    written = tiny.read_lines("test/samples.jsonl")
    for kind, temperature, n in (("greedy", 0, 1), ("sampled", 0.5, 2)):
        for model, groups in zip(
            models, gsm8k_scores.read_kept(tmp_path / "kept.gz", temperature, "data"), strict=True
        ):
            lines = [line for group in groups for line in group]
            texts = [line["completion"] for line in written if (line["model"], line["kind"]) == (str(model), kind)]
            assert [line["completion"] for line in lines] == texts and "Secret" not in str(lines)
            assert [line["answer"] for line in lines] == [row["answer"] for row in rows for _ in range(n)]


def test_the_curve_is_a_moving_mean_with_wilsons_interval():
    _, (ax,) = new_figure(1, 1, 5, 4)
    accuracy = [0.2, 0.8] * 5 + [0.2]
    rows = [{"step": step, "accuracy": a, "groups/attempted": 10} for step, a in enumerate(accuracy, 1)]
    gsm8k_figure.draw_training(ax, rows)
    assert ax.lines[0].get_xydata().flatten().tolist() == approx([5.5, 0.5, 6.5, 0.5])
    band = ax.collections[-1].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == approx((0.4038, 0.5962), abs=1e-4)  # 50 of 100


def test_the_figure_shows_the_kept_answers(monkeypatch):
    figures = []
    monkeypatch.setattr(gsm8k_figure, "save_figure", lambda figure, path: figures.append(figure))
    gsm8k_figure.draw(gsm8k_figure.Flags(data=str(tiny.gsm8k_folder())))
    right = [
        sum(gsm8k_scores.in_last_sentence(line) for (line,) in kept(TEST, temperature)[model])
        for model in (0, 1)
        for temperature in (0, 1)
    ]
    assert [1319 * bar.get_height() for bar in figures[0].axes[1].patches] == approx(right)


def test_the_manuals_figures_are_those_of_the_kept_answers():
    readme, manual = (tiny.ROOT / "README.md").read_text(), (tiny.ROOT / "docs" / "studies.md").read_text()
    manual = re.sub(r"\s+", " ", manual.replace("**", ""))

    def cells(row):
        return f"| {row[0][0]:.1%} | {row[1][0]:.1%} | {in_points(row[2])} |"

    for temperature in (0, 1):
        before, after = kept(TEST, temperature)
        assert len(before) == len(after) == 1319
        table, unseen = accuracies(before, after), accuracies(before[FIRST_UNSEEN:], after[FIRST_UNSEEN:])
        for name in ("in the last sentence", "by the last number"):
            assert f"{cells(table[name])} {in_points(unseen[name][2])} |" in manual
        assert in_points(gain_by_format(before, after)) in manual
        assert all(f"{share:.1%}" in readme for share, _, _ in table["in the last sentence"][:2])
    table = at_k(*kept(EIGHT, 1))
    shown = ("pass@1", "pass@8", "maj@8", "pass@1, in the last sentence", "pass@8, in the last sentence")
    assert all(cells(table[name]) in manual for name in shown)


@pytest.mark.slow
def test_the_kept_adapter_in_peft_predicts_the_kept_greedy_answers():
    base = "ibm-granite/granite-4.0-350m"
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, LOGS / "adapter")
    questions = tiny.read_lines(tiny.gsm8k_folder() / "test.jsonl")

    @torch.no_grad()
    def share_predicted():
        hits = []
        for (line,) in kept(TEST, 0)[1][::110]:
            text = questions[line["group"]]["question"]
            text += "\nReason step by step, and put your final answer within \\boxed{}."
            prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
            ids = tokenizer.encode(line["completion"], add_special_tokens=False)
            logits = model(torch.tensor([prompt["input_ids"] + ids[:-1]]), logits_to_keep=len(ids)).logits
            hits += (logits[0].argmax(-1) == torch.tensor(ids)).tolist()
        return sum(hits) / len(hits)

    assert share_predicted() >= 0.98
    with model.disable_adapter():
        assert share_predicted() < 0.98
