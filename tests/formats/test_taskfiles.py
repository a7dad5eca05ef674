"""X-VLM's entries and the grounded benchmarks stay with their own pictures."""

import base64
import json
from pathlib import Path

import pytest
from PIL import Image

from data.errors import Rejected, UserError
from data.formats import taskfiles
from data.grounded import evals
from data.xvlm import samples

HALVED = {"bbox": [20, 10, 40, 20], "width": 80, "height": 40}  # the images are 40 x 20


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shade, folder in enumerate("ab"):
        Path(folder).mkdir()
        Image.new("L", (40, 20), shade).save(f"{folder}/7.png")


def write(name, content):
    Path(name).write_text(json.dumps(content))
    return name


def read(*contents, required=("image",)):
    names = [write(f"{number}.json", content) for number, content in enumerate(contents)]
    return taskfiles.read(names, required, {"": ""})


def test_ids_of_two_files_do_not_join_their_images(capsys):
    first = [{"image": "a/7.png", "image_id": key, "caption": "a"} for key in (1, "1")]
    second = [{"image": "b\\7.png", "image_id": 1, "caption": "b"}]
    assert [entry["idx"] for entry in read(first, second)] == [0, 0, 1]
    assert not capsys.readouterr().out
    joined = taskfiles.by_caption(read(first + second))
    assert [entry["references"] for entry in joined] == [["a", "a"], ["a", "a"], ["b"]]
    assert 'have the "image_id" 1' in capsys.readouterr().out


def test_texts_are_kept_or_named(capsys):
    rows = [{"image": "a/7.png", "caption": caption, "alt": "x"} for caption in ("cut \ud83d", float("nan"), [2, "b"])]
    assert [entry["caption"] for entry in read(rows, required=["image", "caption"])] == ["cut ?", ["2", "b"]]
    said = capsys.readouterr().out
    assert "entry 2" in said and "not used: alt" in said


def test_references_reach_their_own_image():
    annotations = [{"image_id": "7", "caption": "seven"}]
    entries = read([{"image": "a/7.png"}, {"image": "b/7.png"}])
    with pytest.raises(UserError, match="could be a/7.png or b/7.png"):
        taskfiles.add_references(entries, write("gt.json", {"annotations": annotations}))
    for name, fits in [("COCO_val2014_0007.jpg", True), ("17.png", False), ("dog.png", False)]:
        write("gt.json", {"annotations": annotations, "images": [{"id": 7, "file_name": name}]})
        if fits:
            taskfiles.add_references(entries[:1], "gt.json")
            assert entries[0]["caption"] == ["seven"]
        else:
            with pytest.raises(UserError, match="no caption for a/7.png"):
                taskfiles.add_references(entries[:1], "gt.json")


def test_boxes_are_fitted_to_a_resized_image():
    row = {"image": "a/7.png", "text": "it", "dets": [[0, 0, 80, 40, 0.5]], **HALVED}
    (entry,) = entries = read([row])
    taskfiles.add_boxes(entries, "")
    taskfiles.add_detections(entries, "")
    assert (entry["bbox"], entry["dets"], entry["width"]) == ([10, 5, 20, 10], [[0, 0, 40, 20, 0.5]], 40)
    assert evals.read_refcoco("0.json", None)[0].truth == [10, 5, 20, 10]
    with pytest.raises(UserError, match="a/7.png is 40 x 20, but its boxes are for 80 x 80"):
        taskfiles.add_boxes(read([{**row, "height": 80}]), "")


def test_region_records_are_fitted_or_rejected():
    def boxes_of(record):
        record = {"binary": base64.b64encode(Path("a/7.png").read_bytes()).decode(), **record}
        layout = samples.Layout()
        frame = samples._frame_of(record, layout.image(record), layout)
        return [region.box for region in samples._regions_in(record, frame)]

    elements = [{"bb": HALVED["bbox"]}] * 2
    assert boxes_of({"elems": elements, **HALVED}) == [[10, 5, 20, 10]] * 2
    for record in [{"elems": elements}, {"elems": elements, "width": 80, "height": 80}]:
        with pytest.raises(Rejected, match="bad_json"):
            boxes_of(record)


def test_benchmarks_find_their_own_images_and_name_a_stray_box(capsys):
    caption = "red cup # on # table"
    (item,) = evals.read_cola(write("cola.json", [["a/7.png", caption, "b\\7.png", caption]]), None)
    assert [image.getpixel((0, 0))[0] for image in item.open()] == [0, 1]
    crop = {"bbox_x": 20, "bbox_y": 10, "bbox_w": 40, "bbox_h": 20}
    evals.read_aro(write("aro.json", [{"image_path": "a/7.png", "true_caption": "the a is on the b", **crop}]), None)
    assert "reaches far outside" in capsys.readouterr().out


def test_the_fingerprint_follows_every_entry_and_picture():
    rows = [{"image": "a/7.png", "caption": str(number)} for number in range(3000)]
    first = taskfiles.fingerprint(read(rows))
    Path("a").rename("moved")
    rows = [{**row, "image": "moved/7.png"} for row in rows]
    assert taskfiles.fingerprint(read(rows)) == first
    edited = taskfiles.fingerprint(read([rows[0], {**rows[1], "caption": "x"}, *rows[2:]]))
    assert edited != first and edited.former == first.former
    Image.new("L", (40, 20), 99).save("moved/7.png")
    assert taskfiles.fingerprint(read(rows)) != first
