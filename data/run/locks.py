"""One live run in a folder at a time.

The owner keeps rewriting a small file, LOCK. Whoever finds that file watches it: if it changes, the owner is alive, and
if it does not, the owner was killed. That needs no locks from the file system and no agreement between clocks.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..formats import files

BEAT = 3.0  # seconds between two signs of life
PATIENCE = 30.0  # seconds without a sign of life before the owner counts as dead


@contextmanager
def hold(folder: str) -> Iterator[None]:
    """Own a run's folder within `with`. Raises a UserError if a live run owns it."""
    lock = _Lock(folder)
    lock.take()
    heart = threading.Thread(target=lock.keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        lock.released.set()
        heart.join(PATIENCE)  # a write that is under way would bring the file back
        lock.remove()


class _Lock:
    def __init__(self, folder: str) -> None:
        self.folder = folder  # as the user wrote it
        self.is_local = files.is_local(folder)
        self.place = files.locate(folder).path if self.is_local else folder
        self.url = files.join(self.place, "LOCK")
        self.new_folders = _missing_folders(Path(self.place)) if self.is_local else []
        self.token = uuid.uuid4().hex
        self.owner = {
            "machine": _machine(),
            "pid": os.getpid(),
            "job": os.environ.get("SLURM_JOB_ID"),
            "token": self.token,
        }
        self.beats = 0
        self.released = threading.Event()

    def take(self) -> None:
        _wait_for_owner(self.url)
        with files.writing(self.url):
            if self.is_local:
                os.makedirs(self.place, exist_ok=True)
            self.beat()

    def beat(self) -> None:
        content = json.dumps({**self.owner, "beat": self.beats}).encode()
        self.beats += 1
        if not self.is_local:
            files.write_bytes(self.url, content)
            return
        descriptor = os.open(self.url, os.O_WRONLY | os.O_CREAT, 0o666)  # in place, which even a full disk allows
        with open(descriptor, "wb") as file:
            file.write(content)
            file.truncate()

    def keep_beating(self) -> None:
        while not self.released.wait(BEAT):
            with suppress(OSError, UserError), files.impatient():  # the next beat tries again
                owner = _read_owner(self.url)
                if owner and owner["token"] != self.token:  # two started at once, or this one was frozen for a while
                    message = f"error: another run has taken over {self.folder}; this one ends"
                    print(message, file=sys.stderr, flush=True)
                    os._exit(1)
                self.beat()

    def remove(self) -> None:
        with suppress(OSError, UserError), files.impatient():
            files.remove(self.url)
            for folder in self.new_folders:  # only if empty: a run that never started leaves nothing behind
                folder.rmdir()


def _missing_folders(folder: Path) -> list[Path]:
    """Those that making `folder` will create, innermost first."""
    return [path for path in (folder, *folder.parents) if not path.exists()]


def _read_owner(url: str) -> dict[str, Any] | None:
    """The lock file's content. It is None if there is no file, and empty if the file is just being written."""
    is_plain_path = "://" not in url
    try:
        content = Path(url).read_bytes() if is_plain_path else files.read_bytes(url)
        return json.loads(content)
    except ValueError:
        return {}
    except (OSError, UserError):
        if not is_plain_path and files.exists(url):
            raise
        return None


def _wait_for_owner(url: str) -> None:
    """Return once the lock is free or its owner counts as dead."""
    first_seen = _read_owner(url)
    deadline = time.monotonic() + PATIENCE
    while first_seen is not None and not _is_gone(first_seen) and time.monotonic() < deadline:
        time.sleep(0.2)
        owner = _read_owner(url)
        if owner is None:
            return
        if not first_seen:
            first_seen = owner
        elif owner and owner != first_seen:
            folder, _, _ = url.rpartition("/")
            raise UserError(
                f"--out_dir: {folder} is in use by a live run ({_name_of(owner)}); stop that one, or use another folder"
            )


def _name_of(owner: dict[str, Any]) -> str:
    if owner["job"]:
        return f"Slurm job {owner['job']}"
    host, *_ = owner["machine"].split()
    return f"process {owner['pid']} on {host}"


def _machine() -> str:
    """The host and, on Linux, the container. Two processes for which this is equal can look each other up by pid."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _is_gone(owner: dict[str, Any]) -> bool:
    """Whether the owner has certainly ended. That can be told only on its own machine."""
    if owner.get("machine") != _machine():
        return False
    with suppress(OSError):
        status = Path(f"/proc/{owner['pid']}/stat").read_text()  # pid (name) state ...
        _, _, state = status.rpartition(") ")
        return state.startswith("Z")  # a zombie: killed, and not yet reaped
    try:
        os.kill(owner["pid"], 0)  # signal 0 only asks whether the process exists
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
