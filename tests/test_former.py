"""Programs written against release 0.1.0 find every module, name and argument that they used."""

import functools
import importlib
import json
import subprocess
import sys

import pytest
from harness import ROOT
from released import parameters

RELEASED = json.loads((ROOT / "tests" / "released_names.json").read_text())


def accepts(old, new):
    """Whether every call that fits the `old` parameters fits the `new` ones."""
    old_names, new_names = ([word.rstrip("=") for word in side.split()] for side in (old, new))
    old_required, new_required = ({word for word in side.split() if word.isidentifier()} for side in (old, new))
    return new_names[: len(old_names)] == old_names and new_required <= old_required


@pytest.mark.parametrize("path", RELEASED)
def test_old_names_take_their_old_arguments(path):
    module = importlib.import_module(path)
    problems = []
    for name, old in RELEASED[path].items():
        try:
            thing = functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            problems.append(f"{name} is gone")
            continue
        if old and not accepts(old, parameters(thing)):
            problems.append(f"{name} took ({old}) and takes ({parameters(thing)})")
    assert not problems, "\n".join(problems)


def test_an_old_path_is_the_moved_module_itself():
    import data.text
    from data.text import read_json

    from data import text
    from data.formats import text as moved

    assert data.text is text is moved and read_json is moved.read_json
    assert moved.__spec__.name == "data.formats.text"


def test_a_star_import_brings_the_names_that_left():
    names = {}
    exec("from train_lora_gpt2 import *", names)
    assert {"GPT2", "accumulate_gradients", "OLD_FLAGS", "Pair"} <= set(names)


def test_an_unknown_name_is_still_an_error():
    import common
    import data

    assert not hasattr(common, "updaet") and not hasattr(data, "txet")


def test_an_old_path_wins_over_a_users_folder_and_runs_as_a_command(tmp_path):
    (tmp_path / "data" / "shape_phrases").mkdir(parents=True)
    for path in (ROOT / "data").iterdir():
        (tmp_path / "data" / path.name).symlink_to(path)
    subprocess.run([sys.executable, "-m", "data.shape_phrases", "world"], cwd=tmp_path, check=True)
    assert (tmp_path / "world" / "refcoco.tsv").exists()
