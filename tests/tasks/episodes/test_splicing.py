"""An episode is as exact as a single turn: spliced tokens are context, and nothing else."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

import graph_stand_in
import grpo
import model as gpt
import rollout
import scripted
import tiny
import train
from model import token_logprobs
from plain_grpo import interrupt
from plain_grpo.commands import sft
from plain_grpo.errors import UserError
from plain_grpo.run.report import step_metrics
from plain_grpo.sampling import cuda_graphs
from plain_grpo.tasks.arithmetic import calculate

PARTNER = """
import time
def reply(completion, turn, answer):
    time.sleep(0.002 * (len(completion) % 3))
    if len(completion) % 7 == 0:
        return None
    return [{"role": "user", "content": f"not {answer}"}] if len(completion) % 2 else "+" * turn
def raises(turn): raise KeyError("broken")
def number(turn): return 3
def needs(missing): return None
def slow(turn): time.sleep(1)
def always(turn): return "<eos><think>"
"""


@pytest.fixture
def flags(text_flags):
    return text_flags | dict(
        interaction=tiny.user_file("partner.py", PARTNER) + ":reply", stop=list("aeiou0123456789AEIOU"),
        max_completion_length=40, max_turns=4,
    )  # fmt: skip


def played(run):
    batch = train.draw_rollout(run, 1, 0, run.env.notes)
    return batch, batch.completions


def masked_logprobs(hf, completions):
    """A plain padded batch: (B, T) log-probs of all tokens, and the mask."""
    rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(c.prompt_ids + c.ids) for c in completions], True)
    logp = hf(rows).logits[:, :-1, : tiny.N_IDS].log_softmax(-1).gather(2, rows[:, 1:, None])[..., 0]
    masks = [torch.tensor([False] * (len(c.prompt_ids) - 1) + c.mask.tolist()) for c in completions]
    return logp, torch.nn.utils.rnn.pad_sequence(masks, True)


@pytest.mark.parametrize(
    "settings",
    [dict(aggregation=name) for name in grpo.AGGREGATIONS]
    + [dict(algo="gspo", epsilon=0.5, epsilon_high=0.5), dict(beta=0.3), dict(beta=0.3, kl_in="reward")],
    ids=str,
)
def test_the_gradient_is_that_of_a_masked_batch_through_transformers(flags, settings, tmp_path):
    other = tiny.save_checkpoint(tmp_path / "reference", "qwen3")
    settings = settings | ({"reference_model": str(other)} if "beta" in settings else {})
    run = tiny.make_run(**flags, **settings, num_iterations=2)
    cfg, policy = run.cfg, run.policy
    batch, completions = played(run)
    assert sum(not c.mask.all() for c in completions) > 6 and len({len(c.turns) for c in completions}) > 2
    rollout.assign_advantages(batch, run.env.rewards, replace(cfg, beta=0.0))
    train.record_old_and_ref(batch, policy, run.reference, cfg)
    rollout.assign_advantages(batch, run.env.rewards, cfg)
    with torch.no_grad():
        old, mask = masked_logprobs(tiny.theirs(flags["model"]), completions)
        ref, _ = masked_logprobs(tiny.theirs(other), completions)
        policy.norm.weight *= 1.1  # off-policy, so that the ratios matter
    assert np.concatenate([c.logp for c in completions]) == approx(old[mask].numpy(), abs=1e-4)
    train.backward(policy, completions, cfg)

    hf = tiny.theirs(flags["model"])
    hf.model.norm.weight.data *= 1.1
    logp, L = masked_logprobs(hf, completions)[0], mask.sum(1, keepdim=True)
    R = torch.tensor([c.reward for c in completions]) - cfg.kl_in_reward * cfg.beta * ((old - ref) * mask).sum(1)
    R = R.view(3, 4)
    A = ((R - R.mean(1, keepdim=True)) / (R.std(1, keepdim=True) + 1e-4)).view(12, 1)
    r = (((logp - old) * mask).sum(1, keepdim=True) / L if cfg.algo else logp - old).exp()
    loss = -torch.min(r * A, r.clamp(*cfg.clip_range) * A)
    loss = (loss + cfg.kl_in_loss * cfg.beta * ((ref - logp).exp() - (ref - logp) - 1)) * mask
    {
        "token_mean": loss.sum() / L.sum(), "microbatch_mean": loss.sum() / L.sum(), "constant": loss.sum() / 12 / 40,
        "sequence_mean": (loss / L).sum() / 12, "sequence_sum": loss.sum() / 12,
        "prompt_mean": (loss.view(3, -1).sum(1) / L.view(3, 4).sum(1)).mean(),
    }[cfg.aggregation].backward()  # fmt: skip
    tiny.assert_near(*tiny.gradients_beside(policy, hf))


@pytest.mark.parametrize("slots, tokens, replay", [(1, 1, False), (5, 90, False), (5, 90, True), (12, 999, True)])
def test_any_split_and_replay_give_the_same_episodes_and_gradient(flags, slots, tokens, replay, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "capture", graph_stand_in.capture)
    results = []
    for split in ({}, dict(slots=slots, microbatch_tokens=tokens)):
        run = tiny.make_run(**flags, **split, top_k=60)
        if split and replay:
            run.sampler.graphs = cuda_graphs.Graphs(gpt.allocate_slots(run.sampler.model, slots, 60, 40, 60))
        batch, completions = played(run)
        rollout.assign_advantages(batch, run.env.rewards, run.cfg)
        stats = train.backward(run.policy, completions, run.cfg)
        assert stats["logp_gap"] / stats["tokens"] < 1e-5
        results.append(([(c.ids, c.mask.tolist(), c.finished) for c in completions], tiny.gradient(run.policy)))
    assert results[0][0] == results[1][0]
    tiny.assert_near(results[0][1], results[1][1])


def test_replies_that_are_taken_up_together_share_one_pass_and_the_log_counts_own_tokens(flags):
    run, rows = tiny.make_run(**flags), []
    read = []  # the tokens of each pass over replies

    def count(module, args, kwargs):
        (read if "route" in kwargs else rows).append(len(args[0]))

    run.sampler.model.register_forward_pre_hook(count, with_kwargs=True)
    batch = train.step(run)
    assert rows[0] == sum(len(group[0].prompt_ids) - 1 for group in batch.groups)
    spliced = sum(len(c.ids) - c.length for c in batch.completions)
    assert sum(read) == spliced and 1 < len(read) < max(len(c.turns) for c in batch.completions) + 1
    row = step_metrics(run, batch)
    own = sum(c.mask.sum() for c in batch.completions)
    assert row["completion_tokens"] == own == batch.updates[0]["active_tokens"]
    assert row["turns"] == approx(np.mean([len(c.turns) for c in batch.completions])) and row["tool_calls"] > 1


def test_a_signal_at_any_point_resumes_bit_for_bit(flags, tmp_path, monkeypatch):
    flags = flags | dict(minibatches=2, beta=0.1, max_steps=2, eval_every=0, log_samples=-1)
    tiny.train(tmp_path / "whole", **flags)
    first = tiny.read_lines(tmp_path / "whole" / "samples.jsonl")[0]
    assert len(first["completion_mask"]) == len(first["completion_ids"])
    for name, target, when in (("sampling", (gpt, "decode_step"), 60), ("update", (train, "optimizer_step"), 3)):
        function, calls = getattr(*target), []

        def sabotaged(*args, function=function, calls=calls, when=when):
            calls.append(1)
            if len(calls) == when:
                os.kill(os.getpid(), signal.SIGTERM)
            return function(*args)

        monkeypatch.setattr(*target, sabotaged)
        with pytest.raises(interrupt.Interrupted):
            tiny.train(tmp_path / name, **flags)
        tiny.train(tmp_path / name, **flags, resume=True)
        assert tiny.results(tmp_path / name) == tiny.results(tmp_path / "whole")


def test_a_single_turn_has_no_mask(text_flags):
    assert all(c.mask is None for c in played(tiny.make_run(**text_flags))[1])


@pytest.mark.parametrize(
    "name, message",
    [("raises", "raised KeyError.*broken"), ("number", "returned 3"), ("needs", "needs `missing`"),
     ("slow", "--tool_timeout")],
)  # fmt: skip
def test_a_faulty_interaction_is_named(flags, name, message):
    with pytest.raises(UserError, match=f"(?s)interaction {name}.*{message}"):
        played(tiny.make_run(**flags | dict(interaction=f"partner.py:{name}", tool_timeout=0.2)))


def test_spliced_text_stays_text_and_turns_are_bounded(flags):
    run = tiny.make_run(**flags | dict(interaction="partner.py:always", max_turns=2, max_completion_length=90))
    completions = played(run)[1]
    assert max(len(c.turns) for c in completions) == 2
    for c in (c for c in completions if len(c.turns) == 2):
        spliced = np.array(c.ids)[~c.mask].tolist()
        assert run.env.tokenizer.decode(spliced) == "<eos><think>" and max(spliced) < 256


@pytest.mark.parametrize(
    "expression, result",
    [("12*4", "48"), ("1,200 * (2+3)", "6000"), ("1/3", "0.333333"), ("7/2", "3.5"), ("-3+1", "-2"), ("1/0", None),
     ("9**9**9", None), ("__import__('os')", None), ("", None)],
)  # fmt: skip
def test_the_calculator_parses_arithmetic_and_nothing_else(expression, result):
    assert calculate(expression) == result


def test_sft_has_the_ids_and_the_mask_that_playing_gives(text_flags, tmp_path, monkeypatch):
    text = "So <<12*4=48>>48 and <<1/0=error>>."
    data = tiny.write_lines(tmp_path / "d.jsonl", [{"prompt": "q", "completion": text, "answer": 48}])
    flags = text_flags | dict(data=data, interaction="calculator", max_completion_length=60, eval_every=0)
    run = tiny.make_run(**flags)
    turns = run.env.tokenizer.encode(["So <<12*4=", "48 and <<1/0=", ".<eos>"])
    scripted.say(monkeypatch, turns)
    c = played(run)[1][0]
    assert (c.text, c.calls, c.failures, c.finished) == (text, 2, 1, True)
    (example,) = sft.make_examples(run.env, sft.SFTConfig(max_completion_length=60))
    assert (example.prompt_ids, example.ids, example.mask.tolist()) == (c.prompt_ids, c.ids, c.mask.tolist())

    expected = -token_logprobs(run.policy, [c])[0].mean().item()
    shared = {name: flags[name] for name in ("model", "data", "interaction", "max_completion_length")}
    sft.fine_tune(shared | dict(max_steps=1, prompts_per_step=1, output_dir="sft", device="cpu"))
    assert tiny.read_lines("sft/metrics.jsonl")[0]["sft_loss"] == approx(expected, rel=1e-5)


def test_step_rewards_of_a_chat_episode_are_counted_in_its_whole_text(text_flags, monkeypatch):
    data = tiny.write_lines("chat.jsonl", [{"prompt": [{"role": "user", "content": "Go."}]}])
    again = "def again(turn): return [{'role': 'user', 'content': 'No, that is wrong.'}]"
    flags = dict(data=data, reward_funcs=["arithmetic_steps"], eval_every=0, max_completion_length=80, max_turns=2)
    run = tiny.make_run(**text_flags | flags, interaction=tiny.user_file("again.py", again) + ":again")
    turns = run.env.tokenizer.encode(["2 + 2 = 5\n<eos>", "\n2 + 2 = 4<eos>"])
    scripted.say(monkeypatch, turns)
    for c in played(run)[1]:
        assert c.steps["arithmetic_steps"] == [(8, 0.0), (c.length - 1, 1.0)]
