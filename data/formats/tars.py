"""Which members of a tar file make a sample.

As in webdataset, they share a name up to the first dot of the base name: 0001.jpg, 0001.txt and 0001.seg.png. A tar
that was simply made of a folder is read as well. There a sample's members may lie apart, and names may have dots.
"""

from __future__ import annotations

import hashlib
import io
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Dict, List, NamedTuple, Tuple, cast

from ..errors import Rejected
from . import images

Members = Dict[str, bytes]  # one sample: each member's content, by its extension
Pieces = List[Tuple[int, int]]  # one sample: the start and end of each run of its members. Joined, they are a tar file

MAX_SAMPLE = 64 << 20  # bytes; a larger sample is refused without being read
MAX_PADDING = 1 << 20  # bytes of zeros after which no further tar is looked for
BROKEN = -1  # in place of a range's end: the shard is cut short or damaged from here on

_CAPTION_OF_IMAGE = re.compile(rf"\.({'|'.join(images.EXTENSIONS)})\.txt$", re.IGNORECASE)  # cat.jpg.txt


class _Name(NamedTuple):
    """photos/a.v2.png is ("photos/a", ".v2", "png"). The middle belongs either to the key or to the extension."""

    stem: str
    middle: str
    last: str

    def split(self, at_last_dot: bool) -> tuple[str, str]:
        """The key and the extension."""
        if at_last_dot:
            return self.stem + self.middle, self.last
        return self.stem, f"{self.middle}.{self.last}"[1:].lower()


class _Member(NamedTuple):
    name: _Name
    start: int
    end: int


class Contents(NamedTuple):
    samples: list[Pieces]  # in the order of their first members
    digest: str  # of the members' names and content, without their dates and owners
    dotted: bool  # whether some keys have dots


def _name_of(member: tarfile.TarInfo) -> _Name | None:
    """None for what is no part of a sample: folders, links and hidden files."""
    folder, _, name = _CAPTION_OF_IMAGE.sub(".txt", member.name).rpartition("/")
    stem, _, extension = name.partition(".")
    if not (member.isfile() and stem and extension):
        return None
    middle, _, last = f".{extension}".rpartition(".")
    return _Name(f"{folder}/{stem}".lstrip("/"), middle, last.lower())


# ---------------------------------------------------------------------------------------------------------------------
# A whole file


class _BoundedReader(io.BufferedReader):
    """Refuses huge reads, because tarfile reads an extended header whole, however long it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_SAMPLE:
            raise tarfile.ReadError("oversized header")
        return super().read(size)


def scan(file: IO[bytes]) -> Contents:
    """Reads the file once, from start to end."""
    members = []
    digest = hashlib.sha256()
    is_whole = False
    with suppress(tarfile.TarError, ValueError):
        reader = _BoundedReader(cast(io.RawIOBase, file))
        tar = tarfile.open(fileobj=reader, mode="r:")  # noqa: SIM115 (the caller closes the file)
        for member in _headers(tar, reader):
            name = _name_of(member)
            if name:
                members.append(_Member(name, member.offset, tar.offset))
                digest.update(ascii([member.name, member.size]).encode())
                reader.seek(member.offset_data)
                digest.update(reader.read(member.size if member.size <= MAX_SAMPLE else 0))
        # tarfile also stops, silently, at a bad header. A whole file ends with a block of zeros.
        reader.seek(tar.offset)
        is_whole = reader.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)

    dotted_keys = _dotted_keys([member.name for member in members])
    samples = _samples(members, dotted_keys)
    if not is_whole:
        _mark_broken(samples)
    return Contents(samples, digest.hexdigest(), bool(dotted_keys))


def _headers(tar: tarfile.TarFile, reader: IO[bytes]) -> Iterator[tarfile.TarInfo]:
    """Also those of further tars, which `cat` has joined to the first."""
    while True:
        yield from iter(tar.next, None)
        reader.seek(tar.offset)
        rest = reader.read(MAX_PADDING)
        header = rest.lstrip(b"\0")
        if len(header) == len(rest) or not header.startswith(b"ustar", 257):  # where a header has its magic word
            return
        tar.offset += len(rest) - len(header)


def _dotted_keys(names: list[_Name]) -> set[str]:
    """The keys that reach up to the last dot, such as "St. Louis" or "photo.001"."""
    extensions: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name in names:
        extensions[name.stem, name.middle].add(name.last)

    # Beside a.jpg and a.txt, a.seg.png is a further member, but a.1.jpg and a.1.txt are a sample of their own.
    keys = set()
    for (stem, middle), own in extensions.items():
        if middle and len(own) > 1 and own == extensions.get((stem, "")):
            keys.add(stem + middle)

    # Members with no plain one beside them are samples too, if they are the rule here or of a kind that others are.
    alone = [name for name in names if (name.stem, "") not in extensions]
    plain_kinds = {name.last for name in names if not name.middle}
    if 2 * len(alone) >= len(names) or any(name.last in plain_kinds for name in alone):
        keys.update(name.stem + name.middle for name in alone)
    return keys


class _Run(NamedTuple):
    """Neighbours with the same key and different extensions."""

    key: str
    extensions: set[str]
    members: list[_Member]


def _runs(members: list[_Member], dotted_keys: set[str]) -> list[_Run]:
    runs: list[_Run] = []
    for member in members:
        key, extension = member.name.split(member.name.stem + member.name.middle in dotted_keys)
        if not runs or runs[-1].key != key or extension in runs[-1].extensions:
            runs.append(_Run(key, set(), []))
        runs[-1].extensions.add(extension)
        runs[-1].members.append(member)
    return runs


def _samples(members: list[_Member], dotted_keys: set[str]) -> list[Pieces]:
    """The runs of a key are one sample. If an extension repeats among them, the key is reused and each is its own."""
    runs = _runs(members, dotted_keys)
    extensions: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        extensions[run.key] += run.extensions
    reused = {key for key, found in extensions.items() if len(set(found)) < len(found)}

    samples: dict[str | int, Pieces] = defaultdict(list)
    for number, run in enumerate(runs):
        samples[number if run.key in reused else run.key].append((run.members[0].start, run.members[-1].end))
    return list(samples.values())


def _mark_broken(samples: list[Pieces]) -> None:
    """The sample that reaches furthest into a damaged file may lack members, or a part of one."""
    if not samples:
        samples.append([(0, BROKEN)])
    last = max(samples, key=lambda pieces: pieces[-1])
    start, _ = last[-1]
    last[:] = [(start, BROKEN)]


# ---------------------------------------------------------------------------------------------------------------------
# One sample


def read_sample(content: bytes, url: str, dotted: bool) -> tuple[str, Members]:
    """The key and the members, from one sample's pieces."""
    contents = {}
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:", ignore_zeros=True) as tar:
        for member in tar:
            if member.size > MAX_SAMPLE:  # a sparse member is larger than its bytes
                raise Rejected("too_large", f"{url}, {member.name} has over {MAX_SAMPLE >> 20} MiB")
            name = _name_of(member)
            if name:
                file = tar.extractfile(member)
                assert file is not None  # only regular files have a name
                contents[name] = file.read()
    if not contents:
        raise tarfile.ReadError("no members")

    at_last_dot = dotted and len({name.middle for name in contents}) == 1
    members = {}
    for name, member_content in contents.items():
        key, extension = name.split(at_last_dot)
        members[extension] = member_content
    return key, members


def add_sample(tar: tarfile.TarFile, key: str, sample: Members) -> None:
    for extension, content in sample.items():
        member = tarfile.TarInfo(f"{key}.{extension}")
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
