import csv
import io
import json
import os

import numpy as np
import pytest
import torch

from data.errors import UserError
from data.formats import text, weights

COLUMNS = ["file_name", "image"], ["caption"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def random_rows(seed):
    rng = np.random.RandomState(seed)
    pieces = ["a", "é", "猫", " b", ",", ";", '"', "\nc", "\td", "{"]
    return [[f"{i}.jpg", "x" + "".join(rng.choice(pieces, 6))] for i in range(8)]


def as_csv(rows, header=("file_name", "caption"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def as_reordered_csv(rows):
    reordered = [[caption, "-", name] for name, caption in rows]
    return as_csv(reordered, ("caption", "note", "image"), quoting=csv.QUOTE_ALL)


def as_objects(rows):
    return [{"Image": name, "n": 1, "Caption": caption} for name, caption in rows]


FORMS = {
    "comma": as_csv,
    "semicolon": lambda rows: "sep=;\n" + as_csv(rows, delimiter=";"),
    "tab": lambda rows: as_csv(rows, delimiter="\t"),
    "title and case": lambda rows: "[draft] My captions,,\n\n" + as_csv(rows, ("File Name", " CAPTION")) + ",\n\n",
    "reordered": as_reordered_csv,
    "json list": lambda rows: "\n" + json.dumps(as_objects(rows), indent=2, ensure_ascii=False),
    "json lines": lambda rows: "\n\n".join(json.dumps(row, ensure_ascii=False) for row in as_objects(rows)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_a_table_reads_the_same(tmp_path, form):
    file = tmp_path / "mes légendes.txt"
    for seed, encoding in enumerate(ENCODINGS):
        for ending in ("\n", "\r\n", "\r"):
            file.write_bytes(FORMS[form](random_rows(seed)).replace("\n", ending).encode(encoding))
            assert [values for _, values in text.read_columns(str(file), *COLUMNS)] == random_rows(seed)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"image,words\na,b\n", "no header row with the columns file_name/image and caption.*image,words"),
        (b"image,caption\na,b\nc,one, two\n", "line 3: 3 fields, not 2"),
        (b"image,caption\na\n", "line 2: 1 fields"),
        (b'image,caption\na,"b\nc,d\n', "line 3.*quotes"),
        (b"image,caption\na,caf\xe9\n", "line 2: not UTF-8"),
        (b'{"image": "a", "caption": "b"}\n\n{"image": \n', "line 3: not valid JSON"),
        (b'{"image": "a", "words": "b"}\n', "line 1: no field caption; it has image, words"),
        (b'[{"image": "a", "caption": "b"}, 5]', "entry 2: expected a JSON object"),
        (b"", "no header row"),
    ],
)
def test_faults_name_file_and_line(tmp_path, content, message):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(UserError, match=f"table.*{message}"):
        list(text.read_columns(str(tmp_path / "table"), *COLUMNS))


def test_huge_lines_and_files_are_refused_unread(tmp_path):
    (tmp_path / "huge").write_text('{"a": 1}\n{"a": ')
    os.truncate(tmp_path / "huge", 1 << 40)
    with pytest.raises(UserError, match="line 2: longer than"):
        list(text.read_records(str(tmp_path / "huge")))
    with pytest.raises(UserError, match="larger than"):
        text.read_json(str(tmp_path / "huge"))


def test_pickled_objects_are_never_built(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": torch.ones(1), "extra": MakesAFolder()}, tmp_path / "x.pt")
    with pytest.raises(UserError, match="Python objects"):
        weights.read(str(tmp_path / "x.pt"))
    assert not (tmp_path / "made").exists()
