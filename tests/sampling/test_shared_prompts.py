"""With a prompt stored once, the samples are those of a cache in which every row has its copy."""

import signal
from dataclasses import replace

import pytest
import torch

import model as gpt
import tiny
import train
from model import GPTConfig, Sampling, pad
from plain_grpo import interrupt
from plain_grpo.config import Config
from plain_grpo.engine.pretrained import skeleton
from plain_grpo.errors import UserError
from plain_grpo.run import memory
from plain_grpo.sampling import shared_prompts

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3], list(range(20, 60)), [7, 7], list(range(90, 101))]
SMOL = GPTConfig(49152, 49152, 32768, 30, 576, 9, 3, 64, 1536)


@pytest.mark.parametrize("rows, places, seats", [(1, 1, 5), (7, 2, 5), (25, 5, 5), (25, 1, 5), (9, 4, 2), (3, 3, 8)])
def test_any_rows_places_and_seats(rows, places, seats, checkpoint):
    model, sampling = tiny.ours(checkpoint), Sampling(14, tuple(range(0, 272, 9)))
    seeds = [[100 * p + g for g in range(5)] for p in range(len(PROMPTS))]
    slots, expected = (
        shared_prompts.allocate(model, rows, places, seats, 40, 14),
        tiny.sample(model, PROMPTS, sampling, 5),
    )
    for _ in range(2):  # the second call finds what the first has left
        got = [s for group in model.generate(PROMPTS, seeds, sampling, slots) for s in group]
        assert [s.ids for s in got] == [s.ids for s in expected]
        torch.testing.assert_close(pad([s.logp for s in got]), model.logprobs(got)[0], atol=1e-4, rtol=0)


REPLY = "def reply(completion, turn): return '+' * turn * (len(completion) % 3) if len(completion) % 5 else None"
EPISODES = dict(interaction="r.py:reply", stop=list("abcdefghijklmnopqrstuv"), max_completion_length=14)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "more", [{}, EPISODES, dict(algo="remax"), dict(dtype="bfloat16"), dict(dtype="float16")], ids=str
)
def test_a_step_is_the_same(family, more, text_flags, checkpoints):
    tiny.user_file("r.py", REPLY)
    flags = text_flags | more | dict(model=str(checkpoints[family]), slots=7)
    apart, shared = (train.step(tiny.make_run(**flags, share_prompts=on)) for on in (False, True))
    (a,), (b,) = apart.updates, shared.updates
    if "dtype" in more:
        assert b["logp_gap"] < 2 * a["logp_gap"]
    else:
        assert [c.ids for c in apart.generated] == [c.ids for c in shared.generated]
        assert b["grad_norm"] == pytest.approx(a["grad_norm"], rel=1e-4) and b["logp_gap"] / b["tokens"] < 1e-5
        assert not b.get("routes_changed")


def test_a_resume_is_exact(text_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "shares_prompts", lambda cfg, *_: cfg.share_prompts is not False)
    assert tiny.train(tmp_path / "whole", **text_flags).cfg.share_prompts
    with monkeypatch.context() as patch, pytest.raises(interrupt.Interrupted):
        tiny.signal_at_update(patch, 1, signal.SIGTERM)
        tiny.train(tmp_path / "stopped", **text_flags)
    tiny.train(tmp_path / "stopped", **text_flags, resume=True)
    assert tiny.results(tmp_path / "stopped") == tiny.results(tmp_path / "whole")


@pytest.mark.parametrize("rows", [8, 16, 32, 64])
def test_a_prompt_of_8000_tokens_takes_at_most_a_quarter_of_the_cache(rows):
    cfg = Config(device="cpu", dtype="float32", slots=rows, microbatch_tokens=1, max_completion_length=256)
    cfg = replace(cfg, share_prompts=True)
    planned, model = memory.plan(cfg, SMOL, 8000, 1)["KV cache"], skeleton(SMOL)
    assert planned <= gpt.allocate_slots(model, rows, 8000, 256).cache.nbytes / 4
    slots = shared_prompts.within_plan(rows, 8, model, rows, 8000, 256, 0, 8)
    assert len(slots.done) == rows and slots.cache.nbytes + slots.places.cache.nbytes == pytest.approx(
        planned, rel=0.01
    )
    assert shared_prompts.within_plan(rows, 8, model, rows, 8000, 256, 0, 1).cache.nbytes <= planned, (
        "a greedy evaluation fits there too"
    )


def test_a_cpu_shares_only_where_it_pays():
    cfg = Config(device="cpu", dtype="float32", slots=32, prompts_per_step=4)
    assert memory.shares_prompts(cfg, SMOL, 150, 1) and not memory.shares_prompts(cfg, SMOL, 20, 1)
    assert not memory.shares_prompts(replace(cfg, num_generations=1), SMOL, 8000, 1)
    assert not memory.shares_prompts(replace(cfg, slots=256), SMOL, 20, 1), "only an evaluation has so many rows"


QWENS = {  # layers, width, heads, KV heads, head size, the MLP's width
    "2.5-0.5B": (24, 896, 14, 2, 64, 4864),
    "2.5-1.5B": (28, 1536, 12, 2, 128, 8960),
    "2.5-3B": (36, 2048, 16, 2, 128, 11008),
    "2.5-7B": (28, 3584, 28, 4, 128, 18944),
    "3-0.6B": (28, 1024, 16, 8, 128, 3072),
    "3-1.7B": (28, 2048, 16, 8, 128, 6144),
    "3-4B": (36, 2560, 32, 8, 128, 9728),
}


@pytest.mark.parametrize("cards", [1, 8])
@pytest.mark.parametrize("qwen", QWENS)
def test_on_a_gpu_no_qwen_shares_gsm8ks_prompts_and_all_share_long_ones(qwen, cards, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 1e15)  # so that no slots are given up
    monkeypatch.setattr(memory.parallel, "world", lambda: cards)
    monkeypatch.setattr(memory.parallel, "gather", lambda value: [value])
    config = GPTConfig(151936, 151665, 32768, *QWENS[qwen])
    cfg = Config(device="cuda", dtype="bfloat16", prompts_per_step=32, max_completion_length=512)

    def shares(mean, longest, backend="flash"):
        given = config, longest, 1319, torch.device("cuda"), backend, ("sample", "update")
        return memory.fit(cfg, *given, mean_prompt=mean).share_prompts

    assert not shares(130, 300)  # somewhat over GSM8K's, with a system prompt and the template
    assert shares(16_000, 16_000) and not shares(16_000, 16_000, "plain")


def test_a_run_decides_by_the_mean_prompt_of_training(text_flags, monkeypatch):
    asked = []
    monkeypatch.setattr(memory, "shares_prompts", lambda cfg, c, prompt, ranks: asked.append(prompt) or False)
    rows = [dict(prompt="x" * n, answer="1") for n in (10, 20, 60, 200)]
    files = dict(data=tiny.write_lines("train.jsonl", rows[:3]), eval_data=tiny.write_lines("test.jsonl", rows[3:]))
    env = tiny.make_run(**text_flags | files).env
    assert asked == [len(env.train[0].ids) + 20]


def test_an_edit_to_the_attention_turns_it_off(text_flags, monkeypatch, capsys):
    for name, attention in (("cached_attention", gpt.cached_attention), ("packed_attention", gpt.packed_attention)):

        def sharper(*args, plain=attention):
            return lambda layer, q, k, v: plain(*args)(layer, 1.5 * q, k, v)

        monkeypatch.setattr(gpt, name, sharper)
    monkeypatch.setattr(memory, "shares_prompts", lambda cfg, *_: cfg.share_prompts is not False)
    assert not tiny.make_run(**text_flags).cfg.share_prompts and "--share_prompts is off" in capsys.readouterr().out
    with pytest.raises(UserError, match="does not follow the edit"):
        tiny.make_run(**text_flags, share_prompts=True)
