"""Boxes in an image: their three forms, their geometry, and the scoring of predicted ones.

A plain `box` is [x, y, width, height] in pixels, from its top left corner.
`centred` is [centre x, centre y, width, height] and `corners` is [x1, y1, x2, y2], both as shares of the image.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Box = Any  # four numbers in a list, a tuple or an array; a detector's score may follow them

BEFORE, LEVEL, AFTER = range(3)  # GeoText's labels for where one box lies from another, along one axis


def is_box(value: Any) -> bool:
    """Whether a value from a user's file starts with four finite numbers."""
    if not isinstance(value, (list, tuple)) or len(value) < 4:
        return False
    return all(isinstance(number, (int, float)) and math.isfinite(number) for number in value[:4])


def to_centre(box: Box, width: float, height: float) -> list[float]:
    """The centred form of a box in an image of this width and height."""
    x, y, w, h = box[:4]
    return [(x + w / 2) / width, (y + h / 2) / height, w / width, h / height]


def from_centre(centred: Box, width: float, height: float) -> list[float]:
    x, y, w, h = map(float, centred)
    return [(x - w / 2) * width, (y - h / 2) * height, w * width, h * height]


def to_corners(box: Box, width: float, height: float) -> list[float]:
    """The corners of a box in an image of this width and height."""
    x, y, w, h = box[:4]
    return [x / width, y / height, (x + w) / width, (y + h) / height]


def from_corners(corners: Box, width: float, height: float) -> list[float]:
    x1, y1, x2, y2 = corners
    return [x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height]


def upright(corners: Box, orientation: int) -> list[float]:
    """Corners in a picture as it is stored, once the picture is turned as its EXIF orientation (1 to 8) asks."""
    x1, y1, x2, y2 = corners
    if orientation in (5, 6, 7, 8):
        x1, y1, x2, y2 = y1, x1, y2, x2
    if orientation in (2, 3, 6, 7):
        x1, x2 = 1 - x2, 1 - x1
    if orientation in (3, 4, 7, 8):
        y1, y2 = 1 - y2, 1 - y1
    return [x1, y1, x2, y2]


def turned(box: Box, degrees: float) -> list[float]:
    """The smallest plain box that holds a box which is turned about its centre."""
    x, y, w, h = box[:4]
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    width = w * cos + h * sin
    height = w * sin + h * cos
    return [x + (w - width) / 2, y + (h - height) / 2, width, height]


def is_far_outside(box: Box, width: float, height: float) -> bool:
    """Whether it passes an edge of the image by over a tenth of that image, which a careless hand does not explain."""
    return any(not -0.1 <= share <= 1.1 for share in to_corners(box, width, height))


def overlap(a: Box, b: Box) -> list[float]:
    """The box that two boxes share. Its width or height is 0 if they do not meet."""
    a_x, a_y, a_width, a_height = a[:4]
    b_x, b_y, b_width, b_height = b[:4]
    left = max(a_x, b_x)
    top = max(a_y, b_y)
    right = min(a_x + a_width, b_x + b_width)
    bottom = min(a_y + a_height, b_y + b_height)
    return [left, top, max(0, right - left), max(0, bottom - top)]


def area(box: Box) -> float:
    _, _, width, height = box[:4]
    return width * height


def iou(a: Box, b: Box, least_overlap: float = 0) -> float:
    """Intersection over union. It is 0 unless the overlap is wider and higher than `least_overlap` (X-VLM: 1 pixel)."""
    _, _, width, height = overlap(a, b)
    shared = width * height
    if shared and min(width, height) > least_overlap:
        return shared / (area(a) + area(b) - shared)
    return 0.0


def suppress(corners: np.ndarray, limit: float) -> list[int]:
    """Non-maximum suppression of boxes that are sorted best first. Returns the numbers of those that are kept.

    A box is dropped if its IoU with a better box that is kept is above `limit`.
    """
    if len(corners) < 2:  # the usual case in training data, and much quicker
        return list(range(len(corners)))

    import torch
    from torchvision.ops import nms

    float_type = np.result_type(corners, np.float32)  # nms takes no integers
    ranked = torch.from_numpy(corners.astype(float_type))
    scores = torch.arange(len(ranked), 0, -1, dtype=ranked.dtype)
    return nms(ranked, scores, limit).tolist()


def around(box: Box, width: int, height: int, rng: np.random.RandomState) -> list[int]:
    """A random part of the image that holds the box: each edge lies anywhere between the box's and the image's."""
    x, y, w, h = box[:4]
    left = rng.randint(math.floor(x) + 1)
    top = rng.randint(math.floor(y) + 1)
    right = rng.randint(min(width, math.ceil(x + w)), width + 1)
    bottom = rng.randint(min(height, math.ceil(y + h)), height + 1)
    return [left, top, right - left, bottom - top]


def within(box: Box, crop: Box, size: int, mirrored: bool) -> list[float]:
    """The part of the box inside the crop, once the crop is resized to size x size and perhaps mirrored."""
    crop_x, crop_y, crop_width, crop_height = crop[:4]
    x, y, w, h = overlap(box, crop)
    x = crop_x + crop_width - x - w if mirrored else x - crop_x
    y = y - crop_y
    return [x * size / crop_width, y * size / crop_height, w * size / crop_width, h * size / crop_height]


def touched_tokens(box: Box, patch: int, grid: int) -> np.ndarray:
    """A mask over an image's 1 + grid * grid tokens: the global token, and the patches that the box touches."""
    x, y, w, h = box[:4]
    rows = _touched_patches(y, h, patch, grid)
    columns = _touched_patches(x, w, patch, grid)
    patches = np.zeros((grid, grid), bool)
    patches[rows, columns] = True
    return np.append(True, patches)


def _touched_patches(start: float, length: float, patch: int, grid: int) -> slice:
    """Along one axis. There is always at least one."""
    first = min(math.floor(start / patch), grid - 1)
    end = min(math.ceil((start + length) / patch), grid)
    return slice(first, max(first + 1, end))


def relation(a: Box, b: Box) -> list[int]:
    """GeoText's horizontal and vertical label for two centred boxes: b is BEFORE a, LEVEL with it, or AFTER it."""
    a_x, a_y, a_width, a_height = a[:4]
    b_x, b_y = b[:2]
    return [_side(a_x, a_width, b_x), _side(a_y, a_height, b_y)]


def _side(centre: float, length: float, other_centre: float) -> int:
    if abs(centre - other_centre) < length / 2:
        return LEVEL
    return BEFORE if other_centre < centre else AFTER


def enlarge(heat: np.ndarray, width: int, height: int) -> np.ndarray:
    """A heat map over the patches, resized to the image."""
    import torch
    import torch.nn.functional as F

    as_batch = torch.from_numpy(heat)[None, None]
    enlarged = F.interpolate(as_batch, (height, width), mode="bicubic")
    return enlarged[0, 0].numpy()


def hottest(heat: np.ndarray, candidates: Sequence[Box], width: int, height: int) -> Box:
    """The first candidate with the most heat for its size; the whole image if no candidate has any heat."""
    heat = enlarge(heat, width, height)
    best = [0.0, 0.0, width, height]
    best_score = 0.0
    for x, y, w, h, *_ in candidates:
        if not (w > 0 and h > 0):
            continue
        rows = slice(max(0, int(y)), max(0, int(y + h)))
        columns = slice(max(0, int(x)), max(0, int(x + w)))
        score = heat[rows, columns].sum() / math.sqrt(w * h)
        if score > best_score:
            best = [x, y, w, h]
            best_score = score
    return best
