"""The checkpoint folder: safetensors in parts, then meta.json with their hashes.

A folder counts only once its meta.json is there, so nothing has to be renamed and object stores work too.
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

FORMAT_VERSION = 1
PART_BYTES = 512 << 20  # a part is closed once it holds this much, which bounds the writer's memory


class Damaged(UserError):
    """The folder was committed, but is no longer what was written."""


def folder_for(run: str, step: int) -> str:
    return files.join(run, "checkpoints", f"step_{step:08d}")


def in_run(run: str) -> list[str]:
    """Every checkpoint folder of a run, newest first, unfinished ones included."""
    names = [name for name in files.names_in(files.join(run, "checkpoints")) if re.fullmatch(r"step_\d+", name)]
    return [files.join(run, "checkpoints", name) for name in sorted(names, key=lambda name: -int(name[5:]))]


def is_committed(folder: str) -> bool:
    return files.exists(files.join(folder, "meta.json"))


def committed(path: str) -> list[str]:
    """The checkpoints that a path stands for, newest first: it is a run's folder or one checkpoint."""
    return [path] if is_committed(path) else [folder for folder in in_run(path) if is_committed(folder)]


def _digest(meta: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(meta, sort_keys=True).encode()).hexdigest()


def write(folder: str, groups: Mapping[str, Iterable[tuple[str, Tensor]]], meta: dict[str, Any]) -> None:
    """Write each group of named tensors as `<group>-000.safetensors` and on, then commit."""
    remove(folder)
    hashes = {}
    for group, tensors in groups.items():
        for number, part in enumerate(_parts(tensors)):
            name, content = f"{group}-{number:03d}.safetensors", safetensors.torch.save(part)
            files.write_bytes(files.join(folder, name), content)
            hashes[name] = hashlib.sha256(content).hexdigest()
            del content
            part.clear()
    meta = {"format_version": FORMAT_VERSION, **meta, "files": hashes}
    text.write_json(files.join(folder, "meta.json"), {**meta, "sha256": _digest(meta)})


def _parts(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part, size = {}, 0
    for name, tensor in tensors:
        part[name] = tensor.detach().cpu().contiguous()
        size += tensor.numel() * tensor.element_size()
        if size >= PART_BYTES:
            yield part
            part, size = {}, 0
    if part:
        yield part


def read_meta(folder: str) -> dict[str, Any]:
    try:
        meta = json.loads(files.read_bytes(files.join(folder, "meta.json")))
        version = int(meta["format_version"])
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{folder} is damaged: meta.json cannot be read") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}, newer than this code reads; update nanorecipes")
    if meta.pop("sha256", None) != _digest(meta):
        raise Damaged(f"{folder} is damaged: meta.json has changed")
    return meta


def verify(folder: str) -> dict[str, Any]:
    """The checkpoint's meta.json, once every file has matched its hash."""
    meta = read_meta(folder)
    for name, expected in meta["files"].items():
        url = files.join(folder, name)
        if not files.exists(url):
            raise Damaged(f"{folder} is damaged: {name} is missing")
        if hashlib.sha256(files.read_bytes(url)).hexdigest() != expected:
            raise Damaged(f"{folder} is damaged: {name} does not match its hash")
    return meta


def newest_sound(path: str) -> tuple[str, dict[str, Any]] | None:
    """(folder, meta.json) of the newest undamaged checkpoint that `path` holds or is."""
    folders = committed(path)
    for folder in folders:
        try:
            return folder, verify(folder)
        except Damaged as damage:
            say(f"warning: {damage}")
    if folders:
        raise UserError(f"every checkpoint in {path} is damaged; restore one, or delete them to start anew")
    return None


def require_same(folder: str, meta: dict[str, Any], identity: Mapping[str, Any]) -> None:
    """`identity` holds, by flag, what may not change within a run. Flags that the checkpoint predates pass."""
    then = meta["identity"]
    now = json.loads(json.dumps(identity))
    changed = [name for name in now if name in then and then[name] != now[name]]
    if changed:
        changes = "; ".join(f"--{name} was {then[name]!r}, now {now[name]!r}" for name in changed)
        raise UserError(
            f"{folder} was made with other settings: {changes}.\n"
            "Restore them, or start a new run with another --out_dir (and --init to keep the weights)"
        )


def read(folder: str, group: str) -> Iterator[tuple[str, Tensor]]:
    for name in read_meta(folder)["files"]:
        if name.startswith(group + "-"):
            yield from safetensors.torch.load(files.read_bytes(files.join(folder, name))).items()


def remove(folder: str) -> None:
    with files.writing(folder):
        files.remove(files.join(folder, "meta.json"))  # first, so that a half-deleted folder does not count
        files.remove(folder)


def prune(run: str, step: int, keep: int, milestone: int = 0) -> None:
    """After saving `step`: drop unfinished older folders and, unless `keep` is 0, all but the newest `keep`.

    Multiples of `milestone` stay too.
    """
    folders, kept = in_run(run), 0
    for folder in folders[folders.index(folder_for(run, step)) :]:
        if is_committed(folder) and (
            keep == 0 or kept < keep or milestone and int(folder.rpartition("_")[2]) % milestone == 0
        ):
            kept += 1
        else:
            remove(folder)
