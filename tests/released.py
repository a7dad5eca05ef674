"""Lists a checkout's public names with their parameters. released_names.json is this, run in release 0.1.0:

python tests/released.py CHECKOUT > tests/released_names.json
"""

import ast
import importlib
import inspect
import json
import sys
from pathlib import Path


def parameters(thing):
    """As in "self x y= *rest **more": a name with "=" has a default. Empty for what cannot be called."""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ""
    return " ".join(stars.get(p.kind, "") + p.name + ("" if p.default is p.empty else "=") for p in found)


def from_libraries(file):
    """The names that a file imports from outside the project."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names.update((alias.asname or alias.name).split(".")[0] for alias in node.names if alias.name != "common")
        elif isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] != "data":
            names.update(alias.asname or alias.name for alias in node.names)
    return names


def names_in(file, module):
    """What a module defines, and for the scripts and common.py also what they import from the project."""
    tree = ast.parse(file.read_text())
    left_out = from_libraries(file)
    if "." in module.__name__:
        imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
        left_out.update(alias.asname or alias.name for node in imports for alias in node.names)
    names = {}
    for name, thing in vars(module).items():
        if name.startswith("_") or name in left_out or name == "T":
            continue
        is_own = getattr(thing, "__module__", "") == module.__name__
        names[name] = parameters(thing) if is_own and name != "Config" else ""
        for member, value in vars(thing).items() if is_own and inspect.isclass(thing) else []:
            if not member.startswith("_") and (inspect.isroutine(value) or isinstance(value, property)):
                names[f"{name}.{member}"] = parameters(getattr(thing, member))
    return names


if __name__ == "__main__":
    root = Path(sys.argv[1])
    sys.path.insert(0, str(root))
    listing = {}
    for file in sorted([*root.glob("*.py"), *root.glob("data/[!_]*.py")]):
        path = ".".join(file.relative_to(root).with_suffix("").parts)
        listing[path] = names_in(file, importlib.import_module(path))
    print(json.dumps(listing, indent=1))
