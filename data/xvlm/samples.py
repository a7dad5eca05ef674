"""What each X-VLM task makes of a record or an entry: images, and rows of text that refer to the first of them.

A record is a line of a JSON Lines file, with its image inside. An entry is from an annotation file, and has "urls".
"""

from __future__ import annotations

import base64
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState
from PIL import Image

from .. import boxes
from ..batching import crops
from ..errors import Rejected, UserError
from ..formats import frames, images, layouts
from ..formats.taskfiles import Entry, as_list, image_of, label_of
from .retouch import retouch
from .wordpieces import Masking, Vocabulary, clean_caption, clean_question


@dataclass
class Row:
    """A text, and what is to be learnt about it."""

    ids: list[int]  # from [CLS] on
    cut: bool = False  # the text was too long
    idx: int = -1  # rows with equal numbers are no negatives of each other; -1 for a row that matches no other
    masked: tuple[list[int], list[int]] | None = None  # the ids with masks, and the masks' places
    visible: np.ndarray | None = None  # which of the image's tokens lie in the row's region
    box: Sequence[float] | None = None  # centre and size, as shares of the image
    targets: int = 0  # how many of the last ids are to be predicted
    answers: Sequence[tuple[list[int], float]] = ()  # the ids and the weight of each
    label: int = -1  # NLVR: 1 for true, 0 for false
    references: Sequence[str] = ()  # captions of its image, for the reward
    parts: Sequence[Row] = ()  # further sentences about its image, each with a box


class Example(NamedTuple):
    images: list[np.ndarray]
    rows: list[Row]


@dataclass
class Layout:
    """Where a record keeps its image and its text. Each field is the flag of its name."""

    image_key: str = "binary"
    is_image_rpath: bool = False
    caption_key: str = "caption"
    tokenized: bool = False

    def image(self, record: dict[str, Any]) -> Image.Image:
        source = self.source(record)
        return images.read(source) if isinstance(source, str) else images.decode(source)

    def source(self, record: dict[str, Any]) -> str | bytes:
        """The image's URL, or its file's content."""
        if callable(record.get("record")):  # an entry of --region_data
            return record["record"]().encoded()
        value = record.get(self.image_key)
        if not isinstance(value, (str, bytes)):
            raise Rejected("missing_member", f'no "{self.image_key}" among {", ".join(record)}')
        if self.is_image_rpath and isinstance(value, str):
            return value[:4096]  # no path is longer, and an error would quote all of it
        try:
            return value if isinstance(value, bytes) else base64.b64decode(value)
        except ValueError:
            raise Rejected("bad_image", f'"{self.image_key}" is not base64; is it a path (--is_image_rpath)?') from None


class _Region(NamedTuple):
    box: boxes.Box  # as far as it lies in the image
    element: dict[str, Any]  # its item of the record's "elems"


class _Crop(NamedTuple):
    pixels: np.ndarray
    area: list[int]  # x, y, width and height in the original image
    mirrored: bool


def _one_of(value: Any, name: str, rng: RandomState) -> str:
    """The text in the field `name`, or one of its list of texts."""
    choices = as_list(value)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise Rejected("missing_member", f'no text under "{name}"')
    return choices[rng.randint(len(choices))]


def _names_a_side(sentences: Sequence[Any]) -> bool:
    lowered = [str(sentence).lower() for sentence in sentences]
    return any("left" in sentence or "right" in sentence for sentence in lowered)


def _area(box: boxes.Box) -> float:
    _, _, width, height = box
    return width * height


def _frame_of(record: dict[str, Any], image: Image.Image, layout: Layout) -> frames.Frame:
    """The picture that a record's boxes are for: that of its "width" and "height", if it has those."""
    stated = frames.stated_size(record)
    if stated in (None, image.size):
        return frames.Frame(image.size, image.size)
    try:
        return frames.frame_of(images.header(layout.source(record)), stated, "the image")
    except Rejected as rejected:
        raise Rejected("bad_json", rejected.detail) from None


def _plain_box(element: dict[str, Any]) -> boxes.Box:
    try:
        return layouts.plain_box({**element, "bbox": element["bb"][:4]}, None, "a region")
    except UserError as error:
        raise Rejected("bad_json", str(error)) from None


def _regions_in(record: dict[str, Any], frame: frames.Frame) -> list[_Region]:
    def has_box(element: Any) -> bool:
        return isinstance(element, dict) and boxes.is_box(boxes.parsed(element.get("bb")))

    elements = record.get("elems")
    if not isinstance(elements, list) or not all(map(has_box, elements)):
        raise Rejected("missing_member", 'no "elems" with a box "bb" in each')
    found = [[int(value) for value in frame.box(_plain_box(element))] for element in elements]
    regions = []
    for stated, element in zip(found, elements):
        box = boxes.overlap(stated, [0, 0, *frame.size])
        if _area(box):
            regions.append(_Region(box, element))
    if not regions:
        raise Rejected("empty", "no box lies in the image")
    if 2 * sum(boxes.is_far_outside(box, *frame.size) for box in found) > max(2, len(found)):
        raise Rejected(
            "bad_json", 'most boxes reach far outside the image; if it was resized, add "width" and "height"'
        )
    return regions


@dataclass
class Reader:
    """Turns records and entries into Examples. Without `training`, images are only resized.

    A task's STREAMS name one of the methods that take (record or entry, rng), from `pair` on.
    """

    vocabulary: Vocabulary
    size: int  # pixels on an image's side
    patch: int  # pixels on a patch's side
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

    # Texts

    def row(self, sentence: str, clean: Callable[..., str] = clean_caption, closed: bool = False) -> Row:
        """`closed` is for a decoder: it puts the prompt in front, ends with [SEP] and makes the sentence the target."""
        sentence = sentence.encode(errors="replace").decode()  # a tokenizer raises on half a surrogate pair
        if self.layout.tokenized:
            body = self.vocabulary.encode(sentence, tokenized=True)
            lost_words = False
        else:
            kept = clean(sentence, self.max_words)
            body = self.vocabulary.encode(kept)
            lost_words = kept != clean(sentence)
        if not body:
            raise Rejected("empty", f"nothing is left of {sentence[:40]!r}")

        start = [self.vocabulary.cls]
        end = []
        if closed:
            start += self.vocabulary.encode(self.prompt)
            end.append(self.vocabulary.sep)
        room = self.max_tokens - len(start) - len(end)
        after_start = [*body[:room], *end]
        return Row(start + after_start, cut=lost_words or len(body) > room, targets=len(after_start) if closed else 0)

    def answer(self, answer: str) -> list[int]:
        body = self.vocabulary.encode(answer)[: self.max_tokens - 2]
        return [self.vocabulary.cls, *body, self.vocabulary.sep]

    def has_words(self, sentence: str) -> bool:
        return bool(self.vocabulary.encode(clean_caption(sentence, self.max_words)))

    def _add_masks(self, row: Row, rng: RandomState) -> None:
        if self.masking:
            row.masked = self.masking(row.ids, self.vocabulary, rng)

    # Images

    def _mirrors(self, rng: RandomState, sentences: Sequence[Any] = ()) -> bool:
        """Half of the time in training, unless one of the sentences says left or right."""
        return self.training and self.flip and rng.rand() < 0.5 and not _names_a_side(sentences)

    def _finish(self, image: Image.Image, rng: RandomState, mirrored: bool, may_move: bool) -> np.ndarray:
        pixels = crops.resize(image, self.size)
        if mirrored:
            pixels = crops.mirror(pixels)
        if self.training and self.rand_augment:
            pixels = retouch(pixels, rng, may_move)
        return pixels

    def _standard(self, image: Image.Image, rng: RandomState, sentences: Sequence[str] = ()) -> np.ndarray:
        """The augmentation for an image without boxes."""
        if self.training and self.crop_scale < 1:
            image = image.crop(crops.random_box(*image.size, self.crop_scale, rng))
        return self._finish(image, rng, self._mirrors(rng, sentences), may_move=True)

    def _crop_around(self, image: Image.Image, box: boxes.Box, rng: RandomState, sentences: Sequence[Any]) -> _Crop:
        """The augmentation for an image with boxes, which keeps `box` whole."""
        area = boxes.around(box, *image.size, rng) if self.training else [0, 0, *image.size]
        mirrored = self._mirrors(rng, sentences if self.careful_hflip else ())
        x, y, width, height = area
        pixels = self._finish(image.crop((x, y, x + width, y + height)), rng, mirrored, may_move=False)
        return _Crop(pixels, area, mirrored)

    def _image_and_caption(self, record: dict[str, Any], rng: RandomState) -> tuple[Image.Image, str]:
        is_entry = "urls" in record
        image = image_of(record) if is_entry else self.layout.image(record)
        key = "caption" if is_entry else self.layout.caption_key
        return image, _one_of(record.get(key), key, rng)

    def _one_object(self, entry: Entry, rng: RandomState) -> Entry:
        """An entry from COCO's instances has several. Outside training it stands for the first."""
        choices = entry.get("choices") if self.training and callable(entry.get("record")) else None
        return {**entry, **choices[rng.randint(len(choices))]} if choices else entry

    # The readers that streams name

    def pair(self, record: dict[str, Any], rng: RandomState) -> Example:
        """Pre-training and retrieval: an image with a caption."""
        image, caption = self._image_and_caption(record, rng)
        row = self.row(caption)
        self._add_masks(row, rng)
        if "urls" in record:
            row.idx = record["idx"]
        return Example([self._standard(image, rng)], [row])

    def regions(self, record: dict[str, Any], rng: RandomState) -> Example:
        """Pre-training: a crop around one region, with a row for the image's caption and for each region in it."""
        key = self.layout.caption_key
        image = self.layout.image(record)
        regions = _regions_in(record, _frame_of(record, image, self.layout))
        sentences = [record.get(key)]
        for region in regions:
            sentences += [region.element.get(key), region.element.get("attributes")]
        kept_whole = regions[rng.randint(len(regions))]
        crop = self._crop_around(image, kept_whole.box, rng, sentences)

        rows = []
        if record.get(key):
            rows.append(self._row_of_whole_image(_one_of(record[key], key, rng)))
        for number in rng.permutation(len(regions)):
            region = regions[number]
            _, _, width, height = region.box
            is_in_crop = _area(boxes.overlap(region.box, crop.area)) > self.min_perc_in_image * width * height
            if is_in_crop and len(rows) < self.max_regions:
                rows.append(self._row_of_region(region, crop, rng))
        for row in rows:
            self._add_masks(row, rng)
        return Example([crop.pixels], rows)

    def _row_of_whole_image(self, caption: str) -> Row:
        row = self.row(caption)
        row.visible = np.ones(1 + (self.size // self.patch) ** 2, bool)
        if self.calc_image_bbox_loss:
            row.box = [0.5, 0.5, 1, 1]
        return row

    def _row_of_region(self, region: _Region, crop: _Crop, rng: RandomState) -> Row:
        key = self.layout.caption_key
        words = []
        if region.element.get("attributes"):
            words.append(_one_of(region.element["attributes"], "attributes", rng))
        words.append(_one_of(region.element.get(key), key, rng))
        row = self.row(" ".join(words))
        box = boxes.within(region.box, crop.area, self.size, crop.mirrored)
        row.visible = boxes.touched_tokens(box, self.patch, self.size // self.patch)
        row.box = boxes.to_centre(box, self.size, self.size)
        return row

    def caption(self, record: dict[str, Any], rng: RandomState) -> Example:
        """Captioning: a caption as the target, and up to five of the image's captions for the reward."""
        is_entry = "urls" in record
        if is_entry and not record.get("caption"):  # only to be captioned
            image = image_of(record)
            return Example([self._standard(image, rng)], [Row([self.vocabulary.cls])])
        image, caption = self._image_and_caption(record, rng)
        row = self.row(caption, closed=True)
        references = record.get("references", []) if is_entry else []
        chosen = rng.permutation(len(references))[:5]
        row.references = [clean_caption(references[number], self.max_words) for number in chosen]
        return Example([self._standard(image, rng)], [row])

    def question(self, entry: Entry, rng: RandomState) -> Example:
        """VQA: each distinct answer weighs its share of all answers. Visual Genome's single answer weighs a half."""
        row = self.row(entry["question"], clean_question)
        answers = as_list(entry.get("answer"))
        total = 2 if entry.get("dataset") == "vg" else len(answers)
        row.answers = [(self.answer(answer), count / total) for answer, count in Counter(answers).items()]
        pixels = self._standard(image_of(entry), rng, [entry["question"], *answers])
        return Example([pixels], [row])

    def statement(self, entry: Entry, rng: RandomState) -> Example:
        """NLVR: two images, and a statement that is true or false of them."""
        row = self.row(entry["sentence"])
        row.label = label_of(entry)
        return Example([self._standard(image_of(entry, number), rng) for number in range(len(entry["urls"]))], [row])

    def expression(self, entry: Entry, rng: RandomState) -> Example:
        """Weak grounding: an uncropped image, and an expression that refers to something in it."""
        row = self.row(self._one_object(entry, rng)["text"])
        row.idx = entry["idx"]
        image = image_of(entry)
        return Example([self._finish(image, rng, self._mirrors(rng), may_move=True)], [row])

    def expression_with_box(self, entry: Entry, rng: RandomState) -> Example:
        """Grounding with boxes. An entry without one, as in --mode sample, gets the whole image."""
        entry = self._one_object(entry, rng)
        row = self.row(entry["text"])
        image = image_of(entry)
        if frames.stated_size(entry) not in (None, image.size):
            raise Rejected("bad_json", f'{entry["urls"][0]} does not have the "width" and "height" of its entry')
        whole_image = [0, 0, *image.size]
        box = boxes.overlap(entry.get("bbox") or whole_image, whole_image)
        if not _area(box):
            raise Rejected("empty", f"the box {entry['bbox']} has no area in the image")
        crop = self._crop_around(image, box, rng, [entry["text"]])
        in_crop = boxes.within(box, crop.area, self.size, crop.mirrored)
        row.box = boxes.to_centre(in_crop, self.size, self.size)
        return Example([crop.pixels], [row])

    def place(self, entry: Entry, rng: RandomState) -> Example:
        """GeoText: a caption, and sentences with centred boxes. Those that lack words or a box are left out."""
        image, caption = self._image_and_caption(entry, rng)
        row = self.row(caption)
        parts = []
        for sentence, box in zip(entry.get("sentences") or [], entry.get("bboxes") or []):
            if not (boxes.is_box(box) and isinstance(sentence, str)):
                continue
            centre_x, _, width, height = box[:4]
            if min(centre_x, width, height) > 0 and self.has_words(sentence):
                part = self.row(sentence)
                part.box = box[:4]
                parts.append(part)
        row.idx = entry["idx"]
        row.parts = parts
        return Example([self._finish(image, rng, mirrored=False, may_move=False)], [row])


class Relation(NamedTuple):
    """How the boxes of two of a row's parts lie to each other."""

    one: int  # a part's number among those of all rows
    other: int
    labels: list[int]  # horizontal and vertical
    weight: float  # its share of the row's relations


def ordered_pairs(rows: Sequence[Row]) -> list[Relation]:
    """A relation for any two parts of one row, in both orders."""
    relations = []
    first = 0
    for row in rows:
        box_of = {number: part.box or () for number, part in enumerate(row.parts, first)}
        pairs = list(itertools.permutations(box_of, 2))
        for one, other in pairs:
            relations.append(Relation(one, other, boxes.relation(box_of[one], box_of[other]), 1 / len(pairs)))
        first += len(row.parts)
    return relations
