"""From the flags to a command's training and held-out images, and to the numbers of their classes.

--train_data and --val_data go through the reader that all recipes share. Shards, and the folders of the originals'
--data_path and --val_path, are read by samples.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..batching import sources
from ..batching.sources import OnRank0
from ..console import rank, say
from ..errors import UserError, blame, some
from ..formats import files, splits
from ..formats.records import IMAGE, LABEL, Wanted
from ..run.fields import AnyConfig
from . import classes, samples
from .batches import Data, DrawMask, make_views, require_repeatable

# Pre-training uses classes only for its k-NN accuracy, so a column that may hold several must not stop it.
ANY_IMAGES = Wanted({"image": IMAGE}, optional={"label": tuple(name for name in LABEL if name != "labels")})


class Named(NamedTuple):
    """A set of images that has been found. Its classes have no numbers yet."""

    flag: str
    path: str = ""  # empty if there is no such set
    records: sources.Source | None = None  # if the shared reader has read it


def open_data(cfg: AnyConfig, training: bool, draw_mask: DrawMask, on_rank_0: OnRank0) -> Data:
    """Without `training`, the training images are opened only in place of others, or for the names of their classes.

    Fills in the classes.
    """
    is_pretraining = cfg.task == "pretrain"
    if is_pretraining:
        require_repeatable(draw_mask, cfg.input_size // cfg.patch_size)
    names = [] if is_pretraining else cfg.class_names
    classes.require_distinct(names)
    needs_training = training or not (is_pretraining or names)
    train, val = find_sets(cfg, needs_training, on_rank_0)

    is_numbered = bool(train.path) and not train.records and samples.is_sharded(train.path)  # classes without names
    lacks_names = not (is_pretraining or names or is_numbered)
    train_source: samples.Source | None = None
    if cfg.generated_data or (cfg.compile_only and not train.path):
        train = Named("generated_data")
        train_source = samples.Generated(classes.DEFAULT_COUNT if is_pretraining else classes.count(cfg, names))
    elif train.path and (training or not val.path or lacks_names):
        train_source = _open(cfg, train, names or _with_rare_classes(cfg, train, val), on_rank_0)
        with blame(train.flag):
            _check_training_classes(cfg, train_source, train.path)
        names = names or train_source.classes

    val_source = None
    if val.path:
        val_source, names = _open_held_out(cfg, val, names, is_numbered, on_rank_0)
    cfg.class_names = list(names)
    cfg.nb_classes = (len(names) or classes.DEFAULT_COUNT) if is_pretraining else classes.count(cfg, names)

    _say_what_was_read("training", train, train_source)
    _say_what_was_read("held out", val, val_source)
    held_out = make_views(cfg, val_source, val.flag, draw_mask, training=False) if val_source else None
    if train_source is None:
        return Data(held_out=held_out)
    plain = make_views(cfg, train_source, train.flag, draw_mask, training=False)
    if cfg.mode != "train":
        return Data(None, plain, held_out)
    return Data(make_views(cfg, train_source, train.flag, draw_mask, training=True), plain, held_out)


# ---------------------------------------------------------------------------------------------------------------------
# Finding the images


def find_sets(cfg: AnyConfig, needs_training: bool, on_rank_0: OnRank0) -> tuple[Named, Named]:
    """(training, held out)."""
    train_flag = "train_data" if cfg.train_data else "data_path"
    val_flag = "val_data" if cfg.val_data else "val_path"
    train = Named(train_flag, "" if cfg.generated_data else getattr(cfg, train_flag))
    val = Named(val_flag, getattr(cfg, val_flag))
    if val.path and cfg.mode != "train" and (not needs_training or _has_gone(train.path)):
        train = train if _is_shards(train) else Named(train_flag)  # shards still tell that classes go by numbers

    is_to_be_split = not val.path and bool(cfg.val_fraction or cfg.val_split)
    reads_train = train.path and (cfg.train_data or is_to_be_split) and not _is_shards(train)
    if train.path and not reads_train:
        train, val = _in_sub_folders(cfg, train, val)
    reads_val = val.path and (cfg.val_data or reads_train)
    if reads_val and _is_shards(val):
        reads_val = False
        val = val._replace(path=splits.in_folder(val.path).validation or val.path)
    if not (reads_train or reads_val):
        return train, val

    wanted = ANY_IMAGES if cfg.task == "pretrain" else sources.LABELLED
    train_data = train.path if reads_train else ""
    val_data = val.path if reads_val else ""
    read = sources.open_data(cfg, wanted, on_rank_0, train_data=train_data, val_data=val_data)
    say(read.summary())
    if read.val and (reads_val or not val.path):
        val = (val if val.path else train)._replace(records=read.val)
    return train._replace(records=read.train), val


def _has_gone(path: str) -> bool:
    """A stored run's training images are not needed to score it on others, but for the k-NN accuracy."""
    return bool(path) and not sources.is_shards(path) and not files.exists(path)


def _is_shards(named: Named) -> bool:
    """Shards, or a folder whose splits are."""
    if not named.path:
        return False
    with blame(named.flag):
        found = splits.in_folder(named.path)
        return sources.is_shards(found.training or found.validation or named.path)


def _in_sub_folders(cfg: AnyConfig, train: Named, val: Named) -> tuple[Named, Named]:
    """A folder's train/ and val/. What is passed over is named, unless a flag has made the choice."""
    with blame(train.flag):
        found = splits.in_folder(train.path)
        if cfg.mode == "train" and not found.training:
            raise UserError(f"{train.path} has no train/; name the folder of the training images itself")
    training = Named(train.flag, found.training)
    if val.path:
        return training, val
    if cfg.val_split:
        split = files.join(train.path, cfg.val_split)
        if not files.is_dir(split):
            raise UserError(f"--val_split: {train.path} has no folder {cfg.val_split}")
        return training, Named(train.flag, split)
    if cfg.val_fraction and not found.validation:
        raise UserError("--val_fraction cannot split shards; name some that are held out with --val_data")
    if found.passed_over:
        say(found.note(train.path, "val_split"))
    return training, Named(train.flag, found.validation)


def _say_what_was_read(role: str, named: Named, source: samples.Source | None) -> None:
    """The shared reader has said its own."""
    if source is None or named.records or not named.path:
        return
    shards = f" in {len(source.counts):,} shards" if isinstance(source, samples.Sharded) else ""
    say(f"{role}: {sum(source.counts):,} images{shards} from {named.path}")
    if role == "training" and source.classes:
        say(f"  {len(source.classes):,} classes: {some(source.classes, 10)}")


# ---------------------------------------------------------------------------------------------------------------------
# Numbering the classes


def open_images(
    cfg: AnyConfig, flag: str, path: str, on_rank_0: OnRank0, names: Sequence[str] | None = None
) -> samples.Source:
    """A folder or shards. `names` numbers the classes; by default --class_names, or else the folders in order."""
    is_pretraining = cfg.task == "pretrain"
    if names is None:
        names = () if is_pretraining else cfg.class_names
    source: samples.Source
    with blame(flag):
        if samples.is_sharded(path):
            source = samples.Sharded(path, progress=rank() == 0)
        else:  # listed once, not by every rank
            source = on_rank_0(lambda: samples.Folder(path, names, keep_all=is_pretraining))
        if not is_pretraining:
            classes.require_labels(source, path, cfg.task)
            if isinstance(source, samples.Folder) and rank() == 0:
                classes.warn_of_layout(source)
    return source


def _open(cfg: AnyConfig, named: Named, names: Sequence[str], on_rank_0: OnRank0) -> samples.Source:
    if not named.records:
        return open_images(cfg, named.flag, named.path, on_rank_0, names)
    is_pretraining = cfg.task == "pretrain"
    records = named.records.by_image() if is_pretraining else named.records  # a table may list it for each caption
    with blame(named.flag):
        return samples.Records(records, named.path, names, keep_all=is_pretraining)


def _with_rare_classes(cfg: AnyConfig, train: Named, val: Named) -> list[str]:
    """One file's classes, all of which the model gets, even if --val_fraction holds out every image of one."""
    if not (train.records and val.records and val.path == train.path and cfg.val_fraction):
        return []
    known = train.records.classes
    unseen = sorted(set(val.records.classes) - set(known))
    if unseen and cfg.task != "pretrain":
        say(f"warning: every image of {some(unseen)} is held out, so the model cannot learn such a class")
    return known + unseen


def _open_held_out(
    cfg: AnyConfig, val: Named, names: Sequence[str], is_numbered: bool, on_rank_0: OnRank0
) -> tuple[samples.Source, Sequence[str]]:
    """The images, and the classes' names. Without `names`, training had shards (`is_numbered`) or unknown data."""
    source = _open(cfg, val, names, on_rank_0)
    if names or not isinstance(source, (samples.Folder, samples.Records)):
        return source, names
    numerals = classes.numbered_like_shards(source) if is_numbered else []
    if numerals:
        source.renumber(numerals)
    elif cfg.task != "pretrain" and not cfg.generated_data:
        with blame(val.flag):
            classes.require_all(source.classes, cfg.nb_classes, val.path)
    return source, source.classes


def _check_training_classes(cfg: AnyConfig, source: samples.Source, path: str) -> None:
    if cfg.task == "pretrain":
        return
    if cfg.mode == "train":
        classes.require_several(source, path)
    elif source.classes and not cfg.class_names:
        classes.require_all(source.classes, cfg.nb_classes, path)
