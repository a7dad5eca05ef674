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
from typing import IO, NamedTuple

from ..errors import Rejected, UserError
from . import files, text

MAX_SAMPLE = 64 << 20  # bytes; a larger sample is refused without being read
SUFFIXES = (".tar", ".tar.gz", ".tgz")
MANIFEST = "manifest.jsonl"  # how the name of a list of shards, with their sizes and counts, ends
RANGE = struct.Struct("<qq")
BROKEN = -1  # in place of a range's end: the shard is cut short or damaged from here on


def expand_braces(pattern: str) -> list[str]:
    """`a-{00..02}.tar` and `{a,b}.tar`, as a shell would."""
    match = re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", pattern)
    if not match:
        return [pattern]
    low, high, choices = match.groups()
    if choices is None:
        width = max(len(low), len(high)) if any(len(n) > 1 and n[0] == "0" for n in (low, high)) else 0
        if not 0 <= int(high) - int(low) < 10**7:
            raise UserError(f"{match.group()} is not a usable range; write it as {{0000..0099}}")
        parts = [str(i).zfill(width) for i in range(int(low), int(high) + 1)]
    else:
        parts = choices.split(",")
    return [url for part in parts for url in expand_braces(pattern[: match.start()] + part + pattern[match.end() :])]


def expand(pattern: str, is_wanted: Callable[[str], bool]) -> list[str]:
    """The files named by a brace pattern, glob, folder or URL; several are joined with `::`."""
    if pattern.startswith("pipe:"):
        raise UserError("pipe: commands are not run; give the URL itself, such as s3://bucket/{000..099}.tar")
    urls = []
    for url in (url for part in pattern.split("::") for url in expand_braces(part)):
        if not url.endswith(SUFFIXES) and files.is_dir(url):
            found = [files.join(url, name) for name in files.names_in(url) if is_wanted(name)]
        elif re.search(r"[*?[]", url) and not files.exists(url):
            found = list(filter(is_wanted, files.glob(url)))
        else:
            found = [url]
        if not found:
            kind = "data" if is_wanted("x.jsonl") else ".tar"
            raise UserError(f"no {kind} files in {url}; `python -m data.convert --help` shows how to make them")
        urls += found
    return urls


def list_shards(pattern: str) -> list[str]:
    return expand(pattern, lambda name: name.endswith(SUFFIXES))


def _split_name(member: tarfile.TarInfo) -> tuple[str, str] | None:
    """(key, extension), or None for what is no part of a sample: folders, links, hidden files."""
    folder, _, name = member.name.rpartition("/")
    stem, _, extension = name.partition(".")
    return (f"{folder}/{stem}".lstrip("/"), extension.lower()) if member.isfile() and stem and extension else None


class _Bounded(io.BufferedReader):
    """tarfile reads an extended header whole, however long it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_SAMPLE:
            raise tarfile.ReadError("oversized header")
        return super().read(size)


def _scan(file: IO[bytes]) -> list[list[int]]:
    """The byte range of each sample. Only headers are read."""
    ranges: list[list[int]] = []
    key, extensions = "", {""}
    with suppress(tarfile.TarError, ValueError):
        reader = _Bounded(file)  # type: ignore[arg-type]
        tar = tarfile.open(fileobj=reader, mode="r:")  # noqa: SIM115 (the caller closes the file)
        for member in tar:
            name = _split_name(member)
            if name is None:
                continue
            if name[0] != key or name[1] in extensions:
                key, extensions = name[0], set()
                ranges.append([member.offset, BROKEN])
            extensions.add(name[1])
            ranges[-1][1] = member.offset_data + -(-member.size // 512) * 512
        reader.seek(tar.offset)
        if reader.read(512) == bytes(512):  # the end marker: tarfile also stops, silently, at a bad header
            return ranges
    return [*ranges[:-1], [ranges[-1][0] if ranges else 0, BROKEN]]  # the last sample may lack members


class Shard(NamedTuple):
    url: str
    size: int
    cached: str  # the path in the cache, less its suffix: .index, and .tar if the shard is gzipped

    @classmethod
    def find(cls, url: str, folder: str = "index-1") -> Shard:
        info, path = files.info(url), files.locate(url)[1] if files.is_local(url) else url
        if not info:
            raise UserError(f"{url} does not exist")
        version = [info.get(field) for field in ("size", "mtime", "ETag", "LastModified", "created")]
        name = hashlib.sha256(repr([path, version]).encode()).hexdigest()[:32]
        return cls(url, info["size"], f"{files.cache_dir()}/{folder}/{name[:2]}/{name}")

    def build_index(self) -> None:
        if os.path.exists(self.cached + ".index"):  # another rank was faster
            return
        with files.open_binary(self.url) as file:
            if file.read(2) == b"\x1f\x8b":
                file.seek(0)
                packed = gzip.GzipFile(fileobj=file, mode="rb")
                with files.create(self.cached + ".tar") as out, suppress(EOFError, zlib.error, gzip.BadGzipFile):
                    for chunk in iter(lambda: packed.read1(1 << 20), b""):  # of a damaged file, keep the start
                        out.write(chunk)
        with files.open_binary(self.source()) as file:
            ranges = _scan(file)
        files.write_bytes(self.cached + ".index", b"".join(RANGE.pack(*r) for r in ranges))

    def samples(self) -> int:
        return os.path.getsize(self.cached + ".index") // RANGE.size

    def source(self) -> str:
        return self.cached + ".tar" if os.path.exists(self.cached + ".tar") else self.url

    def byte_range(self, index: int) -> tuple[int, int]:
        with open(self.cached + ".index", "rb", buffering=0) as file:
            file.seek(index * RANGE.size)
            return RANGE.unpack(file.read(RANGE.size))


class Shards:
    """Random access to the samples of a set of shards. Memory grows with the number of shards, not of samples."""

    def __init__(self, pattern: str, progress: bool = True) -> None:
        if pattern.endswith(MANIFEST):
            self._read_manifest(pattern)
            return
        self.index(list_shards(pattern), progress)
        if not any(count and self.shard(n).byte_range(0)[1] != BROKEN for n, count in enumerate(self.counts)):
            raise UserError(f"no samples in {pattern}; expected tar files with members such as 0001.jpg and 0001.txt")

    def find(self, url: str) -> Shard:
        return Shard.find(url)

    def index(self, urls: list[str], progress: bool) -> None:
        from tqdm import tqdm

        with ThreadPoolExecutor(16) as pool:
            spread = map if files.is_local(urls[0]) else pool.map
            self.shards: list[Shard] = list(spread(self.find, urls))
            new = [shard for shard in self.shards if not os.path.exists(shard.cached + ".index")]
            random.Random().shuffle(new)  # ranks that share a cache then share the work
            work = spread(lambda shard: shard.build_index(), new)
            pause = 0.5 if sys.stderr.isatty() else 30  # seconds between two reports
            list(tqdm(work, "indexing shards", len(new), False, mininterval=pause, delay=pause, disable=not progress))
        self.counts = [shard.samples() for shard in self.shards]

    def _read_manifest(self, url: str) -> None:
        """Touches no shard. Each is looked at, and indexed, when it is first read."""
        self.shards, self.counts, folder = [], [], url.rpartition("/")[0] or "."
        for where, row in text.read_records(url):
            name, size, count = (row.get(field) for field in ("url", "size", "count"))
            if not (isinstance(name, str) and isinstance(size, int) and isinstance(count, int) and count >= 0):
                raise UserError(f'{where}: expected "url", "size" and "count"')
            self.shards.append(Shard(name if name.startswith("/") or "://" in name else f"{folder}/{name}", size, ""))
            self.counts.append(count)
        if not any(self.counts):
            raise UserError(f"no samples in {url}")

    def write_manifest(self, url: str) -> None:
        """Shards in or below its folder are named from there, so that the folder may move."""
        folder, *paths = (os.path.abspath(u) if files.is_local(u) else u for u in [url, *(s.url for s in self.shards)])
        prefix = folder.rpartition("/")[0] + "/"
        with files.create(url) as file:
            for path, shard, count in zip(paths, self.shards, self.counts):
                name = path[len(prefix) :] if path.startswith(prefix) else path
                file.write(json.dumps({"url": name, "size": shard.size, "count": count}).encode() + b"\n")

    def shard(self, number: int) -> Shard:
        stated = self.shards[number]
        if not stated.cached:
            found = self.find(stated.url)
            found.build_index()
            if (found.size, found.samples()) != (stated.size, self.counts[number]):
                raise UserError(f"{stated.url} is not what the manifest says; write the manifest again")
            self.shards[number] = found
        return self.shards[number]

    def fingerprint(self) -> str:
        """Equal for the same shards in another folder, so that data may move between two starts of a run."""
        listing = [(files.basename(shard.url), shard.size, count) for shard, count in zip(self.shards, self.counts)]
        digest = hashlib.sha256(repr(listing).encode()).hexdigest()[:12]
        return f"{sum(self.counts)} samples in {len(listing)} shards ({digest})"

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        """The remote reads that these (shard, sample) will need."""
        if files.is_local(self.shards[0].url):
            return []
        found = [(self.shard(number).source(), *self.shard(number).byte_range(index)) for number, index in places]
        return [(url, start, end) for url, start, end in found if 0 < end - start <= MAX_SAMPLE]

    def read(self, shard_number: int, index: int) -> tuple[str, dict[str, bytes]]:
        """(the sample's name for messages, its members by lower-case extension)."""
        shard = self.shard(shard_number)
        start, end = shard.byte_range(index)
        if end == BROKEN:
            raise Rejected("truncated_shard", f"{shard.url} is cut short or damaged after byte {start}")
        if end - start > MAX_SAMPLE:
            raise Rejected("too_large", f"{shard.url}, sample {index} has over {MAX_SAMPLE >> 20} MiB")
        key, members = "", {}
        try:
            with tarfile.open(fileobj=io.BytesIO(files.read_bytes(shard.source(), start, end)), mode="r:") as tar:
                for member in tar:
                    name = _split_name(member)
                    if member.size > MAX_SAMPLE:  # a sparse member is larger than its bytes
                        raise Rejected("too_large", f"{shard.url}, {member.name} has over {MAX_SAMPLE >> 20} MiB")
                    if name:
                        key, members[name[1]] = name[0], tar.extractfile(member).read()  # type: ignore[union-attr]
        except tarfile.TarError:
            raise UserError(f"{shard.url} changed after it was indexed; start the run again") from None
        return f"{shard.url}, key {key}", members


def write_shards(samples: Iterable[dict[str, bytes]], folder: str, per_shard: int) -> int:
    """Write samples ({extension: content}) to folder/00000.tar and on; returns their number."""
    numbered: Iterator[tuple[int, dict[str, bytes]]] = enumerate(samples)
    count = 0
    for first in numbered:
        url = files.join(folder, f"{first[0] // per_shard:05d}.tar")
        with files.create(url) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for key, sample in itertools.chain([first], itertools.islice(numbered, per_shard - 1)):
                for extension, content in sample.items():
                    member = tarfile.TarInfo(f"{key:09d}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
                count += 1
    return count
