"""Every recipe on a CUDA device, against its own run on the CPU. The FSDP case also runs on a CPU, to stay in order."""

import functools

import pytest
import torch
from harness import before_update, column, demo, rows, stop_at_update


def join_a_group_of_one(backend, then=None):
    """So that FSDP, with its collectives and mixed precision, also runs where there is only one GPU."""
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


@pytest.mark.parametrize("case", [pytest.param("cuda", marks=pytest.mark.gpu, id="FSDP"), "cpu"])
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
