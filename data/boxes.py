"""Boxes as [x, y, width, height] in pixels, unless a name says otherwise, and the scoring of predicted ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Box = Any  # four numbers, in a list or an array


def is_box(value: Any) -> bool:
    is_long_enough = isinstance(value, (list, tuple)) and len(value) >= 4
    return is_long_enough and all(isinstance(v, (int, float)) and math.isfinite(v) for v in value[:4])


def overlap(a: Box, b: Box) -> list[float]:
    """Width and height are 0 where there is none."""
    x, y = max(a[0], b[0]), max(a[1], b[1])
    return [x, y, max(0, min(a[0] + a[2], b[0] + b[2]) - x), max(0, min(a[1] + a[3], b[1] + b[3]) - y)]


def iou(a: Box, b: Box, least_overlap: float = 0) -> float:
    """X-VLM's scorer takes a `least_overlap` of one pixel on either axis for none."""
    _, _, width, height = overlap(a, b)
    shared = width * height if min(width, height) > least_overlap else 0.0
    return shared and shared / (a[2] * a[3] + b[2] * b[3] - shared)


def to_centre(box: Box, width: float, height: float) -> list[float]:
    """(centre x, centre y, width, height) as shares of the image."""
    return [(box[0] + box[2] / 2) / width, (box[1] + box[3] / 2) / height, box[2] / width, box[3] / height]


def from_centre(centred: Box, width: float, height: float) -> list[float]:
    x, y, w, h = map(float, centred)
    return [(x - w / 2) * width, (y - h / 2) * height, w * width, h * height]


def to_corners(box: Box, width: float, height: float) -> list[float]:
    """(x1, y1, x2, y2) as shares of the image."""
    return [box[0] / width, box[1] / height, (box[0] + box[2]) / width, (box[1] + box[3]) / height]


def from_corners(corners: Box, width: float, height: float) -> list[float]:
    x1, y1, x2, y2 = corners
    return [x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height]


def suppress(corners: np.ndarray, limit: float) -> list[int]:
    """Of boxes in order of rank, those whose IoU with every better one that is kept is at most `limit`."""
    areas, kept = (corners[:, 2:] - corners[:, :2]).prod(1), list[int]()
    for number, box in enumerate(corners):
        shared = (np.minimum(corners[kept, 2:], box[2:]) - np.maximum(corners[kept, :2], box[:2])).clip(0).prod(1)
        if (shared <= limit * (areas[kept] + areas[number] - shared)).all():
            kept.append(number)
    return kept


def around(box: Box, width: int, height: int, rng: np.random.RandomState) -> list[int]:
    """A random part of the image that holds the box: each edge lies anywhere between the box's and the image's."""
    left, top = (rng.randint(math.floor(edge) + 1) for edge in box[:2])
    right = rng.randint(min(width, math.ceil(box[0] + box[2])), width + 1)
    bottom = rng.randint(min(height, math.ceil(box[1] + box[3])), height + 1)
    return [left, top, right - left, bottom - top]


def within(box: Box, crop: Box, size: int, mirrored: bool) -> list[float]:
    """The part of the box inside the crop, once that is resized to size x size."""
    x, y, w, h = overlap(box, crop)
    x = crop[0] + crop[2] - x - w if mirrored else x - crop[0]
    return [x * size / crop[2], (y - crop[1]) * size / crop[3], w * size / crop[2], h * size / crop[3]]


def touched_tokens(box: Box, patch: int, grid: int) -> np.ndarray:
    """(1 + grid * grid,): the global token, and the patches that the box touches, at least one."""
    spans = []
    for start, length in [(box[1], box[3]), (box[0], box[2])]:
        first = min(math.floor(start / patch), grid - 1)
        spans.append(slice(first, max(first + 1, min(math.ceil((start + length) / patch), grid))))
    patches = np.zeros((grid, grid), bool)
    patches[tuple(spans)] = True
    return np.append(True, patches)


def relation(a: Box, b: Box) -> list[int]:
    """GeoText's horizontal and vertical label for two centred boxes: b is before a (0), level with it (1), or after."""
    return [1 if abs(a[i] - b[i]) < a[i + 2] / 2 else 0 if a[i] > b[i] else 2 for i in range(2)]


def enlarge(heat: np.ndarray, width: int, height: int) -> np.ndarray:
    import torch

    enlarged = torch.nn.functional.interpolate(torch.from_numpy(heat)[None, None], (height, width), mode="bicubic")
    return enlarged[0, 0].numpy()


def hottest(heat: np.ndarray, candidates: Sequence[Box], width: int, height: int) -> Box:
    """The first candidate with the most heat for its size; the whole image if none has any."""
    heat, best, most = enlarge(heat, width, height), [0.0, 0.0, width, height], 0.0
    for x, y, w, h, *_ in candidates:
        inside = heat[max(0, int(y)) : max(0, int(y + h)), max(0, int(x)) : max(0, int(x + w))]
        score = inside.sum() / math.sqrt(w * h) if w > 0 and h > 0 else 0.0
        if score > most:
            best, most = [x, y, w, h], score
    return best
