"""Which number each class has, and the layouts of data that would give a plausible but wrong accuracy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..console import say
from ..errors import UserError, some
from ..formats import files
from ..run.fields import AnyConfig
from .samples import Folder, Records, Sharded, Source

DEFAULT_COUNT = 1000  # ImageNet's


def name_of(number: int, names: Sequence[str]) -> str:
    """A class without a name, as those of shards are, goes by its number."""
    return names[number] if number < len(names) else str(number)


def count(cfg: AnyConfig, names: Sequence[str]) -> int:
    if 0 < cfg.nb_classes < len(names):
        raise UserError(f"--nb_classes is {cfg.nb_classes}, but there are {len(names)} classes: {some(list(names))}")
    return cfg.nb_classes or len(names) or DEFAULT_COUNT


def require_labels(source: Source, path: str, task: str) -> None:
    if source.has_labels:
        return
    if isinstance(source, Folder):
        raise UserError(
            f"the task {task} needs classes, but {path} has loose images, such as {source.loose_example}; "
            f"sort them into {files.join(path, '<class>')}/"
        )
    raise UserError(f"the task {task} needs classes, but the samples of {path} have no .cls member beside an image")


def warn_of_layout(source: Folder) -> None:
    """Name what a classifier leaves out of a folder, and class folders that look like something else."""
    folder = source.folder
    if source.loose:
        say(f"warning: left out {source.loose} images in {folder} that have no class, such as {source.loose_example}")
    others = [name for name in files.names_in(folder) if name not in source.present and not files.is_clutter(name)]
    imageless = [name for name in others if "." not in name and files.is_dir(files.join(folder, name))]
    if imageless:
        say(f"note: these folders in {folder} have no image of a known type, and are not used: {some(imageless)}")
    if source.inner_classes:
        say(
            f"warning: the classes in {folder} are {some(source.present)}, and several hold the folders "
            f"{some(source.inner_classes)}; if those are the classes, they lie one level too deep"
        )


def require_several(source: Source, path: str) -> None:
    """For training: with one class the loss is 0 and the accuracy 100%, whatever the model does."""
    if isinstance(source, Sharded) and source.seems_to_have_one_class():
        say(f"warning: {path} seems to have only one class, so there is nothing to learn; check its .cls members")
    if isinstance(source, Records) and len(source.present) == 1:
        raise UserError(
            f"{path} has only one class, {source.present[0]}, so there is nothing to learn.\n"
            "Name the folder that has a sub-folder for each class, or a table's column of classes with --label_column"
        )
    if isinstance(source, Folder) and len(source.present) == 1:
        inner = files.join(path, source.present[0])
        raise UserError(
            f"{path} has only one class, {source.present[0]}, so there is nothing to learn.\n"
            f"If the class folders lie one level deeper, name {inner} itself, and the held-out images with --val_path"
        )


def require_distinct(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise UserError(f"--class_names has {some(repeated)} more than once")


def numbered_like_shards(source: Folder | Records) -> list[str]:
    """If the folders are called 0, 1, 2, ..., the names that give each that number. Sorting would put 10 before 2."""
    if not all(name.isdecimal() and len(name) < 7 for name in source.present):
        return []
    by_number = {int(name): name for name in source.present}
    return [by_number.get(number, str(number)) for number in range(max(by_number, default=-1) + 1)]


def require_all(names: Sequence[str], count: int, folder: str) -> None:
    """For classes that were numbered elsewhere, without their names. A missing folder would shift the later ones."""
    if count and len(names) != count:
        raise UserError(
            f"{folder} has {len(names)} classes, but the model has {count} and does not name them, so their numbers "
            "are unknown. Give --class_names in the model's order, or --train_data that has all classes"
        )


def compare_with_head(cfg: AnyConfig, then: Mapping[str, Any], path: str, is_new_run: bool) -> None:
    """`then` has the flags of a classifier whose head is loaded. Its rows must go on meaning the same classes."""
    old = then.get("class_names") or []
    if not old or not cfg.class_names or old == cfg.class_names:
        return
    difference = f"{path} has the classes {some(old)}, but this command has {some(cfg.class_names)}"
    old_numbers = {name: number for number, name in enumerate(old)}
    have_moved = any(old_numbers.get(name, number) != number for number, name in enumerate(cfg.class_names))
    if is_new_run:
        say(f"warning: {difference}; the head has to learn their numbers anew")
    elif have_moved:
        raise UserError(f"{difference}, which would shift the labels. Give --class_names in the model's order")
