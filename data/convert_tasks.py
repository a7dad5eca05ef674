"""Convert official data sets to the files that train_xvlm.py reads, which are laid out as the original X-VLM's.

python -m data.convert_tasks images   coco/annotations/captions_train2017.json  pretrain/images.jsonl
python -m data.convert_tasks regions  coco/annotations/instances_train2017.json pretrain/regions.jsonl
python -m data.convert_tasks pairs    coco/annotations/captions_train2017.json  finetune/train.json
python -m data.convert_tasks gallery  coco/annotations/captions_val2017.json    finetune/val.json
python -m data.convert_tasks vqa      questions.json finetune/vqa.json --annotations annotations.json --images coco/
python -m data.convert_tasks answers  annotations.json finetune/answer_list.json
python -m data.convert_tasks refcoco  'refcoco+/refs(unc).p' finetune/refs.json --images coco/ --splits val testA
python -m data.convert_tasks objects  coco/annotations/instances_val2017.json   finetune/objects.json
python -m data.convert_tasks nlvr2    nlvr2/data/dev.json finetune/nlvr_dev.json --images nlvr2/images
"""

from __future__ import annotations

import argparse
import base64
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .boxes import Box
from .convert import (
    fitted_expressions,
    fitted_objects,
    image_finder,
    require_image,
    run_converter,
    shuffled,
    skipping,
    with_skipped,
)
from .errors import UserError
from .formats import files, images, layouts, text

Entries = Iterator[dict[str, Any]]
ANSWERS = 3128  # the length of the original's list of VQA answers

# ---------------------------------------------------------------------------------------------------------------------
# Pre-training: JSON Lines, with each image inside its record


def _captioned(args: argparse.Namespace, usual_split: str) -> list[layouts.Item]:
    return layouts.read_coco_captions(args.source, image_finder(args), getattr(args, "splits", ()), usual_split)


def image_records(args: argparse.Namespace, skipped: Counter[str]) -> Entries:
    """Each of COCO's images with its captions."""
    items = _captioned(args, "train")
    records = [(item.image, {"caption": item.answers}) for item in items]
    return _with_images(records, skipped)


def region_records(args: argparse.Namespace, skipped: Counter[str]) -> Entries:
    """Each of COCO's images with its boxes. A box's caption is the name of its category."""
    records = []
    for url, in_image in fitted_objects(args.source, image_finder(args), args, skipped).items():
        regions = [{"bb": thing.box, "caption": thing.category} for thing in in_image]
        if regions:
            records.append((url, {"elems": regions}))
    return _with_images(records, skipped)


def _with_images(records: Sequence[tuple[str, dict[str, Any]]], skipped: Counter[str]) -> Entries:
    """From pairs of an image's URL and its record: the records, shuffled, each with its image as base64."""
    for url, record in shuffled(records):
        with skipping(skipped):
            content = images.read_encoded(require_image(url))
            yield {"binary": base64.b64encode(content).decode(), **record}


# ---------------------------------------------------------------------------------------------------------------------
# Downstream tasks: a JSON list, with the images' paths


def gallery(args: argparse.Namespace, _: Counter[str]) -> Entries:
    """For evaluation: each of COCO's images with the list of its captions."""
    for item in _captioned(args, "val"):
        yield {"image": item.image, "caption": item.answers, "image_id": item.id}


def pairs(args: argparse.Namespace, skipped: Counter[str]) -> Entries:
    """For training: each of COCO's captions with its image."""
    for item in _captioned(args, "train"):
        for caption in item.answers:
            yield {"image": item.image, "caption": caption, "image_id": item.id}


def vqa(args: argparse.Namespace, _: Counter[str]) -> Entries:
    for item in layouts.read_vqa(args.source, args.annotations, image_finder(args)):
        entry: dict[str, Any] = {
            "image": item.image,
            "question": item.question,
            "question_id": item.id,
            "dataset": "vqa",
        }
        if item.answers:
            entry["answer"] = item.answers
        yield entry


def answers(args: argparse.Namespace, _: Counter[str]) -> Iterator[str]:
    """VQA's most common answers, among which the model chooses."""
    counts: Counter[str] = Counter()
    for given in layouts.read_vqa_answers(args.source).values():
        counts.update(given)
    return (answer for answer, _ in counts.most_common(ANSWERS))


def refcoco(args: argparse.Namespace, _: Counter[str]) -> Entries:
    """Each entry's "dets" are the boxes of all expressions about its image: true boxes, not a detector's."""
    chosen, in_their_images = fitted_expressions(args, skipped=_)
    candidates: dict[str, list[Box]] = {}
    for ref in in_their_images:
        in_image = candidates.setdefault(ref["url"], [])
        if ref["bbox"] not in in_image:
            in_image.append(ref["bbox"])

    for ref in chosen:
        truth = {field: ref[field] for field in ("ref_id", "bbox", "height", "width", "split")}
        for sentence in ref["sentences"]:
            yield {"image": ref["url"], "text": sentence, **truth, "dets": candidates[ref["url"]]}


def objects(args: argparse.Namespace, _: Counter[str]) -> Entries:
    """Like refcoco, from COCO's boxes. The expressions are the names of the categories that an image has just once."""
    for url, in_image in fitted_objects(args.source, image_finder(args), args, skipped=_).items():
        counts = Counter(thing.category for thing in in_image)
        candidates = [thing.box for thing in in_image]
        for category, box, (width, height) in in_image:
            if counts[category] == 1:
                truth = {"bbox": box, "width": width, "height": height}
                yield {"image": url, "text": category, **truth, "dets": candidates}


def nlvr2(args: argparse.Namespace, skipped: Counter[str]) -> Entries:
    """Statements about two images. It also reads the first NLVR, whose one drawn picture then stands for both."""
    folder = args.images or files.join(os.path.dirname(args.source) or ".", "images")
    split, _, _ = files.basename(args.source).partition(".")
    absent = 0
    for where, row in text.read_records(args.source):
        sentence = text.pick(row, ["sentence"], where)
        label = text.pick(row, ["label"], where)
        identifier = text.pick(row, ["identifier"], where)
        directory = str(row.get("directory", ""))
        if "structured_rep" in row:  # the first NLVR
            left = right = files.join(folder, directory, f"{split}-{identifier}-0.png")
        else:
            pair_name = re.sub(r"-\d+$", "", str(identifier))  # the last number tells a pair's statements apart
            subfolders = [name for name in (split, directory) if name]
            left = files.join(folder, *subfolders, f"{pair_name}-img0.png")
            right = files.join(folder, *subfolders, f"{pair_name}-img1.png")
        if not (files.exists(left) and files.exists(right)):
            absent += 1
        yield {"images": [left, right], "sentence": sentence, "label": str(label).capitalize()}
    if absent:
        print(f"warning: the images of {absent} entries are not in {folder}")


# ---------------------------------------------------------------------------------------------------------------------
# The command

FORMATS: dict[str, Callable[[argparse.Namespace, Counter[str]], Iterator[Any]]] = {
    "images": image_records,
    "regions": region_records,
    "pairs": pairs,
    "gallery": gallery,
    "vqa": vqa,
    "answers": answers,
    "refcoco": refcoco,
    "objects": objects,
    "nlvr2": nlvr2,
}


def _written_path(url: str, root: str) -> str:
    """An image's path as it is written: relative to `root`, or absolute if there is no root."""
    if files.is_local(url):
        return os.path.relpath(url, root) if root else os.path.abspath(url)
    return url.removeprefix(root.rstrip("/") + "/") if root else url


def _as_line(entry: dict[str, Any] | str, root: str) -> bytes:
    if isinstance(entry, dict) and "image" in entry:
        entry["image"] = _written_path(require_image(entry["image"]), root)
    if isinstance(entry, dict) and "images" in entry:
        entry["images"] = [_written_path(url, root) for url in entry["images"]]
    return json.dumps(entry).encode() + b"\n"


def convert(args: argparse.Namespace) -> None:
    """Write one entry a line: as JSON Lines for pre-training, and otherwise as a JSON list."""
    read = FORMATS[args.format]
    is_list = args.format not in ("images", "regions")
    skipped: Counter[str] = Counter()
    count = 0
    if files.exists(args.out):
        raise UserError(f"{args.out} already exists; delete it or choose another name")
    with files.create(args.out) as file:
        for entry in read(args, skipped):
            with skipping(skipped):
                line = _as_line(entry, args.image_root)
                opening = b"," if count else b"["
                file.write(opening + line if is_list else line)
                count += 1
        if not count:
            raise UserError(with_skipped(f"no usable entries in {args.source}", skipped))
        if is_list:
            file.write(b"]\n")
    print(with_skipped(f"wrote {count} entries to {args.out}", skipped))


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", choices=list(FORMATS))
    add("source", help="the official file")
    add("out", help="the file or URL to write")
    add("--annotations", default="", help="vqa, refcoco: the answers, or instances.json (default: beside the refs)")
    add("--images", default="", help="the folder of images (default: beside the source)")
    add("--image_root", default="", help="write image paths relative to this folder (default: absolute paths)")
    add("--splits", nargs="*", default=[], help="refcoco, images, pairs, gallery: the splits to keep")
    add("--stretched", action="store_true", help="regions, refcoco, objects: the images were resized out of shape")


def main(argv: Sequence[str] | None = None) -> None:
    run_converter(__doc__, _add_arguments, convert, argv)


if __name__ == "__main__":
    main()
