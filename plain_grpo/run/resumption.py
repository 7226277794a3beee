"""Whether a saved run is the one that the settings ask for, and what it settled when it started."""

import hashlib
import inspect
import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from plain_grpo import console, parallel, user_code
from plain_grpo.config import C, Config, FunctionName, as_list, tagged
from plain_grpo.config_files import MODELS, STARTED_FROM, real, run_settings
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.files import file_hash, keep_file, read_json
from plain_grpo.run import migrations
from plain_grpo.run.folder import ROOT, SPLIT, git_commit, memory_gb, settings_of
from plain_grpo.tasks.tokenized import Environment, digest
from plain_grpo.user_code import names_a_function, origin

# These may change on a resume, unless best/ holds a model that was measured with them.
_MEASURE = ("eval_size", "eval_temperature", "eval_top_p", "eval_generations", "accuracy_reward")


def settle(cfg: C) -> C:
    """Fill in the settings that depend on when and how a run started. A resumed run keeps its own."""
    today, hold_out = date.today(), cfg.eval_every > 0
    path = Path(cfg.output_dir or "") / "config.json"
    if cfg.resume and cfg.output_dir and path.is_file() and "plain_grpo_format" in (run := read_json(path)):
        started = run.get("chat_template_date")  # without one, take the day on which this file was written
        today = date.fromisoformat(started) if started else date.fromtimestamp(path.stat().st_mtime)
        hold_out = run["eval_every"] > 0 if run.get("hold_out") is None else run["hold_out"]
        migrations.follow(run)
        cfg = _on_the_same_machine(cfg, run)
    return replace(
        cfg,
        chat_template_date=cfg.chat_template_date or parallel.gather(today.isoformat())[0],
        hold_out=hold_out if cfg.hold_out is None else cfg.hold_out,
    )


def _on_the_same_machine(cfg: C, run: dict[str, Any]) -> C:
    """There, a run keeps what was chosen for it or by it, since each such choice changes how the result is rounded."""
    now = dict(device=cfg.device, dtype=cfg.dtype, ranks=parallel.world(), sampler_ranks=cfg.sampler_ranks)
    now["memory_gb"] = parallel.gather(memory_gb(cfg.device))[0]
    if any(run.get(name, value) != value for name, value in now.items()):
        return cfg
    kept = {name: run[name] for name in tagged("machine") if name in run and getattr(cfg, name) is None}
    if cfg.microbatch_tokens not in (None, run.get("microbatch_tokens")):  # it may have been derived from those
        kept.pop("microbatch_completions", None)
    return replace(cfg, **kept)


def contents_of(cfg: Config) -> dict[str, str]:
    """More for the fingerprint: what the settings' paths lead to, so that a resumed run knows it at any path."""
    found = {name: run_models.digest(model) for name in MODELS if (model := getattr(cfg, name))}
    for name in sorted(set(tagged("file")) - {*MODELS, *tagged("free")}):
        found[f"--{name}"] = content_of(getattr(cfg, name))
    return found


def content_of(setting: Any) -> str:
    return digest(map(_content, as_list(setting)))


def _content(value: str) -> list[str]:
    if os.path.isfile(os.path.join(value, "config.json")):  # a reward model
        return [file_hash(file) for file in sorted(Path(value).iterdir()) if file.is_file()]
    file, function = value.rsplit(":", 1) if ".py:" in value else (value, "")
    return [_hash(Path(file).read_bytes()), function] if os.path.isfile(file) else [value]


def _may_have_moved(before: Any, now: Any) -> bool:
    """Whether they differ only in paths, and not in the functions that they name."""
    return len(as_list(before)) == len(as_list(now)) and all(
        old == new or (os.path.exists(new.rsplit(":", 1)[0]) and old.partition(".py:")[2] == new.partition(".py:")[2])
        for old, new in zip(as_list(before), as_list(now))
    )


def check_same_run(folder: Path, saved: Path, cfg: Config, fingerprint: dict[str, str]) -> list[dict]:
    """`saved` is a checkpoint's state.json, or the run's config.json. Returns the edits, for config.json."""
    defaults, now = asdict(type(cfg)()), asdict(cfg)
    state = read_json(saved)
    before = defaults | state.get("settings", state)  # newer settings had their defaults
    located, old = defaults | run_settings(saved), state["fingerprint"]

    free = set(tagged("free")) | (set() if cfg.keep_best and (folder / "best").exists() else set(_MEASURE))
    changed, edits = [], {}
    for name in (name for name in now if name not in free and now[name] != before[name]):
        key, is_file = name if name in MODELS else f"--{name}", name in tagged("file")
        if is_file and (real(now[name]) == real(located[name]) or old.get(key, "") == fingerprint.get(key)):
            continue
        # Code may be edited as it moves. And where the run has no record of a content, only the user can vouch for it.
        vouched = is_file and (name in _CODE_SETTINGS or key not in old) and _may_have_moved(before[name], now[name])
        if name in tagged("editable") or vouched:
            edits[f"--{name}"] = before[name], now[name]
        else:
            changed.append(name)
    contents = ["data", "eval_data", *["model"] * bool(cfg.lora_rank), "reference_model", "chat_template"]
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
        raise UserError(
            f"cannot resume {folder}: {'; '.join(changes)}. Put that back, or start a new run from its weights, with "
            f"--model {folder} and another --output_dir."
        )
    if cfg.max_steps != before["max_steps"] and (cfg.lr_scheduler_type != "constant" or cfg.warmup_ratio):
        console.say(
            f"notice: the run had {before['max_steps']} steps and now has {cfg.max_steps}. From here on, the learning "
            "rate is that of a schedule over the new length"
        )
    if saved.name != "state.json":  # without a checkpoint, the run starts again
        return []
    edits |= _edited_code(old, cfg)
    for key in ("--reward_funcs", "--response_template"):  # a reward model or a JSON file may change where it lies
        if old.get(key, fingerprint[key]) != fingerprint[key] and not any(key in label for label in edits):
            edits[f"the files of {key}"] = old[key][:8], fingerprint[key][:8]
    return _accept(folder, saved.parent.name, state, edits, cfg)


def _accept(folder: Path, checkpoint: str, state: dict, theirs: dict[str, tuple], cfg: Config) -> list[dict]:
    """The edits up to this checkpoint, and its own. A stop before the next one does not undo their acceptance.

    Edits to our own code are never refused, since an upgrade looks the same.
    """
    run = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    recorded, step = run.get("edits", []), state["counters"]["step"]
    changes = theirs | _edited_own_code(state["fingerprint"], (run | state).get("git_commit"))
    edits = [dict(step=step, checkpoint=checkpoint, of=of, was=was, now=now) for of, (was, now) in changes.items()]
    new = [edit for edit in edits if edit not in recorded]
    said = " and ".join(f"{edit['of']}, which was {edit['was']} and is now {edit['now']}" for edit in new)
    if any(edit["of"] in theirs for edit in new) and not cfg.accept_edits:
        raise UserError(
            f"cannot resume {folder}: since its last checkpoint, there are edits to {said}. "
            "Add --accept_edits to go on with them, or put back what the run had."
        )
    if said:
        console.say(f"notice: after step {step}, the run goes on with the edits to {said}")
    return [edit for edit in recorded if edit["checkpoint"] < checkpoint] + edits


def _owner(name: str, cfg: Config) -> Any:
    return f"that of {cfg.model}" if name == "chat_template" else cfg.data


# ---------------------------------------------------------------------------------------------------------------------
# Whether the data that a command takes over from a run is still that run's, and whether a model has trained on it.

_OTHER_ROWS = {  # flags that ask for other rows
    "task", "data", "eval_data", "answer_column", "prompt_column", "eval_size", "hold_out", "reward_funcs",
    "prompt_template",
}  # fmt: skip


def check_runs_data(flags: dict[str, Any], model: str, cfg: Config, env: Environment) -> None:
    """`flags` are those that were given. A file of the same name is not enough: the fingerprints must match."""
    if _OTHER_ROWS & flags.keys() or not (found := settings_of([model])) or not env.folder:
        return
    run, changed = found[1], None
    evaluated = env.test and run["fingerprint"]["eval_data"] != digest([]) and flags.keys().isdisjoint(tagged("task"))
    if evaluated and run["fingerprint"]["eval_data"] != env.fingerprint["eval_data"]:
        changed = cfg.eval_data or cfg.data or cfg.task
    if "completion_column" not in run and run["fingerprint"]["split"] != env.fingerprint["split"]:
        changed = cfg.data
    if changed:
        raise UserError(
            f"{' with '.join(map(str, as_list(changed)))} is not the data of {model}: it has changed, or is another "
            "file of that name. Start from the folder that the run started in, or name the data with --data or "
            "--eval_data."
        )


def warn_of_earlier_training(model: str | None, held_out: list[str]) -> list[Path]:
    """Follow --model back through the runs that made it. Returns those that trained on some of these rows."""
    visited, found = set(), []
    while held_out and model and (folder := run_models.run_of(model)) and folder.resolve() not in visited:
        visited.add(folder.resolve())
        run = run_settings(folder / "config.json")
        model, copy = run["model"], folder / STARTED_FROM / "model"
        if copy.exists() and not run_models.run_of(model):  # that run has been moved or deleted
            model = str(copy)
        try:
            has_record = (folder / SPLIT).exists()
            rows = read_json(folder / SPLIT)["train"] if has_record else migrations.trained_on(run)
        except UserError as error:
            console.say(f"notice: it is not known whether {folder} trained on held-out prompts, since {error}")
            continue
        trained_on = {row[:12] for row in rows}  # some are a problem's id, which has only so much of the hash
        if count := sum(row[:12] in trained_on for row in held_out):
            found.append(folder)
            console.warn(
                f"{count} of {len(held_out)} evaluation prompts are not held out: they are in the training data of "
                f"{folder}"
            )
    return found


# ---------------------------------------------------------------------------------------------------------------------
# Whether the code that shapes a run is still what it was at the checkpoint.

_CODE_SETTINGS = ("task", "reward_funcs", "tools", "selection", "interaction", "environment_factory")


def code_of(cfg: Config) -> dict[str, bytes]:
    """The user's code as it was loaded. A key is the setting, the value's place in it, and the file beside that."""
    code = {}
    for setting in _CODE_SETTINGS:
        for i, spec in enumerate(as_list(getattr(cfg, setting))):
            if isinstance(spec, FunctionName):  # not its whole file, which is the program, with flags that may change
                with suppress(OSError, TypeError):  # a function that was typed into the interpreter has no source
                    function = getattr(spec.function, "func", spec.function)
                    source = inspect.getsource(function if hasattr(function, "__name__") else type(function))
                    code[f"{setting}/{i}/{spec}"] = source.encode()
                if isinstance(bound := spec.function, partial):  # a list or an object may change as the run goes on
                    given = dict(enumerate(bound.args)) | bound.keywords
                    fixed = {name: value for name, value in given.items() if isinstance(value, str | int | float)}
                    code[f"{setting}/{i}/{spec}.arguments"] = _hash(repr(fixed).encode()).encode()  # they may be secret
            elif path := _file(spec):
                for file in {path, *user_code.loaded_from(path.parent).values()}:
                    code[f"{setting}/{i}/{file.relative_to(path.parent).as_posix()}"] = file.read_bytes()
    return code


def _hash(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def _read_own_code() -> dict[str, bytes]:
    """The root files whole, with any that a fork has them import, and of the package a list of its files' hashes."""
    roots = list(filter(None, map(origin, sorted(user_code.OURS - {"plain_grpo"}))))
    code = {f"root/0/{file.name}": file.read_bytes() for file in roots}
    folder = roots[0].parent
    if not any(folder.glob("*.dist-info")):  # in an install, what lies beside them is torch, and not a fork's
        for file in _imported_from(folder, roots):
            code[f"root/0/{file.relative_to(folder).as_posix()}"] = file.read_bytes()
    files = sorted((ROOT / "plain_grpo").rglob("*.py"))
    listing = "".join(f"{_hash(file.read_bytes())[:16]} {file.relative_to(ROOT).as_posix()}\n" for file in files)
    return code | {"root/0/plain_grpo.txt": listing.encode()}


def _imported_from(folder: Path, roots: list[Path]) -> list[Path]:
    """The modules and packages in `folder` that `roots` import, directly or through each other."""
    files = list(roots)
    for file in files:  # the list grows as it is read
        for name in sorted(set(user_code.imports_of(file)) - user_code.OURS - sys.stdlib_module_names):
            beside = {*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/*.py")}
            files += sorted(beside - set(files))
    return files[len(roots) :]


OWN_CODE = _read_own_code()  # now, as it is imported: in a notebook, a later edit to the files is not what runs


def keep_code(cfg: Config, folder: Path, fingerprint: dict[str, str]) -> None:
    """Copy into the run's folder the code that is new to `fingerprint`. A reward may import more as it runs."""
    for key, source in (OWN_CODE | code_of(cfg)).items():
        if key not in fingerprint:
            fingerprint[key] = _hash(source)
            copy = folder / "code" / fingerprint[key][:8] / key.split("/", 2)[2].replace(":", ".")
            if not copy.exists():
                keep_file(copy, source)


def _edited_own_code(saved: dict[str, str], commit: str | None) -> dict[str, tuple]:
    found: dict[str, tuple] = {}
    for key, source in OWN_CODE.items():
        if key in saved and saved[key] != _hash(source):
            found[key.rpartition("/")[2]] = saved[key][:8], _hash(source)[:8]
    if commit != git_commit() and (found or saved.keys().isdisjoint(OWN_CODE)):
        found["the git commit"] = commit, git_commit()
    return found


def _edited_code(saved: dict[str, str], cfg: Config) -> dict[str, tuple[str, str]]:
    """Each file's two versions, as code/ names them. `saved` is a fingerprint, where only the keys of code have a /."""
    loaded, found = code_of(cfg), {}
    for key in (key for key in saved if "/" in key and not key.startswith("root/")):
        setting, i, name = key.split("/", 2)
        path = _file(as_list(getattr(cfg, setting))[int(i)])
        if key not in loaded and path and (path.parent / name).is_file():  # it is imported only when it is needed
            loaded[key] = (path.parent / name).read_bytes()
        if key in loaded and _hash(loaded[key]) != saved[key]:
            found[f"{path.parent / name if path else name} (--{setting})"] = saved[key][:8], _hash(loaded[key])[:8]
    return found


def _file(spec: str) -> Path | None:
    """Of FILE.py, FILE.py:name or package.module:name. A built-in name or a reward model has none."""
    name = spec if spec.endswith(".py") else spec.rpartition(":")[0]
    if (path := Path(name.removesuffix(".py") + ".py").expanduser()).is_file():
        return path.resolve()
    return origin(name) if name and not name.endswith(".py") and names_a_function(spec) else None
