"""--environment_factory, as in TRL: each episode has an object of its own, whose public methods are its tools."""

import inspect
from collections.abc import Callable

from plain_grpo.base.errors import UserError
from plain_grpo.tasks.episode import Episode, Partner
from plain_grpo.tasks.side_by_side import awaited
from plain_grpo.tasks.user_code import accepted, explain, find_function, own_copy


def load(spec: str) -> tuple[Partner, list[Callable]]:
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
