"""The sample order: a pure function of seed and position, so that a run's only data state is a count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from ..errors import CORRUPT, FILTERED, Rejected, UserError

T = TypeVar("T")

WINDOW = 32  # shards whose samples are shuffled together
MAX_ATTEMPTS = 2000  # draws for one position; a source where one sample in a hundred passes never gets this far
SHARDS, MIX, REDRAW, AUGMENT, SUBSET = range(5)  # independent uses of one seed


def generator(*key: int) -> np.random.RandomState:
    """A generator that depends on the key alone. RandomState's streams are the same in every numpy version."""
    return np.random.RandomState([word for k in key for word in (k & 0xFFFFFFFF, (k >> 32) & 0xFFFFFFFF)])


@lru_cache(8)
def _permutation(n: int, *key: int) -> np.ndarray:
    return generator(*key).permutation(n)


def subset(total: int, limit: int, seed: int = 0) -> list[int]:
    """Up to `limit` (0: all) of range(total) in a fixed random order: which items an evaluation visits."""
    return generator(seed, SUBSET).permutation(total)[: limit or None].tolist()


class Order:
    """Maps the positions 0, 1, 2, ... of an endless stream to (shard, sample in it).

    Each pass over the data shuffles the shards, cuts them into windows and shuffles the samples inside each window,
    so that reads stay within a few files at a time. With `resample`, a window's samples are drawn with replacement.
    """

    def __init__(self, counts: Sequence[int], seed: int, resample: bool = False, window: int = WINDOW) -> None:
        self.counts, self.seed, self.resample, self.window = np.asarray(counts, np.int64), seed, resample, window
        self.total = int(self.counts.sum())
        self._pass: tuple[int, np.ndarray, np.ndarray] | None = None

    def _layout(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The shards in the order of one pass, and the offset at which each starts."""
        if self._pass is None or self._pass[0] != epoch:
            shards = generator(self.seed, SHARDS, epoch).permutation(len(self.counts))
            self._pass = epoch, shards, np.concatenate([[0], self.counts[shards].cumsum()])
        return self._pass[1:]

    def locate(self, position: int, attempt: int = 0) -> tuple[int, int]:
        """Attempts after the first name replacements, from the same window; no other position moves."""
        epoch, offset = divmod(position, self.total)
        shards, starts = self._layout(epoch)
        first = (int(starts.searchsorted(offset, "right")) - 1) // self.window * self.window
        low, high = int(starts[first]), int(starts[min(first + self.window, len(shards))])
        if attempt > MAX_ATTEMPTS // 2:  # this window may be all bad: look everywhere
            low, high = 0, self.total
        if attempt or self.resample:
            offset = int(generator(self.seed, REDRAW, position, attempt).randint(low, high, dtype=np.int64))
        else:
            offset = low + int(_permutation(high - low, self.seed, MIX, epoch, first)[offset - low])
        place = int(starts.searchsorted(offset, "right")) - 1
        return int(shards[place]), offset - int(starts[place])


class Tally:
    """What happened to the samples behind a batch. Travels with it from the loader's workers to the loop."""

    KEYS = ("samples", "cut_rows", *(f"skipped_{r}" for r in CORRUPT), *(f"filtered_{r}" for r in FILTERED))

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.notes: list[str] = []  # the first few corrupt samples, by name
        self.cut = ""  # a row that was cut, by name

    def add(self, other: Tally) -> Tally:
        self.counts.update(other.counts)
        self.notes = (self.notes + other.notes)[:5]
        return self

    def reject(self, rejected: Rejected) -> None:
        corrupt = rejected.reason in CORRUPT
        self.counts[f"{'skipped' if corrupt else 'filtered'}_{rejected.reason}"] += 1
        if corrupt and len(self.notes) < 5:
            self.notes.append(str(rejected))


def draw(order: Order, position: int, load: Callable[[int, int, np.random.RandomState], T], tally: Tally) -> T:
    """The sample at a position, or its first usable replacement. `load` takes (shard, index, augmentation RNG)."""
    reasons: Counter[str] = Counter()
    for attempt in range(MAX_ATTEMPTS):
        try:
            sample = load(*order.locate(position, attempt), generator(order.seed, AUGMENT, position, attempt))
        except Rejected as rejected:
            tally.reject(rejected)
            reasons[rejected.reason] += 1
            example = str(rejected)
        else:
            tally.counts["samples"] += 1
            return sample
    summary = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    raise UserError(f"no usable sample in {MAX_ATTEMPTS} draws ({summary}). The last was {example}")


def check_corruption(counts: dict[str, int], limit: float) -> None:
    """Stop once the share of corrupt samples is above `limit` by more than chance explains."""
    corrupt = {reason: counts[f"skipped_{reason}"] for reason in CORRUPT if counts.get(f"skipped_{reason}")}
    bad = sum(corrupt.values())
    read = bad + counts.get("samples", 0) + sum(counts.get(f"filtered_{reason}", 0) for reason in FILTERED)
    if bad > limit * read + 4 * (limit * read) ** 0.5:
        summary = ", ".join(f"{count} {reason}" for reason, count in corrupt.items())
        raise UserError(f"{bad} of {read} samples are corrupt ({summary}); repair the data or raise --max_corrupt_rate")
