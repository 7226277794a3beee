"""Our side of the benchmark: the real step. It is also run as a script on another checkout, so it imports little."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

import train
from plain_grpo import cli
from plain_grpo.run import state
from plain_grpo.tasks.tokenized import Task, load_environment

Steps = list[dict[str, float]]  # for each step, its tokens and the seconds of each phase


def fixed_reward(mixed: list[list[bool]], trainer_state: Any, **_: Any) -> list[float]:
    """0, 1, 0, 1, ... in a group that is mixed at this step, and 0 in a tied one."""
    return [float(i % 2 and by_step[trainer_state.global_step]) for i, by_step in enumerate(mixed)]


def fixed_reply(reply: str) -> str:
    return reply


def timed_steps(settings: dict[str, Any], rows: list[dict], stop: bool) -> Steps:
    """Without `stop`, every completion runs to its budget."""
    fixed = dict(task="file", reward_funcs=[f"{__file__}:fixed_reward"], eval_every=0)
    if "reply" in rows[0]:  # the model's turn is one word, so nearly all the time is the replies'
        fixed |= dict(interaction=f"{__file__}:fixed_reply", stop=[" "])
    cfg, device, backend = state.start(cli.resolve(settings | fixed))
    env = load_environment(cfg, device, Task(train=rows, test=[]))
    env.tokenizer.stop_ids = env.tokenizer.stop_ids if stop else ()
    run = state.make_run(cfg, env, device, backend)
    return [_measure(run, train.step(run)) for _ in rows[0]["mixed"]]


def _measure(run: Any, rollout: Any) -> dict[str, float]:
    c, blocks = run.sampler.model.config, list(run.sampler.model.blocks.parameters())
    stored, head = sum(p.numel() for p in blocks), c.vocab_size * c.width
    experts = sum(p.numel() for p in blocks if p.ndim == 3)
    moe = getattr(c, "moe", None)  # another checkout's operations are not shown, so its name for this does not matter
    active = stored - (experts * (1 - moe.active / moe.experts) if moe else 0)  # for one token

    def flops(groups: list[list]) -> float:
        """The products of one pass that no trainer can avoid: each prompt once, and each token once."""
        prompts, tokens = sum(len(g[0].prompt_ids) for g in groups), sum(len(x.ids) for g in groups for x in g)
        return 2 * (active * prompts + (active + head) * tokens)

    trained = [group for group in rollout.groups if train.needs_gradient(group[0], run.cfg)]
    lengths, sampling = [len(x.ids) for x in rollout.completions], rollout.seconds["sample"]
    return dict(
        tokens=sum(lengths),
        longest=max(lengths),
        shortest=min(lengths),
        sample=sampling,
        update=sum(rollout.seconds.values()) - sampling,
        trained=sum(len(x.ids) for group in trained for x in group),
        flops=flops(rollout.groups) + 3 * flops(trained),
        read=max(lengths) * (stored + head) * getattr(torch, run.cfg.dtype).itemsize,
        graphs=bool(run.sampler.graphs or run.sampler.captures_anew),
        ids=hash(tuple(tuple(x.ids) for x in rollout.completions)),
    )


if __name__ == "__main__":  # the file holds the arguments of a warm-up and of the work, and gets the results
    file = Path(sys.argv[1])
    small, whole = json.loads(file.read_text())
    clock = time.perf_counter()
    timed_steps(*small)
    warm_up = time.perf_counter() - clock
    steps = timed_steps(*whole)
    steps[0] |= dict(warm_up=warm_up, peak=state.memory.measured_peak(torch.device(whole[0]["device"])))
    file.write_text(json.dumps(steps))
