"""Run folders of earlier releases. This is the only file that knows how they differ from today's.

A run is known by its rows and its prompts, so it goes on under the rules by which they were made. `split_rules` in its
config.json says which: 1, or no such key, for 5017691 and 317c50c; 2 for 11eec1e; 3 for today's.
"""

import io
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from copy import deepcopy
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any
from unittest.mock import patch

from plain_grpo import console, user_code
from plain_grpo.config import Config
from plain_grpo.engine import library_model
from plain_grpo.engine.rounding import LossScaler
from plain_grpo.files import read_json, read_log
from plain_grpo.tasks import data_files, prompts, sources, splits, tokenized
from plain_grpo.tasks.episodes import tools
from plain_grpo.tasks.tokenized import load_task
from rollout import NAMED, Reward, Row, Task, Tokenizer, by_authority

RULES = 3  # those in force. `follow` sets it back
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_for_the_template = prompts._for_the_template


def follow(run: dict[str, Any], until: ExitStack = user_code.to_close) -> None:
    """Put the rules of this stored run in the place of today's, by default until the command ends."""
    rules = run.get("split_rules", 1)
    changes: list[tuple[Any, str, Any]] = []
    if rules < 3:
        changes += [(data_files, "encoding_of", _unicode_or_western), (tokenized, "teachers_stops", lambda *both: [])]
        changes += [(library_model, "can_adapt", lambda model, name: True)]
    if rules == 1:
        changes += [
            (sources, "_refuse_doubtful", lambda folder, files: None),
            (splits, "_slice_key", lambda row, cfg: str(row["prompt"])),
            (splits, "divide", _undivided),
            (prompts, "_for_the_template", _with_calls_as_stored),
            (tools, "NO_TOOLS", ("reset", "get_reward")),
        ]
    if changes:
        console.say("notice: an earlier release made this run. It keeps its rows, and CHANGELOG.md's changes apply")
    until.enter_context(patch.dict(globals(), RULES=rules))
    for module, name, replacement in changes:
        until.enter_context(patch.object(module, name, replacement))


def _unicode_or_western(raw: bytes, is_json: bool) -> str:
    import chardet

    return chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=[*_UNICODE, "cp1252"])["encoding"] or "utf-8"


def _undivided(task: Task, train: list[Row], test: list[Row], cfg: Config) -> tuple[list[Row], list[Row]]:
    trained_on = set(splits.identities(train, cfg)) if task.test is not task.train else set()
    if count := sum(row in trained_on for row in splits.identities(test, cfg)):
        console.warn(f"train and evaluation overlap: {count} of {len(test)} evaluation prompts are also trained on")
    return train, []


def _with_calls_as_stored(given: list[dict], row: Row, around: tuple, tokenizer: Tokenizer) -> list[dict]:
    if any(message.get("tool_calls") for message in given):
        return prompts.without_nulls(prompts._conversation(given, row, *around), in_arguments_too=True)
    return _for_the_template(given, row, around, tokenizer)


def to_store(cfg: Config) -> dict[str, Any]:
    return asdict(cfg) | {"split_rules": RULES}


def trained_on(run: dict[str, Any]) -> list[str]:
    """What split.json would say of a run that wrote none. It raises a UserError if the data is gone."""
    cfg = Config(**{f.name: run[f.name] for f in fields(Config) if f.name in run and f.name != "reward_funcs"})
    with ExitStack() as undo, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # it has said it all
        follow(run, undo)
        task = load_task(cfg)
        return splits.identities(splits.divide(task, list(task.train), list(task.test), cfg)[0], cfg)


def checkpoint_files(path: Path, state: dict[str, Any]) -> dict[str, str | None]:
    """Each file's hash. The first checkpoints have no list, and their state tells which files they must have."""
    names = ["policy", "adam_step", "adam_exp_avg", "adam_exp_avg_sq"]
    names += ["reference"] * bool(state["settings"]["beta"] and not state["settings"]["lora_rank"])
    names += ["sampler"] * (state["counters"]["version"] != state["counters"]["step"])
    return state.get("files") or dict.fromkeys(
        [f"{n}.safetensors" for n in names] + ["rollout.json"] * ("+" in path.name)
    )


def optimizer_record(path: Path) -> dict[str, Any]:
    adamw = dict(kind="AdamW", keys=["step", "exp_avg", "exp_avg_sq"], state={}, groups=[], inner=0)
    return read_json(path) if path.exists() else adamw


def counters(state: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint. Those from before fp16 have no loss scale."""
    return asdict(LossScaler()) | state["counters"]


def rollout(data: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint. All its groups were sampled in its own step, one for each prompt."""
    if "sampled" in data:
        return data
    groups = deepcopy(data["groups"] + data["dropped"])
    updates = [update | {"fresh_tokens": update.get("tokens", 0)} for update in data["updates"]]
    return data | dict(sampled=groups, prompts_used=len(groups) + data.get("retired", 0), updates=updates)


def completion(data: dict[str, Any]) -> dict[str, Any]:
    """Of a checkpoint's rollout. It said which reward decides, and had an episode's fields in any run."""
    if "right" not in data and data["rewards"]:
        value = data["rewards"][data.get("verdict") or next(iter(data["rewards"]))]
        right = {1: True, 0: False}.get(value) if data.get("unnamed") else (value or 0) > 0.5
        data |= dict(verdict=None, right=None) if value is None else dict(right=right)
    gone = ("for_rewards", "unnamed", *(("turns", "calls", "failures") if data.get("mask") is None else ()))
    return {name: value for name, value in data.items() if name not in gone}


def best_note(note: dict[str, Any], folder: Path, rewards: list[Reward]) -> dict[str, Any]:
    """The first best/ was chosen when the first reward was the verdict, and its reward is only in the log."""
    if "reward" not in note:
        logged = [r for r in read_log(folder / "metrics.jsonl") if r["step"] == note["step"] and "eval/reward" in r]
        note["reward"] = logged[0]["eval/reward"] if logged else None
        if (first := by_authority(rewards)[0]) is not rewards[0] and first.authority != NAMED:
            console.say(f"notice: the verdict is now `{first.name}`, so best/ is compared by eval/reward")
            note["accuracy"] = None
    return note


def read_samples(path: Path) -> Iterator[dict]:
    """The lines of a log of samples, with the keys that the first ones lack."""
    settings = path.with_name("config.json")
    named = read_json(settings).get("accuracy_reward") if settings.exists() else None
    for line in read_log(path):
        if "right" not in line:
            mark = line["rewards"].get(named, next(iter(line["rewards"].values())))
            line["right"] = None if mark is None else mark > 0.5
            line["problem"] = f"{zlib.crc32(json.dumps(line['prompt']).encode()):08x}"
            line["ended"] = "stop" if line["finished"] else "length limit"
        yield line
