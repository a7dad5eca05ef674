"""Which positions a rank reads, and the worker processes that turn them into batches on the device."""

from __future__ import annotations

import itertools
import math
import multiprocessing.connection
import os
import signal
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..console import rank, world_size
from ..errors import UserError
from .order import Tally

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
MAX_SAMPLES_A_RANK = 1 << 20  # in one update, all of which are in memory together
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's: "400000 100000" is four CPUs, "max 100000" no limit

_cores: int | None = None  # this rank's share, once the ranks have compared their CPUs

# ---------------------------------------------------------------------------------------------------------------------
# Positions


def accumulation(global_batch: int, micro_batch: int) -> int:
    """Micro-batches per update and rank, none of them larger than `micro_batch`."""
    if global_batch % world_size():
        raise UserError(f"--global_batch {global_batch} is not divisible by the {world_size()} ranks")
    if global_batch > MAX_SAMPLES_A_RANK * world_size():
        raise UserError(
            f"an update of {global_batch:,} samples is more than a rank holds at once ({MAX_SAMPLES_A_RANK:,}). "
            "Lower --global_batch, or the batch size and accumulation that it comes from"
        )
    return math.ceil(global_batch // world_size() / micro_batch)


def my_share(start: int, count: int, part: int, parts: int) -> range:
    """Of an update's positions [start, start + count), those of this rank's micro-batch `part` of `parts`."""
    shares = world_size() * parts
    mine = rank() * parts + part
    return range(start + count * mine // shares, start + count * (mine + 1) // shares)


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """The items in runs of `size`; the last may be shorter."""
    return [items[first : first + size] for first in range(0, len(items), size)]


# ---------------------------------------------------------------------------------------------------------------------
# The job's CPUs


def share_cores(gather: Callable[[list[Any]], list[Any]]) -> None:
    """Settle `cores` with the other ranks, all of which call this, and keep torch's threads within it."""
    global _cores
    machine = socket.gethostname()
    everyone = gather([(machine, _allowed_cpus())])
    _cores = _share_among([cpus for host, cpus in everyone if host == machine])
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > _cores:
        torch.set_num_threads(_cores)


def cores() -> int:
    """How many CPUs this rank has for itself and its workers."""
    return _cores or _share_among([_allowed_cpus()])


def worker_count(wanted: int) -> int:
    """More workers than CPUs would only take memory."""
    return min(wanted, cores())


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):  # Linux
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _share_among(ranks_here: Sequence[set[int]]) -> int:
    """From the allowed CPUs of each rank on this machine. A CPU that four ranks may use is a quarter for each."""
    users = Counter(cpu for cpus in ranks_here for cpu in cpus)
    mine = sum(Fraction(1, users[cpu]) for cpu in _allowed_cpus())
    return max(1, int(min(float(mine), _granted_cpus() / len(ranks_here))))


def _granted_cpus() -> float:
    """To the job on this machine, by a scheduler or a container that need not bind it to any."""
    granted = float(os.environ.get("SLURM_CPUS_ON_NODE") or math.inf)
    with suppress(OSError, ValueError):
        quota, period = CPU_QUOTA.read_text().split()
        granted = min(granted, int(quota) / int(period))
    return granted


# ---------------------------------------------------------------------------------------------------------------------
# Workers


def ignore_stop_signals(_: int) -> None:
    """For a worker: these signals reach the whole process group, and the loop needs its workers to the end."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class _Builder(torch.utils.data.Dataset):
    def __init__(self, build: Callable[[Any], Any]) -> None:
        self.build = build

    def __getitem__(self, request: Any) -> Any:
        try:
            return self.build(request)
        except UserError as error:  # returned, since the loader would wrap it in a traceback
            return error


def _unchanged(value: T) -> T:
    return value


def _naming_the_dead(source: Any) -> Iterator[Any]:
    """A worker that is killed while it hands a batch over leaves only a broken connection."""
    try:
        yield from source
    except (ConnectionError, EOFError, FileNotFoundError):
        workers = getattr(source, "_workers", [])
        if workers and multiprocessing.connection.wait([worker.sentinel for worker in workers], timeout=1):
            raise RuntimeError("DataLoader worker (pid unknown) exited unexpectedly") from None
        raise


@contextmanager
def prefetch(
    build: Callable[[Any], T], requests: Iterable[Any], workers: int, device: torch.device
) -> Iterator[Iterator[T]]:
    """Yields an iterator over build(request), made ahead of time by worker processes and moved to the device."""
    loader = torch.utils.data.DataLoader(
        _Builder(build),
        batch_size=None,
        sampler=requests,
        num_workers=worker_count(workers),
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_stop_signals,
        generator=torch.Generator(),  # leave the global one alone
    )
    source: Any = iter(loader)
    try:
        yield (to_device(batch, device) for batch in _naming_the_dead(source))
    finally:
        if workers:
            source._shutdown_workers()
            for worker in source._workers:
                worker.kill()


@contextmanager
def updates(
    build: Callable[[Any], tuple[T, Tally]], requests: Iterable[Any], passes: int, workers: int, device: torch.device
) -> Iterator[Iterator[tuple[list[T], list[Tally]]]]:
    """Like `prefetch`, an update at a time: its `passes` micro-batches, and what happened to their samples."""

    def grouped(built: Iterator[tuple[T, Tally]]) -> Iterator[tuple[list[T], list[Tally]]]:
        while update := list(itertools.islice(built, passes)):
            micro_batches = [batch for batch, _ in update]
            tallies = [tally for _, tally in update]
            yield micro_batches, tallies

    with prefetch(build, requests, workers, device) as built:
        yield grouped(built)


def to_device(value: Any, device: torch.device) -> Any:
    """Move the tensors in nested tuples, lists and dicts."""
    if isinstance(value, UserError):  # a worker's
        raise value
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=device.type == "cuda")
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [to_device(item, device) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    return value
