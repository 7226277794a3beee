"""Reading the tool calls in a turn, in the model's own format. A probe through its chat template finds the format."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.files import read_json, too_deep
from plain_grpo.tasks.tokenizer import splice_messages
from rollout import Tokenizer

MAX_DEPTH = 100  # of a call's arguments. Copying or printing much deeper ones overflows Python's stack


@dataclass
class Turn:
    message: dict  # as a chat template takes it, with its calls
    text: str  # up to its first call, since a call's arguments are no answer
    malformed: bool = False  # it opens a call that cannot be read. As in TRL, all of the turn is then plain text


@dataclass
class Format:
    opening: re.Pattern  # of a call
    parse: Callable[..., dict]  # (text, prefix=, tools=) -> a message. It raises on a malformed call
    with_stop: bool = False  # whether it gets the stop token too, as others' response templates expect

    def read(self, text: str, before: str, stop: str, tools: list[dict]) -> Turn:
        """`text` lies between `before`, which may have opened a <think>, and `stop`. A call in thinking is none."""
        message: dict[str, Any] = {"role": "assistant", "content": text}
        rest = text
        if before.rstrip().endswith("<think>") or text.lstrip().startswith("<think>"):
            reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
            message["content"], before = rest.strip(), ""
            if reasoning.strip():
                message["reasoning_content"] = reasoning.strip()

        opening = self.opening.search(rest)
        own_text = text[: len(text) - len(rest) + opening.start()] if opening else text
        try:
            parsed = self.parse(rest + stop * self.with_stop, prefix=before, tools=tools)
            calls = [_checked(call["function"]) for call in parsed.pop("tool_calls", None) or []]
        except RecursionError:
            parsed, calls = {}, [_checked({"name": "unknown", "arguments": None})]
        except (ValueError, LookupError, TypeError):
            return Turn(message, own_text, malformed=bool(opening))
        if isinstance(parsed.get("content"), str):
            parsed["content"] = parsed["content"].removesuffix(stop)
        if not calls:
            return Turn(message | parsed, text)
        return Turn(message | {"content": ""} | parsed | {"tool_calls": calls}, own_text)


def _checked(function: dict) -> dict:
    """A call. Arguments that are nested too deeply become None, which the model gets an error for."""
    if not isinstance(function["name"], str):
        raise TypeError("a tool's name is text")
    arguments = function.get("arguments", {})
    arguments = None if too_deep(arguments, MAX_DEPTH) else arguments
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


# ---------------------------------------------------------------------------------------------------------------------
# The formats that we know.


def _parse_json_in_tags(text: str, **_: Any) -> dict:
    """Qwen2.5, Qwen3 and Granite 4.0: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>

    transformers would end a call at the first closing tag, even inside an argument. Here it ends where its JSON does.
    """
    content, opened, rest = text.partition("<tool_call>")
    calls = []
    while opened:
        function, end = json.JSONDecoder().raw_decode(rest := rest.lstrip())
        if not rest[end:].lstrip().startswith("</tool_call>"):
            raise ValueError("the call is not closed")
        calls.append({"function": function})
        _text, opened, rest = rest[end:].partition("<tool_call>")
    return {"content": content.strip(), "tool_calls": calls} if calls else {}


# The other two are response templates of transformers. Their anchor skips all that comes before the turn.

# Qwen3-Coder and Qwen3.5: <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
# Nothing is escaped, so a closing tag counts only where what follows it fits. The library lets a broken call pass. It
# raises if a group that `transform` names has not matched, or a tag has no key, and so those mark a malformed call.
_ARGUMENT = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
_NOT_IN_AN_ARGUMENT = r"(?!(?:(?!<tool_call>\s*<function=).)*</parameter>)"
_XML = {
    "start_anchor_pattern": r"\Z",
    "fields": {
        "content": {"repeats": True, "join": ""},
        "tool_calls": {
            "open_pattern": r"<tool_call>(?:\s*<function=(?P<name>[^>\n]+)>)?",
            "close_pattern": r"(?P<closed></function>\s*</tool_call>)" + _NOT_IN_AN_ARGUMENT,
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": _ARGUMENT + r"|\S"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}, "closed": "{closed}"},
        },
    },
}

# Llama 3.1 to 3.3: all of the turn is {"name": "add", "parameters": {"a": 1}}. Other JSON is an answer.
_LLAMA = {
    "start_anchor_pattern": r"\Z",
    "fields": {
        "content": {},
        "tool_calls": {
            "open_pattern": r'\A\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)".*"parameters"))',
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
        },
    },
}


def _by_template(template: Any, source: str = "") -> Format:
    """`source` names a template that is not ours."""
    from transformers.utils.chat_parsing import parse_response
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        loaded = load_response_template(template)
    except (ValueError, TypeError) as error:
        raise UserError(f"{source} is not a response template of transformers: {error}") from error
    opening = getattr(loaded.fields.get("tool_calls"), "open_re", None)
    return Format(opening or re.compile("(?!)"), partial(parse_response, response_template=loaded), bool(source))


# ---------------------------------------------------------------------------------------------------------------------
# Choosing one.

_TYPES = {"n": {"type": "integer", "description": "A number."}, "text": {"type": "string", "description": "A text."}}
_PROBE = {"name": "probe", "description": "A probe.", "parameters": {"type": "object", "properties": _TYPES}}
_RESULT = {"role": "tool", "name": "probe", "content": "PROBERESULT"}


def choose(cfg: Config, tokenizer: Tokenizer, folder: Path | None, schemas: list[dict]) -> Callable[..., Turn]:
    """The reader of this model's turns. `folder` has the tokenizer's files, and `schemas` are the tools."""
    whose = f"the chat template of {cfg.chat_template or cfg.model}"
    tools = [*schemas, {"type": "function", "function": _PROBE}]
    if not _shows_tools(tokenizer, tools):
        raise UserError(
            f"{whose} cannot show tools and their results. For --tools or --environment_factory, choose another model "
            "or pass --chat_template FILE. --interaction works with any."
        )

    def reads(form: Format, argument: str) -> bool:
        text, before, stop = _probe(tokenizer, tools, argument)
        turn = form.read(text, before, stop, tools)
        return turn.message.get("tool_calls") == _exchange(argument)[1]["tool_calls"] and turn.text != text

    readers = [form for form in _candidates(cfg, folder) if reads(form, "word")]
    if not readers:
        example = f"{whose} writes a tool call as {_probe(tokenizer, tools, 'word')[0]!r:.300}"
        if cfg.response_template:
            raise UserError(f"{example}, and --response_template {cfg.response_template} does not read that back.")
        raise UserError(
            f"{example}, which is none of the formats that are known here. Pass --response_template FILE, a JSON file "
            "with a response template of transformers that reads it."
        )
    # A tokenizer's own template comes first, unless it stumbles over a tag inside an argument and ours does not.
    best = max(readers, key=lambda form: reads(form, "</tool_call> and <tool_call>"))
    return partial(best.read, tools=schemas)


def _candidates(cfg: Config, folder: Path | None) -> list[Format]:
    if cfg.response_template:
        template = read_json(Path(cfg.response_template))
        return [_by_template(template, f"--response_template {cfg.response_template}")]
    known = [Format(re.compile("<tool_call>"), _parse_json_in_tags), _by_template(_XML), _by_template(_LLAMA)]
    settings = folder and folder / "tokenizer_config.json"
    if settings and settings.is_file() and (own := read_json(settings).get("response_template")):
        return [_by_template(own, f"without --response_template, the `response_template` in {settings}"), *known]
    return known


def _exchange(argument: str) -> list[dict]:
    calls = [{"type": "function", "function": {"name": "probe", "arguments": {"n": 1, "text": argument}}}]
    return [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}, _RESULT]


def _shows_tools(tokenizer: Tokenizer, tools: list[dict]) -> bool:
    """And whether what an episode splices in for a result is what the template writes after a real call."""
    if not tokenizer.chat:
        return False
    try:
        prompt = tokenizer.chat(_exchange("word")[:1], tools=tools)
        whole = tokenizer.chat(_exchange("word"), tools=tools)
        spliced = tokenizer.decode(splice_messages([_RESULT], tokenizer, {"tools": tools}, closed=True))
    except UserError:
        return False
    return "probe" in prompt and _RESULT["content"] in spliced and whole.endswith(spliced.lstrip())


def _probe(tokenizer: Tokenizer, tools: list[dict], argument: str) -> tuple[str, str, str]:
    """A turn with one call, as the chat template writes it: its text, what comes before, and its stop token."""
    assert tokenizer.chat
    exchange = _exchange(argument)
    whole = tokenizer.chat(exchange, tools=tools)
    before = os.path.commonprefix([tokenizer.chat(exchange[:1], tools=tools), whole])  # noqa: RUF071
    before = re.sub(r"<[^<>]*\Z", "", before)  # a <think> in one and a <tool_call> in the other start alike
    spliced = tokenizer.decode(splice_messages([_RESULT], tokenizer, {"tools": tools}, closed=True))
    text = whole[len(before) :].removesuffix(spliced.lstrip())
    stops = [stop for stop in (tokenizer.decode([i]) for i in tokenizer.stop_ids) if stop in text]
    stop = min(stops, key=text.index, default="")
    return text[: text.index(stop)] if stop else text, before, stop
