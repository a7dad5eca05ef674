"""The published presets without weights: our update on typical data, and the original's on the same data.

Each `*_sides` function takes a recipe's rehearsal, whose rows are full, and returns those two as rehearsals.
"""

import functools
import importlib.util
import json
import sys
import types
from pathlib import Path
from typing import NamedTuple

import compare  # noqa: F401 (it puts the repository on the path)
import grounded as grounded_bench
import lora as lora_bench
import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
import xvlm as xvlm_bench

import common
import train_flamingo as flamingo
import train_lora_gpt2 as lora
import train_mae_ipu as mae
import train_xvlm as xvlm
from data.flamingo import batches as flamingo_batches
from data.flamingo.made_up import Shape
from data.flamingo.samples import Sample, interleaved_labels
from data.grounded import made_up as grounded_rows
from data.grounded.batches import captions_per_row
from data.lora import batches as lora_batches
from data.run.costs import Rehearsal


def mpt(kind, width, heads, layers, **more):
    sizes = {"d_model": width, "n_heads": heads, "n_layers": layers, "max_seq_len": 2048, "vocab_size": 50432}
    return {"model_type": kind, **sizes, **more}


def neox(width, heads, layers, vocab_size, **more):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers, "vocab_size": vocab_size}
    return {"model_type": "gpt_neox", **sizes, "intermediate_size": 4 * width, "tie_word_embeddings": False, **more}


VIT_L = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
CONFIGS = {  # the sizes of the pretrained models, so that no download is needed
    "vit-l-14": {"model_type": "clip_vision_model", **VIT_L, "patch_size": 14, "image_size": 224},
    "mpt-1b": mpt("mosaic_gpt", 2048, 16, 24, attn_qk_ln=True),
    "mpt-7b": mpt("mpt", 4096, 32, 32),
    "redpajama-3b": neox(2560, 32, 32, 50432, rotary_pct=1.0, use_parallel_residual=False),
    "pythia-1.4b": neox(2048, 16, 24, 50304),
    "pythia-2.8b": neox(2560, 32, 32, 50304),
    "gpt2-medium": {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 24},
}


def write_configs(folder):
    for name, config in CONFIGS.items():
        Path(folder, name).mkdir()
        Path(folder, name, "config.json").write_text(json.dumps(config))


def as_terms(loss):
    return {"main": common.Term(loss, over="passes")}


def of_peer(model, passes, loss, ours):
    """A peer's update, with torch's AdamW as it is by default on a GPU."""

    def optimizers():
        return [torch.optim.AdamW(common.trained(model).values(), 1e-6, foreach=True)]

    return Rehearsal(model, [], passes, ours.accumulation, lambda batch: as_terms(loss(batch)), optimizers, None)


# Flamingo


class Visual(torch.nn.Module):
    """What open-flamingo asks of open_clip's tower."""

    def __init__(self, path):
        super().__init__()
        self.clip = hf.CLIPVisionModel(hf.CLIPVisionConfig.from_pretrained(path))

    def forward(self, pixels):
        return None, self.clip(pixels).last_hidden_state[:, 1:]


def open_flamingo(cfg, ours):
    """The package's own model around transformers' language model, frozen as its factory freezes it."""
    if not importlib.util.find_spec("open_clip"):
        sys.modules["open_clip"] = types.ModuleType("open_clip")  # imported by the package, and never used here
        sys.modules["open_clip"].__spec__ = importlib.util.spec_from_loader("open_clip", None)
    from open_flamingo.src.flamingo import Flamingo
    from open_flamingo.src.flamingo_lm import FlamingoLMMixin
    from open_flamingo.src.utils import extend_instance

    stated = json.loads(Path(cfg.lm_path, "config.json").read_text())
    kind = stated.pop("model_type").replace("mosaic_gpt", "mpt")
    config = hf.AutoConfig.for_model(kind, **{**stated, "vocab_size": ours.vocabulary.size})
    with torch.device("meta"):
        lm = hf.AutoModelForCausalLM.from_config(config)
        extend_instance(lm, FlamingoLMMixin)
        lm.set_decoder_layers_attr_name("transformer.blocks" if kind == "mpt" else "gpt_neox.layers")
        tower = types.SimpleNamespace(visual=Visual(cfg.vision_encoder_path))
        width = ours.perceiver.latents.shape[1]
        model = Flamingo(tower, lm, ours.vocabulary.eoc, ours.vocabulary.image, width, cfg.cross_attn_every_n_layers)
    model.requires_grad_(False)
    for part in (model.perceiver, lm.gated_cross_attn_layers, lm.get_input_embeddings()):
        part.requires_grad_(True)
    return model


def flamingo_sides(cfg, full):
    """Captions of 20 tokens on average, and documents of 256 with two images: the medians of OpenFlamingo's paper."""
    model = full.model
    image, eoc, size = model.vocabulary.image, model.vocabulary.eoc, model.vision.size
    rng = np.random.RandomState(0)

    def row(length, places):
        ids = rng.randint(2, model.vocabulary.pretrained_size, length)
        ids[places] = image
        ids[[place - 1 for place in places[1:]]] = eoc
        ids[-1] = eoc
        pixels = list(rng.randint(0, 256, (len(places), 3, size, size), np.uint8))
        return Sample(ids, interleaved_labels(ids, image, eoc), pixels)

    captions = [row(length, [0]) for length in np.linspace(8, 32, cfg.batch_size_laion).round().astype(int)]
    documents = [row(256, [64, 160]) for _ in range(cfg.batch_size_mmc4)]
    by_pass = [[captions, documents]] if len(full.passes) == 1 else [[captions, []], [[], documents]]
    passes = [flamingo_batches.for_loss(groups, image, size, model.packed, ["laion", "mmc4"]) for groups in by_pass]
    if not importlib.util.find_spec("open_flamingo"):
        return full._replace(passes=passes), None

    def padded(rows, slots):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
        return torch.randn(len(rows), slots, 1, 3, size, size).bfloat16(), ids, (ids > 0).long()

    def loss(batch):
        pixels, ids, mask = batch
        return peer(pixels, ids, mask, labels=ids.masked_fill(ids == 0, -100))[0]

    peer = open_flamingo(cfg, model)
    return full._replace(passes=passes), of_peer(peer, [padded(captions, 1), padded(documents, 6)], loss, full)


def grounded_sides(cfg, full):
    """As in the published runs, a quarter of a row of captions is padding. Rows of plain text are full."""
    model = full.model
    images = captions_per_row(cfg, model.grid**2)
    images = min(images, cfg.max_length * 3 // 4 // (model.grid**2 + 30))

    def rows(length, packed):
        captions = Shape(cfg.batch_size_laion, length, images)
        shapes = {"laion": captions, "pile": Shape(cfg.batch_size_pile, cfg.max_length, 0)}
        inputs = flamingo.model_input(model)._replace(packed=packed)
        return grounded_rows.rows(inputs, model.style, model.grid**2, shapes)

    again = flamingo.rehearsal(cfg)
    schedule = grounded_bench.OriginalSchedule(again.model)
    padded = [rows(cfg.max_length, packed=False)]
    theirs = again._replace(model=schedule, passes=padded, losses=lambda batch: schedule(batch, True), also_saved=())
    return full._replace(passes=[rows(cfg.max_length * 3 // 4, packed=True)]), theirs


# MAE, X-VLM and LoRA


def mae_sides(cfg, full):
    """All images are alike. transformers' ViTMAE and ViT compute what Meta's models do."""
    sizes = {
        "hidden_size": cfg.width,
        "intermediate_size": 4 * cfg.width,
        "num_hidden_layers": cfg.depth,
        "num_attention_heads": cfg.heads,
        "patch_size": cfg.patch_size,
        "image_size": cfg.input_size,
    }
    with torch.device("meta"):
        if cfg.task == "pretrain":
            peer = hf.ViTMAEForPreTraining(hf.ViTMAEConfig(norm_pix_loss=True, **sizes))
        else:
            peer = hf.ViTForImageClassification(hf.ViTConfig(num_labels=cfg.nb_classes, **sizes))
            peer.vit.requires_grad_(cfg.task == "finetune")
    count = len(full.passes[0].images)
    batch = {"pixel_values": torch.randn(count, 3, cfg.input_size, cfg.input_size)}
    if cfg.task != "pretrain":
        batch["labels"] = torch.zeros(count, dtype=torch.int64)
    return full, of_peer(peer.train(), [batch], lambda batch: peer(**batch).loss, full)


def xvlm_sides(cfg, full):
    """An update on images and one on regions, with texts of the lengths of COCO's and Visual Genome's."""
    texts = xvlm_bench.read_texts("")
    passes = [xvlm_bench.draw_batch(texts, 0, len(batch.image_of), kind) for kind, batch in enumerate(full.passes)]
    theirs = xvlm.rehearsal(cfg)
    xvlm_bench.PADDED, xvlm_bench.MASKS = cfg.max_tokens, cfg.max_masks
    theirs.model.losses = functools.partial(xvlm_bench.padded_losses, theirs.model)
    return full._replace(passes=passes), theirs._replace(passes=passes)


def lora_sides(cfg, full):
    """Rows of E2E's lengths, which the original pads to 512 tokens."""
    rows = lora_bench.draw_rows("", len(full.passes[0].rows.rows))
    ours = full._replace(passes=[lora_batches.for_loss(rows, cfg.seq_len, "clm")])
    if not importlib.util.find_spec("peft"):
        return ours, None
    from peft import LoraConfig, get_peft_model

    config = hf.GPT2Config.from_pretrained(cfg.model_card, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    adapter = LoraConfig(r=2 * cfg.lora_dim, target_modules=["c_attn"], fan_in_fan_out=True)
    with torch.device("meta"):
        peer = get_peft_model(hf.GPT2LMHeadModel(config), adapter).train()

    def loss(ids):
        return F.cross_entropy(peer(input_ids=ids, use_cache=False).logits.flatten(0, 1), ids.flatten())

    return ours, of_peer(peer, [torch.randint(config.vocab_size, (len(rows), cfg.seq_len))], loss, full)


class Preset(NamedTuple):
    title: str
    script: types.ModuleType
    flags: str  # {} stands for the folder of CONFIGS
    sides: object
    ranks: int = 8  # a node, as launch/gpu_node.sh starts it


def with_towers(title, flags, lm, sides=flamingo_sides):
    return Preset(title, flamingo, f"{flags} --vision_encoder_path {{0}}/vit-l-14 --lm_path {{0}}/{lm}", sides)


def classifier(task, size):
    flags = f"--preset {size}_{task} --model mae_vit_{size}_patch{14 if size == 'huge' else 16} --nb_classes 1000"
    return Preset(f"MAE `{size}_{task}`", mae, flags, mae_sides)


SIZES = ("base", "large", "huge")
PRESETS = {
    "3b": with_towers("Flamingo `3b`, `3b_instruct`", "--preset 3b", "mpt-1b"),
    "4b": with_towers("Flamingo `4b`, `4b_instruct`", "--preset 4b", "redpajama-3b"),
    "9b": with_towers("Flamingo `9b`", "--preset 9b", "mpt-7b"),
    "1.4b": with_towers("Grounded `1.4b`", "--arch grounded --preset 1.4b", "pythia-1.4b", grounded_sides),
    "2.8b": with_towers("Grounded `2.8b`", "--arch grounded --preset 2.8b", "pythia-2.8b", grounded_sides),
    **{size: Preset(f"MAE `{size}`", mae, f"--preset {size}", mae_sides) for size in SIZES},
    **{f"{size}_{task}": classifier(task, size) for task in ("finetune", "probe") for size in SIZES},
    "4m": Preset("X-VLM `4m`", xvlm, "--preset 4m", xvlm_sides),
    "16m": Preset("X-VLM `16m`, on 24 GPUs", xvlm, "--preset 16m", xvlm_sides, ranks=24),
    "e2e": Preset(
        "LoRA `e2e`, `webnlg`, `dart`, on one GPU", lora, "--preset e2e --model_card {0}/gpt2-medium", lora_sides, 1
    ),
}
