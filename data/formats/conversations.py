"""A conversation about images, in LLaVA's layout or as chat `messages`."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..errors import UserError
from .annotations import as_text, table

PLACEHOLDER = "<image>"
ROLES = {"human": "human", "user": "human", "gpt": "gpt", "assistant": "gpt", "system": "system"}
IMAGE_FIELDS = ("image", "images", "image_path", "file_name")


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
            raise UserError(f'{where}: each turn needs a "{text_field}", and a "{role_field}" of {", ".join(ROLES)}')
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
