"""--tools: the model calls Python functions by name, as under TRL, and their results come back as messages."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from plain_grpo import console, interrupt
from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks import arithmetic
from plain_grpo.tasks.episodes import formats
from plain_grpo.tasks.episodes.play import Episode, Partner, Reply
from plain_grpo.tasks.rows import checked_message
from plain_grpo.timed_calls import TimeLimit, awaited, call_within
from plain_grpo.user_code import explain, find_function, missing_arguments, own_copy, to_close
from rollout import Tokenizer, accepted

NO_TOOLS = ("reset", "get_reward", "close")  # of an environment's public methods


def load_tools(cfg: Config, tokenizer: Tokenizer, folder: Path | None) -> Partner:
    """`folder` has the tokenizer's files."""
    functions = [find_function(spec, "tool")[1] for spec in cfg.tools]
    partner, pool = Partner("the tools", lambda episode: None), None
    methods: list[Callable] = []
    if cfg.environment_factory:
        pool = _Pool(*find_function(cfg.environment_factory, "environment"), cfg)
        partner, methods = _inspect(pool)
    partner.schemas = [_schema(function) for function in functions + methods]
    names = [schema["function"]["name"] for schema in partner.schemas]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two tools are named {twice[0]}. Rename one.")
    if names:
        partner.read_turn = formats.choose(cfg, tokenizer, folder, partner.schemas)

    def respond(episode: Episode) -> Callable[[], Reply] | None:
        if episode.malformed:
            episode.calls += 1
            episode.failures += 1
        calls, limit = episode.messages[-1].get("tool_calls"), cfg.max_tool_calling_iterations
        if not calls or (limit is not None and len(episode.turns) > limit):
            return None
        own = [getattr(episode.environment, method.__name__) for method in methods]
        return partial(_answer, episode, calls, dict(zip(names, functions + own)), cfg, pool)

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


def _answer(
    episode: Episode, calls: list[dict], tools: dict[str, Callable], cfg: Config, pool: "_Pool | None"
) -> list[dict]:
    """One episode's calls run in their order, since a later one may count on an earlier."""
    messages = []
    for call in calls:
        name, arguments = call["function"]["name"], own_copy(call["function"]["arguments"])
        episode.calls += 1
        try:
            if arguments is None:
                raise ValueError(f"The arguments must be an object, nested at most {formats.MAX_DEPTH} deep.")
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            text = _text(call_within(partial(tools[name], **arguments), cfg.tool_timeout, cfg.tool_threads))
        except BaseException as error:  # such as SystemExit and CancelledError
            if isinstance(error, KeyboardInterrupt) or interrupt.pending():  # not the call's own fault
                raise
            if pool and isinstance(error, TimeLimit):
                pool.spoilt.add(episode.place)
            episode.failures += 1
            episode.fault = episode.fault or f"{name} raised {explain(error)}"
            text = str({"error": str(error) or type(error).__name__})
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


@dataclass
class _Pool:
    """An object may hold a connection or a container, so the next batch of episodes uses it again, after `reset`."""

    name: str
    factory: Callable
    cfg: Config
    objects: dict[int, Any] = field(default_factory=dict)  # by the episode's place
    spoilt: set[int] = field(default_factory=set)  # a call ran out of time there, and may still change the object

    def at(self, place: int) -> Any:
        if place in self.spoilt:
            self.spoilt.remove(place)
            self._close_one(self.objects.pop(place))
        if place not in self.objects:
            if not self.objects:
                to_close.callback(self.close)
            self.objects[place] = self.factory()
        return self.objects[place]

    def begin(self, episode: Episode) -> str | None:
        episode.environment = self.at(episode.place)
        reset, cfg = episode.environment.reset, self.cfg
        try:
            row = own_copy(accepted(reset, episode.problem.row))
            observation = call_within(partial(reset, **row), cfg.tool_timeout, cfg.tool_threads)
        except TimeLimit as error:
            raise UserError(f"{self.name}.reset gave {error}. Raise --tool_timeout.") from None
        if not isinstance(observation, str | None):
            raise UserError(f"{self.name}.reset returned {observation!r:.100}, which is neither None nor text.")
        return observation

    def close(self) -> None:
        objects, self.objects, self.spoilt = list(self.objects.values()), {}, set()
        with ThreadPoolExecutor(32) as threads:
            list((threads.map if self.cfg.tool_threads else map)(self._close_one, objects))

    def _close_one(self, environment: Any) -> None:
        """Its fault must neither cost the run nor leave the others open."""
        try:
            if callable(close := getattr(environment, "close", None)):
                call_within(close, self.cfg.tool_timeout, self.cfg.tool_threads)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            console.warn(f"{self.name}.close raised {explain(error)}")


def _inspect(pool: _Pool) -> tuple[Partner, list[Callable]]:
    """The partner, which has yet to be given its `respond`, and the tools of the first object."""
    try:
        first = pool.at(0)
    except (Exception, SystemExit) as error:
        raise UserError(f"the environment {pool.name} could not be made: {explain(error)}") from error
    public = [method for method, _ in inspect.getmembers(type(first), inspect.isfunction) if not method.startswith("_")]
    if "reset" not in public:
        raise UserError(
            f"the environment {pool.name} has no method `reset`, which gets the columns of an episode's row."
        )
    partner = Partner(f"the environment {pool.name}", lambda episode: None, pool.begin)
    if "get_reward" in public:
        partner.rewards[type(first).__name__] = _own_reward
    return partner, [getattr(first, method) for method in public if method not in NO_TOOLS]


def _own_reward(environments: list) -> list:
    return [awaited(environment.get_reward()) for environment in environments]


# ---------------------------------------------------------------------------------------------------------------------
# --interaction: a user's function, or the built-in calculator, answers the model after each of its turns.

_INTERACTION_ARGUMENTS = {"prompt", "completion", "turn"}


def load_interaction(cfg: Config, columns: set[str] | None) -> Partner:
    """`columns` are those that all rows have, if that is known."""
    if cfg.interaction == "calculator":
        return Partner("the calculator", _calculate, pauses_at=arithmetic.OPEN_SUM)
    name, function = find_function(cfg.interaction or "", "interaction")
    if columns is not None and (missing := missing_arguments(function, _INTERACTION_ARGUMENTS | columns)):
        raise UserError(
            f"the interaction {name} needs `{missing[0]}`, which is not a column of the data "
            f"({', '.join(sorted(columns))}), nor `completion` or `turn`."
        )

    def respond(episode: Episode) -> Callable[[], Reply] | None:
        if len(episode.turns) >= cfg.max_turns:
            return None
        arguments = episode.problem.row | {"completion": episode.text, "turn": len(episode.turns)}
        ask = partial(function, **own_copy(accepted(function, arguments)))
        return partial(reply, episode, ask)

    def reply(episode: Episode, ask: Callable) -> Reply:
        episode.calls += 1
        try:
            return _checked_reply(call_within(ask, cfg.tool_timeout, cfg.tool_threads), name)
        except TimeLimit as error:
            raise UserError(f"the interaction {name} gave {error}. Raise --tool_timeout.") from None

    return Partner(f"the interaction {name}", respond)


def _checked_reply(reply: object, name: str) -> Reply:
    if reply is None or isinstance(reply, str):
        return reply
    messages = [reply] if isinstance(reply, dict) else reply
    if not isinstance(messages, list | tuple):
        raise UserError(f"the interaction {name} returned {reply!r:.100}, which is not None, text or chat messages.")
    return [checked_message(m, f"a message from the interaction {name}") for m in messages] or None


def _calculate(episode: Episode) -> Reply:
    found = arithmetic.OPEN_SUM.search(turn := episode.turns[-1])
    if not found:
        return None
    if turn[found.end() :].strip():  # its last token went past the = sign, so the model is writing the result itself
        return ""
    result = arithmetic.calculate(found[1])
    episode.calls += 1
    episode.failures += result is None
    return f"{result or 'error'}>>"
