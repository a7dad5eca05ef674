"""The file that --mode predict or embed writes: whose it is, and how far a command has come with it.

    captions.jsonl.partial/     while the work goes on: command.json, and the rows so far in numbered parts
    captions.jsonl              appears whole at the end
    .captions.jsonl.json        then says which command wrote it

Nothing is appended or renamed, so object stores work.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import UserError, some
from ..formats import files, text
from . import writers
from .writers import Row

PART = re.compile(r"(\d+)-(\d+)\.jsonl")  # the first row, and the one after the last
IN_FOLDER = re.compile(rf"{PART.pattern}|command\.json|finishing")  # a folder with other files is somebody else's
PART_BYTES = 32 << 20  # a part is written once this much is waiting
LEAST_WAIT = 0.5  # seconds between two parts. The wait grows with the time spent, of which a kill loses LOST_SHARE
LONGEST_WAIT = 60.0
LOST_SHARE = 0.02


class Output:
    """`command` holds, by name, all that decides the rows. Only one rank uses this."""

    def __init__(self, url: str, command: Mapping[str, Any], has_embeddings: bool = False) -> None:
        self.url = url
        self.command = json.loads(json.dumps(command))  # as it is stored
        self.has_embeddings = has_embeddings
        self.targets = [url, writers.list_beside(url)] if has_embeddings else [url]
        self.folder = f"{url}.partial"
        self.command_file = files.join(self.folder, "command.json")
        self.finishing_file = files.join(self.folder, "finishing")  # says that a file at `url` may be this command's
        self.count = 0  # rows in the parts
        self.waiting: list[bytes] = []
        self.waiting_bytes = 0
        self.began_at = self.saved_at = time.monotonic()

    # Whose it is

    def objection(self) -> str:
        """Why this command may not write here; empty if it may."""
        is_a_file = files.info(self.folder).get("type") == "file"
        if is_a_file or not all(map(IN_FOLDER.fullmatch, files.names_in(self.folder))):
            return f"{self.folder} is needed for the unfinished work; move it, or name another file"
        begun_by = _read(self.command_file)
        if self._parts() and begun_by != self.command:
            other = self._differences(begun_by)
            return f"{self.folder} holds the unfinished work of a command with {other}; delete it, or name another file"
        present = [url for url in self.targets if files.info(url).get("size")]
        if not present or (begun_by == self.command and files.exists(self.finishing_file)):
            return ""
        record = _read(record_of(self.url))
        if not set(map(_hash, present)) <= set(record.get("sha256", [])):
            return f"{present[0]} exists, and is not this command's result; delete it, or name another file"
        if record["command"] != self.command:
            other = self._differences(record["command"])
            return f"{self.url} was written by a command with {other}; delete it, or name another file"
        return ""

    def _differences(self, theirs: Mapping[str, Any]) -> str:
        names = [name for name in {**self.command, **theirs} if theirs.get(name) != self.command.get(name)]
        return f"other {some(names, 3)}"

    def is_done(self) -> bool:
        """Ask only if there is no objection."""
        return not self._parts() and all(files.info(url).get("size") for url in self.targets)

    # The work

    def begin(self) -> int:
        """Returns how many rows an earlier start has left."""
        parts = self._parts()
        self.count = parts[-1][1] if parts else 0
        if not parts:
            self.discard()
        text.write_json(self.command_file, self.command)
        return self.count

    def _parts(self) -> list[tuple[str, int]]:
        """The file and the end of each part, for as long as they follow each other."""
        parts: list[tuple[str, int]] = []
        end = 0
        for name in files.names_in(self.folder):
            numbers = PART.fullmatch(name)
            if numbers and int(numbers[1]) == end:
                end = int(numbers[2])
                parts.append((files.join(self.folder, name), end))
        return parts

    def add(self, rows: Sequence[Row]) -> None:
        lines = list(map(writers.json_line, rows))
        self.waiting += lines
        self.waiting_bytes += sum(map(len, lines))
        now = time.monotonic()
        wait = min(max(LEAST_WAIT, LOST_SHARE * (now - self.began_at)), LONGEST_WAIT)
        if now >= self.saved_at + wait or self.waiting_bytes > PART_BYTES:
            self.save()

    def save(self) -> None:
        if _read(self.command_file) != self.command:
            raise UserError(f"{self.folder} has been deleted, or taken over by another command; start this one again")
        if self.waiting:
            end = self.count + len(self.waiting)
            files.write_bytes(files.join(self.folder, f"{self.count:012d}-{end:012d}.jsonl"), b"".join(self.waiting))
            self.count = end
        self.waiting = []
        self.waiting_bytes = 0
        self.saved_at = time.monotonic()

    def rows(self) -> Iterator[Row]:
        for url, _ in self._parts():
            yield from map(json.loads, files.read_bytes(url).splitlines())

    def finish(self) -> None:
        """Put the file together from the saved parts."""
        objection = self.objection()  # a file may have come meanwhile
        if objection:
            raise UserError(objection)
        if [end for _, end in self._parts()[-1:]] != [self.count]:
            raise UserError(f"some of the rows in {self.folder} are gone; start the command again")
        files.write_bytes(self.finishing_file, b"")
        write: Callable[..., None] = writers.write_embeddings if self.has_embeddings else writers.write_rows
        write(self.url, self.rows)
        text.write_json(record_of(self.url), {"command": self.command, "sha256": list(map(_hash, self.targets))})
        self.discard()

    def discard(self) -> None:
        """The first part goes first: what a kill leaves of the others then counts for nothing."""
        with files.writing(self.folder):
            for url, _ in self._parts():
                files.remove(url)
            files.remove(self.folder)


def record_of(url: str) -> str:
    folder, slash, name = url.rpartition("/")
    return f"{folder}{slash}.{name}.json"


def require_possible(url: str, has_embeddings: bool) -> None:
    """What can be checked before a model is built."""
    if has_embeddings and files.extension(url) != "safetensors":
        raise UserError(f"embeddings are written as safetensors; end the name {url} in .safetensors")
    if not has_embeddings:
        writers.require_known(url)
    if url.endswith("/") or url.startswith("/dev/std") or files.info(url).get("type", "file") != "file":
        raise UserError(f"{url} is not a file; give a file's name, such as predictions.jsonl")
    files.require_writable(f"{url}.partial")
    is_ours = files.exists(record_of(url)) or files.exists(f"{url}.partial")
    if files.info(url).get("size") and not is_ours:
        raise UserError(f"{url} exists, and is not this command's result; delete it, or name another file")


def _read(url: str) -> dict[str, Any]:
    return text.read_json(url) if files.exists(url) else {}


def _hash(url: str) -> str:
    digest = hashlib.sha256()
    with files.open_binary(url) as file:
        for block in iter(functools.partial(file.read, files.BLOCK), b""):
            digest.update(block)
    return digest.hexdigest()
