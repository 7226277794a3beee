"""What --data may name: a file, a folder of shards, or a data set that the `datasets` library reads."""

import os
import re
from collections import Counter
from pathlib import Path

from plain_grpo.config import Config
from plain_grpo.console import say
from plain_grpo.errors import UserError
from plain_grpo.files import file_hash
from plain_grpo.tasks.data_files import read_records
from plain_grpo.tasks.prompts import cells_shown
from plain_grpo.tasks.rows import listed, padded
from rollout import Row

GSM8K_SHA256 = {
    "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
}
_DATA_FILE = re.compile(r"(.*)\.(?:jsonl|ndjson|json|csv|tsv|parquet)(?:\.gz)?", re.IGNORECASE)
_ANY_FILE = re.compile(r".*\.(?:txt|xlsx?|ods|gz|zip|arrow)", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing)?(?![a-z])")
_PLAIN_SPLIT = re.compile(_SPLIT.pattern + r"(?:[-_.]?(?:part|shard)?[-_]?\d+(?!\d))*(?:-of-\d+(?:-[0-9a-f]+)?)?")
_LIKE_A_SPLIT = re.compile(r"(?<![a-z])(train|test|valid(?:ation)?|(?:val|dev)(?=set|[^a-z]|$)|eval|h[eo]ld.?out)")
_HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")  # the first of these that exists is used
_ABOUT = ("dataset_info.json", "dataset_infos.json", "metadata.json")  # these hold no rows


def _parts(source: str) -> tuple[str, str | None, str | None]:
    """NAME[:CONFIG][@SPLIT]. A path that exists is only a name."""
    found = re.fullmatch(r"(.+?)(?::([\w.-]+))?(?:@([\w.-]+))?", source)
    return (found[1], found[2], found[3]) if found and not os.path.exists(source) else (source, None, None)


def check_exists(flag: str, source: str) -> None:
    """A mistyped path must not be taken for an id on the hub."""
    name = _parts(source)[0]
    like_a_path = _DATA_FILE.fullmatch(name) or _ANY_FILE.fullmatch(name) or os.path.isdir(name.partition("/")[0])
    if not os.path.exists(name) and (like_a_path or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        raise UserError(f"--{flag} {source} does not exist.")


def is_gsm8ks(file: Path) -> bool:
    return file.is_file() and file_hash(file) == GSM8K_SHA256[file.name]


def is_for_gsm8k(source: str) -> bool:
    """Anybody's files may be called train.jsonl and test.jsonl, so their content decides."""
    return all(is_gsm8ks(Path(source, name)) for name in GSM8K_SHA256)


def read_split(
    source: str, cfg: Config, held_out: bool, own: bool = False
) -> tuple[str | None, list[tuple[str, Row]] | None]:
    """The split to train on or to evaluate on, and its (place, record) pairs. A single split serves for either use.

    With `own`, only a split that is named as held out will do, and the pairs are None if there is none.
    """

    def records(file: Path) -> list[tuple[str, Row]]:
        wanted = (cfg.answer_column or "answer").strip().lower()
        cells, alone = cells_shown(str(cfg.prompt_template))
        in_header = cfg.prompt_column or (min(cells, key=lambda cell: cell == "answer") if alone else None)
        return list(read_records(file, wanted, in_header))

    check_exists("eval_data" if held_out else "data", source)
    name, config, split = _parts(source)
    path = Path(name)
    if path.is_file():
        if config or split:
            raise UserError(f"{name} is one file, and has no configs or splits. Name it alone.")
        return None, None if own else records(path)
    by_library = config or not path.is_dir() or _is_data_set(path)
    splits: dict = _load_data_set(name, config) if by_library else _shards(path)
    if own:
        trained_on = split or ("train" if len(splits) > 1 else next(iter(splits)))
        split = next((s for s in _HELD_OUT if s in splits and s != trained_on), None)
        if split is None:
            return None, None
    usual = [s for s in (_HELD_OUT if held_out else ("train",)) if s in splits]
    split = split or (usual or list(splits) * (len(splits) == 1) or [""])[0]
    if split not in splits:
        raise UserError(f"{name} has the splits {', '.join(splits)}. Name one, as in {name}@{next(iter(splits))}.")
    say(f"{'evaluation' if held_out else 'training'} data: the split `{split}` of {name}")
    if by_library:
        rows = map(padded, splits[split].to_list())
        return split, [(f"{name}@{split}, row {i}", record) for i, record in enumerate(rows, 1)]
    return split, [pair for file in splits[split] for pair in records(file)]


def _is_data_set(folder: Path) -> bool:
    """Saved by save_to_disk, or downloaded from the hub, where a README's front matter lists the files."""
    card = folder / "README.md"
    return _saved_to_disk(folder) or (card.is_file() and b"\nconfigs:" in card.read_bytes())


def _saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))


def _shards(folder: Path) -> dict[str, list[Path]]:
    """By the split that their names give, so that test rows are never trained on by accident."""
    splits: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("*"), key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file))):
        inside = file.relative_to(folder)
        hidden = any(part.startswith(".") for part in inside.parts)
        if file.is_file() and _DATA_FILE.fullmatch(file.name) and not hidden and file.name not in _ABOUT:
            splits.setdefault((_SPLIT.findall(str(inside).lower()) or ["train"])[-1], []).append(file)
    if not splits:
        raise UserError(f"the folder {folder} holds no .jsonl, .json, .csv, .tsv or .parquet file.")
    _refuse_doubtful(folder, [file.relative_to(folder) for files in splits.values() for file in files])
    return splits


def _refuse_doubtful(folder: Path, files: list[Path]) -> None:
    """Either each file has one plain split name in its path, or none has anything like one."""
    stems = {file: _DATA_FILE.sub(r"\1", file.name).lower() for file in files}
    marks = {file: (file.parent / stem, file_hash(folder / file)) for file, stem in stems.items()}  # name and content
    counts = Counter(mark for both in marks.values() for mark in both)
    if twice := [str(f) for f in files if (folder / f).stat().st_size and any(counts[mark] > 1 for mark in marks[f])]:
        raise UserError(f"{folder} seems to hold the same rows twice. Keep one of each, or name a file:{listed(twice)}")

    common = os.path.commonprefix(list(stems.values()))  # noqa: RUF071
    shared = re.sub(r"[^-_.]*$", "", common)  # as in math_train and math_test
    plain, hinted = {}, {}
    for file, stem in stems.items():
        parts = [part.lower() for part in file.parent.parts]
        names = [*parts, stem, stem.removeprefix(shared)]
        plain[file] = {found[1] for name in names if (found := _PLAIN_SPLIT.fullmatch(name))}
        hinted[file] = set(_LIKE_A_SPLIT.findall("/".join([*parts, stem])))
    doubtful = [str(file) for file in files if len(plain[file]) != 1 or hinted[file] != plain[file]]
    if doubtful and any(hinted.values()):
        raise UserError(
            f"cannot tell the split of some files in {folder}. Give them plain names, such as train.jsonl, "
            f"test-00001.jsonl or train/NAME.jsonl, or name files with --data and --eval_data:{listed(doubtful)}"
        )


def _load_data_set(name: str, config: str | None) -> dict:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{name} is not a file. As a data set, it needs a package: pip install datasets") from None
    try:
        loaded = datasets.load_from_disk(name) if _saved_to_disk(Path(name)) else datasets.load_dataset(name, config)
    except Exception as error:  # the library raises many kinds, from several packages
        raise UserError(
            f"{name} is not a file, and could not be loaded as a data set: {str(error).strip()[:400]}\n"
            "A data set is named as NAME[:CONFIG][@SPLIT]."
        ) from error
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
