"""The root stays small, and imports point one way."""

import ast

import pytest

import tiny

ALIASES = {"cli", "run", "environment", "config", "data"}
LAYERS = [  # a module may import from its own layer and from those above it in this list
    "plain_grpo.base",
    "plain_grpo.kernels plain_grpo.text",
    "grpo model rewards",
    "task",
    "plain_grpo",
    "plain_grpo.engine",
    "plain_grpo.tasks toy_copy_task",
    "rollout",
    "plain_grpo.run",
    "train",
    "plain_grpo.bench sft rejection_sampling evaluation sample plots bench",
    "studies examples",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
FORMER_NAMES = ALIASES | {path.stem for path in (tiny.ROOT / "compat").glob("*.py")}
SOURCES = [path for path in tiny.ROOT.glob("*.py") if path.stem not in {*ALIASES, "test_grpo"}]
SOURCES += [path for folder in ("plain_grpo", "studies", "examples") for path in (tiny.ROOT / folder).rglob("*.py")]


def level(module):
    """None for what is not ours."""
    parts = module.split(".")
    return LEVEL.get(".".join(parts[:2]), LEVEL.get(parts[0]))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this test"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(SOURCES), ids=lambda path: str(path.relative_to(tiny.ROOT)))
def test_imports_point_one_way_and_never_at_an_alias(path):
    own = level(".".join(path.relative_to(tiny.ROOT).with_suffix("").parts))
    assert own is not None, "give this file a layer"
    assert [name for name in imports(path) if (level(name) or 0) > own] == []
    assert [name for name in imports(path) if name.split(".")[0] in FORMER_NAMES] == []


def test_the_root_is_small_and_the_readme_starts_from_its_six_files():
    assert len(list(tiny.ROOT.glob("*.py"))) <= 19
    section = (tiny.ROOT / "README.md").read_text().split("in reading order")[1].split("\n## ")[0]
    listed = [line.split("`")[1] for line in section.splitlines() if line.startswith("| `")]
    assert listed == ["train.py", "rollout.py", "grpo.py", "model.py", "rewards.py", "toy_copy_task.py"]


def test_no_method_of_the_model_is_replaced_or_hooked(text_flags, monkeypatch):
    """So an edit to model.py holds everywhere: in decoding, under LoRA and with gradient checkpointing."""
    import model
    import train

    run, forward, modes = (
        tiny.make_run(**text_flags, lora_rank=2, gradient_checkpointing=True),
        model.Linear.forward,
        [],
    )

    def edited(self, x):
        modes.append(model.torch.is_inference_mode_enabled())
        for module in run.learner.policy.modules():
            assert "forward" not in vars(module) and not module._forward_hooks and not module._forward_pre_hooks
        return forward(self, x)

    monkeypatch.setattr(model.Linear, "forward", edited)
    train.step(run)
    assert set(modes) == {True, False}
