"""Save and resume. A checkpoint is JSON and safetensors of whole tensors, so any number of ranks can take it up.

checkpoint/step-00000012/
    state.json             the format, the settings, the counters, and how long the logs were
    policy.safetensors     the trained weights
    adam_STATE.safetensors Adam's step, exp_avg and exp_avg_sq
    reference.safetensors  if there is a reference model
    sampler.safetensors    if the sampler is stale
    rollout.json           if a signal came during an update; the folder is then step-00000012+UPDATES_DONE
"""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from plain_grpo.base import parallel
from plain_grpo.base.errors import UserError
from plain_grpo.base.files import read_json
from plain_grpo.completion import Completion
from plain_grpo.config import Config
from plain_grpo.engine import sharding, weights
from plain_grpo.run.folder import LOGS, atomic_folder, flush, holds_a_run, log_sizes
from plain_grpo.run.state import Run

from rollout import Rollout

FORMAT = 1
MAY_CHANGE = {
    "max_steps", "num_train_epochs", "slots", "microbatch_tokens", "fsdp", "gradient_checkpointing", "cuda_graphs",
    "device", "output_dir", "resume", "save_every", "save_total_limit", "report_to",
    "data", "eval_data",  # the files may move: it is their content that is compared
}  # fmt: skip
ADAM = ("step", "exp_avg", "exp_avg_sq")
ARRAYS = dict.fromkeys(("logp", "entropy", "advantage", "old", "ref"), np.float32) | {"kept": np.int32}


def counters(run: Run) -> dict[str, Any]:
    """Each counter's name, and the object that holds it."""
    return (
        dict.fromkeys(("step", "cursor", "tokens", "seconds"), run)
        | dict.fromkeys(("updates", "skipped", "skipped_in_a_row"), run.learner)
        | {"version": run.sampler}
    )


def tensor_files(run: Run) -> Iterator[tuple[str, weights.Weights]]:
    policy, state = run.learner.policy, run.learner.optimizer.state
    yield "policy", weights.read(policy, trained_only=True)
    for key in ADAM:
        yield f"adam_{key}", ((n, sharding.whole(state[p][key])) for n, p in policy.named_parameters() if p in state)
    if run.reference:
        yield "reference", weights.read(run.reference)
    if run.sampler.version != run.step or (run.rollout and run.sampler.model is not policy):
        yield "sampler", weights.read(run.sampler.model)


def saved(folder: Path) -> list[Path]:
    return sorted((folder / "checkpoint").glob("step-*"))


def save(run: Run, folder: Path) -> None:
    updates_done = f"+{len(run.rollout.updates):04d}" if run.rollout else ""
    path = folder / "checkpoint" / f"step-{run.step:08d}{updates_done}"
    if parallel.on_main(path.exists):
        return

    def write(files: Iterator[tuple[str, dict]]) -> None:
        with atomic_folder(path) as target:
            for name, tensors in files:
                save_file(tensors, target / f"{name}.safetensors")
            if run.rollout:
                plain = lambda x: x.tolist() if isinstance(x, np.ndarray) else str(x)  # noqa: E731
                (target / "rollout.json").write_text(json.dumps(asdict(run.rollout), default=plain))
            for name in LOGS:
                flush(folder / name)
            state = dict(format=FORMAT, settings=asdict(run.cfg), fingerprint=run.env.fingerprint)
            state["logs"] = log_sizes(folder)
            state["counters"] = {name: getattr(holder, name) for name, holder in counters(run).items()}
            (target / "state.json").write_text(json.dumps(state, indent=2))
        for old in saved(folder)[: -run.cfg.save_total_limit]:
            shutil.rmtree(old)

    # One file's tensors are in host memory at a time. Gathering is a collective, so it goes on even if writing fails.
    files = ((name, weights.on_host(tensors)) for name, tensors in tensor_files(run))
    failure = None
    try:
        if parallel.rank() == 0:
            write(files)
    except UserError as error:
        failure = error
    for _ in files:
        pass
    if failure := parallel.gather(failure)[0]:
        raise failure


def find(folder: Path, cfg: Config, fingerprint: dict[str, str]) -> Path | None:
    """The checkpoint to continue from, if there is one. Refuses a folder whose run is not the one asked for."""
    if not holds_a_run(folder):
        return None
    if not (paths := saved(folder)) and (folder / "model").exists():
        raise UserError(f"{folder} holds a finished run and no checkpoint. Choose another --output_dir.")
    state = read_json(paths[-1] / "state.json" if paths else folder / "config.json")
    if (version := state.get("format" if paths else "plain_grpo_format")) is None:
        raise UserError(f"{folder} holds something other than a run. Choose another --output_dir.")
    if version != FORMAT:
        raise UserError(f"cannot resume {folder}: its format is {version}, and this version reads format {FORMAT}.")
    before = asdict(type(cfg)()) | state.get("settings", state)  # a setting that is newer than the run had its default
    changes = [
        f"--{k} was {before[k]} and is now {v}"
        for k, v in asdict(cfg).items()
        if k not in MAY_CHANGE and v != before[k]
    ]
    changes = changes or [
        f"the content of --{name} ({getattr(cfg, name) or cfg.data}) has changed"
        for name, digest in fingerprint.items()
        if hasattr(cfg, name) and digest != state["fingerprint"][name]
    ]
    if changes:
        raise UserError(f"cannot resume {folder}: {'; '.join(changes)}. Put that back, or choose another --output_dir.")
    if paths and (reached := state["counters"]["step"] + (paths[-1] / "rollout.json").exists()) > cfg.max_steps:
        raise UserError(f"cannot resume {folder}: it has reached step {reached}, past --max_steps {cfg.max_steps}.")
    return paths[-1] if paths else None


def read_file(path: Path) -> weights.Weights:
    try:
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. On several nodes, all must see --output_dir.") from error


def restore(run: Run, folder: Path, path: Path | None) -> None:
    """Put the run and its logs back to where they were at `path`, or the logs to nothing if that is None."""
    sizes = load(run, path) if path else dict.fromkeys(LOGS, 0)

    def cut_logs() -> None:
        for name, size in log_sizes(folder).items():
            if size < sizes[name]:
                parallel.warn(f"{folder / name} is shorter than when the checkpoint was saved; it will have a gap")
            (folder / name).touch()
            os.truncate(folder / name, min(size, sizes[name]))

    parallel.on_main(cut_logs)


def load(run: Run, path: Path) -> dict[str, int]:
    state, policy = read_json(path / "state.json"), run.learner.policy
    for name, holder in counters(run).items():
        setattr(holder, name, state["counters"][name])
    weights.load(policy, read_file(path / "policy.safetensors"))
    parameters = dict(policy.named_parameters())
    for key in ADAM:
        for name, tensor in read_file(path / f"adam_{key}.safetensors"):
            p = parameters[name]
            value = torch.empty((), device=p.device) if key == "step" else torch.empty_like(p)
            run.learner.optimizer.state[p][key] = value.copy_(sharding.like(value, tensor))
    if run.reference:
        weights.load(run.reference, read_file(path / "reference.safetensors"))
    if run.sampler.model is not policy:
        stale = path / "sampler.safetensors"
        weights.load(run.sampler.model, read_file(stale) if stale.exists() else weights.read(policy))
    if (path / "rollout.json").exists():
        data = read_json(path / "rollout.json")
        for name in ("groups", "dropped"):
            data[name] = [[completion(c) for c in group] for group in data[name]]
        run.rollout = Rollout(**data | {"greedy": [completion(c) for c in data["greedy"]]})
    parallel.say(f"resumed from {path}")
    return state["logs"]


def completion(data: dict) -> Completion:
    data |= {name: np.array(data[name], dtype) for name, dtype in ARRAYS.items() if data[name] is not None}
    return Completion(**data)
