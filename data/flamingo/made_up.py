"""Batches of random tokens and pixels, for --dry_run and for trying a precision where there is no data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..console import say
from ..run.fields import AnyConfig
from . import batches, chats, opening
from .samples import IGNORE, Sample, read_document
from .streams import ModelInput, StreamKind, frequency

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


class Shape(NamedTuple):
    """Of one stream's part of a batch."""

    rows: int
    tokens: int  # in a row
    images: int  # in a row


def has_tokenizer(name: str, offline: bool) -> bool:
    """Whether a model's folder, or its name on the hub, brings one."""
    from transformers.utils import cached_file

    def has(file: str) -> bool:
        quiet: Any = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return bool(cached_file(name, file, local_files_only=offline, **quiet))

    return any(map(has, TOKENIZER_FILES))


def tokenizer(size: int) -> Any:
    """A stand-in with so many tokens, to which every word is one token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(size)}, "w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0")


def stream_names(cfg: AnyConfig, table: Mapping[str, StreamKind]) -> list[str]:
    """The streams that the flags name or, if they name none, those of the architecture's published runs."""
    named = [name for name in table if getattr(cfg, f"{name}_shards") and frequency(cfg, name)]
    if cfg.chat_data or (cfg.preset == "instruct" and not cfg.train_data):
        named.insert(0, chats.STREAM)
    if cfg.train_data:
        named.insert(0, "laion" if cfg.arch == "grounded" else opening.stream_of(cfg.train_data))
    if named:
        return list(dict.fromkeys(named))
    usual = ["laion", "pile" if cfg.arch == "grounded" else "mmc4"]
    say(f"no data is named: counting --{usual[0]}_shards and --{usual[1]}_shards")
    return usual


def largest(cfg: AnyConfig, table: Mapping[str, StreamKind], rows: Mapping[str, int]) -> dict[str, Shape]:
    """So many rows of each stream, as long and with as many images as the flags allow."""
    shapes = {}
    for name, count in rows.items():
        images = cfg.mmc4_max_num_images if table[name].read is read_document else int(table[name].has_images)
        shapes[name] = Shape(count, getattr(cfg, f"{name}_max_tokens"), images)
    return shapes


def pixels(size: int, rng: np.random.RandomState) -> np.ndarray:
    return rng.randint(0, 256, (3, size, size), np.uint8)


def batch(model: ModelInput, shapes: Mapping[str, Shape]) -> batches.Batch:
    """A row's images stand at equal distances, and all its other tokens are targets."""
    rng = np.random.RandomState(0)
    vocabulary = model.vocabulary

    def sample(shape: Shape) -> Sample:
        ids = rng.randint(min(vocabulary.pretrained_size, vocabulary.image), size=shape.tokens)
        places = np.unique(np.linspace(0, shape.tokens - 1, shape.images, endpoint=False, dtype=int))
        ids[places] = vocabulary.image
        labels = np.where(ids == vocabulary.image, IGNORE, ids)
        return Sample(ids, labels, [pixels(model.image_size, rng) for _ in places])

    groups = [[sample(shape) for _ in range(shape.rows)] for shape in shapes.values()]
    return batches.for_loss(groups, vocabulary.image, model.image_size, model.packed, list(shapes))
