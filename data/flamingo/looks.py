"""A batch as the model gets it, for a person to look at before the first update."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .batches import Batch
from .samples import Vocabulary

LONGEST_EXAMPLE = 600  # characters


class Look(NamedTuple):
    example: str  # the first row, with its targets marked
    texts: list[str]  # one for each image
    boxes: Sequence[Sequence[Sequence[float]]] = ()  # for each image: x, y, width, height in its pixels


def first_row(batch: Any) -> tuple[list[int], list[bool]]:
    """(its ids, whether each is a target), of either architecture's batch."""
    positions = batch.positions[0].tolist()
    length = next((place for place, position in enumerate(positions) if position != place), len(positions))
    target_after = dict(zip(batch.predictors.tolist(), batch.targets.tolist()))
    ids = batch.ids[0, :length].tolist()
    if length - 1 in target_after:  # the last target is no input
        ids.append(target_after[length - 1])
    return ids, [place - 1 in target_after for place in range(len(ids))]


def marked(vocabulary: Vocabulary, ids: Sequence[int], is_target: Sequence[bool]) -> str:
    """The text, with each run of targets in [[double brackets]]."""
    parts = []
    for are_targets, run in itertools.groupby(zip(ids, is_target), key=lambda pair: pair[1]):
        text = vocabulary.tokenizer.decode([token for token, _ in run]).replace("\n", "\\n")
        parts.append(f"[[{text}]]" if are_targets else text)
    return "".join(parts)


def at(batch: Batch, vocabulary: Vocabulary) -> Look:
    ids = batch.ids.flatten()[batch.viewers]
    chunks = [ids[rows.unique()].tolist() for rows in batch.chunks.rows]
    texts = [vocabulary.decode(chunk) for chunk in chunks]
    return Look(marked(vocabulary, *first_row(batch)), texts)
