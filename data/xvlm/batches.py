"""X-VLM's batches, and the training data that they are drawn from.

A batch is made of whole groups, and a group depends only on its positions in the stream. Rows take their hard
negatives from their own group, as they do from their own rank's batch in the original.

Shapes: B rows (a text with its image or region), I images, N tokens of an image.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from ..batching import features
from ..batching.order import Order, Tally, draw, generator
from ..batching.packing import Ragged
from ..console import rank
from ..errors import Rejected, UserError, blame
from ..formats import files, images, taskfiles
from ..formats.lines import Lines
from ..formats.taskfiles import Entry, as_list
from ..run.fields import AnyConfig
from . import towers
from .entries import Entries, Own
from .samples import Example, Layout, Reader, Row, ordered_pairs
from .wordpieces import Masking

AnyTask = Any  # a subclass of the script's XVLM, or a model of it, whose capitalised attributes describe its data

# Independent uses of a seed, besides those in order.py
GROUPS = 100
HELD_OUT = 101
COIN = 102

COUNTS = (
    "rows",
    "pairs",  # of a text and a view, true or not, that ITM judges
    "masks",
    "boxes",
    "targets",  # tokens of captions
    "labels",  # NLVR's
    "questions",  # that have answers
    "related",  # GeoText's rows with at least two boxes
)


class Batch(NamedTuple):
    """numpy arrays stay on the host, where they choose rows. Fields that a task does not use are empty."""

    images: Tensor  # (I, size, size, 3), uint8
    text: Ragged  # the ids of the B rows
    image_of: np.ndarray  # (B,): each row's first image
    idx: Tensor  # (B,): equal for rows that match each other, such as two captions of one image
    group: np.ndarray  # (B,)
    rivals: np.ndarray  # (B, B): whether one row may be the hard negative of another
    noise: np.ndarray  # (B, any): numbers between 0 and 1, for whatever a forward pass draws
    masked: Ragged  # the ids of `text` with masks
    masks: Ragged  # the places of the masks in each row
    visible: Tensor  # (B, N): the image tokens in each row's region
    boxed: np.ndarray  # the rows that have a box
    boxes: Tensor  # (boxes, 4): those of the rows in `boxed`, or of GeoText's `parts`
    targets: np.ndarray  # (B,): how many of each row's last ids are predicted
    labels: Tensor  # (B,); -1 where unknown
    parts: Ragged  # the ids of VQA's answers, or of GeoText's sentences with boxes
    part_of: np.ndarray  # the row of each part
    weights: Tensor  # of VQA's answers, or of GeoText's `relations`
    relations: Tensor  # (relations, 4): the numbers of two parts, and their horizontal and vertical relation
    references: list[Sequence[str]]  # for each row, captions of its image
    counts: Tensor  # in the order of COUNTS
    first: int = 0  # the number of its first row in the update
    total: int = 0  # rows in the update, over all ranks
    cached: features.Cached | None = None  # with --cache_features; `images` then has only those that it lacks

    def named_counts(self) -> dict[str, Tensor]:
        return dict(zip(COUNTS, self.counts))


def _counts(rows: Sequence[Row], rivals: np.ndarray) -> Tensor:
    counts = {
        "rows": len(rows),
        "pairs": len(rows) + 2 * int(rivals.any(1).sum()),  # a row with a rival has two hard negatives
        "masks": sum(len(places) for _, places in _maskings(rows)),
        "boxes": len(_boxes(rows)),
        "targets": sum(row.targets for row in rows),
        "labels": len([row for row in rows if row.label >= 0]),
        "questions": len([row for row in rows if row.answers]),
        "related": len([row for row in rows if len(row.parts) > 1]),
    }
    return torch.tensor([float(counts[name]) for name in COUNTS])


def _maskings(rows: Sequence[Row]) -> list[tuple[list[int], list[int]]]:
    return [row.masked for row in rows if row.masked]


def _boxes(rows: Sequence[Row]) -> list[Sequence[float]]:
    """Those of the rows, then those of their parts."""
    everything = list(rows)
    for row in rows:
        everything += row.parts
    return [row.box for row in everything if row.box is not None]


def collate(
    pixels: list[np.ndarray], rows: list[Row], image_of: Sequence[int], group: Sequence[int], noise: np.ndarray
) -> Batch:
    idx = np.array([row.idx if row.idx >= 0 else number for number, row in enumerate(rows)])
    groups = np.array(group)
    rivals = (groups[:, None] == groups) & (idx[:, None] != idx)

    parts = []  # a task has answers or sentences with boxes, never both
    part_of = []
    weights = []
    for number, row in enumerate(rows):
        for ids, weight in row.answers:
            parts.append(ids)
            part_of.append(number)
            weights.append(weight)
        for sentence in row.parts:
            parts.append(sentence.ids)
            part_of.append(number)
    relations = []
    for relation in ordered_pairs(rows):
        relations.append([relation.one, relation.other, *relation.labels])
        weights.append(relation.weight)

    return Batch(
        images=torch.from_numpy(np.stack(pixels)),
        text=Ragged.of([row.ids for row in rows]),
        image_of=np.array(image_of),
        idx=torch.from_numpy(idx),
        group=groups,
        rivals=rivals,
        noise=noise,
        masked=Ragged.of([ids for ids, _ in _maskings(rows)]),
        masks=Ragged.of([places for _, places in _maskings(rows)]),
        visible=torch.from_numpy(np.array([row.visible for row in rows if row.visible is not None], bool)),
        boxed=np.array([number for number, row in enumerate(rows) if row.box is not None], np.int64),
        boxes=torch.tensor(_boxes(rows)).float().view(-1, 4),
        targets=np.array([row.targets for row in rows]),
        labels=torch.tensor([row.label for row in rows]),
        parts=Ragged.of(parts),
        part_of=np.array(part_of, np.int64),
        weights=torch.tensor(weights, dtype=torch.float32),
        relations=torch.tensor(relations, dtype=torch.int64).view(-1, 4),
        references=[row.references for row in rows],
        counts=_counts(rows, rivals),
    )


# ---------------------------------------------------------------------------------------------------------------------
# From positions in a stream to a batch


class Request(NamedTuple):
    """One forward pass's share of an update."""

    stream: int
    groups: Sequence[range]  # the positions of each group's records
    group_rows: int = 0  # for regions, the rows that each group must have; otherwise there is one for each record
    first: int = 0  # the number of its first row in the update
    total: int = 0  # rows in the update, over all ranks


@dataclass
class Source:
    """The data that one flag names, and how one of its records or entries becomes an Example."""

    flag: str
    items: Lines | Entries | list[Entry]
    convert: Callable[[dict[str, Any], RandomState], Example]
    seed: int = 0
    noise: int = 3  # random numbers that a row needs
    named_by: str = ""  # the flag that the command has used, such as train_data for the stream train_file

    def __post_init__(self) -> None:
        self.named_by = self.named_by or self.flag
        shard_sizes = self.items.counts if isinstance(self.items, Lines) else [len(self.items)]
        self.order = Order(shard_sizes, self.seed)

    def fingerprint(self) -> str:
        if isinstance(self.items, Entries):
            return self.items.source.fingerprint()
        return self.items.fingerprint() if isinstance(self.items, Lines) else taskfiles.fingerprint(self.items)

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        """The bytes that `load` will read for each (shard, index), so that they can be fetched ahead."""
        if isinstance(self.items, Lines):
            return self.items.ranges(places)
        if isinstance(self.items, Entries):
            return self.items.source.ranges(places)
        urls = []
        for _, index in places:
            urls += self.items[index]["urls"]
        return [images.whole(url) for url in urls]

    def load(self, shard: int, index: int, rng: RandomState) -> Example:
        if isinstance(self.items, Lines):
            name, record = self.items.record(shard, index)
            record.pop("urls", None)  # that field marks an annotation file's entry
        else:
            record = self.items[index]
            name = record["where"] if isinstance(self.items, Entries) else f"--{self.flag}, entry {index + 1}"
        try:
            return self.convert(record, rng)
        except Rejected as rejected:
            detail = rejected.detail.removeprefix(f"{name}: ")
            raise Rejected(rejected.reason, f"{name}: {detail}") from None

    def check(self) -> None:
        """Stop at once if none of the first records is usable, as happens with a wrong key."""
        for position in range(200):
            with blame(self.named_by):
                try:
                    self.load(*self.order.locate(position), generator(position))
                    return
                except Rejected as rejected:
                    problem = rejected
        advice = "; check --image_key and --caption_key" if self.named_by == self.flag else ""
        raise UserError(f"--{self.named_by}: none of 200 records can be used ({problem}){advice}")


def _choose_rows(available: int, wanted: int, rng: RandomState) -> list[int]:
    """Every row if `wanted` is 0, else a sample of that size, in order. If there are too few, some stand twice."""
    if not wanted:
        return list(range(available))
    return sorted(np.resize(rng.permutation(available), wanted).tolist())


def _assemble(groups: Sequence[Sequence[Example]], rngs: Sequence[RandomState], request: Request, noise: int) -> Batch:
    pixels: list[np.ndarray] = []
    rows: list[Row] = []
    image_of = []
    group_of = []
    numbers = []
    for group, (examples, rng) in enumerate(zip(groups, rngs)):
        pool = [(example, row) for example in examples for row in example.rows]
        chosen = _choose_rows(len(pool), request.group_rows, rng)
        first_row = request.first + len(rows)
        previous = None
        for choice in chosen:
            example, row = pool[choice]
            if example is not previous:  # so an image that has lost all its rows is left out
                previous = example
                first_image = len(pixels)
                pixels += example.images
            if row.idx < 0:  # its number in the update; a repeated row gets that of its first copy
                row = replace(row, idx=first_row + chosen.index(choice))
            rows.append(row)
            image_of.append(first_image)
            group_of.append(group)
        numbers.append(rng.rand(len(chosen), noise))
    batch = collate(pixels, rows, image_of, group_of, np.concatenate(numbers))
    return batch._replace(first=request.first, total=request.total)


def of_examples(examples: Sequence[Example], number: int = 0, noise: int = 3) -> Batch:
    """A batch outside training, which is one group. `number` seeds what its losses draw."""
    return _assemble([examples], [generator(GROUPS, number)], Request(0, []), noise)


@dataclass
class Training:
    """What the loader's workers run while training. Unusable records are replaced."""

    sources: Sequence[Source]
    cache: features.FeatureCache | None = None  # of the tower's output, for the first stream

    def __call__(self, request: Request) -> tuple[Batch, Tally]:
        source = self.sources[request.stream]
        tally = Tally()
        places = (source.order.locate(position) for group in request.groups for position in group)
        groups = []
        with blame(source.named_by), files.reading_ahead(source.ranges(places)):
            for positions in request.groups:
                examples = [draw(source.order, position, source.load, tally) for position in positions]
                groups.append(examples)
                for example in examples:
                    tally.counts["cut_rows"] += len([row for row in example.rows if row.cut])
        rngs = [generator(source.seed, GROUPS, positions[0]) for positions in request.groups]
        batch = _assemble(groups, rngs, request, source.noise)
        return _looked_up(batch, self.cache) if self.cache and request.stream == 0 else batch, tally


def _looked_up(batch: Batch, cache: features.FeatureCache) -> Batch:
    """An image is known by its pixels, so that every task's reader can stay as it is."""
    entries = [cache.look_up(pixels.tobytes(), "", pixels.copy) for pixels in batch.images.numpy()]
    missing, cached = features.stacked(entries)
    return batch._replace(images=missing, cached=cached)


@dataclass
class HeldOut:
    """What the loader's workers run while evaluating. Unusable entries are left out."""

    source: Source

    def __call__(self, numbers: Sequence[int]) -> tuple[Batch | None, list[int], Tally]:
        """The batch, if any entry is usable, and the numbers of the entries in it."""
        examples = {}
        tally = Tally()
        places = [(0, number) for number in numbers]
        with blame(self.source.named_by), files.reading_ahead(self.source.ranges(places)):
            for number in numbers:
                try:
                    examples[number] = self.source.load(0, number, generator(HELD_OUT, number))
                except Rejected as rejected:
                    tally.reject(rejected)
        if not examples:
            return None, [], tally
        return of_examples(list(examples.values()), numbers[0], self.source.noise), list(examples), tally


# ---------------------------------------------------------------------------------------------------------------------
# From the flags to a task's sources


class Stream(NamedTuple):
    """A row of a task's table of training data."""

    flag: str  # names the data
    reader: str  # the method of Reader that makes an Example of a record
    chance: str = ""  # the flag with the share of iterations that have an update on it; without one, every iteration
    own_terms: tuple[str, ...] = ()  # the loss terms for which only this stream has targets

    @property
    def name(self) -> str:
        """For the log: train_file_regions is "regions"."""
        return self.flag.removeprefix("train_file_")

    @property
    def has_regions(self) -> bool:
        """Whether a record gives any number of rows. In other streams it gives one."""
        return self.reader == "regions"

    def chance_in(self, cfg: AnyConfig) -> float:
        return getattr(cfg, self.chance) if self.chance else 1.0


def _layout(cfg: AnyConfig, regions: bool) -> Layout:
    """Each field of Layout is a flag, and has a second one for regions."""
    settings = {}
    for name in vars(Layout()):
        for_regions = getattr(cfg, f"region_{name}") if regions else None
        settings[name] = getattr(cfg, name) if for_regions is None else for_regions
    return Layout(**settings)


def make_reader(cfg: AnyConfig, task: AnyTask, parts: towers.Parts, training: bool, regions: bool = False) -> Reader:
    """For the task's streams of regions, or else for its other streams."""
    positions = parts.text["max_position_embeddings"] - towers.first_position(parts.text)
    max_words = cfg.max_words
    max_tokens = min(cfg.max_tokens, positions)
    if task.HELD_OUT_WORDS and not training:
        max_words = task.HELD_OUT_WORDS
        max_tokens = positions
    reader = Reader(parts.vocabulary, cfg.image_res, towers.patch_of(parts.vision), training, max_words, max_tokens)
    if task.MASKS_WORDS:
        reader.masking = Masking(cfg.mask_prob, cfg.max_masks, cfg.mask_whole_word, cfg.skipgram_prb, cfg.skipgram_size)
    if training and task.IN_LINES and not (cfg.region_data if regions else cfg.train_data):
        reader.layout = _layout(cfg, regions)
    for flag in _flags_used(task, training, regions):  # any other stays unread, and is reported if it is given
        setattr(reader, flag, getattr(cfg, flag))
    return reader


AUGMENTATION = ["crop_scale", "flip", "rand_augment"]
READER_FLAGS = {  # those that each method of Reader follows. One that you add gets them all
    "pair": AUGMENTATION,
    "regions": ["flip", "careful_hflip", "rand_augment", "max_regions", "min_perc_in_image", "calc_image_bbox_loss"],
    "caption": [*AUGMENTATION, "prompt"],
    "question": AUGMENTATION,
    "statement": AUGMENTATION,
    "expression": ["flip", "rand_augment"],
    "expression_with_box": ["flip", "careful_hflip", "rand_augment"],
    "place": ["rand_augment"],
}


def _flags_used(task: AnyTask, training: bool, regions: bool) -> set[str]:
    every_flag = {flag for flags in READER_FLAGS.values() for flag in flags}
    streams = [stream for stream in task.STREAMS if stream.has_regions == regions]
    used = {flag for stream in streams for flag in READER_FLAGS.get(stream.reader, every_flag)}
    return used if training else used & {"prompt"}


def require_recurring_views(cfg: AnyConfig, task: AnyTask) -> None:
    """For --cache_features: the first stream may show an image only whole, or mirrored."""
    reader = task.STREAMS[0].reader
    if reader in ("regions", "expression_with_box"):
        raise UserError(f"--cache_features cannot serve --task {cfg.task}, which crops around its boxes at random")
    followed = READER_FLAGS.get(reader, AUGMENTATION)
    needed = []
    if "crop_scale" in followed and cfg.crop_scale < 1:
        needed.append("--crop_scale 1")
    if cfg.rand_augment:
        needed.append("--rand_augment=false")
    if needed:
        raise UserError(f"--cache_features cannot serve random views, which never recur; add {' '.join(needed)}")


def read_entries(cfg: AnyConfig, task: AnyTask, flag: str) -> list[Entry]:
    """Those of the annotation files that a flag names, checked and completed."""
    is_held_out = flag in ("val_file", "test_file")
    required = [field for field in task.FIELDS if not (is_held_out and field == task.ANSWER)]
    roots = {"": cfg.vqa_root or cfg.image_root, "vg": cfg.vg_root or cfg.image_root, "gqa": ""}
    with blame(flag):
        entries = taskfiles.read(as_list(getattr(cfg, flag)), required, roots)
        return task.complete(entries, flag, cfg)


def _check_streams(cfg: AnyConfig, streams: Sequence[Stream]) -> None:
    for stream in streams:
        for flag in filter(None, [stream.flag, stream.chance]):
            if not hasattr(cfg, flag):
                raise UserError(f"STREAMS names the flag {flag}, which Config does not have; add it there")
        if not callable(getattr(Reader, stream.reader, None)):
            raise UserError(
                f"the stream {stream.flag} has no reader: add the method {stream.reader}(self, record, rng) "
                "to Reader in data/xvlm/samples.py, or name one that is there, such as pair"
            )


def _items(cfg: AnyConfig, task: AnyTask, stream: Stream, own: Own) -> tuple[str, Any]:
    """The flag that names a stream's data, and its records or entries."""
    if stream.has_regions and own.regions:
        return "region_data", own.regions
    if stream == task.STREAMS[0] and own.train:
        return "train_data", own.train
    if stream == task.STREAMS[0] and own.shards:
        with blame("train_data"):
            return "train_data", Lines(own.shards.split("::"), rank() == 0)
    paths = as_list(getattr(cfg, stream.flag))
    with blame(stream.flag):
        return stream.flag, Lines(paths, rank() == 0) if task.IN_LINES else read_entries(cfg, task, stream.flag)


def open_streams(cfg: AnyConfig, task: AnyTask, parts: towers.Parts, own: Own) -> list[Source]:
    """A source for each of the task's streams that has data and a chance above 0."""
    _check_streams(cfg, task.STREAMS)
    sources = []
    for number, stream in enumerate(task.STREAMS):
        is_named = getattr(cfg, stream.flag) or number == 0 or (stream.has_regions and own.regions)
        if not is_named or not stream.chance_in(cfg):
            continue
        named_by, items = _items(cfg, task, stream, own)
        reader = make_reader(cfg, task, parts, training=True, regions=stream.has_regions)
        source = Source(stream.flag, items, getattr(reader, stream.reader), 2 * cfg.seed + number, named_by=named_by)
        source.check()
        sources.append(source)
    return sources
