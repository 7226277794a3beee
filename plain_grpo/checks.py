"""What is wrong with a set of settings (refused), and what in the objective is merely idle (a notice)."""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import asdict
from datetime import date

import torch

from plain_grpo.config import CHOICES, AppliedPreset, Config, tagged
from plain_grpo.errors import UserError
from plain_grpo.files import TOO_DEEP, too_deep

_STEP_REWARDS = ("arithmetic_steps", "copy_steps")


def suggest(word: str, options: Iterable[str]) -> str:
    """Only for what looks like a slip of the finger: a far-fetched guess does more harm than none."""
    close = difflib.get_close_matches(word, list(options), n=1, cutoff=0.82 if word.startswith("--") else 0.75)
    return f" Did you mean {close[0]}?" if close else ""


def check_choice(name: str, value: str, options: Collection[str]) -> None:
    if value not in options:
        raise UserError(f"--{name} {value} is not one of {', '.join(options)}.{suggest(value, options)}")


def check_values(settings: dict) -> None:
    """Each setting on its own."""
    for name, setting in settings.items():
        if too_deep(setting):
            raise UserError(f"--{name} {TOO_DEEP}.")
        for value in setting if isinstance(setting, list) else [setting]:
            if name in CHOICES and value is not None:
                check_choice(name, value, CHOICES[name])
            if name == "stop" and value == "":
                raise UserError("--stop has an empty text, which would end every completion at once.")
            if name == "chat_template_date" and value is not None:
                _check_date(value)
            if not isinstance(value, int | float):
                continue
            if not abs(value) < 1e300:
                raise UserError(f"--{name} must be a finite number, not {value!s:.20}.")
            if name in tagged("positive") and value <= 0:
                raise UserError(f"--{name} must be above 0, not {value}.")
            if value < 0 and name not in tagged("signed"):
                raise UserError(f"--{name} must be at least 0, not {value}.")
            if name in tagged("at most 1") and value > 1:
                raise UserError(f"--{name} must be at most 1, not {value}.")
            if name in tagged("below 1") and value >= 1:
                raise UserError(f"--{name} must be below 1, not {value}.")


def _check_date(text: str) -> None:
    try:
        date.fromisoformat(text)
    except ValueError:
        raise UserError(f"--chat_template_date {text} is not a date like 2025-01-31.") from None


def check_presets(c: Config) -> None:
    """A program may have put a preset's name into a Config, where nothing applies it."""
    for name, preset in (("algo", c.algo), ("loss_type", c.loss_type)):
        if preset and not isinstance(preset, AppliedPreset):
            raise UserError(f"Only cli.resolve applies a preset. Write cli.resolve({{{name!r}: {preset!r}, ...}}).")


def check_training(c: Config) -> None:
    """Settings that contradict each other."""
    if c.temperature == 0:
        raise UserError("--temperature 0 is greedy: every group would tie, and log-probs are undefined. Train above 0.")
    if c.top_p < 1 and not c.top_k:
        raise UserError(
            "--top_p in training needs --top_k (say 64), which bounds the set of kept tokens stored for each token."
        )
    if c.top_k == 1:
        raise UserError("--top_k 1 is greedy: every log-prob would be 0, with no gradient. Use 2 or more.")
    if c.num_generations == 1:
        _check_without_groups(c)
    if c.minibatches > (completions := c.prompts_per_step * c.num_generations):
        raise UserError(f"--minibatches {c.minibatches} is more than the step's {completions} completions.")
    if c.kl_in == "loss" and c.kl_estimator == "k1":
        raise UserError(
            "--kl_estimator k1 has an expected gradient of 0 in the loss. Use k2, k3 or exact, or --kl_in reward."
        )
    if c.kl_in == "reward" and c.kl_estimator == "exact":
        raise UserError(
            "--kl_estimator exact does not depend on the token that was drawn, so in the reward it would not pull that "
            "token toward the reference. Use --kl_in loss."
        )
    if c.only_distils and (c.dynamic_sampling or c.keep_best or c.selection == "frontier"):
        raise UserError(
            "--dynamic_sampling, --selection frontier and --keep_best go by the rewards, and this run has none. Drop "
            "that flag, or pass --reward_funcs."
        )
    if c.delta is not None and c.delta <= c.clip_range[1]:
        raise UserError(
            f"--delta {c.delta} must be above the upper clip, {c.clip_range[1]:g}, or it would replace that clip."
        )
    if c.kl_in_reward and c.kl_to_go and c.baseline == "leave_one_out":
        raise UserError(
            "--kl_to_go takes statistics over tokens, where --baseline leave_one_out has no meaning. "
            "Pass --no-kl_to_go."
        )
    if c.kl_in_reward and c.multi_objective_aggregation == "normalize_then_sum":
        raise UserError("normalize_then_sum would normalise the KL penalty's --beta away. Use --kl_in loss.")
    if c.scale_rewards == "mean" and c.baseline in ("batch", "greedy"):
        raise UserError(
            f"with --baseline {c.baseline}, a group that is all wrong has an advantage, and --scale_rewards mean "
            "(MaxRL) would divide it by 0. Use --baseline group."
        )
    if c.scale_rewards == "mean" and (c.overlong_buffer or c.kl_in_reward):
        raise UserError(
            "--scale_rewards mean (MaxRL) is not defined for a reward below 0, which --overlong_buffer and --kl_in "
            "reward can make. Drop that flag."
        )
    if c.ends_by_tokens and c.num_train_epochs is None and (c.lr_scheduler_type != "constant" or c.warmup_ratio):
        raise UserError("--lr_scheduler_type and --warmup_ratio go by steps, so --max_tokens needs --max_steps too.")
    if c.old_policy == "sampler" and c.surrogate == "reinforce":
        raise UserError("--old_policy sampler corrects through the ratio, and --surrogate reinforce has none. Drop it.")
    if c.eval_top_p is not None and not c.eval_temperature:
        raise UserError("--eval_top_p needs an --eval_temperature above 0. At 0, evaluation is greedy.")
    if c.sampler_lag and c.sampler_refresh_every > 1:
        raise UserError("--sampler_lag (or --sampler_ranks) and --sampler_refresh_every both set staleness. Drop one.")
    if c.reference_model and not c.beta:
        raise UserError("--reference_model is the KL penalty's reference, and needs --beta above 0.")
    if c.reference_model and c.reference_reset_every:
        raise UserError("--reference_reset_every would overwrite --reference_model. Drop one of the two.")
    if c.lora_rank and c.beta and c.reference_reset_every:
        raise UserError(
            "With --lora_rank the reference is the frozen base, which --reference_reset_every cannot move. Drop one."
        )
    check_run(c)


def check_run(c: Config) -> None:
    """What holds for a supervised run too."""
    if c.resume and not c.output_dir:
        raise UserError("--resume needs --output_dir, to know where to look.")
    if c.warmup_steps and c.warmup_ratio:
        raise UserError("--warmup_steps and --warmup_ratio both set the warm-up's length. Drop one of the two.")
    if c.optimizer == "muon" and c.lora_rank:
        raise UserError("--optimizer muon steps the blocks' matrices, which --lora_rank freezes. Use adamw or sgd.")
    if c.optimizer == "muon" and not hasattr(torch.optim, "Muon"):
        raise UserError(f"--optimizer muon needs torch 2.9 or later, and this is {torch.__version__}.")
    if c.keep_best and not c.eval_every:
        raise UserError("--keep_best chooses by held-out accuracy, and needs --eval_every above 0.")


def check_copy_task(c: Config) -> None:
    if c.data or c.data_weights or c.eval_data or c.prompt_template not in ("auto", "none") or c.system_prompt:
        raise UserError("the copy task makes its own prompts: it takes no data, template or system prompt.")
    if c.max_completion_length <= c.max_ones:
        raise UserError(f"{c.max_ones} ones and the end token need --max_completion_length {c.max_ones + 1} or more.")
    if c.plays_episodes:
        raise UserError("the copy task's model cannot read text, so it plays no episodes. Pass --model and --data.")


def check_episodes(c: Config) -> None:
    if c.interaction and (c.tools or c.environment_factory):
        raise UserError("--interaction and --tools or --environment_factory would both answer a turn. Choose one.")


def _check_without_groups(c: Config) -> None:
    if c.baseline in ("group", "leave_one_out"):
        raise UserError(
            f"--baseline {c.baseline} makes every advantage 0 at --num_generations 1. Sample 2 or more, or use "
            "--algo remax or reinforce_pp."
        )
    if c.scale_rewards == "group":
        raise UserError("--scale_rewards group has no std to divide by at --num_generations 1. Use batch or none.")
    if c.dynamic_sampling:
        raise UserError("--dynamic_sampling would drop every group at --num_generations 1. Sample 2 or more.")
    if c.prompts_per_step == 1 and (c.baseline == "batch" or c.scale_rewards.startswith("batch")):
        raise UserError(
            "--baseline batch and --scale_rewards batch need more than one completion a step. Raise --prompts_per_step."
        )


def notices(c: Config, stepwise: Collection[bool] = ()) -> list[str]:
    """One line for each reason why a setting of the objective can have no effect, or an effect that is seldom meant.

    `stepwise` says of each reward whether it gives steps. Until they have been called, that is known only of ours.
    """
    stepwise = stepwise or [name in _STEP_REWARDS for name in c.reward_funcs]
    return [f"notice: {line}" for line in _idle(c, stepwise) + _seldom_meant(c, stepwise)]


def _idle(c: Config, stepwise: Collection[bool]) -> list[str]:
    clip, sapo = "epsilon epsilon_high delta", "sapo_temperature_pos sapo_temperature_neg"
    vespo = "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg"
    fresh, by_sampler = not c.samples_stale, c.old_policy == "sampler"
    on_policy = c.minibatches * c.num_iterations == 1 and (fresh or not by_sampler)
    level = "importance_sampling_level"
    by_token = any(stepwise) or (c.kl_in_reward and c.kl_to_go)
    by_ratio = ("" if c.surrogate == "reinforce" else "surrogate ") + ("" if by_token else level)
    idle = [  # these settings, when this holds, and why
        (f"{clip} cispo_cap dppo_cap {sapo} {vespo} {by_ratio}", on_policy,
         "with one update a rollout the ratio is always 1; raise --minibatches or --num_iterations"
         + ", or pass --old_policy sampler" * (not fresh)),
        (clip, c.surrogate in ("reinforce", "cispo", "sapo", "vespo"), f"--surrogate {c.surrogate} does not clip"),
        ("cispo_cap", c.surrogate != "cispo", "the surrogate is not cispo"),
        ("dppo_cap", c.surrogate != "dppo", "the surrogate is not dppo"),
        ("delta", c.surrogate == "dppo", "dppo's own cap is --dppo_cap"),
        (sapo, c.surrogate != "sapo", "the surrogate is not sapo"),
        (vespo, c.surrogate != "vespo", "the surrogate is not vespo"),
        (level, c.surrogate in ("reinforce", "vespo"), f"--surrogate {c.surrogate} does not use that ratio"),
        ("kl_estimator kl_in kl_to_go reference_reset_every", not c.beta, "--beta is 0"),
        ("kl_to_go", c.kl_in == "loss", "the KL is in the loss"),
        ("off_policy_mask_threshold", on_policy and fresh,
         "with one update a rollout and a fresh sampler, only rounding separates the sampler from the policy"),
        ("tis_cap", fresh and c.dtype == "float32", "a fresh float32 sampler is the old policy"),
        ("tis_cap", by_sampler, "with --old_policy sampler, the sampler is the old policy"),
        ("importance_correction", c.tis_cap is None, "--tis_cap, the bound, is not given"),
        ("bessel std_epsilon", c.scale_rewards == "none" and c.multi_objective_aggregation == "sum_then_normalize"
         and not any(stepwise), "nothing is divided by a std"),
        ("baseline scale_rewards", all(stepwise or [False]) and not c.overlong_buffer and not c.kl_in_reward,
         "step rewards are always z-scored among their group's steps"),
        ("max_sampling_rounds", not c.dynamic_sampling, "--dynamic_sampling is off"),
    ]  # fmt: skip
    defaults = asdict(Config()) | {"kl_estimator": Config(kl_in=c.kl_in).kl_name}
    lines, told = [], set()
    for names, applies, why in idle:
        chosen = [n for n in names.split() if getattr(c, n) != defaults[n] and n not in told]
        if applies and chosen:
            lines.append(f"no effect from {', '.join(f'--{n}' for n in chosen)}: {why}")
            told.update(chosen)
    return lines


def _seldom_meant(c: Config, stepwise: Collection[bool]) -> list[str]:
    lines = []
    if c.scale_rewards == "group" and c.baseline in ("none", "batch", "greedy"):
        lines.append(
            f"with --baseline {c.baseline}, a tied group's advantage is not 0, and --scale_rewards group divides it by "
            "little more than --std_epsilon; batch or none is usually meant"
        )
    if c.importance_sampling_level == "sequence" and (any(stepwise) or (c.kl_in_reward and c.kl_to_go)):
        lines.append(
            "a sequence ratio gives each token its completion's mean advantage; sequence_token keeps the token's own"
        )
    if c.surrogate == "reinforce" and c.minibatches * c.num_iterations > 1:
        lines.append(
            "--surrogate reinforce has no ratio, so only the first update on each rollout is unbiased; the papers make "
            "one, with --num_iterations 1 --minibatches 1"
        )
    if c.samples_stale and c.old_policy == "trainer" and c.tis_cap is None:
        lines.append("--tis_cap is none, so nothing corrects for the stale sampler; --tis_cap 2 would")
    return lines
