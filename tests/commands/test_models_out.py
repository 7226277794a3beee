"""Any checkpoint is a model, the best one is kept, and sample.py talks to them."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from plain_grpo.commands import sample, sft
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.commands.rejection_sample import rejection_sample
from plain_grpo.errors import UserError
from released.freeze import small_run

CPU = dict(device="cpu")


def weights(folder):
    return torch.cat([p.flatten() for p in tiny.theirs(folder).parameters()])


@pytest.mark.parametrize("kind", ["text", "lora", "toy", "toy with lora"])
def test_a_checkpoint_is_the_model_that_a_run_of_that_length_exports(kind, text_flags):
    task = {} if "toy" in kind else text_flags
    flags = task | dict(lora_rank=2 * ("lora" in kind), learning_rate=0.01)
    tiny.train("long", **flags, max_steps=3, save_every=1, save_total_limit=3)
    tiny.train("short", **flags, max_steps=2)
    shutil.rmtree("long/model")  # as in a run that is still going
    tiny.train("copy", **task | dict(model="long/checkpoint/step-00000002"), max_steps=0)
    tiny.assert_near(weights("copy/model"), weights("short/model"), 1e-7)
    table = evaluate(CPU | dict(model=["short", "long/checkpoint/step-00000002", "long"]))
    assert table["short"] == table["long/checkpoint/step-00000002"]
    assert [label for label in table if "paired" in label][-1] == "paired difference: long" and len(table) == 5


def test_the_other_commands_take_a_checkpoint(text_flags):
    tiny.train("run", **text_flags | dict(max_completion_length=30), stop=list("abcdefg"))
    model = dict(model="run/checkpoint/step-00000003")
    kept = rejection_sample(CPU | model)
    assert tiny.read_lines(kept) == tiny.read_lines(rejection_sample(CPU | dict(model="run/model")))
    assert sft.fine_tune(CPU | model | dict(data=str(kept), max_steps=1, max_completion_length=99)).step == 1


def test_a_released_checkpoint_is_a_model():
    shutil.copytree(tiny.ROOT / "tests" / "released" / "5017691" / "stopped", "old")
    (checkpoint,) = Path("old/checkpoint").iterdir()
    run, saved = small_run("new", model=str(checkpoint), max_steps=0), load_file(checkpoint / "policy.safetensors")
    assert all(torch.equal(p, saved[name]) for name, p in run.policy.named_parameters())
    with pytest.raises(UserError, match="another architecture"):  # that run had a smaller model than the toy task's
        tiny.train("other", model=str(checkpoint))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_best_model_is_kept_across_resumes(lora_rank, text_flags):
    source = """
        def peaks(random_seeds, trainer_state):
            return [(trainer_state.global_step in (2, 4)) + 0.1 * (1 + seed % 3) for seed in random_seeds]
    """
    flags = text_flags | dict(reward_funcs=[tiny.user_file("peaks.py", source) + ":peaks"], lora_rank=lora_rank)
    if lora_rank:  # unnamed, it gives no accuracy, and eval/reward decides
        flags["accuracy_reward"] = "peaks"
    for steps in (3, 5):
        tiny.train("run", **flags, max_steps=steps, eval_every=1, keep_best=True, resume=True)
    tiny.train("two", **flags, max_steps=2)
    assert json.loads(Path("run/best/plain_grpo.json").read_text())["step"] == 2
    assert torch.equal(weights("run/best"), weights("two/model"))
    assert not torch.equal(weights("run/best"), weights("run/model"))
    with pytest.raises(UserError, match="--eval_temperature was"):  # the accuracy to beat would mean something else
        tiny.train("run", **flags, max_steps=6, keep_best=True, resume=True, eval_temperature=1.0)


def test_sample_goes_on_after_a_line_that_it_cannot_answer(text_flags, monkeypatch, capsys):
    flags = CPU | dict(model=text_flags["model"], max_completion_length=4)
    expected = "".join(sample.load_answerer(flags)(prompt)[0] + "\n" for prompt in ("Hi", "Bye"))
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["grpo-sample", *tiny.command_line("", **flags)[3:]])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\ncaf\xe9\n" + b"x" * 400 + b"\nBye"), "utf-8"))
    sample.main()
    out, err = capsys.readouterr()
    assert out == expected and "line 2 is not answered: the prompt has a byte" in err
    assert "line 3 is not answered" in err and "context of 320 tokens" in err


@pytest.mark.parametrize("terminal, shown", [(True, "\\x1b[2J\\r\\x9bé\n"), (False, "\x1b[2J\r\x9bé\n")])
def test_sample_spells_escapes_out_only_on_a_terminal(terminal, shown, monkeypatch, capsys):
    monkeypatch.setattr(sample, "load_answerer", lambda flags: lambda prompt: [prompt])
    monkeypatch.setattr(sys, "argv", ["grpo-sample", "--prompt", "\x1b[2J\r\x9bé"])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    sample.main()
    assert capsys.readouterr().out == shown


def test_sample_cuts_the_draw_as_the_run_did(text_flags):
    tiny.train("run", **text_flags, top_k=2, top_p=0.01, max_steps=0)
    assert len(set(sample.load_answerer(CPU | dict(model="run", temperature=1.0, num_generations=3))("Hi"))) == 1


def test_sample_asks_as_the_run_did(text_flags):
    templates = dict(prompt_template="Q: {question}", system_prompt="Be brief.", stop=list("abcde"))
    tiny.train("run", **text_flags | templates, eval_generations=1)
    logged = tiny.read_lines("run/eval_samples.jsonl")[-3:]
    questions = [row["prompt"].removeprefix("[s]Be brief.[u]Q: ").removesuffix("[a]") for row in logged]
    Path(text_flags["data"]).unlink()
    line = tiny.command_line("plain_grpo.commands.sample", model="run")
    piped = subprocess.run(line, input="\n".join(questions).encode(), capture_output=True, check=True)
    assert piped.stdout.decode() == "".join(row["completion"] + "\n" for row in logged)
    assert len(set(sample.load_answerer(CPU | dict(model="run", temperature=1.0, num_generations=3))("Hi"))) == 3
