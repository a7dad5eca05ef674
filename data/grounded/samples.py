"""Grounded text: from a caption or a conversation with boxes to token ids, labels, queries and regions.

A phrase is marked in one of two forms, where <x> stands for the token <|#x#|>:

    visual      <object> a cat <endofobject> <visual> <box> <endofobject>      the words, and then their boxes
    previsual   <object> <previsual> <prebox> <object> a cat <endofobject>     a box, and then its words

<visual> and <previsual> are queries: the detector reads the language model's state there. <box> and <prebox> are
regions: the features of a box take the place of their embedding. Boxes are (x1, y1, x2, y2) as shares of the image.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import boxes
from ..errors import Rejected
from ..flamingo.samples import IGNORE, MAX_CHARACTERS, Vocabulary
from ..run.fields import AnyConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAMES = ["image", "endofimage", "visual", "object", "box", "endofobject", "attr", "endofattr", "previsual", "prebox"]
SPEAKERS = {"human": "Human", "gpt": "Assistant"}
VISUAL = 0  # the two kinds of query
PREVISUAL = 1
PREVISUAL_SHARE = 0.75  # of the phrases that do not open their text, with --use_format_v2
MAX_BOXES = 100  # for one phrase
MAX_OVERLAP = 0.45  # the IoU above which two of them count as one


class Marks(Vocabulary):
    """A tokenizer with the grounded model's tokens, in the original's order."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, locations: int = 0) -> None:
        if tokenizer.pad_token == "<|padding|>":  # transformers 5 gives Pythia this one, where the original saw none
            tokenizer.pad_token = None
        names = NAMES + [f"loc{number}" for number in range(locations)]
        super().__init__(tokenizer, [f"<|#{name}#|>" for name in names])
        id_of = dict(zip(names, self.added))
        self.image = id_of["image"]
        self.end_image = id_of["endofimage"]
        self.object = id_of["object"]
        self.end = id_of["endofobject"]
        self.visual = id_of["visual"]
        self.box = id_of["box"]
        self.previsual = id_of["previsual"]
        self.prebox = id_of["prebox"]
        self.locations = self.added[len(NAMES) :]  # without a detector, four of these spell a box
        self.bos = self.eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.slot = tokenizer.pad_token_id  # stands where a vector takes the place of an embedding

    def parse_phrases(self, prompt: str, has_image: bool) -> list[int]:
        """A prompt, where <object> and <endofobject> enclose a phrase to be located; so do square brackets."""
        if not has_image:
            return self.plain(prompt)
        ids = []
        done = 0
        for match in re.finditer(r"( *)(?:<\|#object#\|>|\[)(.+?)(?:<\|#endofobject#\|>|\])", prompt):
            spaces, phrase = match.groups()
            ids += self.plain(prompt[done : match.start()])
            ids += [self.object, *self.plain(spaces + phrase), self.end]
            done = match.end()
        return ids + self.plain(prompt[done:])


@dataclass(frozen=True)
class Style:
    """How phrases are marked. The script's Config explains each of these flags."""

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
    region_slots: int = 1  # vectors for each box; not a flag

    @classmethod
    def of(cls, cfg: AnyConfig) -> Style:
        flags = {flag.name: getattr(cfg, flag.name) for flag in fields(cls) if flag.name != "region_slots"}
        return cls(**flags, region_slots=cfg.roi_output_size**2 if cfg.roi_align else 1)

    @property
    def has_queries(self) -> bool:
        return self.add_visual_token and not self.no_previsual


# ---------------------------------------------------------------------------------------------------------------------
# Phrases


class Phrase(NamedTuple):
    span: tuple[int, int]  # its characters in the text
    boxes: np.ndarray  # (boxes, 4), best first

    @property
    def hull(self) -> np.ndarray:
        """The smallest box around all of them."""
        return np.concatenate([self.boxes[:, :2].min(0), self.boxes[:, 2:].max(0)])


def _span(value: Any, text: str) -> tuple[int, int]:
    start, end = value
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text)):
        raise ValueError(f"the span {value} does not lie in the text")
    return start, end


def _boxes_of(entry: dict[str, Any]) -> np.ndarray:
    """Best first, clamped to the image, and without those that have no area."""
    found = np.array(entry["boxes"], np.float32).reshape(-1, 4)
    scores = entry.get("scores")
    are_shares = np.isfinite(found).all() and found.max(initial=0) <= 2
    if not are_shares or (scores and len(scores) != len(found)):
        raise ValueError("boxes must be shares of the image, with one score each or none")
    if scores:
        found = found[np.argsort(-np.array(scores, float), kind="stable")]
    found = found.clip(0, 1)
    has_area = (found[:, 2:] > found[:, :2]).all(1)
    return found[has_area]


def read_phrases(stated: Any, text: str, style: Style, draw: Callable[[], float]) -> list[Phrase]:
    """One for each entry of a record's "phrases", in their order. `draw` gives a random number from 0 to 1."""
    phrases = []
    for entry in stated:
        is_long = "long_span" in entry and (style.longer_previsual or (style.expand and draw() < 0.5))
        found = _boxes_of(entry)
        span = _span(entry["long_span" if is_long else "span"], text)
        phrases.append(Phrase(span, found))
    return phrases


def named_boxes(caption: str, stated: dict[str, Any]) -> dict[str, np.ndarray]:
    """A record's objects if it lists any, and else its caption's phrases."""
    entries = {name: {"boxes": corners} for name, corners in (stated.get("objects") or {}).items()}
    if not entries:
        entries = {caption[slice(*_span(entry["span"], caption))]: entry for entry in stated.get("phrases", [])}
    named = {name: _boxes_of(entry) for name, entry in entries.items()}
    return {name: found[boxes.suppress(found, MAX_OVERLAP)[:MAX_BOXES]] for name, found in named.items() if len(found)}


def _length(span: tuple[int, int]) -> int:
    start, end = span
    return end - start


def _contains(outer: tuple[int, int], inner: tuple[int, int]) -> bool:
    outer_start, outer_end = outer
    start, end = inner
    return outer != inner and outer_start <= start and end <= outer_end


def place_phrases(phrases: Iterable[Phrase], style: Style) -> list[Phrase]:
    """Those that do not overlap, from left to right. The shorter of two wins, unless `delete_contained` drops it."""
    boxes_at: dict[tuple[int, int], list[np.ndarray]] = {}
    for phrase in phrases:
        if len(phrase.boxes):
            boxes_at.setdefault(phrase.span, []).append(phrase.boxes)
    spans = list(boxes_at)
    if style.delete_contained:
        spans = [span for span in spans if not any(_contains(other, span) for other in boxes_at)]

    taken: list[tuple[int, int]] = []
    for start, end in sorted(spans, key=_length):
        if all(end <= other_start or other_end <= start for other_start, other_end in taken):
            taken.append((start, end))

    placed = []
    for span in sorted(taken):
        found = np.concatenate(boxes_at[span])
        distinct = boxes.suppress(found, MAX_OVERLAP)[:MAX_BOXES]
        placed.append(Phrase(span, found[distinct]))
    return placed


# ---------------------------------------------------------------------------------------------------------------------
# Samples and rows. A `place` counts tokens from the start, and an `image` is a number among the row's images.


class PlacedImage(NamedTuple):
    place: int  # of its first patch
    pixels: Any


class Region(NamedTuple):
    place: int  # of its first vector
    image: int
    box: np.ndarray


class Query(NamedTuple):
    place: int
    image: int
    kind: int  # VISUAL or PREVISUAL
    boxes: np.ndarray  # (boxes, 4): what the detector is to find


class Relation(NamedTuple):
    image: int
    subject_box: np.ndarray
    object_box: np.ndarray
    label: int


@dataclass
class Marked:
    """A sample, or a row of samples."""

    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # unshifted
    earliest: list[int] = field(default_factory=list)  # the first place that each token may attend to
    images: list[PlacedImage] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    queries: list[Query] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    cut: bool = False  # it was longer than the limit

    def add(self, ids: Sequence[int], labelled: bool = False, earliest: int = 0) -> None:
        """Append tokens, which are targets if `labelled`."""
        self.ids += ids
        self.labels += ids if labelled else [IGNORE] * len(ids)
        self.earliest += [earliest] * len(ids)

    def extend(self, other: Marked) -> None:
        start = len(self.ids)
        first_image = len(self.images)
        self.ids += other.ids
        self.labels += other.labels
        self.earliest += [start + place if place else 0 for place in other.earliest]
        for place, pixels in other.images:
            self.images.append(PlacedImage(start + place, pixels))
        for place, image, box in other.regions:
            self.regions.append(Region(start + place, first_image + image, box))
        for place, image, kind, targets in other.queries:
            self.queries.append(Query(start + place, first_image + image, kind, targets))
        for image, subject_box, object_box, label in other.relations:
            self.relations.append(Relation(first_image + image, subject_box, object_box, label))
        self.cut = self.cut or other.cut

    def keep_tokens(self, count: int) -> None:
        del self.ids[count:]
        del self.labels[count:]
        del self.earliest[count:]

    def truncate(self, limit: int, region_slots: int = 1) -> Marked:
        self.cut = self.cut or len(self.ids) > limit
        self.keep_tokens(limit)
        self.regions = [region for region in self.regions if region.place + region_slots <= limit]
        self.queries = [query for query in self.queries if query.place < limit]
        return self


@dataclass
class Writer:
    """Writes samples, each with at most one image, and packs them into rows."""

    marks: Marks
    style: Style
    patches: int  # of an image
    limit: int  # tokens in a sample

    def opening(self, image: Any) -> Marked:
        """A sample up to its text. `image` may be None."""
        sample = Marked()
        sample.add([self.marks.bos])
        if image is not None:
            sample.add([self.marks.image])
            sample.images.append(PlacedImage(len(sample.ids), image))
            sample.add([self.marks.slot] * self.patches)
            sample.add([self.marks.end_image])
        return sample

    def _region(self, sample: Marked, token: int, box: np.ndarray) -> None:
        sample.regions.append(Region(len(sample.ids), 0, box))
        sample.add([self.marks.slot] * (self.style.region_slots - 1))
        sample.add([token])

    def _box_then_words(self, sample: Marked, words: list[int], phrase: Phrase, labelled: bool) -> None:
        """The previsual form."""
        sample.add([self.marks.object], labelled)
        place = len(sample.ids)
        earliest = place if self.style.apply_mask and self.style.add_box else 0
        sample.queries.append(Query(place, 0, PREVISUAL, phrase.hull[None]))
        sample.add([self.marks.previsual])
        if self.style.add_box:
            self._region(sample, self.marks.prebox, phrase.hull)
            sample.add([self.marks.object], earliest=earliest)
        sample.add(words, labelled, earliest)
        sample.add([self.marks.end], labelled)

    def _words_then_boxes(self, sample: Marked, words: list[int], phrase: Phrase, labelled: bool) -> None:
        """The visual form or, for a model without a detector, boxes that are spelled out or left away."""
        sample.add([self.marks.object, *words, self.marks.end], labelled)
        if self.marks.locations and not self.style.no_previsual:
            sample.add([self._location(share) for share in phrase.boxes.flat], labelled)
        elif self.style.has_queries:
            sample.queries.append(Query(len(sample.ids), 0, VISUAL, phrase.boxes))
            sample.add([self.marks.visual])
            if self.style.add_box:
                for box in phrase.boxes:
                    self._region(sample, self.marks.box, box)
                sample.add([self.marks.end])

    def _location(self, share: float) -> int:
        count = len(self.marks.locations)
        return self.marks.locations[min(count - 1, math.floor(share * count))]

    def _is_previsual(self, start: int, draw: Callable[[], float]) -> bool:
        if not self.style.has_queries:
            return False
        if self.style.no_visual:
            return True
        return self.style.use_format_v2 and start > 0 and draw() < PREVISUAL_SHARE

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
        longest = MAX_CHARACTERS * self.limit
        sample.cut = sample.cut or len(text) > longest
        text = text[:longest].encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        done = 0
        for phrase in phrases:
            start, end = phrase.span
            between = lead + text[done:start]
            before = between.rstrip(" ")
            spaces = between[len(before) :]
            sample.add(self.marks.plain(before), labelled)
            words = self.marks.plain(spaces + text[start:end])
            if self._is_previsual(start, draw):
                self._box_then_words(sample, words, phrase, labelled)
            else:
                self._words_then_boxes(sample, words, phrase, labelled)
            done = end
            lead = ""
        rest = lead + text[done:]
        sample.add(self.marks.plain(rest.rstrip()), labelled)

    def _choose(self, texts: list[list[Phrase]], draw: Callable[[], float]) -> list[list[Phrase]]:
        """Of the phrases of each of a sample's texts, those that are to be marked."""
        placed = [place_phrases(phrases, self.style) for phrases in texts]
        if self.style.only_grounded_sample and not any(placed):
            raise Rejected("no_phrase", "see --only_grounded_sample")
        if self.style.prob_ground >= 1 or draw() < self.style.prob_ground:
            return placed
        return [[] for _ in texts]

    def caption(self, text: str, stated: dict[str, Any], image: Any, draw: Callable[[], float]) -> Marked:
        """`stated` is the record's JSON."""
        sample = self.opening(image)
        phrases = read_phrases(stated.get("phrases", []), text, self.style, draw)
        (placed,) = self._choose([phrases], draw)
        self.write(sample, text, placed, draw, labelled=True)
        if placed:
            for one, other, label in stated.get("relations", []):
                if len(phrases[one].boxes) and len(phrases[other].boxes):
                    sample.relations.append(Relation(0, phrases[one].hull, phrases[other].hull, int(label)))
        return sample.truncate(self.limit, self.style.region_slots)

    def roll_call(self, named: Iterable[tuple[str, np.ndarray]], image: Any) -> Marked:
        """Asks for one name after another, each with its boxes or with none. Only the detector learns from it."""
        sample = self.opening(image)
        for name, found in named:
            words = self.marks.plain(name[: MAX_CHARACTERS * self.limit].encode(errors="replace").decode())
            longer = Marked()
            longer.extend(sample)
            self._words_then_boxes(longer, words, Phrase((0, len(name)), found), labelled=False)
            if len(longer.ids) <= self.limit:
                sample = longer
        return sample

    def conversation(self, stated: dict[str, Any], image: Any, draw: Callable[[], float]) -> Marked:
        """Only what the assistant says, with its closing newline, is predicted."""
        sample = self.opening(image)
        turns = stated["conversations"]
        found = []
        for turn in turns:
            entries = [] if image is None else turn.get("phrases", [])
            found.append(read_phrases(entries, turn["value"], self.style, draw))
        for turn, phrases in zip(turns, self._choose(found, draw)):
            speaker = SPEAKERS[turn["from"]]
            is_answer = speaker == "Assistant"
            sample.add(self.marks.plain(f"### {speaker}:"))
            self.write(sample, turn["value"], phrases, draw, is_answer, lead=" ")
            sample.add(self.marks.plain("\n"), is_answer)
        return sample.truncate(self.limit, self.style.region_slots)

    def document(self, text: str) -> Marked:
        """Plain text."""
        sample = self.opening(None)
        self.write(sample, text.strip(), phrases=[], draw=lambda: 0.0, labelled=True)
        return sample.truncate(self.limit + 1)

    def pack(self, samples: Iterable[Marked], is_text: bool) -> tuple[Marked, int]:
        """(a row of at most limit + 1 tokens, how many samples it holds). Each sample is followed by an end of text.

        Text is cut to fill the row. Otherwise the row ends before the first sample that has no room.
        """
        row = Marked()
        count = 0
        for sample in samples:
            shares_token = count > 0 and self.marks.bos == self.marks.eos  # it ends one sample and begins the next
            start = len(row.ids) - 1 if shares_token else len(row.ids)
            if not is_text and start + len(sample.ids) > self.limit:
                break
            row.keep_tokens(start)
            row.extend(sample)
            row.labels[start] = self.marks.eos if shares_token else IGNORE
            row.add([self.marks.eos], labelled=not sample.cut)
            count += 1
            if is_text and len(row.ids) > self.limit:
                break
        is_cut = row.cut and not is_text  # cutting text to fill the row is intended, and not counted
        row.truncate(self.limit + 1)
        row.cut = is_cut
        return row, count
