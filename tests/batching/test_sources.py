"""A user's files read in place: the records, their two sides, the index in the cache, and what is said of them."""

import csv
import gzip
import io
import json
import os
import pickle
import random
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import fsspec
import numpy as np
import pyarrow.parquet
import pytest
from harness import fixture
from PIL import Image

from data import convert
from data.batching import sources
from data.batching.sources import CAPTIONED, IMAGES, LABELLED
from data.errors import Rejected, UserError
from data.formats import images, indexes
from data.formats.records import BOXES, CAPTION, IMAGE, QUESTION, Wanted
from data.formats.shards import Shards, write_shards
from data.run import pictures

PAIRS = Wanted({"prompt": ["prompt"], "completion": ["completion"]}, key=["prompt"])
FORMATS = ["csv", "tsv", "csv.gz", "json", "jsonl", "jsonl.gz", "parquet"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NANORECIPES_CACHE", str(tmp_path / ".cache"))


def png(shade):
    return images.encode(Image.new("L", (4, 2), shade))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, (str, bytes)):
        content = json.dumps(content)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_table(path, rows):
    if ".parquet" in path:
        write(path, "")
        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    text = io.StringIO()
    if ".json" in path:
        text.write("\n".join(map(json.dumps, rows)) if ".jsonl" in path else json.dumps(rows))
    else:
        csv.writer(text, delimiter="\t" if ".tsv" in path else ",").writerows([rows[0], *map(dict.values, rows)])
    return write(path, gzip.compress(text.getvalue().encode()) if path.endswith(".gz") else text.getvalue())


def config(**flags):
    texts = "train_data val_data val_split image_root image_column text_column label_column".split()
    return SimpleNamespace(**{**dict.fromkeys(texts, ""), "val_fraction": 0.0, **flags})


def at_once(work):
    return work()


def opened(path, wanted=CAPTIONED, **flags):
    return sources.open_data(config(train_data=str(path), **flags), wanted, at_once)


def inputs(path, wanted=IMAGES, **flags):
    return sources.open_inputs(config(inputs=path, **flags), wanted, at_once)


def shade(record):
    return record.image().getpixel((0, 0))[0]


def seen(source):
    return [(shade(record), record.caption or record.label) for record in source]


def refusal(*arguments, **flags):
    with pytest.raises(UserError) as error:
        opened(*arguments, **flags)
    return str(error.value)


# ---------------------------------------------------------------------------------------------------------------------
# Layouts


def test_a_folder_with_text_files_says_what_it_leaves_out():
    for number, name in enumerate(["b", "a é", "more/c", "bare", ".hidden", "__MACOSX/d"]):
        write(f"p/{name}.png", png(number))
        if name != "bare":
            write(f"p/{name}.txt", f"on\r\n {name}\n".encode("utf-16"))
    write("p/phone.HEIC", b"")
    write("p/photos.tar.gz", b"")
    os.symlink("..", "p/more/loop")
    data = opened("p/")
    assert seen(data.train) == [(1, "on a é"), (0, "on b"), (2, "on more/c")] and data.val is None
    assert "3 images from p/" in data.summary() and "left out 1 (no caption), such as p/bare.png" in data.summary()
    assert "not read: phone.HEIC" in data.summary()
    assert opened("p/").summary() == data.summary()  # from the cache too
    assert seen(opened("p/*.png").train) == [(1, "on a é"), (0, "on b")]


def test_classes_and_splits_from_folders():
    for number, name in enumerate(["Train/10/a", "Train/9/deep/b", "Train/loose", "valid/9/c", "test/10/d"]):
        write(f"set/{name}.png", png(number))
    data = opened("set", LABELLED, val_fraction=0.5)
    assert (seen(data.train), seen(data.val), data.classes) == ([(0, "10"), (1, "9")], [(3, "9")], ["9", "10"])
    assert "splits not used: test (1)" in data.summary() and "--val_fraction is not used" in data.summary()
    assert seen(opened("set", LABELLED, val_split="test").val) == [(4, "10")]
    assert len(opened("set", IMAGES).train) == 3
    assert "no split tset, only Train (2), test (1), valid (1)" in refusal("set", LABELLED, val_split="tset")


@pytest.mark.parametrize("wanted", [IMAGES, LABELLED])
def test_a_class_may_be_called_train(wanted):
    for number, name in enumerate("bus car ship tank train tram".split()):
        write(f"set/{name}/1.png", png(number))
    assert len(opened("set", wanted).train) == 6


def test_a_spreadsheet_of_any_name_beside_the_photographs():
    for number in range(3):
        write(f"p/images/{number}.png", png(number))
    write("p/my labels.csv", "Holiday\n\nFile name;Class;Note\n0.png;7.0;x\nimages\\1.PNG;cat;\ngone.png;cat;\n")
    data = opened("p", LABELLED)
    assert seen(data.train) == [(0, "7"), (1, "cat")]
    for said in ["label = Class", "not used: Note", "left out 1 (missing image)", "line 6", "no row for 1 images"]:
        assert said in data.summary()
    shutil.copy("p/my labels.csv", "p/other.csv")
    assert "several tables" in refusal("p", LABELLED)


def test_splits_and_classes_as_people_type_them():
    rows = [
        ("train/0.png", "cat", ""),
        ("val/1.png", "cat", ""),
        ("2.png", "Cat.", "Train."),
        ("3.png", "ant", "ＶＡＬ"),
    ]
    for number, (name, _, _) in enumerate(rows):
        write(f"p/{name}", png(number))
    write_table("p/metadata.csv", [dict(zip(["image", "label", "split"], row)) for row in rows])
    data = opened("p", LABELLED)
    assert (seen(data.train), seen(data.val)) == ([(0, "cat"), (2, "Cat.")], [(1, "cat"), (3, "ant")])
    assert "different classes: 'Cat.' and 'cat'" in data.summary()


def test_tables_named_after_their_splits():
    for number, name in enumerate(["train-0.jsonl", "train-1.jsonl", "dev.csv", "extra.csv"]):
        write_table(f"set/data/{name}", [{"prompt": name, "completion": str(number)}])
    data = opened("set", PAIRS)
    assert [[record.values["completion"] for record in side] for side in data[:2]] == [["0", "1"], ["2"]]
    assert "not used: extra.csv" in data.summary()
    assert len(opened("set/data/dev.csv", PAIRS).train) == 1


def test_hugging_faces_parquet_with_named_classes():
    schema = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "ant"]}}}})}
    for split, labels in [("train", [0, 1]), ("validation", [1, -1])]:
        rows = [{"file": "gone.png", "image": {"bytes": png(9 + n), "path": "x.png"}, "label": n} for n in labels]
        table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(schema)
        pyarrow.parquet.write_table(table, f"{split}-00000-of-00001.parquet")
    data = opened(".", LABELLED)
    assert (seen(data.train), seen(data.val)) == ([(9, "cat"), (10, "ant")], [(10, "ant")])
    assert data.train[0].row == {"file": "gone.png", "image": "x.png", "label": "cat"}
    assert "1 of the 1 held-out records have their image in the training data too" in data.summary()


def test_cocos_folder_gives_captions_or_boxes():
    for number, split in enumerate(["train2017", "val2017"]):
        write(f"coco/{split}/1.png", png(number))
        listed = {"images": [{"id": 1, "file_name": "1.png", "width": 4, "height": 2}]}
        captions = [{"image_id": 1, "caption": f"{split} {n}"} for n in (1, 2)]
        write(f"coco/annotations/captions_{split}.json", {**listed, "annotations": captions})
        things = [{"image_id": 1, "category_id": 5, "bbox": [0, 0, 3, 2]}]
        categories = [{"id": 5, "name": "kite"}]
        write(f"coco/annotations/instances_{split}.json", {**listed, "annotations": things, "categories": categories})
    data = opened("coco")
    assert seen(data.train) == [(0, "train2017 1"), (0, "train2017 2")]
    assert [(shade(record), record.captions) for record in data.val.by_image()] == [(1, ["val2017 1", "val2017 2"])]
    (record,) = opened("coco", Wanted({"image": IMAGE, "boxes": BOXES})).val
    assert record.values["boxes"] == [{"label": "kite", "box": [0, 0, 3, 2], "size": [4, 2]}]
    assert len(inputs("coco/annotations/captions_val2017.json")) == 1


def test_karpathys_file_and_flickr8ks_folder_bring_their_splits():
    rows = []
    for number, split in enumerate(["train", "restval", "val", "test"]):
        write(f"f/Images/{number}.png", png(number))
        rows.append({"filename": f"{number}.png", "split": split, "sentences": [{"raw": split}]})
    write("k.json", {"images": rows})
    data = opened("k.json", image_root="f/Images")
    assert (seen(data.train), seen(data.val)) == ([(0, "train"), (1, "restval")], [(2, "val")])

    write("f/Flickr8k.token.txt", "0.png#0\tA dog .\n1.png#0\tA cat .\n0.png#1\tA pup .\n")
    write("f/Flickr_8k.trainImages.txt", "0.png\n")
    write("f/Flickr_8k.devImages.txt", "1.png\n")
    data = opened("f")
    assert data.train.captions_of(1) == ["A dog .", "A pup ."] and seen(data.val) == [(1, "A cat .")]
    assert seen(sources.open_data(config(val_data="f"), CAPTIONED, at_once, training=False).val) == [(1, "A cat .")]
    assert [shade(record) for record in inputs("f/Flickr_8k.devImages.txt")] == [1]


def test_plain_text_and_a_recipes_own_reader():
    write("a.txt", "One, two.\r\n\r\nAnd, text, three\n")
    texts = [record.values["text"] for record in opened("a.txt", Wanted({"text": ["text"]})).train]
    assert texts == ["One, two.", "And, text, three"]
    for mark in ("?", "!"):
        assert opened("a.txt", PAIRS._replace(reader=Marked(mark))).train[0].values["prompt"] == f"One{mark}"


class Marked(NamedTuple):
    mark: str

    def __call__(self, url):
        yield f"{url}, line 1", {"prompt": Path(url).read_text()[:3] + self.mark, "completion": "x"}


@pytest.mark.parametrize("cell", ['["a, b", "it\'s"]', "['a, b', \"it's\"]", "['a, b'\n \"it's\"]"])
def test_a_list_of_captions_in_a_csvs_cell(cell):
    write("1.png", png(1))
    write_table("t.csv", [{"image": "1.png", "caption": text} for text in (cell, "[draft] c")])
    assert [record.caption for record in opened("t.csv").train] == ["a, b", "it's", "[draft] c"]


def test_a_remote_folder():
    storage = fsspec.filesystem("memory")
    for number in range(8):
        storage.pipe(f"/sources/{'ab'[number % 2]}/{number}.png", png(number))
        write(f"local/{'ab'[number % 2]}/{number}.png", png(number))
    remote, local = (opened(path, LABELLED, val_fraction=0.5) for path in ("memory://sources", "local"))
    assert seen(remote.val) == seen(local.val) and remote.train.fingerprint() == local.train.fingerprint()
    assert remote.train.ranges([(0, 0)]) == [images.whole(remote.train[0].images[0])]
    storage.pipe("/sources/a/9.png", png(9))
    assert len(opened("memory://sources", LABELLED).train) == 9
    storage.rm("/sources", recursive=True)


# ---------------------------------------------------------------------------------------------------------------------
# Messages


def test_columns_by_flag():
    write("1.png", png(1))
    write_table("t.csv", [{"picture": "1.png", "words": "one"}])
    write_table("t.jsonl", [{"picture": "1.png", "words": "one"}])
    write_table("other.csv", [{"image": "1.png", "caption": "two"}])
    for table in ("t.csv", "t.jsonl"):
        assert f"--train_data: {table}" in refusal(table) and "--image_column, --text_column" in refusal(table)
    data = opened("t.csv", image_column="picture", text_column="words", val_data="other.csv")
    assert (seen(data.train), seen(data.val)) == ([(1, "one")], [(1, "two")])
    assert "words" in refusal("other.csv", text_column="words")
    assert "has no column words" in refusal(
        "other.csv", Wanted({"image": IMAGE}, {"caption": CAPTION}), text_column="words"
    )


def test_bad_input_names_the_file_the_row_and_the_fix():
    write("elsewhere/far/1.png", png(1))
    write("t/a.csv", "image,caption\n1.png,one\n")
    assert "t/a.csv, line 2" in refusal("t/a.csv") and "--image_root" in refusal("t/a.csv")
    assert seen(opened("t/a.csv", image_root="elsewhere/far").train) == [(1, "one")]
    assert "holds out none" in refusal("t/a.csv", image_root="elsewhere", val_fraction=1e-9)
    write("t/b.csv", "image,caption\n1.png,one, two\n")
    assert "t/b.csv, line 2: 3 fields" in refusal("t/b.csv")
    assert "metadata.csv" in refusal("elsewhere") and "folder for each class" in refusal("elsewhere/far", LABELLED)
    assert "gone does not exist" in refusal("gone") and "no file matches" in refusal("t/*.tsv")


def test_a_table_that_cannot_be_read_is_named_with_its_fault():
    write("p/1.png", png(1))
    write("p/words.csv", "image,caption\n1.png,café\n".encode("latin-1"))
    assert "p/words.csv, line 2: not UTF-8" in refusal("p")
    write("p/words.xlsx", b"")
    assert "save it as CSV" in refusal("p")
    write("web.csv", "image,caption\nhttps://example.invalid/1.png,one\n")
    assert "download the images first" in refusal("web.csv")


# ---------------------------------------------------------------------------------------------------------------------
# The two sides


@pytest.mark.parametrize("seed", range(3))
def test_a_fraction_follows_the_pictures_whatever_holds_them(seed):
    rng = random.Random(seed)
    fraction = rng.uniform(0.2, 0.6)
    shades = rng.sample(range(256), 40)
    named = {f"{rng.getrandbits(40):x}.png": rng.choice(shades) for _ in range(60)}  # some are copies
    rows = [{"image": rng.choice(list(named)), "caption": f'é, "{number}"'} for number in range(150)]
    for name, value in named.items():
        write(f"set/{name}", png(value))
    for suffix in FORMATS:
        write_table(f"set/t.{suffix}", rows)
    write_table("bytes.parquet", [{**row, "image": png(named[row["image"]])} for row in rows])
    shutil.copytree("set", "moved")

    first = opened("set/t.csv", val_fraction=fraction)
    train, val = seen(first.train), seen(first.val)
    assert sorted(train + val) == sorted((named[row["image"]], row["caption"]) for row in rows)
    assert not {value for value, _ in train} & {value for value, _ in val}
    for path in [*(f"moved/t.{suffix}" for suffix in FORMATS), "bytes.parquet"]:
        data = opened(path, val_fraction=fraction)
        assert (seen(data.train), seen(data.val)) == (train, val)
        assert path == "bytes.parquet" or data.train.fingerprint() == first.train.fingerprint()

    write_table("set/t.csv", rng.sample(rows, 100))
    fewer = opened("set/t.csv", val_fraction=fraction)
    assert set(seen(fewer.train)) < set(train) and set(seen(fewer.val)) < set(val)
    for record in first.train.by_image():
        assert record.captions == [row["caption"] for row in rows if row["image"] == record.row["image"]]


@pytest.mark.parametrize("seed", range(3))
def test_a_fraction_keeps_a_prompts_rows_together(seed):
    rng = random.Random(seed)
    rows = [{"prompt": rng.randrange(1000), "completion": f"row {number}"} for number in range(2000)]
    held_out = []
    for suffix in ("csv", "jsonl", "parquet"):
        write_table(f"t.{suffix}", rows)
        data = opened(f"t.{suffix}", PAIRS, val_fraction=0.25)
        train, val = ({str(record.values["prompt"]) for record in side} for side in data[:2])
        assert not train & val and len(data.train) + len(data.val) == 2000
        held_out.append(val)
    assert held_out[0] == held_out[1] == held_out[2] and 0.19 < len(val) / len(train | val) < 0.31
    assert val < {str(record.values["prompt"]) for record in opened("t.csv", PAIRS, val_fraction=0.5).val}


def test_a_fraction_keeps_conversations_with_the_same_questions_together():
    chats = [
        [{"role": "user", "content": f"Is {n // 2} odd?"}, {"role": "assistant", "content": n}] for n in range(200)
    ]
    write_table("t.jsonl", [{"messages": chat} for chat in chats])
    data = opened("t.jsonl", Wanted({"chat": ["messages"]}), val_fraction=0.5)
    train, val = ({record.values["chat"][0]["content"] for record in side} for side in data[:2])
    assert train and val and not train & val


# ---------------------------------------------------------------------------------------------------------------------
# The index


@pytest.mark.parametrize(
    "path, change",
    [
        ("p", lambda: write("p/a/1.txt", "eno")),
        ("p", lambda: write("p/a/1.png", png(7))),
        ("p", lambda: write("p/b/2.txt", "two")),
        ("p", lambda: write("p/metadata.csv", "image,text\na/1.png,uno\n")),
        ("t.csv", lambda: write("t.csv", "image,text\np/a/1.png,eno\np/b/2.png,two\n")),
        ("t.csv", lambda: write("p/c/3.png", png(3))),
        ("t.csv", lambda: os.remove("p/b/2.png")),
        ("p/*/*.png", lambda: (write("p/c/3.png", png(3)), write("p/c/3.txt", "three"))),
    ],
)
def test_a_change_is_noticed_and_nothing_else_is_indexed_again(path, change, monkeypatch):
    for name, content in {"a/1.png": png(1), "a/1.txt": "one", "b/2.png": png(2)}.items():
        write(f"p/{name}", content)
    write("t.csv", "image,text\np/a/1.png,one\np/b/2.png,two\np/c/3.png,three\n")
    write("t.csv", Path("t.csv").read_text() + "p/a/1.png,again\n")
    before = opened(path).train.fingerprint()
    with monkeypatch.context() as patch:
        patch.setattr(indexes, "_build", None)
        assert opened(path).train.fingerprint() == before
    change()
    after = opened(path).train.fingerprint()
    shutil.rmtree(".cache")
    assert before != after == opened(path).train.fingerprint()


def test_a_source_is_picklable_and_outlives_its_cache(monkeypatch):
    write_table("t.parquet", [{"image": png(n), "caption": ["a", "b"]} for n in range(3)])
    source = opened("t.parquet").train.take([5, 0])
    assert seen(pickle.loads(pickle.dumps(source))) == [(2, "b"), (0, "a")]
    (source.index.folder / "records").unlink()
    assert seen(source) == [(2, "b"), (0, "a")] and len(opened("t.parquet").train) == 6

    def on_another_machine(work):
        found = work()
        monkeypatch.setenv("NANORECIPES_CACHE", ".other")
        return found

    assert len(sources.open_data(config(train_data="t.parquet"), CAPTIONED, on_another_machine).train) == 6


def test_the_converter_writes_the_records_that_are_read_in_place():
    for number in range(6):
        write(f"p/{number % 2}/{number}.png", png(number))
    write_table("p/words.csv", [{"img": f"{n}.png", "captions": json.dumps([f"a {n}", f"b {n}"])} for n in range(6)])
    convert.main(["folder", "p", "shards"])
    assert sources.is_shards("shards") and not sources.is_shards("p") and sum(Shards("shards").counts) == 12
    assert sorted(seen(opened("shards").train)) == seen(opened("p").train)


# ---------------------------------------------------------------------------------------------------------------------
# Inputs


def test_a_folders_inputs_are_all_its_images_by_path():
    names = ["p/a b/1.png", "p/a.png", "p/a/2.png", "p/broken.heic", "p/val/3.png"]
    for name in names:
        write(name, b"no" if "broken" in name else png(1))
    write("p/metadata.csv", "image,caption\na.png,one\na.png,two\n")
    source = inputs("p")
    assert [record.row for record in source] == [{"image": name} for name in sorted(names)]
    with pytest.raises(Rejected, match="p/broken.heic"):
        source[3].image()
    assert [record.error for record in inputs(["p/a.png", "p/gone.png"])] == ["", "missing image"]
    assert [record.where for record in inputs("p/a*/*")] == ["p/a b/1.png", "p/a/2.png"]
    write("p/metadata.csv", "image,question\na.png,Why?\n")
    assert [record.values for record in inputs("p", Wanted({"image": IMAGE}, {"question": QUESTION}))] == [
        {"question": "Why?"}
    ]
    write_shards([{"png": png(5)}], "shards", 10)
    assert [shade(record) for record in inputs("shards")] == [5]


def test_a_bad_row_of_the_inputs_stays_a_row():
    write("1.png", png(1))
    write(
        "t.jsonl",
        '{"id": 0}\n{"image": "gone.png"}\n{oops\n7\n{"image": {"path": [1]}}\n{"image": "1.png", "id": "007"}',
    )
    found = list(inputs("t.jsonl"))
    reasons = [record.error.partition(":")[0] for record in found]
    assert reasons == ["no image", "missing image", "bad row", "bad row", "bad row", ""]
    assert found[-1].row == {"image": "1.png", "id": "007"} and found[2].where == "t.jsonl, line 3"
    write("t.csv", "id,image\n1,1.png,more\n2,1.png\n")
    assert [(record.row.get("id"), record.error[:17]) for record in inputs("t.csv")] == [
        (None, "bad row: 3 fields"),
        ("2", ""),
    ]


@pytest.mark.parametrize("first", ["{oops", '{"image": "1.png"', '{"image": "1\\u0000.png"}'])
def test_the_first_input_may_be_the_bad_one(first):
    write("1.png", png(1))
    write("t.jsonl", first + '\n{"image": "1.png"}\n')
    assert [bool(record.error) for record in inputs("t.jsonl")] == [True, False]


def test_pythons_objects_as_records(capsys):
    write("1.png", png(1))
    items = ["1.png", Path("1.png"), {"Image": Image.new("LA", (1, 1), (0, 0)), "n": np.int8(1)}, png(3), "gone.png"]
    found = sources.of_items([*items, object(), {}], IMAGES)
    assert [shade(record) for record in found[:4]] == [1, 1, 255, 3]
    assert json.dumps([record.row for record in found]) and found[1].row == {"image": "1.png"}
    for record in found[4:]:
        with pytest.raises(Rejected):
            record.image()
    assert capsys.readouterr() == ("", "")


def test_the_picture_of_a_first_batch():
    pixels = np.full((30, 3, 20, 20), 90, np.uint8)
    plain, boxed = (
        images.decode(pictures.first_batch(pixels, ["猫 é"] * 30, found)) for found in ([], [[[5, 5, 9, 9]]])
    )
    assert plain.width > plain.height and plain.getpixel((80, 80)) == (90, 90, 90)
    assert np.ptp(np.asarray(plain)[10:160, 10:160]) == 0 < np.ptp(np.asarray(boxed)[10:160, 10:160])


@pytest.mark.golden
def test_real_data():
    data = opened(fixture("data", "coco"))
    document = json.loads(fixture("data", "coco", "annotations", "captions_val2017.json").read_text())
    assert sorted(record.caption for record in data.val) == sorted(
        " ".join(row["caption"].split()) for row in document["annotations"]
    )
    folder = fixture("data", "imagefolder")
    counts = {path.name: len(list(path.iterdir())) for path in (folder / "val").iterdir()}
    assert opened(folder, LABELLED).val.label_counts() == counts
