"""Run by test_ranks.py, alone and under torchrun: two steps of each case, with their samples, gradients and weights.

Each rank also lists its collectives. They come from torch's flight recorder, which sees FSDP's and DTensor's too.
"""

import json
import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tiny
import train
from plain_grpo import parallel
from plain_grpo.engine import sharding
from plain_grpo.logs import curves

END_OF_CASE = [7, 7, 7]  # the shape of a sum that marks it


def two_steps(flags):
    run, gradients, sizes, forward = tiny.make_run(**flags), [], [], train.forward
    trained, sum_gradients = [p for p in run.policy.parameters() if p.requires_grad], train.sum_gradients

    def recording(*args):
        sum_gradients(*args)
        gradients.append(torch.cat([sharding.whole(p.grad).flatten() for p in trained]))

    train.sum_gradients = recording
    train.forward = lambda policy, batch, *more: sizes.append(len(batch)) or forward(policy, batch, *more)
    try:
        samples = [[c.ids for c in train.step(run).generated] for _ in range(2)]
    finally:
        train.sum_gradients, train.forward = sum_gradients, forward
    held = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in trained)
    weights = torch.cat([sharding.whole(p.detach()).flatten() for p in trained])
    evaluation = train.evaluate_run(run)
    return dict(samples=samples, gradients=gradients, weights=weights, held=held, eval=evaluation, trained=sum(sizes))


def a_run_and_its_resume(flags):
    for steps in (1, 2):
        tiny.train(flags["output_dir"], **flags, max_steps=steps, resume=True)
    return {}


def out_of_order():
    """Two sums, on two groups, that the ranks start in opposite orders. gloo does not mind, and NCCL may hang."""
    groups = [dist.group.WORLD, dist.new_group()][:: 1 if parallel.rank() else -1]
    for pending in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups]:
        pending.wait()
    return {}


def record_collectives():
    os.environ["TORCH_FR_BUFFER_SIZE"] = "100000"


def collectives():
    """All that this rank has issued, in order: (kind, group, shapes, dtypes)."""
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False))["entries"]
    assert entries[0]["record_id"] == 0, "the recorder's buffer is too small"
    return [(e["profiling_name"], e["process_group"][0], e["input_sizes"], e["input_dtypes"]) for e in entries]


def collectives_by_case():
    cases = [[]]
    for collective in collectives():
        if collective[2] == [END_OF_CASE]:
            cases.append([])
        else:
            cases[-1].append(collective)
    return cases[:-1]


if __name__ == "__main__":
    record_collectives()
    curves.draw_runs = lambda *args: None
    results = {}
    for name, flags in json.loads(Path(sys.argv[1]).read_text()).items():
        if name == "out of order":
            results[name] = out_of_order()
        else:
            results[name] = a_run_and_its_resume(flags) if "output_dir" in flags else two_steps(flags)
        dist.all_reduce(torch.zeros(END_OF_CASE))
    for result, issued in zip(results.values(), collectives_by_case(), strict=True):
        result["collectives"] = issued
    torch.save(results, Path(sys.argv[1]).with_name(f"rank{parallel.rank()}.pt"))
    parallel.finish()
