"""Edits to the grounded model work, or stop with their fix. test_edits.py has those that all scripts share."""

import pytest
from harness import RECIPES, Job, assert_resumes_exactly, column, demo, edited, evaluation, rows, tensors

GROUNDED = RECIPES["grounded"]
LAST_TERM = '            terms[name] = common.Term(mean, over="image_passes", weight=self.weight_of(name))\n'
PROJECTOR = "        self.projector = nn.Linear(vision_width, width)\n"


def test_a_new_term_is_weighted_averaged_logged_and_validated(tmp_path):
    term = 'common.Term(h[rows.predictors, 0].square().sum(), over="targets", weight=0.1)'
    mine = edited(GROUNDED, tmp_path, (LAST_TERM, f'{LAST_TERM}        terms["size"] = {term}\n'))
    one = tmp_path / "one"
    split = tmp_path / "split"
    demo(mine, one, GROUNDED.splittable).succeeds()
    demo(mine, split, f"{GROUNDED.splittable} {GROUNDED.accumulate}", ranks=2).succeeds()
    for row in rows(one):
        assert row["loss"] == pytest.approx(row["loss_laion"] + 0.1 * row["loss_size"])
    assert column(split) == pytest.approx(column(one), abs=1e-4)
    assert evaluation(split)["loss_size"] == pytest.approx(evaluation(one)["loss_size"], abs=1e-4)


def test_the_parts_of_the_detectors_loss_are_only_logged(unbroken):
    run = unbroken(GROUNDED)
    for row in rows(run):
        assert row["loss"] == pytest.approx(row["loss_laion"] + 0.25 * row["loss_det"])
        assert row["loss_det"] == pytest.approx(row["loss_iou"] + row["loss_obj"])
    assert "loss_det" in evaluation(run) and "loss_iou" not in evaluation(run)


def test_a_grounding_loss_without_a_weight_stops_with_the_fix(tmp_path):
    line = '        means["det"] = means["iou"] + means["obj"]\n'
    mine = edited(GROUNDED, tmp_path, (line, f'{line}        means["size"] = h.square().mean()\n'))
    demo(mine, tmp_path / "run").refuses("'size' has no weight", "loss_multiplier_size")


def test_a_new_block_trains_resumes_and_is_not_dropped_by_an_export(unbroken, tmp_path):
    block = "nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(patch_count), nn.Dropout(0.1))"
    mine = edited(
        GROUNDED,
        tmp_path,
        (PROJECTOR, f"{PROJECTOR}        self.lora_mixer = {block}\n"),  # named like an adapter, which it is not
        ("return self.projector(patches)", "return self.lora_mixer(self.projector(patches))"),
    )
    run = tmp_path / "run"
    demo(mine, run).succeeds()
    assert tensors(run)["lora_mixer.1.num_batches_tracked"] == 6
    assert tensors(run, "optimizer")["lora_mixer.0.weight/exp_avg"].any()
    assert_resumes_exactly(mine, run)
    after_training = evaluation(run)
    Job(mine.module, "--mode", "eval", "--out_dir", run).succeeds()
    assert evaluation(run) == after_training
    Job(mine.module, "--mode", "export", "--out_dir", run).refuses("no place for", "lora_mixer.0.weight")
    assert not (run / "export").exists()
    demo(mine, tmp_path / "next", f"--init {unbroken(GROUNDED)}").refuses("missing: lora_mixer.", "--init_partial")
