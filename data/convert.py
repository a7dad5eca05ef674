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
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from .batching.order import subset
from .errors import Rejected, UserError, exit_on_user_error
from .formats import files, idx, images, layouts, text
from .formats.lines import Lines
from .formats.shards import MANIFEST, SUFFIXES, expand_braces, write_shards

IMAGE_COLUMNS = ("file_name", "image", "image_path", "file_path", "file", "path")
TEXT_COLUMNS = ("caption", "text", "captions")
CAPTION_FILES = [f"{stem}.{suffix}" for stem in ("metadata", "captions") for suffix in ("csv", "tsv", "jsonl", "json")]


def skip(skipped: Counter[str], reason: str, detail: str) -> None:
    skipped[reason] += 1
    if skipped[reason] <= 3:
        print(f"skipped ({reason}): {detail}", file=sys.stderr)


def coco_pairs(url: str, folder: str = "") -> list[tuple[str, str]]:
    items = layouts.read_coco_captions(url, layouts.ImageFinder([folder]) if folder else None)
    return [(item.image, caption) for item in items for caption in item.answers]


def table_pairs(folder: str, table: str, image_column: str = "", text_column: str = "") -> list[tuple[str, str]]:
    columns = [image_column] if image_column else IMAGE_COLUMNS, [text_column] if text_column else TEXT_COLUMNS
    pairs = []
    for where, (name, value) in text.read_columns(table, *columns):
        captions = value if isinstance(value, list) else [value or ""]
        if not all(isinstance(field, str) for field in (name, *captions)):
            raise UserError(f"{where}: the file name and the caption must be text")
        name = name.replace("\\", "/")
        pairs += [(name if name.startswith("/") else files.join(folder, name), caption) for caption in captions]
    return pairs


def sidecar_pairs(folder: str) -> list[tuple[str, str]]:
    """Every image below the folder, with the text of the .txt file of the same name."""
    pairs = []
    names = files.names_in(folder)
    sidecars = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
    for name in names:
        if images.is_image_name(name):
            sidecar = sidecars.get(name.rpartition(".")[0]) or sidecars.get(name)
            pairs.append((files.join(folder, name), text.read_text(files.join(folder, sidecar)) if sidecar else ""))
        elif files.is_dir(files.join(folder, name)):
            pairs += sidecar_pairs(files.join(folder, name))
    return pairs


def caption_samples(pairs: Sequence[tuple[str, str]], skipped: Counter[str]) -> Iterator[dict[str, bytes]]:
    """One sample per pair, shuffled, since a batch draws on only a few shards. Images keep their bytes."""
    for url, caption in (pairs[i] for i in subset(len(pairs), 0)):
        if not caption.strip():
            skip(skipped, "no_caption", url)
        elif not files.exists(url):
            skip(skipped, "missing_image", url)
        else:
            try:
                content = images.read_encoded(url)
                images.decode(content)
            except Rejected as rejected:
                skip(skipped, rejected.reason, f"{url}: {rejected.detail}")
            else:
                extension = url.rpartition(".")[2].lower() if images.is_image_name(url) else "jpg"
                yield {extension: content, "txt": " ".join(caption.split()).encode(errors="replace")}


def mmc4_samples(urls: Sequence[str], folder: str, skipped: Counter[str]) -> Iterator[dict[str, bytes]]:
    """Embed each document's images, from `folder` or, as MMC4's downloader files them, `folder/<file's number>`."""
    for number, url in enumerate(urls):
        for where, document in text.read_records(url):
            needed = {"example": str, "image_map": dict} if "is_gpt" in document else {}
            for field, kind in (needed or {"text_list": list, "image_info": list, "similarity_matrix": list}).items():
                if not isinstance(document.get(field), kind):
                    raise UserError(f'{where}: no "{field}" {kind.__name__}; is this an MMC4 file?')
            for info in document.get("image_info", []):
                if not isinstance(info, dict) or not ("image_base64" in info or "image_name" in info):
                    raise UserError(f'{where}: an entry of "image_info" has no "image_name"')
                if "image_base64" in info:
                    continue
                if not folder:
                    raise UserError(f"{where}: the images are not embedded; give their folder with --images")
                name = files.basename(str(info["image_name"]))
                found = next(
                    filter(files.exists, [files.join(folder, name), files.join(folder, str(number), name)]), ""
                )
                try:
                    if not found:
                        raise Rejected("missing_image", f"{name} of {where}")
                    info["image_base64"] = base64.b64encode(images.read_encoded(found)).decode()
                except Rejected as rejected:  # the document stays, without that image
                    skip(skipped, rejected.reason, rejected.detail)
            yield {"json": json.dumps(document).encode()}


def text_samples(urls: Sequence[str], column: str, skipped: Counter[str]) -> Iterator[dict[str, bytes]]:
    for url in urls:
        for where, (value,) in text.read_columns(url, [column or "text"]):
            if isinstance(value, str) and value.strip():
                yield {"txt": value.encode(errors="replace")}
            else:
                skip(skipped, "no_text", where)


def read_samples(args: argparse.Namespace, skipped: Counter[str]) -> Iterator[dict[str, bytes]]:
    if args.format == "coco":
        return caption_samples(coco_pairs(args.source, args.images), skipped)
    if args.format == "folder":
        if not files.is_dir(args.source):
            raise UserError(f"{args.source} is not a folder")
        table = args.captions or next(filter(files.exists, (files.join(args.source, n) for n in CAPTION_FILES)), "")
        columns = args.image_column, args.text_column
        return caption_samples(
            table_pairs(args.source, table, *columns) if table else sidecar_pairs(args.source), skipped
        )
    if args.format == "mmc4":
        return mmc4_samples(expand_braces(args.source), args.images, skipped)
    if args.format == "idx":
        return idx.samples(args.source)
    return text_samples(expand_braces(args.source), args.text_column, skipped)


def write_all(
    read: Callable[[argparse.Namespace, Counter[str]], Iterator[dict[str, bytes]]], args: argparse.Namespace
) -> None:
    """Write what `read` yields to the shards of args.out, all or nothing, and say what it skipped."""
    if args.per_shard < 1:
        raise UserError("--per_shard must be at least 1")
    if any(name.endswith(SUFFIXES) for name in files.names_in(args.out)):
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
    summary = "".join(f"; skipped {n} ({reason})" for reason, n in sorted(skipped.items()))
    if not count:
        raise UserError(f"no usable samples in {args.source}{summary}")
    print(f"wrote {count} samples in {-(-count // args.per_shard)} shards to {args.out}{summary}")


def write_manifest(pattern: str, url: str) -> None:
    if not url.endswith(MANIFEST):
        raise UserError(f"a manifest is known by its name, which must end in {MANIFEST}")
    found = Lines([pattern], progress=True)
    found.write_manifest(url)
    print(f"listed {found.fingerprint()} in {url}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("format", choices=["coco", "folder", "mmc4", "text", "idx", "manifest"])
    parser.add_argument("source", help="the annotation file or folder; for mmc4 and text also a brace pattern")
    parser.add_argument("out", help="the folder or URL that gets the shards, or the manifest's file")
    parser.add_argument("--images", default="", help="coco, mmc4: the image folder (coco: default, beside the file)")
    parser.add_argument(
        "--captions", default="", help="folder: a CSV or JSON table (default: metadata.* or .txt files)"
    )
    parser.add_argument("--image_column", default="", help=f"folder: default, one of {', '.join(IMAGE_COLUMNS)}")
    parser.add_argument("--text_column", default="", help="folder, text: the column that holds the text")
    parser.add_argument("--per_shard", type=int, default=1000, help="samples in each shard")
    with exit_on_user_error():
        args = parser.parse_args(argv)
        if args.format == "manifest":
            write_manifest(args.source, args.out)
        else:
            write_all(read_samples, args)


if __name__ == "__main__":
    main()
