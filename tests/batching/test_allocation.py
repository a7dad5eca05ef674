"""What a rank takes from its launcher: its number on the machine, its CPUs, and how long it waits for the others."""

import os
import socket

import pytest
import torch

from data import console
from data.batching import loader
from data.errors import UserError
from data.formats import files

HERE = socket.gethostname()


@pytest.mark.parametrize(("more", "expected"), [({"SLURM_LOCALID": "2"}, 2), ({"MPI_LOCALRANKID": "3"}, 3), ({}, 0)])
def test_under_pmi_the_local_rank_may_come_from_slurm(monkeypatch, more, expected):
    monkeypatch.setattr(os, "environ", {"PMI_RANK": "6", "PMI_SIZE": "8", **more})
    assert (console.rank(), console.local_rank()) == (6, expected)


def test_torchrun_under_srun_keeps_its_own_local_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "4", "WORLD_SIZE": "8", "LOCAL_RANK": "0", "SLURM_LOCALID": "1"})
    assert console.local_rank() == 0


def test_as_a_library_a_process_is_alone_and_silent(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {"RANK": "4", "WORLD_SIZE": "8"})
    with console.as_library():
        console.say("a word")
        assert (console.rank(), console.world_size()) == (0, 1)
    assert console.rank() == 4 and not capsys.readouterr().out


@pytest.fixture
def threads(monkeypatch, tmp_path):
    """A rank that may use CPUs 0 to 11, with no other limit. Returns the numbers of threads that it sets."""
    chosen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(loader, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(loader, "_cores", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    return chosen


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([], 12),
        ([(HERE, range(12))] * 2, 4),  # torchrun
        ([(HERE, range(12, 24))], 12),  # srun, which binds each task
        ([(HERE, range(12)), (HERE, range(12, 24)), (HERE, range(12, 24))], 6),  # bound by socket
        ([("elsewhere", range(12))], 12),
        ([(HERE, range(12))] * 15, 1),
    ],
)
def test_ranks_share_the_cpus_that_they_have_in_common(threads, others, expected):
    loader.share_cores(lambda mine: mine + [(host, set(cpus)) for host, cpus in others])
    assert threads == [expected] and [loader.worker_count(wanted) for wanted in (0, 1, 99)] == [0, 1, expected]


@pytest.mark.parametrize(("slurm", "quota", "expected"), [("8", "max 100000", 4), ("", "650000 100000", 3)])
def test_a_limit_that_binds_to_no_cpu_counts_too(threads, slurm, quota, expected):
    os.environ.update(SLURM_CPUS_ON_NODE=slurm, OMP_NUM_THREADS="9")
    loader.CPU_QUOTA.write_text(f"{quota}\n")
    loader.share_cores(lambda mine: mine * 2)
    assert loader.cores() == expected and not threads


def workers_in_all(_):
    return torch.utils.data.get_worker_info().num_workers


def test_the_loader_starts_a_worker_for_each_core_at_most(monkeypatch):
    monkeypatch.setattr(loader, "_cores", 1)
    with loader.prefetch(workers_in_all, range(2), 6, torch.device("cpu")) as built:
        assert list(built) == [1, 1]


@pytest.mark.parametrize(
    ("timeout", "outage", "expected"), [("", "", 1800), ("7200", "", 7200), ("60", "", 720), ("", "3600", 3720)]
)
def test_ranks_wait_for_each_other_longer_than_for_storage(monkeypatch, capsys, timeout, outage, expected):
    monkeypatch.setattr(os, "environ", {"NANORECIPES_TIMEOUT_SECONDS": timeout, "NANORECIPES_OUTAGE_SECONDS": outage})
    assert files.timeout_seconds() == expected
    assert ("raised to 720" in capsys.readouterr().out) == (timeout == "60")


@pytest.mark.parametrize("given", ["30m", "-1", "nan", "inf"])
def test_a_wait_that_is_no_number_of_seconds_is_refused(monkeypatch, given):
    monkeypatch.setenv("NANORECIPES_TIMEOUT_SECONDS", given)
    with pytest.raises(UserError, match="NANORECIPES_TIMEOUT_SECONDS must be a number of seconds"):
        files.timeout_seconds()
