"""Edits to train_xvlm.py work, or stop with their fix. test_edits.py has those that all scripts share."""

import json
import shutil

import pytest
import torch
import transformers
from harness import RECIPES, Job, assert_resumes_exactly, column, demo, edited, evaluation, rows, tensors

from data.run import checkpoints
from data.xvlm.demo import DEMO, TEXT

XVLM = RECIPES["xvlm"]
ITC_TERM = '            "itc": common.Term(self.contrast(batch, features, bank), over="rows"),\n'
ITM_HEAD = "        self.itm_head = mlp(self.width, 2)\n"
TEXT_FEATURES = "self.text_proj(states.heads())  # at [CLS]"
LAST_STREAM = 'own_terms=("bbox", "giou")),\n'
HARDWARE = "    # Hardware\n"

# A loss term

DISTANCE = 'common.Term((features[:, 0] - features[:, 1]).square().sum(), over="rows", weight=0.1)'


def with_term(folder, term):
    return edited(XVLM, folder, (ITC_TERM, f'{ITC_TERM}            "apart": {term},\n'))


def test_a_new_retrieval_term_is_weighted_averaged_logged_and_validated_in_pre_training(unbroken, tmp_path):
    mine = with_term(tmp_path, DISTANCE)
    one, split = tmp_path / "one", tmp_path / "split"
    demo(mine, one).succeeds()
    demo(mine, split, f"--parallel fsdp {XVLM.accumulate}", ranks=2).succeeds()
    for row in [*rows(one), evaluation(one)]:
        assert 0 < row["loss_apart"] < 4  # between unit vectors
        assert row["loss"] == pytest.approx(
            row["loss_itc"] + row["loss_itm"] + row["loss_mlm"] + 0.1 * row["loss_apart"]
        )
        assert ("loss_apart_regions" in row) == ("loss_bbox" in row)
    assert column(one, "loss_itc")[0] == column(unbroken(XVLM), "loss_itc")[0]
    assert column(one, "grad_norm")[0] != column(unbroken(XVLM), "grad_norm")[0]
    assert evaluation(split)["loss_apart"] == pytest.approx(evaluation(one)["loss_apart"], abs=1e-4)
    assert column(split) == pytest.approx(column(one), abs=1e-4)


@pytest.mark.parametrize("task", ["itr_coco", "re_bbox", "refcoco_weakly"])
def test_the_term_reaches_every_task_that_trains_retrieval(unbroken, tmp_path, task):
    mine = with_term(tmp_path, 'common.Term(features.square().sum(-1).mean(), over="passes")')  # of unit vectors
    demo(mine, tmp_path / "run", f"--task {task} --init {unbroken(XVLM)} --steps 2 --batch_size 6").succeeds()
    assert column(tmp_path / "run", "loss_apart") == pytest.approx([1, 1])
    assert evaluation(tmp_path / "run")["test_loss_apart"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("features.square().mean()", ["'apart'", 'Term(mean, over="passes")']),
        ('common.Term(features.sum(), over="words")', ["'words'", "rows, pairs, masks", "`counts`"]),
    ],
)
def test_a_term_that_cannot_be_averaged_stops_with_the_fix(tmp_path, term, words):
    demo(with_term(tmp_path, term), tmp_path / "run").refuses(*words)


# A block


def with_block(folder, name):
    block = "nn.Sequential(nn.Linear(self.width, self.width), nn.Dropout(0.1), nn.BatchNorm1d(self.width))"
    return edited(
        XVLM,
        folder,
        (ITM_HEAD, f"{ITM_HEAD}        self.{name} = {block}\n"),
        (TEXT_FEATURES, f"self.text_proj(self.{name}(states.heads()))"),
    )


@pytest.mark.parametrize("name", ["temporal_proj", "cls_head", "decoder"])  # like names that the original's tasks have
def test_a_new_block_trains_resumes_and_is_not_dropped_by_an_export(unbroken, tmp_path, name):
    mine = with_block(tmp_path, name)
    run = tmp_path / "run"
    demo(mine, run).succeeds()
    assert tensors(run)[f"{name}.2.running_mean"].any()
    assert tensors(run, "optimizer")[f"{name}.0.weight/exp_avg"].any()
    assert_resumes_exactly(mine, run)
    Job(mine.module, "--mode", "eval", "--init", run, "--out_dir", tmp_path / "eval").succeeds()
    assert evaluation(tmp_path / "eval") == evaluation(run)
    Job(mine.module, "--mode", "export", "--out_dir", run).refuses("no place for", f"{name}.0.weight")
    assert not (run / "export").exists()

    demo(XVLM, run, "--steps 8").refuses(f"unexpected: {name}.")
    demo(mine, tmp_path / "next", f"--init {unbroken(XVLM)}").refuses(f"missing: {name}.", "--init_partial")
    demo(mine, tmp_path / "tuned", f"--task itr_coco --init {run} --steps 1").succeeds()  # at the warm-up's rate of 0
    assert torch.equal(tensors(tmp_path / "tuned")[f"{name}.0.weight"], tensors(run)[f"{name}.0.weight"])


def test_a_new_block_gets_the_base_rate_whatever_its_name(tmp_path):
    flags = "--steps 1 --warmup_steps 0 --iter_perc 0 --weight_decay 0 --lr_mult 5"
    mine = with_block(tmp_path, "temporal_proj")
    demo(mine, tmp_path / "before", f"{flags} --lr 0").succeeds()
    demo(mine, tmp_path / "after", f"{flags} --lr 1e-3").succeeds()
    before, after = tensors(tmp_path / "before"), tensors(tmp_path / "after")
    for name, rate in [("temporal_proj.0.weight", 1e-3), ("text_proj.weight", 5e-3)]:  # Adam's first step is its rate
        assert (after[name] - before[name]).abs().max() == pytest.approx(rate, rel=1e-2)


def test_a_new_weight_in_a_frozen_pretrained_tower_keeps_its_start_and_trains(unbroken, tmp_path):
    unbroken(XVLM)  # writes the demo's files
    shutil.copytree(DEMO / "bert", tmp_path / "bert")
    transformers.BertForPreTraining(transformers.BertConfig(vocab_size=40, **TEXT)).save_pretrained(tmp_path / "bert")
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **TEXT)).save_pretrained(tmp_path / "vit")
    gain = "        self.gain = nn.Parameter(torch.ones(width))\n"
    text_norm = '        self.last_norm = nn.LayerNorm(width, spec["layer_norm_eps"])\n'
    vision_norm = '        self.norm2 = nn.LayerNorm(width, spec["eps"])\n'
    mine = edited(
        XVLM,
        tmp_path,
        (text_norm, text_norm + gain),
        (vision_norm, vision_norm + gain),
        ("self.down(hidden)", "self.gain * self.down(hidden)"),
        ('self.mlp["fc2"](hidden)', 'self.gain * self.mlp["fc2"](hidden)'),
    )
    towers = f"--pretrained_towers --text_encoder {tmp_path}/bert --vision_encoder {tmp_path}/vit --vision_config="
    run = tmp_path / "run"
    demo(mine, run, f"{towers} --freeze_text --freeze_vision --steps 3").succeeds()
    for name in ("text.layers.0.gain", "vision.blocks.0.gain"):
        assert 0 < (tensors(run)[name] - 1).abs().max() < 0.01
    assert not {"text.layers.0.up.weight/step", "vision.blocks.0.norm2.weight/step"} & set(tensors(run, "optimizer"))
    Job(mine.module, "--mode", "export", "--out_dir", run).refuses("no place for", "text.layers.0.gain")


# A stream, and flags


def with_stream(folder, stream):
    flag = "    train_file_web: list[str] = source([])  # more images with captions\n"
    return edited(XVLM, folder, (LAST_STREAM, f"{LAST_STREAM}        {stream},\n"), (HARDWARE, flag + HARDWARE))


def test_a_new_stream_is_one_flag_and_one_row(unbroken, tmp_path):
    unchanged = unbroken(XVLM)
    lines = (DEMO / "images.jsonl").read_text().splitlines()
    (tmp_path / "web.jsonl").write_text("\n".join(lines[:50]))
    mine = with_stream(tmp_path, 'Stream("train_file_web", "pair")')
    flags = f"--train_file_web {tmp_path}/web.jsonl"
    run = tmp_path / "run"
    demo(mine, run, flags).succeeds()
    for row, without in zip(rows(run), rows(unchanged)):
        assert row["loss_web"] == pytest.approx(row["loss_itc_web"] + row["loss_itm_web"] + row["loss_mlm_web"])
        assert ("loss_bbox" in row) == ("loss_bbox" in without)
        assert "loss_bbox_web" not in row
    positions = checkpoints.read_meta(checkpoints.committed(str(run))[0])["progress"]["positions"]
    assert positions["train_file_web"] == positions["train_file"] == 6 * 12
    assert_resumes_exactly(mine, run, flags)
    (tmp_path / "web.jsonl").write_text("\n".join(lines[50:90]))
    demo(mine, run, flags).refuses("--train_file_web was")


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        ('Stream("train_file_web", "page")', ["train_file_web has no reader", "samples.py"]),
        ('Stream("train_file_www", "pair")', ["train_file_www", "Config"]),
    ],
)
def test_a_stream_without_a_reader_or_a_flag_stops_with_the_fix(tmp_path, stream, words):
    demo(with_stream(tmp_path, stream), tmp_path / "run").refuses(*words)


def test_a_new_shape_flag_comes_along_with_init_and_cannot_change(tmp_path):
    mine = edited(XVLM, tmp_path, (HARDWARE, f"    depth: Count = shape(1)  # of my block\n{HARDWARE}"))
    demo(mine, tmp_path / "run", "--depth 3 --steps 1").succeeds()
    demo(mine, tmp_path / "run", "--depth 2").refuses("--depth was 3")
    demo(mine, tmp_path / "next", f"--task refcoco_bbox --init {tmp_path}/run --steps 1").succeeds()
    assert json.loads((tmp_path / "next" / "finetune" / "config.json").read_text())["depth"] == 3
