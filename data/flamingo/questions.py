"""Held-out conversations as an exam: each question follows the true turns before it, with its images or others'."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from PIL import Image

from .. import scores
from ..batching.sources import Source
from ..formats import conversations, files, text
from ..formats.records import Record
from ..run import pictures
from . import chats
from .evals import PICTURED
from .own import Entry, Exam, entries_in


def is_exact(answer: str, truths: Sequence[str]) -> bool:
    """Apart from case, punctuation, articles and the spelling of small numbers."""
    return any(scores.vqa_accuracy(answer, [truth]) for truth in truths)


@dataclass
class ChatExam(Exam):
    donors: Mapping[int, int] = field(default_factory=dict)  # by record: the one whose images it is shown instead

    def record(self, entry: Entry) -> Record:
        record = super().record(entry)
        if entry.number not in self.donors:
            return record
        others = self.source[self.donors[entry.number]].images
        return record._replace(images=[others[number % len(others)] for number in range(len(record.images))])

    def score(self, entries: Sequence[Entry], rows: Sequence[dict[str, Any]]) -> dict[str, float]:
        answers = [row["prediction"] for row in rows]
        truths = [entry.truth for entry in entries]
        exact = 100 * fmean(map(is_exact, answers, truths))
        if self.donors:
            return {"chat_exact_shuffled_images": exact}
        return {"vqa_accuracy": 100 * fmean(map(scores.vqa_accuracy, answers, truths)), "chat_exact": exact}

    def save(self, entries: Sequence[Entry], rows: Sequence[dict[str, Any]], folder: str) -> None:
        results = []
        cells: list[tuple[Image.Image, str]] = []
        for entry, row in zip(entries, rows):
            record = self.record(entry)
            asked = entry.values["turns"]
            question = asked[-1].text.replace(conversations.PLACEHOLDER, " ").strip()
            name = record.row.get("question_id", record.where)
            answer = row["prediction"]
            results.append({"question_id": name, "question": question, "answer": answer, "references": entry.truth})
            if len(cells) < PICTURED and not self.donors and any(conversations.IMAGE in turn.parts for turn in asked):
                cells.append((record.image(), f"{question} {answer}"))
        text.write_json(files.join(folder, f"{self.name}.json"), results)
        if cells:
            files.write_bytes(files.join(folder, f"{self.name}.png"), pictures.sheet(cells))


def _questions_in(number: int, record: Record) -> list[Entry]:
    chat = chats.turns_of(record)
    entries = []
    for place, (question, answer) in enumerate(zip(chat, chat[1:]), 1):
        if (question.role, answer.role) == ("user", "assistant") and answer.text.strip():
            truth = [answer.text.strip()] if "chat" in record.values else chats.answers_of(record)
            entries.append(Entry(number, truth, {"turns": chat[:place]}))
    return entries


def _donors(source: Source, numbers: Sequence[int]) -> dict[int, int]:
    """For each of these records that has images, one of the next picture in their order."""
    by_picture: dict[int, list[int]] = {}
    for number in numbers:
        record = source.index.record(source.numbers.item(number), with_bytes=False)
        if record.images:
            by_picture.setdefault(record.group, []).append(number)
    groups = list(by_picture.values())
    if len(groups) < 2:
        return {}
    return {number: others[0] for group, others in zip(groups, groups[1:] + groups[:1]) for number in group}


def exams_of(source: Source, limit: int) -> list[Exam]:
    """On at most `limit` conversations, unless that is 0. With fewer than two pictures, none can be shuffled."""

    def whole(number: int, record: Record) -> list[Entry]:
        questions = _questions_in(number, record)
        return [Entry(number, questions, {})] if questions else []

    chosen = entries_in(source, limit, whole)
    entries = [entry for one in chosen for entry in one.truth]
    donors = _donors(source, [one.number for one in chosen])
    exams: list[Exam] = [ChatExam("chat", source, entries)]
    return [*exams, ChatExam("chat_shuffled_images", source, entries, donors)] if donors else exams
