"""Several turns in one row of the sampler: it pauses at a turn's end, takes ids from outside, and goes on.

Those ids go through the decode step one at a time, so nothing is prefilled twice and no shape changes.

A row whose reply is slow stays paused while the others decode, and replies are taken up when no row is left to decode.
Taking each up as it came would make the batches, and with them the rounding, depend on the clock.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from plain_grpo.engine.stop_texts import StopTexts

from model import SPLICED, Sample, Sampling, Slots, done_rows

Name = tuple[int, int]  # (p, g): the g-th completion of prompt p
Splice = list[int] | None  # None ends the episode
# (its name, the turn's ids, whether the turn came to an end of its own) -> a splice, or a function that waits for one
EndTurn = Callable[[Name, list[int], bool], Splice | Callable[[], Splice]]


@dataclass
class _Episode:
    mask: list[bool] = field(default_factory=list)  # of the tokens before the turn that is being written
    finished: bool = False
    wait: Callable[[], Splice] | None = None  # set while it is paused


@dataclass
class Turns:
    """For one call of model.generate."""

    end_turn: EndTurn
    sampling: Sampling
    stop: StopTexts | None
    _episodes: dict[Name, _Episode] = field(default_factory=lambda: defaultdict(_Episode))

    def ended_rows(self, slots: Slots, running: list[Name]) -> list[int]:
        episodes = [self._episodes[name] for name in running]
        if self.stop:
            self.stop.end_rows(slots, len(running), [len(episode.mask) for episode in episodes])
        ended = []
        for row in done_rows(slots, running):
            episode = episodes[row]
            if episode.wait:
                continue
            reply = self.end_turn(running[row], self._close_turn(slots, row, episode), episode.finished)
            if callable(reply):
                episode.wait = reply
            elif not self._splice(slots, row, episode, reply):
                ended.append(row)

        if all(episode.wait for episode in episodes):
            for row, episode in enumerate(episodes):
                assert episode.wait
                reply, episode.wait = episode.wait(), None
                if not self._splice(slots, row, episode, reply):
                    ended.append(row)
        return ended

    def _close_turn(self, slots: Slots, row: int, episode: _Episode) -> list[int]:
        """The turn's ids. A graph may have drawn a few more past a stop text, and the row is wound back over those."""
        ids = slots.ids[row, len(episode.mask) : int(slots.count[row])].tolist()
        episode.finished = bool(ids) and ids[-1] in self.sampling.stop_ids
        if self.stop and self.stop.found_in(ids):
            end = self.stop.end(ids)
            slots.count[row] -= len(ids) - end
            slots.length[row] -= len(ids) - end
            ids, episode.finished = ids[:end], True
        episode.mask += [True] * len(ids)
        return ids

    def _splice(self, slots: Slots, row: int, episode: _Episode, ids: Splice) -> bool:
        """Whether the row goes on."""
        start = len(episode.mask)
        if ids is None or start == self.sampling.max_new_tokens:
            return False
        assert start + len(ids) <= self.sampling.max_new_tokens, "end_turn drops what does not fit"
        slots.ids[row, start : start + len(ids)] = torch.tensor(ids, dtype=torch.long).to(slots.ids.device)
        slots.noise[row, start : start + len(ids)] = SPLICED
        slots.token[row] = slots.ids[row, start - 1]  # the turn's last token has yet to go into the cache
        slots.done[row] = False
        episode.mask += [False] * len(ids)
        return True

    def masked(self, name: Name, s: Sample) -> Sample:
        episode = self._episodes[name]
        mask = np.array(episode.mask)
        kept = None if s.kept is None else s.kept[mask]
        return replace(s, finished=episode.finished, logp=s.logp[mask], entropy=s.entropy[mask], kept=kept, mask=mask)
