"""Flamingo's three streams: captions ("laion"), interleaved documents ("mmc4") and plain text ("pile")."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..batching.order import Order, Tally, draw
from ..errors import Rejected, blame
from ..formats import files, images, text
from ..formats.shards import Shards
from . import batches, samples as sequences
from .samples import DocumentRules, Sample, Vocabulary


@dataclass
class Reader:
    """Turns the members of a shard's sample into tokens and pixels, and samples into a batch."""

    vocabulary: Vocabulary
    image_size: int
    packed: bool
    caption_tokens: int
    text_tokens: int
    rules: DocumentRules
    flip: bool

    def sample(self, stream: str, members: dict[str, bytes], rng: np.random.RandomState | None) -> Sample:
        """Without `rng`, as in evaluation, nothing is flipped or dropped by chance."""
        if stream == "mmc4":
            try:
                document = json.loads(text_member(members, "json"))
            except (ValueError, RecursionError):
                raise Rejected("bad_json", "not valid JSON") from None
            sample = sequences.interleaved(self.vocabulary, document, self.rules, rng.rand() if rng else np.inf)
        elif stream == "laion":
            image = images.among(members)
            sample = sequences.caption(self.vocabulary, text_member(members, "txt"), image, self.caption_tokens)
        else:
            sample = sequences.plain_text(self.vocabulary, text_member(members, "txt"), self.text_tokens)
        pixels = [images.centre_square(images.decode(content), self.image_size) for content in sample.images]
        return sample._replace(images=[p[..., ::-1] if self.flip and rng and rng.rand() < 0.5 else p for p in pixels])

    def batch(self, samples: Sequence[Sequence[Sample]], tally: Tally) -> batches.Batch:
        tally.counts["cut_rows"] += sum(sample.cut for group in samples for sample in group)
        return batches.for_loss(samples, self.vocabulary.image, self.image_size, self.packed)


def text_member(members: dict[str, bytes], extension: str) -> str:
    if extension not in members:
        raise Rejected("missing_member", f"no .{extension} among .{', .'.join(members)}")
    try:
        content = text.decode(members[extension])
    except UnicodeDecodeError:
        raise Rejected("bad_text", f".{extension} is not UTF-8") from None
    if not content.strip():
        raise Rejected("empty", f".{extension} is empty")
    return content


class Stream:
    """One set of shards. `flag` is the flag that named it, for messages. A reader has a method like Reader.sample."""

    def __init__(self, name: str, flag: str, pattern: str, seed: int, resample: bool, progress: bool) -> None:
        self.name, self.flag = name, flag
        with blame(flag):
            self.shards = Shards(pattern, progress)
        self.order = Order(self.shards.counts, seed, resample)

    def ranges(self, positions: Iterable[int]) -> list[files.Range]:
        with blame(self.flag):
            return self.shards.ranges(map(self.order.locate, positions))

    def _load(self, reader: Any, shard: int, index: int, rng: np.random.RandomState | None) -> Any:
        name, members = self.shards.read(shard, index)
        try:
            return reader.sample(self.name, members, rng)
        except Rejected as rejected:
            raise Rejected(rejected.reason, f"{name}: {rejected.detail}") from None

    def training_samples(self, reader: Any, positions: Iterable[int], tally: Tally) -> list[Any]:
        """One sample for each position; unusable ones are replaced."""
        with blame(self.flag):
            return [draw(self.order, p, lambda *where: self._load(reader, *where), tally) for p in positions]

    def held_out_samples(self, reader: Any, positions: Iterable[int], tally: Tally) -> list[Any]:
        """Unusable samples are left out, so that none counts twice."""
        samples = []
        for position in positions:
            try:
                samples.append(self._load(reader, *self.order.locate(position), None))
                tally.counts["samples"] += 1
            except Rejected as rejected:
                tally.reject(rejected)
        return samples


@dataclass
class BatchBuilder:
    """What the loader's workers run: the positions in each stream in, a batch out."""

    streams: list[Stream]
    reader: Reader
    training: bool

    def __call__(self, positions: Sequence[range]) -> tuple[batches.Batch, Tally]:
        tally, read = Tally(), Stream.training_samples if self.training else Stream.held_out_samples
        with files.reading_ahead(r for stream, mine in zip(self.streams, positions) for r in stream.ranges(mine)):
            samples = [read(stream, self.reader, mine, tally) for stream, mine in zip(self.streams, positions)]
        return self.reader.batch(samples, tally), tally
