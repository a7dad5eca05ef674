"""Streams, the sets of shards that an update mixes: how they are opened, and read into batches.

The script's table says which streams there are. All else about one follows from its flags, which are named after it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ..batching.features import Entry, FeatureCache, topped_up
from ..batching.order import Order, Tally, draw
from ..console import rank
from ..errors import Rejected, UserError, blame
from ..formats import files, images
from ..formats.shards import Shards
from ..run.fields import AnyConfig
from . import batches, chats, looks
from .batches import ORIGINAL_STREAMS
from .samples import IGNORE, DocumentRules, Sample, Settings, Vocabulary, read_caption, read_document, read_text
from .samples import text_member as text_member  # can be imported from here too

LOOK_AHEAD = 256  # samples that are searched for images to fill a pass of --cache_group

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class StreamKind(NamedTuple):
    """A row of the script's table of streams."""

    read: Callable[[dict[str, bytes], Settings], Sample]  # from a record to a sample
    has_images: bool = True  # if so, its held-out loss is also taken with the wrong images


class RecordReader(Protocol, Generic[T_co]):
    def sample(self, stream: str, members: dict[str, bytes], rng: np.random.RandomState | None) -> T_co: ...


class Stream:
    """One set of shards, in a seeded order. `flag` is the flag that named it, for messages."""

    has_questions: bool | None = None  # known of a user's own files, and not of shards

    def __init__(self, name: str, flag: str, pattern: str, seed: int, resample: bool, progress: bool) -> None:
        self.name = name
        self.flag = flag
        with blame(flag):
            self.shards = Shards(pattern, progress)
        self.order = Order(self.shards.counts, seed, resample)

    def limit_flag(self) -> str:
        """The flag at which Flamingo cuts its samples."""
        return f"{self.name}_max_tokens"

    def ranges(self, positions: Iterable[int]) -> list[files.Range]:
        """The bytes that hold these positions, so that they can be fetched ahead."""
        with blame(self.flag):
            return self.shards.ranges(map(self.order.locate, positions))

    def _load(self, reader: RecordReader[T], shard: int, index: int, rng: np.random.RandomState | None) -> T:
        name, members = self.shards.read(shard, index)
        try:
            return reader.sample(self.name, members, rng)
        except Rejected as rejected:
            raise Rejected(rejected.reason, f"{name}: {rejected.detail}") from None

    def training_samples(self, reader: RecordReader[T], positions: Iterable[int], tally: Tally) -> list[T]:
        """One sample for each position; unusable ones are replaced."""
        load = functools.partial(self._load, reader)
        with blame(self.flag):
            return [draw(self.order, position, load, tally) for position in positions]

    def records_near(self, position: int, count: int) -> list[dict[str, bytes]]:
        """Some others from the files that are being read at this position. Unreadable ones are left out."""
        records = []
        for attempt in range(1, count + 1):
            with contextlib.suppress(Rejected):
                _, members = self.shards.read(*self.order.locate(position, attempt))
                records.append(members)
        return records

    def held_out_samples(self, reader: RecordReader[T], positions: Iterable[int], tally: Tally) -> list[T]:
        """Unusable samples are left out, so that none counts twice."""
        samples = []
        for position in positions:
            shard, index = self.order.locate(position)
            try:
                samples.append(self._load(reader, shard, index, None))
                tally.counts["samples"] += 1
            except Rejected as rejected:
                tally.reject(rejected)
        return samples


# ---------------------------------------------------------------------------------------------------------------------
# Opening


def seed_of(name: str, run_seed: int) -> int:
    """A stream's own seed. It goes by the name, so that other rows of the table can come and go."""
    if name in ORIGINAL_STREAMS:
        offset = ORIGINAL_STREAMS.index(name)
    else:
        offset = len(ORIGINAL_STREAMS) + int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")
    return len(ORIGINAL_STREAMS) * run_seed + offset


def frequency(cfg: AnyConfig, name: str) -> int:
    """A stream joins every n-th update, or none if that is 0. Without a flag --<name>_freq it joins all."""
    return getattr(cfg, f"{name}_freq", 1)


def open_training(cfg: AnyConfig, names: Iterable[str], prefix: str = "") -> list[Stream]:
    """Those of the streams whose --<name>_shards is given."""
    streams = []
    for name in names:
        flag = f"{prefix}{name}_shards"
        if getattr(cfg, flag) and frequency(cfg, name):
            seed = seed_of(name, cfg.seed)
            streams.append(Stream(name, flag, getattr(cfg, flag), seed, cfg.dataset_resampled, progress=rank() == 0))
    return streams


def open_held_out(cfg: AnyConfig, names: Iterable[str], prefix: str = "val_") -> list[Stream]:
    """Those of the streams whose --val_<name>_shards is given, in an order that is the same in every run."""
    streams = []
    for name in names:
        flag = f"{prefix}{name}_shards"
        if getattr(cfg, flag):
            streams.append(Stream(name, flag, getattr(cfg, flag), seed=0, resample=False, progress=rank() == 0))
    return streams


def fingerprints(names: Iterable[str], streams: Iterable[Stream]) -> dict[str, str | None]:
    """What identifies each stream's training data, by flag; None for a stream that is not in use."""
    unused = dict.fromkeys(["train_data", "chat_data", *(f"{name}_shards" for name in names)])
    return {**unused, **{stream.flag: stream.shards.fingerprint() for stream in streams}}


def one_at_a_time(request: Sequence[range]) -> list[list[range]]:
    """A request for positions in all streams, as one request for each stream."""
    numbers = range(len(request))
    return [[request[number] if number == chosen else range(0) for number in numbers] for chosen in numbers]


def held_out_requests(streams: Sequence[Stream], limit: int, batch_size: int) -> list[list[range]]:
    """For each held-out batch, the positions to read in each stream. A batch has samples of only one."""
    requests = []
    for stream in streams:
        count = min(stream.order.total, limit or stream.order.total)
        parts = min(math.ceil(count / batch_size), count // 2)  # two in a batch at least, to swap their images
        parts = max(1, parts)
        for part in range(parts):
            positions = range(count * part // parts, count * (part + 1) // parts)
            requests.append([positions if other is stream else range(0) for other in streams])
    return requests


# ---------------------------------------------------------------------------------------------------------------------
# Reading


@dataclass
class Reader:
    """Turns a shard's records into tokens and pixels, and samples into a batch.

    By itself it reads the three original streams. `add_stream` teaches it another, or replaces one of them.
    """

    vocabulary: Vocabulary
    image_size: int
    packed: bool
    caption_tokens: int
    text_tokens: int
    rules: DocumentRules
    flip: bool
    cfg: AnyConfig = None  # passed on to the streams' functions
    fast_decode: bool = False  # a large JPEG is decoded no larger than it must be
    chat: chats.Format | None = None  # passed on too
    cache: FeatureCache | None = None  # of the tower's output
    sayable: np.ndarray | None = None  # with --trim_head, by token: whether it can be a target
    known: dict[str, tuple[Callable[..., Sample], int]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.add_stream("laion", read_caption, self.caption_tokens)
        self.add_stream("mmc4", read_document, self.rules.max_tokens)
        self.add_stream("pile", read_text, self.text_tokens)

    def add_stream(self, name: str, read: Callable[..., Sample], max_tokens: int) -> None:
        self.known[name] = (read, max_tokens)

    def sample(self, stream: str, members: dict[str, bytes], rng: np.random.RandomState | None) -> Sample:
        """Without `rng`, as in evaluation, nothing is flipped or dropped by chance."""
        sample = self.tokenized(stream, members, rng)
        if self.sayable is not None:
            sample = sample._replace(labels=np.where(self.sayable[sample.ids], sample.labels, IGNORE))
        return sample._replace(images=[self._pixels(content, rng) for content in sample.images])

    def tokenized(self, stream: str, members: dict[str, bytes], rng: np.random.RandomState | None) -> Sample:
        """Its images are not yet decoded."""
        if stream not in self.known:
            raise UserError(f"the stream {stream!r} has no reader; give it a row in the script's table of streams")
        read, max_tokens = self.known[stream]
        sample = read(members, Settings(self.vocabulary, max_tokens, self.rules, rng, self.cfg, self.chat))
        markers = int((sample.ids == self.vocabulary.image).sum())
        if markers > len(sample.images):
            raise UserError(f"the reader of {stream!r} gave {markers} <image> tokens for {len(sample.images)} images")
        return sample

    def _pixels(self, content: bytes, rng: np.random.RandomState | None) -> np.ndarray | Entry:
        is_flipped = bool(self.flip and rng and rng.rand() < 0.5)

        def decode() -> np.ndarray:
            image = images.decode(content, least_side=self.image_size if self.fast_decode else 0)
            pixels = images.centre_square(image, self.image_size)  # (3, size, size)
            return pixels[..., ::-1] if is_flipped else pixels

        if not self.cache:
            return decode()
        view = (is_flipped, self.fast_decode, self.cfg.precision, self.cfg.keep_fp32)
        return self.cache.look_up(content, repr(view), decode)

    def batch(
        self, samples: Sequence[Sequence[Sample]], tally: Tally, names: Sequence[str] = ORIGINAL_STREAMS
    ) -> batches.Batch:
        for group in samples:
            tally.counts["cut_rows"] += len([sample for sample in group if sample.cut])
        return batches.for_loss(samples, self.vocabulary.image, self.image_size, self.packed, names)


@dataclass
class BatchBuilder:
    """What the loader's workers run: the positions in each stream in, a batch out."""

    streams: list[Stream]
    reader: Reader
    training: bool

    def __call__(self, positions: Sequence[range]) -> tuple[batches.Batch, Tally]:
        ranges = []
        for stream, mine in zip(self.streams, positions):
            ranges += stream.ranges(mine)
        tally = Tally()
        samples = []
        with files.reading_ahead(ranges):
            for stream, mine in zip(self.streams, positions):
                if self.training:
                    samples.append(stream.training_samples(self.reader, mine, tally))
                else:
                    samples.append(stream.held_out_samples(self.reader, mine, tally))
        names = [stream.name for stream in self.streams]
        batch = self.reader.batch(samples, tally, names)
        if batch.cached:
            pixels, cached = topped_up(batch.images, batch.cached, self._images_after(positions))
            batch = batch._replace(images=pixels, cached=cached)
        return batch, tally

    def _images_after(self, positions: Sequence[range]) -> Iterator[Entry]:
        for stream, mine in zip(self.streams, positions):
            for position in range(mine.stop, mine.stop + LOOK_AHEAD) if mine else ():
                (sample,) = stream.training_samples(self.reader, [position], Tally())
                yield from sample.images

    def shown(self, batch: batches.Batch) -> looks.Look:
        return looks.at(batch, self.reader.vocabulary)

    def first_rows(self) -> batches.Batch:
        """A few samples of each stream, on which a precision is tried. They have their pixels."""
        reader = copy.copy(self.reader)
        reader.cache = None
        uncached = BatchBuilder(self.streams, reader, self.training)
        batch, _ = uncached([range(4 if stream is self.streams[0] else 1) for stream in self.streams])
        return batch


class ModelInput(NamedTuple):
    """What the batches must fit."""

    vocabulary: Any  # a Vocabulary, or the grounded model's Marks
    image_size: int
    packed: bool  # the language model takes all samples as one row
    context: int  # the language model's positions


def _document_rules(cfg: AnyConfig) -> DocumentRules:
    return DocumentRules(
        threshold=cfg.mmc4_textsim_threshold,
        matching=cfg.mmc4_matching,
        min_image_bytes=cfg.mmc4_min_image_bytes,
        min_images=cfg.mmc4_min_num_images,
        max_images=cfg.mmc4_max_num_images,
        drop_single=cfg.mmc4_drop_single,
    )


def builder(
    cfg: AnyConfig,
    table: Mapping[str, StreamKind],
    streams: list[Stream],
    model: ModelInput,
    training: bool,
    cache: FeatureCache | None = None,
    sayable: np.ndarray | None = None,
) -> BatchBuilder:
    """It reads only the flags that these streams use, so that any other is reported if it is given."""
    kinds = [table[stream.name] for stream in streams]
    may_read_documents = any(kind.read not in (read_caption, read_text, chats.read_conversation) for kind in kinds)
    reads_chats = any(kind.read is chats.read_conversation for kind in kinds)
    trains_on_images = training and any(kind.has_images for kind in kinds)
    reader = Reader(
        model.vocabulary,
        model.image_size,
        model.packed,
        caption_tokens=model.context,  # each stream gets its own limit below
        text_tokens=model.context,
        rules=_document_rules(cfg) if may_read_documents else DocumentRules(),
        flip=trains_on_images and cfg.flip,
        cfg=cfg,
        fast_decode=trains_on_images and cfg.fast_decode,
        chat=chats.format_of(cfg, model.vocabulary) if reads_chats else None,
        cache=cache,
        sayable=sayable,
    )
    for stream in streams:
        flag = stream.limit_flag()
        max_tokens = getattr(cfg, flag)
        if max_tokens > model.context:
            raise UserError(f"--{flag} {max_tokens} is more than the {model.context} positions of {cfg.lm_path}")
        reader.add_stream(stream.name, table[stream.name].read, max_tokens)
    return BatchBuilder(streams, reader, training)
