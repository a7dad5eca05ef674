"""The checkpoint folder: safetensors in parts, then meta.json with their hashes.

    <run>/checkpoints/step_00000400/model-000.safetensors, optimizer-000.safetensors, meta.json

A folder is committed, and counts, only once its meta.json is there. Nothing has to be renamed, so object stores work.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

from ..console import say
from ..errors import UserError
from ..formats import files, text
from ..formats.fingerprints import Fingerprint

FORMAT_VERSION = 1
PART_BYTES = 512 << 20  # a part is closed once it holds this much, which bounds the writer's memory

_found_damaged: set[str] = set()  # folders that pruning must not count as checkpoints to fall back on


class Damaged(UserError):
    """The folder was committed, but is no longer what was written."""


# ---------------------------------------------------------------------------------------------------------------------
# Finding


def folder_for(run: str, step: int) -> str:
    return files.join(run, "checkpoints", f"step_{step:08d}")


def _step_of(folder: str) -> int:
    _, _, digits = folder.rpartition("_")
    return int(digits)


def in_run(run: str) -> list[str]:
    """Every checkpoint folder of a run, newest first, unfinished ones included."""
    parent = files.join(run, "checkpoints")
    folders = [files.join(parent, name) for name in files.names_in(parent) if re.fullmatch(r"step_\d+", name)]
    return sorted(folders, key=_step_of, reverse=True)


def is_committed(folder: str) -> bool:
    return files.exists(files.join(folder, "meta.json"))


def committed(path: str) -> list[str]:
    """The checkpoints that a path stands for, newest first. It is a run's folder or one checkpoint."""
    if is_committed(path):
        return [path]
    return [folder for folder in in_run(path) if is_committed(folder)]


def newest_sound(path: str, weights_only: bool = False) -> tuple[str, dict[str, Any]] | None:
    """The folder and the meta.json of the newest undamaged checkpoint that `path` holds or is."""
    folders = committed(path)
    for folder in folders:
        try:
            return folder, verify(folder, weights_only)
        except Damaged as damage:
            _found_damaged.add(folder)
            say(f"warning: {damage}")
    if folders:
        hint = "" if weights_only else ". If only the optimizer's files are gone, give it to --init for a new run"
        raise UserError(f"every checkpoint in {path} is damaged; restore one, or start anew elsewhere{hint}")
    return None


# ---------------------------------------------------------------------------------------------------------------------
# Writing


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hash_of_meta(meta: dict[str, Any]) -> str:
    return _hash(json.dumps(meta, sort_keys=True).encode())


def write(folder: str, groups: Mapping[str, Iterable[tuple[str, Tensor]]], meta: dict[str, Any]) -> None:
    """Write each group of named tensors as `<group>-000.safetensors` and on, then commit."""
    remove(folder)
    _found_damaged.discard(folder)
    hashes = {}
    for group, tensors in groups.items():
        for number, part in enumerate(_parts(tensors)):
            name = f"{group}-{number:03d}.safetensors"
            hashes[name] = _write_part(files.join(folder, name), part)
            part.clear()  # frees its tensors before the next part is gathered
    meta = {"format_version": FORMAT_VERSION, **meta, "files": hashes}
    text.write_json(files.join(folder, "meta.json"), {**meta, "sha256": _hash_of_meta(meta)})


def _parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part = {}
    size = 0
    for name, tensor in tensors:
        part[name] = tensor.detach().cpu().contiguous()
        size += tensor.numel() * tensor.element_size()
        if size >= PART_BYTES:
            yield part
            part = {}
            size = 0
    if part:
        yield part


def _write_part(url: str, part: dict[str, Tensor]) -> str:
    """Returns the file's hash."""
    content = safetensors.torch.save(part)
    files.write_bytes(url, content)
    return _hash(content)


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


def verify(folder: str, weights_only: bool = False) -> dict[str, Any]:
    """The checkpoint's meta.json, once every file, or every file of the model, has matched its hash."""
    meta = read_meta(folder)
    for name, expected in meta["files"].items():
        if weights_only and not name.startswith("model-"):
            continue
        url = files.join(folder, name)
        if not files.exists(url):
            raise Damaged(f"{folder} is damaged: {name} is missing")
        if _hash(files.read_bytes(url)) != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its hash")
    return meta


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


def read(folder: str, group: str) -> Iterator[tuple[str, Tensor]]:
    """The named tensors of the group "model" or "optimizer", loaded one part at a time."""
    for name in read_meta(folder)["files"]:
        if name.startswith(f"{group}-"):
            url = files.join(folder, name)
            yield from safetensors.torch.load(files.read_bytes(url)).items()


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
        is_milestone = milestone and _step_of(folder) % milestone == 0
        if is_committed(folder) and (is_recent or is_milestone):
            kept += 1
        else:
            remove(folder)


def remove_later(run: str, step: int) -> None:
    for folder in in_run(run):
        if _step_of(folder) > step:
            remove(folder)
