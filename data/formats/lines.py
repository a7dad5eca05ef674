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
    """The byte range of each line that is not blank. No line is held whole."""
    start = end = file.seek(len(codecs.BOM_UTF8) * (file.read(3) == codecs.BOM_UTF8))
    is_blank = True
    for piece in iter(lambda: file.readline(1 << 20), b""):
        end, is_blank = end + len(piece), is_blank and piece.isspace()
        if piece.endswith(b"\n"):
            if not is_blank:
                yield start, end
            start, is_blank = end, True
    if not is_blank:
        yield start, end


class LineFile(Shard):
    def build_index(self) -> None:
        if os.path.exists(self.cached + ".index"):
            return
        is_utf8 = text.encoding_of(files.read_bytes(self.url, 0, 4)) == "utf-8-sig"
        if not is_utf8 or text.start_of(self.url).startswith("["):  # rewritten once, as a gzipped shard is unpacked
            with files.create(self.cached + ".tar") as copy:
                copy.writelines(json.dumps(record).encode() + b"\n" for _, record in text.read_records(self.url))
        with files.open_binary(self.source()) as file, files.create(self.cached + ".index") as index:
            index.writelines(RANGE.pack(*line) for line in _scan(file))


def is_data(name: str) -> bool:
    return "_SUCCESS" not in name and not name.endswith(("_stats.json", ".parquet", ".md", MANIFEST))


class Lines(Shards):
    """The records of some files or folders of files. A tar shard's sample counts as a record of image and caption."""

    def __init__(self, paths: Sequence[str], progress: bool) -> None:
        if len(paths) == 1 and paths[0].endswith(MANIFEST):
            self._read_manifest(paths[0])
            return
        self.index([url for path in paths for url in expand(path, is_data)], progress)
        if not any(self.counts):
            raise UserError(f"no records in {' or '.join(paths)}")

    def find(self, url: str) -> Shard:
        return Shard.find(url) if url.endswith(SUFFIXES) else LineFile.find(url, "lines-1")

    def record(self, number: int, index: int) -> tuple[str, dict[str, Any]]:
        """(its name for messages, its fields)."""
        shard = self.shard(number)
        if not isinstance(shard, LineFile):
            name, members = self.read(number, index)
            return name, {"binary": images.among(members), "caption": members.get("txt", b"").decode(errors="replace")}
        name, (start, end) = f"{shard.url}, record {index + 1}", shard.byte_range(index)
        if end - start > MAX_SAMPLE:
            raise Rejected("too_large", f"{name} has over {MAX_SAMPLE >> 20} MiB")
        try:
            record = json.loads(files.read_bytes(shard.source(), start, end))
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise Rejected("bad_json", f"{name} is not a JSON object")
        return name, record
