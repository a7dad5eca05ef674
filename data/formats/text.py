"""Text files as people save them: any Unicode encoding and line ending; JSON, JSON Lines, YAML and CSV.

Readers of rows also yield `where`: the file with the line or entry, ready for an error message.
A `column` is given as the list of names that it may have.
"""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..errors import UserError, first_line, some
from . import files

MAX_LINE = 64 << 20  # characters in one line of a line-based file
MAX_DOCUMENT = 2 << 30  # bytes in a file that has to be parsed whole
MAX_YAML = 16 << 20  # characters in a YAML file's values, with every alias written out
HEADER_ROWS = 20  # a CSV header is looked for this far down
UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of bytes that are not text

# ---------------------------------------------------------------------------------------------------------------------
# Plain text


def encoding_of(head: bytes) -> str:
    """From a file's first four bytes. UTF-8 is always "utf-8-sig", which reads it with or without a byte order mark."""
    encoding = json.detect_encoding(head)
    return "utf-8-sig" if encoding == "utf-8" else encoding


def decode(content: bytes) -> str:
    """Bytes to text with plain line feeds. Raises UnicodeDecodeError."""
    text = content.decode(encoding_of(content[:4]))
    return text.replace("\r\n", "\n")


@contextmanager
def _open(url: str) -> Iterator[io.TextIOWrapper]:
    with files.open_binary(url) as file:
        encoding = encoding_of(file.read(4))
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")  # so that a bad byte's line can be named
        except UnicodeError:
            raise UserError(f"{url} is not valid {encoding} text; save it as UTF-8") from None


def _require_decoded(text: str, url: str, starts_at_line: int) -> None:
    bad_byte = None if text.isascii() else UNDECODED.search(text)
    if bad_byte:
        line = starts_at_line + text.count("\n", 0, bad_byte.start())
        raise UserError(f"{url}, line {line}: not UTF-8 text; save the file as UTF-8")


def read_text(url: str) -> str:
    with _open(url) as file:
        size = file.seek(0, io.SEEK_END)  # in bytes
        if size > MAX_DOCUMENT:
            raise UserError(f"{url} is larger than {MAX_DOCUMENT >> 30} GiB; split it, or use JSON Lines")
        file.seek(0)
        text = file.read()
    _require_decoded(text, url, starts_at_line=1)
    return text


def read_lines(url: str) -> Iterator[tuple[int, str]]:
    """Each line's number, and the line with its line feed. The file is not held in memory."""
    with _open(url) as file:
        number = 0
        while line := file.readline(MAX_LINE + 1):
            number += 1
            if len(line) > MAX_LINE:
                raise UserError(f"{url}, line {number}: longer than {MAX_LINE >> 20} MiB; use one record a line")
            _require_decoded(line, url, number)
            yield number, line


def start_of(url: str) -> str:
    """The first few thousand characters, less leading white space: enough to tell the format."""
    with _open(url) as file:
        return file.read(4096).lstrip()


# ---------------------------------------------------------------------------------------------------------------------
# JSON and YAML


def is_json(url: str) -> bool:
    """Whether the file starts like an object or a list of objects. A CSV's title row, such as `[draft]`, does not."""
    return bool(re.match(r'\{\s*["}]|\[\s*[{\]]', start_of(url)))


def _parse_json(text: str, url: str, starts_at_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = starts_at_line + error.lineno - 1
        raise UserError(f"{url}, line {line}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UserError(f"{url}, line {starts_at_line}: JSON is nested too deeply") from None


def read_json(url: str) -> Any:
    return _parse_json(read_text(url), url)


def write_json(url: str, value: Any) -> None:
    files.write_bytes(url, json.dumps(value, indent=1).encode() + b"\n")


def read_records(url: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """`where` and the object, for each entry of a JSON list or a JSON Lines file."""
    is_one_document = start_of(url).startswith(("[", "{\n"))  # a list, or one object spread over lines
    entries = _entries_of_document(url) if is_one_document else _entries_of_lines(url)
    for where, entry in entries:
        if not isinstance(entry, dict):
            raise UserError(f"{where}: expected a JSON object, found {json.dumps(entry)[:40]}")
        yield where, entry


def _entries_of_document(url: str) -> Iterator[tuple[str, Any]]:
    document = read_json(url)
    entries = document if isinstance(document, list) else [document]
    for number, entry in enumerate(entries, 1):
        yield f"{url}, entry {number}", entry


def _entries_of_lines(url: str) -> Iterator[tuple[str, Any]]:
    for number, line in read_lines(url):
        line = line.strip()
        if line:
            yield f"{url}, line {number}", _parse_json(line, url, number)


def _expanded_size(node: Any, known: dict[int, int]) -> int:
    """Of a YAML node. An alias is the very node that it stands for, so each is measured once."""
    if isinstance(node, tuple):  # a mapping's key and value
        return sum(_expanded_size(part, known) for part in node)
    if isinstance(node.value, str):
        return 1 + len(node.value)
    if id(node) not in known:
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in node.value)
    return known[id(node)]


def read_yaml(url: str, as_text: bool = False) -> dict[str, Any]:
    """With `as_text`, words such as `no`, `007` and `1.10` stay as they are written."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_document(self, node: yaml.Node) -> Any:
            if _expanded_size(node, {}) > MAX_YAML:
                raise UserError(f"{url}: over {MAX_YAML >> 20} MiB once its aliases are written out")
            return super().construct_document(node)

    if as_text:
        for kind in ("bool", "int", "float", "timestamp"):
            Loader.add_constructor(f"tag:yaml.org,2002:{kind}", lambda _, node: node.value)
    try:
        content = yaml.load(read_text(url), Loader)
    except RecursionError:
        raise UserError(f"{url}: YAML is nested too deeply, or an alias holds itself") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{url}, line {mark.line + 1}" if mark else url
        problem = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"{where}: not valid YAML ({problem})") from None
    if content is None:  # an empty file
        return {}
    if not isinstance(content, dict):
        raise UserError(f"{url}: expected lines of `flag: value`")
    return content


# ---------------------------------------------------------------------------------------------------------------------
# Tables


def read_columns(url: str, *columns: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """`where` and the values in these columns, for each row of a CSV, a JSON list or a JSON Lines file."""
    if is_json(url):
        return _json_rows(url, columns)
    return _csv_rows(url, columns)


def pick(record: dict[str, Any], column: Sequence[str], where: str) -> Any:
    """A record's value in one column. Case, spaces and punctuation in the column's name do not matter."""
    names = list(record)
    place = _place_of(column, names)
    if place is None:
        raise UserError(f"{where}: no field {' or '.join(column)}; it has {some(names)}")
    return record[names[place]]


def _place_of(column: Sequence[str], names: Sequence[str]) -> int | None:
    """Where the column stands among a table's `names`. Of several of its names, the earliest in `column` wins."""
    plain_names = [_plain(name) for name in names]
    for wanted in map(_plain, column):
        if wanted in plain_names:
            return plain_names.index(wanted)
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _json_rows(url: str, columns: Sequence[Sequence[str]]) -> Iterator[tuple[str, list[Any]]]:
    for where, record in read_records(url):
        yield where, [pick(record, column, where) for column in columns]


class _Header(NamedTuple):
    line: int
    delimiter: str
    width: int  # how many columns the table has
    places: list[int]  # where the wanted ones stand


def _csv_rows(url: str, columns: Sequence[Sequence[str]]) -> Iterator[tuple[str, list[Any]]]:
    lines = (line for _, line in read_lines(url))
    header = _read_header(url, lines, columns)
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            where = f"{url}, line {header.line + reader.line_num}"
            is_too_short = len(cells) <= max(header.places)
            is_too_long = any(cells[header.width :])
            if is_too_short or is_too_long:
                problem = f"{len(cells)} fields, not {header.width}"
                raise UserError(f"{where}: {problem}; quote text that holds {header.delimiter!r}")
            yield where, [cells[place] for place in header.places]
    except csv.Error as error:
        raise UserError(f"{url}, line {header.line + reader.line_num}: {error}; check the quotes") from None


def _read_header(url: str, lines: Iterator[str], columns: Sequence[Sequence[str]]) -> _Header:
    """Take lines up to and including the header, which is the first line that names every column."""
    first_text = ""
    for number, line in enumerate(itertools.islice(lines, HEADER_ROWS), 1):
        first_text = first_text or line.strip()[:80]
        parsable = line[:65536].replace("\0", "")  # the csv module refuses huge fields and NUL
        for delimiter in ",;\t|":
            names = next(csv.reader([parsable], delimiter=delimiter), [])
            found = [_place_of(column, names) for column in columns]
            places = [place for place in found if place is not None]
            if len(places) == len(columns):
                return _Header(number, delimiter, len(names), places)
    wanted = " and ".join("/".join(column) for column in columns)
    instead = f"it starts with {first_text!r}" if first_text else "it is empty"
    raise UserError(f"{url}: not JSON, and no header row with the columns {wanted}; {instead}")
