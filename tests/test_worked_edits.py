"""The two edits in docs/developing.md, applied as they stand there."""

import re

import pytest
from harness import RECIPES, ROOT, assert_resumes_exactly, demo, edited, evaluation, rows, tensors

from data.flamingo.demo import DEMO


def with_the_manuals_edit(recipe, folder):
    manual = (ROOT / "docs" / "developing.md").read_text()
    (diff,) = re.findall(rf"```diff\n--- {recipe.module}\.py\n(.*?)```", manual, re.DOTALL)
    changes = []
    for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE)[1:]:
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        changes.append((old, new))
    return edited(recipe, folder, *changes)


def test_a_z_loss_and_muon_in_lora(tmp_path):
    mine = with_the_manuals_edit(RECIPES["lora"], tmp_path)
    run = tmp_path / "run"
    demo(mine, run, "--z_weight 0.01").succeeds()
    for row in rows(run):
        assert row["loss"] == pytest.approx(row["loss_main"] + 0.01 * row["loss_z"]) and row["loss_z"] > 1
    assert rows(run)[-1]["val_loss_z"] > 1
    state = tensors(run, "optimizer")
    assert state["h.0.attn.c_attn.lora_A/momentum_buffer"].any() and state["h.0.attn.c_attn.lora_B/exp_avg"].any()
    assert_resumes_exactly(mine, run, "--z_weight 0.01")


def test_a_stream_of_web_captions_in_flamingo(tmp_path):
    mine = with_the_manuals_edit(RECIPES["flamingo"], tmp_path)
    captions = DEMO / "shards" / "captions"
    flags = f"--web_shards {captions}/train --val_web_shards {captions}/val --workers 1"
    run = tmp_path / "run"
    demo(mine, run, flags).succeeds()
    for row in rows(run):
        assert row["loss"] == pytest.approx(row["loss_laion"] + row["loss_mmc4"] + 0.5 * row["loss_web"])
    assert evaluation(run)["loss_web"] == pytest.approx(evaluation(run)["loss_laion"])  # the demo has no capitals
    demo(mine, run, f"{flags} --web_shards {captions}/val").refuses("--web_shards was")
