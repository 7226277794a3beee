"""Your own data and reward, in a run that a CPU finishes in minutes: one-step sums from GSM8K's calculator notes.

python -m examples.arithmetic                  # writes runs/arithmetic/train.jsonl and test.jsonl
python train.py --config recipes/sums_cpu.yaml
"""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

from plain_grpo import cli
from plain_grpo.config import Config
from plain_grpo.tasks.gsm8k import load

NOTE = re.compile(r"<<(\d+)([-+*/])(\d+)=(\d+)>>")  # as in "48/2 = <<48/2=24>>24 clips"


def ends_with_answer(completions: list[str], answer: list[str], finished: list[bool]) -> list[float]:
    """A reward asks for what it needs by name: the completions, any column of the data, and whether each one ended."""
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", "")) for text in completions]
    return [float(done and bool(n) and float(n[-1]) == float(a)) for n, a, done in zip(numbers, answer, finished)]


def sums(rows: list[dict]) -> list[dict[str, str]]:
    """Distinct ones, shuffled."""
    found = {f"What is {a} {op} {b}?": result for row in rows for a, op, b, result in NOTE.findall(row["answer"])}
    problems = [{"question": question, "answer": answer} for question, answer in found.items()]
    random.Random(0).shuffle(problems)
    return problems


def build(gsm8k: str | None, folder: Path) -> None:
    """No test sum is in the training file."""
    task = load(Config(data=gsm8k))
    test = sums(task.test)[:256]
    train = [problem for problem in sums(task.train) if problem not in test][:4000]
    folder.mkdir(parents=True, exist_ok=True)
    for name, problems in (("train.jsonl", train), ("test.jsonl", test)):
        (folder / name).write_text("".join(json.dumps(problem) + "\n" for problem in problems))
        print(f"wrote {len(problems)} sums to {folder / name}")


@dataclass
class Flags:
    data: str | None = None  # a folder with GSM8K's files; unset, they are downloaded
    output_dir: str = "runs/arithmetic"  # where the two files go


if __name__ == "__main__":
    cli.run_command(lambda: build((flags := Flags(**cli.parse(None, __doc__, Flags))).data, Path(flags.output_dir)))
