"""Flags, their order of precedence, refusals and notices."""

import re
import subprocess
import sys
from dataclasses import fields

import pytest

import grpo
import tiny
import train
from plain_grpo import cli
from plain_grpo.checks import check_training, notices
from plain_grpo.config import Config
from plain_grpo.errors import UserError


def resolved(line):
    return cli.resolve(cli.parse(line.split(), None))


def test_base_then_task_then_preset_then_flags():
    assert (Config().beta, resolved("").beta, resolved("--algo grpo").beta) == (0, 0.005, 0.04)
    cfg = resolved("--epsilon 0.1 --algo dr_grpo")
    assert (cfg.beta, cfg.epsilon, cfg.epsilon_high, cfg.learning_rate) == (0, 0.1, None, resolved("").learning_rate)
    cfg = resolved("--algo gspo --loss_type cispo")
    assert (cfg.surrogate, cfg.aggregation, cfg.importance_sampling_level) == ("cispo", "token_mean", "sequence")


def test_spellings():
    cfg = resolved("--max-steps=7 --fsdp --algo dapo --no-dynamic-sampling --no_bessel --reward_weights -1 2")
    assert (cfg.max_steps, cfg.fsdp, cfg.dynamic_sampling, cfg.bessel) == (7, True, False, False)
    assert cfg.reward_weights == [-1, 2]


def test_the_launcher_and_the_data_choose_the_task(tmp_path, monkeypatch):
    (tmp_path / "a.csv").touch()
    tasks = lambda: [resolved(line).task for line in ("", "--task copy", "--data .", "--data a.csv")]  # noqa: E731
    assert tasks() == ["copy", "copy", "file", "file"]
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert tasks() == ["gsm8k", "copy", "file", "file"]
    assert resolved("").model == "Qwen/Qwen2.5-0.5B-Instruct"


@pytest.mark.parametrize(
    "line, message",
    [
        ("--lerning_rate 1", "Did you mean --learning_rate"), ("--algo dapoo", "Did you mean dapo"),
        ("--max_steps x", "max_steps"), ("--beta nan", "finite"), ("--slots 0", "above 0"), ("--top_p 2", "at most 1"),
        ("--epsilon -1", "at least 0"), ("--data nowhere.csv", "does not exist"), ("--temperature 0", "greedy"),
        ("--top_p 0.9", "needs --top_k"), ("--num_generations 1", "every advantage 0"),
        ("--kl_estimator k1", "gradient of 0"),
        ("--algo remax --num_generations 1 --dynamic_sampling", "drop every group"), ("--minibatches 999", "more than"),
        ("--loss_type grpo --aggregation constant", "Drop one"), ("--delta 1.1", "upper clip"),
        ("--resume", "output_dir"),
        ("--lora_rank 2 --reference_reset_every 2", "frozen base"), ("--reward_funcs corect", "Did you mean correct"),
        ("--reward_weights 1 2", "2 values"), ("--max_completion_length 4", "5 or more"),
        ("--task file", "no problems"),
    ],
)  # fmt: skip
def test_refusals_come_before_anything_is_written(line, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train.train(resolved(line))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line, message",
    [("--num_iterations 1", "--epsilon_high: with one update"), ("--beta 0 --kl_in reward", "--kl_in: --beta is 0"),
     ("--surrogate cispo", "does not clip"), ("--cispo_cap 2", "not cispo")],
)  # fmt: skip
def test_a_setting_without_effect_gets_one_line(line, message):
    (notice,) = notices(resolved(line))
    assert message in notice and "\n" not in notice


@pytest.mark.parametrize("name", grpo.PRESETS)
def test_presets_pass_their_own_checks(name):
    ratio_free = grpo.PRESETS[name].get("surrogate") == "reinforce"
    check_training(cfg := resolved(f"--algo {name} --num_iterations {1 if ratio_free else 2}"))
    assert notices(cfg) == []


@pytest.mark.parametrize("line", ["--algo rloo", "--algo remax --num_iterations 1 --minibatches 2"])
def test_reinforce_off_policy_gets_a_notice(line):
    assert any("only the first update" in notice for notice in notices(resolved(line)))


def test_help_is_grouped_and_shows_every_flag_with_its_default(capsys):
    with pytest.raises(SystemExit):
        cli.parse(["--help"], train.__doc__)
    text = capsys.readouterr().out
    assert all(re.search(rf"^  --{field.name}\b", text, re.MULTILINE) for field in fields(Config))
    assert "\noptimizer:\n" in text and "(default: 1e-06; copy:" in " ".join(text.split())


def test_a_mistake_ends_with_a_message_and_no_traceback():
    done = tiny.command("train.py", "--max_step", "3", fails=True)
    assert done.stderr.startswith("error: --max_step is not a flag") and "Traceback" not in done.stderr


def test_imports_do_no_work_and_extras_stay_out():
    extras = {"transformers", "matplotlib", "wandb", "tensorboard", "pyarrow"}
    code = f"import sys, train; print(*{extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_ranks_do_not_fall_back_to_the_cpu_when_cuda_cannot_start(monkeypatch):
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(UserError, match=r"driver.*--device cpu"):
        tiny.train("refused", task="copy", device="auto")
    assert tiny.train("asked_for", task="copy", device="cpu").step == 3


def test_a_repeated_flag_drops_nothing_unsaid(capsys):
    cfg = resolved(
        "--reward_funcs copy --reward_weights 1 --stop a b --reward_funcs random --reward_weights 1 --stop c"
    )
    assert (cfg.reward_funcs, cfg.reward_weights, cfg.stop) == (["copy", "random"], [1, 1], ["a", "b", "c"])
    assert resolved("--seed 1 --seed 1").seed == 1 and not capsys.readouterr().out
    assert resolved("--seed 1 --seed 2").seed == 2 and "--seed is given 2 times" in capsys.readouterr().out


def test_the_help_starts_with_the_objective_and_describes_every_flag(capsys):
    with pytest.raises(SystemExit):
        cli.parse(["--help"], None)
    flags = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  --")]
    assert flags[:3] == ["--algo", "--loss_type", "--baseline"] and flags.index("--beta") < flags.index("--model")
    assert all(comment for _, comment in cli.comments(Config).values())
