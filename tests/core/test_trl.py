"""Off-policy and with ragged lengths, our gradient equals TRL's. The installed TRL is the oracle."""

import numpy as np
import pytest
import torch

import grpo
import tiny
import train
from model import pad, token_logprobs
from plain_grpo import cli
from plain_grpo.engine.pretrained import to_hf
from rollout import Completion

pytestmark = pytest.mark.filterwarnings("ignore")
WIDE = dict(epsilon=0.1, epsilon_high=0.28)
NARROW = dict(epsilon=0.02, epsilon_high=0.03)  # a sequence's ratio is nearer to 1
VARIANTS = [
    WIDE,
    NARROW | dict(importance_sampling_level="sequence"),
    WIDE | dict(delta=1.4),
    WIDE | dict(beta=0.3, kl_estimator="k3"),
    NARROW | dict(beta=0.3, kl_estimator="k3_unbiased", importance_sampling_level="sequence"),
    WIDE | dict(beta=0.3, kl_estimator="k3_unbiased", off_policy_mask_threshold=0.02, temperature=0.7),
]


def trl_trainer(folder, cfg, rewards=None, **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    shared = (
        "loss_type epsilon epsilon_high delta beta importance_sampling_level off_policy_mask_threshold temperature "
        "max_completion_length num_generations"
    )
    settings = {name: getattr(cfg, name) for name in shared.split()} | settings
    if cfg.loss_type == "cispo":
        settings["epsilon_high"] = cfg.cispo_cap
    args = trl.GRPOConfig(
        output_dir="trl", use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False,
        per_device_train_batch_size=8, use_bias_correction_kl=cfg.kl_name == "k3_unbiased", **settings,
    )  # fmt: skip
    data = datasets.Dataset.from_dict({"prompt": ["x"] * 8})
    return trl.GRPOTrainer(str(folder), rewards or (lambda completions, **_: [0.0] * len(completions)), args, data)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda v: ",".join(list(v)[2:]))
@pytest.mark.parametrize("loss_type", grpo.LOSS_TYPES)
def test_gradients(loss_type, variant, checkpoints):
    folder, rng = checkpoints["qwen2"], np.random.default_rng(0)
    flags = dict(loss_type=loss_type, beta=0.0, cispo_cap=1.2, max_completion_length=12, microbatch_tokens=999)
    cfg, model = cli.resolve(flags | dict(num_generations=4) | variant), tiny.ours(folder)
    prompts = rng.integers(0, 250, (2, 5)).tolist()
    batch = [
        Completion(prompts[i // 4], rng.integers(0, 250, n).tolist()) for i, n in enumerate([1, 9, 4, 7, 2, 11, 5, 3])
    ]
    advantages = np.array([1.3, -0.4, -1.1, 0.2, -0.7, 0.9, -1.5, 0.0], np.float32)
    for c, logp, A in zip(batch, token_logprobs(model, batch, cfg.temperature)[0].detach().numpy(), advantages):
        c.old, c.ref, c.logp = logp[: len(c.ids)] + 0.3 * rng.standard_normal((3, len(c.ids)))
        c.advantage = np.full(len(c.ids), A)
    train.backward(model, batch, cfg)

    trainer = trl_trainer(folder, cfg)
    mask = pad([np.ones(len(c.ids)) for c in batch], dtype=np.int64)
    inputs = dict(
        prompt_ids=torch.tensor([c.prompt_ids for c in batch]), prompt_mask=torch.ones(8, 5, dtype=torch.long),
        completion_ids=pad([c.ids for c in batch], dtype=np.int64), completion_mask=mask,
        advantages=torch.tensor(advantages), num_items_in_batch=mask.sum(),
        old_per_token_logps=pad([c.old for c in batch]), ref_per_token_logps=pad([c.ref for c in batch]),
        sampling_per_token_logps=pad([c.logp for c in batch]),
    )  # fmt: skip
    trainer.current_gradient_accumulation_steps = 1
    trainer.compute_loss(trainer.model.train(), inputs).backward()

    got = {k: g for name, p in model.named_parameters() for k, g in to_hf(name, p.grad, model.config).items()}
    pairs = [(got[name].flatten(), p.grad.flatten()) for name, p in trainer.model.named_parameters()]
    tiny.assert_near(*(torch.cat(side) for side in zip(*pairs)), 1e-5)


@pytest.mark.parametrize(
    "settings",
    [dict(scale_rewards=name) for name in ("group", "batch", "none")]
    + [dict(multi_objective_aggregation="normalize_then_sum")],
    ids=str,
)
def test_advantages(settings, checkpoints):
    parts = torch.tensor([[1, 0, 0, 1, 0.5, 0.2, 0.9, 0.1], [3, 7, 1, 4, 0, 0, 2, 0]]).T  # (P * G, K)
    cfg = cli.resolve(dict(loss_type="dapo", beta=0.0, num_generations=4) | settings)
    rewards = [lambda completions, k=k, **_: parts[:, k].tolist() for k in range(2)]
    trainer = trl_trainer(checkpoints["qwen2"], cfg, rewards, reward_weights=[1, 0.3], **settings)
    trainer.model.train()
    expected = trainer._generate_and_score_completions([{"prompt": "x"}] * 8)["advantages"]
    parts, weights = parts.view(2, 4, 2), torch.tensor([1, 0.3])
    if "scale_rewards" in settings:
        got = grpo.advantages(grpo.weighted_sum(parts, weights), cfg)
    else:
        got = grpo.gdpo_advantages(parts, weights, cfg)
    torch.testing.assert_close(got.flatten().float(), expected)
