"""Sets of images, with or without classes: a folder, tar shards, or random pixels."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image

from ..batching.order import generator
from ..errors import Rejected, UserError, some
from ..formats import files, images
from ..formats.shards import SUFFIXES, Shards

NO_LABEL = -1


def _images_below(folder: str) -> Iterator[str]:
    """Paths relative to the folder; hidden files and folders are left out."""
    if not files.is_local(folder):
        paths = (url[len(files.join(folder, "")) :] for url in files.below(folder))
        yield from (path for path in paths if images.is_image_name(path) and "/." not in f"/{path}")
        return
    root = files.locate(folder)[1]
    for place, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        inside = place[len(root) :].strip("/")
        for name in names:
            if images.is_image_name(name) and not name.startswith("."):
                yield f"{inside}/{name}" if inside else name


class Folder:
    """folder/<class>/<image>, at any depth, or loose images. The index is three arrays, which forked workers share."""

    def __init__(self, folder: str, classes: Sequence[str] = ()) -> None:
        paths = sorted(_images_below(folder))
        if not paths:
            raise UserError(f"no images or .tar shards in {folder}; expected {folder}/train/<class>/<image>")
        tops = [path.partition("/")[0] if "/" in path else "" for path in paths]
        found = sorted(set(tops)) if all(tops) else []
        if classes and set(found) - set(classes):
            raise UserError(f"{folder} has classes that training has not: {some(sorted(set(found) - set(classes)))}")
        self.folder, self.counts, self.classes = folder, [len(paths)], list(classes or found) if found else []
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers.get(top, NO_LABEL) for top in tops], np.int32)
        encoded = [os.fsencode(path) for path in paths]
        self.names, self.starts = b"".join(encoded), np.cumsum([0, *map(len, encoded)])
        self.has_labels = bool(found)

    def fingerprint(self) -> str:
        return f"{self.counts[0]} images ({hashlib.sha256(self.names).hexdigest()[:12]})"

    def url(self, index: int) -> str:
        return files.join(self.folder, os.fsdecode(self.names[self.starts[index] : self.starts[index + 1]]))

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        return [] if files.is_local(self.folder) else [images.whole(self.url(index)) for _, index in places]

    def read(self, _: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        return images.read(self.url(index), least_side), int(self.labels[index])


class Sharded:
    """Each sample has an image and, for classes, a `.cls` member with its class's number."""

    classes: list[str] = []

    def __init__(self, pattern: str, progress: bool) -> None:
        self.shards = Shards(pattern, progress)
        self.counts, self.fingerprint, self.ranges = self.shards.counts, self.shards.fingerprint, self.shards.ranges
        self.has_labels = False
        for shard in (shard for shard, count in enumerate(self.counts) if count):
            try:
                self.has_labels = "cls" in self.shards.read(shard, 0)[1]
                break
            except Rejected:
                continue

    def read(self, shard: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        name, members = self.shards.read(shard, index)
        try:
            label = members.get("cls", b"").strip()
            if self.has_labels and not label.isdigit():
                raise Rejected("bad_text", "no class number in .cls")
            return images.decode(images.among(members), least_side), int(label) if self.has_labels else NO_LABEL
        except Rejected as rejected:
            raise Rejected(rejected.reason, f"{name}: {rejected.detail}") from None


@lru_cache(16)
def _noise(number: int) -> Image.Image:
    return Image.fromarray(generator(number).randint(0, 256, (250, 250, 3), np.uint8))


class Generated:
    """A million items of random pixels, to time the model without a disk."""

    counts, has_labels = [1_000_000], True
    classes: list[str] = []

    def __init__(self, class_count: int) -> None:
        self.class_count = class_count

    def fingerprint(self) -> str:
        return "generated"

    def ranges(self, _: Iterable[tuple[int, int]]) -> list[files.Range]:
        return []

    def read(self, _: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        return _noise(index % 16), index % self.class_count


def is_sharded(path: str) -> bool:
    return not files.is_dir(path) or any(name.endswith(SUFFIXES) for name in files.names_in(path))


def splits(path: str) -> tuple[str, str]:
    """(training, validation or "") for a folder that has train/ and val/ or validation/, or for the data itself."""
    if not files.is_dir(files.join(path, "train")):
        return path, ""
    return files.join(path, "train"), next(
        filter(files.is_dir, (files.join(path, n) for n in ("val", "validation"))), ""
    )
