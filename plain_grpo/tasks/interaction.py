"""--interaction: a user's function, or the built-in calculator, answers the model after each of its turns."""

from collections.abc import Callable
from functools import partial

from plain_grpo.config import Config
from plain_grpo.errors import UserError
from plain_grpo.tasks import arithmetic
from plain_grpo.tasks.data_files import checked_message
from plain_grpo.tasks.episodes import Episode, Partner, Reply
from plain_grpo.tasks.timed_calls import TimeLimit, call_within
from plain_grpo.tasks.user_code import find_function, missing_arguments, own_copy
from rollout import accepted

_ARGUMENTS = {"prompt", "completion", "turn"}


def load(cfg: Config, columns: set[str] | None) -> Partner:
    """`columns` are those that all rows have, if that is known."""
    if cfg.interaction == "calculator":
        return Partner("the calculator", _calculate, pauses_at=arithmetic.OPEN_SUM)
    name, function = find_function(cfg.interaction or "", "interaction")
    if columns is not None and (missing := missing_arguments(function, _ARGUMENTS | columns)):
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
            return _checked(call_within(ask, cfg.tool_timeout, cfg.tool_threads), name)
        except TimeLimit as error:
            raise UserError(f"the interaction {name} gave {error}. Raise --tool_timeout.") from None

    return Partner(f"the interaction {name}", respond)


def _checked(reply: object, name: str) -> Reply:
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
