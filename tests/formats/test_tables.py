"""The table reader: every container gives the same rows, and what is ambiguous is said."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from data.errors import UserError
from data.formats import plain, tables, text

NAME, CAPTION = ["name"], ["caption", "text"]
ROWS = [{"name": "007", "caption": "NA"}, {"name": "1.10", "caption": 'a "b",\n\nc'}]


def as_csv(rows, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return out.getvalue().encode()


def as_parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


def zipped(content, names=("folder/rows", "__MACOSX/._rows")):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return out.getvalue()


FORMS = {
    "csv": as_csv,
    "tsv": lambda rows: as_csv(rows, "\t"),
    "list": lambda rows: json.dumps(rows).encode("utf-16"),
    "lines": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "jq": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "parquet": as_parquet,
}


@pytest.fixture
def read(tmp_path):
    def rows_of(content, *columns):
        (tmp_path / "table").write_bytes(content)
        return [row for _, row in tables.read(str(tmp_path / "table"), *columns)]

    return rows_of


@pytest.mark.parametrize("form", FORMS)
def test_every_format_in_every_packing(read, form):
    for pack in (bytes, gzip.compress, zipped, bz2.compress, lzma.compress):
        assert read(pack(FORMS[form](ROWS))) == read(pack(FORMS[form](ROWS)), NAME, CAPTION) == ROWS


@pytest.mark.parametrize("form", FORMS)
def test_random_cells_come_back(read, form):
    for seed in range(30):
        rng = random.Random(seed)
        cells = [f"x{''.join(rng.choices(['a', '猫', ',', ';', chr(34), ' ', chr(10), '|'], k=5))}y" for _ in range(12)]
        rows = [dict(zip(["name", "caption", "more"], cells[i : i + 3])) for i in range(0, 12, 3)]
        assert read(FORMS[form](rows), NAME) == rows


def test_a_json_object_may_break_anywhere_or_nowhere(read, monkeypatch):
    pieces = ["{", '"entries"', ":", "[", "{", '"a"', ":", "1", "}", ",", "2", "]", "}"]
    for seed in range(50):
        rng = random.Random(seed)
        content = "".join(rng.choice(["", " ", "\n"]) + piece for piece in pieces)
        assert read(content.encode()) == [{"entries": [{"a": 1}, 2]}]
    monkeypatch.setattr(plain, "MAX_LINE", 10)
    assert read("".join(pieces).encode()) == [{"entries": [{"a": 1}, 2]}]


def test_what_is_missing_is_none(read):
    rows = [{"a": float("nan"), "b": None}]
    assert read(json.dumps(rows).encode()) == read(as_parquet(rows)) == [{"a": None, "b": None}]
    assert read(b"a,b\n1\na,b\n2,\n", ["a"]) == [{"a": "1", "b": None}, {"a": "2", "b": ""}]


def test_lone_quote_marks_in_a_tsv_are_text(read):
    for seed in range(50):
        rng = random.Random(seed)
        captions = rng.choices(['"Open all day', 'a pipe of 12"', '"Hi" and "Bye"', "plain"], k=5)
        lines = [f"{number}\t{caption}\n" for number, caption in enumerate(captions)]
        assert [row["caption"] for row in read("".join(["name\tcaption\n", *lines]).encode())] == captions


def test_quote_marks_that_join_rows_of_a_csv_are_named(read, capsys):
    assert len(read(b'name,caption\n1,"Open\n2,a goat\n3,12"\n')) == 1
    assert "one row of lines 2 to 4" in capsys.readouterr().out


def test_rivals_and_unused_columns_are_named_once(tmp_path, capsys):
    (tmp_path / "table").write_text("text,Caption,note,note,empty,\n" + "a,b,c,d,,e\n" * 3)
    for where, row in tables.read(str(tmp_path / "table"), CAPTION):
        assert tables.pick(row, CAPTION, where) == "b"
        tables.unused(row, where, CAPTION)
    remarks = [line.partition("table: ")[2] for line in capsys.readouterr().out.splitlines()]
    assert "Caption and text, Caption is used" in remarks[0]
    assert remarks[1:] == [f"not used: {name}" for name in ("text", "note", "note (column 4)", "column 6")]


def test_a_folder_of_parquet_parts(tmp_path):
    for number, row in enumerate(ROWS):
        (tmp_path / f"train-{number}.parquet").write_bytes(as_parquet([row]))
    (tmp_path / "README.md").write_text("about")
    expected = [(f"{tmp_path}/train-{number}.parquet, row 1", row) for number, row in enumerate(ROWS)]
    assert list(text.read_records(str(tmp_path))) == expected
    (tmp_path / "test-0.parquet").write_bytes(as_parquet(ROWS))
    assert list(tables.read(f"{tmp_path}/train*.parquet")) == expected
    with pytest.raises(UserError, match="several splits"):
        list(tables.read(str(tmp_path)))


FAULTS = {
    "several columns are called name": b"name,name\na,b\n",
    "'?name'? twice": b'{"name": "a", "name": "b"}',
    "holds 2 files": zipped(b"name\na\n", ["a.csv", "b.csv"]),
    "save it as CSV": zipped(b"", ["[Content_Types].xml", "xl/workbook.xml"]),
    "damaged gzip": gzip.compress(as_csv(ROWS))[:-12],
    "damaged zip": zipped(as_csv(ROWS))[:-30],
    "damaged parquet": as_parquet(ROWS)[:-30],
    "unpacks to over": gzip.compress(b"name\n" + b" " * (4 << 20)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(read, monkeypatch, message):
    monkeypatch.setattr(plain, "ALWAYS_UNPACKED", 1 << 20)
    with pytest.raises(UserError, match=f"table.*{message}"):
        read(FAULTS[message], NAME)
