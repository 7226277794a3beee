"""Run by test_ranks.py, alone and under torchrun: two steps of each case, with their samples, gradients and weights."""

import json
import sys
from pathlib import Path

import torch

import tiny
import train
from plain_grpo import parallel
from plain_grpo.engine import sharding


def two_steps(flags):
    run, gradients = tiny.make_run(**flags), []
    trained, sum_gradients = [p for p in run.policy.parameters() if p.requires_grad], train.sum_gradients

    def recording(*args):
        sum_gradients(*args)
        gradients.append(torch.cat([sharding.whole(p.grad).flatten() for p in trained]))

    train.sum_gradients = recording
    try:
        samples = [[c.ids for c in train.step(run).generated] for _ in range(2)]
    finally:
        train.sum_gradients = sum_gradients
    held = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in trained)
    weights = torch.cat([sharding.whole(p.detach()).flatten() for p in trained])
    return dict(samples=samples, gradients=gradients, weights=weights, held=held, eval=train.evaluate_run(run))


if __name__ == "__main__":
    results = {name: two_steps(flags) for name, flags in json.loads(Path(sys.argv[1]).read_text()).items()}
    torch.save(results, Path(sys.argv[1]).with_name(f"rank{parallel.rank()}.pt"))
    parallel.finish()
