"""Checks calls against PopTorch 3.4's real signatures, options and operations, which the fixtures hold.

Without the fixtures it warns, and checks against the short lists here, which a test compares with the real ones.
Calls are then checked only against this package's own signatures.
"""

import functools
import json
import os
import warnings
from inspect import Parameter, Signature
from pathlib import Path

FIXTURES = Path(os.environ.get("NANORECIPES_FIXTURES") or Path(__file__).parents[4] / "shared")
FILE = FIXTURES / "specs" / "poptorch_api.json"
API = json.loads(FILE.read_text()) if FILE.exists() else None
if API is None:
    warnings.warn(f"{FILE} is missing: PopTorch's signatures are not checked, and few operations known", stacklevel=1)

ALSO_LOWERED = {"alias", "empty", "_to_copy", "lift_fresh"}
SOME_OPERATIONS = {
    *["abs", "add", "div", "erf", "exp", "gelu", "log", "mul", "neg", "pow", "rsub", "sqrt", "sub", "tanh"],
    *["addmm", "bmm", "mm", "mean", "sum", "var", "_softmax", "_log_softmax", "native_batch_norm", "native_layer_norm"],
    *["cat", "clone", "copy_", "detach", "expand", "index_select", "permute", "select", "slice", "split", "squeeze"],
    *["split_with_sizes", "t", "transpose", "unsqueeze", "view", "_unsafe_view", "_reshape_alias"],
    *["arange", "bernoulli", "ge", "rand"],
}
SOME_SESSION_OPTIONS = {
    "accumulateOuterFragmentSettings.schedule",
    "replicatedCollectivesSettings.prepareScheduleForMergingCollectives",
    "replicatedCollectivesSettings.mergeAllReduceCollectives",
}
CAVEAT = "" if API else f", as far as is known without {FILE}"


def _method(owner, name):
    """The parameters of a class's own or inherited method, or None."""
    described = API["classes"].get(owner, {"methods": {}, "bases": []})
    if name in described["methods"]:
        return described["methods"][name]
    for base in described["bases"]:
        inherited = _method(base, name)
        if inherited is not None:
            return inherited
    return None


def check_call(name, args, kwargs):
    """`name` is a function's dotted name, or a method's after that of its class."""
    if API is None:
        return
    described = API["functions"].get(name, _method(*name.rsplit(".", 1)))
    if described is None:
        raise AttributeError(f"PopTorch has no {name}")
    parameters = []
    for parameter in described:
        kind = getattr(Parameter, parameter.get("kind", "positional_or_keyword").upper())
        parameters.append(Parameter(parameter["name"], kind, default=parameter.get("default", Parameter.empty)))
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
    if key not in (API["session_option_keys"] if API else SOME_SESSION_OPTIONS):
        raise ValueError(f"PopART has no option {key}{CAVEAT}")


def check_operations(names):
    known = {*(API["aten_handlers"] if API else SOME_OPERATIONS), *ALSO_LOWERED}
    unknown = sorted({name for name in names if name not in known and name.rstrip("_") not in known})
    if unknown:
        raise RuntimeError(f"PopTorch cannot compile {', '.join(unknown)}{CAVEAT}")
