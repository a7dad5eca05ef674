"""Failures of the machine that end a run, told in a line or two with the flags that help."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UserError, first_line
from . import effects, fields
from .fields import AnyConfig

OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc", re.IGNORECASE)
DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)")
DEAD_RANK = re.compile(r"Connection (closed|reset) by peer|remote process exited")


@contextmanager
def explained(cfg: AnyConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if DEAD_WORKER.search(str(error)):
            raise UserError(
                "a loader worker was killed, most often for want of memory or of room in /dev/shm. "
                "Lower --workers; the same command goes on from the last checkpoint"
            ) from None
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
            raise UserError(f"out of memory ({first_line(error)[:120]}).\n{_memory_advice(cfg)}") from None
        if DEAD_RANK.search(str(error)):
            raise UserError(
                "another rank has ended. If it printed no error, it was killed, or its node failed"
            ) from None
        raise


def _memory_advice(cfg: AnyConfig) -> str:
    sizes = fields.stated(cfg, "BatchSize", among=effects.read(type(cfg)))
    advice = f"Lower {sizes}" if sizes else "Use a smaller model or a larger machine"
    if cfg.mode == "train":
        advice += ", add --gradient_checkpointing, or shard the model over several ranks with --parallel fsdp"
        if hasattr(cfg, "dry_run"):
            advice += ". --dry_run tells what each choice needs"
    return advice
