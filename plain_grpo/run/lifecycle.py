"""What comes before a run's first step and after its last: checks, resuming, saving on a signal, and the export."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from plain_grpo import console, interrupt, parallel
from plain_grpo.checks import check_training, notices
from plain_grpo.config import ROW_FILES, Config
from plain_grpo.config_files import MODELS, STARTED_FROM, pinned_model, real, run_settings
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.files import WARNINGS, keep_file
from plain_grpo.logs.trackers import check_installed
from plain_grpo.run import checkpoint, exports, migrations, overlap, resumption
from plain_grpo.run.folder import SPLIT, atomic_folder, check_renames, claim, keep_templates, pin, write_config
from plain_grpo.run.report import Report, open_report
from plain_grpo.run.state import Run, make_run, start
from plain_grpo.selection import all_retired, find_selection
from plain_grpo.tasks.tokenized import Environment

_SLOW_DISK = 0.1  # GB a second
_WRITTEN = ("report.html", "curves.png", "base", "wandb_id", SPLIT, WARNINGS, STARTED_FROM)


def start_training(cfg: Config) -> tuple[Config, torch.device, str]:
    """What is cheap to check is checked before any weight is loaded."""
    check_training(cfg)
    check_installed(cfg.report_to)
    if cfg.selection:
        find_selection(cfg.selection)  # so that a wrong name shows now
    cfg, device, backend = start(cfg)
    if cfg.sampler_ranks >= parallel.world():
        raise UserError(
            f"--sampler_ranks {cfg.sampler_ranks} leaves no rank to train, of this job's {parallel.world()}. Start "
            "more with torchrun, or pass --sampler_ranks 0 --sampler_lag 1, which gives the same run."
        )
    for notice in notices(cfg):
        console.say(notice)
    return cfg, device, backend


def with_length(cfg: Config, env: Environment) -> Config:
    """--num_train_epochs as a number of steps. Groups that dynamic sampling drops do not make an epoch shorter."""
    if cfg.num_train_epochs is None:
        return cfg
    steps_an_epoch = math.ceil(len(env.train) / cfg.prompts_per_step)
    return replace(cfg, max_steps=math.ceil(round(cfg.num_train_epochs * steps_an_epoch, 9)))


@contextmanager
def open_run(
    cfg: Config, env: Environment, device: torch.device, backend: str, make_optimizer: Callable, samples: bool = True
) -> Iterator[tuple[Run, Report]]:
    """Take the folder, and load or resume the model. When the block ends, export it.

    Without `samples`, as in grpo-sft, there is no sampler.
    """
    if not env.train:
        raise UserError("there is nothing to train on. Pass --data.")
    if cfg.keep_best and not env.test:
        raise UserError("--keep_best needs held-out problems, and there are none. Pass --eval_data.")
    if cfg.eval_every and not env.test:
        console.say("notice: there are no held-out problems, so nothing is evaluated")
    if cfg.lora_rank and env.architecture.moe:
        console.say("notice: LoRA adapts the attention and any dense MLPs. The experts and their routers stay frozen")
    resumption.warn_of_earlier_training(cfg.model, env.split["held_out"])
    alone = nullcontext(partial(make_run, cfg, env, device, backend, samples))
    with (
        overlap.leading(cfg, env, device, backend) if cfg.sampler_ranks else alone as make,
        claim(cfg.output_dir, Path(cfg.task).stem, cfg.resume, _WRITTEN) as folder,
    ):
        parallel.on_main(lambda: check_renames(folder))
        env.fingerprint |= resumption.contents_of(cfg)
        saved, edits = parallel.on_main(lambda: checkpoint.find(folder, cfg, env.fingerprint))
        record = _start_from_copies(cfg, env, folder, resumes=bool(saved)) | ({"edits": edits} if edits else {})
        rows = _programs_rows(cfg, folder)
        parallel.on_main(lambda: resumption.keep_code(cfg, folder, env.fingerprint))
        run = make(resumes=bool(saved))
        run.optimizer = make_optimizer(run.policy, run.cfg)
        checkpoint.restore(run, folder, saved)
        _check_time_to_save(run)
        exports.warn_of_added_weights(run.policy)
        with open_report(run, folder, record) as report, interrupt.deferred():
            parallel.on_main(lambda: keep_templates(vars(cfg), folder))  # beside config.json, they count as ours
            for copy, content in rows.items():
                parallel.on_main(partial(keep_file, copy, content))
            with _saving_on_a_stop(run, report):
                yield run, report
            exports.export(run.policy, env, run.cfg, folder, run.step)


def _start_from_copies(cfg: Config, env: Environment, folder: Path, resumes: bool) -> dict[str, Any]:
    """Another run may prune or replace its weights, so `cfg` gets this run's own copy. Returns their first names."""
    given: dict[str, Any] = {}

    def keep(name: str, model: str | None, copy: Path) -> str | None:
        if resumes or real(model) == real(pinned_model(copy)):
            return run_settings(folder / "config.json")[name] if copy.exists() else None
        shutil.rmtree(copy, ignore_errors=True)  # from a start that saved nothing
        if not (model and run_models.run_of(model)):
            return None
        write_config(folder, migrations.to_store(cfg) | given, env.fingerprint, env.split)  # so the copy counts as ours
        with atomic_folder(copy) as target:
            console.say(f"{copy} keeps step {pin(model, target)[0]} of {model}")
        return model

    for name in MODELS:
        copy = folder / STARTED_FROM / name
        if first_name := parallel.on_main(partial(keep, name, getattr(cfg, name), copy)):
            given[name] = first_name
            setattr(cfg, name, pinned_model(copy))
            env.fingerprint[name] = run_models.digest(pinned_model(copy))  # the other run may have gone on meanwhile
    if "model" in given and env.folder:
        env.folder = run_models.small_files(str(cfg.model))
    return given


def _programs_rows(cfg: Config, folder: Path) -> dict[Path, bytes]:
    """The copies to make, at which `cfg` then points, so that the run can be resumed and scored without the program."""
    copies = {}
    for name in ("data", "eval_data"):
        if isinstance(rows := getattr(cfg, name), str) and rows in ROW_FILES:
            copy = folder / STARTED_FROM / Path(rows).name
            copies[copy] = Path(rows).read_bytes()
            setattr(cfg, name, str(copy))
    return copies


def _check_time_to_save(run: Run) -> None:
    """torchrun reads its limit before any worker starts, so a worker cannot raise it."""
    gigabytes = 12e-9 * sum(p.numel() for p in run.policy.parameters() if p.requires_grad)
    seconds = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
    if "TORCHELASTIC_RUN_ID" in os.environ and gigabytes / _SLOW_DISK > seconds:
        console.say(
            f"notice: torchrun kills its workers {seconds} s after a signal, unless it has --shutdown-timeout, and a "
            f"checkpoint has about {gigabytes:.0f} GB. To save on a stop, start it with "
            f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT={max(600, math.ceil(gigabytes / _SLOW_DISK))} (torch 2.13 or later)"
        )


def is_last_step(run: Run) -> bool:
    """The run ends at --max_steps, at --max_tokens, or as soon as its selection has retired every prompt."""
    if run.step < run.cfg.max_steps and run.tokens >= (run.cfg.max_tokens or math.inf) and not run.rollout:
        console.say(f"the run has sampled its --max_tokens {run.cfg.max_tokens}, so it ends at step {run.step}")
        run.cfg.max_steps = run.step
    if run.step < run.cfg.max_steps and all_retired(run.env.train, run.env.notes):
        console.say(f"--selection {run.cfg.selection} has retired every prompt, so the run ends at step {run.step}")
        run.cfg.max_steps = run.step
    return run.step == run.cfg.max_steps


@contextmanager
def _saving_on_a_stop(run: Run, report: Report) -> Iterator[None]:
    moved_in = run.step  # the last step in which the optimizer has touched the weights

    def note_the_step(*_: object) -> None:
        nonlocal moved_in
        moved_in = run.step + 1

    def save() -> None:
        checkpoint.save(run, report.folder)
        flags = f"--resume --output_dir {report.folder}" + " --code_sandbox none" * (run.cfg.code_sandbox == "none")
        console.say(f"saved at step {run.step}. To go on, the flags are: {flags}")

    hook = run.optimizer.register_step_pre_hook(note_the_step)
    try:
        yield
    except interrupt.Interrupted:
        save()
        raise
    except (Exception, KeyboardInterrupt) as error:
        # Saving takes all ranks, and a state from which the run can go on: not one from the middle of an update.
        together = parallel.world() == 1 or isinstance(error, interrupt.Failed)
        between_steps = moved_in <= run.step == report.logged and not run.skipped_in_a_row
        whole = between_steps or isinstance(error, interrupt.Failed)
        in_a_hurry = isinstance(error, KeyboardInterrupt) and interrupt.pending()
        if together and whole and not in_a_hurry and (run.step or run.rollout):
            try:
                save()
            except UserError as second:
                console.warn(str(second))
        raise
    finally:
        hook.remove()
        checkpoint.wait_for_the_last(run)
