"""What only a GPU can show, besides speed: which language models need fp32, what the loader feeds, and several ranks.

    .venv/bin/python tests/bench/probes.py --device cuda [--lm FOLDER ...] [--laion_shards PATTERN]

Language models are taken from the hub's cache; those that are not in it are listed as not run.
"""

import argparse
import io
import json
import re
import shutil
import tarfile
import tempfile
from pathlib import Path
from statistics import mean, median

import compare  # noqa: F401 (it puts the repository on the path)
import numpy as np
import tables
import torch
from harness import RECIPES, demo, rows
from PIL import Image

import train_flamingo as flamingo

FLAMINGO = RECIPES["flamingo"]
ONE_UPDATE = ["--steps=1", "--val_laion_shards=", "--val_mmc4_shards=", "--eval_captions="]


def is_at_hand(name):
    from huggingface_hub import try_to_load_from_cache

    return Path(name).is_dir() or isinstance(try_to_load_from_cache(name, "config.json"), str)


def precision_rows(names, device, scratch):
    """What the check at the start of a run finds, on the demo's captions."""
    for name in filter(is_at_hand, names):
        cells = [f"`{Path(name).name}`"]
        for precision in ("bf16", "fp16", "fp32"):
            flags = [f"--lm_path={name}", f"--precision={precision}", f"--device={device}", *ONE_UPDATE]
            output = demo(FLAMINGO, scratch / "run", flags).succeeds().output
            kept = json.loads((scratch / "run" / "config.json").read_text())["keep_fp32"]
            found = re.search(r"\((cosine [^,]+, [^,]+|they overflow)", output)
            cells.append(f"{found[1]}; in fp32: {kept}" if found else "not checked")
            shutil.rmtree(scratch / "run")
        yield cells
    if missing := [f"`{Path(name).name}`" for name in names if not is_at_hand(name)]:
        yield [", ".join(missing), "not run: no weights at hand", "", ""]


def write_photos(path, count=256):
    """A shard of JPEGs of 800 x 600, with about the detail of photographs."""
    with tarfile.open(path, "w") as tar:
        for number in range(count):
            noise = np.random.RandomState(number).randint(0, 256, (100, 133, 3), np.uint8)
            jpeg = io.BytesIO()
            Image.fromarray(noise).resize((800, 600), Image.Resampling.BICUBIC).save(jpeg, "JPEG", quality=75)
            for suffix, content in [("jpg", jpeg.getvalue()), ("txt", b"a red circle")]:
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return path


def loader_rows(shards, device, scratch):
    """A model so small that the loader sets the pace."""
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ViTModel(ViTConfig(patch_size=32, **sizes)).save_pretrained(scratch / "tower")
    data = [f"--laion_shards={shards}", "--mmc4_shards=", f"--vision_encoder_path={scratch}/tower"]
    batch = ["--global_batch=64", "--batch_size_laion=64", "--save_every=0", f"--device={device}"]
    for fast in (False, True):
        cells = ["with `--fast_decode`" if fast else "as by default"]
        for workers in (4, 8, 12):
            flags = [*data, *batch, *ONE_UPDATE, f"--steps={8 * workers}", f"--workers={workers}"]
            demo(FLAMINGO, scratch / "run", [*flags, f"--fast_decode={fast}"]).succeeds()
            later = rows(scratch / "run")[4 * workers :]  # what the workers made ahead has been used up
            step_time = mean(row["step_time"] for row in later)
            waiting = mean(row["data_time"] for row in later) / step_time
            cells.append(f"{64 / step_time:,.0f} images/s, waiting {waiting:.0%}")
            shutil.rmtree(scratch / "run")
        yield cells


def rank_rows(device, scratch):
    """GPT-2 medium with all weights trained, in two passes an update. Then one rank resumes it."""
    ranks = torch.cuda.device_count() if device == "cuda" else 2
    if ranks < 2:
        yield ["DDP, FSDP", "not run: it takes two GPUs", "", "", "", ""]
        return
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 1024, "n_layer": 24, "n_head": 16} if device == "cuda" else {"n_embd": 48, "n_layer": 2}
    GPT2LMHeadModel(GPT2Config(**sizes)).save_pretrained(scratch / "gpt2")
    ids = np.random.RandomState(0).randint(50000, size=(256, 2, 32)).tolist()
    (scratch / "rows.jsonl").write_text("".join(json.dumps({"context": a, "completion": b}) + "\n" for a, b in ids))
    flags = f"--model_card {scratch}/gpt2 --train_data {scratch}/rows.jsonl --valid_data= --generate=false --lr 1e-4"
    flags += f" --lora_dim 0 --global_batch {8 * ranks} --train_batch_size 4 --save_every 4 --device {device}"
    for parallel in ("ddp", "fsdp"):
        run = scratch / parallel
        demo(RECIPES["lora"], run, f"{flags} --parallel {parallel}", ranks=ranks).succeeds()
        together = rows(run)
        shutil.rmtree(run / "checkpoints" / "step_00000006")
        demo(RECIPES["lora"], run, flags).succeeds()
        yield [
            f"{parallel.upper()} on {ranks}",
            f"{together[-1]['loss']:.4f}",
            f"{rows(run)[-1]['loss']:.4f}",
            f"{1000 * median(row['step_time'] for row in together[1:4]):.0f} ms",
            f"{1000 * together[4]['step_time']:.0f} ms",
            f"{together[-1]['peak_memory'] / 1e9:.1f} GB",
        ]


def main():
    presets = [*flamingo.PRESETS.items(), *flamingo.GROUNDED_PRESETS.items()]
    published = dict.fromkeys(flags["lm_path"] for name, flags in presets if name != "demo" and "instruct" not in name)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--lm", nargs="+", default=list(published), help="hub names or folders")
    parser.add_argument("--laion_shards", default="", help="your own, in place of made-up JPEGs")
    parser.add_argument("--case", nargs="+", default=["precision", "loader", "ranks"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "precision" in args.case:
            header = ["Gradients beside fp32's", "bf16", "fp16", "TF32"]
            tables.show(header, precision_rows(args.lm, args.device, scratch))
        if "loader" in args.case:
            shards = args.laion_shards or write_photos(scratch / "photos.tar")
            header = ["Flamingo's loader", "4 workers", "8 workers", "12 workers"]
            tables.show(header, loader_rows(shards, args.device, scratch))
        if "ranks" in args.case:
            header = ["Several GPUs", "Sixth loss", "Resumed on one", "An update", "While a save is written", "Memory"]
            tables.show(header, rank_rows(args.device, scratch))


if __name__ == "__main__":
    main()
