"""Flamingo: teach a frozen language model to read images, through a perceiver and gated cross-attention.

    python train_flamingo.py                                         # the demo: no network, no files
    torchrun --nproc_per_node 8 train_flamingo.py --preset 4b --laion_shards 'laion/{000..999}.tar' --mmc4_shards mmc4/
    python train_flamingo.py --mode sample --out_dir runs/mine --images cat.jpg --prompt '<image>A photo of'

Alayrac et al. 2022, as built by OpenFlamingo (Awadalla et al. 2023), whose flags and files work here.
Sections: config, towers, model, loss, generation, set-up, evaluation, sampling and export, the loop, main.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import batches, checkpoints, fewshot, files, images, layouts, openflamingo, shapes, text, weights
    from data.batches import Batch
    from data.errors import UserError, blame, exit_on_user_error
    from data.order import Tally, generator
    from data.packing import Runs
    from data.sequences import IMAGE, DocumentRules, Vocabulary
    from data.streams import BatchBuilder, Reader, Stream
else:  # installed as nanorecipes
    from . import common
    from .data import batches, checkpoints, fewshot, files, images, layouts, openflamingo, shapes, text, weights
    from .data.batches import Batch
    from .data.errors import UserError, blame, exit_on_user_error
    from .data.order import Tally, generator
    from .data.packing import Runs
    from .data.sequences import IMAGE, DocumentRules, Vocabulary
    from .data.streams import BatchBuilder, Reader, Stream

# Shapes: B rows, T tokens in a row, N tokens in a batch, S those that see an image, M targets, I images,
# P patches, L latents, H heads, D language width, Dv vision width, V vocabulary.

# ---------------------------------------------------------------------------------------------------------------------
# Config


@dataclass
class Config:
    # The run
    preset: str = ""  # defaults < preset < --config < flags
    config: str = ""  # a YAML file of flags
    mode: Literal["train", "eval", "sample", "export"] = "train"  # what to do
    out_dir: str = ""  # folder or URL, resumed if it has a checkpoint; default: --run_name, or one in runs/
    run_name: str = ""  # the run's name in wandb
    init: str = ""  # starting weights: a run or checkpoint of ours, or an OpenFlamingo file
    init_partial: bool = False  # let --init leave out, and list, the tensors that do not fit
    resume_from_checkpoint: str = ""  # like --init, but with the optimizer and the step
    seed: int = 42  # of the initial weights, the sample order and the demonstrations
    offline: bool = False  # use local model files only, and keep wandb offline

    # Model
    arch: Literal["openflamingo"] = "openflamingo"  # the architecture
    vision_encoder_path: str = "ViT-L-14"  # an open_clip name or config file, or a transformers hub name or folder
    vision_encoder_pretrained: str = "openai"  # open_clip only: its weights, by tag or file; empty for random ones
    vision_tokens: Literal["pre_ln", "post_ln"] = "pre_ln"  # open_clip only: before or after its last norm
    image_size: int | None = None  # default: the tower's own
    lm_path: str = "facebook/opt-1.3b"  # a causal language model: hub name or folder
    tokenizer_path: str = ""  # default: --lm_path
    trust_remote_code: bool = False  # run the Python files that come with a hub model
    vocab_size: int | None = None  # rows in the embedding table; default: as in --init, or the tokenizer's length
    cross_attn_every_n_layers: int | None = None  # default: as in --init, or 1
    perceiver_depth: int = 6  # OpenFlamingo loads only 6
    perceiver_latents: int = 64  # vectors for each image; OpenFlamingo loads only 64
    freeze_lm_embeddings: bool = False  # do not train the rows of <image> and <|endofchunk|>
    train_head_rows: bool | None = None  # train those rows in an untied head too; default: unless --init brings a head

    # Data: each stream is optional
    laion_shards: str = ""  # images with captions: brace pattern, glob, folder or URL
    mmc4_shards: str = ""  # interleaved documents and ChatGPT sequences
    pile_shards: str = ""  # plain text
    pile_freq: int = 1  # plain text joins every n-th update; 0 for never
    laion_max_tokens: int = 32  # longer captions are cut
    mmc4_max_tokens: int = 256  # longer documents are cut
    pile_max_tokens: int = 256  # longer texts are cut
    mmc4_matching: Literal["argmax", "assignment"] = "argmax"  # each image's best sentence, or one-to-one
    mmc4_textsim_threshold: float = 0.24  # least cosine between an image and its sentence
    mmc4_min_image_bytes: int = 11000  # smaller images are left out
    mmc4_min_num_images: int = 1  # documents with fewer are dropped
    mmc4_max_num_images: int = 6  # later images are left out
    mmc4_drop_single: float = 0.5  # chance that a document with one image is dropped
    flip: bool = True  # mirror half of the training images
    dataset_resampled: bool = False  # draw samples with replacement
    max_corrupt_rate: float = 0.25  # a larger share of corrupt samples stops the run
    workers: int = 1  # loader processes for each rank

    # Optimisation
    steps: int | None = None  # optimizer updates; default: from --num_epochs
    num_epochs: int = 1  # an epoch is a number of samples, not a pass over the data
    train_num_samples_laion: int | None = None  # captions in an epoch, over all ranks
    train_num_samples_mmc4: int | None = None  # documents in an epoch; with neither flag, 10000 of the first stream
    global_batch: int | None = None  # samples of the first stream in an update; default: batch * accumulation * ranks
    batch_size_laion: int = 128  # for each rank and forward pass; the streams keep the ratio of these three
    batch_size_mmc4: int = 128  # see --batch_size_laion
    batch_size_pile: int = 128  # see --batch_size_laion
    gradient_accumulation_steps: int = 1  # forward passes in an update; --global_batch raises it as needed
    loss_multiplier_laion: float = 1.0  # weight of the captions' loss
    loss_multiplier_mmc4: float = 1.0  # weight of the documents' loss
    loss_multiplier_pile: float = 1.0  # weight of the plain text's loss
    lr: float = 1e-4  # peak learning rate
    lr_scheduler: Literal["constant", "linear", "cosine"] = "constant"  # after the warm-up
    warmup_steps: int = 5000  # updates of linear warm-up from 0
    weight_decay: float = 0.1  # on the gated blocks only
    clip: float = 1.0  # largest gradient norm; 0 for no limit

    # Evaluation and sampling
    val_laion_shards: str = ""  # held-out captions, for the loss
    val_mmc4_shards: str = ""  # held-out documents
    val_pile_shards: str = ""  # held-out plain text
    eval_captions: str = ""  # a COCO captions file, for CIDEr
    eval_captions_train: str = ""  # where its demonstrations come from; default: its other images
    eval_vqa: list[str] = field(default_factory=list)  # VQAv2's questions file and annotations file
    eval_vqa_train: list[str] = field(default_factory=list)  # the same two, for demonstrations
    eval_classes: str = ""  # a folder of class folders, for top-1 accuracy
    eval_classes_train: str = ""  # the same, for demonstrations
    class_names: str = ""  # a file of `folder name` lines; default: the folders' names
    eval_images: list[str] = field(default_factory=list)  # COCO and VQA image folders; default: beside the files
    eval_samples: int = 0  # at most this many items of each held-out set; 0 for all
    eval_batch_size: int = 16  # items in a forward pass
    shots: int = 0  # demonstrations with their images
    text_shots: int = 2  # with --shots 0: demonstrations without images, as in the Flamingo paper
    rices: bool = False  # take the demonstrations with the most similar images, not random ones
    class_orders: int = 1  # average class scores over this many orders of the demonstrations
    caption_prompt: str = "Output:"  # follows <image> in captioning and classification
    vqa_prompt: str = "Question:{question} Short answer:"  # follows <image> in VQA
    prompt: str = ""  # --mode sample: text with one <image> for each of --images; without any, they go first
    images: list[str] = field(default_factory=list)  # --mode sample: image files
    num_beams: int = 3  # 1 is greedy
    max_new_tokens: int | None = None  # default: 20, and 5 in VQA
    length_penalty: float = 0.0  # a finished beam's score is divided by its length to this power

    # Logging and checkpoints
    log_every: int = 100  # updates between rows of metrics.jsonl
    eval_every: int = 0  # updates between held-out losses; 0 for only at the end
    save_every: int | None = None  # updates between checkpoints; default: an epoch, or 1000 with --steps
    keep_checkpoints: int = 0  # how many of the newest to keep; 0 for all
    wandb: bool = False  # log to Weights & Biases
    wandb_project: str = ""  # its project
    wandb_entity: str = ""  # its team
    save_checkpoints_to_wandb: bool = False  # upload each checkpoint as an artifact
    tensorboard: bool = False  # log to <out_dir>/tensorboard

    # Hardware
    device: str = "auto"  # cuda, mps or cpu
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto is bf16 on a GPU that has it, else fp32
    parallel: Literal["ddp", "fsdp", "hybrid"] = "ddp"  # hybrid shards within a node and replicates across nodes
    zero2: bool = False  # with fsdp or hybrid: keep parameters gathered between the forward and backward pass
    gradient_checkpointing: bool = False  # recompute each block in the backward pass, to save memory
    compile: bool = False  # torch.compile each block
    dist_url: str = "env://"  # where the ranks meet
    dist_backend: str = ""  # default: nccl on GPUs, else gloo
    no_set_device_rank: bool = False  # use device 0 in every process, where each sees only its own


OLD_FLAGS = {
    "learning_rate": common.OldFlag("lr"),
    "logging_steps": common.OldFlag("log_every"),
    "report_to_wandb": common.OldFlag("wandb"),
    "delete_previous_checkpoint": common.OldFlag("keep_checkpoints", 1),
    "fsdp": common.OldFlag("parallel", "fsdp"),
    "fsdp_sharding_strategy": common.OldFlag(kind='Literal["full", "hybrid"]'),
    "fsdp_use_orig_params": common.OldFlag(notice="FSDP2 always keeps the original parameters"),
    "local_rank": common.OldFlag(kind="int", notice="the local rank is read from the launcher's variables"),
    "horovod": common.OldFlag(refusal="start the script with torchrun, srun or mpirun instead"),
}

DEMO = files.cache_dir() / "flamingo-demo-1"
PUBLISHED = dict(  # OpenFlamingo's README command; the tower is the default, OpenAI's ViT-L/14
    batch_size_laion=64,
    batch_size_mmc4=32,
    train_num_samples_laion=250_000,
    train_num_samples_mmc4=125_000,
    num_epochs=480,
    loss_multiplier_laion=0.2,
    warmup_steps=1875,
    dataset_resampled=True,
    workers=4,
)
PRESETS: dict[str, dict[str, Any]] = {
    "demo": dict(
        vision_encoder_path=f"{DEMO}/vision",
        lm_path=f"{DEMO}/lm",
        perceiver_depth=2,
        perceiver_latents=8,
        laion_shards=f"{DEMO}/shards/captions/train",
        mmc4_shards=f"{DEMO}/shards/documents/train",
        val_laion_shards=f"{DEMO}/shards/captions/val",
        val_mmc4_shards=f"{DEMO}/shards/documents/val",
        eval_captions=f"{DEMO}/annotations/captions_val.json",
        mmc4_min_image_bytes=0,
        caption_prompt="",
        text_shots=0,
        steps=600,
        global_batch=32,
        batch_size_laion=32,
        batch_size_mmc4=4,
        batch_size_pile=4,
        eval_batch_size=50,
        lr=2e-3,
        lr_scheduler="cosine",
        warmup_steps=30,
        weight_decay=0.0,
        log_every=25,
        eval_every=100,
        save_every=100,
        keep_checkpoints=2,
        workers=0,
    ),
    "small": dict(
        vision_encoder_path="facebook/dinov2-small",
        lm_path="EleutherAI/pythia-70m",
        cross_attn_every_n_layers=2,
        perceiver_depth=1,
        perceiver_latents=16,
        caption_prompt="",
        text_shots=0,
        steps=360,
        batch_size_laion=16,
        batch_size_mmc4=2,
        batch_size_pile=2,
        lr=7e-4,  # much higher, and the model learns to ignore its images
        lr_scheduler="cosine",
        warmup_steps=20,
        log_every=10,
        eval_every=120,
        save_every=120,
        keep_checkpoints=2,
    ),
    # The MPT models come with their own code, written for transformers 4: see docs/flamingo.md.
    "3b": dict(PUBLISHED, lm_path="anas-awadalla/mpt-1b-redpajama-200b", cross_attn_every_n_layers=1),
    "3b_instruct": dict(PUBLISHED, lm_path="anas-awadalla/mpt-1b-redpajama-200b-dolly", cross_attn_every_n_layers=1),
    "4b": dict(PUBLISHED, lm_path="togethercomputer/RedPajama-INCITE-Base-3B-v1", cross_attn_every_n_layers=2),
    "4b_instruct": dict(
        PUBLISHED, lm_path="togethercomputer/RedPajama-INCITE-Instruct-3B-v1", cross_attn_every_n_layers=2
    ),
    "9b": dict(PUBLISHED, lm_path="anas-awadalla/mpt-7b", cross_attn_every_n_layers=4),
}

STREAMS = ("laion", "mmc4", "pile")
HELD_OUT = [*(f"val_{name}_shards" for name in STREAMS), "eval_captions", "eval_vqa", "eval_classes"]
# What a run cannot change. The frozen parts and the shards are compared by content, so their files may move.
FROZEN_PARTS = "vision_encoder_path vision_encoder_pretrained lm_path tokenizer_path".split()
MODEL_FLAGS = """arch vision_tokens image_size vocab_size cross_attn_every_n_layers perceiver_depth
    perceiver_latents""".split()
TRAINING_FLAGS = """freeze_lm_embeddings train_head_rows seed flip dataset_resampled pile_freq laion_max_tokens
    mmc4_max_tokens pile_max_tokens mmc4_matching mmc4_textsim_threshold mmc4_min_image_bytes mmc4_min_num_images
    mmc4_max_num_images mmc4_drop_single""".split()
PER_START = """resume_from_checkpoint trust_remote_code save_checkpoints_to_wandb dist_url dist_backend
    no_set_device_rank""".split()  # never taken over from a checkpoint


def parse_config(argv: Sequence[str] | None = None) -> Config:
    given = common.parse_flags(Config, PRESETS, OLD_FLAGS, argv, __doc__)
    if given.pop("fsdp_sharding_strategy", "") == "hybrid" and given.get("parallel") == "fsdp":
        given["parallel"] = "hybrid"
    if given.keys() & {"num_epochs", "train_num_samples_laion", "train_num_samples_mmc4"}:
        given.setdefault("steps", None)  # epochs win over a preset's steps
    if given.get("run_name"):
        given.setdefault("out_dir", given["run_name"])

    inputs = [*(f"{name}_shards" for name in STREAMS), *HELD_OUT]
    name, model = f"flamingo-{given.get('arch', Config.arch)}", [*FROZEN_PARTS, *MODEL_FLAGS, "train_head_rows"]
    cfg = common.resolve_config(Config, PRESETS, given, name, inputs, model, PER_START)
    check_config(cfg)
    return cfg


def check_config(cfg: Config) -> None:
    counts = """image_size cross_attn_every_n_layers perceiver_depth perceiver_latents mmc4_max_num_images steps
        num_epochs train_num_samples_laion train_num_samples_mmc4 global_batch gradient_accumulation_steps class_orders
        num_beams max_new_tokens""".split()
    amounts = """pile_freq mmc4_min_num_images max_corrupt_rate workers lr warmup_steps weight_decay clip eval_samples
        shots text_shots log_every eval_every save_every keep_checkpoints""".split()
    common.require_at_least(cfg, 0, *amounts)
    common.require_at_least(cfg, 1, *counts, *(f"batch_size_{name}" for name in STREAMS))
    common.require_at_least(cfg, 2, "eval_batch_size", *(f"{name}_max_tokens" for name in STREAMS))
    if cfg.mmc4_shards and cfg.mmc4_textsim_threshold > 1:
        common.say("warning: MMC4's similarities are cosines, so --mmc4_textsim_threshold should be near 0.24")
    for name in ("eval_vqa", "eval_vqa_train"):
        if len(getattr(cfg, name)) not in (0, 2):
            raise UserError(f"--{name} takes two files: the questions, then the annotations")
    if cfg.mode == "train" and not (cfg.laion_shards or cfg.mmc4_shards or (cfg.pile_shards and cfg.pile_freq == 1)):
        raise UserError("nothing to train on: give --laion_shards, --mmc4_shards, or --pile_shards with --pile_freq 1")
    if cfg.save_checkpoints_to_wandb and not cfg.wandb and cfg.mode == "train":
        raise UserError("--save_checkpoints_to_wandb needs --wandb")


# ---------------------------------------------------------------------------------------------------------------------
# Towers: the frozen vision encoder and language model


def repeated_layers(network: nn.Module) -> tuple[str, list[nn.Module]]:
    """A transformer's layers and their name: the list that holds most of its weights."""
    lists = [(name, list(m)) for name, m in network.named_modules() if isinstance(m, (nn.ModuleList, nn.Sequential))]
    return max(lists, key=lambda item: sum(p.numel() for m in item[1] for p in m.parameters()), default=("", []))


class VisionTower(nn.Module):
    """uint8 images (I, 3, size, size) -> patch tokens (I, P, Dv), and one vector an image for --rices."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network: Any = network.requires_grad_(False).eval()
        self.size = size
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(-1, 1, 1), persistent=False)

    @torch.no_grad()
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode((images - self.mean) / self.std)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class OpenClipTower(VisionTower):
    def __init__(self, cfg: Config) -> None:
        import open_clip

        name, tag = cfg.vision_encoder_path, cfg.vision_encoder_pretrained
        if name.endswith(".json") and os.path.exists(name):
            open_clip.add_model_config(name)
            name = Path(name).stem
        if ":" not in name and name not in open_clip.list_models():
            raise UserError(f"{name} is not a folder, a hub name (owner/model) or one of open_clip.list_models()")
        quick_gelu = bool(tag and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu"))  # as OpenAI's were trained
        visual = open_clip.create_model(
            name, tag or None, force_quick_gelu=quick_gelu, force_image_size=cfg.image_size
        ).visual
        visual.output_tokens = not hasattr(visual, "trunk")
        visual.final_ln_after_pool = cfg.vision_tokens == "pre_ln"
        stated = visual.preprocess_cfg
        super().__init__(visual, int(np.min(stated["size"])), stated["mean"], stated["std"])

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        if self.network.output_tokens:
            pooled, tokens = self.network(pixels)
            return tokens, pooled
        x = self.network.trunk.forward_features(pixels)  # a timm model: a feature map, or tokens
        tokens = x.flatten(2).mT if x.ndim == 4 else x[:, getattr(self.network.trunk, "num_prefix_tokens", 0) :]
        return tokens, tokens.mean(1)


class TransformersTower(VisionTower):
    def __init__(self, cfg: Config) -> None:
        from transformers import AutoModel

        network = weights.pretrained(AutoModel, cfg.vision_encoder_path, **hub_options(cfg))
        network = getattr(network, "vision_model", network)  # CLIP and SigLIP come with a text tower
        if not hasattr(network.config, "patch_size"):
            raise UserError(f"{cfg.vision_encoder_path} is a {network.config.model_type}, not a vision transformer")
        if hasattr(network, "pooler"):
            network.pooler = None  # unused, and often left random
        network.config.mask_ratio = 0.0  # a masked autoencoder's encoder is to see everything
        stated = weights.preprocessing(cfg.vision_encoder_path, cfg.offline)
        size = cfg.image_size or stated.get("size") or network.config.image_size
        super().__init__(
            network, size, stated.get("mean", (0.485, 0.456, 0.406)), stated.get("std", (0.229, 0.224, 0.225))
        )
        self.accepts = set(inspect.signature(network.forward).parameters)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        patches = (self.size // self.network.config.patch_size) ** 2
        options = {
            "interpolate_pos_encoding": self.size != self.network.config.image_size,
            "noise": torch.arange(patches, device=pixels.device).expand(len(pixels), -1),  # ViTMAE: keep image order
        }
        x = self.network(pixels, **{k: v for k, v in options.items() if k in self.accepts}).last_hidden_state
        return x[:, -patches:], x[:, 0] if x.shape[1] > patches else x.mean(1)


def hub_options(cfg: Config) -> dict[str, bool]:
    return {"local_files_only": cfg.offline, "trust_remote_code": cfg.trust_remote_code}


def load_vision_tower(cfg: Config) -> VisionTower:
    path = cfg.vision_encoder_path
    is_transformers = os.path.isdir(path) or ("/" in path and ":" not in path and not path.endswith(".json"))
    torch.manual_seed(0)  # a random tower is the same in every run, so that a checkpoint need not hold it
    with blame("vision_encoder_path"), weights.loading(path):
        tower = (TransformersTower if is_transformers else OpenClipTower)(cfg)
        tower(torch.zeros(1, 3, tower.size, tower.size))  # what is no ViT fails here, with the flag's name
    return tower


PACKABLE = ("gpt_neox", "opt", "llama", "gpt2")  # plain causal attention, with positions from position_ids


def packed_attention(
    _: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, sequences: list[Runs], scaling: float, **_options: Any
) -> tuple[Tensor, None]:
    """The language model's self-attention when a batch is one row without padding: (1, H, N, d) -> (1, N, H, d)."""
    outputs = []
    for runs in sequences:  # padding stands after the real tokens, so causality hides it
        qs, ks, vs = (runs.pad(x[0].transpose(0, 1)).transpose(1, 2) for x in (q, k, v))  # (B, H, T, d)
        y = F.scaled_dot_product_attention(
            qs, ks, vs, is_causal=True, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(runs.unpad(y.transpose(1, 2)))
    return torch.cat(outputs)[None], None


def load_language_model(cfg: Config) -> tuple[Any, Vocabulary]:
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    AttentionInterface.register("packed", packed_attention)
    name = cfg.tokenizer_path or cfg.lm_path
    with blame("tokenizer_path" if cfg.tokenizer_path else "lm_path"), weights.loading(name):
        vocabulary = Vocabulary(AutoTokenizer.from_pretrained(name, **hub_options(cfg)))
    with blame("lm_path"), weights.loading(cfg.lm_path):
        lm = weights.pretrained(AutoModelForCausalLM, cfg.lm_path, **hub_options(cfg)).requires_grad_(False).eval()
        if lm.config.model_type not in PACKABLE:  # does it work the way Flamingo.read and Flamingo.logits assume?
            ids = torch.arange(1, 5)[None]
            h = lm.base_model(inputs_embeds=lm.get_input_embeddings()(ids)).last_hidden_state
            if not torch.allclose(lm.get_output_embeddings()(h), lm(ids).logits, atol=1e-4):
                raise UserError(f"{cfg.lm_path} rescales its embeddings or logits, which this script does not do")
    if vocabulary.pretrained_size > lm.get_input_embeddings().num_embeddings:
        raise UserError(f"--tokenizer_path: {name} has more tokens than {cfg.lm_path} has embeddings")
    return lm, vocabulary


# ---------------------------------------------------------------------------------------------------------------------
# Model

HEADS, INNER = 8, 512  # of every attention in the connector, whatever the towers' widths


def attend(q: Tensor, kv: Tensor) -> Tensor:
    """(I, queries, 512) and (I, keys, 1024) -> (I, queries, 512)."""
    q, k, v = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in (q, *kv.chunk(2, -1)))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def feed_forward(width: int) -> nn.Module:
    hidden = 4 * width
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, hidden, False), nn.GELU(), nn.Linear(hidden, width, False)
    )


class PerceiverLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm_media, self.norm_latents = nn.LayerNorm(width), nn.LayerNorm(width)
        self.to_q = nn.Linear(width, INNER, bias=False)
        self.to_kv = nn.Linear(width, 2 * INNER, bias=False)
        self.to_out = nn.Linear(INNER, width, bias=False)
        self.ff = feed_forward(width)

    def forward(self, z: Tensor, patches: Tensor) -> Tensor:
        # to_kv(norm_media(x)), with the norm's gain and bias folded into the weight: then the patches, which arrive
        # standardised, need no gradient.
        weight = self.to_kv.weight
        media = F.linear(patches, weight * self.norm_media.weight, weight @ self.norm_media.bias)  # (I, P, 1024)
        normed = self.norm_latents(z)  # (I, L, Dv); in the first layer (1, L, Dv), the same for every image
        q, own = (projection(normed).expand(len(patches), -1, -1) for projection in (self.to_q, self.to_kv))
        z = z + self.to_out(attend(q, torch.cat([media, own], 1)))
        return z + self.ff(z)


class Perceiver(nn.Module):
    """Resamples each image's patches (I, P, Dv) to a fixed number of latents (I, L, Dv)."""

    def __init__(self, width: int, depth: int, latents: int) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.randn(latents, width))
        self.layers = nn.ModuleList(PerceiverLayer(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, patches: Tensor) -> Tensor:
        z, patches = self.latents[None], F.layer_norm(patches.float(), patches.shape[-1:])
        for layer in self.layers:
            z = layer(z, patches)
        return self.norm(z)


class Media(NamedTuple):
    """The images of one pass through the language model, and who sees them."""

    latents: Tensor  # (I, L, Dv)
    viewers: Tensor  # (S,)
    chunks: Runs  # the viewers of each image
    projected: dict[nn.Module, Tensor] | None = None  # while decoding: each block's keys and values, made once


class GatedBlock(nn.Module):
    """Runs before a decoder layer. Each token attends to the latents of the latest image, and of no other."""

    def __init__(self, width: int, vision_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, INNER, bias=False)
        self.to_kv = nn.Linear(vision_width, 2 * INNER, bias=False)
        self.to_out = nn.Linear(INNER, width, bias=False)
        self.ff = feed_forward(width)
        self.attn_gate = nn.Parameter(torch.zeros(1))  # zero gates: training starts from the bare language model
        self.ff_gate = nn.Parameter(torch.zeros(1))

    def forward(self, h: Tensor, media: Media | None) -> Tensor:
        x = h.flatten(0, 1)  # (N, D)
        if media is not None:
            kv = (
                self.to_kv(media.latents)
                if media.projected is None
                else self._remembered(media.latents, media.projected)
            )
            q = self.to_q(self.norm(x.index_select(0, media.viewers)))  # (S, 512)
            seen = self.to_out(media.chunks.unpad(attend(media.chunks.pad(q), kv)))  # (S, D)
            x = x.index_add(0, media.viewers, (self.attn_gate.tanh() * seen).to(x.dtype))
        return torch.addcmul(x, self.ff_gate.tanh(), self.ff(x)).view_as(h)

    def _remembered(self, latents: Tensor, projected: dict[nn.Module, Tensor]) -> Tensor:
        if self not in projected:
            projected[self] = self.to_kv(latents)
        return projected[self]


class Flamingo(nn.Module):
    added: Tensor

    def __init__(self, cfg: Config, vision: VisionTower, lm: Any, vocabulary: Vocabulary) -> None:
        super().__init__()
        assert cfg.cross_attn_every_n_layers and cfg.vocab_size
        self.vision, self.lm, self.vocabulary = vision, lm, vocabulary
        self.packed = lm.config.model_type in PACKABLE
        self.context = getattr(lm.config, "max_position_embeddings", None) or 2048
        self.media: Media | None = None  # set during a pass through the language model, for the hooks below
        self.changed: set[str] = set()  # frozen tensors that --init replaced, and that checkpoints must therefore hold

        vision_width = vision(torch.zeros(1, 3, vision.size, vision.size))[0].shape[-1]
        self.perceiver = Perceiver(vision_width, cfg.perceiver_depth, cfg.perceiver_latents)
        layers_name, layers = repeated_layers(lm)
        if cfg.cross_attn_every_n_layers > len(layers):
            raise UserError(f"--cross_attn_every_n_layers is more than the {len(layers)} layers of {cfg.lm_path}")
        self.gated = nn.ModuleDict()
        for i in range(cfg.cross_attn_every_n_layers - 1, len(layers), cfg.cross_attn_every_n_layers):
            self.gated[str(i)] = GatedBlock(lm.config.hidden_size, vision_width)
            layers[i].register_forward_pre_hook(functools.partial(self._before_layer, str(i)))

        # The two added tokens get rows of their own, so that the tables need no gradient and no optimizer state.
        rows = [vocabulary.eoc, vocabulary.image]
        self.register_buffer("added", torch.tensor(rows), persistent=False)
        lm.resize_token_embeddings(cfg.vocab_size, mean_resizing=False).requires_grad_(False)
        embedding, head = lm.get_input_embeddings().weight, lm.get_output_embeddings().weight
        for table in (embedding, head):  # a new row starts as the mean of the real ones
            table[vocabulary.pretrained_size :] = table[: vocabulary.pretrained_size].mean(0)
        self.token_rows = nn.Parameter(embedding[rows], requires_grad=not cfg.freeze_lm_embeddings)
        self.head_rows = (
            None if head is embedding else nn.Parameter(head[rows], requires_grad=bool(cfg.train_head_rows))
        )
        names = {p: name for name, p in lm.named_parameters()}
        self.layout = openflamingo.Layout(layers_name, names[embedding], names[head], rows)

    def _before_layer(self, index: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.gated[index](args[0], self.media), *args[1:]

    def train(self, mode: bool = True) -> Flamingo:
        return super().train(False)  # the connector has no dropout, and the frozen parts are to use none

    def blocks(self) -> list[nn.Module]:
        frozen = [*repeated_layers(self.vision)[1], *repeated_layers(self.lm)[1]]
        return [*frozen, *self.perceiver.layers, *self.gated.values()]

    def own_weights(self) -> list[str]:
        """The tensors that the pretrained towers do not bring."""
        return [name for name, _ in self.named_parameters() if not name.startswith(("vision.", "lm."))]

    def see(self, images: Tensor) -> Tensor:
        return self.perceiver(self.vision(images)[0])  # (I, L, Dv)

    def read(self, ids: Tensor, media: Media | None, **options: Any) -> Any:
        """The language model up to its final norm. With the option `sequences`, ids is one packed row."""
        embedding = self.lm.get_input_embeddings()
        x = embedding(ids)  # (B, T, D)
        for token, row in zip(self.added, self.token_rows * getattr(embedding, "embed_scale", 1)):
            x = torch.where((ids == token)[..., None], row, x)
        if self.packed:
            self.lm.config._attn_implementation = "packed" if "sequences" in options else "sdpa"
        self.media = media
        try:
            return self.lm.base_model(inputs_embeds=x, **options)
        finally:
            self.media = None

    def added_logits(self, h: Tensor) -> Tensor:
        bias = self.lm.get_output_embeddings().bias
        rows = self.token_rows if self.head_rows is None else self.head_rows
        return F.linear(h, rows, None if bias is None else bias[self.added])  # (..., 2)

    def logits(self, h: Tensor) -> Tensor:
        return self.lm.get_output_embeddings()(h).index_copy(-1, self.added, self.added_logits(h)).float()

    def hidden(self, batch: Batch, latents: Tensor) -> Tensor:
        # Unpacked rows need no mask: their padding is on the right, and causality hides it.
        layout = {"sequences": batch.sequences, "position_ids": batch.positions} if batch.sequences else {}
        media = Media(latents, batch.viewers, batch.chunks)
        return self.read(batch.ids, media, use_cache=False, **layout).last_hidden_state.flatten(0, 1)  # (N, D)

    def forward(self, batch: Batch, latents: Tensor | None = None) -> Tensor:
        """Each stream's cross-entropy, summed over its targets."""
        h = self.hidden(batch, self.see(batch.images) if latents is None else latents)
        h = h.index_select(0, batch.predictors)  # (M, D): logits are computed only where there is a target
        head = self.lm.get_output_embeddings()
        losses = HeadLoss.apply(h, self.added_logits(h), head, self.added, batch.targets, torch.is_grad_enabled())
        return (batch.streams * losses).sum(1)


# ---------------------------------------------------------------------------------------------------------------------
# Loss

LOGITS_AT_ONCE = 8_000_000  # on a CPU; a GPU takes sixteen times as many


class HeadLoss(torch.autograd.Function):
    """Each target's cross-entropy under a frozen head, two of whose columns are replaced by `added_logits`.

    The gradient, softmax minus one-hot, is taken back through the head at once, a chunk of targets at a time. So the
    (M, V) logits, otherwise a step's largest tensor, are never all in memory and are not kept for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, added_logits: Tensor, head: nn.Linear, added: Tensor, targets: Tensor, need_grad: bool
    ) -> Tensor:
        losses, d_h, d_added = (
            h.new_empty(len(h), dtype=torch.float32),
            torch.empty_like(h),
            torch.empty_like(added_logits),
        )
        weight = head.weight.to(added_logits.dtype)  # autocast's dtype, cast once
        size = max(1, LOGITS_AT_ONCE * (16 if h.is_cuda else 1) // len(weight))
        for chunk in (slice(start, start + size) for start in range(0, len(h), size)):
            logits = F.linear(h[chunk], weight, head.bias).index_copy_(1, added, added_logits[chunk]).float()
            target = targets[chunk, None]
            picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, target)
            total = logits.exp_().sum(1, keepdim=True)
            losses[chunk] = (total.log() - picked)[:, 0]
            if need_grad:
                d_logits = logits.div_(total).scatter_add_(1, target, -torch.ones_like(total))
                d_added[chunk] = d_logits[:, added]
                d_h[chunk] = d_logits.index_fill_(1, added, 0).to(weight.dtype) @ weight
        ctx.save_for_backward(d_h, d_added)
        return losses

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *(d * grads[0][:, None] for d in ctx.saved_tensors), None, None, None, None


# ---------------------------------------------------------------------------------------------------------------------
# Generation


class Decoder:
    """Reads left-padded prompts once, then continues them. A prompt may fan out into several adjacent rows."""

    def __init__(self, model: Flamingo, prompts: Batch) -> None:
        accepted = inspect.signature(model.lm.base_model.forward).parameters
        self.cache_name = "cache" if "cache" in accepted else "past_key_values"  # renamed within transformers 5
        self.takes_positions = "position_ids" in accepted
        self.model, self.cache, self.mask = model, None, prompts.mask
        self.has_image = prompts.image_counts > 0
        self.projected: dict[nn.Module, Tensor] = {}
        self.latents = media = None
        if len(prompts.images):
            media = Media(model.see(prompts.images), prompts.viewers, prompts.chunks)
            self.latents = media.latents[prompts.image_counts.cumsum(0)[self.has_image] - 1]  # each prompt's last image
        self.log_probs = model.logits(self._read(prompts.ids, media)[:, -1]).log_softmax(-1)  # (B, V): the next token's

    def _read(self, ids: Tensor, media: Media | None) -> Tensor:
        options: dict[str, Any] = {self.cache_name: self.cache, "use_cache": True, "attention_mask": self.mask}
        if self.takes_positions:
            options["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self.model.read(ids, media, **options)
        self.cache = output[self.cache_name]
        return output.last_hidden_state

    def select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)  # type: ignore[attr-defined]
        self.mask, self.log_probs = self.mask[rows], self.log_probs[rows]

    def feed(self, ids: Tensor) -> Tensor:
        """Append ids (rows, T) and return the log-probabilities (rows, T, V) that follow each."""
        self.mask, media = F.pad(self.mask, (0, ids.shape[1]), value=True), None
        if self.latents is not None:
            each = ids.numel() // len(self.has_image)
            chunks = common.to_device(Runs.of([each] * len(self.latents)), ids.device)
            media = Media(self.latents, self.has_image.repeat_interleave(each).nonzero()[:, 0], chunks, self.projected)
        log_probs = self.model.logits(self._read(ids, media)).log_softmax(-1)
        self.log_probs = log_probs[:, -1]
        return log_probs


def generate(model: Flamingo, prompts: Batch, beams: int, max_new: int, length_penalty: float = 0.0) -> list[list[int]]:
    """Each prompt's continuation, up to and including <|endofchunk|>, by beam search. One beam is greedy decoding."""
    vocabulary, decoder = model.vocabulary, Decoder(model, prompts)
    count, device = len(prompts.ids), prompts.ids.device
    penalty = length_penalty if beams > 1 else 0.0
    first_row = torch.arange(count, device=device)[:, None] * beams
    decoder.select(torch.arange(count, device=device).repeat_interleave(beams))
    scores = torch.tensor([0.0] + [-math.inf] * (beams - 1), device=device).repeat(count, 1)  # (B, beams)
    tokens = prompts.ids.new_zeros(count * beams, 0)
    best: list[tuple[float, list[int]]] = [(-math.inf, [])] * count
    for length in range(1, max_new + 1):
        log_probs = decoder.log_probs[:, : vocabulary.size].clone()
        log_probs[:, vocabulary.image] = -math.inf  # there would be no image to go with it
        top, index = (scores.view(-1, 1) + log_probs).view(count, -1).topk(2 * beams)  # so that `beams` stay open
        rows, token = first_row + index // vocabulary.size, index % vocabulary.size  # (B, 2 * beams)
        grown = torch.cat([tokens[rows], token[..., None]], -1)
        closing = (token == vocabulary.eoc) | (length == max_new)
        for i, j in closing[:, :beams].nonzero().tolist():
            if float(top[i, j]) / length**penalty > best[i][0]:
                best[i] = float(top[i, j]) / length**penalty, grown[i, j].tolist()
        scores, kept = top.masked_fill(closing, -math.inf).topk(beams)
        reachable = scores[:, 0] / (max_new if penalty > 0 else length + 1) ** penalty
        if all(score >= bound for (score, _), bound in zip(best, reachable.tolist())):
            break
        tokens = grown.take_along_dim(kept[..., None], 1).flatten(0, 1)
        decoder.select(rows.gather(1, kept).flatten())
        decoder.feed(tokens[:, -1:])
    return [ids for _, ids in best]


def rank_classes(model: Flamingo, prompt: Batch, classes: Sequence[Sequence[int]], batch_size: int) -> Tensor:
    """The mean log-probability of each class's tokens after one prompt, which is read only once."""
    start, scores = Decoder(model, prompt), []
    for first in range(0, len(classes), batch_size):
        names = [torch.tensor(ids) for ids in classes[first : first + batch_size]]
        ids = nn.utils.rnn.pad_sequence(names, batch_first=True, padding_value=-1).to(prompt.ids.device)  # (C, T)
        real, ids = ids >= 0, ids.clamp(min=0)
        decoder = copy.copy(start)
        decoder.cache = copy.deepcopy(start.cache)
        decoder.select(ids.new_zeros(len(ids)))
        log_probs = torch.cat([decoder.log_probs[:, None], decoder.feed(ids)[:, :-1]], 1)  # (C, T, V)
        scores.append((log_probs.gather(2, ids[..., None])[..., 0] * real).sum(1) / real.sum(1))
    return torch.cat(scores)


# ---------------------------------------------------------------------------------------------------------------------
# Set-up


def write_demo() -> None:
    """The shapes world, with a tiny tower and language model. Both are random: the connector learns everything."""
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, ViTConfig, ViTModel

    common.say(f"writing the demo's files to {DEMO}")
    torch.manual_seed(0)
    sizes: Any = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4)
    with files.create_folder(DEMO) as folder, weights.loading("the demo's models"):
        shapes.write_world(folder)
        tokens = shapes.write_tokenizer(folder / "lm")
        lm = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=tokens, num_hidden_layers=2, initializer_range=0.06, **sizes))
        nn.init.normal_(lm.get_output_embeddings().weight, std=0.3)  # wide enough for confident predictions
        lm.save_pretrained(folder / "lm")
        vision = ViTModel(ViTConfig(image_size=shapes.SIZE, patch_size=8, num_hidden_layers=1, **sizes))
        nn.init.normal_(vision.embeddings.position_embeddings, std=0.3)  # as loud as the pixels
        vision.save_pretrained(folder / "vision")


class Start(NamedTuple):
    """Where the weights come from: a checkpoint of ours (`meta`), a file of OpenFlamingo's (`theirs`), or nowhere."""

    path: str = ""
    resume: bool = False
    meta: dict[str, Any] | None = None
    theirs: openflamingo.Checkpoint | None = None


def find_start(cfg: Config) -> Start:
    for flag, path in [
        ("out_dir", cfg.out_dir),
        ("resume_from_checkpoint", cfg.resume_from_checkpoint),
        ("out_dir", openflamingo.latest_in(cfg.out_dir)),
        ("init", cfg.init),
    ]:
        with blame(flag):
            ours = common.find_checkpoint(path) if path else None
            if ours:
                return Start(ours[0], flag != "init", meta=ours[1])
            if path and path != cfg.out_dir:
                file = openflamingo.file_at(path)
                return Start(file, flag != "init", theirs=openflamingo.read(file))
    if cfg.mode != "train":
        raise UserError(f"--mode {cfg.mode} needs weights, and {cfg.out_dir} has none; give --out_dir or --init")
    return Start()


def build_model(cfg: Config, start: Start) -> tuple[Flamingo, dict[str, Any]]:
    """The model with its starting weights, on the CPU, and what identifies it. Fills in the flags left open."""
    lm, vocabulary = load_language_model(cfg)
    vision = load_vision_tower(cfg)
    identity = {
        "lm_path": common.fingerprint(lm.parameters()),
        "tokenizer_path": vocabulary.fingerprint(),
        "vision_encoder_path": common.fingerprint(vision.parameters()),
    }
    fallback = {"cross_attn_every_n_layers": 1, "vocab_size": vocabulary.size, "train_head_rows": True}
    read_off = openflamingo.settings(start.theirs.weights) if start.theirs else {}
    for name, value in {**fallback, **read_off, "image_size": vision.size}.items():
        if getattr(cfg, name) is None:
            setattr(cfg, name, value)
    cfg.train_head_rows = cfg.train_head_rows and not cfg.freeze_lm_embeddings
    common.require_at_least(cfg, max(vocabulary.eoc, vocabulary.image) + 1, "vocab_size")
    identity.update({name: getattr(cfg, name) for name in MODEL_FLAGS})
    vocabulary.size = min(vocabulary.size, cfg.vocab_size or vocabulary.size)

    torch.manual_seed(cfg.seed)
    model = Flamingo(cfg, vision, lm, vocabulary)  # the one place where the architecture is chosen
    if start.path:
        load_start(model, start, identity, partial=cfg.init_partial and not start.resume)
    return model, identity


def load_start(model: Flamingo, start: Start, identity: dict[str, Any], partial: bool) -> None:
    required = model.own_weights()
    if start.theirs:
        state = openflamingo.import_weights(start.theirs.weights, model.layout)
        for rows in ("token_rows", "head_rows"):  # OpenFlamingo leaves out Llama's head, and MPT's frozen table
            if rows in required and rows not in state:
                required.remove(rows)
                common.say(f"{start.path} has no {rows} for <image> and <|endofchunk|>; they start as the mean row")
    else:
        if start.meta and not partial:
            common.require_same(start.path, start.meta, identity)
        state = dict(checkpoints.read(start.path, "model"))
    model.changed = common.load_weights(model, state, required, start.path, partial)


def open_streams(cfg: Config, prefix: str, held_out: bool) -> list[Stream]:
    streams = []
    for number, name in enumerate(STREAMS):
        flag = f"{prefix}{name}_shards"
        if getattr(cfg, flag) and (held_out or name != "pile" or cfg.pile_freq):
            seed, resample = (0, False) if held_out else (len(STREAMS) * cfg.seed + number, cfg.dataset_resampled)
            streams.append(Stream(name, flag, getattr(cfg, flag), seed, resample, progress=common.rank() == 0))
    return streams


def batch_builder(cfg: Config, model: Flamingo, streams: list[Stream], training: bool) -> BatchBuilder:
    for flag in (f"{stream.name}_max_tokens" for stream in streams):
        if getattr(cfg, flag) > model.context:
            raise UserError(
                f"--{flag} {getattr(cfg, flag)} is more than the {model.context} positions of {cfg.lm_path}"
            )
    rules = DocumentRules(
        threshold=cfg.mmc4_textsim_threshold,
        matching=cfg.mmc4_matching,
        min_image_bytes=cfg.mmc4_min_image_bytes,
        min_images=cfg.mmc4_min_num_images,
        max_images=cfg.mmc4_max_num_images,
        max_tokens=cfg.mmc4_max_tokens,
        drop_single=cfg.mmc4_drop_single,
    )
    limits = cfg.laion_max_tokens, cfg.pile_max_tokens
    return BatchBuilder(
        streams, Reader(model.vocabulary, model.vision.size, model.packed, *limits, rules, cfg.flip), training
    )


def open_tasks(cfg: Config) -> list[fewshot.Task]:
    with blame("eval_images"):
        finder = layouts.ImageFinder(cfg.eval_images) if cfg.eval_images else None
    with blame("class_names"):
        names = layouts.read_class_names(cfg.class_names) if cfg.class_names else None
    kinds: list[tuple[str, str, str, Any]] = [
        ("caption", "eval_captions", cfg.caption_prompt, lambda url: layouts.read_coco_captions(url, finder)),
        ("vqa", "eval_vqa", cfg.vqa_prompt, lambda urls: layouts.read_vqa(urls[0], urls[1], finder)),
        ("class", "eval_classes", cfg.caption_prompt, lambda url: layouts.read_image_folder(url, names)),
    ]
    tasks = []
    for name, flag, template, read in kinds:
        if getattr(cfg, flag):
            with blame(flag):
                items = read(getattr(cfg, flag))
            with blame(f"{flag}_train"):
                training = read(getattr(cfg, f"{flag}_train")) if getattr(cfg, f"{flag}_train") else []
            tasks.append(fewshot.Task.of(name, template, items, training, cfg.eval_samples, cfg.seed))
            with blame("shots" if cfg.shots else "text_shots"):  # found out now, not after the training
                tasks[-1].demonstrations(0, cfg.shots or cfg.text_shots, cfg.seed)
    return tasks


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation


def held_out_loss(model: Flamingo, streams: list[Stream], cfg: Config, device: torch.device) -> dict[str, float]:
    """The loss per target, and the same with each sample given the next one's images.

    The batches are the same at any world size; ranks take them in turn.
    """
    if not streams:
        return {}
    requests = []
    for i, stream in enumerate(streams):
        count = min(stream.order.total, cfg.eval_samples or stream.order.total)
        parts = max(1, min(-(-count // cfg.eval_batch_size), count // 2))  # two in a batch at least, to swap images
        for part in range(parts):
            positions = range(count * part // parts, count * (part + 1) // parts)
            requests.append([positions if j == i else range(0) for j in range(len(streams))])
    mine = requests[common.rank() :: common.world_size()]
    sums = torch.zeros(3, len(streams), dtype=torch.float64)  # loss, shuffled loss, targets
    seen = Tally()
    build = batch_builder(cfg, model, streams, training=False)
    with common.evaluating(model, cfg, device), common.prefetch(build, mine, cfg.workers, device) as loader:
        for batch, tally in common.track(loader, "held-out loss", len(mine)):
            latents = model.see(batch.images)
            swapped = latents[batches.others_images(batch.image_counts.tolist())]
            sums += torch.stack([model(batch, latents), model(batch, swapped), batch.streams.sum(1)]).cpu()
            seen.add(tally)
    seen = functools.reduce(Tally.add, common.gather([seen]), Tally())
    for note in seen.notes:
        common.say(f"warning: left out a corrupt held-out sample ({note})")
    loss, shuffled, targets = torch.stack(common.gather([sums])).sum(0)
    scores = {"loss": loss.sum() / targets.sum(), "loss_shuffled_images": shuffled.sum() / targets.sum()}
    for i, stream in enumerate(streams):
        if not targets[i]:
            raise UserError(f"--{stream.flag}: no usable sample; see the stream's format in docs/data.md")
        scores[f"loss_{stream.name}"] = loss[i] / targets[i]
        if stream.name != "pile":
            scores[f"loss_{stream.name}_shuffled_images"] = shuffled[i] / targets[i]
    irregular = {key: seen.counts[key] for key in Tally.KEYS if key != "samples" and seen.counts[key]}
    return {**{key: float(value) for key, value in scores.items()}, **irregular}


def read_pixels(model: Flamingo, urls: Iterable[str]) -> list[np.ndarray]:
    return [images.centre_square(images.read(url), model.vision.size) for url in urls]


def answer_task(model: Flamingo, task: fewshot.Task, cfg: Config, device: torch.device) -> list[tuple[int, str, bool]]:
    """This rank's share of a few-shot task, as (item, answer, whether its prompt was cut)."""
    vocabulary, max_new = model.vocabulary, cfg.max_new_tokens or task.max_new_tokens
    classes = [vocabulary.plain(name) for name in task.classes]
    room = model.context - max(map(len, classes), default=max_new)

    def embed(items: Sequence[layouts.Item]) -> Tensor:
        pixels = torch.from_numpy(np.stack(read_pixels(model, (item.image for item in items))))
        return F.normalize(model.vision(pixels.to(device))[1].float())

    def prompts(numbers: Sequence[int], order: int = 0) -> tuple[Batch, list[bool]]:
        rows, cuts = [], []
        for n in numbers:
            similarity = (pool @ embed([task.items[n]])[0]).cpu().numpy() if cfg.rices else None
            shown = task.demonstrations(n, cfg.shots or cfg.text_shots, cfg.seed, similarity)
            shown = [shown[i] for i in generator(cfg.seed, n, order).permutation(len(shown))] if order else shown
            ids, urls, cut = task.prompt(vocabulary, task.items[n], shown, cfg.shots > 0, room)
            rows.append((ids, read_pixels(model, urls)))
            cuts.append(cut)
        return common.to_device(batches.for_prompts(rows, vocabulary.image), device), cuts

    size = cfg.eval_batch_size
    if cfg.rices:
        pool = torch.cat([embed(task.pool[i : i + size]) for i in range(0, len(task.pool), size)])
    results: list[tuple[int, str, bool]] = []
    size = 1 if classes else size
    for first in common.track(range(common.rank() * size, len(task.items), common.world_size() * size), task.name):
        numbers = range(first, min(first + size, len(task.items)))
        batch, cuts = prompts(numbers)
        if classes:
            orders = [batch, *(prompts(numbers, order)[0] for order in range(1, cfg.class_orders))]
            scores = torch.stack([rank_classes(model, prompt, classes, cfg.eval_batch_size) for prompt in orders])
            answers = [task.classes[int(scores.mean(0).argmax())]]
        else:
            generated = generate(model, batch, cfg.num_beams, max_new, cfg.length_penalty)
            answers = [task.clean(vocabulary.decode(ids)) for ids in generated]
        results += zip(numbers, answers, cuts)
    return results


def few_shot_scores(model: Flamingo, tasks: list[fewshot.Task], cfg: Config, device: torch.device) -> dict[str, float]:
    """Scores each task, and leaves its answers and a picture of some in samples/."""
    scores: dict[str, float] = {}
    for task in tasks:
        corrupt = dict(common.gather(task.unreadable(cfg.shots > 0 or cfg.rices, common.rank(), common.world_size())))
        if corrupt:
            common.say(f"warning: left out {len(corrupt)} corrupt {task.name} images, such as {min(corrupt.values())}")
            task, scores[f"{task.name}_skipped_images"] = task.without(corrupt), len(corrupt)
        with common.evaluating(model, cfg, device):
            _, answers, cuts = zip(*sorted(common.gather(answer_task(model, task, cfg, device))))
        if any(cuts):
            common.say(f"warning: {sum(cuts)} {task.name} prompts were too long and lost their first demonstrations")
        scores.update(task.score(answers))
        common.on_rank_0(functools.partial(task.save, answers, files.join(cfg.out_dir, "samples")))
    return scores


def evaluate(cfg: Config, device: torch.device) -> dict[str, float]:
    streams, tasks = open_streams(cfg, "val_", held_out=True), open_tasks(cfg)
    if not streams and not tasks:
        streams = open_streams(cfg, "", held_out=True)
        if not streams:
            raise UserError(f"nothing to evaluate: give one of --{', --'.join(HELD_OUT)}")
        common.say(f"no held-out data was given: evaluating on --{' and --'.join(stream.flag for stream in streams)}")
    start = find_start(cfg)
    model = build_model(cfg, start)[0].to(device)
    common.say(f"weights: {start.path}")
    step = {"step": start.meta["step"]} if start.meta else {}
    scores = {**step, **held_out_loss(model, streams, cfg, device), **few_shot_scores(model, tasks, cfg, device)}
    common.report(cfg.out_dir, scores)
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# Sampling and export


def sample(cfg: Config, device: torch.device) -> str:
    """Print the continuation of --prompt. With neither prompt nor images, caption the first held-out image."""
    urls = cfg.images or ([] if cfg.prompt else [task.items[0].image for task in open_tasks(cfg)[:1]])
    prompt = cfg.prompt if IMAGE in cfg.prompt else IMAGE * len(urls) + (cfg.prompt or cfg.caption_prompt)
    if not cfg.prompt and not urls:
        raise UserError("--mode sample needs --images, --prompt or both")
    if prompt.count(IMAGE) != len(urls):
        raise UserError(f"--prompt has {prompt.count(IMAGE)} {IMAGE} for {len(urls)} --images; give one for each")
    with blame("images"):
        shown = [images.read(url) for url in urls]
    model = build_model(cfg, find_start(cfg))[0].to(device)
    vocabulary, max_new = model.vocabulary, cfg.max_new_tokens or 20
    ids = vocabulary.encode(vocabulary.parse(prompt))
    if len(ids) + max_new > model.context:
        raise UserError(
            f"--prompt ({len(ids)} tokens) and --max_new_tokens exceed the model's {model.context} positions"
        )
    batch = batches.for_prompts([(ids, [images.centre_square(i, model.vision.size) for i in shown])], vocabulary.image)
    with common.evaluating(model, cfg, device):
        (generated,) = generate(model, common.to_device(batch, device), cfg.num_beams, max_new, cfg.length_penalty)
    continuation = vocabulary.decode(generated)
    common.say(prompt + continuation)
    record = {"prompt": prompt, "images": urls, "text": continuation}
    common.on_rank_0(lambda: text.write_json(files.join(cfg.out_dir, "samples", "sample.json"), record))
    return continuation


def export(cfg: Config) -> None:
    """Write export/checkpoint.pt for the open-flamingo package, and the arguments to build its model with."""
    model, _ = build_model(cfg, find_start(cfg))
    names = {*model.own_weights(), *model.changed, f"lm.{model.layout.embedding}", f"lm.{model.layout.head}"}
    is_open_clip = isinstance(model.vision, OpenClipTower)
    if is_open_clip and not cfg.vision_encoder_pretrained:  # a random tower cannot be fetched by name
        names.update(name for name in model.state_dict() if name.startswith("vision."))
    state = openflamingo.export_weights({k: v for k, v in model.state_dict().items() if k in names}, model.layout)
    arguments = {
        "clip_vision_encoder_path": re.sub(r"^.*/(.*)\.json$", r"\1", cfg.vision_encoder_path),
        "clip_vision_encoder_pretrained": cfg.vision_encoder_pretrained or None,
        "lang_encoder_path": cfg.lm_path,
        "tokenizer_path": cfg.tokenizer_path or cfg.lm_path,
        "cross_attn_every_n_layers": cfg.cross_attn_every_n_layers,
    }
    folder = files.join(cfg.out_dir, "export")
    about = {"create_model_and_transforms": arguments, "vision_tokens": cfg.vision_tokens, "vocab_size": cfg.vocab_size}
    common.on_rank_0(lambda: weights.write(files.join(folder, "checkpoint.pt"), state))
    common.on_rank_0(lambda: text.write_json(files.join(folder, "config.json"), about))
    common.say(f"wrote {folder}/checkpoint.pt")
    if not is_open_clip or (cfg.perceiver_depth, cfg.perceiver_latents) != (6, 64):
        common.say(
            "note: the open-flamingo package builds only open_clip towers and a perceiver of 6 layers, 64 latents"
        )


# ---------------------------------------------------------------------------------------------------------------------
# The loop


class Plan:
    """How many samples of each stream an update takes, and which of them this rank reads. Fills in the run's length."""

    def __init__(self, cfg: Config, names: list[str]) -> None:
        micro = {name: getattr(cfg, f"batch_size_{name}") for name in names}
        first = micro[names[0]]
        total = cfg.global_batch or first * cfg.gradient_accumulation_steps * common.world_size()
        self.accumulation = max(common.accumulation(total, first), cfg.gradient_accumulation_steps)
        self.sizes = {name: max(1, round(total * size / first)) for name, size in micro.items()}
        self.pile_freq = cfg.pile_freq

        stated = {name: getattr(cfg, f"train_num_samples_{name}", None) for name in names}
        lengths = [n / self.sizes[name] for name, n in stated.items() if n] or [10000 / total]
        if cfg.steps is None and max(lengths) - min(lengths) >= 1:
            raise UserError(
                "--train_num_samples_laion and --train_num_samples_mmc4 must be in the ratio of the batch sizes"
            )
        self.epoch = math.ceil(max(lengths))  # updates
        if cfg.save_every is None:
            cfg.save_every = 1000 if cfg.steps else self.epoch
        self.steps = cfg.steps = cfg.steps or cfg.num_epochs * self.epoch

    def taken(self, step: int) -> dict[str, int]:
        has_text = self.pile_freq == 1 or (step > 0 and self.pile_freq > 1 and step % self.pile_freq == 0)
        return {name: size if name != "pile" or has_text else 0 for name, size in self.sizes.items()}

    def advance(self, positions: dict[str, int], step: int) -> dict[str, int]:
        return {name: positions.get(name, 0) + count for name, count in self.taken(step).items()}

    def requests(self, first_step: int, positions: dict[str, int]) -> Iterator[list[range]]:
        """For each of this rank's micro-batches, the positions to read in each stream."""
        for step in range(first_step, self.steps):
            for part in range(self.accumulation):
                taken = self.taken(step).items()
                yield [common.my_share(positions.get(name, 0), count, part, self.accumulation) for name, count in taken]
            positions = self.advance(positions, step)

    def old_names(self, row: dict[str, Any]) -> dict[str, Any]:
        """The keys that OpenFlamingo's dashboards read."""
        names = {"global_step": row["step"]}
        for name, theirs in [("laion", "laion"), ("mmc4", "c4")]:
            if name in self.sizes:
                names[f"{theirs}_samples_per_second"] = speed = self.sizes[name] / row["step_time"]
                names[f"{theirs}_samples_per_second_per_gpu"] = speed / common.world_size()
        return names


def make_optimizer(model: Flamingo, cfg: Config) -> torch.optim.Optimizer:
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for name, p in trained if name.startswith("gated.")], "weight_decay": cfg.weight_decay},
        {"params": [p for name, p in trained if not name.startswith("gated.")], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=cfg.lr, betas=(0.9, 0.999), eps=1e-8, fused=True)


def restore(start: Start, model: Flamingo, optimizer: torch.optim.Optimizer, plan: Plan) -> common.Progress:
    """The optimizer's state and the place in the run; the weights are loaded already."""
    if not (start.resume and start.theirs):
        return common.restore(start.path, start.meta if start.resume else None, model, optimizer)
    if start.theirs.epoch is None:
        raise UserError(f"{start.path} holds only weights, so there is nothing to resume; give it to --init")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    common.load_optimizer(optimizer, model, openflamingo.import_optimizer(start.theirs, model.layout, trained))
    step = (start.theirs.epoch + 1) * plan.epoch
    common.say(f"resuming from {start.path} after update {step}")
    return common.Progress(step, {name: step * size for name, size in plan.sizes.items()})


def accumulate_gradients(
    parallel: nn.Module, micro_batches: Sequence[Batch], names: Sequence[str], cfg: Config, loss_scale: float
) -> dict[str, Tensor]:
    """An update's forward and backward passes. Returns this rank's share of the loss and of each stream's."""
    device = micro_batches[0].ids.device
    # Each stream's loss is a mean over the targets of the whole update, however it is split over ranks and passes.
    targets = common.sum_over_ranks(torch.stack([batch.streams.sum(1) for batch in micro_batches]).sum(0)).clamp(min=1)
    terms: dict[str, Any] = {}
    for i, batch in enumerate(micro_batches):
        with common.sync_gradients(parallel, last=i == len(micro_batches) - 1):
            with common.autocast(cfg.precision, device):
                losses = dict(zip(names, parallel(batch) / targets))
            loss: Any = sum(getattr(cfg, f"loss_multiplier_{name}") * losses[name] for name in names)
            (loss * loss_scale * common.world_size()).backward()  # the ranks' gradients are averaged, not summed
        for key, term in {"loss": loss, **{f"loss_{name}": losses[name] for name in names}}.items():
            terms[key] = terms.get(key, 0) + term.detach()
    return terms


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> None:
    streams = open_streams(cfg, "", held_out=False)
    val_streams, tasks = open_streams(cfg, "val_", held_out=True), open_tasks(cfg)
    names = [stream.name for stream in streams]
    plan, start = Plan(cfg, names), find_start(cfg)
    model, identity = build_model(cfg, start)
    identity.update({name: getattr(cfg, name) for name in TRAINING_FLAGS})
    identity.update({f"{name}_shards": None for name in STREAMS}, **{s.flag: s.shards.fingerprint() for s in streams})
    if start.resume and start.meta:
        common.require_same(start.path, start.meta, identity)
    build, saved = batch_builder(cfg, model, streams, training=True), {*model.own_weights(), *model.changed}

    parallel = common.parallelize(model, model.blocks(), cfg, device)
    optimizer = make_optimizer(model, cfg)
    progress = restore(start, model, optimizer, plan)
    del start  # it may hold a whole checkpoint
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    common.say(f"training {trained:,} parameters on {common.world_size()} x {device.type} in {cfg.precision}")
    sizes = " + ".join(f"{size} {name}" for name, size in plan.sizes.items())
    common.say(f"{plan.steps} updates of {sizes} samples; accumulation {plan.accumulation}")

    requests, validation = plan.requests(progress.step, progress.positions), {}
    with (
        common.Log(cfg, progress, plan.old_names) as log,
        common.prefetch(build, requests, cfg.workers, device) as loader,
    ):
        for step in range(progress.step, plan.steps):
            with log.timing("step_time"):
                with log.timing("data_time"):
                    micro_batches, tallies = zip(*[next(loader) for _ in range(plan.accumulation)])
                common.seed_step(cfg.seed, step)
                terms = accumulate_gradients(parallel, micro_batches, names, cfg, progress.loss_scale(cfg.precision))
                lr = cfg.lr * common.lr_factor(cfg.lr_scheduler, step, cfg.warmup_steps, plan.steps)
                row = common.update(
                    optimizer, progress, terms, tallies, lr=lr, clip=cfg.clip, precision=cfg.precision, stop=stop
                )
                progress.positions = plan.advance(progress.positions, step)
            log.check_data(tallies, cfg.max_corrupt_rate)

            evaluation_due = common.is_due(progress.step, cfg.eval_every, plan.steps)
            validation = held_out_loss(model, val_streams, cfg, device) if evaluation_due else {}
            log.step(row, validation)
            if progress.should_save(cfg.save_every, plan.steps):
                log.flush()
                folder = common.save_checkpoint(cfg, model, saved, optimizer, progress, identity)
                if cfg.save_checkpoints_to_wandb:
                    log.upload(folder)
            if progress.stopping:
                common.say(f"stopped after update {progress.step}; the same command goes on from {folder}")
                return

    stop.release()
    scores = {
        **(validation or held_out_loss(model, val_streams, cfg, device)),
        **few_shot_scores(model, tasks, cfg, device),
    }
    if scores:
        common.report(cfg.out_dir, {"step": progress.step, **scores})
    common.finish(cfg.out_dir, progress.step)


# ---------------------------------------------------------------------------------------------------------------------
# Main


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        cfg = parse_config(argv)
        if cfg.offline:
            os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
        stop = common.StopRequest(cfg.out_dir, listen=cfg.mode == "train")
        with stop, common.processes(cfg.device, cfg.dist_url, cfg.dist_backend, not cfg.no_set_device_rank) as device:
            cfg.precision = common.pick_precision(cfg.precision, device)
            if any(str(value).startswith(str(DEMO)) for value in vars(cfg).values()) and not DEMO.exists():
                write_demo()
            if cfg.mode == "train":
                train(cfg, device, stop)
            elif cfg.mode == "eval":
                evaluate(cfg, device)
            elif cfg.mode == "sample":
                sample(cfg, device)
            else:
                export(cfg)


if __name__ == "__main__":
    main()
