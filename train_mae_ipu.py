"""MAE: pre-train a vision transformer to fill in hidden patches, on IPUs, GPUs or a CPU. Then fine-tune or probe it.

    python train_mae_ipu.py                                                  # the demo: no network, no files
    python train_mae_ipu.py --task finetune --init facebook/vit-mae-base --train_data photos/ --val_fraction 0.1
    python train_mae_ipu.py --mode predict --init runs/mae-finetune-photos --inputs new/ --output classes.csv

An image is cut into patches, and three quarters of them are hidden. An encoder sees the rest, and a small decoder
predicts the hidden pixels. Afterwards the encoder alone is trained to classify. This is He et al. 2022, as built by
Meta and by Graphcore, whose flags and files work here. On IPUs, start from --config vit_base_pod16.

Map of this file, which runs on Python 3.8 (data/mae/ reads and writes the files; docs/developing.md shows how to edit):

    Config       every flag
    Model        the mask, Block, Encoder; MaskedAutoencoder and Classifier, each with its loss terms
    Optimizer    weight decay, layer decay and Muon
    train        the loop, for GPUs and CPUs
    Evaluation; sampling, answers and export
    The cross-attention decoder, which takes less work
    Details      the position table, LARS, Plan, building the model, the start and the end of a run
    Presets
    Part two     IPUs: the pipeline, PopTorch's options, train_on_ipus
    main

Shapes: B images, S pixels on a side, L patches, K visible patches, Q predicted ones, T tokens, P values in a patch,
H heads, D width, Dd the decoder's width, C classes.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
import multiprocessing.forkserver
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Union

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import former, shapes
    from data.batching import features, loader, sources
    from data.batching.crops import MEAN, STD
    from data.batching.order import Tally, generator
    from data.console import rank, say, world_size
    from data.errors import UserError, exit_on_user_error, first_line
    from data.formats import files, vit, weights
    from data.mae import batches, cached, classes, demo, evals, original, sets, watch
    from data.mae import export as layouts
    from data.mae import flags as mae_flags
    from data.mae.batches import Batch, Data, Views
    from data.run import answers, checkpoints, costs, fields, flags, metrics, pictures, predictor
    from data.run.fields import fixed, inherited, option, per_start, shape, source
    from data.run.kinds import Amount, BatchSize, Count, CountOrZero, Share
else:  # installed as nanorecipes
    from . import common
    from .data import former, shapes
    from .data.batching import features, loader, sources
    from .data.batching.crops import MEAN, STD
    from .data.batching.order import Tally, generator
    from .data.console import rank, say, world_size
    from .data.errors import UserError, exit_on_user_error, first_line
    from .data.formats import files, vit, weights
    from .data.mae import batches, cached, classes, demo, evals, original, sets, watch
    from .data.mae import export as layouts
    from .data.mae import flags as mae_flags
    from .data.mae.batches import Batch, Data, Views
    from .data.run import answers, checkpoints, costs, fields, flags, metrics, pictures, predictor
    from .data.run.fields import fixed, inherited, option, per_start, shape, source
    from .data.run.kinds import Amount, BatchSize, Count, CountOrZero, Share

# ---------------------------------------------------------------------------------------------------------------------
# Config


@dataclass
class Config:
    """Each field is a flag, and its comment is the help; a star puts it into the short --help.

    A plain default may change between the starts of a run. The markers are defined in data/run/fields.py.
    """

    # The run. per_start: never taken over from a checkpoint. fixed: a run cannot change it
    preset: str = ""  # * named settings; --config and flags win over them
    config: str = per_start("")  # * a YAML file of flags, a preset's name, or a section as in configs.yml:NAME
    mode: Literal["train", "eval", "sample", "predict", "embed", "export"] = per_start("train")  # * what to do
    task: Literal["pretrain", "finetune", "probe"] = fixed("pretrain")  # * probe: a linear head on a frozen encoder
    out_dir: str = per_start("")  # * folder or URL, resumed if it has a checkpoint; default: one in runs/
    init: str = per_start("")  # * starting weights: a run of ours, a file of Graphcore's or Meta's, or a ViTMAE
    init_partial: bool = per_start(False)  # let --init leave out, and list, the tensors that do not fit
    resume_from_checkpoint: str = per_start("")  # a run or a file to go on from, with its optimizer and its step
    seed: int = fixed(0)  # * seed of the initial weights, the sample order, the crops and the masks
    offline: bool = per_start(False)  # use local model files only, and keep wandb offline
    dry_run: bool = per_start(False)  # * say what training would cost, and stop; needs no weights, data or GPU
    world_size: CountOrZero = per_start(0)  # for --dry_run: the number of devices; default: the launcher's

    # Model. shape: --init brings it along, and a run cannot change it. inherited: a new run may give another value
    model: str = ""  # * the sizes of mae_vit_base_patch16, mae_vit_large_patch16 or mae_vit_huge_patch14
    patch_size: Count = shape(16)  # pixels on a patch's side
    width: Count = shape(768)  # width of the encoder
    depth: Count = shape(12)  # blocks in the encoder
    heads: Count = shape(12)  # attention heads in the encoder
    decoder: Literal["self", "cross"] = inherited("self", only="pretrain")  # * its attention; cross takes less work
    decoder_width: Count = inherited(512)  # width of the decoder
    decoder_depth: Count = inherited(8)  # blocks in the decoder
    decoder_heads: Count = inherited(16)  # attention heads in the decoder
    input_size: Count = inherited(224)  # * pixels on an image's side
    norm_eps: float = inherited(1e-6)  # epsilon of every LayerNorm
    gelu_type: Literal["erf", "tanh"] = inherited("erf")  # the exact or the approximate GELU
    mask_ratio: float = inherited(0.75, only="pretrain")  # * share of the patches that is hidden
    predict_ratio: Share = inherited(0.25, only="pretrain")  # --decoder cross: share of all patches that is predicted
    norm_pix_loss: bool = inherited(False, only="pretrain")  # * standardise each patch that is to be predicted
    nb_classes: CountOrZero = fixed(0, only="finetune probe")  # number of classes; 0 counts them, or is 1000
    class_names: list[str] = option([], only="finetune probe")  # in the order of their numbers; default: sorted
    global_pool: bool = fixed(True, only="finetune probe")  # classify the mean patch, not the class token; probe: off
    drop_path: Share = fixed(0.1, only="finetune")  # chance of skipping a branch of the last block; less further down

    # Data. source: names data
    train_data: str = source("")  # * your images, read in place: a folder, a table or shards; sub-folders are classes
    val_data: str = source("")  # * held-out images; default: the validation split of --train_data, if it has one
    val_split: str = ""  # the split to hold out, such as test; default: val, valid, validation or dev
    val_fraction: Amount = fixed(0.0, below=1)  # * the share of --train_data to hold out, if it has no validation split
    image_root: str = ""  # * the folder where a table's image paths start; default: the table's own
    image_column: str = ""  # a table's column of images; default: file_name, image, image_path, path and the like
    label_column: str = ""  # * a table's column of classes; default: label, class or category
    data_path: str = source("")  # * the originals' flag: a folder with train/ and val/, each of images or shards
    val_path: str = source("")  # held-out images in a folder or in shards, in place of that val/
    generated_data: bool = source(False)  # train on random pixels, to time the model without a disk
    random_crop: bool = fixed(True)  # if off, training sees the middle of each image, as evaluation does
    crop_scale: Share = fixed(0.2, least=0.01)  # least share of an image's area in a crop; finetune, probe: 0.08
    centre_crop: Share | None = option(None, least=0.01)  # share of the short side to evaluate; 0.875, or 1 above 224
    hflip: bool = fixed(True)  # * mirror half of the training images; turn it off for text, digits or left and right
    cache_features: bool = fixed(False, only="probe")  # keep the encoder's output on disk; needs --random_crop=false
    aa: str = fixed("rand-m9-mstd0.5-inc1", only="finetune")  # timm's RandAugment policy; empty for none
    color_jitter: Amount = fixed(0.0, only="finetune")  # if --aa is empty: range of brightness, contrast, saturation
    reprob: Share = fixed(0.25, only="finetune")  # chance that a box in an image is replaced by noise
    remode: Literal["pixel", "rand", "const"] = fixed("pixel", only="finetune")  # noise, a random colour, or grey
    recount: Count = fixed(1, only="finetune")  # boxes that are erased, which share the area of one
    mixup: Amount = fixed(0.8, only="finetune")  # * alpha of mixup, or 0; see also --cutmix and --cutmix_minmax
    cutmix: Amount = fixed(1.0, only="finetune")  # alpha of cutmix, which pastes a box of another image; 0 for none
    cutmix_minmax: list[Share] = fixed([], only="finetune")  # least and greatest side of that box, in place of alpha
    mixup_mode: Literal["batch", "pair", "elem"] = fixed("batch", only="finetune")  # elem: a draw for every image
    mixup_prob: Share = fixed(1.0, only="finetune")  # chance that a pair of images gets mixup or cutmix
    mixup_switch_prob: Share = fixed(0.5, only="finetune")  # chance that a mixed pair gets cutmix rather than mixup
    smoothing: Share = fixed(0.1, only="finetune")  # label smoothing
    max_corrupt_rate: Amount = 0.25  # a larger share of corrupt samples stops the run
    workers: CountOrZero = 10  # * loader processes for each rank; at most one for each core

    # Optimisation
    steps: Count | None = None  # * length of the run in optimizer updates; default: from --epochs
    epochs: Count = 1  # * passes over the data; finetune: 100, probe: 90
    least_steps: Count | None = None  # the updates that a run makes even if its epochs have fewer
    start_epoch: CountOrZero = 0  # the epoch at which a new run enters its schedule
    global_batch: Count | None = None  # * images in an update; default: batch * accumulation * replicas
    batch_size: BatchSize = 1  # * images in a forward pass of one rank or replica
    gradient_accumulation_count: Count | None = None  # forward passes in an update; default: 128 on IPUs, else 1
    optimizer: Literal["adamw", "muon"] = fixed("adamw", only="pretrain finetune")  # muon: for the blocks' matrices
    lr: Amount | None = None  # * peak learning rate; default: --blr * global batch / 256, or less for --decoder cross
    blr: Amount = 1e-3  # * peak learning rate at a global batch of 256; finetune: 5e-4, probe: 0.1
    min_lr: Amount = 0.0  # learning rate at the end of the cosine schedule; finetune: 1e-6
    warmup_epochs: Amount = 40  # * epochs of linear warm-up from 0; finetune: 5, probe: 10
    warmup_share: Share | None = None  # the warm-up's share of the whole run, in place of --warmup_epochs
    warmup_steps: CountOrZero | None = None  # updates of linear warm-up; default: from --warmup_epochs
    weight_decay: Amount = 0.05  # weight decay, which spares biases and norms; probe: 0
    layer_decay: Amount = option(0.65, only="finetune")  # each layer's rate is this share of the rate of the next
    clip: Amount = 0.0  # largest gradient norm; 0 for no limit

    # Evaluation and answers
    eval_samples: CountOrZero = 0  # * evaluate at most this many held-out images; 0 for all
    eval_batch_size: BatchSize = 32  # held-out images in a forward pass
    knn_samples: CountOrZero = option(5000, only="pretrain")  # training images for the k-NN accuracy; 0 for no k-NN
    images: list[str] = per_start([])  # image files for --mode sample; default: held-out images
    inputs: str = per_start("")  # * for predict and embed: an image, a folder, a table or shards
    output: str = per_start("")  # * .jsonl, .csv or .parquet for predict; .safetensors for embed; .json for --dry_run

    # Logging and checkpoints
    log_every: CountOrZero = 10  # * updates between rows of metrics.jsonl
    log_name: str = ""  # also write what training prints to a time-stamped file of this name in the run's folder
    eval_every: CountOrZero = 0  # * updates between evaluations; 0 for only at the end
    save_every: CountOrZero | None = None  # * updates between checkpoints; default: from --saveckp_freq
    saveckp_freq: CountOrZero = 10  # epochs between checkpoints
    keep_checkpoints: CountOrZero = 0  # how many of the newest checkpoints to keep; 0 for all
    wandb: bool = per_start(False)  # * log to Weights & Biases
    wandb_project: str = "torch-mae"  # the project in wandb
    wandb_entity: str = ""  # the team in wandb
    run_name: str = ""  # the run's name in wandb
    tensorboard: bool = per_start(False)  # log to <out_dir>/tensorboard

    # Hardware
    device: str = per_start("auto")  # * cuda, mps or cpu, which are detected; or ipu
    precision: Literal["auto", "fp32", "bf16", "fp16"] = per_start("auto")  # * auto: bf16 if the GPU has it, else fp32
    keep_fp32: str = per_start("auto")  # all or none; auto: all if a few images show that --precision fails
    parallel: Literal["ddp", "fsdp", "hybrid"] = per_start("ddp")  # * fsdp shards the model; hybrid, within each node
    zero2: bool = per_start(False)  # with fsdp or hybrid: keep parameters gathered until the backward pass
    gradient_checkpointing: bool = False  # * recompute each block in the backward pass, to save memory
    compile: bool = per_start(False)  # torch.compile each block
    profile: bool = per_start(False)  # trace a few updates, and print the costliest operations
    dist_url: str = per_start("env://")  # the URL at which the ranks meet

    # IPUs
    replica: Count | None = per_start(None)  # * copies of the model on all hosts; default: as poprun says, or 1
    ipus: Count = 4  # * IPUs for each replica
    pipeline: list[int] = option([])  # encoder blocks on each IPU, then decoder blocks on each; default: even shares
    loss_scale: float = option(128.0, least=1)  # in fp16: the factor on the loss that keeps small gradients from 0
    use_als: bool = False  # in fp16: let Poplar adjust the loss scale
    rts: bool = False  # shard the optimizer's state over the replicas
    memory_proportion: Share = option(0.15, least=0.01)  # share of an IPU's memory for a matrix product's temporaries
    async_type: Literal["normal", "async", "rebatch"] = "normal"  # the mode of PopTorch's loader
    rebatched_worker_size: Count = 128  # with --async_type rebatch: images that a worker builds at a time
    executable_cache: str = per_start("")  # folder of compiled programs; default: in nanorecipes' cache
    compile_only: bool = per_start(False)  # compile into --executable_cache and stop; needs no IPU
    ipu_version: int = 2  # with --compile_only: the generation of IPU, 1, 2 or 21
    ipu_model: bool = per_start(False)  # run on Poplar's simulator


# ---------------------------------------------------------------------------------------------------------------------
# Model


def draw_mask(rng: np.random.RandomState, grid: int) -> np.ndarray:
    """The numbers of an image's grid * grid patches, counted row by row, in an order that puts the visible ones first.

    --mask_ratio says how many are visible. Take all chance from `rng`, which depends on seed and position alone.
    To use flags here, add a parameter named `cfg`.
    """
    return rng.permutation(grid * grid)


def visible_patches(cfg: Config) -> int:
    grid = cfg.input_size // cfg.patch_size
    return int(grid**2 * (1 - cfg.mask_ratio))  # truncated in floating point, as in Meta's code


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    def __init__(self, cfg: Config, width: int, heads: int, drop_path: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.drop_path = drop_path
        self.exact_gelu = cfg.gelu_type == "erf"
        self.on_ipu = False
        self.norm1 = nn.LayerNorm(width, cfg.norm_eps)
        self.attn: Any = nn.ModuleDict({"qkv": linear(width, 3 * width), "proj": linear(width, width)})
        self.norm2 = nn.LayerNorm(width, cfg.norm_eps)
        self.mlp: Any = nn.ModuleDict({"fc1": linear(width, 4 * width), "fc2": linear(4 * width, width)})

    def forward(self, x: Tensor, skip: int = 0, average: bool = False) -> Tensor:
        """(B, T, D) -> (B, T - skip, D): the first `skip` tokens are attended to, but their output is not computed.

        With `average`, it gives only the mean of the other tokens' outputs, (B, 1, D).
        """
        q, k, v = self.project(self.norm1(x), skip)
        attended = self.attend(q, k, v).transpose(1, 2).flatten(2)  # (B, T - skip, D)
        if skip:
            x = x[:, skip:]
        x = x + self.sometimes(self.attn.proj(attended))
        hidden = self.gelu(self.mlp.fc1(self.norm2(x)))  # (B, T - skip, 4D)
        if average:  # all that follows is linear, so the mean may come first
            x = x.mean(1, keepdim=True)
            hidden = hidden.mean(1, keepdim=True)
        return x + self.sometimes(self.mlp.fc2(hidden))

    def project(self, x: Tensor, skip: int) -> list[Tensor]:
        """Queries, keys and values, each (B, H, T, D / H). The first `skip` tokens get no queries."""
        if skip:
            width = x.shape[-1]
            q_weight, kv_weight = self.attn.qkv.weight.split([width, 2 * width])
            q_bias, kv_bias = self.attn.qkv.bias.split([width, 2 * width])
            q = F.linear(x[:, skip:].contiguous(), q_weight, q_bias)
            k, v = F.linear(x, kv_weight, kv_bias).chunk(2, -1)
        else:
            q, k, v = self.attn.qkv(x).chunk(3, -1)
        return [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (q, k, v)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.on_ipu:  # PopTorch has no fused attention
            scores = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)  # (B, H, T, T)
            return scores.softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v)

    def gelu(self, x: Tensor) -> Tensor:
        if self.on_ipu and self.exact_gelu:  # PopTorch's own is always the approximate one
            return x * (0.5 + 0.5 * torch.erf(x * 0.5**0.5))
        return F.gelu(x, approximate="none" if self.exact_gelu else "tanh")

    def sometimes(self, branch: Tensor) -> Tensor:
        """Stochastic depth (Huang et al. 2016): in training, some images skip the branch."""
        if not (self.training and self.drop_path):
            return branch
        is_kept = torch.rand(len(branch), 1, 1, device=branch.device) >= self.drop_path
        return branch * (is_kept.to(branch.dtype) / max(1e-6, 1 - self.drop_path))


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
    """The vision transformer. What is added here is part of all three tasks, and --init carries it between them."""

    mean: Tensor  # (P,): ImageNet's colour statistics, on the scale of bytes
    std: Tensor

    def __init__(self, cfg: Config, drop_path: float = 0.0) -> None:
        super().__init__()
        self.patch = cfg.patch_size
        self.grid = cfg.input_size // cfg.patch_size  # patches on a side
        self.register_buffer("mean", 255 * torch.tensor(MEAN).repeat(self.patch**2), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(STD).repeat(self.patch**2), persistent=False)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, cfg.width))
        self.pos_embed = position_table(self.grid, cfg.width)  # (1, 1 + L, D): fixed sines and cosines
        self.patch_embed = PatchProjection(self.patch, cfg.width)
        drop_rates = np.linspace(0, drop_path, cfg.depth).tolist()
        self.blocks = nn.ModuleList(Block(cfg, cfg.width, cfg.heads, rate) for rate in drop_rates)

    def all_blocks(self) -> list[Block]:
        """The repeated layers, each of which FSDP shards and --compile compiles by itself."""
        return [module for module in self.modules() if isinstance(module, Block)]

    def patches(self, pixels: Tensor) -> Tensor:
        """uint8 (B, S, S, 3) -> normalised (B, L, P)."""
        x = pixels.float().reshape(-1, self.grid, self.patch, self.grid, 3 * self.patch)
        x = x.transpose(2, 3).reshape(len(pixels), self.grid**2, -1)
        return (x - self.mean) / self.std

    def tokens(self, patches: Tensor, positions: Tensor) -> Tensor:
        """What the first block reads: the class token and the patches, (B, T, D)."""
        x = self.patch_embed(patches) + positions  # (B, T - 1, D)
        class_token = self.cls_token + self.pos_embed[:, :1]
        return torch.cat([class_token.expand(len(x), -1, -1), x], 1)

    def encode(self, patches: Tensor, positions: Tensor, wanted: Literal["all", "mean", "class"] = "all") -> Tensor:
        """Before the final norm: all tokens (B, T, D); or only the patches' mean or the class token, (B, 1, D)."""
        x = self.tokens(patches, positions)
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x)
        if wanted == "class":  # attention ignores the order, so the class token may stand behind the skipped ones
            return last(torch.cat([x[:, 1:], x[:, :1]], 1), skip=patches.shape[1])
        return last(x, skip=1, average=True) if wanted == "mean" else last(x)

    def counts(self, pixels: Tensor, given: Tensor) -> dict[str, int]:
        """What a loss term can be a mean over. The arguments are those of `losses`."""
        return {"images": len(pixels)}


def rows(table: Tensor, numbers: Tensor) -> Tensor:
    """table[numbers], as one look-up of whole rows: an IPU turns a batched gather into one for every value."""
    return table.index_select(0, numbers.flatten()).reshape(*numbers.shape, -1)


class MaskedAutoencoder(Encoder):
    """For pre-training. `shuffle` (B, L) is each image's result of draw_mask.

    Attention does not care about the order of its tokens, so they stay in that order: class, visible, hidden.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        width = cfg.decoder_width
        self.visible = visible_patches(cfg)  # K
        self.norm_pix_loss = cfg.norm_pix_loss
        self.norm = nn.LayerNorm(cfg.width, cfg.norm_eps)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.decoder_pos_embed = position_table(self.grid, width)
        self.add_decoder(cfg, width)
        self.decoder_norm = nn.LayerNorm(width, cfg.norm_eps)
        self.decoder_pred = linear(width, 3 * self.patch**2)

    def add_decoder(self, cfg: Config, width: int) -> None:
        self.decoder_embed = linear(cfg.width, width)
        self.decoder_blocks = nn.ModuleList(Block(cfg, width, cfg.decoder_heads) for _ in range(cfg.decoder_depth))

    def split(self, pixels: Tensor, shuffle: Tensor) -> tuple[Tensor, Tensor]:
        """The visible patches (B, K, P) and the hidden ones (B, L - K, P)."""
        all_patches = self.patches(pixels).flatten(0, 1)  # (B * L, P)
        first_of_image = torch.arange(len(pixels), device=pixels.device)[:, None] * self.grid**2
        patches = rows(all_patches, first_of_image + shuffle)  # (B, L, P)
        return patches[:, : self.visible], patches[:, self.visible :]

    def predict(self, visible: Tensor, shuffle: Tensor) -> Tensor:
        positions = rows(self.pos_embed[0], 1 + shuffle[:, : self.visible])  # (B, K, D); row 0 is the class token's
        x = self.norm(self.encode(visible, positions))  # (B, 1 + K, D)

        x = self.decoder_embed(x)  # (B, 1 + K, Dd)
        positions = rows(self.decoder_pos_embed[0], 1 + shuffle)  # (B, L, Dd)
        class_token = x[:, :1] + self.decoder_pos_embed[:, :1]
        seen = x[:, 1:] + positions[:, : self.visible]
        holes = self.mask_token + positions[:, self.visible :]
        x = torch.cat([class_token, seen, holes], 1)  # (B, 1 + L, Dd)
        for block in self.decoder_blocks:
            is_last = block is self.decoder_blocks[-1]
            x = block(x, 1 + self.visible if is_last else 0)  # in the end, only the holes are needed
        return self.decoder_pred(self.decoder_norm(x)).float()  # (B, L - K, P)

    def scale(self, patches: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The mean and the standard deviation that are taken out of each patch to make it a target."""
        if not self.norm_pix_loss:
            return 0.0, 1.0
        variance = patches.var(-1, keepdim=True)
        return patches.mean(-1, keepdim=True), (variance + 1e-6).sqrt()

    def target(self, patches: Tensor) -> Tensor:
        mean, deviation = self.scale(patches)
        return (patches - mean) / deviation if self.norm_pix_loss else patches

    def error(self, predicted: Tensor, hidden: Tensor) -> Tensor:
        """(B, L - K, P): each value's part in the main loss, in training and in evaluation."""
        return (predicted - self.target(hidden)).pow(2)

    def losses(self, pixels: Tensor, shuffle: Tensor) -> dict[str, common.Term]:
        """The loss terms. One more entry is all that a new term needs: it is averaged, logged and validated."""
        visible, hidden = self.split(pixels, shuffle)
        predicted = self.predict(visible, shuffle)  # (B, L - K, P)
        mean_error = self.error(predicted, hidden).mean()
        return {
            "main": common.Term(mean_error * len(pixels), over="images"),
        }

    def forward(self, pixels: Tensor, shuffle: Tensor, named: bool = False) -> Any:
        """The loss terms if `named`, else the mean squared error."""
        terms = self.losses(pixels, shuffle)
        return terms if named else terms["main"].total / len(pixels)

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        """For each held-out image: the loss, and that of filling every hole with the mean of the visible patches."""
        visible, hidden = self.split(batch.images, batch.given)
        mean_patch = self.target(visible).mean(1, keepdim=True)
        return {
            "loss": self.error(self.predict(visible, batch.given), hidden).mean((1, 2)),
            "loss_mean_patch": self.error(mean_patch, hidden).mean((1, 2)),
        }

    def features(self, pixels: Tensor) -> Tensor:
        """(B, D): the mean patch token of whole images, for the k-NN accuracy and for --mode embed."""
        x = self.norm(self.encode(self.patches(pixels), self.pos_embed[:, 1:]))
        return x[:, 1:].mean(1)


class Classifier(Encoder):
    """For fine-tuning, and for the linear probe. Any weight that is added at the end of __init__ trains in both."""

    fc_norm: nn.LayerNorm  # the final norm has this name in Meta's files if it comes after the pooling
    norm: nn.LayerNorm

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg, cfg.drop_path if cfg.task == "finetune" else 0.0)
        self.global_pool = cfg.global_pool
        self.add_module("fc_norm" if cfg.global_pool else "norm", nn.LayerNorm(cfg.width, cfg.norm_eps))
        head = linear(cfg.width, cfg.nb_classes)
        self.frozen_parts: list[nn.Module] = []
        if cfg.task == "finetune":
            self.pos_embed.requires_grad_(True)
            nn.init.normal_(head.weight, std=2e-5)
            self.head: nn.Module = head
        else:
            self.requires_grad_(False)
            self.frozen_parts = [part.eval() for part in self.children()]
            nn.init.normal_(head.weight, std=0.01)
            self.head = nn.Sequential(nn.BatchNorm1d(cfg.width, 1e-6, affine=False), head)

    def train(self, mode: bool = True) -> Classifier:
        super().train(mode)
        for part in self.frozen_parts:  # a frozen encoder uses no dropout and gathers no statistics
            part.eval()
        return self

    def features(self, pixels: Tensor) -> Tensor:
        """(B, D): what the head reads, and what --mode embed writes."""
        x = self.encode(self.patches(pixels), self.pos_embed[:, 1:], "mean" if self.global_pool else "class")[:, 0]
        return self.fc_norm(x) if self.global_pool else self.norm(x)

    def logits(self, pixels: Tensor) -> Tensor:
        is_encoded = pixels.ndim == 2  # as --cache_features brings them
        return self.head(pixels if is_encoded else self.features(pixels)).float()  # (B, C)

    def losses(self, pixels: Tensor, targets: Tensor) -> dict[str, common.Term]:
        """The loss terms. `targets` (B, C) are probabilities, since mixup and smoothing spread a label out."""
        logits = self.logits(pixels)
        cross_entropy = -(targets * logits.log_softmax(-1)).sum(-1).mean()
        return {
            "main": common.Term(cross_entropy * len(pixels), over="images"),
        }

    def forward(self, pixels: Tensor, targets: Tensor, named: bool = False) -> Any:
        """The loss terms if `named`, else the mean cross-entropy."""
        terms = self.losses(pixels, targets)
        return terms if named else terms["main"].total / len(pixels)

    def scores(self, batch: Batch) -> dict[str, Tensor]:
        """For each held-out image: the loss, and whether its class is the first guess, or among the first five."""
        logits = self.logits(batch.images)
        guesses = best_five(logits)  # (B, 5)
        is_right = guesses == batch.labels[:, None]
        loss = F.cross_entropy(logits, batch.labels, reduction="none")
        return {"loss": loss, "top1": is_right[:, 0], "top5": is_right.any(1), "guesses": guesses[:, 0]}


def best_five(logits: Tensor) -> Tensor:
    """The likeliest classes. Logits in bf16 are often equal, and the lower number then wins on every device."""
    return logits.sort(dim=1, descending=True, stable=True).indices[:, :5]


Model = Union[MaskedAutoencoder, Classifier]

# ---------------------------------------------------------------------------------------------------------------------
# Optimizer

BETAS = {"pretrain": (0.9, 0.95), "finetune": (0.9, 0.999)}


def layers_above(name: str, depth: int) -> int:
    """How often layer decay shrinks a weight's rate. A part that is not named here learns at the head's full rate."""
    part, *rest = name.split(".")
    if part in ("cls_token", "pos_embed", "patch_embed"):
        return depth + 1
    if part == "blocks":
        return depth - int(rest[0])
    return 0


def parameter_groups(model: Encoder, cfg: Config, leave_out: Iterable[Tensor] = ()) -> list[dict[str, Any]]:
    """The weights that train, grouped by their share of the learning rate and by their weight decay."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, p in common.trained(model, leave_out).items():
        lr_scale = 1.0
        decay = cfg.weight_decay if p.ndim > 1 else 0.0  # biases and norms are spared
        if cfg.task == "finetune":
            lr_scale = cfg.layer_decay ** layers_above(name, len(model.blocks))
            if p.ndim == 3 and len(p) == 1:  # (1, T, D): tokens and position tables, which only pre-training decays
                decay = 0.0
        groups.setdefault((lr_scale, decay), []).append(p)
    return [{"params": params, "lr_scale": scale, "weight_decay": decay} for (scale, decay), params in groups.items()]


def make_optimizer(model: Encoder, cfg: Config, leave_out: Iterable[Tensor] = ()) -> torch.optim.Optimizer:
    """For every weight that trains. `leave_out` is for those that a second optimizer takes."""
    groups = parameter_groups(model, cfg, leave_out)
    peak = cfg.lr or 0.0
    if cfg.task == "probe":
        return LARS(groups, peak)
    fused = True if torch.__version__ >= "2.4" else None  # older versions have it only on GPUs
    return torch.optim.AdamW(groups, lr=peak, betas=BETAS[cfg.task], eps=1e-8, fused=fused)


def make_muon(adamw: torch.optim.Optimizer, model: Encoder, cfg: Config) -> common.Muon:
    """Takes the blocks' matrices over from AdamW. Embeddings, heads, norms and biases stay there."""
    return common.muon_from(adamw, model, model.all_blocks(), {"qkv": 3, "kv": 2}, cfg.precision)


# ---------------------------------------------------------------------------------------------------------------------
# The loop


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> None:
    if cfg.device == "ipu":  # the same model, mask and loss terms, but PopTorch's AdamW in place of `optimizers`
        return train_on_ipus(cfg, device, stop)
    data = open_data(cfg, training=True)
    training = data.require_training()
    plan = Plan(cfg, training.order.total)  # which images each update takes: a pure function of the step
    with common.deferred_weights(cfg):  # under FSDP, a rank will make only its rows of them
        start = find_start(cfg)  # a checkpoint to resume, --init, or nothing
        identity = run_identity(cfg, data)
        start.require_same(identity)
        model = build_model(cfg, start)

    reader: Any = with_cache(training, model, cfg) if cfg.cache_features else training
    trial = trial_of(model, training.first_images, start)  # checks that the model works in --precision
    parallel = common.parallelize(model, model.all_blocks(), cfg, device, trial, fixed_shapes=True)  # DDP or FSDP
    optimizers = [make_optimizer(model, cfg)]
    if cfg.optimizer == "muon":
        optimizers.append(make_muon(optimizers[0], model, cfg))
    saver = common.Checkpointer(cfg, model, optimizers, identity, also=model.state_dict())
    if start.resume and start.meta:
        progress = saver.restore(start)  # step, position in the data, loss scale, and every optimizer's state
    else:
        progress = first_progress(start, plan, cfg, functools.partial(common.load_optimizer, optimizers, model))
    del start  # it may hold a whole file of weights
    announce(model, plan, cfg, device)

    validation: dict[str, float] = {}
    requests = plan.requests(progress.step, progress.positions["train"])
    loading = loader.updates(reader.with_tally, requests, plan.accumulation, cfg.workers, device)
    with loading as updates, open_log(cfg, plan, progress, training) as log:
        for step in range(progress.step, plan.steps):
            micro_batches, tallies = log.wait_for(updates)  # tallies count the samples that were read or replaced
            if cfg.cache_features:
                micro_batches = encoded(micro_batches, model, cfg, device)
            common.seed_step(cfg.seed, step)
            counts = common.count_over_ranks([model.counts(b.images, b.given) for b in micro_batches], device)
            scale = progress.loss_scale(cfg.precision)  # 1, except in fp16

            # Each term is a mean over the whole update, however that is split over ranks and passes.
            shares = []
            for batch in micro_batches:
                with common.sync_gradients(parallel, last=batch is micro_batches[-1]):
                    with common.autocast(cfg.precision, device):
                        terms = parallel(batch.images, batch.given, named=True)  # forward: model.losses(...)
                    means = common.means(terms, counts)
                    loss = common.weighted_sum(terms, means)
                    (loss * scale * world_size()).backward()  # the ranks' gradients are averaged, not summed
                shares.append(common.detached(loss, means))

            # One reduction gives every rank the same losses, norm and wish to stop: all step, or all skip.
            losses, grad_norm = common.reduce_update(optimizers, progress, shares, tallies, scale, stop)
            lr = plan.lr(step)
            row = {**losses, "lr": lr, "grad_norm": grad_norm}
            if common.is_finite(row):
                common.clip_gradients(optimizers, grad_norm, cfg.clip, scale)
                for optimizer in optimizers:
                    common.set_lr(optimizer, lr, peak=plan.peak)
                    optimizer.step()
            common.zero_gradients(parallel)
            progress.advance(row, {"train": plan.size}, cfg.precision)
            log.end_update(tallies, cfg.max_corrupt_rate)

            validation = held_out_scores(model, data, cfg, device) if plan.evaluates(progress.step) else {}
            log.step(row, validation)
            if progress.should_save(cfg.save_every, plan.steps):
                saver.save(progress, log)
            if progress.stopping:
                return common.stopped(progress.step, saver.folder)

    stop.begin_final_scoring()
    conclude(model, data, validation, progress, cfg, device)  # final scores, a picture, DONE


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation


def measure(
    views: Views, limit: int, work: Callable[[Batch], dict[str, Tensor]], cfg: Config, device: torch.device
) -> tuple[dict[str, Tensor], Tally]:
    """The values that `work` gives for each image, and "labels", for up to `limit` images. Every rank gets all."""

    def work_on(batch: Batch) -> evals.Measured:
        values = {**work(batch), "labels": batch.labels} if len(batch.images) else {}
        return evals.Measured({name: value.float().cpu() for name, value in values.items()}, batch.tally)

    requests = evals.requests(views, limit, cfg.eval_batch_size)
    results = common.measure(work_on, requests, "evaluating", device, views, cfg.workers)
    return evals.join(results, views.flag)


def held_out_terms(model: Model, views: Views, cfg: Config, device: torch.device) -> dict[str, float]:
    """`loss_<name>` for each term. With "main" as the only one there is nothing to add, and no image is read."""
    blank = loader.to_device(views.blank(2), device)
    if not common.by_log_name(model.losses(blank.images, blank.given)):
        return {}

    def work(batch: Batch) -> dict[str, tuple[float, float]]:
        if not len(batch.images):
            return {}
        return common.term_sums(model.losses(batch.images, batch.given), model.counts(batch.images, batch.given))

    requests = evals.requests(views, cfg.eval_samples, cfg.eval_batch_size)
    sums = common.measure(work, requests, "loss terms", device, views, cfg.workers)
    return common.by_log_name(common.term_averages(sums))


def held_out_scores(model: Model, data: Data, cfg: Config, device: torch.device) -> dict[str, float]:
    """The loss, with accuracy for a classifier and k-NN accuracy in pre-training. Masks are the same every time."""
    if not data.held_out:
        return {}
    voters = evals.knn_voters(data, cfg)  # the training images, if there is to be a k-NN accuracy

    def knn_features(batch: Batch) -> dict[str, Tensor]:
        if voters and isinstance(model, MaskedAutoencoder):
            return {"features": model.features(batch.images)}
        return {}

    def scores_and_features(batch: Batch) -> dict[str, Tensor]:
        return {**model.scores(batch), **knn_features(batch)}

    with common.evaluating(model, cfg, device):
        held_out, tally = measure(data.held_out, cfg.eval_samples, scores_and_features, cfg, device)
        scores = {**evals.averages(held_out), **held_out_terms(model, data.held_out, cfg, device)}
        if voters:
            known, _ = measure(voters, cfg.knn_samples, knn_features, cfg, device)
    if voters:
        scores["knn_top1"] = evals.knn_accuracy(known, held_out)
    if voters or cfg.task != "pretrain":
        scores["top1_chance"] = evals.commonest_share(held_out["labels"])
    for note in tally.notes:
        say(f"warning: left out a corrupt held-out image ({note})")
    return evals.with_classes({**scores, **tally.counts}, held_out, cfg)


def report(step: dict[str, float], scores: dict[str, float], cfg: Config) -> None:
    """Print the scores and write eval.json; for a classifier with each class's accuracy, and a confusion picture."""
    reported = {**step, **scores}
    common.report(cfg.out_dir, reported)
    confusion = scores.confusion if isinstance(scores, evals.Scores) else None
    if confusion:
        common.on_rank_0(lambda: evals.report_classes(cfg.out_dir, reported, confusion))


def evaluate(cfg: Config, device: torch.device) -> dict[str, float]:
    needs_voters = cfg.task == "pretrain" and cfg.knn_samples > 0
    data = evals.with_held_out(open_data(cfg, training=needs_voters), cfg)
    start = find_start(cfg)
    model = load_model(cfg, start, device)
    scores = held_out_scores(model, data, cfg, device)
    report(start.step_score(), scores, cfg)
    return {**start.step_score(), **scores}


# ---------------------------------------------------------------------------------------------------------------------
# Sampling, answers and export


def reconstructions(model: MaskedAutoencoder, pixels: Tensor, cfg: Config) -> list[tuple[Tensor, str]]:
    """Three labelled pictures of each image: as it is, as the model sees it, and with its holes filled in."""
    mask_for = mask_function(cfg)
    masks = [mask_for(generator(cfg.seed, number), model.grid) for number in range(len(pixels))]
    shuffle = batches.stack_masks(masks, model.grid**2).to(pixels.device)
    visible, hidden = model.split(pixels, shuffle)

    def picture(filling: Tensor) -> Tensor:
        patches = torch.cat([visible, filling], 1)  # (B, L, P), shuffled
        patches = patches.take_along_dim(shuffle.argsort()[..., None], 1)
        x = patches * model.std + model.mean
        x = x.reshape(-1, model.grid, model.grid, model.patch, 3 * model.patch)
        x = x.transpose(2, 3).reshape(pixels.shape)  # (B, S, S, 3)
        return x.round().clamp(0, 255).byte()

    mean, deviation = model.scale(hidden)
    masked = picture(torch.zeros_like(hidden))
    filled = picture(model.predict(visible, shuffle) * deviation + mean)
    label = "filled in, given each patch's true mean and variance" if cfg.norm_pix_loss else "filled in"
    cells = []
    for number in range(len(pixels)):
        cells += [(pixels[number], "original"), (masked[number], "masked"), (filled[number], label)]
    return cells


def classify(model: Classifier, pixels: Tensor, cfg: Config) -> list[dict[str, Any]]:
    """For each image, the likeliest class as "prediction", and the probabilities of the best five as "scores"."""
    logits = model.logits(pixels)  # (B, C)
    guesses = best_five(logits)  # (B, 5)
    return evals.answer_rows(guesses, logits.softmax(-1).gather(1, guesses), cfg.class_names)


def predictions(model: Classifier, pixels: Tensor, cfg: Config) -> list[tuple[Tensor, str]]:
    """Each image, labelled with its likeliest class."""
    labels = [f"{row['prediction']} ({max(row['scores'].values()):.0%})" for row in classify(model, pixels, cfg)]
    return list(zip(pixels, labels))


def draw(model: Model, pixels: Tensor, cfg: Config, device: torch.device) -> list[str]:
    """Write the task's picture to samples/, and return its labels."""
    with common.evaluating(model, cfg, device):
        if isinstance(model, MaskedAutoencoder):
            url = files.join(cfg.out_dir, "samples", "reconstructions.png")
            cells = reconstructions(model, pixels.to(device), cfg)
        else:
            url = files.join(cfg.out_dir, "samples", "predictions.png")
            cells = predictions(model, pixels.to(device), cfg)
    labelled = [(Image.fromarray(cell.cpu().numpy()), label) for cell, label in cells]
    common.on_rank_0(lambda: files.write_bytes(url, pictures.sheet(labelled)))
    say(f"wrote {url}")
    return [label for _, label in cells]


def sample(cfg: Config, device: torch.device) -> None:
    """Draw the picture for --images, or else for some held-out images. A classifier also prints its answers."""
    pixels = evals.named_images(cfg) if cfg.images else evals.some_images(open_data(cfg, training=False))
    model = load_model(cfg, find_start(cfg), device)
    labels = draw(model, pixels, cfg, device)
    if cfg.task != "pretrain":
        names = cfg.images or range(1, len(labels) + 1)
        for name, label in zip(names, labels):
            say(f"{name}: {label}")


def answerers(cfg: Config, device: torch.device) -> tuple[answers.Answerer | None, answers.Answerer]:
    """What gives the rows of --mode predict, if the model has classes, and what gives the vectors of --mode embed."""
    model = load_model(cfg, find_start(cfg), device).eval()

    def embed(pixels: Tensor) -> Tensor:
        with common.autocast(cfg.precision, device):
            return torch.cat([model.features(piece) for piece in evals.in_pieces(pixels, cfg)]).float()  # (B, D)

    def answer(pixels: Tensor) -> list[dict[str, Any]]:
        assert isinstance(model, Classifier)
        with common.autocast(cfg.precision, device):
            return [row for piece in evals.in_pieces(pixels, cfg) for row in classify(model, piece, cfg)]

    answerer = None if cfg.task == "pretrain" else evals.answerer(answer, model, cfg)
    return answerer, evals.answerer(embed, model, cfg)


def predict(cfg: Config, device: torch.device) -> None:
    """Write a row for each image of --inputs: its class or, for --mode embed, its features."""
    inputs = answers.open_inputs(cfg, sources.IMAGES, common.on_rank_0)
    answerer, embedder = answerers(cfg, device)
    if cfg.mode == "embed":
        answers.embed(cfg, inputs, embedder, device, common.gather, common.on_rank_0)
    elif answerer:
        answers.predict(cfg, inputs, answerer, device, common.gather, common.on_rank_0)
    else:
        raise UserError(
            "a pre-trained MAE has no classes to predict; give --mode embed, or train it by --task finetune"
        )


def from_pretrained(path: str | os.PathLike[str], device: str = "auto", **settings: Any) -> predictor.Predictor:
    """A run, a checkpoint, an export or what else --init takes, with `predict` and `embed`. `settings` are flags."""
    with predictor.loading(path, device, settings, parse_config) as (cfg, place):
        cfg.precision = common.pick_precision(cfg.precision, place)
        return predictor.Predictor(cfg, place, *answerers(cfg, place))


def export(cfg: Config) -> None:
    """Write export/, which stands alone: for this script, for transformers and timm, and for the originals."""
    start = find_start(cfg)
    state = build_model(cfg, start).state_dict()
    folder = files.join(cfg.out_dir, "export")
    common.on_rank_0(lambda: layouts.write(folder, state, cfg, start.step_score().get("step")))
    say(f"wrote {folder}")


# ---------------------------------------------------------------------------------------------------------------------
# The cross-attention decoder


def predicted_patches(cfg: Config) -> int:
    """Q: how many of an image's hidden patches training predicts."""
    patches = (cfg.input_size // cfg.patch_size) ** 2
    return int(patches * cfg.predict_ratio) if cfg.decoder == "cross" else patches - visible_patches(cfg)


class LayerMix(nn.Module):
    """For each block of the decoder, a learnt sum of the encoder's input and of all its blocks' outputs."""

    def __init__(self, layers: int, blocks: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(blocks, layers) / math.sqrt(layers))

    def forward(self, *layers: Tensor) -> Sequence[Tensor]:
        """Each layer and each mix is (B, T, D)."""
        images, tokens, width = layers[0].shape
        mixes = self.weight @ torch.cat(layers).reshape(len(layers), -1)  # (blocks, B * T * D)
        return mixes.reshape(-1, tokens, width).split(images)


class CrossBlock(Block):
    """Its tokens attend to the encoder's, and not to each other."""

    def __init__(self, cfg: Config, width: int) -> None:
        super().__init__(cfg, width, cfg.decoder_heads)
        self.seen_norm = nn.LayerNorm(cfg.width, cfg.norm_eps)
        self.attn = nn.ModuleDict(
            {"q": linear(width, width), "kv": linear(cfg.width, 2 * width), "proj": linear(width, width)}
        )

    def forward(self, x: Tensor, seen: Tensor) -> Tensor:  # type: ignore[override]
        """(B, Q, Dd) and (B, 1 + K, D) -> (B, Q, Dd)."""
        q = self.attn.q(self.norm1(x))
        k, v = self.attn.kv(self.seen_norm(seen)).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (q, k, v))
        x = x + self.attn.proj(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp.fc2(self.gelu(self.mlp.fc1(self.norm2(x))))


class CrossAutoencoder(MaskedAutoencoder):
    """--decoder cross (Fu et al. 2025). No hole depends on another, so training may leave most of them out."""

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self.predicted = predicted_patches(cfg)  # Q
        self.norm.requires_grad_(False)  # each block has its own; this one is left for `features` and the probe

    def add_decoder(self, cfg: Config, width: int) -> None:
        self.decoder_mix = LayerMix(1 + cfg.depth, cfg.decoder_depth)
        self.decoder_blocks = nn.ModuleList(CrossBlock(cfg, width) for _ in range(cfg.decoder_depth))

    def predict(self, visible: Tensor, shuffle: Tensor) -> Tensor:
        """The patches that `shuffle` has after the visible ones: Q in training, and all hidden ones elsewhere."""
        positions = rows(self.pos_embed[0], 1 + shuffle[:, : self.visible])  # (B, K, D)
        layers = [self.tokens(visible, positions)]
        for block in self.blocks:
            layers.append(block(layers[-1]))  # (B, 1 + K, D)
        mixes = self.decoder_mix(*layers)

        x = self.mask_token + rows(self.decoder_pos_embed[0], 1 + shuffle[:, self.visible :])  # (B, Q, Dd)
        for block, seen in zip(self.decoder_blocks, mixes):
            x = block(x, seen)
        return self.decoder_pred(self.decoder_norm(x)).float()  # (B, Q, P)

    def losses(self, pixels: Tensor, shuffle: Tensor) -> dict[str, common.Term]:
        """At the first Q hidden patches, which `mask_function` has put in a random order."""
        return super().losses(pixels, shuffle[:, : self.visible + self.predicted])


# ---------------------------------------------------------------------------------------------------------------------
# Details


def position_table(grid: int, width: int) -> nn.Parameter:
    """(1, 1 + L, width): sines and cosines of each patch's column, then of its row. The class token gets zeros."""
    quarter = width // 4
    frequencies = 10000 ** -(torch.arange(quarter, dtype=torch.float64) / quarter)
    patch_numbers = torch.arange(grid * grid)[:, None]
    by_column = (patch_numbers % grid) * frequencies  # (L, width / 4)
    by_row = (patch_numbers // grid) * frequencies
    table = torch.cat([by_column.sin(), by_column.cos(), by_row.sin(), by_row.cos()], 1)
    table = F.pad(table, (0, 0, 1, 0))  # (1 + L, width)
    return nn.Parameter(table[None].float(), requires_grad=False)


class LARS(torch.optim.Optimizer):
    """Momentum SGD in which a matrix's gradient is scaled to a fixed share of that matrix's norm (You et al. 2017)."""

    TRUST = 0.001  # that share
    MOMENTUM = 0.9

    def __init__(self, groups: list[dict[str, Any]], lr: float = 0.0) -> None:
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self._update(p, p.grad + group["weight_decay"] * p, group["lr"])

    def _update(self, p: Tensor, grad: Tensor, lr: float) -> None:
        if p.ndim > 1:
            has_norms = p.norm() * grad.norm() > 0
            grad *= torch.where(has_norms, self.TRUST * p.norm() / grad.norm(), 1.0)
        momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
        momentum.mul_(self.MOMENTUM).add_(grad)
        p.sub_(momentum, alpha=lr)


class Plan:
    """The sizes of an update, an epoch and the run, and the learning rates. Fills in the flags that are None."""

    def __init__(self, cfg: Config, image_count: int) -> None:
        self.replicas = cfg.replica = cfg.replica or world_size()
        if not cfg.global_batch:
            passes = cfg.gradient_accumulation_count or (128 if cfg.device == "ipu" else 1)
            cfg.global_batch = cfg.batch_size * passes * self.replicas
        self.size = cfg.global_batch  # images
        self.accumulation = self._micro_batches(cfg)
        self.epoch = max(1, image_count // self.size)  # updates
        self.steps = cfg.steps = cfg.steps or max(cfg.epochs * self.epoch, cfg.least_steps or 0)
        self.warmup = self._warmup(cfg)
        if cfg.lr is None:
            cfg.lr = cfg.blr * self.size / 256  # the linear scaling rule (Goyal et al. 2017)
            if cfg.task == "pretrain" and cfg.decoder == "cross":  # fewer targets count as a smaller batch
                hidden = (cfg.input_size // cfg.patch_size) ** 2 - visible_patches(cfg)
                cfg.lr *= predicted_patches(cfg) / hidden
        self.peak = cfg.lr
        self.floor = cfg.min_lr
        self.eval_every = cfg.eval_every
        if cfg.save_every is None:
            cfg.save_every = cfg.saveckp_freq * self.epoch

    def _micro_batches(self, cfg: Config) -> int:
        """How many forward passes each rank or replica makes in an update."""
        passes = loader.accumulation(self.size, cfg.batch_size)
        if cfg.device == "ipu":  # every micro-batch has the same shape
            passes, rest = divmod(self.size, cfg.batch_size * self.replicas)
            if rest:
                raise UserError(
                    f"--global_batch {self.size} is no multiple of --batch_size times {self.replicas} replicas"
                )
        if cfg.task == "probe" and self.size < 2 * passes * world_size():
            raise UserError("the probe's BatchNorm needs two images in a forward pass; raise --batch_size")
        return passes

    def _warmup(self, cfg: Config) -> int:
        if cfg.warmup_steps is not None:
            return cfg.warmup_steps
        if cfg.warmup_share is not None:
            return round(cfg.warmup_share * self.steps)
        return round(cfg.warmup_epochs * self.epoch)

    def requests(self, first_step: int, position: int) -> Iterator[range]:
        """For each of this rank's micro-batches, the positions to read."""
        for _ in range(first_step, self.steps):
            for part in range(self.accumulation):
                yield loader.my_share(position, self.size, part, self.accumulation)
            position += self.size

    def lr(self, step: int) -> float:
        """For update `step`, counted from 0: a line from 0 to the peak, then half a cosine down to --min_lr."""
        floor = 0.0 if step < self.warmup else self.floor
        return floor + (self.peak - floor) * common.lr_factor("cosine", step, self.warmup, self.steps)

    def evaluates(self, step: int) -> bool:
        return common.is_due(step, self.eval_every, self.steps)

    def old_names(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row of the log under the keys that the originals' dashboards read."""
        return mae_flags.dashboard_row(row, self.epoch)


def mask_function(cfg: Config) -> batches.DrawMask:
    """`draw_mask`, with the flags if it asks for them."""
    options: dict[str, Any] = {"cfg": cfg} if "cfg" in inspect.signature(draw_mask).parameters else {}
    mask = functools.partial(draw_mask, **options)
    if cfg.task == "pretrain" and cfg.decoder == "cross":  # an edited mask may list its hidden patches in any order
        return functools.partial(batches.with_hidden_shuffled, mask, visible_patches(cfg))
    return mask


def open_data(cfg: Config, training: bool) -> Data:
    """The held-out images, and with `training` the training images too. Fills in the classes."""
    return sets.open_data(cfg, training, mask_function(cfg), common.on_rank_0)


def with_cache(training: Views, model: Model, cfg: Config) -> cached.CachedViews:
    """For --cache_features. All probes of this encoder share the cache."""
    encoder = [tensor for name, tensor in model.state_dict().items() if not name.startswith("head.")]
    settings = ("heads", "norm_eps", "gelu_type", "global_pool", "precision", "keep_fp32")
    about = {"weights": str(weights.fingerprint(encoder)), **{flag: getattr(cfg, flag) for flag in settings}}
    return cached.CachedViews(training, features.FeatureCache.of(about, [cfg.width]))


def encoded(looked_up: list[cached.LookedUp], model: Model, cfg: Config, device: torch.device) -> list[Batch]:
    """Runs the encoder on the images that the cache lacks."""
    with common.autocast(cfg.precision, device):
        return [batch.completed(model.features) for batch in looked_up]


def run_identity(cfg: Config, data: Data) -> dict[str, Any]:
    """What a resumed run must share with its checkpoint."""
    identity = fields.values(cfg, *fields.UNCHANGEABLE, variant=cfg.task)
    if cfg.device == "ipu":  # optimizer state moves neither between torch and PopTorch nor between PopTorch's layouts
        identity.update(precision=cfg.precision, replica=cfg.replica, rts=cfg.rts, device="ipu")
    else:
        identity.update(device="torch")
    training = data.require_training()
    identity.update(data_path="", train_data="")  # the flag that is not used must stay unused
    identity["train_data" if cfg.train_data else "data_path"] = common.on_rank_0(training.source.fingerprint)
    return identity


def find_start(cfg: Config) -> common.Start:
    def open_theirs(path: str) -> tuple[str, original.Checkpoint]:
        return path, original.read_foreign(path, cfg.offline)

    places = [
        common.Place("out_dir", cfg.out_dir, resume=True),
        common.Place("resume_from_checkpoint", cfg.resume_from_checkpoint, resume=True),
        common.Place("init", cfg.init),
    ]
    return common.find_start(cfg, places, open_theirs)


def new_model(cfg: Config) -> Model:
    if cfg.task != "pretrain":
        return Classifier(cfg)
    return CrossAutoencoder(cfg) if cfg.decoder == "cross" else MaskedAutoencoder(cfg)


def build_model(cfg: Config, start: common.Start) -> Model:
    """The task's model with its starting weights, on the CPU."""
    torch.manual_seed(cfg.seed)
    model = new_model(cfg)
    if not start.path:
        return model

    state = dict(start.theirs.weights if start.theirs else checkpoints.read(start.path, "model"))
    required = set(model.state_dict())
    has_head = any(name.startswith("head.") for name in state)
    is_new_classifier = cfg.task != "pretrain" and cfg.mode == "train" and not start.resume and not has_head
    if is_new_classifier:  # it takes the encoder, and leaves the decoder behind
        unused = ("decoder_", "mask_token", "norm.") if cfg.global_pool else ("decoder_", "mask_token")
        state = {name: tensor for name, tensor in state.items() if not name.startswith(unused)}
        required = {name for name in required if not name.startswith(("head.", "fc_norm."))}
    if has_head and cfg.task != "pretrain":
        then = start.meta["config"] if start.meta else start.theirs.settings if start.theirs else {}
        classes.compare_with_head(cfg, then, start.path, is_new_run=cfg.mode == "train" and not start.resume)
    fit_position_tables(state, model)

    partial = cfg.init_partial and not start.resume
    weights.load_weights(model, state, required, start.path, partial)
    if start.meta and not partial:  # the tensors fit, but their shapes do not show all, such as the number of heads
        checkpoints.require_same(start.path, start.meta, fields.values(cfg, "shape", variant=cfg.task))
    original.read_foreign.cache_clear()
    return model


def fit_position_tables(state: dict[str, Tensor], model: Model) -> None:
    """Bring stored tables of another image size to the model's: fixed ones are made anew, learnt ones interpolated."""
    own = model.state_dict()
    for name in ("pos_embed", "decoder_pos_embed"):
        if name not in state or name not in own:
            continue
        has_same_width = state[name].shape[2:] == own[name].shape[2:]
        if has_same_width and state[name].shape != own[name].shape:
            is_fixed = isinstance(model, MaskedAutoencoder)
            state[name] = own[name] if is_fixed else vit.resize_positions(state[name], model.grid)


def trial_of(model: Model, images: Callable[[], Batch], start: common.Start) -> common.Trial:
    return common.Trial(images, start, losses=lambda batch: model(batch.images, batch.given, named=True))


def load_model(cfg: Config, start: common.Start, device: torch.device) -> Model:
    """For the modes that do not train: the model on the device, in the precision that training gives it."""
    model = build_model(cfg, start)
    images = functools.partial(batches.made_up, cfg, batches.TRIAL_IMAGES)
    common.place(model, model.all_blocks(), cfg, device, trial_of(model, images, start))
    return model


def rehearsal(cfg: Config) -> costs.Rehearsal:
    """For --dry_run: the model without weights, and the largest pass of an update."""
    if cfg.task != "pretrain":
        cfg.nb_classes = classes.count(cfg, cfg.class_names)
    with torch.device("meta"):
        model = new_model(cfg)
    steps = cfg.steps  # or else the length depends on the data
    plan = Plan(replace(cfg, steps=steps or 1), image_count=1)
    images = len(loader.my_share(0, plan.size, plan.accumulation - 1, plan.accumulation))

    def optimizers() -> list[torch.optim.Optimizer]:
        first = make_optimizer(model, cfg)
        return [first, make_muon(first, model, cfg)] if cfg.optimizer == "muon" else [first]

    return costs.Rehearsal(
        model,
        model.all_blocks(),
        passes=[batches.made_up(cfg, images)],
        accumulation=plan.accumulation,
        losses=lambda batch: model(batch.images, batch.given, named=True),
        optimizers=optimizers,
        steps=steps,
        also_saved=model.state_dict(),
    )


def first_progress(
    start: common.Start,
    plan: Plan,
    cfg: Config,
    load_moments: Callable[[Iterable[tuple[str, Tensor]]], None] | None = None,
) -> common.Progress:
    """The place in the run when no checkpoint of ours is resumed. `load_moments` takes AdamW's from Meta's file."""
    step = cfg.start_epoch * plan.epoch
    if start.resume and start.theirs:
        if start.theirs.epoch is None:
            raise UserError(f"{start.path} holds only weights, so there is nothing to resume; give it to --init")
        step = (start.theirs.epoch + 1) * plan.epoch
        moments = list(original.moments(start.theirs))
        if moments and load_moments and cfg.optimizer == "adamw":
            load_moments(moments)
            say(f"resuming from {start.path} after update {step}")
        else:
            say(f"resuming from {start.path} after update {step}, with a fresh optimizer")
    elif not start.path and cfg.task != "pretrain":
        say("no --init was given: the encoder is untrained")
    return common.Progress(step, {"train": step * plan.size})


def announce(model: Model, plan: Plan, cfg: Config, hardware: str | torch.device) -> None:
    say(f"{common.summary(model, cfg, hardware)}, at a peak rate of {plan.peak:.3g}")
    say(f"{plan.steps} updates ({plan.epoch} an epoch) of {plan.size} images; accumulation {plan.accumulation}")
    if plan.warmup >= plan.steps and cfg.warmup_steps is None and cfg.warmup_share is None:
        say(f"warning: the run ends within its warm-up of {cfg.warmup_epochs:g} epochs; lower --warmup_epochs")
    if cfg.task == "probe" and plan.steps * plan.accumulation < 50:
        say("warning: the probe's BatchNorm needs some 50 forward passes to learn its statistics; train for longer")


@contextmanager
def open_log(cfg: Config, plan: Plan, progress: common.Progress, training: Views) -> Iterator[common.Log]:
    """The run's log, begun with a look at the data. With --log_name, what is printed meanwhile also goes to a file."""
    file = ""
    if cfg.log_name and rank() == 0:
        file = files.join(cfg.out_dir, f"{cfg.log_name}_{time.strftime('%Y%m%d_%H%M%S')}.log")
    with common.Log(cfg, progress, plan.old_names) as log, metrics.copy_output(file):
        if progress.step == 0:
            common.on_rank_0(lambda: watch.show_first_batch(cfg, training, visible_patches, predicted_patches))
        yield log


def conclude(
    model: Model, data: Data, validation: dict[str, float], progress: common.Progress, cfg: Config, device: torch.device
) -> None:
    """Score a finished run and draw its picture. `validation` is that of its last update, if this start has made it."""
    scores = validation or held_out_scores(model, data, cfg, device)
    if scores:
        report({"step": progress.step}, scores, cfg)
    draw(model, evals.some_images(data), cfg, device)
    common.finish(cfg.out_dir, progress.step)


# ---------------------------------------------------------------------------------------------------------------------
# Presets

BASE = dict(patch_size=16, width=768, depth=12, heads=12, decoder_width=512, decoder_depth=8, decoder_heads=16)
MODELS = {  # for --model
    "mae_vit_base_patch16": BASE,
    "mae_vit_large_patch16": dict(BASE, width=1024, depth=24, heads=16),
    "mae_vit_huge_patch14": dict(BASE, width=1280, depth=32, heads=16, patch_size=14),
    "mae_vit_align_patch16": dict(BASE, depth=3, decoder_depth=2),  # Graphcore's size for tests
}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {  # in place of Config's
    "pretrain": {},
    "finetune": dict(crop_scale=0.08, epochs=100, blr=5e-4, min_lr=1e-6, warmup_epochs=5, global_pool=True),
    "probe": dict(crop_scale=0.08, epochs=90, blr=0.1, warmup_epochs=10, weight_decay=0.0, global_pool=False),
}

TINY = dict(patch_size=4, width=64, depth=3, heads=4, decoder_width=64, decoder_depth=2, decoder_heads=4)
PAPER = dict(global_batch=4096, batch_size=64, epochs=1600, blr=1.5e-4, norm_pix_loss=True)
POD = dict(BASE, device="ipu", precision="fp16", gelu_type="tanh", saveckp_freq=4, workers=64, replica=4)  # Graphcore's
POD_PRETRAIN = dict(
    POD,
    batch_size=6,
    epochs=1600,
    blr=1.5e-4,
    norm_pix_loss=True,
    loss_scale=2.0**23,
    pipeline=[3, 3, 3, 3, 2, 2, 2, 2],
    async_type="async",
    rebatched_worker_size=1032,
)
PRESETS: dict[str, dict[str, Any]] = {
    "demo": dict(
        TINY,
        input_size=shapes.SIZE,
        data_path=str(demo.DEMO),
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
    "photos": dict(  # for some hundred to some ten thousand images; --train_data takes it if no other is named
        batch_size=32,
        least_steps=300,
        warmup_share=0.1,
        save_every=100,
        keep_checkpoints=2,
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
    "large_probe": dict(task="probe", global_batch=16384, batch_size=512, epochs=50),
    "huge_probe": dict(task="probe", global_batch=16384, batch_size=512, epochs=50),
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
        rts=True,
        async_type="rebatch",
        rebatched_worker_size=256,
    ),
}
PRESETS.update({f"{size}_cross": dict(PRESETS[size], decoder="cross") for size in ("small", "base", "large", "huge")})
SMALL_RUNS: dict[tuple[str, str], dict[str, Any]] = {  # what the small presets change, by task
    ("demo", "pretrain"): dict(blr=2e-2),
    ("demo", "finetune"): dict(blr=1e-2, steps=300, eval_every=100),
    ("demo", "probe"): dict(blr=30.0, steps=300, eval_every=100),
    ("small", "pretrain"): dict(blr=4e-3, epochs=6),
    ("small", "finetune"): dict(blr=4e-3, epochs=3),
    ("small", "probe"): dict(blr=10.0, epochs=1),
    ("small_cross", "pretrain"): dict(blr=1.2e-2, epochs=6),
    ("small_cross", "finetune"): dict(blr=4e-3, epochs=3),
    ("small_cross", "probe"): dict(blr=30.0, epochs=1, global_pool=True),
    ("photos", "pretrain"): dict(epochs=100),
    ("photos", "finetune"): dict(blr=2e-3, epochs=20, crop_scale=0.5, mixup=0.0, cutmix=0.0),
    ("photos", "probe"): dict(blr=20.0, epochs=20, crop_scale=0.5),
}

# ---------------------------------------------------------------------------------------------------------------------
# Part two: IPUs
#
# PopTorch compiles a whole update into one program: all forward and backward passes, and the optimizer's step. The
# blocks are spread over several IPUs, through which the micro-batches run as a pipeline. Gradients stay on the IPUs.


def import_poptorch() -> Any:
    try:
        import poptorch
    except (ImportError, AssertionError) as error:  # the latter under another torch than the SDK's
        raise UserError(
            "--device ipu needs PopTorch: get the Poplar SDK from downloads.graphcore.ai, source its `enable` script "
            f"and pip install its poptorch wheel ({first_line(error)})"
        ) from None
    return poptorch


def check_ipu_config(cfg: Config) -> None:
    if cfg.task == "probe":
        raise UserError("--task probe uses LARS, which PopTorch lacks; give --device cpu or cuda")
    if cfg.precision == "bf16":
        raise UserError("an IPU has no bf16; give --half or --precision fp32")
    if cfg.compile_only and cfg.ipu_model:
        raise UserError("--compile_only cannot be combined with --ipu_model")
    if cfg.ipu_version not in (1, 2, 21):
        raise UserError("--ipu_version must be 1, 2 or 21")
    for flag in ("parallel", "compile", "gradient_checkpointing"):
        if getattr(cfg, flag) != getattr(Config, flag):
            say(f"--{flag} has no effect on IPUs, which compile, and recompute within a pipeline, anyway")
    import_poptorch()


def join_poprun(cfg: Config) -> bool:
    """Whether poprun has started this process. Its instances are then our ranks, and it sets --replica."""
    try:
        import popdist
    except ImportError:
        popdist = None
    if not (popdist and popdist.isPopdistEnvSet()):
        if world_size() > 1:
            raise UserError("with --device ipu start one process, or several through poprun; --replica sets the copies")
        return False
    popdist.init()
    if popdist.getInstanceIndex() != rank() or popdist.getNumInstances() != world_size():
        raise UserError("poprun's instances are not the ranks that the environment names; unset RANK and WORLD_SIZE")
    cfg.replica = popdist.getNumTotalReplicas()
    return True


class Stack(NamedTuple):
    """The encoder or the decoder. Each runs through all of a replica's IPUs, from the first."""

    entrance: str  # the module before its blocks
    blocks: str  # the attribute that holds its blocks
    depth: int


class Stage(NamedTuple):
    first_module: str
    ipu: int


def blocks_on_each_ipu(cfg: Config, stacks: list[Stack]) -> list[Sequence[int]]:
    """For each stack, how many of its blocks each IPU holds: as --pipeline says, or else even shares."""
    even = []
    for stack in stacks:
        even += [len(share) for share in np.array_split(range(stack.depth), cfg.ipus)]
    counts = cfg.pipeline or even
    by_stack = loader.chunks(counts, cfg.ipus)
    places_every_block = [sum(share) for share in by_stack] == [stack.depth for stack in stacks]
    if len(counts) != len(even) or min(counts) < 0 or not places_every_block:
        raise UserError(f"--pipeline must spread the blocks over --ipus {cfg.ipus}, as in {' '.join(map(str, even))}")
    return by_stack


def stages(cfg: Config) -> list[Stage]:
    """The pipeline. A stage begins wherever the forward pass moves to another IPU."""
    stacks = [Stack("patch_embed", "blocks", cfg.depth)]
    if cfg.task == "pretrain":
        entrance = "decoder_mix" if cfg.decoder == "cross" else "decoder_embed"
        stacks.append(Stack(entrance, "decoder_blocks", cfg.decoder_depth))
    pipeline: list[Stage] = []

    def place(module: str, ipu: int) -> None:
        if not pipeline or pipeline[-1].ipu != ipu:
            pipeline.append(Stage(module, ipu))

    for stack, counts in zip(stacks, blocks_on_each_ipu(cfg, stacks)):
        place(stack.entrance, 0)
        ipu_of_block = np.repeat(range(cfg.ipus), counts).tolist()
        for number, ipu in enumerate(ipu_of_block):
            place(f"{stack.blocks}.{number}", ipu)
    return pipeline


def ipu_options(cfg: Config, accumulation: int, under_poprun: bool) -> Any:
    """The poptorch.Options of a run."""
    poptorch = import_poptorch()
    needed = 2 * len(stages(cfg)) - 1  # to fill the pipeline, forward and backward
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
    options.outputMode(poptorch.OutputMode.Sum)  # of each replica's micro-batches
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
    hint_at_reductions(options)

    if cfg.ipu_model:
        options.useIpuModel(True)
    else:
        cache = cfg.executable_cache or os.environ.get("POPTORCH_CACHE_DIR") or str(files.cache_dir() / "poptorch")
        options.enableExecutableCaching(cache)
    if cfg.compile_only:
        options.useOfflineIpuTarget(cfg.ipu_version)
    return options


def hint_at_reductions(options: Any) -> None:
    """Graphcore's hints for scheduling the reductions of gradients. They change no result."""
    with suppress(ImportError):
        import popart

        overlap = int(popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized)
        options._Popart.set("accumulateOuterFragmentSettings.schedule", overlap)
        options._Popart.set("replicatedCollectivesSettings.prepareScheduleForMergingCollectives", True)
        options._Popart.set("replicatedCollectivesSettings.mergeAllReduceCollectives", True)


def start_shielded_forkserver() -> None:
    """PopTorch's asynchronous loaders fetch in a child of this server, which inherits that stop signals are ignored.

    Those signals reach the whole process group, and the loop needs its batches until it has saved.
    """
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in loader.STOP_SIGNALS}
    multiprocessing.forkserver.ensure_running()
    for number, handler in handlers.items():
        signal.signal(number, handler)


class WithMarkedLoss(nn.Module):
    """What PopTorch compiles: a micro-batch's weighted loss terms, marked as the value to differentiate."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor, given: Tensor) -> Tensor | dict[str, Tensor]:
        """The loss or, if it has several terms, a dict that has each one's mean beside it."""
        terms = self.model(pixels, given, named=True)
        counts = common.Counts(self.model.counts(pixels, given), passes=1)
        means = common.means(terms, counts)
        for name, term in terms.items():
            if isinstance(counts[term.over], Tensor):  # PopTorch gives every micro-batch the same weight
                raise UserError(
                    f"the loss term {name!r} is over {term.over!r}, a count that may differ between micro-batches, "
                    'which an IPU cannot weigh. Count by shapes alone, or write Term(mean, over="passes")'
                )
        loss = import_poptorch().identity_loss(common.weighted_sum(terms, means), "none")
        logged = common.by_log_name(means)
        return {"loss": loss, **logged} if logged else loss


class Ipus:
    """A copy of the model on the IPUs, with its optimizer and its loader. The host's `model` evaluates and is saved."""

    def __init__(self, cfg: Config, model: Model, plan: Plan, options: Any) -> None:
        self.cfg = cfg
        self.model = model
        self.plan = plan
        self.options = options
        self.poptorch = import_poptorch()
        self.saved_rng: Tensor | None = None  # the state of the IPUs' generators in the checkpoint that is resumed

        dtype = common.DTYPES[cfg.precision]
        self.copy = copy.deepcopy(model)
        for p in self.copy.parameters():  # not the buffers: images are normalised in float32
            p.data = p.data.to(dtype)
        for block in self.copy.all_blocks():
            block.on_ipu = True
        for name, ipu in stages(cfg):
            self.poptorch.BeginBlock(self.copy.get_submodule(name), name, ipu)

        groups = parameter_groups(self.copy, cfg)
        self.lr_scales = [group.pop("lr_scale") for group in groups]  # PopTorch takes no keys that it does not know
        self.optimizer = self.poptorch.optim.AdamW(
            groups,
            lr=1.0,  # naming it here keeps it variable
            betas=BETAS[cfg.task],
            eps=1e-8,
            weight_decay=cfg.weight_decay,
            loss_scaling=cfg.loss_scale if cfg.precision == "fp16" else 1.0,
            accum_type=dtype if cfg.task == "pretrain" else torch.float32,  # of the gradients, as Graphcore has it
            first_order_momentum_accum_type=torch.float32,
            second_order_momentum_accum_type=torch.float32,
            max_grad_norm=cfg.clip or None,
        )

    def load_optimizer(self, state: Iterable[tuple[str, Tensor]]) -> None:
        """Take back what `fetch` has returned. Call this before `compile`."""
        parts: dict[str, dict[str, Tensor]] = {"ipu_state": {}, "ipu_param": {}, "rng_state": {}}
        for key, tensor in state:
            part, _, name = key.partition("/")
            parts[part][name] = tensor
        self.saved_rng = parts.pop("rng_state").get(str(rank()))
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), **parts})

    def compile(self, views: Views) -> None:
        """Make `executor`, a call of which is one update."""
        self.executor = self.poptorch.trainingModel(WithMarkedLoss(self.copy).train(), self.options, self.optimizer)
        say("compiling for the IPUs, or loading from the cache")
        blank = views.blank(self.plan.size // world_size())
        self.executor.compile(blank.images, blank.given)
        if self.saved_rng is not None and not self.cfg.compile_only:
            self.executor.rng_state = self.saved_rng.numpy().view(np.uint64).tolist()

    @contextmanager
    def running(self, views: Views, progress: common.Progress) -> Iterator[Iterator[tuple[Tensor, Tensor, Tally]]]:
        """Compile, and yield this process's (pixels, given, tally) for each update. Frees the IPUs in the end."""
        cfg = self.cfg
        first = loader.my_share(progress.positions["train"], self.plan.size, 0, 1)
        items = batches.Items(views, first, self.plan.size, max(1, self.plan.steps - progress.step))
        self.compile(views)
        if cfg.async_type != "normal":
            start_shielded_forkserver()
        modes = self.poptorch.DataLoaderMode
        loading = self.poptorch.DataLoader(
            self.options,
            items,
            cfg.batch_size,
            num_workers=loader.worker_count(cfg.workers),
            auto_distributed_partitioning=False,  # the items are this instance's already, in their order
            mode={"normal": modes.Sync, "async": modes.Async, "rebatch": modes.AsyncRebatched}[cfg.async_type],
            async_options=None if cfg.async_type == "normal" else {"load_indefinitely": False},
            rebatched_worker_size=min(cfg.rebatched_worker_size, len(first)) if cfg.async_type == "rebatch" else None,
            worker_init_fn=loader.ignore_stop_signals,
        )
        try:
            yield (items.complete(number, *tensors) for number, tensors in enumerate(loading))
        finally:
            loading.terminate()
            self.executor.destroy()

    def set_lr(self, lr: float) -> None:
        for group, scale in zip(self.optimizer.param_groups, self.lr_scales):
            group["lr"] = lr * scale
        self.executor.setOptimizer(self.optimizer)

    def reduce_update(
        self,
        outputs: Tensor | dict[str, Tensor],
        progress: common.Progress,
        tallies: Sequence[Tally],
        stop: common.StopRequest | None,
    ) -> dict[str, float]:
        """The losses of the whole update, on every host. `outputs` has each replica's sums over its micro-batches."""
        sums = outputs if isinstance(outputs, dict) else {"loss": outputs}
        totals = torch.stack([by_replica.float().sum() for by_replica in sums.values()])
        shares = totals * self.cfg.batch_size / self.plan.size
        losses = dict(zip(sums, common.agree(progress, shares, tallies, stop)))
        if not math.isfinite(losses["loss"]):  # the weights have been updated already, so there is no skipping
            raise UserError(
                f"the loss of update {progress.step + 1} is {losses['loss']}; checkpoints are kept. "
                "Try a lower --loss_scale"
            )
        return losses

    def fetch(self) -> dict[str, Tensor]:
        """Bring the host's model up to date, and return the state of the optimizer and of the IPUs' generators."""
        self.executor.copyWeightsToHost()
        frozen = {name for name, p in self.copy.named_parameters() if not p.requires_grad}  # the host's are unrounded
        learnt = {name: tensor for name, tensor in self.copy.state_dict().items() if name not in frozen}
        self.model.load_state_dict(learnt, strict=False)

        state = {}
        optimizer_state = self.optimizer.state_dict()
        for part in ("ipu_state", "ipu_param"):
            for name, tensor in optimizer_state[part].items():
                state[f"{part}/{name}"] = tensor
        my_words = np.array(self.executor.rng_state, np.uint64).view(np.int64)  # torch has no unsigned 64-bit type
        for host, words in enumerate(common.gather([my_words])):
            state[f"rng_state/{host}"] = torch.from_numpy(words)
        return state


def train_on_ipus(cfg: Config, host: torch.device, stop: common.StopRequest) -> None:
    """Like `train`, with one call in place of its middle. There is no gradient norm, and no update is skipped."""
    under_poprun = join_poprun(cfg)
    data = open_data(cfg, training=True)
    training = data.require_training()
    plan = Plan(cfg, training.order.total)
    start = find_start(cfg)
    options = ipu_options(cfg, plan.accumulation, under_poprun)
    identity = run_identity(cfg, data)
    start.require_same(identity)
    model = build_model(cfg, start)

    ipus = Ipus(cfg, model, plan, options)
    if cfg.compile_only:
        ipus.compile(training)
        return say("compiled; the program is in the executable cache")
    if start.resume and start.meta:
        ipus.load_optimizer(checkpoints.read(start.path, "optimizer"))
        progress = common.Progress(**start.meta["progress"])
        say(f"resuming from {start.path} after update {progress.step}")
    else:
        progress = first_progress(start, plan, cfg)
    del start  # it may hold a whole file of weights
    announce(model, plan, cfg, f"{cfg.replica} x {cfg.ipus} IPUs")

    validation: dict[str, float] = {}
    on_host = replace(cfg, precision="fp32", compile=False)  # for evaluating
    with ipus.running(training, progress) as updates, open_log(cfg, plan, progress, training) as log:
        for step in range(progress.step, plan.steps):
            pixels, given, tally = log.wait_for(updates)
            lr = plan.lr(step)
            ipus.set_lr(lr)
            outputs = ipus.executor(pixels, given)  # every forward and backward pass, clipping, the optimizer's step
            losses = ipus.reduce_update(outputs, progress, [tally], stop)
            progress.step += 1
            progress.positions["train"] += plan.size
            log.end_update([tally], cfg.max_corrupt_rate)

            evaluates = plan.evaluates(progress.step)
            saves = progress.should_save(cfg.save_every, plan.steps)
            if evaluates or saves:
                optimizer_state = ipus.fetch()
            validation = held_out_scores(model, data, on_host, host) if evaluates else {}
            log.step({**losses, "lr": lr}, validation)
            if saves:
                log.flush()
                folder = common.save_checkpoint(cfg, model, model.state_dict(), optimizer_state, progress, identity)
            if progress.stopping:
                return common.stopped(progress.step, folder)

    stop.begin_final_scoring()
    conclude(model, data, validation, progress, on_host, host)


# ---------------------------------------------------------------------------------------------------------------------
# Main


def check_config(cfg: Config) -> None:
    mae_flags.check_config(cfg)
    patches = (cfg.input_size // cfg.patch_size) ** 2
    if cfg.task == "pretrain" and not 0 < visible_patches(cfg) < patches:
        raise UserError(f"--mask_ratio {cfg.mask_ratio} must hide at least one patch and leave at least one")
    hidden = patches - visible_patches(cfg)
    if cfg.task == "pretrain" and not 0 < predicted_patches(cfg) <= hidden:
        raise UserError(
            f"--predict_ratio {cfg.predict_ratio} takes {predicted_patches(cfg)} of the {patches} patches; "
            f"it must take at least one, and at most the {hidden} that --mask_ratio {cfg.mask_ratio} hides"
        )
    if cfg.device == "ipu" and cfg.mode == "train" and not cfg.dry_run:
        check_ipu_config(cfg)


def parse_config(argv: Sequence[str] | None = None) -> Config:
    read_config = functools.partial(mae_flags.read_config, presets=PRESETS)
    given = flags.parse_flags(Config, PRESETS, mae_flags.OLD_FLAGS, argv, __doc__, read_config)
    mae_flags.translate(given, MODELS)
    mae_flags.choose_preset(given)

    # The task decides some of the defaults, and some of the small presets' values.
    named_preset = PRESETS.get(given.get("preset", ""), {})
    task = given.get("task") or named_preset.get("task", "pretrain")
    presets = {name: {**preset, **SMALL_RUNS.get((name, task), {})} for name, preset in PRESETS.items()}
    defaults = functools.partial(mae_flags.implied_by_start, given, task, task_defaults=TASK_DEFAULTS)

    recipe = flags.recipe_name(__file__)
    if recipe == "mae-ipu":  # this file under its own name, whose runs are not all on IPUs
        recipe = "mae"
    cfg = flags.resolve_config(Config, presets, given, f"{recipe}-{task}", inputs=["compile_only"], beneath=defaults)
    mae_flags.forget_other_data(cfg, given)
    mae_flags.follow_graphcores_fine_tuning(cfg, given)
    check_config(cfg)
    mae_flags.replace_ineffective(cfg)
    return cfg


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        cfg = parse_config(argv)
        if cfg.dry_run:
            return common.dry_run(cfg, {}, rehearsal)
        host = "cpu" if cfg.device == "ipu" else cfg.device
        with common.started(cfg, {demo.DEMO: demo.write_demo}, host, url=cfg.dist_url) as (device, stop):
            if cfg.mode == "train":
                train(cfg, device, stop)
            elif cfg.mode == "eval":
                evaluate(cfg, device)
            elif cfg.mode == "sample":
                sample(cfg, device)
            elif cfg.mode in ("predict", "embed"):
                predict(cfg, device)
            else:
                export(cfg)


former.keep_names(__name__, "mae")

if __name__ == "__main__":
    main()
