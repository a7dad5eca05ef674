"""From a user's images to a classifier, to its answers and scores, and to exports that other libraries load."""

import csv
import io
import json
import shutil
from pathlib import Path

import answering
import numpy as np
import pytest
import safetensors.torch
import torch
from harness import RECIPES, column, evaluation, fixture, rows
from PIL import Image

import common
import train_mae_ipu as recipe
from data.batching.order import generator
from data.errors import UserError
from data.formats import weights
from data.formats.shards import write_shards
from data.mae import confusion, evals, export, watch
from data.mae.demo import DEMO

MAE = RECIPES["mae"]
TINY = "--input_size 24 --patch_size 8 --width 16 --depth 1 --heads 2 --workers 0 --device cpu"
DECODER = "--decoder_width 8 --decoder_heads 2 --decoder_depth 1"
RUN = f"{TINY} --batch_size 8 --steps 3 --log_every 1"
COLOURS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red é": (200, 30, 30)}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def paint(folder, each=6, seed=0):
    """Noisy JPEGs of many shapes, in a folder for each colour. Returns the rows of a table of them."""
    rng = generator(seed)
    table = []
    for name, colour in COLOURS.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(each):
            noisy = rng.normal(colour, 80, (5, 5, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy).resize(rng.randint(30, 160, 2).tolist()).save(f"{folder}/{name}/{number}.jpg")
            table.append({"image": f"{folder}/{name}/{number}.jpg", "label": name})
    return table


def write_csv(path, table):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)


def run(flags):
    recipe.main(flags.split())


def opened(flags):
    cfg = recipe.parse_config(flags.split())
    return cfg, recipe.open_data(cfg, training=cfg.mode == "train")


# Reading in place


def test_a_folder_and_its_tables_in_every_format_give_the_same_losses(capsys):
    import pyarrow.parquet

    table = paint("photos")
    write_csv("set.csv", table)
    write_csv("odd.csv", [{"shot": row["image"], "kind": row["label"]} for row in table])
    Path("set.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in table))
    as_bytes = [{**row, "image": {"bytes": Path(row["image"]).read_bytes(), "path": None}} for row in table]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(as_bytes), "set.parquet")

    run(f"{RUN} --task finetune --preset photos --data_path photos --out_dir reference")
    forms = ["photos", "set.csv", "set.jsonl", "set.parquet", "odd.csv --image_column shot --label_column kind"]
    for number, form in enumerate(forms):
        capsys.readouterr()
        run(f"{RUN} --task finetune --train_data {form} --out_dir run{number}")
        assert column(f"run{number}") == column("reference")
        said = capsys.readouterr().out
        assert "18 images" in said and "red é (6)" in said and "its target is" in said and "no effect" not in said
    assert Image.open("run0/samples/first_batch.png").width > 500


def test_a_run_holds_out_a_share_and_is_scored_again_on_it_and_on_other_images():
    paint("photos", each=12)
    other = paint("other", each=2, seed=1)
    write_csv("other.csv", other[2:])
    run(f"{RUN} --task probe --train_data photos --val_fraction 0.3 --out_dir run")
    at_the_end = evaluation("run")
    run("--mode eval --out_dir run")
    assert evaluation("run") == at_the_end

    shutil.rmtree("photos")
    _, data = opened("--mode eval --out_dir run --val_data other.csv")
    assert sorted(data.held_out(range(4)).labels.tolist()) == [1, 1, 2, 2]  # with the numbers of training
    run("--mode eval --out_dir run --val_data other.csv")
    assert [key for key in evaluation("run") if "/" in key] == ["top1/green", "top1/red é"]
    write_csv("new.csv", [{**other[0], "label": "pink"}])
    with pytest.raises(UserError, match="--val_data: new.csv has classes that training has not: pink"):
        opened("--mode eval --out_dir run --val_data new.csv")


def test_pre_training_takes_images_with_and_without_classes_and_each_once():
    table = paint("photos")
    write_csv("captions.csv", [{"image": row["image"], "caption": text} for row in table for text in "ab"])
    Path("tags.json").write_text(json.dumps([{"image": row["image"], "labels": ["a", "b"]} for row in table]))
    assert opened("--train_data tags.json")[1].training.order.total == 18
    run(f"{RUN} {DECODER} --train_data captions.csv --val_data photos --out_dir bare")
    run(f"{RUN} {DECODER} --train_data photos --val_data photos --out_dir sorted")
    assert column("bare") == column("sorted")
    assert "knn_top1" in evaluation("sorted") and "knn_top1" not in evaluation("bare")
    shutil.copytree("photos", "other")
    shutil.rmtree("photos")
    run("--mode eval --out_dir sorted --val_data other")
    assert evaluation("sorted")["loss"] == evaluation("bare")["loss"]


def test_numbers_as_labels_go_by_value_or_by_class_names():
    table = paint("photos", each=1)
    write_csv("set.csv", [{**row, "label": label} for row, label in zip(table, [10, 2, 1])])
    assert opened("--task probe --train_data set.csv")[0].class_names == ["1", "2", "10"]
    write_csv("small.csv", [{**row, "label": label} for row, label in zip(table, [2, 0, 2])])
    _, data = opened("--task probe --train_data small.csv --class_names x y z")
    assert [data.plain.source.read(0, index, 0)[1] for index in range(3)] == [2, 0, 2]


def test_shards_are_read_under_the_new_flags_too_and_bring_their_splits():
    samples = [{"jpg": Path(row["image"]).read_bytes(), "cls": b"%d" % n} for n, row in enumerate(paint("photos", 1))]
    for split, count in [("train", 3), ("val", 2), ("test", 1)]:
        write_shards(samples[:count], f"set/{split}", 9)
    for flags, count in [("set", 2), ("set --val_split test", 1), ("photos --val_data set", 2)]:
        _, data = opened(f"--task probe --train_data {flags}")
        assert (data.training.order.total, data.held_out.order.total) == (3, count)
    with pytest.raises(UserError, match="--val_fraction cannot split shards"):
        opened("--train_data set/train --val_fraction 0.5")


def test_a_class_that_is_held_out_whole_is_named_and_keeps_a_number(capsys):
    write_csv("set.csv", [{**row, "label": f"kind {number}"} for number, row in enumerate(paint("photos"))])
    cfg, data = opened("--task probe --train_data set.csv --val_fraction 0.4")
    assert cfg.nb_classes == 18 and "the model cannot learn" in capsys.readouterr().out
    assert data.held_out(range(data.held_out.order.total)).labels.min() == data.training.order.total


def test_a_resumed_run_refuses_other_labels_and_another_flag_for_other_data(capsys):
    table = paint("photos")
    write_csv("set.csv", table)
    run(f"{RUN} --task probe --train_data set.csv --out_dir run")
    write_csv("set.csv", [{**table[0], "label": "green"}, *table[1:]])
    for data in ("--train_data set.csv", "--preset photos --data_path photos"):
        with pytest.raises(SystemExit):
            run(f"{RUN} --task probe {data} --out_dir run --steps 4")
        assert "--train_data was" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train_data photos/blue", "sort the images into a folder for each class"),
        ("--train_data one.csv", "only one class, blue"),
        ("--train_data photos --data_path photos", "name the same thing"),
    ],
)
def test_data_that_a_classifier_cannot_learn_from_is_refused(flags, message):
    write_csv("one.csv", paint("photos", each=2)[:2])
    with pytest.raises(UserError, match=message):
        opened(f"--task finetune {flags}")


def test_own_files_get_a_preset_that_learns_and_output_stays_graphcores_folder():
    cfg = recipe.parse_config("--task finetune --train_data photos".split())
    plan = recipe.Plan(cfg, 1000)
    assert (cfg.out_dir, plan.size, plan.steps, plan.warmup) == ("runs/mae-finetune-photos", 32, 620, 62)
    assert recipe.Plan(recipe.parse_config("--train_data x --warmup_epochs 1".split()), 1000).warmup == 31
    for flags, steps in [("", 300), ("--epochs 5", 10)]:
        assert recipe.Plan(recipe.parse_config(f"--train_data x {flags}".split()), 64).steps == steps
    assert recipe.parse_config("--train_data x --preset=".split()).batch_size == 1
    assert recipe.parse_config("--preset demo --train_data x".split()).data_path == ""

    assert recipe.parse_config("--data_path x --output there".split()).out_dir == "there"
    Path("theirs.yml").write_text("mine:\n  output: there\n")
    cfg = recipe.parse_config("--config theirs.yml --mode predict --output rows.csv".split())
    assert (cfg.out_dir, cfg.output) == ("there", "rows.csv")


def test_a_soft_label_in_words():
    smoothed = 0.9 * torch.tensor([0.3, 0.7, 0]) + 0.1 / 3
    assert watch._in_words(smoothed, 0.1, ["cat", "dog"]) == "70% dog + 30% cat"
    assert watch._in_words(torch.tensor([0.0, 0, 1]), 0, ["cat", "dog"]) == "2"


# Answers and scores


@pytest.mark.parametrize("task", ["finetune --lr 0.003", "probe --lr 3 --steps 20"])
def test_scores_from_the_file_of_predictions_are_those_of_the_evaluation(task):
    paint("photos")
    write_csv("held.csv", paint("held", each=7, seed=1)[3:])
    run(f"{RUN} --task {task} --train_data photos --val_data held.csv --out_dir run --nb_classes 7")
    run("--mode predict --init run --inputs held.csv --output rows.jsonl --eval_batch_size 5")
    found = answering.read("rows.jsonl")

    def accuracy(labels):
        return np.mean([row["prediction"] == row["label"] for row in found if row["label"] in labels])

    expected = {f"top1/{name}": accuracy([name]) for name in COLOURS}
    expected["top1_balanced"] = np.mean(list(expected.values()))
    expected["top1"] = accuracy(COLOURS)
    expected["top5"] = np.mean([row["label"] in row["scores"] for row in found])
    assert {key: evaluation("run")[key] for key in expected} == pytest.approx(expected, abs=1e-12)
    assert expected["top1"] > 0 and all(next(iter(row["scores"])) == row["prediction"] for row in found)
    assert {len(row["scores"]) for row in found} == {5} and Path("run/samples/confusion.png").exists()
    assert not [key for key in rows("run")[-1] if "/" in key]


def test_from_pretrained_is_silent_and_embeds_as_the_command_does(capfd):
    paths = [row["image"] for row in paint("photos", each=2)]
    run(f"{RUN} {DECODER} --train_data photos --out_dir run")
    run("--mode embed --init run --inputs photos --output vectors.safetensors")
    with pytest.raises(SystemExit):
        run("--mode predict --init run --inputs photos --output rows.jsonl")
    assert "--mode embed" in capfd.readouterr().err

    model = recipe.from_pretrained("run", "cpu")
    vectors = model.embed([Image.open(paths[0]), *paths[1:]])
    assert vectors.shape == (6, 16)
    torch.testing.assert_close(vectors, safetensors.torch.load_file("vectors.safetensors")["embeddings"])
    assert capfd.readouterr() == ("", "")


def test_the_confusion_of_many_classes_shows_the_commonest_mistakes():
    labels = [*range(1000), 700, 700, 3]
    guesses = [*range(1000), 900, 900, 4]
    found = confusion.Confusion(labels, guesses, [f"class {number}" for number in range(1000)])
    assert len(found.shown()) == 20 and {700, 900, 3, 4} <= set(found.shown())
    assert found.worst(2) == "least often right: class 700 1 of 3, class 3 1 of 2"
    assert max(Image.open(io.BytesIO(found.picture())).size) < 1200


# Exports


@pytest.mark.parametrize("task", ["finetune", "probe"])
def test_a_classifiers_export_stands_alone(unbroken, tmp_path, task):
    paint("photos", each=2)
    trained = unbroken(MAE, f"--task {task}")
    found = answering.assert_stands_alone(MAE, trained, tmp_path / "photos", tmp_path, "--eval_batch_size 2")
    assert len(found) == 6 and {row["prediction"] for row in found} <= {path.name for path in DEMO.glob("val/*")}


def test_a_pre_trained_export_stands_alone(tmp_path):
    paint("photos", each=2)
    run(f"{RUN} {DECODER} --train_data photos --centre_crop 0.7 --eval_batch_size 2 --out_dir run")
    expected = recipe.from_pretrained("run", "cpu").embed("photos")
    run("--mode export --out_dir run")
    moved = shutil.move("run/export", tmp_path / "moved")
    shutil.rmtree("run")
    for ranks in (1, 2):
        output = tmp_path / f"{ranks}.safetensors"
        answering.predict(MAE, moved, tmp_path / "photos", output, mode="embed", ranks=ranks).succeeds()
        torch.testing.assert_close(safetensors.torch.load_file(output)["embeddings"], expected, rtol=0, atol=1e-6)
    assert torch.equal(recipe.from_pretrained(moved, "cpu").embed(sorted(Path("photos").rglob("*.jpg"))), expected)


def test_a_killed_predict_ends_with_the_same_file(unbroken, tmp_path):
    answering.assert_survives_a_kill(MAE, unbroken(MAE, "--task finetune"), DEMO / "val" / "red", tmp_path)


def exported(flags):
    """A model whose every tensor matters, and whose answers differ from image to image."""
    cfg = recipe.parse_config(f"--generated_data {TINY} {flags}".split())
    cfg.class_names = [f"class é {number}" for number in range(7)]
    cfg.nb_classes = 7
    model = recipe.build_model(cfg, common.Start())
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor += 0.3 * (torch.rand_like(tensor) if name.endswith("running_var") else torch.randn_like(tensor))
    export.write("export", model.state_dict(), cfg, step=None)
    return recipe.from_pretrained("export", "cpu")


def test_a_batch_in_pieces_gives_the_same_answers(monkeypatch):
    paint("photos", each=2)
    model = exported("--task probe")
    whole = model.predict("photos")
    monkeypatch.setattr(evals, "VALUES_A_THREAD", 1)
    for row, expected in zip(model.predict("photos"), whole):
        assert row["scores"] == pytest.approx(expected["scores"], abs=2e-4)


def assert_the_libraries_give_our_answers(flags, paths):
    import timm
    import transformers

    ours = exported(flags).predict(paths)
    assert len({row["prediction"] for row in ours}) > 1
    model = timm.create_model("local-dir:export", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pipeline = transformers.pipeline("image-classification", "export", device="cpu")
    for path, row in zip(paths, ours):
        best = model(transform(Image.open(path).convert("RGB"))[None])[0].softmax(0).topk(5)
        by_timm = {model.pretrained_cfg["label_names"][k]: chance for chance, k in zip(*map(torch.Tensor.tolist, best))}
        by_transformers = {guess["label"]: guess["score"] for guess in pipeline(path)}
        for theirs in (by_timm, by_transformers):
            assert theirs == pytest.approx(row["scores"], abs=1e-4) and next(iter(theirs)) == row["prediction"]


CLASSIFIERS = ["--task finetune", "--task finetune --cls_token --gelu_type tanh --centre_crop 0.7", "--task probe"]


@pytest.mark.parametrize("flags", CLASSIFIERS)
def test_timm_and_transformers_give_our_answers(flags):
    assert_the_libraries_give_our_answers(flags, [row["image"] for row in paint("photos", each=3)])


@pytest.mark.golden
@pytest.mark.parametrize("flags", ["--task finetune --input_size 64", "--task probe --input_size 48"])
def test_timm_and_transformers_give_our_answers_for_photographs(flags):
    paths = sorted(map(str, fixture("data", "coco").rglob("*.jpg")))[:12]
    assert sum(len(set(Image.open(path).size)) == 2 for path in paths) >= 8
    assert_the_libraries_give_our_answers(flags, paths)


def test_a_pre_trained_export_is_for_transformers_and_for_the_originals():
    import transformers

    path = paint("photos", each=1)[0]["image"]
    image = Image.open(path).resize((108, 68))  # whose middle is at a whole pixel by any rounding
    ours = exported(f"{DECODER} --input_size 24 --centre_crop 0.7 --norm_eps 1e-3")
    processor = transformers.AutoImageProcessor.from_pretrained("export")
    encoder = transformers.AutoModel.from_pretrained("export", mask_ratio=0.0)
    theirs = encoder(**processor(image, return_tensors="pt")).last_hidden_state[:, 1:].mean(1)
    torch.testing.assert_close(ours.embed([image]), theirs, rtol=0, atol=5e-3)  # it resizes with torch, we with Pillow

    torch.testing.assert_close(weights.read("export/checkpoint.pth")["model"], dict(ours.model.state_dict()))
    from_the_file = recipe.from_pretrained("export/checkpoint.pth", "cpu")
    assert torch.equal(from_the_file.embed([image]), ours.embed([image]))


@pytest.mark.golden
def test_the_real_image_folder_trains_a_classifier_in_place():
    run(f"{RUN} --task finetune --train_data {fixture('data', 'imagefolder')} --out_dir run")
    per_class = [value for key, value in evaluation("run").items() if key.startswith("top1/n0")]
    assert len(per_class) == 10 and np.mean(per_class) == pytest.approx(evaluation("run")["top1"])
