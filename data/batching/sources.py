"""A user's own files, read in place: as records to train on, to hold out, or to answer.

    data = sources.open_data(cfg, sources.CAPTIONED, common.on_rank_0)
    say(data.summary())
    record = data.train[17]
    image, caption = record.image(), record.caption

data/formats/reader.py knows the formats. Here the flags are read, and the records are dealt to the two sides.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from ..console import say
from ..errors import UserError, blame, some
from ..formats import files, indexes, records
from ..formats.annotations import SPLITS, is_of_split, loosely
from ..formats.reader import Reader
from ..formats.reader import is_shards as is_shards
from ..formats.records import CAPTION, IMAGE, LABEL, Record, Wanted
from ..run.fields import AnyConfig
from . import overview
from .subsets import Source as Source

OnRank0 = Callable[[Callable[[], Any]], Any]  # common.on_rank_0

IMAGES = Wanted({"image": IMAGE})
CAPTIONED = Wanted({"image": IMAGE, "caption": CAPTION})
LABELLED = Wanted({"image": IMAGE, "label": LABEL})
ADVICE = {  # for a folder without a table, by the reason for which all its images are left out
    "no caption": "put each caption in a .txt file beside its image, or all in a metadata.csv",
    "no label": "sort the images into a folder for each class, or give a table with a label column",
}


class Data(NamedTuple):
    train: Source | None
    val: Source | None
    lines: list[str]  # that say what was read

    @property
    def classes(self) -> list[str]:
        return self.train.classes if self.train else []

    def summary(self) -> str:
        return "\n".join(self.lines)


# ---------------------------------------------------------------------------------------------------------------------
# Opening


def open_data(
    cfg: AnyConfig,
    wanted: Wanted,
    on_rank_0: OnRank0,
    training: bool = True,
    train_data: str | None = None,
    val_data: str | None = None,
    flags: tuple[str, str] = ("train_data", "val_data"),
) -> Data:
    """What --train_data and --val_data name. Without `training`, the first is opened only for its held-out part.

    Other paths may be given in their place, with the `flags` that an error is to name.
    """
    train_flag, val_flag = flags
    val_path = cfg.val_data if val_data is None else val_data
    train_path = "" if val_path and not training else cfg.train_data if train_data is None else train_data
    train = val = None
    lines: list[str] = []
    if train_path:
        with blame(train_flag):
            train, val, lines = _training_and_held_out(cfg, wanted, on_rank_0, train_path, holds_out=not val_path)
    if val_path:
        with blame(val_flag):
            whole, remarks = _open(cfg, wanted, on_rank_0, [val_path], is_training=False)
            val, which = _held_out_alone(whole, val_path, cfg.val_split)
        lines += [f"held out: {overview.amount(val)} from {val_path}{which}", *overview.details(val), *remarks]
    if train and val:
        lines += overview.overlap(train, val)
    return Data(train, val, lines)


def open_inputs(cfg: AnyConfig, wanted: Wanted, on_rank_0: OnRank0) -> Source:
    """Every item of --inputs, in order. One that cannot be read has an `error`."""
    paths = [cfg.inputs] if isinstance(cfg.inputs, str) else list(cfg.inputs)
    if not any(paths):
        raise UserError("--inputs must name the files to answer, such as a folder of images or a table")
    with blame("inputs"):
        source, remarks = _open(cfg, wanted, on_rank_0, paths, is_training=False, for_inputs=True)
    for remark in remarks:
        say(remark)
    return source


def of_items(items: Iterable[Any], wanted: Wanted) -> list[Record]:
    """Python's objects as records. Each is a dict of columns, or else the value of the first role."""
    first_column = wanted.usual_column(next(iter(wanted.roles)))
    found = []
    for number, item in enumerate(items):
        where = f"item {number + 1}"
        row = dict(item) if isinstance(item, Mapping) else {first_column: item}
        record = records.from_row(where, row, records.columns_in(row, wanted), os.path.expanduser, lenient=True)
        plain_row = json.loads(indexes.as_json({str(name): value for name, value in record.row.items()}))
        found.append(records.checked(record, wanted)._replace(row=plain_row, group=number))
    return found


def _open(
    cfg: AnyConfig, wanted: Wanted, on_rank_0: OnRank0, paths: list[str], is_training: bool, for_inputs: bool = False
) -> tuple[Source, list[str]]:
    """All usable records, and what the readers said of them.

    Other data than training's may have the usual columns, although the run's flags name those of its own.
    """
    flags = {role: records.flag_of(role) for role in wanted.roles if hasattr(cfg, records.flag_of(role))}
    named = {role: getattr(cfg, flag) for role, flag in flags.items() if getattr(cfg, flag)}
    for role, name in named.items():
        wanted = wanted.with_column(role, name, only=is_training)
    image_root = _as_path(cfg.image_root) if "image" in wanted.roles else ""
    if image_root and is_training and not files.is_dir(image_root):
        raise UserError(f"--image_root: {image_root} is not a folder")
    reader = Reader(wanted, image_root, list(flags.values()), for_inputs)
    paths = [_as_path(path) for path in paths]

    found = on_rank_0(lambda: indexes.find(reader, paths))
    if not files.is_whole(indexes.folder_of(found.name)):  # this machine has a cache of its own
        found = indexes.find(reader, paths)
    index = indexes.Index(indexes.folder_of(found.name))
    source = Source(index, np.arange(len(index.entries)))
    remarks = found.remarks.splitlines()
    _require_records(source, some(paths, 3), remarks)

    for role, name in named.items():
        if is_training and role not in source.columns and not wanted.reader:
            if source.columns:
                raise UserError(f"--{flags[role]}: {paths[0]} has no column {name}")
            remarks.append(f"note: --{flags[role]} had no effect, since {paths[0]} has no table with such a column")
    return source, remarks


def _as_path(url: str) -> str:
    return os.path.expanduser(url[len("file://") :] if url.startswith("file://") else url)


def _require_records(source: Source, path: str, remarks: list[str]) -> None:
    left_out = source.index.summary.left_out
    missing, example = left_out.get("missing image", [0, ""])
    if missing > len(source):
        fix = "download the images first" if "(http" in example else "give the images' folder with --image_root"
        raise UserError(f"most rows lack their image, such as {example}; {fix}")
    if not len(source):
        advice = [ADVICE[reason] for reason in ADVICE if reason in left_out and not source.columns]
        reasons = "; ".join([*overview.left_out(source), *advice]) or "it has no rows or images that are read"
        raise UserError("\n".join([f"nothing usable in {path}: {reasons}", *remarks[:1]]))


# ---------------------------------------------------------------------------------------------------------------------
# The two sides


def _splits_like(whole: Source, split: str) -> list[str]:
    return [name for name in whole.index.summary.splits if name and is_of_split(name, split)]


def _in_splits(whole: Source, names: Sequence[str]) -> Source:
    places = [whole.index.summary.splits.index(name) for name in names]
    return whole.take(np.flatnonzero(np.isin(whole.column("split"), places)))


def _asked_for(whole: Source, path: str, split: str) -> list[str]:
    """The splits that --val_split means. An exact name chooses between such as val and dev."""
    present = whole.index.summary.splits
    found = [split] if split in present else _splits_like(whole, split)
    if not found:
        instead = f"only {overview.splits(whole, present)}" if any(present) else "nor any other; use --val_fraction"
        raise UserError(f"--val_split: {path} has no split {split}, {instead}")
    return found


def _training_and_held_out(
    cfg: AnyConfig, wanted: Wanted, on_rank_0: OnRank0, path: str, holds_out: bool
) -> tuple[Source, Source | None, list[str]]:
    whole, remarks = _open(cfg, wanted, on_rank_0, [path], is_training=True)
    present = whole.index.summary.splits
    for_val = _splits_like(whole, "val") if len(present) > 1 else []
    if holds_out and cfg.val_split:
        for_val = _asked_for(whole, path, cfg.val_split)
    for_training = _splits_like(whole, "train")
    if not for_training:  # then what is not known as held out, or the only split that there is
        for_training = [name for name in present if loosely(name) not in SPLITS or len(present) == 1]
    for_training = [name for name in for_training if name not in for_val]
    if not for_training:
        listed = overview.splits(whole, present)
        raise UserError(f"{path} leaves no split to train on: it has {listed}. Name the files of one split alone")

    train = _in_splits(whole, for_training)
    val = None
    used = for_training
    if holds_out and for_val:
        val = _in_splits(whole, for_val)
        used = for_training + for_val
        held_out = f"held out: {overview.amount(val)}, its split {some(for_val)}"
        if cfg.val_fraction:
            held_out += "; --val_fraction is not used, since the data brings this split"
    elif holds_out and cfg.val_fraction:
        train, val = _by_fraction(train, cfg.val_fraction, on_rank_0)
        held_out = f"held out: {overview.amount(val)}, by --val_fraction {cfg.val_fraction:g}"
    else:
        held_out = "held out: nothing; --val_fraction 0.1 would keep a tenth for evaluation" if holds_out else ""

    which = f", split {some([name or 'none' for name in for_training])}" if len(present) > 1 else ""
    lines = [f"training: {overview.amount(train)} from {path}{which}", *overview.details(train)]
    unused = [name for name in present if name not in used]
    if unused:
        lines.append(f"  splits not used: {overview.splits(whole, unused)}")
    return train, val, [*lines, *remarks, *filter(None, [held_out])]


def _by_fraction(source: Source, fraction: float, on_rank_0: OnRank0) -> tuple[Source, Source]:
    is_held_out = on_rank_0(lambda: source.index.lots()[source.numbers] < fraction)
    if is_held_out.all() or not is_held_out.any():
        share, change = ("all", "lower") if is_held_out.any() else ("none", "raise")
        raise UserError(f"--val_fraction {fraction:g} holds out {share} of {overview.amount(source)}; {change} it")
    return source.take(np.flatnonzero(~is_held_out)), source.take(np.flatnonzero(is_held_out))


def _held_out_alone(whole: Source, path: str, split: str) -> tuple[Source, str]:
    """Of --val_data, and which part of it that is. A split that the run has stored may not apply to it."""
    present = whole.index.summary.splits
    if len(present) == 1:
        return whole, ""
    chosen = _asked_for(whole, path, split) if split else _splits_like(whole, "val") or _splits_like(whole, "test")
    return _in_splits(whole, chosen or present), f", split {some([name or 'none' for name in chosen or present])}"
