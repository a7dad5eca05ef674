"""Storage: one set of calls for local paths and fsspec URLs, with retries; and the local cache."""

from __future__ import annotations

import errno
import io
import math
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, Optional, Tuple, TypeVar

from ..errors import UserError, first_line

T = TypeVar("T")
Range = Tuple[str, Optional[int], Optional[int]]  # (url, start, end)

RETRY_DELAYS = (0.5, 2.0, 8.0)  # seconds before each further try of what failed
OUTAGE_SECONDS = 600  # how long a server that has answered before is waited for, unless the variable below says
LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
BLOCK = 8 << 20  # bytes of a remote file that are fetched at a time
READERS = 32  # remote reads in flight for one batch

_answered: set[str] = set()  # schemes
_patient = ContextVar("patient", default=True)
_warned = [-math.inf]  # when an outage was last reported
_ahead: dict[Range, Future[bytes]] = {}
_clients: set[Any] = set()  # held, or a forked worker would collect its parent's and close the connections they share


def cache_dir() -> Path:
    """Where indexes, unpacked shards and demo data go. Everything in it can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nanorecipes"
    return Path(os.environ.get("NANORECIPES_CACHE") or default).expanduser().absolute()


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def locate(url: str) -> tuple[Any, str]:
    """(filesystem, path in it). Called at each use, since a filesystem object does not survive a fork."""
    import fsspec

    try:
        fs, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:  # the last if HDFS's client library is missing
        raise UserError(f"cannot open {url}: {first_line(error)}") from None
    if getattr(fs, "async_impl", False):
        _clients.add(fs)
    return fs, path


def join(url: str, *names: str) -> str:
    return "/".join([url.rstrip("/"), *names])


def basename(url: str) -> str:
    return url.rstrip("/").rpartition("/")[2]


def _retrying(url: str, action: Callable[[Any, str], T]) -> T:
    """action(filesystem, path), tried again after errors that may pass. If they do not, it raises an OSError."""
    scheme, delays, start = url.partition("://")[0] if not is_local(url) else "", list(RETRY_DELAYS), time.monotonic()
    waits = scheme in _answered and _patient.get()
    patience = float(os.environ.get("NANORECIPES_OUTAGE_SECONDS") or OUTAGE_SECONDS) if waits else 0
    while True:
        fs, path = locate(url)
        try:
            result = action(fs, path)
        except Exception as error:  # storage clients share no base class
            may_pass = scheme or getattr(error, "errno", None) in (errno.EIO, errno.ESTALE)
            if isinstance(error, LASTING) or not may_pass:
                raise
            if not delays and not (scheme and time.monotonic() < start + patience):
                raise OSError(getattr(error, "errno", None), first_line(error)) from None
            if len(delays) == 1 and scheme and patience and time.monotonic() > _warned[0] + patience:
                _warned[0] = time.monotonic()
                print(f"warning: {url}: {first_line(error)}; trying for {patience:.0f} s", file=sys.stderr, flush=True)
            time.sleep(delays.pop(0) if delays else RETRY_DELAYS[-1])
        else:
            _answered.add(scheme)
            return result


@contextmanager
def impatient() -> Iterator[None]:
    """Within this, the calling thread retries as usual, but does not wait for the end of an outage."""
    before = _patient.set(False)
    try:
        yield
    finally:
        _patient.reset(before)


def _reading(url: str, action: Callable[[Any, str], T]) -> T:
    try:
        return _retrying(url, action)
    except FileNotFoundError:
        raise UserError(f"{url} does not exist") from None
    except IsADirectoryError:
        raise UserError(f"{url} is a folder; give a file") from None
    except OSError as error:
        raise UserError(f"cannot read {url}: {error.strerror or first_line(error)}") from None


def info(url: str) -> dict[str, Any]:
    """fsspec's, and empty if there is nothing. Its own `exists` and `isdir` would take an outage for a no."""

    def ask(fs: Any, path: str) -> dict[str, Any]:
        fs.invalidate_cache(path)
        try:
            return fs.info(path)
        except OSError as error:
            if isinstance(error, (FileNotFoundError, NotADirectoryError)) or error.errno == errno.ENAMETOOLONG:
                return {}
            raise

    return _reading(url, ask)


def exists(url: str) -> bool:
    return bool(info(url))


def is_dir(url: str) -> bool:
    return os.path.isdir(locate(url)[1]) if is_local(url) else info(url).get("type") == "directory"


def _as_urls(paths: list[str], url: str) -> list[str]:
    """fsspec's paths lack the scheme and the host."""
    path, url = locate(url)[1].strip("/"), url.rstrip("/")
    return paths if is_local(url) else [url[: len(url) - len(path)] + found.lstrip("/") for found in paths]


def glob(pattern: str) -> list[str]:
    return _as_urls(sorted(_reading(pattern, lambda fs, path: fs.glob(path))), pattern)


def below(url: str) -> list[str]:
    """All files in a remote folder, at any depth."""
    return _as_urls(_reading(url, lambda fs, path: fs.invalidate_cache() or fs.find(path)), url)


def require_writable(url: str) -> None:
    """For a local folder, which need not exist yet. A URL is checked only for its scheme."""
    folder = Path(locate(url)[1])
    if is_local(url):
        nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"cannot write {url}: {nearest} is not a writable folder")


def names_in(url: str) -> list[str]:
    """The sorted names in a folder, hidden ones left out; empty if there is no such folder."""
    names = map(basename, _reading(url, lambda fs, path: fs.ls(path, detail=False))) if is_dir(url) else ()
    return sorted(name for name in names if not name.startswith("."))


def remove(url: str) -> None:
    """Delete a file or folder if it is there. The name is taken literally, never as a pattern."""
    if is_local(url) and is_dir(url):
        shutil.rmtree(locate(url)[1])
    elif exists(url):
        for file in below(url) if is_dir(url) else [url]:
            with suppress(FileNotFoundError):
                _retrying(file, lambda fs, path: fs.rm_file(path))


class _Remote(io.RawIOBase):
    """A file whose every read is a request of its own, and can therefore be tried again."""

    def __init__(self, url: str, size: int) -> None:
        self.url, self.size, self.position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = (0, self.position, self.size)[whence] + offset
        return self.position

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self.position)) or b""

    def readinto(self, buffer: Any) -> int:
        end = min(self.size, self.position + len(buffer))
        content = read_bytes(self.url, self.position, end) if self.position < end else b""
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


def open_binary(url: str) -> IO[bytes]:
    if is_local(url):
        return _reading(url, lambda fs, path: fs.open(path, "rb"))
    found = info(url)
    if found.get("type") != "file":
        raise UserError(f"{url} is a folder; give a file" if found else f"{url} does not exist")
    return io.BufferedReader(_Remote(url, found["size"]), min(BLOCK, found["size"] + 1))


def _fetch(url: str, start: int | None, end: int | None) -> bytes:
    def read(fs: Any, path: str) -> bytes:
        try:
            options = {"seekable": True} if "hdfs" in fs.protocol else {}  # or it fails on a range that starts at 0
            return fs.cat_file(path, start=start, end=end, **options)
        except OSError as error:
            if error.errno == errno.EINVAL and not start and not fs.size(path):  # S3 has no range of an empty object
                return b""
            raise

    return _reading(url, read)


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    """A file or a range of it. Errors are retried and then end the run: data must not depend on the network."""
    return _ahead[url, start, end].result() if (url, start, end) in _ahead else _fetch(url, start, end)


@contextmanager
def reading_ahead(ranges: Iterable[Range]) -> Iterator[None]:
    """Start all remote reads at once, for `read_bytes` to find. Then a batch waits for one round trip, not for each."""
    remote = {found for found in ranges if not is_local(found[0])}
    with ThreadPoolExecutor(READERS) as pool:
        _ahead.update({found: pool.submit(_fetch, *found) for found in remote})
        try:
            yield
        finally:
            for found in remote:
                _ahead.pop(found).cancel()


@contextmanager
def writing(url: str) -> Iterator[None]:
    """Turn a failure to write `url` into a clear error."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"cannot write {url}: the disk is full. Free some space and run again") from None
        raise UserError(f"cannot write {url}: {error.strerror or first_line(error)}") from None


def _upload(fs: Any, draft: str, path: str) -> None:
    if getattr(fs, "async_impl", False):  # an object store: it has no folders, and shows an object only when whole
        return fs.put_file(draft, path)
    folder = path.rpartition("/")[0]
    fs.makedirs(folder, exist_ok=True)
    fs.put_file(draft, f"{folder}/.{basename(draft)}")
    fs.mv(f"{folder}/.{basename(draft)}", path)


@contextmanager
def create(url: str) -> Iterator[IO[bytes]]:
    """Open a file that appears under its name only once it is whole, and not at all after an error."""
    path = locate(url)[1]
    folder = Path(path).parent if is_local(url) else cache_dir() / "uploads"
    draft = folder / f".{uuid.uuid4().hex}.part"
    with writing(url):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if is_local(url):
                os.replace(draft, path)
            else:
                _retrying(url, lambda fs, path: _upload(fs, str(draft), path))
        finally:
            with suppress(FileNotFoundError):
                draft.unlink()


def write_bytes(url: str, content: bytes) -> None:
    with create(url) as file:
        file.write(content)


@contextmanager
def create_folder(folder: Path) -> Iterator[Path]:
    """Fill a local folder that appears whole. Of several processes that race, the first to finish wins."""
    draft = folder.with_name(f".{uuid.uuid4().hex}.part")
    with writing(str(folder)):
        draft.mkdir(parents=True)
        try:
            yield draft
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
