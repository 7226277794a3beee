"""Records what a release promises, for tests/project/test_released.py: its flags and a run folder.

python tests/released/freeze.py tests/released/COMMIT      # in a checkout of that release
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

import toy_copy_task
import train
from plain_grpo import cli
from plain_grpo.interrupt import Interrupted

COMMANDS = {  # as flags.json names them: the module of each
    "train": "train",
    "sft": "plain_grpo.commands.sft",
    "evaluation": "plain_grpo.commands.evaluate",
    "rejection_sampling": "plain_grpo.commands.rejection_sample",
    "plots": "plain_grpo.commands.plot",
    "bench": "plain_grpo.commands.bench",
}
# A reference, a stale sampler and kept sets, so that a checkpoint has every kind of file and field.
FLAGS = dict(
    max_steps=5, prompts_per_step=2, num_generations=8, minibatches=2, sampler_refresh_every=3, top_k=2, beta=0.05,
    reward_funcs=["copy", "random"], warmup_steps=8, eval_every=2, eval_generations=2, resume=True,
)  # fmt: skip


def small_run(folder, **flags):
    """The toy task with a model of under 1,000 weights."""
    cfg = cli.resolve(FLAGS | {"output_dir": str(folder)} | flags)
    task = toy_copy_task.load(cfg)
    task.architecture = replace(task.architecture, layers=1, width=8, head_dim=4, mlp_width=8)
    return train.train(cfg, task)


def flags_of(module):
    text = subprocess.check_output([sys.executable, "-m", module, "--help"], text=True)
    return sorted(set(re.findall(r"^  (--\w+)", text, re.MULTILINE)))


def freeze(target):
    target.mkdir()
    flags = {command: " ".join(flags_of(module)) for command, module in COMMANDS.items()}
    (target / "flags.json").write_text(json.dumps(flags, indent=0) + "\n")

    def stop_in_step_3(run, optimizer_step=train.optimizer_step):
        if run.updates == 9:
            os.kill(os.getpid(), signal.SIGTERM)
        return optimizer_step(run)

    with chdir(target):
        small_run("finished")
        train.optimizer_step = stop_in_step_3
        with suppress(Interrupted):
            small_run("stopped")
        shutil.rmtree("finished/checkpoint")
        for path in [*Path().glob("*/curves.png"), *Path().glob("*/.lock")]:
            path.unlink()


if __name__ == "__main__":
    freeze(Path(sys.argv[1]).resolve())
