"""Rows of answers as a file: JSON Lines, CSV, TSV or parquet by the suffix, and embeddings as safetensors.

A writer is given a function that yields the rows, and may call it twice: to learn the columns, then to write. So no
file has to fit into memory.
"""

from __future__ import annotations

import base64
import csv
import gzip
import importlib.util
import io
import itertools
import json
import re
import struct
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any, Callable, Dict, Iterator

from torch import Tensor

from ..errors import UserError
from ..formats import files

Row = Dict[str, Any]
Rows = Callable[[], Iterator[Row]]

NOT_WRITTEN = ("xlsx", "xls", "ods", "zip", "npy", "npz", "pt", "safetensors")  # nobody would expect JSON Lines there
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")  # how a cell begins that a spreadsheet would compute
NUMBER = re.compile(r"-\d+(\.\d+)?([eE][+-]?\d+)?")
LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows them in a text, and Python's splitlines() breaks there
GROUP_ROWS = 4096  # rows in a row group of parquet


def _format_of(url: str) -> str:
    name = files.basename(url)
    return files.extension(files.stem(name) if files.extension(name) == "gz" else name)


def require_known(url: str) -> None:
    """Check the name of a file of rows, before any work is done."""
    if _format_of(url) in NOT_WRITTEN:
        raise UserError(f"cannot write rows to {url}; end its name in .jsonl, .csv, .tsv or .parquet")
    if _format_of(url) == "parquet" and not importlib.util.find_spec("pyarrow"):
        raise UserError(f"{url} needs `pip install pyarrow`; or end its name in .jsonl or .csv")


def write_rows(url: str, rows: Rows) -> None:
    """The file appears only once it is whole."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(files.create(url))
        if files.extension(url) == "gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0))
        if _format_of(url) == "parquet":
            _write_parquet(file, rows)
        elif _format_of(url) in ("csv", "tsv"):
            _write_delimited(file, rows, "\t" if _format_of(url) == "tsv" else ",")
        else:
            file.writelines(map(json_line, rows()))


def _encoded(text: str) -> bytes:
    """Half a surrogate, as in the name of a file from another locale, is written as its escape."""
    return text.encode(errors="backslashreplace")


def json_line(row: Row) -> bytes:
    line = json.dumps(row, ensure_ascii=False)
    return _encoded(LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _in_order(names: Iterable[str]) -> list[str]:
    """As they first appear, but `error` last, wherever the first bad input stands."""
    return sorted(names, key=lambda name: name == "error")


# ---------------------------------------------------------------------------------------------------------------------
# CSV


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if value is None:
        return ""
    text = _as_text(value)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def _write_delimited(file: IO[bytes], rows: Rows, delimiter: str) -> None:
    names: dict[str, None] = {}
    is_ascii = True
    for row in rows():
        names.update(dict.fromkeys(row))
        is_ascii = is_ascii and _as_text(row).isascii()
    columns = _in_order(names)
    encoding = "utf-8" if is_ascii else "utf-8-sig"  # without the mark, Excel reads the system's code page
    stream = io.TextIOWrapper(file, encoding, errors="backslashreplace", newline="")
    writer = csv.writer(stream, delimiter=delimiter)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows())
    stream.detach()


# ---------------------------------------------------------------------------------------------------------------------
# Parquet


def _groups(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while group := list(itertools.islice(rows, GROUP_ROWS)):
        yield group


def _column_types(rows: Rows) -> dict[str, Any]:
    """pyarrow's type for each column. It is None where the values have none in common: those are written as text."""
    import pyarrow

    types: dict[str, Any] = {}
    for group in _groups(rows()):
        for name in dict.fromkeys(name for row in group for name in row):
            so_far = types.setdefault(name, pyarrow.null())
            if so_far is None:
                continue
            try:
                here = pyarrow.array([row.get(name) for row in group]).type
                both = [pyarrow.schema([("column", kind)]) for kind in (so_far, here)]
                types[name] = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError, UnicodeError):
                types[name] = None
    has_empty_object = {name for name in types if "struct<>" in str(types[name])}  # parquet has no type for that
    return {name: None if name in has_empty_object else types[name] for name in _in_order(types)}


def _write_parquet(file: IO[bytes], rows: Rows) -> None:
    import pyarrow.parquet

    types = _column_types(rows)
    schema = pyarrow.schema([(name, pyarrow.string() if kind is None else kind) for name, kind in types.items()])
    mixed = [name for name, kind in types.items() if kind is None]
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(rows()):
            for row in group:
                row.update({name: _encoded(_as_text(row[name])) for name in mixed if row.get(name) is not None})
            writer.write_table(pyarrow.Table.from_pylist(group, schema))


# ---------------------------------------------------------------------------------------------------------------------
# Embeddings. Until they are written, each is the `prediction` of a row, as text.


def packed(vectors: Tensor) -> list[Row]:
    """(B, D) -> an answer for each vector."""
    values = vectors.detach().float().cpu().numpy().astype("<f4")
    return [{"prediction": base64.b64encode(vector.tobytes()).decode()} for vector in values]


def vector_bytes(row: Row) -> bytes:
    """Of little-endian float32 values. It is empty for an input that could not be read."""
    return base64.b64decode(row.get("prediction", ""))


def without_vector(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "prediction"}


def list_beside(url: str) -> str:
    """The file that says which input each row of the embeddings at `url` is."""
    return f"{files.stem(url)}.inputs.jsonl"


def write_embeddings(url: str, rows: Rows) -> None:
    """A safetensors file is a header and then the values, so it can be written a row at a time."""
    write_rows(list_beside(url), lambda: map(without_vector, rows()))
    count = sum(1 for _ in rows())
    row_bytes = len(next(filter(None, map(vector_bytes, rows()))))
    tensor = {"dtype": "F32", "shape": [count, row_bytes // 4], "data_offsets": [0, count * row_bytes]}
    header = json.dumps({"embeddings": tensor}).encode()
    header += b" " * (-len(header) % 8)
    with files.create(url) as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for row in rows():
            file.write(vector_bytes(row) or bytes(row_bytes))
