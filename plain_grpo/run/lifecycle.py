"""What comes before a run's first step and after its last: checks, resuming, saving on a signal, and the export."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from plain_grpo.base import interrupt, parallel
from plain_grpo.base.errors import UserError
from plain_grpo.checks import check_training, notices
from plain_grpo.config import Config
from plain_grpo.run import checkpoint
from plain_grpo.run.folder import claim
from plain_grpo.run.report import Report, open_report
from plain_grpo.run.state import Run, export, make_run, start
from plain_grpo.run.trackers import check_installed
from plain_grpo.tasks.tokenized import Environment


def start_training(cfg: Config) -> tuple[Config, torch.device, str]:
    """What is cheap to check is checked before any weight is loaded."""
    check_training(cfg)
    check_installed(cfg.report_to)
    cfg, device, backend = start(cfg)
    for notice in notices(cfg, parallel.world()):
        parallel.say(notice)
    return cfg, device, backend


@contextmanager
def open_run(
    cfg: Config, env: Environment, device: torch.device, backend: str, samples: bool
) -> Iterator[tuple[Run, Report]]:
    """Take the folder, and load or resume the model. When the block ends, export it."""
    if not env.train:
        raise UserError("there is nothing to train on. Pass --data.")
    with claim(cfg.output_dir, cfg.task, cfg.resume) as folder:
        saved = parallel.on_main(lambda: checkpoint.find(folder, cfg, env.fingerprint))
        run = make_run(cfg, env, device, backend, samples)
        checkpoint.restore(run, folder, saved)
        with open_report(run, folder) as report, interrupt.deferred():
            try:
                yield run, report
            except interrupt.Interrupted:
                checkpoint.save(run, folder)
                parallel.say(f"saved at step {run.step}. To go on, add: --resume --output_dir {folder}")
                raise
        export(run.learner.policy, env, run.cfg, folder)
    parallel.say(f"done: the model is in {folder / 'model'}, and the curves in {folder / 'curves.png'}")
