"""Edits that are the same in every script: a second optimizer, a new flag, a copy. Each recipe's folder has more."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from harness import ROOT, Job, assert_resumes_exactly, before_update, column, demo, edited, tensors

OPTIMIZERS = "    optimizers = [make_optimizer(model, cfg)]\n"
SECOND = """    second = [p for p in common.trained(model).values() if p.ndim == 2][-3:-1]
    optimizers = [make_optimizer(model, cfg, leave_out=second), torch.optim.SGD(second, lr=0.5, momentum=0.9)]
"""


def momenta(run):
    return {key: value for key, value in tensors(run, "optimizer").items() if key.endswith("/momentum_buffer")}


def note_rates(file):
    """Write the second optimizer's rate, and the norm of its gradients, at each of its steps."""
    step = torch.optim.SGD.step

    def noting(self):
        (group,) = self.param_groups
        norm = torch.stack([p.grad.norm() for p in group["params"]]).norm()
        with open(file, "a") as notes:
            print(json.dumps([group["lr"], float(norm)]), file=notes)
        step(self)

    torch.optim.SGD.step = noting


def overflow(at, step, optimizer):
    if step == at:
        optimizer.param_groups[0]["params"][0].grad.fill_(float("inf"))


def note_rates_and_skip_the_third(file):
    note_rates(file)
    before_update(overflow, 3)()


def test_a_second_optimizer_is_scheduled_clipped_and_skipped(recipe, tmp_path):
    mine = edited(recipe, tmp_path, (OPTIMIZERS, SECOND))
    flags = f"--lr 1e-3 --clip 1e-3 {recipe.one_update}"
    demo(
        mine, tmp_path / "run", flags, patch=functools.partial(note_rates_and_skip_the_third, tmp_path / "notes")
    ).succeeds()
    rates, norms = zip(*map(json.loads, (tmp_path / "notes").read_text().splitlines()))
    scheduled = [0.5 * lr / 1e-3 for step, lr in enumerate(column(tmp_path / "run", "lr"), 1) if step != 3]
    assert rates == pytest.approx(scheduled)
    assert 0 < max(norms) <= 1e-3


@pytest.mark.parametrize(("flags", "ranks"), [("", 1), pytest.param("--parallel fsdp", 2, marks=pytest.mark.thorough)])
def test_a_second_optimizer_is_saved_and_restored(recipe, tmp_path, flags, ranks):
    mine = edited(recipe, tmp_path, (OPTIMIZERS, SECOND))
    assert "at a peak rate of 0.5" in demo(mine, tmp_path / "run", flags, ranks=ranks).succeeds().output
    assert len(momenta(tmp_path / "run")) == 2
    assert_resumes_exactly(mine, tmp_path / "run", flags, ranks=ranks)
    demo(recipe, tmp_path / "run", "--steps 8").refuses("AdamW and SGD", "--out_dir")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (SECOND.replace(", leave_out=second", ""), ["two optimizers have", "leave_out"]),
        (SECOND.replace("SGD(second,", "SGD(second[:1],"), ["no optimizer has", "requires_grad_(False)"]),
        (SECOND.replace("SGD(second,", "SGD([*second, torch.zeros(1)],"), ["not the model's"]),
    ],
    ids=["two", "none", "foreign"],
)
def test_a_weight_in_no_optimizer_or_in_two_stops_the_run(recipe, tmp_path, line, words):
    demo(edited(recipe, tmp_path, (OPTIMIZERS, line)), tmp_path / "run").refuses(*words)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_new_flag_is_one_line(recipe, tmp_path):
    line = "    betas: tuple[Amount, Amount] = fixed((0.9, 0.99))  # * for my optimizer\n"
    mine = edited(recipe, tmp_path, ("    # Hardware\n", f"    # Hardware\n{line}"))
    run = tmp_path / "run"
    assert "for my optimizer" in Job(mine.module, "--help").succeeds().output
    demo(mine, run, "--betas 0.8 0.95 --steps 2").succeeds()
    assert json.loads((run / "config.json").read_text())["betas"] == [0.8, 0.95]
    demo(mine, run, "--betas 0.8 0.9").refuses("--betas was [0.8, 0.95]")
    demo(mine, run, "--betas 0.8 -1").refuses("--betas must be at least 0")


def test_a_copy_runs_at_once_in_a_folder_of_its_own(recipe, unbroken, tmp_path):
    mine = edited(recipe, tmp_path)
    flags = f"--preset demo --device cpu --steps 6 --log_every 1 {recipe.flags}".split()
    Job(mine.module, *flags, patch=functools.partial(os.chdir, tmp_path)).succeeds()
    (run,) = (tmp_path / "runs").iterdir()
    assert run.name.startswith("mine-") and column(run) == column(unbroken(recipe))


def test_the_launchers_find_a_copy_and_still_find_its_original(tmp_path):
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    scripts = ["mine", "lora_gpt2", "lora_gpt2_mine", "flamingo", "flamingo2"]
    for name in scripts:
        (tmp_path / f"train_{name}.py").touch()
    environment = {**os.environ, "DRY_RUN": "1", "VENV": sys.prefix}
    for given, name in [*zip(scripts, scripts), ("lora", "lora_gpt2"), ("train_mine.py", "mine")]:
        command = subprocess.check_output([tmp_path / "launch" / "laptop.sh", given], env=environment, text=True)
        assert command.split()[1] == f"{tmp_path}/train_{name}.py"
