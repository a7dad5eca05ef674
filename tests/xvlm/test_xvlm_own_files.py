"""X-VLM reads the user's own files in place, and says what it has read."""

import json
import shutil

import pytest
import torch
import xvlm_tables as tables
from harness import RECIPES, Job, assert_resumes_exactly, column, demo, evaluation, fixture
from PIL import Image

import train_xvlm as recipe
from data.errors import Rejected, UserError
from data.xvlm import batches, previews
from data.xvlm.demo import DEMO

XVLM = RECIPES["xvlm"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(flags):
    """(config, parts, training sources, held-out splits)."""
    tables.entries("vqa", "val", 1)  # writes the demo's towers
    cfg = recipe.parse_config(f"--preset demo {flags}".split())
    parts = recipe.find_parts(cfg, recipe.common.Start())
    own = recipe.open_own_files(cfg)
    return cfg, parts, recipe.open_training(cfg, parts, own), recipe.open_splits(cfg, parts, own)


def first_batch(source, rows=8):
    batch, tally = batches.Training([source])(batches.Request(0, [range(rows)]))
    assert tally.counts["samples"] == rows and not tally.notes
    return batch


def assert_same_batch(one, other):
    for name in ("images", "boxes", "labels", "weights", "relations"):
        assert torch.equal(getattr(one, name), getattr(other, name)), name
    for name in ("text", "masked", "parts"):
        assert torch.equal(getattr(one, name).values, getattr(other, name).values), name
    assert (one.rivals == other.rivals).all()


@pytest.mark.parametrize("task", ["retrieval", "re_bbox", "captioning", "vqa", "nlvr", "grounding", "refcoco_weakly"])
def test_any_table_gives_the_batches_of_an_annotation_file(tmp_path, task):
    (tmp_path / "theirs.json").write_text(json.dumps(tables.entries(task, "train", 24)))
    _, _, (theirs,), _ = opened(f"--task {task} --train_file {tmp_path}/theirs.json")
    for suffix in ("csv", "jsonl", "parquet"):
        _, _, (ours,), splits = opened(tables.flags(task, tmp_path, suffix))
        assert_same_batch(first_batch(ours), first_batch(theirs))
        assert list(splits) == ["val"] and len(splits["val"].entries) == 12


def test_three_formats_give_the_same_losses_and_scores_and_the_run_says_what_it_read(tmp_path):
    for suffix in ("csv", "jsonl", "parquet"):
        job = demo(XVLM, tmp_path / suffix, tables.flags("pretrain_4m_base", tmp_path, suffix)).succeeds()
        assert column(tmp_path / suffix) == column(tmp_path / "csv")
        assert evaluation(tmp_path / suffix) == evaluation(tmp_path / "csv")
    before_training = job.output.partition("step 1/")[0]
    assert all(
        words in before_training for words in ("training: 24 images", "held out: 12 images", "[CLS] a ", "[MASK]")
    )
    assert Image.open(tmp_path / "csv" / "samples" / "first_batch.png").width > 500


def test_a_run_on_a_folder_holds_a_share_out_resumes_exactly_and_is_scored_on_other_data(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, entry in enumerate(tables.entries("retrieval", "train", 40)):
        shutil.copy(entry["image"], tmp_path / "photos" / f"{number}.png")
        (tmp_path / "photos" / f"{number}.txt").write_text(entry["caption"])
    flags = f"--train_data {tmp_path}/photos --val_fraction 0.25"
    run = tmp_path / "run"
    assert "by --val_fraction 0.25" in demo(XVLM, run, flags).succeeds().output
    assert_resumes_exactly(XVLM, run, flags)

    other = tables.write(tmp_path / "other.csv", tables.entries("retrieval", "test", 1))
    assert evaluation(run)["r_mean"] < 100
    Job(XVLM.module, "--mode", "eval", "--out_dir", run, "--val_data", other).succeeds()
    assert evaluation(run)["r_mean"] == 100  # a gallery of one
    (tmp_path / "photos" / "0.txt").write_text("a cross")
    (tmp_path / "photos" / "1.txt").write_text("a cross")
    demo(XVLM, run, f"{flags} --steps 8").refuses("--train_data was")


def test_other_data_replaces_all_that_a_run_was_scored_on(unbroken, tmp_path):
    run = unbroken(XVLM)
    other = tables.write(tmp_path / "other.csv", tables.entries("retrieval", "test", 3))
    cfg = recipe.parse_config(f"--mode eval --init {run} --val_data {other}".split())
    splits = recipe.open_splits(cfg, recipe.find_parts(cfg, recipe.find_start(cfg)))
    assert {name: len(split.entries) for name, split in splits.items()} == {"val": 3}


@pytest.mark.parametrize("flag", ["--is_image_rpath", "--region_caption_key attributes"])
def test_a_resume_refuses_another_way_of_reading_the_records(unbroken, flag):
    def identity(flags):
        cfg, parts, sources, _ = opened(f"{XVLM.flags} --out_dir {unbroken(XVLM)}")
        other = recipe.parse_config(f"--preset demo {XVLM.flags} --out_dir {unbroken(XVLM)} {flags}".split())
        recipe.find_start(cfg).require_same(recipe.run_identity(other, parts, sources))

    identity("")
    with pytest.raises(UserError, match=f"{flag.split()[0]} was"):
        identity(flag)


def test_captions_of_one_image_are_no_negatives_and_the_gallery_has_it_once(tmp_path):
    rows = [{**entry, "caption": text} for entry in tables.entries("retrieval", "val", 2) for text in ("a", "red")]
    table = tables.write(tmp_path / "rows.csv", rows)
    _, _, (source,), splits = opened(f"--task retrieval --train_data {table} --val_data {table}")
    assert first_batch(source, 4).rivals.sum(1).tolist() == [2] * 4
    assert [entry["caption"] for entry in splits["val"].entries] == [["a", "red"]] * 2


def test_images_inside_a_parquet_file(tmp_path):
    rows = tables.entries("grounding", "train", 8)
    inside = [{**row, "image": {"bytes": open(row["image"], "rb").read(), "path": None}} for row in rows]  # noqa: SIM115
    sources = [
        opened(f"--task grounding --train_data {tables.write(tmp_path / name, content)}")[2][0]
        for name, content in [("paths.parquet", rows), ("bytes.parquet", inside)]
    ]
    assert_same_batch(*map(first_batch, sources))


@pytest.mark.parametrize(
    "cells",
    [
        {"bbox": "[20, 10, 40, 30]"},
        {"Box": "20, 10, 40, 30"},
        {"xmin": 20, "ymin": 10, "xmax": 60, "ymax": 40},
        {"x": 20, "y": 10, "w": 40, "h": 30},
        {"bbox": "[40 20 80 60]", "width": 200, "height": 100},  # before the image was halved
    ],
)
def test_a_box_as_spreadsheets_have_it(tmp_path, cells):
    Image.new("RGB", (100, 50)).save(tmp_path / "a.png")
    table = tables.write(tmp_path / "rows.csv", [{"file_name": "a.png", "expression": "red", **cells}])
    _, _, (source,), _ = opened(f"--task grounding --train_data {table}")
    assert source.items[0]["bbox"] == pytest.approx([20, 10, 40, 30])


@pytest.mark.parametrize(
    ("task", "change", "words"),
    [
        ("grounding", {"bbox": "left"}, r"expected \[x, y, width, height\]"),
        ("grounding", {"bbox": [0.1, 0.1, 0.5, 0.5]}, "in its 32 x 32 pixels"),
        ("grounding", {"bbox": [20, 20, 30, 30]}, "in its 32 x 32 pixels"),
        ("nlvr", {"label": "maybe"}, "not true or false"),
        ("nlvr", {"images": [f"{DEMO}/val/val_00000.png"]}, "the task takes 2"),
    ],
)
def test_a_bad_row_is_named_with_its_fix(tmp_path, task, change, words):
    good, other = tables.entries(task, "train", 2)
    table = tables.write(tmp_path / "rows.csv", [good, {**other, **change}])
    _, _, (source,), _ = opened(f"--task {task} --train_data {table}")
    with pytest.raises(Rejected, match=f"rows.csv, line 3: .*{words}"):
        source.items[1]
    assert len(list(source.items)) == 1
    with pytest.raises(UserError, match=f"--train_data: .*rows.csv, line 2: .*{words}"):
        opened(f"--task {task} --train_data {tables.write(table, [{**other, **change}])}")


def test_two_images_in_two_columns_and_other_names_for_columns(tmp_path):
    rows = tables.entries("nlvr", "train", 8)
    mine = [
        dict(zip(["left", "right", "claim", "holds"], [*row["images"], row["sentence"], row["label"]])) for row in rows
    ]
    _, _, (usual,), _ = opened(f"--task nlvr --train_data {tables.write(tmp_path / 'usual.csv', rows)}")
    table = tables.write(tmp_path / "mine.csv", mine)
    _, _, (named,), _ = opened(f"--task nlvr --train_data {table} --text_column claim --label_column holds")
    assert_same_batch(first_batch(named), first_batch(usual))


def coco_instances(folder):
    Image.new("RGB", (100, 50)).save(folder / "a.png")
    things = [(1, [0, 0, 20, 20]), (1, [30, 0, 20, 20]), (2, [60, 10, 30, 30])]
    content = {
        "images": [{"id": 7, "file_name": "a.png", "width": 100, "height": 50}],
        "categories": [{"id": 1, "name": "circle"}, {"id": 2, "name": "cross"}],
        "annotations": [{"id": i, "image_id": 7, "category_id": c, "bbox": box} for i, (c, box) in enumerate(things)],
    }
    (folder / "instances.json").write_text(json.dumps(content))
    return folder / "instances.json"


def test_cocos_instances_give_regions_and_expressions(tmp_path):
    instances = coco_instances(tmp_path)
    _, _, (source,), _ = opened(f"--task grounding --train_data {instances}")
    assert source.items[0]["choices"] == [{"text": "cross", "bbox": [60, 10, 30, 30]}]
    _, parts, (_, regions), _ = opened(f"{tables.flags('pretrain_4m_base', tmp_path)} --region_data {instances}")
    batch = first_batch(regions)
    assert len(batch.boxes) >= 8 and set(parts.vocabulary.decode(batch.text.values.tolist()).split()) == {
        "circle",
        "cross",
    }


@pytest.mark.parametrize(
    ("task", "expected"),
    [("captioning", "[CLS] a picture of «a "), ("vqa", " «"), ("nlvr", "pictures «"), ("grounding", "«box [")],
)
def test_the_example_marks_what_is_to_be_learnt(tmp_path, task, expected):
    _, parts, (source,), _ = opened(tables.flags(task, tmp_path))
    assert expected in previews.example(first_batch(source), parts.vocabulary)


def test_a_task_with_two_stages_skips_the_first_if_only_the_second_has_data(tmp_path):
    command = f"--task nlvr --train_data {tmp_path}/rows.csv".split()
    assert [cfg.task for cfg in recipe.parse_stages(command)] == ["nlvr"]
    assert [cfg.task for cfg in recipe.parse_stages([*command, "--domain_file", "a"])] == ["nlvr_domain", "nlvr"]
    with pytest.raises(UserError, match="--train_data and --train_file"):
        recipe.parse_stages([*command, "--train_file", "a"])


REAL = {
    "retrieval": ("--train_data DATA/flickr8k", 30000, 1000),
    "captioning": ("--train_data DATA/coco", None, 100),
    "vqa": ("--train_data SAMPLES/vqa_coco/questions_train.json --image_root DATA/coco", 85, None),
    "nlvr": ("--train_data SAMPLES/nlvr/dev/dev.json --val_data SAMPLES/nlvr/test/test.json", 200, 50),
    "grounding": ("--train_data SAMPLES/refcoco/refcoco+.json --val_split testA", None, None),
    "pretrain_4m_base": ("--train_data SAMPLES/img2dataset --region_data DATA/coco", 61, None),
}


@pytest.mark.golden
@pytest.mark.parametrize("task", REAL)
def test_published_files_are_read_as_they_are(task):
    flags, training, held_out = REAL[task]
    flags = flags.replace("SAMPLES", "DATA/task_samples").replace("DATA", str(fixture("data")))
    _, _, sources, splits = opened(f"--task {task} {flags}")
    assert all(len(first_batch(source).images) >= 8 for source in sources)
    assert training in (None, sources[0].order.total)
    assert held_out is None or len(splits["val"].entries) == held_out
