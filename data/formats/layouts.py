"""Public annotation layouts: COCO, VQAv2, RefCOCO and folders of classes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import boxes
from ..errors import UserError, some
from . import files, images, pickles, text


class Item(NamedTuple):
    id: int | str  # COCO's image id, VQA's question id, or the file's path inside its class folder
    image: str
    answers: list[str]  # the captions, the human answers, or the class name
    question: str = ""


def table(document: Any, url: str, key: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """document[key], checked to be a list of objects that have `fields` ({name: type})."""
    rows = document.get(key) if isinstance(document, dict) else None
    if not isinstance(rows, list) or not rows:
        found = f"it has {some(list(document))}" if isinstance(document, dict) else "it is not a JSON object"
        raise UserError(f'{url}: expected a list under "{key}"; {found}')
    for number, row in enumerate(rows, 1):
        for field, kind in fields.items():
            if not isinstance(row, dict) or not isinstance(row.get(field), kind):
                raise UserError(f'{url}: entry {number} of "{key}" has no usable "{field}"')
    return rows


class ImageFinder:
    """Looks images up in a few folders and their direct sub-folders, by name or by the COCO id in their name."""

    def __init__(self, folders: Sequence[str]) -> None:
        for folder in folders:
            if not files.is_dir(folder):
                raise UserError(f"{folder} is not a folder of images")
        self.folders = folders
        self.by_name: dict[str, str] = {}
        self.by_id: dict[int, str] = {}
        for folder in folders:
            inside = [files.join(folder, name) for name in files.names_in(folder) if "." not in name]
            for place in [folder, *inside]:
                for name in filter(images.is_image_name, files.names_in(place)):
                    self.by_name.setdefault(name, files.join(place, name))
                    number = re.search(r"(\d+)\.\w+$", name)
                    if number:
                        self.by_id.setdefault(int(number.group(1)), files.join(place, name))

    @classmethod
    def beside(cls, url: str) -> ImageFinder:
        """Where the official layouts keep an annotation file's images."""
        folder = os.path.dirname(os.path.abspath(url) if "://" not in url else url)
        return cls([os.path.dirname(folder) if files.basename(folder) == "annotations" else folder])

    def find(self, key: int | str, source: str) -> str:
        if isinstance(key, int):
            found = self.by_id.get(key)
        else:
            nested = (files.join(folder, key) for folder in self.folders if "/" in key)
            found = self.by_name.get(key) or next(filter(files.exists, nested), None)
        if found is None:
            raise UserError(f"{source} names the image {key}, which is not in {some(list(self.folders))}")
        return found


def read_coco_captions(url: str, finder: ImageFinder | None = None) -> list[Item]:
    """One item per image that has captions."""
    document = text.read_json(url)
    captions: dict[str, list[str]] = {}
    for row in table(document, url, "annotations", {"image_id": (int, str), "caption": str}):
        captions.setdefault(str(row["image_id"]), []).append(" ".join(row["caption"].split()))
    rows = {str(row["id"]): row for row in table(document, url, "images", {"id": (int, str), "file_name": str})}
    if set(captions) - set(rows):
        raise UserError(f'{url}: captions name ids that are not in "images": {some(sorted(set(captions) - set(rows)))}')
    finder = finder or ImageFinder.beside(url)
    return [
        Item(row["id"], finder.find(row["file_name"], url), captions[i]) for i, row in rows.items() if i in captions
    ]


def read_coco_objects(url: str, finder: ImageFinder | None = None) -> dict[str, list[tuple[str, list[float], Any]]]:
    """For each image that has any, (category, box, image size); crowds and boxes under two pixels are left out."""
    document, finder = text.read_json(url), finder or ImageFinder.beside(url)
    names = {row["id"]: row["name"] for row in table(document, url, "categories", {"id": int, "name": str})}
    fields = {"id": int, "file_name": str, "width": int, "height": int}
    known = {row["id"]: row for row in table(document, url, "images", fields)}
    objects: dict[str, list[tuple[str, list[float], Any]]] = {}
    for row in table(document, url, "annotations", {"image_id": int, "category_id": int, "bbox": list}):
        if row["image_id"] not in known or row["category_id"] not in names or not boxes.is_box(row["bbox"]):
            raise UserError(f"{url}: annotation {row.get('id')} has an unknown image or category, or no box")
        image = known[row["image_id"]]
        if not row.get("iscrowd") and min(row["bbox"][2:4]) >= 2:
            found = names[row["category_id"]], row["bbox"], (image["width"], image["height"])
            objects.setdefault(finder.find(image["file_name"], url), []).append(found)
    return objects


def read_vqa_answers(url: str) -> dict[int, list[str]]:
    rows = table(text.read_json(url), url, "annotations", {"question_id": int, "answers": list})
    return {row["question_id"]: [a["answer"] for a in table(row, url, "answers", {"answer": str})] for row in rows}


def read_vqa(questions: str, annotations: str, finder: ImageFinder | None = None) -> list[Item]:
    """Without `annotations`, as for the test split, the items have no answers."""
    fields = {"question_id": int, "image_id": int, "question": str}
    rows = table(text.read_json(questions), questions, "questions", fields)
    answers = read_vqa_answers(annotations) if annotations else {row["question_id"]: [] for row in rows}
    missing = [str(row["question_id"]) for row in rows if row["question_id"] not in answers]
    if missing:
        raise UserError(f"{annotations} has no answers to the questions {some(missing)}; are the two of one split?")
    finder = finder or ImageFinder.beside(questions)
    return [
        Item(row["question_id"], finder.find(row["image_id"], questions), answers[row["question_id"]], row["question"])
        for row in rows
    ]


def read_expressions(url: str, instances_url: str = "") -> list[dict[str, Any]]:
    """RefCOCO's objects, each with ref_id, sentences, bbox, split, file_name, height and width.

    From the official pickle with its instances.json, or from the flat JSON list that MiniGPT-4 made of them.
    """
    if not url.endswith((".p", ".pkl")):
        fields = {"sents": str, "bbox": list, "height": int, "width": int, "img_id": str}
        rows = table({"list": [row for _, row in text.read_records(url)]}, url, "list", fields)
        stated = [{"split": "", "file_name": row["img_id"].rpartition("_")[0] + ".jpg", **row} for row in rows]
        return [{**row, "ref_id": number, "sentences": [row["sents"]]} for number, row in enumerate(stated)]
    instances_url = instances_url or files.join(os.path.dirname(url) or ".", "instances.json")
    instances, refs = text.read_json(instances_url), []
    found = {
        row["id"]: row["bbox"] for row in table(instances, instances_url, "annotations", {"id": int, "bbox": list})
    }
    sizes = {
        row["id"]: row for row in table(instances, instances_url, "images", {"id": int, "height": int, "width": int})
    }
    for ref in table({"refs": pickles.read(url)}, url, "refs", {"ref_id": int, "split": str}):
        if ref.get("ann_id") not in found or ref.get("image_id") not in sizes:
            raise UserError(f"{instances_url} lacks the box or the image of ref {ref['ref_id']} in {url}")
        image = {field: sizes[ref["image_id"]].get(field) for field in ("height", "width", "file_name")}
        sentences = [sentence["sent"] for sentence in ref.get("sentences", [])]
        refs.append({**ref, **image, "bbox": found[ref["ann_id"]], "sentences": sentences})
    return refs


def read_class_names(url: str) -> dict[str, str]:
    """Lines of `folder name, synonym, ...` as in ImageNet's synset list, or a JSON object {folder: name}."""
    content = text.read_text(url)
    if content.lstrip().startswith("{"):
        names = text.read_json(url)
        return dict((v[0], v[1]) if isinstance(v, list) and len(v) == 2 else (k, str(v)) for k, v in names.items())
    pairs = (re.split(r"[\s,;]+", line.strip(), maxsplit=1) for line in content.splitlines() if line.strip())
    return {pair[0]: pair[-1].split(",")[0].strip() for pair in pairs}


def read_image_folder(folder: str, names: dict[str, str] | None = None) -> list[Item]:
    """folder/<class>/<image>. Without `names`, a class is called after its folder."""
    items = []
    for label in files.names_in(folder):
        found = [name for name in files.names_in(files.join(folder, label)) if images.is_image_name(name)]
        if found and names is not None and label not in names:
            raise UserError(f"the class names have no entry for {files.join(folder, label)}")
        answer = (names or {}).get(label, label.replace("_", " "))
        items += [Item(f"{label}/{name}", files.join(folder, label, name), [answer]) for name in found]
    if not items:
        raise UserError(f"no images in {folder}/<class>/; give the folder of one split, such as imagenet/val")
    return items
