"""report.html: the logs of one or more runs as JSON, joined with the files of template/, which draw them."""

import heapq
import json
import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from plain_grpo.errors import UserError
from plain_grpo.files import WARNINGS, read_log, write_then_rename
from plain_grpo.logs import comparison, curves
from plain_grpo.tasks.mixture import SOURCE

SAMPLE_BYTES = 14_000_000  # of the groups on a page. Each run gets an equal share
VERDICT_BYTES = 3_000_000  # and of its table of held-out problems
TEMPLATE = Path(__file__).with_name("template")  # page.html names each of the other files as {{FILE}}
_MARKS = ("tool_failures", "left_out", "replayed")  # of a completion, shown where they are set

Group = list[dict]  # the lines of a log that share a step and a prompt


def write_page(
    folders: list[Path], path: Path, by: str = "step", metrics: Sequence[str] = (),
    steps: Sequence[float] = (0, math.inf), problems: Collection[str] = (), read_samples: Callable = read_log,
) -> None:  # fmt: skip
    """It holds the groups from the first to the last of `steps` and, if `problems` are named, only theirs."""
    seen = set()

    def wanted(line: dict) -> bool:
        seen.add(line["problem"])
        return steps[0] <= line["step"] <= steps[1] and (not problems or line["problem"] in problems)

    series = [curves.read_series(folder, by) for folder in folders]
    panels = curves.panels_of(series, metrics, compared=len(folders) > 1)
    windows = {name: curves.window_of(series, name) for names in panels.values() for name in names}
    runs = [
        dict(name=str(folder), difference=difference)
        | _about(folder)
        | _curves(folder, by, windows)
        | _samples(folder, wanted, 1 / len(folders), read_samples)
        for folder, difference in zip(folders, comparison.differences(folders))
    ]
    if unknown := [problem for problem in problems if problem not in seen]:
        raise UserError(f"no run has logged the problem {unknown[0]}. An id is the `problem` of a logged sample.")
    data = _json(dict(runs=runs, panels=list(panels.items()), windows=windows, axis=curves.AXES[by][1]))

    def part(placeholder: re.Match) -> str:
        return data if placeholder[1] == "DATA" else (TEMPLATE / placeholder[1]).read_text("utf-8")

    with write_then_rename(path) as partial:
        partial.write_text(re.sub(r"{{(.+?)}}", part, (TEMPLATE / "page.html").read_text("utf-8")), "utf-8")


def _json(value: Any) -> str:
    """With no < in it, so that no text can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _as_text(value: Any) -> str:
    if isinstance(value, float):
        value = float(f"{value:.12g}")  # or a sum that should be -1 shows as -0.9999999999999998
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _about(folder: Path) -> dict[str, Any]:
    record = comparison.read_record(folder)
    warnings = {line["text"]: line for line in read_log(folder / WARNINGS)}  # a resumed run repeats some
    reached = {"step": 0, "total_tokens": 0}
    for row in read_log(folder / "metrics.jsonl"):
        reached = {name: row.get(name, value) for name, value in reached.items()}
    return dict(
        settings={name: _as_text(value) for name, value in record.items()},
        warnings=list(warnings.values())[:100] if (folder / WARNINGS).exists() else None,
        reached=reached,
    )


def _curves(folder: Path, by: str, windows: dict[str, int]) -> dict[str, Any]:
    """Every logged value as [step, value], each step's place on the x axis, and any moving averages."""
    series = curves.read_series(folder, "step")
    drawn = [name + end for name in windows for end in ("", "_low", "_high") if name + end in series]
    averages = {}
    for name, window in windows.items():
        if window > 1 and name in series:
            steps, values = zip(*series[name])
            averages[name] = _rounded(zip(steps, curves.smoothed(values, window)))
    return dict(
        series={name: _rounded(series[name]) for name in drawn},
        averages=averages,
        x={step: x for x, step in curves.read_series(folder, by).get("step", [])},
    )


def _rounded(points: Iterable[tuple[float, float]]) -> curves.Points:
    """To half the size, and to more digits than the page shows."""
    return [(step, float(f"{value:.8g}")) for step, value in points]


def _samples(folder: Path, wanted: Callable[[dict], bool], share: float, read_samples: Callable) -> dict[str, Any]:
    logged: Counter[str] = Counter()

    def groups(log: str) -> Iterator[Group]:
        lines = (_completed(line, log) for line in read_samples(folder / log))
        logged[log] = 0
        for _, same in groupby(lines, key=lambda line: (line["step"], line["split"], line["group"])):
            logged[log] += len(group := list(same))
            if wanted(group[0]):
                yield group

    # A held-out problem comes with all of its evaluations, and those whose result changed come first.
    problems = _held_out_problems(groups("eval_samples.jsonl"))
    held_out = ((problems[group[0]["problem"]]["rank"], group) for group in groups("eval_samples.jsonl"))
    room = share * SAMPLE_BYTES
    kept = _first_that_fit(held_out, _for_the_page, room / 2 if any(read_log(folder / "samples.jsonl")) else room)
    # Of training, every step's first group comes before any step's second, and the steps come in a random order.
    by_step = groupby(groups("samples.jsonl"), key=lambda group: group[0]["step"])
    training = (((place, _hash(step)), group) for step, of_step in by_step for place, group in enumerate(of_step))
    kept = _first_that_fit(training, _for_the_page, room - len(_json(kept))) + kept
    listed = _first_that_fit(((p.pop("rank"), p) for p in problems.values()), dict, share * VERDICT_BYTES)
    _name_by_question(kept + listed)
    for problem in listed:
        del problem["prompt"]
    return dict(groups=kept, logged=logged.total(), problems=listed, problems_left_out=len(problems) - len(listed))


def _hash(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _completed(line: dict, log: str) -> dict:
    line.setdefault("split", "training" if log == "samples.jsonl" else "held-out")
    line.setdefault("source", line.get("extra", {}).pop(SOURCE, None))
    return line


def _held_out_problems(groups: Iterable[Group]) -> dict[str, dict]:
    """Each one's [right, judged] answers at each evaluation, and its place in the queue for room on the page."""
    problems: dict[str, dict] = {}
    verdicts: dict[str, dict[int, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        first = group[0]
        problems.setdefault(first["problem"], dict(problem=first["problem"], prompt=first["prompt"]))
        verdicts[first["problem"]][first["step"]] += [line["right"] for line in group if line["right"] is not None]
    for name, problem in problems.items():
        results = {step: (sum(each), len(each)) for step, each in verdicts[name].items() if each}
        shares = [right / judged for right, judged in results.values()]
        unchanged = not shares or shares[0] == shares[-1]
        problem.update(results=results, rank=(unchanged, _hash(name)))
    return problems


def _first_that_fit(ranked: Iterable[tuple[tuple, Any]], convert: Callable[[Any], dict], room: float) -> list[dict]:
    """The items of the lowest ranks that fit in `room` bytes, converted, in their own order. No more are ever held."""
    heap: list[tuple[tuple, int, int, dict]] = []  # the highest rank is on top
    used, too_high = 0, (math.inf,)
    for place, (rank, item) in enumerate(ranked):
        if rank > too_high:
            continue
        size = len(_json(item := convert(item))) + 200  # and its question
        if size > room:
            continue
        heapq.heappush(heap, (tuple(-x for x in rank), -place, size, item))
        used += size
        while used > room:
            negated, _, size, _ = heapq.heappop(heap)
            used, too_high = used - size, tuple(-x for x in negated)
    return [item for _, _, _, item in sorted(heap, key=lambda entry: -entry[1])]


def _for_the_page(group: Group) -> dict[str, Any]:
    """Completions that are the same in every way are shown once, with their number."""
    alike: dict[str, dict] = {}
    for line in group:
        c = {name: line.get(name) for name in ("reward", "rewards", "advantage", "right", "finished", "ended")}
        if line.get("overlong_penalty"):
            c["rewards"] = line["rewards"] | {"overlong_penalty": line["overlong_penalty"]}
        notes = line.get("extra", {}) | {name: line[name] for name in _MARKS if line.get(name)}
        c |= dict(notes={name: _as_text(value) for name, value in notes.items()}, length=len(line["completion_ids"]))
        c = alike.setdefault(json.dumps([c, line["completion"], line["completion_ids"]]), c | {"times": 0})
        c["times"] += 1
        if "tokens" in line:  # the two numbers are in hundredths
            c |= {
                name: np.nan_to_num(100 * np.abs(line[name])).round().astype(int).tolist()
                for name in ("logp", "entropy")
            }
            c |= dict(tokens=line["tokens"], mask=line.get("completion_mask"))
        else:
            c["text"] = line["completion"]
    first = group[0]
    about = {name: first.get(name) for name in ("step", "split", "group", "problem", "source", "prompt", "dropped")}
    answer = None if first.get("answer") is None else _as_text(first["answer"])
    return about | dict(answer=answer, completions=list(alike.values()))


def _name_by_question(items: list[dict]) -> None:
    """A prompt's question is what is left without the lines and tags that all prompts start and end with.

    If it still starts as another does for long, as after an instruction, it is shown from just before they part.
    """
    prompts = sorted({item["prompt"] for item in items})
    shared = map(commonprefix, (prompts, [prompt[::-1] for prompt in prompts]))
    head, tail = (max(map(text.rfind, "\n<>")) + 1 for text in shared)
    parts_at = dict.fromkeys(prompts, 0)
    for pair in pairwise(prompts):  # in sorted order, the prompt that starts most like another is next to it
        length = len(commonprefix(pair))  # noqa: RUF071, since these are no paths
        parts_at |= {prompt: max(parts_at[prompt], length) for prompt in pair}
    for item in items:
        prompt = item["prompt"]
        start = parts_at[prompt] - 30 if parts_at[prompt] - head > 60 else head
        question = prompt[start : len(prompt) - tail].strip() or prompt[-160:]
        item["question"] = "…" * (start > head) + question[:160] + "…" * (len(question) > 160)
