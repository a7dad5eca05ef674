"""The sample order: a pure function of seed and position, so that a run's only data state is a count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from ..errors import CORRUPT, FILTERED, Rejected, UserError

T = TypeVar("T")

WINDOW = 32  # shards whose samples are shuffled together
MAX_ATTEMPTS = 2000  # draws for one position; a source where one sample in a hundred passes never gets this far
MAX_NOTES = 5  # corrupt samples that a Tally remembers by name

# The uses of one seed. Each is part of its generator's key, which makes them independent.
SHARDS = 0  # the order of the shards in an epoch
MIX = 1  # the order of the samples in a window
REDRAW = 2  # replacements, and samples drawn with replacement
AUGMENT = 3  # whatever is random in loading a sample
SUBSET = 4  # the items that an evaluation visits


def generator(*key: int) -> np.random.RandomState:
    """A generator that depends on the key alone. RandomState's streams are the same in every numpy version."""
    words = []  # it is seeded with 32-bit words, and a position may need more
    for number in key:
        words.append(number & 0xFFFFFFFF)
        words.append((number >> 32) & 0xFFFFFFFF)
    return np.random.RandomState(words)


@lru_cache(8)
def _permutation(n: int, *key: int) -> np.ndarray:
    return generator(*key).permutation(n)


def subset(total: int, limit: int, seed: int = 0) -> list[int]:
    """Up to `limit` of range(total) in a fixed random order. A limit of 0 takes them all."""
    order = generator(seed, SUBSET).permutation(total)
    if limit:
        order = order[:limit]
    return order.tolist()


class _Layout(NamedTuple):
    """One epoch's shards, laid end to end. A slot is a shard's place in that row, and an offset is a sample's."""

    epoch: int
    shards: np.ndarray  # the shard in each slot
    starts: np.ndarray  # the offset at which each slot starts, and then the total

    def slot_of(self, offset: int) -> int:
        return int(self.starts.searchsorted(offset, "right")) - 1


class Order:
    """Maps the positions 0, 1, 2, ... of an endless stream to a shard and a sample in it.

    Each epoch shuffles the shards, cuts them into windows and shuffles the samples inside each window, so that reads
    stay within a few files at a time. With `resample`, a window's samples are drawn with replacement.
    """

    def __init__(self, counts: Sequence[int], seed: int, resample: bool = False, window: int = WINDOW) -> None:
        self.counts = np.asarray(counts, np.int64)  # samples in each shard
        self.seed = seed
        self.resample = resample
        self.window = window
        self.total = int(self.counts.sum())
        self._latest: _Layout | None = None

    def _layout(self, epoch: int) -> _Layout:
        if self._latest is None or self._latest.epoch != epoch:
            shards = generator(self.seed, SHARDS, epoch).permutation(len(self.counts))
            ends = self.counts[shards].cumsum()
            self._latest = _Layout(epoch, shards, starts=np.concatenate([[0], ends]))
        return self._latest

    def locate(self, position: int, attempt: int = 0) -> tuple[int, int]:
        """A shard's number and a sample's index in it. Each later attempt names a replacement from the same window."""
        epoch, offset = divmod(position, self.total)
        layout = self._layout(epoch)

        # The window around the offset holds the samples from low up to high.
        first_slot = layout.slot_of(offset) // self.window * self.window
        end_slot = min(first_slot + self.window, len(layout.shards))
        low = layout.starts.item(first_slot)
        high = layout.starts.item(end_slot)
        if attempt > MAX_ATTEMPTS // 2:  # this window may be all bad: look everywhere
            low = 0
            high = self.total

        if attempt or self.resample:
            rng = generator(self.seed, REDRAW, position, attempt)
            chosen = int(rng.randint(low, high, dtype=np.int64))
        else:
            mixed = _permutation(high - low, self.seed, MIX, epoch, first_slot)
            chosen = low + mixed.item(offset - low)
        slot = layout.slot_of(chosen)
        return layout.shards.item(slot), chosen - layout.starts.item(slot)


class Tally:
    """What happened to the samples behind a batch. It travels with the batch from the loader's workers to the loop."""

    KEYS = (
        "samples",
        "cut_rows",
        *(f"skipped_{reason}" for reason in CORRUPT),
        *(f"filtered_{reason}" for reason in FILTERED),
    )

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # under KEYS
        self.notes: list[str] = []  # the first few corrupt samples, by name
        self.cut = ""  # a row that was cut, by name

    def add(self, other: Tally) -> Tally:
        self.counts.update(other.counts)
        self.notes = (self.notes + other.notes)[:MAX_NOTES]
        return self

    def reject(self, rejected: Rejected) -> None:
        if rejected.reason not in CORRUPT:
            self.counts[f"filtered_{rejected.reason}"] += 1
            return
        self.counts[f"skipped_{rejected.reason}"] += 1
        if len(self.notes) < MAX_NOTES:
            self.notes.append(str(rejected))


def draw(order: Order, position: int, load: Callable[[int, int, np.random.RandomState], T], tally: Tally) -> T:
    """The sample at a position, or its first usable replacement. No other position is affected by a replacement.

    `load` takes the shard's number, the sample's index and a generator for augmentation. It may raise Rejected.
    """
    reasons: Counter[str] = Counter()
    for attempt in range(MAX_ATTEMPTS):
        shard, index = order.locate(position, attempt)
        rng = generator(order.seed, AUGMENT, position, attempt)
        try:
            sample = load(shard, index, rng)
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
    by_reason = {reason: counts.get(f"skipped_{reason}", 0) for reason in CORRUPT}
    corrupt = sum(by_reason.values())
    filtered = sum(counts.get(f"filtered_{reason}", 0) for reason in FILTERED)
    read = corrupt + counts.get("samples", 0) + filtered
    allowed = limit * read
    margin = 4 * allowed**0.5  # four standard deviations of a Poisson count
    if corrupt > allowed + margin:
        summary = ", ".join(f"{count} {reason}" for reason, count in by_reason.items() if count)
        problem = f"{corrupt} of {read} samples are corrupt ({summary})"
        raise UserError(f"{problem}; repair the data or raise --max_corrupt_rate")
