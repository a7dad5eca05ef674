"""A task's entries from the user's own files, read in place: --train_data, --val_data and --inputs.

An entry has the fields that one of an annotation file has, so Reader takes both. It is made when it is asked for.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import boxes
from ..batching import sources
from ..console import say
from ..errors import Rejected, UserError
from ..formats import files, frames, images, layouts, tables, taskfiles
from ..formats.annotations import as_text, id_text
from ..formats.columns import BadRow
from ..formats.finder import ImageFinder, Missing
from ..formats.records import ANSWER, BOXES, CAPTION, IMAGE, LABEL, QUESTION, Record, Wanted, flag_of
from ..formats.taskfiles import Entry
from ..run.fields import AnyConfig

# ---------------------------------------------------------------------------------------------------------------------
# Columns

Roles = Mapping[str, Sequence[str]]  # for each field of an entry, the names that its column may have

TEXT = ("text", "expression", "sentence", "statement", "sents", "phrase", "query", "caption")
BOX = {"bbox": ("bbox", "box")}
OBJECTS = {"boxes": BOXES}  # COCO's
SIZE = {"width": ("width", "image_width"), "height": ("height", "image_height")}
CANDIDATES = {"dets": ("dets", "candidates")}
PARTS = {"image_id": ("image_id",), "sentences": ("sentences",), "bboxes": ("bboxes",)}  # GeoText's
CORNERS = [("xmin", "ymin", "xmax", "ymax"), ("x_min", "y_min", "x_max", "y_max"), ("x1", "y1", "x2", "y2")]
IMAGE_PAIRS = [("left", "right"), ("image0", "image1"), ("image1", "image2"), ("image_1", "image_2")]


class Columns(NamedTuple):
    """Besides the image."""

    asked: Roles = {}  # every input has these
    truth: Roles = {}  # training and evaluation need these too
    extra: Roles = {}  # they use these, if they are there
    hints: Roles = {}  # and so does a prediction


COLUMNS = {  # by the method of Reader
    "pair": Columns(truth={"caption": CAPTION}),
    "caption": Columns(truth={"caption": CAPTION}),
    "place": Columns(truth={"caption": CAPTION}, extra=PARTS),
    "regions": Columns(truth=OBJECTS),
    "question": Columns({"question": QUESTION}, {"answer": ANSWER}, extra={"question_id": ("question_id",)}),
    "statement": Columns({"text": TEXT}, {"label": LABEL}),
    "expression": Columns({"text": TEXT}, extra=BOX, hints={**CANDIDATES, **SIZE}),
    "expression_with_box": Columns({"text": TEXT}, BOX, extra=SIZE),
}
OF_CAPTIONS = ("pair", "caption", "place")
OF_EXPRESSIONS = ("expression", "expression_with_box")
IMAGE_OR_TEXT = Wanted({}, {"image": IMAGE, "text": TEXT}, any_of=("image", "text"))  # an input of --mode embed


def wanted(cfg: AnyConfig, kind: str, with_truth: bool = True) -> Wanted:
    """The columns for the method of Reader that is named `kind`."""
    if kind not in COLUMNS:
        raise UserError(f"tables have no columns for the reader {kind}; add it to COLUMNS in data/xvlm/entries.py")
    columns = COLUMNS[kind]
    image = {"image": ("images",) if kind == "statement" else IMAGE}
    needed = {**columns.asked, **columns.truth} if with_truth else columns.asked
    optional = {**columns.hints, **columns.extra} if with_truth else columns.hints
    if not columns.asked:
        return Wanted({**image, **needed}, optional)

    ((role, names),) = columns.asked.items()
    paths = [cfg.train_data, cfg.val_data] if with_truth and kind == "question" else []
    versions = [files.version(url) for url in map(_answers_beside, paths) if url]
    header = [*filter(None, [getattr(cfg, flag_of(role))]), *names]
    if kind == "statement":  # whose text may come from --text
        header += ["images", *(first for first, _ in IMAGE_PAIRS)]
    rows = Rows(kind, header, cfg.image_root, lenient=not with_truth, answer_versions=versions)
    if kind in OF_EXPRESSIONS and with_truth:  # COCO's objects may stand in for texts and boxes
        return Wanted(image, {**needed, **optional, **OBJECTS}, any_of=(list(needed)[-1], "boxes"), reader=rows)
    return Wanted({**image, **needed}, optional, reader=rows)


def asked_role(kind: str) -> str:
    """The field of an input that holds its text, if it has one."""
    return next(iter(COLUMNS[kind].asked), "") if kind in COLUMNS else ""


@dataclasses.dataclass
class Rows:
    """Reads a table, or the published file of a task, as rows with the usual columns."""

    kind: str
    header: Sequence[str]  # a CSV's header has one of these names
    image_root: str
    lenient: bool  # a malformed line is passed on, to get an `error`
    answer_versions: Sequence[Any]  # only part of the index's key, since VQAv2's answers are in a second file

    def __call__(self, url: str) -> Iterator[tables.Row]:
        for where, row in tables.read(url, self.header, lenient=self.lenient):
            if isinstance(row, BadRow):
                yield where, row
            elif self.kind == "question" and isinstance(row.get("questions"), list):
                yield from self._vqa(url)
            elif self.kind == "statement":
                yield where, _with_two_images(row, url, self.image_root)
            else:
                yield where, row if self.lenient else _with_box(row)

    def _vqa(self, url: str) -> Iterator[tables.Row]:
        answers = "" if self.lenient else _answers_beside(url)
        items = []
        if self.image_root and files.is_dir(self.image_root):
            items = layouts.read_vqa(url, answers, ImageFinder([_absolute(self.image_root)], may_lack=True))
        if all(isinstance(item.image, Missing) for item in items):  # a run's --image_root may be for other files
            items = layouts.read_vqa(url, answers, ImageFinder.beside(url, may_lack=True))
        for item in items:
            row = {"question_id": item.id, "image": str(item.image), "question": item.question}
            yield f"{url}, question {item.id}", {**row, "answer": item.answers} if item.answers else row


def _absolute(path: str) -> str:
    return os.path.abspath(path) if files.is_local(path) else path


def _answers_beside(questions: str) -> str:
    """VQAv2's file of answers: v2_mscoco_val2014_annotations.json for v2_OpenEnded_mscoco_val2014_questions.json."""
    name = files.basename(questions)
    if "questions" not in name or not name.endswith(".json"):
        return ""
    url = questions[: -len(name)] + name.replace("questions", "annotations").replace("OpenEnded_", "")
    return url if files.exists(url) else ""


def _in_columns(row: dict[str, Any], choices: Iterable[Sequence[str]]) -> list[Any]:
    """The cells of the first group of columns that a row has."""
    cells = {str(name).strip().lower(): value for name, value in row.items()}
    names = next((names for names in choices if all(name in cells for name in names)), ())
    return [cells[name] for name in names]


def _with_two_images(row: dict[str, Any], url: str, image_root: str) -> dict[str, Any]:
    if listed := _in_columns(row, [["images"]]):
        name = next(name for name in row if str(name).strip().lower() == "images")
        return {**row, name: parsed(listed[0])}
    if pair := _in_columns(row, IMAGE_PAIRS):
        return {**row, "images": pair}
    if "identifier" in row:
        in_root = taskfiles.nlvr_images(row, url, _absolute(image_root)) if image_root else []
        is_there = in_root and files.exists(in_root[0])
        return {**row, "images": in_root if is_there else taskfiles.nlvr_images(row, _absolute(url))}
    return row


def _with_box(row: dict[str, Any]) -> dict[str, Any]:
    """A spreadsheet has a box in four columns."""
    if _in_columns(row, [[name] for name in BOX["bbox"]]):
        return row
    corners = boxes.parsed(_in_columns(row, CORNERS))
    if boxes.is_box(corners):
        left, top, right, bottom = corners
        return {**row, "bbox": [left, top, right - left, bottom - top]}
    box = corners or _in_columns(row, [("x", "y", "w", "h")])
    return {**row, "bbox": box} if box else row


def parsed(cell: Any) -> Any:
    """A list that a CSV holds as text, as JSON or as pandas writes it. Any other cell stays as it is."""
    if not (isinstance(cell, str) and cell.strip().startswith(("[", "("))):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        value = _python_literal(cell)
    return list(value) if isinstance(value, (list, tuple)) else cell


def _python_literal(cell: str) -> Any:
    try:
        return ast.literal_eval(cell.strip())  # reads values, and runs nothing
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


# ---------------------------------------------------------------------------------------------------------------------
# From a record to an entry

DISTINCT = 1 << 24  # values of idx, which the bank holds as float32


def entry_of(record: Record, kind: str) -> Entry:
    """Raises Rejected for a row that cannot be used."""
    try:
        if record.error:
            raise UserError(record.error)
        count = 2 if kind == "statement" else 1
        if len(record.images) != count:
            raise UserError(f"{record.where}: it has {len(record.images)} images, and the task takes {count}")
        names = [image if isinstance(image, str) else record.where for image in record.images]
        entry = {"image": names[0], "urls": names, "where": record.where, "record": lambda: record}
        return {**entry, "idx": record.group % DISTINCT, **_fields(record, kind)}
    except UserError as error:
        raise Rejected("bad_json", str(error)) from None


def _fields(record: Record, kind: str) -> Entry:
    values = {role: value for role, value in record.values.items() if not tables.is_empty(value)}
    if kind in OF_CAPTIONS:
        return {"caption": record.captions, **_parts(values, record.where)}
    if kind == "regions":
        things = _objects(values, record.where)
        elements = [{"bb": thing["box"], "caption": thing["label"]} for thing in things]
        return {"elems": elements, **dict(zip(SIZE, things[0].get("size") or ()))}
    if kind in OF_EXPRESSIONS and "text" not in values:
        return _named_objects(record, _objects(values, record.where))
    if kind == "question":
        answers = taskfiles.as_list(parsed(values.get("answer")))
        answers = [answer.get("answer") if isinstance(answer, dict) else answer for answer in answers]
        return {
            "question": as_text(values["question"], record.where),
            "answer": [as_text(answer, record.where) for answer in answers],
            "question_id": values.get("question_id"),
        }
    text = as_text(values["text"], record.where)
    if kind in OF_EXPRESSIONS:
        return {"text": text, **_boxes(record, values)}
    if "label" in values and taskfiles.label_of(values) < 0:
        raise UserError(f"{record.where}: the label {values['label']!r} is not true or false, nor 1 or 0")
    return {"sentence": text, "label": values["label"]} if "label" in values else {"sentence": text}


def _parts(values: dict[str, Any], where: str) -> Entry:
    """GeoText's fields. Images with one id show the same thing."""
    fields = {role: parsed(values[role]) for role in PARTS if role in values}
    taskfiles.check(fields, where)
    if "image_id" in fields:
        fields["idx"] = zlib.crc32(id_text(fields["image_id"]).encode()) % DISTINCT
    return fields


def _objects(values: dict[str, Any], where: str) -> list[dict[str, Any]]:
    things = taskfiles.as_list(parsed(values.get("boxes")))
    if not things:
        raise UserError(f"{where}: no text; name its column with --text_column")
    if not all(isinstance(thing, dict) and "label" in thing and boxes.is_box(thing.get("box")) for thing in things):
        raise UserError(f'{where}: expected "boxes" like [{{"label": "dog", "box": [x, y, width, height]}}]')
    return things


def _named_objects(record: Record, things: list[dict[str, Any]]) -> Entry:
    """The expressions are the categories that an image has just once. Training draws one of these "choices"."""
    labels = [thing["label"] for thing in things]
    stated = dict(zip(SIZE, things[0].get("size") or ()))
    fitted = _boxes(record, {"dets": [thing["box"] for thing in things], **stated})
    choices = [{"text": name, "bbox": box} for name, box in zip(labels, fitted["dets"]) if labels.count(name) == 1]
    if not choices:
        raise Rejected("no_phrase", f"{record.where}: no category stands just once")
    return {**fitted, **choices[0], "choices": choices}


def _boxes(record: Record, values: dict[str, Any]) -> Entry:
    """The image's true size, with the box and the candidates brought to it from the size that the row states."""
    fields = {role: _numbers(values[role]) for role in (*BOX, *CANDIDATES) if role in values}
    taskfiles.check(fields, record.where)
    stated = frames.stated_size(values) if fields else None
    try:
        frame = frames.frame_of(images.header(record.encoded()), stated, record.where)
    except Rejected as rejected:
        reason = "bad_json" if rejected.reason == "wrong_size" else rejected.reason
        raise Rejected(reason, rejected.detail) from None
    if "bbox" in fields:
        if max(fields["bbox"][:4]) <= 1 or boxes.is_far_outside(frame.box(fields["bbox"]), *frame.size):
            sides = " x ".join(map(str, frame.size))
            raise UserError(f"{record.where}: {fields['bbox']} is not x, y, width, height in its {sides} pixels")
        fields["bbox"] = frame.box(fields["bbox"])
    if "dets" in fields:
        fields["dets"] = [frame.box(box) for box in fields["dets"]]
    return {**fields, **dict(zip(SIZE, frame.size))}


def _numbers(cell: Any) -> Any:
    """A cell may also have a box as `10, 20, 30, 40`, or as numpy prints it."""
    value = parsed(cell)
    return boxes.parsed(value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value)


class Entries(Sequence[Entry]):
    """Those of a source. Asking for one that cannot be used raises Rejected, and iterating passes over it."""

    def __init__(self, source: sources.Source, kind: str, flag: str) -> None:
        self.source = source
        self.kind = kind
        self.flag = flag  # that names the files

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, number: int) -> Entry:  # type: ignore[override]
        entry = entry_of(self.source[number], self.kind)
        entry["record"] = functools.partial(self.source.__getitem__, number)  # so that it holds no image's bytes
        if self.kind == "caption":
            entry["references"] = self.source.captions_of(number)
        return entry

    def __iter__(self) -> Iterator[Entry]:
        return usable(self, range(len(self)))

    def by_image(self) -> Entries:
        """One for each image, with all of its captions."""
        return Entries(self.source.by_image(), self.kind, self.flag)

    def take(self, numbers: Sequence[int]) -> Entries:
        return Entries(self.source.take(numbers), self.kind, self.flag)


def usable(entries: Sequence[Entry], numbers: Iterable[int]) -> Iterator[Entry]:
    """Whoever loads the others counts and names them."""
    for number in numbers:
        try:
            yield entries[number]
        except Rejected:
            continue


# ---------------------------------------------------------------------------------------------------------------------
# From the flags


class Own(NamedTuple):
    """What --train_data, --region_data and --val_data hold."""

    train: Entries | None = None
    regions: Entries | None = None
    val: Entries | None = None
    shards: str = ""  # --train_data, if it names tar shards, which training reads without another index


def open_own(cfg: AnyConfig, kinds: Sequence[str], on_rank_0: sources.OnRank0) -> Own:
    """Says what it has read. `kinds` are the methods of Reader for the task's streams."""
    is_training = cfg.mode == "train"
    kind = kinds[0]
    own = Own(regions=_open_regions(cfg, on_rank_0) if is_training and "regions" in kinds else None)
    if kind == "regions" or not (cfg.train_data or cfg.val_data):
        return own
    if cfg.train_data and kind in ("pair", "caption") and on_rank_0(lambda: sources.is_shards(cfg.train_data)):
        own = own._replace(shards=cfg.train_data)
    train_data = "" if own.shards or (cfg.val_file and not is_training) else cfg.train_data
    if not (train_data or cfg.val_data):
        return own
    data = sources.open_data(cfg, wanted(cfg, kind), on_rank_0, is_training, train_data=train_data)
    say(data.summary())
    if data.train:
        own = own._replace(train=Entries(data.train, kind, "train_data"))
    if data.val:
        val = Entries(data.val, kind, "val_data" if cfg.val_data else "train_data")
        own = own._replace(val=val.by_image() if kind in OF_CAPTIONS else val)
    return own


def _open_regions(cfg: AnyConfig, on_rank_0: sources.OnRank0) -> Entries | None:
    """Its own validation split and the share of --val_fraction stay out, as they do of --train_data."""
    if not cfg.region_data:
        return None
    as_training = dataclasses.replace(cfg, train_data=cfg.region_data, val_data="", val_split="")
    try:
        data = sources.open_data(as_training, wanted(cfg, "regions"), on_rank_0)
    except UserError as error:
        raise UserError(str(error).replace("--train_data", "--region_data")) from None
    assert data.train
    lines = [line for line in data.lines if not line.startswith("held out")]
    say("\n".join(lines).replace("training", "regions", 1))
    return Entries(data.train, "regions", "region_data")


def for_embedding(inputs: Any) -> Wanted:
    """A folder stands for its images, whatever table of texts lies in it."""
    is_folder = isinstance(inputs, (str, os.PathLike)) and files.is_dir(os.fspath(inputs))
    return sources.IMAGES if is_folder else IMAGE_OR_TEXT
