"""What --data may name: a file, a folder of shards, or a data set that the `datasets` library reads."""

import os
import re
from pathlib import Path

from plain_grpo.errors import UserError
from plain_grpo.parallel import say
from plain_grpo.tasks.data_files import read_records
from rollout import Row

_DATA_FILE = re.compile(r".*\.(?:jsonl|ndjson|json|csv|tsv|parquet)(?:\.gz)?", re.IGNORECASE)
_ANY_FILE = re.compile(r".*\.(?:txt|xlsx?|ods|gz|zip|arrow)", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing)?(?![a-z])")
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


def is_for_gsm8k(source: str) -> bool:
    """A folder with GSM8K's two files, or one with no data at all, of which that task says what it lacks."""
    folder = Path(source)
    if not folder.is_dir() or all((folder / name).is_file() for name in ("train.jsonl", "test.jsonl")):
        return folder.is_dir()
    return not any(_DATA_FILE.fullmatch(file.name) and file.stat().st_size for file in folder.rglob("*"))


def read_split(
    source: str, held_out: bool, answer_column: str | None = None, prompt_column: str | None = None, own: bool = False
) -> list[tuple[str, Row]] | None:
    """The (place, record) pairs to train on, or to evaluate on. A source with one split gives it for either use.

    With `own`, only a split that is named as held out will do, and the result is None if there is none.
    """
    name, config, split = _parts(source)
    path, wanted = Path(name), (answer_column or "answer").strip().lower()
    if path.is_file():
        if config or split:
            raise UserError(f"{name} is one file, and has no configs or splits. Name it alone.")
        return None if own else list(read_records(path, wanted, prompt_column))
    by_library = config or not path.is_dir() or _is_data_set(path)
    splits: dict = _load_data_set(name, config) if by_library else _shards(path)
    if own:
        trained_on = split or ("train" if len(splits) > 1 else next(iter(splits)))
        split = next((s for s in _HELD_OUT if s in splits and s != trained_on), None)
        if split is None:
            return None
    usual = [s for s in (_HELD_OUT if held_out else ("train",)) if s in splits]
    split = split or (usual or list(splits) * (len(splits) == 1) or [""])[0]
    if split not in splits:
        raise UserError(f"{name} has the splits {', '.join(splits)}. Name one, as in {name}@{next(iter(splits))}.")
    say(f"{'evaluation' if held_out else 'training'} data: the split `{split}` of {name}")
    if by_library:
        return [(f"{name}@{split}, row {i}", record) for i, record in enumerate(splits[split].to_list(), 1)]
    return [pair for file in splits[split] for pair in read_records(file, wanted, prompt_column)]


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
    return splits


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
