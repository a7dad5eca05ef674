"""A conversation, in LLaVA's or ShareGPT's layout or as chat `messages`.

`turns_in` gives it whole, for a chat template. `read` gives the flat form that shards hold.
"""

from __future__ import annotations

import base64
import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import UserError
from . import notes
from .annotations import as_text, table
from .columns import MAX_NOTES

PLACEHOLDER = "<image>"
ROLES = {"human": "human", "user": "human", "gpt": "gpt", "assistant": "gpt", "system": "system"}
IMAGE_FIELDS = ("image", "images", "image_path", "file_name")
SPEAKERS = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
}
IMAGE = -1  # among a turn's parts: the place of the next image


class Turn(NamedTuple):
    role: str  # system, user or assistant
    parts: tuple[str | int, ...]  # text as it was written, IMAGE, and ids of special tokens

    @classmethod
    def of(cls, role: str, text: str) -> Turn:
        return cls(role, (text,))

    @classmethod
    def showing(cls, role: str, text: str) -> Turn:
        """Each <image> in the text is the place of an image."""
        parts = [part for piece in text.split(PLACEHOLDER) for part in (IMAGE, piece)]
        return cls(role, tuple(part for part in parts[1:] if part != ""))

    @property
    def text(self) -> str:
        """With <image> for each image."""
        return "".join(part if isinstance(part, str) else PLACEHOLDER * (part == IMAGE) for part in self.parts)


def turns_in(cell: Any, where: str, system: Any = None) -> list[Turn]:
    """The turns in a table's cell. `system` is the row's column of that name, if it has one."""
    listed = _listed(cell)
    if not isinstance(listed, list):
        example = '[{"role": "user", "content": "Why?"}, ...]'
        raise UserError(f"{where}: a conversation is a list such as {example}; found {str(cell)[:60]}")
    turns = [_turn(turn, where) for turn in listed]
    preamble = Turn.of("system", as_text(system, where))
    if preamble.text not in [turn.text for turn in turns if turn.role == "system"]:
        turns.insert(0, preamble)
    return [turn for turn in turns if turn.role != "system" or turn.text.strip()]


def asked_in(turns: Sequence[Turn]) -> list[Turn]:
    """A conversation up to its last question, which is the one to answer."""
    last = max((number for number, turn in enumerate(turns) if turn.role == "user"), default=-1)
    return list(turns[: last + 1])


def questions_in(cell: Any) -> list[Any]:
    """The user's turns in a table's cell, unchecked; nothing if it holds no conversation."""
    listed = _listed(cell)
    turns = [_in_lower_case(turn) for turn in listed if isinstance(turn, dict)] if isinstance(listed, list) else []
    speakers = [SPEAKERS.get(str(turn.get("role", turn.get("from"))).strip().lower()) for turn in turns]
    return [turn.get("content", turn.get("value")) for turn, speaker in zip(turns, speakers) if speaker == "user"]


def with_images(turns: Sequence[Turn], count: int, where: str) -> list[Turn]:
    """With a place for each of `count` images and no blanks beside it. Unplaced ones open the first question."""
    placed = list(turns)
    places = sum(turn.parts.count(IMAGE) for turn in turns)
    first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if not places and first is not None:
        placed[first] = Turn("user", (IMAGE,) * count + turns[first].parts)
    elif places != count:
        raise UserError(f"{where}: its turns have {places} {PLACEHOLDER} for {count} images")
    if any(IMAGE in turn.parts for turn in placed if turn.role == "assistant"):
        raise UserError(f"{where}: an answer has an {PLACEHOLDER}; move it to a question")
    return [_stripped(turn) if IMAGE in turn.parts else turn for turn in placed]


def images_inside(cell: Any) -> list[Any]:
    """The images that the turns' own parts name or hold, such as {"type": "image", "image": "cat.jpg"}."""
    listed = _listed(cell)
    contents = [turn.get("content") for turn in listed if isinstance(turn, dict)] if isinstance(listed, list) else []
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]
    return list(filter(None, map(_image_of, parts)))


def _image_of(part: dict[str, Any]) -> Any:
    image = next(filter(None, map(part.get, ("image", "image_url", "path", "url"))), None)
    if isinstance(image, dict) and "url" in image:
        image = image["url"]
    if isinstance(image, str) and image.startswith("data:"):
        with suppress(ValueError):
            return base64.b64decode(image.partition(",")[2])
    return image


def _listed(cell: Any) -> Any:
    """A CSV holds the list as JSON, and some parquet files hold a list for each field."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, dict) and cell and all(isinstance(column, list) for column in cell.values()):
        return [dict(zip(cell, values)) for values in zip(*cell.values())]
    return cell


def _turn(stated: Any, where: str) -> Turn:
    fields = _in_lower_case(stated) if isinstance(stated, dict) else {}
    role_field, text_field = ("role", "content") if "role" in fields else ("from", "value")
    role = SPEAKERS.get(str(fields.get(role_field)).strip().lower())
    content = fields.get(text_field)
    if fields.get("tool_calls") or fields.get("function_call"):
        raise UserError(f"{where}: calls of tools are not read; write them into the turn's text, or remove this row")
    if not role or content is None:
        needed = f'a "{text_field}", and a "{role_field}" of system, user (or human) or assistant (or gpt)'
        raise UserError(f"{where}: each turn needs {needed}; found {str(stated)[:60]}")
    for field in _filled_fields(fields, besides=[role_field, text_field]):
        if len(notes.on(where)) < MAX_NOTES:
            notes.add(where, f"not used: a turn's {field}")
    said = _said(content, where)
    if not isinstance(content, list) or all(part["type"] == "text" for part in content):
        return Turn.showing(role, said)
    parts = [as_text(part.get("text"), where) if part["type"] == "text" else IMAGE for part in content]
    return Turn(role, tuple(part for one in parts for part in ("\n", one))[1:])


def _stripped(turn: Turn) -> Turn:
    """Without blanks beside its images."""
    parts: list[str | int] = []
    for is_text, run in itertools.groupby(turn.parts, lambda part: isinstance(part, str)):
        alike = list(run)
        parts += ["".join(map(str, alike)).strip()] if is_text else alike
    return Turn(turn.role, tuple(part for part in parts if part != ""))


class Conversation(NamedTuple):
    turns: list[dict[str, str]]  # each is "from" human or gpt, and has a "value" without placeholders
    images: list[Any]  # names, or the files' content
    shows_image: bool  # whether a turn had a placeholder
    unused: list[str]  # fields


def read(row: dict[str, Any], where: str) -> Conversation:
    """A system's text opens the next human turn: like that, it is read and not predicted."""
    row = _in_lower_case(row)
    key = "messages" if "messages" in row and "conversations" not in row else "conversations"
    image_field = next((field for field in IMAGE_FIELDS if row.get(field)), "")
    unused = _filled_fields(row, besides=[key, image_field, "system", "id"])

    turns = []
    shows_image = False
    preamble = [as_text(row.get("system"), where).strip()]
    for turn in table(row, where, key, {}):
        turn = _in_lower_case(turn) if isinstance(turn, dict) else {}
        role_field, text_field = ("role", "content") if "role" in turn else ("from", "value")
        role = ROLES.get(str(turn.get(role_field)).strip().lower())
        if not role or turn.get(text_field) is None:
            needed = f'a "{text_field}", and a "{role_field}" of {", ".join(ROLES)}'
            raise UserError(f"{where}: each turn needs {needed}; found {str(turn)[:60]}")
        unused += _filled_fields(turn, besides=[role_field, text_field])
        said = _said(turn[text_field], where)
        shows_image = shows_image or PLACEHOLDER in said
        said = said.replace(PLACEHOLDER, "").strip()
        if role == "system":
            preamble.append(said)
            continue
        if role == "human":
            said = "\n".join(filter(None, [*preamble, said]))
            preamble = []
        turns.append({"from": role, "value": said})
    if any(preamble):
        unused.append("a system turn after the last question")
    return Conversation(turns, _images_in(row.get(image_field), where), shows_image, unused)


def _in_lower_case(row: dict[str, Any]) -> dict[str, Any]:
    return {field.strip().lower(): value for field, value in row.items()}


def _filled_fields(row: dict[str, Any], besides: list[str]) -> list[str]:
    return [field for field, value in row.items() if field not in besides and value not in (None, "", [])]


def _said(content: Any, where: str) -> str:
    """A text, or a list of parts such as {"type": "image"} and {"type": "text", "text": "Why?"}."""
    if not isinstance(content, list):
        return as_text(content, where)
    parts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "image", "image_url"):
            raise UserError(f'{where}: a part of a turn has the "type" {kind}; only text and image are read')
        parts.append(as_text(part.get("text"), where) if kind == "text" else PLACEHOLDER)
    return "\n".join(parts)


def _images_in(value: Any, where: str) -> list[Any]:
    found = []
    for image in value if isinstance(value, list) else [value]:
        if isinstance(image, dict):  # as Hugging Face's datasets write an image
            image = image.get("bytes") or image.get("path")
        found.append(image if isinstance(image, bytes) else as_text(image, where))
    return list(filter(None, found))
