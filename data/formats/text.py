"""Text files as people save them: any Unicode encoding and line ending; JSON, JSON Lines, YAML and CSV."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from ..errors import UserError, first_line, some
from . import files

MAX_LINE = 64 << 20  # characters in one line of a line-based file
MAX_DOCUMENT = 2 << 30  # bytes in a file that has to be parsed whole
HEADER_ROWS = 20  # a CSV header is looked for this far down
UNDECODED = re.compile("[\udc80-\udcff]")  # what errors="surrogateescape" makes of bytes that are not text


def encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(head) >= 2 and (head[0] == 0) != (head[1] == 0):  # UTF-16 without a mark, starting with ASCII
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def decode(content: bytes) -> str:
    """Bytes to text with plain line feeds. Raises UnicodeDecodeError."""
    return content.decode(encoding_of(content[:4])).replace("\r\n", "\n")


@contextmanager
def _open(url: str) -> Iterator[IO[str]]:
    with files.open_binary(url) as file:
        encoding = encoding_of(file.read(4))
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except UnicodeError:
            raise UserError(f"{url} is not valid {encoding} text; save it as UTF-8") from None


def _check_decoded(text: str, url: str, line: int) -> str:
    bad = None if text.isascii() else UNDECODED.search(text)
    if bad:
        line += text.count("\n", 0, bad.start())
        raise UserError(f"{url}, line {line}: not UTF-8 text; save the file as UTF-8")
    return text


def read_text(url: str) -> str:
    with _open(url) as file:
        if file.buffer.seek(0, io.SEEK_END) > MAX_DOCUMENT:  # type: ignore[attr-defined]
            raise UserError(f"{url} is larger than {MAX_DOCUMENT >> 30} GiB; split it, or use JSON Lines")
        file.seek(0)
        return _check_decoded(file.read(), url, 1)


def read_lines(url: str) -> Iterator[tuple[int, str]]:
    """(line number, line with its line feed), without holding the file in memory."""
    with _open(url) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise UserError(f"{url}, line {number}: longer than {MAX_LINE >> 20} MiB; use one record a line")
            yield number, _check_decoded(line, url, number)


def _parse_json(text: str, url: str, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{url}, line {line + error.lineno - 1}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise UserError(f"{url}, line {line}: JSON is nested too deeply") from None


def read_json(url: str) -> Any:
    return _parse_json(read_text(url), url)


def write_json(url: str, value: Any) -> None:
    files.write_bytes(url, json.dumps(value, indent=1).encode() + b"\n")


def read_yaml(url: str) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(read_text(url))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{url}, line {mark.line + 1}" if mark else url
        raise UserError(f"{where}: not valid YAML ({getattr(error, 'problem', None) or first_line(error)})") from None
    if not isinstance(content, (dict, type(None))):
        raise UserError(f"{url}: expected lines of `flag: value`")
    return content or {}


def start_of(url: str) -> str:
    """The first few thousand characters, less leading white space: enough to tell the format."""
    with _open(url) as file:
        return file.read(4096).lstrip()


def read_records(url: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """(where, object) for each entry of a JSON list or JSON Lines file. `where` is for error messages."""
    start = start_of(url)
    entries: Iterator[tuple[str, Any]]
    if start.startswith(("[", "{\n")):  # a list, or one object spread over lines
        whole = read_json(url)
        entries = ((f"{url}, entry {i}", e) for i, e in enumerate(whole if isinstance(whole, list) else [whole], 1))
    else:
        lines = ((n, line.strip()) for n, line in read_lines(url))
        entries = ((f"{url}, line {n}", _parse_json(line, url, n)) for n, line in lines if line)
    for where, entry in entries:
        if not isinstance(entry, dict):
            raise UserError(f"{where}: expected a JSON object, found {json.dumps(entry)[:40]}")
        yield where, entry


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _find(names: Sequence[str], column: Sequence[str]) -> int | None:
    """The place among `names` of the first spelling of a column that is there, ignoring case and spacing."""
    plain = [_plain(name) for name in names]
    return next((plain.index(_plain(spelling)) for spelling in column if _plain(spelling) in plain), None)


def pick(record: dict[str, Any], column: Sequence[str], where: str) -> Any:
    place = _find(list(record), column)
    if place is None:
        raise UserError(f"{where}: no field {' or '.join(column)}; it has {some(list(record))}")
    return list(record.values())[place]


def is_json(url: str) -> bool:
    return bool(re.match(r'\{\s*["}]|\[\s*[{\]]', start_of(url)))


def read_columns(url: str, *columns: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """(where, values) for each row of a CSV, JSON list or JSON Lines file. A column is a list of accepted names."""
    if is_json(url):
        return ((where, [pick(record, c, where) for c in columns]) for where, record in read_records(url))
    return _read_csv(url, columns)


def _read_csv(url: str, columns: Sequence[Sequence[str]]) -> Iterator[tuple[str, list[Any]]]:
    lines = (line for _, line in read_lines(url))
    top = []
    for line in itertools.islice(lines, HEADER_ROWS):  # the header is the first row that names every column
        top.append(line.strip()[:80])
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:65536].replace("\0", "")], delimiter=delimiter), [])
            places = [place for place in (_find(header, column) for column in columns) if place is not None]
            if len(places) == len(columns):
                yield from _csv_rows(url, lines, delimiter, len(top), len(header), places)
                return
    wanted = " and ".join("/".join(column) for column in columns)
    found = f"it starts with {next(filter(None, top))!r}" if any(top) else "it is empty"
    raise UserError(f"{url}: not JSON, and no header row with the columns {wanted}; {found}")


def _csv_rows(
    url: str, lines: Iterator[str], delimiter: str, offset: int, width: int, places: list[int]
) -> Iterator[tuple[str, list[Any]]]:
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            where, row = f"{url}, line {offset + reader.line_num}", [cell.strip() for cell in row]
            if not any(row):
                continue
            if len(row) <= max(places) or any(row[width:]):
                raise UserError(f"{where}: {len(row)} fields, not {width}; quote text that holds {delimiter!r}")
            yield where, [row[place] for place in places]
    except csv.Error as error:
        raise UserError(f"{url}, line {offset + reader.line_num}: {error}; check the quotes") from None
