"""Sets of images, with or without classes: a folder, tar shards, or random pixels.

All three offer the same to a reader:

- `counts`: how many images each shard has. What has no shards counts as one.
- `has_labels`, and `classes` if their names are known
- `fingerprint()`: what a resumed run must find unchanged
- `ranges(places)`: the bytes that are worth fetching ahead for some (shard, index)
- `read(shard, index, least_side)`: (image, label). A JPEG may be shrunk, but not below `least_side`.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Union

import numpy as np
from PIL import Image

from ..batching.order import generator
from ..errors import Rejected, UserError, some
from ..formats import files, images
from ..formats.shards import SUFFIXES, Shards

NO_LABEL = -1


def _remote_images_below(folder: str) -> Iterator[str]:
    prefix = files.join(folder, "")
    for url in files.below(folder):
        path = url[len(prefix) :]
        is_hidden = any(part.startswith(".") for part in path.split("/"))
        if images.is_image_name(path) and not is_hidden:
            yield path


def _local_images_below(folder: str) -> Iterator[str]:
    _, root = files.locate(folder)
    for place, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]  # the walk does not enter the others
        inside = place[len(root) :].strip("/")
        for name in names:
            if images.is_image_name(name) and not name.startswith("."):
                yield f"{inside}/{name}" if inside else name


def _images_below(folder: str) -> Iterator[str]:
    """Paths relative to the folder; hidden files and folders are left out."""
    return _local_images_below(folder) if files.is_local(folder) else _remote_images_below(folder)


def _top_folder(path: str) -> str:
    top, slash, _ = path.partition("/")
    return top if slash else ""


class Folder:
    """folder/<class>/<image>, at any depth, or loose images. `classes` gives the classes their numbers."""

    def __init__(self, folder: str, classes: Sequence[str] = ()) -> None:
        paths = sorted(_images_below(folder))
        if not paths:
            raise UserError(f"no images or .tar shards in {folder}; expected {folder}/train/<class>/<image>")
        self.folder = folder
        self.counts = [len(paths)]

        top_folders = [_top_folder(path) for path in paths]
        self.has_labels = all(top_folders)
        self.classes: list[str] = []
        if self.has_labels:
            self.classes = list(classes) or sorted(set(top_folders))
            unknown = sorted(set(top_folders) - set(self.classes))
            if unknown:
                raise UserError(f"{folder} has classes that training has not: {some(unknown)}")
        number_of = {name: number for number, name in enumerate(self.classes)}

        # The index is three arrays, which forked workers share. A list of paths would be copied as it is read.
        encoded = [os.fsencode(path) for path in paths]
        self.names = b"".join(encoded)
        self.starts = np.cumsum([0, *map(len, encoded)])
        self.labels = np.array([number_of.get(top, NO_LABEL) for top in top_folders], np.int32)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.names).hexdigest()
        return f"{len(self.labels)} images ({digest[:12]})"

    def url(self, index: int) -> str:
        name = self.names[self.starts[index] : self.starts[index + 1]]
        return files.join(self.folder, os.fsdecode(name))

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        if files.is_local(self.folder):
            return []
        return [images.whole(self.url(index)) for _, index in places]

    def read(self, _: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        return images.read(self.url(index), least_side), int(self.labels[index])


class Sharded:
    """Each sample has an image and, for classes, a `.cls` member with its class's number."""

    classes: list[str] = []

    def __init__(self, pattern: str, progress: bool) -> None:
        self.shards = Shards(pattern, progress)
        self.counts = self.shards.counts
        self.has_labels = self._first_sample_has_label()

    def _first_sample_has_label(self) -> bool:
        filled_shards = [shard for shard, count in enumerate(self.counts) if count]
        for shard in filled_shards:
            try:
                _, members = self.shards.read(shard, 0)
            except Rejected:
                continue
            return "cls" in members
        return False

    def fingerprint(self) -> str:
        return self.shards.fingerprint()

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        return self.shards.ranges(places)

    def read(self, shard: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        name, members = self.shards.read(shard, index)
        try:
            label = _class_number(members) if self.has_labels else NO_LABEL
            return images.decode(images.among(members), least_side), label
        except Rejected as rejected:
            raise Rejected(rejected.reason, f"{name}: {rejected.detail}") from None


def _class_number(members: dict[str, bytes]) -> int:
    digits = members.get("cls", b"").strip()
    if not digits.isdigit():
        raise Rejected("bad_text", "no class number in .cls")
    return int(digits)


@lru_cache(16)
def _noise(number: int) -> Image.Image:
    return Image.fromarray(generator(number).randint(0, 256, (250, 250, 3), np.uint8))


class Generated:
    """A million items of random pixels, to time the model without a disk."""

    counts = [1_000_000]
    has_labels = True
    classes: list[str] = []

    def __init__(self, class_count: int) -> None:
        self.class_count = class_count

    def fingerprint(self) -> str:
        return "generated"

    def ranges(self, _: Iterable[tuple[int, int]]) -> list[files.Range]:
        return []

    def read(self, _: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        return _noise(index % 16), index % self.class_count


Source = Union[Folder, Sharded, Generated]


def is_sharded(path: str) -> bool:
    """Whether a path is a shard, a pattern of shards or a folder that has some."""
    if not files.is_dir(path):
        return True
    return any(name.endswith(SUFFIXES) for name in files.names_in(path))


def splits(path: str) -> tuple[str, str]:
    """(training, validation or "") for a folder that has train/ and val/ or validation/, or for the data itself."""
    training = files.join(path, "train")
    if not files.is_dir(training):
        return path, ""
    for name in ("val", "validation"):
        if files.is_dir(files.join(path, name)):
            return training, files.join(path, name)
    return training, ""
