"""X-VLM: align texts with images and their regions, then fine-tune for retrieval, VQA, NLVR2, grounding or captions.

    python train_xvlm.py                                                     # the demo; add --task for any other task
    python train_xvlm.py --task retrieval --preset small --train_data photos/ --val_fraction 0.1 --out_dir runs/mine
    python train_xvlm.py --mode predict --init runs/mine --inputs photos/ --text 'a dog on a beach' --output best.jsonl

A vision tower encodes each image. The lower half of a BERT encodes each text, and its upper half, the fusion layers,
also looks at a view: an image, or one region of it. Pre-training learns to tell which texts and views belong together,
to fill in masked words, and to find the box that a text describes. This is Zeng et al. 2022, whose task names, YAML
keys and files work here; the task `re_bbox` is GeoText-1652's (Chu et al. 2024).

Map of this file (data/xvlm/ reads and writes the files; docs/developing.md shows how to edit):

    Config       every flag
    Model        XVLM, Retrieval and Pretraining, with their streams of data and their loss terms
    Optimizer    the original's AdamW
    train        the loop
    Evaluation, predictions and search, sampling and export
    Details      the towers (Sight, ViT, Swin, Bert), Plan, building the model; then the presets
    Part two     the downstream tasks, the table of tasks, and tasks with several stages; then main

Shapes: B rows (a text with its view), T tokens in a row, M tokens in all rows, I images, N tokens of an image,
G patches a side, P pairs, H heads, D text width, Dv vision width, E width of the shared space, V vocabulary.
Texts are never padded: a `Ragged` holds its rows end to end. A `Sight` holds the views of a batch.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:  # a plain file in a clone
    import common
    from data import boxes, former, scores
    from data.batching import loader
    from data.batching.features import FeatureCache
    from data.batching.order import Tally, generator, subset
    from data.batching.packing import Ragged, Runs, beside
    from data.console import say, track, world_size
    from data.errors import UserError, blame, exit_on_user_error
    from data.formats import files, images, taskfiles, text, weights
    from data.formats.taskfiles import Entry
    from data.former import xvlm_terms
    from data.run import answers, checkpoints, costs, effects, fields, flags, metrics, pictures, precision, predictor
    from data.run.exports import weights_in
    from data.run.fields import fixed, option, per_start, pretrained, shape, source
    from data.run.kinds import Amount, BatchSize, Count, CountOrZero, Length, Share
    from data.xvlm import asking, batches, demo, evals, exporting, madeup, original, towers
    from data.xvlm import flags as xvlm_flags
    from data.xvlm.batches import Batch, Request, Source, Stream
    from data.xvlm.entries import IMAGE_OR_TEXT, Entries, Own, for_embedding, open_own
    from data.xvlm.evals import Shortlist, Split
    from data.xvlm.previews import show_first_batches
    from data.xvlm.samples import Reader
    from data.xvlm.towers import Parts
    from data.xvlm.watch import Watch
else:  # installed as nanorecipes
    from . import common
    from .data import boxes, former, scores
    from .data.batching import loader
    from .data.batching.features import FeatureCache
    from .data.batching.order import Tally, generator, subset
    from .data.batching.packing import Ragged, Runs, beside
    from .data.console import say, track, world_size
    from .data.errors import UserError, blame, exit_on_user_error
    from .data.formats import files, images, taskfiles, text, weights
    from .data.formats.taskfiles import Entry
    from .data.former import xvlm_terms
    from .data.run import answers, checkpoints, costs, effects, fields, flags, metrics, pictures, precision, predictor
    from .data.run.exports import weights_in
    from .data.run.fields import fixed, option, per_start, pretrained, shape, source
    from .data.run.kinds import Amount, BatchSize, Count, CountOrZero, Length, Share
    from .data.xvlm import asking, batches, demo, evals, exporting, madeup, original, towers
    from .data.xvlm import flags as xvlm_flags
    from .data.xvlm.batches import Batch, Request, Source, Stream
    from .data.xvlm.entries import IMAGE_OR_TEXT, Entries, Own, for_embedding, open_own
    from .data.xvlm.evals import Shortlist, Split
    from .data.xvlm.previews import show_first_batches
    from .data.xvlm.samples import Reader
    from .data.xvlm.towers import Parts
    from .data.xvlm.watch import Watch

# ---------------------------------------------------------------------------------------------------------------------
# Config


@dataclasses.dataclass
class Config:
    """Each field is a flag, and its comment is the help; a star puts it into the short --help.

    A plain default may change between the starts of a run. The markers are defined in data/run/fields.py.
    The defaults are those of fine-tuning, and each entry of TASKS replaces some.
    """

    # The run. per_start: never taken over from a checkpoint
    preset: str = ""  # * named settings; they win over the task's, and --config and flags win over them
    config: str = per_start("")  # * a YAML file of flags, or the original's; with two stages, for the first
    config_finetune: str = per_start("")  # a YAML file for the second stage of a task that has two
    mode: Literal["train", "eval", "sample", "predict", "embed", "export"] = per_start("train")  # * what to do
    task: str = fixed("pretrain_4m_base")  # * one of the tasks listed above
    out_dir: str = per_start("")  # * folder or URL, resumed if it has a checkpoint; default: one in runs/
    init: str = per_start("")  # * starting weights of any task: a run, checkpoint or export, or the original's file
    init_partial: bool = per_start(False)  # let --init leave out, and list, the tensors that do not fit
    load_ckpt_from: str = per_start("")  # weights from the first of a task's two stages, which is then skipped
    best: bool = per_start(True)  # take a run's best weights on the validation data, not its latest
    seed: int = fixed(42)  # * seed of the initial weights, the sample order, the augmentation and the negatives
    offline: bool = per_start(False)  # use local model files only, and keep wandb offline
    dry_run: bool = per_start(False)  # * say what training would cost, and stop; needs no weights, data or GPU
    world_size: CountOrZero = per_start(0)  # for --dry_run: the number of devices; default: the launcher's

    # Model. pretrained, shape: --init brings it along. fixed: a run cannot change it
    vision_encoder: str = pretrained("")  # * a Swin, CLIP, ViT or ViTMAE by hub name, folder or file; default: Swin-B
    vision_config: str = pretrained("")  # a JSON file with the vision tower's sizes, laid out as the original's
    use_swin: bool = pretrained(True)  # the tower is a Swin, not a DeiT; a --vision_encoder that states its kind wins
    use_clip_vit: bool = pretrained(False)  # the tower is CLIP's ViT; wins over --use_swin
    image_res: Count = fixed(384)  # * pixels on an image's side; 224 in pre-training and in first stages
    text_encoder: str = pretrained("")  # * a BERT or RoBERTa by hub name or folder; default: bert-base-uncased
    text_config: str = pretrained("")  # a JSON file with other sizes for the text encoder, or another fusion_layer
    use_roberta: bool = pretrained(False)  # make roberta-base the default --text_encoder
    text_pooling: Literal["auto", "cls", "mean"] = shape("auto")  # a text's vector; auto: mean if [CLS] tells nothing
    load_bertL_by_sep: bool = False  # fill the fusion layers from every second layer of a deeper BERT
    pretrained_towers: bool = True  # without --init, start from the towers' pretrained weights, not random ones
    freeze_vision: bool = fixed(False)  # * do not train the vision tower
    cache_features: bool = fixed(False)  # keep the frozen tower's output on disk, in 16 bits; not with random crops
    freeze_text: bool = fixed(False)  # * do not train the word embeddings and the layers below the fusion layers
    embed_dim: Count = shape(256)  # width of the shared space in which views and texts are compared
    temp: float = option(0.07, least=0.001)  # initial temperature of the contrastive loss
    dropout: Share | None = None  # dropout in the text encoder, and Swin's drop path; default: 0.1

    # Data. source: names data
    train_data: str = source("")  # * your files, read in place: images with captions, or a table of the task's entries
    val_data: str = source("")  # * held-out files; default: the validation split of --train_data, if it has one
    val_split: str = ""  # the split to hold out, such as test; default: val, valid, validation or dev
    val_fraction: Amount = fixed(0.0, below=1)  # * the share of --train_data to hold out, if it has no validation split
    region_data: str = source("")  # * pre-training: COCO's instances, or a table of images with labelled boxes
    image_root: str = ""  # * the folder where the image paths of a table or an annotation file start
    image_column: str = ""  # a table's column of images; default: file_name, image, image_path, path and the like
    text_column: str = ""  # a table's column of captions, statements or expressions; default: caption, text or the like
    question_column: str = ""  # VQA: a table's column of questions; default: question
    answer_column: str = ""  # VQA: a table's column of answers; default: answer or answers
    label_column: str = ""  # NLVR: a table's column of true and false; default: label
    bbox_column: str = ""  # grounding: a table's column of [x, y, width, height]; default: bbox or box
    train_file: list[str] = source([])  # * the original's annotation files; in pre-training, JSON Lines or shards
    train_file_regions: list[str] = source([])  # pre-training: JSON Lines files of images with described boxes
    domain_file: list[str] = source([])  # the training data for the first stage of a task that has two
    val_file: list[str] = source([])  # annotation files for validation; in pre-training, those of retrieval
    test_file: list[str] = source([])  # annotation files that are scored at the end, and by --mode eval
    vqa_root: str = ""  # VQA: the folder of the images; default: --image_root
    vg_root: str = ""  # VQA: the folder of Visual Genome's images; default: --image_root
    answer_list: str = ""  # * VQA: a JSON list of the answers to choose from
    answers: list[str] = option([])  # VQA: those answers themselves; default: the commonest ones of --train_data
    refcoco_data: str = ""  # grounding: the folder that holds refcoco+/, for entries with a ref_id and no box
    det_file: str = ""  # weak grounding: a JSON file of candidate boxes by image id
    val_gt_file: str = ""  # captioning: a COCO file with the reference captions for --val_file
    test_gt_file: str = ""  # captioning: a COCO file with the reference captions for --test_file
    image_key: str = fixed("binary")  # JSON Lines files: the field that holds the image
    is_image_rpath: bool = fixed(False)  # JSON Lines files: the image is given by its path, not as base64
    caption_key: str = fixed("caption")  # JSON Lines files: the field that holds the text, or a list to draw from
    tokenized: bool = fixed(False)  # JSON Lines files: the text is already split into word pieces
    region_image_key: str | None = fixed(None)  # another --image_key for --train_file_regions
    region_is_image_rpath: bool | None = fixed(None)  # another --is_image_rpath for --train_file_regions
    region_caption_key: str | None = fixed(None)  # another --caption_key for --train_file_regions
    region_tokenized: bool | None = fixed(None)  # another --tokenized for --train_file_regions
    max_words: Length = fixed(30)  # words in a text; longer texts are cut
    max_tokens: Length = fixed(40, least=3)  # tokens in a text, with [CLS]; longer texts are cut
    crop_scale: Share = fixed(0.5, least=0.001)  # least share of an image's area in a training crop; 1 for no crop
    flip: bool = fixed(True)  # mirror half of the training images
    careful_hflip: bool = fixed(False)  # never mirror an image with boxes whose text says left or right
    rand_augment: bool = fixed(True)  # retouch training images at random
    max_regions: Count = fixed(5)  # most rows that one record of --train_file_regions gives
    min_perc_in_image: Amount = fixed(0.5, below=1)  # a region is kept if more than this share of it is in the crop
    calc_image_bbox_loss: bool = fixed(False)  # the caption of a region record has the whole image as its box
    mask_prob: Share = fixed(0.25)  # share of a text's tokens that is masked
    max_masks: Count = fixed(8)  # most masked tokens in a text
    mask_whole_word: bool = fixed(True)  # mask all pieces of a word together
    skipgram_prb: Share = fixed(0.2)  # chance of masking a span of tokens, not a single one
    skipgram_size: int = fixed(3)  # most tokens in a masked span
    max_corrupt_rate: Amount = 0.25  # a larger share of corrupt records stops the run
    workers: CountOrZero = 4  # loader processes for each rank; at most one for each core

    # Optimisation
    steps: Count | None = None  # * length of the run in iterations: an update, and at times one on regions too
    domain_steps: Count | None = None  # iterations in the first stage of a task that has two; default: --steps
    epochs: Count = 10  # * length of the run in passes over the data, if --steps is not given
    train_dataset_size: Count | None = None  # rows in an epoch; default: counted in the data
    global_batch: Count | None = None  # * rows in an update; default: --batch_size for each rank
    batch_size: BatchSize = 20  # * rows in one rank's forward pass
    group_size: Count | None = None  # rows that take hard negatives from each other; default: those of a forward pass
    region_batch_size: BatchSize | None = None  # rows in a forward pass on regions; default: --batch_size
    max_images: Count | None = None  # records read for a forward pass on regions; default: 3/8 of its rows
    iter_perc: Share = 0.5  # share of the iterations that have an update on regions
    itc_grad_weight: Amount = 1.0  # factor of the contrastive gradient in the towers; the original's is 1 / ranks
    optimizer: Literal["adamw", "muon"] = fixed("adamw")  # muon: for the layers' matrices, with AdamW for the rest
    lr: Amount = 3e-5  # * peak learning rate
    lr_mult: Amount = 2.0  # factor of the learning rate for new weights: a task's FAST, and all that the towers lack
    lr_scheduler: Literal["constant", "linear", "cosine"] = "linear"  # how the rate falls after the warm-up
    warmup_steps: Amount = 0.1  # * iterations of linear warm-up from 0; below 1, a share of the run
    weight_decay: Amount = 0.01  # applied after each update, except to biases and the towers' norms
    clip: Amount = 0.0  # largest gradient norm; 0 for no limit
    label_smoothing: Share = 0.1  # captioning: label smoothing, in training only
    sc_train_sample_n: Count = 5  # self-critical training: captions drawn for each image
    sc_baseline_type: Literal["greedy", "sample"] = "greedy"  # compare a drawn caption with the greedy one, or the rest
    cider_cached_tokens: str = ""  # a pickle of CIDEr's n-gram counts, or `corpus`; default: counted in --train_file

    # Evaluation, predictions and sampling
    eval_samples: CountOrZero = 0  # * most entries to take from the validation data, and from the test data; 0 for all
    batch_size_test: BatchSize = 32  # held-out entries in a forward pass
    batch_size_test_text: BatchSize = 256  # retrieval: texts, or pairs of image and text, in a forward pass
    k_test: Count = 128  # retrieval: candidates that the fusion layers re-rank; VQA: answers that are scored whole
    block_num: int | None = None  # weak grounding: the layer whose attention is read; default: the middle fusion layer
    prompt: str = fixed("a picture of ")  # captioning: the words before each caption
    num_beams: Count = 3  # captioning: hypotheses that the search keeps
    min_length: CountOrZero = 5  # captioning: fewest tokens in a caption, with [CLS] and the prompt
    max_length: int = 20  # captioning: most tokens in a caption, with [CLS] and the prompt
    inputs: str = per_start("")  # * predict and embed: a folder of images, or a table of the task's entries
    output: str = per_start("")  # * predict: a .jsonl, .csv or .parquet file; embed: .safetensors; --dry_run: .json
    images: list[str] = per_start([])  # image files for --mode sample; default: some held-out entries
    text: list[str] = per_start([])  # * what to search --inputs for, or to ask of each; or texts to embed

    # Logging and checkpoints
    log_every: CountOrZero = 50  # * iterations between rows of metrics.jsonl
    eval_every: CountOrZero | None = None  # * iterations between validations; default: an epoch; 0 for only at the end
    start_eval: CountOrZero = 0  # the first epoch with a validation, counted from 0
    save_every: CountOrZero | None = None  # * iterations between checkpoints, besides those of --ckpt_frequent
    ckpt_frequent: CountOrZero = 1  # epochs between checkpoints, besides those of --save_every
    keep_checkpoints: CountOrZero = 0  # how many of the newest checkpoints to keep; 0 for all
    wandb: bool = per_start(False)  # * log to Weights & Biases
    wandb_project: str = ""  # the project in wandb
    wandb_entity: str = ""  # the team in wandb
    run_name: str = ""  # the run's name in wandb
    tensorboard: bool = per_start(False)  # log to <out_dir>/tensorboard

    # Hardware
    device: str = per_start("auto")  # * cuda, mps or cpu
    precision: Literal["auto", "fp32", "bf16", "fp16"] = per_start("auto")  # * auto: bf16 if the GPU has it, else fp32
    keep_fp32: str = per_start("auto")  # vision, text, all or none; auto: what a few rows show to fail in --precision
    parallel: Literal["ddp", "fsdp", "hybrid"] = per_start("ddp")  # * fsdp shards the model; hybrid, within each node
    zero2: bool = per_start(False)  # with fsdp or hybrid: keep parameters gathered until the backward pass
    gradient_checkpointing: bool = False  # * recompute each block in the backward pass, to save memory
    compile: bool = per_start(False)  # torch.compile each block, but Swin's
    profile: bool = per_start(False)  # trace a few updates, and print the costliest operations
    dist_url: str = per_start("env://")  # where the ranks meet


# ---------------------------------------------------------------------------------------------------------------------
# Model


class XVLM(nn.Module):
    """The vision tower, and what every task offers. A task is a subclass, which adds its text layers and heads."""

    PURPOSE = "connects images and texts"  # for an export's model card
    # Each stream is a flag that names training data, and the method of Reader (samples.py) for one of its records.
    # A stream after the first gets an update of its own in each iteration, or in the share that its `chance` names.
    STREAMS = [Stream("train_file", "pair")]
    IN_LINES = False  # the training data is JSON Lines files with the images inside, not annotation files
    FIELDS = ["image", "caption"]  # what an annotation file's entry must have
    ANSWER = "caption"  # the one of these fields that a held-out entry may lack
    TRUTH = "rows"  # a held-out batch has losses only if this one of its `counts` is not 0
    HELD_OUT_WORDS = 0  # unless 0, held-out texts are cut at this many words, and not by the flags
    MASKS_WORDS = False  # each text comes a second time, with masks; Masking in data/xvlm/wordpieces.py draws them
    SEES_REGIONS = False  # a region is a view of its own
    NEW: tuple[str, ...] = ()  # the modules that --init need not bring
    FAST: tuple[str, ...] = ()  # the modules that train at --lr_mult times the rate
    BEST: tuple[str, ...] = ()  # scores that choose the best weights: the first that a validation has

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__()
        self.cfg = cfg
        self.spec = parts.text
        self.width = parts.text["hidden_size"]
        self.vocabulary = parts.vocabulary
        tower = Swin if parts.vision["kind"] == "swin" else ViT
        drop_path = 0.1 if cfg.dropout is None else cfg.dropout
        self.vision: Swin | ViT = tower(parts.vision, cfg.image_res, drop_path)
        self.mean: Tensor = nn.Buffer(255 * torch.tensor(towers.MEAN), persistent=False)
        self.std: Tensor = nn.Buffer(255 * torch.tensor(towers.STD), persistent=False)

    def train(self, mode: bool = True) -> XVLM:
        super().train(mode)
        self.vision.train(mode and not self.cfg.freeze_vision)
        return self

    def blocks(self) -> list[nn.Module]:
        """The repeated layers, each of which FSDP shards and --compile compiles by itself."""
        text_layers = [module for module in self.modules() if isinstance(module, TextLayer)]
        if self.cfg.cache_features and self.cfg.parallel != "ddp":  # ranks that miss no image do not run the tower
            return list(text_layers)
        return [*self.vision.blocks, *text_layers]

    def see(self, batch: Batch) -> Sight:
        """A view of each image, followed in a batch of regions by one for each row."""
        if batch.cached:
            return Sight.of(batch.cached.completed(batch.images, self.image_tokens))
        visible = None
        if self.SEES_REGIONS and len(batch.visible):
            visible = F.pad(batch.visible, (0, 0, len(batch.images), 0), value=True)  # (I + B, N): images see it all
        return self.vision(self.normalised(batch.images), beside(batch.image_of, batch.images), visible)

    def normalised(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)  # (I, 3, size, size)

    def image_tokens(self, images: Tensor) -> Tensor:
        """(I, N, Dv): the views of whole images, as --cache_features stores them."""
        sight = self.vision(self.normalised(images), image_of=images.new_empty(0), visible=None)
        return sight.spread(sight.table)

    def counts(self, batch: Batch) -> dict[str, int | Tensor]:
        """What a loss term can be a mean over."""
        counted = batch.named_counts()  # rows, pairs, masks, boxes, targets, labels, questions, related
        return {**counted, "tokens": len(batch.text.values)}

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        """The loss terms, in which every weight that trains must take part. A new term needs only one more entry."""
        raise NotImplementedError

    def forward(self, batch: Batch, **options: Any) -> dict[str, Any]:
        """The loss terms with `named=True`, else each term's sum."""
        named = options.pop("named", False)
        terms = self.losses(batch, self.see(batch), **options)
        return terms if named else {name: term.total for name, term in terms.items()}

    def view_features(self, sight: Sight) -> Tensor:
        """(views, any), unit vectors. Contrast, search and --mode embed all take them from here."""
        return F.normalize(sight.summary().float())

    # The rest serves evaluation, predictions and sampling.

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        """The entries of the annotation files in `flag`, with what other files hold about them."""
        return entries

    def prepare(self, reader: Reader, training: Source | None) -> None:
        """Take what the task needs from the data, before the first batch. `reader` is for held-out entries."""
        self.reader = reader

    def check_held_out(self, splits: dict[str, Split]) -> None:
        """Warn of true answers that the model has no way to give."""

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        """A prediction for each row."""
        raise NotImplementedError

    def reply(self, entry: Entry, prediction: Any) -> Any:
        """A prediction as --mode predict writes it."""
        return prediction

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        raise NotImplementedError

    def conclude(self, split: Split, mine: list[Predicted]) -> Conclusion:
        """The scores and every entry's prediction, given this rank's predictions."""
        return score_each_entry(self, split, mine)

    def write_results(self, folder: str, epoch: int | None, found: list[tuple[Entry, Any]]) -> None:
        """Write the original's file of test predictions. `epoch` is None in --mode eval."""

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        """What --mode sample asks about, given --images and --text."""
        return evals.each_image_with_each_text(urls, sentences)

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        """A picture and its label, for samples/."""
        return image, str(prediction)


class Retrieval(XVLM):
    """Learns which texts and views belong together: roughly by contrast (ITC), and finely by matching (ITM)."""

    PURPOSE = "finds the images that a text describes"
    SEES_REGIONS = True
    BEST: tuple[str, ...] = ("r_mean",)
    SHORTLIST = 10  # the longest list that a score looks at

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text = Bert(self.spec, self.vision.width, head=self.MASKS_WORDS)
        self.vision_proj = nn.Linear(self.vision.width, cfg.embed_dim)
        self.text_proj = nn.Linear(self.width, cfg.embed_dim)
        self.temp = nn.Parameter(torch.tensor([cfg.temp]))
        self.itm_head = mlp(self.width, 2)

    @staticmethod
    def views(batch: Batch) -> np.ndarray:
        """(B,): the number of each row's view in what `see` returns."""
        is_of_regions = len(batch.visible) > 0
        return len(batch.images) + np.arange(len(batch.image_of)) if is_of_regions else batch.image_of

    def view_features(self, sight: Sight) -> Tensor:
        return F.normalize(self.vision_proj(sight.summary()).float())  # (views, E)

    def text_features(self, states: Ragged) -> Tensor:
        """(B, E), unit vectors, from the text layers' output."""
        if towers.pools_by_mean(self.spec):  # the mean of a row's tokens takes the place of its [CLS]
            states = row_means(states)
        projected = self.text_proj(states.heads())  # at [CLS]
        return F.normalize(projected.float())

    def features(self, batch: Batch, sight: Sight, states: Ragged) -> Tensor:
        """(B, 2, E): each row's view and text."""
        return torch.stack([self.view_features(sight.pick(self.views(batch))), self.text_features(states)], 1)

    def contrast(self, batch: Batch, features: Tensor, bank: Tensor | None) -> Tensor:
        """ITC: among all rows of the update, each view is to find its text, and each text its view.

        The `bank` has the features of those rows without gradients, and this batch puts its own in with gradients.
        Every batch does so, and their gradients add up to that of the whole update.
        """
        rows = len(features)  # of the update's batch.total rows, this batch has those from batch.first on
        idx = batch.idx  # (B,): equal for rows of the same image
        if self.training:
            if bank is None:  # each rank has only this one pass
                bank = common.sum_over_ranks(bank_of([batch], [features]))
            weight = self.cfg.itc_grad_weight * batch.total / rows  # makes up for this batch's share of the loss
            live = torch.lerp(features.detach(), features, weight)  # equal values, with `weight` times the gradient
            banked = bank[:, :-1].unflatten(1, (2, -1))  # (total, 2, E); the bank's last column is idx
            idx = bank[:, -1]
            features = torch.cat([banked[: batch.first], live, banked[batch.first + rows :]])
        with torch.autocast(features.device.type, enabled=False):
            logits = features[:, 0] @ features[:, 1].T / self.temp  # (views, texts)
            matches = F.normalize((idx[:, None] == idx).float(), 1)  # an image may have several captions
            return rows * (F.cross_entropy(logits, matches) + F.cross_entropy(logits.T, matches)) / 2

    @torch.no_grad()
    def negative_chances(self, batch: Batch, features: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """(B, B) twice: each text's chances of drawing each view as its hard negative, and each view's of each text."""
        similarity = (features[:, None, 0] * features[None, :, 1]).sum(-1)  # (views, texts)
        logits = (similarity / self.temp).cpu().nan_to_num()  # waits for the device
        of_views = softmax_within_groups(logits.T, batch.group) + 1e-5
        of_texts = softmax_within_groups(logits, batch.group) + 1e-5
        return of_views * batch.rivals, of_texts * batch.rivals

    def matching_pairs(self, batch: Batch, features: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """(P,) texts and views: the B true pairs, each text with a hard negative view, each view with such a text."""
        texts = np.arange(len(features))
        views = self.views(batch)
        has_rival = batch.rivals.any(1)
        view_chances, text_chances = self.negative_chances(batch, features)
        wrong_views = views[draw(view_chances, batch.noise[:, 0])]
        wrong_texts = draw(text_chances, batch.noise[:, 1])
        pair_texts = np.concatenate([texts, texts[has_rival], wrong_texts[has_rival]])
        pair_views = np.concatenate([views, wrong_views[has_rival], views[has_rival]])
        return pair_texts, pair_views

    def matching_loss(self, x: Tensor, true_pairs: int) -> Tensor:
        """ITM: from the fusion layers' output (P, D), tell the true pairs, which come first, from the rest."""
        labels = (torch.arange(len(x), device=x.device) < true_pairs).long()
        return F.cross_entropy(self.itm_head(x).float(), labels, reduction="sum")

    def retrieval_terms(
        self, batch: Batch, features: Tensor, fused_pairs: Tensor, bank: Tensor | None
    ) -> dict[str, common.Term]:
        """The terms that retrieval, pre-training and GeoText share. A new entry is averaged, logged and validated."""
        return {
            "itc": common.Term(self.contrast(batch, features, bank), over="rows"),
            "itm": common.Term(self.matching_loss(fused_pairs, len(features)), over="pairs"),
        }

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        states = self.text.encode(batch.text)  # B rows, (M, D)
        features = self.features(batch, sight, states)
        pair_texts, pair_views = self.matching_pairs(batch, features)
        fused_pairs = self.text.summarise(states.pick(pair_texts), sight.pick(pair_views))  # (P, D)
        return self.retrieval_terms(batch, features, fused_pairs, options.get("bank"))

    def forward(self, batch: Batch, **options: Any) -> dict[str, Any]:
        if options.get("features_only"):  # the pass that fills the bank
            return {"features": self.features(batch, self.see(batch), self.text.encode(batch.text))}
        return super().forward(batch, **options)

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        return taskfiles.for_retrieval(entries, training=flag not in ("val_file", "test_file"))

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return encode_gallery(self, sight)

    def rerank(self, features: Tensor, mine: Iterable[tuple[int, Tensor]], ids: Ragged) -> list[Shortlist]:
        return rank_both_ways(self, features, mine, ids)

    def label(self, entry: Entry, number: int) -> int | str:
        """In the scores, an image and a text match if their entries have equal labels."""
        return number

    def conclude(self, split: Split, mine: list[Predicted]) -> Conclusion:
        return score_retrieval(self, split, mine)

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        return evals.texts_dealt_to_images(urls, sentences)

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        return image, evals.numbered(prediction)


class Pretraining(Retrieval):
    """Retrieval's terms on images and on regions, and also masked words (MLM) and each region's box."""

    STREAMS = [
        Stream("train_file", "pair"),
        # Its terms are logged as loss_<name>_regions, except `own_terms`, which no other stream has.
        Stream("train_file_regions", "regions", chance="iter_perc", own_terms=("bbox", "giou")),
    ]
    IN_LINES = True
    MASKS_WORDS = True
    FAST = ("cross", "cross_kv", "vision_proj", "text_proj", "temp", "itm_head", "bbox_head")
    BEST = ()

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.bbox_head = mlp(self.width, 4)

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        """A new entry here is for pre-training alone; one in `retrieval_terms` reaches fine-tuning too."""
        states = self.text.encode(Ragged.join(batch.text, batch.masked))  # 2 B rows
        plain_rows = np.arange(len(batch.image_of))  # the B texts
        masked_rows = plain_rows + len(plain_rows)  # and their copies with masks
        features = self.features(batch, sight, states.pick(plain_rows))  # (B, 2, E)
        pair_texts, pair_views = self.matching_pairs(batch, features)

        # One pass through the fusion layers serves the pairs, the texts that have a box, and the masked texts.
        unmasked = states.pick(np.concatenate([pair_texts, batch.boxed]))
        masked = states.pick(masked_rows)
        whole_images = batch.image_of[batch.boxed]  # a box is sought in the whole image
        views = np.concatenate([pair_views, whole_images, self.views(batch)])
        places = Ragged.join(unmasked.firsts(), batch.masks)  # outputs are needed at [CLS] and at the masks
        fused = self.text.fuse(Ragged.join(unmasked, masked), sight.pick(views), read=places)  # (places, D)
        at_pairs, at_boxes, at_masks = fused.split([len(pair_texts), len(batch.boxed), len(batch.masks.values)])

        true_words = batch.text.values[batch.text.numbers(batch.masks)]  # (masks,): the ids that were hidden
        return {
            **self.retrieval_terms(batch, features, at_pairs, options.get("bank")),
            "mlm": common.Term(F.cross_entropy(self.text.logits(at_masks), true_words, reduction="sum"), over="masks"),
            **box_terms(self.bbox_head, at_boxes, batch.boxes),  # "bbox" and "giou", over "boxes"
        }


# ---------------------------------------------------------------------------------------------------------------------
# Optimizer


class AdamW(torch.optim.AdamW):
    """The original's rule, in torch's kernel: epsilon is added before the bias correction, and the decay comes last."""

    taken = 0  # updates so far; after a resume it is read from the state

    def step(self) -> None:  # type: ignore[override]
        if not self.taken and self.state:
            self.taken = int(next(iter(self.state.values()))["step"])
        self.taken += 1
        for group in self.param_groups:
            _, beta2 = group["betas"]
            shrink = 1 - group["lr"] * group["decay"]  # a decay that comes last also shrinks the update
            group["lr"] *= shrink  # for this step alone: the loop sets the rate anew before each
            group["weight_decay"] = group["decay"] / shrink
            group["eps"] = 1e-8 / math.sqrt(1 - beta2**self.taken)
        super().step()


def make_optimizer(model: XVLM, cfg: Config, leave_out: Iterable[Tensor] = ()) -> torch.optim.Optimizer:
    """For every weight that trains. `leave_out` is for those that a second optimizer takes."""
    by_rule: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, p in common.trained(model, leave_out).items():
        lr_scale = cfg.lr_mult if original.lies_in(name, model.FAST) else 1.0
        decay = 0.0 if "bias" in name or "norm" in name else cfg.weight_decay
        by_rule.setdefault((lr_scale, decay), []).append(p)
    groups = [
        {"params": params, "lr_scale": scale, "decay": decay, "weight_decay": decay}  # each step rewrites the last
        for (scale, decay), params in by_rule.items()
    ]
    return AdamW(groups, lr=cfg.lr, betas=(0.9, 0.98), fused=True)


def make_muon(adamw: torch.optim.Optimizer, model: XVLM, cfg: Config) -> common.Muon:
    """Takes the matrices of the towers and the fusion layers over from AdamW. Embeddings and heads stay there."""
    cross_kv = [module.cross_kv for module in model.modules() if isinstance(module, Bert)]
    fused = {"qkv": 3, "own_kv": 2, "cross_kv": 2}
    return common.muon_from(adamw, model, [*model.blocks(), *cross_kv], fused, cfg.precision)


# ---------------------------------------------------------------------------------------------------------------------
# The loop


def train(cfg: Config, device: torch.device, stop: common.StopRequest) -> bool:
    """Returns whether the run has reached its end."""
    start = find_start(cfg)  # a checkpoint to resume, --init, or nothing
    parts = find_parts(cfg, start)  # the towers' sizes and the tokenizer
    own = open_own_files(cfg)  # --train_data and its like
    sources = open_training(cfg, parts, own)  # one for each of the model's STREAMS that has data
    splits = open_splits(cfg, parts, own)
    plan = Plan(cfg, sources)  # which records each update takes: a pure function of the step
    identity = run_identity(cfg, parts, sources)
    start.require_same(identity)
    identity["from_towers"] = starts_from_towers(start)
    with common.deferred_weights(cfg):  # under FSDP, a rank will make only its rows of them
        model = build_model(cfg, start, parts)
    model.prepare(batches.make_reader(cfg, model, parts, training=False), sources[0])
    model.check_held_out(splits)
    training = batches.Training(sources, feature_cache(model, parts, cfg) if cfg.cache_features else None)

    trial = precision_trial(model, sources[MAIN], start)  # checks that the model works in --precision
    parallel = common.parallelize(model.train(), model.blocks(), cfg, device, trial, eager=model.vision.uncompiled)
    optimizers = [make_optimizer(model, cfg)]
    if cfg.optimizer == "muon":
        optimizers.append(make_muon(optimizers[0], model, cfg))
    saver = common.Checkpointer(cfg, model, optimizers, identity, model.state_dict(), intervals=plan.save_intervals)
    judged_by = splits["val"].source.fingerprint() if "val" in splits else None
    progress = saver.restore(start, judged_by)  # step, positions in the data, loss scale, and every optimizer's state
    if progress.stopping:  # that request has been honoured, and all stages share its file
        common.on_rank_0(lambda: files.remove(stop.file))
    say(f"{cfg.task}: {common.summary(model, cfg, device)}")
    say(f"{plan.steps} iterations ({plan.epoch} an epoch) of {plan.size} rows; accumulation {plan.accumulation}")

    validation = None
    watch = Watch(cfg, model.vocabulary, plan.table)  # for texts from which nothing could be learnt
    requests = plan.requests(progress.step, progress.positions)
    loading = loader.updates(training, requests, plan.accumulation, cfg.workers, device)
    with common.Log(cfg, progress, plan.old_names) as log, loading as updates:
        if progress.step == 0:
            common.on_rank_0(lambda: show_first_batches(sources, plan.first_requests(), model.vocabulary, cfg.out_dir))
        for step in range(progress.step, plan.steps):
            rows = {}
            for stream in plan.streams(step):  # each has an update of its own; the MAIN one comes last
                micro_batches, tallies = log.wait_for(updates)  # tallies count the samples read, cut or skipped
                watch.read(stream, micro_batches)
                common.seed_step(cfg.seed, plan.update_number(step, stream))
                counts = common.count_over_ranks([model.counts(batch) for batch in micro_batches], device)
                scale = progress.loss_scale(cfg.precision)  # 1, except in fp16
                bank = fill_bank(parallel, model, micro_batches, cfg, device)  # so that ITC sees the whole update

                # Each term is a mean over the whole update, however that is split over ranks and passes.
                shares = []
                for batch in micro_batches:
                    with common.sync_gradients(parallel, last=batch is micro_batches[-1]):
                        with common.autocast(cfg.precision, device):
                            terms = parallel(batch, bank=bank, named=True)  # forward: model.losses(batch, sight)
                        means = common.means(terms, counts)
                        loss = common.weighted_sum(terms, means)
                        (loss * scale * world_size()).backward()  # the ranks' gradients are averaged, not summed
                    shares.append(common.detached(loss, means))

                # One reduction gives every rank the same losses, norm and wish to stop: all step, or all skip.
                losses, grad_norm = common.reduce_update(optimizers, progress, shares, tallies, scale, stop)
                lr = cfg.lr * common.lr_factor(cfg.lr_scheduler, step, plan.warmup, plan.steps)
                row = {**losses, "lr": lr, "grad_norm": grad_norm}
                if common.is_finite(row):
                    common.clip_gradients(optimizers, grad_norm, cfg.clip, scale)
                    for optimizer in optimizers:
                        common.set_lr(optimizer, lr, peak=cfg.lr)
                        optimizer.step()
                    keep_temperature_in_range(model)
                common.zero_gradients(parallel)
                progress.advance(row, {plan.names[stream]: plan.taken(stream)}, cfg.precision, ends_step=stream == MAIN)
                log.end_update(tallies, cfg.max_corrupt_rate)
                rows[plan.names[stream]] = row

            is_due = "val" in splits and plan.evaluates(progress.step)
            validation = run_split(model, splits["val"], cfg, device) if is_due else None
            log.step(iteration_row(rows, model.STREAMS), validation.scores if validation else {})
            score = deciding_score(model, validation)
            if score is not None and (progress.best is None or score >= progress.best):
                saver.save_best(progress, score)
            if any(progress.should_save(every, plan.steps) for every in plan.save_intervals):
                saver.save(progress, log)
            if progress.stopping:
                common.stopped(progress.step, saver.folder)
                return False

    for optimizer in optimizers:
        optimizer.state.clear()  # makes room for the best weights
    stop.begin_final_scoring()
    conclude(model, splits, validation, progress, plan, cfg, device)  # final scores, DONE
    return True


# ---------------------------------------------------------------------------------------------------------------------
# Pieces of the heads, the losses and the loop


class Head(nn.Sequential):
    """Always in fp32, at little cost: 16 bits would tie the candidates of a search, and move a box by some pixels."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


def mlp(width: int, outputs: int) -> nn.Module:
    return Head(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.GELU(), nn.Linear(2 * width, outputs))


def row_means(states: Ragged) -> Ragged:
    """Rows of one vector each."""
    padded = loader.to_device(Runs.of(states.lengths), states.values.device).pad(states.values)  # (B, T, D)
    is_real = np.arange(padded.shape[1]) < states.lengths[:, None]
    shares = beside((is_real / states.lengths[:, None]).astype(np.float32), padded)  # (B, T)
    return Ragged((padded * shares[..., None]).sum(1), np.ones_like(states.lengths))


def box_losses(head: nn.Module, x: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The L1 distance and 1 - GIoU, summed. A box is (centre x, centre y, width, height), as shares of the image.

    With no box at all, the head still gets a gradient, of zero.
    """

    def corners(box: Tensor) -> tuple[Tensor, Tensor]:
        return box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2

    def area(sides: Tensor) -> Tensor:
        return sides[:, 0] * sides[:, 1]

    predicted = head(x).float().sigmoid()  # (boxes, 4)
    low, high = corners(predicted)
    true_low, true_high = corners(targets)
    shared = area((high.minimum(true_high) - low.maximum(true_low)).clamp(min=0))
    union = area(predicted[:, 2:]) + area(targets[:, 2:]) - shared
    hull = area(high.maximum(true_high) - low.minimum(true_low))  # of the smallest box around both
    return {
        "bbox": (predicted - targets).abs().sum(),
        "giou": (2 - shared / union - union / hull).sum(),  # GIoU = IoU - (hull - union) / hull
    }


def box_terms(head: nn.Module, x: Tensor, targets: Tensor) -> dict[str, common.Term]:
    return {name: common.Term(total, over="boxes") for name, total in box_losses(head, x, targets).items()}


def softmax_within_groups(logits: Tensor, group: np.ndarray) -> np.ndarray:
    """(B, B): each row's softmax over the rows of its own group."""
    apart = torch.from_numpy(group[:, None] != group)
    return logits.masked_fill(apart, -math.inf).softmax(1).numpy()


def draw(chances: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """A column for each row, in proportion to its chances, chosen by the row's number between 0 and 1."""
    cumulative = chances.astype(np.float64).cumsum(1)
    threshold = uniform[:, None] * cumulative[:, -1:]
    return (cumulative > threshold).argmax(1)


def bank_of(batches: Sequence[Batch], features: Sequence[Tensor]) -> Tensor:
    """(rows of the update, 2 E + 1): features and idx at these batches' rows, and zeros for the other ranks to fill."""
    embed_dim = features[0].shape[-1]
    bank = features[0].new_zeros(batches[0].total, 2 * embed_dim + 1)
    for batch, values in zip(batches, features):
        rows = slice(batch.first, batch.first + len(values))
        bank[rows] = torch.cat([values.detach().flatten(1), batch.idx[:, None]], 1)
    return bank


@torch.no_grad()
def fill_bank(
    parallel: nn.Module, model: XVLM, micro_batches: Sequence[Batch], cfg: Config, device: torch.device
) -> Tensor | None:
    """With accumulation, a first pass over the update collects the features that ITC contrasts each batch with."""
    if not isinstance(model, Retrieval) or len(micro_batches) == 1:
        return None
    with common.autocast(cfg.precision, device):
        features = [parallel(batch, features_only=True)["features"] for batch in micro_batches]
    return common.sum_over_ranks(bank_of(micro_batches, features))


@torch.no_grad()
def keep_temperature_in_range(model: XVLM) -> None:
    if isinstance(model, Retrieval):
        model.temp.clamp_(0.001, 0.5)


LOG_NAMES = {"loss_reward": "reward"}  # terms that are no losses


def iteration_row(rows: Mapping[str, Mapping[str, float]], streams: Sequence[Stream]) -> dict[str, float]:
    """An iteration's row in the log, from those of its updates by the stream's flag.

    It is the main stream's row. A further stream adds its losses with its name at the end, as in loss_itc_regions.
    A stream's `own_terms` keep their plain names, and are absent from an iteration without that stream.
    """
    main, *further = streams
    owner_of = {}
    for stream in further:
        owner_of.update({f"loss_{name}": stream for name in stream.own_terms})
    merged = {LOG_NAMES.get(key, key): value for key, value in rows[main.flag].items() if key not in owner_of}
    for stream in further:
        for key, value in rows.get(stream.flag, {}).items():
            if owner_of.get(key) == stream:
                merged[key] = value
            elif key.startswith("loss") and key != "loss_scale" and key not in owner_of:
                merged[f"{key}_{stream.name}"] = value
    return merged


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation


class Predicted(NamedTuple):
    """What `predict` gave for one held-out batch."""

    numbers: list[int]  # of its entries in the split
    values: Sequence[Any]


class Conclusion(NamedTuple):
    scores: dict[str, float]
    predictions: dict[int, Any]  # by the entry's number


class Outcome(NamedTuple):
    scores: dict[str, float]  # with the losses, and the counts of entries that were left out
    found: list[tuple[Entry, Any]]  # each usable entry with its prediction


class Measured(NamedTuple):
    """What all ranks learn about one held-out batch."""

    tally: Tally
    sums: dict[str, tuple[float, float]] = {}  # each term's total and count
    weights: dict[str, float] = {}


def run_split(model: XVLM, split: Split, cfg: Config, device: torch.device) -> Outcome:
    """The task's scores on held-out entries and, where they have answers, the losses."""
    mine: list[Predicted] = []  # these stay on their rank, since retrieval's hold whole images

    def work(built: tuple[Batch | None, list[int], Tally]) -> Measured:
        batch, numbers, tally = built
        if batch is None:
            return Measured(tally)
        sight = model.see(batch)
        counts = model.counts(batch)
        terms = model.losses(batch, sight) if counts[model.TRUTH] else {}
        mine.append(Predicted(numbers, model.predict(batch, sight)))
        return Measured(tally, common.term_sums(terms, counts), {name: term.weight for name, term in terms.items()})

    requests = loader.chunks(range(len(split.entries)), cfg.batch_size_test)
    with common.evaluating(model, cfg, device):
        measured = common.measure(work, requests, split.name, device, batches.HeldOut(split.source), cfg.workers)
        left_out = Tally()
        for of_batch in measured:
            left_out.add(of_batch.tally)
        if left_out.counts.total() == len(split.entries):
            raise UserError(f"--{split.source.named_by}: no entry can be used {left_out.notes[:1] or ''}")
        task_scores, predictions = model.conclude(split, mine)
    for note in left_out.notes:
        say(f"warning: left out a corrupt held-out entry ({note})")
    found = [(split.entries[number], prediction) for number, prediction in predictions.items()]
    return Outcome({**held_out_losses(measured), **task_scores, **left_out.counts}, found)


def held_out_losses(measured: Sequence[Measured]) -> dict[str, float]:
    """`loss` is the weighted sum of the terms. Where there are several, each is given too."""
    means = common.term_averages(of_batch.sums for of_batch in measured)
    if not means:
        return {}
    weight_of: dict[str, float] = {}
    for of_batch in measured:
        weight_of.update(of_batch.weights)
    loss = sum(weight_of[name] * mean for name, mean in means.items())
    return {"loss": loss, **common.by_log_name(means)} if len(means) > 1 else {"loss": loss}


def from_all_ranks(mine: Iterable[Predicted]) -> dict[int, Any]:
    """Every rank's predictions by the entry's number, in order."""
    numbered: list[tuple[int, Any]] = []
    for numbers, values in mine:
        numbered += zip(numbers, values)
    return dict(sorted(common.gather(numbered)))


def score_each_entry(model: XVLM, split: Split, mine: list[Predicted]) -> Conclusion:
    """For a task whose predictions stand alone. Chance is their score when they are given to other entries."""
    by_number = from_all_ranks(mine)
    entries = [split.entries[number] for number in by_number]
    predictions = list(by_number.values())
    shuffled = [predictions[i] for i in subset(len(predictions), 0)]
    chance = {f"{name}_chance": value for name, value in model.score(entries, shuffled).items() if name in model.BEST}
    return Conclusion({**model.score(entries, predictions), **chance}, by_number)


def deciding_score(model: XVLM, validation: Outcome | None) -> float | None:
    """The score that chooses the best weights, if there is one."""
    measured = validation.scores if validation else {}
    return next((measured[name] for name in model.BEST if name in measured), None)


def draw_some(model: XVLM, found: list[tuple[Entry, Any]], cfg: Config) -> list[str]:
    """Write samples/<task>.png, and return its labels."""
    cells = [model.show(entry, prediction, taskfiles.image_of(entry)) for entry, prediction in found]
    url = files.join(cfg.out_dir, "samples", f"{cfg.task}.png")
    common.on_rank_0(lambda: files.write_bytes(url, pictures.sheet(cells)))
    return [label for _, label in cells]


def final_scores(
    model: XVLM,
    splits: dict[str, Split],
    cfg: Config,
    device: torch.device,
    epoch: int | None,
    known: Outcome | None = None,
) -> dict[str, float]:
    """The validation scores, which may be `known`, and the test scores behind test_. Writes result/ and samples/."""
    outcomes = [known if name == "val" and known else run_split(model, splits[name], cfg, device) for name in splits]
    results, _ = outcomes[0]  # of the test data, if there is no other
    last_scores, found = outcomes[-1]
    common.on_rank_0(lambda: model.write_results(files.join(cfg.out_dir, "result"), epoch, found))
    draw_some(model, found[:12], cfg)
    evals.comment_on(results, len(outcomes[0].found))
    if "test" not in splits:
        return results
    tested = {name if name.startswith("test") else f"test_{name}": value for name, value in last_scores.items()}
    return {**results, **tested}


def load(cfg: Config, device: torch.device) -> tuple[XVLM, Parts, common.Start]:
    """A trained model on the device, ready to predict."""
    start = find_start(cfg)
    parts = find_parts(cfg, start)
    model = build_model(cfg, start, parts)
    made_up = madeup.source(cfg, model, parts, model.STREAMS[MAIN])
    common.place(model, model.blocks(), cfg, device, precision_trial(model, made_up, start))
    model.prepare(batches.make_reader(cfg, model, parts, training=False), None)
    return model, parts, start


def evaluate(cfg: Config, device: torch.device, epoch: int | None = None) -> dict[str, float]:
    model, parts, start = load(cfg, device)
    splits = open_splits(cfg, parts)
    if not splits:
        raise UserError(
            "nothing to evaluate: give --val_data, --val_file or --test_file. A task's first stage has no scores"
        )
    model.check_held_out(splits)
    results = {**start.step_score(), **final_scores(model, splits, cfg, device, epoch)}
    common.report(cfg.out_dir, results or {"step": 0})
    return results


def conclude(
    model: XVLM,
    splits: dict[str, Split],
    validation: Outcome | None,
    progress: common.Progress,
    plan: Plan,
    cfg: Config,
    device: torch.device,
) -> None:
    """Score a finished run. `validation` is that of its last iteration, if this start has made it."""
    epoch = (plan.steps - 1) // plan.epoch
    if deciding_score(model, validation) not in (None, progress.best):
        validation = None  # the best weights are earlier ones
    if splits and (validation or progress.best is None):
        results = final_scores(model, splits, cfg, device, epoch, validation)
        common.report(cfg.out_dir, {"step": progress.step, **results})
    elif splits:
        evaluate(dataclasses.replace(cfg, mode="eval", init=""), device, epoch)
    common.finish(cfg.out_dir, progress.step)


# ---------------------------------------------------------------------------------------------------------------------
# Evaluation of retrieval: the features choose candidates, and the fusion layers re-rank the nearest --k_test


class GalleryImage(NamedTuple):
    """A held-out image. It is kept on the host, since a gallery may not fit on the device."""

    feature: np.ndarray  # (E,)
    tokens: Tensor  # (N, Dv)


def encode_gallery(model: Retrieval, sight: Sight) -> list[GalleryImage]:
    features = model.view_features(sight).cpu().numpy()
    tokens = sight.spread(sight.table).cpu()
    return [GalleryImage(*image) for image in zip(features, tokens)]


def encode_captions(model: Retrieval, ids: Ragged) -> tuple[Ragged, Tensor]:
    """The text layers' states (M, D) and the features (texts, E), on the host."""
    states = []
    features = []
    for rows in loader.chunks(range(len(ids.lengths)), model.cfg.batch_size_test_text):
        encoded = model.text.encode(loader.to_device(ids.pick(np.array(rows)), model.mean.device))
        states.append(encoded.values.cpu())
        features.append(model.text_features(encoded).cpu())
    return Ragged(torch.cat(states), ids.lengths), torch.cat(features)


@torch.autocast("cpu", enabled=False)
def nearest(asked: Tensor, known: Tensor, count: int) -> np.ndarray:
    """For each of the unit vectors `asked`, the numbers of the nearest `known` ones, the best first."""
    count = min(count, len(known))
    found = [(chunk @ known.T).topk(count).indices for chunk in asked.split(1024)]
    return torch.cat(found).numpy()


def matching_logits(
    model: Retrieval,
    pairs: np.ndarray,
    mine: Iterable[tuple[int, Tensor]],
    states: Ragged,
    gather: Callable[[list[Any]], list[Any]] = list,
) -> np.ndarray:
    """(P,): ITM's logit for each of the sorted `pairs`, numbered image * texts + text.

    `mine` has batches of image tokens, each after the number of its first image. `gather` adds other ranks' logits.
    """
    text_count = len(states.lengths)
    size = model.cfg.batch_size_test_text
    device = model.mean.device
    found = []
    for first_image, tokens in mine:
        low = pairs.searchsorted(first_image * text_count)
        high = pairs.searchsorted((first_image + len(tokens)) * text_count)
        for start in range(low, high, size):
            image_numbers, text_numbers = np.divmod(pairs[start : min(high, start + size)], text_count)
            shown, sharing = np.unique(image_numbers - first_image, return_counts=True)  # keys are projected once
            sight = Sight.of(loader.to_device(tokens[shown], device))
            fused = model.text.summarise(loader.to_device(states.pick(text_numbers), device), sight, sharing=sharing)
            found.append((start, model.itm_head(fused)[:, 1].float().cpu().numpy()))
    by_start = dict(gather(found))
    return np.concatenate([by_start[start] for start in sorted(by_start)])


def rank_both_ways(
    model: Retrieval, image_features: Tensor, mine: Iterable[tuple[int, Tensor]], ids: Ragged
) -> list[Shortlist]:
    """The texts for each image, and the images for each text. A pair that both directions want is scored once."""
    k = model.cfg.k_test
    states, text_features = encode_captions(model, ids)
    texts_of = nearest(image_features, text_features, max(k, model.SHORTLIST))
    images_of = nearest(text_features, image_features, max(k, model.SHORTLIST))

    text_count = len(text_features)
    pairs_of_images = np.arange(len(image_features))[:, None] * text_count + texts_of[:, :k]  # (images, k)
    pairs_of_texts = images_of[:, :k] * text_count + np.arange(text_count)[:, None]  # (texts, k)
    pairs = np.union1d(pairs_of_images, pairs_of_texts)
    logits = matching_logits(model, pairs, track(mine, "re-ranking"), states, common.gather)
    return [
        Shortlist(texts_of, logits[pairs.searchsorted(pairs_of_images)]),
        Shortlist(images_of, logits[pairs.searchsorted(pairs_of_texts)]),
    ]


def score_retrieval(model: Retrieval, split: Split, mine: list[Predicted]) -> Conclusion:
    """Recall over the whole gallery. An image's prediction is its three best captions."""
    my_features = [Predicted(numbers, [image.feature for image in gallery]) for numbers, gallery in mine]
    features = from_all_ranks(my_features)
    place_of = {number: place for place, number in enumerate(features)}  # corrupt entries have none
    my_tokens = [(place_of[numbers[0]], torch.stack([image.tokens for image in gallery])) for numbers, gallery in mine]

    captions = []
    owners = []  # the place of each caption's image
    for number, place in place_of.items():
        for caption in filter(model.reader.has_words, split.entries[number]["caption"]):
            captions.append(caption)
            owners.append(place)
    ids = Ragged.of([model.reader.row(caption).ids for caption in captions])
    for_images, for_texts = model.rerank(torch.from_numpy(np.stack(list(features.values()))), my_tokens, ids)

    labels = np.array([model.label(split.entries[number], number) for number in features])
    recalls = evals.recall_scores(for_images, for_texts, labels, labels[owners])
    best_three = for_images.reranked()[:, :3]
    predictions = {number: [captions[i] for i in best] for number, best in zip(features, best_three)}
    return Conclusion(recalls, predictions)


# ---------------------------------------------------------------------------------------------------------------------
# Predictions and search, for --mode predict, --mode embed and from_pretrained. They call what evaluation calls.


def searches(cfg: Config) -> bool:
    """Whether a prediction ranks images for a text. In the other tasks each input has its own answer."""
    task = TASKS[cfg.task].model
    return issubclass(task, Retrieval) and not issubclass(task, Grounding)


def input_columns(cfg: Config) -> Any:
    task = TASKS[cfg.task].model
    if task.predict is XVLM.predict:
        raise UserError(f"--task {cfg.task} only prepares the weights for another task, and has no answers to give")
    return asking.columns(cfg, evals.kind_of_entry(task))


def answerer(model: XVLM, cfg: Config, device: torch.device) -> answers.Answerer:
    """The task's answer for each input."""

    def answer(asked: tuple[list[Entry], Batch]) -> list[dict[str, Any]]:
        entries, batch = asked
        with common.evaluating(model, cfg, device):
            predictions = model.predict(batch, model.see(batch))
        return [asking.row(model.reply(entry, found), entry["is_cut"]) for entry, found in zip(entries, predictions)]

    kind = evals.kind_of_entry(model)
    read = asking.ReadQuestion(model.reader, kind, asking.shared_text(cfg, kind))
    also = [read.text, model.answers if isinstance(model, VQA) else None]
    size = cfg.batch_size_test
    return answers.Answerer(read, answer, size, model, input_columns(cfg), asking.collate_questions, also)


def embedder(model: XVLM, cfg: Config, device: torch.device, with_tokens: bool = False) -> answers.Answerer:
    """A unit vector for each image or text. `with_tokens` puts an image's tokens behind it, for re-ranking."""

    def answer(mixed: asking.Mixed) -> Tensor:
        vectors = []
        with common.evaluating(model, cfg, device):
            if mixed.images:
                sight = model.see(mixed.images)
                tokens = [sight.spread(sight.table).flatten(1).float()] if with_tokens else []
                vectors.append(torch.cat([model.view_features(sight), *tokens], 1))
            if mixed.texts:
                assert isinstance(model, Retrieval)
                vectors.append(model.text_features(model.text.encode(mixed.texts)))
        return torch.cat(vectors).cpu()[mixed.places]

    read = asking.ReadImageOrText(model.reader, takes_texts=isinstance(model, Retrieval))
    size = cfg.batch_size_test
    return answers.Answerer(read, answer, size, model, IMAGE_OR_TEXT, asking.collate_mixed, also=with_tokens)


def open_gallery(model: XVLM, inputs: answers.Inputs, cfg: Config, device: torch.device, *ranks: Any) -> asking.Gallery:
    """The images' vectors, from the cache if this model has seen them before."""
    inputs = asking.distinct_images(inputs)
    token_bytes = 4 * model.vision.width * (1 + (cfg.image_res // model.vision.patch) ** 2)
    of_images = embedder(model, cfg, device, with_tokens=len(inputs) * token_bytes <= asking.MAX_KEPT_BYTES)
    any_search = dataclasses.replace(cfg, k_test=1)  # the flags are part of the cache's key
    return asking.Gallery.of(inputs, answers.embeddings(any_search, inputs, of_images, device, *ranks))


def searcher(model: Retrieval, gallery: asking.Gallery, cfg: Config, device: torch.device) -> answers.Answerer:
    """For each text, its best images, ranked as in evaluation."""
    features = gallery.vectors[:, : cfg.embed_dim][gallery.numbers]  # (images, E)
    encoder = embedder(model, cfg, device, with_tokens=True)

    def tokens_of(places: Any) -> Tensor:
        numbers = gallery.numbers[places]
        vectors = gallery.vectors[numbers]
        if vectors.shape[1] == cfg.embed_dim:  # a large gallery keeps no tokens
            mixed = encoder.collate([encoder.read(gallery.inputs[number]) for number in numbers.tolist()])
            vectors = encoder.answer(loader.to_device(mixed, device))
        return vectors[:, cfg.embed_dim :].unflatten(1, (-1, model.vision.width))  # (images, N, Dv)

    def rerank(nearby: np.ndarray, states: Ragged) -> np.ndarray:
        needed, renumbered = np.unique(nearby[:, : cfg.k_test], return_inverse=True)
        pairs_of_texts = renumbered.reshape(len(nearby), -1) * len(nearby) + np.arange(len(nearby))[:, None]
        pairs = np.sort(pairs_of_texts, axis=None)
        size = cfg.batch_size_test
        tokens = ((first, tokens_of(needed[first : first + size])) for first in range(0, len(needed), size))
        logits = matching_logits(model, pairs, tokens, states)
        return Shortlist(nearby, logits[pairs.searchsorted(pairs_of_texts)]).reranked()

    def answer(asked: tuple[Ragged, list[bool]]) -> list[dict[str, Any]]:
        ids, are_cut = asked
        with common.evaluating(model, cfg, device):
            states, text_features = encode_captions(model, ids)
            nearby = nearest(text_features, features, max(cfg.k_test, model.SHORTLIST))  # (texts, at least k)
            best = rerank(nearby, states) if cfg.k_test > 1 else nearby
        names = [[gallery.name(place) for place in places[: model.SHORTLIST]] for places in best]
        return [asking.row(paths, is_cut) for paths, is_cut in zip(names, are_cut)]

    read = functools.partial(asking.read_text, model.reader)
    size = cfg.batch_size_test_text
    searched = gallery.identity()
    return answers.Answerer(read, answer, size, model, IMAGE_OR_TEXT, asking.collate_texts, also=searched)


def predict(cfg: Config, device: torch.device) -> None:
    ranks = (common.gather, common.on_rank_0)
    if searches(cfg) and not cfg.text:
        raise UserError("a model for retrieval ranks the images of --inputs for each --text; give at least one")
    inputs = answers.open_inputs(cfg, input_columns(cfg), common.on_rank_0)
    model, _, _ = load(cfg, device)
    if isinstance(model, Retrieval) and searches(cfg):
        gallery = open_gallery(model, inputs, cfg, device, *ranks)
        answers.predict(cfg, asking.listed_texts(cfg.text), searcher(model, gallery, cfg, device), device, *ranks)
    else:
        answers.predict(cfg, inputs, answerer(model, cfg, device), device, *ranks)


def embed(cfg: Config, device: torch.device) -> None:
    inputs = asking.open_for_embedding(cfg, common.on_rank_0)
    model, _, _ = load(cfg, device)
    answers.embed(cfg, inputs, embedder(model, cfg, device), device, common.gather, common.on_rank_0)


class Predictor(predictor.Predictor):
    """What `from_pretrained` returns."""

    model: XVLM

    def predict(self, inputs: Any, text: str | Sequence[str] = ()) -> list[dict[str, Any]]:
        """A row for each input, which is asked `text` if it has none. In retrieval, a row for each `text`."""
        model, device = self.model, self.device
        cfg = dataclasses.replace(self.config, text=[text] if isinstance(text, str) else list(text) or self.config.text)
        with predictor.quietly():
            opened = self.open(inputs, input_columns(cfg))
            if not (isinstance(model, Retrieval) and searches(cfg)):
                return answers.rows(opened, answerer(model, cfg, device), device)
            if not cfg.text:
                raise UserError("`text` is needed: a model for retrieval ranks the images of `inputs` for each")
            gallery = open_gallery(model, opened, cfg, device)
            return answers.rows(asking.listed_texts(cfg.text), searcher(model, gallery, cfg, device), device)

    def open(self, inputs: Any, wanted: Any) -> answers.Inputs:
        return super().open(inputs, for_embedding(inputs) if wanted is IMAGE_OR_TEXT else wanted)


def from_pretrained(path: str, device: str = "auto", **settings: Any) -> Predictor:
    """A run, a checkpoint or an export, ready for `predict` and `embed`. `settings` are flags, such as k_test=32."""
    with predictor.loading(path, device, settings, parse_config) as (cfg, place):
        cfg.precision = common.pick_precision(cfg.precision, place)
        model, _, _ = load(cfg, place)
        return Predictor(cfg, place, answerer=None, embedder=embedder(model, cfg, place))  # `predict` makes its own


# ---------------------------------------------------------------------------------------------------------------------
# Sampling and export


def sample(cfg: Config, device: torch.device) -> list[str]:
    """Print and draw the task's answers for --images and --text, or else for some held-out entries."""
    entries = TASKS[cfg.task].model.entries_for(cfg.images, cfg.text)
    if (cfg.images or cfg.text) and not entries:
        raise UserError("--mode sample needs --images, two for NLVR, and except in captioning a --text")
    with blame("images"):
        for url in cfg.images:
            images.read(url)
    model, parts, _ = load(cfg, device)
    if entries:
        numbered = [{**entry, "idx": number} for number, entry in enumerate(entries)]
        splits = [evals.split_of(cfg, model, parts, "test", numbered)]
    else:
        splits = list(open_splits(dataclasses.replace(cfg, eval_samples=12), parts).values())
    if not splits:
        raise UserError("nothing to show: give --images and --text")

    found = run_split(model, splits[0], cfg, device).found
    labels = draw_some(model, found, cfg)
    lines = [f"{' '.join(entry['urls'])}: {label}" for (entry, _), label in zip(found, labels)]
    say("\n".join([*lines, f"wrote {cfg.out_dir}/samples/{cfg.task}.png"]))
    return lines


def export(cfg: Config) -> None:
    """Write export/, which stands alone. Its model_state.th is as the original saves this task's model."""
    start = find_start(cfg)
    parts = find_parts(cfg, start)
    model = build_model(cfg, start, parts)
    choices = exporting.answers_of(cfg) if isinstance(model, VQA) else []
    prompt = cfg.prompt if isinstance(model, Captioning) else ""
    about = exporting.About(model.PURPOSE, start.step_score().get("step"), choices, prompt)
    folder = common.on_rank_0(lambda: exporting.write(cfg, parts, model.state_dict(), about))
    say(f"wrote {folder}")


# ---------------------------------------------------------------------------------------------------------------------
# Details: the vision towers


class Sight(NamedTuple):
    """What cross-attention can look at. Each view is a list of vectors in one table, so that views can share them."""

    table: Tensor  # (vectors, Dv)
    views: Tensor  # (views, N): rows of the table; a view's first vector stands for all of it
    visible: Tensor | None = None  # (views, N): which of its vectors a view shows, if not all

    @classmethod
    def of(cls, tokens: Tensor) -> Sight:
        """A view for each of the images (I, N, Dv)."""
        table = tokens.flatten(0, 1)
        views = torch.arange(len(table), device=table.device).view(len(tokens), -1)
        return cls(table, views)

    def pick(self, views: np.ndarray) -> Sight:
        """Some of the views, by their numbers, in any order and as often as they are named."""
        numbers = beside(views, self.table)
        visible = None if self.visible is None else self.visible[numbers]
        return Sight(self.table, self.views[numbers], visible)

    def spread(self, table: Tensor) -> Tensor:
        """(views, N, any): each view's rows of the table, or of a projection of it."""
        return table.index_select(0, self.views.flatten()).unflatten(0, self.views.shape)

    def summary(self) -> Tensor:
        """(views, Dv): the vector that stands for each view."""
        return self.table.index_select(0, self.views[:, 0])


def attend(
    q: Tensor, kv: Tensor, heads: int, visible: Tensor | None, gate: Tensor | None = None, **options: Any
) -> Tensor:
    """(B, queries, D) and (B, keys, 2 D) -> (B, queries, D). `gate` multiplies the probabilities, for Grad-CAM."""

    def by_head(x: Tensor) -> Tensor:
        return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # (B, H, tokens, D / H)

    k, v = kv.chunk(2, -1)
    q = by_head(q)
    k = by_head(k)
    v = by_head(v)
    if gate is None:
        mask = None if visible is None else visible[:, None, None]
        attended = F.scaled_dot_product_attention(q, k, v, mask, **options)
    else:
        probabilities = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1)  # (B, H, queries, keys)
        attended = (probabilities * gate) @ v
    return attended.transpose(1, 2).flatten(2)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class VisionBlock(nn.Module):
    def __init__(self, spec: towers.Spec) -> None:
        super().__init__()
        width = spec["width"]
        hidden = spec["hidden"]
        self.heads = spec["heads"]
        self.act = spec["act"]
        self.norm1 = nn.LayerNorm(width, spec["eps"])
        self.norm2 = nn.LayerNorm(width, spec["eps"])
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        width = x.shape[-1]
        q, kv = self.attn["qkv"](self.norm1(x)).split([width, 2 * width], -1)
        x = x + self.attn["proj"](attend(q, kv, self.heads, visible))
        hidden = ACTIVATIONS[self.act](self.mlp["fc1"](self.norm2(x)))
        return x + self.mlp["fc2"](hidden)


class ViT(nn.Module):
    """CLIP's or DeiT's. The last few blocks run once more for each region, which attends to its own patches only."""

    uncompiled: Sequence[nn.Module] = ()  # the blocks that --compile leaves alone

    def __init__(self, spec: towers.Spec, size: int, _: float) -> None:
        """The last argument is Swin's drop path, which a ViT does not have."""
        super().__init__()
        is_clip = spec["kind"] == "clip"
        self.width: int = spec["width"]
        self.patch: int = spec["patch"]
        region_depth = min(spec["depth"], max(1, spec["local_depth"]))
        self.shared_depth = spec["depth"] - region_depth
        tokens = 1 + (size // self.patch) ** 2

        projection = nn.Conv2d(3, self.width, self.patch, self.patch, bias=not is_clip)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, self.width))
        self.pos_embed = nn.Parameter(0.5 * torch.randn(1, tokens, self.width))
        self.norm_pre = nn.LayerNorm(self.width, spec["eps"]) if is_clip else nn.Identity()
        self.blocks = nn.ModuleList(VisionBlock(spec) for _ in range(spec["depth"]))
        self.norm = nn.LayerNorm(self.width, spec["eps"])

    def forward(self, pixels: Tensor, image_of: Tensor, visible: Tensor | None) -> Sight:
        patches = self.patch_embed["proj"](pixels).flatten(2).mT  # (I, G * G, Dv)
        x = torch.cat([self.cls_token.expand(len(patches), -1, -1), patches], 1)  # (I, N, Dv)
        x = self.norm_pre(x + self.pos_embed)
        for block in self.blocks[: self.shared_depth]:
            x = block(x, None)
        if visible is not None:  # each region gets a copy of its image
            x = torch.cat([x, x.index_select(0, image_of)])  # (I + B, N, Dv)
        for block in self.blocks[self.shared_depth :]:
            x = block(x, visible)
        return Sight.of(self.norm(x))._replace(visible=visible)


class Swin(nn.Module):
    """timm's, with windows as large as the last stage. A view's first vector is the mean of its patches."""

    def __init__(self, spec: towers.Spec, size: int, drop_path: float) -> None:
        from timm.models.swin_transformer import SwinTransformer

        super().__init__()
        self.patch = towers.patch_of(spec)  # in pixels, after the last stage
        self.swin: Any = SwinTransformer(
            size,
            num_classes=0,
            embed_dim=spec["embed_dim"],
            depths=spec["depths"],
            num_heads=spec["heads"],
            window_size=max(1, size // self.patch),
            drop_path_rate=drop_path,
        )
        self.width: int = self.swin.num_features

    @property
    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.swin.layers for block in stage.blocks]

    @property
    def uncompiled(self) -> Sequence[nn.Module]:
        """Each block would need a graph of its own, and torch.compile stops at eight for one `forward`."""
        return self.blocks

    def forward(self, pixels: Tensor, image_of: Tensor, visible: Tensor | None) -> Sight:
        patches = self.swin.forward_features(pixels).flatten(1, 2)  # (I, G * G, Dv)
        table, views, _ = Sight.of(patches)
        means = patches.mean(1)  # (I, Dv)
        if visible is not None:  # a region shares its image's patches, and so their keys and values
            in_region = visible[len(pixels) :, 1:].to(patches.dtype)  # (B, G * G)
            shares = F.normalize(in_region, p=1, dim=1)
            region_means = shares[:, None] @ patches.index_select(0, image_of)  # (B, 1, Dv)
            means = torch.cat([means, region_means[:, 0]])
            views = torch.cat([views, views[image_of]])
        rows_of_means = len(table) + torch.arange(len(means), device=table.device)
        views = torch.cat([rows_of_means[:, None], views], 1)  # (views, N)
        return Sight(torch.cat([table, means]), views, visible)


# ---------------------------------------------------------------------------------------------------------------------
# Details: the text layers and the fusion layers


class Where(NamedTuple):
    """How the packed tokens that pass through a layer stand in rows. Only attention needs to know."""

    rows: Runs  # the input tokens of each row
    visible: Tensor | None  # (B, T): which of those are no padding, if any are
    causal: bool
    viewers: Runs  # the output tokens that share a view
    asked: Runs  # the output tokens of each row
    read: Tensor | None = None  # the input tokens that get an output, if not all do


class Seen(NamedTuple):
    """The views, as one fusion layer gets them."""

    kv: Tensor  # (views, N, 2 D)
    visible: Tensor | None  # (views, N)


class Attention(nn.Module):
    """BERT's attention with its residual and its norm. The caller projects the keys and values."""

    def __init__(self, spec: towers.Spec) -> None:
        super().__init__()
        width = spec["hidden_size"]
        self.heads = spec["num_attention_heads"]
        self.query = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, spec["layer_norm_eps"])
        self.dropout = nn.Dropout(spec["hidden_dropout_prob"])
        self.attention_dropout = spec["attention_probs_dropout_prob"]

    def forward(self, x: Tensor, runs: Runs, kv: Tensor, visible: Tensor | None, **options: Any) -> Tensor:
        dropout = self.attention_dropout if self.training else 0.0
        q = runs.pad(self.query(x))  # (runs, longest, D)
        attended = runs.unpad(attend(q, kv, self.heads, visible, dropout_p=dropout, **options))  # (M, D)
        return self.norm(x + self.dropout(self.out(attended)))


class TextLayer(nn.Module):
    """A layer of BERT. One that `sees` is a fusion layer: it has cross-attention to a view too."""

    def __init__(self, spec: towers.Spec, sees: bool) -> None:
        super().__init__()
        width = spec["hidden_size"]
        hidden = spec["intermediate_size"]
        self.own = Attention(spec)
        self.own_kv = nn.Linear(width, 2 * width)
        self.cross = Attention(spec) if sees else None
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)
        self.dropout = nn.Dropout(spec["hidden_dropout_prob"])
        self.last_norm = nn.LayerNorm(width, spec["layer_norm_eps"])

    def forward(
        self, x: Tensor, where: Where, seen: Seen | None, past: Tensor | None, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """(M, D) -> the outputs that are read, and a cache of keys and values, those of the `past` included."""
        kv = where.rows.pad(self.own_kv(x))  # (B, T, 2 D)
        if past is not None:
            kv = torch.cat([past, kv], 1)
        if where.read is not None:
            x = x.index_select(0, where.read)
        x = self.own(x, where.asked, kv, where.visible, is_causal=where.causal and past is None)
        if self.cross is not None and seen is not None:
            seen_kv, visible = seen
            x = self.cross(x, where.viewers, seen_kv, visible, gate=gate)
        hidden = F.gelu(self.up(x))
        return self.last_norm(x + self.dropout(self.down(hidden))), kv.detach()


class LanguageHead(nn.Module):
    def __init__(self, spec: towers.Spec) -> None:
        super().__init__()
        self.dense = nn.Linear(spec["hidden_size"], spec["hidden_size"])
        self.norm = nn.LayerNorm(spec["hidden_size"], spec["layer_norm_eps"])
        self.bias = nn.Parameter(torch.zeros(spec["vocab_size"]))

    def forward(self, x: Tensor, words: Tensor) -> Tensor:
        """(M, D) -> (M, V), through the word embeddings."""
        x = self.norm(F.gelu(self.dense(x)))
        with torch.autocast(x.device.type, enabled=False):  # what all words share would swamp 16 bits
            return F.linear(x.float(), words, self.bias)


class Bert(nn.Module):
    """Text layers, then fusion layers with cross-attention. Rows are packed end to end, without pad tokens.

    With several `images`, each fusion layer is repeated once for each image, and the copies share their `cross_kv`.
    Where a method takes `sharing`, that says how many adjacent rows look at each view; by default each row has its own.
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
        width = spec["hidden_size"]
        fusion_depth = spec["num_hidden_layers"] - spec["fusion_layer"]
        self.causal = causal
        self.first_fusion: int = spec["fusion_layer"] if text_layers else 0
        self.offset = towers.first_position(spec)
        depth = self.first_fusion + images * fusion_depth

        self.words = nn.Embedding(spec["vocab_size"], width)
        self.positions = nn.Embedding(spec["max_position_embeddings"], width)
        self.kinds = nn.Embedding(spec["type_vocab_size"], width)  # BERT's token types; only the first is used
        self.embedding_norm = nn.LayerNorm(width, spec["layer_norm_eps"])
        self.dropout = nn.Dropout(spec["hidden_dropout_prob"])
        self.layers = nn.ModuleList(TextLayer(spec, sees=i >= self.first_fusion) for i in range(depth))
        self.cross_kv = nn.ModuleList(nn.Linear(seen_width, 2 * width) for _ in range(fusion_depth))
        self.head = LanguageHead(spec) if head else None
        for name, p in self.named_parameters(prefix="text"):
            if original.is_tower_weight(name) and "norm" not in name:  # a weight that you add keeps its own values
                nn.init.normal_(p, std=spec["initializer_range"] if name.endswith("weight") else 0.0)

    def freeze_text_layers(self) -> None:
        """The embeddings and the layers below the fusion layers. A weight that you add there still trains."""
        below_fusion = ["words", "positions", "kinds", "embedding_norm"]
        below_fusion += [f"layers.{number}" for number in range(self.first_fusion)]
        for name, p in self.named_parameters(prefix="text"):
            if original.is_tower_weight(name) and original.lies_in(name, below_fusion):
                p.requires_grad_(False)

    def embed(self, ids: Ragged, start: int = 0) -> Ragged:
        """`start` is the place of each row's first token."""
        positions = beside(ids.places() + start + self.offset, ids.values)
        x = self.words(ids.values) + self.positions(positions) + self.kinds.weight[0]  # (M, D)
        return Ragged(self.dropout(self.embedding_norm(x)), ids.lengths)

    def look(self, *sights: Sight) -> list[Seen]:
        """For each fusion layer, the keys and values of its views. The sights share a table, projected only once."""
        seen = []
        for project in self.cross_kv:
            table = project(sights[0].table)  # (vectors, 2 D)
            seen += [Seen(sight.spread(table), sight.visible) for sight in sights]
        return seen

    def where(self, rows: Ragged, sharing: np.ndarray | None = None, read: Ragged | None = None) -> Where:
        """`read` has the places in each row whose outputs are wanted; by default, every place."""
        outputs = rows.lengths if read is None else read.lengths  # (B,)
        outputs_by_view = outputs
        if sharing is not None:
            first_rows = np.cumsum(sharing) - sharing
            outputs_by_view = np.add.reduceat(outputs, first_rows)
        visible = None
        if rows.lengths.min() < rows.lengths.max() and not self.causal:  # causality hides padding on the right
            visible = torch.from_numpy(np.arange(rows.lengths.max()) < rows.lengths[:, None])
        where = Where(Runs.of(rows.lengths), visible, self.causal, Runs.of(outputs_by_view), Runs.of(outputs))
        where = loader.to_device(where, rows.values.device)
        return where if read is None else where._replace(read=rows.numbers(read))

    def encode(self, ids: Ragged) -> Ragged:
        """The text layers."""
        x = self.embed(ids).values
        where = self.where(ids)
        for layer in self.layers[: self.first_fusion]:
            x, _ = layer(x, where, None, None)
        return Ragged(x, ids.lengths)

    def fuse(
        self, states: Ragged, *sights: Sight, sharing: np.ndarray | None = None, read: Ragged | None = None
    ) -> Tensor:
        """The fusion layers, with a view for each row. The last one computes only the places that are `read`."""
        x = states.values
        where = self.where(states, sharing)
        for layer, seen in zip(self.layers[self.first_fusion :], self.look(*sights)):
            if read is not None and layer is self.layers[-1]:
                where = self.where(states, sharing, read)
            x, _ = layer(x, where, seen, None)
        return x

    def summarise(self, states: Ragged, *sights: Sight, sharing: np.ndarray | None = None) -> Tensor:
        """(B, D): the fusion layers' output at [CLS]."""
        return self.fuse(states, *sights, sharing=sharing, read=states.firsts())

    def logits(self, x: Tensor) -> Tensor:
        assert self.head is not None
        return self.head(x, self.words.weight)

    def surprise(
        self, ids: Ragged, targets: np.ndarray, sight: Sight, sharing: np.ndarray | None = None, smoothing: float = 0.0
    ) -> Tensor:
        """(B,): a decoder's cross-entropy, summed over the last `targets` tokens of each row."""
        inputs = ids.slice(0, ids.lengths - 1)
        outputs = Ragged(self.fuse(self.encode(inputs), sight, sharing=sharing), inputs.lengths)
        predictors = outputs.slice(inputs.lengths - targets, inputs.lengths)
        wanted = ids.slice(ids.lengths - targets, ids.lengths)
        losses = []
        for x, tokens in zip(predictors.values.split(2048), wanted.values.split(2048)):  # bounds the logits' size
            log_probs = self.logits(x).log_softmax(-1)  # (2048, V)
            # The original's smoothing: the true token weighs 1 - smoothing, and each other one smoothing / V.
            of_true = log_probs.gather(1, tokens[:, None])[:, 0]
            of_others = (log_probs.sum(1) - of_true) / log_probs.shape[1] if smoothing else 0.0
            losses.append(-(1 - smoothing) * of_true - smoothing * of_others)
        return Ragged(torch.cat(losses), wanted.lengths).sums()


# ---------------------------------------------------------------------------------------------------------------------
# Details: the plan, the data and the starting weights

MAIN = 0  # the number of the stream that every iteration ends with


class Plan:
    """Which updates an iteration has, and which records this rank reads for them. Fills in the run's length.

    An update is made of groups, within which rows draw their hard negatives, and a forward pass takes whole groups.
    A stream is known by its number in `sources`.
    """

    def __init__(self, cfg: Config, sources: list[Source]) -> None:
        self.cfg = cfg
        self.names = [stream.flag for stream in sources]
        by_flag = {stream.flag: stream for stream in TASKS[cfg.task].model.STREAMS}
        self.table = [by_flag[name] for name in self.names]

        self.size = cfg.global_batch = cfg.global_batch or cfg.batch_size * world_size()  # rows in an update
        self.accumulation = loader.accumulation(self.size, cfg.batch_size)
        self.groups = world_size() * self.accumulation
        if cfg.group_size:
            self.groups, rest = divmod(self.size, cfg.group_size)
            if rest or self.groups < world_size():
                raise UserError(
                    f"--global_batch {self.size} must be whole groups of --group_size, one for each rank at least"
                )
            self.accumulation = min(self.accumulation, self.groups // world_size())

        # A record of regions gives any number of rows, so a group reads `group_records` and keeps `group_rows`.
        has_regions = any(stream.has_regions for stream in self.table)
        region_batch_size = (has_regions and cfg.region_batch_size) or cfg.batch_size
        max_images = has_regions and cfg.max_images
        rows_for_each_image_row = region_batch_size / cfg.batch_size
        records_for_each_row = max_images / region_batch_size if max_images else 3 / 8
        self.group_rows = max(1, round(self.size / self.groups * rows_for_each_image_row))
        self.group_records = max(1, round(self.group_rows * records_for_each_row))

        self.epoch = math.ceil((cfg.train_dataset_size or sources[MAIN].order.total) / self.size)  # iterations
        self.steps = cfg.steps = cfg.steps or cfg.epochs * self.epoch
        self.warmup = int(cfg.warmup_steps * self.steps if cfg.warmup_steps < 1 else cfg.warmup_steps)
        self.save_intervals = (cfg.save_every, cfg.ckpt_frequent * self.epoch)

    def streams(self, step: int) -> list[int]:
        """The streams that have an update in this iteration, in order. All ranks toss the same coins."""
        coins = generator(self.cfg.seed, batches.COIN, step)
        further = range(1, len(self.table))
        chosen = [stream for stream in further if coins.rand() < self.table[stream].chance_in(self.cfg)]
        return [*chosen, MAIN]

    def update_number(self, step: int, stream: int) -> int:
        """A number that no other update of the run has, to seed its dropout."""
        return max(2, len(self.table)) * step + stream

    def taken(self, stream: int) -> int:
        """The records that one update reads from a stream, over all ranks."""
        return self.groups * self.group_records if self.table[stream].has_regions else self.size

    def requests(self, first_step: int, positions: dict[str, int]) -> Iterator[Request]:
        """For each of this rank's forward passes, the positions to read."""
        for step in range(first_step, self.steps):
            for stream in self.streams(step):
                position = positions.get(self.names[stream], 0)
                for part in range(self.accumulation):
                    yield self._request(stream, position, part)
                positions = self.advance(positions, stream)

    def first_requests(self) -> list[Request]:
        """For each stream, this rank's first pass."""
        return [self._request(stream, 0, 0) for stream in range(len(self.table))]

    def largest_request(self, stream: int) -> Request:
        """Where the groups do not divide evenly, the last pass has the most."""
        return self._request(stream, 0, self.accumulation - 1)

    def _request(self, stream: int, position: int, part: int) -> Request:
        """This rank's pass number `part` in the update that starts at `position` of a stream."""
        edges = [position + self.taken(stream) * group // self.groups for group in range(self.groups + 1)]
        my_groups = loader.my_share(0, self.groups, part, self.accumulation)
        records = [range(edges[group], edges[group + 1]) for group in my_groups]
        if self.table[stream].has_regions:
            first_row = my_groups.start * self.group_rows
            return Request(stream, records, self.group_rows, first=first_row, total=self.groups * self.group_rows)
        return Request(stream, records, first=edges[my_groups.start] - position, total=self.size)

    def advance(self, positions: dict[str, int], stream: int) -> dict[str, int]:
        """The positions after one more update on a stream."""
        name = self.names[stream]
        return {**positions, name: positions.get(name, 0) + self.taken(stream)}

    def evaluates(self, step: int) -> bool:
        every = self.epoch if self.cfg.eval_every is None else self.cfg.eval_every
        has_begun = step > self.cfg.start_eval * self.epoch
        return common.is_due(step, every if has_begun else 0, self.steps)

    def old_names(self, row: dict[str, Any]) -> dict[str, Any]:
        lr_mult = vars(self.cfg)["lr_mult"]  # to log it is not to use it
        return xvlm_flags.old_names(row, lr_mult, self.epoch)


def open_own_files(cfg: Config) -> Own:
    return open_own(cfg, [stream.reader for stream in TASKS[cfg.task].model.STREAMS], common.on_rank_0)


def open_training(cfg: Config, parts: Parts, own: Own | None = None) -> list[Source]:
    task = TASKS[cfg.task].model
    main_flag = task.STREAMS[MAIN].flag
    own_flag = "region_data" if task.STREAMS[MAIN].has_regions else "train_data"
    if not (getattr(cfg, own_flag) or getattr(cfg, main_flag)):
        hint = "; in a chained task --domain_file, or --load_ckpt_from to skip it" if is_first_stage(cfg) else ""
        raise UserError(f"nothing to train {cfg.task} on: give --{own_flag} or --{main_flag}{hint}")
    return batches.open_streams(cfg, task, parts, own or open_own_files(cfg))


def open_splits(cfg: Config, parts: Parts, own: Own | None = None) -> dict[str, Split]:
    """The held-out data under "val" and "test", as far as there is any."""
    if is_first_stage(cfg):
        return {}
    return evals.open_splits(cfg, TASKS[cfg.task].model, parts, own or open_own_files(cfg))


def run_identity(cfg: Config, parts: Parts, sources: list[Source]) -> dict[str, Any]:
    """What a resumed run must share with its checkpoint, by flag."""
    stream_flags = [stream.flag for stream in TASKS[cfg.task].model.STREAMS]
    return {
        **fields.values(cfg, *fields.UNCHANGEABLE),
        "vision_config": parts.vision,
        "text_config": parts.text,
        "text_encoder": parts.vocabulary.fingerprint(),
        **dict.fromkeys(
            [*stream_flags, "train_file_regions", "train_data", "region_data"]
        ),  # None for those without data
        **{stream.named_by: stream.fingerprint() for stream in sources},
    }


def find_start(cfg: Config) -> common.Start:
    def open_theirs(path: str) -> tuple[str, None]:
        path = weights_in(path)
        files.open_binary(path).close()
        return path, None  # read by build_model

    resume = cfg.mode == "train"
    places = [
        common.Place("out_dir", cfg.out_dir, resume=resume, best=cfg.best and not resume),
        common.Place("load_ckpt_from" if cfg.load_ckpt_from else "init", cfg.init, best=cfg.best),
    ]
    return common.find_start(cfg, places, open_theirs)


def find_parts(cfg: Config, start: common.Start) -> Parts:
    parts = towers.read_parts(cfg, start.meta)
    if parts.text["roberta"] and issubclass(TASKS[cfg.task].model, (VQA, Captioning)):
        raise UserError(f"--task {cfg.task} needs a BERT as its --text_encoder, as in the original")
    return parts


NOT_IN_TOWERS = (*Pretraining.FAST, "cls_head", "decoder.head")  # many text encoders come without a language head


def starts_from_towers(start: common.Start) -> bool:
    """Whether the run began without an X-VLM's weights, so that those of NOT_IN_TOWERS began at random."""
    if start.resume and start.meta:
        return start.meta["identity"].get("from_towers", False)
    return not start.path


def build_model(cfg: Config, start: common.Start, parts: Parts) -> XVLM:
    """The task's model with its starting weights, on the CPU."""
    torch.manual_seed(cfg.seed)
    model = TASKS[cfg.task].model(cfg, parts)
    if start.resume:
        effects.note_used(Config, "pretrained_towers", "load_bertL_by_sep")  # at the run's first start
        weights.load_weights(model, dict(checkpoints.read(start.path, "model")), model.state_dict(), start.path)
    elif start.path:
        load_from_any_task(model, cfg, start)
    elif cfg.pretrained_towers:
        own = model.state_dict()
        state, _ = original.adapt(towers.tower_weights(cfg, parts), own, parts.text["fusion_layer"])
        required = filter(original.is_pretrained_weight, own)
        weights.load_weights(model, state, required, "the towers' weights", cfg.init_partial)
        if any(original.lies_in(name, ["head"]) and name not in state for name in own):
            say("note: the text encoder has no language head, so predicting words starts from random weights")

    if starts_from_towers(start):  # at a rate that is meant for fine-tuning, they would stay random
        model.FAST = (*model.FAST, *NOT_IN_TOWERS)
    freeze(model, cfg)
    keep_temperature_in_range(model)
    return model


def feature_cache(model: XVLM, parts: Parts, cfg: Config) -> FeatureCache:
    """All runs and tasks with this tower and this size share it."""
    if common.trained(model.vision):
        raise UserError("--cache_features needs a tower in which no weight trains; add --freeze_vision")
    batches.require_recurring_views(cfg, model)
    tower = {
        "weights": str(weights.fingerprint(model.vision.state_dict().values())),
        "sizes": sorted(parts.vision.items()),
        "precision": [cfg.precision, cfg.keep_fp32],
    }
    tokens = 1 + (cfg.image_res // model.vision.patch) ** 2
    return FeatureCache.of(tower, [tokens, model.vision.width])


def freeze(model: XVLM, cfg: Config) -> None:
    if cfg.freeze_vision:
        for name, p in model.vision.named_parameters(prefix="vision"):
            if original.is_tower_weight(name):  # a weight that you add there still trains
                p.requires_grad_(False)
    if cfg.freeze_text:
        for module in model.modules():
            if isinstance(module, Bert) and module.first_fusion:
                module.freeze_text_layers()


def load_from_any_task(model: XVLM, cfg: Config, start: common.Start) -> None:
    """Load a checkpoint of ours or a file of the original's, which may be of another task or resolution."""
    if start.meta:
        if not cfg.init_partial:
            checkpoints.require_same(start.path, start.meta, {"text_encoder": model.vocabulary.fingerprint()})
        state = dict(checkpoints.read(start.path, "model"))
    else:
        with blame("init"):
            state = original.from_original(weights.state_in(weights.read(start.path)))
    layout = original.layout_of(state)
    own = model.state_dict()
    state, dropped = original.adapt(state, own, model.spec["fusion_layer"])
    unused = f"; not used: {', '.join(dropped)}" if dropped else ""
    say(f"they are in the {layout} layout{unused}")

    fresh = []  # the modules that start from random weights, which only training allows
    if cfg.mode == "train":
        fresh = [module for module in model.NEW if not any(original.lies_in(name, [module]) for name in state)]
    required = [name for name in own if not original.lies_in(name, fresh)]
    weights.load_weights(model, state, required, start.path, cfg.init_partial)


def precision_trial(model: XVLM, source: Source, start: common.Start) -> common.Trial:
    berts = [module for module in model.modules() if isinstance(module, Bert)]
    text = [module for bert in berts for module in [*bert.layers, *bert.cross_kv, bert.head] if module is not None]
    return common.Trial(functools.partial(madeup.trial_rows, source), start, {"text": text, "vision": [model.vision]})


def rehearsal(cfg: Config) -> costs.Rehearsal:
    """For --dry_run: the model without weights, and the passes of an iteration that has an update on every stream."""
    task = TASKS[cfg.task].model
    vocabulary: Any = madeup.NoVocabulary()
    parts = Parts(*towers.read_sizes(cfg), vocabulary)
    with torch.device("meta"):
        model = task(cfg, parts).train()
    freeze(model, cfg)

    main, *further = task.STREAMS
    if cfg.train_data or cfg.train_file:  # a command that names data is taken to name all of it
        further = [
            stream for stream in further if getattr(cfg, stream.flag) or (stream.has_regions and cfg.region_data)
        ]
    streams = [main, *(stream for stream in further if stream.chance_in(cfg))]
    sources = [madeup.source(cfg, task, parts, stream) for stream in streams]
    if isinstance(model, SelfCritical):
        model.reward = evals.Reward()
        sources[MAIN].noise = model.draws_for_a_row()
    is_length_known = cfg.steps or cfg.train_dataset_size
    plan = Plan(cfg, sources)
    requests = [plan.largest_request(stream) for stream in range(len(sources))]
    passes = [batch for batch, _ in map(batches.Training(sources), requests)]

    def losses(batch: Batch) -> dict[str, common.Term]:
        if isinstance(model, Retrieval) and plan.accumulation > 1:  # as `fill_bank` does
            with torch.no_grad():
                model(batch, features_only=True)
            torch.clear_autocast_cache()  # it holds weights that were cast without a gradient
        return model(batch, named=True)

    def optimizers() -> list[torch.optim.Optimizer]:
        first = make_optimizer(model, cfg)
        return [first, make_muon(first, model, cfg)] if cfg.optimizer == "muon" else [first]

    return costs.Rehearsal(
        model,
        model.blocks(),
        passes,
        plan.accumulation,
        losses,
        optimizers,
        steps=plan.steps if is_length_known else None,
        also_saved=list(model.state_dict()),
        intervals=plan.save_intervals if cfg.train_dataset_size else [cfg.save_every],  # or epochs depend on the data
    )


# ---------------------------------------------------------------------------------------------------------------------
# Presets

PRESETS: dict[str, dict[str, Any]] = {
    "demo": dict(  # each entry of TASKS adds its files, and may change more
        vision_config=f"{demo.DEMO}/vision.json",
        use_swin=False,
        text_encoder=f"{demo.DEMO}/bert",
        pretrained_towers=False,
        image_res=demo.SIZE,
        image_root=str(demo.DEMO),
        answer_list=f"{demo.DEMO}/answer_list.json",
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
    # The published runs of pre-training, on 8 and on 24 GPUs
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

# =====================================================================================================================
# Part two: the downstream tasks
#
# Each is a subclass of XVLM, trained by the loop above. The table TASKS, which follows them, gives them their names.
# ---------------------------------------------------------------------------------------------------------------------
# GeoText


class GeoText(Retrieval):
    """Retrieval of buildings, trained also to find each sentence's box and to tell how two boxes lie to each other."""

    STREAMS = [Stream("train_file", "place")]
    FIELDS = ["image_id", "image", "caption"]
    NEW = ("model_map", "spatial_head")

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.bbox_head = mlp(self.width, 4)
        self.spatial_head = mlp(self.width, 6)
        self.model_map = nn.ModuleDict({"fc": nn.Linear(self.vision.width, self.width)})

    def relation_logits(self, batch: Batch, sight: Sight) -> Tensor:
        """(relations, 6): for two boxes of an image, three horizontal and three vertical relations."""
        from torchvision.ops import roi_align

        grid = self.cfg.image_res // self.vision.patch
        patches = sight.spread(sight.table)[:, 1:]  # (I, G * G, Dv)
        patches = patches.mT.unflatten(2, (grid, grid)).float()  # (I, Dv, G, G)
        centres = batch.boxes[:, :2] * grid
        halves = batch.boxes[:, 2:] * grid / 2
        image_numbers = beside(batch.image_of[batch.part_of], centres)[:, None]
        regions = torch.cat([image_numbers, centres - halves, centres + halves], 1)  # (boxes, 5)
        pooled = roi_align(patches, regions, 12)  # (boxes, Dv, 12, 12)
        pooled = pooled.reshape(-1, 12 * 12, self.vision.width)  # not transposed, as in GeoText
        described = self.model_map["fc"](pooled.mean(1))  # (boxes, D)
        one = described[batch.relations[:, 0]]
        other = described[batch.relations[:, 1]]
        return self.spatial_head(0.75 * one + 0.25 * other).float()

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        rows = np.arange(len(batch.image_of))
        states = self.text.encode(Ragged.join(batch.text, batch.parts))  # the B captions, then sentences with boxes
        features = self.features(batch, sight, states.pick(rows))
        pair_texts, pair_views = self.matching_pairs(batch, features)

        # One pass through the fusion layers serves the pairs and the sentences.
        sentences = len(rows) + np.arange(len(batch.part_of))
        texts = np.concatenate([pair_texts, sentences])
        views = np.concatenate([pair_views, batch.image_of[batch.part_of]])
        fused = self.text.summarise(states.pick(texts), sight.pick(views))
        at_pairs, at_boxes = fused.split([len(pair_texts), len(sentences)])

        squashed = self.relation_logits(batch, sight).sigmoid()  # before the softmax, as in GeoText
        log_probs = squashed.unflatten(1, (2, 3)).log_softmax(-1)  # (relations, 2, 3)
        true_relations = batch.relations[:, 2:, None]
        surprise = -log_probs.gather(2, true_relations).sum((1, 2))
        box = box_losses(self.bbox_head, at_boxes, batch.boxes)
        return {
            **self.retrieval_terms(batch, features, at_pairs, options.get("bank")),
            "bb": common.Term(0.1 * (box["bbox"] + box["giou"]), over="boxes"),  # GeoText logs it with the factor
            "spatial": common.Term((surprise * batch.weights).sum(), over="related"),
        }

    def label(self, entry: Entry, number: int) -> int | str:
        return str(entry["image_id"])[:4] if "image_id" in entry else f"image {number}"  # the building


# ---------------------------------------------------------------------------------------------------------------------
# Grounding: find the box that an expression refers to


class Grounding(XVLM):
    """What the two ways of finding a box share: the score and the file of results."""

    PURPOSE = "finds the box that an expression refers to"
    FIELDS = ["image", "text"]
    BEST: tuple[str, ...] = ("val_d", "score")
    RESULTS = "grounding_bbox_eval"  # the original's name for the file that --mode eval writes

    def box(self, entry: Entry, prediction: Any, width: int, height: int) -> boxes.Box:
        """A prediction as (x, y, width, height) in the image's pixels."""
        raise NotImplementedError

    def reply(self, entry: Entry, prediction: Any) -> list[float]:
        """To a tenth of a pixel, since further digits depend on the batch."""
        return [round(float(value), 1) for value in self.box(entry, prediction, *evals.image_size(entry))]

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        """For each split, the share of boxes whose IoU with the true one is at least 0.5."""
        hits: dict[str, list[bool]] = {}
        for entry, prediction in zip(entries, predictions):
            if "bbox" not in entry:
                continue
            box = self.reply(entry, prediction)
            name = f"{entry['split']}_d" if entry.get("split") else "score"
            hits.setdefault(name, []).append(boxes.iou(box, entry["bbox"], least_overlap=1) >= 0.5)
        return {name: float(np.mean(values)) for name, values in hits.items()}

    def write_results(self, folder: str, epoch: int | None, found: list[tuple[Entry, Any]]) -> None:
        name = self.RESULTS if epoch is None else f"epoch{epoch}"
        rows = [{"ref_id": entry.get("ref_id"), "pred": torch.from_numpy(value)} for entry, value in found]
        weights.write(files.join(folder, f"{name}_rank0.pth"), rows)


class WeakGrounding(Grounding, Retrieval):
    """Trained as retrieval, without boxes. Grad-CAM on one fusion layer then chooses among detected boxes."""

    STREAMS = [Stream("train_file", "expression")]
    RESULTS = "grounding_eval"

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.fusion = range(self.text.first_fusion, len(self.text.layers))
        middle = min(len(self.fusion) // 2, len(self.fusion) - 2)  # never the last layer, where only [CLS] matters
        self.block = self.fusion[middle] if cfg.block_num is None else cfg.block_num
        if self.block not in self.fusion:
            raise UserError(f"--block_num must name a fusion layer, from {self.fusion[0]} to {self.fusion[-1]}")

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        if flag in ("val_file", "test_file"):
            taskfiles.add_boxes(entries, cfg.refcoco_data)
            taskfiles.add_detections(entries, cfg.det_file)
        return entries

    def heat(self, batch: Batch, sight: Sight, blocks: Sequence[int]) -> Tensor:
        """(B, blocks, G, G): Grad-CAM, or cross-attention times the positive part of the matching logit's gradient.

        The attention is multiplied by gates of ones, and that product is then the gradient in the gates.
        """
        states = self.text.encode(batch.text)
        x = states.values
        where = self.text.where(states)
        size = (len(states.lengths), self.spec["num_attention_heads"], states.lengths.max(), sight.views.shape[1])
        gates = {block: torch.ones(size, device=x.device, requires_grad=True) for block in blocks}  # (B, H, T, N)
        for block, seen in zip(self.fusion, self.text.look(sight.pick(batch.image_of))):
            layer = self.text.layers[block]
            assert isinstance(layer, TextLayer)
            with torch.set_grad_enabled(block >= min(blocks)), precision.of(layer, x.device):
                # Not layer(...): FSDP's hooks would reduce gradients.
                x, _ = TextLayer.forward(layer, x, where, seen, None, gates.get(block))
        with torch.enable_grad():
            matching = self.itm_head(Ragged(x, states.lengths).heads())[:, 1]
            gradients = torch.autograd.grad(matching.sum(), list(gates.values()))
        at_patches = torch.stack(gradients, 1)[..., 1:].relu()  # (B, blocks, H, T, G * G)
        heat = at_patches.mean(2).sum(2) / beside(states.lengths, x)[:, None, None]  # the mean over heads and tokens
        grid = self.cfg.image_res // self.vision.patch
        return heat.unflatten(2, (grid, grid))

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        heat = self.heat(batch, sight, [self.block])[:, 0]
        return list(heat.cpu().numpy())

    def box(self, entry: Entry, prediction: Any, width: int, height: int) -> boxes.Box:
        if entry.get("dets") is None:
            return evals.hot_box(prediction, width, height)
        return boxes.hottest(prediction, entry["dets"], width, height)

    def conclude(self, split: Split, mine: list[Predicted]) -> Conclusion:
        """Each entry is scored by itself: unlike in retrieval, there is no gallery."""
        return score_each_entry(self, split, mine)

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        return evals.each_image_with_each_text(urls, sentences)

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        chosen = [self.box(entry, prediction, *image.size)]
        lit = pictures.with_heat(image, boxes.enlarge(prediction, *image.size))
        return pictures.with_boxes(lit, chosen), entry["text"]


class BlockSearch(WeakGrounding):
    """Finds the best --block_num on the validation data. The layer does not affect training, so one run is enough."""

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return list(self.heat(batch, sight, self.fusion).cpu().numpy())

    def reply(self, entry: Entry, prediction: Any) -> list[float]:
        has_every_layer = prediction.ndim == 3
        return super().reply(entry, prediction[self.fusion.index(self.block)] if has_every_layer else prediction)

    def _conclude_with(self, block: int, split: Split, mine: list[Predicted]) -> Conclusion:
        layer = self.fusion.index(block)
        of_layer = [Predicted(numbers, [heat[layer] for heat in heats]) for numbers, heats in mine]
        return score_each_entry(self, split, of_layer)

    def conclude(self, split: Split, mine: list[Predicted]) -> Conclusion:
        if split.name != "val":
            return self._conclude_with(self.block, split, mine)
        candidates = self.fusion[1:-1] or self.fusion
        conclusions = {block: self._conclude_with(block, split, mine) for block in candidates}
        if not conclusions[candidates[0]].scores:
            raise UserError("the search for --block_num needs held-out entries with a true box, `bbox`")
        accuracies = {block: next(iter(found.scores.values())) for block, found in conclusions.items()}
        self.block = max(accuracies, key=lambda block: accuracies[block])
        self.cfg.block_num = self.block  # checkpoints keep it, for --mode predict
        say(f"the best layer is --block_num {self.block}")
        best = conclusions[self.block]
        by_block = {f"val_d_block_{block}": accuracy for block, accuracy in accuracies.items()}
        return Conclusion({**best.scores, **by_block, "best_block_num": self.block}, best.predictions)


class BoxGrounding(Grounding):
    """Trained with boxes, which the head of pre-training predicts from [CLS]."""

    STREAMS = [Stream("train_file", "expression_with_box")]
    TRUTH = "boxes"

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text = Bert(self.spec, self.vision.width, head=False)
        self.bbox_head = mlp(self.width, 4)

    @classmethod
    def complete(cls, entries: list[Entry], flag: str, cfg: Config) -> list[Entry]:
        taskfiles.add_boxes(entries, cfg.refcoco_data)
        return entries

    def summaries(self, batch: Batch, sight: Sight) -> Tensor:
        """(B, D): each text's [CLS], having seen its whole image."""
        return self.text.summarise(self.text.encode(batch.text), sight.pick(batch.image_of))

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        at_boxes = self.summaries(batch, sight)[beside(batch.boxed, batch.boxes)]
        return box_terms(self.bbox_head, at_boxes, batch.boxes)

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        centred = self.bbox_head(self.summaries(batch, sight)).float().sigmoid()  # (B, 4)
        return list(centred.cpu().numpy())

    def box(self, entry: Entry, prediction: Any, width: int, height: int) -> boxes.Box:
        return boxes.from_centre(prediction, width, height)

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        box = self.box(entry, prediction, *image.size)
        return pictures.with_boxes(image, [box]), f"{entry['text']}: {[round(value) for value in box]}"


class BoxDomain(BoxGrounding):
    """The first stage of grounding with boxes, on the regions of pre-training."""

    STREAMS = [Stream("train_file_regions", "regions")]
    IN_LINES = True


# ---------------------------------------------------------------------------------------------------------------------
# Decoding, for VQA and captioning


class Decoder:
    """Continues `each` rows for every view, all from one prompt, without gradients. Nothing is projected twice."""

    def __init__(self, bert: Bert, sight: Sight, prompt: Sequence[int], each: int) -> None:
        self.bert = bert
        self.sharing = np.full(len(sight.views), each)
        self.seen = dict(enumerate(bert.look(sight), bert.first_fusion))  # by fusion layer
        self.past: dict[int, Tensor] = {}  # by layer: keys and values of the tokens read so far, (B, T, 2 D)
        self.ids = beside(np.tile(prompt, (self.sharing.sum(), 1)), sight.table)  # (B, T)

    def log_probs(self) -> Tensor:
        """(B, V) for the next token."""
        rows, length = self.ids.shape
        known = self.past[0].shape[1] if self.past else 0
        new = Ragged(self.ids[:, known:].flatten(), np.full(rows, length - known))
        x = self.bert.embed(new, known).values
        where = self.bert.where(new, self.sharing)
        for number, layer in enumerate(self.bert.layers):
            x, self.past[number] = layer(x, where, self.seen.get(number), self.past.get(number))
        last = x.unflatten(0, (rows, -1))[:, -1]  # (B, D)
        return self.bert.logits(last).log_softmax(-1)

    def append(self, tokens: Tensor, rows: Tensor | None = None) -> None:
        """Add a token to each row. `rows` says which old row each new one continues."""
        if rows is not None:
            self.ids = self.ids[rows]
            self.past = {number: kv[rows] for number, kv in self.past.items()}
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)


class Hypothesis(NamedTuple):
    score: float  # the summed log-probability over the length, the prompt included
    ids: list[int]


class Finished:
    """One image's best hypotheses among those that have left the beam."""

    def __init__(self, beams: int) -> None:
        self.beams = beams
        self.hypotheses: list[Hypothesis] = []  # the best first
        self.is_done = False

    def add(self, ended: list[Hypothesis], best_in_reach: float) -> None:
        """The search ends once there is a hypothesis for each beam, and the worst is as good as any candidate."""
        self.hypotheses = sorted(self.hypotheses + ended, reverse=True)[: self.beams]
        self.is_done = len(self.hypotheses) == self.beams and self.hypotheses[-1].score >= best_in_reach


# ---------------------------------------------------------------------------------------------------------------------
# VQA


class VQA(XVLM):
    """A decoder reads the question, which has seen the image, and scores the answers of --answer_list."""

    PURPOSE = "answers questions about images"
    STREAMS = [Stream("train_file", "question")]
    FIELDS = ["image", "question", "answer"]
    ANSWER = "answer"
    TRUTH = "questions"
    HELD_OUT_WORDS = 50
    NEW = ("decoder.cross_kv",)
    BEST = ("acc",)

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text = Bert(self.spec, self.vision.width, head=False)
        self.decoder = Bert(self.spec, self.width, head=True, causal=True, text_layers=False)
        if self.vision.width != self.width:  # otherwise the decoder's projections are copies of the image's
            self.FAST = (*self.FAST, "decoder.cross_kv")

    def prepare(self, reader: Reader, training: Source | None) -> None:
        super().prepare(reader, training)
        cfg = self.cfg
        if training and isinstance(training.items, Entries) and not (cfg.answer_list or cfg.answers):
            cfg.answers = evals.commonest_answers(training.items)  # checkpoints keep them, with the other flags
        if not training or cfg.train_data or cfg.val_data or cfg.val_file or cfg.test_file:
            self.answers = evals.listed_answers(cfg)
            self.candidates = Ragged.of([reader.answer(answer) for answer in self.answers])

    def check_held_out(self, splits: dict[str, Split]) -> None:
        if splits:
            evals.warn_of_unlisted_answers(self.answers, splits)

    def question(self, batch: Batch, sight: Sight) -> Sight:
        """Each question, having seen its image, as a view for the decoder."""
        fused = self.text.fuse(self.text.encode(batch.text), sight)  # (M, D)
        where = self.text.where(batch.text)
        return Sight(fused, where.rows.rows, where.visible)

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        answers = batch.parts
        asked, answers_each = np.unique(batch.part_of, return_counts=True)
        questions = self.question(batch, sight).pick(asked)
        surprise = self.decoder.surprise(answers, answers.lengths - 1, questions, answers_each)
        return {"vqa": common.Term((surprise * batch.weights).sum(), over="questions")}

    def rank(self, batch: Batch, sight: Sight, candidates: Ragged) -> tuple[Tensor, Tensor]:
        """(B, k) twice: the answers with the likeliest first tokens, best first, and their log-probabilities."""
        k = min(self.cfg.k_test, len(candidates.lengths))
        questions = self.question(batch, sight)
        candidates = loader.to_device(candidates, sight.table.device)
        openings = Decoder(self.decoder, questions, [self.vocabulary.cls], 1).log_probs()  # (B, V)
        first_tokens = candidates.slice(1, 2).values
        of_first, kept = openings[:, first_tokens].topk(k)  # (B, k)

        answers = candidates.pick(kept.flatten().cpu().numpy())
        of_whole = -self.decoder.surprise(answers, answers.lengths - 1, questions, np.full(len(kept), k))
        totals = of_first + of_whole.view_as(of_first)  # the first token counts twice, as in the original
        log_probs, order = totals.log_softmax(1).sort(descending=True)
        return kept.gather(1, order), log_probs

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        ranked, _ = self.rank(batch, sight, self.candidates)
        return [self.answers[number] for number in ranked[:, 0].tolist()]

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        if not all(entry.get("answer") for entry in entries):
            return {}
        credits = [evals.answer_credit(guess, entry["answer"]) for guess, entry in zip(predictions, entries)]
        return {"acc": float(np.mean(credits))}

    def write_results(self, folder: str, epoch: int | None, found: list[tuple[Entry, Any]]) -> None:
        rows = [{"question_id": entry.get("question_id"), "answer": answer} for entry, answer in found]
        name = "vqa_eval.json" if epoch is None else f"vqa_result_epoch{epoch}.json"
        text.write_json(files.join(folder, name), rows)

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        return image, f"{entry['question']} {prediction}"


# ---------------------------------------------------------------------------------------------------------------------
# NLVR2


class NLVR(XVLM):
    """Is a statement true of two images? Each fusion layer stands twice, and looks at one image each time."""

    PURPOSE = "tells whether a statement is true of two images"
    STREAMS = [Stream("train_file", "statement")]
    FIELDS = ["images", "sentence", "label"]
    ANSWER = "label"
    TRUTH = "labels"
    NEW = ("cls_head",)  # and not FAST, as in the published runs
    BEST = ("acc",)

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text = Bert(self.spec, self.vision.width, head=False, images=2)
        self.cls_head = mlp(self.width, 2)

    def logits(self, batch: Batch, sight: Sight) -> Tensor:
        """(B, 2): false and true."""
        first = sight.pick(batch.image_of)
        second = sight.pick(batch.image_of + 1)
        fused = self.text.summarise(self.text.encode(batch.text), first, second)
        return self.cls_head(fused).float()

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        total = F.cross_entropy(self.logits(batch, sight), batch.labels, ignore_index=-1, reduction="sum")
        return {"nlvr": common.Term(total, over="labels")}

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return self.logits(batch, sight).argmax(1).bool().tolist()

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        if not all("label" in entry for entry in entries):
            return {}
        truths = [taskfiles.label_of(entry) == 1 for entry in entries]
        return {"acc": float(np.mean(np.equal(truths, predictions)))}

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        if len(urls) != 2:
            return []
        return [{"urls": urls, "sentence": sentence} for sentence in sentences]

    def show(self, entry: Entry, prediction: Any, image: Image.Image) -> tuple[Image.Image, str]:
        both = pictures.side_by_side(image, taskfiles.image_of(entry, 1))
        return both, f"{entry['sentence']} {prediction}"


class NLVRDomain(XVLM):
    """NLVR's first stage: does a caption belong to the first of two images (0), the second (1), or neither (2)?"""

    IN_LINES = True
    NEW = ("ta_head",)
    FAST = ("ta_head",)

    def __init__(self, cfg: Config, parts: Parts) -> None:
        super().__init__(cfg, parts)
        self.text = Bert(self.spec, self.vision.width, head=False, images=2)
        self.ta_head = nn.Linear(self.width, 3)
        self.vision_proj = nn.Linear(self.vision.width, cfg.embed_dim).requires_grad_(False)

    @torch.no_grad()
    def negative_chances(self, batch: Batch, sight: Sight) -> np.ndarray:
        """(B, B): each row's chances of drawing each other image, which are higher for those like its own."""
        if batch.rivals.sum(1).min() < 2:
            raise UserError("NLVR's first stage needs 3 rows that share negatives; raise --batch_size or --group_size")
        features = F.normalize(self.vision_proj(sight.summary()).float()).cpu()
        logits = (features @ features.T / 0.07).float()
        return softmax_within_groups(logits, batch.group) * batch.rivals

    def choose(self, batch: Batch, sight: Sight) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(first image, second image, label) for each row."""
        chances = self.negative_chances(batch, sight)
        own = batch.image_of
        labels = (3 * batch.noise[:, 0]).astype(int)
        wrong = draw(chances, batch.noise[:, 1])
        other_chances = np.where(own == wrong[:, None], 0, chances)
        other_wrong = draw(other_chances, batch.noise[:, 2])
        first = np.choose(labels, [own, wrong, wrong])
        second = np.choose(labels, [wrong, own, other_wrong])
        return first, second, labels

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        first, second, labels = self.choose(batch, sight)
        fused = self.text.summarise(self.text.encode(batch.text), sight.pick(first), sight.pick(second))
        total = F.cross_entropy(self.ta_head(fused).float(), beside(labels, fused), reduction="sum")
        return {"ta": common.Term(total, over="rows")}


# ---------------------------------------------------------------------------------------------------------------------
# Captioning


class Captioning(XVLM):
    """The text encoder with causal attention, as a decoder that continues --prompt."""

    PURPOSE = "writes captions"
    STREAMS = [Stream("train_file", "caption")]
    TRUTH = "targets"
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
        references_flag = {"val_file": "val_gt_file", "test_file": "test_gt_file"}.get(flag)
        if references_flag is None:
            return taskfiles.by_caption(entries)
        entries = taskfiles.by_image(entries)
        if getattr(cfg, references_flag):
            with blame(references_flag):
                taskfiles.add_references(entries, getattr(cfg, references_flag))
        return entries

    def check_held_out(self, splits: dict[str, Split]) -> None:
        if splits:
            evals.warn_of_caption_lengths(self.cfg, self.vocabulary, splits)

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        rows = np.flatnonzero(batch.targets)  # a held-out image may have no caption
        smoothing = self.cfg.label_smoothing if self.training else 0.0
        ids = batch.text.pick(rows)
        surprise = self.decoder.surprise(ids, batch.targets[rows], sight.pick(rows), smoothing=smoothing)
        return {"caption": common.Term(surprise.sum(), over="targets")}

    def beam_search(self, sight: Sight) -> list[list[int]]:
        """The best ids for each view, without the last [SEP]. This is the search of transformers 4.12."""
        beams = self.cfg.num_beams
        count = len(sight.views)
        sep = self.vocabulary.sep
        decoder = Decoder(self.decoder, sight, self.prompt, beams)
        finished = [Finished(beams) for _ in range(count)]
        first_rows = beside(np.arange(count)[:, None] * beams, sight.table)  # (I, 1)
        sums = torch.zeros(count, beams, device=sight.table.device)  # of each beam's log-probabilities
        sums[:, 1:] = -1e9  # the beams start alike, so only the first may be continued

        for length in range(len(self.prompt), self.cfg.max_length):
            log_probs = decoder.log_probs()  # (I * beams, V)
            if length < self.cfg.min_length:
                log_probs[:, sep] = -math.inf
            vocab_size = log_probs.shape[1]
            # Twice as many candidates as beams, so that enough go on even if every beam ends here.
            totals, chosen = (sums.view(-1, 1) + log_probs).view(count, -1).topk(2 * beams)  # (I, 2 * beams)
            parents = first_rows + chosen // vocab_size
            tokens = chosen % vocab_size

            so_far = decoder.ids.tolist()
            for image, its_totals, rows, its_tokens in zip(
                finished, totals.tolist(), parents.tolist(), tokens.tolist()
            ):
                if not image.is_done:
                    ending = [rank for rank in range(beams) if its_tokens[rank] == sep]
                    ended = [Hypothesis(its_totals[rank] / length, so_far[rows[rank]]) for rank in ending]
                    image.add(ended, best_in_reach=its_totals[0] / length)
            if all(image.is_done for image in finished):
                break
            sums, kept = totals.masked_fill(tokens == sep, -math.inf).topk(beams)
            decoder.append(tokens.gather(1, kept).flatten(), parents.gather(1, kept).flatten())

        for row, (total, ids) in enumerate(zip(sums.flatten().tolist(), decoder.ids.tolist())):
            image = finished[row // beams]
            if not image.is_done:  # its beams have reached --max_length
                image.hypotheses.append(Hypothesis(total / len(ids), ids))
        return [max(image.hypotheses).ids for image in finished]

    def caption(self, ids: Sequence[int]) -> str:
        """The words after the prompt."""
        prompt = self.vocabulary.decode(self.prompt)
        return self.vocabulary.decode(ids)[len(prompt) :].strip()

    def predict(self, batch: Batch, sight: Sight) -> Sequence[Any]:
        return [self.caption(ids) for ids in self.beam_search(sight)]

    def score(self, entries: list[Entry], predictions: list[Any]) -> dict[str, float]:
        if not all(entry.get("caption") for entry in entries):
            return {}
        official = bool(self.cfg.val_gt_file or self.cfg.test_gt_file)
        references = [entry["caption"] for entry in entries]
        return scores.coco_scores(*evals.comparable_captions(predictions, references, self.vocabulary, official))

    def write_results(self, folder: str, epoch: int | None, found: list[tuple[Entry, Any]]) -> None:
        rows = [{"image_id": taskfiles.coco_id(entry), "caption": caption} for entry, caption in found]
        name = "test_eval.json" if epoch is None else f"test_epoch{epoch}.json"
        text.write_json(files.join(folder, name), rows)

    @classmethod
    def entries_for(cls, urls: list[str], sentences: list[str]) -> list[Entry]:
        return [{"urls": [url]} for url in urls]


class CaptioningDomain(Captioning):
    """The first stage of captioning, on the images and captions of pre-training."""

    IN_LINES = True


class SelfCritical(Captioning):
    """REINFORCE with CIDEr as the reward. Captions are drawn without gradients, then read once more with them."""

    def prepare(self, reader: Reader, training: Source | None) -> None:
        super().prepare(reader, training)
        if training is None:
            return
        if not isinstance(training.items, Sequence):
            raise UserError("--train_data: the reward needs all captions of an image, which shards do not give")
        training.noise = self.draws_for_a_row()
        self.reward = evals.open_reward(self.cfg.cider_cached_tokens, training.items, self.vocabulary.respell)

    def draws_for_a_row(self) -> int:
        """A random number for each token that is drawn."""
        return self.cfg.sc_train_sample_n * self.cfg.max_length

    @torch.no_grad()
    def roll_out(self, sight: Sight, uniform: np.ndarray | None) -> list[list[int]]:
        """A caption for each row of `uniform` (I, draws, steps), or else the greedy one; up to and including [SEP].

        It never stops early, since under FSDP the ranks must run the same layers.
        """
        each = 1 if uniform is None else uniform.shape[1]
        decoder = Decoder(self.decoder, sight, self.prompt, each)
        for step in range(self.cfg.max_length - len(self.prompt)):
            log_probs = decoder.log_probs()  # (I * draws, V)
            if uniform is None:
                tokens = log_probs.argmax(1)
            else:
                cumulative = log_probs.exp().cumsum(1)
                numbers = beside(uniform[..., step].astype(np.float32).reshape(-1, 1), cumulative)
                tokens = (cumulative < numbers * cumulative[:, -1:]).sum(1)
            decoder.append(tokens)
        torch.clear_autocast_cache()  # it holds weights that were cast without a gradient
        sep = self.vocabulary.sep
        return [ids[: ids.index(sep) + 1] if sep in ids else ids for ids in decoder.ids.tolist()]

    def _rewards(self, batch: Batch, sight: Sight, drawn: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        """(I, draws): each drawn caption's reward, and the baseline that it is compared with."""
        draws = self.cfg.sc_train_sample_n
        candidates = list(drawn)
        by_image = [list(map(self.vocabulary.respell, captions)) for captions in batch.references]
        references = []
        for of_image in by_image:
            references += [of_image] * draws
        if self.cfg.sc_baseline_type == "greedy":
            self.decoder.eval()
            candidates += self.roll_out(sight, None)
            self.decoder.train()
            references += by_image

        captions = [self.caption(ids[:-1]) for ids in candidates]
        rewards = np.array(self.reward(captions, references), np.float32)  # in one call, which may count n-grams
        of_drawn = rewards[: len(drawn)].reshape(-1, draws)
        if self.cfg.sc_baseline_type == "greedy":
            return of_drawn, rewards[len(drawn) :, None]
        mean_of_the_others = (of_drawn.sum(1, keepdims=True) - of_drawn) / (draws - 1)
        return of_drawn, mean_of_the_others

    def losses(self, batch: Batch, sight: Sight, **options: Any) -> dict[str, common.Term]:
        if not self.training:
            return super().losses(batch, sight)
        count = len(batch.image_of)
        draws = self.cfg.sc_train_sample_n
        drawn = self.roll_out(sight, batch.noise.reshape(count, draws, -1))
        rewards, baseline = self._rewards(batch, sight, drawn)

        ids = loader.to_device(Ragged.of(drawn), sight.table.device)
        lengths = ids.lengths - len(self.prompt)
        surprise = self.decoder.surprise(ids, lengths, sight, np.full(count, draws))  # (I * draws,)
        advantages = (rewards - baseline).flatten()
        factors = (advantages / lengths / draws).astype(np.float32)  # a mean over a caption's tokens, and the draws
        return {
            "scst": common.Term((surprise * beside(factors, surprise)).sum(), over="rows"),
            "reward": common.Term(beside(rewards.mean(1), surprise).sum(), over="rows", weight=0.0),  # only logged
        }


# ---------------------------------------------------------------------------------------------------------------------
# The table of tasks


class Task(NamedTuple):
    model: type[XVLM]
    yaml: str  # the name of the original's file in configs/, which is read if it is there
    defaults: dict[str, Any]  # that file's values
    demo_files: dict[str, str]  # for each flag of data, its file in the demo's folder
    demo: dict[str, Any] = {}  # what the task changes in the preset `demo`
    domain: str = ""  # for a task with two stages: the first
    after: str = ""  # for a task that only evaluates: the task whose weights it takes
    demo_start: str = ""  # the task that the demo trains between pre-training and this one


def annotation_files(*names: str) -> list[str]:
    """Where the original keeps these annotation files."""
    return [f"data/finetune/{name}.json" for name in names]


def original_files(stem: str, val: str = "val", image_root: str = "images/coco/") -> dict[str, Any]:
    """The original's paths for a data set whose files are <stem>_train.json and so on."""
    return dict(
        train_file=annotation_files(f"{stem}_train"),
        val_file=annotation_files(f"{stem}_{val}"),
        test_file=annotation_files(f"{stem}_test"),
        image_root=image_root,
    )


def in_demo(kind: str) -> dict[str, str]:
    return {f"{split}_file": f"{kind}_{split}.json" for split in ("train", "val", "test")}


def vlue(model: type[XVLM], yaml: str, file: str, after: str, kind: str, **more: Any) -> Task:
    """A task that scores the weights of the task `after` on a test file of the VLUE benchmark."""
    defaults = dict(test_file=[f"data/vlue_released/{file}_vlue_test.json"], image_root="images/marvl/", **more)
    return Task(model, f"vlue-base-test/{yaml}", defaults, {"test_file": f"{kind}_test.json"}, after=after)


# Defaults that several tasks share
LINES = dict(image_res=224, max_words=40, crop_scale=0.2, batch_size=128, clip=1.0, eval_every=0, save_every=50000)
DOMAIN = dict(LINES, epochs=2)
QUESTIONS = dict(
    train_file=annotation_files("vqa_train", "vqa_val", "vg_qa"),
    test_file=annotation_files("vqa_test"),
    image_root="images/coco/",
    vg_root="images/visualgenome/",
    answer_list="data/finetune/answer_list.json",
    lr=5e-5,
    batch_size=24,
)
STATEMENTS = dict(original_files("nlvr", val="dev", image_root="images/nlvr2/"), batch_size=10, max_tokens=512)
REFS = dict(original_files("refcoco+"), refcoco_data="data/finetune/")
WEAK = dict(REFS, det_file="data/finetune/refcoco+/dets.json", lr=2e-5, epochs=5)
CAPTIONS = dict(
    original_files("coco_karpathy/coco_karpathy"),
    val_gt_file="data/finetune/coco_karpathy/coco_karpathy_val_gt.json",
    test_gt_file="data/finetune/coco_karpathy/coco_karpathy_test_gt.json",
    lr=1e-5,
    epochs=5,
    batch_size=32,
    max_words=40,
)

# The demo's files for pre-training and for first stages
IMAGES = {"train_file": "images.jsonl"}
REGIONS = {"train_file_regions": "regions.jsonl"}

TASKS = {
    "pretrain_4m_base": Task(
        Pretraining,
        "Pretrain_XVLM_base_4m",
        defaults=dict(LINES, lr=1e-4, epochs=41, warmup_steps=2500, ckpt_frequent=5),
        demo_files={**IMAGES, **REGIONS, "val_file": "captions_val.json"},
        demo=dict(steps=800, lr=1e-3, lr_mult=1.0, eval_every=200, save_every=200, max_images=16),
    ),
    "itr_coco": Task(
        Retrieval,
        "Retrieval_coco",
        defaults=dict(original_files("coco"), k_test=256),
        demo_files=in_demo("captions"),
    ),
    "itr_flickr": Task(
        Retrieval,
        "Retrieval_flickr",
        defaults=original_files("flickr30k", image_root="images/"),
        demo_files=in_demo("captions"),
    ),
    "vqa": Task(
        VQA,
        "VQA",
        defaults=dict(QUESTIONS, start_eval=7),
        demo_files=in_demo("vqa"),
        demo=dict(steps=400, lr=1e-3),
    ),
    "vqa_480": Task(
        VQA,
        "VQA_480",
        defaults=dict(QUESTIONS, image_res=480),
        demo_files=in_demo("vqa"),
        demo=dict(steps=400, lr=1e-3, image_res=40),
    ),
    "nlvr": Task(NLVR, "NLVR", STATEMENTS, in_demo("nlvr"), demo=dict(steps=400), domain="nlvr_domain"),
    "refcoco_weakly": Task(WeakGrounding, "Grounding", WEAK, in_demo("refs")),
    "refcoco_block_num_search": Task(BlockSearch, "", dict(WEAK, epochs=1), in_demo("refs")),
    "refcoco_bbox": Task(
        BoxGrounding,
        "Grounding_bbox",
        defaults=dict(REFS, careful_hflip=True),
        demo_files=in_demo("refs"),
        domain="refcoco_bbox_domain",
    ),
    "coco_capt_domain": Task(Captioning, "Captioning", CAPTIONS, in_demo("captions"), domain="coco_captioning_domain"),
    "coco_captioning": Task(Captioning, "Captioning", CAPTIONS, in_demo("captions")),
    "coco_captioning_scst": Task(
        SelfCritical,
        "Captioning_scst",
        defaults=dict(CAPTIONS, steps=44275, batch_size=8, eval_every=500, save_every=500),
        demo_files=in_demo("captions"),
        demo=dict(steps=50, lr=5e-5, max_length=14, sc_train_sample_n=3, eval_every=25),
        demo_start="coco_captioning",
    ),
    "re_bbox": Task(
        GeoText,
        "re_bbox",
        defaults=dict(epochs=1, batch_size=24, max_words=50, max_tokens=50, k_test=256),
        demo_files=in_demo("places"),
    ),
    # Tasks that only evaluate
    "eval_vlue_itr": vlue(Retrieval, "Retrieval", file="itr", after="itr_coco", kind="captions", k_test=256),
    "eval_vlue_vqa": vlue(
        VQA, "VQA_480", file="vqa", after="vqa", kind="vqa", image_res=480, answer_list=QUESTIONS["answer_list"]
    ),
    "eval_vlue_nlvr": vlue(NLVR, "NLVR", file="nlvr2", after="nlvr", kind="nlvr", max_tokens=512),
    "eval_vlue_refcoco": vlue(BoxGrounding, "Grounding_bbox", file="refcoco+", after="refcoco_bbox", kind="refs"),
    "eval_vlue_refcoco_weakly": vlue(
        WeakGrounding, "Grounding_weakly", file="refcoco+_bbox100", after="refcoco_weakly", kind="refs"
    ),
    # First stages, which can also be run by themselves
    "nlvr_domain": Task(NLVRDomain, "NLVR_pretrain_O1", DOMAIN, IMAGES),
    "refcoco_bbox_domain": Task(
        BoxDomain,
        "Grounding_bbox_pretrain_O1",
        defaults=dict(DOMAIN, batch_size=24),
        demo_files=REGIONS,
        demo=dict(steps=100, max_images=16),
    ),
    "coco_captioning_domain": Task(
        CaptioningDomain,
        "Captioning_pretrain_O1",
        defaults=dict(DOMAIN, prompt="", label_smoothing=0.0),
        demo_files=IMAGES,
        demo=dict(steps=100),
    ),
}


# ---------------------------------------------------------------------------------------------------------------------
# Stages: one command may train several tasks, each from the weights of the one before


class Stage(NamedTuple):
    task: str
    folder: str  # within the run's


def is_first_stage(cfg: Config) -> bool:
    return any(cfg.task == task.domain for task in TASKS.values())


def earlier_stages(cfg: Config) -> list[Stage]:
    """What is trained before the task itself: whatever a demo starts from, and the first of a task's two stages."""
    task = TASKS[cfg.task]
    demo_needs_weights = cfg.preset == "demo" and not cfg.init and cfg.task != Config.task
    may_train = cfg.mode == "train" or (task.after and demo_needs_weights)
    if checkpoints.committed(cfg.out_dir) or not may_train:
        return []
    stages = []
    if demo_needs_weights:
        stages.append(Stage(Config.task, "pretrain"))
        if between := task.after or task.demo_start:
            stages.append(Stage(between, between))
    has_domain_data = cfg.domain_file or cfg.region_data or cfg.train_file_regions or cfg.config
    if task.domain and cfg.train_data and not has_domain_data:
        say(f"note: the first stage, {task.domain}, is left out; --domain_file would give it data")
    elif task.domain and not cfg.load_ckpt_from:
        stages.append(Stage(task.domain, "domain"))
    return stages


def config_of_task(name: str, given: dict[str, Any], in_file: dict[str, Any]) -> Config:
    """Config's defaults < the task's < the preset < a YAML file's flags < those that were `given`."""
    task = TASKS[name]
    standard_file = f"configs/{task.yaml}.yaml"
    if not in_file and given.get("task") and not given.get("preset") and files.exists(standard_file):
        say(f"reading {standard_file}")
        in_file = xvlm_flags.in_file(Config, {"config": standard_file}, "config")
    settings = xvlm_flags.translate(given, in_file)
    settings = {**xvlm_flags.replaced_files(settings), **settings}
    defaults = {"task": name, **xvlm_flags.usable_defaults(Config, task.defaults, settings)}
    demo_files = {flag: [f"{demo.DEMO}/{file}"] for flag, file in task.demo_files.items()}
    presets = {**PRESETS, "demo": {**PRESETS["demo"], **demo_files, **task.demo}}

    mode = settings.get("mode", "train")
    stored = flags.stored_config(settings.get("out_dir")) or flags.stored_config(settings.get("init"))
    run_name = f"{flags.recipe_name(__file__)}-{name}"
    if stored and stored.get("task") != name:
        settings["out_dir"] = settings.get("out_dir") or flags.default_folder(settings, run_name)
        settings["mode"] = "train"  # so that only the model's flags are taken from another task's checkpoint
    cfg = flags.resolve_config(Config, presets, settings, run_name, inputs=["task"], beneath=lambda _: defaults)
    cfg.task = name
    cfg.mode = mode
    xvlm_flags.check_config(cfg)
    return cfg


def configs_before(last: Config, top: str, given: dict[str, Any], in_file: dict[str, Any]) -> list[Config]:
    """The configs of `earlier_stages`. They share the command's flags, but not the last stage's data and batch."""
    for_the_last = ["bs", "mode", "val_split", "val_fraction", *xvlm_flags.file_flags(Config)]
    if last.train_data or last.val_data:
        for_the_last.append("image_root")
    shared = {flag: value for flag, value in given.items() if flag not in for_the_last}
    if last.domain_steps:
        shared["steps"] = last.domain_steps
    domain_data = last.domain_file or last.train_file_regions

    configs: list[Config] = []
    for name, folder in earlier_stages(last):
        init = configs[-1].out_dir if configs else last.init
        settings = {**shared, "out_dir": files.join(top, folder), "init": init}
        effects.note_used(Config, "domain_steps")
        if folder == "domain" and domain_data:
            effects.note_used(Config, "domain_file" if last.domain_file else "train_file_regions")
            settings[TASKS[name].model.STREAMS[MAIN].flag] = domain_data
        elif folder == "domain" and last.region_data:
            settings.update(region_data=last.region_data, image_root=last.image_root, val_fraction=last.val_fraction)
        configs.append(config_of_task(name, settings, in_file if folder == "domain" else {}))
    return configs


def parse_stages(argv: Sequence[str] | None = None) -> list[Config]:
    """The configs of the stages to run, that of the task itself last."""
    about = __doc__.replace(flags.MAP_HEADING, f"\n{xvlm_flags.listing(TASKS)}\n{flags.MAP_HEADING}")
    given, in_file = xvlm_flags.read_command(Config, PRESETS, argv, about)
    name = xvlm_flags.task_named(given, in_file, list(TASKS), default=Config.task)
    if TASKS[name].after and given.get("mode", "train") == "train":
        given["mode"] = "eval"
    if TASKS[name].domain:  # --config is for the first stage
        run_name = f"{flags.recipe_name(__file__)}-{name}"
        top = given.get("out_dir") or flags.default_folder(given, run_name, stages=["domain", "finetune"])
        effects.note_used(Config, "config_finetune")
        for_finetuning = xvlm_flags.in_file(Config, given, "config_finetune")
        last = config_of_task(name, {**given, "out_dir": f"{top}/finetune"}, for_finetuning)
    else:
        last = config_of_task(name, given, in_file)
        top = last.out_dir

    earlier = configs_before(last, top, given, in_file)
    if earlier:
        last.init = earlier[-1].out_dir
        defaults = Config()
        for flag in fields.named(Config, *fields.BROUGHT_BY_INIT):  # that --init has no checkpoint yet
            if getattr(last, flag) == getattr(defaults, flag):
                setattr(last, flag, getattr(earlier[0], flag))
    return [*earlier, last]


def run_stages(stages: list[Config], top: str, device: torch.device, stop: common.StopRequest) -> None:
    """`top` is the run's folder. A task with two stages has its last in a sub-folder too."""
    *earlier, cfg = stages
    is_in_sub_folder = top != cfg.out_dir
    if cfg.mode == "train" and is_in_sub_folder:
        common.on_rank_0(lambda: files.remove(files.join(top, "DONE")))
    for flag in ("train_file", "val_file", "test_file"):
        if earlier and getattr(cfg, flag):  # a mistake in these files is not to wait for the earlier stages
            batches.read_entries(cfg, TASKS[cfg.task].model, flag)
    if earlier:
        open_own_files(cfg)

    for stage in earlier:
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
    elif cfg.mode == "predict":
        predict(cfg, device)
    elif cfg.mode == "embed":
        embed(cfg, device)
    elif cfg.mode == "export":
        export(cfg)
    if is_in_sub_folder and cfg.mode not in flags.ANSWERING:
        common.on_rank_0(lambda: metrics.lift(cfg.out_dir, top))


# ---------------------------------------------------------------------------------------------------------------------
# Main


def parse_config(argv: Sequence[str] | None = None) -> Config:
    return parse_stages(argv)[-1]


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        stages = parse_stages(argv)
        last = stages[-1]
        demos = {demo.DEMO: demo.write_demo}
        if last.dry_run:
            if len(stages) > 1:
                say(f"this is the last stage; --task {stages[-2].task} tells what the one before would cost")
            return common.dry_run(last, demos, rehearsal)
        top = last.out_dir.removesuffix("/finetune") if TASKS[last.task].domain else last.out_dir
        whole_run = dataclasses.replace(last, out_dir=top, mode=stages[0].mode)  # has one lock and one STOP file
        with common.started(whole_run, demos, url=last.dist_url) as (device, stop):
            for stage in stages:
                stage.precision = common.pick_precision(stage.precision, device)
            run_stages(stages, top, device, stop)


former.keep_names(__name__, "xvlm")
xvlm_terms.keep_table(XVLM)

if __name__ == "__main__":
    main()
