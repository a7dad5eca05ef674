"""The records of one file: a table, one of COCO's or Karpathy's files, Flickr8k's token file, or plain text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..console import say
from ..errors import UserError, some
from . import captions, images, layouts, notes, records, tables, text
from .annotations import as_text
from .columns import MAX_NOTES, BadRow, MissingColumn, candidates
from .finder import Missing, TableImages
from .records import Record, Wanted

PLAIN_NAME = re.compile(r"\.(txt|text|md)(\.(gz|zip|bz2|xz))?$", re.IGNORECASE)
ROWS_TO_FIND_COLUMNS = 1000  # JSON may leave an empty field out, so the first row need not have them all


@dataclass
class FileReader:
    wanted: Wanted
    image_root: str = ""
    flags: Sequence[str] = ()  # those of `records.flag_of` that the command has, for messages
    for_inputs: bool = False  # a bad row is a record with an error, and a folder stands for all of its images
    watch: Callable[[str], None] = lambda url: None  # is told of each file and folder that the records depend on

    columns: dict[str, str] = field(init=False, default_factory=dict)  # by role, as first found in a table
    usual_split: str = field(init=False, default="")  # of a published layout that always has several

    def __post_init__(self) -> None:
        self.roles = self.wanted.roles

    def file(self, url: str, split: str = "", names_unlisted: bool = False) -> Iterator[Record]:
        """`split` is for rows that state none. With `names_unlisted`, it says which images have no row."""
        self.watch(url)
        document = layouts.coco_document(url) if "image" in self.roles else {}
        finder = TableImages(url, self.image_root, self.watch, is_coco=bool(document))
        if document:
            self.usual_split = "train" if layouts.is_karpathys(document) else ""
            yield from self._published(layouts.rows_of(document, url, self.roles), finder, split)
        elif "image" in self.roles and captions.is_token_file(url):
            self.usual_split = "train"
            yield from self._published(captions.token_rows(url, self.watch), finder, split)
        else:
            try:
                yield from self._table(url, finder, split)
            except MissingColumn as error:
                raise UserError(f"{error}{self.hint()}") from None
        if names_unlisted and not self.for_inputs:
            finder.name_unlisted()

    def roles_in(self, url: str) -> set[str]:
        """Those that a file could fill, judged by its start."""
        self.watch(url)
        try:
            if captions.is_token_file(url):
                return {"image", "caption"}
            if layouts.may_be_coco(url):
                return {"image", "caption", "boxes"}
            _, row = next(iter(self._rows(url)))
        except (StopIteration, MissingColumn):
            return set()
        except UserError as error:
            say(f"warning: passed over {error}")
            return set()
        return set(records.columns_in(row, self.wanted))

    def hint(self) -> str:
        """To end a message on a column that is missing."""
        flags = [f"--{flag}" for flag in self.flags]
        return f". Name other columns with {', '.join(flags)}" if flags else ""

    def _published(self, rows: Iterable[tables.Row], finder: TableImages, split: str) -> Iterator[Record]:
        """Of a layout whose fields are known, and are called after their roles."""
        for where, row in rows:
            columns = {role: role for role in self.roles if role in row}
            yield self._record(where, row, columns, finder, row.get("split") or split)

    def _rows(self, url: str) -> Iterable[tables.Row]:
        if self.wanted.reader:
            return self.wanted.reader(url)
        if not tables.has_records(url) and (role := self._role_of_lines(url)):
            return _lines(url, self.wanted.usual_column(role))
        in_place_of = {"image": self.roles["chat"]} if "chat" in self.wanted.imageless else {}
        needed = [[*names, *in_place_of.get(role, ())] for role, names in self.wanted.required.items()]
        if self.wanted.any_of:
            needed.append([name for role in self.wanted.any_of for name in self.roles[role]])
        return tables.read(url, *needed, lenient=self.for_inputs)

    def _role_of_lines(self, url: str) -> str:
        """Which role each line of a text file fills. It is empty if the file should be a table."""
        first_line = text.start_of(url).partition("\n")[0].strip()
        if "image" in self.roles and images.is_image_name(first_line) and not re.search(r"[,;\t|]", first_line):
            return "image"
        has_header = records.columns_in(re.split(r"[,;\t|]", first_line), self.wanted)
        if has_header or "image" in self.wanted.required or not PLAIN_NAME.search(url):
            return ""
        enough = [role for role in self.roles if role != "image" and not records.lacking([role], self.wanted)]
        return "text" if "text" in enough else next(iter(enough), "")

    def _table(self, url: str, finder: TableImages, split: str) -> Iterator[Record]:
        class_names = tables.class_names(url) if "label" in self.roles else {}
        names: tuple[str, ...] | None = None  # of the latest row's columns, which the next one usually has too
        seen: set[str] = set()  # roles
        for number, (where, row) in enumerate(self._rows(url)):
            if isinstance(row, BadRow):
                yield Record(where, {}, {}, [], split, f"bad row: {row.problem}")
                continue
            if names != tuple(row):
                names = tuple(row)
                columns = self._columns_of(row, where)
                seen.update(columns)
                split_column = tables.find(row, records.SPLIT)
                unused = [name for name in row if name not in (*columns.values(), split_column)]
            if number == ROWS_TO_FIND_COLUMNS:
                self._require(seen, url, names)
            if not self.for_inputs:  # whose columns all go into the output
                unused = _noting_filled(unused, row, where)
            if (label := columns.get("label", "")) in class_names:
                row[label] = class_names[label].get(row[label])  # -1 stands for no class
            own_split = as_text(row[split_column], where).strip() if split_column else ""
            yield self._record(where, row, columns, finder, own_split or split)
        if names is not None:
            self._require(seen, url, names)

    def _columns_of(self, row: dict[str, Any], where: str) -> dict[str, str]:
        """Of an image's bytes and its former name, the bytes are taken."""
        columns = records.columns_in(row, self.wanted)
        for role in columns:
            holding_bytes = [name for name in candidates(row, self.roles[role]) if _has_bytes(row[name])]
            if role == "image" and holding_bytes:
                columns[role] = holding_bytes[0]
            else:
                tables.pick(row, self.roles[role], where)  # for its remark on several candidates
            self.columns.setdefault(role, columns[role])
        return columns

    def _require(self, seen: set[str], url: str, names: Sequence[str]) -> None:
        usual = [name for role in records.lacking(seen, self.wanted) for name in self.roles[role]]
        if usual:
            raise MissingColumn(f"{url}: no field {' or '.join(usual)}; it has {some(list(names))}")

    def _record(self, where: str, row: dict, columns: dict[str, str], finder: TableImages, split: str) -> Record:
        record = records.from_row(where, row, columns, finder.find, split, self.for_inputs, "image" in self.roles)
        absent = [image for image in record.images if isinstance(image, Missing)]
        return record._replace(error=f"missing image: {absent[0]}") if absent else records.checked(record, self.wanted)


def _lines(url: str, column: str) -> Iterator[tables.Row]:
    for number, line in text.read_lines(url):
        if line.strip():
            yield f"{url}, line {number}", {column: line.strip()}


def _has_bytes(value: Any) -> bool:
    return isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)


def _noting_filled(unused: list[str], row: dict[str, Any], where: str) -> list[str]:
    """Names those of the unused columns that hold something, and returns the rest."""
    filled = [name for name in unused if not tables.is_empty(row[name])]
    for name in filled:
        if len(notes.on(where)) < MAX_NOTES:
            notes.add(where, f"not used: {name}")
    return [name for name in unused if name not in filled] if filled else unused
