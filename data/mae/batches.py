"""What the MAE recipe's models are fed: a uint8 crop, and with it the order of its patches or its soft label."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching import crops
from ..batching.order import Order, Tally, draw, generator
from ..errors import Rejected, UserError, blame
from ..formats import files

MASKS, MIXING = 100, 101  # uses of a seed, besides those in order.py


class Batch(NamedTuple):
    images: Tensor  # (B, size, size, 3), uint8
    given: Tensor  # pre-training: (B, patches), each image's patches in shuffled order. Otherwise (B, classes)
    labels: Tensor  # (B,)
    tally: Tally


@dataclass
class Views:
    """Maps positions in the stream to a Batch. The result for a position depends on no other that is asked for."""

    source: Any  # from imagesets.py
    flag: str  # that named it
    order: Order
    training: bool
    size: int
    patches: int = 0  # for pre-training
    classes: int = 0  # for the other tasks
    least_area: float = 0.2
    centre_share: float = 0.875
    policy: str = ""
    erase: float = 0.0
    mixup: dict[str, Any] | None = None  # arguments of timm's Mixup
    smoothing: float = 0.0

    def __call__(self, positions: Sequence[int]) -> Batch:
        tally, items = Tally(), []
        with blame(self.flag), files.reading_ahead(self.source.ranges(map(self.order.locate, positions))):
            for position in positions:
                if not self.training:
                    items += self._held_out(position, tally)
                elif self.mixup:
                    items.append(self._mixed(position, tally))
                else:
                    items.append(draw(self.order, position, self._load, tally))
        return self.collate(items, tally)

    def collate(self, items: Sequence[tuple[np.ndarray, np.ndarray, int]], tally: Tally) -> Batch:
        batch = self.blank(len(items))._replace(tally=tally)
        for column, values in zip(batch[:3], zip(*items)):
            np.stack(values, out=column.numpy())
        return batch

    def blank(self, count: int) -> Batch:
        given = torch.zeros(count, self.patches or self.classes, dtype=torch.int32 if self.patches else torch.float32)
        pixels = torch.zeros(count, self.size, self.size, 3, dtype=torch.uint8)
        return Batch(pixels, given, torch.zeros(count, dtype=torch.int64), Tally())

    def _load(self, shard: int, index: int, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray, int]:
        smallest_share = math.sqrt(self.least_area * crops.ASPECTS[0]) if self.training else self.centre_share
        image, label = self.source.read(shard, index, math.ceil(self.size / smallest_share))
        if self.training:
            pixels = crops.random_crop(image, self.size, self.least_area, rng)
            pixels = crops.mirror(pixels) if rng.rand() < 0.5 else pixels
            pixels = crops.rand_augment(pixels, self.policy, rng) if self.policy else pixels
            pixels = crops.erase(pixels, rng) if rng.rand() < self.erase else pixels
        else:
            pixels = crops.centre_crop(image, self.size, self.centre_share)
        if self.patches:
            return pixels, rng.permutation(self.patches), label
        if label >= self.classes:
            raise UserError(f"a sample has class {label}, but --nb_classes is {self.classes}")
        target = np.full(self.classes, self.smoothing / self.classes, np.float32)
        target[label] += 1 - self.smoothing
        return pixels, target, label

    def _held_out(self, position: int, tally: Tally) -> list[tuple[np.ndarray, np.ndarray, int]]:
        """An unusable sample is left out, so that none counts twice."""
        try:
            return [self._load(*self.order.locate(position), generator(MASKS, position))]
        except Rejected as rejected:
            tally.reject(rejected)
            return []

    def _mixed(self, position: int, tally: Tally) -> tuple[np.ndarray, np.ndarray, int]:
        """Positions 2k and 2k + 1 are mixed with each other, whichever batches they fall into."""
        pair, member = divmod(position, 2)
        if getattr(self, "_pair", None) != pair:
            from timm.data.mixup import Mixup

            tallies = Tally(), Tally()
            pixels, _, labels = zip(*(draw(self.order, 2 * pair + i, self._load, tallies[i]) for i in range(2)))
            crops.seed_timm(generator(self.order.seed, MIXING, pair))
            mix = Mixup(**self.mixup or {}, label_smoothing=self.smoothing, num_classes=self.classes)
            mixed, targets = mix(torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).float(), torch.tensor(labels))
            mixed = mixed.round().byte().permute(0, 2, 3, 1)
            self._pair, self._members = pair, list(zip(mixed.numpy(), targets.numpy(), labels, tallies))
        pixels_of, target, label, own = self._members[member]
        tally.add(own)
        return pixels_of, target, label


class Items(torch.utils.data.Dataset):
    """One process's samples for the rest of a run, one at a time and as plain tensors, which PopTorch's loaders need.

    Those loaders work on a copy and pass on neither text nor errors. So an item only says whether anything went wrong
    with it, and `complete` reads such items again in the main process.
    """

    def __init__(self, views: Views, first: range, stride: int, updates: int) -> None:
        self.views, self.first, self.stride, self.updates = views, first, stride, updates

    def __len__(self) -> int:
        return self.updates * len(self.first)

    def position(self, index: int) -> int:
        update, offset = divmod(index, len(self.first))
        return self.first[offset] + update * self.stride

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        try:
            batch = self.views([self.position(index)])
        except UserError:
            batch = self.views.blank(1)
        return batch.images[0], batch.given[0], torch.tensor(batch.tally.counts != {"samples": 1})

    def complete(self, update: int, images: Tensor, given: Tensor, irregular: Tensor) -> tuple[Tensor, Tensor, Tally]:
        rows = irregular.nonzero()[:, 0]
        again = self.views([self.position(update * len(self.first) + row) for row in rows.tolist()])
        images[rows], given[rows] = again.images, again.given
        again.tally.counts["samples"] = len(images)
        return images, given, again.tally
