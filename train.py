"""Train a language model with GRPO, or with any of its family.

python train.py                                              # the toy task, in seconds on a CPU
python train.py --algo dapo                                  # any of the 18 presets
torchrun --standalone --nproc_per_node=8 train.py            # under torchrun, the default task is GSM8K
python train.py --config recipes/dapo.yaml                   # settings from a file
python train.py --model M --data mine.jsonl --reward_funcs mine.py:check

Without --algo the loss is PPO's clip, averaged over all tokens, with whatever the task's `defaults` add: the toy adds a
KL term and clip-higher. --algo replaces all of that, and --algo grpo is the paper's loss.
From a program: train(cli.resolve({"algo": "dapo", "max_steps": 10})).
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import grpo
from model import GPT, pad
from plain_grpo import cli, console, encoding, interrupt, parallel
from plain_grpo.config import Config
from plain_grpo.engine import exact_kl, experts, sharding
from plain_grpo.engine.muon import MuonAndAdamW
from plain_grpo.engine.weights import copy_weights
from plain_grpo.errors import UserError, out_of_memory
from plain_grpo.logs.metrics import added_up
from plain_grpo.run import checkpoint, overlap
from plain_grpo.run.evaluation import evaluate_run
from plain_grpo.run.lifecycle import is_last_step, open_run, start_training, with_length
from plain_grpo.run.report import Report, log_evaluation, log_step, step_metrics
from plain_grpo.run.rollouts import sample_function
from plain_grpo.run.state import Run
from plain_grpo.selection import roll_out_selecting
from plain_grpo.tasks import mixture
from plain_grpo.tasks.reward_check import check_rewards
from plain_grpo.tasks.tokenized import load_environment
from plain_grpo.user_code import closing_environments
from rollout import Completion, Rollout, Task, assign_advantages, is_trained_on, microbatches, minibatches, roll_out

# ---------------------------------------------------------------------------------------------------------------------
# One step. Read `step` first: the functions below it are its parts, in the order in which they run.
#
# A step works on a `run`, which holds the settings (cfg), the task's prompts and rewards (env), a few counters, and the
# model in three roles:
#   the policy     is trained.
#   the sampler    writes the completions, by model.generate. It uses the policy itself or, in bf16, with --fsdp and
#                  with a stale sampler, a copy that follows it.
#   the reference  is the policy as it was at the start, or --reference_model. Only the KL penalty needs it.
#
# The work of a step comes in three sizes:
#   a rollout      is all that the step samples: G completions of each of P prompts.
#   a minibatch    is the part of a rollout that makes one optimizer step. By default it is the whole rollout.
#   a micro-batch  is the part of a minibatch that fits in memory. The gradients of micro-batches simply add up.
#
# Under torchrun, several processes ("ranks") run this same code. Each holds the whole rollout, and computes on a share.

LESS_MEMORY = "Lower --microbatch_tokens, or add --gradient_checkpointing, --lora_rank or --fsdp."


def step(run: Run) -> Rollout:
    """One step of GRPO: sample, score, compare the completions of each prompt, and move toward the better ones."""
    cfg, lap = run.cfg, parallel.stopwatch()
    this_step = run.step + 1  # run.step counts the steps that are finished

    # 1. Sample and score, by `draw_rollout` below. `take` just calls it, unless --sampler_lag runs it a step early.
    rollout = run.rollout_source.take(partial(draw_rollout, run), this_step, run.cursor, run.rollout)

    if run.rollout is None:  # it is, unless the run was stopped during part 3 and has been resumed
        rollout.seconds["sample"] = lap()

        # 2. Turn the rewards into advantages, and record the log-probs that must be taken before the weights move.
        if cfg.kl_in_reward:  # the KL penalty is a part of the reward, so the advantages need the log-probs
            record_old_and_ref(rollout, run.policy, run.reference, cfg)
            assign_advantages(rollout, run.env.rewards, cfg)
        else:  # the usual case: the advantages come first, and tell which completions need no log-probs
            assign_advantages(rollout, run.env.rewards, cfg)
            record_old_and_ref(rollout, run.policy, run.reference, cfg)
        rollout.seconds["prepare"] = lap()
        run.rollout = rollout

    # 3. For each minibatch: the loss, its gradient, and one step of AdamW.
    already_done = len(rollout.updates)  # 0, unless the run has been resumed
    for minibatch in minibatches(rollout, cfg)[already_done:]:
        loss_stats = gradient(run, minibatch)
        optimizer_stats = optimizer_step(run)
        rollout.updates.append(loss_stats | optimizer_stats)

    # 4. Hand the new weights to the sampler, by default after every step. In iterative GRPO, the reference follows too.
    if every(cfg.sampler_refresh_every, this_step):
        run.sampler.follow(run.policy, this_step)
    if cfg.beta > 0 and every(cfg.reference_reset_every, this_step):
        copy_weights(source=run.policy, target=run.reference)
    rollout.seconds["update"] = lap()

    # 5. Count the step. A stop makes any part above run again, but never this one, so change run.state here.
    run.step, run.rollout = this_step, None
    run.cursor += rollout.prompts_used
    run.tokens += sum(c.length for c in rollout.generated)
    run.seconds += sum(rollout.seconds.values())
    run.env.notes.update(rollout.notes)  # empty, unless the sampling has something to remember
    return rollout


def draw_rollout(run: Run, step: int, cursor: int, notes: dict) -> Rollout:
    """Sample G completions of each of the next P prompts, and give every completion its reward.

    To change how, edit rollout.groups_to_train_on. An edit to `sample` would reach the evaluation too.
    """
    cfg, env = run.cfg, run.env
    sample = sample_function(run.sampler, env, cfg)  # rollout.sample_and_score, shared out over the ranks
    memory = encoding.thaw(notes["memory"]) if "memory" in notes else {}  # a copy, since a stopped step is done again
    order = mixture.order(cfg)  # shuffled epochs, unless there are --data_weights
    draw = partial(roll_out, cfg=cfg, step=step, cursor=cursor, tokenizer=env.tokenizer, memory=memory, order=order)
    if cfg.selection:  # the same as below, but it may skip prompts by its `notes`, and leave completions out
        rollout = roll_out_selecting(draw, sample, env.train, cfg, cursor, notes)
    else:
        rollout = draw(sample, env.train)
    if memory or "memory" in notes:
        rollout.notes["memory"] = encoding.freeze(memory)
    return rollout


def record_old_and_ref(rollout: Rollout, policy: GPT, reference: GPT | None, cfg: Config) -> None:
    """Store on each completion the log-probs of its tokens under the old policy and under the reference."""
    completions = rollout.completions
    if not cfg.kl_in_reward:  # then only the loss reads these log-probs, so leave out what the loss will not see
        completions = [c for c in completions if is_trained_on(c, cfg) and needs_gradient(c, cfg)]

    # The old policy is the policy as it is now. If there is only one update, its own forward pass will give the same
    # numbers, so this extra pass is saved and c.old stays None.
    updates = cfg.minibatches * cfg.num_iterations
    if cfg.old_policy == "sampler":  # as in asynchronous RL: the ratio then shows how stale the sampler was, too
        for c in completions:
            c.old = c.logp
    elif updates > 1 or cfg.kl_in_reward:
        for c, logp in zip(completions, all_logprobs(policy, completions, cfg)):
            c.old = logp

    if reference is not None and not cfg.kl_is_exact:  # the exact KL runs the reference beside the policy, in `forward`
        for c, logp in zip(completions, all_logprobs(reference, completions, cfg)):
            c.ref = logp


@torch.no_grad()
@out_of_memory("computing the old or the reference log-probs", LESS_MEMORY)
def all_logprobs(model: GPT, completions: list[Completion], cfg: Config) -> list[np.ndarray]:
    """The log-probs of every completion's tokens, without a gradient. Each rank computes a share, and gets them all."""
    batches = cut_up(completions, cfg)
    mine = {}
    for i in my_turns(batches, cfg, "computing log-probs"):
        logp, _, _ = model.logprobs(batches[i], cfg.temperature)  # (B, T)
        # A mixture of experts may have noted its routes on a completion, so they travel along.
        mine[i] = [(row[: c.length].copy(), c.routes) for c, row in zip(batches[i], logp.cpu().numpy())]

    found = {}
    for share in from_all_ranks(mine):
        for i, results in share.items():
            for c, (row, routes) in zip(batches[i], results):
                found[id(c)], c.routes = row, routes
    return [found[id(c)] for c in completions]


def needs_gradient(c: Completion, cfg: Config) -> bool:
    """False if the advantage is 0, as in a tied group, and no other term has a gradient. Skipping it saves time."""
    if cfg.kl_in_loss or cfg.entropy_coef != 0:  # with either term in the loss, nothing is skipped
        return True
    if cfg.aggregation == "microbatch_mean":  # leaving one out would change the weights of its neighbours
        return True
    return bool(c.advantage.any())


def gradient(run: Run, minibatch: list[Completion]) -> dict[str, float]:
    """Simply `backward`. Only fp16 needs more: its small numbers would underflow, unless the loss is scaled up."""
    compute = partial(backward, run.policy, minibatch, run.cfg, run.reference)
    return run.scaler.unscaled(compute, run.policy) if run.cfg.dtype == "float16" else compute()


@out_of_memory("computing the gradient", LESS_MEMORY)
def backward(
    policy: GPT, completions: list[Completion], cfg: Config, reference: GPT | None = None, scale: float = 1.0
) -> dict[str, float]:
    """Add the gradient of one minibatch's loss, times `scale`, to the policy's .grad. Returns sums for the log."""
    batches = cut_up([c for c in completions if needs_gradient(c, cfg)], cfg)
    skipped = [c for c in completions if not needs_gradient(c, cfg)]

    # The loss is a weighted sum over tokens, with weights such as 1 / (all tokens of the minibatch). They are fixed
    # here, for the whole minibatch, so that no split can change the gradient. Skipped completions still count in them.
    lengths = [[c.length for c in batch] for batch in [*batches, skipped]]
    groups = [c.group for batch in [*batches, skipped] for c in batch]
    weights = grpo.token_weights(lengths, cfg.max_completion_length, cfg, groups)  # a (B,) tensor for each batch

    my_stats = []
    for i in my_turns(batches, cfg, "updating"):
        tokens = forward(policy, batches[i], cfg, reference)
        if not batches[i]:  # with --fsdp an idle rank runs the loss too, which may read a fork's extras
            empty = torch.zeros_like(tokens.advantage)
            tokens.extras = {name: empty for c in completions for name in c.extras}
        loss, stats = grpo.loss(tokens, weights[i].to(policy.device), cfg)
        (scale * loss).backward()
        my_stats.append(stats | experts.statistics(batches[i]))  # the second is empty, unless the model has experts

    # For the log, add up the statistics of all micro-batches.
    shares = from_all_ranks([{name: float(x) for name, x in stats.items()} for stats in my_stats])
    return added_up(stats for share in shares for stats in share) | {"active_tokens": sum(map(sum, lengths))}


def forward(policy: GPT, batch: list[Completion], cfg: Config, reference: GPT | None = None) -> grpo.Tokens:
    """Run the policy on one micro-batch, and lay out all that the loss needs as (B completions, T tokens) tensors."""
    with_entropy, kl = cfg.entropy_coef != 0, None
    if cfg.kl_is_exact:
        logp, entropy, mask, kl = exact_kl.logprobs_and_kl(policy, reference, batch, cfg.temperature, with_entropy)
    else:
        logp, entropy, mask = policy.logprobs(batch, cfg.temperature, with_entropy)

    def recorded(rows: list) -> Tensor:
        """Log-probs that were stored on the completions, padded to (B, T)."""
        if any(row is None for row in rows):
            # `old` is not stored for a single update, nor `ref` at beta 0. The policy's own log-probs stand in,
            # without their gradient. The ratio is then exactly 1, and still has a gradient through `logp`.
            return logp.detach()
        return pad(rows, logp.device)

    # These two exist only in a fork that replays completions, or gives them values of its own.
    replayed = None
    if any(c.replayed for c in batch):
        replayed = pad([np.full(c.length, c.replayed) for c in batch], logp.device, bool)
    names = batch[0].extras if batch else []
    extras = {name: pad([c.extras[name] for c in batch], logp.device) for name in names}

    return grpo.Tokens(
        logp=logp,  # the policy's, now
        old=recorded([c.old for c in batch]),
        sampled=recorded([c.logp for c in batch]),  # a Completion's `logp` is what the sampler recorded
        ref=recorded([c.ref for c in batch]),
        entropy=entropy if with_entropy else None,
        advantage=pad([c.advantage for c in batch], logp.device),
        mask=mask,
        exact_kl=kl,
        replayed=replayed,
        extras=extras,
    )


def every(period: int, step: int) -> bool:
    """True at every multiple of `period`. A period of 0 means never."""
    return period > 0 and step % period == 0


# ---------------------------------------------------------------------------------------------------------------------
# The optimizer. By default it is AdamW at a constant rate, with betas (0.9, 0.999) and no weight decay, on a gradient
# that is clipped to a norm of 1. plain_grpo/config.py lists these settings.

MAX_SKIPS_IN_A_ROW = 5


def make_optimizer(policy: GPT, cfg: Config) -> torch.optim.Optimizer:
    trained = [p for p in policy.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},  # norms and biases
    ]
    betas = cfg.adam_beta1, cfg.adam_beta2
    adamw = partial(torch.optim.AdamW, lr=cfg.learning_rate, betas=betas, eps=cfg.adam_epsilon, fused=True)
    if cfg.optimizer == "sgd":
        return torch.optim.SGD(groups, cfg.learning_rate, cfg.momentum or 0.0)
    if cfg.optimizer == "muon":
        return MuonAndAdamW(policy, groups, adamw, cfg.momentum)
    return adamw(groups)


@out_of_memory("updating the weights", "Add --fsdp or --lora_rank.")
def optimizer_step(run: Run) -> dict[str, float]:
    """Sum the gradient over the ranks, clip it, take one step, and clear it. Returns numbers for the log."""
    cfg, trained = run.cfg, [p for p in run.policy.parameters() if p.requires_grad]
    if run.optimizer is None:  # `train` has made it already, but a loop of your own has not
        run.optimizer = make_optimizer(run.policy, cfg)

    sum_gradients(trained, cfg)
    unclipped = nn.utils.clip_grad_norm_(trained, cfg.max_grad_norm or math.inf)  # returns the norm before clipping
    norm = float(sharding.whole(unclipped))  # `whole` does nothing, unless --fsdp has spread it over the ranks
    rate = learning_rate(run.updates, cfg)

    # An inf or a NaN would destroy the weights. The norm is the same on every rank, so all skip such an update or none.
    if math.isfinite(norm):
        for group in run.optimizer.param_groups:
            group["lr"] = rate
        run.optimizer.step()
        run.updates, run.skipped_in_a_row = run.updates + 1, 0
    else:
        run.skipped, run.skipped_in_a_row = run.skipped + 1, run.skipped_in_a_row + 1
        console.warn(f"the gradient is not finite, so this update is skipped ({run.skipped} so far)")
    run.optimizer.zero_grad()

    if run.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
        raise UserError(
            f"the gradient was not finite {MAX_SKIPS_IN_A_ROW} times in a row. The last checkpoint is untouched. Check "
            "the scale of the rewards, or go on with --resume --accept_edits and a lower --learning_rate."
        )
    return {"grad_norm": norm, "learning_rate": rate}


def learning_rate(updates: int, cfg: Config) -> float:
    """For the optimizer step that follows `updates` earlier ones. It has no state, so a resumed run is exact."""
    total = cfg.max_steps * cfg.minibatches * cfg.num_iterations
    warmup = cfg.warmup_steps or math.ceil(cfg.warmup_ratio * total)
    if updates < warmup:  # transformers starts at 0, which would waste the first update
        return cfg.learning_rate * ((updates + 1) / warmup)
    progress = min((updates - warmup) / max(total - warmup, 1), 1)
    if cfg.lr_scheduler_type == "linear":
        return cfg.learning_rate * (1 - progress)
    if cfg.lr_scheduler_type == "cosine":
        return cfg.learning_rate * (1 + math.cos(math.pi * progress)) / 2
    return cfg.learning_rate


# ---------------------------------------------------------------------------------------------------------------------
# Sharing the update between ranks. With one process, that process has every turn, and there is nothing to sum.
#
# A signal such as Ctrl-C only sets a flag. `interrupt.poll` and `interrupt.agree` mark the places where the run may
# then stop and save itself. `agree` also waits for the other ranks, so that all of them stop at the same place.


def cut_up(completions: list[Completion], cfg: Config) -> list[list[Completion]]:
    """The micro-batches of all ranks."""
    assert cfg.microbatch_tokens, "if it is not given, it is chosen when the model is loaded"
    return microbatches(completions, parallel.world(), cfg.microbatch_tokens, cfg.microbatch_completions)


def my_turns(batches: list[list[Completion]], cfg: Config, what: str) -> Iterator[int]:
    """The numbers of the micro-batches that this rank runs. `what` names the work on a progress bar."""
    mine = range(parallel.rank(), len(batches), parallel.world())
    for i in console.bar(what, mine):
        if cfg.is_sharded(parallel.world()):  # with --fsdp the ranks pass weights around, so all run, even if idle
            interrupt.agree()
            yield i
        elif batches[i]:
            interrupt.poll()
            yield i


def from_all_ranks(mine: Any) -> list[Any]:
    interrupt.agree()
    return parallel.gather(mine)


def sum_gradients(trained: list[nn.Parameter], cfg: Config) -> None:
    """A sum, and not a mean: the loss has been divided by the whole minibatch's size already."""
    for p in trained:
        if p.grad is None:  # skipped work is a gradient of 0, and Adam must step on it as if the work had been done
            p.grad = torch.zeros_like(p)
    if parallel.world() > 1 and not cfg.is_sharded(parallel.world()):  # FSDP has summed during backward
        trainers = parallel.side()  # None stands for all ranks. With --sampler_ranks, some only sample
        sums = [dist.all_reduce(p.grad, group=trainers, async_op=True) for p in trained]
        for pending in sums:
            pending.wait()


# ---------------------------------------------------------------------------------------------------------------------
# The loop around the step: main -> train -> step.


def save_and_evaluate(run: Run, report: Report) -> None:
    """Between two steps, when it is time to."""
    cfg, last = run.cfg, is_last_step(run)
    encoding.encode(run.state, {}, "run.state")  # what cannot be saved is refused now, and not at the first checkpoint

    # Save before evaluating, so that the final evaluation leaves no trace in a run that is extended later.
    if last or (run.step > 0 and every(cfg.save_every, run.step)):
        checkpoint.save(run, report.folder, wait=last)  # any other is written while the next steps run

    evaluation_due = len(run.env.test) > 0 and (last or every(cfg.eval_every, run.step))
    if evaluation_due and report.evaluated < run.step:  # a resumed run may have this one in its log already
        log_evaluation(report, evaluate_run(run, report.folder))


@closing_environments()  # those of --environment_factory
def train(cfg: Config, task: Task | None = None) -> Run:
    """A whole run, of `task` or else of the task that cfg.task names."""
    cfg, device, backend = start_training(cfg)  # checks the settings; chooses the device and the attention kernel
    if cfg.check_rewards:
        check_rewards(cfg, device, task)  # prints a table and exits
    # env.train is a list of rollout.Problem. env.rewards is a list of rollout.Reward: those that --reward_funcs names,
    # from the task's own, from rewards.BUILT_IN or from a file.
    env = load_environment(cfg, device, task)
    cfg = with_length(cfg, env)  # turns --num_train_epochs, if that is given, into cfg.max_steps
    if overlap.only_samples(cfg):  # with --sampler_ranks, some ranks draw rollouts while the others go on below
        return overlap.serve(cfg, env, device, backend, draw_rollout)

    with open_run(cfg, env, device, backend, make_optimizer) as (run, report):  # loads or resumes, and at last exports
        save_and_evaluate(run, report)
        while not is_last_step(run):  # at --max_steps or --max_tokens, or when a --selection has left no prompt
            rollout = step(run)
            log_step(report, step_metrics(run, rollout), rollout)
            save_and_evaluate(run, report)
    return run


def main() -> None:
    def command() -> None:
        flags = cli.parse(None, __doc__)
        train(cli.resolve(flags))  # the defaults, then the task's, then --algo's, then --config's, then the flags

    cli.run_command(command)  # a mistake in the flags or the data ends as one message, without a traceback


if __name__ == "__main__":
    main()
