"""A whole update of the grounded model, beside CoVLM's schedule run on our own modules.

    .venv/bin/python tests/bench/grounded.py [--device cuda]

That schedule pads every row to its full length, computes logits everywhere, and runs the detector's stem, and its
unused class branch, for each query. Random weights of pythia-70m's and ViT-S/16's sizes, all trained, in float32. Rows
of 900 tokens hold three captions of about 30 tokens with two phrases each. As in the published runs, a quarter of
such a row is padding. --text_rows adds as many rows of plain text.
"""

import copy
import functools
import tempfile
from pathlib import Path

import compare  # first: it puts the repository on the path
import numpy as np
import steps
import torch
import torch.nn.functional as F

import common
import train_flamingo as flamingo
from data import shapes
from data.batching import loader
from data.batching.order import generator
from data.formats import weights
from data.grounded.batches import lay_out

LENGTH = 900  # tokens in a row
CAPTIONS = 3  # in a row


def write_models(folder):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, ViTConfig, ViTModel

    with weights.loading("the models"):
        shapes.write_tokenizer(Path(folder, "lm"))
        sizes = dict(hidden_size=512, intermediate_size=2048, num_attention_heads=8, num_hidden_layers=6)
        GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=50304, **sizes)).save_pretrained(f"{folder}/lm")
        ViTModel(ViTConfig(hidden_size=384, intermediate_size=1536, num_attention_heads=6)).save_pretrained(
            f"{folder}/vision"
        )


def draw_rows(writer, number, count, with_text):
    rng = generator(number)

    def words(length):
        return [shapes.WORDS[i] for i in rng.randint(10, size=length)]

    def caption():
        parts = words(rng.randint(17, 24))  # with the marks of two phrases, about 30 tokens
        spans = [[len(" ".join(parts[:i])) + bool(i), len(" ".join(parts[: i + 2]))] for i in (0, 9)]
        phrases = [{"span": span, "boxes": [[*rng.uniform(0, 0.4, 2), *rng.uniform(0.6, 1, 2)]]} for span in spans]
        return writer.caption(
            " ".join(parts), {"phrases": phrases}, rng.randint(0, 256, (3, 224, 224), np.uint8), rng.rand
        )

    captions = [writer.pack([caption() for _ in range(CAPTIONS)], False)[0] for _ in range(count)]
    return captions, [
        writer.pack([writer.document(" ".join(words(LENGTH)))], True)[0] for _ in range(count * with_text)
    ]


class OriginalSchedule(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.class_branch = copy.deepcopy(torch.nn.Sequential(model.detector.blocks, model.detector.objectness))

    def counts(self, rows):
        return self.model.counts(rows)

    def forward(self, rows, named):
        model, head, patches = self.model, self.model.detector, self.model.see(rows.images)
        h = model.hidden(rows, patches)
        labels = torch.full_like(rows.ids.flatten(), -100).index_copy(0, rows.predictors, rows.targets)
        surprise, total = F.cross_entropy(model.logits(h), labels, reduction="none")[rows.predictors], 0
        for queries in (queries for queries in rows.queries if len(queries.places)):
            states = h[queries.places][:, None].expand(-1, patches.shape[1], -1)
            stem = F.linear(torch.cat([patches[queries.image_of], states], -1), head.stem.weight.flatten(1))
            unused = self.class_branch(stem.mT.unflatten(2, (model.grid, -1))).sum()
            found = head(stem, torch.zeros_like(states[:, 0]))
            total = total + sum(flamingo.detection_losses(*found, queries.targets)) + 0 * unused
        totals = (rows.streams * rows.shares * surprise).sum(1)
        terms = {name: common.Term(totals[number], over=name) for number, name in enumerate(rows.names)}
        return {**terms, "det": common.Term(total, over="passes", weight=model.weight_of("det"))}


def side(padded, folder, count, with_text, device):
    flags = f"--lm_path {folder}/lm --vision_encoder_path {folder}/vision --out_dir {folder} --vocab_size 50288"
    cfg = flamingo.parse_config(
        f"--arch grounded --preset 1.4b {flags} --laion_shards x --max_length {LENGTH} --precision fp32".split()
    )
    with common.processes(device) as device:  # both sides get our settings for memory and TF32
        model = flamingo.build_model(cfg, common.Start())[0].to(device)
    optimizer, progress = flamingo.make_optimizer(model, cfg), common.Progress()
    writer = model.builder(cfg, [], training=True).writer
    forward = OriginalSchedule(model) if padded else model

    def update(number):
        streams = draw_rows(writer, number, count, with_text)
        if padded:
            for row in streams[0]:
                row.add([model.vocabulary.slot] * (LENGTH - len(row.ids)))
        rows = loader.to_device(lay_out(streams, 224, writer.patches, 1, packed=not padded), device)
        terms = steps.backward(forward, [rows])
        return [steps.step(optimizer, progress, terms, lr=1e-5, peak=cfg.lr, clip=1.0)["loss"]]

    return update


def main():
    parser = compare.parser(__doc__)
    parser.set_defaults(rounds=5)
    parser.add_argument("--batch", type=int, default=1, help="rows of captions")
    parser.add_argument("--text_rows", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_models(folder)
        names = {"nanorecipes": False, "the original's schedule": True}
        sides = {
            name: functools.partial(side, padded, folder, args.batch, args.text_rows, args.device)
            for name, padded in names.items()
        }
        compare.compare("Grounded Flamingo, an update", sides, args.device, args.rounds)


if __name__ == "__main__":
    main()
