"""The paths and names of release 0.1.0, kept so that programs written against it go on working.

Nothing of ours uses them, so a reader of the recipes can skip this folder.

- A module that moved is in MOVED. Its old path gives the very same module, so patches and isinstance() hold.
- A name that left a module is in the file here that the module names in its call of `keep_names`. Such a name can be
  read, but patching it has no effect on the recipes.

All of it is imported on first use, so an edit elsewhere that outdates this folder does not stop a script.
"""

from __future__ import annotations

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

MOVED = {
    "batches": "flamingo.batches",
    "checkpoints": "run.checkpoints",
    "completions": "lora.batches",
    "covlm": "grounded.original",
    "crops": "batching.crops",
    "examples": "xvlm.samples",
    "fewshot": "flamingo.evals",
    "files": "formats.files",
    "gpt2": "lora.original",
    "groups": "xvlm.batches",
    "idx": "formats.idx",
    "images": "formats.images",
    "imagesets": "mae.samples",
    "layouts": "formats.layouts",
    "lines": "formats.lines",
    "locks": "run.locks",
    "marks": "grounded.samples",
    "metrics": "run.metrics",
    "openflamingo": "flamingo.original",
    "order": "batching.order",
    "packing": "batching.packing",
    "pairs": "lora.samples",
    "pickles": "formats.pickles",
    "pictures": "run.pictures",
    "pointing": "grounded.evals",
    "references": "lora.evals",
    "retouch": "xvlm.retouch",
    "rewards": "xvlm.evals",
    "rows": "grounded.batches",
    "sequences": "flamingo.samples",
    "shape_phrases": "grounded.demo",
    "shape_tasks": "xvlm.demo",
    "shards": "formats.shards",
    "streams": "flamingo.streams",
    "taskfiles": "formats.taskfiles",
    "text": "formats.text",
    "towers": "xvlm.towers",
    "views": "mae.batches",
    "weights": "formats.weights",
    "wordpieces": "xvlm.wordpieces",
    "xvlm_yaml": "xvlm.flags",
}


class _Finder:
    """Finds and loads the modules of MOVED under their old paths in `package`."""

    def __init__(self, package: str) -> None:
        self.new_paths = {f"{package}.{old}": f"{package}.{new}" for old, new in MOVED.items()}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.new_paths:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # an empty one, which exec_module replaces

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.new_paths[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """What `python -m data.shape_tasks` runs."""
        source = f"import runpy; runpy.run_module({self.new_paths[name]!r}, run_name='__main__', alter_sys=True)"
        return compile(source, name, "exec")


def keep_modules(package: str) -> None:
    """Make `import data.text` and `data.text` work."""
    sys.meta_path.insert(0, _Finder(package))  # first, or a user's folder data/images/ would hide the old module

    def find(name: str) -> ModuleType:
        if name not in MOVED:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    vars(sys.modules[package])["__getattr__"] = find


def keep_names(module_name: str, home: str) -> None:
    """Let a module answer for the public names in the file `home` of this folder.

    What must call the module itself comes from that file's function `bound_to(module)`, as a dict.
    """
    module = sys.modules.get(module_name)
    if module is None:  # it is being run from its file, and nobody can import it
        return
    names: dict[str, Any] = {}
    submodules = [found.name for found in pkgutil.iter_modules(getattr(module, "__path__", []))]

    def find(name: str) -> Any:
        may_be_old = not name.startswith("_") and name not in submodules  # an import asks for its submodule first
        if not names and (may_be_old or name == "__all__"):
            names.update(_names_in(home, module))
        if name == "__all__":  # for `import *`
            return [known for known in {**vars(module), **names} if not known.startswith("_")]
        if name not in names:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return names[name]

    vars(module)["__getattr__"] = find


def _names_in(home: str, module: ModuleType) -> dict[str, Any]:
    names = dict(vars(importlib.import_module(f"{__name__}.{home}")))
    bound_to = names.pop("bound_to", None)
    if bound_to:
        names.update(bound_to(module))
    return {name: value for name, value in names.items() if not name.startswith("_")}
