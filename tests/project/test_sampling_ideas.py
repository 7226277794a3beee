"""What a fork gets in rollout.groups_to_train_on, and its own state and values."""

import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import grpo
import rollout
import tiny
import train
from model import Sample
from plain_grpo import encoding, interrupt
from plain_grpo.errors import UserError
from plain_grpo.tasks.episodes.play import PlayedCompletion


@pytest.fixture
def edit(monkeypatch):
    return lambda function: monkeypatch.setattr(rollout, "groups_to_train_on", function)


def replay(problems, sample, tokenizer, memory, cfg, step):
    """It changes its memory between two samplings, so a stop may come in between."""
    earlier = memory.get("groups", {})
    memory["calls"] = memory.get("calls", torch.zeros(1)) + 1
    groups = sample(problems)
    memory["groups"] = {p.id: group[: 1 + i] for i, (p, group) in enumerate(zip(problems, groups))}
    more = sample(problems, 1 + int(memory["calls"]) % 2)
    return [group + extra + earlier.get(p.id, []) for p, group, extra in zip(problems, groups, more)]


def training_rows(run):
    return [row for row in run.history if "reward" in row]


def test_a_hint_does_not_reach_evaluation(edit):
    plain = tiny.train("plain", max_steps=1).history[0]

    def always_easy(problems, sample, *_):
        easiest = min(problems, key=lambda p: p.text)
        return sample([easiest] * len(problems))

    edit(always_easy)
    run = tiny.train("hinted", max_steps=1, log_samples=-1)
    assert {line["prompt"] for line in tiny.read_lines("hinted/samples.jsonl")} == {"1"}
    assert run.history[0] == plain and plain["eval/accuracy/t=4"] is not None


def test_the_log_counts_what_was_sampled_and_not_what_was_replayed(edit):
    sampled = {}

    def recording(problems, sample, tokenizer, memory, cfg, step):
        sampled[step] = sample(problems) + sample(problems[:1], 3)
        memory.setdefault("right", [replace(sampled[1][0][0], right=True, score=1.0, rewards={"copy": 1.0})] * 20)
        return [sampled[step][0] + memory["right"] * (step > 1)]

    edit(recording)
    run = tiny.train("run", max_steps=2, log_samples=-1)
    new, row = [c for group in sampled[2] for c in group], training_rows(run)[1]
    assert len({c.seed for c in new}) == len(new) == 35 and run.cursor == 8
    assert row["accuracy"] == approx(np.mean([c.right for c in new])) and row["accuracy"] < 0.3
    assert row["completion_tokens"] == sum(c.length for c in new) and row["logp_gap"] < 1e-5
    assert run.tokens == sum(c.length for groups in sampled.values() for group in groups for c in group)
    marks = [line.get("replayed", False) for line in tiny.read_lines("run/samples.jsonl") if line["step"] == 2]
    assert marks == [False] * 8 + [True] * 20


def test_changing_a_group_in_place_does_not_change_the_log(edit):
    plain = training_rows(tiny.train("plain", max_steps=1))[0]

    def only_the_best(problems, sample, *_):
        groups = sample(problems)
        for group in groups:
            for c in group:
                c.metrics["entropy"] = c.entropy.mean()
            group.sort(key=lambda c: -c.reward)
            del group[2:]
        return groups

    edit(only_the_best)
    tiny.train("run", max_steps=1)
    row = tiny.read_lines("run/metrics.jsonl")[1]
    assert (row["accuracy"], row["total_tokens"]) == (plain["accuracy"], plain["total_tokens"])
    assert row["logged/entropy"] == approx(plain["entropy"], 0.05)


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(score=0.5), "weighted sum of its `rewards`. Add a bonus"),
        (dict(rewards={}), r"`rewards` are not \['copy'\]"),
        (dict(ids=[1] * 20), "a value for each of its 20 tokens"),
        (dict(extras={"weight": np.ones(1)}), "other names"),
    ],
)
def test_a_completion_that_the_log_and_the_loss_would_read_differently_is_refused(change, message, edit):
    edit(lambda problems, sample, *_: [[*group, replace(group[0], **change)] for group in sample(problems)])
    with pytest.raises(UserError, match=message):
        train.step(tiny.make_run())


def test_a_bonus_and_a_hand_made_completion_count_in_the_advantage(edit):
    def with_an_expert(problems, sample, *_):
        ((c,),) = sample(problems[:1], 1)
        c.penalty += 0.25 - c.score
        return [[c, rollout.Completion(c.prompt_ids, [1, 2], logp=np.zeros(2), rewards={"copy": 1.0}, score=1.0)]]

    edit(with_an_expert)
    own, expert = train.step(tiny.make_run(algo="dr_grpo")).completions
    assert (own.advantage[0], expert.advantage[0], own.replayed, expert.replayed) == (-0.375, 0.375, False, True)


def test_a_step_may_have_nothing(edit):
    edit(lambda *_: [])
    assert [row["reward"] for row in training_rows(tiny.train("run"))] == [None] * 3


def test_a_state_that_cannot_be_saved_is_refused_after_the_first_step(monkeypatch):
    step = train.step
    monkeypatch.setattr(train, "step", lambda run: run.state.update(seen=Counter()) or step(run))
    with pytest.raises(UserError, match=r"run\.state holds a Counter"):
        tiny.train("run")
    assert tiny.read_lines("run/metrics.jsonl")[-1]["step"] == 1


def test_a_step_may_only_replay(edit):
    def from_memory(problems, sample, tokenizer, memory, cfg, step):
        if step == 1:
            memory["groups"] = sample(problems)
        return memory["groups"]

    edit(from_memory)
    run = tiny.train("run", algo="remax", num_generations=32)
    assert [row["completion_tokens"] > 0 for row in training_rows(run)] == [True, False, False]
    assert training_rows(run)[-1]["grad_norm"] > 0


@pytest.mark.parametrize("algo", ["grpo", "rloo", "reinforce_pp", "maxrl", "remax"])
def test_groups_of_any_size_get_the_advantages_of_their_own_rewards(algo, edit, text_flags):
    edit(lambda problems, sample, *_: [sample([p], n)[0] for p, n in zip(problems, (2, 7, 4))] + [[]])
    drawn = train.step(tiny.make_run(**text_flags, algo=algo, std_epsilon=0))
    assert [len(group) for group in drawn.groups] == [2, 7, 4]
    by_token = np.array([c.reward for c in drawn.completions for _ in c.ids])
    for i, group in enumerate(drawn.groups):
        r = np.array([c.reward for c in group])
        expected = {
            "grpo": lambda r=r: (r - r.mean()) / (r.std(ddof=1) or 1),
            "rloo": lambda r=r: r - (r.sum() - r) / (len(r) - 1),
            "reinforce_pp": lambda r=r: (r - by_token.mean()) / by_token.std(ddof=1),
            "maxrl": lambda r=r: (r - r.mean()) / (r.mean() or 1),
            "remax": lambda r=r, i=i: r - drawn.greedy[i].reward,
        }[algo]()
        assert [c.advantage[-1] for c in group] == approx(expected, abs=1e-5)
    assert any(c.advantage.any() for c in drawn.completions)


def test_a_completion_in_two_groups_has_an_advantage_in_each(edit):
    def twice(problems, sample, *_):
        low, middle, high = (replace(c, rewards={"copy": r}, score=r) for c, r in zip(sample(problems)[0], (0, 1, 2)))
        return [[low, middle], [middle, high]]

    edit(twice)
    drawn = train.step(tiny.make_run(algo="dr_grpo"))
    assert [c.advantage[0] for c in drawn.completions] == [-0.5, 0.5, -0.5, 0.5]


@pytest.mark.parametrize("flags", [{}, {"sampler_lag": 1, "selection": "frontier"}], ids=str)
def test_the_memory_survives_a_stop_at_any_point(flags, edit, monkeypatch, tmp_path):
    edit(replay)
    for folder in tiny.stopped_at_polls(monkeypatch, tmp_path, 7, **flags):
        with monkeypatch.context() as undisturbed:
            undisturbed.setattr(interrupt, "poll", lambda: None)
            tiny.train(folder, **flags, resume=True)
        assert tiny.results(folder) == tiny.results(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["experts", "episodes"])
def test_a_replay_keeps_routes_and_masks_and_is_the_same_on_any_split(kind, edit, text_flags, checkpoints):
    edit(replay)
    text_flags["data"] = tiny.read_lines(text_flags["data"])[:3]
    if kind == "experts":
        text_flags["model"] = str(checkpoints["granitemoe"])
    else:
        text_flags |= dict(interaction=lambda turn: "ab", stop=["a", "b", "c", "d", "e"], max_completion_length=40)
    norms = []
    for tokens in (4096, 30):
        run = tiny.make_run(**text_flags, eval_every=0, microbatch_tokens=tokens)
        *_, last = (train.step(run) for _ in range(2))
        norms.append(last.updates[0]["grad_norm"])
    replayed = [c for c in last.completions if c.replayed]
    assert len(replayed) == 6 and norms[0] == approx(norms[1], 1e-3)
    assert all(c.routes for c in replayed) if kind == "experts" else any(not c.mask.all() for c in replayed)


def test_what_cannot_be_saved_is_refused_at_the_first_step(edit):
    edit(lambda problems, sample, tokenizer, memory, *_: memory.update(seen={1}) or sample(problems))
    with pytest.raises(UserError, match="`memory` of groups_to_train_on holds a set"):
        train.step(tiny.make_run())


def test_values_come_back_as_they_were():
    played = PlayedCompletion([1], [2, 3], logp=np.array([0.1, 0.2], np.float32), steps={"r": [(0, 1.0)]}, calls=2)
    shared = torch.arange(6.0).view(2, 3).bfloat16()
    back = encoding.thaw(encoding.freeze({(1, "a"): [np.float32(0.1), played], 2: [shared, shared.T], "tensor": None}))
    (number, c), (a, b) = back[1, "a"], back[2]
    assert type(number) is np.float32 and number == np.float32(0.1) and back["tensor"] is None
    assert type(c) is PlayedCompletion and (c.calls, c.steps, c.logp.dtype) == (2, played.steps, np.float32)
    assert torch.equal(a, shared) and torch.equal(b, shared.T) and c.logp.tolist() == played.logp.tolist()


def test_a_runs_own_state_and_numbers_are_resumed_and_logged(monkeypatch):
    step = train.step

    def with_a_running_sum(run):
        drawn = step(run)
        run.state["sum"] = run.state.get("sum", 0) + torch.tensor([run.step, 1.0])
        run.state.setdefault("steps", []).append(run.step)
        drawn.metrics["sum"] = run.state["sum"][0]
        return drawn

    monkeypatch.setattr(train, "step", with_a_running_sum)
    for steps in (2, 3):
        run = tiny.train("run", max_steps=steps, resume=True)
    assert run.state["sum"].tolist() == [6, 3] and run.state["steps"] == [1, 2, 3]
    assert [row["logged/sum"] for row in training_rows(run)] == [1, 3, 6]
    assert run.history == tiny.read_lines("run/metrics.jsonl")


def test_a_value_for_each_token_reaches_the_loss_and_a_checkpoint(edit, monkeypatch):
    def weighing(problems, sample, *_):
        groups = sample(problems)
        for c in (c for group in groups for c in group):
            c.extras["weight"] = 1 / np.arange(1, c.length + 1)
        return groups

    def weighted(r, t, cfg):
        assert torch.equal(t.extras["weight"], t.mask / torch.arange(1, t.mask.shape[1] + 1))
        return grpo.clip(r, t, cfg) * t.extras["weight"]

    edit(weighing)
    monkeypatch.setitem(grpo.SURROGATES, "clip", weighted)
    tiny.train("whole")
    with monkeypatch.context() as sabotage, pytest.raises(interrupt.Interrupted):
        tiny.signal_at_update(sabotage, 2, signal.SIGTERM)
        tiny.train("split")
    assert tiny.saved_steps("split") == ["step-00000001+0001"]
    tiny.train("split", resume=True)
    assert tiny.results(Path("split")) == tiny.results(Path("whole"))


def test_it_is_cut_with_the_other_values():
    s = Sample([1], [2, 3, 4], logp=np.zeros(3), entropy=np.zeros(3), extras={"weight": np.arange(3)})
    assert s.only(np.array([True, False, True])).extras["weight"].tolist() == [0, 2]


def test_with_a_lag_a_bonus_in_the_step_counts_once_and_is_logged_after_any_stop(monkeypatch, tmp_path):
    assign = train.assign_advantages

    def with_bonus(rollout, *args):
        for c in rollout.completions:
            c.penalty += 0.1 * c.length
        assign(rollout, *args)

    monkeypatch.setattr(train, "assign_advantages", with_bonus)
    flags = dict(sampler_lag=1, minibatches=2, eval_every=0)
    for stopped in tiny.stopped_at_polls(monkeypatch, tmp_path, 8, **flags):
        rewards = [row["reward"] for row in tiny.train(stopped, **flags, resume=True).history]
        assert rewards == [row["reward"] for row in tiny.read_lines("whole/metrics.jsonl")]
        assert tiny.results(stopped) == tiny.results(tmp_path / "whole")


ON_RANKS = """
import grpo, rollout, train
from plain_grpo import cli

def weighed(problems, sample, *_):
    groups = [sample(problems)[0][:1]]
    groups[0][0].extras["weight"] = groups[0][0].logp
    return groups

def drawn(run, *args, draw=train.draw_rollout):
    run.state.get("level")
    return draw(run, *args)

rollout.groups_to_train_on, train.draw_rollout = weighed, drawn
grpo.SURROGATES["clip"] = lambda r, t, cfg: grpo.clip(r, t, cfg) * t.extras["weight"]
train.main()
"""


@pytest.mark.slow
def test_an_idle_shard_has_the_extras_and_a_sampling_rank_has_no_state_to_misread():
    script = str(Path(tiny.user_file("fork.py", ON_RANKS)).resolve())
    flags = dict(ranks=2, task="copy", device="cpu", max_steps=1, eval_every=0, beta=0.1)
    assert "done" in tiny.command(script, **flags, fsdp=True).stdout
    assert "no attribute 'state'" in tiny.command(script, **flags, sampler_ranks=1, fails=True).stderr
