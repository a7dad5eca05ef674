"""Sets of images, with or without classes: a folder, records of the shared reader, tar shards, or random pixels.

All offer the same to a reader:

- `counts`: how many images each shard has. What has no shards counts as one.
- `has_labels`, and `classes` if their names are known
- `fingerprint()`: what a resumed run must find unchanged
- `ranges(places)`: the bytes that are worth fetching ahead for some (shard, index)
- `name(shard, index)`: what a message calls an image
- `encoded(shard, index)`: (the content of the image's file, label)
- `read(shard, index, least_side)`: (image, label). A JPEG may be shrunk, but not below `least_side`.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Union

import numpy as np
from PIL import Image

from ..batching import sources
from ..batching.order import generator
from ..errors import Rejected, UserError, some
from ..formats import files, fingerprints, images
from ..formats import splits as split_folders
from ..formats.shards import SUFFIXES, UNFINISHED, Members, Shards

NO_LABEL = -1
MAX_DIGITS = 9  # of a class number
PROBES = 50  # samples of a shard that are looked at for their classes


def _remote_images_below(folder: str) -> Iterator[str]:
    prefix = files.join(folder, "")
    for url in files.below(folder):
        path = url[len(prefix) :]
        is_hidden = any(map(files.is_clutter, path.split("/")))
        if images.is_image_name(path) and not is_hidden:
            yield path


def _local_images_below(folder: str) -> Iterator[str]:
    _, root = files.locate(folder)
    for place, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not files.is_clutter(name)]  # the walk does not enter the others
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


def _shared_subfolders(paths: list[str]) -> list[str]:
    """The names of the folders inside the class folders, if several occur in more than one: a sign of classes."""
    pairs = {tuple(path.split("/", 2)[:2]) for path in paths if path.count("/") > 1}
    counts = Counter(inner for _, inner in pairs)
    shared = sorted(name for name, count in counts.items() if count > 1)
    return shared if len(shared) > 1 else []


def _unknown_classes(path: str, unknown: list[str], classes: list[str], advice: str) -> UserError:
    problem = f"{path} has classes that training has not: {some(unknown)}"
    return UserError(f"{problem}. The model's are {some(classes)}; {advice}")


class Folder:
    """folder/<class>/<image>, at any depth, or loose images. `classes` gives the classes their numbers.

    With `keep_all`, as for pre-training, an image outside those classes is kept, with NO_LABEL.
    """

    def __init__(self, folder: str, classes: Sequence[str] = (), keep_all: bool = False) -> None:
        paths = sorted(_images_below(folder))
        if not paths:
            raise UserError(f"no images or .tar shards in {folder}; expected {folder}/train/<class>/<image>")
        self.folder = folder
        self.loose_example = next((path for path in paths if "/" not in path), "")
        self.loose = sum("/" not in path for path in paths)  # images beside the class folders
        self.inner_classes = _shared_subfolders(paths)

        are_mostly_sorted = 2 * self.loose < len(paths)
        if are_mostly_sorted and not keep_all:
            paths = [path for path in paths if "/" in path]
        self.counts = [len(paths)]
        top_folders = [_top_folder(path) for path in paths]
        self.present = sorted(set(top_folders) - {""}) if are_mostly_sorted else []  # the classes that have images
        self.classes = (list(classes) or self.present) if are_mostly_sorted else []
        number_of = {name: number for number, name in enumerate(self.classes)}
        unknown = [name for name in self.present if name not in number_of]
        if unknown and not keep_all:
            raise _unknown_classes(folder, unknown, self.classes, "rename the folders or move them away")
        self.has_labels = len(unknown) < len(self.present)

        # The index is three arrays, which forked workers share. A list of paths would be copied as it is read.
        encoded = [os.fsencode(path) for path in paths]
        self.names = b"".join(encoded)
        self.starts = np.cumsum([0, *map(len, encoded)])
        self.labels = np.array([number_of.get(top, NO_LABEL) for top in top_folders], np.int32)

    def renumber(self, classes: list[str]) -> None:
        """`classes` must have all the present ones."""
        number_of = {name: number for number, name in enumerate(classes)}
        numbers = [number_of[name] for name in self.classes]
        self.labels = np.array([*numbers, NO_LABEL], np.int32)[self.labels]  # NO_LABEL is the last index
        self.classes = classes

    def fingerprint(self) -> str:
        count = len(self.labels)
        former = f"{count} images ({fingerprints.short_hash(self.names)})"
        return fingerprints.Fingerprint(f"{former}, {fingerprints.of_files(count, self.url)}", former)

    def url(self, index: int) -> str:
        name = self.names[self.starts[index] : self.starts[index + 1]]
        return files.join(self.folder, os.fsdecode(name))

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        if files.is_local(self.folder):
            return []
        return [images.whole(self.url(index)) for _, index in places]

    def encoded(self, _: int, index: int) -> tuple[bytes, int]:
        return images.read_encoded(self.url(index)), int(self.labels[index])

    def read(self, _: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        return images.read(self.url(index), least_side), int(self.labels[index])

    def name(self, _: int, index: int) -> str:
        return self.url(index)


class Records:
    """What --train_data or --val_data has, in any format. `classes` and `keep_all` are as for a Folder.

    If the classes have words for names, a label may also be a class's number.
    """

    def __init__(self, source: sources.Source, path: str, classes: Sequence[str] = (), keep_all: bool = False) -> None:
        self.source = source
        self.counts = source.counts
        self.present = source.classes
        self.renumber(list(classes) or self.present)
        if not any(name.isdecimal() for name in self.classes):
            self.number_of.update({str(number): number for number in range(len(self.classes))})
        unknown = [name for name in self.present if name not in self.number_of]
        if unknown and not keep_all:
            raise _unknown_classes(path, unknown, self.classes, "correct those labels or leave their images out")
        self.has_labels = len(unknown) < len(self.present)

    def renumber(self, classes: list[str]) -> None:
        self.classes = classes
        self.number_of = {name: number for number, name in enumerate(classes)}

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        return self.source.ranges(places)

    def encoded(self, _: int, index: int) -> tuple[bytes, int]:
        record = self.source[index]
        return record.encoded(), self.number_of.get(record.label, NO_LABEL)

    def read(self, _: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        record = self.source[index]
        return record.image(least_side), self.number_of.get(record.label, NO_LABEL)

    def name(self, _: int, index: int) -> str:
        record = self.source[index]
        return record.images[0] if isinstance(record.images[0], str) else record.where


class Sharded:
    """Each sample has an image and, for classes, a `.cls` member with its class's number."""

    classes: list[str] = []

    def __init__(self, pattern: str, progress: bool) -> None:
        self.shards = Shards(pattern, progress)
        self.counts = self.shards.counts
        self.has_labels = "cls" in next(self._some_samples(), {})

    def _some_samples(self) -> Iterator[Members]:
        """Those with an image among a few from the first, the last and the middle shard."""
        filled = [shard for shard, count in enumerate(self.counts) if count]
        for shard in dict.fromkeys([filled[0], filled[-1], filled[len(filled) // 2]]):
            count = self.counts[shard]
            for index in sorted({*range(0, count, -(-count // PROBES)), count - 1}):
                with suppress(Rejected):
                    _, members = self.shards.read(shard, index)
                    images.among(members)
                    yield members

    def seems_to_have_one_class(self) -> bool:
        seen = set()
        for members in self._some_samples():
            with suppress(Rejected):
                seen.add(_class_number(members))
            if len(seen) > 1:
                return False
        return True

    def fingerprint(self) -> str:
        return self.shards.fingerprint()

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        return self.shards.ranges(places)

    def _sample(self, shard: int, index: int) -> tuple[str, bytes, int]:
        name, members = self.shards.read(shard, index)
        with images.naming(name):
            label = _class_number(members) if self.has_labels else NO_LABEL
            return name, images.among(members), label

    def encoded(self, shard: int, index: int) -> tuple[bytes, int]:
        _, content, label = self._sample(shard, index)
        return content, label

    def read(self, shard: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        name, content, label = self._sample(shard, index)
        with images.naming(name):
            return images.decode(content, least_side), label

    def name(self, shard: int, index: int) -> str:
        return f"sample {index} of shard {shard}"


def _class_number(members: Members) -> int:
    digits = members.get("cls", b"").strip()
    if not digits.isdigit() or len(digits) > MAX_DIGITS:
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

    def encoded(self, shard: int, index: int) -> tuple[bytes, int]:
        image, label = self.read(shard, index, 0)
        return images.encode(image), label

    def read(self, _: int, index: int, least_side: int) -> tuple[Image.Image, int]:
        return _noise(index % 16), index % self.class_count

    def name(self, _: int, index: int) -> str:
        return "random pixels"


Source = Union[Folder, Records, Sharded, Generated]


def is_sharded(path: str) -> bool:
    """Whether a path is a shard, a pattern of shards or a folder that has some."""
    if not files.is_dir(path):
        return True
    return any(name.endswith(SUFFIXES) or name == UNFINISHED for name in files.names_in(path))


def splits(path: str) -> tuple[str, str]:
    """(training, validation) for a folder that has splits, or for the data itself. Either may be empty."""
    found = split_folders.in_folder(path)
    return found.training, found.validation
