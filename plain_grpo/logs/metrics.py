"""The numbers that describe one step, and a completion as a line of the logs."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from plain_grpo.config import Config
from plain_grpo.tasks import mixture
from plain_grpo.tasks.episodes.play import PlayedCompletion
from plain_grpo.tasks.tokenized import Environment
from rollout import Completion, Group, Rollout, Tokenizer, is_tied

EPISODE_MEASURES: dict[str, Callable[[Any], float]] = {  # of a PlayedCompletion
    "turns": lambda c: len(c.turns),
    "tool_calls": lambda c: c.calls,
    "tool_failures": lambda c: c.failures,
    "called": lambda c: c.calls > 0,
}
_USUAL_STATISTICS = {  # of an optimizer step. Any other is one that a fork has added to grpo.statistics
    "loss", "tokens", "active_tokens", "clipped_low", "clipped_high", "kl", "logp_gap", "routes_changed", "grad_norm",
    "learning_rate", "fresh_tokens", "old_kl", "ratio_max",
}  # fmt: skip


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


def spread(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return float(np.std(present)) if present else None


def added_up(statistics: Iterable[dict[str, float]]) -> dict[str, float]:
    """The sum of each, or the largest value if its name ends in _max."""
    total: dict[str, float] = {}
    for numbers in statistics:
        for name, x in numbers.items():
            total[name] = max(total.get(name, x), x) if name.endswith("_max") else total.get(name, 0) + x
    return total


def is_graded(c: Completion) -> bool:
    """Whether its verdict is a reward that nobody named, with a value that says neither right nor wrong."""
    return c.verdict is not None and c.right is None


def judged(groups: list[Group]) -> list[Group]:
    """Of each group, the completions that count as right or as wrong.

    A reward that grades one completion judges none: its 0s and 1s alone would be a skewed sample.
    """
    on_a_scale = {c.verdict for group in groups for c in group if is_graded(c)}
    return [[c for c in group if c.right is not None and c.verdict not in on_a_scale] for group in groups]


def rollout_metrics(rollout: Rollout, env: Environment, cfg: Config) -> dict[str, Any]:
    """Rewards and lengths are of all that was sampled, so that no filtering or replay colours them."""
    groups, total = rollout.sampled, added_up(rollout.updates)
    sampled = [c for group in groups for c in group]
    norms = [update["grad_norm"] for update in rollout.updates]
    tokens = sum(c.length for c in sampled)
    with_verdict = [c for group in judged(groups) for c in group]

    def ratio(name: str, over: str) -> float | None:
        return total.get(name, 0) / total[over] if total.get(over) else None

    low, high = (ratio(f"clipped_{side}", "active_tokens") or 0.0 for side in ("low", "high"))
    row = {
        "reward": mean(c.reward for c in sampled),
        "reward_std": spread(c.reward for c in sampled),
        **{
            f"rewards/{reward.name}/{statistic}": function(c.rewards[reward.name] for c in sampled)
            for reward in env.rewards
            for statistic, function in (("mean", mean), ("std", spread))
        },
        **{
            f"logged/{name}": mean(c.metrics.get(name) for c in sampled)
            for name in sorted({n for c in sampled for n in c.metrics})
        },
        **{f"logged/{name}": value for name, value in rollout.metrics.items()},
        "accuracy": mean(c.right for c in with_verdict),
        **{
            f"accuracy/{source}": mean(c.right for c in with_verdict if c.extra.get(mixture.SOURCE) == source)
            for source in env.sources
        },
        "frac_reward_zero_std": mean(map(is_tied, groups)),
        "groups/all_right": mean(all(c.right for c in group) for group in judged(groups) if group),
        "groups/all_wrong": mean(not any(c.right for c in group) for group in judged(groups) if group),
        "groups/attempted": len(groups),
        "groups/kept": len(rollout.groups),
        **({"groups/skipped": rollout.retired} if cfg.selection else {}),
        "length/mean": mean(c.length for c in sampled),
        "length/right": mean(c.length for c in with_verdict if c.right),
        "length/wrong": mean(c.length for c in with_verdict if not c.right),
        "truncated": mean(not c.finished for c in sampled),
        **({name: mean(map(of, sampled)) for name, of in EPISODE_MEASURES.items()} if env.partner else {}),
        "entropy": sum(float(c.entropy.sum()) for c in sampled) / tokens if tokens else None,
        "kl": ratio("kl", "tokens") if cfg.beta else None,
        "clip_ratio": low + high,
        "clip_ratio/low": low,
        "clip_ratio/high": high,
        "old_kl": ratio("old_kl", "tokens"),
        "ratio_max": total.get("ratio_max"),
        "logp_gap": ratio("logp_gap", "fresh_tokens") if cfg.old_policy == "trainer" else None,
        **({"routes_changed": ratio("routes_changed", "tokens")} if env.architecture.moe else {}),
        "policy_version": rollout.policy_version,
        "loss": mean(update.get("loss", 0.0) for update in rollout.updates),
        "grad_norm": mean(norms),
        "grad_norm_max": float(np.max(norms)),
        "learning_rate": rollout.updates[0]["learning_rate"],
        "completion_tokens": tokens,
        **{f"time/{phase}": seconds for phase, seconds in rollout.seconds.items()},
        "time/reward": rollout.reward_seconds,
        "time/step": sum(rollout.seconds.values()),
        "tokens_per_second": tokens / sum(rollout.seconds.values()),
    }
    for name in sorted(total.keys() - _USUAL_STATISTICS):
        row[f"loss/{name}" if name in row else name] = total[name] if name.endswith("_max") else ratio(name, "tokens")
    return row


def finite(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, and none of numpy's or torch's numbers."""
    row = {name: x.item() if hasattr(x, "item") else x for name, x in row.items()}
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in row.items()}


# ---------------------------------------------------------------------------------------------------------------------
# A completion as a line of samples.jsonl or eval_samples.jsonl.


def completion_row(c: Completion, tokenizer: Tokenizer, cfg: Config) -> dict[str, Any]:
    row = dict(
        group=c.group, problem=c.problem, prompt=c.prompt, completion=c.text, prompt_ids=c.prompt_ids,
        completion_ids=c.ids, finished=c.finished, ended=_why_it_ended(c, tokenizer, cfg), reward=c.reward,
        rewards=c.rewards, right=c.right, answer=c.answer,
        logp=c.logp.astype(float).round(2).tolist(), entropy=c.entropy.astype(float).round(2).tolist(),
    )  # fmt: skip
    if "".join(tokens := token_texts(c.ids, tokenizer)) == c.text:  # a decoder may also change text across tokens
        row["tokens"] = tokens
    if isinstance(c, PlayedCompletion):
        row |= dict(completion_mask=np.asarray(c.mask, int).tolist(), turns=len(c.turns))
        row |= dict(tool_calls=c.calls, tool_failures=c.failures)
    return row | ({"extra": c.extra} if c.extra else {})


def training_row(c: Completion, dropped: bool, tokenizer: Tokenizer, cfg: Config) -> dict[str, Any]:
    row = completion_row(c, tokenizer, cfg) | {"overlong_penalty": c.penalty, "advantage": float(c.advantage[0])}
    varies = {"token_advantages": c.advantage.tolist()} if (c.advantage != c.advantage[0]).any() else {}
    optional = {"steps": c.steps, "dropped": dropped, "left_out": not c.selected, "replayed": c.replayed}
    return row | varies | {name: value for name, value in optional.items() if value}


def _why_it_ended(c: Completion, tokenizer: Tokenizer, cfg: Config) -> str:
    if c.finished:
        return "stop token" if c.ids[-1] in tokenizer.stop_ids else "stop text"
    return "length limit" if len(c.ids) >= cfg.max_completion_length else "a reply that did not fit"


def token_texts(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """What each token adds to the text. One that ends inside a character adds nothing, nor does the last stop token."""
    stops = ids[-1] in tokenizer.stop_ids
    texts: list[str] = []
    before: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    for number, token in enumerate(ids[: len(ids) - stops], 1):
        waiting += (token,)
        text = _decoded(tokenizer.decode, before, waiting)
        if text.endswith("\ufffd") and number < len(ids) - stops:
            texts.append("")
        else:
            texts.append(text)
            before, waiting = tokenizer.stop_ids[:1], ()  # some decoders drop the space that a text starts with
    return texts + [""] * stops


@lru_cache(maxsize=2**17)
def _decoded(decode: Callable, before: tuple[int, ...], ids: tuple[int, ...]) -> str:
    return decode([*before, *ids])[len(decode([*before])) :]
