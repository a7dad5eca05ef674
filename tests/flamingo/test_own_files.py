"""From a user's own files to answers, in both architectures."""

import csv
import json
import shutil
from statistics import fmean

import answering
import harness
import pytest
from harness import Job, column, evaluation
from PIL import Image
from test_flamingo import world  # noqa: F401

import train_flamingo as flamingo
from data import boxes, scores, shapes
from data.batching.order import generator
from data.errors import UserError
from data.flamingo.demo import DEMO
from data.grounded import demo as grounded_demo

FLAMINGO, GROUNDED = harness.RECIPES["flamingo"], harness.RECIPES["grounded"]
WIDTH, HEIGHT = 96, 64  # unlike the models' square
QUESTION = "What colour is the top shape?"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """(a folder of images, their scenes by name)."""
    folder = tmp_path_factory.mktemp("photos")
    scenes = {f"{number:02d}.png": scene for number, scene in enumerate(shapes.draw_scenes(18, False, generator(5)))}
    for name, scene in scenes.items():
        (folder / name).write_bytes(scene.png())
        Image.open(folder / name).resize((WIDTH, HEIGHT)).save(folder / name)
    return folder, scenes


def box_of(thing):
    return boxes.from_corners(boxes.to_corners(thing.box, shapes.SIZE, shapes.SIZE), WIDTH, HEIGHT)


def rows_of(photos, kind):
    folder, scenes = photos
    columns = {
        "captions": lambda scene: {"caption": f"a {scene.top.name} above a {scene.bottom.name}"},
        "questions": lambda scene: {"question": QUESTION, "answer": scene.top.colour},
        "expressions": lambda scene: {"text": f"the {scene.top.name}", "bbox": box_of(scene.top)},
    }
    return [{"image": str(folder / name), **columns[kind](scene)} for name, scene in scenes.items()]


def write(file, rows):
    if file.suffix == ".csv":
        with file.open("w", newline="") as opened:
            writer = csv.DictWriter(opened, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    elif file.suffix == ".parquet":
        import pyarrow.parquet

        embedded = [{**row, "image": {"bytes": (file.parent / row["image"]).read_bytes()}} for row in rows]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(embedded), file)
    else:
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def train(recipe, folder, rows, flags="", suffix=".jsonl", **options):
    """(the run, its held-out file, its output) after training on all rows but the last six."""
    folder.mkdir(exist_ok=True)
    data, held_out = write(folder / f"a{suffix}", rows[:-6]), write(folder / f"b{suffix}", rows[-6:])
    flags = f"--train_data {data} --val_data {held_out} --eval_samples 0 --max_new_tokens 8 {flags}"
    return folder / "run", held_out, harness.demo(recipe, folder / "run", flags, **options).succeeds().output


@pytest.fixture(scope="module")
def captioner(photos, tmp_path_factory):
    flags = "--steps 30 --lr 1e-2 --eval_every 0 --save_every 0"
    return train(FLAMINGO, tmp_path_factory.mktemp("captioner"), rows_of(photos, "captions"), flags)


@pytest.fixture(scope="module")
def pointer(photos, tmp_path_factory):
    return train(GROUNDED, tmp_path_factory.mktemp("pointer"), rows_of(photos, "expressions"), suffix=".csv")


def opened(*flags):
    """(the first training batch's builder, the exams) of a demo that is given these flags."""
    if not grounded_demo.DEMO.exists():
        grounded_demo.write_demo()
    cfg = flamingo.parse_config(["--preset", "demo", "--out_dir", "runs/none", *map(str, flags)])
    streams, _, exams = flamingo.open_data(cfg, training=True)
    model, _ = flamingo.build_model(cfg, flamingo.common.Start())
    return model.builder(cfg, streams, training=True), exams


# Training


def test_a_run_says_what_it_read_and_leaves_the_presets_data_alone(captioner):
    run, _, output = captioner
    assert "training: 12 images" in output and "held out: 6 images" in output
    assert "<image>[[a " in output and "<|endofchunk|><|endoftext|>]]" in output
    assert Image.open(run / "samples" / "first_batch.png").width > 500
    assert "loss_mmc4" not in harness.rows(run)[0] and "had no effect" not in output


def test_csv_json_lines_and_parquet_give_the_same_losses_on_any_number_of_ranks(captioner, photos, tmp_path):
    flags = "--steps 2 --lr 1e-2 --lr_scheduler constant --eval_every 0"
    rows = rows_of(photos, "captions")
    as_csv, _, _ = train(FLAMINGO, tmp_path / "csv", rows, flags, ".csv")
    as_parquet, _, _ = train(FLAMINGO, tmp_path / "parquet", rows, f"{flags} --workers 1", ".parquet", ranks=2)
    assert column(as_csv) == column(captioner[0])[:2] == pytest.approx(column(as_parquet), abs=1e-4)
    assert evaluation(as_csv) == pytest.approx(evaluation(as_parquet), abs=1e-4)

    write(tmp_path / "csv" / "a.csv", rows[1:-6])
    harness.demo(FLAMINGO, as_csv, f"--train_data {tmp_path}/csv/a.csv --steps 3").refuses("--train_data was")


def test_cocos_captions_get_the_boxes_of_the_instances_beside_them():
    annotations = DEMO / "annotations"
    builder, exams = opened(
        *("--arch", "grounded", "--eval_samples", 3, "--single"),
        *("--train_data", annotations / "captions_val.json", "--val_data", annotations / "captions_val.json"),
    )
    look = builder.shown(builder([range(12)])[0])
    assert [exam.name for exam in exams] == ["caption", "refcoco", "absent"] and all(look.boxes)
    assert {"above" in text or "below" in text for text in look.texts} == {True, False}


@pytest.mark.parametrize(
    "columns",
    [
        {"label": "cross", "xmin": 24, "ymin": 16, "xmax": 72, "ymax": 32},
        {"text": "cross", "bbox": [48, 32, 96, 32], "width": 2 * WIDTH, "height": 2 * HEIGHT},
        {"boxes": json.dumps([{"label": "cross", "bbox": [24, 16, 48, 16]}])},
        {"boxes": json.dumps([{"phrase": "cross", "box": [24, 16, 72, 32], "score": 0.9}])},
    ],
)
def test_each_way_to_write_a_box_gives_the_same_box(photos, tmp_path, columns):
    table = write(tmp_path / "boxes.csv", [{"image": photos[0] / "00.png", **columns}])
    builder, (exam,) = opened("--arch", "grounded", "--single", "--train_data", table, "--val_data", table)
    look = builder.shown(builder([range(1)])[0])
    assert look.boxes == [[[8, 8, 16, 8]]] and look.texts[0].lower().endswith("cross")
    assert exam.entries[0].truth["bbox"] == [24, 16, 48, 16]


def test_rows_with_one_label_in_one_image_are_one_phrase(photos, tmp_path):
    stated = [("00.png", "cross", 0), ("00.png", "cross", 48), ("00.png", "circle", 24), ("01.png", "cross", 12)]
    rows = [{"image": photos[0] / name, "label": label, "bbox": [x, 0, 24, 32]} for name, label, x in stated]
    builder, _ = opened("--arch", "grounded", "--single", "--train_data", write(tmp_path / "boxes.csv", rows))
    _, members = builder.streams[0].shards.read(0, 0)
    assert json.loads(members["json"])["objects"] == {"cross": [[0, 0, 0.25, 0.5], [0.5, 0, 0.75, 0.5]]}


def test_own_files_get_the_detector_without_a_preset(photos, tmp_path):
    assert flamingo.parse_config(["--arch=grounded", f"--out_dir={tmp_path}", f"--train_data={photos[0]}"]).add_box


def test_a_box_in_shares_is_named_with_its_row(photos, tmp_path):
    table = write(
        tmp_path / "a.jsonl", [{"image": str(photos[0] / "00.png"), "text": "a", "bbox": [0.1, 0.1, 0.5, 0.5]}]
    )
    builder, _ = opened("--arch", "grounded", "--train_data", table)
    with pytest.raises(UserError, match="a.jsonl, line 1: the box .* pixels"):
        builder([range(1)])


def test_shards_can_be_given_as_own_files_but_not_split(tmp_path):
    shards = str(DEMO / "shards" / "captions" / "train")
    command = ["--preset", "demo", "--out_dir", str(tmp_path), "--train_data", shards]
    cfg = flamingo.parse_config(command)
    assert (cfg.laion_shards, cfg.train_data, cfg.mmc4_shards) == (shards, "", "")
    with pytest.raises(UserError, match="--val_data"):
        flamingo.parse_config([*command, "--val_fraction", "0.1"])
    with pytest.raises(UserError, match="give one of them"):
        flamingo.parse_config([*command, "--laion_shards", shards])


# Answers


def test_captions_stand_alone_and_score_as_in_the_evaluation(captioner, tmp_path):
    run, held_out, _ = captioner
    rows = answering.assert_stands_alone(FLAMINGO, run, held_out, tmp_path)
    said, truths = [row["prediction"] for row in rows], [[row["caption"]] for row in rows]
    found = evaluation(run)
    assert (
        found["caption_cider"] == pytest.approx(100 * fmean(scores.cider(said, truths))) and found["caption_cider"] > 0
    )
    assert found["caption_bleu"] == pytest.approx(100 * scores.coco_scores(said, truths)["Bleu_4"])


def test_boxes_stand_alone_and_score_as_in_the_evaluation(pointer, tmp_path):
    run, held_out, output = pointer
    assert "(16 patches)" in output
    rows = answering.assert_stands_alone(GROUNDED, run, held_out, tmp_path)
    overlaps = []
    for row in rows:
        (found,) = row["boxes"]
        x1, y1, x2, y2 = found["box"]
        assert found["phrase"] == row["text"] and 0 <= x1 < x2 <= WIDTH and 0 <= y1 < y2 <= HEIGHT
        overlaps.append(boxes.iou(boxes.from_corners(found["box"], 1, 1), json.loads(row["bbox"])))
    assert evaluation(run)["refcoco_accuracy"] == pytest.approx(100 * fmean(overlap >= 0.5 for overlap in overlaps))
    assert max(row["boxes"][0]["box"][2] for row in rows) > shapes.SIZE


def test_an_export_with_merged_adapters_gives_the_runs_boxes(photos, tmp_path):
    run, held_out, _ = train(GROUNDED, tmp_path, rows_of(photos, "expressions"), "--lora --lr 1e-2 --steps 3")
    Job(GROUNDED.module, "--mode", "export", "--out_dir", run).succeeds()
    ours, exported = (flamingo.from_pretrained(path, "cpu").predict(held_out) for path in (run, run / "export"))
    for row, other in zip(ours, exported, strict=True):
        assert row["boxes"][0]["box"] == pytest.approx(other["boxes"][0]["box"], abs=0.11)


@pytest.mark.parametrize("arch", ["captioner", "pointer"])
def test_a_killed_prediction_ends_with_the_same_file(request, arch, photos, tmp_path):
    run, _, _ = request.getfixturevalue(arch)
    answering.assert_survives_a_kill(FLAMINGO, run, photos[0], tmp_path, "--eval_batch_size 4 --max_new_tokens 3")


@pytest.mark.parametrize("arch", ["captioner", "pointer"])
def test_rows_do_not_depend_on_the_batch_and_a_bad_input_gets_an_error(request, arch, photos, tmp_path, capsys):
    run, _, _ = request.getfixturevalue(arch)
    (tmp_path / "page.jpg").write_text("<html>")
    image = photos[0] / "03.png"
    inputs = [
        image,
        {"image": Image.open(image), "question": QUESTION},
        tmp_path / "page.jpg",
        {"image": image, "prompt": "[The red circle] is above a"},
        {"image": image, "question": "why " * 9999},
        Image.open(image),
    ]
    model = flamingo.from_pretrained(run, "cpu", eval_batch_size=6)
    rows = model.predict(inputs)
    alone = [model.predict([one])[0] for one in inputs]
    assert [row.get("prediction") for row in rows] == [row.get("prediction") for row in alone]
    assert [number for number, row in enumerate(rows) if "error" in row] == [2, 4] and "page.jpg" in rows[2]["error"]
    assert rows[0]["prediction"] == rows[5]["prediction"] and capsys.readouterr() == ("", "")
    if arch == "pointer":
        assert rows[3]["boxes"][0]["phrase"] == "The red circle"


@pytest.mark.parametrize("recipe", [FLAMINGO, GROUNDED], ids=["flamingo", "grounded"])
def test_answers_to_questions_score_as_in_the_evaluation(recipe, photos, tmp_path):
    rows = [
        {**row, "answer": "red" if number % 6 else "blue"} for number, row in enumerate(rows_of(photos, "questions"))
    ]
    run, held_out, _ = train(recipe, tmp_path, rows, "--steps 25 --lr 2e-2 --eval_every 0 --save_every 0")
    answered = flamingo.from_pretrained(run, "cpu").predict(held_out)
    accuracy = 100 * fmean(scores.vqa_accuracy(row["prediction"], [row["answer"]]) for row in answered)
    assert evaluation(run)["vqa_accuracy"] == pytest.approx(accuracy) and accuracy > 0


def test_any_run_is_evaluated_on_other_data_alone(unbroken, photos, tmp_path):
    folder = shutil.copytree(photos[0], tmp_path / "other")
    for row in rows_of(photos, "captions"):
        (folder / row["image"].rpartition("/")[2]).with_suffix(".txt").write_text(row["caption"])
    (folder / "00.png").write_text("<html>")
    flags = ["--mode", "eval", "--init", unbroken(FLAMINGO), "--out_dir", tmp_path / "run", "--eval_samples", 0]
    assert "00.png" in Job(FLAMINGO.module, *flags, "--val_data", folder).succeeds().output
    found = evaluation(tmp_path / "run")
    assert found["loss"] == found["loss_laion"] and found["caption_skipped_images"] == 1 and "caption_bleu" in found
    assert len(json.loads((tmp_path / "run/samples/caption.json").read_text())) == 17
