"""Reads a file of problems (JSONL, a JSON array, CSV, TSV or Parquet) into rows. See docs/data_and_rewards.md.

A small reader for each format yields (place, record) pairs, and make_rows names the columns and checks the values.
The place is "FILE, line N", and every refusal starts with it.
"""

import csv
import gzip
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from plain_grpo.errors import UserError
from plain_grpo.parallel import warn
from rollout import Row

Records = Iterator[tuple[str, Row]]

MAX_ROW_CHARS = 1_000_000
MAX_DEPTH = 32
MAX_COLUMNS = 256  # every row gets every key, so rows with ever new keys would take quadratic memory
MAX_HEADER_LINE = 100
MAX_EXPANSION = 100  # of a compressed file, to so many times its size
ALWAYS_UNPACKED = 128_000_000  # bytes; a small file may expand further than MAX_EXPANSION, up to this
ROW_BYTES = 100  # the least that a row or a line counts for, since an empty one takes memory too
MAX_DIGITS = 100_000  # of a whole number. Python stops at 4,300, which code problems pass
MISSING_CELLS = {"NaN", "nan", "NULL", "null", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"}
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it."
TOO_LARGE = f"the row has more than {MAX_ROW_CHARS:,} characters. Shorten or remove it."
NOT_TEXT = re.compile("[\0\ud800-\udfff]")
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files joined with cat keep their BOMs between rows
FLOAT_REPR = re.compile(r"-?\d+\.0|-?\d(\.\d+)?e[-+]\d+")
POINT_NUMBER = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?")
COMMA_NUMBER = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")


class FileRow(dict):
    """A row that knows where it stands in its file, and how its answer was stored there."""

    place: str
    stored_answer: Any = None
    source: str | None = None  # in a mixture, its source's name and --prompt_template
    template: str | None = None


class MissingColumn(UserError):
    def __init__(self, message: str, setting: str = "prompt_column") -> None:
        super().__init__(message)
        self.setting = setting  # the one that names the column


def place_of(row: Row, number: int) -> str:
    return getattr(row, "place", f"row {number}")


def rows_in(arguments: dict[str, Any], count: int) -> list[Row]:
    """The row of each completion, put together again from a reward's arguments."""
    return [{name: values[i] for name, values in arguments.items() if isinstance(values, list)} for i in range(count)]


def read_rows(path: str | Path, answer_column: str | None = None) -> list[Row]:
    """Every row has "prompt", "answer" if the file has answers, and the file's other columns."""
    records = list(read_records(Path(path), (answer_column or "answer").strip().lower()))
    return answered(make_rows(records, str(path), answer_column))


def make_rows(
    records: list[tuple[str, Row]], source: str, answer_column: str | None, prompt_column: str | None = None
) -> list[Row]:
    """An answer that is empty or missing becomes None."""
    if not records:
        raise UserError(f"{source}: no rows. Add at least one problem.")
    first_seen: dict[str, str] = {}
    for place, record in records:
        for key in record:
            first_seen.setdefault(key, place)
        if len(first_seen) > MAX_COLUMNS:
            raise UserError(f"{place}: more than {MAX_COLUMNS} columns. Remove some, or nest them under one key.")
    wanted = (answer_column or "answer").strip().lower()
    twins = [key for key in first_seen if key.strip().lower() in ("question", "problem")]
    if not prompt_column and len(twins) == 2 and all(r.get(twins[0]) == r.get(twins[1]) for _, r in records):
        prompt_column = next((key for key in first_seen if key.strip().lower() == "prompt"), twins[0])
    names, prompt_key, answer_key = name_columns(first_seen, wanted, prompt_column)
    if answer_column and answer_key is None and all(cell_at(r, answer_column) is None for _, r in records):
        message = f"{source}: no column {answer_column!r}. Set --answer_column to one of {[*names.values()]}."
        raise MissingColumn(message, "answer_column")
    rows: list[Row] = []
    for place, record in records:
        if checked_size(record, place) > MAX_ROW_CHARS:
            raise UserError(f"{place}: {TOO_LARGE}")
        row = FileRow({name: record.get(key) for key, name in names.items()})
        prompt = cell_at(record, prompt_key)
        whole_conversation = prompt_key.strip().lower() not in PROMPT_COLUMNS
        row.place, row["prompt"] = place, checked_prompt(before_reply(prompt) if whole_conversation else prompt, place)
        if key := answer_key or answer_column or "":
            row.stored_answer = answer = cell_at(record, key)
            empty = answer is None or answer != answer or (isinstance(answer, str) and not answer.strip())
            row["answer"] = None if empty else checked_answer(answer, place)
        rows.append(row)
    return rows


def answered(rows: list[Any], keep_nulls: bool = False, spared: Callable[[Row], bool] = lambda row: False) -> list[Row]:
    """Leaves out the rows of `make_rows` that have no answer, unless `spared`. With `keep_nulls`, a null is one."""
    lacks = [row.get("answer", "") is None and not (keep_nulls and row.stored_answer is None) for row in rows]
    lacks = [lacking and not spared(row) for row, lacking in zip(rows, lacks)]
    places = [row.place for row, lacking in zip(rows, lacks) if lacking]
    if places and 2 * len(places) >= len(rows):
        raise UserError(
            f"{places[0]}: the answer is empty or missing, in {len(places)} of the {len(rows)} rows. "
            "Fill it in, remove those rows, or name another --answer_column."
        )
    if places:
        warn(f"left out {len(places)} of {len(rows)} rows, which have no answer:{listed(places)}")
    return [row for row, lacking in zip(rows, lacks) if not lacking]


def listed(items: list[str], most: int = 20) -> str:
    return "".join(f"\n  {item}" for item in items[:most]) + f"\n  and {len(items) - most} more" * (len(items) > most)


def checked_size(value: Any, place: str, depth: int = 1) -> int:
    if isinstance(value, str):
        if bad := NOT_TEXT.search(value):
            raise UserError(f"{place}: {bad[0]!r} is a NUL or a lone surrogate, not text. Remove it.")
        return len(value) or 1
    if not isinstance(value, dict | list | tuple):
        return 1
    if depth > MAX_DEPTH:
        raise UserError(f"{place}: {TOO_DEEP}")
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return sum(checked_size(part, place, depth + 1) for part in parts) or 1


def checked_answer(answer: Any, place: str) -> Any:
    if isinstance(answer, str | bool | list | dict):
        return answer
    if not isinstance(answer, int | float | Decimal) or not (number := Decimal(str(answer))).is_finite():
        raise UserError(f"{place}: the answer {answer!r:.60} is not text or a finite number. Write it as a string.")
    text = f"{number:f}" if number else "0"
    text = text.rstrip("0").rstrip(".") if "." in text else text
    if isinstance(answer, float) and abs(answer) >= 2**53 and len(text.strip("-0")) > sys.float_info.dig:
        raise UserError(f"{place}: the answer {answer} is a float that may have lost digits. Write it as a string.")
    return text


def read_records(path: Path, wanted: str, prompt_column: str | None = None, split_rules: int = 3) -> Records:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a data file inside it.")
        if suffix in (".jsonl", ".ndjson", ".json"):
            yield from read_json_records(path, read_text(path, True, split_rules))
        elif suffix in (".csv", ".tsv"):
            yield from read_table(path, read_text(path, False, split_rules), wanted, prompt_column)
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


def read_text(path: Path, is_json: bool, split_rules: int) -> str:
    """JSON is Unicode, by its standard. A table comes from a spreadsheet, which may write any code page."""
    raw = read_bytes(path)
    if raw.startswith((b"PK\3\4", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook, an archive or Parquet, not text. Export, unpack or rename it.")
    encoding = json.detect_encoding(raw) if is_json and split_rules > 2 else table_encoding(raw, split_rules)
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


def table_encoding(raw: bytes, split_rules: int) -> str:
    import chardet  # here, so that what reads no table runs without it

    known = None if split_rules > 2 else ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    found = chardet.detect(
        raw, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(raw) + 1, prefer_superset=True,
        include_encodings=known, exclude_encodings=["koi8-r", "koi8-u"],  # no spreadsheet writes these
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


# ---------------------------------------------------------------------------------------------------------------------
# Which cell of a record is the prompt, and which the answer: --prompt_column and --answer_column.

PROMPT_COLUMNS = {"prompt", "question", "problem"}
REWARD_ARGUMENTS = {"prompts", "completions", "completion_ids", "finished", "trainer_state"}
REWARD_ARGUMENTS |= {"log_metric", "log_extra", "rendered_prompts", "random_seeds"}


def cell_at(value: Any, name: str) -> Any:
    """A column in any letter case, or a cell inside one, as in messages.-1.content. None if it is not there."""
    if isinstance(value, dict):
        spellings = [name, *(key for key in value if str(key).strip().lower() == name.lower())]
        if found := [value[key] for key in spellings if value.get(key) is not None]:
            return found[0]
    first, _, rest = name.partition(".")
    if isinstance(value, list) and re.fullmatch(r"-?\d+", first) and -len(value) <= int(first) < len(value):
        return cell_at(value[int(first)], rest) if rest else value[int(first)]
    return cell_at(cell_at(value, first), rest) if isinstance(value, dict) and rest else None


def name_columns(
    first_seen: dict[str, str], wanted: str, prompt_column: str | None = None
) -> tuple[dict[str, str], str, str | None]:
    """The name in a row of each key in the file, and the keys that hold the prompt and the answer."""
    names: dict[str, str] = {}
    keys: dict[str, str] = {}
    given = (prompt_column or "prompt").strip().lower()
    for key, place in first_seen.items():
        name, lower = key.strip(), key.strip().lower()
        identity = lower if lower in {*PROMPT_COLUMNS, "messages", "answer", wanted, given} else name
        if identity in keys:
            raise UserError(f"{place}: duplicate columns {keys[identity]!r} and {key!r}. Keep one spelling.")
        if name in REWARD_ARGUMENTS:
            raise UserError(f"{place}: column {name!r} collides with an argument of reward functions. Rename it.")
        names[key], keys[identity] = lower if lower in ("prompt", "answer") else name, key
    if prompt_column and (given in keys or prompt_column.partition(".")[0] in names):
        return names, keys.get(given, prompt_column), keys.get(wanted)
    found = [keys[name] for name in ("prompt", "question", "problem", "messages") if name in keys]
    if prompt_column or not found:
        place, missing = next(iter(first_seen.values())), prompt_column or "prompt, question or problem"
        raise MissingColumn(
            f"{place}: no {missing} column among {list(names)!s:.200}. Name one with --prompt_column, or make the "
            "prompt of columns, with {row.NAME} and no {question} in --prompt_template."
        )
    if {"question", "problem"} <= keys.keys() and "prompt" not in keys:
        raise UserError(f"{first_seen[found[1]]}: both {found} could be the prompt. Name one with --prompt_column.")
    return names, found[0], keys.get(wanted)


# ---------------------------------------------------------------------------------------------------------------------
# Chat messages as data sets store them: checking them, and bringing them into the form that templates expect.

_PRINTED = re.compile(r"""\s*\[\s*\{\s*(['"])(?:role|content)\1\s*:.*\}\s*\]\s*""", re.DOTALL)


def checked_prompt(prompt: Any, place: str) -> str | list[dict]:
    if not isinstance(prompt, str | list | None):
        raise UserError(f"{place}: the prompt is {prompt!r:.60}. Write it as a string or a list of messages.")
    refuse_printed(prompt, place)
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt or ""}]
    messages = [checked_message(message, f"{place}: message {i}") for i, message in enumerate(messages, 1)]
    if not prompt or not any(message["content"].strip() for message in messages):
        raise UserError(f"{place}: the prompt is empty or missing. Fill it in or remove the row.")
    return messages if isinstance(prompt, list) else prompt


def refuse_printed(cell: Any, place: str) -> None:
    if isinstance(cell, str) and _PRINTED.fullmatch(cell):
        raise UserError(
            f"{place}: {cell!r:.60} is a list of chat messages that was turned into text, as pandas does when it "
            "writes CSV. Save the lists themselves, as JSONL or Parquet."
        )


def checked_message(message: Any, which: str) -> dict:
    """With its content as text. It may have come as a list of text parts, or be absent beside tool calls."""
    if isinstance(message, dict) and isinstance(message.get("role"), str) and message["role"]:
        content = message.get("content")
        if content is None and (message.get("tool_calls") or message.get("reasoning_content")):
            content = ""
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise UserError(f"{which} has a part that is not text, such as an image. Only text is read.")
            content = "".join(part["text"] for part in content)
        if isinstance(content, str):
            return message | {"content": content}
    raise UserError(f'{which} is malformed. Write {{"role": "user", "content": "text"}}.')


class Padded(dict):
    """An object from Parquet or a data set. It has the keys of all in its column, with null for those that it lacks."""


def padded(row: Row) -> Row:
    """Its objects are only marked: a user's reward gets a row as it is stored."""

    def marked(value: Any) -> Any:
        if isinstance(value, list):
            return [marked(item) for item in value]
        return Padded(padded(value)) if isinstance(value, dict) else value

    return {key: marked(item) for key, item in row.items()}


def without_padding(value: Any) -> Any:
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if not isinstance(value, Padded):
        return value
    return {key: without_padding(item) for key, item in value.items() if item is not None}


def rows_of(rows: Iterable[Row]) -> Iterable[Row]:
    """A program's rows may be a datasets.Dataset."""
    return map(padded, rows) if hasattr(rows, "column_names") else rows


def before_reply(conversation: Any) -> Any:
    """A conversation up to its last assistant turn, if it ends with one. That turn is the gold reply."""
    last = conversation[-1] if isinstance(conversation, list) and conversation else None
    return conversation[:-1] if isinstance(last, dict) and last.get("role") == "assistant" else conversation
