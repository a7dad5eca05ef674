"""Start-up time and memory at the usual size of data and at ten times that, and what fingerprints add to a start.

    .venv/bin/python tests/bench/scale.py [--share 0.01] [--model openai-community/gpt2] [--long_run]

In the first table each case runs in a fresh process, up to its first sample. Memory is the growth of its peak resident
size. The second table times a script's second start, from the command until it has restored its checkpoint.
--share scales every size, for a quick check. --long_run adds memory over ten times the steps.
"""

import argparse
import contextlib
import importlib
import io
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import compare  # noqa: F401 (it puts the repository on the path)

import common
from data import shapes
from data.batching.order import Order, generator
from data.formats import fingerprints, lines, shards, weights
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
    one = shards.Shards(str(folder / "one"), False).shards[0]
    row = {"size": one.size, "count": 10, "digest": one.digest}
    rows = (json.dumps({"url": f"{i:06d}.tar", **row}) + "\n" for i in range(count))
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
    source.fingerprint()
    first_sample(source, source.read)


def open_manifest(folder):
    open_shards(folder, "manifest.jsonl")


def open_images(folder):
    source = Folder(str(folder))
    source.fingerprint()
    first_sample(source, lambda shard, index: source.read(shard, index, 0))


def open_lines(folder):
    source = lines.Lines([str(folder / "rows.jsonl")], False)
    source.fingerprint()
    first_sample(source, source.record)


def open_rows(folder):
    Table(Source(str(folder / "rows.jsonl")), Encoder("unused", offline=True)).row(0)


def train(folder, steps):
    with contextlib.redirect_stdout(io.StringIO()):
        importlib.import_module("train_lora_gpt2").main(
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


def time_start(script, began, *flags):
    """Runs in a process of its own. Prints the seconds until the checkpoint is restored, and those in fingerprints."""
    spent = []

    def timed(function):
        def call(*args):
            start = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - start)
            return result

        return call

    def restore_and_end(*args):
        restore(*args)
        print(f"\n{time.time() - float(began)} {sum(spent)}", flush=True)
        os._exit(0)

    for owner, name in FINGERPRINTING:
        setattr(owner, name, timed(getattr(owner, name)))
    restore = common.Checkpointer.restore
    common.Checkpointer.restore = restore_and_end
    importlib.import_module(script).main(list(flags))


def second_start(name, script, flags):
    """A row of the second table."""
    with tempfile.TemporaryDirectory() as run:
        flags = [*flags.split(), "--out_dir", run, "--device", "cpu", "--warmup_steps", "0"]
        output_of(Path(common.__file__).with_name(f"{script}.py"), *flags, "--steps", "1")
        output = output_of(__file__, "time_start", script, time.time(), *flags, "--steps", "2")
    whole, part = map(float, output.splitlines()[-1].split())
    return f"| {name} | {whole:.1f} s | {part:.2f} s | {part / (whole - part):.1%} |"


def output_of(*command):
    return subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout


FINGERPRINTING = [
    (shards.Shard, "stored_summary"),
    (shards.Shards, "fingerprint"),
    (fingerprints, "of_files"),
    (weights, "fingerprint"),
]
CASES = {  # how to make and to open the data, its usual size, and what MAE's second start is given of it
    "Shards in a manifest": (make_shards, open_manifest, 10_000, "{}/manifest.jsonl"),
    "Shards in a folder": (make_shards, open_shards, 1_000, "{}"),
    "Images in a folder": (make_images, open_images, 100_000, "{}"),
    "Records in a line file": (make_rows, open_lines, 100_000, ""),
    "LoRA's rows": (make_rows, open_rows, 42_000, ""),
}
MAE = "--preset small --global_batch 2 --batch_size 2 --data_path"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--long_run", action="store_true")
    args = parser.parse_args()

    second_starts = []
    print("| Data | Count | First start | Later starts |\n|---|---|---|---|")
    for name, (make, work, usual, data_path) in CASES.items():
        for factor in (1, 10):
            count = round(factor * usual * args.share)
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
                os.environ["NANORECIPES_CACHE"] = cache
                make(Path(folder), count)
                times = [in_a_new_process(work, Path(folder)) for _ in range(2)]
                if data_path and factor == 10:
                    flags = f"{MAE} {data_path.format(folder)}"
                    second_starts.append(second_start(f"MAE: {count:,} {name.lower()}", "train_mae_ipu", flags))
            print(f"| {name} | {count:,} | {' | '.join(times)} |", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        del os.environ["NANORECIPES_CACHE"]
        make_rows(Path(folder), 100)
        flags = f"--model_card {args.model} --lora_dim 4 --train_data {folder}/rows.jsonl --global_batch 1"
        second_starts.append(second_start(f"LoRA: {args.model}", "train_lora_gpt2", flags))
        print("\n| Run | Second start | Of that, fingerprints | They add |\n|---|---|---|---|")
        print(*second_starts, "", sep="\n", flush=True)
        for usual in (200, 2000) if args.long_run else ():
            steps = max(1, round(usual * args.share))
            print(f"LoRA's demo, {steps} updates: {in_a_new_process(train, folder, steps)}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["time_start"]:
        time_start(*sys.argv[2:])
    else:
        main()
