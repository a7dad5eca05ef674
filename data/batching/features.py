"""--cache_features: a frozen tower's output for each view of an image, kept on disk in 16 bits.

The loader's workers look images up, and decode only those that are missing. The training process runs the tower on
those and stores them. An entry is one file, which ends with a checksum of the rest.
"""

from __future__ import annotations

import functools
import hashlib
import math
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..console import say
from ..errors import UserError
from ..formats import files

LARGEST = torch.finfo(torch.float16).max
SPARE_BYTES = 2**31  # of the disk, which the cache leaves to checkpoints and to others

_damaged: set[str] = set()  # the keys of the entries that this process has had to replace


class Entry(NamedTuple):
    """One view of an image. It has its features or else its pixels."""

    cache: FeatureCache
    key: str
    features: np.ndarray | None
    pixels: np.ndarray | None = None
    was_damaged: bool = False


@dataclass(frozen=True)
class FeatureCache:
    folder: Path
    shape: tuple[int, ...]  # of one image's features
    group: int = 1  # images in every pass of the tower on a CPU, where another number may change the last bit

    @classmethod
    def of(cls, tower: Mapping[str, Any], shape: Sequence[int], group: int = 1) -> FeatureCache:
        """`tower` has all that decides its output, besides what `look_up` is told."""
        name = hashlib.sha256(repr([sorted(tower.items()), tuple(shape), group]).encode()).hexdigest()[:16]
        cache = cls(files.cache_dir() / "features" / name, tuple(shape), group)
        say(cache.summary())
        return cache

    def summary(self) -> str:
        kilobytes = 2 * math.prod(self.shape) / 1000
        return f"features are cached in {self.folder}: {kilobytes:,.1f} kB for each image, twice that with its mirror"

    def _file(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    def look_up(self, content: bytes, view: str, decode: Callable[[], np.ndarray]) -> Entry:
        """`content` is an image's file, and `decode` gives the pixels of this view of it."""
        key = hashlib.sha256(view.encode() + content).hexdigest()[:32]
        try:
            stored = self._file(key).read_bytes()
        except OSError:
            return Entry(self, key, None, decode())
        values, checksum = stored[:-4], stored[-4:]
        if len(values) != 2 * math.prod(self.shape) or checksum != _checksum(values):
            return Entry(self, key, None, decode(), was_damaged=True)
        return Entry(self, key, np.frombuffer(values, "<f2").reshape(self.shape))

    def store(self, key: str, features: np.ndarray) -> None:
        values = features.astype("<f2").tobytes()
        with suppress(OSError, UserError):
            self.folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.folder).free > SPARE_BYTES:
                return files.write_bytes(str(self._file(key)), values + _checksum(values))
        _warn_once(f"warning: {self.folder} is nearly full or cannot be written; new features are not cached")


def _checksum(values: bytes) -> bytes:
    return zlib.crc32(values).to_bytes(4, "little")


@functools.lru_cache(maxsize=None)
def _warn_once(message: str) -> None:
    say(message)


def _count_damaged(keys: Sequence[str]) -> None:
    """Says so each time that the count has doubled."""
    before = len(_damaged)
    _damaged.update(keys)
    if len(_damaged).bit_length() > before.bit_length():
        say(f"warning: {len(_damaged)} cached features so far were damaged, and have been computed again")


class Cached(NamedTuple):
    """What a batch of I images has of their features. The batch's pixels are those of the missing ones alone."""

    cache: FeatureCache
    known: Tensor  # (K, ...), float16
    missing: tuple[str, ...]  # their keys
    order: Tensor  # (I,): each image's place among the known ones followed by the missing ones
    damaged: tuple[str, ...]  # the keys of the missing ones whose entry was not whole

    @torch.no_grad()
    def completed(self, pixels: Tensor, tower: Callable[[Tensor], Tensor]) -> Tensor:
        """(I, ...), in float32. New features are rounded like stored ones, so that no loss depends on the cache."""
        parts = [self.known.float()]  # under bf16's autocast, `cat` refuses float16
        if self.missing:
            groups = _full_groups(pixels, self.cache.group) if pixels.is_cpu else [pixels]
            computed = torch.cat([tower(group) for group in groups])[: len(pixels)]
            computed = computed.float().clamp(-LARGEST, LARGEST).half()
            for key, features in zip(self.missing, computed.cpu().numpy()):
                self.cache.store(key, features)
            parts.append(computed.float())
            _count_damaged(self.damaged)
        return torch.cat(parts).index_select(0, self.order)


def _full_groups(pixels: Tensor, size: int) -> Sequence[Tensor]:
    blanks = pixels.new_zeros(-len(pixels) % size, *pixels.shape[1:])
    return torch.cat([pixels, blanks]).split(size)


def topped_up(pixels: Tensor, cached: Cached, upcoming: Iterable[Entry]) -> tuple[Tensor, Cached]:
    """Gives the free places in the tower's last pass to images that later batches would miss."""
    free_places = -len(cached.missing) % cached.cache.group
    if not free_places:
        return pixels, cached
    added: dict[str, Entry] = {}
    for entry in upcoming:
        if entry.features is None and not entry.was_damaged and entry.key not in cached.missing:
            added[entry.key] = entry
        if len(added) == free_places:
            break
    all_pixels = _stack([*pixels.numpy(), *(entry.pixels for entry in added.values())])
    return all_pixels, cached._replace(missing=(*cached.missing, *added))


def stacked(images: Sequence[Any]) -> tuple[Tensor, Cached | None]:
    """A batch's pixels and its cached features, from arrays of pixels or from entries. An image counts once."""
    if not images or not isinstance(images[0], Entry):
        return _stack(images), None
    known = {entry.key: entry.features for entry in images if entry.features is not None}
    missing = {entry.key: entry for entry in images if entry.key not in known}
    place_of = {key: place for place, key in enumerate([*known, *missing])}
    cache = images[0].cache
    cached = Cached(
        cache,
        known=_stack(list(known.values())).half().view(-1, *cache.shape),
        missing=tuple(missing),
        order=torch.tensor([place_of[entry.key] for entry in images]),
        damaged=tuple(key for key, entry in missing.items() if entry.was_damaged),
    )
    return _stack([entry.pixels for entry in missing.values()]), cached


def _stack(arrays: Sequence[Any]) -> Tensor:
    return torch.from_numpy(np.stack(arrays)) if arrays else torch.zeros(0)
