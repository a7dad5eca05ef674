"""What every recipe's predictions and exports promise, for its tests to assert in a line.

`run` is the folder of a finished run, which stays as it is. `flags` are written as on a command line.
"""

import functools
import importlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from harness import Job

from data.formats import files
from data.run import exports, outputs


def predict(recipe, init, inputs, output, flags="", mode="predict", **options):
    extra = flags.split() if isinstance(flags, str) else flags
    command = ["--mode", mode, "--device", "cpu", "--init", init, "--inputs", inputs, "--output", output, *extra]
    return Job(recipe.module, *command, **options)


def read(output):
    return [json.loads(line) for line in Path(output).read_text().splitlines()]


def _with_cache(cache, ranks=1):
    """The options of a Job that has this cache."""

    def environment(rank):
        launcher = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1"}
        return {"NANORECIPES_CACHE": cache, **(launcher if ranks > 1 else {})}

    return {"ranks": ranks, "environment": environment}


def assert_stands_alone(recipe, run, inputs, tmp_path, flags="", python=None, settings=None):
    """Without the run and the cache, a moved export gives the run's rows: on one rank, on two, and from Python.

    `python` has keywords for `predict`, and `settings` for `from_pretrained`. Returns the rows.
    """
    scratch = tmp_path / "stands alone"
    copy = shutil.copytree(run, scratch / "run")
    predict(recipe, copy, inputs, scratch / "run.jsonl", flags).succeeds()
    expected = read(scratch / "run.jsonl")
    assert any("prediction" in row for row in expected)

    Job(recipe.module, "--mode", "export", "--device", "cpu", "--out_dir", copy).succeeds()
    (about,) = copy.rglob(exports.ABOUT)
    moved = shutil.move(about.parent, scratch / "moved")
    shutil.rmtree(copy)
    # Other tests need their cache. So it stays, the export must not name it, and the commands get an empty one.
    for path in (moved / exports.ABOUT, moved / "README.md"):
        assert str(files.cache_dir()) not in path.read_text() and str(copy) not in path.read_text()
    assert not list(moved.rglob("optimizer*"))

    for ranks in (1, 2):
        cache, output = scratch / f"cache {ranks}", scratch / f"{ranks}.jsonl"
        predict(recipe, moved, inputs, output, flags, **_with_cache(cache, ranks)).succeeds()
        assert read(output) == expected
        assert not list(cache.glob("*demo*"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANORECIPES_CACHE", str(scratch / "cache 3"))
        model = importlib.import_module(recipe.module).from_pretrained(moved, "cpu", **(settings or {}))
        assert model.predict(inputs, **(python or {})) == expected
    return expected


def _die_after_the_first_batch():
    add = outputs.Output.add

    def add_and_die(output, rows):
        add(output, rows)
        output.save()
        os.kill(os.getpid(), signal.SIGKILL)

    outputs.Output.add = add_and_die


def assert_survives_a_kill(recipe, run, inputs, tmp_path, flags="", mode="predict"):
    """Killed on one rank and finished on two, a command writes the same file. `flags` must leave it several batches."""
    suffix = "safetensors" if mode == "embed" else "jsonl"
    whole, broken = tmp_path / f"whole.{suffix}", tmp_path / f"broken.{suffix}"
    command = functools.partial(predict, recipe, run, inputs, flags=flags, mode=mode)
    command(whole).succeeds()
    assert command(broken, patch=_die_after_the_first_batch).wait().codes == [-signal.SIGKILL]
    assert not broken.exists()
    assert "going on after" in command(broken, ranks=2).succeeds().output
    assert broken.read_bytes() == whole.read_bytes()
