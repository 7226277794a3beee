"""--prompt_template: text around {question}, and with {row.NAME} for a cell of the row. All other braces are text."""

import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from plain_grpo.config import Config, as_list
from plain_grpo.errors import UserError
from plain_grpo.parallel import say
from plain_grpo.tasks.data_files import PROMPT_COLUMNS, cell_at
from rollout import Row

TEMPLATES = {
    "auto": "{question}",  # until judges.template_for has chosen one of the others
    "none": "{question}",
    "boxed": "{question}\nReason step by step, and put your final answer within \\boxed{}.",
    "r1": "{question}\nThink it through inside <think> </think> tags, then give only the final answer inside "
    "<answer> </answer> tags.",
}
SLOT = re.compile(r"\{(?:question|prompt|problem|row\.([^{}\n]+))\}")  # its group is a cell's name


def template_of(row: Row, cfg: Config) -> str:
    """Its name. In a mixture, each source has its own."""
    return getattr(row, "template", None) or as_list(cfg.prompt_template)[0]


def _text_of(name: str) -> str:
    try:
        return TEMPLATES.get(name) or (Path(name).read_text("utf-8-sig") if os.path.isfile(name) else name)
    except UnicodeDecodeError as error:
        raise UserError(f"--prompt_template {name} is not UTF-8 text. Save it as UTF-8.") from error


def read_template(name: str) -> str:
    if not SLOT.search(template := _text_of(name)):
        raise UserError(
            f"--prompt_template {name!r} is not one of {', '.join(TEMPLATES)}, "
            "nor a text or file with {question} in it, or with a column as {row.NAME}."
        )
    return template


def cells_shown(name: str) -> tuple[list[str], bool]:
    """The cells that the template of this name shows, and whether it makes the prompt of them alone."""
    slots = set(SLOT.findall(_text_of(name)))
    return sorted(slots - {""}), bool(slots) and "" not in slots


def fill(template: str, question: str, row: Row, escape: Callable[[str], str] = str) -> str:
    """In one pass, so that braces in a question or a cell stay text."""

    def text(slot: re.Match) -> str:
        if not slot[1]:
            return question
        cell = cell_at(row, slot[1])
        if cell is None or (isinstance(cell, float) and cell != cell):
            place = getattr(row, "place", f"the row {row!r:.200}")
            raise UserError(
                f"{place}: --prompt_template shows {slot[0]}, and this row has no such cell. Its columns are "
                f"{', '.join(name for name in row if row[name] is not None)}. Fill it in, or remove the row."
            )
        return escape(as_text(cell))

    return SLOT.sub(text, template)


def as_text(cell: Any) -> str:
    """A list is written one item a line, and what is nested deeper as JSON."""
    items = cell if isinstance(cell, list | tuple) else [cell]
    return "\n".join(
        json.dumps(item, ensure_ascii=False, default=str) if isinstance(item, dict | list | bool) else str(item)
        for item in items
    )


def notice_bare_columns(name: str, columns: Collection[str]) -> None:
    for column in dict.fromkeys(re.findall(r"\{([^{}]+)\}", _text_of(name))):
        if column in columns and column not in PROMPT_COLUMNS:
            say(f"notice: {{{column}}} in --prompt_template stays text. To show that column, write {{row.{column}}}")
