"""Three whole workflows, on a tiny model and, among the slow tests, on a real one."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tiny
import train
from plain_grpo import cli, console
from plain_grpo.commands import rejection_sample, sample, sft
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.run import resumption
from rollout import NAMED

SUMS = [{"question": f"What is {i} + 2?", "answer": i + 2} for i in range(6)]
SMALL = dict(prompts_per_step=2, num_generations=4, max_completion_length=32, device="cpu", data="problems.jsonl")
TRL_REWARDS = r"""
import re

def is_short(completions, **kwargs):
    return [-0.001 * len(completion[0]["content"]) for completion in completions]

def is_right(prompts, completions, answer, **kwargs):
    found = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [2.0 * (bool(numbers) and int(numbers[-1]) == gold) for numbers, gold in zip(found, answer)]
"""
TRL_STYLE = """
reward_funcs: [trl_rewards.py:is_short, trl_rewards.py:is_right]
accuracy_reward: is_right
reward_inputs: trl
learning_rate: 5e-6
lr_scheduler_type: cosine
warmup_ratio: 0.1
adam_beta1: 0.9
adam_beta2: 0.99
num_train_epochs: 1
"""
R1_ZERO = r"""
algo: dr_grpo
chat_template: none
prompt_template: "User: {question} Put the result in <answer> tags.\nAssistant: <think>"
stop: ["</answer>"]
reward_funcs: [correct, think_format]
"""


@pytest.fixture(params=["tiny", pytest.param("smol", marks=[pytest.mark.slow, pytest.mark.xdist_group("real")])])
def model(request, checkpoints):
    tiny.write_lines("problems.jsonl", SUMS)
    return str(checkpoints["llama"]) if request.param == "tiny" else request.getfixturevalue("smol")


def test_a_script_in_trls_style(model):
    rows = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in SUMS]
    tiny.write_lines("problems.jsonl", rows)
    tiny.user_file("trl_rewards.py", TRL_REWARDS)
    flags = SMALL | dict(config=tiny.user_file("trl.yaml", TRL_STYLE), model=model, eval_size=2, output_dir="run")
    run = train.train(cli.resolve(flags))
    steps = [row for row in tiny.read_lines("run/metrics.jsonl") if "reward" in row]
    assert len(steps) == 2 and len(run.env.rewards) == 2 and run.env.rewards[-1].authority == NAMED
    assert all(row["accuracy"] == row[f"rewards/{run.env.rewards[-1].name}/mean"] / 2 for row in steps)
    assert run.optimizer.param_groups[0]["betas"] == (0.9, 0.99) and steps[0]["grad_norm"] > 0


def test_r1_zero(model, checkpoints):
    template = tiny.user_file("r1_zero.yaml", R1_ZERO)
    # Neither model writes the tags by itself, so each is first taught to, and to ramble on after them.
    taught = [row | {"completion": f"ok</think><answer>{row['answer']}</answer> And more."} for row in SUMS]
    settings = cli.resolve(dict(config=template, data="problems.jsonl"))
    cold = dict(
        prompt_template=settings.prompt_template, chat_template="none", data=tiny.write_lines("sft.jsonl", taught)
    )
    rate, steps = (0.01, 80) if model == str(checkpoints["llama"]) else (3e-4, 8)
    cold |= dict(model=model, learning_rate=rate, max_steps=steps, prompts_per_step=3, max_completion_length=48)
    sft.fine_tune(cold | dict(device="cpu", output_dir="cold"))
    shutil.rmtree("cold/checkpoint")

    flags = SMALL | dict(config=template, model="cold", max_steps=1, log_samples=-1, output_dir="run", eval_every=0)
    train.train(cli.resolve(flags))
    rows = tiny.read_lines("run/samples.jsonl")
    assert all(re.fullmatch(r"User: What is \d \+ 2\?.*\nAssistant: <think>", row["prompt"]) for row in rows)
    stopped = [row for row in rows if "</answer>" in row["completion"]]
    assert len(stopped) > len(rows) / 2
    assert all(row["finished"] and row["completion"].endswith("</answer>") for row in stopped)


def test_compare_talk_and_load(model):
    from transformers import AutoModelForCausalLM

    flags = SMALL | dict(model=model, reward_funcs=["last_number", "random"], max_steps=2)
    flags |= dict(keep_best=True, eval_every=1, save_every=1, save_total_limit=2, export_dtype="bfloat16", eval_size=2)
    train.train(cli.resolve(flags | dict(output_dir="mine")))
    models = ["mine/checkpoint/step-00000001", "mine/best", "mine"]
    evaluate(dict(model=models, temperature=0.0, device="cpu", output_dir="scores"))
    best = json.loads(Path("mine/best/plain_grpo.json").read_text())["step"]
    assert json.loads(Path("scores/evaluation.json").read_text())["steps"] == [1, best, 2]

    asked = next(row for row in tiny.read_lines("scores/samples.jsonl") if row["model"] == "mine/best")
    question = next(row["question"] for row in SUMS if row["question"] in asked["prompt"])
    assert sample.load_answerer(dict(model="mine/best", device="cpu"))(question) == [asked["completion"]]
    loaded = AutoModelForCausalLM.from_pretrained("mine/best")
    assert loaded.dtype == torch.bfloat16
    ids = asked["prompt_ids"]
    tiny.assert_near(loaded.float()(torch.tensor([ids])).logits[0], tiny.logits(tiny.ours("mine/best"), ids), 0.02)


@pytest.mark.parametrize(
    "asked",
    [dict(chat_template="none"), dict(system_prompt="Be brief."), dict(chat_template_kwargs={"mood": "calm"})],
)
def test_sft_on_a_runs_accepted_answers_keeps_how_it_was_asked_and_what_it_trained_on(asked, text_flags, monkeypatch):
    tiny.save_tokenizer(tiny.save_checkpoint(Path("base")), chat="{{ mood }}" + tiny.CHAT)
    flags = text_flags | asked | dict(model="base", prompt_template="Q: {question}", max_steps=1, eval_size=4)
    rl = tiny.train("rl", **flags)
    monkeypatch.setattr(rejection_sample, "accepted", lambda group, keep: [replace(group[0], text="7")])
    kept = rejection_sample.rejection_sample(dict(model="rl", num_generations=1, max_prompts=5, output_dir="kept"))
    rows = dict(data=str(kept), max_completion_length=8)
    for steps in (1, 2):
        tuned = sft.fine_tune(rows | dict(model="rl", max_steps=steps, output_dir="sft", resume=True))
        assert {p.text for p in tuned.env.train} < {p.text for p in rl.env.train}
    evaluate(dict(model=["sft", "rl"], temperature=0.0, output_dir="scores"))
    assert [row["prompt"] for row in tiny.read_lines("scores/samples.jsonl")] == [p.text for p in rl.env.test] * 2

    mixed = rows | dict(data=[str(kept), shutil.copy(kept, "more.jsonl")], eval_data="data.jsonl", eval_size=2)
    tuned = sft.fine_tune(mixed | dict(model="rl", max_steps=1, reward_funcs=["random"], output_dir="mixed"))
    assert all("Q: What" in p.text for p in tuned.env.test) and tuned.env.test

    sft.fine_tune(rows | dict(model="base", max_steps=1, output_dir="from_base"))
    assert resumption.warn_of_earlier_training("from_base", rl.env.split["train"]) == [Path("from_base")]
    assert "5 of 26 evaluation prompts" in console.warnings[-1]
    assert not resumption.warn_of_earlier_training("from_base", rl.env.split["held_out"])


def test_a_run_that_played_episodes_plays_them_on_other_data_and_beside_other_runs(text_flags, capsys):
    tiny.user_file("user.py", "def reply(completion, turn): return 'AGAIN' if turn == 1 else None")
    flags = text_flags | dict(max_steps=1, eval_size=4, stop=list("abcdefghijklmnopqrstuv"), max_completion_length=60)
    tiny.train("plays", **flags, interaction="user.py:reply")
    tiny.train("plain", **flags)
    for i, more in enumerate([dict(model=["plays"], data=flags["data"], eval_size=4), dict(model=["plays", "plain"])]):
        evaluate(more | dict(temperature=1.0, reward_funcs=["random"], output_dir=f"scores{i}"))
        rows = tiny.read_lines(f"scores{i}/samples.jsonl")
        assert {row["model"] for row in rows if "AGAIN" in row["completion"]} == {"plays"}
        assert re.search(r"(?m)^interaction +.*user.py:reply", capsys.readouterr().out)
    without = cli.parse(["--interaction", "none", "--tools", "none"], None)
    evaluate(without | dict(model=["plays"], output_dir="without"))
    assert "AGAIN" not in Path("without/samples.jsonl").read_text()
