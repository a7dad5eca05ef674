"""The words in which a run says what it has read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..errors import some
from ..formats.annotations import loosely
from .subsets import Source


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _kind(source: Source) -> str:
    """What its groups are."""
    return "image" if source.index.record(source.numbers.item(0), with_bytes=False).images else "prompt"


def amount(source: Source) -> str:
    """As in `500 records of 100 images`."""
    groups = np.sort(source.column("group"))
    distinct = 1 + int(np.count_nonzero(groups[1:] != groups[:-1]))
    if distinct == len(source):
        return _counted(distinct, "image" if _kind(source) == "image" else "record")
    return f"{_counted(len(source), 'record')} of {_counted(distinct, _kind(source))}"


def splits(whole: Source, names: Sequence[str]) -> str:
    """As in `val (500), test (500)`."""
    counts = dict(zip(whole.index.summary.splits, np.bincount(whole.column("split")).tolist()))
    return some([f"{name or 'no split'} ({counts[name]:,})" for name in names])


def left_out(source: Source) -> list[str]:
    reasons = source.index.summary.left_out.items()
    return [f"left out {count:,} ({reason}), such as {example}" for reason, (count, example) in reasons]


def details(source: Source) -> list[str]:
    """Its columns, its classes, and what its files have that is of no use."""
    lines = []
    if source.columns:
        lines.append("columns: " + ", ".join(f"{role} = {name}" for role, name in source.columns.items()))
    classes = [f"{name} ({count:,})" for name, count in source.label_counts().items()]
    if classes:
        lines.append(f"{len(classes):,} class{'es' * (len(classes) > 1)}: {some(classes, 10)}")
    return [f"  {line}" for line in [*lines, *left_out(source)]] + _misspelt(source.classes)


def _misspelt(classes: Sequence[str]) -> list[str]:
    first_like: dict[str, str] = {}
    pairs = [(first_like.setdefault(loosely(name), name), name) for name in classes]
    alike = [f"{first!r} and {name!r}" for first, name in pairs if first != name]
    return [f"warning: these count as different classes: {some(alike, 3)}"] if alike else []


def overlap(train: Source, val: Source) -> list[str]:
    shared = np.flatnonzero(np.isin(val.column("group"), train.column("group")))
    if not len(shared):
        return []
    problem = f"{len(shared):,} of the {len(val):,} held-out records have their {_kind(val)} in the training data too"
    return [f"warning: {problem}, such as {val[shared.item(0)].where}"]
