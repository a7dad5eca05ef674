"""MNIST's IDX files, as Fashion-MNIST uses them too."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

from ..errors import UserError
from . import files, images


def read(url: str, dimensions: int) -> np.ndarray:
    content = files.read_bytes(url)
    try:
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
    except (OSError, EOFError, zlib.error, struct.error):
        magic, shape = 0, []
    if magic != 0x800 + dimensions or len(content) != 4 + 4 * dimensions + math.prod(shape):
        raise UserError(f"{url} is not a whole IDX file of {'images' if dimensions == 3 else 'labels'}")
    return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)


def samples(url: str) -> Iterator[dict[str, bytes]]:
    """Shard samples from *-images-idx3-ubyte[.gz] and the file of labels beside it."""
    pixels = read(url, 3)
    labels = read(url.replace("images-idx3", "labels-idx1"), 1)
    if len(labels) != len(pixels):
        raise UserError(f"{url} has {len(pixels)} images for {len(labels)} labels")
    for image, label in zip(pixels, labels):
        yield {"png": images.encode(Image.fromarray(image)), "cls": str(label).encode()}
