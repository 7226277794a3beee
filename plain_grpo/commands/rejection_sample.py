"""Sample each training prompt n times, and write the finished, verified, distinct completions for grpo-sft.

grpo-rejection-sample --model runs/rl --num_generations 16       # on that run's own data, template and reward
torchrun --standalone --nproc_per_node=8 --no-python grpo-rejection-sample --model M --data mine.jsonl
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from plain_grpo import cli, console, parallel
from plain_grpo.config import Config, tagged
from plain_grpo.config_files import with_config
from plain_grpo.errors import UserError
from plain_grpo.files import append
from plain_grpo.logs.metrics import is_graded
from plain_grpo.logs.narration import describe_rewards
from plain_grpo.run.folder import claim, how_it_was_asked, inherit
from plain_grpo.run.resumption import check_runs_data
from plain_grpo.run.rollouts import sample_function
from plain_grpo.run.state import load_model, make_sampler, start
from plain_grpo.tasks.prompts import template_of
from plain_grpo.tasks.sft_targets import episode_columns
from plain_grpo.tasks.tokenized import Environment, load_environment
from plain_grpo.user_code import closing_environments
from rollout import Group, Problem, sample_groups, shuffled_epochs


@dataclass
class RejectionConfig(Config):
    # --- rejection sampling
    max_prompts: int = 0  # use only this many training prompts, in a seeded order; 0: all
    keep: int = 0  # at most this many for a prompt, the highest total reward first; 0: all


FLAGS = (
    *tagged("task"), "model", "max_prompts", "keep", "num_generations", "prompts_per_step", "temperature", "top_k",
    "top_p", "eval_every", "dtype", "slots", "cuda_graphs", "compile", "device", "output_dir", "seed", "config",
)  # fmt: skip


def accepted(group: Group, keep: int = 0) -> Group:
    """Verified means that the verdict calls it right."""
    if graded := next(filter(is_graded, group), None):
        raise UserError(
            f"the reward {graded.verdict} gave {graded.rewards[str(graded.verdict)]:g}, which says neither right nor "
            "wrong. Name the reward that decides with --accuracy_reward, and what it puts above 0.5 is kept."
        )
    distinct: dict[str, Any] = {}
    for c in sorted(group, key=lambda c: -(c.score or 0.0)):
        if c.finished and c.right and c.text and "\0" not in c.text:  # grpo-sft would refuse a file with a NUL
            distinct.setdefault(c.text.strip(), c)
    return list(distinct.values())[: keep or None]


def sft_row(problem: Problem, completion: str, env: Environment, cfg: Config) -> dict[str, Any]:
    """The prompt has its template and system prompt in it, and is marked so that they are not applied again."""
    prompt = problem.row["prompt"]
    if cfg.system_prompt and isinstance(prompt, str):
        chat = [{"role": "system", "content": cfg.system_prompt}, {"role": "user", "content": prompt}]
        prompt = chat if env.tokenizer.chat else problem.text
    row = problem.row | {"prompt": prompt, "completion": completion, "templated": True}
    return row if template_of(problem.row, cfg) == "none" else row | {"sampled_for": problem.id}


@closing_environments()
def rejection_sample(flags: dict[str, Any]) -> Path:
    """`flags` as on the command line. Returns the file, which grows a batch at a time."""
    flags = with_config(flags, RejectionConfig, FLAGS)
    if not flags.get("model"):
        raise UserError("grpo-rejection-sample needs --model: a hub id, a model folder or a run folder.")
    found = how_it_was_asked(flags["model"])
    cfg, device, backend = start(cli.resolve_as(RejectionConfig, inherit(flags, found)))
    env = load_environment(cfg, device)
    check_runs_data(flags, flags["model"], cfg, env)
    console.say(describe_rewards(env))
    count = min(cfg.max_prompts or len(env.train), len(env.train))
    problems = list(islice(shuffled_epochs(env.train, cfg.seed, 0), count))
    with claim(cfg.output_dir, "rejection") as folder:
        fitted, model = load_model(cfg, env, device, backend, "sampler", ("sample",))
        sampler = make_sampler(model, fitted, env)
        sample, path = sample_function(sampler, env, replace(cfg, max_steps=1)), folder / "accepted.jsonl"
        seen: set[tuple[str, str]] = set()  # the data may hold a prompt twice
        for first in range(0, count, cfg.prompts_per_step):
            batch, key, rows = problems[first : first + cfg.prompts_per_step], (cfg.seed, "rejection"), []
            groups = sample_groups(sample, batch, cfg.num_generations, cfg.temperature, key, 0, first)
            for problem, group in zip(batch, groups):
                fresh = [c for c in accepted(group, cfg.keep) if (c.prompt, c.text.strip()) not in seen]
                seen.update((c.prompt, c.text.strip()) for c in fresh)
                rows += [sft_row(problem, c.text, env, cfg) | episode_columns(c) for c in fresh]
            if rows:
                parallel.on_main(partial(append, path, rows))
            console.say(f"kept {len(seen)} | {first + len(batch)}/{count} prompts")
    if not seen:
        raise UserError(
            "no completion was both finished and right. Raise --num_generations or --max_completion_length."
        )
    solved = len({prompt for prompt, _ in seen})
    console.say(f"done: {len(seen)} of {count * cfg.num_generations} samples, for {solved} prompts, are in {path}")
    return path


def main() -> None:
    cli.run_command(lambda: rejection_sample(cli.parse(None, __doc__, RejectionConfig, FLAGS)))


if __name__ == "__main__":
    main()
