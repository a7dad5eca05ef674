"""The grounded model's streams and batches. Row r is packed from a fixed run of sample positions, so it needs no state.

N tokens in all, I images, P patches, R regions, Q queries, K boxes of a query, M targets.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batching import crops
from ..batching.order import Tally, generator
from ..batching.packing import Runs, join
from ..errors import Rejected
from ..flamingo.samples import IGNORE
from ..flamingo.streams import Stream, text_member
from ..formats import files, images
from .samples import PREVISUAL, VISUAL, Marked, Writer


class Regions(NamedTuple):
    image_of: Tensor  # (R,)
    boxes: Tensor  # (R, 4)


class Queries(NamedTuple):
    places: Tensor  # (Q,), in ids.flatten()
    image_of: Tensor  # (Q,)
    targets: Tensor  # (Q, K, 4); zeros as padding


class Rows(NamedTuple):
    ids: Tensor  # (1, N) if packed, else padded rows
    positions: Tensor  # like ids
    earliest: Tensor | None  # (N,): the first position that each token attends to, if any is not 0
    sequences: list[Runs]  # if packed, the rows of each stream
    images: Tensor  # (I, 3, size, size), uint8
    slots: Tensor  # where the images' patches go, and then the regions' vectors
    regions: Regions
    queries: list[Queries]  # the visual ones, and the previsual ones
    related: Regions  # subjects and objects in turn
    relations: Tensor  # their classes
    predictors: Tensor  # (M,)
    targets: Tensor  # (M,)
    streams: Tensor  # (streams, M) one-hot: whose target it is
    shares: Tensor  # (M,): one over the number of targets in its row
    tokens: Tensor  # (streams,)


def _regions(found: Sequence[tuple[int, np.ndarray]]) -> Regions:
    corners = np.array([box for _, box in found], np.float32).reshape(-1, 4)
    return Regions(join([np.array([image]) for image, _ in found]), torch.from_numpy(corners))


def lay_out(streams: Sequence[Sequence[Marked]], size: int, patches: int, region_slots: int, packed: bool) -> Rows:
    rows = [row for group in streams for row in group] or [Marked([0], [IGNORE], [0])]
    lengths = np.array([len(row.ids) for row in rows])
    starts = lengths.cumsum() - lengths if packed else np.arange(len(rows)) * lengths.max()
    shape = (1, int(lengths.sum())) if packed else (len(rows), int(lengths.max()))
    whole, predictors, targets = Marked(), [], []
    for start, row in zip(starts, rows):
        whole.add([0] * (start - len(whole.ids)))
        whole.extend(row)
        predictors.append(start + np.flatnonzero(np.array(row.labels[1:]) != IGNORE))
        targets.append(np.array(row.labels)[1 + predictors[-1] - start])
    whole.add([0] * (shape[0] * shape[1] - len(whole.ids)))
    queries = []
    for kind in (VISUAL, PREVISUAL):
        asked = [query for query in whole.queries if query[2] == kind]
        padded = np.zeros((len(asked), max((len(found) for *_, found in asked), default=1), 4), np.float32)
        for number, (*_, found) in enumerate(asked):
            padded[number, : len(found)] = found
        places, image_of = (join([np.array([query[i]]) for query in asked]) for i in range(2))
        queries.append(Queries(places, image_of, torch.from_numpy(padded)))
    bounds, counts = np.cumsum([0, *map(len, streams)]), list(map(len, targets))
    groups = [(a, b) for a, b in zip(bounds, bounds[1:]) if a < b] or [(0, 1)]
    stream_of = torch.from_numpy(np.arange(len(rows)).repeat(counts))
    blank = [np.zeros((3, size, size), np.uint8)]  # every rank must run the tower
    return Rows(
        ids=torch.tensor(whole.ids).view(shape),
        positions=join([np.arange(n if packed else shape[1]) for n in lengths]).view(shape),
        earliest=join([np.array(row.earliest) for row in rows]) if any(whole.earliest) else None,
        sequences=[Runs.of(lengths[a:b], int(starts[a])) for a, b in groups] if packed else [],
        images=torch.from_numpy(np.stack([pixels for _, pixels in whole.images] or blank)),
        slots=join(
            [p + np.arange(patches) for p, _ in whole.images] + [r[0] + np.arange(region_slots) for r in whole.regions]
        ),
        regions=_regions([region[1:] for region in whole.regions]),
        queries=queries,
        related=_regions([(image, box) for image, *pair, _ in whole.relations for box in pair]),  # type: ignore[misc]
        relations=join([np.array([relation[-1]]) for relation in whole.relations]),
        predictors=join(predictors),
        targets=join(targets),
        streams=(stream_of >= torch.tensor(bounds[:-1, None])) & (stream_of < torch.tensor(bounds[1:, None])),
        shares=1 / torch.tensor(counts).repeat_interleave(torch.tensor(counts)),
        tokens=torch.tensor([float(sum(len(row.ids) for row in group)) for group in streams]),
    )


def squash(image: Any, size: int) -> np.ndarray:
    """(3, size, size). The whole image, so that boxes need not move."""
    return crops.resize(image, size).transpose(2, 0, 1)


@dataclass
class RowBuilder:
    """What the loader's workers run: the numbers of the rows in each stream in, a batch out."""

    streams: list[Stream]
    writer: Writer
    size: int
    packed: bool
    per_row: dict[str, int]  # sample positions in a row, by stream
    instruct: bool
    relation_classes: int  # 0 to ignore relations
    training: bool

    def sample(self, stream: str, members: dict[str, bytes], rng: np.random.RandomState | None) -> Marked:
        if stream == "pile":
            return self.writer.document(text_member(members, "txt"))
        if "boxes.pyd" in members and "json" not in members:
            raise Rejected("missing_member", "pickled boxes are never read here; see `python -m data.convert_grounded`")
        has_image = not self.instruct or any(extension in members for extension in images.EXTENSIONS)
        pixels = squash(images.decode(images.among(members), self.size), self.size) if has_image else None
        rng = rng or generator(sum(map(len, members.values())))  # held out: the same forms every time
        try:
            stated = json.loads(text_member(members, "json")) if self.instruct or "json" in members else {}
            if self.instruct:
                return self.writer.conversation(stated, pixels, rng.rand)
            stated["relations"] = stated.get("relations", []) if self.relation_classes else []
            if any(not 0 <= label < self.relation_classes for *_, label in stated["relations"]):
                raise ValueError(f"a relation's class is not below --relation_classes {self.relation_classes}")
            return self.writer.caption(text_member(members, "txt"), stated, pixels, rng.rand)
        except (KeyError, IndexError) as error:
            raise Rejected("bad_json", f"no field or phrase {error}") from None
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise Rejected("bad_json", str(error)) from None

    def _training_row(self, stream: Stream, number: int, tally: Tally) -> Marked:
        count = self.per_row[stream.name]
        samples = (stream.training_samples(self, [number * count + i], tally)[0] for i in range(count))
        row, kept = self.writer.pack(samples, stream.name == "pile")
        tally.counts["filtered_no_room"] += count - kept
        return row

    def __call__(self, numbers: Sequence[range]) -> tuple[Rows, Tally]:
        """Held-out samples get a row each, so that none is dropped."""
        tally, streams = Tally(), []
        for stream, mine in zip(self.streams, numbers):
            count = self.per_row[stream.name] if self.training else 1
            with files.reading_ahead(stream.ranges(range(mine.start * count, mine.stop * count))):
                if self.training:
                    streams.append([self._training_row(stream, number, tally) for number in mine])
                else:
                    samples = stream.held_out_samples(self, mine, tally)
                    streams.append([self.writer.pack([sample], stream.name == "pile")[0] for sample in samples])
        tally.counts["cut_rows"] += sum(row.cut for group in streams for row in group)
        return lay_out(streams, self.size, self.writer.patches, self.writer.style.region_slots, self.packed), tally
