"""GRPO and its family as pure tensor functions. Every variant is a setting of a few independent choices:

    advantage = (reward - baseline) / scale
    loss      = sum over tokens of  weight * (surrogate(ratio, advantage) + beta * KL - entropy_coef * entropy)

For plain GRPO, read `advantages`, `token_ratio`, `clip`, `k3`, `AGGREGATIONS` and `loss`. The rest are variants.

Shapes: P prompts, G completions of each, K rewards, B completions in a micro-batch, T tokens.
A reward that is missing is NaN. Losses are minimised. sg() stops the gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor

# A setting's type also says which values the command line accepts. Without one of these, a number must be 0 or more.
Number = TypeVar("Number")
Positive = Annotated[Number, "positive"]
Share = Annotated[Number, "at most 1"]
Signed = Annotated[Number, "signed"]


@dataclass
class Objective:
    """The settings that a preset controls. Each is a flag, and its comment is the flag's help."""

    # --- advantage
    baseline: str = "group"  # what is subtracted from a reward
    scale_rewards: str = "group"  # whose standard deviation divides the result; mean divides by the group's mean
    bessel: bool = True  # the std divides by n - 1; off, it is the population std
    std_epsilon: float = 1e-4  # added to the std
    multi_objective_aggregation: str = "sum_then_normalize"  # how several rewards combine; the other way is GDPO
    # --- loss
    importance_sampling_level: str = "token"  # one ratio a token, or one a completion (GSPO)
    surrogate: str = "clip"  # the policy term
    aggregation: str = "token_mean"  # how token losses add up to one number
    epsilon: Share[float] = 0.2  # clip the ratio at 1 - epsilon
    epsilon_high: float | None = None  # and at 1 + epsilon_high; unset, it equals epsilon
    delta: float | None = None  # dual clip: also cap the ratio where the advantage is negative
    cispo_cap: Positive[float] = 5.0  # the largest importance weight of CISPO
    dppo_cap: Positive[float] = 20.0  # and of DPPO
    sapo_temperature_pos: Positive[float] = 1.0  # SAPO's gate for positive advantages
    sapo_temperature_neg: Positive[float] = 1.05  # and for the others
    vespo_k_pos: float = 2.0  # VESPO's power for advantages of 0 or more
    vespo_lambda_pos: Positive[float] = 3.0  # and its decay
    vespo_k_neg: float = 3.0  # VESPO's power for negative advantages
    vespo_lambda_neg: Positive[float] = 2.0  # and its decay
    entropy_coef: Signed[float] = 0.0  # weight of the entropy bonus
    top_entropy_quantile: Share[Positive[float]] = 1.0  # train only this share of tokens, the least sure
    # --- KL penalty
    beta: float = 0.0  # weight of the KL to the reference; at 0 there is no reference model
    kl_estimator: str | None = None  # unset, it is k3 in the loss and k1 in the reward
    kl_in: str = "loss"  # where the penalty goes
    kl_to_go: bool = False  # in the reward, a token pays only for the KL from itself on (REINFORCE++)
    reference_reset_every: int = 0  # copy the policy into the reference every so many steps; 0: never
    # --- sampler mismatch
    old_policy: str = "trainer"  # whose log-probs the ratio starts from; with the sampler's, staleness is in the ratio
    tis_cap: Positive[float | None] = None  # the largest importance weight (TIS); unset, 2 for a stale sampler
    importance_correction: str = "token_truncate"  # how --tis_cap bounds that weight
    off_policy_mask_threshold: float | None = None  # skip a completion if A < 0 and mean log(sampler / policy) > this
    # --- DAPO
    dynamic_sampling: bool = False  # drop groups that are all right or all wrong, and sample others
    max_sampling_rounds: Positive[int] = 4  # but sample at most this many batches of prompts in one step
    mask_truncated_completions: bool = False  # overlong filtering: do not train on truncated completions
    overlong_buffer: Share[float] = 0.0  # soft overlong penalty over this last share of max_completion_length

    @property
    def kl_name(self) -> str:
        return self.kl_estimator or ("k3" if self.kl_in == "loss" else "k1")

    @property
    def kl_in_loss(self) -> bool:
        return self.beta > 0 and self.kl_in == "loss"

    @property
    def kl_is_exact(self) -> bool:
        return self.kl_in_loss and self.kl_name == "exact"

    @property
    def kl_in_reward(self) -> bool:
        return self.beta > 0 and self.kl_in == "reward"

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {  # --algo: how each differs from the defaults above
    "grpo":         dict(aggregation="sequence_mean", beta=0.04),
    "dr_grpo":      dict(scale_rewards="none", aggregation="constant"),
    "dapo":         dict(epsilon_high=0.28, dynamic_sampling=True, mask_truncated_completions=True,
                         overlong_buffer=0.2),
    "bnpo":         dict(aggregation="microbatch_mean"),
    "gspo":         dict(importance_sampling_level="sequence", epsilon=3e-4, epsilon_high=4e-4,
                         aggregation="sequence_mean"),
    "gspo_token":   dict(importance_sampling_level="sequence_token", epsilon=3e-4, epsilon_high=4e-4,
                         aggregation="sequence_mean"),
    "luspo":        dict(importance_sampling_level="sequence", epsilon=2e-3, epsilon_high=2.5e-3,
                         aggregation="sequence_sum"),
    "cispo":        dict(surrogate="cispo"),
    "sapo":         dict(surrogate="sapo", aggregation="sequence_mean"),
    "vespo":        dict(surrogate="vespo"),
    "reinforce":    dict(baseline="none", scale_rewards="none", surrogate="reinforce", aggregation="sequence_sum"),
    "rloo":         dict(baseline="leave_one_out", scale_rewards="none", surrogate="reinforce",
                         aggregation="sequence_sum", beta=0.01, kl_in="reward"),
    "remax":        dict(baseline="greedy", scale_rewards="none", surrogate="reinforce", aggregation="sequence_sum"),
    "reinforce_pp": dict(baseline="batch", scale_rewards="batch", beta=0.01, kl_in="reward", kl_to_go=True),
    "reinforce_pp_baseline": dict(scale_rewards="batch_centered", beta=0.01, kl_estimator="k2"),
    "deepseek_v32": dict(scale_rewards="none", aggregation="sequence_mean", beta=0.001, kl_estimator="k3_unbiased",
                         off_policy_mask_threshold=0.5),
    "dppo":         dict(surrogate="dppo", epsilon=0.15, scale_rewards="none", aggregation="constant"),
    "maxrl":        dict(scale_rewards="mean"),
}
LOSS_TYPES = {  # --loss_type: TRL's names for a surrogate with an aggregation
    "grpo": ("clip", "sequence_mean"),  "dapo": ("clip", "token_mean"),    "dr_grpo": ("clip", "constant"),
    "bnpo": ("clip", "microbatch_mean"), "luspo": ("clip", "sequence_sum"), "cispo": ("cispo", "token_mean"),
    "sapo": ("sapo", "sequence_mean"),  "vespo": ("vespo", "token_mean"),
}
# fmt: on

# ---------------------------------------------------------------------------------------------------------------------
# Advantages. Rewards are (P, G); a statistic is over one group (dim=1) or over the whole rollout (dim=None).


def mean(x: Tensor, dim: int | None) -> Tensor:
    """The mean, without the NaNs. It is measured from the largest value, so that a tie gives exactly that value."""
    top = x.nan_to_num(-math.inf).amax(() if dim is None else dim, keepdim=True)
    return top + (x - top).nanmean(dim, keepdim=True)


def std(x: Tensor, dim: int | None, cfg: Objective) -> Tensor:
    """The standard deviation plus std_epsilon, or 1 where that would be 0."""
    n = x.isfinite().sum(dim, keepdim=True)
    variance = (x - mean(x, dim)).square().nansum(dim, keepdim=True) / (n - int(cfg.bessel)).clamp(min=1)
    scale = variance.sqrt() + cfg.std_epsilon
    return scale.where(scale > 0, 1.0)


def no_baseline(rewards: Tensor, greedy: Tensor | None) -> Tensor:
    """b = 0. REINFORCE (Williams 1992): unbiased, but its variance grows with the level of the rewards."""
    return torch.zeros_like(rewards)


def group_mean(rewards: Tensor, greedy: Tensor | None) -> Tensor:
    """b = mean(R_1..R_G). GRPO (Shao et al. 2024): a baseline for each prompt without a value model."""
    return mean(rewards, 1)


def leave_one_out(rewards: Tensor, greedy: Tensor | None) -> Tensor:
    """b_i = the mean of the other G - 1. RLOO (Ahmadian et al. 2024): the group mean holds R_i, which biases it."""
    others = (rewards.isfinite().sum(1, keepdim=True) - 1).clamp(min=1)
    return mean(rewards, 1) - (rewards - mean(rewards, 1)) / others  # (sum - R_i) / (G - 1), but exact in a tie


def batch_mean(rewards: Tensor, greedy: Tensor | None) -> Tensor:
    """b = the mean of the whole rollout. REINFORCE++ (Hu et al. 2025): needs no groups."""
    return mean(rewards, None)


def greedy_reward(rewards: Tensor, greedy: Tensor | None) -> Tensor:
    """b = R(the greedy completion). ReMax (Li et al. 2023): a baseline for each prompt that works at G = 1."""
    assert greedy is not None, "the greedy baseline needs the greedy completions' rewards"
    return greedy[:, None]


def success_rate(rewards: Tensor, centered: Tensor, cfg: Objective) -> Tensor:
    """mean(R_1..R_G). MaxRL (Tajwar et al. 2026): ascends the log of the pass rate, so hard prompts weigh more."""
    if (rewards < 0).any():
        raise ValueError("MaxRL divides by the mean reward, and is not defined for a reward below 0")
    return mean(rewards, 1) + cfg.std_epsilon


BASELINES = {
    "group": group_mean,
    "leave_one_out": leave_one_out,
    "batch": batch_mean,
    "greedy": greedy_reward,
    "none": no_baseline,
}
SCALES: dict[str, Callable[[Tensor, Tensor, Objective], Tensor | float]] = {
    "group": lambda rewards, centered, cfg: std(rewards, 1, cfg),  # GRPO
    "batch": lambda rewards, centered, cfg: std(rewards, None, cfg),  # a group's own std is noisy, and may be tiny
    "batch_centered": lambda rewards, centered, cfg: std(centered, None, cfg),  # REINFORCE++ with a baseline
    "none": lambda rewards, centered, cfg: 1.0,  # Dr. GRPO: the std overweights very easy and very hard prompts
    "mean": success_rate,
}


def advantages(rewards: Tensor, cfg: Objective, greedy: Tensor | None = None) -> Tensor:
    """A = (R - baseline) / scale, (P, G). A missing reward is outside every statistic and has advantage 0."""
    rewards = rewards.double()
    centered = rewards - BASELINES[cfg.baseline](rewards, greedy)
    centered = centered.round(decimals=12)  # 0.1 + 0.2 ties with 0.3
    return (centered / SCALES[cfg.scale_rewards](rewards, centered, cfg)).nan_to_num(0.0)


def weighted_sum(parts: Tensor, weights: Tensor) -> Tensor:
    """R = sum_k w_k R_k, (..., K) -> (...). Missing parts are left out; with no part at all, R is missing."""
    return (parts * weights).nansum(-1).where(parts.isfinite().any(-1), math.nan)


def gdpo_advantages(parts: Tensor, weights: Tensor, cfg: Objective, greedy: Tensor | None = None) -> Tensor:
    """A = z-score over the batch of sum_k w_k A_k, with A_k the advantage by reward k alone, (P, G, K) -> (P, G).

    GDPO (Liu et al. 2026): summing first lets the reward with the widest spread drown the others.
    """
    each = [advantages(parts[..., k], cfg, None if greedy is None else greedy[:, k]) for k in range(len(weights))]
    total = weighted_sum(torch.stack(each, -1).where(parts.isfinite(), math.nan), weights)
    return ((total - mean(total, None)).round(decimals=12) / std(total, None, cfg)).nan_to_num(0.0)


def penalized_rewards(rewards: Tensor, kl: Tensor, cfg: Objective) -> Tensor:
    """R - beta sum_t KL_t, with kl (P, G, T). RLOO: a token then also answers for the KL that it leads to."""
    return rewards - cfg.beta * kl.sum(-1)


def token_advantages(rewards: Tensor, kl: Tensor, mask: Tensor, cfg: Objective, greedy: Tensor | None) -> Tensor:
    """A_t = advantages(R - beta sum_{u >= t} KL_u), with statistics over tokens, (P, G, T).

    REINFORCE++ (Hu et al. 2025): a token is not blamed for the KL of the tokens before it.
    """
    returns = (rewards[..., None] - cfg.beta * sum_to_go(kl.where(mask, 0.0))).where(mask, math.nan)
    return advantages(returns.flatten(1), cfg, greedy).view_as(returns)


def process_advantages(rewards: Tensor, ends: Tensor, length: int, cfg: Objective) -> Tensor:
    """A_t = sum of z_j over the steps j that end at or after token t, with z the z-score among all the group's steps.

    Process supervision (Shao et al. 2024): one reward at the end cannot say which step went wrong.
    `rewards` and `ends` (each step's last token) are (G, steps), padded with NaN and 0. Returns (G, length).
    """
    z = ((rewards - mean(rewards, None)) / std(rewards, None, cfg)).nan_to_num(0.0)
    return sum_to_go(z.new_zeros(len(z), length).scatter_add(1, ends, z))


def sum_to_go(x: Tensor) -> Tensor:
    return x.flip(-1).cumsum(-1).flip(-1)


def overlong_penalty(length: int, max_length: int, buffer: float) -> float:
    """-clamp((L - (Lmax - buffer)) / buffer, 0, 1). DAPO (Yu et al. 2025): a slope before the cliff of truncation."""
    excess = length - (max_length - buffer)
    if buffer == 0 or excess <= 0:
        return 0.0
    return -min(excess / buffer, 1.0)


# ---------------------------------------------------------------------------------------------------------------------
# The loss.

MAX_LOG = 20.0  # exponents are capped here, so that one wild token cannot turn a gradient into inf or NaN
STALE_CAP = 2.0  # the largest importance weight of a stale completion, unless --tis_cap gives another


@dataclass
class Tokens:
    """One micro-batch. Everything is (B, T), and only `logp`, `entropy` and `exact_kl` carry a gradient."""

    logp: Tensor  # log-prob of each token under the policy
    old: Tensor  # under the policy before this rollout's first update
    sampled: Tensor  # as the sampler recorded it
    ref: Tensor  # under the reference. At beta 0, and with `exact_kl`, it is only a copy of `logp`
    entropy: Tensor | None  # computed only for an entropy bonus. For an idea of yours, see `forward` in train.py
    advantage: Tensor
    mask: Tensor  # False on padding
    exact_kl: Tensor | None = None  # sum_v pi(v) log(pi(v) / ref(v)), which needs no estimator: --kl_estimator exact
    replayed: Tensor | None = None  # True in a completion that was not sampled in this step
    extras: dict[str, Tensor] = field(default_factory=dict)  # a fork's own values, from Sample.extras

    def map(self, f: Callable[[Tensor], Tensor]) -> "Tokens":
        tensors: dict = {name: f(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors, extras={name: f(x) for name, x in self.extras.items()})

    def sequence_mean(self, x: Tensor) -> Tensor:
        return (x * self.mask).sum(-1, keepdim=True) / self.mask.sum(-1, keepdim=True).clamp(min=1)  # (B, 1)


def token_ratio(t: Tokens) -> Tensor:
    """r = pi / pi_old. PPO (Schulman et al. 2017): lets several updates use one rollout."""
    return (t.logp - t.old).clamp(max=MAX_LOG).exp()


def sequence_ratio(t: Tokens) -> Tensor:
    """s = (pi(y) / pi_old(y))^(1/L). GSPO (Zheng et al. 2025): token ratios are noisy, and the reward is per answer."""
    return t.sequence_mean(t.logp - t.old).clamp(max=MAX_LOG).exp().expand_as(t.logp)


def sequence_token_ratio(t: Tokens) -> Tensor:
    """sg(s) pi / sg(pi). GSPO-token: s with the token's own gradient, for advantages that vary by token."""
    return sequence_ratio(t).detach() * (t.logp - t.logp.detach()).exp()


RATIOS = {"token": token_ratio, "sequence": sequence_ratio, "sequence_token": sequence_token_ratio}


def clip(r: Tensor, t: Tokens, cfg: Objective) -> Tensor:
    """-min(r A, clip(r, 1 - eps, 1 + eps_high) A). PPO: no gain from moving a token far from the old policy.

    Clip-higher (DAPO), eps_high > eps, leaves rare tokens room to grow, against entropy collapse.
    Dual clip (Ye et al. 2020) caps r at delta in the first term, which is otherwise unbounded where A < 0.
    """
    capped = r if cfg.delta is None else r.clamp(max=cfg.delta)
    return -torch.minimum(capped * t.advantage, r.clamp(*cfg.clip_range) * t.advantage)


def reinforce(r: Tensor, t: Tokens, cfg: Objective) -> Tensor:
    """-A log pi. The plain policy gradient (Williams 1992), which is right only on-policy."""
    return -t.advantage * t.logp


def cispo(r: Tensor, t: Tokens, cfg: Objective) -> Tensor:
    """-sg(min(r, cap)) A log pi. CISPO (MiniMax 2025): PPO's clip silences the rare tokens that change the most."""
    return -r.clamp(max=cfg.cispo_cap).detach() * t.advantage * t.logp


def sapo(r: Tensor, t: Tokens, cfg: Objective) -> Tensor:
    """-(4 / tau) sigmoid(tau (r - 1)) A. SAPO (Gao et al. 2025): a gradient that fades, where a clip cuts it off."""
    tau = torch.where(t.advantage > 0, cfg.sapo_temperature_pos, cfg.sapo_temperature_neg)
    return -4 / tau * torch.sigmoid(tau * (r - 1)) * t.advantage


def vespo(r: Tensor, t: Tokens, cfg: Objective) -> Tensor:
    """-sg(W^k exp(lambda (1 - W))) A log pi, with W = pi(y) / pi_old(y).

    VESPO (Shen et al. 2026): tames the variance of the true sequence weight without GSPO's 1/L, which biases it.
    """
    log_w = (t.logp - t.old).detach().sum(-1, keepdim=True).clamp(max=MAX_LOG)  # (B, 1)
    k = torch.where(t.advantage >= 0, cfg.vespo_k_pos, cfg.vespo_k_neg)
    decay = torch.where(t.advantage >= 0, cfg.vespo_lambda_pos, cfg.vespo_lambda_neg)
    return -torch.exp(k * log_w + decay * (1 - log_w.exp())) * t.advantage * t.logp


def dppo(r: Tensor, t: Tokens, cfg: Objective) -> Tensor:
    """-sg(min(r, cap)) A log pi, and 0 once pi has moved by more than eps from pi_old, the way that A pulls it.

    DPPO (Qi et al. 2026): a bound on the ratio holds a rare token back, and lets a likely one swing.
    """
    too_low, too_high = out_of_bounds(r, t, cfg)
    return -r.clamp(max=cfg.dppo_cap).detach() * t.advantage * t.logp * ~(too_low | too_high)


SURROGATES = {"clip": clip, "reinforce": reinforce, "cispo": cispo, "sapo": sapo, "vespo": vespo, "dppo": dppo}


def out_of_bounds(r: Tensor, t: Tokens, cfg: Objective) -> tuple[Tensor, Tensor]:
    """The tokens that have fallen below the surrogate's bounds with A < 0, and those that are above with A > 0."""
    low, high = 0.0, math.inf
    if cfg.surrogate == "clip":
        low, high = cfg.clip_range
    elif cfg.surrogate == "cispo":
        high = cfg.cispo_cap
    elif cfg.surrogate == "dppo":
        low, high = cfg.clip_range
        r = 1 + t.logp.exp() - t.old.exp()  # in place of the ratio, so that the bounds hold the change in probability
    return (r < low) & (t.advantage < 0), (r > high) & (t.advantage > 0)


def k1(logp: Tensor, ref: Tensor, old: Tensor) -> Tensor:
    """log(pi / ref) (Schulman 2020). Unbiased in value, but its expected gradient is 0: it belongs in the reward."""
    return logp - ref


def k2(logp: Tensor, ref: Tensor, old: Tensor) -> Tensor:
    """log(pi / ref)^2 / 2. Biased in value, but on-policy its expected gradient is that of KL(pi || ref)."""
    return (logp - ref).square() / 2


def k3(logp: Tensor, ref: Tensor, old: Tensor) -> Tensor:
    """ref / pi - log(ref / pi) - 1. GRPO's: unbiased and never negative, but the gradient is that of KL(ref || pi)."""
    d = ref - logp
    d = d - (d - MAX_LOG).relu().detach()  # caps the value and keeps the pull toward the reference
    return d.expm1() - d


def k3_unbiased(logp: Tensor, ref: Tensor, old: Tensor) -> Tensor:
    """(pi / pi_old) k3, the ratio not detached. DeepSeek-V3.2 (2025): the gradient of KL(pi || ref), off-policy too."""
    return (logp - old).clamp(max=MAX_LOG).exp() * k3(logp, ref, old)


KL_ESTIMATORS = {"k1": k1, "k2": k2, "k3": k3, "k3_unbiased": k3_unbiased}


def truncated_importance_weight(t: Tokens, cap: float) -> Tensor:
    """min(pi_old / pi_sampler, cap) (Yao et al. 2025): a stale or low-precision sampler is not the old policy."""
    return (t.old - t.sampled).exp().clamp(max=cap)


def masked_importance_weight(t: Tokens, cap: float) -> Tensor:
    """pi_old / pi_sampler, or 0 above the cap: a token that is so far off is left out."""
    weight = (t.old - t.sampled).exp()
    return weight.where(weight <= cap, 0.0)


def sequence_weight(t: Tokens) -> Tensor:
    """pi_old(y) / pi_sampler(y), (B, 1): a token's own weight leaves the bias of the tokens before it."""
    return (t.old - t.sampled).sum(-1, keepdim=True).exp()


CORRECTIONS: dict[str, Callable[[Tokens, float], Tensor]] = {
    "token_truncate": truncated_importance_weight,
    "token_mask": masked_importance_weight,
    "sequence_truncate": lambda t, cap: sequence_weight(t).clamp(max=cap),
    "sequence_mask": lambda t, cap: sequence_weight(t).where(sequence_weight(t) <= cap, 0.0),
}


def entropy_floor(entropy: Tensor, share: float) -> float:
    """The (1 - share) quantile of a rollout's entropies. Wang et al. (2025): the few forking tokens carry the gain."""
    below = math.ceil(round((1 - share) * (len(entropy) - 1), 9))
    quantile = float(entropy.kthvalue(below + 1).values)  # the entropy that has `below` others under it
    return quantile - 1e-5  # a group's first tokens tie, and rounding must not part them


def off_policy_mask(t: Tokens, threshold: float) -> Tensor:
    """0 where A < 0 and mean log(pi_sampler / pi) > threshold. DeepSeek-V3.2: the policy has left those already."""
    return (t.advantage >= 0) | (t.sequence_mean(t.sampled - t.logp.detach()) <= threshold)


# The weight of each token of a completion, from the lengths L of all N completions of the optimizer step.
# It is fixed before micro-batching, so that no split of the work can change the gradient.
AGGREGATIONS = {
    "token_mean": lambda L, max_length: 1 / L.sum().expand_as(L),  # DAPO: every token counts alike
    "sequence_mean": lambda L, max_length: 1 / (len(L) * L),  # GRPO: a long wrong answer pays less for each token
    "constant": lambda L, max_length: torch.ones_like(L) / (len(L) * max_length),  # Dr. GRPO: no length bias
    "sequence_sum": lambda L, max_length: torch.ones_like(L) / len(L),  # REINFORCE, LUSPO
}
# Two more take the token mean of each part of the step, and then the mean of the parts. token_weights cuts the parts.
AGGREGATIONS["microbatch_mean"] = AGGREGATIONS["token_mean"]  # BNPO: a part is a micro-batch
AGGREGATIONS["prompt_mean"] = AGGREGATIONS["token_mean"]  # ScaleRL: a part is a group


def token_weights(
    microbatches: list[list[int]], max_length: int, cfg: Objective, groups: list[int] | None = None
) -> list[Tensor]:
    """From the completion lengths in every micro-batch of an optimizer step, each one's (B,) token weights.

    `groups` says of each completion, in the same order, which prompt it answers. Only prompt_mean needs that.
    """
    lengths = torch.tensor([n for batch in microbatches for n in batch], dtype=torch.float32)
    sizes, aggregate = [len(batch) for batch in microbatches], AGGREGATIONS[cfg.aggregation]
    if cfg.aggregation == "microbatch_mean":
        nonempty = sum(size > 0 for size in sizes)
        return [aggregate(L, max_length) / nonempty for L in lengths.split(sizes)]
    if cfg.aggregation == "prompt_mean":
        assert groups is not None, "prompt_mean needs the groups"
        weights = torch.empty_like(lengths)
        for group in set(groups):
            members = torch.tensor(groups) == group
            weights[members] = aggregate(lengths[members], max_length) / len(set(groups))
        return list(weights.split(sizes))
    return list(aggregate(lengths, max_length).split(sizes))


def loss(t: Tokens, weights: Tensor, cfg: Objective) -> tuple[Tensor, dict[str, Tensor]]:
    """One micro-batch's share of the loss, and sums over its tokens for the log. `weights` is (B,)."""
    # Multiplying by the mask afterwards would not do: 0 * inf is NaN, in the gradient too.
    t = t.map(lambda x: x.masked_fill(~t.mask, 0))
    r = RATIOS[cfg.importance_sampling_level](t)
    per_token = SURROGATES[cfg.surrogate](r, t, cfg)
    if cfg.tis_cap is not None:
        per_token = per_token * CORRECTIONS[cfg.importance_correction](t, cfg.tis_cap)
    elif t.replayed is not None:
        per_token = per_token * CORRECTIONS[cfg.importance_correction](t, STALE_CAP).where(t.replayed, 1.0)
    if cfg.off_policy_mask_threshold is not None:
        per_token = per_token * off_policy_mask(t, cfg.off_policy_mask_threshold)
    if cfg.kl_in_loss:
        kl = KL_ESTIMATORS[cfg.kl_name](t.logp, t.ref, t.old) if t.exact_kl is None else t.exact_kl
        per_token = per_token + cfg.beta * kl
    if t.entropy is not None:
        per_token = per_token - cfg.entropy_coef * t.entropy
    total = (per_token * t.mask * weights[:, None]).sum()
    return total, {"loss": total.detach(), **statistics(r, t, cfg)}


@torch.no_grad()
def statistics(r: Tensor, t: Tokens, cfg: Objective) -> dict[str, Tensor]:
    """Sums over the tokens in t.mask. Add a key, and the log shows it as a mean over the tokens of the update.

    A key that ends in _max is a largest value, and the log shows the largest of all. Completions that the update
    skips, as train.needs_gradient does those of a tied group, are not among these tokens.
    """
    too_low, too_high = out_of_bounds(r, t, cfg)
    fresh = t.mask if t.replayed is None else t.mask & ~t.replayed
    return {
        "tokens": t.mask.sum(),
        "fresh_tokens": fresh.sum(),
        "clipped_low": too_low.sum(),
        "clipped_high": too_high.sum(),
        "ratio_max": (r * t.mask).max() if len(r) else r.new_zeros(()),  # with --fsdp, a rank's batch may be empty
        "old_kl": k3(t.old, t.logp, t.old).sum(),  # KL(pi_old || pi), from samples of pi_old
        "kl": (k3(t.old, t.ref, t.old) if t.exact_kl is None else t.exact_kl).sum(),
        "logp_gap": ((t.old - t.sampled).abs() * fresh).sum(),
    }
