import math
import os

import pytest
import steps
import torch

import common
from data.batching import loader
from data.errors import UserError
from data.run import checkpoints


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": "3", "WORLD_SIZE": "4", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (3, 4)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"PMI_RANK": "2", "PMI_SIZE": "8"}, (2, 8)),
        ({"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "16"}, (5, 16)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, (0, 1)),  # a batch script, without srun
    ],
)
def test_ranks_come_from_the_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert (common.rank(), common.world_size()) == expected


@pytest.mark.parametrize(("nodes", "first"), [("gpu[03-07,11],cpu1", "gpu03"), ("a1,a2", "a1"), ("r[1-2]-ib", "r1-ib")])
def test_slurms_first_node_is_the_master(monkeypatch, nodes, first):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": "1230045"})
    common._find_master()
    assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == (first, "20045")


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_equal_those_of_transformers(schedule):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 4, 20).lr_lambdas[0]
    assert [common.lr_factor(schedule, s, 4, 20) for s in range(21)] == pytest.approx([theirs(s) for s in range(21)])


def test_shares_cover_an_update_once(monkeypatch):
    for ranks, parts, count in [(1, 1, 5), (3, 2, 12), (4, 3, 5)]:
        taken = []
        for rank in range(ranks):
            monkeypatch.setattr(os, "environ", {"RANK": str(rank), "WORLD_SIZE": str(ranks)})
            taken += [position for part in range(parts) for position in loader.my_share(100, count, part, parts)]
        assert taken == list(range(100, 100 + count))


def fp16_update(progress, gradient, loss=1.0):
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor(gradient) * progress.loss_scale("fp16")
    optimizer = torch.optim.SGD([weight], lr=1.0)
    row = steps.step(optimizer, progress, {"loss": torch.tensor(loss)}, lr=1.0, peak=1.0, clip=1.0, precision="fp16")
    return weight.tolist(), row


def test_update_unscales_then_clips():
    weight, row = fp16_update(common.Progress(), [3.0, 4.0])
    assert weight == pytest.approx([-0.6, -0.8]) and row["grad_norm"] == pytest.approx(5)


def test_loss_scale_falls_on_overflow_and_grows_back(monkeypatch):
    monkeypatch.setattr(common, "SCALE_GROWTH_INTERVAL", 3)
    progress = common.Progress()
    for _ in range(8):  # more than MAX_FAILURES: finding the scale is no failure
        assert fp16_update(progress, [math.inf, 0.0])[0] == [0, 0]
    assert (progress.fp16_scale, progress.counts["skipped_updates"]) == (256, 8)
    assert [fp16_update(progress, [1.0, 0.0])[1]["loss_scale"] for _ in range(4)] == [256, 256, 256, 512]
    with pytest.raises(UserError, match="in a row"):
        for _ in range(common.MAX_FAILURES):
            fp16_update(progress, [1.0, 0.0], loss=math.nan)


def test_checkpoints_are_written_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "PART_BYTES", 100)
    state = {f"w{i}": torch.full((20,), float(i)) for i in range(5)}
    checkpoints.write(str(tmp_path), {"model": state.items()}, {"step": 1})
    assert len(checkpoints.verify(str(tmp_path))["files"]) == 3
    torch.testing.assert_close(dict(checkpoints.read(str(tmp_path), "model")), state)


def test_a_newer_format_is_refused_not_taken_for_damage(tmp_path):
    (tmp_path / "meta.json").write_text('{"format_version": 999}')
    with pytest.raises(UserError, match="newer"):
        common.find_checkpoint(str(tmp_path))
