"""--stop ends a completion at the token that completes the text, however the work is split."""

import numpy as np
import pytest

import graph_stand_in
import tiny
from model import Sampling, allocate_slots
from plain_grpo.sampling import cuda_graphs, sampler
from plain_grpo.sampling.stop_texts import StopTexts
from plain_grpo.tasks.tokenizer import load_tokenizer

PROMPTS, SEEDS = [[5], [9, 8, 7], [20] * 30], [list(range(10 * p, 10 * p + 9)) for p in range(3)]


@pytest.mark.parametrize("slots, replay", [(1, False), (5, False), (27, False), (5, True), (27, True)])
def test_it_is_the_unstopped_completion_cut_there(slots, replay, checkpoints, monkeypatch):
    model, decode = tiny.ours(checkpoints["llama"]), load_tokenizer(checkpoints["llama"]).decode
    sampling = Sampling(40, (tiny.EOS,), top_k=20)
    whole = [s for group in sampler.Sampler(model, 27).generate(PROMPTS, SEEDS, sampling) for s in group]
    pieces = [decode(s.ids[start : start + n]) for s in whole[::2] for start, n in ((3, 3), (17, 2), (38, 2))]
    texts = [piece for piece in pieces if piece and "\ufffd" not in piece] + ["ink>"]
    ends = [next((n for n in range(41) if any(t in decode(s.ids[:n]) for t in texts)), None) for s in whole]
    assert None in ends and len(set(ends)) > 3

    monkeypatch.setattr(cuda_graphs, "capture", graph_stand_in.capture)
    graphs = cuda_graphs.Graphs(allocate_slots(model, slots, 30, 40, 20)) if replay else None
    groups = sampler.Sampler(model, slots, graphs, StopTexts(texts, decode)).generate(PROMPTS, SEEDS, sampling)
    for got, s, n in zip([s for group in groups for s in group], whole, ends, strict=True):
        assert (got.ids, got.finished) == (s.ids[:n], s.finished or n is not None)
        assert np.allclose(got.logp, s.logp[:n], atol=1e-4) and len(got.kept) == len(got.entropy) == len(got.ids)


def test_a_stopped_row_is_not_decoded_further(checkpoints, monkeypatch):
    steps, decode = [], sampler.decode_eagerly
    monkeypatch.setattr(sampler, "decode_eagerly", lambda *args: steps.append(1) or decode(*args))
    after_three = StopTexts(["xxx"], lambda ids: "x" * len(ids))
    sampler.Sampler(tiny.ours(checkpoints["llama"]), 1, stop=after_three).generate([[5]], [[0]], Sampling(40, ()))
    assert len(steps) == 3
