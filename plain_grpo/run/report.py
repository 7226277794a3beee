"""Reporting on a run as it goes: it writes the logs, prints progress and warnings, and asks for curves, on rank 0."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from plain_grpo import console, parallel
from plain_grpo.checks import notices
from plain_grpo.config import Config
from plain_grpo.files import WARNINGS, append, read_log
from plain_grpo.logs import drawing, narration
from plain_grpo.logs.drawing import CURVES, PAGE, Drawing
from plain_grpo.logs.metrics import finite, mean, rollout_metrics, training_row
from plain_grpo.logs.trackers import Tracker, open_tracker
from plain_grpo.run import memory, migrations
from plain_grpo.run.folder import write_config
from plain_grpo.run.state import Run
from rollout import Group, Rollout, Tokenizer, is_tied

WINDOW = 5  # steps that a warning looks back on
_GROUPS_TRACKED = 4  # of a step's, at most this many go to the trackers
EVERY = {"progress": 1.0, "group": 120.0, "curves": 20.0}  # seconds between two of a kind


@dataclass
class Report:
    folder: Path
    cfg: Config
    tokenizer: Tokenizer | None = None
    trackers: list[Tracker] = field(default_factory=list)
    history: list[dict] = field(default_factory=list)  # the run's
    first: list[dict] = field(default_factory=list)  # the first WINDOW training rows,
    recent: deque[dict] = field(default_factory=lambda: deque(maxlen=WINDOW))  # and the last
    evaluated: int = -1  # the last step that has an evaluation
    warned: set[str] = field(default_factory=set)
    shown: dict[str, float] = field(default_factory=dict)
    page_is_old: bool = False  # an evaluation has come since report.html was asked for
    logged: int = 0  # the last step whose lines are all in the logs

    @cached_property
    def _drawing(self) -> Drawing:
        return Drawing(self.folder, migrations.read_samples)


@contextmanager
def open_report(run: Run, folder: Path, record: dict[str, Any]) -> Iterator[Report]:
    """`record` is what config.json has beside the run's settings, or in their place."""
    report = Report(folder, run.cfg, run.env.tokenizer, history=run.history, logged=run.step)
    report.shown["curves"] = time.monotonic()

    def begin() -> list[dict]:
        settings = migrations.to_store(run.cfg) | {"output_dir": str(folder)} | record
        write_config(folder, settings, run.env.fingerprint, run.env.split)
        report.trackers = [
            open_tracker(name, folder, settings, run.step) for name in run.cfg.report_to if name != "none"
        ]
        _keep_warnings(report)
        return list(read_log(folder / "metrics.jsonl"))

    for row in parallel.on_main(begin):
        remember(report, row)
    # A run that was stopped, and is resumed to end at that very step, has yet to score its test split.
    if run.env.final_test and run.step == run.cfg.max_steps:
        report.evaluated = -1
    console.say(narration.opening(run.cfg, run.env, folder))
    try:
        yield report
    finally:
        report._drawing.close()
        for tracker in report.trackers:
            tracker.close()
    if parallel.rank() == 0:
        _keep_warnings(report)
        drawing.draw(folder, migrations.read_samples)
        console.say(narration.ending(run.step, run.seconds, run.history, run.env, folder))


def _keep_warnings(report: Report) -> None:
    if console.warnings or not (report.folder / WARNINGS).exists():
        append(report.folder / WARNINGS, [{"text": text} for text in console.warnings])
        console.warnings.clear()


def remember(report: Report, row: dict) -> None:
    report.history.append(row)
    if "eval/accuracy" in row:  # an evaluation has this key even where its value is null
        report.evaluated = row["step"]
    else:
        report.recent.append(row)
        report.first = [*report.first, row][:WINDOW]


def due(report: Report, kind: str) -> bool:
    if time.monotonic() - report.shown.get(kind, -1e9) < EVERY[kind]:
        return False
    report.shown[kind] = time.monotonic()
    return True


def log(report: Report, row: dict[str, Any], then: Callable[[], None]) -> None:
    remember(report, row)
    if parallel.rank() == 0:
        append(report.folder / "metrics.jsonl", [row])
    report.logged = row["step"]
    if parallel.rank() == 0:
        for tracker in report.trackers:
            tracker.log({name: value for name, value in row.items() if value is not None})
        then()
        _keep_warnings(report)
        if due(report, "curves"):  # not more often, or a run with short steps would share its cores with the drawing
            report._drawing.ask_for(CURVES + PAGE * report.page_is_old)
            report.page_is_old = False


def log_evaluation(report: Report, row: dict[str, Any]) -> None:
    lines = [_evaluation_line(row, split) for split in ("eval", "test") if f"{split}/accuracy" in row]
    report.page_is_old = True
    log(report, row, lambda: console.say("\n".join(lines)))


def _evaluation_line(row: dict[str, Any], split: str) -> str:
    of = {name.removeprefix(f"{split}/"): value for name, value in row.items() if name.startswith(f"{split}/")}
    if "kl" in of:
        return f"{split} KL {number(of['kl'])} | step {row['step']}"
    if of["accuracy"] is None:
        head = f"reward {number(of['reward'])}"
    else:
        head = f"accuracy {of['accuracy']:.3f} [{of['accuracy_low']:.3f}, {of['accuracy_high']:.3f}]"
    kinds = [name for name in of if name in ("strict", "lenient") or name.startswith("accuracy/")]
    parts = [f" | {name.removeprefix('accuracy/')} {of[name]:.3f}" for name in kinds if of[name] is not None]
    parts += [f" | {of['not_tried']} held-out prompts were too long to try"] if "not_tried" in of else []
    return f"{split} {head}{''.join(parts)} | step {row['step']}"


def step_metrics(run: Run, rollout: Rollout) -> dict[str, Any]:
    row = {"step": run.step} | rollout_metrics(rollout, run.env, run.cfg)
    row |= {"skipped_updates": run.skipped, "total_tokens": run.tokens, "time/total": run.seconds}
    row |= {"loss_scale": run.scaler.scale} if run.cfg.dtype == "float16" else {}
    row["peak_memory_gb"] = max(parallel.gather(memory.measured_peak(run.policy.device))) / memory.GB
    return finite(row | run.rollout_source.measured(row))


def log_step(report: Report, row: dict[str, Any], rollout: Rollout) -> None:
    cfg, step = report.cfg, row["step"]
    sampled = (rollout.groups + rollout.dropped) or rollout.sampled  # when nothing is kept, the others show why
    groups = sampled if cfg.log_samples < 0 else sampled[: cfg.log_samples]
    if parallel.rank() == 0:
        assert report.tokenizer
        rows = [
            {"step": step} | training_row(c, i >= len(rollout.groups), report.tokenizer, cfg)
            for i, group in enumerate(groups)
            for c in group
        ]
        append(report.folder / "samples.jsonl", rows)

    def show() -> None:
        for tracker in report.trackers if groups else []:
            tracker.log_text(step, "\n\n".join(map(_in_full, groups[:_GROUPS_TRACKED])))
        if due(report, "progress") or step == cfg.max_steps:
            console.say(progress_line(report, row))
        if sampled:
            if due(report, "group"):
                console.say(describe(min(sampled, key=is_tied)))
            _notice_step_rewards(report, sampled[0])
        for name, message in symptoms(report).items():
            if name not in report.warned:
                report.warned.add(name)
                console.warn(f"step {step}: {message}")

    log(report, row, show)


def _notice_step_rewards(report: Report, group: Group) -> None:
    """Only its results show that a user's reward gives steps, so the notices that depend on that come now."""
    stepwise = [any(name in c.steps for c in group) for name in group[0].rewards]
    if any(stepwise) and "steps" not in report.warned:
        report.warned.add("steps")
        told = notices(report.cfg)
        for notice in notices(report.cfg, stepwise):
            if notice not in told:
                console.say(notice)


def number(x: float | None, spec: str = ".3f") -> str:
    return "-" if x is None else format(x, spec)


def time_left(report: Report) -> timedelta:
    cfg, last = report.cfg, report.recent[-1]
    steps = cfg.max_steps - last["step"]
    if cfg.max_tokens:
        steps = min(steps, max(cfg.max_tokens - last["total_tokens"], 0) * last["step"] / max(last["total_tokens"], 1))
    return timedelta(seconds=round(steps * (mean(row["time/step"] for row in report.recent) or 0)))


def progress_line(report: Report, row: dict[str, Any]) -> str:
    cfg = report.cfg
    kept = f" | kept {row['groups/kept']} of {row['groups/attempted']} groups" * cfg.dynamic_sampling
    if kept and row["groups/all_right"] is not None:
        kept += f" ({row['groups/all_right']:.0%} all right, {row['groups/all_wrong']:.0%} all wrong)"
    kl = f" | KL {number(row['kl'], '.2g')}" if cfg.beta else ""
    calls = f" | calls {number(row['tool_calls'], '.2f')}" if cfg.plays_episodes else ""
    head = f"step {row['step']}" + f"/{cfg.max_steps}" * (not cfg.ends_by_tokens)
    head += f" | tokens {row['total_tokens']}/{cfg.max_tokens}" * bool(cfg.max_tokens)
    if not cfg.only_distils:
        head = f"reward {number(row['reward'])} | {head} | accuracy {number(row['accuracy'])}"
        head += f" | tied {number(row['frac_reward_zero_std'], '.0%')}"
    return (
        f"{head}{kept} | length {number(row['length/mean'], '.1f')}{calls} | "
        f"entropy {number(row['entropy'])}{kl} | {row['tokens_per_second']:.0f} tokens/s | "
        f"{row['time/step']:.2f} s/step | {time_left(report)} left"
    )


def describe(group: Group) -> str:
    def shorten(text: str) -> str:
        return repr(text if len(text) <= 150 else f"{text[:50]} ... {text[-95:]}")

    lines = [f"  reward {number(c.reward):>6}  advantage {c.advantage[0]:+.2f}  {shorten(c.text)}" for c in group[:8]]
    return "\n".join([f"  some completions, for the prompt {shorten(group[0].prompt)}:", *lines])


def _in_full(group: Group) -> str:
    parts = [f"--- prompt\n{group[0].prompt}"] + [f"--- answer\n{group[0].answer}"] * (group[0].answer is not None)
    parts += [f"--- reward {number(c.reward)}, advantage {c.advantage[0]:+.2f}\n{c.text}" for c in group]
    return "\n".join(parts)


def symptoms(report: Report) -> dict[str, str]:
    """What looks wrong in the last few steps, each with its remedy."""
    cfg, last, found = report.cfg, report.recent[-1], {}
    if cfg.dynamic_sampling and last["groups/kept"] < cfg.prompts_per_step:
        found["short"] = (
            f"dynamic sampling kept only {last['groups/kept']} of {cfg.prompts_per_step} groups in "
            f"{cfg.max_sampling_rounds} rounds, and trains on those. --max_sampling_rounds sets the bound."
        )
    if len(report.recent) < min(3, cfg.max_steps):
        return found
    now, before = (
        {
            name: mean(row[name] for row in rows) or 0.0
            for name in ("frac_reward_zero_std", "truncated", "entropy", "logp_gap", "accuracy")
        }
        for rows in (report.recent, report.first)
    )
    solved = now["accuracy"] > 0.9 and all(row["accuracy"] is not None for row in report.recent)
    if now["frac_reward_zero_std"] > 0.9 and cfg.baseline in ("group", "leave_one_out") and not cfg.reference_model:
        remedy = "It looks solved: stop, or use harder" if solved else "Check the reward, or use easier"
        found["ties"] = (
            f"nearly all groups tie, and a tie teaches nothing. {remedy} problems, a larger "
            "--num_generations or --dynamic_sampling."
        )
    if now["truncated"] > 0.5 and not cfg.only_distils:
        found["truncated"] = "most completions are truncated. Raise --max_completion_length, or set --overlong_buffer."
    if now["entropy"] < 0.1 * before["entropy"] and not solved:
        found["entropy"] = (
            f"entropy has collapsed, from {before['entropy']:.3f} to {now['entropy']:.3f}. Lower --learning_rate, "
            "or raise --epsilon_high, --beta or --entropy_coef."
        )
    expected = cfg.samples_stale and cfg.tis_cap is not None
    if not expected and (now["logp_gap"] > 0.05 or now["logp_gap"] > max(0.02, 3 * before["logp_gap"])):
        found["gap"] = (
            f"the gap between the sampler's log-probs and the trainer's has grown to {now['logp_gap']:.3f}. "
            f"{'Set --tis_cap 2, or use' if cfg.tis_cap is None else 'Use'} a more exact --dtype."
        )
    return found | _imbalance(report)


def _imbalance(report: Report) -> dict[str, str]:
    names = ("step", "trainers_waited", "samplers_waited")
    step, trainers, samplers = (mean(row.get(f"time/{name}") for row in report.recent) or 0.0 for name in names)
    if not report.cfg.sampler_ranks or max(trainers, samplers) < step / 4:
        return {}
    if trainers > samplers:
        side, remedy = "training", "Raise --sampler_ranks" + ", in a larger job" * (parallel.world() == 1)
    else:
        side, remedy = "sampling", "Lower --sampler_ranks" + ", or add ranks" * (report.cfg.sampler_ranks == 1)
    share = max(trainers, samplers) / step
    return {"balance": f"the {side} ranks wait for the others for {share:.0%} of a step. {remedy}."}
