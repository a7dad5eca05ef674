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
from typing import Any, NamedTuple

import numpy as np

from . import boxes
from .boxes import Box
from .convert import (
    fitted_expressions,
    fitted_objects,
    image_extension,
    image_finder,
    require_image,
    run_converter,
    shuffled,
    skip,
    skipping,
    write_all,
)
from .errors import Rejected, UserError, first_line
from .formats import conversations, files, frames, images, layouts, pickles, text, weights
from .formats.annotations import as_text, name_unused
from .formats.captions import Embedded, Spool
from .formats.shards import Members, Shards
from .grounded.phrases import OTHER_NAMES as OTHER_NAMES
from .grounded.phrases import Phrase as Phrase
from .grounded.phrases import corners_by_category, expression_texts, named_objects

Samples = Iterator[Members]

BOX_THRESHOLD = 0.35  # a detected box is kept if one word piece scores above this
PIECE_THRESHOLD = 0.25  # its phrase is made of the word pieces that score above this

# ---------------------------------------------------------------------------------------------------------------------
# Samples


class _Draft(NamedTuple):
    """A sample whose image has not been read yet."""

    url: str | Embedded | None
    caption: str
    stated: dict[str, Any]


def sample(image: str | bytes | None, caption: str, stated: dict[str, Any]) -> Members:
    """`image` is a URL or a file's content, and `stated` becomes the JSON member. Empty members are left out."""
    members = {}
    if isinstance(image, str):
        members[image_extension(image)] = images.read_encoded(require_image(image))
    elif image:
        members["jpg"] = image
    members["txt"] = caption.encode(errors="replace")
    members["json"] = json.dumps(stated).encode()
    return {extension: content for extension, content in members.items() if content}


def _shuffled_samples(drafts: Sequence[_Draft], skipped: Counter[str]) -> Samples:
    for draft in shuffled(drafts):
        with skipping(skipped):
            image = draft.url.read() if isinstance(draft.url, Embedded) else draft.url
            yield sample(image, draft.caption, draft.stated)


def _read_shards(pattern: str, skipped: Counter[str]) -> Iterator[tuple[str, bytes, Members]]:
    """For each sample that has an image: its name for messages, its image, and all of its members."""
    shards = Shards(pattern)
    for shard, count in enumerate(shards.counts):
        for index in range(count):
            with skipping(skipped):
                name, members = shards.read(shard, index)
                yield name, images.among(members), members


# ---------------------------------------------------------------------------------------------------------------------
# COCO and RefCOCO


def expression_samples(url: str, expression: str, corners: list[Box]) -> list[_Draft]:
    return [_Draft(url, caption, {"phrases": [phrase]}) for caption, phrase in expression_texts(expression, corners)]


def coco(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    """COCO's captions, in which the names of the image's categories get their boxes."""
    folder, _, name = args.source.rpartition("/")
    instances = args.annotations or files.join(folder or ".", name.replace("captions", "instances"))
    finder = image_finder(args)
    items = layouts.read_coco_captions(args.source, finder, getattr(args, "splits", ()), usual_split="train")
    objects_in = fitted_objects(instances, finder, args, skipped)
    if not any(item.image in objects_in for item in items):
        raise UserError(f"{instances} has no box in any image of {args.source}; are the two of one split?")
    drafts = []
    for item in items:
        if objects_in.get(item.image) == []:  # it was skipped
            continue
        objects = corners_by_category(objects_in.get(item.image, []))
        for caption in item.answers:
            drafts.append(_Draft(item.image, caption, {"phrases": named_objects(caption, objects)}))
        if args.objects:
            for category, corners in objects.items():
                drafts += expression_samples(item.image, category, corners)
    return _shuffled_samples(drafts, skipped)


def refcoco(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    chosen, _ = fitted_expressions(args, skipped)
    drafts = []
    for ref in chosen:
        corners = boxes.to_corners(ref["bbox"], ref["width"], ref["height"])
        for sentence in ref["sentences"]:
            drafts += expression_samples(ref["url"], sentence, [corners])
    return _shuffled_samples(drafts, skipped)


# ---------------------------------------------------------------------------------------------------------------------
# GRIT and LLaVA


def grit_phrases(row: dict[str, Any]) -> list[Phrase]:
    """A phrase for each noun chunk. Its long span is the referring expression that starts with it, if there is one."""
    expression_ends = {}  # by where the expression starts
    for start, end, *_ in row.get("ref_exps") or []:
        expression_ends[int(start)] = int(end)

    phrases = []
    for start, end, *corners, score in row["noun_chunks"]:
        start = int(start)  # GRIT stores every number as a float
        end = int(end)
        long_span = [start, expression_ends.get(start, end)]
        phrases.append({"span": [start, end], "boxes": [corners], "scores": [score], "long_span": long_span})
    return phrases


def _grit_rows(args: argparse.Namespace, skipped: Counter[str]) -> Iterator[tuple[str, Any, str | bytes]]:
    """For each row: where it stands, its columns, and its image's URL or content."""
    if re.search(r"\.(jsonl?|parquet)(\.gz|\.zip)?$", args.source.lower()):
        finder = image_finder(args)
        for where, row in text.read_records(args.source):
            yield where, row, finder.find(str(row.get("key")), args.source)
        return
    for where, image, members in _read_shards(args.source, skipped):
        try:
            row = json.loads(members.get("json", b"{}"))
        except (ValueError, RecursionError) as error:
            skip(skipped, "bad_json", f"{where}: {first_line(error)}")
        else:
            yield where, row, image


def _fit_grit(
    phrases: list[Phrase], row: dict[str, Any], image: str | bytes, where: str, fitter: frames.Fitter
) -> None:
    """GRIT's boxes are shares of the image, so they outlast any resizing, but no turning, padding or cropping."""
    header = images.header(image)
    downloaded = frames.stated_size(row, "original_")  # img2dataset's note of the size before its own resizing
    try:
        frame = frames.frame_of(header, downloaded or frames.stated_size(row), where)
    except Rejected as rejected:
        if downloaded and not fitter.stretched:
            raise Rejected(rejected.reason, f"{rejected.detail}; download with --resize_mode keep_ratio") from None
        fitter.warn(where, "has an image of another shape than is stated; its boxes are wrong if that was cropped")
        return
    for phrase in phrases:
        phrase["boxes"] = [boxes.upright(corners, frame.orientation) for corners in phrase["boxes"]]


def grit(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    """From rows whose images are named after their key, or from the shards that img2dataset made of those rows."""
    fitter = frames.Fitter(getattr(args, "stretched", False))
    for where, row, image in _grit_rows(args, skipped):
        try:
            caption = as_text(row["caption"], where)
            phrases = grit_phrases(row)
            if not all(len(phrase["boxes"][0]) == 4 and boxes.is_box(phrase["boxes"][0]) for phrase in phrases):
                raise ValueError
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
            raise UserError(f'{where}: expected GRIT\'s "caption" and "noun_chunks"') from None
        with skipping(skipped):
            if not caption.strip():
                raise Rejected("no_caption", where)
            members = sample(image, caption, {})  # first, since it refuses a missing or oversized image
            _fit_grit(phrases, row, image, where, fitter)
            yield {**members, "json": json.dumps({"phrases": phrases}).encode()}


def llava(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    """LLaVA's conversations or chat messages, with one image or none."""
    finder = image_finder(args)
    spool = Spool()
    drafts = []
    unused: set[str] = set()
    for where, row in text.read_records(args.source):
        talk = conversations.read(row, where)
        unused.update(talk.unused)
        with skipping(skipped):
            if len(talk.images) > 1:
                raise Rejected("several_images", f"{where} has {len(talk.images)} images, and the model sees one")
            if not talk.images and (talk.shows_image or "video" in talk.unused):
                raise Rejected("missing_image", f'{where} is about a picture, but has no "image"')
            if not any(turn["from"] == "gpt" and turn["value"] for turn in talk.turns):
                raise Rejected("no_answer", where)
            image = talk.images[0] if talk.images else None
            if isinstance(image, bytes):
                image = spool.add(image, where)
            elif image:
                image = require_image(finder.find(image, args.source))
            drafts.append(_Draft(image, "", {"conversations": talk.turns}))
    name_unused(args.source, unused)
    return _shuffled_samples(drafts, skipped)


# ---------------------------------------------------------------------------------------------------------------------
# The original CoVLM's shards, which hold Grounding DINO's output as pickles


class _Detection(NamedTuple):
    scores: np.ndarray  # one for each word piece
    centred: Box


def detected_phrases(logits: np.ndarray, centred: np.ndarray, offsets: Sequence[tuple[int, int]]) -> list[Phrase]:
    """`logits` has a score for each box and word piece, and `offsets` has each piece's span in the caption."""
    detections = [_Detection(scores, box) for scores, box in zip(logits, centred.tolist())]
    detections.sort(key=lambda detection: -detection.scores.max())
    phrases: dict[tuple[int, int], Phrase] = {}
    for scores, (x, y, w, h) in detections:
        span = _detected_span(scores, offsets)
        if span and scores.max() > BOX_THRESHOLD:
            phrase = phrases.setdefault(span, {"span": span, "boxes": [], "scores": []})
            phrase["boxes"].append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
            phrase["scores"].append(float(scores.max()))
    return list(phrases.values())


def _detected_span(scores: np.ndarray, offsets: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """The characters that one box stands for. None unless the word pieces that score well are adjacent."""
    pieces = []
    for piece in np.flatnonzero(scores[: len(offsets)] > PIECE_THRESHOLD).tolist():
        start, end = offsets[piece]
        if start < end:  # a special token has no characters
            pieces.append(piece)
    if not pieces or pieces[-1] - pieces[0] != len(pieces) - 1:
        return None
    start, _ = offsets[pieces[0]]
    _, end = offsets[pieces[-1]]
    return start, end


def pyd(args: argparse.Namespace, skipped: Counter[str]) -> Samples:
    from transformers import AutoTokenizer

    with weights.loading(args.tokenizer):
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    for name, image, members in _read_shards(args.source, skipped):
        try:
            caption = text.decode(members["txt"])
            logits = pickles.array(members["logits.pyd"])
            centred = pickles.array(members["boxes.pyd"])
            offsets = tokenizer(caption, return_offsets_mapping=True)["offset_mapping"]
            phrases = detected_phrases(logits, centred, offsets)
        except (KeyError, ValueError, UserError) as error:
            skip(skipped, "bad_sample", f"{name}: {error}")
            continue
        yield sample(image, caption, {"phrases": phrases})


# ---------------------------------------------------------------------------------------------------------------------
# The command

FORMATS = {"coco": coco, "grit": grit, "refcoco": refcoco, "llava": llava, "pyd": pyd}


def _convert(args: argparse.Namespace) -> None:
    write_all(FORMATS[args.format], args)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", choices=list(FORMATS))
    add("source", help="the annotation file; for pyd the shards, and for grit either")
    add("out", help="the folder or URL that gets the shards")
    add("--annotations", default="", help="coco, refcoco: the instances file (default: beside the source)")
    add("--images", default="", help="the folder of images (default: beside the source)")
    add("--objects", action="store_true", help="coco: also write samples that ask for a category by its name alone")
    add("--splits", nargs="*", default=[], help="coco, refcoco: the splits to keep")
    add("--stretched", action="store_true", help="coco, refcoco, grit: the images were resized out of shape")
    add("--tokenizer", default="google-bert/bert-base-uncased", help="pyd: the tokenizer that the detector used")
    add("--per_shard", type=int, default=1000, help="samples in each shard")


def main(argv: Sequence[str] | None = None) -> None:
    run_converter(__doc__, _add_arguments, _convert, argv)


if __name__ == "__main__":
    main()
