"""Watches the first updates of a run for texts from which it could learn nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..batching.wording import WordWatch, watch_for_sides
from ..run.fields import AnyConfig
from .batches import Batch, Stream
from .wordpieces import Vocabulary

NEVER_MIRROR_SIDES = ("question", "place")  # methods of Reader
WITH_BOXES = ("regions", "expression_with_box")  # those that follow --careful_hflip


class Watch:
    def __init__(self, cfg: AnyConfig, vocabulary: Vocabulary, streams: Sequence[Stream]) -> None:
        self.tokenizer = vocabulary.tokenizer
        self.sides = {}  # by the number of a stream that mirrors whatever its texts say
        for number, stream in enumerate(streams):
            has_boxes = stream.reader in WITH_BOXES
            if stream.reader not in NEVER_MIRROR_SIDES and cfg.flip and not (has_boxes and cfg.careful_hflip):
                self.sides[number] = watch_for_sides("--careful_hflip or --flip=false" if has_boxes else "--flip=false")
        warning = "{share} are unknown to the tokenizer; give a --text_encoder that was made for this language"
        self.unknown = WordWatch(re.escape(self.tokenizer.unk_token or "<unk>"), 0.1, warning)

    def read(self, stream: int, micro_batches: Sequence[Batch]) -> None:
        self.unknown.read(self._texts(micro_batches))
        if stream in self.sides:
            self.sides[stream].read(self._texts(micro_batches))

    def _texts(self, micro_batches: Sequence[Batch]) -> Iterator[str]:
        for batch in micro_batches:
            yield self.tokenizer.decode(batch.text.values.tolist())
