"""Files with a broken byte or a few bad answers, and files that are far larger than they look."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import plain_grpo.tasks.rows
import tiny
from plain_grpo import cli
from plain_grpo.errors import UserError
from plain_grpo.tasks import data_files, splits
from plain_grpo.tasks.data_files import read_rows
from plain_grpo.tasks.graders import judges


@pytest.mark.parametrize("broken", [b"\xe9", b"\xc3", b"\x81", b"\xe2\x82"])
def test_json_with_a_broken_byte_is_refused_with_its_line(broken):
    text = "".join(f'{{"prompt": "{prompt}"}}\r\n' for prompt in ("prompt", "Un café?", "Un thX?", "Du lait?"))
    Path("d.jsonl").write_bytes(text.encode().replace(b"X", broken))
    with pytest.raises(UserError, match=f"d.jsonl, line 3: the byte {broken[0]:#x} is not UTF-8"):
        read_rows("d.jsonl")


def test_windows_1252_that_spells_utf8_by_chance_is_still_read():
    prompts = ["“CAFÉ”", "thé à 5 €", "crème brûlée"]  # É” is two bytes that are also one character of UTF-8
    Path("d.csv").write_bytes("\n".join(["prompt", *prompts]).encode("cp1252"))
    assert [row["prompt"] for row in read_rows("d.csv")] == prompts


@pytest.mark.parametrize("empty", ["", " ", None, float("nan")])
def test_a_few_rows_without_an_answer_are_left_out_with_their_lines(empty, capsys):
    tiny.write_lines("d.jsonl", [{"prompt": f"Q{i}", "answer": empty if i in (7, 1500) else i} for i in range(2000)])
    task = splits.load(cli.resolve(dict(data="d.jsonl", eval_every=0)))
    assert [row["answer"] for row in task.train] == [str(i) for i in range(2000) if i not in (7, 1500)]
    assert "2 of 2000 rows, which have no answer:\n  d.jsonl, line 8\n  d.jsonl, line 1501" in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["", "NaN", "#N/A"])
def test_a_spreadsheets_missing_answer_is_left_out_unless_half_are(cell):
    Path("d.csv").write_text(f"prompt,answer\na,1\nb,{cell}\nc,3\n")
    assert [row["prompt"] for row in read_rows("d.csv")] == ["a", "c"]
    Path("d.csv").write_text(f"prompt,answer\na,1\nb,{cell}\n")
    with pytest.raises(UserError, match="line 3: the answer is empty or missing, in 1 of the 2 rows"):
        read_rows("d.csv")


@pytest.mark.parametrize("others, shown", [("{}", True), ("\\sqrt{{{}}} + x", True), ("yes", False)])
def test_a_word_that_stands_in_for_answers_is_counted_and_shown(others, shown, capsys):
    rows = [{"prompt": f"Q{i}", "answer": "proof" if i % 10 == 3 else others.format(i)} for i in range(100)]
    data = tiny.write_lines("d.jsonl", rows)
    judges.show_odd_answers(read_rows(data), cli.resolve(dict(data=data)))
    assert ("10 x 'proof', first at d.jsonl, line 4" in capsys.readouterr().err) == shown


def refused_within(megabytes, path, message):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            read_rows(path)
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["d.jsonl.gz", "d.csv.gz", "d.parquet.gz"])
def test_a_small_gz_that_expands_to_a_gigabyte_is_refused_unread(name):
    Path(name).write_bytes(gzip.compress(b" " * 10_000_000) * 100)
    refused_within(10, name, "expands to more than 128,000,000 bytes")


@pytest.mark.parametrize("name, row", [("d.csv.gz", b"\n"), ("d.json.gz", b'{"prompt":"a"},')])
def test_so_is_one_with_millions_of_tiny_rows(name, row):
    Path(name).write_bytes(gzip.compress(row * 1_300_000))
    refused_within(50, name, "expands to more than 128,000,000 bytes")


LONG = pa.DictionaryArray.from_arrays([0] * 2000, ["x" * 500_000])


@pytest.mark.parametrize(
    "column",
    [LONG, pa.ListArray.from_arrays([0, 2000], pa.StructArray.from_arrays([LONG], ["content"])), pa.nulls(2_000_000)],
    ids=["one text in every row", "in messages", "many rows"],
)
def test_a_small_parquet_file_that_expands_as_far_is_refused_unread(column):
    pq.write_table(pa.table({"prompt": column}), "d.parquet", compression="zstd", store_schema=False)
    refused_within(10, "d.parquet", "expands to more than 128,000,000 bytes")


def test_a_file_that_compresses_as_usual_may_be_of_any_size(monkeypatch):
    monkeypatch.setattr(data_files, "ALWAYS_UNPACKED", 10)
    rows = [{"prompt": f"What is {i} squared?"} for i in range(100)]
    Path("d.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    pq.write_table(pa.Table.from_pylist(rows), "d.parquet")
    assert read_rows("d.json.gz") == read_rows("d.parquet") == rows


def test_a_tables_row_far_over_the_limit_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(plain_grpo.tasks.rows, "MAX_ROW_CHARS", 100_000)
    Path("d.csv").write_text("prompt\n" + "ab," * 2_000_000)
    refused_within(70, "d.csv", "line 2: the row has more than")
