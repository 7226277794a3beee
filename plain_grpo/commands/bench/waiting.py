"""The `waiting_reward` workload: two ranks with and without --sampler_ranks, and a reward that waits as a judge does.

Every process has one thread, or one card. One process alone first shows how long an update takes, which the reward then
waits in each call, and how long each side takes with nothing beside it.
"""

import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from plain_grpo.commands.bench.workloads import run_python
from plain_grpo.files import append, read_log
from plain_grpo.run.folder import ROOT

_PROMPTS = [f"Write a long story about the number {n}." for n in range(100, 120)]
_SETTINGS = dict(prompts_per_step=4, num_generations=8, max_completion_length=48, eval_every=0, save_every=0)


def judge(wait: list[float]) -> list[int]:
    time.sleep(wait[0])
    return [i % 2 for i in range(len(wait))]


def compare(model: str, device: str, dtype: str, cards: str | None) -> None:
    """`cards` is CUDA_VISIBLE_DEVICES, as the user had it."""

    def medians(ranks: int, wait: float, steps: int = 3, **flags: int) -> dict[str, float]:
        """Of each time in the log. The first step is left out: it warms up, and with a lag it draws twice."""
        with TemporaryDirectory() as folder:
            data = Path(folder, "data.jsonl")
            append(data, [{"prompt": prompt, "wait": wait} for prompt in _PROMPTS])
            settings: dict = dict(model=model, device=device, dtype=dtype, data=data, reward_funcs=f"{__file__}:judge")
            settings |= _SETTINGS | flags | dict(max_steps=steps, output_dir=folder)
            line = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}", str(ROOT / "train.py")]
            line += [f"--{name}={value}" for name, value in settings.items()]
            run_python(line, f"a job of {ranks} rank(s)", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES=cards or "0,1")
            rows = list(read_log(Path(folder, "metrics.jsonl")))[1:]
        return {name[5:]: statistics.median(row[name] for row in rows) for name in rows[0] if name.startswith("time/")}

    wait = medians(1, 0, steps=2)["update"]
    alone = medians(1, wait)
    slower = max(alone["sample"], alone["prepare"] + alone["update"])
    print(f"\nwaiting_reward: 4 x 8 x at most 48, and a reward that waits {wait:.1f} s; median seconds")
    print(f"{'':24}{'sampling':>10}{'update':>10}{'step':>10}{'step / the slower side alone':>32}")
    in_turns, overlapped = medians(2, wait), medians(2, wait, sampler_ranks=1)
    for name, times in {
        "one rank": alone,
        "two ranks, in turns": in_turns,
        "two ranks, overlapped": overlapped,
    }.items():
        cells = "".join(f"{times[phase]:10.2f}" for phase in ("sample", "update", "step"))
        print(f"{name:24}{cells}{times['step'] / slower:32.2f}")
    print(f"handing the weights over took {overlapped['hand_over']:.2f} s of the overlapped step")
