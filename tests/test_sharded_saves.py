"""Checkpoints of a sharded model hold its whole tensors, gathered in a way that gloo survives."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from harness import Job, tensors

import common


@dataclasses.dataclass
class Config:
    out_dir: str
    parallel: str
    precision: str = "fp32"
    zero2: bool = False
    keep_checkpoints: int = 1


def uneven_model():
    """Rows that the ranks divide, rows that they do not, and fewer rows than ranks."""
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(5, rows) for rows in (6, 7, 4, 1)))


def main(argv):
    cfg = Config(*argv)
    with common.processes("cpu") as device:
        model = common.parallelize(uneven_model(), [], cfg, device)
        with torch.profiler.profile() as profile:
            common.save_checkpoint(cfg, model, model.state_dict(), None, common.Progress(), {})
        collectives = {event.name for event in profile.events() if event.name.startswith("c10d::")}
        Path(cfg.out_dir, f"rank{common.rank()}.json").write_text(json.dumps(sorted(collectives)))


@pytest.mark.parametrize(("parallel", "ranks", "per_node"), [("fsdp", 3, 3), ("hybrid", 4, 2)])
def test_every_row_is_saved_without_a_coalesced_collective(tmp_path, parallel, ranks, per_node):
    def torchrun(rank):
        return {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank % per_node, "MASTER_ADDR": "127.0.0.1"}

    Job(__name__, tmp_path, parallel, ranks=ranks, environment=torchrun).succeeds()
    torch.testing.assert_close(tensors(tmp_path / "best"), dict(uneven_model().state_dict()), rtol=0, atol=0)
    for rank in range(ranks):
        collectives = (tmp_path / f"rank{rank}.json").read_text()
        assert "allgather" in collectives and "coalesced" not in collectives
