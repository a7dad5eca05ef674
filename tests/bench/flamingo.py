"""A whole Flamingo update beside the training loop of the open-flamingo package, which tests/run.sh installs.

    .venv/bin/python tests/bench/flamingo.py [--device cuda]

pythia-70m with a random ViT-B/32, in float32, on 4 captions and 2 documents of 256 tokens. Without the hub, a random
model of pythia-70m's size stands in; without open_clip, transformers' ViT does, on both sides.

The case `mpt` has no peer. It times an MPT on captions and documents, together and apart.
"""

import functools
import importlib.util
import os
import sys
import tempfile
import time
import types
from pathlib import Path
from statistics import median

import compare  # first: it puts the repository on the path
import numpy as np
import steps
import torch

import common
import train_flamingo as flamingo
from data import shapes
from data.batching import loader
from data.errors import UserError
from data.flamingo import batches, demo, original, samples
from data.formats import weights

SLOTS, DOCUMENT = 6, 256
CASES = {  # the captions' lengths, and where a document's images stand
    "typical": ([14, 18, 22, 26], [64, 160]),
    "no padding": ([32] * 4, [0, 42, 84, 126, 168, 210]),
}
HAS_OPEN_CLIP = importlib.util.find_spec("open_clip") is not None


def configure(folder, *flags):
    tower = "ViT-B-32" if HAS_OPEN_CLIP else f"{folder}/vision"
    paths = [f"--lm_path={folder}/lm", f"--vision_encoder_path={tower}", "--vision_encoder_pretrained="]
    run = [f"--out_dir={folder}", "--laion_shards=unused", "--loss_multiplier_laion=0.2", "--precision=fp32"]
    return flamingo.parse_config([*paths, *run, "--train_head_rows=false", *flags])


def write_models(folder):
    """The towers, and a connector with open gates in OpenFlamingo's layout, which both sides load."""
    import tokenizers
    import transformers as hf

    try:
        lm = weights.pretrained(hf.AutoModelForCausalLM, "EleutherAI/pythia-70m")
        tokenizer = hf.AutoTokenizer.from_pretrained("EleutherAI/pythia-70m")
    except UserError as error:
        print(f"{error}\nusing random weights")
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8}
        lm = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(vocab_size=50304, **sizes))
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(50277)}, "w2"))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w1")
    lm.save_pretrained(f"{folder}/lm")
    tokenizer.save_pretrained(f"{folder}/lm")
    if not HAS_OPEN_CLIP:
        hf.ViTModel(hf.ViTConfig(patch_size=32)).save_pretrained(f"{folder}/vision")
    model, _ = flamingo.build_model(configure(folder), common.Start())
    state = {name: torch.full_like(p, 0.1) if name.endswith("_gate") else p for name, p in model.named_parameters()}
    torch.save(original.export_weights(state, model.layout), f"{folder}/start.pt")
    return model.vocabulary.eoc, model.vocabulary.image, model.vocabulary.eos, model.vision.mean, model.vision.std


def draw(case, number, eoc, image, eos, *_):
    """One update's captions and documents, as (ids, uint8 images)."""
    rng, (lengths, places) = np.random.RandomState(number), CASES[case]

    def row(length, at):
        ids = rng.randint(100, 50000, length)
        ids[at], ids[[p - 1 for p in at[1:]]], ids[-2:] = image, eoc, (eoc, eos)
        return ids, list(rng.randint(0, 256, (len(at), 3, 224, 224), np.uint8))

    return [row(length, [0]) for length in lengths], [row(DOCUMENT, places) for _ in range(2)]


def ours(folder, case, tokens, args):
    eoc, image = tokens[:2]
    cfg = configure(folder, f"--init={folder}/start.pt")
    with common.processes(args.device) as device:
        model, _ = flamingo.build_model(cfg, flamingo.find_start(cfg))
    common.parallelize(model, model.blocks(), cfg, device)
    optimizer, progress = flamingo.make_optimizer(model, cfg), common.Progress()
    data = [draw(case, number, *tokens) for number in range(args.rounds + 1)]

    def update(number):
        captions, documents = data[number]
        streams = [
            [samples.Sample(ids, np.where(ids == image, -100, ids), pixels) for ids, pixels in captions],
            [samples.Sample(ids, samples.interleaved_labels(ids, image, eoc), pixels) for ids, pixels in documents],
        ]
        batch = loader.to_device(batches.for_loss(streams, image, 224, model.packed), device)
        terms = steps.backward(model, [batch])
        row = steps.step(optimizer, progress, terms, cfg.lr, peak=cfg.lr, clip=cfg.clip)
        return [row["loss_laion"], row["loss_mmc4"]]

    return update


def stand_in_for_open_clip(folder):
    """What open-flamingo asks of open_clip, answered by a transformers ViT."""
    from transformers import ViTModel

    class Visual(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.vit = weights.pretrained(ViTModel, f"{folder}/vision", add_pooling_layer=False)

        def forward(self, pixels):
            return None, self.vit(pixels).last_hidden_state[:, 1:]

    sys.modules["open_clip"] = types.SimpleNamespace(
        create_model_and_transforms=lambda *_, **__: (types.SimpleNamespace(visual=Visual()), None, None),
        get_model_config=lambda _: {"vision_cfg": {"width": 768}},
    )


class Wrapper(torch.nn.Module):
    """Stands in for one-rank DDP, which the peer's loop counts on for `.module` and for moving ids."""

    def __init__(self, module, device):
        super().__init__()
        self.module, self.device, self.losses = module, device, []

    def forward(self, **inputs):
        output = self.module(**{name: value.to(self.device) for name, value in inputs.items()})
        self.losses.append(output[0].detach())
        return output


class Loader(list):
    num_batches = 1


def peer(folder, case, tokens, args):
    os.environ["TQDM_DISABLE"] = "1"
    if not HAS_OPEN_CLIP:
        stand_in_for_open_clip(folder)
    if not importlib.util.find_spec("wandb"):
        sys.modules["wandb"] = types.ModuleType("wandb")  # imported by its loop, and never used here
    from open_flamingo import create_model_and_transforms
    from open_flamingo.train.train_utils import train_one_epoch

    torch.backends.cuda.matmul.allow_tf32 = True  # as on our side
    with weights.loading("open-flamingo"):
        model, _, tokenizer = create_model_and_transforms("ViT-B-32", None, f"{folder}/lm", f"{folder}/lm")
    model.float().load_state_dict(torch.load(f"{folder}/start.pt"), strict=False)
    model.vision_encoder.final_ln_after_pool = True
    wrapper = Wrapper(model.to(args.device), args.device)
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [[p for name, p in trained if ("gated_cross_attn" in name) == decayed] for decayed in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1]}], 1e-4, weight_decay=0
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    options = types.SimpleNamespace(
        num_epochs=1,
        precision="fp32",
        fsdp=False,
        rank=1,  # prints nothing
        gradient_accumulation_steps=1,
        loss_multiplier_laion=0.2,
        loss_multiplier_mmc4=1.0,
        freeze_lm_embeddings=False,
        report_to_wandb=False,
        logging_steps=100,
    )
    data, (mean, std) = [draw(case, number, *tokens) for number in range(args.rounds + 1)], tokens[3:]

    def padded(rows, slots):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _ in rows], True, tokenizer.pad_token_id)
        images = torch.zeros(len(rows), slots, 3, 224, 224)
        for i, (_, pixels) in enumerate(rows):
            images[i, : len(pixels)] = (torch.tensor(np.stack(pixels)) - mean) / std
        return images, ids, (ids != tokenizer.pad_token_id).long()

    def update(number):
        images, ids, mask = padded(data[number][0], 1)
        captions = Loader([(images[:, 0], (ids, mask))])
        images, ids, mask = padded(data[number][1], SLOTS)
        documents = Loader([(images, list(zip(ids[:, None], mask[:, None])))])
        train_one_epoch(options, wrapper, 0, captions, documents, tokenizer, optimizer, schedule, args.device, None)
        return [float(loss) for loss in wrapper.losses[-2:]]

    return update


def streams_with_mpt(folder, args):
    """Whole updates, laid out by the script's own Plan: 16 captions of 32 tokens and 8 documents of 256."""
    import transformers as hf

    size = shapes.write_tokenizer(Path(folder, "mpt"))
    config = hf.MptConfig(d_model=256, n_heads=4, n_layers=4, vocab_size=size)
    hf.MptForCausalLM(config).save_pretrained(f"{folder}/mpt")
    demo.write_tower(Path(folder, "tiny"))
    towers = [f"--lm_path={folder}/mpt", f"--vision_encoder_path={folder}/tiny"]
    cfg = configure(folder, *towers, "--batch_size_laion=16", "--batch_size_mmc4=8", "--perceiver_depth=1", "--steps=1")
    with common.processes(args.device) as device:
        model, _ = flamingo.build_model(cfg, common.Start())
    model.to(device)
    optimizer, progress = flamingo.make_optimizer(model, cfg), common.Progress()
    image, blank = model.vocabulary.image, np.zeros((3, shapes.SIZE, shapes.SIZE), np.uint8)

    def sample(length, places):
        ids = np.random.randint(1, model.vocabulary.pretrained_size, length)
        ids[places] = image
        return samples.Sample(ids, np.where(ids == image, -100, ids), [blank] * len(places))

    one_of = {"laion": sample(32, [0]), "mmc4": sample(DOCUMENT, [0, 64, 160])}

    def seconds(*names):
        start = time.perf_counter()
        micro_batches = []
        for request in flamingo.Plan(cfg, list(names)).requests(0, {}, model.one_pass):
            groups = [[one_of[name]] * len(positions) for name, positions in zip(names, request)]
            micro_batches.append(batches.for_loss(groups, image, shapes.SIZE, model.packed, names))
        losses = steps.backward(model, loader.to_device(micro_batches, device))
        steps.step(optimizer, progress, losses, cfg.lr, peak=cfg.lr)  # it waits for the device
        return time.perf_counter() - start

    rounds = [[seconds("laion"), seconds("mmc4"), seconds("laion", "mmc4")] for _ in range(args.rounds + 1)][1:]
    captions, documents, together = map(median, zip(*rounds))
    ratio = median(both / (one + other) for one, other, both in rounds)
    print("\nFlamingo with an MPT")
    print(f"  captions {captions:.3f} s, documents {documents:.3f} s, together {together:.3f} s")
    print(f"  together they take {ratio:.2f}x their times apart")


def main():
    parser = compare.parser(__doc__)
    parser.add_argument("--case", choices=[*CASES, "mpt"], nargs="+", default=[*CASES, "mpt"])
    args = parser.parse_args()
    sides = {"nanorecipes": ours, "open-flamingo": peer}
    if not importlib.util.find_spec("open_flamingo"):
        print("open-flamingo is not installed (tests/run.sh installs it); timing our side alone")
        del sides["open-flamingo"]
    with tempfile.TemporaryDirectory() as folder:
        with_peer = [case for case in args.case if case in CASES]
        tokens = write_models(Path(folder)) if with_peer else None
        for case in with_peer:
            builders = {name: functools.partial(side, folder, case, tokens, args) for name, side in sides.items()}
            compare.compare(f"Flamingo, {case}", builders, args.device, args.rounds)
        if "mpt" in args.case:
            streams_with_mpt(folder, args)


if __name__ == "__main__":
    main()
