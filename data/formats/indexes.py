"""Records in the cache, where any one of them can be read at once, whatever format the user's files have.

An index is a folder that is named after its content:

- records: a line of JSON for each record. Images that are files stay where they are.
- images: the bytes of those images that were inside a table
- entries: 32 bytes for each record, which are all that is held in memory
- watched: the files and folders that it was made from. If their sizes or dates change, it is made again.
- summary.json
"""

from __future__ import annotations

import hashlib
import inspect
import io
import itertools
import json
import os
import struct
import sys
import tempfile
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..console import has_terminal, say, track
from . import conversations, files, fingerprints
from .reader import Reader, named_by
from .records import Record

T = TypeVar("T")

FOLDER = "records-1"  # in the cache
ENTRY = np.dtype([("end", "<i8"), ("group", "<i8"), ("digest", "<i8"), ("split", "<i4"), ("label", "<i4")])
PACKED_ENTRY = struct.Struct("<qqqii")
NO_LABEL = -1
HASHED_BYTES = 256 << 10  # of a larger image, the middle and the size stand for all in choosing its side of a split
THREADS = 16
REPORT_SECONDS = 30


class Summary(NamedTuple):
    splits: list[str]  # an entry's "split" and "label" are places in these lists
    labels: list[str]
    columns: dict[str, str]  # by role
    left_out: dict[str, Any]  # for each reason, how many records and the first of them
    most_files: int  # of images, in one record
    has_remote_files: bool


class Found(NamedTuple):
    """What the cache keeps for one way of reading one path."""

    name: str  # of the index
    stamp: str  # of the watched files
    remarks: str  # what the readers had to say


def _number(content: bytes) -> int:
    """A hash from 0 up to 2 ** 63."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little") >> 1


def as_json(value: Any) -> bytes:
    """Parquet's dates and decimals become text. Bytes that are no image are of no use."""
    return _ENCODER.encode(value).encode()


_ENCODER = json.JSONEncoder(default=lambda value: None if isinstance(value, bytes) else str(value))


def _progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """A bar on a terminal. It can take long, so a log file gets a line now and then."""
    reported_at = time.monotonic()
    for count, item in enumerate(track(items, label, total)):
        if time.monotonic() > reported_at + REPORT_SECONDS and not has_terminal():
            reported_at = time.monotonic()
            with redirect_stdout(sys.stderr):
                say(f"{label}: {count:,} so far")
        yield item


# ---------------------------------------------------------------------------------------------------------------------
# Finding


def folder_of(name: str) -> Path:
    return files.cache_dir() / FOLDER / name


def find(reader: Reader, paths: Sequence[str]) -> Found:
    """The index of what `reader` makes of these paths. It is built unless the cache has one that is up to date."""
    named = [named_by(path) for path in paths]  # a pattern may match other files than last time
    request = [os.getcwd(), paths, named, reader.wanted, reader.image_root, reader.for_inputs, _code_of(reader)]
    note = folder_of(hashlib.sha256(ascii(request).encode()).hexdigest()[:32] + ".json")
    with suppress(OSError, ValueError, TypeError):
        found = Found(*json.loads(note.read_text()))
        if files.is_whole(folder_of(found.name)) and found.stamp == _stamp(folder_of(found.name) / "watched"):
            return found
    found = _build(reader, paths)
    files.write_bytes(str(note), json.dumps(found).encode())
    return found


def _code_of(reader: Reader) -> str:
    """Stands for the code that makes the records, so that an edit to it takes effect."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    if reader.wanted.reader:
        own = reader.wanted.reader
        paths.append(Path(inspect.getfile(own if inspect.isroutine(own) else type(own))))
    return fingerprints.short_hash(b"".join(path.read_bytes() for path in paths if path.is_file()))


def _version(url: str) -> bytes:
    """A local folder's date changes when a name in it comes or goes. An object store's folders have no date."""
    if files.is_local(url):
        return repr(files.local_version(url)).encode()
    return ascii(files.names_in(url) or files.version(url)).encode()


def _stamp(watched: Path) -> str:
    digest = hashlib.sha256()
    with open(watched) as lines, ThreadPoolExecutor(THREADS) as pool:
        while urls := json.loads(f"[{','.join(itertools.islice(lines, 4096))}]"):
            digest.update(b"".join(map(_version, urls) if files.is_local(urls[0]) else pool.map(_version, urls)))
    return digest.hexdigest()


# ---------------------------------------------------------------------------------------------------------------------
# Building


def _build(reader: Reader, paths: Sequence[str]) -> Found:
    parent = folder_of("")
    with files.writing(str(parent)):
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".part", ".", parent) as scratch:
            with ExitStack() as stack, redirect_stdout(io.StringIO()) as remarks:
                writer = _Writer(Path(scratch), stack, reader)
                read = itertools.chain.from_iterable(map(writer.reader.read, paths))
                for record in _progress(read, f"indexing {paths[0]}"):
                    writer.add(record)
                name = writer.finish()
            with files.create_folder(folder_of(name)) as draft:
                for file in Path(scratch).iterdir():
                    file.rename(draft / file.name)
    return Found(name, writer.stamp.hexdigest(), remarks.getvalue().strip())


class _Writer:
    def __init__(self, folder: Path, stack: ExitStack, reader: Reader) -> None:
        self.folder = folder
        names = ("records", "images", "entries", "watched")
        self.files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        self.reader = replace(reader, watch=self.watch)
        self.content = hashlib.sha256()
        self.stamp = hashlib.sha256()
        self.splits: dict[str, int] = {}
        self.labels: dict[str, int] = {}
        self.left_out: dict[str, Any] = {}
        self.most_files = 0
        self.has_remote_files = False
        self.end = 0
        self.cwd = os.getcwd()

    def write(self, name: str, content: bytes) -> None:
        self.files[name].write(content)
        self.content.update(content)

    def watch(self, url: str) -> None:
        """Before it is read, so that a change meanwhile is noticed at the next start."""
        self.write("watched", as_json(url) + b"\n")
        self.stamp.update(_version(url))

    def add(self, record: Record) -> None:
        if record.error and not self.reader.for_inputs:
            reason, _, detail = record.error.partition(": ")
            self.left_out.setdefault(reason, [0, f"{record.where} ({detail})" if detail else record.where])[0] += 1
            return
        stored = [image if isinstance(image, str) else self._keep(image) for image in record.images]
        urls = [image for image in stored if isinstance(image, str)]
        self.most_files = max(self.most_files, len(urls))
        self.has_remote_files = self.has_remote_files or not all(map(files.is_local, urls))
        if self.reader.for_inputs or not isinstance(record.values.get("caption"), list):
            self._add(record, record.values, stored)
            return
        for caption in record.captions:
            self._add(record, {**record.values, "caption": caption}, stored)

    def _keep(self, image: bytes) -> list[int]:
        """Its start and size in the index's file of images, and its hash."""
        start = self.files["images"].tell()
        self.files["images"].write(image)
        return [start, len(image), _number(image)]

    def _add(self, record: Record, values: dict[str, Any], stored: list[Any]) -> None:
        line = as_json([record.where, record.row, values, stored, record.error]) + b"\n"
        self.write("records", line)
        self.end += len(line)
        names = [files.basename(image) if isinstance(image, str) else image[-1] for image in stored]  # data may move
        digest = _number(line if self.reader.for_inputs else as_json([values, names]))
        split = self.splits.setdefault(record.split, len(self.splits))
        label = self.labels.setdefault(record.label, len(self.labels)) if record.label else NO_LABEL
        self.write("entries", PACKED_ENTRY.pack(self.end, self._group(values, stored), digest, split, label))

    def _group(self, values: dict[str, Any], stored: list[Any]) -> int:
        if not stored:
            key = [values[role] for role in self.reader.wanted.key if role in values] or list(values.values())
            if "chat" in values:
                key = conversations.questions_in(values["chat"]) or key
            return _number(as_json([" ".join(str(part).split()) for part in key]))
        if not isinstance(stored[0], str):
            return stored[0][-1]
        url = os.path.normpath(os.path.join(self.cwd, stored[0])) if files.is_local(stored[0]) else stored[0]
        return _number(url.encode(errors="backslashreplace"))

    def finish(self) -> str:
        """The index's name."""
        summary = Summary(
            list(self.splits),
            list(self.labels),
            self.reader.columns,
            self.left_out,
            self.most_files,
            self.has_remote_files,
        )
        (self.folder / "summary.json").write_bytes(as_json(summary))
        self.content.update(as_json(summary))
        return self.content.hexdigest()[:32]


# ---------------------------------------------------------------------------------------------------------------------
# Reading


class Index:
    """Its files stay open, so that a run outlives their removal from the cache. Forked workers share them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = Summary(*json.loads((folder / "summary.json").read_bytes()))
        is_empty = not (folder / "entries").stat().st_size
        self.entries = np.zeros(0, ENTRY) if is_empty else np.asarray(np.memmap(folder / "entries", ENTRY, "r"))
        self._records = self._open("records")
        self._images = self._open("images")

    def _open(self, name: str) -> int:
        descriptor = os.open(self.folder / name, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Index, (self.folder,)

    def record(self, number: int, with_bytes: bool = True) -> Record:
        """Without `with_bytes`, an image from inside a table is the empty string."""
        start = self.entries.item(number - 1)[0] if number else 0
        end, group, _, split, _ = self.entries.item(number)
        where, row, values, stored, error = json.loads(os.pread(self._records, end - start, start))
        found = [image if isinstance(image, str) else self._image(*image) if with_bytes else "" for image in stored]
        return Record(where, row, values, found, self.summary.splits[split], error, group)

    def _image(self, start: int, size: int, _: int) -> bytes:
        return os.pread(self._images, size, start)

    def content_of_files(self, numbers: np.ndarray) -> list[str]:
        """Stands for the image files of these records: for their first images, for their second ones, and so on."""

        def of_images(place: int) -> str:
            def url_of(number: int) -> str:
                urls = self.record(numbers.item(number), with_bytes=False).images
                return urls[place] if place < len(urls) else ""

            return fingerprints.of_files(len(numbers), url_of)

        return [of_images(place) for place in range(self.summary.most_files if len(numbers) else 0)]

    def lots(self) -> np.ndarray:
        """For each record a number from 0 up to 1, drawn by a hash of the content of its first image, or of its key.

        So it is the same for a copy of a picture under another name, and for the picture inside a table.
        """
        groups = self.entries["group"]
        if not self.summary.most_files and not os.fstat(self._images).st_size:
            return groups / 2.0**63
        _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
        content = " ".join([self.folder.name, *self.content_of_files(np.sort(firsts))])
        kept = self.folder.with_name(f"{hashlib.sha256(content.encode()).hexdigest()[:32]}.lots")
        if not kept.is_file() or kept.stat().st_size != 8 * len(firsts):
            hashes = _progress(self._hashes(firsts), "choosing the held-out images", len(firsts))
            files.write_bytes(str(kept), np.fromiter(hashes, "<i8").tobytes())
        return np.fromfile(kept, "<i8")[places] / 2.0**63

    def _hashes(self, numbers: np.ndarray) -> Iterator[int]:
        def of_run(run: np.ndarray) -> list[int]:
            return [_hash_of_content(self.record(number)) for number in run.tolist()]

        with ThreadPoolExecutor(THREADS) as pool:
            for hashes in pool.map(of_run, np.array_split(numbers, THREADS + len(numbers) // 1000)):
                yield from hashes


def _hash_of_content(record: Record) -> int:
    image = next(iter(record.images), "")
    if isinstance(image, str) and files.is_local(image) and not os.access(image, os.R_OK):  # none, or a broken link
        return _number(as_json(files.basename(image))) if image else record.group
    with files.open_binary(image) if isinstance(image, str) else io.BytesIO(image) as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(max(0, size - HASHED_BYTES) // 2)
        return _number(b"%d " % size + file.read(HASHED_BYTES))
