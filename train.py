"""Train a language model with GRPO, or with any of its family.

python train.py                                              # the toy task, in seconds on a CPU
python train.py --algo dapo                                  # any of the 16 presets
torchrun --standalone --nproc_per_node=8 train.py            # GSM8K with Qwen2.5-0.5B-Instruct
python train.py --model M --data mine.jsonl --reward_funcs mine.py:check

From a program: train(cli.resolve({"algo": "dapo", "max_steps": 10})).
"""

from collections.abc import Callable

import torch

import checkpoint
import cli
import interrupt
import parallel
import weights
from checks import check_training, notices
from config import Config
from environment import Environment, load_environment
from errors import UserError
from held_out import evaluate_run
from metrics import step_metrics
from report import Report, log_evaluation, log_step, open_report
from rollout import Rollout, roll_out
from run import Run, export, make_run, start
from run_folder import claim
from sampler import refresh
from task import Task
from trackers import check_installed
from update import prepare, update

Advance = Callable[[Run, Report], None]  # takes one step and logs it: GRPO's here, a supervised one in sft.py


def step(run: Run) -> Rollout:
    """prompts -> sample G each -> rewards -> advantages -> loss -> AdamW."""
    cfg, policy = run.cfg, run.learner.policy
    if run.rollout is None:  # a run that was resumed in the middle of an update already has it
        rollout = roll_out(run.sampler, run.env, cfg, run.step + 1, run.cursor)  # sample and score
        with rollout.timing("prepare"):
            prepare(rollout, policy, run.reference, run.env.rewards, cfg)  # advantages; old and reference log-probs
        run.rollout = rollout
    with run.rollout.timing("update"):
        update(run.learner, run.rollout, cfg)  # the loss, its gradient and AdamW, for each minibatch
        update_copies(run, run.step + 1)
    return run.count(run.rollout)


def update_copies(run: Run, step: int) -> None:
    """The sampler follows the policy, and so, in iterative GRPO, does the reference."""
    if every(run.cfg.sampler_refresh_every, step):
        refresh(run.sampler, run.learner.policy, step)
    if run.reference and every(run.cfg.reference_reset_every, step):
        weights.load(run.reference, weights.read(run.learner.policy))


def step_and_log(run: Run, report: Report) -> None:
    rollout = step(run)
    log_step(report, step_metrics(run, rollout), rollout)


def loop(run: Run, report: Report, advance: Advance) -> None:
    cfg = run.cfg
    while True:
        last = run.step == cfg.max_steps
        if last or (run.step and every(cfg.save_every, run.step)):
            checkpoint.save(run, report.folder)  # before evaluating: a longer run would not log that last evaluation
        if cfg.eval_every and (last or every(cfg.eval_every, run.step)) and report.evaluated < run.step:
            log_evaluation(report, evaluate_run(run))
        if last:
            return
        advance(run, report)


def every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0


def train(cfg: Config, task: Task | None = None) -> Run:
    """A whole run, of `task` or else of cfg.task. What is cheap to check is checked before any weight is loaded."""
    check_training(cfg)
    check_installed(cfg.report_to)
    cfg, device, backend = start(cfg)
    for notice in notices(cfg, parallel.world()):
        parallel.say(notice)
    return fit(cfg, load_environment(cfg, device, task), device, backend, step_and_log)


def fit(
    cfg: Config, env: Environment, device: torch.device, backend: str, advance: Advance, samples: bool = True
) -> Run:
    """Take the folder, load or resume the model, call `advance` until the last step, and export."""
    if not env.train:
        raise UserError("there is nothing to train on. Pass --data.")
    with claim(cfg.output_dir, cfg.task, cfg.resume) as folder:
        saved = parallel.on_main(lambda: checkpoint.find(folder, cfg, env.fingerprint))
        run = make_run(cfg, env, device, backend, samples)
        checkpoint.restore(run, folder, saved)
        with open_report(run, folder) as report, interrupt.deferred():
            try:
                loop(run, report, advance)
            except interrupt.Interrupted:
                checkpoint.save(run, folder)
                parallel.say(f"saved at step {run.step}. To go on, add: --resume --output_dir {folder}")
                raise
        export(run.learner.policy, env, run.cfg, folder)
    parallel.say(f"done: the model is in {folder / 'model'}, and the curves in {folder / 'curves.png'}")
    return run


def main() -> None:
    cli.run_command(lambda: train(cli.resolve(cli.parse(None, __doc__))))


if __name__ == "__main__":
    main()
