"""CSV and TSV: the header below any title rows, the separator, and what a quote mark means. Cells stay text."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import UserError
from . import notes, plain
from .columns import BadRow, MissingColumn, candidates

HEADER_ROWS = 20  # a header is looked for this far down
DELIMITERS = ",;\t|"


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    def names(self) -> list[str]:
        """A column without a name of its own is called by its number, as in `column 3` or `note (column 4)`."""
        names: list[str] = []
        for number, cell in enumerate(self.cells, 1):
            names.append(f"{cell} (column {number})" if cell in names else cell or f"column {number}")
        return names

    def fits(self, line: str) -> bool:
        """Whether the line is a whole row if its quote marks mean nothing."""
        cells = line.split(self.delimiter)
        return len(cells) >= len(self.cells) and not "".join(cells[len(self.cells) :]).strip()


def read(url: str, columns: Sequence[Sequence[str]], lenient: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    header = find_header(url, columns)
    names = header.names()
    needed = max((names.index(candidates(names, column)[0]) + 1 for column in columns), default=0)
    is_by_lines = header.delimiter == "\t" and all(header.fits(line) for _, line in _body(url, header) if line.strip())
    for number, row in _split_lines(url, header) if is_by_lines else _split_quoted(url, header):
        cells = [cell.strip() for cell in row]
        if not any(cells) or cells == header.cells:  # files that are joined repeat their header
            continue
        where = f"{url}, line {number}"
        if len(cells) < needed or any(cells[len(names) :]):
            problem = f"{len(cells)} fields, not {len(names)}; quote text that holds {header.delimiter!r}"
            if not lenient:
                raise UserError(f"{where}: {problem}")
            yield where, BadRow(problem)
            continue
        yield where, dict(itertools.zip_longest(names, cells[: len(names)]))


def find_header(url: str, columns: Sequence[Sequence[str]]) -> Header:
    """The first line that names every column. If none is asked for, the first that has any text."""
    first_text = ""
    for number, line in itertools.islice(plain.read_lines(url), HEADER_ROWS):
        if not line.strip(f'{DELIMITERS}" \n') or line.startswith("sep="):
            continue
        first_text = first_text or line.strip()[:80]
        parsable = line[:65536].replace("\0", "")  # the csv module refuses huge fields and NUL
        readings = [Header(number, delimiter, _cells(parsable, delimiter)) for delimiter in DELIMITERS]
        fitting = [header for header in readings if all(candidates(header.cells, column) for column in columns)]
        if fitting:
            header = max(fitting, key=lambda header: len(header.cells))
            _require_distinct(header, columns, url)
            return header
    wanted = " and ".join("/".join(column) for column in columns)
    instead = f"it starts with {first_text!r}" if first_text else "it is empty"
    problem = f"not JSON, and no header row{' with the columns ' if columns else ''}{wanted}"
    raise MissingColumn(f"{url}: {problem}; {instead}")


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _require_distinct(header: Header, columns: Sequence[Sequence[str]], url: str) -> None:
    for column in columns:
        name = candidates(header.cells, column)[0]
        if header.cells.count(name) > 1:
            raise UserError(f"{url}, line {header.line}: several columns are called {name}; rename all but one")


def _body(url: str, header: Header) -> Iterator[tuple[int, str]]:
    return itertools.islice(plain.read_lines(url), header.line, None)


def _split_lines(url: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """For a TSV whose every line is a row. Most are written without quoting, so a lone quote mark is text."""
    for number, line in _body(url, header):
        yield number, [_unquoted(cell.strip()) for cell in line.split("\t")]


def _unquoted(cell: str) -> str:
    is_quoted = re.fullmatch('".*"', cell) and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _split_quoted(url: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row's last line and its cells, which may hold separators and line breaks between quote marks."""
    csv.field_size_limit(plain.MAX_LINE)
    lines = (line for _, line in _body(url, header))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    first = header.line + 1
    is_warned = False
    try:
        for row in reader:
            last = header.line + reader.line_num
            if last > first and not is_warned and _looks_like_rows(row, header):
                is_warned = True
                notes.add(url, f"quote marks make one row of lines {first} to {last}; check that they should")
            yield last, row
            first = last + 1
    except csv.Error as error:
        where = f"{url}, line {header.line + reader.line_num}"
        raise UserError(f"{where}: {error}; check the quotes from line {first} on") from None


def _looks_like_rows(row: list[str], header: Header) -> bool:
    lines = header.delimiter.join(row).split("\n")
    return len(header.cells) > 1 and all(header.fits(line) for line in lines if line.strip())
