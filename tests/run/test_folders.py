"""Which weights a command takes from a run's folder, and what it may overwrite there."""

import functools
import json
import os
import shutil

import pytest
import torch
from harness import RECIPES, Job, column, demo, edited, evaluation, rows, saved_steps

from data.errors import UserError
from data.formats import files, weights
from data.run import checkpoints, folders

LORA = RECIPES["lora"]


def in_folder(folder, recipe, flags):
    """A command without --out_dir."""
    words = f"--preset demo --device cpu {recipe.flags} {flags}".split()
    return Job(recipe.module, *words, patch=functools.partial(os.chdir, folder)).succeeds().output


def test_a_folder_that_was_not_named_never_overrides_named_weights(recipe, unbroken, tmp_path):
    in_folder(tmp_path, recipe, "--steps 1")
    (default,) = (tmp_path / "runs").iterdir()
    before = evaluation(default)
    output = in_folder(tmp_path, recipe, f"--mode eval --init {unbroken(recipe)}")
    assert f"weights: {unbroken(recipe)}" in output
    assert evaluation(f"{default}-2") == pytest.approx(evaluation(unbroken(recipe)))
    assert evaluation(default) == before

    training = f"--init {unbroken(recipe)} --log_every 1 --steps"
    in_folder(tmp_path, recipe, f"{training} 1")
    assert "after update 1" in in_folder(tmp_path, recipe, f"{training} 2")
    assert column(f"{default}-2", "step") == [1, 2] and saved_steps(default) == [1]
    assert f"weights: runs/{default.name}/" in in_folder(tmp_path, recipe, "--mode sample")


def test_each_set_of_weights_gets_a_default_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, init in [("x", "a"), ("x-2", "b")]:
        files.write_bytes(f"{name}/config.json", json.dumps({"versions": {}, "init": init}).encode())
    chosen = [folders.choose_default("x", {"mode": "export", "init": init}, ["init"]) for init in ("a", "b", "c", "")]
    assert chosen == ["x", "x-2", "x-3", "x"]


@pytest.mark.parametrize("mode", ["eval", "sample", "export"])
def test_every_mode_names_its_weights_and_needs_no_optimizer(recipe, unbroken, tmp_path, mode):
    run = shutil.copytree(unbroken(recipe), tmp_path / "run")
    for file in run.glob("checkpoints/*/optimizer-*"):
        file.unlink()
    output = Job(recipe.module, "--mode", mode, "--out_dir", run, "--init", "other").succeeds().output
    assert output.count("weights: ") == 1 and f"weights: {run}/" in output and "step_00000006" in output
    assert "--init other has no effect" in output and "damaged" not in output


def test_weights_alone_start_a_run_but_do_not_resume_one(unbroken, tmp_path):
    run = shutil.copytree(unbroken(LORA), tmp_path / "run")
    for file in run.glob("checkpoints/*/optimizer-*"):
        file.unlink()
    demo(LORA, run, "--steps 8").refuses("damaged", "--init")
    demo(LORA, tmp_path / "next", f"--init {run} --lr 0 --steps 1").succeeds()
    assert evaluation(tmp_path / "next")["loss"] == evaluation(run)["loss"]


def test_a_finished_run_keeps_its_records(recipe, unbroken, tmp_path):
    run = shutil.copytree(unbroken(recipe), tmp_path / "run")
    output = demo(recipe, run, "--lr 0.5").succeeds().output
    assert "raise --steps" in output and "--lr is 0.5 and not" in output
    assert (run / "config.json").read_text() == (unbroken(recipe) / "config.json").read_text()
    shutil.rmtree(run / "checkpoints")
    demo(recipe, run).refuses("finished run", "--out_dir")
    assert rows(run) == rows(unbroken(recipe))


def test_training_refuses_a_checkpoint_or_another_projects_folder(unbroken, tmp_path):
    run = shutil.copytree(unbroken(LORA), tmp_path / "run")
    demo(LORA, checkpoints.folder_for(str(run), 6)).refuses("is a checkpoint", "--init")
    files.write_bytes(f"{tmp_path}/model/config.json", b'{"model_type": "gpt2"}')
    demo(LORA, tmp_path / "model").refuses("config.json", "new folder")
    assert os.listdir(tmp_path / "model") == ["config.json"]


@pytest.mark.parametrize("name", ["lora", "xvlm"])
def test_the_best_weights_are_those_of_the_run_in_the_folder(unbroken, tmp_path, name):
    recipe = RECIPES[name]
    flags = "--task itr_coco --init " + str(unbroken(recipe)) if name == "xvlm" else ""
    run = tmp_path / "run"
    demo(recipe, run, flags).succeeds()
    earlier = rows(run), saved_steps(run / "best")
    shutil.rmtree(run / "checkpoints")
    (run / "DONE").unlink()
    assert "earlier-1" in demo(recipe, run, f"{flags} --steps 2").succeeds().output
    assert saved_steps(run / "best") == [2]
    assert (rows(run / "earlier-1"), saved_steps(run / "earlier-1" / "best")) == earlier

    assert "chosen anew" not in demo(recipe, run, f"{flags} --steps 3").succeeds().output
    assert "chosen anew" in demo(recipe, run, f"{flags} --steps 4 --eval_samples 4").succeeds().output
    assert saved_steps(run / "best") == [4]


def test_pruning_keeps_a_sound_checkpoint_to_fall_back_on(unbroken, tmp_path):
    run = shutil.copytree(unbroken(LORA), tmp_path / "run")
    (run / "checkpoints/step_00000006/model-000.safetensors").write_bytes(b"damaged")
    demo(LORA, run, "--steps 7 --save_every 0").succeeds()
    assert saved_steps(run) == [4, 7]


def test_init_partial_names_a_flag_that_changes_what_the_weights_mean(unbroken, tmp_path):
    flags = f"--init {unbroken(LORA)} --init_partial --lora_alpha 8 --steps 1"
    assert "--lora_alpha is 8.0 and not 64.0" in demo(LORA, tmp_path, flags).succeeds().output


def test_any_changed_value_changes_a_fingerprint_and_the_former_one_still_passes():
    table = torch.arange(100_000.0).view(1000, 100)
    changed = table.clone()
    changed[1, 1] += 1
    before, after = weights.fingerprint([table]), weights.fingerprint([changed])
    assert before != after and before.former == after.former == "weights 25c0af1b20ff"
    checkpoints.require_same("run", {"identity": {"lm_path": before.former}}, {"lm_path": after})
    with pytest.raises(UserError, match="--lm_path was"):
        checkpoints.require_same("run", {"identity": {"lm_path": str(before)}}, {"lm_path": after})


@pytest.mark.parametrize("lost", ["*", "b"])
def test_a_cleaned_folder_of_the_cache_is_mended(tmp_path, lost):
    def write():
        with files.create_folder(tmp_path / "cached") as draft:
            files.write_bytes(f"{draft}/a", b"a")
            files.write_bytes(f"{draft}/below/b", b"b")

    write()
    assert files.is_whole(tmp_path / "cached")
    for file in [path for path in tmp_path.rglob(lost) if path.is_file()]:
        file.unlink()
    assert not files.is_whole(tmp_path / "cached")
    write()
    assert files.is_whole(tmp_path / "cached") and (tmp_path / "cached/below/b").read_bytes() == b"b"


def test_results_are_set_aside_in_remote_storage_too():
    files.write_bytes("memory://aside/best/checkpoints/step_1/meta.json", b"{}")
    folders.clear_for_new_run("memory://aside")
    assert files.names_in("memory://aside") == ["earlier-1"]
    assert files.read_bytes("memory://aside/earlier-1/best/checkpoints/step_1/meta.json") == b"{}"


def test_scoring_a_run_with_an_edited_script_says_so_and_loses_no_score(unbroken, tmp_path):
    run = shutil.copytree(unbroken(LORA), tmp_path / "run")
    assert "script differs" not in demo(LORA, run).succeeds().output
    mine = edited(LORA, tmp_path, ("self.scale = alpha / rank", "self.scale = 0.0"))
    assert "script differs" in demo(mine, run).succeeds().output
    losses = [json.loads(line)["loss"] for line in (run / "evaluations.jsonl").read_text().splitlines()]
    assert losses == [evaluation(unbroken(LORA))["loss"]] * 2 + [evaluation(run)["loss"]] and losses[2] != losses[0]
