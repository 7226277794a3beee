import json
import re
from random import Random

import pytest

import tiny
from plain_grpo.tasks.graders.calls import NAMED_REWARDS
from rewards import DEFAULT_WEIGHTS, extract_answer, is_correct
from rollout import accepted


def reward(name, completion, **given):
    """One completion's reward, which must be the same for a string and for a message."""
    function = NAMED_REWARDS[name]
    row = dict(prompts="How many?", rendered_prompts="How many?", answer="18", finished=True, random_seeds=0) | given
    results = [
        function(**accepted(function, {key: [value] for key, value in (row | {"completions": form}).items()}))
        for form in (completion, [{"role": "assistant", "content": completion}])
    ]
    assert results[0] == results[1] and len(results[0]) == 1
    return results[0][0]


def gsm8k(name):
    path = tiny.gsm8k_folder() / f"{name}.jsonl"
    if not path.exists():
        pytest.skip(f"{path} is absent: set GSM8K_DIR to the folder that holds {path.name}")
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


MARKERS = [r"So \boxed{@}.", "<answer> @ </answer>", "Done.\n#### @", r"<answer>\boxed{@}</answer>", r"#### \boxed{@}"]
SPELLINGS = {
    "18": [
        *["18", "$18.00", "18.", r"\$18", "**18**", r"\text{18}", "18 dollars", r"\text{18 dollars}", "x = 18", "+18"],
        *[r"18 \text{ cm}^2", "18kg", r"18^\circ", r"\(18\)", "**$18** per day.", "The answer is 18", "36/2", "018"],
    ],
    "1250": ["1,250", "1{,}250", r"1,\!250", r"1\,250", "$1,250.00", "1.25e3"],
    "-7": ["-7", "-$7", "$-7", "−7", r"-\$7"],
    "2.5": ["2.50", r"2\frac{1}{2}", "2 1/2"],
    "100": ["100", "100.0"],
    "0": ["0", "-0.0"],
    "50": ["50%", r"50\%"],
    "0.5": [r"\frac{1}{2}", r"\dfrac{2}{4}", r"\frac12", ".5", "1/2"],
    "-1/3": [r"-\frac{1}{3}", r"\frac{-2}{6}"],
    "Paris": ["Paris", r"\text{Paris}", "**Paris**."],
    None: [",", ".", "", "nan", "inf", "-inf", "...", "answer here"],
}


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize("value", SPELLINGS)
def test_every_spelling_in_every_marker(marker, value):
    found = {spelling: extract_answer(marker.replace("@", spelling)) for spelling in SPELLINGS[value]}
    assert found == dict.fromkeys(found, value)


@pytest.mark.parametrize("marker", MARKERS)
def test_near_misses_are_wrong(marker):
    near = ["112", "-12", "1,2", "1 2", "12.01", "11, 12", "11 or 12", "12 or thirteen", "x = 11 or x = 12", "12/0"]
    near += ["12 thousand", r"12\pi", "12x", "12k", "12^2", r"\sqrt{12}", "1**2**", "12!", "x > 12", "not 12"]
    for strict in (True, False):
        assert [text for text in near if is_correct(marker.replace("@", text), 12, strict)] == []


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"\boxed{1} no, <answer>2</answer> no," + "\n#### 3\n" + "That took 4 tries. " * 500, "3"),
        ("#### 3\nNo: \\boxed{1}", "1"),
        ("#### 12\n#### 11 or 12\nDone.", "11 or 12"),
        ("<answer>\n#### 18\n</answer>", "18"),
        ("#### Final Answer: 18\nI hope this helps.", "18"),
        ("It is 18.", None),
        (r"\boxed{18", None),
        ("<answer>18", None),
        (r"\boxed{18} or \boxed{1", "18"),
        (r"What is 12? Put your final answer within \boxed{}.", None),
        (r"\boxed{18}. Put your final answer within \boxed{}.", "18"),
        ("#### Step 2", None),
        ("#### 2. Add them\nIt is 18.", None),
        ("#### 1.2 Costs\nIt is 18.", None),
        ("#### Final Answer\nIt is 18.", None),
        ("##### 18", None),
        ("\\boxed{18}\n#### Checking the result\nIt fits.", "18"),
        ("#### 18\n\nQuestion: What is 2 + 3?\n#### 5", "18"),
        ("#### Paris\n\nQ: And Italy?\n#### Rome", "Paris"),
        ("\\boxed{18}\n**Problem 2:** What is 2 + 3? \\boxed{5}", "18"),
        ("The answer is 18.\nQ: What is 2 + 3?\n#### 5", None),
        ("Problem: Tom has 9 pairs.\nQuestion: How many socks?\n\\boxed{18}\nQuestion: And 2 + 3?\n\\boxed{5}", "18"),
        ("#### Reading it\nProblem: Tom has 9 pairs.\n#### 18", "18"),
    ],
)
def test_which_marker_counts(text, value):
    assert extract_answer(text) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("She makes $1,250.00.", "1250"),
        (r"\boxed{18} after 3 days", "18"),
        ("10-7", "7"),
        ("10 - 7", "7"),
        ("$10-$7", "7"),
        ("$10 - $7", "7"),
        ("It is -7.", "-7"),
        ("It is **-$7**", "-7"),
        ("x=−7", "-7"),
        ("Left:\n- 7 apples", "7"),
        (r"It is $\frac{1}{2}$.", "0.5"),
        (r"It is $-\frac{1}{2}$.", "-0.5"),
        (r"It is $-1\frac{1}{2}$.", "-1.5"),
        ("It is 18 cm^2", "18"),
        ("So...18", "18"),
        ("1,2,3", "3"),
        ("答案是18。", "18"),
        ("about 18 thousand", "18 thousand"),
        (r"It is 2\pi", r"2\pi"),
        ("He has 18.\n\nQuestion: What is 2 + 3?\nIt is 5.", "18"),
        ("Step 1: Read it.\nProblem: Tom has 9 pairs.\nQuestion: How many socks?\nHe has 18.", "18"),
        ("Tom has 9 pairs.\nQuestion: How many socks?\nAnswer: 18\nQuestion: And 2 + 3?", "18"),
        ("No idea.", None),
    ],
)
def test_last_number_when_nothing_is_marked(text, value):
    assert extract_answer(text, strict=False) == value


def test_forms_of_the_reference_answer():
    for answer in (1250, 1250.0, "1,250", "$1250", "625 * 2 = <<625*2=1250>>1250\n#### 1,250"):
        assert is_correct(r"\boxed{1250}", answer)
    assert is_correct(r"\boxed{0}", 0)
    assert is_correct(r"\boxed{0.00001}", 1e-05)
    assert is_correct("<answer>paris.</answer>", "Paris")
    assert not is_correct(r"\boxed{0.3333333333333333}", "1/3")
    assert not is_correct(r"\boxed{9007199254740993}", 2**53)
    assert not is_correct(r"\boxed{}", "")
    assert not is_correct(r"\boxed{nan}", float("nan"))


HOSTILE = {
    "power tower": r"\boxed{9^9^9^9^9} 9**9**9**9 = 12",
    "huge exponent": r"\boxed{1e999999999}",
    "5,000 digits": r"\boxed{" + "1" * 5000 + "} + 1 = 2",
    "unclosed boxes": r"\boxed{" * 10_000,
    "nested boxes": r"\boxed{" * 10_000 + "1" + "}" * 10_000,
    "unclosed tags": "<think><answer>" * 10_000,
    "hashes": "#### " * 10_000,
    "spaces": "#### 1" + " " * 100_000 + "x =",
    "parentheses": "(" * 50_000 + "1" + ")" * 50_000 + " = 1",
    "unclosed maths": r"\( \[ \text{ \frac{" * 5_000,
    "long product": "9 * " * 25_000 + "9 = 1",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_text_earns_nothing(name):
    text = HOSTILE[name]
    assert [reward(each, text) for each in ("correct", "last_number", "think_format")] == [0, 0, 0]
    assert reward("format", text, rendered_prompts="<answer>") == 0
    assert not any(score for _, score in reward("arithmetic_steps", text))
    assert 0 <= reward("language", text) <= 1


def test_no_jumble_raises_and_extraction_is_stable():
    pieces = [*"0179.,-+*/()=%$ \n{}^xe٣²", r"\boxed{", r"\frac{", "####", "<answer>", "</answer>", "<<", ">>", "Q:"]
    rng = Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        for name in NAMED_REWARDS:
            reward(name, text, schema={"type": "number"})
        found = extract_answer(text, strict=False)
        if found and re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", found):
            assert is_correct(text, found, strict=False)


@pytest.mark.parametrize(
    ("text", "finished", "expected"),
    [
        (r"\boxed{18}", True, [1, 1, 1]),
        (r"\boxed{18}", False, [1, 0, 0]),
        (r"\boxed{17}", True, [0, 0, 1]),
        ("It is 18.", True, [0, 1, 0]),
        ("", True, [0, 0, 0]),
    ],
)
def test_correct_last_number_and_format(text, finished, expected):
    assert [reward(name, text, finished=finished) for name in ("correct", "last_number", "format")] == expected


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (r"Put it in \boxed{}.", [1, 0, 0, 1, 1, 0]),
        ("Use <answer> </answer> tags.", [0, 1, 0, 1, 0, 0]),
        ('End with "####" and the number.', [0, 0, 1, 0, 1, 1]),
        ("Q: 1 + 1?\n#### 2\nQ: 3 + 4?", [0, 0, 1, 0, 1, 1]),
        ("#### 1. Task\nPut it in \\boxed{}.\n########", [1, 0, 0, 1, 1, 0]),
        ("#### Task\nHow many?", [1, 1, 1, 1, 1, 1]),
    ],
)
def test_format_wants_the_marker_that_the_prompt_asks_for(prompt, expected):
    texts = [marker.replace("@", "7") for marker in MARKERS] + ["\\boxed{3}, or rather\n#### 7"]
    assert [reward("format", text, rendered_prompts=prompt) for text in texts] == expected
    assert reward("format", r"<answer>\boxed{}</answer>", rendered_prompts=prompt) == 0


@pytest.mark.parametrize("name", ["correct", "last_number", "math"])
def test_a_row_without_an_answer_gets_no_opinion(name):
    assert [reward(name, r"\boxed{None}", answer=answer) for answer in (None, [None], "None")] == [None, None, 1]


@pytest.mark.parametrize("opening", ["<think>", "", "Well. <think>"])
@pytest.mark.parametrize("thought", ["#### 12", r"\boxed{12}", "The answer is 12", "\\boxed{12}\nQ: Really?"])
def test_an_answer_inside_the_thinking_does_not_end_the_text(opening, thought):
    text = f"{opening}{thought}</think>\nQuestion: how many eggs?\n\\boxed{{18}}"
    assert reward("correct", text) == 1
    assert reward("correct", text + "\nUser: And 2 + 3?\n<think>Easy.</think>\\boxed{5}") == 1
    assert reward("last_number", f"{opening}12 or so</think>\nQuestion: how many eggs?\nIt is 18.") == 1


SYMBOLS = [*"<>=+-*/?.,$£%&#_~^|:!{}\\", "<=", ">>", "**", "()", "[]", "{}", "...", "?.", "</", "<~", ":-)", "→", "🙂"]


@pytest.mark.parametrize("name", ["correct", "last_number", "math"])
def test_an_answer_made_of_symbols_matches_itself_alone(name):
    for gold in SYMBOLS:
        assert [given for given in SYMBOLS if reward(name, f"<answer>{given}</answer>", answer=gold)] == [gold]


def test_spellings_of_symbols():
    for gold, given in [("<", "$<$"), ("<", r"\lt"), ("≤", "<="), ("{", r"\{"), (r"-\infty", "-∞"), ("?", r"\text{?}")]:
        assert all(is_correct(marker.replace("@", given), gold) for marker in MARKERS), given
    assert reward("format", r"\boxed{<}") == 1 and reward("correct", r"\boxed{18}, as in \boxed{...} or \boxed{?}") == 1


def test_best_formatted_wrong_answer_loses_to_the_plainest_right_one():
    def total(text):
        return reward("correct", text) + sum(weight * reward(name, text) for name, weight in DEFAULT_WEIGHTS.items())

    assert total("<think>Add them.</think><answer>17</answer>") == pytest.approx(0.6)
    assert total("#### 18") == pytest.approx(1.2)


@pytest.mark.parametrize(
    ("text", "prompt", "expected"),
    [
        (" <think>a\n< b</think>\n<answer>1</answer>\n", "", 1),
        ("a</think><answer>1</answer>", "Assistant: <think>\n", 1),
        ("a</think><answer>1</answer>", "Use <think> tags.", 0),
        ("Sure! <think>a</think><answer>1</answer>", "", 0),
        ("<think>a</think> so <answer>1</answer>", "", 0),
        ("<think>a</think><answer>1</answer> Bye", "", 0),
        ("<think>a</think><think>b</think><answer>1</answer>", "", 0),
        ("<think>a</think><answer>1</answer><answer>2</answer>", "", 0),
        ("<think>a</think><answer>1", "", 0),
        ("<think></think><answer></answer>", "", 0),
        ("<think>a</think><answer> </answer>", "", 0),
        ("\n</think><answer>1</answer>", "Assistant: <think>", 0),
    ],
)
def test_think_format(text, prompt, expected):
    assert reward("think_format", text, rendered_prompts=prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "text", "share"),
    [
        ("How many?", "Il y en a été trois", 1),
        ("How many?", "There are три apples", 0.75),
        ("How many?", "The answer 答案", 0.5),
        ("How many?", "Pay $5 или же $6 now", 0.5),
        ("Сколько?", r"<think>Итак, 2x + y = 7, \(ab\), $cd$</think> \boxed{\frac{1}{2}}", 1),
        ("りんごは何個?", "答えは three", 0.75),
        ("कितने सेब?", "तीन apples", 0.5),
        ([{"role": "system", "content": "Be brief and kind."}, {"role": "user", "content": "Сколько?"}], "Три", 1),
        ("How many?", "18", 0),
        ("9 + 9", "Eighteen", 0),
    ],
)
def test_language(prompt, text, share):
    assert reward("language", text, prompts=prompt) == share


def test_random_is_a_fair_coin_fixed_by_each_seed():
    coins = NAMED_REWARDS["random"](random_seeds=list(range(4000)))
    assert set(coins) == {0.0, 1.0}
    assert sum(coins) / 4000 == pytest.approx(0.5, abs=0.03)
    assert NAMED_REWARDS["random"](random_seeds=list(range(99, -1, -1))) == coins[99::-1]


STEPS = {
    1.0: [
        *["3 + 4 * 2 = 11", "$1,200 / 4 = $300.", "5 x 3 = <<5*3=15>>15 eggs", r"\(6 \times 2 \div 4 = \boxed{3}\)"],
        *["2(3 + 4) = 2 * 7 = 14", "10 / 3 = 3.33", "2 / 3 ≈ 0.67", "so -3 + 5 = 2", "- 3 + 4 = **7**", "7 = 3 + 4"],
        *["20% * 50 = 10", "1/4 * 100 = 25%", "1/4 = 25%", "6 / 1/2 = 12", "1 1/2 * 2 = 3", r"\frac{6}{4} = 1.5"],
        *["x = 3 + 4 = 7", "Seven (3 + 4 = 7) eggs", "3 + 4 = 7 (3 are red)", "1. 14 / 2 = $7/hour", ".1 + .2 = .3"],
    ],
    0.0: [
        *["3 + 4 * 2 = 14", "5 x 3 = <<5*3=15>>16", "5 x 3 = <<5*3=16>>15", "1 + 1 = 2, 2 + 2 = 5", "10 / 3 = 3.34"],
        *["3 + 4 = 7 * 2 = 14", "5 / 0 = 1", "5 / (2 - 2) = 0", "3 - 10 = 7"],
    ],
    None: [
        *["2x + 3 = 7", "x - 3 + 1 = 7", "x -3 + 1 = 7", "3 + 4 = 7x", "3 + 4 = 2 + y", "2^3 + 1 = 9", "7 = 7"],
        *["3 apples + 4 + 2 = 9", "20% of 50 + 3 = 13", "2 * 3 = 2 apples + 4 pears", "3:30 + 1 = 4:30", "3 + 4 ="],
        *["week 1 + week 2 = 35 + 35", "1 + 1 != 3", "1 + 1 <= 3", "No sums here."],
    ],
}


@pytest.mark.parametrize(("line", "score"), [(line, score) for score in STEPS for line in STEPS[score]])
def test_one_arithmetic_step(line, score):
    assert reward("arithmetic_steps", line) == ([] if score is None else [(len(line), score)])


def test_steps_end_where_their_lines_end():
    assert reward("arithmetic_steps", "Go.\n1 + 1 = 2\r\n\n2 × 2 = 5 eggs\n#### 5") == [(13, 1.0), (30, 0.0)]


def test_agrees_with_gsm8k_labels():
    def with_hashes(solution):
        return re.sub(r"(?m)^A:", "####", solution)

    strict, lenient = [], []
    for row in gsm8k("model_solutions"):
        answer = with_hashes(row["ground_truth"])
        for sample in (value for value in row.values() if isinstance(value, dict)):
            strict.append(is_correct(with_hashes(sample["solution"]), answer) == sample["is_correct"])
            lenient.append(is_correct(sample["solution"], answer, strict=False) == sample["is_correct"])
    assert min(sum(strict), sum(lenient)) / len(strict) >= 0.995


def test_reads_every_gsm8k_answer():
    for row in gsm8k("train") + gsm8k("test"):
        assert extract_answer(row["answer"]) == row["answer"].rpartition("#### ")[2].replace(",", "")


def test_gsm8k_reference_steps_hold():
    steps = NAMED_REWARDS["arithmetic_steps"](completions=[row["answer"] for row in gsm8k("train")])
    scores = [score for solution in steps for _, score in solution]
    assert len(scores) > 24_000
    assert sum(scores) / len(scores) > 0.998
