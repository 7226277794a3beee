"""report.html: the logs of one or more runs as JSON, inside the template page.html, which has all of the script."""

import heapq
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from plain_grpo.files import WARNINGS, read_json, read_log, write_then_rename
from plain_grpo.logs import curves
from plain_grpo.tasks.mixture import SOURCE

SAMPLE_BYTES = 14_000_000  # of the groups on a page. Each run gets an equal share
VERDICT_BYTES = 3_000_000  # and of its table of held-out problems
POINTS = 200  # of a curve. A longer one is averaged over stretches of steps

Group = list[dict]  # the lines of a log that share a step and a prompt


def write_page(
    folders: list[Path], path: Path, by: str = "step", metrics: Sequence[str] = (),
    steps: Sequence[float] = (0, math.inf), problems: Collection[str] = (), read_samples: Callable = read_log,
) -> None:  # fmt: skip
    """It holds the groups from the first to the last of `steps` and, if `problems` are named, only theirs."""

    def wanted(line: dict) -> bool:
        return steps[0] <= line["step"] <= steps[1] and (not problems or line["problem"] in problems)

    series = [curves.read_series(folder, by) for folder in folders]
    panels = curves.panels_of(series, metrics)
    drawn = {name + end for names in panels.values() for name in names for end in ("", "_low", "_high")}
    runs = [
        _run(folder, wanted, 1 / len(folders), read_samples)
        | {"series": {n: _thinned(of[n]) for n in drawn & of.keys()}}
        for folder, of in zip(folders, series)
    ]
    data = _json(dict(runs=runs, panels=list(panels.items()), axis=curves.AXES[by][1]))
    with write_then_rename(path) as partial:
        partial.write_text(Path(__file__).with_suffix(".html").read_text("utf-8").replace("{{DATA}}", data), "utf-8")


def _json(value: Any) -> str:
    """With no < in it, so that no text can end the script element that holds it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _thinned(points: list[tuple[float, float]]) -> list[list[float]]:
    finite = np.array([point for point in points if math.isfinite(point[1])], dtype=float).reshape(-1, 2)
    return [part.mean(0).tolist() for part in np.array_split(finite, POINTS) if len(part)]


def _run(folder: Path, wanted: Callable[[dict], bool], share: float, read_samples: Callable) -> dict[str, Any]:
    settings = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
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

    warnings = {line["text"]: line for line in read_log(folder / WARNINGS)}  # a resumed run repeats some
    return dict(
        name=str(folder),
        settings={name: _as_text(value) for name, value in settings.items() if name != "fingerprint"},
        warnings=list(warnings.values())[:100] if (folder / WARNINGS).exists() else None,
        groups=kept,
        logged=logged.total(),
        problems=listed,
        problems_left_out=len(problems) - len(listed),
    )


def _hash(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _completed(line: dict, log: str) -> dict:
    line.setdefault("split", "training" if log == "samples.jsonl" else "held-out")
    line.setdefault("source", line.get("extra", {}).pop(SOURCE, None))
    return line


def _held_out_problems(groups: Iterable[Group]) -> dict[str, dict]:
    """Each one's share of right answers at each evaluation, and its place in the queue for room on the page."""
    problems: dict[str, dict] = {}
    verdicts: dict[str, dict[int, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        first = group[0]
        problems.setdefault(first["problem"], dict(problem=first["problem"], prompt=first["prompt"]))
        verdicts[first["problem"]][first["step"]] += [line["right"] for line in group if line["right"] is not None]
    for name, problem in problems.items():
        right = {step: round(sum(each) / len(each), 3) for step, each in verdicts[name].items() if each}
        unchanged = not right or right[min(right)] == right[max(right)]
        problem.update(right=right, rank=(unchanged, _hash(name)))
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
        notes = line.get("extra", {}) | {
            n: line[n] for n in ("overlong_penalty", "tool_failures", "left_out") if line.get(n)
        }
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
    about = {name: first.get(name) for name in ("step", "split", "problem", "source", "prompt", "dropped")}
    answer = None if first.get("answer") is None else _as_text(first["answer"])
    return about | dict(answer=answer, completions=list(alike.values()))


def _name_by_question(items: list[dict]) -> None:
    """A prompt's question is what is left without the lines and tags that all prompts start and end with."""
    prompts = list({item["prompt"] for item in items})
    shared = map(commonprefix, (prompts, [prompt[::-1] for prompt in prompts]))
    head, tail = (max(map(text.rfind, "\n<>")) + 1 for text in shared)
    for item in items:
        prompt = item["prompt"]
        item["question"] = prompt[head : len(prompt) - tail].strip()[:160] or prompt[-160:]
