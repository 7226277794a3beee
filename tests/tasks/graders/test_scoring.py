"""Users' reward functions: TRL's calling convention, and what happens when one goes wrong."""

import asyncio
import itertools

import pytest
import torch

import tiny
from plain_grpo.errors import UserError
from plain_grpo.tasks.graders.calls import load_reward_model
from plain_grpo.timed_calls import awaited

NUMBERS = itertools.count()


def run_with(source, flags, tmp_path, **more):
    (tmp_path / "mine.py").write_text(source)
    folder = tmp_path / f"run{next(NUMBERS)}"
    tiny.train(folder, **flags | dict(reward_funcs=["mine.py:f"], max_steps=2, eval_every=0, log_samples=-1) | more)
    return tiny.read_lines(folder / "samples.jsonl"), tiny.read_lines(folder / "metrics.jsonl")


def test_trls_convention(text_flags, tmp_path):
    source = """
def f(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("seen", [[p, c, i, a] for p, c, i, a in zip(prompts, completions, completion_ids, answer)])
    completions.clear()
    return [len(q) for q in kwargs["question"]]
"""
    samples, metrics = run_with(source, text_flags, tmp_path)
    answers = {row["question"]: str(row["answer"]) for row in tiny.read_lines(text_flags["data"])}
    for s in samples:
        question = s["prompt"][3:-3]
        assert s["extra"]["seen"] == [question, s["completion"], s["completion_ids"], answers[question]]
        assert s["reward"] == s["rewards"]["f"] == len(question)
    assert [row["logged/progress"] for row in metrics] == [0, 0.5]


def test_chat_prompts_get_chat_completions_and_async_works(text_flags, tmp_path):
    data = tiny.write_lines(tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "hi"}]}])
    source = """
import asyncio
async def f(prompts, completions):
    await asyncio.sleep(0)
    assert completions[0][0]["role"] == "assistant"
    return [len(p[0]["content"]) + len(c[0]["content"]) for p, c in zip(prompts, completions)]
"""
    samples, _ = run_with(source, text_flags, tmp_path, data=data)
    assert [s["reward"] for s in samples] == [2 + len(s["completion"]) for s in samples]


def test_an_async_reward_runs_on_the_loop_of_the_tools(tmp_path):
    async def loop():
        return asyncio.get_running_loop()

    async def same_loop(completions):
        return [await loop() is of_tools] * len(completions)

    of_tools = awaited(loop())
    _, metrics = run_with("", {}, tmp_path, reward_funcs=[same_loop])
    assert [row["reward"] for row in metrics] == [1, 1]


def test_one_of_trls_own_rewards_works_unchanged(text_flags, tmp_path):
    pytest.importorskip("trl")
    source = "from trl.rewards import get_soft_overlong_punishment\nf = get_soft_overlong_punishment(10, 4)"
    samples, _ = run_with(source, text_flags, tmp_path)
    assert [s["reward"] for s in samples] == [min(0, (6 - len(s["completion_ids"])) / 4) for s in samples]


@pytest.mark.parametrize(
    "body, message",
    [
        ("return [1 / (p != '3') for p in prompts]", r"f raised ZeroDivisionError.*mine.py:1.*prompt: '3'"),
        ("return [1.0]", "f returned 1 values for 32"), ("pass", "f returned None"),
        ("return [float('inf') if p == '2' else 0 for p in prompts]", "f returned inf.*prompt: '2'"),
        ("return [float('nan')] * len(prompts)", "f returned nan"), ("return ['1'] * len(prompts)", "f returned '1'"),
        ("return [[(99, 1)]] * len(prompts)", "character offset"),
    ],
)  # fmt: skip
def test_a_fault_names_the_function_and_the_sample(body, message, tmp_path):
    with pytest.raises(UserError, match=f"(?s){message}.*completion:"):
        run_with(f"def f(prompts): {body}", {}, tmp_path)


@pytest.mark.parametrize(
    "source, message",
    [("def f(solution): pass", "needs `solution`"), ("def g(): pass", "no function f"), ("def f(", "SyntaxError")],
)
def test_a_function_that_cannot_work_is_refused_at_the_start(source, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run_with(source, {}, tmp_path)
    assert not list(tmp_path.glob("run*"))


def test_a_reward_model_from_a_folder(text_flags, tmp_path, checkpoints):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    with pytest.raises(UserError, match="not a trained sequence classifier"):
        load_reward_model(str(checkpoints["llama"]), torch.device("cpu"))
    judge = AutoModelForSequenceClassification.from_pretrained(checkpoints["llama"], num_labels=1)
    judge.save_pretrained(tmp_path / "judge"), tiny.save_tokenizer(tmp_path / "judge")
    samples, _ = run_with("", text_flags, tmp_path, reward_funcs=["./judge"])
    for s in samples[:4]:
        ids = AutoTokenizer.from_pretrained(tmp_path / "judge")(s["prompt"] + s["completion"], return_tensors="pt")
        assert s["rewards"]["judge"] == pytest.approx(judge(**ids).logits.item(), abs=1e-5)


@pytest.mark.slow
def test_a_reward_model_from_the_hub():
    reward = load_reward_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english", torch.device("cpu"))
    good, bad, long = reward(["The film was"] * 3, [" wonderful.", " dreadful.", " a film" * 600 + ". I loved it!"])
    assert good > 0.9 and bad < 0.1 and long > 0.5
