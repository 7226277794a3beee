"""Evaluate a model or a run, or compare several, on held-out problems, with 95% intervals.

grpo-evaluate --model runs/mine                             # on that run's own data, template and rewards
grpo-evaluate --model Qwen/Qwen2.5-0.5B-Instruct runs/mine/best runs/mine --num_generations 16
torchrun --nproc_per_node=8 --no-python grpo-evaluate --model Qwen/Qwen2.5-0.5B-Instruct --task gsm8k
"""

import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from plain_grpo import cli, console, parallel
from plain_grpo.checks import check_choice
from plain_grpo.config import Config, as_list, tagged
from plain_grpo.config_files import with_config
from plain_grpo.console import printable
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.files import append
from plain_grpo.logs import curves, statistics
from plain_grpo.logs.metrics import judged
from plain_grpo.logs.narration import describe_rewards
from plain_grpo.run.evaluation import Scores, by_problem, interval, is_count, log_lines, measure
from plain_grpo.run.folder import claim, inherit, settings_of
from plain_grpo.run.resumption import check_runs_data, warn_of_earlier_training
from plain_grpo.run.rollouts import sample_test
from plain_grpo.run.state import load_model, make_sampler, start
from plain_grpo.tasks.answers import vote_key
from plain_grpo.tasks.prompts import problem_key
from plain_grpo.tasks.tokenized import Environment, load_environment, load_task
from plain_grpo.user_code import closing_environments
from rewards import as_written, extract_answer
from rollout import Completion, Group, by_authority


@dataclass
class EvalConfig(Config):
    # --- evaluation
    greedy: bool = True  # each problem also gets one greedy answer, beside the samples
    best_of_by: str = "logp"  # how best-of-k ranks samples: by mean log-prob, or by the reward of this name


@dataclass
class EvalFlags(EvalConfig):
    model: list[str] = field(default_factory=list)  # type: ignore[assignment]  # hub ids, folders, runs or checkpoints


FLAGS = (
    *tagged("task"), "model", "num_generations", "temperature", "top_k", "top_p", "greedy", "best_of_by", "dtype",
    "slots", "model_impl", "share_prompts", "cuda_graphs", "compile", "device", "output_dir", "seed", "config",
)  # fmt: skip


def settings(flags: dict[str, Any], models: list[str]) -> EvalConfig:
    if any(map(os.path.isfile, as_list(flags.get("data")))) and "eval_data" not in flags:
        console.warn("--data FILE evaluates only the slice that training holds out. For all of it, use --eval_data.")
    given, flags = flags, inherit(flags, models)
    if {"eval_data", "prompt_template"} <= given.keys() and "data" not in given and isinstance(flags.get("data"), list):
        del flags["data"]  # the templates are for --eval_data, and need not fit the run's mixture
    if flags.get("eval_data") and not {"task", "data"} & flags.keys():
        flags["task"] = "file"
    cfg = cli.resolve_as(EvalConfig, flags)
    if not cfg.temperature and "num_generations" in flags and cfg.num_generations > 1:
        raise UserError("--temperature 0 makes all samples the same. Drop --num_generations, or sample above 0.")
    if not cfg.temperature and not cfg.greedy:
        raise UserError("--no-greedy with --temperature 0 leaves nothing to evaluate. Drop one of them.")
    return replace(cfg, eval_every=1, eval_generations=cfg.num_generations, prompts_per_step=1)


def vote(c: Completion) -> str | None:
    """Its answer, or where it has neither a marker nor a number, its whole text."""
    return (extract_answer(c.own_text, strict=not c.finished) or c.own_text.strip() * c.finished).casefold() or None


def by_k(groups: list[Group], cfg: EvalConfig) -> Scores:
    def rank(c: Completion) -> float:
        value = float(c.logp.mean()) if cfg.best_of_by == "logp" else c.rewards[cfg.best_of_by]
        return -math.inf if value is None else value

    ks = sorted({2**i for i in range(cfg.num_generations.bit_length())} | {cfg.num_generations})
    names = [f"pass@{k}" for k in ks] + [f"{kind}{k}" for kind in ("maj@", "best-of-") for k in ks[1:]]
    scores: Scores = {name: [None] * len(groups) for name in names}
    for i, group in enumerate(judged(groups)):  # a row has a value at k if k of its samples have a verdict
        right, ranks = [bool(c.right) for c in group], [rank(c) for c in group]
        answers = [vote_key(as_written(c.own_text, strict=not c.finished)) or vote(c) for c in group]
        for k in (k for k in ks if k <= len(group)):
            scores[f"pass@{k}"][i] = statistics.pass_at_k(len(group), sum(right), k)
            if k > 1:
                scores[f"maj@{k}"][i] = statistics.majority_at_k(answers, right, k)
                scores[f"best-of-{k}"][i] = statistics.best_of_k(ranks, right, k)
    return scores


def evaluate_model(
    cfg: EvalConfig, env: Environment, device: torch.device, backend: str, folder: Path
) -> tuple[Scores, int]:
    """Its scores and the tokens spent: a greedy answer to each problem and, above temperature 0, samples."""
    fitted, model = load_model(cfg, env, device, backend, "sampler", ("sample",))
    sampler, tokens = make_sampler(model, fitted, env), 0
    passes = {"greedy": (1, 0.0)} if cfg.greedy else {}
    if cfg.temperature:
        passes["sampled"] = cfg.num_generations, cfg.temperature
    scores: Scores = {}
    for kind, (n, temperature) in passes.items():
        groups = sample_test(sampler, env, cfg, n, temperature)
        by_row = {f"{kind} {name}": values for name, values in measure(groups, env).items()}
        scores |= by_problem(by_row | (by_k(groups, cfg) if kind == "sampled" else {}), env, cfg, f"{kind} accuracy")
        tokens += sum(c.length for group in groups for c in group)
        if parallel.rank() == 0:
            about = dict(model=cfg.model, kind=kind)
            append(folder / "samples.jsonl", [about | line for line in log_lines(groups, env, cfg)])
    return scores, tokens


def tabulate(models: list[str], scores: list[Scores]) -> dict[str, dict[str, statistics.Interval]]:
    labels = [model if models.count(model) == 1 else f"{model} ({i + 1})" for i, model in enumerate(models)]
    table = {
        label: {name: interval(name, values) for name, values in s.items() if any(v is not None for v in values)}
        for label, s in zip(labels, scores)
    }
    for label, other in zip(labels[1:], scores[1:]):
        table["paired difference" if len(scores) == 2 else f"paired difference: {label}"] = paired(scores[0], other)
    return table


def paired(first: Scores, other: Scores) -> dict[str, statistics.Interval]:
    """The other model minus the first, on the problems for which both have a value."""
    column = {}
    for name in first:
        if pairs := [(a, b) for a, b in zip(first[name], other[name]) if a is not None and b is not None]:
            if is_count(name):
                column[name] = statistics.mean_interval([b - a for a, b in pairs])
            else:
                column[name] = statistics.rate_difference(*zip(*pairs))
    return column


def present(table: dict[str, dict[str, statistics.Interval]], tokens: list[int], folder: Path) -> None:
    names = dict.fromkeys(name for column in table.values() for name in column)
    lines = [["", *table]]
    for name in names:
        cells = [
            "{:.3f} [{:.3f}, {:.3f}]".format(*column[name]) if name in column else "-" for column in table.values()
        ]
        lines.append([printable(name), *cells])
    lines.append(["tokens spent", *map(str, tokens), *[""] * (len(table) - len(tokens))])
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        console.say("   ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())
    models = list(table)[: len(tokens)]
    if ks := [int(name[5:]) for name in names if name.startswith("pass@") and all(name in table[m] for m in models)]:
        figure, (ax,) = curves.new_figure(1, 1, 6, 4)
        for label in models:
            value, low, high = zip(*(table[label][f"pass@{k}"] for k in ks))
            ax.plot(ks, value, marker="o", label=curves.as_text(label))
            ax.fill_between(ks, low, high, alpha=0.2)
        ax.set_xscale("log", base=2)
        ax.set(xticks=ks, xticklabels=ks, xlabel="k", ylabel="pass@k, with its 95% interval")
        ax.legend(frameon=False)
        curves.save_figure(figure, folder / "pass_at_k.png")


@closing_environments()
def evaluate(flags: dict[str, Any]) -> dict[str, dict[str, statistics.Interval]]:
    """`flags` as on the command line. Returns, for each column of the table, each measure with its interval."""
    flags = with_config(flags, EvalFlags, FLAGS)
    if not (models := [str(model) for model in as_list(flags.get("model"))]):
        raise UserError("--model takes one model to evaluate, or several to compare.")
    cfg, device, backend = start(settings({**flags, "model": " and ".join(models)}, models))
    configs = [replace(cfg, model=model) for model in models]
    task = load_task(cfg)
    envs = [load_environment(c, device, task, trains=False) for c in configs]
    if not envs[0].test:
        raise UserError("the run held no problems out. Pass --eval_data.")
    for model, env in zip(models, envs):
        if run_models.run_of(model) in warn_of_earlier_training(model, env.split["held_out"]) and not cfg.eval_data:
            raise UserError(
                f"{model} did not hold out these problems: the data or --eval_size differ. Pass --eval_data."
            )
        if [problem.row for problem in env.test] != [problem.row for problem in envs[0].test]:
            raise UserError("the models' contexts leave them different problems. Lower --max_completion_length.")
    if found := settings_of(models):
        check_runs_data(flags, found[0], cfg, envs[models.index(found[0])])
    check_choice("best_of_by", configs[0].best_of_by, ["logp", *(reward.name for reward in envs[0].rewards)])
    steps = [run_models.step_of(model) for model in models]
    with claim(cfg.output_dir, "evaluation") as folder:
        results = []
        for model, c, env in zip(models, configs, envs):
            console.say(f"scoring {run_models.describe(model)}")
            results.append(evaluate_model(c, env, device, backend, folder))
        table, tokens = tabulate(models, [scores for scores, _ in results]), [n for _, n in results]
        if parallel.rank() == 0:
            problems, rows = len({problem_key(p.row, cfg) for p in envs[0].test}), len(envs[0].test)
            data = " ".join(map(str, as_list(cfg.eval_data or cfg.data or cfg.task)))
            repeats = f" on {rows} rows" * (rows > problems)
            console.say(f"\n{problems} problems{repeats} from {data}; mean [95% interval]; written to {folder}")
            console.say(describe_rewards(envs[0]))
            present(table, tokens, folder)
            used = {name: value for name, value in asdict(configs[0]).items() if name in FLAGS} | {"model": models}
            summary = dict(settings=used, problems=problems, rows=rows, steps=steps)
            summary["verdict"] = next((reward.name for reward in by_authority(envs[0].rewards)), None)
            summary |= dict(tokens=tokens, results=table)
            (folder / "evaluation.json").write_text(json.dumps(summary, indent=2) + "\n")
    return table


def main() -> None:
    cli.run_command(lambda: evaluate(cli.parse(None, __doc__, EvalFlags, FLAGS, {"model": None})))


if __name__ == "__main__":
    main()
