"""X-VLM's RandAugment: two operations drawn with replacement, each applied half of the time, at level 7 of 10."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

GREY = (128, 128, 128)  # fills what a moved image leaves empty

# The strengths at level 7
ENHANCEMENT = 1.36
SHEAR = 0.21
SHIFT = 7  # pixels
ANGLE = 21  # degrees


def _affine(
    image: Image.Image, shear_x: float = 0, shear_y: float = 0, shift_x: float = 0, shift_y: float = 0
) -> Image.Image:
    matrix = (1, shear_x, shift_x, shear_y, 1, shift_y)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=GREY)


Operation = Callable[[Image.Image, int], Image.Image]  # of an image and a sign
COLOUR: list[Operation] = [
    lambda image, _: image,
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, _: ImageEnhance.Brightness(image).enhance(ENHANCEMENT),
    lambda image, _: ImageEnhance.Sharpness(image).enhance(ENHANCEMENT),
]
GEOMETRY: list[Operation] = [
    lambda image, sign: _affine(image, shear_x=sign * SHEAR),
    lambda image, sign: _affine(image, shear_y=sign * SHEAR),
    lambda image, sign: _affine(image, shift_x=sign * SHIFT),
    lambda image, sign: _affine(image, shift_y=sign * SHIFT),
    lambda image, sign: image.rotate(sign * ANGLE, Image.Resampling.BILINEAR, fillcolor=GREY),
]


def retouch(pixels: np.ndarray, rng: np.random.RandomState, may_move: bool) -> np.ndarray:
    """Without `may_move` only the colours change, so that boxes stay true."""
    operations = COLOUR + GEOMETRY if may_move else COLOUR
    image = Image.fromarray(pixels)
    for number in rng.randint(len(operations), size=2):
        if rng.rand() < 0.5:
            sign = 1 if rng.randint(2) else -1
            image = operations[number](image, sign)
    return np.asarray(image)
