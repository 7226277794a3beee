"""An evaluation asks each model as its run did, scores the step that it names, and goes on where it stopped."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

import tiny
from plain_grpo.commands import evaluate as command
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.commands.rejection_sample import rejection_sample
from plain_grpo.errors import UserError


def outputs(folder):
    summary = json.loads(Path(folder, "evaluation.json").read_text())
    del summary["settings"]["output_dir"]
    return summary, Path(folder, "samples.jsonl").read_text(), sorted(os.listdir(folder))


def count_parts(monkeypatch, stop_at=None):
    parts, sample_groups = [], command.sample_groups

    def counted(*args):
        if len(parts) == stop_at:
            raise KeyboardInterrupt
        parts.append(1)
        return sample_groups(*args)

    monkeypatch.setattr(command, "sample_groups", counted)
    return parts


def stopped(monkeypatch, parts, flags):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_parts(patch, parts)
        evaluate(flags)


@pytest.mark.parametrize("data", [None, "data", "eval_data"])
def test_each_run_is_asked_in_its_own_templates(data, text_flags, capsys):
    flags = text_flags | dict(max_steps=0, eval_generations=1)
    tiny.train("plain", **flags, chat_template="none", prompt_template="Q: {question}", temperature=0.5, top_k=9)
    tiny.train("chat", **flags, system_prompt="Hi", prompt_template="none")
    given = dict(model=["plain", "chat"], num_generations=2) | ({data: text_flags["data"]} if data else {})

    def starts(folder, **more):
        evaluate(given | more | dict(output_dir=folder))
        return {(row["model"], row["prompt"].split("What")[0]) for row in tiny.read_lines(f"{folder}/samples.jsonl")}

    capsys.readouterr()
    assert starts("own") == {("plain", "Q: "), ("chat", "[s]Hi[u]")}
    table = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    shown = ['prompt_template "Q: {question}" "none"', 'chat_template "none" -', "temperature 0.5 1.0", "top_k 9 0"]
    assert set(shown) <= set(table)
    assert starts("given", prompt_template="P: {question}") == {("plain", "P: "), ("chat", "[s]Hi[u]P: ")}


def test_other_data_keeps_the_templates_for_the_base_and_for_rejection_sampling(text_flags):
    tiny.train(
        "run", **text_flags, max_steps=0, chat_template="none", prompt_template="Q: {question}", stop=list("abc")
    )
    other = dict(data=text_flags["data"], reward_funcs=["random"])
    evaluate(other | dict(model=[text_flags["model"], "run"], temperature=0.0, output_dir="scores"))
    for file in ("scores/samples.jsonl", rejection_sample(other | dict(model="run"))):
        assert {row["prompt"][:3] for row in tiny.read_lines(file)} == {"Q: "}


def test_an_export_away_from_its_run_and_the_adapter_of_a_moved_run_are_asked_as_they_were(text_flags):
    tiny.train("first", **text_flags, max_steps=1, eval_every=0)
    flags = text_flags | dict(model="first", lora_rank=2, prompt_template="Q: {question}", max_steps=1, eval_every=0)
    tiny.train("run", **flags)
    shutil.copytree("run/model", "away/handed_over")
    os.rename("run", "moved")
    for i, model in enumerate(("away/handed_over", "moved/adapter")):
        evaluate(dict(model=model, eval_data=text_flags["data"], temperature=0.0, output_dir=f"scores{i}"))
    away, moved = (
        [(r["prompt"], r["completion"]) for r in tiny.read_lines(f"scores{i}/samples.jsonl")] for i in (0, 1)
    )
    assert away == moved and all(prompt.startswith("[u]Q: ") for prompt, _ in away)


@pytest.mark.parametrize("model, links", [("run", True), ("run/checkpoint/step-00000001", False), ("run/model", True)])
def test_a_run_that_trains_on_is_scored_at_the_step_that_is_named(model, links, text_flags, monkeypatch):
    tiny.train("run", **text_flags | dict(learning_rate=0.05, warmup_steps=0), max_steps=1, eval_generations=1)
    if model == "run":
        shutil.rmtree("run/model")
    flags, load_model = dict(model=[text_flags["model"], model], temperature=0.0), command.load_model
    evaluate(flags | dict(output_dir="quiet"))

    def after_more_steps(*args):
        tiny.train("run", resume=True, max_steps=3, prompts_per_step=3, num_generations=4, eval_generations=1)
        return load_model(*args)

    def no_link(*args):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(command, "load_model", after_more_steps)
    if not links:
        monkeypatch.setattr(os, "link", no_link)
    evaluate(flags | dict(output_dir="busy"))
    assert tiny.saved_steps("run") == ["step-00000003"]
    assert outputs("busy") == outputs("quiet") and outputs("busy")[0]["steps"] == [None, 1]


@pytest.mark.parametrize("output_dir", ["scores", None])
def test_the_same_command_goes_on_to_the_same_result(output_dir, text_flags, monkeypatch):
    training = text_flags | dict(lora_rank=2, dtype="bfloat16", eval_every=0, save_every=1, save_total_limit=None)
    tiny.train("run", **training, max_steps=2)
    shutil.rmtree("run/model")
    flags = dict(model=[text_flags["model"], "run/checkpoint/step-00000001"], eval_data=text_flags["data"], eval_size=6)
    flags |= dict(dtype="bfloat16", slots=4, num_generations=2)
    with monkeypatch.context() as patch:
        parts = count_parts(patch)
        evaluate(flags | dict(output_dir="whole"))
    assert len(parts) == 10
    flags["output_dir"] = output_dir
    for more in (1, 0, 3, 4):
        stopped(monkeypatch, more, flags)
    shutil.rmtree("run/checkpoint")
    parts = count_parts(monkeypatch)
    evaluate(flags)
    (folder,) = [output_dir] if output_dir else Path("runs").iterdir()
    assert len(parts) == 2 and outputs(folder) == outputs("whole") and ".unfinished" not in os.listdir(folder)


def test_it_does_not_go_on_with_other_flags_data_weights_or_code(text_flags, monkeypatch):
    shutil.copytree(text_flags["model"], "model")
    reward = tiny.user_file("stopped_reward.py", "def f(completions): return [1] * len(completions)")
    flags = dict(model="model", eval_data="data.jsonl", reward_funcs=[f"{reward}:f"], max_completion_length=2)
    flags |= dict(temperature=0.0, slots=10, output_dir="scores")
    stopped(monkeypatch, 1, flags)
    with pytest.raises(UserError, match="Choose another --output_dir"):
        evaluate(flags | dict(seed=1))
    for file, change, what in [
        ("data.jsonl", lambda old: old.replace(b"What", b"Which"), "data"), (reward, lambda old: old + b"\n#", "code"),
        ("model/model.safetensors", lambda old: old[:-8] + bytes(8), "model"),
    ]:  # fmt: skip
        Path(file).write_bytes(change(old := Path(file).read_bytes()))
        with pytest.raises(UserError, match=f"cannot go on with scores: the {what} "):
            evaluate(flags)
        Path(file).write_bytes(old)
    evaluate(flags | dict(slots=7))
    assert [row["group"] for row in tiny.read_lines("scores/samples.jsonl")] == list(range(30))


@pytest.mark.parametrize("file", ["model/model.safetensors", "checkpoint/step-00000001/policy.safetensors"])
def test_every_model_is_checked_before_any_is_scored(file, text_flags, monkeypatch):
    tiny.train("run", **text_flags, max_steps=1, eval_generations=1)
    os.truncate(path := Path("run", file), path.stat().st_size - 100)
    parts = count_parts(monkeypatch)
    with pytest.raises(UserError, match=f"cannot score {path.parent}"):
        evaluate(dict(model=[text_flags["model"], str(path.parent)]))
    assert not parts and not os.listdir("runs")


def test_problems_that_were_not_tried_are_in_the_headline(text_flags, capsys):
    long = tiny.write_lines("long.jsonl", [{"prompt": f"Q{i}" + "x" * 400 * (i > 0)} for i in range(10)])
    tiny.train("run", **text_flags, eval_data=long, max_steps=0)
    assert "| 9 held-out prompts were too long to try" in capsys.readouterr().out
    assert tiny.read_lines("run/metrics.jsonl")[0]["eval/not_tried"] == 9
    evaluate(dict(model="run", temperature=0.0, output_dir="scores"))
    assert "1 problems from long.jsonl, WITHOUT 9 of its 10 rows" in capsys.readouterr().out
    assert outputs("scores")[0]["not_tried"] == 9


def test_a_users_picture_is_not_replaced(text_flags):
    tiny.user_file("scores/pass_at_k.png", "mine")
    with pytest.raises(UserError, match=r"pass_at_k\.png is not ours"):
        evaluate(dict(model=text_flags["model"], eval_data=text_flags["data"], output_dir="scores"))


@pytest.mark.parametrize("changed", ["rewards.py", "--reward_funcs"])
def test_it_does_not_go_on_with_other_built_in_rewards_or_another_reward_model(changed, text_flags, monkeypatch):
    def save_judge():
        judge = AutoModelForSequenceClassification.from_pretrained(text_flags["model"], num_labels=1)
        judge.save_pretrained("judge"), tiny.save_tokenizer(Path("judge"))

    save_judge()
    flags = dict(model=text_flags["model"], eval_data="data.jsonl", reward_funcs=["./judge"], max_completion_length=2)
    flags |= dict(temperature=0.0, slots=10, output_dir="scores")
    stopped(monkeypatch, 1, flags)
    monkeypatch.setitem(command.OWN_CODE, "root/0/rewards.py", b"") if changed == "rewards.py" else save_judge()
    with pytest.raises(UserError, match=f"cannot go on with scores: {changed} has changed"):
        evaluate(flags)
