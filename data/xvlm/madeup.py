"""Batches of random pixels and tokens, for --dry_run and for the check of low precision where there is no data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import RandomState

from ..run.fields import AnyConfig
from . import towers
from .batches import AnyTask, Batch, Request, Source, Stream, Training
from .samples import Example, Row

TRIAL_ROWS = 4
BOX = [0.4, 0.5, 0.3, 0.6]
ANSWERS = 4  # distinct ones for a question, each of as many tokens
SENTENCES = 3  # with a box, in an entry of GeoText's


class NoVocabulary:
    """Stands in where no tokenizer is loaded: each word is one token."""

    cls = 2
    sep = 3

    def encode(self, sentence: str) -> list[int]:
        return [4] * len(sentence.split())

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def respell(self, sentence: str) -> str:
        return sentence


@dataclass
class _Maker:
    """Takes the place of one of Reader's methods."""

    kind: str
    size: int
    patch: int
    vocab_size: int
    length: int  # of a text
    masks: int
    regions: int

    def __call__(self, _: Any, rng: RandomState) -> Example:
        count = 2 if self.kind == "statement" else 1
        pixels = [rng.randint(256, size=(self.size, self.size, 3), dtype=np.uint8) for _ in range(count)]
        return Example(pixels, [self.row(rng) for _ in range(self.regions if self.kind == "regions" else 1)])

    def ids(self, length: int, rng: RandomState) -> list[int]:
        return rng.randint(self.vocab_size, size=length).tolist()

    def row(self, rng: RandomState) -> Row:
        row = Row(self.ids(self.length, rng))
        if self.masks:
            row.masked = (self.ids(self.length, rng), list(range(1, 1 + self.masks)))
        if self.kind == "regions":
            row.visible = np.ones(1 + (self.size // self.patch) ** 2, bool)
        if self.kind in ("regions", "expression_with_box"):
            row.box = BOX
        elif self.kind == "caption":
            row.targets = self.length - 1
            row.references = ["a caption"]
        elif self.kind == "question":
            row.answers = [(self.ids(ANSWERS, rng), 1 / ANSWERS) for _ in range(ANSWERS)]
        elif self.kind == "statement":
            row.label = rng.randint(2)
        elif self.kind == "place":
            row.parts = [Row(self.ids(self.length, rng), box=BOX) for _ in range(SENTENCES)]
        return row


def source(cfg: AnyConfig, task: AnyTask, parts: towers.Parts, stream: Stream) -> Source:
    """Its texts are as long as the flags allow, if a word has up to two tokens."""
    flags = vars(cfg)  # to read one here is not to give it an effect
    positions = parts.text["max_position_embeddings"] - towers.first_position(parts.text)
    length = min(flags["max_tokens"], 1 + 2 * flags["max_words"], positions)
    masks = min(flags["max_masks"], max(1, round(length * flags["mask_prob"])), length - 1) if task.MASKS_WORDS else 0
    patch = towers.patch_of(parts.vision)
    maker = _Maker(stream.reader, cfg.image_res, patch, parts.text["vocab_size"], length, masks, flags["max_regions"])
    return Source(stream.flag, [{"urls": []}], maker)


def trial_rows(source: Source) -> Batch:
    """The first few. Each takes its first rival as its hard negative, so that no rounding can change the choice."""
    batch, _ = Training([source])(Request(0, [range(TRIAL_ROWS)]))
    return batch._replace(noise=np.zeros_like(batch.noise))
