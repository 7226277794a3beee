"""Whether a saved run is the one that the settings ask for, and what it settled when it started."""

import hashlib
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

from plain_grpo import console, parallel
from plain_grpo.config import C, Config, FunctionName, as_list
from plain_grpo.config_files import PATHS, real, run_settings
from plain_grpo.errors import UserError
from plain_grpo.files import read_json
from plain_grpo.run.folder import TASK_SETTINGS, settings_of
from plain_grpo.tasks.prompts import make_problems
from plain_grpo.tasks.sft_targets import with_replies
from plain_grpo.tasks.tokenized import Environment, digest, load_task, model_environment, split_digest
from plain_grpo.user_code import imported_neighbours, names_a_function, origin
from rollout import Task

MAY_CHANGE = {
    "max_steps", "num_train_epochs", "slots", "microbatch_tokens", "fsdp", "gradient_checkpointing", "cuda_graphs",
    "device", "output_dir", "resume", "save_every", "save_total_limit", "report_to", "log_samples", "eval_every",
    "keep_best", "export_dtype", "config", "tool_threads", "tool_timeout", "sampler_ranks", "compile", "merge_lora",
    "code_sandbox", "check_rewards", "accept_edits", "microbatch_completions", "share_prompts",
    "data", "eval_data",  # the files may move: it is their content that is compared
    "hold_out", "chat_template_date",  # these two show in the fingerprints of the data and of the prompts
}  # fmt: skip
# These may change too, unless best/ holds a model that was measured with them.
_MEASURE = ("eval_size", "eval_temperature", "eval_generations", "accuracy_reward")


def settle(cfg: C) -> C:
    """Fill in the settings that depend on when and how a run started. A resumed run keeps its own."""
    today, hold_out = date.today(), cfg.eval_every > 0
    path = Path(cfg.output_dir or "") / "config.json"
    if cfg.resume and cfg.output_dir and path.is_file() and "plain_grpo_format" in (run := read_json(path)):
        started = run.get("chat_template_date")  # without one, take the day on which this file was written
        today = date.fromisoformat(started) if started else date.fromtimestamp(path.stat().st_mtime)
        hold_out = run["eval_every"] > 0 if run.get("hold_out") is None else run["hold_out"]
        cfg = replace(cfg, split_rules=run.get("split_rules", 1))
    return replace(
        cfg,
        chat_template_date=cfg.chat_template_date or parallel.gather(today.isoformat())[0],
        hold_out=hold_out if cfg.hold_out is None else cfg.hold_out,
    )


def check_same_run(folder: Path, saved: Path, cfg: Config, fingerprint: dict[str, str]) -> None:
    """`saved` is a checkpoint's state.json, or the run's config.json."""
    defaults, now = asdict(type(cfg)()), asdict(cfg)
    state = read_json(saved)
    before = defaults | {"split_rules": 1} | state.get("settings", state)  # newer settings had their defaults
    located, old = defaults | run_settings(saved), state["fingerprint"]

    free = MAY_CHANGE | (set() if cfg.keep_best and (folder / "best").exists() else set(_MEASURE))
    free = free | {name for name in ("model", "reference_model") if name in old and old[name] == fingerprint.get(name)}
    changed = [
        name
        for name, value in now.items()
        if name not in free and value != before[name] and not (name in PATHS and real(value) == real(located[name]))
    ]
    contents = ["data", "eval_data", "model", "reference_model", "chat_template"]
    contents = [name for name in contents if name in old.keys() & fingerprint]
    contents = [name for name in contents if old[name] != fingerprint[name]]
    if "eval_data" in contents and (
        cfg.eval_size != before["eval_size"] or not (cfg.eval_every and before["eval_every"])
    ):
        contents.remove("eval_data")
    if contents and not changed:  # these change the prompts only in some runs
        causes = ("eval_size", "hold_out", "keep_best") if "data" in contents else ("chat_template_date",)
        changed = [name for name in causes if now[name] != before[name] and name in state.get("settings", state)]
    if "data" in contents and "chat_template" in contents:
        contents.remove("chat_template")

    changes = [f"--{name} was {before[name]} and is now {now[name]}" for name in changed]
    changes = changes or [
        f"the content of --{name} ({now[name] or _owner(name, cfg)}) has changed" for name in contents
    ]
    if changes:
        raise UserError(f"cannot resume {folder}: {'; '.join(changes)}. Put that back, or choose another --output_dir.")
    if saved.name == "state.json":  # without a checkpoint, the run starts again
        check_edits(folder, old, cfg, fingerprint)
        if "split_rules" not in state["settings"]:
            console.say(
                "notice: an earlier release saved this run. It keeps its settings and its split of the data. The other "
                f"changes that CHANGELOG.md lists apply from step {state['counters']['step'] + 1} on"
            )
    if cfg.max_steps != before["max_steps"] and (cfg.lr_scheduler_type != "constant" or cfg.warmup_ratio):
        console.say(
            f"notice: the run had {before['max_steps']} steps and now has {cfg.max_steps}. From here on, the learning "
            "rate is that of a schedule over the new length"
        )


def _owner(name: str, cfg: Config) -> Any:
    return f"that of {cfg.model}" if name == "chat_template" else cfg.data


# ---------------------------------------------------------------------------------------------------------------------
# Whether data that a command takes over from a run is still that run's data.

_OTHER_ROWS = {"task", "data", "eval_data", "answer_column", "prompt_column"}  # flags that ask for other data


def check_runs_data(flags: dict[str, Any], models: list[str], cfg: Config, env: Environment, task: Task) -> None:
    """`flags` are those that were given. A file of the same name is not enough: the fingerprints must match."""
    if _OTHER_ROWS & flags.keys() or not (found := settings_of(models)) or task.tokenizer:
        return
    model, run = found
    defaults = Config()  # for the settings that are newer than the run
    own = replace(cfg, **{name: run.get(name, getattr(defaults, name)) for name in (*TASK_SETTINGS, "eval_every")})
    own = replace(own, hold_out=own.eval_every > 0 if own.hold_out is None else own.hold_out)
    if any(getattr(own, n) != getattr(cfg, n) for n in ("eval_size", "hold_out", "reward_funcs", "prompt_template")):
        task = load_task(own)  # these shape the rows, so they are read again as the run read them

    changed = None
    if not same_split(task, run):
        changed = cfg.data
    elif env.test and run["fingerprint"]["eval_data"] != digest([]):
        rows = task.test[: own.test_size]
        theirs = model_environment(replace(own, model=model), task)
        problems = make_problems(rows, "evaluation", own, theirs.tokenizer, theirs.architecture.context)
        if run["fingerprint"]["eval_data"] != digest(problem.row for problem in problems):
            changed = cfg.eval_data or cfg.data or cfg.task
    if changed:
        raise UserError(
            f"{' with '.join(map(str, as_list(changed)))} is not the data of {model}: it has changed, or is another "
            "file of that name. Start from the folder that the run started in, or name the data with --data or "
            "--eval_data."
        )


def same_split(task: Task, run: dict[str, Any]) -> bool:
    """Whether the task's training prompts are those of the run with these settings."""
    if "completion_column" in run:  # a run of grpo-sft
        task = with_replies(task, run["completion_column"], run.get("prompt_column"), bool(run.get("interaction")))
    return split_digest(task.train) == run["fingerprint"]["split"]


# ---------------------------------------------------------------------------------------------------------------------
# Whether the user's code that shapes a run is still what it was at the checkpoint.

_SETTINGS = ("task", "reward_funcs", "tools", "selection", "interaction", "environment_factory")


def code_fingerprint(cfg: Config) -> dict[str, str]:
    return {key: digest for key, _, digest in _code(cfg)}


def check_edits(folder: Path, saved: dict[str, str], cfg: Config, now: dict[str, str]) -> None:
    """`saved` and `now` are fingerprints. The second was taken when this process had just imported the code."""
    edited = dict.fromkeys(what for key, what, _ in _code(cfg) if key in saved and saved[key] != now.get(key))
    if edited and not cfg.accept_edits:
        raise UserError(
            f"cannot resume {folder}: since its last checkpoint, there are edits to {' and '.join(edited)}. "
            "Add --accept_edits to go on with them, or put the old code back."
        )
    if edited:
        console.say(f"notice: the run goes on with the edits to {' and '.join(edited)}")


def _code(cfg: Config) -> Iterator[tuple[str, str, str]]:
    """For each piece of code: a key that holds from any working folder, its name for the user, and its hash."""
    for setting in _SETTINGS:
        for i, spec in enumerate(as_list(getattr(cfg, setting))):
            for key, what, source in _sources(spec):
                digest = hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()
                yield f"{setting}/{i}/{key}", f"{what} (--{setting})", digest


def _sources(spec: str) -> Iterator[tuple[str, str, bytes]]:
    if isinstance(spec, FunctionName):  # not its whole file, which is the program, with the flags that may change
        with suppress(OSError, TypeError):  # a function that was typed into the interpreter has no source
            function = getattr(spec.function, "func", spec.function)
            source = inspect.getsource(function if hasattr(function, "__name__") else type(function))
            yield spec, spec, source.encode()
    elif path := _file(spec):
        for file in _with_neighbours(path):
            yield file.relative_to(path.parent).as_posix(), str(file), file.read_bytes()


def _file(spec: str) -> Path | None:
    """Of FILE.py, FILE.py:name or package.module:name. A built-in name or a reward model has none."""
    name = spec if spec.endswith(".py") else spec.rpartition(":")[0]
    if (path := Path(name.removesuffix(".py") + ".py").expanduser()).is_file():
        return path.resolve()
    return origin(name) if name and not name.endswith(".py") and names_a_function(spec) else None


def _with_neighbours(path: Path) -> list[Path]:
    """The file and what it imports from beside it. With a relative import, that may be any file of its package."""
    package = path.parent.rglob("*.py") if re.search(rb"(?m)^\s*from \.", path.read_bytes()) else ()
    return sorted({path, *imported_neighbours(path), *package})
