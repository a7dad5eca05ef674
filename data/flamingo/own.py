"""A user's own files, read in place, as a stream and as an exam: what both architectures need for that.

A record is an image with a caption, with a question and its answer, or with a conversation. It is handed to the
stream's reader as if a shard had held it. The turns here are the grounded model's; Flamingo's are in chats.py.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from ..batching import sources
from ..batching.order import Order, subset
from ..batching.sources import Source
from ..console import say
from ..errors import Rejected, UserError
from ..formats import conversations, files, text
from ..formats.annotations import as_text
from ..formats.layouts import Item
from ..formats.records import ANSWER, CAPTION, CHAT, IMAGE, QUESTION, Record, Wanted
from ..formats.shards import Members
from ..run import pictures
from ..run.fields import AnyConfig
from .chats import answers_of, parsed
from .evals import PICTURED, RESULT_KEYS, Task
from .streams import Stream, seed_of

STREAM = "laion"  # whose flags and log keys these files have
LONGEST_ANSWER = 64  # tokens, for a run that is trained on questions
WANTED = Wanted(
    {"image": IMAGE},
    {"caption": CAPTION, "question": QUESTION, "answer": ANSWER, "chat": CHAT},
    any_of=("caption", "answer", "chat"),
)

Turn = dict[str, str]  # "from" human or gpt, and a "value"

# ---------------------------------------------------------------------------------------------------------------------
# Records


def turns_of(record: Record) -> list[Turn]:
    """Its conversation, or its question with the commonest answer if it has any; for a caption, nothing."""
    try:
        if "chat" in record.values:
            row = {"conversations": parsed(record.values["chat"]), "system": record.row.get("system")}
            return conversations.read(row, record.where).turns
        if "question" not in record.values:
            return []
        question = {"from": "human", "value": as_text(record.values["question"], record.where).strip()}
        commonest = Counter(answers_of(record)).most_common(1)
        return [question, *({"from": "gpt", "value": answer} for answer, _ in commonest)]
    except UserError as error:
        raise Rejected("bad_json", str(error)) from None


def asked_in(turns: Sequence[Turn]) -> Sequence[Turn]:
    """A conversation up to its last question, which is the one to answer."""
    last = max((number for number, turn in enumerate(turns) if turn["from"] == "human"), default=-1)
    return turns[: last + 1]


def only_image(record: Record) -> bytes:
    if len(record.images) > 1:
        raise Rejected("bad_json", f"{record.where} has {len(record.images)} images; give each a row")
    return record.encoded()


def members_of(record: Record) -> Members:
    """The files that a shard would have for it. An image's extension does not matter."""
    turns = turns_of(record)
    if any(turn["from"] == "gpt" for turn in turns):
        return {"jpg": only_image(record), "json": json.dumps({"conversations": turns}).encode()}
    if not record.caption:
        raise Rejected("bad_json", f"{record.where} has no caption, nor a question with its answer")
    return {"jpg": only_image(record), "txt": record.caption.encode(errors="replace")}


def has_questions(source: Source) -> bool:
    return "chat" in source.columns or {"question", "answer"} <= source.columns.keys()


class Records:
    """A source, with the methods of Shards that a Stream uses."""

    stream = STREAM

    def __init__(self, source: Source) -> None:
        self.source = source
        self.counts = source.counts
        self.has_questions = has_questions(source)

    def members(self, record: Record) -> Members:
        return members_of(record)

    def read(self, _: int, number: int) -> tuple[str, Members]:
        record = self.source[number]
        return record.where, self.members(record)

    def ranges(self, places: Iterable[tuple[int, int]]) -> list[files.Range]:
        return self.source.ranges(places)

    def fingerprint(self) -> str:
        return self.source.fingerprint()


class OwnStream(Stream):
    def __init__(self, flag: str, records: Records, seed: int, resample: bool) -> None:
        self.name = records.stream
        self.flag = flag
        self.shards = records  # type: ignore[assignment]
        self.order = Order(records.counts, seed, resample)
        self.has_questions = records.has_questions


# ---------------------------------------------------------------------------------------------------------------------
# Exams


class Entry(NamedTuple):
    number: int  # of its record
    truth: Any  # the right captions or answers, or a box
    values: dict[str, Any]  # what is asked: the record's values, as an input would have them


@dataclass
class Exam:
    """Held-out records that are answered as --mode predict answers its inputs, and then scored."""

    name: str  # such as "caption", which begins the keys of its scores
    source: Source
    entries: Sequence[Entry]

    def record(self, entry: Entry) -> Record:
        return self.source[entry.number]._replace(values=entry.values)

    def batch(
        self, read: Callable[[Record], Any], collate: Callable[[list[Any]], Any], numbers: Sequence[int]
    ) -> tuple[dict[int, str], Any]:
        """For the loader's workers: what is wrong with each of some entries, if anything, and a batch of the rest."""
        problems = dict.fromkeys(numbers, "")
        samples = []
        for number in numbers:
            try:
                samples.append(read(self.record(self.entries[number])))
            except Rejected as rejected:
                problems[number] = str(rejected)
        return problems, collate(samples) if samples else None

    def score(self, entries: Sequence[Entry], rows: Sequence[dict[str, Any]]) -> dict[str, float]:
        items = [Item(entry.number, "", entry.truth) for entry in entries]
        return Task(self.name, "", items, [], [], 0).score([row["prediction"] for row in rows])

    def pictured(self, record: Record, row: dict[str, Any]) -> tuple[Image.Image, str]:
        questions = [turn["value"] for turn in asked_in(turns_of(record))]
        return record.image(), " ".join([*questions[-1:], row["prediction"]])

    def save(self, entries: Sequence[Entry], rows: Sequence[dict[str, Any]], folder: str) -> None:
        """All answers, under the official scorers' keys and beside the right ones; and a picture of the first few."""
        id_key, answer_key = RESULT_KEYS.get(self.name, ("image_id", "phrase"))
        results = []
        for entry, row in zip(entries, rows):
            record = self.source[entry.number]
            further = {key: value for key, value in row.items() if key != "prediction"}
            named = {id_key: record.row.get(id_key, record.where), answer_key: row["prediction"]}
            results.append({**named, **further, "references": entry.truth})
        text.write_json(files.join(folder, f"{self.name}.json"), results)
        cells = [self.pictured(self.record(entry), row) for entry, row in zip(entries[:PICTURED], rows)]
        files.write_bytes(files.join(folder, f"{self.name}.png"), pictures.sheet(cells))


def entries_in(source: Source, limit: int, find: Callable[[int, Record], list[Entry]]) -> list[Entry]:
    """What `find` makes of the records, in a fixed random order; at most `limit`, unless that is 0."""
    entries: list[Entry] = []
    for number in subset(len(source), 0):
        if limit and len(entries) >= limit:
            break
        try:
            entries += find(number, source[number])
        except Rejected:  # the held-out loss names and counts it
            continue
    return entries[: limit or None]


def _to_caption(number: int, record: Record) -> list[Entry]:
    return [Entry(number, record.captions, {})] if record.captions else []


def _to_answer(number: int, record: Record) -> list[Entry]:
    turns = turns_of(record)
    asked = asked_in(turns)
    truth = [turn["value"] for turn in turns[len(asked) :]] if "chat" in record.values else answers_of(record)
    return [Entry(number, truth, {"chat": asked})] if asked and truth else []


def caption_exams(source: Source, limit: int) -> list[Exam]:
    """Each image is captioned once, if the records have captions."""
    if source.columns and "caption" not in source.columns:  # a published layout names no columns
        return []
    images = source.by_image()
    return [Exam("caption", images, entries_in(images, limit, _to_caption))]


def text_exams(source: Source, limit: int) -> list[Exam]:
    """Of a conversation, the last question is asked."""
    exams = caption_exams(source, limit)
    if has_questions(source):
        exams.append(Exam("vqa", source, entries_in(source, limit, _to_answer)))
    return exams


# ---------------------------------------------------------------------------------------------------------------------
# Opening


class OwnFiles(NamedTuple):
    """Each list is empty if no flag asks for it."""

    streams: list[Stream]
    held_out: list[Stream]
    exams: list[Exam]


def open_data(cfg: AnyConfig, wanted: Wanted, on_rank_0: sources.OnRank0, training: bool) -> sources.Data:
    """The records, of which it says what was read."""
    if not cfg.val_data and not (cfg.train_data and (training or not cfg.val_laion_shards)):
        return sources.Data(None, None, [])
    data = sources.open_data(cfg, wanted, on_rank_0, training)
    say(data.summary())
    if data.val and cfg.val_laion_shards:
        say("note: --val_laion_shards is evaluated in place of those held-out records")
    return data._replace(train=data.train if training else None, val=None if cfg.val_laion_shards else data.val)


def assembled(cfg: AnyConfig, train: Records | None, val: Records | None, exams: Iterable[Exam]) -> OwnFiles:
    """A benchmark that a flag names takes the place of the exam whose scores have the same keys."""
    benchmarks = {"caption": cfg.eval_captions, "vqa": cfg.eval_vqa, "refcoco": cfg.eval_refcoco}
    streams: list[Stream] = []
    held_out: list[Stream] = []
    if train:
        streams.append(OwnStream("train_data", train, seed_of(STREAM, cfg.seed), cfg.dataset_resampled))
    if val:
        held_out.append(OwnStream("val_data" if cfg.val_data else "train_data", val, seed=0, resample=False))
    return OwnFiles(streams, held_out, [exam for exam in exams if exam.entries and not benchmarks.get(exam.name)])
