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
    image: str  # its URL
    answers: list[str]  # the captions, the human answers, or the class name
    question: str = ""


def table(document: Any, url: str, key: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """document[key], checked to be a list of objects. `fields` gives each field that they need, with its type."""
    if not isinstance(document, dict):
        raise UserError(f'{url}: expected a list under "{key}"; it is not a JSON object')
    rows = document.get(key)
    if not isinstance(rows, list) or not rows:
        raise UserError(f'{url}: expected a list under "{key}"; it has {some(list(document))}')
    for number, row in enumerate(rows, 1):
        for field, kind in fields.items():
            if not isinstance(row, dict) or not isinstance(row.get(field), kind):
                raise UserError(f'{url}: entry {number} of "{key}" has no usable "{field}"')
    return rows


def _by_id(rows: list[dict[str, Any]]) -> dict[Any, dict[str, Any]]:
    return {row["id"]: row for row in rows}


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
            self._add_images_in(folder)
            for name in files.names_in(folder):
                if "." not in name:  # likely a sub-folder; asking the storage about every name would be slow
                    self._add_images_in(files.join(folder, name))

    def _add_images_in(self, folder: str) -> None:
        """Of two images with the same name or id, the one that was found first stays."""
        for name in files.names_in(folder):
            if not images.is_image_name(name):
                continue
            url = files.join(folder, name)
            self.by_name.setdefault(name, url)
            numbered = re.search(r"(?P<id>\d+)\.\w+$", name)  # as in COCO_val2014_000000000042.jpg
            if numbered:
                self.by_id.setdefault(int(numbered["id"]), url)

    @classmethod
    def beside(cls, url: str) -> ImageFinder:
        """Looks where the official layouts keep images: in an annotation file's folder, or above `annotations/`."""
        folder = os.path.dirname(url if "://" in url else os.path.abspath(url))
        if files.basename(folder) == "annotations":
            folder = os.path.dirname(folder)
        return cls([folder])

    def find(self, key: int | str, source: str) -> str:
        """The URL for an image's id, name or relative path. `source` is the file that asks for it, for the error."""
        if isinstance(key, int):
            url = self.by_id.get(key)
        else:
            url = self.by_name.get(key)
            if not url and "/" in key:
                url = files.first_existing(files.join(folder, key) for folder in self.folders)
        if not url:
            raise UserError(f"{source} names the image {key}, which is not in {some(list(self.folders))}")
        return url


# ---------------------------------------------------------------------------------------------------------------------
# COCO


def read_coco_captions(url: str, finder: ImageFinder | None = None) -> list[Item]:
    """One item for each image that has captions."""
    document = text.read_json(url)
    captions_of: dict[str, list[str]] = {}  # ids are compared as text: some files have both 7 and "7"
    for row in table(document, url, "annotations", {"image_id": (int, str), "caption": str}):
        one_line = " ".join(row["caption"].split())
        captions_of.setdefault(str(row["image_id"]), []).append(one_line)

    rows = table(document, url, "images", {"id": (int, str), "file_name": str})
    image_of = {str(row["id"]): row for row in rows}
    unknown = sorted(set(captions_of) - set(image_of))
    if unknown:
        raise UserError(f'{url}: captions name ids that are not in "images": {some(unknown)}')

    finder = finder or ImageFinder.beside(url)
    items = []
    for image_id, image in image_of.items():
        if image_id in captions_of:
            items.append(Item(image["id"], finder.find(image["file_name"], url), captions_of[image_id]))
    return items


class CocoObject(NamedTuple):
    category: str
    box: list[float]  # x, y, width, height in pixels
    image_size: tuple[int, int]  # width, height


def read_coco_objects(url: str, finder: ImageFinder | None = None) -> dict[str, list[CocoObject]]:
    """The objects in each image that has any, by its URL. Crowds and boxes under two pixels are left out."""
    document = text.read_json(url)
    finder = finder or ImageFinder.beside(url)
    category_of = _by_id(table(document, url, "categories", {"id": int, "name": str}))
    image_of = _by_id(table(document, url, "images", {"id": int, "file_name": str, "width": int, "height": int}))
    objects: dict[str, list[CocoObject]] = {}
    for row in table(document, url, "annotations", {"image_id": int, "category_id": int, "bbox": list}):
        image = image_of.get(row["image_id"])
        category = category_of.get(row["category_id"])
        if image is None or category is None or not boxes.is_box(row["bbox"]):
            raise UserError(f"{url}: annotation {row.get('id')} has an unknown image or category, or no box")
        _, _, width, height = row["bbox"][:4]
        if row.get("iscrowd") or min(width, height) < 2:
            continue
        in_image = objects.setdefault(finder.find(image["file_name"], url), [])
        in_image.append(CocoObject(category["name"], row["bbox"], (image["width"], image["height"])))
    return objects


# ---------------------------------------------------------------------------------------------------------------------
# VQAv2


def read_vqa_answers(url: str) -> dict[int, list[str]]:
    """The human answers, by question id."""
    answers_of = {}
    for row in table(text.read_json(url), url, "annotations", {"question_id": int, "answers": list}):
        given = table(row, url, "answers", {"answer": str})
        answers_of[row["question_id"]] = [entry["answer"] for entry in given]
    return answers_of


def read_vqa(questions: str, annotations: str, finder: ImageFinder | None = None) -> list[Item]:
    """From the files of questions and of answers. Without `annotations`, as for the test split, no item has answers."""
    fields = {"question_id": int, "image_id": int, "question": str}
    rows = table(text.read_json(questions), questions, "questions", fields)
    answers_of = read_vqa_answers(annotations) if annotations else {row["question_id"]: [] for row in rows}
    missing = [str(row["question_id"]) for row in rows if row["question_id"] not in answers_of]
    if missing:
        raise UserError(f"{annotations} has no answers to the questions {some(missing)}; are the two of one split?")

    finder = finder or ImageFinder.beside(questions)
    items = []
    for row in rows:
        question_id = row["question_id"]
        image = finder.find(row["image_id"], questions)
        items.append(Item(question_id, image, answers_of[question_id], row["question"]))
    return items


# ---------------------------------------------------------------------------------------------------------------------
# RefCOCO


def read_expressions(url: str, instances_url: str = "") -> list[dict[str, Any]]:
    """RefCOCO's objects, each with ref_id, sentences, bbox, split, file_name, height and width.

    From the official pickle with its instances.json, or from the flat JSON list that MiniGPT-4 made of them.
    """
    if not url.endswith((".p", ".pkl")):
        return _flat_expressions(url)
    beside = files.join(os.path.dirname(url) or ".", "instances.json")
    return _official_expressions(url, instances_url or beside)


def _flat_expressions(url: str) -> list[dict[str, Any]]:
    document = {"list": [row for _, row in text.read_records(url)]}
    fields = {"sents": str, "bbox": list, "height": int, "width": int, "img_id": str}
    refs = []
    for number, row in enumerate(table(document, url, "list", fields)):
        image_name, _, _ = row["img_id"].rpartition("_")  # an image's name, and then a number for the expression
        defaults = {"split": "", "file_name": f"{image_name}.jpg"}
        refs.append({**defaults, **row, "ref_id": number, "sentences": [row["sents"]]})
    return refs


def _official_expressions(url: str, instances_url: str) -> list[dict[str, Any]]:
    instances = text.read_json(instances_url)
    object_of = _by_id(table(instances, instances_url, "annotations", {"id": int, "bbox": list}))
    image_of = _by_id(table(instances, instances_url, "images", {"id": int, "height": int, "width": int}))
    refs = []
    for ref in table({"refs": pickles.read(url)}, url, "refs", {"ref_id": int, "split": str}):
        thing = object_of.get(ref.get("ann_id"))
        image = image_of.get(ref.get("image_id"))
        if thing is None or image is None:
            raise UserError(f"{instances_url} lacks the box or the image of ref {ref['ref_id']} in {url}")
        about_image = {field: image.get(field) for field in ("height", "width", "file_name")}
        sentences = [sentence["sent"] for sentence in ref.get("sentences", [])]
        refs.append({**ref, **about_image, "bbox": thing["bbox"], "sentences": sentences})
    return refs


# ---------------------------------------------------------------------------------------------------------------------
# Folders of classes


def read_class_names(url: str) -> dict[str, str]:
    """Each class's name, by the name of its folder.

    The file has lines of `folder name, synonym, ...`, as ImageNet's synset list does. Or it is a JSON object, with
    entries of `folder: name` or `number: [folder, name]`.
    """
    content = text.read_text(url)
    if content.lstrip().startswith("{"):
        return _class_names_in_json(text.read_json(url))
    names = {}
    for line in content.splitlines():
        if line.strip():
            folder, *rest = re.split(r"[\s,;]+", line.strip(), maxsplit=1)
            synonyms = rest[0].split(",") if rest else [folder]
            names[folder] = synonyms[0].strip()
    return names


def _class_names_in_json(document: dict[str, Any]) -> dict[str, str]:
    names = {}
    for key, value in document.items():
        if isinstance(value, list) and len(value) == 2:
            folder, name = value
            names[folder] = name
        else:
            names[key] = str(value)
    return names


def read_image_folder(folder: str, names: dict[str, str] | None = None) -> list[Item]:
    """The images at folder/<class>/<image>. Without `names`, a class is called after its folder."""
    items = []
    for label in files.names_in(folder):
        class_folder = files.join(folder, label)
        image_names = [name for name in files.names_in(class_folder) if images.is_image_name(name)]
        if not image_names:
            continue
        if names is not None and label not in names:
            raise UserError(f"the class names have no entry for {class_folder}")
        class_name = label.replace("_", " ") if names is None else names[label]
        for name in image_names:
            items.append(Item(f"{label}/{name}", files.join(class_folder, name), [class_name]))
    if not items:
        raise UserError(f"no images in {folder}/<class>/; give the folder of one split, such as imagenet/val")
    return items
