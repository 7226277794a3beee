"""Save and resume. A checkpoint is JSON and safetensors of whole tensors, so any number of ranks can take it up.

checkpoint/step-00000012/
    state.json             the format, the settings, the counters, the other files' hashes, and the logs' lengths
    policy.safetensors     the trained weights
    adam_*, optimizer*     the optimizer's state, as the end of this file lays it out
    first.safetensors      in 16 bits without LoRA, a sample of the weights at the start, for eval/move_seen
    reference.safetensors  if there is a reference model
    sampler.safetensors    if the sampler is stale
    rollout.json           if a signal came during an update; the folder is then step-00000012+UPDATES_DONE
    own.json, own.safetensors   run.state, if a fork has put something in it
    ahead.json             with --sampler_lag, the rollouts that are drawn already, by step
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from threading import Thread
from typing import Any, get_type_hints

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from plain_grpo import console, interrupt, parallel
from plain_grpo.config import Config
from plain_grpo.encoding import decode, encode
from plain_grpo.engine import experts, rounding, run_models, sharding, weights
from plain_grpo.engine.pretrained import is_added
from plain_grpo.engine.weights import Weights
from plain_grpo.errors import UserError
from plain_grpo.files import file_hash, flush, read_json, read_log
from plain_grpo.run import memory, migrations
from plain_grpo.run.folder import FORMAT, LOGS, atomic_folder, cut_log, git_commit, holds_a_run, log_sizes, set_aside
from plain_grpo.run.resumption import check_same_run, keep_code
from plain_grpo.run.state import Run
from plain_grpo.tasks.episodes.play import PlayedCompletion
from rollout import Completion, Rollout

_FIELDS = get_type_hints(Completion)
_SNAPSHOT_SHARE = {"cpu": 1 / 32, "mps": 1 / 32, "cuda": 1 / 4}  # of the host's memory, which only a GPU leaves idle


def counters(run: Run) -> dict[str, Any]:
    """Each counter's name, and the object that holds it."""
    of_the_run = ("step", "cursor", "tokens", "seconds", "updates", "skipped", "skipped_in_a_row")
    return dict.fromkeys(of_the_run, run) | {"version": run.sampler, "scale": run.scaler, "fitted": run.scaler}


def _has_own_reference(run: Run) -> bool:
    """--reference_model and LoRA's base never change, and are read from their own folders."""
    return run.reference is not None and not run.cfg.reference_model and not run.cfg.lora_rank


def tensor_files(run: Run) -> dict[str, Weights]:
    """Each is gathered only as it is read."""
    policy = run.policy
    own_weights = (  # with LoRA, the others are those of the base
        (name, sharding.whole(p.detach()))
        for name, p in policy.named_parameters()
        if not run.cfg.lora_rank or p.requires_grad or is_added(name, policy.config)
    )
    files: dict[str, Weights] = {"policy": own_weights}
    for file, tensors in _take_apart(run.optimizer, policy)[0].items():
        files[file] = ((name, sharding.whole(tensor).contiguous()) for name, tensor in tensors.items())
    if own := _own_state(run)[1]:
        files["own"] = (
            (name, sharding.whole(tensor).clone(memory_format=torch.contiguous_format)) for name, tensor in own.items()
        )
    if _has_own_reference(run):
        files["reference"] = weights.read(run.reference)
    if (stale := run.sampler.to_save(policy, run.step, in_an_update=run.rollout is not None)) is not None:
        files["sampler"] = stale
    if run.first_weights is not None:
        files["first"] = [("sample", run.first_weights)]
    return files


def _own_state(run: Run) -> tuple[Any, dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    return encode(run.state, tensors, "run.state"), tensors


def saved(folder: Path) -> list[Path]:
    return run_models.checkpoints(folder)


def save(run: Run, folder: Path, wait: bool = True) -> None:
    """Without `wait`, it only copies the state to host memory, if that has room. A thread writes it from there."""
    wait_for_the_last(run)
    updates_done = f"+{len(run.rollout.updates):04d}" if run.rollout else ""
    path = folder / "checkpoint" / f"step-{run.step:08d}{updates_done}"
    if parallel.on_main(lambda: path in saved(folder)):
        return

    # Gathering is a collective, so it goes on even if writing fails.
    later = not wait and _snapshot_fits(run)
    files = ((name, weights.on_host(tensors, copy=later)) for name, tensors in tensor_files(run).items())
    failure = None
    try:  # the texts come second, since asking a lagging sampler for its weights may bring in its rollout
        if parallel.rank() == 0 and later:
            run.saving = Thread(target=_write_or_stop, args=(path, list(files), _texts(run, folder), run.cfg))
            run.saving.start()
        elif parallel.rank() == 0:
            _write(path, files, _texts(run, folder), run.cfg)  # one file's tensors are in memory at a time
    except UserError as error:
        failure = error
    for _ in files:
        pass
    if failure := parallel.gather(failure)[0]:
        raise failure


def wait_for_the_last(run: Run) -> None:
    if run.saving:
        run.saving.join()


def _snapshot_fits(run: Run) -> bool:
    policy = run.policy
    size = sum(4 * p.numel() for p in policy.parameters() if p.requires_grad)
    for tensors in _take_apart(run.optimizer, policy)[0].values():
        size += sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    copies = _has_own_reference(run) + (run.cfg.sampler_refresh_every > 1)
    size += copies * policy.dtype.itemsize * sum(p.numel() for p in policy.parameters())
    return size < _SNAPSHOT_SHARE[policy.device.type] * memory.capacity(torch.device("cpu")) * parallel.local_world()


def _texts(run: Run, folder: Path) -> dict[str, str]:
    """The JSON files, as the run stands now. state.json has yet to get the hashes."""
    texts = {"optimizer.json": json.dumps(_take_apart(run.optimizer, run.policy)[1])}
    if run.state:
        texts["own.json"] = json.dumps(_own_state(run)[0])
    if run.rollout:
        texts["rollout.json"] = json.dumps(asdict(run.rollout), default=for_json)
    begun = run.step + (run.rollout is not None)
    if ahead := {step: asdict(rollout) for step, rollout in run.rollout_source.ahead.items() if step > begun}:
        texts["ahead.json"] = json.dumps(ahead, default=for_json)
    keep_code(run.cfg, folder, run.env.fingerprint)
    state = dict(format=FORMAT, settings=migrations.to_store(run.cfg), fingerprint=run.env.fingerprint)
    state |= dict(working_dir=os.getcwd(), notes=run.env.notes, git_commit=git_commit())
    state["logs"] = log_sizes(folder)
    state["counters"] = {name: getattr(holder, name) for name, holder in counters(run).items()}
    return texts | {"state.json": json.dumps(state)}


def _write(path: Path, files: Iterable[tuple[str, dict]], texts: dict[str, str], cfg: Config) -> None:
    folder = path.parent.parent
    if path.exists():
        raise UserError(f"{path} is in the way of a checkpoint, and is not that checkpoint. Rename it.")
    with atomic_folder(path) as target:
        for name, tensors in files:
            save_file(tensors, target / f"{name}.safetensors")
        state = json.loads(texts.pop("state.json"))
        for name, text in texts.items():
            (target / name).write_text(text)
        for name in LOGS:
            flush(folder / name)
        state["files"] = {file.name: file_hash(file) for file in sorted(target.iterdir())}
        (target / "state.json").write_text(json.dumps(state, indent=2))
    for old in saved(folder)[: -cfg.save_total_limit] if cfg.save_total_limit else []:
        _prune(old)


def _write_or_stop(path: Path, files: list[tuple[str, dict]], texts: dict[str, str], cfg: Config) -> None:
    try:
        _write(path, files, texts, cfg)
    except Exception as error:
        interrupt.fail_soon(error if isinstance(error, UserError) else UserError(f"could not write {path}: {error!r}"))


def for_json(x: object) -> list | str:
    if isinstance(x, np.ndarray) and x.ndim == 3:
        return experts.as_text(x)
    return x.tolist() if hasattr(x, "tolist") else str(x)


def _prune(path: Path) -> None:
    """Only the files that a checkpoint has. Whatever a user has put among them stays, and the folder with it."""
    if not path.is_symlink():
        ours = {f"{name}.safetensors" for name in ("policy", "reference", "sampler", *map(_optimizer_file, ADAM))}
        ours |= {"rollout.json", "ahead.json"}
        with suppress(UserError):
            ours |= set(read_json(path / "state.json").get("files", ()))
        for name in [*ours.intersection(os.listdir(path)), "state.json"]:
            (path / name).unlink(missing_ok=True)
        with suppress(OSError):
            path.rmdir()


def _damage(path: Path) -> str | None:
    """What is wrong with a checkpoint, if anything is."""
    try:
        state = read_json(path / "state.json")
    except UserError as error:
        return str(error)
    if state.get("format") != FORMAT:
        return None  # `find` reports a wrong format
    for name, digest in migrations.checkpoint_files(path, state).items():
        if not (path / name).is_file():
            return f"{path / name} is missing"
        if digest and file_hash(path / name) != digest:
            return f"{path / name} is damaged: it does not have the hash that state.json lists"
    return None


def find(folder: Path, cfg: Config, fingerprint: dict[str, str]) -> tuple[Path | None, list[dict]]:
    """The checkpoint to continue from, if any, and the run's edits. Refuses a run that is not the one asked for."""
    if not holds_a_run(folder):
        return None, []
    if not (paths := saved(folder)) and (folder / "model").exists():
        raise UserError(f"{folder} holds a finished run and no checkpoint. Choose another --output_dir.")
    if paths and (damage := _damage(paths[-1])):
        intact = next((path for path in reversed(paths[:-1]) if not _damage(path)), None)
        way_out = f"move what is newer than {intact} away, to resume from that" if intact else "start another run"
        raise UserError(f"cannot resume {folder}: {damage}. Restore it from a copy, or {way_out}.")
    state = read_json(state_file := paths[-1] / "state.json" if paths else folder / "config.json")
    if (version := state.get("format" if paths else "plain_grpo_format")) is None:
        raise UserError(f"{folder} holds something other than a run. Choose another --output_dir.")
    if version != FORMAT:
        raise UserError(f"cannot resume {folder}: its format is {version}, and this version reads format {FORMAT}.")
    edits = check_same_run(folder, state_file, cfg, fingerprint)
    if paths and (reached := state["counters"]["step"] + (paths[-1] / "rollout.json").exists()) > cfg.max_steps:
        raise UserError(f"cannot resume {folder}: it has reached step {reached}, past --max_steps {cfg.max_steps}.")
    return paths[-1] if paths else None, edits


def read_file(path: Path) -> Weights:
    try:
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read {path}: {error}. On several nodes, all must see --output_dir.") from error


def restore(run: Run, folder: Path, path: Path | None) -> None:
    """Put the run and its logs back to where they were at `path`. If that is None, the logs start anew."""
    sizes = load(run, path) if path else {}

    def cut_logs() -> None:
        if path and not run.cfg.eval_every and all(r["step"] <= run.step for r in read_log(folder / "metrics.jsonl")):
            for name in ("metrics.jsonl", "eval_samples.jsonl"):  # this step's evaluation will not be done again
                sizes[name] = max(sizes.get(name, 0), log_sizes(folder)[name])
        set_aside(folder, run.step if path else -1, sizes)
        for name, size in log_sizes(folder).items():
            if size < sizes.get(name, 0):
                console.warn(f"{folder / name} is shorter than when the checkpoint was saved; it will have a gap")
            cut_log(folder / name, sizes.get(name, 0))

    parallel.on_main(cut_logs)


def load(run: Run, path: Path) -> dict[str, int]:
    state, policy = read_json(path / "state.json"), run.policy
    for name, holder in counters(run).items():
        setattr(holder, name, migrations.counters(state)[name])
    run.env.notes = state.get("notes", {})
    weights.load(policy, read_file(path / "policy.safetensors"))
    if (first := path / "first.safetensors").exists():
        run.first_weights = dict(read_file(first))["sample"].clone()
    elif run.first_weights is not None:  # then the move counts from here
        run.first_weights = rounding.sample_of(weights.read(policy))
    _load_optimizer(run.optimizer, policy, path)
    if _has_own_reference(run):
        weights.load(run.reference, read_file(path / "reference.safetensors"))
    stale = path / "sampler.safetensors"
    run.sampler.restore(policy, read_file(stale) if stale.exists() else weights.read(policy))
    if (path / "own.json").exists():
        own = dict(read_file(path / "own.safetensors")) if (path / "own.safetensors").exists() else {}
        run.state = decode(read_json(path / "own.json"), lambda name: own[name].clone(), policy.device)
    if (path / "ahead.json").exists():
        for step, data in read_json(path / "ahead.json").items():
            run.rollout_source.ahead[int(step)] = _rollout(data)
    if (path / "rollout.json").exists():
        run.rollout = _rollout(read_json(path / "rollout.json"))
    console.say(f"resumed from {path}")
    return state["logs"]


def _rollout(data: dict) -> Rollout:
    data = migrations.rollout(data)
    trained_on: dict[str, Completion] = {}  # `sampled` holds these very objects, so that the log sees a later bonus

    def remembered(saved: dict) -> Completion:
        text = json.dumps(saved)
        trained_on[text] = completion(saved)
        return trained_on[text]

    for name in ("groups", "dropped"):
        data[name] = [[remembered(c) for c in group] for group in data[name]]
    data["sampled"] = [[trained_on.get(json.dumps(c)) or completion(c) for c in group] for group in data["sampled"]]
    data["greedy"] = [completion(c) for c in data["greedy"]]
    return Rollout(**data)


def completion(data: dict) -> Completion:
    data = migrations.completion(data)
    for name, kind in _FIELDS.items():  # every array, also one that a fork has added
        if kind in (np.ndarray, np.ndarray | None) and data.get(name) is not None:
            data[name] = _array(data[name])
    data["extras"] = {name: _array(values) for name, values in data.get("extras", {}).items()}
    if data.get("routes"):
        data["routes"] = experts.from_json(data["routes"])
    return PlayedCompletion(**data) if "turns" in data else Completion(**data)


def _array(values: list) -> np.ndarray:
    array = np.array(values)
    return array.astype({"f": np.float32, "i": np.int32, "b": bool}[array.dtype.kind])


# ---------------------------------------------------------------------------------------------------------------------
# Any optimizer's state in a checkpoint, as whole tensors under the parameters' names, and with no pickle.
#
#     adam_KEY.safetensors       state[parameter][KEY], for Adam's step, exp_avg and exp_avg_sq
#     optimizer_KEY.safetensors  the same for any other tensor, such as a momentum_buffer
#     optimizer.json             the rest of `state`, such as counts and lists, and the entries of `param_groups`
#     optimizer.safetensors      the tensors inside that rest
#
# Optimizers that are joined into one, such as Muon for the matrices and AdamW for the rest, must share one `state`.

ADAM = ("step", "exp_avg", "exp_avg_sq")


def _optimizer_file(key: str) -> str:
    return f"adam_{key}" if key in ADAM else f"optimizer_{key}"


def _take_apart(optimizer: Optimizer, policy: nn.Module) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """The tensors by file and name, and the content of optimizer.json."""
    by_key: dict[str, dict[str, Tensor]] = {}
    inner: dict[str, Tensor] = {}
    state: dict[str, Any] = {}
    for name, p in policy.named_parameters():
        rest = {}
        for key, value in optimizer.state.get(p, {}).items():
            if isinstance(value, Tensor) and str(key).isidentifier():
                by_key.setdefault(key, {})[name] = value
            else:
                rest[key] = value
        if rest:
            state[name] = encode(rest, inner, "the optimizer")
    groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
    groups = encode(groups, inner, "the optimizer")
    files = {_optimizer_file(key): by_key[key] for key in sorted(by_key)} | ({"optimizer": inner} if inner else {})
    return files, dict(kind=type(optimizer).__name__, keys=sorted(by_key), state=state, groups=groups, inner=len(inner))


def _load_optimizer(optimizer: Optimizer, policy: nn.Module, checkpoint: Path) -> None:
    parameters, kind = dict(policy.named_parameters()), type(optimizer).__name__
    saved = migrations.optimizer_record(checkpoint / "optimizer.json")
    if saved["kind"] != kind:
        raise UserError(f"cannot resume from {checkpoint}: its optimizer was {saved['kind']}, and is now {kind}.")
    inner = dict(read_file(checkpoint / "optimizer.safetensors")) if saved["inner"] else {}

    def put(p: Tensor, entries: dict) -> None:
        optimizer.state[p].update(entries)
        if not optimizer.state[p].keys() >= entries.keys():
            raise UserError(f"cannot resume: the `state` of {kind} is a copy. Its parts must share that one dict.")

    for key in saved["keys"]:
        for name, tensor in read_file(checkpoint / f"{_optimizer_file(key)}.safetensors"):
            put(parameters[name], {key: _beside(parameters[name], tensor)})
    for name, rest in saved["state"].items():
        put(p := parameters[name], decode(rest, lambda n: _beside(p, inner[n])))
    for group, entries in zip(optimizer.param_groups, saved["groups"]):
        group.update(decode(entries, lambda n: inner[n].to(next(policy.parameters()).device)))


def _beside(p: Tensor, tensor: Tensor) -> Tensor:
    """On the parameter's device. With --fsdp, it is split as the parameter is if it has that shape."""
    if not tensor.ndim:
        return tensor.to(p.device, copy=True)
    if tensor.shape == p.shape:
        value = torch.empty_like(p, dtype=tensor.dtype)
    else:
        value = p.detach().new_empty(tensor.shape, dtype=tensor.dtype)
    return value.copy_(sharding.like(value, tensor))
