"""--tools: the model calls Python functions by name, as under TRL, and their results come back as messages."""

from collections.abc import Callable
from functools import partial
from typing import Any

from plain_grpo.base.errors import UserError
from plain_grpo.config import Config
from plain_grpo.tasks import environment_factory, side_by_side
from plain_grpo.tasks.episode import Episode, Partner, Reply
from plain_grpo.tasks.user_code import find_function, own_copy
from plain_grpo.text.tokenizer import Tokenizer
from plain_grpo.text.tool_calls import read_turn


def load(cfg: Config, tokenizer: Tokenizer) -> Partner:
    functions = [find_function(spec, "tool")[1] for spec in cfg.tools]
    partner = Partner("the tools", lambda episode: None)
    methods: list[Callable] = []
    if cfg.environment_factory:
        partner, methods = environment_factory.load(cfg.environment_factory)
    partner.schemas = [_schema(function) for function in functions + methods]
    names = [schema["function"]["name"] for schema in partner.schemas]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two tools are named {twice[0]}. Rename one.")
    if names:
        _check_template(tokenizer, partner.schemas, cfg)

    def respond(episode: Episode) -> Callable[[], Reply] | None:
        calls, limit = episode.messages[-1].get("tool_calls"), cfg.max_tool_calling_iterations
        if not calls or (limit is not None and len(episode.turns) > limit):
            return None
        own = [getattr(episode.environment, method.__name__) for method in methods]
        return partial(_answer, episode, calls, dict(zip(names, functions + own)), cfg)

    partner.respond = respond
    return partner


def _schema(function: Callable) -> dict:
    from transformers.utils import chat_template_utils as hf

    try:
        return hf.get_json_schema(function)
    except (hf.DocstringParsingException, hf.TypeHintParsingException, AttributeError) as error:
        raise UserError(
            f"the tool {getattr(function, '__name__', function)} needs type hints, and a docstring with an `Args:` "
            f"section, from which its schema is made: {error}"
        ) from error


def _check_template(tokenizer: Tokenizer, schemas: list[dict], cfg: Config) -> None:
    """It must show the tools, write a call in the form that we read, and show a result."""
    name = schemas[0]["function"]["name"]
    calls = [{"type": "function", "function": {"name": "probe", "arguments": {"n": 1}}}]
    exchange = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "name": "probe", "content": "RESULT"},
    ]
    try:
        text = tokenizer.chat(exchange, tools=schemas) if tokenizer.chat else ""
    except UserError:
        text = ""
    if name not in text or "RESULT" not in text:
        fault = "cannot show tools and their results"
    elif read_turn(text.partition("QUESTION")[2]).get("tool_calls") != calls:
        fault = "does not write calls as Qwen2.5's does, as JSON inside <tool_call> tags"
    else:
        return
    raise UserError(
        f"the chat template of {cfg.chat_template or cfg.model} {fault}. For --tools or --environment_factory, choose "
        "another model or pass --chat_template FILE. --interaction works with any."
    )


def _answer(episode: Episode, calls: list[dict], tools: dict[str, Callable], cfg: Config) -> list[dict]:
    """One episode's calls run in their order, since a later one may count on an earlier."""
    messages = []
    for call in calls:
        name, arguments = call["function"]["name"], own_copy(call["function"]["arguments"])
        episode.calls += 1
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            text = _text(side_by_side.call(partial(tools[name], **arguments), cfg.tool_timeout, cfg.tool_threads))
        except (Exception, SystemExit) as error:
            episode.failures += 1
            text = str({"error": str(error)})
        if len(text) > cfg.max_tool_output:
            text = f"{text[: cfg.max_tool_output]}... ({len(text) - cfg.max_tool_output} more characters)"
        messages.append({"role": "tool", "name": name, "content": text})
    return messages


def _text(result: Any) -> str:
    """TRL's tools may return a list of content parts."""
    if isinstance(result, list) and result and all(isinstance(p, dict) and p.get("type") == "text" for p in result):
        return "".join(str(part.get("text", "")) for part in result)
    return str(result)
