"""Which rows a run trains on, and which it is scored on."""

import gzip
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import tiny
from plain_grpo import cli
from plain_grpo.commands.evaluate import evaluate
from plain_grpo.commands.rejection_sample import rejection_sample
from plain_grpo.errors import UserError
from plain_grpo.run import migrations
from plain_grpo.tasks import splits
from plain_grpo.tasks.tokenized import load_environment


def folder_of(*names, rows=2):
    for name in names:
        path = Path("set", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        tiny.write_lines(path, [{"question": f"{name} {i}", "answer": i} for i in range(rows)])
        if name.endswith(".gz"):
            path.write_bytes(gzip.compress(path.read_bytes()))
    return "set"


def load(**flags):
    return splits.load(cli.resolve(flags))


def environment(**flags):
    return load_environment(cli.resolve(flags), torch.device("cpu"))


def asked(problems):
    return [problem.row["prompt"] for problem in problems]


def files_of(rows):
    return sorted({row["prompt"].split()[0] for row in rows})


def test_your_own_train_and_test_files_are_not_gsm8k():
    cfg = cli.resolve({"data": folder_of("train.jsonl", "test.jsonl")})
    assert (cfg.task, cfg.prompt_template, cfg.reward_funcs) == ("file", "auto", ["correct"])
    assert cli.resolve({"data": "set", "task": "gsm8k"}).prompt_template == "boxed"


def test_gsm8ks_own_files_are_gsm8k():
    assert cli.resolve({"data": str(tiny.gsm8k_folder())}).task == "gsm8k"


@pytest.mark.parametrize(
    "train, test",
    [
        (["train.jsonl"], ["test.jsonl"]),
        (["Training.jsonl"], ["dev.jsonl.gz"]),
        (["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"], ["validation-00000-of-00001.jsonl"]),
        (["train/a.jsonl", "train/contest.jsonl"], ["test/a.jsonl"]),
        (["math_train.jsonl"], ["math_test.jsonl"]),
        (["a.jsonl", "latest.jsonl"], []),
    ],
)
def test_plain_split_names_decide(train, test):
    task = load(data=folder_of(*train, *test), eval_every=0)
    assert (files_of(task.train), files_of(task.test)) == (train, test)


@pytest.mark.parametrize(
    "plain, doubtful",
    [("train.jsonl", name) for name in ("testset.jsonl", "holdout.jsonl", "evaluation.jsonl", "extra.jsonl")]
    + [("test.jsonl", "train_with_test_cases.jsonl"), ("a.jsonl", "held_out.jsonl"), ("a.jsonl", "train/test.jsonl")],
)
def test_a_doubtful_name_is_refused_and_listed(plain, doubtful):
    with pytest.raises(UserError, match=f"(?s)cannot tell the split.*\n  {doubtful}"):
        load(data=folder_of(plain, doubtful))


@pytest.mark.parametrize("copy", ["a.jsonl.gz", "a.json", "a (1).jsonl"])
def test_a_file_is_not_read_twice(copy):
    content = Path(folder_of("a.jsonl", "b.jsonl"), "a.jsonl").read_bytes()
    Path("set", copy).write_bytes(
        gzip.compress(content) if copy.endswith(".gz") else content + b"\n" * ("(" not in copy)
    )
    with pytest.raises(UserError, match="the same rows twice") as refusal:
        load(data="set")
    assert set(str(refusal.value).split("\n  ")[1:]) == {"a.jsonl", copy}


def twins():
    forms = ("What is {} + 1?", " What  is\u00a0{}+1?\r\n")
    return tiny.write_lines("d.jsonl", [{"prompt": form.format(i), "answer": i} for form in forms for i in range(20)])


def test_rows_that_differ_in_white_space_are_one_problem():
    task = load(data=twins(), eval_size=5)
    held, trained = ({row["answer"] for row in rows} for rows in (task.test, task.train))
    assert (len(task.test), len(task.train), len(held), held & trained) == (5, 30, 5, set())


def test_with_an_environment_a_problem_is_the_whole_row():
    data = tiny.write_lines("d.jsonl", [{"prompt": "Play.", "board": i % 20} for i in range(40)])
    task = load(data=data, environment_factory=tiny.user_file("game.py", "class Game: ...") + ":Game")
    held, trained = ({row["board"] for row in rows} for rows in (task.test, task.train))
    assert (len(held), len(task.train), held & trained) == (2, 36, set())


def test_rows_that_are_also_held_out_leave_the_training_set(text_flags, capsys):
    system = {"role": "system", "content": "Be brief."}
    prompts = ["What is 0?\n", [system, {"role": "user", "content": "What is 4?"}], "New?"]
    held_out = tiny.write_lines("e.jsonl", [{"prompt": prompt, "answer": 1} for prompt in prompts])
    env = environment(**text_flags, eval_data=held_out)
    questions = [row["question"] for row in tiny.read_lines(text_flags["data"])]
    assert asked(env.train) == questions[1:4] + questions[5:] and len(env.test) == 3
    assert "left out 2 of 30 training rows" in capsys.readouterr().err
    with pytest.raises(UserError, match="all 30 training rows are also held out"):
        environment(**text_flags, eval_data=text_flags["data"])


def test_the_toy_task_is_scored_on_what_it_trains_on():
    env = environment()
    assert env.train and asked(env.train) == asked(env.test)


@pytest.mark.parametrize("task", ["file", "gsm8k"])
def test_keep_best_chooses_by_a_slice_of_the_training_set(task, text_flags):
    flags = text_flags | dict(data=folder_of("train.jsonl", "test.jsonl", rows=30), task=task, prompt_template="none")
    plain, best = environment(**flags), environment(**flags, keep_best=True)
    assert not plain.final_test and asked(best.final_test) == asked(plain.test) == [
        f"test.jsonl {i}" for i in range(30)
    ]
    assert len(best.test) == 3 and sorted(asked(best.test + best.train)) == sorted(asked(plain.train))


def test_keep_best_may_choose_by_a_validation_split(text_flags):
    env = environment(**text_flags | dict(data=folder_of("train.jsonl", "validation.jsonl")), keep_best=True)
    assert (len(env.train), asked(env.test), env.final_test) == (2, ["validation.jsonl 0", "validation.jsonl 1"], [])


def test_a_run_with_a_slice_for_best_resumes_exactly_and_keeps_its_slice(text_flags, tmp_path):
    flags = text_flags | dict(data=folder_of("train.jsonl", "test.jsonl", rows=10), eval_every=1, eval_generations=1)
    tiny.train("whole", **flags, keep_best=True, max_steps=2)
    for steps in (1, 2):
        tiny.train("parts", **flags, keep_best=True, max_steps=steps, resume=True)
    weights = [Path(run, "model", "model.safetensors").read_bytes() for run in ("whole", "parts")]
    assert weights[0] == weights[1]
    with pytest.raises(UserError, match="--keep_best was True and is now False"):
        tiny.train("parts", **flags, keep_best=False, resume=True)


def test_later_commands_score_the_test_split_and_leave_the_slice_alone(text_flags):
    seen = []

    def spy(prompts):
        seen.extend(prompts)
        return [1] * len(prompts)

    flags = text_flags | dict(data=folder_of("train.jsonl", "test.jsonl", rows=10), keep_best=True, eval_generations=1)
    env = tiny.train("run", **flags, max_steps=1).env
    evaluate(dict(model=["run"], reward_funcs=[spy], temperature=0.0, device="cpu"))
    assert set(seen) == set(asked(env.final_test)) and len(env.final_test) == 10
    seen.clear()
    with suppress(UserError):  # that no completion was finished
        rejection_sample(dict(model="run", reward_funcs=[spy], num_generations=1, device="cpu"))
    assert set(seen) == set(asked(env.train)) and len(env.train) == 9
    with suppress(UserError):
        rejection_sample(dict(model="run", reward_funcs=[spy], num_generations=1, device="cpu", eval_every=0))
    assert len(set(seen)) == 10


def test_no_recipe_chooses_best_by_the_problems_that_it_reports():
    for recipe in (tiny.ROOT / "recipes").glob("*.yaml"):
        assert not {"keep_best", "eval_data"} <= {line.partition(":")[0] for line in recipe.read_text().splitlines()}


def test_the_slice_does_not_depend_on_which_rows_the_rewards_can_use():
    rows = [{"prompt": f"Q{i}", "answer": "" if i % 7 == 0 else i} for i in range(100)]
    flags = dict(data=tiny.write_lines("d.jsonl", rows), eval_size=20)
    scored, unscored = load(**flags), load(**flags, reward_funcs=[])
    assert (len(scored.train + scored.test), len(unscored.train + unscored.test)) == (85, 100)
    assert scored.test == [row for row in unscored.test if row["answer"]]


def test_a_stored_run_keeps_the_split_of_the_first_rules(text_flags, capsys, rules):
    """The expected values are what commit 317c50c gives."""
    rules(1)
    task = load(data=twins(), eval_size=5)
    assert ([row["answer"] for row in task.test], len(task.train)) == (["11", "7", "4", "4", "3"], 35)
    task = load(data=folder_of("train.jsonl", "holdout.jsonl", "train_with_test_cases.jsonl"))
    assert (files_of(task.train), files_of(task.test)) == (
        ["holdout.jsonl", "train.jsonl"],
        ["train_with_test_cases.jsonl"],
    )
    env = environment(**text_flags | dict(data="set"), keep_best=True)
    assert (len(env.train), len(env.test), env.final_test) == (4, 2, [])
    assert len(environment(**text_flags, eval_data=text_flags["data"]).train) == 30
    assert "overlap: 30 of 30" in capsys.readouterr().err


def test_a_stored_run_that_took_a_folder_for_gsm8k_resumes_with_its_command(text_flags):
    flags = text_flags | dict(data=folder_of("train.jsonl", "test.jsonl", rows=10), keep_best=True, eval_generations=1)
    migrations.follow({})  # until this run ends
    tiny.train("run", **flags, task="gsm8k", max_steps=1)
    run = tiny.train("run", **flags, max_steps=2, resume=True)
    assert (run.step, run.cfg.task, len(run.env.train), run.env.final_test) == (2, "gsm8k", 10, [])
