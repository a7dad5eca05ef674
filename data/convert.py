"""Convert captions, documents, text and labelled images to tar shards.

python -m data.convert coco    coco/annotations/captions_train2017.json shards/train
python -m data.convert folder  photos/ shards/photos [--captions photos/metadata.csv]
python -m data.convert mmc4    docs_shard_0.jsonl shards/mmc4 --images mmc4_images/
python -m data.convert text    corpus.jsonl shards/text
python -m data.convert idx     fashion-mnist/train-images-idx3-ubyte.gz shards/fashion/train
python -m data.convert manifest 's3://bucket/laion/{00000..99999}.tar' s3://bucket/laion/manifest.jsonl
"""

from __future__ import annotations

import argparse
import base64
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Dict, TypeVar

from .batching.order import subset
from .boxes import Box
from .console import say
from .errors import Rejected, UserError, exit_on_user_error
from .formats import captions, files, frames, idx, images, layouts, tables, text
from .formats.annotations import as_text, of_splits
from .formats.captions import Embedded, FolderReader, Pair
from .formats.finder import Missing
from .formats.lines import Lines
from .formats.shards import MANIFEST, Members, expand_braces, holds_shards, write_shards

T = TypeVar("T")
Ref = Dict[str, Any]  # one of RefCOCO's objects

IMAGE_COLUMNS = captions.IMAGE_COLUMNS
TEXT_COLUMNS = captions.TEXT_COLUMNS
CAPTION_FILES = captions.CAPTION_FILES

# ---------------------------------------------------------------------------------------------------------------------
# What this converter shares with convert_tasks.py and convert_grounded.py


def run_converter(
    description: str,
    add_arguments: Callable[[argparse.ArgumentParser], None],
    convert: Callable[[argparse.Namespace], None],
    argv: Sequence[str] | None,
) -> None:
    """The `main` of every converter. A flag whose help starts with formats, as in `coco, mmc4: `, is for those only."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add_arguments(parser)
    args = parser.parse_args(argv)
    with exit_on_user_error():
        for action in parser._actions:
            formats, colon, _ = (action.help or "").partition(": ")
            is_for_others = colon and re.fullmatch(r"\w+(, \w+)*", formats) and args.format not in formats.split(", ")
            if is_for_others and getattr(args, action.dest) != action.default:
                say(f"warning: --{action.dest} has no effect on {args.format}; it is for {formats}")
        convert(args)


def skip(skipped: Counter[str], reason: str, detail: str) -> None:
    """Count a sample that is left out. The first three of each reason are named."""
    skipped[reason] += 1
    if skipped[reason] <= 3:
        print(f"skipped ({reason}): {detail}", file=sys.stderr)


def with_skipped(message: str, skipped: Counter[str]) -> str:
    """A converter's last line, as in `wrote 9 entries to a.json; skipped 2 (too_large)`."""
    counts = [f"skipped {count} ({reason})" for reason, count in sorted(skipped.items())]
    return "; ".join([message, *counts])


def shuffled(items: Sequence[T]) -> list[T]:
    """In a fixed random order. A batch draws on only a few files, so each file must be a fair mix."""
    return [items[number] for number in subset(len(items), 0)]


def image_finder(args: argparse.Namespace) -> layouts.ImageFinder:
    """Looks in --images or, without that flag, beside the source file. `require_image` notices what it lacks."""
    if args.images:
        return layouts.ImageFinder([args.images], may_lack=True)
    return layouts.ImageFinder.beside(args.source, may_lack=True)


def require_image(url: str) -> str:
    if isinstance(url, Missing):
        folder, name = os.path.split(url)
        raise Rejected("missing_image", f"an annotation names {name}, which is not in {folder}")
    return url


@contextmanager
def skipping(skipped: Counter[str]) -> Iterator[None]:
    """Around the work on one sample: if it is rejected, it is counted and left out."""
    try:
        yield
    except Rejected as rejected:
        skip(skipped, rejected.reason, rejected.detail)


class BoxFitter(frames.Fitter):
    """Brings annotated boxes to the pixels of their image as training will see it."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(getattr(args, "stretched", False))

    def fit(self, url: str, stated: Any, box: Box) -> tuple[Box, tuple[int, int]]:
        """The box, and the image's real size."""
        try:
            frame = self.frame(require_image(url), stated)
        except Rejected as rejected:
            advice = "; if it was stretched and not cropped, add --stretched" * (rejected.reason == "wrong_size")
            raise Rejected(rejected.reason, rejected.detail + advice) from None
        self.check_inside(frame.box(box), frame.size, url)
        return frame.box(box), frame.size


def fitted_objects(
    url: str, finder: layouts.ImageFinder, args: argparse.Namespace, skipped: Counter[str]
) -> dict[str, list[layouts.CocoObject]]:
    """`read_coco_objects`, in the pixels of the images as they are. An image that is skipped has an empty list."""
    fitter = BoxFitter(args)
    objects_in: dict[str, list[layouts.CocoObject]] = {}
    for image, things in layouts.read_coco_objects(url, finder).items():
        objects_in[image] = []
        with skipping(skipped):
            objects_in[image] = [layouts.CocoObject(name, *fitter.fit(image, size, box)) for name, box, size in things]
    return objects_in


def fitted_expressions(args: argparse.Namespace, skipped: Counter[str]) -> tuple[list[Ref], list[Ref]]:
    """RefCOCO's objects of --splits, and all objects in their images. Each has its "url", and the box in its pixels."""
    finder = image_finder(args)
    fitter = BoxFitter(args)
    refs = layouts.read_expressions(args.source, args.annotations)
    chosen = of_splits([(str(ref["split"]), ref) for ref in refs], args.source, args.splits)
    names = {ref["file_name"] for ref in chosen}
    fitted = []
    for ref in refs:
        if ref["file_name"] in names:
            with skipping(skipped):
                url = finder.find(ref["file_name"], args.source)
                box, (width, height) = fitter.fit(url, frames.stated_size(ref), ref["bbox"])
                ref.update(url=url, bbox=box, width=width, height=height)
                fitted.append(ref)
    return [ref for ref in chosen if "url" in ref], fitted


def image_extension(url: str) -> str:
    """The extension under which an image goes into a shard. Readers tell the format by content, so a guess will do."""
    return files.extension(url) if images.is_image_name(url) else "jpg"


def write_all(read: Callable[[argparse.Namespace, Counter[str]], Iterator[Members]], args: argparse.Namespace) -> None:
    """Write what `read` yields to the shards of args.out, all or nothing, and say what it skipped."""
    if args.per_shard < 1:
        raise UserError("--per_shard must be at least 1")
    if holds_shards(args.out):
        raise UserError(f"{args.out} already holds shards; delete them or choose another folder")
    if args.images and not files.is_dir(args.images):
        raise UserError(f"{args.images} is not a folder")

    skipped: Counter[str] = Counter()
    count = write_shards(read(args, skipped), args.out, args.per_shard)
    if not count:
        raise UserError(with_skipped(f"no usable samples in {args.source}", skipped))
    shards = math.ceil(count / args.per_shard)
    print(with_skipped(f"wrote {count} samples in {shards} shards to {args.out}", skipped))


# ---------------------------------------------------------------------------------------------------------------------
# Captions. A pair is an image and one of its captions.


def coco_pairs(url: str, folder: str = "", splits: Sequence[str] = ()) -> list[tuple[str, str]]:
    finder = layouts.ImageFinder([folder], may_lack=True) if folder else layouts.ImageFinder.beside(url, may_lack=True)
    pairs = []
    for item in layouts.read_coco_captions(url, finder, splits, usual_split="train"):
        pairs += [(item.image, caption) for caption in item.answers]
    return pairs


def table_pairs(folder: str, table: str, image_column: str = "", text_column: str = "") -> list[Pair]:
    """From a table whose rows have an image's path in `folder`, and a caption or a list of captions."""
    return FolderReader(image_column, text_column).pairs(folder, table)


def sidecar_pairs(folder: str) -> list[Pair]:
    """Every image below the folder. The caption of cat.jpg is in cat.jpg.txt or cat.txt, or else it is empty."""
    return FolderReader(finds_tables=False).pairs(folder)


def _folder_pairs(args: argparse.Namespace) -> list[Pair]:
    reader = FolderReader(args.image_column, args.text_column, getattr(args, "splits", ()))
    if files.is_dir(args.source):
        return reader.pairs(args.source, args.captions)
    if args.captions or not files.exists(args.source):
        raise UserError(f"{args.source} is not a folder")
    return reader.pairs(os.path.dirname(args.source) or ".", args.source)


def caption_samples(pairs: Sequence[Pair], skipped: Counter[str]) -> Iterator[Members]:
    """One sample for each pair, shuffled. Images keep their bytes."""
    for image, caption in shuffled(pairs):
        with skipping(skipped):
            yield _caption_sample(image, caption)


def _caption_sample(image: str | Embedded, caption: str) -> Members:
    name = image.where if isinstance(image, Embedded) else image
    if not caption.strip():
        raise Rejected("no_caption", name)
    if isinstance(image, Embedded):
        content = image.read()
    else:
        content = images.read_encoded(require_image(image if files.exists(image) else Missing(image)))
    with images.naming(name):
        images.decode(content)  # only to see that it can be decoded
    one_line = " ".join(caption.split())
    return {image_extension(name): content, "txt": one_line.encode(errors="replace")}


# ---------------------------------------------------------------------------------------------------------------------
# Documents and plain text


def mmc4_samples(urls: Sequence[str], folder: str, skipped: Counter[str]) -> Iterator[Members]:
    """MMC4's documents, with their images embedded. A document stays even if some of its images are skipped.

    The images are in `folder` or, as MMC4's downloader files them, in `folder/<the file's place among urls>`.
    """
    for file_number, url in enumerate(urls):
        for where, document in text.read_records(url):
            _check_mmc4(document, where)
            for image_info in document.get("image_info", []):
                with skipping(skipped):
                    _embed_image(image_info, folder, file_number, where)
            yield {"json": json.dumps(document).encode()}


def _check_mmc4(document: dict[str, Any], where: str) -> None:
    needed: dict[str, type]
    if "is_gpt" in document:  # one of OpenFlamingo's ChatGPT sequences
        needed = {"example": str, "image_map": dict}
    else:
        needed = {"text_list": list, "image_info": list, "similarity_matrix": list}
    for field, kind in needed.items():
        if not isinstance(document.get(field), kind):
            raise UserError(f'{where}: no "{field}" {kind.__name__}; is this an MMC4 file?')


def _embed_image(image_info: Any, folder: str, file_number: int, where: str) -> None:
    """Give an entry of a document's "image_info" its "image_base64", unless it has one."""
    if not isinstance(image_info, dict) or not ("image_base64" in image_info or "image_name" in image_info):
        raise UserError(f'{where}: an entry of "image_info" has no "image_name"')
    if "image_base64" in image_info:
        return
    if not folder:
        raise UserError(f"{where}: the images are not embedded; give their folder with --images")
    name = files.basename(str(image_info["image_name"]).replace("\\", "/"))
    url = files.first_existing([files.join(folder, str(file_number), name), files.join(folder, name)])
    if not url:
        raise Rejected("missing_image", f"{name} of {where}")
    image_info["image_base64"] = base64.b64encode(images.read_encoded(url)).decode()


def text_samples(urls: Sequence[str], column: str, skipped: Counter[str]) -> Iterator[Members]:
    names = [column or "text"]
    for url in urls:
        for where, row in tables.read(url, names):
            content = as_text(tables.pick(row, names, where), where)
            tables.unused(row, where, names)
            if content.strip():
                yield {"txt": content.encode()}
            else:
                skip(skipped, "no_text", where)


# ---------------------------------------------------------------------------------------------------------------------
# The command


def read_samples(args: argparse.Namespace, skipped: Counter[str]) -> Iterator[Members]:
    if args.format == "coco":
        return caption_samples(coco_pairs(args.source, args.images, getattr(args, "splits", ())), skipped)
    if args.format == "folder":
        return caption_samples(_folder_pairs(args), skipped)
    if args.format == "mmc4":
        return mmc4_samples(expand_braces(args.source), args.images, skipped)
    if args.format == "idx":
        return idx.samples(args.source)
    return text_samples(expand_braces(args.source), args.text_column, skipped)


def write_manifest(pattern: str, url: str) -> None:
    if not url.endswith(MANIFEST):
        raise UserError(f"a manifest is known by its name, which must end in {MANIFEST}")
    if files.exists(url) and not re.match(r'\{"url": .*"size": .*"count": ', text.start_of(url)):
        raise UserError(f"{url} exists and is no manifest of shards; delete it or choose another name")
    listed = Lines([pattern], progress=True)  # it takes tar shards as well as files of lines
    listed.write_manifest(url)
    print(f"listed {listed.fingerprint()} in {url}")


def _convert(args: argparse.Namespace) -> None:
    if args.format == "manifest":
        write_manifest(args.source, args.out)
    else:
        write_all(read_samples, args)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", choices=["coco", "folder", "mmc4", "text", "idx", "manifest"])
    add("source", help="the annotation file or folder; for mmc4, text and manifest also a brace pattern")
    add("out", help="the folder or URL that gets the shards, or the manifest's file")
    add("--images", default="", help="coco, mmc4: the folder of images (default for coco: beside the source)")
    add("--captions", default="", help="folder: a table of captions (default: metadata.*, captions.* or .txt files)")
    add("--image_column", default="", help=f"folder: the column of file names (default: {', '.join(IMAGE_COLUMNS)})")
    add("--text_column", default="", help="folder, text: the column that holds the text")
    add("--splits", nargs="*", default=[], help="coco, folder: the splits to keep, such as train or val test")
    add("--per_shard", type=int, default=1000, help="coco, folder, mmc4, text, idx: samples in each shard")


def main(argv: Sequence[str] | None = None) -> None:
    run_converter(__doc__, _add_arguments, _convert, argv)


if __name__ == "__main__":
    main()
