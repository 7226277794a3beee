"""A resumed run has its own settings, its own code and all of its optimizer's state."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import tiny
import train
from plain_grpo import cli, files, interrupt
from plain_grpo.commands import sft
from plain_grpo.errors import UserError
from plain_grpo.run import lifecycle
from plain_grpo.selection import SELECTIONS

RUN, WHOLE = Path("run"), Path("whole")


def resolved(line):
    return cli.resolve(cli.parse(line.split(), None))


def stop(monkeypatch, updates, start):
    with monkeypatch.context() as patch, pytest.raises(interrupt.Interrupted):
        tiny.signal_at_update(patch, updates, signal.SIGTERM)
        start()


@pytest.mark.parametrize(
    "flags",
    [dict(algo="dapo", epsilon=0.1, mask_truncated_completions=False, warmup_steps=0.5, reward_weights=[3.0]),
     dict(sampler_lag=1, tis_cap=None, loss_type="cispo", lr_scheduler_type="linear", lora_rank=2),
     dict(algo="bnpo", microbatch_tokens=40)],
    ids=str,
)  # fmt: skip
def test_the_folder_is_enough_from_anywhere_and_no_kept_checkpoint_goes(flags, text_flags, tmp_path, monkeypatch):
    flags = text_flags | flags | dict(data="data.jsonl", max_steps=4, save_every=1, save_total_limit=5)
    tiny.train(WHOLE, **flags)
    stop(monkeypatch, 2, lambda: tiny.train(RUN, **flags))
    before = tiny.saved_steps(RUN)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    train.train(resolved("--output_dir ../run --resume"))
    assert tiny.results(tmp_path / RUN) == tiny.results(tmp_path / WHOLE)
    assert len(before) > 1 and set(before) < set(tiny.saved_steps(tmp_path / RUN))


def test_the_machines_settings_wait_for_the_device_and_flags_still_count():
    tiny.train(RUN, max_steps=1, slots=3, microbatch_tokens=50, sampler_lag=1, reward_weights=[2.0], log_samples=2)
    tiny.edit_json(RUN / "config.json", device="cuda", sampler_ranks=1, merge_lora=True, code_sandbox="none")
    cfg = resolved("--output_dir run --resume --reward_funcs copy --max_steps 7")
    assert (cfg.slots, cfg.microbatch_tokens, cfg.merge_lora, cfg.device) == (None, None, None, "cpu")
    assert (cfg.sampler_ranks, cfg.sampler_lag, cfg.code_sandbox) == (0, 1, "bubblewrap")
    assert (cfg.reward_weights, cfg.log_samples, cfg.max_steps) == ([2.0], 2, 7)
    recipe = tiny.user_file("recipe.yaml", "output_dir: run\nresume: true\nlog_samples: 4")
    assert (cfg := resolved(f"--config {recipe}")).log_samples == 4 and cfg.reward_weights == [2.0]
    with pytest.raises(UserError, match="--algo was None and is now dapo"):
        train.train(resolved("--output_dir run --resume --algo dapo"))


def test_the_length_may_change_between_steps_and_epochs():
    flags = dict(prompts_per_step=2, num_generations=4, eval_every=0, output_dir="run", num_train_epochs=1.0)
    assert train.train(cli.resolve(flags)).step == 2
    for more, steps in (("", 2), ("--max_steps 3", 3), ("", 3), ("--num_train_epochs 2", 4), ("", 4)):
        assert train.train(resolved(f"--output_dir run --resume {more}")).step == steps
    assert json.loads((RUN / "config.json").read_text())["num_train_epochs"] == 2


def test_sft_needs_only_its_folder_too(text_flags, monkeypatch):
    data = tiny.write_lines("sft.jsonl", [{"prompt": f"Q{i}", "completion": "A"} for i in range(8)])
    flags = dict(model=text_flags["model"], data=data, max_completion_length=4, prompts_per_step=2, learning_rate=0.01)
    flags |= dict(save_every=1, save_total_limit=9)
    sft.fine_tune(flags | dict(output_dir="whole"))
    stop(monkeypatch, 1, lambda: sft.fine_tune(flags | dict(output_dir="run")))
    sft.fine_tune(dict(output_dir="run", resume=True))
    assert tiny.results(RUN) == tiny.results(WHOLE) and len(tiny.saved_steps(RUN)) == 4
    assert sft.fine_tune(dict(output_dir="run", resume=True, num_train_epochs=1.5)).step == 6
    with pytest.raises(UserError, match="a run of grpo-sft"):
        resolved("--output_dir run --resume")


def test_a_released_run_keeps_its_settings_and_says_that_fixes_apply(capsys):
    from released.freeze import small_run

    shutil.copytree(tiny.ROOT / "tests" / "released" / "5017691" / "stopped", RUN)
    cfg = resolved("--output_dir run --resume")
    assert (cfg.sampler_refresh_every, cfg.tis_cap, cfg.reward_funcs) == (3, None, ["copy", "random"])
    small_run(RUN)
    assert "an earlier release made this run" in capsys.readouterr().out
    tiny.train("new", max_steps=1)
    assert [json.loads(Path(run, "config.json").read_text())["split_rules"] for run in (RUN, "new")] == [1, 3]


def test_a_stale_sampler_is_corrected_unless_that_was_turned_off():
    for stale in ("--sampler_lag 1", "--sampler_ranks 1", "--sampler_refresh_every 2 --algo dapo"):
        assert [resolved(f"{stale} {cap}").tis_cap for cap in ("", "--tis_cap 3", "--tis_cap none")] == [2, 3, None]
    tiny.train("fresh", max_steps=1)
    tiny.train("off", max_steps=1, sampler_lag=1, tis_cap=None)
    assert resolved("--config fresh").tis_cap is None and resolved("--config fresh --sampler_lag 1").tis_cap == 2
    assert resolved("--config off").tis_cap is None and resolved("--output_dir off --resume").tis_cap is None
    for word in ("null", "none"):
        assert resolved("--config " + tiny.user_file("r.yaml", f"sampler_lag: 1\ntis_cap: {word}")).tis_cap is None


# ---------------------------------------------------------------------------------------------------------------------

CODE = """
from toy_copy_task import defaults, load
def reward(completions): return [len(c) for c in completions]
def select(group, notes): return group
def reply(completion, turn): return None
def tool(text: str) -> str:
    '''Echo.

    Args:
        text: Any text.
    '''
    return text
class World:
    def reset(self, **row): return None
"""


@pytest.mark.parametrize(
    "setting, name",
    [("reward_funcs", ":reward"), ("task", ""), ("selection", ":select"), ("interaction", ":reply"),
     ("tools", ":tool"), ("environment_factory", ":World")],
)  # fmt: skip
def test_edited_code_is_refused_by_name_until_it_is_accepted(setting, name, text_flags):
    file = Path(tiny.user_file(f"edited_{setting}.py", CODE))
    flags = ({} if setting == "task" else text_flags) | {setting: f"{file}{name}"}
    if setting in ("tools", "environment_factory"):
        from trl.chat_template_utils import qwen2_5_chat_template

        folder = tiny.save_checkpoint(Path("calling"), max_position_embeddings=2048)
        tiny.save_tokenizer(folder, chat=qwen2_5_chat_template.replace("<|im_end|>", "<eos>"))
        flags["model"] = str(folder)
    tiny.train(RUN, **flags, max_steps=1, eval_every=0)
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    train.train(resolved("--output_dir run --resume --max_steps 2"))
    file.write_text(CODE + "EDITED = True\n")
    before = tiny.results(RUN)
    with pytest.raises(UserError, match=rf"{file} \(--{setting}\).*--accept_edits"):
        train.train(resolved("--output_dir run --resume --max_steps 3"))
    assert tiny.results(RUN) == before
    train.train(resolved("--output_dir run --resume --max_steps 3 --accept_edits"))
    assert not train.train(resolved("--output_dir run --resume --max_steps 4")).cfg.accept_edits


def test_an_edit_to_an_imported_neighbour_counts_and_to_another_does_not():
    used, unused = (Path(tiny.user_file(f"{name}.py", "N = 1")) for name in ("used_by_edits", "unused_by_edits"))
    tiny.user_file("uses.py", "import used_by_edits\ndef f(completions): return [used_by_edits.N] * len(completions)")
    tiny.train(RUN, reward_funcs=["uses:f"], max_steps=1)
    unused.write_text("N = 2")
    tiny.train(RUN, max_steps=2, resume=True)
    used.write_text("N = 2")
    with pytest.raises(
        UserError, match=r"edits to \S+/used_by_edits\.py \(--reward_funcs\), which was \w+ and is now \w+\."
    ):
        tiny.train(RUN, resume=True)


def test_so_does_an_edit_to_a_module_of_its_package():
    tiny.user_file("edited_package/__init__.py", "")
    helper = Path(tiny.user_file("edited_package/helper.py", "N = 1"))
    tiny.user_file("edited_package/r.py", "from .helper import N\ndef f(completions): return [N] * len(completions)")
    tiny.train(RUN, reward_funcs=["edited_package.r:f"], max_steps=1)
    helper.write_text("N = 2")
    with pytest.raises(UserError, match=r"edited_package/helper\.py"):
        tiny.train(RUN, resume=True)


def test_a_programs_function_is_judged_by_its_own_source():
    def mine(completions):
        return [1] * len(completions)

    tiny.train(RUN, reward_funcs=[mine], max_steps=1)

    def mine(completions):
        return [2] * len(completions)

    with pytest.raises(UserError, match=r"edits to \S+:mine"):
        tiny.train(RUN, reward_funcs=[mine], resume=True)


# ---------------------------------------------------------------------------------------------------------------------


class Odd(torch.optim.Optimizer):
    """Every kind of state that optimizers from papers keep, and all of it shapes the update."""

    def __init__(self, parameters):
        super().__init__(parameters, dict(lr=0, count=0, pair=(1.0, torch.zeros(()))))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            group["pair"] = (group["pair"][0] * 0.9, group["pair"][1] + 0.1)
            for p in group["params"]:
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                state["history"] = [*state.get("history", []), p.grad.clone()][-2:]
                state["rough"] = (state.get("rough", 0) + p.grad).bfloat16()
                scale = group["lr"] * group["pair"][0] * float(group["pair"][1]) / state["step"] / group["count"]
                p -= scale * (sum(state["history"]) + state["rough"])


class Joined(torch.optim.Optimizer):
    def __init__(self, *parts):
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            part.state = self.state

    def step(self):
        for part in self.parts:
            part.step()


OPTIMIZERS = {
    "sgd": lambda ps: torch.optim.SGD(ps),
    "momentum": lambda ps: torch.optim.SGD(ps, momentum=0.9),
    "amsgrad": lambda ps: torch.optim.Adam(ps, betas=(0.9, 0.5), amsgrad=True),
    "adafactor": lambda ps: torch.optim.Adafactor(ps),
    "muon": lambda ps: Joined(
        torch.optim.Muon([p for p in ps if p.ndim == 2]), torch.optim.AdamW([p for p in ps if p.ndim != 2])
    ),
    "odd": Odd,
}
if not hasattr(torch.optim, "Muon"):  # it came with torch 2.9
    del OPTIMIZERS["muon"]
SWAPPED = dict(eval_every=0, warmup_steps=0, save_every=1, learning_rate=0.01, task="copy")


def swap(name):
    return lambda policy, cfg: OPTIMIZERS[name](list(policy.parameters()))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_resumes_bit_for_bit(name, monkeypatch):
    monkeypatch.setattr(train, "make_optimizer", swap(name))
    tiny.train(WHOLE, **SWAPPED)
    stop(monkeypatch, 2, lambda: tiny.train(RUN, **SWAPPED))
    tiny.train(RUN, resume=True)
    assert tiny.results(RUN) == tiny.results(WHOLE)
    assert tiny.saved_steps(RUN) == ["step-00000003"]


def test_another_optimizer_cannot_take_up_the_state(monkeypatch):
    tiny.train(RUN, max_steps=1)
    monkeypatch.setattr(train, "make_optimizer", swap("momentum"))
    with pytest.raises(UserError, match="was AdamW, and is now SGD"):
        tiny.train(RUN, resume=True)


SHARDED = """
import sys, tiny, train
from plain_grpo import parallel
from plain_grpo.logs import curves
sys.path.append(str(tiny.ROOT / "tests" / "run"))
from test_resume_settings import SWAPPED, swap
curves.draw_runs = lambda *args: None
for name in sys.argv[1:]:
    train.make_optimizer = swap(name)
    for folder, steps in ((f"{name}_whole", 2), (name, 1), (name, 2)):
        tiny.train(folder, **SWAPPED, fsdp=True, max_steps=steps, resume=True)
parallel.finish()
"""


@pytest.mark.slow
def test_any_optimizer_resumes_on_sharded_ranks_and_then_on_one(tmp_path, monkeypatch):
    names = [name for name in ("momentum", "muon", "odd") if name in OPTIMIZERS]
    tiny.command(str(tmp_path / tiny.user_file("sharded.py", SHARDED)), *names, ranks=2)
    for name in names:
        assert tiny.results(Path(name)) == tiny.results(Path(f"{name}_whole"))
        monkeypatch.setattr(train, "make_optimizer", swap(name))
        assert tiny.train(name, resume=True).step == 3


# ---------------------------------------------------------------------------------------------------------------------


def once(group, notes):
    notes["retired"] = True
    return group


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("max_steps", [2, 5])
def test_the_step_that_retires_the_last_prompt_is_trained_on_and_exported(lag, max_steps, monkeypatch):
    monkeypatch.setitem(SELECTIONS, "once", once)
    flags = dict(selection="once", sampler_lag=lag, prompts_per_step=2, max_steps=max_steps)
    run = tiny.train(WHOLE, **flags)
    assert (run.step, run.updates) == (2, 4)
    assert json.loads((WHOLE / "model" / "plain_grpo.json").read_text())["step"] == 2
    last = tiny.read_lines(WHOLE / "metrics.jsonl")[-1]
    assert last["step"] == 2 and "eval/accuracy" in last
    stop(monkeypatch, 2, lambda: tiny.train(RUN, **flags))
    for _ in range(2):
        train.train(resolved("--output_dir run --resume"))
        assert tiny.results(RUN) == tiny.results(WHOLE)


@pytest.mark.slow
def test_that_holds_with_a_rank_that_only_samples():
    source = "def once(group, notes): return notes.update(retired=True) or group"
    flags = dict(task="copy", selection=tiny.user_file("retiring.py", source) + ":once", prompts_per_step=2)
    tiny.command("train.py", ranks=2, **flags, sampler_ranks=1, eval_generations=2, output_dir=RUN)
    assert json.loads((RUN / "model" / "plain_grpo.json").read_text())["step"] == 2


@pytest.mark.parametrize("swapped_in", [True, False])
def test_a_kill_while_best_is_swapped_leaves_no_trace(swapped_in, text_flags, monkeypatch):
    """A copy of the folder is what a kill at that moment would leave."""

    def rising(completions, trainer_state):
        return [float(trainer_state.global_step > 0)] * len(completions)

    def flush(path, flush=files.flush):
        if (RUN / ".best.replaced").exists() and not Path("killed").exists():
            shutil.copytree(RUN, "killed")
        flush(path)

    flags = text_flags | dict(reward_funcs=[rising], lora_rank=2, keep_best=True, eval_every=1, max_steps=1)
    monkeypatch.setattr(files, "flush", flush)
    tiny.train(RUN, **flags)
    Path("killed/.best.replaced/README.md").write_text("mine")
    if not swapped_in:
        os.rename("killed/best", "killed/.partial")
    tiny.train("killed", **flags, resume=True)
    assert Path("killed/best/README.md").read_text() == "mine"
    os.remove("killed/best/README.md")
    assert sorted(os.listdir("killed")) == sorted(os.listdir(RUN))
    for name in ("adapter", "best", "model"):
        ours, theirs = ({p.name: p.read_bytes() for p in Path(run, name).iterdir()} for run in ("killed", RUN))
        assert ours == theirs


# ---------------------------------------------------------------------------------------------------------------------

LAUNCHED = """
import os, sys, time, train
from plain_grpo.run import checkpoint
save_file = checkpoint.save_file
def slow(tensors, path):
    while os.path.exists("slow_disk"):
        time.sleep(0.1)
    save_file(tensors, path)
checkpoint.save_file = slow
train.main()
"""


def signal_torchrun(number, *options):
    """Signal torchrun itself, once the run has taken a step. Returns the output from there on."""
    script = os.path.abspath(tiny.user_file("launched.py", LAUNCHED))
    line = tiny.command_line(script, ranks=2, output_dir=RUN, resume=True, max_steps=10**6, save_every=0)
    line[3:3] = options
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as job:
        try:
            assert any(text.startswith("reward ") for text in job.stdout)
            job.send_signal(number)
            return job.communicate(timeout=60)[0]
        finally:
            job.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_each_signal_that_the_manual_names_saves_under_torchrun(name):
    tiny.train(RUN, max_steps=1, eval_every=0)
    options = ["--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGUSR1"] * (name == "SIGUSR1")
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        out = signal_torchrun(getattr(signal, name), *options)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert "saved at step" in out and tiny.saved_steps(RUN) > ["step-00000001"], out


@pytest.mark.slow
def test_torchruns_time_limit_is_that_variable_and_a_save_that_it_cuts_short_harms_nothing(monkeypatch):
    flags = dict(eval_every=0, task="copy")
    tiny.train(WHOLE, **flags)
    tiny.train(RUN, **flags, max_steps=1)
    Path("slow_disk").touch()
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "2")
    assert "forcefully exiting" in signal_torchrun(signal.SIGTERM)
    tiny.train(RUN, resume=True)
    assert tiny.results(RUN) == tiny.results(WHOLE)


def test_a_model_that_needs_more_time_to_save_is_told_how_to_get_it(monkeypatch, capsys):
    run = tiny.make_run()
    run.policy = torch.nn.Linear(2**15, 2**15, device="meta")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    for seconds, told in (("30", True), ("600", False)):
        monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", seconds)
        lifecycle._check_time_to_save(run)
        assert ("13 GB" in capsys.readouterr().out) == told
