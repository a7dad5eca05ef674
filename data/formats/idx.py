"""The IDX files of MNIST and Fashion-MNIST: a magic number, the size of each dimension, and then one byte a value."""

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
from .shards import GZIP_MAGIC, Members

UNSIGNED_BYTES = 0x800  # a file's magic number is this plus its number of dimensions


def read(url: str, dimensions: int) -> np.ndarray:
    """A file of images has 3 dimensions, and one of labels has 1. It may be gzipped."""
    kind = "images" if dimensions == 3 else "labels"
    problem = f"{url} is not a whole IDX file of {kind}"
    header = struct.Struct(f">{1 + dimensions}I")
    content = files.read_bytes(url)
    try:
        if content.startswith(GZIP_MAGIC):
            content = gzip.decompress(content)
        magic, *shape = header.unpack_from(content)
    except (OSError, EOFError, zlib.error, struct.error):
        raise UserError(problem) from None
    if magic != UNSIGNED_BYTES + dimensions or len(content) != header.size + math.prod(shape):
        raise UserError(problem)
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


def samples(url: str) -> Iterator[Members]:
    """Shard samples from *-images-idx3-ubyte[.gz] and the file of labels beside it."""
    pixels = read(url, dimensions=3)
    labels = read(url.replace("images-idx3", "labels-idx1"), dimensions=1)
    if len(labels) != len(pixels):
        raise UserError(f"{url} has {len(pixels)} images for {len(labels)} labels")
    for image, label in zip(pixels, labels):
        yield {"png": images.encode(Image.fromarray(image)), "cls": str(label).encode()}
