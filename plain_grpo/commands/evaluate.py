"""Evaluate a model or a run, or compare several, on held-out problems, with 95% intervals.

grpo-evaluate --model runs/mine                             # on that run's own data, template and rewards
grpo-evaluate --model Qwen/Qwen2.5-0.5B-Instruct runs/mine/best runs/mine --num_generations 16
torchrun --nproc_per_node=8 --no-python grpo-evaluate --model Qwen/Qwen2.5-0.5B-Instruct --task gsm8k

If it is stopped, the same command goes on from where it was.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from plain_grpo import cli, console, parallel
from plain_grpo.checks import check_choice, check_values
from plain_grpo.config import Config, as_list, tagged
from plain_grpo.config_files import overridden, pinned_model, with_config
from plain_grpo.console import printable
from plain_grpo.engine import run_models
from plain_grpo.errors import UserError
from plain_grpo.files import append, keep_file, read_json
from plain_grpo.logs import curves, statistics
from plain_grpo.logs.narration import describe_rewards
from plain_grpo.run import checkpoint
from plain_grpo.run.evaluation import Scores, by_k, by_problem, interval, is_count, log_lines, measure, not_tried
from plain_grpo.run.folder import ASKED, PLAN, PLAYED, claim, inherit, pin, prompting_of, settings_of
from plain_grpo.run.resumption import OWN_CODE, check_runs_data, code_of, content_of, warn_of_earlier_training
from plain_grpo.run.rollouts import sample_function
from plain_grpo.run.state import load_model, make_sampler, start
from plain_grpo.sampling.sampler import Sampler
from plain_grpo.tasks.prompts import problem_key
from plain_grpo.tasks.tokenized import Environment, digest, initial_weights, load_environment, load_task
from plain_grpo.user_code import closing_environments
from rollout import Group, by_authority, sample_groups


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


@dataclass
class Scored:
    """One of the models."""

    name: str  # as it was given
    weights: str  # where they are read from. A run's are pinned, since it may be training
    step: int | None
    about: str


def settings(flags: dict[str, Any], found: tuple[str, dict[str, Any]] | None) -> EvalConfig:
    if any(map(os.path.isfile, as_list(flags.get("data")))) and "eval_data" not in flags:
        console.warn("--data FILE evaluates only the slice that training holds out. For all of it, use --eval_data.")
    given, flags = flags, inherit(flags, found)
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


def asked_as_in(run: dict[str, Any], flags: dict[str, Any], cfg: EvalConfig) -> EvalConfig:
    """With the templates, the tools and the sampling of a model's own run, unless `flags` say otherwise."""
    own = asdict(Config()) | overridden(run, flags)
    own["chat_template_date"] = own["chat_template_date"] or cfg.chat_template_date
    names = ASKED + PLAYED if run.get("tools") or run.get("interaction") else ASKED
    return replace(cfg, **{name: own[name] for name in names})


def answer(
    cfg: EvalConfig, env: Environment, device: torch.device, backend: str, parts: Path
) -> Iterator[tuple[str, list[Group]]]:
    """A greedy answer to each problem and, above temperature 0, samples. Each part is kept on the disk as it ends."""

    @cache
    def sampler() -> Sampler:
        fitted, model = load_model(cfg, env, device, backend, "sampler", ("sample",))
        return make_sampler(model, fitted, env)

    passes = {"greedy": (1, 0.0)} if cfg.greedy else {}
    if cfg.temperature:
        passes["sampled"] = cfg.num_generations, cfg.temperature
    for kind, (n, temperature) in passes.items():
        groups: list[Group] = []
        while (first := len(groups)) < len(env.test):
            if not parallel.on_main((part := Path(f"{parts}-{kind}-{first}.json")).exists):
                # A size that depends on no clock, since in bf16 an answer depends on those that are decoded beside it.
                # A GPU fills its slots several times, or it would mostly wait for the last long answers.
                size = max(sampler().slots * (1 if device.type == "cpu" else 8) // n, 1) * parallel.world()
                problems, sample = env.test[first : first + size], sample_function(sampler(), env, cfg)
                console.say(f"  {kind}: rows {first + 1} to {first + len(problems)} of {len(env.test)}")
                with console.heading("evaluation"):
                    new = sample_groups(sample, problems, n, temperature, (cfg.seed, "eval"), 0, first)
                parallel.on_main(partial(write_json, part, [[vars(c) | dict(kept=None) for c in g] for g in new]))
            groups += [list(map(checkpoint.completion, group)) for group in parallel.on_main(partial(read_json, part))]
        yield kind, groups


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    keep_file(path, json.dumps(value, indent=indent, default=checkpoint.for_json).encode() + b"\n")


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
        if pairs := [(a, b) for a, b in zip(first[name], other.get(name, [])) if a is not None and b is not None]:
            if is_count(name):
                column[name] = statistics.mean_interval([b - a for a, b in pairs])
            else:
                column[name] = statistics.rate_difference(*zip(*pairs))
    return column


def present(
    table: dict[str, dict[str, statistics.Interval]], tokens: list[int], asked: list[dict], folder: Path
) -> None:
    names = dict.fromkeys(name for column in table.values() for name in column)
    lines, differences = [["", *table]], [""] * (len(table) - len(tokens))
    for name in asked[0]:
        values = [of_model[name] for of_model in asked]
        if name == "prompt_template" or any(value != getattr(Config(), name, None) for value in values):
            lines.append([name, *("-" if v is None else f"{json.dumps(v):.40}" for v in values), *differences])
    for name in names:
        cells = [
            "{:.3f} [{:.3f}, {:.3f}]".format(*column[name]) if name in column else "-" for column in table.values()
        ]
        lines.append([printable(name), *cells])
    lines.append(["tokens spent", *map(str, tokens), *differences])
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


@contextmanager
def open_folder(flags: dict[str, Any], names: list[str]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields the output folder and the plan of what is scored. They are new, unless this command was stopped before."""
    shaping = {name: value for name, value in flags.items() if name not in (*tagged("machine"), "output_dir")}
    command = json.dumps(shaping | {"model": names}, sort_keys=True, default=lambda x: getattr(x, "__name__", str(x)))

    def find() -> tuple[str | None, dict[str, Any]]:
        folders = [flags["output_dir"]] if flags.get("output_dir") else sorted(Path("runs").glob("evaluation-*"))
        for folder in folders:
            if Path(folder, PLAN).exists() and (plan := read_json(Path(folder, PLAN)))["command"] == command:
                return str(folder), plan
        return flags.get("output_dir"), {}

    def take(name: str, copy: Path) -> dict[str, Any]:
        if not run_models.run_of(name):
            return asdict(Scored(name, name, run_models.step_of(name), run_models.describe(name)))
        step, place = pin(name, copy)
        about = name if step is None else f"{name} (the weights of step {step}, in {place})"
        return asdict(Scored(name, pinned_model(copy), step, about))

    output_dir, plan = parallel.on_main(find)
    with claim(output_dir, "evaluation", bool(plan), ("pass_at_k.png",)) as folder:
        work = (folder / PLAN).parent
        try:
            if plan:
                console.say(f"going on with the evaluation in {folder}")
            else:
                parallel.on_main(partial(shutil.rmtree, work, ignore_errors=True))  # of a start that was killed
                models = parallel.on_main(lambda: [take(name, work / str(i)) for i, name in enumerate(names)])
                plan = dict(command=command, models=models)
            yield folder, plan
        finally:
            if parallel.rank() == 0 and not (folder / PLAN).exists():  # it is finished, or was refused
                is_empty = not output_dir and not (folder / "evaluation.json").exists()
                shutil.rmtree(folder if is_empty else work, ignore_errors=True)


def load_environments(
    models: list[Scored], configs: list[EvalConfig], flags: dict[str, Any], device: torch.device
) -> list[Environment]:
    """Every model is checked before any is scored."""
    tasks, envs = {}, list[Environment]()
    for model, cfg in zip(models, configs):
        if (template := str(cfg.prompt_template)) not in tasks:  # a template may decide how the rows are read
            tasks[template] = load_task(cfg)
        envs.append(env := load_environment(cfg, device, tasks[template], trains=False))
        try:
            initial_weights(cfg, env)
        except UserError as error:
            raise UserError(f"cannot score {model.about}: {error}") from error
        if not env.test:
            raise UserError("the run held no problems out. Pass --eval_data.")
        trained_on_them = warn_of_earlier_training(model.name, env.split["held_out"])
        if run_models.run_of(model.name) in trained_on_them and not cfg.eval_data:
            raise UserError(
                f"{model.name} did not hold out these problems: the data or --eval_size differ. Pass --eval_data."
            )
        rows = [[(getattr(p.row, "place", None), p.row | {"prompt": None}) for p in e.test] for e in (envs[0], env)]
        if digest(rows[0]) != digest(rows[1]):
            raise UserError(
                "the models' contexts or templates leave them different problems. Lower --max_completion_length, or "
                "pass --prompt_template."
            )
    if found := settings_of(names := [model.name for model in models]):
        check_runs_data(flags, found[0], configs[names.index(found[0])], envs[names.index(found[0])])
    check_choice("best_of_by", configs[0].best_of_by, ["logp", *(reward.name for reward in envs[0].rewards)])
    return envs


def keep_plan(plan: dict[str, Any], folder: Path, configs: list[EvalConfig], envs: list[Environment]) -> None:
    """Answers from before a stop are worth only as much as they would be the same now."""
    now = {"rewards.py": digest([OWN_CODE.get("root/0/rewards.py")])}
    for model, cfg, env in zip(plan["models"], configs, envs):
        now[f"the model {model['name']}"] = run_models.digest(model["weights"])
        now[f"the data for {model['name']}"] = digest((p.ids, p.row) for p in env.test)
        now |= {f"the code {key} for {model['name']}": digest([source]) for key, source in code_of(cfg).items()}
        now["--dtype"] = cfg.dtype
    now["--reward_funcs"] = content_of(configs[0].reward_funcs)  # of which some may be reward models
    if changed := [what for what, value in plan.setdefault("contents", now).items() if now.get(what, value) != value]:
        raise UserError(
            f"cannot go on with {folder}: {changed[0]} has changed. Put that back, or choose another --output_dir."
        )
    write_json(folder / PLAN, plan)
    (folder / "samples.jsonl").unlink(missing_ok=True)  # it is written again, from the parts


@closing_environments()
def evaluate(flags: dict[str, Any]) -> dict[str, dict[str, statistics.Interval]]:
    """`flags` as on the command line. Returns, for each column of the table, each measure with its interval."""
    flags = with_config(flags, EvalFlags, FLAGS)
    if not (names := [str(model) for model in as_list(flags.get("model"))]):
        raise UserError("--model takes one model to evaluate, or several to compare.")
    check_values(flags)
    parallel.start(flags.get("device", "auto"))
    with open_folder(flags, names) as (folder, plan):
        models = [Scored(**model) for model in plan["models"]]
        runs = [(model.name, found[1]) if (found := settings_of([model.weights])) else None for model in models]
        asked = [run or prompting_of(model.weights) for model, run in zip(models, runs)]
        last_run = next(filter(None, reversed(asked + runs)), None)
        cfg = settings(flags | {"model": f"{len(names)} model{'s' * (len(names) > 1)}"}, last_run)
        cfg, device, backend = start(replace(cfg, chat_template_date=plan.get("date", cfg.chat_template_date)))
        plan["date"] = cfg.chat_template_date  # a chat template may print it, and it may be tomorrow when we go on
        configs = [
            replace(asked_as_in(run[1], flags, cfg) if run else cfg, model=model.weights)
            for model, run in zip(models, asked)
        ]
        envs = load_environments(models, configs, flags, device)
        parallel.on_main(lambda: keep_plan(plan, folder, configs, envs))

        scores, tokens = [Scores() for _ in models], [0] * len(models)
        for i, (model, c, env) in enumerate(zip(models, configs, envs)):
            console.say(f"scoring {model.about}")
            for kind, groups in answer(c, env, device, backend, (folder / PLAN).parent / str(i)):
                by_row = {f"{kind} {name}": values for name, values in measure(groups, env).items()}
                if kind == "sampled":
                    ks = sorted({2**i for i in range(c.num_generations.bit_length())} | {c.num_generations})
                    by_row |= by_k(groups, ks, c.best_of_by)
                scores[i] |= by_problem(by_row, envs[0], configs[0], f"{kind} accuracy")  # alike, so that they pair up
                tokens[i] += sum(completion.length for group in groups for completion in group)
                lines = [dict(model=model.name, kind=kind) | line for line in log_lines(groups, env, c)]
                parallel.on_main(partial(append, folder / "samples.jsonl", lines))
        table = tabulate(names, scores)
        parallel.on_main(lambda: summarise(table, tokens, models, configs, envs[0], folder))
    return table


def summarise(
    table: dict, tokens: list[int], models: list[Scored], configs: list[EvalConfig], env: Environment, folder: Path
) -> None:
    cfg, rows, left_out = configs[0], len(env.test), not_tried(env)
    problems = len({problem_key(problem.row, cfg) for problem in env.test})
    data = " ".join(map(str, as_list(cfg.eval_data or cfg.data or cfg.task)))
    headline = f"{problems} problems" + f" on {rows} rows" * (rows > problems) + f" from {data}"
    headline += f", WITHOUT {left_out} of its {rows + left_out} rows, which were too long to try" * bool(left_out)
    console.say(f"\n{headline}; mean [95% interval]; written to {folder}\n{describe_rewards(env)}")
    shown = [name for name in (*ASKED, "tools", "interaction") if name != "chat_template_date"]
    asked = [{"step": model.step} | {name: getattr(c, name) for name in shown} for model, c in zip(models, configs)]
    present(table, tokens, asked, folder)
    used = {name: value for name, value in asdict(cfg).items() if name in FLAGS} | {"model": [m.name for m in models]}
    summary = dict(settings=used, problems=problems, rows=rows, not_tried=left_out, steps=[m.step for m in models])
    summary["verdict"] = next((reward.name for reward in by_authority(env.rewards)), None)
    write_json(folder / "evaluation.json", summary | dict(asked=asked, tokens=tokens, results=table), indent=2)
    (folder / PLAN).unlink()


def main() -> None:
    cli.run_command(lambda: evaluate(cli.parse(None, __doc__, EvalFlags, FLAGS, {"model": None})))


if __name__ == "__main__":
    main()
