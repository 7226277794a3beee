"""Splitting a list of work over the ranks, and putting the results together again."""

from typing import TypeVar

from plain_grpo.base import interrupt, parallel

T = TypeVar("T")


def my_share(items: list[T]) -> list[T]:
    return items[parallel.rank() :: parallel.world()]


def join_shares(mine: list[T]) -> list[T]:
    """The results of all ranks' shares, in the items' order. Every rank must call it, and a signal may stop it."""
    interrupt.agree()
    return parallel.interleave(parallel.gather(mine))
