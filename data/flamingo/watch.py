"""Watches the first updates of a run: shows what they read, and looks for data from which nothing can be learnt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..batching import loader
from ..batching.wording import watch_for_sides
from ..console import rank, say
from ..errors import UserError
from ..formats import files
from ..run import pictures
from ..run.fields import AnyConfig
from .batches import Batch
from .looks import LONGEST_EXAMPLE
from .samples import Vocabulary

PATIENCE = 20  # updates in which a stream may be without any target, from the start of a run


class Watch:
    def __init__(self, cfg: AnyConfig, vocabulary: Vocabulary, first_step: int, builder: Any = None) -> None:
        """`builder` is what makes the batches; without it, none is shown."""
        self.builder = builder
        self.has_shown = builder is None or rank() != 0
        self.streams = {stream.name: stream for stream in builder.streams} if builder else {}
        self.cfg = cfg
        self.vocabulary = vocabulary
        self.sides = watch_for_sides()
        self.is_new_run = first_step == 0
        self.updates: Counter[str] = Counter()  # by stream: those that it has joined
        self.with_targets: set[str] = set()

    def read(self, micro_batches: Sequence[Any]) -> None:
        """Warn if the texts that see mirrored images speak of left and right. The grounded model mirrors none."""
        if not self.has_shown:
            first = self.builder.first_rows() if getattr(micro_batches[0], "cached", None) else micro_batches[0]
            self._show(loader.to_device(first, torch.device("cpu")))
        seen = (batch for batch in micro_batches if isinstance(batch, Batch) and len(batch.viewers) and self.cfg.flip)
        self.sides.read(self._text_beside_images(batch) for batch in seen)

    def _show(self, batch: Any) -> None:
        self.has_shown = True
        look = self.builder.shown(batch)
        ending = " ..." if len(look.example) > LONGEST_EXAMPLE else ""
        say(f"an example as the model sees it, with its [[targets]]:\n  {look.example[:LONGEST_EXAMPLE]}{ending}")
        if self.is_new_run and any(look.texts):
            url = files.join(self.cfg.out_dir, "samples", pictures.FIRST_BATCH)
            files.write_bytes(url, pictures.first_batch(batch.images, look.texts, look.boxes))
            say(f"a picture of the first batch: {url}")

    def _text_beside_images(self, batch: Batch) -> str:
        ids = batch.ids.flatten()[batch.viewers].tolist()
        return self.vocabulary.tokenizer.decode(ids).replace("<", " <")  # so that a special token ends a word

    def require_targets(self, losses: Mapping[str, float], taken: Mapping[str, int], step: int, cut_rows: int) -> None:
        """Stop if a stream loses all its targets to the length limit, even where other losses give a gradient."""
        for name in (name for name, count in taken.items() if count):
            self.updates[name] += 1
            if losses.get(f"loss_{name}") != 0:
                self.with_targets.add(name)
        if not self.is_new_run or not cut_rows:
            return
        for name, updates in self.updates.items():
            if name not in self.with_targets and (updates >= PATIENCE or step == self.cfg.steps):
                stream = self.streams.get(name)
                source, limit = (
                    (stream.flag, stream.limit_flag()) if stream else (f"{name}_shards", f"{name}_max_tokens")
                )
                flag = "max_length" if self.cfg.arch == "grounded" else limit
                raise UserError(
                    f"nothing can be learnt from --{source}: the rows are cut before their first target. "
                    f"Raise --{flag} {getattr(self.cfg, flag)}"
                )
