"""Short texts that stand for the content of data or weights in a checkpoint, so that a change is noticed."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..errors import UserError
from . import files

# How much of a set of files is compared: this many files, evenly spread, and this many bytes of them in all.
LOCAL_FILES = 50_000
LOCAL_BYTES = 1 << 30
REMOTE_FILES = 256
REMOTE_BYTES = 64 << 20
LOTS = 32  # into which those files are dealt, for a thread each
HASH_LENGTH = 12  # hexadecimal digits


class Fingerprint(str):
    """Stored as its text. `former` is the weaker one that release 0.1.0 stored for the same content."""

    former: str

    def __new__(cls, text: str, former: str = "") -> Fingerprint:
        fingerprint = super().__new__(cls, text)
        fingerprint.former = former
        return fingerprint


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:HASH_LENGTH]


def of_files(count: int, url_of: Callable[[int], str]) -> str:
    """Stands for the content of `count` files, such as pictures, and says so if that is of a sample of them.

    The files are read once. The result is kept in the cache for as long as their sizes and dates stay the same.
    """
    is_local = files.is_local(url_of(0))
    most_files, most_bytes = (LOCAL_FILES, LOCAL_BYTES) if is_local else (REMOTE_FILES, REMOTE_BYTES)
    chosen = min(count, most_files)
    urls = [url_of(number * count // chosen) for number in range(chosen)]
    with ThreadPoolExecutor(LOTS) as pool:
        versions = list(map(_version, urls) if is_local else pool.map(_version, urls))
        key = hashlib.sha256(ascii([os.getcwd(), urls, versions]).encode()).hexdigest()[:32]
        kept = files.cache_dir() / "digests-1" / key
        digest = kept.read_text(errors="replace") if os.path.isfile(kept) else ""
        sizes = [version[0] if version else 0 for version in versions]
        share = most_bytes if sum(sizes) <= most_bytes else most_bytes // chosen
        if len(digest) != HASH_LENGTH:
            lots = [zip(urls[lot::LOTS], sizes[lot::LOTS]) for lot in range(LOTS)]
            digest = short_hash(b"".join(pool.map(lambda lot: _digest(lot, share), lots)))
            with suppress(UserError):  # without a cache, the next start reads them again
                files.write_bytes(str(kept), digest.encode())
    is_sample = chosen < count or max(sizes) > share
    return f"content {digest}, sampled from {chosen} files" if is_sample else f"content {digest}"


def _version(url: str) -> tuple[int, ...]:
    return files.local_version(url) if files.is_local(url) else tuple(files.version(url))


def _digest(urls_and_sizes: Iterable[tuple[str, int]], share: int) -> bytes:
    """Of each file's size and of up to `share` bytes from its middle."""
    digest = hashlib.sha256()
    for url, size in urls_and_sizes:
        length = min(size, share)
        start = (size - length) // 2
        digest.update(b"%d " % size)
        if length:
            digest.update(files.read_bytes(url, start, start + length))
    return digest.digest()
