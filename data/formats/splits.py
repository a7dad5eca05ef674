"""The parts of a data set that are meant for training and for validation, found by their usual names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import some
from . import files, images
from .patterns import SUFFIXES

# In lower case. Where a data set has two of a kind, the earlier name wins.
TRAINING = ("train", "training")
VALIDATION = ("val", "validation", "valid", "dev")
TEST = ("test", "testing")
IN_NAME = re.compile(r"(?<![a-z])(train|val|dev|test)(?:ing|id|idation)?(?![a-z])")
WITH_YEAR = re.compile(r"(train|val|test)\d{4}")  # COCO's folders
MANY_CLASSES = 5  # folders beside which a lone train/ of loose files is one more class, the vehicle


class Splits(NamedTuple):
    training: str  # a URL, or empty
    validation: str = ""
    passed_over: tuple[str, ...] = ()  # the names of other sub-folders, such as test

    def note(self, folder: str, flag: str) -> str:
        """What to tell the user, if anything. `flag` is the one that names held-out data."""
        if not self.passed_over:
            return ""
        names = some([f"{name}/" for name in self.passed_over])
        return f"note: {folder} also has {names}, which is not used; --{flag} chooses the held-out data"


def is_name(name: str) -> bool:
    return name.lower() in (*TRAINING, *VALIDATION, *TEST)


def pick(names: list[str], usual: tuple[str, ...]) -> str:
    """The first of the usual names that is among `names`, in any case and spelt as there; or the empty string."""
    matching = [name for name in names if name.lower() in usual]
    return min(matching, key=lambda name: (name not in usual, usual.index(name.lower())), default="")


def unsorted_names(folder: str) -> Iterator[str]:
    """Like `files.names_in`, for a look at every start: it does not hold the million names that a folder may have."""
    if not (files.is_local(folder) and os.access(folder, os.R_OK) and os.path.isdir(folder)):
        yield from files.names_in(folder)
        return
    with os.scandir(folder) as entries:
        yield from (entry.name for entry in entries if not entry.name.startswith("."))


def in_folder(folder: str) -> Splits:
    """Anything without splits, such as a folder of classes or a pattern of shards, is all for training."""
    names = files.names_in(folder) if any(map(is_name, unsorted_names(folder))) else []
    named = _folders(folder, list(filter(is_name, names)))
    if not named:
        return Splits(folder)
    training = pick(named, TRAINING)
    validation = pick(named, VALIDATION)
    others = _folders(folder, [name for name in names if name not in named and not _is_data(name)])

    if training:
        is_a_class = len(named) == 1 and len(others) >= MANY_CLASSES and _has_only_images(files.join(folder, training))
    else:  # as in valid/ and invalid/
        is_a_class = bool(others) or any(map(_is_data, names))
    if is_a_class:
        return Splits(folder)
    passed_over = tuple(name for name in named + others if name not in (training, validation))
    return Splits(training and files.join(folder, training), validation and files.join(folder, validation), passed_over)


def in_name(name: str) -> str:
    """The split that a file is named after, as in captions_val2017.json; or the empty string."""
    found = set(IN_NAME.findall(name.lower()))
    return found.pop() if len(found) == 1 else ""


def of_folders(folder: str, names: Iterable[str], may_be_classes: bool) -> dict[str, str]:
    """Those of a folder's sub-folders that are splits, each with the split's name."""
    found = {name: name for name in names if is_name(name)}
    if found and (may_be_classes or pick(list(found), TRAINING)) and in_folder(folder).training == folder:
        found = {}
    return {**found, **{name: in_name(name) for name in names if WITH_YEAR.fullmatch(name.lower())}}


def _folders(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not files.is_clutter(name) and files.is_dir(files.join(folder, name))]


def _is_data(name: str) -> bool:
    return images.is_image_name(name) or name.endswith(SUFFIXES)


def _has_only_images(folder: str) -> bool:
    return all(map(images.is_image_name, files.names_in(folder)))
