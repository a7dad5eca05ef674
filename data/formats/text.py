"""Text files as people save them: plain text, JSON and YAML, and a few columns of any table.

All of them may be packed, and have any Unicode encoding and line ending. For whole rows, see tables.py.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import UserError, first_line
from . import files, plain, tables
from .columns import pick
from .delimited import HEADER_ROWS  # noqa: F401
from .plain import MAX_DOCUMENT, MAX_LINE, UNDECODED, decode, encoding_of, read_lines, read_text, start_of  # noqa: F401

MAX_YAML = 16 << 20  # characters in a YAML file's values, with every alias written out

# ---------------------------------------------------------------------------------------------------------------------
# Tables and JSON


def read_columns(url: str, *columns: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """`where` and the values in these columns, for each row of a table. A column is the list of its possible names."""
    for where, row in tables.read(url, *columns):
        yield where, [pick(row, column, where) for column in columns]


def is_json(url: str) -> bool:
    """Whether `read_records` can read it, which holds for parquet too."""
    return tables.has_records(url)


def read_records(url: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """`where` and the object, for each entry of JSON or JSON Lines, or each row of parquet."""
    return tables.records(url)


def read_json(url: str) -> Any:
    """A parquet table is a list of objects."""
    if tables.is_parquet(url):
        return [row for _, row in tables.records(url)]
    with plain.parsing_json(url):
        return json.loads(read_text(url))


def write_json(url: str, value: Any) -> None:
    files.write_bytes(url, json.dumps(value, indent=1).encode() + b"\n")


# ---------------------------------------------------------------------------------------------------------------------
# YAML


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
