"""The IDX files of MNIST and Fashion-MNIST: a magic number, the size of each dimension, and then one byte a value."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

from ..errors import UserError
from . import files, images
from .shards import GZIP_MAGIC, Members

UNSIGNED_BYTES = 0x800  # a file's magic number is this plus its number of dimensions
MAX_BYTES = 8 << 30  # of values in one file, which is held in memory


def read(url: str, dimensions: int) -> np.ndarray:
    """A file of images has 3 dimensions, and one of labels has 1. It may be gzipped."""
    kind = "images" if dimensions == 3 else "labels"
    problem = f"{url} is not a whole IDX file of {kind}"
    header = struct.Struct(f">{1 + dimensions}I")
    with files.open_binary(url) as packed:
        is_gzipped = packed.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        packed.seek(0)
        file = gzip.GzipFile(fileobj=packed) if is_gzipped else packed
        try:
            magic, *shape = header.unpack(file.read(header.size))
            size = math.prod(shape)
            if magic != UNSIGNED_BYTES + dimensions:
                raise UserError(problem)
            if size > MAX_BYTES:
                raise UserError(f"{url} states over {MAX_BYTES >> 30} GiB of {kind}; split it")
            content = file.read(size + 1)
        except (OSError, EOFError, zlib.error, struct.error):
            raise UserError(problem) from None
    if len(content) != size:
        raise UserError(problem)
    return np.frombuffer(content, np.uint8).reshape(shape)


def samples(url: str) -> Iterator[Members]:
    """Shard samples from *-images-idx3-ubyte[.gz] and the file of labels beside it."""
    pixels = read(url, dimensions=3)
    labels_url = re.sub(r"images([-.])idx3([^/]*)$", r"labels\1idx1\2", url)  # some unpackers write the dot
    if labels_url == url:
        raise UserError(f"{url}: its labels are found by its name, which must have images-idx3 in it")
    labels = read(labels_url, dimensions=1)
    if len(labels) != len(pixels):
        raise UserError(f"{url} has {len(pixels)} images for {len(labels)} labels")
    for image, label in zip(pixels, labels):
        yield {"png": images.encode(Image.fromarray(image)), "cls": str(label).encode()}
