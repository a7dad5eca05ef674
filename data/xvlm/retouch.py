"""X-VLM's RandAugment: two operations drawn with replacement, each applied half of the time, at level 7 of 10."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

GREY = (128, 128, 128)


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=GREY)


Operation = Callable[[Image.Image, int], Image.Image]  # of an image and a sign
COLOUR: list[Operation] = [
    lambda image, _: image,
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, _: ImageEnhance.Brightness(image).enhance(1.36),
    lambda image, _: ImageEnhance.Sharpness(image).enhance(1.36),
]
GEOMETRY: list[Operation] = [
    lambda image, sign: _affine(image, 1, 0.21 * sign, 0, 0, 1, 0),
    lambda image, sign: _affine(image, 1, 0, 0, 0.21 * sign, 1, 0),
    lambda image, sign: _affine(image, 1, 0, 7 * sign, 0, 1, 0),
    lambda image, sign: _affine(image, 1, 0, 0, 0, 1, 7 * sign),
    lambda image, sign: image.rotate(21 * sign, Image.Resampling.BILINEAR, fillcolor=GREY),
]


def retouch(pixels: np.ndarray, rng: np.random.RandomState, may_move: bool) -> np.ndarray:
    """Without `may_move`, boxes stay where they are."""
    image, operations = Image.fromarray(pixels), COLOUR + GEOMETRY if may_move else COLOUR
    for number in rng.randint(len(operations), size=2):
        if rng.rand() < 0.5:
            image = operations[number](image, 2 * rng.randint(2) - 1)
    return np.asarray(image)
