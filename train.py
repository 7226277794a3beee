"""Train a language model with GRPO, or with any of its family.

python train.py                                              # the toy task, in seconds on a CPU
python train.py --algo dapo                                  # any of the 16 presets
torchrun --standalone --nproc_per_node=8 train.py            # under torchrun, the default task is GSM8K
python train.py --config recipes/dapo.yaml                   # settings from a file
python train.py --model M --data mine.jsonl --reward_funcs mine.py:check

Without --algo no preset applies: the loss is PPO's clip, averaged over all tokens. --algo grpo is the paper's loss.
From a program: train(cli.resolve({"algo": "dapo", "max_steps": 10})).
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from plain_grpo import cli
from plain_grpo.base.errors import out_of_memory
from plain_grpo.completion import Completion
from plain_grpo.config import Config
from plain_grpo.engine import lora, routing
from plain_grpo.engine.early_sum import EarlySum
from plain_grpo.engine.generation import refresh
from plain_grpo.engine.learner import REMEDY, Learner, clip_gradient, count_update, learning_rate, sum_gradients
from plain_grpo.engine.microbatches import add_up, all_logprobs, batch_logprobs, microbatches, my_turns
from plain_grpo.engine.packing import pad
from plain_grpo.engine.weights import copy_weights
from plain_grpo.run import checkpoint, overlap
from plain_grpo.run.held_out import evaluate_run
from plain_grpo.run.lifecycle import open_run, start_training, with_length
from plain_grpo.run.metrics import step_metrics
from plain_grpo.run.report import Report, log_evaluation, log_step
from plain_grpo.run.state import Run
from plain_grpo.tasks.tokenized import Environment, load_environment

import grpo
from model import GPT
from rollout import Rollout, assign_advantages, is_trained_on, minibatches, roll_out
from task import Task

# ---------------------------------------------------------------------------------------------------------------------
# One step. Read `step` first: the functions below it are its parts, in the order in which they run.
#
# A `Run` holds the settings (cfg), the task's prompts and rewards (env), and the model in three roles:
#   the policy     is trained. It sits in run.learner, beside its optimizer.
#   the sampler    writes the completions. It is the policy itself, or a copy that follows it, such as one in bf16.
#   the reference  is the policy as it was at the start, or --reference_model. Only the KL penalty needs it.
#
# The work of a step comes in three sizes:
#   a rollout      is all that the step samples: G completions of each of P prompts.
#   a minibatch    is the part of a rollout that makes one optimizer step. By default it is the whole rollout.
#   a micro-batch  is the part of a minibatch that fits in memory. The gradients of micro-batches simply add up.


def step(run: Run) -> Rollout:
    """One step of GRPO: sample, score, compare the completions of each prompt, and move toward the better ones."""
    cfg, policy = run.cfg, run.learner.policy
    this_step = run.step + 1  # run.step counts the steps that are finished

    rollout = run.rollout  # None, unless the run was stopped during part 3 and has been resumed
    if rollout is None:
        # 1. Sample G completions of each of the next P prompts, and give every completion its reward.
        rollout = roll_out(run.sampler, run.env, cfg, this_step, run.cursor)

        # 2. Turn the rewards into advantages, and record the log-probs that must be taken before the weights move.
        with rollout.timing("prepare"):
            if cfg.kl_in_reward:  # the KL penalty is a part of the reward, so the advantages need the log-probs
                record_old_and_ref(rollout, policy, run.reference, cfg)
                assign_advantages(rollout, run.env.rewards, cfg)
            else:  # the usual case: the advantages come first, and tell which completions need no log-probs
                assign_advantages(rollout, run.env.rewards, cfg)
                record_old_and_ref(rollout, policy, run.reference, cfg)
        run.rollout = rollout

    with rollout.timing("update"):
        # 3. For each minibatch: the loss, its gradient, and one step of AdamW.
        already_done = len(rollout.updates)  # 0, unless the run has been resumed
        for minibatch in minibatches(rollout, cfg)[already_done:]:
            loss_stats = backward(policy, minibatch, cfg, run.learner.early_sum)  # calls grpo.loss and loss.backward()
            optimizer_stats = optimizer_step(run.learner, cfg)
            rollout.updates.append(loss_stats | optimizer_stats)

        # 4. Hand the new weights to the sampler, so that the next rollout comes from the new policy.
        update_copies(run, this_step)

    run.count(rollout)  # clears run.rollout, moves run.step on by one, and run.cursor past the used prompts
    return rollout


def record_old_and_ref(rollout: Rollout, policy: GPT, reference: GPT | None, cfg: Config) -> None:
    """Store on each completion the log-probs of its tokens under the old policy and under the reference."""
    completions = rollout.completions
    if not cfg.kl_in_reward:  # then only the loss reads these log-probs, so leave out what the loss will not see
        completions = [c for c in completions if is_trained_on(c, cfg) and needs_gradient(c, cfg)]

    # The old policy is the policy as it is now. If there is only one update, its own forward pass will give the same
    # numbers, so this extra pass is saved and c.old stays None.
    updates = cfg.minibatches * cfg.num_iterations
    if updates > 1 or cfg.kl_in_reward:
        for c, logp in zip(completions, all_logprobs(policy, completions, cfg, is_old=True)):
            c.old = logp

    if cfg.beta > 0:
        if reference is not None:
            ref = all_logprobs(reference, completions, cfg)
        else:  # LoRA needs no second model: its reference is the policy with the adapters off
            with lora.disabled(policy):
                ref = all_logprobs(policy, completions, cfg)
        for c, logp in zip(completions, ref):
            c.ref = logp


def needs_gradient(c: Completion, cfg: Config) -> bool:
    """False if the advantage is 0, as in a tied group, and no other term has a gradient. Skipping it saves time."""
    if cfg.kl_in_loss or cfg.entropy_coef != 0:  # with either term in the loss, nothing is skipped
        return True
    if cfg.aggregation == "microbatch_mean":  # leaving one out would change the weights of its neighbours
        return True
    return bool(c.advantage.any())


@out_of_memory("computing the gradient", REMEDY)
def backward(
    policy: GPT, completions: list[Completion], cfg: Config, early_sum: EarlySum | None = None
) -> dict[str, float]:
    """Add the gradient of one minibatch's loss to the policy's .grad. Returns sums for the log.

    `early_sum` is only for speed under torchrun: it lets the processes start to add up their gradients meanwhile.
    """
    batches = microbatches([c for c in completions if needs_gradient(c, cfg)], cfg)
    skipped = [c for c in completions if not needs_gradient(c, cfg)]

    # The loss is a weighted sum over tokens, with weights such as 1 / (all tokens of the minibatch). They are fixed
    # here, for the whole minibatch, so that no split can change the gradient. Skipped completions still count in them.
    lengths = [[c.length for c in batch] for batch in [*batches, skipped]]
    groups = [c.group for batch in [*batches, skipped] for c in batch]
    weights = grpo.token_weights(lengths, cfg.max_completion_length, cfg, groups)  # a (B,) tensor for each batch

    all_stats = []
    for i in my_turns(batches, cfg, early_sum):  # every micro-batch or, under torchrun, this process's share of them
        tokens = forward(policy, batches[i], cfg)
        loss, stats = grpo.loss(tokens, weights[i].to(policy.device), cfg)
        loss.backward()
        all_stats.append(stats | routing.changes(batches[i]))  # the second is empty, unless the model has experts
    return add_up(all_stats) | {"active_tokens": sum(sum(batch) for batch in lengths)}


def forward(policy: GPT, batch: list[Completion], cfg: Config) -> grpo.Tokens:
    """Run the policy on one micro-batch, and lay out all that the loss needs as (B completions, T tokens) tensors."""
    # logp[b, t] = log_softmax(logits / temperature)[ids[t]], with the logits that follow the prompt and ids[:t].
    # The model reads the whole micro-batch as one row, [prompt, completion, completion, ...], which
    # token_logprobs in plain_grpo/engine/packing.py lays out.
    logp, entropy, mask = batch_logprobs(policy, batch, cfg, with_entropy=cfg.entropy_coef != 0)

    def recorded(rows: list) -> Tensor:
        """Log-probs that were stored on the completions, padded to (B, T)."""
        if any(row is None for row in rows):
            # `old` is not stored for a single update, nor `ref` at beta 0. The policy's own log-probs stand in,
            # without their gradient. The ratio is then exactly 1, and still has a gradient through `logp`.
            return logp.detach()
        return pad(rows, logp.device)

    return grpo.Tokens(
        logp=logp,  # the policy's, now
        old=recorded([c.old for c in batch]),
        sampled=recorded([c.logp for c in batch]),  # a Completion's `logp` is what the sampler recorded
        ref=recorded([c.ref for c in batch]),
        entropy=entropy,
        advantage=pad([c.advantage for c in batch], logp.device),
        mask=mask,
    )


@out_of_memory("updating the weights", "Add --fsdp or --lora_rank.")
def optimizer_step(learner: Learner, cfg: Config) -> dict[str, float]:
    """Clip the gradient, take one step of AdamW, and clear the gradient. Returns numbers for the log."""
    sum_gradients(learner.policy, cfg, learner.early_sum)  # over the processes of a torchrun job
    norm = clip_gradient(learner.policy, cfg.max_grad_norm)  # returns the norm before clipping
    rate = learning_rate(learner.updates, cfg)
    finite = math.isfinite(norm)
    if finite:  # an inf or a NaN would destroy the weights, so such an update is skipped
        for group in learner.optimizer.param_groups:
            group["lr"] = rate
        learner.optimizer.step()
    learner.optimizer.zero_grad()
    count_update(learner, taken=finite)
    return {"grad_norm": norm, "learning_rate": rate}


def update_copies(run: Run, step: int) -> None:
    """The sampler follows the policy, by default after every step. In iterative GRPO, so does the reference."""
    if every(run.cfg.sampler_refresh_every, step):
        refresh(run.sampler, run.learner.policy, step)
    if run.reference is not None and every(run.cfg.reference_reset_every, step):
        copy_weights(source=run.learner.policy, target=run.reference)


def every(period: int, step: int) -> bool:
    """True at every multiple of `period`. A period of 0 means never."""
    return period > 0 and step % period == 0


# ---------------------------------------------------------------------------------------------------------------------
# The loop around the step: main -> train -> fit -> loop -> step_and_log -> step.

Advance = Callable[[Run, Report], None]  # takes one step and logs it: GRPO's here, a supervised one in sft.py


def step_and_log(run: Run, report: Report) -> None:
    rollout = step(run)
    log_step(report, step_metrics(run, rollout), rollout)


def loop(run: Run, report: Report, advance: Advance) -> None:
    """Save and evaluate when it is time to, then take a step, until the last."""
    cfg = run.cfg
    while True:
        last = run.step == cfg.max_steps

        # Save before evaluating, so that the final evaluation leaves no trace in a run that is extended later.
        if last or (run.step > 0 and every(cfg.save_every, run.step)):
            checkpoint.save(run, report.folder, wait=last)  # any other is written while the next steps run

        evaluation_due = len(run.env.test) > 0 and (last or every(cfg.eval_every, run.step))
        if evaluation_due and report.evaluated < run.step:  # a resumed run may have this one in its log already
            log_evaluation(report, evaluate_run(run, report.folder))

        if last:
            return
        advance(run, report)


def fit(
    cfg: Config, env: Environment, device: torch.device, backend: str, advance: Advance, samples: bool = True
) -> Run:
    """Load or resume the model, loop, and export the result. Without `samples`, as in sft.py, there is no sampler."""
    if cfg.sampler_ranks:  # some ranks only sample, while the others run the same loop
        return overlap.fit(cfg, env, device, backend, partial(loop, advance=advance))
    with open_run(cfg, env, device, backend, samples) as (run, report):
        loop(run, report, advance)
    return run


def train(cfg: Config, task: Task | None = None) -> Run:
    """A whole run, of `task` or else of the task that cfg.task names."""
    cfg, device, backend = start_training(cfg)  # checks the settings; chooses the device and the attention kernel
    env = load_environment(cfg, device, task)  # the prompts as token ids, and the reward functions
    cfg = with_length(cfg, env)  # turns --num_train_epochs, if that is given, into cfg.max_steps
    return fit(cfg, env, device, backend, step_and_log)


def main() -> None:
    def command() -> None:
        flags = cli.parse(None, __doc__)
        train(cli.resolve(flags))  # the defaults, then the task's, then --algo's, then --config's, then the flags

    cli.run_command(command)  # a mistake in the flags or the data ends as one message, without a traceback


if __name__ == "__main__":
    main()
