"""What a line of a script's `Config` says about its flag.

    depth: Count = shape(6, only="openflamingo")  # * layers of the resampler

The annotation gives the type and range; kinds.py lists them. The comment is the help, and a star before it puts the
flag into the short --help. The default may be wrapped in one of the markers below; a plain default may change between
starts of a run. Every marker takes:

- `only`: the architectures or tasks to which the flag applies, between spaces
- `least`, `below`: bounds that the type does not state
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import enum
import functools
import inspect
import json
import math
import re
import sys
import textwrap
from collections.abc import Container
from typing import Any, NamedTuple

from ..errors import UserError
from . import kinds

AnyConfig = Any  # a script's Config, for code that may not import the script


def per_start(default: Any, **facts: Any) -> Any:
    """Says how one start runs, not what the run is: never taken over from a checkpoint."""
    return _marked("per_start", default, **facts)


def source(default: Any, **facts: Any) -> Any:
    """Names data, so a command that gives it is not the demo. Training data is compared by content on resuming."""
    return _marked("source", default, **facts)


def pretrained(default: Any, **facts: Any) -> Any:
    """Names a pretrained part. --init brings it along. It is compared by content, so its files may move."""
    return _marked("pretrained", default, **facts)


def shape(default: Any, **facts: Any) -> Any:
    """Decides what the weights are or mean. --init brings it along, and a run cannot change it."""
    return _marked("shape", default, **facts)


def inherited(default: Any, **facts: Any) -> Any:
    """A run cannot change it. A new run takes it from --init, and may give another value."""
    return _marked("inherited", default, **facts)


def fixed(default: Any, **facts: Any) -> Any:
    """A run cannot change it."""
    return _marked("fixed", default, **facts)


def option(default: Any, **facts: Any) -> Any:
    """Like a plain default, for a list or for a flag with `only` or a bound."""
    return _marked("option", default, **facts)


BROUGHT_BY_INIT = ("pretrained", "shape", "inherited")
UNCHANGEABLE = ("shape", "inherited", "fixed")


def _marked(role: str, default: Any, only: str = "", least: float = -math.inf, below: float = math.inf) -> Any:
    metadata = {"role": role, "only": tuple(only.split()), "least": least, "below": below}
    if isinstance(default, (list, dict)):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Flag(NamedTuple):
    kind: kinds.Kind
    role: str = "option"  # the name of its marker
    only: tuple[str, ...] = ()
    least: float = -math.inf
    below: float = math.inf

    def applies_to(self, variant: str) -> bool:
        return not self.only or variant in self.only


@functools.lru_cache(maxsize=None)
def describe(config: type) -> dict[str, Flag]:
    """Every flag of a Config class, in order."""
    script = sys.modules.get(config.__module__)
    flags = {}
    for field in dataclasses.fields(config):
        try:
            kind = kinds.parse(field.type, vars(script) if script else {})
        except TypeError:
            raise UserError(
                f"Config.{field.name}: a flag cannot have the type {field.type}. Use bool, int, float, str, Path, "
                "Literal, an Enum, or a union, list, tuple or dict of those"
            ) from None
        facts = {key: value for key, value in field.metadata.items() if key in Flag._fields}
        flags[field.name] = Flag(kind, **facts)
    return flags


def named(config: type, *roles: str, variant: str = "") -> list[str]:
    """The flags with one of these markers; given an architecture or task as `variant`, those that apply to it."""
    chosen = {name: flag for name, flag in describe(config).items() if flag.role in roles}
    return [name for name, flag in chosen.items() if not variant or flag.applies_to(variant)]


def as_json(cfg: Any) -> dict[str, Any]:
    """Every flag's value, as it is stored."""

    def plain(value: Any) -> Any:
        return value.value if isinstance(value, enum.Enum) else str(value)

    return json.loads(json.dumps(dataclasses.asdict(cfg), default=plain))


def values(cfg: Any, *roles: str, variant: str = "") -> dict[str, Any]:
    """The stored values of the flags that `named` gives."""
    stored = as_json(cfg)
    return {name: stored[name] for name in named(type(cfg), *roles, variant=variant)}


def stated(cfg: Any, alias: str, among: Container[str]) -> str:
    """For a message: those of some flags that have a type such as "BatchSize", as in `--a 8 or --b 4`."""
    config: type = type(cfg)
    names = [name for name, flag in describe(config).items() if flag.kind.alias == alias and name in among]
    return " or ".join(f"--{name} {getattr(cfg, name)}" for name in names)


def check_ranges(cfg: Any) -> None:
    config: type = type(cfg)
    for name, flag in describe(config).items():
        for number, kind in _numbers_in(getattr(cfg, name), flag.kind):
            least = max(flag.least, kind.least)
            if number < flag.least or (number < least and kind.most == math.inf):
                raise UserError(f"--{name} must be at least {least}, not {number}")
            if not kind.least <= number <= kind.most:
                raise UserError(f"--{name} must be between {kind.least} and {kind.most}, not {number}")
            if number >= flag.below:
                raise UserError(f"--{name} must be below {flag.below}, not {number}")


def _numbers_in(value: Any, kind: kinds.Kind) -> list[tuple[float, kinds.Kind]]:
    if isinstance(value, (int, float)):
        return [(value, kind)]
    if isinstance(value, (list, tuple)) and kind.name in ("list", "tuple"):
        parts = kind.parts if kind.has_fixed_length else kind.parts * len(value)
        return [found for item, part in zip(value, parts) for found in _numbers_in(item, part)]
    return []


class Comment(NamedTuple):
    group: str = "Other flags"  # the comment above the flag's block, up to its first full stop
    help: str = ""
    is_starred: bool = False


def comments(config: type) -> dict[str, Comment]:
    """What the source of a Config class says beside and above each field."""
    found = {}
    for cls in filter(dataclasses.is_dataclass, reversed(config.__mro__)):
        lines = textwrap.dedent(inspect.getsource(cls)).splitlines()
        group = Comment().group
        for node in ast.walk(ast.parse("\n".join(lines))):
            if not (isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)):
                continue
            group = _heading_above(lines, node.lineno - 1) or group
            last_line = lines[(node.end_lineno or node.lineno) - 1]
            beside = last_line.encode()[node.end_col_offset :].decode().strip().lstrip("#").strip()
            found[node.target.id] = Comment(group, beside.lstrip("* "), beside.startswith("*"))
    return found


def _heading_above(lines: list[str], number: int) -> str:
    heading = ""
    while lines[number - 1].lstrip().startswith("#"):
        number -= 1
        heading = lines[number].strip("# ")
    return re.split(r"\.(?: |$)", heading)[0]
