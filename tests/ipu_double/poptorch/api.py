"""Checks calls against PopTorch 3.4's real signatures and operations, if the fixtures hold them."""

import functools
import json
import os
from inspect import Parameter, Signature
from pathlib import Path

FIXTURES = Path(os.environ.get("NANORECIPES_FIXTURES") or Path(__file__).parents[4] / "shared")
FILE = FIXTURES / "specs" / "poptorch_api.json"
API = json.loads(FILE.read_text()) if FILE.exists() else None
ALSO_LOWERED = {"alias", "empty", "_to_copy", "lift_fresh"}


def _method(owner, name):
    described = API["classes"].get(owner, {"methods": {}, "bases": []})
    inherited = (_method(base, name) for base in described["bases"])
    return described["methods"].get(name, next((found for found in inherited if found is not None), None))


def check_call(name, args, kwargs):
    """`name` is a function's dotted name, or a method's after that of its class."""
    if API is None:
        return
    described = API["functions"].get(name, _method(*name.rsplit(".", 1)))
    if described is None:
        raise AttributeError(f"PopTorch has no {name}")
    kinds = [getattr(Parameter, p.get("kind", "positional_or_keyword").upper()) for p in described]
    parameters = [Parameter(p["name"], k, default=p.get("default", Parameter.empty)) for p, k in zip(described, kinds)]
    Signature(parameters).bind(*args, **kwargs)


def function(body):
    @functools.wraps(body)
    def call(*args, **kwargs):
        check_call(f"poptorch.{body.__name__}", args, kwargs)
        return body(*args, **kwargs)

    return call


def _checked_method(name, body):
    @functools.wraps(body)
    def call(self, *args, **kwargs):
        check_call(name, args, kwargs)
        return body(self, *args, **kwargs)

    return call


def stands_for(real_name):
    """Checks every public method that the class defines."""

    def decorate(cls):
        for name, body in list(vars(cls).items()):
            if callable(body) and (not name.startswith("_") or name in ("__init__", "__call__")):
                setattr(cls, name, _checked_method(f"{real_name}.{name}", body))
        return cls

    return decorate


def enumeration(cls):
    if API is not None:
        assert {member.name: member.value for member in cls} == API["enums"][f"poptorch.{cls.__name__}"]
    return cls


def check_session_option(key):
    if API is not None and key not in API["session_option_keys"]:
        raise ValueError(f"PopART has no option {key}")


def check_operations(names):
    if API is not None:
        known = {*API["aten_handlers"], *ALSO_LOWERED}
        unknown = sorted(name for name in names if name not in known and name.rstrip("_") not in known)
        if unknown:
            raise RuntimeError(f"PopTorch cannot compile {', '.join(unknown)}")
