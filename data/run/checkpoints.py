"""The checkpoint folder: each rank's share as safetensors, then meta.json with their hashes.

    <run>/checkpoints/step_00000400/model-000.safetensors, model-001.safetensors, ..., optimizer-000.safetensors, ...

The number is the rank's; a large share goes on in model-000-1.safetensors. A tensor stands under its name or, where the
ranks hold some rows each, under keys like `wte.weight[0:12565]`. Format 1 is the same with whole tensors only.
A folder is committed, and counts, only once its meta.json is there. Nothing has to be renamed, so object stores work.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from ..console import say
from ..errors import UserError
from ..formats import deferred, files, tensorfiles, text
from ..formats.fingerprints import Fingerprint
from ..formats.tensorfiles import Stored

FORMAT_VERSION = 2
PART_BYTES = 512 << 20  # a file is closed once it holds this much, which bounds the memory of a save that is waited for
ROWS_KEY = re.compile(r"(.*)\[(\d+):\d+\]")

_found_damaged: set[str] = set()  # folders that pruning must not count as checkpoints to fall back on


class Damaged(UserError):
    """The folder was committed, but is no longer what was written."""


# ---------------------------------------------------------------------------------------------------------------------
# Finding


def folder_for(run: str, step: int) -> str:
    return files.join(run, "checkpoints", f"step_{step:08d}")


def step_of(folder: str) -> int:
    _, _, digits = folder.rpartition("_")
    return int(digits)


def in_run(run: str) -> list[str]:
    """Every checkpoint folder of a run, newest first, unfinished ones included."""
    parent = files.join(run, "checkpoints")
    folders = [files.join(parent, name) for name in files.names_in(parent) if re.fullmatch(r"step_\d+", name)]
    return sorted(folders, key=step_of, reverse=True)


def is_committed(folder: str) -> bool:
    return files.exists(files.join(folder, "meta.json"))


def committed(path: str) -> list[str]:
    """The checkpoints that a path stands for, newest first. It is a run's folder or one checkpoint."""
    if is_committed(path):
        return [path]
    return [folder for folder in in_run(path) if is_committed(folder)]


def newest_sound(
    folders: list[str], path: str, check: Callable[[str], dict[str, Any]], weights_only: bool
) -> tuple[str, dict[str, Any]] | None:
    """The first of the `committed` folders of `path` that is undamaged, and its meta.json, which `check` returns."""
    for folder in folders:
        try:
            return folder, check(folder)
        except Damaged as damage:
            _found_damaged.add(folder)
            say(f"warning: {damage}")
    if folders:
        hint = "" if weights_only else ". If only the optimizer's files are gone, give it to --init for a new run"
        raise UserError(f"every checkpoint in {path} is damaged; restore one, or start anew elsewhere{hint}")
    return None


# ---------------------------------------------------------------------------------------------------------------------
# Writing


def _hash_of_meta(meta: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(meta, sort_keys=True).encode()).hexdigest()


def write(folder: str, groups: Mapping[str, Iterable[tuple[str, Tensor]]], meta: dict[str, Any]) -> None:
    """A whole checkpoint, from one process: each group of named tensors as `<group>-000.safetensors` and on."""
    begin(folder)
    commit(folder, write_share(folder, packed(groups, rank=0)), meta)


def begin(folder: str) -> None:
    """Once, before any rank writes."""
    remove(folder)
    _found_damaged.discard(folder)
    if files.is_local(folder):
        with files.writing(folder):
            Path(files.locate(folder).path).mkdir(parents=True)


def key_of_rows(name: str, rows: range) -> str:
    return f"{name}[{rows.start}:{rows.stop}]"


def packed(groups: Mapping[str, Iterable[tuple[str, Tensor]]], rank: int) -> Iterator[tuple[str, memoryview]]:
    """The name and the content of each file of a rank's share. The content is a copy, which training cannot change."""
    for group, tensors in groups.items():
        for number, part in enumerate(_parts(tensors)):
            stem = f"{group}-{rank:03d}-{number}" if number else f"{group}-{rank:03d}"
            yield f"{stem}.safetensors", tensorfiles.pack(part)


def _parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part = {}
    size = 0
    for name, tensor in tensors:
        part[name] = tensor
        size += tensorfiles.size_of(tensor)
        if size >= PART_BYTES:
            yield part
            part = {}
            size = 0
    if part:
        yield part


def write_share(folder: str, share: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Write what `packed` gives. Returns each file's hash."""
    hashes = {}
    for name, content in share:
        files.write_bytes(files.join(folder, name), content)
        hashes[name] = hashlib.sha256(content).hexdigest()
        del content  # before the next is packed
    return hashes


def commit(folder: str, hashes: Mapping[str, str], meta: dict[str, Any]) -> None:
    """Once, when the files of all ranks are written."""
    for name in hashes if files.is_local(folder) else ():
        if not files.exists(files.join(folder, name)):
            raise UserError(f"{name} has not arrived in {folder}. Give an --out_dir that all machines share")
    meta = {**meta, "format_version": FORMAT_VERSION, "files": dict(hashes)}
    text.write_json(files.join(folder, "meta.json"), {**meta, "sha256": _hash_of_meta(meta)})


# ---------------------------------------------------------------------------------------------------------------------
# Reading


def read_meta(folder: str) -> dict[str, Any]:
    try:
        meta = json.loads(files.read_bytes(files.join(folder, "meta.json")))
        version = int(meta["format_version"])
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{folder} is damaged: meta.json cannot be read") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}, newer than this code reads; update nanorecipes")
    expected = meta.pop("sha256", None)
    if _hash_of_meta(meta) != expected:
        raise Damaged(f"{folder} is damaged: meta.json has changed")
    return meta


def verify(folder: str, weights_only: bool = False, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
    """The checkpoint's meta.json, once every file, or every file of the model, has matched its hash.

    Each of several `ranks` checks a share: in a run that goes on as it was, the files that it wrote and will read.
    """
    meta = read_meta(folder)
    groups = ["model"] if weights_only else sorted({name.partition("-")[0] for name in meta["files"]})
    for group in groups:
        names = _files_of(meta, group)
        for name in names[len(names) * rank // ranks : len(names) * (rank + 1) // ranks]:
            url = files.join(folder, name)
            if not files.exists(url):
                raise Damaged(f"{folder} is damaged: {name} is missing")
            if _hash_of_file(url) != meta["files"][name]:
                raise Damaged(f"{folder} is damaged: {name} does not match its hash")
    return meta


def _files_of(meta: dict[str, Any], group: str) -> list[str]:
    return [name for name in meta["files"] if name.startswith(f"{group}-")]


def _hash_of_file(url: str) -> str:
    digest = hashlib.sha256()
    with files.open_binary(url) as file:
        while block := file.read(files.BLOCK):
            digest.update(block)
    return digest.hexdigest()


def require_same(folder: str, meta: dict[str, Any], identity: Mapping[str, Any]) -> None:
    """`identity` holds, by flag, what may not change within a run. A flag that the checkpoint does not know passes."""
    then = meta["identity"]
    now = json.loads(json.dumps(identity))  # as it would be stored: tuples become lists
    for name, value in identity.items():
        if isinstance(value, Fingerprint) and then.get(name) == value.former:
            del now[name]
    changed = [name for name in now if name in then and then[name] != now[name]]
    if changed:
        changes = "; ".join(f"--{name} was {then[name]!r}, now {now[name]!r}" for name in changed)
        raise UserError(
            f"{folder} was made with other settings: {changes}.\n"
            "Restore them, or start a new run with another --out_dir (and --init to keep the weights)"
        )


def listed(folder: str, group: str) -> dict[str, Stored]:
    """The tensors of the group "model" or "optimizer", whatever the ranks that wrote them. Only headers are read."""
    urls = [files.join(folder, name) for name in _files_of(read_meta(folder), group)]
    pieces: dict[str, dict[int, Stored]] = {}  # by name and first row
    with ThreadPoolExecutor(files.READERS) as pool:
        for tensors in pool.map(tensorfiles.listed, urls):
            for key, piece in tensors.items():
                match = ROWS_KEY.fullmatch(key)
                name, first_row = match.groups() if match else (key, 0)
                pieces.setdefault(name, {})[int(first_row)] = piece
    return {name: _joined([by_row[row] for row in sorted(by_row)]) for name, by_row in pieces.items()}


def _joined(pieces: list[Stored]) -> Stored:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    rows = sum(piece.shape[0] for piece in pieces)
    return Stored(first.dtype, (rows, *first.shape[1:]), [extent for piece in pieces for extent in piece.extents])


def read(folder: str, group: str) -> Iterator[tuple[str, Tensor]]:
    """The whole tensors of the group "model" or "optimizer", by name, loaded one at a time."""
    for name, stored in listed(folder, group).items():
        yield name, deferred.of(stored)


# ---------------------------------------------------------------------------------------------------------------------
# Removing


def remove(folder: str) -> None:
    with files.writing(folder):
        files.remove(files.join(folder, "meta.json"))  # first, so that a half-deleted folder does not count
        files.remove(folder)


def prune(run: str, step: int, keep: int, milestone: int = 0) -> None:
    """After saving `step`, remove older folders: unfinished ones, and all checkpoints but the newest `keep`.

    A `keep` of 0 keeps every checkpoint. Those whose step is a multiple of `milestone` always stay.
    """
    folders = in_run(run)
    just_saved = folders.index(folder_for(run, step))
    kept = 0
    for folder in folders[just_saved:]:
        is_recent = keep == 0 or (kept < keep and folder not in _found_damaged)
        is_milestone = milestone and step_of(folder) % milestone == 0
        if is_committed(folder) and (is_recent or is_milestone):
            kept += 1
        else:
            remove(folder)


def remove_later(run: str, step: int) -> None:
    for folder in in_run(run):
        if step_of(folder) > step:
            remove(folder)
