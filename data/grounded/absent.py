"""Phrases that name nothing in an image: those of other images, unless this one's own texts may mean the same."""

from __future__ import annotations

import re
from collections.abc import Iterable

ARTICLES = {"a", "an", "the"}


def words_of(text: str) -> frozenset[str]:
    """Without case, articles and a plural's s."""
    words = re.findall(r"\w+", text.casefold())
    return frozenset(word.removesuffix("s") for word in words if word not in ARTICLES)


def not_among(candidates: Iterable[str], present: Iterable[str]) -> list[str]:
    """Each once. "Circle" and "red circle" may mean the same, since one has all the other's words."""
    taken = [words for words in map(words_of, present) if words]
    absent = []
    for candidate in candidates:
        words = words_of(candidate)
        if words and not any(words <= other or other <= words for other in taken):
            absent.append(candidate)
            taken.append(words)
    return absent


def most_alike_first(candidates: Iterable[str], present: Iterable[str]) -> list[str]:
    """Beside a red circle, "red square" teaches more than "blue square" does."""
    known = words_of(" ".join(present))
    return sorted(candidates, key=lambda candidate: -len(words_of(candidate) & known))
