"""The annotation files of X-VLM's downstream tasks, read into lists of checked entries."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from PIL import Image

from .. import boxes
from ..console import say
from ..errors import UserError, blame, some
from . import files, fingerprints, frames, images, layouts, text
from .annotations import ID, as_text, by_id, id_text, name_unused
from .columns import say_once

Entry = dict[str, Any]  # a file's own fields, with "urls" for its images and "idx" to number the distinct ones

LABELS = {"true": 1, "1": 1, "false": 0, "0": 0}  # NLVR's, in lower case
TEXTS = {"question", "sentence", "text", "caption", "answer"}  # fields that hold a text, or a list of texts
OTHER_FIELDS = ("dataset", "split", "width", "height", "ref_id", "question_id")  # used, besides those of CHECKS
REMOTE_CHECKS = 256  # remote images whose size is checked at the start, as long as all of them are as stated


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _is_list_of_texts(value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and all(map(_is_text, value))


CHECKS: dict[str, Callable[[Any], bool]] = {  # whether a field's value is usable
    "image": _is_text,
    "question": _is_text,
    "sentence": _is_text,
    "text": _is_text,
    "caption": lambda value: _is_text(value) or _is_list_of_texts(value),
    "answer": lambda value: _is_text(value) or _is_list_of_texts(value),
    "sentences": _is_list,
    "bboxes": _is_list,
    "images": lambda value: _is_list_of_texts(value) and len(value) == 2,
    "label": lambda value: id_text(value).lower() in LABELS,
    "image_id": lambda value: isinstance(value, ID),
    "bbox": boxes.is_box,
    "dets": lambda value: _is_list(value) and all(map(boxes.is_box, value)),
}


EXPECTED = {"bbox": "[x, y, width, height]", "dets": "a list of [x, y, width, height]"}


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def label_of(entry: Entry) -> int:
    """1 for true, 0 for false, and -1 for an entry without a label."""
    return LABELS.get(id_text(entry.get("label")).lower(), -1)


def image_of(entry: Entry, number: int = 0) -> Image.Image:
    """An entry from --train_data and its like has a function, "record", since its image need not be a file."""
    if callable(entry.get("record")):
        return entry["record"]().image(number=number)
    return images.read(entry["urls"][number])


def nlvr_images(row: dict[str, Any], url: str, folder: str = "") -> list[str]:
    """The two images of a row in NLVR2's published file at `url`. The first NLVR's one picture stands for both."""
    folder = folder or files.join(os.path.dirname(url) or ".", "images")
    split, _, _ = files.basename(url).partition(".")
    directory = str(row.get("directory", ""))
    if "structured_rep" in row:
        return [files.join(folder, directory, f"{split}-{row['identifier']}-0.png")] * 2
    pair_name = re.sub(r"-\d+$", "", str(row["identifier"]))  # the last number tells a pair's statements apart
    subfolders = [name for name in (split, directory) if name]
    return [files.join(folder, *subfolders, f"{pair_name}-img{number}.png") for number in (0, 1)]


def check(entry: Entry, where: str, required: Sequence[str] = ()) -> None:
    for field, is_usable in CHECKS.items():
        matters = field in required or entry.get(field) is not None
        if matters and not is_usable(entry.get(field)):
            expected = EXPECTED.get(field) if entry.get(field) is not None else ""
            advice = f"expected {expected}" if expected else f"it has {some(list(entry))}"
            raise UserError(f'{where}: no usable "{field}"; {advice}')


def _image_url(name: str, root: str) -> str:
    name = name.replace("\\", "/")  # the file may come from Windows
    is_absolute = name.startswith("/") or "://" in name
    return files.join(root, name) if root and not is_absolute else name


def _tidy(entry: Entry, where: str) -> None:
    """An answer such as 2 is text too, and a coordinate such as "2" is a number."""
    for field in entry.keys() & {"bbox", "bboxes", "dets"}:
        entry[field] = boxes.parsed(entry[field])
    for field in entry.keys() & TEXTS:
        value = entry[field]
        if isinstance(value, list):
            entry[field] = [as_text(part, f'{where}, "{field}"') for part in value]
        elif isinstance(value, ID):
            entry[field] = as_text(value, where)


def _entries_in(url: str, required: Sequence[str], roots: dict[str, str]) -> list[Entry]:
    entries = []
    fields: set[str] = set()
    required_texts = TEXTS.intersection(required)
    blank = []
    for where, entry in text.read_records(url):
        fields.update(entry)
        if None in [entry.get(field, "") for field in required_texts]:
            blank.append(where)
            continue
        _tidy(entry, where)
        check(entry, where, required)
        if entry.get("bbox") is not None:
            entry["bbox"] = layouts.plain_box(entry, frames.stated_size(entry), where)
        _check_parts(entry, where, url)
        root = roots.get(str(entry.get("dataset")), roots[""])
        names = entry["images"] if "images" in required else [entry["image"]]
        entry["urls"] = [_image_url(name, root) for name in names]
        entries.append(entry)
    if blank:
        say(f"warning: {len(blank)} entries have null for their text and are left out, as {blank[0]}")
    name_unused(url, fields - {*CHECKS, *OTHER_FIELDS, "rotation"})
    return entries


def _check_parts(entry: Entry, where: str, url: str) -> None:
    """GeoText's "sentences", each with its box in "bboxes"."""
    found = entry.get("bboxes") or []
    if any(boxes.is_box(box) and max(box[:4]) > 2 for box in found):
        raise UserError(f'{where}: "bboxes" are not pixels, but centre x, centre y, width and height from 0 to 1')
    if found and len(found) < len(entry.get("sentences") or []):
        say_once(f'warning: {url}: some entries have more "sentences" than "bboxes"; those without a box are not used')


def _number_images(entries_of: Sequence[tuple[str, list[Entry]]]) -> None:
    """Set "idx". Entries with one "image_id" show one thing, unless two files give that id to different images."""
    numbers: dict[Any, int] = {}
    owners: dict[str, tuple[str, str]] = {}  # the first file and image of each id
    for url, entries in entries_of:
        shared = []
        for entry in entries:
            image = entry["urls"][0]
            key: Any = image
            if entry.get("image_id") is not None:
                key = id_text(entry["image_id"])
                first_url, first_image = owners.setdefault(key, (url, image))
                if first_image != image and first_url != url:
                    key = image
                elif first_image != image:
                    shared.append(f'{first_image} and {image} have the "image_id" {key}')
            entry["idx"] = numbers.setdefault(key, len(numbers))
        if shared:
            say(f"warning: {url}: {shared[0]}. Images with one id count as pictures of the same thing")


def read(urls: Sequence[str], required: Sequence[str], roots: dict[str, str]) -> list[Entry]:
    """`roots` has the image folder for each value of an entry's "dataset". The key "" is for every other entry."""
    entries_of = [(url, _entries_in(url, required, roots)) for url in urls]
    _number_images(entries_of)
    entries = [entry for _, of_file in entries_of for entry in of_file]
    if not entries:
        raise UserError(f"no entries in {' or '.join(urls)}")
    for entry in entries[:: max(1, len(entries) // 10)]:  # about ten, which is enough to notice a wrong folder
        if not files.exists(entry["urls"][0]):
            raise UserError(f"the image {entry['urls'][0]} does not exist; check --image_root")
    return entries


def fingerprint(entries: Sequence[Entry]) -> str:
    """Of every entry, and of the images' content. It leaves out their paths, so that the data may move."""
    numbers: dict[str, int] = {}
    pictures = [numbers.setdefault(url, len(numbers)) for entry in entries for url in entry["urls"]]
    fields = {*CHECKS, "dataset"}.intersection(set().union(*entries)) - {"image", "images"}
    columns = {field: [entry.get(field) for entry in entries] for field in sorted(fields)}
    digest = fingerprints.short_hash(json.dumps([pictures, columns]).encode())
    content = fingerprints.of_files(len(numbers), list(numbers).__getitem__)
    return fingerprints.Fingerprint(f"{len(entries)} entries ({digest}; {content})", _former_fingerprint(entries))


def _former_fingerprint(entries: Sequence[Entry]) -> str:
    """Release 0.1.0's: a hash of up to a thousand entries."""
    sample = []
    for entry in entries[:: 1 + len(entries) // 999]:
        sample.append({field: value for field, value in entry.items() if field not in ("urls", "image", "images")})
    return f"{len(entries)} entries ({fingerprints.short_hash(json.dumps(sample).encode())})"


def by_caption(entries: Sequence[Entry]) -> list[Entry]:
    """An entry for each caption, with all those of its image as "references"."""
    captions: dict[str, list[str]] = {}
    for entry in entries:
        captions.setdefault(entry["urls"][0], []).extend(as_list(entry["caption"]))
    split = []
    for entry in entries:
        for caption in as_list(entry["caption"]):
            split.append({**entry, "caption": caption, "references": captions[entry["urls"][0]]})
    return split


def by_image(entries: Sequence[Entry]) -> list[Entry]:
    """An entry for each image, with a list of its captions."""
    merged: dict[str, Entry] = {}
    for entry in entries:
        of_image = merged.setdefault(entry["urls"][0], {**entry, "caption": []})
        of_image["caption"] += as_list(entry.get("caption"))
    return list(merged.values())


def for_retrieval(entries: Sequence[Entry], training: bool) -> list[Entry]:
    """Training takes a caption at a time, and a gallery has each image once."""
    if not all(entry.get("caption") for entry in entries):
        raise UserError('every entry needs a "caption"')
    return by_caption(entries) if training else by_image(entries)


def coco_id(entry: Entry) -> int | str:
    """The entry's "image_id" if that is a number; else the number that ends its image's name; else that name."""
    if isinstance(entry.get("image_id"), int):
        return entry["image_id"]
    number = re.search(r"(\d+)\.\w+$", entry["image"])
    return int(number[1]) if number else entry["image"]


def _keys_in(known: Container[str], entries: Sequence[Entry], url: str) -> list[str]:
    """The id under which the file at `url` knows each entry's image: its "image_id", or else its `coco_id`."""
    keys = []
    image_of: dict[str, str] = {}
    for entry in entries:
        stated = id_text(entry.get("image_id"))
        key = stated if stated in known else id_text(coco_id(entry))
        if key in known and image_of.setdefault(key, entry["image"]) != entry["image"]:
            both = f"{image_of[key]} or {entry['image']}"
            raise UserError(f'the id {key} in {url} could be {both}; give each entry its own "image_id"')
        keys.append(key)
    return keys


def add_references(entries: Sequence[Entry], url: str) -> None:
    """Give each entry the captions that a COCO file has for its image."""
    document = text.read_json(url)
    captions = layouts.captions_by_image(document, url)
    listed = [row for row in as_list(document.get("images")) if isinstance(row, dict) and "id" in row]
    name_of = {key: row.get("file_name") for key, row in by_id(listed, url, "images").items()}
    for entry, key in zip(entries, _keys_in(captions, entries, url)):
        if key not in captions or not _may_be(entry["image"], name_of.get(key)):
            raise UserError(f"{url} has no caption for {entry['image']}; are the two files of one split?")
        entry["caption"] = captions[key]


def _may_be(path: str, other: Any) -> bool:
    """Whether two paths may name one image. COCO_val2014_000000000042.jpg is also 000000000042.jpg."""
    if not isinstance(other, str):
        return True
    stems = [files.stem(files.basename(either.replace("\\", "/"))).lower().lstrip("0") for either in (path, other)]
    short, long = sorted(stems, key=len)
    return long == short or (long.endswith(short) and long[: -len(short)].rstrip("0")[-1:] in "_-")


def add_boxes(entries: Sequence[Entry], refcoco_data: str) -> None:
    """Look up the box of each entry that has a "ref_id" in its place. Then all boxes are fitted to their images."""
    lacking = [entry for entry in entries if entry.get("bbox") is None]
    if lacking:
        with blame("refcoco_data"):
            _look_boxes_up(lacking, files.join(refcoco_data or ".", "refcoco+"))
    fit_boxes([entry for entry in entries if "urls" in entry])


def _look_boxes_up(entries: Sequence[Entry], folder: str) -> None:
    refs = by_id(layouts.read_expressions(files.join(folder, "refs(unc).p")), folder, "refs", "ref_id")
    for entry in entries:
        ref = refs.get(id_text(entry.get("ref_id")))
        if ref is None:
            raise UserError(f'an entry has no "bbox", and its ref_id {entry.get("ref_id")} is not in {folder}')
        if not _may_be(entry["image"], ref["file_name"]):
            raise UserError(f"ref_id {ref['ref_id']} is about {ref['file_name']} in {folder}, not {entry['image']}")
        entry.update({field: ref[field] for field in ("bbox", "split", "height", "width", "image_id")})


def fit_boxes(entries: Sequence[Entry]) -> None:
    """Bring each "bbox", "width" and "height" to the real image. Where that changes them, "frame" says how."""
    fitter = frames.Fitter()

    def frame_of(entry: Entry) -> frames.Frame:
        return fitter.fitted(entry["urls"][0], entry, entry["bbox"], entry["urls"][0])

    is_remote = entries and not files.is_local(entries[0]["urls"][0])
    if is_remote and all(frame_of(entry).is_same for entry in entries[:: 1 + len(entries) // REMOTE_CHECKS]):
        return  # training checks the others as it reads them
    for entry in entries:
        frame = frame_of(entry)
        if not frame.is_same:
            entry.update(bbox=frame.box(entry["bbox"]), frame=frame)
        if "width" in entry and all(frame.size):
            entry["width"], entry["height"] = frame.size


def add_detections(entries: Sequence[Entry], url: str) -> None:
    """Give each entry its image's candidate boxes as "dets". Those in the file at `url` win over its own."""
    with blame("det_file"):
        detections = text.read_json(url) if url else {}
        if not isinstance(detections, dict):
            raise UserError(f"{url}: expected a JSON object with a list of boxes for each image id")
        for entry, key in zip(entries, _keys_in(detections, entries, url)):
            entry["dets"] = boxes.parsed(detections[key]) if key in detections else entry.get("dets")
            if not CHECKS["dets"](entry["dets"]):
                raise UserError(f'no candidate boxes for {entry["image"]}, neither in this file nor as its "dets"')
            if "frame" in entry:
                entry["dets"] = [entry["frame"].box(box) for box in entry["dets"]]


def read_answers(url: str) -> list[str]:
    answers = text.read_json(url)
    if not (_is_list(answers) and answers and all(isinstance(answer, ID) for answer in answers)):
        raise UserError(f"{url}: expected a JSON list of answers")
    return [as_text(answer, url) for answer in answers]
