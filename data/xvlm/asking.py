"""The inputs of --mode predict and --mode embed as batches, and the images that a search goes through."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..batching import sources
from ..batching.order import generator
from ..batching.packing import Ragged
from ..errors import UserError, blame
from ..formats.annotations import as_text
from ..formats.columns import candidates
from ..formats.records import IMAGE, Record, Wanted
from ..formats.taskfiles import Entry
from ..run import answers, outputs
from ..run.fields import AnyConfig
from . import batches
from .batches import Batch
from .entries import IMAGE_OR_TEXT, asked_role, entry_of, for_embedding, wanted
from .samples import Example, Reader, Row

# ---------------------------------------------------------------------------------------------------------------------
# An answer for each input


class Question(NamedTuple):
    entry: Entry
    example: Example


@dataclass
class ReadQuestion:
    """Reads an input as evaluation reads a held-out entry."""

    reader: Reader
    kind: str  # its method
    text: str = ""  # for an input that has none

    def __call__(self, record: Record) -> Question:
        if self.text:
            record = record._replace(values={asked_role(self.kind): self.text, **record.values})
        entry = entry_of(record, self.kind)
        example = getattr(self.reader, self.kind)(entry, generator(batches.HELD_OUT))
        del entry["record"]  # it is not to travel back from the loader's worker
        return Question({**entry, "is_cut": example.rows[0].cut}, example)


def shared_text(cfg: AnyConfig, kind: str) -> str:
    """The question, statement or expression that --text gives to all inputs."""
    texts = cfg.text if asked_role(kind) else []
    if len(texts) > 1:
        raise UserError("--text: give one, in quotes, for all inputs; or a table with a text in each row")
    return "".join(texts)


def columns(cfg: AnyConfig, kind: str) -> Wanted:
    of_inputs = wanted(cfg, kind, with_truth=False)
    if not shared_text(cfg, kind):
        return of_inputs
    required = dict(of_inputs.required)
    optional = {**of_inputs.optional, asked_role(kind): required.pop(asked_role(kind))}
    return Wanted(required, optional, reader=of_inputs.reader if kind == "statement" else None)


def collate_questions(questions: Sequence[Question]) -> tuple[list[Entry], Batch]:
    return [question.entry for question in questions], batches.of_examples([example for _, example in questions])


def row(prediction: Any, is_cut: bool) -> dict[str, Any]:
    """What is added to an input's own columns."""
    warning = {"warning": "only the start of the text was read; raise --max_words and --max_tokens"} if is_cut else {}
    return {"prediction": prediction, **warning}


# ---------------------------------------------------------------------------------------------------------------------
# Images and texts by themselves


@dataclass
class ReadImageOrText:
    """An input's image or, if it has none, its text."""

    reader: Reader
    takes_texts: bool

    def __call__(self, record: Record) -> Example:
        if record.images:
            return self.reader.caption(entry_of(record, "caption"), generator(batches.HELD_OUT))
        if not self.takes_texts:
            raise UserError("it has no image, and only a model that is trained for retrieval embeds texts")
        return Example([], [read_text(self.reader, record)])


def read_text(reader: Reader, record: Record) -> Row:
    return reader.row(as_text(record.values.get("text", ""), record.where))


class Mixed(NamedTuple):
    images: Batch | None
    texts: Ragged | None
    places: np.ndarray  # of each input among the images, followed by the texts


def collate_mixed(examples: Sequence[Example]) -> Mixed:
    with_image = [example for example in examples if example.images]
    texts = [example.rows[0].ids for example in examples if not example.images]
    images_first = np.argsort([not example.images for example in examples], kind="stable")
    images = batches.of_examples(with_image) if with_image else None
    return Mixed(images, Ragged.of(texts) if texts else None, places=np.argsort(images_first))


def collate_texts(rows: Sequence[Row]) -> tuple[Ragged, list[bool]]:
    return Ragged.of([row.ids for row in rows]), [row.cut for row in rows]


def open_for_embedding(cfg: AnyConfig, on_rank_0: sources.OnRank0) -> answers.Inputs:
    """The images or texts of --inputs, or else each --text."""
    if cfg.inputs or not cfg.text:
        return answers.open_inputs(cfg, for_embedding(cfg.inputs), on_rank_0)
    if cfg.output:
        with blame("output"):
            on_rank_0(lambda: outputs.require_possible(cfg.output, has_embeddings=True))
    return listed_texts(cfg.text)


def listed_texts(texts: Sequence[str]) -> answers.Listed:
    """--text as inputs."""
    return answers.Listed(sources.of_items([{"text": text} for text in texts], IMAGE_OR_TEXT))


# ---------------------------------------------------------------------------------------------------------------------
# Search

MAX_KEPT_BYTES = 512 << 20  # of all images' tokens. A larger gallery encodes a text's candidates again


class Gallery(NamedTuple):
    """The images of --inputs that can be read. An image's place among them is its number in a search."""

    inputs: answers.Inputs
    numbers: np.ndarray  # of each among the inputs
    vectors: Tensor  # (inputs, E), or with each image's tokens behind its feature

    @classmethod
    def of(cls, inputs: answers.Inputs, found: answers.Embeddings) -> Gallery:
        numbers = [number for number, row in enumerate(found.rows) if "error" not in row]
        if not numbers:
            raise UserError(f"there is no image to search{''.join(': ' + row['error'] for row in found.rows[:1])}")
        return cls(inputs, np.array(numbers), found.vectors)

    def identity(self) -> list[Any]:
        """The images' content, and how their paths are spelt."""
        return [str(self.inputs.fingerprint()), self.name(0), self.name(-1)]

    def name(self, place: int) -> str | int:
        """An image's path. One that has none, such as a PIL image, is known by its number among the inputs."""
        number = int(self.numbers[place])
        record = self.inputs[number]
        names = [*record.images, *(record.row[column] for column in candidates(record.row, IMAGE))]
        return next((name for name in names if isinstance(name, str)), number)


def distinct_images(inputs: answers.Inputs) -> answers.Inputs:
    """A table of captions names each image several times."""
    return inputs if isinstance(inputs, answers.Listed) else inputs.by_image()
