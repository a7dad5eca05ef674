"""Safetensors files, a range of values at a time.

The library reads no range of a remote file, and it holds the interpreter's lock while it serialises, which would halt
training during a save. Its format is the length of a JSON header, that header, and the tensors' bytes end to end.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from . import files

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def size_of(tensor: Tensor) -> int:
    """In bytes."""
    return tensor.numel() * tensor.element_size()


def pack(tensors: Mapping[str, Tensor]) -> memoryview:
    """The content of a file. It is the only copy that is made of the tensors, on whatever device they are."""
    entries = {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps each aligned
        start, end = end, end + size_of(tensor)
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header

    content = torch.empty(len(header) + end, dtype=torch.uint8)
    data = content[len(header) :]
    for name, tensor in tensors.items():
        if tensor.numel():
            place = data[slice(*entries[name]["data_offsets"])]
            place.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    packed = content.numpy().data
    packed[: len(header)] = header
    return packed


class Extent(NamedTuple):
    """Bytes that lie together in a file."""

    url: str
    start: int
    size: int


class Stored(NamedTuple):
    """A tensor that has not been read. Its bytes are those of its extents, end to end."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    extents: list[Extent]

    def fill(self, out: Tensor, first: int) -> None:
        """Read the values from number `first` on, as many as the flat tensor `out` takes."""
        if not len(out):
            return
        start = first * out.element_size()
        ranges = self._ranges(start, start + size_of(out))
        unfilled = out.view(torch.uint8).numpy().data
        with files.reading_ahead(ranges):
            for url, start, end in ranges:
                unfilled[: end - start] = files.read_bytes(url, start, end)
                unfilled = unfilled[end - start :]

    def rows(self, first: int, last: int) -> Tensor:
        rows = torch.empty(last - first, *self.shape[1:], dtype=self.dtype)
        self.fill(rows.view(-1), first * math.prod(self.shape[1:]))
        return rows

    def whole(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype)
        self.fill(whole.view(-1), 0)
        return whole

    def _ranges(self, first: int, last: int) -> list[tuple[str, int, int]]:
        """Where the tensor's bytes from `first` to `last` are, in blocks."""
        ranges = []
        for url, start, size in self.extents:
            end = start + min(last, size)
            for block in range(start + max(first, 0), end, files.BLOCK):
                ranges.append((url, block, min(block + files.BLOCK, end)))
            first, last = first - size, last - size
        return ranges


def listed(url: str) -> dict[str, Stored]:
    """A file's tensors, from its header alone."""
    data_start = 8 + int.from_bytes(files.read_bytes(url, 0, 8), "little")
    entries = json.loads(files.read_bytes(url, 8, data_start))
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        extent = Extent(url, data_start + start, end - start)
        tensors[name] = Stored(DTYPES[entry["dtype"]], tuple(entry["shape"]), [extent])
    return tensors
