"""What sets runs apart: which of them are seeds of one experiment, and what to call each."""

import hashlib
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

import grpo
from plain_grpo.config import tagged
from plain_grpo.files import read_json, read_log

_OF_THE_MACHINE = ("versions", "git_commit", "ranks", "working_dir", "memory_gb", "had_a_gpu")
_NOT_COMPARED = {*tagged("free"), "seed", *_OF_THE_MACHINE} - {"max_steps"}  # of data, the fingerprint is compared


def read_record(folder: Path) -> dict[str, Any]:
    """A run's settings, with hashes of its data as fingerprint/NAME, and of each file's versions as code/FILE."""
    record = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    fingerprint, edits = record.pop("fingerprint", {}), record.pop("edits", [])
    last_step = max((row["step"] for row in read_log(folder / "metrics.jsonl")), default=0) if edits else 0
    if followed_by_a_step := [edit for edit in edits if edit["step"] < last_step]:
        record["edits"] = followed_by_a_step
    # code/ also has versions that trained nothing: those of a start that failed, and of a resume that took no step.
    trained = {str(value)[:8] for value in fingerprint.values()}
    trained -= {str(edit["now"]) for edit in edits if edit not in followed_by_a_step}
    trained |= {str(edit["was"]) for edit in edits}
    for name, versions in _versions_of_code(folder).items():  # a file that was imported late is in no fingerprint
        record[name] = "+".join(sorted((versions & trained) or versions))
    if record.get("aggregation") == "microbatch_mean":  # only this loss depends on how the update is cut
        record["microbatch"] = record.get("microbatch_completions") or f"{record['microbatch_tokens']} tokens"
    if "code/grpo.py" not in record and record.get("git_commit"):  # it is all that is known of the root files
        record["code/commit"] = record["git_commit"][:8] + record["git_commit"][40:]  # which may be "-dirty"
    others = [name for name in fingerprint if f"code/{name.split('/', 2)[-1]}" not in record]
    return record | {f"fingerprint/{name}": str(fingerprint[name])[:8] for name in others}


def _versions_of_code(folder: Path) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for file in sorted(filter(Path.is_file, folder.glob("code/*/**/*"))):
        name = "/".join(["code", *file.relative_to(folder).parts[2:]])
        found.setdefault(name, set()).add(hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:8])
    return found


def experiments(folders: list[Path]) -> list[list[Path]]:
    """The folders, with those together that differ in the seed and in nothing else that shapes a result."""
    groups: list[tuple[dict, dict[Any, Path]]] = []
    for folder in folders:
        record = read_record(folder)
        settings = {name: value for name, value in record.items() if name not in _NOT_COMPARED}
        seed = record.get("seed", 0)
        same = next((seeds for other, seeds in groups if other == settings and seed not in seeds), None)
        if same is None:
            groups.append((settings, {seed: folder}))
        else:
            same[seed] = folder
    return [list(seeds.values()) for _, seeds in groups]


def differences(folders: list[Path]) -> list[str]:
    """For each run, such as "algo=dapo, beta=0.1": what sets it apart, less what follows from something else."""
    records = [read_record(folder) for folder in folders]
    other_rows = {name for name in ("data", "eval_data") if _differs(records, f"fingerprint/{name}", [])}
    names = {name for record in records for name in record} - (_NOT_COMPARED - other_rows)
    named: list[str] = []
    # A cause comes before its effects: settings before hashes, and the data before the prompts that are made of it.
    for name in sorted(names, key=lambda name: (name != "algo", "/" in name, "chat_template" in name, name)):
        # Another path or template has another fingerprint, so a fingerprint is news only where those are the same.
        causes = [n for n in named if "/" in n or n in tagged("task") + tagged("file")]
        if _differs(records, name, causes if name.startswith("fingerprint/") else []):
            named.append(name)
    texts = []
    for record in records:
        preset = grpo.Objective(**grpo.PRESETS.get(record.get("algo", ""), {}))
        implied = asdict(preset) | {"kl_estimator": preset.kl_name} if "algo" in named else {}
        own = [name for name in named if name in record and (name, record[name]) not in implied.items()]
        texts.append(", ".join(f"{name}={record[name]!s:.60}" for name in own))
    return texts


def _differs(records: list[dict], name: str, causes: list[str]) -> bool:
    """Whether it differs between two runs that agree in all of `causes`."""
    pairs = combinations([record for record in records if name in record], 2)
    return any(a[name] != b[name] and all(a.get(cause) == b.get(cause) for cause in causes) for a, b in pairs)
