"""X-VLM: align texts with images and their regions, then fine-tune for retrieval, VQA, NLVR2, grounding or captions.

    python train_xvlm.py                                                     # the demo; add --task for any other task
    torchrun --nproc_per_node 8 train_xvlm.py --preset 4m --train_file images/ --train_file_regions regions/
    torchrun --nproc_per_node 8 train_xvlm.py --task itr_coco --init runs/xvlm-pretrain_4m_base-4m

Zeng et al. 2022, whose task names, YAML keys and files work here; `re_bbox` is GeoText-1652's (Chu et al. 2024).
Sections: config, towers, model, tasks, the table of tasks, set-up, evaluation, sampling and export, the loop, main.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import boxes, scores
    from data.batching.order import Tally, generator, subset
    from data.batching.packing import Ragged, Runs, beside
    from data.errors import UserError, blame, exit_on_user_error
    from data.formats import files, images, taskfiles, text as texts, weights
    from data.formats.lines import Lines
    from data.formats.taskfiles import Entry, as_list
    from data.run import checkpoints, metrics, pictures
    from data.xvlm import batches as groups, demo as shape_tasks, flags as xvlm_yaml, original as xvlm, towers
    from data.xvlm.batches import COUNTS, Batch, Request, Source
    from data.xvlm.evals import Reward
    from data.xvlm.samples import Layout, Reader
    from data.xvlm.wordpieces import Masking, Vocabulary, clean_caption
else:  # installed as nanorecipes
    from . import common
    from .data import boxes, scores
    from .data.batching.order import Tally, generator, subset
    from .data.batching.packing import Ragged, Runs, beside
    from .data.errors import UserError, blame, exit_on_user_error
    from .data.formats import files, images, taskfiles, text as texts, weights
    from .data.formats.lines import Lines
    from .data.formats.taskfiles import Entry, as_list
    from .data.run import checkpoints, metrics, pictures
    from .data.xvlm import batches as groups, demo as shape_tasks, flags as xvlm_yaml, original as xvlm, towers
    from .data.xvlm.batches import COUNTS, Batch, Request, Source
    from .data.xvlm.evals import Reward
    from .data.xvlm.samples import Layout, Reader
    from .data.xvlm.wordpieces import Masking, Vocabulary, clean_caption

# Shapes: B rows of text, T tokens in a row, M tokens in all rows, I images, N tokens of an image, G patches a side,
# H heads, D text width, Dv vision width, E width of the shared space, V vocabulary.

# ---------------------------------------------------------------------------------------------------------------------
# Config


@dataclass
class Config:
    """The defaults are those of fine-tuning. Each task changes some: see TASKS."""

    # The run
    preset: str = ""  # defaults < the task's < preset < --config < flags
    config: str = ""  # a YAML file of flags, or one of the original's; in a chained task, for the first stage
    config_finetune: str = ""  # the same for a chained task's second stage
    mode: Literal["train", "eval", "sample", "export"] = "train"  # what to do
    task: str = "pretrain_4m_base"  # one of those listed below
    out_dir: str = ""  # folder or URL, resumed if it has a checkpoint; default: one in runs/
    init: str = ""  # starting weights, of any task: a run or checkpoint of ours, or a file of the original's
    init_partial: bool = False  # let --init leave out, and list, the tensors that do not fit
    load_ckpt_from: str = ""  # the result of a chained task's first stage, which is then skipped
    best: bool = True  # take a run's best weights on the validation data, not its latest
    seed: int = 42  # of the initial weights, the sample order, the augmentation and the negatives
    offline: bool = False  # use local model files only, and keep wandb offline

    # Model
    vision_encoder: str = ""  # a Swin, CLIP, ViT or ViTMAE: hub name, folder or file; default: the original's
    vision_config: str = ""  # the original's JSON file of sizes
    use_swin: bool = True  # the tower's kind, where --vision_encoder does not tell; with neither of the two, DeiT
    use_clip_vit: bool = False  # wins over --use_swin
    image_res: int = 384  # pixels on an image's side; pre-training and first stages: 224
    text_encoder: str = ""  # a BERT or RoBERTa with its tokenizer: hub name or folder; default: the base one
    text_config: str = ""  # a JSON file that changes its sizes or fusion_layer, which is half the depth
    use_roberta: bool = False  # for the default --text_encoder
    load_bertL_by_sep: bool = False  # fill the fusion layers from every second layer of a deeper BERT
    pretrained_towers: bool = True  # without --init; if false, the towers start from random weights
    freeze_vision: bool = False  # do not train the vision tower
    freeze_text: bool = False  # do not train the embeddings and the layers below the fusion layers
    embed_dim: int = 256  # of the space in which images and texts are compared
    temp: float = 0.07  # that comparison's initial temperature
    dropout: float | None = None  # in the text layers and as Swin's drop path; default: 0.1

    # Data
    train_file: list[str] = field(default_factory=list)  # annotation files; pre-training: line files, shards or folders
    train_file_regions: list[str] = field(default_factory=list)  # pre-training: line files with boxes
    domain_file: list[str] = field(default_factory=list)  # a chained task's data for its first stage
    val_file: list[str] = field(default_factory=list)  # chooses the best weights; pre-training: as for retrieval
    test_file: list[str] = field(default_factory=list)  # scored at the end, and by --mode eval
    image_root: str = ""  # the folder that the annotations' image paths start from
    vqa_root: str = ""  # the same for VQA's entries; default: --image_root
    vg_root: str = ""  # and for those of Visual Genome
    answer_list: str = ""  # VQA: a JSON list of the answers to choose from
    refcoco_data: str = ""  # grounding: holds refcoco+/, for entries that have a ref_id and no box
    det_file: str = ""  # weak grounding: candidate boxes by image id, for entries that have none
    val_gt_file: str = ""  # captioning: a COCO file with the references of --val_file, if that has none
    test_gt_file: str = ""  # the same for --test_file
    image_key: str = "binary"  # line files: the field that holds the image
    is_image_rpath: bool = False  # it holds a path, not base64
    caption_key: str = "caption"  # the field that holds the text, or a list to draw from
    tokenized: bool = False  # that text is word pieces already
    region_image_key: str | None = None  # for --train_file_regions; default: --image_key
    region_is_image_rpath: bool | None = None  # default: --is_image_rpath
    region_caption_key: str | None = None  # default: --caption_key
    region_tokenized: bool | None = None  # default: --tokenized
    max_words: int = 30  # longer texts are cut
    max_tokens: int = 40  # and so are those of more tokens, [CLS] included
    crop_scale: float = 0.5  # least share of an image's area in a training crop; 1 for no crop
    flip: bool = True  # mirror half of the training images
    careful_hflip: bool = False  # with boxes: not if the text says left or right
    rand_augment: bool = True  # retouch training images at random
    max_regions: int = 5  # rows from one region record
    min_perc_in_image: float = 0.5  # a region is kept if more than this share of it lies in the crop
    calc_image_bbox_loss: bool = False  # a region record's caption has the whole image as its box
    mask_prob: float = 0.25  # share of the tokens that is masked
    max_masks: int = 8  # at most this many in a text
    mask_whole_word: bool = True  # mask all pieces of a word
    skipgram_prb: float = 0.2  # chance of masking a span
    skipgram_size: int = 3  # its greatest length
    max_corrupt_rate: float = 0.25  # a larger share of corrupt records stops the run
    workers: int = 4  # loader processes for each rank; at most one for each core

    # Optimisation
    steps: int | None = None  # iterations, each with its region update if it has one; default: from --epochs
    domain_steps: int | None = None  # the same for a chained task's first stage; default: --steps
    epochs: int = 10  # passes over the data
    train_dataset_size: int | None = None  # rows in an epoch; default: counted
    global_batch: int | None = None  # rows in an update; default: --batch_size for each rank
    batch_size: int = 20  # rows in a forward pass
    group_size: int | None = None  # rows that take hard negatives from each other; default: those of a forward pass
    region_batch_size: int | None = None  # region rows for each --batch_size image rows; default: as many
    max_images: int | None = None  # records that those come from; default: 3/8 as many
    iter_perc: float = 0.5  # share of the iterations that have a region update
    itc_grad_weight: float = 1.0  # of the contrastive gradient in the encoders; the original's is 1 / ranks
    lr: float = 3e-5  # peak learning rate
    lr_mult: float = 2.0  # times this for the weights that the task adds
    lr_scheduler: Literal["constant", "linear", "cosine"] = "linear"  # after the warm-up
    warmup_steps: float = 0.1  # iterations of linear warm-up from 0; below 1, a share of the run
    weight_decay: float = 0.01  # not on biases and the towers' norms
    clip: float = 0.0  # largest gradient norm; 0 for no limit
    label_smoothing: float = 0.1  # captioning
    sc_train_sample_n: int = 5  # self-critical training: captions drawn for each image
    sc_baseline_type: Literal["greedy", "sample"] = "greedy"  # the greedy caption's reward, or the other samples'
    cider_cached_tokens: str = ""  # a pickle of CIDEr's n-gram counts, or `corpus`; default: counted in --train_file

    # Evaluation and sampling
    eval_samples: int = 0  # at most this many entries of each held-out file; 0 for all
    batch_size_test: int = 32  # entries in a forward pass
    batch_size_test_text: int = 256  # retrieval: texts, or pairs of an image and a text, in a forward pass
    k_test: int = 128  # retrieval: candidates that the fusion layers re-rank; VQA: answers that are scored whole
    block_num: int | None = None  # weak grounding: the layer whose attention is read; default: the middle fusion layer
    prompt: str = "a picture of "  # captioning: comes before each caption
    num_beams: int = 3  # captioning
    min_length: int = 5  # of a caption, in tokens, with [CLS] and the prompt
    max_length: int = 20  # the same
    images: list[str] = field(default_factory=list)  # --mode sample: image files; default: held-out entries
    text: list[str] = field(default_factory=list)  # --mode sample: captions, questions, statements or expressions

    # Logging and checkpoints
    log_every: int = 50  # iterations between rows of metrics.jsonl
    eval_every: int | None = None  # iterations between evaluations; default: an epoch; 0 for only at the end
    start_eval: int = 0  # the first epoch with an evaluation
    save_every: int | None = None  # iterations between checkpoints; default: --ckpt_frequent epochs
    ckpt_frequent: int = 1  # epochs between checkpoints, besides --save_every
    keep_checkpoints: int = 0  # how many of the newest to keep; 0 for all
    wandb: bool = False  # log to Weights & Biases
    wandb_project: str = ""  # its project
    wandb_entity: str = ""  # its team
    run_name: str = ""  # the run's name in wandb
    tensorboard: bool = False  # log to <out_dir>/tensorboard

    # Hardware
    device: str = "auto"  # cuda, mps or cpu
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto is bf16 on a GPU that has it, else fp32
    parallel: Literal["ddp", "fsdp", "hybrid"] = "ddp"  # hybrid shards within a node and replicates across nodes
    zero2: bool = False  # with fsdp or hybrid: keep parameters gathered between the forward and backward pass
    gradient_checkpointing: bool = False  # recompute each block in the backward pass, to save memory
    compile: bool = False  # torch.compile each block
    dist_url: str = "env://"  # where the ranks meet


OLD_FLAGS = {
    "checkpoint": common.OldFlag("init"),
    "output_dir": common.OldFlag("out_dir"),
    "evaluate": common.OldFlag("mode", "eval"),
    "bs": common.OldFlag(kind="int"),
    "dist": common.OldFlag(kind="str", refusal="give it to launch/xvlm.sh, which starts the processes"),
    "batch_size_train": common.OldFlag("batch_size"),
    "num_warmup_steps": common.OldFlag("warmup_steps"),
    "sched": common.OldFlag("lr_scheduler"),
    "ckpt_frequent_step": common.OldFlag("save_every"),
    "eval_steps": common.OldFlag("eval_every"),
    **common.no_effect("output_hdfs", "the ranks exchange their results directly"),
    **common.no_effect(
        "opt schedular_lr grad_accumulate_steps coco_file sc_beam_size syncbn", "it had none in the original"
    ),
    **common.no_effect("fp16_opt_level fp16_loss_scale", "see --precision"),
    **common.no_effect("rng_seed", "--seed decides everything"),
    **common.no_effect("region_num_workers", "the --workers read both streams"),
    **common.no_effect("patch_size num_dec_layers", "it follows from the towers"),
    **common.no_effect("vlue_test", "the entries tell"),
    **common.no_effect("world_size", "the launcher's variables say"),
}

DEMO = files.cache_dir() / "xvlm-demo-1"
PRESETS: dict[str, dict[str, Any]] = {
    "demo": dict(  # each task adds to this: see TASKS
        vision_config=f"{DEMO}/vision.json",
        use_swin=False,
        text_encoder=f"{DEMO}/bert",
        pretrained_towers=False,
        image_res=shape_tasks.SIZE,
        image_root=str(DEMO),
        answer_list=f"{DEMO}/answer_list.json",
        embed_dim=32,
        dropout=0.0,
        crop_scale=1.0,
        rand_augment=False,
        steps=200,
        global_batch=32,
        batch_size=32,
        group_size=8,
        lr=5e-4,
        warmup_steps=0.1,
        clip=1.0,
        k_test=8,
        batch_size_test=50,
        log_every=50,
        eval_every=100,
        start_eval=0,
        save_every=100,
        ckpt_frequent=0,
        keep_checkpoints=2,
        workers=0,
    ),
    "small": dict(  # for a laptop
        vision_encoder="google/vit-base-patch16-224",
        freeze_vision=True,
        freeze_text=True,
        image_res=112,
        crop_scale=0.6,
        steps=200,
        batch_size=16,
        iter_perc=0.25,
        lr=1e-4,
        lr_mult=5.0,
        warmup_steps=0.05,
        k_test=8,
        log_every=10,
        eval_every=0,
        save_every=100,
        ckpt_frequent=0,
        keep_checkpoints=2,
        workers=0,
    ),
    "4m": dict(global_batch=1024, train_dataset_size=5114489, itc_grad_weight=1 / 8),
    "16m": dict(
        global_batch=3072,
        train_dataset_size=16219845,
        itc_grad_weight=1 / 24,
        epochs=38,
        max_words=30,
        max_tokens=30,
        max_masks=6,
        region_tokenized=True,
    ),
}

TOWER_FLAGS = "vision_encoder vision_config use_swin use_clip_vit text_encoder text_config use_roberta".split()
MODEL_FLAGS = [*TOWER_FLAGS, "embed_dim"]  # which --init brings along
TRAINING_FLAGS = """task image_res embed_dim freeze_vision freeze_text seed image_key caption_key tokenized max_words
    max_tokens crop_scale flip careful_hflip rand_augment max_regions min_perc_in_image calc_image_bbox_loss mask_prob
    max_masks mask_whole_word skipgram_prb skipgram_size prompt""".split()  # a run cannot change these, nor its towers
FILE_FLAGS = "train_file train_file_regions val_file test_file".split()
PATH_FLAGS = [*FILE_FLAGS, *"image_root vqa_root vg_root det_file val_gt_file test_gt_file".split()]
PER_START = "config_finetune load_ckpt_from best images text dist_url".split()  # never taken over from a checkpoint


def last_stage_in(run: str) -> str:
    """A chained task's checkpoints are in a sub-folder of its run."""
    return files.join(run, "finetune") if run and files.is_dir(files.join(run, "finetune")) else run


def task_named(flags: dict[str, Any], in_file: dict[str, Any]) -> str:
    """As given, or as in the run's folder, or, where nothing is trained, as in --init."""
    runs = [last_stage_in(flags.get("out_dir", "")), flags.get("init") if flags.get("mode", "train") != "train" else ""]
    names = [flags.get("task"), in_file.get("task"), *(common.stored_config(run).get("task") for run in runs)]
    name = re.sub(r"^(coco_capt_domain).*", r"\1", next(filter(None, names), Config.task))  # it takes any suffix
    if name not in TASKS:
        raise UserError(f"--task cannot be {name!r}; choose from {', '.join(TASKS)}")
    return name


def is_first_stage(cfg: Config) -> bool:
    return any(cfg.task == task.domain for task in TASKS.values())


def earlier_stages(cfg: Config) -> list[tuple[str, str]]:
    """(task, sub-folder) of what is trained first: a chained task's first stage, and whatever a demo starts from."""
    task, needs_weights = TASKS[cfg.task], cfg.preset == "demo" and not cfg.init and cfg.task != Config.task
    if checkpoints.committed(cfg.out_dir) or (cfg.mode != "train" and not (task.after and needs_weights)):
        return []
    between = task.after or task.demo_start
    for_demo = [(Config.task, "pretrain"), *([(between, between)] if between else [])] if needs_weights else []
    return for_demo + ([(task.domain, "domain")] if task.domain and not cfg.load_ckpt_from else [])


def parse_stages(argv: Sequence[str] | None = None) -> list[Config]:
    """The configs of the stages to run, the task itself last. Each stage starts from the one before."""
    about = f"{__doc__}\nTasks: {', '.join(TASKS)}"
    flags = common.parse_flags(Config, PRESETS, OLD_FLAGS, argv, about, read_config=lambda _: {})  # it is for one stage
    in_file = read_flags(flags, "config")
    flags = {**{key: in_file[key] for key in (*PER_START, *common.PER_START, "preset") if key in in_file}, **flags}
    with blame("init"):
        flags["init"] = last_stage_in(flags.get("load_ckpt_from") or flags.get("init", ""))
    name = task_named(flags, in_file)
    task, top = TASKS[name], flags.get("out_dir") or f"runs/xvlm-{name}-{flags.get('preset') or 'custom'}"
    if task.after and flags.get("mode", "train") == "train":
        flags["mode"] = "eval"
    if task.domain:
        last = stage_config(name, {**flags, "out_dir": f"{top}/finetune"}, read_flags(flags, "config_finetune"))
    else:
        last = stage_config(name, flags, in_file)

    stages: list[Config] = []
    for stage, folder in earlier_stages(last):
        own = {key: value for key, value in flags.items() if key not in ("bs", "mode", *FILE_FLAGS)}
        own.update(out_dir=files.join(top, folder), init=stages[-1].out_dir if stages else last.init)
        if last.domain_steps:
            own["steps"] = last.domain_steps
        if folder == "domain" and (last.domain_file or last.train_file_regions):
            own[TASKS[stage].model.STREAMS[0][0]] = last.domain_file or last.train_file_regions
        stages.append(stage_config(stage, own, in_file if folder == "domain" else {}))
    if stages:
        last.init = stages[-1].out_dir
        for flag in MODEL_FLAGS:  # where it names no towers of its own, it has those of the first stage
            if getattr(last, flag) == getattr(Config, flag):
                setattr(last, flag, getattr(stages[0], flag))
    return [*stages, last]


def parse_config(argv: Sequence[str] | None = None) -> Config:
    return parse_stages(argv)[-1]


def read_flags(flags: dict[str, Any], flag: str) -> dict[str, Any]:
    """Those in the YAML file that a flag names."""
    url = flags.get(flag, "")
    with blame(flag):
        return common.typed_flags(Config, OLD_FLAGS, xvlm_yaml.read(url), url) if url else {}


def stage_config(name: str, flags: dict[str, Any], in_file: dict[str, Any]) -> Config:
    task, standard_file = TASKS[name], f"configs/{TASKS[name].yaml}.yaml"
    if not in_file and not flags.get("preset") and flags.get("task") and files.exists(standard_file):
        common.say(f"reading {standard_file}")
        in_file = read_flags({"config": standard_file}, "config")
    given = {**in_file, **flags}
    if (size := given.pop("bs", 0)) > 0:
        given.setdefault("global_batch", size)
    if "epochs" in flags or "epochs" in in_file and "steps" not in in_file:
        given["steps"] = flags.get("steps")
    demo_files = {flag: [f"{DEMO}/{file}"] for flag, file in task.demo_files.items()}
    presets = {**PRESETS, "demo": {**PRESETS["demo"], **demo_files, **task.demo}}

    def beneath(_: bool) -> dict[str, Any]:  # the original's paths hold only if no data is named
        has_data = given.get("preset") == "demo" or any(given.get(flag) for flag in FILE_FLAGS)
        return {"task": name, **{k: v for k, v in task.defaults.items() if not (has_data and k in PATH_FLAGS)}}

    mode = given.get("mode", "train")
    stored = common.stored_config(given.get("out_dir")) or common.stored_config(given.get("init"))
    if stored and stored.get("task") != name:  # of another task's settings only the model holds, as in training
        given["mode"] = "train"
    inputs = ["task", "domain_file", *FILE_FLAGS]
    cfg = common.resolve_config(Config, presets, given, f"xvlm-{name}", inputs, MODEL_FLAGS, PER_START, beneath)
    cfg.task, cfg.mode = name, mode
    check_config(cfg)
    return cfg


def check_config(cfg: Config) -> None:
    counts = """image_res embed_dim max_words max_regions max_masks steps domain_steps epochs train_dataset_size
        global_batch batch_size group_size region_batch_size max_images sc_train_sample_n batch_size_test
        batch_size_test_text k_test num_beams""".split()
    amounts = """max_corrupt_rate workers itc_grad_weight lr lr_mult warmup_steps weight_decay clip eval_samples
        min_length log_every eval_every start_eval save_every ckpt_frequent keep_checkpoints""".split()
    common.require_at_least(cfg, 0, *amounts)
    common.require_at_least(cfg, 1, *counts)
    common.require_at_least(cfg, 3, "max_tokens")
    common.require_at_least(cfg, 0.001, "temp", "crop_scale")
    common.require_shares(cfg, *"dropout crop_scale mask_prob skipgram_prb iter_perc label_smoothing".split())
    if not 0 <= cfg.min_perc_in_image < 1:
        raise UserError("--min_perc_in_image must be at least 0 and below 1")
    if cfg.sc_baseline_type == "sample":
        common.require_at_least(cfg, 2, "sc_train_sample_n")


# ---------------------------------------------------------------------------------------------------------------------
# Towers


class Sight(NamedTuple):
    """What cross-attention can look at. Each view is a list of vectors in one table, so that views can share them."""

    table: Tensor  # (any, Dv)
    views: Tensor  # (views, N): rows of the table; the first stands for the whole
    visible: Tensor | None = None  # (views, N)

    @classmethod
    def of(cls, tokens: Tensor) -> Sight:
        table = tokens.flatten(0, 1)
        return cls(table, torch.arange(len(table), device=table.device).view(len(tokens), -1))

    def pick(self, views: Any) -> Sight:
        views = beside(views, self.table)
        return Sight(self.table, self.views[views], None if self.visible is None else self.visible[views])

    def spread(self, table: Tensor) -> Tensor:
        return table.index_select(0, self.views.flatten()).unflatten(0, self.views.shape)  # (views, N, any)

    def summary(self) -> Tensor:
        return self.table.index_select(0, self.views[:, 0])


def attend(
    q: Tensor, kv: Tensor, heads: int, visible: Tensor | None, gate: Tensor | None = None, **options: Any
) -> Tensor:
    """(B, queries, D) and (B, keys, 2 D) -> (B, queries, D). `gate` multiplies the probabilities, for Grad-CAM."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, *kv.chunk(2, -1)))
    if gate is not None:
        y = ((q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) * gate) @ v
    else:
        y = F.scaled_dot_product_attention(q, k, v, None if visible is None else visible[:, None, None], **options)
    return y.transpose(1, 2).flatten(2)


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class VisionBlock(nn.Module):
    def __init__(self, spec: towers.Spec) -> None:
        super().__init__()
        width, hidden, self.heads, self.act = spec["width"], spec["hidden"], spec["heads"], spec["act"]
        self.norm1, self.norm2 = nn.LayerNorm(width, spec["eps"]), nn.LayerNorm(width, spec["eps"])
        self.attn: Any = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp: Any = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        q, kv = self.attn.qkv(self.norm1(x)).split([x.shape[-1], 2 * x.shape[-1]], -1)
        x = x + self.attn.proj(attend(q, kv, self.heads, visible))
        return x + self.mlp.fc2(ACTIVATIONS[self.act](self.mlp.fc1(self.norm2(x))))  # type: ignore[operator]


class ViT(nn.Module):
    """CLIP's or DeiT's. The last few blocks run once more for each region, which attends to its own patches only."""

    def __init__(self, spec: towers.Spec, size: int, _: float) -> None:
        super().__init__()
        self.width, self.patch, is_clip = spec["width"], spec["patch"], spec["kind"] == "clip"
        self.shared_depth = spec["depth"] - min(spec["depth"], max(1, spec["local_depth"]))
        projection = nn.Conv2d(3, self.width, self.patch, self.patch, bias=not is_clip)
        self.patch_embed: Any = nn.ModuleDict({"proj": projection})
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, self.width))
        self.pos_embed = nn.Parameter(0.5 * torch.randn(1, 1 + (size // self.patch) ** 2, self.width))
        self.norm_pre = nn.LayerNorm(self.width, spec["eps"]) if is_clip else nn.Identity()
        self.blocks = nn.ModuleList(VisionBlock(spec) for _ in range(spec["depth"]))
        self.norm = nn.LayerNorm(self.width, spec["eps"])

    def forward(self, pixels: Tensor, image_of: Tensor, visible: Tensor | None) -> Sight:
        x = self.patch_embed.proj(pixels).flatten(2).mT
        x = self.norm_pre(torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1) + self.pos_embed)  # (I, N, Dv)
        for block in self.blocks[: self.shared_depth]:
            x = block(x, None)
        x = x if visible is None else torch.cat([x, x.index_select(0, image_of)])
        for block in self.blocks[self.shared_depth :]:
            x = block(x, visible)
        return Sight.of(self.norm(x))._replace(visible=visible)


class Swin(nn.Module):
    """timm's, with windows as large as the last stage. A view's first token is the mean of its patches."""

    def __init__(self, spec: towers.Spec, size: int, drop_path: float) -> None:
        from timm.models.swin_transformer import SwinTransformer

        super().__init__()
        self.patch, sizes = 2 ** (len(spec["depths"]) + 1), {key: spec[key] for key in ("embed_dim", "depths")}
        options = {"num_heads": spec["heads"], "window_size": max(1, size // self.patch), "drop_path_rate": drop_path}
        self.swin: Any = SwinTransformer(size, num_classes=0, **sizes, **options)
        self.width = self.swin.num_features

    @property
    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.swin.layers for block in stage.blocks]

    def forward(self, pixels: Tensor, image_of: Tensor, visible: Tensor | None) -> Sight:
        patches = self.swin.forward_features(pixels).flatten(1, 2)  # (I, G * G, Dv)
        (table, views, _), means = Sight.of(patches), patches.mean(1)
        if visible is not None:  # a region shares its image's patches, and so their keys and values
            shares = F.normalize(visible[len(pixels) :, 1:].to(patches.dtype), 1, 1)
            means = torch.cat([means, (shares[:, None] @ patches.index_select(0, image_of))[:, 0]])
            views = torch.cat([views, views[image_of]])
        firsts = len(table) + torch.arange(len(means), device=table.device)
        return Sight(torch.cat([table, means]), torch.cat([firsts[:, None], views], 1), visible)


class Where(NamedTuple):
    """How the tokens that pass through a layer stand in rows."""

    rows: Runs
    visible: Tensor | None  # (B, T): no padding
    causal: bool
    viewers: Runs  # the outputs that share a view
    asked: Runs  # the outputs of each row
    read: Tensor | None = None  # their tokens, if not all


class Attention(nn.Module):
    def __init__(self, spec: towers.Spec) -> None:
        super().__init__()
        width, self.heads = spec["hidden_size"], spec["num_attention_heads"]
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, spec["layer_norm_eps"])
        self.dropout = nn.Dropout(spec["hidden_dropout_prob"])
        self.attention_dropout = spec["attention_probs_dropout_prob"]

    def forward(self, x: Tensor, runs: Runs, kv: Tensor, visible: Tensor | None, **options: Any) -> Tensor:
        dropout = self.attention_dropout * self.training
        y = attend(runs.pad(self.query(x)), kv, self.heads, visible, dropout_p=dropout, **options)
        return self.norm(x + self.dropout(self.out(runs.unpad(y))))


class TextLayer(nn.Module):
    def __init__(self, spec: towers.Spec, sees: bool) -> None:
        super().__init__()
        width, hidden = spec["hidden_size"], spec["intermediate_size"]
        self.own, self.own_kv = Attention(spec), nn.Linear(width, 2 * width)
        self.cross = Attention(spec) if sees else None
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dropout = nn.Dropout(spec["hidden_dropout_prob"])
        self.last_norm = nn.LayerNorm(width, spec["layer_norm_eps"])

    def forward(
        self, x: Tensor, where: Where, seen: tuple[Tensor, Any] | None, past: Tensor | None, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """(M, D) -> the outputs that are read, and a cache of keys and values, those of the `past` included."""
        kv = where.rows.pad(self.own_kv(x))  # (B, T, 2 D)
        kv = kv if past is None else torch.cat([past, kv], 1)
        x = x if where.read is None else x.index_select(0, where.read)
        x = self.own(x, where.asked, kv, where.visible, is_causal=where.causal and past is None)
        if self.cross is not None and seen is not None:
            x = self.cross(x, where.viewers, *seen, gate=gate)
        return self.last_norm(x + self.dropout(self.down(F.gelu(self.up(x))))), kv.detach()


class LanguageHead(nn.Module):
    def __init__(self, spec: towers.Spec) -> None:
        super().__init__()
        self.dense = nn.Linear(spec["hidden_size"], spec["hidden_size"])
        self.norm = nn.LayerNorm(spec["hidden_size"], spec["layer_norm_eps"])
        self.bias = nn.Parameter(torch.zeros(spec["vocab_size"]))

    def forward(self, x: Tensor, words: Tensor) -> Tensor:
        return F.linear(self.norm(F.gelu(self.dense(x))), words, self.bias).float()


class Bert(nn.Module):
    """Text layers, then fusion layers with cross-attention. Rows are packed end to end, without pad tokens.

    With several `images`, each fusion layer stands that many times, once for each, with one projection of their tokens.
    """

    def __init__(
        self,
        spec: towers.Spec,
        seen_width: int,
        head: bool,
        causal: bool = False,
        images: int = 1,
        text_layers: bool = True,
    ) -> None:
        super().__init__()
        width, fusion = spec["hidden_size"], spec["num_hidden_layers"] - spec["fusion_layer"]
        self.causal, self.first_fusion, self.offset = causal, spec["fusion_layer"] * text_layers, 2 * spec["roberta"]
        self.words = nn.Embedding(spec["vocab_size"], width)
        self.positions = nn.Embedding(spec["max_position_embeddings"], width)
        self.kinds = nn.Embedding(spec["type_vocab_size"], width)
        self.embedding_norm = nn.LayerNorm(width, spec["layer_norm_eps"])
        self.dropout = nn.Dropout(spec["hidden_dropout_prob"])
        depth = self.first_fusion + images * fusion
        self.layers = nn.ModuleList(TextLayer(spec, sees=i >= self.first_fusion) for i in range(depth))
        self.cross_kv = nn.ModuleList(nn.Linear(seen_width, 2 * width) for _ in range(fusion))
        self.head = LanguageHead(spec) if head else None
        for name, p in self.named_parameters():
            if "norm" not in name:
                nn.init.normal_(p, std=spec["initializer_range"] * name.endswith("weight"))

    def freeze_text_layers(self) -> None:
        for module in (self.words, self.positions, self.kinds, self.embedding_norm, self.layers[: self.first_fusion]):
            module.requires_grad_(False)

    def embed(self, ids: Ragged, start: int = 0) -> Ragged:
        positions = beside(ids.places() + start + self.offset, ids.values)
        x = self.words(ids.values) + self.positions(positions) + self.kinds.weight[0]
        return Ragged(self.dropout(self.embedding_norm(x)), ids.lengths)

    def look(self, *sights: Sight) -> list[tuple[Tensor, Any]]:
        """For each fusion layer, the keys and values of every view. Each vector is projected once."""
        tables = (project(sights[0].table) for project in self.cross_kv)
        return [(sight.spread(table), sight.visible) for table in tables for sight in sights]

    def where(self, rows: Ragged, sharing: Any = None, read: Ragged | None = None) -> Where:
        """`sharing` says how many adjacent rows share each view; `read` has the places that are wanted in each row."""
        counts = rows.lengths if read is None else read.lengths
        viewers = counts if sharing is None else np.add.reduceat(counts, np.cumsum(sharing) - sharing)
        is_padded = not self.causal and rows.lengths.min() < rows.lengths.max()  # causality hides padding on the right
        visible = torch.from_numpy(np.arange(rows.lengths.max()) < rows.lengths[:, None]) if is_padded else None
        where = Where(Runs.of(rows.lengths), visible, self.causal, Runs.of(viewers), Runs.of(counts))
        return common.to_device(where, rows.values.device)._replace(read=read and rows.numbers(read))

    def encode(self, ids: Ragged) -> Ragged:
        """The text layers."""
        x, where = self.embed(ids).values, self.where(ids)
        for layer in self.layers[: self.first_fusion]:
            x, _ = layer(x, where, None, None)
        return Ragged(x, ids.lengths)

    def fuse(self, states: Ragged, *sights: Sight, sharing: Any = None, read: Ragged | None = None) -> Tensor:
        """The fusion layers, with a view for each row. The last one computes only what is `read`."""
        x, where = states.values, self.where(states, sharing)
        for layer, seen in zip(self.layers[self.first_fusion :], self.look(*sights)):
            if read and layer is self.layers[-1]:
                where = self.where(states, sharing, read)
            x, _ = layer(x, where, seen, None)
        return x

    def summarise(self, states: Ragged, *sights: Sight, sharing: Any = None) -> Tensor:
        """(B, D): the fusion layers' output at [CLS]."""
        return self.fuse(states, *sights, sharing=sharing, read=states.firsts())

    def logits(self, x: Tensor) -> Tensor:
        assert self.head is not None
        return self.head(x, self.words.weight)

    def surprise(self, ids: Ragged, targets: Any, sight: Sight, sharing: Any = None, smoothing: float = 0.0) -> Tensor:
        """(B,): a decoder's cross-entropy, summed over the last `targets` tokens of each row."""
        inputs = ids.slice(0, ids.lengths - 1)
        x = self.fuse(self.encode(inputs), sight, sharing=sharing)
        x = Ragged(x, inputs.lengths).slice(inputs.lengths - targets, inputs.lengths).values
        losses, wanted = [], ids.slice(ids.lengths - targets, ids.lengths)
        for states, tokens in zip(x.split(2048), wanted.values.split(2048)):
            log_probs = self.logits(states).log_softmax(-1)
            true = log_probs.gather(1, tokens[:, None])[:, 0]  # it gets 1 - smoothing, and each other token 1/V of that
            others = (log_probs.sum(1) - true) / log_probs.shape[1] if smoothing else 0.0
            losses.append(-(1 - smoothing) * true - smoothing * others)
        return Ragged(torch.cat(losses), wanted.lengths).sums()


class Decoder:
    """Continues `each` rows for every view, all from one prompt, without gradients. Nothing is projected twice."""

    def __init__(self, bert: Bert, sight: Sight, prompt: Sequence[int], each: int) -> None:
        self.bert, self.sharing = bert, np.full(len(sight.views), each)
        self.seen: list[Any] = [*[None] * bert.first_fusion, *bert.look(sight)]
        self.past: list[Any] = [None] * len(bert.layers)
        self.ids = beside(np.tile(prompt, (self.sharing.sum(), 1)), sight.table)  # (rows, T)

    def log_probs(self) -> Tensor:
        """(rows, V) for the next token."""
        known = 0 if self.past[0] is None else self.past[0].shape[1]
        new = Ragged(self.ids[:, known:].flatten(), np.full(len(self.ids), self.ids.shape[1] - known))
        x, where = self.bert.embed(new, known).values, self.bert.where(new, self.sharing)
        for i, layer in enumerate(self.bert.layers):
            x, self.past[i] = layer(x, where, self.seen[i], self.past[i])
        return self.bert.logits(x.unflatten(0, (len(self.ids), -1))[:, -1]).log_softmax(-1)

    def append(self, tokens: Tensor, rows: Tensor | None = None) -> None:
        if rows is not None:
            self.ids, self.past = self.ids[rows], [kv[rows] for kv in self.past]
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)


# ---------------------------------------------------------------------------------------------------------------------
# Model


class Parts(NamedTuple):
    """What a model is built from, besides the flags."""

    vision: towers.Spec
    text: towers.Spec
    vocabulary: Vocabulary


class Split(NamedTuple):
    name: str  # val or test
    entries: list[Entry]
    source: Source


def mlp(width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.GELU(), nn.Linear(2 * width, outputs))


def draw(chances: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """A column for each row, in proportion to its chances."""
    cumulative = chances.astype(np.float64).cumsum(1)
    return (cumulative > uniform[:, None] * cumulative[:, -1:]).argmax(1)


class XVLM(nn.Module):
    """The vision tower, and what every task offers. A task adds its text layers and heads, and overrides these."""

    STREAMS = [("train_file", "pair")]  # each flag of training data, and the method of Reader for its records
    FIELDS = ["image", "caption"]  # that an annotation file's entries need; held-out ones not the last
    IN_LINES = False  # the training data is line files, not annotation files
    TERMS: dict[str, str] = {}  # each loss, and what it is a mean over
    NEW: tuple[str, ...] = ()  # weights that a pre-trained model does not bring
    FAST: tuple[str, ...] = ()  # those that get --lr_mult
    BEST: tuple[str, ...] = ()  # the scores, of which the first that is there chooses the best weights
    mean: Tensor
    std: Tensor

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__()
        self.cfg, self.spec, self.vocabulary, self.width = cfg, parts.text, parts.vocabulary, parts.text["hidden_size"]
        tower = Swin if parts.vision["kind"] == "swin" else ViT
        self.vision: Any = tower(parts.vision, cfg.image_res, 0.1 if cfg.dropout is None else cfg.dropout)
        for name, values in [("mean", towers.MEAN), ("std", towers.STD)]:
            self.register_buffer(name, 255 * torch.tensor(values), persistent=False)

    def train(self, mode: bool = True) -> XVLM:
        super().train(mode).vision.train(mode and not self.cfg.freeze_vision)
        return self

    def blocks(self) -> list[nn.Module]:
        return [*self.vision.blocks, *(module for module in self.modules() if isinstance(module, TextLayer))]

    def see(self, batch: Batch) -> Sight:
        """A view of each image, followed in a region batch by one for each row."""
        pixels, visible = ((batch.images - self.mean) / self.std).permute(0, 3, 1, 2), None
        if len(batch.visible) and "itm" in self.TERMS:
            visible = F.pad(batch.visible, (0, 0, len(pixels), 0), value=True)
        return self.vision(pixels, beside(batch.image_of, pixels), visible)

    def forward(self, batch: Batch, **options: Any) -> dict[str, Tensor]:
        return self.losses(batch, self.see(batch), **options)

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        """Each of TERMS, summed. Every weight that trains must take part."""
        raise NotImplementedError

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        """An annotation file's entries, with what other files hold about them."""
        return entries

    def prepare(self, reader: Reader, training: Source | None) -> None:
        """Take what is needed from the data, before it is used."""

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        """Something for each row."""
        raise NotImplementedError

    def conclude(
        self, split: Split, mine: list[tuple[list[int], Sequence[Any]]]
    ) -> tuple[dict[str, float], dict[int, Any]]:
        """The scores and all predictions, given this rank's. Chance is their score in another order."""
        found = dict(sorted(common.gather([pair for numbers, values in mine for pair in zip(numbers, values)])))
        entries, predictions = [split.entries[number] for number in found], list(found.values())
        shuffled = self.score(entries, [predictions[i] for i in subset(len(predictions), 0)])
        chance = {f"{name}_chance": value for name, value in shuffled.items() if name in self.BEST}
        return {**self.score(entries, predictions), **chance}, found

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        raise NotImplementedError

    def write_results(self, folder: str, epoch: int | None, found: list[tuple[Entry, Any]]) -> None:
        """The original's file of predictions for the test data, after an epoch or else of --mode eval."""

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        """What --mode sample asks about: each image with each text."""
        fields = ("question", "text")
        return [{"urls": [url], **dict.fromkeys(fields, sentence)} for url in urls for sentence in sentences]

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        return image, str(prediction)


# ---------------------------------------------------------------------------------------------------------------------
# Tasks: retrieval and pre-training


class Retrieval(XVLM):
    TERMS = {"itc": "rows", "itm": "pairs"}
    BEST: tuple[str, ...] = ("r_mean",)
    SHORTLIST = 10  # the longest list that a score looks at

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text = Bert(self.spec, self.vision.width, head="mlm" in self.TERMS)
        self.vision_proj = nn.Linear(self.vision.width, cfg.embed_dim)
        self.text_proj = nn.Linear(self.width, cfg.embed_dim)
        self.temp = nn.Parameter(torch.tensor([cfg.temp]))
        self.itm_head = mlp(self.width, 2)

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        if not all(entry.get("caption") for entry in entries):
            raise UserError('every entry needs a "caption"')
        return taskfiles.by_caption(entries) if flag == "train_file" else taskfiles.by_image(entries)

    def prepare(self, reader: Reader, training: Source | None) -> None:
        self.reader = reader

    @staticmethod
    def views(batch: Batch) -> np.ndarray:
        return len(batch.images) + np.arange(len(batch.image_of)) if len(batch.visible) else batch.image_of

    def features(self, batch: Batch, sight: Sight, states: Ragged) -> Tensor:
        """(B, 2, E): each row's view and text as unit vectors."""
        projected = self.vision_proj(sight.pick(self.views(batch)).summary()), self.text_proj(states.heads())
        return F.normalize(torch.stack(projected, 1).float(), dim=-1)

    def contrast(self, batch: Batch, features: Tensor, bank: Tensor | None) -> Tensor:
        """ITC over all rows of the update, as this batch's share of the sum.

        The other rows' features come without gradients. Every batch does the same for its own rows, and together
        they give the gradient of the whole.
        """
        idx, rows = batch.idx, len(features)
        if self.training:
            bank = common.sum_over_ranks(bank_of([batch], [features])) if bank is None else bank
            weight = self.cfg.itc_grad_weight * batch.total / rows  # this batch counts only for its share of the loss
            live = torch.lerp(features.detach(), features, weight)
            others, idx = bank[:, :-1].unflatten(1, (2, -1)), bank[:, -1]
            features = torch.cat([others[: batch.first], live, others[batch.first + rows :]])
        with torch.autocast(features.device.type, enabled=False):
            logits = features[:, 0] @ features[:, 1].T / self.temp
            matches = F.normalize((idx[:, None] == idx).float(), 1)
            return rows * (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2

    @torch.no_grad()
    def negative_chances(self, batch: Batch, features: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """(B, B) twice: the chances of each view as a text's negative, and of each text as a view's."""
        logits = (features[:, None, 0] * features[None, :, 1]).sum(-1).div(self.temp).cpu()  # waits for the device
        apart = torch.from_numpy(batch.group[:, None] != batch.group)
        sides = (side.nan_to_num().masked_fill(apart, -math.inf) for side in (logits.T, logits))
        of_views, of_texts = ((side.softmax(1).numpy() + 1e-5) * batch.rivals for side in sides)
        return of_views, of_texts

    def matching_pairs(self, batch: Batch, features: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """(texts, views): the true pairs, each text with a hard negative view, and each view with such a text."""
        rows, views, contested = np.arange(len(features)), self.views(batch), batch.rivals.any(1)
        chances = self.negative_chances(batch, features)
        other_view, other_text = (draw(chances[i], batch.noise[:, i])[contested] for i in range(2))
        return np.r_[rows, rows[contested], other_text], np.r_[views, views[other_view], views[contested]]

    def matching_loss(self, x: Tensor, true_pairs: int) -> Tensor:
        labels = (torch.arange(len(x), device=x.device) < true_pairs).long()
        return F.cross_entropy(self.itm_head(x).float(), labels, reduction="sum")

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        states = self.text.encode(batch.text)
        features = self.features(batch, sight, states)
        if options.get("features_only"):
            return {"features": features}
        rows, views = self.matching_pairs(batch, features)
        x = self.text.summarise(states.pick(rows), sight.pick(views))
        return {"itc": self.contrast(batch, features, options.get("bank")), "itm": self.matching_loss(x, len(features))}

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        features = F.normalize(self.vision_proj(sight.summary()).float())
        return list(zip(features.cpu().numpy(), sight.spread(sight.table).cpu()))  # the gallery stays on the host

    def rerank(
        self, features: Tensor, mine: Iterable[tuple[int, Tensor]], ids: Ragged
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each image its nearest texts, and for each text its nearest images: (candidates, the first k's logits).

        `mine` has this rank's batches of image tokens, each with its first image's number. A pair that both
        directions want is scored once, and an image's pairs go through the fusion layers together.
        """
        k, size, count, device = self.cfg.k_test, self.cfg.batch_size_test_text, len(ids.lengths), self.mean.device
        chunks = [np.arange(i, min(count, i + size)) for i in range(0, count, size)]
        encoded = (self.text.encode(common.to_device(ids.pick(rows), device)) for rows in chunks)
        pieces = [(s.values.cpu(), F.normalize(self.text_proj(s.heads()).float()).cpu()) for s in encoded]
        states = Ragged(torch.cat([p[0] for p in pieces]), ids.lengths)
        text_features = torch.cat([p[1] for p in pieces])
        texts_of = nearest(features, text_features, max(k, self.SHORTLIST))
        images_of = nearest(text_features, features, max(k, self.SHORTLIST))
        for_images = np.arange(len(features))[:, None] * count + texts_of[:, :k]
        for_texts = images_of[:, :k] * count + np.arange(count)[:, None]
        pairs, found = np.union1d(for_images, for_texts), []  # image * count + text, sorted
        for first, tokens in common.track(mine, "re-ranking"):
            low, high = pairs.searchsorted([first * count, (first + len(tokens)) * count])
            for start in range(low, high, size):
                image_numbers, rows = np.divmod(pairs[start : min(high, start + size)], count)
                shown, sharing = np.unique(image_numbers - first, return_counts=True)
                chunk = common.to_device((states.pick(rows), tokens[shown]), device)
                x = self.text.summarise(chunk[0], Sight.of(chunk[1]), sharing=sharing)
                found.append((start, self.itm_head(x)[:, 1].float().cpu().numpy()))
        logits = np.concatenate([values for _, values in sorted(common.gather(found), key=lambda item: item[0])])
        return [(texts_of, logits[pairs.searchsorted(for_images)]), (images_of, logits[pairs.searchsorted(for_texts)])]

    def label(self, entry: Entry, number: int) -> Any:
        """Images and texts match if their entries have the same one."""
        return number

    def conclude(
        self, split: Split, mine: list[tuple[list[int], Sequence[Any]]]
    ) -> tuple[dict[str, float], dict[int, Any]]:
        own = [(number, vector) for numbers, values in mine for number, (vector, _) in zip(numbers, values)]
        vectors = dict(sorted(common.gather(own)))
        place = {number: i for i, number in enumerate(vectors)}
        captions = [(n, text) for n in vectors for text in split.entries[n]["caption"] if self.reader.has_words(text)]
        batches = [(place[numbers[0]], torch.stack([tokens for _, tokens in values])) for numbers, values in mine]
        ids = Ragged.of([self.reader.row(caption).ids for _, caption in captions])
        lists = self.rerank(torch.from_numpy(np.stack(list(vectors.values()))), batches, ids)

        before, after = [candidates for candidates, _ in lists], []
        for candidates, logits in lists:  # those that were not re-ranked stay behind, in their order
            ranked = np.take_along_axis(candidates, (-logits).argsort(1, "stable"), 1)
            after.append(np.c_[ranked, candidates[:, logits.shape[1] :]])
        image_labels = np.array([self.label(split.entries[n], n) for n in vectors])
        text_labels = image_labels[[place[n] for n, _ in captions]]
        results = scores.recalls(after[0], after[1], image_labels, text_labels)
        results["r_mean_itc"] = scores.recalls(before[0], before[1], image_labels, text_labels)["r_mean"]
        shuffled = image_labels[subset(len(vectors), 0)]
        results["r_mean_chance"] = scores.recalls(after[0], after[1], shuffled, text_labels)["r_mean"]
        return results, {number: [captions[i][1] for i in after[0][place[number], :3]] for number in vectors}

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        """The texts are dealt out among the images; their order decides only the scores, which are not shown."""
        shares = [sentences[i :: len(urls)] or sentences[:1] for i in range(len(urls))] if sentences else []
        return [{"urls": [url], "caption": share} for url, share in zip(urls, shares)]

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        return image, " ".join(f"{rank}. {caption}" for rank, caption in enumerate(dict.fromkeys(prediction), 1))


@torch.autocast("cpu", enabled=False)
def nearest(asked: Tensor, known: Tensor, count: int) -> np.ndarray:
    return torch.cat([(chunk @ known.T).topk(min(count, len(known))).indices for chunk in asked.split(1024)]).numpy()


def bank_of(batches: Sequence[Batch], features: Sequence[Tensor]) -> Tensor:
    """(rows of the update, 2 E + 1): features and idx at these batches' rows, and zeros for the other ranks to fill."""
    bank = features[0].new_zeros(batches[0].total, 2 * features[0].shape[-1] + 1)
    for batch, values in zip(batches, features):
        bank[batch.first : batch.first + len(values)] = torch.cat([values.detach().flatten(1), batch.idx[:, None]], 1)
    return bank


def box_losses(head: nn.Module, x: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """L1 and 1 - GIoU for centred boxes, summed. With no box at all, the head still gets a gradient, of zero."""
    predicted = head(x).float().sigmoid()
    low, high = predicted[:, :2] - predicted[:, 2:] / 2, predicted[:, :2] + predicted[:, 2:] / 2
    true_low, true_high = targets[:, :2] - targets[:, 2:] / 2, targets[:, :2] + targets[:, 2:] / 2

    def area(sides: Tensor) -> Tensor:
        return sides[:, 0] * sides[:, 1]

    shared = area((high.minimum(true_high) - low.maximum(true_low)).clamp(min=0))
    union = area(predicted[:, 2:]) + area(targets[:, 2:]) - shared
    hull = area(high.maximum(true_high) - low.minimum(true_low))
    return {"bbox": (predicted - targets).abs().sum(), "giou": (2 - shared / union - union / hull).sum()}


class Pretraining(Retrieval):
    STREAMS = [("train_file", "pair"), ("train_file_regions", "regions")]
    IN_LINES = True
    TERMS = {**Retrieval.TERMS, "mlm": "masks", "bbox": "boxes", "giou": "boxes"}
    FAST = ("cross", "_proj.", "temp", "_head.")
    BEST = ()

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.bbox_head = mlp(self.width, 4)

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        """One pass through the text layers and one through the fusion layers serve all five."""
        if options.get("features_only"):
            return super().losses(batch, sight, **options)
        count = len(batch.image_of)
        states = self.text.encode(Ragged.join(batch.text, batch.masked))
        features = self.features(batch, sight, states.pick(np.arange(count)))
        rows, views = self.matching_pairs(batch, features)
        at_cls = states.pick(np.r_[rows, batch.boxed])  # a box is sought in the whole image
        everything = Ragged.join(at_cls, states.pick(count + np.arange(count)))
        sight = sight.pick(np.r_[views, batch.image_of[batch.boxed], self.views(batch)])
        x = self.text.fuse(everything, sight, read=Ragged.join(at_cls.firsts(), batch.masks))
        for_pairs, for_boxes, for_masks = x.split([len(rows), len(batch.boxed), len(batch.masks.values)])
        hidden = batch.text.values[batch.text.numbers(batch.masks)]
        return {
            "itc": self.contrast(batch, features, options.get("bank")),
            "itm": self.matching_loss(for_pairs, count),
            "mlm": F.cross_entropy(self.text.logits(for_masks), hidden, reduction="sum"),
            **box_losses(self.bbox_head, for_boxes, batch.boxes),
        }


class GeoText(Retrieval):
    """Retrieval of buildings, trained also to find each sentence's box and to tell how two boxes lie to each other."""

    STREAMS = [("train_file", "place")]
    FIELDS = ["image_id", "image", "caption"]
    TERMS = {**Retrieval.TERMS, "bb": "boxes", "spatial": "related"}
    NEW = ("model_map.", "spatial_head.")

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.bbox_head, self.spatial_head = mlp(self.width, 4), mlp(self.width, 6)
        self.model_map: Any = nn.ModuleDict({"fc": nn.Linear(self.vision.width, self.width)})

    def relation_logits(self, batch: Batch, sight: Sight) -> Tensor:
        from torchvision.ops import roi_align

        grid = self.cfg.image_res // self.vision.patch
        patches = sight.spread(sight.table)[:, 1:].mT.unflatten(2, (grid, grid)).float()  # (I, Dv, G, G)
        centres, halves = batch.boxes[:, :2] * grid, batch.boxes[:, 2:] * grid / 2
        owners = beside(batch.image_of[batch.part_of], centres)[:, None]
        regions = torch.cat([owners, centres - halves, centres + halves], 1)
        pooled = roi_align(patches, regions, 12).reshape(-1, 144, patches.shape[1])  # not transposed, as in GeoText
        described = self.model_map.fc(pooled.mean(1))
        one, other = described[batch.relations[:, 0]], described[batch.relations[:, 1]]
        return self.spatial_head(0.75 * one + 0.25 * other).float()

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        if options.get("features_only"):
            return super().losses(batch, sight, **options)
        count = len(batch.image_of)
        states = self.text.encode(Ragged.join(batch.text, batch.parts))
        features = self.features(batch, sight, states.pick(np.arange(count)))
        rows, views = self.matching_pairs(batch, features)
        states = states.pick(np.r_[rows, count + np.arange(len(batch.part_of))])
        x = self.text.summarise(states, sight.pick(np.r_[views, batch.image_of[batch.part_of]]))
        log_probs = self.relation_logits(batch, sight).sigmoid().unflatten(1, (2, 3)).log_softmax(-1)
        return {
            "itc": self.contrast(batch, features, options.get("bank")),
            "itm": self.matching_loss(x[: len(rows)], count),
            "bb": 0.1 * sum(box_losses(self.bbox_head, x[len(rows) :], batch.boxes).values(), torch.zeros(())),
            "spatial": -(log_probs.gather(2, batch.relations[:, 2:, None]).sum((1, 2)) * batch.weights).sum(),
        }

    def label(self, entry: Entry, number: int) -> Any:
        return str(entry.get("image_id"))[:4]  # the building


# ---------------------------------------------------------------------------------------------------------------------
# Tasks: grounding


class Grounding(XVLM):
    """What the two ways of finding a box share."""

    FIELDS = ["image", "text", "text"]
    BEST: tuple[str, ...] = ("val_d", "score")

    def box(self, entry: Entry, prediction: Any, width: int, height: int) -> boxes.Box:
        raise NotImplementedError

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        hits: dict[str, list[bool]] = {}
        for entry, prediction in zip(entries, predictions) if "bbox" in entries[0] else []:
            size = (entry["width"], entry["height"]) if "width" in entry else images.read(entry["urls"][0]).size
            is_hit = boxes.iou(self.box(entry, prediction, *size), entry["bbox"], least_overlap=1) >= 0.5
            hits.setdefault(f"{entry['split']}_d" if entry.get("split") else "score", []).append(is_hit)
        return {name: float(np.mean(values)) for name, values in hits.items()}

    def write_results(self, folder: str, epoch: int | None, found: list[tuple[Entry, Any]]) -> None:
        name = "grounding_eval" if "itm" in self.TERMS else "grounding_bbox_eval"
        name = name if epoch is None else f"epoch{epoch}"
        rows = [{"ref_id": entry.get("ref_id"), "pred": torch.from_numpy(value)} for entry, value in found]
        weights.write(files.join(folder, f"{name}_rank0.pth"), rows)


class WeakGrounding(Grounding, Retrieval):
    """Trained as retrieval, without boxes. Grad-CAM on one fusion layer then chooses among detected boxes."""

    STREAMS = [("train_file", "expression")]
    conclude, entries_for = XVLM.conclude, vars(XVLM)["entries_for"]

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.fusion = range(self.text.first_fusion, len(self.text.layers))
        middle = self.fusion[min(len(self.fusion) // 2, len(self.fusion) - 2)]  # the last one reads only at [CLS]
        self.block = middle if cfg.block_num is None else cfg.block_num
        if self.block not in self.fusion:
            raise UserError(f"--block_num must name a fusion layer, from {self.fusion[0]} to {self.fusion[-1]}")

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        if flag != "train_file":
            taskfiles.add_boxes(entries, cfg.refcoco_data)
            taskfiles.add_detections(entries, cfg.det_file)
        return entries

    def heat(self, batch: Batch, sight: Sight, blocks: Sequence[int]) -> Tensor:
        """(B, blocks, G, G): attention times the positive part of the matching logit's gradient in it."""
        states = self.text.encode(batch.text)
        x, where = states.values, self.text.where(states)
        shape = (len(states.lengths), self.spec["num_attention_heads"], states.lengths.max(), sight.views.shape[1])
        gates = {block: torch.ones(shape, device=x.device, requires_grad=True) for block in blocks}
        for i, seen in zip(self.fusion, self.text.look(sight.pick(batch.image_of))):
            with torch.set_grad_enabled(i >= min(blocks)):  # called past FSDP's hooks, which would reduce gradients
                x, _ = TextLayer.forward(self.text.layers[i], x, where, seen, None, gates.get(i))  # type: ignore[arg-type]
        with torch.enable_grad():
            logits = self.itm_head(Ragged(x, states.lengths).heads())[:, 1]
            products = torch.stack(torch.autograd.grad(logits.sum(), list(gates.values())), 1)  # (B, blocks, H, T, N)
        heat = products[..., 1:].relu().mean(2).sum(2) / beside(states.lengths, x)[:, None, None]
        return heat.unflatten(2, (self.cfg.image_res // self.vision.patch, -1))

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return list(self.heat(batch, sight, [self.block])[:, 0].cpu().numpy())

    def box(self, entry: Entry, prediction: Any, width: int, height: int) -> boxes.Box:
        return boxes.hottest(prediction, entry["dets"], width, height)

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        chosen = [self.box(entry, prediction, *image.size)] if entry.get("dets") else []
        lit = pictures.with_heat(image, boxes.enlarge(prediction, *image.size))
        return pictures.with_boxes(lit, chosen), entry["text"]


class BlockSearch(WeakGrounding):
    """The layer does not affect training, so one run serves them all. The validation data chooses."""

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return list(self.heat(batch, sight, self.fusion).cpu().numpy())

    def conclude(
        self, split: Split, mine: list[tuple[list[int], Sequence[Any]]]
    ) -> tuple[dict[str, float], dict[int, Any]]:
        def of(block: int) -> tuple[dict[str, float], dict[int, Any]]:
            layer = self.fusion.index(block)
            return XVLM.conclude(self, split, [(numbers, [heat[layer] for heat in heats]) for numbers, heats in mine])

        if split.name != "val":
            return of(self.block)
        results = {block: of(block) for block in self.fusion[1:-1] or self.fusion}
        accuracies = {block: next(iter(result[0].values())) for block, result in results.items()}
        self.block = max(accuracies, key=accuracies.__getitem__)
        common.say(f"the best layer is --block_num {self.block}")
        each = {f"val_d_block_{block}": value for block, value in accuracies.items()}
        return {**results[self.block][0], **each, "best_block_num": self.block}, results[self.block][1]


class BoxGrounding(Grounding):
    STREAMS = [("train_file", "expression_with_box")]
    TERMS = {"bbox": "boxes", "giou": "boxes"}

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text, self.bbox_head = Bert(self.spec, self.vision.width, head=False), mlp(self.width, 4)

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        taskfiles.add_boxes(entries, cfg.refcoco_data)
        return entries

    def summaries(self, batch: Batch, sight: Sight) -> Tensor:
        return self.text.summarise(self.text.encode(batch.text), sight.pick(batch.image_of))

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        return box_losses(self.bbox_head, self.summaries(batch, sight)[beside(batch.boxed, batch.boxes)], batch.boxes)

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return list(self.bbox_head(self.summaries(batch, sight)).float().sigmoid().cpu().numpy())

    def box(self, entry: Entry, prediction: Any, width: int, height: int) -> boxes.Box:
        return boxes.from_centre(prediction, width, height)

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        box = self.box(entry, prediction, *image.size)
        return pictures.with_boxes(image, [box]), f"{entry['text']}: {[round(value) for value in box]}"


class BoxDomain(BoxGrounding):
    STREAMS = [("train_file_regions", "regions")]
    IN_LINES = True


# ---------------------------------------------------------------------------------------------------------------------
# Tasks: VQA and NLVR2


class VQA(XVLM):
    STREAMS = [("train_file", "question")]
    FIELDS = ["image", "question", "answer"]
    TERMS = {"vqa": "questions"}
    NEW = ("decoder.cross_kv.",)
    BEST = ("acc",)

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text = Bert(self.spec, self.vision.width, head=False)
        self.decoder = Bert(self.spec, self.width, head=True, causal=True, text_layers=False)
        self.FAST = self.NEW if self.vision.width != self.width else ()  # otherwise they are copied

    def prepare(self, reader: Reader, training: Source | None) -> None:
        if self.cfg.val_file or self.cfg.test_file or self.cfg.mode == "sample":
            with blame("answer_list"):
                self.answers = taskfiles.read_answers(self.cfg.answer_list)
            self.candidates = Ragged.of([reader.answer(answer) for answer in self.answers])

    def question(self, batch: Batch, sight: Sight) -> Sight:
        """The question, having seen the image, as the decoder's view."""
        where = self.text.where(batch.text)
        return Sight(self.text.fuse(self.text.encode(batch.text), sight), where.rows.rows, where.visible)

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        asked, sharing = np.unique(batch.part_of, return_counts=True)
        question = self.question(batch, sight).pick(asked)
        surprise = self.decoder.surprise(batch.parts, batch.parts.lengths - 1, question, sharing)
        return {"vqa": (surprise * batch.weights).sum()}

    def rank(self, batch: Batch, sight: Sight, candidates: Ragged) -> tuple[Tensor, Tensor]:
        """(B, k) twice: the answers with the likeliest first tokens, best first, and their log-probabilities."""
        question, k = self.question(batch, sight), min(self.cfg.k_test, len(candidates.lengths))
        candidates = common.to_device(candidates, sight.table.device)
        openings = Decoder(self.decoder, question, [self.vocabulary.cls], 1).log_probs()
        first, kept = openings[:, candidates.slice(1, 2).values].topk(k)
        answers = candidates.pick(kept.flatten().cpu().numpy())
        whole = -self.decoder.surprise(answers, answers.lengths - 1, question, np.full(len(kept), k))
        log_probs, order = (first + whole.view_as(first)).log_softmax(1).sort(descending=True)  # the first counts twice
        return kept.gather(1, order), log_probs

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return [self.answers[i] for i in self.rank(batch, sight, self.candidates)[0][:, 0].tolist()]

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        """The official accuracy for a list of human answers; exact match for a single one."""
        truths = [as_list(entry["answer"]) for entry in entries if entry.get("answer")]
        if len(truths) < len(entries):
            return {}
        hits = [
            scores.vqa_accuracy(guess, truth, official=True) if len(truth) > 1 else guess.strip() == truth[0].strip()
            for guess, truth in zip(predictions, truths)
        ]
        return {"acc": float(np.mean(hits))}

    def write_results(self, folder: str, epoch: int | None, found: list[tuple[Entry, Any]]) -> None:
        rows = [{"question_id": entry.get("question_id"), "answer": answer} for entry, answer in found]
        name = "vqa_eval.json" if epoch is None else f"vqa_result_epoch{epoch}.json"
        texts.write_json(files.join(folder, name), rows)

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        return image, f"{entry['question']} {prediction}"


class NLVR(XVLM):
    STREAMS = [("train_file", "statement")]
    FIELDS = ["images", "sentence", "label"]
    TERMS = {"nlvr": "labels"}
    NEW = ("cls_head.",)  # at the base rate, as in the published runs
    BEST = ("acc",)

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text, self.cls_head = Bert(self.spec, self.vision.width, head=False, images=2), mlp(self.width, 2)

    def logits(self, batch: Batch, sight: Sight) -> Tensor:
        both = sight.pick(batch.image_of), sight.pick(batch.image_of + 1)
        return self.cls_head(self.text.summarise(self.text.encode(batch.text), *both)).float()

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        return {"nlvr": F.cross_entropy(self.logits(batch, sight), batch.labels, ignore_index=-1, reduction="sum")}

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return self.logits(batch, sight).argmax(1).bool().tolist()

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        truths = [str(entry["label"]).lower() in ("true", "1") for entry in entries if "label" in entry]
        return {"acc": float(np.mean(np.equal(truths, predictions)))} if len(truths) == len(entries) else {}

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        return [{"urls": urls, "sentence": sentence} for sentence in sentences] if len(urls) == 2 else []

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        return pictures.side_by_side(image, images.read(entry["urls"][1])), f"{entry['sentence']} {prediction}"


class NLVRDomain(XVLM):
    """Does a caption belong to the first of two images, to the second, or to neither?"""

    IN_LINES = True
    TERMS = {"ta": "rows"}
    NEW = FAST = ("ta_head.",)

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text, self.ta_head = Bert(self.spec, self.vision.width, head=False, images=2), nn.Linear(self.width, 3)
        self.vision_proj = nn.Linear(self.vision.width, cfg.embed_dim).requires_grad_(False)

    @torch.no_grad()
    def negative_chances(self, batch: Batch, sight: Sight) -> np.ndarray:
        if batch.rivals.sum(1).min() < 2:
            raise UserError("NLVR's first stage needs 3 rows that share negatives; raise --batch_size or --group_size")
        features = F.normalize(self.vision_proj(sight.summary()).float()).cpu()
        apart = torch.from_numpy(batch.group[:, None] != batch.group)
        return (features @ features.T / 0.07).float().masked_fill(apart, -math.inf).softmax(1).numpy() * batch.rivals

    def choose(self, batch: Batch, sight: Sight) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(first image, second image, label) for each row."""
        chances, own = self.negative_chances(batch, sight), batch.image_of
        labels, one = (3 * batch.noise[:, 0]).astype(int), draw(chances, batch.noise[:, 1])
        another = draw(chances * (own != one[:, None]), batch.noise[:, 2])
        return np.choose(labels, [own, one, one]), np.choose(labels, [one, own, another]), labels

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        first, second, labels = self.choose(batch, sight)
        x = self.text.summarise(self.text.encode(batch.text), sight.pick(first), sight.pick(second))
        return {"ta": F.cross_entropy(self.ta_head(x).float(), beside(labels, x), reduction="sum")}


# ---------------------------------------------------------------------------------------------------------------------
# Tasks: captioning


class Captioning(XVLM):
    STREAMS = [("train_file", "caption")]
    TERMS = {"caption": "targets"}
    BEST = ("CIDEr",)

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.decoder = Bert(self.spec, self.vision.width, head=True, causal=True)
        self.prompt = [self.vocabulary.cls, *self.vocabulary.encode(cfg.prompt)]
        for flag in ("max_length", "max_tokens"):
            if not len(self.prompt) + 1 < getattr(cfg, flag) <= self.spec["max_position_embeddings"]:
                raise UserError(f"--{flag} must leave room after the prompt, within the text encoder's positions")

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        if flag == "train_file":
            return taskfiles.by_caption(entries)
        entries, truth = taskfiles.by_image(entries), flag.replace("_file", "_gt_file")
        if getattr(cfg, truth):
            with blame(truth):
                taskfiles.add_references(entries, getattr(cfg, truth))
        return entries

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        rows, smoothing = batch.targets.nonzero()[0], self.cfg.label_smoothing * self.training
        ids, targets = batch.text.pick(rows), batch.targets[rows]
        return {"caption": self.decoder.surprise(ids, targets, sight.pick(rows), smoothing=smoothing).sum()}

    def beam_search(self, sight: Sight) -> list[list[int]]:
        """transformers 4.12's: a hypothesis scores its summed log-probability over its length, the prompt included."""
        beams, count, sep = self.cfg.num_beams, len(sight.views), self.vocabulary.sep
        decoder = Decoder(self.decoder, sight, self.prompt, beams)
        sums = beside(np.tile(np.array([0] + [-1e9] * (beams - 1), np.float32), (count, 1)), sight.table)  # (I, beams)
        closed: list[list[tuple[float, list[int]]]] = [[] for _ in range(count)]
        done, first_row = [False] * count, beside(np.arange(count)[:, None] * beams, sums)
        for length in range(len(self.prompt), self.cfg.max_length):
            log_probs = decoder.log_probs()
            log_probs[:, sep] -= math.inf if length < self.cfg.min_length else 0
            top, index = (sums.view(-1, 1) + log_probs).view(count, -1).topk(2 * beams)
            rows, tokens = first_row + index // log_probs.shape[1], index % log_probs.shape[1]
            so_far = decoder.ids.tolist()
            for i, candidates in enumerate(zip(top.tolist(), rows.tolist(), tokens.tolist())):
                if not done[i]:
                    leading = list(zip(*candidates))[:beams]
                    ending = [(total / length, so_far[row]) for total, row, token in leading if token == sep]
                    closed[i] = sorted(closed[i] + ending, reverse=True)[:beams]
                    done[i] = len(closed[i]) == beams and closed[i][-1][0] >= candidates[0][0] / length
            if all(done):
                break
            sums, kept = top.masked_fill(tokens == sep, -math.inf).topk(beams)
            decoder.append(tokens.gather(1, kept).flatten(), rows.gather(1, kept).flatten())
        for row, (total, ids) in enumerate(zip(sums.flatten().tolist(), decoder.ids.tolist())):
            closed[row // beams] += [] if done[row // beams] else [(total / len(ids), ids)]
        return [max(hypotheses)[1] for hypotheses in closed]

    def caption(self, ids: Sequence[int]) -> str:
        return self.vocabulary.decode(ids)[len(self.vocabulary.decode(self.prompt)) :].strip()

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return [self.caption(ids) for ids in self.beam_search(sight)]

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        references = [entry.get("caption") for entry in entries]
        return scores.coco_scores(predictions, references) if all(references) else {}  # type: ignore[arg-type]

    def write_results(self, folder: str, epoch: int | None, found: list[tuple[Entry, Any]]) -> None:
        rows = [{"image_id": taskfiles.coco_id(entry), "caption": caption} for entry, caption in found]
        texts.write_json(files.join(folder, "test_eval.json" if epoch is None else f"test_epoch{epoch}.json"), rows)

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        return [{"urls": [url]} for url in urls]


class CaptioningDomain(Captioning):
    IN_LINES = True


class SelfCritical(Captioning):
    """REINFORCE on CIDEr. Captions are drawn without gradients, then read once more with them."""

    TERMS = {**Captioning.TERMS, "scst": "rows", "reward": "rows"}  # the reward is only logged

    def prepare(self, reader: Reader, training: Source | None) -> None:
        if training is None or isinstance(training.items, Lines):
            return
        training.noise = self.cfg.sc_train_sample_n * self.cfg.max_length
        if self.cfg.cider_cached_tokens == "corpus":
            self.reward = Reward()
        elif self.cfg.cider_cached_tokens:
            with blame("cider_cached_tokens"):
                self.reward = Reward.read(self.cfg.cider_cached_tokens)
        else:
            references = {entry["idx"]: entry["references"] for entry in training.items}.values()
            self.reward = Reward.of([[clean_caption(caption) for caption in group] for group in references])

    @torch.no_grad()
    def roll_out(self, sight: Sight, uniform: np.ndarray | None) -> list[list[int]]:
        """A caption for each row of `uniform` (I, n, steps), or else the greedy one; up to and including [SEP].

        It never stops early, since under FSDP the ranks must run the same layers.
        """
        decoder = Decoder(self.decoder, sight, self.prompt, 1 if uniform is None else uniform.shape[1])
        for step in range(self.cfg.max_length - len(self.prompt)):
            log_probs = decoder.log_probs()
            if uniform is None:
                decoder.append(log_probs.argmax(1))
            else:
                cumulative = log_probs.exp().cumsum(1)
                threshold = beside(np.float32(uniform[..., step]).reshape(-1, 1), cumulative) * cumulative[:, -1:]
                decoder.append((cumulative < threshold).sum(1))
        torch.clear_autocast_cache()  # it holds weights that were cast without a gradient
        sep = self.vocabulary.sep
        return [ids[: ids.index(sep) + 1] if sep in ids else ids for ids in decoder.ids.tolist()]

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, Tensor]:
        if not self.training:
            return super().losses(batch, sight)
        count, each = len(batch.image_of), self.cfg.sc_train_sample_n
        drawn, greedy = self.roll_out(sight, batch.noise.reshape(count, each, -1)), []
        if self.cfg.sc_baseline_type == "greedy":
            self.decoder.eval()
            greedy = self.roll_out(sight, None)
            self.decoder.train()
        references = [group for group in batch.references for _ in range(each)] + batch.references[: len(greedy)]
        rewards = np.array(self.reward([self.caption(ids[:-1]) for ids in drawn + greedy], references), np.float32)
        own = rewards[: count * each].reshape(count, each)
        baseline = rewards[count * each :, None] if greedy else (own.sum(1, keepdims=True) - own) / (each - 1)
        ids = common.to_device(Ragged.of(drawn), sight.table.device)
        lengths = ids.lengths - len(self.prompt)
        surprise = self.decoder.surprise(ids, lengths, sight, np.full(count, each))
        factors = beside(np.float32((own - baseline).flatten() / lengths / each), surprise)
        return {"scst": (surprise * factors).sum(), "reward": beside(own.mean(1), surprise).sum()}


# ---------------------------------------------------------------------------------------------------------------------
# The table of tasks


class Task(NamedTuple):
    model: type[XVLM]
    yaml: str  # the original's file in configs/, which is read if it is there
    defaults: dict[str, Any]  # that file's values
    demo_files: dict[str, str]
    demo: dict[str, Any] = {}
    domain: str = ""  # the stage that comes first
    after: str = ""  # for a task that only evaluates: the one whose weights it takes
    demo_start: str = ""  # what the demo trains between pre-training and this


def finetune(pattern: str, splits: str = "train val test", **more: Any) -> dict[str, Any]:
    """The original's paths: the splits' names, as train_file, val_file and test_file, fill the pattern."""
    paths = zip(("train_file", "val_file", "test_file"), splits.split())
    found = {
        flag: [f"data/finetune/{pattern.format(name)}.json" for name in names.split("+")]
        for flag, names in paths
        if names != "-"
    }
    return {"image_root": "images/coco/", **found, **more}


def in_demo(kind: str) -> dict[str, str]:
    return {f"{split}_file": f"{kind}_{split}.json" for split in ("train", "val", "test")}


def vlue(model: type[XVLM], yaml: str, file: str, after: str, kind: str, **more: Any) -> Task:
    defaults = {"test_file": [f"data/vlue_released/{file}_vlue_test.json"], "image_root": "images/marvl/", **more}
    return Task(model, f"vlue-base-test/{yaml}", defaults, {"test_file": f"{kind}_test.json"}, after=after)


LINES = dict(image_res=224, max_words=40, crop_scale=0.2, batch_size=128, clip=1.0, eval_every=0, save_every=50000)
DOMAIN = dict(LINES, epochs=2)
IMAGES, REGIONS = {"train_file": "images.jsonl"}, {"train_file_regions": "regions.jsonl"}
QUESTIONS = finetune("{}", "vqa_train+vqa_val+vg_qa - vqa_test", vg_root="images/visualgenome/", lr=5e-5, batch_size=24)
QUESTIONS.update(answer_list="data/finetune/answer_list.json")
REFS = finetune("refcoco+_{}", "train val test", refcoco_data="data/finetune/")
WEAK = dict(REFS, det_file="data/finetune/refcoco+/dets.json", lr=2e-5, epochs=5)
CAPTIONS = finetune("coco_karpathy/coco_karpathy_{}", lr=1e-5, epochs=5, batch_size=32, max_words=40)
CAPTIONS.update({f"{s}_gt_file": f"data/finetune/coco_karpathy/coco_karpathy_{s}_gt.json" for s in ("val", "test")})

TASKS = {
    "pretrain_4m_base": Task(
        Pretraining,
        "Pretrain_XVLM_base_4m",
        dict(LINES, lr=1e-4, epochs=41, warmup_steps=2500, ckpt_frequent=5),
        {**IMAGES, **REGIONS, "val_file": "captions_val.json"},
        dict(steps=800, lr=1e-3, lr_mult=1.0, eval_every=200, save_every=200, max_images=16),
    ),
    "itr_coco": Task(Retrieval, "Retrieval_coco", finetune("coco_{}", k_test=256), in_demo("captions")),
    "itr_flickr": Task(
        Retrieval, "Retrieval_flickr", finetune("flickr30k_{}", image_root="images/"), in_demo("captions")
    ),
    "vqa": Task(VQA, "VQA", dict(QUESTIONS, start_eval=7), in_demo("vqa"), dict(steps=400, lr=1e-3)),
    "vqa_480": Task(
        VQA, "VQA_480", dict(QUESTIONS, image_res=480), in_demo("vqa"), dict(steps=400, lr=1e-3, image_res=40)
    ),
    "nlvr": Task(
        NLVR,
        "NLVR",
        finetune("nlvr_{}", "train dev test", image_root="images/nlvr2/", batch_size=10, max_tokens=512),
        in_demo("nlvr"),
        dict(steps=400),
        domain="nlvr_domain",
    ),
    "refcoco_weakly": Task(WeakGrounding, "Grounding", WEAK, in_demo("refs")),
    "refcoco_block_num_search": Task(BlockSearch, "", dict(WEAK, epochs=1), in_demo("refs")),
    "refcoco_bbox": Task(
        BoxGrounding, "Grounding_bbox", dict(REFS, careful_hflip=True), in_demo("refs"), domain="refcoco_bbox_domain"
    ),
    "coco_capt_domain": Task(Captioning, "Captioning", CAPTIONS, in_demo("captions"), domain="coco_captioning_domain"),
    "coco_captioning": Task(Captioning, "Captioning", CAPTIONS, in_demo("captions")),
    "coco_captioning_scst": Task(
        SelfCritical,
        "Captioning_scst",
        dict(CAPTIONS, steps=44275, batch_size=8, eval_every=500, save_every=500),
        in_demo("captions"),
        dict(steps=50, lr=5e-5, max_length=14, sc_train_sample_n=3, eval_every=25),
        demo_start="coco_captioning",
    ),
    "re_bbox": Task(
        GeoText, "re_bbox", dict(epochs=1, batch_size=24, max_words=50, max_tokens=50, k_test=256), in_demo("places")
    ),
    "eval_vlue_itr": vlue(Retrieval, "Retrieval", "itr", "itr_coco", "captions", k_test=256),
    "eval_vlue_vqa": vlue(VQA, "VQA_480", "vqa", "vqa", "vqa", image_res=480, answer_list=QUESTIONS["answer_list"]),
    "eval_vlue_nlvr": vlue(NLVR, "NLVR", "nlvr2", "nlvr", "nlvr", max_tokens=512),
    "eval_vlue_refcoco": vlue(BoxGrounding, "Grounding_bbox", "refcoco+", "refcoco_bbox", "refs"),
    "eval_vlue_refcoco_weakly": vlue(WeakGrounding, "Grounding_weakly", "refcoco+_bbox100", "refcoco_weakly", "refs"),
    # The chained tasks' first stages, which can also be run by themselves
    "nlvr_domain": Task(NLVRDomain, "NLVR_pretrain_O1", DOMAIN, IMAGES),
    "refcoco_bbox_domain": Task(
        BoxDomain, "Grounding_bbox_pretrain_O1", dict(DOMAIN, batch_size=24), REGIONS, dict(steps=100, max_images=16)
    ),
    "coco_captioning_domain": Task(
        CaptioningDomain,
        "Captioning_pretrain_O1",
        dict(DOMAIN, prompt="", label_smoothing=0.0),
        IMAGES,
        dict(steps=100),
    ),
}


# ---------------------------------------------------------------------------------------------------------------------
# Set-up


def write_demo() -> None:
    common.say(f"writing the demo's files to {DEMO}")
    with files.create_folder(DEMO) as folder:
        shape_tasks.write(folder)


class Start(NamedTuple):
    """Where the weights come from: a checkpoint of ours (`meta`), a file of the original's, or the towers."""

    path: str = ""
    resume: bool = False
    meta: dict[str, Any] | None = None


def find_start(cfg: Config) -> Start:
    for flag in ("out_dir", "init"):
        path, resume = getattr(cfg, flag), flag == "out_dir" and cfg.mode == "train"
        places = [files.join(path, "best"), path] if cfg.best and not resume else [path]
        with blame("load_ckpt_from" if flag == "init" and cfg.load_ckpt_from else flag):
            ours = next(filter(None, map(common.find_checkpoint, places)), None) if path else None
            if ours:
                return Start(ours[0], resume, ours[1])
            if path and flag == "init":
                files.open_binary(path).close()
                return Start(path)
    if cfg.mode != "train":
        raise UserError(f"--mode {cfg.mode} needs weights, and {cfg.out_dir} has none; give --out_dir or --init")
    return Start()


def find_parts(cfg: Config, start: Start) -> Parts:
    """The towers' sizes and the tokenizer. A checkpoint of ours brings the sizes, unless other towers are named."""
    from transformers import AutoTokenizer

    name = towers.text_encoder(cfg.text_encoder, cfg.use_roberta)
    kind = "clip" if cfg.use_clip_vit else "swin" if cfg.use_swin else "deit"
    if start.meta and all(start.meta["config"].get(flag) == getattr(cfg, flag) for flag in TOWER_FLAGS):
        vision, text = (dict(start.meta["identity"][key]) for key in ("vision_config", "text_config"))
    else:
        with blame("vision_config"):
            stated = towers.read_config(cfg.vision_config)
        with blame("vision_encoder" if cfg.vision_encoder else "vision_config"):
            vision = towers.vision_spec(kind, cfg.vision_encoder, stated, cfg.offline)
        with blame("text_config"):
            stated = towers.read_config(cfg.text_config)
        with blame("text_encoder"):
            text = towers.text_spec(name, stated, cfg.use_roberta, cfg.offline)
    if cfg.dropout is not None:
        text.update(hidden_dropout_prob=cfg.dropout, attention_probs_dropout_prob=cfg.dropout)
    with blame("text_encoder"), weights.loading(name):
        vocabulary = Vocabulary(AutoTokenizer.from_pretrained(name, local_files_only=cfg.offline))
    if len(vocabulary.pieces) > text["vocab_size"]:
        raise UserError(f"--text_encoder: {name} has more tokens than the vocab_size of {text['vocab_size']}")
    if text["roberta"] and issubclass(TASKS[cfg.task].model, (VQA, Captioning)):
        raise UserError(f"--task {cfg.task} needs a BERT as its --text_encoder, as in the original")
    if cfg.image_res % patch_of(vision):
        raise UserError(f"--image_res {cfg.image_res} is not a multiple of the tower's patch size, {patch_of(vision)}")
    return Parts(vision, text, vocabulary)


def patch_of(vision: towers.Spec) -> int:
    return vision.get("patch") or 2 ** (len(vision["depths"]) + 1)


def tower_weights(cfg: Config, parts: Parts) -> xvlm.State:
    with blame("vision_encoder"):
        standard = towers.standard_weights(parts.vision["kind"], towers.read_config(cfg.vision_config))
        name = cfg.vision_encoder or standard
        state = towers.vision_weights(name, parts.vision["kind"], cfg.offline)
    with blame("text_encoder"):
        text_name = towers.text_encoder(cfg.text_encoder, cfg.use_roberta)
        state.update(towers.text_weights(text_name, parts.text, cfg.load_bertL_by_sep, cfg.offline))
    common.say(f"towers: {name} and {text_name}")
    return state


def build_model(cfg: Config, start: Start, parts: Parts) -> XVLM:
    """The task's model with its starting weights, on the CPU."""
    torch.manual_seed(cfg.seed)
    model = TASKS[cfg.task].model(cfg, parts)  # the one place where the task is chosen
    own, state, partial = model.state_dict(), {}, cfg.init_partial and not start.resume
    if start.meta:
        if not partial:
            common.require_same(start.path, start.meta, {"text_encoder": parts.vocabulary.fingerprint()})
        state = dict(checkpoints.read(start.path, "model"))
    elif start.path:
        with blame("init"):
            state = xvlm.from_original(weights.state_in(weights.read(start.path)))
    elif cfg.pretrained_towers:
        state = tower_weights(cfg, parts)
    layout = xvlm.layout_of(state)
    state, dropped = xvlm.adapt(state, own, parts.text["fusion_layer"])
    if start.path:
        new = [part for part in model.NEW if cfg.mode == "train" and not any(name.startswith(part) for name in state)]
        if not start.resume:
            unused = f"; not used: {', '.join(dropped)}" if dropped else ""
            common.say(f"weights: {start.path}, in the {layout} layout{unused}")
        common.load_weights(
            model, state, [name for name in own if not name.startswith(tuple(new))], start.path, partial
        )
    elif cfg.pretrained_towers:
        required = [name for name in own if re.match(r"(vision|text|decoder)\.(?!head|.*cross)", name)]
        common.load_weights(model, state, required, "the towers' weights", partial)

    model.vision.requires_grad_(not cfg.freeze_vision)
    for module in model.modules() if cfg.freeze_text else []:
        if isinstance(module, Bert) and module.first_fusion:
            module.freeze_text_layers()
    keep_temperature_in_range(model)
    return model


@torch.no_grad()
def keep_temperature_in_range(model: XVLM) -> None:
    if isinstance(model, Retrieval):
        model.temp.clamp_(0.001, 0.5)


def make_reader(cfg: Config, parts: Parts, training: bool, regions: bool = False) -> Reader:
    layout, kind = Layout(), TASKS[cfg.task].model
    for name in vars(layout) if training and kind.IN_LINES else []:
        special = getattr(cfg, f"region_{name}") if regions else None
        setattr(layout, name, getattr(cfg, name) if special is None else special)
    positions = parts.text["max_position_embeddings"] - 2 * parts.text["roberta"]
    limits = (50, positions) if kind is VQA and not training else (cfg.max_words, min(cfg.max_tokens, positions))
    masking = Masking(cfg.mask_prob, cfg.max_masks, cfg.mask_whole_word, cfg.skipgram_prb, cfg.skipgram_size)
    same = """crop_scale flip careful_hflip rand_augment prompt max_regions min_perc_in_image
        calc_image_bbox_loss""".split()
    options = {name: getattr(cfg, name) for name in same}
    options.update(masking=masking if "mlm" in kind.TERMS else None, layout=layout)
    return Reader(parts.vocabulary, cfg.image_res, patch_of(parts.vision), training, *limits, **options)


def read_entries(cfg: Config, flag: str) -> list[Entry]:
    kind = TASKS[cfg.task].model
    roots = {"": cfg.vqa_root or cfg.image_root, "vg": cfg.vg_root or cfg.image_root, "gqa": ""}
    with blame(flag):
        entries = taskfiles.read(getattr(cfg, flag), kind.FIELDS if flag == "train_file" else kind.FIELDS[:-1], roots)
        return kind.complete(entries, flag, cfg)


def open_training(cfg: Config, parts: Parts) -> list[Source]:
    """The main stream, then the regions if there are any."""
    kind, sources = TASKS[cfg.task].model, []
    for number, (flag, method) in enumerate(kind.STREAMS):
        if not getattr(cfg, flag) and not number:
            hint = "; in a chained task --domain_file, or --load_ckpt_from to skip it" if is_first_stage(cfg) else ""
            raise UserError(f"nothing to train {cfg.task} on: give --{flag}{hint}")
        if getattr(cfg, flag) and (cfg.iter_perc or not number):
            with blame(flag):
                items = Lines(getattr(cfg, flag), common.rank() == 0) if kind.IN_LINES else read_entries(cfg, flag)
            convert = getattr(make_reader(cfg, parts, True, method == "regions"), method)
            sources.append(Source(flag, items, convert, 2 * cfg.seed + number))
            sources[-1].check()
    return sources


def held_out(cfg: Config, parts: Parts, name: str, entries: list[Entry]) -> Split:
    convert = getattr(make_reader(cfg, parts, False), TASKS[cfg.task].model.STREAMS[0][1])
    return Split(name, entries, Source(f"{name}_file", entries, convert))


def open_splits(cfg: Config, parts: Parts) -> dict[str, Split]:
    """Where there is no --val_file, test entries whose split is "val" serve."""
    if is_first_stage(cfg):
        return {}
    found = {name: read_entries(cfg, f"{name}_file") for name in ("val", "test") if getattr(cfg, f"{name}_file")}
    if "val" not in found and "test" in found:
        is_val = [entry.get("split") == "val" for entry in found["test"]]
        found = {name: [e for e, v in zip(found["test"], is_val) if v == (name == "val")] for name in ("val", "test")}
    chosen = {
        name: [entries[i] for i in sorted(subset(len(entries), cfg.eval_samples))] for name, entries in found.items()
    }
    return {name: held_out(cfg, parts, name, entries) for name, entries in chosen.items() if entries}


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation


def run_split(
    model: XVLM, split: Split, cfg: Config, device: torch.device
) -> tuple[dict[str, float], list[tuple[Entry, Any]]]:
    """The losses, where the entries allow them, and the task's scores; and each usable entry with its prediction."""
    requests = common.my_batches(range(len(split.entries)), cfg.batch_size_test)
    mine, sums, seen = [], list[Any](), Tally()
    with common.evaluating(model, cfg, device):
        with common.prefetch(groups.HeldOut(split.source), requests, cfg.workers, device) as loader:
            for batch, numbers, tally in common.track(loader, split.name, len(requests)):
                seen.add(tally)
                if batch is not None:
                    sight, counts = model.see(batch), dict(zip(COUNTS, batch.counts.tolist()))
                    losses = model.losses(batch, sight) if counts[next(iter(model.TERMS.values()))] else {}
                    sums += [(name, float(value), counts[model.TERMS[name]]) for name, value in losses.items()]
                    mine.append((numbers, model.predict(batch, sight)))
        seen = functools.reduce(Tally.add, common.gather([seen]), Tally())
        if seen.counts.total() == len(split.entries):
            raise UserError(f"--{split.source.flag}: no entry can be used {seen.notes[:1] or ''}")
        task_scores, found = model.conclude(split, mine)
    for note in seen.notes:
        common.say(f"warning: left out a corrupt held-out entry ({note})")
    sums, terms = common.gather(sums), {}
    for name in model.TERMS:
        total, count = (math.fsum(row[i] for row in sums if row[0] == name) for i in (1, 2))
        terms.update({f"loss_{name}": total / count} if count else {})
    means = {"loss": sum(terms.values()), **(terms if len(terms) > 1 else {})} if terms else {}
    return {**means, **task_scores, **seen.counts}, [(split.entries[number], value) for number, value in found.items()]


def draw_some(model: XVLM, found: list[tuple[Entry, Any]], cfg: Config) -> list[str]:
    """Write samples/<task>.png, and return its labels."""
    cells = [model.show(entry, prediction, images.read(entry["urls"][0])) for entry, prediction in found]
    common.on_rank_0(
        lambda: files.write_bytes(files.join(cfg.out_dir, "samples", f"{cfg.task}.png"), pictures.sheet(cells))
    )
    return [label for _, label in cells]


def final_scores(
    model: XVLM, splits: dict[str, Split], cfg: Config, device: torch.device, epoch: int | None, known: Any = None
) -> dict[str, float]:
    """The validation scores, which may be `known`, and the test scores behind test_. Leaves result/ and samples/."""
    results = {
        name: known if name == "val" and known else run_split(model, split, cfg, device)
        for name, split in splits.items()
    }
    found = results[list(results)[-1]][1]
    common.on_rank_0(lambda: model.write_results(files.join(cfg.out_dir, "result"), epoch, found))
    draw_some(model, found[:12], cfg)
    tested = results["test"][0] if "test" in results else {}
    first = results["val"][0] if "val" in results else tested
    return {**first, **{name if name.startswith("test") else f"test_{name}": value for name, value in tested.items()}}


def load(cfg: Config, device: torch.device) -> tuple[XVLM, Parts, Start]:
    start = find_start(cfg)
    parts = find_parts(cfg, start)
    model = build_model(cfg, start, parts).to(device)
    model.prepare(make_reader(cfg, parts, False), None)
    return model, parts, start


def evaluate(cfg: Config, device: torch.device, epoch: int | None = None) -> dict[str, float]:
    model, parts, start = load(cfg, device)
    splits = open_splits(cfg, parts)
    if not splits:
        raise UserError(
            "nothing to evaluate: give --val_file or --test_file. A chained task's first stage has no scores"
        )
    results = {
        **({"step": start.meta["step"]} if start.meta else {}),
        **final_scores(model, splits, cfg, device, epoch),
    }
    common.report(cfg.out_dir, results or {"step": 0})
    return results


# ---------------------------------------------------------------------------------------------------------------------
# Sampling and export


def sample(cfg: Config, device: torch.device) -> list[str]:
    """The task's answers for --images and --text, or else for some held-out entries."""
    entries = TASKS[cfg.task].model.entries_for(cfg.images, cfg.text)
    if (cfg.images or cfg.text) and not entries:
        raise UserError("--mode sample needs --images, two for NLVR, and except in captioning a --text")
    with blame("images"):
        for url in cfg.images:
            images.read(url)
    model, parts, _ = load(cfg, device)
    split = held_out(cfg, parts, "test", [{**entry, "idx": i} for i, entry in enumerate(entries)]) if entries else None
    split = split or next(iter(open_splits(dataclasses.replace(cfg, eval_samples=12), parts).values()), None)
    if split is None:
        raise UserError("nothing to show: give --images and --text")
    found = run_split(model, split, cfg, device)[1]
    lines = [f"{' '.join(entry['urls'])}: {label}" for (entry, _), label in zip(found, draw_some(model, found, cfg))]
    common.say("\n".join([*lines, f"wrote {cfg.out_dir}/samples/{cfg.task}.png"]))
    return lines


def export(cfg: Config) -> None:
    """Write export/model_state.th as the original saves this task's model."""
    start = find_start(cfg)
    parts, url = find_parts(cfg, start), files.join(cfg.out_dir, "export", "model_state.th")
    state = xvlm.to_original(build_model(cfg, start, parts).state_dict(), parts.text["roberta"])
    common.on_rank_0(lambda: weights.write(url, {"model": state, "config": dataclasses.asdict(cfg)}))
    common.say(f"wrote {url}")


# ---------------------------------------------------------------------------------------------------------------------
# The loop

MAIN, REGION = 0, 1  # the streams


class AdamW(torch.optim.AdamW):
    """transformers 4.12's rule, with epsilon before the bias correction and the decay last, in torch's kernel."""

    taken = 0

    def step(self) -> None:  # type: ignore[override]
        self.taken = 1 + (self.taken or next((int(state["step"]) for state in self.state.values()), 0))
        for group in self.param_groups:
            shrink = 1 - group["lr"] * group["decay"]
            group.update(lr=group["lr"] * shrink, weight_decay=group["decay"] / shrink)
            group["eps"] = 1e-8 / math.sqrt(1 - group["betas"][1] ** self.taken)
        super().step()


def make_optimizer(model: XVLM, cfg: Config) -> torch.optim.Optimizer:
    by_rule: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, p in model.named_parameters():
        is_fast = not name.startswith("vision.") and any(part in name for part in model.FAST)
        if p.requires_grad:
            rule = cfg.lr_mult if is_fast else 1.0, 0.0 if "bias" in name or "norm" in name else cfg.weight_decay
            by_rule.setdefault(rule, []).append(p)
    rules = [{"params": ps, "lr_scale": scale, "decay": decay} for (scale, decay), ps in by_rule.items()]
    return AdamW(rules, lr=cfg.lr, betas=(0.9, 0.98), fused=True)


class Plan:
    """Which updates an iteration has, and which groups of records this rank reads. Fills in the run's length."""

    def __init__(self, cfg: Config, sources: list[Source]) -> None:
        self.cfg, self.names = cfg, [source.flag for source in sources]
        self.size = cfg.global_batch = cfg.global_batch or cfg.batch_size * common.world_size()
        self.accumulation = common.accumulation(self.size, cfg.batch_size)
        self.groups = common.world_size() * self.accumulation
        if cfg.group_size:
            self.groups, rest = divmod(self.size, cfg.group_size)
            if rest or self.groups < common.world_size():
                raise UserError(
                    f"--global_batch {self.size} must be whole groups of --group_size, one for each rank at least"
                )
            self.accumulation = min(self.accumulation, self.groups // common.world_size())
        is_alone = len(sources) == 1
        rows = cfg.region_batch_size or cfg.batch_size
        self.group_rows = max(
            1, round(self.size / self.groups * (1 if is_alone and not cfg.region_batch_size else rows / cfg.batch_size))
        )
        self.group_records = max(1, round(self.group_rows * (cfg.max_images / rows if cfg.max_images else 3 / 8)))

        self.epoch = -(-(cfg.train_dataset_size or sources[0].order.total) // self.size)  # iterations
        self.steps = cfg.steps = cfg.steps or cfg.epochs * self.epoch
        self.save_intervals = cfg.save_every, cfg.ckpt_frequent * self.epoch
        self.warmup = int(cfg.warmup_steps * (self.steps if cfg.warmup_steps < 1 else 1))

    def streams(self, step: int) -> list[int]:
        """In the order of their updates. All ranks toss the same coin."""
        has_regions = len(self.names) > 1 and generator(self.cfg.seed, groups.COIN, step).rand() < self.cfg.iter_perc
        return [REGION, MAIN] if has_regions else [MAIN]

    def taken(self, stream: int) -> int:
        return self.groups * self.group_records if self.names[stream] == "train_file_regions" else self.size

    def requests(self, first_step: int, positions: dict[str, int]) -> Iterator[Request]:
        for stream in (stream for step in range(first_step, self.steps) for stream in self.streams(step)):
            name, count = self.names[stream], self.taken(stream)
            edges = [positions.get(name, 0) + count * group // self.groups for group in range(self.groups + 1)]
            rows = self.group_rows if name == "train_file_regions" else 0
            for part in range(self.accumulation):
                mine = common.my_share(0, self.groups, part, self.accumulation)
                first = mine[0] * rows or edges[mine[0]] - edges[0]
                yield Request(
                    stream, [range(edges[g], edges[g + 1]) for g in mine], rows, first, self.groups * rows or count
                )
            positions = self.advance(positions, stream)

    def advance(self, positions: dict[str, int], stream: int) -> dict[str, int]:
        return {**positions, self.names[stream]: positions.get(self.names[stream], 0) + self.taken(stream)}

    def evaluates(self, step: int) -> bool:
        every = self.epoch if self.cfg.eval_every is None else self.cfg.eval_every
        return common.is_due(step, every if step > self.cfg.start_eval * self.epoch else 0, self.steps)

    def old_names(self, row: dict[str, Any]) -> dict[str, Any]:
        """The keys of the original's log.txt."""
        names = {f"train_{key}": value for key, value in row.items() if key.startswith(("loss", "lr"))}
        return {**names, "train_lr_large": row["lr"] * self.cfg.lr_mult, "epoch": (row["step"] - 1) // self.epoch}


def accumulate_gradients(
    parallel: nn.Module, model: XVLM, micro_batches: Sequence[Batch], cfg: Config, loss_scale: float
) -> dict[str, Tensor]:
    """An update's forward and backward passes. Returns this rank's share of the loss and of its terms."""
    device, options = micro_batches[0].images.device, {}
    # Each term is a mean over the whole update, however that is split over ranks and passes.
    totals = common.sum_over_ranks(torch.stack([batch.counts for batch in micro_batches]).sum(0)).clamp(min=1)
    if "itc" in model.TERMS and len(micro_batches) > 1:  # every pass is to be contrasted with all the others
        with torch.no_grad(), common.autocast(cfg.precision, device):
            features = [parallel(batch, features_only=True)["features"] for batch in micro_batches]
        options["bank"] = common.sum_over_ranks(bank_of(micro_batches, features))
    terms: dict[str, Any] = {}
    for i, batch in enumerate(micro_batches):
        with common.sync_gradients(parallel, last=i == len(micro_batches) - 1):
            with common.autocast(cfg.precision, device):
                sums = parallel(batch, **options)
            means = {name: value / totals[COUNTS.index(model.TERMS[name])] for name, value in sums.items()}
            shown = {"reward": means.pop("reward")} if "reward" in means else {}
            loss: Any = sum(means.values())
            (loss * loss_scale * common.world_size()).backward()  # the ranks' gradients are averaged, not summed
        for key, term in {"loss": loss, **{f"loss_{name}": mean for name, mean in means.items()}, **shown}.items():
            terms[key] = terms.get(key, 0) + term.detach()
    return terms


def merge_rows(main: dict[str, float], regions: dict[str, float], model: XVLM) -> dict[str, float]:
    """An iteration's row. In pre-training the box losses are those of the region update, and absent without one."""
    box_terms = ("loss_bbox", "loss_giou") if len(model.STREAMS) > 1 else ()
    row = {key: value for key, value in main.items() if key not in box_terms}
    for key, value in regions.items():
        if key.startswith("loss") and key != "loss_scale":
            row[key if key in box_terms else f"{key}_regions"] = value
    return row


def run_identity(cfg: Config, parts: Parts, sources: list[Source]) -> dict[str, Any]:
    """What a resumed run must share with its checkpoint."""
    model = {"vision_config": parts.vision, "text_config": parts.text, "text_encoder": parts.vocabulary.fingerprint()}
    data = {"train_file_regions": None, **{source.flag: source.fingerprint() for source in sources}}
    return {**{name: getattr(cfg, name) for name in TRAINING_FLAGS}, **model, **data}


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> bool:
    """Returns whether the run has reached its end."""
    start = find_start(cfg)
    parts = find_parts(cfg, start)
    sources, splits = open_training(cfg, parts), open_splits(cfg, parts)
    plan, identity = Plan(cfg, sources), run_identity(cfg, parts, sources)
    if start.resume and start.meta:
        common.require_same(start.path, start.meta, identity)
    model = build_model(cfg, start, parts)
    model.prepare(make_reader(cfg, parts, False), sources[0])

    parallel = common.parallelize(model.train(), model.blocks(), cfg, device)
    optimizer = make_optimizer(model, cfg)
    progress = common.restore(start.path, start.meta, model, optimizer) if start.resume else common.Progress()
    if progress.stopping:  # honoured, and for all stages there is one file
        common.on_rank_0(lambda: files.remove(stop.file))
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    hardware = f"{common.world_size()} x {device.type}"
    common.say(f"{cfg.task}: training {trained:,} parameters on {hardware} in {cfg.precision}")
    common.say(f"{plan.steps} iterations ({plan.epoch} an epoch) of {plan.size} rows; accumulation {plan.accumulation}")

    requests, validation = plan.requests(progress.step, progress.positions), None
    with (
        common.Log(cfg, progress, plan.old_names) as log,
        common.prefetch(groups.Training(sources), requests, cfg.workers, device) as loader,
    ):
        for step in range(progress.step, plan.steps):
            lr = cfg.lr * common.lr_factor(cfg.lr_scheduler, step, plan.warmup, plan.steps)
            options: Any = dict(lr=lr, clip=cfg.clip, precision=cfg.precision, stop=stop)
            rows: dict[int, dict[str, float]] = {MAIN: {}, REGION: {}}
            with log.timing("step_time"):
                for stream in plan.streams(step):
                    with log.timing("data_time"):
                        micro_batches, tallies = zip(*[next(loader) for _ in range(plan.accumulation)])
                    common.seed_step(cfg.seed, 2 * step + stream)
                    scale = progress.loss_scale(cfg.precision)
                    terms = accumulate_gradients(parallel, model, micro_batches, cfg, scale)
                    ends_step = stream == MAIN
                    rows[stream] = common.update(optimizer, progress, terms, tallies, ends_step=ends_step, **options)
                    keep_temperature_in_range(model)
                    progress.positions = plan.advance(progress.positions, stream)
                    log.check_data(tallies, cfg.max_corrupt_rate)

            evaluation_due = "val" in splits and plan.evaluates(progress.step)
            validation = run_split(model, splits["val"], cfg, device) if evaluation_due else None
            measured = validation[0] if validation else {}
            log.step(merge_rows(rows[MAIN], rows[REGION], model), measured)
            score = next((measured[name] for name in model.BEST if name in measured), None)
            if score is not None and (progress.best is None or score >= progress.best):
                progress.best = score
                common.save_checkpoint(cfg, model, model.state_dict(), None, progress, identity)
            elif score is not None:
                validation = None  # not that of the weights which the run ends with
            if any(progress.should_save(every, plan.steps) for every in plan.save_intervals):
                log.flush()
                folder = common.save_checkpoint(cfg, model, model.state_dict(), optimizer, progress, identity)
            if progress.stopping:
                common.stopped(progress.step, folder)
                return False

    epoch = (plan.steps - 1) // plan.epoch
    if splits and (validation or progress.best is None):
        results = final_scores(model, splits, cfg, device, epoch, validation)
        common.report(cfg.out_dir, {"step": progress.step, **results})
    elif splits:  # the best weights may be earlier ones
        del model, parallel, optimizer
        evaluate(dataclasses.replace(cfg, mode="eval"), device, epoch)
    common.finish(cfg.out_dir, progress.step)
    return True


# ---------------------------------------------------------------------------------------------------------------------
# Main


def run_stages(stages: list[Config], top: str, device: torch.device, stop: common.StopRequest) -> None:
    """`top` is the run's folder. A chained task has its last stage in a sub-folder too."""
    cfg = stages[-1]
    if cfg.mode == "train" and top != cfg.out_dir:
        common.on_rank_0(lambda: files.remove(files.join(top, "DONE")))
    for flag in ("train_file", "val_file", "test_file") if len(stages) > 1 else ():
        if getattr(cfg, flag):  # a mistake in these is not to wait for the end of the first stage
            read_entries(cfg, flag)
    for stage in stages[:-1]:
        is_done = common.on_rank_0(functools.partial(files.exists, files.join(stage.out_dir, "DONE")))
        if not is_done and not train(stage, device, stop):
            return
    if cfg.mode == "train" and not train(cfg, device, stop):
        return
    stop.release()
    if cfg.mode == "eval":
        evaluate(cfg, device)
    elif cfg.mode == "sample":
        sample(cfg, device)
    elif cfg.mode == "export":
        export(cfg)
    if top != cfg.out_dir:
        common.on_rank_0(lambda: metrics.lift(cfg.out_dir, top))


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        stages = parse_stages(argv)
        cfg = stages[-1]
        if cfg.offline:
            os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline")
        if any(str(DEMO) in str(value) for value in vars(cfg).values()) and not DEMO.exists():
            write_demo()
        top = cfg.out_dir.removesuffix("/finetune") if TASKS[cfg.task].domain else cfg.out_dir
        stop = common.StopRequest(top, listen=stages[0].mode == "train")
        with stop, common.processes(cfg.device, cfg.dist_url) as device, common.exclusive(top, stages[0].mode):
            for stage in stages:
                stage.precision = common.pick_precision(stage.precision, device)
            run_stages(stages, top, device, stop)


if __name__ == "__main__":
    main()
