"""Divide GSM8K's training set for a small model: easy questions to train on, and a random 600 to choose a model by.

python -m examples.gsm8k_split                 # writes runs/gsm8k/easy.jsonl and held_out.jsonl
python train.py --config recipes/gsm8k_granite_cpu.yaml
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from plain_grpo import cli
from plain_grpo.tasks.gsm8k import locate

HELD_OUT = 600
MOST_LINES = 3  # a small model seldom solves a longer one, and a group that is all wrong teaches nothing


def is_easy(row: dict[str, str]) -> bool:
    working = row["answer"].partition("####")[0]
    return len(working.splitlines()) <= MOST_LINES


def build(gsm8k: str | None, folder: Path) -> None:
    lines = (locate(gsm8k) / "train.jsonl").read_text("utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    random.Random(0).shuffle(rows)
    held_out, rest = rows[:HELD_OUT], rows[HELD_OUT:]
    folder.mkdir(parents=True, exist_ok=True)
    for name, problems in (("easy.jsonl", list(filter(is_easy, rest))), ("held_out.jsonl", held_out)):
        (folder / name).write_text("".join(json.dumps(problem) + "\n" for problem in problems))
        print(f"wrote {len(problems)} questions to {folder / name}")


@dataclass
class Flags:
    data: str | None = None  # a folder with GSM8K's files; unset, they are downloaded
    output_dir: str = "runs/gsm8k"  # where the two files go


if __name__ == "__main__":
    cli.run_command(lambda: build((flags := Flags(**cli.parse(None, __doc__, Flags))).data, Path(flags.output_dir)))
