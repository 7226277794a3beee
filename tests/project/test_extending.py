"""The recipes of docs/extending.md, applied to a copy of the source as they are written."""

import ast
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import tiny
from examples.countdown_task import countdown
from plain_grpo.logs.comparison import differences, experiments

*SECTIONS, FROM_A_PROGRAM = (tiny.ROOT / "docs" / "extending.md").read_text().split("\n## ")[1:]
HINT, REPLAY = (section for section in SECTIONS if section.startswith("Changing how training samples"))
SWEEP = SECTIONS[-1]
RECIPES = [section for section in SECTIONS if "```" in section and section not in (HINT, SWEEP)]


def apply(recipe, fork):
    for words, code in re.findall(r"((?:Create|Put above|Replace) `[^:]*):\n\n```python\n(.*?)```", recipe, re.DOTALL):
        *table, name = re.findall(r"`(.*?)`", words)
        if words.startswith("Create"):
            (fork / name).write_text(code)
            continue
        if words.startswith("Replace"):
            source = (fork / name).read_text()
            function = re.search(rf"^def {table[0]}\(.*?\n(?=\n\n\S)", source, re.MULTILINE | re.DOTALL)[0]
            (fork / name).write_text(source.replace(function, code))
            continue
        source, entry = (fork / name).read_text(), re.search(r"Add `(.*?)` to that dictionary", recipe)[1]
        found = re.search(rf"^{table[0]}(: .*)? = {{", source, re.MULTILINE)
        (fork / name).write_text(f"{source[: found.start()]}{code}{found[0]}{entry},{source[found.end() :]}")
    return re.search(r"(?:```sh\n|run `)python ([^`\n]*)", recipe)[1].split()


def check_family(command, folder):
    from transformers import AutoTokenizer

    tokenizer, chat = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "9 + 9?"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = tiny.theirs(folder).generate(ids, max_new_tokens=12, suppress_tokens=range(tiny.N_IDS, tiny.VOCAB))
    line = [sys.executable, *command, "--model", folder, "--prompt", "9 + 9?", "--max_completion_length", "12"]
    answer = subprocess.run(line, check=True, capture_output=True, timeout=120).stdout.decode()
    assert answer.strip() and answer == tokenizer.decode(expected[0, ids.shape[1] :]) + "\n"


def test_a_loop_of_your_own(capsys):
    exec(re.search(r"```python\n(.*?)```", FROM_A_PROGRAM, re.DOTALL)[1], {})
    assert re.findall(r"^(\d) \d+ right$", capsys.readouterr().out, re.MULTILINE) == ["1", "2", "3"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [HINT, REPLAY], ids=["hint", "replay"])
def test_a_sampling_edit_gives_one_run_on_any_ranks_and_resumes_exactly(recipe, tmp_path, text_flags, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tiny.fork(tmp_path)))
    apply(recipe, tmp_path)
    assert len(re.search(r"```python\n(.*?)```", recipe, re.DOTALL)[1].splitlines()) < 30
    flags = dict(
        task="file" if recipe == HINT else "copy", max_steps=8, num_generations=8, eval_generations=4, log_samples=-1
    )
    if recipe == HINT:
        rare = "def rare(completion_ids): return [float(ids[0] % 8 == 0) for ids in completion_ids]"
        flags |= text_flags | dict(reward_funcs=tiny.user_file("rare.py", rare) + ":rare")

    def run(folder, **more):
        tiny.command(str(tmp_path / "train.py"), **flags | more, output_dir=folder)
        return tiny.results(tmp_path / folder), tiny.read_lines(tmp_path / folder / "samples.jsonl")

    whole, samples = run("whole")
    edited = [s for s in samples if "Hint:" in s["prompt"] or s.get("replayed")]
    assert 0 < len(edited) < len(samples) and max(s["step"] for s in edited) > 4
    assert not any("Hint:" in s["prompt"] for s in tiny.read_lines(tmp_path / "whole" / "eval_samples.jsonl"))

    run("split", max_steps=4, eval_every=0, hold_out=True)
    resumed, _ = run("split", resume=True, eval_every=50)
    assert resumed.pop("metrics") == whole.pop("metrics")[1:] and resumed == whole

    _, on_two = run("two", ranks=2)
    assert [(s["completion_ids"], s["advantage"]) for s in on_two] == [
        (s["completion_ids"], s["advantage"]) for s in samples
    ]
    weights = [load_file(tmp_path / folder / "model" / "model.safetensors") for folder in ("whole", "two")]
    tiny.assert_near(*(torch.cat([w.flatten() for w in of_run.values()]) for of_run in weights), 1e-3)


@pytest.mark.slow
def test_the_sweep(tmp_path):
    done = subprocess.run([sys.executable, *apply(SWEEP, tmp_path)], check=True, capture_output=True, text=True)
    final = ast.literal_eval(done.stdout.splitlines()[-1])
    assert [len(seeds) for seeds in final.values()] == [3, 3, 3] and min(map(min, final.values())) > 0.7
    assert len((tmp_path / "sweep.py").read_text().splitlines()) <= 15 and (tmp_path / "sweep.pdf").stat().st_size
    folders = sorted((tmp_path / "runs" / "sweep").iterdir())
    assert differences([seeds[0] for seeds in experiments(folders)]) == ["algo=dapo", "algo=dr_grpo", "algo=grpo"]
    for folder in folders:
        assert 60_000 <= tiny.read_lines(folder / "metrics.jsonl")[-2]["total_tokens"] < 66_000


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.split(":")[0])
def test_a_recipe(recipe, tmp_path, checkpoints):
    tiny.fork(tmp_path)
    if recipe.startswith("A new family"):
        words = apply(recipe, tmp_path)
        folder = tiny.save_checkpoint(tmp_path / "tiny", "seed_oss", head_dim=16)
        return check_family(words[: words.index("--model")], folder)
    line = [sys.executable, *apply(recipe, tmp_path), "--output_dir", "run", "--device", "cpu"]
    if "--task" in line:
        line += ["--model", checkpoints["llama"], *"--max_steps 1 --max_completion_length 8 --eval_size 4".split()]  # noqa: SIM905
    subprocess.run(line, check=True, timeout=120)
    rows = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    if "--task" in line:
        assert rows[1]["rewards/countdown/mean"] == 0
        answers = [f"<answer>{x}</answer>" for x in ("7 + 2 - 5", "4", "7+2+5", "2+2")]
        assert countdown(answers, [[2, 5, 7]] * 4, [4] * 4) == [1, 0, 0, 0]
    else:
        assert rows[-1]["eval/accuracy"] > 0.7
