"""Data sets in the shapes in which they are published, and the slips that silently spoil one."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from plain_grpo.errors import UserError
from rewards import correct

USER = [{"role": "user", "content": "Q"}]


@pytest.fixture
def load(checkpoints):
    def environment(data, **flags):
        small = dict(model=str(checkpoints["llama"]), max_completion_length=4, eval_every=0, prompt_template="none")
        return tiny.make_run(**small | dict(data=str(data)) | flags).env

    return environment


def pairs(problems):
    return [(problem.text, problem.row.get("answer")) for problem in problems]


SHAPES = {
    "MATH-500": {"problem": "Q", "solution": "So $\\boxed{2}$", "answer": "2", "level": 1},
    "AIME": {"id": 1, "problem": "Q", "question": "Q", "answer": 2},
    "OlympiadBench": {"question": "Q", "final_answer": ["2"], "unit": None},
    "a list": {"question": "Q", "answer": ["2"]},
    "verl": {"prompt": USER, "reward_model": {"style": "rule", "ground_truth": "2"}, "extra_info": {"index": 0}},
    "messages": {"messages": [*USER, {"role": "assistant", "content": "#### 2"}]},
    "text parts": {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "answer": 2},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.parquet"])
def test_published_shapes(shape, name, load):
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(json.dumps(SHAPES[shape]).encode()))
    else:
        pq.write_table(pa.Table.from_pylist([SHAPES[shape]]), name)
    env = load(name)
    ((text, answer),) = pairs(env.train)
    assert text == "[u]Q[a]"
    assert correct(["\\boxed{2}", "\\boxed{3}"], [answer] * 2) == [1, 0]


def test_named_and_nested_columns(load):
    data = tiny.write_lines("rows.jsonl", [{"input": "Q", "question": "Not this", "meta": {"gold": 2}}])
    assert pairs(load(data, prompt_column="input", answer_column="meta.gold").train) == [("[u]Q[a]", "2")]
    with pytest.raises(UserError, match=r"no column 'meta\.silver'"):
        load(data, answer_column="meta.silver")


def test_a_null_answer_is_for_a_users_reward_to_judge(load):
    data = tiny.write_lines("gym.jsonl", [{"question": "Q", "answer": None}])
    reward = tiny.user_file("gym_reward.py", "def f(answer): return answer") + ":f"
    assert pairs(load(data, reward_funcs=[reward]).train) == [("[u]Q[a]", None)]
    with pytest.raises(UserError, match="line 1: the answer is empty"):
        load(data)


def test_a_folder_of_shards_keeps_its_splits_apart(load):
    Path("shards").mkdir()
    for name in ("train-2", "train-10", "test-0"):
        tiny.write_lines(f"shards/{name}.jsonl", [{"prompt": name, "answer": 1}])
    env = load("shards", eval_every=1)
    assert [p.row["prompt"] for p in env.train + env.test] == ["train-2", "train-10", "test-0"] and len(env.test) == 1


@pytest.mark.parametrize("kind", ["saved", "from the hub"])
def test_a_data_set_through_the_datasets_library(kind, load, monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    splits = {name: datasets.Dataset.from_list([{"problem": name, "answer": 1}]) for name in ("train", "test", "hard")}
    if kind == "saved":
        datasets.DatasetDict(splits).save_to_disk(name := "set")
    else:
        files = "".join(f"\n  - split: {split}\n    path: {i}.parquet" for i, split in enumerate(splits))
        tiny.user_file("set/README.md", f"---\nconfigs:\n- config_name: main\n  data_files:{files}\n---\n")
        for i, rows in enumerate(splits.values()):
            rows.to_parquet(f"set/{i}.parquet")
        name = "set:main"
    env = load(name, eval_every=1)
    assert pairs(env.train + env.test) == [("[u]train[a]", "1"), ("[u]test[a]", "1")]
    assert pairs(load(f"{name}@hard").train) == [("[u]hard[a]", "1")]
    with pytest.raises(UserError, match="has the splits train, test, hard"):
        load(f"{name}@dev")


def test_each_evaluation_file_has_its_accuracy(text_flags):
    files = [tiny.write_lines(f"{n}.jsonl", [{"prompt": f"{n}{i}", "solved": i < k} for i in range(4)]) for n, k in
             [("aime", 1), ("amc", 3)]]  # fmt: skip
    reward = tiny.user_file("solved.py", "def f(solved): return solved") + ":f"
    data = tiny.write_lines("train.jsonl", [{"prompt": "Q", "solved": True}])
    tiny.train("run", **text_flags | dict(data=data, eval_data=files, reward_funcs=[reward]), max_steps=0)
    row = tiny.read_lines("run/metrics.jsonl")[0]
    assert (row["eval/accuracy"], row["eval/accuracy/aime"], row["eval/accuracy/amc"]) == (0.5, 0.25, 0.75)


def test_long_prompts_are_dropped_with_a_count(load, capsys):
    data = tiny.write_lines("rows.jsonl", [{"prompt": "Q" * n, "answer": 1} for n in (1, 4, 5)])
    assert [len(problem.ids) for problem in load(data, max_prompt_length=10).train] == [7, 10]
    assert "dropped 1 of 3 training prompts: they are longer than --max_prompt_length 10" in capsys.readouterr().err


@pytest.mark.parametrize("odd", ["NA", "N/A", "\\N", "<NA>", "2,5", "1 250", "1.23456E+11", "see above"])
def test_an_odd_answer_among_numbers_is_shown_with_its_line(odd, load, capsys):
    Path("rows.csv").write_text("prompt,answer\n" + "".join(f"Q{i},{i}\n" for i in range(20)) + f'Q,"{odd}"\n')
    load("rows.csv")
    err = capsys.readouterr().err
    assert "1 of 21 answers are unlike" in err and f"{odd!r}, first at rows.csv, line 22" in err


@pytest.mark.parametrize("second", ["answer,prompt", "Prompt,Answer", "ANSWER,Question"])
def test_a_second_header_unlike_the_first_is_refused(second, load):
    Path("rows.csv").write_text(f"prompt,answer\nQ,1\n{second}\n2,R\n")
    with pytest.raises(UserError, match="line 3: a second header"):
        load("rows.csv")


def test_messages_that_were_printed_into_a_csv_are_refused(load):
    Path("rows.csv").write_text(f'prompt,answer\n"{USER}",1\n')
    with pytest.raises(UserError, match=r"line 2.*turned into text"):
        load("rows.csv")
