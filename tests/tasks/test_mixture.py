"""Several sources in one run."""

import json
import os
import signal
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rollout
import tiny
import train
from plain_grpo import cli, interrupt
from plain_grpo.commands import evaluate, rejection_sample, sample, sft
from plain_grpo.errors import UserError
from plain_grpo.tasks import mixture
from plain_grpo.tasks.tokenized import load_environment

SUMS = [{"question": f"{i} + 1?", "answer": i + 1, "source": "mine", "completion": "a"} for i in range(12)]
CODE = [{"text": f"Give {i}.", "test_list": [f"assert f() == {i}"], "completion": "bbb"} for i in range(6)]
TEMPLATES = ["S {question}", "C {row.text}"]


@pytest.fixture
def flags(checkpoints):
    data = [tiny.write_lines("sums.jsonl", SUMS), tiny.write_lines("code.jsonl", CODE)]
    return dict(
        model=str(checkpoints["llama"]), data=data, prompt_template=TEMPLATES, reward_funcs=["correct", "code"],
        code_sandbox="none", max_completion_length=6, prompts_per_step=4, num_generations=4, eval_size=2,
        learning_rate=1e-3, log_samples=-1, eval_generations=1, device="cpu",
    )  # fmt: skip


def load(flags, **changes):
    return load_environment(cli.resolve(flags | changes), torch.device("cpu"))


def texts(problems):
    return [problem.text for problem in problems]


@pytest.mark.parametrize("weights", [[3, 1, 4], [0.1, 0.7, 0.03], [1, 1, 1000]])
def test_the_order_keeps_the_shares_and_starts_anywhere(weights):
    parts = [[(i, n) for n in range(size)] for i, size in enumerate((5, 3, 11))]

    def drawn(seed, cursor, count):
        return list(islice(mixture.interleaved(parts, weights, seed, cursor), count))

    whole = drawn(0, 0, 200)
    assert all(drawn(0, cursor, 10) == whole[cursor : cursor + 10] for cursor in range(190))
    assert drawn(1, 0, 200) != whole
    for i, part in enumerate(parts):
        own, size = [item for item in whole if item[0] == i], len(part)
        assert abs(len(own) - 200 * weights[i] / sum(weights)) < 2
        epochs = [own[at : at + size] for at in range(0, len(own) - size + 1, size)]
        assert all(sorted(epoch) == part for epoch in epochs)
        assert len(epochs) < 5 or len(set(map(tuple, epochs))) > 1


def test_the_flags(flags):
    def resolved(line):
        cfg = cli.resolve(cli.parse(line.split(), None))
        return cfg.data, cfg.prompt_template

    both = ["sums.jsonl", "code.jsonl"], ["boxed", "none"]
    assert resolved("--data sums.jsonl code.jsonl --prompt_template boxed none") == both
    assert resolved("--data sums.jsonl --prompt_template boxed --data code.jsonl --prompt_template none") == both
    assert resolved("--data sums.jsonl --prompt_template boxed --data sums.jsonl --prompt_template r1") == (
        "sums.jsonl",
        "r1",
    )
    Path("mix.yaml").write_text("data: [sums.jsonl, code.jsonl]\nprompt_template: [boxed, none]\ndata_weights: [3, 1]")
    assert resolved("--config mix.yaml") == both
    Path("old").mkdir()
    Path("old/config.json").write_text(json.dumps(dict(plain_grpo_format=1, data="code.jsonl")))
    requeued = "--data sums.jsonl --data code.jsonl --resume --output_dir old"
    assert cli.parse(requeued.split(), None)["data"] == "code.jsonl"


@pytest.mark.parametrize(
    "changes, message",
    [(dict(data_weights=[1]), "has 1 values, and --data has 2"), (dict(data_weights=[1, 0]), "above 0"),
     (dict(data="sums.jsonl", prompt_template="none", data_weights=[1]), "two or more"),
     (dict(prompt_template=["none"] * 3), "has 3 values"), (dict(data="sums.jsonl"), "has 2 values"),
     (dict(eval_data="sums.jsonl"), "--eval_data has 1"), (dict(data=["sums.jsonl", "./sums.jsonl"]), "twice"),
     (dict(data=["sums.jsonl", "gone.jsonl"]), "does not exist"), (dict(prompt_column="txet"), "no txet column"),
     (dict(reward_funcs=["correct", "format"]), r"code.jsonl, line \d: no reward can judge"),
     (dict(reward_funcs=["code"]), r"sums.jsonl, line \d: no reward can judge"),
     (dict(prompt_template=["none", "x" * 400 + "{row.text}"]), "no row of code is left")],
)  # fmt: skip
def test_what_is_refused(flags, changes, message):
    with pytest.raises(UserError, match=message):
        load(flags, **changes)


def test_each_source_keeps_its_slice_its_template_and_its_columns(flags):
    env = load(flags)
    alone = [
        load(flags, data=data, prompt_template=template, reward_funcs=["random"])
        for data, template in zip(flags["data"], TEMPLATES)
    ]
    assert texts(env.train) == texts(alone[0].train + alone[1].train) and len(env.train) == 14
    assert texts(env.test) == texts(alone[0].test + alone[1].test)
    assert [p.row["source"] for p in env.test] == ["mine", "mine", None, None]
    assert texts(load(flags, prompt_column="text", prompt_template=["S {question}", "C {question}"]).train) == texts(
        env.train
    )


def test_test_splits_and_names(flags):
    for folder, rows in (("a", SUMS), ("b", CODE)):
        Path(folder).mkdir()
        tiny.write_lines(f"{folder}/train.jsonl", rows[3:]), tiny.write_lines(f"{folder}/test.jsonl", rows[:3])
    env = load(flags, data=["a", "b"], keep_best=True)
    assert texts(env.final_test) == ["[u]S 0 + 1?[a]", "[u]S 1 + 1?[a]", "[u]C Give 0.[a]", "[u]C Give 1.[a]"]
    assert [p.row.source for p in env.test] == ["a", "a", "b", "b"] and len(env.train) == 8
    env = load(flags, data=["a/train.jsonl", "b/train.jsonl"], eval_data=["a/test.jsonl", "b/test.jsonl"])
    assert env.sources == ["a/train.jsonl", "b/train.jsonl"] and len(env.train) == 12
    assert [p.row.source for p in env.test] == ["a/test.jsonl"] * 2 + ["b/test.jsonl"] * 2


def test_one_file_may_hold_maths_and_code(flags):
    rows = [SUMS[0], *({"question": row["text"]} | row for row in CODE)]
    one = dict(data=tiny.write_lines("both.jsonl", rows), prompt_template="none", eval_every=0)
    assert len(load(flags, **one).train) == 7
    tiny.write_lines("both.jsonl", [*rows[1:], {"question": "No tests."}])
    with pytest.raises(UserError, match=r"both.jsonl, line 7: no reward can judge"):
        load(flags, **one, reward_funcs=["code"])


def test_accuracy_by_source(flags, monkeypatch):
    def scripted(s, problem, tokenizer, completion=rollout.completion):
        c = completion(s, problem, tokenizer)
        c.text = f"\\boxed{{{problem.row['answer']}}}" if problem.row["answer"] else "def f():\n    return -1"
        return c

    monkeypatch.setattr(rollout, "completion", scripted)
    tiny.train("run", **flags | dict(data_weights=[1, 3], max_steps=2, num_generations=2))
    first, step, *_ = tiny.read_lines("run/metrics.jsonl")
    assert (first["eval/accuracy"], first["eval/accuracy/sums"], first["eval/accuracy/code"]) == (0.5, 1, 0)
    assert (step["accuracy"], step["accuracy/sums"], step["accuracy/code"]) == (0.25, 1, 0)
    seen = Counter((r["prompt"][3], *r["rewards"].values()) for r in tiny.read_lines("run/samples.jsonl"))
    assert seen == {("S", 1, None): 4, ("C", None, 0): 12}

    (table,) = evaluate.evaluate(dict(model="run", temperature=0.0, code_sandbox="none")).values()
    assert (table["greedy accuracy/sums"][0], table["greedy accuracy/code"][0]) == (1, 0)
    other = dict(model="run", temperature=0.0, eval_data="sums.jsonl", prompt_template="boxed")
    (table,) = evaluate.evaluate(other | dict(reward_funcs=["correct"], output_dir="other")).values()
    assert table["greedy accuracy"][0] == 1
    monkeypatch.setattr(rejection_sample, "accepted", lambda group, keep: group[:1])
    kept = rejection_sample.rejection_sample(dict(model="run", num_generations=1, code_sandbox="none"))
    assert Counter(row["prompt"][0] for row in tiny.read_lines(kept)) == {"S": 10, "C": 4}
    assert len(sample.load_answerer(dict(model="run"))("1 + 1?")) == 1


def test_rewards_are_checked_on_each_source(flags, capsys):
    more = tiny.write_lines("more.jsonl", [{"question": f"{i} + 2?", "answer": i + 2} for i in range(6)])
    tiny.write_lines("sums.jsonl", [row | {"completion": None} for row in tiny.read_lines("sums.jsonl")])
    changes = dict(data=["sums.jsonl", more], prompt_template="boxed", reward_funcs=["correct"], check_rewards=True)
    with pytest.raises(SystemExit, match="0"):
        train.train(cli.resolve(flags | changes))
    said = capsys.readouterr().out
    assert "rows of sums that ask for text: 10 of 10" in said and "rows of more that ask for text: 4 of 4" in said


def test_sft_takes_weights(flags):
    names = ("model", "data", "prompt_template", "prompts_per_step", "max_completion_length")
    run = sft.fine_tune({name: flags[name] for name in names} | dict(data_weights=[1, 3], max_steps=2))
    assert run.tokens == 2 * (1 * 2 + 3 * 4)  # "a" and "bbb", each with its stop token


def test_an_epoch_without_weights_has_every_row_once(flags):
    run = tiny.make_run(**flags | dict(eval_every=0, prompts_per_step=9, num_generations=2))
    drawn = [group[0].prompt for _ in range(2) for group in train.step(run).groups]
    assert sorted(drawn) == sorted(texts(run.env.train)) and len(drawn) == 18


def learning(flags):
    """The coin keeps groups from tying."""
    return flags | dict(reward_funcs=["correct", "code", "random"], data_weights=[3, 2], max_steps=3)


def assert_resumes(flags, monkeypatch):
    tiny.train("whole", **flags)
    with monkeypatch.context() as patch, pytest.raises(interrupt.Interrupted):
        tiny.signal_at_update(patch, 1, signal.SIGTERM)
        tiny.train("stopped", **flags)
    with pytest.raises(UserError, match="--data_weights was"):
        train.train(cli.resolve(dict(output_dir="stopped", resume=True, data_weights=[1, 1], code_sandbox="none")))
    train.train(cli.resolve(dict(output_dir="stopped", resume=True, code_sandbox="none")))
    assert tiny.results(Path("stopped")) == tiny.results(Path("whole"))


ONCE = """
def once(group, notes):
    notes["retired"] = group[0].prompt.startswith("[u]C")
    return group
"""


@pytest.mark.parametrize(
    "more",
    [{}, dict(dynamic_sampling=True, num_generations=2, sampler_lag=1), dict(selection="once.py:once", max_steps=5)],
    ids=str,
)
def test_it_resumes_exactly(flags, more, monkeypatch):
    tiny.user_file("once.py", ONCE)
    assert_resumes(learning(flags) | more, monkeypatch)
    if "selection" in more:
        drawn = {(row["prompt"], row["step"]) for row in tiny.read_lines("whole/samples.jsonl")}
        steps = Counter(prompt for prompt, _ in drawn if prompt.startswith("[u]C"))
        assert list(steps.values()) == [1] * 4


def real_data():
    mbpp = Path(os.environ.get("MBPP_FILE", tiny.ROOT.parent / "shared" / "mbpp" / "mbpp.jsonl"))
    if not mbpp.exists():
        pytest.skip("set MBPP_FILE to MBPP's mbpp.jsonl")
    templates = ["boxed", "{row.text}\n{row.test_list.0}"]
    return dict(data=[str(tiny.gsm8k_folder()), str(mbpp)], prompt_template=templates, eval_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
def test_two_ranks_give_the_same_run(flags, real, monkeypatch):
    flags = learning(flags) | (real_data() if real else {})
    assert_resumes(flags, monkeypatch)
    tiny.command("train.py", ranks=2, output_dir="two", **flags)

    def logged(folder):
        samples = tiny.read_lines(f"{folder}/samples.jsonl") + tiny.read_lines(f"{folder}/eval_samples.jsonl")
        rows = [{k: v for k, v in r.items() if "accuracy" in k} for r in tiny.read_lines(f"{folder}/metrics.jsonl")]
        return rows, [(row["prompt"], row["completion_ids"], row["rewards"]) for row in samples]

    def weights(folder):
        return torch.cat([w.flatten() for _, w in sorted(load_file(f"{folder}/model/model.safetensors").items())])

    assert logged("two") == logged("whole")
    names = ("gsm8k", "mbpp") if real else ("sums", "code")
    assert all(logged("two")[0][1][f"accuracy/{name}"] is not None for name in names)
    tiny.assert_near(weights("two"), weights("whole"))
