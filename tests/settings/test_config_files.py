"""--config, the recipes, and TRL's names."""

import dataclasses
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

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
     ("save_steps: 5\nuse_vllm: true", "(?s)line 2.*trl_and_verl.md"), ("prompt_template: {question}", "quotes")],
)  # fmt: skip
def test_faults_in_a_file_are_named(text, message):
    with pytest.raises(UserError, match=message):
        from_yaml(text)


@pytest.mark.parametrize("flag", ["save_steps", "gradient_accumulation_steps", "dual"])
def test_no_far_fetched_guess(flag):
    with pytest.raises(UserError, match="not a flag") as caught:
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
def test_each_recipe_says_its_source_and_whether_it_has_been_run(recipe):
    assert "# Source: " in recipe.read_text() and "been run" in recipe.read_text()


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_runs_shrunk_and_repeats_from_its_config(recipe, checkpoints, tmp_path, monkeypatch):
    tiny.user_file("sums/train.jsonl", "")
    for name in ("train", "test"):
        rows = [{"question": f"{name} {i}", "answer": f"#### {i}"} for i in range(6)]
        as_code = [row | {"text": row["question"], "test_list": ["assert f()"]} for row in rows]
        tiny.write_lines(f"sums/{name}.jsonl", as_code)
    shutil.copytree(tiny.ROOT / "examples", "examples")
    own = cli.resolve({"config": str(recipe), "data": "sums"})
    shrunk = dict(
        config=str(recipe), model=str(checkpoints["qwen2"]), data="sums", eval_data="sums/test.jsonl", max_steps=2,
        prompts_per_step=4, max_completion_length=6, eval_generations=1, device="cpu", output_dir="run",
        reward_funcs=[*own.reward_funcs, "random"], mask_truncated_completions=False,  # so that there is a gradient
        accuracy_reward="random",  # and so that dynamic sampling keeps a group
    )  # fmt: skip
    if own.reference_model:
        teacher = tiny.save_checkpoint(tmp_path / "teacher", "qwen2", num_hidden_layers=3)
        shrunk |= dict(reference_model=str(teacher), reward_funcs=["none"])
    train.train(cli.resolve(shrunk | dict(code_sandbox="none")))
    assert all(row["grad_norm"] > 0 for row in tiny.read_lines("run/metrics.jsonl") if "reward" in row)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    train.train(cli.resolve(dict(config="../run/config.json", output_dir="again", code_sandbox="none")))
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


@pytest.mark.parametrize(
    "text, message",
    [("stop: ####", "stop: '####'"), ("stop:\n  - end\n  - ####", "in quotes"), ("system_prompt: #1 rule", "comment"),
     ("system_prompt: End with #### and the number", "comment"), ("system_prompt: None", "null to have none.*'None'"),
     ("eval_data: none", "null to have none"), ("chat_template: None", "none to have none"),
     ("prompt_template: null", "none to have none"), ("stop: [a, null]", "in quotes"), (r"stop: \n\n", "line break"),
     (r'system_prompt: "Use \boxed{}"', "single quotes"), ("system_prompt: !be brief", "starts with !"),
     ("stop: Question:", "needs 'quotes'")],
)  # fmt: skip
def test_text_that_yaml_would_change_is_refused_with_the_quoting(text, message):
    with pytest.raises(UserError, match=message):
        from_yaml(text)


def test_quoted_text_and_ordinary_comments_are_read_as_written():
    cfg = from_yaml(r"""
        stop:  # three of them
          - '####'
          - "\n"
          - C#  # a language
        system_prompt: 'None'
        prompt_template: Put \boxed{} around {question}  # ours
        chat_template: none
        model:  # the task's
        delta: None
    """)
    assert (cfg.stop, cfg.system_prompt, cfg.chat_template) == (["####", "\n", "C#"], "None", "none")
    assert (cfg.prompt_template, cfg.model, cfg.delta) == (r"Put \boxed{} around {question}", None, None)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    tiny.user_file("home/x.jsonl", "{}")
    tiny.user_file("home/r.yaml", "data: ~/x.jsonl\noutput_dir: ~/run\nreward_funcs: [~/r.py:f]\nsystem_prompt: ~/a")
    cfg = cli.resolve(cli.parse(["--config=~/r.yaml", "--eval_data=~/x.jsonl"], None))
    assert (cfg.data, cfg.eval_data, cfg.output_dir) == (f"{home}/x.jsonl", f"{home}/x.jsonl", f"{home}/run")
    assert (cfg.reward_funcs, cfg.system_prompt) == ([f"{home}/r.py:f"], "~/a")


@pytest.mark.parametrize(
    "name, text, value, meaning",
    [("warmup_steps", "0.1", 0.1, dict(warmup_steps=0, warmup_ratio=0.1)),
     ("warmup_steps", "7.5", 7.5, dict(warmup_steps=7)), ("warmup_ratio", "null", None, dict(warmup_ratio=0)),
     ("lr_scheduler_type", "constant_with_warmup", "constant_with_warmup", dict(lr_scheduler_type="constant")),
     ("top_k", "null", None, dict(top_k=0)), ("max_grad_norm", "null", None, dict(max_grad_norm=0)),
     ("scale_rewards", "false", False, dict(scale_rewards="none")), ("max_steps", "-1", -1, {}),
     ("scale_rewards", "True", True, dict(scale_rewards="group"))],
)  # fmt: skip
def test_trls_values_in_a_file_as_a_flag_and_from_a_program(name, text, value, meaning):
    flags = cli.parse([f"--{name}", text], None)
    assert from_yaml(f"{name}: {text}") == cli.resolve(flags) == cli.resolve({name: value}) == cli.resolve(meaning)


def test_a_fraction_warms_up_as_long_as_in_transformers():
    from transformers import TrainingArguments

    cfg = from_yaml("warmup_steps: 0.1\nmax_steps: 33\nnum_iterations: 1")
    reached = next(n for n in range(33) if train.learning_rate(n, cfg) == cfg.learning_rate) + 1
    assert reached == TrainingArguments.get_warmup_steps(SimpleNamespace(warmup_steps=0.1), 33) == 4


def test_no_limit_keeps_every_checkpoint():
    tiny.train("run", config=tiny.user_file("r.yaml", "save_total_limit: null\nsave_every: 1"))
    assert len(tiny.saved_steps("run")) == 3


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 20))
DEEP = '{"a": ' * 5000 + "1" + "}" * 5000


@pytest.mark.parametrize(
    "text, message",
    [(BOMB + "chat_template_kwargs: {a: *a19}", "without aliases"), ("stop: &a [*a]", "must be text"),
     (f"seed: {'1' * 400}", "a finite number"), ("#" * 100_001, "100,000 characters"),
     ("stop: " + "[" * 5000, "32 levels"), (f"chat_template_kwargs: {DEEP}", "32 levels"),
     (f'{{"plain_grpo_format": 1, "stop": {DEEP}}}', "32 levels"),
     (f'{{"plain_grpo_format": 1, "stop": {"[" * 600}{"]" * 600}}}', "32 levels")],
    ids=lambda text: text[:24],
)  # fmt: skip
def test_a_file_that_unfolds_without_end_is_refused_at_a_limit(text, message):
    with pytest.raises(UserError, match=message):
        from_yaml(text)


def test_the_limit_on_nesting_is_the_same_for_a_flag_and_a_file():
    def as_a_flag(text):
        return cli.resolve(cli.parse(["--chat_template_kwargs", text], None))

    for read in (as_a_flag, lambda text: from_yaml(f"chat_template_kwargs: {text}")):
        assert read('{"a": ' * 32 + "1" + "}" * 32).chat_template_kwargs
        for depth in (33, 600, 5000):
            with pytest.raises(UserError, match="32 levels"):
                read('{"a": ' * depth + "1" + "}" * depth)
    assert from_yaml("stop: &texts [a, b]\nchat_template_kwargs: {x: *texts}").chat_template_kwargs == {"x": ["a", "b"]}
