"""The MAE demo's files: pictures of the shapes world, in one folder for each colour."""

from __future__ import annotations

from .. import shapes
from ..console import say
from ..formats import files

DEMO = files.cache_dir() / "mae-demo-1"


def write_demo() -> None:
    say(f"writing the demo's files to {DEMO}")
    with files.create_folder(DEMO) as folder:
        shapes.write_classes(folder)
