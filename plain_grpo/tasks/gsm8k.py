"""GSM8K (Cobbe et al. 2021, OpenAI, MIT licence): grade-school word problems, 7,473 to train on and 1,319 to test."""

import http.client
import os
import socket
from pathlib import Path
from typing import Any

import torch

from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks import splits
from plain_grpo.tasks.sources import GSM8K_SHA256 as SHA256
from plain_grpo.tasks.sources import is_gsm8ks
from rollout import Task

URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)


def defaults(cfg: Config) -> dict[str, Any]:
    return dict(
        model="Qwen/Qwen2.5-0.5B-Instruct",
        prompt_template="boxed",
        reward_funcs=["correct", "think_format" if cfg.prompt_template == "r1" else "format"],
        prompts_per_step=32,
        max_completion_length=512,
        learning_rate=1e-6,
        max_steps=300,
    )


def download() -> Path:
    """The cache folder with both files in it. Ranks may race here: a file appears whole and checked, or not at all."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plain-grpo" / "gsm8k"
    way_out = f"Or put train.jsonl and test.jsonl from {URL} in a folder, and pass --data FOLDER."
    for name, digest in SHA256.items():
        if is_gsm8ks(folder / name):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(30)  # torch's call takes none, and would wait for good on a silent firewall
        try:
            torch.hub.download_url_to_file(f"{URL}/{name}", str(folder / name), hash_prefix=digest, progress=False)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"could not download GSM8K's {name} ({error}). Check the network. {way_out}") from error
        except RuntimeError as error:
            raise UserError(f"the download of GSM8K's {name} has the wrong SHA-256. Try again. {way_out}") from error
        finally:
            socket.setdefaulttimeout(timeout)
    return folder


def locate(data: str | None) -> Path:
    """The folder with both files: the one that --data names, or else the download."""
    return Path(data) if data else download()


def load(cfg: Config) -> Task:
    folder = locate(str(cfg.data) if cfg.data else None)
    train = splits.read(str(folder / "train.jsonl"), cfg)
    if cfg.eval_data:
        return Task(train, splits.read_eval_data(cfg))
    return splits.TaskWithTestSplit(train, splits.read(str(folder / "test.jsonl"), cfg))
