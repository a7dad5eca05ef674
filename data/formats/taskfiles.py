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


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or isinstance(value, list) and bool(value) and all(isinstance(v, str) for v in value)


CHECKS: dict[str, Callable[[Any], bool]] = {
    **{field: lambda value: isinstance(value, str) for field in ("image", "question", "sentence", "text")},
    **{field: _is_text for field in ("caption", "answer")},
    **{field: lambda value: isinstance(value, list) for field in ("sentences", "bboxes")},
    "images": lambda value: isinstance(value, list) and len(value) == 2 and _is_text(value),
    "label": lambda value: str(value).lower() in ("true", "false", "1", "0"),
    "image_id": lambda value: isinstance(value, (int, str)),
    "bbox": boxes.is_box,
    "dets": lambda value: isinstance(value, list) and all(map(boxes.is_box, value)),
}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def read(urls: Sequence[str], required: Sequence[str], roots: dict[str, str]) -> list[Entry]:
    """`roots` has the image folder for each value of an entry's "dataset", and for any other under ""."""
    entries, numbers = [], dict[Any, int]()
    for url in urls:
        for where, entry in text.read_records(url):
            for field, is_usable in CHECKS.items():
                if (field in required or entry.get(field) is not None) and not is_usable(entry.get(field)):
                    raise UserError(f'{where}: no usable "{field}"; it has {some(list(entry))}')
            root = roots.get(str(entry.get("dataset")), roots[""])
            names = entry["images"] if "images" in required else [entry["image"]]
            entry["urls"] = [n if not root or n.startswith("/") or "://" in n else files.join(root, n) for n in names]
            entry["idx"] = numbers.setdefault(entry.get("image_id", names[0]), len(numbers))
            entries.append(entry)
    if not entries:
        raise UserError(f"no entries in {' or '.join(urls)}")
    for entry in entries[:: max(1, len(entries) // 10)]:
        if not files.exists(entry["urls"][0]):
            raise UserError(f"the image {entry['urls'][0]} does not exist; check --image_root")
    return entries


def fingerprint(entries: Sequence[Entry]) -> str:
    """Of a sample of the entries, wherever their images are."""
    sample = [
        {k: v for k, v in e.items() if k not in ("urls", "image", "images")}
        for e in entries[:: 1 + len(entries) // 999]
    ]
    return f"{len(entries)} entries ({hashlib.sha256(json.dumps(sample).encode()).hexdigest()[:12]})"


def by_caption(entries: Sequence[Entry]) -> list[Entry]:
    """An entry for each caption, with all those of its image as "references"."""
    captions: dict[int, list[str]] = {}
    for entry in entries:
        captions.setdefault(entry["idx"], []).extend(as_list(entry["caption"]))
    return [{**e, "caption": c, "references": captions[e["idx"]]} for e in entries for c in as_list(e["caption"])]


def by_image(entries: Sequence[Entry]) -> list[Entry]:
    """An entry for each image, with a list of its captions."""
    merged: dict[str, Entry] = {}
    for entry in entries:
        merged.setdefault(entry["urls"][0], {**entry, "caption": []})["caption"] += as_list(entry.get("caption"))
    return list(merged.values())


def coco_id(entry: Entry) -> int | str:
    """The number that ends the image's name, unless the entry states a number."""
    number = re.search(r"(\d+)\.\w+$", entry["image"])
    is_stated = isinstance(entry.get("image_id"), int)
    return entry["image_id"] if is_stated else int(number.group(1)) if number else entry["image"]


def add_references(entries: Sequence[Entry], url: str) -> None:
    """Captions from a COCO file."""
    captions: dict[Any, list[str]] = {}
    for row in layouts.table(text.read_json(url), url, "annotations", {"image_id": (int, str), "caption": str}):
        captions.setdefault(row["image_id"], []).append(row["caption"])
    for entry in entries:
        if coco_id(entry) not in captions:
            raise UserError(f"{url} has no caption for {entry['image']}; are the two files of one split?")
        entry["caption"] = captions[coco_id(entry)]


def add_boxes(entries: Sequence[Entry], refcoco_data: str) -> None:
    """For entries that name a ref_id instead of stating their box."""
    lacking = [entry for entry in entries if entry.get("bbox") is None]
    if not lacking:
        return
    with blame("refcoco_data"):
        folder = files.join(refcoco_data or ".", "refcoco+")
        refs = {ref["ref_id"]: ref for ref in layouts.read_expressions(files.join(folder, "refs(unc).p"))}
        for entry in lacking:
            if entry.get("ref_id") not in refs:
                raise UserError(f'an entry has no "bbox", and its ref_id {entry.get("ref_id")} is not in {folder}')
            entry.update({k: refs[entry["ref_id"]][k] for k in ("bbox", "split", "height", "width", "image_id")})


def add_detections(entries: Sequence[Entry], url: str) -> None:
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
    if not isinstance(answers, list) or not _is_text(answers):
        raise UserError(f"{url}: expected a JSON list of answers")
    return answers
