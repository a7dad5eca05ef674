"""MAE: pre-train a vision transformer to fill in hidden patches, on IPUs, GPUs or a CPU. Then fine-tune or probe it.

    python train_mae_ipu.py                                                  # the demo: no network, no files
    torchrun --nproc_per_node 8 train_mae_ipu.py --preset base --data_path imagenet/
    python train_mae_ipu.py --config vit_base_pod16 --data_path imagenet/    # with the Poplar SDK

He et al. 2022, as built by Meta and by Graphcore, whose flags and files work here. This file runs on Python 3.8.
Sections: config, model, tasks, set-up, evaluation, sampling and export, an update in torch and on IPUs, the loop, main.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import shapes
    from data.batching import crops
    from data.batching.order import Order, Tally, generator
    from data.errors import UserError, blame, exit_on_user_error, first_line
    from data.formats import files, images, text, vit, weights
    from data.mae import original as mae, samples as imagesets
    from data.mae.batches import Batch, Items, Views
    from data.run import checkpoints, metrics, pictures
else:  # installed as nanorecipes
    from . import common
    from .data import shapes
    from .data.batching import crops
    from .data.batching.order import Order, Tally, generator
    from .data.errors import UserError, blame, exit_on_user_error, first_line
    from .data.formats import files, images, text, vit, weights
    from .data.mae import original as mae, samples as imagesets
    from .data.mae.batches import Batch, Items, Views
    from .data.run import checkpoints, metrics, pictures

# Shapes: B images, L patches, K visible ones, T tokens, P values in a patch, H heads, D width, Dd the decoder's width.

# ---------------------------------------------------------------------------------------------------------------------
# Config


@dataclass
class Config:
    # The run
    preset: str = ""  # defaults < preset < --config < flags
    config: str = ""  # a YAML file of flags, a preset's name, or configs.yml:NAME
    mode: Literal["train", "eval", "sample", "export"] = "train"  # what to do
    task: Literal["pretrain", "finetune", "probe"] = "pretrain"  # the probe is a linear head on a frozen encoder
    out_dir: str = ""  # folder or URL, resumed if it has a checkpoint; default: one in runs/
    init: str = ""  # starting weights: a run of ours, a file of Graphcore's or Meta's, or a ViTMAE's name or folder
    init_partial: bool = False  # let --init leave out, and list, the tensors that do not fit
    resume_from_checkpoint: str = ""  # like --init, but with the optimizer and the step
    seed: int = 0  # of the initial weights, the sample order, the crops and the masks
    offline: bool = False  # use local model files only, and keep wandb offline

    # Model. What is not given is as in --init, or as in ViT-B.
    model: str = ""  # mae_vit_base_patch16, mae_vit_large_patch16 or mae_vit_huge_patch14: sets the next seven flags
    patch_size: int = 16  # pixels on a patch's side
    width: int = 768  # of the encoder
    depth: int = 12  # its blocks
    heads: int = 12  # its attention heads
    decoder_width: int = 512  # of the decoder
    decoder_depth: int = 8  # its blocks
    decoder_heads: int = 16  # its attention heads
    input_size: int = 224  # pixels on an image's side
    norm_eps: float = 1e-6  # of every LayerNorm
    gelu_type: Literal["erf", "tanh"] = "erf"  # exact or approximate GELU
    mask_ratio: float = 0.75  # share of the patches that is hidden
    norm_pix_loss: bool = False  # predict each patch standardised by its own mean and variance
    nb_classes: int = 0  # finetune, probe: default, the class folders, or 1000
    class_names: list[str] = field(default_factory=list)  # in the order of their numbers; default: the class folders
    global_pool: bool = True  # classify the mean of the patch tokens, not the class token; off for the probe
    drop_path: float = 0.1  # finetune: chance that the last block's branches are left out

    # Data
    data_path: str = ""  # a folder with train/ and val/, each of class folders or shards; or the training data itself
    val_path: str = ""  # held-out images; default: val/ or validation/ in --data_path
    generated_data: bool = False  # random pixels instead of --data_path
    crop_scale: float = 0.2  # least share of an image's area in a training crop; finetune, probe: 0.08
    centre_crop: float | None = None  # share of the short side that evaluation sees; default: 0.875, 1 above 224 pixels
    aa: str = "rand-m9-mstd0.5-inc1"  # finetune: timm's RandAugment policy; empty for none
    reprob: float = 0.25  # finetune: chance of random erasing
    mixup: float = 0.8  # finetune: mixup's alpha; 0 for none
    cutmix: float = 1.0  # finetune: cutmix's alpha; 0 for none
    mixup_prob: float = 1.0  # finetune: chance that a pair of images is mixed
    mixup_switch_prob: float = 0.5  # finetune: chance that this is by cutmix
    smoothing: float = 0.1  # finetune: label smoothing
    max_corrupt_rate: float = 0.25  # a larger share of corrupt samples stops the run
    workers: int = 10  # loader processes for each rank; at most one for each core

    # Optimisation
    steps: int | None = None  # optimizer updates; default: from --epochs
    epochs: int = 1  # passes over the data; finetune: 100, probe: 90
    start_epoch: int = 0  # where a new run enters its schedule
    global_batch: int | None = None  # images in an update; default: batch * accumulation * replicas
    batch_size: int = 1  # images in a forward pass of one rank or replica
    gradient_accumulation_count: int | None = None  # forward passes in an update; default: 128 on IPUs, else 1
    lr: float | None = None  # peak learning rate; default: --blr * global batch / 256
    blr: float = 1e-3  # peak rate at a global batch of 256; finetune: 5e-4, probe: 0.1
    min_lr: float = 0.0  # where the cosine ends; finetune: 1e-6
    warmup_epochs: float = 40  # of linear warm-up from 0; finetune: 5, probe: 10
    warmup_steps: int | None = None  # the same in updates; default: from --warmup_epochs
    weight_decay: float = 0.05  # not on biases and norms; probe: 0
    layer_decay: float = 0.65  # finetune: each layer's rate is this share of the next one's
    clip: float = 0.0  # largest gradient norm; 0 for no limit

    # Evaluation and sampling
    eval_samples: int = 0  # at most this many held-out images; 0 for all
    eval_batch_size: int = 32  # images in a forward pass
    knn_samples: int = 5000  # pretrain: training images that vote on each held-out image's class; 0 for no k-NN
    images: list[str] = field(default_factory=list)  # --mode sample: image files; default: held-out ones

    # Logging and checkpoints
    log_every: int = 10  # updates between rows of metrics.jsonl
    log_name: str = ""  # also write what training prints to a time-stamped file of this name in the run's folder
    eval_every: int = 0  # updates between evaluations; 0 for only at the end
    save_every: int | None = None  # updates between checkpoints; default: from --saveckp_freq
    saveckp_freq: int = 10  # epochs between checkpoints
    keep_checkpoints: int = 0  # how many of the newest to keep; 0 for all
    wandb: bool = False  # log to Weights & Biases
    wandb_project: str = "torch-mae"  # its project
    wandb_entity: str = ""  # its team
    run_name: str = ""  # the run's name in wandb
    tensorboard: bool = False  # log to <out_dir>/tensorboard

    # Hardware
    device: str = "auto"  # cuda, mps or cpu, which are detected; or ipu
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto is bf16 on a GPU that has it, else fp32
    parallel: Literal["ddp", "fsdp", "hybrid"] = "ddp"  # hybrid shards within a node and replicates across nodes
    zero2: bool = False  # with fsdp or hybrid: keep parameters gathered between the forward and backward pass
    gradient_checkpointing: bool = False  # recompute each block in the backward pass, to save memory
    compile: bool = False  # torch.compile each block
    dist_url: str = "env://"  # where the ranks meet

    # IPU
    replica: int | None = None  # copies of the model in all; default: as poprun says, or one for each rank
    ipus: int = 4  # for each replica
    pipeline: list[int] = field(default_factory=list)  # encoder blocks on each IPU, then decoder blocks; default: even
    loss_scale: float = 128.0  # in fp16
    use_als: bool = False  # in fp16: let Poplar adjust the loss scale
    rts: bool = False  # shard the optimizer's state over the replicas
    memory_proportion: float = 0.15  # of each IPU, for a matrix product's temporaries
    async_type: Literal["normal", "async", "rebatch"] = "normal"  # PopTorch's loader mode
    rebatched_worker_size: int = 128  # rebatch: images that a worker builds at a time
    executable_cache: str = ""  # folder of compiled programs; default: in nanorecipes' cache
    compile_only: bool = False  # fill that cache and stop; needs no IPU
    ipu_version: int = 2  # with --compile_only: 1, 2 or 21
    ipu_model: bool = False  # run on Poplar's simulator


OLD_FLAGS = {
    **{name: common.OldFlag("out_dir") for name in ("output", "output_dir")},
    "finetune": common.OldFlag("init"),
    "eval": common.OldFlag("mode", "eval"),
    "cls_token": common.OldFlag("global_pool", False),
    "accum_iter": common.OldFlag("gradient_accumulation_count"),
    "clip_grad": common.OldFlag("clip"),
    "num_workers": common.OldFlag("workers"),
    "print_freq": common.OldFlag("log_every"),
    "log": common.OldFlag("log_name"),
    "wandb_project_name": common.OldFlag("wandb_project"),
    "wandb_run_name": common.OldFlag("run_name"),
    "half": common.OldFlag(),
    "resume": common.OldFlag(kind="bool|str"),
    "checkpoint": common.OldFlag(kind="str"),
    **common.no_effect("log_dir", "--tensorboard logs to the run's folder"),
    **common.no_effect("optimizer_step", "the learning rate is set before every update"),
    **common.no_effect("remap_so", "no custom op is needed"),
    **common.no_effect("embed_dim sequence_length", "it had none in the original"),
    **common.no_effect("world_size local_rank", "the launcher's variables say"),
    **common.no_effect("pin_mem no_pin_mem", "memory is pinned on a GPU", "bool"),
    **common.no_effect("dist_on_itp", "MPI's variables are always read", "bool"),
    **common.no_effect("dist_eval", "the ranks always share an evaluation", "bool"),
}

BASE = dict(patch_size=16, width=768, depth=12, heads=12, decoder_width=512, decoder_depth=8, decoder_heads=16)
MODELS = {
    "mae_vit_base_patch16": BASE,
    "mae_vit_large_patch16": dict(BASE, width=1024, depth=24, heads=16),
    "mae_vit_huge_patch14": dict(BASE, width=1280, depth=32, heads=16, patch_size=14),
    "mae_vit_align_patch16": dict(BASE, depth=3, decoder_depth=2),  # Graphcore's size for tests
}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "pretrain": {},
    "finetune": dict(crop_scale=0.08, epochs=100, blr=5e-4, min_lr=1e-6, warmup_epochs=5, global_pool=True),
    "probe": dict(crop_scale=0.08, epochs=90, blr=0.1, warmup_epochs=10, weight_decay=0.0, global_pool=False),
}

DEMO = files.cache_dir() / "mae-demo-1"
TINY = dict(patch_size=4, width=64, depth=3, heads=4, decoder_width=64, decoder_depth=2, decoder_heads=4)
PAPER = dict(global_batch=4096, batch_size=64, epochs=1600, blr=1.5e-4, norm_pix_loss=True)
POD = dict(BASE, device="ipu", precision="fp16", gelu_type="tanh", saveckp_freq=4, workers=64, replica=4)
POD_PRETRAIN = dict(POD, batch_size=6, epochs=1600, blr=1.5e-4, norm_pix_loss=True, loss_scale=2.0**23)
POD_PRETRAIN.update(pipeline=[3, 3, 3, 3, 2, 2, 2, 2], async_type="async", rebatched_worker_size=1032)
PRESETS: dict[str, dict[str, Any]] = {
    "demo": dict(
        TINY,
        input_size=shapes.SIZE,
        data_path=str(DEMO),
        crop_scale=1.0,
        centre_crop=1.0,
        aa="",  # it would change the colours, which are the classes
        drop_path=0.0,
        steps=1200,
        global_batch=32,
        batch_size=32,
        warmup_steps=50,
        knn_samples=1000,
        eval_batch_size=100,
        log_every=50,
        eval_every=300,
        save_every=300,
        keep_checkpoints=2,
        workers=0,
    ),
    "small": dict(  # for pictures of 28 pixels, such as Fashion-MNIST's
        TINY,
        width=96,
        depth=4,
        decoder_depth=1,
        input_size=28,
        crop_scale=0.8,
        centre_crop=1.0,
        global_batch=128,
        batch_size=128,
        warmup_steps=100,
        eval_batch_size=250,
        log_every=50,
        saveckp_freq=1,
        keep_checkpoints=2,
        workers=0,
    ),
    "base": dict(BASE, **PAPER),
    "large": dict(MODELS["mae_vit_large_patch16"], **PAPER),
    "huge": dict(MODELS["mae_vit_huge_patch14"], **PAPER),
    "base_finetune": dict(task="finetune", global_batch=1024, batch_size=32),
    "large_finetune": dict(
        task="finetune", global_batch=1024, batch_size=32, epochs=50, blr=1e-3, layer_decay=0.75, drop_path=0.2
    ),
    "huge_finetune": dict(
        task="finetune", global_batch=1024, batch_size=16, epochs=50, blr=1e-3, layer_decay=0.75, drop_path=0.3
    ),
    "base_probe": dict(task="probe", global_batch=16384, batch_size=512),
    **{
        f"{size}_probe": dict(task="probe", global_batch=16384, batch_size=512, epochs=50) for size in ("large", "huge")
    },
    "vit_base_pod16": dict(POD_PRETRAIN, gradient_accumulation_count=172, rts=True, workers=48, log_every=15),
    "vit_base_pod64": dict(POD_PRETRAIN, gradient_accumulation_count=43, replica=16),
    "vit_base_finetune": dict(
        POD,
        task="finetune",
        batch_size=8,
        gradient_accumulation_count=256,
        loss_scale=1024.0,
        pipeline=[3, 3, 3, 3],
        memory_proportion=0.12,
        async_type="rebatch",
        rebatched_worker_size=256,
    ),
}
SMALL_RUNS: dict[tuple[str, str], dict[str, Any]] = {  # what the two small presets change, by task
    ("demo", "pretrain"): dict(blr=2e-2),
    ("demo", "finetune"): dict(blr=1e-2, steps=300, eval_every=100),
    ("demo", "probe"): dict(blr=30.0, steps=300, eval_every=100),
    ("small", "pretrain"): dict(blr=4e-3, epochs=6),
    ("small", "finetune"): dict(blr=4e-3, epochs=3),
    ("small", "probe"): dict(blr=10.0, epochs=1),
}

MODEL_FLAGS = [*BASE, "input_size", "norm_eps", "gelu_type"]  # which --init brings along
TRAINING_FLAGS = {  # like those, a run cannot change them
    "pretrain": "mask_ratio norm_pix_loss".split(),
    "finetune": """nb_classes global_pool drop_path aa reprob mixup cutmix mixup_prob mixup_switch_prob
        smoothing""".split(),
    "probe": "nb_classes global_pool".split(),
}
PER_START = "resume_from_checkpoint dist_url executable_cache compile_only ipu_model replica images".split()


def read_config(name: str) -> dict[str, Any]:
    """--config: a file of flags, or a section of Graphcore's configs.yml. One in ./configs.yml beats our preset."""
    file, _, section = name.rpartition(":") if ".yml:" in name or ".yaml:" in name else (name, "", "")
    if not section and not files.exists(name):
        if files.exists("configs.yml") and name in text.read_yaml("configs.yml"):
            file, section = "configs.yml", name
        elif name in PRESETS:
            return {"preset": name}
    content = text.read_yaml(file)
    sections = [key for key, value in content.items() if isinstance(value, dict)]
    if not sections and not section:
        return content
    section = section or (sections[0] if len(sections) == 1 else "")
    if section not in sections:
        raise UserError(f"name one of the sections, as in {file}:NAME; they are {', '.join(sections)}")
    return {"device": "ipu", **content[section]}


def translate(given: dict[str, Any]) -> None:
    """The originals' flags that are more than another name for one of ours."""
    if "half" in given:
        given.setdefault("precision", "fp16" if given.pop("half") else "fp32")
    resume, name = given.pop("resume", ""), given.pop("checkpoint", "checkpoint.pth")
    if resume.lower() not in ("", *common.SWITCH_WORDS):
        given["resume_from_checkpoint"] = resume
    elif common.SWITCH_WORDS.get(resume.lower()) and files.exists(files.join(given.get("out_dir", "mae"), name)):
        given["resume_from_checkpoint"] = files.join(given.get("out_dir", "mae"), name)
    if given.get("model"):
        sizes = MODELS.get(given["model"]) or MODELS.get(f"mae_{given['model']}")
        if sizes is None:
            raise UserError(f"--model cannot be {given['model']!r}; choose from {', '.join(MODELS)}")
        given.update({**sizes, **given})
        if given["model"] not in MODELS:  # the originals' classifiers are named without the prefix
            given.setdefault("task", "probe" if given.get("global_pool") is False else "finetune")
    for flag, derived in [
        ("epochs", "steps"),
        ("warmup_epochs", "warmup_steps"),
        ("blr", "lr"),
        ("saveckp_freq", "save_every"),
        ("gradient_accumulation_count", "global_batch"),
    ]:
        if flag in given:  # it wins over a preset's or a checkpoint's value of the other
            given.setdefault(derived, None)


def parse_config(argv: Sequence[str] | None = None) -> Config:
    given = common.parse_flags(Config, PRESETS, OLD_FLAGS, argv, __doc__, read_config)
    translate(given)
    task = given.get("task") or PRESETS.get(given.get("preset", ""), {}).get("task", "pretrain")
    presets = {name: {**preset, **SMALL_RUNS.get((name, task), {})} for name, preset in PRESETS.items()}
    inputs = ["data_path", "val_path", "generated_data", "compile_only"]
    model = [*MODEL_FLAGS, *TRAINING_FLAGS["pretrain"]]
    beneath = functools.partial(implied_by_start, given, task)
    cfg = common.resolve_config(Config, presets, given, f"mae-{task}", inputs, model, PER_START, beneath)
    check_config(cfg)
    return cfg


@functools.lru_cache(1)
def read_foreign(path: str, offline: bool) -> mae.Checkpoint:
    return mae.read(path, offline)


def implied_by_start(given: dict[str, Any], task: str, has_checkpoint: bool) -> dict[str, Any]:
    """The task's defaults and, without a checkpoint of ours, the flags that another project's weights imply."""
    flag = "resume_from_checkpoint" if given.get("resume_from_checkpoint") else "init"
    if has_checkpoint or not given.get(flag):
        return TASK_DEFAULTS[task]
    with blame(flag):
        stated = read_foreign(given[flag], given.get("offline", False)).settings
    if flag == "init" and given.get("mode", "train") == "train":  # only the encoder's sizes bind a new task
        stated = {name: value for name, value in stated.items() if name not in ("task", "nb_classes", "global_pool")}
    return {**TASK_DEFAULTS[given.get("task") or stated.get("task", task)], **stated}


def visible_patches(cfg: Config) -> int:
    return int((cfg.input_size // cfg.patch_size) ** 2 * (1 - cfg.mask_ratio))  # truncated in floating point, as Meta's


def check_config(cfg: Config) -> None:
    counts = """input_size steps epochs global_batch batch_size gradient_accumulation_count eval_batch_size replica ipus
        loss_scale rebatched_worker_size""".split()
    amounts = """nb_classes mixup cutmix max_corrupt_rate workers start_epoch lr blr min_lr warmup_epochs warmup_steps
        weight_decay layer_decay clip eval_samples knn_samples log_every eval_every save_every saveckp_freq
        keep_checkpoints""".split()
    common.require_at_least(cfg, 1, *BASE, *counts)
    common.require_at_least(cfg, 0, *amounts)
    common.require_at_least(cfg, 0.01, "crop_scale", "centre_crop", "memory_proportion")
    shares = "crop_scale centre_crop drop_path reprob mixup_prob mixup_switch_prob smoothing memory_proportion"
    common.require_shares(cfg, *shares.split())
    for whole, part in [("input_size", "patch_size"), ("width", "heads"), ("decoder_width", "decoder_heads")]:
        if getattr(cfg, whole) % getattr(cfg, part):
            raise UserError(f"--{whole} {getattr(cfg, whole)} is not a multiple of --{part} {getattr(cfg, part)}")
    if cfg.width % 4 or cfg.decoder_width % 4:
        raise UserError("--width and --decoder_width must be multiples of 4, for the position table")
    if cfg.task == "pretrain" and not 0 < visible_patches(cfg) < (cfg.input_size // cfg.patch_size) ** 2:
        raise UserError(f"--mask_ratio {cfg.mask_ratio} must hide at least one patch and leave at least one")
    if cfg.mode == "train" and not (cfg.data_path or cfg.generated_data or cfg.compile_only):
        raise UserError("nothing to train on: give --data_path or --generated_data")
    if cfg.device != "ipu" and (cfg.compile_only or cfg.ipu_model):
        raise UserError("--compile_only and --ipu_model need --device ipu")
    if cfg.device == "ipu" and cfg.mode == "train":
        check_ipu_config(cfg)


# ---------------------------------------------------------------------------------------------------------------------
# Model


def position_table(grid: int, width: int) -> nn.Parameter:
    """(1, 1 + L, width): sines and cosines of each patch's column, then of its row. The class token gets zeros."""
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    places = torch.arange(grid * grid)
    angles = [place[:, None] * frequencies for place in (places % grid, places // grid)]
    table = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)
    return nn.Parameter(F.pad(table, (0, 0, 1, 0))[None].float(), requires_grad=False)


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    def __init__(self, cfg: Config, width: int, heads: int, drop_path: float = 0.0) -> None:
        super().__init__()
        self.heads, self.drop_path, self.exact_gelu = heads, drop_path, cfg.gelu_type == "erf"
        self.on_ipu = False  # PopTorch has no fused attention, and its gelu is always the approximate one
        self.norm1 = nn.LayerNorm(width, cfg.norm_eps)
        self.attn: Any = nn.ModuleDict({"qkv": linear(width, 3 * width), "proj": linear(width, width)})
        self.norm2 = nn.LayerNorm(width, cfg.norm_eps)
        self.mlp: Any = nn.ModuleDict({"fc1": linear(width, 4 * width), "fc2": linear(4 * width, width)})

    def forward(self, x: Tensor, skip: int = 0) -> Tensor:
        """(B, T, D) -> (B, T - skip, D): the first `skip` tokens are attended to, but their output is not computed."""
        normed, width = self.norm1(x), x.shape[-1]
        if skip:
            (w_q, w_kv), (b_q, b_kv) = (p.split([width, 2 * width]) for p in (self.attn.qkv.weight, self.attn.qkv.bias))
            x, parts = x[:, skip:], [F.linear(normed[:, skip:].contiguous(), w_q, b_q)]
            parts += F.linear(normed, w_kv, b_kv).chunk(2, -1)
        else:
            parts = self.attn.qkv(normed).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)  # (B, H, T, D / H)
        x = x + self.sometimes(self.attn.proj(self.attend(q, k, v).transpose(1, 2).flatten(2)))
        return x + self.sometimes(self.mlp.fc2(self.gelu(self.mlp.fc1(self.norm2(x)))))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.on_ipu:
            return ((q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v)

    def gelu(self, x: Tensor) -> Tensor:
        if self.on_ipu and self.exact_gelu:
            return x * (0.5 + 0.5 * torch.erf(x * 0.5**0.5))
        return F.gelu(x, approximate="none" if self.exact_gelu else "tanh")

    def sometimes(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return branch
        kept = torch.rand(len(branch), 1, 1, device=branch.device) >= self.drop_path
        return branch * (kept.to(branch.dtype) / max(1e-6, 1 - self.drop_path))


class PatchProjection(nn.Module):
    """A convolution with a stride of its size, as checkpoints store it, applied to the wanted patches only."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, size, size)
        nn.init.xavier_uniform_(self.proj.weight.view(width, -1))

    def forward(self, patches: Tensor) -> Tensor:
        weight = self.proj.weight.permute(0, 2, 3, 1).flatten(1)  # (D, P), channel fastest
        return F.linear(patches.to(weight.dtype), weight, self.proj.bias)


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, cfg: Config, drop_path: float = 0.0) -> None:
        super().__init__()
        self.patch, self.grid = cfg.patch_size, cfg.input_size // cfg.patch_size
        for name, values in [("mean", crops.MEAN), ("std", crops.STD)]:
            self.register_buffer(name, 255 * torch.tensor(values).repeat(self.patch**2), persistent=False)  # (P,)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, cfg.width))
        self.pos_embed = position_table(self.grid, cfg.width)
        self.patch_embed = PatchProjection(self.patch, cfg.width)
        rates = np.linspace(0, drop_path, cfg.depth).tolist()
        self.blocks = nn.ModuleList(Block(cfg, cfg.width, cfg.heads, rate) for rate in rates)

    def all_blocks(self) -> list[Block]:
        return [module for module in self.modules() if isinstance(module, Block)]

    def patches(self, pixels: Tensor) -> Tensor:
        """uint8 (B, size, size, 3) -> normalised (B, L, P)."""
        x = pixels.float().reshape(-1, self.grid, self.patch, self.grid, 3 * self.patch).transpose(2, 3)
        return (x.reshape(len(pixels), self.grid**2, -1) - self.mean) / self.std

    def encode(self, patches: Tensor, positions: Tensor) -> Tensor:
        x = self.patch_embed(patches) + positions
        x = torch.cat([(self.cls_token + self.pos_embed[:, :1]).expand(len(x), -1, -1), x], 1)
        for block in self.blocks:
            x = block(x)
        return x  # (B, 1 + patches, D), before the final norm


# ---------------------------------------------------------------------------------------------------------------------
# Tasks: each model maps a batch to its mean loss


def rows(table: Tensor, numbers: Tensor) -> Tensor:
    """table[numbers], as one look-up of whole rows: an IPU turns a batched gather into one for every value."""
    return table.index_select(0, numbers.flatten()).reshape(*numbers.shape, -1)


class MaskedAutoencoder(Encoder):
    """Attention does not care about the order of its tokens, so they stay shuffled: class, visible, hidden."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.visible, self.norm_pix_loss, width = visible_patches(cfg), cfg.norm_pix_loss, cfg.decoder_width
        self.norm = nn.LayerNorm(cfg.width, cfg.norm_eps)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.decoder_pos_embed = position_table(self.grid, width)
        self.decoder_embed = linear(cfg.width, width)
        self.decoder_blocks = nn.ModuleList(Block(cfg, width, cfg.decoder_heads) for _ in range(cfg.decoder_depth))
        self.decoder_norm = nn.LayerNorm(width, cfg.norm_eps)
        self.decoder_pred = linear(width, 3 * self.patch**2)

    def split(self, pixels: Tensor, shuffle: Tensor) -> tuple[Tensor, Tensor]:
        """The visible patches (B, K, P) and the hidden ones (B, L - K, P)."""
        first = torch.arange(len(pixels), device=pixels.device)[:, None] * shuffle.shape[1]
        patches = rows(self.patches(pixels).flatten(0, 1), first + shuffle)
        return patches[:, : self.visible], patches[:, self.visible :]

    def predict(self, visible: Tensor, shuffle: Tensor) -> Tensor:
        positions = rows(self.decoder_pos_embed[0], 1 + shuffle)  # (B, L, Dd)
        x = self.encode(visible, rows(self.pos_embed[0], 1 + shuffle[:, : self.visible]))
        x = self.decoder_embed(self.norm(x))  # (B, 1 + K, Dd)
        seen, hidden = x[:, 1:] + positions[:, : self.visible], self.mask_token + positions[:, self.visible :]
        x = torch.cat([x[:, :1] + self.decoder_pos_embed[:, :1], seen, hidden], 1)
        for block in self.decoder_blocks:
            x = block(x, 1 + self.visible if block is self.decoder_blocks[-1] else 0)
        return self.decoder_pred(self.decoder_norm(x)).float()  # (B, L - K, P)

    def scale(self, patches: Tensor) -> tuple[Any, Any]:
        """What is taken out of a patch to make it a target: a mean and a standard deviation."""
        if not self.norm_pix_loss:
            return 0.0, 1.0
        return patches.mean(-1, keepdim=True), (patches.var(-1, keepdim=True) + 1e-6).sqrt()

    def target(self, patches: Tensor) -> Tensor:
        mean, deviation = self.scale(patches)
        return (patches - mean) / deviation if self.norm_pix_loss else patches

    def forward(self, pixels: Tensor, shuffle: Tensor) -> Tensor:
        visible, hidden = self.split(pixels, shuffle)
        return (self.predict(visible, shuffle) - self.target(hidden)).pow(2).mean()

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        """For each image: the loss, and that of filling every hidden patch with the mean of the visible ones."""
        visible, hidden = self.split(batch.images, batch.given)
        guesses = {"loss": self.predict(visible, batch.given), "loss_mean_patch": self.target(visible).mean(1, True)}
        return {name: (guess - self.target(hidden)).pow(2).mean((1, 2)) for name, guess in guesses.items()}

    def features(self, pixels: Tensor) -> Tensor:
        return self.norm(self.encode(self.patches(pixels), self.pos_embed[:, 1:]))[:, 1:].mean(1)


class Classifier(Encoder):
    """For fine-tuning, or with a frozen encoder and a standardised input to its head, for the linear probe."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg, cfg.drop_path if cfg.task == "finetune" else 0.0)
        self.global_pool = cfg.global_pool
        self.add_module("fc_norm" if cfg.global_pool else "norm", nn.LayerNorm(cfg.width, cfg.norm_eps))
        self.requires_grad_(cfg.task == "finetune")  # which trains the position table too
        head = linear(cfg.width, cfg.nb_classes)
        nn.init.normal_(head.weight, std=2e-5 if cfg.task == "finetune" else 0.01)
        standardise = nn.BatchNorm1d(cfg.width, 1e-6, affine=False)
        self.head = head if cfg.task == "finetune" else nn.Sequential(standardise, head)

    def logits(self, pixels: Tensor) -> Tensor:
        x = self.encode(self.patches(pixels), self.pos_embed[:, 1:])
        norm: Any = self.fc_norm if self.global_pool else self.norm
        return self.head(norm(x[:, 1:].mean(1) if self.global_pool else x[:, 0])).float()

    def forward(self, pixels: Tensor, targets: Tensor) -> Tensor:
        return -(targets * self.logits(pixels).log_softmax(-1)).sum(-1).mean()

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.logits(batch.images)
        hits = logits.topk(min(5, logits.shape[1])).indices == batch.labels[:, None]
        return {
            "loss": F.cross_entropy(logits, batch.labels, reduction="none"),
            "top1": hits[:, 0],
            "top5": hits.any(1),
        }


class LARS(torch.optim.Optimizer):
    """Momentum SGD in which a matrix's gradient is scaled to a fixed share of that matrix's norm (You et al. 2017)."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in group["params"]:
                grad = p.grad + group["weight_decay"] * p
                if p.ndim > 1:
                    grad *= torch.where(p.norm() * grad.norm() > 0, 0.001 * p.norm() / grad.norm(), 1.0)
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                p.sub_(momentum.mul_(0.9).add_(grad), alpha=group["lr"])


def parameter_groups(model: nn.Module, cfg: Config) -> list[dict[str, Any]]:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, p in model.named_parameters():
        decays, scale = p.ndim > 1, 1.0  # pre-training decays the class and mask tokens too
        if cfg.task == "finetune":
            decays = decays and name not in ("cls_token", "pos_embed")
            layer = int(name.split(".")[1]) + 1 if name.startswith("blocks.") else cfg.depth + 1
            layer = 0 if name.startswith(("cls_token", "pos_embed", "patch_embed")) else layer
            scale = cfg.layer_decay ** (cfg.depth + 1 - layer)
        if p.requires_grad:
            groups.setdefault((scale, cfg.weight_decay * decays), []).append(p)
    return [{"params": ps, "lr_scale": scale, "weight_decay": decay} for (scale, decay), ps in groups.items()]


BETAS = {"pretrain": (0.9, 0.95), "finetune": (0.9, 0.999)}


def make_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    if cfg.task == "probe":
        return LARS(parameter_groups(model, cfg))
    fused = torch.__version__ >= "2.4" or None
    return torch.optim.AdamW(parameter_groups(model, cfg), lr=0.0, betas=BETAS[cfg.task], eps=1e-8, fused=fused)


# ---------------------------------------------------------------------------------------------------------------------
# Set-up


def write_demo() -> None:
    common.say(f"writing the demo's files to {DEMO}")
    with files.create_folder(DEMO) as folder:
        shapes.write_classes(folder)


class Start(NamedTuple):
    """Where the weights come from: a checkpoint of ours (`meta`), another project's (`theirs`), or nowhere."""

    path: str = ""
    resume: bool = False
    meta: dict[str, Any] | None = None
    theirs: mae.Checkpoint | None = None


def find_start(cfg: Config) -> Start:
    for flag in ("out_dir", "resume_from_checkpoint", "init"):
        path = getattr(cfg, flag)
        with blame(flag):
            ours = common.find_checkpoint(path) if path else None
            if ours:
                return Start(ours[0], flag != "init", meta=ours[1])
            if path and flag != "out_dir":
                return Start(path, flag != "init", theirs=read_foreign(path, cfg.offline))
    if cfg.mode != "train":
        raise UserError(f"--mode {cfg.mode} needs weights, and {cfg.out_dir} has none; give --out_dir or --init")
    return Start()


def build_model(cfg: Config, start: Start) -> Any:
    """The task's model with its starting weights, on the CPU."""
    torch.manual_seed(cfg.seed)
    model = MaskedAutoencoder(cfg) if cfg.task == "pretrain" else Classifier(cfg)
    if not start.path:
        return model
    state = dict(start.theirs.weights if start.theirs else checkpoints.read(start.path, "model"))
    own, partial = model.state_dict(), cfg.init_partial and not start.resume
    if start.meta and not partial:  # the shapes of the tensors do not show these
        common.require_same(start.path, start.meta, {"heads": cfg.heads})
    required = set(own)
    is_pretrained = not any(name.startswith("head.") for name in state)
    if cfg.task != "pretrain" and cfg.mode == "train" and not start.resume and is_pretrained:
        unused = ("decoder_", "mask_token", "norm.") if cfg.global_pool else ("decoder_", "mask_token")
        state = {name: tensor for name, tensor in state.items() if not name.startswith(unused)}
        required = {name for name in own if not name.startswith(("head.", "fc_norm."))}
    for name in {"pos_embed", "decoder_pos_embed"} & set(state) & set(own):
        if state[name].shape != own[name].shape and state[name].shape[2:] == own[name].shape[2:]:  # another image size
            state[name] = own[name] if cfg.task == "pretrain" else vit.resize_positions(state[name], model.grid)
    common.load_weights(model, state, required, start.path, partial)
    read_foreign.cache_clear()
    return model


class Data(NamedTuple):
    """The training images, the same without augmentation, and the held-out images. Any may be missing."""

    training: Any = None
    plain: Any = None
    held_out: Any = None


def open_images(cfg: Config, flag: str, path: str) -> Any:
    with blame(flag):
        if imagesets.is_sharded(path):
            source: Any = imagesets.Sharded(path, progress=common.rank() == 0)
        else:  # listed once, not by every rank
            source = common.on_rank_0(lambda: imagesets.Folder(path, cfg.class_names))
        if cfg.task != "pretrain" and not source.has_labels:
            raise UserError(f"--{flag}: --task {cfg.task} needs classes: folders of images, or .cls members in shards")
    cfg.class_names = cfg.class_names or source.classes
    return source


def open_data(cfg: Config, training: bool) -> Data:
    """Fills in the classes."""
    sources = {}
    with blame("data_path"):
        train_path, val_path = imagesets.splits(cfg.data_path) if cfg.data_path else ("", "")
    if cfg.generated_data or cfg.compile_only and not train_path:
        sources["generated_data"], val_path = imagesets.Generated(cfg.nb_classes or 1000), ""
    elif train_path and (training or not (cfg.val_path or val_path)):
        sources["data_path"] = open_images(cfg, "data_path", train_path)
    val_flag = "val_path" if cfg.val_path else "data_path"
    held_out = open_images(cfg, val_flag, cfg.val_path or val_path) if cfg.val_path or val_path else None
    cfg.nb_classes = cfg.nb_classes or len(cfg.class_names) or 1000

    def views(source: Any, flag: str, training: bool) -> Views:
        order = Order(source.counts, cfg.seed if training else 0)
        made = Views(source, flag, order, training, cfg.input_size, least_area=cfg.crop_scale)
        made.centre_share = centre_share(cfg)
        if cfg.task == "pretrain":
            made.patches = (cfg.input_size // cfg.patch_size) ** 2
        else:
            made.classes = cfg.nb_classes
        if cfg.task == "finetune" and training:
            made.policy, made.erase, made.smoothing = cfg.aa, cfg.reprob, cfg.smoothing
            chances = {"prob": cfg.mixup_prob, "switch_prob": cfg.mixup_switch_prob}
            if cfg.mixup or cfg.cutmix:
                made.mixup = dict(chances, mixup_alpha=cfg.mixup, cutmix_alpha=cfg.cutmix)
            with blame("aa"):
                crops.check_policy(cfg.aa)
        return made

    both = [views(source, flag, augment) for flag, source in sources.items() for augment in (True, False)]
    return Data(*both)._replace(held_out=held_out and views(held_out, val_flag, False))


def centre_share(cfg: Config) -> float:
    return cfg.centre_crop or (0.875 if cfg.input_size <= 224 else 1.0)


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation

NEIGHBOURS, VOTE_TEMPERATURE = 20, 0.07  # as in Wu et al. 2018


def measure(views: Views, limit: int, work: Any, cfg: Config, device: torch.device) -> tuple[dict[str, Tensor], Tally]:
    """work(batch), which is a dict of values for each image, over a set of images. Every rank gets all of them."""
    mine = common.my_batches(range(views.order.total)[: limit or None], cfg.eval_batch_size)
    results, seen = [], Tally()
    with common.prefetch(views, mine, cfg.workers, device) as loader:
        for positions, batch in zip(mine, common.track(loader, "evaluating", len(mine))):
            seen.add(batch.tally)
            if len(batch.images):
                values = {**work(batch), "labels": batch.labels}
                results.append((positions[0], {name: value.float().cpu().numpy() for name, value in values.items()}))
    ordered = [values for _, values in sorted(common.gather(results), key=lambda result: result[0])]
    if not ordered:
        raise UserError(f"--{views.flag}: no held-out image can be read")
    joined = {name: torch.from_numpy(np.concatenate([values[name] for values in ordered])) for name in ordered[0]}
    return joined, functools.reduce(Tally.add, common.gather([seen]), Tally())


def knn_accuracy(known: dict[str, Tensor], asked: dict[str, Tensor]) -> float:
    """Each asked image takes the class of the known ones with the most similar features, standardised."""
    deviation, mean = torch.std_mean(known["features"], 0, unbiased=False)
    bank, queries = (F.normalize((images["features"] - mean) / (deviation + 1e-6)) for images in (known, asked))
    labels, guesses = known["labels"].long(), []
    for chunk in queries.split(1024):
        similarity, nearest = (chunk @ bank.T).topk(min(NEIGHBOURS, len(bank)))
        votes = torch.zeros(len(chunk), int(labels.max()) + 1)
        guesses.append(votes.scatter_add_(1, labels[nearest], (similarity / VOTE_TEMPERATURE).exp()).argmax(1))
    return float((torch.cat(guesses) == asked["labels"]).double().mean())


def held_out_scores(model: Any, data: Data, cfg: Config, device: torch.device) -> dict[str, float]:
    """The loss, with accuracy for a classifier and k-NN accuracy in pre-training. Masks are the same every time."""
    if not data.held_out:
        return {}
    has_labels = data.held_out.source.has_labels and data.plain and data.plain.source.has_labels
    with_knn = cfg.task == "pretrain" and cfg.knn_samples and has_labels and data.held_out is not data.plain

    def features(batch: Batch) -> dict[str, Tensor]:
        return {"features": model.features(batch.images)} if with_knn else {}

    with common.evaluating(model, cfg, device):
        values, seen = measure(
            data.held_out, cfg.eval_samples, lambda b: {**model.scores(b), **features(b)}, cfg, device
        )
        known = measure(data.plain, cfg.knn_samples, features, cfg, device)[0] if with_knn else None
    scores = {name: float(v.double().mean()) for name, v in values.items() if name not in ("features", "labels")}
    if known:
        scores["knn_top1"] = knn_accuracy(known, values)
    if known or cfg.task != "pretrain":
        scores["top1_chance"] = float(values["labels"].long().bincount().max()) / len(values["labels"])
    for note in seen.notes:
        common.say(f"warning: left out a corrupt held-out image ({note})")
    return {**scores, **seen.counts}


def evaluate(cfg: Config, device: torch.device) -> dict[str, float]:
    data = open_data(cfg, training=cfg.task == "pretrain" and cfg.knn_samples > 0)
    if not data.held_out:
        if not data.plain or cfg.generated_data and not cfg.eval_samples:
            raise UserError("nothing to evaluate: give --val_path or --data_path")
        common.say("no held-out data was given: evaluating on the training images")
        data = data._replace(held_out=data.plain)
    start = find_start(cfg)
    model = build_model(cfg, start).to(device)
    common.say(f"weights: {start.path}")
    scores = {**({"step": start.meta["step"]} if start.meta else {}), **held_out_scores(model, data, cfg, device)}
    common.report(cfg.out_dir, scores)
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# Sampling and export


def reconstructions(model: MaskedAutoencoder, pixels: Tensor, cfg: Config) -> list[tuple[Tensor, str]]:
    """Each image as it is, as the model sees it, and with its hidden patches filled in."""
    orders = np.stack([generator(cfg.seed, i).permutation(model.grid**2) for i in range(len(pixels))])
    shuffle = torch.from_numpy(orders).to(pixels.device)
    visible, hidden = model.split(pixels, shuffle)
    mean, deviation = model.scale(hidden)

    def picture(filling: Tensor) -> Tensor:
        patches = torch.cat([visible, filling], 1).take_along_dim(shuffle.argsort()[..., None], 1)
        patches = (patches * model.std + model.mean).reshape(-1, model.grid, model.grid, model.patch, 3 * model.patch)
        return patches.transpose(2, 3).reshape(pixels.shape).round().clamp(0, 255).byte()

    label = "filled in, given each patch's true mean and variance" if cfg.norm_pix_loss else "filled in"
    masked, filled = picture(torch.zeros_like(hidden)), picture(model.predict(visible, shuffle) * deviation + mean)
    return [cell for trio in zip(pixels, masked, filled) for cell in zip(trio, ("original", "masked", label))]


def predictions(model: Classifier, pixels: Tensor, cfg: Config) -> list[tuple[Tensor, str]]:
    chances, numbers = model.logits(pixels).softmax(-1).max(-1)
    names = [cfg.class_names[n] if n < len(cfg.class_names) else f"class {n}" for n in numbers.tolist()]
    return [(image, f"{name} ({chance:.0%})") for image, name, chance in zip(pixels, names, chances.tolist())]


def draw(model: Any, pixels: Tensor, cfg: Config, device: torch.device) -> list[str]:
    """Write the task's picture to samples/, and return its labels."""
    name, show = ("reconstructions", reconstructions) if cfg.task == "pretrain" else ("predictions", predictions)
    with common.evaluating(model, cfg, device):
        cells = [(Image.fromarray(cell.cpu().numpy()), label) for cell, label in show(model, pixels.to(device), cfg)]  # type: ignore[operator]
    url = files.join(cfg.out_dir, "samples", f"{name}.png")
    common.on_rank_0(lambda: files.write_bytes(url, pictures.sheet(cells)))
    common.say(f"wrote {url}")
    return [label for _, label in cells]


def some_images(data: Data) -> Tensor:
    views = data.held_out or data.plain
    pixels: Any = views(range(min(100, views.order.total))).images[:6] if views else []
    if not len(pixels):
        raise UserError("nothing to draw: give --images")
    return pixels


def sample(cfg: Config, device: torch.device) -> None:
    with blame("images"):
        given = [crops.centre_crop(images.read(url), cfg.input_size, centre_share(cfg)) for url in cfg.images]
    pixels = torch.from_numpy(np.stack(given)) if given else some_images(open_data(cfg, training=False))
    labels = draw(build_model(cfg, find_start(cfg)).to(device), pixels, cfg, device)
    if cfg.task != "pretrain":
        common.say("\n".join(f"{url}: {label}" for url, label in zip(cfg.images or itertools.count(1), labels)))


def export(cfg: Config) -> None:
    """Write export/ for transformers' ViTMAEForPreTraining; a classifier goes there in Meta's and timm's layout."""
    state, folder = build_model(cfg, find_start(cfg)).state_dict(), files.join(cfg.out_dir, "export")
    if cfg.task == "pretrain":
        common.on_rank_0(lambda: mae.write_transformers(folder, state, vars(cfg)))
    else:
        common.on_rank_0(lambda: weights.write(files.join(folder, "checkpoint.pth"), {"model": state}))
    common.say(f"wrote {folder}")


# ---------------------------------------------------------------------------------------------------------------------
# One update in torch


class TorchSteps:
    """DDP or FSDP. Like IpuSteps, it offers `open`, `next_batch`, `update` and `fetch` to the loop."""

    def __init__(self, cfg: Config, model: Encoder, plan: Plan, device: torch.device) -> None:
        if cfg.task == "probe" and cfg.parallel != "ddp":
            common.say(f"--parallel {cfg.parallel} has no effect: the probe trains one small layer")
            cfg.parallel = "ddp"
        self.cfg, self.model, self.plan, self.device = cfg, model, plan, device
        self.parallel = common.parallelize(model, model.all_blocks(), cfg, device)
        self.optimizer = make_optimizer(model, cfg)

    def load_optimizer(self, state: Iterator[tuple[str, Tensor]]) -> None:
        common.load_optimizer(self.optimizer, self.model, state)

    @contextmanager
    def open(self, views: Views, progress: common.Progress) -> Iterator[None]:
        plan, parts, position = self.plan, self.plan.accumulation, progress.positions["train"]
        starts = range(position, position + (plan.steps - progress.step) * plan.size, plan.size)
        requests = (common.my_share(start, plan.size, part, parts) for start in starts for part in range(parts))
        with common.prefetch(views, requests, self.cfg.workers, self.device) as self.loader:
            yield

    def next_batch(self) -> tuple[Any, list[Tally]]:
        micro_batches = [next(self.loader) for _ in range(self.plan.accumulation)]
        return micro_batches, [batch.tally for batch in micro_batches]

    def update(
        self, batch: Any, tallies: list[Tally], lr: float, progress: common.Progress, stop: Any
    ) -> dict[str, float]:
        cfg, total = self.cfg, torch.zeros((), device=self.device)
        common.seed_step(cfg.seed, progress.step)
        for micro in batch:
            with common.sync_gradients(self.parallel, last=micro is batch[-1]):
                with common.autocast(cfg.precision, self.device):
                    loss = self.parallel(micro.images, micro.given) * (len(micro.images) / self.plan.size)
                (loss * progress.loss_scale(cfg.precision) * common.world_size()).backward()  # ranks are averaged
            total += loss.detach()
        return common.update(
            self.optimizer, progress, {"loss": total}, tallies, lr=lr, clip=cfg.clip, precision=cfg.precision, stop=stop
        )

    def fetch(self) -> Any:
        """Bring the model up to date for evaluating or saving, and return what is to be saved of the optimizer."""
        return self.optimizer


# ---------------------------------------------------------------------------------------------------------------------
# One update on IPUs


def import_poptorch() -> Any:
    try:
        import poptorch
    except (ImportError, AssertionError) as error:  # the latter under another torch than the SDK's
        raise UserError(
            "--device ipu needs PopTorch: get the Poplar SDK from downloads.graphcore.ai, source its `enable` script "
            f"and pip install its poptorch wheel ({first_line(error)})"
        ) from None
    return poptorch


def join_poprun(cfg: Config) -> bool:
    """Under poprun, take the number of replicas from it. Its instances are our ranks."""
    try:
        import popdist
    except ImportError:
        popdist = None
    if not (popdist and popdist.isPopdistEnvSet()):
        if common.world_size() > 1:
            raise UserError("with --device ipu start one process, or several through poprun; --replica sets the copies")
        return False
    popdist.init()
    if (popdist.getInstanceIndex(), popdist.getNumInstances()) != (common.rank(), common.world_size()):
        raise UserError("poprun's instances are not the ranks that the environment names; unset RANK and WORLD_SIZE")
    cfg.replica = popdist.getNumTotalReplicas()
    return True


def stages(cfg: Config) -> list[tuple[str, int]]:
    """The pipeline: the module that begins each stage, and its IPU. Encoder and decoder both run through all IPUs."""
    stacks = [("patch_embed", "blocks", cfg.depth), ("decoder_embed", "decoder_blocks", cfg.decoder_depth)]
    stacks = stacks if cfg.task == "pretrain" else stacks[:1]
    even = [len(share) for _, _, depth in stacks for share in np.array_split(range(depth), cfg.ipus)]
    counts = cfg.pipeline or even
    shares = [counts[i * cfg.ipus : (i + 1) * cfg.ipus] for i in range(len(stacks))]
    if len(counts) != len(even) or min(counts) < 0 or [sum(share) for share in shares] != [s[2] for s in stacks]:
        raise UserError(f"--pipeline must spread the blocks over --ipus {cfg.ipus}, as in {' '.join(map(str, even))}")
    places = []
    for (entrance, blocks, _), share in zip(stacks, shares):
        ipus = [ipu for ipu, count in enumerate(share) for _ in range(count)]
        places += [(entrance, 0), *((f"{blocks}.{i}", ipu) for i, ipu in enumerate(ipus))]
    return [next(run) for _, run in itertools.groupby(places, lambda place: place[1])]


def check_ipu_config(cfg: Config) -> None:
    for refused, reason in [
        (cfg.task == "probe", "--task probe uses LARS, which PopTorch lacks; give --device cpu or cuda"),
        (cfg.precision == "bf16", "an IPU has no bf16; give --half or --precision fp32"),
        (cfg.compile_only and cfg.ipu_model, "--compile_only cannot be combined with --ipu_model"),
        (cfg.ipu_version not in (1, 2, 21), "--ipu_version must be 1, 2 or 21"),
    ]:
        if refused:
            raise UserError(reason)
    for flag in ("parallel", "compile", "gradient_checkpointing"):
        if getattr(cfg, flag) != getattr(Config, flag):
            common.say(f"--{flag} has no effect on IPUs, which compile, and recompute within a pipeline, anyway")
    import_poptorch()


def ipu_options(cfg: Config, accumulation: int, under_poprun: bool) -> Any:
    poptorch, needed = import_poptorch(), 2 * len(stages(cfg)) - 1
    if accumulation < needed:
        raise UserError(
            f"this pipeline needs {needed} micro-batches in an update, not {accumulation}; "
            "raise --gradient_accumulation_count or --global_batch, or lower --batch_size or --ipus"
        )
    if under_poprun:
        import popdist.poptorch

        options = popdist.poptorch.Options(ipus_per_replica=cfg.ipus)
    else:
        options = poptorch.Options()
        options.replicationFactor(cfg.replica)
    options.randomSeed(cfg.seed)
    options.autoRoundNumIPUs(True)
    options.outputMode(poptorch.OutputMode.Sum)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.setAvailableMemoryProportion({f"IPU{ipu}": cfg.memory_proportion for ipu in range(cfg.ipus)})
    options.Training.gradientAccumulation(accumulation)
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(poptorch.MeanReductionStrategy.Running)
    if cfg.precision == "fp16":
        options.Precision.enableStochasticRounding(True)
        options.Precision.setPartialsType(torch.half)
        options.Training.setAutomaticLossScaling(cfg.use_als)
    if cfg.rts:
        sharded = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
        options.TensorLocations.setOptimizerLocation(sharded.minElementsForReplicatedTensorSharding(cfg.replica))
    with suppress(ImportError):  # Graphcore's hints for scheduling the reductions; they change no result
        import popart

        overlap = int(popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized)
        options._Popart.set("accumulateOuterFragmentSettings.schedule", overlap)
        options._Popart.set("replicatedCollectivesSettings.prepareScheduleForMergingCollectives", True)
        options._Popart.set("replicatedCollectivesSettings.mergeAllReduceCollectives", True)
    if cfg.ipu_model:
        options.useIpuModel(True)
    else:
        cache = cfg.executable_cache or os.environ.get("POPTORCH_CACHE_DIR") or str(files.cache_dir() / "poptorch")
        options.enableExecutableCaching(cache)
    if cfg.compile_only:
        options.useOfflineIpuTarget(cfg.ipu_version)
    return options


class WithMarkedLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor, given: Tensor) -> Tensor:
        return import_poptorch().identity_loss(self.model(pixels, given), "none")


class IpuSteps:
    """PopTorch runs a whole update in one call, on a copy of the model. The host's copy serves to evaluate and save."""

    def __init__(self, cfg: Config, model: Encoder, plan: Plan, options: Any) -> None:
        self.cfg, self.model, self.plan, self.options = cfg, model, plan, options
        self.poptorch, self.copy = import_poptorch(), copy.deepcopy(model)
        self.saved_rng: Tensor | None = None
        dtype = common.DTYPES[cfg.precision]
        for p in self.copy.parameters():  # not the buffers: images are normalised in float32
            p.data = p.data.to(dtype)
        for block in self.copy.all_blocks():
            block.on_ipu = True
        for name, ipu in stages(cfg):
            self.poptorch.BeginBlock(self.copy.get_submodule(name), name, ipu)
        groups = parameter_groups(self.copy, cfg)
        self.lr_scales = [group.pop("lr_scale") for group in groups]
        self.optimizer = self.poptorch.optim.AdamW(
            groups,
            lr=1.0,  # naming it here keeps it variable
            betas=BETAS[cfg.task],
            eps=1e-8,
            weight_decay=cfg.weight_decay,
            loss_scaling=cfg.loss_scale if cfg.precision == "fp16" else 1.0,
            accum_type=dtype,
            first_order_momentum_accum_type=torch.float32,
            second_order_momentum_accum_type=torch.float32,
            max_grad_norm=cfg.clip or None,
        )

    def load_optimizer(self, state: Iterator[tuple[str, Tensor]]) -> None:
        parts: dict[str, dict[str, Tensor]] = {"ipu_state": {}, "ipu_param": {}, "rng_state": {}}
        for key, tensor in state:
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        self.saved_rng = parts.pop("rng_state").get(str(common.rank()))
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), **parts})

    def compile(self, views: Views) -> None:
        self.executor = self.poptorch.trainingModel(WithMarkedLoss(self.copy).train(), self.options, self.optimizer)
        common.say("compiling for the IPUs, or loading from the cache")
        self.executor.compile(*views.blank(self.plan.size // common.world_size())[:2])
        if self.saved_rng is not None and not self.cfg.compile_only:
            self.executor.rng_state = self.saved_rng.numpy().view(np.uint64).tolist()

    @contextmanager
    def open(self, views: Views, progress: common.Progress) -> Iterator[None]:
        cfg, modes, plan = self.cfg, self.poptorch.DataLoaderMode, self.plan
        first = common.my_share(progress.positions["train"], plan.size, 0, 1)
        self.items = Items(views, first, plan.size, max(1, plan.steps - progress.step))
        self.compile(views)
        loader = self.poptorch.DataLoader(
            self.options,
            self.items,
            cfg.batch_size,
            num_workers=min(cfg.workers, os.cpu_count() or 1),
            auto_distributed_partitioning=False,  # the items are this instance's already, in their order
            mode={"normal": modes.Sync, "async": modes.Async, "rebatch": modes.AsyncRebatched}[cfg.async_type],
            async_options=None if cfg.async_type == "normal" else {"load_indefinitely": False},
            rebatched_worker_size=min(cfg.rebatched_worker_size, len(first)) if cfg.async_type == "rebatch" else None,
            worker_init_fn=common.ignore_stop_signals,
        )
        try:
            self.loader = enumerate(loader)
            yield
        finally:
            loader.terminate()
            self.executor.destroy()

    def next_batch(self) -> tuple[Any, list[Tally]]:
        number, tensors = next(self.loader)
        pixels, given, tally = self.items.complete(number, *tensors)
        return (pixels, given), [tally]

    def update(
        self, batch: Any, tallies: list[Tally], lr: float, progress: common.Progress, stop: Any
    ) -> dict[str, float]:
        for group, scale in zip(self.optimizer.param_groups, self.lr_scales):
            group["lr"] = lr * scale
        self.executor.setOptimizer(self.optimizer)
        sums = self.executor(*batch)  # of the micro-batches' losses, for each of this process's replicas
        (loss,) = common.agree(progress, sums.float().sum()[None] * self.cfg.batch_size / self.plan.size, tallies, stop)
        progress.step += 1
        if not math.isfinite(loss):  # the weights have been updated already, so there is no skipping
            raise UserError(
                f"the loss of update {progress.step} is {loss}; checkpoints are kept. Try a lower --loss_scale"
            )
        return {"loss": loss, "lr": lr}

    def fetch(self) -> Any:
        self.executor.copyWeightsToHost()
        self.model.load_state_dict({n: p for n, p in self.copy.named_parameters() if p.requires_grad}, strict=False)
        state = self.optimizer.state_dict()
        generators = common.gather([np.array(self.executor.rng_state, np.uint64).view(np.int64)])
        return {
            **{f"{part}/{name}": tensor for part in ("ipu_state", "ipu_param") for name, tensor in state[part].items()},
            **{f"rng_state/{rank}": torch.from_numpy(words) for rank, words in enumerate(generators)},
        }


# ---------------------------------------------------------------------------------------------------------------------
# The loop


class Plan:
    """The size of an update, the length of the run and its learning rates. Fills in the flags left open."""

    def __init__(self, cfg: Config, image_count: int) -> None:
        cfg.replica = cfg.replica or common.world_size()
        passes = cfg.gradient_accumulation_count or (128 if cfg.device == "ipu" else 1)
        self.size = cfg.global_batch = cfg.global_batch or cfg.batch_size * passes * cfg.replica
        self.accumulation = common.accumulation(self.size, cfg.batch_size)
        if cfg.device == "ipu":  # every micro-batch has the same shape
            self.accumulation, rest = divmod(self.size, cfg.batch_size * cfg.replica)
            if rest:
                raise UserError(
                    f"--global_batch {self.size} is no multiple of --batch_size times {cfg.replica} replicas"
                )
        if cfg.task == "probe" and self.size < 2 * self.accumulation * common.world_size():
            raise UserError("the probe's BatchNorm needs two images in a forward pass; raise --batch_size")
        self.epoch = max(1, image_count // self.size)  # updates
        self.steps = cfg.steps = cfg.steps or cfg.epochs * self.epoch
        self.warmup = round(cfg.warmup_epochs * self.epoch) if cfg.warmup_steps is None else cfg.warmup_steps
        self.peak = cfg.lr = cfg.blr * self.size / 256 if cfg.lr is None else cfg.lr
        self.floor = cfg.min_lr
        cfg.save_every = cfg.saveckp_freq * self.epoch if cfg.save_every is None else cfg.save_every

    def lr(self, step: int) -> float:
        floor = 0.0 if step < self.warmup else self.floor
        return floor + (self.peak - floor) * common.lr_factor("cosine", step, self.warmup, self.steps)

    def old_names(self, row: dict[str, Any]) -> dict[str, Any]:
        """The keys that Graphcore's dashboards read, and Meta's one."""
        ours = {"time": "step_time", "data": "data_time", "loss": "loss", "throughput": "samples_per_s", "LR": "lr"}
        names = {theirs + suffix: row[key] for theirs, key in ours.items() for suffix in ("", "_avg")}
        return {**names, "train_loss": row["loss"], "epoch": row["step"] / self.epoch}


def run_identity(cfg: Config, data: Data) -> dict[str, Any]:
    """What a resumed run must share with its checkpoint. Optimizer state does not move between torch and PopTorch."""
    flags = ["task", *MODEL_FLAGS, "seed", "crop_scale", *TRAINING_FLAGS[cfg.task]]
    flags += ["precision", "replica", "rts"] if cfg.device == "ipu" else []
    identity = {name: getattr(cfg, name) for name in flags}
    return {
        **identity,
        "device": "ipu" if cfg.device == "ipu" else "torch",
        "data_path": data.training.source.fingerprint(),
    }


def restore(start: Start, steps: TorchSteps | IpuSteps, plan: Plan, cfg: Config) -> common.Progress:
    """The optimizer's state and the place in the run; the weights are loaded already."""
    step = cfg.start_epoch * plan.epoch
    if start.resume and start.meta:
        steps.load_optimizer(checkpoints.read(start.path, "optimizer"))
        common.say(f"resuming from {start.path} after update {start.meta['step']}")
        return common.Progress(**start.meta["progress"])
    if start.resume and start.theirs:
        if start.theirs.epoch is None:
            raise UserError(f"{start.path} holds only weights, so there is nothing to resume; give it to --init")
        step = (start.theirs.epoch + 1) * plan.epoch
        moments = list(mae.moments(start.theirs)) if cfg.device != "ipu" else []
        if moments:
            steps.load_optimizer(iter(moments))
        common.say(f"resuming from {start.path} after update {step}{'' if moments else ', with a fresh optimizer'}")
    elif start.path:
        common.say(f"weights: {start.path}")
    elif cfg.task != "pretrain":
        common.say("no --init was given: the encoder is untrained")
    return common.Progress(step, {"train": step * plan.size})


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> None:
    under_poprun = cfg.device == "ipu" and join_poprun(cfg)
    data = open_data(cfg, training=True)
    plan, start, identity = Plan(cfg, data.training.order.total), find_start(cfg), run_identity(cfg, data)
    options = ipu_options(cfg, plan.accumulation, under_poprun) if cfg.device == "ipu" else None
    if start.resume and start.meta:
        common.require_same(start.path, start.meta, identity)
    model = build_model(cfg, start)
    steps: Any = IpuSteps(cfg, model, plan, options) if options is not None else TorchSteps(cfg, model, plan, device)
    if cfg.compile_only:
        steps.compile(data.training)
        common.say("compiled; the program is in the executable cache")
        return
    progress = restore(start, steps, plan, cfg)
    del start  # it may hold a whole checkpoint
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    hardware = f"{cfg.replica} x {cfg.ipus} IPUs" if options is not None else f"{common.world_size()} x {device.type}"
    common.say(f"training {trained:,} parameters on {hardware} in {cfg.precision}, at a peak rate of {plan.peak:.3g}")
    common.say(f"{plan.steps} updates ({plan.epoch} an epoch) of {plan.size} images; accumulation {plan.accumulation}")
    if plan.warmup >= plan.steps:
        common.say("warning: the run ends within its warm-up; see --warmup_epochs")

    on_host = cfg if options is None else Config(**{**vars(cfg), "precision": "fp32", "compile": False})
    log_file = files.join(cfg.out_dir, f"{cfg.log_name}_{time.strftime('%Y%m%d_%H%M%S')}.log")
    validation: dict[str, float] = {}
    with ExitStack() as stack:
        stack.enter_context(steps.open(data.training, progress))
        log = stack.enter_context(common.Log(cfg, progress, plan.old_names))
        stack.enter_context(metrics.copy_output(log_file if cfg.log_name and common.rank() == 0 else ""))
        for step in range(progress.step, plan.steps):
            with log.timing("step_time"):
                with log.timing("data_time"):
                    batch, tallies = steps.next_batch()
                row = steps.update(batch, tallies, plan.lr(step), progress, stop)
                progress.positions["train"] += plan.size
            log.check_data(tallies, cfg.max_corrupt_rate)

            evaluation_due = common.is_due(progress.step, cfg.eval_every, plan.steps)
            save_due = progress.should_save(cfg.save_every, plan.steps)
            optimizer = steps.fetch() if evaluation_due or save_due else None
            validation = held_out_scores(model, data, on_host, device) if evaluation_due else {}
            log.step(row, validation)
            if save_due:
                log.flush()
                folder = common.save_checkpoint(cfg, model, model.state_dict(), optimizer, progress, identity)
            if progress.stopping:
                common.stopped(progress.step, folder)
                return

    stop.release()
    scores = validation or held_out_scores(model, data, on_host, device)
    if scores:
        common.report(cfg.out_dir, {"step": progress.step, **scores})
    draw(model, some_images(data), on_host, device)
    common.finish(cfg.out_dir, progress.step)


# ---------------------------------------------------------------------------------------------------------------------
# Main


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        cfg = parse_config(argv)
        if cfg.offline:
            os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
        if cfg.device == "ipu" and cfg.mode != "train":
            common.say(f"--mode {cfg.mode} runs on the host, in fp32")
            cfg.device, cfg.precision = "cpu", "fp32"
        if cfg.data_path == str(DEMO) and not DEMO.exists():
            write_demo()
        stop = common.StopRequest(cfg.out_dir, listen=cfg.mode == "train")
        processes = common.processes("cpu" if cfg.device == "ipu" else cfg.device, cfg.dist_url)
        with stop, processes as device, common.exclusive(cfg.out_dir, cfg.mode):
            cfg.precision = common.pick_precision(cfg.precision, device)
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
