"""What has left train_xvlm.py still works for the programs that were written against release 0.1.0."""

import pytest
import torch
from harness import RECIPES, rows

import common
import train_xvlm as recipe

XVLM = RECIPES["xvlm"]


def test_the_released_loop_still_trains(unbroken, tmp_path):
    expected = rows(unbroken(XVLM, XVLM.accumulate))
    flags = f"--preset demo --steps 6 --precision fp32 {XVLM.flags} {XVLM.accumulate} --out_dir {tmp_path}"
    cfg = recipe.parse_config(flags.split())
    parts = recipe.find_parts(cfg, recipe.Start())
    sources = recipe.open_training(cfg, parts)
    plan = recipe.Plan(cfg, sources)
    model = recipe.build_model(cfg, recipe.Start(), parts).train()
    optimizer = recipe.make_optimizer(model, cfg)
    progress = common.Progress()
    built = map(recipe.groups.Training(sources), plan.requests(0, {}))
    for step in range(3):
        lr = cfg.lr * common.lr_factor(cfg.lr_scheduler, step, plan.warmup, plan.steps)
        by_stream = {recipe.REGION: {}}
        for stream in plan.streams(step):
            micro_batches = [next(built)[0] for _ in range(plan.accumulation)]
            terms = recipe.accumulate_gradients(model, model, micro_batches, cfg, 1.0)
            by_stream[stream] = common.update(optimizer, progress, terms, [], lr=lr, clip=cfg.clip, precision="fp32")
        row = recipe.merge_rows(by_stream[recipe.MAIN], by_stream[recipe.REGION], model)
        assert row == pytest.approx({key: expected[step][key] for key in row}, abs=1e-5)

    split = recipe.held_out(cfg, parts, "val", recipe.read_entries(cfg, "val_file")[:4])
    model.prepare(recipe.make_reader(cfg, parts, False), None)
    scores, found = recipe.run_split(model, split, cfg, torch.device("cpu"))
    assert len(found) == 4 and scores["r_mean"] > 0


def test_the_released_tables():
    assert recipe.WeakGrounding.TERMS == {"itc": "rows", "itm": "pairs"} and recipe.XVLM.TERMS == {}
    assert recipe.FILE_FLAGS == ["train_file", "train_file_regions", "val_file", "test_file"]
    assert recipe.finetune("coco_{}", k_test=256) == recipe.TASKS["itr_coco"].defaults
    assert recipe.stage_config(recipe.task_named({"task": "vqa"}, {}), {"bs": 6}, {}).global_batch == 6
