"""X-VLM's batches. A batch is made of whole groups, and a group depends only on its positions in the stream.

Rows take their hard negatives from their own group, as they do from their own rank's batch in the original.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching.order import Order, Tally, draw, generator
from ..batching.packing import Ragged
from ..errors import Rejected, UserError, blame
from ..formats import files, images, taskfiles
from ..formats.lines import Lines
from .samples import Example, Row, ordered_pairs

GROUPS, HELD_OUT, COIN = 100, 101, 102  # uses of a seed, besides those in order.py
COUNTS = ("rows", "pairs", "masks", "boxes", "targets", "labels", "questions", "related")  # what losses are means over


class Batch(NamedTuple):
    """numpy arrays stay on the host, where they choose rows. Fields that a task does not use are empty."""

    images: Tensor  # (I, size, size, 3), uint8
    text: Ragged  # ids of the B rows
    image_of: np.ndarray  # (B,): each row's first image
    idx: Tensor  # (B,): equal for rows that match each other
    group: np.ndarray  # (B,)
    rivals: np.ndarray  # (B, B): who may be whose negative
    noise: np.ndarray  # (B, any): uniform numbers for the draws of a forward pass
    masked: Ragged  # the ids with masks
    masks: Ragged  # their places in each row
    visible: Tensor  # (B, N): each region's image tokens
    boxed: np.ndarray  # the rows that have a box
    boxes: Tensor  # theirs, or those of the parts
    targets: np.ndarray  # (B,): how many of each row's last ids are predicted
    labels: Tensor  # (B,); -1 where unknown
    parts: Ragged  # ids of the answers, or of the sentences that have boxes
    part_of: np.ndarray  # their rows
    weights: Tensor  # of the answers, or of the relations
    relations: Tensor  # (pairs, 4): two parts and their two labels
    references: list[Sequence[str]]
    counts: Tensor  # by COUNTS
    first: int = 0  # the number of its first row in the update
    total: int = 0  # rows in the update, over all ranks


def collate(
    pixels: list[np.ndarray], rows: list[Row], image_of: Sequence[int], group: Sequence[int], noise: Any
) -> Batch:
    idx = np.array([row.idx if row.idx >= 0 else number for number, row in enumerate(rows)])
    rivals = (np.array(group)[:, None] == np.array(group)) & (idx[:, None] != idx)
    masked, relations = [row.masked for row in rows if row.masked], ordered_pairs(rows)
    answers = [(number, *answer) for number, row in enumerate(rows) for answer in row.answers]
    parts = [(number, part.ids, part.box) for number, row in enumerate(rows) for part in row.parts]
    boxed = [number for number, row in enumerate(rows) if row.box is not None]
    counts = {
        "rows": len(rows),
        "pairs": len(rows) + 2 * rivals.any(1).sum(),
        "masks": sum(len(places) for _, places in masked),
        "boxes": len(boxed) + len(parts),
        "targets": sum(row.targets for row in rows),
        "labels": sum(row.label >= 0 for row in rows),
        "questions": sum(bool(row.answers) for row in rows),
        "related": sum(len(row.parts) > 1 for row in rows),
    }
    return Batch(
        images=torch.from_numpy(np.stack(pixels)),
        text=Ragged.of([row.ids for row in rows]),
        image_of=np.array(image_of),
        idx=torch.from_numpy(idx),
        group=np.array(group),
        rivals=rivals,
        noise=noise,
        masked=Ragged.of([ids for ids, _ in masked]),
        masks=Ragged.of([places for _, places in masked]),
        visible=torch.from_numpy(np.array([row.visible for row in rows if row.visible is not None], bool)),
        boxed=np.array(boxed, np.int64),
        boxes=torch.tensor([rows[i].box for i in boxed] + [box for *_, box in parts]).float().view(-1, 4),
        targets=np.array([row.targets for row in rows]),
        labels=torch.tensor([row.label for row in rows]),
        parts=Ragged.of([part[1] for part in answers or parts]),
        part_of=np.array([part[0] for part in answers or parts], np.int64),
        weights=torch.tensor([item[-1] for item in answers or relations], dtype=torch.float32),
        relations=torch.tensor([[a, b, *labels] for a, b, labels, _ in relations], dtype=torch.int64).view(-1, 4),
        references=[row.references for row in rows],
        counts=torch.tensor([float(counts[name]) for name in COUNTS]),
    )


class Request(NamedTuple):
    """One forward pass's share of an update."""

    stream: int
    groups: Sequence[range]  # of positions
    group_rows: int = 0  # for regions, the rows that each group must have; otherwise there is one for each position
    first: int = 0
    total: int = 0


@dataclass
class Source:
    """Records in line files or a list of entries, and how one becomes an Example."""

    flag: str
    items: Lines | list[taskfiles.Entry]
    convert: Callable[[dict[str, Any], np.random.RandomState], Example]
    seed: int = 0
    noise: int = 3  # random numbers that a row needs

    def __post_init__(self) -> None:
        self.order = Order(self.items.counts if isinstance(self.items, Lines) else [len(self.items)], self.seed)

    def fingerprint(self) -> str:
        return self.items.fingerprint() if isinstance(self.items, Lines) else taskfiles.fingerprint(self.items)

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        if isinstance(self.items, Lines):
            return self.items.ranges(places)
        return [images.whole(url) for _, index in places for url in self.items[index]["urls"]]

    def load(self, shard: int, index: int, rng: np.random.RandomState) -> Example:
        if isinstance(self.items, Lines):
            name, record = self.items.record(shard, index)
            record.pop("urls", None)  # that name marks an annotation file's entry
        else:
            name, record = f"--{self.flag}, entry {index + 1}", self.items[index]
        try:
            return self.convert(record, rng)
        except Rejected as rejected:
            raise Rejected(rejected.reason, f"{name}: {rejected.detail}") from None

    def check(self) -> None:
        """Stops at once if none of some records is usable, as with a wrong key."""
        for position in range(200):
            with blame(self.flag):
                try:
                    self.load(*self.order.locate(position), generator(position))
                    return
                except Rejected as rejected:
                    problem = rejected
        raise UserError(
            f"--{self.flag}: none of 200 records can be used ({problem}); check --image_key and --caption_key"
        )


def _assemble(
    groups: Sequence[Sequence[Example]], keys: Sequence[tuple[int, ...]], request: Request, noise: int
) -> Batch:
    pixels, rows, image_of, group_of, numbers = list[np.ndarray](), list[Row](), list[int](), list[int](), []
    for number, (examples, key) in enumerate(zip(groups, keys)):
        rng, pool = generator(*key), [(example, row) for example in examples for row in example.rows]
        chosen = list(range(len(pool)))
        if request.group_rows:  # a sample of the rows; if there are too few, some stand twice
            chosen = sorted(np.resize(rng.permutation(len(pool)), request.group_rows).tolist())
        offset, latest = request.first + len(rows), None
        for i in chosen:
            example, row = pool[i]
            if example is not latest:  # an image that lost all its rows is left out
                latest, image = example, len(pixels)
                pixels += example.images
            rows.append(row if row.idx >= 0 else replace(row, idx=offset + chosen.index(i)))
            image_of.append(image)
            group_of.append(number)
        numbers.append(rng.rand(len(chosen), noise))
    batch = collate(pixels, rows, image_of, group_of, np.concatenate(numbers))
    return batch._replace(first=request.first, total=request.total)


@dataclass
class Training:
    """What the loader's workers run while training. Unusable records are replaced."""

    sources: Sequence[Source]

    def __call__(self, request: Request) -> tuple[Batch, Tally]:
        source, tally = self.sources[request.stream], Tally()
        places = (source.order.locate(position) for group in request.groups for position in group)
        with blame(source.flag), files.reading_ahead(source.ranges(places)):
            groups = [[draw(source.order, position, source.load, tally) for position in g] for g in request.groups]
        tally.counts["cut_rows"] += sum(row.cut for group in groups for example in group for row in example.rows)
        keys = [(source.seed, GROUPS, group[0]) for group in request.groups]
        return _assemble(groups, keys, request, source.noise), tally


@dataclass
class HeldOut:
    """The same for evaluation: unusable entries are left out, and the numbers of the others come with the batch."""

    source: Source

    def __call__(self, numbers: Sequence[int]) -> tuple[Batch | None, list[int], Tally]:
        examples, tally = {}, Tally()
        with blame(self.source.flag), files.reading_ahead(self.source.ranges((0, number) for number in numbers)):
            for number in numbers:
                try:
                    examples[number] = self.source.load(0, number, generator(HELD_OUT, number))
                except Rejected as rejected:
                    tally.reject(rejected)
        group, key = list(examples.values()), (GROUPS, numbers[0])
        return _assemble([group], [key], Request(0, []), self.source.noise) if group else None, list(examples), tally
