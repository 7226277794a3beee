import os
import shutil
from contextlib import ExitStack

import pytest
import torch

import tiny
from plain_grpo.errors import UserError
from plain_grpo.logs import curves
from plain_grpo.run import migrations
from plain_grpo.tasks.graders import sandbox
from plain_grpo.timed_calls import TimeLimit


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Nothing is written into the checkout, and tests that run side by side do not fight over cores."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tiny.ROOT), str(tiny.ROOT / "tests")]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    monkeypatch.setattr(TimeLimit, "ever_raised", False)  # or a command in a later test would end this process
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if "with_curves" not in request.fixturenames:  # drawing takes longer than most tests' runs
        monkeypatch.setattr(curves, "draw_runs", lambda *args: None)


@pytest.fixture
def rules():
    """Call it with a number, to have the rest of the test follow a stored run's `split_rules`."""
    with ExitStack() as undo:
        yield lambda number: migrations.follow({"split_rules": number}, undo)


@pytest.fixture
def with_curves():
    """Ask for this to have runs draw curves.png."""


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    families = [*tiny.FAMILIES, *tiny.MORE_FAMILIES]
    return {family: tiny.save_checkpoint(tmp_path_factory.mktemp(family), family) for family in families}


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """The real SmolLM2 in a folder, by way of transformers, whose download asks less of a hub's mirror than ours."""
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("smol")
    AutoModelForCausalLM.from_pretrained(tiny.SMOL).save_pretrained(folder)
    PreTrainedTokenizerFast.from_pretrained(tiny.SMOL).save_pretrained(folder)
    yield str(folder)
    shutil.rmtree(folder)


@pytest.fixture(params=["smol", "gpt2"])
def real_model(request):
    """One as a folder, and one by its id on the hub."""
    return request.getfixturevalue("smol") if request.param == "smol" else tiny.GPT2


@pytest.fixture(params=tiny.FAMILIES)
def checkpoint(request, checkpoints):
    return checkpoints[request.param]


@pytest.fixture
def text_flags(checkpoints, tmp_path):
    """A run of a tiny pretrained model on a file. The `random` reward keeps its groups from tying."""
    rows = [{"question": f"What is {i}{' + 1' * (i % 4)}?", "answer": i + i % 4} for i in range(30)]
    data = tiny.write_lines(tmp_path / "data.jsonl", rows)
    return dict(
        model=str(checkpoints["llama"]), data=data, reward_funcs=["random"], max_completion_length=8,
        prompts_per_step=3, num_generations=4, learning_rate=1e-3,
    )  # fmt: skip


@pytest.fixture(scope="session")
def kind():
    """Of sandbox. All but the sandbox's own tests can do without one, since their programs are ours."""
    try:
        sandbox.check("bubblewrap")
    except UserError:
        if os.environ.get("REQUIRE_SANDBOX"):
            raise
        return "none"
    return "bubblewrap"


@pytest.fixture
def bubblewrap(kind):
    if kind == "none":
        pytest.skip("needs bubblewrap: apt-get install bubblewrap")
