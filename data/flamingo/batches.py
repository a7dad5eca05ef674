"""Flamingo's batches: samples laid out so that the model computes nothing for padding.

All indexing is worked out here, on the host, so that the device never has to be asked for a shape.

Shapes: B samples, N tokens in all, I images, S tokens that see an image, M targets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching import features
from ..batching.packing import Runs, join
from .samples import IGNORE, Sample

ORIGINAL_STREAMS = ("laion", "mmc4", "pile")


class Batch(NamedTuple):
    ids: Tensor  # (1, N) if packed, else one padded row per sample
    positions: Tensor  # like ids
    mask: Tensor  # like ids: false at padding
    sequences: list[Runs]  # if packed, the samples, grouped by stream so that short ones are not padded to long ones
    images: Tensor  # (I, 3, size, size), uint8, without padding
    image_counts: Tensor  # (B,): images in each sample
    viewers: Tensor  # (S,): the tokens that see an image, as indices into ids.flatten()
    chunks: Runs  # the viewers of each image
    predictors: Tensor  # (M,): the tokens that predict a target, as indices into ids.flatten()
    targets: Tensor  # (M,)
    streams: Tensor  # (streams, M), one-hot: the stream that each target is from
    names: tuple[str, ...] = ()  # of those streams
    chunks_by_stream: Sequence[Runs] = ()  # `chunks`, in a group for each stream that has images
    cached: features.Cached | None = None  # with --cache_features; `images` then has only those that it lacks


def for_loss(
    streams: Sequence[Sequence[Sample]],
    image_id: int,
    image_size: int,
    packed: bool,
    names: Sequence[str] = ORIGINAL_STREAMS,
) -> Batch:
    """One batch from the samples of all streams. `names` are the streams' names, in order."""
    groups = []
    for samples in streams:
        groups.append([_trim(sample, image_id) for sample in samples])
    if not any(sample.images for sample in _flattened(groups)):
        # Ranks must all run the same modules, so add a blank image that has no target and hence no effect.
        blank = np.zeros((3, image_size, image_size), np.uint8)
        groups[0].append(Sample(np.array([image_id]), np.array([IGNORE]), [blank]))
    batch = _lay_out(groups, image_id, "packed" if packed else "right")
    return batch._replace(names=tuple(names[: len(streams)]))


def for_prompts(prompts: Sequence[tuple[Sequence[int], list[np.ndarray]]], image_id: int) -> Batch:
    """Left-padded (ids, images), so that every row continues at the same column."""
    samples = []
    for ids, images in prompts:
        markers = list(ids).count(image_id)
        if markers != len(images):
            raise ValueError(f"{markers} <image> tokens for {len(images)} images")
        samples.append(Sample(np.array(ids), np.full(len(ids), IGNORE), images))
    return _lay_out([samples], image_id, "left")


def others_images(image_counts: Sequence[int]) -> list[int]:
    """For each image of a batch, one that belongs to the next sample with images."""
    counts = [count for count in image_counts if count]
    starts = np.cumsum([0, *counts]).tolist()
    chosen = []
    for sample, count in enumerate(counts):
        donor = (sample + 1) % len(counts)
        chosen += [starts[donor] + image % counts[donor] for image in range(count)]
    return chosen


def runs_by_stream(lengths: np.ndarray, group_sizes: Sequence[int]) -> list[Runs]:
    """For a packed row of samples of these lengths: those of each stream that has any."""
    runs = []
    first = 0
    for size in group_sizes:
        if size:
            runs.append(Runs.of(lengths[first : first + size].tolist(), first=int(lengths[:first].sum())))
        first += size
    return runs


def _flattened(groups: Sequence[Sequence[Sample]]) -> list[Sample]:
    return [sample for group in groups for sample in group]


def _trim(sample: Sample, image_id: int) -> Sample:
    """Drop the inputs from the last target on: they predict nothing. Labels become those of the next token."""
    labels = np.append(sample.labels[1:], IGNORE)
    last_predictor = int(np.flatnonzero(labels != IGNORE).max(initial=0))
    ids = sample.ids[: last_predictor + 1]
    image_count = int((ids == image_id).sum())
    return Sample(ids, labels[: len(ids)], sample.images[:image_count])


def _chunk_lengths(samples: Sequence[Sample], image_id: int) -> list[int]:
    """For each image, how many tokens see it: those from its <image> to the next one, or to the sample's end."""
    lengths = []
    for sample in samples:
        markers = np.flatnonzero(sample.ids == image_id)
        lengths += np.diff(markers, append=len(sample.ids)).tolist()
    return lengths


def _lay_out(groups: Sequence[Sequence[Sample]], image_id: int, padding: Literal["packed", "left", "right"]) -> Batch:
    samples = _flattened(groups)
    group_sizes = [len(group) for group in groups]
    lengths = np.array([len(sample.ids) for sample in samples])  # (B,)
    if padding == "packed":
        rows = 1
        width = int(lengths.sum())
        starts = lengths.cumsum() - lengths
    else:
        rows = len(samples)
        width = int(lengths.max())
        starts = np.arange(rows) * width
    if padding == "left":
        starts += width - lengths
    places = join([start + np.arange(length) for start, length in zip(starts, lengths)])  # (N,): of the real tokens

    def padded(values: Tensor) -> Tensor:
        return values.new_zeros(rows * width).index_copy(0, places, values).view(rows, width)

    # From its <image> on, a token sees that image and no other; before the first, none.
    sees_image = join([np.cumsum(sample.ids == image_id) for sample in samples]) > 0  # (N,)
    labels = join([sample.labels for sample in samples])  # (N,)
    is_scored = labels != IGNORE
    stream_of_sample = np.arange(len(groups)).repeat(group_sizes)
    stream_of_token = torch.from_numpy(stream_of_sample.repeat(lengths))
    pixels, cached = features.stacked([image for sample in samples for image in sample.images])
    chunk_lengths = _chunk_lengths(samples, image_id)
    images_by_stream = [sum(len(sample.images) for sample in group) for group in groups]
    return Batch(
        ids=padded(join([sample.ids for sample in samples])),
        positions=padded(join([np.arange(length) for length in lengths])),
        mask=padded(torch.ones(len(places), dtype=torch.bool)),
        sequences=runs_by_stream(lengths, group_sizes) if padding == "packed" else [],
        images=pixels,
        image_counts=torch.tensor([len(sample.images) for sample in samples]),
        viewers=places[sees_image],
        chunks=Runs.of(chunk_lengths),
        predictors=places[is_scored],
        targets=labels[is_scored],
        streams=stream_of_token[is_scored] == torch.arange(len(groups))[:, None],
        chunks_by_stream=runs_by_stream(np.array(chunk_lengths, np.int64), images_by_stream),
        cached=cached,
    )
