"""The grounded model's benchmarks: the files of RefCOCO, ARO and Cola, and their scores, all out of 100."""

from __future__ import annotations

import base64
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from PIL import Image

from .. import boxes, scores
from ..batching.order import subset
from ..errors import UserError
from ..formats import files, images, layouts, taskfiles, text
from ..run import pictures

ARTICLES = "a an the one two three four five six seven eight nine ten several some".split()


class Item(NamedTuple):
    images: list[Any]  # URLs, or the files' content
    texts: list[str]
    truth: Any = None  # RefCOCO: [x, y, width, height] in pixels. VQA: the human answers
    crop: Sequence[float] | None = None
    id: Any = None

    def open(self) -> list[Image.Image]:
        found = [images.read(image) if isinstance(image, str) else images.decode(image) for image in self.images]
        x, y, width, height = self.crop or (0, 0, 0, 0)
        return [image.crop((x, y, x + width, y + height)) for image in found] if self.crop else found


def read_refcoco(url: str, finder: layouts.ImageFinder | None) -> list[Item]:
    """The original's TSV of id, image id, text, corners and base64 image; or what data.convert_tasks writes."""
    if text.is_json(url):
        entries = taskfiles.read([url], ["image", "text", "bbox"], {"": finder.folders[0] if finder else ""})
        return [Item(entry["urls"], [entry["text"]], entry["bbox"], id=entry.get("ref_id")) for entry in entries]
    items = []
    for number, line in text.read_lines(url):
        if line.strip():
            try:
                name, _, phrase, corners, image = (cell.strip(' "') for cell in line.strip().split("\t"))
                x1, y1, x2, y2 = map(float, corners.split(","))
                items.append(Item([base64.urlsafe_b64decode(image)], [phrase], [x1, y1, x2 - x1, y2 - y1], id=name))
            except ValueError:
                raise UserError(
                    f"{url}, line {number}: expected id, image id, text, x1,y1,x2,y2 and base64, between tabs"
                ) from None
    return items


def expression_forms(phrase: str) -> tuple[str, str]:
    """As it opens a text, and as it follows "There is"."""
    phrase = phrase.rstrip(".").strip().replace('"', "")
    return phrase.capitalize(), (" " if phrase.lower().split(" ")[0] in ARTICLES else " a ") + phrase.lower()


def read_aro(url: str, finder: layouts.ImageFinder | None) -> list[Item]:
    """ARO's visual_genome_relation.json. The texts are A, R and B of "the A is R the B"."""
    items, finder = [], finder or layouts.ImageFinder.beside(url)
    for where, row in text.read_records(url):
        parts = re.fullmatch(r"the (.+?) is (.+) the (.+)", str(row.get("true_caption")).strip().rstrip("."))
        crop = [row.get(f"bbox_{side}") for side in "xywh"]
        if not parts or not boxes.is_box(crop) or min(crop[2:]) < 1 or not isinstance(row.get("image_path"), str):  # type: ignore[type-var,operator]
            raise UserError(f'{where}: expected image_path, bbox_x, _y, _w, _h and a true_caption "the A is R the B"')
        items.append(Item([finder.find(row["image_path"], url)], list(parts.groups()), crop=crop))  # type: ignore[arg-type]
    return items


def read_cola(url: str, finder: layouts.ImageFinder | None) -> list[Item]:
    """A list of [image, caption, image, caption]. A caption is `attributes noun # relation # attributes noun`."""
    content, items, finder = text.read_json(url), [], finder or layouts.ImageFinder.beside(url)
    row: Any
    for number, row in enumerate(content if isinstance(content, list) else [None], 1):
        is_texts = isinstance(row, list) and len(row) == 4 and all(isinstance(cell, str) for cell in row)
        if not is_texts or any(len([part for part in cell.split("#") if part.strip()]) != 3 for cell in row[1::2]):
            raise UserError(
                f"{url}, entry {number}: expected [image, caption, image, caption], as in `red cup # on # table`"
            )
        items.append(Item([finder.find(files.basename(name), url) for name in row[::2]], row[1::2]))
    return items


def read_vqa(urls: Sequence[str], finder: layouts.ImageFinder | None) -> list[Item]:
    return [
        Item([item.image], [item.question], item.answers, id=item.id)
        for item in layouts.read_vqa(urls[0], urls[1], finder)
    ]


def score_refcoco(items: Sequence[Item], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Beside the accuracy at IoU 0.5: that of other expressions' boxes, and that of the whole image."""

    def accuracy(corners: Sequence[Sequence[float]]) -> float:
        found = [boxes.from_corners(box, *answer["size"]) for box, answer in zip(corners, answers)]
        return 100 * fmean(boxes.iou(box, item.truth) >= 0.5 for box, item in zip(found, items))

    own = [answer["corners"] for answer in answers]
    return {
        "refcoco_accuracy": accuracy(own),
        "refcoco_accuracy_chance": accuracy([own[i] for i in subset(len(own), 0)]),
        "refcoco_accuracy_whole_image": accuracy([[0, 0, 1, 1]] * len(own)),
    }


def score_aro(_: Sequence[Item], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    return {f"aro_top{k}": 100 * fmean(answer["rank"] < k for answer in answers) for k in (1, 5)}


def score_cola(_: Sequence[Item], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    fits = (answer["fit"] for answer in answers)  # [caption][image]
    return {"cola_accuracy": 100 * fmean(fit[0][0] > fit[0][1] and fit[1][1] > fit[1][0] for fit in fits)}


def score_vqa(items: Sequence[Item], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    return {"vqa_accuracy": 100 * fmean(scores.vqa_accuracy(a["answer"], i.truth) for a, i in zip(answers, items))}


def save(name: str, items: Sequence[Item], answers: Sequence[dict[str, Any]], folder: str) -> None:
    text.write_json(files.join(folder, f"{name}.json"), answers)
    if name == "refcoco":
        drawn = [(item.open()[0], boxes.from_corners(a["corners"], *a["size"])) for item, a in zip(items[:12], answers)]
        cells = [(pictures.with_boxes(image, [box]), item.texts[0]) for (image, box), item in zip(drawn, items)]
        files.write_bytes(files.join(folder, "refcoco.png"), pictures.sheet(cells))


def save_sample(record: dict[str, Any], shown: Sequence[Image.Image], folder: str) -> None:
    """sample.json and, if there is an image, sample.png: the text, and then each phrase with its boxes."""
    text.write_json(files.join(folder, "sample.json"), record)
    for image in shown:
        cells = [(image, record["text"])]
        for phrase in record["phrases"]:
            found = [boxes.from_corners(box, 1, 1) for box in phrase["boxes"]]
            cells.append((pictures.with_boxes(image, found), record["text"][slice(*phrase["span"])]))
        files.write_bytes(files.join(folder, "sample.png"), pictures.sheet(cells, 4, 300))


BENCHMARKS: dict[str, Any] = {
    "refcoco": (read_refcoco, score_refcoco),
    "vqa": (read_vqa, score_vqa),
    "aro": (read_aro, score_aro),
    "cola": (read_cola, score_cola),
}
