"""Flamingo: teach a frozen language model to read images, through a perceiver and gated cross-attention.

    python train_flamingo.py                                         # the demo: no network, no files
    python train_flamingo.py --preset small --train_data captions.csv --val_fraction 0.1 --out_dir runs/mine
    python train_flamingo.py --mode predict --init runs/mine --inputs photos/ --output captions.jsonl

A frozen vision tower turns an image into patches, and a perceiver condenses those into a few latents. New blocks
between the language model's layers let each token attend to the latents of the image before it. This is Alayrac et al.
2022, as built by OpenFlamingo (Awadalla et al. 2023), whose flags and files work here. --arch grounded trains CoVLM
(Li et al. 2023) instead, a language model that points at what it names.

Map of this file (data/flamingo/ and data/grounded/ handle the files; docs/developing.md shows how to edit):

    Config       every flag, and the table of data streams
    Model        Perceiver, GatedBlock, Bridge (the two towers), Flamingo with its loss terms
    Optimizer, train
    Decoding, evaluation, answers, sampling and export
    Details      the towers, packed attention, the head and its chunked loss, adapters, Plan, building the model
    Presets
    Part two     the grounded model: its detector, losses, decoding, benchmarks and presets
    main

Shapes: B rows, T tokens in a row, N tokens in a batch, S those that see an image, M targets, I images, P patches,
L latents, H heads, D language width, Dv vision width, V vocabulary, K beams, C classes.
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
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import boxes, former
    from data.batching import crops, features, loader, order
    from data.batching.packing import Runs
    from data.console import rank, say, world_size
    from data.errors import Rejected, UserError, blame, exit_on_user_error
    from data.flamingo import batches, chats, demo, evals, made_up, mpt, opening, original, own, samples, trimming
    from data.flamingo import flags as flamingo_flags
    from data.flamingo import prompts as prompting
    from data.flamingo import streams as data_streams
    from data.flamingo.batches import Batch
    from data.flamingo.samples import IMAGE, Vocabulary
    from data.flamingo.streams import BatchBuilder, ModelInput, Stream, StreamKind
    from data.flamingo.watch import Watch
    from data.formats import files, images, text, weights
    from data.grounded import demo as grounded_demo
    from data.grounded import evals as grounded_evals
    from data.grounded import made_up as made_up_rows
    from data.grounded import original as covlm
    from data.grounded import own as grounded_own
    from data.grounded.batches import Regions, RowBuilder, Rows, row_builder, squash
    from data.grounded.samples import MAX_BOXES, MAX_OVERLAP, SPEAKERS, Marks, Style
    from data.run import answers, checkpoints, costs, exports, fields, flags, predictor
    from data.run.fields import fixed, inherited, option, per_start, pretrained, shape, source
    from data.run.kinds import Amount, BatchSize, Count, CountOrZero, Length, Share
else:  # installed as nanorecipes
    from . import common
    from .data import boxes, former
    from .data.batching import crops, features, loader, order
    from .data.batching.packing import Runs
    from .data.console import rank, say, world_size
    from .data.errors import Rejected, UserError, blame, exit_on_user_error
    from .data.flamingo import batches, chats, demo, evals, made_up, mpt, opening, original, own, samples, trimming
    from .data.flamingo import flags as flamingo_flags
    from .data.flamingo import prompts as prompting
    from .data.flamingo import streams as data_streams
    from .data.flamingo.batches import Batch
    from .data.flamingo.samples import IMAGE, Vocabulary
    from .data.flamingo.streams import BatchBuilder, ModelInput, Stream, StreamKind
    from .data.flamingo.watch import Watch
    from .data.formats import files, images, text, weights
    from .data.grounded import demo as grounded_demo
    from .data.grounded import evals as grounded_evals
    from .data.grounded import made_up as made_up_rows
    from .data.grounded import original as covlm
    from .data.grounded import own as grounded_own
    from .data.grounded.batches import Regions, RowBuilder, Rows, row_builder, squash
    from .data.grounded.samples import MAX_BOXES, MAX_OVERLAP, SPEAKERS, Marks, Style
    from .data.run import answers, checkpoints, costs, exports, fields, flags, predictor
    from .data.run.fields import fixed, inherited, option, per_start, pretrained, shape, source
    from .data.run.kinds import Amount, BatchSize, Count, CountOrZero, Length, Share

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

# ---------------------------------------------------------------------------------------------------------------------
# Config


@dataclass
class Config:
    """Each field is a flag, and its comment is the help; a star puts it into the short --help.

    A plain default may change between the starts of a run. The markers are defined in data/run/fields.py.
    """

    # The run. per_start: never taken over from a checkpoint
    preset: str = ""  # * named settings; --config and flags win over them
    config: str = per_start("")  # * a YAML file of flags
    mode: Literal["train", "eval", "sample", "predict", "export"] = per_start("train")  # * what to do
    out_dir: str = per_start("")  # * folder or URL, resumed if it has a checkpoint; default: --run_name, or in runs/
    run_name: str = ""  # the run's name in wandb
    init: str = per_start("")  # * starting weights: our run, checkpoint or export, or the original's file
    init_partial: bool = per_start(False)  # let --init leave out, and list, the tensors that do not fit
    resume_from_checkpoint: str = per_start("")  # a checkpoint to go on from, with its optimizer and its step
    restart: bool = per_start(False)  # take only the weights from --resume_from_checkpoint
    seed: int = fixed(42)  # * seed of the initial weights, the sample order and the demonstrations
    offline: bool = per_start(False)  # use local model files only, and keep wandb offline
    dry_run: bool = per_start(False)  # * say what training would cost, and stop; needs no weights, data or GPU
    world_size: CountOrZero = per_start(0)  # for --dry_run: the number of devices; default: the launcher's
    inputs: str = per_start("")  # * for --mode predict: images, or a table of them with a `question` or `prompt`
    output: str = per_start("")  # * for --mode predict: a .jsonl, .csv or .parquet file; for --dry_run: a .json

    # Model. pretrained, shape, inherited: --init brings it along, and a run cannot change it
    arch: Literal["openflamingo", "grounded"] = shape("openflamingo")  # * grounded is CoVLM, with defaults of its own
    vision_encoder_path: str = pretrained("ViT-L-14")  # * an open_clip name or config file, or a transformers model
    vision_encoder_pretrained: str = pretrained("openai")  # an open_clip tower's weights: tag or file; empty: random
    vision_tokens: Literal["pre_ln", "post_ln"] = shape("pre_ln")  # open_clip's patches before or after its last norm
    image_size: Count | None = shape(None)  # pixels on an image's side; default: the tower's own
    patch_grid: CountOrZero = shape(0, only="openflamingo")  # pool the patches to so many a side, and add a summary
    lm_path: str = pretrained("facebook/opt-1.3b")  # * a causal language model: hub name or folder
    lm_layers: Count | None = shape(None, only="openflamingo")  # keep only its first layers; default: all
    trim_head: bool = inherited(False, only="openflamingo")  # it can say only the tokens that the training data has
    tokenizer_path: str = pretrained("")  # hub name or folder of the tokenizer; default: --lm_path
    trust_remote_code: bool = per_start(False)  # run the Python files that come with a hub model
    vocab_size: int | None = shape(None)  # rows in the embedding table; default: as in --init, or one for each token
    cross_attn_every_n_layers: Count | None = shape(None, only="openflamingo")  # gated blocks' spacing; default: 1
    gated_ff_ratio: Count = shape(4, only="openflamingo")  # a gated block's MLP is this many times as wide as the LM
    open_gates: bool = fixed(False, only="openflamingo")  # start with open gates and zero outputs, which learns sooner
    perceiver_depth: CountOrZero = shape(6, only="openflamingo")  # its layers, or 0 for none; OpenFlamingo loads only 6
    perceiver_latents: Count = shape(64, only="openflamingo")  # vectors for each image; OpenFlamingo loads only 64
    freeze_lm_embeddings: bool = fixed(False, only="openflamingo")  # do not train the rows of the two added tokens
    train_head_rows: bool | None = inherited(None, only="openflamingo")  # train the added tokens' rows in the head too
    lora: bool = inherited(False)  # * train adapters in the LM's attention; the grounded model then freezes both towers
    lora_r: Count = inherited(16)  # rank of the adapters of --lora
    unfreeze: list[Literal["vision", "lm", "both"]] = fixed([], only="openflamingo")  # * towers that train too

    # Your own files. source: names data. fixed: a run cannot change it. They take the place of --laion_shards
    train_data: str = source("")  # * captions, conversations or boxes: a folder of images, a table or JSON
    val_data: str = source("")  # * held-out files; default: the validation split of --train_data, if it has one
    val_split: str = ""  # the split to hold out, such as test; default: val, valid, validation or dev
    val_fraction: Amount = fixed(0.0, below=1)  # * the share of --train_data to hold out, if it has no validation split
    image_root: str = ""  # * the folder where a table's image paths start; default: the table's own
    image_column: str = ""  # a table's column of images; default: file_name, image, image_path, path and the like
    text_column: str = ""  # a table's column of captions; default: caption, text or captions
    question_column: str = ""  # a table's column of questions; default: question
    answer_column: str = ""  # a table's column of answers; default: answer or answers

    # Conversations, and questions with answers. They are a stream of their own, also if --train_data names them
    chat_data: str = source("", only="openflamingo")  # your own conversations, to mix with --train_data's captions
    val_chat_data: str = source("", only="openflamingo")  # held-out ones; default: its validation split or share
    chat_shards: str = source("", only="openflamingo")  # conversations in shards
    val_chat_shards: str = source("", only="openflamingo")  # held-out ones
    chat_max_tokens: Length = fixed(512, least=2, only="openflamingo")  # longer conversations are cut
    chat_template: str = inherited("", only="openflamingo")  # plain, vqa or a Jinja file; default: the LM's, or plain

    # Shards. Each stream is optional
    laion_shards: str = source("")  # * images with captions: brace pattern, glob, folder or URL
    mmc4_shards: str = source("", only="openflamingo")  # * interleaved documents and ChatGPT sequences
    pile_shards: str = source("")  # * plain text
    pile_freq: CountOrZero = fixed(1)  # plain text joins every n-th update; 0 for never
    laion_max_tokens: Length = fixed(32, least=2, only="openflamingo")  # * longer captions are cut
    mmc4_max_tokens: Length = fixed(256, least=2, only="openflamingo")  # longer documents are cut
    pile_max_tokens: Length = fixed(256, least=2, only="openflamingo")  # longer plain texts are cut
    mmc4_matching: Literal["argmax", "assignment"] = fixed("argmax", only="openflamingo")  # best sentence, or 1-to-1
    mmc4_textsim_threshold: float = fixed(0.24, only="openflamingo")  # least cosine between an image and its sentence
    mmc4_min_image_bytes: int = fixed(11000, only="openflamingo")  # a document's smaller images are left out
    mmc4_min_num_images: CountOrZero = fixed(1, only="openflamingo")  # documents with fewer images are dropped
    mmc4_max_num_images: Count = fixed(6, only="openflamingo")  # a document's further images are left out
    mmc4_drop_single: float = fixed(0.5, only="openflamingo")  # chance that a document with one image is dropped
    plain_captions: bool = fixed(False, only="openflamingo")  # learn captions in lower case, without punctuation
    flip: bool = fixed(True, only="openflamingo")  # mirror half of the training images
    fast_decode: bool = option(False, only="openflamingo")  # in training, decode large JPEGs at a reduced size
    cache_features: bool = fixed(False, only="openflamingo")  # keep the frozen tower's output on disk, in 16 bits
    cache_group: Count = fixed(1, only="openflamingo")  # images in a CPU's pass to fill the cache; more suit small ones
    dataset_resampled: bool = fixed(False)  # draw samples with replacement
    max_corrupt_rate: Amount = 0.25  # a larger share of corrupt samples stops the run
    workers: CountOrZero = 1  # loader processes for each rank

    # Optimisation
    steps: Count | None = None  # * length of the run in optimizer updates; default: from --num_epochs
    num_epochs: Count = 1  # length of the run in epochs, each a number of samples and not a pass over the data
    train_num_samples_laion: Count | None = None  # captions in an epoch; default: 10000 samples of the first stream
    train_num_samples_mmc4: Count | None = option(None, only="openflamingo")  # documents in an epoch
    global_batch: Count | None = None  # * the first stream's samples an update; default: batch * accumulation * ranks
    batch_size_laion: BatchSize = 128  # * captions in one rank's forward pass; the streams keep the sizes' ratio
    batch_size_mmc4: BatchSize = option(128, only="openflamingo")  # * documents in one rank's forward pass
    batch_size_pile: BatchSize = 128  # plain texts in one rank's forward pass
    batch_size_chat: BatchSize = option(16, only="openflamingo")  # conversations in one rank's forward pass
    gradient_accumulation_steps: Count = 1  # forward passes in an update; --global_batch raises it as needed
    loss_multiplier_laion: float = 1.0  # weight of the captions' loss
    loss_multiplier_mmc4: float = option(1.0, only="openflamingo")  # weight of the documents' loss
    loss_multiplier_pile: float = 1.0  # weight of the plain text's loss
    loss_multiplier_chat: float = option(1.0, only="openflamingo")  # weight of the answers' loss
    optimizer: Literal["adamw", "muon", "sgd"] = fixed("adamw")  # muon: for the hidden matrices; sgd has no momentum
    lr: Amount = 1e-4  # * peak learning rate
    lr_vision: Amount | None = option(None, only="openflamingo")  # that of --unfreeze vision; default: --lr / 10
    lr_lm: Amount | None = option(None, only="openflamingo")  # that of --unfreeze lm; default: --lr / 10
    lr_scheduler: Literal["constant", "linear", "cosine"] = "constant"  # the schedule after the warm-up
    warmup_steps: CountOrZero = 5000  # * updates of linear warm-up from 0
    weight_decay: Amount = 0.1  # AdamW's decay of the gated blocks, or of the grounded model's matrices
    clip: Amount = 1.0  # largest gradient norm; 0 for no limit

    # Evaluation and sampling
    val_laion_shards: str = source("")  # * held-out captions, for the loss
    val_mmc4_shards: str = source("", only="openflamingo")  # held-out documents
    val_pile_shards: str = source("")  # held-out plain text
    eval_captions: str = source("", only="openflamingo")  # * a COCO captions file, for CIDEr
    eval_captions_train: str = option("", only="openflamingo")  # captions to demonstrate; default: --eval_captions
    eval_vqa: list[str] = source([])  # * VQAv2's questions file and annotations file
    eval_vqa_train: list[str] = option([], only="openflamingo")  # questions and annotations to demonstrate
    eval_classes: str = source("", only="openflamingo")  # a folder of class folders, for top-1 accuracy
    eval_classes_train: str = option("", only="openflamingo")  # a folder of class folders to demonstrate
    class_names: str = option("", only="openflamingo")  # a file of `folder name` lines; default: the folders' names
    eval_images: list[str] = option([])  # the benchmarks' image folders; default: beside their files
    eval_samples: CountOrZero = 0  # * at most this many items of each held-out set; 0 for all
    eval_batch_size: BatchSize = option(16, least=2)  # held-out items in a forward pass
    shots: CountOrZero = option(0, only="openflamingo")  # * demonstrations, with their images, before each item
    text_shots: CountOrZero = option(2, only="openflamingo")  # with --shots 0: demonstrations without their images
    rices: bool = option(False, only="openflamingo")  # demonstrate the most similar images, not random ones
    class_orders: Count = option(1, only="openflamingo")  # average class scores over this many demonstration orders
    caption_prompt: str = "Output:"  # follows <image> in captioning and classification
    vqa_prompt: str = "Question:{question} Short answer:"  # follows <image> in VQA
    prompt: str = ""  # * the text for --mode sample, with an <image> for each of --images; without any, they go first
    images: list[str] = option([])  # * the image files for --mode sample
    num_beams: Count = 3  # * hypotheses that the search keeps; 1 is greedy
    max_new_tokens: Count | None = None  # tokens generated at most; default: 20, and 5 in VQA
    length_penalty: float = 0.0  # a finished hypothesis's score is divided by its length to this power

    # The grounded model. Part two of this file; a first reading can skip this block and the next
    add_visual_token: bool = inherited(False, only="grounded")  # ask a detector for boxes, instead of spelling them
    location_token_num: Count = inherited(1000, only="grounded")  # without a detector: tokens to spell a coordinate
    add_box: bool = inherited(False, only="grounded")  # feed each box's features back into the text
    use_format_v2: bool = inherited(False, only="grounded")  # three of four phrases get their box before their words
    no_visual: bool = inherited(False, only="grounded")  # every phrase gets its box before its words
    no_previsual: bool = inherited(False, only="grounded")  # with --no_visual: phrases are marked, and have no boxes
    roi_align: bool = inherited(False, only="grounded")  # a box is fed back as a grid of vectors, not as their mean
    roi_output_size: Count = inherited(4, only="grounded")  # vectors on a side of the grid of --roi_align
    add_pe: bool = inherited(False, only="grounded")  # add an embedding of a box's corners to its vectors
    apply_mask: bool = inherited(False, only="grounded")  # a phrase that follows its box sees nothing earlier
    query_words: bool = inherited(False, only="grounded")  # the detector also gets the words of its phrase
    least_box_score: Share = inherited(0.01, only="grounded")  # the detector proposes no box that scores less
    relation: bool = inherited(False, only="grounded")  # also classify the relations between phrases in the shards
    relation_classes: Count = inherited(50, only="grounded")  # number of classes for --relation
    head_width: Count | None = inherited(None, only="grounded")  # the detector's channels; default: --init's, or 256
    box_prior: float = fixed(0.5, least=1e-6, below=1, only="grounded")  # a new detector's first score for each cell
    use_sam: Literal["none", "vit_b", "vit_l", "vit_h"] = inherited("none", only="grounded")  # SAM's encoder as tower
    fix_ffn: bool = fixed(False, only="grounded")  # do not train the language model's MLPs
    freeze_vision_encoder: bool = fixed(False, only="grounded")  # do not train the vision tower
    reset_llm: bool = per_start(False, only="grounded")  # do not take the language model from the starting checkpoint

    # The grounded model's data, losses and evaluation
    instruct: bool = fixed(False, only="grounded")  # --laion_shards holds conversations
    max_length: Length = fixed(608, only="grounded")  # tokens in a row of samples; the batch sizes count rows
    samples_per_row: Count | None = fixed(None, only="grounded")  # captions tried for a row; default: as many as fit
    single: bool = fixed(False, only="grounded")  # one caption in a row
    texts_per_row: Count = fixed(4, only="grounded")  # plain texts tried for a row
    expand: bool = fixed(False, only="grounded")  # half of the phrases take their long_span
    longer_previsual: bool = fixed(False, only="grounded")  # every phrase takes its long_span
    delete_contained: bool = fixed(False, only="grounded")  # of two nested phrases keep the longer, not the shorter
    prob_ground: Share = fixed(1.0, only="grounded")  # chance that a sample keeps its boxes
    absent_phrases: Share = fixed(0.0, only="grounded")  # the share of samples that also ask for what is not there
    only_grounded_sample: bool = fixed(False, only="grounded")  # leave out samples without any box
    loss_multiplier_det: float = option(1.0, only="grounded")  # weight of the detector's loss
    loss_multiplier_rel: float = option(1.0, only="grounded")  # weight of the relations' loss
    joint_batch_norm: bool = option(False, only="grounded")  # normalise both kinds of query together, as at inference
    attn_reg: Literal["none", "l1", "l2"] = option("none", only="grounded")  # a penalty on the detector's scores
    loss_multiplier_attn: float = option(1.0, only="grounded")  # weight of the penalty of --attn_reg
    eval_refcoco: str = source("", only="grounded")  # * referring expressions: CoVLM's TSV, or data.convert_tasks' JSON
    eval_aro: str = source("", only="grounded")  # ARO's visual_genome_relation.json
    eval_cola: str = source("", only="grounded")  # Cola's pairs of images and captions

    # Logging and checkpoints
    log_every: CountOrZero = 100  # * updates between rows of metrics.jsonl
    eval_every: CountOrZero = 0  # * updates between held-out losses; 0 for only at the end
    save_every: CountOrZero | None = None  # * updates between checkpoints; default: an epoch, or 1000 with --steps
    keep_checkpoints: CountOrZero = 0  # how many of the newest checkpoints to keep; 0 for all
    skip_delete_pattern: CountOrZero = 0  # also keep the checkpoints whose step is a multiple of this
    wandb: bool = per_start(False)  # * log to Weights & Biases
    wandb_project: str = ""  # the project in wandb
    wandb_entity: str = ""  # the team in wandb
    save_checkpoints_to_wandb: bool = per_start(False)  # upload each checkpoint as an artifact
    tensorboard: bool = per_start(False)  # log to <out_dir>/tensorboard

    # Hardware
    device: str = per_start("auto")  # * cuda, mps or cpu
    precision: Literal["auto", "fp32", "bf16", "fp16"] = per_start("auto")  # * auto: bf16 if the GPU has it, else fp32
    keep_fp32: str = per_start("auto")  # lm, vision, all or none; auto: what a few rows show to fail in --precision
    parallel: Literal["ddp", "fsdp", "hybrid"] = per_start("ddp")  # * fsdp shards the model; hybrid, within each node
    zero2: bool = per_start(False)  # with fsdp or hybrid: keep parameters gathered until the backward pass
    gradient_checkpointing: bool = False  # * recompute each block in the backward pass, to save memory
    compile: bool = per_start(False)  # torch.compile each block
    profile: bool = per_start(False)  # trace a few updates, and print the costliest operations
    dist_url: str = per_start("env://")  # where the ranks meet
    dist_backend: str = per_start("")  # torch.distributed's backend; default: nccl on GPUs, else gloo
    no_set_device_rank: bool = per_start(False)  # use device 0 in every process, where each sees only its own


# Every update mixes the streams that are given, each with a loss term of its own. A new stream needs a row here, with
# a function (record, settings) -> Sample like those at the end of data/flamingo/samples.py, and five flags in Config:
# <name>_shards, val_<name>_shards, <name>_max_tokens, batch_size_<name> and loss_multiplier_<name>. With a sixth,
# <name>_freq, it joins only every n-th update. docs/developing.md has an example.
DATA_STREAMS = {
    "laion": StreamKind(samples.read_caption),
    "mmc4": StreamKind(samples.read_document),
    "chat": StreamKind(chats.read_conversation),
    "pile": StreamKind(samples.read_text, has_images=False),
}

# ---------------------------------------------------------------------------------------------------------------------
# Model

HEADS = 8  # of every attention in the perceiver and the gated blocks
INNER = 512  # the width of those heads together, whatever the towers' widths


class PerceiverLayer(nn.Module):
    """An image's latents attend to its patches and to each other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm_media = nn.LayerNorm(width)
        self.norm_latents = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, INNER, bias=False)
        self.to_kv = nn.Linear(width, 2 * INNER, bias=False)
        self.to_out = nn.Linear(INNER, width, bias=False)
        self.ff = feed_forward(width)

    def forward(self, z: Tensor, patches: Tensor) -> Tensor:
        # This is to_kv(norm_media(patches)), and you may write that to try another norm. The patches arrive
        # standardised, so with the norm's gain and bias folded into the weight, they need no gradient.
        weight = self.to_kv.weight
        patches_kv = F.linear(patches, weight * self.norm_media.weight, weight @ self.norm_media.bias)  # (I, P, 1024)
        normed = self.norm_latents(z)  # (I, L, Dv); in the first layer (1, L, Dv), shared by all images
        q = self.to_q(normed).expand(len(patches), -1, -1)  # (I, L, 512)
        latents_kv = self.to_kv(normed).expand(len(patches), -1, -1)  # (I, L, 1024)
        z = z + self.to_out(attend(q, torch.cat([patches_kv, latents_kv], 1)))
        return z + self.ff(z)


class Perceiver(nn.Module):
    """Resamples each image's patches (I, P, Dv) to a fixed number of latents (I, L, Dv). Depth 0 keeps them all."""

    def __init__(self, width: int, depth: int, latents: int) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.randn(latents, width)) if depth else None
        self.layers = nn.ModuleList(PerceiverLayer(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, patches: Tensor) -> Tensor:
        patches = F.layer_norm(patches.float(), patches.shape[-1:])  # once, for every layer's norm_media
        z = patches if self.latents is None else self.latents[None]
        for layer in self.layers:
            z = layer(z, patches)
        return self.norm(z)


class Media(NamedTuple):
    """The images of one pass through the language model, and who sees them."""

    latents: Tensor  # (I, L, Dv)
    viewers: Tensor  # (S,): which of the N tokens see an image
    chunks: Runs  # the viewers of each image; `pad` makes (S, ...) into (I, viewers, ...), and `unpad` undoes that
    projected: dict[nn.Module, Tensor] | None = None  # while decoding: each block's keys and values, made once
    by_stream: Sequence[Runs] = ()  # `chunks` in groups, so that captions are not padded to a document's length


class GatedBlock(nn.Module):
    """Runs before a decoder layer. Each token attends to the latents of the latest image, and of no other."""

    def __init__(self, width: int, vision_width: int, ff_ratio: int = 4) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.to_q = nn.Linear(width, INNER, bias=False)
        self.to_kv = nn.Linear(vision_width, 2 * INNER, bias=False)
        self.to_out = nn.Linear(INNER, width, bias=False)
        self.ff = feed_forward(width, ff_ratio)
        self.attn_gate = nn.Parameter(torch.zeros(1))  # zero gates: training starts from the bare language model
        self.ff_gate = nn.Parameter(torch.zeros(1))

    def forward(self, h: Tensor, media: Media | None) -> Tensor:
        x = h.flatten(0, 1)  # (N, D)
        if media is not None:
            projected = {} if media.projected is None else media.projected
            if self not in projected:
                projected[self] = self.to_kv(media.latents)  # (I, L, 1024)
            q = self.to_q(self.norm(x.index_select(0, media.viewers)))  # (S, 512)
            groups = media.by_stream or [media.chunks]
            kv_by_group = projected[self].split([len(chunks.rows) for chunks in groups])
            attended = [chunks.unpad(attend(chunks.pad(q), kv)) for chunks, kv in zip(groups, kv_by_group)]
            seen = self.to_out(torch.cat(attended))  # (S, D)
            x = x.index_add(0, media.viewers, (self.attn_gate.tanh() * seen).to(x.dtype))
        h = x.view_as(h)  # not as the last step: a later in-place change of a view would drop FSDP's backward hook
        return torch.addcmul(h, self.ff_gate.tanh(), self.ff(h))  # h + tanh(gate) * ff(h)


def attend(q: Tensor, kv: Tensor) -> Tensor:
    """(I, queries, 512) and (I, keys, 1024) -> (I, queries, 512)."""
    k, v = kv.chunk(2, -1)
    q, k, v = (x.unflatten(-1, (HEADS, -1)).transpose(1, 2) for x in (q, k, v))  # (I, H, queries or keys, 64)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def feed_forward(width: int, ratio: int = 4) -> nn.Module:
    up = nn.Linear(width, ratio * width, bias=False)
    down = nn.Linear(ratio * width, width, bias=False)
    return nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)


class Bridge(nn.Module):
    """What both architectures have: the two towers, which arrive frozen, and the tokens that are added to the LM's."""

    def __init__(self, vision: VisionTower, lm: PreTrainedModel, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vision = vision
        self.lm = lm
        self.vocabulary = vocabulary
        self.packed = lm.config.model_type in PACKABLE  # it takes a batch as one row, without padding
        self.is_mpt = lm.config.model_type == "mpt"
        self.one_pass = self.packed and not self.is_mpt  # for all streams; MPT-7B has room for only one at a time
        self.context = getattr(lm.config, "max_position_embeddings", None) or getattr(lm.config, "max_seq_len", 2048)
        self.pretrained = set(self.state_dict())  # the names of the towers' own tensors
        self.changed: set[str] = set()  # frozen ones that --init replaced, and that checkpoints must therefore hold
        self.trimmed: trimming.TrimmedHead | None = None  # for --trim_head

    def add_rows(self, size: int | None, train_tokens: bool, train_head: bool) -> None:
        """The added tokens' rows, apart from the LM's tables, which then need no gradient and no optimizer state."""
        self.spare_rows = spare_rows(self.lm, self.vocabulary)
        embedding, head, self.layout = grow_tables(self.lm, self.vocabulary, size)
        rows = self.vocabulary.added
        self.token_rows = nn.Parameter(embedding[rows], requires_grad=train_tokens)
        self.head_rows = None if head is embedding else nn.Parameter(head[rows], requires_grad=train_head)
        self.added = nn.Buffer(torch.tensor(rows), persistent=False)
        self.row_of = nn.Buffer(torch.full((len(embedding),), -1), persistent=False)  # by token id; -1 if not added
        self.row_of[rows] = torch.arange(len(rows))

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, each of which FSDP shards and --compile compiles by itself."""
        return [*repeated_layers(self.vision).layers, *repeated_layers(self.lm).layers]

    def parts(self) -> dict[str, list[nn.Module]]:
        """What can stay in fp32 while the rest does not, by its name in --keep_fp32."""
        return {"lm": repeated_layers(self.lm).layers, "vision": [self.vision]}

    def own_weights(self) -> list[str]:
        """The tensors that the pretrained towers do not bring, and those of theirs that train."""
        trained = common.trained(self)
        return [name for name in self.state_dict() if name not in self.pretrained or name in trained]

    def embed(self, ids: Tensor) -> Tensor:
        embedding = self.lm.get_input_embeddings()
        rows = self.row_of[ids]  # (B, T)
        added = F.embedding(rows.clamp(min=0), self.token_rows) * getattr(embedding, "embed_scale", 1)
        return torch.where(rows[..., None] >= 0, added, embedding(ids))  # (B, T, D)

    def run(self, x: Tensor, **options: Any) -> Any:
        """The language model up to its final norm. With the option `sequences`, x is one packed row."""
        if self.is_mpt and "sequences" in options:
            return run_packed_mpt(self.lm.base_model, x, options)
        if self.packed and not self.is_mpt:
            self.lm.config._attn_implementation = "packed" if "sequences" in options else "sdpa"
        return self.lm.base_model(inputs_embeds=x, **options)

    def continued(self, x: Tensor, cache: Cache | None, mask: Tensor, positions: Tensor) -> tuple[Tensor, Cache]:
        """For decoding: the states of new tokens after those in the cache, and the cache with them."""
        accepted = inspect.signature(self.lm.base_model.forward).parameters
        cache_name = "cache" if "cache" in accepted else "past_key_values"  # versions of transformers 5 differ
        options = {cache_name: cache}
        if "position_ids" in accepted:
            options["position_ids"] = positions
        output = self.run(x, use_cache=True, attention_mask=mask, **options)
        return output.last_hidden_state, output[cache_name]

    def added_logits(self, h: Tensor, centre: Tensor | float = 0.0) -> Tensor:
        bias = self.lm.get_output_embeddings().bias
        rows = self.token_rows if self.head_rows is None else self.head_rows
        return F.linear(h, rows - centre, None if bias is None else bias[self.added])

    def logits(self, h: Tensor) -> Tensor:
        """(..., D) -> (..., V), for decoding."""
        return head_logits(self, h)

    def surprise(self, h: Tensor, targets: Tensor) -> Tensor:
        """(M, D) -> (M,): each target's cross-entropy."""
        return head_loss(self, h, targets)


class Flamingo(Bridge):
    """Any weight that is added here trains and is saved, as is any of the towers' that gets requires_grad_(True)."""

    def __init__(self, cfg: Config, vision: VisionTower, lm: PreTrainedModel, vocabulary: Vocabulary) -> None:
        super().__init__(vision, lm, vocabulary)
        self.cfg = cfg
        self.media: Media | None = None  # set during a pass through the language model, for the gated blocks
        self.cache: features.FeatureCache | None = None  # for --cache_features
        self.tower_modules = [*vision.modules(), *lm.modules()]
        self.patches_shape = vision.patches_of_blank().shape[1:]  # (P, Dv)
        vision_width = self.patches_shape[-1]
        self.perceiver = Perceiver(vision_width, cfg.perceiver_depth, cfg.perceiver_latents)
        self.gated = nn.ModuleDict()
        for number, layer in layers_to_gate(cfg, lm).items():
            self.gated[number] = GatedBlock(lm.config.hidden_size, vision_width, cfg.gated_ff_ratio)
            layer.register_forward_pre_hook(functools.partial(self._before_layer, number))
        self.add_rows(cfg.vocab_size, train_tokens=not cfg.freeze_lm_embeddings, train_head=bool(cfg.train_head_rows))
        if cfg.open_gates:
            open_gates(self.gated.values())
        if cfg.trim_head:
            self.trimmed = trimming.TrimmedHead(len(self.row_of))
        if "vision" in cfg.unfreeze:
            thaw_tower(vision)
        if "lm" in cfg.unfreeze:
            thaw_language_model(lm, with_tables=not cfg.freeze_lm_embeddings)
        if cfg.lora:
            add_lora(lm, cfg.lora_r)

    def _before_layer(self, number: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        h, *rest = args
        return self.gated[number](h, self.media), *rest

    def train(self, mode: bool = True) -> Flamingo:
        """The pretrained towers never use their dropout. A module that is added, even inside them, does."""
        super().train(mode)
        for module in self.tower_modules:
            module.training = False
        return self

    def blocks(self) -> list[nn.Module]:
        towers = super().blocks()
        if self.cfg.cache_features and self.cfg.parallel != "ddp":  # ranks that miss no image do not run the tower
            towers = list(repeated_layers(self.lm).layers)
        return [*towers, *self.perceiver.layers, *self.gated.values()]

    def decays(self, name: str) -> bool:
        return name.startswith("gated.")  # as in OpenFlamingo, no other weight gets --weight_decay

    def builder(self, cfg: Config, streams: list[Stream], training: bool) -> BatchBuilder:
        sayable = self.trimmed.mask() if self.trimmed else None
        return data_streams.builder(cfg, DATA_STREAMS, streams, model_input(self), training, self.cache, sayable)

    def see(self, images: Tensor, cached: features.Cached | None = None) -> Tensor:
        patches = cached.completed(images, self.vision.patches) if cached else self.vision.patches(images)  # (I, P, Dv)
        return self.perceiver(patches)  # (I, L, Dv)

    @contextmanager
    def seeing(self, media: Media | None) -> Iterator[None]:
        self.media = media
        try:
            yield
        finally:
            self.media = None

    def hidden(self, batch: Batch, latents: Tensor) -> Tensor:
        """For the loss only. A layer that decoding is to use too belongs in `see`, `embed`, `run` or a block."""
        # Unpacked rows need no mask: their padding is on the right, and causality hides it.
        packing = {"sequences": batch.sequences, "position_ids": batch.positions} if batch.sequences else {}
        with self.seeing(Media(latents, batch.viewers, batch.chunks, by_stream=batch.chunks_by_stream)):
            output = self.run(self.embed(batch.ids), use_cache=False, **packing)
        return output.last_hidden_state.flatten(0, 1)  # (N, D)

    def counts(self, batch: Batch) -> dict[str, int | Tensor]:
        """What a loss term can be a mean over. A pass that has only text gets one blank image."""
        targets_by_stream = dict(zip(batch.names, batch.streams.sum(1)))
        return {**targets_by_stream, "targets": len(batch.targets), "images": len(batch.chunks.rows)}

    def losses(self, batch: Batch, latents: Tensor) -> dict[str, common.Term]:
        """The loss terms. One more entry is all that a new term needs: it is averaged, logged and validated."""
        h = self.hidden(batch, latents).index_select(0, batch.predictors)  # (M, D): only these need logits
        is_of_stream = batch.streams  # (streams, M): whose target each is
        cross_entropies = (is_of_stream * self.surprise(h, batch.targets)).sum(1)  # (streams,)
        terms = {}
        for name, total in zip(batch.names, cross_entropies, strict=True):
            weight = getattr(self.cfg, f"loss_multiplier_{name}")
            terms[name] = common.Term(total.clone(), over=name, weight=weight)  # FSDP warns if an output is a view
        return terms

    def forward(self, batch: Batch, latents: Tensor | None = None, named: bool = False) -> Any:
        """The loss terms if `named`, else each stream's summed cross-entropy."""
        terms = self.losses(batch, self.see(batch.images, batch.cached) if latents is None else latents)
        return terms if named else stream_totals(terms, batch.names)

    def held_out(self, batch: Batch, named: bool = False) -> HeldOut:
        """The losses, and those with another sample's images: a model that uses its images does worse on these."""
        latents = self.see(batch.images, batch.cached)
        wrong_latents = latents[batches.others_images(batch.image_counts.tolist())]
        return HeldOut.of(self.losses(batch, latents), self(batch, wrong_latents), batch.names, named)


# ---------------------------------------------------------------------------------------------------------------------
# Optimizer and loop


def make_optimizer(model: Flamingo | Grounded, cfg: Config, leave_out: Iterable[Tensor] = ()) -> torch.optim.Optimizer:
    """For every weight that trains. `leave_out` is for those that a second optimizer takes."""
    trained = common.trained(model, leave_out)
    if cfg.optimizer == "sgd":
        return torch.optim.SGD(trained.values(), lr=cfg.lr)
    groups = []
    for tower in cfg.unfreeze:  # each at a rate of its own
        names = [name for name in trained if name in model.pretrained and name.startswith(f"{tower}.")]
        rate = getattr(cfg, f"lr_{tower}") or cfg.lr / 10
        groups.append({"params": [trained.pop(name) for name in names], "lr": rate, "weight_decay": 0.0})
    decayed = [p for name, p in trained.items() if model.decays(name)]
    undecayed = [p for name, p in trained.items() if not model.decays(name)]
    groups += [{"params": decayed, "weight_decay": cfg.weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=cfg.lr, betas=(0.9, 0.999), eps=1e-8, fused=True)


def make_muon(adamw: torch.optim.Optimizer, model: Flamingo | Grounded, cfg: Config) -> common.Muon:
    """Takes the blocks' matrices over from AdamW. Embeddings, heads, norms and gates stay there."""
    return common.muon_from(adamw, model, model.blocks(), {"to_kv": 2, "Wqkv": 3, "qkv": 3}, cfg.precision)


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> None:
    streams, held_out, tasks = open_data(cfg, training=True)
    plan = Plan(cfg, [stream.name for stream in streams])  # which samples each update takes: a function of the step
    with common.deferred_weights(cfg):  # under FSDP, a rank will make only its rows of them
        start = find_start(cfg)  # a checkpoint to resume, --init, or nothing
        model, identity = build_model(cfg, start)
    identity.update(data_streams.fingerprints(DATA_STREAMS, streams))
    start.require_same(identity)
    if cfg.trim_head and not start.resume:
        keep_targets_of(streams, model, cfg)
    training: Any = model.builder(cfg, streams, training=True)

    trial = common.Trial(training.first_rows, start, model.parts())  # checks that the model works in --precision
    parallel = common.parallelize(model, model.blocks(), cfg, device, trial)  # DDP or FSDP
    optimizers = [make_optimizer(model, cfg)]
    if cfg.optimizer == "muon":
        optimizers.append(make_muon(optimizers[0], model, cfg))
    also = [*model.own_weights(), *model.changed]
    saver = common.Checkpointer(cfg, model, optimizers, identity, also, milestone=cfg.skip_delete_pattern)
    progress = restore_run(start, saver, plan)  # step, positions in the data, loss scale, and every optimizer's state
    del start, trial  # they may hold a whole checkpoint
    say(common.summary(model, cfg, device))
    say(plan.summary())

    validation: dict[str, float] = {}
    watch = Watch(cfg, model.vocabulary, progress.step, training)  # shows the first batch; stops on useless data
    requests = plan.requests(progress.step, progress.positions, model.one_pass)
    loading = loader.updates(training, requests, plan.passes(model.one_pass), cfg.workers, device)
    with common.Log(cfg, progress, plan.old_names) as log, loading as updates:
        for step in range(progress.step, plan.steps):
            micro_batches, tallies = log.wait_for(updates)  # tallies count the samples that were read, cut or skipped
            watch.read(micro_batches)
            common.seed_step(cfg.seed, step)
            counts = common.count_over_ranks([model.counts(batch) for batch in micro_batches], device)
            scale = progress.loss_scale(cfg.precision)  # 1, except in fp16

            # Each term is a mean over the whole update, however that is split over ranks and passes.
            shares = []
            for batch in micro_batches:
                with common.sync_gradients(parallel, last=batch is micro_batches[-1]):
                    with common.autocast(cfg.precision, device):
                        terms = parallel(batch, named=True)  # forward: model.losses(batch, model.see(batch.images))
                    means = common.means(terms, counts)
                    loss = common.weighted_sum(terms, means)
                    (loss * scale * world_size()).backward()  # the ranks' gradients are averaged, not summed
                shares.append(common.detached(loss, means) | token_totals(batch))

            # One reduction gives every rank the same losses, norm and wish to stop: all step, or all skip.
            losses, grad_norm = common.reduce_update(optimizers, progress, shares, tallies, scale, stop)
            lr = cfg.lr * common.lr_factor(cfg.lr_scheduler, step, cfg.warmup_steps, plan.steps)
            row = {**losses, "lr": lr, "grad_norm": grad_norm}
            if common.is_finite(row):
                common.clip_gradients(optimizers, grad_norm, cfg.clip, scale)
                for optimizer in optimizers:
                    common.set_lr(optimizer, lr, peak=cfg.lr)
                    optimizer.step()
            common.zero_gradients(parallel)
            progress.advance(row, plan.taken(step), cfg.precision)
            keep_running_totals(row, progress)
            log.end_update(tallies, cfg.max_corrupt_rate)
            watch.require_targets(losses, plan.taken(step), progress.step, progress.counts["cut_rows"])

            is_due = common.is_due(progress.step, cfg.eval_every, plan.steps)
            validation = held_out_loss(model, held_out, cfg, device) if is_due else {}
            log.step(row, validation)
            if progress.should_save(cfg.save_every, plan.steps):
                saver.save(progress, log)
                if cfg.save_checkpoints_to_wandb and rank() == 0:
                    log.records.upload(saver.folder)
            if progress.stopping:
                return common.stopped(progress.step, saver.folder)

    stop.begin_final_scoring()
    conclude(model, held_out, tasks, validation, progress.step, cfg, device)  # final scores, DONE


# ---------------------------------------------------------------------------------------------------------------------
# Decoding


class Decoder:
    """Reads left-padded prompts once, then continues them. A prompt may fan out into several adjacent rows."""

    def __init__(self, model: Flamingo, prompts: Batch) -> None:
        self.model = model
        self.cache: Cache = None
        self.mask = prompts.mask  # (B, tokens so far): false at padding
        self.has_image = prompts.image_counts > 0  # by prompt
        self.latents: Tensor | None = None  # of the last image of each prompt that has any
        self.projected: dict[nn.Module, Tensor] = {}
        media = None
        if len(prompts.images):
            media = Media(model.see(prompts.images), prompts.viewers, prompts.chunks)
            last_images = prompts.image_counts.cumsum(0)[self.has_image] - 1
            self.latents = media.latents[last_images]
        h = self._read(prompts.ids, media)  # (B, T, D)
        self.log_probs = model.logits(h[:, -1]).log_softmax(-1)  # (B, V): of the next token

    def _read(self, ids: Tensor, media: Media | None) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        new_positions = positions[:, -ids.shape[1] :]
        with self.model.seeing(media):
            h, self.cache = self.model.continued(self.model.embed(ids), self.cache, self.mask, new_positions)
        return h

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat. Each prompt must keep equally many."""
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]
        self.log_probs = self.log_probs[rows]

    def feed(self, ids: Tensor) -> Tensor:
        """Append ids (B, T) and return the log-probabilities (B, T, V) that follow each."""
        self.mask = F.pad(self.mask, (0, ids.shape[1]), value=True)
        media = None
        if self.latents is not None:
            tokens_per_prompt = ids.numel() // len(self.has_image)
            viewers = self.has_image.repeat_interleave(tokens_per_prompt).nonzero()[:, 0]
            chunks = loader.to_device(Runs.of([tokens_per_prompt] * len(self.latents)), ids.device)
            media = Media(self.latents, viewers, chunks, self.projected)
        log_probs = self.model.logits(self._read(ids, media)).log_softmax(-1)
        self.log_probs = log_probs[:, -1]
        return log_probs


def generate(
    model: Flamingo, prompts: Batch, beams: int, max_new: int, length_penalty: float = 0.0, stop: int | None = None
) -> list[list[int]]:
    """Each prompt's continuation, up to and including the token `stop`, which by default is <|endofchunk|>."""
    return beam_search(
        Decoder(model, prompts),
        count=len(prompts.ids),
        size=model.vocabulary.size,
        banned=[model.vocabulary.image],  # a new <image> would have no image
        stop=model.vocabulary.eoc if stop is None else stop,
        beams=beams,
        max_new=max_new,
        length_penalty=length_penalty,
    )


def beam_search(
    decoder: Decoder | Reading,
    count: int,
    size: int,
    banned: list[int],
    stop: int,
    beams: int,
    max_new: int,
    length_penalty: float,
    min_new: int = 0,
) -> list[list[int]]:
    """Continues a decoder's `count` prompts with token ids below `size`. One beam is greedy decoding."""
    device = decoder.log_probs.device
    penalty = length_penalty if beams > 1 else 0.0
    prompts = torch.arange(count, device=device)
    first_rows = prompts[:, None] * beams  # (B, 1): where each prompt's beams begin in the decoder
    decoder.select(prompts.repeat_interleave(beams))

    # Each prompt starts with one empty hypothesis.
    scores = torch.full((count, beams), -math.inf, device=device)  # (B, K): summed log-probabilities
    scores[:, 0] = 0.0
    history = prompts.new_zeros(count * beams, 0)  # (B * K, length)
    best_score = [-math.inf] * count
    best_ids: list[list[int]] = [[] for _ in range(count)]
    for length in range(1, max_new + 1):
        log_probs = decoder.log_probs[:, :size].clone()  # (B * K, V)
        log_probs[:, banned] = -math.inf
        if length <= min_new:
            log_probs[:, stop] = -math.inf
        totals = (scores.view(-1, 1) + log_probs).view(count, -1)  # (B, K * V)
        top_scores, chosen = totals.topk(2 * beams)  # (B, 2K): at most K of them stop, so K stay open
        parents = first_rows + chosen // size
        tokens = chosen % size
        candidates = torch.cat([history[parents], tokens[..., None]], -1)  # (B, 2K, length)

        ended = (tokens == stop) | (length == max_new)
        for prompt, place in ended[:, :beams].nonzero().tolist():
            score = float(top_scores[prompt, place]) / length**penalty
            if score > best_score[prompt]:
                best_score[prompt] = score
                best_ids[prompt] = candidates[prompt, place].tolist()

        scores, kept = top_scores.masked_fill(ended, -math.inf).topk(beams)  # (B, K)
        kindest_length = max_new if penalty > 0 else length + 1
        reachable = (scores[:, 0] / kindest_length**penalty).tolist()
        if all(best >= bound for best, bound in zip(best_score, reachable)):
            break
        history = candidates.take_along_dim(kept[..., None], 1).flatten(0, 1)
        decoder.select(parents.gather(1, kept).flatten())
        decoder.feed(history[:, -1:])
    return best_ids


def rank_classes(model: Flamingo, prompt: Batch, classes: Sequence[Sequence[int]], batch_size: int) -> Tensor:
    """The mean log-probability of each class's tokens after one prompt, which is read only once."""
    after_prompt = Decoder(model, prompt)
    scores = []
    for some in loader.chunks(classes, batch_size):
        names = [torch.tensor(ids) for ids in some]
        ids = nn.utils.rnn.pad_sequence(names, batch_first=True, padding_value=-1).to(prompt.ids.device)  # (C, T)
        is_real = ids >= 0
        ids = ids.clamp(min=0)

        decoder = copy.copy(after_prompt)
        decoder.cache = copy.deepcopy(after_prompt.cache)
        decoder.select(ids.new_zeros(len(ids)))  # the prompt's one row, for each class
        first = decoder.log_probs[:, None]  # (C, 1, V)
        later = decoder.feed(ids)[:, :-1]  # (C, T - 1, V)
        log_probs = torch.cat([first, later], 1).gather(2, ids[..., None])[..., 0]  # (C, T)
        scores.append((log_probs * is_real).sum(1) / is_real.sum(1))
    return torch.cat(scores)


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation


def stream_totals(terms: dict[str, common.Term], names: Sequence[str]) -> Tensor:
    """(streams,): the summed cross-entropies among the terms."""
    return torch.stack([terms[name].total for name in names])


class HeldOut(NamedTuple):
    """What a model's `held_out` finds for one batch."""

    own: Tensor  # (streams,): summed cross-entropies
    shuffled: Tensor  # (streams,): summed cross-entropies when each sample is given another's images
    further: dict[str, Any]  # the other loss terms if `named`, else their totals

    @classmethod
    def of(cls, terms: dict[str, common.Term], shuffled: Tensor, names: Sequence[str], named: bool) -> HeldOut:
        further: dict[str, Any] = {name: term for name, term in terms.items() if name not in names}
        if not named:
            further = {name: term.total for name, term in further.items()}
        return cls(stream_totals(terms, names), shuffled, further)


def held_out_sums(model: Flamingo | Grounded, batch: Any) -> dict[str, tuple[float, float]]:
    """A batch's (total, count) for each key of eval.json."""
    found = model.held_out(batch, named=True)
    own = found.own.tolist()
    shuffled = found.shuffled.tolist()
    targets = batch.streams.sum(1).tolist()
    sums = {"loss": (sum(own), sum(targets)), "loss_shuffled_images": (sum(shuffled), sum(targets))}
    for number, name in enumerate(batch.names):
        sums[f"loss_{name}"] = (own[number], targets[number])
        if DATA_STREAMS[name].has_images:
            sums[f"loss_{name}_shuffled_images"] = (shuffled[number], targets[number])
    for name, total_and_count in common.term_sums(found.further, model.counts(batch)).items():
        sums[f"loss_{name}"] = total_and_count
    return sums


def held_out_loss(
    model: Flamingo | Grounded, streams: list[Stream], cfg: Config, device: torch.device
) -> dict[str, float]:
    """`loss` is the cross-entropy per target over all streams, without their multipliers or any other term.

    If `loss_shuffled_images`, where each sample gets another's images, is no higher, the model ignores its images.
    """
    if not streams:
        return {}

    def work(built: tuple[Any, order.Tally]) -> tuple[dict[str, tuple[float, float]], order.Tally]:
        batch, tally = built
        return held_out_sums(model, batch), tally

    requests = data_streams.held_out_requests(streams, cfg.eval_samples, cfg.eval_batch_size)
    build = model.builder(cfg, streams, training=False)
    with common.evaluating(model, cfg, device):
        results = common.measure(work, requests, "held-out loss", device, build, cfg.workers)

    seen = order.Tally()
    for _, tally in results:
        seen.add(tally)
    for note in seen.notes:
        say(f"warning: left out a corrupt held-out sample ({note})")
    scores = common.term_averages(sums for sums, _ in results)
    for stream in streams:
        if f"loss_{stream.name}" not in scores:
            raise UserError(f"--{stream.flag}: no usable sample; see the stream's format in docs/data.md")
    irregular = {key: seen.counts[key] for key in order.Tally.KEYS if key != "samples" and seen.counts[key]}
    return {**scores, **irregular}


def read_pixels(model: Flamingo, urls: Iterable[str]) -> list[np.ndarray]:
    return [images.centre_square(images.read(url), model.vision.size) for url in urls]


class Answer(NamedTuple):
    number: int  # of the task's item
    text: str
    is_cut: bool  # its prompt was too long, and lost demonstrations


class FewShot:
    """Answers a task's items, each after some demonstrations. Use it inside `common.evaluating`."""

    def __init__(self, model: Flamingo, task: evals.Task, cfg: Config, device: torch.device) -> None:
        self.model = model
        self.task = task.for_model(cfg, model.vocabulary)
        self.cfg = cfg
        self.device = device
        self.max_new = cfg.max_new_tokens or task.max_new_tokens
        self.classes = [model.vocabulary.plain(name) for name in task.classes]
        if not self.classes:
            evals.warn_of_long_answers([item.answers for item in task.items], model.vocabulary, task.name, self.max_new)
        self.room = model.context - max(map(len, self.classes), default=self.max_new)  # for a prompt
        if cfg.rices:
            pool_urls = [item.image for item in task.pool]
            self.pool_vectors = torch.cat([self.embed(urls) for urls in loader.chunks(pool_urls, cfg.eval_batch_size)])

    def embed(self, urls: Sequence[str]) -> Tensor:
        """(I, width): a unit vector for each image."""
        pixels = torch.from_numpy(np.stack(read_pixels(self.model, urls)))
        _, pooled = self.model.vision(pixels.to(self.device))
        return F.normalize(pooled.float())

    def prompts(self, numbers: Sequence[int], shuffle: int = 0) -> tuple[Batch, list[bool]]:
        """These items' prompts, and whether each was cut. Each `shuffle` but 0 reorders the demonstrations."""
        cfg = self.cfg
        rows = []
        cuts = []
        for number in numbers:
            item = self.task.items[number]
            similarity = None
            if cfg.rices:
                similarity = (self.pool_vectors * self.embed([item.image])).sum(1).cpu().numpy()
            shown = self.task.demonstrations(number, cfg.shots or cfg.text_shots, cfg.seed, similarity)
            if shuffle:
                shown = [shown[i] for i in order.generator(cfg.seed, number, shuffle).permutation(len(shown))]
            ids, urls, is_cut = self.task.prompt(self.model.vocabulary, item, shown, cfg.shots > 0, self.room)
            rows.append((ids, read_pixels(self.model, urls)))
            cuts.append(is_cut)
        batch = batches.for_prompts(rows, self.model.vocabulary.image)
        return loader.to_device(batch, self.device), cuts

    def requests(self) -> list[Sequence[int]]:
        """The items, in the groups that `answer` takes. Classes are ranked for one item at a time."""
        size = 1 if self.classes else self.cfg.eval_batch_size
        return loader.chunks(range(len(self.task.items)), size)

    def answer(self, numbers: Sequence[int]) -> list[Answer]:
        cfg = self.cfg
        batch, cuts = self.prompts(numbers)
        if self.classes:
            scores = [rank_classes(self.model, batch, self.classes, cfg.eval_batch_size)]
            for shuffle in range(1, cfg.class_orders):
                reordered, _ = self.prompts(numbers, shuffle)
                scores.append(rank_classes(self.model, reordered, self.classes, cfg.eval_batch_size))
            best = int(torch.stack(scores).mean(0).argmax())
            texts = [self.task.classes[best]]
        else:
            stop = self.task.stop(self.model.vocabulary)
            generated = generate(self.model, batch, cfg.num_beams, self.max_new, cfg.length_penalty, stop)
            texts = [self.task.clean(self.model.vocabulary.decode(ids)) for ids in generated]
        return [Answer(number, said, is_cut) for number, said, is_cut in zip(numbers, texts, cuts)]


def few_shot_scores(model: Flamingo, tasks: list[evals.Task], cfg: Config, device: torch.device) -> dict[str, float]:
    """Scores each task, and leaves its answers and a picture of some in samples/."""
    scores: dict[str, float] = {}
    for task in tasks:
        shows_pool = cfg.shots > 0 or cfg.rices
        corrupt = dict(common.gather(task.unreadable(shows_pool, rank(), world_size())))
        if corrupt:
            say(f"warning: left out {len(corrupt)} corrupt {task.name} images, such as {min(corrupt.values())}")
            scores[f"{task.name}_skipped_images"] = len(corrupt)
            task = task.without(corrupt)

        answers: list[Answer] = []
        with common.evaluating(model, cfg, device):
            few_shot = FewShot(model, task, cfg, device)
            for some in common.measure(few_shot.answer, few_shot.requests(), task.name, device):
                answers += some
        cut = [answer for answer in answers if answer.is_cut]
        if cut:
            say(f"warning: {len(cut)} {task.name} prompts were too long and lost their first demonstrations")
        texts = [answer.text for answer in answers]
        scores.update(task.score(texts))
        common.on_rank_0(functools.partial(task.save, texts, files.join(cfg.out_dir, "samples")))
    return scores


def exam_scores(model: Flamingo | Grounded, exam: own.Exam, cfg: Config, device: torch.device) -> dict[str, float]:
    """Scores the answers that --mode predict would give to held-out records, and leaves them in samples/."""
    answerer = answerer_for(model, cfg, device)
    if isinstance(model, Flamingo) and exam.name in evals.MAX_NEW_TOKENS:
        max_new = cfg.max_new_tokens or evals.MAX_NEW_TOKENS[exam.name]
        evals.warn_of_long_answers([entry.truth for entry in exam.entries], model.vocabulary, exam.name, max_new)

    def work(built: tuple[dict[int, str], Any]) -> list[Any]:
        """For each entry its row, or what is wrong with it."""
        problems, batch = built
        rows = iter(answerer.answer(batch) if batch else [])
        return [problem or next(rows) for problem in problems.values()]

    requests = loader.chunks(range(len(exam.entries)), answerer.batch_size)
    build = functools.partial(exam.batch, answerer.read, answerer.collate)
    with common.evaluating(model, cfg, device):
        found = [one for some in common.measure(work, requests, exam.name, device, build, cfg.workers) for one in some]
    entries = [entry for entry, one in zip(exam.entries, found) if isinstance(one, dict)]
    rows = [one for one in found if isinstance(one, dict)]
    problems = [one for one in found if isinstance(one, str)]
    if not rows:
        raise UserError(f"none of the held-out records can be answered; the first is {problems[0]}")
    scores = exam.score(entries, rows)
    if problems:
        say(f"warning: left out {len(problems)} held-out {exam.name} entries, such as {problems[0]}")
        scores[f"{exam.name}_skipped_images"] = len(problems)
    common.on_rank_0(lambda: exam.save(entries, rows, files.join(cfg.out_dir, "samples")))
    return scores


def open_evaluations(cfg: Config) -> list[Any]:
    """The benchmarks that the flags name, for `evaluation_scores`."""
    return grounded_evals.open_benchmarks(cfg) if cfg.arch == "grounded" else evals.open_tasks(cfg)


def evaluation_scores(
    model: Flamingo | Grounded, tasks: list[Any], cfg: Config, device: torch.device
) -> dict[str, float]:
    scores: dict[str, float] = {}
    for task in tasks:
        if isinstance(task, own.Exam):
            scores.update(exam_scores(model, task, cfg, device))
        elif isinstance(model, Grounded):
            scores.update(benchmark_scores(model, [task], cfg, device))
        else:
            scores.update(few_shot_scores(model, [task], cfg, device))
    return scores


def evaluate(cfg: Config, device: torch.device) -> dict[str, float]:
    _, streams, tasks = open_data(cfg, training=False)
    if not streams and not tasks:
        streams = data_streams.open_held_out(cfg, DATA_STREAMS, prefix="")
        if not streams:
            choices = flamingo_flags.held_out_flags(Config, DATA_STREAMS)
            raise UserError(f"nothing to evaluate: give one of --{', --'.join(choices)}")
        say(f"no held-out data was given: evaluating on --{' and --'.join(stream.flag for stream in streams)}")
    start = find_start(cfg)
    model = load_model(cfg, start, device)
    scores = {
        **start.step_score(),
        **held_out_loss(model, streams, cfg, device),
        **evaluation_scores(model, tasks, cfg, device),
    }
    common.report(cfg.out_dir, scores)
    return scores


def conclude(
    model: Flamingo | Grounded,
    held_out: list[Stream],
    tasks: list[Any],
    validation: dict[str, float],
    step: int,
    cfg: Config,
    device: torch.device,
) -> None:
    """Score a finished run. `validation` is that of its last update, if this start has made it."""
    validation = validation or held_out_loss(model, held_out, cfg, device)
    scores = {**validation, **evaluation_scores(model, tasks, cfg, device)}
    if scores:
        common.report(cfg.out_dir, {"step": step, **scores})
    common.finish(cfg.out_dir, step)


# ---------------------------------------------------------------------------------------------------------------------
# Answers, sampling and export


def answer_prompts(
    model: Flamingo, prompter: prompting.Prompter, cfg: Config, groups: list[prompting.Group]
) -> list[dict[str, Any]]:
    rows = {}
    for group in groups:
        task = prompter.tasks[group.task]
        stop = task.stop(model.vocabulary)
        generated = generate(model, group.prompts, cfg.num_beams, task.max_new_tokens, cfg.length_penalty, stop)
        for number, ids in zip(group.numbers, generated):
            rows[number] = {"prediction": task.before_next_prompt(model.vocabulary.decode(ids))}
    return [rows[number] for number in sorted(rows)]


def answerer_for(model: Flamingo | Grounded, cfg: Config, device: torch.device) -> answers.Answerer:
    """How an input is read and answered, for --mode predict, for Python, and for the held-out part of own files."""
    if isinstance(model, Grounded):
        return grounded_answerer(model, cfg, device)
    prompter = prompting.Prompter.of(cfg, model_input(model))

    def answer(groups: list[prompting.Group]) -> list[dict[str, Any]]:
        with common.autocast(cfg.precision, device):
            return answer_prompts(model, prompter, cfg, groups)

    return answers.Answerer(prompter.read, answer, cfg.eval_batch_size, model, prompting.WANTED, prompter.collate)


def predict(cfg: Config, device: torch.device) -> None:
    """Write a row for each of --inputs: its caption or answer and, from the grounded model, its boxes."""
    wanted = grounded_own.INPUTS if cfg.arch == "grounded" else prompting.WANTED
    inputs = answers.open_inputs(cfg, wanted, common.on_rank_0)
    model = load_model(cfg, find_start(cfg), device).eval()
    answers.predict(cfg, inputs, answerer_for(model, cfg, device), device, common.gather, common.on_rank_0)


def from_pretrained(path: str | os.PathLike[str], device: str = "auto", **settings: Any) -> predictor.Predictor:
    """A run, a checkpoint, an export or what else --init takes, with the method `predict`. `settings` are flags."""
    with predictor.loading(path, device, settings, parse_config) as (cfg, place):
        cfg.precision = common.pick_precision(cfg.precision, place)
        model = load_model(cfg, find_start(cfg), place)
        return predictor.Predictor(cfg, place, answerer_for(model, cfg, place))


def sample_prompt(cfg: Config) -> tuple[str, list[str]]:
    """(the text to continue, its image files). With neither flag, the first held-out image is to be captioned."""
    urls = cfg.images
    if not urls and not cfg.prompt:
        tasks = evals.open_tasks(cfg)
        if not tasks:
            raise UserError("--mode sample needs --images, --prompt or both")
        urls = [tasks[0].items[0].image]
    prompt = cfg.prompt
    if IMAGE not in prompt:
        prompt = "".join(IMAGE for _ in urls) + (prompt or cfg.caption_prompt)
    if prompt.count(IMAGE) != len(urls):
        raise UserError(f"--prompt has {prompt.count(IMAGE)} {IMAGE} for {len(urls)} --images; give one for each")
    return prompt, urls


def sample(cfg: Config, device: torch.device) -> str:
    """Print the continuation of --prompt."""
    prompt, urls = sample_prompt(cfg)
    with blame("images"):
        shown = [images.read(url) for url in urls]
    model = load_model(cfg, find_start(cfg), device)
    assert isinstance(model, Flamingo)
    ids, stop = prompting.for_sample(cfg, model.vocabulary, prompt)
    max_new = cfg.max_new_tokens or 20
    if len(ids) + max_new > model.context:
        raise UserError(
            f"--prompt ({len(ids)} tokens) and --max_new_tokens exceed the model's {model.context} positions"
        )

    pixels = [images.centre_square(image, model.vision.size) for image in shown]
    batch = loader.to_device(batches.for_prompts([(ids, pixels)], model.vocabulary.image), device)
    with common.evaluating(model, cfg, device):
        (generated,) = generate(model, batch, cfg.num_beams, max_new, cfg.length_penalty, stop)
    continuation = model.vocabulary.decode(generated)
    say(prompt + continuation)
    record = {"prompt": prompt, "images": urls, "text": continuation}
    common.on_rank_0(lambda: text.write_json(files.join(cfg.out_dir, "samples", "sample.json"), record))
    return continuation


def export(cfg: Config) -> None:
    """Write export/, which stands alone. Its checkpoint.pt has the original project's layout."""
    start = find_start(cfg)
    model, _ = build_model(cfg, start)
    if isinstance(model, Grounded):
        content, about = export_grounded(model, cfg, start)
    else:
        content, about = export_flamingo(model, cfg, start)
    folder = files.join(cfg.out_dir, "export")
    common.on_rank_0(lambda: weights.write(files.join(folder, "checkpoint.pt"), content))
    common.on_rank_0(lambda: text.write_json(files.join(folder, "config.json"), about))
    if isinstance(model.vision, TransformersTower):
        cfg.vision_encoder_pretrained = ""  # open_clip's tag, which the model card would list as needed
    step = start.step_score().get("step")
    common.on_rank_0(lambda: exports.write(folder, cfg, "checkpoint.pt", step=step, **model_card(model, cfg)))
    say(f"wrote {folder}/checkpoint.pt")


def model_card(model: Flamingo | Grounded, cfg: Config) -> dict[str, Any]:
    """What an export says of itself, as arguments of `exports.write`."""
    vision = model.vision
    mean, std = ([round(value / 255, 6) for value in part.flatten().tolist()] for part in (vision.mean, vision.std))
    is_grounded = isinstance(model, Grounded)
    fitting = "the whole image, squashed" if is_grounded else "the short side, and then a centre crop"
    if is_grounded:
        summary = "A language model that describes images and points at what it names."
        prompt_format = TURN if cfg.instruct else cfg.vqa_prompt
    else:
        summary = "A Flamingo that captions images and answers questions about them."
        prompt_format = f"{IMAGE}{cfg.caption_prompt} or {chats.example(cfg, model.vocabulary)}"
    return {
        "summary": summary,
        "preprocessing": {"size": vision.size, "resize": fitting, "mean": mean, "std": std},
        "prompt_format": prompt_format,
        "without_weights": ["tokenizer_path"],
        "usage": covlm.USAGE if is_grounded else original.USAGE,
    }


def export_flamingo(model: Flamingo, cfg: Config, _: common.Start) -> tuple[dict[str, Any], dict[str, Any]]:
    """(OpenFlamingo's state dict, the arguments that build its model). Unchanged pretrained layers are left out."""
    own_weights = [name for name in model.own_weights() if not is_adapter(name)]
    added = [name for name in own_weights if name not in model.pretrained]
    weights.require_place([name for name in added if not original.has_place(name)], "OpenFlamingo's layout")
    names = {*own_weights, *model.changed, f"lm.{model.layout.embedding}", f"lm.{model.layout.head}"}
    is_open_clip = isinstance(model.vision, OpenClipTower)
    if is_open_clip and not cfg.vision_encoder_pretrained:  # a random tower cannot be fetched by name
        names.update(model.vision.state_dict(prefix="vision."))
    state = {name: tensor for name, tensor in model.state_dict().items() if name in names}
    state.update(merged_adapters(model))

    if not is_open_clip or cfg.perceiver_depth != 6 or cfg.perceiver_latents != 64:
        say("note: the open-flamingo package builds only open_clip towers and 6 perceiver layers of 64 latents")
    for flag in ("patch_grid", "lm_layers", "trim_head", "gated_ff_ratio"):
        if getattr(cfg, flag) != getattr(Config, flag):
            say(f"note: the open-flamingo package has nothing like --{flag}; --init and from_pretrained follow it")
    tower = cfg.vision_encoder_path
    arguments = {
        "clip_vision_encoder_path": Path(tower).stem if tower.endswith(".json") else tower,
        "clip_vision_encoder_pretrained": cfg.vision_encoder_pretrained or None,
        "lang_encoder_path": cfg.lm_path,
        "tokenizer_path": cfg.tokenizer_path or cfg.lm_path,
        "cross_attn_every_n_layers": cfg.cross_attn_every_n_layers,
    }
    about = {"create_model_and_transforms": arguments, "vision_tokens": cfg.vision_tokens, "vocab_size": cfg.vocab_size}
    return original.export_weights(state, model.layout), about


# ---------------------------------------------------------------------------------------------------------------------
# Details: the vision tower


class VisionTower(nn.Module):
    """uint8 images (I, 3, size, size) -> patch tokens (I, P, Dv), and one vector an image for --rices."""

    def __init__(self, network: nn.Module, size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network: Any = network.requires_grad_(False).eval()
        self.size = size
        self.pooled_grid = 0  # for --patch_grid
        self.mean = nn.Buffer(255 * torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.std = nn.Buffer(255 * torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode((images - self.mean) / self.std)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def patches(self, images: Tensor) -> Tensor:
        patches, summary = self(images)
        if not self.pooled_grid:
            return patches
        if summary.shape[-1] != patches.shape[-1]:  # open_clip's is projected to the width of its texts
            summary = patches.mean(1)
        side = math.isqrt(patches.shape[1])
        cells = F.adaptive_avg_pool2d(patches.mT.unflatten(2, (side, side)), self.pooled_grid)  # (I, Dv, G, G)
        return torch.cat([summary[:, None], cells.flatten(2).mT], 1)

    def patches_of_blank(self) -> Tensor:
        """(1, P, Dv): the way to learn P and Dv that works for every tower."""
        return self.patches(torch.zeros(1, 3, self.size, self.size))


def cells_as_patches(features: Tensor) -> Tensor:
    """A square image's feature map, (I, Dv, G, G) or (I, G, G, Dv) -> (I, G * G, Dv)."""
    has_channels_first = features.shape[2] == features.shape[3]
    return features.flatten(2).mT if has_channels_first else features.flatten(1, 2)


class OpenClipTower(VisionTower):
    def __init__(self, cfg: Config) -> None:
        import open_clip

        name = cfg.vision_encoder_path
        tag = cfg.vision_encoder_pretrained
        if name.endswith(".json") and os.path.exists(name):
            open_clip.add_model_config(name)
            name = Path(name).stem
        if ":" not in name and name not in open_clip.list_models():
            raise UserError(f"{name} is not a folder, a hub name (owner/model) or one of open_clip.list_models()")
        quick_gelu = bool(tag and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu"))  # as OpenAI's were trained
        loaded = {"device": "meta", "load_weights": False} if cfg.dry_run else {"pretrained": tag or None}
        clip = open_clip.create_model(name, **loaded, force_quick_gelu=quick_gelu, force_image_size=cfg.image_size)
        visual = clip.visual
        visual.output_tokens = hasattr(visual, "transformer")  # timm's models and CLIP's ResNets lack that option
        visual.final_ln_after_pool = cfg.vision_tokens == "pre_ln"
        stated = visual.preprocess_cfg
        super().__init__(visual, int(np.min(stated["size"])), stated["mean"], stated["std"])

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        network = self.network
        if network.output_tokens:
            pooled, patches = network(pixels)
            return patches, pooled
        if not hasattr(network, "trunk"):  # one of CLIP's ResNets
            features = network.layer4(network.layer3(network.layer2(network.layer1(network.stem(pixels)))))
            return cells_as_patches(features), network.attnpool(features)
        features = network.trunk.forward_features(pixels)
        if features.ndim == 4:
            patches = cells_as_patches(features)
        else:
            patches = features[:, getattr(network.trunk, "num_prefix_tokens", 0) :]
        return patches, patches.mean(1)


class TransformersTower(VisionTower):
    def __init__(self, cfg: Config) -> None:
        from transformers import AutoModel

        network = load_network(AutoModel, cfg.vision_encoder_path, cfg)
        network = getattr(network, "vision_model", network)  # CLIP and SigLIP come with a text tower
        if not hasattr(network.config, "patch_size") or hasattr(network.config, "num_detection_tokens"):
            kind = network.config.model_type
            raise UserError(f"{cfg.vision_encoder_path} is a {kind}, not a vision transformer that gives patches")
        if hasattr(network, "pooler"):
            network.pooler = None  # unused, and often left random
        network.config.mask_ratio = 0.0  # a masked autoencoder's encoder is to see everything
        stated = weights.preprocessing(cfg.vision_encoder_path, cfg.offline)
        size = cfg.image_size or stated.get("size") or network.config.image_size
        super().__init__(network, size, stated.get("mean", crops.MEAN), stated.get("std", crops.STD))
        self.accepts = set(inspect.signature(network.forward).parameters)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        count = (self.size // self.network.config.patch_size) ** 2
        options = {}
        if "interpolate_pos_encoding" in self.accepts:
            options["interpolate_pos_encoding"] = self.size != self.network.config.image_size
        if "noise" in self.accepts:  # ViTMAE sorts the patches by this, so they keep their order
            options["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
        tokens = self.network(pixels, **options).last_hidden_state
        if tokens.ndim == 4:
            tokens = cells_as_patches(tokens)
        has_class_token = tokens.shape[1] > count
        pooled = tokens[:, 0] if has_class_token else tokens.mean(1)
        return tokens[:, -count:], pooled


class SamTower(VisionTower):
    def __init__(self, cfg: Config) -> None:
        import timm

        size = {"vit_b": "base", "vit_l": "large", "vit_h": "huge"}[cfg.use_sam]
        has_weights = bool(cfg.vision_encoder_pretrained) and not cfg.dry_run
        network = timm.create_model(f"samvit_{size}_patch16.sa1b", pretrained=has_weights)
        super().__init__(network, cfg.image_size or 256, crops.MEAN, crops.STD)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        patches = self.network.forward_features(pixels).flatten(2).mT
        return patches, patches.mean(1)


def feature_cache(model: Flamingo, cfg: Config) -> features.FeatureCache:
    """All runs with this tower and this preprocessing share it."""
    vision = model.vision
    tower = {
        "weights": str(weights.fingerprint(vision.state_dict().values())),
        "kind": [type(vision.network).__name__, cfg.vision_encoder_path, cfg.vision_encoder_pretrained],
        "tokens": [cfg.vision_tokens, cfg.patch_grid],
        "preprocessing": [vision.size, vision.mean.tolist(), vision.std.tolist()],
    }
    return features.FeatureCache.of(tower, model.patches_shape, cfg.cache_group)


def hub_options(cfg: Config) -> dict[str, bool]:
    return {"local_files_only": cfg.offline, "trust_remote_code": cfg.trust_remote_code}


def load_network(auto_class: Any, name: str, cfg: Config) -> Any:
    """A model of transformers. For --dry_run only its config is read."""
    from transformers import AutoConfig

    if not cfg.dry_run:
        return weights.pretrained(auto_class, name, **hub_options(cfg))
    config = AutoConfig.from_pretrained(name, **hub_options(cfg))
    return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=cfg.trust_remote_code)


def load_vision_tower(cfg: Config) -> VisionTower:
    path = cfg.vision_encoder_path
    is_hub_name = "/" in path and ":" not in path and not path.endswith(".json")  # open_clip's begin with hf-hub:
    flag = "vision_encoder_path" if cfg.use_sam == "none" else "use_sam"
    torch.manual_seed(0)  # a random tower is the same in every run, so that a checkpoint need not hold it
    with blame(flag), weights.loading(getattr(cfg, flag)):
        if cfg.use_sam != "none":
            tower: VisionTower = SamTower(cfg)
        elif os.path.isdir(path) or is_hub_name:
            tower = TransformersTower(cfg)
        else:
            tower = OpenClipTower(cfg)
        tower.pooled_grid = cfg.patch_grid
        tower.patches_of_blank()  # what is no vision transformer fails here, with the flag's name
    return tower


# ---------------------------------------------------------------------------------------------------------------------
# Details: the language model

PACKABLE = ("gpt_neox", "opt", "llama", "gpt2", "mpt")  # plain causal attention; positions from position_ids or ALiBi


def packed_attention(
    _: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, sequences: list[Runs], scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """The LM's self-attention when a batch is one row without padding: (1, H, N, D / H) -> (1, N, H, D / H).

    Only here do a stream's samples stand side by side. Their padding follows the real tokens, so causality hides it.
    """

    def side_by_side(x: Tensor, runs: Runs) -> Tensor:
        return runs.pad(x[0].transpose(0, 1)).transpose(1, 2)  # (B, H, T, D / H)

    earliest = options.get("earliest")  # (N,): the first position that each token may see, for --apply_mask
    alibi = options.get("alibi")  # MPT's: gives what is added to the scores
    outputs = []
    for runs in sequences:
        mask = None
        if earliest is not None or alibi:
            columns = torch.arange(runs.rows.shape[1], device=q.device)
            mask = (columns <= columns[:, None])[None, None]  # (1, 1, T, T): the past
            if earliest is not None:
                mask = mask & (columns >= runs.pad(earliest)[:, None, :, None])  # (B, 1, T, T)
            if alibi:
                mask = torch.where(mask, alibi(len(columns), len(columns), q.device).to(q.dtype), -math.inf)
        attended = F.scaled_dot_product_attention(
            side_by_side(q, runs),
            side_by_side(k, runs),
            side_by_side(v, runs),
            attn_mask=mask,
            dropout_p=options.get("dropout", 0.0),
            is_causal=mask is None,
            scale=scaling,
            enable_gqa=q.shape[1] != k.shape[1],
        )
        outputs.append(runs.unpad(attended.transpose(1, 2)))
    return torch.cat(outputs)[None], None


class MptAttention(nn.Module):
    """In place of transformers' own, which lacks MPT-1B's norms and slopes and stores its scores for backward."""

    def __init__(self, config: Any, number: int) -> None:
        super().__init__()
        self.config = config
        self.number = number  # of its layer
        width = config.d_model
        has_norms = config.attn_config.qk_ln
        self.Wqkv = nn.Linear(width, 3 * width, bias=False)
        self.q_ln = nn.LayerNorm(width, bias=False) if has_norms else nn.Identity()  # over all heads together
        self.k_ln = nn.LayerNorm(width, bias=False) if has_norms else nn.Identity()
        self.out_proj = nn.Linear(width, width, bias=False)

    def alibi(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """(H, queries, keys): a head's scores fall with distance, at a slope of its own. The queries come last."""
        steps = torch.arange(1, self.config.alibi_steps + 1, device=device)
        if len(steps) > self.config.n_heads:
            steps = torch.cat([steps[1::2], steps[::2]])[: self.config.n_heads]
        slopes = 2 ** (-self.config.attn_config.alibi_bias_max * steps / self.config.alibi_steps)
        places = torch.arange(keys, device=device)
        return slopes[:, None, None] * (places - places[-queries:, None])

    def forward(self, x: Tensor, attention_mask: Tensor | dict[str, Any], **options: Any) -> tuple[Tensor, None]:
        """`attention_mask` (B, 1, T, keys) is true where a key is hidden. For a packed row it holds the packing."""
        settings = self.config.attn_config
        qkv = self.Wqkv(x)
        if settings.clip_qkv:
            qkv = qkv.clamp(-settings.clip_qkv, settings.clip_qkv)
        q, k, v = qkv.chunk(3, -1)
        q, k = self.q_ln(q).to(v.dtype), self.k_ln(k).to(v.dtype)
        q, k, v = (y.unflatten(-1, (self.config.n_heads, -1)).transpose(1, 2) for y in (q, k, v))  # (B, H, T, D / H)
        if isinstance(attention_mask, dict):
            packing = {**attention_mask, "scaling": settings.softmax_scale, "alibi": self.alibi}
            attended, _ = packed_attention(self, q, k, v, **packing)
            return self.out_proj(attended.flatten(2)), None

        cache = options.get("cache", options.get("past_key_values"))  # versions of transformers 5 differ
        if cache is not None:
            k, v = cache.update(k, v, self.number)
        bias = self.alibi(q.shape[2], k.shape[2], x.device).to(v.dtype)
        bias = torch.where(attention_mask, torch.finfo(v.dtype).min, bias)
        attended = F.scaled_dot_product_attention(q, k, v, bias, scale=settings.softmax_scale)
        return self.out_proj(attended.transpose(1, 2).flatten(2)), None


def run_packed_mpt(body: Any, x: Tensor, packing: dict[str, Any]) -> Any:
    """transformers' own loop over the layers would make a mask for the whole row, and pass no options on."""
    from transformers.modeling_outputs import BaseModelOutput

    for block in body.blocks:
        x, _ = block(x, position_bias=None, attention_mask=packing)
    return BaseModelOutput(body.norm_f(x))


def mpt_class() -> Any:
    from transformers import MptForCausalLM

    class Mpt(MptForCausalLM):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            for number, block in enumerate(self.transformer.blocks):
                block.attn = MptAttention(config, number)

    return Mpt


def load_language_model(
    cfg: Config, add_tokens: Callable[[Any], Vocabulary] = Vocabulary
) -> tuple[PreTrainedModel, Any]:
    """The frozen model, and what `add_tokens` makes of its tokenizer."""
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    AttentionInterface.register("packed", packed_attention)
    with blame("lm_path"), weights.loading(cfg.lm_path):
        mpt_config = mpt.config_of(cfg.lm_path, cfg.offline)
        if mpt_config is None:
            lm = load_network(AutoModelForCausalLM, cfg.lm_path, cfg)
        elif cfg.dry_run:
            lm = mpt_class()(mpt_config)
        else:
            lm = mpt.load(mpt_class(), cfg.lm_path, mpt_config, cfg.offline)
        lm = text_part(lm).requires_grad_(False).eval()
        if cfg.lm_layers:
            keep_first_layers(lm, cfg.lm_layers)
        if lm.config.model_type not in PACKABLE and not cfg.dry_run:
            require_usable(lm, cfg.lm_path)

    name = cfg.tokenizer_path or cfg.lm_path
    options: dict[str, Any] = hub_options(cfg)
    with blame("tokenizer_path" if cfg.tokenizer_path else "lm_path"), weights.loading(name):
        if mpt_config and mpt.is_mpt(name, cfg.offline):  # or it would read that config, perhaps by the folder's code
            options.update(config=mpt_config, trust_remote_code=False)
        if cfg.dry_run and not made_up.has_tokenizer(name, cfg.offline):
            vocabulary = add_tokens(made_up.tokenizer(lm.get_input_embeddings().num_embeddings))
        else:
            vocabulary = add_tokens(AutoTokenizer.from_pretrained(name, **options))
    if vocabulary.pretrained_size > lm.get_input_embeddings().num_embeddings:
        raise UserError(f"--tokenizer_path: {name} has more tokens than {cfg.lm_path} has embeddings")
    return lm, vocabulary


def text_part(lm: PreTrainedModel) -> PreTrainedModel:
    """A model that was saved with a vision tower of its own, as Gemma 3 is, without that tower."""
    from transformers import AutoModelForCausalLM

    if lm.config.get_text_config() is lm.config:
        return lm
    with torch.device("meta"):
        part = AutoModelForCausalLM.from_config(lm.config.get_text_config())
    setattr(part, part.base_model_prefix, lm.get_decoder())
    part.set_output_embeddings(lm.get_output_embeddings())
    return part


def keep_first_layers(lm: PreTrainedModel, count: int) -> None:
    layers: Any = lm.get_submodule(repeated_layers(lm).name)
    if count > len(layers):
        raise UserError(f"it has {len(layers)} layers, which is fewer than --lm_layers {count}")
    del layers[count:]
    lm.config.num_hidden_layers = count
    if getattr(lm.config, "layer_types", None):
        lm.config.layer_types = lm.config.layer_types[:count]


def require_usable(lm: PreTrainedModel, name: str) -> None:
    """Refuse a model that Bridge would not compute as transformers does, or from which it could learn nothing."""
    kind = f"{name} is a {lm.config.model_type}"
    if not {"cache", "past_key_values"} & set(inspect.signature(lm.base_model.forward).parameters):
        raise UserError(f"{kind}, which has no cache of keys and values; give a transformer")
    one, other = lm(torch.tensor([[1, 2], [1, 3]])).logits[:, 0]
    if not torch.allclose(one, other, atol=1e-4):
        raise UserError(f"{kind}, whose tokens see the later ones; give a causal language model")
    if not runs_in_three_parts(lm):
        raise UserError(f"{kind}, which caps or rescales its embeddings or logits; this script does not")


def runs_in_three_parts(lm: PreTrainedModel) -> bool:
    """Whether embedding, body and head, called in turn as Bridge does, give the whole model's logits."""
    ids = torch.arange(1, 5)[None]
    x = lm.get_input_embeddings()(ids)
    h = lm.base_model(inputs_embeds=x).last_hidden_state
    head = lm.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, logits: 1000 * logits):  # a soft cap shows only in large logits
        return torch.allclose(head(h), lm(ids).logits, atol=0.1)


class RepeatedLayers(NamedTuple):
    name: str
    layers: list[nn.Module]


def repeated_layers(network: nn.Module) -> RepeatedLayers:
    """A transformer's layers: the list of modules that holds the most weights."""
    found = RepeatedLayers("", [])
    most_weights = -1
    for name, module in network.named_modules():
        if isinstance(module, (nn.ModuleList, nn.Sequential)):
            size = sum(p.numel() for p in module.parameters())
            if size > most_weights:
                found = RepeatedLayers(name, list(module))
                most_weights = size
    return found


def layers_to_gate(cfg: Config, lm: PreTrainedModel) -> dict[str, nn.Module]:
    """Every n-th decoder layer, by its number."""
    layers = repeated_layers(lm).layers
    every = cfg.cross_attn_every_n_layers or 1
    if every > len(layers):
        raise UserError(f"--cross_attn_every_n_layers is more than the {len(layers)} layers of {cfg.lm_path}")
    return {str(number): layers[number] for number in range(every - 1, len(layers), every)}


@torch.no_grad()
def open_gates(blocks: Iterable[Any]) -> None:
    """Training still starts from the bare LM. But closed gates pass no gradient on, and open only slowly."""
    for block in blocks:
        block.attn_gate.fill_(3.0)  # tanh(3) = 0.995
        block.ff_gate.fill_(3.0)
        block.to_out.weight.zero_()
        block.ff[-1].weight.zero_()


def spare_rows(lm: PreTrainedModel, vocabulary: Vocabulary) -> dict[str, Tensor]:
    """The pretrained rows beyond the tokenizer's, under the names of the added rows that take their place."""
    tables = [lm.get_input_embeddings().weight, lm.get_output_embeddings().weight]
    spare = [table.detach()[vocabulary.pretrained_size :].clone() for table in tables]
    return dict(zip(original.ADDED_ROWS, spare))


@torch.no_grad()
def grow_tables(
    lm: PreTrainedModel, vocabulary: Vocabulary, size: int | None
) -> tuple[Tensor, Tensor, original.Layout]:
    """Resize the embedding and the head to `size` rows. Returns the two tables, and where the LM keeps its parts."""
    lm.resize_token_embeddings(size, mean_resizing=False)
    embedding = lm.get_input_embeddings().weight
    head = lm.get_output_embeddings().weight
    known = vocabulary.pretrained_size
    for table in (embedding, head):
        table[known:] = table[:known].mean(0)  # a new row starts as the mean of the pretrained ones
    name_of = {p: name for name, p in lm.named_parameters()}
    their_names = getattr(lm.config, "their_names", None)
    layout = original.Layout(repeated_layers(lm).name, name_of[embedding], name_of[head], vocabulary.added, their_names)
    return embedding, head, layout


# ---------------------------------------------------------------------------------------------------------------------
# Details: the head

LOGITS_AT_ONCE = 8_000_000  # on a CPU; a GPU takes sixteen times as many


class Head(NamedTuple):
    weight: Tensor  # (V, D)
    bias: Tensor | None


def head_in_use(model: Bridge) -> tuple[Head, Tensor]:
    """The language model's head or, with --trim_head, its kept rows; and the places of the added tokens there."""
    layer = model.lm.get_output_embeddings()
    if not model.trimmed:
        return Head(layer.weight, layer.bias), model.added
    return Head(*model.trimmed.rows(layer.weight, layer.bias)), model.trimmed.place_of[model.added]


def head_logits(model: Bridge, h: Tensor) -> Tensor:
    """Always in float32: Pythia's logits all lie near 1000, where bf16 has steps of 8."""
    h = h.float()
    head, added = head_in_use(model)
    with torch.autocast(h.device.type, enabled=False):
        logits = F.linear(h, *head).index_copy_(-1, added, model.added_logits(h))
    return model.trimmed.spread(logits) if model.trimmed else logits


def head_loss(model: Bridge, h: Tensor, targets: Tensor) -> Tensor:
    """A frozen head allows a way that needs less memory."""
    head, added = head_in_use(model)
    if model.trimmed:
        targets = model.trimmed.place_of[targets]
    of_added = model.added_logits(h)
    if of_added.dtype != torch.float32:  # what all rows share costs digits, and does not change the softmax
        centre = head.weight.detach().mean(0)
        head = Head(head.weight - centre, head.bias)
        of_added = model.added_logits(h, centre)
    if common.trained(model.lm.get_output_embeddings()) and torch.is_grad_enabled():
        logits = F.linear(h, *head).index_copy_(-1, added, of_added)
        return F.cross_entropy(logits.float(), targets, reduction="none")
    return HeadLoss.apply(h, of_added, head, added, targets, torch.is_grad_enabled())


def keep_targets_of(streams: list[Stream], model: Bridge, cfg: Config) -> None:
    """For --trim_head, at the start of a run."""
    assert model.trimmed
    reader = data_streams.builder(cfg, DATA_STREAMS, streams, model_input(model), training=True).reader
    model.trimmed.keep(common.on_rank_0(lambda: trimming.targets_in(streams, reader)))
    say(f"--trim_head keeps {len(model.trimmed.tokens):,} of {len(model.row_of):,} tokens")


class HeadLoss(torch.autograd.Function):
    """Each target's cross-entropy under a frozen head, whose columns `added` are replaced by `added_logits`.

    The gradient, softmax minus one-hot, is taken back through the head at once, a chunk of targets at a time. So the
    (M, V) logits, otherwise a step's largest tensor, are never all in memory and are not kept for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, added_logits: Tensor, head: Head, added: Tensor, targets: Tensor, need_grad: bool
    ) -> Tensor:
        losses = h.new_empty(len(h), dtype=torch.float32)
        d_h = torch.empty_like(h)
        d_added = torch.empty_like(added_logits)
        weight = head.weight.to(added_logits.dtype)  # autocast's dtype, cast once and not for every chunk
        chunk_size = max(1, LOGITS_AT_ONCE * (16 if h.is_cuda else 1) // len(weight))
        for first in range(0, len(h), chunk_size):
            chunk = slice(first, first + chunk_size)
            target = targets[chunk, None]
            logits = F.linear(h[chunk], weight, head.bias)  # (chunk, V)
            logits = logits.index_copy_(1, added, added_logits[chunk]).float()
            logits -= logits.amax(1, keepdim=True)
            target_logit = logits.gather(1, target)
            exponentials = logits.exp_()
            normaliser = exponentials.sum(1, keepdim=True)
            losses[chunk] = (normaliser.log() - target_logit)[:, 0]
            if need_grad:
                d_logits = exponentials.div_(normaliser)
                d_logits.scatter_add_(1, target, -torch.ones_like(normaliser))
                d_added[chunk] = d_logits[:, added]
                d_logits.index_fill_(1, added, 0)
                d_h[chunk] = d_logits.to(weight.dtype) @ weight
        ctx.save_for_backward(d_h, d_added)
        return losses

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (d_losses,) = grads
        d_h, d_added = ctx.saved_tensors
        return d_h * d_losses[:, None], d_added * d_losses[:, None], None, None, None, None


# ---------------------------------------------------------------------------------------------------------------------
# Details: adapters, and towers that train

LORA_SCALE = 2  # alpha over the rank
LORA_TARGETS = (
    *("q_proj", "v_proj", "q_b_proj", "kv_b_proj"),  # queries and values
    *("query_key_value", "c_attn", "qkv_proj", "qkv", "Wqkv", "wqkv", "W_pack"),  # fused projections
)


def add_lora(lm: nn.Module, rank: int) -> None:
    """Give the attention's projections a low-rank change that starts at zero."""
    adapted: list[Any] = [module for name, module in lm.named_modules() if name.rpartition(".")[-1] in LORA_TARGETS]
    if not adapted:
        raise UserError(f"--lora: {type(lm).__name__} has no attention projection of a name in LORA_TARGETS")
    for module in adapted:
        weight = module.weight if isinstance(module, nn.Linear) else module.weight.T  # GPT-2's are (in, out)
        outputs, inputs = weight.shape
        module.lora_a = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(rank, inputs), math.sqrt(5)))
        module.lora_b = nn.Parameter(torch.zeros(outputs, rank))
        module.register_forward_hook(add_adapter)


def add_adapter(module: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    (x,) = args
    return output + LORA_SCALE * F.linear(F.linear(x, module.lora_a), module.lora_b)


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


@torch.no_grad()
def merged_adapters(model: nn.Module) -> dict[str, Tensor]:
    """By name, each weight that has an adapter, with the adapter's change added."""
    merged = {}
    module: Any
    for name, module in model.named_modules():
        if hasattr(module, "lora_a"):
            change = LORA_SCALE * module.lora_b @ module.lora_a  # (out, in)
            merged[f"{name}.weight"] = module.weight + (change if isinstance(module, nn.Linear) else change.T)
    return merged


@torch.enable_grad()
def thaw_tower(vision: VisionTower) -> None:
    """Train the weights that the patches depend on. The others, such as a final projection, would get no gradient."""
    vision.requires_grad_(True)
    parameters = list(vision.parameters())
    grads = torch.autograd.grad(vision.patches_of_blank().sum(), parameters, allow_unused=True)
    for p, grad in zip(parameters, grads):
        p.requires_grad_(grad is not None)


def thaw_language_model(lm: PreTrainedModel, with_tables: bool) -> None:
    lm.requires_grad_(True)
    for table in (lm.get_input_embeddings(), lm.get_output_embeddings()):
        table.requires_grad_(with_tables)


# ---------------------------------------------------------------------------------------------------------------------
# Details: the plan, and the start of a run

DEFAULT_EPOCH = 10000  # samples of the first stream, as in OpenFlamingo


class Plan:
    """How many samples of each stream an update takes, and which of them this rank reads. Fills in the run's length."""

    def __init__(self, cfg: Config, names: list[str]) -> None:
        batch_sizes = {name: getattr(cfg, f"batch_size_{name}") for name in names}
        first_size = batch_sizes[names[0]]
        global_batch = cfg.global_batch or first_size * cfg.gradient_accumulation_steps * world_size()
        self.accumulation = max(loader.accumulation(global_batch, first_size), cfg.gradient_accumulation_steps)
        self.sizes = {name: max(1, round(global_batch * size / first_size)) for name, size in batch_sizes.items()}
        self.frequencies = {name: data_streams.frequency(cfg, name) for name in names}

        epochs = {}  # in updates, by the flag that states it
        for name in names:
            flag = f"train_num_samples_{name}"
            if getattr(cfg, flag, None):
                epochs[flag] = getattr(cfg, flag) / self.sizes[name]
        lengths = list(epochs.values()) or [DEFAULT_EPOCH / global_batch]
        if cfg.steps is None and max(lengths) - min(lengths) >= 1:
            raise UserError(f"--{' and --'.join(epochs)} must be in the ratio of the batch sizes")
        self.epoch = math.ceil(max(lengths))
        if cfg.save_every is None:
            cfg.save_every = 1000 if cfg.steps else self.epoch
        self.steps = cfg.steps = cfg.steps or cfg.num_epochs * self.epoch

    def summary(self) -> str:
        sizes = " + ".join(f"{size} {name}" for name, size in self.sizes.items())
        return f"{self.steps} updates of {sizes} samples; accumulation {self.accumulation}"

    def _joins(self, name: str, step: int) -> bool:
        every = self.frequencies[name]
        if every <= 1:
            return every == 1
        return step > 0 and step % every == 0

    def taken(self, step: int) -> dict[str, int]:
        """The samples of each stream in update `step`, counted from 0."""
        return {name: size if self._joins(name, step) else 0 for name, size in self.sizes.items()}

    def advance(self, positions: dict[str, int], step: int) -> dict[str, int]:
        """Each stream's position after update `step`, from that before."""
        return {name: positions.get(name, 0) + count for name, count in self.taken(step).items()}

    def passes(self, one_pass: bool) -> int:
        """A rank's micro-batches in an update. Without `one_pass`, each stream has its own, of its own length."""
        return self.accumulation if one_pass else self.accumulation * len(self.sizes)

    def requests(self, first_step: int, positions: dict[str, int], one_pass: bool = True) -> Iterator[list[range]]:
        """For each of this rank's micro-batches, the positions to read in each stream."""
        for step in range(first_step, self.steps):
            for part in range(self.accumulation):
                request = []
                for name, count in self.taken(step).items():
                    request.append(loader.my_share(positions.get(name, 0), count, part, self.accumulation))
                yield from [request] if one_pass else data_streams.one_at_a_time(request)
            positions = self.advance(positions, step)

    def old_names(self, row: dict[str, Any]) -> dict[str, Any]:
        """The keys that OpenFlamingo's and CoVLM's dashboards read."""
        return flamingo_flags.dashboard_keys(row, self.sizes)


def token_totals(batch: Batch | Rows) -> dict[str, Tensor]:
    """The grounded model also logs how many tokens each stream has brought, as CoVLM does."""
    if not isinstance(batch, Rows):
        return {}
    return {f"total_{name}_token": count for name, count in zip(batch.names, batch.tokens)}


def keep_running_totals(row: dict[str, float], progress: common.Progress) -> None:
    """Move an update's `token_totals` from its row to the counts that run from the start of the run."""
    for key in list(row):
        if key.startswith("total_"):
            progress.counts[key] = progress.counts.get(key, 0) + round(row.pop(key))


def open_data(cfg: Config, training: bool) -> tuple[list[Stream], list[Stream], list[Any]]:
    """(the streams to train on, the held-out ones, the tasks to score), from own files and from shards."""
    mine = (grounded_own if cfg.arch == "grounded" else opening).open_files(cfg, common.on_rank_0, training)
    streams = mine.streams + (data_streams.open_training(cfg, DATA_STREAMS) if training else [])
    held_out = mine.held_out + data_streams.open_held_out(cfg, DATA_STREAMS)
    return streams, held_out, [*mine.exams, *open_evaluations(cfg)]


def find_start(cfg: Config) -> common.Start:
    def open_theirs(path: str) -> tuple[str, original.Checkpoint]:
        file = original.file_at(exports.weights_in(path))
        return file, covlm.read(file) if cfg.arch == "grounded" else original.read(file)

    places = [
        common.Place("out_dir", cfg.out_dir, resume=True),
        common.Place("resume_from_checkpoint", cfg.resume_from_checkpoint, resume=not cfg.restart),
        common.Place("out_dir", original.latest_in(cfg.out_dir), resume=True),  # a run that OpenFlamingo began
        common.Place("init", cfg.init),
    ]
    return common.find_start(cfg, places, open_theirs)


def model_input(model: Bridge) -> ModelInput:
    return ModelInput(model.vocabulary, model.vision.size, model.packed, model.context)


def load_towers(cfg: Config) -> tuple[VisionTower, PreTrainedModel, Any]:
    """The two pretrained models, and the architecture's vocabulary."""
    add_tokens: Any = functools.partial(marks_for, cfg) if cfg.arch == "grounded" else Vocabulary
    lm, vocabulary = load_language_model(cfg, add_tokens)
    return load_vision_tower(cfg), lm, vocabulary


def build_model(cfg: Config, start: common.Start) -> tuple[Flamingo | Grounded, dict[str, Any]]:
    """The model with its starting weights, on the CPU, and what identifies its run."""
    is_grounded = cfg.arch == "grounded"
    vision, lm, vocabulary = load_towers(cfg)
    read_off = {}
    if start.theirs:
        read_off = covlm.settings(start.theirs.weights) if is_grounded else original.settings(start.theirs.weights)
    flamingo_flags.fill_in(cfg, read_off, vocabulary, vision.size)
    assert cfg.vocab_size
    vocabulary.size = min(vocabulary.size, cfg.vocab_size)  # a token without a row must never be generated

    model_identity = {
        "lm_path": weights.fingerprint(lm.parameters()),
        "tokenizer_path": vocabulary.fingerprint(),
        "vision_encoder_path": weights.fingerprint(vision.parameters()),
        **fields.values(cfg, "shape"),
    }
    run_identity = {**model_identity, **fields.values(cfg, "fixed", "inherited")}
    torch.manual_seed(cfg.seed)
    model = Grounded(cfg, vision, lm, vocabulary) if is_grounded else Flamingo(cfg, vision, lm, vocabulary)
    if start.path:
        continues_run = start.resume and cfg.mode == "train"
        load_start(model, start, cfg, run_identity if continues_run else model_identity)
    if model.trimmed:
        model.trimmed.keep(vocabulary.added)
    if isinstance(model, Flamingo) and cfg.cache_features and cfg.mode in ("train", "eval"):
        model.cache = feature_cache(model, cfg)
    return model, run_identity


def load_start(model: Flamingo | Grounded, start: common.Start, cfg: Config, identity: dict[str, Any]) -> None:
    partial = cfg.init_partial and not start.resume
    if start.meta and not partial:
        checkpoints.require_same(start.path, start.meta, identity)
    if isinstance(model, Grounded):
        state, required = load_grounded(model, start, cfg)
    else:
        state, required = load_flamingo(model, start, cfg)
    if not model.trimmed:
        state.pop(trimming.STATE_NAME, None)
    elif cfg.mode == "train" and not start.resume:  # a new run may trim a head that was whole
        required.remove(trimming.STATE_NAME)
    model.changed = weights.load_weights(model, state, required, start.path, partial)


def made_up_batch(model: Flamingo | Grounded, shapes: dict[str, made_up.Shape]) -> Batch | Rows:
    if isinstance(model, Grounded):
        return made_up_rows.rows(model_input(model), model.style, model.grid**2, shapes)
    return made_up.batch(model_input(model), shapes)


def load_model(cfg: Config, start: common.Start, device: torch.device) -> Flamingo | Grounded:
    """For the modes that do not train: the model on the device, in the precision that training gives it."""
    model, _ = build_model(cfg, start)
    patches = model.grid**2 if isinstance(model, Grounded) else 0
    shape = made_up.Shape(rows=4, tokens=min(patches + 32, model.context), images=1)
    trial = common.Trial(lambda: made_up_batch(model, {"laion": shape}), start, model.parts())
    common.place(model, model.blocks(), cfg, device, trial)
    return model


def rehearsal(cfg: Config) -> costs.Rehearsal:
    """For --dry_run: the model without weights, and passes whose rows are as long and as full as the flags allow."""
    cfg.dry_run = True
    with torch.device("meta"):
        vision, lm, vocabulary = load_towers(cfg)
        flamingo_flags.fill_in(cfg, {}, vocabulary, vision.size)
        model = (Grounded if cfg.arch == "grounded" else Flamingo)(cfg, vision, lm, vocabulary)
    plan = Plan(cfg, made_up.stream_names(cfg, DATA_STREAMS))
    fullest = [loader.my_share(0, size, plan.accumulation - 1, plan.accumulation) for size in plan.sizes.values()]
    passes = []
    for request in [fullest] if model.one_pass else data_streams.one_at_a_time(fullest):
        rows = dict(zip(plan.sizes, map(len, request)))
        if isinstance(model, Grounded):
            passes.append(made_up_batch(model, made_up_rows.largest(cfg, model.grid**2, rows)))
        else:
            passes.append(made_up_batch(model, made_up.largest(cfg, DATA_STREAMS, rows)))

    def optimizers() -> list[torch.optim.Optimizer]:
        first = make_optimizer(model, cfg)
        return [first, make_muon(first, model, cfg)] if cfg.optimizer == "muon" else [first]

    return costs.Rehearsal(
        model,
        model.blocks(),
        passes,
        accumulation=plan.accumulation,
        losses=lambda batch: model(batch, named=True),
        optimizers=optimizers,
        steps=plan.steps,
        also_saved=model.own_weights(),
        milestone=cfg.skip_delete_pattern,
        parts=model.parts(),
    )


def load_flamingo(model: Flamingo, start: common.Start, _: Config) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of a start, and the names that must be among them."""
    required = model.own_weights()
    if start.theirs or not start.resume:  # another run may have kept frozen what this one thaws or adapts
        required = [name for name in required if name not in model.pretrained and not is_adapter(name)]
    if not start.theirs:
        return dict(checkpoints.read(start.path, "model")), required
    state = original.import_weights(start.theirs.weights, model.layout)
    for table, rows in original.tables(model.layout).items():
        if rows in state:
            continue
        # OpenFlamingo leaves out Llama's head, and MPT's frozen table. It has trained with their spare rows.
        whole = model.get_parameter(table).detach().clone()
        first_spare = model.vocabulary.pretrained_size
        spare = model.spare_rows[rows][: len(whole) - first_spare]
        whole[first_spare : first_spare + len(spare)] = spare
        state.setdefault(table, whole)
        state[rows] = whole[model.layout.rows]
        origin = "the language model's spare rows" if len(spare) else "the mean row"
        say(f"{start.path} has no {rows} for <image> and <|endofchunk|>; they start as {origin}")
    return state, required


def restore_run(start: common.Start, saver: common.Checkpointer, plan: Plan) -> common.Progress:
    """The optimizers' state and the place in the run. The weights are loaded already."""
    if start.resume and start.theirs:
        return resume_theirs(start, saver.model, saver.optimizers, plan)
    return saver.restore(start)


def resume_theirs(
    start: common.Start, model: Any, optimizers: Sequence[torch.optim.Optimizer], plan: Plan
) -> common.Progress:
    """Go on from a training file of OpenFlamingo or CoVLM."""
    theirs: original.Checkpoint = start.theirs
    if theirs.epoch is None:
        raise UserError(f"{start.path} holds only weights, so there is nothing to resume; give it to --init")
    moments: list[tuple[str, Tensor]] = []
    if not any(isinstance(optimizer, common.Muon) for optimizer in optimizers):
        moments = original.import_optimizer(theirs, model.layout, common.trained(model))
    common.load_optimizer(optimizers, model, moments)
    finished = theirs.epoch + 1
    step = finished * plan.epoch if theirs.counts_epochs else finished
    remark = "" if moments else ", with a fresh optimizer"
    say(f"resuming from {start.path} after update {step}{remark}")
    return common.Progress(step, positions={name: step * size for name, size in plan.sizes.items()})


# ---------------------------------------------------------------------------------------------------------------------
# Presets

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
        vision_encoder_path=f"{demo.DEMO}/vision",
        lm_path=f"{demo.DEMO}/lm",
        perceiver_depth=2,
        perceiver_latents=8,
        laion_shards=f"{demo.DEMO}/shards/captions/train",
        mmc4_shards=f"{demo.DEMO}/shards/documents/train",
        val_laion_shards=f"{demo.DEMO}/shards/captions/val",
        val_mmc4_shards=f"{demo.DEMO}/shards/documents/val",
        eval_captions=f"{demo.DEMO}/annotations/captions_val.json",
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
    "speedrun": dict(  # Flickr8k's captions, as soon as two cores can; launch/speedrun.sh scores it
        vision_encoder_path="facebook/dinov2-small",
        image_size=140,
        patch_grid=4,
        cache_features=True,
        cache_group=16,
        flip=False,
        lm_path="distilbert/distilgpt2",
        lm_layers=1,
        trim_head=True,
        plain_captions=True,
        perceiver_depth=0,
        gated_ff_ratio=1,
        open_gates=True,
        caption_prompt="",
        text_shots=0,
        steps=940,
        batch_size_laion=32,
        lr=1e-3,
        lr_scheduler="linear",
        warmup_steps=47,
        weight_decay=0.0,
        length_penalty=0.5,
        eval_samples=50,  # of the dev split, at the end: enough to see that it works
        eval_batch_size=50,
        log_every=50,
        save_every=500,
        keep_checkpoints=2,
        workers=0,
    ),
    "instruct": dict(  # the towers and the model's shape come from --init
        caption_prompt="",
        text_shots=0,
        flip=False,  # questions speak of left and right
        steps=250,
        batch_size_chat=16,
        batch_size_laion=4,
        batch_size_mmc4=2,
        batch_size_pile=2,
        lora=True,
        lr=7e-4,
        lr_scheduler="cosine",
        warmup_steps=20,
        num_beams=1,
        log_every=10,
        eval_every=250,
        save_every=50,
        keep_checkpoints=2,
    ),
    "3b": dict(PUBLISHED, lm_path="anas-awadalla/mpt-1b-redpajama-200b", cross_attn_every_n_layers=1),
    "3b_instruct": dict(PUBLISHED, lm_path="anas-awadalla/mpt-1b-redpajama-200b-dolly", cross_attn_every_n_layers=1),
    "4b": dict(PUBLISHED, lm_path="togethercomputer/RedPajama-INCITE-Base-3B-v1", cross_attn_every_n_layers=2),
    "4b_instruct": dict(
        PUBLISHED, lm_path="togethercomputer/RedPajama-INCITE-Instruct-3B-v1", cross_attn_every_n_layers=2
    ),
    "9b": dict(PUBLISHED, lm_path="anas-awadalla/mpt-7b", cross_attn_every_n_layers=4, parallel="hybrid"),
}

# ---------------------------------------------------------------------------------------------------------------------
# Part two: the grounded model (CoVLM), for --arch grounded
#
# An image's patches are tokens of the text. At a query token the language model's state goes to a small detector, and
# the features of the box that it finds come back as another token. data/grounded/samples.py shows such a text.
#
# Shapes, besides those above: G patches on an image's side, Q queries, A annotated boxes of a query, R regions, W the
# detector's width. Boxes are (x1, y1, x2, y2) as shares of the image.


class Detector(nn.Module):
    """YOLOX's head with one level and one class. It reads an image's patches beside one state of the language model."""

    def __init__(self, width: int, hidden: int, prior: float = 0.5) -> None:
        super().__init__()
        self.stem = nn.Conv2d(2 * width, hidden, 1, bias=False)  # on a patch and the state, side by side
        self.stem_norm = nn.BatchNorm2d(hidden)
        self.blocks = nn.Sequential()
        for _ in range(2):
            self.blocks.extend([nn.Conv2d(hidden, hidden, 3, padding=1, bias=False), nn.BatchNorm2d(hidden), nn.SiLU()])
        self.box = nn.Conv2d(hidden, 4, 1)
        self.objectness = nn.Conv2d(hidden, 1, 1)
        assert self.objectness.bias is not None
        self.objectness.bias.data += math.log(prior / (1 - prior))

    def look(self, patches: Tensor) -> Tensor:
        """The images' half of the stem, which all their queries share: (I, P, D) -> (I, P, W)."""
        patch_weight, _ = self.stem.weight.flatten(1).chunk(2, 1)
        return F.linear(patches, patch_weight)

    def forward(self, looked: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """(Q, P, W) and (Q, D) -> each cell's box (Q, P, 4) and its logit (Q, P)."""
        grid = math.isqrt(looked.shape[1])
        _, state_weight = self.stem.weight.flatten(1).chunk(2, 1)
        x = looked + F.linear(h, state_weight)[:, None]  # (Q, P, W)
        x = x.unflatten(1, (grid, grid)).permute(0, 3, 1, 2)  # (Q, W, G, G)
        x = self.blocks(F.silu(self.stem_norm(x)))

        offsets, log_sizes = self.box(x).flatten(2).mT.float().chunk(2, -1)  # (Q, P, 2) each, measured in cells
        centres = cells(grid, x.device) + offsets
        half_sizes = log_sizes.clamp(max=20).exp() / 2
        corners = torch.cat([centres - half_sizes, centres + half_sizes], -1) / grid
        return corners, self.objectness(x).flatten(1).float()


def cells(grid: int, device: torch.device) -> Tensor:
    """(P, 2): each cell's column and row."""
    places = torch.arange(grid * grid, device=device)
    return torch.stack([places % grid, places // grid], 1)


def area(box: Tensor) -> Tensor:
    return (box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1])


def overlap(a: Tensor, b: Tensor) -> Tensor:
    """The intersection over union of boxes (..., 4)."""
    bottom_right = torch.minimum(a[..., 2:], b[..., 2:])
    top_left = torch.maximum(a[..., :2], b[..., :2])
    width, height = (bottom_right - top_left).clamp(min=0).unbind(-1)
    both_areas = area(a) + area(b)
    return width * height / (both_areas - width * height + 1e-16)


@torch.no_grad()
def assign_cells(predicted: Tensor, targets: Tensor) -> Tensor:
    """YOLOX's SimOTA without classes: (Q, P, 4) and (Q, A, 4) -> the target of each cell (Q, P), or -1."""
    grid = math.isqrt(predicted.shape[1])
    is_real = (targets[..., 2] > targets[..., 0])[..., None]  # (Q, A, 1): false for padding
    centres = (targets[..., :2] + targets[..., 2:]) * (grid / 2)  # (Q, A, 2), measured in cells
    distances = (cells(grid, targets.device) + 0.5 - centres[:, :, None]).abs()  # (Q, A, P, 2)
    is_near = (distances < 1.5).all(-1) & is_real  # (Q, A, P)
    is_eligible = is_near.any(1, keepdim=True) & is_real  # near any of the query's targets

    # Each target takes its cheapest cells, as many as its ten best overlaps add up to.
    iou = overlap(predicted[:, None], targets[:, :, None]) * is_eligible  # (Q, A, P)
    cost = -3 * (iou + 1e-8).log() + torch.where(is_near, 0.0, 1e6)
    cost = cost.masked_fill(~is_eligible, math.inf)
    best_overlaps = iou.topk(min(10, grid * grid)).values
    wanted = best_overlaps.sum(-1, keepdim=True).floor().clamp(min=1)  # (Q, A, 1)
    ranks = cost.argsort(stable=True).argsort()
    is_taken = (ranks < wanted) & is_eligible

    # A cell that several have taken goes to the target for which it is cheapest.
    is_contested = is_taken.sum(1) > 1  # (Q, P)
    owner = torch.where(is_contested, cost.argmin(1), is_taken.byte().argmax(1))
    return owner.masked_fill(~is_taken.any(1), -1)


def detection_losses(predicted: Tensor, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """YOLOX's (box loss, objectness loss) for some queries, each divided by the number of cells that have a target."""
    owner = assign_cells(predicted, targets)  # (Q, P)
    foreground = (owner >= 0).float()
    count = foreground.sum().clamp(min=1)
    own_targets = targets.take_along_dim(owner.clamp(min=0)[..., None], 1)  # (Q, P, 4)
    iou = overlap(predicted, own_targets)
    objectness_loss = F.binary_cross_entropy_with_logits(logits, foreground, reduction="sum")
    box_loss = 5 * (foreground * (1 - iou**2)).sum()
    return box_loss / count, objectness_loss / count


def marks_for(cfg: Config, tokenizer: Any) -> Marks:
    return Marks(tokenizer, locations=0 if cfg.add_visual_token else cfg.location_token_num)


MLP_NAMES = re.compile(r"\.(mlp|ffn|fc1|fc2)\.")  # in the names of the weights that --fix_ffn freezes
EMBEDDING_NAMES = re.compile("_rows|_token|embedding|_embed$|embed_pos|wpe")  # in those of matrices that do not decay
PARTS_OF_DET = (
    "iou_visual",
    "obj_visual",
    "iou_previsual",
    "obj_previsual",
    "iou",
    "obj",
)  # terms that are only logged


class Grounded(Bridge):
    """Both towers train, unless flags freeze them. It has the methods that the loop and the evaluation call."""

    vocabulary: Marks

    def __init__(self, cfg: Config, vision: VisionTower, lm: PreTrainedModel, vocabulary: Marks) -> None:
        super().__init__(vision, lm, vocabulary)
        if cfg.apply_mask and not self.packed:
            raise UserError(f"--apply_mask needs a language model of one of these kinds: {', '.join(PACKABLE)}")
        self.cfg = cfg
        self.style = Style.of(cfg)
        self.roi = cfg.roi_output_size if cfg.roi_align else 0
        width = lm.get_input_embeddings().embedding_dim
        _, patch_count, vision_width = vision.patches_of_blank().shape
        self.grid = math.isqrt(patch_count)
        if self.grid**2 != patch_count:
            raise UserError(f"--vision_encoder_path: the {patch_count} tokens of {cfg.vision_encoder_path} are no grid")

        self.projector = nn.Linear(vision_width, width)
        self.detector = Detector(width, cfg.head_width or 256, cfg.box_prior) if self.style.has_queries else None
        self.relation = nn.Linear(2 * width, cfg.relation_classes) if cfg.relation else None
        self.pos_enc = nn.Linear(4, width) if cfg.add_pe else None
        if self.pos_enc is not None:
            nn.init.zeros_(self.pos_enc.weight)
            nn.init.zeros_(self.pos_enc.bias)
        self.add_rows(cfg.vocab_size, train_tokens=True, train_head=True)
        spread = lm.get_input_embeddings().weight.std()
        self.token_rows.data += spread * torch.randn_like(self.token_rows)  # or all added tokens would start alike

        if cfg.lora:
            add_lora(lm, cfg.lora_r)
        else:
            for name, p in lm.named_parameters():
                p.requires_grad_(not (cfg.fix_ffn and MLP_NAMES.search(name)))
            if not cfg.freeze_vision_encoder:
                thaw_tower(vision)
        self.train()

    def train(self, mode: bool = True) -> Grounded:
        super().train(mode)
        if not common.trained(self.vision):
            self.vision.eval()
        for module in self.vision.modules():
            if hasattr(module, "running_mean"):  # a BatchNorm keeps its statistics, which checkpoints do not hold
                module.eval()
        return self

    def decays(self, name: str) -> bool:
        """Matrices get --weight_decay, except embeddings and the head."""
        is_table = name in (f"lm.{self.layout.embedding}", f"lm.{self.layout.head}")
        return self.get_parameter(name).ndim > 1 and not is_table and not EMBEDDING_NAMES.search(name)

    def builder(self, cfg: Config, streams: list[Stream], training: bool) -> RowBuilder:
        return row_builder(cfg, streams, model_input(self), self.style, self.grid**2, training)

    def see(self, images: Tensor) -> Tensor:
        patches, _ = self.vision(images)  # (I, P, Dv)
        return self.projector(patches)  # (I, P, D)

    def pool(self, patches: Tensor, regions: Regions) -> Tensor:
        """(R, D): the mean of the cells that each box reaches, both ends included."""
        corner_cells = (regions.boxes * self.grid).trunc().clamp(0, self.grid - 1)  # (R, 4)
        first, last = corner_cells[:, None].chunk(2, -1)  # (R, 1, 2) each
        places = cells(self.grid, patches.device)
        is_inside = ((first <= places) & (places <= last.maximum(first))).all(-1)  # (R, P)
        cell_shares = F.normalize(is_inside.float(), p=1)
        is_own_image = F.one_hot(regions.image_of, len(patches))  # (R, I)
        shares = cell_shares[:, None] * is_own_image[..., None]  # (R, I, P)
        return shares.flatten(1).to(patches.dtype) @ patches.flatten(0, 1)

    def describe(self, patches: Tensor, regions: Regions) -> Tensor:
        """(R, vectors, D): what stands in the text for each box."""
        if self.roi:
            from torchvision.ops import roi_align

            maps = patches.mT.unflatten(2, (self.grid, self.grid)).float()  # (I, D, G, G)
            places = torch.cat([regions.image_of[:, None], regions.boxes * self.grid], 1)  # (R, 5)
            vectors = roi_align(maps, places, self.roi, aligned=True).flatten(2).mT
        else:
            vectors = self.pool(patches, regions)[:, None]
        if self.pos_enc is not None:
            vectors = vectors + self.pos_enc(regions.boxes)[:, None]
        return vectors

    def hidden(self, rows: Rows, patches: Tensor) -> Tensor:
        x = self.embed(rows.ids)  # (B, T, D)
        patch_vectors = patches.flatten(0, 1)
        box_vectors = self.describe(patches, rows.regions).flatten(0, 1)
        vectors = torch.cat([patch_vectors, box_vectors]).to(x.dtype)
        vectors = vectors[: len(rows.slots)]  # the blank image of a batch that has only text has no slots
        x = x.flatten(0, 1).index_copy(0, rows.slots, vectors).view_as(x)
        packing = {}
        if rows.sequences:
            packing = {"sequences": rows.sequences, "position_ids": rows.positions, "earliest": rows.earliest}
        return self.run(x, use_cache=False, **packing).last_hidden_state.flatten(0, 1)  # (N, D)

    def query_states(self, ids: Tensor, places: Tensor, h: Tensor) -> Tensor:
        """(Q, D): what the detector is told by the queries at these places among the ids (N,), given their states."""
        if not self.cfg.query_words:
            return h
        every_place = torch.arange(len(ids), device=ids.device)
        last_opening = (every_place * (ids == self.vocabulary.object)).cummax(0).values  # (N,)
        phrase_end = places[:, None] - 1  # (Q, 1); a previsual query has no words yet
        is_word = (last_opening[places, None] < every_place) & (every_place < phrase_end)  # (Q, N)
        embeddings = self.embed(ids)
        words = is_word.to(embeddings.dtype) @ embeddings  # (Q, D)
        return h + F.layer_norm(words.float(), words.shape[1:])

    def detect(self, rows: Rows, patches: Tensor, h: Tensor) -> list[tuple[Tensor, Tensor]]:
        """(boxes, logits) for the visual queries and for the previsual ones; nothing if the batch has no query."""
        assert self.detector is not None
        looked = self.detector.look(patches)
        views = []
        states = []
        for queries in rows.queries:
            views.append(looked.index_select(0, queries.image_of))  # (Q, P, W)
            states.append(self.query_states(rows.ids.flatten(), queries.places, h[queries.places]))  # (Q, D)
        if self.cfg.joint_batch_norm:  # otherwise each kind has its own batch statistics, as in the original
            views = [torch.cat(views)]
            states = [torch.cat(states)]
        outputs = [self.detector(view, state) for view, state in zip(views, states) if len(state)]
        if not outputs:
            return []
        counts = [len(queries.places) for queries in rows.queries]
        boxes_by_kind = torch.cat([predicted for predicted, _ in outputs]).split(counts)
        logits_by_kind = torch.cat([logits for _, logits in outputs]).split(counts)
        return list(zip(boxes_by_kind, logits_by_kind))

    def detector_losses(self, rows: Rows, patches: Tensor, h: Tensor) -> dict[str, Tensor]:
        assert self.detector is not None
        found = self.detect(rows, patches, h)
        zero: Any = 0 * sum(p.sum() for p in self.detector.parameters())  # every rank owes every weight a gradient
        means = {}
        for number, kind in enumerate(["visual", "previsual"]):
            queries = rows.queries[number]
            box_loss = objectness_loss = zero
            if len(queries.places):
                predicted, logits = found[number]
                box_loss, objectness_loss = detection_losses(predicted, logits, queries.targets)
            means[f"iou_{kind}"] = box_loss
            means[f"obj_{kind}"] = objectness_loss
        means["iou"] = means["iou_visual"] + means["iou_previsual"]
        means["obj"] = means["obj_visual"] + means["obj_previsual"]
        means["det"] = means["iou"] + means["obj"]
        if self.cfg.attn_reg != "none":
            scores = [logits.sigmoid() for _, logits in found]
            power = 1 if self.cfg.attn_reg == "l1" else 2
            means["attn"] = torch.cat(scores).pow(power).mean() if scores else zero
        return means

    def grounding_losses(self, rows: Rows, patches: Tensor, h: Tensor) -> dict[str, Tensor]:
        """Means over one pass. Each is 0 for a batch that has nothing to point at or to relate."""
        means = {} if self.detector is None else self.detector_losses(rows, patches, h)
        if self.relation is not None:
            pairs = self.pool(patches, rows.related).view(-1, self.relation.in_features)  # (relations, 2D)
            logits = self.relation(pairs).float()
            means["rel"] = F.cross_entropy(logits, rows.relations, reduction="sum") / max(1, len(logits))
        return means

    def counts(self, rows: Rows) -> dict[str, int | Tensor]:
        """What a loss term can be a mean over. A stream counts its rows that have a target."""
        rows_by_stream = dict(zip(rows.names, (rows.streams * rows.shares).sum(1)))
        is_text_apart = not self.one_pass and not len(rows.slots)
        totals = {"targets": len(rows.targets), "images": len(rows.images), "image_passes": int(not is_text_apart)}
        return {**rows_by_stream, **totals}

    def weight_of(self, term: str) -> float:
        if term in PARTS_OF_DET:
            return 0.0
        if not hasattr(self.cfg, f"loss_multiplier_{term}"):
            raise UserError(f"the loss term {term!r} has no weight. Add to Config: loss_multiplier_{term}: float = 1.0")
        return getattr(self.cfg, f"loss_multiplier_{term}")

    def losses(self, rows: Rows, patches: Tensor) -> dict[str, common.Term]:
        """The loss terms. As in CoVLM, a stream's is the mean of its rows' means."""
        h = self.hidden(rows, patches)  # (N, D)
        surprise = self.surprise(h.index_select(0, rows.predictors), rows.targets)  # (M,)
        summed_row_means = (rows.streams * rows.shares * surprise).sum(1)  # (streams,)
        terms = {}
        for name, total in zip(rows.names, summed_row_means, strict=True):
            terms[name] = common.Term(total.clone(), over=name, weight=self.weight_of(name))  # not a view, for FSDP
        for name, mean in self.grounding_losses(rows, patches, h).items():
            terms[name] = common.Term(mean, over="image_passes", weight=self.weight_of(name))
        return terms

    def forward(self, rows: Rows, named: bool = False) -> Any:
        """The loss terms if `named`, else (each target's cross-entropy, the grounding losses)."""
        patches = self.see(rows.images)
        if named:
            return self.losses(rows, patches)
        h = self.hidden(rows, patches)
        return self.surprise(h.index_select(0, rows.predictors), rows.targets), self.grounding_losses(rows, patches, h)

    def held_out(self, rows: Rows, named: bool = False) -> HeldOut:
        patches = self.see(rows.images)
        by_token = rows._replace(shares=torch.ones_like(rows.shares))  # here every target weighs the same
        unreported = [*PARTS_OF_DET, "attn"]
        if not len(rows.slots):  # the zeros of a batch without images would lower these averages
            unreported += ["det", "rel"]
        terms = {name: term for name, term in self.losses(by_token, patches).items() if name not in unreported}

        h = self.hidden(rows, patches.roll(1, 0))  # with the wrong images
        shuffled = (rows.streams * self.surprise(h[rows.predictors], rows.targets)).sum(1)
        return HeldOut.of(terms, shuffled, rows.names, named)


def load_grounded(model: Grounded, start: common.Start, cfg: Config) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of a start, and the names that must be among them."""
    required = model.own_weights()
    if start.theirs:
        state = covlm.import_weights(start.theirs.weights, model.layout)
    else:
        state = dict(checkpoints.read(start.path, "model"))
    if start.theirs or not start.resume:  # adapters may be new
        required = [name for name in required if not is_adapter(name)]
    if not start.theirs and not start.resume:  # another run may have kept its towers frozen, and so not saved them
        required = [name for name in required if name not in model.pretrained]

    is_own_checkpoint = start.path.startswith(files.join(cfg.out_dir, ""))
    if cfg.reset_llm and not is_own_checkpoint:
        language = ("lm.", *original.ADDED_ROWS)
        state = {name: tensor for name, tensor in state.items() if not name.startswith(language)}
        required = [name for name in required if not name.startswith(language)]
    return state, required


def export_grounded(model: Grounded, cfg: Config, start: common.Start) -> tuple[dict[str, Any], dict[str, Any]]:
    """(CoVLM's file, with any adapters merged into their weights; the flags that it must be used with)."""
    state = {name: tensor for name, tensor in model.state_dict().items() if not is_adapter(name)}
    added = [name for name in state if name not in model.pretrained]
    weights.require_place([name for name in added if not covlm.has_place(name)], "CoVLM's layout")
    state.update(merged_adapters(model))

    content: dict[str, Any] = {"model_state_dict": covlm.export_weights(state, model.layout)}
    if start.meta:
        content["total_step"] = start.meta["step"]
    needed = fields.values(cfg, "pretrained", "inherited", variant="grounded")
    return content, {flag: value for flag, value in needed.items() if flag not in ("lora", "lora_r")}


# ---------------------------------------------------------------------------------------------------------------------
# Part two: decoding

WHOLE_IMAGE = np.array([[0, 0, 1, 1]], np.float32)
MOST_SHOWN = 10  # boxes fed back for one phrase
LEAST_SCORE = 0.01  # of a box that the original's detector proposes


class Found(NamedTuple):
    """A phrase's boxes, best first."""

    boxes: np.ndarray  # (boxes, 4)
    scores: np.ndarray  # (boxes,)

    def only(self, which: slice | np.ndarray | list[int]) -> Found:
        return Found(self.boxes[which], self.scores[which])


def best_boxes(predicted: Tensor, logits: Tensor, size: int, least_score: float = LEAST_SCORE) -> Found:
    """One query's distinct boxes in an image of `size` pixels; if it has none, the whole image with a score of 0."""
    scores, ranking = logits.sigmoid().sort(descending=True)
    is_likely = scores > least_score
    found = Found(predicted[ranking][is_likely].cpu().numpy(), scores[is_likely].cpu().numpy())
    one_pixel_larger = found.boxes + np.array([0, 0, 1, 1]) / size  # as the original measures their sides
    distinct = boxes.suppress(one_pixel_larger, MAX_OVERLAP)
    return found.only(distinct) if distinct else Found(WHOLE_IMAGE, np.zeros(1))


class Reading:
    """A text about one image, read a piece at a time with one cache. It may fan out into several rows."""

    def __init__(self, model: Grounded, image: Image.Image | None) -> None:
        self.model = model
        self.marks = model.vocabulary
        self.device = model.added.device
        self.cache: Cache = None
        self.length = 0  # tokens read
        self.earliest = 0  # the first of them that a new token may see
        self.h = torch.zeros(1, 1)  # (B, D): the state after the last of them
        if image is None:
            self.read([self.marks.bos])
            return
        self.read([self.marks.bos, self.marks.image])
        pixels = torch.from_numpy(squash(image, model.vision.size).copy())
        self.patches = model.see(pixels[None].to(self.device))  # (1, P, D)
        self._read(torch.cat([self.patches, self._embed([self.marks.end_image])], 1))

    def _embed(self, ids: Sequence[int] | Tensor) -> Tensor:
        return self.model.embed(torch.as_tensor(ids, device=self.device).expand(len(self.h), -1))

    def _read(self, x: Tensor) -> Tensor:
        """Append vectors (B, T, D). Returns the state before each of them."""
        new_length = self.length + x.shape[1]
        positions = torch.arange(new_length, device=self.device).expand(len(x), -1)
        h, self.cache = self.model.continued(x, self.cache, positions >= self.earliest, positions[:, self.length :])
        previous = self.h[:, None].expand_as(h[:, :1]).to(h)
        self.length = new_length
        self.h = h[:, -1]
        return torch.cat([previous, h[:, :-1]], 1)

    def read(self, ids: Sequence[int] | Tensor) -> Tensor:
        return self._read(self._embed(ids))

    def feed(self, ids: Sequence[int] | Tensor) -> Tensor:
        """Append ids and return the log-probabilities (B, T, V) that were given for each of their places."""
        return self.model.logits(self.read(ids)).log_softmax(-1)

    def surprise(self, text: str) -> Tensor:
        """Append a text. Returns (B,): the mean cross-entropy of its tokens."""
        ids = self.marks.plain(text)
        log_probs = self.feed(ids)[:, range(len(ids)), ids]  # (B, T)
        return -log_probs.mean(1)

    @property
    def log_probs(self) -> Tensor:
        """(B, V): of the next token."""
        return self.model.logits(self.h).log_softmax(-1)

    def select(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.h = self.h[rows]

    def fork(self, rows: int | Tensor = 1) -> Reading:
        """A copy that has the given rows or, for a number n, the first row n times."""
        if isinstance(rows, int):
            rows = torch.zeros(rows, dtype=torch.int64, device=self.device)
        other = copy.copy(self)
        other.cache = copy.deepcopy(self.cache)
        other.select(rows)
        return other

    def ask(self, token: int, phrase: Sequence[int] = ()) -> Found:
        """Append a query token, and run the detector on it. `phrase` has the words of the one that was just closed."""
        model = self.model
        assert model.detector is not None
        self.read([token])
        ids = torch.tensor([self.marks.object, *phrase, self.marks.end, token], device=self.device)
        state = model.query_states(ids, ids.new_tensor([len(ids) - 1]), self.h[:1])
        predicted, logits = model.detector(model.detector.look(self.patches), state)
        return best_boxes(predicted[0], logits[0], model.vision.size, model.cfg.least_box_score)

    def _describe(self, found: np.ndarray) -> Tensor:
        corners = torch.from_numpy(found).to(self.device)
        image_of = corners.new_zeros(len(found), dtype=torch.int64)
        return self.model.describe(self.patches, Regions(image_of, corners))  # (R, vectors, D)

    def show_named(self, found: np.ndarray) -> None:
        """After <visual>: feed these boxes back, one after another."""
        if self.model.style.add_box:
            vectors = self._describe(found).flatten(0, 1)[None]
            self._read(torch.cat([vectors, self._embed([self.marks.end])], 1))

    def show_next(self, found: np.ndarray) -> Reading:
        """After <previsual>: a new reading with a row for each of these boxes, ready for its phrase."""
        rows = self.fork(len(found))
        if self.model.style.add_box:
            rows._read(rows._describe(found))
            rows.earliest = self.length - 1 if self.model.style.apply_mask else 0
            rows.read([self.marks.object])
        return rows

    def open_phrase(self, before: str = "") -> Found:
        """Append a text and open a phrase. Returns the boxes that may be named next."""
        self.read([*self.marks.plain(before), self.marks.object])
        return self.ask(self.marks.previsual)

    def close_phrase(self, words: Sequence[int] = ()) -> Found:
        """Close the open phrase. Returns its boxes: those that score at least half the best, or one that is spelled."""
        self.read([self.marks.end])
        if self.model.style.has_queries:
            found = self.ask(self.marks.visual, words)
            return found.only(found.scores >= found.scores[0] / 2)
        if self.model.style.no_previsual:  # this model only marks its phrases
            return Found(WHOLE_IMAGE, np.zeros(1))
        return self._spell_box()

    def _spell_box(self) -> Found:
        """Four location tokens, taken greedily. The box's score is the lowest of their chances."""
        locations = self.marks.locations
        bins = []
        score = 1.0
        for _ in range(4):
            chance, best = self.log_probs[0, locations].exp().max(0)
            bins.append(int(best))
            score = min(score, float(chance))
            self.read([locations[int(best)]])
        bin_centres = (np.array([bins], np.float32) + 0.5) / len(locations)
        return Found(bin_centres, np.array([score]))

    def locate(self, phrase: str) -> Found:
        """Append a whole phrase. Returns its boxes."""
        words = self.marks.plain(phrase)
        self.read([self.marks.object, *words])
        return self.close_phrase(words)


def likeliest(reading: Reading, is_in_phrase: bool, has_image: bool) -> int:
    """The next token. Of the added ones, the model may only open a phrase or close the open one."""
    marks = reading.marks
    banned = set(marks.added)
    if is_in_phrase:
        banned.remove(marks.end)
        banned.add(marks.eos)
    elif has_image:
        banned.remove(marks.object)
    log_probs = reading.log_probs[0, : marks.size].clone()
    log_probs[list(banned)] = -math.inf
    return int(log_probs.argmax())


class Speech:
    """A text as it grows, with the queries and boxes around its phrases, which the model cannot add itself."""

    def __init__(self, model: Grounded, image: Image.Image | None) -> None:
        self.reading = Reading(model, image)
        self.marks = model.vocabulary
        self.style = model.style
        self.words: list[int] = []  # the tokens, without the added ones
        self.phrases: list[dict[str, Any]] = []
        self.phrase_start: int | None = None  # of the open phrase, among the words
        self.early_box: Found | None = None  # of the open phrase, if it came before the words

    def add_word(self, token: int) -> None:
        self.words.append(token)
        self.reading.read([token])

    def open_phrase(self, is_given: bool) -> None:
        """A phrase whose words are given is located after them, unless the model knows only the other order."""
        self.phrase_start = len(self.words)
        prefers_box_first = self.style.use_format_v2 and self.words and not is_given
        if self.style.has_queries and (self.style.no_visual or prefers_box_first):
            self.early_box = self.reading.open_phrase().only(slice(1))
            self.reading = self.reading.show_next(self.early_box.boxes)
        else:
            self.reading.read([self.marks.object])

    def close_phrase(self) -> None:
        if self.early_box is None:
            found = self.reading.close_phrase(self.words[self.phrase_start :]).only(slice(MOST_SHOWN))
            if self.style.has_queries:
                self.reading.show_named(found.boxes)
        else:
            found = self.early_box
            self.reading.earliest = 0
            self.reading.read([self.marks.end])
        found = found.only(found.scores > 0)
        end = len(self.marks.decode(self.words))
        phrase = self.marks.decode(self.words[self.phrase_start :]).lstrip()
        span = [end - len(phrase), end]
        self.phrases.append({"span": span, "boxes": found.boxes.tolist(), "scores": found.scores.tolist()})
        self.phrase_start = None
        self.early_box = None


def converse(model: Grounded, image: Image.Image | None, prompt: list[int], max_new: int) -> dict[str, Any]:
    """Continue a prompt greedily. Returns the whole "text", and its "phrases" with their spans, boxes and scores."""
    marks = model.vocabulary
    speech = Speech(model, image)
    longest_move = 3 + MOST_SHOWN * model.style.region_slots  # tokens that closing a phrase can add
    last_step = len(prompt) + max_new
    for step in range(last_step + 1):
        is_in_phrase = speech.phrase_start is not None
        if step < len(prompt):
            token = prompt[step]
        else:
            token = likeliest(speech.reading, is_in_phrase, has_image=image is not None)
            ends_turn = model.cfg.instruct and "\n" in marks.decode([token])
            if ends_turn or step == last_step:
                token = marks.end if is_in_phrase else marks.eos

        if token == marks.eos or speech.reading.length + longest_move > model.context:
            break
        if token == marks.object and not is_in_phrase:
            speech.open_phrase(is_given=marks.end in prompt[step:])
        elif token == marks.end and is_in_phrase:
            speech.close_phrase()
        elif token not in marks.added:
            speech.add_word(token)
    return {"text": marks.decode(speech.words), "phrases": speech.phrases}


# ---------------------------------------------------------------------------------------------------------------------
# Part two: benchmarks, answers, sampling and presets

TURN = "### Human: {question}\n### Assistant:"  # the prompt of a model that was trained with --instruct
LONGEST_ANSWER = 10  # tokens in VQA, unless --max_new_tokens is given
LONGEST_SPEECH = 40  # tokens in any other text
AROUND_TEXT = 16  # positions that are left for a prompt's own words and marks
DESCRIBE = "Describe the image."  # what a model that was trained with --instruct is asked for a caption
RANKS_TOLD_APART = 10  # in ARO; any worse rank counts as this one


def propose(seen: Reading, expression: str) -> Found:
    """The detector's boxes for an expression, best first. `seen` has read the image, and stays as it is."""
    style = seen.model.style
    if style.has_queries and style.no_visual:  # this model can only propose boxes before it has read the words
        return seen.fork().open_phrase("There is").only(slice(MAX_BOXES))
    opening, _ = grounded_evals.expression_forms(expression)
    return seen.fork().locate(opening)


def choose(seen: Reading, expression: str, candidates: Found) -> Found:
    """Of some boxes, the one that makes "There is <expression>" likeliest."""
    style = seen.model.style
    can_choose = style.no_visual or (style.add_box and style.use_format_v2)
    if len(candidates.boxes) == 1 or not can_choose:
        return candidates.only([0])
    _, following = grounded_evals.expression_forms(expression)
    reading = seen.fork()
    reading.open_phrase("There is")
    ranking = reading.show_next(candidates.boxes).surprise(following).argsort(stable=True)
    return candidates.only([int(ranking[0])])


def answer_refcoco(model: Grounded, item: grounded_evals.Item) -> dict[str, Any]:
    (image,) = item.open()
    expression = item.texts[0]
    seen = Reading(model, image)
    candidates = propose(seen, expression)
    answer = {"corners": choose(seen, expression, candidates).boxes[0].tolist(), "size": image.size}
    answer["detector_corners"] = candidates.boxes[0].tolist()
    if item.absent:
        answer["absent"] = item.absent
        answer["absent_is_boxed"] = bool(propose(seen, item.absent).scores[0] > 0)
    return answer


def relate(
    model: Grounded, image: Image.Image, subject: str, relation: str, box: np.ndarray | None = None
) -> tuple[Reading, Tensor]:
    """After "the <subject> is <relation>": a row for each box that may be named next, and its share of their scores.

    The subject's box is `box` (1, 4), or else the detector's best.
    """
    reading = Reading(model, image)
    detected = reading.locate(f"the {subject}").boxes[:1]
    reading.show_named(detected if box is None else box)
    found = reading.open_phrase(f" is {relation}")
    shares = F.normalize(torch.tensor(found.scores + 1e-9, dtype=torch.float32), p=1, dim=0)
    return reading.show_next(found.boxes), shares.to(reading.device)


def answer_aro(model: Grounded, item: grounded_evals.Item) -> dict[str, Any]:
    """The object's rank among all sequences of its length, with each token's probability averaged over the boxes."""
    (image,) = item.open()
    subject, relation, thing = item.texts
    rows, shares = relate(model, image, subject, relation)
    article = model.vocabulary.plain(" the")
    ids = model.vocabulary.plain(f" {thing}")
    chances_by_box = rows.feed(article + ids)[:, -len(ids) :].exp()  # (boxes, T, V)
    log_probs = (shares[:, None, None] * chances_by_box).sum(0).log().cpu().double()  # (T, V)

    own_score = 0.0
    best_scores = torch.zeros(1).double()  # of the likeliest sequences so far
    for place, token in zip(log_probs, ids):
        own_score += float(place[token])
        extended = best_scores[:, None] + place.topk(RANKS_TOLD_APART).values
        best_scores = extended.flatten().topk(RANKS_TOLD_APART).values
    return {"rank": int((best_scores > own_score).sum())}


def attribute_names(words: list[str]) -> list[str]:
    """["big", "red", "cup"] -> ["big cup", "red cup"]; a noun alone stays as it is."""
    *attributes, noun = words
    return [f"{attribute} {noun}" for attribute in attributes] or [noun]


def name_surprises(rows: Reading, names: list[str]) -> Tensor:
    """(names, boxes): how unlikely each name is after each row's box."""
    every_row = torch.arange(len(rows.h), device=rows.device)
    return torch.stack([rows.fork(every_row).surprise(f" the {name}") for name in names])


def caption_fit(model: Grounded, caption: str, image: Image.Image) -> float:
    """Minus the mean surprise at the subject's and the object's words, each after its box."""
    subject, relation, thing = [part.split() for part in caption.split("#")]
    subject_names = attribute_names(subject)
    reading = Reading(model, image)
    candidates = reading.fork().locate(f"the {subject[-1]}").boxes
    reading.open_phrase()
    subject_surprises = name_surprises(reading.show_next(candidates), subject_names)  # (names, boxes)
    best = int(subject_surprises.mean(0).argmin())
    best_name = subject_names[int(subject_surprises[:, best].argmin())]

    rows, shares = relate(model, image, best_name, " ".join(relation), candidates[best : best + 1])
    thing_surprise = shares @ name_surprises(rows, attribute_names(thing)).mean(0).float()
    return -float(subject_surprises[:, best].mean() + thing_surprise) / 2


def answer_cola(model: Grounded, item: grounded_evals.Item) -> dict[str, Any]:
    """How well each of two captions fits each of two images."""
    pair = item.open()
    fits = []
    for caption in item.texts:
        fits.append([caption_fit(model, caption, image) for image in pair])
    return {"fit": fits}


def short_answer(model: Grounded, image: Image.Image, question: str) -> str:
    cfg = model.cfg
    marks = model.vocabulary
    template = TURN if cfg.instruct else cfg.vqa_prompt
    reading = Reading(model, image)
    reading.read(marks.plain(template.replace("{question}", question)))
    (ids,) = beam_search(
        reading,
        count=1,
        size=marks.size,
        banned=marks.added,
        stop=marks.eos,
        beams=cfg.num_beams,
        max_new=cfg.max_new_tokens or LONGEST_ANSWER,
        length_penalty=cfg.length_penalty,
        min_new=1,
    )
    return marks.decode(ids).strip().split("\n")[0].lower().strip()


def answer_vqa(model: Grounded, item: grounded_evals.Item) -> dict[str, Any]:
    (image,) = item.open()
    answer = short_answer(model, image, item.texts[0])
    if answer != evals.agreed_answer(item.truth or []):  # "$5" and "50%" need their marks
        answer = answer.strip(string.punctuation + " ")
    return {"question_id": item.id, "answer": answer}


ANSWERS = {"refcoco": answer_refcoco, "vqa": answer_vqa, "aro": answer_aro, "cola": answer_cola}


def answer_if_readable(model: Grounded, benchmark: str, item: grounded_evals.Item) -> dict[str, Any] | None:
    try:
        return ANSWERS[benchmark](model, item)
    except Rejected:
        return None


def benchmark_scores(
    model: Grounded, benchmarks: list[tuple[str, list[grounded_evals.Item]]], cfg: Config, device: torch.device
) -> dict[str, float]:
    """Scores each benchmark, and leaves its answers in samples/, with a picture of some of RefCOCO's boxes."""
    scores: dict[str, float] = {}
    for name, items in benchmarks:
        if name == "vqa":
            max_new = cfg.max_new_tokens or LONGEST_ANSWER
            evals.warn_of_long_answers([item.truth for item in items], model.vocabulary, name, max_new)
        with common.evaluating(model, cfg, device):
            results = common.measure(functools.partial(answer_if_readable, model, name), items, name, device)
        answered = [item for item, result in zip(items, results) if result is not None]
        answers = [result for result in results if result is not None]
        skipped = len(items) - len(answered)
        if skipped:
            scores[f"{name}_skipped_images"] = skipped
            say(f"warning: left out {skipped} {name} entries with corrupt images")
        if not answered:
            raise UserError(f"--eval_{name}: none of its images can be read")
        scores.update(grounded_evals.BENCHMARKS[name].score(answered, answers))
        folder = files.join(cfg.out_dir, "samples")
        common.on_rank_0(functools.partial(grounded_evals.save, name, answered, answers, folder))
    return scores


def answer_request(model: Grounded, request: grounded_own.Request) -> dict[str, Any]:
    """An input's row. A phrase is located as in RefCOCO, and all else is continued as by --mode sample."""
    cfg = model.cfg
    marks = model.vocabulary
    if request.phrase:
        seen = Reading(model, request.image)
        candidates = propose(seen, request.phrase)
        found = choose(seen, request.phrase, candidates)
        found = found.only(found.scores > 0)
        phrase = {"span": [0, len(request.phrase)], "boxes": found.boxes.tolist(), "scores": found.scores.tolist()}
        detector_box = request.in_pixels(candidates.boxes[0]) if len(found.boxes) else None
        return {**request.answer(request.phrase, [phrase]), "detector_box": detector_box}
    if request.asked and not cfg.instruct:
        answer = short_answer(model, request.image, request.asked[-1]["value"])
        return request.answer(answer.strip(string.punctuation + " "))

    if request.asked:
        *earlier, question = request.asked
        history = "".join(f"### {SPEAKERS[turn['from']]}: {turn['value']}\n" for turn in earlier)
        ids = marks.plain(history + TURN.replace("{question}", question["value"]))
    elif cfg.instruct:
        ids = marks.parse_phrases(TURN.replace("{question}", request.prompt or DESCRIBE), has_image=True)
    else:
        ids = marks.parse_phrases(request.prompt, has_image=True)
    said = converse(model, request.image, ids, cfg.max_new_tokens or LONGEST_SPEECH)
    return request.answer(said["text"], said["phrases"], start=len(marks.decode(ids)) if cfg.instruct else 0)


def grounded_answerer(model: Grounded, cfg: Config, device: torch.device) -> answers.Answerer:
    """Inputs are answered one at a time, since the detector steps in at other tokens for each."""

    def answer(requests: list[grounded_own.Request]) -> list[dict[str, Any]]:
        with common.autocast(cfg.precision, device):
            return [answer_request(model, request) for request in requests]

    room = model.context - model.grid**2 - (cfg.max_new_tokens or LONGEST_SPEECH) - AROUND_TEXT
    read = grounded_own.Requests(model.vocabulary, model.vision.size, max(room, 1))
    return answers.Answerer(read, answer, cfg.eval_batch_size, model, grounded_own.INPUTS)


def sample_grounded(cfg: Config, device: torch.device) -> str:
    """Continue --prompt about one image, by default a held-out one. Prints each phrase's boxes, and draws them."""
    with blame("images"):
        shown = [images.read(url) for url in cfg.images]
    if not shown and (benchmarks := grounded_evals.open_benchmarks(cfg)):
        _, items = benchmarks[0]
        shown = items[0].open()[:1]
    if len(shown) > 1 or not (shown or cfg.prompt):
        raise UserError("--mode sample takes one of --images, a --prompt, or both")
    image = shown[0] if shown else None
    model = load_model(cfg, find_start(cfg), device)
    assert isinstance(model, Grounded)

    prompt = TURN.replace("{question}", cfg.prompt) if cfg.instruct else cfg.prompt
    ids = model.vocabulary.parse_phrases(prompt, has_image=image is not None)
    with common.evaluating(model, cfg, device):
        said = converse(model, image, ids, cfg.max_new_tokens or LONGEST_SPEECH)
    say(said["text"])
    for phrase in said["phrases"]:
        width, height = shown[0].size
        in_pixels = np.reshape(phrase["boxes"], (-1, 4)).clip(0, 1) * [width, height, width, height]
        phrase["boxes"] = in_pixels.round(1).tolist()
        start, end = phrase["span"]
        say(f"  {said['text'][start:end]}: {phrase['boxes'] or 'not found'}")
    record = {"prompt": cfg.prompt, "images": cfg.images, **said}
    common.on_rank_0(lambda: grounded_evals.save_sample(record, shown, files.join(cfg.out_dir, "samples")))
    return said["text"]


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
        vision_encoder_path=f"{grounded_demo.DEMO}/vision",
        lm_path=f"{grounded_demo.DEMO}/lm",
        head_width=32,
        joint_batch_norm=True,
        laion_shards=f"{grounded_demo.DEMO}/captions/train",
        val_laion_shards=f"{grounded_demo.DEMO}/captions/val",
        eval_refcoco=f"{grounded_demo.DEMO}/refcoco.tsv",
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
GROUNDED_PRESETS["pointing"] = dict(  # the demo, with a detector that heeds the phrase and can find nothing
    GROUNDED_PRESETS["demo"], query_words=True, absent_phrases=0.5, least_box_score=0.5, steps=2000, eval_every=1000
)
GROUNDED_PRESETS["small_pointing"] = dict(
    GROUNDED_PRESETS["small"],
    query_words=True,
    absent_phrases=0.75,
    box_prior=0.01,
    use_format_v2=False,  # every box follows its phrase, and the detector's best is final
    image_size=112,
    samples_per_row=1,
    steps=700,
    lr=1.5e-3,
    loss_multiplier_det=1.0,
    eval_every=0,
)

# ---------------------------------------------------------------------------------------------------------------------
# Main


def parse_config(argv: Sequence[str] | None = None) -> Config:
    flamingo_flags.check_streams(Config, DATA_STREAMS)
    given = flags.parse_flags(Config, {**PRESETS, **GROUNDED_PRESETS}, flamingo_flags.OLD_FLAGS, argv, __doc__)
    given = flamingo_flags.translate(given)
    arch = flamingo_flags.chosen_arch(given, default=Config.arch)
    presets = GROUNDED_PRESETS if arch == "grounded" else PRESETS
    defaults = GROUNDED_DEFAULTS if arch == "grounded" else {}
    given = flamingo_flags.for_own_files(Config, flamingo_flags.for_arch(Config, given, arch, presets), arch)
    name = f"{flags.recipe_name(__file__)}-{arch}"
    cfg = flags.resolve_config(Config, presets, given, name, beneath=lambda _: defaults)
    if cfg.freeze_lm_embeddings:  # it covers the head's rows too
        cfg.train_head_rows = False
    flamingo_flags.check_config(cfg, DATA_STREAMS)
    return cfg


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        cfg = parse_config(argv)
        demos = {demo.DEMO: demo.write_demo, grounded_demo.DEMO: grounded_demo.write_demo}
        if cfg.dry_run:
            return common.dry_run(cfg, demos, rehearsal)
        starting = common.started(
            cfg, demos, url=cfg.dist_url, backend=cfg.dist_backend, pin=not cfg.no_set_device_rank
        )
        with starting as (device, stop):
            if cfg.mode == "train":
                train(cfg, device, stop)
            elif cfg.mode == "eval":
                evaluate(cfg, device)
            elif cfg.mode == "predict":
                predict(cfg, device)
            elif cfg.mode == "export":
                export(cfg)
            elif cfg.arch == "grounded":
                sample_grounded(cfg, device)
            else:
                sample(cfg, device)


former.keep_names(__name__, "flamingo")

if __name__ == "__main__":
    main()
