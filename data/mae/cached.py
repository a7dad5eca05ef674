"""--cache_features for the probe: batches that hold the frozen encoder's features in place of pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching import crops, features
from ..batching.order import Tally, draw
from ..errors import blame
from ..formats import files, images
from .batches import Batch, Views


class LookedUp(NamedTuple):
    """A batch as the loader's workers leave it."""

    missing: Tensor  # the pixels of the images that the cache lacks
    cached: features.Cached
    targets: Tensor
    labels: Tensor

    def completed(self, encoder: Callable[[Tensor], Tensor]) -> Batch:
        """Its `images` are (B, D)."""
        return Batch(self.cached.completed(self.missing, encoder), self.targets, self.labels, Tally())


@dataclass
class CachedViews:
    """The samples of `views`, which must have no random crops. An image is decoded only if the cache lacks it."""

    views: Views
    cache: features.FeatureCache

    def with_tally(self, positions: Sequence[int]) -> tuple[LookedUp, Tally]:
        views = self.views
        tally = Tally()
        with blame(views.flag), files.reading_ahead(views.source.ranges(map(views.order.locate, positions))):
            entries, labels = zip(*[draw(views.order, position, self._load, tally) for position in positions])
        missing, cached = features.stacked(entries)
        assert cached
        targets = torch.from_numpy(np.stack([views.target(label) for label in labels]))
        return LookedUp(missing, cached, targets, torch.tensor(labels)), tally

    def _load(self, shard: int, index: int, rng: np.random.RandomState) -> tuple[features.Entry, int]:
        views = self.views
        content, label = views.source.encoded(shard, index)
        is_mirrored = views.mirrors(rng)

        def decode() -> np.ndarray:
            with images.naming(views.source.name(shard, index)):
                pixels = crops.centre_crop(images.decode(content), views.size, views.centre_share)
            return crops.mirror(pixels) if is_mirrored else pixels

        return self.cache.look_up(content, repr((is_mirrored, views.size, views.centre_share)), decode), label
