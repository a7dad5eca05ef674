"""Each image keeps its class, the held-out images are the ones that were asked for, and idle flags say so."""

import hashlib
import io
import shutil
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

import train_mae_ipu as recipe
from data.errors import UserError
from data.formats import files
from data.formats.shards import write_shards
from data.mae import evals, samples

TINY = "--input_size 8 --patch_size 4 --width 8 --depth 1 --heads 2 --workers 0 --device cpu"
RUN = f"{TINY} --batch_size 2 --steps 1 --warmup_steps 0"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(colour="red"):
    content = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(content, "bmp")
    return content.getvalue()


def paint(*folders, colour="red"):
    for folder in folders:
        for number in range(2):
            files.write_bytes(f"{folder}/{number}.bmp", picture(colour))


def run(flags):
    recipe.main(flags.split())


def opened(flags):
    cfg = recipe.parse_config(flags.split())
    return cfg, recipe.open_data(cfg, training=cfg.mode == "train")


def held_out_labels(flags):
    _, data = opened(flags)
    return sorted(set(data.held_out.source.labels.tolist()))


def test_a_folders_fingerprint_follows_its_pictures_and_classes_but_not_its_place():
    paint("set/a", "set/b")
    before = samples.Folder("set").fingerprint()
    assert before.former == f"4 images ({hashlib.sha256(b'a/0.bmpa/1.bmpb/0.bmpb/1.bmp').hexdigest()[:12]})"
    shutil.copytree("set", "moved")
    assert samples.Folder("moved").fingerprint() == before
    Path("moved/b").rename("moved/c")
    time.sleep(0.02)
    Path("set/b/1.bmp").write_bytes(picture("blue"))
    assert len({before, samples.Folder("set").fingerprint(), samples.Folder("moved").fingerprint()}) == 3


def test_an_export_names_its_classes_and_a_file_without_names_never_shifts_them(capsys):
    paint("set/train/a", "set/train/b", "set/train/c", "set/val/b", "set/val/c")
    run(f"{RUN} --task finetune --data_path set --class_names c a b --out_dir run")
    run("--mode export --out_dir run")
    exported = torch.load("run/export/checkpoint.pth", weights_only=True)
    assert exported["class_names"] == ["c", "a", "b"]
    assert held_out_labels("--mode eval --init run/export/checkpoint.pth --heads 2 --val_path set/val") == [0, 2]

    torch.save({"model": exported["model"]}, "bare.pth")
    assert held_out_labels("--mode eval --init bare.pth --heads 2 --data_path set") == [1, 2]
    with pytest.raises(UserError, match="set/val has 2 classes, but the model has 3"):
        opened("--mode eval --init bare.pth --heads 2 --val_path set/val")

    with pytest.raises(SystemExit):
        run(f"{RUN} --task finetune --data_path set --out_dir run --steps 2")
    assert "would shift the labels" in capsys.readouterr().err


def test_strays_and_clutter_neither_hide_nor_add_classes(capsys):
    paint("set/Train/a", "set/Train/b", "set/Train/@eaDir", "set/Train/.cache", "set/Valid/b", "set/test/a")
    files.write_bytes("set/Train/preview.bmp", picture())
    files.write_bytes("set/Train/notes/a.txt", b"")
    cfg, data = opened("--task probe --data_path set")
    assert cfg.class_names == ["a", "b"] and data.training.source.labels.tolist() == [0, 0, 1, 1]
    assert data.held_out.source.labels.tolist() == [1, 1]
    said = capsys.readouterr().out
    assert "preview.bmp" in said and "notes" in said and "test/" in said

    paint("set/Valid/new")
    _, data = opened("--data_path set")
    assert data.training.source.labels.tolist() == [0, 0, 1, 1, -1]
    assert data.held_out.source.labels.tolist() == [1, 1, -1, -1]


def test_images_without_a_class_neither_vote_nor_count():
    known = {"features": torch.tensor([[1.0, 0], [0, 1], [1, 0], [1, 0]]), "labels": torch.tensor([7.0, 1e8, -1, -1])}
    assert evals.knn_accuracy(known, known) == 1 and evals.commonest_share(known["labels"]) == 0.5


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/images/a train/images/b", "only one class, images"),
        ("train/a train/b val", "set/val has loose images"),
        ("train/a train/b val/c", "classes that training has not: c"),
        ("val/a val/b", "has no train/"),
    ],
)
def test_layouts_that_would_give_a_wrong_accuracy_are_named(folders, message):
    paint(*(f"set/{folder}" for folder in folders.split()))
    with pytest.raises(UserError, match=message):
        opened("--task finetune --data_path set")


def test_classes_one_level_too_deep_and_shards_of_one_class_are_warned_of(capsys):
    paint("set/day/cat", "set/day/dog", "set/night/cat", "set/night/dog")
    write_shards([{"md": b"read me"}] + [{"bmp": picture(), "cls": b"3"}] * 4, "shards", 9)
    for path, warning in [("set", "one level too deep"), ("shards", "only one class")]:
        opened(f"--task probe --data_path {path}")
        assert warning in capsys.readouterr().out


def test_held_out_folders_get_the_numbers_of_training_shards():
    write_shards([{"bmp": picture(), "cls": b"%d" % number} for number in range(11)], "set/train", 99)
    paint("set/val/2", "set/val/10", "named/cat", "named/dog")
    assert held_out_labels("--task probe --data_path set") == [2, 10]
    with pytest.raises(UserError, match="named has 2 classes, but the model has 11"):
        opened("--task probe --data_path set --val_path named --nb_classes 11")
    _, data = opened("--task probe --data_path set/train --nb_classes 10")
    with pytest.raises(UserError, match="has class 10, but --nb_classes is 10"):
        data.training(range(11))


def test_another_data_path_replaces_the_stored_held_out_images_and_idle_flags_are_named(capsys):
    paint("train/a", "train/b", "held/a", "other/val/b")
    idle = "--decoder_width 7 --mask_ratio 0.5 --mixup 0.1 --knn_samples 3 --ipus 2"
    run(f"{RUN} --task probe --model vit_base_patch16 --data_path train --val_path held --out_dir run {idle}")
    assert "note: --decoder_width, --mask_ratio, --mixup, --knn_samples, --ipus had no" in capsys.readouterr().out
    for path, expected in [("train", "held"), ("other", "other/val")]:
        _, data = opened(f"--mode eval --out_dir run --data_path {path}")
        assert data.held_out.source.folder == expected

    idle = "--nb_classes 5 --class_names b a --smoothing 0.2"
    run(f"{RUN} --decoder_width 8 --decoder_heads 2 --decoder_depth 1 --data_path train --out_dir pre {idle}")
    assert "note: --nb_classes, --class_names, --smoothing had no" in capsys.readouterr().out
