"""--config, the recipes, and TRL's names."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest

import tiny
import train
from plain_grpo import cli
from plain_grpo.config import Config
from plain_grpo.errors import UserError

RECIPES = sorted((tiny.ROOT / "recipes").glob("*.yaml"))


def from_yaml(text, **flags):
    return cli.resolve({"config": tiny.user_file("settings.yaml", text)} | flags)


def test_a_file_ranks_above_the_preset_and_below_the_flags():
    cfg = from_yaml("algo: dapo\nepsilon_high: 0.3\nepsilon: 0.1", epsilon=0.15)
    assert (cfg.dynamic_sampling, cfg.epsilon_high, cfg.epsilon) == (True, 0.3, 0.15)
    assert from_yaml("epsilon_high: 0.3", algo="dapo").epsilon_high == 0.3


def test_values_are_read_by_the_type_of_their_setting():
    cfg = from_yaml("learning_rate: 1e-6\nsystem_prompt: No\nstop: 007\ndelta: null\nreward_funcs: copy\nfsdp: yes")
    assert (cfg.learning_rate, cfg.system_prompt, cfg.stop, cfg.delta) == (1e-6, "No", ["007"], None)
    assert (cfg.reward_funcs, cfg.fsdp) == (["copy"], True)
    assert from_yaml("\ufeffchat_template_kwargs: {a: false}\r\n").chat_template_kwargs == {"a": False}


@pytest.mark.parametrize(
    "text, message",
    [("seed: 1\nlerning_rate: 1", "line 2.*Did you mean learning_rate"), ("max_steps: 1.5", "a whole number"),
     ("seed: 1\nseed: 2", "set twice"), ("- seed", "name: value"), ("seed: [", "not valid YAML"),
     ("save_steps: 5\nuse_vllm: true", "(?s)save_every.*not needed"), ("prompt_template: {question}", "quotes")],
)  # fmt: skip
def test_faults_in_a_file_are_named(text, message):
    with pytest.raises(UserError, match=message):
        from_yaml(text)


@pytest.mark.parametrize(
    "flag, advice",
    [("save_steps", "--save_every"), ("gradient_accumulation_steps", "--prompts_per_step"), ("dual", "")],
)
def test_no_far_fetched_guess(flag, advice):
    with pytest.raises(UserError, match=advice or "not a flag") as caught:
        cli.parse([f"--{flag}", "1"], None)
    assert "Did you mean" not in str(caught.value)


def test_trls_names_for_epochs_and_adam_work():
    flags = cli.parse("--num_train_epochs 1.5 --adam_beta1 0.8 --adam_beta2 0.9 --adam_epsilon 1e-6".split(), None)  # noqa: SIM905
    run = train.train(cli.resolve(flags | dict(prompts_per_step=3, num_generations=4, eval_every=0, device="cpu")))
    assert len(run.env.train) == 4 and run.step == 3  # two steps an epoch
    assert {(g["betas"], g["eps"]) for g in run.optimizer.param_groups} == {((0.8, 0.9), 1e-6)}
    assert tiny.train("capped", num_train_epochs=9.0, max_steps=1).step == 1


def test_the_manual_and_the_errors_account_for_all_that_trl_adds():
    from transformers import TrainingArguments
    from trl import GRPOConfig

    ours, common, theirs = ({f.name for f in dataclasses.fields(c)} for c in (Config, TrainingArguments, GRPOConfig))
    listed = set(re.findall(r"`(\w+)`", (tiny.ROOT / "docs" / "trl_and_verl.md").read_text()))
    assert theirs - common - listed == set()
    for name in theirs - common - ours:
        with pytest.raises(UserError, match="a name from TRL"):
            cli.resolve({name: 1})


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_runs_shrunk_and_repeats_from_its_config(recipe, checkpoints, tmp_path, monkeypatch):
    assert "# Source: " in recipe.read_text() and "been run" in recipe.read_text()
    tiny.user_file("sums/train.jsonl", "")
    for name in ("train", "test"):
        tiny.write_lines(f"sums/{name}.jsonl", [{"question": f"{name} {i}", "answer": f"#### {i}"} for i in range(6)])
    shutil.copytree(tiny.ROOT / "examples", "examples")
    own = cli.resolve({"config": str(recipe), "data": "sums"})
    shrunk = dict(
        config=str(recipe), model=str(checkpoints["qwen2"]), data="sums", eval_data="sums/test.jsonl", max_steps=2,
        prompts_per_step=4, max_completion_length=6, eval_generations=1, device="cpu", output_dir="run",
        reward_funcs=[*own.reward_funcs, "random"], mask_truncated_completions=False,  # so that there is a gradient
    )  # fmt: skip
    train.train(cli.resolve(shrunk))
    assert all(row["grad_norm"] > 0 for row in tiny.read_lines("run/metrics.jsonl") if "reward" in row)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    train.train(cli.resolve(dict(config="../run/config.json", output_dir="again")))
    assert tiny.results(Path("again")) == tiny.results(tmp_path / "run")


def test_there_are_recipes():
    assert {"dapo", "verl_grpo_lora", "r1_zero_dr_grpo"} < {path.stem for path in RECIPES}


def test_a_preset_replaces_the_objective_of_a_runs_config():
    tiny.train("run", algo="gspo", learning_rate=0.002, max_steps=1)
    cfg = cli.resolve(dict(config="run", algo="dapo"))
    assert (cfg.importance_sampling_level, cfg.epsilon_high, cfg.dynamic_sampling) == ("token", 0.28, True)
    assert cfg.learning_rate == 0.002


def test_another_chat_template_drops_the_files_variables():
    assert from_yaml("chat_template_kwargs: {a: 1}", chat_template="none").chat_template_kwargs is None


def test_every_list_setting_takes_one_value_from_a_program():
    for name, value in dict(report_to="none", stop="end", reward_funcs="copy", tools="mine.py:f").items():
        assert getattr(Config(**{name: value}), name) == [value]
