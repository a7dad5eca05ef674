"""X-VLM's pre-training iteration and re-ranking, beside the original's schedule run on our own modules.

    .venv/bin/python tests/bench/xvlm.py --coco coco/annotations [--device cuda]

The original no longer installs. Its schedule pads texts to 40 tokens, makes a fusion pass for each loss, and projects
the image's keys and values in every pass. Base size with random weights, float32, no dropout. Without --coco, random
texts of COCO's lengths stand in; without timm, ViT-B/32 stands in for Swin-B.
"""

import functools
import importlib.util
from types import SimpleNamespace

import compare  # first: it puts the repository on the path
import numpy as np
import steps
import torch
import torch.nn.functional as F

import common
import train_xvlm as recipe
from data import boxes
from data.batching.loader import chunks, to_device
from data.batching.order import generator, subset
from data.batching.packing import Ragged
from data.formats import layouts, text
from data.xvlm import batches, towers
from data.xvlm.samples import Row
from data.xvlm.wordpieces import Masking, Vocabulary, clean_caption

PADDED, MASKS = 40, 8
STAND_IN = SimpleNamespace(mask=103, pieces=range(30522), continues=np.zeros(30522, bool))


def read_texts(folder):
    """(token ids of captions, of regions). The latter are captions cut to Visual Genome's five words or so."""
    if not folder:
        rng = generator(0)
        return [
            [[101, *rng.randint(1000, 30000, max(1, round(rng.normal(mean, 2.5))))] for _ in range(2000)]
            for mean in (11, 5)
        ]
    from transformers import AutoTokenizer

    vocabulary = Vocabulary(AutoTokenizer.from_pretrained(towers.text_encoder("", False)))
    url = f"{folder}/captions_train2017.json"
    captions = [row["caption"] for row in layouts.table(text.read_json(url), url, "annotations", {"caption": str})]
    captions = [captions[i] for i in subset(len(captions), 2000)]
    whole = [clean_caption(caption)[: PADDED * 5] for caption in captions]
    short = [clean_caption(caption, 3 + i % 5) for i, caption in enumerate(captions)]
    return [[[vocabulary.cls, *vocabulary.encode(t)][:PADDED] for t in kind] for kind in (whole, short)]


def build(kind, size, device, **flags):
    has_timm = importlib.util.find_spec("timm")
    vision = towers.vision_spec("swin" if has_timm else "deit", "", {} if has_timm else {"patch_size": 32}, True)
    spec = towers.text_spec("", {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}, False, True)
    cfg = recipe.Config(image_res=size, dropout=0.0, precision="fp32", **flags)
    with common.processes(device) as device:  # both sides get our settings for memory and TF32
        torch.manual_seed(0)
        return kind(cfg, towers.Parts(vision, spec, None)).to(device), cfg, device


def draw_batch(texts, number, count, regions):
    rng, rows = generator(number, regions), []
    for ids in texts[regions][number * count :][:count]:
        rows.append(Row(ids, masked=Masking()(ids, STAND_IN, rng)))
        if regions:
            box = [*rng.uniform(0, 112, 2), *rng.uniform(20, 112, 2)]
            rows[-1].visible, rows[-1].box = boxes.touched_tokens(box, 32, 7), boxes.to_centre(box, 224, 224)
    images = round(count * 3 / 8) if regions else count
    pixels = [rng.randint(0, 256, (224, 224, 3), np.uint8) for _ in range(images)]
    image_of = np.arange(count) * images // count
    batch = batches.collate(pixels, rows, image_of, [0] * count, rng.rand(count, 3))
    return batch._replace(total=count)


# The original's schedule


def pad(rows, width):
    mask = torch.from_numpy(np.arange(width) < rows.lengths[:, None]).to(rows.values.device)
    return rows.values.new_zeros(mask.shape).masked_scatter(mask, rows.values), mask


def padded_attention(module, x, kv, visible):
    return module.norm(x + module.out(recipe.attend(module.query(x), kv, module.heads, visible)))


def padded_layers(bert, x, mask, tokens=None, visible=None):
    layers = bert.layers[: bert.first_fusion] if tokens is None else bert.layers[bert.first_fusion :]
    for layer, project in zip(layers, bert.cross_kv):
        x = padded_attention(layer.own, x, layer.own_kv(x), mask)
        x = x if tokens is None else padded_attention(layer.cross, x, project(tokens), visible)
        x = layer.last_norm(x + layer.down(F.gelu(layer.up(x))))
    return x


def padded_text(bert, rows):
    ids, mask = pad(rows, PADDED)
    embedded = bert.embedding_norm(bert.words(ids) + bert.positions.weight[:PADDED] + bert.kinds.weight[0])
    return padded_layers(bert, embedded, mask), mask


def padded_losses(model, batch, sight):
    bert = model.text
    count = len(batch.image_of)
    seen, whole = sight.pick(model.views(batch)), sight.pick(batch.image_of)
    tokens, (x, mask) = seen.spread(sight.table), padded_text(bert, batch.text)
    visible = torch.ones_like(seen.views, dtype=torch.bool) if seen.visible is None else seen.visible
    features = F.normalize(torch.stack([model.vision_proj(tokens[:, 0]), model.text_proj(x[:, 0])], 1), dim=-1)
    rows, views = model.matching_pairs(batch, features)
    rows, views = rows[count:], views[count:] - model.views(batch)[0]
    true = padded_layers(bert, x, mask, tokens, visible)[:, 0]
    false = padded_layers(bert, x[rows], mask[rows], tokens[views], visible[views])[:, 0]
    masked = padded_layers(bert, padded_text(bert, batch.masked)[0], mask, tokens, visible)
    places, is_asked = pad(batch.masks, MASKS)
    hidden = pad(batch.text, PADDED)[0].gather(1, places).masked_fill(~is_asked, -100)
    logits = bert.logits(masked.take_along_dim(places[..., None], 1))
    for_boxes = padded_layers(bert, x, mask, whole.spread(sight.table))[:, 0] if len(batch.boxed) else true[:0]
    return {
        **model.retrieval_terms(batch, features, torch.cat([true, false]), None),
        "mlm": common.Term(F.cross_entropy(logits.flatten(0, 1), hidden.flatten(), reduction="sum"), over="masks"),
        **recipe.box_terms(model.bbox_head, for_boxes, batch.boxes),
    }


def iterations(padded, texts, count, device):
    """A round is two iterations, one of them with a region update: twice the mean iteration."""
    model, cfg, device = build(recipe.Pretraining, 224, device)
    optimizer = recipe.make_optimizer(model, cfg)
    progress = common.Progress()
    if padded:
        model.losses = functools.partial(padded_losses, model)

    def work(number):
        losses = []
        for offset, regions in [(0, 1), (0, 0), (1, 0)]:
            batch = to_device(draw_batch(texts, 2 * number + offset, count, regions), device)
            terms = steps.backward(model, [batch])
            losses.append(steps.step(optimizer, progress, terms, lr=1e-6, peak=cfg.lr, clip=1.0)["loss"])
        return losses

    return work


@torch.no_grad()
def reranking(padded, texts, count, device):
    """The gallery has five texts for each image, as COCO's, and k is a quarter of the images. Its tokens are random."""
    model, cfg, device = build(recipe.Retrieval, 384, device, k_test=count // 4)
    ids, k = Ragged.of(texts[0][: 5 * count]), cfg.k_test
    tokens = torch.randn(count, 145, model.eval().vision.width)
    features = F.normalize(torch.randn(count, cfg.embed_dim))

    @torch.no_grad()
    def ours(_):
        return np.concatenate([logits.flatten() for _, logits in model.rerank(features, [(0, tokens)], ids)]).tolist()

    @torch.no_grad()
    def theirs(_):
        x, mask = padded_text(model.text, to_device(ids, device))
        gallery, logits = tokens.to(device), []
        similarity = features.to(device) @ F.normalize(model.text_proj(x[:, 0])).T
        chosen = [(row.topk(k).indices, [i] * k) for i, row in enumerate(similarity)]
        chosen += [([t] * k, row.topk(k).indices) for t, row in enumerate(similarity.T)]
        for queries in chunks(chosen, max(1, 64 // k)):  # at least 64 pairs in a pass, as the original has 256
            rows = torch.cat([torch.as_tensor(its_texts, device=device) for its_texts, _ in queries])
            views = torch.cat([torch.as_tensor(its_images, device=device) for _, its_images in queries])
            logits.append(model.itm_head(padded_layers(model.text, x[rows], mask[rows], gallery[views])[:, 0])[:, 1])
        return torch.cat(logits).tolist()

    return theirs if padded else ours


def main():
    parser = compare.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--coco", default="", help="the folder of captions_train2017.json")
    parser.add_argument("--batch", type=int, default=16, help="rows in an update")
    parser.add_argument("--gallery", type=int, default=20, help="images to re-rank")
    parser.add_argument("--case", choices=["pretrain", "rerank"], nargs="+", default=["pretrain", "rerank"])
    args = parser.parse_args()
    texts = read_texts(args.coco)
    print("mean tokens in captions and regions:", *(f"{np.mean(list(map(len, kind))):.1f}" for kind in texts))
    cases = {"pretrain": ("two iterations", iterations, args.batch), "rerank": ("re-ranking", reranking, args.gallery)}
    for title, side, count in map(cases.get, args.case):
        names = {"nanorecipes": False, "the original's schedule": True}
        sides = {name: functools.partial(side, padded, texts, count, args.device) for name, padded in names.items()}
        compare.compare(f"X-VLM, {title}", sides, args.device, args.rounds)


if __name__ == "__main__":
    main()
