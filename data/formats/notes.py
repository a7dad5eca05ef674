"""Remarks on a user's file, each printed once, however many rows or numbered parts give cause for it."""

from __future__ import annotations

import functools
import re
from collections import defaultdict

from ..console import say

PLACE = re.compile(r"(line|entry|row) \d+")

_made: dict[str, list[str]] = defaultdict(list)


def file_of(where: str) -> str:
    url, _, place = where.rpartition(", ")
    return url if PLACE.fullmatch(place) else where


def on(where: str) -> list[str]:
    """The remarks so far on the file that `where` names."""
    return _made[_family_of(file_of(where))]


@functools.lru_cache(64)
def _family_of(url: str) -> str:
    """What the parts of one table have in common: the name without its numbers."""
    folder, slash, name = url.rpartition("/")
    return folder + slash + re.sub(r"\d+", "0", name)


def add(where: str, remark: str) -> None:
    if remark not in on(where):
        on(where).append(remark)
        say(f"note: {file_of(where)}: {remark}")
