"""The room that a run's checkpoints take. Only shapes are looked at, so the model may be on the meta device."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from ..console import say
from ..formats import files
from ..formats.tensorfiles import size_of
from . import checkpoints


def checkpoint_bytes(model: nn.Module, optimizers: Sequence[Optimizer], also: Iterable[str] = ()) -> int:
    """Of what requires a gradient, the model's further tensors `also`, and the optimizers' moments."""
    state = model.state_dict()
    names = {*also, *(name for name, p in model.named_parameters() if p.requires_grad)}
    size = sum(size_of(state[name]) for name in names)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            moments = 2 if "betas" in group else 1 if group.get("momentum") else 0
            size += moments * sum(map(size_of, group["params"]))
    return size


def checkpoints_kept(steps: int, intervals: Iterable[int | None], keep: int, milestone: int = 0, done: int = 0) -> int:
    """How many of those that a run saves after update `done` are left at its end. A `keep` of 0 keeps all."""
    due = {steps}.union(*(range(every, steps, every) for every in intervals if every))
    saved = sorted(step for step in due if step > done)
    milestones = [step for step in saved if milestone and step % milestone == 0]
    return len({*saved[-keep:], *milestones})


def warn_if_short(run: str, size: int, steps: int, intervals: Sequence[int | None], keep: int, milestone: int) -> None:
    """Say so if the disk cannot hold the checkpoints, of `size` bytes each, that a run has yet to save."""
    if not files.is_local(run):
        return
    present = checkpoints.committed(run)
    done = checkpoints.step_of(present[0]) if present else 0
    count = checkpoints_kept(steps, intervals, 0, done=done)
    if keep:  # a new one is whole before an old one goes, and those that are there make room in their turn
        at_once = checkpoints_kept(steps, intervals, keep + 1, milestone, done)
        count = min(count, at_once, checkpoints_kept(steps, intervals, keep + 1, milestone) - min(len(present), keep))
    folder = Path(files.locate(run).path)
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if count * size <= free:
        return
    fitting = free // size + len(present) - 1
    advice = f"Give --keep_checkpoints {fitting} or fewer" if fitting > 0 else "Even --keep_checkpoints 1 needs more"
    say(
        f"warning: the checkpoints will take {count * size / 1e9:,.1f} GB ({count} of {size / 1e9:.3g} GB), and the "
        f"disk of {run} has {free / 1e9:,.1f} GB free. {advice}; or free some space, or change --out_dir"
    )
