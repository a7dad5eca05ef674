"""Which of a user's own files become which stream of Flamingo: those with questions `chat`, and the others `laion`."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import NamedTuple

from ..batching import sources
from ..batching.sources import Source
from ..console import say
from ..errors import UserError
from ..formats.reader import Reader
from ..formats.records import Record
from ..formats.shards import Members
from ..run.fields import AnyConfig
from . import chats, own, questions
from .streams import Stream, frequency, seed_of

WANTED = own.WANTED._replace(imageless=("chat", "answer"))
WANTED_CHATS = WANTED._replace(optional=chats.SPOKEN.roles, any_of=("answer", "chat"))
CONTENT = {own.STREAM: "the images with captions", chats.STREAM: "the conversations"}  # by stream


class Conversations(own.Records):
    stream = chats.STREAM

    def members(self, record: Record) -> Members:
        return chats.members_of(record)


class Part(NamedTuple):
    """The records that one flag brings, to train on or to hold out."""

    flag: str
    records: own.Records

    @classmethod
    def of(cls, flag: str, source: Source) -> Part:
        return cls(flag, Conversations(source) if own.has_questions(source) else own.Records(source))


def open_files(cfg: AnyConfig, on_rank_0: sources.OnRank0, training: bool) -> own.OwnFiles:
    """In training it also fills in --max_new_tokens, so that the run can say texts as long as those that it learns."""
    train: list[Part] = []
    held_out: list[Part] = []
    for train_flag, val_flag in [("train_data", "val_data"), ("chat_data", "val_chat_data")]:
        data = _read(cfg, train_flag, val_flag, on_rank_0, training)
        if data.train and training:
            train.append(Part.of(train_flag, data.train))
        if data.val:
            held_out.append(Part.of(val_flag if getattr(cfg, val_flag) else train_flag, data.val))
    held_out = [part for part in held_out if not _gives_way(part, held_out, cfg)]
    _require_one_each(train, cfg, prefix="")
    _require_one_each(held_out, cfg, prefix="val_")

    learns_chats = any(part.records.has_questions for part in train) or (training and _has_chat_shards(cfg))
    if learns_chats:
        cfg.chat_template = cfg.chat_template or "auto"
    if cfg.max_new_tokens is None and (train or learns_chats):
        cfg.max_new_tokens = own.LONGEST_ANSWER if learns_chats else cfg.laion_max_tokens

    streams: list[Stream] = [
        own.OwnStream(flag, records, seed_of(records.stream, cfg.seed), cfg.dataset_resampled)
        for flag, records in train
    ]
    in_order: list[Stream] = [own.OwnStream(flag, records, seed=0, resample=False) for flag, records in held_out]
    return own.OwnFiles(streams, in_order, _exams(held_out, cfg))


def _has_chat_shards(cfg: AnyConfig) -> bool:
    return bool(cfg.chat_shards and frequency(cfg, chats.STREAM))


def _read(cfg: AnyConfig, train_flag: str, val_flag: str, on_rank_0: sources.OnRank0, training: bool) -> sources.Data:
    """The records of two flags, of which it says what was read."""
    is_replaced = cfg.val_laion_shards and not cfg.chat_template  # so its held-out part is not needed
    if not getattr(cfg, val_flag) and not (getattr(cfg, train_flag) and (training or not is_replaced)):
        return sources.Data(None, None, [])
    if train_flag == "train_data" and cfg.train_data and cfg.chat_data:  # these columns are the other table's
        cfg = copy.copy(cfg)
        cfg.question_column = cfg.answer_column = ""
    wanted = WANTED if train_flag == "train_data" else WANTED_CHATS
    paths = getattr(cfg, train_flag), getattr(cfg, val_flag)
    data = sources.open_data(cfg, wanted, on_rank_0, training, *paths, flags=(train_flag, val_flag))
    say(data.summary())
    return data


def _gives_way(part: Part, held_out: list[Part], cfg: AnyConfig) -> bool:
    """The training data's own held-out part is not evaluated if a flag names other data for its stream."""
    stream = part.records.stream
    named = [other.flag for other in held_out if other.records.stream == stream and other.flag.startswith("val_")]
    if getattr(cfg, f"val_{stream}_shards"):
        named.append(f"val_{stream}_shards")
    if part.flag.startswith("val_") or not named:
        return False
    say(f"note: --{named[0]} is evaluated in place of the held-out records of --{part.flag}")
    return True


def _require_one_each(parts: list[Part], cfg: AnyConfig, prefix: str) -> None:
    for stream, content in CONTENT.items():
        flags = [part.flag for part in parts if part.records.stream == stream]
        if getattr(cfg, f"{prefix}{stream}_shards"):
            flags.append(f"{prefix}{stream}_shards")
        if len(flags) > 1:
            raise UserError(f"--{flags[0]} and --{flags[1]} both name {content}; give one of them")


def _exams(held_out: list[Part], cfg: AnyConfig) -> list[own.Exam]:
    """--eval_captions takes the place of the exam whose scores have the same keys."""
    exams = []
    for _, records in held_out:
        if not cfg.eval_captions:
            exams += own.caption_exams(records.source, cfg.eval_samples)
        if records.has_questions:
            exams += questions.exams_of(records.source, cfg.eval_samples)
    return [exam for exam in exams if exam.entries]


def stream_of(path: str) -> str:
    """For --dry_run, which needs no data: the stream that the first record suggests, if there is one."""
    with suppress(UserError):
        first = next(Reader(WANTED, for_inputs=True).read(path), None)
        if first and chats.is_spoken(first):
            return chats.STREAM
    return own.STREAM
