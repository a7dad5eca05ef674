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
import itertools
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from .batching.order import subset
from .errors import Rejected, UserError, exit_on_user_error
from .formats import files, idx, images, layouts, text
from .formats.lines import Lines
from .formats.shards import MANIFEST, Members, expand_braces, holds_shards, write_shards

T = TypeVar("T")

IMAGE_COLUMNS = ("file_name", "image", "image_path", "file_path", "file", "path")
TEXT_COLUMNS = ("caption", "text", "captions")
CAPTION_FILES = [  # tables that a folder of images may hold; the first that is there is used
    f"{stem}.{suffix}" for stem, suffix in itertools.product(["metadata", "captions"], ["csv", "tsv", "jsonl", "json"])
]

# ---------------------------------------------------------------------------------------------------------------------
# What this converter shares with convert_tasks.py and convert_grounded.py


def run_converter(
    description: str,
    add_arguments: Callable[[argparse.ArgumentParser], None],
    convert: Callable[[argparse.Namespace], None],
    argv: Sequence[str] | None,
) -> None:
    """The `main` of every converter."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add_arguments(parser)
    args = parser.parse_args(argv)
    with exit_on_user_error():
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
    """Looks in --images or, without that flag, beside the source file."""
    if args.images:
        return layouts.ImageFinder([args.images])
    return layouts.ImageFinder.beside(args.source)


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
    try:
        count = write_shards(read(args, skipped), args.out, args.per_shard)
    except BaseException:  # half a data set would pass for a whole one
        for name in files.names_in(args.out):
            if name.endswith(".tar"):
                files.remove(files.join(args.out, name))
        raise
    if not count:
        raise UserError(with_skipped(f"no usable samples in {args.source}", skipped))
    shards = math.ceil(count / args.per_shard)
    print(with_skipped(f"wrote {count} samples in {shards} shards to {args.out}", skipped))


# ---------------------------------------------------------------------------------------------------------------------
# Captions. A pair is an image's URL and one of its captions.


def coco_pairs(url: str, folder: str = "") -> list[tuple[str, str]]:
    finder = layouts.ImageFinder([folder]) if folder else None
    pairs = []
    for item in layouts.read_coco_captions(url, finder):
        pairs += [(item.image, caption) for caption in item.answers]
    return pairs


def table_pairs(folder: str, table: str, image_column: str = "", text_column: str = "") -> list[tuple[str, str]]:
    """From a table whose rows have an image's path in `folder`, and a caption or a list of captions."""
    image_columns = [image_column] if image_column else IMAGE_COLUMNS
    text_columns = [text_column] if text_column else TEXT_COLUMNS
    pairs = []
    for where, (name, value) in text.read_columns(table, image_columns, text_columns):
        captions = value if isinstance(value, list) else [value or ""]
        if not all(isinstance(field, str) for field in (name, *captions)):
            raise UserError(f"{where}: the file name and the caption must be text")
        path = name.replace("\\", "/")  # the table may come from Windows
        url = path if path.startswith("/") else files.join(folder, path)
        pairs += [(url, caption) for caption in captions]
    return pairs


def sidecar_pairs(folder: str) -> list[tuple[str, str]]:
    """Every image below the folder. The caption of cat.jpg is in cat.txt or cat.jpg.txt, or else it is empty."""
    names = files.names_in(folder)
    sidecars = {files.stem(name): name for name in names if name.lower().endswith(".txt")}
    pairs = []
    for name in names:
        url = files.join(folder, name)
        if images.is_image_name(name):
            sidecar = sidecars.get(files.stem(name)) or sidecars.get(name)
            caption = text.read_text(files.join(folder, sidecar)) if sidecar else ""
            pairs.append((url, caption))
        elif files.is_dir(url):
            pairs += sidecar_pairs(url)
    return pairs


def _folder_pairs(args: argparse.Namespace) -> list[tuple[str, str]]:
    folder = args.source
    if not files.is_dir(folder):
        raise UserError(f"{folder} is not a folder")
    table = args.captions or files.first_existing(files.join(folder, name) for name in CAPTION_FILES)
    if table:
        return table_pairs(folder, table, args.image_column, args.text_column)
    return sidecar_pairs(folder)


def caption_samples(pairs: Sequence[tuple[str, str]], skipped: Counter[str]) -> Iterator[Members]:
    """One sample for each pair, shuffled. Images keep their bytes."""
    for url, caption in shuffled(pairs):
        if not caption.strip():
            skip(skipped, "no_caption", url)
            continue
        if not files.exists(url):
            skip(skipped, "missing_image", url)
            continue
        try:
            content = images.read_encoded(url)
            images.decode(content)  # only to see that it can be decoded
        except Rejected as rejected:
            skip(skipped, rejected.reason, f"{url}: {rejected.detail}")
            continue
        one_line = " ".join(caption.split())
        yield {image_extension(url): content, "txt": one_line.encode(errors="replace")}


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
                try:
                    _embed_image(image_info, folder, file_number, where)
                except Rejected as rejected:
                    skip(skipped, rejected.reason, rejected.detail)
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
    name = files.basename(str(image_info["image_name"]))
    url = files.first_existing([files.join(folder, name), files.join(folder, str(file_number), name)])
    if not url:
        raise Rejected("missing_image", f"{name} of {where}")
    image_info["image_base64"] = base64.b64encode(images.read_encoded(url)).decode()


def text_samples(urls: Sequence[str], column: str, skipped: Counter[str]) -> Iterator[Members]:
    for url in urls:
        for where, (value,) in text.read_columns(url, [column or "text"]):
            if isinstance(value, str) and value.strip():
                yield {"txt": value.encode(errors="replace")}
            else:
                skip(skipped, "no_text", where)


# ---------------------------------------------------------------------------------------------------------------------
# The command


def read_samples(args: argparse.Namespace, skipped: Counter[str]) -> Iterator[Members]:
    if args.format == "coco":
        return caption_samples(coco_pairs(args.source, args.images), skipped)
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
    add("--captions", default="", help="folder: a CSV or JSON table (default: metadata.*, captions.* or .txt files)")
    add("--image_column", default="", help=f"folder: the column of file names (default: {', '.join(IMAGE_COLUMNS)})")
    add("--text_column", default="", help="folder, text: the column that holds the text")
    add("--per_shard", type=int, default=1000, help="samples in each shard")


def main(argv: Sequence[str] | None = None) -> None:
    run_converter(__doc__, _add_arguments, _convert, argv)


if __name__ == "__main__":
    main()
