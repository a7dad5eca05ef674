"""Files read in place: samples a second beside the same data as shards, and start-up and memory at ten times the rows.

    .venv/bin/python tests/bench/reading.py [--share 0.01] [--photos FOLDER]

The first table times what a loader's worker does for a captioned image: find it, read it, decode it and crop it. The
formats take turns, and the page cache is warm. --photos takes real pictures in place of drawn ones. In the second table
each start runs in a fresh process, up to its summary, fingerprint and first sample. Memory is the growth of its peak
resident size. --share scales every size, for a quick check.
"""

import argparse
import contextlib
import csv
import io
import itertools
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from data import convert, shapes
from data.batching import sources
from data.batching.order import Order, generator
from data.formats import images, indexes
from data.formats.records import Wanted
from data.formats.shards import Shards

TEXT = Wanted({"prompt": ["prompt"], "completion": ["completion"]}, key=["prompt"])
PNG = shapes.Scene.draw(generator(0)).png()
LINKS = 50_000  # to one file, which can have only so many


def open_data(path, wanted, val_fraction=0.0):
    cfg = SimpleNamespace(train_data=str(path), val_data="", val_split="", val_fraction=val_fraction, image_root="")
    return sources.open_data(cfg, wanted, lambda work: work())


def write_csv(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(itertools.chain([header], rows))


# ---------------------------------------------------------------------------------------------------------------------
# Samples a second


def photographs(count, folder):
    """JPEG files. Drawn ones get noise, so that they are as large as photographs and as slow to decode."""
    if folder:
        paths = sorted(path for path in Path(folder).rglob("*") if images.is_image_name(path.name))
        return [path.read_bytes() for path in paths[:count]]
    found = []
    for number in range(count):
        rng = generator(number)
        scene = np.asarray(images.decode(shapes.Scene.draw(rng).png()).resize((320, 240)))
        buffer = io.BytesIO()
        Image.fromarray((scene * 0.9 + rng.randint(0, 25, scene.shape)).astype(np.uint8)).save(buffer, "JPEG")
        found.append(buffer.getvalue())
    return found


def write_formats(folder, contents):
    import pyarrow.parquet

    (folder / "photos").mkdir()
    rows = [(f"photos/{number:06d}.jpg", f"the picture with the number {number}") for number in range(len(contents))]
    for (name, caption), content in zip(rows, contents):
        (folder / name).write_bytes(content)
        (folder / name).with_suffix(".txt").write_text(caption)
    write_csv(folder / "table.csv", ["image", "caption"], rows)
    columns = {"image": contents, "caption": [caption for _, caption in rows]}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "bytes.parquet")
    with contextlib.redirect_stdout(io.StringIO()):
        convert.main(["folder", str(folder / "photos"), str(folder / "shards")])


def loader_of_shards(path):
    shards = Shards(str(path), progress=False)
    order = Order(shards.counts, seed=0)

    def load(position):
        _, members = shards.read(*order.locate(position))
        return images.centre_square(images.decode(images.among(members)), 224), members["txt"].decode()

    return load


def loader_in_place(path):
    source = open_data(path, sources.CAPTIONED).train
    order = Order(source.counts, seed=0)

    def load(position):
        record = source[order.locate(position)[1]]
        return images.centre_square(record.image(), 224), record.caption

    return load


def throughput(folder, count, photos, rounds):
    contents = photographs(count, photos)
    write_formats(folder, contents)
    loaders = {
        "Shards": loader_of_shards(folder / "shards"),
        "A folder with .txt captions": loader_in_place(folder / "photos"),
        "A CSV of paths": loader_in_place(folder / "table.csv"),
        "Parquet with the images inside": loader_in_place(folder / "bytes.parquet"),
    }
    epochs = [
        {text: int(pixels.sum()) for pixels, text in map(load, range(len(contents)))} for load in loaders.values()
    ]
    assert all(epoch == epochs[0] for epoch in epochs), "the formats give different samples"

    rates = {name: [] for name in loaders}
    for _, (name, load) in itertools.product(range(rounds), loaders.items()):
        began = time.perf_counter()
        for position in range(len(contents)):
            load(position)
        rates[name].append(len(contents) / (time.perf_counter() - began))
    print("| Data | Samples a second, one core | Of the shards' |\n|---|---|---|")
    for name, own in rates.items():
        share = statistics.median(rate / theirs for rate, theirs in zip(own, rates["Shards"]))
        print(f"| {name} | {statistics.median(own):,.0f} | {share:.0%} |")


# ---------------------------------------------------------------------------------------------------------------------
# Start-up and memory


def make_rows(folder, count):
    rows = ((f"What comes after the number {number}?", f"It is {number + 1}.") for number in range(count))
    write_csv(folder / "rows.csv", ["prompt", "completion"], rows)
    return folder / "rows.csv", TEXT


def make_images(folder, count):
    names = [folder / "images" / f"class {number % 100}" / f"{number:08d}.png" for number in range(count)]
    for number, name in enumerate(names):
        name.parent.mkdir(parents=True, exist_ok=True)
        if number % LINKS:
            os.link(names[number - number % LINKS], name)
        else:
            name.write_bytes(PNG)
    return folder / "images", sources.LABELLED


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def start(path, wanted):
    before = peak_bytes()
    began = time.perf_counter()
    source = open_data(path, wanted, val_fraction=0.0 if "image" in wanted.roles else 0.1).train
    source.fingerprint()
    source[Order(source.counts, seed=0).locate(0)[1]]
    return time.perf_counter() - began, (peak_bytes() - before) / 1e6


def start_afresh(path, wanted):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(start, path, wanted).result()


def growth(folder, count):
    print("\n| Data | Records | Index | First start | Its memory | Later starts | Their memory |\n" + "|---" * 7 + "|")
    cases = {"A CSV of prompts, a tenth held out": make_rows, "A folder of 100 classes": make_images}
    for (name, make), size in itertools.product(cases.items(), (count // 10, count)):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            path, wanted = make(Path(own), size)
            starts = [start_afresh(path, wanted) for _ in range(2)]
        figures = " | ".join(f"{seconds:.1f} s | {megabytes:.0f} MB" for seconds, megabytes in starts)
        print(f"| {name} | {size:,} | {size * indexes.ENTRY.itemsize / 1e6:.1f} MB | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--share", type=float, default=1.0, help="of the usual sizes")
    parser.add_argument("--photos", default="", help="a folder of real pictures")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NANORECIPES_CACHE"] = f"{scratch}/cache"
        throughput(Path(scratch), max(50, round(1000 * args.share)), args.photos, args.rounds)
        growth(Path(scratch), max(1000, round(1_000_000 * args.share)))


if __name__ == "__main__":
    main()
