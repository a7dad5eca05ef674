"""What a run says of its cost, before it starts and while it goes."""

import importlib
import json
import re
import time

import pytest
import torch
import torch.nn.functional as F
from harness import RECIPES, Job, column, demo, rows
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import common
from data.run import costs, meters


def test_flops_are_those_of_torchs_counter_and_the_numbers_do_not_change():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Conv2d(4, 6, 3), torch.nn.Conv2d(6, 8, 1), torch.nn.Linear(7, 5))
    x = torch.randn(2, 4, 9, 9)

    def gradient():
        h = layers(x)
        loss = F.scaled_dot_product_attention(h, h[:, :, :3], h[:, :, :3]).square().sum()
        return torch.autograd.grad(loss, layers[0].weight)[0]

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as theirs:
        gradient()
    with meters.FlopCounter() as ours:
        watched = gradient()
    scores_again = 2 * 2 * 8 * 7 * 3 * 5  # a fused kernel keeps no scores for the backward pass
    assert ours.total == theirs.get_total_flops() + scores_again
    assert torch.equal(watched, gradient())


def test_the_ledger_follows_what_is_alive():
    before = torch.ones(1000)
    with costs.Ledger() as ledger:
        before.view(10, 100).add_(1)
        doubled = before * 2
        del doubled
        kept = torch.cat([before, before])
    assert (ledger.alive, ledger.peak, len(kept)) == (8000, 8000, 2000)


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-40GB", 312), ("NVIDIA L40", None)],
)
def test_peak_rates(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert meters.peak_tflops(torch.device("cuda"), "bf16") == peak


def test_every_row_has_its_load(recipe, unbroken):
    for row in rows(unbroken(recipe)):
        assert 1e6 < row["tflops"] * 1e12 * row["step_time"] < 1e11
        assert 1e8 < row["peak_memory"] < 1e10 and "mfu" not in row


def dry_run(recipe, file, flags=""):
    job = demo(recipe, file.parent / "run", f"--dry_run --output {file} {flags}").succeeds()
    assert not (file.parent / "run").exists()
    assert "memory a device" in job.output
    return json.loads(file.read_text())


def test_a_dry_run_knows_the_model_and_its_checkpoints(recipe, unbroken, tmp_path):
    found = dry_run(recipe, tmp_path / "costs.json")
    files = list((unbroken(recipe) / "checkpoints" / "step_00000006").glob("*.safetensors"))
    headers = sum(int.from_bytes(file.read_bytes()[:8], "little") + 8 for file in files)
    assert found["checkpoint_bytes"] == pytest.approx(sum(file.stat().st_size for file in files) - headers, rel=0.02)
    assert found["run_bytes"] == 2 * found["checkpoint_bytes"]
    assert 0 < found["trained_parameters"] <= found["parameters"]


def full_rows(file):
    """For LoRA: as token ids, 64 in a row, of which half are the context."""
    row = {"context": [5] * 32, "completion": [7] * 32}
    file.write_text(f"{json.dumps(row)}\n" * 50)
    return f"--train_data {file} --generate=false"


@pytest.mark.parametrize("name", ["lora", "mae"])
def test_a_dry_run_has_the_flops_of_a_real_update(name, tmp_path):
    flags = full_rows(tmp_path / "rows.jsonl") if name == "lora" else ""
    demo(RECIPES[name], tmp_path / "real", f"{flags} --steps 1").succeeds()
    (row,) = rows(tmp_path / "real")
    found = dry_run(RECIPES[name], tmp_path / "costs.json", f"{flags} {RECIPES[name].accumulate}")
    assert found["flops_per_update"] == pytest.approx(row["tflops"] * 1e12 * row["step_time"], rel=0.05)


def peak_of_real_updates(rehearsal, file):
    """(bytes by the allocator's own records, FLOPs)."""
    with torch.profiler.profile(profile_memory=True) as profile:
        costs.replace_tensors(rehearsal.model, lambda tensor: torch.full(tensor.shape, 0.5).to(tensor.dtype))
        optimizers = rehearsal.optimizers()

        def passes():
            for batch in rehearsal.passes * rehearsal.accumulation:
                sum(term.total for term in rehearsal.losses(batch).values()).backward()

        for _ in range(2):
            passes()
            for optimizer in optimizers:
                optimizer.step()
            rehearsal.model.zero_grad()
    profile.export_chrome_trace(str(file))
    totals = [
        e["args"]["Total Allocated"] for e in json.loads(file.read_text())["traceEvents"] if e["name"] == "[memory]"
    ]
    with meters.FlopCounter() as counter:
        passes()
    return max(totals) - totals[0], counter.total


def test_calculated_costs_are_those_of_an_update_with_values(recipe, unbroken, tmp_path):
    unbroken(recipe)  # it writes the demo's files
    script = importlib.import_module(recipe.module)
    cfg = script.parse_config(f"--preset demo {recipe.flags} --dry_run --device cpu --out_dir {tmp_path}".split())
    calculated = common.rehearsed_costs(script.rehearsal(cfg), cfg, 1)
    memory, flops = peak_of_real_updates(script.rehearsal(cfg), tmp_path / "trace.json")
    print(f"memory {calculated.memory_per_device / memory:.3f}, FLOPs {calculated.flops_per_update / flops:.3f}")
    assert calculated.memory_per_device == pytest.approx(memory, rel=0.25)
    assert calculated.flops_per_update == pytest.approx(flops, rel=0.05)


def test_a_dry_run_needs_only_a_config_and_follows_the_flags(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 4096, "n_layer": 2, "n_head": 32, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(json.dumps({**config, "bos_token_id": 0, "eos_token_id": 0}))

    def costs_of(flags):
        command = f"--dry_run --device cuda --model_card {tmp_path} --global_batch 64 --output {tmp_path}/costs.json"
        Job("train_lora_gpt2", *command.split(), "--out_dir", tmp_path / "run", *flags.split()).succeeds()
        return json.loads((tmp_path / "costs.json").read_text())

    alone = costs_of("")
    sharded = costs_of("--world_size 8 --parallel fsdp --gradient_checkpointing")
    size = 2 * (12 * 4096**2 + 13 * 4096) + (1000 + 1024 + 2) * 4096
    assert alone["parameters"] == alone["trained_parameters"] == size and alone["precision"] == "bf16"
    assert alone["checkpoint_bytes"] == pytest.approx(12 * size, rel=1e-4)
    assert sharded["memory_per_device"] < 16 * size < alone["memory_per_device"]
    assert 1.15 < sharded["flops_per_update"] / alone["flops_per_update"] < 4 / 3  # the forward pass, once more
    assert sharded["flops_per_device"] * 8 == sharded["flops_per_update"]


def test_a_dry_run_overwrites_no_other_file(tmp_path):
    (tmp_path / "mine.json").write_text("[1]")
    demo(RECIPES["lora"], tmp_path / "run", f"--dry_run --output {tmp_path}/mine.json").refuses("mine.json exists")
    assert (tmp_path / "mine.json").read_text() == "[1]"


def test_a_profile_changes_no_number(unbroken, tmp_path):
    job = demo(RECIPES["lora"], tmp_path, "--profile").succeeds()
    assert len(re.findall(r"% +[\d.]+ ms +\d+ calls", job.output)) == 10 and "aten::addmm" in job.output
    assert any(e["name"] == "aten::addmm" for e in json.loads((tmp_path / "profile.json").read_text())["traceEvents"])
    assert column(tmp_path) == column(unbroken(RECIPES["lora"]))


def slow_reader():
    from data.lora.batches import BatchBuilder

    build = BatchBuilder.__call__
    BatchBuilder.__call__ = lambda self, positions: time.sleep(0.4) or build(self, positions)


def test_a_run_that_waits_for_data_says_so_once(tmp_path):
    job = demo(RECIPES["lora"], tmp_path, "--eval_every 0 --generate=false", patch=slow_reader).succeeds()
    assert job.output.count("waits for data") == 1 and "Raise --workers from 0" in job.output


@pytest.mark.parametrize(("size", "is_small"), [(1, True), (12, False)])
def test_needlessly_small_passes_are_pointed_out(tmp_path, size, is_small):
    output = demo(RECIPES["mae"], tmp_path, f"--batch_size {size} --steps 1").succeeds().output
    assert ("12 small passes" in output and "Raise --batch_size 1" in output) == is_small
    assert "--eval_every 3 is more than the run's 1 updates" in output
