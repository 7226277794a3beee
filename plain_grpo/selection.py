"""--selection: choosing what to train on. docs/extending.md has two examples.

A selection is called on each group once it is scored, and returns the completions to train on. The others still count
in the group's baseline. `notes` is a dict for that group's prompt, to hold anything that JSON can. It lasts for the
whole run, across resumes, and a prompt whose notes["retired"] is true is not drawn again.
"""

from collections.abc import Callable

from plain_grpo.completion import Group

SELECTIONS: dict[str, Callable[[Group, dict], Group]] = {}
