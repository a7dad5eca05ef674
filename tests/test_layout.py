"""Who may import whom, and where a reader finds the model and the loop."""

import ast
import graphlib
import importlib.util
import re
import tomllib

import pytest
from harness import ROOT

from data import former

SCRIPTS = ["train_flamingo.py", "train_mae_ipu.py", "train_xvlm.py", "train_lora_gpt2.py"]
FLOORS = [  # of data/: a module imports from its own floor and from those before it
    {"errors", "console", "boxes", "scores"},
    {"formats"},
    {"batching", "run"},
    {"shapes", "convert"},
    {"flamingo", "grounded", "mae", "xvlm", "lora"},
    {"convert_tasks", "convert_grounded"},
    {"former"},
]
RECIPE_FOLDERS = FLOORS[4]
DATA_FILES = sorted(ROOT.glob("data/**/*.py"))


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path) for path in DATA_FILES}


def imports_of(path):
    """The full name of all that a file imports, anywhere in it."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):  # a script says each import twice
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{base}.{alias.name}" for alias in node.names)
    return names


def modules_imported_by(path):
    """Those of data/."""
    names = [name for name in imports_of(path) if name.startswith("data.")]
    return {name if name in MODULES else name.rpartition(".")[0] for name in names}


def floor_of(entry):
    return next(number for number, floor in enumerate(FLOORS) if entry in floor)


@pytest.mark.parametrize("path", DATA_FILES, ids=module_of)
def test_imports_go_down(path):
    assert not [name for name in imports_of(path) if re.match(r"common\b|train_|torch\.distributed", name)]
    imported = {name.split(".")[1] for name in modules_imported_by(path) if name != "data"}
    if path.name == "__init__.py":
        assert imported <= {"former"}  # MAE's Python 3.8 is to load nothing that it does not use
        return
    own = module_of(path).split(".")[1]
    assert max(map(floor_of, imported), default=0) <= floor_of(own)
    if own in RECIPE_FOLDERS:
        assert imported & RECIPE_FOLDERS <= ({"grounded", "flamingo"} if own == "grounded" else {own})


def test_no_imports_in_a_circle():
    graph = {module_of(path): modules_imported_by(path) for path in DATA_FILES if path.name != "__init__.py"}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


@pytest.mark.parametrize("file", [*SCRIPTS, "common.py"])
def test_a_script_imports_no_other_recipe(file):
    allowed = {folder for folder in RECIPE_FOLDERS if folder in file}
    if "flamingo" in allowed:
        allowed.add("grounded")
    imported = {name.split(".")[1] for name in modules_imported_by(ROOT / file) if name != "data"}
    assert imported & RECIPE_FOLDERS <= allowed
    assert not [name for name in imports_of(ROOT / file) if name.startswith("train_")]


def test_our_own_code_uses_no_old_path():
    old_paths = tuple(f"data.{name}." for name in former.MOVED)
    for path in [*ROOT.glob("*.py"), *DATA_FILES, *ROOT.glob("tests/**/*.py")]:
        if path.name != "test_former.py":
            assert not [name for name in imports_of(path) if f"{name}.".startswith(old_paths)], path


def test_shared_code_is_python_38():
    for path in [ROOT / "common.py", ROOT / "train_mae_ipu.py", *DATA_FILES]:
        assert ast.parse(path.read_text(), feature_version=(3, 8)).body


def test_the_top_of_data_is_small_and_the_wheel_has_every_folder():
    assert len(list(ROOT.glob("data/*.py"))) <= 12
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {f"nanorecipes.{module_of(path)}" for path in DATA_FILES if path.name == "__init__.py"}
    assert set(packages) == {"nanorecipes", *folders}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_model_and_the_loop_come_early_and_the_update_is_in_sight(script):
    tree = ast.parse((ROOT / script).read_text())
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    network = next(node for node in classes if "nn.Module" in map(ast.unparse, node.bases))
    train = next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "train")
    assert network.lineno < 400 and train.lineno < 650
    steps = ["parallel(", ".backward()", "clip_gradients(", "optimizer.step()", "log.step(", "saver.save("]
    places = [ast.unparse(train).rindex(step) for step in steps]
    assert places == sorted(places)
