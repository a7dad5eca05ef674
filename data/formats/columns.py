"""Which of a row's columns plays which role. A role is given as the list of names that its column may have."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..console import say
from ..errors import UserError, some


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
    """A row's value in one column. Of several candidates the earliest in `column` wins, with one warning a file."""
    found = candidates(record, column)
    if not found:
        raise UserError(f"{where}: no field {' or '.join(column)}; it has {some(list(record))}")
    if len(found) > 1:
        rivals = " and ".join(found)
        say_once(f"warning: {_file_of(where)} has {rivals}; {found[0]} is used. Name or remove a column to choose")
    return record[found[0]]


def unused(row: dict[str, Any], where: str, *columns: Sequence[str]) -> None:
    """Call this for each row, with the columns that are used: it names the others that hold anything, once a file."""
    used = {find(row, column) for column in columns}
    named = _unused_in(_file_of(where))
    new = [name for name, value in row.items() if name not in used and name not in named and not is_empty(value)]
    if new and len(named) < 100:  # rows may each have fields of their own
        named.update(new)
        say(f"{_file_of(where)}: not used: {some(new, 30)}")


@functools.lru_cache(None)
def _unused_in(url: str) -> set[str]:
    return set()


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def _file_of(where: str) -> str:
    return re.sub(r", (line|entry|row) \d+$", "", where)


@functools.lru_cache(None)
def say_once(message: str) -> None:
    say(message)
