"""SFT and rejection sampling, and the examples that chain them."""

import json

import pytest
import torch

import tiny
import train
from examples import arithmetic
from plain_grpo.commands import sft
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.commands.rejection_sample import accepted, rejection_sample
from plain_grpo.engine import pretrained
from plain_grpo.errors import UserError
from rollout import Completion

ROWS = [{"prompt": f"Say {i}.", "completion": f"{i}" + "!" * i, "answer": i} for i in range(6)]


@pytest.fixture
def flags(checkpoints, tmp_path):
    data = tiny.write_lines(tmp_path / "sft.jsonl", ROWS)
    return dict(model=str(checkpoints["qwen2"]), data=data, prompts_per_step=6, max_completion_length=9, device="cpu")


def test_the_sft_gradient_is_transformers_with_the_prompt_masked(flags, monkeypatch):
    hf, got = tiny.theirs(flags["model"]), {}

    def record(run, optimizer_step=train.optimizer_step):
        for name, p in run.policy.named_parameters():
            got.update(pretrained.to_hf(name, p.grad.clone(), run.policy.config))
        return optimizer_step(run)

    monkeypatch.setattr(train, "optimizer_step", record)
    encode = sft.fine_tune(flags | dict(output_dir="run", microbatch_tokens=30)).env.tokenizer.encode
    pairs = [encode([f"[u]{row['prompt']}[a]", row["completion"] + "<eos>"]) for row in ROWS]
    stack = lambda rows, fill: torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, fill)  # noqa: E731
    logits = hf(stack([p + c for p, c in pairs], 0)).logits[:, :-1, : tiny.N_IDS]  # the spare rows are no tokens
    loss = torch.nn.functional.cross_entropy(logits.mT, stack([[-100] * len(p) + c for p, c in pairs], -100)[:, 1:])
    loss.backward()
    assert [row["sft_loss"] for row in tiny.read_lines("run/metrics.jsonl")] == pytest.approx([loss.item()])
    for name, p in hf.named_parameters():
        torch.testing.assert_close(got[name], p.grad, atol=1e-6, rtol=1e-4)


def test_sft_resumes_and_each_stage_feeds_the_next(flags, tmp_path, rules):
    flags |= dict(learning_rate=0.01, eval_data=flags["data"], reward_funcs=["last_number"])
    rules(1)  # under which the rows that it is scored on are trained on too
    sft.fine_tune(flags | dict(num_train_epochs=60.0, output_dir="sft"))
    for epochs in (25.0, 60.0):
        sft.fine_tune(flags | dict(num_train_epochs=epochs, output_dir="split", resume=True))
    assert tiny.results(tmp_path / "split") == tiny.results(tmp_path / "sft")
    assert tiny.read_lines("sft/metrics.jsonl")[-1]["eval/accuracy"] == 1

    kept = rejection_sample(dict(model="sft", num_generations=8, device="cpu"))
    rows = [(row["prompt"], row["completion"]) for row in tiny.read_lines(kept)]
    assert len(set(rows)) == len(rows) and {(row["prompt"], row["completion"]) for row in ROWS} <= set(rows)
    sft.fine_tune(dict(model="sft", data=str(kept), output_dir="again", device="cpu", max_completion_length=9))
    rl = dict(model="again", data=flags["data"], reward_funcs=["last_number"], max_completion_length=9, eval_every=0)
    tiny.train(tmp_path / "rl", **rl)
    assert tiny.read_lines("rl/metrics.jsonl")[0]["reward"] > 0.7


def test_sft_drops_long_completions_with_a_count_and_names_a_missing_column(flags, capsys):
    sft.fine_tune(flags | dict(max_completion_length=5))
    assert "dropped 2 of 6" in capsys.readouterr().err
    with pytest.raises(UserError, match="no text in the column `response`"):
        sft.fine_tune(flags | dict(completion_column="response"))


def test_only_finished_right_and_distinct_samples_are_accepted():
    cases = [("a", True, 1, 1.0), ("a ", True, 1, 1.0), ("b", False, 1, 1.0), ("c", True, 0, 0.2), ("d", True, 1, 1.2)]
    group = [Completion([1], [1], done, text=text, right=bool(r), score=score) for text, done, r, score in cases]
    assert [[c.text for c in accepted(group, keep)] for keep in (0, 1)] == [["d", "a"], ["d"]]


def test_rejection_sampling_says_when_it_kept_nothing(flags):
    with pytest.raises(UserError, match="no completion was both finished and right"):
        rejection_sample(flags)


@pytest.mark.slow
def test_both_under_torchrun(flags, tmp_path):
    flags |= dict(learning_rate=0.01, max_steps=30)
    sft.fine_tune(flags | dict(output_dir="one"))
    tiny.command("plain_grpo.commands.sft", ranks=2, **flags, fsdp=True, output_dir="two")
    one, two = ([row["sft_loss"] for row in tiny.read_lines(f"{name}/metrics.jsonl")] for name in ("one", "two"))
    assert two[:5] == pytest.approx(one[:5], rel=1e-4)
    sampling = dict(model="two", reward_funcs=["last_number"], device="cpu")
    tiny.command("plain_grpo.commands.rejection_sample", ranks=2, **sampling, output_dir="kept")
    assert tiny.read_lines("kept/accepted.jsonl") == tiny.read_lines(rejection_sample(sampling))


def test_the_arithmetic_example(tmp_path):
    arithmetic.build(str(tiny.gsm8k_folder()), tmp_path)
    train, test = (tiny.read_lines(tmp_path / name) for name in ("train.jsonl", "test.jsonl"))
    assert len(test) == 256 and len(train) > 3000 and not {r["question"] for r in test} & {r["question"] for r in train}
    texts = ["2 * 625 = 1,250.", "1250 is wrong: 3", "", "1250"]
    assert arithmetic.ends_with_answer(texts, ["1250"] * 4, [True, True, True, False]) == [1, 0, 0, 0]


@pytest.mark.slow
def test_the_r1_pipeline(tmp_path):
    tiny.command("examples.r1_pipeline", quick=True, data=tiny.gsm8k_folder(), output_dir="r1", timeout=390)
    results = json.loads((tmp_path / "r1" / "results.json").read_text())
    assert len(results) == 5 and results["RL again"]["greedy reward"][0] > results["start"]["greedy reward"][0]
    assert [path.parent.name for path in tmp_path.glob("r1/*/checkpoint")] == ["rl2"]
    assert len(list(tmp_path.glob("r1/*/model"))) == 4


def test_sft_evaluates_only_when_asked_and_rounding_adds_no_step(flags):
    rows = [{"prompt": f"Say {i}.", "completion": "x"} for i in range(50)]
    flags |= dict(data=tiny.write_lines("plain.jsonl", rows), prompts_per_step=11, num_train_epochs=1.1)
    assert 1.1 * 50 / 11 > 5
    run = sft.fine_tune(flags | dict(keep_best=False, eval_data=None, output_dir="run"))
    assert run.step == 5 and not run.env.test


@pytest.mark.parametrize("shape", ["parts", "tool turns"])
def test_an_sft_run_on_conversations_is_evaluated_on_its_own_slice(shape, flags):
    def messages(i):
        if shape == "parts":
            turns = [("user", [{"type": "text", "text": f"Say {i}."}]), ("assistant", "x")]
        else:
            turns = [("user", f"Say {i}."), ("assistant", "a"), ("tool", "b"), ("assistant", "x")]
        return [{"role": role, "content": content} for role, content in turns]

    data = tiny.write_lines("chats.jsonl", [{"messages": messages(i), "answer": i} for i in range(8)])
    sft.fine_tune(flags | dict(data=data, eval_size=2, max_completion_length=20, output_dir="run"))
    evaluate(dict(model="run", temperature=0.0, device="cpu", output_dir="scores"))
    asked = [
        {row["prompt"] for row in tiny.read_lines(log)} for log in ("scores/samples.jsonl", "run/eval_samples.jsonl")
    ]
    assert asked[0] == asked[1] and len(asked[0]) == 2
