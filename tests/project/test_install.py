"""The wheel works outside the checkout, and the manual names only what exists."""

import re
import subprocess
import sys
import tomllib
from dataclasses import fields

import pytest

import bench
import tiny
from evaluation import EvalConfig
from rejection_sampling import RejectionConfig
from sft import SFTConfig

PAGES = [tiny.ROOT / "README.md", *sorted((tiny.ROOT / "docs").glob("*.md"))]
NOT_OURS = "standalone nproc_per_node nnodes rdzv_backend rdzv_endpoint rdzv_id max_restarts python build help"
SCRIPTS_OWN = "by output quick metrics"


def test_the_two_lists_of_requirements_agree():
    listed = [line for line in (tiny.ROOT / "requirements.txt").read_text().split("\n") if re.match(r"\w", line)]
    assert listed == tomllib.loads((tiny.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_flags_links_and_files_exist(page):
    text = re.sub(r"#SBATCH.*", "", page.read_text())
    known = {f.name for cls in (EvalConfig, RejectionConfig, SFTConfig, bench.Flags) for f in fields(cls)}
    assert set(re.findall(r"(?<![\w-])--(?:no-)?([a-z_]+)", text)) <= known | {*NOT_OURS.split(), *SCRIPTS_OWN.split()}
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    assert all((tiny.ROOT / name).exists() for name in set(re.findall(r"`([\w/]+\.py)`", text)) - {"countdown_task.py"})


@pytest.mark.slow
def test_the_wheel(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site"]
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", ".", tiny.ROOT], check=True)
    subprocess.run([*pip, *tmp_path.glob("*.whl")], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    subprocess.run(["site/bin/grpo-train", "--output_dir", "toy"], check=True)
    assert tiny.read_lines("toy/metrics.jsonl")[-1]["eval/accuracy"] > 0.98
    assert "device: 2 x cpu" in tiny.command("train", ranks=2, task="copy", max_steps=2).stdout
    assert not {"tests", "test_grpo.py", "studies"} & {path.name for path in (tmp_path / "site").iterdir()}
