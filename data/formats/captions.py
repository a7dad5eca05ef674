"""Captions of loose images: in a table, in Flickr8k's token file, or in a text file beside each image.

A pair is an image and one of its captions.
"""

from __future__ import annotations

import itertools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import IO, Any, NamedTuple, Tuple, Union

from ..console import say
from ..errors import UserError, some
from . import files, images, tables, text
from .annotations import ID, SPLITS, as_text, name_unused, of_splits
from .finder import ImageFinder

IMAGE_COLUMNS = ("file_name", "image", "image_path", "file_path", "file", "path", "image_name")
TEXT_COLUMNS = ("caption", "text", "captions")
SPLIT_COLUMNS = ("split",)
CAPTION_FILES = [  # tables that a folder of images may hold; the first that is there is used
    f"{stem}.{suffix}{packing}"
    for packing in ("", ".gz", ".zip")
    for stem, suffix in itertools.product(["metadata", "captions"], ["csv", "tsv", "jsonl", "json", "parquet"])
]
TOKEN_LINE = re.compile(  # Flickr8k's: `name.jpg#0`, a tab and a caption. A spreadsheet may have saved it as a CSV
    r"""^[ ]* "? (?P<name> [^\t\n"]+ \. [\w.]+ ) \#\d+ "? [ ]*
    (?P<separator> [\t,;] )
    (?P<caption> [ ]* " (?: [^"\n] | "" )* " | (?: (?!(?P=separator)) [^\t\n] )* ) \s*$""",
    re.MULTILINE | re.VERBOSE,
)


class Embedded(NamedTuple):
    """An image from inside a table. It waits in a temporary file, since all of them may not fit in memory."""

    file: IO[bytes]
    start: int
    size: int
    where: str

    def read(self) -> bytes:
        self.file.seek(self.start)
        return self.file.read(self.size)


class Spool:
    """Makes `Embedded` images."""

    def __init__(self) -> None:
        self.file: IO[bytes] | None = None

    def add(self, content: bytes, where: str) -> Embedded:
        with files.writing(tempfile.gettempdir()):
            self.file = self.file or tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as its images)
            start = self.file.seek(0, os.SEEK_END)
            return Embedded(self.file, start, self.file.write(content), where)


Pair = Tuple[Union[str, Embedded], str]
Row = Tuple[str, Pair]  # with its split


class FolderReader:
    """Finds the captions of the images below a folder. The first three arguments are the converter's flags."""

    def __init__(
        self, image_column: str = "", text_column: str = "", splits: Sequence[str] = (), finds_tables: bool = True
    ) -> None:
        self.image_columns = [image_column] if image_column else IMAGE_COLUMNS
        self.text_columns = [text_column] if text_column else TEXT_COLUMNS
        self.splits = splits
        self.finds_tables = finds_tables
        self._usual_split = ""
        self._spool = Spool()

    def pairs(self, folder: str, table: str = "") -> list[Pair]:
        """From `table`, whose paths start in the folder; or else from whatever the folder holds."""
        rows = self._table_rows(folder, table) if table else self._folder_rows(folder)
        return of_splits(rows, table or folder, self.splits, self._usual_split)

    def _folder_rows(self, folder: str, split: str = "") -> list[Row]:
        names = files.names_in(folder)
        found = _tables_among(names, folder) if self.finds_tables else []
        rows = []
        for name in found:
            named_split = SPLITS.get(name.lower().partition("-")[0], "")  # as in train-00000-of-00004.parquet
            rows += self._table_rows(folder, files.join(folder, name), named_split or split)
        if found:
            return rows
        captions = _sidecar_captions(folder, names)
        for name in names:
            url = files.join(folder, name)
            if name in captions:
                rows.append((split, (url, captions[name])))
            elif files.is_dir(url):
                rows += self._folder_rows(url, name if name.lower() in SPLITS else split)
        return rows

    def _table_rows(self, folder: str, table: str, split: str = "") -> list[Row]:
        finder = ImageFinder([folder], may_lack=True)
        if not tables.has_records(table) and TOKEN_LINE.search(text.start_of(table)):
            self._usual_split = "train"
            rows = _token_rows(table, finder)
        else:
            rows = self._headed_rows(table, finder, split)
        captioned = {image for _, (image, _) in rows}
        others = [name for name, url in finder.by_name.items() if url not in captioned]
        if others:
            say(f"{table} has no row for {len(others)} images in {folder}: {some(others, 3)}")
        return rows

    def _headed_rows(self, table: str, finder: ImageFinder, split: str) -> list[Row]:
        rows: list[Row] = []
        for where, row in tables.read(table, self.image_columns, self.text_columns):
            image = self._image(tables.pick(row, self.image_columns, where), finder, table, where)
            has_text = not rows or tables.find(row, self.text_columns)  # JSON may leave an empty field out
            captions = tables.pick(row, self.text_columns, where) if has_text else None
            own_split = as_text(row.get(tables.find(row, SPLIT_COLUMNS) or "split"), where)
            tables.unused(row, where, self.image_columns, self.text_columns, SPLIT_COLUMNS)
            for caption in (captions or [""]) if isinstance(captions, list) else [captions]:
                rows.append((own_split or split, (image, as_text(caption, where))))
        return rows

    def _image(self, value: Any, finder: ImageFinder, table: str, where: str) -> str | Embedded:
        if isinstance(value, dict):  # as Hugging Face's datasets write an image
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes):
            return self._spool.add(value, where)
        if value is not None and not isinstance(value, ID):
            raise UserError(f"{where}: expected one image's name or bytes, found {str(value)[:40]}")
        return finder.find(as_text(value, where) or "(no name)", table)


def _tables_among(names: Sequence[str], folder: str) -> list[str]:
    """One table of captions, or else the parts of a parquet table in a folder without images."""
    name_of = {name.lower(): name for name in names}
    found = [name_of[name] for name in CAPTION_FILES if name in name_of]
    found += [name for name in names if name.lower().endswith(".token.txt") and ".lemma." not in name]
    if "captions.txt" in name_of and "captions" not in map(files.stem, filter(images.is_image_name, name_of)):
        found.append(name_of["captions.txt"])
    name_unused(folder, found[1:])
    if found or any(map(images.is_image_name, names)):
        return found[:1]
    return [name for name in names if files.extension(name) == "parquet"]


def _token_rows(url: str, finder: ImageFinder) -> list[Row]:
    split_of = _listed_splits(os.path.dirname(url) or ".")
    rows: list[Row] = []
    for number, line in text.read_lines(url):
        found = TOKEN_LINE.match(line)
        is_title = not found and not rows and not re.search(r"#\d", line)
        if is_title or not line.strip():
            continue
        if not found:
            raise UserError(f"{url}, line {number}: expected `name.jpg#0`, a tab and a caption")
        quoted = re.fullmatch(r'"((?:[^"]|"")*)"', found["caption"].strip())
        caption = quoted[1].replace('""', '"') if quoted else found["caption"]
        rows.append((split_of.get(found["name"], ""), (finder.find(found["name"], url), caption)))
    return rows


def _listed_splits(folder: str) -> dict[str, str]:
    """The split of each image, from files such as Flickr_8k.devImages.txt."""
    split_of = {}
    for name in files.names_in(folder):
        listing = re.search(r"(train|dev|test)images\.txt$", name.lower())
        if listing:
            split_of.update(dict.fromkeys(text.read_text(files.join(folder, name)).split(), listing[1]))
    return split_of


def _sidecar_captions(folder: str, names: Sequence[str]) -> dict[str, str]:
    """By the name of each image. The caption of cat.jpg is in cat.jpg.txt or cat.txt, or else it is empty."""
    sidecars = {files.stem(name): name for name in names if files.extension(name) == "txt"}
    sidecar_of = {
        name: sidecars.get(name) or sidecars.get(files.stem(name)) for name in names if images.is_image_name(name)
    }
    uses = Counter(filter(None, sidecar_of.values()))
    captions = {}
    for name, sidecar in sidecar_of.items():
        if sidecar and uses[sidecar] > 1:
            sharing = [other for other in sidecar_of if sidecar_of[other] == sidecar]
            url = files.join(folder, sidecar)
            raise UserError(f"{url} could belong to {' or '.join(sharing)}; name it after one, as in {name}.txt")
        captions[name] = text.read_text(files.join(folder, sidecar)) if sidecar else ""
    spare = [name for name in sidecars.values() if name not in uses]
    if spare and captions:
        say(f"{folder}: no image takes its caption from {some(spare, 3)}")
    return captions
