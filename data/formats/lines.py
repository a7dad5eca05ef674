"""Files with one JSON object a line, read at random through a cached index, like tar shards."""

from __future__ import annotations

import codecs
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from ..errors import Rejected, UserError
from . import files, images, plain, text
from .shards import DIGEST_LENGTH, MANIFEST, MAX_SAMPLE, RANGE, SUFFIXES, Shard, Shards, Summary, expand


def _scan(file: IO[bytes], see: Callable[[bytes], None]) -> Iterator[tuple[int, int]]:
    """The byte range of each line that is not blank. `see` gets the lines, a huge one in pieces, without their ends."""
    has_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    if not has_mark:
        file.seek(0)
    start = end = file.tell()
    is_blank = True
    while piece := file.readline(1 << 20):
        end += len(piece)
        see(piece.rstrip(b"\r\n"))
        is_blank = is_blank and piece.isspace()
        if piece.endswith(b"\n"):
            if not is_blank:
                yield start, end
            start = end
            is_blank = True
    if not is_blank:  # the last line has no line feed
        yield start, end


class LineFile(Shard):
    """A shard whose samples are lines. A JSON list, and what is packed or not UTF-8, is rewritten in the cache."""

    def write_index(self) -> Summary:
        head = files.read_bytes(self.url, 0, 8)
        is_plain = not plain.packing_of(head) and plain.encoding_of(head[:4]) == "utf-8-sig"
        if not is_plain or plain.start_of(self.url).startswith("["):
            with files.create(self.copy_path) as copy:
                for _, record in text.read_records(self.url):
                    copy.write(json.dumps(record).encode() + b"\n")
        digest = hashlib.sha256()
        with files.open_binary(self.source()) as file, files.create(self.index_path) as index:
            index.writelines(RANGE.pack(start, end) for start, end in _scan(file, digest.update))
            count = index.tell() // RANGE.size
        return Summary(count, digest.hexdigest()[:DIGEST_LENGTH])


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
