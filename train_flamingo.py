"""Flamingo: teach a frozen language model to read images, through a perceiver and gated cross-attention.

    python train_flamingo.py                                         # the demo: no network, no files
    torchrun --nproc_per_node 8 train_flamingo.py --preset 4b --laion_shards 'laion/{000..999}.tar' --mmc4_shards mmc4/
    python train_flamingo.py --mode sample --out_dir runs/mine --images cat.jpg --prompt '<image>A photo of'
    python train_flamingo.py --arch grounded --preset demo           # a model that points at what it names

Alayrac et al. 2022, as built by OpenFlamingo (Awadalla et al. 2023), whose flags and files work here; and with
--arch grounded, CoVLM (Li et al. 2023).
Sections: config, towers, model, loss, generation, the grounded model, set-up, evaluation, sampling and export,
the loop, main.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
import os
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import boxes, shapes
    from data.batching import crops
    from data.batching.order import Tally, generator, subset
    from data.batching.packing import Runs
    from data.errors import Rejected, UserError, blame, exit_on_user_error
    from data.flamingo import batches, evals as fewshot, original as openflamingo
    from data.flamingo.batches import Batch
    from data.flamingo.samples import IMAGE, DocumentRules, Vocabulary
    from data.flamingo.streams import BatchBuilder, Reader, Stream
    from data.formats import files, images, layouts, text, weights
    from data.grounded import demo as shape_phrases, evals as pointing, original as covlm
    from data.grounded.batches import Regions, RowBuilder, Rows, squash
    from data.grounded.samples import MAX_BOXES, Marks, Style, Writer
    from data.run import checkpoints
else:  # installed as nanorecipes
    from . import common
    from .data import boxes, shapes
    from .data.batching import crops
    from .data.batching.order import Tally, generator, subset
    from .data.batching.packing import Runs
    from .data.errors import Rejected, UserError, blame, exit_on_user_error
    from .data.flamingo import batches, evals as fewshot, original as openflamingo
    from .data.flamingo.batches import Batch
    from .data.flamingo.samples import IMAGE, DocumentRules, Vocabulary
    from .data.flamingo.streams import BatchBuilder, Reader, Stream
    from .data.formats import files, images, layouts, text, weights
    from .data.grounded import demo as shape_phrases, evals as pointing, original as covlm
    from .data.grounded.batches import Regions, RowBuilder, Rows, squash
    from .data.grounded.samples import MAX_BOXES, Marks, Style, Writer
    from .data.run import checkpoints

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
    init: str = ""  # starting weights: a run or checkpoint of ours, or the original project's file
    init_partial: bool = False  # let --init leave out, and list, the tensors that do not fit
    resume_from_checkpoint: str = ""  # like --init, but with the optimizer and the step
    restart: bool = False  # take only the weights from --resume_from_checkpoint
    seed: int = 42  # of the initial weights, the sample order and the demonstrations
    offline: bool = False  # use local model files only, and keep wandb offline

    # Model
    arch: Literal["openflamingo", "grounded"] = "openflamingo"  # grounded is CoVLM; it has defaults of its own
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

    # Only for --arch grounded: the model
    add_visual_token: bool = False  # ask a detector for boxes; otherwise they are spelled as location tokens
    location_token_num: int = 1000  # that many
    add_box: bool = False  # feed each box's features back into the text
    use_format_v2: bool = False  # three of four phrases get their box before their words, not after
    no_visual: bool = False  # all phrases do
    no_previsual: bool = False  # with --no_visual: phrases are only marked, and there are no boxes
    roi_align: bool = False  # a box is a grid of vectors, not their mean
    roi_output_size: int = 4  # that grid's side
    add_pe: bool = False  # add an embedding of its corners to a box's vectors
    apply_mask: bool = False  # a phrase that follows its box sees nothing earlier
    relation: bool = False  # also classify the relations between phrases that the shards state
    relation_classes: int = 50  # how many there are
    head_width: int | None = None  # the detector's channels; default: as in --init, or 256
    use_sam: Literal["none", "vit_b", "vit_l", "vit_h"] = "none"  # Segment Anything's encoder as the tower
    lora: bool = False  # train adapters in the language model's attention, and neither it nor the tower
    lora_r: int = 16  # their rank
    fix_ffn: bool = False  # do not train the language model's MLPs
    freeze_vision_encoder: bool = False  # do not train the tower
    reset_llm: bool = False  # do not take the language model from the starting checkpoint

    # Only for --arch grounded: data, losses and evaluation
    instruct: bool = False  # --laion_shards holds conversations
    max_length: int = 608  # tokens in a row; the batch sizes count rows
    samples_per_row: int | None = None  # captions tried for a row; default: as many as fit with 24 tokens each
    single: bool = False  # one caption in a row
    texts_per_row: int = 4  # documents tried for a row of plain text
    expand: bool = False  # half of the phrases take their long_span
    longer_previsual: bool = False  # all do
    delete_contained: bool = False  # of two nested phrases keep the longer, not the shorter
    prob_ground: float = 1.0  # chance that a sample keeps its boxes
    only_grounded_sample: bool = False  # leave out samples without any box
    loss_multiplier_det: float = 1.0  # weight of the detector's loss
    loss_multiplier_rel: float = 1.0  # weight of the relations' loss
    joint_batch_norm: bool = False  # normalise both kinds of query together, as at inference; the original does not
    attn_reg: Literal["none", "l1", "l2"] = "none"  # a penalty on the detector's scores, or on their squares
    loss_multiplier_attn: float = 1.0  # its weight
    optimizer: Literal["adamw", "sgd"] = "adamw"  # sgd has no momentum and no decay
    eval_refcoco: str = ""  # referring expressions: the original's TSV, or JSON from data.convert_tasks
    eval_aro: str = ""  # ARO's visual_genome_relation.json
    eval_cola: str = ""  # Cola's pairs of images and captions

    # Logging and checkpoints
    log_every: int = 100  # updates between rows of metrics.jsonl
    eval_every: int = 0  # updates between held-out losses; 0 for only at the end
    save_every: int | None = None  # updates between checkpoints; default: an epoch, or 1000 with --steps
    keep_checkpoints: int = 0  # how many of the newest to keep; 0 for all
    skip_delete_pattern: int = 0  # also keep the checkpoints of this number's multiples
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
    "num_steps": common.OldFlag("steps"),
    "save_interval": common.OldFlag("save_every"),
    "checkpoint_activations": common.OldFlag("gradient_checkpointing"),
    "caption_shards": common.OldFlag("laion_shards"),
    "batch_size_caption": common.OldFlag("batch_size_laion"),
    "loss_multiplier_caption": common.OldFlag("loss_multiplier_laion"),
    "vis_embed_size": common.OldFlag(kind="int", notice="the tower decides"),
    "use_media_placement_augmentation": common.OldFlag(notice="the original refuses it"),
    "enhance_data": common.OldFlag(notice="the original refuses it"),
    "ddp": common.OldFlag("parallel", "ddp"),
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

GROUNDED_DEMO = files.cache_dir() / "grounded-demo-1"
GROUNDED_DEFAULTS = dict(  # of CoVLM's script, where they differ from OpenFlamingo's
    vision_encoder_path="ViT-B-16",
    vision_encoder_pretrained="laion2b_s34b_b88k",
    steps=300_000,
    log_every=10,
    weight_decay=0.05,
    skip_delete_pattern=1500,
    parallel="fsdp",
    flip=False,
    vqa_prompt="Question: {question} Short answer:",
    num_beams=5,
    length_penalty=-1.0,
)
POINTING = dict(add_visual_token=True, add_box=True, use_format_v2=True, expand=True)  # as in every published run
COVLM = dict(
    POINTING,
    vision_encoder_path="ViT-L-14",
    vision_encoder_pretrained="datacomp_xl_s13b_b90k",
    warmup_steps=1000,
    loss_multiplier_det=0.025,
    gradient_checkpointing=True,
    dataset_resampled=True,
    save_every=100,
    keep_checkpoints=1,
    skip_delete_pattern=1000,
)
GROUNDED_PRESETS: dict[str, dict[str, Any]] = {
    "demo": dict(
        POINTING,
        vision_encoder_path=f"{GROUNDED_DEMO}/vision",
        lm_path=f"{GROUNDED_DEMO}/lm",
        head_width=32,
        joint_batch_norm=True,
        laion_shards=f"{GROUNDED_DEMO}/captions/train",
        val_laion_shards=f"{GROUNDED_DEMO}/captions/val",
        eval_refcoco=f"{GROUNDED_DEMO}/refcoco.tsv",
        max_length=80,
        samples_per_row=2,
        steps=800,
        global_batch=16,
        batch_size_laion=16,
        batch_size_pile=4,
        eval_batch_size=50,
        lr=2e-3,
        lr_scheduler="cosine",
        warmup_steps=50,
        loss_multiplier_det=0.25,
        log_every=50,
        eval_every=250,
        save_every=250,
        keep_checkpoints=2,
        workers=0,
        parallel="ddp",
    ),
    "small": dict(
        POINTING,
        vision_encoder_path="facebook/dinov2-small",
        lm_path="EleutherAI/pythia-70m",
        image_size=84,
        lora=True,
        head_width=128,
        joint_batch_norm=True,
        max_length=256,
        samples_per_row=2,
        steps=1200,
        batch_size_laion=8,
        batch_size_pile=1,
        lr=1e-3,
        lr_scheduler="cosine",
        warmup_steps=20,
        loss_multiplier_det=0.5,
        eval_every=1200,
        save_every=200,
        keep_checkpoints=2,
        workers=0,
    ),
    "1.4b": dict(
        COVLM, lm_path="EleutherAI/pythia-1.4b", max_length=1152, batch_size_laion=8, batch_size_pile=8, steps=18000
    ),
    "2.8b": dict(
        COVLM, lm_path="EleutherAI/pythia-2.8b", max_length=960, batch_size_laion=6, batch_size_pile=6, steps=15000
    ),
}

STREAMS = ("laion", "mmc4", "pile")
HELD_OUT = [
    *(f"val_{name}_shards" for name in STREAMS),
    *"eval_captions eval_vqa eval_classes eval_refcoco eval_aro eval_cola".split(),
]
# What a run cannot change. The frozen parts and the shards are compared by content, so their files may move.
FROZEN_PARTS = "vision_encoder_path vision_encoder_pretrained lm_path tokenizer_path".split()
MODEL_FLAGS = """arch vision_tokens image_size vocab_size cross_attn_every_n_layers perceiver_depth
    perceiver_latents""".split()
FLAGS = [flag.name for flag in fields(Config)]
GROUNDED_FLAGS = FLAGS[FLAGS.index("add_visual_token") : FLAGS.index("eval_cola") + 1]
GROUNDED_MODEL_FLAGS = FLAGS[FLAGS.index("add_visual_token") : FLAGS.index("fix_ffn")]  # which --init brings along
TRAINING_FLAGS = """freeze_lm_embeddings train_head_rows seed flip dataset_resampled pile_freq laion_max_tokens
    mmc4_max_tokens pile_max_tokens mmc4_matching mmc4_textsim_threshold mmc4_min_image_bytes mmc4_min_num_images
    mmc4_max_num_images mmc4_drop_single fix_ffn freeze_vision_encoder instruct max_length samples_per_row single
    texts_per_row expand longer_previsual delete_contained prob_ground only_grounded_sample optimizer""".split()
TRAINING_FLAGS += GROUNDED_MODEL_FLAGS
# Flags that mean nothing to the grounded model have one of these in their name.
UNGROUNDED = "mmc4|perceiver|cross_attn|_max_tokens|lm_embed|head_rows|flip|shots|rices|class|eval_captions|_train$"
PER_START = """resume_from_checkpoint restart reset_llm trust_remote_code save_checkpoints_to_wandb dist_url
    dist_backend no_set_device_rank""".split()  # never taken over from a checkpoint


def parse_config(argv: Sequence[str] | None = None) -> Config:
    given = common.parse_flags(Config, {**PRESETS, **GROUNDED_PRESETS}, OLD_FLAGS, argv, __doc__)
    if given.pop("fsdp_sharding_strategy", "") == "hybrid" and given.get("parallel") == "fsdp":
        given["parallel"] = "hybrid"
    if given.keys() & {"num_epochs", "train_num_samples_laion", "train_num_samples_mmc4"}:
        given.setdefault("steps", None)  # epochs win over a preset's steps
    if given.get("run_name"):
        given.setdefault("out_dir", given["run_name"])

    stored = (common.stored_config(given.get(flag)) for flag in ("out_dir", "resume_from_checkpoint", "init"))
    arch = given.get("arch") or next(filter(None, stored), {}).get("arch", Config.arch)
    presets, defaults = (GROUNDED_PRESETS, GROUNDED_DEFAULTS) if arch == "grounded" else (PRESETS, {})
    if given.get("preset", "demo") not in [*presets, ""]:
        raise UserError(f"--preset {given['preset']} is not one of --arch {arch}, which has {', '.join(presets)}")
    for flag in list(given):
        if arch != "grounded" and flag in GROUNDED_FLAGS and given[flag] != getattr(Config, flag):
            raise UserError(f"--{flag} belongs to the grounded model; add --arch grounded")
        if arch == "grounded" and re.search(UNGROUNDED, flag) and flag not in GROUNDED_FLAGS:
            common.say(f"--{flag} has no effect with --arch grounded")
            del given[flag]

    inputs = [*(f"{name}_shards" for name in STREAMS), *HELD_OUT]
    model = [*FROZEN_PARTS, *MODEL_FLAGS, *GROUNDED_MODEL_FLAGS, "train_head_rows"]
    cfg = common.resolve_config(
        Config, presets, given, f"flamingo-{arch}", inputs, model, PER_START, lambda _: defaults
    )
    check_config(cfg)
    return cfg


def check_config(cfg: Config) -> None:
    counts = """image_size cross_attn_every_n_layers perceiver_depth perceiver_latents mmc4_max_num_images steps
        num_epochs train_num_samples_laion train_num_samples_mmc4 global_batch gradient_accumulation_steps class_orders
        num_beams max_new_tokens location_token_num roi_output_size relation_classes head_width lora_r samples_per_row
        texts_per_row""".split()
    amounts = """pile_freq mmc4_min_num_images max_corrupt_rate workers lr warmup_steps weight_decay clip eval_samples
        shots text_shots log_every eval_every save_every keep_checkpoints skip_delete_pattern""".split()
    common.require_at_least(cfg, 0, *amounts)
    common.require_at_least(cfg, 1, *counts, *(f"batch_size_{name}" for name in STREAMS))
    common.require_at_least(cfg, 2, "eval_batch_size", *(f"{name}_max_tokens" for name in STREAMS))
    common.require_shares(cfg, "prob_ground")
    if cfg.no_previsual and not cfg.no_visual:
        raise UserError("--no_previsual needs --no_visual")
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
# Towers: the pretrained vision encoder and language model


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
        super().__init__(network, size, stated.get("mean", crops.MEAN), stated.get("std", crops.STD))
        self.accepts = set(inspect.signature(network.forward).parameters)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        patches = (self.size // self.network.config.patch_size) ** 2
        options = {
            "interpolate_pos_encoding": self.size != self.network.config.image_size,
            "noise": torch.arange(patches, device=pixels.device).expand(len(pixels), -1),  # ViTMAE: keep image order
        }
        x = self.network(pixels, **{k: v for k, v in options.items() if k in self.accepts}).last_hidden_state
        return x[:, -patches:], x[:, 0] if x.shape[1] > patches else x.mean(1)


class SamTower(VisionTower):
    def __init__(self, cfg: Config) -> None:
        import timm

        size = {"vit_b": "base", "vit_l": "large", "vit_h": "huge"}[cfg.use_sam]
        network = timm.create_model(f"samvit_{size}_patch16.sa1b", pretrained=bool(cfg.vision_encoder_pretrained))
        super().__init__(network, cfg.image_size or 256, crops.MEAN, crops.STD)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.network.forward_features(pixels).flatten(2).mT
        return tokens, tokens.mean(1)


def hub_options(cfg: Config) -> dict[str, bool]:
    return {"local_files_only": cfg.offline, "trust_remote_code": cfg.trust_remote_code}


def load_vision_tower(cfg: Config) -> VisionTower:
    path = cfg.vision_encoder_path
    is_transformers = os.path.isdir(path) or ("/" in path and ":" not in path and not path.endswith(".json"))
    torch.manual_seed(0)  # a random tower is the same in every run, so that a checkpoint need not hold it
    flag, kind = ("use_sam", SamTower) if cfg.use_sam != "none" else ("vision_encoder_path", None)
    with blame(flag), weights.loading(getattr(cfg, flag)):
        tower = (kind or (TransformersTower if is_transformers else OpenClipTower))(cfg)
        tower(torch.zeros(1, 3, tower.size, tower.size))  # what is no ViT fails here, with the flag's name
    return tower


PACKABLE = ("gpt_neox", "opt", "llama", "gpt2")  # plain causal attention, with positions from position_ids


def packed_attention(
    _: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, sequences: list[Runs], scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """The language model's self-attention when a batch is one row without padding: (1, H, N, d) -> (1, N, H, d)."""
    outputs = []
    for runs in sequences:  # padding stands after the real tokens, so causality hides it
        qs, ks, vs = (runs.pad(x[0].transpose(0, 1)).transpose(1, 2) for x in (q, k, v))  # (B, H, T, d)
        mask, earliest, columns = None, options.get("earliest"), torch.arange(qs.shape[2], device=q.device)
        if earliest is not None:  # the first position that each token may see
            mask = ((columns <= columns[:, None]) & (columns >= runs.pad(earliest)[..., None]))[:, None]
        dropout, is_grouped = options.get("dropout", 0.0), q.shape[1] != k.shape[1]
        y = F.scaled_dot_product_attention(
            qs, ks, vs, mask, dropout, mask is None, scale=scaling, enable_gqa=is_grouped
        )
        outputs.append(runs.unpad(y.transpose(1, 2)))
    return torch.cat(outputs)[None], None


def load_language_model(cfg: Config, add_tokens: Callable[[Any], Vocabulary] = Vocabulary) -> tuple[Any, Vocabulary]:
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    AttentionInterface.register("packed", packed_attention)
    name = cfg.tokenizer_path or cfg.lm_path
    with blame("tokenizer_path" if cfg.tokenizer_path else "lm_path"), weights.loading(name):
        vocabulary = add_tokens(AutoTokenizer.from_pretrained(name, **hub_options(cfg)))
    with blame("lm_path"), weights.loading(cfg.lm_path):
        lm = weights.pretrained(AutoModelForCausalLM, cfg.lm_path, **hub_options(cfg)).requires_grad_(False).eval()
        if lm.config.model_type not in PACKABLE:  # does it work the way Bridge assumes?
            ids = torch.arange(1, 5)[None]
            h = lm.base_model(inputs_embeds=lm.get_input_embeddings()(ids)).last_hidden_state
            if not torch.allclose(lm.get_output_embeddings()(h), lm(ids).logits, atol=1e-4):
                raise UserError(f"{cfg.lm_path} rescales its embeddings or logits, which this script does not do")
    if vocabulary.pretrained_size > lm.get_input_embeddings().num_embeddings:
        raise UserError(f"--tokenizer_path: {name} has more tokens than {cfg.lm_path} has embeddings")
    return lm, vocabulary


class Bridge(nn.Module):
    """What both architectures have: the two towers, and rows of their own for the tokens that they add."""

    added: Tensor
    row_of: Tensor

    def __init__(self, vision: VisionTower, lm: Any, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vision, self.lm, self.vocabulary = vision, lm, vocabulary
        self.packed = lm.config.model_type in PACKABLE
        self.context = getattr(lm.config, "max_position_embeddings", None) or 2048
        self.changed: set[str] = set()  # frozen tensors that --init replaced, and that checkpoints must therefore hold

    def add_rows(self, size: int | None, train_tokens: bool, train_head: bool) -> None:
        """Kept apart from the tables, so that those need no gradient and no optimizer state when they are frozen."""
        lm, rows, known = self.lm, self.vocabulary.added, self.vocabulary.pretrained_size
        lm.resize_token_embeddings(size, mean_resizing=False).requires_grad_(False)
        embedding, head = lm.get_input_embeddings().weight, lm.get_output_embeddings().weight
        for table in (embedding, head):  # a new row starts as the mean of the real ones
            table[known:] = table[:known].mean(0)
        self.token_rows = nn.Parameter(embedding[rows], requires_grad=train_tokens)
        self.head_rows = None if head is embedding else nn.Parameter(head[rows], requires_grad=train_head)
        self.register_buffer("added", torch.tensor(rows), persistent=False)
        row_of = torch.full((len(embedding),), -1).index_copy(0, self.added, torch.arange(len(rows)))
        self.register_buffer("row_of", row_of, persistent=False)
        names = {p: name for name, p in lm.named_parameters()}
        self.layout = openflamingo.Layout(repeated_layers(lm)[0], names[embedding], names[head], rows)

    def blocks(self) -> list[nn.Module]:
        return [*repeated_layers(self.vision)[1], *repeated_layers(self.lm)[1]]

    def embed(self, ids: Tensor) -> Tensor:
        embedding, rows = self.lm.get_input_embeddings(), self.row_of[ids]
        added = F.embedding(rows.clamp(min=0), self.token_rows) * getattr(embedding, "embed_scale", 1)
        return torch.where(rows[..., None] >= 0, added, embedding(ids))  # (B, T, D)

    def run(self, x: Tensor, **options: Any) -> Any:
        """The language model up to its final norm. With the option `sequences`, x is one packed row."""
        if self.packed:
            self.lm.config._attn_implementation = "packed" if "sequences" in options else "sdpa"
        return self.lm.base_model(inputs_embeds=x, **options)

    def continued(self, x: Tensor, cache: Any, mask: Tensor, positions: Tensor) -> tuple[Tensor, Any]:
        """The states of new tokens after those in the cache, and the cache with them."""
        accepted = inspect.signature(self.lm.base_model.forward).parameters
        name = "cache" if "cache" in accepted else "past_key_values"  # renamed within transformers 5
        options = {name: cache, **({"position_ids": positions} if "position_ids" in accepted else {})}
        output = self.run(x, use_cache=True, attention_mask=mask, **options)
        return output.last_hidden_state, output[name]

    def added_logits(self, h: Tensor) -> Tensor:
        bias = self.lm.get_output_embeddings().bias
        rows = self.token_rows if self.head_rows is None else self.head_rows
        return F.linear(h, rows, None if bias is None else bias[self.added])

    def logits(self, h: Tensor) -> Tensor:
        return self.lm.get_output_embeddings()(h).index_copy_(-1, self.added, self.added_logits(h)).float()

    def surprise(self, h: Tensor, targets: Tensor) -> Tensor:
        """(M, D) -> each target's cross-entropy."""
        head = self.lm.get_output_embeddings()
        if head.weight.requires_grad and torch.is_grad_enabled():
            return F.cross_entropy(self.logits(h), targets, reduction="none")
        return HeadLoss.apply(h, self.added_logits(h), head, self.added, targets, torch.is_grad_enabled())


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
            kv = self._keys_and_values(media)
            q = self.to_q(self.norm(x.index_select(0, media.viewers)))  # (S, 512)
            seen = self.to_out(media.chunks.unpad(attend(media.chunks.pad(q), kv)))  # (S, D)
            x = x.index_add(0, media.viewers, (self.attn_gate.tanh() * seen).to(x.dtype))
        h = x.view_as(h)  # not as the last step: a later in-place change of a view would drop FSDP's backward hook
        return torch.addcmul(h, self.ff_gate.tanh(), self.ff(h))

    def _keys_and_values(self, media: Media) -> Tensor:
        projected = {} if media.projected is None else media.projected
        if self not in projected:
            projected[self] = self.to_kv(media.latents)
        return projected[self]


class Flamingo(Bridge):
    def __init__(self, cfg: Config, vision: VisionTower, lm: Any, vocabulary: Vocabulary) -> None:
        super().__init__(vision, lm, vocabulary)
        assert cfg.cross_attn_every_n_layers
        self.media: Media | None = None  # set during a pass through the language model, for the hooks below
        vision_width = vision(torch.zeros(1, 3, vision.size, vision.size))[0].shape[-1]
        self.perceiver = Perceiver(vision_width, cfg.perceiver_depth, cfg.perceiver_latents)
        _, layers = repeated_layers(lm)
        if cfg.cross_attn_every_n_layers > len(layers):
            raise UserError(f"--cross_attn_every_n_layers is more than the {len(layers)} layers of {cfg.lm_path}")
        self.gated = nn.ModuleDict()
        for i in range(cfg.cross_attn_every_n_layers - 1, len(layers), cfg.cross_attn_every_n_layers):
            self.gated[str(i)] = GatedBlock(lm.config.hidden_size, vision_width)
            layers[i].register_forward_pre_hook(functools.partial(self._before_layer, str(i)))
        self.add_rows(cfg.vocab_size, not cfg.freeze_lm_embeddings, bool(cfg.train_head_rows))

    def _before_layer(self, index: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.gated[index](args[0], self.media), *args[1:]

    def train(self, mode: bool = True) -> Flamingo:
        return super().train(False)  # the connector has no dropout, and the frozen parts are to use none

    def blocks(self) -> list[nn.Module]:
        return [*super().blocks(), *self.perceiver.layers, *self.gated.values()]

    def own_weights(self) -> list[str]:
        """The tensors that the pretrained towers do not bring."""
        return [name for name, _ in self.named_parameters() if not name.startswith(("vision.", "lm."))]

    def see(self, images: Tensor) -> Tensor:
        return self.perceiver(self.vision(images)[0])  # (I, L, Dv)

    @contextmanager
    def seeing(self, media: Media | None) -> Iterator[None]:
        self.media = media
        try:
            yield
        finally:
            self.media = None

    def hidden(self, batch: Batch, latents: Tensor) -> Tensor:
        # Unpacked rows need no mask: their padding is on the right, and causality hides it.
        layout = {"sequences": batch.sequences, "position_ids": batch.positions} if batch.sequences else {}
        with self.seeing(Media(latents, batch.viewers, batch.chunks)):
            return self.run(self.embed(batch.ids), use_cache=False, **layout).last_hidden_state.flatten(0, 1)  # (N, D)

    def forward(self, batch: Batch, latents: Tensor | None = None) -> Tensor:
        """Each stream's cross-entropy, summed over its targets."""
        h = self.hidden(batch, self.see(batch.images) if latents is None else latents)
        h = h.index_select(0, batch.predictors)  # (M, D): logits are computed only where there is a target
        return (batch.streams * self.surprise(h, batch.targets)).sum(1)

    def held_out(self, batch: Batch) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Each stream's summed loss, the same with each sample given the next one's images, and any further losses."""
        latents = self.see(batch.images)
        return self(batch, latents), self(batch, latents[batches.others_images(batch.image_counts.tolist())]), {}


# ---------------------------------------------------------------------------------------------------------------------
# Loss

LOGITS_AT_ONCE = 8_000_000  # on a CPU; a GPU takes sixteen times as many


class HeadLoss(torch.autograd.Function):
    """Each target's cross-entropy under a frozen head, some of whose columns are replaced by `added_logits`.

    The gradient, softmax minus one-hot, is taken back through the head at once, a chunk of targets at a time. So the
    (M, V) logits, otherwise a step's largest tensor, are never all in memory and are not kept for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, added_logits: Tensor, head: nn.Linear, added: Tensor, targets: Tensor, need_grad: bool
    ) -> Tensor:
        losses = h.new_empty(len(h), dtype=torch.float32)
        d_h = torch.empty_like(h)
        d_added = torch.empty_like(added_logits)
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
        self.model, self.cache, self.mask = model, None, prompts.mask
        self.has_image = prompts.image_counts > 0
        self.projected: dict[nn.Module, Tensor] = {}
        self.latents = media = None
        if len(prompts.images):
            media = Media(model.see(prompts.images), prompts.viewers, prompts.chunks)
            self.latents = media.latents[prompts.image_counts.cumsum(0)[self.has_image] - 1]  # each prompt's last image
        self.log_probs = model.logits(self._read(prompts.ids, media)[:, -1]).log_softmax(-1)  # (B, V): the next token's

    def _read(self, ids: Tensor, media: Media | None) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with self.model.seeing(media):
            h, self.cache = self.model.continued(self.model.embed(ids), self.cache, self.mask, positions)
        return h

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
    """Each prompt's continuation, up to and including <|endofchunk|>. A new <image> would have no image."""
    vocabulary, options = model.vocabulary, (beams, max_new, length_penalty)
    return beam_search(
        Decoder(model, prompts), len(prompts.ids), vocabulary.size, [vocabulary.image], vocabulary.eoc, *options
    )


def beam_search(
    decoder: Any,
    count: int,
    size: int,
    banned: list[int],
    stop: int,
    beams: int,
    max_new: int,
    length_penalty: float,
    min_new: int = 0,
) -> list[list[int]]:
    """Continues a decoder's `count` rows with tokens below `size`. One beam is greedy decoding."""
    device = decoder.log_probs.device
    penalty = length_penalty if beams > 1 else 0.0
    first_row = torch.arange(count, device=device)[:, None] * beams
    decoder.select(torch.arange(count, device=device).repeat_interleave(beams))
    scores = torch.tensor([0.0] + [-math.inf] * (beams - 1), device=device).repeat(count, 1)  # (B, beams)
    tokens = first_row.new_zeros(count * beams, 0)
    best: list[tuple[float, list[int]]] = [(-math.inf, [])] * count
    for length in range(1, max_new + 1):
        log_probs = decoder.log_probs[:, :size].clone()
        log_probs[:, banned + [stop] * (length <= min_new)] = -math.inf
        top, index = (scores.view(-1, 1) + log_probs).view(count, -1).topk(2 * beams)  # so that `beams` stay open
        rows, token = first_row + index // size, index % size  # (B, 2 * beams)
        grown = torch.cat([tokens[rows], token[..., None]], -1)
        closing = (token == stop) | (length == max_new)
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
# The grounded model (CoVLM): patches are tokens, and the language model asks a detector where things are
#
# Shapes, besides those above: G patches on an image's side, Q queries, K boxes of a query, R regions. Boxes are
# (x1, y1, x2, y2) as shares of the image.

WHOLE_IMAGE = np.array([[0, 0, 1, 1]], np.float32)
MOST_SHOWN = 10  # boxes fed back for one phrase while decoding


class Detector(nn.Module):
    """YOLOX's head with one level and one class. It reads an image's patches beside one state of the language model."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.stem, self.stem_norm = nn.Conv2d(2 * width, hidden, 1, bias=False), nn.BatchNorm2d(hidden)
        self.blocks = nn.Sequential()
        for _ in range(2):
            self.blocks.extend([nn.Conv2d(hidden, hidden, 3, padding=1, bias=False), nn.BatchNorm2d(hidden), nn.SiLU()])
        self.box, self.objectness = nn.Conv2d(hidden, 4, 1), nn.Conv2d(hidden, 1, 1)

    def look(self, patches: Tensor) -> Tensor:
        """The images' half of the stem, which all their queries share: (I, P, D) -> (I, P, hidden)."""
        return F.linear(patches, self.stem.weight.flatten(1).chunk(2, 1)[0])

    def forward(self, looked: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """(Q, P, hidden) and (Q, D) -> each cell's box (Q, P, 4) and its logit (Q, P)."""
        grid = math.isqrt(looked.shape[1])
        x = looked + F.linear(h, self.stem.weight.flatten(1).chunk(2, 1)[1])[:, None]
        x = self.blocks(F.silu(self.stem_norm(x.unflatten(1, (grid, grid)).permute(0, 3, 1, 2))))
        offsets, log_sizes = self.box(x).flatten(2).mT.float().chunk(2, -1)
        centres, halves = cells(grid, x.device) + offsets, log_sizes.clamp(max=20).exp() / 2
        return torch.cat([centres - halves, centres + halves], -1) / grid, self.objectness(x).flatten(1).float()


def cells(grid: int, device: torch.device) -> Tensor:
    """(P, 2): each cell's column and row."""
    places = torch.arange(grid * grid, device=device)
    return torch.stack([places % grid, places // grid], 1)


def overlap(a: Tensor, b: Tensor) -> Tensor:
    shared = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0).unbind(-1)
    areas = [(box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (a, b)]
    return shared[0] * shared[1] / (areas[0] + areas[1] - shared[0] * shared[1] + 1e-16)


@torch.no_grad()
def assign_cells(predicted: Tensor, targets: Tensor) -> Tensor:
    """SimOTA without classes: (Q, P, 4) and (Q, K, 4) -> the target of each cell (Q, P), or -1."""
    grid, is_real = math.isqrt(predicted.shape[1]), (targets[..., 2] > targets[..., 0])[..., None]
    centres = (targets[..., :2] + targets[..., 2:]) * (grid / 2)
    near = ((cells(grid, targets.device) + 0.5 - centres[:, :, None]).abs() < 1.5).all(-1) & is_real  # (Q, K, P)
    eligible = near.any(1, keepdim=True) & is_real
    iou = overlap(predicted[:, None], targets[:, :, None]) * eligible
    cost = (-3 * (iou + 1e-8).log() + 1e6 * ~near).masked_fill(~eligible, math.inf)
    wanted = iou.topk(min(10, grid * grid)).values.sum(-1, keepdim=True).floor().clamp(min=1)
    taken = (cost.argsort(stable=True).argsort() < wanted) & eligible
    return torch.where(taken.sum(1) > 1, cost.argmin(1), taken.byte().argmax(1)).masked_fill(~taken.any(1), -1)


def detection_losses(predicted: Tensor, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """(box loss, objectness loss) of one group of queries, for each of its foreground cells."""
    owner = assign_cells(predicted, targets)
    foreground, iou = (owner >= 0).float(), overlap(predicted, targets.take_along_dim(owner.clamp(min=0)[..., None], 1))
    count = foreground.sum().clamp(min=1)
    objectness = F.binary_cross_entropy_with_logits(logits, foreground, reduction="sum")
    return 5 * (foreground * (1 - iou**2)).sum() / count, objectness / count


def best_boxes(predicted: Tensor, logits: Tensor, size: int) -> tuple[np.ndarray, np.ndarray]:
    """One query's distinct boxes and their scores, best first; if it has none, the whole image with a score of 0."""
    scores, order = logits.sigmoid().sort(descending=True)
    found, chances = (values[scores > 0.01].cpu().numpy() for values in (predicted[order], scores))
    kept = boxes.suppress(found + np.array([0, 0, 1, 1]) / size, 0.45)  # sides count a pixel more
    return (found[kept], chances[kept]) if kept else (WHOLE_IMAGE, np.zeros(1))


def add_lora(lm: nn.Module, rank: int) -> None:
    """Rank `rank` and alpha twice that, on the attention's queries and values, or on its fused projection."""
    adapted = [
        m for name, m in lm.named_modules() if re.search(r"\.(q_proj|v_proj|query_key_value|c_attn|Wqkv)$", name)
    ]
    if not adapted:
        raise UserError("--lora: this language model has no attention projection of a known name")
    for module in adapted:
        outputs, inputs = module.weight.shape if isinstance(module, nn.Linear) else module.weight.T.shape  # type: ignore
        module.lora_a = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(rank, inputs), math.sqrt(5)))
        module.lora_b = nn.Parameter(torch.zeros(outputs, rank))
        module.register_forward_hook(lambda m, args, y: y + 2 * F.linear(F.linear(args[0], m.lora_a), m.lora_b))


class Grounded(Bridge):
    vocabulary: Marks

    def __init__(self, cfg: Config, vision: VisionTower, lm: Any, vocabulary: Marks) -> None:
        super().__init__(vision, lm, vocabulary)
        self.cfg, self.roi = cfg, cfg.roi_output_size if cfg.roi_align else 0
        self.style = Style(**{f.name: getattr(cfg, f.name) for f in fields(Style)[:-1]}, region_slots=self.roi**2 or 1)
        width = lm.get_input_embeddings().embedding_dim
        vision.requires_grad_(not (cfg.freeze_vision_encoder or cfg.lora))
        tokens, _ = vision(torch.zeros(1, 3, vision.size, vision.size))
        if tokens.requires_grad:  # what the patches do not depend on, such as the final projection, cannot train
            grads = torch.autograd.grad(tokens.sum(), [*vision.parameters()], allow_unused=True)
            for p, grad in zip(vision.parameters(), grads):
                p.requires_grad_(grad is not None)
        self.grid, self.projector = math.isqrt(tokens.shape[1]), nn.Linear(tokens.shape[2], width)
        self.detector = Detector(width, cfg.head_width or 256) if self.style.has_queries else None
        self.relation = nn.Linear(2 * width, cfg.relation_classes) if cfg.relation else None
        self.pos_enc = nn.Linear(4, width) if cfg.add_pe else None
        for p in self.pos_enc.parameters() if self.pos_enc else []:
            nn.init.zeros_(p)
        if cfg.apply_mask and not self.packed:
            raise UserError(f"--apply_mask needs a language model of one of these kinds: {', '.join(PACKABLE)}")

        self.add_rows(cfg.vocab_size, train_tokens=True, train_head=True)
        self.token_rows.data += lm.get_input_embeddings().weight.std() * torch.randn_like(self.token_rows)
        for name, p in lm.named_parameters():
            p.requires_grad_(not cfg.lora and not (cfg.fix_ffn and re.search(r"\.(mlp|ffn|fc1|fc2)\.", name)))
        if cfg.lora:
            add_lora(lm, cfg.lora_r)
        self.train()

    def train(self, mode: bool = True) -> Grounded:
        super().train(mode).vision.train(mode and any(p.requires_grad for p in self.vision.parameters()))
        return self

    def own_weights(self) -> list[str]:
        statistics = [name for name, _ in self.named_buffers() if name.startswith("detector.")]
        return [name for name, p in self.named_parameters() if p.requires_grad] + statistics

    def see(self, images: Tensor) -> Tensor:
        return self.projector(self.vision(images)[0])  # (I, P, D)

    def pool(self, patches: Tensor, regions: Regions) -> Tensor:
        """(R, D): the mean of the cells that each box reaches, both ends included."""
        low, high = (regions.boxes * self.grid).trunc().clamp(0, self.grid - 1)[:, None].chunk(2, -1)
        places = cells(self.grid, patches.device)
        inside = ((low <= places) & (places <= high.maximum(low))).all(-1)  # (R, P)
        shares = F.normalize(inside.float(), 1)[:, None] * F.one_hot(regions.image_of, len(patches))[..., None]
        return shares.flatten(1).to(patches.dtype) @ patches.flatten(0, 1)

    def describe(self, patches: Tensor, regions: Regions) -> Tensor:
        """(R, vectors, D): what stands in the text for each box."""
        if self.roi:
            from torchvision.ops import roi_align

            maps = patches.mT.unflatten(2, (self.grid, self.grid)).float()
            places = torch.cat([regions.image_of[:, None], regions.boxes * self.grid], 1)
            vectors = roi_align(maps, places, self.roi, aligned=True).flatten(2).mT
        else:
            vectors = self.pool(patches, regions)[:, None]
        return vectors if self.pos_enc is None else vectors + self.pos_enc(regions.boxes)[:, None]

    def hidden(self, rows: Rows, patches: Tensor) -> Tensor:
        x = self.embed(rows.ids)
        vectors = torch.cat([patches.flatten(0, 1), self.describe(patches, rows.regions).flatten(0, 1)]).to(x.dtype)
        x = x.flatten(0, 1).index_copy(0, rows.slots, vectors[: len(rows.slots)]).view_as(x)  # a blank image has none
        layout = {"sequences": rows.sequences, "position_ids": rows.positions, "earliest": rows.earliest}
        return self.run(x, use_cache=False, **(layout if rows.sequences else {})).last_hidden_state.flatten(0, 1)

    def detect(self, rows: Rows, patches: Tensor, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        """(boxes, logits) for the visual queries and for the previsual ones. Each kind has its own batch statistics."""
        assert self.detector is not None
        looked, counts = self.detector.look(patches), [len(queries.places) for queries in rows.queries]
        passes = [(looked.index_select(0, queries.image_of), h[queries.places]) for queries in rows.queries]
        if self.cfg.joint_batch_norm:
            passes = [(torch.cat([seen for seen, _ in passes]), torch.cat([states for _, states in passes]))]
        found = [self.detector(seen, states) for seen, states in passes if len(states)]
        return list(zip(*(torch.cat(outputs).split(counts) for outputs in zip(*found))))

    def grounding_losses(self, rows: Rows, patches: Tensor, h: Tensor) -> dict[str, Tensor]:
        """Each is 0 for a batch that has nothing to point at or to relate."""
        terms: dict[str, Any] = {}
        if self.detector:
            found = self.detect(rows, patches, h)
            nothing = 0 * sum(p.sum() for p in self.detector.parameters())  # every rank owes every weight a gradient
            for i, (kind, queries) in enumerate(zip(("visual", "previsual"), rows.queries)):
                losses = detection_losses(*found[i], queries.targets) if len(queries.places) else (nothing, nothing)
                terms[f"iou_{kind}"], terms[f"obj_{kind}"] = losses
            scores = [logits.sigmoid() for _, logits in found]
            terms.update({part: terms[f"{part}_visual"] + terms[f"{part}_previsual"] for part in ("iou", "obj")})
            terms["det"] = terms["iou"] + terms["obj"]
            if self.cfg.attn_reg != "none":
                terms["attn"] = torch.cat(scores).pow(int(self.cfg.attn_reg[1])).mean() if scores else nothing
        if self.relation:
            logits = self.relation(self.pool(patches, rows.related).view(-1, self.relation.in_features)).float()
            terms["rel"] = F.cross_entropy(logits, rows.relations, reduction="sum") / max(1, len(logits))
        return terms

    def forward(self, rows: Rows) -> tuple[Tensor, dict[str, Tensor]]:
        """Each target's cross-entropy, and the other losses."""
        patches = self.see(rows.images)
        h = self.hidden(rows, patches)
        return self.surprise(h.index_select(0, rows.predictors), rows.targets), self.grounding_losses(rows, patches, h)

    def held_out(self, rows: Rows) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        patches = self.see(rows.images)
        own, swapped = self.hidden(rows, patches), self.hidden(rows, patches.roll(1, 0))
        losses = [(rows.streams * self.surprise(h[rows.predictors], rows.targets)).sum(1) for h in (own, swapped)]
        others = self.grounding_losses(rows, patches, own) if len(rows.slots) else {}
        return losses[0], losses[1], {name: others[name] for name in ("det", "rel") if name in others}


def grounded_gradients(
    parallel: nn.Module, micro_batches: Sequence[Rows], names: Sequence[str], cfg: Config, loss_scale: float
) -> dict[str, Tensor]:
    """A stream's loss is the mean of its rows' means. The others are means over the forward passes of all ranks."""
    device, passes, terms = micro_batches[0].ids.device, len(micro_batches) * common.world_size(), dict[str, Any]()
    counts = common.sum_over_ranks(sum((rows.streams * rows.shares).sum(1) for rows in micro_batches))  # type: ignore[arg-type]
    for rows in micro_batches:
        with common.sync_gradients(parallel, last=rows is micro_batches[-1]):
            with common.autocast(cfg.precision, device):
                surprise, others = parallel(rows)
            losses = dict(zip(names, (rows.streams * rows.shares * surprise).sum(1) / counts.round().clamp(min=1)))
            losses.update({name: value / passes for name, value in others.items()})
            loss: Any = sum(getattr(cfg, f"loss_multiplier_{name}", 0) * value for name, value in losses.items())
            (loss * loss_scale * common.world_size()).backward()  # the ranks' gradients are averaged, not summed
        tokens = {f"total_{name}_token": count for name, count in zip(names, rows.tokens)}
        for key, term in {"loss": loss, **{f"loss_{name}": value for name, value in losses.items()}, **tokens}.items():
            terms[key] = terms.get(key, 0) + term.detach()
    return terms


def grounded_optimizer(model: Grounded, cfg: Config) -> torch.optim.Optimizer:
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    if cfg.optimizer == "sgd":
        return torch.optim.SGD([p for _, p in trained], lr=cfg.lr)
    tables = f"lm.{model.layout.embedding}", f"lm.{model.layout.head}"
    embeddings = re.compile("_rows|_token|embedding|_embed$|embed_pos|wpe")
    decayed = {name for name, p in trained if p.ndim > 1 and name not in tables and not embeddings.search(name)}
    groups = [
        {"params": [p for name, p in trained if name in decayed], "weight_decay": cfg.weight_decay},
        {"params": [p for name, p in trained if name not in decayed], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=cfg.lr, fused=True)


def grounded_builder(cfg: Config, model: Grounded, streams: list[Stream], training: bool) -> RowBuilder:
    shortest = model.grid**2 + 3
    if not shortest + 1 < cfg.max_length <= model.context:
        raise UserError(
            f"--max_length must be above {shortest + 1}, for an image, and at most the LM's {model.context}"
        )
    writer = Writer(model.vocabulary, model.style, model.grid**2, cfg.max_length - 1)
    captions = 1 if cfg.single else cfg.samples_per_row or max(1, (cfg.max_length - 1) // (shortest + 24))
    per_row, classes = {"laion": captions, "pile": cfg.texts_per_row}, cfg.relation_classes * cfg.relation
    return RowBuilder(streams, writer, model.vision.size, model.packed, per_row, cfg.instruct, classes, training)


def load_grounded(model: Grounded, start: Start, cfg: Config) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of a start, and the names that must be among them."""
    if start.theirs:
        state = covlm.import_weights(start.theirs.weights, model.layout)
        required = [name for name in model.own_weights() if "lora_" not in name]
    else:  # another run may have kept its towers frozen, and so out of its checkpoints
        state = dict(checkpoints.read(start.path, "model"))
        required = [name for name in model.own_weights() if start.resume or not name.startswith(("vision.", "lm."))]
    if cfg.reset_llm and not start.path.startswith(files.join(cfg.out_dir, "")):  # never on the run's own checkpoints
        language = ("lm.", "token_rows", "head_rows")
        state = {name: tensor for name, tensor in state.items() if not name.startswith(language)}
        required = [name for name in required if not name.startswith(language)]
    return state, required


def export_grounded(model: Grounded, cfg: Config, start: Start) -> tuple[dict[str, Any], dict[str, Any]]:
    """CoVLM's file, with any adapters merged into their weights, and the flags that it must be used with."""
    state = {name: tensor for name, tensor in model.state_dict().items() if "lora_" not in name}
    for name, module in model.named_modules():
        if hasattr(module, "lora_a"):
            change = 2 * module.lora_b.detach() @ module.lora_a.detach()  # type: ignore[operator]
            state[f"{name}.weight"] = state[f"{name}.weight"] + (change if isinstance(module, nn.Linear) else change.T)
    step = {"total_step": start.meta["step"]} if start.meta else {}
    flags = {name: getattr(cfg, name) for name in [*FROZEN_PARTS, *GROUNDED_MODEL_FLAGS] if "lora" not in name}
    return {"model_state_dict": covlm.export_weights(state, model.layout), **step}, flags


class Reading:
    """A text about one image, read a piece at a time with one cache. It may fan out into several rows."""

    def __init__(self, model: Grounded, image: Image.Image | None) -> None:
        self.model, self.marks, self.device = model, model.vocabulary, model.added.device
        self.cache: Any = None
        self.length, self.earliest, self.h = 0, 0, torch.zeros(1, 1)
        self.read([self.marks.bos, self.marks.image][: 2 if image else 1])
        if image:
            self.patches = model.see(torch.from_numpy(squash(image, model.vision.size).copy())[None].to(self.device))
            self._read(torch.cat([self.patches, self._embed([self.marks.end_image])], 1))

    def _embed(self, ids: Any) -> Tensor:
        return self.model.embed(torch.as_tensor(ids, device=self.device).expand(len(self.h), -1))

    def _read(self, x: Tensor) -> Tensor:
        """Returns the state before each of the new tokens."""
        seen = torch.arange(self.length + x.shape[1], device=self.device).expand(len(x), -1)
        h, self.cache = self.model.continued(x, self.cache, seen >= self.earliest, seen[:, self.length :])
        before = torch.cat([self.h[:, None].expand_as(h[:, :1]).to(h), h[:, :-1]], 1)
        self.length, self.h = seen.shape[1], h[:, -1]
        return before

    def read(self, ids: Any) -> Tensor:
        return self._read(self._embed(ids))

    def feed(self, ids: Any) -> Tensor:
        """Append ids and return the log-probabilities (rows, T, V) that were given for each of their places."""
        return self.model.logits(self.read(ids)).log_softmax(-1)

    def surprise(self, text: str) -> Tensor:
        """(rows,): the mean over the text's tokens."""
        ids = self.marks.plain(text)
        return -self.feed(ids)[:, range(len(ids)), ids].mean(1)

    @property
    def log_probs(self) -> Tensor:
        return self.model.logits(self.h).log_softmax(-1)

    def select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.h = self.h[rows]

    def fork(self, rows: int | Tensor = 1) -> Reading:
        """A copy with these rows, or with that many of the first."""
        other = copy.copy(self)
        other.cache = copy.deepcopy(self.cache)
        other.select(self.model.added.new_zeros(rows) if isinstance(rows, int) else rows)
        return other

    def ask(self, token: int) -> tuple[np.ndarray, np.ndarray]:
        """Append a query. Returns its boxes and their scores."""
        assert self.model.detector is not None
        self.read([token])
        predicted, logits = self.model.detector(self.model.detector.look(self.patches), self.h[:1])
        return best_boxes(predicted[0], logits[0], self.model.vision.size)

    def _point(self, found: np.ndarray) -> Tensor:
        corners = torch.from_numpy(found).to(self.device)
        return self.model.describe(self.patches, Regions(corners.new_zeros(len(found), dtype=torch.int64), corners))

    def show_named(self, found: np.ndarray) -> None:
        """After <visual>: these boxes, one after another."""
        if self.model.style.add_box:
            self._read(torch.cat([self._point(found).flatten(0, 1)[None], self._embed([self.marks.end])], 1))

    def show_next(self, found: np.ndarray) -> Reading:
        """After <previsual>: a row for each of these boxes, ready for its phrase."""
        rows = self.fork(len(found))
        if self.model.style.add_box:
            rows._read(rows._point(found))
            rows.earliest = self.length - 1 if self.model.style.apply_mask else 0
            rows.read([self.marks.object])
        return rows

    def open_phrase(self, before: str = "") -> tuple[np.ndarray, np.ndarray]:
        """The previsual move."""
        self.read([*self.marks.plain(before), self.marks.object])
        return self.ask(self.marks.previsual)

    def close_phrase(self) -> tuple[np.ndarray, np.ndarray]:
        """The visual move, up to its boxes: those that score at least half the best. Or one box, spelled out."""
        self.read([self.marks.end])
        if self.model.style.has_queries:
            found, scores = self.ask(self.marks.visual)
            return found[scores >= scores[0] / 2], scores[scores >= scores[0] / 2]
        if self.model.style.no_previsual:
            return WHOLE_IMAGE, np.zeros(1)
        bins, score = list[int](), 1.0
        for _ in range(4):
            chance, number = self.log_probs[0, self.marks.locations].exp().max(0)
            bins, score = [*bins, int(number)], min(score, float(chance))
            self.read([self.marks.locations[bins[-1]]])
        return (np.array([bins], np.float32) + 0.5) / len(self.marks.locations), np.array([score])

    def locate(self, phrase: str) -> tuple[np.ndarray, np.ndarray]:
        self.read([self.marks.object, *self.marks.plain(phrase)])
        return self.close_phrase()


def likeliest(reading: Reading, is_in_phrase: bool, has_image: bool) -> int:
    """Of the added tokens, the model may only open a phrase or close the open one."""
    marks, allowed = reading.marks, reading.marks.end if is_in_phrase else reading.marks.object if has_image else None
    log_probs = reading.log_probs[0, : marks.size].clone()
    log_probs[[token for token in marks.added if token != allowed] + [marks.eos] * is_in_phrase] = -math.inf
    return int(log_probs.argmax())


def converse(model: Grounded, image: Image.Image | None, prompt: list[int], max_new: int) -> dict[str, Any]:
    """Continue a prompt greedily, and make the moves that the model cannot make itself. Returns text and phrases."""
    reading, marks, style = Reading(model, image), model.vocabulary, model.style
    words: list[int] = []
    phrases: list[dict[str, Any]] = []
    start, found = None, None  # of the open phrase
    for step in range(len(prompt) + max_new + 1):
        token = prompt[step] if step < len(prompt) else likeliest(reading, start is not None, image is not None)
        ends_turn = model.cfg.instruct and step >= len(prompt) and "\n" in marks.decode([token])
        if ends_turn or step == len(prompt) + max_new:
            token = marks.eos if start is None else marks.end
        if token == marks.eos or reading.length + 3 + MOST_SHOWN * style.region_slots > model.context:
            break
        if token == marks.object and start is None:
            start = len(words)
            is_named = marks.end in prompt[step:]  # a phrase that the prompt spells out is located afterwards
            if style.has_queries and (style.no_visual or style.use_format_v2 and words and not is_named):
                found = tuple(values[:1] for values in reading.open_phrase())
                reading = reading.show_next(found[0])
            else:
                reading.read([token])
        elif token == marks.end and start is not None:
            if found is None:
                found = tuple(values[:MOST_SHOWN] for values in reading.close_phrase())
                if style.has_queries:
                    reading.show_named(found[0])
            else:
                reading.earliest = 0
                reading.read([token])
            whole, phrase = marks.decode(words), marks.decode(words[start:]).lstrip()
            corners, scores = (values[found[1] > 0].tolist() for values in found)
            phrases.append({"span": [len(whole) - len(phrase), len(whole)], "boxes": corners, "scores": scores})
            start, found = None, None
        elif token not in marks.added:
            words.append(token)
            reading.read([token])
    return {"text": marks.decode(words), "phrases": phrases}


def answer_refcoco(model: Grounded, item: pointing.Item) -> dict[str, Any]:
    """Of the expression's boxes, the one that makes "There is <expression>" likeliest."""
    (image,), style = item.open(), model.style
    reading, (opening, following) = Reading(model, image), pointing.expression_forms(item.texts[0])
    found = None if style.has_queries and style.no_visual else reading.fork().locate(opening)[0]
    if found is None or len(found) > 1 and style.add_box and style.use_format_v2:
        proposed = reading.open_phrase("There is")[0]
        found = proposed[:MAX_BOXES] if found is None else found
        found = found[reading.show_next(found).surprise(following).argsort(stable=True).tolist()]
    return {"corners": found[0].tolist(), "size": image.size}


def relate(model: Grounded, image: Image.Image, subject: str, relation: str, box: Any = None) -> tuple[Reading, Tensor]:
    """After "the <subject> is <relation>": a row for each box that may be named next, and its share of their scores."""
    reading = Reading(model, image)
    best = reading.locate(f"the {subject}")[0][:1]
    reading.show_named(best if box is None else box)
    found, scores = reading.open_phrase(f" is {relation}")
    shares = F.normalize(torch.tensor(scores + 1e-9, dtype=torch.float32), 1, 0)
    return reading.show_next(found), shares.to(reading.device)


def answer_aro(model: Grounded, item: pointing.Item) -> dict[str, Any]:
    """The object's rank among all sequences of its length, with each token's probability averaged over the boxes."""
    (subject, relation, thing), marks = item.texts, model.vocabulary
    rows, shares = relate(model, item.open()[0], subject, relation)
    ids = marks.plain(f" {thing}")
    by_box = rows.feed(marks.plain(" the") + ids)[:, -len(ids) :].exp()  # (boxes, T, V)
    chances = (shares[:, None, None] * by_box).sum(0).log().cpu().double()
    best, own = torch.zeros(1).double(), 0.0
    for place, token in zip(chances, ids):
        best, own = (best[:, None] + place.topk(10).values).flatten().topk(10).values, own + float(place[token])
    return {"rank": int((best > own).sum())}


def answer_cola(model: Grounded, item: pointing.Item) -> dict[str, Any]:
    """How well each caption fits each image."""

    def surprises(rows: Reading, words: list[str]) -> Tensor:  # (attributes, boxes)
        names = [f"{attribute} {words[-1]}" for attribute in words[:-1]] or words
        every = torch.arange(len(rows.h), device=rows.device)
        return torch.stack([rows.fork(every).surprise(f" the {name}") for name in names])

    def fit(caption: str, image: Image.Image) -> float:
        (subject, relation, thing), reading = (part.split() for part in caption.split("#")), Reading(model, image)
        found = reading.fork().locate(f"the {subject[-1]}")[0]
        reading.open_phrase()
        first = surprises(reading.show_next(found), subject)
        box = int(first.mean(0).argmin())
        name = " ".join([*subject[:-1][int(first[:, box].argmin()) :][:1], subject[-1]])
        rows, shares = relate(model, image, name, " ".join(relation), found[box : box + 1])
        return -float(first[:, box].mean() + shares @ surprises(rows, thing).mean(0).float()) / 2

    pair = item.open()
    return {"fit": [[fit(caption, image) for image in pair] for caption in item.texts]}


def answer_vqa(model: Grounded, item: pointing.Item) -> dict[str, Any]:
    reading, marks, question = Reading(model, item.open()[0]), model.vocabulary, item.texts[0]
    template = "### Human: {question}\n### Assistant:" if model.cfg.instruct else model.cfg.vqa_prompt
    reading.read(marks.plain(template.replace("{question}", question)))
    options = model.cfg.num_beams, model.cfg.max_new_tokens or 10, model.cfg.length_penalty
    (ids,) = beam_search(reading, 1, marks.size, marks.added, marks.eos, *options, min_new=1)
    answer = marks.decode(ids).strip().split("\n")[0].lower().strip(string.punctuation + " ")
    return {"question_id": item.id, "answer": answer}


ANSWERS = {"refcoco": answer_refcoco, "vqa": answer_vqa, "aro": answer_aro, "cola": answer_cola}


def open_benchmarks(cfg: Config) -> list[tuple[str, list[pointing.Item]]]:
    with blame("eval_images"):
        finder = layouts.ImageFinder(cfg.eval_images) if cfg.eval_images else None
    benchmarks = []
    for name, (read, _) in pointing.BENCHMARKS.items():
        with blame(f"eval_{name}"):
            items = read(getattr(cfg, f"eval_{name}"), finder) if getattr(cfg, f"eval_{name}") else None
            if items == []:
                raise UserError("the file has no entries")
        if items and name in ("aro", "cola") and not (cfg.add_visual_token and not cfg.no_previsual):
            raise UserError(f"--eval_{name} needs a model with a detector (--add_visual_token)")
        benchmarks += [(name, [items[i] for i in subset(len(items), cfg.eval_samples)])] if items else []
    return benchmarks


def benchmark_scores(model: Grounded, benchmarks: list[Any], cfg: Config, device: torch.device) -> dict[str, float]:
    """Scores each benchmark, and leaves its answers in samples/, with a picture of some of RefCOCO's boxes."""
    scores: dict[str, float] = {}
    for name, items in benchmarks:
        mine = []
        with common.evaluating(model, cfg, device):
            for number in common.track(range(common.rank(), len(items), common.world_size()), name):
                with suppress(Rejected):
                    mine.append((number, ANSWERS[name](model, items[number])))
        found = sorted(common.gather(mine), key=lambda pair: pair[0])
        if len(found) < len(items):
            scores[f"{name}_skipped_images"] = len(items) - len(found)
            common.say(f"warning: left out {len(items) - len(found)} {name} entries with corrupt images")
        if not found:
            raise UserError(f"--eval_{name}: none of its images can be read")
        kept, answers = [items[number] for number, _ in found], [answer for _, answer in found]
        scores.update(pointing.BENCHMARKS[name][1](kept, answers))
        common.on_rank_0(functools.partial(pointing.save, name, kept, answers, files.join(cfg.out_dir, "samples")))
    return scores


def sample_grounded(cfg: Config, device: torch.device) -> str:
    """Continue --prompt about one image, by default a held-out one. Prints each phrase's boxes, and draws them."""
    with blame("images"):
        shown = [images.read(url) for url in cfg.images]
    shown = shown or [items[0].open()[0] for _, items in open_benchmarks(cfg)[:1]]
    if len(shown) > 1 or not (shown or cfg.prompt):
        raise UserError("--mode sample takes one of --images, a --prompt, or both")
    model: Any = build_model(cfg, find_start(cfg))[0].to(device)
    prompt = f"### Human: {cfg.prompt}\n### Assistant:" if cfg.instruct else cfg.prompt
    ids = model.vocabulary.parse_phrases(prompt, bool(shown))
    with common.evaluating(model, cfg, device):
        said = converse(model, shown[0] if shown else None, ids, cfg.max_new_tokens or 40)
    common.say(said["text"])
    for phrase in said["phrases"]:
        in_pixels = np.reshape(phrase["boxes"], (-1, 4)).clip(0, 1) * np.tile(shown[0].size, 2)
        phrase["boxes"] = in_pixels.round(1).tolist()
        common.say(f"  {said['text'][slice(*phrase['span'])]}: {phrase['boxes'] or 'not found'}")
    record = {"prompt": cfg.prompt, "images": cfg.images, **said}
    common.on_rank_0(lambda: pointing.save_sample(record, shown, files.join(cfg.out_dir, "samples")))
    return said["text"]


def write_grounded_demo() -> None:
    """The shapes world with boxes, and a tiny tower and language model. Both are random, and both train."""
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, ViTConfig, ViTModel

    common.say(f"writing the demo's files to {GROUNDED_DEMO}")
    torch.manual_seed(0)
    sizes: Any = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4, initializer_range=0.06)
    with files.create_folder(GROUNDED_DEMO) as folder, weights.loading("the demo's models"):
        shape_phrases.write(folder)
        tokens = shapes.write_tokenizer(folder / "lm", shape_phrases.WORDS)
        lm = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=tokens, num_hidden_layers=2, **sizes))
        lm.save_pretrained(folder / "lm")
        vision = ViTModel(ViTConfig(image_size=shapes.SIZE, patch_size=8, num_hidden_layers=1, **sizes))
        nn.init.normal_(vision.embeddings.position_embeddings, std=0.3)
        vision.save_pretrained(folder / "vision")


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
    """Where the weights come from: a checkpoint of ours (`meta`), the original's file (`theirs`), or nowhere."""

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
        resume = flag == "out_dir" or flag == "resume_from_checkpoint" and not cfg.restart
        with blame(flag):
            ours = common.find_checkpoint(path) if path else None
            if ours:
                return Start(ours[0], resume, meta=ours[1])
            if path and path != cfg.out_dir:
                file = openflamingo.file_at(path)
                return Start(file, resume, theirs=ARCHITECTURES[cfg.arch].files.read(file))
    if cfg.mode != "train":
        raise UserError(f"--mode {cfg.mode} needs weights, and {cfg.out_dir} has none; give --out_dir or --init")
    return Start()


def build_model(cfg: Config, start: Start) -> tuple[Any, dict[str, Any]]:
    """The model with its starting weights, on the CPU, and what identifies it. Fills in the flags left open."""
    arch = ARCHITECTURES[cfg.arch]
    lm, vocabulary = load_language_model(cfg, functools.partial(arch.vocabulary, cfg))
    vision = load_vision_tower(cfg)
    identity = {
        "lm_path": common.fingerprint(lm.parameters()),
        "tokenizer_path": vocabulary.fingerprint(),
        "vision_encoder_path": common.fingerprint(vision.parameters()),
    }
    fallback = {
        "head_width": 256,
        "cross_attn_every_n_layers": 1,
        "vocab_size": vocabulary.size,
        "train_head_rows": True,
    }
    read_off = arch.files.settings(start.theirs.weights) if start.theirs else {}
    for name, value in {**fallback, **read_off, "image_size": vision.size}.items():
        if getattr(cfg, name) is None:
            setattr(cfg, name, value)
    cfg.train_head_rows = cfg.train_head_rows and not cfg.freeze_lm_embeddings
    common.require_at_least(cfg, max(vocabulary.added) + 1, "vocab_size")
    identity.update({name: getattr(cfg, name) for name in MODEL_FLAGS})
    whole = {**identity, **{name: getattr(cfg, name) for name in TRAINING_FLAGS}}
    vocabulary.size = min(vocabulary.size, cfg.vocab_size or vocabulary.size)

    torch.manual_seed(cfg.seed)
    model = arch.model(cfg, vision, lm, vocabulary)
    if start.path:
        partial = cfg.init_partial and not start.resume
        if start.meta and not partial:
            common.require_same(start.path, start.meta, whole if start.resume and cfg.mode == "train" else identity)
        model.changed = common.load_weights(model, *arch.load(model, start, cfg), start.path, partial)
    return model, whole


def load_flamingo(model: Flamingo, start: Start, _: Config) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of a start, and the names that must be among them."""
    required = model.own_weights()
    if not start.theirs:
        return dict(checkpoints.read(start.path, "model")), required
    state = openflamingo.import_weights(start.theirs.weights, model.layout)
    for rows in ("token_rows", "head_rows"):  # OpenFlamingo leaves out Llama's head, and MPT's frozen table
        if rows in required and rows not in state:
            required.remove(rows)
            common.say(f"{start.path} has no {rows} for <image> and <|endofchunk|>; they start as the mean row")
    return state, required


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


def held_out_loss(model: Any, streams: list[Stream], cfg: Config, device: torch.device) -> dict[str, float]:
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
    build, further = ARCHITECTURES[cfg.arch].batch_builder(cfg, model, streams, False), []
    with common.evaluating(model, cfg, device), common.prefetch(build, mine, cfg.workers, device) as loader:
        for batch, tally in common.track(loader, "held-out loss", len(mine)):
            *losses, others = model.held_out(batch)
            sums += torch.stack([*losses, batch.streams.sum(1)]).cpu()
            further += [(name, float(value)) for name, value in others.items()]
            seen.add(tally)
    seen = functools.reduce(Tally.add, common.gather([seen]), Tally())
    for note in seen.notes:
        common.say(f"warning: left out a corrupt held-out sample ({note})")
    loss, shuffled, targets = torch.stack(common.gather([sums])).sum(0)
    scores: dict[str, Any] = {
        "loss": loss.sum() / targets.sum(),
        "loss_shuffled_images": shuffled.sum() / targets.sum(),
    }
    for i, stream in enumerate(streams):
        if not targets[i]:
            raise UserError(f"--{stream.flag}: no usable sample; see the stream's format in docs/data.md")
        scores[f"loss_{stream.name}"] = loss[i] / targets[i]
        if stream.name != "pile":
            scores[f"loss_{stream.name}_shuffled_images"] = shuffled[i] / targets[i]
    further = common.gather(further)
    scores.update({f"loss_{name}": fmean(value for key, value in further if key == name) for name in dict(further)})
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
            similarity = (pool * embed([task.items[n]])).sum(1).cpu().numpy() if cfg.rices else None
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
    arch = ARCHITECTURES[cfg.arch]
    streams, tasks = open_streams(cfg, "val_", held_out=True), arch.open_tasks(cfg)
    if not streams and not tasks:
        streams = open_streams(cfg, "", held_out=True)
        if not streams:
            raise UserError(f"nothing to evaluate: give one of --{', --'.join(HELD_OUT)}")
        common.say(f"no held-out data was given: evaluating on --{' and --'.join(stream.flag for stream in streams)}")
    start = find_start(cfg)
    model = build_model(cfg, start)[0].to(device)
    common.say(f"weights: {start.path}")
    step = {"step": start.meta["step"]} if start.meta else {}
    scores = {**step, **held_out_loss(model, streams, cfg, device), **arch.task_scores(model, tasks, cfg, device)}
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
    """Write export/checkpoint.pt in the original project's layout, and beside it what its model is built with."""
    start, folder = find_start(cfg), files.join(cfg.out_dir, "export")
    content, about = ARCHITECTURES[cfg.arch].export(build_model(cfg, start)[0], cfg, start)
    common.on_rank_0(lambda: weights.write(files.join(folder, "checkpoint.pt"), content))
    common.on_rank_0(lambda: text.write_json(files.join(folder, "config.json"), about))
    common.say(f"wrote {folder}/checkpoint.pt")


def export_flamingo(model: Flamingo, cfg: Config, _: Start) -> tuple[dict[str, Any], dict[str, Any]]:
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
    if not is_open_clip or (cfg.perceiver_depth, cfg.perceiver_latents) != (6, 64):
        common.say("note: the open-flamingo package builds only open_clip towers and 6 perceiver layers of 64 latents")
    about = {"create_model_and_transforms": arguments, "vision_tokens": cfg.vision_tokens, "vocab_size": cfg.vocab_size}
    return state, about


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
        """The keys that OpenFlamingo's and CoVLM's dashboards read."""
        names = {"global_step": row["step"], "sample_num": row["samples"], "scale": row.get("loss_scale", 1.0)}
        if "total_laion_token" in row:
            total = row["total_laion_token"] + row.get("total_pile_token", 0)
            names.update(loss_groundcaption=row["loss_laion"], loss_cls=0.0, total_token=total)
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


def restore(start: Start, model: Bridge, optimizer: torch.optim.Optimizer, plan: Plan) -> common.Progress:
    """The optimizer's state and the place in the run; the weights are loaded already."""
    if not (start.resume and start.theirs):
        return common.restore(start.path, start.meta if start.resume else None, model, optimizer)
    if start.theirs.epoch is None:
        raise UserError(f"{start.path} holds only weights, so there is nothing to resume; give it to --init")
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    common.load_optimizer(optimizer, model, openflamingo.import_optimizer(start.theirs, model.layout, trained))
    step = (start.theirs.epoch + 1) * (plan.epoch if start.theirs.counts_epochs else 1)
    common.say(f"resuming from {start.path} after update {step}" + ", with a fresh optimizer" * (not optimizer.state))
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


class Architecture(NamedTuple):
    """All that differs between the two models. Nothing else asks which one it has."""

    model: Callable[..., Bridge]
    vocabulary: Callable[[Config, Any], Vocabulary]
    files: Any  # the module that reads the original project's checkpoints
    load: Callable[..., tuple[dict[str, Tensor], list[str]]]
    batch_builder: Callable[..., Any]
    make_optimizer: Callable[..., torch.optim.Optimizer]
    accumulate_gradients: Callable[..., dict[str, Tensor]]
    open_tasks: Callable[[Config], list[Any]]
    task_scores: Callable[..., dict[str, float]]
    sample: Callable[[Config, torch.device], str]
    export: Callable[..., tuple[dict[str, Any], dict[str, Any]]]


ARCHITECTURES = {
    "openflamingo": Architecture(
        model=Flamingo,
        vocabulary=lambda _, tokenizer: Vocabulary(tokenizer),
        files=openflamingo,
        load=load_flamingo,
        batch_builder=batch_builder,
        make_optimizer=make_optimizer,
        accumulate_gradients=accumulate_gradients,
        open_tasks=open_tasks,
        task_scores=few_shot_scores,
        sample=sample,
        export=export_flamingo,
    ),
    "grounded": Architecture(
        model=Grounded,
        vocabulary=lambda cfg, tokenizer: Marks(tokenizer, 0 if cfg.add_visual_token else cfg.location_token_num),
        files=covlm,
        load=load_grounded,
        batch_builder=grounded_builder,
        make_optimizer=grounded_optimizer,
        accumulate_gradients=grounded_gradients,
        open_tasks=open_benchmarks,
        task_scores=benchmark_scores,
        sample=sample_grounded,
        export=export_grounded,
    ),
}


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> None:
    arch, streams = ARCHITECTURES[cfg.arch], open_streams(cfg, "", held_out=False)
    val_streams, tasks = open_streams(cfg, "val_", held_out=True), arch.open_tasks(cfg)
    names = [stream.name for stream in streams]
    plan, start = Plan(cfg, names), find_start(cfg)
    model, identity = build_model(cfg, start)
    identity.update({f"{name}_shards": None for name in STREAMS}, **{s.flag: s.shards.fingerprint() for s in streams})
    if start.resume and start.meta:
        common.require_same(start.path, start.meta, identity)
    build, saved = arch.batch_builder(cfg, model, streams, True), {*model.own_weights(), *model.changed}

    parallel = common.parallelize(model, model.blocks(), cfg, device)
    optimizer = arch.make_optimizer(model, cfg)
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
                scale = progress.loss_scale(cfg.precision)
                terms = arch.accumulate_gradients(parallel, micro_batches, names, cfg, scale)
                lr = cfg.lr * common.lr_factor(cfg.lr_scheduler, step, cfg.warmup_steps, plan.steps)
                row = common.update(
                    optimizer, progress, terms, tallies, lr=lr, clip=cfg.clip, precision=cfg.precision, stop=stop
                )
                progress.positions = plan.advance(progress.positions, step)
                for key in [key for key in row if key.startswith("total_")]:  # these count from the start of the run
                    progress.counts[key] = progress.counts.get(key, 0) + round(row.pop(key))
            log.check_data(tallies, cfg.max_corrupt_rate)

            evaluation_due = common.is_due(progress.step, cfg.eval_every, plan.steps)
            validation = held_out_loss(model, val_streams, cfg, device) if evaluation_due else {}
            log.step(row, validation)
            if progress.should_save(cfg.save_every, plan.steps):
                log.flush()
                folder = common.save_checkpoint(
                    cfg, model, saved, optimizer, progress, identity, cfg.skip_delete_pattern
                )
                if cfg.save_checkpoints_to_wandb and common.rank() == 0:
                    log.records.upload(folder)
            if progress.stopping:
                common.stopped(progress.step, folder)
                return

    stop.release()
    scores = {
        **(validation or held_out_loss(model, val_streams, cfg, device)),
        **arch.task_scores(model, tasks, cfg, device),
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
        for folder, write in [(DEMO, write_demo), (GROUNDED_DEMO, write_grounded_demo)]:
            if any(str(folder) in str(value) for value in vars(cfg).values()) and not folder.exists():
                write()  # before the ranks meet: afterwards, transformers saves a model only on rank 0
        stop = common.StopRequest(cfg.out_dir, listen=cfg.mode == "train")
        processes = common.processes(cfg.device, cfg.dist_url, cfg.dist_backend, not cfg.no_set_device_rank)
        with stop, processes as device, common.exclusive(cfg.out_dir, cfg.mode):
            cfg.precision = common.pick_precision(cfg.precision, device)
            if cfg.mode == "train":
                train(cfg, device, stop)
            elif cfg.mode == "eval":
                evaluate(cfg, device)
            elif cfg.mode == "sample":
                ARCHITECTURES[cfg.arch].sample(cfg, device)
            else:
                export(cfg)


if __name__ == "__main__":
    main()
