"""What has left train_flamingo.py still trains and evaluates, for programs written against release 0.1.0."""

import json
import re

import pytest
import torch
from harness import RECIPES, column, evaluation

import common
import train_flamingo as flamingo
from data.run import fields

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["flamingo", "grounded"])
def test_the_table_of_architectures_trains_and_evaluates(unbroken, tmp_path, name):
    run = unbroken(RECIPES[name])
    flags = f"--preset demo --steps 6 --precision fp32 --out_dir {tmp_path} {RECIPES[name].flags}"
    cfg = flamingo.parse_config(flags.split())
    flamingo.check_config(cfg)
    arch = flamingo.ARCHITECTURES[cfg.arch]
    streams = flamingo.open_streams(cfg, "", held_out=False)
    names = [stream.name for stream in streams]
    plan = flamingo.Plan(cfg, names)
    model, _ = flamingo.build_model(cfg, flamingo.Start())
    optimizer = arch.make_optimizer(model, cfg)
    progress = flamingo.restore(flamingo.Start(), model, optimizer, plan)
    build = arch.batch_builder(cfg, model, streams, True)

    losses = []
    for step, request in enumerate(plan.requests(0, {})):
        batch, tally = build(request)
        terms = arch.accumulate_gradients(model, [batch], names, cfg, 1.0)
        lr = cfg.lr * common.lr_factor(cfg.lr_scheduler, step, cfg.warmup_steps, plan.steps)
        row = common.update(optimizer, progress, terms, [tally], lr=lr, clip=cfg.clip, precision="fp32")
        losses.append(row["loss"])
    assert losses == pytest.approx(column(run), abs=1e-5)

    own, shuffled, further = model.held_out(batch)
    assert own.shape == shuffled.shape == (len(names),) and all(map(torch.is_tensor, further.values()))
    tasks = arch.open_tasks(cfg)
    assert arch.task_scores(model, tasks, cfg, CPU).items() <= evaluation(run).items()
    if name == "flamingo":
        with common.evaluating(model, cfg, CPU):
            answers = [text for _, text, _ in flamingo.answer_task(model, tasks[0], cfg, CPU)]
        assert answers == [entry["caption"] for entry in json.loads((run / "samples" / "caption.json").read_text())]


def test_the_markers_leave_out_the_flags_that_the_old_pattern_did():
    described = fields.describe(flamingo.Config)
    ungrounded = [name for name, flag in described.items() if not flag.applies_to("grounded")]
    candidates = [name for name in flamingo.FLAGS if name not in flamingo.GROUNDED_FLAGS]
    newer = "chat|unfreeze|lr_vision|lr_lm|cache_|patch_grid|lm_layers|trim_head|gate|plain_captions"
    assert ungrounded == [name for name in candidates if re.search(f"{flamingo.UNGROUNDED}|{newer}", name)]
