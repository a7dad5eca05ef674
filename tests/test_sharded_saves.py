"""Each rank writes its share of a checkpoint while training goes on, and reads no more than its share."""

import dataclasses
import errno
import functools
import hashlib
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from harness import RECIPES, Job, assert_identical, before_update, demo, saved_steps, tensors

import common
from data.errors import exit_on_user_error
from data.formats import files, tensorfiles
from data.run import checkpoints, disk

LORA = RECIPES["lora"]


@dataclasses.dataclass
class Config:
    out_dir: str
    parallel: str
    task: str = "save"
    precision: str = "fp32"
    zero2: bool = False
    compile: bool = False
    gradient_checkpointing: bool = False
    keep_checkpoints: int = 1


def uneven_model():
    """Rows that the ranks divide, rows that they do not, and fewer rows than ranks."""
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(500, rows) for rows in (60, 61, 48, 50, 4, 1)))


def stepped(model):
    """An optimizer after one step, in which each gradient was the weight itself."""
    optimizer = torch.optim.AdamW(model.parameters())
    for p in model.parameters():
        p.grad = p.detach().clone()
    optimizer.step()
    return optimizer


def moments_of(optimizer, model):
    state = {
        f"{name}/{key}": value for name, p in model.named_parameters() for key, value in optimizer.state[p].items()
    }
    return {key: common.whole_tensor(value) for key, value in state.items()}


def main(argv):
    cfg = Config(*argv)
    with exit_on_user_error(), common.processes("cpu") as device:
        model = uneven_model()
        common.parallelize(model, [], cfg, device)
        report = save(model, cfg) if cfg.task == "save" else load(model, cfg)
        Path(f"{cfg.out_dir}-{cfg.task}{common.rank()}.json").write_text(json.dumps(report))


def save(model, cfg):
    optimizer = stepped(model)
    with torch.profiler.profile() as profile:
        common.save_checkpoint(cfg, model, model.state_dict(), optimizer, common.Progress(), {})
    return sorted({event.name for event in profile.events() if event.name.startswith("c10d::")})


def load(model, cfg):
    """Returns the files that this rank has hashed, and the bytes that it has read besides."""
    hashed, read = [], []
    open_binary, read_bytes = files.open_binary, files.read_bytes
    files.open_binary = lambda url: hashed.append(files.basename(url)) or open_binary(url)
    files.read_bytes = lambda url, *span: read.append(read_bytes(url, *span)) or read[-1]
    folder, _ = common.find_checkpoint(cfg.out_dir)
    optimizer = torch.optim.AdamW(model.parameters())
    common.load_optimizer(optimizer, model, checkpoints.listed(folder, "optimizer").items())
    torch.testing.assert_close(moments_of(optimizer, model), expected()["optimizer"], rtol=0, atol=0)
    return hashed, sum(map(len, read))


def expected():
    model = uneven_model()
    optimizer = stepped(model)
    return {"model": dict(model.state_dict()), "optimizer": moments_of(optimizer, model)}


def run_ranks(run, parallel, ranks, task="save", per_node=8, **options):
    def torchrun(rank):
        return {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank % per_node, "MASTER_ADDR": "127.0.0.1"}

    Job(__name__, run, parallel, task, ranks=ranks, environment=torchrun, **options).succeeds()
    return [json.loads(Path(f"{run}-{task}{rank}.json").read_text()) for rank in range(ranks)]


def assert_holds_every_row_once(run):
    for group, state in expected().items():
        torch.testing.assert_close(tensors(run, group), state, rtol=0, atol=0)
        pieces = [safetensors.torch.load_file(file).values() for file in run.glob(f"checkpoints/*/{group}-*")]
        assert sum(piece.numel() for file in pieces for piece in file) == sum(map(torch.numel, state.values()))


def bytes_in(run, pattern):
    return sum(file.stat().st_size for file in run.glob(f"checkpoints/*/{pattern}"))


@pytest.mark.parametrize(("parallel", "ranks", "per_node"), [("fsdp", 3, 3), ("hybrid", 4, 2), ("ddp", 2, 2)])
def test_every_row_is_saved_without_a_coalesced_collective(tmp_path, parallel, ranks, per_node):
    run = tmp_path / "run"
    for collectives in map(str, run_ranks(run, parallel, ranks, per_node=per_node)):
        assert "allgather" in collectives and "coalesced" not in collectives
    assert_holds_every_row_once(run)
    for rank in range(ranks):
        assert bytes_in(run, f"*-{rank:03d}.*") == pytest.approx(bytes_in(run, "*.safetensors") / ranks, rel=0.1)


def test_a_rank_reads_its_share_whatever_the_ranks_that_wrote(tmp_path):
    run = tmp_path / "run"
    run_ranks(run, "fsdp", 2)
    for rank, (hashed, read) in enumerate(run_ranks(run, "fsdp", 2, "load")):
        assert hashed == [f"model-{rank:03d}.safetensors", f"optimizer-{rank:03d}.safetensors"]
        assert read < 0.55 * bytes_in(run, "optimizer-*")
    reports = run_ranks(run, "fsdp", 3, "load")
    assert sorted(name for hashed, _ in reports for name in hashed) == sorted(f.name for f in run.rglob("*-00?.*"))
    assert max(read for _, read in reports) < 0.4 * bytes_in(run, "optimizer-*")


def test_format_1_is_read_and_resumed_under_fsdp(tmp_path):
    folder = Path(checkpoints.folder_for(str(tmp_path / "run"), 0))
    folder.mkdir(parents=True)
    meta = {"format_version": 1, "files": {}}
    for group, state in expected().items():
        content = safetensors.torch.save(state)
        (folder / f"{group}-000.safetensors").write_bytes(content)
        meta["files"][f"{group}-000.safetensors"] = hashlib.sha256(content).hexdigest()
    meta["sha256"] = hashlib.sha256(json.dumps(meta, sort_keys=True).encode()).hexdigest()
    (folder / "meta.json").write_text(json.dumps(meta))
    assert_holds_every_row_once(tmp_path / "run")
    run_ranks(tmp_path / "run", "fsdp", 2, "load")


def work_in_own_folder(parent):
    os.chdir(parent / str(common.rank()))


def test_machines_that_share_no_disk_leave_ddps_writing_to_the_first_and_refuse_fsdps(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
    patch = functools.partial(work_in_own_folder, tmp_path)
    Job(__name__, "run", "ddp", ranks=2, patch=patch).succeeds()
    assert_holds_every_row_once(tmp_path / "0" / "run")
    Job(__name__, "other", "fsdp", ranks=2, patch=patch).refuses("model-001", "--out_dir that all machines share")


def test_any_tensor_survives_packing_and_any_rows_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 16)
    table = torch.arange(35.0).view(7, 5)
    state = {
        "flags": table[0] > 2,
        "half": table.bfloat16(),
        "step": torch.tensor(3),
        "turned": table.T,
        "no": table[:0],
    }
    assert safetensors.torch.load(bytes(tensorfiles.pack({"table": table})))["table"].equal(table)
    pieces = {checkpoints.key_of_rows("table", rows): table[rows] for rows in (range(3, 7), range(3))}
    checkpoints.write(str(tmp_path / "saved"), {"model": {**state, **pieces}.items()}, {})
    read = dict(checkpoints.read(str(tmp_path / "saved"), "model"))
    torch.testing.assert_close(read, {**state, "table": table}, rtol=0, atol=0)
    stored = checkpoints.listed(str(tmp_path / "saved"), "model")["table"]
    assert all(stored.rows(first, last).equal(table[first:last]) for last in range(8) for first in range(last + 1))


# In the background


def before_writing(part_of_name, action, then=None):
    write = files.write_bytes

    def patched(url, content):
        if part_of_name in url:
            action()
        write(url, content)

    files.write_bytes = patched
    if then:
        then()


def until(is_so):
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


UPDATE_4 = threading.Event()


def wait_for_update_4():
    until(UPDATE_4.is_set)


def let_the_save_finish(run, step, optimizer):
    if step == 4:
        assert saved_steps(run) == []
        UPDATE_4.set()
        until(lambda: saved_steps(run) == [2])  # without any help from the loop


@pytest.mark.parametrize(("flags", "ranks"), [("", 1), ("--parallel fsdp", 2)])
def test_training_goes_on_during_a_save_and_does_not_change_it(unbroken, tmp_path, flags, ranks):
    held_up = functools.partial(before_writing, "00000002/model-000", wait_for_update_4)
    patch = functools.partial(held_up, functools.partial(on_rank, 0, before_update(let_the_save_finish, tmp_path)))
    demo(LORA, tmp_path, f"{flags} --keep_checkpoints 0 --eval_every 0", ranks=ranks, patch=patch).succeeds()
    for folder in ("best", "checkpoints/step_00000004", "checkpoints/step_00000006"):
        shutil.rmtree(tmp_path / folder)
    assert "after update 2" in demo(LORA, tmp_path, flags, ranks=ranks).succeeds().output
    assert_identical(tmp_path, unbroken(LORA, flags, ranks))


def on_rank(rank, action):
    if common.rank() == rank:
        action()


def no_space():
    with files.writing("the share"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def wait_for_threads(step, optimizer):
    common._join_saves()


def test_another_ranks_full_disk_ends_all_ranks_at_the_next_row(tmp_path):
    patch = functools.partial(before_writing, "00000008/optimizer-001", no_space, before_update(wait_for_threads))
    job = demo(LORA, tmp_path, "--steps 20 --save_every 4 --keep_checkpoints 1", ranks=2, patch=patch)
    job.refuses("disk is full", "earlier checkpoints are intact")
    assert job.output.count("disk is full") == 2 and "step 10/" not in job.output
    assert [checkpoints.verify(folder)["step"] for folder in checkpoints.in_run(str(tmp_path))] == [4]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_nothing_is_committed_without_another_ranks_share(unbroken, tmp_path):
    patch = functools.partial(before_writing, "00000006/optimizer-001", die)
    assert demo(LORA, tmp_path, "--parallel fsdp", ranks=2, patch=patch).wait().codes == [1, -signal.SIGKILL]
    assert saved_steps(tmp_path) == [2, 4]
    demo(LORA, tmp_path, "--parallel fsdp", ranks=2).succeeds()
    assert_identical(tmp_path, unbroken(LORA, "--parallel fsdp", 2))


def test_a_checkpoint_does_not_count_on_best_weights_that_were_not_saved(tmp_path):
    patch = functools.partial(before_writing, "best/checkpoints/step_00000004/model", no_space)
    demo(LORA, tmp_path, "--eval_every 2", patch=patch).refuses("disk is full")
    assert saved_steps(tmp_path) == saved_steps(tmp_path / "best") == [2]


# Room on the disk


def test_the_size_of_a_checkpoint_is_known_from_shapes(tmp_path):
    checkpoints.write(str(tmp_path / "saved"), {group: state.items() for group, state in expected().items()}, {})
    with torch.device("meta"):
        model = uneven_model()
    size = disk.checkpoint_bytes(model, [torch.optim.AdamW(model.parameters())])
    assert size == pytest.approx(sum(file.stat().st_size for file in tmp_path.glob("saved/*")), rel=0.01)
    assert disk.checkpoints_kept(1050, [100, None], keep=0) == 11
    assert disk.checkpoints_kept(1050, [100, 250], keep=0, done=500) == 7
    assert disk.checkpoints_kept(1050, [100], keep=2, milestone=500) == 3


@pytest.mark.parametrize(
    ("keep", "free", "advice"),
    [(0, 10, ""), (0, 9, "--keep_checkpoints 8 or"), (2, 3, ""), (2, 2, "--keep_checkpoints 1 or"), (1, 1, "Even")],
)
def test_a_disk_that_is_too_small_is_named_at_the_start(tmp_path, monkeypatch, capsys, keep, free, advice):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free * 10**9))
    disk.warn_if_short(str(tmp_path / "new" / "run"), 10**9, 1000, [100], keep, milestone=0)
    said = capsys.readouterr().out
    assert advice in said and bool(said) == bool(advice)
