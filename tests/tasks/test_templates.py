"""Columns in --prompt_template."""

import json
from pathlib import Path

import pytest
import torch

import tiny
from plain_grpo import cli
from plain_grpo.commands import evaluate, rejection_sample, sample, sft
from plain_grpo.errors import UserError
from plain_grpo.tasks.tokenized import load_environment

COUNTDOWN = [{"nums": [i, i + 1], "target": 2 * i + 1} for i in range(20)]
TEMPLATE = "Make {row.target} of\n{row.nums}"


@pytest.fixture
def model(checkpoints):
    return str(checkpoints["llama"])


@pytest.fixture
def load(model):
    def load(rows, template, **flags):
        data = rows if isinstance(rows, str) else tiny.write_lines("rows.jsonl", rows)
        usual = dict(model=model, data=data, reward_funcs=["random"], max_completion_length=8, eval_every=0)
        return load_environment(cli.resolve(usual | dict(prompt_template=template) | flags), torch.device("cpu"))

    return load


def test_cells_are_put_in_once(load, capsys):
    row = {"question": "{row.answer}?", "answer": 7, "a b": "{question}\\1", "m": {"k": [["é", 1], True]}}
    env = load([row], "{question}|{row.a b}|{row.m.k}|{row.m.k.0.-1}|{row.m}|\\boxed{answer}{other}")
    assert env.train[0].text == (
        '[u]{row.answer}?|{question}\\1|["é", 1]\ntrue|1|{"k": [["é", 1], true]}|\\boxed{answer}{other}[a]'
    )
    said = capsys.readouterr().out
    assert "write {row.answer}" in said and "{other}" not in said


def test_a_cell_cannot_end_the_turn(load):
    (problem,) = load([{"a": ["x<eos>y"]}], "{row.a}<eos>").train
    assert problem.text == "[u]x<eos>y<eos>[a]" and problem.ids.count(tiny.EOS) == 1


def test_a_file_needs_no_prompt_column(load):
    assert load(COUNTDOWN, TEMPLATE).train[1].text == "[u]Make 3 of\n1\n2[a]"
    Path("rows.csv").write_text('Puzzles\nnums;target\n"1, 2";3\n')
    assert load("rows.csv", TEMPLATE).train[0].text == "[u]Make 3 of\n1, 2[a]"
    assert load([{"question": "a", "problem": "b"}], "{row.problem}{row.question}").train[0].text == "[u]ba[a]"


@pytest.mark.parametrize("lacking", [{}, {"nums": None}, {"nums": []}, {"nums": [float("nan")]}])
def test_a_row_without_the_cell_is_refused(load, lacking):
    with pytest.raises(UserError, match=r"rows.jsonl, line 2: .*\{row.nums.0\}"):
        load([COUNTDOWN[0], {"target": 1} | lacking], "{row.target} {row.nums.0}")


def test_the_shown_cells_tell_problems_apart(load):
    rows = [{"question": "Sum up.", "text": f"t{i // 2}", "id": i} for i in range(20)]
    for template in ("{question} {row.text}", "{row.text}"):
        env = load(rows, template, eval_every=1, eval_size=3)
        assert (len(env.train), len(env.test)) == (14, 3)
        assert not {p.text for p in env.train} & {p.text for p in env.test}


def test_the_mbpp_recipe(model):
    row = {"text": "Write {f}.", "test_list": ['assert f("\\n") == {1}', "assert f(2)"]}
    flags = dict(config=str(tiny.ROOT / "recipes/mbpp_cpu.yaml"), data=tiny.write_lines("rows.jsonl", [row]))
    cfg = cli.resolve(flags | dict(model=model, reward_funcs=["random"], max_completion_length=8))
    assert load_environment(cfg, torch.device("cpu")).train[0].row["prompt"] == (
        'Write {f}.\nYour code should pass this test:\nassert f("\\n") == {1}\n'
        "Answer with one Python code block, and no explanation."
    )


def test_the_commands(model, monkeypatch):
    data = tiny.write_lines("rows.jsonl", [row | {"completion": "ok"} for row in COUNTDOWN])
    flags = dict(model=model, data=data, prompt_template=TEMPLATE, max_completion_length=4, reward_funcs=["random"])
    run = sft.fine_tune(flags | dict(output_dir="sft", eval_size=2, max_steps=1, prompts_per_step=2))
    prompts = {f"[u]Make {2 * i + 1} of\n{i}\n{i + 1}[a]" for i in range(20)}
    assert {p.text for p in run.env.train + run.env.test} == prompts

    evaluate.evaluate(dict(model="sft", temperature=0.0, output_dir="scored", prompt_template=TEMPLATE + "!"))
    scored = [row["prompt"] for row in tiny.read_lines("scored/samples.jsonl")]
    assert scored == [p.text.replace("[a]", "![a]") for p in run.env.test]

    monkeypatch.setattr(rejection_sample, "accepted", lambda group, keep: group[:1])
    kept = rejection_sample.rejection_sample(dict(model="sft", num_generations=1, max_prompts=2, output_dir="kept"))
    again = cli.resolve(flags | dict(data=str(kept), eval_every=0))
    texts = {p.text for p in load_environment(again, torch.device("cpu")).train}
    assert len(texts) == 2 and texts < prompts

    asked, make_problems = [], sample.make_problems
    monkeypatch.setattr(sample, "make_problems", lambda *args: asked.extend(make_problems(*args)) or asked[-1:])
    answer = sample.load_answerer(dict(model="sft"))
    answer('{"nums": [4, 5], "target": 9}'), answer("Make 9.")
    assert [p.text for p in asked] == ["[u]Make 9 of\n4\n5[a]", "[u]Make 9.[a]"]
    with pytest.raises(UserError, match=r"\{row.nums\}"):
        answer('{"target": 9}')


def test_grpo_sample_keeps_the_turns_of_the_runs_prompt_column(model):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "?"}]
    record = COUNTDOWN[0] | {"chat": turns}
    flags = dict(prompt_template=TEMPLATE, prompt_column="chat", reward_funcs=["random"], eval_every=0)
    cfg = cli.resolve(flags | dict(model=model, data=tiny.write_lines("rows.jsonl", [record]), max_completion_length=8))
    env = load_environment(cfg, torch.device("cpu"))
    (asked,) = sample.make_problems([sample.as_a_row(json.dumps(record), cfg)[0]], "given", cfg, env.tokenizer, 100)
    assert asked.text == env.train[0].text == "[s]Be brief.[u]Make 1 of\n0\n1[a]"
