"""Spellings that are the same answer, those that are not, and the `math` reward."""

import os
import sys
from pathlib import Path
from random import Random

import pytest

import rewards
import tiny
from plain_grpo.errors import UserError
from plain_grpo.tasks.answers import vote_key
from rewards import is_correct

SAME = [
    ("(3,4)", "(3, 4)"), ("x^2+1", "x^2 + 1"), ("6+9i", "6 + 9i"), (r"\frac{\pi}{2}", r"\dfrac{\pi}{2}"),
    (r"2\sqrt3", r"2\sqrt{3}"), (r"\text{(C)}", "C"), (r"5\sqrt{7}", "5*sqrt(7)"), (r"(\frac{1}{2}, 4)", "(1/2, 4)"),
    (r"x \in [0,3]", "[0, 3]"), (r"\frac{3\sqrt{3}}{4}", r"3\sqrt{3}/4"), (r"-\frac{\pi}{6}", r"\frac{-\pi}{6}"),
    (r"\frac{a+b}{2c}", "(a + b)/(2*c)"), ("x^{10}", "x**10"), ("3 a^{2}", "3a²"), (r"2\pi", "2π"), (r"2 \pi", "2*pi"),
    (r"\left( -\infty, 0 \right]", "(-∞, 0]"), (r"x \leq 3", "x<=3"), (r"\{1,2\}", r"\left\{2, 1\right\}"),
    (r"(0.5, -2)", r"(\frac12,-2)"), ("y = 2x + 3", "2x+3"), (r"\sin x", "sin(x)"), ("x^{-1}", "x^-1"),
    (r"12\pi \text{ cm}^2", r"12\pi"), (r"\sqrt[3]{2}", r"\sqrt[3]2"), (r"2 \times 10^{3}", r"2\cdot10^3"),
    (r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}", r"\begin{pmatrix}-\frac{1}{3}\\2\end{pmatrix}"), ("-2,1", "-2, 1"),
    ("18", "18 m"), (r"18 \text{ m}", "18"), ("2 hours", "2 h"), (r"\$18", "18 dollars"), ("18", "$18 a day"),
    ("5 square feet", r"5 \text{ ft}^2"), (r"50\%", "50 percent"), ("3 pm", "3PM"), ("x=5", "x = 5"), ("x=5", "5"),
    ("3", "3 cups of flour"), ("20", "20°C"), ("7", "7 boys"), ("$2 m$", "2m"), (r"\infty", "∞"), ("3 x y", "3xy"),
]  # fmt: skip
DIFFERENT = [
    ("3", "3 xy"), ("4", "4 a"), ("3 a^{2}", "3"), ("2 m", "2 h"), ("3 pm", "3 am"), ("y=5", "x=5"), ("2 m", "2"),
    ("3", "3 abc"), ("3", "3 xyz"), ("2", "2 mgh"), ("3 pm", "3"), ("5 cm", "5 km"), ("5 cm", "5 cm^2"),
    (r"\$18", "18 cents"), ("€18", "$18"), (r"50\%", "50°"), ("20°C", "20°F"), ("3", "3 hundredths"),
    ("(3,4)", "(4,3)"), ("(3,4)", "[3,4]"), ("(3,4]", "(3,4)"), ("(3,4)", "3,4"), ("23", "2*3"), ("12", "1 2"),
    (r"\frac{a+b}{2}", "a+b/2"), (r"\frac{1}{2x}", "1/2x"), (r"\frac{1}{2}^2", "1/2^2"), (r"\sqrt{2x}", r"\sqrt2x"),
    ("(-2)^2", "-2^2"),
    ("x^{10}", "x^{1}0"), (r"2\frac12 x", r"2*\frac12 x"), ("1/2/2020", "2/4/2020"),
    ("1.2.10", "1.2.1"), ("a part", "apart"), ("010 1", "10 1"), ("y=2x", "z=2x"),
    (r"a-\frac{-b}{2}", r"a-\frac{b}{2}"),
    (r"\frac{-a+b}{2}", r"-\frac{a+b}{2}"), (r"2\pi\text{ cm}", r"2\pi\text{ m}"), (r"2\pi", r"2\pi\text{ thousand}"),
    ("2*-3", "2-3"), ("52", "52_8"), ("3", "3 sin"), ("44 BC", "44 AD"), ("2^{-1}", "2-1"), ("2-3x", "2 * -3 * x"),
]  # fmt: skip


@pytest.mark.parametrize("gold, given", SAME)
def test_spellings_that_need_no_algebra_are_equal(gold, given):
    assert is_correct(rf"\boxed{{{given}}}", gold)


@pytest.mark.parametrize("gold, given", DIFFERENT)
def test_nothing_that_tells_two_answers_apart_is_dropped(gold, given):
    assert not is_correct(rf"\boxed{{{given}}}", gold)
    assert is_correct(rf"\boxed{{{gold}}}", gold) and is_correct(rf"\boxed{{{given}}}", given)


@pytest.mark.parametrize("turn", ["\nUser:", "\n\nHuman:", " User:", "\n**User**:", "\n<|im_start|>user\n", "\nuser:"])
@pytest.mark.parametrize("marker", ["<answer>@</answer>", r"\boxed{@}"])
def test_an_invented_turn_ends_the_text(turn, marker):
    text = f"{marker.replace('@', '2')}{turn} And 1 + 2?\nAssistant: {marker.replace('@', '3')}"
    assert is_correct(text, 2) and not is_correct(text, 3)


def test_a_list_of_one_answer():
    assert is_correct(r"\boxed{0.5}", [r"$\frac{1}{2}$"])


def random_formula(rng, depth):
    """In LaTeX and in Python."""
    if depth == 0:
        return (rng.choice("xyz23"),) * 2
    (a, p), (b, q) = random_formula(rng, rng.randrange(depth)), random_formula(rng, rng.randrange(depth))
    return rng.choice([
        (f"{a} + {b}", f"{p}+{q}"), (f"{a} - {b}", f"{p}-{q}"), (rf"\frac{{{a}}}{{{b}}}", f"({p})/({q})"),
        (rf"\left({a}\right) \cdot ({b})", f"({p})*({q})"), (rf"\sqrt{{{a}}}", f"sqrt({p})"),
        (f"({a})^{{2}}", f"({p})**2"),
    ])  # fmt: skip


def test_formulas_that_are_called_equal_have_equal_values():
    rng, by_form = Random(0), {}
    for _ in range(1500):
        latex, python = random_formula(rng, 3)
        assert is_correct(f"<answer>{python}</answer>", latex)
        try:
            value = eval(python, dict(x=1.3, y=0.7, z=2.9, sqrt=lambda v: v**0.5))
        except ZeroDivisionError:
            continue
        assert by_form.setdefault(vote_key(latex), value) == pytest.approx(value)
    assert len(by_form) > 500


def test_no_jumble_of_latex_raises():
    pieces = [*"012x.,-+*/()[]{}^_!= $&|", r"\frac", r"\sqrt", r"\{", r"\}", r"\text{cm}", "\\\\", r"\in", "²", " a"]
    rng = Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(1, 14))) for _ in range(4000)]
    for text in [*texts, "(" * 290 + "1", "-" * 290 + "x", "x" + "^-" * 145, "{" * 290 + "x", "1/" + "-" * 290 + "x"]:
        marked = f"<answer>{text}</answer>"
        assert is_correct(marked, text) == bool(rewards.extract_answer(marked) or rewards.symbols(text)), text


def test_against_math_verifys_verdicts_on_math_500():
    path = Path(os.environ.get("MATH_PAIRS", tiny.ROOT.parent / "shared" / "math" / "answer_pairs.jsonl"))
    if not path.exists():
        pytest.skip("set MATH_PAIRS to a JSONL file with answer, prediction and math_verify")
    rows = tiny.read_lines(path)
    ours = [is_correct(row["prediction"] or "", row["answer"]) for row in rows]
    accepted = [mine for mine, row in zip(ours, rows) if row["math_verify"]]
    assert accepted.count(False) <= 0.04 * len(accepted)
    assert [row for mine, row in zip(ours, rows) if mine and not row["math_verify"]] == []


@pytest.mark.parametrize(
    "gold, text, expected",
    [
        ("(x+1)^2", r"\boxed{x^2 + 2x + 1}", 1), (r"\frac{\sqrt{2}}{2}", r"<answer>$\frac{1}{\sqrt2}$</answer>", 1),
        ("3, 5, 7", r"\boxed{3, 7, 5}", 1), (["$1 + x$"], r"\boxed{x+1}", 1), (18, "#### 18 dollars", 1),
        ("(x+1)^2", r"\boxed{x^2 + 1}", 0), ("2", "It is 2.", 0), ("2 m", r"\boxed{2 h}", 0),
        ("x+1", "\\boxed{x}\nUser: And plus 1?\n\\boxed{1+x}", 0),
    ],
)  # fmt: skip
def test_the_math_reward(gold, text, expected):
    pytest.importorskip("math_verify")
    assert rewards.BUILT_IN["math"](completions=[text], answer=[gold]) == [expected]


def test_the_math_reward_without_its_library_is_refused_at_the_start(text_flags, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="pip install math-verify"):
        tiny.make_run(**text_flags | dict(reward_funcs=["math"]))
