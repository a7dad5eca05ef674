"""Watches the first updates of a run for data from which it could learn nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..batching.wording import watch_for_sides
from ..errors import UserError
from ..run.fields import AnyConfig
from .batches import Batch
from .samples import Vocabulary

PATIENCE = 20  # updates in which a stream may be without any target, from the start of a run


class Watch:
    def __init__(self, cfg: AnyConfig, vocabulary: Vocabulary, first_step: int) -> None:
        self.cfg = cfg
        self.vocabulary = vocabulary
        self.sides = watch_for_sides()
        self.is_new_run = first_step == 0
        self.updates: Counter[str] = Counter()  # by stream: those that it has joined
        self.with_targets: set[str] = set()

    def read(self, micro_batches: Sequence[Any]) -> None:
        """Warn if the texts that see mirrored images speak of left and right. The grounded model mirrors none."""
        seen = (batch for batch in micro_batches if isinstance(batch, Batch) and len(batch.viewers) and self.cfg.flip)
        self.sides.read(self._text_beside_images(batch) for batch in seen)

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
                flag = "max_length" if self.cfg.arch == "grounded" else f"{name}_max_tokens"
                raise UserError(
                    f"nothing can be learnt from --{name}_shards: the rows are cut before their first target. "
                    f"Raise --{flag} {getattr(self.cfg, flag)}"
                )
