"""Where the captions of loose images lie: in a table, in Flickr8k's token file, or in a text file beside each image.

A pair is an image and one of its captions.
"""

from __future__ import annotations

import itertools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple, Tuple, Union

from ..console import say
from ..errors import UserError, some
from . import files, images, tables, text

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


def tables_among(names: Sequence[str]) -> list[str]:
    """Those of a folder's files that are named like its table of captions, the likeliest first."""
    name_of = {name.lower(): name for name in names if not images.is_image_name(name)}
    found = [name_of[name] for name in CAPTION_FILES if name in name_of]
    found += [name for name in name_of.values() if name.lower().endswith(".token.txt") and ".lemma." not in name]
    if "captions.txt" in name_of and not any(_is_picture_of("captions", name) for name in names):
        found.append(name_of["captions.txt"])
    return found


def _is_picture_of(stem: str, name: str) -> bool:
    return images.is_image_name(name) and files.stem(name).lower() == stem


def is_token_file(url: str) -> bool:
    return not tables.has_records(url) and bool(TOKEN_LINE.search(text.start_of(url)))


def token_rows(url: str, watch: Callable[[str], None]) -> Iterator[tables.Row]:
    """Flickr8k's token file as a table. `watch` is told of the lists of splits that are read too."""
    split_of = _listed_splits(os.path.dirname(url) or ".", watch)
    has_begun = False
    for number, line in text.read_lines(url):
        found = TOKEN_LINE.match(line)
        is_title = not found and not has_begun and not re.search(r"#\d", line)
        if is_title or not line.strip():
            continue
        if not found:
            raise UserError(f"{url}, line {number}: expected `name.jpg#0`, a tab and a caption")
        has_begun = True
        quoted = re.fullmatch(r'"((?:[^"]|"")*)"', found["caption"].strip())
        caption = quoted[1].replace('""', '"') if quoted else found["caption"].strip()
        row = {"image": found["name"], "caption": caption, "split": split_of.get(found["name"], "")}
        yield f"{url}, line {number}", row


def _listed_splits(folder: str, watch: Callable[[str], None]) -> dict[str, str]:
    """The split of each image, from files such as Flickr_8k.devImages.txt."""
    split_of = {}
    watch(folder)
    for name in files.names_in(folder):
        listing = re.search(r"(train|dev|test)images\.txt$", name.lower())
        if listing:
            watch(files.join(folder, name))
            split_of.update(dict.fromkeys(text.read_text(files.join(folder, name)).split(), listing[1]))
    return split_of


def _sidecar_of_each(names: Sequence[str]) -> dict[str, str]:
    texts = {files.stem(name): name for name in names if files.extension(name) == "txt"}
    found = ((name, texts.get(name) or texts.get(files.stem(name))) for name in names if images.is_image_name(name))
    return {name: sidecar for name, sidecar in found if sidecar}


def has_sidecars(names: Sequence[str]) -> bool:
    return bool(_sidecar_of_each(names))


def sidecars(folder: str, names: Sequence[str]) -> dict[str, str]:
    """For each image that has one, the file of its caption. That of cat.jpg is cat.jpg.txt or cat.txt."""
    sidecar_of = _sidecar_of_each(names)
    uses = Counter(sidecar_of.values())
    for name, sidecar in sidecar_of.items():
        if uses[sidecar] > 1:
            sharing = [other for other in sidecar_of if sidecar_of[other] == sidecar]
            url = files.join(folder, sidecar)
            raise UserError(f"{url} could belong to {' or '.join(sharing)}; name it after one, as in {name}.txt")
    spare = [name for name in names if files.extension(name) == "txt" and name not in uses]
    if spare and any(map(images.is_image_name, names)):
        say(f"{folder}: no image takes its caption from {some(spare, 3)}")
    return sidecar_of
