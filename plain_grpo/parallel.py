"""Data parallelism under torchrun. Every rank holds the whole rollout, as plain data, and does its share of the work.

So statistics and denominators are global without further talk, and ranks exchange only objects and gradients.
With one process, every function here does the obvious thing. With --sampler_ranks, the job has two sides, and to every
function here the rank's own side is the whole job.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from plain_grpo import console
from plain_grpo.errors import UserError

T = TypeVar("T")
TIMEOUT = timedelta(hours=1)  # a rank that dies is noticed at once; this is for one that freezes
GLOO = "serial_gloo"  # the backend that `_serial_gloo` makes
_side: Any = None  # the process group of this rank's side; None is all ranks
_FIRST_CONTACT = 120.0  # seconds


def rank() -> int:
    return dist.get_rank(_side) if dist.is_initialized() else 0


def world() -> int:
    return dist.get_world_size(_side) if dist.is_initialized() else 1


def side() -> Any:
    return _side


@contextmanager
def within(group: Any) -> Iterator[None]:
    global _side
    before, _side = _side, group
    try:
        yield
    finally:
        _side = before


@contextmanager
def speaking() -> Iterator[None]:
    """Inside, the first rank of this side prints."""
    try:
        console.speaker = dist.get_rank() - rank()
        yield
    finally:
        console.speaker = 0


def local_world() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def now() -> float:
    """The time once this rank's device has done its queue, so that work is counted in the phase that asked for it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def stopwatch() -> Callable[[], float]:
    """Returns a function that gives the seconds since it was last called, or at first since now."""
    times = [now()]

    def lap() -> float:
        times.append(now())
        return times[-1] - times[-2]

    return lap


def start(device_name: str) -> torch.device:
    """Choose this process's device, and join the other ranks if there are any."""
    if device_name == "auto" and torch.version.cuda and "LOCAL_RANK" in os.environ and not torch.cuda.is_available():
        raise UserError(
            f"this torch is built for CUDA {torch.version.cuda}, and cannot use a GPU. Check that nvidia-smi shows "
            "one, with a driver that is new enough (580 for CUDA 13). To run the ranks on the CPU, pass --device cpu."
        )
    if device_name == "auto":
        device_name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device_name)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        if torch.cuda.device_count() < local_world():
            raise UserError(
                f"--device cuda needs a GPU for each of {local_world()} process(es), and torch sees "
                f"{torch.cuda.device_count()}. Lower torchrun's --nproc_per_node, or pass --device cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        _first_kernel(device)
    if device.type == "mps" and (ranks > 1 or not torch.backends.mps.is_available()):
        raise UserError("--device mps needs an Apple GPU and a single process. Pass --device cpu.")
    if ranks > 1 and not dist.is_initialized():
        join(device)
        _first_contact(device)
    return device


def _first_kernel(device: torch.device) -> None:
    """torch counts a card as available even if its build has no kernels for it."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        build = "cu126" if torch.cuda.get_device_capability(device) < (7, 5) else "cu130"
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}. Install a build "
            f"that has them: pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{build}"
        ) from error


def join(device: torch.device, **where: Any) -> None:
    """Objects travel by gloo on a GPU too, so that waiting for a slow rank never blocks the device."""
    dist.Backend.register_backend(GLOO, _serial_gloo, devices=["cpu"])
    dist.init_process_group(f"cpu:{GLOO},cuda:nccl" if device.type == "cuda" else GLOO, timeout=TIMEOUT, **where)


def _serial_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """gloo with one worker thread. Its usual two both write one string without a lock, which can corrupt the heap."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo(dist.HashStore(), 0, 1, timeout).options  # only this constructor reads GLOO_SOCKET_IFNAME
    options._threads = 1
    return gloo(store, rank, size, options)


def _first_contact(device: torch.device) -> None:
    """Cards that cannot reach each other hang. That should show now, and not an hour after the first step."""

    def give_up() -> None:
        message = (
            f"error: the ranks' devices have not managed a first sum in {_FIRST_CONTACT:.0f} s. NCCL_DEBUG=INFO shows "
            "where it hangs. On one node, try NCCL_P2P_DISABLE=1, and on several, NCCL_SOCKET_IFNAME.\n"
        )
        os.write(2, message.encode())
        os._exit(1)

    gather(None)  # a rank that was slow to start is no hang
    timer = threading.Timer(_FIRST_CONTACT, give_up)
    timer.start()
    try:
        dist.all_reduce(one := torch.ones(1, device=device))
        one.item()
    finally:
        timer.cancel()


def finish() -> None:
    if dist.is_initialized():
        dist.barrier()  # or a rank can close its sockets while another still reads from them
        dist.destroy_process_group()
        # FSDP keeps gloo's threads alive. One that still needs the GIL to free a tensor aborts an exiting interpreter.
        time.sleep(0.2)


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world() == 1:
        return [value]
    values: list[Any] = [None] * world()
    dist.all_gather_object(values, value, _side)
    return values


def on_main(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone. Every rank gets its result, or its UserError."""
    result: Any = None
    try:
        result = function() if rank() == 0 else None
    except UserError as error:
        result = error
    if isinstance(result := gather(result)[0], UserError):
        raise result
    return result
