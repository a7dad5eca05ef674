"""The flags of --preset speedrun, on the demo's tiny towers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from harness import RECIPES, ROOT, assert_identical, column, demo

import train_flamingo as flamingo
from data.flamingo import samples, trimming
from data.run import checkpoints

FLAMINGO = RECIPES["flamingo"]
FLAGS = "--patch_grid 2 --lm_layers 1 --trim_head --gated_ff_ratio 1 --open_gates --perceiver_depth 0 --plain_captions"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speedrun")
    assert "--trim_head keeps" in demo(FLAMINGO, folder, FLAGS).succeeds().output
    return folder


def loaded(path, flags=""):
    cfg = flamingo.parse_config(f"--mode eval --init {path} --precision fp32 {flags}".split())
    return flamingo.load_model(cfg, flamingo.find_start(cfg), CPU).eval(), cfg


def first_batch(model, cfg):
    streams, _, _ = flamingo.open_data(cfg, training=True)
    return model.builder(cfg, streams, training=True).first_rows()


@pytest.mark.parametrize(
    ("text", "bare"),
    [("A dog , running .", "a dog running"), ('"Rex", a T-shirt\'s (red) 3.5m!', "rex a t-shirt's red 3.5m")],
)
def test_plain_captions_keep_what_is_inside_a_word(text, bare):
    assert samples.bare_words(text) == bare


def test_with_open_gates_the_model_starts_as_the_bare_language_model_and_its_blocks_get_gradients(run):
    cfg = flamingo.parse_config("--preset demo --open_gates --lm_layers 1".split())
    model, _ = flamingo.build_model(cfg, flamingo.common.Start())
    batch = first_batch(model, cfg)
    hidden = model.hidden(batch, model.see(batch.images))
    hidden[:, 0].sum().backward()
    assert model.gated["0"].to_out.weight.grad.abs().max() > 0

    ids = batch.ids[:, : int((batch.positions[0] == 0).nonzero()[1])]
    bare, _ = flamingo.load_language_model(flamingo.parse_config(["--preset", "demo"]))
    after_one_layer = bare.base_model(inputs_embeds=model.embed(ids), output_hidden_states=True).hidden_states[1]
    final_norm = [module for module in bare.base_model.children() if isinstance(module, torch.nn.LayerNorm)][-1]
    torch.testing.assert_close(hidden[: ids.shape[1]], final_norm(after_one_layer)[0], atol=1e-5, rtol=0)


def test_pooled_patches_are_the_summary_and_the_means_of_quarters(run):
    model, _ = loaded(run)
    pixels = torch.randint(256, (2, 3, model.vision.size, model.vision.size))
    patches, summary = model.vision(pixels)
    side = int(patches.shape[1] ** 0.5)
    top_left = patches.unflatten(1, (side, side))[:, : side // 2, : side // 2].mean((1, 2))
    pooled = model.vision.patches(pixels)
    assert pooled.shape[1] == 5
    torch.testing.assert_close(pooled[:, :2], torch.stack([summary, top_left], 1))


def test_a_trimmed_head_is_a_softmax_over_the_targets_of_the_data(run):
    model, _ = loaded(run)
    whole, _ = loaded(run, "--trim_head=false")
    kept = model.trimmed.tokens
    batch = first_batch(whole, flamingo.parse_config(f"--preset demo {FLAGS}".split()))
    assert torch.isin(batch.targets, kept).all() and len(kept) < model.vocabulary.size

    h = torch.randn(len(batch.targets), model.lm.config.hidden_size, requires_grad=True)
    expected = whole.logits(h).masked_fill(~model.trimmed.is_kept, -torch.inf).log_softmax(-1)
    torch.testing.assert_close(model.logits(h).softmax(-1), expected.exp())
    true_losses = -expected.gather(1, batch.targets[:, None])[:, 0]
    losses = model.surprise(h, batch.targets)
    torch.testing.assert_close(losses, true_losses)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), h), torch.autograd.grad(true_losses.sum(), h))


def test_a_held_out_token_that_was_trimmed_is_no_target(run):
    model, _ = loaded(run)
    cfg = flamingo.parse_config(f"--preset demo {FLAGS}".split())
    targets = first_batch(model, cfg).targets
    model.trimmed.is_kept[targets[0]] = False
    assert torch.equal(first_batch(model, cfg).targets, targets[targets != targets[0]])


def test_it_resumes_exactly(run, tmp_path):
    resumed = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(checkpoints.folder_for(str(resumed), 6))
    demo(FLAMINGO, resumed, FLAGS).succeeds()
    assert_identical(resumed, run)


@pytest.mark.parametrize("parallel", [pytest.param("ddp", marks=pytest.mark.thorough), "fsdp"])
def test_two_ranks_give_the_losses_of_one(run, tmp_path, parallel):
    demo(FLAMINGO, tmp_path, f"{FLAGS} --parallel {parallel}", ranks=2).succeeds()
    assert column(tmp_path) == pytest.approx(column(run), abs=1e-4)
    assert torch.equal(loaded(tmp_path)[0].trimmed.tokens, loaded(run)[0].trimmed.tokens)


def test_an_export_is_the_same_model(run, tmp_path):
    flamingo.main(f"--mode export --init {run} --out_dir {tmp_path}".split())
    ours, theirs = (loaded(path)[0].state_dict() for path in (run, tmp_path / "export"))
    assert trimming.STATE_NAME in ours and ours.keys() == theirs.keys()
    added = [name for name in ours if not name.startswith("lm.")]
    assert all(torch.equal(ours[name], theirs[name]) for name in added)


def test_a_new_run_may_trim_a_whole_head(unbroken, tmp_path):
    demo(FLAMINGO, tmp_path, f"--init {unbroken(FLAMINGO)} --trim_head --steps 2 --precision bf16").succeeds()
    model, _ = loaded(tmp_path)
    assert 2 < len(model.trimmed.tokens) < model.vocabulary.size


def test_more_layers_than_there_are_is_refused(tmp_path):
    demo(FLAMINGO, tmp_path, "--lm_layers 99").refuses("--lm_layers 99")


def test_the_launcher_ends_with_the_test_splits_score(run, tmp_path):
    from PIL import Image

    rows = []
    for number, split in enumerate(["train"] * 6 + ["val"] * 2 + ["test"] * 3):
        Image.new("RGB", (32, 32), (20 * number, 0, 0)).save(tmp_path / f"{number}.png")
        rows.append(json.dumps({"image": f"{number}.png", "caption": "A red square .", "split": split}))
    (tmp_path / "my captions.jsonl").write_text("\n".join(rows))
    towers = loaded(run)[1]
    flags = f"--lm_path {towers.lm_path} --vision_encoder_path {towers.vision_encoder_path} --image_size 32 --steps 2"
    command = [ROOT / "launch" / "speedrun.sh", "my captions.jsonl", *flags.split()]
    options = {"cwd": tmp_path, "env": {**os.environ, "VENV": sys.prefix}, "capture_output": True, "text": True}
    result = subprocess.run(command, **options)
    assert result.returncode == 0, result.stderr
    scored = tmp_path / "runs" / "speedrun" / "test"
    assert f"test BLEU-4 {json.loads((scored / 'eval.json').read_text())['caption_bleu'] / 100:.3f}" in result.stdout
    assert len(json.loads((scored / "samples" / "caption.json").read_text())) == 3
    assert (scored / "samples" / "caption.png").exists()
    assert "exists" in subprocess.run(command, **options).stderr
