"""Score the kept GSM8K test completions again, from their text alone.

python -m studies.gsm8k_scores                           # those in docs/logs/gsm8k
python -m studies.gsm8k_scores --evaluation runs/test    # first replace them by those of grpo-evaluate
"""

import gzip
import json
import re
from dataclasses import dataclass
from pathlib import Path

from plain_grpo import cli
from plain_grpo.config import Config
from plain_grpo.files import read_log
from plain_grpo.logs.statistics import Interval, rate_difference, rate_interval
from plain_grpo.tasks import gsm8k
from plain_grpo.tasks.answers import DIGITS, same_answer, strip_markup
from rewards import gold_answer, is_correct

KEPT = Path(__file__).parent.parent / "docs" / "logs" / "gsm8k" / "completions.jsonl.gz"


@dataclass
class Flags:
    evaluation: str | None = None  # the folder of an evaluation of two models, with one sample a question
    data: str | None = None  # GSM8K's files, if they are not to be downloaded


def keep(evaluation: Path) -> None:
    """Without GSM8K's own text. `group` is the question's place in the test set, from 0."""
    lines = (line for line in read_log(evaluation / "samples.jsonl") if line["kind"] == "sampled")
    kept = [{name: line[name] for name in ("model", "group", "completion", "finished")} for line in lines]
    KEPT.write_bytes(gzip.compress("".join(json.dumps(line) + "\n" for line in kept).encode(), mtime=0))


def read_kept() -> list[dict]:
    return [json.loads(line) for line in gzip.decompress(KEPT.read_bytes()).splitlines()]


def in_last_sentence(line: dict, answer: str) -> bool:
    """Whether the answer is in the last sentence that has a number. "$75 over 30 days" is then as right as \\boxed{75}.

    So a model gains little here by its format alone. A line break ends a sentence too, and a cut-off text is wrong.
    """
    sentences = map(strip_markup, re.split(r"(?<=[.!?])\s+|\n", line["completion"]))
    with_numbers = [numbers for text in sentences if (numbers := re.findall(rf"(?:(?<![\w)])-)?(?:{DIGITS})", text))]
    return line["finished"] and any(same_answer(n, gold_answer(answer)) for last in with_numbers[-1:] for n in last)


def scores(lines: list[dict], answers: list[str]) -> dict[str, tuple[Interval, Interval, Interval]]:
    """Each measure before, after, and as a paired difference."""

    def right(line: dict, strict: bool) -> bool:
        return is_correct(line["completion"], answers[line["group"]], strict=strict or not line["finished"])

    pairs = list(zip(lines[: len(lines) // 2], lines[len(lines) // 2 :]))
    finished = [pair for pair in pairs if all(line["finished"] for line in pair)]
    measures = {
        "lenient": [[right(line, False) for line in pair] for pair in pairs],
        "in the last sentence": [[in_last_sentence(line, answers[line["group"]]) for line in pair] for pair in pairs],
        "strict": [[right(line, True) for line in pair] for pair in pairs],
        "truncated": [[not line["finished"] for line in pair] for pair in pairs],
        f"lenient, on the {len(finished)} that both finish": [[right(x, False) for x in pair] for pair in finished],
    }
    table = {}
    for name, values in measures.items():
        before, after = ([float(pair[side]) for pair in values] for side in (0, 1))
        table[name] = rate_interval(before), rate_interval(after), rate_difference(before, after)
    return table


def main(flags: Flags) -> None:
    if flags.evaluation:
        keep(Path(flags.evaluation))
    answers = [row["answer"] for row in gsm8k.load(Config(data=flags.data)).test]
    print(f"{'':40}{'before':24}{'after':24}paired difference")
    for name, cells in scores(read_kept(), answers).items():
        print(f"{name:40}" + "".join("{:.3f} [{:.3f}, {:.3f}]".format(*cell).ljust(24) for cell in cells))


if __name__ == "__main__":
    cli.run_command(lambda: main(Flags(**cli.parse(None, __doc__, Flags))))
