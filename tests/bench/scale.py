"""Start-up time and memory at the usual size of data, and at ten times that; and memory over ten times the steps.

    .venv/bin/python tests/bench/scale.py

Each case runs in a fresh process, up to its first sample. Memory is the growth of its peak resident size.
"""

import contextlib
import io
import json
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path

import compare  # noqa: F401 (it puts the repository on the path)

import train_lora_gpt2
from data import shapes
from data.batching.order import Order, generator
from data.formats import lines, shards
from data.lora.batches import Encoder, Table
from data.lora.samples import Source
from data.mae.samples import Folder

PNG = shapes.Scene.draw(generator(0)).png()


def copies(file, names):
    """Hard links, from a new original every so often, since a file can have only so many."""
    for number, name in enumerate(names):
        if number % 50_000:
            os.link(file, name)
        else:
            name.write_bytes(file.read_bytes())
            file = name


def make_shards(folder, count):
    shards.write_shards([{"png": PNG}] * 10, str(folder / "one"), 10)
    copies(folder / "one" / "00000.tar", (folder / f"{i:06d}.tar" for i in range(count)))
    size = (folder / "000000.tar").stat().st_size
    rows = (json.dumps({"url": f"{i:06d}.tar", "size": size, "count": 10}) + "\n" for i in range(count))
    (folder / "manifest.jsonl").write_text("".join(rows))


def make_images(folder, count):
    for label in range(100):
        (folder / str(label)).mkdir()
    (folder / "png").write_bytes(PNG)
    copies(folder / "png", (folder / str(i % 100) / f"{i:08d}.png" for i in range(count)))


def make_rows(folder, count):
    rows = (json.dumps({"context": [1 + i % 500] * 28, "completion": [2] * 25}) + "\n" for i in range(count))
    (folder / "rows.jsonl").write_text("".join(rows))


def first_sample(source, read):
    return read(*Order(source.counts, 0).locate(0))


def open_shards(folder, name=""):
    source = shards.Shards(str(folder / name), False)
    first_sample(source, source.read)


def open_manifest(folder):
    open_shards(folder, "manifest.jsonl")


def open_images(folder):
    source = Folder(str(folder))
    first_sample(source, lambda shard, index: source.read(shard, index, 0))


def open_lines(folder):
    source = lines.Lines([str(folder / "rows.jsonl")], False)
    first_sample(source, source.record)


def open_rows(folder):
    Table(Source(str(folder / "rows.jsonl")), Encoder("unused")).row(0)


def train(folder, steps):
    with contextlib.redirect_stdout(io.StringIO()):
        train_lora_gpt2.main(
            f"--preset demo --steps {steps} --log_every 1 --global_batch 4 --out_dir {folder}/{steps}".split()
        )


def kilobytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(work, *args):
    before, start = kilobytes("VmRSS"), time.perf_counter()
    work(*args)
    return f"{time.perf_counter() - start:.1f} s, {(kilobytes('VmHWM') - before) / 1024:.0f} MiB"


def in_a_new_process(work, *args):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measured, (work, *args))


CASES = {
    "Shards in a manifest": (make_shards, open_manifest, 10_000),
    "Shards in a folder": (make_shards, open_shards, 1_000),
    "Images in a folder": (make_images, open_images, 100_000),
    "Records in a line file": (make_rows, open_lines, 100_000),
    "LoRA's rows": (make_rows, open_rows, 42_000),
}


def main():
    print("| Data | Count | First start | Later starts |\n|---|---|---|---|")
    for name, (make, work, usual) in CASES.items():
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
                os.environ["NANORECIPES_CACHE"] = cache
                make(Path(folder), count)
                times = [in_a_new_process(work, Path(folder)) for _ in range(2)]
            print(f"| {name} | {count:,} | {' | '.join(times)} |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        del os.environ["NANORECIPES_CACHE"]
        for steps in (200, 2000):
            print(f"LoRA's demo, {steps} updates: {in_a_new_process(train, folder, steps)}")


if __name__ == "__main__":
    main()
