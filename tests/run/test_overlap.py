"""--sampler_lag against a loop written out by hand, and --sampler_ranks against --sampler_lag."""

import json
import os
import random
import signal
import subprocess
import time
from collections import deque
from itertools import combinations
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rollout
import tiny
import train
from plain_grpo import cli
from plain_grpo.checks import notices
from plain_grpo.config import Config
from plain_grpo.engine import weights
from plain_grpo.errors import UserError
from plain_grpo.run import checkpoint, report

LAG = dict(sampler_lag=1, tis_cap=2.0, learning_rate=0.003, minibatches=2, dynamic_sampling=True, beta=0.05)
TOY = LAG | dict(task="copy", prompts_per_step=4, num_generations=8, eval_generations=4, eval_every=2, device="cpu")
USER = """
import os, signal, time
def reply(completion, turn): return "+" * turn if len(completion) % 5 else None
def slow(prompts):
    time.sleep(float(os.environ.get("WAIT", 0)))
    return [0] * len(prompts)
def raises(prompts, trainer_state):
    return [1 / (trainer_state.global_step < 2 or "MENDED" in os.environ)] * len(prompts)
def dies(prompts, trainer_state):
    return [0] * len(prompts) if trainer_state.global_step < 2 else os.kill(os.getpid(), signal.SIGKILL)
"""


def test_step_k_learns_what_the_weights_of_step_k_minus_2_drew():
    lagging, plain, drawer = (tiny.make_run(**TOY | dict(sampler_lag=lag)) for lag in (1, 0, 0))
    history = [[(name, w.clone()) for name, w in weights.read(plain.policy)]]
    for k in range(1, 6):
        weights.load(drawer.policy, history[max(k - 2, 0)])
        expected = train.draw_rollout(drawer, k, plain.cursor, drawer.env.notes)
        rollout.assign_advantages(expected, plain.env.rewards, plain.cfg)
        train.record_old_and_ref(expected, plain.policy, plain.reference, plain.cfg)
        plain.rollout = expected
        train.step(plain)
        history.append([(name, w.clone()) for name, w in weights.read(plain.policy)])

        got = train.step(lagging)
        assert [c.ids for c in got.generated] == [c.ids for c in expected.generated]
        assert got.policy_version == max(k - 2, 0)
        assert all(torch.equal(a[1], b[1]) for a, b in zip(weights.read(lagging.policy), history[-1]))
        assert train.evaluate_run(lagging) == train.evaluate_run(plain)


def test_a_signal_at_any_point_and_an_extension_resume_bit_for_bit(tmp_path, monkeypatch):
    for stopped in tiny.stopped_at_polls(monkeypatch, tmp_path, 8, **TOY, max_steps=4):
        tiny.train(stopped, **TOY, max_steps=4, resume=True)
        assert tiny.results(stopped) == tiny.results(tmp_path / "whole")
    for steps in (1, 4):
        tiny.train(tmp_path / "extended", **TOY, max_steps=steps, resume=True)
    assert tiny.results(tmp_path / "extended") == tiny.results(tmp_path / "whole")


@pytest.mark.parametrize(
    "flags, message",
    [(dict(sampler_lag=2), "at most 1"), (dict(sampler_lag=1, sampler_refresh_every=2), "both set staleness"),
     (dict(sampler_ranks=1), "no rank to train"), (dict(sampler_ranks=1, sampler_lag=0), "Drop --sampler_lag 0")],
)  # fmt: skip
def test_refusals(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        tiny.train(tmp_path, **flags)


def test_the_notice_and_the_hint():
    assert any("--tis_cap 2" in line for line in notices(cli.resolve(dict(sampler_ranks=1, tis_cap=None))))
    assert not any("tis_cap" in line for line in notices(cli.resolve(dict(sampler_lag=1))))
    for trainers, samplers, hint in ((5, 0, "Raise"), (0, 5, "Lower"), (1, 0, None)):
        row = {"time/step": 10, "time/trainers_waited": trainers, "time/samplers_waited": samplers}
        found = report._imbalance(report.Report(Path(), Config(sampler_ranks=2), recent=deque([row])))
        assert f"{hint} --sampler_ranks" in found["balance"] if hint else not found


def assert_same_run(a, b):
    """The same samples, and to rounding the same weights."""
    for name in ("samples.jsonl", "eval_samples.jsonl"):
        ids = [[row["completion_ids"] for row in tiny.read_lines(run / name)] for run in (a, b)]
        assert ids[0] == ids[1] and ids[0]
    versions = [[row.get("policy_version") for row in tiny.read_lines(run / "metrics.jsonl")] for run in (a, b)]
    assert versions[0] == versions[1]
    for name in ("policy", "adam_exp_avg"):
        x, y = (load_file(checkpoint.saved(run)[-1] / f"{name}.safetensors") for run in (a, b))
        tiny.assert_near(*(torch.cat([z[key].flatten() for key in sorted(y)]) for z in (x, y)), 1e-3)


RUNNER = """
import json, sys, torch, train, on_ranks
from plain_grpo import cli
from plain_grpo import parallel
from plain_grpo.logs import curves
from plain_grpo.run import overlap
curves.draw_runs, overlap._MESSAGE_SIZE = lambda *args: None, 9000
on_ranks.record_collectives()
for flags in json.loads(open("cases.json").read()):
    run = train.train(cli.resolve(flags))
    if parallel.rank() >= parallel.world() - flags["sampler_ranks"]:
        assert run.optimizer is None and not any(p.requires_grad for p in run.sampler.model.parameters())
    elif flags["sampler_ranks"]:
        assert run.sampler.model is run.policy and run.sampler.graphs is None
torch.save(on_ranks.collectives(), f"collectives{parallel.rank()}.pt")
parallel.finish()
"""


def assert_same_order(a, b):
    """Of two ranks' collectives, on the groups that they share. The sides' messages aside, which a thread receives."""
    a, b = ([c for c in issued if not ("broadcast" in c[0] and c[3] in (["Long"], ["Byte"]))] for issued in (a, b))
    shared = {c[1] for c in a} & {c[1] for c in b}
    assert shared and [c for c in a if c[1] in shared] == [c for c in b if c[1] in shared]


@pytest.mark.slow
@pytest.mark.parametrize("ranks, splits", [(2, [0, 1]), (3, [1, 2]), (4, [2])])
def test_any_split_of_the_ranks_gives_the_run_of_one_process(ranks, splits, text_flags, checkpoints, tmp_path):
    tiny.user_file("user.py", USER)
    text = text_flags | LAG | dict(learning_rate=3e-4, eval_every=2, device="cpu", max_steps=3, log_samples=-1)
    text |= dict(eval_generations=1)
    episodes = dict(interaction="user.py:reply", stop=list("abcdefghijklmnopqrstuv"), max_completion_length=16)
    cases = {
        "fsdp": text | dict(fsdp=True, reference_reset_every=2),
        "remax": text | dict(algo="remax", lora_rank=2, dynamic_sampling=False),
        "experts": text | episodes | dict(model=str(checkpoints["qwen3_moe"]), fsdp=True, routing_replay="sampler"),
        "distil": text | dict(reward_funcs=["none"], reference_model=str(checkpoints["qwen2"]), dynamic_sampling=False),
    }
    jobs = [flags | dict(sampler_ranks=n, output_dir=f"{name}{n}") for name, flags in cases.items() for n in splits]
    Path("cases.json").write_text(json.dumps(jobs))
    runner = tiny.user_file("runner.py", f"import sys; sys.path.append({str(tiny.ROOT / 'tests')!r})" + RUNNER)
    out = tiny.command(str(tmp_path / runner), ranks=ranks, timeout=200).stdout
    for a, b in combinations([torch.load(f"collectives{rank}.pt") for rank in range(ranks)], 2):
        assert_same_order(a, b)
    assert "per training device" in out and "per sampling device" in out
    for name, flags in cases.items():
        tiny.train(tmp_path / name, **flags)
        for n in splits:
            assert_same_run(tmp_path / f"{name}{n}", tmp_path / name)
    row = tiny.read_lines(tmp_path / f"fsdp{splits[-1]}" / "metrics.jsonl")[2]
    assert min(row["time/trainers_waited"], row["time/samplers_waited"], row["time/hand_over"]) >= 0


def stopped(folder, rank, number, delay, ranks=2, **flags):
    """Start or resume a job, and signal one of its ranks a little after its next step."""
    line = tiny.command_line("train.py", ranks=ranks, output_dir=folder, resume=True, **flags)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            assert any(text.startswith("reward ") for text in job.stdout)
            time.sleep(delay)
            workers = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(job.pid)], text=True).split()
            os.kill(sorted(map(int, workers))[rank], number)
            out = job.communicate(timeout=60)[0]
        finally:
            job.terminate()
    assert job.returncode, "the run ended before the signal"
    return out


@pytest.mark.slow
def test_signals_and_kills_on_either_side_resume_bit_for_bit(tmp_path):
    rng, rounds = random.Random(0), int(os.environ.get("KILLS", 4))
    flags = TOY | dict(max_steps=12 * rounds, save_every=2, eval_every=4, reward_funcs=["copy", "user.py:slow"])
    tiny.user_file("user.py", USER)
    tiny.train(tmp_path / "whole", **flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAIT", "0.03")
        for i in range(rounds):
            number = signal.SIGTERM if i % 4 < 2 else signal.SIGKILL
            out = stopped("run", i % 2, number, 0.3 * rng.random(), **flags, sampler_ranks=1)
            assert ("saved at step" if number == signal.SIGTERM else "SIGKILL") in out, out
    tiny.command("train.py", ranks=2, **flags, sampler_ranks=1, output_dir="run", resume=True)
    assert tiny.results(tmp_path / "run") == tiny.results(tmp_path / "whole")


@pytest.mark.slow
def test_a_stop_while_the_next_rollout_is_drawn_resumes_under_other_splits(tmp_path, monkeypatch):
    flags = TOY | dict(max_steps=6, eval_every=6, reward_funcs=["copy", "user.py:slow"], learning_rate=3e-4)
    tiny.user_file("user.py", USER)
    tiny.train(tmp_path / "whole", **flags)
    with monkeypatch.context() as patch:
        patch.setenv("WAIT", "1.5")
        stopped("one", 1, signal.SIGTERM, 0.7, ranks=3, **flags, sampler_ranks=1, fsdp=True)
    assert (checkpoint.saved(tmp_path / "one")[-1] / "sampler.safetensors").exists()
    subprocess.run(["cp", "-r", "one", "three"], check=True)
    tiny.train(tmp_path / "one", **flags, resume=True)
    tiny.command("train.py", ranks=3, **flags, sampler_ranks=2, output_dir="three", resume=True)
    for name in ("one", "three"):
        assert_same_run(tmp_path / name, tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, cause",
    [(dict(reward_funcs=["copy", "user.py:raises"]), "the reward raises raised ZeroDivision"),
     (dict(reward_funcs=["copy", "user.py:dies"]), "SIGKILL"), (dict(output_dir="user.py"), "cannot write to"),
     (dict(learning_rate=1e30, max_grad_norm=0, dynamic_sampling=False), "not finite 5 times")],
)  # fmt: skip
def test_a_fault_on_either_side_ends_the_job_with_its_cause(flags, cause, tmp_path, monkeypatch):
    tiny.user_file("user.py", USER)
    flags = TOY | dict(max_steps=6, output_dir="run") | flags
    assert cause in tiny.command("train.py", ranks=2, **flags, sampler_ranks=1, fails=True, timeout=90).stderr
    if "raised" in cause:
        monkeypatch.setenv("MENDED", "1")
        assert checkpoint.saved(tmp_path / "run")
        tiny.train(tmp_path / "run", **flags, resume=True)
        tiny.train("whole", **flags | dict(output_dir="whole"))
        assert tiny.results(tmp_path / "run") == tiny.results(tmp_path / "whole")
