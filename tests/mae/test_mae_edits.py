"""Edits to train_mae_ipu.py work, or stop with their fix. test_edits.py has those that all scripts share."""

import shutil

import numpy as np
import pytest
import torch
from harness import RECIPES, Job, assert_identical, assert_resumes_exactly, column, demo, edited, evaluation, tensors
from on_ipu import on_ipu
from PIL import Image

import train_mae_ipu as recipe
from data.run import checkpoints

MAE = RECIPES["mae"]
ONE_IPU = "--ipus 1 --batch_size 2 --replica 2"


def assert_resumes_exactly_on_ipus(mine, run, flags):
    resumed = shutil.copytree(run, f"{run}-resumed")
    shutil.rmtree(checkpoints.folder_for(resumed, 6))
    assert "after update 4" in on_ipu(resumed, flags, recipe=mine).succeeds().output
    assert_identical(resumed, run)


# A new loss term

MAIN_TERMS = {
    "pretrain": '            "main": common.Term(mean_error * len(pixels), over="images"),\n',
    "finetune": '            "main": common.Term(cross_entropy * len(pixels), over="images"),\n',
}
SIZE_TERMS = {
    "pretrain": 'common.Term(predicted.abs().mean((1, 2)).sum(), over="images", weight=0.1)',
    "finetune": 'common.Term((logits - 1).pow(2).mean(), over="passes", weight=0.1)',
}


def with_term(folder, term, task="pretrain", *more_changes):
    main = MAIN_TERMS[task]
    return edited(MAE, folder, (main, f'{main}            "size": {term},\n'), *more_changes)


@pytest.mark.parametrize("task", SIZE_TERMS)
def test_a_new_term_is_weighted_averaged_logged_and_validated(unbroken, tmp_path, task):
    mine = with_term(tmp_path, SIZE_TERMS[task], task)
    flags = f"--task {task}"
    one = tmp_path / "one"
    split = tmp_path / "split"
    demo(mine, one, flags).succeeds()
    demo(mine, split, f"{flags} --parallel fsdp --batch_size 3", ranks=2).succeeds()

    main = column(one, "loss_main")
    size = column(one, "loss_size")
    assert column(one) == pytest.approx([a + 0.1 * b for a, b in zip(main, size)])
    assert main[0] == column(unbroken(MAE, flags))[0] and min(size) > 0.1
    assert column(one, "grad_norm")[0] != column(unbroken(MAE, flags), "grad_norm")[0]
    assert column(split) == pytest.approx(column(one), abs=1e-4)
    assert evaluation(one)["loss_main"] == pytest.approx(evaluation(one)["loss"], abs=1e-6)
    assert evaluation(split)["loss_size"] == pytest.approx(evaluation(one)["loss_size"], abs=1e-4)


@pytest.mark.parametrize("task", SIZE_TERMS)
def test_a_new_term_trains_on_ipus_as_in_torch(tmp_path, task):
    mine = with_term(tmp_path, SIZE_TERMS[task], task)
    demo(mine, tmp_path / "torch", f"--task {task}").succeeds()
    on_ipu(tmp_path / "ipu", f"--task {task} {ONE_IPU}", recipe=mine).succeeds()
    for key in ("loss", "loss_main", "loss_size"):
        assert column(tmp_path / "ipu", key) == pytest.approx(column(tmp_path / "torch", key), abs=1e-5)
    assert evaluation(tmp_path / "ipu") == pytest.approx(evaluation(tmp_path / "torch"), abs=1e-5)


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("predicted.abs().mean()", ["'size'", 'Term(mean, over="passes")']),
        ('common.Term(predicted.sum(), over="holes")', ["'holes'", "images, passes"]),
    ],
)
def test_a_term_that_cannot_be_averaged_stops_in_torch_and_on_ipus(tmp_path, term, words):
    mine = with_term(tmp_path, term)
    demo(mine, tmp_path / "torch").refuses(*words)
    on_ipu(tmp_path / "ipu", ONE_IPU, recipe=mine).refuses(*words)


def test_a_count_that_depends_on_the_images_is_refused_on_ipus(tmp_path):
    count = ('{"images": len(pixels)}', '{"images": len(pixels), "bright": (pixels >= 128).sum()}')
    mine = with_term(tmp_path, 'common.Term(predicted.abs().sum(), over="bright")', "pretrain", count)
    demo(mine, tmp_path / "torch", "--steps 1").succeeds()
    on_ipu(tmp_path / "ipu", ONE_IPU, recipe=mine).refuses("'bright'", 'over="passes"')


# A new block

ENCODER_BLOCKS = "        self.blocks = nn.ModuleList(Block(cfg, cfg.width, cfg.heads, rate) for rate in drop_rates)\n"
TOKENS = "        return torch.cat([class_token.expand(len(x), -1, -1), x], 1)\n"


def with_block(folder, dropout):
    layers = f"nn.Linear(cfg.width, cfg.width), nn.BatchNorm1d(cfg.width), {dropout}"
    return edited(
        MAE,
        folder,
        (ENCODER_BLOCKS, f"{ENCODER_BLOCKS}        self.extra = nn.Sequential({layers})\n"),
        (TOKENS, f"        x = x + self.extra(x.flatten(0, 1)).reshape(x.shape)\n{TOKENS}"),
    )


def test_a_new_block_goes_through_all_three_tasks_and_is_not_dropped_by_an_export(unbroken, tmp_path):
    mine = with_block(tmp_path, "nn.Dropout(0.1)")
    run = tmp_path / "run"
    demo(mine, run).succeeds()
    assert tensors(run)["extra.1.running_mean"].any() and tensors(run, "optimizer")["extra.0.weight/exp_avg"].any()
    assert_resumes_exactly(mine, run)
    Job(mine.module, "--mode", "export", "--out_dir", run).refuses("no place for", "extra.0.weight")
    assert not (run / "export").exists()
    Job(MAE.module, "--mode", "eval", "--out_dir", run).refuses("unexpected: extra.")
    demo(mine, tmp_path / "next", f"--init {unbroken(MAE)}").refuses("missing: extra.", "--init_partial")

    pretrained = {name: tensor for name, tensor in tensors(run).items() if name.startswith("extra.")}
    demo(mine, tmp_path / "probe", f"--task probe --init {run}").succeeds()
    probed = tensors(tmp_path / "probe")
    assert all(torch.equal(probed[name], tensor) for name, tensor in pretrained.items())  # the statistics too

    demo(mine, tmp_path / "tuned", f"--task finetune --init {run}").succeeds()
    Job(mine.module, "--mode", "export", "--out_dir", tmp_path / "tuned").succeeds()
    exported = torch.load(tmp_path / "tuned" / "export" / "checkpoint.pth")["model"]["extra.0.weight"]
    assert torch.equal(exported, tensors(tmp_path / "tuned")["extra.0.weight"])
    assert not torch.equal(exported, pretrained["extra.0.weight"])


def test_a_new_block_trains_and_keeps_its_statistics_on_ipus(tmp_path):
    mine = with_block(tmp_path, "")
    flags = "--ipus 1 --batch_size 4"
    demo(mine, tmp_path / "torch", "--batch_size 4").succeeds()
    on_ipu(tmp_path / "ipu", flags, recipe=mine).succeeds()
    assert column(tmp_path / "ipu") == pytest.approx(column(tmp_path / "torch"), abs=1e-5)
    variances = [tensors(tmp_path / run)["extra.1.running_var"] for run in ("ipu", "torch")]
    torch.testing.assert_close(*variances, rtol=1e-3, atol=0)
    assert_resumes_exactly_on_ipus(mine, tmp_path / "ipu", flags)


def test_a_block_appended_to_a_stack_is_not_exported_as_if_it_were_not_there(tmp_path):
    longer = "        self.blocks.append(Block(cfg, cfg.width, cfg.heads))\n"
    mine = edited(MAE, tmp_path, (ENCODER_BLOCKS, ENCODER_BLOCKS + longer))
    demo(mine, tmp_path / "run", "--steps 1").succeeds()
    Job(mine.module, "--mode", "export", "--out_dir", tmp_path / "run").refuses("no place for", "blocks.3.")


@pytest.mark.parametrize("task", ["pretrain", "finetune", "probe"])
def test_new_weights_get_a_sensible_rate_and_decay(task):
    cfg = recipe.Config(task=task, width=16, heads=2, depth=2, decoder_depth=1, nb_classes=3, layer_decay=0.5)
    model = recipe.MaskedAutoencoder(cfg) if task == "pretrain" else recipe.Classifier(cfg)
    model.patch_embed_2 = torch.nn.Linear(2, 2)  # its name only begins like that of the first layer
    model.registers = torch.nn.Parameter(torch.zeros(1, 4, 16))
    model.blocks[0].adapter = torch.nn.Linear(2, 2)
    model.blocks.extend([recipe.Block(cfg, 16, 2), recipe.Block(cfg, 16, 2)])
    found = {}
    for group in recipe.parameter_groups(model, cfg):
        found.update({p: (group["lr_scale"], group["weight_decay"]) for p in group["params"]})

    is_tuning = task == "finetune"
    assert found[model.patch_embed_2.weight] == (1, 0.05) and found[model.patch_embed_2.bias] == (1, 0)
    assert found[model.registers] == (1, 0 if is_tuning else 0.05)
    assert found[model.blocks[0].adapter.weight] == (0.5**4 if is_tuning else 1, 0.05)
    assert found[model.blocks[3].mlp.fc1.weight] == (0.5 if is_tuning else 1, 0.05)


def test_a_new_shape_flag_comes_with_init_and_cannot_differ_from_it(tmp_path):
    line = "    temperature: float = shape(1.0)  # of the attention\n"
    mine = edited(MAE, tmp_path, ("    # Hardware\n", f"    # Hardware\n{line}"))
    first = tmp_path / "first"
    demo(mine, first, "--temperature 2 --steps 1").succeeds()
    demo(mine, tmp_path / "same", f"--init {first} --task finetune --steps 1").succeeds()
    (folder,) = checkpoints.committed(str(tmp_path / "same"))
    assert checkpoints.read_meta(folder)["identity"]["temperature"] == 2
    demo(mine, tmp_path / "other", f"--init {first} --temperature 3").refuses("--temperature was 2.0")


# Another mask

RANDOM_MASK = "    return rng.permutation(grid * grid)\n"
TWO_ROWS = """    numbers = np.arange(grid * grid).reshape(grid, grid)
    return numbers[rng.permutation(grid)].flatten()  # whole rows: 2 of the demo's 8 stay visible
"""
NOTE_MASKS = """        with open(__file__ + ".masks", "a") as notes:
            np.savetxt(notes, shuffle, fmt="%d")
"""
SPLIT = "        all_patches = self.patches(pixels).flatten(0, 1)  # (B * L, P)\n"


def test_another_mask_reaches_training_evaluation_and_pictures(unbroken, tmp_path):
    mine = edited(MAE, tmp_path, (RANDOM_MASK, TWO_ROWS), (SPLIT, NOTE_MASKS + SPLIT))
    run = tmp_path / "run"
    demo(mine, run).succeeds()
    masks = np.loadtxt(f"{mine.module}.masks", int)
    masks = masks[masks.any(1)]  # not the blank images on which an evaluation looks for further loss terms
    assert len(masks) == 6 * 12 + 2 * 6 + 6  # updates, evaluations, the picture
    assert (np.diff(masks.reshape(-1, 8, 8)) == 1).all() and len(np.unique(masks, axis=0)) > 72
    assert column(run)[0] != column(unbroken(MAE))[0]
    pictures = [Image.open(folder / "samples" / "reconstructions.png") for folder in (run, unbroken(MAE))]
    assert not np.array_equal(*pictures)
    assert_resumes_exactly(mine, run, "--workers 2")


def test_another_mask_is_the_same_on_ipus(unbroken, tmp_path):
    mine = edited(MAE, tmp_path, (RANDOM_MASK, TWO_ROWS))
    flags = f"{ONE_IPU} --async_type async --workers 2"
    demo(mine, tmp_path / "torch").succeeds()
    on_ipu(tmp_path / "ipu", flags, recipe=mine).succeeds()
    assert column(tmp_path / "ipu") == pytest.approx(column(tmp_path / "torch"), abs=1e-5)
    assert column(tmp_path / "ipu") != pytest.approx(column(unbroken(MAE)), abs=1e-3)
    assert evaluation(tmp_path / "ipu") == pytest.approx(evaluation(tmp_path / "torch"), abs=1e-5)
    assert_resumes_exactly_on_ipus(mine, tmp_path / "ipu", flags)


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ("rng.rand(grid * grid) < 0.75", ["type bool", "np.argsort"]),
        ("rng.permutation(grid * grid)[:16]", ["shape (16,)", "0 to 63"]),
        ("rng.randint(grid * grid, size=grid * grid)", ["leaves some out"]),
        ("np.random.permutation(grid * grid)", ["from `rng`"]),
        ("torch.randperm(grid * grid)", ["from `rng`"]),
    ],
)
def test_a_mask_that_is_no_order_or_not_repeatable_stops_with_the_fix(tmp_path, mask, words):
    mine = edited(MAE, tmp_path, (RANDOM_MASK, f"    return {mask}\n"))
    demo(mine, tmp_path / "run").refuses("error: draw_mask", *words)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_mask_that_goes_wrong_only_now_and_then_stops_in_torch_and_on_ipus(tmp_path):
    rarely_wrong = "    return np.zeros(grid * grid, int) if rng.rand() < 0.05 else np.arange(grid * grid)\n"
    mine = edited(MAE, tmp_path, (RANDOM_MASK, rarely_wrong))
    in_torch = demo(mine, tmp_path / "torch", "--workers 1").refuses("error: draw_mask", "leaves some out")
    on_ipus = on_ipu(tmp_path / "ipu", f"{ONE_IPU} --async_type async", recipe=mine).refuses("error: draw_mask")
    assert "6 updates" in in_torch.output and "6 updates" in on_ipus.output  # the check at the start had passed


def test_a_mask_may_ask_for_the_flags(tmp_path):
    mine = edited(
        MAE,
        tmp_path,
        ("    # Hardware\n", "    # Hardware\n    shift: int = fixed(0)\n"),
        ("grid: int) -> np.ndarray:", "grid: int, cfg: Config) -> np.ndarray:"),
        ("return rng.permutation(grid * grid)", "return np.roll(np.arange(grid * grid), cfg.shift)"),
    )
    for name, flags in [("plain", ""), ("shifted", "--shift 5 --workers 1")]:
        demo(mine, tmp_path / name, f"{flags} --steps 1").succeeds()
    assert column(tmp_path / "plain") != column(tmp_path / "shifted")
