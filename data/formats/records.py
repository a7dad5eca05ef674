"""A record, which is one item of a user's data in whatever format; and how a table's row becomes one.

A recipe says which roles it wants filled, such as "image" and "caption", and which names their columns may have.
These roles have a meaning here, and any other is passed on as the file has it:

- "image": a path, a file's bytes or a list of them, which become the record's `images`
- "caption": a line of text, or a list of them
- "chat": a conversation, whose turns may name its images if no column does
- "label": a class's name
- "boxes": COCO's objects, each with a "label", a "box" and the image's stated "size"
- "text": also a line of a plain text file
"""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image

from ..errors import Rejected, UserError
from . import conversations, files, images
from .annotations import ID, as_text, id_text, one_line
from .columns import candidates, is_empty

# The usual names of each role's column. Of several that a table has, the earliest wins.
IMAGE = ("file_name", "image", "image_path", "file_path", "file", "path", "image_name", "img", "photo", "images")
CAPTION = ("caption", "text", "captions")
LABEL = ("label", "class", "category", "class_name", "labels", "fine_label")
QUESTION = ("question",)
ANSWER = ("answer", "answers")
PROMPT = ("prompt",)
CHAT = ("conversations", "messages", "conversation")
BOXES = ("boxes",)
SPLIT = ("split",)

QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
LIST_OF_TEXTS = re.compile(rf"\[\s*(?:(?:{QUOTED})[,\s]*)*\]")


class Wanted(NamedTuple):
    """What a recipe wants of each record: for each role, the names that its column may have."""

    required: Mapping[str, Sequence[str]]
    optional: Mapping[str, Sequence[str]] = {}
    any_of: Sequence[str] = ()  # optional roles of which one must be filled
    key: Sequence[str] = ()  # without an image: the roles that make records belong together, such as the prompt
    reader: Callable[[str], Iterable[tuple[str, dict[str, Any]]]] | None = None  # of one file, in place of tables.read
    imageless: Sequence[str] = ()  # roles with which a row may lack a required image; with "chat", a whole table may

    @property
    def roles(self) -> dict[str, Sequence[str]]:
        return {**self.required, **self.optional}

    def usual_column(self, role: str) -> str:
        """What to call the column of a value that came without one."""
        return role if role in self.roles[role] else self.roles[role][0]

    def with_column(self, role: str, name: str, only: bool) -> Wanted:
        """The role's column is called `name`; unless `only`, the usual names are tried after it."""
        names = (name,) if only else (name, *self.roles[role])
        if role in self.required:
            return self._replace(required={**self.required, role: names})
        return self._replace(optional={**self.optional, role: names})


def flag_of(role: str) -> str:
    """The flag that names a role's column, in a script that has it."""
    return "text_column" if role == "caption" else f"{role}_column"


class Record(NamedTuple):
    where: str  # its file and row, or its image's path
    row: dict[str, Any]  # the input's own columns, less the bytes of images
    values: dict[str, Any]  # by role, for those that are filled
    images: list[Any]  # each a URL, a file's content or a PIL image
    split: str = ""
    error: str = ""  # why it cannot be used, as in `no caption`. Details follow a colon
    group: int = 0  # the same for all records of one image or prompt

    @property
    def captions(self) -> list[str]:
        found = self.values.get("caption", [])
        return found if isinstance(found, list) else [found]

    @property
    def caption(self) -> str:
        return next(iter(self.captions), "")

    @property
    def label(self) -> str:
        return self.values.get("label", "")

    def encoded(self, number: int = 0) -> bytes:
        """The content of an image's file."""
        if self.error or number >= len(self.images):
            raise Rejected("missing_member", f"{self.where}: {self.error or 'no image'}")
        image = self.images[number]
        if isinstance(image, Image.Image):
            return images.encode(images.to_rgb(image))
        if isinstance(image, bytes):
            return image
        try:
            return images.read_encoded(image)
        except UserError as error:
            if files.is_local(image) and not os.access(image, os.R_OK):  # a failing storage is no bad sample
                raise Rejected("missing_member", str(error)) from None
            raise

    def image(self, least_side: int = 0, number: int = 0) -> Image.Image:
        """In RGB. A JPEG may be shrunk, but not below `least_side`."""
        image = None if self.error or number >= len(self.images) else self.images[number]
        if isinstance(image, Image.Image):
            return images.to_rgb(image)
        content = self.encoded(number)
        with images.naming(image if isinstance(image, str) else self.where):
            return images.decode(content, least_side)


def columns_in(names: Iterable[str], wanted: Wanted) -> dict[str, str]:
    """For each role that one of these columns can fill, that column."""
    listed = list(names)
    found = {role: candidates(listed, column) for role, column in wanted.roles.items()}
    return {role: fitting[0] for role, fitting in found.items() if fitting}


def lacking(filled: Iterable[str], wanted: Wanted) -> list[str]:
    """The roles that keep a record from being used: a required one, or else all of `any_of`."""
    present = set(filled)
    if "chat" in present and "chat" in wanted.imageless:
        present.add("image")
    absent = [role for role in wanted.required if role not in present]
    return absent[:1] or ([] if present.intersection(wanted.any_of) else list(wanted.any_of))


def checked(record: Record, wanted: Wanted) -> Record:
    """With an error, if it lacks what is wanted."""
    is_provided = record.images or record.values.keys() & wanted.imageless
    absent = lacking([*record.values, "image"] if is_provided else record.values, wanted)
    return record._replace(error=f"no {' or '.join(absent)}") if absent and not record.error else record


def from_row(
    where: str,
    row: dict[str, Any],
    columns: Mapping[str, str],
    find: Callable[[str], str],
    split: str = "",
    lenient: bool = False,
    wants_images: bool = True,
) -> Record:
    """`columns` are those of `columns_in`, and `find` gives the URL for an image's name.

    With `lenient`, a value of the wrong kind gives a record with an error.
    """
    name = columns.get("image")
    own = {**row, name: _without_pixels(row[name])} if name else row
    try:
        named = _images_in(row.get(name or ""), where)
        if wants_images and not named and "chat" in columns:
            named = _images_in(conversations.images_inside(row[columns["chat"]]), where)
        found = [find(image) if isinstance(image, str) else image for image in named]
        values = {role: _value_in(row[name], role, where) for role, name in columns.items() if role != "image"}
    except UserError as error:
        if not lenient:
            raise
        return Record(where, own, {}, [], split, "bad row: " + str(error).replace(f"{where}: ", "", 1))
    return Record(where, own, {role: value for role, value in values.items() if value is not None}, found, split)


def _value_in(cell: Any, role: str, where: str) -> Any:
    """None if it is empty."""
    if role == "caption":
        cell = _captions_in(unfolded(cell), where)
    elif role == "label":
        cell = _label_in(cell, where)
    return None if is_empty(cell.strip() if isinstance(cell, str) else cell) else cell


def unfolded(cell: Any) -> Any:
    """A list of texts, if that is what a CSV's cell spells as JSON, Python or numpy do. Otherwise the cell."""
    if not (isinstance(cell, str) and cell.startswith("[") and LIST_OF_TEXTS.fullmatch(cell)):
        return cell
    with suppress(ValueError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError):
        return [ast.literal_eval(quoted) for quoted in re.findall(QUOTED, cell)]
    return cell


def _images_in(value: Any, where: str) -> list[Any]:
    value = unfolded(value)
    if isinstance(value, list):
        return [image for part in value for image in _images_in(part, where)]
    if isinstance(value, dict):  # as Hugging Face's datasets write an image
        value = value.get("bytes") or value.get("path")
    if isinstance(value, (bytes, Image.Image)):
        return [value]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if value is not None and not isinstance(value, ID):
        raise UserError(f"{where}: expected an image's name or bytes, found {str(value)[:40]}")
    name = "" if value is None else id_text(value)
    return [name] if name else []


def _without_pixels(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_pixels(part) for part in value]
    if isinstance(value, dict):
        return value.get("path")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Image.Image):
        return os.fsdecode(getattr(value, "filename", "")) or None
    return None if isinstance(value, bytes) else value


def _captions_in(value: Any, where: str) -> str | list[str]:
    if not isinstance(value, list):
        return one_line(value, where)
    return list(filter(None, [one_line(caption, where) for caption in value]))


def _label_in(value: Any, where: str) -> str:
    """The text that a CSV would have for it. pandas writes 7 as 7.0 in a column that has gaps."""
    if isinstance(value, list) and len(value) > 1:
        raise UserError(f"{where}: several labels, {str(value)[:40]}; give each image one")
    name = as_text(next(iter(value), None) if isinstance(value, list) else value, where).strip()
    whole, _, fraction = name.partition(".")
    return whole if fraction == "0" and whole.isdecimal() else name
