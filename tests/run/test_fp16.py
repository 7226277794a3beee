"""--dtype float16: the loss scale, and models that do not fit."""

import json
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import tiny
import train
from plain_grpo import interrupt
from plain_grpo.commands.sft import fine_tune
from plain_grpo.engine import rounding
from plain_grpo.errors import UserError


def prepared(run, size=1.0):
    drawn = train.draw_rollout(run, 1, 0, {})
    train.assign_advantages(drawn, run.env.rewards, run.cfg)
    for c in drawn.completions:
        c.advantage *= size
    return drawn.completions


def gradient(run, completions):
    run.policy.zero_grad()
    train.gradient(run, completions)
    return tiny.gradient(run.policy)


@pytest.mark.parametrize("more", [{}, {"lora_rank": 4}, {"model_impl": "transformers"}], ids=str)
@pytest.mark.parametrize("size", [1, 1e-4, 1e4])
def test_the_gradient_is_fp32s_whether_it_would_underflow_or_overflow(size, more, text_flags):
    exact, half = (tiny.make_run(**text_flags | more, dtype=dtype) for dtype in ("float32", "float16"))
    completions = prepared(exact, size)
    expected = gradient(exact, completions)
    tiny.assert_near(gradient(half, completions), expected, 0.02)
    assert (half.scaler.scale < 2**10) == (size == 1e4), "an overflow lowers the scale"
    if size < 1:
        half.policy.zero_grad()
        train.backward(half.policy, completions, half.cfg)
        assert (tiny.gradient(half.policy) - expected).norm() > 0.1 * expected.norm(), "unscaled, it underflows"


def test_the_scale_grows_while_all_fits(monkeypatch):
    monkeypatch.setattr(rounding, "GROW_AFTER", 2)
    run = tiny.make_run(dtype="float16")
    run.scaler.scale = 1.0
    for _ in range(3):
        train.step(run)
    assert run.scaler.scale == 8 and run.updates == 6


def test_the_sampler_is_closer_to_the_trainer_than_in_bf16(text_flags):
    gaps = {}
    for dtype in ("float16", "bfloat16"):
        run = tiny.train(dtype, **text_flags, dtype=dtype, lora_rank=2, eval_every=0)
        gaps[dtype] = run.history[-1]["logp_gap"]
    assert 0 < gaps["float16"] < gaps["bfloat16"] / 3


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}], ids=str)
def test_an_overflow_loses_no_update_and_a_resume_is_exact(more, text_flags, monkeypatch):
    monkeypatch.setattr(rounding, "GROW_AFTER", 3)
    flags = (
        text_flags | more | dict(dtype="float16", minibatches=2, max_steps=4, algo="dr_grpo", reward_weights=[100.0])
    )
    run = tiny.train("whole", **flags)
    scales = [row["loss_scale"] for row in run.history if "loss_scale" in row]
    assert (run.updates, run.skipped) == (8, 0) and scales[0] < 2**16 and len(set(scales)) > 1
    with monkeypatch.context() as sabotage, pytest.raises(interrupt.Interrupted):
        tiny.signal_at_update(sabotage, 2, signal.SIGTERM)
        tiny.train("split", **flags)
    tiny.train("split", **flags, resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_all_ranks_lower_the_scale_together(fsdp, text_flags):
    flags = text_flags | dict(dtype="float16", algo="dr_grpo", reward_weights=[100.0], max_steps=1, eval_every=0)
    (alone,) = tiny.train("one", **flags).history
    tiny.command("train.py", **flags, output_dir="two", ranks=2, fsdp=fsdp, device="cpu")
    (row,) = tiny.read_lines("two/metrics.jsonl")
    assert row["loss_scale"] < 2**16 and row["grad_norm"] == pytest.approx(alone["grad_norm"], 0.02)


@pytest.mark.parametrize("impl", ["own", "transformers"])
def test_a_model_whose_activations_overflow_is_refused(impl, text_flags, tmp_path):
    folder = tiny.save_checkpoint(tmp_path / "loud")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"] *= 1e3
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    flags = text_flags | dict(model=str(folder), model_impl=impl, max_steps=1)
    assert tiny.train("wide", **flags, dtype="bfloat16").updates == 1
    with pytest.raises(UserError, match=r"activations do not fit in float16.*--dtype bfloat16"):
        tiny.train("run", **flags, dtype="float16")
    rows = [{"prompt": "a", "completion": "b"}]
    with pytest.raises(UserError, match="activations do not fit in float16"):
        fine_tune(dict(model=str(folder), model_impl=impl, data=rows, dtype="float16", max_completion_length=8))


@pytest.mark.slow
def test_the_notebook_runs_on_a_cpu(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("PYTHONPATH", str(tiny.fork(tmp_path)))
    (tmp_path / "recipes").symlink_to(tiny.ROOT / "recipes")
    notebook = nbformat.read(tmp_path / "examples" / "first_look.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path / "examples"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    (real,) = tmp_path.glob("runs/real-*")
    assert json.loads((real / "config.json").read_text())["reward_funcs"] == ["__main__:right_and_finished"]
    first, *_, last = (
        row["eval/accuracy"] for row in tiny.read_lines(real / "metrics.jsonl") if "eval/accuracy" in row
    )
    assert last > first + 0.2 and outputs[-1]["text"].count("step 10, reward") == 3


@pytest.mark.slow
def test_on_a_real_model_the_gradient_is_fp32s_and_the_gap_is_under_a_third_of_bf16s(smol):
    flags = dict(config=str(tiny.ROOT / "recipes/first_try.yaml"), data=str(tiny.ROOT / "examples/sums.jsonl"))
    flags |= dict(model=smol, eval_data=None, eval_every=0, reward_funcs=["random"], prompts_per_step=2)
    exact = tiny.make_run(**flags)
    completions = prepared(exact, 1e-3)  # as if a step had 1,000 times the tokens
    expected, gaps = gradient(exact, completions), {}
    for dtype in ("bfloat16", "float16"):
        run = tiny.make_run(**flags, dtype=dtype)
        stats = train.gradient(run, prepared(run))
        gaps[dtype] = stats["logp_gap"] / stats["tokens"]
    scaled = gradient(run, completions)
    run.policy.zero_grad()
    train.backward(run.policy, completions, run.cfg)
    errors = [float((g - expected).norm() / expected.norm()) for g in (scaled, tiny.gradient(run.policy))]
    print(gaps, errors)
    assert gaps["float16"] < gaps["bfloat16"] / 3 and errors[0] < 0.02 < errors[1]
