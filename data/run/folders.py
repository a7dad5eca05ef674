"""A run's folder: which one a command gets if it names none, and what in it must not be overwritten."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..console import say
from ..errors import UserError
from ..formats import files
from . import checkpoints

STARTS = ("init", "resume_from_checkpoint")  # the flags that name starting weights
RESULTS = ("best", "export", "samples", "result", "eval.json", "evaluations.jsonl", "metrics.jsonl", "config.json")


def recorded_config(folder: str) -> dict[str, Any] | None:
    """The config.json that a command of ours left in a folder. None if the file is somebody else's."""
    url = files.join(folder, "config.json")
    if not files.exists(url):
        return {}
    try:
        content = json.loads(files.read_bytes(url))
    except ValueError:
        return None
    return content if isinstance(content, dict) and "versions" in content else None


def choose_default(
    first_choice: str, given: Mapping[str, Any], starts: Sequence[str], stages: Sequence[str] = ()
) -> str:
    """The first of runs/x, runs/x-2, ... that is empty, or was made with the weights that this command names.

    `starts` are the flags that name weights; other data is refused when a run compares it. A run with `stages` has
    its files in sub-folders of those names.
    """
    named = {flag: given[flag] for flag in starts if given.get(flag)}
    folder = first_choice
    for number in itertools.count(2):
        parts = [files.join(folder, stage) for stage in stages] or [folder]
        if _serves(parts, named, given.get("mode", "train")):
            break
        folder = f"{first_choice}-{number}"
    if folder != first_choice:
        say(f"{first_choice} belongs to a command with other weights, so this one uses {folder}; see --out_dir")
    return folder


def _serves(parts: Sequence[str], named: Mapping[str, str], mode: str) -> bool:
    if named and mode != "train" and any(map(checkpoints.committed, parts)):
        return False  # its checkpoint would be taken in place of the named weights
    recorded: dict[str, Any] = next(filter(None, map(recorded_config, parts)), {})
    return all(recorded.get(flag, path) == path for flag, path in named.items())


def require_trainable(folder: str) -> None:
    """Refuse a folder in which training would destroy something that cannot be made again."""
    if checkpoints.is_committed(folder) or re.search(r"/checkpoints/step_\d+(/|$)", folder):
        raise UserError(f"--out_dir {folder} is a checkpoint. Give its run's folder to resume, or give it to --init")
    if checkpoints.committed(folder):
        return
    if recorded_config(folder) is None:
        raise UserError(f"--out_dir {folder} has a config.json that is not a run's; give a new folder")
    if files.exists(files.join(folder, "DONE")):
        raise UserError(
            f"--out_dir {folder} holds a finished run whose checkpoints are gone. Give another --out_dir, or delete it"
        )


def set_aside(folder: str, names: Sequence[str] = RESULTS) -> None:
    """Move results that would pass for those of the present run into earlier-1/, earlier-2/, ..."""
    present = files.names_in(folder)
    target = next(name for number in itertools.count(1) if (name := f"earlier-{number}") not in present)
    moved = [name for name in names if name in present]
    for name in moved:
        files.move(files.join(folder, name), files.join(folder, target, name))
    say(f"moved the earlier {', '.join(moved)} to {files.join(folder, target)}")


def clear_for_new_run(folder: str) -> None:
    """Before the first update: scores or weights in the folder are another run's, or those of a start that failed."""
    if {"best", "export", "eval.json"}.intersection(files.names_in(folder)):
        set_aside(folder)
