"""Public annotation layouts: COCO, Karpathy's splits, VQAv2, RefCOCO and folders of classes."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from .. import boxes
from ..console import say
from ..errors import UserError, some
from . import files, frames, images, pickles, tables, text
from .annotations import ID, as_text, by_id, id_text, name_unused, of_splits, one_line, table
from .finder import ImageFinder, Missing


class Item(NamedTuple):
    id: int | str  # COCO's image id, VQA's question id, or the file's path inside its class folder
    image: str  # its URL
    answers: list[str]  # the captions, the human answers, or the class name
    question: str = ""


# ---------------------------------------------------------------------------------------------------------------------
# COCO


def read_coco_captions(
    url: str, finder: ImageFinder | None = None, splits: Sequence[str] = (), usual_split: str = "val"
) -> list[Item]:
    """One item for each image that has captions. Of Karpathy's layout it takes `splits`, or else the usual one."""
    document = text.read_json(url)
    finder = finder or ImageFinder.beside(url)
    if is_karpathys(document):
        found = _karpathy_captions(document, url)
    else:
        found = _coco_captions(document, url)
        usual_split = ""
    items = []
    for item in of_splits(found, url, splits, usual_split):
        captions = list(filter(None, item.answers))
        if captions:
            items.append(Item(item.id, finder.find(item.image, url), captions))
    lacking = [item for item in items if isinstance(item.image, Missing)]
    if 2 * sum(len(item.answers) for item in lacking) > sum(len(item.answers) for item in items):
        folder, name = os.path.split(lacking[0].image)
        raise UserError(
            f"{url}: most captions lack their image, such as {name}, which is not in {folder}; see --images"
        )
    empty = sum(item.answers.count("") for _, item in found)
    if empty:
        say(f"warning: {url}: {empty} captions are empty, and left out")
    return items


def _coco_captions(document: Any, url: str) -> list[tuple[str, Item]]:
    """Each image's split, if it states one, and an item with the image's name."""
    captions_of = captions_by_image(document, url)
    image_of = by_id(table(document, url, "images", {"id": ID, "file_name": str}), url, "images")
    unknown = sorted(set(captions_of) - set(image_of))
    if unknown:
        raise UserError(f'{url}: captions name ids that are not in "images": {some(unknown)}')
    found = []
    for image_id, image in image_of.items():
        captions = [" ".join(caption.split()) for caption in captions_of.get(image_id, [])]
        found.append((str(image.get("split", "")), Item(image["id"], image["file_name"], captions)))
    return found


def captions_by_image(document: Any, url: str) -> dict[str, list[str]]:
    """A COCO file's captions, by the `id_text` of their image."""
    rows = table(document, url, "annotations", {"image_id": ID})
    if not any("caption" in row for row in rows):
        raise UserError(f'{url}: its "annotations" have no "caption", only {some(list(rows[0]))}')
    captions_of: dict[str, list[str]] = {}
    for row in rows:
        captions_of.setdefault(id_text(row["image_id"]), []).append(as_text(row.get("caption"), url))
    return captions_of


def is_karpathys(document: Any) -> bool:
    return isinstance(document, dict) and "images" in document and "annotations" not in document


def _has_sentences(document: Any) -> bool:
    return any(isinstance(row, dict) and "sentences" in row for row in document["images"])


def _karpathy_captions(document: Any, url: str) -> list[tuple[str, Item]]:
    table(document, url, "images", {})
    if not _has_sentences(document):
        raise UserError(f'{url}: expected COCO\'s "annotations", or Karpathy\'s "sentences" in each of its "images"')
    found = []
    for number, row in enumerate(table(document, url, "images", {"filename": str, "sentences": list})):
        if not all(isinstance(sentence, dict) and "raw" in sentence for sentence in row["sentences"]):
            raise UserError(f'{url}: a sentence of {row["filename"]} has no "raw" text')
        captions = [one_line(sentence["raw"], url) for sentence in row["sentences"]]
        path = "/".join(filter(None, [row.get("filepath"), row["filename"]]))
        found.append((str(row.get("split", "")), Item(row.get("cocoid", row.get("imgid", number)), path, captions)))
    return found


class CocoObject(NamedTuple):
    category: str
    box: list[float]  # x, y, width, height in pixels
    image_size: Any  # the width and height that the file states, or None


def read_coco_objects(url: str, finder: ImageFinder | None = None) -> dict[str, list[CocoObject]]:
    """The objects in each image that has any, by its URL. Crowds and boxes under two pixels are left out."""
    found = _objects_by_name(text.read_json(url), url)
    finder = finder or ImageFinder.beside(url)
    objects: dict[str, list[CocoObject]] = {}
    for name, things in found.items():
        objects.setdefault(finder.find(name, url), []).extend(things)
    return objects


def _objects_by_name(document: Any, url: str) -> dict[str, list[CocoObject]]:
    category_of = by_id(table(document, url, "categories", {"id": ID, "name": str}), url, "categories")
    image_of = by_id(table(document, url, "images", {"id": ID, "file_name": str}), url, "images")
    objects: dict[str, list[CocoObject]] = {}
    left_out: Counter[str] = Counter()
    for row in table(document, url, "annotations", {"image_id": ID, "category_id": ID, "bbox": list}):
        where = f"{url}: annotation {row.get('id')}"
        image = image_of.get(id_text(row["image_id"]))
        category = category_of.get(id_text(row["category_id"]))
        if image is None or category is None:
            raise UserError(f"{where} has an unknown image or category")
        size = frames.stated_size(image)
        box = plain_box(row, size, where)
        _, _, width, height = box[:4]
        if id_text(row.get("iscrowd")).lower() in ("1", "true"):
            left_out["crowds"] += 1
        elif min(width, height) < 2:
            left_out["boxes under two pixels"] += 1
        else:
            thing = CocoObject(as_text(category["name"], where).strip(), box, size)
            objects.setdefault(image["file_name"], []).append(thing)
    if left_out:
        say(f"{url}: left out {' and '.join(f'{count} {what}' for what, count in left_out.items())}")
    return objects


def may_be_coco(url: str) -> bool:
    """Whether a file starts like one of COCO's or Karpathy's."""
    if ".jsonl" in url or tables.is_parquet(url):
        return False
    start = text.start_of(url)
    return start.startswith("{") and bool(re.search(r'"(images|annotations|licenses|categories)"\s*:\s*\[\s*\{', start))


def coco_document(url: str) -> dict[str, Any]:
    """The content of one of COCO's or Karpathy's files. It is empty for any other file."""
    document = text.read_json(url) if may_be_coco(url) else {}
    return document if isinstance(document.get("images"), list) else {}


def rows_of(document: Any, url: str, roles: Container[str]) -> Iterator[tables.Row]:
    """A `coco_document` as a table. Each image has a row, with its "caption" or "boxes" if that role is wanted."""
    annotations = document.get("annotations") or [{}]
    has_boxes = isinstance(annotations[0], dict) and "bbox" in annotations[0]
    if has_boxes or not (annotations[0] or _has_sentences(document)):
        objects = _objects_by_name(document, url) if has_boxes and "boxes" in roles else {}
        listed = table(document, url, "images", {"id": ID, "file_name": str})
        found = [(str(row.get("split", "")), Item(row["id"], row["file_name"], [])) for row in listed]
    else:
        objects = {}
        found = _karpathy_captions(document, url) if is_karpathys(document) else _coco_captions(document, url)
    for split, item in found:
        things = [{"label": name, "box": box, "size": size} for name, box, size in objects.get(item.image, [])]
        filled = {"caption": item.answers, "boxes": things, "split": split}
        row = {"image": item.image, "image_id": item.id, **{name: value for name, value in filled.items() if value}}
        yield f"{url}, image {item.id}", row


def plain_box(row: dict[str, Any], size: Sequence[float] | None, where: str) -> list[float]:
    """A row's "bbox". One with a rotation, as CVAT exports it, gives the plain box around it, within the image."""
    box = boxes.parsed(row["bbox"])
    if not boxes.is_box(box):
        raise UserError(f'{where}: its "bbox" is not four numbers')
    stated = {**row, **row["attributes"]} if isinstance(row.get("attributes"), dict) else row
    has_score = len(box) == 5 and isinstance(box[4], (int, float)) and 0 <= box[4] <= 1
    if (len(box) > 4 and not has_score) or stated.get("angle") or stated.get("theta"):
        raise UserError(f'{where}: a box with an angle of unknown unit; state it as "rotation", in degrees')
    if stated.get("bbox_mode", 1) != 1:  # Detectron2's number for x, y, width, height
        raise UserError(f'{where}: its "bbox_mode" is not that of x, y, width and height in pixels')
    try:
        degrees = float(stated.get("rotation") or 0)
    except (TypeError, ValueError):
        degrees = math.nan
    if not math.isfinite(degrees):
        raise UserError(f'{where}: its "rotation" is not a number of degrees')
    if not degrees:
        return box
    around = boxes.turned(box, degrees)
    return boxes.overlap(around, [0, 0, *size]) if size else around


# ---------------------------------------------------------------------------------------------------------------------
# VQAv2


def _answered(url: str) -> dict[str, dict[str, Any]]:
    """The annotations by the `id_text` of their question, each with its "answers" as a list of texts."""
    rows = table(text.read_json(url), url, "annotations", {"question_id": ID, "answers": list})
    for row in rows:
        where = f"{url}, question {row['question_id']}"
        given = [entry.get("answer") if isinstance(entry, dict) else entry for entry in row["answers"]]
        if not given or None in given:
            raise UserError(f'{where}: expected "answers", each with an "answer"')
        row["answers"] = [as_text(answer, where) for answer in given]
    return by_id(rows, url, "annotations", "question_id")


def read_vqa_answers(url: str) -> dict[int | str, list[str]]:
    """The human answers, by question id."""
    return {row["question_id"]: row["answers"] for row in _answered(url).values()}


def read_vqa(questions: str, annotations: str, finder: ImageFinder | None = None) -> list[Item]:
    """From the files of questions and of answers. Without `annotations`, as for the test split, no item has answers."""
    fields = {"question_id": ID, "image_id": ID, "question": str}
    rows = table(text.read_json(questions), questions, "questions", fields)
    asked = by_id(rows, questions, "questions", "question_id")
    answered = _answered(annotations) if annotations else {key: {"answers": []} for key in asked}
    missing = [key for key in asked if key not in answered]
    if missing:
        raise UserError(f"{annotations} has no answers to the questions {some(missing)}; are the two of one split?")

    finder = finder or ImageFinder.beside(questions)
    items = []
    for key, row in asked.items():
        if id_text(answered[key].get("image_id", row["image_id"])) != id_text(row["image_id"]):
            raise UserError(f"{annotations} has another image for the question {key}; are the two of one split?")
        image = finder.find(row["image_id"], questions)
        items.append(Item(row["question_id"], image, answered[key]["answers"], as_text(row["question"], questions)))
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
    fields = {"sents": str, "bbox": list, "height": ID, "width": ID, "img_id": str}
    refs = []
    for number, row in enumerate(table(document, url, "list", fields)):
        image_name, _, _ = row["img_id"].rpartition("_")  # an image's name, and then a number for the expression
        defaults = {"split": "", "file_name": f"{image_name}.jpg"}
        box = plain_box(row, frames.stated_size(row), f"{url}, entry {number + 1}")
        found = {"ref_id": number, "sentences": [as_text(row["sents"], url)], "bbox": box}
        refs.append({**defaults, **row, **found})
    return refs


def _official_expressions(url: str, instances_url: str) -> list[dict[str, Any]]:
    instances = text.read_json(instances_url)
    things = table(instances, instances_url, "annotations", {"id": ID, "bbox": list})
    pictures = table(instances, instances_url, "images", {"id": ID, "height": ID, "width": ID})
    object_of = by_id(things, instances_url, "annotations")
    image_of = by_id(pictures, instances_url, "images")
    refs = []
    for ref in table({"refs": pickles.read(url)}, url, "refs", {"ref_id": ID, "split": str}):
        image_id = id_text(ref.get("image_id"))
        thing = object_of.get(id_text(ref.get("ann_id")))
        image = image_of.get(image_id)
        if thing is None or image is None or id_text(thing.get("image_id", image_id)) != image_id:
            raise UserError(f"{instances_url} lacks the box or the image of ref {ref['ref_id']} in {url}")
        about_image = {field: image.get(field) for field in ("height", "width", "file_name")}
        box = plain_box(thing, frames.stated_size(image), f"{instances_url}: annotation {thing['id']}")
        said = table(ref, f"{url}, ref {ref['ref_id']}", "sentences", {"sent": str}) if ref.get("sentences") else []
        sentences = [as_text(sentence["sent"], url) for sentence in said]
        refs.append({**ref, **about_image, "bbox": box, "sentences": sentences})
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
    passed_over = []
    folders_of: dict[str, list[str]] = {}  # each class name
    for label in files.names_in(folder):
        class_folder = files.join(folder, label)
        inside = files.names_in(class_folder)
        image_names = list(filter(images.is_image_name, inside))
        passed_over += [label] if images.is_image_name(label) else []
        passed_over += [f"{label}/{name}" for name in inside if "." not in name]
        if not image_names:
            continue
        if names is not None and label not in names:
            raise UserError(f"the class names have no entry for {class_folder}")
        class_name = label.replace("_", " ") if names is None else names[label]
        folders_of.setdefault(class_name, []).append(label)
        for name in image_names:
            items.append(Item(f"{label}/{name}", files.join(class_folder, name), [class_name]))
    if not items:
        raise UserError(f"no images in {folder}/<class>/; give the folder of one split, such as imagenet/val")
    name_unused(folder, passed_over)
    for class_name, labels in folders_of.items():
        if len(labels) > 1:
            say(f"warning: {folder}: {some(labels)} are all called {class_name}, and count as one class")
    return items
