"""A source: those records of an index that are for training, held out or to be answered."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..formats import files, images, indexes
from ..formats.fingerprints import short_hash
from ..formats.records import Record


class Source:
    """Some records of an index, in a fixed order."""

    def __init__(self, index: indexes.Index, numbers: np.ndarray, merges: Source | None = None) -> None:
        self.index = index
        self.numbers = numbers  # of its records in the index
        self.merges = merges  # after `by_image`: the source that has each image's captions
        self.counts = [len(numbers)]  # for an Order, as of one shard
        self.columns = index.summary.columns
        self._by_group: tuple[np.ndarray, np.ndarray] | None = None  # the sorted groups, and their records' numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, number: int) -> Record:
        record = self.index.record(self.numbers.item(number))
        if self.merges is not None and record.captions:
            record.values["caption"] = self.merges._captions_in(record.group)
        return record

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def column(self, name: str) -> np.ndarray:
        """One field of `indexes.ENTRY`, such as "group", for each record."""
        return self.index.entries[name][self.numbers]

    def take(self, numbers: Sequence[int] | np.ndarray) -> Source:
        return Source(self.index, self.numbers[np.asarray(numbers, np.int64)], self.merges)

    def by_image(self) -> Source:
        """The first record of each image or prompt, with the captions of all its records."""
        _, firsts = np.unique(self.column("group"), return_index=True)
        return Source(self.index, self.numbers[np.sort(firsts)], self if self.merges is None else self.merges)

    def captions_of(self, number: int) -> list[str]:
        """All captions of one record's image."""
        group = self.index.entries["group"].item(self.numbers.item(number))
        return (self if self.merges is None else self.merges)._captions_in(group)

    def _captions_in(self, group: int) -> list[str]:
        if self._by_group is None:
            groups = self.column("group")
            order = groups.argsort(kind="stable")
            self._by_group = groups[order], self.numbers[order]
        groups, numbers = self._by_group
        members = numbers[groups.searchsorted(group) : groups.searchsorted(group, "right")].tolist()
        return [caption for number in members for caption in self.index.record(number, with_bytes=False).captions]

    def label_counts(self) -> dict[str, int]:
        """By class, in the order of their names; numbers go by their value."""
        labels = self.column("label")
        counts = np.bincount(labels[labels != indexes.NO_LABEL]).tolist()
        present = {name: count for name, count in zip(self.index.summary.labels, counts) if count}
        are_numbers = all(name.isdecimal() and len(name) < 20 for name in present)
        return {name: present[name] for name in (sorted(present, key=int) if are_numbers else sorted(present))}

    @property
    def classes(self) -> list[str]:
        return list(self.label_counts())

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        """The remote reads that some records will need. A place is what `Order.locate` gives."""
        if not self.index.summary.has_remote_files:
            return []
        found = [self.index.record(self.numbers.item(number), with_bytes=False) for _, number in places]
        return [images.whole(url) for record in found for url in record.images if not files.is_local(url)]

    def fingerprint(self) -> str:
        """Follows the records' values, their order and their images' content, but not where the files lie."""
        digests = [source.column("digest").tobytes() for source in (self, self.merges) if source is not None]
        parts = [short_hash(b"".join(digests))]
        parts += self.index.content_of_files(self.by_image().numbers) if self.index.summary.most_files else []
        return f"{len(self)} records ({'; '.join(parts)})"
