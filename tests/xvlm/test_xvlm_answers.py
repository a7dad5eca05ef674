"""X-VLM's predictions, searches, embeddings and exports."""

import functools
import json
import shutil

import answering
import numpy as np
import pretend_cuda
import pytest
import safetensors.torch
import torch
import xvlm_tables as tables
from harness import RECIPES, demo, evaluation
from PIL import Image

import train_xvlm as recipe
from data import boxes, scores
from data.errors import UserError
from data.xvlm import asking, evals

XVLM = RECIPES["xvlm"]
SEARCHING = ["retrieval", "pretrain_4m_base", "re_bbox"]
TEXTS = ["a red circle above a blue cross", "green"]
USUAL = ["retrieval", "vqa", "grounding"]


def every(tasks):
    return [task if task in USUAL else pytest.param(task, marks=pytest.mark.thorough) for task in tasks]


@pytest.fixture(scope="module")
def trained(unbroken, tmp_path_factory):
    """trained(task): a short run, and the table that it was scored on."""

    @functools.cache
    def run(task):
        folder = tmp_path_factory.mktemp(task)
        flags = f"{tables.flags(task, folder)} --init {unbroken(XVLM)}"
        flags += " --steps 12 --lr 3e-3 --save_every 0 --k_test 4"
        demo(XVLM, folder / "run", flags).succeeds()
        (folder / "train.jsonl").unlink()
        return folder / "run", folder / "val.jsonl"

    return run


@pytest.mark.parametrize("task", every(tables.KINDS))
def test_an_export_stands_alone(trained, tmp_path, task):
    run, inputs = trained(task)
    flags, python = (["--text", *TEXTS], {"text": TEXTS}) if task in SEARCHING else ([], {})
    rows = answering.assert_stands_alone(XVLM, run, inputs, tmp_path, flags, python)
    assert len(rows) == (2 if task in SEARCHING else 12) and all("prediction" in row for row in rows)


def box_score(rows):
    return np.mean([boxes.iou(row["prediction"], row["bbox"], 1) >= 0.5 for row in rows])


SCORERS = {
    "vqa": ("acc", lambda rows: np.mean([row["prediction"] == row["answer"][0] for row in rows])),
    "nlvr": ("acc", lambda rows: np.mean([str(row["prediction"]) == row["label"] for row in rows])),
    "grounding": ("score", box_score),
    "refcoco_weakly": ("score", box_score),
    "refcoco_block_num_search": ("score", box_score),
    "captioning": (
        "CIDEr",
        lambda rows: scores.coco_scores([row["prediction"] for row in rows], [[row["caption"]] for row in rows])[
            "CIDEr"
        ],
    ),
}


@pytest.mark.parametrize("task", every(SCORERS))
def test_predictions_have_the_scores_of_evaluation_in_any_batch(trained, task):
    run, inputs = trained(task)
    rows = recipe.from_pretrained(run, "cpu").predict(inputs)
    name, scorer = SCORERS[task]
    assert scorer(rows) == pytest.approx(evaluation(run)[name])
    assert recipe.from_pretrained(run, "cpu", batch_size_test=1).predict(inputs) == rows


def test_a_search_has_the_recall_of_evaluation_whether_or_not_tokens_are_kept(trained, monkeypatch):
    run, inputs = trained("retrieval")
    truth = answering.read(inputs)
    texts = [row["caption"] for row in truth]
    rows = recipe.from_pretrained(run, "cpu").predict(inputs, text=texts)
    assert [row["text"] for row in rows] == texts and {len(row["prediction"]) for row in rows} == {10}
    for k in (1, 5, 10):
        recall = np.mean([true["image"] in row["prediction"][:k] for true, row in zip(truth, rows)])
        assert 100 * recall == pytest.approx(evaluation(run)[f"img_r{k}"])
    assert recipe.from_pretrained(run, "cpu", k_test=1).predict(inputs, text=texts) != rows
    monkeypatch.setattr(asking, "MAX_KEPT_BYTES", 0)
    assert recipe.from_pretrained(run, "cpu", batch_size_test=5, batch_size_test_text=5).predict(inputs, texts) == rows


def test_a_second_search_sees_no_image_again_unless_the_folder_has_changed(trained, tmp_path, monkeypatch):
    run, inputs = trained("retrieval")
    (tmp_path / "photos").mkdir()
    for row in answering.read(inputs)[:4]:
        shutil.copy(row["image"], tmp_path / "photos")
    (tmp_path / "photos" / "broken.png").write_text("no image")
    model = recipe.from_pretrained(run, "cpu")
    seen = []
    model.model.vision.register_forward_hook(lambda _, given, __: seen.append(len(given[0])))
    (row,) = model.predict(tmp_path / "photos", text="red")
    assert sorted(row["prediction"]) == sorted(map(str, (tmp_path / "photos").glob("val*"))) and sum(seen) == 4
    model.predict(tmp_path / "photos", text="a blue cross")
    assert sum(seen) == 4
    Image.new("RGB", (9, 9)).save(tmp_path / "photos" / "new.png")
    assert str(tmp_path / "photos" / "new.png") in model.predict(tmp_path / "photos", text="red")[0]["prediction"]
    with pytest.raises(UserError, match="`text` is needed"):
        model.predict(tmp_path / "photos")


def test_embeddings_of_images_and_texts_are_what_a_search_compares(trained, tmp_path):
    run, inputs = trained("retrieval")
    answering.predict(XVLM, run, inputs, tmp_path / "images.safetensors", mode="embed", ranks=2).succeeds()
    of_images = safetensors.torch.load_file(tmp_path / "images.safetensors")["embeddings"]
    paths = [row["image"] for row in answering.read(inputs)]
    model = recipe.from_pretrained(run, "cpu", k_test=1)
    mixed = model.embed([paths[3], {"text": "red"}, Image.open(paths[0])])
    torch.testing.assert_close(mixed[[0, 2]], of_images[[3, 0]], atol=1e-5, rtol=0)
    assert of_images.norm(dim=1).tolist() == pytest.approx([1] * 12)
    best = [paths[number] for number in (of_images @ mixed[1]).argsort(descending=True)[:10]]
    assert model.predict(paths, text="red") == [{"text": "red", "prediction": best}]


def test_a_box_is_in_the_images_own_pixels_and_a_bad_input_gets_an_error(trained, capsys):
    run, inputs = trained("grounding")
    image = Image.open(answering.read(inputs)[0]["image"])
    wide = image.resize((320, 96), Image.Resampling.BICUBIC)
    items = [{"image": image, "text": "red"}, {"image": wide, "text": "red"}, {"image": "/no.png", "text": "red"}]
    capsys.readouterr()
    small, large, missing, mute, long = recipe.from_pretrained(run, "cpu").predict(
        [*items, {"image": image}, {"image": image, "text": "red " * 99}]
    )
    assert np.array(large["prediction"]) / [10, 3, 10, 3] == pytest.approx(small["prediction"], abs=0.5)
    assert "/no.png" in missing["error"] and "no text" in mute["error"] and "--max_words" in long["warning"]
    assert tuple(capsys.readouterr()) == ("", "")


def test_without_candidates_the_box_is_the_hot_part_of_the_map():
    heat = np.zeros((4, 4))
    heat[1, 2:] = 1.0, 0.6
    heat[3, 0] = 0.4
    assert evals.hot_box(heat, 100, 40) == [50, 10, 50, 10]


def test_vqa_chooses_among_the_answers_of_its_training_data(trained):
    run, _ = trained("vqa")
    taught = {entry["answer"][0] for entry in tables.entries("vqa", "train", 24)}
    assert set(json.loads((run / "config.json").read_text())["answers"]) == taught
    assert set(recipe.from_pretrained(run, "cpu").model.answers) == taught


def test_one_text_is_asked_of_every_image_of_a_folder(trained, tmp_path):
    run, inputs = trained("grounding")
    (tmp_path / "photos").mkdir()
    paths = sorted({shutil.copy(row["image"], tmp_path / "photos") for row in answering.read(inputs)})
    answering.predict(XVLM, run, tmp_path / "photos", tmp_path / "rows.jsonl", ["--text", "the cross"]).succeeds()
    model = recipe.from_pretrained(run, "cpu")
    asked = model.predict([{"image": path, "text": "the cross"} for path in paths])
    expected = [{"image": row["image"], "prediction": row["prediction"]} for row in asked]
    assert answering.read(tmp_path / "rows.jsonl") == model.predict(paths, text="the cross") == expected
    assert model.predict(paths, text="green") != expected


@pytest.mark.parametrize("task", every(["retrieval", "vqa", "captioning", "nlvr", "grounding", "refcoco_weakly"]))
def test_on_a_pretended_gpu_the_answers_are_those_of_the_cpu(trained, tmp_path, task):
    run, inputs = trained(task)
    texts = TEXTS if task == "retrieval" else []
    flags = ["--device", "cuda", "--precision", "fp32", "--text", *texts]
    answering.predict(XVLM, run, inputs, tmp_path / "rows.jsonl", flags, patch=pretend_cuda.patch()).succeeds()
    assert answering.read(tmp_path / "rows.jsonl") == recipe.from_pretrained(run, "cpu").predict(inputs, texts)


def test_a_killed_prediction_ends_with_the_same_file(trained, tmp_path):
    answering.assert_survives_a_kill(XVLM, *trained("vqa"), tmp_path, "--batch_size_test 2")


def test_an_export_starts_another_task_without_further_flags(trained, tmp_path):
    run = shutil.copytree(trained("pretrain_4m_base")[0], tmp_path / "run")
    recipe.export(recipe.parse_config(["--mode", "export", "--out_dir", str(run)]))
    command = f"{tables.flags('vqa', tmp_path)} --init {run}/export --out_dir {tmp_path}/vqa"
    recipe.main(f"{command} --image_res 32 --batch_size 4 --workers 0 --device cpu".split())
    assert "acc" in evaluation(tmp_path / "vqa")


def test_a_search_needs_a_text(trained, tmp_path):
    answering.predict(XVLM, *trained("retrieval"), tmp_path / "rows.jsonl").refuses("--text")
