"""The one reader of tables: CSV, TSV, JSON, JSON Lines and parquet, packed or not, told apart by their content.

A row is a dict of all its columns. It comes with `where`: the file with the line, entry or row, ready for a message.
A `column` is given as the list of names that it may have:

    for where, row in tables.read(url, IMAGE, CAPTION):
        image, caption = tables.pick(row, IMAGE, where), tables.pick(row, CAPTION, where)
        tables.unused(row, where, IMAGE, CAPTION)
"""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Dict, Tuple

from ..errors import UserError, first_line, some
from . import delimited, files, plain
from .columns import BadRow, find, is_empty, pick, unused
from .splits import IN_NAME

__all__ = ["find", "has_records", "is_empty", "is_parquet", "parts", "pick", "read", "records", "unused"]

Row = Tuple[str, Dict[str, Any]]
NOT_SPACE = re.compile(r"\S")


def read(url: str, *columns: Sequence[str], lenient: bool = False) -> Iterator[Row]:
    """Streams the rows. `columns` serve to find a CSV's header. Null, NaN and cells that a short row lacks are None.

    With `lenient`, a fault that spoils one row alone gives a `BadRow` instead of an error.
    """
    if has_records(url) or (lenient and _goes_on_as_json_lines(url)):
        return records(url, lenient)
    return delimited.read(url, columns, lenient)


def has_records(url: str) -> bool:
    """Whether it is parquet, or starts like a JSON object or a list of them. A CSV's title, `[draft]`, does not."""
    return is_parquet(url) or bool(re.match(r'\{\s*["}]|\[\s*[{\]]', plain.start_of(url)))


def records(url: str, lenient: bool = False) -> Iterator[Row]:
    """The rows of JSON or parquet, whose values have types."""
    for where, entry in _parquet_rows(url) if is_parquet(url) else _json_values(url, lenient):
        if not isinstance(entry, dict):
            entry = BadRow(f"expected a JSON object, found {json.dumps(entry)[:40]}")
        if not isinstance(entry, BadRow):
            entry = {name: None if value != value else value for name, value in entry.items()}  # only NaN differs
        elif not lenient:
            raise UserError(f"{where}: {entry.problem}")
        yield where, entry


# ---------------------------------------------------------------------------------------------------------------------
# JSON


class _RepeatedField(Exception):
    pass


def _object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep the last value of a repeated field, without a word."""
    values = dict(fields)
    if len(values) < len(fields):
        for name, value in fields:
            if values[name] != value:
                raise _RepeatedField(name)
    return values


DECODER = json.JSONDecoder(object_pairs_hook=_object)


def is_json_lines(url: str) -> bool:
    """False for a list, and for an object whose first line breaks off or is too long to be one of many."""
    with plain.open_text(url) as file:
        lines = iter(lambda: file.readline(plain.MAX_LINE + 1), "")
        line = next((line for line in lines if not line.isspace()), "")
    if len(line) > plain.MAX_LINE or line.lstrip().startswith("["):
        return False
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return error.pos < len(line.rstrip())  # a fault within the line, which its reader will name
    except RecursionError:
        pass
    return True


def _goes_on_as_json_lines(url: str) -> bool:
    """Whether its second line is a whole object, although the first may be damaged."""
    start = plain.start_of(url)
    return ".jsonl" in url and not start.startswith("[") and bool(re.match(r'.*\n+\{".*\}$', start, re.MULTILINE))


def _json_values(url: str, lenient: bool) -> Iterator[tuple[str, Any]]:
    if is_json_lines(url) or (lenient and _goes_on_as_json_lines(url)):
        for number, line in plain.read_lines(url):
            try:
                found = list(_values_in(line.strip(), url, number))
            except UserError as error:
                if not lenient:
                    raise
                found = [BadRow(str(error)[len(url) :].partition(": ")[2])]
            for value in found:
                yield f"{url}, line {number}", value
        return
    values = _values_in(plain.read_text(url), url, 1)
    entries = (entry for value in values for entry in (value if isinstance(value, list) else [value]))
    for number, entry in enumerate(entries, 1):
        yield f"{url}, entry {number}", entry


def _values_in(text: str, url: str, starts_at_line: int) -> Iterator[Any]:
    """Usually one. `jq` and `cat` write several, one after another."""
    end = 0
    while start := NOT_SPACE.search(text, end):
        try:
            with plain.parsing_json(url, starts_at_line):
                value, end = DECODER.raw_decode(text, start.start())
        except _RepeatedField as field:
            line = starts_at_line + text.count("\n", 0, start.start())
            raise UserError(f"{url}, from line {line}: an object has the field {field} twice; keep one") from None
        yield value


# ---------------------------------------------------------------------------------------------------------------------
# Parquet


def parts(url: str) -> list[str]:
    """The files of a table: the one at `url`, those that match a pattern, or the parquet files of a folder."""
    if "*" in url and not files.exists(url):
        return files.glob(url) or [url]
    if not files.is_dir(url):
        return [url]
    names = [name for name in files.names_in(url) if files.extension(name) == "parquet"]
    if not names:
        raise UserError(f"{url} is a folder without parquet files; give a file")
    splits = {split for name in names for split in IN_NAME.findall(name.lower())}
    if len(splits) > 1:
        example = files.join(url, "*train*.parquet")
        raise UserError(f"{url} holds several splits ({some(names)}); give one, as in '{example}'")
    return [files.join(url, name) for name in names]


def is_parquet(url: str) -> bool:
    return plain.head_of(parts(url)[0]).startswith(plain.PARQUET)


def class_names(url: str) -> dict[str, dict[int, str]]:
    """For each column of class numbers, their names, which Hugging Face's datasets keep in a parquet file's schema."""
    if not is_parquet(url):
        return {}
    with _parquet_file(url) as table:
        stored = (table.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
        features = json.loads(stored).get("info", {}).get("features", {})
    listed = {column: about.get("names") for column, about in features.items() if isinstance(about, dict)}
    return {column: dict(enumerate(names)) for column, names in listed.items() if names}


def _parquet_rows(url: str) -> Iterator[Row]:
    for part in parts(url):
        for number, row in enumerate(_rows_of_part(part), 1):
            yield f"{part}, row {number}", row


def _rows_of_part(url: str) -> Iterator[dict[str, Any]]:
    with _parquet_file(url) as table:
        names = table.schema_arrow.names
        if len(set(names)) < len(names):
            raise UserError(f"{url}: several columns have one name ({some(names)}); rename all but one")
        for batch in table.iter_batches(batch_size=256, use_threads=False):  # few, since a row may hold an image
            yield from batch.to_pylist()


@contextmanager
def _parquet_file(url: str) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{url} is a parquet file, which needs `pip install pyarrow`") from None

    with plain.unpacked(url) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file if file.seekable() else io.BytesIO(file.read()))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UserError(f"{url}: a damaged parquet file ({first_line(error)}); fetch or write it again") from None
