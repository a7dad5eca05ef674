"""The grounded model's benchmarks: the files of RefCOCO, VQA, ARO and Cola, and their scores, all out of 100."""

from __future__ import annotations

import base64
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from PIL import Image

from .. import boxes, scores
from ..batching.order import generator, subset
from ..errors import UserError, blame
from ..flamingo.evals import PICTURED, image_finder
from ..formats import files, frames, images, layouts, taskfiles, text
from ..formats.annotations import as_text
from ..run import pictures
from ..run.fields import AnyConfig
from . import absent

NUMBER_WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
ARTICLES = ["a", "an", "the", *NUMBER_WORDS, "several", "some"]
DRAWS = 10  # tries to find an expression that is absent from an image


class Item(NamedTuple):
    images: list[Any]  # URLs, or the files' content
    texts: list[str]
    truth: Any = None  # RefCOCO: [x, y, width, height] in pixels. VQA: the human answers
    crop: Sequence[float] | None = None  # [x, y, width, height]: the part of each image that is shown
    id: Any = None
    absent: str = ""  # RefCOCO: an expression of another image, which no text of this one resembles

    def open(self) -> list[Image.Image]:
        found = [images.read(image) if isinstance(image, str) else images.decode(image) for image in self.images]
        if not self.crop:
            return found
        x, y, width, height = self.crop
        return [image.crop((x, y, x + width, y + height)) for image in found]


# ---------------------------------------------------------------------------------------------------------------------
# Reading


def absent_expressions(expressions: Sequence[str], present: Sequence[Sequence[str]]) -> list[str]:
    """For each expression, a random other one that is not among what is `present` in its image; "" if none is found."""
    rng = generator(0)
    chosen = []
    for names in present:
        drawn = (expressions[number] for number in rng.randint(len(expressions), size=DRAWS))
        chosen.append(next(iter(absent.not_among(drawn, names)), ""))
    return chosen


def read_refcoco(url: str, finder: layouts.ImageFinder | None) -> list[Item]:
    """The original's TSV of id, image id, text, corners and base64 image; or what data.convert_tasks writes."""
    items = _expressions_in(url, finder)
    texts_of: dict[Any, list[str]] = defaultdict(list)
    for item in items:
        texts_of[item.images[0]] += item.texts
    others = absent_expressions([item.texts[0] for item in items], [texts_of[item.images[0]] for item in items])
    return [item._replace(absent=other) for item, other in zip(items, others)]


def _expressions_in(url: str, finder: layouts.ImageFinder | None) -> list[Item]:
    if text.is_json(url):
        image_folder = finder.folders[0] if finder else ""
        entries = taskfiles.read([url], ["image", "text", "bbox"], {"": image_folder})
        taskfiles.fit_boxes(entries)
        return [Item(entry["urls"], [entry["text"]], entry["bbox"], id=entry.get("ref_id")) for entry in entries]
    fitter = frames.Fitter()
    items = []
    for number, line in text.read_lines(url):
        if not line.strip():
            continue
        try:
            item = _refcoco_item(line)
        except ValueError:
            expected = "id, image id, text, x1,y1,x2,y2 and base64, between tabs"
            raise UserError(f"{url}, line {number}: expected {expected}") from None
        fitter.fitted(item.images[0], {}, item.truth, f"the image of {url}, line {number}")
        items.append(item)
    return items


def _refcoco_item(line: str) -> Item:
    name, _, phrase, corners, image = [cell.strip(' "') for cell in line.strip().split("\t")]
    x1, y1, x2, y2 = map(float, corners.split(","))
    if not (x1 <= x2 and y1 <= y2):
        raise ValueError("not corners")
    return Item([base64.urlsafe_b64decode(image)], [phrase], [x1, y1, x2 - x1, y2 - y1], id=name)


def expression_forms(phrase: str) -> tuple[str, str]:
    """A referring expression as it opens a text, and as it follows "There is"."""
    phrase = phrase.rstrip(".").strip().replace('"', "")
    lower = phrase.lower()
    has_article = lower.split(" ")[0] in ARTICLES
    following = f" {lower}" if has_article else f" a {lower}"
    return phrase.capitalize(), following


def read_aro(url: str, finder: layouts.ImageFinder | None) -> list[Item]:
    """ARO's visual_genome_relation.json. The texts are A, R and B of "the A is R the B"."""
    finder = finder or layouts.ImageFinder.beside(url)
    fitter = frames.Fitter()
    items = []
    for where, row in text.read_records(url):
        caption = as_text(row.get("true_caption"), where).strip().rstrip(".")
        parts = re.fullmatch(r"the (.+?) is (.+) the (.+)", caption)
        crop: list[Any] = boxes.parsed([row.get(key) for key in ("bbox_x", "bbox_y", "bbox_w", "bbox_h")])
        has_crop = boxes.is_box(crop) and min(crop[2:]) >= 1
        if not (parts and has_crop and isinstance(row.get("image_path"), str)):
            raise UserError(f'{where}: expected image_path, bbox_x, _y, _w, _h and a true_caption "the A is R the B"')
        image = finder.find(row["image_path"], url)
        frame = fitter.fitted(image, row, crop, image)
        items.append(Item([image], list(parts.groups()), crop=frame.box(crop)))
    return items


def _is_cola_entry(entry: Any) -> bool:
    if not (isinstance(entry, list) and len(entry) == 4 and all(isinstance(cell, str) for cell in entry)):
        return False
    for caption in entry[1::2]:
        parts = [part for part in caption.split("#") if part.strip()]
        if len(parts) != 3:
            return False
    return True


def _cola_path(name: str, finder: layouts.ImageFinder) -> str:
    """The published file has web addresses, of which only the last part counts."""
    path = name.replace("\\", "/")
    is_here = "://" not in path and files.first_existing(files.join(folder, path) for folder in finder.folders)
    return path if is_here else files.basename(path)


def read_cola(url: str, finder: layouts.ImageFinder | None) -> list[Item]:
    """A list of [image, caption, image, caption]. A caption is `attributes noun # relation # attributes noun`."""
    content = text.read_json(url)
    entries = content if isinstance(content, list) else [content]
    finder = finder or layouts.ImageFinder.beside(url)
    items = []
    for number, entry in enumerate(entries, 1):
        if not _is_cola_entry(entry):
            expected = "[image, caption, image, caption], as in `red cup # on # table`"
            raise UserError(f"{url}, entry {number}: expected {expected}")
        urls = [finder.find(_cola_path(name, finder), url) for name in entry[::2]]
        items.append(Item(urls, texts=[as_text(caption, url) for caption in entry[1::2]]))
    return items


def read_vqa(urls: Sequence[str], finder: layouts.ImageFinder | None) -> list[Item]:
    questions, annotations = urls
    found = layouts.read_vqa(questions, annotations, finder)
    return [Item([item.image], [item.question], item.answers, id=item.id) for item in found]


# ---------------------------------------------------------------------------------------------------------------------
# Scoring and saving. An answer is what the script's function for that benchmark returns.


def score_refcoco(items: Sequence[Item], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Beside the accuracy at IoU 0.5: that of other expressions' boxes, of the whole image, and of the detector."""

    def accuracy(corners: Sequence[Sequence[float]]) -> float:
        found = [boxes.from_corners(box, *answer["size"]) for box, answer in zip(corners, answers)]
        return 100 * fmean(boxes.iou(box, item.truth) >= 0.5 for box, item in zip(found, items))

    own = [answer["corners"] for answer in answers]
    shuffled = [own[number] for number in subset(len(own), 0)]
    found = {
        "refcoco_accuracy": accuracy(own),
        "refcoco_accuracy_chance": accuracy(shuffled),
        "refcoco_accuracy_whole_image": accuracy([[0, 0, 1, 1]] * len(own)),
    }
    if all("detector_corners" in answer for answer in answers):
        found["refcoco_detector_accuracy"] = accuracy([answer["detector_corners"] for answer in answers])
    if boxed := [answer["absent_is_boxed"] for answer in answers if "absent_is_boxed" in answer]:
        found["refcoco_absent_boxed"] = 100 * fmean(boxed)
    return found


def score_aro(_: Sequence[Item], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    ranks = [answer["rank"] for answer in answers]  # from 0
    return {"aro_top1": 100 * fmean(rank < 1 for rank in ranks), "aro_top5": 100 * fmean(rank < 5 for rank in ranks)}


def score_cola(_: Sequence[Item], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    """A pair is right if each caption fits its own image better than the other one."""
    right = []
    for answer in answers:
        (first_own, first_other), (second_other, second_own) = answer["fit"]  # by caption, then by image
        right.append(first_own > first_other and second_own > second_other)
    return {"cola_accuracy": 100 * fmean(right)}


def score_vqa(items: Sequence[Item], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    each = [scores.vqa_accuracy(answer["answer"], item.truth) for answer, item in zip(answers, items)]
    return {"vqa_accuracy": 100 * fmean(each)}


def save(name: str, items: Sequence[Item], answers: Sequence[dict[str, Any]], folder: str) -> None:
    """All answers and, for RefCOCO, a picture of the first few."""
    text.write_json(files.join(folder, f"{name}.json"), answers)
    if name != "refcoco":
        return
    cells = []
    for item, answer in zip(items[:PICTURED], answers):
        (image,) = item.open()
        box = boxes.from_corners(answer["corners"], *answer["size"])
        cells.append((pictures.with_boxes(image, [box]), item.texts[0]))
    files.write_bytes(files.join(folder, "refcoco.png"), pictures.sheet(cells))


def save_sample(record: dict[str, Any], shown: Sequence[Image.Image], folder: str) -> None:
    """sample.json and, if there is an image, sample.png: the text, and then each phrase with its boxes."""
    text.write_json(files.join(folder, "sample.json"), record)
    for image in shown:
        cells = [(image, record["text"])]
        for phrase in record["phrases"]:
            start, end = phrase["span"]
            found = [boxes.from_corners(box, 1, 1) for box in phrase["boxes"]]  # they are in pixels already
            cells.append((pictures.with_boxes(image, found), record["text"][start:end]))
        files.write_bytes(files.join(folder, "sample.png"), pictures.sheet(cells, 4, 300))


# ---------------------------------------------------------------------------------------------------------------------
# Opening


class Benchmark(NamedTuple):
    read: Callable[..., list[Item]]
    score: Callable[..., dict[str, float]]


BENCHMARKS = {  # each is named by a flag --eval_<name>
    "refcoco": Benchmark(read_refcoco, score_refcoco),
    "vqa": Benchmark(read_vqa, score_vqa),
    "aro": Benchmark(read_aro, score_aro),
    "cola": Benchmark(read_cola, score_cola),
}


def open_benchmarks(cfg: AnyConfig) -> list[tuple[str, list[Item]]]:
    """(name, the items to answer) for the benchmarks that the flags name."""
    finder = image_finder(cfg)
    has_detector = cfg.add_visual_token and not cfg.no_previsual
    opened = []
    for name, benchmark in BENCHMARKS.items():
        flag = f"eval_{name}"
        if not getattr(cfg, flag):
            continue
        with blame(flag):
            items = benchmark.read(getattr(cfg, flag), finder)
            if not items:
                raise UserError("the file has no entries")
        if name in ("aro", "cola") and not has_detector:
            raise UserError(f"--{flag} needs a model with a detector (--add_visual_token)")
        chosen = [items[number] for number in subset(len(items), cfg.eval_samples)]
        opened.append((name, chosen))
    return opened
