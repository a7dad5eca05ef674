"""The one reader of a user's own files, for the scripts and the converters: any path in, records out.

    for record in Reader(Wanted({"image": IMAGE, "caption": CAPTION})).read("photos/"):
        print(record.images[0], record.captions, record.split, record.error)

It streams, in an order that depends on the files alone. A record that cannot be used comes too, with its `error`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..console import say
from ..errors import Rejected, UserError, some
from . import captions, files, images, patterns, records, splits, text
from .annotations import name_unused
from .records import Record
from .rows import PLAIN_NAME, FileReader
from .shards import MANIFEST, SUFFIXES, UNFINISHED, Members, Shards

TABLE_NAME = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|txt)(\.(gz|zip|bz2|xz))?$", re.IGNORECASE)
SPREADSHEET = re.compile(r"\.(xlsx?|ods|numbers)$", re.IGNORECASE)
NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)\b", re.IGNORECASE)
MEMBERS = {"caption": "txt", "text": "txt", "label": "cls"}  # of a shard's sample, by role
OF_FOLDERS = {"image", "caption", "label"}  # the roles that a folder can fill without a table
MANY_IMAGES = 1000  # after which a folder is known to be no folder of shards
TABLES_TO_TRY = 50  # a folder of images with more tables than this has one for each image


def is_shards(path: str) -> bool:
    """Whether a path names tar shards: one, a pattern, a folder or a manifest of them.

    An archive that lies beside what was unpacked from it is no shard.
    """
    first = path.partition("::")[0]
    if first.endswith((*SUFFIXES, MANIFEST)):
        return True
    if not files.exists(first):
        first = patterns.expand_braces(first)[0]
    lead = 0  # of shards over images and sub-folders
    for name in map(files.basename, files.glob(first)) if "*" in first else splits.unsorted_names(first):
        if name == UNFINISHED:
            return True
        if name.endswith(SUFFIXES):
            lead += 1
        elif images.is_image_name(name) or ("." not in name and not name.startswith(("_", "README", "LICENSE"))):
            lead -= 1
        if lead < -MANY_IMAGES:
            break
    return lead > 0


@dataclass
class Reader(FileReader):
    finds_tables: bool = True
    folder_end: str = "/"  # ends a sub-folder's name in sorting, which puts images in the order of their paths

    def read(self, path: str) -> Iterator[Record]:
        """`path` is a file, a folder, a pattern, or several of them joined by `::`."""
        if is_shards(path):
            yield from self._shards(path)
            return
        urls = named_by(path)
        for url in urls:
            if self._is_image(url):
                yield from self._loose_image(url)
            elif files.is_dir(url):
                yield from self._folder(url.rstrip("/") or "/")
            else:
                yield from self.file(url, splits.in_name(files.basename(url)) if len(urls) > 1 else "")

    def _folder(self, folder: str, split: str = "", label: str = "", above: Sequence[str] = ()) -> Iterator[Record]:
        real = os.path.realpath(folder) if files.is_local(folder) else folder
        if real in above:  # a link to a folder that holds it
            return
        self.watch(folder)
        names = [name for name in files.names_in(folder) if not files.is_clutter(name)]
        found = self._tables_in(folder, names) if self.finds_tables else []
        if len(found) == 1 and not (split or splits.in_name(found[0])):
            yield from self._table_of_all(folder, names, found[0])
        elif found:
            for name in found:
                own_split = splits.in_name(files.basename(name)) if len(found) > 1 or above else ""
                yield from self.file(files.join(folder, name), split or own_split, names_unlisted=len(found) == 1)
        else:
            yield from self._images_below(folder, names, split, label, [*above, real])

    def _table_of_all(self, folder: str, names: list[str], table: str) -> Iterator[Record]:
        """A row that states no split has that of its image's sub-folder, if those are train/ and the like."""
        split_of = splits.of_folders(folder, filter(splits.is_name, names), may_be_classes=True)
        prefix = files.join(folder, "")
        for record in self.file(files.join(folder, table), names_unlisted=True):
            url = next(iter(record.images), None)
            if split_of and not record.split and isinstance(url, str) and url.startswith(prefix):
                record = record._replace(split=split_of.get(url[len(prefix) :].partition("/")[0], ""))
            yield record

    def _images_below(
        self, folder: str, names: list[str], split: str, label: str, above: Sequence[str]
    ) -> Iterator[Record]:
        has_sidecars = "caption" in self.roles and not self.for_inputs
        sidecar_of = captions.sidecars(folder, names) if has_sidecars else {}
        taken = set(sidecar_of.values())
        others = [name for name in names if not self._is_image(name) and name not in taken]
        inner = {name for name in others if files.is_dir(files.join(folder, name))}
        split_of = {} if split else splits.of_folders(folder, inner, may_be_classes="label" in self.roles)
        self._name_unread(folder, [name for name in others if name not in inner])
        for name in sorted(names, key=lambda name: name + self.folder_end if name in inner else name):
            url = files.join(folder, name)
            if name in split_of:
                yield from self._folder(url, split_of[name], label, above)
            elif name in inner:
                yield from self._folder(url, split, label or name, above)
            elif self._is_image(name):
                sidecar = sidecar_of.get(name)
                yield self._image(url, split, label, files.join(folder, sidecar) if sidecar else "")

    def _is_image(self, name: str) -> bool:
        """Among the inputs, one of a type that is not decoded gets its row too."""
        is_image = images.is_image_name(name) or (self.for_inputs and images.is_unread_format(name))
        return is_image and "image" in self.roles

    def _name_unread(self, folder: str, names: list[str]) -> None:
        unread = [name for name in names if images.is_unread_format(name)]
        if unread and "image" in self.roles:
            say(f"warning: {folder}: {len(unread)} images are of a type that is not read: {some(unread, 3)}")

    def _image(self, url: str, split: str = "", label: str = "", sidecar: str = "") -> Record:
        values = {"label": label} if label and "label" in self.roles else {}
        if sidecar:
            self.watch(sidecar)
            caption = " ".join(text.read_text(sidecar).split())
            values.update({"caption": caption} if caption else {})
        return records.checked(Record(url, {"image": url, **values}, values, [url], split), self.wanted)

    def _loose_image(self, url: str) -> Iterator[Record]:
        """One that was named by itself or by a pattern."""
        self.watch(url)
        if not files.exists(url):
            yield self._image(url)._replace(error="missing image")
        elif self.for_inputs:
            yield self._image(url)
        else:
            beside = [f"{url}.txt", f"{files.stem(url)}.txt"] if "caption" in self.roles else []
            for sidecar in beside:
                self.watch(sidecar)
            yield self._image(url, "", files.basename(os.path.dirname(url)), files.first_existing(beside))

    def _tables_in(self, folder: str, names: list[str]) -> list[str]:
        """The files that list a folder's records. Without any, its images and sub-folders are the records."""
        listed = [name for name in names if TABLE_NAME.search(name) and not NOT_DATA.match(name)]
        parts = [name for name in listed if ".parquet" in name.lower()]
        if "image" not in self.roles:
            chosen = _of_splits_if_any(parts or listed)
            name_unused(folder, [name for name in names if chosen and name not in chosen and not NOT_DATA.match(name)])
            return chosen
        if any(map(images.is_image_name, names)):
            parts = []
        usual = captions.tables_among(names)
        if self.for_inputs:  # a table counts only if it asks something about the images
            return [name for name in usual[:1] if self.roles_in(files.join(folder, name)) - OF_FOLDERS] or parts
        if usual and ("caption" in self.wanted.required or self._fits(files.join(folder, usual[0]))):
            name_unused(folder, usual[1:])
            return usual[:1]
        needs_only_images = not records.lacking(["image"], self.wanted)
        if parts or needs_only_images or ("caption" in self.roles and captions.has_sidecars(names)):
            return parts
        for name in filter(SPREADSHEET.search, names):
            say(f"warning: {files.join(folder, name)} is not read; if it lists the images, save it as CSV")
        coco_files = self._coco_files(folder) if "annotations" in names else []
        return coco_files or self._fitting(folder, [name for name in listed if not PLAIN_NAME.search(name)])

    def _fitting(self, folder: str, names: list[str]) -> list[str]:
        """Of tables with any names: the one that has the wanted columns, or one for each split."""
        fitting = [name for name in names[:TABLES_TO_TRY] if self._fits(files.join(folder, name))]
        chosen = _of_splits_if_any(fitting)
        if len(chosen) > 1 and not all(map(splits.in_name, chosen)):
            raise UserError(f"{folder} has several tables that fit ({some(chosen)}); name the one that you mean")
        if chosen:
            name_unused(folder, set(names) - set(chosen))
        elif names:
            needed = " and ".join(filter(None, [*self.wanted.required, " or ".join(self.wanted.any_of)]))
            say(f"note: {folder}: found no columns for {needed} in {some(names, 3)}{self.hint()}")
        return chosen

    def _coco_files(self, folder: str) -> list[str]:
        kind = "captions" if "caption" in self.roles and "boxes" not in self.wanted.required else "instances"
        if kind == "instances" and "boxes" not in self.roles:
            return []
        self.watch(files.join(folder, "annotations"))
        names = files.names_in(files.join(folder, "annotations"))
        return [f"annotations/{name}" for name in names if name.startswith(kind) and TABLE_NAME.search(name)]

    def _fits(self, url: str) -> bool:
        return not records.lacking(self.roles_in(url), self.wanted)

    def _shards(self, pattern: str) -> Iterator[Record]:
        shards = Shards(pattern, progress=False)
        for number, (shard, count) in enumerate(zip(shards.shards, shards.counts)):
            self.watch(os.path.dirname(shard.url) or ".")
            self.watch(shard.url)
            for index in range(count):
                try:
                    yield self._sample(*shards.read(number, index))
                except Rejected as rejected:
                    yield Record(f"{shard.url}, sample {index + 1}", {}, {}, [], error=f"bad sample: {rejected.detail}")

    def _sample(self, where: str, members: Members) -> Record:
        present = {role: members[name] for role, name in MEMBERS.items() if role in self.roles and name in members}
        row: dict[str, Any] = {role: content.decode(errors="replace") for role, content in present.items()}
        if "image" in self.roles:
            row["image"] = {"bytes": images.among(members), "path": where}
        return records.checked(records.from_row(where, row, {role: role for role in row}, str), self.wanted)


def named_by(path: str) -> list[str]:
    """The files and folders that a path stands for. A name that exists is taken literally, whatever signs it has."""
    if files.exists(path):
        return [path]
    urls = []
    for part in path.split("::"):
        for url in patterns.expand_braces(part):
            is_glob = re.search(r"[*?[]", url) and not files.exists(url)
            matches = _matches(url) if is_glob else [url]
            if not matches:
                raise UserError(f"no file matches {url}")
            urls += matches
    return urls


def _matches(pattern: str) -> list[str]:
    """Spelt like the pattern. Where most are images, the others are their captions or clutter."""
    urls = [url for url in files.glob(pattern) if not files.is_clutter(files.basename(url))]
    if files.is_local(pattern) and not os.path.isabs(pattern):
        urls = [os.path.relpath(url) for url in urls]
    pictures = list(filter(images.is_image_name, urls))
    return pictures if 3 * len(pictures) > len(urls) else urls


def _of_splits_if_any(names: list[str]) -> list[str]:
    """Beside train.csv and val.csv, other tables are something else."""
    of_splits = [name for name in names if splits.in_name(name)]
    return of_splits if "train" in map(splits.in_name, of_splits) else names
