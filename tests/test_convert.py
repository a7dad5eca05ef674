import base64
import json

import pytest
from harness import fixture
from PIL import Image

from data import convert
from data.formats import images, layouts
from data.formats.shards import Shards

PNGS = [images.encode(Image.new("RGB", (2, 2), (i, 0, 0))) for i in range(3)]


def converted(out, kind, source, *flags):
    """Run the converter, and return the members of every sample that it wrote."""
    convert.main([kind, str(source), str(out), "--per_shard", "200", *map(str, flags)])
    shards = Shards(str(out))
    samples = []
    for shard, count in enumerate(shards.counts):
        for index in range(count):
            _, members = shards.read(shard, index)
            samples.append(members)
    return samples


def pairs(samples):
    return sorted((sample["txt"].decode(), PNGS.index(sample["png"])) for sample in samples)


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "mes photos"
    (folder / "sub").mkdir(parents=True)
    contents = {"a.png": PNGS[0], "é b.PNG": PNGS[1], "sub/c.png": PNGS[2], "broken.png": PNGS[0][:45]}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return folder


def test_folder_with_text_files(tmp_path, photos, capsys):
    for name, caption, encoding in [
        ("é b", "deux\r\n", "utf-16"),
        ("sub/c", "three", "utf-8-sig"),
        ("broken", "x", "ascii"),
    ]:
        (photos / f"{name}.txt").write_bytes(caption.encode(encoding))
    assert pairs(converted(tmp_path / "out", "folder", photos)) == [("deux", 1), ("three", 2)]
    assert "skipped 1 (bad_image); skipped 1 (no_caption)" in capsys.readouterr().out


def test_folder_with_a_table(tmp_path, photos, capsys):
    (photos / "metadata.csv").write_text("Photo;Words\na.png;one\nsub\\c.png;three, too\ngone.png;four\n")
    with pytest.raises(SystemExit):
        converted(tmp_path / "out", "folder", photos)
    assert "no header row" in capsys.readouterr().err
    samples = converted(tmp_path / "out", "folder", photos, "--image_column", "photo", "--text_column", "words")
    assert pairs(samples) == [("one", 0), ("three, too", 2)]
    with pytest.raises(SystemExit):
        converted(tmp_path / "out", "folder", photos)
    assert "already holds shards" in capsys.readouterr().err


def test_coco(tmp_path, photos, capsys):
    captions = [{"image_id": i, "caption": caption} for i, caption in [(7, "one\n"), (9, "three"), (7, "uno")]]
    document = {
        "images": [{"id": 7, "file_name": "a.png"}, {"id": 9, "file_name": "sub/c.png"}],
        "annotations": captions,
    }
    (tmp_path / "c.json").write_text(json.dumps(document), encoding="utf-16")
    samples = converted(tmp_path / "out", "coco", tmp_path / "c.json", "--images", photos)
    assert pairs(samples) == [("one", 0), ("three", 2), ("uno", 0)]
    with pytest.raises(SystemExit):
        converted(tmp_path / "other", "coco", tmp_path / "c.json", "--images", photos / "sub")
    assert "a.png, which is not in" in capsys.readouterr().err


@pytest.mark.golden
def test_real_coco_and_vqa_files(tmp_path):
    file = fixture("data", "coco", "annotations", "captions_val2017.json")
    expected = [" ".join(row["caption"].split()) for row in json.loads(file.read_text())["annotations"]]
    assert sorted(sample["txt"].decode() for sample in converted(tmp_path, "coco", file)) == sorted(expected)
    folder = fixture("data", "task_samples", "vqav2")
    items = layouts.read_vqa(str(folder / "questions.json"), str(folder / "annotations.json"))
    assert items and all(len(item.answers) == 10 and item.image.endswith(f"{item.id // 1000}.jpg") for item in items)


@pytest.mark.golden
def test_mmc4(tmp_path):
    file = fixture("data", "task_samples", "mmc4", "example.jsonl")
    original = json.loads(file.read_text())
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / original["image_info"][1]["image_name"]).write_bytes(PNGS[1])
    (sample,) = converted(tmp_path / "out", "mmc4", file, "--images", tmp_path)
    document = json.loads(sample["json"])
    assert base64.b64decode(document["image_info"][1].pop("image_base64")) == PNGS[1]
    assert document == original


def test_text_and_a_failure_half_way(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one\\ntwo"}\n{"text": " "}\n')
    assert converted(tmp_path / "out", "text", tmp_path / "a.jsonl") == [{"txt": b"one\ntwo"}]
    (tmp_path / "b.jsonl").write_text('{"text": "a"}\n' * 500 + "oops\n")
    with pytest.raises(SystemExit):
        converted(tmp_path / "half", "text", tmp_path / "b.jsonl")
    assert not list((tmp_path / "half").iterdir())


@pytest.mark.parametrize(
    "content", ["n01 tench, Tinca tinca\r\n\r\nn02\tgolf ball\n", '{"0": ["n01", "tench"], "n02": "golf ball"}']
)
def test_class_names(tmp_path, content):
    (tmp_path / "names").write_text(content, encoding="utf-8-sig")
    assert layouts.read_class_names(str(tmp_path / "names")) == {"n01": "tench", "n02": "golf ball"}
