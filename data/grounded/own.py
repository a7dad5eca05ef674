"""A user's own files for the grounded model: as in data/flamingo/own.py, and with boxes.

A record's boxes come from COCO's instances, or from these columns, in the pixels of a picture of the stated `width` and
`height` or else of the image itself:

    bbox, or xmin, ymin, xmax, ymax    one box, of what the row's text or label names; a bbox is x, y, width, height
    boxes                              a list of {"label", "bbox"}, or of {"phrase", "box"} as --mode predict writes it

A column `phrases` is taken as a shard's.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .. import boxes
from ..batching import crops, sources
from ..batching.sources import Source
from ..console import say
from ..errors import Rejected, UserError
from ..flamingo import own, prompts
from ..flamingo.own import Entry, Exam
from ..flamingo.samples import MAX_CHARACTERS
from ..formats import files, frames, images, layouts, records
from ..formats.annotations import as_text
from ..formats.layouts import CocoObject
from ..formats.records import Record, Wanted
from ..formats.shards import Members
from ..run import pictures
from ..run.fields import AnyConfig
from . import evals
from .phrases import corners_by_category, named_objects
from .samples import Marks

CORNERS = {"xmin": ("xmin", "x1"), "ymin": ("ymin", "y1"), "xmax": ("xmax", "x2"), "ymax": ("ymax", "y2")}
PHRASE = ("phrase", "expression", "sents")
ONE_BOX = {"bbox": ("bbox", "box"), **CORNERS}
WANTED = Wanted(
    own.WANTED.required,
    {
        **own.WANTED.optional,
        **ONE_BOX,
        "phrase": (*PHRASE, *records.LABEL),
        "boxes": records.BOXES,
        "phrases": ("phrases",),
        "width": ("width",),
        "height": ("height",),
    },
    any_of=(*own.WANTED.any_of, "boxes", "bbox", "xmin"),
)
INSTANCES = Wanted({"image": records.IMAGE, "boxes": records.BOXES})
INPUTS = Wanted(
    {"image": records.IMAGE},
    {**prompts.WANTED.optional, "phrase": PHRASE, **ONE_BOX, "caption": (*records.LABEL, *records.CAPTION)},
)

# ---------------------------------------------------------------------------------------------------------------------
# Records


def _has_one_box(record: Record) -> bool:
    return "bbox" in record.values or "xmin" in record.values


def _name_of_box(record: Record) -> Any:
    return record.values.get("phrase") or record.caption


def _from_corners(corners: Any) -> Any:
    corners = boxes.parsed(corners)
    return boxes.from_corners(corners[:4], 1, 1) if boxes.is_box(corners) else None


def _stated_objects(record: Record) -> list[dict[str, Any]]:
    """Each with a "label", a "bbox" and perhaps a "size"."""
    values = record.values
    if _has_one_box(record):
        box = own.parsed(values["bbox"]) if "bbox" in values else _from_corners([values.get(key) for key in CORNERS])
        return [{"label": _name_of_box(record), "bbox": box}]
    listed = own.parsed(values.get("boxes", []))
    if not (isinstance(listed, list) and all(isinstance(thing, dict) for thing in listed)):
        raise UserError(f'{record.where}: "boxes" must be a list of {{"label": ..., "bbox": [x, y, width, height]}}')
    stated = []
    for thing in listed:
        box = _from_corners(thing.get("box")) if thing.get("phrase") else thing.get("box")
        stated.append({**thing, "label": thing.get("phrase") or thing.get("label"), "bbox": thing.get("bbox") or box})
    return stated


def objects_of(record: Record, content: bytes) -> list[CocoObject]:
    """In the pixels of the decoded image, whose file has this content."""
    found = []
    try:
        stated = _stated_objects(record)
        header = images.header(content) if stated else None
        for thing in stated:
            assert header
            size = tuple(thing.get("size") or ()) or frames.stated_size(record.values)
            name = as_text(thing["label"], record.where).strip()
            if not name:
                raise UserError(f"{record.where}: a box has no label or text")
            frame = frames.frame_of(header, size, record.where)
            box = frame.box(layouts.plain_box(thing, size, record.where))[:4]
            if min(box[2:]) < 1 or boxes.is_far_outside(box, *frame.size):
                raise UserError(
                    f"{record.where}: the box {thing['bbox']} is no x, y, width, height in the image's pixels"
                )
            found.append(CocoObject(name, list(box), frame.size))
    except UserError as error:
        raise Rejected("bad_json", str(error)) from None
    except Rejected as rejected:
        raise Rejected("bad_image", rejected.detail) from None
    return found


class _ByImage:
    """Finds a source's records of one image."""

    def __init__(self, source: Source) -> None:
        self.source = source
        groups = source.column("group")
        self.numbers = groups.argsort(kind="stable")
        self.groups = groups[self.numbers]

    def like(self, record: Record) -> list[Record]:
        first = self.groups.searchsorted(record.group)
        end = self.groups.searchsorted(record.group, "right")
        return [self.source[number] for number in self.numbers[first:end].tolist()]


class Records(own.Records):
    """`instances` has the objects of images whose captions are in another file, as COCO's are."""

    def __init__(self, source: Source, instances: Source | None = None) -> None:
        super().__init__(source)
        self.instances = instances
        self.boxed = _ByImage(instances or source)

    def objects(self, record: Record, content: bytes) -> list[CocoObject]:
        """Those that the record states, or that the instances have for its image."""
        rows = self.boxed.like(record) if self.instances else [record]
        return [thing for row in rows for thing in objects_of(row, content)]

    def names(self, record: Record, content: bytes) -> list[str]:
        """Of all that any row states about the record's image."""
        return [thing.category for row in self.boxed.like(record) for thing in objects_of(row, content)]

    def namesakes(self, record: Record, content: bytes) -> list[CocoObject]:
        """In a table with a row for each box, a name stands for all the boxes that it has in the image."""
        rows = [row for row in self.boxed.like(record) if _name_of_box(row) == _name_of_box(record)]
        return [thing for row in rows for thing in objects_of(row, content)]

    def members(self, record: Record) -> Members:
        if self.has_questions:
            turns = own.turns_of(record) or [{"from": "gpt", "value": record.caption}]
            return own.members_of(record._replace(values={"chat": turns}))
        content = own.only_image(record)
        find = self.namesakes if _has_one_box(record) else self.objects
        objects = corners_by_category(find(record, content))
        caption = "" if _has_one_box(record) and "phrase" not in record.values else record.caption
        phrases = own.parsed(record.values.get("phrases")) or named_objects(caption, objects)
        members = {"jpg": content, "json": json.dumps({"phrases": phrases, "objects": objects}).encode()}
        return {**members, "txt": caption.encode(errors="replace")} if caption else members

    def fingerprint(self) -> str:
        boxed = f" with the boxes of {self.instances.fingerprint()}" if self.instances else ""
        return super().fingerprint() + boxed

    def has_boxes(self) -> bool:
        columns = self.source.columns or self.source[0].values  # a published layout names no columns
        return bool(self.instances or columns.keys() & {"boxes", "phrases", *ONE_BOX})


def _instances_beside(cfg: AnyConfig, source: Source, on_rank_0: sources.OnRank0) -> Source | None:
    """If `source` is COCO's captions, as a file or in their folder: the objects in the instances beside them."""
    if source.columns or not source[0].captions or "image_id" not in source[0].row:
        return None
    captions_file, _, _ = source[0].where.rpartition(", image ")
    folder, _, name = captions_file.rpartition("/")
    url = files.join(folder or ".", name.replace("captions", "instances"))
    if "captions" not in name or not files.exists(url):
        return None
    alone = copy.copy(cfg)
    alone.val_split = ""
    instances = sources.open_data(alone, INSTANCES, on_rank_0, training=False, val_data=url).val
    say(f"  boxes: {url}; a caption's phrases are found by their categories' names")
    return instances


# ---------------------------------------------------------------------------------------------------------------------
# Exams


class BoxExam(Exam):
    """Each entry's truth is a box and its image's size."""

    def score(self, entries: Sequence[Entry], rows: Sequence[dict[str, Any]]) -> dict[str, float]:
        items = []
        answers = []
        for entry, row in zip(entries, rows):
            width, height = size = entry.truth["size"]
            chosen = row["boxes"][0]["box"] if row["boxes"] else None
            answer: dict[str, Any] = {"size": size}
            for key, corners in [("corners", chosen), ("detector_corners", row["detector_box"])]:
                answer[key] = np.divide(corners or [0, 0, width, height], [width, height, width, height])
            items.append(evals.Item([], [], entry.truth["bbox"]))
            answers.append(answer)
        return evals.score_refcoco(items, answers)

    def pictured(self, record: Record, row: dict[str, Any]) -> tuple[Image.Image, str]:
        found = [boxes.from_corners(one["box"], 1, 1) for one in row["boxes"]]
        return pictures.with_boxes(record.image(), found), row["prediction"]


class AbsenceExam(BoxExam):
    """Each entry asks for something that its image does not have."""

    def score(self, entries: Sequence[Entry], rows: Sequence[dict[str, Any]]) -> dict[str, float]:
        return {"refcoco_absent_boxed": 100 * fmean(bool(row["boxes"]) for row in rows)}


def _box_exams(held_out: Records, limit: int) -> list[Exam]:
    """Of an image's objects, the first asks for those whose name fits no other. The second asks for other images'."""
    source = held_out.source.by_image() if held_out.instances else held_out.source
    present: dict[int, list[str]] = {}

    def to_locate(number: int, record: Record) -> list[Entry]:
        content = record.encoded()
        objects = held_out.objects(record, content)
        names = [name for name, _, _ in objects]
        present[number] = held_out.names(record, content)
        alone = [thing for thing in objects if names.count(thing.category) == 1]
        return [Entry(number, {"bbox": box, "size": size}, {"phrase": name}) for name, box, size in alone]

    entries = own.entries_in(source, limit, to_locate)
    phrases = [entry.values["phrase"] for entry in entries]
    others = evals.absent_expressions(phrases, [present[entry.number] for entry in entries])
    missing = [Entry(entry.number, None, {"phrase": other}) for entry, other in zip(entries, others) if other]
    exams: list[Exam] = [BoxExam("refcoco", source, entries)]
    return [*exams, AbsenceExam("absent", source, missing)] if missing else exams


def open_files(cfg: AnyConfig, on_rank_0: sources.OnRank0, training: bool) -> own.OwnFiles:
    """Training on questions turns --instruct on."""
    data = own.open_data(cfg, WANTED, on_rank_0, training)
    train = val = None
    if data.train:
        train = Records(data.train, _instances_beside(cfg, data.train, on_rank_0))
        if train.has_questions and not cfg.instruct:
            say("note: --train_data has questions, so --instruct is on")
            cfg.instruct = True
        if not train.has_boxes():
            say("warning: --train_data has no boxes, so the model will not learn to point; see docs/grounded.md")
    exams = []
    if data.val:
        val = Records(data.val, _instances_beside(cfg, data.val, on_rank_0))
        are_expressions = data.val.columns.keys() & ONE_BOX.keys() and "phrase" not in data.val.columns
        exams = [] if are_expressions else own.text_exams(data.val, cfg.eval_samples)
        if val.has_boxes() and not cfg.eval_refcoco:
            exams += _box_exams(val, cfg.eval_samples)
    return own.assembled(cfg, train, val, exams)


# ---------------------------------------------------------------------------------------------------------------------
# Inputs and answers


class Request(NamedTuple):
    """An input of --mode predict. It has a phrase to locate, a question, or else a prompt, which may be empty."""

    image: Image.Image  # squashed to the model's size
    size: tuple[int, int]  # its own
    phrase: str
    asked: Sequence[own.Turn]  # a conversation up to its last question
    prompt: str

    def answer(self, text: str, phrases: Sequence[dict[str, Any]] = (), start: int = 0) -> dict[str, Any]:
        """Its row: the text from character `start` on, and each box of the text's phrases, as corners in pixels."""
        found = []
        for phrase in phrases:
            words = text[slice(*phrase["span"])]
            for corners, score in zip(phrase["boxes"], phrase["scores"]):
                found.append({"phrase": words, "box": self.in_pixels(corners), "score": round(score, 3)})
        return {"prediction": text[start:].strip(), "boxes": found}

    def in_pixels(self, corners: Any) -> list[float]:
        return (np.clip(corners, 0, 1) * [*self.size, *self.size]).round(1).tolist()


@dataclass
class Requests:
    """Reads the inputs, in the loader's workers."""

    marks: Marks
    image_size: int
    room: int  # for tokens of text

    def __call__(self, record: Record) -> Request:
        phrase, prompt = (as_text(record.values.get(role), record.where).strip() for role in ("phrase", "prompt"))
        if _has_one_box(record):  # a row as for training, whose text names what is in the box
            phrase = phrase or record.caption
        asked = own.asked_in(own.turns_of(record))
        whole = " ".join([phrase, prompt, *(turn["value"] for turn in asked)])
        if len(self.marks.plain(whole[: MAX_CHARACTERS * self.room])) > self.room:
            raise Rejected("too_large", f"{record.where}: its text has more than the {self.room} tokens that fit")
        if len(record.images) > 1:
            raise Rejected("bad_json", f"{record.where} has {len(record.images)} images, and the model sees one")
        image = record.image()
        return Request(Image.fromarray(crops.resize(image, self.image_size)), image.size, phrase, asked, prompt)
