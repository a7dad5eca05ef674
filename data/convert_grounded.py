"""Convert grounded captions and conversations to the shards of `train_flamingo.py --arch grounded`.

python -m data.convert_grounded coco     coco/annotations/captions_train2017.json shards/coco [--objects]
python -m data.convert_grounded grit     grit.jsonl shards/grit --images grit_images/
python -m data.convert_grounded refcoco  'refcoco+/refs(unc).p' shards/refcoco --images coco/ --splits train
python -m data.convert_grounded llava    llava_instruct_150k.json shards/llava --images coco/
python -m data.convert_grounded pyd      'covlm/{000..099}.tar' shards/covlm
"""

from __future__ import annotations

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from . import boxes
from .batching.order import subset
from .convert import skip, write_all
from .errors import Rejected, UserError, exit_on_user_error
from .formats import files, images, layouts, pickles, text, weights
from .formats.shards import Shards
from .grounded import evals as pointing

Samples = Iterator[dict[str, bytes]]
OTHER_NAMES = {  # what captions call COCO's categories, besides their names
    "person": "man men woman women people boy girl child children kid guy lady player skier surfer skateboarder",
    "airplane": "plane jet",
    "bicycle": "bike",
    "cat": "kitten",
    "cell phone": "phone cellphone",
    "couch": "sofa",
    "cow": "cattle",
    "dining table": "table",
    "dog": "puppy",
    "donut": "doughnut",
    "fire hydrant": "hydrant",
    "refrigerator": "fridge",
    "sports ball": "ball",
    "tennis racket": "racket racquet",
    "tv": "television",
}


def sample(image: str | bytes | None, caption: str, stated: dict[str, Any]) -> dict[str, bytes]:
    content = images.read_encoded(image) if isinstance(image, str) else image
    extension = image.rpartition(".")[2].lower() if isinstance(image, str) and images.is_image_name(image) else "jpg"
    members = {extension: content, "txt": caption.encode(errors="replace"), "json": json.dumps(stated).encode()}
    return {name: value for name, value in members.items() if value}


def expression_samples(url: str, expression: str, corners: list[Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """An expression in the two forms in which RefCOCO's evaluation asks for it."""
    opening, following = pointing.expression_forms(expression)
    forms = [(opening, 0), (f"There is{following}", len("There is "))]
    return [
        (url, form, {"phrases": [{"span": [start, len(form)], "boxes": corners}]}) for form, start in forms if opening
    ]


def named_objects(caption: str, objects: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Where a caption first names each category, as a whole word. The long span takes in an article before it."""
    phrases = []
    for name, corners in objects.items():
        names = "|".join(map(re.escape, [name, *OTHER_NAMES.get(name, "").split()]))
        found = re.search(
            rf"\b(?:(?:{'|'.join(pointing.ARTICLES)}) (?:\w+ )?)?\b((?:{names})(?:e?s)?)\b", caption, re.I
        )
        phrases += [{"span": found.span(1), "long_span": found.span(), "boxes": corners}] if found else []
    return phrases


def _finder(args: argparse.Namespace) -> layouts.ImageFinder:
    return layouts.ImageFinder([args.images]) if args.images else layouts.ImageFinder.beside(args.source)


def _shuffled(found: Sequence[tuple[Any, str, dict[str, Any]]], skipped: Counter[str]) -> Samples:
    for number in subset(len(found), 0):
        try:
            yield sample(*found[number])
        except Rejected as rejected:
            skip(skipped, rejected.reason, rejected.detail)


def coco(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    folder, _, name = args.source.rpartition("/")
    instances = args.annotations or files.join(folder or ".", name.replace("captions", "instances"))
    finder, found = _finder(args), []
    everything = layouts.read_coco_objects(instances, finder)
    for item in layouts.read_coco_captions(args.source, finder):
        objects: dict[str, list[Any]] = {}
        for category, box, size in sorted(everything.get(item.image, []), key=lambda o: -o[1][2] * o[1][3]):
            objects.setdefault(category, []).append(boxes.to_corners(box, *size))
        found += [(item.image, caption, {"phrases": named_objects(caption, objects)}) for caption in item.answers]
        for category, corners in objects.items() if args.objects else []:
            found += expression_samples(item.image, category, corners)
    return _shuffled(found, skipped)


def refcoco(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    finder, found = _finder(args), []
    for ref in layouts.read_expressions(args.source, args.annotations):
        for sentence in ref["sentences"] if not args.splits or ref["split"] in args.splits else []:
            corners = [boxes.to_corners(ref["bbox"], ref["width"], ref["height"])]
            found += expression_samples(finder.find(ref["file_name"], args.source), sentence, corners)
    return _shuffled(found, skipped)


def grit_phrases(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A noun chunk's long span is the referring expression that starts with it."""
    longer = {int(span[0]): [int(span[0]), int(span[1])] for span in row.get("ref_exps") or []}
    return [
        {
            "span": [int(start), int(end)],
            "boxes": [box],
            "scores": [score],
            "long_span": longer.get(int(start), [int(start), int(end)]),
        }
        for start, end, *box, score in row["noun_chunks"]
    ]


def grit(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    """Rows whose images are named after their key, or the shards that img2dataset wrote with their columns."""
    rows: Iterator[tuple[str, Any, Any]]
    if args.source.endswith((".json", ".jsonl")):
        known = {name.rpartition(".")[0]: url for name, url in _finder(args).by_name.items()}
        rows = ((where, row, known.get(str(row.get("key")))) for where, row in text.read_records(args.source))
    else:
        rows = ((name, json.loads(m.get("json", b"{}")), images.among(m)) for name, m in _members(args.source, skipped))
    for where, row, image in rows:
        try:
            caption, phrases = row["caption"], grit_phrases(row)
        except (KeyError, TypeError, ValueError):
            raise UserError(f'{where}: expected GRIT\'s "caption" and "noun_chunks"') from None
        if image is None:
            skip(skipped, "missing_image", where)
        else:
            yield sample(image, caption, {"phrases": phrases})


def llava(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    finder, found = _finder(args), []
    for where, row in text.read_records(args.source):
        turns = layouts.table(row, where, "conversations", {"from": str, "value": str})
        turns = [{"from": turn["from"], "value": turn["value"].replace("<image>", "").strip()} for turn in turns]
        try:
            found.append((finder.find(row["image"], where) if row.get("image") else None, "", {"conversations": turns}))
        except UserError as error:
            skip(skipped, "missing_image", str(error))
    return _shuffled(found, skipped)


def _members(pattern: str, skipped: Counter[str]) -> Iterator[tuple[str, dict[str, bytes]]]:
    shards = Shards(pattern)
    for shard, index in ((shard, index) for shard, count in enumerate(shards.counts) for index in range(count)):
        try:
            name, members = shards.read(shard, index)
            images.among(members)
            yield name, members
        except Rejected as rejected:
            skip(skipped, rejected.reason, rejected.detail)


def detected_phrases(
    logits: np.ndarray, centred: np.ndarray, offsets: Sequence[tuple[int, int]]
) -> list[dict[str, Any]]:
    """From Grounding DINO's score for each box and word piece. A phrase is the adjacent pieces that score over 0.25."""
    phrases: dict[tuple[int, int], dict[str, Any]] = {}
    for row, (x, y, w, h) in sorted(zip(logits, centred.tolist()), key=lambda pair: -pair[0].max()):
        pieces = [i for i in np.flatnonzero(row > 0.25).tolist() if i < len(offsets) and offsets[i][1] > offsets[i][0]]
        if row.max() > 0.35 and pieces and pieces[-1] - pieces[0] == len(pieces) - 1:
            span = offsets[pieces[0]][0], offsets[pieces[-1]][1]
            phrase = phrases.setdefault(span, {"span": span, "boxes": [], "scores": []})
            phrase["boxes"].append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
            phrase["scores"].append(float(row.max()))
    return list(phrases.values())


def pyd(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    from transformers import AutoTokenizer

    with weights.loading(args.tokenizer):
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    for name, members in _members(args.source, skipped):
        try:
            caption = text.decode(members["txt"])
            logits, centred = (pickles.array(members[f"{part}.pyd"]) for part in ("logits", "boxes"))
            phrases = detected_phrases(
                logits, centred, tokenizer(caption, return_offsets_mapping=True)["offset_mapping"]
            )
        except (KeyError, ValueError, UserError) as error:
            skip(skipped, "bad_sample", f"{name}: {error}")
        else:
            yield sample(images.among(members), caption, {"phrases": phrases})


FORMATS = {read.__name__: read for read in (coco, grit, refcoco, llava, pyd)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("format", choices=list(FORMATS))
    parser.add_argument("source", help="the annotation file; for pyd and grit also shards")
    parser.add_argument("out", help="the folder or URL that gets the shards")
    parser.add_argument(
        "--annotations", default="", help="coco, refcoco: the instances file (default: beside the source)"
    )
    parser.add_argument("--images", default="", help="where the images are (default: beside the source)")
    parser.add_argument("--objects", action="store_true", help="coco: also ask for each category by its name alone")
    parser.add_argument("--splits", nargs="*", default=[], help="refcoco: keep only these")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased", help="pyd: the detector's")
    parser.add_argument("--per_shard", type=int, default=1000, help="samples in each shard")
    args = parser.parse_args(argv)
    with exit_on_user_error():
        write_all(FORMATS[args.format], args)


if __name__ == "__main__":
    main()
