"""--sampler_ranks N: --sampler_lag 1, with the last N ranks drawing the next rollout while the others learn.

The training ranks run the usual loop, as if they were the whole job. The sampling ranks obey their orders:

    ("draw", step, cursor, notes, version)   reply with that step's rollout
    ("evaluate", step, last_step)            reply with the held-out groups
    ("load", names), ("return", names)       take those weights, or give them back for a checkpoint
    ("end", reason)

One rank speaks for each side, and every rank of the other listens in a thread. So a waiting rank can still be stopped,
and notices at once if the other side dies. Weights travel on the device, and everything else by gloo.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from model import GPT
from plain_grpo import interrupt, parallel
from plain_grpo.config import Config
from plain_grpo.engine import weights
from plain_grpo.errors import UserError
from plain_grpo.run import memory
from plain_grpo.run.rollouts import Draw, Lag, RolloutSource
from plain_grpo.run.state import Run, load_model, make_run, make_sampler, require_a_reward
from plain_grpo.sampling.sampler import Sampler
from plain_grpo.tasks.tokenized import Environment
from rollout import Group, Rollout

_MESSAGE_SIZE = 2**27  # weights in one message, unless one tensor has more
_STOPS = (interrupt.Interrupted, interrupt.Failed)  # all ranks of a side raise these together


@dataclass
class _Link:
    """This rank's end of the line between the two sides."""

    first_sampler: int
    out: Any  # the process groups: for what this side says,
    back: Any  # for what the other says,
    for_weights: Any  # and for weights, which are between rank 0 and the sampling ranks
    device: torch.device
    dtype: torch.dtype
    inbox: deque = field(default_factory=deque)
    _arrived: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    @property
    def samples(self) -> bool:
        return dist.get_rank() >= self.first_sampler

    def listen(self) -> None:
        while True:
            box: list[Any] = [None]
            try:
                dist.broadcast_object_list(box, 0 if self.samples else self.first_sampler, self.back)
            except RuntimeError as error:
                box = [error]
            self.inbox.append(box[0])
            self._arrived.release()
            if isinstance(box[0], RuntimeError) or box[0][0] == "end":
                return

    def send(self, *message: Any) -> None:
        if parallel.rank() == 0:
            with self._naming_the_loss():
                dist.broadcast_object_list([message], dist.get_rank(), self.out)

    def receive(self, may_stop: bool = True) -> tuple:
        """A stop leaves the message in the inbox of every rank of this side, so that they stay in step."""
        while not self._arrived.acquire(timeout=0.05):
            if may_stop:
                interrupt.poll()
        self._arrived.release()
        if may_stop:
            interrupt.agree()
        if isinstance(self.inbox[0], RuntimeError):  # it stays there, since nothing more will come
            with self._naming_the_loss():
                raise self.inbox[0]
        self._arrived.acquire()
        return self.inbox.popleft()

    @contextmanager
    def _naming_the_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            other = "training" if self.samples else "sampling"
            raise _Lost(f"the {other} ranks have gone, and the cause is in their output. ({error!s:.200})") from error

    def pass_weights(self, named: weights.Weights, source: int) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights of the rank `source`. Every rank lists the same names and shapes, and runs to the end."""
        for batch in _batches(named):
            if dist.get_rank() == 0 or self.samples:
                sizes = [tensor.numel() for _, tensor in batch]
                flat = torch.empty(sum(sizes), dtype=self.dtype, device=self.device)
                views = [(name, part.view(tensor.shape)) for (name, tensor), part in zip(batch, flat.split(sizes))]
                if dist.get_rank() == source:
                    for (_, view), (_, tensor) in zip(views, batch):
                        view.copy_(tensor)
                with self._naming_the_loss():
                    dist.broadcast(flat, source, self.for_weights)
                yield from views


class _Lost(UserError):
    pass


def _batches(named: weights.Weights) -> Iterator[list[tuple[str, Tensor]]]:
    batch: list[tuple[str, Tensor]] = []
    size = 0
    for name, tensor in named:
        if batch and size + tensor.numel() > _MESSAGE_SIZE:
            yield batch
            batch, size = [], 0
        batch.append((name, tensor))
        size += tensor.numel()
    if batch:
        yield batch


def _reason(stop: BaseException | None) -> tuple[int, str] | None:
    if isinstance(stop, interrupt.Interrupted):
        return stop.exit_code - 128, ""
    return (0, str(stop)) if stop else None


def _stop_for(reason: tuple[int, str]) -> BaseException:
    number, message = reason
    return interrupt.Interrupted(number) if number else interrupt.Failed(message)


def only_samples(cfg: Config) -> bool:
    return parallel.rank() >= parallel.world() - cfg.sampler_ranks


@contextmanager
def _on_its_side(cfg: Config, device: torch.device) -> Iterator[_Link]:
    ranks = list(range(parallel.world()))
    trainers, samplers = ranks[: -cfg.sampler_ranks], ranks[-cfg.sampler_ranks :]

    def group(members: list[int], backend: str | None = None) -> Any:
        return dist.new_group(members, parallel.TIMEOUT, backend)

    training, sampling, for_weights = group(trainers), group(samplers), group([0, *samplers])
    orders, replies = group([0, *samplers], parallel.GLOO), group([*trainers, samplers[0]], parallel.GLOO)
    samples = parallel.rank() in samplers
    out, back = (replies, orders) if samples else (orders, replies)
    link = _Link(samplers[0], out, back, for_weights, device, getattr(torch, cfg.dtype))
    interrupt.take_key()
    threading.Thread(target=link.listen, daemon=True).start()
    with parallel.within(sampling if samples else training):
        yield link


# ---------------------------------------------------------------------------------------------------------------------
# The training side.


@contextmanager
def leading(cfg: Config, env: Environment, device: torch.device, backend: str) -> Iterator[Callable[..., Run]]:
    """Yields the function that makes the run. However the block ends, the sampling ranks are told."""

    def make(resumes: bool) -> Run:
        require_a_reward(cfg, env)
        run = make_run(cfg, env, device, backend, samples=False, resumes=resumes)
        run.sampler = remote = _Remote(run.policy, slots=0, link=link)
        run.rollout_source = _Overlapped(remote, env, remote.ahead)
        run.cfg = replace(run.cfg, **link.receive(may_stop=False)[1])  # the sampling ranks chose them
        return run

    def end(stop: BaseException | None) -> None:
        if reason := _reason(stop):
            interrupt.announce(*reason)
        link.send("end", reason)
        while link.receive(may_stop=False)[0] != "end":
            pass

    with _on_its_side(cfg, device) as link:
        try:
            yield make
        except (interrupt.Interrupted, UserError) as stop:
            if not isinstance(stop, _Lost) and (isinstance(stop, _STOPS) or parallel.world() == 1):
                end(stop)  # otherwise this rank may be alone with its fault, and the others learn of it by its exit
            raise
        end(None)


@dataclass
class _Remote(Sampler):
    """The sampling ranks, as the training side sees them. It never generates here."""

    link: _Link = field(kw_only=True)
    ahead: dict[int, Rollout] = field(default_factory=dict)  # the rollouts that have come in, by step
    _drawing: int | None = None  # the step whose rollout is on order
    _ordered_at: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    peak: float = 0.0  # of the sampling ranks' memory

    def order(self, step: int, cursor: int, notes: dict) -> None:
        self.link.send("draw", step, cursor, notes, self.version)
        self._drawing, self._ordered_at = step, parallel.now()

    def wait(self, may_stop: bool = True) -> None:
        if self._drawing is None:
            return
        ready_at = parallel.now()
        kind, *content = self.link.receive(may_stop)
        step, self._drawing = self._drawing, None
        if kind == "stopped" and may_stop:
            raise _stop_for(*content)
        if kind != "stopped":
            self.ahead[step], self.peak = content
            sampling, training = self.ahead[step].seconds["sample"], ready_at - self._ordered_at
            self.seconds = dict(sample=sampling, trainers_waited=parallel.now() - ready_at)
            self.seconds["samplers_waited"] = max(training - sampling, 0.0)

    def follow(self, policy: GPT, step: int) -> None:
        if self._drawing is None:  # nothing was drawn beside this update
            self.seconds = dict.fromkeys(self.seconds, 0.0)
        self.wait()
        lap = parallel.stopwatch()
        self._send(weights.read(policy, trained_only=True), list(_trained(policy)))
        self.version, self.seconds["hand_over"] = step, lap()

    def _send(self, new: weights.Weights, names: list[str]) -> None:
        self.link.send("load", names)
        for _ in self.link.pass_weights(new, source=0):
            pass

    def to_save(self, policy: GPT, step: int, in_an_update: bool) -> weights.Weights | None:
        """The sampling ranks' weights are needed if the policy has moved on, and the next rollout is not drawn."""
        if not in_an_update:
            return None
        self.wait(may_stop=False)  # the sampling ranks have heard of the stop, and do not finish their rollout
        if step + 2 in self.ahead:
            return None
        self.link.send("return", list(_trained(policy)))
        returned = self.link.pass_weights(_trained(policy).items(), self.link.first_sampler)
        return [(name, tensor.to("cpu", copy=True)) for name, tensor in returned]

    def restore(self, policy: GPT, saved: weights.Weights) -> None:
        trained = _trained(policy)
        for batch in _batches((name, tensor) for name, tensor in saved if name in trained):  # in the file's order
            self._send(batch, [name for name, _ in batch])


class _Overlapped(Lag):
    """The next rollout is only ordered. It is waited for when the weights are handed over."""

    sampler: _Remote

    def start(self, draw: Draw, step: int, cursor: int, notes: dict) -> None:
        self.sampler.order(step, cursor, notes)

    def draw(self, draw: Draw, step: int, cursor: int, notes: dict) -> Rollout:
        self.sampler.order(step, cursor, notes)
        self.sampler.wait()
        return self.ahead[step]

    def sample_test(self, policy: GPT, cfg: Config, step: int) -> list[Group]:
        self.sampler.link.send("evaluate", step, cfg.max_steps)
        kind, content = self.sampler.link.receive()
        if kind == "stopped":
            raise _stop_for(content)
        return content

    def measured(self, row: dict[str, Any]) -> dict[str, Any]:
        """What to change in a step's line of the log. The wait and the hand-over fall inside the step's update."""
        seconds = {f"time/{name}": value for name, value in self.sampler.seconds.items()}
        update = row["time/update"] - seconds.get("time/trainers_waited", 0) - seconds["time/hand_over"]
        return (
            super().measured(row)
            | seconds
            | {"time/update": update, "peak_memory_gb": max(row["peak_memory_gb"], self.sampler.peak / memory.GB)}
        )


def _trained(policy: GPT) -> dict[str, Tensor]:
    return {name: p for name, p in policy.named_parameters() if p.requires_grad}


# ---------------------------------------------------------------------------------------------------------------------
# The sampling side.


def serve(cfg: Config, env: Environment, device: torch.device, backend: str, draw_rollout: Callable) -> Run:
    """Obey until the run ends. The Run has no optimizer, and its policy is the sampler's copy."""
    with _on_its_side(cfg, device) as link:
        return _serve(link, cfg, env, backend, draw_rollout)


def _serve(link: _Link, cfg: Config, env: Environment, backend: str, draw_rollout: Callable) -> Run:
    with parallel.speaking():
        cfg, model = load_model(cfg, env, link.device, backend, "sampler", ("sample",))
    sampler = make_sampler(model, cfg, env, trains=True)
    run = Run(cfg, env, model, None, sampler, RolloutSource(sampler, env), step=cfg.max_steps)
    del run.state  # only the training ranks keep it, so reading it here must fail, and not find it empty
    link.send("ready", dict(slots=cfg.slots, merge_lora=cfg.merge_lora, share_prompts=cfg.share_prompts))
    parameters = dict(model.named_parameters())

    stop: BaseException | None = None  # after one, no more is drawn, but the other side may still need the weights
    with interrupt.deferred():
        while True:
            kind = None
            try:
                kind, *content = link.receive(may_stop=not stop)
                if kind == "end":
                    break
                if kind == "load":
                    weights.load(model, link.pass_weights(((name, parameters[name]) for name in content[0]), 0))
                elif kind == "return":
                    for _ in link.pass_weights(((name, parameters[name]) for name in content[0]), link.first_sampler):
                        pass
                elif stop:
                    link.send("stopped", _reason(stop))
                elif kind == "draw":
                    link.send("rollout", *_draw(run, draw_rollout, *content))
                else:
                    sampler.version, last_step = content  # a selection may end the run early
                    link.send(
                        "groups", run.rollout_source.sample_test(model, replace(cfg, max_steps=last_step), content[0])
                    )
            except _STOPS as error:
                stop = error
                if kind:
                    link.send("stopped", _reason(stop))
    link.send("end")
    if content[0]:
        raise stop or _stop_for(content[0])
    return run


def _draw(run: Run, draw_rollout: Callable, step: int, cursor: int, notes: dict, version: int) -> tuple:
    run.sampler.version, lap = version, parallel.stopwatch()
    rollout = run.rollout_source.draw(partial(draw_rollout, run), step, cursor, notes)
    rollout.seconds["sample"] = lap()
    return rollout, max(parallel.gather(memory.measured_peak(run.policy.device)))
