"""--decoder cross: the model against a plain one made of torch's own attention, and all that a user does with a run."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pretend_cuda
import pytest
import torch
import torch.nn.functional as F
from harness import RECIPES, Job, assert_resumes_exactly, column, demo, evaluation, tensors
from on_ipu import on_ipu
from PIL import Image

import train_mae_ipu as recipe
from data.batching.order import generator
from data.errors import UserError
from data.mae.batches import Batch

CROSS = replace(RECIPES["mae"], flags=f"{RECIPES['mae'].flags} --decoder cross")
TINY = "--input_size 32 --patch_size 8 --width 32 --depth 3 --heads 4 --decoder_width 16 --decoder_depth 2"
TINY += " --decoder_heads 2 --decoder cross"  # of 16 patches, 4 are visible and 4 are predicted


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configure(flags):
    return recipe.parse_config(f"--generated_data {flags}".split())


def plain_errors(model, image, order):
    """One image's mean squared error at each hidden patch, one query at a time."""
    patches = model.patches(image[None])[0]
    x = model.patch_embed(patches) + model.pos_embed[0, 1:]
    layers = [torch.cat([model.cls_token[0] + model.pos_embed[0, :1], x[order[:4]]])]
    for block in model.blocks:
        layers.append(block(layers[-1][None])[0])

    errors = []
    for patch in order[4:]:
        x = model.mask_token[0] + model.decoder_pos_embed[0, 1 + patch]
        for shares, block in zip(model.decoder_mix.weight, model.decoder_blocks):
            seen = block.seen_norm(sum(share * layer for share, layer in zip(shares, layers, strict=True)))
            attn = block.attn
            k_weight, v_weight = attn.kv.weight.chunk(2)
            attended, _ = F.multi_head_attention_forward(
                *[block.norm1(x), seen, seen, 16, 2, None, torch.cat([attn.q.bias, attn.kv.bias])],
                *[None, None, False, 0.0, attn.proj.weight, attn.proj.bias],
                use_separate_proj_weight=True,
                q_proj_weight=attn.q.weight,
                k_proj_weight=k_weight,
                v_proj_weight=v_weight,
            )
            x = x + attended
            x = x + block.mlp.fc2(F.gelu(block.mlp.fc1(block.norm2(x))))
        errors.append(F.mse_loss(model.decoder_pred(model.decoder_norm(x))[0], patches[patch]))
    return torch.stack(errors)


def test_training_predicts_a_quarter_of_the_patches_and_evaluation_all_hidden_ones():
    torch.manual_seed(0)
    model = recipe.new_model(configure(TINY))
    weights = [p for p in model.parameters() if p.requires_grad]
    for p in weights:
        p.data += 0.1 * torch.randn_like(p)
    pixels, shuffle = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8), torch.rand(3, 16).argsort()
    errors = torch.stack([plain_errors(model, image, order) for image, order in zip(pixels, shuffle)])

    loss, expected = model(pixels, shuffle), errors[:, :4].mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))
    batch = Batch(pixels, shuffle, labels=None, tally=None)
    torch.testing.assert_close(model.scores(batch)["loss"], errors.mean(1))


def test_the_predicted_patches_are_a_random_choice_under_any_mask(monkeypatch):
    monkeypatch.setattr(recipe, "draw_mask", lambda rng, grid: np.arange(grid * grid))
    mask = recipe.mask_function(configure(TINY))
    orders = np.stack([mask(generator(number), 4) for number in range(600)])
    assert (orders[:, :4] == range(4)).all()
    assert np.bincount(orders[:, 4:8].flatten())[4:] == pytest.approx([200] * 12, abs=45)


@pytest.mark.parametrize(("size", "share"), [("base", 49 / 147), ("large", 49 / 147), ("huge", 64 / 192)])
def test_a_preset_is_the_papers_with_the_rate_scaled_by_the_share_that_is_predicted(size, share):
    plain, cross = configure(f"--preset {size} --out_dir run"), configure(f"--preset {size}_cross --out_dir run")
    assert cross == replace(plain, preset=f"{size}_cross", decoder="cross")
    assert recipe.Plan(replace(cross, lr=0.5), 10**6).peak == 0.5
    assert recipe.Plan(cross, 10**6).peak == pytest.approx(recipe.Plan(plain, 10**6).peak * share)


@pytest.mark.parametrize("flags", ["--predict_ratio 0.01", "--predict_ratio 0.9", "--mask_ratio 0.1"])
def test_predicting_no_patch_or_more_than_are_hidden_is_refused(flags):
    with pytest.raises(UserError, match=r"--predict_ratio .* at least one, and at most"):
        configure(f"{TINY} {flags}")


def test_a_run_draws_its_picture_and_resumes_exactly(unbroken, tmp_path):
    run = shutil.copytree(unbroken(CROSS), tmp_path / "run")
    pictures = [Image.open(one / "samples" / "reconstructions.png") for one in (run, unbroken(RECIPES["mae"]))]
    assert pictures[0].size == pictures[1].size and not np.array_equal(*pictures)
    assert evaluation(run)["loss_mean_patch"] == pytest.approx(evaluation(unbroken(RECIPES["mae"]))["loss_mean_patch"])
    assert_resumes_exactly(CROSS, run, "--workers 1")
    demo(CROSS, run, "--decoder self").refuses("--decoder was 'cross'")


@pytest.mark.parametrize(
    "flags", ["--parallel fsdp --gradient_checkpointing", pytest.param("--parallel ddp", marks=pytest.mark.thorough)]
)
def test_two_ranks_give_the_losses_of_one(unbroken, tmp_path, flags):
    demo(CROSS, tmp_path / "run", f"{flags} --batch_size 3", ranks=2).succeeds()
    assert column(tmp_path / "run") == pytest.approx(column(unbroken(CROSS)), abs=1e-4)
    assert evaluation(tmp_path / "run") == pytest.approx(evaluation(unbroken(CROSS)), abs=1e-4)


def test_on_a_gpu_it_passes_the_check_of_bf16_and_waits_once(tmp_path):
    report = tmp_path / "waits"
    report.write_text("")
    flags = "--device cuda --steps 3 --save_every 0 --eval_every 0"
    job = demo(CROSS, tmp_path / "run", flags, patch=pretend_cuda.patch(report)).succeeds()
    (line,) = pretend_cuda.waits_of_updates(report)[-1]
    assert "cuda in bf16" in job.output and line.startswith("common.py:agree")


def test_a_pipeline_on_ipus_gives_the_torch_paths_losses(unbroken, tmp_path):
    flags = "--ipus 2 --pipeline 2 1 1 1 --batch_size 1"
    on_ipu(tmp_path / "run", flags, recipe=CROSS).succeeds()
    assert column(tmp_path / "run") == pytest.approx(column(unbroken(CROSS)), abs=1e-5)
    stages = json.loads((tmp_path / "run.json").read_text())["stages"]
    assert stages == [["patch_embed", 0], ["blocks.2", 1], ["decoder_mix", 0], ["decoder_blocks.1", 1]]
    on_ipu(tmp_path / "half", f"{flags} --half --steps 1", recipe=CROSS).succeeds()
    assert json.loads((tmp_path / "half.json").read_text())["products"] == ["torch.float16"]


@pytest.mark.parametrize("task", ["probe", "finetune"])
def test_a_classifier_starts_from_the_encoder(unbroken, task):
    cfg = configure(f"--task {task} --nb_classes 3 --init {unbroken(CROSS)}")
    state = recipe.build_model(cfg, recipe.find_start(cfg)).state_dict()
    encoder = {name: tensor for name, tensor in state.items() if not name.startswith(("head.", "fc_norm."))}
    torch.testing.assert_close(encoder, {name: tensors(unbroken(CROSS))[name] for name in encoder}, rtol=0, atol=0)


def test_an_export_gives_transformers_the_encoder_and_us_the_whole(unbroken, tmp_path):
    from transformers import ViTMAEModel

    run = shutil.copytree(unbroken(CROSS), tmp_path / "run")
    assert "encoder alone" in Job(CROSS.module, "--mode", "export", "--out_dir", run).succeeds().output
    export = shutil.move(run / "export", tmp_path / "moved")
    assert "no place for a cross-attention decoder" in (export / "README.md").read_text()
    for path in (export, export / "checkpoint.pth"):
        model = recipe.from_pretrained(path, "cpu").model
        torch.testing.assert_close(model.state_dict(), tensors(run), rtol=0, atol=0)

    peer, info = ViTMAEModel.from_pretrained(export, mask_ratio=0.0, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    normalised = ((pixels - model.mean[:3]) / model.std[:3]).permute(0, 3, 1, 2)
    torch.testing.assert_close(peer(normalised).last_hidden_state[:, 1:].mean(1), model.features(pixels))
