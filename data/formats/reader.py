"""The one reader of a user's own files, for the scripts and the converters: any path in, records out.

    for record in Reader(Wanted({"image": IMAGE, "caption": CAPTION})).read("photos/"):
        print(record.images[0], record.captions, record.split, record.error)

It streams, in an order that depends on the files alone. A record that cannot be used comes too, with its `error`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..console import say
from ..errors import Rejected, UserError, some
from . import captions, files, images, layouts, notes, patterns, records, splits, tables, text
from .annotations import as_text, name_unused
from .columns import MAX_NOTES, BadRow, MissingColumn, candidates
from .finder import Missing, TableImages
from .records import Record, Wanted
from .shards import MANIFEST, SUFFIXES, UNFINISHED, Shards

TABLE_NAME = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|txt)(\.(gz|zip|bz2|xz))?$", re.IGNORECASE)
PLAIN_NAME = re.compile(r"\.(txt|text|md)(\.(gz|zip|bz2|xz))?$", re.IGNORECASE)
NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)\.", re.IGNORECASE)
ROWS_TO_FIND_COLUMNS = 1000  # JSON may leave an empty field out, so the first row need not have them all
TABLES_TO_TRY = 1000  # a folder of images with more tables than this has one for each image


def is_shards(path: str) -> bool:
    """Whether a path names tar shards: one, a pattern, a folder or a manifest of them."""
    first = path.partition("::")[0]
    if first.endswith((*SUFFIXES, MANIFEST)):
        return True
    first = patterns.expand_braces(first)[0] if not files.exists(first) else first
    if files.is_local(first) and files.is_dir(first):
        with os.scandir(files.locate(first).path) as entries:  # without holding a million names
            return any(entry.name.endswith(SUFFIXES) or entry.name == UNFINISHED for entry in entries)
    names = files.names_in(first) or (files.glob(first) if "*" in first else [])
    return any(name.endswith(SUFFIXES) or name == UNFINISHED for name in names)


@dataclass
class Reader:
    wanted: Wanted
    image_root: str = ""
    flags: Sequence[str] = ()  # those of `records.flag_of` that the command has, for messages
    for_inputs: bool = False  # a bad row is a record with an error, and a folder stands for all of its images
    finds_tables: bool = True
    watch: Callable[[str], None] = lambda url: None  # is told of each file and folder that the records depend on

    columns: dict[str, str] = field(init=False, default_factory=dict)  # by role, as first found in a table
    usual_split: str = field(init=False, default="")  # of a published layout that always has several

    def __post_init__(self) -> None:
        self.roles = self.wanted.roles

    def read(self, path: str) -> Iterator[Record]:
        """`path` is a file, a folder, a pattern, or several of them joined by `::`."""
        for record in self._read(path):
            yield records.checked(record, self.wanted)

    def _read(self, path: str) -> Iterator[Record]:
        if is_shards(path):
            yield from self._shards(path)
            return
        urls = named_by(path)
        for url in urls:
            if images.is_image_name(url) and "image" in self.roles:
                yield from self._loose_image(url)
            elif files.is_dir(url):
                yield from self._folder(url.rstrip("/") or "/")
            else:
                yield from self.file(url, splits.in_name(files.basename(url)) if len(urls) > 1 else "")

    # Folders

    def _folder(self, folder: str, split: str = "", label: str = "", above: Sequence[str] = ()) -> Iterator[Record]:
        real = os.path.realpath(folder) if files.is_local(folder) else folder
        if real in above:  # a link to a folder that holds it
            return
        self.watch(folder)
        names = [name for name in files.names_in(folder) if not files.is_clutter(name)]
        found = self._tables_in(folder, names) if self.finds_tables else []
        if found:
            for name in found:
                own_split = splits.in_name(files.basename(name)) if len(found) > 1 or above else ""
                yield from self.file(files.join(folder, name), split or own_split, counts_images=len(found) == 1)
            return

        has_sidecars = "caption" in self.roles and not self.for_inputs
        sidecar_of = captions.sidecars(folder, names) if has_sidecars else {}
        taken = set(sidecar_of.values())
        others = [name for name in names if not images.is_image_name(name) and name not in taken]
        inner = {name for name in others if files.is_dir(files.join(folder, name))}
        split_of = {} if split else splits.of_folders(folder, inner, may_be_classes="label" in self.roles)
        self._name_unread(folder, [name for name in others if name not in inner])
        for name in sorted(names, key=lambda name: f"{name}/" if name in inner else name):  # as their paths sort
            url = files.join(folder, name)
            if name in split_of:
                yield from self._folder(url, split_of[name], label, [*above, real])
            elif name in inner:
                yield from self._folder(url, split, label or name, [*above, real])
            elif images.is_image_name(name) and "image" in self.roles:
                sidecar = sidecar_of.get(name)
                yield self._image(url, split, label, files.join(folder, sidecar) if sidecar else "")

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
        return Record(url, {"image": url, **values}, values, [url], split)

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
        has_images = any(map(images.is_image_name, names))
        listed = [name for name in names if TABLE_NAME.search(name) and not NOT_DATA.match(name)]
        parts = [name for name in listed if ".parquet" in name.lower()]
        if "image" not in self.roles:
            return _of_splits_if_any(folder, parts or listed)
        usual = captions.tables_among(names)
        if self.for_inputs:
            asking = [
                name for name in usual if self._roles_in(files.join(folder, name)) - {"image", "caption", "label"}
            ]
            return asking[:1] or ([] if has_images else parts)
        needs_only_images = not records.lacking(["image"], self.wanted)
        if usual and ("caption" in self.wanted.required or self._fits(files.join(folder, usual[0]))):
            name_unused(folder, usual[1:])
            return usual[:1]
        if parts and not has_images:
            return parts
        if needs_only_images or ("caption" in self.roles and captions.has_sidecars(names)):
            return []
        if "annotations" in names and (found := self._coco_files(folder)):
            return found
        listed = [name for name in listed if not PLAIN_NAME.search(name)]
        fitting = [name for name in listed[:TABLES_TO_TRY] if self._fits(files.join(folder, name))]
        fitting = _of_splits_if_any(folder, fitting)
        if len(fitting) > 1 and not splits.in_name(fitting[0]):
            raise UserError(f"{folder} has several tables that fit ({some(fitting)}); name the one that you mean")
        if listed and not fitting:
            absent = " or ".join([*self.wanted.required, *self.wanted.any_of])
            say(f"note: {folder}: {some(listed, 3)} lacks a column for {absent}{self._hint()}")
        return fitting

    def _coco_files(self, folder: str) -> list[str]:
        kind = "captions" if "caption" in self.roles and "boxes" not in self.wanted.required else "instances"
        if kind == "instances" and "boxes" not in self.roles:
            return []
        self.watch(files.join(folder, "annotations"))
        names = files.names_in(files.join(folder, "annotations"))
        return [f"annotations/{name}" for name in names if name.startswith(kind) and TABLE_NAME.search(name)]

    def _roles_in(self, url: str) -> set[str]:
        """Those that a file could fill, judged by its start."""
        self.watch(url)
        try:
            if captions.is_token_file(url):
                return {"image", "caption"}
            if layouts.may_be_coco(url):
                return {"image", "caption", "boxes"}
            _, row = next(iter(self._rows(url)))
        except (StopIteration, UserError):  # it is empty, lacks a column or is no table
            return set()
        return set(records.columns_in(row, self.wanted))

    def _fits(self, url: str) -> bool:
        return not records.lacking(self._roles_in(url), self.wanted)

    # Files

    def file(self, url: str, split: str = "", counts_images: bool = False) -> Iterator[Record]:
        """With `counts_images`, it names those beside the file that have no row."""
        self.watch(url)
        finder = TableImages(url, self.image_root, self.watch)
        rows: Iterable[tuple[str, dict[str, Any]]]
        if "image" in self.roles and (document := layouts.coco_document(url)):
            finder = TableImages(url, self.image_root, self.watch, is_coco=True)
            self.usual_split = "train" if layouts.is_karpathys(document) else ""
            rows = layouts.rows_of(document, url, self.roles)
            found = self._published(rows, finder, split)
        elif "image" in self.roles and captions.is_token_file(url):
            self.usual_split = "train"
            found = self._published(captions.token_rows(url, self.watch), finder, split)
        else:
            found = self._table(url, finder, split)
        yield from found
        if counts_images and not self.for_inputs:
            finder.name_unlisted()

    def _published(self, rows: Iterable[tables.Row], finder: TableImages, split: str) -> Iterator[Record]:
        """Of a layout whose fields are known, and are called after their roles."""
        for where, row in rows:
            columns = {role: role for role in self.roles if role in row}
            yield self._record(where, row, columns, finder, row.get("split") or split)

    def _rows(self, url: str) -> Iterable[tables.Row]:
        if self.wanted.reader:
            return self.wanted.reader(url)
        if PLAIN_NAME.search(url) and not tables.has_records(url) and (role := self._role_of_lines(url)):
            return _lines(url, self.wanted.usual_column(role))
        either = [name for role in self.wanted.any_of for name in self.roles[role]]
        return tables.read(url, *self.wanted.required.values(), *([either] if either else []), lenient=self.for_inputs)

    def _role_of_lines(self, url: str) -> str:
        """Which role each line of a text file fills. It is empty if the file should be a table."""
        first_line = text.start_of(url).partition("\n")[0].strip()
        if "image" in self.roles and images.is_image_name(first_line):
            return "image"
        has_header = records.columns_in(re.split(r"[,;\t|]", first_line), self.wanted)
        if has_header or "image" in self.wanted.required:
            return ""
        needed = [*self.wanted.required, *self.wanted.any_of]
        return "text" if "text" in self.roles else needed[0] if len(self.wanted.required) < 2 and needed else ""

    def _table(self, url: str, finder: TableImages, split: str) -> Iterator[Record]:
        names: tuple[str, ...] = ()  # of the latest row's columns, which the next one usually has too
        columns: dict[str, str] = {}
        unused: list[str] = []
        split_column = None
        seen: set[str] = set()  # roles
        label_names = tables.class_names(url) if "label" in self.roles else {}
        where = ""
        try:
            for number, (where, row) in enumerate(self._rows(url)):
                if isinstance(row, BadRow):
                    yield Record(where, dict(row), {}, [], split, f"bad row: {row.problem}")
                    continue
                if names != tuple(row):
                    names = tuple(row)
                    columns = self._columns_of(row, where)
                    split_column = tables.find(row, records.SPLIT)
                    unused = (
                        []
                        if self.for_inputs
                        else [name for name in row if name not in (*columns.values(), split_column)]
                    )
                    seen.update(columns)
                if number == ROWS_TO_FIND_COLUMNS:
                    self._require(seen, where, names)
                unused = _noting_filled(unused, row, where)
                if columns.get("label") in label_names:
                    name = columns["label"]
                    row = {**row, name: label_names[name].get(row[name])}
                own_split = as_text(row[split_column], where).strip() if split_column else ""
                yield self._record(where, row, columns, finder, own_split or split)
            if names:
                self._require(seen, where, names)
        except MissingColumn as error:
            raise UserError(f"{error}{self._hint()}") from None

    def _columns_of(self, row: dict[str, Any], where: str) -> dict[str, str]:
        columns = records.columns_in(row, self.wanted)
        for role in columns:
            fitting = candidates(row, self.roles[role])
            holding_bytes = [name for name in fitting if role == "image" and _has_bytes(row[name])]
            if holding_bytes:
                columns[role] = holding_bytes[0]
            else:
                tables.pick(row, self.roles[role], where)  # for its remark on several candidates
            self.columns.setdefault(role, columns[role])
        return columns

    def _require(self, seen: set[str], where: str, names: Sequence[str]) -> None:
        absent = records.lacking(seen, self.wanted)
        if absent:
            usual = [name for role in absent for name in self.roles[role]]
            raise MissingColumn(f"{notes.file_of(where)}: no field {' or '.join(usual)}; it has {some(list(names))}")

    def _hint(self) -> str:
        return f". Name other columns with {' and '.join(f'--{flag}' for flag in self.flags)}" if self.flags else ""

    def _record(
        self, where: str, row: dict[str, Any], columns: dict[str, str], finder: TableImages, split: str
    ) -> Record:
        try:
            record = records.from_row(where, row, columns, finder.find)
        except UserError as error:
            if not self.for_inputs:
                raise
            problem = str(error).replace(f"{where}: ", "", 1)
            return Record(where, row, {}, [], split, f"bad row: {problem}")
        absent = [image for image in record.images if isinstance(image, Missing)]
        return record._replace(split=split, error=f"missing image: {absent[0]}" if absent else "")

    def _shards(self, pattern: str) -> Iterator[Record]:
        shards = Shards(pattern, progress=False)
        for number, count in enumerate(shards.counts):
            url = shards.shards[number].url
            self.watch(os.path.dirname(url) or ".")
            self.watch(url)
            for index in range(count):
                try:
                    where, members = shards.read(number, index)
                    texts = {"caption": members.get("txt"), "text": members.get("txt"), "label": members.get("cls")}
                    values = {
                        role: content.decode(errors="replace").strip()
                        for role, content in texts.items()
                        if content and role in self.roles
                    }
                    found = [images.among(members)] if "image" in self.roles else []
                    yield Record(where, {"image": where, **values} if found else values, values, found)
                except Rejected as rejected:
                    yield Record(f"{url}, sample {index}", {}, {}, [], error=f"bad sample: {rejected.detail}")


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


def _of_splits_if_any(folder: str, names: list[str]) -> list[str]:
    """Beside train.csv and val.csv, other tables are something else."""
    of_splits = [name for name in names if splits.in_name(name)]
    if "train" not in map(splits.in_name, of_splits):
        return names
    name_unused(folder, set(names) - set(of_splits))
    return of_splits


def _lines(url: str, column: str) -> Iterator[tables.Row]:
    for number, line in text.read_lines(url):
        if line.strip():
            yield f"{url}, line {number}", {column: line.strip()}


def _has_bytes(value: Any) -> bool:
    return isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)


def _noting_filled(unused: list[str], row: dict[str, Any], where: str) -> list[str]:
    """Names those of the unused columns that hold something, and returns the rest."""
    filled = [name for name in unused if not tables.is_empty(row[name])]
    for name in filled:
        if len(notes.on(where)) < MAX_NOTES:
            notes.add(where, f"not used: {name}")
    return [name for name in unused if name not in filled] if filled else unused
