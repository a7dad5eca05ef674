"""Warnings about texts from which a model cannot learn, or with which it cannot score, under the run's flags."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..console import say
from ..scores import spaced

WATCHED_WORDS = 20_000  # from the start of a run
SIDES = (  # "left" and "right" in the commonest languages
    r"(?i)\b(?:(?:left|right)(?:most|wards?|hand)?|linke[mnrs]?|recht(?:s|e[mnrs]?)|gauche|droite|izquierd[ao]"
    r"|derech[ao]|esquerd[ao]|direit[ao]|sinistr[ao]|destr[ao]|слева|справа)\b|[左右]|ซ้าย|ขวา|왼쪽|오른쪽"
)


@dataclass
class WordWatch:
    """Warns once, if a pattern makes up a certain share of the first words that a run trains on."""

    pattern: str
    share: float
    warning: str  # {share} is filled in
    words: int = 0
    matches: int = 0

    def read(self, texts: Iterable[str]) -> None:
        """Give a generator: it is left alone once enough has been seen."""
        if self.words >= WATCHED_WORDS:
            return
        for text in texts:
            self.words += len(spaced(text).split())
            self.matches += len(re.findall(self.pattern, text))
        if self.matches >= max(2, self.share * self.words):
            say(f"warning: {self.warning.format(share=f'{self.matches} of the first {self.words} words')}")
            self.words = WATCHED_WORDS


def watch_for_sides(remedy: str = "--flip=false") -> WordWatch:
    """For a run that mirrors images. In ordinary captions and prose, one word in a thousand names a side."""
    warning = "{share} say left or right, which cannot be learnt while half of the images are mirrored; give "
    return WordWatch(SIDES, 0.005, warning + remedy)


def warn_if_out_of_reach(is_within_reach: Sequence[bool], task: str, cause: str) -> None:
    """Given, for each held-out item, whether the model may say a right answer. Every benchmark has some misses."""
    count = len(is_within_reach) - sum(is_within_reach)
    if count > 0.1 * len(is_within_reach):
        say(f"warning: {count} of {len(is_within_reach)} {task} items cannot get the full score: {cause}")
