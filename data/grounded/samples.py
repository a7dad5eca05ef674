"""Grounded text: from a caption or a conversation with boxes to token ids, labels, queries and regions.

Boxes are (x1, y1, x2, y2) as shares of the image. <x> stands for the token <|#x#|>.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .. import boxes
from ..errors import Rejected
from ..flamingo.samples import IGNORE, MAX_CHARACTERS, Vocabulary

NAMES = "image endofimage visual object box endofobject attr endofattr previsual prebox".split()
VISUAL, PREVISUAL = 0, 1  # the two kinds of query
MAX_BOXES, MAX_OVERLAP = 100, 0.45  # for one phrase


class Marks(Vocabulary):
    """A tokenizer with the grounded model's tokens, in the original's order."""

    def __init__(self, tokenizer: Any, locations: int = 0) -> None:
        if tokenizer.pad_token == "<|padding|>":  # transformers 5 gives Pythia this one, where the original saw none
            tokenizer.pad_token = None
        super().__init__(tokenizer, [f"<|#{name}#|>" for name in [*NAMES, *(f"loc{i}" for i in range(locations))]])
        self.image, self.end_image, self.visual, self.object, self.box, self.end = self.added[:6]
        self.previsual, self.prebox, self.locations = *self.added[8:10], self.added[10:]
        self.bos = self.eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.slot = tokenizer.pad_token_id  # stands where a vector takes the place of an embedding

    def parse_phrases(self, prompt: str, has_image: bool) -> list[int]:
        """A prompt, where <object> and <endofobject> enclose a phrase to be located; so do square brackets."""
        phrase = r"( *)(?:<\|#object#\|>|\[)(.+?)(?:<\|#endofobject#\|>|\])"
        pieces = re.split(phrase, prompt) if has_image else [prompt]
        ids = self.plain(pieces[0])
        for space, phrase, after in zip(pieces[1::3], pieces[2::3], pieces[3::3]):
            ids += [self.object, *self.plain(space + phrase), self.end, *self.plain(after)]
        return ids


@dataclass(frozen=True)
class Style:
    """How phrases are marked. The names are those of the flags."""

    add_visual_token: bool = True
    add_box: bool = True
    use_format_v2: bool = True
    no_visual: bool = False
    no_previsual: bool = False
    expand: bool = False
    longer_previsual: bool = False
    delete_contained: bool = False
    prob_ground: float = 1.0
    only_grounded_sample: bool = False
    apply_mask: bool = False
    region_slots: int = 1  # vectors for each box

    @property
    def has_queries(self) -> bool:
        return self.add_visual_token and not self.no_previsual


class Phrase(NamedTuple):
    span: tuple[int, int]
    boxes: np.ndarray  # (k, 4), best first

    @property
    def hull(self) -> np.ndarray:
        return np.r_[self.boxes[:, :2].min(0), self.boxes[:, 2:].max(0)]


@dataclass
class Marked:
    """A sample, or a row of samples. Places count tokens from its start."""

    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # unshifted
    earliest: list[int] = field(default_factory=list)  # the first place that each token may attend to
    images: list[tuple[int, Any]] = field(default_factory=list)  # (first slot, image)
    regions: list[tuple[int, int, np.ndarray]] = field(default_factory=list)  # (first slot, image's number, box)
    queries: list[tuple[int, int, int, np.ndarray]] = field(default_factory=list)  # (place, image, kind, boxes)
    relations: list[tuple[int, np.ndarray, np.ndarray, int]] = field(default_factory=list)  # (image, box, box, class)
    cut: bool = False

    def add(self, ids: Sequence[int], labelled: bool = False, earliest: int = 0) -> None:
        self.ids += ids
        self.labels += ids if labelled else [IGNORE] * len(ids)
        self.earliest += [earliest] * len(ids)

    def extend(self, other: Marked) -> None:
        start, image = len(self.ids), len(self.images)
        self.ids += other.ids
        self.labels += other.labels
        self.earliest += [place and start + place for place in other.earliest]
        self.images += [(start + place, content) for place, content in other.images]
        self.regions += [(start + place, image + i, box) for place, i, box in other.regions]
        self.queries += [(start + place, image + i, kind, targets) for place, i, kind, targets in other.queries]
        self.relations += [(image + i, one, two, label) for i, one, two, label in other.relations]
        self.cut |= other.cut

    def truncate(self, limit: int, region_slots: int = 1) -> Marked:
        self.cut = self.cut or len(self.ids) > limit
        self.ids, self.labels, self.earliest = self.ids[:limit], self.labels[:limit], self.earliest[:limit]
        self.regions = [region for region in self.regions if region[0] + region_slots <= limit]
        self.queries = [query for query in self.queries if query[0] < limit]
        return self


def _span(value: Any, text: str) -> tuple[int, int]:
    start, end = value
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text)):
        raise ValueError(f"the span {value} does not lie in the text")
    return start, end


def read_phrases(stated: Any, text: str, style: Style, draw: Callable[[], float]) -> list[Phrase]:
    """One for each of the JSON's, in its order. Boxes are clamped, and those without area or doubled are left out."""
    phrases = []
    for entry in stated:
        is_long = "long_span" in entry and (style.longer_previsual or style.expand and draw() < 0.5)
        found, scores = np.array(entry["boxes"], np.float32).reshape(-1, 4), entry.get("scores")
        if not np.isfinite(found).all() or found.max(initial=0) > 2 or len(scores or found) != len(found):
            raise ValueError("boxes must be shares of the image, with one score each or none")
        found = found[np.argsort(-np.array(scores, float), kind="stable")] if scores else found
        found = found.clip(0, 1)
        span = _span(entry["long_span" if is_long else "span"], text)
        phrases.append(Phrase(span, found[(found[:, 2:] > found[:, :2]).all(1)]))
    return phrases


def place_phrases(phrases: Iterable[Phrase], style: Style) -> list[Phrase]:
    """Those that do not overlap, from left to right. The shorter of two wins, unless `delete_contained` drops it."""
    merged: dict[tuple[int, int], np.ndarray] = {}
    for span, found in phrases:
        if len(found):
            merged[span] = np.concatenate([merged.get(span, found[:0]), found])
    spans, placed = list(merged), list[tuple[int, int]]()
    if style.delete_contained:
        spans = [s for s in spans if not any(o != s and o[0] <= s[0] and s[1] <= o[1] for o in merged)]
    for start, end in sorted(spans, key=lambda span: span[1] - span[0]):
        if all(end <= other[0] or other[1] <= start for other in placed):
            placed.append((start, end))
    return [Phrase(s, merged[s][boxes.suppress(merged[s], MAX_OVERLAP)[:MAX_BOXES]]) for s in sorted(placed)]


@dataclass
class Writer:
    marks: Marks
    style: Style
    patches: int
    limit: int  # tokens in a sample

    def opening(self, image: Any) -> Marked:
        sample, marks = Marked(), self.marks
        sample.add([marks.bos])
        if image is not None:
            sample.images.append((2, image))
            sample.add([marks.image, *[marks.slot] * self.patches, marks.end_image])
        return sample

    def _region(self, sample: Marked, token: int, box: np.ndarray) -> None:
        sample.regions.append((len(sample.ids), 0, box))
        sample.add([*[self.marks.slot] * (self.style.region_slots - 1), token])

    def _phrase(self, sample: Marked, words: list[int], phrase: Phrase, is_previsual: bool, labelled: bool) -> None:
        marks, style, earliest = self.marks, self.style, 0
        sample.add([marks.object], labelled)
        if is_previsual:
            earliest = len(sample.ids) if style.apply_mask and style.add_box else 0
            sample.queries.append((len(sample.ids), 0, PREVISUAL, phrase.hull[None]))
            sample.add([marks.previsual])
            if style.add_box:
                self._region(sample, marks.prebox, phrase.hull)
                sample.add([marks.object], earliest=earliest)
        sample.add(words, labelled, earliest)
        sample.add([marks.end], labelled)
        if marks.locations and not style.no_previsual:
            count = len(marks.locations)
            sample.add([marks.locations[min(count - 1, math.floor(v * count))] for v in phrase.boxes.flat], labelled)
        elif style.has_queries and not is_previsual:
            sample.queries.append((len(sample.ids), 0, VISUAL, phrase.boxes))
            sample.add([marks.visual])
            for box in phrase.boxes if style.add_box else []:
                self._region(sample, marks.box, box)
            sample.add([marks.end] * style.add_box)

    def write(
        self,
        sample: Marked,
        text: str,
        phrases: list[Phrase],
        draw: Callable[[], float],
        labelled: bool,
        lead: str = "",
    ) -> None:
        """Append `lead` and the text. Spaces before a phrase move inside it, so that its first word keeps its token."""
        style, done, longest = self.style, 0, MAX_CHARACTERS * self.limit
        sample.cut, text = sample.cut or len(text) > longest, text[:longest].encode(errors="replace").decode()
        for phrase in phrases:
            start, end = phrase.span
            before = lead + text[done:start]
            sample.add(self.marks.plain(before.rstrip(" ")), labelled)
            words = self.marks.plain(before[len(before.rstrip(" ")) :] + text[start:end])
            is_previsual = style.has_queries and (
                style.no_visual or style.use_format_v2 and start > 0 and draw() < 0.75
            )
            self._phrase(sample, words, phrase, is_previsual, labelled)
            done, lead = end, ""
        sample.add(self.marks.plain((lead + text[done:]).rstrip()), labelled)

    def _choose(self, groups: list[list[Phrase]], draw: Callable[[], float]) -> list[list[Phrase]]:
        placed = [place_phrases(phrases, self.style) for phrases in groups]
        if self.style.only_grounded_sample and not any(placed):
            raise Rejected("no_phrase", "see --only_grounded_sample")
        return placed if self.style.prob_ground >= 1 or draw() < self.style.prob_ground else [[] for _ in placed]

    def caption(self, text: str, stated: dict[str, Any], image: Any, draw: Callable[[], float]) -> Marked:
        sample, phrases = self.opening(image), read_phrases(stated.get("phrases", []), text, self.style, draw)
        (placed,) = self._choose([phrases], draw)
        self.write(sample, text, placed, draw, labelled=True)
        for one, other, label in stated.get("relations", []) if placed else []:
            if len(phrases[one].boxes) and len(phrases[other].boxes):
                sample.relations.append((0, phrases[one].hull, phrases[other].hull, int(label)))
        return sample.truncate(self.limit, self.style.region_slots)

    def conversation(self, stated: dict[str, Any], image: Any, draw: Callable[[], float]) -> Marked:
        """Only what the assistant says, with its closing newline, is predicted."""
        sample, turns = self.opening(image), stated["conversations"]
        found = [read_phrases(t.get("phrases", []) * (image is not None), t["value"], self.style, draw) for t in turns]
        for turn, phrases in zip(turns, self._choose(found, draw)):
            is_answer = {"human": False, "gpt": True}[turn["from"]]
            sample.add(self.marks.plain("### Assistant:" if is_answer else "### Human:"))
            self.write(sample, turn["value"], phrases, draw, is_answer, lead=" ")
            sample.add(self.marks.plain("\n"), is_answer)
        return sample.truncate(self.limit, self.style.region_slots)

    def document(self, text: str) -> Marked:
        sample = self.opening(None)
        self.write(sample, text.strip(), [], float, labelled=True)
        return sample.truncate(self.limit + 1)

    def pack(self, samples: Iterable[Marked], is_text: bool) -> tuple[Marked, int]:
        """(a row of at most limit + 1 tokens, how many samples it holds). Each sample is followed by an end of text.

        Text is cut to fill the row. Otherwise the row ends before the first sample that has no room.
        """
        row, count, marks = Marked(), 0, self.marks
        for sample in samples:
            is_merged = bool(row.ids) and marks.bos == marks.eos  # then one token ends a sample and begins the next
            if not is_text and len(row.ids) - is_merged + len(sample.ids) > self.limit:
                break
            start = len(row.ids) - is_merged
            del row.ids[start:], row.labels[start:], row.earliest[start:]
            row.extend(sample)
            row.labels[start] = marks.eos if is_merged else IGNORE
            row.add([marks.eos], labelled=not sample.cut)
            count += 1
            if is_text and len(row.ids) > self.limit:
                break
        is_cut = row.cut and not is_text
        row.truncate(self.limit + 1).cut = is_cut
        return row, count
