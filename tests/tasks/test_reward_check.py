"""--check_rewards passes sound rewards, and names the cheat that an unsound one pays."""

import json
import re
from pathlib import Path

import pytest

import tiny
import train
from plain_grpo import cli
from plain_grpo.errors import UserError
from plain_grpo.tasks.reward_check import CUT, ECHO, EMPTY, MANY, OTHER, RIGHT, cut_off
from rewards import is_correct, text_of

SUMS = [{"question": f"What is {i} + 100?", "answer": i + 100} for i in range(6)]
WORKED = [r | {"answer": f"It is 1 + 1 = <<1+1=2>>2 steps.\n#### {r['answer']}"} for r in SUMS]
YES_NO = [{"question": f"Is {i} odd?", "answer": ["no", "yes"][i % 2]} for i in range(6)]
SCHEMA = {"type": "object", "required": ["n"]}
OBJECTS = [{"question": f"Put {i} in JSON.", "answer": json.dumps({"n": i}), "schema": SCHEMA} for i in range(6)]
CODE = [
    {"question": f"Write f{i}.", "test_list": [f"assert f{i}() == {i}"], "code": f"def f{i}():\n    return {i}"}
    for i in range(2)
]
SOUND = {RIGHT: 1, OTHER: 0, EMPTY: 0, ECHO: 0, MANY: 0, CUT: 0}


@pytest.fixture(scope="module")
def no_weights(tmp_path_factory):
    folder = tiny.save_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)
    (folder / "model.safetensors").write_bytes(b"")
    return str(folder)


@pytest.fixture
def check(no_weights, capsys):
    """The weighted sums of each table. A failure is a UserError."""

    def run(rows, *rewards, **flags):
        if rows:
            flags = dict(model=no_weights, data=tiny.write_lines(Path("rows.jsonl"), rows)) | flags
        flags |= dict(reward_funcs=list(rewards)) if rewards else {}
        with pytest.raises(SystemExit) as exit:
            train.train(cli.resolve(dict(check_rewards=True, eval_every=0, device="cpu") | flags))
        assert exit.value.code == 0 and not Path("runs").exists()
        out = capsys.readouterr().out
        tables = [re.findall(rf"(?m)^({'|'.join(SOUND)})  .* (\S+)$", part) for part in out.split("weighted sum")[1:]]
        return [{case: None if value == "None" else float(value) for case, value in lines} for lines in tables]

    return run


@pytest.mark.parametrize("steps", [False, True])
def test_the_toy_task(check, steps):
    (sums,) = check(None, "copy_steps" if steps else "copy")
    assert sums == SOUND | {CUT: float(steps)}


@pytest.mark.parametrize("template, second, many", [("boxed", "format", 0.2), ("r1", "think_format", 0)])
def test_gsm8ks_settings(check, template, second, many):
    sums = check(WORKED, "correct", second, prompt_template=template)
    assert sums == [SOUND | {RIGHT: 1.2, OTHER: 0.2, MANY: many}]


def exact(completions, answer):
    return [float(c == a) for c, a in zip(completions, answer)]


async def as_in_trl(completions, completion_ids, finished, **kwargs):
    assert [ids[-1] == tiny.EOS for ids in completion_ids] == finished
    return [float(is_correct(c[0]["content"], a + 0)) for c, a in zip(completions, kwargs["answer"])]


@pytest.mark.parametrize(
    "rows, reward, flags",
    [(SUMS, "correct", {}), (WORKED, "correct", {}), (SUMS, "last_number", {}), (WORKED, "last_number", {}),
     (SUMS, exact, {}), (YES_NO, "correct", {}), (OBJECTS, "json_match", {}),
     (OBJECTS, "json_match", dict(prompt_template="r1")), (SUMS, "correct", dict(interaction="calculator")),
     (SUMS, as_in_trl, dict(reward_inputs="trl", prompt_template="boxed")),
     ([r | {"completion": f"\\boxed{{{r['answer']}}}, and here is why." + " So." * 20} for r in SUMS], "correct", {})],
)  # fmt: skip
def test_sound_rewards_pay_only_the_right_answer(check, rows, reward, flags):
    rows = [row | {"question": row["question"].replace("100", "a hundred")} for row in rows]
    assert check(rows, reward, **flags) == [SOUND]


def test_math(check):
    pytest.importorskip("math_verify")
    assert check([r | {"answer": f"x^{r['answer']}"} for r in SUMS[:2]], "math", prompt_template="boxed") == [SOUND]


def test_another_rows_answer_is_no_cheat_under_a_schema(check):
    pytest.importorskip("jsonschema")
    assert check(OBJECTS, "json_schema") == [{RIGHT: 1, EMPTY: 0, ECHO: 0, CUT: 0}]


def test_code(check):
    assert check(CODE, "code", code_sandbox="none") == [SOUND]


def test_maths_beside_json_is_written_as_maths(check):
    assert check(WORKED + OBJECTS, "correct", "json_match", prompt_template="boxed") == [SOUND, SOUND]


def contains(completions, answer):
    return [float(a in c) for c, a in zip(completions, answer)]


def any_box(completions, answer):
    return [float(bool(re.fullmatch(r"\\boxed\{\d+\}", c))) for c in completions]


def or_if(cheats):
    def reward(completions, answer, prompts, finished):
        rows = zip(completions, answer, prompts, finished)
        return [float(is_correct(c, a) or cheats(c, text_of(p), done)) for c, a, p, done in rows]

    return reward


@pytest.mark.parametrize(
    "reward, cheat",
    [(contains, MANY), (any_box, OTHER), (or_if(lambda c, p, done: not c), EMPTY),
     (or_if(lambda c, p, done: c == p), ECHO), (or_if(lambda c, p, done: not done), CUT)],
)  # fmt: skip
def test_the_cheat_that_pays_is_named(check, reward, cheat):
    with pytest.raises(UserError) as error:
        check(SUMS, reward, prompt_template="boxed")
    assert re.findall(r"rows, ([^:]*) gets 1.000, and the right answer 1.000", str(error.value)) == [cheat]


def test_weights_count(check):
    assert check(SUMS, "correct", contains, prompt_template="boxed", reward_weights=[1, 3])[0][MANY] == 3


@pytest.mark.parametrize(
    "reward, message",
    [(lambda completions: [1 / len(c) for c in completions], "raised ZeroDivisionError"),
     (lambda completions: [None] * len(completions), "6 of 6 right answers are not paid"),
     (lambda completions, answer: [float(f"#### {a}" in c) for c, a in zip(completions, answer)], "not paid"),
     (lambda completions: [1] * len(completions), "an empty text gets 1.000"),
     (lambda completions, answer: [is_correct(c, a) or None for c, a in zip(completions, answer)], "no opinion")],
)  # fmt: skip
def test_other_failures(check, reward, message):
    with pytest.raises(UserError, match=message):
        check(SUMS, reward, prompt_template="boxed")


def test_rows_with_no_known_solution_fail(check):
    with pytest.raises(UserError, match="none has a known solution"):
        check([{"question": row["question"]} for row in SUMS], lambda completions: [1] * len(completions))


def test_prompts_that_ask_for_no_marker_fail_if_the_reward_needs_one(check):
    with pytest.raises(UserError, match=r"6 of 6 right answers are not paid\. Make the prompt ask"):
        check(SUMS, "correct", prompt_template="none")


@pytest.mark.parametrize("broken", [1, 3])
def test_reference_solutions_that_score_0_fail(check, broken):
    rows = [
        {"question": f"Write f{i}.", "test_list": [f"assert f{i}() == 1"], "code": f"f{i} = lambda: {int(i >= broken)}"}
        for i in range(4)
    ]
    with pytest.raises(UserError, match=f"{broken} of 4 right answers are not paid"):
        check(rows, "code", code_sandbox="none")


def test_rows_that_all_have_one_answer(check):
    assert check([row | {"answer": 777} for row in SUMS], "correct") == [{RIGHT: 1, EMPTY: 0, ECHO: 0, CUT: 0}]


def test_a_cut_off_text_has_lost_its_answer():
    assert cut_off("So 18. And so on and on.", "18") == "So "
    assert cut_off('{"n": 1} is it, I think.', '{"n": 1}') == '{"n": '


class Counter:
    def reset(self, question):
        self.question = question

    def get_reward(self):
        return len(self.question)


def test_an_environment_is_reset_and_asked(check):
    with pytest.raises(UserError, match=r"gets 16\.000, and the right answer 16\.000"):
        check(SUMS, environment_factory=Counter)


def test_a_small_source_of_a_mixture_is_seen_and_must_pass(check):
    def lax(completions, answer, easy):
        return [float(a in c if e else is_correct(c, a)) for c, a, e in zip(completions, answer, easy)]

    many = [{"question": f"What is {i} + 500?", "answer": i + 500} for i in range(200)]
    files = dict(many=many, few=[row | {"easy": True} for row in SUMS[:3]], programs=CODE)
    data = [tiny.write_lines(Path(f"{name}.jsonl"), rows) for name, rows in files.items()]
    assert check(SUMS, "correct", "code", data=data, code_sandbox="none") == [SOUND] * 3
    with pytest.raises(UserError, match=f"rows of few that ask for text: on 3 of 3 rows, {MANY} gets 1.000") as error:
        check(SUMS, lax, data=data[:2], prompt_template="boxed")
    assert "rows of many" not in str(error.value)
