"""`make gpu-check`: test each kernel, NCCL and FSDP, train a small GPT, and time Qwen2.5-0.5B's shape.

python -m plain_grpo.commands.gpu_check
python -m plain_grpo.commands.gpu_check --rehearse    # the same at a tiny size, on a CPU

It does so in the dtype that a run would choose on this card, and again in fp16, each with its attention kernel.
It needs no network. The report is written line by line, so a check that hangs or crashes leaves what came before it.
"""

import gc
import importlib.util
import io
import os
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

import train
from model import GPT, GPTConfig, Sample, Sampling, Vocabulary, allocate_slots, choose_backend
from plain_grpo import cli, parallel
from plain_grpo.commands import bench
from plain_grpo.commands.bench.ours import timed_steps
from plain_grpo.commands.bench.peers import run_generate
from plain_grpo.commands.bench.workloads import Job, Workload, make_job, run_python, save_random_model
from plain_grpo.config import Config
from plain_grpo.engine import pretrained, sharding, weights
from plain_grpo.engine.compiling import compile_model
from plain_grpo.engine.experts import MoE, can_fuse, check_fused
from plain_grpo.errors import UserError
from plain_grpo.run import memory, selfcheck
from plain_grpo.run.report import step_metrics
from plain_grpo.run.state import make_run, start
from plain_grpo.sampling import shared_prompts
from plain_grpo.sampling.cuda_graphs import Graphs
from plain_grpo.sampling.sampler import Sampler
from plain_grpo.tasks.episodes.play import sample_turns
from plain_grpo.tasks.tokenized import load_environment

_MODES = {"eager": dict(cuda_graphs=False), "graphs": {}, "compiled": dict(compile=True)}
_GPU_TESTS = Path(__file__).parents[2] / "tests" / "engine" / "test_gpu_path.py"
_LEARNT = 0.9  # of the samples are right, five steps in a row


@dataclass
class _Flags:
    output: str = "runs/gpu-check.txt"  # the report
    rehearse: bool = False  # at a tiny size, on the CPU
    minutes: float = 15.0  # after so long it stops, and the report says where


@dataclass
class _Report:
    path: Path
    failures: int = 0
    running: str = "the start"

    def write(self, line: str) -> None:
        print(line, file=sys.__stdout__, flush=True)
        with self.path.open("a") as file:
            file.write(line + "\n")

    def check(self, name: str, function: Callable[[], str | None]) -> None:
        self.running, clock = name, time.monotonic()
        try:
            with redirect_stdout(io.StringIO()):
                found = function()
            self.write(f"ok      {name}{f': {found}' if found else ''} ({time.monotonic() - clock:.0f} s)")
        except Exception:
            self.failures += 1
            self.write(f"FAILED  {name}\n{traceback.format_exc()}")
        gc.collect()

    def out_of_time(self) -> None:
        self.write(f"FAILED  the time ran out during: {self.running}")
        os._exit(1)


class _Path(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    backend: str = "plain"
    graphs: bool = False


def _kernels(report: _Report, config: GPTConfig, path: _Path) -> None:
    device, dtype, backend, _ = path
    for name in selfcheck.BACKENDS[selfcheck.BACKENDS.index(backend) :]:
        for graphs in sorted({False, path.graphs}):
            probe = selfcheck.probe_model(config, dtype, device)
            what = f"{name} attention, {'in a graph' if graphs else 'eager'}"
            report.check(what, partial(selfcheck.check, probe, name, graphs))
    moe = MoE(4, 4, 128)
    graphs = backend != "plain" and can_fuse(moe, 128, device, dtype)
    probe = selfcheck.probe_model(replace(config, moe=moe), dtype, device)
    what = f"experts, {'fused in a graph' if graphs else 'eager'}"
    report.check(what, partial(selfcheck.check, probe, backend, graphs))
    if can_fuse(moe, 128, device, dtype) or (device.type == "cpu" and hasattr(F, "grouped_mm")):
        report.check("experts that get no token", partial(check_fused, device, dtype))
    report.check("fp32 logits", partial(_logits_keep_their_precision, device, dtype))


@torch.no_grad()
def _logits_keep_their_precision(device: torch.device, dtype: torch.dtype) -> str:
    hidden, head = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    exact = hidden.double() @ head.double()
    logits = Vocabulary(256).fp32_product(hidden.to(device), head.to(device)).cpu()
    error = float((logits - exact).norm() / exact.norm())
    if not error < 1e-5:
        raise ArithmeticError(f"the relative error is {error:.1e}")
    return f"relative error {error:.1e}"


def _two_layers(config: GPTConfig, path: _Path, sharded: bool = False) -> GPT:
    """Of the real sizes, the head's too, since a library chooses its kernels by size."""
    model = pretrained.skeleton(replace(config, layers=2))
    device, model.dtype, model.backend, _ = path
    if sharded:  # by hand, since --fsdp does nothing with one rank
        sharding.shard(model, device)
    return weights.load(weights.allocate(model, device), weights.random_weights(model.config, seed=0))


@torch.no_grad()
def _many_rows(config: GPTConfig, path: _Path, compiled: bool = False) -> None:
    """The sampler's and the trainer's log-probs against plain fp32, a row at a time, so that one wrong row shows."""
    model = _two_layers(config, path)
    if compiled:
        compile_model(model)
    prompts, seeds = [list(range(1, 2 + p)) for p in range(32)], torch.arange(256).view(32, 8).tolist()
    graphs = Graphs(allocate_slots(model, 256, 32, 16)) if path.graphs else None
    samples = [s for group in Sampler(model, 256, graphs).generate(prompts, seeds, Sampling(16, ())) for s in group]
    trainers, model = model.logprobs(samples)[0].cpu(), _two_layers(config, _Path(path.device, torch.float32))
    plain = model.logprobs(samples)[0].cpu()
    scale = plain.std().expand(16)
    for row, s in enumerate(samples):
        selfcheck.compare(f"the sampler's log-probs in row {row}", torch.from_numpy(s.logp), plain[row], scale)
        selfcheck.compare(f"the trainer's log-probs in row {row}", trainers[row], plain[row], scale)


@torch.no_grad()
def _episode(config: GPTConfig, path: _Path, shared: bool, prompt: int) -> None:
    """Three turns, with replies of a fifth of the prompt's length between them, against the trainer in plain fp32."""
    model = _two_layers(config, path)
    text = [1 + 7 * i % 199 for i in range(prompt)]
    sampler = Sampler(model, 12, captures_anew=path.graphs, group=8)
    if shared:
        sampler.make_slots = partial(shared_prompts.within_plan, 12, 8)
    turns: Counter = Counter()

    def end_turn(name: tuple[int, int], ids: list[int], finished: bool) -> list[int] | None:
        turns[name] += 1
        return text[name[1] : prompt // 5] if finished and turns[name] < 3 and len(ids) <= 30 else None

    stops = tuple(range(8))
    model.vocabulary = replace(model.vocabulary, n_ids=24)  # so that a turn has a few tokens
    sampling, seeds = Sampling(2 * prompt // 5 + 90, stops), [list(range(8)), list(range(8, 16))]
    samples = [s for group in sample_turns(sampler, [text, text[9:]], seeds, sampling, end_turn) for s in group]
    model.dtype, model.backend = torch.float32, "plain"
    plain, _, mask = (x.cpu() for x in model.logprobs(samples))
    sampled = torch.cat([torch.from_numpy(s.logp) for s in samples])
    selfcheck.compare("the sampler's log-probs", sampled, plain[mask], plain[mask] - plain[mask].mean())


def _on_one_rank(config: GPTConfig, path: _Path) -> None:
    """A sharded model's log-probs and gradient, and a step of its optimizer, against those of a whole one."""
    samples = [Sample(prompt, prompt[::-1]) for prompt in selfcheck.PROMPTS[:2]]

    def update(sharded: bool) -> list[torch.Tensor]:
        model = _two_layers(config, path, sharded)
        logp, _, mask = model.logprobs(samples)
        logp[mask].sum().backward()
        optimizer = train.make_optimizer(model, Config())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        moments = [sharding.whole(optimizer.state[p]["exp_avg"]).flatten() for p in model.parameters()]
        return [logp.detach()[mask], torch.cat(moments)]

    parallel.join(path.device, store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(1, device=path.device))  # FSDP leaves its collectives out when it is alone
        (logp, gradient), (plain, plain_gradient) = update(sharded=True), update(sharded=False)
    finally:
        dist.destroy_process_group()
    selfcheck.compare("a sharded model's log-probs", logp, plain, plain - plain.mean())
    selfcheck.compare("a sharded model's gradients", gradient, plain_gradient, plain_gradient)


def _sharded_steps(device_name: str) -> None:
    """What each of two ranks runs. It writes no run folder, whose curves would need matplotlib."""
    cfg, device, backend = start(cli.resolve(dict(task="copy", device=device_name, fsdp=True, eval_every=0)))
    run = make_run(cfg, load_environment(cfg, device), device, backend)
    for _ in range(3):
        row = step_metrics(run, train.step(run))
        if run.skipped or not (row["logp_gap"] or 0) < selfcheck.TOLERANCE:
            raise ArithmeticError(f"grad_norm is {row['grad_norm']}, and logp_gap {row['logp_gap']}")
    parallel.finish()


def _on_two_ranks(device: torch.device) -> None:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "--no-python"]
    program = f"from plain_grpo.commands import gpu_check; gpu_check._sharded_steps({device.type!r})"
    run_python([*torchrun, sys.executable, "-c", program], "the job")


def _learns(device: torch.device, dtype: str, tiny: bool) -> str:
    settings = dict(task="copy", device=device.type, dtype=dtype, max_ones=2 if tiny else 4, eval_every=0)
    cfg, device, backend = start(cli.resolve(settings))
    run, rows = make_run(cfg, load_environment(cfg, device), device, backend), []
    while run.step < 300:
        rows.append(step_metrics(run, train.step(run)))
        if (accuracy := min(row["accuracy"] for row in rows[-5:])) >= _LEARNT:
            gap = max(row["logp_gap"] or 0 for row in rows)
            return f"accuracy {rows[0]['accuracy']:.2f} to {accuracy:.2f} in {run.step} steps, logp_gap <= {gap:.4f}"
    raise ArithmeticError(f"after {run.step} steps, accuracy is {accuracy:.2f}")


def _time_generate(job: Job, seconds: dict[str, float]) -> str:
    seconds["generate"] = run_generate(job)[-1]["sample"]
    return f"{1e3 * seconds['generate'] / job.workload.new_tokens:.2f} ms a decode step"


def _time_ours(job: Job, mode: str, rates: tuple[float, float], seconds: dict[str, float]) -> str:
    """Of the second step. The first captures the graphs."""
    step = timed_steps(*replace(job, settings=_MODES[mode]).arguments())[-1]
    graphs = mode != "eager" and job.device == "cuda"
    if step["graphs"] != graphs:
        raise RuntimeError("the run did not decode by CUDA graphs")
    decode_floor, update_floor = step["read"] / rates[1], 0.75 * step["flops"] / rates[0]  # three of its four passes
    speed = f", {seconds['generate'] / step['sample']:.1f} times as fast as generate" if seconds else ""
    return (
        f"{1e3 * step['sample'] / job.workload.new_tokens:.2f} ms a decode step, "
        f"{step['sample'] / decode_floor:.1f} times the floor{speed}; "
        f"{1e3 * step['update']:.0f} ms to update on {step['trained']} tokens, "
        f"{step['update'] / update_floor:.1f} times the floor"
    )


def _timings(report: _Report, model: Path, device: torch.device, dtype: str, tiny: bool) -> None:
    rates = bench.machine_rates(device.type, dtype, tiny)
    report.write(f"the floors: {rates[0] / 1e12:.3g} TFLOP/s in a product, and {rates[1] / 1e9:.0f} GB/s in a read")
    for prompts in (1,) if tiny else (4, 32):
        w = Workload(prompts, new_tokens=8 if tiny else 128, text="sums", mixed=(1, 1), stop=False)
        job = make_job(w, str(model), None, device.type, dtype)
        seconds: dict[str, float] = {}
        report.check(f"{prompts * w.group} rows, generate", partial(_time_generate, job, seconds))
        for mode in _MODES:
            if mode != "graphs" or device.type == "cuda":
                report.check(f"{prompts * w.group} rows, {mode}", partial(_time_ours, job, mode, rates, seconds))


def _gpu_tests() -> str:
    line = ["-m", "pytest", "-q", "-m", "gpu", "-k", "not two_cards", str(_GPU_TESTS)]
    return run_python(line, "pytest").splitlines()[-1]


def _in_one_dtype(report: _Report, model: Path, device: torch.device, dtype: str, tiny: bool) -> None:
    backend, why = choose_backend(device, getattr(torch, dtype))
    report.write(f"\nin {dtype}; attention: {backend} ({why})")
    config, path = pretrained.read_config(model), _Path(device, getattr(torch, dtype), backend, device.type == "cuda")
    _kernels(report, config, path)
    report.check("log-probs at 256 rows", partial(_many_rows, config, path))
    prompt = 200 if tiny else 4000 if memory.capacity(device) > 20e9 else 1500  # plain fp32 needs 8 GB for 4,000
    report.check("an episode on a long prompt", partial(_episode, config, path, False, prompt))
    if backend != "plain" or device.type == "cpu":
        report.check("the same with --share_prompts", partial(_episode, config, path, True, prompt))
    report.check("FSDP on one rank", partial(_on_one_rank, config, path))
    report.check("a small GPT learns the copy task", partial(_learns, device, dtype, tiny))
    report.check("--compile", partial(_many_rows, config, path, compiled=True))
    _timings(report, model, device, dtype, tiny)


def _check(flags: _Flags) -> None:
    if not flags.rehearse and not torch.cuda.is_available():
        raise UserError(
            f"torch {torch.__version__} sees no CUDA GPU. If there is one, a CUDA 13 build needs driver 580. To try "
            "this check on a CPU, run: make gpu-check FLAGS=--rehearse"
        )
    settings = dict(device="cpu", dtype="bfloat16") if flags.rehearse else dict(device="cuda")
    cfg, device, _ = start(cli.resolve(settings))  # it chooses the dtype
    report = _Report(Path(flags.output))
    report.path.parent.mkdir(parents=True, exist_ok=True)
    report.path.write_text("")
    timer = threading.Timer(60 * flags.minutes, report.out_of_time)
    timer.daemon = True
    timer.start()

    where = "a rehearsal on the CPU, whose times mean nothing" if flags.rehearse else torch.cuda.get_device_name()
    report.write(f"{where}; torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        model = save_random_model(Path(scratch), flags.rehearse)
        for dtype in (cfg.dtype, "float16"):
            _in_one_dtype(report, model, device, dtype, flags.rehearse)
    if flags.rehearse or torch.cuda.device_count() > 1:
        report.check("FSDP on two ranks", partial(_on_two_ranks, device))
    if device.type == "cuda" and _GPU_TESTS.exists() and importlib.util.find_spec("pytest"):
        report.check("the tests that are marked gpu", _gpu_tests)
    timer.cancel()
    report.write(f"{report.failures} failed. This report is in {report.path}")
    if report.failures:
        sys.exit(1)


if __name__ == "__main__":
    cli.run_command(lambda: _check(_Flags(**cli.parse(None, __doc__, _Flags))))
