"""No built-in reward pays a wrong answer or refuses a right one, whatever the row, the format or the other rewards."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rollout
import tiny
from plain_grpo import cli
from plain_grpo.errors import UserError
from plain_grpo.tasks.tokenized import load_environment
from rollout import Completion, Reward, TrainerState, is_one_sided, reward_arguments, score

SUMS = [{"question": f"What is {i} + 1?", "answer": i + 1} for i in range(4)]
CODE = [{"question": f"Write f{i}.", "test_list": ["assert f() == 1"], "answer": 1} for i in range(4)]


def lists(stored=json.dumps):
    return [{"question": f"List {i} and 9.", "answer": stored([i, 9])} for i in range(4)]


@pytest.fixture
def load(checkpoints):
    def environment(rewards, *sources, **flags):
        names = [s if isinstance(s, str) else tiny.write_lines(f"d{i}.jsonl", s) for i, s in enumerate(sources)]
        small = dict(model=str(checkpoints["llama"]), max_completion_length=8, eval_every=0, code_sandbox="none")
        environment.cfg = cli.resolve(small | dict(data=names, reward_funcs=rewards.split()) | flags)
        return load_environment(environment.cfg, torch.device("cpu"))

    return environment


def scored(env, reply):
    """One completion for each problem. `reply` is its text, or makes that from the row."""
    texts = [reply(p.row) if callable(reply) else reply for p in env.train]
    groups = [[Completion([1], [1], True, prompt=p.text, text=text)] for p, text in zip(env.train, texts)]
    arguments = reward_arguments(groups, env.train, [[0]] * len(groups), TrainerState(0, 1))
    score([c for (c,) in groups], env.rewards, arguments, env.tokenizer)
    return [c for (c,) in groups]


def scores(env, reply):
    return [c.score for c in scored(env, reply)]


# ---------------------------------------------------------------------------------------------------------------------
# Thinking, schemas and padding.

THINKING = [
    ("<think>", "</think>"), ("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]  # fmt: skip


@pytest.mark.parametrize("opens, ends", THINKING)
@pytest.mark.parametrize(
    "reward, right", [("code", "def f(): return 1"), ("json_match", "[1]"), ("json_schema", "[1]")]
)
def test_thinking_is_no_answer(load, reward, right, opens, ends):
    rows, block = [CODE[0] | {"answer": "[1]", "schema": {"type": "array"}}], f"\n```\n{right}\n```\n"
    replies = [f"{opens}So.{ends}{block}", f"{opens}{block}{ends}I cannot.", opens + block, f"Well.\n{opens}{block}"]
    assert [scores(load(reward, rows), reply) for reply in replies] == [[1], [0], [0], [0]]
    opened = load(reward, rows, chat_template="none", prompt_template="{question}" + opens)
    assert [scores(opened, reply) for reply in (f"So.{ends}{block}", block)] == [[1], [0]]


INNER = {"type": "object", "required": ["a"]}


@pytest.mark.parametrize(
    "schema, valid, invalid",
    [({"name": "p", "strict": True, "schema": INNER}, '{"a": 1}', "7"), ({"name": "p", "parameters": INNER}, '{"a": 1}', "7"),  # noqa: E501
     ({"type": "json_schema", "json_schema": {"name": "p", "schema": INNER}}, '{"a": 1}', "{}"),
     ({"type": "function", "function": {"name": "p", "parameters": INNER}}, '{"a": 1}', "{}"),
     ({"required": ["a"]}, '{"a": 1}', "7"), ({"properties": {"schema": INNER}}, "{}", '{"schema": 7}'),
     ({"type": "number", "multipleOf": 0.01}, "19.99", "19.995"), ({"items": {"multipleOf": 0.1}}, "[0.3]", "[0.35]"),
     ({"type": "string", "pattern": r"^(\w+\s?)*$"}, '"Two words"', json.dumps("word " * 4 + "a" * 49 + "."))],
)  # fmt: skip
def test_schemas_as_people_write_them(load, schema, valid, invalid):
    env = load("json_schema", [{"prompt": "?", "schema": schema}])
    assert scores(env, valid) + scores(env, invalid) == [1, 0]


@pytest.mark.parametrize("schema", [{"age": "integer"}, {}, True, {"name": "p", "schema": {}}, {"allOf": [{}]}])
def test_a_schema_that_constrains_nothing_is_refused(load, schema):
    with pytest.raises(UserError, match="line 1: any JSON is valid"):
        load("json_schema", [{"prompt": "?", "schema": schema}])


@pytest.mark.parametrize("reward", ["math", "json_schema"])
def test_a_reward_that_is_timed_by_a_signal_is_refused_in_another_thread(load, reward):
    with ThreadPoolExecutor(1) as pool, pytest.raises(UserError, match="main thread"):
        pool.submit(load, reward, [{"prompt": "?", "answer": 1, "schema": INNER}]).result()


def parquet(column, values):
    pq.write_table(pa.Table.from_pylist([{"prompt": f"Q{i}", column: v} for i, v in enumerate(values)]), "d.parquet")
    return "d.parquet"


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"in": [x]}])
def test_parquets_padding_is_never_taken_for_a_value(load, wrap):
    with pytest.raises(UserError, match=r"row 1: answer(\.in)?\.year is null.*padding.*JSON text"):
        load("json_match", parquet("answer", [wrap({"city": "Oslo"}), wrap({"year": 3})]))
    answers = [wrap({"city": city, "year": None}) for city in ("Oslo", "Rome")]  # no row could have brought that key
    assert scores(load("json_match", parquet("answer", answers)), json.dumps(answers[0])) == [1, 0]
    schemas = [{"properties": {key: {"type": "integer"}}, "required": [key]} for key in "ab"]
    assert scores(load("json_schema", parquet("schema", schemas)), '{"a": 1, "b": "x"}') == [1, 0]


# ---------------------------------------------------------------------------------------------------------------------
# The verdict.


def right_reply(row):
    if row.get("test_list"):
        return "def f(): return 1"
    answer = row["answer"]
    return (
        f"\\boxed{{{answer}}}" if "+" in row["question"] else answer if isinstance(answer, str) else json.dumps(answer)
    )


@pytest.mark.parametrize("rewards", ["correct json_match code", "code json_match last_number"])
@pytest.mark.parametrize("stored", [json.dumps, list, lambda pair: {"pair": pair}])
def test_each_row_has_the_judge_that_suits_it(load, rewards, stored):
    env = load(rewards, SUMS, lists(stored), CODE)
    assert [(c.right, c.score) for c in scored(env, right_reply)] == [(True, 1)] * 12
    assert scores(env, "\\boxed{1}") == [1] + [0] * 11


def test_an_interval_is_for_the_judge_whose_marker_the_prompt_shows(load):
    env = load("correct json_match", [{"prompt": "Solve it, in \\boxed{}.", "answer": "[1, 2]"}], lists())
    assert scores(env, "\\boxed{[1,2]}") == [1, 0, 0, 0, 0]


def test_a_reward_for_the_form_comes_behind_any_other(load):
    tiny.user_file("mine.py", "def check(completions): return [0] * len(completions)")
    (c, *_) = scored(load("format mine.py:check", SUMS), "\\boxed{7}")
    assert (c.rewards, c.right) == ({"format": 1, "check": 0}, False)


def test_dynamic_sampling_drops_a_group_whose_verdicts_agree(monkeypatch, capsys):
    def completion(s, problem, tokenizer, real=rollout.completion):
        is_right = {"1": True, "2": True, "3": False}.get(problem.text, s.ids[0] % 2)
        return replace(real(s, problem, tokenizer), text=problem.row["answer"] if is_right else "", finished=True)

    monkeypatch.setattr(rollout, "completion", completion)
    flags = dict(algo="dapo", reward_funcs=["copy", "random"], num_generations=16, log_samples=-1, eval_every=0)
    tiny.train("run", **flags, max_steps=1)
    (row,) = tiny.read_lines("run/metrics.jsonl")
    assert [row[f"groups/{name}"] for name in ("kept", "attempted", "all_right", "all_wrong")] == [4, 16, 0.5, 0.25]
    assert {s["prompt"] for s in tiny.read_lines("run/samples.jsonl") if not s.get("dropped")} == {"4"}
    assert "(50% all right, 25% all wrong)" in capsys.readouterr().out
    assert not is_one_sided([Completion([1], [1], True, score=score, verdict="graded") for score in (0.2, 0.7)])


@pytest.mark.parametrize("value, weight", [(1e200, 1), (-1e200, 1), (1, 1e200), ([(0, 1), (0, 1e200)], 1)])
def test_a_huge_reward_is_refused(value, weight):
    with pytest.raises(UserError, match="not a finite number"):
        tiny.train("run", reward_funcs=[lambda completions: [value] * len(completions)], reward_weights=[weight])
    with pytest.raises(ValueError, match="must be within"):
        score([Completion([1], [1], True)], [Reward("mine", lambda: [value], weight)], {}, None)


# ---------------------------------------------------------------------------------------------------------------------
# The rows.


@pytest.mark.parametrize(
    "rewards, sources, flags, template",
    [("correct", [SUMS], {}, "boxed"), ("correct think_format", [SUMS], {}, "r1"), ("last_number", [SUMS], {}, "none"),
     ("correct", [SUMS], dict(prompt_template="none"), "none"),
     ("correct", [SUMS], dict(system_prompt="End with #### and the answer."), "none"),
     ("correct", [[row | {"question": row["question"] + " Use <answer>."} for row in SUMS]], {}, "none"),
     ("correct json_match code", [SUMS, lists(), CODE], {}, ["boxed", "none", "none"])],
)  # fmt: skip
def test_a_reward_that_needs_a_marker_gets_a_prompt_that_asks_for_it(load, capsys, rewards, sources, flags, template):
    env = load(rewards, *sources, **flags)
    assert load.cfg.prompt_template == template
    asks = template != "none"
    assert ["answer within" in p.text or "<think>" in p.text for p in env.train[:5]] == [asks] * 4 + [False] * (
        len(sources) > 1
    )
    assert ("ask for none: --prompt_template" in capsys.readouterr().out) == asks


@pytest.mark.parametrize("held_out", [False, True])
def test_the_chosen_templates_are_stored_and_resumed(text_flags, held_out):
    data = [tiny.write_lines("lists.jsonl", lists()), text_flags["data"]]
    flags = text_flags | dict(data=data, reward_funcs=["correct", "json_match", "random"], resume=True, eval_size=1)
    flags |= dict(eval_data=tiny.write_lines("held.jsonl", SUMS[2:])) if held_out else {}
    tiny.train("whole", **flags, max_steps=2)
    for steps in (1, 2):
        tiny.train("run", **flags, max_steps=steps)
    stored = json.loads(Path("run/config.json").read_text())["prompt_template"]
    assert stored == ["none", "boxed"] + ["boxed"] * held_out
    assert Path("run/samples.jsonl").read_text() == Path("whole/samples.jsonl").read_text()


@pytest.mark.parametrize("stored", [lambda cell: cell, json.dumps])
def test_a_special_token_in_a_rows_tools_or_variables_stays_text(load, stored):
    Path("t.jinja").write_text("{{ tools | tojson }}{{ who }}" + tiny.CHAT)
    cells = dict(tools=[{"name": "a<eos>", "<eos>": 1}], chat_template_kwargs={"who": "b<eos>"})
    (problem,) = load(
        "random", [{"prompt": "?"} | {k: stored(v) for k, v in cells.items()}], chat_template="t.jinja"
    ).train
    assert problem.text.count("<eos>") == 3 and tiny.EOS not in problem.ids


def test_the_columns_that_we_know_are_read_in_any_letter_case(load):
    Path("d.csv").write_text('PROMPT,TEST_LIST,SCHEMA\nA,"[""assert f() == 1""]",\nB,,"{""type"": ""array""}"\n')
    env = load("code json_schema", "d.csv")
    assert scores(env, "def f(): return 1") + scores(env, "[]") == [1, 0, 0, 1]


def test_an_escape_in_a_files_name_is_never_printed_raw(load, capsys):
    load("correct", tiny.write_lines("a\x1b[2J.jsonl", SUMS), eval_every=1)
    out = capsys.readouterr().out
    assert "a\\x1b[2J.jsonl" in out and "\x1b" not in out
