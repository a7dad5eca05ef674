"""The MAE recipe in torch, with transformers' ViTMAE as the oracle."""

import argparse
import json
import math
import os
import shutil

import numpy as np
import pytest
import torch
from harness import RECIPES, Job, assert_identical, column, demo, evaluation, fixture, rows, tensors
from PIL import Image

import train_mae_ipu as recipe
from data import convert
from data.batching import crops
from data.batching.order import Order, generator
from data.errors import UserError
from data.formats import deferred, vit, weights
from data.formats.shards import write_shards
from data.mae import evals, original, samples
from data.mae.batches import Views
from data.mae.demo import DEMO
from data.run import checkpoints

MAE = RECIPES["mae"]
TINY = "--input_size 32 --patch_size 8 --width 32 --depth 2 --heads 4 --decoder_width 16 --decoder_depth 2"
TINY += " --decoder_heads 2"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(flags):
    cfg = recipe.parse_config(f"--generated_data {flags}".split())
    cfg.nb_classes = cfg.nb_classes or 5
    return recipe.build_model(cfg, recipe.find_start(cfg)), cfg


def perturbed(flags=TINY):
    model, cfg = build(flags)
    for p in model.parameters():
        p.data += 0.1 * torch.randn_like(p) * p.requires_grad
    return model, cfg


def normalised(pixels):
    return ((pixels / 255 - torch.tensor(crops.MEAN)) / torch.tensor(crops.STD)).permute(0, 3, 1, 2)


def assert_equals_transformers(model, peer, size, tolerance):
    pixels, noise = torch.randint(256, (2, size, size, 3), dtype=torch.uint8), torch.rand(2, model.grid**2)
    shuffle, theirs = noise.argsort().int(), peer(normalised(pixels), noise=noise)
    loss = model(pixels, shuffle)
    torch.testing.assert_close(loss, theirs.loss, rtol=0, atol=tolerance)
    hidden = theirs.logits.take_along_dim(noise.argsort()[:, model.visible :, None], 1)
    torch.testing.assert_close(model.predict(model.split(pixels, shuffle)[0], shuffle), hidden, rtol=0, atol=tolerance)
    loss.backward()
    theirs.loss.backward()
    grads = vit.from_transformers({name: p.grad for name, p in peer.named_parameters() if p.grad is not None})
    for name, p in model.named_parameters():
        if p.requires_grad:
            torch.testing.assert_close(p.grad, grads[name], rtol=1e-4, atol=tolerance / 10)


@pytest.mark.parametrize("flags", ["", "--norm_pix_loss --mask_ratio 0.6", "--gelu_type tanh --input_size 48"])
def test_export_gives_transformers_our_loss_predictions_and_gradients(flags):
    from transformers import ViTMAEForPreTraining

    model, cfg = perturbed(f"{TINY} {flags}")
    original.write_transformers("export", model.state_dict(), vars(cfg))
    peer, info = ViTMAEForPreTraining.from_pretrained("export", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_equals_transformers(model, peer, cfg.input_size, 1e-5)

    peer.save_pretrained("saved")  # another spelling of the keys than the hub's, and the one in memory a third
    torch.save(peer.state_dict(), "saved/memory.pt")
    for path in ("export", "saved", "saved/model.safetensors", "saved/memory.pt"):
        loaded, read = build(f"--init {path}")
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert all(getattr(read, flag) == getattr(cfg, flag) for flag in [*original.HUB_CONFIG, "gelu_type"])


@pytest.mark.hub("facebook/vit-mae-base")
def test_the_released_model_equals_transformers():
    from transformers import ViTMAEForPreTraining

    model, cfg = build("--init facebook/vit-mae-base")
    assert cfg.norm_eps == 1e-12 and sum(p.numel() for p in model.parameters()) == 111_907_840
    torch.testing.assert_close(recipe.position_table(14, 768).data, model.pos_embed.data, rtol=0, atol=1e-6)
    torch.manual_seed(0)
    assert_equals_transformers(model, ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base"), 224, 1e-5)


@pytest.mark.parametrize(
    ("name", "total", "trained", "keys"),
    [
        ("base_patch16", 111_907_840, 111_655_680, 254),
        ("large_patch16", 329_541_888, 329_239_296, 398),
        ("huge_patch14", 657_074_508, 656_613_964, 494),
    ],
)
def test_published_sizes(name, total, trained, keys):
    with torch.device("meta"):
        model, cfg = build(f"--model mae_vit_{name}")
    assert (sum(p.numel() for p in model.parameters()), len(model.state_dict())) == (total, keys)
    groups = {group["weight_decay"]: group["params"] for group in recipe.parameter_groups(model, cfg)}
    assert sum(p.numel() for group in groups.values() for p in group) == trained
    assert name != "base_patch16" or (len(groups[0]), len(groups[0.05])) == (167, 85)


def test_initial_weights():
    model, _ = build(f"{TINY} --width 256")
    assert model.blocks[0].attn.qkv.weight.abs().max().item() == pytest.approx(math.sqrt(6 / 1024), rel=1e-3)
    assert model.patch_embed.proj.weight.abs().max().item() == pytest.approx(math.sqrt(6 / (256 + 192)), rel=1e-3)
    assert model.cls_token.std().item() == pytest.approx(0.02, rel=0.2) and not model.decoder_pred.bias.any()


@pytest.mark.parametrize(("size", "ratio", "visible"), [(224, 0.6, 78), (224, 0.9, 19), (160, 0.8, 19), (160, 0.9, 9)])
def test_visible_patches_are_truncated_as_in_the_original(size, ratio, visible):
    assert recipe.visible_patches(recipe.Config(input_size=size, mask_ratio=ratio)) == visible


@pytest.mark.parametrize(("name", "passes"), [("vit_base_pod16", 172), ("vit_base_pod64", 43)])
def test_graphcores_presets_keep_their_batch_and_schedule_on_other_hardware(name, passes):
    cfg = recipe.parse_config(["--config", name, "--device", "cpu", "--data_path", "x", "--half=false"])
    plan = recipe.Plan(cfg, 1_281_167)
    assert (plan.size, plan.epoch, plan.steps, cfg.save_every, cfg.precision) == (4128, 310, 496_000, 1240, "fp32")
    assert cfg.gradient_accumulation_count == passes and plan.peak == pytest.approx(2.41875e-3)
    rates = [plan.lr(step) / plan.peak for step in (0, 1, 310 * 40, 310 * 820, 310 * 1600)]
    assert rates == pytest.approx([0, 1 / 12400, 1, 0.5, 0])


SECTIONS = """
mine: &mine
  half: True
  batch_size: 3
  model: mae_vit_large_patch16
  blr: 2e-4
  loss_scale: 8388608.
  pipeline: [6, 6, 6, 6, 2, 2, 2, 2]
  output: there
  log: notes
  resume: False
  checkpoint: checkpoint.pth
  optimizer_step: 10
tuned:
  <<: *mine
  model: vit_base_patch16
  eval: False
"""


def test_graphcores_file_of_presets(tmp_path, capsys):
    (tmp_path / "configs.yml").write_text(SECTIONS)
    for config in ("mine", f"{tmp_path}/configs.yml:mine"):
        cfg = recipe.parse_config(["--config", config, "--generated_data", "--device", "cpu", "--batch_size", "5"])
        assert (cfg.width, cfg.blr, cfg.precision, cfg.batch_size, cfg.out_dir) == (1024, 2e-4, "fp16", 5, "there")
    assert "optimizer_step has no effect" in capsys.readouterr().out
    cfg = recipe.parse_config("--config tuned --generated_data --device cpu".split())
    assert (cfg.task, cfg.mode, cfg.layer_decay, cfg.min_lr) == ("finetune", "train", 0.65, 1e-6)
    with pytest.raises(UserError, match="mine, tuned"):
        recipe.parse_config(["--config", "configs.yml"])


def test_metas_command_line():
    line = """--batch_size 64 --model mae_vit_large_patch16 --norm_pix_loss --mask_ratio 0.75 --epochs 800
        --accum_iter 2 --warmup_epochs 40 --blr 1.5e-4 --weight_decay 0.05 --data_path x --output_dir o --log_dir o
        --pin_mem --world_size 1 --dist_url env:// --start_epoch 0 --num_workers 3 --resume old.pth --log name"""
    torch.save({"model": perturbed()[0].state_dict()}, "old.pth")
    cfg = recipe.parse_config(line.split())
    assert (cfg.depth, cfg.out_dir, cfg.workers, cfg.resume_from_checkpoint) == (24, "o", 3, "old.pth")
    assert recipe.Plan(cfg, 12800).size == 128 and cfg.steps == 80_000


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        ("", "finetune"),
        ("--preset demo", "finetune"),
        ("--cls_token", "probe"),
        ("--preset base_probe", "probe"),
        ("--task pretrain", "pretrain"),
        ("--eval", "pretrain"),
    ],
)
def test_the_flag_finetune_trains_a_classifier_unless_told_otherwise(flags, task):
    torch.save({"model": perturbed()[0].state_dict()}, "old.pth")
    cfg = recipe.parse_config(f"--finetune old.pth --data_path x --heads 4 {flags}".split())
    assert (cfg.task, cfg.init) == (task, "old.pth")


def first_batch(flags):
    plain = "--aa= --reprob 0 --mixup 0 --cutmix 0 --smoothing 0"
    _, cfg = build(f"{TINY} --task finetune {plain} {flags}")
    return recipe.open_data(cfg, training=True).training(range(16))


def test_each_flag_of_augmentation_does_what_it_says():
    plain = first_batch("").images
    unflipped = first_batch("--hflip=false").images
    is_mirrored = (unflipped.flip(2) == plain).flatten(1).all(1)
    assert 0 < is_mirrored.sum() < 16 and torch.equal(unflipped[~is_mirrored], plain[~is_mirrored])

    ratios = first_batch("--color_jitter 0.4").images.float().mean((1, 2, 3)) / plain.float().mean((1, 2, 3))
    assert 0.55 < ratios.min() < 0.9 and 1.1 < ratios.max() < 1.45
    assert torch.equal(first_batch("--color_jitter 0.4 --aa rand-m9").images, first_batch("--aa rand-m9").images)

    def new_colours(flags):
        erased = first_batch(f"--reprob 1 {flags}").images[0]
        return erased[(erased != plain[0]).any(-1)].unique(dim=0).tolist()

    assert new_colours("--remode const") == [[124, 116, 104]]
    assert len(new_colours("--remode rand --recount 2")) == 2 and len(new_colours("")) > 10

    pasted = 1 - first_batch("--cutmix_minmax 0.5 0.54").given.max(1).values
    assert set(pasted.tolist()) - {0} == {0.25}  # 16 of 32 pixels on each side; 0 for a pair of one class
    for mode, are_alike in [("pair", True), ("elem", False)]:
        shares = first_batch(f"--mixup 1 --mixup_mode {mode}").given.max(1).values
        assert torch.equal(shares[::2], shares[1::2]) == are_alike


def test_metas_file_resumes_with_its_moments(unbroken, tmp_path):
    run = shutil.copytree(unbroken(MAE), tmp_path / "run")
    shutil.rmtree(checkpoints.folder_for(str(run), 6))
    state, moments = tensors(run), tensors(run, "optimizer")
    trained = [name for name in state if f"{name}/step" in moments]
    names = [name for name in trained if state[name].ndim == 1] + [name for name in trained if state[name].ndim > 1]
    numbered = {i: {k: moments[f"{n}/{k}"] for k in ("step", "exp_avg", "exp_avg_sq")} for i, n in enumerate(names)}
    extras = {"epoch": 0, "scaler": {"scale": 65536.0}, "args": argparse.Namespace(norm_pix_loss=False, lr=0.1)}
    torch.save({"model": state, "optimizer": {"state": numbered}, **extras}, tmp_path / "checkpoint-0.pth")
    flags = f"--resume {tmp_path}/checkpoint-0.pth --data_path {DEMO}/val --global_batch 50 --batch_size 50"
    output = demo(MAE, tmp_path / "new", flags).succeeds().output
    assert "after update 4\n" in output and column(tmp_path / "new", "step") == [5, 6]
    assert tensors(tmp_path / "new", "optimizer")["mask_token/step"] == 6


def test_graphcores_file_loads_and_resumes(unbroken, tmp_path):
    state = {name: tensor.half() for name, tensor in tensors(unbroken(MAE)).items()}
    optimizer = {"ipu_state": {}, "ipu_param": {}, "state": {}, "param_groups": [{"accum_type": torch.float16}]}
    (tmp_path / "run").mkdir()
    torch.save({"model": state, "optimizer": optimizer, "epoch": 0}, tmp_path / "run" / "checkpoint.pth")
    flags = f"--resume --data_path {DEMO}/val --global_batch 50 --batch_size 50 --log notes"
    assert "after update 4, with a fresh optimizer" in demo(MAE, tmp_path / "run", flags).succeeds().output
    assert json.loads((tmp_path / "run" / "config.json").read_text())["gelu_type"] == "tanh"
    assert "step 6/6" in next((tmp_path / "run").glob("notes_*.log")).read_text()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_is_not_run():
    torch.save({"model": {}, "args": Payload()}, "bad.pth")
    with pytest.raises(UserError, match="never unpickled"):
        weights.read("bad.pth")
    assert not os.path.exists("ran")


def test_an_encoder_alone_starts_a_classifier_at_another_size_but_not_pre_training():
    state = {k: v for k, v in perturbed()[0].state_dict().items() if not k.startswith(("decoder_", "mask_token"))}
    torch.save({"model": state}, "encoder.pth")
    with pytest.raises(UserError, match="missing: decoder_"):
        build("--init encoder.pth --heads 4")
    model, _ = build("--init encoder.pth --heads 4 --task finetune --input_size 64")
    assert model.pos_embed.shape == (1, 65, 32) and model.pos_embed.requires_grad
    assert torch.equal(model.blocks[1].mlp.fc2.weight, state["blocks.1.mlp.fc2.weight"])
    corner = model.pos_embed[0, 1] @ state["pos_embed"][0, 1:].T
    assert corner.argmax() == 0 and not model.pos_embed[0, 0].any()


def test_fine_tuned_export_is_timms_model_and_evaluates_from_the_file(unbroken, tmp_path):
    import timm

    run = shutil.copytree(unbroken(MAE, f"--task finetune --init {unbroken(MAE)}"), tmp_path / "run")
    Job(MAE.module, "--mode", "export", "--out_dir", run).succeeds()
    sizes = dict(img_size=32, patch_size=4, embed_dim=64, depth=3, num_heads=4, num_classes=6, global_pool="avg")
    peer = timm.create_model("vit_base_patch16_224", **sizes).eval()
    peer.load_state_dict(torch.load(run / "export" / "checkpoint.pth")["model"])
    model, cfg = build(f"--mode eval --init {run}/export/checkpoint.pth --heads 4")
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    assert cfg.task == "finetune"
    torch.testing.assert_close(model.eval().logits(pixels), peer(normalised(pixels)), rtol=0, atol=1e-6)
    image = next(DEMO.glob("val/red/*"))
    output = Job(MAE.module, "--mode", "sample", "--out_dir", run, "--images", image).succeeds().output
    assert any(f"{image}: {name} (" in output for name in os.listdir(DEMO / "val"))


@pytest.mark.parametrize("flags", ["--task finetune --drop_path 0", "--task finetune --drop_path 0 --cls_token"])
def test_a_classifiers_loss_and_gradients_are_timms(flags):
    import timm

    model, cfg = perturbed(f"{TINY} {flags}")
    sizes = dict(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=4, num_classes=5)
    peer = timm.create_model("vit_base_patch16_224", global_pool="avg" if cfg.global_pool else "token", **sizes)
    peer.load_state_dict(model.state_dict())
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    targets = torch.rand(3, 5).softmax(1)
    ours = model(pixels, targets)
    theirs = torch.nn.functional.cross_entropy(peer(normalised(pixels)), targets)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    ours.backward()
    theirs.backward()
    for name, p in peer.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, p.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("task", ["pretrain", "finetune", "probe"])
def test_the_flags_that_a_checkpoint_stores_as_its_identity(task):
    cfg = recipe.parse_config(f"--generated_data --task {task}".split())
    sizes = {"patch_size", "width", "depth", "heads", "decoder_width", "decoder_depth", "decoder_heads", "input_size"}
    in_every_task = {"task", "norm_eps", "gelu_type", "seed", "crop_scale", "hflip", "device", *sizes}
    in_every_task |= {"data_path", "train_data", "val_fraction", "random_crop"}
    mixing = {"mixup", "cutmix", "cutmix_minmax", "mixup_mode", "mixup_prob", "mixup_switch_prob"}
    retouching = {"aa", "color_jitter", "reprob", "remode", "recount"}
    by_task = {
        "pretrain": {"mask_ratio", "norm_pix_loss", "decoder", "predict_ratio", "optimizer"},
        "finetune": {"nb_classes", "global_pool", "drop_path", "smoothing", "optimizer", *retouching, *mixing},
        "probe": {"nb_classes", "global_pool", "cache_features"},
    }
    assert set(recipe.run_identity(cfg, recipe.open_data(cfg, training=True))) == in_every_task | by_task[task]
    assert cfg.out_dir == f"runs/mae-{task}-custom"


def test_the_names_of_the_first_release_still_train(unbroken, tmp_path):
    expected = column(unbroken(MAE))
    cfg = recipe.parse_config(f"--preset demo --steps 6 --precision fp32 {MAE.flags}".split())
    data = recipe.open_data(cfg, training=True)
    plan = recipe.Plan(cfg, data.training.order.total)
    model = recipe.build_model(cfg, recipe.Start())
    steps = recipe.TorchSteps(cfg, model, plan, torch.device("cpu"))
    progress = recipe.restore(recipe.Start(), steps, plan, cfg)
    losses = []
    with steps.open(data.training, progress):
        for step in range(plan.steps):
            batch, tallies = steps.next_batch()
            losses.append(steps.update(batch, tallies, plan.lr(step), progress, None)["loss"])
    assert losses == pytest.approx(expected, abs=1e-6) and progress.step == 6
    assert recipe.open_images(cfg, "data_path", f"{recipe.DEMO}/val").classes == cfg.class_names
    assert recipe.read_config("base") == {"preset": "base"}
    assert recipe.implied_by_start({}, "probe", False)["blr"] == 0.1
    given = {"model": "vit_large_patch16"}
    recipe.translate(given)
    assert (given["task"], given["depth"]) == ("finetune", 24)


def test_layer_decay():
    model, cfg = build(f"{TINY} --task finetune --layer_decay 0.5")
    names = {p: name for name, p in model.named_parameters()}
    found = {
        names[p]: (g["lr_scale"], g["weight_decay"]) for g in recipe.parameter_groups(model, cfg) for p in g["params"]
    }
    assert found["pos_embed"] == found["cls_token"] == (0.125, 0) and found["patch_embed.proj.weight"] == (0.125, 0.05)
    assert found["blocks.0.attn.qkv.weight"] == (0.25, 0.05) and found["blocks.1.norm1.bias"] == (0.5, 0)
    assert found["head.weight"] == (1, 0.05) and found["fc_norm.weight"] == (1, 0)


def test_fine_tuning_with_mixup_is_the_same_on_any_split(unbroken):
    one, split = unbroken(MAE, "--task finetune"), unbroken(MAE, "--task finetune --batch_size 3 --parallel fsdp", 2)
    assert column(split) == pytest.approx(column(one), abs=1e-4) and column(split, "samples") == column(one, "samples")
    assert column(one) != column(unbroken(MAE, "--task finetune --mixup 0 --cutmix 0"))


def refuse_to_read_whole_files():
    read = weights.read

    def only_mapped(url):
        assert deferred.is_on(), url
        return read(url)

    weights.read = only_mapped


def test_under_fsdp_another_projects_weights_are_never_read_whole_and_give_the_same_start(tmp_path):
    model, cfg = perturbed(f"{TINY} --input_size 16 --patch_size 4 --width 64 --depth 3")
    original.write_transformers("theirs", model.state_dict(), vars(cfg))
    flags = f"--task finetune --init {tmp_path}/theirs --steps 2"
    demo(MAE, tmp_path / "one", flags).succeeds()
    demo(MAE, tmp_path / "two", f"{flags} --parallel fsdp", ranks=2, patch=refuse_to_read_whole_files).succeeds()
    assert column(tmp_path / "two", "grad_norm") == pytest.approx(column(tmp_path / "one", "grad_norm"), rel=1e-4)


def test_a_dry_run_takes_a_models_sizes_from_its_config_alone():
    model, cfg = perturbed()
    original.write_transformers("theirs", model.state_dict(), vars(cfg))
    os.remove("theirs/model.safetensors")
    cfg = recipe.parse_config("--dry_run --task probe --init theirs --nb_classes 5 --batch_size 8".split())
    found = recipe.rehearsal(cfg)
    assert sum(p.numel() for p in found.model.parameters() if p.requires_grad) == 32 * 5 + 5
    assert len(found.blocks) == 2 and found.passes[0].images.shape == (8, 32, 32, 3)


def test_lars():
    matrix, bias = torch.nn.Parameter(torch.tensor([[3.0, 4.0]])), torch.nn.Parameter(torch.ones(1))
    optimizer = recipe.LARS([{"params": [matrix, bias], "weight_decay": 0.0, "lr": 2.0}])
    for _ in range(2):
        matrix.grad, bias.grad = torch.tensor([[0.0, 10.0]]), torch.ones(1)
        optimizer.step()
    first = 0.001 * 5
    assert matrix[0, 1].item() == pytest.approx(4 - 2 * (1.9 * first + 0.001 * math.hypot(3, 4 - 2 * first)))
    assert bias.item() == pytest.approx(1 - 2 * 2.9)


def test_probe_trains_the_head_alone_and_resumes_exactly(unbroken, tmp_path):
    flags = f"--task probe --init {unbroken(MAE)}"
    whole = unbroken(MAE, flags, 2)
    before, after = tensors(unbroken(MAE)), tensors(whole)
    assert all(torch.equal(before[name], after[name]) for name in after if not name.startswith("head."))
    assert set(tensors(whole, "optimizer")) == {"head.1.weight/momentum", "head.1.bias/momentum"}
    run = shutil.copytree(whole, tmp_path / "run")
    Job(MAE.module, "--mode", "eval", "--out_dir", run).succeeds()  # one rank's statistics are those of both
    assert evaluation(run) == pytest.approx(evaluation(whole), abs=1e-6)
    shutil.rmtree(checkpoints.folder_for(str(run), 6))
    demo(MAE, run, flags, ranks=2).succeeds()
    assert_identical(run, whole)


def test_knn_votes_by_similarity():
    known = {"features": torch.tensor([[9.0, 0], [8, 1], [7, 0], [0, 9]]), "labels": torch.tensor([0.0, 0, 0, 1])}
    asked = {"features": torch.tensor([[0.0, 8], [8, 0], [9, 1]]), "labels": torch.tensor([1.0, 0, 1])}
    assert evals.knn_accuracy(known, asked) == pytest.approx(2 / 3)


def test_the_export_is_a_vision_tower_in_image_order():
    import train_flamingo

    model, cfg = perturbed()
    original.write_transformers("export", model.state_dict(), vars(cfg))
    tower = train_flamingo.load_vision_tower(train_flamingo.Config(vision_encoder_path="export"))
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    ours = model.norm(model.encode(model.patches(pixels), model.pos_embed[:, 1:]))[:, 1:]
    torch.testing.assert_close(tower(pixels.permute(0, 3, 1, 2))[0], ours, rtol=0, atol=1e-5)


@pytest.mark.parametrize("flags", ["", "--norm_pix_loss"])
def test_a_perfect_model_draws_the_original(flags):
    model, cfg = build(f"{TINY} {flags}")
    pixels = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8)
    model.predict = lambda _, shuffle: model.target(model.split(pixels, shuffle)[1])
    (whole, _), (masked, _), (filled, label) = recipe.reconstructions(model, pixels, cfg)
    assert torch.equal(filled, whole) and ("true mean" in label) == bool(flags)
    assert (masked == whole).all(-1).float().mean() == pytest.approx(0.25, abs=0.01)


# Data


def test_crops_are_torchvisions():
    from torchvision import transforms

    image = Image.fromarray(generator(0).randint(0, 256, (30, 45, 3), np.uint8)).resize((450, 300), 3)
    for size in (224, 96, 64, 48):
        centre = transforms.Compose([transforms.Resize(int(size / 0.875), 3), transforms.CenterCrop(size)])
        for shaped in (image, image.resize((333, 500)), image.resize((341, 300))):
            assert np.array_equal(crops.centre_crop(shaped, size, 0.875), centre(shaped))
    assert np.abs(crops.resize(image, 224).astype(int) - image.resize((224, 224), 3)).max() <= 2
    torch.manual_seed(0)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.2, 1), crops.ASPECTS) for _ in range(3000)])
    left, top, right, bottom = np.array([crops.random_box(450, 300, 0.2, generator(i)) for i in range(3000)]).T
    ours = np.stack([top, left, bottom - top, right - left], 1)
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=5) and ours.std(0) == pytest.approx(theirs.std(0), abs=5)
    assert crops.random_box(1000, 3, 0.2, generator(0)) == (498, 0, 502, 3)


def test_a_position_gives_the_same_sample_in_any_company():
    source, mixup = samples.Generated(5), {"mixup_alpha": 0.8, "cutmix_alpha": 1.0}
    for extra in [{"patches": 16}, {"classes": 5, "mixup": mixup, "policy": "rand-m9", "erase": 0.5, "smoothing": 0.1}]:
        views = Views(source, "flag", Order(source.counts, 3), True, 32, **extra)
        together, apart = views(range(8)), [views([position]) for position in reversed(range(8))][::-1]
        assert torch.equal(together.images, torch.cat([batch.images for batch in apart]))
        assert torch.equal(together.given, torch.cat([batch.given for batch in apart]))
        assert len(together.given.unique(dim=0)) > 5
    assert together.given.sum(1) == pytest.approx(1, abs=1e-6) and together.given.min() == pytest.approx(0.02)


def test_folders_nested_loose_and_with_other_classes(tmp_path):
    for name in ["train/b é/deep/1.JPEG", "train/a/2.png", "train/.git/3.png", "validation/b é/4.png", "new/c/5.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name, "PNG")
    train, val = samples.splits(str(tmp_path))
    folder = samples.Folder(train)
    assert (folder.classes, folder.counts, folder.read(0, 1, 0)[1]) == (["a", "b é"], [2], 1)
    assert samples.Folder(val, folder.classes).read(0, 0, 0)[1] == 1
    assert not samples.Folder(f"{train}/a").has_labels
    with pytest.raises(UserError, match="classes that training has not: c"):
        samples.Folder(str(tmp_path / "new"), folder.classes)
    demo(MAE, tmp_path / "run", f"--data_path {train}/a --task probe").refuses("--data_path", "needs classes")


def test_idx_files_become_labelled_shards(tmp_path):
    pixels = generator(0).randint(0, 256, (30, 28, 28), np.uint8)
    (tmp_path / "x-images-idx3-ubyte").write_bytes(np.array([0x803, 30, 28, 28], ">u4").tobytes() + pixels.tobytes())
    (tmp_path / "x-labels-idx1-ubyte").write_bytes(np.array([0x801, 30], ">u4").tobytes() + bytes(range(3)) * 10)
    convert.main(["idx", "x-images-idx3-ubyte", "data/train"])
    image, label = samples.Sharded("data/train", False).read(0, 5, 0)
    assert label == 2 and np.array_equal(np.asarray(image)[..., 0], pixels[5])
    flags = f"--data_path {tmp_path}/data --val_path {tmp_path}/data/train --task probe --steps 2"
    demo(MAE, tmp_path / "run", f"{flags} --nb_classes 3").succeeds()
    assert evaluation(tmp_path / "run")["top5"] == 1
    demo(MAE, tmp_path / "few", f"{flags} --nb_classes 2").refuses("class 2", "--nb_classes")
    with pytest.raises(SystemExit):
        convert.main(["idx", "x-labels-idx1-ubyte", "other"])


def test_corrupt_held_out_images_are_left_out_and_counted(unbroken, tmp_path):
    unbroken(MAE)
    good = [{"png": path.read_bytes()} for path in sorted(DEMO.glob("val/red/*"))[:3]]
    write_shards([*good, {"png": b"junk"}, {"txt": b"no image"}], str(tmp_path / "val"), 10)
    flags = ["--mode", "eval", "--init", unbroken(MAE), "--val_path", tmp_path / "val", "--eval_batch_size", 1]
    Job(MAE.module, *flags, "--out_dir", tmp_path / "run", ranks=2).succeeds()
    scores = evaluation(tmp_path / "run")
    assert scores["skipped_bad_image"] == scores["skipped_missing_member"] == 1 and "knn_top1" not in scores


@pytest.mark.golden
def test_trains_on_scraped_images_and_on_generated_ones(tmp_path):
    flags = f"--data_path {fixture('data', 'odd_images')} --max_corrupt_rate 1 --steps 3"
    demo(MAE, tmp_path / "odd", flags).succeeds()
    assert rows(tmp_path / "odd")[-1]["skipped_bad_image"] > 0
    demo(MAE, tmp_path / "generated", "--generated_data --steps 2").succeeds()
    assert len(set(column(tmp_path / "generated"))) == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mask_ratio 0", ["--mask_ratio", "hide at least one"]),
        ("--mask_ratio 1", ["--mask_ratio"]),
        ("--input_size 30", ["--input_size 30", "--patch_size 4"]),
        ("--model vit_giant", ["--model", "mae_vit_huge_patch14"]),
        ("--task finetune --aa auto", ["--aa", "rand-m9"]),
        ("--compile_only", ["--device ipu"]),
        ("--task probe --batch_size 1", ["BatchNorm", "--batch_size"]),
    ],
)
def test_wrong_flags(tmp_path, flags, words):
    demo(MAE, tmp_path / "run", flags).refuses(*words)


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    Job(MAE.module, "--out_dir", tmp_path / "run").succeeds()
    scores = evaluation(tmp_path / "run")
    assert scores["loss"] < scores["loss_mean_patch"] / 4 and scores["knn_top1"] > 2 * scores["top1_chance"]
    for task in ("probe", "finetune"):
        Job(
            MAE.module, "--preset", "demo", "--task", task, "--init", tmp_path / "run", "--out_dir", tmp_path / task
        ).succeeds()
        assert evaluation(tmp_path / task)["top1"] > 0.8
