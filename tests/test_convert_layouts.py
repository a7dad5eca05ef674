"""The converters keep each text and box with its own picture, in the layouts in which data is published."""

import gzip
import io
import json
import random
import struct
from pathlib import Path

import pytest
from PIL import Image

from data import convert, convert_grounded, convert_tasks
from data.errors import UserError
from data.flamingo.evals import open_tasks
from data.formats import images, layouts
from data.formats.shards import Shards, write_shards
from train_flamingo import Config


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def png(shade, size=(40, 20)):
    return images.encode(Image.new("L", size, shade))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, (str, bytes)):
        content = json.dumps(content)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def run(module, command):
    """The samples or entries that `FORMAT SOURCE OUT FLAGS...` writes."""
    words = command.split()
    module.main(words)
    if module is convert_tasks:
        return json.loads(Path(words[2]).read_text())
    shards = Shards(words[2])
    return [shards.read(shard, index)[1] for shard, count in enumerate(shards.counts) for index in range(count)]


def pairs(command):
    """(caption, the shade of its picture)"""
    samples = run(convert, command)
    return sorted((each["txt"].decode(), images.decode(images.among(each)).getpixel((0, 0))[0]) for each in samples)


def refusal(capsys, module, command):
    with pytest.raises(SystemExit):
        module.main(command.split())
    return capsys.readouterr().err


def coco(*rows):
    """From (id, file name, caption)."""
    return {
        "images": [{"id": number, "file_name": name} for number, name, _ in rows],
        "annotations": [{"image_id": number, "caption": caption} for number, _, caption in rows],
    }


def test_a_name_holds_within_its_split(capsys):
    for path, shade in [("train/1.png", 1), ("train/2.png", 2), ("valid/1.png", 3)]:
        write(f"set/{path}", png(shade))
    document = coco((1, "1.png", "one"), (2, "2.png", "two"))
    write("set/annotations/captions_val.json", document)
    write("set/all.json", document)
    assert pairs("coco set/annotations/captions_val.json a") == [("one", 3)]
    assert "skipped 1 (missing_image)" in capsys.readouterr().out
    assert "train/1.png, " in refusal(capsys, convert, "coco set/all.json b")
    assert pairs("coco set/all.json b --images set/train") == [("one", 1), ("two", 2)]
    write("set/1.png", png(4))
    assert "could be" in refusal(capsys, convert, "coco set/annotations/captions_val.json c")


def test_a_number_or_a_stem_that_fits_two_images_is_refused():
    for name, shade in [
        ("a_7.png", 1),
        ("b_007.png", 2),
        ("x.png", 3),
        ("x.bmp", 4),
        ("one/y.png", 5),
        ("two/y.png", 5),
    ]:
        write(name, png(shade))
    finder = layouts.ImageFinder(["."])
    for key in (7, "7", "x"):
        with pytest.raises(UserError, match="could be"):
            finder.find(key, "file.json")
    assert finder.find("y.png", "file.json") == "./one/y.png"  # the other is a copy


@pytest.mark.parametrize("seed", range(5))
def test_any_spelling_of_paths_and_ids_gives_the_same_pairs(seed):
    rng = random.Random(seed)
    listed, captions = [], []
    for number in range(20):
        folder, name = "abcd"[number % 4], f"é{number // 4}.png"
        write(f"{folder}/{name}", png(number))
        path = rng.choice(["{}/{}", "{}\\{}", "./{}/{}", ".\\{}\\{}"]).format(folder, name)
        path = rng.choice([path, path.upper(), path.replace("é", "e\u0301")])
        listed.append({"id": rng.choice([int, str, float])(number), "file_name": path})
        captions.append({"image_id": rng.choice([int, str, float])(number), "caption": f"{number:02}"})
    rng.shuffle(captions)
    write("c.json", {"images": listed, "annotations": captions})
    assert pairs("coco c.json out") == [(f"{number:02}", number) for number in range(20)]


def test_a_repeated_id_is_refused(capsys):
    write("c.json", coco((7, "a.png", "one"), ("7", "b.png", "two")))
    assert "two images (a.png and b.png)" in refusal(capsys, convert, "coco c.json out")


def test_vqa_joins_by_id_and_checks_the_image(capsys):
    write("000031.png", png(1))
    write("q.json", {"questions": [{"question_id": key, "image_id": "31", "question": "?"} for key in ("q-1", 2)]})
    answered = [{"question_id": "2", "answers": [{"answer": 3}]}, {"question_id": "q-1", "answers": ["red"]}]
    write("a.json", {"annotations": answered})
    entries = run(convert_tasks, "vqa q.json out.json --annotations a.json")
    assert [(entry["question_id"], entry["answer"]) for entry in entries] == [("q-1", ["red"]), (2, ["3"])]
    write("a.json", {"annotations": [{**row, "image_id": 32} for row in answered]})
    assert "another image" in refusal(capsys, convert_tasks, "vqa q.json other.json --annotations a.json")


def test_karpathys_splits_stay_apart(capsys):
    rows = []
    for number, split in enumerate(["train", "restval", "val", "test"]):
        write(f"photos/{number}.png", png(number))
        rows.append({"filepath": "photos", "filename": f"{number}.png", "split": split, "sentences": [{"raw": split}]})
    write("dataset.json", {"images": rows})
    assert pairs("coco dataset.json a") == [("restval", 1), ("train", 0)]
    assert "left out val (1), test (1)" in capsys.readouterr().out
    assert pairs("coco dataset.json b --splits test") == [("test", 3)]
    assert [entry["caption"] for entry in run(convert_tasks, "gallery dataset.json c.json")] == [["val"]]
    assert "no split tset" in refusal(capsys, convert, "coco dataset.json d --splits tset")


def test_flickr8ks_folder():
    for number, split in enumerate(["train", "dev"]):
        write(f"f/Images/{number}.png", png(number))
        write(f"f/Flickr_8k.{split}Images.txt", f"{number}.png\r\n")
    write("f/Flickr8k.token.txt", '0.png#0\t"A dog\n0.png#1\tNo. #2\n\n"1.png#0"\t"A cat ."\n')
    assert pairs("folder f a") == [('"A dog', 0), ("No. #2", 0)]
    assert pairs("folder f b --splits val") == [("A cat .", 1)]


def test_a_table_names_what_it_leaves_and_what_it_mixes(capsys):
    write("p/1.png", png(1))
    rows = [("cut \ud83d", "train"), (float("nan"), "train"), (1984, "test")]
    lines = [json.dumps({"image": "1.png", "text": text, "split": split, "alt": "x"}) for text, split in rows]
    write("p/metadata.jsonl.gz", gzip.compress("\n".join(lines).encode()))
    assert pairs("folder p a") == [("1984", 1), ("cut ?", 1)]
    said = capsys.readouterr().out
    assert "not used: alt" in said and "mixes the splits" in said and "skipped 1 (no_caption)" in said
    assert pairs("folder p b --splits test --images p") == [("1984", 1)]
    assert "--images has no effect" in capsys.readouterr().out


def test_parquet_with_the_images_inside():
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    for number, split in enumerate(["train", "test"]):
        rows = [{"image": {"bytes": png(2 * number + i), "path": "x.png"}, "text": f"{split} {i}"} for i in (0, 1)]
        parquet.write_table(pyarrow.Table.from_pylist(rows), f"{split}-00000-of-00001.parquet")
    assert pairs("folder . a --splits train") == [("train 0", 0), ("train 1", 1)]
    assert pairs("folder test-00000-of-00001.parquet b") == [("test 0", 2), ("test 1", 3)]


def test_a_text_file_is_used_whole_and_by_one_image(capsys):
    write("p/cat.png", png(1))
    write("p/cat.bmp", png(2))
    write("p/cat.txt", "A cat.\n\nIt sleeps.")
    assert "cat.bmp or cat.png" in refusal(capsys, convert, "folder p out")
    write("p/cat.bmp.txt", "Another")
    assert pairs("folder p out") == [("A cat. It sleeps.", 1), ("Another", 2)]


def test_no_file_is_replaced_and_a_missing_image_is_counted(capsys):
    write("a.png", png(1))
    write("c.json", coco((1, "gone.png", "one"), (2, "a.png", "two")))
    assert [entry["caption"] for entry in run(convert_tasks, "pairs c.json out.json")] == ["two"]
    assert "skipped 1 (missing_image)" in capsys.readouterr().out
    write("my_manifest.jsonl", "mine")
    assert "already exists" in refusal(capsys, convert_tasks, "pairs c.json my_manifest.jsonl")
    assert "is no manifest" in refusal(capsys, convert, "manifest shards my_manifest.jsonl")
    assert Path("my_manifest.jsonl").read_text() == "mine"


def test_every_converter_fits_boxes_to_the_real_image(capsys):
    exif = Image.Exif()
    exif[images.EXIF_ORIENTATION] = 6
    Image.new("RGB", (80, 40)).save("turned.jpg", exif=exif)
    write("half.png", png(1))
    write("cropped.png", png(1, (40, 40)))
    names = ["turned.jpg", "half.png", "cropped.png"]
    size, box = {"width": 80, "height": 40}, [0, 0, 20, 10]
    write("captions.json", coco(*[(name, name, "a kite") for name in names]))
    instances = {
        "images": [{"id": name, "file_name": name, **size} for name in names],
        "annotations": [{"image_id": name, "category_id": 1, "bbox": list(map(str, box))} for name in names],
        "categories": [{"id": "1", "name": "kite"}],
    }
    write("instances.json", instances)
    write("refs.json", [{"img_id": "", "file_name": name, "sents": "kite", "bbox": box, **size} for name in names])
    expected = [[30, 0, 10, 20], [0, 0, 10, 5]]
    for number, command in enumerate(["objects instances.json", "refcoco refs.json"]):
        assert [entry["bbox"] for entry in run(convert_tasks, f"{command} {number}.json")] == expected
        assert "skipped 1 (wrong_size)" in capsys.readouterr().out
    assert run(convert_tasks, "objects instances.json all.json --stretched")[2]["bbox"] == [0, 0, 10, 10]
    convert_tasks.main(["regions", "instances.json", "regions.jsonl"])
    records = map(json.loads, Path("regions.jsonl").read_text().splitlines())
    assert sorted(record["elems"][0]["bb"] for record in records) == sorted(expected)
    for number, command in enumerate(["coco captions.json", "refcoco refs.json"]):
        phrases = [json.loads(sample["json"])["phrases"][0] for sample in run(convert_grounded, f"{command} {number}")]
        assert {tuple(phrase["boxes"][0]) for phrase in phrases} == {(0.75, 0, 1, 0.25), (0, 0, 0.25, 0.25)}


def test_conversations_keep_all_their_text(capsys):
    write("a.png", png(1))
    turns = [
        ("system", "Be brief."),
        ("user", [{"type": "image"}, {"type": "text", "text": "Why?"}]),
        ("assistant", "So."),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    write("c.json", [{"images": names, "messages": messages, "hint": "x"} for names in (["a.png"], ["a.png"] * 2, [])])
    (sample,) = run(convert_grounded, "llava c.json out")
    expected = [{"from": "human", "value": "Be brief.\nWhy?"}, {"from": "gpt", "value": "So."}]
    assert json.loads(sample["json"])["conversations"] == expected and sample["png"] == png(1)
    said = capsys.readouterr()
    assert "not used: hint" in said.out and "entry 2 has 2 images" in said.err and "entry 3 is about" in said.err


def test_grit_skips_what_is_damaged_oversized_or_padded(capsys, monkeypatch):
    row = {"caption": "a kite", "noun_chunks": [[0, 6, 0, 0, 0.5, 0.5, 0.9]]}
    padded = {**row, "original_width": 300, "original_height": 100}
    members = [json.dumps(row).encode(), b"{oops", json.dumps(padded).encode()]
    write_shards([{"png": png(1), "json": member} for member in members], "theirs", 10)
    assert len(run(convert_grounded, "grit theirs a")) == 1
    assert "skipped 1 (bad_json); skipped 1 (wrong_size)" in capsys.readouterr().out
    write("1.png", png(1))
    write("2.png", bytes(2000))
    write("rows.json", [{**row, "key": key} for key in "123"])
    monkeypatch.setattr(images, "MAX_BYTES", 1000)
    assert len(run(convert_grounded, "grit rows.json b")) == 1
    assert "skipped 1 (missing_image); skipped 1 (too_large)" in capsys.readouterr().out


def test_a_folder_of_classes_names_what_it_passes_over_or_joins(capsys):
    for path in ("n1/a.png", "n1/more/b.png", "n2/c.png", "stray.png"):
        write(f"val/{path}", png(1))
    assert len(layouts.read_image_folder("val", {"n1": "crane", "n2": "crane"})) == 2
    said = capsys.readouterr().out
    assert "not used: n1/more, stray.png" in said and "n1, n2 are all called crane" in said


def test_idx_files_by_their_other_name_and_with_an_absurd_size(capsys):
    write("t-images.idx3-ubyte", gzip.compress(struct.pack(">4I", 0x803, 1, 1, 1) + b"\x09"))
    write("t-labels.idx1-ubyte", struct.pack(">2I", 0x801, 1) + b"\x04")
    (sample,) = run(convert, "idx t-images.idx3-ubyte a")
    assert sample["cls"] == b"4" and Image.open(io.BytesIO(sample["png"])).getpixel((0, 0)) == 9
    write("t-images.idx3-ubyte", struct.pack(">4I", 0x803, 1 << 30, 28, 28))
    assert "over 8 GiB" in refusal(capsys, convert, "idx t-images.idx3-ubyte b")


@pytest.mark.parametrize("separator", [",", ";"])
def test_a_token_file_that_a_spreadsheet_saved_as_csv(separator):
    write("f/0.png", png(0))
    write("f/a.token.txt", f'0.png#0{separator}A dog .\n0.png#1{separator}"Dogs , cats ; ""mice"""\n')
    assert pairs("folder f a") == [("A dog .", 0), ('Dogs , cats ; "mice"', 0)]


def test_few_shot_demonstrations_come_from_the_training_split_of_karpathys_file():
    entries = []
    for number, split in enumerate(["train", "val", "test"]):
        write(f"{number}.png", png(number))
        entries.append({"filename": f"{number}.png", "imgid": number, "split": split, "sentences": [{"raw": split}]})
    write("k.json", json.dumps({"images": entries}))
    (task,) = open_tasks(Config(eval_captions="k.json", eval_captions_train="k.json", text_shots=1))
    assert [[Path(item.image).name for item in items] for items in (task.items, task.pool)] == [["1.png"], ["0.png"]]
