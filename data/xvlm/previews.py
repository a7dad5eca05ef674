"""A batch as the model gets it, in words and as a picture, so that a mistake in the data shows before training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from .. import boxes
from ..batching.packing import Ragged
from ..console import say
from ..formats import files
from ..run import pictures
from .batches import Batch, Request, Source, Training
from .wordpieces import Vocabulary

SHOWN = 24  # rows


def _rows(ragged: Ragged) -> list[list[int]]:
    return [part.tolist() for part in ragged.values.split(ragged.lengths.tolist())]


def _boxes(batch: Batch, row: int) -> list[list[float]]:
    """In the pixels of the model's input."""
    owners = batch.boxed if len(batch.boxed) else batch.part_of
    size = batch.images.shape[1]
    return [boxes.from_centre(box, size, size) for box, owner in zip(batch.boxes.tolist(), owners) if owner == row]


def _truth(batch: Batch, row: int, vocabulary: Vocabulary) -> str:
    """What is to be learnt about a row, where that is not its own text."""
    if batch.labels[row] >= 0:
        return str(bool(batch.labels[row])).lower()
    if len(batch.part_of) and not len(batch.boxes):
        answers = _rows(batch.parts.pick(np.flatnonzero(batch.part_of == row)))
        return " | ".join(vocabulary.tokenizer.decode(ids[1:-1]) for ids in answers)
    return ""


def example(batch: Batch, vocabulary: Vocabulary) -> str:
    """The first row, with its special tokens. Targets stand between « and »."""
    spell = vocabulary.tokenizer.decode
    ids = _rows(batch.text)[0]
    context = len(ids) - batch.targets[0]
    size = batch.images.shape[1]
    count = "two images" if batch.labels[0] >= 0 else "an image"
    found = [f"box {[round(value) for value in box]}" for box in _boxes(batch, 0)]
    targets = [spell(ids[context:]), _truth(batch, 0, vocabulary), *found]
    lines = [" ".join([spell(ids[:context]), *(f"«{target}»" for target in targets if target)])]
    if len(batch.masked.lengths):
        lines.append(f"with masks: {spell(_rows(batch.masked)[0])}")
    return "\n  ".join([f"{count} of {size} x {size} pixels, and", *lines])


def picture(batch: Batch, vocabulary: Vocabulary) -> bytes:
    shown: list[Any] = []
    texts = []
    found: list[Sequence[Sequence[float]]] = []
    for row, ids in enumerate(_rows(batch.text)[:SHOWN]):
        first = batch.image_of[row]
        count = 2 if batch.labels[row] >= 0 else 1
        shown.append(Image.fromarray(np.concatenate(list(batch.images[first : first + count].numpy()), 1)))
        words = vocabulary.tokenizer.decode([i for i in ids if i not in (vocabulary.cls, vocabulary.sep)])
        texts.append(" -> ".join(filter(None, [words, _truth(batch, row, vocabulary)])))
        found.append(_boxes(batch, row))
    return pictures.first_batch(shown, texts, found)


def show_first_batches(
    sources: Sequence[Source], requests: Sequence[Request], vocabulary: Vocabulary, out_dir: str
) -> None:
    """For one rank. `requests` has the first pass of each stream."""
    for source, request in zip(sources, requests):
        batch, _ = Training(sources)(request)
        name = source.flag.removeprefix("train_file_") if request.stream else ""
        url = files.join(out_dir, "samples", pictures.FIRST_BATCH.replace(".", f"_{name}." if name else "."))
        files.write_bytes(url, picture(batch, vocabulary))
        label = f"an example of {name}" if name else "an example"
        say(f"{label}, with its batch in {url}: {example(batch, vocabulary)}")
