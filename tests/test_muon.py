"""--optimizer muon: the rule, with torch's as the oracle; which weights it takes; and the promises of a run."""

import json
import shutil
from dataclasses import replace

import pretend_cuda
import pytest
import torch
from harness import RECIPES, Job, assert_resumes_exactly, column, demo, tensors
from torch import nn

import common
import train_mae_ipu
import train_xvlm
from data.errors import UserError
from data.run import checkpoints

MUON = "--optimizer muon --lr 3e-3"
MATRICES = {  # by recipe: how the names of Muon's weights end
    "flamingo": ("to_q.weight", "to_kv.weight", "to_out.weight", "ff.1.weight", "ff.3.weight"),
    "mae": ("attn.qkv.weight", "attn.proj.weight", "mlp.fc1.weight", "mlp.fc2.weight"),
    "xvlm": (
        *["attn.qkv.weight", "attn.proj.weight", "mlp.fc1.weight", "mlp.fc2.weight", "up.weight", "down.weight"],
        *["query.weight", ".out.weight", "own_kv.weight", "cross_kv.0.weight", "cross_kv.1.weight"],
    ),
}


@pytest.fixture(params=list(MATRICES))
def name(request):
    return request.param


def with_muon(name):
    return replace(RECIPES[name], flags=f"{RECIPES[name].flags} {MUON}")


# The rule


def change_after_steps(make, gradients):
    """Of a weight of ones."""
    weight = nn.Parameter(torch.ones_like(gradients[0]))
    optimizer = make([weight])
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach() - 1


def theirs(weights):
    return torch.optim.Muon(weights, lr=0.1, weight_decay=0.2, adjust_lr_fn="match_rms_adamw")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stacked", "rows", "columns"), [(1, 16, 48), (1, 48, 16), (3, 24, 24), (2, 16, 24)])
def test_each_stacked_matrix_moves_as_under_torchs_muon(stacked, rows, columns, precision):
    def ours(weights):
        return common.Muon([{"params": weights, "stacked": stacked}], 0.1, 0.2, precision)

    torch.manual_seed(0)
    gradients = torch.randn(4, stacked, rows, columns) * 10.0 ** -torch.arange(stacked)[:, None, None]
    expected = torch.cat([change_after_steps(theirs, part) for part in gradients.unbind(1)])
    found = change_after_steps(ours, gradients.flatten(1, 2))
    assert (found - expected).norm() < 0.02 * expected.norm()  # torch's is in bf16


def test_orthogonalising_applies_the_polynomial_to_each_singular_value():
    torch.manual_seed(0)
    matrices = torch.randn(2, 20, 12, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(common.orthogonalised(matrices), left @ values.diag_embed() @ right)
    assert not common.orthogonalised(torch.zeros(1, 3, 4)).any()  # as behind a gate that is still shut


# Which weights it takes


def rules(optimizer, model):
    names = {p: name for name, p in model.named_parameters()}
    groups = optimizer.param_groups
    return {names[p]: (g["lr_scale"], g["weight_decay"], g.get("stacked")) for g in groups for p in g["params"]}


def test_maes_matrices_keep_their_layer_decay():
    cfg = train_mae_ipu.Config(task="finetune", width=16, heads=2, depth=2, nb_classes=3, layer_decay=0.5)
    model = train_mae_ipu.Classifier(cfg)
    found = rules(train_mae_ipu.make_muon(train_mae_ipu.make_optimizer(model, cfg), model, cfg), model)
    assert len(found) == 8
    assert found["blocks.0.attn.qkv.weight"] == (0.25, 0.05, 3) and found["blocks.1.mlp.fc1.weight"] == (0.5, 0.05, 1)


def test_xvlms_fused_layers_are_split_and_frozen_ones_left_alone(unbroken, tmp_path):
    unbroken(with_muon("xvlm"))  # writes the demo's files
    cfg = train_xvlm.parse_config(f"--preset demo --out_dir {tmp_path} --freeze_text --weight_decay 0.3".split())
    model = train_xvlm.build_model(cfg, common.Start(), train_xvlm.find_parts(cfg, common.Start()))
    found = rules(train_xvlm.make_muon(train_xvlm.make_optimizer(model, cfg), model, cfg), model)
    assert found.keys() == {name for name in common.trained(model) if name.endswith(MATRICES["xvlm"])}
    assert not any("layers.0." in name for name in found)
    for name, (_, decay, stacked) in found.items():
        assert decay == 0.3 and stacked == (3 if "qkv" in name else 2 if "_kv" in name else 1)


def test_without_a_hidden_matrix_that_trains_it_is_refused():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    with pytest.raises(UserError, match="none of them trains"):
        common.muon_from(torch.optim.AdamW(model[1].parameters()), model, [model[0]], {}, "fp32")


# Runs


def test_a_run_keeps_momentum_for_the_hidden_matrices_and_resumes_exactly(name, unbroken, tmp_path):
    run = shutil.copytree(unbroken(with_muon(name)), tmp_path / "run")
    state = [key.split("/") for key in tensors(run, "optimizer")]
    of_muon = {weight for weight, field in state if field == "momentum_buffer"}
    of_adamw = {weight for weight, field in state if field == "exp_avg"}
    assert of_muon == {weight for weight in tensors(run) if weight.endswith(MATRICES[name])}
    assert of_adamw and not of_adamw & of_muon
    assert_resumes_exactly(with_muon(name), run)
    demo(with_muon(name), run, "--optimizer adamw").refuses("--optimizer was 'muon'")


@pytest.mark.parametrize(
    ("name", "flags", "ranks"),
    [
        ("mae", "--parallel fsdp --batch_size 2", 3),  # the shards are uneven, and the last turn is not full
        pytest.param("flamingo", "--parallel fsdp", 2, marks=pytest.mark.thorough),
        pytest.param("xvlm", "--parallel ddp", 2, marks=pytest.mark.thorough),
        pytest.param("xvlm", "--parallel fsdp", 2, marks=pytest.mark.thorough),
    ],
)
def test_ranks_give_the_losses_of_one_and_resume_at_any_number(name, flags, ranks, unbroken, tmp_path):
    recipe, run = with_muon(name), tmp_path / "run"
    alone = unbroken(recipe)
    demo(recipe, run, flags, ranks=ranks).succeeds()
    assert column(run) == pytest.approx(column(alone), abs=1e-4)
    matrices = [{key: w for key, w in tensors(one).items() if key.endswith(MATRICES[name])} for one in (run, alone)]
    torch.testing.assert_close(*matrices, rtol=0, atol=1e-4)
    assert_resumes_exactly(recipe, run, flags, ranks=ranks)

    shutil.rmtree(checkpoints.folder_for(str(run), 6))
    assert "after update 4" in demo(recipe, run).succeeds().output
    assert column(run) == pytest.approx(column(alone), abs=1e-4)


def test_it_adds_no_wait_for_a_gpu(tmp_path):
    report = tmp_path / "waits"
    report.write_text("")
    flags = "--device cuda --steps 3 --save_every 0 --eval_every 0"
    job = demo(with_muon("mae"), tmp_path / "run", flags, patch=pretend_cuda.patch(report)).succeeds()
    (line,) = pretend_cuda.waits_of_updates(report)[-1]
    assert "cuda in bf16" in job.output and line.startswith("common.py:agree")


def test_a_dry_run_counts_its_products_and_its_one_moment(tmp_path):
    costs = {}
    for optimizer in ("adamw", "muon"):
        flags = f"--preset demo --dry_run --world_size 2 --optimizer {optimizer} --out_dir {tmp_path}/run"
        Job(RECIPES["mae"].module, *flags.split(), "--output", tmp_path / "costs.json").succeeds()
        costs[optimizer] = json.loads((tmp_path / "costs.json").read_text())
    more = {key: costs["muon"][key] - costs["adamw"][key] for key in ("flops_per_update", "checkpoint_bytes")}
    blocks, width = 5, 64
    assert more["flops_per_update"] == blocks * (4 * 30 + 2 * 90) * width**3  # 20 a^2 b + 10 a^3 for each matrix
    assert more["checkpoint_bytes"] == -blocks * (12 * width**2 + 4) * 4  # a moment and a count of steps for each


@pytest.mark.parametrize(
    ("flags", "version", "words"),
    [("--task probe", "2.11", "only a head"), ("--device ipu", "2.11", "on IPUs"), ("", "2.0.1", "needs torch")],
)
def test_where_it_cannot_apply_it_is_refused(flags, version, words, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.raises(UserError, match=f"--optimizer muon .*{words}"):
        train_mae_ipu.parse_config(f"--preset demo --optimizer muon --out_dir {tmp_path} {flags}".split())
