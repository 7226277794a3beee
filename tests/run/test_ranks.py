"""Several processes, on gloo, give what one gives, and never hang."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import grpo
import on_ranks
import tiny
from plain_grpo import parallel
from plain_grpo.run import checkpoint

TOY = dict(task="copy", prompts_per_step=3, num_generations=8, eval_generations=4, learning_rate=1e-4)
PRESETS = {name: TOY | dict(algo=name, microbatch_tokens=30) for name in grpo.PRESETS if name != "bnpo"}
REWARDS = """
import os, time
def first(prompts, answer): return [float(a == "0") for a in answer]
def one_mixed(prompts): return [float(p == "1" and i % 8 == 0) for i, p in enumerate(prompts)]
def reply(completion, turn): return "+" * turn if len(completion) % 5 else None
def mostly_tied(completions, answer): return [len(c) % 2 * (int(a) % 3 == 0) for c, a in zip(completions, answer)]
def only_one(group, notes): return group[:1]
def raises(prompts): return [1 / (os.environ["RANK"] == "0") for p in prompts]
def dies(prompts): return [0] * len(prompts) if os.environ["RANK"] == "0" else os.kill(os.getpid(), 9)
"""
UNEVEN = (
    "plain", "one prompt", "one completion trained", "nothing trained", "gpt2", "lora", "checkpointing", "stale",
    "stop texts", "episodes", "choosing", "experts", "old routes", "experts with lora",
    "exact KL", "exact KL with lora", "a teacher", "muon", "sgd", "frontier",
)  # fmt: skip
IDLE = [f"{name}, idle" for name in ("plain", "lora", "a teacher", "episodes", "experts", "old routes", "live routes")]
SHARDED_TOO = [*UNEVEN, *IDLE, "a whole run"]
REFUSED = [] if hasattr(torch.optim, "Muon") else ["muon", "muon, fsdp"]


@pytest.fixture(scope="module")
def cases(checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "r.py").write_text(REWARDS)
    text = dict(
        model=str(checkpoints["qwen3"]), reward_funcs=[f"{folder}/r.py:first", "random"], max_completion_length=6,
        data=tiny.write_lines(folder / "d.jsonl", [{"prompt": "x" * 3 * i, "answer": i} for i in range(1, 9)]),
        eval_data=tiny.write_lines(folder / "e.jsonl", [{"prompt": f"y{i}", "answer": i} for i in range(5)]),
        prompts_per_step=3, num_generations=4, microbatch_tokens=25, beta=0.1, minibatches=2, learning_rate=1e-4,
    )  # fmt: skip
    exact = dict(kl_estimator="exact")
    uneven = [
        text, text | dict(prompts_per_step=1),
        TOY | dict(algo="reinforce", prompts_per_step=4, reward_funcs=[f"{folder}/r.py:one_mixed"]),
        text | dict(beta=0.0, reward_funcs=text["reward_funcs"][:1]), text | dict(model=str(checkpoints["gpt2"])),
        text | dict(lora_rank=3), text | dict(gradient_checkpointing=True),
        text | dict(sampler_refresh_every=2, reference_reset_every=1, tis_cap=2.0),
        text | dict(stop=list("abcdefghijklmnopqrstuvwxyz"), lr_scheduler_type="cosine", max_steps=2),
        text | dict(stop=list("abcdefghijklmnopqrstuv"), interaction=f"{folder}/r.py:reply", max_completion_length=20),
        text | dict(aggregation="prompt_mean", top_entropy_quantile=0.5, reference_model=str(checkpoints["llama"])),
        text | dict(model=str(checkpoints["qwen3_moe"]), sampler_refresh_every=2, gradient_checkpointing=True),
        text | dict(model=str(checkpoints["granitemoe"]), routing_replay="old", prompts_per_step=1),
        text | dict(model=str(checkpoints["granitemoe"]), lora_rank=3),
        text | exact, text | exact | dict(lora_rank=3, gradient_checkpointing=True),
        text | exact | dict(reference_model=str(checkpoints["llama"])),
        text | dict(optimizer="muon", minibatches=1), text | dict(optimizer="sgd", momentum=0.5),
        TOY | dict(selection="frontier", prompts_per_step=4),
    ]  # fmt: skip
    cases = PRESETS | dict(zip(UNEVEN, uneven, strict=True))
    bases = cases | {"live routes": cases["experts"] | dict(routing_replay="none")}
    one_completion = dict(prompts_per_step=1, selection=f"{folder}/r.py:only_one", minibatches=1, num_iterations=2)
    cases |= {name: bases[name.removesuffix(", idle")] | one_completion for name in IDLE}
    cases["a whole run"] = text | one_completion | dict(
        reward_funcs=[f"{folder}/r.py:mostly_tied"], dynamic_sampling=True, keep_best=True, output_dir="whole"
    )  # fmt: skip
    cases |= {f"{name}, fsdp": cases[name] | {"fsdp": True} for name in SHARDED_TOO} | {"out of order": {}}
    cases["a whole run, fsdp"]["output_dir"] = "sharded"
    cases = {name: flags for name, flags in cases.items() if name not in REFUSED}
    (folder / "cases.json").write_text(json.dumps(cases))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tiny.ROOT))
        patch.chdir(folder)
        tiny.command("tests/on_ranks.py", folder / "cases.json", ranks=2)
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return {name: (flags, ranks[0][name], ranks[1][name]) for name, flags in cases.items()}


def case(name, cases):
    if name in REFUSED:
        pytest.skip("Muon needs torch 2.9")
    return cases[name]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", [*PRESETS, *UNEVEN, *(f"{name}, fsdp" for name in UNEVEN)])
def test_two_ranks_equal_one_process(name, cases):
    flags, first, second = case(name, cases)
    alone = on_ranks.two_steps(flags)
    assert first["samples"] == second["samples"] == alone["samples"] and first["eval"] == alone["eval"]
    assert torch.equal(first["weights"], second["weights"])
    if name.startswith("nothing"):
        assert not torch.stack(first["gradients"]).any()
    elif name.startswith("muon"):  # it works in bf16, so the weights of the second step agree only that far
        tiny.assert_near(first["gradients"][0], alone["gradients"][0])
        start = torch.cat([p.detach().flatten() for p in tiny.make_run(**flags).policy.parameters()])
        tiny.assert_near(first["weights"] - start, alone["weights"] - start, 2**-5)
    else:
        tiny.assert_near(torch.stack(first["gradients"]), torch.stack(alone["gradients"]))
    assert first["held"] + second["held"] == alone["held"] * (1 if "fsdp" in name else 2)
    if "eval_data" in flags:
        assert (first["eval"]["eval/accuracy"], first["eval"]["eval/problems"]) == (0.2, 5)


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", [*PRESETS, *SHARDED_TOO, *(f"{name}, fsdp" for name in SHARDED_TOO)])
def test_all_ranks_issue_the_same_collectives_in_the_same_order(name, cases):
    """Each by its kind, group, shapes and dtypes. NCCL needs that across groups too, where gloo does not."""
    _, first, second = case(name, cases)
    assert first["collectives"] == second["collectives"]
    assert any("all_reduce" in kind for kind, *_ in first["collectives"])
    if "idle" in name or "one completion" in name:
        idle, busy = sorted([first["trained"], second["trained"]])
        assert idle == 0 < busy, "one rank has no micro-batch"
        assert torch.equal(first["weights"], second["weights"])


@pytest.mark.xdist_group("ranks")
def test_another_order_would_show(cases):
    _, first, second = cases["out of order"]
    assert first["collectives"] == second["collectives"][::-1] != second["collectives"]


def test_every_group_of_gloo_has_one_worker():
    """Two can corrupt the heap, though too seldom for a test to wait for it."""
    cpu, dist = torch.device("cpu"), torch.distributed
    parallel.join(cpu, store=dist.HashStore(), rank=0, world_size=1)
    try:
        groups = dist.group.WORLD, dist.new_group([0]), dist.new_group([0], backend=parallel.GLOO)
        assert [group._get_backend(cpu).options._threads for group in groups] == [1, 1, 1]
    finally:
        dist.destroy_process_group()


def assert_same_run(a, b):
    """Up to rounding."""
    assert [s["completion_ids"] for s in tiny.read_lines(a / "samples.jsonl")] == [
        s["completion_ids"] for s in tiny.read_lines(b / "samples.jsonl")
    ]
    norms = [[row.get("grad_norm", 0) for row in tiny.read_lines(run / "metrics.jsonl")] for run in (a, b)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    for name in ("policy", "adam_exp_avg", "adam_exp_avg_sq"):
        x, y = (load_file(checkpoint.saved(run)[-1] / f"{name}.safetensors") for run in (a, b))
        tiny.assert_near(*(torch.cat([z[key].flatten() for key in sorted(y)]) for z in (x, y)), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"fsdp": True}], ids=str)
def test_save_on_two_ranks_and_resume_on_two_one_and_three(flags, text_flags, tmp_path):
    flags = text_flags | flags | dict(beta=0.1, warmup_steps=3, dynamic_sampling=True, eval_generations=4, device="cpu")
    tiny.command("train.py", ranks=2, **flags, max_steps=4, output_dir="whole")
    tiny.command("train.py", ranks=2, **flags, max_steps=2, output_dir="2")
    for name in "13":
        subprocess.run(["cp", "-r", "2", name], check=True)
    tiny.command("train.py", ranks=2, **flags, max_steps=4, output_dir="2", resume=True)
    assert tiny.results(tmp_path / "2") == tiny.results(tmp_path / "whole")
    tiny.train(tmp_path / "1", **flags, max_steps=4, resume=True)
    flags = {k: v for k, v in flags.items() if k != "fsdp"} | ({} if "fsdp" in flags else {"fsdp": True})
    tiny.command("train.py", ranks=3, **flags, max_steps=4, output_dir="3", resume=True)
    for name in "13":
        assert_same_run(tmp_path / name, tmp_path / "whole")
    exported = tiny.theirs(tmp_path / "3" / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


@pytest.mark.slow
@pytest.mark.parametrize("number, flags", [(signal.SIGTERM, {}), (signal.SIGINT, {"fsdp": True})])
def test_a_signal_to_torchrun_saves_without_waiting_for_the_rollout(number, flags, text_flags, tmp_path):
    endless = tiny.save_checkpoint(tmp_path / "endless", max_position_embeddings=9000)
    flags = text_flags | flags | dict(model=endless, max_completion_length=8000, num_generations=4000, slots=1)
    line = tiny.command_line("train.py", ranks=2, **flags, eval_every=0, output_dir="run", device="cpu")
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert any("the first prompt" in text for text in process.stdout)
        time.sleep(1)
        process.send_signal(number)
        out = process.communicate(timeout=25)[0]  # torchrun kills its workers after 30 s
    assert "saved at step 0" in out and process.returncode and checkpoint.saved(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault, cause", [("raises", "rank 1: the reward raises raised ZeroDivision"), ("dies", "SIGKILL")]
)
def test_a_fault_on_one_rank_ends_the_job_with_its_cause(fault, cause, tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    assert (
        cause in tiny.command("train.py", ranks=2, **TOY, reward_funcs=f"r.py:{fault}", fails=True, timeout=90).stderr
    )


def agents(**flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc_per_node=1",
        "--rdzv_backend=c10d",
    ]
    launcher += [f"--rdzv_endpoint=127.0.0.1:{port}", "--local_addr=127.0.0.1", "--rdzv_id=job"]
    line = launcher + tiny.command_line("train.py", **flags)[1:]
    return [subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for _ in range(2)]


@pytest.mark.slow
def test_two_agents_train_as_one_job_and_stop_as_one(tmp_path):
    nodes = agents(**TOY, max_steps=10_000, output_dir="two")
    try:
        log = tmp_path / "two" / "samples.jsonl"
        while not (log.exists() and log.stat().st_size):
            assert all(node.poll() is None for node in nodes)
            time.sleep(0.02)
        workers = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(nodes[1].pid)], text=True)
        os.kill(int(workers), signal.SIGTERM)  # one node alone hears of it
        out = "".join(node.communicate(timeout=60)[0] for node in nodes)
        steps = int(re.search(r"saved at step (\d+)", out)[1]) + 2
        nodes = agents(**TOY, max_steps=steps, output_dir="two", resume=True)
        out = "".join(node.communicate(timeout=120)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0] and out.count("device: 2 x cpu") == 1
    tiny.train(tmp_path / "one", **TOY, max_steps=steps)
    assert_same_run(tmp_path / "two", tmp_path / "one")
