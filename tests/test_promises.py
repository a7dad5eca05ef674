"""What every recipe promises about resuming, world sizes, stopping and failures. Recipes join in harness.RECIPES."""

import dataclasses
import errno
import functools
import importlib
import json
import os
import shutil
import signal
import sys
import time

import pytest
import torch
from harness import assert_identical, before_update, column, demo, evaluation, rows, saved_steps, tensors, touch
from kill import kill_often

import common
from data.formats import files
from data.run import checkpoints, locks

FSDP = "--parallel fsdp"


@pytest.fixture(name="split")
def splittable_recipe(recipe):
    """The recipe for the tests that compare one way of splitting a batch with another."""
    return dataclasses.replace(recipe, flags=f"{recipe.flags} {recipe.splittable}") if recipe.splittable else recipe


def on_write(part_of_name, action):
    write = files.write_bytes

    def patched(url, content):
        if part_of_name in url:
            action(url, content)
        write(url, content)

    files.write_bytes = patched


def die(url, content):
    os.killpg(0, signal.SIGKILL)


def fill_disk(url, content):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = no_space


def signal_last_rank(number, at, step, optimizer):
    if step == at and common.rank() == common.world_size() - 1:
        os.killpg(0, number)  # the loader's workers get it too, as from a terminal or from Slurm


def poison_last_rank(steps, step, optimizer):
    if step in steps and common.rank() == common.world_size() - 1:
        grad = max((p.grad for p in optimizer.param_groups[0]["params"]), key=torch.numel)
        (grad.to_local() if hasattr(grad, "to_local") else grad).fill_(float("inf"))


def stop_at(step):
    return before_update(signal_last_rank, signal.SIGTERM, step)


# 1. Exact resume


@pytest.mark.parametrize(
    ("flags", "ranks", "file"),
    [
        ("", 1, "optimizer-000"),
        ("", 1, "meta.json"),
        pytest.param("", 3, "meta.json", marks=pytest.mark.thorough),
        pytest.param(FSDP, 2, "optimizer-000", marks=pytest.mark.thorough),
    ],
)
def test_killed_in_mid_save_resumes_exactly(recipe, unbroken, tmp_path, flags, ranks, file):
    killed = demo(recipe, tmp_path, flags, ranks=ranks, patch=functools.partial(on_write, f"00000004/{file}", die))
    assert killed.wait().codes[0] == -signal.SIGKILL
    assert saved_steps(tmp_path) == [2] and column(tmp_path, "step")[:4] == [1, 2, 3, 4]  # training goes on meanwhile
    assert "after update 2" in demo(recipe, tmp_path, flags, ranks=ranks).succeeds().output
    assert_identical(tmp_path, unbroken(recipe, flags, ranks))
    assert evaluation(tmp_path) == evaluation(unbroken(recipe, flags, ranks))


def test_killed_from_outside_again_and_again(recipe, unbroken, tmp_path):
    assert kill_often(recipe, tmp_path, "--workers 2", kills=3, steps=6, seed=0) == 3
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 7, "lo')
    demo(recipe, tmp_path).succeeds()
    assert_identical(tmp_path, unbroken(recipe))
    assert (tmp_path / "DONE").exists()


def wait_at(path, at, step, optimizer):
    while step == at and not path.exists():
        time.sleep(0.01)


def beat_quickly(then=None):
    locks.BEAT, locks.PATIENCE = 0.1, 2.0
    if then:
        then()


def test_a_folder_has_one_live_run_at_a_time(recipe, unbroken, tmp_path):
    run, waiting = tmp_path / "run", before_update(wait_at, tmp_path / "go on", 3)
    first = demo(recipe, run, patch=functools.partial(beat_quickly, waiting))
    first.wait_for("step 2/")
    demo(recipe, run, ranks=2).refuses("in use by a live run", f"process {first.ranks[0].pid}")
    first.kill()
    first.wait()
    owner = json.loads((run / "LOCK").read_text())
    (run / "LOCK").write_text(json.dumps({**owner, "machine": "another"}))  # so that only its silence tells
    demo(recipe, run, patch=beat_quickly).succeeds()
    assert_identical(run, unbroken(recipe))
    assert not (run / "LOCK").exists()


def test_fp16_resumes_with_its_loss_scale(recipe, unbroken, tmp_path):
    flags, overflow = f"--precision fp16 --steps 3 {recipe.one_update}", before_update(poison_last_rank, [1])
    demo(recipe, tmp_path / "whole", flags, patch=overflow).succeeds()
    scales = column(tmp_path / "whole", "loss_scale")
    assert scales[1] == scales[0] / 2
    assert column(tmp_path / "whole")[0] == pytest.approx(column(unbroken(recipe, recipe.one_update))[0], rel=1e-2)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(checkpoints.folder_for(str(tmp_path / "resumed"), 3))
    demo(recipe, tmp_path / "resumed", flags).succeeds()
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def test_finished_run_stays_finished_until_steps_are_raised(recipe, unbroken, tmp_path):
    run = shutil.copytree(unbroken(recipe), tmp_path / "moved here é")
    (run / "DONE").unlink()  # as if killed during the last evaluation
    demo(recipe, run, FSDP, ranks=2).succeeds()
    assert_identical(run, unbroken(recipe))
    assert (run / "DONE").exists() and evaluation(run) == pytest.approx(evaluation(unbroken(recipe)), abs=1e-4)
    demo(recipe, run, "--steps 9", patch=stop_at(7)).succeeds()
    assert not (run / "DONE").exists() and column(run, "step") == list(range(1, 8))


# 2. Any world size


@pytest.mark.parametrize(
    ("flags", "ranks", "accumulate"),
    [
        ("", 1, True),
        ("", 2, False),
        ("", 3, False),
        (FSDP, 2, False),
        (f"{FSDP} --zero2 --gradient_checkpointing", 2, True),
        ("--gradient_checkpointing --workers 1", 2, True),
    ],
)
def test_same_losses_however_the_batch_is_split(split, unbroken, flags, ranks, accumulate):
    run = unbroken(split, f"{flags} {split.accumulate}" if accumulate else flags, ranks)
    assert column(run) == pytest.approx(column(unbroken(split)), abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(column(unbroken(split), "grad_norm"), rel=1e-3)
    assert column(run, "samples") == column(unbroken(split), "samples")
    assert evaluation(run) == pytest.approx(evaluation(unbroken(split)), abs=1e-4)


@pytest.mark.thorough
def test_hybrid_sharding_on_two_nodes_started_by_srun(split, unbroken, tmp_path):
    def srun(rank):
        return {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 4, "SLURM_LOCALID": rank % 2, "MASTER_ADDR": "127.0.0.1"}

    demo(split, tmp_path, "--parallel hybrid", ranks=4, environment=srun).succeeds()
    assert column(tmp_path) == pytest.approx(column(unbroken(split)), abs=1e-4)
    assert column(tmp_path, "grad_norm") == pytest.approx(column(unbroken(split), "grad_norm"), rel=1e-3)


def use_own_cache(folder, module):
    os.environ["NANORECIPES_CACHE"] = str(folder / f"cache{common.rank()}")
    for name in [name for name in sys.modules if name.startswith("data.") and name.endswith(".demo")]:
        importlib.reload(sys.modules[name])  # these read the variable when they are imported
    del sys.modules[module]


@pytest.mark.thorough
def test_first_demo_on_two_machines_that_share_no_cache(recipe, unbroken, tmp_path):
    demo(recipe, tmp_path, ranks=2, patch=functools.partial(use_own_cache, tmp_path, recipe.module)).succeeds()
    assert (tmp_path / "cache1").exists() and column(tmp_path) == column(unbroken(recipe, "", 2))


def test_resumes_on_other_world_sizes(split, unbroken, tmp_path):
    demo(split, tmp_path, FSDP, ranks=2, patch=stop_at(2)).succeeds()
    demo(split, tmp_path, patch=stop_at(4)).succeeds()
    demo(split, tmp_path, FSDP, ranks=3).succeeds()
    assert column(tmp_path) == pytest.approx(column(unbroken(split)), abs=1e-4)


@pytest.mark.parametrize(("flags", "ranks"), [("", 1), (FSDP, 2)])
def test_bf16_is_close_to_fp32(split, unbroken, flags, ranks):
    run = unbroken(split, f"{flags} --precision bf16", ranks)
    assert column(run) != column(unbroken(split))
    assert column(run) == pytest.approx(column(unbroken(split)), rel=2e-2)


def trace_without_generating_code():
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "patch", [trace_without_generating_code, pytest.param(None, marks=pytest.mark.slow, id="inductor")]
)
def test_compiled_blocks_give_the_same_losses(recipe, unbroken, tmp_path, patch):
    demo(recipe, tmp_path, "--compile", patch=patch).succeeds()
    assert column(tmp_path) == pytest.approx(column(unbroken(recipe)), abs=1e-4)


# 3. Pre-emption


@pytest.mark.parametrize("cause", ["SIGTERM", "SIGUSR1", "SIGINT", "STOP"])
def test_one_rank_asked_to_stop_stops_all(recipe, unbroken, tmp_path, cause):
    if cause == "STOP":
        patch = before_update(touch, tmp_path / "STOP", 3)
    else:
        patch = before_update(signal_last_rank, getattr(signal, cause), 3)
    output = demo(recipe, tmp_path, "--workers 1 --save_every 0", ranks=2, patch=patch).succeeds().output
    assert saved_steps(tmp_path) == [3] and "stopped after update 3" in output
    assert "Traceback" not in output and not (tmp_path / "DONE").exists()
    if cause in ("STOP", "SIGTERM"):
        demo(recipe, tmp_path, ranks=2).succeeds()  # a STOP file that was honoured does not stop the next start
        assert_identical(tmp_path, unbroken(recipe, "", 2))


# 4. No lone decisions


@pytest.mark.parametrize("flags", ["", FSDP])
def test_one_ranks_bad_gradient_makes_all_skip(split, tmp_path, flags):
    patch = before_update(poison_last_rank, [3])
    output = demo(split, tmp_path / "two", f"{flags} {split.one_update}", ranks=2, patch=patch).succeeds().output
    assert "update 3 skipped" in output and "UserWarning" not in output, output
    demo(split, tmp_path / "one", split.one_update, patch=patch).succeeds()
    assert column(tmp_path / "two", "skipped_updates") == [0, 0, 1, 1, 1, 1]
    assert column(tmp_path / "two", "grad_norm")[2] is None
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-4)
    assert {int(v) for key, v in tensors(tmp_path / "two", "optimizer").items() if key.endswith("/step")} == {5}


def test_several_bad_updates_end_the_run(recipe, tmp_path):
    patch = before_update(poison_last_rank, range(3, 99))
    demo(recipe, tmp_path, "--steps 20 --keep_checkpoints 1", ranks=2, patch=patch).refuses("5 updates in a row")
    assert saved_steps(tmp_path) == [2] and not (tmp_path / "DONE").exists()
    assert all(tensor.isfinite().all() for tensor in tensors(tmp_path).values())


# 5. Nothing lost


def flip_a_bit(path, place=-5):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "optimizer-000.safetensors"),
        lambda folder: (folder / "model-000.safetensors").unlink(),
        lambda folder: os.truncate(folder / "meta.json", 100),
        lambda folder: flip_a_bit(folder / "meta.json", (folder / "meta.json").read_text().index('"step": 6') + 8),
    ],
    ids=["bit", "missing", "short_meta", "changed_meta"],
)
def test_damaged_checkpoint_is_reported_and_the_one_before_used(recipe, unbroken, tmp_path, damage):
    run = shutil.copytree(unbroken(recipe), tmp_path / "run")
    assert saved_steps(run) == [4, 6]
    damage(run / "checkpoints" / "step_00000006")
    output = demo(recipe, run).succeeds().output
    assert "step_00000006 is damaged" in output and "after update 4" in output
    assert_identical(run, unbroken(recipe))


def test_run_with_only_damaged_checkpoints_is_not_started_over(recipe, unbroken, tmp_path):
    run = shutil.copytree(unbroken(recipe), tmp_path / "run")
    for file in run.glob("checkpoints/*/model-000.safetensors"):
        flip_a_bit(file)
    demo(recipe, run).refuses("every checkpoint", "damaged")
    assert rows(run) == rows(unbroken(recipe))


@pytest.mark.parametrize(("flags", "ranks"), [("", 1), (FSDP, 2)])
def test_full_disk_is_a_clear_error_and_keeps_the_last_checkpoint(recipe, tmp_path, flags, ranks):
    patch = functools.partial(on_write, "00000004/model-000", fill_disk)
    demo(recipe, tmp_path, f"{flags} --keep_checkpoints 1", ranks=ranks, patch=patch).refuses("disk is full")
    assert [checkpoints.verify(folder)["step"] for folder in checkpoints.in_run(str(tmp_path))] == [2]


# 6. Nothing silent


@pytest.mark.parametrize("change", ["other_model", "other_data"])
def test_resume_under_a_changed_config_is_refused(recipe, unbroken, tmp_path, change):
    run, flags = shutil.copytree(unbroken(recipe), tmp_path / "run"), getattr(recipe, change)
    demo(recipe, run, f"--steps 8 {flags}").refuses(f"{flags.split()[0]} was", "--out_dir")
    assert (run / "config.json").read_text() == (unbroken(recipe) / "config.json").read_text()
    assert (run / "DONE").exists()


@pytest.mark.parametrize("fault", ["missing", "unexpected", "mis-shaped"])
def test_weights_that_do_not_fit_are_named(recipe, unbroken, tmp_path, fault):
    state, meta = tensors(unbroken(recipe)), checkpoints.read_meta(checkpoints.committed(str(unbroken(recipe)))[0])
    name = "no.such.weight" if fault == "unexpected" else min(state)
    state[name] = torch.zeros(7, 3)
    if fault == "missing":
        del state[name]
    checkpoints.write(str(tmp_path / "init"), {"model": state.items()}, meta)
    flags = f"--init {tmp_path / 'init'} --steps 1"
    demo(recipe, tmp_path / "run", flags).refuses(f"{fault}: {name}", "--init_partial")
    assert f"{fault}: {name}" in demo(recipe, tmp_path / "run", f"{flags} --init_partial").succeeds().output
    assert column(tmp_path / "run", "step") == [1]
