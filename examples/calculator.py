"""A small model learns to use a calculator, on multiplications that it cannot do in its head.

python -m examples.calculator

In the cold start only a fifth of the examples call the calculator. GRPO then rewards the right answer alone, and never
the call. The control is the same run from the same cold start, with nothing to answer the calls.
"""

import json
import random
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plain_grpo import cli
from plain_grpo.commands.sft import fine_tune
from plain_grpo.files import read_log
from train import train

ARMS = {"calculator": "calculator", "no tool": None}  # each one's --interaction


@dataclass
class Flags:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the model to start from
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])  # each has its own cold start
    output_dir: str | None = None  # unset, a fresh folder under runs/
    quick: bool = False  # only enough of each stage to see it work


def write_data(folder: Path, examples: int, held_out: int) -> None:
    """No product is in two of the files."""
    pairs = random.Random(0).sample([(a, b) for a in range(102, 1000) for b in range(12, 100)], 2000)
    rows = [{"prompt": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in pairs]
    cold = []
    for number, (a, b) in enumerate(pairs[:examples]):
        call = f"<<{a}*{b}={a * b}>> " if number % 5 == 0 else ""
        cold.append({"prompt": rows[number]["prompt"], "completion": f"{call}\\boxed{{{a * b}}}"})
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("cold", cold), ("train", rows[examples:-held_out]), ("test", rows[-held_out:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def one_seed(flags: Flags, folder: Path, seed: int) -> list[dict[str, Any]]:
    """The evaluations of both arms, before and after GRPO. Only the last seed's models stay on the disk."""
    cold, results = folder / f"cold-{seed}", []
    supervised = dict(
        data=str(folder / "cold.jsonl"), interaction="calculator", prompts_per_step=10, learning_rate=1e-4
    )
    fine_tune(supervised | dict(model=flags.model, lr_scheduler_type="linear", seed=seed, output_dir=str(cold)))
    shutil.rmtree(cold / "checkpoint")

    steps = 1 if flags.quick else 12
    grpo = dict(
        model=str(cold), data=str(folder / "train.jsonl"), eval_data=str(folder / "test.jsonl"),
        reward_funcs=["correct"], prompts_per_step=4, max_completion_length=32, learning_rate=1e-5, max_steps=steps,
        eval_every=steps, eval_temperature=1.0, seed=seed,
    )  # fmt: skip
    for arm, interaction in ARMS.items():
        run = folder / f"{arm.replace(' ', '-')}-{seed}"
        train(cli.resolve(grpo | dict(interaction=interaction, output_dir=str(run))))
        shutil.rmtree(run / "checkpoint")
        samples = list(read_log(run / "eval_samples.jsonl"))
        for row in read_log(run / "metrics.jsonl"):
            if "eval/accuracy" in row:  # a call is counted from the text, since the control's calls go unanswered
                calls = ["<<" in sample["completion"] for sample in samples if sample["step"] == row["step"]]
                figures = dict(accuracy=row["eval/accuracy"], calls=sum(calls) / len(calls))
                results.append(dict(arm=arm, seed=seed, step=row["step"]) | figures)
    if seed != flags.seeds[-1]:
        for model in folder.glob(f"*-{seed}/model"):
            shutil.rmtree(model)
    return results


def example(flags: Flags) -> None:
    folder = Path(flags.output_dir or time.strftime("runs/calculator-%Y%m%d-%H%M%S"))
    write_data(folder, examples=10 if flags.quick else 200, held_out=4 if flags.quick else 128)
    results = [row for seed in flags.seeds for row in one_seed(flags, folder, seed)]
    (folder / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in results))
    for row in results:
        when = "after" if row["step"] else "before"
        print(f"{row['arm']:12}seed {row['seed']}  {when:8}accuracy {row['accuracy']:.3f}  calls {row['calls']:.3f}")


if __name__ == "__main__":
    cli.run_command(lambda: example(Flags(**cli.parse(None, __doc__, Flags))))
