"""--compile gives the eager result, compiles once, and stops if it cannot."""

import subprocess

import pytest
import torch

import on_ranks
import tiny
import train
from model import Sampling, pad, token_logprobs
from plain_grpo.engine import compiling
from plain_grpo.errors import UserError

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs(monkeypatch):
    """Dynamo traces as ever, and its graphs are listed and run as they are, which needs no C++ compiler."""
    traced, real, forget = [], torch.compile, compiling._compiled.cache_clear

    def backend(graph, inputs, **options):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda f, **settings: real(f, backend=backend, **settings))
    torch._dynamo.reset(), forget()
    yield traced
    torch._dynamo.reset(), forget()


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "smollm3", "olmo2", "granitemoe"])
def test_every_kind_of_block_traces(family, checkpoints, graphs):
    results = []
    for compiled in (False, True):
        model = tiny.ours(checkpoints[family])
        if compiled:
            compiling.compile_model(model)
        samples = tiny.sample(model, [[5], [9, 8, 7, 6]], Sampling(6, tuple(range(30)), 0.8, top_k=40, top_p=0.9))
        logp, entropy, _ = token_logprobs(model, samples, 0.8, with_entropy=True)
        (logp + entropy).sum().backward()
        results.append(([s.ids for s in samples], pad([s.logp for s in samples]), tiny.gradient(model)))
    assert graphs and results[0][0] == results[1][0]
    tiny.assert_near(results[1][1], results[0][1]), tiny.assert_near(results[1][2], results[0][2])


@pytest.mark.parametrize(
    "flags",
    [
        dict(beta=0.1, minibatches=2),
        dict(lora_rank=2, beta=0.1, gradient_checkpointing=True),
        dict(dtype="bfloat16", top_k=9),
    ],
    ids=str,
)
def test_all_is_compiled_at_the_start_however_rows_and_lengths_vary(flags, text_flags, graphs, monkeypatch):
    monkeypatch.setattr("model.CHUNK", 13 * tiny.VOCAB)
    varied = dict(stop=list("abcdefghijklmnopqrstuvwxyz"), slots=5, microbatch_tokens=70, max_completion_length=24)
    run = tiny.make_run(**text_flags | flags | varied, compile=True)
    at_the_start = len(graphs)
    lengths = {c.length for _ in range(3) for c in train.step(run).completions}
    assert run.cfg.compile and len(lengths) > 5 and 0 < at_the_start == len(graphs) <= 12


@pytest.mark.xdist_group("inductor")
def test_compiled_steps_equal_eager_ones_on_any_split(text_flags):
    flags = text_flags | dict(learning_rate=1e-4, eval_temperature=1.0)
    eager = on_ranks.two_steps(flags)
    for split in ({}, dict(slots=5, microbatch_tokens=40)):
        assert tiny.make_run(**flags, compile=True).cfg.compile
        compiled = on_ranks.two_steps(flags | split | dict(compile=True))
        assert compiled["samples"] == eager["samples"]
        tiny.assert_near(torch.stack(compiled["gradients"]), torch.stack(eager["gradients"]))


@pytest.mark.xdist_group("inductor")
def test_a_compiled_run_resumes_exactly_in_a_new_process_and_on_sharded_ranks(text_flags, tmp_path):
    flags = text_flags | dict(compile=True, device="cpu", eval_every=0, resume=True)
    tiny.train(tmp_path / "whole", **flags, max_steps=3, eval_generations=1)
    tiny.train(tmp_path / "split", **flags, max_steps=1, eval_generations=1)
    subprocess.run(["cp", "-r", "split", "ranks"], check=True)
    assert "WARNING" not in tiny.command("train.py", **flags, max_steps=3, output_dir="split").stderr
    assert tiny.results(tmp_path / "split") == tiny.results(tmp_path / "whole")
    assert (
        "WARNING" not in tiny.command("train.py", ranks=2, **flags, fsdp=True, max_steps=3, output_dir="ranks").stderr
    )
    ranks, whole = (tiny.read_lines(tmp_path / name / "metrics.jsonl") for name in ("ranks", "whole"))
    assert [row["grad_norm"] for row in ranks] == pytest.approx([row["grad_norm"] for row in whole], rel=1e-3)


def test_a_compiler_that_fails_names_the_way_out(text_flags, graphs, monkeypatch):
    def breaks(graph, inputs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(compiling, "_compiled", torch._dynamo.optimize(breaks, nopython=True, dynamic=False))
    with pytest.raises(UserError, match=r"(?s)--no-compile.*no C\+\+ compiler"):
        tiny.make_run(**text_flags, compile=True)
