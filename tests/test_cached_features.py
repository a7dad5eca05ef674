"""--cache_features: the losses do not depend on what the cache holds."""

import functools
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import RECIPES, assert_identical, column, demo

from data.batching import features
from data.run import checkpoints

FLAMINGO = RECIPES["flamingo"]


def keep_features_in(folder, then=None):
    """In place of the shared cache, which also holds the demo."""
    features.files = SimpleNamespace(cache_dir=lambda: folder, write_bytes=features.files.write_bytes)
    if then:
        then()


def forbid_decoding():
    look_up = features.FeatureCache.look_up
    features.FeatureCache.look_up = lambda cache, content, view, _: look_up(cache, content, view, os.abort)


def cached_run(out_dir, cache, flags="", then=None, ranks=1):
    patch = functools.partial(keep_features_in, cache, then)
    return demo(FLAMINGO, out_dir, f"--cache_features {flags}", patch=patch, ranks=ranks)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A run that began with an empty cache, and that cache."""
    folder = tmp_path_factory.mktemp("filled")
    assert "kB for each image" in cached_run(folder / "run", folder / "cache").succeeds().output
    return folder / "run", folder / "cache"


def test_the_losses_follow_those_without_a_cache(filled, unbroken):
    run, _ = filled
    assert column(run) == pytest.approx(column(unbroken(FLAMINGO)), abs=1e-3)
    assert (run / "samples" / "first_batch.png").exists()


def test_with_a_full_cache_no_image_is_decoded_and_no_bit_differs(filled, tmp_path):
    run, cache = filled
    cached_run(tmp_path, cache, then=forbid_decoding).succeeds()
    assert_identical(tmp_path, run)


def test_it_resumes_exactly_with_missing_and_damaged_entries(filled, tmp_path):
    run, cache = (shutil.copytree(folder, tmp_path / folder.name) for folder in filled)
    shutil.rmtree(checkpoints.folder_for(str(run), 6))
    entries = sorted(cache.glob("features/*/*/*"))
    for entry in entries[::4]:
        entry.unlink()
    for entry in entries[1::4]:
        entry.write_bytes(entry.read_bytes()[:100])
    for entry in entries[2::4]:
        entry.write_bytes(b"\x01\x02" + entry.read_bytes()[2:])
    assert "cached features so far were damaged" in cached_run(run, cache).succeeds().output
    assert_identical(run, filled[0])


@pytest.mark.parametrize("parallel", [pytest.param("ddp", marks=pytest.mark.thorough), "fsdp"])
def test_ranks_that_miss_different_images_give_the_losses_of_one(filled, tmp_path, parallel):
    run, whole = filled
    cache = shutil.copytree(whole, tmp_path / "cache")
    entries = sorted(cache.glob("features/*/*/*"))
    for entry in entries[::20]:
        entry.unlink()
    cached_run(tmp_path / "run", cache, f"--parallel {parallel}", ranks=2).succeeds()
    assert column(tmp_path / "run") == pytest.approx(column(run), abs=1e-4)
    assert sorted(cache.glob("features/*/*/*")) == entries


def test_on_a_full_disk_it_goes_on_computing(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(features, "SPARE_BYTES", 2**62)
    cache = features.FeatureCache(tmp_path, (3,))
    contents = [b"a", b"b", b"a"]
    entries = [cache.look_up(content, "", lambda content=content: np.full(3, content[0])) for content in contents]
    pixels, cached = features.stacked(entries)
    assert len(pixels) == 2
    assert torch.equal(cached.completed(pixels, lambda x: x / 3)[:, 0], (torch.tensor([97, 98, 97]) / 3).half().float())
    assert "not cached" in capsys.readouterr().out and not any(tmp_path.iterdir())


def test_in_bf16_a_full_cache_gives_the_bits_of_an_empty_one(tmp_path):
    for run in ("first", "second"):
        cached_run(tmp_path / run, tmp_path / "cache", "--precision bf16 --steps 2").succeeds()
    assert_identical(tmp_path / "second", tmp_path / "first")


def test_groups_are_filled_with_later_images_and_change_no_loss(filled, tmp_path):
    for run in ("first", "second"):
        cached_run(tmp_path / run, tmp_path / "cache", "--cache_group 5").succeeds()
        entries = sorted((tmp_path / "cache").glob("features/*/*/*"))
        assert len(entries) > len(list(filled[1].glob("features/*/*/*")))
        for entry in entries[::3]:
            entry.unlink()
    assert_identical(tmp_path / "second", tmp_path / "first")
    assert column(tmp_path / "first") == pytest.approx(column(filled[0]), abs=1e-4)


def test_a_tower_that_trains_is_refused(tmp_path):
    cached_run(tmp_path / "run", tmp_path, "--unfreeze vision").refuses("--cache_features", "frozen tower")


# ---------------------------------------------------------------------------------------------------------------------
# MAE's probe and X-VLM

WHOLE_VIEWS = "--freeze_vision --crop_scale 1 --rand_augment=false"
OTHERS = {
    "probe": (RECIPES["mae"], "--task probe --random_crop=false"),
    "pretraining": (RECIPES["xvlm"], WHOLE_VIEWS),
    "retrieval": (RECIPES["xvlm"], f"--task retrieval {WHOLE_VIEWS}"),
}


def other_run(name, out_dir, cache, flags="", then=None, ranks=1):
    recipe, needed = OTHERS[name]
    patch = functools.partial(keep_features_in, cache, then)
    return demo(recipe, out_dir, f"--cache_features {needed} {flags}", patch=patch, ranks=ranks).succeeds()


@pytest.mark.parametrize("name", ["probe", "pretraining", pytest.param("retrieval", marks=pytest.mark.thorough)])
def test_the_other_recipes_follow_their_plain_losses_whatever_the_cache_holds(name, tmp_path):
    recipe, needed = OTHERS[name]
    cache = tmp_path / "cache"
    demo(recipe, tmp_path / "plain", needed).succeeds()
    other_run(name, tmp_path / "empty", cache)
    assert column(tmp_path / "empty") == pytest.approx(column(tmp_path / "plain"), abs=5e-3)

    other_run(name, tmp_path / "full", cache, then=forbid_decoding)
    assert_identical(tmp_path / "full", tmp_path / "empty")

    for entry in sorted(cache.glob("features/*/*/*"))[::2]:
        entry.write_bytes(entry.read_bytes()[:-1])
    assert "were damaged" in other_run(name, tmp_path / "damaged", cache).output
    assert_identical(tmp_path / "damaged", tmp_path / "empty")


@pytest.mark.thorough
def test_xvlms_ranks_that_miss_different_images_give_the_losses_of_one(tmp_path):
    cache = tmp_path / "cache"
    other_run("pretraining", tmp_path / "one", cache)
    for entry in sorted(cache.glob("features/*/*/*"))[::20]:
        entry.unlink()
    other_run("pretraining", tmp_path / "two", cache, f"--parallel fsdp {RECIPES['xvlm'].accumulate}", ranks=2)
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-3)


@pytest.mark.parametrize(
    ("recipe", "flags", "advice"),
    [
        ("mae", "--task probe", "--random_crop=false"),
        ("mae", "--task finetune --random_crop=false", "--task probe"),
        ("xvlm", "", "--freeze_vision"),
        ("xvlm", "--freeze_vision --crop_scale 0.5 --rand_augment", "--crop_scale 1 --rand_augment=false"),
        ("xvlm", f"--task refcoco_bbox {WHOLE_VIEWS}", "around its boxes"),
    ],
)
def test_a_cache_that_cannot_apply_is_refused_with_the_reason(recipe, flags, advice, tmp_path):
    demo(RECIPES[recipe], tmp_path, f"--cache_features {flags}").refuses("--cache_features", advice)
