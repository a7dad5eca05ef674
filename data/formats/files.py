"""Storage: one set of calls for local paths and fsspec URLs, with retries; and the local cache.

Either kind of name is called a `url` here. A `path` is what one file system calls the file, without scheme or host.
"""

from __future__ import annotations

import errno
import io
import json
import math
import os
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Optional, Tuple, TypeVar
from urllib.parse import urlsplit

from ..console import say
from ..errors import UserError, first_line

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
Range = Tuple[str, Optional[int], Optional[int]]  # the arguments of `read_bytes`: url, start and end

CONTENTS = ".contents.json"  # in a folder of the cache: the size of each of its files
RETRY_DELAYS = (0.5, 2.0, 8.0)  # seconds before each further try of what failed
OUTAGE_SECONDS = 600  # the default of $NANORECIPES_OUTAGE_SECONDS: the wait for a server that has answered before
TIMEOUT_SECONDS = 1800  # the default of $NANORECIPES_TIMEOUT_SECONDS: a rank's wait for the others
LAST_TRY_SECONDS = 120  # that the last request of an outage may take
PASSING_STATUSES = (408, 429, *range(500, 600))  # of HTTP; the others are not retried
LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)  # errors that are not retried
BLOCK = 8 << 20  # bytes of a remote file that are fetched at a time
READERS = 32  # remote reads in flight for one batch

_servers_that_answered: set[str] = set()
_is_patient = ContextVar("is_patient", default=True)
_outage_reported_at = -math.inf
_reads_in_flight: dict[Range, Future[bytes]] = {}
# Held for good. Otherwise a forked worker would collect its parent's clients, and close the connections they share.
_clients: set[AbstractFileSystem] = set()

# ---------------------------------------------------------------------------------------------------------------------
# Names


def cache_dir() -> Path:
    """Where indexes, unpacked shards and demo data go. Everything in it can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nanorecipes"
    chosen = Path(os.environ.get("NANORECIPES_CACHE") or default)
    return chosen.expanduser().absolute()


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def join(url: str, *names: str) -> str:
    return "/".join([url.rstrip("/"), *names])


def basename(url: str) -> str:
    _, _, name = url.rstrip("/").rpartition("/")
    return name


def stem(name: str) -> str:
    """What stands before the last dot."""
    before, _, _ = name.rpartition(".")
    return before


def extension(name: str) -> str:
    """What follows the last dot, in lower case."""
    _, _, after = name.rpartition(".")
    return after.lower()


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or one of those that systems add, some with thumbnails in them."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", "__pycache__")


class Location(NamedTuple):
    fs: AbstractFileSystem
    path: str


def locate(url: str) -> Location:
    """Call this at each use: a file system object does not survive a fork."""
    import fsspec

    try:
        fs, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:  # an OSError means that HDFS's client library is missing
        advice = "; pip install aiohttp" if _is_http(url) and isinstance(error, ImportError) else ""
        raise UserError(f"cannot open {url}: {first_line(error)}{advice}") from None
    if _is_object_store(fs):
        _clients.add(fs)
    return Location(fs, path)


def _is_object_store(fs: AbstractFileSystem) -> bool:
    """S3 and its like, whose fsspec clients are the asynchronous ones."""
    return getattr(fs, "async_impl", False)


# ---------------------------------------------------------------------------------------------------------------------
# Trying again


def _seconds(variable: str, default: float) -> float:
    given = os.environ.get(variable) or default
    with suppress(ValueError):
        if 0 <= float(given) <= 1e9:
            return float(given)
    raise UserError(f"{variable} must be a number of seconds, such as {default}, not {given!r}")


def outage_seconds() -> float:
    return _seconds("NANORECIPES_OUTAGE_SECONDS", OUTAGE_SECONDS)


def timeout_seconds() -> float:
    """How long a rank waits for the others before the run fails. One of them may be waiting out an outage."""
    wanted = _seconds("NANORECIPES_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    least = outage_seconds() + LAST_TRY_SECONDS
    if wanted < least and os.environ.get("NANORECIPES_TIMEOUT_SECONDS"):
        say(f"note: NANORECIPES_TIMEOUT_SECONDS is raised to {least:.0f}, so as to outlast NANORECIPES_OUTAGE_SECONDS")
    return max(wanted, least)


def _retrying(url: str, action: Callable[[AbstractFileSystem, str], T]) -> T:
    """action(fs, path), tried again after errors that may pass. If they do not pass, it raises an OSError."""
    server = _server(url)
    patience = _patience(server)
    deadline = time.monotonic() + patience
    delays = list(RETRY_DELAYS)
    while True:
        fs, path = locate(url)
        try:
            with _plain_http_errors(url):
                result = action(fs, path)
        except Exception as error:  # storage clients share no base class
            if _status(error) not in (None, *PASSING_STATUSES):
                raise OSError(None, _problem(error)) from None
            if not _may_pass(error, url):
                raise
            if not delays and time.monotonic() >= deadline:
                raise OSError(getattr(error, "errno", None), _problem(error)) from None
            if len(delays) == 1 and patience:  # the quick tries have failed
                _report_outage(url, error, patience)
            time.sleep(delays.pop(0) if delays else RETRY_DELAYS[-1])
        else:
            _servers_that_answered.add(server)
            return result


def _server(url: str) -> str:
    """A web server's host, or a scheme such as "s3", whose client has one endpoint. It is empty for a local file."""
    if _is_http(url):
        return urlsplit(url).netloc
    scheme, _, _ = url.partition("://")
    return "" if is_local(url) else scheme


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp or of the Hugging Face hub."""
    response = getattr(error, "response", None)
    return getattr(error, "status", None) or getattr(response, "status_code", None)


@contextmanager
def _plain_http_errors(url: str) -> Iterator[None]:
    """Within this, FileNotFoundError means that a web server has no such file. fsspec raises it for any failure."""
    try:
        yield
    except Exception as error:
        if not _is_http(url):
            raise
        real = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        if _status(real) in (404, 410):
            raise FileNotFoundError(url) from None
        raise real from None


def _problem(error: Exception) -> str:
    if hasattr(error, "status") and hasattr(error, "message"):  # aiohttp's own text is a list of fields
        return f"the server answers {error.status} {error.message}"
    return first_line(error)


def _may_pass(error: Exception, url: str) -> bool:
    if isinstance(error, LASTING):
        return False
    if is_local(url):  # it may be on a network file system
        return getattr(error, "errno", None) in (errno.EIO, errno.ESTALE)
    return True


def _patience(server: str) -> float:
    """Seconds to wait for the end of an outage. A server that has never answered is more likely a wrong address."""
    if server and server in _servers_that_answered and _is_patient.get():
        return outage_seconds()
    return 0


def _report_outage(url: str, error: Exception, patience: float) -> None:
    """Once an outage, however many reads are waiting for its end. Any rank may be the one that meets it."""
    global _outage_reported_at
    if time.monotonic() > _outage_reported_at + patience:
        _outage_reported_at = time.monotonic()
        print(f"warning: {url}: {_problem(error)}; trying for {patience:.0f} s", file=sys.stderr, flush=True)


@contextmanager
def impatient() -> Iterator[None]:
    """Within this, the calling thread retries as usual, but does not wait for the end of an outage."""
    before = _is_patient.set(False)
    try:
        yield
    finally:
        _is_patient.reset(before)


def _reading(url: str, action: Callable[[AbstractFileSystem, str], T]) -> T:
    """Like `_retrying`, but a failure becomes a UserError."""
    try:
        return _retrying(url, action)
    except FileNotFoundError:
        raise UserError(f"{url} does not exist") from None
    except IsADirectoryError:
        raise UserError(f"{url} is a folder; give a file") from None
    except OSError as error:
        raise UserError(f"cannot read {url}: {error.strerror or first_line(error)}") from None


# ---------------------------------------------------------------------------------------------------------------------
# Looking


def info(url: str) -> dict[str, Any]:
    """What fsspec knows of a file or folder, such as "type" and "size". It is empty if there is nothing at `url`.

    `exists` and `is_dir` build on this, because fsspec's own versions would take an outage for a no.
    """

    def ask(fs: AbstractFileSystem, path: str) -> dict[str, Any]:
        fs.invalidate_cache(path)
        try:
            with _plain_http_errors(url):
                return fs.info(path)
        except OSError as error:
            if isinstance(error, (FileNotFoundError, NotADirectoryError)) or error.errno == errno.ENAMETOOLONG:
                return {}
            raise

    return _reading(url, ask)


def version(url: str) -> list[Any]:
    """A file's size, and then whatever else changes when it is rewritten. It is empty if there is no such file."""
    facts = info(url)
    if not facts:
        return []
    dates = [facts.get(field) for field in ("mtime", "ETag", "LastModified", "created")]
    dates += [facts[field] for field in ("etag", "generation", "last_modified", "Last-Modified") if field in facts]
    if not any(dates) and facts["size"]:  # the server tells no more than the size
        dates.append(zlib.crc32(read_bytes(url, 0, min(facts["size"], 1 << 16))))
    return [facts["size"], *dates]


def local_version(url: str) -> tuple[int, ...]:
    """Like `version` for a local file, and many times quicker."""
    try:
        facts = os.stat(locate(url).path if url.startswith(("file://", "~")) else url)
    except (OSError, ValueError):
        return ()
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def exists(url: str) -> bool:
    return bool(info(url))


def first_existing(urls: Iterable[str]) -> str:
    """The empty string if none exists."""
    for url in urls:
        if exists(url):
            return url
    return ""


def is_dir(url: str) -> bool:
    if is_local(url):
        return os.path.isdir(locate(url).path)
    return info(url).get("type") == "directory"


def names_in(url: str) -> list[str]:
    """The sorted names in a folder, hidden ones left out; empty if there is no such folder."""
    if not is_dir(url):
        return []
    paths = _reading(url, lambda fs, path: fs.ls(path, detail=False))
    names = [basename(path) for path in paths]
    return sorted(name for name in names if not name.startswith("."))


def glob(pattern: str) -> list[str]:
    paths = _reading(pattern, lambda fs, path: fs.glob(path))
    return _as_urls(sorted(paths), like=pattern)


def below(url: str) -> list[str]:
    """All files in a folder, at any depth."""

    def find(fs: AbstractFileSystem, path: str) -> list[str]:
        fs.invalidate_cache()
        return fs.find(path)

    return _as_urls(_reading(url, find), like=url)


def _as_urls(paths: list[str], like: str) -> list[str]:
    """Give fsspec's paths the scheme and the host of the URL `like`."""
    if is_local(like):
        return paths
    url = like.rstrip("/")
    own_path = locate(like).path.strip("/")
    scheme_and_host = url[: len(url) - len(own_path)]
    return [scheme_and_host + path.lstrip("/") for path in paths]


# ---------------------------------------------------------------------------------------------------------------------
# Reading


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    """A file or a range of it. Errors are retried and then end the run: data must not depend on the network."""
    in_flight = _reads_in_flight.get((url, start, end))
    if in_flight is not None:
        return in_flight.result()
    return _fetch(url, start, end)


def _fetch(url: str, start: int | None, end: int | None) -> bytes:
    def read(fs: AbstractFileSystem, path: str) -> bytes:
        try:
            return fs.cat_file(path, start=start, end=end, **_read_options(fs))
        except Exception as error:
            is_out_of_range = getattr(error, "errno", None) == errno.EINVAL or _status(error) == 416
            if is_out_of_range and not start and not fs.size(path):  # an empty file has no ranges
                return b""
            raise

    content = _reading(url, read)
    if start and end is not None and len(content) > end - start:
        raise UserError(
            f"cannot read a part of {url}: its server ignores range requests and sends the whole file. "
            "Download it, or use a server that has ranges (python -m http.server has none)"
        )
    return content if start else content[:end]


def _read_options(fs: AbstractFileSystem) -> dict[str, Any]:
    if "hdfs" in fs.protocol:
        return {"seekable": True}  # or it fails on a range that starts at 0
    if "http" in fs.protocol:
        return {"headers": {"Accept-Encoding": "identity"}}  # or the range may be one of the compressed file
    if fs.protocol == "hf":
        return {"cache_type": "none"}  # or it fetches the next 5 MiB too
    return {}


@contextmanager
def reading_ahead(ranges: Iterable[Range]) -> Iterator[None]:
    """Start all remote reads at once, for `read_bytes` to find. Then a batch waits for one round trip, not for each."""
    remote = {(url, start, end) for url, start, end in ranges if not is_local(url)}
    with ThreadPoolExecutor(READERS) as pool:
        started = {wanted: pool.submit(_fetch, *wanted) for wanted in remote}
        _reads_in_flight.update(started)
        try:
            yield
        finally:
            for wanted in remote:
                _reads_in_flight.pop(wanted).cancel()


def open_binary(url: str) -> IO[bytes]:
    if is_local(url):
        return _reading(url, lambda fs, path: fs.open(path, "rb"))
    facts = info(url)
    if not facts:
        raise UserError(f"{url} does not exist")
    if facts.get("type") != "file":
        raise UserError(f"{url} is a folder; give a file")
    size = facts["size"]
    if size is None:  # a web server need not say
        return io.BytesIO(read_bytes(url))
    return io.BufferedReader(_RemoteFile(url, size), buffer_size=min(BLOCK, size + 1))


class _RemoteFile(io.RawIOBase):
    """A file whose every read is a request of its own, and can therefore be tried again."""

    def __init__(self, url: str, size: int) -> None:
        self.url = url
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}
        self.position = origins[whence] + offset
        return self.position

    def readall(self) -> bytes:
        """In one request; the inherited method would make thousands."""
        left = max(0, self.size - self.position)
        return self.read(left) or b""

    def readinto(self, buffer: Any) -> int:
        end = min(self.size, self.position + len(buffer))
        if self.position >= end:
            return 0
        content = read_bytes(self.url, self.position, end)
        buffer[: len(content)] = content
        self.position += len(content)
        return len(content)


# ---------------------------------------------------------------------------------------------------------------------
# Writing


def require_writable(url: str) -> None:
    """Check a folder, which need not exist yet. Of a remote one, only the scheme is checked."""
    folder = Path(locate(url).path)
    if not is_local(url):
        return
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write {url}: {nearest} is not a writable folder")


@contextmanager
def writing(url: str) -> Iterator[None]:
    """Turn a failure to write `url` into a clear error."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"cannot write {url}: the disk is full. Free some space and run again") from None
        raise UserError(f"cannot write {url}: {error.strerror or first_line(error)}") from None


def write_bytes(url: str, content: bytes) -> None:
    with create(url) as file:
        file.write(content)


@contextmanager
def create(url: str) -> Iterator[IO[bytes]]:
    """Open a file that appears under its name only once it is whole, and not at all after an error."""
    target = locate(url).path
    folder = Path(target).parent if is_local(url) else cache_dir() / "uploads"
    draft = folder / _draft_name()
    with writing(url):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if is_local(url):
                os.replace(draft, target)
            else:
                _retrying(url, lambda fs, path: _upload(fs, draft, path))
        finally:
            draft.unlink(missing_ok=True)


def _draft_name() -> str:
    return f".{uuid.uuid4().hex}.part"


def _upload(fs: AbstractFileSystem, draft: Path, path: str) -> None:
    if _is_object_store(fs):  # it has no folders, and shows an object only when that is whole
        fs.put_file(str(draft), path)
        return
    folder, _, _ = path.rpartition("/")
    remote_draft = f"{folder}/.{draft.name}"
    fs.makedirs(folder, exist_ok=True)
    fs.put_file(str(draft), remote_draft)
    fs.mv(remote_draft, path)


@contextmanager
def create_folder(folder: Path) -> Iterator[Path]:
    """Fill a local folder that appears whole, or mend one that is not. Processes that race must write the same."""
    draft = folder.with_name(_draft_name())
    with writing(str(folder)):
        draft.mkdir(parents=True)
        try:
            yield draft
            sizes = {str(path.relative_to(draft)): path.stat().st_size for path in draft.rglob("*") if path.is_file()}
            (draft / CONTENTS).write_text(json.dumps(sizes))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
                if not is_whole(folder):
                    _move_into(folder, draft, [CONTENTS, *sizes])  # the list first: it tells if we are killed
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _move_into(folder: Path, draft: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(draft / name, folder / name)


def is_whole(folder: Path) -> bool:
    """Whether a folder of `create_folder` has all its files. The cleaner of a scratch disk leaves empty folders."""
    if not (folder / CONTENTS).exists():  # release 0.1.0 wrote no list
        return folder.is_dir() and all(subfolders or names for _, subfolders, names in os.walk(folder))
    try:
        sizes = json.loads((folder / CONTENTS).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def move(url: str, target: str) -> None:
    """Give a file or a folder another name in the same storage."""
    with writing(target):
        if is_local(url):
            Path(locate(target).path).parent.mkdir(parents=True, exist_ok=True)
            os.rename(locate(url).path, locate(target).path)
        elif _is_object_store(locate(url).fs) and is_dir(url):  # it has no folders to rename
            for name in names_in(url):
                move(join(url, name), join(target, name))
        else:
            _retrying(url, lambda fs, path: _rename(fs, path, locate(target).path))


def _rename(fs: AbstractFileSystem, path: str, target: str) -> None:
    if not _is_object_store(fs):
        fs.makedirs(target.rpartition("/")[0], exist_ok=True)
    fs.mv(path, target, recursive=fs.isdir(path))


def remove(url: str) -> None:
    """Delete a file or folder if it is there. The name is taken literally, never as a pattern."""
    if is_local(url) and is_dir(url):
        shutil.rmtree(locate(url).path)
    elif exists(url):
        doomed = below(url) if is_dir(url) else [url]
        for file in doomed:
            with suppress(FileNotFoundError):
                _retrying(file, lambda fs, path: fs.rm_file(path))
