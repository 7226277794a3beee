"""Records what a release promises, for tests/project/test_released.py: its names, its flags and a run folder.

python tests/released/freeze.py CHECKOUT_OF_THE_RELEASE tests/released/COMMIT
"""

import ast
import importlib
import inspect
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

COMMANDS = ("train", "sft", "evaluation", "rejection_sampling", "plots", "bench")
# A reference, a stale sampler and kept sets, so that a checkpoint has every kind of file and field.
FLAGS = dict(
    max_steps=5, prompts_per_step=2, num_generations=8, minibatches=2, sampler_refresh_every=3, top_k=2, beta=0.05,
    reward_funcs=["copy", "random"], warmup_steps=8, eval_every=2, eval_generations=2, resume=True,
)  # fmt: skip


def small_run(folder, **flags):
    """The toy task with a model of under 1,000 weights, called as a program written for the first release would."""
    import cli

    import toy_copy_task
    import train

    cfg = cli.resolve(FLAGS | {"output_dir": str(folder)} | flags)
    task = toy_copy_task.load(cfg)
    task.architecture = replace(task.architecture, layers=1, width=8, head_dim=4, mlp_width=8)
    return train.train(cfg, task)


def parameters(function):
    """Such as ["a", "b=", "*c="]: = marks a default, and * a parameter that is keyword-only."""
    listed = inspect.signature(function).parameters.values()
    named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return ["*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty) for p in named]


def public_names(statements, owner, prefix):
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) and not statement.name.startswith("_"):
            value, name, signature = getattr(owner, statement.name), f"{prefix}.{statement.name}", None
            with suppress(TypeError, ValueError):  # a property or an exception has no signature
                signature = " ".join(parameters(value))
            yield name, signature
            if isinstance(statement, ast.ClassDef):
                yield from public_names(statement.body, value, name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and inspect.ismodule(owner):
            stored = [n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
            yield from ((f"{prefix}.{n}", None) for n in stored if not n.startswith("_") and hasattr(owner, n))


def flags_of(script):
    text = subprocess.check_output([sys.executable, script, "--help"], text=True)
    return sorted(set(re.findall(r"^  (--\w+)", text, re.MULTILINE)))


def freeze(release, target):
    sys.path.insert(0, str(release))
    target.mkdir()
    names = {}
    for path in sorted(set(release.glob("*.py")) - {release / "test_grpo.py"}):
        names.update(public_names(ast.parse(path.read_text()).body, importlib.import_module(path.stem), path.stem))
    (target / "names.json").write_text(json.dumps(names, indent=0) + "\n")
    flags = {command: " ".join(flags_of(release / f"{command}.py")) for command in COMMANDS}
    (target / "flags.json").write_text(json.dumps(flags, indent=0) + "\n")

    import update

    def stop_in_step_3(learner, cfg, optimizer_step=update.optimizer_step):
        if learner.updates == 9:
            os.kill(os.getpid(), signal.SIGTERM)
        return optimizer_step(learner, cfg)

    with chdir(target):
        small_run("finished")
        update.optimizer_step = stop_in_step_3
        with suppress(importlib.import_module("interrupt").Interrupted):
            small_run("stopped")
        shutil.rmtree("finished/checkpoint")
        for path in [*Path().glob("*/curves.png"), *Path().glob("*/.lock")]:
            path.unlink()


if __name__ == "__main__":
    freeze(*(Path(word).resolve() for word in sys.argv[1:]))
