"""An MAE update beside transformers' ViTMAE, a loader worker beside torchvision's, and predict beside the pipeline.

    .venv/bin/python tests/bench/mae.py [--photos FOLDER] [--device cuda]

ViT-B in float32 on batches of 8; both sides use the fused AdamW. The case `cross` is that update with --decoder cross,
which is another model with the same encoder, so its loss is not compared. The loaders read JPEGs of ImageNet's typical
size, 500 x 375 at quality 92, made from --photos or else from noise. So does predict, whose model is an exported ViT-B
classifier that both sides load; --depth makes it smaller.
"""

import functools
import math
import tempfile
import time
from pathlib import Path
from statistics import median

import compare  # first: it puts the repository on the path
import numpy as np
import steps
import torch
from PIL import Image

import common
import train_mae_ipu as recipe
from data.batching import crops, loader
from data.batching.order import Order, generator
from data.formats import weights
from data.mae import export, original, samples
from data.mae.batches import Views

BATCH = 8
LR = 1e-4
PHOTOS = 256
CASES = ["update", "cross", "loader", "predict"]


def configure(folder, *flags):
    return recipe.parse_config(
        [f"--out_dir={folder}", "--generated_data", "--precision=fp32", "--norm_pix_loss", *flags]
    )


def draw(number, batch):
    """The same pixels, and the same noise to shuffle their patches by, for both sides."""
    rng = generator(number)
    pixels = rng.randint(0, 256, (batch, 224, 224, 3), np.uint8)
    noise = rng.rand(batch, 196)
    return torch.from_numpy(pixels), torch.from_numpy(noise)


def ours(folder, batch, device, flags=()):
    cfg = configure(folder, f"--init={folder}/model", f"--batch_size={batch}", f"--lr={LR}", *flags)
    with common.processes(device) as device:
        model = recipe.build_model(cfg, recipe.find_start(cfg)).to(device)
    optimizer = recipe.make_optimizer(model, cfg)
    progress = common.Progress()

    def update(number):
        pixels, noise = draw(number, batch)
        pixels, shuffle = loader.to_device((pixels, noise.argsort().int()), device)
        counts = common.count_over_ranks([model.counts(pixels, shuffle)], device)
        terms = model(pixels, shuffle, named=True)
        means = common.means(terms, counts)
        loss = common.weighted_sum(terms, means)
        loss.backward()
        return [steps.step(optimizer, progress, common.detached(loss, means), LR, peak=LR)["loss"]]

    return update


def peer(folder, batch, device):
    from transformers import ViTMAEForPreTraining

    torch.backends.cuda.matmul.allow_tf32 = True  # as on our side
    model = weights.pretrained(ViTMAEForPreTraining, f"{folder}/model").to(device).train()
    for name, p in model.named_parameters():
        p.requires_grad_("pos_embed" not in name and "position_embeddings" not in name)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR, (0.9, 0.95), fused=True)

    def update(number):
        pixels, noise = draw(number, batch)
        pixels = ((pixels / 255 - torch.tensor(crops.MEAN)) / torch.tensor(crops.STD)).permute(0, 3, 1, 2)
        loss = model(pixels.contiguous().to(device), noise=noise.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.item()]

    return update


def compare_updates(folder, args):
    cfg = configure(folder)
    state = recipe.build_model(cfg, common.Start()).state_dict()
    original.write_transformers(f"{folder}/model", state, vars(cfg))
    del state  # or it would count towards each side's memory
    shared = (folder, args.batch, args.device)
    theirs = {"transformers": functools.partial(peer, *shared)}
    if "update" in args.case:
        sides = {"nanorecipes": functools.partial(ours, *shared), **theirs}
        compare.compare("MAE, an update", sides, args.device, args.rounds)
    if "cross" in args.case:
        sides = {"nanorecipes": functools.partial(ours, *shared, ["--decoder=cross", "--init_partial"]), **theirs}
        compare.compare("MAE, an update with --decoder cross", sides, args.device, args.rounds, tolerance=math.inf)


def write_photos(folder, source, count=PHOTOS):
    found = []
    if source:
        found = sorted(path for path in Path(source).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    (folder / "class").mkdir(parents=True)
    for i in range(count):
        noise = Image.fromarray(generator(i).randint(0, 256, (94, 125, 3), np.uint8))
        image = Image.open(found[i % len(found)]).convert("RGB") if found else noise
        image.resize((500, 375), Image.Resampling.BICUBIC).save(folder / "class" / f"{i}.jpg", quality=92)
    return sum(path.stat().st_size for path in folder.rglob("*.jpg")) / count


def compare_loaders(folder, source, rounds):
    from torchvision import datasets, transforms

    size = write_photos(folder, source)
    torch.set_num_threads(1)  # as in a worker
    cropping = [transforms.RandomResizedCrop(224, (0.2, 1.0), interpolation=3), transforms.RandomHorizontalFlip()]
    as_floats = [transforms.ToTensor(), transforms.Normalize(crops.MEAN, crops.STD)]
    views = Views(samples.Folder(str(folder)), "photos", Order([PHOTOS], 0), True, 224, patches=196)

    def torchvision(last_steps):
        dataset = datasets.ImageFolder(folder, transforms.Compose([*cropping, *last_steps]))
        return lambda: list(torch.utils.data.DataLoader(dataset, 64, shuffle=True))

    sides = {
        "nanorecipes": lambda: [views(range(i, i + 64)) for i in range(0, PHOTOS, 64)],
        "torchvision, float32": torchvision(as_floats),
        "torchvision, uint8": torchvision([transforms.PILToTensor()]),
    }
    print_rates(f"MAE, one loader worker, JPEGs of {size / 1000:.0f} kB", sides, PHOTOS, rounds)


def print_rates(title, sides, images, rounds):
    rates = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            start = time.perf_counter()
            side()
            rates[name].append(images / (time.perf_counter() - start))
    print(f"\n{title}")
    for name, rate in rates.items():
        ratio = median(np.divide(rates["nanorecipes"], rate))
        comparison = "" if name == "nanorecipes" else f"; nanorecipes is {ratio:.2f}x as fast"
        print(f"  {name:<24} {median(rate):7.1f} images/s{comparison}")


def compare_predictions(folder, args):
    """Both from paths to the five best classes, in this process, without workers and after loading."""
    import transformers

    write_photos(folder / "photos", args.photos, args.images)
    paths = sorted(str(path) for path in folder.rglob("*.jpg"))
    cfg = configure(folder, "--task=finetune", "--nb_classes=1000", f"--depth={args.depth}")
    model = recipe.build_model(cfg, common.Start())
    torch.nn.init.normal_(model.head.weight, std=0.1)  # so that the classes are far apart
    export.write(f"{folder}/export", model.state_dict(), cfg, step=None)

    torch.backends.cuda.matmul.allow_tf32 = True
    predictor = recipe.from_pretrained(folder / "export", args.device, eval_batch_size=args.batch, precision="fp32")
    pipeline = transformers.pipeline("image-classification", f"{folder}/export", device=args.device, dtype="float32")
    sides = {
        "nanorecipes": lambda: [row["prediction"] for row in predictor.predict(paths)],
        "transformers' pipeline": lambda: [best[0]["label"] for best in pipeline(paths, batch_size=args.batch)],
    }
    our_classes, their_classes = (side() for side in sides.values())
    assert our_classes == their_classes, "the two sides give different answers"
    print_rates(f"MAE, predict: {len(paths)} JPEGs in batches of {args.batch}", sides, len(paths), args.rounds)


def main():
    parser = compare.parser(__doc__)
    parser.add_argument("--photos", default="", help="a folder of JPEGs, such as COCO's")
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--images", type=int, default=32, help="for predict")
    parser.add_argument("--depth", type=int, default=12, help="for predict")
    parser.add_argument("--case", choices=CASES, nargs="+", default=CASES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if {"update", "cross"} & set(args.case):
            compare_updates(folder, args)
        if "loader" in args.case:
            compare_loaders(Path(folder, "photos"), args.photos, args.rounds)
        if "predict" in args.case:
            compare_predictions(Path(folder, "predict"), args)


if __name__ == "__main__":
    main()
