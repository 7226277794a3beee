"""Time this trainer beside TRL: the same model, prompts, precision and threads, each side in a process of its own.

grpo-bench                                      # SmolLM2-135M on GSM8K; without TRL installed, our side alone
grpo-bench --compile                            # our side twice, without and with --compile
grpo-bench --workloads long_prompt long_tail base 10x_completions 10x_length
grpo-bench --workloads waiting_reward           # two ranks, with and without --sampler_ranks
grpo-bench --model random --workloads gpu --peers generate    # Qwen2.5-0.5B's shape, with no network
"""

import gc
import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import train
from plain_grpo import cli
from plain_grpo.checks import check_choice
from plain_grpo.commands import bench_waiting
from plain_grpo.commands.bench_workloads import WORKLOADS, Job, make_prompts, save_random_model
from plain_grpo.engine import memory, pretrained
from plain_grpo.parallel import now
from plain_grpo.run.state import make_run, start
from plain_grpo.tasks.tokenized import load_environment
from rollout import Task

Steps = list[dict[str, float]]  # for each step, its tokens and the seconds of each phase


@dataclass
class Flags:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a hub id, a folder, or `random`
    data: str | None = None  # a folder with GSM8K's files; unset, they are downloaded
    workloads: list[str] = field(default_factory=lambda: ["gsm8k"])  # of plain_grpo/commands/bench_workloads.py
    peers: list[str] = field(default_factory=lambda: ["trl"])  # trl, generate or none
    device: str = "auto"  # auto is cuda where there is one, else cpu
    dtype: str = "auto"  # auto is bfloat16 on a GPU that has it
    compile: bool = False  # time our side with --compile too
    library: bool = False  # and with --model_impl transformers


def run_ours(job: Job) -> Steps:
    """The real step, with the default settings."""
    w, steps = job.workload, []
    cfg, device, backend = start(cli.resolve(dict(
        task="file", model=job.model, reward_funcs=["fixed"], prompts_per_step=w.prompts, num_generations=w.group,
        max_completion_length=w.new_tokens, slots=w.slots, eval_every=0, device=job.device, dtype=job.dtype,
        lora_rank=w.lora_rank, **job.settings,
    )))  # fmt: skip
    env = load_environment(cfg, device, Task(job.rows(), [], {"fixed": job.reward}))
    env.tokenizer.stop_ids = env.tokenizer.stop_ids if w.stop else ()
    state = make_run(cfg, env, device, backend)
    c = state.policy.config
    stored = sum(p.numel() for p in state.policy.blocks.parameters())
    experts = sum(p.numel() for p in state.policy.blocks.parameters() if p.ndim == 3)
    parameters = stored - (experts * (1 - c.mixture.active / c.mixture.experts) if c.mixture else 0)  # a token's
    for _ in w.mixed:
        clock = now()
        rollout = train.step(state)
        seconds, sampling = now() - clock, rollout.seconds["sample"]
        trained = [group for group in rollout.groups if train.needs_gradient(group[0], cfg)]
        # The products that no trainer can avoid: each prompt once, each token once, and thrice that for a gradient.
        flops = sum(
            2 * passes * (parameters * len(g[0].prompt_ids) + (parameters + c.vocab_size * c.width) * tokens_in(g))
            for passes, groups in ((1, rollout.groups), (3, trained))
            for g in groups
        )
        lengths = [len(x.ids) for x in rollout.completions]
        steps.append(dict(tokens=sum(lengths), sample=sampling, update=seconds - sampling, flops=flops))
        steps[-1] |= dict(trained=sum(map(tokens_in, trained)), longest=max(lengths), shortest=min(lengths))
        steps[-1]["read"] = max(lengths) * (stored + c.vocab_size * c.width) * getattr(torch, cfg.dtype).itemsize
        steps[-1]["graphs"] = bool(state.sampler.graphs or state.sampler.captures_anew)
    return steps


def tokens_in(group: list) -> int:
    return sum(len(c.ids) for c in group)


def run_side(job: Job) -> tuple[Steps, float]:
    """After one small step, which loads the libraries and does any compiling."""
    side = {"trl": run_trl, "generate": run_generate}.get(job.side, run_ours)
    small = replace(job.workload, prompts=1, group=2, new_tokens=4, mixed=(1,))
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        clock = now()
        side(replace(job, workload=small, prompts=job.prompts[:1]))
        warm_up = now() - clock
        gc.collect()
        steps = side(job)
    steps[0]["warm_up"] = warm_up
    return steps, memory.measured_peak(torch.device(job.device))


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


def show(name: str, results: dict[str, tuple[Steps, float]], rates: tuple[float, float]) -> None:
    w = WORKLOADS[name]
    for i, every in enumerate(w.mixed):
        ours = results["ours"][0][i]
        print(f"\n{name}: {w.prompts} x {w.group} x at most {w.new_tokens}; step {i + 1}, 1 group in {every} mixed")
        print(f"{'':16}{'tokens':>8}{'seconds':>9}{'sampling':>10}{'update':>10}{'step':>10}  (tokens a second)")
        for side, (steps, _) in results.items():
            seconds, cells = steps[i]["sample"] + steps[i].get("update", 0), speeds(steps[i])
            print(f"{side:16}{steps[i]['tokens']:8}{seconds:9.1f}" + "".join(f"{x:10.1f}" for x in cells))
            for first in ("ours", "compiled", "library"):
                if first in results and list(results).index(first) < list(results).index(side):
                    ratios = (a / b for a, b in zip(speeds(results[first][0][i]), cells))
                    print(f"{first + ' / ' + side:33}" + "".join(f"{ratio:10.2f}" for ratio in ratios))
        print(
            f"ours: lengths {ours['shortest']} to {ours['longest']}, {ours['trained'] / ours['tokens']:.0%} of tokens "
            f"trained on, {ours['flops'] / (ours['sample'] + ours['update']) / rates[0]:.0%} of the product rate; "
            f"reading the weights once a token allows {ours['tokens'] / (ours['read'] / rates[1]):.0f} tokens a second"
        )
    warm_ups = (f"{side} {steps[0].get('warm_up', 0):.0f} s" for side, (steps, _) in results.items())
    print("loading, compiling and warming up: " + ", ".join(warm_ups))
    print("peak memory: " + ", ".join(f"{side} {peak / 1e9:.2f} GB" for side, (_, peak) in results.items()), flush=True)


def bench(flags: Flags, scratch: Path) -> None:
    for name in flags.workloads:
        check_choice("workloads", name, [*WORKLOADS, "waiting_reward"])
    for name in flags.peers:
        check_choice("peers", name, ("trl", "generate", "none"))
    peers = [name for name in flags.peers if name != "none"]
    if "trl" in peers and not importlib.util.find_spec("trl"):
        print("TRL is not installed (pip install 'trl==1.20.*'), so there is no ratio to it")
        peers.remove("trl")
    cards = os.environ.get("CUDA_VISIBLE_DEVICES")
    first_card = ("0" if cards is None else cards).split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_card  # TRL would spread over all that it sees
    cfg, _, _ = start(cli.resolve(dict(task="file", model=flags.model, device=flags.device, dtype=flags.dtype)))
    model = str(
        save_random_model(scratch) if flags.model == "random" else pretrained.open_checkpoint(flags.model).folder
    )
    rates = apart(machine_rates, cfg.device, cfg.dtype)
    where = torch.cuda.get_device_name() if cfg.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {where}: {rates[0] / 1e9:.0f} GFLOP/s in a product, {rates[1] / 1e9:.0f} GB/s")
    for name in flags.workloads:
        if name == "waiting_reward":
            bench_waiting.compare(model, cfg.device, cfg.dtype, cards)
            continue
        w = WORKLOADS[name]
        job = Job("ours", w, model, make_prompts(w, model, flags.data), cfg.device, cfg.dtype)
        jobs = [job, *[replace(job, side="compiled", settings={"compile": True})] * flags.compile]
        jobs += [replace(job, side="library", settings={"model_impl": "transformers"})] * flags.library
        jobs += [replace(job, side=peer) for peer in peers if w.peers]
        show(name, {job.side: apart(run_side, job) for job in jobs}, rates)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cli.run_command(lambda: bench(Flags(**cli.parse(None, __doc__, Flags)), Path(scratch)))


if __name__ == "__main__":
    main()


# ---------------------------------------------------------------------------------------------------------------------
# The benchmark's other sides: TRL's GRPOTrainer, and transformers' `generate`. Each returns a record for each step.


def run_trl(job: Job) -> list[dict[str, float]]:
    """At its fastest setting on a CPU: micro-batches of 2, no gradient checkpointing, no continuous batching."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    w, steps = job.workload, []

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            start = now()
            batch = super()._generate_and_score_completions(inputs)
            steps.append({"tokens": int(batch["completion_mask"].sum()), "sample": now() - start, "sampled_at": now()})
            return batch

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps[-1]["update"] = now() - steps[-1].pop("sampled_at")

    def reward(**arguments: Any) -> Any:
        return job.reward(**arguments)

    micro = 2 if job.device == "cpu" else w.group
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder, max_steps=len(w.mixed), num_generations=w.group, max_completion_length=w.new_tokens,
            per_device_train_batch_size=micro, gradient_accumulation_steps=w.prompts * w.group // micro,
            gradient_checkpointing=False, bf16=job.dtype == "bfloat16", model_init_kwargs={"dtype": "float32"},
            use_cpu=job.device == "cpu", shuffle_dataset=False, learning_rate=1e-6, lr_scheduler_type="constant",
            generation_kwargs=None if w.stop else {"min_new_tokens": w.new_tokens},
            save_strategy="no", report_to="none", disable_tqdm=True, router_aux_loss_coef=0.0,
        )  # fmt: skip
        more: dict[str, Any] = {}
        if w.lora_rank:
            from peft import LoraConfig

            more["peft_config"] = LoraConfig(r=w.lora_rank, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
        Timed(job.model, reward, settings, Dataset.from_list(job.rows()), callbacks=[Stopwatch()], **more).train()
    return steps


def run_generate(job: Job) -> list[dict[str, float]]:
    """Sampling alone, with every completion run to its budget."""
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    w, steps = job.workload, []
    model: Any = AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.dtype))
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(job.model, padding_side="left")
    chats = [row["prompt"] for row in job.rows() for _ in range(w.group)]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model, inputs = model.to(job.device), inputs.to(job.device)
    for _ in w.mixed:
        start = now()
        model.generate(
            **inputs, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0,
            min_new_tokens=w.new_tokens, max_new_tokens=w.new_tokens,
        )  # fmt: skip
        steps.append({"tokens": len(chats) * w.new_tokens, "sample": now() - start})
    return steps
