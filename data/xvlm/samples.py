"""What each X-VLM task makes of a record or an entry: images, and rows of text that refer to the first of them."""

from __future__ import annotations

import base64
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState
from PIL import Image

from .. import boxes
from ..batching import crops
from ..errors import Rejected
from ..formats import images
from ..formats.taskfiles import Entry, as_list
from .retouch import retouch
from .wordpieces import Masking, Vocabulary, clean_caption, clean_question


@dataclass
class Row:
    ids: list[int]  # from [CLS] on
    cut: bool = False
    idx: int = -1  # rows with the same one are no negatives of each other; -1 for a row of its own
    masked: tuple[list[int], list[int]] | None = None  # the ids with masks, and their places
    visible: np.ndarray | None = None  # a region's image tokens
    box: Sequence[float] | None = None  # centred, as shares of the image
    targets: int = 0  # how many of the last ids are to be predicted
    answers: Sequence[tuple[list[int], float]] = ()  # with their weights
    label: int = -1
    references: Sequence[str] = ()
    parts: Sequence[Row] = ()  # further sentences about the same image, each with a box


class Example(NamedTuple):
    images: list[np.ndarray]
    rows: list[Row]


@dataclass
class Layout:
    """Where a pre-training record keeps its image and its text."""

    image_key: str = "binary"
    is_image_rpath: bool = False
    caption_key: str = "caption"
    tokenized: bool = False

    def image(self, record: dict[str, Any]) -> Image.Image:
        value = record.get(self.image_key)
        if not isinstance(value, (str, bytes)):
            raise Rejected("missing_member", f'no "{self.image_key}" among {", ".join(record)}')
        if self.is_image_rpath and isinstance(value, str):
            return images.read(value[:4096])
        try:
            return images.decode(value if isinstance(value, bytes) else base64.b64decode(value))
        except ValueError:
            raise Rejected("bad_image", f'"{self.image_key}" is not base64; is it a path (--is_image_rpath)?') from None


def _one_of(value: Any, name: str, rng: RandomState) -> str:
    choices = as_list(value)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise Rejected("missing_member", f'no text under "{name}"')
    return choices[rng.randint(len(choices))]


def _names_a_side(sentences: Sequence[Any]) -> bool:
    return any("left" in str(sentence).lower() or "right" in str(sentence).lower() for sentence in sentences)


@dataclass
class Reader:
    """Each public method turns one kind of record into an Example. Without `training`, images are only resized."""

    vocabulary: Vocabulary
    size: int
    patch: int
    training: bool
    max_words: int | None
    max_tokens: int
    crop_scale: float = 0.5
    flip: bool = True
    careful_hflip: bool = False
    rand_augment: bool = True
    masking: Masking | None = None
    layout: Layout = field(default_factory=Layout)
    prompt: str = ""
    max_regions: int = 5
    min_perc_in_image: float = 0.5
    calc_image_bbox_loss: bool = False

    def row(self, sentence: str, clean: Any = clean_caption, closed: bool = False) -> Row:
        """`closed` puts the prompt in front, ends with [SEP] and makes the sentence the target."""
        tokenized, start = self.layout.tokenized, [self.vocabulary.cls, *self.vocabulary.encode(self.prompt * closed)]
        kept = sentence if tokenized else clean(sentence, self.max_words)
        body, end = self.vocabulary.encode(kept, tokenized), [self.vocabulary.sep] * closed
        if not body:
            raise Rejected("empty", f"nothing is left of {sentence[:40]!r}")
        room = self.max_tokens - len(start) - len(end)
        is_cut = len(body) > room or not tokenized and kept != clean(sentence)
        return Row([*start, *body[:room], *end], is_cut, targets=(len(body[:room]) + 1) * closed)

    def has_words(self, sentence: str) -> bool:
        return bool(self.vocabulary.encode(clean_caption(sentence, self.max_words)))

    def _masked(self, row: Row, rng: RandomState) -> Row:
        row.masked = self.masking(row.ids, self.vocabulary, rng) if self.masking else None
        return row

    def _mirrors(self, rng: RandomState, sentences: Sequence[Any] = ()) -> bool:
        return self.training and self.flip and rng.rand() < 0.5 and not _names_a_side(sentences)

    def _finish(self, image: Image.Image, rng: RandomState, mirrored: bool, may_move: bool) -> np.ndarray:
        pixels = crops.resize(image, self.size)
        pixels = crops.mirror(pixels) if mirrored else pixels
        return retouch(pixels, rng, may_move) if self.training and self.rand_augment else pixels

    def _standard(self, image: Image.Image, rng: RandomState, sentences: Sequence[str] = ()) -> np.ndarray:
        if self.training and self.crop_scale < 1:
            image = image.crop(crops.random_box(*image.size, self.crop_scale, rng))
        return self._finish(image, rng, self._mirrors(rng, sentences), may_move=True)

    def _crop_around(
        self, image: Image.Image, box: boxes.Box, rng: RandomState, sentences: Sequence[Any]
    ) -> tuple[np.ndarray, list[int], bool]:
        x, y, w, h = crop = boxes.around(box, *image.size, rng) if self.training else [0, 0, *image.size]
        mirrored = self._mirrors(rng, sentences if self.careful_hflip else ())
        return self._finish(image.crop((x, y, x + w, y + h)), rng, mirrored, may_move=False), crop, mirrored

    def _image_and_caption(self, record: dict[str, Any], rng: RandomState) -> tuple[Image.Image, str]:
        if "urls" in record:  # an annotation file's entry
            return images.read(record["urls"][0]), _one_of(record["caption"], "caption", rng)
        return self.layout.image(record), _one_of(record.get(self.layout.caption_key), self.layout.caption_key, rng)

    def pair(self, record: dict[str, Any], rng: RandomState) -> Example:
        image, caption = self._image_and_caption(record, rng)
        row = self._masked(self.row(caption), rng)
        row.idx = record["idx"] if "urls" in record else -1
        return Example([self._standard(image, rng)], [row])

    def regions(self, record: dict[str, Any], rng: RandomState) -> Example:
        image, key, elements = self.layout.image(record), self.layout.caption_key, record.get("elems")
        if not isinstance(elements, list) or not all(
            isinstance(e, dict) and boxes.is_box(e.get("bb")) for e in elements
        ):
            raise Rejected("missing_member", 'no "elems" with a box "bb" in each')
        found = [(boxes.overlap(list(map(int, e["bb"][:4])), [0, 0, *image.size]), e) for e in elements]
        found = [(box, element) for box, element in found if box[2] and box[3]]
        if not found:
            raise Rejected("empty", "no box lies in the image")
        texts = [record.get(key), *(e.get(name) for _, e in found for name in (key, "attributes"))]
        pixels, crop, mirrored = self._crop_around(image, found[rng.randint(len(found))][0], rng, texts)
        grid, rows = self.size // self.patch, []
        if record.get(key):
            rows.append(self.row(_one_of(record[key], key, rng)))
            rows[0].visible = np.ones(1 + grid**2, bool)
            rows[0].box = [0.5, 0.5, 1, 1] if self.calc_image_bbox_loss else None
        for box, element in (found[i] for i in rng.permutation(len(found))):
            _, _, w, h = boxes.overlap(box, crop)
            if len(rows) < self.max_regions and w * h > self.min_perc_in_image * box[2] * box[3]:
                words = [_one_of(element[name], name, rng) for name in ["attributes"] if element.get(name)]
                rows.append(self.row(" ".join([*words, _one_of(element.get(key), key, rng)])))
                box = boxes.within(box, crop, self.size, mirrored)
                rows[-1].visible = boxes.touched_tokens(box, self.patch, grid)
                rows[-1].box = boxes.to_centre(box, self.size, self.size)
        return Example([pixels], [self._masked(row, rng) for row in rows])

    def caption(self, record: dict[str, Any], rng: RandomState) -> Example:
        if "urls" in record and not record.get("caption"):  # only to be captioned
            return Example([self._standard(images.read(record["urls"][0]), rng)], [Row([self.vocabulary.cls])])
        image, caption = self._image_and_caption(record, rng)
        row, everyone = self.row(caption, closed=True), record.get("references", []) if "urls" in record else []
        row.references = [clean_caption(everyone[i], self.max_words) for i in rng.permutation(len(everyone))[:5]]
        return Example([self._standard(image, rng)], [row])

    def question(self, entry: Entry, rng: RandomState) -> Example:
        row, answers = self.row(entry["question"], clean_question), as_list(entry.get("answer"))
        total = 2 if entry.get("dataset") == "vg" else len(answers)
        row.answers = [(self.answer(answer), count / total) for answer, count in Counter(answers).items()]
        return Example([self._standard(images.read(entry["urls"][0]), rng, [entry["question"], *answers])], [row])

    def answer(self, answer: str) -> list[int]:
        return [self.vocabulary.cls, *self.vocabulary.encode(answer)[: self.max_tokens - 2], self.vocabulary.sep]

    def statement(self, entry: Entry, rng: RandomState) -> Example:
        row = self.row(entry["sentence"])
        row.label = {"true": 1, "1": 1, "false": 0, "0": 0}.get(str(entry.get("label")).lower(), -1)
        return Example([self._standard(images.read(url), rng) for url in entry["urls"]], [row])

    def expression(self, entry: Entry, rng: RandomState) -> Example:
        row = self.row(entry["text"])
        row.idx = entry["idx"]
        return Example([self._finish(images.read(entry["urls"][0]), rng, self._mirrors(rng), may_move=True)], [row])

    def expression_with_box(self, entry: Entry, rng: RandomState) -> Example:
        row, image = self.row(entry["text"]), images.read(entry["urls"][0])
        box = boxes.overlap(entry.get("bbox") or [0, 0, *image.size], [0, 0, *image.size])
        if not box[2] or not box[3]:
            raise Rejected("empty", f"the box {entry['bbox']} has no area in the image")
        pixels, crop, mirrored = self._crop_around(image, box, rng, [entry["text"]])
        row.box = boxes.to_centre(boxes.within(box, crop, self.size, mirrored), self.size, self.size)
        return Example([pixels], [row])

    def place(self, entry: Entry, rng: RandomState) -> Example:
        """GeoText: a caption, and sentences with boxes."""
        image, caption = self._image_and_caption(entry, rng)
        row, parts = self.row(caption), []
        for sentence, box in zip(entry.get("sentences") or [], entry.get("bboxes") or []):
            has_box = boxes.is_box(box) and min(box[0], *box[2:4]) > 0
            if has_box and isinstance(sentence, str) and self.has_words(sentence):
                parts.append(self.row(sentence))
                parts[-1].box = box[:4]
        row.idx, row.parts = entry["idx"], parts
        return Example([self._finish(image, rng, mirrored=False, may_move=False)], [row])


def ordered_pairs(rows: Sequence[Row]) -> list[tuple[int, int, list[int], float]]:
    """For any two parts of one row: their numbers among all parts, their labels, and their share of the row's pairs."""
    pairs, first = [], 0
    for row in rows:
        count = len(row.parts)
        for (a, one), (b, other) in itertools.permutations(enumerate(row.parts, first), 2):
            pairs.append((a, b, boxes.relation(one.box or (), other.box or ()), 1 / (count * (count - 1))))
        first += count
    return pairs
