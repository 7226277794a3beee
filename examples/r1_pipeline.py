"""DeepSeek-R1's stages in miniature, on one-step sums: cold-start SFT, RL, rejection sampling, SFT, and RL again.

python -m examples.r1_pipeline            # each stage's folder is the next one's --model
"""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from examples.arithmetic import build
from plain_grpo import cli, parallel
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.commands.rejection_sample import rejection_sample
from plain_grpo.commands.sft import fine_tune
from plain_grpo.tasks.data_files import read_rows
from train import train


@dataclass
class Flags:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the model to start from
    data: str | None = None  # a folder with GSM8K's files; unset, they are downloaded
    output_dir: str | None = None  # unset, a fresh folder under runs/
    quick: bool = False  # only enough of each stage to see it work


def drop_checkpoint(stage: str) -> None:
    """The next stage needs only model/, and a finished stage's checkpoint is three times its size."""
    parallel.on_main(lambda: shutil.rmtree(Path(stage, "checkpoint")))


def pipeline(flags: Flags) -> None:
    folder = Path(flags.output_dir or time.strftime("runs/r1-%Y%m%d-%H%M%S"))
    cold, sft, rl, sampled, held_out = (str(folder / name) for name in ("cold", "sft", "rl", "rejection", "test.jsonl"))
    build(flags.data, folder)
    with open(folder / "cold.jsonl", "w") as file:  # a few worked examples teach the format
        for row in read_rows(folder / "train.jsonl")[:64]:
            text = f"<think>{row['prompt'][8:-1]} = {row['answer']}</think> <answer>{row['answer']}</answer>"
            print(json.dumps({"prompt": row["prompt"], "completion": text}), file=file)

    task: dict[str, Any] = dict(
        data=str(folder / "train.jsonl"), reward_funcs=["correct", "think_format"], max_completion_length=40
    )
    supervised = dict(prompts_per_step=8, learning_rate=1e-4)
    grpo = task | dict(prompts_per_step=4, learning_rate=1e-5, max_steps=1 if flags.quick else 8, eval_every=0)
    sampling = task | dict(max_prompts=4 if flags.quick else 64, num_generations=4, eval_every=0)

    fine_tune(supervised | dict(model=flags.model, data=str(folder / "cold.jsonl"), output_dir=cold))
    drop_checkpoint(cold)
    train(cli.resolve(grpo | dict(model=cold, output_dir=rl)))
    drop_checkpoint(rl)
    kept = rejection_sample(sampling | dict(model=rl, output_dir=sampled, seed=1))
    fine_tune(supervised | dict(model=rl, data=str(kept), learning_rate=2e-5, output_dir=sft))
    drop_checkpoint(sft)
    train(cli.resolve(grpo | dict(model=sft, output_dir=f"{rl}2", seed=2)))

    stages = {"start": flags.model, "cold start": cold, "RL": rl, "SFT on accepted": sft, "RL again": f"{rl}2"}
    test = task | dict(eval_data=held_out, eval_size=4 if flags.quick else 256, temperature=0.0)
    results = {
        stage: evaluate(test | dict(model=[model], output_dir=str(folder / f"evaluation{i}")))[model]
        for i, (stage, model) in enumerate(stages.items())
    }
    (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    for stage, result in results.items():
        cells = ("{} {:.3f} [{:.3f}, {:.3f}]".format(name, *result[f"greedy {name}"]) for name in ("strict", "lenient"))
        print(f"{stage:16}", *cells, sep="   ")


if __name__ == "__main__":
    cli.run_command(lambda: pipeline(Flags(**cli.parse(None, __doc__, Flags))))
