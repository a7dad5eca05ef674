"""How long a save holds training up, and a rank's peak memory at the start and on resuming, against another checkout.

    .venv/bin/python tests/bench/saves.py --against FOLDER [--recipes lora flamingo] [--layers 12] [--ranks 4]

Each script trains on its demo's data under FSDP, with a model of over 200M parameters that is made up here. A first
start makes one update and saves; a second resumes. Memory is the peak resident size (VmHWM), mapped files included,
up to the first update, less what the process held once its libraries were imported. Each figure is the worst rank's.
"""

import argparse
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    "lora": "train_lora_gpt2",
    "flamingo": "train_flamingo",
    "grounded": "train_flamingo",
    "mae": "train_mae_ipu",
    "xvlm": "train_xvlm",
}
LIBRARIES = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "timm.data",
    "matplotlib.figure",
    *(f"transformers.models.auto.{part}_auto" for part in ("modeling", "tokenization")),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "gpt_neox", "vit")),
]
WIDTH = 1024
VOCABULARY = 50304


def make_models(folder, layers):
    """Large language models with the demos' tokenizer, and the sizes of a large vision tower."""
    sys.path.insert(0, str(ROOT))
    from transformers import AutoModelForCausalLM, GPT2Config, GPTNeoXConfig

    from data import shapes
    from data.grounded.demo import WORDS

    sizes = dict(vocab_size=VOCABULARY, hidden_size=WIDTH, num_hidden_layers=layers, num_attention_heads=16)
    sizes.update(bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(GPT2Config(**sizes)).save_pretrained(folder / "gpt2")
    neox = AutoModelForCausalLM.from_config(GPTNeoXConfig(**sizes, intermediate_size=4 * WIDTH))
    neox.half().save_pretrained(folder / "neox")  # as Pythia is published
    for name in ("gpt2", "neox"):
        shapes.write_tokenizer(folder / name, WORDS)
    vision = dict(vision_width=WIDTH, intermediate_size=4 * WIDTH, num_attention_heads=16, patch_size=8)
    vision.update(num_hidden_layers=layers * 4 // 3, local_attn_depth=1)
    (folder / "vision.json").write_text(json.dumps(vision))


def flags_of(recipe, folder, layers):
    neox = f"--lm_path {folder}/neox --vocab_size {VOCABULARY}"
    return {
        "lora": f"--model_card {folder}/gpt2 --lora_dim 0",
        "flamingo": f"{neox} --batch_size_laion 1 --batch_size_mmc4 1",
        "grounded": f"{neox} --arch grounded --batch_size_laion 1",
        "mae": f"--width {WIDTH} --heads 16 --depth {layers * 4 // 3}",
        "xvlm": f"--vision_config {folder}/vision.json --group_size 2 --iter_perc 0",
    }[recipe].split()


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def be_rank(tree, script, scratch, *flags):
    """Runs in a process of its own, and ends it after the first save or, when resuming, before the first update."""
    sys.path.insert(0, tree)
    import torch.distributed as dist

    import common

    for name in [script, *LIBRARIES]:
        importlib.import_module(name)
    join = dist.init_process_group  # meet in a file, so that nothing listens on the network
    dist.init_process_group = lambda backend, _, *rest: join(backend, f"file://{scratch}/store", *rest)
    libraries = resident("VmRSS")
    figures = {}

    def end():
        Path(scratch, f"{dist.get_rank()}.json").write_text(json.dumps(figures))
        dist.barrier()
        os._exit(0)

    def seed_step(seed, step):
        figures.setdefault("memory", resident("VmHWM") - libraries)
        if step:
            end()

    def timed(save):
        def save_and_end(*args):
            dist.barrier()
            start = time.perf_counter()
            save(*args)
            figures["held"] = time.perf_counter() - start
            getattr(common, "wait_for_saves", dist.barrier)()
            figures["committed"] = time.perf_counter() - start
            end()

        return save_and_end

    def parallelize(model, *args, **options):
        figures["parameters"] = sum(p.numel() for p in model.parameters())
        return shard(model, *args, **options)

    shard, common.parallelize, common.seed_step = common.parallelize, parallelize, seed_step
    if hasattr(common, "Checkpointer"):
        common.Checkpointer.save = timed(common.Checkpointer.save)
    else:
        common.save_checkpoint = timed(common.save_checkpoint)
    sys.modules[script].main(list(flags))


def start(tree, script, flags, ranks, folder):
    """The largest of the ranks' figures."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        shared = dict(os.environ, WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        shared.update(OMP_NUM_THREADS="1", NANORECIPES_CACHE=str(folder / f"cache-{tree.name}"))
        command = [sys.executable, __file__, "be_rank", str(tree), script, scratch, *flags]
        processes = []
        for rank in map(str, range(ranks)):
            variables = dict(shared, RANK=rank, LOCAL_RANK=rank)
            processes.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))
        if any([process.wait() for process in processes]):
            log.seek(0)
            sys.exit(log.read())
        reports = [json.loads(path.read_text()) for path in Path(scratch).glob("*.json")]
    return {key: max(report[key] for report in reports) for key in reports[0]}


def measure(tree, recipe, folder, args):
    flags = f"--preset demo --device cpu --parallel {args.parallel} --steps 9 --save_every 1 --workers 0".split()
    flags += ["--global_batch", str(2 * args.ranks), "--out_dir", str(folder / "run")]
    flags += flags_of(recipe, folder, args.layers)
    first = start(tree, SCRIPTS[recipe], flags, args.ranks, folder)
    second = start(tree, SCRIPTS[recipe], flags, args.ranks, folder)
    shutil.rmtree(folder / "run")
    return {**first, "resumed": second["memory"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, required=True, help="a checkout of the version to compare with")
    parser.add_argument("--recipes", nargs="+", choices=list(SCRIPTS), default=["lora", "flamingo"])
    parser.add_argument("--layers", type=int, default=12, help="fewer, for a quick check")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--parallel", default="fsdp")
    args = parser.parse_args()
    rows = [
        ("held", "A save holds training up", "{:.2f} s", 1),
        ("committed", "Until it is committed", "{:.2f} s", 1),
        ("memory", "Peak memory at the start", "{:.0f} MB", 1e6),
        ("resumed", "Peak memory on resuming", "{:.0f} MB", 1e6),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subprocess.run([sys.executable, __file__, "make_models", folder, str(args.layers)], check=True)
        print("| Recipe | | Ours | Theirs | Ratio |\n|---|---|---|---|---|")
        for recipe in args.recipes:
            ours, theirs = (measure(tree, recipe, folder, args) for tree in (ROOT, args.against.absolute()))
            for key, label, form, unit in rows:
                both = " | ".join(form.format(side[key] / unit) for side in (ours, theirs))
                name = f"{recipe}, {ours['parameters'] / 1e6:.0f}M"
                print(f"| {name} | {label} | {both} | {ours[key] / theirs[key]:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["be_rank"]:
        be_rank(*sys.argv[2:])
    elif sys.argv[1:2] == ["make_models"]:
        make_models(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main()
