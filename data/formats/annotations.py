"""What the readers of annotation files share: lists of checked entries, ids, texts and the choice of splits."""

from __future__ import annotations

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from ..console import say
from ..errors import UserError, some
from .splits import TEST, TRAINING, VALIDATION

T = TypeVar("T")

ID = (int, float, str)  # the types of an id. pandas writes 7 as 7.0
SPLITS = {  # the usual names of splits, each with the split that it belongs to
    **dict.fromkeys([*TRAINING, "restval"], "train"),  # Karpathy's restval is trained on
    **dict.fromkeys(VALIDATION, "val"),
    **dict.fromkeys(TEST, "test"),
}


def table(document: Any, url: str, key: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """document[key], checked to be a list of objects. `fields` gives each field that they need, with its type."""
    if not isinstance(document, dict):
        raise UserError(f'{url}: expected a list under "{key}"; it is not a JSON object')
    rows = document.get(key)
    if not isinstance(rows, list) or not rows:
        raise UserError(f'{url}: expected a list under "{key}"; it has {some(list(document))}')
    for number, row in enumerate(rows, 1):
        for field, kind in fields.items():
            if not isinstance(row, dict) or not isinstance(row.get(field), kind):
                raise UserError(f'{url}: entry {number} of "{key}" has no usable "{field}"')
    return rows


def id_text(value: Any) -> str:
    """The form in which ids are compared, so that 7, 7.0 and "7" are one id."""
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value) if is_whole else value).strip()


def by_id(rows: Iterable[dict[str, Any]], url: str, what: str, field: str = "id") -> dict[str, dict[str, Any]]:
    """The rows by `id_text`. A row may be repeated, but two different ones with one id are refused."""
    found: dict[str, dict[str, Any]] = {}
    for row in rows:
        first = found.setdefault(id_text(row[field]), row)
        if first is not row and {**first, field: None} != {**row, field: None}:
            names = [str(either["file_name"]) for either in (first, row) if "file_name" in either]
            which = f" ({' and '.join(names)})" if names else ""
            raise UserError(f'{url}: two {what}{which} have the "{field}" {row[field]}; give each its own')
    return found


def as_text(value: Any, where: str) -> str:
    """A field that should be text. Null and NaN are empty, and half a surrogate pair becomes a question mark."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, (str, int, float)):
        raise UserError(f"{where}: expected text, found {str(value)[:40]}")
    return str(value).encode(errors="replace").decode()


def one_line(value: Any, where: str) -> str:
    return " ".join(as_text(value, where).split())


def name_unused(url: str, fields: Iterable[str]) -> None:
    names = sorted(set(fields))
    if names:
        say(f"{url}: not used: {some(names, 12)}")


def of_splits(rows: Sequence[tuple[str, T]], url: str, wanted: Sequence[str], usual: str = "") -> list[T]:
    """From pairs of a split's name and a row: the rows of the `wanted` splits. It says what it takes and leaves.

    If none is wanted and there are several, it takes the `usual` one or, without that, all of them.
    """
    counts = Counter(name for name, _ in rows)
    if not wanted and len(counts) < 2:
        return [row for _, row in rows]

    def listed(names: Iterable[str]) -> str:
        return some([f"{name or 'no split'} ({counts[name]})" for name in names])

    if not wanted and not usual:
        say(f"warning: {url} mixes the splits {listed(counts)}; --splits chooses among them")
        return [row for _, row in rows]
    taken = set()
    for split in wanted or [usual]:
        matching = [name for name in counts if is_of_split(name, split)]
        if not matching:
            raise UserError(f"{url} has no split {split}, only {listed(counts)}")
        taken.update(matching)
    if len(taken) < len(counts):
        left_out = [name for name in counts if name not in taken]
        say(f"{url}: took {listed(sorted(taken))}, and left out {listed(left_out)}")
    return [row for name, row in rows if name in taken]


def loosely(name: str) -> str:
    """The form in which names that people type are compared: without case, and without stops or spaces around it."""
    return unicodedata.normalize("NFKC", name).casefold().strip(" .,;")


def is_of_split(name: str, split: str) -> bool:
    name, split = loosely(name), loosely(split)
    if split == "restval":  # a part of train, not another name for it
        return name == split
    return SPLITS.get(name, name) == SPLITS.get(split, split)
