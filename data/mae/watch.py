"""The start of the first batch as the model gets it: one example in words, and a picture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import numpy as np
from PIL import Image
from torch import Tensor

from ..console import say
from ..formats import files
from ..run import pictures
from ..run.fields import AnyConfig
from .batches import Views
from .classes import name_of

MOST_IMAGES = 24
DIMMED = 0.3  # the brightness of a hidden patch in the picture

PatchCount = Callable[[AnyConfig], int]


def show_first_batch(cfg: AnyConfig, views: Views, visible_patches: PatchCount, predicted_patches: PatchCount) -> None:
    """On one rank. The two functions give the numbers of patches that pre-training sees and predicts."""
    batch = views(range(min(cfg.global_batch, MOST_IMAGES)))
    crops = list(batch.images.numpy())
    if views.patches:
        visible = visible_patches(cfg)
        crops = [_dimmed(crop, shuffle[visible:], cfg.patch_size) for crop, shuffle in zip(crops, batch.given.numpy())]
        texts = [""] * len(crops)
        predicted = predicted_patches(cfg)
        rest = "the rest" if visible + predicted == views.patches else f"{predicted} of the rest"
        target = f"{visible} of its {views.patches} patches are visible, and {rest} (dark in the picture) are targets"
    else:
        texts = [_in_words(shares, views.smoothing, cfg.class_names) for shares in batch.given]
        target = f"its target is {texts[0]}"

    url = files.join(cfg.out_dir, "samples", pictures.FIRST_BATCH)
    files.write_bytes(url, pictures.first_batch([Image.fromarray(crop) for crop in crops], texts))
    name = views.source.name(*views.order.locate(0))
    changes = {"hflip": views.flip, "aa": views.policy, "color_jitter": views.jitter, "reprob": views.erase}
    flags = ", ".join(f"--{flag}" for flag, is_on in changes.items() if is_on)
    changed = f", changed at random by {flags}" if flags else ""
    crop = "a random crop" if views.random_crop else "the middle"
    say(f"first example: {crop} of {name} at {views.size} x {views.size}{changed}; {target}")
    say(f"a picture of the first batch is in {url}")


def _dimmed(crop: np.ndarray, hidden: np.ndarray, patch_size: int) -> np.ndarray:
    grid = len(crop) // patch_size
    brightness = np.ones(grid * grid)
    brightness[hidden] = DIMMED
    by_pixel = brightness.reshape(grid, grid).repeat(patch_size, 0).repeat(patch_size, 1)
    return (crop * by_pixel[..., None]).astype(np.uint8)


def _in_words(shares: Tensor, smoothing: float, names: Sequence[str]) -> str:
    """A soft label, without its smoothing: "cat", or after mixup "70% cat + 30% dog"."""
    largest = shares.topk(min(2, len(shares)))
    unsmoothed = (largest.values - smoothing / len(shares)) / max(1e-6, 1 - smoothing)
    parts = [(share, name_of(number, names)) for share, number in zip(unsmoothed.tolist(), largest.indices.tolist())]
    if parts[0][0] > 0.995:
        return parts[0][1]
    return " + ".join(f"{share:.0%} {name}" for share, name in parts)
