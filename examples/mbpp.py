"""MBPP: 974 short Python problems with tests, by Austin et al. (2021, Google Research, CC BY 4.0).

python -m examples.mbpp                        # writes runs/mbpp/train.jsonl, validation.jsonl and test.jsonl
python -m examples.mbpp --data mbpp.jsonl      # from a copy that you have
"""

import hashlib
import http.client
import json
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from plain_grpo import cli
from plain_grpo.errors import UserError
from plain_grpo.tasks.data_files import read_records

URL = "https://raw.githubusercontent.com/google-research/google-research/master/mbpp/mbpp.jsonl"
SHA256 = "ccf64ceae9c5403bf50a044cb6d505bfd2a2963ee58338ba268fd65beab92a9f"
CREDIT = "MBPP is by Austin et al. (2021), Program Synthesis with Large Language Models, Google Research, CC BY 4.0."
SPLITS = {"train": range(601, 975), "validation": range(511, 601), "test": range(11, 511)}  # 1 to 10 are for prompts


def download() -> list[dict]:
    way_out = f"Or save {URL} yourself, and pass --data FILE."
    try:
        with urllib.request.urlopen(URL, timeout=30) as response:
            content = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"could not download MBPP ({error}). Check the network. {way_out}") from error
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise UserError(f"the download of MBPP has the wrong SHA-256. Try again. {way_out}")
    return [json.loads(line) for line in content.splitlines()]


def read(path: Path) -> list[dict]:
    records = list(read_records(path, "answer"))
    for place, row in records:
        if not isinstance(row.get("task_id"), int) or "test_list" not in row:
            raise UserError(f"{place}: not a row of MBPP, which has a number in `task_id` and a `test_list`.")
    return [row for _, row in records]


def build(data: str | None, folder: Path) -> None:
    """The authors' split, with the rows as they are published."""
    rows = read(Path(data)) if data else download()
    folder.mkdir(parents=True, exist_ok=True)
    for name, task_ids in SPLITS.items():
        problems = [row for row in rows if row["task_id"] in task_ids]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))
        print(f"wrote {len(problems)} problems to {folder / name}.jsonl")
    print(CREDIT)


@dataclass
class Flags:
    data: str | None = None  # MBPP's file, mbpp.jsonl; unset, it is downloaded
    output_dir: str = "runs/mbpp"  # where the three files go


if __name__ == "__main__":
    cli.run_command(lambda: build((flags := Flags(**cli.parse(None, __doc__, Flags))).data, Path(flags.output_dir)))
