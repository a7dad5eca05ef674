"""The annotation files of X-VLM's downstream tasks, read into lists of checked entries."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from .. import boxes
from ..errors import UserError, blame, some
from . import files, layouts, text

Entry = dict[str, Any]  # a file's own fields, with "urls" for its images and "idx" to number the distinct ones

LABELS = {"true": 1, "1": 1, "false": 0, "0": 0}  # NLVR's, in lower case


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
    "label": lambda value: str(value).lower() in LABELS,
    "image_id": lambda value: isinstance(value, (int, str)),
    "bbox": boxes.is_box,
    "dets": lambda value: _is_list(value) and all(map(boxes.is_box, value)),
}


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def label_of(entry: Entry) -> int:
    """1 for true, 0 for false, and -1 for an entry without a label."""
    return LABELS.get(str(entry.get("label")).lower(), -1)


def _check(entry: Entry, required: Sequence[str], where: str) -> None:
    for field, is_usable in CHECKS.items():
        matters = field in required or entry.get(field) is not None
        if matters and not is_usable(entry.get(field)):
            raise UserError(f'{where}: no usable "{field}"; it has {some(list(entry))}')


def _image_url(name: str, root: str) -> str:
    is_absolute = name.startswith("/") or "://" in name
    return files.join(root, name) if root and not is_absolute else name


def read(urls: Sequence[str], required: Sequence[str], roots: dict[str, str]) -> list[Entry]:
    """`roots` has the image folder for each value of an entry's "dataset". The key "" is for every other entry."""
    entries = []
    numbers: dict[int | str, int] = {}  # of the distinct images
    for url in urls:
        for where, entry in text.read_records(url):
            _check(entry, required, where)
            root = roots.get(str(entry.get("dataset")), roots[""])
            names = entry["images"] if "images" in required else [entry["image"]]
            entry["urls"] = [_image_url(name, root) for name in names]
            entry["idx"] = numbers.setdefault(entry.get("image_id", names[0]), len(numbers))
            entries.append(entry)
    if not entries:
        raise UserError(f"no entries in {' or '.join(urls)}")
    for entry in entries[:: max(1, len(entries) // 10)]:  # about ten, which is enough to notice a wrong folder
        if not files.exists(entry["urls"][0]):
            raise UserError(f"the image {entry['urls'][0]} does not exist; check --image_root")
    return entries


def fingerprint(entries: Sequence[Entry]) -> str:
    """A hash of up to a thousand entries. It leaves out their images' paths, so that the data may move."""
    sample = []
    for entry in entries[:: 1 + len(entries) // 999]:
        sample.append({field: value for field, value in entry.items() if field not in ("urls", "image", "images")})
    digest = hashlib.sha256(json.dumps(sample).encode()).hexdigest()
    return f"{len(entries)} entries ({digest[:12]})"


def by_caption(entries: Sequence[Entry]) -> list[Entry]:
    """An entry for each caption, with all those of its image as "references"."""
    captions: dict[int, list[str]] = {}
    for entry in entries:
        captions.setdefault(entry["idx"], []).extend(as_list(entry["caption"]))
    split = []
    for entry in entries:
        for caption in as_list(entry["caption"]):
            split.append({**entry, "caption": caption, "references": captions[entry["idx"]]})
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


def add_references(entries: Sequence[Entry], url: str) -> None:
    """Give each entry the captions that a COCO file has for its image."""
    captions: dict[int | str, list[str]] = {}
    for row in layouts.table(text.read_json(url), url, "annotations", {"image_id": (int, str), "caption": str}):
        captions.setdefault(row["image_id"], []).append(row["caption"])
    for entry in entries:
        if coco_id(entry) not in captions:
            raise UserError(f"{url} has no caption for {entry['image']}; are the two files of one split?")
        entry["caption"] = captions[coco_id(entry)]


def add_boxes(entries: Sequence[Entry], refcoco_data: str) -> None:
    """Look up the box of each entry that has a "ref_id" in its place."""
    lacking = [entry for entry in entries if entry.get("bbox") is None]
    if not lacking:
        return
    with blame("refcoco_data"):
        folder = files.join(refcoco_data or ".", "refcoco+")
        refs = {ref["ref_id"]: ref for ref in layouts.read_expressions(files.join(folder, "refs(unc).p"))}
        for entry in lacking:
            if entry.get("ref_id") not in refs:
                raise UserError(f'an entry has no "bbox", and its ref_id {entry.get("ref_id")} is not in {folder}')
            ref = refs[entry["ref_id"]]
            entry.update({field: ref[field] for field in ("bbox", "split", "height", "width", "image_id")})


def add_detections(entries: Sequence[Entry], url: str) -> None:
    """Give each entry its image's candidate boxes as "dets". Those in the file at `url` win over its own."""
    with blame("det_file"):
        detections = text.read_json(url) if url else {}
        if not isinstance(detections, dict):
            raise UserError(f"{url}: expected a JSON object with a list of boxes for each image id")
        for entry in entries:
            entry["dets"] = detections.get(str(coco_id(entry)), entry.get("dets"))
            if not CHECKS["dets"](entry["dets"]):
                raise UserError(f'no candidate boxes for {entry["image"]}, neither in this file nor as its "dets"')


def read_answers(url: str) -> list[str]:
    answers = text.read_json(url)
    if not _is_list_of_texts(answers):
        raise UserError(f"{url}: expected a JSON list of answers")
    return answers
