"""Tar shards as img2dataset and webdataset write them, read at random through a cached index.

A sample is a run of members that share a name up to the first dot of the base name. A shard's index holds two
little-endian int64 per sample, the start and end of its bytes; that range opens as a tar file by itself.
"""

from __future__ import annotations

import gzip
import hashlib
import io
import itertools
import json
import os
import random
import re
import struct
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Dict, NamedTuple, cast

from ..errors import Rejected, UserError
from . import files, text

Members = Dict[str, bytes]  # one sample: each member's content, by its extension

MAX_SAMPLE = 64 << 20  # bytes; a larger sample is refused without being read
SUFFIXES = (".tar", ".tar.gz", ".tgz")
MANIFEST = "manifest.jsonl"  # a file whose name ends like this lists shards, with their sizes and counts
RANGE = struct.Struct("<qq")  # one entry of an index
BROKEN = -1  # in place of a range's end: the shard is cut short or damaged from here on
GZIP_MAGIC = b"\x1f\x8b"

# ---------------------------------------------------------------------------------------------------------------------
# Patterns

_BRACES = re.compile(
    r"""\{ (?P<low>\d+) \.\. (?P<high>\d+) \}    # {00..02}
    | \{ (?P<choices>[^{}]*,[^{}]*) \}           # {a,b}
    """,
    re.VERBOSE,
)


def expand_braces(pattern: str) -> list[str]:
    """Expand `a-{00..02}.tar` and `{a,b}.tar` as a shell would."""
    braces = _BRACES.search(pattern)
    if not braces:
        return [pattern]
    before = pattern[: braces.start()]
    after = pattern[braces.end() :]
    parts = braces["choices"].split(",") if braces["choices"] else _numbers(braces["low"], braces["high"])
    urls = []
    for part in parts:
        urls += expand_braces(before + part + after)
    return urls


def _numbers(low: str, high: str) -> list[str]:
    """From low to high. If either has a leading zero, all are padded to the same width."""
    if not 0 <= int(high) - int(low) < 10**7:
        raise UserError(f"{{{low}..{high}}} is not a usable range; write it as {{0000..0099}}")
    is_padded = any(len(bound) > 1 and bound.startswith("0") for bound in (low, high))
    width = max(len(low), len(high)) if is_padded else 0
    return [str(number).zfill(width) for number in range(int(low), int(high) + 1)]


def expand(pattern: str, is_wanted: Callable[[str], bool]) -> list[str]:
    """The files named by a brace pattern, glob, folder or URL; several are joined with `::`.

    `is_wanted` chooses among the files of a folder or a glob.
    """
    if pattern.startswith("pipe:"):
        raise UserError("pipe: commands are not run; give the URL itself, such as s3://bucket/{000..099}.tar")
    urls = []
    for part in pattern.split("::"):
        for url in expand_braces(part):
            urls += _files_at(url, is_wanted)
    return urls


def _files_at(url: str, is_wanted: Callable[[str], bool]) -> list[str]:
    if not url.endswith(SUFFIXES) and files.is_dir(url):
        found = [files.join(url, name) for name in files.names_in(url) if is_wanted(name)]
    elif re.search(r"[*?[]", url) and not files.exists(url):
        found = [match for match in files.glob(url) if is_wanted(match)]
    else:
        found = [url]
    if not found:
        wants_only_shards = not is_wanted("x.jsonl")
        kind = ".tar" if wants_only_shards else "data"
        raise UserError(f"no {kind} files in {url}; `python -m data.convert --help` shows how to make them")
    return found


def list_shards(pattern: str) -> list[str]:
    return expand(pattern, lambda name: name.endswith(SUFFIXES))


# ---------------------------------------------------------------------------------------------------------------------
# One shard


def _split_name(member: tarfile.TarInfo) -> tuple[str, str]:
    """The key and the extension. Both are empty for what is no part of a sample: folders, links and hidden files."""
    folder, _, name = member.name.rpartition("/")
    stem, _, extension = name.partition(".")
    if not (member.isfile() and stem and extension):
        return "", ""
    key = f"{folder}/{stem}".lstrip("/")
    return key, extension.lower()


class _BoundedReader(io.BufferedReader):
    """Refuses huge reads, because tarfile reads an extended header whole, however long it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_SAMPLE:
            raise tarfile.ReadError("oversized header")
        return super().read(size)


def _scan(file: IO[bytes]) -> list[tuple[int, int]]:
    """The byte range of each sample. Only headers are read."""
    starts: list[int] = []
    ends: list[int] = []
    sample_key = ""
    sample_extensions: set[str] = set()
    is_whole = False
    with suppress(tarfile.TarError, ValueError):
        reader = _BoundedReader(cast(io.RawIOBase, file))
        tar = tarfile.open(fileobj=reader, mode="r:")  # noqa: SIM115 (the caller closes the file)
        for member in tar:
            key, extension = _split_name(member)
            if not key:
                continue
            padding = -member.size % tarfile.BLOCKSIZE
            end = member.offset_data + member.size + padding
            if key == sample_key and extension not in sample_extensions:
                sample_extensions.add(extension)
                ends[-1] = end
            else:
                sample_key = key
                sample_extensions = {extension}
                starts.append(member.offset)
                ends.append(end)
        # tarfile also stops, silently, at a bad header. A whole file ends with a block of zeros.
        reader.seek(tar.offset)
        is_whole = reader.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)

    if not is_whole:
        if not starts:
            return [(0, BROKEN)]
        ends[-1] = BROKEN  # the last sample may lack members
    return list(zip(starts, ends))


class Shard(NamedTuple):
    url: str
    size: int
    cached: str  # the path of its files in the cache, less their suffix; empty if only a manifest has named the shard

    @classmethod
    def find(cls, url: str, folder: str = "index-1") -> Shard:
        """The name in the cache depends on the file's size and date, so a rewritten shard is indexed again."""
        info = files.info(url)
        if not info:
            raise UserError(f"{url} does not exist")
        path = files.locate(url).path if files.is_local(url) else url
        version = [info.get(field) for field in ("size", "mtime", "ETag", "LastModified", "created")]
        name = hashlib.sha256(repr([path, version]).encode()).hexdigest()[:32]
        return cls(url, info["size"], f"{files.cache_dir()}/{folder}/{name[:2]}/{name}")

    @property
    def index_path(self) -> str:
        return self.cached + ".index"

    @property
    def copy_path(self) -> str:
        """Where the cache keeps a plain copy of a shard that cannot be read at random, such as a gzipped one."""
        return self.cached + ".tar"

    def build_index(self) -> None:
        if os.path.exists(self.index_path):  # another rank was faster
            return
        with files.open_binary(self.url) as file:
            if file.read(len(GZIP_MAGIC)) == GZIP_MAGIC:
                file.seek(0)
                _unpack(file, self.copy_path)
        with files.open_binary(self.source()) as file:
            ranges = _scan(file)
        entries = [RANGE.pack(start, end) for start, end in ranges]
        files.write_bytes(self.index_path, b"".join(entries))

    def samples(self) -> int:
        return os.path.getsize(self.index_path) // RANGE.size

    def source(self) -> str:
        """The file that the index's ranges lie in."""
        return self.copy_path if os.path.exists(self.copy_path) else self.url

    def byte_range(self, index: int) -> tuple[int, int]:
        with open(self.index_path, "rb", buffering=0) as file:
            file.seek(index * RANGE.size)
            return RANGE.unpack(file.read(RANGE.size))


def _unpack(gzipped: IO[bytes], path: str) -> None:
    """Of a damaged file, the part before the damage is kept."""
    unpacked = gzip.GzipFile(fileobj=gzipped, mode="rb")
    with files.create(path) as copy, suppress(EOFError, zlib.error, gzip.BadGzipFile):
        while chunk := unpacked.read1(1 << 20):
            copy.write(chunk)


# ---------------------------------------------------------------------------------------------------------------------
# A set of shards


class Shards:
    """Random access to the samples of a set of shards. Memory grows with the number of shards, not of samples."""

    shards: list[Shard]
    counts: list[int]  # samples in each shard

    def __init__(self, pattern: str, progress: bool = True) -> None:
        if pattern.endswith(MANIFEST):
            self._read_manifest(pattern)
            return
        self.index(list_shards(pattern), progress)
        if not any(_has_a_whole_sample(shard) for shard in self.shards):
            raise UserError(f"no samples in {pattern}; expected tar files with members such as 0001.jpg and 0001.txt")

    def find(self, url: str) -> Shard:
        return Shard.find(url)

    def index(self, urls: list[str], progress: bool) -> None:
        """Look at every shard, and index those that the cache does not know. Remote ones are done 16 at a time."""
        with ThreadPoolExecutor(16) as pool:
            map_over = map if files.is_local(urls[0]) else pool.map
            self.shards = list(map_over(self.find, urls))
            new = [shard for shard in self.shards if not os.path.exists(shard.index_path)]
            random.Random().shuffle(new)  # ranks that share a cache then share the work
            work = map_over(lambda shard: shard.build_index(), new)
            _wait_for_indexing(work, len(new), progress)
        self.counts = [shard.samples() for shard in self.shards]

    def _read_manifest(self, url: str) -> None:
        """Touches no shard. Each is looked at, and indexed, when it is first read."""
        folder, _, _ = url.rpartition("/")
        self.shards = []
        self.counts = []
        for where, row in text.read_records(url):
            name = row.get("url")
            size = row.get("size")
            count = row.get("count")
            if not (isinstance(name, str) and isinstance(size, int) and isinstance(count, int) and count >= 0):
                raise UserError(f'{where}: expected "url", "size" and "count"')
            is_absolute = name.startswith("/") or "://" in name
            shard_url = name if is_absolute else f"{folder or '.'}/{name}"
            self.shards.append(Shard(shard_url, size, cached=""))
            self.counts.append(count)
        if not any(self.counts):
            raise UserError(f"no samples in {url}")

    def write_manifest(self, url: str) -> None:
        """Shards in or below the manifest's folder get relative names, so that the folder may move."""
        folder, _, _ = _absolute(url).rpartition("/")
        prefix = folder + "/"
        with files.create(url) as file:
            for shard, count in zip(self.shards, self.counts):
                name = _absolute(shard.url)
                if name.startswith(prefix):
                    name = name[len(prefix) :]
                row = {"url": name, "size": shard.size, "count": count}
                file.write(json.dumps(row).encode() + b"\n")

    def shard(self, number: int) -> Shard:
        """An indexed shard. One that a manifest named is checked and indexed now."""
        stated = self.shards[number]
        if stated.cached:
            return stated
        found = self.find(stated.url)
        found.build_index()
        if found.size != stated.size or found.samples() != self.counts[number]:
            raise UserError(f"{stated.url} is not what the manifest says; write the manifest again")
        self.shards[number] = found
        return found

    def fingerprint(self) -> str:
        """Equal for the same shards in another folder, so that data may move between two starts of a run."""
        listing = [(files.basename(shard.url), shard.size, count) for shard, count in zip(self.shards, self.counts)]
        digest = hashlib.sha256(repr(listing).encode()).hexdigest()[:12]
        return f"{sum(self.counts)} samples in {len(listing)} shards ({digest})"

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        """The remote reads that some samples will need. A place is a shard's number and a sample's index in it."""
        if files.is_local(self.shards[0].url):
            return []
        ranges: list[files.Range] = []
        for number, index in places:
            shard = self.shard(number)
            start, end = shard.byte_range(index)
            if 0 < end - start <= MAX_SAMPLE:
                ranges.append((shard.source(), start, end))
        return ranges

    def read(self, shard_number: int, index: int) -> tuple[str, Members]:
        """A sample's name for messages, and its members by lower-case extension."""
        shard = self.shard(shard_number)
        start, end = shard.byte_range(index)
        if end == BROKEN:
            raise Rejected("truncated_shard", f"{shard.url} is cut short or damaged after byte {start}")
        if end - start > MAX_SAMPLE:
            raise Rejected("too_large", f"{shard.url}, sample {index} has over {MAX_SAMPLE >> 20} MiB")
        content = files.read_bytes(shard.source(), start, end)
        try:
            key, members = _read_sample(content, shard.url)
        except tarfile.TarError:
            raise UserError(f"{shard.url} changed after it was indexed; start the run again") from None
        return f"{shard.url}, key {key}", members


def _has_a_whole_sample(shard: Shard) -> bool:
    if not shard.samples():
        return False
    _, end = shard.byte_range(0)
    return end != BROKEN


def _wait_for_indexing(work: Iterator[None], total: int, progress: bool) -> None:
    """Indexing can take hours, so unlike console.track this also reports to a log file."""
    from tqdm import tqdm

    pause = 0.5 if sys.stderr.isatty() else 30  # seconds between two reports
    for _ in tqdm(work, "indexing shards", total, leave=False, mininterval=pause, delay=pause, disable=not progress):
        pass


def _absolute(url: str) -> str:
    return os.path.abspath(url) if files.is_local(url) else url


def _read_sample(content: bytes, url: str) -> tuple[str, Members]:
    """The key and the members, from one sample's range of a tar file."""
    sample_key = ""
    members = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as tar:
        for member in tar:
            if member.size > MAX_SAMPLE:  # a sparse member is larger than its bytes
                raise Rejected("too_large", f"{url}, {member.name} has over {MAX_SAMPLE >> 20} MiB")
            key, extension = _split_name(member)
            if key:
                file = tar.extractfile(member)
                assert file is not None  # only regular files have a key
                members[extension] = file.read()
                sample_key = key
    return sample_key, members


# ---------------------------------------------------------------------------------------------------------------------
# Writing


def write_shards(samples: Iterable[Members], folder: str, per_shard: int) -> int:
    """Write samples to folder/00000.tar, folder/00001.tar and so on. Returns the number of samples."""
    remaining = iter(samples)
    count = 0
    for first in remaining:  # a shard is opened only once it has a sample
        others = itertools.islice(remaining, per_shard - 1)
        url = files.join(folder, f"{count // per_shard:05d}.tar")
        with files.create(url) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for sample in itertools.chain([first], others):
                _add_sample(tar, f"{count:09d}", sample)
                count += 1
    return count


def _add_sample(tar: tarfile.TarFile, key: str, sample: Members) -> None:
    for extension, content in sample.items():
        member = tarfile.TarInfo(f"{key}.{extension}")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
