"""A flag's type: from its annotation to the conversion of what the user typed, on the command line or in YAML.

Annotations are parsed as text and never evaluated, since Python 3.8 cannot evaluate `int | None`.
"""

from __future__ import annotations

import ast
import enum
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError

# Types with a range, for a Config's annotations
Count = int  # at least 1
CountOrZero = int  # at least 0
BatchSize = int  # a Count of what one forward pass takes; named when memory runs out
Length = int  # a Count at which texts are cut; named when they are
Amount = float  # at least 0
Share = float  # from 0 to 1

SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
PRECISION_NAMES = {"amp": "fp16", "amp_fp16": "fp16", "amp_bf16": "bf16", "amp_bfloat16": "bf16"}  # OpenFlamingo's
SCALARS = {"bool": "true or false", "int": "a whole number", "float": "a number", "str": "text", "Path": "a path"}
RANGED = {  # (the plain type, least value, greatest value)
    "Count": ("int", 1, math.inf),
    "CountOrZero": ("int", 0, math.inf),
    "BatchSize": ("int", 1, math.inf),
    "Length": ("int", 1, math.inf),
    "Amount": ("float", 0, math.inf),
    "Share": ("float", 0, 1),
}
CONTAINERS = {
    "list": "list",
    "List": "list",
    "Sequence": "list",
    "tuple": "tuple",
    "Tuple": "tuple",
    "dict": "dict",
    "Dict": "dict",
    "Mapping": "dict",
}


class Kind(NamedTuple):
    """A parsed annotation."""

    name: str  # one of SCALARS, or choice, union, list, tuple or dict
    parts: tuple[Kind, ...] = ()  # a union's alternatives, a container's items, or a dict's key and value
    choices: tuple[Any, ...] = ()
    is_optional: bool = False
    has_fixed_length: bool = False
    least: float = -math.inf
    most: float = math.inf
    alias: str = ""  # its name in RANGED

    @property
    def takes_several_words(self) -> bool:
        if self.name == "union":
            return any(part.takes_several_words for part in self.parts)
        return self.name in CONTAINERS

    @property
    def survives_json(self) -> bool:
        """Whether a value comes back from a checkpoint's meta.json as it went in."""
        is_enum = any(isinstance(choice, enum.Enum) for choice in self.choices)
        if is_enum or self.name in ("tuple", "dict", "Path"):
            return False
        return all(part.survives_json for part in self.parts)

    def __str__(self) -> str:
        """As --help shows a value."""
        if self.name == "choice":
            return "{" + ",".join(map(_spelling, self.choices)) + "}"
        separator = "=" if self.name == "dict" else "|"
        return separator.join(dict.fromkeys(map(str, self.parts))) or self.name


def parse(annotation: Any, names: Mapping[str, Any]) -> Kind:
    """`names` are the globals of the annotation's file, for its own aliases and enums. Raises TypeError."""
    if isinstance(annotation, enum.EnumMeta):
        return Kind("choice", choices=tuple(annotation))
    if isinstance(annotation, type) and not hasattr(annotation, "__origin__"):
        annotation = annotation.__name__
    try:
        return _parse(ast.parse(str(annotation), mode="eval").body, names)
    except (SyntaxError, ValueError):
        raise TypeError(annotation) from None


def _parse(node: ast.expr, names: Mapping[str, Any]) -> Kind:
    if isinstance(node, ast.Constant):  # an annotation in quotes
        return parse(node.value, names)
    if isinstance(node, ast.BinOp):
        return _union([node.left, node.right], names)

    name = _name_of(node)
    arguments = _arguments_of(node)
    if name == "Literal":
        return Kind("choice", choices=tuple(ast.literal_eval(argument) for argument in arguments))
    if name == "Optional":
        return _union([*arguments, ast.Constant(None)], names)
    if name == "Union":
        return _union(arguments, names)
    if name in CONTAINERS:
        return _container(CONTAINERS[name], arguments, names)
    if name in RANGED:
        plain, least, most = RANGED[name]
        return Kind(plain, least=least, most=most, alias=name)
    if name in SCALARS:
        return Kind(name)
    if name == "Any":
        return parse("int | float | str", names)
    if getattr(names.get(name), "__name__", "") == name and not isinstance(names[name], enum.EnumMeta):
        raise TypeError(name)  # some class
    if name in names:
        return parse(names[name], names)
    raise TypeError(name)


def _name_of(node: ast.expr) -> str:
    """`List` of `typing.List[int]`."""
    if isinstance(node, ast.Subscript):
        return _name_of(node.value)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _arguments_of(node: ast.expr) -> list[ast.expr]:
    if not isinstance(node, ast.Subscript):
        return []
    inner: Any = node.slice
    if not isinstance(inner, ast.expr):  # Python 3.8 wraps it
        inner = inner.value
    return list(inner.elts) if isinstance(inner, ast.Tuple) else [inner]


def _is(node: ast.expr, constant: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is constant


def _union(alternatives: list[ast.expr], names: Mapping[str, Any]) -> Kind:
    parts = [_parse(node, names) for node in alternatives if not _is(node, None) and _name_of(node) != "NoneType"]
    is_optional = len(parts) < len(alternatives) or any(part.is_optional for part in parts)
    kind = parts[0] if len(parts) == 1 else Kind("union", tuple(parts))
    return kind._replace(is_optional=is_optional)


def _container(name: str, arguments: list[ast.expr], names: Mapping[str, Any]) -> Kind:
    parts = tuple(_parse(node, names) for node in arguments if not _is(node, ...))
    if not parts:
        anything = parse("Any", names)
        return Kind(name, (Kind("str"), anything) if name == "dict" else (anything,))
    return Kind(name, parts, has_fixed_length=name == "tuple" and len(parts) == len(arguments))


def convert(value: Any, kind: Kind, label: str) -> Any:
    """A word, a list of words or a YAML value, as `kind` asks. `label` names its place in an error."""
    alone = value[0] if isinstance(value, list) and len(value) == 1 else value
    if kind.is_optional and str(alone).lower() in ("none", "auto"):
        return None
    if kind.name == "union":
        for part in kind.parts:
            with suppress(UserError):
                return convert(value if part.takes_several_words else alone, part, label)
        raise UserError(f"{label} must be {kind}, not {value!r}")
    if kind.name == "list":
        return [convert(item, kind.parts[0], label) for item in _as_list(value)]
    if kind.name == "tuple":
        return _convert_tuple(value, kind, label)
    if kind.name == "dict":
        return _convert_dict(value, kind, label)
    if kind.name == "choice":
        return _choose(value, kind.choices, label)
    return _convert_scalar(value, kind.name, label)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _convert_tuple(value: Any, kind: Kind, label: str) -> tuple[Any, ...]:
    items = _as_list(value)
    holds_text = any(part.name in ("str", "Path") for part in kind.parts)
    if not holds_text and all(isinstance(item, str) for item in items):  # numbers may be typed as 0.9,0.95
        items = re.findall(r"[^\s,()\[\]]+", " ".join(items))
    parts = kind.parts if kind.has_fixed_length else kind.parts * len(items)
    if len(items) != len(parts):
        raise UserError(f"{label} takes {len(parts)} values, not {len(items)}")
    return tuple(convert(item, part, label) for item, part in zip(items, parts))


def _convert_dict(value: Any, kind: Kind, label: str) -> dict[Any, Any]:
    pairs = list(value.items()) if isinstance(value, dict) else [str(word).split("=", 1) for word in _as_list(value)]
    if any(len(pair) != 2 for pair in pairs):
        raise UserError(f"{label} takes pairs of name=value, not {value!r}")
    key_kind, item_kind = kind.parts
    return {convert(key, key_kind, label): convert(item, item_kind, label) for key, item in pairs}


def _spelling(choice: Any) -> str:
    return str(choice.value if isinstance(choice, enum.Enum) else choice)


def _choose(value: Any, choices: tuple[Any, ...], label: str) -> Any:
    by_spelling = {_spelling(choice): choice for choice in choices}
    word = "" if value is None else str(value)
    if word not in by_spelling:
        word = PRECISION_NAMES.get(word, word)
    if word not in by_spelling:
        raise UserError(f"{label} cannot be {value!r}; choose from {', '.join(by_spelling)}")
    return by_spelling[word]


def _convert_scalar(value: Any, name: str, label: str) -> Any:
    word = "" if value is None else str(value)
    with suppress(ValueError, KeyError, OverflowError):
        if name == "bool":
            return SWITCH_WORDS[word.strip().lower()]
        if name == "float" and math.isfinite(float(word)):
            return float(word)
        if name == "int" and float(word).is_integer():  # 1e3 is a whole number too
            return int(word) if word.isdigit() else int(float(word))
        if name in ("str", "Path") and not isinstance(value, (list, dict)):
            return Path(word) if name == "Path" else word
    raise UserError(f"{label} must be {SCALARS[name]}, not {value!r}")
