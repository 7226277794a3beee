"""Every option reaches the weights, and the toy task is solved."""

from dataclasses import fields
from functools import cache

import pytest
import torch

import grpo
import tiny
import train
from plain_grpo.config import CHOICES

BASE = dict(
    prompts_per_step=4, num_generations=6, max_completion_length=5, num_iterations=3, learning_rate=0.01, beta=0.1,
    reward_funcs=("copy", "random"),
)  # fmt: skip
SAPO, VESPO, STALE = dict(surrogate="sapo"), dict(surrogate="vespo"), dict(sampler_refresh_every=5, tis_cap=None)
ROUNDING = 5e-3  # Adam magnifies the rounding in a gradient that is truly 0
OPTIONS = [  # an option, its value, and what must be set for it to matter
    *((name, value, {})
      for name in ("baseline", "scale_rewards", "surrogate", "aggregation", "importance_sampling_level")
      for value in CHOICES[name] if value not in (getattr(grpo.Objective, name), "microbatch_mean")),
    ("aggregation", "microbatch_mean", dict(microbatch_tokens=20)),
    ("bessel", False, {}), ("std_epsilon", 0.5, {}), ("multi_objective_aggregation", "normalize_then_sum", {}),
    ("epsilon", 0.01, {}), ("epsilon_high", 0.01, {}), ("delta", 1.02, dict(epsilon_high=0.01)),
    ("cispo_cap", 1.0, dict(surrogate="cispo")), ("dppo_cap", 1.0, dict(surrogate="dppo")),
    ("old_policy", "sampler", STALE),
    ("sapo_temperature_pos", 9.0, SAPO), ("sapo_temperature_neg", 9.0, SAPO),
    ("vespo_k_pos", 9.0, VESPO), ("vespo_lambda_pos", 9.0, VESPO), ("vespo_k_neg", 9.0, VESPO),
    ("vespo_lambda_neg", 9.0, VESPO), ("entropy_coef", 0.5, {}), ("beta", 0.0, {}), ("kl_estimator", "k2", {}),
    ("kl_estimator", "k3_unbiased", {}), ("kl_estimator", "k3", dict(kl_in="reward")), ("kl_in", "reward", {}),
    ("kl_to_go", True, dict(kl_in="reward")), ("reference_reset_every", 1, {}), ("tis_cap", 2.0, STALE),
    ("off_policy_mask_threshold", 0.01, STALE), ("dynamic_sampling", True, dict(reward_funcs=("copy",))),
    ("max_sampling_rounds", 1, dict(dynamic_sampling=True, reward_funcs=("copy",))),
    ("mask_truncated_completions", True, {}), ("overlong_buffer", 0.5, {}), ("sampler_refresh_every", 5, {}),
    ("minibatches", 2, {}), ("num_iterations", 2, {}), ("temperature", 0.5, {}), ("top_k", 2, {}),
    ("top_p", 0.5, dict(top_k=3)), ("reward_weights", (1.0, 0.1), {}), ("warmup_steps", 9, {}),
    ("weight_decay", 0.5, {}),
    ("max_grad_norm", 0.01, {}), ("learning_rate", 0.02, {}), ("lora_alpha", 16.0, dict(lora_rank=4)), ("seed", 1, {}),
    ("loss_type", "grpo", {}), ("algo", "dr_grpo", {}), ("top_entropy_quantile", 0.3, {}), ("sampler_lag", 1, {}),
    *(("importance_correction", name, STALE | dict(tis_cap=1.1)) for name in list(grpo.CORRECTIONS)[1:]),
]  # fmt: skip


@cache
def trained(**flags):
    run = tiny.make_run(**{k: list(v) if isinstance(v, tuple) else v for k, v in (BASE | flags).items()})
    for _ in range(2):
        train.step(run)
    return torch.cat([p.detach().flatten() for p in run.policy.parameters()])


@pytest.mark.parametrize("name, value, context", OPTIONS, ids=lambda x: "" if isinstance(x, dict) else str(x))
def test_an_option_changes_the_weights(name, value, context):
    assert (trained(**context | {name: value}) - trained(**context)).norm() > ROUNDING


def test_speed_settings_do_not():
    """So the differences above are not rounding."""
    assert (trained(slots=5, microbatch_tokens=11, gradient_checkpointing=True) - trained()).norm() < ROUNDING


def test_no_option_of_the_objective_is_missing_above():
    assert {field.name for field in fields(grpo.Objective)} <= {name for name, _, _ in OPTIONS}


def test_warm_up_is_linear_in_optimizer_steps():
    run = tiny.make_run(prompts_per_step=2, warmup_steps=4, learning_rate=1.0e-3, num_iterations=3)
    rates = [update["learning_rate"] for _ in range(2) for update in train.step(run).updates]
    assert rates == pytest.approx([0.25e-3, 0.5e-3, 0.75e-3, 1e-3, 1e-3, 1e-3])


def test_python_train_py_solves_the_toy_task(tmp_path):
    out = tiny.command("train.py").stdout
    (folder,) = (tmp_path / "runs").iterdir()
    last = tiny.read_lines(folder / "metrics.jsonl")[-1]
    assert min(last[f"eval/accuracy/t={t}"] for t in range(1, 5)) >= 0.98
    assert out.startswith("task: copy") and "attention: plain" in out and "left" in out
    assert {"config.json", "samples.jsonl", "curves.png", "checkpoint", "model"} < {p.name for p in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"algo": name} for name in grpo.PRESETS] + [{"reward_funcs": ["copy", "copy_steps"]}], ids=str
)
def test_every_preset_learns_the_toy_task(flags, tmp_path):
    train.train(tiny.cli.resolve(flags | {"output_dir": str(tmp_path)}))
    assert tiny.read_lines(tmp_path / "metrics.jsonl")[-1]["eval/accuracy"] > 0.7
