"""Conversations: from a record to its turns, and from those to a sample or a prompt in the model's own format.

--chat_template holds that format. It is stored with the model, and is one of these:

    ""        the model has not been trained on conversations, and is asked as with "vqa"
    auto      stands for the LM's own template, or "plain", until `settle_template` has seen the tokenizer
    plain     User: <image>Why?\\nAssistant: Because.<|endofchunk|>\\n
    vqa       <image>, the question in --vqa_prompt, the answer, <|endofchunk|>
    else      the text of a Jinja template
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Union

import numpy as np

from ..batching import turns
from ..batching.turns import ChatFormat, Tokens
from ..errors import Rejected, UserError
from ..formats import conversations, images, records, text
from ..formats.annotations import as_text
from ..formats.columns import say_once
from ..formats.conversations import IMAGE, PLACEHOLDER, Turn
from ..formats.records import Record, Wanted
from ..formats.shards import Members
from ..run.fields import AnyConfig
from .samples import EOC, IGNORE, Sample, Settings, Vocabulary, read_caption, text_member

STREAM = "chat"
NAMED_FORMATS = ("", "auto", "plain", "vqa")
SPOKEN = Wanted({}, {"question": records.QUESTION, "answer": records.ANSWER, "chat": records.CHAT})

# ---------------------------------------------------------------------------------------------------------------------
# Formats


@dataclass
class QuestionFormat:
    """OpenFlamingo's wording for VQA, with the methods of a ChatFormat. A system's text stands bare."""

    vocabulary: Vocabulary
    vqa_prompt: str

    @property
    def end(self) -> int:
        return self.vocabulary.eoc

    def encode(self, chat: Sequence[Turn], where: str) -> Tokens:
        ids: list[int] = []
        is_target: list[bool] = []
        for turn in chat:
            encoded = self.vocabulary.encode(self._parts(turn))
            new = encoded[len(self.vocabulary.start) :] if ids else encoded
            ids += new
            is_target += [turn.role == "assistant"] * len(new)
        return Tokens(ids, is_target, altered=False)

    def prompt(self, chat: Sequence[Turn], where: str) -> list[int]:
        return self.encode(chat, where).ids

    def _parts(self, turn: Turn) -> list[str | int]:
        said = " ".join(part for part in turn.parts if isinstance(part, str)).strip()
        said = turns.shortened(said).encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        shown = [self.vocabulary.image] * turn.parts.count(IMAGE)
        if turn.role == "assistant":
            return [said, self.end]
        return [*shown, self.vqa_prompt.replace("{question}", said) if turn.role == "user" else f"{said}\n"]


Format = Union[ChatFormat, QuestionFormat]


def read_template(value: str) -> str:
    """What --chat_template was given: a format's name, a template, or a file that holds one."""
    is_jinja = re.search(r"\{[{%]", value)
    return value if value in NAMED_FORMATS or is_jinja else text.read_text(value)


def settle_template(cfg: AnyConfig, vocabulary: Vocabulary) -> None:
    """The LM's template is kept as text, since the hub's may change."""
    if cfg.chat_template == "auto":
        tokenizer = vocabulary.tokenizer
        cfg.chat_template = turns.template_of(tokenizer) if tokenizer.chat_template else "plain"


def has_template(cfg: AnyConfig) -> bool:
    """Whether the model is asked otherwise than by --vqa_prompt."""
    return cfg.chat_template not in ("", "vqa")


def format_of(cfg: AnyConfig, vocabulary: Vocabulary) -> Format:
    return template_format(cfg, vocabulary) if has_template(cfg) else QuestionFormat(vocabulary, cfg.vqa_prompt)


def template_format(cfg: AnyConfig, vocabulary: Vocabulary) -> ChatFormat:
    tokenizer = vocabulary.tokenizer
    template = turns.plain_template(tokenizer, end=EOC) if cfg.chat_template == "plain" else cfg.chat_template
    try:
        return ChatFormat(tokenizer, template, image=[vocabulary.image])
    except UserError as error:
        raise UserError(f"--chat_template: {error}. Give --chat_template plain, or a file with another") from None


def example(cfg: AnyConfig, vocabulary: Vocabulary) -> str:
    """How a question about an image is asked, for a model card."""
    ids = format_of(cfg, vocabulary).prompt([Turn("user", (IMAGE, "{question}"))], "--chat_template")
    return vocabulary.tokenizer.decode(ids)


# ---------------------------------------------------------------------------------------------------------------------
# Records


def parsed(cell: Any) -> Any:
    """A CSV holds a list as JSON. Any other text is text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            pass
    return cell


def answers_of(record: Record) -> list[str]:
    """One, or those of several people."""
    found = parsed(record.values.get("answer", []))
    listed = found if isinstance(found, list) else [found]
    texts = [as_text(one.get("answer") if isinstance(one, dict) else one, record.where).strip() for one in listed]
    return list(filter(None, texts))


def turns_of(record: Record) -> list[Turn]:
    """With a place for each image: its conversation, or its question and commonest answer. A caption has none."""
    if "turns" in record.values:  # an exam's entry
        return record.values["turns"]
    try:
        if "chat" in record.values:
            chat = conversations.turns_in(record.values["chat"], record.where, record.row.get("system"))
        elif "question" in record.values:
            chat = _question_and_answer(record)
        else:
            return []
        return conversations.with_images(chat, len(record.images), record.where)
    except UserError as error:
        raise Rejected("bad_json", str(error)) from None


def _question_and_answer(record: Record) -> list[Turn]:
    """Inside a question about one image, <image> is text. At either end it is the image's place, as in LLaVA."""
    question = as_text(record.values["question"], record.where).strip()
    is_at_an_end = question.startswith(PLACEHOLDER) or question.endswith(PLACEHOLDER)
    places_images = question.count(PLACEHOLDER) == len(record.images) and (is_at_an_end or len(record.images) > 1)
    chat = conversations.turns_in([], record.where, record.row.get("system"))
    chat.append(Turn.showing("user", question) if places_images else Turn.of("user", question))
    commonest = Counter(answers_of(record)).most_common(1)
    return chat + [Turn.of("assistant", answer) for answer, _ in commonest]


def is_spoken(record: Record) -> bool:
    return "chat" in record.values or {"question", "answer"} <= record.values.keys()


def members_of(record: Record) -> Members:
    """The files that a shard would have for it. An image's extension does not matter."""
    if record.caption and not is_spoken(record):
        return {"jpg": record.encoded(), "txt": record.caption.encode(errors="replace")}
    row = {SPOKEN.usual_column(role): record.values[role] for role in SPOKEN.roles if role in record.values}
    shown = {f"{number}.jpg": record.encoded(number) for number in range(len(record.images))}
    return {**shown, "json": json.dumps({**row, "system": record.row.get("system")}).encode()}


def _record_in(members: Members) -> Record:
    """A shard's sample has one image such as .jpg, several as .0.jpg, .1.jpg and so on, or none."""
    try:
        row = json.loads(text_member(members, "json"))
        record = records.from_row("its .json", row, records.columns_in(row, SPOKEN), str, wants_images=False)
    except (UserError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Rejected("bad_json", str(error)) from None
    names = [name for name in members if name.rpartition(".")[-1] in images.EXTENSIONS]
    names.sort(key=lambda name: (len(name.rpartition(".")[0]), name))  # 9 before 10
    return record._replace(images=[members[name] for name in names])


# ---------------------------------------------------------------------------------------------------------------------
# Samples


def conversation(form: Format, chat: Sequence[Turn], shown: list[Any], image_id: int, limit: int) -> Sample:
    """Only the answers are targets, each with the token that ends it."""
    if not any(turn.role == "assistant" and turn.text.strip() for turn in chat):
        raise Rejected("bad_json", "it has no question with an answer")
    try:
        tokens = form.encode(chat, "its conversation")
    except UserError as error:
        raise Rejected("bad_json", str(error)) from None
    if tokens.ids.count(image_id) != len(shown):
        raise Rejected("bad_json", "the chat template leaves out a turn that has an image")
    if tokens.altered:
        say_once("warning: the chat template leaves out or rewrites some of the conversations' text")
    ids = np.array(tokens.ids[:limit], np.int64)
    labels = np.where(tokens.is_target[:limit], ids, IGNORE)
    return Sample(ids, labels, shown[: int((ids == image_id).sum())], cut=len(tokens.ids) > limit)


def read_conversation(members: Members, settings: Settings) -> Sample:
    """A .json with a conversation, or with a question and its answer, and its images. A caption may be among them."""
    if "json" not in members and "txt" in members:
        return read_caption(members, settings)
    record = _record_in(members)
    return conversation(settings.chat, turns_of(record), record.images, settings.vocabulary.image, settings.max_tokens)
