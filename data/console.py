"""Which process this is, and printing from the first of them. All of it comes from the launcher's variables."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

T = TypeVar("T")

LAUNCHERS = [  # the variables that hold rank, world size and local rank
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),  # torchrun
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),  # under srun; a batch script itself is one process
]

_is_library = ContextVar("is_library", default=False)


@contextmanager
def as_library() -> Iterator[None]:
    """For calls from somebody's own program: within this, the process is alone whoever started it, and is silent."""
    before = _is_library.set(True)
    try:
        yield
    finally:
        _is_library.reset(before)


class _Launch(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def _launch() -> _Launch:
    if _is_library.get():
        return _Launch()
    for rank_name, size_name, local_name in LAUNCHERS:
        if rank_name in os.environ and size_name in os.environ:
            local = os.environ.get(local_name) or os.environ.get("SLURM_LOCALID") or 0  # srun's PMI plugins set none
            return _Launch(int(os.environ[rank_name]), int(os.environ[size_name]), int(local))
    return _Launch()


def rank() -> int:
    """This process's number among all of the run's, from 0."""
    return _launch().rank


def world_size() -> int:
    """How many processes the run has."""
    return _launch().world_size


def local_rank() -> int:
    """This process's number among those on its machine."""
    return _launch().local_rank


def _speaks() -> bool:
    return rank() == 0 and not _is_library.get()


def say(message: str) -> None:
    """Print on rank 0, above the progress bar."""
    if _speaks():
        from tqdm import tqdm

        encoding = sys.stdout.encoding or "utf-8"  # a batch job's locale may be ASCII
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def has_terminal() -> bool:
    """Whether this is the process that shows progress bars."""
    return _speaks() and sys.stderr.isatty()


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """A passing progress bar for slow work."""
    from tqdm import tqdm

    return tqdm(items, label, total, leave=False, delay=2, disable=not has_terminal())
