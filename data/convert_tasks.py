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
from collections.abc import Iterator, Sequence
from typing import Any

from .batching.order import subset
from .convert import skip
from .errors import Rejected, UserError, exit_on_user_error
from .formats import files, images, layouts, text

Entries = Iterator[dict[str, Any]]
ANSWERS = 3128  # as many as the original's list has


def _finder(args: argparse.Namespace) -> layouts.ImageFinder:
    return layouts.ImageFinder([args.images]) if args.images else layouts.ImageFinder.beside(args.source)


def _embedded(records: Sequence[tuple[str, dict[str, Any]]], skipped: Counter[str]) -> Entries:
    """Shuffled, since a batch draws on only a few files."""
    for url, record in (records[i] for i in subset(len(records), 0)):
        try:
            yield {"binary": base64.b64encode(images.read_encoded(url)).decode(), **record}
        except Rejected as rejected:
            skip(skipped, rejected.reason, rejected.detail)


def image_records(args: argparse.Namespace, skipped: Counter[str]) -> Entries:
    items = layouts.read_coco_captions(args.source, _finder(args))
    return _embedded([(item.image, {"caption": item.answers}) for item in items], skipped)


def region_records(args: argparse.Namespace, skipped: Counter[str]) -> Entries:
    found = layouts.read_coco_objects(args.source, _finder(args))
    records = [
        (url, {"elems": [{"bb": box, "caption": name} for name, box, _ in objects]}) for url, objects in found.items()
    ]
    return _embedded(records, skipped)


def objects(args: argparse.Namespace, _: Counter[str]) -> Entries:
    """As expressions, the names of the categories that an image has just once."""
    for url, found in layouts.read_coco_objects(args.source, _finder(args)).items():
        counts, dets = Counter(name for name, *_ in found), [box for _, box, _ in found]
        for name, box, (width, height) in found:
            if counts[name] == 1:
                yield {"image": url, "text": name, "bbox": box, "width": width, "height": height, "dets": dets}


def gallery(args: argparse.Namespace, _: Counter[str]) -> Entries:
    for item in layouts.read_coco_captions(args.source, _finder(args)):
        yield {"image": item.image, "caption": item.answers, "image_id": item.id}


def pairs(args: argparse.Namespace, skipped: Counter[str]) -> Entries:
    return ({**entry, "caption": caption} for entry in gallery(args, skipped) for caption in entry["caption"])


def vqa(args: argparse.Namespace, _: Counter[str]) -> Entries:
    for item in layouts.read_vqa(args.source, args.annotations, _finder(args)):
        entry = {"image": item.image, "question": item.question, "question_id": item.id, "dataset": "vqa"}
        yield {**entry, "answer": item.answers} if item.answers else entry


def answers(args: argparse.Namespace, _: Counter[str]) -> Iterator[str]:
    counts = Counter(answer for given in layouts.read_vqa_answers(args.source).values() for answer in given)
    return (answer for answer, _ in counts.most_common(ANSWERS))


def refcoco(args: argparse.Namespace, _: Counter[str]) -> Entries:
    """Each entry's "dets" are the boxes of all expressions about its image: true boxes, not a detector's."""
    finder, refs = _finder(args), layouts.read_expressions(args.source, args.annotations)
    candidates: dict[str, list[Any]] = {}
    for ref in refs:
        known = candidates.setdefault(ref["file_name"], [])
        known += [ref["bbox"]] if ref["bbox"] not in known else []
    for ref in refs:
        truth = {field: ref[field] for field in ("ref_id", "bbox", "height", "width", "split")}
        for sentence in ref["sentences"] if not args.splits or ref["split"] in args.splits else []:
            image = finder.find(ref["file_name"], args.source)
            yield {"image": image, "text": sentence, **truth, "dets": candidates[ref["file_name"]]}


def nlvr2(args: argparse.Namespace, skipped: Counter[str]) -> Entries:
    """The first NLVR has one drawn picture for each statement; it stands for both."""
    folder = args.images or files.join(os.path.dirname(args.source) or ".", "images")
    absent = 0
    for where, row in text.read_records(args.source):
        sentence, label, name = (text.pick(row, [field], where) for field in ("sentence", "label", "identifier"))
        split, directory = files.basename(args.source).split(".")[0], str(row.get("directory", ""))
        if "structured_rep" in row:
            urls = [files.join(folder, directory, f"{split}-{name}-0.png")] * 2
        else:
            stem = re.sub(r"-\d+$", "", str(name))
            urls = [files.join(folder, *filter(None, [split, directory]), f"{stem}-img{i}.png") for i in range(2)]
        absent += not files.exists(urls[0])
        yield {"images": urls, "sentence": sentence, "label": str(label).capitalize()}
    if absent:
        print(f"warning: the images of {absent} entries are not in {folder}")


FORMATS: dict[str, Any] = {"images": image_records, "regions": region_records}
FORMATS.update({read.__name__: read for read in (pairs, gallery, vqa, answers, refcoco, objects, nlvr2)})


def _relative(entry: Any, root: str) -> Any:
    def path(url: str) -> str:
        if not files.is_local(url):
            return url.removeprefix(root.rstrip("/") + "/") if root else url
        return os.path.relpath(url, root) if root else os.path.abspath(url)

    if isinstance(entry, dict) and "binary" not in entry:
        entry.update(
            {"image": path(entry["image"])} if "image" in entry else {"images": list(map(path, entry["images"]))}
        )
    return entry


def convert(args: argparse.Namespace) -> None:
    skipped: Counter[str] = Counter()
    is_lines, count = args.format in ("images", "regions"), 0
    with files.create(args.out) as file:
        for count, entry in enumerate(FORMATS[args.format](args, skipped), 1):
            before = "" if is_lines else "[" if count == 1 else ","
            file.write(f"{before}{json.dumps(_relative(entry, args.image_root))}\n".encode())
        if not count:
            raise UserError(f"no usable entries in {args.source}")
        file.write(b"" if is_lines else b"]\n")
    print(f"wrote {count} entries to {args.out}" + "".join(f"; skipped {n} ({why})" for why, n in skipped.items()))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("format", choices=list(FORMATS))
    parser.add_argument("source", help="the official file")
    parser.add_argument("out", help="the file or URL to write")
    parser.add_argument(
        "--annotations", default="", help="vqa: the answers; refcoco: default, instances.json beside it"
    )
    parser.add_argument("--images", default="", help="where the images are (default: beside the official file)")
    parser.add_argument("--image_root", default="", help="write image paths relative to this (default: absolute ones)")
    parser.add_argument("--splits", nargs="*", default=[], help="refcoco: keep only these")
    with exit_on_user_error():
        convert(parser.parse_args(argv))


if __name__ == "__main__":
    main()
