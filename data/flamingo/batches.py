"""Flamingo's batches: samples laid out so that the model computes nothing for padding.

All indexing is worked out here, on the host, so that the device never has to be asked for a shape.
N tokens in all, I images, S tokens that see an image, M targets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching.packing import Runs, join
from .samples import IGNORE, Sample


class Batch(NamedTuple):
    ids: Tensor  # (1, N) if packed, else one padded row per sample
    positions: Tensor  # like ids
    mask: Tensor  # like ids: false at padding
    sequences: list[Runs]  # if packed, the samples, grouped by stream so that short ones are not padded to long ones
    images: Tensor  # (I, 3, H, W) uint8: real images only
    image_counts: Tensor  # images in each sample
    viewers: Tensor  # (S,) the tokens that see an image, as indices into ids.flatten()
    chunks: Runs  # the viewers of each image
    predictors: Tensor  # (M,) the tokens that predict a target
    targets: Tensor  # (M,)
    streams: Tensor  # (streams, M) one-hot: whose target it is


def _trim(sample: Sample, image_id: int) -> Sample:
    """Drop the inputs from the last target on: they predict nothing. Labels become those of the next token."""
    labels = np.append(sample.labels[1:], IGNORE)
    length = 1 + int(np.flatnonzero(labels != IGNORE).max(initial=0))
    ids = sample.ids[:length]
    return Sample(ids, labels[:length], sample.images[: int((ids == image_id).sum())])


def for_loss(streams: Sequence[Sequence[Sample]], image_id: int, image_size: int, packed: bool) -> Batch:
    """One batch from the samples of all streams."""
    groups = [[_trim(sample, image_id) for sample in samples] for samples in streams]
    if not any(sample.images for group in groups for sample in group):
        # Ranks must all run the same modules, so add a blank image that has no target and hence no effect.
        groups[0].append(
            Sample(np.array([image_id]), np.array([IGNORE]), [np.zeros((3, image_size, image_size), np.uint8)])
        )
    return _lay_out(groups, image_id, "packed" if packed else "right")


def for_prompts(prompts: Sequence[tuple[Sequence[int], list[np.ndarray]]], image_id: int) -> Batch:
    """Left-padded (ids, images), so that every row continues at the same column."""
    for ids, images in prompts:
        if list(ids).count(image_id) != len(images):
            raise ValueError(f"{list(ids).count(image_id)} <image> tokens for {len(images)} images")
    samples = [Sample(np.array(ids), np.full(len(ids), IGNORE), images) for ids, images in prompts]
    return _lay_out([samples], image_id, "left")


def _lay_out(groups: Sequence[Sequence[Sample]], image_id: int, padding: str) -> Batch:
    samples = [sample for group in groups for sample in group]
    lengths = np.array([len(sample.ids) for sample in samples])
    sequences = []
    if padding == "packed":
        shape, starts = (1, int(lengths.sum())), lengths.cumsum() - lengths
        bounds = np.cumsum([0, *map(len, groups)])
        sequences = [Runs.of(lengths[a:b].tolist(), int(starts[a])) for a, b in zip(bounds, bounds[1:]) if a < b]
    else:
        shape = (len(samples), int(lengths.max()))
        starts = np.arange(len(samples)) * shape[1] + (shape[1] - lengths if padding == "left" else 0)
    places = join([start + np.arange(length) for start, length in zip(starts, lengths)])

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(shape[0] * shape[1]).index_copy(0, places, values).view(shape)

    # From its <image> on, a token sees that image and no other; before the first, none.
    marks = [np.flatnonzero(sample.ids == image_id) for sample in samples]
    sees = join([np.cumsum(sample.ids == image_id) for sample in samples]) > 0
    labels = join([sample.labels for sample in samples])
    scored = labels != IGNORE
    stream = join([np.full(len(sample.ids), i) for i, group in enumerate(groups) for sample in group])
    pixels = [image for sample in samples for image in sample.images]
    return Batch(
        ids=spread(join([sample.ids for sample in samples])),
        positions=spread(join([np.arange(length) for length in lengths])),
        mask=spread(torch.ones(len(places), dtype=torch.bool)),
        sequences=sequences,
        images=torch.from_numpy(np.stack(pixels)) if pixels else torch.zeros(0),
        image_counts=torch.tensor([len(sample.images) for sample in samples]),
        viewers=places[sees],
        chunks=Runs.of([int(n) for at, length in zip(marks, lengths) for n in np.diff(at, append=length)]),
        predictors=places[scored],
        targets=labels[scored],
        streams=stream[scored] == torch.arange(len(groups))[:, None],
    )


def others_images(image_counts: Sequence[int]) -> list[int]:
    """For each image of a batch, one that belongs to the next sample with images."""
    counts = [count for count in image_counts if count]
    starts = np.cumsum([0, *counts]).tolist()
    donors = [(i + 1) % len(counts) for i in range(len(counts))]
    return [starts[donor] + j % counts[donor] for count, donor in zip(counts, donors) for j in range(count)]
