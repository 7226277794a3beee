"""--stop: a completion ends at the token that completes one of the texts.

The sampler still sees only ids. `cut` alone decides where a completion ends, from that completion's own tokens, so the
result is the same for any slots and any number of steps between two looks. `end_rows` only saves the work after that.
"""

import bisect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from model import Sample, Slots
from plain_grpo.sampling import cuda_graphs

_LONGEST_MATCH = 128  # bytes


@dataclass
class StopTexts:
    texts: list[str]
    decode: Callable[[list[int]], str]
    pattern: re.Pattern | None = None  # a match of it ends a turn too

    def found_in(self, ids: list[int]) -> bool:
        text = self.decode(ids)
        return any(stop in text for stop in self.texts) or bool(self.pattern and self.pattern.search(text))

    def end(self, ids: list[int]) -> int:
        """How many of `ids` it takes to complete a stop text. They must hold one."""
        return bisect.bisect_left(range(len(ids)), True, key=lambda n: self.found_in(ids[:n]))

    def end_rows(self, slots: Slots, live: int, starts: list[int] | None = None) -> None:
        """Mark as done the rows whose last few tokens hold a stop text. `starts` are where their turns began."""
        # A token is at least one byte, and a graph makes several steps between two calls.
        longest = max([len(text.encode()) for text in self.texts] + [_LONGEST_MATCH if self.pattern else 0])
        window = longest + cuda_graphs.STEPS_PER_CHECK + 2
        columns = slots.count[:live, None] + torch.arange(-window, 0, device=slots.count.device)  # (live, window)
        tails = slots.ids[:live].gather(1, columns.clamp(min=0)).tolist()
        for row, (tail, count, start) in enumerate(zip(tails, slots.count[:live].tolist(), starts or [0] * live)):
            if count <= start or not self.found_in(tail[start - count :]):
                continue
            # A tail can decode otherwise than it does in its place, so the whole text has the last word.
            if self.found_in(slots.ids[row, start:count].tolist()):
                slots.done[row] = True

    def cut(self, s: Sample) -> Sample:
        if not self.found_in(s.ids):
            return s
        n = self.end(s.ids)
        return replace(s.only(slice(n)), ids=s.ids[:n], finished=True, routes=s.routes and s.routes.first(n))
