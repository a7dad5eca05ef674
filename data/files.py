"""Storage: one set of calls for local paths and fsspec URLs, and the local cache."""

from __future__ import annotations

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from .errors import UserError, first_line

RETRY_DELAYS = (0.5, 2.0, 8.0)  # seconds before each further try of a read that failed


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
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot open {url}: {first_line(error)}") from None


def join(url: str, *names: str) -> str:
    return "/".join([url.rstrip("/"), *names])


def basename(url: str) -> str:
    return url.rstrip("/").rpartition("/")[2]


def exists(url: str) -> bool:
    fs, path = locate(url)
    fs.invalidate_cache(path)
    return bool(fs.exists(path))


def is_dir(url: str) -> bool:
    fs, path = locate(url)
    return bool(fs.isdir(path))


def require_writable(url: str) -> None:
    """For a local folder, which need not exist yet. A URL is checked only for its scheme."""
    folder = Path(locate(url)[1])
    if is_local(url):
        nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"cannot write {url}: {nearest} is not a writable folder")


def names_in(url: str) -> list[str]:
    """The sorted names in a folder, hidden ones left out; empty if there is no such folder."""
    fs, path = locate(url)
    fs.invalidate_cache(path)
    names = map(basename, fs.ls(path, detail=False)) if fs.isdir(path) else ()
    return sorted(name for name in names if not name.startswith("."))


def remove(url: str) -> None:
    """Delete a file or folder if it is there. The name is taken literally, never as a pattern."""
    fs, path = locate(url)
    if is_local(url) and os.path.isdir(path):
        shutil.rmtree(path)
    elif exists(url):
        for file in fs.find(path):
            fs.rm_file(file)


def open_binary(url: str) -> IO[bytes]:
    fs, path = locate(url)
    try:
        return fs.open(path, "rb")
    except FileNotFoundError:
        raise UserError(f"{url} does not exist") from None
    except IsADirectoryError:
        raise UserError(f"{url} is a folder; give a file") from None
    except OSError as error:
        raise UserError(f"cannot read {url}: {first_line(error)}") from None


def read_bytes(url: str, start: int | None = None, end: int | None = None) -> bytes:
    """A file or a range of it. Errors are retried and then end the run: data must not depend on the network."""
    delays = list(RETRY_DELAYS)
    while True:
        fs, path = locate(url)
        try:
            return fs.cat_file(path, start=start, end=end)
        except OSError as error:
            if not delays or isinstance(error, (FileNotFoundError, IsADirectoryError, PermissionError)):
                raise UserError(f"cannot read {url}: {error.strerror or first_line(error)}") from None
            time.sleep(delays.pop(0))


@contextmanager
def writing(url: str) -> Iterator[None]:
    """Turn a failure to write `url` into a clear error."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"cannot write {url}: the disk is full. Free some space and run again") from None
        raise UserError(f"cannot write {url}: {error.strerror or first_line(error)}") from None


@contextmanager
def create(url: str) -> Iterator[IO[bytes]]:
    """Open a file that appears under its name only once it is whole, and not at all after an error."""
    fs, path = locate(url)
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
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                fs.put_file(str(draft), path)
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
