"""The wheel works outside the checkout, and the manual names only what exists."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import fields
from importlib.metadata import packages_distributions

import pytest

import tiny
from plain_grpo.commands import bench
from plain_grpo.commands.evaluate import EvalConfig
from plain_grpo.commands.rejection_sample import RejectionConfig
from plain_grpo.commands.sample import SampleConfig
from plain_grpo.commands.sft import SFTConfig

PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]
NOT_OURS = "signals standalone nproc_per_node nnodes rdzv_backend rdzv_endpoint rdzv_id max_restarts python build help"
SCRIPTS_OWN = "rehearse by output quick metrics run test eight steps problems"


def test_the_two_lists_of_requirements_agree():
    listed = [line for line in (tiny.ROOT / "requirements.txt").read_text().split("\n") if re.match(r"\w", line)]
    assert listed == tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_every_package_that_the_source_imports_is_declared():
    def name_of(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {name_of(requirement) for requirements in lists for requirement in requirements}
    folders = ["plain_grpo", "examples", "studies"]
    files = [*tiny.ROOT.glob("*.py"), *(path for folder in folders for path in (tiny.ROOT / folder).rglob("*.py"))]
    nodes = [node for path in files if path.name != "test_grpo.py" for node in ast.walk(ast.parse(path.read_text()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    ours = {*folders, *(path.stem for path in tiny.ROOT.glob("*.py"))}
    others = {module.split(".")[0] for module in modules} - ours - sys.stdlib_module_names
    providers = packages_distributions()  # yaml comes from PyYAML. An extra that is not installed goes by its own name
    assert {module for module in others if not declared & set(map(name_of, providers.get(module, [module])))} == set()


def make_toy(tmp_path, python):
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        shutil.copy(tiny.ROOT / name, tmp_path)
    line = ["make", "--no-print-directory", "toy", f"PYTHON={python}"]
    done = subprocess.run(line, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
    assert done.returncode
    return done.stderr


def python_that(path, first):
    """This Python, which runs the code `first` as it starts."""
    (path.parent / "site").mkdir(parents=True)
    (path.parent / "site" / "sitecustomize.py").write_text(first)
    path.write_text(f'#!/bin/sh\nPYTHONPATH="{path.parent}/site" exec "{sys.executable}" "$@"\n')
    path.chmod(0o755)
    return path


IS_OLD = "import sys; sys.version_info = (3, 9, 6)"


@pytest.mark.parametrize("missing", [False, True])
def test_make_asks_for_a_newer_python_in_one_line_and_leaves_nothing(missing, tmp_path):
    (line,) = make_toy(tmp_path, "nowhere" if missing else python_that(tmp_path / "python", IS_OLD)).splitlines()
    assert "Python 3.11" in line and "PYTHON=" in line and not (tmp_path / ".venv").exists()


def test_make_does_not_reuse_a_venv_of_an_old_python(tmp_path):
    python_that(tmp_path / ".venv" / "bin" / "python", IS_OLD)
    assert "Delete .venv" in make_toy(tmp_path, sys.executable)


def test_a_venv_that_is_half_made_is_removed(tmp_path):
    """As by Debian's Python without the package python3-venv."""
    make_toy(tmp_path, python_that(tmp_path / "python", "import venv; venv.EnvBuilder._setup_pip = None"))
    assert not (tmp_path / ".venv").exists()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_flags_links_and_files_exist(page):
    text = re.sub(r"#SBATCH.*", "", page.read_text())
    known = {f.name for cls in (EvalConfig, RejectionConfig, SampleConfig, SFTConfig, bench.Flags) for f in fields(cls)}
    assert set(re.findall(r"(?<![\w-])--(?:no-)?([a-z_]+)", text)) <= known | {*NOT_OURS.split(), *SCRIPTS_OWN.split()}
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"
    assert all(
        (tiny.ROOT / name).exists() for name in set(re.findall(r"`([\w/]+\.py)`", text)) - {"choosing.py", "sweep.py"}
    )


def install(source, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", source], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


def solves_the_toy_task(*line):
    subprocess.run([*line, "--output_dir", "toy"], check=True)
    return tiny.read_lines("toy/metrics.jsonl")[-1]["eval/accuracy"] > 0.98


@pytest.mark.slow
def test_the_wheel(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", ".", tiny.ROOT], check=True)
    install(next(tmp_path.glob("*.whl")), tmp_path, monkeypatch)
    assert not {"tests", "test_grpo.py", "studies"} & {path.name for path in (tmp_path / "site").iterdir()}
    assert "device: 2 x cpu" in tiny.command("train", ranks=2, task="copy", max_steps=2).stdout

    # A user's files with the names of our root modules do not matter to the commands.
    for name in ("rollout.py", "toy_copy_task.py", "rewards.py", "model.py", "grpo.py", "train.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong file was imported')")
    assert solves_the_toy_task("site/bin/grpo-train")
    for name in tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]["scripts"]:
        assert subprocess.check_output([f"site/bin/{name}", "--help"], text=True).startswith(f"usage: {name}")


@pytest.mark.slow
def test_an_install_from_a_git_url(tmp_path, monkeypatch):
    if not (tiny.ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    install(f"git+{tiny.ROOT.as_uri()}", tmp_path, monkeypatch)
    assert solves_the_toy_task(sys.executable, "-m", "train")
