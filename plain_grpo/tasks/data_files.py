"""Reads a file of problems: JSONL, a JSON array, CSV, TSV or Parquet. See docs/data_and_rewards.md.

A small reader for each format yields (place, record) pairs, and rows.py names the columns and checks the values.
The place is "FILE, line N", and every refusal starts with it.
"""

import csv
import gzip
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plain_grpo.console import warn
from plain_grpo.errors import UserError
from plain_grpo.tasks.rows import (
    MAX_ROW_CHARS,
    PROMPT_COLUMNS,
    TOO_DEEP,
    TOO_LARGE,
    MissingColumn,
    Records,
    answered,
    checked_answer,
    make_rows,
    padded,
)
from rollout import Row

MAX_HEADER_LINE = 100
MAX_EXPANSION = 100  # of a compressed file, to so many times its size
ALWAYS_UNPACKED = 128_000_000  # bytes; a small file may expand further than MAX_EXPANSION, up to this
ROW_BYTES = 100  # the least that a row or a line counts for, since an empty one takes memory too
MAX_DIGITS = 100_000  # of a whole number. Python stops at 4,300, which code problems pass
MISSING_CELLS = {"NaN", "nan", "NULL", "null", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined with cat keep their BOMs between rows
FLOAT_REPR = re.compile(r"-?\d+\.0|-?\d(\.\d+)?e[-+]\d+")
POINT_NUMBER = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?")
COMMA_NUMBER = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")


def read_rows(path: str | Path, answer_column: str | None = None) -> list[Row]:
    """Every row has "prompt", "answer" if the file has answers, and the file's other columns."""
    records = list(read_records(Path(path), (answer_column or "answer").strip().lower()))
    return answered(make_rows(records, str(path), answer_column))


def read_records(path: Path, wanted: str, prompt_column: str | None = None) -> Records:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if suffix in (".jsonl", ".ndjson", ".json"):
            yield from read_json_records(path, read_text(path, is_json=True))
        elif suffix in (".csv", ".tsv"):
            yield from read_table(path, read_text(path, is_json=False), wanted, prompt_column)
        elif suffix == ".parquet":
            yield from read_parquet(path)
        elif suffix in (".xlsx", ".xls", ".ods"):
            raise UserError(f'{path}: workbooks are not read. Save the sheet as "CSV UTF-8" and name that file.')
        else:
            raise UserError(f"{path}: unknown extension. Name a .jsonl, .json, .csv, .tsv or .parquet file.")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: not readable as gzip ({error}). Download or compress it again.") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}. Check the path and its permissions.") from None


def unpacking_limit(path: Path) -> int:
    return max(ALWAYS_UNPACKED, MAX_EXPANSION * path.stat().st_size)


def too_compressed(path: Path) -> UserError:
    return UserError(
        f"{path} expands to more than {unpacking_limit(path):,} bytes, the limit for a compressed file of its size. "
        "If it is meant to be that large, save it as plain JSONL."
    )


def read_bytes(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as file:
        if file.seek(unpacking_limit(path) + 1) > unpacking_limit(path):  # seeking keeps nothing in memory
            raise too_compressed(path)
        file.seek(0)
        raw = file.read()
    if ROW_BYTES * max(map(raw.count, (b"\n", b"\r", b'{"'))) > unpacking_limit(path):
        raise too_compressed(path)
    return raw


def read_text(path: Path, is_json: bool) -> str:
    raw = read_bytes(path)
    if raw.startswith((b"PK\3\4", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook, an archive or Parquet, not text. Export, unpack or rename it.")
    encoding = encoding_of(raw, is_json)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start].decode(error.encoding) + "?").splitlines())
        raise UserError(
            f"{path}, line {line}: the byte {error.object[error.start]:#x} is not {error.encoding.upper()}. Mend it, "
            "or save the file as UTF-8."
        ) from None
    if not text.isascii() and not encoding.lower().startswith("utf"):
        example = next(line for line in text.splitlines() if not line.isascii())
        warn(f"{path} is not UTF-8: reading it as {encoding}. If {example!r:.200} is garbled, save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(raw: bytes, is_json: bool) -> str:
    """JSON is Unicode, by its standard. A table comes from a spreadsheet, which may write any code page but KOI8."""
    if is_json:
        return json.detect_encoding(raw)
    import chardet  # here, so that what reads no table runs without it

    found = chardet.detect(
        raw, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(raw) + 1, prefer_superset=True,
        exclude_encodings=["koi8-r", "koi8-u"],
    )  # fmt: skip
    return found["encoding"] or "utf-8"  # it names none for a text with control characters


def refuse_duplicates(names: Iterable[str], place: str) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{place}: duplicate name {twice[0]!r}. Rename or remove one.")


def read_json_records(path: Path, text: str) -> Records:
    """One object after another, as in JSONL, or an array of them."""

    def unique_keys(pairs: list[tuple[str, Any]]) -> Row:
        if len(record := dict(pairs)) < len(pairs):
            refuse_duplicates((key for key, _ in pairs), f"{place}, in {record!r:.100}")
        return record

    sys.set_int_max_str_digits(MAX_DIGITS)
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=unique_keys), 1, 0, 0
    while following := NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, following.start()), following.start()
        place = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{place}: {TOO_DEEP}") from None
        except ValueError as error:
            raise UserError(f"{place}: bad JSON ({error}). Correct or remove the row.") from None
        is_an_array = isinstance(value, list) and not NOT_SPACE.search(text, 0, start)
        rows = {f"{path}, row {i}": row for i, row in enumerate(value, 1)} if is_an_array else {place: value}
        for place, row in rows.items():
            if not isinstance(row, dict) or not row:
                raise UserError(f'{place}: {row!r:.60} is not a row. Write {{"prompt": "...", "answer": "..."}}.')
            yield place, row


def find_header(path: Path, lines: list[str], wanted: str, prompt_column: str | None = None) -> tuple[int, str]:
    """The header's index and delimiter. A title may be just "Problem", so a line that also names the answer wins."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)
    delimiters = declared[1] if declared else "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    candidates = []
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        for delimiter in delimiters:
            reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
            cells = {cell.strip().lower() for cell in next(reader)}
            if cells & ({prompt_column.strip().lower()} if prompt_column else {*PROMPT_COLUMNS, "messages"}):
                candidates.append((wanted not in cells, index, delimiters.index(delimiter)))
        if candidates and line.count('"') % 2:  # the next lines are inside a cell, whatever they look like
            break
    if not candidates:
        raise MissingColumn(
            f"{path}, line 1: no {prompt_column or 'prompt, question or problem'} column in {lines[0].strip()!r:.100} "
            f"or the {MAX_HEADER_LINE - 1} lines below it. Add a header, or name the column with --prompt_column."
        )
    _, index, choice = min(candidates)
    return index, delimiters[choice]


def split_cells(path: Path, lines: list[str], start: int, delimiter: str) -> list[tuple[str, list[str]]]:
    padded = delimiter + " " in lines[start]  # only a header typed as "a, b" shows that such spaces are not text
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=padded, strict=True)
    table, place = [], f"{path}, line {start + 1}"
    previous_limit = csv.field_size_limit(MAX_ROW_CHARS)  # process-wide, so it is put back below
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                table.append((place, cells))
            place = f"{path}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        cause = f"{TOO_LARGE} Or look for an" if "limit" in str(error) else "a stray or"
        raise UserError(f'{place}: {cause} unclosed quote. Write quotes inside a cell as "a ""b"" c".') from None
    finally:
        csv.field_size_limit(previous_limit)
    return table


def read_table(path: Path, text: str, wanted: str, prompt_column: str | None = None) -> Records:
    if not text.strip():
        return
    lines = [line + "\n" for line in text.split("\n")]
    for number, line in enumerate(lines, 1):
        if len(line) > 4 * MAX_ROW_CHARS:  # however it is quoted; its cells would take far more memory than it does
            raise UserError(f"{path}, line {number}: {TOO_LARGE}")
    start, delimiter = find_header(path, lines, wanted, prompt_column)
    (place, header), *body = split_cells(path, lines, start, delimiter)
    columns = {index: name.strip() for index, name in enumerate(header) if name.strip()}
    refuse_duplicates(columns.values(), place)
    body = [(place, cells) for place, cells in body if [cells[0].lstrip("\ufeff"), *cells[1:]] != header]
    width = max(columns) + 1
    known = {*PROMPT_COLUMNS, "answer", wanted, *(name.lower() for name in columns.values())}
    for place, cells in body:
        if sum(cell.strip('\ufeff" ').lower() in known for cell in cells) >= min(len(columns), 2):
            raise UserError(f"{place}: a second header, {cells}, unlike the first. Give both parts the same columns.")
        # Column 0 may go unnamed: pandas and R write their row index so.
        if len(cells) < width or any(cell.strip() for i, cell in enumerate(cells) if i and i not in columns):
            raise UserError(
                f"{place}: too {'few' if len(cells) < width else 'many'} cells for the columns {[*columns.values()]}. "
                f"Give each column a name and a cell, and put quotes around text with {delimiter!r} or a line break."
            )
    if len(columns) > 1 and body and body[-1][1][0].strip().lower() in ("total", "grand total"):
        raise UserError(f"{body[-1][0]}: this looks like a spreadsheet's total, not a problem. Remove the row.")
    for index in (index for index, name in columns.items() if name.lower() == wanted):
        for place, cells in body:
            if cells[index].strip() in MISSING_CELLS:
                cells[index] = ""
            if FLOAT_REPR.fullmatch(cells[index]) and repr(float(cells[index])) == cells[index]:
                cells[index] = checked_answer(float(cells[index]), place)  # 18.0 is from pandas; 3.10 and 007 are text
        if delimiter == ";":
            settle_decimal_mark(body, index)
    for place, cells in body:
        yield place, {name: cells[index] for index, name in columns.items()}


def settle_decimal_mark(body: list[tuple[str, list[str]]], index: int) -> None:
    """Semicolons suggest decimal commas, but 2,5 may be a pair and 1.250 either number: only other answers can tell."""
    answers = [cells[index].strip() for _, cells in body]
    point = any("." in a and POINT_NUMBER.fullmatch(a) and not COMMA_NUMBER.fullmatch(a) for a in answers)
    comma = any("." in a and "," in a and COMMA_NUMBER.fullmatch(a) for a in answers)
    for (place, cells), answer in zip(body, answers):
        if not COMMA_NUMBER.fullmatch(answer) or not ("." in answer or "," in answer):
            continue
        if comma and not point:
            cells[index] = answer.replace(".", "").replace(",", ".")
        elif not (point and POINT_NUMBER.fullmatch(answer)):
            raise UserError(
                f"{place}: cannot tell the decimal mark of the answer {answer!r} in a file with semicolons. "
                "Write numbers like 2.5 and 1250, or save with commas between cells to keep answers as typed."
            )


def read_parquet(path: Path) -> Records:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise UserError(f"{path}: Parquet needs pyarrow. Run `pip install pyarrow`, or save as JSONL.") from None

    def as_written(column: Any) -> Any:
        if column.type == pa.float32():  # widened directly, 0.1 would become 0.10000000149011612
            return column.cast("string").cast("float64")
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    content = pa.py_buffer(read_bytes(path))
    try:
        file, batches, size = pq.ParquetFile(content), [], 0
        refuse_duplicates(file.schema_arrow.names, str(path))
        for batch in file.iter_batches(batch_size=256):  # a text that many rows share is stored only once
            columns = [as_written(column) for column in batch.columns]
            batches.append(pa.record_batch(columns, batch.schema.names))
            size += batches[-1].nbytes + ROW_BYTES * len(batch)
            if size > unpacking_limit(path):
                raise too_compressed(path)
        records = [record for batch in batches for record in batch.to_pylist()]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path}: not readable as Parquet ({error}). Export or download it again.") from None
    for number, record in enumerate(records, 1):
        yield f"{path}, row {number}", padded(record)
