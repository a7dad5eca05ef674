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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Dict, TypeVar

from .batching.order import subset
from .boxes import Box
from .console import say
from .errors import Rejected, UserError, exit_on_user_error, some
from .formats import captions, files, frames, idx, images, layouts, records, text
from .formats.annotations import as_text, of_splits
from .formats.captions import Embedded, Pair, Spool
from .formats.finder import Missing
from .formats.lines import Lines
from .formats.reader import Reader
from .formats.shards import MANIFEST, Members, expand_braces, holds_shards, write_shards

T = TypeVar("T")
Ref = Dict[str, Any]  # one of RefCOCO's objects

IMAGE_COLUMNS = records.IMAGE
TEXT_COLUMNS = records.CAPTION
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
    say(with_skipped(f"wrote {count} samples in {shards} shards to {args.out}", skipped))


# ---------------------------------------------------------------------------------------------------------------------
# Captions. A pair is an image and one of its captions.


def coco_pairs(url: str, folder: str = "", splits: Sequence[str] = ()) -> list[tuple[str, str]]:
    finder = layouts.ImageFinder([folder], may_lack=True) if folder else layouts.ImageFinder.beside(url, may_lack=True)
    pairs = []
    for item in layouts.read_coco_captions(url, finder, splits, usual_split="train"):
        pairs += [(item.image, caption) for caption in item.answers]
    return pairs


def _caption_reader(image_column: str = "", text_column: str = "", image_root: str = "") -> Reader:
    columns = {
        "image": [image_column] if image_column else IMAGE_COLUMNS,
        "caption": [text_column] if text_column else TEXT_COLUMNS,
    }
    return Reader(records.Wanted(columns), image_root, flags=["image_column", "text_column"], folder_end="")


def _pairs(reader: Reader, found: Iterable[records.Record], url: str, splits: Sequence[str] = ()) -> list[Pair]:
    """Those that lack their image or caption come too, and are counted when they are skipped."""
    spool = Spool()
    pairs: list[tuple[str, Pair]] = []
    for record in found:
        if len(record.images) > 1:
            raise UserError(f"{record.where}: expected one image, found {len(record.images)}")
        image = record.images[0] if record.images else Missing(f"{record.where}/(no name)")
        image = spool.add(image, record.where) if isinstance(image, bytes) else image
        pairs += [(record.split, (image, caption)) for caption in record.captions or [""]]
    return of_splits(pairs, url, splits, reader.usual_split)


def table_pairs(folder: str, table: str, image_column: str = "", text_column: str = "") -> list[Pair]:
    """From a table whose rows have an image's path in `folder`, and a caption or a list of captions."""
    reader = _caption_reader(image_column, text_column, folder)
    return _pairs(reader, reader.file(table, names_unlisted=True), table)


def sidecar_pairs(folder: str) -> list[Pair]:
    """Every image below the folder. The caption of cat.jpg is in cat.jpg.txt or cat.txt, or else it is empty."""
    reader = _caption_reader()
    reader.finds_tables = False
    return _pairs(reader, reader.read(folder), folder)


def _folder_pairs(args: argparse.Namespace) -> list[Pair]:
    if not files.is_dir(args.source) and (args.captions or not files.exists(args.source)):
        raise UserError(f"{args.source} is not a folder")
    reader = _caption_reader(args.image_column, args.text_column, args.source if args.captions else "")
    found = reader.file(args.captions, names_unlisted=True) if args.captions else reader.read(args.source)
    return _pairs(reader, found, args.captions or args.source, getattr(args, "splits", ()))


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
        require_image(image)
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
    absent = [url for url in urls if not files.exists(url)]  # MMC4 itself lacks a few of its numbers
    if len(absent) == len(urls):
        raise UserError(f"{urls[0]} does not exist" + ", nor does any other file of its pattern" * (len(urls) > 1))
    if absent:
        say(f"warning: {len(absent)} of the pattern's {len(urls)} files do not exist: {some(absent)}")
        skipped["missing_file"] += len(absent)
    for file_number, url in enumerate(urls):
        if url in absent:
            continue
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
    reader = Reader(records.Wanted({"text": [column or "text"]}), flags=["text_column"])
    for url in urls:
        for record in reader.file(url):
            if record.error:
                skip(skipped, "no_text", record.where)
            else:
                yield {"txt": as_text(record.values["text"], record.where).encode()}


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
    say(f"listed {listed.fingerprint()} in {url}")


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
