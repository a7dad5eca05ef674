"""What the MAE recipe's models are fed: a uint8 crop, and with it the order of its patches or its soft label.

Shapes: B images, S pixels on a side, L patches, C classes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..batching import crops
from ..batching.order import Order, Tally, draw, generator
from ..errors import Rejected, UserError, blame
from ..formats import files
from ..run.fields import AnyConfig
from . import samples

# Uses of a seed, besides those in order.py
MASKS = 100
MIXING = 101

TRIAL_IMAGES = 4  # for the check of low precision

DrawMask = Callable[[np.random.RandomState, int], np.ndarray]  # the script's draw_mask(rng, grid)


class Sample(NamedTuple):
    """A row of a Batch."""

    pixels: np.ndarray
    given: np.ndarray
    label: int


class Batch(NamedTuple):
    images: Tensor  # (B, S, S, 3), uint8
    given: Tensor  # pre-training: (B, L), each image's patches with the visible ones first. Otherwise targets (B, C)
    labels: Tensor  # (B,)
    tally: Tally


def checked_mask(mask: Any, patches: int) -> np.ndarray:
    """A result of the script's draw_mask as an array, if it is an order of the patches."""
    order = np.asarray(mask)
    if order.shape != (patches,):
        problem = f"has the shape {order.shape}"
    elif not np.issubdtype(order.dtype, np.integer):
        problem = f"holds values of type {order.dtype}"
    elif not np.array_equal(np.sort(order), np.arange(patches)):
        problem = "leaves some out"
    else:
        return order
    raise UserError(
        f"draw_mask must return each patch's number from 0 to {patches - 1} once, the visible ones first, but its "
        f"result {problem}.\n"
        'From an array that is True where a patch is hidden, np.argsort(is_hidden.flatten(), kind="stable") makes that'
    )


def with_hidden_shuffled(draw_mask: DrawMask, visible: int, rng: np.random.RandomState, grid: int) -> np.ndarray:
    """The same mask, so ordered that its first few hidden patches are a random choice of them."""
    order = checked_mask(draw_mask(rng, grid), grid**2)
    return np.concatenate([order[:visible], rng.permutation(order[visible:])])


def stack_masks(masks: Sequence[Any], patches: int) -> Tensor:
    """(B, L), from results of the script's draw_mask."""
    return torch.from_numpy(np.stack([checked_mask(mask, patches) for mask in masks])).long()


def require_repeatable(draw_mask: DrawMask, grid: int) -> None:
    """Masks that take their chance from elsewhere than `rng` would change when a run is resumed."""
    for seed in range(8):
        first = checked_mask(draw_mask(generator(seed), grid), grid**2)
        second = checked_mask(draw_mask(generator(seed), grid), grid**2)
        if not np.array_equal(first, second):
            raise UserError(
                "draw_mask gave two masks for one state of its `rng`, so a run could not be repeated or resumed. "
                "Take all chance from `rng`, and none from np.random, random or torch"
            )


@dataclass
class Views:
    """Maps positions in the stream to a Batch. The result for a position depends on no other that is asked for."""

    source: samples.Source
    flag: str  # that named the source
    order: Order
    training: bool  # random crops and augmentation, or else centre crops
    size: int  # S
    patches: int = 0  # L, for pre-training
    classes: int = 0  # C, for the other tasks
    least_area: float = 0.2  # share of the image in a random crop
    centre_share: float = 0.875  # share of the short side in a centre crop
    policy: str = ""  # of RandAugment
    erase: float = 0.0  # chance of random erasing
    mixup: dict[str, Any] | None = None  # arguments of timm's Mixup
    smoothing: float = 0.0  # of the labels
    draw_mask: DrawMask | None = None  # without it, every order of the patches is equally likely
    flip: bool = True  # whether half of the random crops are mirrored
    jitter: float = 0.0  # strength of the changes of colour
    erase_mode: str = "pixel"
    erase_boxes: int = 1
    random_crop: bool = True  # if not, training takes the centre crop too

    def __post_init__(self) -> None:
        self._pair_number = -1  # of the pair that was mixed last
        self._pair: list[tuple[Sample, Tally]] = []

    def __call__(self, positions: Sequence[int]) -> Batch:
        tally = Tally()
        items = []
        places = map(self.order.locate, positions)
        with blame(self.flag), files.reading_ahead(self.source.ranges(places)):
            for position in positions:
                if not self.training:
                    items += self._held_out(position, tally)
                elif self.mixup:
                    items.append(self._mixed(position, tally))
                else:
                    items.append(draw(self.order, position, self._load, tally))
        return self.collate(items, tally)

    def with_tally(self, positions: Sequence[int]) -> tuple[Batch, Tally]:
        """The batch in the form that loader.updates takes."""
        batch = self(positions)
        return batch, batch.tally

    def first_images(self) -> Batch:
        return self(range(TRIAL_IMAGES))

    def collate(self, items: Sequence[Sample], tally: Tally) -> Batch:
        batch = self.blank(len(items))
        for row, (pixels, given, label) in enumerate(items):
            batch.images.numpy()[row] = pixels
            batch.given.numpy()[row] = checked_mask(given, self.patches) if self.draw_mask else given
            batch.labels.numpy()[row] = label
        return batch._replace(tally=tally)

    def blank(self, count: int) -> Batch:
        """Zeros in the shapes and types of a batch."""
        pixels = torch.zeros(count, self.size, self.size, 3, dtype=torch.uint8)
        if self.patches:
            given = torch.zeros(count, self.patches, dtype=torch.int32)  # an IPU has no 64-bit integers
        else:
            given = torch.zeros(count, self.classes, dtype=torch.float32)
        labels = torch.zeros(count, dtype=torch.int64)
        return Batch(pixels, given, labels, Tally())

    def _load(self, shard: int, index: int, rng: np.random.RandomState) -> Sample:
        # Training decodes a large JPEG only at the size that its smallest crop needs. Evaluation decodes it whole, so
        # that it sees the same pixels as another library does.
        smallest_share = math.sqrt(self.least_area * min(crops.ASPECTS))
        least_side = math.ceil(self.size / smallest_share) if self.training and self.random_crop else 0
        image, label = self.source.read(shard, index, least_side)
        pixels = self._augment(image, rng) if self.training else crops.centre_crop(image, self.size, self.centre_share)
        given = self._mask(rng) if self.patches else self.target(label)
        return Sample(pixels, given, label)

    def _augment(self, image: Image.Image, rng: np.random.RandomState) -> np.ndarray:
        if self.random_crop:
            pixels = crops.random_crop(image, self.size, self.least_area, rng)
        else:
            pixels = crops.centre_crop(image, self.size, self.centre_share)
        if self.mirrors(rng):
            pixels = crops.mirror(pixels)
        if self.policy:
            pixels = crops.rand_augment(pixels, self.policy, rng)
        if self.jitter:
            pixels = crops.jitter_colours(pixels, self.jitter, rng)
        if rng.rand() < self.erase:
            pixels = crops.erase(pixels, rng, self.erase_mode, self.erase_boxes)
        return pixels

    def mirrors(self, rng: np.random.RandomState) -> bool:
        return rng.rand() < 0.5 and self.flip

    def _mask(self, rng: np.random.RandomState) -> np.ndarray:
        if self.draw_mask is None:
            return rng.permutation(self.patches)
        return self.draw_mask(rng, math.isqrt(self.patches))

    def target(self, label: int) -> np.ndarray:
        if label >= self.classes:
            raise UserError(f"a sample has class {label}, but --nb_classes is {self.classes}; the numbers start at 0")
        target = np.full(self.classes, self.smoothing / self.classes, np.float32)
        target[label] += 1 - self.smoothing
        return target

    def _held_out(self, position: int, tally: Tally) -> list[Sample]:
        """An unusable sample is left out, not replaced, so that none counts twice."""
        shard, index = self.order.locate(position)
        try:
            return [self._load(shard, index, generator(MASKS, position))]
        except Rejected as rejected:
            tally.reject(rejected)
            return []

    def _mixed(self, position: int, tally: Tally) -> Sample:
        """Positions 2k and 2k + 1 are mixed with each other, whichever batches they fall into."""
        number, member = divmod(position, 2)
        if number != self._pair_number:
            self._pair = self._mix_pair(number)
            self._pair_number = number
        sample, own_tally = self._pair[member]
        tally.add(own_tally)
        return sample

    def _mix_pair(self, number: int) -> list[tuple[Sample, Tally]]:
        from timm.data.mixup import Mixup

        tallies = [Tally(), Tally()]
        pair = [draw(self.order, 2 * number + member, self._load, tallies[member]) for member in range(2)]
        pixels = torch.from_numpy(np.stack([sample.pixels for sample in pair]))  # (2, S, S, 3)
        labels = [sample.label for sample in pair]

        crops.seed_timm(generator(self.order.seed, MIXING, number))
        mix = Mixup(**self.mixup or {}, label_smoothing=self.smoothing, num_classes=self.classes)
        mixed, targets = mix(pixels.permute(0, 3, 1, 2).float(), torch.tensor(labels))
        mixed = mixed.round().byte().permute(0, 2, 3, 1)
        return [(Sample(mixed[i].numpy(), targets[i].numpy(), labels[i]), tallies[i]) for i in range(2)]


class Items(torch.utils.data.Dataset):
    """One process's samples for the rest of a run, one at a time and as plain tensors, which PopTorch's loaders need.

    Those loaders work on a copy and pass on neither text nor errors. So an item only says whether anything went wrong
    with it, and `complete` reads such items again in the main process.
    """

    def __init__(self, views: Views, first: range, stride: int, updates: int) -> None:
        self.views = views
        self.first = first  # this process's positions in the first update
        self.stride = stride  # the global batch
        self.updates = updates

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
        is_irregular = batch.tally.counts != {"samples": 1}
        return batch.images[0], batch.given[0], torch.tensor(is_irregular)

    def complete(self, update: int, images: Tensor, given: Tensor, irregular: Tensor) -> tuple[Tensor, Tensor, Tally]:
        """An update's batch as the loader has stacked it, with what happened to its samples."""
        rows = irregular.nonzero().flatten()
        first_index = update * len(self.first)
        again = self.views([self.position(first_index + row) for row in rows.tolist()])
        images[rows] = again.images
        given[rows] = again.given
        again.tally.counts["samples"] = len(images)
        return images, given, again.tally


class Data(NamedTuple):
    """The images of a command. Any may be missing."""

    training: Views | None = None
    plain: Views | None = None  # the training images without augmentation
    held_out: Views | None = None

    def require_training(self) -> Views:
        if self.training is None:
            raise UserError("nothing to train on: give --train_data or --generated_data")
        return self.training


def made_up(cfg: AnyConfig, count: int) -> Batch:
    """Random pixels, with random masks or classes."""
    class_count = 1 if cfg.task == "pretrain" else cfg.nb_classes
    source = samples.Generated(class_count)
    views = Views(source, "generated_data", Order([count], 0), training=False, size=cfg.input_size, classes=class_count)
    if cfg.task == "pretrain":
        views.patches = (cfg.input_size // cfg.patch_size) ** 2
    return views(range(count))


def centre_share(cfg: AnyConfig) -> float:
    """The share of an image's short side that evaluation sees."""
    return cfg.centre_crop or (0.875 if cfg.input_size <= 224 else 1.0)


def make_views(cfg: AnyConfig, source: samples.Source, flag: str, draw_mask: DrawMask, training: bool) -> Views:
    order = Order(source.counts, cfg.seed if training else 0)
    views = Views(source, flag, order, training, cfg.input_size)
    if training:
        views.flip = cfg.hflip
        views.random_crop = cfg.random_crop
    if training and cfg.random_crop:
        views.least_area = cfg.crop_scale
    else:
        views.centre_share = centre_share(cfg)
    if cfg.task == "pretrain":
        views.patches = (cfg.input_size // cfg.patch_size) ** 2
        views.draw_mask = draw_mask
    else:
        views.classes = cfg.nb_classes
    if cfg.task == "finetune" and training:
        _add_augmentation(views, cfg)
    return views


def _add_augmentation(views: Views, cfg: AnyConfig) -> None:
    with blame("aa"):
        crops.check_policy(cfg.aa)
    views.policy = cfg.aa
    views.jitter = 0.0 if cfg.aa else cfg.color_jitter
    views.smoothing = cfg.smoothing
    if cfg.reprob:
        views.erase = cfg.reprob
        views.erase_mode = cfg.remode
        views.erase_boxes = cfg.recount
    if any([cfg.mixup, cfg.cutmix, cfg.cutmix_minmax]):
        views.mixup = {
            "mixup_alpha": cfg.mixup,
            "cutmix_alpha": cfg.cutmix,
            "cutmix_minmax": cfg.cutmix_minmax or None,
            "prob": cfg.mixup_prob,
            "switch_prob": cfg.mixup_switch_prob,
            "mode": cfg.mixup_mode,
        }
