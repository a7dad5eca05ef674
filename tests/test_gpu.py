"""Every recipe on a CUDA device, against its own run on the CPU. The FSDP case also runs on a CPU, to stay in order."""

import functools
import json
import warnings

import pytest
import torch
from harness import before_update, column, demo, evaluation, rows, stop_at_update

import common


def join_a_group_of_one(backend, then=None):
    """So that FSDP, with its collectives, also runs where there is only one GPU."""
    store = torch.distributed.HashStore()
    torch.distributed.distributed_c10d.init_process_group(backend, store=store, rank=0, world_size=1)
    if then:
        then()


def check(recipe, reference, folder, flags, prepare=lambda then=None: then, ranks=1):
    demo(recipe, folder, flags, ranks=ranks, patch=prepare(before_update(stop_at_update, 1))).succeeds()
    assert "after update 1" in demo(recipe, folder, flags, ranks=ranks, patch=prepare()).succeeds().output
    assert column(folder)[0] == pytest.approx(column(reference)[0], rel=2e-2)
    assert len(rows(folder)) == 6 and None not in column(folder) and (folder / "DONE").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["--precision bf16", "--precision fp16", "--compile --gradient_checkpointing"])
def test_trains_and_resumes(recipe, unbroken, tmp_path, flags):
    check(recipe, unbroken(recipe), tmp_path, f"--device cuda --workers 1 {flags}")
    assert json.loads((tmp_path / "config.json").read_text())["keep_fp32"] == "none"
    assert all(row["tflops"] > 0 and 0 < row["peak_memory"] < 2e9 for row in rows(tmp_path))


@pytest.mark.gpu
def test_evaluates_as_training_did_and_profiles(recipe, tmp_path):
    job = demo(recipe, tmp_path, "--device cuda --profile").succeeds()
    assert "own time on the GPU" in job.output and (tmp_path / "profile.json").exists()
    trained = evaluation(tmp_path)
    demo(recipe, tmp_path, "--device cuda --mode eval").succeeds()
    assert evaluation(tmp_path) == pytest.approx(trained, rel=1e-3)


def report_waits():
    """Print the lines at which each update waits for the GPU, as torch itself detects them."""
    wait_for, end_update = common.Log.wait_for, common.Log.end_update
    places = []

    def note(message, category, file, line, *_):
        if "synchronizing" in str(message) and not file.endswith("watch.py"):  # that reads only a run's first words
            places.append(f"{file.rpartition('/')[2]}:{line}")

    def begin(log, updates):
        warnings.simplefilter("always")
        warnings.showwarning = note
        places.clear()
        torch.cuda.set_sync_debug_mode("warn")
        return wait_for(log, updates)

    def end(log, *args):
        torch.cuda.set_sync_debug_mode("default")
        print("waits:", *places)
        end_update(log, *args)

    common.Log.wait_for, common.Log.end_update = begin, end


@pytest.mark.gpu
def test_an_update_waits_for_the_gpu_as_rarely_as_promised(recipe, tmp_path):
    output = demo(recipe, tmp_path, "--device cuda --workers 1", patch=report_waits).succeeds().output
    waits = [line.split()[1:] for line in output.splitlines() if line.startswith("waits:")]
    promised = 2 if recipe.module == "train_xvlm" else 1  # X-VLM draws its hard negatives on the host
    assert {len(places) for places in waits[2:]} == {promised}, waits


@pytest.mark.parametrize("case", [pytest.param("cuda", marks=pytest.mark.gpu, id="NCCL"), "cpu"])
def test_fsdp(recipe, unbroken, tmp_path, case):
    flags = f"--device {case} --parallel fsdp"
    if case == "cuda" and torch.cuda.device_count() > 1:
        check(recipe, unbroken(recipe), tmp_path, flags, ranks=2)
    else:
        backend = {"cuda": "nccl", "cpu": "gloo"}[case]
        check(
            recipe,
            unbroken(recipe),
            tmp_path,
            flags,
            lambda then=None: functools.partial(join_a_group_of_one, backend, then),
        )
