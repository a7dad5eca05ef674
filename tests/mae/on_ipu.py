"""Runs the MAE recipe's demo against the stand-in for PopTorch in tests/ipu_double."""

import functools
import multiprocessing
import os
import sys

from harness import RECIPES, ROOT, demo

DOUBLE = str(ROOT / "tests" / "ipu_double")


def install_double(report, then=None):
    sys.path.insert(0, DOUBLE)
    os.environ["POPTORCH_DOUBLE_REPORT"] = str(report)
    multiprocessing.set_forkserver_preload([])  # the loader's child needs none of the harness's imports
    if then:
        then()


def on_ipu(out_dir, flags, then=None, recipe=RECIPES["mae"], **options):
    """Like harness.demo. The stand-in writes what it was told to <out_dir>.json. `then` is a further patch."""
    patch = functools.partial(install_double, f"{out_dir}.json", then)
    return demo(recipe, out_dir, f"--device ipu {flags}", patch=patch, **options)
