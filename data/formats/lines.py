"""Files with one JSON object a line, read at random through a cached index, like tar shards."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any

from ..errors import Rejected, UserError
from . import files, images, text
from .shards import MANIFEST, MAX_SAMPLE, RANGE, SUFFIXES, Shard, Shards, expand


def _scan(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """The byte range of each line that is not blank. Lines are read in pieces, so a huge one is never held whole."""
    has_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    if not has_mark:
        file.seek(0)
    start = end = file.tell()
    is_blank = True
    while piece := file.readline(1 << 20):
        end += len(piece)
        is_blank = is_blank and piece.isspace()
        if piece.endswith(b"\n"):
            if not is_blank:
                yield start, end
            start = end
            is_blank = True
    if not is_blank:  # the last line has no line feed
        yield start, end


class LineFile(Shard):
    """A shard whose samples are lines. A JSON list, or a file that is not UTF-8, is first rewritten in the cache."""

    def build_index(self) -> None:
        if os.path.exists(self.index_path):
            return
        is_utf8 = text.encoding_of(files.read_bytes(self.url, 0, 4)) == "utf-8-sig"
        if not is_utf8 or text.start_of(self.url).startswith("["):
            with files.create(self.copy_path) as copy:
                for _, record in text.read_records(self.url):
                    copy.write(json.dumps(record).encode() + b"\n")
        with files.open_binary(self.source()) as file, files.create(self.index_path) as index:
            index.writelines(RANGE.pack(start, end) for start, end in _scan(file))


def is_data(name: str) -> bool:
    """False for the files that img2dataset, Hadoop and people leave beside the data."""
    return "_SUCCESS" not in name and not name.endswith(("_stats.json", ".parquet", ".md", MANIFEST))


class Lines(Shards):
    """The records of some files or folders of files. A tar shard's sample counts as a record of image and caption."""

    def __init__(self, paths: Sequence[str], progress: bool) -> None:
        if len(paths) == 1 and paths[0].endswith(MANIFEST):
            self._read_manifest(paths[0])
            return
        urls = []
        for path in paths:
            urls += expand(path, is_data)
        self.index(urls, progress)
        if not any(self.counts):
            raise UserError(f"no records in {' or '.join(paths)}")

    def find(self, url: str) -> Shard:
        if url.endswith(SUFFIXES):
            return Shard.find(url)
        return LineFile.find(url, folder="lines-1")

    def record(self, number: int, index: int) -> tuple[str, dict[str, Any]]:
        """Record `index` of file `number`: its name for messages, and its fields."""
        shard = self.shard(number)
        if isinstance(shard, LineFile):
            return _read_line(shard, index)
        name, members = self.read(number, index)
        caption = members.get("txt", b"").decode(errors="replace")
        return name, {"binary": images.among(members), "caption": caption}


def _read_line(file: LineFile, index: int) -> tuple[str, dict[str, Any]]:
    name = f"{file.url}, record {index + 1}"
    start, end = file.byte_range(index)
    if end - start > MAX_SAMPLE:
        raise Rejected("too_large", f"{name} has over {MAX_SAMPLE >> 20} MiB")
    try:
        record = json.loads(files.read_bytes(file.source(), start, end))
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise Rejected("bad_json", f"{name} is not a JSON object")
    return name, record
