"""The grounded model's batches. Row r is packed from a fixed run of sample positions, so the order needs no state.

Shapes: N tokens in all, I images, R regions, Q queries, K boxes of a query, M targets.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import boxes as box_forms
from ..batching import crops
from ..batching.order import Tally, generator
from ..batching.packing import Runs, join
from ..errors import Rejected, UserError
from ..flamingo import looks
from ..flamingo.batches import runs_by_stream
from ..flamingo.samples import IGNORE, text_member
from ..flamingo.streams import ModelInput, Stream
from ..formats import files, images
from ..run.fields import AnyConfig
from . import absent
from .evals import expression_forms
from .phrases import expression_texts
from .samples import PREVISUAL, VISUAL, Marked, Query, Relation, Style, Writer, named_boxes

AROUND_PATCHES = 3  # the start of the text, <image> and <endofimage>
USUAL_CAPTION = 24  # tokens, for the default of --samples_per_row
OBJECTS_SHARE = 0.5  # of the samples that have "objects" besides a caption: they name one of those instead
BAD_VALUES = (TypeError, ValueError, AttributeError, RecursionError)  # what a record's JSON can cause
NEIGHBOURS = 4  # records whose names a sample borrows for --absent_phrases
TRIAL_TOKENS = 512  # of each stream, on which a precision is tried


class Regions(NamedTuple):
    image_of: Tensor  # (R,)
    boxes: Tensor  # (R, 4)


class Queries(NamedTuple):
    places: Tensor  # (Q,): indices into ids.flatten()
    image_of: Tensor  # (Q,)
    targets: Tensor  # (Q, K, 4); zeros as padding


class Rows(NamedTuple):
    ids: Tensor  # (1, N) if packed, else padded rows
    positions: Tensor  # like ids
    earliest: Tensor | None  # (N,): the first position that each token attends to, if any is not 0
    sequences: list[Runs]  # if packed, the rows of each stream
    images: Tensor  # (I, 3, size, size), uint8
    slots: Tensor  # where the images' patches go, and then the regions' vectors, as indices into ids.flatten()
    regions: Regions
    queries: list[Queries]  # the visual ones, and the previsual ones
    related: Regions  # each relation's subject and then its object
    relations: Tensor  # the relations' classes
    predictors: Tensor  # (M,): the tokens that predict a target, as indices into ids.flatten()
    targets: Tensor  # (M,)
    streams: Tensor  # (streams, M), one-hot: the stream that each target is from
    shares: Tensor  # (M,): one over the number of targets in its row
    tokens: Tensor  # (streams,): how many each has
    names: tuple[str, ...] = ()  # of the streams


def _integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64)


def _regions(image_of: Sequence[int], boxes: Sequence[np.ndarray]) -> Regions:
    corners = np.array(boxes, np.float32).reshape(-1, 4)
    return Regions(_integers(image_of), torch.from_numpy(corners))


def _related(relations: Sequence[Relation]) -> Regions:
    image_of = []
    boxes = []
    for relation in relations:
        image_of += [relation.image, relation.image]
        boxes += [relation.subject_box, relation.object_box]
    return _regions(image_of, boxes)


def _queries(queries: Sequence[Query], kind: int) -> Queries:
    asked = [query for query in queries if query.kind == kind]
    most_boxes = max([1, *(len(query.boxes) for query in asked)])
    targets = np.zeros((len(asked), most_boxes, 4), np.float32)
    for number, query in enumerate(asked):
        targets[number, : len(query.boxes)] = query.boxes
    places = _integers([query.place for query in asked])
    image_of = _integers([query.image for query in asked])
    return Queries(places, image_of, torch.from_numpy(targets))


def lay_out(
    streams: Sequence[Sequence[Marked]],
    size: int,
    patches: int,
    region_slots: int,
    packed: bool,
    names: Sequence[str] = ("laion", "pile"),
) -> Rows:
    """One batch from the rows of all streams. `names` are the streams' names, in order."""
    rows = [row for group in streams for row in group]
    group_sizes = [len(group) for group in streams]
    if not rows:  # every rank must run the model, so it gets one token that has no target
        rows = [Marked(ids=[0], labels=[IGNORE], earliest=[0])]
        group_sizes = [1]
    lengths = np.array([len(row.ids) for row in rows])
    widths = lengths if packed else np.full_like(lengths, lengths.max())  # with their padding
    shape = (1, -1) if packed else (len(rows), -1)

    whole = Marked()  # all rows, end to end
    predictors = []
    targets = []
    for row, width in zip(rows, widths):
        next_labels = np.array(row.labels[1:], np.int64)
        scored = np.flatnonzero(next_labels != IGNORE)
        predictors.append(len(whole.ids) + scored)
        targets.append(next_labels[scored])
        whole.extend(row)
        whole.add([0] * (width - len(row.ids)))

    target_counts = _integers([len(row_targets) for row_targets in targets])
    stream_of_row = torch.arange(len(group_sizes)).repeat_interleave(_integers(group_sizes))
    stream_of_target = stream_of_row.repeat_interleave(target_counts)  # (M,)
    patch_slots = [image.place + np.arange(patches) for image in whole.images]
    box_slots = [region.place + np.arange(region_slots) for region in whole.regions]
    pixels = [image.pixels for image in whole.images]
    if not pixels:  # every rank must run the tower
        pixels = [np.zeros((3, size, size), np.uint8)]
    return Rows(
        ids=torch.tensor(whole.ids).view(shape),
        positions=join([np.arange(width) for width in widths]).view(shape),
        earliest=join([np.array(row.earliest) for row in rows]) if any(whole.earliest) else None,
        sequences=runs_by_stream(lengths, group_sizes) if packed else [],
        images=torch.from_numpy(np.stack(pixels)),
        slots=join(patch_slots + box_slots),
        regions=_regions([region.image for region in whole.regions], [region.box for region in whole.regions]),
        queries=[_queries(whole.queries, VISUAL), _queries(whole.queries, PREVISUAL)],
        related=_related(whole.relations),
        relations=_integers([relation.label for relation in whole.relations]),
        predictors=join(predictors),
        targets=join(targets),
        streams=stream_of_target == torch.arange(len(streams))[:, None],
        shares=1 / target_counts.repeat_interleave(target_counts),
        tokens=torch.tensor([_token_count(group) for group in streams], dtype=torch.float32),
        names=tuple(names[: len(streams)]),
    )


def _token_count(rows: Sequence[Marked]) -> int:
    return sum(len(row.ids) for row in rows)


def squash(image: Image.Image, size: int) -> np.ndarray:
    """(3, size, size). The whole image, so that boxes need not move."""
    return crops.resize(image, size).transpose(2, 0, 1)


@dataclass
class RowBuilder:
    """What the loader's workers run: the numbers of the rows in each stream in, a batch out."""

    streams: list[Stream]
    writer: Writer
    size: int  # of an image's side
    packed: bool
    per_row: dict[str, int]  # sample positions in a row, by stream
    instruct: bool  # the stream with images holds conversations, not captions
    relation_classes: int  # 0 to ignore relations
    training: bool
    absent_share: float = 0.0  # of the training samples: they ask for their own names and for their neighbours'
    neighbours: Callable[[], list[dict[str, bytes]]] | None = None  # reads records near the one at hand

    def sample(self, stream: str, members: dict[str, bytes], rng: np.random.RandomState | None) -> Marked:
        """From a shard's record to a sample. `rng` is None for a held-out one."""
        if stream == "pile":
            return self.writer.document(text_member(members, "txt"))
        if "boxes.pyd" in members and "json" not in members:
            raise Rejected("missing_member", "pickled boxes are never read here; see `python -m data.convert_grounded`")
        pixels = None
        if not self.instruct or any(extension in members for extension in images.EXTENSIONS):
            pixels = squash(images.decode(images.among(members), self.size), self.size)
        if rng is None:  # its phrases are to take the same forms every time
            rng = generator(sum(map(len, members.values())))
        try:
            if self.instruct:
                return self.writer.conversation(json.loads(text_member(members, "json")), pixels, rng.rand)
            stated = self._caption_json(members)
            if self.neighbours and rng.rand() < self.absent_share and (asked := self._roll_call(members, rng)):
                return self.writer.roll_call(asked, pixels)
            if stated.get("objects") and ("txt" not in members or rng.rand() < OBJECTS_SHARE):
                forms = [
                    form for name, corners in stated["objects"].items() for form in expression_texts(name, corners)
                ]
                text, phrase = forms[rng.randint(len(forms))]
                return self.writer.caption(text, {"phrases": [phrase]}, pixels, rng.rand)
            return self.writer.caption(text_member(members, "txt"), stated, pixels, rng.rand)
        except (KeyError, IndexError) as error:
            raise Rejected("bad_json", f"no field or phrase {error}") from None
        except BAD_VALUES as error:
            raise Rejected("bad_json", str(error)) from None

    def _caption_json(self, members: dict[str, bytes]) -> dict[str, Any]:
        stated = json.loads(text_member(members, "json")) if "json" in members else {}
        if not self.relation_classes:
            stated["relations"] = []
        for *_, label in stated.get("relations", []):
            if not 0 <= label < self.relation_classes:
                raise ValueError(f"a relation's class is not below --relation_classes {self.relation_classes}")
        return stated

    def _named_in(self, members: dict[str, bytes]) -> tuple[str, dict[str, np.ndarray]]:
        """A record's caption, and the boxes of all that it names."""
        caption = text_member(members, "txt") if "txt" in members else ""
        return caption, named_boxes(caption, self._caption_json(members))

    def _roll_call(self, members: dict[str, bytes], rng: np.random.RandomState) -> list[tuple[str, np.ndarray]]:
        """The record's own names with their boxes, and as many absent ones, shuffled. Nothing if it has no name."""
        assert self.neighbours
        caption, own = self._named_in(members)
        borrowed: list[str] = []
        for neighbour in self.neighbours():
            with contextlib.suppress(Rejected, LookupError, *BAD_VALUES):  # it is counted when its own turn comes
                borrowed += self._named_in(neighbour)[1]
        unspoken = [name for name in borrowed if name.casefold() not in caption.casefold()]
        missing = absent.most_alike_first(absent.not_among(unspoken, own), own)[: len(own)]
        asked = [*own.items(), *((name, np.zeros((0, 4), np.float32)) for name in missing)]
        rng.shuffle(asked)  # type: ignore[arg-type]
        return [(expression_forms(name)[0], found) for name, found in asked]

    def _drawn(self, stream: Stream, positions: range, tally: Tally) -> Iterator[Marked]:
        """One at a time, so that nothing is read once the row is full."""
        for position in positions:
            reader = self
            if self.absent_share:
                reader = replace(self, neighbours=functools.partial(stream.records_near, position, NEIGHBOURS))
            yield from stream.training_samples(reader, [position], tally)

    def _training_rows(self, stream: Stream, numbers: range, tally: Tally) -> list[Marked]:
        count = self.per_row[stream.name]
        rows = []
        with files.reading_ahead(stream.ranges(range(numbers.start * count, numbers.stop * count))):
            for number in numbers:
                samples = self._drawn(stream, range(number * count, (number + 1) * count), tally)
                row, kept = self.writer.pack(samples, is_text=stream.name == "pile")
                tally.counts["filtered_no_room"] += count - kept
                rows.append(row)
        return rows

    def _held_out_rows(self, stream: Stream, numbers: range, tally: Tally) -> list[Marked]:
        """A row for each sample, so that none is dropped."""
        rows = []
        with files.reading_ahead(stream.ranges(numbers)):
            for sample in stream.held_out_samples(self, numbers, tally):
                row, _ = self.writer.pack([sample], is_text=stream.name == "pile")
                rows.append(row)
        return rows

    def __call__(self, numbers: Sequence[range]) -> tuple[Rows, Tally]:
        read_rows = self._training_rows if self.training else self._held_out_rows
        tally = Tally()
        groups = []
        for stream, mine in zip(self.streams, numbers):
            rows = read_rows(stream, mine, tally)
            tally.counts["cut_rows"] += len([row for row in rows if row.cut])
            groups.append(rows)
        names = [stream.name for stream in self.streams]
        batch = lay_out(groups, self.size, self.writer.patches, self.writer.style.region_slots, self.packed, names)
        return batch, tally

    def _readable(self, ids: list[int]) -> str:
        """Without the marks. A roll call's names get commas, and the absent ones a "no"."""
        marks = self.writer.marks
        starts = [place for place, token in enumerate(ids) if token == marks.object]
        names = [ids[start:end] for start, end in zip(starts, [*starts[1:], len(ids)])]
        if not self.absent_share or starts[:1] != [0] or not all(name[-1] == marks.end for name in names):
            return marks.decode(ids)
        is_absent = [name[-2:] == [marks.visual, marks.end] for name in names]
        return ", ".join("no " * no + marks.decode(name) for no, name in zip(is_absent, names))

    def shown(self, rows: Rows) -> looks.Look:
        marks = self.writer.marks
        opening = marks.tokenizer.decode([marks.image])
        slots = marks.tokenizer.decode([marks.slot]) * self.writer.patches
        example = looks.marked(marks, *looks.first_row(rows))
        example = example.replace(opening + slots, f"{opening}({self.writer.patches} patches)")

        flat = rows.ids.flatten().tolist()
        texts = []
        for start in (place + 1 for place, token in enumerate(flat) if token == marks.end_image):
            words = itertools.takewhile(lambda token: token != marks.eos, flat[start:])
            texts.append(self._readable(list(words)))
        boxes: list[list[list[float]]] = [[] for _ in rows.images]
        for queries in rows.queries:
            for image, targets in zip(queries.image_of.tolist(), queries.targets.tolist()):
                boxes[image] += [box_forms.from_corners(box, self.size, self.size) for box in targets if any(box)]
        return looks.Look(example, texts, boxes)

    def first_rows(self) -> Rows:
        rows, _ = self([range(max(1, TRIAL_TOKENS // self.writer.limit)) for _ in self.streams])
        return rows


def captions_per_row(cfg: AnyConfig, patches: int) -> int:
    """The sample positions from which a training row is packed."""
    if cfg.single:
        return 1
    return cfg.samples_per_row or max(1, (cfg.max_length - 1) // (patches + AROUND_PATCHES + USUAL_CAPTION))


def row_builder(
    cfg: AnyConfig, streams: list[Stream], model: ModelInput, style: Style, patches: int, training: bool
) -> RowBuilder:
    """`patches` is the number that an image has."""
    opening = patches + AROUND_PATCHES
    if not opening + 1 < cfg.max_length <= model.context:
        raise UserError(f"--max_length must be above {opening + 1}, for an image, and at most the LM's {model.context}")
    limit = cfg.max_length - 1  # an end of text follows
    per_row = {"laion": 1, "pile": 1}
    names = [stream.name for stream in streams]
    if training and "laion" in names:
        per_row["laion"] = captions_per_row(cfg, patches)
    if training and "pile" in names:
        per_row["pile"] = cfg.texts_per_row
    for stream in streams:
        if stream.name not in per_row:
            raise UserError(
                f"--{stream.flag}: the grounded model reads only laion and pile. In data/grounded/batches.py, "
                f"give {stream.name!r} a case in RowBuilder.sample and an entry in per_row"
            )
    writer = Writer(model.vocabulary, style, patches, limit)
    relation_classes = cfg.relation_classes if cfg.relation else 0
    has_questions = streams[0].has_questions if streams else None
    instruct = cfg.instruct if has_questions is None else has_questions
    if instruct and cfg.absent_phrases and training:
        raise UserError("--absent_phrases needs captions or objects with boxes, and the data has conversations")
    reading = (per_row, instruct, relation_classes, training, cfg.absent_phrases)
    return RowBuilder(streams, writer, model.image_size, model.packed, *reading)
