"""One live run in a folder at a time.

The owner keeps rewriting a small file. Whoever finds that file watches it: if it changes, the owner is alive, and if
it does not, the owner was killed. That needs no locks from the file system and no agreement between clocks.
"""

from __future__ import annotations

import itertools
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

BEAT, PATIENCE = 3.0, 30.0  # seconds between two signs of life, and without any before the owner counts as dead


def _read(url: str) -> dict[str, Any] | None:
    try:
        return json.loads(Path(url).read_bytes() if "://" not in url else files.read_bytes(url))
    except ValueError:  # caught in the middle of a write
        return {}
    except (OSError, UserError):
        if "://" in url and files.exists(url):
            raise
        return None


def _machine() -> str:
    """Processes that share this can see each other."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _is_gone(owner: dict[str, Any]) -> bool:
    if owner.get("machine") != _machine():
        return False
    with suppress(OSError):  # killed, and not yet reaped
        return Path(f"/proc/{owner['pid']}/stat").read_text().rpartition(") ")[2].startswith("Z")
    try:
        os.kill(owner["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _wait_for_owner(url: str) -> None:
    first, deadline = _read(url), time.monotonic() + PATIENCE
    while first is not None and not _is_gone(first) and time.monotonic() < deadline:
        time.sleep(0.2)
        now = _read(url)
        if now and first and now != first:
            who = f"Slurm job {now['job']}" if now["job"] else f"process {now['pid']} on {now['machine'].split()[0]}"
            raise UserError(
                f"--out_dir: {url[:-5]} is in use by a live run ({who}); stop that one, or use another folder"
            )
        first = now if now is None or not first else first


@contextmanager
def hold(folder: str) -> Iterator[None]:
    is_local, token = files.is_local(folder), uuid.uuid4().hex
    place = files.locate(folder)[1] if is_local else folder
    url = files.join(place, "LOCK")
    made = [p for p in (Path(place), *Path(place).parents) if is_local and not p.exists()]
    owner = {"machine": _machine(), "pid": os.getpid(), "job": os.environ.get("SLURM_JOB_ID"), "token": token}
    released, beats = threading.Event(), itertools.count()

    def beat() -> None:
        content = json.dumps({**owner, "beat": next(beats)}).encode()
        if not is_local:
            return files.write_bytes(url, content)
        with open(os.open(url, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:  # in place, so a full disk allows it
            file.write(content)
            file.truncate()

    def stay_alive() -> None:
        while not released.wait(BEAT):
            with suppress(OSError, UserError), files.impatient():  # the next beat tries again
                if (_read(url) or owner)["token"] != token:  # two started at once, or this one was frozen for a while
                    print(f"error: another run has taken over {folder}; this one ends", file=sys.stderr, flush=True)
                    os._exit(1)
                beat()

    _wait_for_owner(url)
    with files.writing(url):
        if is_local:
            os.makedirs(place, exist_ok=True)
        beat()
    thread = threading.Thread(target=stay_alive, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join(PATIENCE)  # a write that is under way would bring the file back
        with suppress(OSError, UserError), files.impatient():
            files.remove(url)
            for empty in made:  # a run that never started leaves nothing behind
                empty.rmdir()
