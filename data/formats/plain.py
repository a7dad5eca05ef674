"""From a file to its text: packed or not, in any Unicode encoding and with any line ending."""

from __future__ import annotations

import io
import json
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ..errors import UserError, first_line, some
from . import files

MAX_LINE = 64 << 20  # characters in one line of a line-based file
MAX_DOCUMENT = 2 << 30  # bytes in a file that has to be parsed whole
MAX_GROWTH = 200  # a file may unpack to this many times its size,
ALWAYS_UNPACKED = 256 << 20  # or to this many bytes if that is more
PACKINGS = {"gzip": b"\x1f\x8b", "zip": b"PK\x03\x04", "bz2": b"BZh91AY", "xz": b"\xfd7zXZ"}  # how such files start
PARQUET = b"PAR1\x15"
UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of bytes that are not text

# ---------------------------------------------------------------------------------------------------------------------
# Bytes


def packing_of(head: bytes) -> str:
    """fsspec's name for the compression of a file that starts so. It is empty if there is none."""
    return next((name for name, start in PACKINGS.items() if head.startswith(start)), "")


@contextmanager
def unpacked(url: str, whole: bool = False) -> Iterator[IO[bytes]]:
    """The file's bytes, or those of the one file packed in it. Say `whole` if all of them will be held at once."""
    limit = MAX_DOCUMENT if whole else math.inf
    with files.open_binary(url) as file:
        packing = packing_of(file.read(8))
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        if size > limit:
            raise UserError(f"{url} is larger than {MAX_DOCUMENT >> 30} GiB; split it, or use JSON Lines")
        if not packing:
            yield file
            return
        limit = min(limit, max(ALWAYS_UNPACKED, MAX_GROWTH * size))
        try:
            with _unpack(file, packing, url) as content:
                yield io.BufferedReader(_Limited(content, int(limit), url), 1 << 16)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise UserError(f"{url}: a damaged {packing} file ({first_line(error)}); fetch or pack it again") from None


def _unpack(file: IO[bytes], packing: str, url: str) -> IO[bytes]:
    from fsspec.compression import compr

    if packing != "zip":
        return compr[packing](file, mode="rb")
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not files.basename(name).startswith(".")]
    if "[Content_Types].xml" in names:
        raise UserError(f"{url} is an Office document; save it as CSV")
    if len(names) != 1:
        raise UserError(f"{url} holds {len(names)} files ({some(names)}); unpack it and give one of them")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise UserError(f"{url}: {first_line(error)}; unpack it yourself") from None


class _Limited(io.RawIOBase):
    """Refuses to give more than `limit` bytes."""

    def __init__(self, content: IO[bytes], limit: int, url: str) -> None:
        self.content = content
        self.limit = limit
        self.url = url

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self.content.read(len(buffer))
        if self.content.tell() > self.limit:
            raise UserError(f"{self.url} unpacks to over {self.limit >> 20} MiB; if that is right, unpack it yourself")
        buffer[: len(piece)] = piece
        return len(piece)


# ---------------------------------------------------------------------------------------------------------------------
# Text


def encoding_of(head: bytes) -> str:
    """From a file's first four bytes. UTF-8 is always "utf-8-sig", which reads it with or without a byte order mark."""
    encoding = json.detect_encoding(head)
    return "utf-8-sig" if encoding == "utf-8" else encoding


def decode(content: bytes) -> str:
    """Bytes to text with plain line feeds. Raises UnicodeDecodeError."""
    text = content.decode(encoding_of(content[:4]))
    return text.replace("\r\n", "\n")


def head_of(url: str) -> bytes:
    with unpacked(url) as file:
        return file.read(8)


@contextmanager
def open_text(url: str, whole: bool = False) -> Iterator[io.TextIOWrapper]:
    head = head_of(url)
    if head.startswith(PARQUET):
        raise UserError(f"{url} is a parquet file; give a text file")
    encoding = encoding_of(head[:4])
    with unpacked(url, whole) as file:
        try:
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")  # so that a bad byte's line can be named
        except UnicodeError:
            raise UserError(f"{url} is not valid {encoding} text; save it as UTF-8") from None


def _require_decoded(text: str, url: str, starts_at_line: int) -> None:
    bad_byte = None if text.isascii() else UNDECODED.search(text)
    if bad_byte:
        line = starts_at_line + text.count("\n", 0, bad_byte.start())
        raise UserError(f"{url}, line {line}: not UTF-8 text; save the file as UTF-8")


def read_text(url: str) -> str:
    with open_text(url, whole=True) as file:
        text = file.read()
    _require_decoded(text, url, starts_at_line=1)
    return text


def read_lines(url: str) -> Iterator[tuple[int, str]]:
    """Each line's number, and the line with its line feed. The file is not held in memory."""
    with open_text(url) as file:
        number = 0
        while line := file.readline(MAX_LINE + 1):
            number += 1
            if len(line) > MAX_LINE:
                raise UserError(f"{url}, line {number}: longer than {MAX_LINE >> 20} MiB; use one record a line")
            _require_decoded(line, url, number)
            yield number, line


def start_of(url: str) -> str:
    """The first few thousand characters, less leading white space: enough to tell the format."""
    with open_text(url) as file:
        return file.read(4096).lstrip()


@contextmanager
def parsing_json(url: str, starts_at_line: int = 1) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        line = starts_at_line + error.lineno - 1
        raise UserError(f"{url}, line {line}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UserError(f"{url}, line {starts_at_line}: JSON is nested too deeply") from None
