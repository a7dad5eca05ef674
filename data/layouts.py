"""Public annotation layouts, read into one kind of item: COCO captions, VQAv2 and folders of classes."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import files, images, text
from .errors import UserError, some


class Item(NamedTuple):
    id: int | str  # COCO's image id, VQA's question id, or the file's path inside its class folder
    image: str
    answers: list[str]  # the captions, the human answers, or the class name
    question: str = ""


def _table(document: Any, url: str, key: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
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
    for row in _table(document, url, "annotations", {"image_id": (int, str), "caption": str}):
        captions.setdefault(str(row["image_id"]), []).append(" ".join(row["caption"].split()))
    rows = {str(row["id"]): row for row in _table(document, url, "images", {"id": (int, str), "file_name": str})}
    if set(captions) - set(rows):
        raise UserError(f'{url}: captions name ids that are not in "images": {some(sorted(set(captions) - set(rows)))}')
    finder = finder or ImageFinder.beside(url)
    return [
        Item(row["id"], finder.find(row["file_name"], url), captions[i]) for i, row in rows.items() if i in captions
    ]


def read_vqa(questions: str, annotations: str, finder: ImageFinder | None = None) -> list[Item]:
    fields = {"question_id": int, "image_id": int, "question": str}
    rows = _table(text.read_json(questions), questions, "questions", fields)
    answers = {}
    for row in _table(text.read_json(annotations), annotations, "annotations", {"question_id": int, "answers": list}):
        answers[row["question_id"]] = [a["answer"] for a in _table(row, annotations, "answers", {"answer": str})]
    missing = [str(row["question_id"]) for row in rows if row["question_id"] not in answers]
    if missing:
        raise UserError(f"{annotations} has no answers to the questions {some(missing)}; are the two of one split?")
    finder = finder or ImageFinder.beside(questions)
    return [
        Item(row["question_id"], finder.find(row["image_id"], questions), answers[row["question_id"]], row["question"])
        for row in rows
    ]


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
