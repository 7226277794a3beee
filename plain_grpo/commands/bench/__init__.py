"""Time this trainer beside TRL: the same model, prompts, precision and threads, each side in a process of its own.

grpo-bench                                      # SmolLM2-135M on GSM8K; without TRL installed, our side alone
grpo-bench --compile                            # our side twice, without and with --compile
grpo-bench --against ../main --repeats 3        # did my change help? The sides take turns, and medians are shown
grpo-bench --workloads long_prompt episode long_tail kl base 10x_completions 10x_length
grpo-bench --workloads waiting_reward           # two ranks, with and without --sampler_ranks
grpo-bench --model random --workloads gpu --peers generate    # Qwen2.5-0.5B's shape, with no network
"""

import gc
import importlib.util
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from plain_grpo import cli
from plain_grpo.checks import check_choice
from plain_grpo.commands.bench import waiting
from plain_grpo.commands.bench.ours import Steps
from plain_grpo.commands.bench.peers import run_generate, run_trl
from plain_grpo.commands.bench.workloads import REPLY_TOKENS, WORKLOADS, Job, make_job, run_python, save_random_model
from plain_grpo.engine import pretrained
from plain_grpo.errors import UserError
from plain_grpo.parallel import now
from plain_grpo.run import memory
from plain_grpo.run.folder import ROOT
from plain_grpo.run.state import start

PEERS = {"trl": run_trl, "generate": run_generate}


@dataclass
class Flags:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a hub id, a folder, or `random`
    data: str | None = None  # a folder with GSM8K's files; unset, they are downloaded
    workloads: list[str] = field(default_factory=lambda: ["gsm8k"])  # of plain_grpo/commands/bench/workloads.py
    peers: list[str] = field(default_factory=lambda: ["trl"])  # trl, generate or none
    device: str = "auto"  # auto is cuda where there is one, else cpu
    dtype: str = "auto"  # auto is bfloat16 on a GPU that has it
    compile: bool = False  # time our side with --compile too
    library: bool = False  # and with --model_impl transformers
    against: str | None = None  # and another checkout of this project
    repeats: int = 1  # of every side, in turns


def run_ours(job: Job, checkout: Path, scratch: Path) -> Steps:
    """After one small step, which loads the libraries and does any compiling."""
    file = scratch / "job.json"
    file.write_text(json.dumps([job.small().arguments(), job.arguments()]))
    script = Path(__file__).with_name("ours.py")
    run_python(["-P", str(script), str(file)], f"the side `{job.side}`", PYTHONPATH=str(checkout))
    return json.loads(file.read_text())


def run_peer(job: Job) -> Steps:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        clock = now()
        PEERS[job.side](job.small())
        warm_up = now() - clock
        gc.collect()
        steps = PEERS[job.side](job)
    steps[0] |= dict(warm_up=warm_up, peak=memory.measured_peak(torch.device(job.device)))
    return steps


def machine_rates(device: str, dtype: str, tiny: bool = False) -> tuple[float, float]:
    """The best of several tries: operations a second in a large product, and bytes a second in a long read."""
    n = 128 if tiny else 8192 if device == "cuda" else 2048
    length = 2**16 if tiny else 2**28
    square, long = (torch.randn(size, device=device).to(getattr(torch, dtype)) for size in ((n, n), (length,)))

    def fastest(work: Any) -> float:
        starts = [(work(), now())[1] for _ in range(12)]
        return min(b - a for a, b in zip(starts, starts[1:]))  # noqa: RUF007

    return 2 * n**3 / fastest(lambda: square @ square), long.nbytes / fastest(long.sum)


def apart(function: Any, *args: Any) -> Any:
    """In a fresh process, so that it has its own peak memory and leaves no threads or caches behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def speeds(step: dict[str, float]) -> list[float]:
    """Completion tokens a second: of sampling, of the update and of both."""
    seconds = [step["sample"], *([step["update"], step["sample"] + step["update"]] if "update" in step else [])]
    return [step["tokens"] / s for s in seconds]


def show(name: str, results: dict[str, list[Steps]], rates: tuple[float, float]) -> None:
    """`results` has each side's repeats. A ratio is taken within each repeat, and its median is shown."""
    w = WORKLOADS[name]
    for i, every in enumerate(w.mixed):
        steps = {side: [repeat[i] for repeat in repeats] for side, repeats in results.items()}
        ours = steps["ours"][0]
        mixed = f"1 group in {every} mixed" if every else "all groups tied"
        print(f"\n{name}: {w.prompts} x {w.group} x at most {w.new_tokens}; step {i + 1}, {mixed}")
        if w.replies:  # only sampling is compared, by the tokens of the replies
            tokens = w.prompts * w.group * w.replies * REPLY_TOKENS
            steps = {side: [dict(tokens=tokens, sample=step["sample"]) for step in of] for side, of in steps.items()}
        print(f"{'':16}{'tokens':>8}{'seconds':>9}{'sampling':>10}{'update':>10}{'step':>10}  (tokens a second)")
        for side, of_side in steps.items():
            seconds = median(step["sample"] + step.get("update", 0) for step in of_side)
            print(f"{side:16}{of_side[0]['tokens']:8}{seconds:9.1f}" + _medians(map(speeds, of_side), "10.1f"))
            if side != "ours":
                pairs = zip(map(speeds, steps["ours"]), map(speeds, of_side))
                ratios = [[a / b for a, b in zip(mine, theirs)] for mine, theirs in pairs]
                each = "  each: " + " ".join(f"{row[-1]:.2f}" for row in ratios) if len(ratios) > 1 else ""
                print(f"{'ours / ' + side:33}" + _medians(ratios, "10.2f") + each)
        print(
            f"ours: lengths {ours['shortest']} to {ours['longest']}, {ours['trained'] / ours['tokens']:.0%} of tokens "
            f"trained on, {ours['flops'] / (ours['sample'] + ours['update']) / rates[0]:.0%} of the product rate; "
            f"reading the weights once a token allows {ours['tokens'] / (ours['read'] / rates[1]):.0f} tokens a second"
        )
        if "against" in results:
            same = results["against"][0][i]["ids"] == ours["ids"]
            print(f"the other checkout drew {'the same' if same else 'other'} tokens")
    first = {side: repeats[0][0] for side, repeats in results.items()}
    print(
        "loading, compiling and warming up: " + ", ".join(f"{side} {s['warm_up']:.0f} s" for side, s in first.items())
    )
    print("peak memory: " + ", ".join(f"{side} {s['peak'] / 1e9:.2f} GB" for side, s in first.items()), flush=True)


def _medians(rows: Any, spec: str) -> str:
    return "".join(format(median(column), spec) for column in zip(*rows))


def sides(job: Job, flags: Flags, peers: list[str]) -> list[Job]:
    variants: dict[str, dict[str, Any]] = {"ours": {}, **job.workload.variants}
    if flags.compile:
        variants["compiled"] = {"compile": True}
    if flags.library:
        variants["library"] = {"model_impl": "transformers"}
    if flags.against:
        variants["against"] = {}
    jobs = [replace(job, side=side, settings=settings) for side, settings in variants.items()]
    if job.workload.replies:
        jobs.append(job.as_prompts())
        peers = [peer for peer in peers if peer != "generate"]  # it plays no episodes
    return jobs + [replace(job, side=peer) for peer in peers if job.workload.peers]


def bench(flags: Flags, scratch: Path) -> None:
    for name in flags.workloads:
        check_choice("workloads", name, [*WORKLOADS, "waiting_reward"])
    for name in flags.peers:
        check_choice("peers", name, (*PEERS, "none"))
    if flags.against and not Path(flags.against, "train.py").is_file():
        raise UserError(f"--against {flags.against} is no checkout of this project: it has no train.py.")
    if flags.repeats < 1:
        raise UserError(f"--repeats must be above 0, not {flags.repeats}.")
    peers = [name for name in flags.peers if name != "none"]
    if "trl" in peers and not importlib.util.find_spec("trl"):
        print("TRL is not installed (pip install 'trl==1.20.*'), so there is no ratio to it")
        peers.remove("trl")
    cards = os.environ.get("CUDA_VISIBLE_DEVICES")
    first_card = ("0" if cards is None else cards).split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_card  # TRL would spread over all that it sees
    cfg, _, _ = start(cli.resolve(dict(task="file", model=flags.model, device=flags.device, dtype=flags.dtype)))
    if flags.model == "random":
        model = str(save_random_model(scratch))
    else:
        pretrained.open_files(flags.model)  # fetches the weights, and refuses a model that our GPT cannot run
        model = str(pretrained.locate(flags.model))
    rates = apart(machine_rates, cfg.device, cfg.dtype)
    where = torch.cuda.get_device_name() if cfg.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {where}: {rates[0] / 1e9:.0f} GFLOP/s in a product, {rates[1] / 1e9:.0f} GB/s")
    for name in flags.workloads:
        if name == "waiting_reward":
            waiting.compare(model, cfg.device, cfg.dtype, cards)
            continue
        jobs = sides(make_job(WORKLOADS[name], model, flags.data, cfg.device, cfg.dtype), flags, peers)
        results: dict[str, list[Steps]] = {job.side: [] for job in jobs}
        for job in jobs * flags.repeats:
            checkout = Path(str(flags.against)).resolve() if job.side == "against" else ROOT
            results[job.side].append(apart(run_peer, job) if job.side in PEERS else run_ours(job, checkout, scratch))
        show(name, results, rates)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cli.run_command(lambda: bench(Flags(**cli.parse(None, __doc__, Flags)), Path(scratch)))
