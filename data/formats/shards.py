"""Tar shards as img2dataset and webdataset write them, read at random through a cached index.

A shard's index holds two little-endian int64 per sample, the start and end of its bytes. For a sample in n > 1 pieces
they are a row's number and -n, and the pieces' ranges stand from that row on, after those of all samples. A summary
beside the index holds a digest of the shard's content.
"""

from __future__ import annotations

import gzip
import hashlib
import itertools
import json
import os
import random
import re
import struct
import sys
import tarfile
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

from ..console import say
from ..errors import Rejected, UserError
from . import files, tars, text
from .fingerprints import Fingerprint, short_hash
from .patterns import SUFFIXES, expand, expand_braces, list_shards  # noqa: F401 (callers find them all here)
from .tars import BROKEN, MAX_SAMPLE, Members, Pieces

MANIFEST = "manifest.jsonl"  # a file whose name ends like this lists shards, with their sizes, counts and digests
UNFINISHED = "UNFINISHED"  # a file that lies beside shards until the last of them is written
UNFINISHED_TEXT = b"The conversion that writes these shards has not ended. If it was stopped, run it again.\n"
RANGE = struct.Struct("<qq")  # one row of an index
GZIP_MAGIC = b"\x1f\x8b"
MAX_GROWTH = 250  # bytes that one byte of gzip may become; a tar of one-word captions reaches about 100
FREE_GROWTH = 128 << 20  # bytes that any gzipped file may become on top of that
RECHECK_SECONDS = 600  # between two looks at a remote shard that is being read
DIGEST_LENGTH = 16  # hexadecimal digits

# ---------------------------------------------------------------------------------------------------------------------
# One shard


class Summary(NamedTuple):
    """What indexing has found out."""

    samples: int
    digest: str
    dotted: bool = False  # whether some keys have dots


class Shard(NamedTuple):
    url: str
    size: int
    cached: str  # the path of its files in the cache, less their suffix; empty if only a manifest has named the shard
    digest: str = ""  # from its Summary or from a manifest, which need not state one
    dotted: bool = False

    @classmethod
    def find(cls, url: str, folder: str = "index-1") -> Shard:
        """The name in the cache depends on the file's size and date, so a rewritten shard is indexed again."""
        version = files.version(url)
        if not version:
            raise UserError(f"{url} does not exist")
        path = files.locate(url).path if files.is_local(url) else url
        name = hashlib.sha256(repr([path, version]).encode()).hexdigest()[:32]
        return cls(url, version[0], f"{files.cache_dir()}/{folder}/{name[:2]}/{name}")

    @property
    def index_path(self) -> str:
        return self.cached + ".index"

    @property
    def copy_path(self) -> str:
        """Where the cache keeps a plain copy of a shard that cannot be read at random, such as a gzipped one."""
        return self.cached + ".tar"

    @property
    def summary_path(self) -> str:
        return self.cached + ".json"

    def cached_sizes(self) -> list[int]:
        """Of the index and the copy; -1 for one that is not there."""
        return [os.path.getsize(path) if os.path.exists(path) else -1 for path in (self.index_path, self.copy_path)]

    def stored_summary(self) -> Summary | None:
        """None unless the cache still has all that indexing has put there."""
        with suppress(OSError, ValueError), open(self.summary_path, "rb") as file:
            summary, sizes = json.load(file)
            if sizes == self.cached_sizes():
                return Summary(*summary)
        return None

    def build_index(self) -> Summary:
        summary = self.stored_summary()  # another rank may have been faster
        if summary is None:
            summary = self.write_index()
            with files.writing(self.summary_path), open(self.summary_path, "w") as file:  # half of it is no JSON
                json.dump([summary, self.cached_sizes()], file)
        return summary

    def write_index(self) -> Summary:
        with files.open_binary(self.url) as file:
            if file.read(len(GZIP_MAGIC)) == GZIP_MAGIC:
                file.seek(0)
                with files.create(self.copy_path) as copy:
                    _unpack(file, copy, self.url)
        with files.open_binary(self.source()) as file:
            index, summary = _scan(file)
        files.write_bytes(self.index_path, index)
        return summary

    def samples(self) -> int:
        return self.build_index().samples

    def source(self) -> str:
        """The file that the index's ranges lie in."""
        return self.copy_path if os.path.exists(self.copy_path) else self.url

    def byte_range(self, index: int) -> tuple[int, int]:
        with open(self.index_path, "rb", buffering=0) as file:
            file.seek(index * RANGE.size)
            return RANGE.unpack(file.read(RANGE.size))

    def pieces(self, index: int) -> Pieces:
        start, end = self.byte_range(index)
        if end >= BROKEN:
            return [(start, end)]
        return [self.byte_range(start + piece) for piece in range(-end)]

    def stamp(self) -> int:
        """Changes with the shard and with its files in the cache. It is cheap enough to take for every sample."""
        own = files.local_version(self.url) if files.is_local(self.url) else time.monotonic() // RECHECK_SECONDS
        return hash((own, files.local_version(self.index_path), files.local_version(self.copy_path)))


def _scan(file: IO[bytes]) -> tuple[bytes, Summary]:
    """A tar file's index."""
    contents = tars.scan(file)
    rows = []
    further_rows: Pieces = []
    for pieces in contents.samples:
        if len(pieces) == 1:
            rows += pieces
        else:
            rows.append((len(contents.samples) + len(further_rows), -len(pieces)))
            further_rows += pieces
    index = b"".join(RANGE.pack(*row) for row in rows + further_rows)
    return index, Summary(len(rows), contents.digest[:DIGEST_LENGTH], contents.dotted)


def _unpack(gzipped: IO[bytes], copy: IO[bytes], url: str) -> None:
    """Of a file that breaks off, the start is kept."""
    unpacked = gzip.GzipFile(fileobj=gzipped, mode="rb")
    try:
        while chunk := unpacked.read1(1 << 20):
            copy.write(chunk)
            if copy.tell() > FREE_GROWTH + MAX_GROWTH * gzipped.tell():
                raise UserError(f"{url} unpacks to over {MAX_GROWTH} times its size; if that is right, unpack it first")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        if "CRC" in str(error):  # then there is no telling which part is sound
            raise UserError(f"{url} is damaged: it fails gzip's checksum. Fetch it again, or leave it out") from None


# ---------------------------------------------------------------------------------------------------------------------
# A set of shards


class Shards:
    """Random access to the samples of a set of shards. Memory grows with the number of shards, not of samples."""

    shards: list[Shard]
    counts: list[int]  # samples in each shard
    _stamps: dict[int, int]  # of the shards that this process has read, as they were when it checked them
    _manifest = ""  # its URL, if the shards come from one
    _lacks_digests = False  # as a manifest may

    def __init__(self, pattern: str, progress: bool = True) -> None:
        if pattern.endswith(MANIFEST):
            self._read_manifest(pattern)
            return
        self.index(list_shards(pattern), progress)
        if not any(count and shard.byte_range(0)[1] != BROKEN for shard, count in zip(self.shards, self.counts)):
            raise UserError(f"no samples in {pattern}; expected tar files with members such as 0001.jpg and 0001.txt")

    def find(self, url: str) -> Shard:
        return Shard.find(url)

    def index(self, urls: list[str], progress: bool) -> None:
        """Look at every shard, and index those that the cache does not know. Remote ones are done 16 at a time."""
        with ThreadPoolExecutor(16) as pool:
            map_over = map if files.is_local(urls[0]) else pool.map
            list(map_over(require_finished, {_folder_of(url) for url in urls}))
            found = list(map_over(self.find, urls))
            stored = [shard.stored_summary() for shard in found]
            new = [shard for shard, summary in zip(found, stored) if summary is None]
            random.Random().shuffle(new)  # ranks that share a cache then share the work
            _wait_for_indexing(map_over(lambda shard: shard.build_index(), new), len(new), progress)
        summaries = [summary or shard.build_index() for shard, summary in zip(found, stored)]
        self.shards = [_summarised(shard, summary) for shard, summary in zip(found, summaries)]
        self.counts = [summary.samples for summary in summaries]
        self._stamps = {}

    def _read_manifest(self, url: str) -> None:
        """Touches no shard. Each is looked at, and indexed, when it is first read."""
        self.shards = []
        self.counts = []
        self._stamps = {}
        self._manifest = url
        folder = _folder_of(url)
        for where, row in text.read_records(url):
            name = row.get("url")
            size = row.get("size")
            count = row.get("count")
            if not (isinstance(name, str) and isinstance(size, int) and isinstance(count, int) and count >= 0):
                raise UserError(f'{where}: expected "url", "size" and "count"')
            is_absolute = name.startswith("/") or "://" in name
            shard_url = name if is_absolute else f"{folder}/{name}"
            self.shards.append(Shard(shard_url, size, cached="", digest=str(row.get("digest") or "")))
            self.counts.append(count)
        if not any(self.counts):
            raise UserError(f"no samples in {url}")
        self._lacks_digests = not all(shard.digest for shard in self.shards)
        if self._lacks_digests:
            say(f"note: {url} has no digests, so a change that keeps a shard's size goes unnoticed; write it again")

    def write_manifest(self, url: str) -> None:
        """Shards in or below the manifest's folder get relative names, so that the folder may move."""
        folder, _, _ = _absolute(url).rpartition("/")
        prefix = folder + "/"
        with files.create(url) as file:
            for shard, count in zip(self.shards, self.counts):
                name = _absolute(shard.url)
                if name.startswith(prefix):
                    name = name[len(prefix) :]
                row = {"url": name, "size": shard.size, "count": count, "digest": shard.digest}
                file.write(json.dumps(row).encode() + b"\n")

    def shard(self, number: int) -> Shard:
        """An indexed shard with the content that it had at the start, or that the manifest states."""
        known = self.shards[number]
        if number in self._stamps and self._stamps[number] == known.stamp():
            return known
        found = self.find(known.url)
        summary = found.build_index()
        has_same_content = summary.digest == known.digest if known.digest else found.size == known.size
        if not has_same_content or summary.samples != self.counts[number]:
            if self._manifest:
                raise UserError(f"{known.url} is not what the manifest says; write the manifest again")
            raise _changed(known.url)
        self.shards[number] = _summarised(found, summary)
        self._stamps[number] = found.stamp()
        return self.shards[number]

    def fingerprint(self) -> str:
        """Follows the shards' content and order, but not their names, so that data may move between two starts."""
        amount = f"{sum(self.counts)} samples in {len(self.shards)} shards"
        listing = [(files.basename(shard.url), shard.size, count) for shard, count in zip(self.shards, self.counts)]
        former = f"{amount} ({short_hash(repr(listing).encode())})"
        if self._lacks_digests:
            return Fingerprint(former, former)
        digests = " ".join(shard.digest for shard in self.shards)
        return Fingerprint(f"{amount} (content {short_hash(digests.encode())})", former)

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        """The remote reads that some samples will need. A place is a shard's number and a sample's index in it."""
        if files.is_local(self.shards[0].url):
            return []
        ranges: list[files.Range] = []
        for number, index in places:
            shard = self.shard(number)
            pieces = shard.pieces(index)
            if 0 < _size(pieces) <= MAX_SAMPLE:
                ranges += [(shard.source(), start, end) for start, end in pieces]
        return ranges

    def read(self, shard_number: int, index: int) -> tuple[str, Members]:
        """A sample's name for messages, and its members by lower-case extension."""
        shard = self.shard(shard_number)
        pieces = shard.pieces(index)
        start, end = pieces[0]
        if end == BROKEN:
            raise Rejected("truncated_shard", f"{shard.url} is cut short or damaged after byte {start}")
        if _size(pieces) > MAX_SAMPLE:
            raise Rejected("too_large", f"{shard.url}, sample {index} has over {MAX_SAMPLE >> 20} MiB")
        content = b"".join(files.read_bytes(shard.source(), start, end) for start, end in pieces)
        try:
            key, members = tars.read_sample(content, shard.url, shard.dotted)
        except tarfile.TarError:
            raise _changed(shard.url) from None
        return f"{shard.url}, key {key}", members


def _summarised(shard: Shard, summary: Summary) -> Shard:
    return type(shard)(shard.url, shard.size, shard.cached, summary.digest, summary.dotted)


def _changed(url: str) -> UserError:
    return UserError(f"{url} changed after it was indexed; restore it and start the run again")


def _size(pieces: Pieces) -> int:
    return sum(end - start for start, end in pieces)


def _folder_of(url: str) -> str:
    folder, slash, _ = url.rpartition("/")
    return folder if slash else "."


def _wait_for_indexing(work: Iterator[Summary], total: int, progress: bool) -> None:
    """Indexing can take hours, so unlike console.track this also reports to a log file."""
    from tqdm import tqdm

    pause = 0.5 if sys.stderr.isatty() else 30  # seconds between two reports
    for _ in tqdm(work, "indexing shards", total, leave=False, mininterval=pause, delay=pause, disable=not progress):
        pass


def _absolute(url: str) -> str:
    return os.path.abspath(url) if files.is_local(url) else url


# ---------------------------------------------------------------------------------------------------------------------
# Writing

_WRITTEN = re.compile(r"\d{5,}\.tar|\.+[0-9a-f]{32}\.part")  # the names of write_shards' files, and of their drafts


def is_unfinished(folder: str) -> bool:
    """Whether `write_shards` is at work in a folder, or was killed there."""
    mark = files.join(folder, UNFINISHED)
    with files.impatient(), suppress(UserError):  # a bucket that may not be listed forbids asking for what it lacks
        return files.exists(mark) and files.read_bytes(mark) == UNFINISHED_TEXT
    return False


def require_finished(folder: str) -> None:
    if is_unfinished(folder):
        raise UserError(f"{folder} holds only the start of a conversion; wait for its end, or run it again")


def holds_shards(folder: str) -> bool:
    """Whether a folder has shards that are worth keeping. What a killed conversion has left is not."""
    return any(name.endswith(SUFFIXES) for name in files.names_in(folder)) and not is_unfinished(folder)


def write_shards(samples: Iterable[Members], folder: str, per_shard: int) -> int:
    """Write samples to folder/00000.tar, folder/00001.tar and so on. Returns the number of samples.

    The folder is marked meanwhile, which needs no renaming and so works on object stores. Readers refuse a marked one.
    """
    remaining = iter(samples)
    first = next(remaining, None)
    if first is None:
        return 0
    if is_unfinished(folder):
        _remove_written(folder)
    was_empty = not holds_shards(folder)
    mark = files.join(folder, UNFINISHED)
    files.write_bytes(mark, UNFINISHED_TEXT)
    try:
        count = _write_numbered(itertools.chain([first], remaining), folder, per_shard)
    except BaseException:
        if was_empty:
            _remove_written(folder)
            files.remove(mark)
        raise
    files.remove(mark)
    return count


def _write_numbered(remaining: Iterator[Members], folder: str, per_shard: int) -> int:
    count = 0
    for first in remaining:  # a shard is opened only once it has a sample
        others = itertools.islice(remaining, per_shard - 1)
        url = files.join(folder, f"{count // per_shard:05d}.tar")
        with files.create(url) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for sample in itertools.chain([first], others):
                tars.add_sample(tar, f"{count:09d}", sample)
                count += 1
    return count


def _remove_written(folder: str) -> None:
    for name in {files.basename(url) for url in files.below(folder)}:  # names_in would leave out the drafts
        if _WRITTEN.fullmatch(name):
            files.remove(files.join(folder, name))
