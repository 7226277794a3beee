import csv
import datetime
import json
import random
import sys
from decimal import Decimal

import pytest

from plain_grpo.errors import UserError
from plain_grpo.tasks.data_files import read_records, read_rows
from plain_grpo.tasks.rows import MAX_COLUMNS, MAX_DEPTH, MAX_ROW_CHARS, REWARD_ARGUMENTS

ROWS = [{"prompt": ' Café {x}, "5 €";\n\nhalf? ', "answer": "2.5"}, {"prompt": "9 + 9", "answer": "18"}]
CSV = 'prompt,answer\n" Café {x}, ""5 €"";\n\nhalf? ",2.5\n9 + 9,18\n'
TSV = 'prompt\tanswer\n" Café {x}, ""5 €"";\n\nhalf? "\t2.5\n9 + 9\t18\n'
SEMICOLONS = TSV.replace("\t", ";")
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
GOOD = '{"prompt": "a", "answer": 1}\n'


@pytest.fixture
def read(tmp_path):
    def write_and_read(extension, content, answer_column=None):
        path = tmp_path / f"d.{extension}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(path, answer_column)

    return write_and_read


@pytest.fixture
def read_parquet(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write_and_read(columns, names=("prompt", "answer")):
        pq.write_table(pa.table(columns, names=list(names)), tmp_path / "d.parquet")
        return read_rows(tmp_path / "d.parquet")

    return write_and_read


def short(value):
    return ascii(value)[:40]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("extension, text", [("csv", CSV), ("tsv", TSV), ("jsonl", JSONL), ("json", ARRAY)], ids=short)
def test_encodings_and_line_ends(read, capsys, extension, text, encoding, newline):
    assert read(extension, text.replace("\n", newline).encode(encoding)) == ROWS
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "encoding, name, prompt",
    [("cp1252", "Windows-1252", "A café sells 5 cups at 2 € each."), ("cp1252", "Windows-1252", "What is 3 × 4?"),
     ("cp1252", "Windows-1252", "Wie groß ist die Fläche?"), ("cp1250", "Windows-1250", "Ile to jest pięć plus sześć?"),
     ("cp1251", "Windows-1251", "Сколько будет два плюс два?"), ("gbk", "GB18030", "小明有5个苹果，还剩几个？")],
)  # fmt: skip
def test_a_table_is_read_in_any_code_page_and_json_in_none(read, capsys, encoding, name, prompt):
    rows = [{"prompt": f"{prompt} {i}", "answer": str(i)} for i in range(8)]
    assert (
        read("csv", "".join(["prompt,answer\n", *(f"{prompt} {i},{i}\n" for i in range(8))]).encode(encoding)) == rows
    )
    assert f"reading it as {name}" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"line 2: the byte 0x.. is not UTF-8"):
        read("jsonl", (GOOD + json.dumps(rows[0], ensure_ascii=False)).encode(encoding))


@pytest.mark.parametrize("name, text", [("d.csv", "prompt\nДва\n"), ("d.jsonl", '{"prompt": "Два"}')])
def test_a_stored_run_keeps_the_text_that_it_had(tmp_path, name, text, rules):
    rules(2)
    (tmp_path / name).write_bytes(text.encode("cp1251"))
    assert [row for _, row in read_records(tmp_path / name, "answer")] == [{"prompt": "Äâà"}]


@pytest.mark.parametrize("encoding", UNICODE)
def test_random_text_comes_back_from_any_form_of_unicode(read, encoding):
    rng = random.Random(0)
    words = ["€5", "café", "“quoted”", "½", "x²", "ß", "3 × 4", "the", "–", "π", "число", "数学题", "😀", "∑", "مرحبا"]
    for _ in range(60):
        prompts = [" ".join(rng.choices(words, k=rng.randint(1, 6))) for _ in range(rng.randint(1, 4))]
        text = "prompt\n" + "\n".join(prompts)
        assert read("csv", text.encode(encoding)) == [{"prompt": prompt} for prompt in prompts]


@pytest.mark.parametrize(
    "extension, text",
    [
        ("json", JSONL),
        ("json", "".join(json.dumps(row, indent=2) for row in ROWS)),
        ("jsonl", ARRAY),
        ("NDJSON", "\n" + JSONL.replace("}\n", "}\n \n\ufeff")),
        ("csv", TSV),
        ("tsv", CSV),
        ("csv", SEMICOLONS),
        ("csv", TSV.replace("\t", "|")),
        ("csv", "sep=;\n" + SEMICOLONS),
        ("csv", 'My 12" set\nExported today, by me\n\n' + CSV),
        ("csv", "Problem;\n;\n" + SEMICOLONS),
        ("csv", CSV.replace("9 + 9", "\n,\n , ,\n9 + 9") + ",,\n"),
        ("csv", CSV.replace("answer", "answer,,").replace("18", "18,,,")),
        ("csv", CSV.replace("prompt,answer", " PROMPT , Answer ").replace(",18", ", 18")),
        ("csv", CSV.replace("9 + 9", "\ufeffprompt,answer\n9 + 9")),
        ("csv", "," + CSV.replace('" Café', '0," Café').replace("9 + 9", "1,9 + 9")),
        ("csv", CSV.replace("18\n", "18.0")),
    ],
    ids=short,
)
def test_layouts(read, extension, text):
    assert read(extension, text) == ROWS


@pytest.mark.parametrize(
    "record, flag, expected",
    [
        ({" Question ": "q"}, None, {"prompt": "q", "Question": "q"}),
        ({"problem": "q", "ANSWER": 1, "n": 2}, None, {"prompt": "q", "problem": "q", "answer": "1", "n": 2}),
        ({"Prompt": "p", "question": "q", "problem": "r"}, None, {"prompt": "p", "question": "q", "problem": "r"}),
        ({"prompt": "p", "Gold": 3, "answer": "long"}, "gold", {"prompt": "p", "Gold": 3, "answer": "3"}),
        ({"prompt": [{"role": "user", "content": "q"}]}, None, {"prompt": [{"role": "user", "content": "q"}]}),
    ],
)
def test_columns(read, record, flag, expected):
    assert read("jsonl", json.dumps(record), flag) == [expected]


def test_missing_optional_key_is_none(read):
    assert [row["level"] for row in read("jsonl", GOOD + '{"prompt": "b", "answer": 2, "level": 3}')] == [None, 3]


@pytest.mark.parametrize("text", ["a\u2028b\x85c\x0cd", "😀 {0}", "x\nquestion,answer\ny", "a, question, answer, b"])
def test_text_stays_text(read, text):
    assert read("jsonl", json.dumps({"prompt": text}, ensure_ascii=False)) == [{"prompt": text}]
    assert read("csv", f'prompt\n"{text}"\n') == [{"prompt": text}]


@pytest.mark.parametrize(
    "written, expected",
    [
        *[("18", "18"), ("18.0", "18"), ("2.50", "2.5"), ("-0.0", "0"), ("100", "100"), ("1e-7", "0.0000001")],
        *[("1e23", "1" + "0" * 23), ("9" * 50, "9" * 50), ('"18.0"', "18.0"), ("false", False), ("[]", [])],
        ('{"a": [1.0]}', {"a": [1.0]}),
    ],
)
def test_json_answers(read, written, expected):
    assert read("jsonl", f'{{"prompt": "a", "answer": {written}}}')[0]["answer"] == expected


@pytest.mark.parametrize(
    "delimiter, written, expected",
    [
        (",", "18.0 1e-05 3.10 007 1.250 2,5 inf", "18 0.00001 3.10 007 1.250 2,5 inf"),
        (";", "0.250 1234.567 1,2,3", "0.250 1234.567 1,2,3"),
        (";", "2.5 1.250 1,250", "2.5 1.250 1,250"),
        (";", "1.234,5 2,5 1.250", "1234.5 2.5 1250"),
    ],
)
def test_table_answers(read, delimiter, written, expected):
    text = f"prompt{delimiter}answer\n" + "".join(f'q{delimiter}"{answer}"\n' for answer in written.split())
    assert [row["answer"] for row in read("csv", text)] == expected.split()


@pytest.mark.parametrize(
    "row, cause",
    [
        ('{"prompt": "a", "answer": 1\n' + GOOD, "bad JSON"),
        ('{"prompt": "a", "answer": ' + "1" * 100_001 + "}", "bad JSON"),
        ('{"prompt": "a", "prompt": "b"}', "duplicate name 'prompt'"),
        ('{"prompt": "a", "Answer": 1}', "duplicate columns 'answer' and 'Answer'"),
        *[(row, "is not a row") for row in ('"a"', "[1]", "{}", "null")],
        *[(f'{{"prompt": {p}, "answer": 1}}', "prompt is empty") for p in ('" "', "null", "[]")],
        ('{"prompt": [{"role": "user", "content": ""}]}', "prompt is empty"),
        ('{"question": "a", "answer": 1}', "prompt is empty or missing"),
        ('{"prompt": 5}', "a string or a list of messages"),
        *[(f'{{"prompt": [{m}]}}', "message 1 is malformed") for m in ('"a"', '{"role": "user"}', '{"content": "a"}')],
        ('{"prompt": "a"}', "answer is empty"),
        *[(f'{{"prompt": "a", "answer": {a}}}', "answer is empty") for a in ('" "', "null", "NaN")],
        ('{"prompt": "a", "answer": 1e999}', "finite number"),
        ('{"prompt": "a", "answer": 12345678901234567890.0}', "lost digits"),
        ('{"prompt": "a", "x": ["\0"]}', "bad JSON"),
        ('{"prompt": "a", "x": ["\\u0000"]}', "NUL"),
        ('{"prompt": "\\ud800"}', "lone surrogate"),
        *[(f'{{"{name}": 1}}', f"'{name}' collides") for name in sorted(REWARD_ARGUMENTS)],
        *[('{"x": ' + "[" * n + "]" * n + "}", "nested more than 32") for n in (MAX_DEPTH, 100_000)],
        (json.dumps({"prompt": "a" * MAX_ROW_CHARS}), "more than 1,000,000 characters"),
        (json.dumps(dict.fromkeys(range(MAX_COLUMNS))), "more than 256 columns"),
    ],
    ids=short,
)
def test_refused_json_rows(read, row, cause):
    with pytest.raises(UserError, match=rf"d\.jsonl, line 3.*{cause}"):
        read("jsonl", f"{GOOD}\n{row}")
    with pytest.raises(UserError, match=rf"d\.json, (row 2|line 1).*{cause}"):
        read("json", f"[{GOOD}, {row}]")


@pytest.mark.parametrize(
    "extension, content, message",
    [
        ("csv", CSV + '"open,1\nb,2\n', "line 6: .*unclosed quote"),
        ("csv", CSV + '"open,1\n"b",2\n', "line 6: .*unclosed quote"),
        ("csv", CSV + "a,b,1\n", "line 6: too many cells"),
        ("csv", CSV + "a\n", "line 6: too few cells"),
        ("csv", CSV + ",1\n", "line 6: the prompt is empty"),
        ("csv", CSV + "Total,20.5\n", "line 6: .*total"),
        ("csv", CSV + "a\0,1\n", "line 6: .* is a NUL"),
        ("csv", CSV + "a" * (MAX_ROW_CHARS + 1) + ",1\n", "line 6: the row has more than"),
        ("csv", CSV.encode("utf-16") + b"a", "Save it as UTF-8|save the file as UTF-8"),
        ("csv", "title\nprompt,x,x\na,1,2\n", "line 2: duplicate name 'x'"),
        ("csv", "question,problem\na,b\n", "could be the prompt"),
        ("csv", "text,answer\na,1\n", "line 1: no prompt, question or problem column"),
        *[("csv", f"prompt;answer\na;{a}\n", f"line 2: .*decimal mark .*{a}") for a in ("2,5", "1.250", "1,250")],
        ("csv", SEMICOLONS + "a;1.234,5\n", "line 6: .*decimal mark"),
        ("json", '{"data": []}', r"line 1: no prompt, question or problem column among \['data'\]"),
        ("json", "[" + GOOD + GOOD + "]", "bad JSON .*',' delimiter: line 2"),
        ("json", "[" + GOOD, "line 1: bad JSON"),
        ("json", "[" + GOOD + "] more", "line 2: bad JSON"),
        *[(*case, "no rows") for case in [("csv", ""), ("csv", "prompt\n"), ("json", "[]"), ("jsonl", "\n")]],
        ("xlsx", "", "CSV UTF-8"),
        ("csv", b"PK\3\4", "is a workbook"),
        ("txt", CSV, "unknown extension"),
    ],
    ids=short,
)
def test_refused_files(read, extension, content, message):
    with pytest.raises(UserError, match=rf"d\.{extension}.*(?:{message})"):
        read(extension, content)


def test_an_absent_file_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"absent\.csv: No such file"):
        read_rows(str(tmp_path / "absent.csv"))


def test_answer_column_must_exist(read):
    with pytest.raises(UserError, match=r"no column 'gold'.*--answer_column.*'answer'"):
        read("csv", CSV, "gold")


def test_rows_within_the_limits(read):
    limit = csv.field_size_limit()
    assert read("csv", "prompt\n" + "a" * 900_000) == [{"prompt": "a" * 900_000}]
    assert csv.field_size_limit() == limit
    assert read("jsonl", '{"prompt": "a", "x": ' + "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1) + "}")


def test_parquet(read_parquet):
    import pyarrow as pa

    prompts, chat = [row["prompt"] for row in ROWS], [{"role": "user", "content": "q"}]
    assert read_parquet([prompts, [2.5, 18.0]]) == ROWS
    assert read_parquet([prompts, [Decimal("2.50"), Decimal("18.00")]]) == ROWS
    assert read_parquet([[chat], pa.array([0.1], pa.float32())]) == [{"prompt": chat, "answer": "0.1"}]


@pytest.mark.parametrize(
    "columns, names, message",
    [
        ([["a", "b"], [1, None]], ["prompt", "answer"], "row 2: the answer is empty"),
        ([["a"], [datetime.date(2020, 1, 2)]], ["prompt", "answer"], "row 1: .*not text or a finite number"),
        ([["a"], ["b"]], ["prompt", "prompt"], "duplicate name 'prompt'"),
        ([[]], ["prompt"], "no rows"),
    ],
)
def test_refused_parquet(read_parquet, columns, names, message):
    with pytest.raises(UserError, match=rf"d\.parquet.*{message}"):
        read_parquet(columns, names)


def test_damaged_parquet(read):
    pytest.importorskip("pyarrow")
    with pytest.raises(UserError, match="not readable as Parquet"):
        read("parquet", "PAR1 cut off")


def test_parquet_without_pyarrow(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install pyarrow"):
        read("parquet", "")
