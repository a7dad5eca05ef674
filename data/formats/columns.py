"""Which of a row's columns plays which role. A role is given as the list of names that its column may have."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..console import say
from ..errors import UserError, some
from . import notes

MAX_NOTES = 50  # on one file, whose rows may each have fields of their own


class MissingColumn(UserError):
    """A table lacks a column that is needed. The caller may know the flag that names it."""


class BadRow(dict):
    """What a lenient reader gives for a row that it cannot read."""

    def __init__(self, problem: str) -> None:
        super().__init__()
        self.problem = problem


def candidates(names: Iterable[str], column: Sequence[str]) -> tuple[str, ...]:
    """Those of `names` that fit, the best first. Case, spaces and punctuation in a name do not matter."""
    return _candidates(tuple(names), tuple(column))


@functools.lru_cache(1024)  # every row asks the same
def _candidates(names: tuple[str, ...], column: tuple[str, ...]) -> tuple[str, ...]:
    found: list[str] = []
    for wanted in dict.fromkeys(column):
        alike = [name for name in names if _plain(name) == _plain(wanted) and name not in found]
        found += sorted(alike, key=wanted.__ne__)  # the exact spelling first
    return tuple(found)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower()) or name


def find(row: Iterable[str], column: Sequence[str]) -> str | None:
    """The name that a row, or a list of names, has for this column."""
    return next(iter(candidates(row, column)), None)


def pick(record: dict[str, Any], column: Sequence[str], where: str) -> Any:
    """A row's value in one column. Of several candidates the earliest in `column` wins, and that is said once."""
    found = candidates(record, column)
    if not found:
        raise UserError(f"{where}: no field {' or '.join(column)}; it has {some(list(record))}")
    if len(found) > 1:
        notes.add(where, f"of the columns {' and '.join(found)}, {found[0]} is used; name or remove one to choose")
    return record[found[0]]


def unused(row: dict[str, Any], where: str, *columns: Sequence[str]) -> None:
    """Call this for each row, with the columns that are used: it names the others that hold anything, once a file."""
    used = {find(row, column) for column in columns}
    for name, value in row.items():
        if name not in used and not is_empty(value) and len(notes.on(where)) < MAX_NOTES:
            notes.add(where, f"not used: {name}")


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


@functools.lru_cache(None)
def say_once(message: str) -> None:
    say(message)
