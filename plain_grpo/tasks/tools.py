"""--tools: the model calls Python functions by name, as under TRL, and their results come back as messages."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks.episodes import Episode, Partner, Reply
from plain_grpo.tasks.user_code import awaited, call_within, explain, find_function, own_copy
from rollout import Tokenizer, accepted


def load(cfg: Config, tokenizer: Tokenizer) -> Partner:
    functions = [find_function(spec, "tool")[1] for spec in cfg.tools]
    partner = Partner("the tools", lambda episode: None)
    methods: list[Callable] = []
    if cfg.environment_factory:
        partner, methods = _load_factory(cfg.environment_factory)
    partner.schemas = [_schema(function) for function in functions + methods]
    names = [schema["function"]["name"] for schema in partner.schemas]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two tools are named {twice[0]}. Rename one.")
    if names:
        _check_template(tokenizer, partner.schemas, cfg)
        partner.read_turn = read_turn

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
            text = _text(call_within(partial(tools[name], **arguments), cfg.tool_timeout, cfg.tool_threads))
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


# ---------------------------------------------------------------------------------------------------------------------
# --environment_factory, as in TRL: each episode has an object of its own, whose public methods are its tools.


def _load_factory(spec: str) -> tuple[Partner, list[Callable]]:
    """The partner, which has yet to be given its `respond`, and the tools of one object that is made to look at."""
    name, factory = find_function(spec, "environment")
    try:
        probe = factory()
    except (Exception, SystemExit) as error:
        raise UserError(f"the environment {name} could not be made: {explain(error)}") from error
    public = [method for method, _ in inspect.getmembers(type(probe), inspect.isfunction) if not method.startswith("_")]
    if "reset" not in public:
        raise UserError(f"the environment {name} has no method `reset`, which gets the columns of an episode's row.")

    def begin(episode: Episode) -> str | None:
        episode.environment = factory()
        reset = episode.environment.reset
        observation = awaited(reset(**own_copy(accepted(reset, episode.problem.row))))
        if not isinstance(observation, str | None):
            raise UserError(f"{name}.reset returned {observation!r:.100}, which is neither None nor text.")
        return observation

    partner = Partner(f"the environment {name}", lambda episode: None, begin)
    if "get_reward" in public:
        partner.rewards[type(probe).__name__] = _own_reward
    return partner, [getattr(probe, method) for method in public if method not in ("reset", "get_reward")]


def _own_reward(environments: list) -> list:
    return [awaited(environment.get_reward()) for environment in environments]


# ---------------------------------------------------------------------------------------------------------------------
# Tool calls as Qwen writes them: <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>.


def read_turn(text: str, thinking: bool = False) -> dict[str, Any]:
    """An assistant's turn as a message. `thinking` says that the prompt has opened a <think>.

    A call inside the reasoning is no call, and a turn with a malformed call is plain text.
    """
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if thinking or text.lstrip().startswith("<think>"):
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
        message["content"] = text.strip()
        if reasoning.strip():
            message["reasoning_content"] = reasoning.strip()

    content, *blocks = text.split("<tool_call>")
    calls = []
    for block in blocks:
        body, closed, _ = block.partition("</tool_call>")
        try:
            call = json.loads(body)
        except (ValueError, RecursionError):
            return message
        if not closed or not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return message
        function = {"name": call["name"], "arguments": call.get("arguments", {})}
        calls.append({"type": "function", "function": function})
    return message | {"content": content.strip(), "tool_calls": calls} if calls else message
