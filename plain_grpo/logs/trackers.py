"""--report_to tensorboard or wandb. Each is imported only when it is asked for."""

import html
import importlib.util
import textwrap
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plain_grpo.errors import UserError


@dataclass
class Tracker:
    log: Callable[[dict[str, Any]], None]
    close: Callable[[], None]
    log_text: Callable[[int, str], None]


def check_installed(names: list[str]) -> None:
    for name in names:
        if name != "none" and not importlib.util.find_spec(name):
            raise UserError(f"--report_to {name} needs a package that is not installed: pip install {name}")


def open_tracker(name: str, folder: Path, settings: dict[str, Any], step: int) -> Tracker:
    return tensorboard(folder, step) if name == "tensorboard" else weights_and_biases(folder, settings)


def tensorboard(folder: Path, step: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)  # hides what a killed run logged later

    def log(row: dict[str, Any]) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])

    def log_text(step: int, text: str) -> None:
        writer.add_text("samples", textwrap.indent(text, "    ", lambda line: True), step)  # or it is read as Markdown

    return Tracker(log, writer.close, log_text=log_text)


def weights_and_biases(folder: Path, settings: dict[str, Any]) -> Tracker:
    """The project, the entity and offline mode come from wandb's own WANDB_* variables."""
    import wandb

    id_file = folder / "wandb_id"  # so that a resumed run goes on in the same charts
    if not id_file.exists():
        id_file.write_text(uuid.uuid4().hex)
    try:
        run = wandb.init(dir=folder, name=folder.name, id=id_file.read_text(), resume="allow", config=settings)
    except wandb.Error as error:
        raise UserError(f"wandb could not start: {error}. Run `wandb login`, or set WANDB_MODE=offline.") from error
    run.define_metric("*", step_metric="step")

    def log_text(step: int, text: str) -> None:
        page = f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
        run.log({"step": step, "samples": wandb.Html(page)})

    return Tracker(run.log, run.finish, log_text=log_text)
