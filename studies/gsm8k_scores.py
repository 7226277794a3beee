"""Score the kept answers to GSM8K's test questions again, from their text alone.

python -m studies.gsm8k_scores                                      # those in docs/logs/gsm8k
python -m studies.gsm8k_scores --test runs/test --eight runs/eight    # first replace them by those of grpo-evaluate
"""

import gzip
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from plain_grpo import cli
from plain_grpo.config import Config
from plain_grpo.files import read_json, read_log
from plain_grpo.logs.statistics import Interval, majority_at_k, mean_interval, pass_at_k, rate_difference, rate_interval
from plain_grpo.run.evaluation import vote
from plain_grpo.tasks import gsm8k
from plain_grpo.tasks.answers import DIGITS, same_answer, strip_markup
from rewards import gold_answer, is_correct

LOGS = Path(__file__).parent.parent / "docs" / "logs" / "gsm8k"
TEST = LOGS / "completions.jsonl.gz"  # from each model, a greedy and a sampled answer to every question
EIGHT = LOGS / "eight_answers.jsonl.gz"  # and 8 sampled answers to each of the first 100
FIRST_UNSEEN = 660  # the questions before this one were scored while the recipe was being chosen
KS = (1, 2, 4, 8)

Group = list[dict]  # one model's answers to one question, at one temperature
Row = tuple[Interval, Interval, Interval]  # a measure before training, after it, and as a paired difference


@dataclass
class Flags:
    test: list[str] = field(default_factory=list)  # folders of grpo-evaluate, with the untrained model first
    eight: list[str] = field(default_factory=list)  # the same, with 8 samples of a question
    data: str | None = None  # GSM8K's files, if they are not to be downloaded


def keep(evaluations: list[str], path: Path) -> None:
    """Without GSM8K's own text. `group` is the question's place in the test set, from 0."""
    kept = []
    for folder in map(Path, evaluations):
        temperatures = {"greedy": 0.0, "sampled": read_json(folder / "evaluation.json")["settings"]["temperature"]}
        for line in read_log(folder / "samples.jsonl"):
            fields = {name: line[name] for name in ("model", "group", "completion", "finished")}
            kept.append(fields | {"temperature": temperatures[line["kind"]]})
    path.write_bytes(gzip.compress("".join(json.dumps(line) + "\n" for line in kept).encode(), mtime=0))


def read_kept(path: Path, temperature: float, data: str | None) -> tuple[list[Group], list[Group]]:
    """The untrained model's groups and the trained one's. Each line gets its question's right `answer`."""
    questions = gsm8k.load(Config(data=data)).test
    models: dict[str, dict[int, Group]] = {}
    for line in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
        if line["temperature"] == temperature:
            line["answer"] = questions[line["group"]]["answer"]
            models.setdefault(line["model"], {}).setdefault(line["group"], []).append(line)
    before, after = models.values()
    return list(before.values()), [after[question] for question in before]


def by_last_number(line: dict) -> bool:
    """The reward that was trained on: the marked answer, or without one the last number. A cut-off text is wrong."""
    return line["finished"] and is_correct(line["completion"], line["answer"], strict=False)


def in_last_sentence(line: dict) -> bool:
    """Whether the answer is in the last sentence that has a number. "$75 over 30 days" is then as right as \\boxed{75}.

    So a model gains little here by its format alone. A line break ends a sentence too, and a cut-off text is wrong.
    """
    sentences = map(strip_markup, re.split(r"(?<=[.!?])\s+|\n", line["completion"]))
    with_numbers = [numbers for text in sentences if (numbers := re.findall(rf"(?:(?<![\w)])-)?(?:{DIGITS})", text))]
    last = with_numbers[-1] if with_numbers else []
    return line["finished"] and any(same_answer(number, gold_answer(line["answer"])) for number in last)


def compared(before: list[float], after: list[float]) -> Row:
    return rate_interval(before), rate_interval(after), rate_difference(before, after)


def accuracies(before: list[Group], after: list[Group]) -> dict[str, Row]:
    """Of one answer to each question."""
    measures: dict[str, Callable[[dict], bool]] = {
        "in the last sentence": in_last_sentence,
        "by the last number": by_last_number,
        "cut off": lambda line: not line["finished"],
    }
    return {
        name: compared([float(of(line)) for (line,) in before], [float(of(line)) for (line,) in after])
        for name, of in measures.items()
    }


def gain_by_format(before: list[Group], after: list[Group]) -> Interval:
    """How much more the model gains by the last number than in the last sentence."""

    def lost_to_format(line: dict) -> int:
        return in_last_sentence(line) - by_last_number(line)

    return mean_interval([lost_to_format(old) - lost_to_format(new) for (old,), (new,) in zip(before, after)])


def at_k(before: list[Group], after: list[Group]) -> dict[str, Row]:
    """A vote needs one answer from each text, so maj@k can only go by the last number."""

    def measures(group: Group) -> dict[str, float]:
        right, in_sentence = list(map(by_last_number, group)), list(map(in_last_sentence, group))
        votes = [vote(line["completion"], line["finished"]) for line in group]
        return (
            {f"pass@{k}": pass_at_k(len(group), sum(right), k) for k in KS}
            | {f"maj@{k}": majority_at_k(votes, right, k) for k in KS}
            | {f"pass@{k}, in the last sentence": pass_at_k(len(group), sum(in_sentence), k) for k in KS}
        )

    old, new = list(map(measures, before)), list(map(measures, after))
    return {name: compared([scores[name] for scores in old], [scores[name] for scores in new]) for name in old[0]}


def in_points(interval: Interval) -> str:
    return "{:.1f} [{:.1f}, {:.1f}]".format(*(100 * share for share in interval))


def show(title: str, table: dict[str, Row]) -> None:
    print(f"\n{title:40}{'before':22}{'after':22}paired difference")
    for name, row in table.items():
        print(f"{name:40}" + "".join(in_points(cell).ljust(22) for cell in row))


def main(flags: Flags) -> None:
    if flags.test:
        keep(flags.test, TEST)
    if flags.eight:
        keep(flags.eight, EIGHT)
    for kind, temperature in (("greedy", 0), ("sampled", 1)):
        before, after = read_kept(TEST, temperature, flags.data)
        show(f"{kind}, on all {len(before)}", accuracies(before, after))
        print(f"the gain by format: {in_points(gain_by_format(before, after))}")
        before, after = before[FIRST_UNSEEN:], after[FIRST_UNSEEN:]
        show(f"{kind}, on the last {len(before)}", accuracies(before, after))
    before, after = read_kept(EIGHT, 1, flags.data)
    show(f"8 samples, on the first {len(before)}", at_k(before, after))


if __name__ == "__main__":
    cli.run_command(lambda: main(Flags(**cli.parse(None, __doc__, Flags))))
