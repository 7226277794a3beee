"""Supervised fine-tuning, with the loss on completion tokens only: R1's cold start, and its second SFT.

grpo-sft --model M --data examples.jsonl                  # rows with a prompt and a completion, or with messages
torchrun --standalone --nproc_per_node=8 --no-python grpo-sft --model runs/rl --data runs/rejection/accepted.jsonl
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

import train
from plain_grpo import cli, console, parallel
from plain_grpo.checks import check_run
from plain_grpo.config import Config, tagged
from plain_grpo.config_files import overridden, with_config
from plain_grpo.errors import UserError
from plain_grpo.logs.metrics import finite
from plain_grpo.logs.trackers import check_installed
from plain_grpo.run.folder import how_it_was_asked
from plain_grpo.run.lifecycle import open_run
from plain_grpo.run.report import Report, due, log, number, time_left
from plain_grpo.run.state import Run, start
from plain_grpo.tasks import mixture, rows, sft_targets
from plain_grpo.tasks.tokenized import Environment, load_environment, load_task
from plain_grpo.user_code import closing_environments
from rollout import Completion, Problem, Task


@dataclass
class SFTConfig(Config):
    # --- supervised
    completion_column: str = "completion"  # text, or a list of messages that starts with the assistant's
    prompt_template: str | list[str] = "none"  # boxed, r1, none, or a text or file with {question} or {row.NAME} in it
    num_train_epochs: float = 1.0  # passes over the data, unless --max_steps is given


FLAGS = """task model data eval_data answer_column completion_column prompt_template system_prompt reward_funcs
    num_train_epochs max_steps prompts_per_step max_completion_length learning_rate warmup_steps weight_decay
    max_grad_norm lora_rank lora_alpha dtype slots microbatch_tokens fsdp gradient_checkpointing cuda_graphs device
    compile merge_lora share_prompts data_weights model_impl microbatch_completions
    output_dir seed eval_every eval_size save_every save_total_limit resume accept_edits report_to config prompt_column
    max_prompt_length chat_template chat_template_kwargs chat_template_date stop accuracy_reward reward_inputs hold_out
    lr_scheduler_type warmup_ratio adam_beta1 adam_beta2 adam_epsilon keep_best export_dtype optimizer
    momentum""".split()  # noqa: SIM905
FLAGS += tagged("episodes")
DEFAULTS = dict(learning_rate=2e-5, prompts_per_step=16, max_completion_length=512)
# Maximum likelihood is REINFORCE with an advantage of 1, so the update is GRPO's own.
OBJECTIVE = dict(surrogate="reinforce", aggregation="token_mean", beta=0.0, num_generations=1)


def make_examples(env: Environment, cfg: SFTConfig) -> list[Completion]:
    """Each row's conversation as the chat template renders it, with the reply and its stop token as the target."""
    examples, left_out, calculator = [], Counter[str](), bool(env.partner and env.partner.pauses_at)

    def turn(problem: Problem, reply: dict) -> tuple[list[int], list[int]]:
        reply = sft_targets.shown_reply(reply, env.tokenizer)
        text = sft_targets.conversation_text(problem, reply, env.tokenizer)
        left_out.update(sft_targets.left_out(reply, text))
        return sft_targets.split_tokens(problem, reply["content"], text, env.tokenizer)

    for problem in env.train:
        c = sft_targets.episode_example(problem, cfg.completion_column, env.tokenizer, calculator, turn)
        source = rows.source_of(problem.row)
        place = source or str(cfg.data)
        c = c or Completion(*turn(problem, sft_targets.reply_of(problem, cfg.completion_column, place)))
        if len(c.ids) <= cfg.max_completion_length and len(c.prompt_ids + c.ids) <= env.architecture.context:
            examples.append(replace(c, extra={mixture.SOURCE: source}))
    for part, count in left_out.items():
        console.warn(f"the chat template does not show the {part} of {count} completions, so they are not trained on")
    reason = f"longer than --max_completion_length {cfg.max_completion_length}"
    if not examples:
        raise UserError(f"there is nothing to train on: pass --data, with completions that are not {reason}.")
    if len(examples) < len(env.train):
        console.warn(f"dropped {len(env.train) - len(examples)} of {len(env.train)} completions that are {reason}")
    mixture.sources_left(cfg, [c.extra[mixture.SOURCE] for c in examples])
    return examples


def step(run: Run, batch: list[Completion]) -> dict[str, Any]:
    """One optimizer step on the mean of -log p over the batch's completion tokens."""
    clock = parallel.now()
    batch = [replace(c, logp=np.zeros(c.length), advantage=np.ones(c.length)) for c in batch]
    stats = train.gradient(run, batch) | train.optimizer_step(run)
    run.step, run.cursor, run.tokens = run.step + 1, run.cursor + len(batch), run.tokens + int(stats["tokens"])
    run.sampler.follow(run.policy, run.step)
    run.seconds += (seconds := parallel.now() - clock)
    return finite({
        "step": run.step, "sft_loss": stats["loss"], "grad_norm": stats["grad_norm"],
        "learning_rate": stats["learning_rate"], "completion_tokens": int(stats["tokens"]), "total_tokens": run.tokens,
        "time/update": seconds, "time/step": seconds, "time/total": run.seconds,
    })  # fmt: skip


def advance(examples: list[Completion], run: Run, report: Report) -> None:
    cfg = run.cfg
    order = mixture.order(cfg, lambda c: c.extra[mixture.SOURCE])
    row = step(run, list(islice(order(examples, cfg.seed, run.cursor), cfg.prompts_per_step)))

    def show() -> None:
        if due(report, "progress") or run.step == cfg.max_steps:
            console.say(f"loss {number(row['sft_loss'])} | step {run.step}/{cfg.max_steps} | {time_left(report)} left")

    log(report, row, show)


def asked_as_its_run(cfg: SFTConfig, flags: dict[str, Any]) -> SFTConfig:
    """Rows from grpo-rejection-sample were sampled under the templates of the model's run, so those stay."""
    model, run = how_it_was_asked(str(cfg.model)) or ("", {})
    run = overridden(run, flags)
    theirs = {name: run[name] for name in tagged("prompt") if run.get(name) and name not in flags}
    if isinstance(theirs.get("prompt_template"), list):  # a mixture's are for its own sources
        del theirs["prompt_template"]
    if theirs:
        console.say(f"the templates come from {model}, unless given")
    return replace(cfg, **theirs)


@closing_environments()
def fine_tune(flags: dict[str, Any], task: Task | None = None) -> Run:
    """`flags` as on the command line. Accuracy is measured only if they ask for an evaluation."""
    flags = with_config(flags, SFTConfig, FLAGS)
    if not task and not flags.get("data") and flags.get("task") != "gsm8k":
        raise UserError("grpo-sft needs --data: a file whose rows have a prompt and a completion.")
    evaluates = flags.get("eval_every", any(flags.get(name) for name in ("eval_data", "eval_size", "keep_best")))
    quiet = {} if evaluates else dict(eval_every=0, reward_funcs=[])
    cfg = cli.resolve_as(SFTConfig, DEFAULTS | flags | quiet | OBJECTIVE)
    check_run(cfg)
    check_installed(cfg.report_to)
    cfg, device, backend = start(cfg)
    loaded = task or load_task(cfg)
    if cfg.model and all(row.get("templated") is True for row in loaded.train):
        as_given, cfg = cfg, asked_as_its_run(cfg, flags)
        if not task and cfg != as_given:  # a mixture's rows are given their templates as they are read
            loaded = load_task(cfg)
    task = sft_targets.with_replies(loaded, cfg.completion_column, cfg.prompt_column, bool(cfg.interaction))
    env = load_environment(cfg, device, task)
    examples = make_examples(env, cfg)
    if "max_steps" not in flags:
        cfg = replace(cfg, max_steps=math.ceil(round(cfg.num_train_epochs * len(examples) / cfg.prompts_per_step, 9)))
    with open_run(cfg, env, device, backend, train.make_optimizer, samples=bool(cfg.eval_every)) as (run, report):
        train.save_and_evaluate(run, report)
        while run.step < cfg.max_steps:
            advance(examples, run, report)
            train.save_and_evaluate(run, report)
    return run


def main() -> None:
    cli.run_command(
        lambda: fine_tune(cli.parse(None, __doc__, SFTConfig, FLAGS, DEFAULTS | {"eval_every": 0, "max_steps": None}))
    )


if __name__ == "__main__":
    main()
