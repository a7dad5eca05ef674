"""Crops of images for training and evaluation, as uint8 (size, size, 3). All chance comes from the given generator."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance

from ..errors import UserError
from ..formats import images

# ImageNet's colours, on a scale from 0 to 1
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

ASPECTS = (3 / 4, 4 / 3)  # the least and the greatest width / height of a random crop
ATTEMPTS = 10  # at drawing a box that fits into the image


def random_box(width: int, height: int, least_area: float, rng: np.random.RandomState) -> tuple[int, int, int, int]:
    """(left, top, right, bottom), distributed as torchvision's RandomResizedCrop."""
    narrowest, widest = ASPECTS
    for _ in range(ATTEMPTS):
        area = width * height * rng.uniform(least_area, 1)
        aspect = math.exp(rng.uniform(math.log(narrowest), math.log(widest)))
        w = round(math.sqrt(area * aspect))
        h = round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left = rng.randint(width - w + 1)
            top = rng.randint(height - h + 1)
            return left, top, left + w, top + h

    # None did: take the largest box of an allowed aspect, from the middle.
    w = min(width, round(height * widest))
    h = min(height, round(width / narrowest))
    return (width - w) // 2, (height - h) // 2, (width + w) // 2, (height + h) // 2


@lru_cache(1)
def _torch_resizes_bytes() -> bool:
    return torch.__version__ >= "2.2" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def resize(image: Image.Image, size: int) -> np.ndarray:
    """Bicubic, with antialiasing. torch's AVX kernel follows Pillow's arithmetic and is several times as fast."""
    if not _torch_resizes_bytes() or size < 64:
        return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)  # (3, height, width)
    (resized,) = F.interpolate(pixels[None], (size, size), mode="bicubic", antialias=True)
    return resized.permute(1, 2, 0).numpy()


def random_crop(image: Image.Image, size: int, least_area: float, rng: np.random.RandomState) -> np.ndarray:
    box = random_box(image.width, image.height, least_area, rng)
    return resize(image.crop(box), size)


def mirror(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).transpose(Image.Transpose.FLIP_LEFT_RIGHT))


def centre_crop(image: Image.Image, size: int, share: float) -> np.ndarray:
    """The short side is resized to size / share, and the middle is cut out: to the pixel as torchvision does."""
    whole = int(size / share)
    square = images.centre_square(image, whole).transpose(1, 2, 0)  # (whole, whole, 3)
    resized_sides = [int(whole * side / min(image.size)) for side in image.size]
    left, top = [round((side - size) / 2) - round((side - whole) / 2) for side in resized_sides]
    return square[top : top + size, left : left + size]


def seed_timm(rng: np.random.RandomState) -> None:
    """timm's augmentations draw from the global generators."""
    seed = int(rng.randint(2**31))
    random.seed(seed)
    np.random.seed(seed)


@lru_cache(4)
def _policy(name: str, size: int) -> Callable[[Image.Image], Image.Image]:
    from timm.data.auto_augment import rand_augment_transform

    fill = tuple(round(255 * value) for value in MEAN)
    options = {"translate_const": int(size * 0.45), "img_mean": fill, "interpolation": Image.Resampling.BICUBIC}
    try:
        return rand_augment_transform(name, options)
    except (AssertionError, ValueError):
        raise UserError(f"{name} is not a RandAugment policy, such as rand-m9-mstd0.5-inc1") from None


def check_policy(policy: str) -> None:
    """Raise a UserError now, rather than in a loader's worker, if timm does not know the policy."""
    if policy:
        _policy(policy, 224)


def rand_augment(pixels: np.ndarray, policy: str, rng: np.random.RandomState) -> np.ndarray:
    """RandAugment (Cubuk et al. 2020): a few changes of colour and geometry, drawn from a list."""
    seed_timm(rng)
    transform = _policy(policy, len(pixels))
    return np.asarray(transform(Image.fromarray(pixels)))


def jitter_colours(pixels: np.ndarray, strength: float, rng: np.random.RandomState) -> np.ndarray:
    """torchvision's ColorJitter: brightness, contrast and saturation in a random order, each by 1 +- `strength`."""
    image = Image.fromarray(pixels)
    changes = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]
    for number in rng.permutation(len(changes)):
        image = changes[number](image).enhance(rng.uniform(max(0, 1 - strength), 1 + strength))
    return np.asarray(image)


def erase(pixels: np.ndarray, rng: np.random.RandomState, mode: str = "pixel", boxes: int = 1) -> np.ndarray:
    """Random erasing (Zhong et al. 2020), with timm's modes. The boxes share the area that one would have."""
    pixels = pixels.copy()
    for _ in range(boxes):
        _erase_box(pixels, rng, mode, 1 / boxes)
    return pixels


def _erase_box(pixels: np.ndarray, rng: np.random.RandomState, mode: str, share: float) -> None:
    """Once normalised, the box is standard normal ("pixel"), one such colour ("rand") or zero, as bytes allow."""
    size = len(pixels)
    for _ in range(ATTEMPTS):
        area = size * size * rng.uniform(0.02, 1 / 3) * share
        aspect = math.exp(rng.uniform(-1, 1) * math.log(0.3))  # from 0.3 to 1 / 0.3
        h = round(math.sqrt(area * aspect))
        w = round(math.sqrt(area / aspect))
        if h < size and w < size:
            top = rng.randint(size - h + 1)
            left = rng.randint(size - w + 1)
            shape = (h, w, 3) if mode == "pixel" else (3,)
            filling = np.array(MEAN) if mode == "const" else rng.normal(MEAN, STD, shape)
            pixels[top : top + h, left : left + w] = (255 * filling).round().clip(0, 255)
            return
